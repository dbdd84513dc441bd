"""The `sessions` table, and reading each session's rows of the `journal` table.

A session has an id, which its user chose, and a key, which is the integer that the `journal`,
`submissions` and `reservations` tables refer to it by.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, TypeAlias

from tallyloop.core import codec
from tallyloop.core.errors import StateError
from tallyloop.core.messages import Value
from tallyloop.core.records import RECORD, Entry, Record
from tallyloop.core.state import Phase
from tallyloop.core.text import require_name
from tallyloop.core.usage import Totals
from tallyloop.loop.ids import now_ms
from tallyloop.store.endings import SessionEnding
from tallyloop.store.errors import unknown_session
from tallyloop.store.files import file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.indexing.search import searchable
from tallyloop.store.sql import Database, Transaction

# A row of `journal` as it is read: the entry's number, id, time and encoded record.
EntryRow: TypeAlias = tuple[int, str, int, bytes]

# Fewer entries than this are read on the thread that writes, and more on a connection of their own.
SHORT_READ_ENTRIES = 128
# A whole journal is read in pages of this size. PostgreSQL ends a write transaction that sends it
# nothing for `lease_seconds`, and folding a long journal in one go can take longer than that.
PAGE_ENTRIES = 1000

WORKING_PHASES = (Phase.GENERATING, Phase.TOOLS)
UNDER_WAY_STATUSES = ("running", "interrupted")
STATUSES = (*UNDER_WAY_STATUSES, *(str(phase) for phase in Phase if phase not in WORKING_PHASES))


class SessionInfo(Value, frozen=True):
    """A summary of one session, as `Store.sessions` lists it.

    Attributes:
        id: The session's id.
        phase: Where its last run stands.
        held: Whether a live process holds its lease.
        created_at: When it was first opened or submitted to, in UTC.
        updated_at: When its last entry was made, in UTC.
        title: The start of the first input in its history, or `""` if there is none.
        totals: Its calls, tokens and cost, including those of its sub-agents.
        parent: For a sub-agent's session, the id of the session that started it.
        labels: The labels of its latest run or call, or those that it was forked with.
        ending: How its last run really ended, and why.
    """

    id: str
    phase: Phase
    held: bool
    created_at: datetime
    updated_at: datetime
    title: str
    totals: Totals
    parent: str | None = None
    labels: dict[str, str] = {}
    ending: SessionEnding = SessionEnding()

    def __hash__(self) -> int:
        return hash((self.id, self.updated_at))  # The labels, being a dict, have no hash.

    @property
    def status(self) -> str:
        """Its phase: "ready", "paused", "finished", "failed" or "cancelled".

        While a run is under way it is "running" if the session is held, and else "interrupted".
        """
        return status_of(self.phase, self.held)


def status_of(phase: Phase, held: bool) -> str:
    if phase in WORKING_PHASES:
        return "running" if held else "interrupted"
    return str(phase)


def column(db: Database, store_name: str, session: str, name: str) -> Any:
    """Return one column of a session's row, or raise `UnknownSession`."""
    require_name("A session id", session)
    row = db.execute(f"SELECT {name} FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        raise unknown_session(store_name, session)
    return row[0]


def key_of(db: Database, store_name: str, session: str) -> int:
    return int(column(db, store_name, session, "key"))


def parent_of(db: Database, store_name: str, session: str) -> str | None:
    parent: str | None = column(db, store_name, session, "parent")
    return parent


def root_of(db: Database, store_name: str, session: str) -> str:
    """Follow the parents to the top, stopping short of a cycle in a store that was edited."""
    lineage = [session]
    while True:
        parent = parent_of(db, store_name, lineage[-1])
        if not parent or parent in lineage:
            return lineage[-1]
        lineage.append(parent)


def is_indexed(db: Database, key: int) -> bool:
    query = "SELECT 1 FROM sessions WHERE key = ? AND active_at IS NOT NULL"
    return db.execute(query, (key,)).fetchone() is not None


def lock(db: Transaction, session: str) -> int | None:
    """Lock a session's row until the transaction ends. Return its key, or `None` if it has none."""
    row = db.execute(f"SELECT key FROM sessions WHERE id = ?{db.for_update}", (session,)).fetchone()
    return None if row is None else int(row[0])


def lock_or_create(db: Transaction, session: str, parent: str | None, root: str) -> bool:
    """Lock a session's row, inserting it if there is none. Return whether it was inserted."""
    # On PostgreSQL, others can create the session and discard it again between two statements.
    while lock(db, session) is None:
        now = now_ms()
        # The last three columns are all that the session index has for an empty session.
        inserted = db.execute(
            "INSERT INTO sessions "
            "(id, parent, root, created_at, updated_at, active_at, resting_phase, search_id) "
            "VALUES (?, ?, ?, ?, ?, ?, 'ready', ?) ON CONFLICT (id) DO NOTHING",
            (session, parent, root, now, now, now, searchable(session)),
        )
        if inserted.rowcount == 1:
            return True
    return False


def record_bytes(record: bytes | str) -> bytes:
    """Return a stored record as bytes. Editing a SQLite store by hand easily makes it text."""
    if isinstance(record, bytes):
        return record
    return str(record).encode()


def decode(record: bytes | str) -> Record:
    """Decode a record that refers to no blob."""
    return codec.loads(record_bytes(record), RECORD)


def entries(db: Database, store_name: str, session: str) -> Iterator[Entry]:
    """Yield a session's journal in order, then raise `StateError` if its end is missing."""
    key = key_of(db, store_name, session)
    query = (
        "SELECT seq, id, at, record FROM journal WHERE session = ? AND seq > ? ORDER BY seq LIMIT ?"
    )
    seq = 0
    loaded = LoadedBlobs()
    while True:
        page = db.execute(query, (key, seq, PAGE_ENTRIES)).fetchall()
        for row in page:
            seq = row[0]
            yield entry_of(row, loaded, db)
        if len(page) < PAGE_ENTRIES:
            break
    if seq != column(db, store_name, session, "seq"):
        raise StateError(f"the journal of session {session} ends early")


def key_and_last_entry(db: Database, store_name: str, session: str) -> tuple[int, int]:
    """Return a session's key and the number of its last entry, or raise `UnknownSession`."""
    require_name("A session id", session)
    row = db.execute("SELECT key, seq FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        raise unknown_session(store_name, session)
    return row[0], row[1]


def has_entry(db: Database, key: int, seq: int, entry_id: str) -> bool:
    """Say whether the journal has this entry. It then has all that came before it, too."""
    query = "SELECT 1 FROM journal WHERE session = ? AND seq = ? AND id = ?"
    return db.execute(query, (key, seq, entry_id)).fetchone() is not None


def entry_rows(
    db: Database, session: str, key: int, after: int, last: int, loaded: LoadedBlobs
) -> list[EntryRow]:
    """Return the entries after number `after`, or raise `StateError` unless they end at `last`.

    Their blobs are put in `loaded`, so that they can be decoded once the transaction has ended.
    """
    query = "SELECT seq, id, at, record FROM journal WHERE session = ? AND seq > ? ORDER BY seq"
    rows = db.execute(query, (key, after)).fetchall()
    if last != (rows[-1][0] if rows else after):
        raise StateError(f"the journal of session {session} ends early")
    for row in rows:
        for digest in file_codec.digests_in(record_bytes(row[-1])):
            loaded.load(db, digest)
    return rows


def entry_of(row: EntryRow, loaded: LoadedBlobs, db: Database | None = None) -> Entry:
    """Decode a row. Its files come from `loaded`, which reads those that it lacks from `db`."""
    seq, entry_id, at, record = row
    record = record_bytes(record)
    if file_codec.has_references(record):
        return Entry(seq, entry_id, at, loaded.decode(db, record, RECORD))
    return Entry(seq, entry_id, at, decode(record))
