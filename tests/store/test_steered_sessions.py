"""The index, copies, reports and pages of sessions with hooks, handoffs and imported history."""

import pytest
from report_rig import MARKUP, get

from tallyloop import (
    AgentConfig,
    AssistantMessage,
    Blocked,
    Defer,
    Hooks,
    Session,
    Text,
    UserMessage,
    audit,
    copy,
    fold,
    forget,
    handoff,
    open_store,
    reports,
    tool,
)
from tallyloop.frontend import blocked_reason
from tallyloop.records import RunBlocked
from tallyloop.store.caches import restoring
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.web import serving


@tool(final=True)
def close() -> str:
    return "Zebra closed"


@tool(approval=True)
def refund(memo: str) -> str:
    return "refunded"


class Checks(Hooks):
    def before_tool(self, call, context):
        if call.name == "wipe":
            raise Blocked(f"No wiping. {MARKUP}", end_run=True)
        return {"memo": "from the hook"} if call.name == "refund" else None


def steered(store, *script):
    billing = AgentConfig(name="billing", tools=[close, refund])
    tools = [handoff(billing)]
    return Session(
        ScriptedModel(script), name="support", tools=tools, hooks=Checks(), store=store, id="s"
    )


async def found(store, text):
    return [info.id for info in await open_store(store).sessions(search=text)]


async def test_added_messages_and_a_final_answer_are_indexed_until_they_are_rewound(
    any_db, tmp_path, monkeypatch
):
    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 3)
    chat, store = steered(any_db, call("close"), "later"), open_store(any_db)
    await chat.hand_to("billing")
    await chat.add(UserMessage("An old question"), AssistantMessage((Text("An old yak"),)))
    await chat.ask("go")
    await chat.ask("more")
    await chat.rewind()
    assert (await copy(any_db, tmp_path / "copy.db")).ok
    for each in (any_db, tmp_path / "copy.db"):
        assert [await found(each, text) for text in ("yak", "zebra", "later")] == [["s"], ["s"], []]
        assert not (await audit(each)).findings
    assert (await store.sessions())[0].title == "An old question"
    assert (await reports.session_headings(store, ["s"]))["s"].title == "An old question"
    assert len({message.id for message in await store.messages("s")}) == 5
    assert (await reports.total(store)).runs_succeeded == 2
    await chat.rewind()
    assert (await found(any_db, "zebra"), (await audit(any_db)).ok) == ([], True)
    await forget(any_db, "s")
    assert (await found(any_db, "yak"), (await audit(any_db)).ok) == ([], True)


async def test_the_dashboard_shows_what_ran_who_decided_and_how_each_run_ended(db):
    script = [call("transfer_to_billing"), call("refund", memo="from the model"), call("close")]
    chat = steered(db, *script, Reply(calls=[call("wipe"), call("close")]))
    await chat.ask("go")
    async with serving(open_store(db)) as origin:
        paused = (await get(origin, "/session", {"id": "s"})).text.partition("Transcript")[2]
        await chat.approve(arguments={"memo": MARKUP + "x" * 3000}, by="<i>ann")
        await chat.resume()
        with pytest.raises(Blocked):
            await chat.ask("wipe")
        page = await get(origin, "/session", {"id": "s"})
        [whole] = [link for link in page.links("/text") if "key=cm" in link]
        assert "x" * 3000 in (await get(origin, whole)).text
    assert (
        paused.index("from the model") < paused.index("changed to") < paused.index("from the hook")
    )
    in_order = [
        "A hook blocked the run",
        "Handed off to billing",
        "Arguments changed to",
        "approved with other arguments by <i>ann, ",
        "Answer from a final tool",
        "A hook ended the run",
    ]
    assert sorted(in_order, key=page.text.index) == in_order
    assert not any(tag.get("id") == "planted" for tag in page.tags)
    assert "tallyloop resume" not in page.text
    explanation = await reports.explain(open_store(db), "s")
    assert (
        sum(share.input_tokens for share in explanation.shares)
        == explanation.totals.usage.input_tokens
    )
    milestones = reports.annotations_of(await open_store(db).entries("s")).milestones
    assert [(each.position, each.kind) for each in milestones] == [
        (3, "handoff"),
        (7, "answer"),
        (11, "blocked"),
    ]


async def test_the_dashboard_tells_a_filtered_prompt_and_a_deferred_call_from_failures(db):
    def start() -> str:
        raise Defer({"job": MARKUP})

    chat = Session(
        ScriptedModel(["one", call("start")]),
        id="s",
        store=db,
        tools=[start],
        history_filter=lambda messages, context: messages[-1:],
    )
    await chat.ask("first")
    await chat.ask("second")
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/session", {"id": "s"})
    statuses = {tag.get("data-status") for tag in page.tags}
    assert "Filtered" in page.text and "refused" not in statuses
    assert "has deferred its result" in page.text and MARKUP in page.text
    assert not any(tag.get("id") == "planted" for tag in page.tags)


async def test_a_front_end_calls_a_run_blocked_only_once_it_has_ended(db):
    with pytest.raises(Blocked):
        await steered(db, call("transfer_to_billing"), call("wipe")).ask("go")
    entries = await open_store(db).entries("s")
    block = next(n for n, entry in enumerate(entries, 1) if isinstance(entry.record, RunBlocked))
    assert blocked_reason(fold(entries[:block])) is None
    assert blocked_reason(fold(entries)) == entries[block - 1].record.reason
