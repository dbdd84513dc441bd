"""Checks, for `audit`, that the session index has what a session's journal implies."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tallyloop.core import codec
from tallyloop.core.records import Entry
from tallyloop.store.auditing.checks import Damage, Finding
from tallyloop.store.indexing import index
from tallyloop.store.indexing.search import searchable
from tallyloop.store.sql import Transaction

_TABLES = ("session_labels", "session_texts", "callless_runs", "snapshots", "blob_references")


class StoredIndex(NamedTuple):
    """All that the index has for one session, as it is stored, with the session's `updated_at`."""

    updated_at: int
    active_at: int
    resting_phase: str | None
    search_id: str | None
    title: str | None
    title_position: int | None
    pending: bytes | None
    caps: bytes | None
    end_kind: str | None
    end_detail: bytes | None
    labels: set[tuple[str, str, int]]
    texts: dict[int, str]
    callless_runs: set[str]


def read_index(db: Transaction, key: int) -> StoredIndex | None:
    """Return what the index has for a session, or `None` if the session is not indexed."""
    if db.format < index.FIRST_FORMAT:
        return None
    row = db.execute(
        "SELECT updated_at, active_at, resting_phase, search_id, title, title_position, pending, "
        "caps, end_kind, end_detail FROM sessions WHERE key = ? AND active_at IS NOT NULL",
        (key,),
    ).fetchone()
    if row is None:
        return None
    query = "SELECT name, value, active_at FROM session_labels WHERE session = ?"
    labels = set(db.execute(query, (key,)))
    query = "SELECT position, text FROM session_texts WHERE session = ?"
    texts = dict(db.execute(query, (key,)).fetchall())
    query = "SELECT run FROM callless_runs WHERE session = ?"
    runs = {run for (run,) in db.execute(query, (key,))}
    return StoredIndex._make((*row, labels, texts, runs))


def check_index(session: str, entries: Sequence[Entry], stored: StoredIndex) -> Iterator[Finding]:
    """Compare the index with a whole and sound journal. No finding quotes what was said."""
    state, texts, runs, run_end = index.replay(entries)
    expected = index.indexed_state_of(state, stored.updated_at, run_end)
    labels = {(name, value, expected.active_at) for name, value in expected.labels.items()}
    if not entries:
        labels = stored.labels  # They come from its submissions.
    try:
        pending = index.stored_pending(stored.pending)
    except (ValueError, TypeError, AttributeError):
        pending = None
    parts: dict[str, tuple[Any, Any]] = {
        "time of last activity": (stored.active_at, expected.active_at),
        "status": (stored.resting_phase, expected.resting_phase),
        "ending": (index.stored_run_end(stored.end_kind, stored.end_detail), expected.run_end),
        "spending caps": (stored.caps, codec.dumps(expected.caps) if expected.caps else None),
        "runs that made no call": (stored.callless_runs, set(runs)),
        "labels": (stored.labels, labels),
        "pending calls": (pending, expected.pending),
        "title": ((stored.title, stored.title_position), (texts.title, texts.title_position)),
        "searchable id": (stored.search_id, searchable(session)),
        "searchable text": (stored.texts, texts.by_position),
    }
    for name, (in_index, in_journal) in parts.items():
        if in_index != in_journal:
            problem = f"The index disagrees with the journal on the session's {name}."
            yield Finding(Damage.INDEX, problem, session)


def orphaned_rows(db: Transaction) -> list[Finding]:
    """Find the index rows, snapshots and references to blobs of sessions that do not exist."""
    if db.format < index.FIRST_FORMAT:
        return []
    findings = []
    for table in _TABLES:
        for (key,) in db.execute(
            f"SELECT DISTINCT session FROM {table} "
            "WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE key = session) ORDER BY session"
        ):
            problem = f"Rows of {table} have the key {key}, which no session has."
            findings.append(Finding(Damage.ORPHAN, problem))
    return findings
