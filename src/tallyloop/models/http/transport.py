"""Sends a request over HTTP and feeds the response to a decoder. All wire protocols share this."""

import asyncio
import errno
import math
import ssl
import time
from functools import cached_property
from io import BytesIO
from typing import TYPE_CHECKING, Any

import aiohttp
from yarl import URL

from tallyloop.core.draft import Draft
from tallyloop.core.errors import ErrorKind, ModelError, describe_error
from tallyloop.core.limits import MAX_FRAME_BYTES, MIB
from tallyloop.core.non_answers import EMPTY
from tallyloop.core.text import excerpt
from tallyloop.models.decoding import Decoder
from tallyloop.models.failures import MAX_QUOTED_CHARS, http_failure
from tallyloop.models.failures.retry_after import delay_in_headers
from tallyloop.models.http import connections, network
from tallyloop.models.http.bodies import Body, PiecedBody
from tallyloop.models.http.frames import check_frame_size
from tallyloop.models.http.secrets import KeyMasker, without_credentials
from tallyloop.models.json_fields import json_or_text
from tallyloop.models.providers import LOCAL
from tallyloop.models.reasoning_tags import ReasoningTags
from tallyloop.models.target import Target

if TYPE_CHECKING:
    from tallyloop.models.credentials import Credential

_GET_TIMEOUT = 5.0
_MAX_ERROR_BODY_BYTES = 64 * 1024
_ERROR_BODY_TIMEOUT = 5.0
# After the last frame, the body's end is awaited only so that the connection can be reused.
_END_OF_BODY_TIMEOUT = 0.05
# Once a server has dropped an idle connection, each request gets a new one for this long.
_UNPOOLED_SECONDS = 300.0
# Moving a timer costs as much as decoding a frame. So a deadline is set late by this factor, and is
# moved only when that slack has been used up.
_DEADLINE_SLACK = 1.01
_CONNECTION_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class Transport:
    """Makes requests to one endpoint. Many calls, threads and event loops may share it.

    Args:
        url: The address that requests are posted to.
        target: The model's settings, which give the headers and the timeouts.
        unstreamed_url: The address on the same server for a model whose profile does not stream.
    """

    def __init__(self, url: URL, target: Target, unstreamed_url: URL | None = None) -> None:
        self._url = url
        self._unstreamed_url = unstreamed_url or url
        self._target = target
        self._headers = {"content-type": "application/json", **target.headers}
        self._cached_tls: ssl.SSLContext | bool | None = None
        self._has_answered = False
        self._unpooled_until = 0.0
        self._template_opener = ""  # This is the reasoning tag that the last reply began without.

    async def stream(
        self, call_id: str, body: Body, decoder: Decoder[Any], credential: "Credential | None"
    ) -> None:
        """Post `body` once, and feed the whole response to `decoder`.

        Args:
            call_id: The id of the call's ledger row, which is sent in a header.
            body: The encoded request.
            decoder: The decoder for this call.
            credential: What authorizes the request, unless the model's own headers do.

        Raises:
            ModelError: The attempt failed, in whatever way. The message contains no key.
        """
        tags = ReasoningTags(decoder.draft, body, self._template_opener)
        try:
            await self._exchange(call_id, body, decoder, credential)
        finally:  # However the call ends, a reply that has finished stands.
            reasoning = tags.finish()
            self._template_opener = tags.template_opener
            if reasoning is not None and decoder.notes_reasoning_field:
                reasoning.opaque["field"] = "tags"
            if _is_empty_reply(decoder.draft):
                decoder.draft.opaque[EMPTY] = True

    async def _exchange(
        self, call_id: str, body: Body, decoder: Decoder[Any], credential: "Credential | None"
    ) -> None:
        url = self._url if decoder.target.profile.streams else self._unstreamed_url
        try:
            async with asyncio.timeout(self._target.progress_timeout * _DEADLINE_SLACK) as deadline:
                async with await self._post(url, call_id, body, credential) as response:
                    if not 200 <= response.status < 300:
                        deadline.reschedule(None)  # An error's body has a timeout of its own.
                        raise await _read_http_failure(response)
                    await self._read_stream(response, decoder, deadline)
            return
        except ModelError as error:
            failure = error
        except TimeoutError:
            failure = decoder.failure or ModelError(
                f"The model sent nothing new for {self._target.progress_timeout:g} s. "
                "Try again, or raise progress_timeout."
            )
        except _CONNECTION_ERRORS as error:
            failure = decoder.failure or ModelError(
                f"The connection broke ({describe_error(error)}). Try again."
            )
        if decoder.ended and decoder.draft.stop is not None:
            return  # The reply and its usage are complete, so nothing was lost.
        if failure.retry_after is None:
            failure.retry_after = delay_in_headers(decoder.headers)
        secrets = credential.secrets if credential else ()
        masker = KeyMasker(self._url, self._target.headers, self._target.auth_header, secrets)
        failure.bad_reply = masker.mask(failure.bad_reply)
        failure.args = (masker.mask(f"{without_credentials(url)}: {failure}"),)
        raise failure from None

    async def get_json(self, url: URL) -> Any:
        """Return the JSON or text at another URL of this server, or `None` if it gives none.

        Raises:
            ModelError: No connection could be made, or no credential could be had.
        """
        headers = self._headers
        if source := self._target.credentials:
            credential = await source.current(self._target.progress_timeout)
            headers = {**headers, **credential.headers}
        client = await connections.client_for(self, reuse=False)
        options: dict[str, Any] = {
            "headers": headers,
            "proxy": self._proxy,
            "ssl": await self._tls(),
            "allow_redirects": False,
        }
        body = bytearray()
        try:
            async with asyncio.timeout(_GET_TIMEOUT), client.get(url, **options) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if not response.ok or len(body) > MAX_FRAME_BYTES:
                        return None
        except aiohttp.ClientConnectorError as error:
            raise _could_not_connect(error, self._proxy) from None
        except _CONNECTION_ERRORS:
            return None
        return json_or_text(bytes(body))

    async def aclose(self) -> None:
        """Close this event loop's connections, unless another transport is using them."""
        await connections.release(self)

    async def _post(
        self, url: URL, call_id: str, body: Body, credential: "Credential | None"
    ) -> aiohttp.ClientResponse:
        headers = self._headers
        if credential is not None:
            headers = await credential.authorize(url, headers, bytes(body))
        data: Body | BytesIO = body
        if isinstance(body, PiecedBody):
            headers = {**headers, "Content-Length": str(len(body))}  # Some servers take no chunks.
        elif len(body) > MIB:
            data = BytesIO(body)  # aiohttp writes a file without blocking the loop.
        pooled = time.monotonic() >= self._unpooled_until
        client = await connections.client_for(self, reuse=pooled)
        try:
            response = await client.post(
                url,
                data=data,
                headers={**headers, "X-Client-Request-Id": call_id},
                proxy=self._proxy,
                ssl=await self._tls(),
                # A redirect would be a second request on one row, and could carry the key away.
                allow_redirects=False,
            )
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
        ) as error:
            raise _could_not_connect(error, self._proxy) from None
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
            # The request may still have been read, so its row stays an estimate.
            retry_after = None
            if pooled and self._has_answered:
                # Most likely the server had closed an idle connection. Waiting will not help, but a
                # new connection will.
                self._unpooled_until = time.monotonic() + _UNPOOLED_SECONDS
                retry_after = 0
            raise ModelError(
                "The server closed the connection without answering. Try again.",
                retry_after=retry_after,
            ) from None
        self._has_answered = True
        if response.headers.get("Server") == "llama.cpp":
            # It advertises keep-alive, yet closes the connection after every stream.
            self._unpooled_until = math.inf
        return response

    async def _read_stream(
        self,
        response: aiohttp.ClientResponse,
        decoder: Decoder[Any],
        deadline: asyncio.Timeout,
    ) -> None:
        """Read to the end of the body, because the usage may come after the finish signal."""
        draft = decoder.draft
        decoder.headers = response.headers
        reader = decoder.frame_reader()
        loop = asyncio.get_running_loop()
        # The body is kept until its first frame, in case the server is not streaming at all.
        unframed_body: bytearray | None = bytearray()
        last_progress = (0, False, False)
        async for chunk in response.content.iter_any():
            for frame in reader.feed(chunk):
                unframed_body = None
                decoder.read_frame(frame)
            if unframed_body is not None:
                unframed_body += chunk
                check_frame_size(len(unframed_body))
            if response.content.at_eof():
                break
            # Only progress moves the deadline. Keep-alives and empty frames do not.
            is_over = draft.stop is not None or decoder.failure is not None
            progress = (draft.size + decoder.activity, is_over, decoder.ended)
            if progress != last_progress:
                last_progress = progress
                _move_deadline(deadline, loop.time(), self._next_timeout(decoder))
        for frame in reader.finish():
            unframed_body = None
            decoder.read_frame(frame)
        if unframed_body is not None:
            decoder.read_body(bytes(unframed_body))
        if decoder.failure is not None:
            draft.end_usage()
            raise decoder.failure
        if draft.stop is None:
            raise _unfinished(unframed_body)

    def _next_timeout(self, decoder: Decoder[Any]) -> float:
        """Return how many seconds to wait for the next sign of progress."""
        if decoder.ended:
            return _END_OF_BODY_TIMEOUT
        if decoder.failure is not None:
            return self._target.trailing_timeout
        if decoder.draft.stop is None or decoder.may_continue_after_finish:
            return self._target.progress_timeout
        return self._target.trailing_timeout

    @cached_property
    def _proxy(self) -> URL | None:
        """This is read once. aiohttp's `trust_env` would use two threads on every request."""
        if self._target.provider is LOCAL:
            return None
        return network.proxy_for(self._url)

    async def _tls(self) -> ssl.SSLContext | bool:
        if self._cached_tls is None:
            self._cached_tls = await network.tls_for(self._url, self._target.ca_file)
        return self._cached_tls


def _is_empty_reply(draft: Draft) -> bool:
    """Say whether a finished reply has no text, no tool call and nothing from a hosted tool."""
    if draft.stop is None or draft.calls:
        return False
    for part in draft.parts:
        if part.kind == "opaque":
            return False
        if part.kind == "text" and any(fragment.strip() for fragment in part.fragments):
            return False
    return True


def _move_deadline(deadline: asyncio.Timeout, now: float, timeout: float) -> None:
    remaining = (deadline.when() or 0) - now
    if not timeout <= remaining <= timeout * _DEADLINE_SLACK:
        deadline.reschedule(now + timeout * _DEADLINE_SLACK)


async def _read_http_failure(response: aiohttp.ClientResponse) -> ModelError:
    body = b""
    try:
        async with asyncio.timeout(_ERROR_BODY_TIMEOUT):
            while len(body) < _MAX_ERROR_BODY_BYTES:
                chunk = await response.content.readany()
                if not chunk:
                    break
                body += chunk
    except (TimeoutError, aiohttp.ClientError):
        pass  # The status says enough.
    return http_failure(response.status, response.headers, body)


def _unfinished(unframed_body: bytearray | None) -> ModelError:
    if unframed_body:
        sent = excerpt(unframed_body.decode(errors="replace"), MAX_QUOTED_CHARS)
        # A body that starts with a colon is an event stream that had nothing but keep-alives.
        if sent and not sent.startswith(":"):
            return ModelError(f'The server sent no event stream: "{sent}". Check the base URL.')
    return ModelError("The stream ended before the reply had finished. Try again.")


def _could_not_connect(error: aiohttp.ClientError, proxy: URL | None) -> ModelError:
    if isinstance(error, aiohttp.ClientSSLError):
        kind = ErrorKind.BAD_REQUEST
        advice = (
            "Check the URL's scheme. If the server has a private CA, add that to the system's "
            "trust store, or name its file in SSL_CERT_FILE."
        )
    elif isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        kind = ErrorKind.TRANSIENT
        advice = (
            "The process is out of file descriptors. Raise its limit (ulimit -n), "
            "or set the model's max_in_flight so that it opens fewer connections."
        )
    else:
        kind = ErrorKind.TRANSIENT
        advice = "Check the base URL, and that the server is running."
    if isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"HTTP {error.status}"
    elif isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        cause = "connection refused" if refused else str(error.os_error)
    else:
        cause = f"no answer in {connections.CONNECT_TIMEOUT:g} s"
    route = f" through the proxy {without_credentials(proxy)}" if proxy else ""
    return ModelError(f"Could not connect{route} ({cause}). {advice}", kind, turned_away=True)
