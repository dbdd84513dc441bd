"""The body of a large request, in pieces that it shares with the requests before it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TypeAlias

from tallyloop.core.limits import MIB

PIECE_BYTES = MIB


@dataclass(frozen=True)
class PiecedBody:
    """A body that is sent piece by piece. Joining would copy a large PDF in every round."""

    pieces: tuple[bytes, ...]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __bytes__(self) -> bytes:
        return b"".join(self.pieces)

    def __contains__(self, wanted: bytes) -> bool:
        return wanted in bytes(self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self.pieces:
            yield piece


Body: TypeAlias = bytes | PiecedBody
