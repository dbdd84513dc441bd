"""Sessions in every state and of every format can be replayed, with nothing from outside."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import release_rig
from release_program import Application
from store_rig import restored
from support import drop

from tallyloop import (
    AgentConfig,
    CancelToken,
    ConfigError,
    ContextPolicy,
    ErrorKind,
    Hooks,
    Limits,
    MCPServer,
    ModelError,
    Retry,
    RetryPolicy,
    Runner,
    Session,
    StateError,
    Stop,
    TallyloopError,
    ToolSpec,
    UnknownSession,
    Usage,
    UserMessage,
    forget,
    open_model,
    open_store,
    subagent,
    tool,
    upgrade,
)
from tallyloop.replay import read_recording, redact_patterns, redact_recording, replay_recording
from tallyloop.testing import Reply, ScriptedModel, call, replay

PAGE = "The old red boat left the harbour at dawn. " * 60
LISTING_SERVER = Path(release_rig.__file__).with_name("mcp_listing_server.py")


def read(page: int = 0) -> str:
    return PAGE


def new_session(*script, **settings):
    settings = {"tools": [read], "store": open_store(":memory:")} | settings
    model = settings.pop("model", None) or ScriptedModel(script)
    return Session(model, id="s", **settings)


async def replayed(session, **changes):
    return await replay(session.store, session.id, session.config.replace(**changes))


async def unchanged(session, **changes):
    report = await replayed(session, **changes)
    assert report.same, str(report)
    return report


def skipped(report):
    return [each.what for each in report.unchecked]


@pytest.fixture
def offline(monkeypatch):
    """Call it to make any connection or new process fail the test."""

    def refuse(*arguments, **_):
        pytest.fail(f"The replay reached outside: {arguments}")

    def go_offline():
        monkeypatch.setattr(socket.socket, "connect", refuse)
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        monkeypatch.setattr(subprocess.Popen, "__init__", refuse)

    return go_offline


async def test_p1_no_key_server_or_process_is_needed_whatever_the_model(serve, offline):
    provider = serve([call("read"), "Done."])
    async with open_model("openai:gpt-5", base_url=provider.base_url, api_key="k") as model:
        session = new_session(model=model)
        await session.ask("Go.")
    offline()
    assert skipped(await unchanged(session, model="openai:gpt-5")) == ["The context window"]
    assert "has no such model" in str(await unchanged(session, model=None))
    others = ["anthropic:claude-sonnet-5", "ollama:qwen3", "chat:mine", "azure:mine"]
    others += ["local", "bedrock:amazon.nova-pro-v1:0", "vertex:gemini-2.5-pro"]
    for other in others:
        assert f"the configuration has {other}" in str(await unchanged(session, model=other))
    with pytest.raises(ConfigError, match="Unknown provider"):
        await replayed(session, model="nowhere:model")


async def test_p1_a_store_is_only_read(tmp_path):
    folder = tmp_path / "store"
    folder.mkdir()
    session = new_session(call("read"), "Done.", store=folder / "a.db")
    await session.ask("Go.")
    copy = tmp_path / "copy.db"
    copy.write_bytes(before := (folder / "a.db").read_bytes())
    copy.chmod(0o444)
    assert (await replay(copy, "s", session.config)).steps == 2
    assert copy.read_bytes() == before
    with pytest.raises(UnknownSession):
        await replay(tmp_path / "none.db", "s", session.config)
    assert not (tmp_path / "none.db").exists()


@pytest.mark.full
@pytest.mark.parametrize("searches", [False, True])
async def test_p1_an_mcp_server_is_not_started(tmp_path, offline, searches):
    listing = tmp_path / "tools.json"
    tools = [{"name": f"tool_{n}", "inputSchema": {"type": "object"}} for n in range(12)]
    listing.write_text(json.dumps(tools))

    def server():
        return MCPServer(sys.executable, [LISTING_SERVER, listing], approval=["tool_3"])

    script = [call("search_tools", query="tool_3")] if searches else []
    policy = ContextPolicy(tool_search=searches, always_offered=["read"])
    session = new_session(*script, call("tool_3"), tools=[server(), read], context_policy=policy)
    assert (await session.ask("Go.")).pending
    offline()
    report = await unchanged(session, tools=[server(), read])
    unlisted = ["The tools of an MCP server or other unopened executor"]
    assert skipped(report) == unlisted + (["What a search for tools finds"] if searches else [])
    assert "Tools removed: read" in str(await replayed(session, tools=[server()]))
    assert "Tools removed:" in str(await replayed(session, tools=[read]))


async def test_p4_every_beginning_of_a_troubled_session_replays_unchanged():
    """So does a session that is still running, whichever commit it has reached."""

    async def slow() -> str:
        return await asyncio.Event().wait()

    async def hang() -> str:
        hanging.set()
        return await slow()

    async def stop() -> str:
        cancel.cancel()
        return "stopping"

    cancel, hanging = CancelToken(), asyncio.Event()
    tools = [read, tool(timeout=0.001, sequential=True)(slow), tool(sequential=True)(stop)]
    tools += [tool(name="pay", approval=True)(read), hang]
    script = [ModelError("Busy.", retry_after=0), call("read"), Reply("Half", stop=Stop.MAX_TOKENS)]
    script += [ModelError("Down.", ErrorKind.AUTH), ModelError("Down.", ErrorKind.AUTH)]
    script += [Reply(calls=[call("slow"), call("read")]), call("read", page="x"), call("nothing")]
    script += [Reply(calls=[call("pay"), call("pay"), call("read")]), "Paid."]
    script += [Reply(calls=[call("stop"), call("read")]), call("hang"), "Over.", "Again."]
    backup = ScriptedModel([" an answer.", ModelError("Down too.", ErrorKind.AUTH)], name="backup")
    policy = RetryPolicy(initial_delay=0)
    session = new_session(*script, tools=tools, fallback=backup, retry_policy=policy)
    session.agent.configure(cancel_grace=0.001)
    ends = []
    session.agent.set_checkpoint(lambda state, entries: ends.append(state.seq))

    assert (await session.ask("One.")).text == "Half an answer."
    with pytest.raises(ModelError):
        await session.ask("Two.")
    first, second = (await session.resume()).pending
    await session.deny(first)
    await session.approve(second)
    await session.resume()
    with suppress(TallyloopError):
        await session.ask("Three.", cancel)
    await drop(session.ask("Four."), hanging.is_set)
    assert (await session.resume()).text == "Over."
    await session.rewind()
    await session.add(UserMessage("From elsewhere."))
    await session.ask("Five.")

    whole = await read_recording(session.store, "s")
    assert (await replay_recording(whole, session.config)).steps == 12
    for end in set(ends):
        beginning = type(whole)("s", {"s": whole.journals["s"][:end]})
        report = await replay_recording(beginning, session.config)
        assert report.same, str(report)
    fork = await session.fork("fork")
    fork.agent.set_model(ScriptedModel(["Forked."]))
    await fork.ask("Six.")
    assert (await unchanged(fork)).steps == 1


async def test_p4_a_stop_at_a_budget_is_followed_until_the_budget_is_raised():
    session = new_session(*[call("read", page=n) for n in range(9)], limits=Limits(max_tokens=3000))
    assert (await session.ask("Go.")).limit
    await unchanged(session)
    assert "raised or lifted" in str(await replayed(session, limits=Limits(max_tokens=9000)))
    assert "raised or lifted" in str(await replayed(session, limits=None))


async def test_the_lowest_budget_that_replays_is_the_lowest_that_a_real_run_gets_by_on():
    async def run(max_tokens):
        session = new_session(call("read"), "Done.", limits=Limits(max_tokens=max_tokens))
        return session, await session.ask("Go.")

    session, _ = await run(None)
    passes, fails = 5000, 1
    while passes - fails > 1:
        middle = (passes + fails) // 2
        if (await replayed(session, limits=Limits(max_tokens=middle))).same:
            passes = middle
        else:
            fails = middle
    assert (await run(passes))[1].stop is Stop.END_TURN
    assert (await run(fails))[1].stop is Stop.LIMIT


async def test_a_budget_that_leaves_no_room_for_the_recorded_reply_is_found():
    session = new_session(Reply("Long.", usage=Usage(10, 900)))
    await session.ask("Go.")
    difference = (await replayed(session, limits=Limits(max_tokens=800))).difference
    assert (difference.kind, difference.step) == ("limit", 1)
    assert "900 tokens" in difference.summary


async def test_fewer_retries_of_an_answer_are_found_and_a_refused_request_is_said():
    class Picky(Hooks):
        def on_answer(self, answer, context):
            if answer != "Good.":
                raise Retry("Do better.")

    session = new_session("Bad.", "Worse.", "Good.", hooks=Picky(), context_window_tokens=400)
    await session.ask("Go.")
    with pytest.raises(ModelError):
        await session.ask(PAGE)
    assert skipped(await unchanged(session)) == ["A request that never left"]
    fewer = (await replayed(session, answer_retries=1)).difference
    assert (fewer.kind, fewer.step) == ("limit", 2)
    assert (await replayed(session, hooks=())).difference.step == 1


async def test_p4_a_steered_run_with_a_clients_tools_replays_unchanged():
    class Marks(Hooks):
        def on_input(self, message, context):
            return f"> {message.text}"

    async def wait() -> str:
        await runner.submit("And this.", session="s", if_busy="steer")
        return "waited"

    store, model = open_store(":memory:"), ScriptedModel([call("wait"), "Done."])
    config = AgentConfig(model, tools=[wait], hooks=Marks())
    async with Runner(lambda **given: Session(config, **given), store=store) as runner:
        locate = ToolSpec("locate", "Finds the user.", {"type": "object"})
        sent = await runner.submit("Go.", session="s", client_tools=[locate])
        await runner.wait(sent)
    assert model.requests[-1].messages[-1].text == "> And this."
    report = await replay(store, "s", config)
    assert report.same and "A client's own tools" in skipped(report), report


async def test_a_compaction_is_redone_with_the_recorded_summary():
    def script(request):
        if not request.allow_tool_calls:
            return "A summary."
        return call("read", page=len(model.requests)) if len(model.requests) < 14 else "Done."

    model = ScriptedModel(script, context_window=6000)
    session = new_session(model=model)
    await session.ask("Go.")
    assert await session.compact()
    await session.ask("More.")
    calls = len(model.requests)
    assert skipped(await unchanged(session)) == ["The text of a summary"]
    await unchanged(session, model=None)
    for change in (
        {"context_window_tokens": 4000},
        {"context_window_tokens": 100_000},
        {"context_policy": ContextPolicy(summarise=False)},
    ):
        assert (await replayed(session, **change)).difference.kind == "compaction"
    assert len(model.requests) == calls


async def test_cleared_results_and_found_tools_replay_and_either_option_is_found():
    tools = [tool(name=f"read_{n}")(read) for n in range(12)]
    script = [call("search_tools", query="read_3"), *[call("read_3", page=n) for n in range(8)]]
    both = ContextPolicy(keep_results=1, tool_search=True)
    session = new_session(*script, "Done.", tools=tools, context_policy=both)
    await session.ask("Go.")
    assert (await unchanged(session)).unchecked == ()
    assert "(cleared)" in str(
        await replayed(session, context_policy=ContextPolicy(tool_search=True))
    )
    assert "removed: search_tools" in str(await replayed(session, context_policy=None))

    plain = new_session(*script[1:], "Done.", tools=tools)
    await plain.ask("Go.")
    assert "added: search_tools" in str(await replayed(plain, context_policy=both))
    assert "(cleared)" in str(await replayed(plain, context_policy=ContextPolicy(keep_results=1)))


async def test_a_search_that_now_finds_other_tools_is_found():
    def named(name, description, **options):
        return tool(name=name, description=description, **options)(read)

    tools = [named("refund", "Give the money back.", enabled=lambda context: context.deps["pays"])]
    tools += [named(f"report_{n}", "Show a report.") for n in range(12)]
    script = [call("search_tools", query="money back 4111"), "Done."]
    policy = ContextPolicy(tool_search=True)
    session = new_session(*script, tools=tools, context_policy=policy, deps={"pays": True})
    await session.ask("Go.")
    assert skipped(await unchanged(session)) == []
    assert "What a search for tools finds" in skipped(await unchanged(session, deps=None))
    recording = await read_recording(session.store, "s")
    safe = redact_recording(recording, redact_patterns("money back 4111"))
    assert (await replay_recording(safe, session.config)).same

    rival = named("money_back", "Money back offer.")
    for change in ({"tools": [*tools, rival]}, {"deps": {"pays": False}}):
        difference = (await replayed(session, **change)).difference
        assert (difference.kind, difference.step) == ("tools", 1)
        assert "search" in difference.summary


async def test_a_fork_that_never_ran_says_that_nothing_was_checked():
    session = new_session("Hi.")
    await session.ask("Go.")
    report = await replayed(await session.fork(), system="Another.")
    assert skipped(report) == ["The whole configuration"]
    assert "unchanged" not in str(report)


async def test_a_session_whose_configuration_changed_midway_says_where():
    session = new_session("One.", "Two.", "Three.", system="Old.")
    await session.ask("1")
    session.agent.configure(system="New.")
    await session.ask("2")
    await session.ask("3")
    assert "from_turn=2" in str(await replayed(session))
    rest = await replay(session.store, "s", session.config, from_turn=2)
    assert rest.same and rest.steps == 2
    earlier = await replayed(session, system="Old.")
    assert earlier.difference.turn == 2 and "own configuration changed here" in str(earlier)
    with pytest.raises(ConfigError, match="ends at turn 3"):
        await replay(session.store, "s", session.config, from_turn=4)


async def test_what_has_been_forgotten_is_said(any_db):
    helper = subagent(name="helper", description="Helps.")
    script = [call("helper", task="Help."), "Helped.", "Done."]
    session = new_session(*script, tools=[helper], store=any_db)
    await session.ask("Go.")
    report = await unchanged(session)
    assert report.totals == await session.store.totals("s") and report.steps == 3
    assert report.stored_format == await session.store.read(lambda db: db.format)
    [child] = set((await read_recording(any_db, "s")).journals) - {"s"}
    assert (await replay(any_db, child, AgentConfig())).same
    await forget(any_db, child)
    assert skipped(await unchanged(session)) == ["The agent inside helper"]
    await forget(any_db, "s")
    with pytest.raises(StateError, match="nothing to replay"):
        await replayed(session)
    with pytest.raises(ConfigError, match="must be an AgentConfig"):
        await replay(any_db, "s", session)


async def test_p5_sessions_of_format_1_replay_unchanged_and_the_report_says_what_it_lacks(
    release_source, tmp_path
):
    path, effects = tmp_path / "old.db", tmp_path / "effects"
    release_rig.fill(release_source, path, effects)
    config, before = Application(path, effects).config(), effects.read_text()
    ids = [id for id in release_rig.ANSWERS if id not in ("forgotten", "never-run", "forked")]
    for _ in ("as the release left it", "upgraded"):
        for id in ids:
            report = await replay(path, id, config)
            assert report.same and report.stored_format == 1, report
            assert skipped(report) == ["What format 1 did not record"]
        assert "+New." in str(await replay(path, "finished", config.replace(system="New.")))
        await upgrade(path)
    assert effects.read_text() == before


async def test_p5_the_cuts_of_the_sample_of_format_1_replay_unchanged(tmp_path):
    def read(size: int = 1) -> str: ...

    def pay() -> str: ...

    with restored(1, tmp_path / "old.db"):
        pass
    policy = ContextPolicy(tool_result_max_tokens=200)
    config = AgentConfig(tools=[read, tool(approval=True)(pay)], context_policy=policy)
    report = await replay(tmp_path / "old.db", "guarded", config)
    assert report.same and report.steps > 3, report
