"""One process of the application: its event loop, its store, its models and its `Runner`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from simulation.application.agent import config_for
from simulation.machine.engine import SimulatedEngine
from simulation.machine.scheduler import Loop
from simulation.world import LEASE_SECONDS, World
from tallyloop import Runner, Session, Store
from tallyloop.store.caches.recent import RecentSessions

DRAIN_SECONDS = 3.0


class ConnectionLost(Exception):
    """The process that a client was talking to has died, or has been silent for too long."""


class Process:
    """A process that shares nothing with the others but the disk.

    Attributes:
        name: Its name as the holder of a lease.
        silent_since: When it died or was frozen, unless it is running.
        draining_since: When its runner was told to drain, if it has been.
        troubles: The times at which a fault has struck it, which may excuse a lost result.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.name = f"{len(world.processes) + 1}-process"
        self.loop = Loop(world.scheduler)
        self.is_dead = False
        self.silent_since: float | None = None
        self.draining_since: float | None = None
        self.troubles: list[float] = []
        self.clock_offset = 0.0
        self.engine = SimulatedEngine(self)
        self.store = Store(self.engine)
        self.store._recent = RecentSessions()  # Otherwise all would share one memory of sessions.
        self.config = config_for(self)
        self.runner = Runner(
            partial(Session, self.config),
            store=self.store,
            concurrency=world.plan.concurrency,
            drain_seconds=DRAIN_SECONDS,
        )
        self._sessions: dict[str, Session] = {}
        self._connections: list[asyncio.Future] = []
        world.processes[self.name] = self
        world.running.append(self)
        if world.plan.served_sessions:
            self.loop.create_task(self.runner.__aenter__())

    def session(self, id: str) -> Session:
        """Return a new `Session`, or one that has been used before and may have unsaved changes."""
        if id not in self._sessions or self.world.chance(0.4):
            self._sessions[id] = Session(self.config, id=id, store=self.store)
        return self._sessions[id]

    async def call(self, work: Callable[["Process"], Awaitable]) -> Any:
        """From a client's loop, run `work` in this process and return its result.

        Raises:
            ConnectionLost: No answer will come. The work may have been done, or may yet be.
        """
        answer = asyncio.get_running_loop().create_future()

        async def serve() -> None:
            try:
                result = await work(self)
            except Exception as error:
                if not answer.done():
                    answer.set_exception(error)
            else:
                if not answer.done():
                    answer.set_result(result)

        self._connections.append(answer)
        self.loop.create_task(serve())
        try:
            return await answer
        finally:
            self._connections.remove(answer)

    def held_leases(self) -> dict[str, str]:
        """Return the leases that this process is using and that the disk has, by their sessions."""
        leases = self.world.leases().items()
        return {session: lease for session, (_, lease) in leases if lease in self.engine.leases}

    def die(self) -> None:
        """Stop for good, and have another process start a moment later."""
        self.stop()
        self.world.outside.call_later(self.world.random.uniform(0, 0.5), Process, self.world)

    def stop(self) -> None:
        self.is_dead = True
        self.freeze()
        self._drop_connections()
        self.world.running.remove(self)

    def freeze(self) -> None:
        """Stop until `wake`. Clients give up on the process when its leases would run out."""
        self.loop.pause()
        if self.silent_since is None:
            self.silent_since = self.loop.time()
        self.world.outside.call_later(LEASE_SECONDS, self._drop_connections)

    def wake(self) -> None:
        if not self.is_dead:
            self.silent_since = None
            self.loop.resume()

    def drain(self) -> None:
        """Do as on SIGTERM: let the runner drain, and then exit."""

        async def drain_and_exit() -> None:
            self.draining_since = self.loop.time()
            await self.runner.drain()
            # Only the runner's own work has been waited for.
            self.troubles.append(self.loop.time())
            self.world.witness.note(None, f"{self.name} has drained, and exits")
            self.die()

        if self.draining_since is None:
            self.loop.create_task(drain_and_exit())

    def _drop_connections(self) -> None:
        if self.silent_since is not None:
            for answer in self._connections:
                if not answer.done():
                    answer.set_exception(ConnectionLost())
