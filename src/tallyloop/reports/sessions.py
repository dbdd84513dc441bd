"""Ranks the sessions that have calls, and says what identifies a session in a list."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import Value
from tallyloop.core.state import Phase
from tallyloop.reports.forks import fork_source
from tallyloop.reports.selection import Selection
from tallyloop.reports.sql import checked_selection, session_column, sum_columns, tally_of, where
from tallyloop.reports.tally import Tally
from tallyloop.store import Store
from tallyloop.store.endings import SessionEnding
from tallyloop.store.indexing import listing
from tallyloop.store.sql import Transaction, from_ms
from tallyloop.store.store import engine_of, read_internal

_ORDER_BY = {
    "tokens": "sum(input_tokens + output_tokens) DESC",
    "cost": "sum(cost) DESC NULLS LAST",
    "recent": "max(started_at) DESC",
}
_LATEST_CALLS = 5000


class SessionHeading(Value, frozen=True):
    """What identifies a session to a person who is reading a list.

    Attributes:
        id: The session's id.
        status: The value of its `Phase`, except during a run. It is then "running" if a live
            process holds the session, and "interrupted" if none does.
        title: The start of the first input in its history, on one line, or empty if it has none.
        parent: The id of the session that it is a sub-agent of, or None.
        updated_at: When it last changed, in UTC.
        ending: How its last run really ended, and why.
        forked_from: The id of the session that it is a fork of, or None.
    """

    id: str
    status: str
    title: str
    parent: str | None
    updated_at: datetime
    ending: SessionEnding = SessionEnding()
    forked_from: str | None = None


class SessionUsage(Value, frozen=True):
    """One line in a list of sessions.

    Attributes:
        heading: Which session it is.
        tally: The sum of its selected calls. Those of its sub-agents are included, unless the
            selection names a session, in which case each sub-agent has a line of its own.
    """

    heading: SessionHeading
    tally: Tally


async def ranked_sessions(
    store: Store,
    selection: Selection | None = None,
    *,
    order: Literal["tokens", "cost", "recent"] = "tokens",
    limit: int,
    offset: int = 0,
) -> list[SessionUsage]:
    """Return one page of the sessions that have selected calls, each with the sum of those calls.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.
        order: Which comes first: the most tokens, the highest cost, or the most recent call.
        limit: How many sessions to return at most.
        offset: How many to pass over first.

    Raises:
        ConfigError: `order` is not one of the three.
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    if order not in _ORDER_BY:
        raise ConfigError(f"There is no order {order!r}. Choose from {', '.join(_ORDER_BY)}.")
    selected = await checked_selection(store, selection)

    def query(db: Transaction) -> list[SessionUsage]:
        condition, parameters = where(db, selected)
        rows = db.execute(
            f"SELECT {session_column(selected)}, {sum_columns(db)} FROM ledger WHERE {condition} "
            f"GROUP BY 1 ORDER BY {_ORDER_BY[order]}, 1 LIMIT ? OFFSET ?",
            (*parameters, limit, offset),
        ).fetchall()
        return [SessionUsage(_read_heading(store, db, row[0]), tally_of(row[1:])) for row in rows]

    return await read_internal(store, query)


async def latest_sessions(
    store: Store, selection: Selection | None = None, *, limit: int
) -> list[SessionUsage]:
    """Return the sessions that made the latest of the selected calls, the most recent first.

    This is a quicker `ranked_sessions(order="recent")` for a large ledger. It looks for sessions
    only among the last 5,000 selected calls, though each sum still covers the whole selection.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.
        limit: How many sessions to return at most.

    Raises:
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    selected = await checked_selection(store, selection)

    def query(db: Transaction) -> list[SessionUsage]:
        condition, parameters = where(db, selected)
        column = session_column(selected)
        latest = db.execute(
            f"SELECT id FROM (SELECT {column} AS id, started_at FROM ledger WHERE {condition} "
            "ORDER BY started_at DESC LIMIT ?) AS calls "
            "GROUP BY id ORDER BY max(started_at) DESC, id LIMIT ?",
            (*parameters, _LATEST_CALLS, limit),
        ).fetchall()
        usages = []
        for (session,) in latest:
            in_family, family_parameters = where(db, Selection(session=session))
            sums = db.execute(
                f"SELECT {sum_columns(db)} FROM ledger "
                f"WHERE {in_family} AND {column} = ? AND {condition}",
                (*family_parameters, session, *parameters),
            ).fetchone()
            usages.append(SessionUsage(_read_heading(store, db, session), tally_of(sums)))
        return usages

    return await read_internal(store, query)


async def paused_sessions(store: Store, *, limit: int) -> tuple[int, list[SessionHeading]]:
    """Find the sessions that wait for somebody, such as for an approval. Sub-agents are left out.

    Args:
        store: The store to read.
        limit: How many headings to return at most. It must be 1 or more.

    Returns:
        How many such sessions there are, and the headings of those that have waited longest.

    Raises:
        StoreError: The store cannot be read.
    """

    def query(db: Transaction) -> tuple[int, list[SessionHeading]]:
        rows = db.execute(
            "SELECT id, count(*) OVER () FROM sessions WHERE phase = 'paused' AND parent IS NULL "
            "ORDER BY updated_at, id LIMIT ?",
            (limit,),
        ).fetchall()
        count = rows[0][1] if rows else 0
        return count, [_read_heading(store, db, session) for session, _ in rows]

    return await read_internal(store, query)


async def session_headings(store: Store, ids: Sequence[str]) -> dict[str, SessionHeading]:
    """Return the heading of each of these sessions, by id.

    An id that the store does not have gets the heading of an empty session.

    Raises:
        StoreError: The store cannot be read.
    """

    def query(db: Transaction) -> dict[str, SessionHeading]:
        return {session: _read_heading(store, db, session) for session in ids}

    return await read_internal(store, query)


def heading_of(db: Transaction, match: listing.Match) -> SessionHeading:
    """Return the heading of a session that the store's listing has found."""
    row = match.row
    return SessionHeading(
        id=row.id,
        status=match.status,
        title=match.title,
        parent=row.parent,
        updated_at=from_ms(row.updated_at),
        ending=match.ending,
        forked_from=fork_source(db, row.key),
    )


def _read_heading(store: Store, db: Transaction, session: str) -> SessionHeading:
    if match := listing.match_of(db, engine_of(store), session):
        return heading_of(db, match)
    return SessionHeading(session, str(Phase.READY), "", None, from_ms(0))
