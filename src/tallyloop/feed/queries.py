"""What a feed asks of the store."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tallyloop.core.records import Entry, RunStarted, ToolDispatched
from tallyloop.feed import events as e
from tallyloop.store import journal, sessions
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.inbox import submissions
from tallyloop.store.indexing import index
from tallyloop.store.sql import Database, Transaction, select_in

_ENTRIES = "SELECT seq, id, at, record FROM journal WHERE session = ?"


class SessionTip(NamedTuple):
    """How far a session has come.

    Attributes:
        seq: The number of its last entry.
        phase: Its phase.
        endings: The highest `end_order` of its submissions.
    """

    seq: int
    phase: str
    endings: int


class EndedSubmission(NamedTuple):
    """A submission that has ended without its run recording that.

    Attributes:
        order: Its `end_order`.
        seq: The number of the entry that it follows.
        event: The event that tells of it, or `None` if it has been queued again since.
    """

    order: int
    seq: int
    event: e.SubmissionEnded | None


class Page(NamedTuple):
    """The next part of a session's journal.

    Attributes:
        tip: How far the session has come in all.
        head: The id of the entry that the page follows, or "" if the journal has none such.
        entries: Its entries.
        subagents: Those of the calls that were asked about, or start here, that have a session.
        endings: The endings that come next, up to a page of them.
    """

    tip: SessionTip
    head: str
    entries: list[Entry]
    subagents: set[str]
    endings: list[EndedSubmission]


def page(
    session: str, after: int, after_endings: int, open_calls: Collection[str], db: Transaction
) -> Page | None:
    """Return the entries that follow number `after`, or `None` if there is no such session."""
    query = f"SELECT key, seq, phase, {_last_end_order(db)} FROM sessions s WHERE id = ?"
    row = db.execute(query, (session,)).fetchone()
    if row is None:
        return None
    key, tip = row[0], SessionTip(*row[1:])
    query = "SELECT id FROM journal WHERE session = ? AND seq = ?"
    head = db.execute(query, (key, after)).fetchone() if after else None
    entries = []
    if tip.seq > after:
        query = f"{_ENTRIES} AND seq > ? ORDER BY seq LIMIT {journal.SHORT_READ_ENTRIES}"
        rows, loaded = db.execute(query, (key, after)).fetchall(), LoadedBlobs()
        entries = [journal.entry_of(each, loaded, db) for each in rows]
    calls = [each.record.call for each in entries if type(each.record) is ToolDispatched]
    query = "SELECT id, parent FROM sessions WHERE id IN ({})"
    found = select_in(db, query, [*open_calls, *calls])
    subagents = {id for id, parent in found if parent == session}
    ended = []
    if tip.endings > after_endings:
        ended = endings(db, key, after_endings, journal.SHORT_READ_ENTRIES)
    return Page(tip, head[0] if head else "", entries, subagents, ended)


def endings(db: Database, key: int, after: int, limit: int) -> list[EndedSubmission]:
    """Return up to `limit` of a session's endings whose `end_order` is above `after`."""
    rows = db.execute(
        "SELECT end_order, end_seq, id, key, status, ending FROM submissions WHERE session = ? "
        f"AND end_order IS NOT NULL AND end_order > ? ORDER BY end_order LIMIT {limit:d}",
        (key, after),
    )
    found = []
    for order, seq, id, submitted_key, status, stored in rows.fetchall():
        event = None
        if seq is not None:
            ending = submissions.decode_ending(stored)
            event = e.SubmissionEnded(
                id="",
                run=id,
                subagent="",
                key=submitted_key,
                status=status,
                error=ending.error,
                blocked=ending.blocked,
            )
        found.append(EndedSubmission(order, seq or 0, event))
    return found


def latest_run(store_name: str, session: str, last: int, db: Database) -> list[Entry]:
    """Return the entries up to number `last`, from the start of the run that it belongs to."""
    key = sessions.key_of(db, store_name, session)
    query = f"{_ENTRIES} AND seq <= ? ORDER BY seq DESC LIMIT {journal.SHORT_READ_ENTRIES}"
    newest_first: list[Entry] = []
    loaded = LoadedBlobs()
    while rows := db.execute(query, (key, last - len(newest_first))).fetchall():
        for row in rows:
            newest_first.append(journal.entry_of(row, loaded, db))
            if type(newest_first[-1].record) is RunStarted:
                return newest_first[::-1]
    return newest_first[::-1]


def tips(ids: Sequence[str], active_since: int | None, db: Transaction) -> dict[str, SessionTip]:
    """Return how far these sessions have come, and any that have been active since a time."""
    select = f"SELECT id, seq, phase, {_last_end_order(db)} FROM sessions s WHERE"
    rows = list(select_in(db, f"{select} id IN ({{}})", ids))
    if active_since is not None and db.format >= index.FIRST_FORMAT:
        rows += db.execute(f"{select} active_at = {index.UNDER_WAY}").fetchall()
        rows += db.execute(f"{select} active_at > ?", (active_since,)).fetchall()
    return {row[0]: SessionTip(*row[1:]) for row in rows}


def has_entry(session: str, seq: int, db: Database) -> bool:
    """Return whether a session exists, and its journal has come as far as number `seq`."""
    query = "SELECT 1 FROM sessions WHERE id = ? AND seq >= ?"
    return db.execute(query, (session, seq)).fetchone() is not None


def _last_end_order(db: Transaction) -> str:
    """Return the SQL for the highest `end_order` of the session `s`. Format 1 has none."""
    return submissions.LAST_END_ORDER if db.format >= index.FIRST_FORMAT else "0"
