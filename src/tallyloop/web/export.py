"""The download of the selected calls as CSV."""

from aiohttp import web

from tallyloop import TallyloopError, reports
from tallyloop.web.filters import Filters
from tallyloop.web.pages import Site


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
        filename = "tallyloop-usage.csv" if by else "tallyloop-calls.csv"
        response = web.StreamResponse(
            headers={
                "Content-Type": "text/csv; charset=utf-8",
                "Content-Disposition": f'attachment; filename="{filename}"',
            }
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
