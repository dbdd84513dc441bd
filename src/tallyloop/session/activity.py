"""A stretch of work that other tasks may have to wait for, such as the closing of a session."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    """Counts as under way while any task is inside `happening`."""

    def __init__(self) -> None:
        self._tasks_inside = 0
        self._ended = asyncio.Event()

    @property
    def is_under_way(self) -> bool:
        return self._tasks_inside > 0

    @contextmanager
    def happening(self) -> Iterator[None]:
        """Mark the activity as under way for the length of the block."""
        if not self.is_under_way:
            self._ended = asyncio.Event()  # An event cannot be reused in another event loop.
        self._tasks_inside += 1
        try:
            yield
        finally:
            self._tasks_inside -= 1
            if not self.is_under_way:
                self._ended.set()

    async def wait_for_end(self) -> None:
        """Return once the activity is not under way."""
        while self.is_under_way:
            await self._ended.wait()
