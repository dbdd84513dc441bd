"""What a query may ask of a store's database on either engine, and helpers for writing one."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, Protocol, TypeAlias

# The session's key, then the entry's number, id, time and encoded record.
JournalRow: TypeAlias = tuple[int, int, str, int, bytes]

_VALUES_PER_STATEMENT = 500


class Rows(Protocol):
    """The result of a statement. Iterating over it gives each row as a tuple.

    Read it before your query function returns, because its connection is then given up.
    """

    @property
    def rowcount(self) -> int:
        """The number of rows that an `INSERT`, `UPDATE` or `DELETE` changed."""

    def __iter__(self) -> Iterator[Any]: ...

    def fetchone(self) -> Any:
        """Return the next row as a tuple, or `None` if there are no more."""

    def fetchall(self) -> list[Any]:
        """Return all the remaining rows, as a list of tuples."""


class Database(Protocol):
    """One snapshot of a store, as `Store.read` gives it. docs/concepts/store.md lists the tables.

    SQL is portable between SQLite and PostgreSQL if it keeps to these rules:

    - Joins, subqueries, `WITH [RECURSIVE]`, `CASE`, `coalesce`, `nullif`, `count`, `sum`, `min`,
      `max`, `FILTER (WHERE ...)`, window functions, row values and `LIMIT ? OFFSET ?` all work.
    - Every `?` is a placeholder, even inside quotes. Bind text and whole numbers, and no NUL or
      lone surrogate. Leave a condition out, instead of writing `? IS NULL`.
    - Integers, and sums of them, come back as `int`. `/` on columns rounds towards zero, but
      divide a sum in Python, and take averages there too.
    - Times are Unix milliseconds. There are no date functions, and no `rowid`.
    - A comparison is not a number, so count with `FILTER` or `CASE`.
    - Name each subquery in `FROM`. Select only what is grouped or aggregated, and group by
      position (`GROUP BY 1`) where the expression contains a placeholder. `WHERE` and `HAVING`
      cannot use a selected column's alias.
    - Text sorts by its bytes. Say `NULLS FIRST` or `NULLS LAST`, as the engines differ. They also
      differ on whether `LIKE` ignores letter case.

    Attributes:
        live_holder: An SQL expression for the `holder` column of `sessions`, which the query must
            name `s`. It is null if the holder's lease has expired.
    """

    live_holder: str

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Rows:
        """Run one statement.

        Args:
            sql: The statement, with a `?` for each parameter.
            parameters: The values of the placeholders, in order.

        Returns:
            The statement's rows. If it fails, let the driver's exception leave your function,
            and `Store.read` raises a `StoreError` in its place.
        """

    def label(self, column: str = "labels", /) -> str:
        """Return an SQL expression for the value of one label, which is null if a row lacks it.

        The expression has one placeholder, for the label's name.

        Args:
            column: The column that has the labels, such as `"l.labels"` in a join.

        Example:
            db.execute(f"SELECT sum(cost) FROM ledger WHERE {db.label()} = ?", ("team", "sales"))
        """


class Transaction(Database, Protocol):
    """A `Database` with what the store's own code needs besides.

    SQLite admits one writer at a time, so its locks do nothing. PostgreSQL admits many, and each
    statement sees what the others have committed, so code must lock first and then read.

    Attributes:
        for_update: The SQL that ends a `SELECT` which locks its rows.
    """

    for_update: str

    @property
    def format(self) -> int:
        """The version of the store's format, as this transaction sees it.

        A write always has the latest, but a read takes the store as it is.
        """

    def lock(self, *names: str, shared: bool = False) -> None:
        """Take the locks with these names until the transaction ends."""

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object:
        """Run one statement once for each row of parameters."""

    def append(self, entries: Sequence[JournalRow]) -> None:
        """Insert rows into the journal, in the way that is fastest on this engine."""

    def read_only(self) -> AbstractContextManager[None]:
        """Inside a read, refuse statements that would write or would end the transaction."""

    def mistake_in(self, error: Exception) -> str | None:
        """Return the driver's message if `error` blames a statement rather than the database."""


def select_in(db: Database, sql: str, values: Sequence[Any]) -> Iterator[Any]:
    """Yield the rows of a query with `IN ({})` in it, which is run on some values at a time."""
    for start in range(0, len(values), _VALUES_PER_STATEMENT):
        some = values[start : start + _VALUES_PER_STATEMENT]
        yield from db.execute(sql.format(placeholders(some)), some).fetchall()


def insert_many(db: Transaction, statement: str, rows: Sequence[Sequence[object]]) -> None:
    """Run a statement for each row, where there is often just one row or none."""
    # On PostgreSQL, `executemany` sets up a pipeline, which costs more than one statement does.
    if len(rows) == 1:
        db.execute(statement, rows[0])
    elif rows:
        db.executemany(statement, rows)


def placeholders(items: Sized) -> str:
    """Return one `?` for each item, with commas between them."""
    return ", ".join("?" * len(items))


def to_ms(moment: datetime) -> int:
    """Return a time as it is stored, which is in Unix milliseconds."""
    return round(moment.timestamp() * 1000)


def from_ms(unix_ms: int) -> datetime:
    """Return a stored time as a `datetime` in UTC."""
    return datetime.fromtimestamp(unix_ms / 1000, UTC)
