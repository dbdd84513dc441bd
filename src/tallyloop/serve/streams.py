"""Responses that last: server-sent events, and waits that end with the client or the server."""

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tallyloop.frontend import encode_json
from tallyloop.serve.caller import Caller
from tallyloop.serve.problems import Problem, problem_of, too_many, unavailable
from tallyloop.serve.service import Service, service_of

T = TypeVar("T")

# Common proxies and load balancers close a connection that is silent for 55 or 60 seconds.
KEEP_ALIVE_SECONDS = 45.0
# Streams wake on shared ticks, since waking the loop costs more than a write does.
_TICKS_PER_KEEP_ALIVE = 5
# Chat Completions and Vercel's protocol both end a stream with this.
DONE_FRAME = b"data: [DONE]\n\n"
_KEEP_ALIVE = b": keep-alive\n\n"
# The second header stops nginx from holding events back.
_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}
_RUN_GOES_ON = "The service is restarting. The run goes on, so reconnect shortly."


def frame(value: object) -> bytes:
    """Return the server-sent event whose data is a value's JSON."""
    return b"data: %b\n\n" % encode_json(value)


def frames(values: Iterable[object]) -> bytes:
    """Return the events of several values, to be written at once."""
    return b"".join(map(frame, values))


class EventStream(Response):
    """Server-sent events, until they run out, the client leaves or the server shuts down.

    Args:
        caller: Whose stream it is.
        chunks: Yields whole frames. Each chunk costs one write, so join those that are ready
            together. It is not read while the client is behind, and is closed at the end.
        on_problem: Gives the last frames, if `chunks` raises or the server shuts down first.
        headers: More headers for the response.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        caller: Caller,
        chunks: AsyncGenerator[bytes, None],
        *,
        on_problem: Callable[[Problem], bytes] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers({**_HEADERS, **(headers or {})})
        self._tenant = caller.tenant
        self._chunks = chunks
        self._on_problem = on_problem

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = service_of(Request(scope))
        # A stream that answers a POST is never refused, since its message has been accepted.
        with _counted(service, self._tenant if scope["method"] == "GET" else ""):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            last = b""
            try:
                if scope["method"] != "HEAD":
                    await self._stream(service, receive, send)
            except ClientDisconnect:
                return
            except Exception as error:
                problem = problem_of(error)
                if self._on_problem is not None:
                    last = self._on_problem(problem)
            await send({"type": "http.response.body", "body": last})

    async def _stream(self, service: Service, receive: Receive, send: Send) -> None:
        async def write(chunk: bytes) -> None:
            try:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except OSError:  # This is how ASGI 2.4 says that the client has gone.
                raise ClientDisconnect from None

        async def pump() -> None:
            async with aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    if chunk:
                        await write(chunk)

        async def keep_alive() -> None:
            loop = asyncio.get_running_loop()
            tick = KEEP_ALIVE_SECONDS / _TICKS_PER_KEEP_ALIVE
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS - loop.time() % tick)
                await write(_KEEP_ALIVE)

        async with _running(keep_alive()):
            await _race(service, receive, pump(), _RUN_GOES_ON)


async def while_connected(
    request: Request, work: Coroutine[Any, Any, T], *, at_shutdown: str = _RUN_GOES_ON
) -> T:
    """Await something long, such as a run, for a request whose body has been read.

    Raises:
        Problem: The server is shutting down, which `at_shutdown` says. `work` is cancelled.
        ClientDisconnect: The client has gone. `work` is cancelled.
    """
    return await _race(service_of(request), request.receive, work, at_shutdown)


async def _race(
    service: Service, receive: Receive, work: Coroutine[Any, Any, T], at_shutdown: str
) -> T:
    stopping: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    if service.is_stopping:
        stopping.set_result(None)
    service.waits.add(stopping)
    try:
        async with _running(work) as working, _running(_disconnection(receive)) as leaving:
            ends: list[asyncio.Future[Any]] = [working, leaving, stopping]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            if leaving.done():
                raise ClientDisconnect
            raise unavailable(at_shutdown)
    finally:
        service.waits.discard(stopping)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def _running(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run a task for as long as the block lasts."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


@contextmanager
def _counted(service: Service, tenant: str) -> Iterator[None]:
    """Count a stream among a tenant's listeners. With no tenant there is no limit."""
    limit = service.limits.max_listeners_per_tenant
    if tenant and service.listeners[tenant] >= limit:
        raise too_many(f"You have {limit} streams open, which is the limit. Close one.")
    service.listeners[tenant] += 1
    try:
        yield
    finally:
        service.listeners[tenant] -= 1
        if not service.listeners[tenant]:
            del service.listeners[tenant]
