"""Going live: a fork with a real model, recorded results, and only the tools that were allowed."""

import asyncio
import json
import sys

import pytest
from support import ROOT, until

from tallyloop import (
    AgentConfig,
    Blocked,
    ConfigError,
    ErrorKind,
    Hooks,
    Limits,
    MCPServer,
    ModelError,
    Price,
    Session,
    SpendingCap,
    StateError,
    Stop,
    ToolContext,
    ToolResult,
    WebSearch,
    handoff,
    open_model,
    open_store,
    subagent,
    tool,
)
from tallyloop.replay import go_live, read_recording, replay_recording
from tallyloop.testing import Reply, ScriptedModel, call


class Shop:
    """Tools that note each time that they run."""

    def __init__(self):
        self.effects = effects = []

        def stock(item: str, options: dict | None = None) -> str:
            effects.append(f"stock {item}")
            return f"{item} #{len(effects)}"

        def ship(item: str) -> str:
            effects.append(f"ship {item}")
            return "shipped"

        @tool(approval=True)
        def refund(cents: int) -> str:
            effects.append(f"refund {cents}")
            return f"refunded {cents}"

        self.tools = [stock, ship, refund]
        self.config = AgentConfig(tools=self.tools)

    async def record(self, db, script, *prompts, config=None, **settings):
        model = ScriptedModel(script, price=Price(1, 1))
        session = Session(config or self.config, model=model, id="s", store=db, **settings)
        for prompt in prompts or ["go"]:
            outcome = await session.ask(prompt)
            while outcome.pending:
                await session.approve()
                outcome = await session.resume()
        self.effects.clear()
        return await read_recording(db, "s")


@pytest.fixture
def shop():
    return Shop()


def results_sent(model):
    return [m.text for m in model.requests[-1].messages if isinstance(m, ToolResult)]


def names(calls):
    return [each.name for each in calls]


async def test_g2_calls_are_served_in_order_or_run_if_allowed_or_refused(shop, any_db):
    a, b = call("stock", item="a"), call("stock", item="b")
    recording = await shop.record(any_db, [a, a, call("ship", item="a"), "Done."])
    replies = [Reply(calls=[a, call("ship", item="b"), a]), a, b, call("ship", item="a"), "New."]
    model = ScriptedModel(replies, name="new", price=Price(1000, 2000))
    report = await go_live(recording, shop.config, store=any_db, step=1, model=model, allow="stock")

    refusal = "This call was not run: its tool is not allowed to run in this session."
    assert results_sent(model) == ["a #1", refusal, "a #2", "a #1", "b #2", "shipped"]
    assert shop.effects == ["stock a", "stock b"]
    assert names(report.served) == ["stock", "stock", "ship"]
    assert names(report.ran) == ["stock", "stock"]
    assert [each.arguments for each in report.refused] == [{"item": "b"}]
    assert report.outcome.text == "New."
    rows = await open_store(any_db).calls(report.fork)
    assert [row.model for row in rows] == ["new"] * 5
    assert report.totals == await open_store(any_db).totals(report.fork)
    assert json.loads(json.dumps(report.as_dict()))["totals"]["cost_usd"] == "0.1"
    assert all(words in str(report) for words in (report.fork, 'ship {"item":"b"}', "$0.1"))
    assert await read_recording(any_db, "s") == recording


@pytest.mark.parametrize(
    ("options", "is_served"),
    [({"y": [1.0], "x": 1}, True), ({"x": True, "y": [1]}, False), ({"x": 1}, False)],
)
async def test_arguments_match_as_json_values(shop, db, options, is_served):
    recording = await shop.record(db, [call("stock", item="a", options={"x": 1, "y": [1]}), "Ok."])
    model = ScriptedModel([call("stock", options=options, item="a"), "Ok."])
    report = await go_live(recording, shop.config, store=db, step=1, model=model)
    assert (len(report.served), len(report.refused)) == (is_served, not is_served)


async def test_a_step_or_a_turn_keeps_what_came_before_it(shop, db):
    a = call("stock", item="a")
    recording = await shop.record(db, [a, "One.", a, a, "Two.", "Three."], "1", "2", "3")

    model = ScriptedModel([a, "Ok."])
    report = await go_live(recording, shop.config, store=db, step=4, model=model)
    assert results_sent(model) == ["a #1", "a #2", "a #3"]
    assert (report.turn, report.step, report.inputs_left) == (2, 4, 1)

    model = ScriptedModel(["Deux.", "Trois."])
    report = await go_live(recording, shop.config, store=db, turn=2, model=model, later_inputs=True)
    assert [m.text for m in model.requests[-1].messages][3:] == ["One.", "2", "Deux.", "3"]
    assert ([each.text for each in report.outcomes], report.inputs_left) == (["Deux.", "Trois."], 0)


async def test_by_default_it_starts_at_the_first_difference(shop, db):
    class NoShipping(Hooks):
        def before_tool(self, call, context):
            if call.name == "ship":
                raise Blocked("Closed.")

    recording = await shop.record(db, [call("stock", item="a"), call("ship", item="a"), "Done."])
    model = ScriptedModel([call("ship", item="a"), "Sorry."])
    changed = shop.config.replace(hooks=[NoShipping()])
    report = await go_live(recording, changed, store=db, model=model)
    assert (report.step, report.served) == (2, ())
    assert "Closed." in results_sent(model)[-1]
    with pytest.raises(ConfigError, match="no difference"):
        await go_live(recording, shop.config, store=db, model=model)


async def test_a_difference_in_a_subagent_starts_at_the_step_that_called_it(shop, db):
    def desk(system):
        clerk = subagent(name="clerk", description="Helps.", system=system)
        return AgentConfig(tools=[*shop.tools, clerk])

    script = [call("stock", item="a"), call("clerk", task="t"), "Helped.", "Done."]
    recording = await shop.record(db, script, config=desk("Old."))
    model = ScriptedModel([call("clerk", task="t"), "Helped anew.", "Ok."])
    with pytest.raises(ConfigError, match="Allow clerk"):
        await go_live(recording, desk("New."), store=db, model=model)
    report = await go_live(recording, desk("New."), store=db, model=model, allow=["clerk"])
    assert (report.step, names(report.ran), model.requests[1].system) == (2, ["clerk"], "New.")
    found = await replay_recording(recording, desk("New."))
    assert "which clerk ran at turn 1, step 2" in str(found)


async def test_the_request_that_failed_can_be_tried_on_another_model(shop, db):
    with pytest.raises(ModelError):
        await shop.record(db, [call("stock", item="a"), ModelError("No.", ErrorKind.BAD_REQUEST)])
    recording, model = await read_recording(db, "s"), ScriptedModel(["Fine."])
    report = await go_live(recording, shop.config, store=db, step=2, model=model)
    assert (report.outcome.text, results_sent(model)) == ("Fine.", ["a #1"])


async def test_g2_what_hooks_have_rewritten_does_not_pass_them_again(shop, db):
    class Stamp(Hooks):
        def on_input(self, message, context):
            return f"<{message.text}>"

        def after_tool(self, call, result, context):
            return f"<{result.text}>"

    config = shop.config.replace(hooks=[Stamp()])
    script = [call("stock", item="a"), "Done."]
    recording, model = await shop.record(db, script, config=config), ScriptedModel(script)
    await go_live(recording, config, store=db, turn=1, model=model)
    assert [m.text for m in model.requests[-1].messages] == ["<go>", "", "<a #1>"]


async def test_an_allowed_tool_still_needs_approval_and_a_served_call_does_not(shop, db):
    recording = await shop.record(db, [call("refund", cents=1), "Done."])
    model = ScriptedModel([call("refund", cents=1), call("refund", cents=2), "Done."])
    report = await go_live(recording, shop.config, store=db, step=1, model=model, allow=["refund"])
    assert [each.call.arguments for each in report.outcome.pending] == [{"cents": 2}]
    assert shop.effects == []
    fork = Session(shop.config, model=model, id=report.fork, store=db)
    await fork.approve()
    await fork.resume()
    assert shop.effects == ["refund 2"]
    assert (await replay_recording(await read_recording(db, fork.id), shop.config)).same


async def test_g1_the_restriction_binds_whoever_goes_on_with_the_fork(shop, db):
    a, b = call("ship", item="a"), call("ship", item="b")
    recording = await shop.record(db, [a, a, "Done."])
    model = ScriptedModel([a, Reply("...", fault="stall")])
    live = asyncio.create_task(
        go_live(recording, shop.config, store=db, step=1, model=model, id="f")
    )
    await until(lambda: len(model.requests) == 2)
    live.cancel()  # This leaves the session as a kill does.
    await asyncio.wait([live])

    model = ScriptedModel([a, a, b, "Done.", b, "Done."])
    fork = Session(shop.config, model=model, id="f", store=db)
    await fork.resume()
    await (await fork.fork()).ask("Again.")
    assert [text == "shipped" for text in results_sent(model)] == [True, True, False, False, False]
    assert shop.effects == []


async def test_g1_an_allowed_subagent_is_restricted_in_the_same_way(shop, db):
    config = AgentConfig(tools=[subagent(name="clerk", description="Helps.", tools=shop.tools)])
    old, new, a = call("clerk", task="old"), call("clerk", task="new"), call("stock", item="a")
    recording = await shop.record(db, [old, a, "Found.", "Done."], config=config)

    model = ScriptedModel([old, new, a, call("ship", item="a"), "Tried.", "Done."])
    report = await go_live(recording, config, store=db, step=1, model=model, allow=["clerk"])
    assert [names(each) for each in (report.served, report.ran, report.refused)] == [
        ["clerk", "stock"],
        ["clerk"],
        ["ship"],
    ]
    assert (shop.effects, report.totals.calls) == ([], 6)
    assert (await replay_recording(await read_recording(db, report.fork), config)).same


async def test_so_is_a_session_that_an_allowed_tool_runs_inside_its_call(shop, db):
    async def nested(context: ToolContext) -> str:
        model = ScriptedModel([call("ship", item="a"), "Tried."])
        return (await Session(model, tools=shop.tools, parent=context).ask("Ship.")).text

    recording, model = await shop.record(db, ["Hi."]), ScriptedModel([call("nested"), "Done."])
    config = AgentConfig(model, tools=[nested])
    report = await go_live(recording, config, store=db, step=1, allow=["nested"])
    assert (names(report.refused), shop.effects) == (["ship"], [])


async def test_a_recorded_handoff_is_made_without_running_its_function(shop, db):
    billing = AgentConfig(name="billing", system="You bill.", tools=shop.tools)
    config = AgentConfig(tools=[handoff(billing, on_handoff=shop.tools[1])])
    script = [call("transfer_to_billing", item="a"), call("stock", item="a"), "Done."]
    recording, model = await shop.record(db, script, config=config), ScriptedModel(script)
    report = await go_live(recording, config, store=db, step=1, model=model)
    assert (report.outcome.agent, len(report.served), shop.effects) == ("billing", 2, [])


@pytest.mark.parametrize("allow", [[], ["web_search"]])
async def test_a_hosted_tool_is_offered_only_if_it_is_allowed(shop, db, allow):
    config = AgentConfig(tools=[WebSearch()])
    recording, model = await shop.record(db, ["Hi."], config=config), ScriptedModel(["Hi."])
    await go_live(recording, config, store=db, step=1, model=model, allow=allow)
    assert [each.name for each in model.requests[0].hosted_tools] == allow


async def test_g1_nor_is_a_hosted_tool_offered_to_a_session_inside_a_tool_call(shop, db):
    inner = ScriptedModel(["Tried."])

    async def nested(context: ToolContext) -> str:
        return (await Session(inner, tools=[WebSearch()], parent=context).ask("Search.")).text

    recording = await shop.record(db, ["Hi."])
    config = AgentConfig(ScriptedModel([call("nested"), "Done."]), tools=[nested])
    await go_live(recording, config, store=db, step=1, allow=["nested"])
    assert inner.requests[0].hosted_tools == ()


@pytest.mark.full
async def test_a_real_mcp_servers_tools_are_served_run_or_refused(db, tmp_path):
    def config():
        arguments = [str(ROOT / "tests" / "mcp_sdk_server.py"), "stdio"]
        environment = {"EFFECTS": str(tmp_path / "effects")}
        return AgentConfig(tools=[MCPServer(sys.executable, arguments, env=environment)])

    script = [call("grow"), call("add", a=1, b=2), "Done."]
    await Session(config(), model=ScriptedModel(script), id="s", store=db).ask("Go.")
    recording = await read_recording(db, "s")
    assert (await replay_recording(recording, config())).same

    calls = [call("add", a=1, b=2), call("add", a=2, b=3), call("die")]
    model = ScriptedModel([*calls, "Done."])
    report = await go_live(recording, config(), store=db, step=2, model=model, allow=["add"])
    assert [names(each) for each in (report.served, report.ran)] == [["add"], ["add"]]
    assert results_sent(model)[1:3] == ["3", "5"]
    assert names(report.refused) == ["die"] and not (tmp_path / "effects").exists()


async def test_a_typed_answer_is_served_by_a_final_tool_or_repaired_by_the_model(db):
    @tool(final=True)
    def total() -> int:
        return 42

    config = AgentConfig(tools=[total])
    model = ScriptedModel([call("total"), "Many.", '{"value": 7}'])
    session = Session(config, model=model, id="s", store=db)
    for prompt in "12":
        await session.ask(prompt, output=int)
    recording = await read_recording(db, "s")

    config = config.replace(model=ScriptedModel([call("total")]))
    with pytest.raises(ConfigError, match="give that type"):
        await go_live(recording, config, store=db, step=1)
    report = await go_live(recording, config, store=db, step=1, output=int)
    assert (report.outcome.output, names(report.served)) == (42, ["total"])

    model = ScriptedModel(['{"value": 8}'])
    report = await go_live(recording, config, store=db, step=3, model=model, output={2: int})
    assert (report.outcome.output, model.requests[0].messages[-2].text) == (8, "Many.")


async def test_the_recordings_caps_and_labels_apply(shop, db):
    limits = Limits(caps=[SpendingCap("customer", usd="0.001")])
    recording = await shop.record(db, ["Hi."], limits=limits, labels={"customer": "acme"})
    dear = ScriptedModel(["Hi."], price=Price(1000, 1000))
    report = await go_live(recording, shop.config, store=db, step=1, model=dear)
    assert (report.outcome.stop, dear.requests) == (Stop.LIMIT, [])
    assert "acme" in report.outcome.limit


async def test_a_failure_is_reported_with_the_forks_id(shop, db):
    recording = await shop.record(db, ["Hi.", "Bye."], "1", "2")
    config = shop.config.replace(model=ScriptedModel([]))
    report = await go_live(recording, config, store=db, turn=1, later_inputs=True, id="f")
    assert (report.fork, report.outcome, report.inputs_left) == ("f", None, 1)
    assert isinstance(report.error, ModelError)


@pytest.mark.parametrize(
    ("choices", "error", "words"),
    [
        ({"step": 2}, ConfigError, "Its last is 1"),
        ({"turn": 0}, ConfigError, "turn"),
        ({"step": 1, "turn": 1}, ConfigError, "not both"),
        ({"step": 1, "allow": [len]}, ConfigError, "name of a tool"),
        ({"step": 1, "allow": ["refnud"]}, ConfigError, "Did you mean refund"),
        ({"step": 1, "model": None}, ConfigError, "model"),
        ({"step": 1, "id": "s"}, StateError, "exists already"),
    ],
)
async def test_a_wrong_request_makes_no_fork(shop, db, choices, error, words):
    recording = await shop.record(db, ["Hi."])
    with pytest.raises(error, match=words):
        await go_live(recording, shop.config, store=db, **{"model": ScriptedModel([]), **choices})
    assert [each.id for each in await open_store(db).sessions()] == ["s"]


@pytest.mark.timeout(900)  # It may be the first to fetch the model.
async def test_the_real_local_model_is_served_a_recorded_result(weights, db):
    effects = []

    def locker_code() -> str:
        """Return the code of the user's locker."""
        effects.append("ran")
        return "The locker code is 885211."

    config = AgentConfig(tools=[locker_code], limits=Limits(max_rounds=2))
    recorded = ScriptedModel([call("locker_code"), "Unknown."])
    await Session(config, model=recorded, id="s", store=db).ask("What is my locker code?")
    async with open_model("local", temperature=0, max_output_tokens=60) as model:
        report = await go_live(await read_recording(db, "s"), config, store=db, turn=1, model=model)
    assert (names(report.served), effects) == (["locker_code"], ["ran"])
    assert "885211" in report.outcome.text
    assert {row.provider for row in await open_store(db).calls(report.fork)} == {"local"}
