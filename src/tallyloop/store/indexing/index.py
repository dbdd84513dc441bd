"""The session index, by which sessions are found and listed without reading their journals.

It is some columns of `sessions`, and the tables `session_labels`, `session_texts` and
`callless_runs`. All of it is derived from the journal, and is written in the same transactions.
Only a session whose journal is empty has its labels from elsewhere, which is its submissions. A
session whose `active_at` is null has not been indexed yet, because an older release wrote it.

While a run is under way, `active_at` is `UNDER_WAY`, so that a round of tool calls changes nothing
here. At any other time it equals `updated_at`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from tallyloop.core import codec
from tallyloop.core.errors import StateError
from tallyloop.core.fold import fold
from tallyloop.core.limits import SpendingCap
from tallyloop.core.messages import AssistantMessage, Message, UserMessage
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
from tallyloop.core.state import AgentState, Phase
from tallyloop.core.text import excerpt
from tallyloop.core.waiting import Pending
from tallyloop.store import journal, sessions
from tallyloop.store.decisions import DecisionWatch
from tallyloop.store.endings import DECIDED_KINDS, RunEnd, run_end_of
from tallyloop.store.engine import Engine
from tallyloop.store.errors import damaged
from tallyloop.store.indexing import callless_runs
from tallyloop.store.indexing.callless_runs import CalllessRun
from tallyloop.store.indexing.search import searchable
from tallyloop.store.sql import Database, Transaction

FIRST_FORMAT = 2
UNDER_WAY = -1
TITLE_CHARS = 80

# This is true of the row `s` of `sessions` if it has a label. It takes the name and the value.
HAS_LABEL = (
    "EXISTS (SELECT 1 FROM session_labels o WHERE o.session = s.key AND o.name = ? AND o.value = ?)"
)

_RECORDS_WITH_TEXT = frozenset(
    {InputAppended, MessagesAdded, Replied, Answered, HistoryTruncated, HistoryReplaced, Forked}
)
_CAPS = msgspec.json.Decoder(tuple[SpendingCap, ...])
_PENDING = msgspec.json.Decoder(tuple[Pending, ...])


class Standing(NamedTuple):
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


@dataclass
class Texts:
    """What the index keeps of some of a history's messages, which are added oldest first.

    Attributes:
        by_position: The searchable text of each input and reply, by its position in the history.
            A final tool's answer, which is no message, has the position of the one before it.
        title: The start of the first input, if there is one.
        title_position: That input's position.
    """

    by_position: dict[int, str] = field(default_factory=dict)
    title: str | None = None
    title_position: int | None = None

    def add(self, position: int, message: Message) -> None:
        if not _is_input_or_reply(message):
            return
        text = message.text
        if self.title is None and isinstance(message, UserMessage):
            self.title, self.title_position = excerpt(text, TITLE_CHARS), position
        if text:
            self.by_position[position] = searchable(text)

    def add_answer(self, history_length: int, text: str) -> None:
        """The message before such an answer is never an input or a reply, so its place is free."""
        if text:
            self.by_position[history_length - 1] = searchable(text)

    def truncate(self, length: int) -> None:
        while self.by_position and next(reversed(self.by_position)) >= length:
            self.by_position.popitem()
        if self.title_position is not None and self.title_position >= length:
            self.title = self.title_position = None


def standing_of(state: AgentState, updated_at: int, run_end: RunEnd) -> Standing:
    caps = tuple(state.run.limits.caps) if state.run.limits else ()
    if state.phase in sessions.WORKING_PHASES:
        return Standing(UNDER_WAY, None, state.labels, state.pending, caps, run_end)
    return Standing(updated_at, str(state.phase), state.labels, state.pending, caps, run_end)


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
                texts = _texts_of(history)
    return Replayed(state, texts, runs, run_end_of(state, ends_with_decision=decision.is_last))


def replay_stored(db: Database, store_name: str, session: str) -> Replayed:
    """Do as `replay` does with a session's journal, or raise `StoreDamaged` if it does not fold."""
    try:
        return replay(journal.entries(db, store_name, session))
    except (ValueError, TypeError, StateError) as error:
        raise damaged(store_name, f"unreadable data: {excerpt(str(error), 200)}") from None


def follow(
    db: Transaction,
    engine: Engine,
    session: str,
    key: int,
    state: AgentState,
    entries: Sequence[Entry],
    before: Standing | None,
) -> Standing | None:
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
    standing = standing_of(state, entries[-1].at, run_end)
    has_texts = not _may_change_texts(entries) or _follow_texts(db, key, state, entries)
    if not (has_texts and callless_runs.follow(db, key, state, entries)):
        index_session(db, engine, session)
    elif standing != before:
        _write_standing(db, key, standing, had_labels=before is None or bool(before.labels))
    return standing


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
    _delete_texts(db, key, 0)
    _insert_texts(db, key, texts)
    callless_runs.replace_all(db, key, runs)
    _write_standing(db, key, standing_of(state, updated_at, run_end), had_labels=True)


def label_unstarted(db: Transaction, key: int, labels: dict[str, str]) -> None:
    """Give a session whose journal is empty the labels of its submissions, until it has its own."""
    query = "SELECT active_at FROM sessions WHERE key = ? AND seq = 0 AND active_at IS NOT NULL"
    if row := db.execute(query, (key,)).fetchone():
        _write_standing(db, key, Standing(row[0], str(Phase.READY), labels, ()), had_labels=True)


def stored_labels(db: Database, key: int) -> dict[str, str]:
    """Return the labels of a session that is indexed."""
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
    db: Database, key: int, entries: Sequence[Entry], before: Standing | None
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


def _is_input_or_reply(message: Message) -> bool:
    if isinstance(message, UserMessage):
        return not message.automatic
    return isinstance(message, AssistantMessage)


def _texts_of(history: Sequence[Message]) -> Texts:
    texts = Texts()
    for position, message in enumerate(history):
        texts.add(position, message)
    return texts


def _may_change_texts(entries: Sequence[Entry]) -> bool:
    # This runs at every commit, and `isinstance` is slow on msgspec's classes.
    for entry in entries:
        record = entry.record
        if type(record) is Replied:
            if record.message.text:
                return True
        elif type(record) in _RECORDS_WITH_TEXT:
            return True
    return False


def _follow_texts(db: Transaction, key: int, state: AgentState, entries: Sequence[Entry]) -> bool:
    """Write the texts that entries add and remove, or return false if that takes the whole journal.

    A long history's older messages may not be in memory, so only the new ones are looked at.
    """
    texts = Texts()
    appended: list[Message] = []
    for entry in entries:
        match entry.record:
            case InputAppended(message=message) | Replied(message=message):
                if _is_input_or_reply(message):
                    appended.append(message)
            case MessagesAdded(messages=messages):
                appended += filter(_is_input_or_reply, messages)
            case Answered(text=text):
                if entry is not entries[-1]:
                    return False  # Nothing here says how long the history was then.
                texts.add_answer(len(state.history), text)
            case HistoryTruncated(length=length):
                if appended:
                    return False  # Nothing here says which of them were before the cut.
                texts.truncate(length)
                _delete_texts(db, key, length)
            case HistoryReplaced(history=history) | Forked(history=history):
                texts, appended = _texts_of(history), []
                _delete_texts(db, key, 0)
    positions = _last_positions(state.history, len(appended))
    if len(positions) < len(appended):
        return False
    for position, new_message in zip(positions, appended, strict=True):
        texts.add(position, new_message)
    _insert_texts(db, key, texts)
    return True


def _last_positions(history: Sequence[Message], count: int) -> list[int]:
    """Return the positions of the last `count` inputs and replies, oldest first."""
    positions: list[int] = []
    position = len(history)
    while len(positions) < count and position > 0:
        position -= 1
        if _is_input_or_reply(history[position]):
            positions.append(position)
    return positions[::-1]


def _delete_texts(db: Database, key: int, start: int) -> None:
    db.execute("DELETE FROM session_texts WHERE session = ? AND position >= ?", (key, start))
    db.execute(
        "UPDATE sessions SET title = NULL, title_position = NULL "
        "WHERE key = ? AND title_position >= ?",
        (key, start),
    )


def _insert_texts(db: Transaction, key: int, texts: Texts) -> None:
    rows = [(key, position, text) for position, text in texts.by_position.items()]
    _insert(db, "INSERT INTO session_texts (session, position, text) VALUES (?, ?, ?)", rows)
    if texts.title is not None:
        db.execute(
            "UPDATE sessions SET title = ?, title_position = ? WHERE key = ? AND title IS NULL",
            (texts.title, texts.title_position, key),
        )


def _write_standing(db: Transaction, key: int, standing: Standing, *, had_labels: bool) -> None:
    encoded = codec.dumps(standing.pending) if standing.pending else None
    caps = codec.dumps(standing.caps) if standing.caps else None
    kind, detail = standing.run_end
    end_detail = detail.encode() or None
    db.execute(
        "UPDATE sessions SET active_at = ?, resting_phase = ?, pending = ?, caps = ?, "
        "end_kind = ?, end_detail = ? WHERE key = ?",
        (standing.active_at, standing.resting_phase, encoded, caps, kind, end_detail, key),
    )
    if had_labels:
        db.execute("DELETE FROM session_labels WHERE session = ?", (key,))
    _insert(
        db,
        "INSERT INTO session_labels (session, name, value, active_at) VALUES (?, ?, ?, ?)",
        [(key, name, value, standing.active_at) for name, value in standing.labels.items()],
    )


def _insert(db: Transaction, statement: str, rows: Sequence[Sequence[object]]) -> None:
    # On PostgreSQL, `executemany` sets up a pipeline, which costs more than one statement does.
    if len(rows) == 1:
        db.execute(statement, rows[0])
    elif rows:
        db.executemany(statement, rows)
