"""`create_app`: the ASGI application, with all of its routes and checks."""

import re
from collections.abc import Collection, Sequence
from contextlib import AbstractAsyncContextManager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tallyloop import ConfigError
from tallyloop.runner import Scheduler
from tallyloop.serve import ag_ui, chat_completions, health, native, openapi, page, vercel
from tallyloop.serve.access import AccessMiddleware
from tallyloop.serve.authorization import Authorizer, MayDecide
from tallyloop.serve.identity import Authenticate, Authenticator
from tallyloop.serve.lifetime import Lifetime, closing_connection
from tallyloop.serve.limits import RequestLimits
from tallyloop.serve.problems import problem_of
from tallyloop.serve.service import Service

_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f:.]*:[0-9a-f.]*")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*]+")
_MODULES = (native, openapi, health, vercel, ag_ui, chat_completions, page)


class App(Starlette):
    """The ASGI application that `create_app` returns."""

    def __init__(self, service: Service, middleware: Sequence[Middleware]) -> None:
        self._lifetime = Lifetime(service)
        super().__init__(
            routes=[route for module in _MODULES for route in module.ROUTES],
            middleware=[
                Middleware(self._closing_once_stopped),
                *middleware,
                Middleware(self._once_started),
            ],
            exception_handlers={HTTPException: _refuse},
            lifespan=self.lifespan,
        )
        self.router.redirect_slashes = False
        self.state.service = service

    def lifespan(self, app: object = None) -> AbstractAsyncContextManager[None]:
        """Enter the scheduler, and drain it at the end. Give this to an app that mounts this one.

        Example:
            api = FastAPI(lifespan=agent.lifespan)
            api.mount("/agent", agent)
        """
        return self._lifetime.span()

    def end_streams(self) -> None:
        """End all open streams, so that the server can exit. SIGTERM and SIGINT do this for you.

        Call it in the server's loop if you stop the server in some other way.
        """
        self.state.service.stop()

    def _closing_once_stopped(self, app: ASGIApp) -> ASGIApp:
        async def close_after(scope: Scope, receive: Receive, send: Send) -> None:
            if self.state.service.is_stopping and scope.get("http_version") == "1.1":
                send = closing_connection(send)
            await app(scope, receive, send)

        return close_after

    def _once_started(self, app: ASGIApp) -> ASGIApp:
        async def start_first(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._lifetime.require_started()
            await app(scope, receive, send)

        return start_first


def create_app(
    scheduler: Scheduler,
    *,
    authenticate: Authenticate | None = None,
    may_decide: MayDecide | None = None,
    token: str | None = None,
    allowed_hosts: Collection[str] | None = None,
    allowed_origins: Collection[str] = (),
    limits: RequestLimits | None = None,
    show_tool_errors: bool = False,
) -> App:
    """Return an ASGI application that serves an agent. docs/guides/serve.md describes its routes.

    With neither `authenticate` nor `token`, it answers only this machine.

    Example:
        app = create_app(Runner(partial(Session, config)), authenticate=user_of)

    Args:
        scheduler: A `Runner` or a `temporal.Queue`. The application's lifespan enters it.
        authenticate: A plain or async function of Starlette's `Request`. It returns the caller's
            labels or an `Identity`, or refuses by returning `None` or `False`, or by raising
            `HTTPException`.
            Without it, every caller may use every session.
        may_decide: A plain or async function of the `Request`, a `Pending` call and a `Decision`
            on it, which is asked on every route. It allows the decision by returning `True`, and
            refuses by returning anything else or by raising `HTTPException`.
            Without it, a caller may decide any call of its sessions, even one that it asked for.
        token: A secret of 16 characters or more, which each request must have as its bearer token.
        allowed_hosts: The only host names to answer to, besides loopback's. The default is none,
            or with `authenticate` or `token`, any.
        allowed_origins: The other origins whose pages may call it, such as "https://example.com".
        limits: The limits on clients. The default is `RequestLimits()`.
        show_tool_errors: Whether clients may read why a tool call failed, which can quote an
            exception.

    Raises:
        ConfigError: An argument is not as described here.
    """
    if not isinstance(scheduler, Scheduler):
        raise ConfigError(
            f"create_app takes a Runner or a Queue, not a {type(scheduler).__name__}. "
            "Try create_app(Runner(partial(Session, config)))."
        )
    if limits is None:
        limits = RequestLimits()
    if not isinstance(limits, RequestLimits):
        raise ConfigError(f"limits must be a RequestLimits, not a {type(limits).__name__}.")
    if allowed_hosts is not None:
        allowed_hosts = _checked("allowed_hosts", allowed_hosts, _HOST, "chat.example.com")
    origins = _checked("allowed_origins", allowed_origins, _ORIGIN, "https://example.com:8443")

    access = Middleware(
        AccessMiddleware,
        has_credentials=authenticate is not None or token is not None,
        hosts=allowed_hosts,
        origins=origins,
        max_body_bytes=limits.max_body_bytes,
    )
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_credentials=True,
        expose_headers=["Retry-After", "X-Session-Id", "X-Should-Retry"],
    )
    authenticator = Authenticator(authenticate, token)
    service = Service(scheduler, authenticator, Authorizer(may_decide), limits, show_tool_errors)
    return App(service, [cors, access] if origins else [access])


def _checked(what: str, values: Collection[str], form: re.Pattern[str], example: str) -> list[str]:
    """Return host names or origins in lower case, as browsers send them."""
    if not isinstance(values, str):
        lowered = [str(value).lower() for value in values]
        if all(form.fullmatch(value) for value in lowered):
            return lowered
    raise ConfigError(f"{what} must be a list like [{example!r}], with no wildcard or path.")


async def _refuse(_: Request, error: Exception) -> Response:
    return problem_of(error).response()
