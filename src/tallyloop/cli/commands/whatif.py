"""`tallyloop whatif`: predict the tokens and the cost of recorded calls with other settings."""

import asyncio
import sys
from typing import TYPE_CHECKING, Any, Literal

import click

from tallyloop import ConfigError, Price, Totals
from tallyloop.cli.flags import db_option, json_option, renamed_filter_options
from tallyloop.cli.ledger_table import cost_text, count_text, total_cost_text
from tallyloop.cli.price_flag import price_from
from tallyloop.cli.stores import open_to_read
from tallyloop.cli.tables import Column, numeric_columns, write_table
from tallyloop.cli.terminal import write_json
from tallyloop.frontend import escape_controls

if TYPE_CHECKING:
    from tallyloop.reports import WhatIf

# These are the rows of the table, each with its field of `Usage`.
_COUNTS = {
    "input": "input_tokens",
    "cache read": "cache_read_tokens",
    "cache write": "cache_write_tokens",
    "output": "output_tokens",
}


def _parse_keep_results(text: str) -> int | Literal["all"]:
    if text.lower() == "all":
        return "all"
    if not (text.isascii() and text.isdigit()):
        raise ConfigError(f"Give a whole number, or all, not {text!r}.")
    return int(text)


@click.command()
@click.option("--model", metavar="SPEC", help="Another model, as PROVIDER:NAME. It needs no key.")
@click.option(
    "--tool-result-max-tokens",
    type=click.IntRange(min=0),
    metavar="N",
    help="Cap each tool result. 0 is no cap.",
)
@click.option(
    "--keep-results",
    type=_parse_keep_results,
    metavar="N",
    help="Clear all but the newest N tool results, when that pays. 'all' clears none.",
)
@click.option("--context-window", type=click.IntRange(min=1), metavar="N", help="Another window.")
@click.option(
    "--price",
    type=price_from,
    metavar="IN,OUT",
    help="USD per million tokens. Add ,cache_read=RATE and ,cache_write=RATE.",
)
@click.option(
    "--token-ratio", type=float, metavar="X", help="The other model's tokens per recorded token."
)
@click.option("--session", metavar="ID", help="Only this session, with its sub-agents.")
@renamed_filter_options
@db_option
@json_option
def whatif(
    model: str | None,
    tool_result_max_tokens: int | None,
    keep_results: int | Literal["all"] | None,
    context_window: int | None,
    price: Price | None,
    token_ratio: float | None,
    only_model: str | None,
    db: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """Predict the tokens and cost with other settings."""
    from tallyloop.reports import Selection, what_if

    selection = Selection.parse(model=only_model, **filters)
    report = asyncio.run(
        what_if(
            open_to_read(db),
            selection,
            model=model,
            tool_result_max_tokens=tool_result_max_tokens,
            keep_results=keep_results,
            context_window=context_window,
            price=price,
            token_ratio=token_ratio,
        )
    )
    if as_json:
        write_json(report.as_dict(), sys.stdout)
    else:
        _write_report(report)


def _write_report(report: "WhatIf") -> None:
    actual, predicted = report.actual, report.predicted
    calls = (actual.calls, predicted.calls)
    rows = [["calls", f"{actual.calls:,}", f"{predicted.calls:,}", _change_text(*calls)]]
    for heading, field in _COUNTS.items():
        before, after = getattr(actual.usage, field), getattr(predicted.usage, field)
        cells = [_count_cell(actual, field), _count_cell(predicted, field)]
        rows.append([heading, *cells, _change_text(before, after)])
    change = ""
    if report.saved_usd is not None:
        change = _change_text(actual.cost or 0, predicted.cost or 0)
    rows.append(["cost", _cost_cell(actual), _cost_cell(predicted), change])
    write_table([Column(""), *numeric_columns("actual", "predicted", "change")], rows, sys.stdout)
    print()
    if actual.estimated_calls or predicted.estimated_calls:
        print("~ marks an estimate.")
    for note in report.notes:
        print(escape_controls(note))


def _count_cell(totals: Totals, field: str) -> str:
    is_estimated = getattr(totals.estimated_usage, field) > 0
    return count_text(getattr(totals.usage, field), estimated=is_estimated)


def _cost_cell(totals: Totals) -> str:
    if totals.cost is None:
        return cost_text(None)
    return ("~" if totals.estimated_calls else "") + total_cost_text(totals)


def _change_text(before: int, after: int) -> str:
    if before == after or not before:
        return ""
    return f"{after / before - 1:+.1%}"
