"""Writes reports as CSV that a spreadsheet will show and never run."""

import csv
import io
import unicodedata
from collections.abc import AsyncIterator, Iterable, Sequence
from datetime import datetime, tzinfo
from typing import Any

from tallyloop.core import codec
from tallyloop.core.text import escape_controls
from tallyloop.core.usage import CallRow, Usage, utc_text
from tallyloop.reports import queries
from tallyloop.reports.finding import every_session
from tallyloop.reports.selection import Selection
from tallyloop.reports.sessions import SessionUsage
from tallyloop.store import Store

_TOKEN_COLUMNS = Usage.__struct_fields__
_SUM_COLUMNS = (
    "calls",
    *_TOKEN_COLUMNS,
    "cost_usd",
    "unpriced_calls",
    "estimated_calls",
    "estimated_input_tokens",
    "estimated_output_tokens",
    "resent_tokens",
    "messages",
    "tool_calls",
    "runs_ended",
    "runs_succeeded",
    "failed_calls",
    "failed_tokens",
    "failed_cost_usd",
    "billed_calls",
    "billed_cost_usd",
    "searches",
)
_CALL_COLUMNS = (
    "id",
    "started_at",
    "session",
    "parent_session",
    "root_session",
    "run",
    "provider",
    "model",
    "purpose",
    "attempt",
    "fallback",
    "status",
    "source",
    *_TOKEN_COLUMNS,
    "cost_usd",
    "duration_ms",
    "first_token_ms",
    "response_id",
    "error",
    "labels",
    "billed",
    "served_model",
    "service_tier",
    "speed",
    "agent",
    "searches",
    "started_at_local",
    "time_zone",
)
_SESSION_COLUMNS = (
    "session",
    *_SUM_COLUMNS,
    "parent_session",
    "status",
    "ending",
    "reason",
    "title",
    "updated_at",
    "updated_at_local",
    "time_zone",
)
_LINES_PER_PIECE = 500


async def csv_text(
    store: Store, selection: Selection | None = None, by: Sequence[str] = (), *, calls: bool = False
) -> AsyncIterator[str]:
    """Yield a report as CSV with a header, in pieces that can be written out as they come.

    There is a line for each call, a line for each group, or else one line for the total. Text that
    a spreadsheet would take for a formula gets a leading apostrophe. A call's start is given in UTC
    and in the selection's zone. Wherever there are local times, days or months, the last column
    names that zone.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.
        by: What to group by, as for `breakdown`.
        calls: Whether to list the calls themselves. If so, `by` is ignored.

    Raises:
        ConfigError: `by` is not valid. This is raised before the first piece.
        UnknownSession: The selection names a session that the store does not have. This too is
            raised before the first piece.
        StoreError: The store cannot be read.
    """
    selection = selection or Selection()
    if not calls:
        yield _to_csv(await _lines_of_sums(store, selection, by))
        return
    lines: list[Sequence[object]] = [_CALL_COLUMNS]
    async for row in queries.calls(store, selection):
        lines.append(_call_line(row, selection.zone))
        if len(lines) == _LINES_PER_PIECE:
            yield _to_csv(lines)
            lines = []
    yield _to_csv(lines)


async def sessions_csv_text(
    store: Store,
    selection: Selection | None = None,
    *,
    search: str | None = None,
    status: str | None = None,
) -> AsyncIterator[str]:
    """Yield as CSV all the sessions that `find_sessions` finds, oldest first, in pieces.

    A line has the columns of `csv_text` by session, and then the session's parent, status, ending,
    reason, title and last activity. Formulas are made harmless in the same way.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.
        search: Text that a session must contain, as for `find_sessions`.
        status: A status or the kind of an ending, likewise.

    Raises:
        ConfigError: `search` or `status` is not valid. This is raised before the first piece.
        UnknownSession: The selection names a session that the store does not have. This too is
            raised before the first piece.
        StoreError: The store cannot be read.
    """
    zone = (selection or Selection()).zone
    header: list[Sequence[object]] = [_SESSION_COLUMNS]
    async for batch in every_session(store, selection, search, status):
        if lines := header + [_session_line(usage, zone) for usage in batch]:
            yield _to_csv(lines)
        header = []


async def _lines_of_sums(
    store: Store, selection: Selection, by: Sequence[str]
) -> list[Sequence[object]]:
    """Return the header, and then a line for each group or else one for the total."""
    if by:
        report = await queries.breakdown(store, by, selection)
        columns = (*report.by, *_SUM_COLUMNS)
        if "day" in report.by or "month" in report.by:
            columns += ("time_zone",)
        sums = report.as_dicts()
    else:
        total = await queries.total(store, selection)
        columns = _SUM_COLUMNS
        sums = [total.as_dict()]
    lines: list[Sequence[object]] = [columns]
    for fields in sums:
        fields |= _estimated_counts(fields) | {"time_zone": str(selection.zone)}
        lines.append([fields[name] for name in columns])
    return lines


def _call_line(row: CallRow, zone: tzinfo) -> list[object]:
    fields = row.as_dict() | {
        "labels": codec.dumps(row.labels).decode(),
        "billed": "true" if row.billed else "false",
        "started_at_local": _local_text(row.started_at, zone),
        "time_zone": str(zone),
    }
    return [fields[name] for name in _CALL_COLUMNS]


def _local_text(moment: datetime, zone: tzinfo) -> str:
    return moment.astimezone(zone).isoformat(timespec="milliseconds")


def _session_line(usage: SessionUsage, zone: tzinfo) -> list[object]:
    heading, fields = usage.heading, usage.tally.as_dict()
    fields |= _estimated_counts(fields) | {
        "session": heading.id,
        "parent_session": heading.parent,
        "status": heading.status,
        "ending": heading.ending.kind,
        "reason": heading.ending.reason,
        "title": heading.title,
        "updated_at": utc_text(heading.updated_at),
        "updated_at_local": _local_text(heading.updated_at, zone),
        "time_zone": str(zone),
    }
    return [fields[name] for name in _SESSION_COLUMNS]


def _estimated_counts(sums: dict[str, Any]) -> dict[str, Any]:
    """Give each count of a tally's `estimated_usage` a column of its own."""
    return {f"estimated_{name}": count for name, count in sums["estimated_usage"].items()}


def _to_csv(lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_safe_cell, line) for line in lines)
    return text.getvalue()


def _safe_cell(value: object) -> object:
    """Stop a spreadsheet from running a label or a name, which may come from anyone, as a formula.

    A leading apostrophe marks a cell as text. Normalising first catches full-width signs too.
    """
    if not isinstance(value, str):
        return value
    text = escape_controls(value)
    is_formula = unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if is_formula else text
