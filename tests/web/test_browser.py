"""The dashboard in a real Chromium. Any console error or outside request fails a test."""

import re
from datetime import UTC, datetime, timedelta

from dashboard_rig import IN_BROWSER, PHONE, figure, visiting
from playwright.async_api import expect
from report_rig import MARKUP, eventful, generated, metered, planted, read_csv

from tallyloop import Session, Usage, open_store, reports
from tallyloop.testing import Reply

pytestmark = IN_BROWSER


async def hover_over(page, chart, place):
    bar = page.locator(f"#{chart} .bars").first.locator(".point").nth(place)
    await page.locator(f"#{chart}").scroll_into_view_if_needed()
    box, area = await bar.bounding_box(), await page.locator(f"#{chart}").bounding_box()
    await page.mouse.move(box["x"] + box["width"] / 2, area["y"] + area["height"] / 2, steps=2)
    return page.locator(f"#{chart} .hoverlayer")


async def test_filters_live_in_the_url_and_the_export_follows_them(browser, db):
    now = datetime.now(UTC)
    await generated(db, 1, [now - timedelta(days=days) for days in (3, 12, 25, 50)])

    async def shows(**filters):
        tally = await reports.total(open_store(db), reports.Selection.parse(**filters))
        await expect(figure(page, "tokens")).to_have_attribute("value", str(tally.tokens))
        return tally

    async with visiting(browser, db) as page:
        await shows(since="30d")
        await expect(page.locator("#tokens-chart .bars")).to_have_count(4)
        await page.get_by_role("link", name="15d").click()
        await shows(since="15d")
        chosen = {"since": "15d"}
        for name, value in (("model", "big"), ("provider", "chat"), ("purpose", "turn")):
            await page.wait_for_load_state()
            await page.get_by_label(name.title(), exact=True).select_option(value)
            await shows(**(chosen := chosen | {name: value}))
        await page.wait_for_load_state()
        await page.get_by_label("Label", exact=True).select_option("team=a")
        tally = await shows(**chosen, labels=["team=a"])
        assert page.url.endswith("/?range=15d&model=big&provider=chat&purpose=turn&label=team%3Da")

        async with page.expect_download() as download:
            await page.get_by_role("link", name="Export CSV").click()
        lines = read_csv((await (await download.value).path()).read_text("utf-8"))
        assert len(lines) == tally.calls > 0
        assert sum(int(line["input_tokens"]) for line in lines) == tally.usage.input_tokens

        await page.get_by_role("link", name="Clear").click()
        await shows(since="15d")
        await page.get_by_text("Custom").click()
        since, until = (f"{now - timedelta(days=days):%d %b %Y}" for days in (50, 25))
        for name, value in (("From", since), ("To", until), ("Time zone", "Asia/Tokyo")):
            await page.get_by_label(name, exact=True).fill(value)
        await page.get_by_role("button", name="Apply").click()
        await shows(since=since, until=until, tz="Asia/Tokyo")
        await page.get_by_role("link", name="Breakdown").click()
        await expect(page.locator(".heading")).to_contain_text(f"From {since}, 00:00")


async def test_the_tooltip_opens_by_mouse_and_keyboard_and_a_session_page_works(browser, db):
    await eventful(db)
    tally = await reports.total(open_store(db))
    shares = [
        round(100 * tokens / tally.usage.input_tokens)
        for tokens in (tally.resent_tokens, tally.usage.cache_read_tokens)
    ]
    async with visiting(browser, db) as page:
        tip, button = page.get_by_role("tooltip"), page.get_by_label("Why so many tokens?")
        await expect(tip).to_be_hidden()
        await button.hover()
        await expect(tip).to_contain_text("re-send the conversation context on every step")
        await expect(tip).to_contain_text(f"{shares[0]}% of this input had been sent before")
        await expect(tip).to_contain_text(f"{shares[1]}% was cached")
        await page.mouse.move(0, 0)
        await expect(tip).to_be_hidden()

        for _ in range(40):
            await page.keyboard.press("Tab")
            if await tip.is_visible():
                break
        await expect(button).to_be_focused()
        await page.keyboard.press("Escape")
        await expect(tip).to_be_hidden()
        await page.keyboard.press("Enter")
        await expect(tip).to_be_visible()
        await page.keyboard.press("Tab")
        await expect(tip).to_be_hidden()

        await page.get_by_role("table").get_by_role("link", name="Why was the shop slow").click()
        await expect(page.locator("#waiting")).to_contain_text("Needs approval")
        await expect(page.locator("#calls-chart .bars")).to_have_count(3)
        await expect(await hover_over(page, "calls-chart", 3)).to_contain_text("retry")
        await page.locator("#shares a").first.click()
        await expect(page.locator(":target")).to_be_in_viewport()
        await expect(page.locator(":target mark")).to_contain_text("read_result")
        nested = page.locator(".sub").get_by_text("The database is well.")
        await expect(nested).to_be_hidden()
        await page.locator(".sub > summary").click()
        await expect(nested).to_be_visible()
        await expect(page.locator(".prose strong")).to_have_text("the cache")


async def test_on_a_phone_the_tooltip_opens_by_touch_and_nothing_overflows(browser, db):
    await eventful(db)
    async with visiting(browser, db, color_scheme="dark", **PHONE) as page:
        await page.get_by_label("Why so many tokens?").tap()
        await expect(page.get_by_role("tooltip")).to_be_visible()
        await page.get_by_role("heading", name="Overview").tap()
        await expect(page.get_by_role("tooltip")).to_be_hidden()
        for path in ("/", "/sessions", "/breakdown", "/tools", "/session?id=eventful"):
            await page.goto(path)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, path


async def test_pages_follow_a_writer_from_an_empty_store(browser, db):
    session = Session(metered(["one", "two", "three"]), store=db, id="live")
    async with visiting(browser, db) as page:
        await expect(page.get_by_role("heading", name="No calls yet")).to_be_visible()
        await session.ask("first")
        await expect(figure(page, "calls")).to_have_text("1")

        await page.get_by_text("Show as a table").click()
        await page.evaluate("window.stayed = true")
        await session.ask("second")
        await expect(figure(page, "calls")).to_have_text("2")
        await expect(await hover_over(page, "calls-chart", -1)).to_contain_text(re.compile(": 2"))
        await expect(page.locator("#periods table")).to_be_visible()
        await expect(page.locator("#periods summary")).to_be_focused()
        assert await page.evaluate("window.stayed"), "it was updated in place"

        await page.goto("/session?id=live")
        await session.ask("third")
        await expect(page.locator(".prose").last).to_have_text("three")
        await expect(page.locator("#calls-chart .bars").first.locator(".point")).to_have_count(3)


async def test_a_chart_rounds_money_as_the_cards_do(browser, db):
    model = metered([Reply("hello", usage=Usage(675_000, 0))])  # At $3 a million, this is $2.025.
    await Session(model, store=db).ask("hi")
    async with visiting(browser, db) as page:
        await expect(figure(page, "cost")).to_have_text("$2.03")
        await expect(await hover_over(page, "cost-chart", -1)).to_contain_text("$2.03")


async def test_x4_planted_markup_is_shown_and_never_run(browser, db):
    await (await planted(db, MARKUP)).resume()
    async with visiting(browser, db) as page:

        async def is_inert():
            await expect(page.locator("main")).to_contain_text(MARKUP[:60])
            await expect(page.locator("#planted, main img, .chart a")).to_have_count(0)
            assert await page.evaluate("window.hit") is None

        await page.get_by_label("Model", exact=True).select_option(MARKUP)
        await expect(page.get_by_role("link", name="Clear")).to_be_visible()
        for name in ("Breakdown", "Tools", "Sessions"):
            await is_inert()
            await page.get_by_role("link", name=name, exact=True).click()
        await page.locator(".name a").click()
        await expect(await hover_over(page, "calls-chart", 0)).to_contain_text(MARKUP)
        await is_inert()
