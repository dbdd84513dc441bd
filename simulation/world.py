"""All that one case's parts share."""

import asyncio
from datetime import UTC, datetime
from enum import StrEnum
from random import Random
from typing import TYPE_CHECKING

from simulation.machine.disk import Disk
from simulation.machine.scheduler import Loop, Scheduler
from simulation.plan import random_plan
from simulation.witness import Witness

if TYPE_CHECKING:
    from simulation.faults import Faults
    from simulation.machine.process import Process

# Where leases expire, one lasts this long after its holder last renewed it.
LEASE_SECONDS = 2.0
_START = datetime(2030, 6, 15, tzinfo=UTC).timestamp()


class WriteFault(StrEnum):
    """What can strike one write. Each value is its name in the report."""

    CRASH_BEFORE = "Crashes before a commit"
    CRASH_AFTER = "Crashes after a commit"
    FREEZE_AFTER = "Freezes after a commit"
    DRAIN_AFTER = "Drains after a commit"
    FAILS = "Writes that failed"
    LANDS_BUT_FAILS = "Writes that landed but reported failure"
    RUNS_TWICE = "Writes that ran again after landing"


class World:
    """One case. Every random choice in it comes from its seed.

    Attributes:
        outside: The event loop of the clients and the faults, which never stops.
        processes: Every process that there has been, by name.
        running: Those that have not died. Some may be frozen.
    """

    faults: "Faults"

    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.plan = random_plan(self.random)
        self.scheduler = Scheduler(self.random)
        self.outside = Loop(self.scheduler)
        self.disk = Disk(self.unless_expired)
        self.witness = Witness(self.scheduler)
        self.processes: dict[str, Process] = {}
        self.running: list[Process] = []
        self._given_up_at: dict[str | None, float] = {}

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    async def pause(self, longest: float) -> None:
        """Sleep for a random time, which is more often short than long."""
        await asyncio.sleep(longest * self.random.random() ** 2)

    def wall_clock(self) -> float:
        """Return the Unix time, as the process that is running sees it."""
        loop = asyncio._get_running_loop()
        offsets = [process.clock_offset for process in self.running if process.loop is loop]
        return _START + self.scheduler.now + sum(offsets)

    def leases(self) -> dict[str, tuple[str, str]]:
        """Return the holder and the token of each lease on the disk, by its session."""
        rows = self.disk.rows("SELECT id, holder, lease FROM sessions WHERE lease IS NOT NULL")
        return {session: (holder, lease) for session, holder, lease in rows}

    def unless_expired(self, holder: str | None, lease: str | None) -> str | None:
        """Return the holder, unless leases expire and it has not renewed this one in time."""
        if holder is None or not self.plan.leases_expire:
            return holder
        process, now = self.processes[holder], self.scheduler.now
        renewed_at = now if process.silent_since is None else process.silent_since
        if lease not in process.engine.leases:  # Its release is on its way, or has failed.
            renewed_at = min(renewed_at, self._given_up_at.setdefault(lease, now))
        return holder if now - renewed_at < LEASE_SECONDS else None
