"""What a sound session looks like: pure checks over its journal and its ledger rows.

The rules on calls, tools and compactions are stated here again, apart from the fold. So they still
hold if the fold is wrong, and go on where it has to stop.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

from msgspec.structs import asdict, replace

from tallyloop.core import records as r
from tallyloop.core.errors import StateError, describe_error
from tallyloop.core.fold import fold
from tallyloop.core.messages import Value
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt
from tallyloop.core.usage import CallRow, CallStatus
from tallyloop.store.sql import to_ms


class Damage(StrEnum):
    """The kind of fault that a `Finding` reports.

    Attributes:
        FILE: SQLite cannot read a part of the file, or its own check of the file failed.
        ORPHAN: Something refers to a session that does not exist, or a file is kept needlessly.
        UNREADABLE: A record or a row cannot be decoded.
        JOURNAL: Records are missing, repeated or in an impossible order.
        CALL: A model call does not open once and then close.
        TOOL: A tool call started when it should not have, or lacks exactly one result.
        COMPACTION: A compaction did not make the request smaller.
        LEDGER: The ledger disagrees with the journal.
        INDEX: The session index disagrees with the journal.
        SNAPSHOT: A session's snapshot is damaged, or is not what its journal folds to.
        BLOB: An image or a document is missing or altered, or lacks its reference.
    """

    FILE = "file"
    ORPHAN = "orphan"
    UNREADABLE = "unreadable"
    JOURNAL = "journal"
    CALL = "call"
    TOOL = "tool"
    COMPACTION = "compaction"
    LEDGER = "ledger"
    INDEX = "index"
    SNAPSHOT = "snapshot"
    BLOB = "blob"


class Finding(Value, frozen=True):
    """One fault that `audit` found.

    Attributes:
        kind: One of "file", "orphan", "unreadable", "journal", "call", "tool", "compaction",
            "ledger", "index", "snapshot" and "blob".
        problem: What is wrong, as a sentence.
        session: The id of the session that has the fault, if it is one session's.
        record: The number of the journal record at fault, if there is one.
        call: The id of the model call or tool call at fault, if there is one.
    """

    kind: Damage
    problem: str
    session: str | None = None
    record: int | None = None
    call: str | None = None


class StoredSession(Value, frozen=True):
    """A session as one transaction saw it.

    Attributes:
        id: The session's id.
        seq: The number of its last record, according to its row in `sessions`.
        head: The id of its last record, according to that row.
        phase: Its phase, according to that row.
        entries: The journal entries that could be decoded.
        rows: Its ledger rows, or `None` if they could not be decoded.
        unreadable: The faults that were found while it was read.
    """

    id: str
    seq: int
    head: str
    phase: str
    entries: Sequence[r.Entry]
    rows: Sequence[CallRow] | None
    unreadable: Sequence[Finding] = ()


def check(session: StoredSession) -> list[Finding]:
    """Return every fault of one session, in the journal's order."""
    undecoded = {finding.record for finding in session.unreadable if finding.record is not None}
    numbering_faults = list(_check_numbering(session, undecoded))
    is_whole = not (undecoded or numbering_faults)
    # Only the entries before the first gap are checked. After it, the rules would blame sound
    # records for what the lost one said.
    entries = [entry for place, entry in enumerate(session.entries, 1) if entry.seq == place]

    found = [*_check_calls(entries), *_check_tools(entries), *_check_compactions(session.entries)]
    # The fold stops at the same records, but those rules have said why more precisely.
    already_blamed = {finding.record for finding in found}
    for finding in _check_fold(session, entries, is_whole=is_whole):
        if finding.record not in already_blamed:
            found.append(finding)
    found += session.unreadable
    found += numbering_faults
    found += _check_ids(session.entries)
    if session.rows is not None:
        found += _check_ledger(entries, session.rows, is_whole=is_whole)
    found.sort(key=lambda finding: (finding.record is None, finding.record or 0))
    return [replace(finding, session=session.id) for finding in found]


def _check_numbering(session: StoredSession, undecoded: set[int]) -> Iterator[Finding]:
    """Records are numbered from 1 with no gap, up to the number in the session's row."""
    numbers = [entry.seq for entry in session.entries]
    numbers += undecoded - {0}
    last = 0
    for seq in sorted(numbers):
        if seq <= last:
            yield Finding(Damage.JOURNAL, "The record's number is repeated or below 1.", record=seq)
        elif seq > last + 1:
            problem = f"The record is missing, and the journal goes on at {seq}."
            yield Finding(Damage.JOURNAL, problem, record=last + 1)
        last = max(last, seq)
    if last != session.seq:
        problem = f"The journal ends at record {last}, but the session says {session.seq}."
        yield Finding(Damage.JOURNAL, problem, record=min(last, session.seq) + 1)


def _check_ids(entries: Sequence[r.Entry]) -> Iterator[Finding]:
    """No two records have the same id."""
    first_with_id: dict[str, int] = {}
    for entry in entries:
        earlier = first_with_id.setdefault(entry.id, entry.seq)
        if earlier != entry.seq:
            yield Finding(Damage.JOURNAL, f"It has the id of record {earlier}.", record=entry.seq)


def _check_fold(
    session: StoredSession, entries: Sequence[r.Entry], *, is_whole: bool
) -> Iterator[Finding]:
    """The journal folds to a state, and that state agrees with the session's row."""
    state = AgentState()
    for entry in entries:
        try:
            state = fold((entry,), state)
        except Exception as error:  # A damaged record can contain any number or index.
            why = str(error) if isinstance(error, StateError) else describe_error(error)
            first_sentence = excerpt(why.partition(". ")[0], 200)
            problem = f"The journal does not fold: {first_sentence.rstrip('.')}."
            yield Finding(Damage.JOURNAL, problem, record=entry.seq)
            return
    if not is_whole:
        return
    for name, claimed, folded in (
        ("last record", session.head, state.head),
        ("phase", session.phase, state.phase.value),
    ):
        if claimed != folded:
            problem = f"The session's {name} is {_shown(claimed)}, but the journal's is {folded}."
            yield Finding(Damage.JOURNAL, problem, record=state.seq or None)


def _check_calls(entries: Sequence[r.Entry]) -> Iterator[Finding]:
    """One call is open at a time. Only one whose request was not sent may open again."""
    seen: set[str] = set()
    open_call = None
    deferred = False
    for entry in entries:
        match entry.record:
            case r.CallOpened(row=CallRow(id=call)):
                if call in seen and not (call == open_call and deferred):
                    yield Finding(Damage.CALL, "The call opens twice.", record=entry.seq, call=call)
                elif open_call not in (None, call):
                    problem = "The call is still open when the next one opens."
                    yield Finding(Damage.CALL, problem, record=entry.seq, call=open_call)
                seen.add(call)
                open_call = call
                deferred = False
            case r.CallClosed(call=call, closing=closing):
                if call != open_call or closing.status is CallStatus.OPEN:
                    problem = "stays open" if call == open_call else "closes, but is not open"
                    yield Finding(Damage.CALL, f"The call {problem}.", record=entry.seq, call=call)
                else:
                    open_call = None
            case r.Deferred():
                deferred = True


def _check_tools(entries: Sequence[r.Entry]) -> Iterator[Finding]:
    """A call starts once, or once for each recovery if it is idempotent, and has one result."""
    unanswered: set[str] = set()
    answered: set[str] = set()
    awaiting_decision: set[str] = set()
    may_not_restart: set[str] = set()
    # This says for each running call whether it is idempotent.
    running: dict[str, bool] = {}
    for entry in entries:
        problems: dict[str, str] = {}
        match entry.record:
            case r.Replied(message=message):
                for call in sorted(unanswered):
                    problems[call] = "has no result when the next reply comes"
                unanswered = {tool_call.id for tool_call in message.tool_calls}
            case r.ToolDispatched(call=call, idempotent=idempotent):
                if call in running or call in may_not_restart:
                    problems[call] = "starts twice"
                elif call in awaiting_decision:
                    problems[call] = "starts, though it waits for a decision"
                elif call not in unanswered:
                    problems[call] = "starts, but is not waiting to run"
                running[call] = idempotent
            case r.ToolSettled(result=result):
                call = result.call_id
                if call not in unanswered:
                    problems[call] = "has two results" if call in answered else "was never made"
                unanswered.discard(call)
                running.pop(call, None)
                answered.add(call)
            case r.ToolWaiting(call=call, pending=pending):
                if call in running:
                    idempotent = running.pop(call)
                    if not idempotent:
                        may_not_restart.add(call)
                if any(each.id == call for each in pending):
                    awaiting_decision.add(call)
            case r.Decided(decision=decision):
                awaiting_decision.discard(decision.call)
            case r.Recovered():
                for call, idempotent in running.items():
                    if not idempotent:
                        may_not_restart.add(call)
                running.clear()
            case r.Deferred():
                running.clear()
        for call, problem in problems.items():
            yield Finding(Damage.TOOL, f"The tool call {problem}.", record=entry.seq, call=call)


def _check_compactions(entries: Sequence[r.Entry]) -> Iterator[Finding]:
    """Every compaction makes the request smaller."""
    for entry in entries:
        point = entry.record
        if isinstance(point, r.CompactionPoint) and point.tokens_after >= point.tokens_before:
            problem = f"It compacts {point.tokens_before:,} tokens to {point.tokens_after:,}."
            yield Finding(Damage.COMPACTION, problem, record=entry.seq)


def _check_ledger(
    entries: Sequence[r.Entry], rows: Sequence[CallRow], *, is_whole: bool
) -> Iterator[Finding]:
    """The ledger has exactly the rows that the journal implies."""
    expected = _implied_rows(entries)
    stored = {row.id: row for row in rows}
    counts = Counter(row.id for row in rows)
    for call, (seq, row) in expected.items():
        if counts[call] != 1:
            problem = f"The call has {counts[call]} ledger rows, not one."
            yield Finding(Damage.LEDGER, problem, record=seq, call=call)
            continue
        if row.status is CallStatus.OPEN and not is_whole:
            continue  # The record that closed it may be among those that are lost.
        if differences := _differences(stored[call], row):
            yield Finding(
                Damage.LEDGER, f"The row disagrees: {differences}.", record=seq, call=call
            )
    for call in stored:
        if is_whole and call not in expected:
            yield Finding(Damage.LEDGER, "The row has no call in the journal.", call=call)


def _implied_rows(entries: Sequence[r.Entry]) -> dict[str, tuple[int, CallRow]]:
    """Return each call's row by its id, with the number of the last record that changed it."""
    rows: dict[str, tuple[int, CallRow]] = {}
    for entry in entries:
        record = entry.record
        if isinstance(record, r.CallOpened):
            rows[record.row.id] = (entry.seq, record.row)
        elif isinstance(record, r.CallClosed) and record.call in rows:
            _, opened = rows[record.call]
            rows[record.call] = (entry.seq, opened.closed(record.closing))
    return rows


def _differences(stored: CallRow, journalled: CallRow) -> str:
    in_ledger = _comparable_fields(stored)
    return "; ".join(
        f"{name} is {_shown(in_ledger[name])}, but {_shown(value)} in the journal"
        for name, value in _comparable_fields(journalled).items()
        if in_ledger[name] != value
    )


def _comparable_fields(row: CallRow) -> dict[str, object]:
    fields = asdict(row) | asdict(row.usage)
    del fields["usage"]
    del fields["raw_usage"]  # Only the ledger keeps this.
    fields["root_session"] = row.root_session or row.session
    fields["started_at"] = to_ms(row.started_at)
    return fields


def _shown(value: object) -> str:
    return "null" if value is None else excerpt(str(value), 60)
