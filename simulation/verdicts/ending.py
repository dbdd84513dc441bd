"""What must hold of the store once every client has finished."""

import re
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

from simulation.verdicts import accounting, effects, saves
from simulation.witness import Violation, Witness
from simulation.world import World
from tallyloop import Session, ToolStatus, Totals, audit, forget, records
from tallyloop.replay import replay
from tallyloop.reports import what_if
from tallyloop.runner import Submission

if TYPE_CHECKING:
    from simulation.machine.process import Process

# This finds an exception that tallyloop has wrapped, unless it is one that a tool raises here.
_PYTHON_ERROR = re.compile(r"\b(?!OSError)[A-Z]\w+Error\b")


async def of_store(process: "Process") -> None:
    """Judge the store, as a process that has just started sees it."""
    world, witness = process.world, process.world.witness
    [(snapshots,)] = world.disk.rows("SELECT count(DISTINCT session) FROM snapshots")
    witness.reached["Sessions with a snapshot"] += snapshots
    witness.judge(effects.of_results(world))
    witness.judge(_of_failures(world))

    await _open_orphans(process)
    roots = [session.id for session in await process.store.sessions(subagents=False)]
    checks = [_of_ledger(process), _of_tables(process)]
    checks += [_of_session(process, root) for root in roots]
    if world.plan.forgets_all:
        checks.append(_of_forgetting(process, roots))
    for check in checks:
        witness.judge([violation async for violation in check])


async def _of_ledger(process: "Process") -> AsyncIterator[Violation]:
    world, store = process.world, process.store
    rows = await store.calls()
    violations = list(accounting.of_ledger(world, rows))
    for cap in world.plan.limits.caps:
        violations += accounting.of_cap(cap, await store.balance(cap, "acme"), rows)
    for violation in violations:
        yield violation
    prediction = await what_if(store)
    if not prediction.predicted == prediction.actual == Totals.of(rows):
        yield Violation("A9", None, f"With nothing changed, it predicts {prediction}.")


async def _of_tables(process: "Process") -> AsyncIterator[Violation]:
    store = process.store
    for finding in (await audit(store)).findings:
        yield Violation("Audit", finding.session, str(finding))
    paged, last = [], None
    while page := await store.sessions(limit=3, after=last):
        paged += [(session.id,) for session in page]
        last = page[-1]
    if sorted(paged) != sorted(process.world.disk.rows("SELECT id FROM sessions")):
        yield Violation("L2", None, "Paging skipped or repeated a session.")


async def _open_orphans(process: "Process") -> None:
    """Recover each sub-agent that a fault struck just as its parent gave it up.

    No run will open such a session again, and its row stays open until something does.
    """
    witness = process.world.witness
    for session, saved in list(witness.latest.items()):
        if saved.state.open_call and saved.process.troubles and _was_given_up(witness, session):
            await Session(id=session, store=process.store).abandon()


def _was_given_up(witness: Witness, session: str) -> bool:
    """Say whether the call that runs a sub-agent, or one above it, was closed as unknown."""
    if session not in witness.replies:
        return False
    results = [record.result for record in witness.records_of(session, records.ToolSettled)]
    waits = witness.records_of(session, records.ToolWaiting)
    return (
        any(result.status is ToolStatus.UNKNOWN for result in results)
        or any(pending.id == session for wait in waits for pending in wait.pending)
        or _was_given_up(witness, witness.replies[session].session)
    )


async def _of_forgetting(process: "Process", roots: list[str]) -> AsyncIterator[Violation]:
    """Forget every session. That must leave the ledger, and nothing else of them."""
    world, store = process.world, process.store
    rows = await store.calls()
    await forget(store, *roots)
    world.witness.copied.clear()
    for root in roots:
        for violation in saves.of_erasure(world, root):
            yield violation
    if world.disk.rows("SELECT 1 FROM blobs"):
        yield Violation("F1", None, "A file has outlasted the last session that had it.")
    if await store.calls() != rows:
        yield Violation("A8", None, "Forgetting has changed the ledger.")


async def _of_session(process: "Process", session: str) -> AsyncIterator[Violation]:
    world, store = process.world, process.store
    witness = world.witness
    stored = await store.entries(session)
    if not stored:
        if session in witness.latest and session not in witness.erasures:
            yield Violation("E1", session, "The journal is gone.")
        return
    seen = [saved.entry for saved in witness.saved if saved.session == session]
    if stored != seen[-seen[-1].seq :]:
        yield Violation("E8", session, "The journal is not what was written.")
    if not witness.latest[session].state.idle:
        yield Violation("Ends", session, "Its run has not ended, though its client was told so.")
    for violation in _of_submissions(world, session, await process.runner.submissions(session)):
        yield violation

    noted = len(witness.trace)
    report = await replay(store, session, process.config)
    witness.reached["Replayed steps"] += report.steps
    if not report.same:
        yield Violation("P4", session, str(report))
    if len(witness.trace) > noted:
        yield Violation("P1", session, "Its replay wrote, sent a request or ran a tool.")


def _of_submissions(
    world: World, session: str, submissions: list[Submission]
) -> Iterator[Violation]:
    inputs = Counter(
        saved.record.message.text.partition(".")[0]
        for saved in world.witness.saved
        if saved.session == session and type(saved.record) is records.InputAppended
    )
    by_key = {submission.key: submission for submission in submissions}
    for (own_session, key), prompt in world.witness.accepted.items():
        if own_session != session:
            continue
        submission, entered = by_key.get(key), inputs[prompt.partition(".")[0]]
        if submission is None:
            yield Violation("S1", session, f"The accepted input {key} is gone.")
        elif entered > 1 or not (entered or submission.error):
            yield Violation("S1", session, f"Input {key} entered its session {entered} times.")
        elif submission.status in ("queued", "running", "paused"):
            yield Violation("Ends", session, f"Input {key} is still {submission.status}.")
        elif _PYTHON_ERROR.search(submission.error):
            yield Violation("Errors", session, f"Input {key} failed: {submission.error}")


def _of_failures(world: World) -> Iterator[Violation]:
    """The loop turns an exception into a failed run or an error result, which could hide a bug."""
    for saved in world.witness.saved:
        match saved.record:
            case records.RunFailed(reason=text):
                pass
            case records.ToolSettled(result=result) if result.status is ToolStatus.ERROR:
                text = result.text
            case _:
                continue
        if _PYTHON_ERROR.search(text):
            yield Violation("Errors", saved.root, f"{saved.session}#{saved.entry.seq}: {text}")
