"""Holds the dashboard's list, a session's page and `tallyloop sessions` against each other."""

import asyncio
import html
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import aiohttp
from click.testing import CliRunner

from tallyloop import SessionEnding, SessionInfo, Store, open_store
from tallyloop.cli.commands.sessions import sessions as sessions_command
from tallyloop.web import serving

_BADGE = re.compile(r'data-ending="(?P<kind>\w+)"\s*(?:title="(?P<reason>[^"]*)")?')


class _Situation(NamedTuple):
    """What makes two sessions alike, as far as their endings go."""

    kind: str
    last_record: str
    is_subagent: bool
    has_pending: bool


# Pages are slow beside a case, so each process of a campaign checks a situation until it passes.
_passed: set[_Situation] = set()


def disagreements(location: str) -> list[str]:
    """Return how the three differ on those of a store's sessions that are in a new situation."""
    situations = asyncio.run(_situations(open_store(location)))
    new = {id: situation for id, situation in situations.items() if situation not in _passed}
    if not new:
        return []
    printed = _printed(location)
    pages = asyncio.run(_pages(open_store(location), list(new)))
    if _printed(location) != printed:
        return []  # The lease of a frozen writer has run out meanwhile.
    problems = []
    for id, (listing, page) in pages.items():
        found = [f"{id}: {problem}" for problem in _differences(id, printed[id], listing, page)]
        if not found:
            _passed.add(new[id])
        problems += found
    return problems


async def _situations(store: Store) -> dict[str, _Situation]:
    async def situation_of(info: SessionInfo) -> _Situation:
        entries = await store.entries(info.id)
        last_record = type(entries[-1].record).__name__
        has_pending = bool(await store.pending(info.id))
        return _Situation(info.ending.kind, last_record, bool(info.parent), has_pending)

    async with store:
        # A session without a title has no record yet, and the dashboard may show its empty page.
        return {info.id: await situation_of(info) for info in await store.sessions() if info.title}


def _printed(location: str) -> dict[str, SessionEnding]:
    done = CliRunner().invoke(sessions_command, ["--db", location, "--all", "--json"])
    rows = json.loads(done.stdout)
    return {row["id"]: SessionEnding(row["ending"], row["reason"]) for row in rows}


async def _pages(store: Store, ids: list[str]) -> dict[str, tuple[str, str]]:
    """Return the HTML of a search for each session, and of its own page."""
    async with serving(store) as url, aiohttp.ClientSession(url) as client:

        async def get(path: str, **query: str) -> str:
            async with client.get(path, params=query) as response:
                return await response.text()

        return {id: (await get("/sessions", q=id), await get("/session", id=id)) for id in ids}


def _differences(id: str, printed: SessionEnding, listing: str, page: str) -> Iterator[str]:
    _, _, from_its_row = listing.partition(f'data-session="{html.escape(id)}"')
    for place, text in (("list", from_its_row), ("page", page)):
        badge = _BADGE.search(text)
        shown = badge and SessionEnding(badge["kind"], html.unescape(badge["reason"] or ""))
        if shown != printed:
            yield f"the {place} has {shown}, and the command {printed}"
    if printed.kind.endswith("decided") and "The run was interrupted</h2>" in page:
        yield "its page calls a decided run interrupted"
