"""The pages that cover many sessions. Each fills a template from `tallyloop.reports`."""

from typing import Literal

from aiohttp import web

from tallyloop import reports
from tallyloop.web import charts
from tallyloop.web.pages import Site
from tallyloop.web.transcript import MESSAGES_PER_PAGE

_LINES_PER_PAGE = 50
_ORDERS: dict[str, Literal["recent", "tokens", "cost"]] = {
    "recent": "recent",
    "tokens": "tokens",
    "cost": "cost",
}


class ReportPages:
    """The request handlers for the overview, the list of sessions, the breakdown and the tools."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store

    def routes(self) -> list[web.RouteDef]:
        """Returns these pages' routes."""
        return [
            web.get("/", self.overview),
            web.get("/sessions", self.session_list),
            web.get("/breakdown", self.breakdown),
            web.get("/tools", self.tools),
        ]

    async def overview(self, request: web.Request) -> web.Response:
        """Shows the totals, the charts over time, and the latest and the paused sessions."""
        filters, values = await self._site.begin_live_page(request)
        selection = filters.selection
        series = await reports.series(self._store, selection)
        values |= {
            "series": series,
            "names": charts.period_names(series, selection.zone),
            "charts": charts.over_time(series, selection.zone),
            "lines": await reports.latest_sessions(self._store, selection, limit=6),
            "paused": await reports.paused_sessions(self._store, limit=3),
        }
        return await self._site.render_report("overview", filters, values)

    async def session_list(self, request: web.Request) -> web.Response:
        """Shows one page of the sessions that have selected calls."""
        filters, values = await self._site.begin_live_page(request, ("order", "page"))
        order = _ORDERS[filters.choice("order", _ORDERS, "recent")]
        lines = await reports.ranked_sessions(
            self._store,
            filters.selection,
            order=order,
            limit=_LINES_PER_PAGE + 1,  # The extra line shows whether there is a next page.
            offset=(filters.page - 1) * _LINES_PER_PAGE,
        )
        values |= {
            "order": order,
            "lines": lines[:_LINES_PER_PAGE],
            "more": len(lines) > _LINES_PER_PAGE,
        }
        return await self._site.render_report("sessions", filters, values)

    async def breakdown(self, request: web.Request) -> web.Response:
        """Shows one page of the selected calls, added up in groups."""
        filters, values = await self._site.begin_live_page(request, ("by", "page"))
        by = filters.all("by") or "model"
        report = await reports.breakdown(self._store, by, filters.selection)
        end = filters.page * _LINES_PER_PAGE
        values |= {
            "report": report,
            "groups": report.groups[end - _LINES_PER_PAGE : end],
            "more": len(report.groups) > end,
            "dimensions": reports.DIMENSIONS,
        }
        return await self._site.render_report("breakdown", filters, values)

    async def tools(self, request: web.Request) -> web.Response:
        """Shows the input that each tool caused."""
        filters, values = await self._site.begin_live_page(request)
        report = await reports.by_tool(self._store, filters.selection)
        values |= {"report": report, "per_page": MESSAGES_PER_PAGE}
        return await self._site.render_report("tools", filters, values)
