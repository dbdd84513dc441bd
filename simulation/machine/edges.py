"""Replaces, for the length of a case, all that would make two runs of one seed differ."""

import asyncio
import gc
import logging
import os
import random
import sys
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from simulation.world import World
from tallyloop.feed import hub
from tallyloop.loop import ids
from tallyloop.runner import runner
from tallyloop.store.caches import restoring, snapshots


@contextmanager
def simulated_edges(world: World) -> Iterator[None]:
    """Give tallyloop the world's clocks and random numbers, and keep it from the real ones."""
    random.seed(world.random.random())
    replacements = [
        (time, "monotonic", lambda: world.scheduler.now),
        (time, "time_ns", lambda: round(world.wall_clock() * 1000) * 1_000_000),
        (os, "urandom", world.random.randbytes),
        (ids, "_unused_suffixes", []),
        (hub, "_hubs", {}),
        (runner, "on_sigterm", nullcontext),
        # These two are lowered so that a short session does what a long one would.
        (restoring, "SNAPSHOT_EVERY", world.plan.snapshot_every),
        (snapshots, "_PAGE_MESSAGES", 4),
    ]
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        stack.callback(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks())
        sys.set_asyncgen_hooks(firstiter=None, finalizer=_close_later)
        yield


def _close_later(generator: AsyncGenerator) -> None:
    """Close a dropped generator in a task, as asyncio does, unless its case is over."""
    if loop := asyncio._get_running_loop():
        loop.create_task(generator.aclose())


def take_over_interpreter() -> None:
    """Prepare this interpreter to run cases, and nothing else.

    The garbage collector is turned off, since it would run the `finally` blocks of crashed
    processes at moments that no seed fixes. So an interpreter should be replaced after a few dozen
    cases. The log is silenced because the faults would fill it.
    """
    gc.disable()
    logging.disable()
