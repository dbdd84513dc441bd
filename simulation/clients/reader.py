"""A client that follows a session's events, and reconnects with the id of the last that it got."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial

from simulation.clients.client import Client, Interrupted
from simulation.machine.process import Process
from simulation.verdicts import feeds
from simulation.world import World
from tallyloop import feed

# A reader that has heard nothing for this long, when no fault strikes, has all that there is.
_QUIET_SECONDS = 2.0


class Reader(Client):
    """Reads in any process, and often hangs up after a few events."""

    def __init__(self, world: World, session: str) -> None:
        super().__init__(world, session)
        self._received: list[feed.Event] = []
        self._is_last_connection = False
        self._following = asyncio.create_task(self._follow())

    def input_ids(self) -> list[str]:
        """Return the ids of the session's own inputs that it has been told of."""
        inputs = [event for event in self._received if type(event) is feed.Input]
        return [event.message_id for event in inputs if not event.subagent]

    async def _follow(self) -> None:
        """Read until `catch_up` has been called and a connection has then gone quiet."""
        while True:
            is_last = self._is_last_connection
            with suppress(Interrupted):
                is_quiet = await self._connect(self._received, self.world.random.randint(1, 30))
                if is_quiet and is_last:
                    return

    async def catch_up(self) -> None:
        """Once the session is at rest, judge what was received against a reading from the start."""
        self._is_last_connection = True
        await self._following
        afresh: list[feed.Event] = []
        while True:
            with suppress(Interrupted):
                if await self._connect(afresh, 10_000):
                    break
        self.world.witness.judge(feeds.of_reading(self.world, self.session, self._received, afresh))

    async def _connect(self, received: list[feed.Event], most: int) -> bool:
        """Add up to `most` events to `received`, and say whether the session then went quiet."""
        after = received[-1].id if received else None
        if after:
            self.world.witness.reached["Readings resumed from an id"] += 1
        events: list[feed.Event] = []
        try:
            return await self.once(f"read after {after}", partial(self._read, after, most, events))
        finally:
            received += events  # Whatever a frozen process adds later is never received.

    async def _read(self, after: str | None, most: int, events: list, process: Process) -> bool:
        async with aclosing(process.runner.events(self.session, after=after)) as stream:
            while len(events) < most:
                try:
                    async with asyncio.timeout(_QUIET_SECONDS):
                        events.append(await anext(stream))
                except TimeoutError:
                    return True
                if self.world.chance(0.03):
                    await self.world.pause(2.0)  # The run goes on, and the reader falls behind.
        return False
