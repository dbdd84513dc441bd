"""What must hold of the store once every client has finished."""

import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from simulation.verdicts import accounting, effects, saves
from simulation.witness import Violation, Witness
from simulation.world import World
from tallyloop import (
    AssistantMessage,
    Entry,
    Message,
    Session,
    ToolStatus,
    Totals,
    UnknownSession,
    audit,
    forget,
    records,
)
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
    witness.judge(_of_cuts(witness))

    await _recover_excused_subagents(process)
    roots = [session.id for session in await process.store.sessions(subagents=False)]
    witness.judge(_of_listing(witness, roots))
    checks = [_of_ledger(process), _of_tables(process), _of_journals(process)]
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


def _of_listing(witness: Witness, roots: list[str]) -> Iterator[Violation]:
    """Only the sessions that the store lists are judged further, so none may be missing."""
    known = {saved.root for saved in witness.latest.values()}
    known |= {session for session, _ in witness.accepted}
    for session in sorted(known - witness.erasures - set(roots)):
        yield Violation("L1", session, "The store does not list it.")


async def _of_journals(process: "Process") -> AsyncIterator[Violation]:
    """Judge the journal of every session that the witness has seen, and of every sub-agent."""
    witness = process.world.witness
    written = defaultdict(list)
    for saved in witness.saved:
        if saved.entry.seq == 1:  # A session that was forgotten may have begun anew.
            written[saved.session].clear()
        written[saved.session].append(saved.entry)
    for session, entries in written.items():
        root, stored = witness.latest[session].root, []
        with suppress(UnknownSession):
            stored = await process.store.entries(session)
        if stored and stored != entries:
            yield Violation("E8", root, f"The journal of {session} is not what was written.")
        elif not stored and root not in witness.erasures:
            yield Violation("E1", root, f"The journal of {session} is gone.")


def _of_cuts(witness: Witness) -> Iterator[Violation]:
    """Measure each cut text against its original, whatever counts its record gives."""
    for saved in witness.saved:
        if type(saved.record) is not records.Cut:
            continue
        original = saved.state.history[saved.record.index]
        # A file that is cut becomes text, and a cleared result becomes a line about it.
        if saved.record.reason == "cleared" or _has_files(original):
            continue
        if len(saved.record.message.text) > len(original.text):
            place = f"{saved.session}#{saved.entry.seq}"
            yield Violation("C6", saved.root, f"The cut {place} makes a text longer.")


def _has_files(message: Message) -> bool:
    return not isinstance(message, AssistantMessage) and bool(message.images or message.documents)


async def _recover_excused_subagents(process: "Process") -> None:
    """Open each sub-agent whose row A1 allows to stay open until then. The row must then close."""
    witness = process.world.witness
    for session, saved in list(witness.latest.items()):
        if not (saved.state.open_call and saved.process.troubles):
            continue
        given_up = list(_entries_giving_up(witness, session))
        was_hurried = any(entry.id in witness.hurried for entry in given_up)
        if given_up and (was_hurried or session in witness.found_busy):
            await Session(id=session, store=process.store).abandon()


def _entries_giving_up(witness: Witness, session: str) -> Iterator[Entry]:
    """Yield the entries that say of a sub-agent's call, or one above it, that it is unknown."""
    while session in witness.replies:  # A sub-agent's session has the id of its call.
        for saved in witness.of_call[session]:
            match saved.record:
                case records.ToolSettled(result=result) if result.status is ToolStatus.UNKNOWN:
                    yield saved.entry
                case records.ToolWaiting(pending=[pending]) if pending.id == session:
                    yield saved.entry
        session = witness.replies[session].session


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
    for violation in _of_submissions(world, session, await process.runner.submissions(session)):
        yield violation
    if not await store.entries(session):
        return
    if not witness.latest[session].state.idle:
        yield Violation("Ends", session, "Its run has not ended, though its client was told so.")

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
