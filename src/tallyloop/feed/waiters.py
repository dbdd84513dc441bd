"""Waiting for a change to a session, with no poll for the changes that this process makes."""

import asyncio
import time
from collections.abc import Sequence

from tallyloop.core.records import Entry
from tallyloop.core.state import AgentState
from tallyloop.store.observers import Observer

# Sending a delta to a client costs more than reading it from the model, and a screen shows text
# smoothly at this rate.
PACE_SECONDS = 1 / 30


class Waiter:
    """Lets one task wait until it is woken. A wake-up that comes first is not lost."""

    def __init__(self) -> None:
        self._is_woken = False
        self._waiting: asyncio.Future[None] | None = None

    def wake(self) -> None:
        self._is_woken = True
        if self._waiting is not None and not self._waiting.done():
            self._waiting.set_result(None)

    async def wait(self, timeout: float | None = None) -> None:
        """Return once `wake` has been called since the last wait, or after `timeout` seconds."""
        if not self._is_woken:
            loop = asyncio.get_running_loop()
            self._waiting = loop.create_future()
            timer = None if timeout is None else loop.call_later(timeout, self.wake)
            try:
                await self._waiting
            finally:
                self._waiting = None
                if timer:
                    timer.cancel()
        self._is_woken = False


class PacedWaiter(Waiter):
    """A waiter that can be woken at a bounded rate, so that changes in a row share one wake-up."""

    def __init__(self) -> None:
        super().__init__()
        self._not_before = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def wake(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._not_before = time.monotonic() + PACE_SECONDS
        super().wake()

    def wake_soon(self) -> None:
        """Wake it now, or if that was done less than `PACE_SECONDS` ago, when those have passed."""
        if self._timer is not None:
            return
        delay = self._not_before - time.monotonic()
        if delay > 0:
            self._timer = asyncio.get_running_loop().call_later(delay, self.wake)
        else:
            self.wake()


class InboxWaiter(Waiter, Observer):
    """Is woken when this process cancels a submission, or ends one without its run."""

    def inbox_changed(self) -> None:
        self.wake()


class StopWaiter(InboxWaiter):
    """Is also woken when this process saves a run that has ended or paused."""

    def saved(self, session: str, state: AgentState, entries: Sequence[Entry]) -> None:
        if state.idle or state.pending:
            self.wake()
