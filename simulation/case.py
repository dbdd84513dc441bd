"""Runs one case: its clients under faults, then a calm in which all must end, then the verdicts."""

import asyncio
import hashlib
import re
import traceback
from collections import Counter
from typing import NamedTuple

from simulation import reach
from simulation.clients.direct import DirectClient
from simulation.clients.served import ServedClient
from simulation.faults import STORM_SECONDS, Faults
from simulation.machine.edges import simulated_edges
from simulation.machine.process import Process
from simulation.verdicts import ending
from simulation.witness import Violation, Witness
from simulation.world import LEASE_SECONDS, World
from tallyloop import TallyloopError

# Every client must have finished by this virtual time, which is long after the last fault.
_DEADLINE_SECONDS = STORM_SECONDS + 300
_PROCESS_NAME = re.compile(r"\d+-process")


class Result(NamedTuple):
    """What came of one case.

    Attributes:
        seed: The seed that repeats it.
        crashes: How many processes were crashed.
        reached: How often it reached each feature and fault.
        digest: A digest of its whole trace, with every id and time.
        violation: The first breach of a guarantee, at which the case stopped, if there was one.
        plan: What the case was made of.
        trace: If it failed, the faults and all that happened to the session concerned.
    """

    seed: int
    crashes: int
    reached: Counter[str]
    digest: str
    violation: Violation | None
    plan: str
    trace: list[str]


def run_case(seed: int) -> Result:
    """Run a case, in an interpreter that `take_over_interpreter` has prepared."""
    world = World(seed)
    witness = world.witness
    world.faults = Faults(world)
    main = world.outside.create_task(_play(world))

    def is_over() -> bool:
        return bool(witness.violations) or main.done() or world.scheduler.now > _DEADLINE_SECONDS

    with simulated_edges(world):
        world.scheduler.run(is_over)
    witness.judge(_unexpected_errors(world))
    if not main.done():
        witness.judge([Violation("Ends", None, "A client still waits, long after the faults.")])
    violation = witness.violations[0] if witness.violations else None
    trace = _trace_of(witness, violation.root) if violation else []
    digest = hashlib.sha256(repr(witness.trace).encode()).hexdigest()
    reached = reach.reached_in(witness)
    return Result(seed, world.faults.crashes, reached, digest, violation, str(world.plan), trace)


async def _play(world: World) -> None:
    plan = world.plan
    for _ in range(plan.processes):
        Process(world)
    clients = [DirectClient(world, f"direct{number}") for number in range(plan.direct_sessions)]
    clients += [ServedClient(world, f"served{number}") for number in range(plan.served_sessions)]
    # A rival uses another's session directly. In a drain, its runs could pass for the runner's.
    if "drains" not in plan.faults and world.chance(0.5):
        clients.insert(0, DirectClient(world, world.random.choice(clients).session))
    striking = asyncio.create_task(world.faults.strike_at_random())

    await asyncio.gather(*(client.run() for client in clients))
    striking.cancel()
    await world.faults.stop()
    for client in clients:
        await client.finish()

    await asyncio.sleep(LEASE_SECONDS)  # A sub-agent that was given up may still be stopping.
    for process in list(world.running):
        process.stop()
    await asyncio.sleep(LEASE_SECONDS)  # A lease whose release failed has to run out.
    await Process(world).call(ending.of_store)


def _unexpected_errors(world: World) -> list[Violation]:
    """Find the exceptions that no fault explains: any in a client, and any not tallyloop's own."""
    errors = []
    for loop in [world.outside, *(process.loop for process in world.processes.values())]:
        errors += loop.errors
        for task in loop.tasks:
            error = task.exception() if task.done() and not task.cancelled() else None
            if error and (loop is world.outside or not isinstance(error, TallyloopError)):
                errors.append(error)
    return [
        Violation("Errors", None, "".join(traceback.format_exception(error, limit=-6)))
        for error in errors
    ]


def _trace_of(witness: Witness, session: str | None) -> list[str]:
    """Return what happened to a session, with the faults of the processes that have had it."""
    lines, processes = [], set()
    for time, root, text in witness.trace:
        named = set(_PROCESS_NAME.findall(text))
        if session in (None, root):
            processes |= named
        elif root is not None or not named <= processes:
            continue
        lines.append(f"{time:8.3f}  {root or '':8} {text}")
    return lines
