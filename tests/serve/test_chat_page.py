"""The chat page in a real Chromium, against the real server."""

import base64
import re

import pytest
from browser_rig import PHONE, chromium  # noqa: F401 (a fixture)
from page_rig import Typist, box, button, chatting, is_idle, replies_are, say
from pdf_rig import pdf_bytes
from playwright.async_api import expect
from support import until

from tallyloop import (
    AgentConfig,
    Blocked,
    Citation,
    ErrorKind,
    Hooks,
    Image,
    ModelError,
    Price,
    Session,
    ToolCall,
    ToolContext,
    Usage,
    subagent,
    tool,
)
from tallyloop.serve import RequestLimits
from tallyloop.serve import page as page_routes
from tallyloop.testing import Reply, ScriptedModel, call

pytestmark = pytest.mark.asyncio(loop_scope="module")
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
TOKEN = "a-token-for-the-tests"
MARKUP = "'\"></pre><img src=x onerror=window.hit=1><b id=planted>![i](i.png)[j](javascript:hit=1)"


def payments():
    """Return a tool that needs approval, and the list of what it has run with."""
    paid = []

    @tool(approval=True)
    def pay(to: str, cents: int) -> str:
        """Pay somebody."""
        paid.append((to, cents))
        return f"Paid {cents}."

    return pay, paid


@tool(client=True)
def locate() -> str:
    """Ask where the user is."""


async def test_an_answer_streams_across_a_reload_and_a_restart(browser, db):
    model = Typist(["Once."])
    async with chatting(browser, AgentConfig(model), db) as (page, site):
        await say(page, "Type a plan")
        model.type("# Plan\n\nFirst **this**", ", then")
        await expect(page.locator(".prose strong")).to_have_text("this")
        await box(page).fill("Not sent yet")
        await page.reload()
        await expect(box(page)).to_have_value("Not sent yet")
        model.type(" that.")
        await replies_are(page, "PlanFirst this, then that.")

        await site.stop()
        await expect(page.locator("#connection")).to_contain_text("Reconnecting")
        await site.start()
        await until(lambda: len(model.requests) == 2)
        model.type("A new ")
        await replies_are(page, "A new")
        model.type("plan.", None)
        await replies_are(page, "A new plan.")
        await expect(page.locator("#connection")).to_be_empty()
        await expect(page.locator(".spent")).to_contain_text("price unknown")
        await expect(page.locator("main")).not_to_contain_text("$")

        # The server stores a message, and its acknowledgement never arrives.
        keys = []

        async def lose_the_answer(route):
            keys.append(route.request.post_data_json["key"])
            if len(keys) == 1:
                await route.fetch()
            await route.abort()

        await page.route("**/messages", lose_the_answer)
        await say(page, "Only once")
        await until(lambda: len(keys) > 1)
        await page.reload()
        await expect(page.locator("#outbox")).to_contain_text("Sending")
        await page.unroute_all(behavior="ignoreErrors")
        await expect(page.locator(".bubble")).to_have_text(["Type a plan", "Only once"])
        await replies_are(page, "A new plan.", "Once.")
        submissions = await site.runner.submissions(page.url.partition("#session=")[2])
        assert [each.key for each in submissions[1:]] == list(set(keys))


async def test_a_refused_decision_is_shown_and_its_call_still_waits(browser, db):
    pay, paid = payments()
    config = AgentConfig(ScriptedModel([call("pay", to="ann", cents=1), "Kept."]), tools=[pay])

    def only_denials(request, pending, decision):
        return decision.approve is False

    async with chatting(browser, config, db, may_decide=only_denials) as (page, _):
        await say(page, "Pay ann.")
        await button(page, "Approve").click()
        await expect(page.locator(".decision [role=alert]")).to_contain_text("You may not make")
        await button(page, "Deny").click()
        await button(page, "Deny").click()
        await expect(page.locator(".decision")).to_have_count(0)
        assert not paid


async def test_calls_are_approved_edited_denied_and_answered_by_keyboard(browser, db):
    pay, paid = payments()
    hidden, long = "ann\u202e\u200b\U000e0041", "x" * 3000 + "end"
    calls = [call("pay", to=hidden, cents=2**60 + 1), call("pay", to=long, cents=2), call("locate")]
    helper = subagent(
        ScriptedModel([call("pay", to="cy", cents=3), "Paid cy."]),
        name="clerk",
        description="Pays.",
        tools=[pay],
    )
    usage = Usage(input_tokens=1000, output_tokens=100)
    steps = [Reply(calls=calls, usage=usage), call("clerk", task="Pay cy."), "All done."]
    model = ScriptedModel(steps, price=Price("3", "15"))
    config = AgentConfig(model, tools=[pay, locate, helper])
    async with chatting(browser, config, db, token=TOKEN) as (page, _):
        keyboard, cards = page.keyboard, page.locator(".decision")

        async def tab_to(target):
            await expect(target).to_be_visible()
            for _ in range(40):
                if await target.evaluate("node => node === document.activeElement"):
                    return
                await keyboard.press("Tab")
            pytest.fail(f"Tab does not reach {target}")

        async def enter(text):
            await keyboard.insert_text(text)
            await keyboard.press("Enter")

        await expect(page.get_by_label("Token", exact=True)).to_be_focused()
        await enter("wrong")
        await expect(page.get_by_role("dialog")).to_contain_text("did not accept")
        await enter(TOKEN)
        await expect(box(page)).to_be_focused()
        await enter("Pay them")
        await expect(page.locator(".spent")).to_have_text(
            "So far: 1,000 tokens in, 100 out · $0.0045"
        )
        await expect(page.get_by_role("log")).to_contain_text("pay needs your approval")
        await page.reload()
        await expect(cards.first).to_contain_text("ann[U+202E][U+200B][U+E0041]")
        await expect(cards.first).to_contain_text(str(2**60 + 1))
        await expect(cards.nth(1)).to_contain_text(long)

        await tab_to(button(cards.first, "Edit"))
        await keyboard.press("Enter")
        editor = page.get_by_label("Arguments, as JSON")
        shown = await editor.input_value()
        assert "ann\\u202E\\u200B\\uDB40\\uDC41" in shown
        for text, problem in (("{", "not valid JSON"), ('{"to": "bob"}', "cents")):
            await tab_to(editor)
            await keyboard.press("Control+A")
            await keyboard.insert_text(text)
            await keyboard.press("Tab")
            await keyboard.press("Enter")
            await expect(cards.first.get_by_role("alert")).to_contain_text(problem)
        await tab_to(editor)
        await keyboard.press("Control+A")
        await keyboard.insert_text(re.sub('"ann.*"', '"bob"', shown))
        await tab_to(button(page, "Approve with edits"))
        await keyboard.press("Enter")
        await expect(cards).to_have_count(2)

        await tab_to(button(cards.first, "Deny"))
        await keyboard.press("Enter")
        await enter("Too long")
        await expect(cards).to_have_count(1)
        await tab_to(cards.get_by_label("Result"))
        await keyboard.insert_text("Oslo")
        await keyboard.press("Tab")
        await keyboard.press("Enter")

        await expect(cards).to_contain_text("Asked for by the sub-agent clerk")
        await expect(page.locator(".subagent .name")).to_have_text("pay")
        await tab_to(button(page, "Approve"))
        await keyboard.press("Enter")
        await replies_are(page, "All done.")
        assert paid == [("bob", 2**60 + 1), ("cy", 3)]
        denial, place = (message.text for message in model.requests[1].messages[-2:])
        assert "Too long" in denial and place == "Oslo"
        rows = page.locator("#transcript > .call > details")
        await expect(rows.locator(".badge")).to_have_text(["Done", "Denied", "Done", "Done"])
        await expect(rows.first.locator(".preview")).to_contain_text("bob")
        await expect(page.locator(".spent")).to_have_text([re.compile("at least \\$0.004")])
        await tab_to(rows.last.locator("summary"))
        await keyboard.press("Enter")
        await expect(page.locator(".subagent .prose:visible")).to_have_text("Paid cy.")


async def test_a_run_is_stopped_steered_retried_and_replaced(browser, db):
    refusal = ModelError("secret", ErrorKind.AUTH, turned_away=True)
    model = Typist(["Steered.", "Queued.", refusal, "Retried.", "Replaced."])
    async with chatting(browser, AgentConfig(model), db) as (page, _):
        await say(page, "Type on")
        model.type("Half")
        await replies_are(page, "Half")
        await button(page, "Stop").click()
        await expect(page.locator(".notice")).to_contain_text("Stopped")
        await replies_are(page)
        await button(page, "Continue").click()
        await until(lambda: len(model.requests) == 2)
        await expect(page.locator("#working")).to_be_visible()

        await page.get_by_label("When to deliver").select_option("steer")
        await say(page, "Be brief")
        await page.get_by_label("When to deliver").select_option("queue")
        await say(page, "Next")
        await say(page, "Never mind")
        unwanted = page.locator("#outbox .user", has_text="Never mind")
        await button(unwanted, "Withdraw").click()
        await expect(unwanted).to_contain_text("Not answered")
        await page.reload()
        await button(unwanted, "Discard").click()
        await expect(page.locator("#outbox .bubble")).to_have_text(["Be brief", "Next"])
        model.type("Whole.", call("look", at="it"))
        await expect(page.locator(".writing")).to_have_text('look{"at": "it"}')
        model.type(None)
        await replies_are(page, "Whole.", "Steered.", "Queued.")
        await expect(page.locator(".user", has_text="Be brief")).to_contain_text("during the run")

        await say(page, "Fail")
        await expect(page.locator(".notice.bad")).to_contain_text("not allowed to use its model")
        await button(page, "Retry").click()
        await replies_are(page, "Whole.", "Steered.", "Queued.", "Retried.")
        await expect(page.locator(".notice")).to_have_count(0)

        await button(page.locator(".user", has_text="Next"), "Edit").click()
        await expect(box(page)).to_have_value("Next")
        await say(page, "Instead")
        await replies_are(page, "Whole.", "Steered.", "Replaced.")
        await expect(page.locator(".bubble")).to_have_text(["Type on", "Be brief", "Instead"])


async def test_files_are_picked_pasted_and_dropped_on_a_phone(browser, db):
    for number in range(31):
        await Session(ScriptedModel("Yes."), id=f"a/{number}", store=db).ask(f"Question {number}")
    model = ScriptedModel(["Seen: " + "wide" * 60 + "\n\n```\n" + "wide " * 60 + "\n```"])
    options = {"device": PHONE, "limits": RequestLimits(max_files=3)}
    async with chatting(browser, AgentConfig(model), db, **options) as (page, _):
        async with page.expect_file_chooser() as chooser:
            await button(page, "Attach files").tap()
        files = {"dot.png": PNG, "a.bin": b"\xff\0", "extra.txt": b"?"}
        types = {"dot.png": "image/png"}
        await (await chooser.value).set_files(
            [{"name": n, "mimeType": types.get(n, ""), "buffer": b} for n, b in files.items()]
        )
        await expect(page.locator("#problem")).to_contain_text("a.bin is not an image")
        await box(page).evaluate("""box => {
            const holding = (name, text) => {
                const data = new DataTransfer();
                data.items.add(new File([text], name));
                return data;
            };
            box.dispatchEvent(new ClipboardEvent("paste", {clipboardData: holding("p.py", "é")}));
            const dataTransfer = holding("d.md", "dropped");
            box.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""")
        await expect(page.locator("#files li")).to_have_count(4)
        await page.reload()
        await expect(page.locator("#sessions a")).to_have_count(30)
        await say(page, "Look")
        await expect(page.locator("#outbox")).to_contain_text("at most 3 files")
        await button(page, "Edit").tap()
        await button(page, "Remove extra.txt").tap()
        await button(page, "Send").tap()
        await expect(page.locator(".prose pre")).to_be_visible()
        [message] = model.requests[0].messages
        assert [part.data for part in message.parts if isinstance(part, Image)] == [PNG]
        assert re.fullmatch(r"Look\s.*p\.py:\né\s.*d\.md:\ndropped", message.text, re.DOTALL)
        await expect(page.locator("#transcript .file summary")).to_have_text(["p.py", "d.md"])
        await expect(page.locator("#transcript img")).to_have_js_property("naturalWidth", 1)
        await expect(page.locator("#scroller")).to_have_js_property("scrollWidth", 360)

        await button(page, "Conversations").tap()
        links = page.locator("#sessions a")
        await expect(links).to_have_count(31)  # A page of 30, and the one that is new.
        await expect(links.first).to_contain_text("Look")
        await button(page, "Show older").tap()
        await expect(links).to_have_count(32)
        await links.last.tap()
        await expect(page.locator(".bubble")).to_have_text("Question 0")
        await expect(page.get_by_role("navigation")).to_be_hidden()


async def test_a_long_answer_costs_linear_work_and_leaves_the_reader_in_place(
    browser, db, monkeypatch
):
    sizes, render = [], page_routes.render
    monkeypatch.setattr(
        page_routes, "render", lambda text, **how: sizes.append(len(text)) or render(text, **how)
    )
    model = Typist()
    async with chatting(browser, AgentConfig(model), db) as (page, _):
        scroller, prose = page.locator("#scroller"), page.locator(".prose")
        await say(page, "Type a lot")
        model.type("שלום\n\n" + "A paragraph.\n\n" * 100 + "```\n" + "a line of code\n" * 500)
        await expect(prose.locator("pre")).to_be_attached()
        await expect(prose.locator("p").first).to_have_css("direction", "rtl")
        await expect(page.locator("#working")).to_be_in_viewport()
        await scroller.evaluate("node => node.scrollTop = 300")
        await expect(button(page, "Go to the latest message")).to_be_visible()

        sizes.clear()
        for number in range(5):
            model.type(f"line {number}\n")
            await expect(prose.locator("pre")).to_contain_text(f"line {number}")
        model.type("```\n\n**Done**", None)
        await expect(prose.locator("strong")).to_have_text("Done")
        assert len(sizes) == 1 and sizes[0] < 7600, "only the last block is sent, and only once"
        await is_idle(page)
        await expect(scroller).to_have_js_property("scrollTop", 300)
        await button(page, "Go to the latest message").click()
        await expect(prose.locator("strong")).to_be_in_viewport()

        await say(page, "Type more than fits in a request")
        model.type("😀" * 60_001 + "\n\n*End*", None)
        await expect(prose.locator("em")).to_have_text("End")
        assert (await prose.last.text_content()).count("😀") == 60_001


async def test_x4_markup_planted_in_the_chat_stays_text(browser, db):
    class Refuser(Hooks):
        def on_answer(self, answer, context):
            if answer == "Refuse this.":
                raise Blocked(MARKUP)

    is_seen = []

    @tool(approval=True)
    async def echo(values: dict[str, str], context: ToolContext) -> str:
        """Give back markup."""
        context.progress(MARKUP, 1, 2)
        await until(lambda: is_seen)
        return MARKUP

    echoing = call("echo", values={MARKUP: MARKUP})
    first = Reply(MARKUP, [echoing, echoing, ToolCall(MARKUP, {MARKUP: MARKUP})], thinking=MARKUP)
    model = ScriptedModel([first, "Refuse this."])
    config = AgentConfig(model, name=MARKUP[:60], tools=[echo], hooks=[Refuser()])
    async with chatting(browser, config, db) as (page, site):

        async def shows(*selectors):
            for selector in selectors:
                await expect(page.locator(selector).first).to_contain_text(MARKUP[2:50])
            await expect(page.locator("#planted, #transcript img, [href^=java]")).to_have_count(0)
            assert await page.evaluate("window.hit") is None

        async with Session(model, id=MARKUP, store=db):
            pass
        await page.reload()
        await shows("#sessions .title")
        await page.locator("#sessions a").click()
        await expect(page.locator("#sessions a")).to_have_attribute("aria-current", "page")
        file = {"name": MARKUP, "mimeType": "text/plain", "buffer": MARKUP.encode()}
        await page.locator("#picker").set_input_files(file)
        await shows("#files")
        await say(page, MARKUP)
        await expect(page.locator(".prose p:not(.plain)")).to_be_visible()
        await shows(".bubble", ".prose", ".reasoning", ".speaker", ".decision", "#title")
        await shows(".file summary", ".file pre", ".call:nth-child(3 of .call) .name")

        await button(page, "Deny").first.click()
        await page.get_by_label("Reason").fill(MARKUP)
        await page.keyboard.press("Enter")
        await expect(page.locator(".decision")).to_have_count(1)
        await button(page, "Approve").click()
        await shows(".progress:visible")
        is_seen.append(True)
        await shows(".notice", "[data-status=denied] .result", "[data-status=ok] .result")
        await shows(".preview", ".arguments", "#sessions .title", "#announcer")
        assert len(await site.runner.submissions(MARKUP)) == 1


async def test_sources_are_listed_and_only_web_pages_are_links(browser, db):
    web = Citation("https://a.example/page", MARKUP)
    citations = [web, web, Citation("javascript:hit=1", "Bad"), Citation(title="notes.pdf")]
    model = ScriptedModel([Reply("Found.", searches=[MARKUP], citations=citations)])
    async with chatting(browser, AgentConfig(model), db) as (page, _):
        await say(page, "Search")
        sources = page.get_by_role("list", name="Sources")
        await expect(sources.locator("li")).to_have_text(
            [f"{MARKUP} · a.example", "Bad", "notes.pdf"]
        )
        await expect(sources.locator("a")).to_have_attribute("href", web.url)
        await page.get_by_text("Searched the web").click()
        await expect(page.locator(".hosted p")).to_have_text(MARKUP)


async def test_a_pdf_and_a_utf16_file_are_attached_and_keep_their_names(browser, db):
    model = ScriptedModel(["Seen."])
    files = {"bill.pdf": pdf_bytes("42 euros"), "notes.txt": "café".encode("utf-16")}
    async with chatting(browser, AgentConfig(model), db) as (page, _):
        async with page.expect_file_chooser() as chooser:
            await button(page, "Attach files").click()
        await (await chooser.value).set_files(
            [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        )
        await expect(page.locator("#files li")).to_have_count(2)
        await box(page).press("Enter")
        await expect(page.get_by_text("Seen.").first).to_be_visible()
        await page.reload()
        await expect(page.locator("li.file").first).to_have_text("bill.pdf")
    [asked] = model.requests[0].messages
    assert asked.documents[0].text == "42 euros" and "café" in asked.text
