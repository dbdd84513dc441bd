"""`Hub`: wakes the readers of one store, on one event loop, when their sessions change.

What this process does reaches them with no poll. What other processes do is found by one poll for
all of them, whose cost follows the sessions that are active and not the readers that wait.
"""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

from tallyloop.core.errors import StoreError
from tallyloop.feed import queries
from tallyloop.feed.live import LiveRun
from tallyloop.feed.queries import SessionTip
from tallyloop.loop.ids import now_ms
from tallyloop.store.store import Store, read_internal

POLL_SECONDS = 0.2
# Each poll names this many sessions in its query, in turn. Any others are noticed when they become
# active, so this matters only for what that misses, such as a clock that is far behind.
_NAMED_PER_POLL = 20
# A session counts as active for this long after its last entry, which allows for a slow commit.
_ACTIVE_MS = 3000


class Polled(Protocol):
    """What a hub asks of a reader.

    Attributes:
        is_urgent: Whether every poll names its session.
    """

    is_urgent: bool

    def wake_soon(self) -> None:
        """Take note that there are live events."""

    def polled(self, tip: SessionTip) -> None:
        """Take note of how far a poll has found the session to have come."""


class Hub:
    """The readers and the live runs of one store, on one event loop. Get it from `hub_of`.

    Attributes:
        live: The sessions that are being driven here.
    """

    def __init__(self, store: Store) -> None:
        self.live: dict[str, LiveRun] = {}
        self.users = 0
        self._store = store
        self._readers: dict[str, list[Polled]] = {}
        self._urgent: dict[Polled, str] = {}
        self._rotation: deque[str] = deque()
        self._polling: asyncio.Task[None] | None = None

    @contextmanager
    def driving(self, session: str) -> Iterator[LiveRun]:
        """Give readers the live events of a session, while the caller holds it."""
        live = self.live[session] = LiveRun(partial(self._wake, session))
        try:
            yield live
        finally:
            if self.live.get(session) is live:
                del self.live[session]

    @contextmanager
    def reading(self, session: str, reader: Polled) -> Iterator[None]:
        """Poll for a reader, and wake it for live events, during the block."""
        self._readers.setdefault(session, []).append(reader)
        if reader.is_urgent:
            self._urgent[reader] = session
        if self._polling is None:
            self._polling = asyncio.create_task(self._poll_forever())
        try:
            yield
        finally:
            self._urgent.pop(reader, None)
            self._readers[session].remove(reader)
            if not self._readers[session]:
                del self._readers[session]
            if not self._readers and self._polling is not None:
                self._polling.cancel()
                self._polling = None

    def _wake(self, session: str) -> None:
        for reader in self._readers.get(session, ()):
            reader.wake_soon()

    async def _poll_forever(self) -> None:
        active_since = now_ms() - _ACTIVE_MS
        while True:
            await asyncio.sleep(POLL_SECONDS)
            started = now_ms()
            with suppress(StoreError):  # The next poll covers this one's time too.
                await self._poll(active_since)
                active_since = started - _ACTIVE_MS

    async def _poll(self, active_since: int) -> None:
        if len(self._readers) <= _NAMED_PER_POLL:
            query = partial(queries.tips, list(self._readers), None)
        else:
            named = [*self._next_in_rotation(), *self._urgent.values()]
            query = partial(queries.tips, named, active_since)
        for session, tip in (await read_internal(self._store, query, "")).items():
            for reader in self._readers.get(session, ()):
                reader.polled(tip)

    def _next_in_rotation(self) -> list[str]:
        """Return the next few of the sessions that have readers, starting again after the last."""
        if not self._rotation:
            self._rotation.extend(self._readers)
        count = min(len(self._rotation), _NAMED_PER_POLL)
        return [self._rotation.popleft() for _ in range(count)]


_hubs: dict[tuple[Store, asyncio.AbstractEventLoop], Hub] = {}


@contextmanager
def hub_of(store: Store) -> Iterator[Hub]:
    """Give the hub of a store and the running event loop, which lasts while anyone uses it."""
    place = (store, asyncio.get_running_loop())
    if place not in _hubs:
        _hubs[place] = Hub(store)
    hub = _hubs[place]
    hub.users += 1
    try:
        yield hub
    finally:
        hub.users -= 1
        if not hub.users:
            del _hubs[place]
