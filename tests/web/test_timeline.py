"""A session's page shows what its journal says, where it happened, and links its parts."""

import asyncio
import subprocess
import sys
from typing import get_args
from urllib.parse import unquote

import pytest
from cache_rig import CLAUDE, caching_model
from report_rig import MARKUP, PIXEL, PRICE, eventful, get, metered, read_log, refund
from timeline_rig import (
    ARABIC,
    album,
    append,
    assert_in_order,
    blocks_of,
    chat,
    shown,
    stormy,
    turned_away,
)

from tallyloop import (
    AssistantMessage,
    Citation,
    Defer,
    Document,
    ErrorKind,
    Image,
    Limits,
    Session,
    SystemMessage,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    fold,
    forget,
    open_store,
    reports,
    subagent,
    tool,
)
from tallyloop import records as r
from tallyloop.core.records import Entry
from tallyloop.core.usage import CallRow, CallStatus, Closing, UsageSource
from tallyloop.core.view import Compaction, View
from tallyloop.core.waiting import Decision, Pending, Wait
from tallyloop.core.window import LearnedWindow
from tallyloop.frontend import PromptPrefix
from tallyloop.reports.periods import EPOCH
from tallyloop.reports.timeline import SILENT
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.web import serving, session_links, transcript
from tallyloop.web.direction import direction_of


def journal_with_every_record():
    def row(id):
        return CallRow(id, "s", "run", "p", "m", EPOCH, Usage(5))

    def reply(effect, message):
        closing = Closing(CallStatus.OK, UsageSource.PROVIDER, Usage(5, 1))
        opened = r.CallOpened(effect, row(f"c{effect}"))
        return [opened, r.CallClosed(f"c{effect}", closing), r.Replied(effect, message)]

    pay, note = ToolCall("pay", {}, "t"), UserMessage("A note.", automatic=True)
    return [
        r.Forked("source", (UserMessage("Old."),), View(), PromptPrefix()),
        r.MessagesAdded((AssistantMessage("Imported."),)),
        r.SystemAppended(SystemMessage("Seen.")),
        r.InputAppended(UserMessage("Go.")),
        r.RunStarted("run"),
        r.RunLimited(Limits(max_rounds=3)),
        r.PrefixChanged(PromptPrefix("Be brief.")),
        r.InputAppended(UserMessage("And hurry."), steers=True),
        r.NoticeAdded(1, "It is late."),
        r.HistoryFiltered((0,)),
        r.OpaqueDropped(),
        r.WindowLearned("p:m", LearnedWindow(None, None, 900, "run")),
        r.Skipped("p:tiny", "It is too small.", 50, 10),
        r.Cut(1, AssistantMessage("Imp"), 9, 3, "gate"),
        r.CompactionPoint(Compaction(3, (), note), 90, 30),
        *reply(1, AssistantMessage([pay])),
        r.ToolChecked(2, "t", {"cents": 1}),
        r.ToolWaiting(2, "t", (Pending(pay, Wait.APPROVAL),)),
        r.Decided(Decision("t", Wait.APPROVAL)),
        r.ToolDispatched(2, "t", idempotent=True),
        r.Deferred(2),
        r.ToolDispatched(2, "t", idempotent=True),
        r.Interrupted(),
        r.Recovered(2),
        r.Delegated("t", fold([]).run.totals),
        r.HandoffMade("billing"),
        r.ToolSettled(2, ToolResult("Paid.", "t")),
        r.AnswerRejected(note),
        r.OutputRequested(note, repair=True),
        r.InputRefused(3),
        r.RunFailed("No luck."),
        r.RunReopened(),
        r.RunHalted("it reached max_tokens"),
        r.RunReopened(),
        r.Answered(5, "Done."),
        r.HistoryTruncated(4),
        r.HistoryReplaced((UserMessage("Old."), UserMessage("New."))),
        r.RunStarted("other"),
        r.RunBlocked("Not allowed."),
        r.RunCancelled(),
    ]


def blocks_after(records):
    entries = [Entry(seq, str(seq), 0, record) for seq, record in enumerate(records, 1)]
    return list(transcript.Transcript(reports.SessionAnalysis("s", entries, ())).blocks())


def test_every_kind_of_record_is_drawn_or_listed_as_silent_and_no_anchor_moves():
    records = journal_with_every_record()
    assert {*map(type, records), *SILENT} == set(get_args(r.Record)), "add it to the journal above"
    before = []
    for count, record in enumerate(records, 1):
        after = blocks_after(records[:count])
        assert (after == before) == isinstance(record, SILENT), record
        anchors = [block.anchor for block in after]
        assert anchors[: len(before)] == [block.anchor for block in before]
        assert len(set(anchors)) == len(anchors)
        before = after
    assert [block.label for block in before if block.topic == "other events"] == []
    labels = [block.label for block in before]
    assert "User, steering the run" in labels
    assert "The history was replaced" in labels


async def test_what_went_wrong_is_shown_where_it_happened_with_its_cause(any_db):
    await stormy(any_db)
    page = await shown(any_db, "stormy")
    assert_in_order(
        page,
        "Be kind.",
        "User Imported",
        "User Changed by the hook Guard",
        "This call failed: the network or the server failed (transient).",
        "The provider's own words.",
        "Call 2 Retry",
        '{"memo":"model"}',
        '{"memo":"hook plain"}',
        "It waited for approval",
        '{"memo":"approver plain"}',
        "approved with other arguments by ann",
        "A hook blocked it",
        "Rude.",
        "A hook sent the answer back",
        "Rewritten by the hook Guard",
        "What time is it?",
        "The fallback scripted:tiny plain was skipped",
        "Fallback backup plain",
        "model failed: the account is out of credit or quota (quota).",
        "clock Changed by the hook Guard",
        "Again?",
        "(auth)",
        "The run failed",
        "The run was resumed",
        "A limit stopped the run",
        "it reached max_rounds",
        "Rewound",
        "A hook ended the run",
        "Handed off to billing",
        "The system prompt and tools changed",
        "Removed: refund, wipe, clock, transfer_to_billing",
        "Billing here.",
    )
    assert "interrupted" not in page.text, "a pause is no crash"
    assert "4111" not in page.text


async def test_an_errors_message_is_shown_whole_and_is_forgotten_with_the_session(db):
    message = "Overloaded. " * 500 + "You asked about Zoë."
    session = chat(db, [turned_away(ErrorKind.TRANSIENT, message), "Done."])
    await session.ask("Go.")
    async with serving(open_store(db)) as origin:
        (whole,) = (await get(origin, "/session?id=s")).links("/text")
        assert message in (await get(origin, whole)).text
        await forget(db, "s", rewrite=False)
        assert (await get(origin, whole)).status == 404
        assert "Zoë" not in (await get(origin, "/session?id=s")).text
    assert "Zoë" not in repr(await session.calls())


async def test_markup_in_an_events_names_and_reasons_stays_text(db):
    await (await stormy(db, MARKUP[:150], id=MARKUP)).fork("fork")
    for session, times in ((MARKUP, 14), ("fork", 4)):
        page = await shown(db, session)
        assert page.text.count(MARKUP[:100]) >= times
        assert not [tag for tag in page.tags if tag.get("id") == "planted" or "onerror" in tag]
        assert not page.links(("//", "javascript:"))


async def test_what_was_rewound_is_shown_as_such_and_keeps_its_anchors_and_keys(db):
    session = chat(db, ["One.", "Two.", "Three."])
    await session.ask(UserMessage(["First?", Image(PIXEL)]))
    await session.ask("Second?")
    async with serving(open_store(db)) as origin:
        before = blocks_of(await get(origin, "/session?id=s"))
        await session.rewind(2)
        rewound = await get(origin, "/session?id=s")
        await session.ask("Third?")
        asked = await get(origin, "/session?id=s")
        assert "First?" in (await get(origin, "/text?id=s&key=m0")).text
        assert "Third?" in (await get(origin, "/text?id=s&key=m0r1")).text
        assert (await get(origin, "/image?id=s&key=m0.0")).body == PIXEL
        for index, place in (("0", "#m0r1"), ("3", ""), ("x", "")):
            found = await get(origin, f"/session?id=s&message={index}", allow_redirects=False)
            assert found.headers["Location"] == f"/session?id=s{place}"
    assert "erased" not in rewound.text
    assert_in_order(rewound, "Rewound", "First?", "Two.", "Rewound", "4 messages left")
    after = blocks_of(asked)
    assert list(after)[: len(before)] == list(before)
    assert [id for id in after if id[0] == "m" and "Rewound" not in after[id]] == ["m0r1", "m1r1"]
    assert b"<title>Third?" in asked.body and b"<title>s " in rewound.body
    assert {"#m0", "#m0r1"} <= set(asked.links("#")), "each has its row among the causes"


async def test_a_fork_links_to_its_source_and_marks_what_it_inherited(db):
    session = chat(db, [call("clock"), "Noon.", call("clock"), "Still noon."])
    await session.ask("When?")
    await (await session.fork("fork")).ask("And now?")
    page = await shown(db, "fork")
    blocks = blocks_of(page)
    assert "Inherited" in blocks["m2"] and "Inherited" not in blocks["m6"]
    assert_in_order(
        page, "Noon.", "This session was forked", "the 4 messages", "And now?", "Call 1"
    )
    assert "/session?id=s" in page.links("/session")


async def test_a_compaction_is_drawn_when_it_was_made_and_not_where_it_cuts(db):
    session = chat(db, [f"Answer {n}." for n in range(9)])
    async with session:
        for n in range(7):
            await session.ask(f"Question {n}. " + "Some words. " * 150)
    note = UserMessage("What came before.", automatic=True)
    await append(db, "s", r.CompactionPoint(Compaction(4, (), note), 900, 500, summarised=True))
    await session.ask("Question 7.")
    page = await shown(db)
    assert_in_order(page, "Answer 6.", "Compacted from ~900", "were summarised", "Question 7.")
    assert "Compacted" in blocks_of(page)["n4"]


async def test_hundreds_of_like_events_are_one_line_and_a_page_has_a_bound(monkeypatch, db):
    calls = [ToolCall("clock", {}, f"c{n}") for n in range(300)]
    results = [ToolResult("noon", each.id) for each in calls]
    await chat(db, []).add(UserMessage("Go."), AssistantMessage(calls), *results)
    cuts = [r.Cut(n + 2, ToolResult("(gone)", f"c{n}"), 9, 2, "cleared") for n in range(300)]
    await append(db, "s", *cuts)
    async with serving(open_store(db)) as origin:
        first, last = [await get(origin, f"/session?id=s&page={n}") for n in (1, 4)]
        monkeypatch.setattr(transcript, "_ITEMS_PER_PAGE", 200)
        bounded = await get(origin, "/session?id=s&page=4")
    assert last.text.count("300 results cleared in a row") == 1
    assert "Later cleared because only the latest results are kept" in blocks_of(first)["m2"]
    assert "/session?id=s#m2" in last.links("/session")
    assert len(blocks_of(bounded)) == 200 and "Page 4 of 5" in bounded.text


KILLED = """
import os, sys, tallyloop as tl
from tallyloop.testing import Reply, ScriptedModel, call

@tl.tool(sequential=True)
def pay() -> str:
    os._exit(9)

model = ScriptedModel([Reply(calls=[call("pay"), call("pay", again=1)])])
tl.Session(model, tools=[pay], store=sys.argv[1], id="s").ask_sync("Pay.")
"""


async def test_a_tool_whose_process_died_is_not_shown_as_running(db):
    assert subprocess.run([sys.executable, "-c", KILLED, db]).returncode == 9
    page = await shown(db)
    assert_in_order(page, "pay Interrupted", "may or may not", "Not started", "The run stops here")
    assert "Started" not in page.text
    await chat(db, ["Unsure."], tools=[tool(read_log, name="pay")]).resume()
    assert_in_order(
        await shown(db), "Outcome unknown", "was interrupted", "cut off: pay", "was recovered"
    )


async def test_a_decided_sub_agent_that_waits_to_be_resumed_was_not_cut_off(db):
    steps = [call("refund", order="A-17")]
    clerk = subagent(metered(steps), name="clerk", description="Refunds.", tools=[refund])
    session = chat(db, [call("clerk", task="Refund.")], tools=[clerk])
    await session.ask("Go.")
    await session.approve(by="ann")
    block = blocks_of(await shown(db))["m2"]
    assert "clerk Queued" in block and "a sub-agent's refund: approved by ann" in block


async def test_a_sub_agent_that_made_no_call_is_nested_with_its_reason(db):
    tiny = metered([], window=10)
    clerk = subagent(tiny, name="clerk", description="Refunds.")
    await chat(db, [call("clerk", task="Refund A-17."), "Sorry."], tools=[clerk]).ask("Go.")
    assert_in_order(await shown(db), "Sub-agent · 0 calls", "Refund A-17.", "The run failed")


def test_a_tool_whose_start_was_put_off_was_not_tried_again():
    records = journal_with_every_record()
    (pay,) = [block for block in blocks_after(records) if block.label == "pay"]
    assert [remark.text for remark in pay.remarks][1:] == ["It waited for approval", "approved"]


async def test_a_deferred_result_is_not_called_an_unknown_outcome(db):
    def order() -> str:
        raise Defer({"ticket": 7})

    await chat(db, [call("order")], tools=[order]).ask("Go.")
    block = blocks_of(await shown(db))["m2"]
    assert "order Waiting for its result" in block and "It deferred its result" in block


async def test_every_kind_of_message_that_a_filter_hides_is_marked(db):
    await chat(db, [call("clock"), "Noon."]).ask("When?")
    await append(db, "s", r.HistoryFiltered((0, 1, 2, 3)))
    blocks = blocks_of(await shown(db))
    assert [id for id in blocks if "Filtered" in blocks[id]] == ["m0", "m2", "m3"]


async def test_a_pages_images_share_one_reading_of_the_journal_until_it_changes(db, monkeypatch):
    await album(db, turns=1)
    store, readings = open_store(db), []
    entries = type(store).entries
    monkeypatch.setattr(type(store), "entries", lambda *args: readings.append(1) or entries(*args))
    async with serving(store) as origin:
        links = [f"/image?id=s&key=m0.{number}" for number in range(12)]
        images = await asyncio.gather(*(get(origin, link) for link in links))
        assert ([image.body for image in images], len(readings)) == ([PIXEL] * 12, 1)
        await forget(db, "s", rewrite=False)
        assert (await get(origin, links[0])).status == 404


async def test_a_session_without_a_call_has_its_labels_and_times_have_seconds(db):
    session = chat(db, ["Yes."], labels={"customer": "acme"})
    await session.ask("Well?")
    await session.fork("fork")
    assert "customer=acme" in (await shown(db, "fork")).text
    (row,) = await session.calls()
    blocks = blocks_of(await shown(db))
    assert blocks["system"].startswith("Tools ")
    assert any(f"{row.started_at:%H:%M:%S}" in text for text in blocks.values())


async def test_a_call_whose_process_died_is_not_shown_as_open(db):
    row = CallRow("c", "s", "run", "p", "m", EPOCH, Usage(5), root_session="s")
    await append(db, "s", r.InputAppended(UserMessage("Go.")), r.RunStarted("run"))
    await append(db, "s", r.CallOpened(1, row))
    statuses = {tag.get("data-status") for tag in (await shown(db)).tags}
    assert "interrupted" in statuses and "open" not in statuses


async def test_every_link_between_the_parts_leads_to_its_target_on_any_page(monkeypatch, db):
    monkeypatch.setattr(session_links, "CALLS_PER_PAGE", 9)
    monkeypatch.setattr(session_links, "CAUSES_PER_PAGE", 30)
    monkeypatch.setattr(transcript, "_ITEMS_PER_PAGE", 30)
    await eventful(db)
    pages, seen, waiting = {}, set(), ["/session?id=eventful"]
    async with serving(open_store(db)) as origin:
        while waiting:
            path, _, anchor = waiting.pop().partition("#")
            if path not in pages:
                page = pages[path] = await get(origin, path, allow_redirects=False)
                if page.status == 302:
                    waiting.append(page.headers["Location"])
                    continue
                assert page.status == 200
                targets = page.links(("#", "/session?")) + page.chart("calls-chart")["links"]
                waiting += [path + each if each[0] == "#" else each for each in targets]
            ids = [tag["id"] for tag in pages[path].tags if "id" in tag]
            assert len(set(ids)) == len(ids)
            if anchor and pages[path].status == 200:
                assert anchor in ids or unquote(anchor) in ids, (path, anchor)
                seen.add(("id=eventful" in path, anchor))
    explanation = await reports.explain(open_store(db), "eventful")
    for session, analysis in explanation.replays.items():
        wanted = [f"call-{number}" for number in range(1, len(analysis.steps) + 1)]
        wanted += [each.anchor for each in analysis.timeline.calls.values()]
        wanted += [share.anchor for share in analysis.shares if share.anchor]
        assert {(session == "eventful", anchor) for anchor in wanted} <= seen
    [_, child] = explanation.replays
    assert f"/session?id={child}#call-1" in pages["/session?id=eventful&page=2"].links("/session")
    first_call, *_ = explanation.replays[child].timeline.calls.values()
    assert f"/session?id={child}#{first_call.anchor}" in pages["/session?id=eventful"].links("/")
    unplaced = {share.cause for share in explanation.shares if not share.anchor}
    assert unplaced == {reports.Cause.OUTPUT, reports.Cause.SUMMARY_CALLS}
    assert (True, "cause-1") in seen and any("causes=2" in path for path in pages)


async def test_nothing_is_left_out_without_a_way_to_it(db):
    await album(db, turns=1)
    source = Citation("https://example.com/", "Title", "word " * 200 + "The last.")
    name = "n" * 200 + "ame"
    await chat(db, []).add(
        AssistantMessage([Text("So.", citations=(source,)), ToolCall(name, {}, "c")]),
        ToolResult("No such tool.", "c"),
        UserMessage([Document(b"Text.", "d" * 400 + "ocument")]),
    )
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/session?id=s")
        assert [(await get(origin, link)).body for link in page.links("/image")] == [PIXEL] * 12
        whole = [(await get(origin, link)).text for link in page.links("/text")]
    assert "d" * 400 + "ocument" in page.text
    assert name in page.text and "The last." not in page.text
    assert any("The last." in text for text in whole)


async def test_invisible_characters_in_arguments_are_spelled_out(db):
    hidden = "a\u200bb\U000e0041c\u200fd\u202ee"
    spelled = r"a\u200bb\U000e0041c\u200fd\u202ee"

    @tool(approval=True)
    def run(sql: str) -> str:
        return "done"

    session = chat(db, [call("run", sql=hidden + "x" * 3000), "Family: 👩‍👧"], tools=[run])
    await session.ask("Go.")
    await session.approve(arguments={"sql": hidden})
    await session.resume()
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/session?id=s")
        assert spelled in (await get(origin, "/text?id=s&key=am2")).text
    assert blocks_of(page)["m2"].partition("done")[0].count(spelled) == 2
    assert spelled in page.text.partition("Transcript")[0], "among the causes too"
    assert "👩‍👧" in page.text


@pytest.mark.parametrize(
    ("text", "direction"),
    [
        (ARABIC, "rtl"),
        ("שלום world, מה נשמע?", "rtl"),
        ("سلام means peace to you", "ltr"),
        ("", "ltr"),
    ],
)
def test_a_text_takes_the_direction_of_its_words(text, direction):
    assert direction_of(text) == direction


async def test_a_forgotten_prompt_is_nowhere_and_a_reused_id_says_what_was_erased(db):
    await chat(db, ["Yes."]).ask("A secret?")
    await forget(db, "s", rewrite=False)
    page = await shown(db)
    assert b"secret" not in page.body and b"<title>s " in page.body
    await chat(db, ["No."]).ask("Anything?")
    page = await shown(db)
    assert "Earlier content has been erased. Its 1 call still counts." in page.text
    assert_in_order(page, "Anything?", "Call 2")


async def test_cost_is_divided_by_agent_and_into_billed_and_computed(db):
    billed = Reply("Found.", usage=Usage(10, 1), billed_usd="0.25")
    finder = subagent(ScriptedModel([billed]), name="finder", description="Finds.")
    million = Usage(1_000_000, 0)
    steps = [
        Reply(calls=[call("finder", task="Find.")], usage=million),
        Reply("Ok.", usage=million),
    ]
    model = ScriptedModel(steps, price=PRICE, context_window=10**7)
    await Session(model, name="lead", tools=[finder], store=db, id="s").ask("Go.")
    table = (await shown(db)).text.partition("Cost by agent")[2].partition("Where the tokens")[0]
    assert " ".join(table.split()).endswith(
        "lead 2 2,000,000 - $6.00 $6.00 finderSub-agent 1 11 $0.250 - $0.250"
    )


async def test_a_cache_miss_is_shown_at_its_call_with_its_cause_and_the_total(db):
    model, rules = caching_model(lambda request: "Seen.", CLAUDE), "Follow the rules. " * 700
    for system in (rules, rules, rules, "<b id=planted>" + rules):
        await Session(model, system=system, store=db, id="s").ask("Look.")
    [miss] = (await reports.explain(open_store(db), "s")).cache_misses
    page, cost = await shown(db), reports.format_cost(miss.cost)
    assert_in_order(page, "The system prompt changed", "Call 4", "Cache miss", miss.detail)
    assert f"Cache miss: system, ~{cost}" in page.text
    assert f"1 call missed the prompt cache, which cost ~{cost} more." in page.text
    assert "<b id=planted>" in miss.detail
    assert not any(tag.get("id") == "planted" for tag in page.tags)
