"""Splits AWS's binary event stream into frames.

A frame is a prelude, headers, a payload and a CRC-32 of all those. The prelude is the frame's
length, the length of its headers and a CRC-32 of the two. Every number is big-endian. The format is
described at https://smithy.io/2.0/aws/amazon-eventstream.html.

botocore's parser will not do. A bearer key must work without that package, and the parser takes
quadratic time and drops a truncated last frame without a word.
"""

import struct
from collections.abc import Iterator
from zlib import crc32

from tallyloop.core import codec
from tallyloop.core.errors import ModelError
from tallyloop.models.http.frames import Frame, check_frame_size
from tallyloop.models.json_fields import json_or_text

_PRELUDE = struct.Struct(">III")
_CRC = struct.Struct(">I")
_MAX_HEADER_BYTES = 128 * 1024
# A header's value follows a byte that gives its type. Bytes (6) and strings (7) state their size.
_SIZED_TYPES = (6, 7)
_STRING_TYPE = 7
_SIZE_BY_TYPE = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class EventStreamReader:
    """Reads one stream, which may come in chunks of any size, in time linear in its length.

    An event becomes a frame that is named after its type. An exception or an error becomes a frame
    named `error`, whose data is JSON with its type as `code`. A body of text gives no frames.
    """

    def __init__(self) -> None:
        self._unread = bytearray()
        self._has_read_frame = False
        self._is_text = False
        # Nearly every frame has the same headers as the one before, so they are parsed only once.
        self._last_raw_headers = b""
        self._last_headers: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        """Take the next chunk, and yield the frames that it completes.

        Raises:
            ModelError: A frame is corrupt or over the size limit. Those before it are yielded
                first, so the outcome does not depend on how the stream was split.
        """
        if self._is_text:
            return
        unread = self._unread
        unread += chunk
        while len(unread) >= _PRELUDE.size:
            size, header_size, prelude_crc = _PRELUDE.unpack_from(unread)
            if crc32(unread[:8]) != prelude_crc:
                if self._begins_with_text():
                    self._is_text = True
                    return
                raise _corrupt("its prelude fails its checksum")
            check_frame_size(size)
            payload_start, payload_end = _PRELUDE.size + header_size, size - _CRC.size
            if header_size > _MAX_HEADER_BYTES or payload_start > payload_end:
                raise _corrupt("its lengths are impossible")
            if len(unread) < size:
                return
            content = bytes(unread[:payload_end])
            if crc32(content) != _CRC.unpack_from(unread, payload_end)[0]:
                raise _corrupt("it fails its checksum")
            del unread[:size]  # A bytearray does this without moving the rest.
            self._has_read_frame = True
            yield self._frame(content[_PRELUDE.size : payload_start], content[payload_start:])

    def finish(self) -> list[Frame]:
        """End the stream. No frame is ever completed by that.

        Raises:
            ModelError: The stream ends in the middle of a frame.
        """
        if self._unread and not self._begins_with_text():
            raise ModelError("The stream ended in the middle of a frame. Try again.")
        return []

    def _begins_with_text(self) -> bool:
        """Say whether the body is text, such as a gateway's error, and not a stream of frames.

        The two lengths in a prelude are small, so they have high bytes below any character of text.
        """
        return not self._has_read_frame and min(self._unread[:8]) >= ord("\t")

    def _frame(self, raw_headers: bytes, payload: bytes) -> Frame:
        if raw_headers != self._last_raw_headers:
            self._last_headers = _string_headers(raw_headers)
            self._last_raw_headers = raw_headers
        headers = self._last_headers
        message_type = headers.get(b":message-type")
        if message_type == b"exception":
            return _error_frame(headers.get(b":exception-type", b""), payload)
        if message_type == b"error":
            code, message = headers.get(b":error-code", b""), headers.get(b":error-message", b"")
            return _error_frame(code, message)
        return headers.get(b":event-type", b""), payload


def _string_headers(raw: bytes) -> dict[bytes, bytes]:
    """Return the headers whose values are strings. The protocol has no use for any others."""
    headers = {}
    position = 0
    while position < len(raw):
        type_at = position + 1 + raw[position]
        name = raw[position + 1 : type_at]
        value_type = raw[type_at] if type_at < len(raw) else None
        if value_type in _SIZED_TYPES:
            start = type_at + 3
            position = start + int.from_bytes(raw[type_at + 1 : start])
            if value_type == _STRING_TYPE:
                headers[name] = raw[start:position]
        elif value_type in _SIZE_BY_TYPE:
            position = type_at + 1 + _SIZE_BY_TYPE[value_type]
        else:
            raise _corrupt("a header has no known type")
    if position > len(raw):
        raise _corrupt("a header is cut short")
    return headers


def _error_frame(code: bytes, details: bytes) -> Frame:
    error = {"code": code.decode(errors="replace"), "error": json_or_text(details)}
    return b"error", codec.dumps(error)


def _corrupt(reason: str) -> ModelError:
    return ModelError(f"The server sent a corrupt frame: {reason}. Try again.")
