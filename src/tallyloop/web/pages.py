"""What all the pages share: the store, the filter bar, live updates and the error pages."""

from collections.abc import Collection
from typing import Any
from zoneinfo import available_timezones

from aiohttp import web
from aiohttp.typedefs import Handler

from tallyloop import ConfigError, Store, TallyloopError, UnknownSession, reports
from tallyloop.frontend import require_name
from tallyloop.web.filters import RANGES, Filters, given_parameters
from tallyloop.web.menus import MENUS, all_values, build_menus
from tallyloop.web.rendering import error_page, render_page

_CHOICES_PER_PAGE = 200


class Site:
    """One store as the dashboard shows it.

    Args:
        store: The store to show.
        tz: The name of the time zone for pages whose URL gives none.
    """

    def __init__(self, store: Store, tz: str) -> None:
        self.store = store
        self.tz = tz
        self._zone_names = sorted(available_timezones())

    def routes(self) -> list[web.RouteDef]:
        """Return the routes that the live pages and the filter bar rely on."""
        return [web.get("/pulse", self.pulse), web.get("/choices", self.choices)]

    @web.middleware
    async def explain_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turn each error that a handler is expected to raise into a page that explains it."""
        try:
            return await handler(request)
        except web.HTTPNotFound:
            advice = "Check the address. If it was part of a session, that may have changed since."
            return error_page(404, "There is no such page", advice)
        except UnknownSession as error:
            return error_page(404, "There is no such session", str(error))
        except ConfigError as error:
            if request.method == "POST":
                return error_page(400, "That cannot be done", str(error))
            return render_page(
                "bad_filter",
                400,
                cause=str(error),
                path=request.path,
                typed=given_parameters(request),
                ranges=RANGES,
                zones=self._zone_names,
            )
        except TallyloopError as error:
            return error_page(503, "The store cannot be read", str(error))

    async def pulse(self, request: web.Request) -> web.Response:
        """Serve the store's change marker, which static/live.js polls to know when to refresh."""
        session = request.query.get("id")
        if session:
            require_name("A session id", session)
        return web.Response(text=await reports.change_marker(self.store, session))

    async def choices(self, request: web.Request) -> web.Response:
        """Show one page of all the values in the range, for a menu that cannot list them all."""
        filters = Filters(request, self.tz, ("menu", "find", "page"))
        menu = filters.choice("menu", MENUS, "label")
        end = filters.page * _CHOICES_PER_PAGE
        choices = await reports.filter_choices(self.store, filters.selection, most_calls=None)
        wanted = filters["find"].strip().casefold()
        found = [value for value in all_values(choices, menu) if wanted in value.casefold()]
        return render_page(
            "choices",
            filters=filters,
            menu=menu,
            menus=MENUS,
            count=len(found),
            values=found[end - _CHOICES_PER_PAGE : end],
            more=len(found) > end,
        )

    async def begin_live_page(
        self,
        request: web.Request,
        page_parameters: Collection[str] = (),
        session: str | None = None,
    ) -> tuple[Filters, dict[str, Any]]:
        """Return the request's filters, and the template values that every live page needs.

        The change marker is read before the page's figures, so that no change is missed between.
        """
        filters = Filters(request, self.tz, page_parameters)
        values = {
            "filters": filters,
            "zone": filters.selection.zone,
            "store": self.store,
            "change_marker": await reports.change_marker(self.store, session),
        }
        return filters, values

    async def render_report(
        self, template: str, filters: Filters, values: dict[str, Any]
    ) -> web.Response:
        """Render a page that has the filter bar, or the welcome page if nothing has run yet."""
        if not await reports.has_sessions(self.store):
            return render_page("welcome", **values)
        choices = await reports.filter_choices(self.store, filters.selection)
        return render_page(
            template,
            choices=choices,
            menus=build_menus(choices),
            ranges=RANGES,
            zones=self._zone_names,
            **values,
        )
