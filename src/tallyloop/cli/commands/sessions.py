"""`tallyloop sessions`: list the sessions of a store."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import click

from tallyloop import SessionInfo
from tallyloop.cli.flags import db_option, json_option, session_labels_option
from tallyloop.cli.ledger_table import count_text
from tallyloop.cli.stores import open_to_read
from tallyloop.cli.tables import Column, numeric_columns, write_table
from tallyloop.cli.terminal import write_json
from tallyloop.frontend import excerpt, utc_text

_REASON_CHARS = 120  # The table is as wide as its longest row. JSON has the whole reason.
_COLUMNS = (
    Column("session"),
    Column("status"),
    Column("updated (UTC)"),
    *numeric_columns("calls", "tokens"),
    Column("first prompt", may_be_cut=True),
)


@click.command()
@click.option(
    "--all", "with_subagents", is_flag=True, help="With sub-agents, each under its parent."
)
@session_labels_option
@click.option(
    "--status",
    metavar="STATUS",
    help="running, interrupted, ready, paused, finished, failed or cancelled; or an ending: "
    "blocked, limit, max_tokens, refusal, other, decided, partly_decided, queued or not_started.",
)
@click.option("--search", metavar="TEXT", help="Only with this in the id, a prompt or a reply.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="At most this many.")
@click.option("--after", metavar="ID", help="Start after this session, the last of a page.")
@db_option
@json_option
def sessions(
    with_subagents: bool,
    labels: dict[str, str],
    status: str | None,
    search: str | None,
    limit: int | None,
    after: str | None,
    db: str | None,
    as_json: bool,
) -> None:
    """List sessions, the most recently active first."""
    listing = open_to_read(db).sessions(
        labels=labels,
        status=None if status is None else status.lower(),
        search=search,
        subagents=with_subagents,
        limit=limit,
        after=after,
    )
    infos = asyncio.run(listing)
    if limit is None and after is None:
        listed = list(_in_tree_order(infos))
    else:
        # A page keeps the store's order, so that the next one starts after its last line.
        listed = [(info, 0) for info in infos]
    if as_json:
        write_json([_session_json(info) for info, _ in listed], sys.stdout)
    else:
        write_table(_COLUMNS, [_session_cells(info, depth) for info, depth in listed], sys.stdout)


def _in_tree_order(infos: Sequence[SessionInfo]) -> Iterator[tuple[SessionInfo, int]]:
    """Yield each session with its depth, followed by its sub-agents."""
    ids = {info.id for info in infos}
    children = defaultdict(list)
    for info in infos:
        # A session whose parent is not listed goes at the top.
        parent = info.parent if info.parent in ids else None
        children[parent].append(info)

    def descendants(parent: str | None, depth: int) -> Iterator[tuple[SessionInfo, int]]:
        for info in children[parent]:
            yield info, depth
            yield from descendants(info.id, depth + 1)

    return descendants(None, 0)


def _session_cells(info: SessionInfo, depth: int) -> list[str]:
    totals = info.totals
    tokens = totals.usage.input_tokens + totals.usage.output_tokens
    reason = excerpt(info.ending.reason, _REASON_CHARS)
    return [
        "  " * depth + info.id,
        _status_text(info),
        f"{info.updated_at:%Y-%m-%d %H:%M}",
        f"{totals.calls:,}",
        count_text(tokens, estimated=totals.estimated_calls > 0),
        f"{info.title}  [{reason}]".lstrip() if reason else info.title,
    ]


def _status_text(info: SessionInfo) -> str:
    if info.ending.kind == info.status:
        return info.status
    return f"{info.status} ({info.ending.kind})"


def _session_json(info: SessionInfo) -> dict[str, Any]:
    return {
        "id": info.id,
        "parent": info.parent,
        "status": info.status,
        "ending": info.ending.kind,
        "reason": info.ending.reason,
        "created_at": utc_text(info.created_at),
        "updated_at": utc_text(info.updated_at),
        "title": info.title,
        "labels": info.labels,
        "usage": info.totals.as_dict(),
    }
