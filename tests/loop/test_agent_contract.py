"""Each member of `Agent`, in the order that the manual lists them."""

import asyncio
import logging
import pickle
import threading

import pytest
from support import (
    Disk,
    Events,
    ask,
    counting,
    drop,
    echo,
    hang,
    make_agent,
    results,
    statuses,
    until,
)

from tallyloop import (
    Agent,
    AgentInteractionError,
    AgentState,
    AssistantMessage,
    Cancelled,
    CancelToken,
    CheckpointError,
    ConfigError,
    ErrorKind,
    FallbackSkipped,
    FallbackTaken,
    GenerationStarted,
    InputError,
    Limits,
    ModelError,
    NullSink,
    Phase,
    RetryPolicy,
    RetryScheduled,
    StateError,
    Stop,
    SystemMessage,
    Text,
    TextDelta,
    Toolbox,
    ToolCall,
    ToolContext,
    ToolFinished,
    ToolResult,
    ToolStarted,
    TraceContext,
    TurnFinished,
    Usage,
    UserMessage,
    tool,
)
from tallyloop.core import records
from tallyloop.testing import Reply, ScriptedModel, call

CUT = Stop.MAX_TOKENS
FATAL = ModelError("no", ErrorKind.BAD_REQUEST)
CALLING = AssistantMessage([ToolCall("echo", {}, "a")])
MALFORMED = [
    [UserMessage("q"), CALLING],
    [UserMessage("q"), ToolResult("r", "a")],
    [CALLING, UserMessage("q"), ToolResult("r", "a")],
    [CALLING, ToolResult("r", "a"), ToolResult("r", "a")],
    [AssistantMessage([ToolCall("echo", {}, "a")] * 2), ToolResult("r", "a")],
    [AssistantMessage([ToolCall("echo", {"x": object()}, "a")]), ToolResult("r", "a")],
    ["not a message"],
]


async def at_tools(script=("done",), **settings):
    agent = make_agent([call("echo", text="x"), *script], **settings)
    await agent.append_input("go")
    agent.start_run()
    await agent.step()
    return agent


async def refused(agent, action):
    before, saves = agent.state, agent.disk.saves
    with pytest.raises(StateError):
        await action()
    assert (agent.state, agent.disk.saves) == (before, saves)


async def test_the_three_protocols_are_enough(tmp_path):
    agent = Agent(ScriptedModel([call("echo", text="hi"), "done"]), Toolbox([echo]), NullSink())
    assert (await ask(agent)).text == "done"
    assert [type(m) for m in agent.history] == [
        UserMessage,
        AssistantMessage,
        ToolResult,
        AssistantMessage,
    ]
    assert list(tmp_path.iterdir()) == []  # TALLYLOOP_DB points here


async def test_system_and_examples_precede_the_history_without_joining_it():
    examples = [UserMessage("2+2?"), AssistantMessage("4")]
    agent = make_agent(["6"], system="Be brief.", examples=examples)
    await ask(agent, "3+3?")
    assert agent.model.requests[0].system == "Be brief."
    assert agent.model.requests[0].messages == (*examples, UserMessage("3+3?"))
    assert [message.text for message in agent.history] == ["3+3?", "6"]


async def test_set_model_keeps_the_history_even_in_mid_run():
    agent, other = await at_tools(), ScriptedModel(["from the other"], name="other")
    agent.set_model(other)
    assert (await agent.continue_run()).text == "from the other"
    assert len(other.requests[0].messages) == 3
    assert [row.model for row in agent.events.rows] == ["model", "other"]


async def test_set_tools_changes_dispatch_and_what_is_advertised():
    log = []
    agent = make_agent([call("act"), "done"])
    agent.set_tools(Toolbox([counting(log)]))
    await ask(agent)
    assert [spec.name for spec in agent.model.requests[0].tools] == ["act"]
    assert log == [0]


async def test_set_tools_without_advertising_swaps_dispatch_alone():
    log = []
    agent = make_agent([call("act"), "done"])
    agent.set_tools(Toolbox([counting(log)]), advertise=False)
    await ask(agent)
    assert [spec.name for spec in agent.model.requests[0].tools] == ["echo"]
    assert log == [0]


async def test_advertised_tools_follow_an_executor_that_changes():
    class Growing:
        specs = ()

        async def execute(self, call, context):
            self.specs = Toolbox([echo]).specs
            return ToolResult("installed", "a wrong id")

    agent = make_agent([call("install"), "done"])
    agent.set_tools(Growing())
    await ask(agent)
    assert [len(request.tools) for request in agent.model.requests] == [0, 1]
    assert results(agent.history)[0].text == "installed"


async def test_every_event_and_tool_carries_the_context():
    first, second, seen = TraceContext("a", 1, "s", "t"), TraceContext("b", 2, "s2"), []

    def look(context: ToolContext) -> str:
        seen.append(context.trace)
        return ""

    events = Events()
    model = ScriptedModel([call("look"), "one", "two"])
    agent = Agent.with_context(model, Toolbox([look]), events, first)
    await ask(agent)
    assert {event.context for event in events} == {first} == {agent.context, *seen}
    events.clear()
    agent.set_context(second)
    await ask(agent)
    assert {event.context for event in events} == {second} == {agent.context}
    assert events.rows[0].session == "s2"


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_the_checkpoint_runs_before_each_effect_and_after_each_outcome(asynchronous):
    saves = []

    def plain(state, entries):
        assert entries[-1].seq == state.seq
        saves.append([type(entry.record).__name__ for entry in entries])

    async def awaited(state, entries):
        await asyncio.sleep(0)
        plain(state, entries)

    agent = make_agent([call("echo"), "done", "again"])
    agent.set_checkpoint(awaited if asynchronous else plain)
    await ask(agent)
    assert saves == [
        ["InputAppended"],
        ["RunStarted"],
        ["PrefixChanged", "CallOpened"],
        ["CallClosed", "Replied", "ToolDispatched"],
        ["ToolSettled"],
        ["CallOpened"],
        ["CallClosed", "Replied"],
    ]
    agent.set_checkpoint(None)
    await ask(agent)
    assert len(saves) == 7


async def test_saves_never_overlap():
    inside, most = 0, 0

    async def slow(state, entries):
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        await asyncio.sleep(0.005)
        inside -= 1

    agent = make_agent([Reply(calls=[call("echo")] * 5), "done"], checkpoint=slow)
    await asyncio.gather(ask(agent), agent.checkpoint(), agent.checkpoint())
    assert most == 1


async def test_checkpoint_retries_a_failed_save_and_advances_nothing():
    agent = await at_tools()
    await agent.step()
    agent.disk.fail_next()
    with pytest.raises(CheckpointError, match="no space left") as caught:
        await agent.append_system("kept in memory")
    assert isinstance(caught.value, AgentInteractionError)
    assert agent.checkpoint_failed
    state = agent.state
    assert state.history[-1].text == "kept in memory"
    assert agent.disk.state != state

    await agent.checkpoint()
    assert not agent.checkpoint_failed
    assert agent.disk.state == agent.state == state
    assert len(agent.model.requests) == 1


async def test_a_notice_is_asked_once_a_generation_and_saved_before_sending():
    asked = []

    async def notice(trace, history):
        asked.append((trace, len(history)))
        return f"notice {len(asked)}"

    def script(request):
        assert agent.disk.state.history[-1] == request.messages[-1]
        return [ModelError("busy"), call("echo", text="x"), "done", "later"][
            len(model.requests) - 1
        ]

    model = ScriptedModel(script)
    agent = make_agent(model)
    agent.set_before_generation_notice(notice)
    await ask(agent)
    assert asked == [(agent.context, 1), (agent.context, 3)]
    assert agent.history[0] == UserMessage(["go", "notice 1"])
    assert agent.history[2].text == "x\n\nnotice 2"
    assert len(agent.history) == 4

    agent.set_before_generation_notice(None)
    await ask(agent)
    assert len(asked) == 2


async def test_a_notice_is_not_repeated_after_a_failed_save_or_a_crash():
    asked = []

    async def notice(trace, history):
        asked.append(1)
        return "once"

    agent = make_agent(
        [Reply("...", fault="stall")], before_generation_notice=notice, disk=Disk([3])
    )
    with pytest.raises(CheckpointError):
        await ask(agent)
    await drop(agent.continue_run(), lambda: agent.model.requests)
    restored = make_agent(["done"], before_generation_notice=notice, state=agent.disk.state)
    await restored.recover_interrupted()
    await restored.continue_run()
    assert (asked, restored.history[0].text) == ([1], "go\n\nonce")


async def test_a_notice_that_had_nothing_to_say_is_not_asked_again_after_a_crash():
    texts = [None, "too late"]

    async def notice(trace, history):
        return texts.pop(0)

    agent = make_agent([Reply("...", fault="stall")], before_generation_notice=notice)
    await drop(ask(agent), lambda: agent.model.requests)
    restored = make_agent(["done"], before_generation_notice=notice, state=agent.disk.state)
    await restored.recover_interrupted()
    await restored.continue_run()
    assert restored.model.requests[0].messages == agent.model.requests[0].messages


async def test_a_notice_that_raises_fails_the_run_before_any_request():
    async def notice(trace, history):
        raise KeyError("oops")

    agent = make_agent(["unused"], before_generation_notice=notice)
    with pytest.raises(AgentInteractionError, match="KeyError"):
        await ask(agent)
    assert (agent.state.phase, agent.model.requests) == (Phase.FAILED, [])


@pytest.mark.parametrize("attempts", [1, 3, 5])
async def test_set_retry_policy_bounds_the_attempts(attempts):
    agent = make_agent(lambda _: ModelError("busy"))
    agent.set_retry_policy(RetryPolicy(max_attempts=attempts, initial_delay=0))
    with pytest.raises(ModelError, match="busy"):
        await ask(agent)
    assert [row.attempt for row in agent.events.rows] == list(range(1, attempts + 1))
    assert len(agent.events.of(RetryScheduled)) == attempts - 1


@pytest.mark.parametrize("kind", ErrorKind)
async def test_only_transient_failures_are_retried(kind):
    agent = make_agent(lambda _: ModelError("no", kind))
    with pytest.raises(ModelError):
        await ask(agent)
    assert len(agent.model.requests) == (3 if kind in ("transient", "rate_limit") else 1)


def test_backoff_doubles_with_jitter_up_to_a_cap_and_the_providers_delay_wins():
    assert RetryPolicy().max_attempts == 3
    policy = RetryPolicy(max_attempts=5000)
    for failures, most in [(1, 0.5), (2, 1), (3, 2), (7, 30), (4000, 30)]:
        delays = {policy.delay(ModelError("busy"), failures) for _ in range(20)}
        assert len(delays) > 1
        assert all(0.75 * most <= delay <= most for delay in delays)
    assert policy.delay(ModelError("busy", retry_after=90), 1) == 90


async def test_the_context_window_is_at_least_one_and_limits_nothing():
    agent = make_agent(ScriptedModel(["fine"], context_window=4096))
    assert agent.context_window_tokens == 4096
    agent.set_context_window_tokens(0)
    assert agent.context_window_tokens == 1
    assert (await ask(agent, "word " * 1000)).text == "fine"
    assert make_agent([], context_window_tokens=77).context_window_tokens == 77


async def test_an_answer_cut_by_max_tokens_is_continued_and_joined():
    agent = make_agent([Reply("one ", stop=CUT), Reply("two ", stop=CUT), "three"])
    outcome = await ask(agent)
    assert (outcome.text, outcome.stop) == ("one two three", Stop.END_TURN)
    assert outcome.answer == (Text("three"),)
    assert all(isinstance(request.messages[-1], UserMessage) for request in agent.model.requests)


@pytest.mark.parametrize(("on_model", "on_agent", "calls"), [(3, None, 4), (1, None, 2), (3, 0, 1)])
async def test_set_max_truncated_resumes(on_model, on_agent, calls):
    agent = make_agent(lambda _: Reply("x", stop=CUT))
    assert agent.model.max_truncated_resumes == 3
    agent.model.max_truncated_resumes = on_model
    if on_agent is not None:
        agent.set_max_truncated_resumes(on_agent)
    outcome = await ask(agent)
    assert (outcome.stop, outcome.text) == (CUT, "x" * calls)


async def test_only_consecutive_truncations_count():
    script = [Reply("a", stop=CUT), call("echo"), Reply("b", stop=CUT), "c"]
    outcome = await ask(make_agent(script, max_truncated_resumes=1))
    assert (outcome.text, outcome.stop) == ("bc", Stop.END_TURN)


async def test_history_and_state_are_read_only_snapshots():
    agent = await at_tools()
    history, state = agent.history, agent.state
    await agent.continue_run()
    assert (len(history), len(agent.history), state.phase) == (2, 4, Phase.TOOLS)
    for name in ("history", "state", "last_usage", "context", "checkpoint_failed"):
        with pytest.raises(AttributeError):
            setattr(agent, name, None)
    with pytest.raises(TypeError):
        agent.history[0] = None
    with pytest.raises(AttributeError):
        agent.state.phase = Phase.READY


async def test_every_state_serialises_and_restores_whole():
    script = [Reply("\ud800", thinking="hm", calls=[call("echo"), call("echo", text="\0")]), "done"]
    agent = make_agent(script, limits=Limits(5), system="s", labels={"team": "a"})
    await ask(agent)
    for state in agent.disk.snapshots:
        assert AgentState.from_json(state.to_json()) == state == pickle.loads(pickle.dumps(state))
    with pytest.raises(StateError, match="newer"):
        AgentState.from_json('{"version": 99, "state": {}}')
    with pytest.raises(StateError, match="not a state"):
        AgentState.from_json("[]")


async def test_last_usage_is_the_latest_reported_count():
    agent = make_agent([Reply(calls=[call("echo")], usage=Usage(7, 1)), Reply("done", usage=None)])
    assert agent.last_usage is None
    await ask(agent)
    assert agent.last_usage == Usage(7, 1)


async def test_append_input_saves_a_string_or_a_message():
    agent = make_agent([])
    await agent.append_input("one")
    await agent.append_input(UserMessage("two"))
    assert agent.disk.state.history == [UserMessage("one"), UserMessage("two")]
    await refused(agent, lambda: agent.append_input(AssistantMessage("no")))
    with pytest.raises(InputError, match="empty"):
        await agent.append_input(" \n")


async def test_append_input_is_refused_in_mid_run():
    agent = await at_tools()
    await refused(agent, lambda: agent.append_input("no"))
    await agent.step()
    await refused(agent, lambda: agent.append_input("no"))


async def test_append_system_keeps_the_phase_and_counters():
    agent = await at_tools()
    await refused(agent, lambda: agent.append_system("into an open batch"))
    await agent.step()
    before = agent.state
    await agent.append_system(["disk is low", "clock moved"])
    assert (agent.state.phase, agent.state.run) == (Phase.GENERATING, before.run)
    assert agent.disk.state.history[-1] == SystemMessage(["disk is low", "clock moved"])
    await agent.continue_run()
    assert agent.model.requests[-1].messages[-1].text == "disk is low\n\nclock moved"


async def test_nothing_can_be_changed_under_a_running_step():
    agent = make_agent([ModelError("busy", retry_after=60)])
    task = asyncio.create_task(ask(agent, cancel=(cancel := CancelToken())))
    await until(lambda: agent.events.of(RetryScheduled))
    for action in (
        agent.step,
        agent.start_run,
        agent.cancel_at_boundary,
        lambda: agent.append_system("no"),
        lambda: agent.append_input("no"),
        lambda: agent.replace_at_boundary([UserMessage("no")], None),
    ):
        await refused(agent, action)
    state = agent.state
    await agent.recover_interrupted()  # nothing was dropped
    assert agent.state == state
    cancel.cancel()
    with pytest.raises(Cancelled):
        await task


async def test_truncate_history_returns_the_tail_and_clears_last_usage():
    agent = await at_tools()
    await refused(agent, lambda: agent.truncate_history(1))
    await agent.continue_run()
    whole = list(agent.history)
    for index in (2, 5, -1):
        await refused(agent, lambda index=index: agent.truncate_history(index))
    assert await agent.truncate_history(1) == whole[1:]
    assert agent.disk.state.history == agent.history == whole[:1]
    assert agent.last_usage is None


async def test_replace_context_is_written_with_the_next_save():
    log = []
    agent = make_agent([call("act"), "done"], [counting(log)])
    agent.replace_context([UserMessage("summary")], Usage(42))
    assert (agent.history, agent.last_usage, agent.disk.saves) == (
        [UserMessage("summary")],
        Usage(42),
        0,
    )
    await agent.run()
    assert agent.disk.state == agent.state
    assert log == [0]


@pytest.mark.parametrize("history", MALFORMED)
async def test_a_malformed_history_is_refused_everywhere(history):
    agent = make_agent(["done"])
    await ask(agent)
    await refused(agent, lambda: agent.replace_context(history, None))
    await refused(agent, lambda: agent.replace_at_boundary(history, None))
    with pytest.raises(StateError):
        make_agent([], examples=history)


async def test_replace_at_boundary_keeps_the_counters_and_schedules_a_fresh_generation():
    agent = await at_tools()
    await refused(agent, lambda: agent.replace_at_boundary([UserMessage("no")], None))
    await agent.step()
    await refused(agent, lambda: agent.replace_context([UserMessage("no")], None))
    before = agent.state
    agent.replace_at_boundary([UserMessage("summary")], Usage(3))
    assert (agent.state.run, agent.last_usage) == (before.run, Usage(3))
    assert agent.state.effect.number > before.effect.number
    assert (await agent.continue_run()).usage == Usage(20, 10)
    assert agent.model.requests[-1].messages == (UserMessage("summary"),)


@pytest.mark.parametrize("first", ["finished", FATAL])
async def test_replace_at_boundary_revives_a_finished_or_failed_run(first):
    agent = make_agent([first, "again"])
    await asyncio.gather(ask(agent), return_exceptions=True)
    run = agent.state.run.id
    agent.replace_at_boundary([UserMessage("shorter")], None)
    assert (await agent.continue_run()).text == "again"
    assert agent.state.run.id == run


async def test_start_run_needs_input_and_resets_the_counters():
    agent = make_agent([call("echo"), "one", "two"])
    await refused(agent, agent.start_run)
    await ask(agent)
    first = agent.state.run
    await agent.append_input("more")
    assert agent.start_run() is None
    await refused(agent, agent.start_run)
    assert (first.rounds, agent.state.run.rounds, agent.state.phase) == (1, 0, Phase.GENERATING)
    assert agent.state.run.id != first.id
    assert (await agent.continue_run()).usage == Usage(10, 5)


async def test_step_performs_and_saves_one_effect():
    log = []
    agent = make_agent([ModelError("busy"), call("act"), "done"], [counting(log)])
    await agent.append_input("go")
    await refused(agent, agent.step)
    await refused(agent, agent.continue_run)
    agent.start_run()
    seen = []
    for _ in range(3):
        outcome = await agent.step()
        assert agent.disk.state == agent.state
        seen.append(
            (agent.state.phase, len(agent.model.requests), len(log), outcome and outcome.text)
        )
    assert seen == [("tools", 2, 0, None), ("generating", 2, 1, None), ("finished", 3, 1, "done")]


async def test_continue_run_returns_the_outcome_of_a_finished_run():
    agent = make_agent(["done"])
    assert await ask(agent) == await agent.continue_run()
    assert (len(agent.model.requests), len(agent.events.of(TurnFinished))) == (1, 1)


@pytest.mark.parametrize("step", [Reply("a b", fault="stall"), call("hang")])
async def test_after_a_dropped_effect_nothing_goes_on_until_recovery(step):
    agent = make_agent([step, "done"], [hang])
    await drop(ask(agent), lambda: agent.events.of(TextDelta | ToolStarted))
    for action in (agent.continue_run, agent.step, agent.cancel_at_boundary):
        await refused(agent, action)
    await refused(agent, lambda: agent.append_input("no"))
    await refused(agent, lambda: agent.append_system("no"))
    await agent.recover_interrupted()
    assert agent.disk.state == agent.state
    assert len(agent.model.requests) == 1
    assert (await agent.continue_run()).text == "done"


async def test_run_returns_only_the_last_answer_and_the_outcome_sums_every_call():
    script = [
        Reply("let me look", [call("echo")], usage=Usage(100, 10, 5, 4, 3)),
        Reply("found it", thinking="hm", usage=Usage(200, 20, 5, 4, 3)),
    ]
    agent = make_agent(script)
    await agent.append_input("go")
    assert await agent.run() == (Text("found it"),)
    assert agent.history[1].text == "let me look"
    assert agent.state.outcome.usage == Usage(300, 30, 10, 8, 6)


async def test_new_input_after_a_recovery_closes_waiting_calls_as_not_run():
    log = []
    agent = make_agent([call("act"), "done"], [counting(log)])
    await agent.append_input("go")
    agent.start_run()
    await agent.step()
    await agent.recover_interrupted()
    assert (await ask(agent, "never mind")).text == "done"
    assert (log, statuses(agent.history)) == ([], ["not_run"])
    assert "not run" in results(agent.history)[0].text


async def test_recovering_an_idle_or_recovered_agent_changes_nothing():
    agent = await at_tools()
    for _ in range(2):
        await agent.recover_interrupted()
        state = agent.state
        await agent.recover_interrupted()
        assert agent.state == state
        await agent.continue_run()


async def test_cancel_at_boundary_ends_the_run_once():
    agent = await at_tools()
    await refused(agent, agent.cancel_at_boundary)
    await agent.step()
    await agent.cancel_at_boundary()
    assert agent.disk.state.phase is Phase.CANCELLED
    assert [type(event.error) for event in agent.events.of(TurnFinished)] == [Cancelled]
    await refused(agent, agent.cancel_at_boundary)
    await refused(agent, agent.continue_run)
    assert (await ask(agent)).text == "done"
    await agent.cancel_at_boundary()
    assert (agent.state.phase, len(agent.events.of(TurnFinished))) == (Phase.CANCELLED, 2)


async def test_reopen_run_goes_on_with_a_failed_run():
    agent = make_agent([call("echo"), FATAL, "done"])
    with pytest.raises(ModelError):
        await ask(agent)
    agent.reopen_run()
    assert (await agent.continue_run()).totals.calls == 3
    assert agent.state.run.rounds == 1
    await refused(agent, agent.reopen_run)


async def test_calls_of_a_batch_run_together_and_keep_their_order():
    everyone = threading.Barrier(40)

    def meet(n: int) -> int:
        everyone.wait(30)
        return n

    async def last() -> str:
        await until(lambda: len(agent.events.of(ToolFinished)) == 40)
        return "last"

    batch = [call("last"), *(call("meet", n=n) for n in range(40))]
    agent = make_agent([Reply(calls=batch), "done"], [meet, last])
    await ask(agent)
    assert [result.text for result in results(agent.history)] == ["last", *map(str, range(40))]


@pytest.mark.parametrize(
    "raised", [ValueError("bad city"), SystemExit("bad city"), StopIteration("bad city")]
)
async def test_tool_failures_are_results_not_run_failures(raised):
    def broken() -> str:
        raise raised

    batch = [call("broken"), call("absent"), call("echo", text=5)]
    agent = make_agent([Reply(calls=batch), "done"], [broken, echo])
    assert (await ask(agent)).text == "done"
    assert statuses(agent.history) == ["error"] * 3
    expected = ["bad city", "unknown tool 'absent'", "text: Input should be a valid string"]
    assert all(words in r.text for words, r in zip(expected, results(agent.history), strict=True))


async def test_a_tool_that_times_out_is_unknown_and_its_late_result_is_dropped():
    release, told = threading.Event(), []

    @tool(timeout=0.02)
    def slow(context: ToolContext) -> str:
        release.wait(30)
        told.append(context.cancel.cancelled)
        return "late"

    agent = make_agent([call("slow"), "done"], [slow])
    await ask(agent)
    state = agent.state
    release.set()
    await until(lambda: told)
    await asyncio.sleep(0.02)
    assert (agent.state, told, statuses(agent.history)) == (state, [True], ["unknown"])
    assert "outcome unknown" in results(agent.history)[0].text


@pytest.mark.parametrize(
    "step", [Reply("a b", fault="stall"), ModelError("busy", retry_after=3600)]
)
async def test_cancelling_stops_a_stream_or_a_backoff(step):
    agent, cancel = make_agent([step, "later"]), CancelToken()
    task = asyncio.create_task(ask(agent, cancel=cancel))
    await until(lambda: agent.events.of(TextDelta | RetryScheduled))
    await asyncio.to_thread(cancel.cancel)
    with pytest.raises(Cancelled):
        await task
    assert (agent.disk.state.phase, len(agent.history), len(agent.events.rows)) == (
        "cancelled",
        1,
        1,
    )
    assert isinstance(agent.events[-1].error, Cancelled)
    assert (await ask(agent)).text == "later"


async def test_a_cancelled_batch_keeps_what_returns_within_the_grace_period():
    async def polite(context: ToolContext) -> str:
        await context.cancel.wait()
        await asyncio.sleep(0.01)
        return "wrapped up"

    async def quits(context: ToolContext) -> str:
        await context.cancel.wait()
        context.cancel.raise_if_cancelled()

    batch = Reply(calls=[call("polite"), call("hang"), call("quits")])
    agent, cancel = make_agent([batch], [polite, hang, quits], cancel_grace=0.3), CancelToken()
    task = asyncio.create_task(ask(agent, cancel=cancel))
    await until(lambda: agent.events.of(ToolStarted))
    cancel.cancel()
    with pytest.raises(Cancelled):
        await task
    assert statuses(agent.disk.state.history) == ["ok", "unknown", "unknown"]


@pytest.mark.parametrize(
    ("save", "requests", "status"),
    [(2, 0, []), (3, 0, []), (4, 1, ["not_run"])],
)
async def test_cancelling_before_an_effect_starts_means_that_it_does_not(save, requests, status):
    log, cancel, disk = [], CancelToken(), Disk()

    def checkpoint(state, entries):
        disk(state, entries)
        if disk.saves == save:
            cancel.cancel()

    agent = make_agent([call("act")], [counting(log)], checkpoint=checkpoint)
    with pytest.raises(Cancelled):
        await ask(agent, cancel=cancel)
    assert (len(agent.model.requests), log, statuses(disk.state.history)) == (requests, [], status)
    assert [row.source for row in agent.events.rows] == {2: [], 3: ["none"]}.get(save, ["provider"])


async def test_cancelling_from_the_sink_starts_no_further_tool():
    log, cancel = [], CancelToken()
    batch = Reply(calls=[call("act", n=n) for n in range(3)])
    agent = make_agent(
        [batch], [counting(log)], sink=lambda e: isinstance(e, ToolStarted) and cancel.cancel()
    )
    with pytest.raises(Cancelled):
        await ask(agent, cancel=cancel)
    assert (log, statuses(agent.history)) == ([0], ["ok", "not_run", "not_run"])


async def test_a_reply_that_finished_before_the_cancellation_is_kept():
    agent, cancel = make_agent([Reply("whole", fault="stall", after=-2)]), CancelToken()
    task = asyncio.create_task(ask(agent, cancel=cancel))
    await until(lambda: agent.events.of(TextDelta))
    await asyncio.sleep(0.01)
    cancel.cancel()
    with pytest.raises(Cancelled):
        await task
    agent.reopen_run()
    assert ((await agent.continue_run()).text, len(agent.model.requests)) == ("whole", 1)


async def test_cancelling_the_task_closes_the_connection_and_the_row(serve):
    provider = serve([Reply("a b", fault="stall")])
    agent = make_agent(provider.model())
    await drop(ask(agent), lambda: agent.events.of(TextDelta))
    await until(provider.requests[0].closed.is_set)
    [closed] = agent.disk.records(records.CallClosed)
    assert (closed.closing.status, closed.closing.source) == ("cancelled", "estimate")
    assert not agent.events.of(TurnFinished)


async def test_events_come_in_order():
    script = [Reply("oops", fault="cut"), Reply(thinking="hm", calls=[call("echo")]), "done"]
    agent = make_agent(script)
    outcome = await ask(agent)
    assert agent.events.names == [
        *("GenerationStarted", "TextDelta", "DraftDiscarded", "CallRecorded", "RetryScheduled"),
        *("GenerationStarted", "ThinkingDelta", "CallRecorded", "ToolStarted", "ToolFinished"),
        *("GenerationStarted", "TextDelta", "CallRecorded", "TurnFinished"),
    ]
    assert agent.events[-1].outcome == outcome


@pytest.mark.parametrize("step", ["done", FATAL])
async def test_turn_finished_is_emitted_once_and_only_after_the_final_save(step):
    agent = make_agent([step], disk=Disk([4]))
    with pytest.raises(CheckpointError):
        await ask(agent)
    assert not agent.events.of(TurnFinished)
    [ended] = await asyncio.gather(agent.continue_run(), return_exceptions=True)
    await agent.checkpoint()
    [event] = agent.events.of(TurnFinished)
    assert (event.outcome or event.error) == ended
    assert len(agent.model.requests) == 1


async def test_a_sink_that_raises_never_breaks_a_run(caplog):
    agent = make_agent([call("echo"), "done"], sink=lambda event: 1 / 0)
    with caplog.at_level(logging.ERROR, "tallyloop"):
        assert (await ask(agent)).text == "done"
    assert "ZeroDivisionError" in caplog.text


async def test_the_last_round_is_followed_by_one_wrap_up_call_without_tools():
    log = []
    agent = make_agent(lambda _: Reply("so far", [call("act")]), [counting(log)], limits=Limits(2))
    outcome = await ask(agent)
    assert (outcome.stop, outcome.text, len(log)) == (Stop.LIMIT, "so far", 2)
    assert [request.allow_tool_calls for request in agent.model.requests] == [True, True, False]
    assert statuses(agent.history) == ["ok", "ok", "not_run"]


async def test_a_bare_agent_has_no_limits():
    outcome = await ask(make_agent([*[call("act")] * 120, "done"], [counting([])]))
    assert (outcome.stop, outcome.totals.calls) == (Stop.END_TURN, 121)


@pytest.mark.parametrize("stop", [Stop.REFUSAL, Stop.OTHER])
async def test_tools_run_only_after_a_normal_finish(stop):
    agent = make_agent([Reply(calls=[call("echo")], stop=stop)])
    assert ((await ask(agent)).stop, statuses(agent.history)) == (stop, ["not_run"])


async def test_fallbacks_are_tried_in_order_and_the_primary_is_tried_again_next_time():
    second, third = ScriptedModel([FATAL], name="b"), ScriptedModel([call("echo")], name="c")
    agent = make_agent([*[ModelError("busy")] * 3, "done"], fallback=[second, third])
    await ask(agent)
    assert [(row.model, row.attempt, row.fallback) for row in agent.events.rows] == [
        *(("model", attempt, 0) for attempt in (1, 2, 3)),
        ("b", 4, 1),
        ("c", 5, 2),
        ("model", 1, 0),
    ]
    assert [event.model for event in agent.events.of(FallbackTaken)] == ["scripted:b", "scripted:c"]


async def test_when_no_fallback_is_left_the_primarys_error_is_raised():
    class Unready(ScriptedModel):
        async def prepare(self):
            raise ModelError("cannot start", ErrorKind.NOT_FOUND)

    agent = make_agent([FATAL], fallback=[Unready([]), ScriptedModel([])])
    with pytest.raises(ModelError) as caught:
        await ask(agent)
    assert caught.value is FATAL
    assert [event.reason for event in agent.events.of(FallbackSkipped)] == ["cannot start"]
    assert len(agent.events.of(GenerationStarted)) == 2


async def listener(event):
    pass


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Agent("local"), "open_model"),
        (lambda: Agent(ScriptedModel([]), [echo]), "Toolbox"),
        (lambda: Agent(ScriptedModel([]), None, listener), "Session.stream"),
        (lambda: make_agent([], labels={"customer": 7}), "customer"),
        (lambda: make_agent([], max_truncated_resumes=-1), "max_truncated_resumes"),
        (lambda: make_agent([], limits=10), "Limits"),
        (lambda: make_agent([], retry_policy=3), "RetryPolicy"),
        (lambda: Limits(max_rounds="5"), "max_rounds"),
        (lambda: RetryPolicy(max_attempts=0), "max_attempts"),
    ],
)
def test_a_bad_setting_is_named(build, words):
    with pytest.raises(ConfigError, match=words):
        build()
