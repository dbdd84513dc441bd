"""Finds sessions in the store's own listing, within a selection of calls.

A session is *within* a selection if it, or a sub-agent of it, made a selected call. So that one
which made no call is not hidden, it is also within it if it has the selection's labels and was last
active in its range. That cannot apply to a selection by model, provider or purpose, which only
calls have.
"""

import heapq
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Literal

from msgspec.structs import replace

from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import require_count
from tallyloop.core.messages import Value
from tallyloop.reports.periods import to_ms
from tallyloop.reports.selection import Selection
from tallyloop.reports.sessions import SessionUsage, heading_of
from tallyloop.reports.sql import (
    checked_selection,
    first_and_last_ms,
    needs_a_call,
    sum_columns,
    tally_of,
    where,
)
from tallyloop.store import Store
from tallyloop.store.accounting.ledger import FAMILY
from tallyloop.store.engine import Engine
from tallyloop.store.indexing import listing
from tallyloop.store.indexing.filters import Clause, SessionFilter, checked_filter
from tallyloop.store.sql import Transaction
from tallyloop.store.store import engine_of, read_internal

# Sessions outside the range are counted up to this many.
MOST_COUNTED_OUTSIDE = 100

_LARGEST_OFFSET = 10**12
_SESSIONS_PER_READ = 1000
# The endings that a reader expects under a status, though their sessions have another.
_ALSO_FINDS: dict[str | None, str] = {"paused": "partly_decided", "failed": "not_started"}
_SUMS = {"tokens": "sum(input_tokens + output_tokens)", "cost": "sum(cost)"}

_OWN_CALLS = "SELECT {columns} FROM ledger WHERE session = {session} AND {condition}"
# To SQLite, a cross join says that the family is to be found first.
_FAMILY_CALLS = (
    "WITH RECURSIVE family (member) AS (SELECT own.id FROM sessions own WHERE own.id = {session} "
    "UNION SELECT child.id FROM sessions child JOIN family ON child.parent = family.member) "
    "SELECT {columns} FROM family CROSS JOIN ledger WHERE session = member AND {condition}"
)


class FoundSessions(Value, frozen=True):
    """One page of the sessions that `find_sessions` found.

    Attributes:
        lines: The sessions, each with the sum of its selected calls, which may be none.
        more: Whether there are others after them.
        outside: How many others would be found if the selection had no range of time. They are
            counted up to 100, and only for a search or a status.
    """

    lines: tuple[SessionUsage, ...]
    more: bool
    outside: int


async def find_sessions(
    store: Store,
    selection: Selection | None = None,
    *,
    search: str | None = None,
    status: str | None = None,
    order: Literal["recent", "tokens", "cost"] = "recent",
    limit: int,
    offset: int = 0,
) -> FoundSessions:
    """Return one page of the sessions within a selection, including those that made no call.

    A session is within the selection if it made a selected call, or else if it has the selection's
    labels and was last active in its range. Sub-agents count towards their root. They have lines
    of their own only in a search, or if the selection names a session.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.
        search: Text that a session's id, or an input or reply in its history, must contain.
        status: A session's status or the kind of its ending, as `Store.sessions` takes it. Here
            "paused" also finds those that are "partly_decided", since they wait for somebody too,
            and "failed" those that are "not_started".
        order: Which comes first: the latest activity, the most tokens, or the highest cost.
        limit: How many sessions to return at most.
        offset: How many to pass over first.

    Raises:
        ConfigError: An argument is not as described here.
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.

    Example:
        found = await find_sessions(store, Selection.parse(since="7d"), status="failed", limit=20)
        for line in found.lines:
            print(line.heading.id, line.heading.ending.reason)
    """
    if order not in ("recent", *_SUMS):
        raise ConfigError(f"There is no order {order!r}. Choose from recent, {', '.join(_SUMS)}.")
    _check_page(limit, offset)
    selected = await checked_selection(store, selection)
    wanted = _wanted(selected, search, status)

    def query(db: Transaction) -> FoundSessions:
        finder = _Finder(db, engine_of(store), selected, wanted)
        matches = list(islice(finder.within(order, offset + limit + 1), offset, None))
        return FoundSessions(
            lines=tuple(finder.line(match) for match in matches[:limit]),
            more=len(matches) > limit,
            outside=finder.count_outside() if wanted.search or wanted.status else 0,
        )

    return await read_internal(store, query)


async def every_session(
    store: Store, selection: Selection | None, search: str | None, status: str | None
) -> AsyncIterator[list[SessionUsage]]:
    """Yield all that `find_sessions` finds, in batches that each have a snapshot of their own.

    They come in the order in which they were made. In any order that activity changes, a session
    could pass from a batch that is still to come into one that has been read.
    """
    selected = await checked_selection(store, selection)
    wanted = _wanted(selected, search, status)

    def read_batch(after: int, db: Transaction) -> tuple[list[SessionUsage], int | None]:
        keys = f"SELECT key FROM sessions WHERE key > ? ORDER BY key LIMIT {_SESSIONS_PER_READ}"
        (last,) = db.execute(f"SELECT max(key) FROM ({keys}) AS batch", (after,)).fetchone()
        if last is None:
            return [], None
        in_batch = wanted.where(Clause("s.key > ? AND s.key <= ?", (after, last)))
        finder = _Finder(db, engine_of(store), selected, in_batch)
        matches = sorted(finder.within("recent", None), key=lambda match: match.row.key)
        return [finder.line(match) for match in matches], last

    after: int | None = 0
    while after is not None:
        lines, after = await read_internal(store, partial(read_batch, after))
        yield lines


async def count_sessions(
    store: Store, selection: Selection | None = None, *, status: str | None = None
) -> int:
    """Count the sessions that `find_sessions` lists with no search. It takes the same arguments.

    Raises:
        ConfigError: There is no such status.
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    selected = await checked_selection(store, selection)
    wanted = _wanted(selected, None, status)

    def query(db: Transaction) -> int:
        finder = _Finder(db, engine_of(store), selected, wanted)
        return sum(1 for _ in finder.within("recent", None))

    return await read_internal(store, query)


def _wanted(selection: Selection, search: str | None, status: str | None) -> SessionFilter:
    wanted = checked_filter(None, status, search, subagents=False)
    return wanted._replace(subagents=bool(wanted.search or selection.session))


def _check_page(limit: int, offset: int) -> None:
    require_count("limit", limit, least=1)
    if type(offset) is not int or not 0 <= offset <= _LARGEST_OFFSET:
        raise ConfigError(f"offset must be a whole number from 0, not {offset!r}.")


class _Finder:
    """Lists the wanted sessions that are within a selection, in one transaction."""

    def __init__(
        self, db: Transaction, engine: Engine, selection: Selection, wanted: SessionFilter
    ) -> None:
        self._db = db
        self._engine = engine
        self._selection = selection
        self._wanted = wanted
        if selection.session:
            self._wanted = wanted.where(Clause(f"s.id IN ({FAMILY})", (selection.session,)))

    def within(self, order: str, limit: int | None) -> Iterator[listing.Match]:
        """Yield the first sessions in this order."""
        selection, wanted = self._selection, self._wanted
        if order in _SUMS:
            total = self._from_calls(_SUMS[order], selection)
            wanted = wanted._replace(rank=Clause(f"coalesce(({total.sql}), -1)", total.parameters))
        # A session is within the selection either by its calls, or by its labels and activity.
        by_calls = wanted.where(self._has_calls(selection))
        if needs_a_call(selection):
            return self._merged([by_calls], limit)
        by_activity = wanted._replace(labels=selection.labels).where(self._was_active())
        if not selection.labels:
            # All that were active are found already, so their calls need not be looked at.
            by_calls = wanted.where(self._was_active().negated(), self._has_calls(selection))
        return self._merged([by_activity, by_calls], limit)

    def count_outside(self) -> int:
        """Count the sessions that only the range of time keeps out."""
        selection, wanted = self._selection, self._wanted
        if not (selection.since or selection.until):
            return 0
        no_calls_in_range = self._has_calls(selection).negated()
        filters = []
        if not needs_a_call(selection):
            labelled = wanted._replace(labels=selection.labels)
            filters.append(labelled.where(self._was_active().negated(), no_calls_in_range))
        if needs_a_call(selection) or selection.labels:
            any_time = replace(selection, since=None, until=None)
            filters.append(wanted.where(no_calls_in_range, self._has_calls(any_time)))
        return sum(1 for _ in self._merged(filters, MOST_COUNTED_OUTSIDE))

    def line(self, match: listing.Match) -> SessionUsage:
        sums = self._from_calls(sum_columns(self._db), self._selection, session="?")
        row = self._db.execute(sums.sql, (match.row.id, *sums.parameters)).fetchone()
        return SessionUsage(heading_of(self._db, match), tally_of(row))

    def _merged(
        self, filters: Sequence[SessionFilter], limit: int | None
    ) -> Iterator[listing.Match]:
        """Yield the first sessions that pass any of the filters, each of them once."""
        if also := _ALSO_FINDS.get(self._wanted.status):
            filters = [*filters, *(each._replace(status=also) for each in filters)]
        lists = [listing.matches(self._engine, each, limit, None, self._db) for each in filters]
        merged = heapq.merge(*lists, key=lambda match: match.row.place, reverse=True)
        distinct = (next(same) for _, same in groupby(merged, lambda match: match.row.id))
        return islice(distinct, limit)

    def _was_active(self) -> Clause:
        return Clause("s.updated_at BETWEEN ? AND ?", first_and_last_ms(self._selection))

    def _has_calls(self, selection: Selection) -> Clause:
        calls = self._from_calls("1", selection)
        found = f"({calls.sql} LIMIT 1) IS NOT NULL"
        if selection.since is None:
            return Clause(found, calls.parameters)
        # No call starts after its session's last entry, unless it is that of a sub-agent at work.
        may_have = "(s.updated_at >= ? OR s.phase = 'tools')"
        return Clause(f"{may_have} AND {found}", (to_ms(selection.since), *calls.parameters))

    def _from_calls(self, columns: str, selection: Selection, session: str = "s.id") -> Clause:
        """Return a query of the selected calls that count towards one session."""
        condition, parameters = where(self._db, replace(selection, session=None))
        query = _OWN_CALLS if selection.session else _FAMILY_CALLS
        sql = query.format(columns=columns, session=session, condition=condition)
        return Clause(sql, tuple(parameters))
