"""One connection to PostgreSQL, which takes the same SQL as a connection to SQLite.

A pooler may give each transaction a different server connection, which other stores and other
programs use in between. So the schema is chosen anew in each transaction, and a statement outside
one names its tables in full. Behind a pooler, every other setting also ends with its transaction,
and no statement is prepared.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, count
from typing import Any, NamedTuple
from zlib import crc32

import psycopg
from psycopg import errors
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.numeric import Int8BinaryDumper

from tallyloop.core.errors import StoreError
from tallyloop.store import schema
from tallyloop.store.engine import LOCK_WAIT_SECONDS
from tallyloop.store.postgres import failures
from tallyloop.store.postgres.address import Address
from tallyloop.store.postgres.sockets import DriverConnection
from tallyloop.store.sql import JournalRow, Rows

_ENTRIES_PER_INSERT = 50
_USES_BEFORE_PREPARING = 5
_TRANSACTION_CONTROL = re.compile(
    r"""
    (?: [\s;] | --[^\n]* | /\*.*?\*/ )*+    # space and comments
    (?: BEGIN | START | COMMIT | END | ABORT | ROLLBACK(?!\s+TO\b) | PREPARE\s+TRANSACTION )\b
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)


class Identity(NamedTuple):
    """What tells a store from one that was created or restored in its place.

    Attributes:
        table: The number that the server gave to the table `tallyloop_format`.
        transaction: The transaction that wrote that table's first row.
    """

    table: int
    transaction: str


class Connection:
    """A `Transaction` on PostgreSQL. That protocol documents the members that they share.

    Attributes:
        raw: The driver's connection, in autocommit mode. The pool begins each transaction.
        address: The store that it is for.
        is_pooled: Whether a pooler is between us and the server.
    """

    for_update = " FOR UPDATE"
    live_holder = (
        "(SELECT s.holder FROM leases WHERE token = s.lease AND expires > clock_timestamp())"
    )

    def __init__(self, raw: DriverConnection, address: Address) -> None:
        self.raw = raw
        self.raw.adapters.register_loader("numeric", _SumLoader)
        # With one type for every integer, a statement has one plan whatever its values are.
        self.raw.adapters.register_dumper(int, Int8BinaryDumper)
        self.address = address
        self.format = 0
        self._is_read_only = False
        # Every transaction begins through this cursor, which is cheaper than making one each time.
        self._begin_cursor = self.raw.cursor()
        try:
            self._require_unicode()
            self.is_pooled = self._detect_pooler()
            if not self.is_pooled:
                self.raw.execute("; ".join(_settings(address, local=False)))
                self.raw.prepare_threshold = _USES_BEFORE_PREPARING
        except BaseException:
            self.raw.close()
            raise
        self._begin_write = _begin(address, writing=True, is_pooled=self.is_pooled)
        self._begin_read = _begin(address, writing=False, is_pooled=self.is_pooled)
        self._select_format = (
            f"SELECT tableoid, xmin, version FROM {address.table('tallyloop_format')}"
        )

    def _detect_pooler(self) -> bool:
        """Say whether a pooler is in between, which shows in its made-up process id for us."""
        (server_process,) = self.execute("SELECT pg_backend_pid()").fetchone()
        return bool(server_process != self.raw.info.backend_pid)

    def _require_unicode(self) -> None:
        encoding = self.raw.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise StoreError(
                f"The database of {self.address.name} is in {encoding}, which cannot hold all "
                "text. Create one with `createdb --encoding UTF8 --template template0`."
            )

    def begin(self, *, writing: bool) -> Identity | None:
        """Begin a transaction and find its store and format, all in one round trip.

        Returns:
            The store's identity, or `None` if the schema has no store in it.

        Raises:
            StoreError: A newer release has changed the store's format.
        """
        begin = self._begin_write if writing else self._begin_read
        try:
            results = self._begin_cursor.execute(f"{begin}; {self._select_format}", prepare=False)
        except errors.UndefinedTable:
            return None
        while results.nextset():
            pass
        identities = {
            version: Identity(table, writer) for table, writer, version in results.fetchall()
        }
        # `migration.py` says why a version may be negated.
        self.format = max(map(abs, identities), default=0)
        schema.require_supported(self.format, self.address.name)
        return identities.get(1)

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Rows:
        if not self._is_read_only:
            return self.raw.execute(_numbered(sql), parameters)
        if _TRANSACTION_CONTROL.match(sql):
            raise psycopg.ProgrammingError("a read is read-only, and stays in its transaction")
        if parameters or ";" not in sql:
            return self.raw.execute(_numbered(sql), parameters)
        # In a pipeline, as with parameters, the server takes only a single statement. So no COMMIT
        # can follow the semicolon.
        with self.raw.pipeline():
            return self.raw.execute(_numbered(sql))

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        self.raw.cursor().executemany(_numbered(sql), rows)

    def label(self, column: str = "labels", /) -> str:
        return f'(({column}::json ->> ?::text) COLLATE "C")'

    def lock(self, *names: str, shared: bool = False) -> None:
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        # If two names have the same number, their users only wait for each other needlessly.
        numbers = {crc32(f"{self.address.options.schema} {name}".encode()) for name in names}
        # Everyone takes the locks in the same order, which rules out a deadlock.
        for number in sorted(numbers):
            self.execute(f"SELECT {function}(?)", (schema.APPLICATION_ID << 32 | number,))

    def append(self, entries: Sequence[JournalRow]) -> None:
        for start in range(0, len(entries), _ENTRIES_PER_INSERT):
            batch = entries[start : start + _ENTRIES_PER_INSERT]
            placeholders = ", ".join(["(?, ?, ?, ?, ?)"] * len(batch))
            insert = f"INSERT INTO journal (session, seq, id, at, record) VALUES {placeholders}"
            self.execute(insert, list(chain.from_iterable(batch)))

    @contextmanager
    def read_only(self) -> Iterator[None]:
        # The transaction is READ ONLY, which cannot be changed now that `begin` has made a query.
        self._is_read_only = True
        try:
            yield
        finally:
            self._is_read_only = False
        # A commit would keep any `SET` for the writers that use this connection next. After an
        # error, it is the pool that rolls back.
        self.raw.rollback()

    def mistake_in(self, error: Exception) -> str | None:
        if self.raw.closed:
            return None  # Whatever the code says, the pool is to retry on another connection.
        return failures.mistake_in(error)

    def begin_migration(self) -> None:
        """Begin a write transaction on a store that may not have been created yet."""
        self.raw.execute(self._begin_write, prepare=False)


def _settings(address: Address, *, local: bool) -> list[str]:
    """Return the statements that configure a connection, or if `local` only its transaction."""
    scope = "LOCAL" if local else "SESSION"
    lease_ms = round(address.options.lease_seconds * 1000)
    return [
        # This frees the locks of a process that froze in the middle of a write.
        f"SET {scope} idle_in_transaction_session_timeout = {lease_ms}",
        f"SET {scope} lock_timeout = {lease_ms + round(LOCK_WAIT_SECONDS * 1000)}",
        f"SELECT set_config('synchronous_commit', 'on', {local}) "
        "WHERE current_setting('synchronous_commit') = 'off'",
    ]


def _begin(address: Address, *, writing: bool, is_pooled: bool) -> str:
    """Return the statements that begin a transaction in the store's schema."""
    # The isolation levels are spelt out, since a server may default to another.
    if writing:
        statements = ["BEGIN ISOLATION LEVEL READ COMMITTED"]
    else:
        statements = ["BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"]
    # Unless it is named, the schema of temporary tables is searched before all others.
    statements.append(f'SET LOCAL search_path = "{address.options.schema}", pg_temp')
    if is_pooled:
        statements += _settings(address, local=True)
    if not writing:
        statements.append("SET LOCAL idle_in_transaction_session_timeout = 0")
    return "; ".join(statements)


class _SumLoader(Loader):
    """Reads a sum of integers as an `int`, as SQLite does. PostgreSQL types it as `numeric`."""

    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


@lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    """Replace the `?` placeholders with PostgreSQL's `$1`, `$2` and so on."""
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
