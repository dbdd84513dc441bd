"""A store engine that runs the store's own SQL on the simulated disk, where faults strike it."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, NamedTuple

from simulation.machine.scheduler import TICK, settle
from simulation.verdicts import saves
from simulation.world import WriteFault
from tallyloop import SessionBusy, StoreError
from tallyloop.loop.cleanup import is_being_cancelled
from tallyloop.store.engine import Engine, Work

if TYPE_CHECKING:
    from simulation.machine.process import Process


class _Job(NamedTuple):
    session: str
    work: Work
    future: asyncio.Future
    is_write: bool
    flush: bool
    asked_at: float
    is_hurried: bool


class SimulatedEngine(Engine):
    """One process's way to the disk. It runs that process's jobs in order, each after a delay.

    `Engine` documents the methods.
    """

    def __init__(self, process: "Process") -> None:
        super().__init__("simulated")
        self._process = process
        self._world = process.world
        self._jobs: deque[_Job] = deque()

    def read(self, session: str, query: Work) -> Awaitable:
        loop = asyncio.get_running_loop()
        if loop is self._process.loop:
            return self._submit(session, query, is_write=False, flush=False)
        # A property that cannot await has started a real thread, and blocks until it has read.
        future = loop.create_future()
        settle(future, query, self._world.disk.db)
        return future

    async def read_concurrently(self, query: Work) -> Any:
        if asyncio.get_running_loop() is not self._process.loop:
            return query(self._world.disk.db)
        return await asyncio.to_thread(self._read, query)

    def write(self, session: str, work: Work, *, flush: bool = True) -> Awaitable:
        return self._submit(session, work, is_write=True, flush=flush)

    def _submit(self, session: str, work: Work, *, is_write: bool, flush: bool) -> asyncio.Future:
        loop = self._process.loop
        is_hurried = is_being_cancelled()
        job = _Job(session, work, loop.create_future(), is_write, flush, loop.time(), is_hurried)
        self._jobs.append(job)
        if len(self._jobs) == 1:
            self._schedule_next()
        return job.future

    def _schedule_next(self) -> None:
        delay = self._world.random.randrange(3) * TICK
        if self._jobs[0].is_write:
            delay += self._world.faults.delay_of_write(self._process)
        self._process.loop.call_later(delay, self._run_next)

    def _run_next(self) -> None:
        job = self._jobs.popleft()
        if job.is_write:
            settle(job.future, self._write, job)
        else:
            settle(job.future, self._read, job.work)
        if self._jobs:
            self._schedule_next()

    def _read(self, query: Work) -> Any:
        if self._world.faults.fails_read(self._process):
            raise StoreError("Simulated: the store cannot be reached.")
        return query(self._world.disk.db)

    def _write(self, job: _Job) -> Any:
        """Commit a job under any fault. A fault that follows a commit spares a refused write."""
        faults = self._world.faults
        fault = faults.at_write(self._process)
        if fault in (WriteFault.CRASH_BEFORE, WriteFault.FAILS):
            faults.strike(fault, self._process)
            raise StoreError("Simulated: the write failed.")
        value = self._commit(job)
        if fault:
            faults.strike(fault, self._process)
        if fault is WriteFault.RUNS_TWICE:
            return self._commit(job)
        if fault is WriteFault.LANDS_BUT_FAILS:
            raise StoreError("Simulated: the commit was not acknowledged.")
        return value

    def _commit(self, job: _Job) -> Any:
        world, process = self._world, self._process
        leases_before = world.leases()
        try:
            value, written = world.disk.write(job.work)
        except SessionBusy:
            world.witness.found_busy.add(job.session)
            raise
        if job.is_hurried:
            world.witness.hurried.update(each.entry.id for each in written)
        world.witness.judge(saves.of_write(world, process, leases_before, written))
        world.witness.written(written, process, job.asked_at)
        if job.flush:
            world.disk.flush()
            world.witness.flushed()
        return value

    def announce(self, db, lease: str) -> str:
        return self._process.name

    def _is_this_process(self, holder: str) -> bool:
        return holder == self._process.name

    def _is_alive(self, holder: str) -> bool:
        # Another machine's death cannot be seen, so its leases have to run out.
        return self._world.plan.leases_expire or not self._world.processes[holder].is_dead

    # The simulated disk always exists, and has no thread, lock or file to look after.

    async def exists(self) -> bool:
        return True

    async def rewrite(self, max_bytes: float) -> None:
        pass

    def add_user(self) -> None:
        pass

    async def remove_user(self) -> None:
        pass

    def _withdraw(self, db, lease: str) -> None:
        pass
