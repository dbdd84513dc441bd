"""The one hook into the product: around its writes to the store, in a forked process."""

import asyncio
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from crash.faults import AtCommit, FailWrite, Fault, Kill, Side
from crash.witness import Witness
from tallyloop import AgentState, Entry, Phase, Store
from tallyloop.session import reopening
from tallyloop.store import journal
from tallyloop.store.caches import restoring, snapshots
from tallyloop.store.store import Lease


def hook_commits(fault: Fault | None, log: Witness, on_commit: Callable[[], None]) -> None:
    commits = writing = 0

    def watched(write: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def run(*arguments: Any, **options: Any) -> Any:
            nonlocal writing
            writing += 1
            try:
                return await write(*arguments, **options)
            finally:
                writing -= 1

        return run

    async def reach(side: Side, commit: int) -> None:
        if not isinstance(fault, AtCommit) or fault.side != side:
            return
        lasting = isinstance(fault, FailWrite) and fault.disk == "broken"
        if commit == fault.commit or (lasting and commit > fault.commit):
            log.note(at="fault")
            if isinstance(fault, FailWrite):
                raise OSError("the campaign failed this write")
            # Frozen inside a sub-agent's transaction, it would lock every rival out of the store.
            while writing and not isinstance(fault, Kill):  # noqa: ASYNC110
                await asyncio.sleep(0.001)
            os.kill(os.getpid(), signal.SIGKILL if isinstance(fault, Kill) else signal.SIGSTOP)

    async def committing(write: Callable[[], Awaitable[Any]], phase: str) -> Any:
        nonlocal commits
        commit = commits = commits + 1
        await reach("before", commit)
        log.note(at="saving")
        result = await write()
        log.note(at="saved", phase=phase)
        on_commit()
        await reach("after", commit)
        return result

    async def hooked_save(self: Lease, state: AgentState, entries: Sequence[Entry]) -> None:
        await committing(partial(save, self, state, entries), phase_of(state))

    async def hooked_snapshot(*arguments: Any) -> Any:
        return await committing(partial(write_snapshot, *arguments), "a snapshot saved")

    for owner, name in (Store, "acquire"), (Lease, "reserve"), (Lease, "release"):
        setattr(owner, name, watched(getattr(owner, name)))
    save, Lease.save = watched(Lease.save), hooked_save  # type: ignore[method-assign]
    write_snapshot = watched(restoring.write_snapshot)
    setattr(reopening, "write_snapshot", hooked_snapshot)  # noqa: B010


def snapshot_often() -> None:
    """Have a short session be opened as one of thousands of turns would be."""
    restoring.SNAPSHOT_EVERY = journal.SHORT_READ_ENTRIES = 4
    snapshots._PAGE_MESSAGES = 3


def phase_of(state: AgentState) -> str:
    if state.open_call:
        return "summary call open" if state.open_call.purpose == "summary" else "model call open"
    if state.phase is Phase.TOOLS:
        if any(slot.decisions or (slot.approved and not slot.starts) for slot in state.unsettled):
            return "decision saved"
        if any(slot.result for slot in state.batch.values()):
            return "some results saved"
        return "tools started" if state.in_flight else "tools not started"
    names = {Phase.READY: "input saved", Phase.GENERATING: "between calls"}
    return names.get(state.phase, f"run {state.phase}")
