"""Frames, which are the events of a streamed response, however its protocol delimits them."""

from collections.abc import Iterable
from typing import Protocol, TypeAlias

from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.limits import MAX_FRAME_BYTES, MIB

# A frame is the event's name and its data. It is a plain tuple, because making a named one would
# take as long as decoding the data does.
Frame: TypeAlias = tuple[bytes, bytes]


class FrameReader(Protocol):
    """Splits one response into frames. Either method raises `ModelError` if that cannot be done."""

    def feed(self, chunk: bytes) -> Iterable[Frame]:
        """Take the next chunk, and give the frames that it completes."""

    def finish(self) -> Iterable[Frame]:
        """End the stream, and give any frames that its end completes."""


def check_frame_size(size: int) -> None:
    """Raise `ModelError` if a frame of `size` bytes is over the limit."""
    if size > MAX_FRAME_BYTES:
        raise ModelError(
            f"The server sent a stream frame over the limit of {MAX_FRAME_BYTES // MIB} MiB. "
            "Check that the base URL names a model server.",
            ErrorKind.TOO_LARGE,
        )
