"""The reports that the ledger alone can answer: totals, breakdowns, series and lists of calls.

The database does the adding up, so memory grows only with the size of the answer.
"""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial, reduce
from typing import Any, Literal

from msgspec.structs import replace

from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import Value
from tallyloop.core.text import excerpt, require_name
from tallyloop.core.usage import CallRow
from tallyloop.reports.periods import Unit, period_of, periods, unit_for
from tallyloop.reports.selection import Selection
from tallyloop.reports.sql import (
    checked_selection,
    read_calls,
    session_column,
    sum_columns,
    tally_of,
    where,
)
from tallyloop.reports.tally import Tally
from tallyloop.store import Store
from tallyloop.store.accounting import ledger
from tallyloop.store.sql import Transaction, from_ms
from tallyloop.store.store import read_internal

# What `breakdown` can group by, besides a label.
DIMENSIONS = ("day", "month", "model", "provider", "purpose", "session", "agent")

_LABEL_PREFIX = "label:"
_BATCH_ROWS = 2000
_MILLISECOND = timedelta(milliseconds=1)  # the resolution of a stored time


class Group(Value, frozen=True):
    """The calls of a `Breakdown` that have the same value in every dimension.

    Attributes:
        key: The value in each dimension, in the order of `Breakdown.by`. A day is "2026-03-31" and
            a month "2026-03". A label's value, or an agent's name, is None where calls have none.
        tally: The sum of the calls.
    """

    key: tuple[str | None, ...]
    tally: Tally


class Breakdown(Value, frozen=True):
    """The selected calls, added up in groups.

    Attributes:
        by: The dimensions, each one of `DIMENSIONS` or "label:NAME".
        groups: The groups that have calls. Days and months are in calendar order, and apart from
            that the group with the most tokens comes first.
        total: The sum of all the groups.
    """

    by: tuple[str, ...]
    groups: tuple[Group, ...]
    total: Tally

    def as_dicts(self) -> list[dict[str, Any]]:
        """Return a dict for each group: its key by dimension, then the fields of its tally.

        This is what `tallyloop usage --by ... --json` prints.
        """
        return [
            dict(zip(self.by, group.key, strict=True)) | group.tally.as_dict()
            for group in self.groups
        ]


class Period(Value, frozen=True):
    """One point of a `Series`.

    Attributes:
        start: Its first moment, in UTC.
        end: The first moment after it, in UTC.
        tally: The sum of the selected calls that started in it.
    """

    start: datetime
    end: datetime
    tally: Tally


class Series(Value, frozen=True):
    """The selected calls, added up over time.

    Attributes:
        unit: The length of a period: "minute", "hour", "day", "month" or "year".
        periods: Consecutive periods, the empty ones included. The first and last may be partial.
        total: The sum of all the periods.
    """

    unit: Unit
    periods: tuple[Period, ...]
    total: Tally


async def total(store: Store, selection: Selection | None = None) -> Tally:
    """Add up the selected calls.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.

    Raises:
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.

    Example:
        today = await total(store, Selection.parse(since="today"))
        print(today.tokens, today.cost_usd)
    """
    selection = await checked_selection(store, selection)
    return await read_internal(store, lambda db: _read_total(db, selection))


async def breakdown(
    store: Store, by: str | Sequence[str], selection: Selection | None = None
) -> Breakdown:
    """Add up the selected calls in groups.

    Args:
        store: The store to read.
        by: One to seven dimensions: "day", "month", "model", "provider", "purpose", "session",
            "agent" or "label:NAME". A label's bare name works too, and "agent" means a label of
            that name if the calls have one and none has a named agent. By session, sub-agents count
            towards their root, unless the selection names a session.
        selection: The calls to cover. The default is all of them.

    Raises:
        ConfigError: There are too few or too many dimensions, or a bare name is not a label of any
            of the calls.
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.

    Example:
        for group in (await breakdown(store, ["day", "label:customer"])).groups:
            print(group.key, group.tally.cost_usd)
    """
    selection = await checked_selection(store, selection)
    asked = [by] if isinstance(by, str) else list(by)
    if "agent" in asked and await read_internal(store, partial(_agent_is_a_label, selection)):
        asked = [f"{_LABEL_PREFIX}agent" if name == "agent" else name for name in asked]
    dimensions = tuple(dict.fromkeys(map(_parse_dimension, asked)))
    if not 0 < len(dimensions) <= len(DIMENSIONS):
        raise ConfigError(f"Group by 1 to {len(DIMENSIONS)} things, such as day or model.")
    groups = await read_internal(store, lambda db: list(_read_groups(db, dimensions, selection)))

    # A bare name that no call has as a label is most likely a mistyped dimension.
    for place, dimension in enumerate(dimensions):
        name = dimension.removeprefix(_LABEL_PREFIX)
        is_bare_label = name != dimension and name in asked and dimension not in asked
        if is_bare_label and groups and not any(group.key[place] for group in groups):
            raise ConfigError(
                f"These calls have no label {excerpt(name, 40)!r}. "
                f"Group by {', '.join(DIMENSIONS)} or {_LABEL_PREFIX}NAME."
            )
    return Breakdown(dimensions, tuple(groups), _sum(group.tally for group in groups))


async def series(store: Store, selection: Selection | None = None) -> Series:
    """Add up the selected calls over time, in the unit that suits the length of the range.

    Args:
        store: The store to read.
        selection: The calls to cover, and the zone whose calendar is used. Without `since`, the
            series starts at the first selected call. Without `until`, it runs to the present.

    Raises:
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    selection = await checked_selection(store, selection)
    return await read_internal(store, lambda db: _read_series(db, selection))


async def calls(store: Store, selection: Selection | None = None) -> AsyncIterator[CallRow]:
    """Yield the ledger's rows for the selected calls, oldest first.

    They are read in batches, so any number can be listed. Each batch is from its own snapshot.

    Args:
        store: The store to read.
        selection: The calls to list. The default is all of them.

    Raises:
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    remaining: Selection | None = await checked_selection(store, selection)
    while remaining:
        rows, remaining = await read_internal(store, partial(_read_batch, selection=remaining))
        for row in rows:
            yield row


def _sum(tallies: Iterable[Tally]) -> Tally:
    return reduce(Tally.merged, tallies, Tally())


def _parse_dimension(name: str) -> str:
    """Return one of `DIMENSIONS`, or else take the name for a label's and return label:NAME."""
    if name.strip().lower() in DIMENSIONS:
        return name.strip().lower()
    label = name.removeprefix(_LABEL_PREFIX)
    require_name("A label's name", label)
    return _LABEL_PREFIX + label


def _agent_is_a_label(selection: Selection, db: Transaction) -> bool:
    """Return whether the calls name their agent with a label, and not with a configuration."""
    condition, parameters = where(db, selection)
    column = ledger.select_list(db, ["agent"])
    query = f"SELECT count({column}), count({db.label()}) FROM ledger WHERE {condition}"
    named, labelled = db.execute(query, ("agent", *parameters)).fetchone()
    return bool(labelled and not named)


def _read_total(db: Transaction, selection: Selection) -> Tally:
    condition, parameters = where(db, selection)
    sums = db.execute(
        f"SELECT {sum_columns(db)} FROM ledger WHERE {condition}", parameters
    ).fetchone()
    return tally_of(sums)


def _read_groups(db: Transaction, by: tuple[str, ...], selection: Selection) -> Iterator[Group]:
    """Group by day or month with one query for each, and by the other dimensions in SQL."""
    sql_dimensions = [dimension for dimension in by if dimension not in ("day", "month")]
    columns = []
    label_names = []  # the parameters of the columns that are labels
    for dimension in sql_dimensions:
        if dimension.startswith(_LABEL_PREFIX):
            columns.append(db.label())
            label_names.append(dimension.removeprefix(_LABEL_PREFIX))
        elif dimension == "session":
            columns.append(session_column(selection))
        else:
            columns.append(ledger.select_list(db, [dimension]))

    grouping = ""
    if columns:
        numbers = [str(number) for number in range(1, len(columns) + 1)]
        tie_breakers = ", ".join(f"{number} NULLS LAST" for number in numbers)
        grouping = (
            f" GROUP BY {', '.join(numbers)}"
            f" ORDER BY sum(input_tokens + output_tokens) DESC, {tie_breakers}"
        )

    parts: Iterable[Selection] = [selection]
    if "day" in by:
        parts = _periods_with_calls(db, selection, "day")
    elif "month" in by:
        parts = _periods_with_calls(db, selection, "month")

    for part in parts:
        condition, parameters = where(db, part)
        selected = ", ".join((*columns, sum_columns(db)))
        query = f"SELECT {selected} FROM ledger WHERE {condition}{grouping}"
        day = part.since.astimezone(part.zone).date().isoformat() if part.since else ""
        for row in db.execute(query, (*label_names, *parameters)):
            values = dict(zip(sql_dimensions, row, strict=False))
            values |= {"day": day, "month": day[: len("YYYY-MM")]}
            key = tuple(values[dimension] for dimension in by)
            yield Group(key, tally_of(row[len(columns) :]))


def _periods_with_calls(db: Transaction, selection: Selection, unit: Unit) -> Iterator[Selection]:
    """Split a selection into one for each day or month in which it has calls.

    Each is a range of the index on time, so nothing is sorted by time and SQL needs no calendar.
    """
    remaining: Selection | None = selection
    while remaining:
        first_call = _start_of_call(db, remaining, "ASC")
        if first_call is None:
            return
        _, end = period_of(first_call, unit, selection.zone)
        part, remaining = _split(replace(remaining, since=first_call), end)
        yield part


def _split(selection: Selection, at: datetime) -> tuple[Selection, Selection | None]:
    """Return the selection before a moment, and what is left of it from then on, if anything."""
    if selection.until and selection.until <= at:
        return selection, None
    return replace(selection, until=at), replace(selection, since=at)


def _start_of_call(
    db: Transaction, selection: Selection, order: Literal["ASC", "DESC"], skip: int = 0
) -> datetime | None:
    """Return when the first or the last selected call started, after passing over `skip`."""
    condition, parameters = where(db, selection)
    query = f"SELECT started_at FROM ledger WHERE {condition} ORDER BY 1 {order} LIMIT 1 OFFSET ?"
    row = db.execute(query, (*parameters, skip)).fetchone()
    return from_ms(row[0]) if row else None


def _read_series(db: Transaction, selection: Selection) -> Series:
    since = selection.since or _start_of_call(db, selection, "ASC")
    if since is None:
        return Series("day", (), Tally())
    since = since.astimezone(UTC)
    if selection.until:
        until = selection.until.astimezone(UTC)
    else:
        # A writer's clock may be ahead of ours, and its calls must not fall outside the series.
        last_call = _start_of_call(db, Selection(), "DESC") or since
        until = max(last_call + _MILLISECOND, datetime.now(UTC))
    unit = unit_for(until - since)
    points = [
        Period(start, end, _read_total(db, replace(selection, since=start, until=end)))
        for start, end in periods(since, until, unit, selection.zone)
    ]
    return Series(unit, tuple(points), _sum(period.tally for period in points))


def _read_batch(db: Transaction, selection: Selection) -> tuple[list[CallRow], Selection | None]:
    """Return the oldest rows, and the selection of the rest, if there may be more.

    A batch ends between two milliseconds, so calls that started together are never separated.
    """
    last_call = _start_of_call(db, selection, "ASC", skip=_BATCH_ROWS)
    remaining = None
    if last_call:
        selection, remaining = _split(selection, last_call + _MILLISECOND)
    return read_calls(db, selection, "started_at, root_session, rowid"), remaining
