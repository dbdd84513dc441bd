"""Agents that a user runs inside a tool, written with public names alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
from msgspec.structs import replace
from support import Events, counting, drop, echo, hang, results, until

from tallyloop import (
    Agent,
    AgentConfig,
    CheckpointError,
    ConfigError,
    Host,
    Limits,
    PreflightError,
    Price,
    Session,
    SpendingCap,
    Toolbox,
    ToolContext,
    Totals,
    TraceContext,
    Usage,
    audit,
    fold,
    open_store,
    run_subagent,
    subagent,
    tool,
)
from tallyloop.testing import Reply, ScriptedModel, call


def lead(db, inner, *script, **settings):
    model = ScriptedModel(script or [call("inner"), "done"])
    return Session(model, tools=[tool(name="inner")(inner)], id="lead", store=db, **settings)


def costly(tokens=5000):
    return ScriptedModel(lambda _: Reply("found", usage=Usage(tokens, 1)))


async def test_totals_include_every_session_run_inside_a_tool(db):
    async def two(context: ToolContext) -> str:
        await asyncio.gather(*(Session(costly(), parent=context).ask("go") for _ in range(2)))
        return "ok"

    def in_a_thread(context: ToolContext) -> str:
        return Session(costly(), parent=context).ask_sync("go").text

    model = ScriptedModel([Reply(calls=[call("two"), call("in_a_thread")]), "done"])
    session = Session(model, tools=[two, in_a_thread], store=db, labels={"tenant": "acme"})
    outcome = await session.ask("go")
    rows = await session.calls()
    assert len(rows) == 5 and outcome.totals == Totals.of(rows)
    assert all(row.labels == {"tenant": "acme"} for row in rows)
    assert not (await audit(db)).findings


async def test_a_call_that_outlasts_its_tool_counts_at_its_estimate(db):
    stuck, left_running = ScriptedModel([Reply("never", fault="stall")]), []

    async def inner(context: ToolContext) -> str:
        await Session(costly(), parent=context).ask("go")
        left_running.append(asyncio.create_task(Session(stuck, parent=context).ask("go")))
        await until(lambda: stuck.requests)
        return "started"

    totals = (await lead(db, inner).ask("go")).totals
    left_running[0].cancel()
    await asyncio.gather(*left_running, return_exceptions=True)
    assert (totals.calls, totals.estimated_calls) == (4, 1)


async def test_sessions_inside_a_tool_share_the_runs_budget(db):
    async def inner(context: ToolContext) -> list[str]:
        return [(await Session(costly(), parent=context).ask("go")).stop for _ in range(2)]

    session = lead(db, inner, limits=Limits(max_tokens=5020))
    await session.ask("go")
    assert results(session.history)[0].text == '["end_turn","limit"]'


async def test_what_a_session_inside_a_tool_spent_is_saved_before_the_tool_returns(db):
    stored = []

    async def inner(context: ToolContext) -> str:
        await Session(costly(), parent=context).ask("go")
        stored.append((await open_store(db).state("lead")).spent)
        return "ok"

    await lead(db, inner).ask("go")
    assert stored[0].calls == 2 and stored[0].usage.input_tokens > 5000


@pytest.mark.parametrize("swallows_errors", [False, True])
async def test_a_users_own_subagent_pauses_and_resumes(db, swallows_errors):
    paid, heard = [], Events()
    pay = tool(approval=True)(counting(paid, "pay"))
    clerk = AgentConfig(ScriptedModel([call("pay", n=5), "paid"]), tools=[pay])

    @tool(idempotent=True)
    async def inner(context: ToolContext) -> str:
        with suppress(Exception if swallows_errors else KeyError):
            return (await run_subagent(clerk, "Pay.", context)).text.upper()
        return "it failed"

    [waiting] = (await lead(db, inner, call("inner")).ask("go")).pending
    assert waiting.call.name == "pay" and not paid
    await Session(None, id="lead", store=db).approve(waiting)
    later = lead(db, inner, "done", sink=heard)
    assert (await later.resume()).totals.calls == 4
    assert paid == [5] and results(later.history)[0].text == "PAID"
    assert {event.context.depth for event in heard} == {0, 1}


async def test_a_users_own_subagent_keeps_its_work_through_a_crash(db):
    acts, heard = [], Events()
    model = ScriptedModel([call("act"), call("hang"), "over"])
    worker = AgentConfig(model, tools=[counting(acts), hang])

    @tool(idempotent=True)
    async def inner(context: ToolContext) -> str:
        return (await run_subagent(worker, "Work.", context)).text

    first = lead(db, inner, sink=heard)
    await drop(first.ask("go"), lambda: heard.names.count("ToolStarted") == 3)
    outcome = await lead(db, inner, "done").resume()
    assert acts == [0] and outcome.totals == Totals.of(await first.calls())


async def test_misusing_run_subagent_says_what_to_do(db):
    pausing = AgentConfig(ScriptedModel([call("echo")]), tools=[tool(approval=True)(echo)])

    async def not_idempotent(context: ToolContext) -> str:
        return (await run_subagent(pausing, "go", context)).text

    async def twice(context: ToolContext) -> None:
        for _ in range(2):
            await run_subagent(AgentConfig(costly()), "go", context)

    model = ScriptedModel([call("not_idempotent"), call("twice"), "done"])
    session = Session(model, tools=[not_idempotent, twice], store=db)
    await session.ask("go")
    first, second = results(session.history)
    assert "idempotent=True" in first.text and "one sub-agent" in second.text


async def test_a_call_with_a_session_and_a_subagent_keeps_both_shares_through_a_pause(db):
    model = ScriptedModel([call("echo"), Reply("ok", usage=Usage(3000, 1))])
    pausing = AgentConfig(model, tools=[tool(approval=True)(echo)])

    @tool(idempotent=True)
    async def inner(context: ToolContext) -> str:
        await Session(costly(), parent=context).ask("go")
        return (await run_subagent(pausing, "go", context)).text

    await lead(db, inner, call("inner")).ask("go")
    later = lead(db, inner, "done")
    await later.approve()
    assert (await later.resume()).totals == Totals.of(await later.calls())


async def test_a_fork_or_a_derived_key_stays_inside_the_tool(db):
    async def inner(context: ToolContext) -> str:
        first = Session(costly(), parent=replace(context, idempotency_key="derived"))
        await first.ask("go")
        return (await (await first.fork()).ask("again")).text

    session = lead(db, inner, labels={"tenant": "acme"})
    outcome, rows = await session.ask("go"), await session.calls()
    assert len(rows) == 4 and outcome.totals == Totals.of(rows)
    assert all(row.labels == {"tenant": "acme"} for row in rows)


async def test_a_tool_may_block_its_event_loop_on_a_session_in_another_thread(db):
    async def inner(context: ToolContext) -> str:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(Session(costly(), parent=context).ask_sync, "go").result(30).text

    session = lead(db, inner)
    assert (await session.ask("go")).totals.calls == 3
    assert results(session.history)[0].text == "found"


async def test_a_subagent_that_lacks_its_tool_keeps_its_approval_for_the_next_try(db):
    paid, model = [], ScriptedModel([call("pay"), "paid"])
    pay = tool(approval=True)(counting(paid, "pay"))
    clerk = partial(subagent, model, name="clerk", description="Pays.")
    await lead(db, clerk(tools=[pay]), call("inner", task="Pay.")).ask("go")
    wrong = lead(db, clerk(tools=[echo]))
    await wrong.approve()
    with pytest.raises(PreflightError, match="pay"):
        await wrong.resume()
    assert (await lead(db, clerk(tools=[pay]), "done").resume()).text == "done" and paid == [0]


class DictHost(Host):
    def __init__(self, journals, id):
        self.journals = journals
        self.entries = journals.setdefault(id, {})

    async def save(self, state, entries):
        self.entries.update((entry.seq, entry) for entry in entries)

    def agent(self, config, **options):
        return Agent(config, host=self, state=fold(self.entries.values()), **options)

    @asynccontextmanager
    async def open_child(self, config, context):
        child = DictHost(self.journals, context.idempotency_key).agent(config, parent=context)
        await child.recover_interrupted()
        yield child


async def test_a_users_own_host_runs_a_subagent_through_an_approval():
    paid, journals, heard = [], {}, Events()
    pay = tool(approval=True)(counting(paid, "pay"))
    clerk = subagent(ScriptedModel([call("pay"), "ok"]), name="c", description="P.", tools=[pay])
    config = AgentConfig(ScriptedModel([call("c", task="Pay."), "done"]), tools=[clerk], sink=heard)
    assert (await DictHost(journals, "main").agent(config).ask("go")).stop == "paused"
    later = DictHost(journals, "main").agent(config)
    await later.approve()
    outcome = await later.resume()
    assert (outcome.text, outcome.totals.calls, paid) == ("done", 4, [0])
    assert [row.parent_session is not None for row in heard.rows] == [False, True, True, False]


async def test_e7_on_any_host_a_subagents_spending_outlasts_a_crash():
    journals, at_the_crash = {}, {}

    def crash() -> str:
        at_the_crash.update({id: dict(entries) for id, entries in journals.items()})
        return "ok"

    child = ScriptedModel([Reply(calls=[call("crash")], usage=Usage(5000, 1)), "ok", "ok"])
    helper = subagent(child, name="helper", description="Helps.", tools=[crash])
    config = AgentConfig(ScriptedModel([call("helper", task="t"), "a", "b"]), tools=[helper])
    expected = await DictHost(journals, "main").agent(config).ask("go")
    later = DictHost(at_the_crash, "main").agent(config)
    await later.recover_interrupted()
    assert (await later.resume()).totals == expected.totals


async def test_a_subagents_request_that_never_left_is_not_counted():
    class Failing(DictHost):
        failures = [OSError("no space left")]

        async def save(self, state, entries):
            if state.open_call and self.failures:
                raise self.failures.pop()
            await super().save(state, entries)

    class Parent(DictHost):
        @asynccontextmanager
        async def open_child(self, config, context):
            yield Failing(self.journals, context.idempotency_key).agent(config, parent=context)

    helper, heard = subagent(costly(10), name="helper", description="Helps."), Events()
    model = ScriptedModel([call("helper", task="word " * 5000), "done"])
    agent = Parent({}, "main").agent(AgentConfig(model, tools=[helper], sink=heard))
    with pytest.raises(CheckpointError):
        await agent.ask("go")
    assert (await agent.continue_run()).totals == Totals.of(heard.rows)


async def test_a_host_that_keeps_no_caps_refuses_them_before_anything_is_stored():
    host, model = DictHost({}, "main"), ScriptedModel([], price=Price(input=1, output=1))
    config = AgentConfig(model, limits=Limits(caps=[SpendingCap("a", usd=1)]), labels={"a": "b"})
    with pytest.raises(ConfigError, match="needs a store"):
        await host.agent(config).ask("go")
    assert not host.entries


async def test_attach_still_gives_a_bare_agent_caps_and_subagents(db):
    price, reserved = Price(input=1, output=1), []

    async def reserve(call, cost, allowances):
        reserved.append(allowances[0].value)

    helper = subagent(ScriptedModel(["found"], price=price), name="helper", description="Helps.")
    agent = Agent(
        ScriptedModel([call("helper", task="t"), "done"], price=price),
        Toolbox([helper]),
        context=TraceContext(session_id="mine"),
        limits=Limits(caps=[SpendingCap("tenant", usd=1)]),
        labels={"tenant": "acme"},
    )
    await Session(ScriptedModel(["a"]), id="mine", store=db).ask("q")
    agent.attach(open_store(db), reserve, None)
    agent.answer_submission("queued-1")
    assert (await agent.ask("go")).totals.calls == 3
    assert reserved == ["acme", "acme"] and agent.state.run.id == "queued-1"
    assert results(agent.history)[0].text == "found"
