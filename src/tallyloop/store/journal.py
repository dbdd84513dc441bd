"""Reading the `journal` table, which has each session's entries. `Lease.save` appends to it."""

from collections.abc import Iterator
from typing import TypeAlias

from tallyloop.core import codec
from tallyloop.core.errors import StateError
from tallyloop.core.records import RECORD, Entry, Record
from tallyloop.store import sessions
from tallyloop.store.files import file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sql import Database

# A row of `journal` as it is read: the entry's number, id, time and encoded record.
EntryRow: TypeAlias = tuple[int, str, int, bytes]

# Fewer entries than this are read on the thread that writes, and more on a connection of their own.
SHORT_READ_ENTRIES = 128
# A whole journal is read in pages of this size. PostgreSQL ends a write transaction that sends it
# nothing for `lease_seconds`, and folding a long journal in one go can take longer than that.
PAGE_ENTRIES = 1000

_ENTRIES_AFTER = (
    "SELECT seq, id, at, record FROM journal WHERE session = ? AND seq > ? ORDER BY seq"
)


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
    key = sessions.key_of(db, store_name, session)
    seq = 0
    loaded = LoadedBlobs()
    while True:
        page = db.execute(f"{_ENTRIES_AFTER} LIMIT ?", (key, seq, PAGE_ENTRIES)).fetchall()
        for row in page:
            seq = row[0]
            yield entry_of(row, loaded, db)
        if len(page) < PAGE_ENTRIES:
            break
    if seq != sessions.column(db, store_name, session, "seq"):
        raise StateError(f"the journal of session {session} ends early")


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
    rows = db.execute(_ENTRIES_AFTER, (key, after)).fetchall()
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
