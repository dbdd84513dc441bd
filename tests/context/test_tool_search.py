"""`ContextPolicy(tool_search=True)`: which tools a request carries, and which calls run."""

import json
import subprocess
import sys
from dataclasses import dataclass

import pytest
from schema_rig import listing_server
from support import results, statuses, tallyloop_json

from evals.tool_search import Catalogue
from tallyloop import (
    AgentConfig,
    AgentInteractionError,
    Blocked,
    ConfigError,
    ContextPolicy,
    Hooks,
    PreflightError,
    Session,
    Stop,
    ToolSpec,
    WebSearch,
    build_request,
    fold,
    handoff,
    open_store,
    subagent,
    tool,
)
from tallyloop.core.output import ANSWER_TOOL
from tallyloop.models.encoding import wire_name
from tallyloop.records import CallOpened, Cut
from tallyloop.testing import HttpError, Reply, ScriptedModel, call, replay
from tallyloop.tools.mcp.server import portable_name

BUILT_IN = ["search_tools", "read_result"]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


def shelf(count=30):
    """Tools in groups of five. A search for "group3" finds `tool15` to `tool19`."""
    return Catalogue([ToolSpec(f"tool{n}", f"Of group{n // 5}.", SCHEMA) for n in range(count)])


def group(number):
    return [f"tool{n}" for n in range(5 * number, 5 * number + 5)]


def search(query):
    return call("search_tools", query=query)


def searching(script, *tools, store=":memory:", id=None, policy=None, **settings):
    model = ScriptedModel(script)
    policy = ContextPolicy(tool_search=True, **(policy or {}))
    tools = tools or [shelf()]
    return Session(model, tools=tools, context_policy=policy, store=store, id=id, **settings), model


def offered(model, number=-1):
    return [spec.name for spec in model.requests[number].tools]


def refund(order: str) -> str:
    """Give a customer's money back."""
    return f"Refunded {order}."


async def test_a_request_has_the_search_tool_and_then_what_was_found_in_order():
    tools = shelf()
    script = [search("group4"), call("tool22"), search("group1"), search("group4"), "Done."]
    session, model = searching(script, tools)
    await session.ask("Go.")
    assert offered(model, 0) == BUILT_IN
    assert offered(model, 1) == offered(model, 2) == BUILT_IN + group(4)
    assert offered(model, 3) == offered(model, 4) == BUILT_IN + group(4) + group(1)
    assert tools.ran == ["tool22"]
    assert ", ".join(group(4)) in results(session.history)[0].text


@pytest.mark.parametrize("spec", ["chat", "openai", "anthropic", "gemini", "bedrock"])
async def test_c10_a_restart_sends_the_same_bytes_and_dotted_names_work(serve, db, spec):
    pay = call(wire_name("bank.pay"))
    provider = serve([search("group2"), search("bank"), HttpError(400), pay, "Paid."])
    bank = Catalogue([ToolSpec("bank.pay", "Pay.", SCHEMA)])
    async with provider.model(f"{spec}:m") as model:

        def process():
            policy = ContextPolicy(tool_search=True)
            return Session(model, tools=[shelf(), bank], context_policy=policy, id="s", store=db)

        with pytest.raises(AgentInteractionError, match="400"):
            await process().ask("Go.")
        await process().resume()
    assert provider.requests[2].body == provider.requests[3].body
    assert bank.ran == ["bank.pay"]


async def test_a_rewind_and_a_fork_have_what_their_own_history_found(db):
    session, model = searching([search("group1"), "A.", search("group2"), *"BCDE"], store=db)
    await session.ask("One.")
    await session.ask("Two.")
    await (await session.fork()).ask("Whole.")
    assert offered(model) == BUILT_IN + group(1) + group(2)
    await (await session.fork(rewind=1)).ask("Earlier.")
    assert offered(model) == BUILT_IN + group(1)
    await session.rewind(2)
    await session.ask("Afresh.")
    assert offered(model) == BUILT_IN


async def test_c10_found_tools_outlast_a_compaction_until_newer_ones_replace_them(db):
    settings = {"store": db, "id": "s", "policy": {"summarise": False}}
    session, model = searching([search("group1"), *["Long. " * 300] * 6], **settings)
    for _ in range(6):
        await session.ask("Go on.")
    assert await session.compact()
    assert session.agent.state.view.start > 3

    session, model = searching([search("group2"), search("group3"), "Done."], **settings)
    await session.ask("More.")
    assert offered(model, 0) == BUILT_IN + group(1)
    assert offered(model, 2) == BUILT_IN + group(2) + group(3)


async def test_c10_each_stored_call_is_rebuilt_with_the_tools_that_it_was_sent(db):
    def read() -> str:
        return "word " * 1500

    script = [step for n in range(6) for step in (search(f"group{n}"), call("read"))]
    policy = {"keep_results": 1, "summarise": False, "always_offered": ["read"]}
    session, model = searching(
        [*script, "Done."], shelf(), read, store=db, policy=policy, context_window_tokens=3000
    )
    await session.ask("Go.")
    async with open_store(db) as store:
        entries = await store.entries(session.id)
    assert any(isinstance(e.record, Cut) and e.record.reason == "cleared" for e in entries)
    assert offered(model) == ["search_tools", "read", "read_result", *group(4), *group(5)]
    opened = [e.seq for e in entries if isinstance(e.record, CallOpened)]
    for seq, sent in zip(opened, model.requests, strict=True):
        state = fold(entries[:seq])
        assert build_request(state).tools == sent.tools
        assert build_request(state, session.config).tools == sent.tools


@pytest.mark.parametrize("count", [400, 150])
async def test_c11_a_long_session_stays_within_a_tenth_and_keeps_the_tool_in_use(count):
    script = [step for n in range(12) for step in (search(f"group{n}"), call("tool0"))]
    everything = Reply(calls=[search(f"group{n}") for n in range(20, 28)])
    wordy = Catalogue(
        [ToolSpec(s.name, s.description + " Words." * 80, SCHEMA) for s in shelf(count).specs]
    )
    session, model = searching([*script, everything, "Done."], wordy)
    await session.ask("Go.")

    def tokens(specs):
        text = json.dumps([[spec.name, spec.description, spec.parameters] for spec in specs])
        return ContextPolicy().count_tokens(text)

    assert max(tokens(request.tools) for request in model.requests) <= tokens(wordy.specs) / 10
    assert max(len(request.tools) for request in model.requests) <= 22
    assert wordy.ran == ["tool0"] * 12
    assert {group(n)[0] for n in range(20, 28)} <= set(offered(model))  # each search's best
    for number in range(1, 24, 2):  # A call of a tool that is on offer leaves the cache alone.
        assert offered(model, number) == offered(model, number + 1)


async def test_a_small_model_gets_one_search_at_a_time():
    session, model = searching([search("group1"), search("group2"), "Done."])
    model.handles_many_tools = False
    await session.ask("Go.")
    assert offered(model) == ["search_tools", *group(2)]


async def test_c11_a_tool_that_was_not_on_offer_is_loaded_instead_of_run():
    tools = shelf()
    session, model = searching([call("tool7"), call("tool7"), call("made_up"), "Done."], tools)
    await session.ask("Go.")
    assert statuses(session.history) == ["not_run", "ok", "not_run"]
    assert tools.ran == ["tool7"]
    assert offered(model) == [*BUILT_IN, "tool7"]
    assert "search_tools" in results(session.history)[2].text
    assert "tool1" not in results(session.history)[2].text


async def test_c11_a_disabled_tool_is_never_found_offered_or_run():
    deps, ran = {"on": False}, []

    @tool(enabled=lambda context: context.deps["on"])
    def secret() -> str:
        """Of group1, group1."""
        ran.append(1)
        return "Told."

    script = [search("group1"), search("secret"), call("secret"), call("sekret"), "No."]
    script += [search("group1"), call("secret"), "Yes.", call("secret"), "No."]
    session, model = searching(script, shelf(), secret, deps=deps)
    await session.ask("Off.")
    found, by_name, called, made_up = results(session.history)
    assert found.metadata == {"found_tools": group(1)}
    assert by_name.metadata is None
    assert called.text == made_up.text.replace("sekret", "secret")
    assert offered(model) == BUILT_IN + group(1)
    deps["on"] = True
    await session.ask("On.")
    assert "secret" in results(session.history)[4].text
    deps["on"] = False
    await session.ask("Off again.")
    assert "secret" not in offered(model, -2)
    assert ran == [1]


async def test_a_found_tool_needs_its_approval_and_passes_the_hooks(db):
    seen = []

    class Guard(Hooks):
        def before_tool(self, call, context):
            seen.append(call.name)
            if call.arguments["order"] == "bad":
                raise Blocked("No.")

    tools = (shelf(), tool(approval=True)(refund))
    calls = Reply(calls=[call("refund", order="A1"), call("refund", order="bad")])
    settings = {"store": db, "id": "s", "hooks": [Guard()]}
    session, _ = searching([search("money back"), calls], *tools, **settings)
    outcome = await session.ask("Go.")
    assert outcome.stop is Stop.PAUSED
    await Session(None, id="s", store=db).approve(*outcome.pending)
    with pytest.raises(PreflightError, match="refund"):
        await searching([], shelf(), **settings)[0].resume()
    session, _ = searching(["Done."], *tools, **settings)
    await session.resume()
    assert statuses(session.history) == ["ok", "ok", "denied"]
    assert seen == ["refund", "refund"]


async def test_a_search_that_a_stop_left_open_is_resumed(db):
    session, _ = searching([search("group1")], store=db, id="s")
    async with session:
        await session.agent.append_input("Go.")
        session.agent.start_run()
        await session.agent.step()
    session, model = searching(["Done."], store=db, id="s")
    await session.resume()
    assert offered(model) == BUILT_IN + group(1)


async def test_tools_that_end_or_pass_on_the_run_and_chosen_ones_need_no_search():
    @dataclass
    class Answer:
        text: str

    tools = [shelf(), tool(final=True)(refund), handoff(AgentConfig(name="billing")), WebSearch()]
    script = [search("group0"), call(ANSWER_TOOL, text="Hi.")]
    policy = {"always_offered": ["tool9", "of_another_agent"]}
    session, model = searching(script, *tools, policy=policy, output_mode="tool")
    assert (await session.ask("Go.", output=Answer)).output == Answer("Hi.")
    standing = ["search_tools", "tool9", "refund", "transfer_to_billing", "read_result"]
    assert offered(model) == [*standing, ANSWER_TOOL, *group(0)]
    assert model.requests[0].hosted_tools == (WebSearch(),)


async def test_each_agent_searches_its_own_tools():
    inner = ScriptedModel(["Helped."])
    helper = subagent(name="helper", description="Assist.", model=inner, tools=[shelf()])
    billing = AgentConfig(name="billing", tools=[shelf(15), refund])
    script = [search("helper"), call("helper", task="Help."), call("transfer_to_billing")]
    session, model = searching([*script, search("money"), "Ok."], shelf(), helper, handoff(billing))
    await session.ask("Go.")
    assert len(inner.requests[0].tools) == 31  # A sub-agent has its own policy.
    assert offered(model, 3) == BUILT_IN
    assert offered(model, 4) == [*BUILT_IN, "refund"]


async def test_a_list_that_changes_is_searched_as_it_stands():
    server = shelf()
    session, model = searching([search("group1"), "A.", search("group9"), "B."], server, refund)
    await session.ask("Go.")
    server.specs = (*server.specs[7:], ToolSpec("late", "Of group9.", SCHEMA))
    await session.ask("Again.")
    assert offered(model) == [*BUILT_IN, "tool7", "tool8", "tool9", "late"]


async def test_an_mcp_servers_tool_is_found_approved_and_run_after_a_restart(tmp_path, db):
    tools = [{"name": f"tool{n}", "inputSchema": SCHEMA} for n in range(30)]
    tools.append({"name": "orders.refund", "description": "退款给客户", "inputSchema": SCHEMA})

    def process(script):
        server = listing_server(tmp_path, tools, approval=True)
        return searching(script, server, store=db, id="s")

    name = portable_name("orders.refund")
    session, before = process([search("退款"), call(name, text="A1")])
    outcome = await session.ask("Go.")
    assert (outcome.stop, offered(before)) == (Stop.PAUSED, [*BUILT_IN, name])
    session, after = process(["Done."])
    await session.approve(*outcome.pending)
    await session.resume()
    assert after.requests[0].tools == before.requests[-1].tools
    heard = json.loads(results(session.history)[-1].text)
    assert (heard["tool"], heard["arguments"]) == ("orders.refund", {"text": "A1"})


async def test_search_can_be_turned_on_and_off_in_a_stored_session(db):
    plain = {"tools": [shelf()], "store": db, "id": "s"}
    await Session(ScriptedModel([call("tool3"), "A."]), **plain).ask("Go.")
    session, model = searching(["B."], store=db, id="s")
    await session.ask("Go.")
    assert offered(model) == [*BUILT_IN, "tool3"]
    await Session(model := ScriptedModel(["C."]), **plain).ask("Go.")
    assert len(offered(model)) == 31


@pytest.mark.parametrize(("count", "sent"), [(0, 0), (10, 11), (11, 2)])
async def test_a_small_catalogue_is_offered_whole(count, sent):
    session, model = searching(["Hi."], shelf(count))
    await session.ask("Go.")
    assert len(offered(model)) == sent


async def test_a_users_tools_keep_the_built_in_names():
    own = Catalogue([ToolSpec(name, "Hardware.", SCHEMA) for name in BUILT_IN])
    script = [call("search_tools_2", query="hardware"), call("search_tools"), call("read_result")]
    session, model = searching([*script, "Done."], shelf(), own)
    await session.ask("Go.")
    assert offered(model) == ["search_tools_2", "read_result", "search_tools"]
    assert own.ran == BUILT_IN


@pytest.mark.parametrize("arguments", [{}, {"query": " "}, {"query": 3}, {"query": ["a"]}])
async def test_a_search_without_text_is_told_what_to_pass(arguments):
    session, _ = searching([call("search_tools", **arguments), "Sorry."])
    await session.ask("Go.")
    [result] = results(session.history)
    assert (result.status, "query must be text" in result.text) == ("error", True)


@pytest.mark.parametrize(
    "settings",
    [{"tool_search": "yes"}, {"always_offered": "refund"}, {"always_offered": [refund]}],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        ContextPolicy(**settings)


async def test_a_round_does_not_go_through_the_catalogue():
    class Counted(ToolSpec, frozen=True):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    def reply(request):
        so_far.append(len(reads))
        return [search("group1"), *[call("tool5")] * 4, "Done."][len(so_far) - 1]

    reads, so_far = [], []
    idle = Catalogue([Counted(f"idle{n}", "Idle.", SCHEMA) for n in range(20)])
    await searching(reply, shelf(), idle, refund)[0].ask("Go.")
    assert so_far[1] == so_far[-1] > 0


async def test_a_replay_makes_the_same_searches(db):
    script = [search("group1"), call("tool6"), call("tool20"), search("group2"), "Done."]
    session, _ = searching(script, store=db)
    await session.ask("Go.")
    tools = shelf()
    async with open_store(db) as store:
        assert (await replay(store, session.id, session.config.replace(tools=tools))).same
        tools.specs = (*tools.specs[:7], ToolSpec("tool7", "Moved.", SCHEMA), *tools.specs[8:])
        assert not (await replay(store, session.id, session.config.replace(tools=tools))).same
    assert tools.ran == []


def test_the_commands_show_the_tools_that_were_sent(db):
    session, _ = searching([search("group1"), "Done."], store=db, id="s")
    session.ask_sync("Go.")
    explained = json.dumps(tallyloop_json("explain", "s", "--db", db))
    assert "tool5" in explained
    assert "tool20" not in explained


def test_nothing_of_it_is_imported_when_it_is_off():
    program = """
import sys
from tallyloop import Session
from tallyloop.testing import ScriptedModel, call
def act() -> str: return "Done."
Session(ScriptedModel([call("act"), "Hi."]), tools=[act], store=":memory:").ask_sync("Go.")
print([name for name in sys.modules if name.startswith("tallyloop.context.tool_")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
