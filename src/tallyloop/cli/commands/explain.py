"""`tallyloop explain`: rank what caused the input tokens of one session, or of all."""

import asyncio
import heapq
import sys
from typing import TYPE_CHECKING, Any

import click

from tallyloop.cli.flags import db_option, filter_options, json_option
from tallyloop.cli.ledger_table import count_text, write_caveats
from tallyloop.cli.stores import open_to_read
from tallyloop.cli.tables import Column, numeric_columns, write_table
from tallyloop.cli.terminal import write_json
from tallyloop.frontend import escape_invisible, excerpt

if TYPE_CHECKING:
    from tallyloop.reports import Explanation, ToolReport

_SHARES_ARE_ESTIMATES = "Shares are estimates, scaled to each call's reported input."
_CAUSE_COLUMNS = (
    Column("cause"),
    Column("#", numeric=True),
    Column("about", may_be_cut=True),
    *numeric_columns("calls", "input", "share", "cost"),
)
_TOOL_COLUMNS = (
    Column("tool", may_be_cut=True),
    *numeric_columns("results", "input", "share", "cost"),
)


@click.command()
@click.argument("session", metavar="[ID]", required=False)
@click.option("--top", type=click.IntRange(min=1), default=15, metavar="N", help="Default: 15.")
@click.option("--read-all", is_flag=True, help="With no ID: read every session, never a sample.")
@filter_options
@db_option
@json_option
def explain(
    session: str | None, top: int, read_all: bool, db: str | None, as_json: bool, **filters: Any
) -> None:
    """Rank what caused a session's tokens. With no ID, rank the tools of all sessions.

    The filters are for that second form.
    """
    from tallyloop.reports import Selection, by_tool
    from tallyloop.reports import explain as explain_session

    given = [name for name, value in filters.items() if value]
    if session is not None and given:
        flag = "label" if given[0] == "labels" else given[0]
        raise click.UsageError(f"A session is explained whole. Leave out --{flag}, or the ID.")
    selection = Selection.parse(**filters)
    store = open_to_read(db)
    if session is None:
        report = asyncio.run(by_tool(store, selection, sample=not read_all))
        if as_json:
            write_json(report.as_dict(), sys.stdout)
        else:
            _write_tools(report, top)
    else:
        explanation = asyncio.run(explain_session(store, session))
        if as_json:
            write_json(explanation.as_dict(), sys.stdout)
        else:
            _write_session(explanation, top)


def _write_session(explanation: "Explanation", top: int) -> None:
    from tallyloop.reports import format_cost, format_count, format_percent

    totals = explanation.totals
    all_input = totals.usage.input_tokens
    print(
        f"{format_count(totals.calls, 'call')} took {all_input:,} input and "
        f"{totals.usage.output_tokens:,} output tokens."
    )
    if not all_input:
        return
    resent = format_percent(explanation.resent_tokens, all_input)
    cached = format_percent(totals.usage.cache_read_tokens, all_input)
    print(f"{resent} of the input had been sent before, and {cached} came from a cache.\n")
    _write_causes(explanation, top)
    print(_SHARES_ARE_ESTIMATES)
    write_caveats(totals, sys.stdout)

    lost = explanation.lost
    if lost.calls:
        lost_tokens = lost.usage.input_tokens + lost.usage.output_tokens
        tokens = count_text(lost_tokens, estimated=lost.estimated_calls > 0)
        cost = f" ({format_cost(lost.cost)})" if lost.cost else ""
        print(f"Lost to {format_count(lost.calls, 'failed call')}: {tokens} tokens{cost}.")
    if explanation.avoided_tokens:
        print(f"Avoided by cuts and compaction: ~{explanation.avoided_tokens:,} input tokens.")
    if explanation.cache_misses:
        _write_cache_misses(explanation, top)


def _write_cache_misses(explanation: "Explanation", top: int) -> None:
    """Lists the `top` misses that lost the most tokens, in the order of their calls."""
    from tallyloop.reports import format_cost, format_count

    def loss(tokens: int, cost: int | None) -> str:
        return f"~{tokens:,} tokens" + (f", ~{format_cost(cost)}" if cost else "")

    misses = explanation.cache_misses
    total = loss(sum(miss.tokens for miss in misses), explanation.cache_miss_cost)
    print(f"\n{format_count(len(misses), 'call')} missed the prompt cache ({total}).")
    largest = {miss.call for miss in heapq.nlargest(top, misses, key=lambda miss: miss.tokens)}
    for number, step in enumerate(explanation.steps, 1):
        if (miss := step.cache_miss) and miss.call in largest:
            whose = "" if miss.session == explanation.session else ", a sub-agent's"
            detail = escape_invisible(miss.detail)
            print(f"  Call {number}{whose} ({loss(miss.tokens, miss.cost)}): {detail}")
    if len(misses) > top:
        print(f"  There are {len(misses) - top:,} smaller ones. Raise --top, or use --json.")


def _write_causes(explanation: "Explanation", top: int) -> None:
    from tallyloop.reports import format_cost, format_percent

    totals = explanation.totals
    all_input = totals.usage.input_tokens

    def figures(tokens: int, cost: int | None) -> list[str]:
        return [f"{tokens:,}", format_percent(tokens, all_input), format_cost(cost)]

    ranking = explanation.ranking(top)
    rows = []
    for share in ranking.shares:
        about = share.excerpt
        if share.session != explanation.session:
            about = f"(sub-agent) {about}"
        index = "" if share.index is None else str(share.index)
        description = [share.title, index, excerpt(about, 48), f"{share.calls:,}"]
        rows.append(description + figures(share.input_tokens, share.cost))
    rest, output = ranking.rest, ranking.output
    if rest.count:
        rows.append([f"{rest.count:,} more", "", "", "", *figures(rest.input_tokens, rest.cost)])
    if output:
        rows.append([output.title, "", "", f"{output.calls:,}", "", "", format_cost(output.cost)])
    footer = ["total", "", "", f"{totals.calls:,}", *figures(all_input, totals.cost)]
    write_table(_CAUSE_COLUMNS, rows, sys.stdout, footer)


def _write_tools(report: "ToolReport", top: int) -> None:
    from tallyloop.reports import format_cost, format_count, format_percent

    all_input = report.total.usage.input_tokens

    def row(name: str, tokens: int, results: str = "", cost: str = "") -> list[str]:
        return [name, results, f"{tokens:,}", format_percent(tokens, all_input), cost]

    shown, rest = report.tools[:top], report.tools[top:]
    rows = [
        row(share.tool, share.input_tokens, f"{share.results:,}", format_cost(share.cost))
        for share in shown
    ]
    if rest:
        rows.append(row(f"({len(rest):,} more)", sum(share.input_tokens for share in rest)))
    rows.append(row("(prompts, messages and replies)", report.other_tokens))
    footer = row("total", all_input, cost=format_cost(report.total.cost))
    write_table(_TOOL_COLUMNS, rows, sys.stdout, footer)
    print(_SHARES_ARE_ESTIMATES)
    if report.sampled:
        sessions_read = format_count(report.sessions, "session")
        print(
            f"These are scaled up from a sample of {sessions_read}, chosen by cost and by tokens. "
            "--read-all reads every session."
        )
    write_caveats(report.total, sys.stdout)
