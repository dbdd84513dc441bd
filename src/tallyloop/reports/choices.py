"""Finds the values that are worth offering in a menu of filters."""

from collections.abc import Sequence
from typing import Any

from tallyloop.core import codec
from tallyloop.core.messages import Value
from tallyloop.reports.periods import to_ms
from tallyloop.reports.selection import Selection
from tallyloop.reports.sql import where
from tallyloop.store import Store
from tallyloop.store.indexing import index
from tallyloop.store.sql import Transaction
from tallyloop.store.store import read_internal

_NO_LIMIT = 2**62  # The engines have no common way to write that there is none.


class FilterChoices(Value, frozen=True):
    """Values that recent calls have, for the fields of a `Selection`. Each tuple is sorted.

    Attributes:
        models: The models' names.
        providers: The providers' names.
        purposes: The purposes of the calls.
        labels: Pairs of a label's name and one of its values.
        complete: False if the range has more calls or sessions than were looked at.
    """

    models: tuple[str, ...]
    providers: tuple[str, ...]
    purposes: tuple[str, ...]
    labels: tuple[tuple[str, str], ...]
    complete: bool = True


async def filter_choices(
    store: Store, selection: Selection | None = None, *, most_calls: int | None = 20_000
) -> FilterChoices:
    """Return the models, providers, purposes and labels of the latest calls in a range.

    The labels of the latest sessions are included, since a session may have made no call.

    Args:
        store: The store to read.
        selection: Only its `since` and `until` are used, so that choosing one value in a menu does
            not hide the others.
        most_calls: How many of the latest calls to look at, which bounds the time that this takes.
            As many sessions are looked at. None looks at all of both.

    Raises:
        StoreError: The store cannot be read.
    """
    selection = selection or Selection()
    time_range = Selection(since=selection.since, until=selection.until)

    limit = _NO_LIMIT if most_calls is None else most_calls

    def query(db: Transaction) -> tuple[list[Any], list[Any], bool]:
        def is_cut_short(rows_sql: str, values: Sequence[object]) -> bool:
            next_row = db.execute(f"{rows_sql} LIMIT 1 OFFSET ?", (*values, limit))
            return next_row.fetchone() is not None

        condition, parameters = where(db, time_range)
        calls = f"FROM ledger WHERE {condition} ORDER BY started_at DESC"
        rows = db.execute(
            "SELECT DISTINCT * FROM "
            f"(SELECT model, provider, purpose, labels {calls} LIMIT ?) AS latest",
            (*parameters, limit),
        ).fetchall()
        has_more = is_cut_short(f"SELECT 1 {calls}", parameters)
        if db.format < index.FIRST_FORMAT:
            return rows, [], has_more

        sessions = (
            "SELECT key FROM sessions WHERE active_at >= ? AND active_at < ? "
            "ORDER BY active_at DESC"
        )
        span = (
            to_ms(time_range.since) if time_range.since else 0,
            to_ms(time_range.until) if time_range.until else _NO_LIMIT,
        )
        session_labels = db.execute(
            "SELECT DISTINCT name, value FROM session_labels "
            f"WHERE session IN ({sessions} LIMIT ?)",
            (*span, limit),
        ).fetchall()
        return rows, session_labels, has_more or is_cut_short(sessions, span)

    rows, session_labels, has_more = await read_internal(store, query)

    def distinct(column: int) -> tuple[str, ...]:
        return tuple(sorted({row[column] for row in rows}))

    labels = {(name, value) for name, value in session_labels}
    for labels_json in distinct(3):
        labels.update(codec.loads(labels_json.encode(), codec.ANY).items())
    return FilterChoices(
        models=distinct(0),
        providers=distinct(1),
        purposes=distinct(2),
        labels=tuple(sorted(labels)),
        complete=not has_more,
    )
