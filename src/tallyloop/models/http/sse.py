"""Splits a stream of bytes into server-sent events, which are called frames here.

A ready-made line reader will not do. Those that read text may split on U+2028, which JSON can
contain, and aiohttp's fails on a line over 512 KiB.
"""

from codecs import BOM_UTF8

from tallyloop.models.http.frames import Frame, check_frame_size

_MAX_STRAY_BYTES = 64 * 1024


class SseReader:
    """Reads one stream, which may come in chunks of any size, in time linear in its length.

    Beyond the standard, it reads two ways in which real servers report an error in mid-stream. One
    is an `error:` field, and the other is bare JSON. Each becomes a frame named `error`.
    """

    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._ended_with_cr = False
        self._is_first_line = True
        # These three describe the frame that is being read.
        self._event_name = b""
        self._data_lines: list[bytes] = []
        self._frame_size = 0
        self._has_read_frame = False
        self._stray = b""  # These are the latest lines that are no field of the standard.

    def feed(self, chunk: bytes) -> list[Frame]:
        """Take the next chunk, and return the frames that it completes.

        Raises:
            ModelError: A frame is over the size limit.
        """
        if not chunk:
            return []
        lines = chunk.splitlines()
        if self._ended_with_cr and chunk.startswith(b"\n"):
            del lines[0]  # This is the second half of a CRLF that was split between two chunks.
        self._ended_with_cr = chunk.endswith(b"\r")
        unfinished = b"" if chunk.endswith((b"\n", b"\r")) else lines.pop()
        if lines and self._partial_line:
            lines[0] = b"".join((self._partial_line, lines[0]))
            self._partial_line.clear()
        self._partial_line += unfinished
        if lines and self._is_first_line:
            lines[0] = lines[0].removeprefix(BOM_UTF8)
            self._is_first_line = False

        frames: list[Frame] = []
        data_lines = self._data_lines
        for line in lines:
            # A blank line, a comment or more data ends a run of stray lines.
            if self._stray and line.partition(b":")[0] in (b"", b"data"):
                frames += self._take_stray_error()
            if not line:  # A blank line ends the frame.
                if data_lines:
                    check_frame_size(self._frame_size)
                    frames.append((self._event_name, b"\n".join(data_lines)))
                    data_lines.clear()
                    self._frame_size = 0
                    self._has_read_frame = True
                self._event_name = b""
            elif line.startswith(b"data: "):  # Nearly every line is this, so it has a fast path.
                data_lines.append(line[6:])
                self._frame_size += len(line)
            else:
                frames += self._read_other_line(line)
        check_frame_size(self._frame_size + len(self._partial_line))
        return frames

    def finish(self) -> list[Frame]:
        """End the stream, and return its last frame if the server left out the blank line."""
        return self.feed(b"\n\n\n")

    def _read_other_line(self, line: bytes) -> list[Frame]:
        field, _, value = line.partition(b":")
        if field == b"data":
            self._data_lines.append(value)
            self._frame_size += len(line)
        elif field == b"event":
            self._event_name = value.removeprefix(b" ")
        elif field == b"error":  # This is not in the standard, but llama.cpp has sent it.
            return [(b"error", value)]
        elif field in (b"", b"id", b"retry"):
            pass  # These are comments, and the fields for reconnecting.
        elif self._has_read_frame and len(self._stray) < _MAX_STRAY_BYTES:
            self._stray += line
        return []

    def _take_stray_error(self) -> list[Frame]:
        """Return the stray lines as an error frame, if they are one.

        Gemini and some gateways break off a stream with bare JSON.
        """
        stray = self._stray
        self._stray = b""
        if stray.startswith(b"{") and b'"error"' in stray:
            return [(b"error", stray)]
        return []
