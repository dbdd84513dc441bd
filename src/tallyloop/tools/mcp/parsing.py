"""Makes a list of tools readable when the SDK's JSON parser would refuse all of it.

That parser stops at 200 levels, and at half of a surrogate pair, which is what a server in
JavaScript leaves when it cuts a description in the middle of an emoji.
"""

import re
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import httpx2
import pydantic_core

from tallyloop.core import codec
from tallyloop.core.limits import MAX_FRAME_BYTES

_MAX_DEPTH = 150  # No part of a schema that is this deep would be used.
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"?|[\[\]{}]')
_ASKS_FOR_TOOLS = re.compile(rb'"method": ?"tools/list"')


def parsable(data: bytes) -> bytes:
    """Return JSON in a form that the SDK can parse. Anything else is returned as it is."""
    try:
        pydantic_core.from_json(data)
    except ValueError:
        with suppress(ValueError):
            return codec.dumps_for_wire(codec.loads_untrusted(_shallow(data), codec.ANY))
    return data


def _shallow(data: bytes) -> bytes:
    """Empty the arrays and objects at the greatest depth, without parsing what is in them."""
    pieces = []
    depth = kept_from = 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == _MAX_DEPTH:
                pieces.append(data[kept_from : token.end()])
                kept_from = len(data)
        elif token[0] in (b"]", b"}"):
            if depth == _MAX_DEPTH:
                kept_from = token.start()
            depth -= 1
    return b"".join([*pieces, data[kept_from:]])


class HttpClient(httpx2.AsyncClient):
    """An HTTP client that makes the responses to `tools/list` parsable."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        """Send a request. Every other response is returned untouched."""
        response = await super().send(request, **options)
        if not options.get("stream") or request.method != "POST" or response.status_code != 200:
            return response
        if not _ASKS_FOR_TOOLS.search(request.content, endpos=200):  # The method comes early.
            return response
        headers = response.headers.copy()
        for describes_old_body in ("Content-Encoding", "Content-Length"):
            headers.pop(describes_old_body, None)
        return httpx2.Response(200, headers=headers, stream=_Parsable(response), request=request)


class _Parsable(httpx2.AsyncByteStream):
    """The body of a response, which is either JSON or a stream of events with JSON in them."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        content_type = self._response.headers.get("Content-Type", "").lower()
        if not content_type.startswith("text/event-stream"):
            yield parsable(await self._response.aread())
            return
        # The server may keep the stream open, so each line is passed on as soon as it is whole.
        line = bytearray()
        async for chunk in self._response.aiter_bytes():
            for piece in chunk.splitlines(keepends=True):
                line += piece
                if piece.endswith((b"\n", b"\r")) or len(line) > MAX_FRAME_BYTES:
                    yield _parsable_line(bytes(line))
                    line.clear()
        yield bytes(line)

    async def aclose(self) -> None:
        await self._response.aclose()


def _parsable_line(line: bytes) -> bytes:
    if not line.startswith(b"data:"):
        return line
    content = line.rstrip(b"\r\n")
    return b"data:" + parsable(content.removeprefix(b"data:")) + line[len(content) :]
