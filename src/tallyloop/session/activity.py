"""A stretch of work that other tasks may have to wait for, such as the closing of a session."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager


class Activity:
    """Counts as under way while any task is inside `happening`.

    A task of any thread may wait for its end, which an `asyncio.Event` would not allow.
    """

    def __init__(self) -> None:
        self._unfinished: list[Future[None]] = []  # One for each task that is inside.

    @property
    def is_under_way(self) -> bool:
        return bool(self._unfinished)

    @contextmanager
    def happening(self) -> Iterator[None]:
        """Mark the activity as under way for the length of the block."""
        finished: Future[None] = Future()
        finished.set_running_or_notify_cancel()  # Now a waiter that gives up cannot cancel it.
        self._unfinished.append(finished)
        try:
            yield
        finally:
            self._unfinished.remove(finished)
            finished.set_result(None)

    async def wait_for_end(self) -> None:
        """Return once the activity is not under way."""
        while unfinished := self._unfinished.copy():  # Another thread may change the list.
            await asyncio.wrap_future(unfinished[0])
