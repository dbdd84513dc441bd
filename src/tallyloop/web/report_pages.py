"""The pages that cover many sessions. Each fills a template from `tallyloop.reports`."""

from typing import Literal, cast

from aiohttp import web

from tallyloop import SessionEnding, reports
from tallyloop.web import charts
from tallyloop.web.pages import Site
from tallyloop.web.rendering import render_page

_LINES_PER_PAGE = 50
_ORDERS = {"cost": "Highest cost", "tokens": "Most tokens"}
_SESSION_ORDERS = {"recent": "Latest"} | _ORDERS
# The values of `status`, in the order of its menu.
_ENDING_KINDS = (
    "paused",
    "partly_decided",
    "queued",
    "running",
    "interrupted",
    "decided",
    "failed",
    "not_started",
    "blocked",
    "cancelled",
    "ready",
    "finished",
    "limit",
    "max_tokens",
    "refusal",
    "other",
)
# The menu names each as its badge does, except for those that find sessions with other badges too.
_STATUSES = {kind: SessionEnding(kind).label for kind in _ENDING_KINDS} | {
    "paused": "Paused, or still waiting",
    "interrupted": "Interrupted, or not resumed",
    "finished": "Finished, in any way",
}


class ReportPages:
    """The request handlers for the overview and the lists of sessions, groups, tools and caps."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store

    def routes(self) -> list[web.RouteDef]:
        """Return these pages' routes."""
        return [
            web.get("/", self.overview),
            web.get("/sessions", self.session_list),
            web.get("/breakdown", self.breakdown),
            web.get("/tools", self.tools),
            web.get("/caps", self.caps),
        ]

    async def overview(self, request: web.Request) -> web.Response:
        """Show the totals, the charts over time, the caps, and the latest and paused sessions."""
        filters, values = await self._site.begin_live_page(request)
        store, selection = self._store, filters.selection
        series = await reports.series(store, selection)
        cap_count, usages = await reports.cap_usage(store, selection, limit=5)
        waiting = await reports.find_sessions(store, selection, status="paused", limit=3)
        waiting_count = len(waiting.lines)
        if waiting.more:
            waiting_count = await reports.count_sessions(store, selection, status="paused")
        values |= {
            "series": series,
            "names": charts.period_names(series, selection.zone),
            "charts": charts.over_time(series, selection.zone),
            "runs_without_calls": await reports.runs_without_calls(store, selection),
            "latest": await reports.find_sessions(store, selection, limit=6),
            "waiting": waiting,
            "waiting_count": waiting_count,
            "interrupted_count": await reports.count_sessions(
                store, selection, status="interrupted"
            ),
            "usages": usages,
            "cap_count": cap_count,
        }
        return await self._site.render_report("overview", filters, values)

    async def session_list(self, request: web.Request) -> web.Response:
        """Show one page of the sessions within the filters that match a search and a status."""
        parameters = ("q", "status", "order", "page")
        filters, values = await self._site.begin_live_page(request, parameters)
        order = filters.choice("order", _SESSION_ORDERS, "recent")
        status = filters.choice("status", _STATUSES, "") if filters["status"] else None
        found = await reports.find_sessions(
            self._store,
            filters.selection,
            search=filters["q"],
            status=status,
            order=cast(Literal["recent", "cost", "tokens"], order),
            limit=_LINES_PER_PAGE,
            offset=(filters.page - 1) * _LINES_PER_PAGE,
        )
        values |= {
            "found": found,
            "order": order,
            "orders": _SESSION_ORDERS,
            "chosen_status": status,
            "statuses": _STATUSES,
        }
        return await self._site.render_report("sessions", filters, values)

    async def breakdown(self, request: web.Request) -> web.Response:
        """Show one page of the selected calls, added up in groups."""
        filters, values = await self._site.begin_live_page(request, ("by", "order", "page"))
        by = filters.all("by") or "model"
        report = await reports.breakdown(self._store, by, filters.selection)
        orders, order = _ORDERS, _default_order(report.total)
        if "day" in report.by or "month" in report.by:
            orders, order = {"time": "By date"} | _ORDERS, "time"
        # A link from days to another dimension keeps the order "time", which does not apply there.
        asked = filters.choice("order", ("time", *_ORDERS), order)
        if asked in orders:
            order = asked
        groups = list(report.groups)
        if order != "time":
            groups.sort(key=lambda each: _rank(order, each.tally.cost, each.tally.tokens))
        end = filters.page * _LINES_PER_PAGE
        values |= {
            "report": report,
            "groups": groups[end - _LINES_PER_PAGE : end],
            "more": len(groups) > end,
            "dimensions": reports.DIMENSIONS,
            "order": order,
            "orders": orders,
            "shares_cost": order != "tokens" and bool(report.total.cost),
        }
        return await self._site.render_report("breakdown", filters, values)

    async def tools(self, request: web.Request) -> web.Response:
        """Show the input and the cost that each tool caused."""
        filters, values = await self._site.begin_live_page(request, ("order", "read"))
        reads_all = filters.choice("read", ("sample", "all"), "sample") == "all"
        if reads_all:
            del values["change_marker"]  # It can take minutes, so the page does not update itself.
        report = await reports.by_tool(
            self._store, filters.selection, sample=not reads_all, full_total=False
        )
        order = filters.choice("order", _ORDERS, _default_order(report.total))
        tools = sorted(report.tools, key=lambda tool: _rank(order, tool.cost, tool.input_tokens))
        values |= {
            "report": report,
            "tools": tools,
            "order": order,
            "orders": _ORDERS,
        }
        return await self._site.render_report("tools", filters, values)

    async def caps(self, request: web.Request) -> web.Response:
        """Show one page of the spending caps that are in use."""
        filters, values = await self._site.begin_live_page(request, ("page",))
        end = filters.page * _LINES_PER_PAGE
        count, usages = await reports.cap_usage(
            self._store, filters.selection, limit=_LINES_PER_PAGE, offset=end - _LINES_PER_PAGE
        )
        return render_page("caps", usages=usages, more=count > end, **values)


def _default_order(total: reports.Tally) -> str:
    return "cost" if total.cost else "tokens"


def _rank(order: str, cost: int | None, tokens: int) -> tuple[int, int]:
    """Return a key that sorts the highest first. What has no known price follows what is free."""
    by_cost = 1 if cost is None else -cost
    return (by_cost, -tokens) if order == "cost" else (-tokens, by_cost)
