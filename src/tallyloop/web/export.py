"""The download of the selected calls as CSV."""

import re
from datetime import datetime, time, timedelta
from urllib.parse import quote

from aiohttp import web

from tallyloop import TallyloopError, reports
from tallyloop.web.filters import Filters
from tallyloop.web.pages import Site

_MAX_NAME_BYTES = 200  # File systems take 255, and a browser may add a number.


class Export:
    """The request handler for `/export.csv`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store

    def routes(self) -> list[web.RouteDef]:
        """Returns these pages' routes."""
        return [
            web.get("/export.csv", self.export, allow_head=False),
        ]

    async def export(self, request: web.Request) -> web.StreamResponse:
        """Streams CSV: the groups if the URL has `by`, and otherwise the calls."""
        filters = Filters(request, self._site.tz, ("by",))
        by = filters.all("by")
        pieces = reports.csv_text(self._store, filters.selection, by, calls=not by)
        # The first piece is read before any header is sent, while an error can still be a page.
        first_piece = await anext(pieces)
        name = _file_name(filters)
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


def _file_name(filters: Filters) -> str:
    """Returns a name that says what the file has, in letters, digits, hyphens and underscores.

    An example is "tallyloop-calls_2026-11-01_to_2026-11-30_America-New_York_customer-acme.csv".
    """
    selection = filters.selection
    by = [name.removeprefix("label:") for name in filters.all("by")]
    parts = [f"tallyloop-usage-by-{'-'.join(by)}" if by else "tallyloop-calls"]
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
    """Writes one end of a range. At midnight, that is the first or the last day within it."""
    if moment.time() != time():
        return f"{moment:%Y-%m-%dT%H%M}"
    if end:
        moment -= timedelta(days=1)
    return f"{moment:%Y-%m-%d}"
