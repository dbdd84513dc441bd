"""Deciding in the dashboard, as a browser without JavaScript does it."""

import asyncio
import json
import sqlite3
import uuid
from asyncio.subprocess import PIPE
from contextlib import closing

import pytest
from decision_rig import Shop, deciding, forms_of, printed, session_page
from release_rig import Release
from report_rig import MARKUP, get
from support import COMMAND, until

from tallyloop import (
    ContextPolicy,
    Pending,
    Runner,
    Session,
    ToolCall,
    ToolContext,
    Wait,
    forget,
    open_store,
    tool,
)
from tallyloop.cli.pending import describe_pending
from tallyloop.loop.agent import runtime_of
from tallyloop.records import ToolDispatched
from tallyloop.testing import ScriptedModel, call
from tallyloop.web import serving
from tallyloop.web.waiting import WaitingCall

TOKEN = "correct horse battery staple"
PAY = call("pay", cents=500)
SQL = "SELECT 1, 2, 3 FROM orders;\n" * 110 + "DROP TABLE orders;\n" + "SELECT 4 FROM t;\n" * 180
OWN_AND_DELEGATED = pytest.mark.parametrize("delegates", [False, True], ids=["own", "delegated"])


async def only_form(origin, id="s", **options):
    (form,) = forms_of(await session_page(origin, id, **options))
    return form


async def verdicts(db):
    return [(each.verdict, each.by) for each in await open_store(db).decisions("s")]


@OWN_AND_DELEGATED
async def test_w1_each_kind_of_decision_is_stored_with_its_decider_and_runs_nothing(
    shown_db, delegates
):
    calls = [call("pay", cents=cents) for cents in (1, 2, 3)] + [call("locate"), call("locate")]
    shop = Shop(*calls, delegates=delegates)
    session = await shop.pause(shown_db)
    rows = len(await session.calls())
    async with deciding(shown_db) as origin:
        forms = forms_of(await session_page(origin))
        assert [form.verdicts for form in forms] == [["approve", "deny"]] * 3 + [
            ["supply", "deny"]
        ] * 2
        answers = [
            await forms[0].post(origin, "approve", by=" Zoë; Ng "),
            await forms[1].post(origin, "approve", by="bo", arguments='{"cents": 20}'),
            await forms[2].post(origin, "deny", by="cy", reason="Too\nmuch."),
            await forms[3].post(origin, "supply", result="Oslo\nNorway"),
            await forms[4].post(origin, "supply", by="di", result="No signal", error="on"),
        ]
        assert {(each.status, each.headers["Location"]) for each in answers} == {
            (303, "/session?id=s")
        }
        page = await session_page(origin)
    assert "Decided, and not yet resumed" in page.text
    assert "calls resume() on it" in page.text
    assert "was interrupted" not in page.text
    assert (shop.ran, len(await session.calls())) == ([], rows)

    decisions = await session.decisions()
    assert [(each.verdict, each.by, each.arguments) for each in decisions] == [
        ("approved", "Zoë; Ng", None),
        ("approved", "bo", {"cents": 20}),
        ("denied", "cy", None),
        ("ok", "dashboard", None),
        ("error", "di", None),
    ]
    assert decisions[2].result.text.endswith("Too\nmuch.")
    assert decisions[3].result.text == "Oslo\nNorway"
    assert (await session.resume()).stop == "end_turn"
    assert sorted(shop.ran) == [(1, ""), (20, "")]


async def test_a_browser_remembers_its_deciders_name(db):
    await Shop(PAY, PAY).pause(db)
    async with deciding(db) as origin:
        first, _ = forms_of(await session_page(origin))
        answer = await first.post(origin, "approve", by='Zoë; "Z" 100%')
        cookie = {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}
        assert (await only_form(origin, headers=cookie)).fields["by"] == 'Zoë; "Z" 100%'


async def test_a_sub_agents_page_decides_through_its_parent(db):
    session = await Shop(PAY, delegates=True).pause(db)
    child = (await session.pending())[0].session
    async with deciding(db) as origin:
        assert (await (await only_form(origin, child)).post(origin, "approve")).status == 303
        page = await session_page(origin, child)
    assert (forms_of(page), await verdicts(db)) == ([], [("approved", "dashboard")])
    assert "The last decision: a sub-agent's pay: approved by dashboard" in page.text
    assert "Needs approval" not in page.text


async def test_a_session_that_a_tool_left_paused_is_decided_on_its_own_page(db):
    shop = Shop(PAY)

    async def start(context: ToolContext) -> str:
        await shop.make(id="inner", parent=context).ask("Go.")
        return "started"

    model = ScriptedModel([call("start"), "Done."])
    await Session(model, tools=[start], store=db, id="s").ask("Go.")
    async with deciding(db) as origin:
        assert "left 1 session waiting" in (await session_page(origin)).text
        page = await session_page(origin, "inner")
        assert printed(page) == []  # The commands refuse any session that has a parent.
        assert "tallyloop resume" not in page.text
        assert (await forms_of(page)[0].post(origin, "approve")).status == 303
        assert "Decided, and not yet resumed" in (await session_page(origin, "inner")).text
    await shop.make(id="inner", store=db).resume()
    assert shop.ran == [(500, "")]


async def test_a_sub_agent_whose_parent_gave_up_says_that_nothing_waits(db):
    session = await Shop(PAY, delegates=True).pause(db)
    child = (await session.pending())[0].session
    await session.abandon()
    async with deciding(db) as origin:
        page = await session_page(origin, child)
    assert (forms_of(page), printed(page)) == ([], [])
    assert "Nothing will go on with this sub-agent" in page.text


async def test_w2_an_edit_of_a_tool_that_was_found_by_search_is_checked(db):
    def pay(cents: int) -> str:
        return "paid"

    tools = [tool(pay, name=f"other_{n}", description="Idles.") for n in range(30)]
    tools.append(tool(pay, approval=True, description="Pays an invoice."))
    model = ScriptedModel([call("search_tools", query="pay invoice"), PAY])
    policy = ContextPolicy(tool_search=True)
    await Session(model, tools=tools, context_policy=policy, store=db, id="s").ask("Go.")
    async with deciding(db) as origin:
        page = await (await only_form(origin)).post(origin, "approve", arguments='{"cents": "x"}')
    assert (page.status, "is not of type 'integer'" in page.text) == (400, True)


async def test_w2_untouched_arguments_are_no_edit_and_any_change_is_one(db):
    options = {"big": 2**70 + 1, "odd": 9007199254740993, "x": 1.0, "tiny": 1e-300, "on": 1}
    sql = "\na\r\nb\rc\0\ud800\u2028\u200b\U000e0041\x85</textarea>&amp; \\n😀\n"
    shop = Shop(*[call("query", sql=sql, options=options)] * 4)
    session = await shop.pause(db)
    async with deciding(db) as origin:
        untouched, respaced, retyped, edited = forms_of(await session_page(origin))
        text = untouched.fields["arguments"]
        await untouched.post(origin, "approve")
        await respaced.post(
            origin, "approve", arguments=json.dumps({"options": options, "sql": sql})
        )
        await retyped.post(origin, "approve", arguments=text.replace('"on": 1', '"on": true'))
        await edited.post(origin, "approve", arguments=text.replace("😀", "🙂"))
    arguments = [each.arguments for each in await session.decisions()]
    assert arguments[:2] == [None, None]
    assert arguments[2]["options"]["on"] is True
    assert arguments[3] == {"sql": sql.replace("😀", "🙂"), "options": options}


@OWN_AND_DELEGATED
async def test_a_bad_edit_names_its_cause_and_the_form_keeps_what_was_typed(db, delegates):
    await Shop(PAY, delegates=delegates).pause(db)
    async with deciding(db) as origin:
        form = await only_form(origin)
        for verdict, wrong, cause in [
            ("approve", {"arguments": '{"cents": "many"}'}, "'many' is not of type 'integer'"),
            ("approve", {"arguments": '\n{"cents": \u202e5,'}, "must be a JSON object"),
            ("approve", {"arguments": '{"cents": 5, "cents": 500}'}, '"cents" is given twice'),
            ("approve", {"arguments": ""}, "must be a JSON object"),
            ("approve", {"arguments": "[" * 5000}, "must be a JSON object"),
            ("deny", {"by": "x" * 300}, "Your name must be"),
        ]:
            typed = {"by": "ann", "reason": "\n" + MARKUP} | wrong
            page = await form.post(origin, verdict, **typed)
            assert (page.status, cause in page.text) == (400, True), page.text
            assert forms_of(page)[0].fields == form.fields | typed
        assert (await form.post(origin, "supply", result="x")).status == 400
        assert (await form.post(origin, "maybe")).status == 400
        assert await verdicts(db) == []
        assert (await forms_of(page)[0].post(origin, "deny", by="ann")).status == 303


async def test_w3_a_stale_page_is_told_who_decided_and_changes_nothing(shown_db):
    session = await Shop(PAY).pause(shown_db)
    async with deciding(shown_db) as origin:
        form = await only_form(origin)
        await session.approve(by="ann")
        entries = await session.store.entries("s")
        for verdict in ("approve", "deny"):
            page = await form.post(origin, verdict, by="bo", reason="My reason")
            assert (page.status, forms_of(page)) == (409, [])
            assert "approved by ann" in page.text
            assert "My reason" in page.text
    assert await session.store.entries("s") == entries


async def test_w3_posts_at_once_give_one_decision(shown_db):
    await Shop(PAY).pause(shown_db)
    async with deciding(shown_db) as one, deciding(shown_db) as other:
        form = await only_form(one)
        answers = await asyncio.gather(
            *(form.post(each, "approve", by=str(n)) for n, each in enumerate([one, other] * 2))
        )
    statuses = [answer.status for answer in answers]
    assert sorted(statuses) == [303, 409, 409, 409]
    assert await verdicts(shown_db) == [("approved", str(statuses.index(303)))]


@OWN_AND_DELEGATED
async def test_w3_a_page_cannot_decide_a_call_that_has_come_to_wait_again(db, delegates):
    session = await Shop(call("order"), PAY, delegates=delegates).pause(db)
    async with deciding(db) as origin:
        order, pay = forms_of(await session_page(origin))
        await order.post(origin, "approve", by="ann")
        await session.resume()  # The tool defers its result, so the same call waits again.
        page = await order.post(origin, "supply", result="late")
        assert (page.status, forms_of(page)) == (409, [])
        assert "approved by ann" in page.text
        assert "It waits again" in page.text
        # The other call has waited all along, though a sub-agent's is recorded as waiting anew.
        assert (await pay.post(origin, "deny")).status == 303
        form = await only_form(origin)
        assert form.verdicts == ["supply"]
        assert "result is empty" in (await form.post(origin, "supply")).text
        assert (await form.post(origin, "supply", result="shipped")).status == 303


def test_w3_a_wait_has_another_version_after_a_decision_or_with_other_arguments():
    def version(cents, earlier_decisions):
        pending = Pending(ToolCall("pay", {"cents": cents}, "c"), Wait.APPROVAL)
        return WaitingCall(pending, earlier_decisions).version

    assert len({version(1, 0), version(1, 0), version(2, 0), version(1, 1)}) == 3


async def test_a_call_whose_run_was_given_up_or_forgotten_cannot_be_decided(db):
    session = await Shop(PAY).pause(db)
    async with deciding(db) as origin:
        form = await only_form(origin)
        await session.abandon()
        page = await form.post(origin, "approve")
        assert (page.status, "Nobody has decided it" in page.text) == (409, True)
        await forget(session.store, "s")
        page = await form.post(origin, "approve")
    assert (page.status, "pay" in page.text) == (409, False)


async def test_a_session_that_a_program_holds_says_so_and_keeps_what_was_typed(db, monkeypatch):
    monkeypatch.setattr("tallyloop.store.busy._GIVE_UP_SECONDS", 0)
    session = await Shop(PAY).pause(db)
    async with deciding(db) as origin:
        async with session:
            page = await session_page(origin)
            assert "A process has the session open" in page.text
            page = await forms_of(page)[0].post(origin, "deny", reason="No.")
        assert (page.status, "nothing was decided" in page.text) == (503, True)
        assert (await forms_of(page)[0].post(origin, "deny")).status == 303
    assert (await session.decisions())[0].result.text.endswith("No.")


@pytest.mark.parametrize("token", [None, TOKEN], ids=["open", "token"])
async def test_w4_only_the_dashboards_own_pages_can_post(db, token):
    await Shop(*[PAY] * 4).pause(db)
    async with deciding(db, token=token) as origin:
        own, signed_in = origin.rstrip("/"), {}
        if token:
            answer = await get(origin, method="POST", data={"token": token}, allow_redirects=False)
            signed_in = {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}
        page = await session_page(origin, headers=signed_in)
        assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
        forms = forms_of(page)
        for foreign in [
            {"Sec-Fetch-Site": "cross-site", "Origin": "https://shop.example"},
            {"Sec-Fetch-Site": "same-site", "Origin": "http://127.0.0.1:1"},
            {"Sec-Fetch-Site": "same-site"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": f"{own}.shop.example"},
            {"Origin": "null"},
        ]:
            assert (await forms[0].post(origin, "approve", signed_in | foreign)).status == 403
        rebound = {"Host": "shop.example", "Sec-Fetch-Site": "same-origin"}
        assert (await forms[0].post(origin, "approve", rebound)).status == (401 if token else 421)
        assert await verdicts(db) == []

        public = {"Origin": "https://ops.example"}
        for form, headers in zip(
            forms,
            [
                {"Origin": own},
                public | {"Sec-Fetch-Site": "same-origin"},
                public | {"X-Forwarded-Host": "ops.example"},
                public | {"Host": "ops.example"} if token else {},
            ],
            strict=True,
        ):
            assert (await form.post(origin, "approve", signed_in | headers)).status == 303


async def test_w5_without_the_flag_nothing_is_written_or_migrated(db, release_source, tmp_path):
    with Release(release_source) as release:
        release.use(db, tmp_path / "effects")
        release("ask", "s", "help refund a")

    def dump():
        with closing(sqlite3.connect(db)) as connection:
            return list(connection.iterdump())

    before = dump()
    async with deciding(db) as allowing, serving(open_store(db)) as origin:
        form = await only_form(allowing)
        for page in (await session_page(origin), await get(origin, form.action)):
            assert (forms_of(page), len(printed(page))) == ([], 2)
        refusal = await form.post(origin, "approve")
        assert (refusal.status, "read-only" in refusal.text) == (403, True)
        assert dump() == before
        assert (await form.post(allowing, "approve", by="ann")).status == 303
    assert await verdicts(db) == [("approved", "ann")]


@pytest.mark.full
async def test_the_command_takes_decisions_with_its_flag(db):
    await Shop(PAY).pause(db)
    flags = ["--allow-decisions", "--port", "0", "--db", db]
    process = await asyncio.create_subprocess_exec(*COMMAND, "ui", *flags, stdout=PIPE)
    try:
        origin = (await process.stdout.readline()).decode().strip()
        await (await only_form(origin)).post(origin, "deny", by="ann")
    finally:
        process.kill()
        await process.communicate()
    assert await verdicts(db) == [("denied", "ann")]


async def decide_for(scheduler, shop, db, words):
    """The dashboard is given only the store, and the page is not asked for again."""
    sent = await scheduler.wait(await scheduler.submit("Go.", session="s"))
    async with deciding(db) as origin:
        page = await session_page(origin)
        assert f"{words} of the queue {scheduler.name} goes on with the run by itself" in page.text
        await forms_of(page)[0].post(origin, "approve", arguments='{"cents": 7}')
    assert (await scheduler.wait(sent)).status == "finished"
    assert shop.ran == [(7, "")]


@OWN_AND_DELEGATED
async def test_w6_a_runner_goes_on_by_itself(shown_db, delegates, monkeypatch):
    monkeypatch.setattr("tallyloop.runner.runner.SWEEP_SECONDS", 0.02)
    shop = Shop(PAY, delegates=delegates)
    async with Runner(shop.make, store=shown_db, name="shop") as runner:
        await decide_for(runner, shop, shown_db, "a runner")


async def test_w6_a_temporal_worker_goes_on_by_itself(temporal, db, monkeypatch):
    from tallyloop.temporal import Queue, connect

    monkeypatch.setattr("tallyloop.temporal.plugin.SWEEP_SECONDS", 0.1)
    shop = Shop(PAY)
    queue = Queue(await connect(temporal.address), uuid.uuid4().hex, store=db)
    async with queue.worker(shop.make):
        await decide_for(queue, shop, db, "a Temporal worker")


async def test_the_page_warns_that_a_queued_input_may_overtake_a_programs_run(db):
    shop = Shop(PAY)
    await shop.pause(db)
    await Runner(None, store=db, name="shop").submit("Next.", session="s")
    async with deciding(db) as origin:
        assert "gets there first gives up the rest" in (await session_page(origin)).text


async def test_a_submitted_run_says_what_waits_behind_it_and_when_its_runner_has_failed(db):
    def broken(**_):
        raise RuntimeError("No such tenant.")

    async with Runner(Shop(PAY).make, store=db) as runner:
        sent = await runner.wait(await runner.submit("Go.", session="s"))
    behind = await Runner(None, store=db).submit("Next.", session="s")
    async with deciding(db) as origin:
        assert "1 more input waits behind this run" in (await session_page(origin)).text
        await (await only_form(origin)).post(origin, "approve")
        async with Runner(broken, store=db) as runner:
            assert [(await runner.wait(each)).status for each in (sent, behind)] == ["failed"] * 2
        text = (await session_page(origin)).text
    assert "could not go on with it: RuntimeError: No such tenant." in text
    assert "goes on with the run by itself" not in text


async def test_a_run_that_stops_after_it_was_resumed_is_interrupted_and_not_just_decided(db):
    started = []

    @tool(approval=True, idempotent=True)
    async def hang() -> str:
        started.append(True)
        await asyncio.Event().wait()

    model = ScriptedModel([call("hang")])
    session = Session(model, tools=[hang], store=db, id="s", cancel_grace=0.01)
    await session.ask("Go.")
    await session.approve()
    async with Session(None, id="s", store=db):  # Opening it runs nothing.
        pass
    async with serving(open_store(db)) as origin:
        assert "Decided, and not yet resumed" in (await session_page(origin)).text
        running = asyncio.create_task(session.resume())
        await until(lambda: started)
        assert "not yet resumed" not in (await session_page(origin)).text
        running.cancel()
        await asyncio.wait([running])
        page = await session_page(origin)
    assert "The run was interrupted" in page.text
    assert printed(page) == []  # No command has this agent's tools.


@OWN_AND_DELEGATED
async def test_arguments_are_shown_whole_with_their_line_breaks(db, delegates):
    nested = {"then": [{"sql": "ONE\nTWO"}], "n": 1}
    session = await Shop(call("query", sql=SQL, options=nested), delegates=delegates).pause(db)
    async with serving(open_store(db)) as origin:
        for id in {"s", (await session.pending())[0].session or "s"}:
            text = (await session_page(origin, id)).text
            assert text.index(SQL) < text.index("tallyloop approve")
            assert text.index("options.then[0].sql") < text.index("ONE\nTWO")


async def test_a_sub_agent_whose_parent_stopped_while_passing_on_a_decision_is_decided(db):
    shop = Shop(PAY, delegates=True)
    session = shop.make(id="s", store=db)
    await session.ask("Go.")
    await session.approve()
    store = open_store(db)
    (child,) = [info.id for info in await store.sessions() if info.parent]
    # These are the two commits that the parent's resume makes before its sub-agent runs.
    (slot,) = (await store.state("s")).unsettled
    async with Session(None, id="s", store=db) as parent:
        effect = parent.agent.state.effect.number
        runtime_of(parent.agent).journal.record(ToolDispatched(effect, child, idempotent=True))
        await parent.agent.checkpoint()
    async with Session(None, id=child, store=db) as subagent:
        await subagent.agent.decide(*slot.decisions)
    async with serving(store) as origin:
        assert "The run was interrupted" in (await session_page(origin)).text
        text = (await session_page(origin, child)).text
    assert "Decided, and not yet resumed" in text and "The run was interrupted" not in text


async def test_a_huge_call_is_read_and_decided_on_a_page_of_its_own(db):
    large, huge = SQL * 30, SQL * 200
    session = await Shop(call("query", sql=large), call("query", sql=huge)).pause(db)
    async with deciding(db) as origin:
        page = await session_page(origin)
        assert (forms_of(page), printed(page), len(page.body) < 60_000) == ([], [], True)
        for link, sql in zip(page.links("/call"), (large, huge), strict=True):
            page = await get(origin, link)
            assert sql in page.text
            assert (await forms_of(page)[0].post(origin, "approve")).status == 303
    assert [each.arguments for each in await session.decisions()] == [None, None]


async def test_invisible_characters_are_spelled_out_as_the_command_does(db):
    hidden = "a\u200bb\U000e0041c\u202ed\xa0e\ufe01f\u3164g"
    spelled = r"a\u200bb\U000e0041c\u202ed\xa0e\ufe01f\u3164g"
    session = await Shop(call("query", sql=f"{hidden} é 中", options={hidden: [hidden]})).pause(db)
    assert describe_pending((await session.pending())[0]).count(spelled) == 3
    async with deciding(db) as origin:
        page = await get(origin, (await only_form(origin)).action)
    assert page.text.count(spelled) == 3
    assert "é 中" in page.text
    assert not set(page.text) & set(hidden[1::2])


async def test_every_waiting_call_is_shown(db):
    await Shop(*(call("pay", cents=cents) for cents in range(23))).pause(db)
    async with deciding(db) as origin:
        page = await session_page(origin)
    assert "23 calls wait for a decision" in page.text
    assert (len(forms_of(page)), len(printed(page))) == (23, 46)


async def test_markup_stays_text_in_every_field_of_a_decision(db):
    shop = Shop(call("query", sql=MARKUP, options={MARKUP: f"{MARKUP}\n"}), call("locate"))
    async with Runner(shop.make, store=db, name=MARKUP) as runner:
        await runner.wait(await runner.submit("Go.", session=MARKUP))
    typed = dict.fromkeys(["by", "arguments", "reason", "result"], MARKUP)
    async with deciding(db) as origin:
        pages = [await session_page(origin, MARKUP)]
        query, locate = forms_of(pages[0])
        pages.append(await query.post(origin, "approve", **typed))
        pages.append(await locate.post(origin, "approve", **typed))
        answer = await query.post(origin, "deny", **typed)
        pages.append(await query.post(origin, "deny", **typed))
        cookie = {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}
        pages.append(await session_page(origin, MARKUP, headers=cookie))
    assert [page.status for page in pages] == [200, 400, 400, 409, 200]
    for page in pages:
        assert MARKUP in page.text
        assert not [tag for tag in page.tags if tag.get("id") == "planted" or "onerror" in tag]
