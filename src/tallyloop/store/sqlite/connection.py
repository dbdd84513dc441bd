"""A connection to a SQLite file, and the ways to open one safely."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tallyloop import _fork
from tallyloop.core.errors import StoreError
from tallyloop.core.limits import MIB
from tallyloop.store.engine import LOCK_WAIT_SECONDS, MEMORY
from tallyloop.store.sql import JournalRow
from tallyloop.store.sqlite import failures
from tallyloop.store.sqlite.liveness import holder_of_other_files
from tallyloop.store.sqlite.migration import migrate, version_of

T = TypeVar("T")

# A record just over half a page wastes the other half, and every commit rewrites whole pages.
_PAGE_BYTES = 2048
# A short write-ahead log is soon reused, and flushing old blocks is cheaper than growing a file.
_LOG_PAGES = 256

_INSERT_ENTRY = "INSERT INTO journal (session, seq, id, at, record) VALUES (?, ?, ?, ?, ?)"
_INSERT_BLANK_ENTRY = (
    "INSERT INTO journal (session, seq, id, at, record) VALUES (?, ?, ?, ?, zeroblob(?))"
)
# The argument of these pragmas says what to describe. That of any other changes a setting.
_DESCRIBING_PRAGMAS = frozenset(
    {
        "foreign_key_check",
        "foreign_key_list",
        "index_info",
        "index_list",
        "index_xinfo",
        "integrity_check",
        "quick_check",
        "table_info",
        "table_list",
        "table_xinfo",
    }
)


class Connection(sqlite3.Connection):
    """A `Transaction` on SQLite. That protocol documents the members that they share.

    Attributes:
        has_migrated: Whether opening this connection migrated a store of an older format.
    """

    for_update = ""
    live_holder = "s.holder"
    has_migrated = False

    @property
    def format(self) -> int:
        # Another process may migrate the store between any two of our transactions.
        (version,) = self.execute("PRAGMA user_version").fetchone()
        return int(version)

    def lock(self, *names: str, shared: bool = False) -> None:
        pass  # A write transaction already excludes every other writer.

    def append(self, entries: Sequence[JournalRow]) -> None:
        for entry in entries:
            record = entry[-1]
            if len(record) < MIB:
                self.execute(_INSERT_ENTRY, entry)
                continue
            # Bound as a value, a large record would be copied twice more in memory.
            rowid = self.execute(_INSERT_BLANK_ENTRY, (*entry[:-1], len(record))).lastrowid
            assert rowid is not None
            with self.blobopen("journal", "record", rowid) as blob:
                blob.write(record)

    def label(self, column: str = "labels", /) -> str:
        # A JSON path could not spell every name.
        return f"(SELECT j.value FROM json_each({column}) j WHERE j.key = ?)"

    @contextmanager
    def read_only(self) -> Iterator[None]:
        # The pragma refuses writes, and the authorizer keeps the query from turning it off.
        self.execute("PRAGMA query_only = ON")
        self.set_authorizer(_authorize_read)
        try:
            yield
        finally:
            # A store in memory has only this connection, so its writers use it next.
            self.set_authorizer(None)
            self.execute("PRAGMA query_only = OFF")

    def mistake_in(self, error: Exception) -> str | None:
        return failures.mistake_in(error)


class _MemoryConnection(Connection):
    """A store in memory. Closing would erase it, so it stays open while anything refers to it."""

    def __del__(self) -> None:
        self.close()  # From Python 3.13, collecting an open connection gives a warning.


def _authorize_read(action: int, name: str | None, argument: str | None, *_: str | None) -> int:
    if action in (sqlite3.SQLITE_TRANSACTION, sqlite3.SQLITE_ATTACH):
        return sqlite3.SQLITE_DENY
    has_argument = action == sqlite3.SQLITE_PRAGMA and argument is not None
    if has_argument and str(name).lower() not in _DESCRIBING_PRAGMAS:
        return sqlite3.SQLITE_DENY
    return sqlite3.SQLITE_OK


def connect(path: Path | None, *, create: bool) -> Connection:
    """Return a connection to a store.

    Args:
        path: The store's file, or `None` for a new store in memory.
        create: Whether the connection is for writing, in which case the store is created or
            migrated. A reader leaves the file as it is. If that is missing or empty, the
            connection is to an empty store in memory.
    """
    if path is None or not (create or path.exists()):
        return _empty_store()
    _require_safe_to_open(path)
    if create:
        _create_private_file(path)
    if _is_writable(path):
        mode = "mode=rw"
    elif create:
        raise PermissionError("the file or its folder is read-only")
    elif _has_log(path):
        mode = "mode=ro"
    else:
        # A reader that cannot make the -shm file can still read a store that nobody has open.
        mode = "immutable=1"
    db = _open(Connection, f"{path.as_uri()}?{mode}")
    try:
        # This is checked before any write, so that a file that is refused is left as it was.
        if version_of(db, str(path)) > 0:
            _read_last_pages(db)
        elif not create:
            db.close()
            return _empty_store()
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA fullfsync = ON")  # On macOS, a plain fsync stops at the drive's cache.
        if create:
            db.execute(f"PRAGMA page_size = {_PAGE_BYTES}")  # This affects only a new file.
            _use_wal(db)
            db.execute(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
            db.has_migrated = migrate(db, str(path))
    except BaseException:
        db.close()
        raise
    return db


def read_file(path: Path | None, query: Callable[[Connection], T], store_name: str) -> T:
    """Run a query on one snapshot, on a connection of its own. With no path, the store is empty."""
    with _fork.Uninterrupted(path):
        try:
            db = connect(path, create=False)
        except (sqlite3.Error, OSError) as error:
            raise failures.as_store_error(error, store_name) from None
        try:
            return _read_and_close(db, query)
        except sqlite3.Error as error:
            raise failures.as_store_error(error, store_name) from None


def read_file_as_it_is(path: Path, query: Callable[[Connection], T]) -> T:
    """Run a query on a file without checking it, and leave SQLite's errors as is."""
    if not path.is_file():
        raise StoreError(f"There is no store at {path}. Check the path.")
    if _has_log(path):
        # Closing a writable connection would merge a crashed writer's log into the file.
        mode = "mode=ro"
    elif _is_writable(path):
        # Only a writable connection removes the side files that reading makes.
        mode = "mode=rw"
    else:
        mode = "immutable=1"
    with _fork.Uninterrupted(path):
        _require_safe_to_open(path)
        return _read_and_close(_open(Connection, f"{path.as_uri()}?{mode}"), query)


def _require_safe_to_open(path: Path) -> None:
    # SQLite keeps one record of a file's locks for the whole process. A child that inherited it
    # would take the parent's locks for its own, and so write with none.
    if _fork.was_interrupted(path):
        raise failures.forked_while_in_use(str(path))
    if holder := holder_of_other_files(path):
        raise failures.other_files_in_use(holder, str(path))


def _read_and_close(db: Connection, query: Callable[[Connection], T]) -> T:
    with closing(db):
        db.execute("PRAGMA query_only = ON")
        db.execute("BEGIN")
        return query(db)


def _open(kind: type[Connection], uri: str) -> Connection:
    return kind(
        uri, timeout=LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )


def _empty_store() -> Connection:
    db = _open(_MemoryConnection, MEMORY)
    migrate(db, MEMORY)
    return db


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def _has_log(path: Path) -> bool:
    """A store has a write-ahead log while it is open, and after its writer has crashed."""
    return Path(f"{path}-wal").exists()


def _read_last_pages(db: Connection) -> None:
    """Read the pages that new rows go to, so that damage there is met before any write."""
    for table in ("sessions", "journal", "ledger"):
        db.execute(f"SELECT max(rowid) FROM {table}").fetchall()


def _create_private_file(path: Path) -> None:
    """Make a file that only its owner can read. SQLite gives its side files the same mode."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.is_dir():
        raise IsADirectoryError("it is a folder")
    # Never open an existing file: closing any descriptor of it drops this process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    # An empty file was made for us, as by mktemp or touch.
    if path.is_file() and path.stat().st_size == 0:
        with suppress(PermissionError):
            path.chmod(path.stat().st_mode & 0o600)


def _use_wal(db: sqlite3.Connection) -> None:
    """Retry the pragma, which can fail without waiting when processes create a store together."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not failures.is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
