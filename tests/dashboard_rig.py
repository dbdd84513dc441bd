"""The dashboard in a browser.

The modules named test_browser*.py share one Chromium, which is the fixture `browser`. They are
marked `full`, and must set `pytestmark = IN_BROWSER`. The fixture `shown_db` gives an empty store
of each kind, and `db` one on SQLite.
"""

from contextlib import asynccontextmanager

import pytest
from browser_rig import PHONE  # noqa: F401 (for the tests)

from tallyloop import open_store
from tallyloop.web import serving

IN_BROWSER = pytest.mark.asyncio(loop_scope="session")


@asynccontextmanager
async def browsing(browser, origin, path="/", *, statuses=(), charts=True, **device):
    """Yields a tab. A console error or a request to another origin fails the test.

    Args:
        statuses: The HTTP errors that the test expects, which a browser reports in its console.
        charts: False leaves them undrawn, which saves most of the time that a page takes to load.
        **device: Options for Playwright's `new_context`.
    """
    errors, requests = [], []

    def note(message):
        is_expected = any(f"a status of {status}" in message.text for status in statuses)
        if message.type in ("error", "warning") and not is_expected:
            errors.append(message.text)

    async with await browser.new_context(base_url=origin, **device) as context:
        if not charts:
            await leave_out_charts(context)
        page = await context.new_page()
        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(error))
        context.on("request", lambda request: requests.append(request.url))
        await page.goto(path)
        yield page
    assert errors == [], errors
    assert requests
    assert [url for url in requests if not url.startswith(origin)] == []


@asynccontextmanager
async def visiting(browser, db, path="/", *, server=None, **options):
    """Serves a store, with the options in `server`, and yields a tab as `browsing` does."""
    async with (
        serving(open_store(db), **(server or {})) as origin,
        browsing(browser, origin, path, **options) as page,
    ):
        yield page


async def leave_out_charts(context):
    stub = {"body": "export async function drawAll() {}", "content_type": "text/javascript"}
    await context.route("**/static/charts.js", lambda route: route.fulfill(**stub))


async def poll_now(page):
    """Has the page ask for changes at once, as it does when its tab comes to the front."""
    # The page's own poll may be reloading it. A locator waits for that, and `evaluate` would raise.
    await page.locator("html").dispatch_event("visibilitychange")


def figure(page, name):
    return page.locator(f"[data-figure={name}]")
