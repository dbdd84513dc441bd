"""Deciding in the dashboard, in a real Chromium."""

import ssl
from contextlib import asynccontextmanager
from html import escape

import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer
from dashboard_rig import IN_BROWSER, PHONE, browsing, leave_out_charts, poll_now, visiting
from decision_rig import Shop, deciding, forms_of, session_page
from playwright.async_api import expect
from report_rig import get

from tallyloop import Runner
from tallyloop.testing import call

pytestmark = IN_BROWSER
DECIDING = {"server": {"allow_decisions": True}, "charts": False}
PAGE = "/session?id=s"
TOKEN = "correct horse battery staple"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


async def test_w2_the_forms_work_without_javascript_and_change_nothing_by_themselves(browser, db):
    sql = "\n" + "SELECT 1;\r\n" * 300 + "DROP TABLE t;\u200b\r" + "SELECT 2;\n" * 300
    calls = call("query", sql=sql, options={"id": 2**64 + 1}), call("pay", cents=5), call("locate")
    session = await Shop(*calls).pause(db)
    options = {**DECIDING, "statuses": [400], "java_script_enabled": False, **PHONE}
    async with visiting(browser, db, PAGE, **options) as page:
        first = page.locator(".waiting-call").first
        assert (await first.locator("pre").first.bounding_box())["height"] > 600 * 12
        assert (await first.bounding_box())["width"] < PHONE["viewport"]["width"]
        await first.get_by_label("Your name").fill("Zoë")
        await first.get_by_label("Your name").press("Enter")  # That must decide nothing.
        await first.get_by_label("Reason").fill("Still here")
        assert await session.decisions() == []
        await button(first, "Approve").click()

        await expect(page.locator(".waiting-call")).to_have_count(2)
        await first.get_by_text("Edit the arguments").click()
        await first.get_by_label("Arguments to run with").fill('{\n"cents": "six"}')
        await button(first, "Approve").click()
        await expect(page.get_by_role("alert")).to_contain_text("is not of type 'integer'")
        await expect(page.get_by_label("Arguments to run with")).to_have_value('{\n"cents": "six"}')
        await page.get_by_label("Arguments to run with").fill('{"cents": 6}')
        await button(page, "Approve").click()

        await page.get_by_role("textbox", name="Result").fill("Oslo\nNorway")
        await button(page, "Supply").click()
        await expect(page.locator(".waiting-call")).to_have_count(0)
    untouched, edited, supplied = await session.decisions()
    assert (untouched.arguments, edited.arguments) == (None, {"cents": 6})
    assert (supplied.result.text, supplied.by) == ("Oslo\nNorway", "Zoë")


async def test_w6_the_page_follows_a_runner_that_goes_on(browser, shown_db, monkeypatch):
    monkeypatch.setattr("tallyloop.runner.runner.SWEEP_SECONDS", 0.02)
    async with Runner(Shop(call("pay", cents=5), delegates=True).make, store=shown_db) as runner:
        sent = await runner.wait(await runner.submit("Go.", session="s"))
        async with visiting(browser, shown_db, PAGE, **DECIDING) as page:
            await button(page, "Approve").click()
            await expect(page.locator(".waiting-call")).to_have_count(0)
            await runner.wait(sent)
            await poll_now(page)
            await expect(page.get_by_text("re: re: paid 5").last).to_be_visible()


async def test_an_update_keeps_what_is_typed_and_puts_no_other_button_under_the_pointer(
    browser, db
):
    session = await Shop(*(call("pay", cents=cents) for cents in range(4))).pause(db)
    first, second, third, _ = await session.pending()
    await session.deny(first)  # From here on, the text above the calls keeps its height.
    tall = {"viewport": {"width": 1280, "height": 1400}}
    async with visiting(browser, db, PAGE, **DECIDING, **tall) as page:
        await page.wait_for_load_state("networkidle")
        await button(page, "Approve").first.hover()
        box = await button(page, "Approve").first.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        await session.deny(second)
        await poll_now(page)
        await expect(page.locator(".waiting-call")).to_have_count(2)
        # The page's own poll may have come during the denial. The buttons then move once more.
        await expect(page.get_by_text("A process has the session open")).to_have_count(0)
        await button(page, "Approve").last.evaluate(
            "button => Promise.all(button.getAnimations().map(each => each.finished))"
        )
        assert await page.evaluate(f"document.elementFromPoint({x}, {y}).tagName") != "BUTTON"

        reason = page.get_by_label("Reason").last
        await reason.fill("Half a tho")
        await reason.blur()
        await session.deny(third)
        await poll_now(page)
        await expect(page.locator("#live")).to_have_text("Paused while you edit")
        await button(page, "Deny").last.click()
        await expect(page.locator(".waiting-call")).to_have_count(0)
    assert (await session.decisions())[-1].result.text.endswith("Half a tho")


@asynccontextmanager
async def other_server(handler, **options):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    server = TestServer(app, scheme="https" if options else "http")
    await server.start_server(**options)
    try:
        yield str(server.make_url("/"))
    finally:
        await server.close()


async def sign_in(page):
    await page.get_by_label("Token").fill(TOKEN)
    await button(page, "Open").click()
    await expect(page.locator(".waiting-call")).to_have_count(1)


async def test_w4_a_page_on_another_port_can_neither_post_nor_frame(browser, db):
    """The browser sends the sign-in cookie with that page's requests, so they pass the token."""
    session = await Shop(call("pay", cents=5)).pause(db)
    async with deciding(db, token=TOKEN) as origin, await browser.new_context() as context:
        bearer = {"Authorization": f"Bearer {TOKEN}"}
        (form,) = forms_of(await session_page(origin, headers=bearer))
        markup = f"""<iframe src="{origin}{PAGE[1:]}"></iframe>
            <form method=post action="{escape(origin + form.action[1:])}">
            <input name=version value={form.fields["version"]}>
            <button name=verdict value=approve>Send</button></form>"""

        async def foreign(_):
            return web.Response(text=markup, content_type="text/html")

        await leave_out_charts(context)
        page = await context.new_page()
        await page.goto(origin + PAGE[1:])
        await sign_in(page)
        async with other_server(foreign) as foreign_origin:
            await page.goto(foreign_origin)
            assert await page.frames[1].locator(".waiting-call").count() == 0
            await button(page, "Send").click()
            await expect(page.locator("h1")).to_have_text("That came from another site's page")
    assert await session.decisions() == []


async def test_w4_a_tls_proxy_that_rewrites_the_host_can_post(browser, db):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    session = await Shop(call("pay", cents=5)).pause(db)

    async def proxy(request):
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        sent = {"method": request.method, "data": await request.read(), "headers": headers}
        answer = await get(origin, request.raw_path, allow_redirects=False, **sent)
        return web.Response(status=answer.status, body=answer.body, headers=answer.headers)

    async with (
        deciding(db, token=TOKEN) as origin,
        other_server(proxy, ssl=tls) as public,
        browsing(
            browser, public, PAGE, statuses=[401], charts=False, ignore_https_errors=True
        ) as page,
    ):
        await sign_in(page)
        await button(page, "Approve").click()
        await expect(page.get_by_text("Decided, and not yet resumed")).to_be_visible()
        assert page.url.startswith("https://")
    assert len(await session.decisions()) == 1
