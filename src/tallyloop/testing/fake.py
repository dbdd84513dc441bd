"""An HTTP server on loopback that acts as a model provider and follows a script."""

import asyncio
import os
import socket
import ssl
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import msgspec
from aiohttp import web

from tallyloop import GenerativeModel, ToolCall, open_model
from tallyloop.frontend import provider_of
from tallyloop.testing.script import HttpError, Raw, Reply, Script
from tallyloop.testing.wires.anthropic import AnthropicWire, VertexClaudeWire
from tallyloop.testing.wires.base import Rejected, Wire
from tallyloop.testing.wires.chat import ChatWire
from tallyloop.testing.wires.converse import ConverseWire, UnstreamedConverseWire
from tallyloop.testing.wires.gemini import GeminiWire
from tallyloop.testing.wires.responses import ResponsesWire

Step: TypeAlias = Reply | HttpError | Raw | str | ToolCall

_KEEPALIVE_SECONDS = 0.02
# Unless one of its variables is set, a test's model must not go looking for a cloud's credentials.
_CREDENTIAL_VARIABLES = {
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK", "AWS_ACCESS_KEY_ID"),
    "vertex": ("CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"),
}

# The protocol of a request is known by the end of its path.
WIRES: dict[str, type[Wire]] = {
    "/chat/completions": ChatWire,
    "/responses": ResponsesWire,
    "/messages": AnthropicWire,
    ":streamGenerateContent": GeminiWire,
    "/converse-stream": ConverseWire,
    "/converse": UnstreamedConverseWire,
    ":streamRawPredict": VertexClaudeWire,
}


@dataclass
class SeenRequest:
    """One request, as a `FakeProvider` received it.

    Attributes:
        number: Its place among the provider's requests, counted from 1.
        path: Its path, with the query if it has one.
        headers: Its headers.
        body: Its exact body.
        client_port: The port that it came from, which shows whether a connection was reused.
        closed: An event that is set once the response has ended or the client has gone away.
        rejection: The rule of its protocol that it broke, or None if it broke none.
    """

    number: int
    path: str
    headers: Mapping[str, str]
    body: bytes
    client_port: int
    closed: threading.Event
    rejection: str | None = None

    @property
    def id(self) -> str | None:
        """The id of the ledger row that the client opened for it, or None if it sent none."""
        return self.headers.get("X-Client-Request-Id")

    @property
    def json(self) -> Any:
        """The body, parsed. Reading this raises `ValueError` if the body is not JSON."""
        return msgspec.json.decode(self.body)


class FakeProvider:
    """A model provider on a free loopback port, for as long as its `with` block lasts.

    It speaks Chat Completions, Responses, Anthropic Messages, Gemini and Bedrock Converse, and
    answers each request with the next step of a script. It has its own thread, so it serves async
    code, blocking code and subprocesses alike. Like a real provider, it answers 400 to a request
    that breaks its protocol's rules. Such a request uses up no step.

    Args:
        script: The steps in order, or a function from each `SeenRequest` to its step. A step is a
            `Reply`, a string or a `call` for a reply of only that, an `HttpError` or a `Raw`. Once
            the steps have run out, every request is answered with 400.
        headers: Headers to add to the response of every `Reply` and `Raw`.
        tls: A server's TLS context, to serve HTTPS.
        pages: The JSON to answer a GET with, by path. Any other path gets 404.

    Attributes:
        base_url: The URL to give to a driver. It is empty until the block is entered.
        requests: Every POST so far, oldest first.
        gets: The path of every GET so far.
        stored_responses: What Responses' store mode has kept, by response id. Clear it to act as a
            provider whose stored responses have expired.

    Raises:
        Exception: The first exception that the script raised, when the block ends.

    Example:
        with FakeProvider([HttpError(503), "Hello."]) as provider:
            Session(provider.model("anthropic:any"), store=":memory:").ask_sync("Hi.")
        assert len(provider.requests) == 2
    """

    def __init__(
        self,
        script: Iterable[Step] | Callable[[SeenRequest], Step],
        *,
        headers: Mapping[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
        pages: Mapping[str, object] | None = None,
    ) -> None:
        self.requests: list[SeenRequest] = []
        self.stored_responses: dict[str, Any] = {}
        self.base_url = ""
        self.gets: list[str] = []
        self._pages = dict(pages or {})
        self._tls = tls
        self._script_error: Exception | None = None
        self._script: Script[SeenRequest, Reply | HttpError | Raw] = Script(script)
        self._headers = dict(headers or {})

    def model(self, spec: str = "chat:fake", **options: Any) -> GenerativeModel:
        """Return a real driver that sends its requests to this server. Call it inside the block.

        Args:
            spec: The protocol or provider and a model's name, as for `open_model`.
            **options: Any of `open_model`'s options but `base_url`. A cloud's credentials are used
                only if an environment variable gives them, and are never searched for.

        Raises:
            ConfigError: The spec or an option is not valid.
        """
        variables = _CREDENTIAL_VARIABLES.get(provider_of(spec))
        if variables and not any(map(os.environ.get, variables)):
            options.setdefault("api_key", "")
        return open_model(spec, base_url=self.base_url, **options)

    def __enter__(self) -> Self:
        """Start the server, and set `base_url`."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        scheme = "https" if self._tls else "http"
        self.base_url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/v1"
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(listener),), daemon=True
        )
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop the server, and raise the script's exception if there was one."""
        self._stop.set()
        self._thread.join()
        # Otherwise a failed assertion in a script would be mistaken for a provider's failure.
        if self._script_error:
            raise self._script_error

    async def _serve(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=0)
        app.router.add_post("/{path:.*}", self._handle_post)
        app.router.add_get("/{path:.*}", self._handle_get)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024, ssl_context=self._tls).start()
        while not self._stop.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await runner.cleanup()

    async def _handle_get(self, request: web.Request) -> web.Response:
        self.gets.append(request.path)
        status = 200 if request.path in self._pages else 404
        return web.json_response(self._pages.get(request.path), status=status)

    async def _handle_post(self, request: web.Request) -> web.StreamResponse:
        body = await request.read()
        port = request.transport.get_extra_info("peername")[1] if request.transport else 0
        number = len(self.requests) + 1
        seen = SeenRequest(number, request.path_qs, request.headers, body, port, threading.Event())
        self.requests.append(seen)
        try:
            return await self._answer(request, seen)
        finally:
            seen.closed.set()

    async def _answer(self, request: web.Request, seen: SeenRequest) -> web.StreamResponse:
        protocol: type[Wire] = ChatWire  # A path of no protocol gets an error in the usual form.
        try:
            protocol = next(wire for end, wire in WIRES.items() if request.path.endswith(end))
            wire = protocol(seen.json, request.path, seen.number, self.stored_responses)
            wire.check()
        except Rejected as rejection:
            seen.rejection = str(rejection)
            return _error_response(HttpError(400, seen.rejection, rejection.code), protocol)
        except (ValueError, LookupError, TypeError, StopIteration) as error:
            seen.rejection = f"unreadable request: {error!r}"
            return _error_response(HttpError(400, seen.rejection), protocol)

        step = self._next_step(seen)
        if isinstance(step, HttpError):
            return _error_response(step, protocol)

        raw = step if isinstance(step, Raw) else Raw(headers={"Content-Type": wire.content_type})
        response = web.StreamResponse(
            status=raw.status or 200, headers={**self._headers, **raw.headers}
        )
        if wire.id_header:
            response.headers.setdefault(wire.id_header, f"request_{seen.number}")
        if raw.status is None:
            _drop_connection(request)
            return response
        with suppress(ConnectionError):  # The client may go away at any time.
            await response.prepare(request)
            if isinstance(step, Reply):
                await _stream_reply(step, wire, request, response)
            else:
                for chunk in step.chunks:
                    await response.write(chunk)
                    await asyncio.sleep(0)
        return response

    def _next_step(self, seen: SeenRequest) -> Reply | HttpError | Raw:
        try:
            step = self._script.next(seen)
            if step is None:
                return HttpError(400, "The script has no more steps.")
            if not isinstance(step, Reply | HttpError | Raw):
                raise TypeError(f"FakeProvider cannot play {step!r}. Use HttpError for a failure.")
        except Exception as error:
            if self._script_error is None:
                self._script_error = error
            return HttpError(400, f"The script failed: {error!r}")
        return step


def _error_response(error: HttpError, protocol: type[Wire]) -> web.Response:
    body, headers = protocol.error_response(error)
    return web.json_response(body, status=error.status, headers={**headers, **error.headers})


async def _stream_reply(
    reply: Reply, wire: Wire, request: web.Request, response: web.StreamResponse
) -> None:
    for data in _frames_with_fault(reply, wire):
        if reply.delay:
            await asyncio.sleep(reply.delay)
        await response.write(data)
    if reply.fault == "reset":
        await asyncio.sleep(0.05)  # Without a pause, the reset could discard the frames before it.
        _drop_connection(request)
    elif reply.fault in ("stall", "keepalive"):
        while True:  # The handler is cancelled when the client goes away or the server stops.
            await asyncio.sleep(_KEEPALIVE_SECONDS)
            if reply.fault == "keepalive":
                await response.write(wire.keepalive)


def _frames_with_fault(reply: Reply, wire: Wire) -> list[bytes]:
    """Return the frames to send. A fault either inserts a bad frame or ends them early."""
    frames = wire.frames(reply)
    if reply.fault is None:
        return frames
    before, rest = frames[: reply.after], frames[reply.after :]
    if reply.fault == "garbage":
        return [*before, wire.garbage, *rest]
    if reply.fault == "error":
        return [*before, wire.error_frame(), *rest]
    return before


def _drop_connection(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()
