"""The session index, by which sessions are found and listed without reading their journals.

It is some columns of `sessions`, and the tables `session_labels`, `session_texts` and
`callless_runs`. All of it is derived from the journal, and is written in the same transactions.
Only a session whose journal is empty has its labels from elsewhere, which is its submissions. A
session whose `active_at` is null has not been indexed yet, because an older release wrote it.

While a run is under way, `active_at` is `UNDER_WAY`, so that a round of tool calls changes nothing
here. At any other time it equals `updated_at`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from tallyloop.core import codec
from tallyloop.core.errors import StateError
from tallyloop.core.fold import fold
from tallyloop.core.limits import SpendingCap
from tallyloop.core.records import (
    Answered,
    Entry,
    Forked,
    HistoryReplaced,
    HistoryTruncated,
    InputAppended,
    MessagesAdded,
    Replied,
)
from tallyloop.core.state import WORKING_PHASES, AgentState, Phase
from tallyloop.core.waiting import Pending
from tallyloop.store import journal, sessions
from tallyloop.store.decisions import DecisionWatch
from tallyloop.store.endings import DECIDED_KINDS, RunEnd, run_end_of
from tallyloop.store.engine import Engine
from tallyloop.store.errors import unreadable
from tallyloop.store.indexing import callless_runs, session_texts
from tallyloop.store.indexing.callless_runs import CalllessRun
from tallyloop.store.indexing.search import searchable
from tallyloop.store.indexing.session_texts import Texts
from tallyloop.store.sql import Database, Transaction, insert_many

# The first version of the stored format that has the index.
FIRST_FORMAT = 2
UNDER_WAY = -1

# This is true of the row `s` of `sessions` if it has a label. It takes the name and the value.
HAS_LABEL = (
    "EXISTS (SELECT 1 FROM session_labels o WHERE o.session = s.key AND o.name = ? AND o.value = ?)"
)

_CAPS = msgspec.json.Decoder(tuple[SpendingCap, ...])
_PENDING = msgspec.json.Decoder(tuple[Pending, ...])


class IndexedState(NamedTuple):
    """What the index keeps of a session's state, apart from its messages.

    Attributes:
        active_at: The time of its last entry, or `UNDER_WAY`.
        resting_phase: Its phase, or `None` while a run is under way.
        labels: Its labels.
        pending: The calls that wait for a decision.
        caps: The spending caps of its last run.
        run_end: How its last run ended.
    """

    active_at: int
    resting_phase: str | None
    labels: dict[str, str]
    pending: tuple[Pending, ...]
    caps: tuple[SpendingCap, ...] = ()
    run_end: RunEnd = RunEnd()


def indexed_state_of(state: AgentState, updated_at: int, run_end: RunEnd) -> IndexedState:
    """Return what the index is to have for a state whose last entry was made at `updated_at`."""
    caps = tuple(state.run.limits.caps) if state.run.limits else ()
    if state.phase in WORKING_PHASES:
        return IndexedState(UNDER_WAY, None, state.labels, state.pending, caps, run_end)
    return IndexedState(updated_at, str(state.phase), state.labels, state.pending, caps, run_end)


class Replayed(NamedTuple):
    """All that the index takes from a whole journal."""

    state: AgentState
    texts: Texts
    callless_runs: dict[str, CalllessRun]
    run_end: RunEnd


def replay(entries: Iterable[Entry]) -> Replayed:
    """Fold a whole journal, and gather its texts, its runs that made no call and its ending.

    Texts are taken from the records, because an input in the history may have had a notice added.
    """
    state, texts = AgentState(), Texts()
    runs: dict[str, CalllessRun] = {}
    decision = DecisionWatch()
    for entry in entries:
        position = len(state.history)
        state = fold((entry,), state)
        callless_runs.note(runs, entry, state)
        decision.add(entry.record)
        match entry.record:
            case InputAppended(message=message) | Replied(message=message):
                texts.add(position, message)
            case MessagesAdded(messages=messages):
                for place, added in enumerate(messages, position):
                    texts.add(place, added)
            case Answered(text=text):
                texts.add_answer(position, text)
            case HistoryTruncated(length=length):
                texts.truncate(length)
            case HistoryReplaced(history=history) | Forked(history=history):
                texts = session_texts.texts_of(history)
    return Replayed(state, texts, runs, run_end_of(state, ends_with_decision=decision.is_last))


def replay_stored(db: Database, store_name: str, session: str) -> Replayed:
    """Do as `replay` does with a session's journal, or raise `StoreDamaged` if it does not fold."""
    try:
        return replay(journal.entries(db, store_name, session))
    except (ValueError, TypeError, StateError) as error:
        raise unreadable(store_name, error) from None


def follow(
    db: Transaction,
    engine: Engine,
    session: str,
    key: int,
    state: AgentState,
    entries: Sequence[Entry],
    before: IndexedState | None,
) -> IndexedState | None:
    """Bring the index up to date with entries that have just been added to the journal.

    Args:
        db: The transaction that added them.
        engine: The store's engine.
        session: The session's id.
        key: The session's key.
        state: The state after the entries.
        entries: The entries.
        before: What the index had before them, if that is known.

    Returns:
        What the index has now, if that is known.
    """
    if state.seq > entries[-1].seq:
        # A caller of `Lease.save` is storing a finished state's entries a part at a time.
        index_session(db, engine, session)
        return None
    run_end = run_end_of(state, ends_with_decision=_ends_with_decision(db, key, entries, before))
    indexed = indexed_state_of(state, entries[-1].at, run_end)
    texts_are_written = session_texts.follow(db, key, state, entries)
    if not (texts_are_written and callless_runs.follow(db, key, state, entries)):
        index_session(db, engine, session)
    elif indexed != before:
        _write_state(db, key, indexed, had_labels=before is None or bool(before.labels))
    return indexed


def index_session(db: Transaction, engine: Engine, session: str) -> None:
    """Index a session afresh from its whole journal.

    The caller must have locked the session, and made sure that no other writer holds it.

    Raises:
        StoreDamaged: The journal does not fold. Nothing was written.
    """
    key = sessions.key_of(db, engine.name, session)
    state, texts, runs, run_end = replay_stored(db, engine.name, session)
    updated_at = sessions.column(db, engine.name, session, "updated_at")
    db.execute("UPDATE sessions SET search_id = ? WHERE key = ?", (searchable(session), key))
    session_texts.replace_all(db, key, texts)
    callless_runs.replace_all(db, key, runs)
    _write_state(db, key, indexed_state_of(state, updated_at, run_end), had_labels=True)


def label_unstarted(db: Transaction, key: int, labels: dict[str, str]) -> None:
    """Give a session whose journal is empty the labels of its submissions, until it has its own."""
    query = "SELECT active_at FROM sessions WHERE key = ? AND seq = 0 AND active_at IS NOT NULL"
    if row := db.execute(query, (key,)).fetchone():
        _write_state(db, key, IndexedState(row[0], str(Phase.READY), labels, ()), had_labels=True)


def contains(db: Transaction, key: int) -> bool:
    """Say whether a session is indexed, in a store that may be of a format with no index."""
    return db.format >= FIRST_FORMAT and sessions.is_indexed(db, key)


def labels_of(db: Transaction, store_name: str, session: str, key: int) -> dict[str, str]:
    """Return a session's labels, from its journal if it is not indexed.

    Raises:
        StoreDamaged: That journal does not fold.
    """
    if not contains(db, key):
        return replay_stored(db, store_name, session).state.labels
    query = "SELECT name, value FROM session_labels WHERE session = ?"
    return dict(db.execute(query, (key,)).fetchall())


def stored_pending(stored: bytes | None) -> tuple[Pending, ...]:
    """Decode the column `pending`."""
    return () if stored is None else codec.loads(journal.record_bytes(stored), _PENDING)


def stored_caps(stored: bytes | None) -> tuple[SpendingCap, ...]:
    """Decode the column `caps`."""
    return () if stored is None else codec.loads(journal.record_bytes(stored), _CAPS)


def stored_run_end(kind: str | None, detail: bytes | None) -> RunEnd:
    """Decode the columns `end_kind` and `end_detail`."""
    return RunEnd(kind, journal.record_bytes(detail or b"").decode(errors="replace"))


def pending(db: Transaction, store_name: str, session: str) -> tuple[Pending, ...]:
    """Return the calls that a session waits for, or raise `UnknownSession`."""
    key = sessions.key_of(db, store_name, session)
    if db.format >= FIRST_FORMAT:
        query = "SELECT pending FROM sessions WHERE key = ? AND active_at IS NOT NULL"
        if row := db.execute(query, (key,)).fetchone():
            return stored_pending(row[0])
    return fold(journal.entries(db, store_name, session)).pending


def _ends_with_decision(
    db: Database, key: int, entries: Sequence[Entry], before: IndexedState | None
) -> bool:
    """Return whether nothing has run since a decision. Call it before the index is changed."""
    if DecisionWatch.rules_out(entries[-1].record):
        return False
    if before is None:
        query = "SELECT pending, end_kind FROM sessions WHERE key = ?"
        stored, kind = db.execute(query, (key,)).fetchone()
        waited = stored_pending(stored)
    else:
        waited, kind = before.pending, before.run_end.kind
    decision = DecisionWatch(waited, is_last=kind in DECIDED_KINDS)
    for entry in entries:
        decision.add(entry.record)
    return decision.is_last


def _write_state(db: Transaction, key: int, indexed: IndexedState, *, had_labels: bool) -> None:
    encoded = codec.dumps(indexed.pending) if indexed.pending else None
    caps = codec.dumps(indexed.caps) if indexed.caps else None
    kind, detail = indexed.run_end
    end_detail = detail.encode() or None
    db.execute(
        "UPDATE sessions SET active_at = ?, resting_phase = ?, pending = ?, caps = ?, "
        "end_kind = ?, end_detail = ? WHERE key = ?",
        (indexed.active_at, indexed.resting_phase, encoded, caps, kind, end_detail, key),
    )
    if had_labels:
        db.execute("DELETE FROM session_labels WHERE session = ?", (key,))
    insert_many(
        db,
        "INSERT INTO session_labels (session, name, value, active_at) VALUES (?, ?, ?, ?)",
        [(key, name, value, indexed.active_at) for name, value in indexed.labels.items()],
    )
