"""Decides when each fault strikes, and strikes it."""

import asyncio

from simulation.machine.process import DRAIN_SECONDS, Process
from simulation.world import LEASE_SECONDS, World, WriteFault

# The faults stop after this long, or after this many crashes. Every run must then end.
STORM_SECONDS = 120.0
_MOST_CRASHES = 60
_LONGEST_FREEZE_SECONDS = 3 * LEASE_SECONDS


class Faults:
    """The faults of one case.

    Attributes:
        crashes: How many processes have been crashed.
    """

    def __init__(self, world: World) -> None:
        self.crashes = 0
        self._world = world
        self._is_stopped = False
        self._outage_ends: dict[str, float] = {}
        plan = world.plan
        self._rates = {
            WriteFault.CRASH_BEFORE: plan.crash_rate / 2,
            WriteFault.CRASH_AFTER: plan.crash_rate / 2,
        }
        if "failed writes" in plan.faults:
            self._rates |= {WriteFault.FAILS: 0.02, WriteFault.LANDS_BUT_FAILS: 0.03}
            if plan.leases_expire:  # Only the engine for PostgreSQL tries a write again.
                self._rates[WriteFault.RUNS_TWICE] = 0.03
        if "freezes" in plan.faults:
            self._rates[WriteFault.FREEZE_AFTER] = 0.015
        if "drains" in plan.faults and plan.served_sessions:
            self._rates[WriteFault.DRAIN_AFTER] = 0.03

    @property
    def are_over(self) -> bool:
        is_late = self._world.scheduler.now > STORM_SECONDS
        return self._is_stopped or is_late or self.crashes >= _MOST_CRASHES

    async def stop(self) -> None:
        """Strike no more, and wait until every outage, freeze and drain has ended."""
        self._is_stopped = True
        await asyncio.sleep(_LONGEST_FREEZE_SECONDS + DRAIN_SECONDS + 1)

    # Faults that strike a read or a write

    def at_write(self, process: Process) -> WriteFault | None:
        """Choose what happens to a write. The engine calls `strike` once it has done its part."""
        if self._is_in_outage(process):
            return WriteFault.FAILS
        if self.are_over:
            return None
        draw = self._world.random.random()
        for fault, rate in self._rates.items():
            draw -= rate
            if draw < 0:
                return fault
        return None

    def strike(self, fault: WriteFault, process: Process) -> None:
        if fault is WriteFault.DRAIN_AFTER:  # It excuses no lost result, so it skips `_note`.
            self._drain(process, str(fault))
            return
        self._note(fault, process)
        if fault is WriteFault.FREEZE_AFTER:
            self._freeze(process)
        elif fault in (WriteFault.CRASH_BEFORE, WriteFault.CRASH_AFTER):
            self._crash(process)
            if self._is_planned("power cuts") and self._world.disk.unflushed_writes:
                self._cut_power()

    def delay_of_write(self, process: Process) -> float:
        """Return how much longer than usual a write takes. A cancelled task gives up on some."""
        if self._is_planned("slow writes") and self._world.chance(0.03):
            self._note("Slow writes", process)
            return self._world.random.uniform(0.1, 0.6)
        return 0.0

    def fails_read(self, process: Process) -> bool:
        if self._is_in_outage(process):
            self._note("Reads that failed", process)
            return True
        return False

    # Faults that strike at any moment

    async def strike_at_random(self) -> None:
        world = self._world
        strikes = {
            "crashes": self._crash_anywhere,
            "failed writes": self._begin_outage,
            "freezes": self._freeze_anywhere,
            "power cuts": lambda _: self._cut_power(),
            "clock jumps": self._jump_clock,
            "drains": self._drain,
            "lost snapshots": lambda _: self._lose_snapshots(),
        }
        planned = [strikes["crashes"]]
        planned += [strikes[name] for name in world.plan.faults if name in strikes]
        while True:
            await asyncio.sleep(world.random.expovariate(0.5))
            if self.are_over:
                return
            if awake := [process for process in world.running if process.silent_since is None]:
                world.random.choice(planned)(world.random.choice(awake))

    def _crash_anywhere(self, process: Process) -> None:
        self._note("Crashes between commits", process)
        self._crash(process)

    def _freeze_anywhere(self, process: Process) -> None:
        self._note("Freezes between commits", process)
        self._freeze(process)

    def _begin_outage(self, process: Process) -> None:
        self._outage_ends[process.name] = self._world.scheduler.now + self._world.random.random()

    def _jump_clock(self, process: Process) -> None:
        seconds = self._world.random.choice([-3600, -30, -1, 1, 30, 3600])
        process.clock_offset += seconds
        name = "Clock jumps forward" if seconds > 0 else "Clock jumps back"
        self._world.witness.count(name, None, f"{process.name}, by {seconds} s")

    def _drain(self, process: Process, name: str = "Drains between commits") -> None:
        if self._world.plan.served_sessions and process.draining_since is None:
            self._world.witness.count(name, None, process.name)
            process.drain()

    def _lose_snapshots(self) -> None:
        if self._world.disk.db.execute("DELETE FROM snapshots").rowcount:
            self._world.witness.count("Snapshots lost", None)

    def _cut_power(self) -> None:
        """Crash every process, and lose the writes that were not flushed."""
        world = self._world
        for process in list(world.running):
            self._note("Crashes in a power cut", process)
            self._crash(process)
        if world.disk.unflushed_writes:
            world.witness.count("Power cuts that lost a write", None)
        world.disk.lose_unflushed()
        world.witness.lost_unflushed()

    def _crash(self, process: Process) -> None:
        self.crashes += 1
        if process.held_leases():
            self._world.witness.reached["Crashes of a process that held a session"] += 1
        process.die()

    def _freeze(self, process: Process) -> None:
        held_before = process.held_leases()

        def wake() -> None:
            if not process.is_dead and process.held_leases() != held_before:
                self._note("Writers that woke without their lease", process)
            process.troubles.append(self._world.scheduler.now)
            process.wake()

        process.freeze()
        self._world.outside.call_later(
            self._world.random.uniform(0.1, _LONGEST_FREEZE_SECONDS), wake
        )

    def _is_in_outage(self, process: Process) -> bool:
        return self._world.scheduler.now < self._outage_ends.get(process.name, 0)

    def _is_planned(self, name: str) -> bool:
        return name in self._world.plan.faults and not self.are_over

    def _note(self, name: str, process: Process) -> None:
        """Count a fault, and add it to those that may excuse a result that its process lost."""
        process.troubles.append(self._world.scheduler.now)
        self._world.witness.count(str(name), None, process.name)
