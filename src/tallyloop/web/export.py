"""The downloads of the selected calls, and of the list of sessions, as CSV."""

import re
from collections.abc import AsyncIterator
from datetime import datetime, time, timedelta
from urllib.parse import quote

from aiohttp import web

from tallyloop import TallyloopError, reports
from tallyloop.web.filters import Filters
from tallyloop.web.pages import Site

_MAX_NAME_BYTES = 200  # File systems take 255, and a browser may add a number.
_SEARCH_CHARS_IN_NAME = 30


class Export:
    """The request handlers for `/export.csv` and `/sessions.csv`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store

    def routes(self) -> list[web.RouteDef]:
        """Return these pages' routes."""
        return [
            web.get("/export.csv", self.export, allow_head=False),
            web.get("/sessions.csv", self.sessions, allow_head=False),
        ]

    async def export(self, request: web.Request) -> web.StreamResponse:
        """Stream CSV: the groups if the URL has `by`, and otherwise the calls."""
        filters = Filters(request, self._site.tz, ("by",))
        by = filters.all("by")
        pieces = reports.csv_text(self._store, filters.selection, by, calls=not by)
        subject = "calls"
        if by:
            subject = "usage-by-" + "-".join(name.removeprefix("label:") for name in by)
        return await _download(request, _file_name(subject, filters), pieces)

    async def sessions(self, request: web.Request) -> web.StreamResponse:
        """Stream CSV of the sessions that every page of `/sessions` lists."""
        filters = Filters(request, self._site.tz, ("q", "status"))
        search, status = filters["q"], filters["status"].lower()
        pieces = reports.sessions_csv_text(
            self._store, filters.selection, search=search, status=status or None
        )
        subject = "sessions"
        if status:
            subject += f"-{status}"
        if search:
            subject += f"-matching-{search[:_SEARCH_CHARS_IN_NAME]}"
        return await _download(request, _file_name(subject, filters), pieces)


async def _download(
    request: web.Request, name: str, pieces: AsyncIterator[str]
) -> web.StreamResponse:
    # The first piece is read before any header is sent, while an error can still be a page.
    first_piece = await anext(pieces)
    ascii_name = re.sub(r"[^ -~]+", "-", name)
    disposition = f'attachment; filename="{ascii_name}"'
    if name != ascii_name:
        disposition += f"; filename*=UTF-8''{quote(name)}"
    response = web.StreamResponse(
        headers={"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": disposition}
    )
    await response.prepare(request)
    try:
        await response.write(first_piece.encode())
        async for piece in pieces:
            await response.write(piece.encode())
    except (ConnectionError, TallyloopError):
        # Ending the response normally would let half a file pass for the whole.
        if request.transport:
            request.transport.abort()
    return response


def _file_name(subject: str, filters: Filters) -> str:
    """Return a name that says what the file has, in letters, digits, hyphens and underscores.

    An example is "tallyloop-calls_2026-11-01_to_2026-11-30_America-New_York_customer-acme.csv".
    """
    selection = filters.selection
    parts = [f"tallyloop-{subject}"]
    if selection.since:
        parts.append(_time_text(selection.since.astimezone(selection.zone), end=False))
    if selection.since or selection.until:
        until = selection.until or datetime.now(selection.zone)
        parts += ["to", _time_text(until.astimezone(selection.zone), end=True)]
    else:
        parts.append("all-time")
    parts.append(str(selection.zone).replace("+", "-plus-"))
    for name, value in filters.chosen:
        parts.append(value if name == "label" else f"{name}-{value}")
    stem = "_".join(re.sub(r"\W+", "-", part).strip("-") for part in parts)
    return stem.encode()[:_MAX_NAME_BYTES].decode(errors="ignore") + ".csv"


def _time_text(moment: datetime, *, end: bool) -> str:
    """Write one end of a range. At midnight, that is the first or the last day within it."""
    if moment.time() != time():
        return f"{moment:%Y-%m-%dT%H%M}"
    if end:
        moment -= timedelta(days=1)
    return f"{moment:%Y-%m-%d}"
