"""A session's timeline in a real Chromium: its links, its layout and its directions."""

import asyncio
import re

from dashboard_rig import IN_BROWSER, PHONE, visiting
from playwright.async_api import expect
from report_rig import metered, read_log
from timeline_rig import ARABIC, album, chat, stormy

from tallyloop import AssistantMessage, UserMessage, subagent
from tallyloop.testing import call

pytestmark = IN_BROWSER


async def test_the_chart_the_tables_and_the_transcript_lead_to_each_other(browser, shown_db):
    log = call("read_log", name="web.log", lines=40)
    helper = subagent(
        metered([log, "Read."]), name="reader", description="Reads.", tools=[read_log]
    )
    session = chat(shown_db, [log, call("reader", task="Read."), "Done."], tools=[read_log, helper])
    await session.add(*[UserMessage("Hi."), AssistantMessage("Hello.")] * 55)
    await session.ask("Look.")
    async with visiting(browser, shown_db, "/session?id=s") as page:
        target = page.locator(":target")
        bar = page.locator("#calls-chart .bars").last.locator(".point").nth(1)
        await bar.scroll_into_view_if_needed()
        box = await bar.bounding_box()
        await page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
        await expect(page.locator("#calls-chart .hoverlayer")).to_contain_text("Call 2")
        await page.mouse.down()
        await page.mouse.up()
        await expect(page).to_have_url(re.compile("page=2#"))
        await expect(target).to_contain_text("Call 2")

        await target.get_by_role("link", name="Call 2").click()
        await expect(page.locator("tr#call-2:target")).to_be_in_viewport()
        await expect(page.locator("#calls-chart .layer-below .shapelayer path")).to_have_count(1)
        await page.locator("#m112 .caused").click()
        await target.get_by_role("link", name="Result of read_log").click()
        await expect(page.locator("#m112:target")).to_be_in_viewport()

        for place in ("#m112", ".sub .tool"):
            await page.locator(".sub > summary").click()
            await page.locator(place).get_by_role("link", name="Read all").click()
            await page.get_by_role("link", name="← s").click()
            await expect(page.locator(f"{place}:target")).to_be_in_viewport()


async def test_images_move_nothing_as_they_load(browser, db):
    await album(db)
    may_load = asyncio.Event()

    async def hold(route):
        await may_load.wait()
        await route.continue_()

    async with visiting(browser, db, "/sessions", **PHONE) as page:
        await page.route("**/image?*", hold)
        await page.goto("/session?id=s#m0", wait_until="domcontentloaded")
        await expect(page.locator("#m0 img")).to_have_count(12)
        await expect(page.locator("#calls-chart .bars")).to_have_count(3)
        height = await page.locator("#transcript").evaluate("each => each.offsetHeight")
        may_load.set()
        await page.locator("#m0 img").first.evaluate("image => image.decode()")
        assert await page.locator("#transcript").evaluate("each => each.offsetHeight") == height


async def test_arabic_runs_from_the_right_and_nothing_overflows_a_phone(browser, db):
    await stormy(db, "long" * 30)
    await chat(db, [ARABIC]).ask(ARABIC)
    async with visiting(browser, db, "/session?id=s", **PHONE) as page:
        for text in ("h1", "#m0 pre", "#m1 .prose p"):
            await expect(page.locator(text)).to_have_css("direction", "rtl")
        await page.goto("/session?id=stormy")
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
