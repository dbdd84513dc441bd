"""The `ledger` table, which has one row for each model call.

A row is written in the same transaction as the journal records that open and close its call, so
the two always agree. A session's family is that session and all the sub-agents beneath it.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from tallyloop.core import codec
from tallyloop.core.records import CallClosed, CallOpened, Record
from tallyloop.core.usage import CallRow, Totals, Usage
from tallyloop.store.accounting.run_columns import Commit
from tallyloop.store.sql import Database, Transaction, from_ms, placeholders, select_in, to_ms

_TOKEN_COLUMNS = Usage.__struct_fields__
# The fields of `CallRow` that are stored with no conversion.
_PLAIN_COLUMNS = (
    "id",
    "session",
    "parent_session",
    "run",
    "provider",
    "model",
    "purpose",
    "attempt",
    "fallback",
    "context_window",
    "cost",
    "agent",
)
_CONVERTED_COLUMNS = ("root_session", "started_at", "labels", "status", "source")
_OPENING_COLUMNS = (*_PLAIN_COLUMNS, *_CONVERTED_COLUMNS, *_TOKEN_COLUMNS)
_CLOSING_COLUMNS = ("duration_ms", "first_token_ms", "response_id", "error", "raw_usage")
_BILLING_COLUMNS = ("billed", "served_model", "service_tier", "speed", "searches")
# Format 1 lacks these columns, and is read as if every row had these values.
_FORMAT_1_VALUES = dict.fromkeys((*_BILLING_COLUMNS, "agent"), "NULL") | {
    "billed": "0",
    "searches": "0",
}
# The columns that `call_row` needs.
CALL_COLUMNS = (*_OPENING_COLUMNS, *_CLOSING_COLUMNS, *_BILLING_COLUMNS)
ALL_COLUMNS = (*CALL_COLUMNS, "prior_input", "tool_calls", "run_status")

_plain_values = attrgetter(*_PLAIN_COLUMNS)


def _upsert(columns: Sequence[str]) -> str:
    updated = [name for name in columns if name != "id"]
    new_values = ", ".join(f"excluded.{name}" for name in updated)
    return (
        f"INSERT INTO ledger ({', '.join(columns)}) VALUES ({placeholders(columns)}) "
        f"ON CONFLICT (id) DO UPDATE SET ({', '.join(updated)}) = ({new_values})"
    )


def _update(columns: Sequence[str]) -> str:
    return f"UPDATE ledger SET ({', '.join(columns)}) = ({placeholders(columns)}) WHERE id = ?"


# This is an upsert because a deferred call opens again under its id, perhaps for another model.
_OPEN_ROW = _upsert((*_OPENING_COLUMNS, "prior_input", "run_status"))
_CLOSE_ROW = _update(
    (
        "status",
        "source",
        "cost",
        *_CLOSING_COLUMNS,
        *_BILLING_COLUMNS,
        *_TOKEN_COLUMNS,
        "tool_calls",
    )
)
_TOKEN_SUMS = ", ".join(f"sum({name})" for name in _TOKEN_COLUMNS)
# Selects the ids of a session's family. Its one placeholder is that session's id.
FAMILY = (
    "WITH RECURSIVE family (id) AS (SELECT id FROM sessions WHERE id = ? "
    "UNION SELECT s.id FROM sessions s JOIN family f ON s.parent = f.id) SELECT id FROM family"
)


def apply(db: Database, record: Record, commit: Commit) -> Record:
    """Apply one journal record to the ledger.

    Returns:
        The record to store in the journal. It lacks the provider's own usage object, which is
        kept only in the ledger.
    """
    # This runs for every record, and `isinstance` is slow on msgspec's classes.
    if type(record) is CallOpened:
        _open_row(db, record.row, commit)
    elif type(record) is CallClosed:
        _close_row(db, record, commit)
        return replace(record, closing=replace(record.closing, raw_usage=None))
    else:
        commit.update_run_status(db, record)
    return record


def _open_row(db: Database, row: CallRow, commit: Commit) -> None:
    values = (
        *_plain_values(row),
        row.root_session or row.session,
        to_ms(row.started_at),
        _json(row.labels),
        str(row.status),
        str(row.source),
        *astuple(row.usage),
        commit.prior_input(row),
        commit.run_status(row),
    )
    db.execute(_OPEN_ROW, values)


def _close_row(db: Database, record: CallClosed, commit: Commit) -> None:
    closing = record.closing
    values = (
        str(closing.status),
        str(closing.source),
        closing.cost,
        closing.duration_ms,
        closing.first_token_ms,
        closing.response_id,
        closing.error,
        _json(closing.raw_usage) if closing.raw_usage else None,
        int(closing.billed),
        closing.served_model,
        closing.service_tier,
        closing.speed,
        closing.searches,
        *astuple(closing.usage),
        commit.tool_calls(),
        record.call,
    )
    db.execute(_CLOSE_ROW, values)


def select_list(db: Transaction, columns: Sequence[str]) -> str:
    """Return the SQL that selects these columns from a ledger of any format."""
    if db.format > 1:
        return ", ".join(columns)
    return ", ".join(_FORMAT_1_VALUES.get(name, name) for name in columns)


def billed_sums(db: Transaction) -> str:
    """Return the SQL that selects the billed rows' number and cost, and then all the searches."""
    if db.format > 1:
        billed = "FILTER (WHERE billed = 1)"
        return f"count(*) {billed}, sum(cost) {billed}, sum(searches)"
    return "0, 0, 0"


def _sums(db: Transaction) -> str:
    """Return the columns that `_add_up` takes, for rows that are grouped by `estimated`."""
    return (
        f"count(*), count(*) - count(cost), sum(cost), {billed_sums(db)}, {_TOKEN_SUMS}, "
        "source = 'estimate' AS estimated"
    )


def rows(db: Transaction, session: str | None, *, own: bool = True) -> list[CallRow]:
    """Return the rows of a session, of its family if not `own`, or with no session, all rows."""
    return [call_row(fields) for fields in _select(db, CALL_COLUMNS, session, own)]


def sessions_with_open_rows(db: Database, session: str) -> list[str]:
    """Return the ids of the sessions in a family that have a row that is still open."""
    query = f"SELECT session FROM ledger WHERE status = 'open' AND session IN ({FAMILY})"
    return [id for (id,) in db.execute(query, (session,)).fetchall()]


def export_rows(db: Transaction, session: str, *, own: bool) -> list[dict[str, Any]]:
    """Return rows with every column as it is stored, for `import_rows` to write elsewhere."""
    return list(_select(db, ALL_COLUMNS, session, own))


def import_rows(db: Transaction, exported: Sequence[dict[str, Any]]) -> None:
    """Insert or replace rows, each of which has the keys of `ALL_COLUMNS` in that order."""
    db.executemany(_upsert(ALL_COLUMNS), [tuple(fields.values()) for fields in exported])


def _select(
    db: Transaction, columns: Sequence[str], session: str | None, own: bool
) -> Iterator[dict[str, Any]]:
    where, parameters = _where(session, own)
    # A copy keeps the order in which rows were written within a family, but not between families.
    order = "started_at, root_session, rowid"
    query = f"SELECT {select_list(db, columns)} FROM ledger {where} ORDER BY {order}"
    return (dict(zip(columns, row, strict=True)) for row in db.execute(query, parameters))


def totals(db: Transaction, session: str | None, *, own: bool = True) -> Totals:
    """Add up the rows that `rows` would return."""
    where, parameters = _where(session, own)
    query = f"SELECT {_sums(db)} FROM ledger {where} GROUP BY estimated"
    return _add_up(db.execute(query, parameters).fetchall())


def family_totals(db: Transaction, sessions: Sequence[str]) -> dict[str, Totals]:
    """Return the totals of each of these sessions' families."""
    parents: dict[str, str | None] = dict.fromkeys(sessions)
    generation = sessions
    while generation:
        query = "SELECT id, parent FROM sessions WHERE parent IN ({})"
        children = dict(select_in(db, query, generation))
        generation = [child for child in children if child not in parents]
        parents.update(children)
    groups: dict[str, list[Sequence[Any]]] = {session: [] for session in parents}
    query = f"SELECT session, {_sums(db)} FROM ledger WHERE session IN ({{}}) GROUP BY 1, estimated"
    for session, *group in select_in(db, query, list(parents)):
        # The group counts for each ancestor too. In a damaged store, parents may form a cycle.
        counted = set()
        while session in groups and session not in counted:
            groups[session].append(group)
            counted.add(session)
            session = parents[session]
    return {session: _add_up(groups[session]) for session in sessions}


def labels_and_start(db: Database, call: str) -> tuple[dict[str, str], int]:
    """Return a call's labels, and when it started in Unix milliseconds."""
    row = db.execute("SELECT labels, started_at FROM ledger WHERE id = ?", (call,)).fetchone()
    if row is None:
        return {}, 0
    labels, started_at = row
    return codec.loads(labels.encode(), codec.ANY), started_at


def _add_up(groups: Sequence[Sequence[Any]]) -> Totals:
    calls = estimated_calls = unpriced_calls = billed_calls = billed_cost = searches = 0
    usage = estimated_usage = Usage()
    costs = []
    for count, unpriced, cost, billed, cost_of_billed, searched, *tokens, is_estimated in groups:
        calls += count
        unpriced_calls += unpriced
        billed_calls += billed
        billed_cost += cost_of_billed or 0
        searches += searched
        usage += Usage(*tokens)
        if is_estimated:
            estimated_calls += count
            estimated_usage += Usage(*tokens)
        if cost is not None:
            costs.append(cost)
    return Totals(
        calls=calls,
        usage=usage,
        estimated_calls=estimated_calls,
        estimated_usage=estimated_usage,
        unpriced_calls=unpriced_calls,
        cost=sum(costs) if costs else None,
        billed_calls=billed_calls,
        billed_cost=billed_cost,
        searches=searches,
    )


def _where(session: str | None, own: bool) -> tuple[str, tuple[str, ...]]:
    if session is None:
        return "", ()
    if own:
        return "WHERE session = ?", (session,)
    return f"WHERE session IN ({FAMILY})", (session,)


def call_row(fields: dict[str, Any]) -> CallRow:
    """Make a `CallRow` from the stored values of `CALL_COLUMNS`. This changes `fields`."""
    fields["usage"] = {name: fields.pop(name) for name in _TOKEN_COLUMNS}
    fields["started_at"] = from_ms(fields["started_at"])
    fields["billed"] = msgspec.convert(fields["billed"], bool, strict=False)
    for name in ("labels", "raw_usage"):
        if fields[name]:
            fields[name] = codec.loads(fields[name].encode(), codec.ANY)
    return msgspec.convert(fields, CallRow)


def _json(value: object) -> str:
    return codec.dumps(value).decode()
