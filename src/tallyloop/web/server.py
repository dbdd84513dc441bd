"""Serves the dashboard and its static files on a port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from tallyloop import ConfigError, Store
from tallyloop.frontend import check_exposure
from tallyloop.reports import Selection, has_calls
from tallyloop.web import access
from tallyloop.web.call_page import CallPage
from tallyloop.web.export import Export
from tallyloop.web.pages import Site
from tallyloop.web.report_pages import ReportPages
from tallyloop.web.session_pages import SessionPages

# Plotly is installed only for its script, which the browser runs. The package is never imported.
_plotly = find_spec("plotly")
if _plotly is None or _plotly.origin is None:
    raise ModuleNotFoundError("No module named 'plotly'", name="plotly")

# The system's table of types is not used, because some systems map .js to plain text.
_CONTENT_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_STATIC_FOLDER = Path(__file__).parent / "static"
_STATIC_FILES = {
    "plotly.min.js": Path(_plotly.origin).parent / "package_data" / "plotly.min.js",
    **{path.name: path for path in _STATIC_FOLDER.iterdir() if path.suffix in _CONTENT_TYPES},
}


@asynccontextmanager
async def serving(
    store: Store,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    token: str | None = None,
    tz: str | None = None,
    allow_decisions: bool = False,
) -> AsyncIterator[str]:
    """Serve the dashboard for as long as an `async with` block lasts.

    Args:
        store: The store to show.
        host: The address to listen on. One that other machines can reach needs a `token`.
        port: The port to listen on. The default, 0, takes any free one.
        token: A secret of 16 characters or more, which readers must then enter or send as a bearer
            token.
        tz: The IANA name of the pages' default time zone. The default is UTC.
        allow_decisions: Lets whoever can read the pages approve, edit, deny or supply a waiting
            call. The decision is stored, and nothing runs here. Without it, the store is only read.

    Yields:
        The dashboard's URL.

    Raises:
        ConfigError: The token is missing or too short, the zone is unknown, or the address cannot
            be listened on.
        StoreError: The store cannot be read.

    Example:
        async with serving(open_store("agents.db"), port=8000) as url:
            print(url)
            await asyncio.Event().wait()
    """
    check_exposure(host, token, "TALLYLOOP_UI_TOKEN")
    zone = Selection.parse(tz=tz).zone
    site = Site(store, str(zone))
    middlewares = [access.middleware(token), access.guard_posts, site.explain_errors]
    app = web.Application(middlewares=middlewares, client_max_size=access.MAX_FORM_BYTES)
    app[access.ALLOWS_DECISIONS] = allow_decisions
    app.on_response_prepare.append(access.add_security_headers)
    app.add_routes(routes(site))
    for name, path in _STATIC_FILES.items():
        app.router.add_get(f"/static/{name}", _file_handler(path))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    async with store:
        await has_calls(store)  # A store that cannot be read fails now, and not on the first page.
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port).start()
            except OSError as error:
                raise ConfigError(
                    f"Cannot listen on {host}, port {port} ({error.strerror}). "
                    "Choose another --port or --host."
                ) from None
            bound_port = runner.addresses[0][1]
            yield str(URL.build(scheme="http", host=host, port=bound_port, path="/"))
        finally:
            await runner.cleanup()


def routes(site: Site) -> list[web.RouteDef]:
    """Return every route but those of the static files."""
    return [
        *site.routes(),
        *ReportPages(site).routes(),
        *SessionPages(site).routes(),
        *CallPage(site).routes(),
        *Export(site).routes(),
    ]


def _file_handler(path: Path) -> Handler:
    headers = {
        "Content-Type": f"{_CONTENT_TYPES[path.suffix]}; charset=utf-8",
        "Cache-Control": "no-cache",
    }

    async def handle(_: web.Request) -> web.StreamResponse:
        return web.FileResponse(path, headers=headers)

    return handle
