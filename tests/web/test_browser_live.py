"""What every page does in a browser: its filter bar, its live updates and the reader's place."""

import asyncio
import re
from contextlib import AsyncExitStack, asynccontextmanager

from dashboard_rig import IN_BROWSER, PHONE, browsing, figure, poll_now, visiting
from dashboard_runs import illustrated, running_elsewhere
from playwright.async_api import expect
from report_rig import metered, read_csv
from yarl import URL

from tallyloop import Session, forget, open_store
from tallyloop.web import serving

pytestmark = IN_BROWSER

LONG_NAME = "The Very Long Name of a Customer, " * 6 + "Limited"
TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


async def customers(db, *names):
    for number, name in enumerate(names):
        session = Session(metered(["hello"]), store=db, id=f"s{number}", labels={"customer": name})
        await session.ask(f"A question from {name}")


def listed(page):
    return page.locator("tbody tr")


async def update(page, change):
    """Makes a change to the store, and waits until the page has shown it."""
    await page.evaluate(
        "window.updated = new Promise((done) => document.addEventListener('updated', done)); 0"
    )
    await change
    await poll_now(page)
    await page.evaluate("updated.then(() => 0)")


@asynccontextmanager
async def script_held_back(page):
    """Keeps the script from any page that loads within the block, as a slow network does."""
    released = asyncio.Event()

    async def hold(route):
        await released.wait()
        await route.continue_()

    await page.route("**/static/page.js", hold)
    yield
    released.set()


async def test_after_back_the_menus_agree_with_the_figures_and_the_export(browser, shown_db):
    await customers(shown_db, "acme", "zeta")
    async with visiting(browser, shown_db, "/sessions?order=cost") as page:
        menu = page.get_by_label("Label", exact=True)

        async def agree(label, count):
            await expect(listed(page)).to_have_count(count)
            await expect(menu).to_have_value(label)
            async with page.expect_download() as download:
                await page.get_by_role("link", name="Export CSV").click()
            file = await download.value
            assert len(read_csv((await file.path()).read_text("utf-8"))) == count
            assert ("acme" in file.suggested_filename) == bool(label)
            assert "order=cost" in page.url

        await menu.select_option("customer=acme")
        await agree("customer=acme", 1)
        await page.go_back()
        await agree("", 2)
        await page.go_forward()
        await agree("customer=acme", 1)


async def test_forward_is_followed_even_before_the_script_has_loaded(browser, db):
    await customers(db, "acme", "zeta")
    async with visiting(browser, db, "/sessions") as page:
        menu = page.get_by_label("Label", exact=True)
        await menu.select_option("customer=acme")
        await expect(listed(page)).to_have_count(1)
        async with script_held_back(page):
            await page.evaluate("history.back()")
            await expect(listed(page)).to_have_count(2)
            await page.evaluate("history.forward()")
            await expect(page).to_have_url(re.compile("acme"))
        await expect(listed(page)).to_have_count(1)
        await expect(menu).to_have_value("customer=acme")


async def test_a_choice_made_before_the_script_has_loaded_is_applied(browser, db):
    await customers(db, "acme", "zeta")
    async with visiting(browser, db, "/") as page:
        async with script_held_back(page):
            await page.goto("/sessions", wait_until="commit")
            await expect(listed(page)).to_have_count(2)
            await page.get_by_label("Label", exact=True).select_option("customer=acme")
        await expect(listed(page)).to_have_count(1)
        await expect(page).to_have_url(re.compile("acme"))


async def test_without_scripts_too_back_leaves_no_choice_in_a_menu(browser, db):
    await customers(db, "acme", "zeta")
    async with visiting(browser, db, "/sessions", java_script_enabled=False) as page:
        await page.get_by_label("Label", exact=True).select_option("customer=acme")
        await page.locator("#filters button").click()
        await expect(listed(page)).to_have_count(1)
        await page.go_back()
        await expect(listed(page)).to_have_count(2)
        await expect(page.get_by_label("Label", exact=True)).to_have_value("")


async def test_back_undoes_a_choice_on_a_page_that_is_not_live(browser, db):
    await customers(db, "acme", "zeta")
    async with visiting(browser, db, "/tools?read=all") as page:
        await page.get_by_label("Label", exact=True).select_option("customer=acme")
        await expect(page.locator("#chosen")).to_contain_text("acme")
        await page.go_back()
        await expect(page.locator("#chosen")).to_have_count(0)
        await expect(page.get_by_label("Label", exact=True)).to_have_value("")


async def test_arrow_keys_keep_the_focus_and_a_long_choice_can_be_read(browser, db):
    await customers(db, "Acme", LONG_NAME)
    async with visiting(browser, db, "/sessions", **PHONE) as page:
        menu, chip = page.get_by_label("Label", exact=True), page.locator("#chosen .chip")
        await menu.focus()
        for name in ("Acme", LONG_NAME):
            await page.keyboard.press("ArrowDown")
            await expect(chip).to_contain_text(name)
            await expect(listed(page)).to_contain_text([name[:20]])
            await expect(menu).to_be_focused()
        await expect(page.locator("#live")).to_have_text("Live")
        assert await chip.evaluate("chip => chip.scrollWidth <= chip.clientWidth")
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        await page.get_by_label("Remove this filter").click()
        await expect(listed(page)).to_have_count(2)


async def test_the_range_outlasts_a_change_of_zone_and_a_bad_date_can_be_mended(browser, db):
    await customers(db, "acme")
    async with visiting(browser, db, "/sessions?range=all&order=cost", statuses=[400]) as page:

        async def apply(label, text):
            await page.wait_for_load_state()  # The script keeps empty fields out of the URL.
            await page.get_by_label(label, exact=True).fill(text)
            await page.get_by_role("button", name="Apply").click()

        await page.get_by_text("Custom", exact=True).click()
        await apply("Time zone", "Asia/Tokyo")
        await expect(page.locator(".heading p")).to_have_text("All time · Asia/Tokyo")
        await expect(listed(page).locator("time:visible")).to_have_text(re.compile(r" \d{4}, "))
        await page.get_by_text("Custom", exact=True).click()
        await apply("To", "2026-11-31")
        await expect(page.get_by_role("alert")).to_contain_text("November 2026 has 30 days")
        await expect(page.get_by_label("To", exact=True)).to_have_value("2026-11-31")
        await apply("To", "2026-11-30")
        await expect(page.locator(".heading p")).to_contain_text("Up to 01 Dec 2026")
        assert URL(page.url).query == {"until": "2026-11-30", "tz": "Asia/Tokyo", "order": "cost"}


async def test_a_killed_run_is_shown_as_interrupted(browser, shown_db):
    async with AsyncExitStack() as run:
        await run.enter_async_context(running_elsewhere(shown_db, "doomed"))
        async with visiting(browser, shown_db, "/sessions") as listing:
            session = await listing.context.new_page()
            await session.goto("/session?id=doomed")
            statuses = [listed(listing), session.locator(".meta")]
            for status in statuses:
                await expect(status).to_contain_text("Running")
            await run.aclose()
            for status in statuses:
                await poll_now(status.page)
                await expect(status).to_contain_text("Interrupted")
            await expect(session.locator(".block.tool .badge")).to_have_text("Interrupted")


async def test_updates_wait_for_a_selection_or_an_edit_and_say_so(browser, db):
    await customers(db, "acme")
    async with visiting(browser, db, "/sessions") as page:
        live, field = page.locator("#live"), page.get_by_label("From", exact=True)
        await page.get_by_role("heading", name="Sessions").first.select_text()
        await expect(live).to_have_text("Paused while text is selected")
        await page.evaluate("getSelection().removeAllRanges()")
        await expect(live).to_have_text("Live")

        # The reader starts to type while a newer page is on its way.
        async def type_meanwhile(route):
            await page.get_by_text("Custom", exact=True).click()
            await field.focus()
            await expect(live).to_have_text("Paused while you edit")
            await field.fill("2026-")
            await field.blur()
            await route.continue_()

        await page.route("**/sessions", type_meanwhile, times=1)
        async with page.expect_request_finished(lambda request: request.url.endswith("/sessions")):
            await Session(metered(["hello"]), store=db).ask("Another")
            await poll_now(page)
        await page.evaluate(TWO_FRAMES)
        await expect(live).to_have_text("Paused while you edit")
        assert (await field.input_value(), await listed(page).count()) == ("2026-", 1)

        await field.fill("")
        await field.blur()
        await expect(live).to_have_text("Live")
        await poll_now(page)
        await expect(listed(page)).to_have_count(2)


async def test_open_details_focus_and_sideways_scroll_outlast_an_update(browser, db):
    session = Session(metered(["one", "two"]), store=db, id="s")
    await session.ask("first")
    async with visiting(browser, db, **PHONE) as page:
        await page.get_by_text("Show as a table").click()
        table, link = page.locator("#periods .scroll"), page.get_by_role("link", name="first")
        await link.focus()
        await page.add_style_tag(content="#periods table { min-width: 900px }")
        await table.evaluate("table => table.scrollLeft = 40")
        # This stands for a panel above the table that the update takes away.
        await page.locator("#report").evaluate(
            "report => report.insertAdjacentHTML('afterbegin', '<section class=panel></section>')"
        )
        await update(page, Session(metered(["hello"]), store=db).ask("Another"))
        await expect(figure(page, "calls")).to_have_text("2")
        await expect(table).to_be_visible()
        await expect(link).to_be_focused()
        assert await table.evaluate("table => table.scrollLeft") == 40


async def test_the_place_outlasts_updates_growth_above_a_reload_and_back(browser, db):
    session = await illustrated(db)
    async with visiting(browser, db, "/session?id=long&page=2#m170") as page:
        message = page.locator("#m170")

        async def settled_top():
            """Returns where the message is, once every image has loaded."""
            await expect(message).to_be_attached()
            await page.wait_for_load_state()
            await page.evaluate("""Promise.all([...document.images].map((image) => {
                image.loading = "eager";
                return image.decode();
            }))""")
            await page.evaluate(TWO_FRAMES)
            return (await message.bounding_box())["y"]

        assert await page.evaluate("document.documentElement.style.overflowAnchor") == "none"
        assert 0 <= await settled_top() < 100
        await page.evaluate("scrollBy(0, -40)")
        place = await settled_top()
        await update(page, session.ask("Go on."))  # The first call adds cards and a chart above.
        assert abs(await settled_top() - place) <= 2
        await page.locator("#m120").evaluate("block => block.style.height = '900px'")
        assert abs(await settled_top() - place) <= 2
        await page.reload()
        assert abs(await settled_top() - place) <= 2

        read_all = message.get_by_role("link", name="Read all")
        await read_all.scroll_into_view_if_needed()
        place = await settled_top()
        await read_all.click()
        await expect(page.locator("#text")).to_be_visible()
        await page.go_back()
        assert abs(await settled_top() - place) <= 2

        await page.evaluate("location.hash = 'm110'")
        await expect(page.locator("#m110")).to_be_in_viewport()
        await page.go_back()
        assert abs(await settled_top() - place) <= 2


async def test_what_is_forgotten_leaves_the_tab(browser, db):
    await Session(metered(["hello"]), store=db, id="s").ask("A secret")
    await illustrated(db)
    async with visiting(browser, db, "/session?id=s", statuses=[404]) as page:
        await expect(page).to_have_title("A secret · tallyloop")
        await update(page, forget(db, "s", rewrite=False))
        await expect(page).to_have_title("s · tallyloop")

        await page.goto("/session?id=long&page=3")  # This page will be no more.
        await forget(db, "long", rewrite=False)
        await poll_now(page)
        await expect(page).not_to_have_title(re.compile("Question"))
        await expect(page.locator("main")).not_to_contain_text("Question")


async def test_a_page_whose_sign_in_has_lapsed_says_so_and_leads_to_the_form(browser, db):
    await customers(db, "acme")
    token = "correct horse battery staple"
    async with (
        serving(open_store(db), token=token) as origin,
        browsing(browser, origin, "/sessions?range=7d", statuses=[401]) as page,
    ):

        async def sign_in():
            await page.get_by_label("Token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.locator("#live")).to_have_text("Live")

        await sign_in()
        await page.context.clear_cookies()  # A new token has the server ignore the old cookie.
        await poll_now(page)
        await page.get_by_role("button", name="Sign in again").click()
        await sign_in()
        assert page.url.endswith("/sessions?range=7d")
