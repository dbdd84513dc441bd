"""The SQL that the reports share, which selects rows of the ledger and adds them up."""

from collections.abc import Sequence
from typing import Any

from tallyloop.core.errors import ConfigError, UnknownSession
from tallyloop.core.usage import CallRow, Usage
from tallyloop.reports.periods import to_ms
from tallyloop.reports.selection import Selection
from tallyloop.reports.tally import Tally
from tallyloop.store import Database, Store
from tallyloop.store.accounting.ledger import (
    CALL_COLUMNS,
    FAMILY,
    billed_sums,
    call_row,
    select_list,
)
from tallyloop.store.schema import NEVER
from tallyloop.store.sql import Transaction
from tallyloop.store.store import read_internal

_TOKEN_COLUMNS = Usage.__struct_fields__
_ESTIMATED = "FILTER (WHERE source = 'estimate')"
_FAILED = "FILTER (WHERE status <> 'ok' AND status <> 'open')"
# A call re-sent the larger of the previous call's input and its own cached input, but no more than
# its own input.
_RESENT = (
    "CASE WHEN prior_input > input_tokens OR cache_read_tokens > input_tokens "
    "THEN input_tokens WHEN prior_input > cache_read_tokens THEN prior_input "
    "ELSE cache_read_tokens END"
)
# Only the first call of a run that a user started has a `run_status`.
_SUMS_BY_NAME = {
    "calls": "count(*)",
    "priced_calls": "count(cost)",
    "cost": "sum(cost)",
    **{name: f"sum({name})" for name in _TOKEN_COLUMNS},
    "resent_tokens": f"sum({_RESENT})",
    "tool_calls": "sum(tool_calls)",
    "runs": "count(run_status)",
    "runs_open": "count(*) FILTER (WHERE run_status = 'open')",
    "runs_succeeded": "count(*) FILTER (WHERE run_status = 'end_turn')",
    "failed_calls": f"count(*) {_FAILED}",
    "failed_tokens": f"sum(input_tokens + output_tokens) {_FAILED}",
    "failed_cost": f"sum(cost) {_FAILED}",
    "estimated_calls": f"count(*) {_ESTIMATED}",
    **{f"estimated_{name}": f"sum({name}) {_ESTIMATED}" for name in _TOKEN_COLUMNS},
}
_SUMS = ", ".join(_SUMS_BY_NAME.values())
SUM_NAMES = (*_SUMS_BY_NAME, "billed_calls", "billed_cost", "searches")


def sum_columns(db: Transaction) -> str:
    """Return the SQL that selects the sums of a tally."""
    return f"{_SUMS}, {billed_sums(db)}"


def input_and_cost_columns() -> str:
    """Return SQL like `sum_columns` that takes half the time, and gives zero for most sums.

    It keeps the calls, their input and their cost, with how many are estimated or unpriced.
    """
    kept = ("calls", "priced_calls", "cost", "input_tokens")
    kept_of_estimates = ("estimated_calls", "estimated_input_tokens")
    return ", ".join(
        _SUMS_BY_NAME[name] if name in (*kept, *kept_of_estimates) else "0" for name in SUM_NAMES
    )


def tally_of(columns: Sequence[Any]) -> Tally:
    """Make a tally from the `sum_columns`. In SQL, a sum of no rows is null."""
    sums = dict(zip(SUM_NAMES, columns, strict=True))
    return Tally(
        calls=sums["calls"],
        usage=Usage(*(sums[name] or 0 for name in _TOKEN_COLUMNS)),
        estimated_calls=sums["estimated_calls"],
        estimated_usage=Usage(*(sums[f"estimated_{name}"] or 0 for name in _TOKEN_COLUMNS)),
        unpriced_calls=sums["calls"] - sums["priced_calls"],
        cost=sums["cost"],
        resent_tokens=sums["resent_tokens"] or 0,
        tool_calls=sums["tool_calls"] or 0,
        messages=sums["runs"],
        runs_ended=sums["runs"] - sums["runs_open"],
        runs_succeeded=sums["runs_succeeded"],
        failed_calls=sums["failed_calls"],
        failed_tokens=sums["failed_tokens"] or 0,
        failed_cost=sums["failed_cost"],
        billed_calls=sums["billed_calls"],
        billed_cost=sums["billed_cost"] or 0,
        searches=sums["searches"] or 0,
    )


def where(db: Database, selection: Selection) -> tuple[str, list[Any]]:
    """Return a condition on the ledger, and its parameters. No user's text enters the SQL."""
    conditions: list[str] = []
    parameters: list[Any] = []

    def require(condition: str, *values: object) -> None:
        conditions.append(condition)
        parameters.extend(values)

    if selection.since:
        require("started_at >= ?", to_ms(selection.since))
    if selection.until:
        require("started_at < ?", to_ms(selection.until))
    if selection.model is not None:
        require("model = ?", selection.model)
    if selection.provider is not None:
        require("provider = ?", selection.provider)
    if selection.purpose is not None:
        require("purpose = ?", selection.purpose)
    if selection.session is not None:
        require(f"session IN ({FAMILY})", selection.session)
    for name, value in selection.labels.items():
        require(f"{db.label()} = ?", name, value)
    return " AND ".join(conditions) or "1 = 1", parameters


def read_calls(
    db: Transaction, selection: Selection, order_by: str, made_by: str | None = None
) -> list[CallRow]:
    """Return the selected rows. With `made_by`, return only that session's own."""
    condition, parameters = where(db, selection)
    if made_by is not None:
        condition, parameters = f"session = ? AND {condition}", [made_by, *parameters]
    rows = db.execute(
        f"SELECT {select_list(db, CALL_COLUMNS)} FROM ledger WHERE {condition} ORDER BY {order_by}",
        parameters,
    )
    return [call_row(dict(zip(CALL_COLUMNS, row, strict=True))) for row in rows]


def sessions_with_calls(selection: Selection, after: str, limit: int, db: Transaction) -> list[str]:
    """Return in order the next ids after `after` of the sessions that made a selected call."""
    condition, parameters = where(db, selection)
    query = f"SELECT DISTINCT session FROM ledger WHERE session > ? AND {condition} ORDER BY 1"
    rows = db.execute(f"{query} LIMIT {limit:d}", (after, *parameters))
    return [session for (session,) in rows]


def needs_a_call(selection: Selection) -> bool:
    """Say whether the selection names something that only a call has, such as a model."""
    return bool(selection.model or selection.provider or selection.purpose)


def first_and_last_ms(selection: Selection) -> tuple[int, int]:
    """Return the first and the last stored time that are within the selection's range."""
    first = to_ms(selection.since) if selection.since else 0
    last = to_ms(selection.until) - 1 if selection.until else NEVER
    return first, last


def session_column(selection: Selection) -> str:
    """Return the column to group sessions by.

    Sub-agents count towards their root, unless the report is about that one session.
    """
    return "session" if selection.session else "root_session"


def require_store(store: object) -> None:
    """Raise `ConfigError` if a report has been given a store's path, or anything but a store."""
    if not isinstance(store, Store):
        raise ConfigError("A report needs a Store. Open a path or a URL with open_store.")


async def checked_selection(store: Store, selection: Selection | None) -> Selection:
    """Return the selection, or one of every call, after checking that its session exists.

    A mistyped session is an error, whereas a mistyped model only gives an empty report.
    """
    require_store(store)
    selection = selection or Selection()
    if selection.session:
        query = "SELECT 1 FROM sessions WHERE id = ?"
        exists = await read_internal(
            store, lambda db: db.execute(query, (selection.session,)).fetchone()
        )
        if not exists:
            raise UnknownSession(
                f"There is no session {selection.session} in the store {store.name}. "
                "`tallyloop sessions` lists those that there are."
            )
    return selection
