"""Cleaning up in a task that is being cancelled from outside, as by a timeout or a web framework.

Two things go wrong there with a plain `await`. anyio, which Starlette and FastAPI use, cancels the
task again at every await, so nothing that takes time can finish. And asyncio cancels it only once,
so a cleanup that waits for a locked store keeps a timeout from ever returning. These helpers give
such a task some time, but not without end.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext

# How long a cancelled task waits for one write. The write goes ahead even after that.
WRITE_WAIT_SECONDS = 0.25


def is_being_cancelled() -> bool:
    """Say whether the current task has been cancelled, and has not yet dealt with that."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0


async def unless_slow_to_cancel(write: Awaitable[object]) -> None:
    """Await a write that is part of a cleanup, but only briefly if the task is being cancelled."""
    if not is_being_cancelled():
        await write
        return
    limit = asyncio.timeout(WRITE_WAIT_SECONDS)
    try:
        with _shield_from_anyio():
            async with limit:
                await write
    except TimeoutError:
        if not limit.expired():
            raise


async def wait_despite_cancellation(wait: Callable[[], Awaitable[object]], seconds: float) -> None:
    """Await `wait()` for up to `seconds`, and start it again each time the task is cancelled.

    Raises:
        asyncio.CancelledError: The task was cancelled meanwhile. This is raised only at the end.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    cancellation = None
    with _shield_from_anyio():
        while loop.time() < deadline:
            try:
                async with asyncio.timeout_at(deadline):
                    await wait()
                break
            except TimeoutError:
                break
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        raise cancellation


def _shield_from_anyio() -> AbstractContextManager[object]:
    """Return a scope that anyio cannot cancel. It is no dependency, so it may not be imported."""
    anyio = sys.modules.get("anyio")
    if anyio is None:
        return nullcontext()
    shield: AbstractContextManager[object] = anyio.CancelScope(shield=True)
    return shield
