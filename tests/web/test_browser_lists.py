"""The pages that cover many sessions, in a real Chromium."""

from dashboard_rig import IN_BROWSER, PHONE, poll_now, visiting
from ending_rig import overflow, run
from playwright.async_api import expect

from tallyloop import Limits, SpendingCap, Usage
from tallyloop.testing import Reply, call

pytestmark = IN_BROWSER

# The cells and links that are not wholly inside the box that scrolls or clips them.
CLIPPED = """() => [...document.querySelectorAll(".scroll td:last-child, a.example")]
  .filter((each) => {
    const box = each.getBoundingClientRect();
    const around = each.parentElement.closest("td, .scroll").getBoundingClientRect();
    return box.right > around.right + 1 || (each.matches("a") && box.width < 80);
  }).map((each) => each.textContent)"""


async def test_a_search_and_a_status_keep_the_filters(browser, shown_db):
    await run(shown_db, "wanted", call("pay"), prompt="A zebra")
    await run(shown_db, "theirs", call("pay"), prompt="A zebra", customer="zed")
    async with visiting(browser, shown_db, "/sessions?label=customer%3Dacme") as page:
        rows = page.locator("[data-session]")
        await run(shown_db, "answered", prompt="A zebra")
        await overflow(shown_db)
        await poll_now(page)
        await expect(rows).to_have_count(3)
        await page.get_by_role("searchbox").fill("zeb")
        await page.get_by_role("searchbox").press("Enter")
        await expect(rows).to_have_count(2)
        await page.get_by_label("Status", exact=True).select_option("paused")
        await page.get_by_role("button", name="Search").click()
        await expect(rows).to_have_count(1)
        await expect(rows).to_have_attribute("data-session", "wanted")


async def test_on_a_phone_no_cost_is_cut_and_an_example_can_be_tapped(browser, db):
    def look_up_the_whole_history_of_an_order(order: str) -> str:
        return "Shipped. " * 99

    tool = look_up_the_whole_history_of_an_order
    script = call(tool.__name__, order="A-17 " * 40), Reply("Hi", usage=Usage(1_234_567_890, 1))
    limits = Limits(caps=[SpendingCap("customer", 99_999)])
    await run(db, "s", *script, tools=[tool], customer="c" * 90, limits=limits)
    async with visiting(browser, db, **PHONE) as page:
        await page.get_by_text("Show as a table").click()
        assert await page.evaluate(CLIPPED) == []
        for path in ("/sessions", "/caps", "/breakdown?by=day&by=model&by=customer", "/tools"):
            await page.goto(path)
            assert await page.evaluate(CLIPPED) == [], path
        await page.locator("a.example").tap()
        await page.wait_for_url("**/session?*")


async def test_a_long_cost_stays_inside_its_card(browser, db):
    await run(db, "s")
    overflowing = """() => {
      document.querySelector("[data-figure=cost]").textContent = "~$0.000020+";
      return [document.documentElement, ...document.querySelectorAll(".figure")]
        .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.textContent);
    }"""
    async with visiting(browser, db, charts=False) as page:
        for path in ("/", "/session?id=s"):
            await page.goto(path)
            for width in (1200, 1050, 390):
                await page.set_viewport_size({"width": width, "height": 800})
                assert await page.evaluate(overflowing) == [], (path, width)
