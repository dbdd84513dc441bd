"""The page of one waiting call, which is also where its decision form is posted."""

import asyncio
from datetime import timedelta
from urllib.parse import quote

from aiohttp import web

from tallyloop import ConfigError, InputError, SessionBusy, StateError, TallyloopError
from tallyloop.frontend import require_name
from tallyloop.web import deciding
from tallyloop.web.continuation import find_owner
from tallyloop.web.deciding import DecisionForm, StaleForm
from tallyloop.web.filters import Filters
from tallyloop.web.pages import Site
from tallyloop.web.rendering import error_page, render_page
from tallyloop.web.waiting import DECIDER_COOKIE, Controls, read_run

_NAME_IS_KEPT = timedelta(days=365)
_BUSY = (
    "Another process has the session open, so nothing was decided. It may be running a call that "
    "was approved earlier. Send this again once it has let go."
)


class CallPage:
    """The request handlers for a waiting call. `access` has checked who may post."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._store = site.store

    def routes(self) -> list[web.RouteDef]:
        """Return this page's routes."""
        return [web.get("/call", self.show), web.post("/call", self.decide)]

    async def show(self, request: web.Request) -> web.Response:
        """Show all of a call, however large, or what has become of one that no longer waits."""
        return await self._render(request, 200)

    async def decide(self, request: web.Request) -> web.Response:
        """Record a decision and return to the session, or show the form again with the cause."""
        filters = self._filters(request)
        try:
            form = DecisionForm.parse(await request.post())
        except (ValueError, LookupError):
            advice = "Nothing was decided. Open the session's page, and use one of its buttons."
            return error_page(400, "That is not a decision", advice)
        try:
            await deciding.record(self._store, filters["id"], filters["call"], form)
        except StaleForm:
            return await self._render(request, 409, form)
        except SessionBusy:
            return await self._render(request, 503, form, _BUSY)
        except (InputError, ConfigError, StateError) as error:
            return await self._render(request, 400, form, str(error))
        except TallyloopError as error:
            return await self._render(request, 503, form, f"Saving failed. {error}")

        location = filters.link_to_session(filters["id"])
        response = web.Response(status=303, headers={"Location": location})
        response.set_cookie(
            DECIDER_COOKIE,
            quote(form.by.strip(), safe=""),
            max_age=int(_NAME_IS_KEPT.total_seconds()),
            httponly=True,
            samesite="Lax",
        )
        return response

    def _filters(self, request: web.Request) -> Filters:
        filters = Filters(request, self._site.tz, ("id", "call"))
        require_name("A session id", filters["id"])
        require_name("A call's id", filters["call"])
        return filters

    async def _render(
        self, request: web.Request, status: int, form: DecisionForm | None = None, problem: str = ""
    ) -> web.Response:
        """Show the call as it stands now. A form for an earlier wait is never offered again."""
        filters = self._filters(request)
        owner = await find_owner(self._store, filters["id"])
        run = await read_run(self._store, owner.session)
        calls = run.calls if run else []
        call = next((each for each in calls if each.pending.id == filters["call"]), None)
        decisions = await self._store.decisions(owner.session)
        return await asyncio.to_thread(
            render_page,
            "call",
            status,
            filters=filters,
            zone=filters.selection.zone,
            controls=Controls.of(self._store, request),
            run=run,
            waiting_call=call,
            is_current=call is not None and (form is None or form.version == call.version),
            decisions=[each for each in decisions if each.call.id == filters["call"]],
            typed=form,
            problem=problem,
        )
