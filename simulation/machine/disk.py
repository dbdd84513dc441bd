"""The one database of a case: real SQLite in memory, which knows what has been flushed.

An outer transaction is always open. Each write is a savepoint inside it, a flush commits it, and a
power cut rolls it back.
"""

import sqlite3
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from tallyloop import Entry
from tallyloop.store import journal
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sql import JournalRow
from tallyloop.store.sqlite.connection import Connection, connect


class Written(NamedTuple):
    """A journal entry, as it was seen on its way to the disk.

    Attributes:
        session: The id of its session.
        root: The id of the topmost session above that.
        holder: The process that the session's row named as its holder then.
        entry: The entry, decoded from the bytes that were written.
    """

    session: str
    root: str
    holder: str | None
    entry: Entry


class _TappedConnection(Connection):
    """A connection that notes what is appended to journals, and whose leases can run out."""

    live_holder = "unless_expired(s.holder, s.lease)"
    appended: list[JournalRow]

    def append(self, entries: Sequence[JournalRow]) -> None:
        super().append(entries)
        self.appended += entries


class Disk:
    """The tables that all of a case's processes share.

    Args:
        unless_expired: Given a holder and its lease, returns the holder, or `None` if that lease
            has run out. It stands in for the expiry that PostgreSQL's engine has in SQL.

    Attributes:
        db: The connection, on which anybody may read between two writes.
    """

    def __init__(self, unless_expired: Callable[[str | None, str | None], str | None]) -> None:
        self.db = sqlite3.connect(
            ":memory:",
            factory=_TappedConnection,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=512,
        )
        _empty_store().backup(self.db)
        self.db.create_function("unless_expired", 2, unless_expired)
        self.db.execute("BEGIN")
        self.unflushed_writes = 0

    def write(self, work: Callable[[Connection], Any]) -> tuple[Any, list[Written]]:
        """Run a transaction, and return its value with the entries that it has appended."""
        self.db.appended = []
        self.db.execute("SAVEPOINT work")
        try:
            value = work(self.db)
        except BaseException:
            self.db.execute("ROLLBACK TO work")
            raise
        finally:
            self.db.execute("RELEASE work")
        self.unflushed_writes += 1
        return value, [self._decoded(row) for row in self.db.appended]

    def flush(self) -> None:
        self.db.execute("COMMIT")
        self.db.execute("BEGIN")
        self.unflushed_writes = 0

    def lose_unflushed(self) -> None:
        self.db.execute("ROLLBACK")
        self.db.execute("BEGIN")
        self.unflushed_writes = 0

    def rows(self, query: str, *values: object) -> list[tuple]:
        return self.db.execute(query, values).fetchall()

    def _decoded(self, row: JournalRow) -> Written:
        key, *columns = row
        [(session, root, holder)] = self.rows(
            "SELECT id, root, holder FROM sessions WHERE key = ?", key
        )
        return Written(session, root, holder, journal.entry_of(columns, LoadedBlobs(), self.db))


@cache
def _empty_store() -> Connection:
    return connect(None, create=True)
