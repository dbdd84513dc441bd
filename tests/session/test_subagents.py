import asyncio
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pytest
from support import NO_WAIT, Events, ask, counting, drop, hang, make_agent, results, statuses, until

from tallyloop import (
    Cancelled,
    CancelToken,
    CheckpointError,
    ConfigError,
    ErrorKind,
    Limits,
    ModelError,
    Price,
    Session,
    SpendingCap,
    StateError,
    StoreError,
    ToolContext,
    ToolStarted,
    Totals,
    TurnFinished,
    Usage,
    audit,
    subagent,
    tool,
)
from tallyloop.loop.budget import Budget
from tallyloop.session import reopening
from tallyloop.store.store import Lease
from tallyloop.testing import Reply, ScriptedModel, call

DELEGATE = call("helper", task="Find it.")


def helper(script, tools=(), name="helper", **settings):
    model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
    return subagent(model, name=name, description="Helps.", tools=tools, **settings)


def boss(db, script, *tools, **settings):
    return Session(ScriptedModel(script), tools=tools, store=db, id="boss", **settings)


async def test_a1_rows_add_up_under_the_parent_with_its_trace_and_labels(db):
    inner = helper(["found"], name="inner", labels={"customer": "x", "role": "inner"})
    middle = helper([call("inner", task="Dig."), "relayed"], [inner])
    run = boss(db, [DELEGATE, "done"], middle, labels={"customer": "7"}, sink=(heard := Events()))
    streamed = [event async for event in run.stream("go")]

    rows = await run.calls()
    child, grandchild = rows[1].session, rows[2].session
    assert child == run.history[1].tool_calls[0].id
    assert [(row.session, row.parent_session, row.root_session) for row in rows[:3]] == [
        ("boss", None, "boss"),
        (child, "boss", "boss"),
        (grandchild, child, "boss"),
    ]
    assert rows[2].labels == {"customer": "7", "role": "inner"}
    assert streamed[-1].outcome.totals == Totals.of(rows) == await run.store.totals("boss")
    assert len(rows) == 5 and results(run.history)[0].text == "relayed"
    assert [event.context.depth for event in heard.of(TurnFinished)] == [2, 1, 0]
    assert {event.context.depth for event in streamed} == {0}
    assert not (await audit(db)).findings


async def test_it_uses_the_parents_model_by_default_and_can_return_a_type(db):
    @dataclass
    class Found:
        count: int

    child = subagent(name="helper", description="Helps.", output=Found)
    run = boss(db, [DELEGATE, '{"count": "3"}', "done"], child)
    await run.ask("go")
    assert results(run.history)[0].text == '{"count":3}'
    assert run.agent.tools.specs[0].parameters["properties"]["task"]["description"]


async def test_e2_after_a_crash_the_child_resumes(db):
    paid, stuck = [], ScriptedModel([call("pay"), Reply("never", fault="stall")])
    first = boss(db, [DELEGATE], helper(stuck, [counting(paid, "pay")]))
    await drop(first.ask("go"), lambda: len(stuck.requests) == 2)

    model = ScriptedModel(["paid"])
    later = boss(db, ["done"], helper(model, [counting(paid, "pay")]))
    outcome = await later.resume()
    assert paid == [0] and [m.text for m in model.requests[0].messages] == ["Find it.", "", "did 0"]
    assert outcome.totals == Totals.of(await later.calls()) and outcome.totals.calls == 5
    assert not (await audit(db)).findings


async def test_a_child_that_is_given_up_is_still_recovered(db):
    started = []

    async def pay():
        started.append(1)
        await hang()

    await drop(boss(db, [DELEGATE], helper([call("pay")], [pay])).ask("go"), lambda: started)
    await (later := boss(db, ["hello"])).ask("never mind")
    child = await later.store.state(later.history[1].tool_calls[0].id)
    assert statuses(later.history) == statuses(child.history) == ["unknown"]


async def test_approvals_deep_inside_are_answered_at_the_top(db):
    paid = []
    pay = tool(approval=True)(counting(paid, "pay"))
    inner = helper([Reply(calls=[call("pay", n=1), call("pay", n=2)]), "one"], [pay], "inner")
    run = boss(db, [DELEGATE, "done"], helper([call("inner", task="Pay."), "relayed"], [inner]))
    paused = await run.ask("go")
    first, second = paused.pending
    assert first.session == (await run.calls())[2].session and paused.totals.calls == 3

    desk = Session(None, id="boss", store=db)
    await desk.approve(second)
    await desk.approve(second)
    assert (await run.resume()).pending == (first,) and paid == [2]
    await desk.deny(first, reason="No.")
    outcome = await run.resume()
    await desk.approve(second)
    assert (outcome.text, outcome.totals.calls, paid) == ("done", 6, [2])
    assert statuses((await run.store.state(first.session)).history) == ["denied", "ok"]
    assert not (await audit(db)).findings


async def test_an_approval_does_not_answer_what_became_of_the_call(db):
    started = []

    @tool(approval=True)
    async def pay():
        started.append(1)
        await hang()

    run = boss(db, [DELEGATE, "done"], helper([call("pay"), "paid"], [pay]), on_unknown="pause")
    await run.ask("go")
    await run.approve()
    await drop(run.resume(), lambda: started)
    (pending,) = (await run.resume()).pending
    assert pending.wait == "outcome"
    await run.supply(pending, "It went through.")
    assert ((await run.resume()).text, started) == ("done", [1])


async def test_cancelling_the_parent_reaches_the_childs_tool(db):
    cancel = CancelToken()

    async def work(context: ToolContext):
        cancel.cancel()
        await context.cancel.wait()
        return "stopped in time"

    run = boss(db, [DELEGATE], helper([call("work")], [work]))
    with pytest.raises(Cancelled):
        await run.ask("go", cancel)
    child = await run.store.state((await run.calls())[1].session)
    assert (child.phase, results(child.history)[0].text) == ("cancelled", "stopped in time")


async def test_children_side_by_side_share_the_parents_budget(db):
    def endless(request):
        spend = Usage(request.estimated_input_tokens, min(request.max_output_tokens, 300))
        return Reply(calls=[call("act")], usage=spend, delay=0.001)

    child = helper(endless, [counting([])])
    script = [Reply(calls=[DELEGATE] * 4), "done"]
    run = boss(db, script, child, limits=Limits(max_tokens=8000))
    outcome = await run.ask("go")
    used = (await run.store.totals("boss")).usage
    assert outcome.usage == used and 7000 < used.input_tokens + used.output_tokens <= 8000
    assert all("max_tokens is 8,000" in result.text for result in results(run.history))


async def test_e7_what_a_child_spent_before_a_crash_counts_at_once(db, monkeypatch):
    stuck = ScriptedModel([Reply(calls=[call("hang")], usage=Usage(5000, 5))])
    heard = Events()
    first = boss(db, [DELEGATE], helper(stuck, [hang]), sink=heard)
    with monkeypatch.context() as patch:
        # A process that is killed has no chance to note this on its way out.
        patch.setattr(Budget, "end_child", lambda budget, call: None)
        await drop(first.ask("go"), lambda: heard.names.count("ToolStarted") == 2)
    assert (await first.store.state("boss")).spent.usage.input_tokens == 10
    async with boss(db, []) as reopened:
        assert reopened.agent.state.spent.usage.input_tokens == 5010


async def test_a_childs_failure_is_an_error_result(db):
    child = helper([ModelError("no such model", ErrorKind.NOT_FOUND, turned_away=True)])
    run = boss(db, [DELEGATE, "done"], child, retry_policy=NO_WAIT)
    assert (await run.ask("go")).totals.calls == 3
    assert results(run.history)[0].text == "Error: no such model"


@pytest.mark.parametrize("failing", range(1, 6))
async def test_a_childs_failed_save_suspends_the_parent(db, monkeypatch, failing):
    save, saves, paid = Lease.save, [], []

    async def flaky(lease, state, entries):
        if state.history[0].text == "Find it.":
            saves.append(1)
            if len(saves) == failing:
                raise StoreError("the disk is full")
        await save(lease, state, entries)

    monkeypatch.setattr(Lease, "save", flaky)
    child = helper([call("pay"), "paid"], [counting(paid, "pay")])
    run = boss(db, [DELEGATE, "done"], child)
    with pytest.raises(CheckpointError, match="disk is full"):
        await run.ask("go")
    assert (await run.resume()).text == "done"
    assert (results(run.history)[0].text, paid) == ("paid", [0])
    assert not (await audit(db)).findings


async def test_a_child_that_times_out_is_counted(db):
    child = helper([Reply("never", fault="stall")], timeout=0.3)
    run = boss(db, [DELEGATE, "done"], child)
    assert (await run.ask("go")).totals.calls == len(await run.calls())
    assert statuses(run.history) == ["unknown"]
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


class SlowToStop(ScriptedModel):
    async def generate(self, request, draft):
        try:
            await super().generate(request, draft)
        finally:
            await asyncio.sleep(0.5)


@pytest.mark.parametrize("grace", [2, 0], ids=["closed in time", "still open"])
async def test_a_grandchilds_open_call_is_counted_when_its_parent_is_dropped(db, grace):
    stuck = SlowToStop([Reply("never", fault="stall")])
    middle = helper([call("inner", task="Dig.")], [helper(stuck, name="inner")])
    run = boss(db, [DELEGATE], middle, cancel_grace=grace)
    await drop(run.ask("go"), lambda: stuck.requests)
    assert run.agent.state.spent.calls == 3
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def spending_then_waiting(tokens):
    """A sub-agent that pauses after its first call, and its model."""

    def script(request):
        first = len(request.messages) == 1
        return Reply(calls=[call("pay")], usage=Usage(tokens, 0)) if first else "paid"

    return helper(model := ScriptedModel(script), [tool(approval=True)(counting([], "pay"))]), model


async def test_e7_a_child_that_is_slow_to_open_still_counts_against_its_sibling(db, monkeypatch):
    child, model = spending_then_waiting(5000)
    script, heard = [Reply(calls=[DELEGATE] * 2), "done"], Events()
    run = boss(db, script, child, sink=heard)
    slow = (await run.ask("go")).pending[1].session
    await run.approve()
    # A child's next call takes about 6,000, which fits only if its sibling's 5,000 are forgotten.
    resumed = boss(db, ["done"], child, sink=heard, limits=Limits(max_tokens=14_000))
    restore, delayed = reopening.restore, []

    async def late(store, session, *remembered):
        if session == slow and resumed.agent.state.in_flight:
            delayed.append(session)
            await until(lambda: heard.of(TurnFinished))
        return await restore(store, session, *remembered)

    heard.clear()
    monkeypatch.setattr(reopening, "restore", late)
    await resumed.resume()
    assert delayed
    assert len(model.requests) == 2
    assert ["is 14,000" in result.text for result in results(resumed.history)] == [True] * 2


async def test_e7_limits_given_on_resuming_bind_the_children_at_once(db):
    child, model = spending_then_waiting(5000)
    await (run := boss(db, [DELEGATE], child)).ask("go")
    await run.approve()
    outcome = await boss(db, [], child, limits=Limits(max_tokens=1000)).resume()
    assert outcome.stop == "limit" and len(model.requests) == 1


async def test_a_child_takes_decisions_only_through_its_parent(db):
    run = boss(db, [DELEGATE, "done"], spending_then_waiting(1)[0])
    (pending,) = (await run.ask("go")).pending
    with pytest.raises(StateError, match="sub-agent of session boss. Decide there"):
        await Session(None, id=pending.session, store=db).approve()
    await run.deny(pending)
    await run.resume()
    assert statuses((await run.store.state(pending.session)).history) == ["denied"]


async def test_e6_a_parent_that_lost_its_lease_runs_no_child(db):
    def usurp(event):
        if isinstance(event, ToolStarted):
            with closing(sqlite3.connect(db)) as other, other:
                other.execute("UPDATE sessions SET lease = '2.another'")

    model = ScriptedModel(["found"])
    with pytest.raises(CheckpointError, match="taken over"):
        await boss(db, [DELEGATE], helper(model), sink=usurp).ask("go")
    assert not model.requests


async def test_misuse_is_named():
    with pytest.raises(ConfigError, match="system must be text"):
        helper([], system=5)
    agent = make_agent([DELEGATE, "done"], [helper([])])
    await ask(agent)
    assert "needs a store" in results(agent.history)[0].text


async def test_a_subagent_that_reaches_a_cap_is_not_logged_as_a_crash(db, caplog):
    def dig() -> str:
        return "more"

    price = Price(input=1, output=1)
    costly = Reply(calls=[call("dig")], usage=Usage(input_tokens=2_000_000))
    run = Session(
        ScriptedModel([DELEGATE], price=price),
        tools=[helper(ScriptedModel([costly], price=price), [dig])],
        store=db,
        labels={"tenant": "tiny"},
        limits=Limits(caps=[SpendingCap("tenant", usd=1, per="day")]),
    )
    assert (await run.ask("go")).stop == "limit"
    assert "The sub-agent stopped early" in run.history[2].text
    assert caplog.text == ""
