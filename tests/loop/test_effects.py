"""Guarantees E1 to E8."""

import asyncio
import json
import random
import subprocess
import sys

import pytest
from store_rig import execute
from support import (
    NO_WAIT,
    Disk,
    Events,
    ask,
    counting,
    delta,
    drop,
    echo,
    hang,
    make_agent,
    results,
    sse,
    statuses,
    until,
)

from tallyloop import (
    AgentInteractionError,
    AgentState,
    AssistantMessage,
    CallRecorded,
    CancelToken,
    CheckpointError,
    Entry,
    LeaseLost,
    Limits,
    ModelError,
    Phase,
    Session,
    SessionBusy,
    StateError,
    Stop,
    ToolCall,
    ToolContext,
    ToolFinished,
    ToolResult,
    ToolStarted,
    Usage,
    fold,
    tool,
)
from tallyloop.core import records
from tallyloop.core.history import check_well_formed
from tallyloop.testing import HttpError, Raw, Reply, ScriptedModel, call


def fragment(arguments, name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


async def test_e1_intent_is_durable_before_an_effect_and_a_result_before_its_event():
    checked = []

    def script(request):
        checked.append(disk.state.open_call.id == request.id)
        return call("act") if len(request.messages) == 1 else "done"

    def act(context: ToolContext) -> str:
        checked.append(disk.state.batch[context.idempotency_key].running)
        return "paid"

    def sink(event):
        if isinstance(event, ToolFinished):
            checked.append(event.result in [r.result for r in disk.records(records.ToolSettled)])
        if isinstance(event, CallRecorded):
            checked.append(event.row.id in [r.call for r in disk.records(records.CallClosed)])

    disk = Disk()
    await ask(make_agent(script, [act], disk=disk, sink=sink))
    assert checked == [True] * 6


@pytest.mark.parametrize(("save", "requests"), [(3, 0), (4, 1)])
async def test_e1_if_the_write_fails_the_effect_does_not_start(save, requests):
    log = []
    agent = make_agent([call("act"), "done"], [counting(log)], disk=Disk([save]))
    with pytest.raises(CheckpointError):
        await ask(agent)
    assert (len(agent.model.requests), log) == (requests, [])
    assert not agent.state.effect.executing
    held = agent.state.open_call

    await agent.continue_run()
    assert (len(agent.model.requests), log) == (2, [0])
    assert held is None or agent.events.rows[0].id == held.id == agent.model.requests[0].id


async def test_e1_an_effect_known_not_to_have_started_still_runs_after_a_restart():
    log = []
    agent = make_agent([call("act")], [counting(log)], disk=Disk([5], lands=True))
    with pytest.raises(CheckpointError):
        await ask(agent)
    await agent.checkpoint()
    restored = make_agent(["done"], [counting(log)], state=agent.disk.state)
    await restored.recover_interrupted()
    await restored.continue_run()
    assert (log, statuses(restored.history)) == ([0], ["ok"])


@pytest.mark.parametrize("lands", [False, True], ids=["lost", "landed"])
async def test_e1_failing_each_save_in_turn_repeats_no_request_and_no_tool(serve, lands):
    async def run(*failing):
        log, failures = [], 0

        async def act(n: int) -> str:
            log.append(n)
            await until(
                lambda: (
                    len(results(agent.history))
                    + sum(bool(s.result) for s in agent.state.batch.values())
                    >= n
                )
            )
            return f"did {n}"

        provider = serve(
            [
                HttpError(503),
                Reply(calls=[call("act", n=n) for n in range(3)]),
                Reply("dropped", fault="cut"),
                call("act", n=3),
                Reply("half ", stop=Stop.MAX_TOKENS),
                "done",
            ]
        )
        agent = make_agent(provider.model(), [act], disk=Disk(failing, lands=lands))
        try:
            await agent.append_input("go")
        except CheckpointError:
            failures += 1
        agent.start_run()
        outcome = None
        while outcome is None:
            try:
                outcome = await agent.continue_run()
            except CheckpointError:
                failures += 1
                assert agent.checkpoint_failed

        assert bool(failures) == bool(failing)
        assert (outcome.text, log, statuses(agent.history)) == (
            "half done",
            [0, 1, 2, 3],
            ["ok"] * 4,
        )
        assert [row.id for row in agent.events.rows] == [
            request.id for request in provider.requests
        ]
        assert [row.attempt for row in agent.events.rows] == [1, 2, 1, 2, 1, 1]
        assert [len(agent.events.of(kind)) for kind in (ToolStarted, ToolFinished)] == [4, 4]
        assert agent.disk.state == agent.state
        return agent.disk.saves

    saves = await run()
    assert saves == 18
    for save in range(1, saves + 1):
        await run(save)
        await run(save, save + 1)


async def test_e2_after_a_crash_results_are_kept_and_only_idempotent_tools_run_again():
    keys, paid, crashed = [], [], False

    @tool(idempotent=True)
    async def fetch(context: ToolContext) -> str:
        keys.append(context.idempotency_key)
        return "fetched" if crashed else await hang()

    async def pay() -> str:
        paid.append(1)
        return await hang()

    tools = [echo, pay, fetch]
    agent = make_agent(
        [Reply(calls=[call("pay"), call("echo", text="kept"), call("fetch")])], tools
    )
    task = asyncio.create_task(ask(agent))
    await until(lambda: agent.events.of(ToolFinished))
    restored, crashed = make_agent(["done"], tools, state=agent.disk.state), True
    await drop(task, lambda: True)

    await restored.recover_interrupted()
    assert (len(keys), restored.model.requests) == (1, [])
    assert [slot.call.name for slot in restored.state.unsettled] == ["fetch"]
    await restored.continue_run()
    assert statuses(restored.history) == ["unknown", "ok", "ok"]
    unknown, kept, fetched = (result.text for result in results(restored.history))
    assert "outcome unknown" in unknown
    key = restored.history[1].tool_calls[2].id
    assert (kept, fetched, paid, keys) == ("kept", "fetched", [1], [key, key])


@pytest.mark.parametrize("then", ["new input", "no longer idempotent"])
async def test_e2_a_started_call_is_never_reported_as_not_run(then):
    agent = make_agent([call("hang"), "done"], [tool(idempotent=True)(hang)])
    await drop(ask(agent), lambda: agent.events.of(ToolStarted))
    await agent.recover_interrupted()
    restored = make_agent(["done"], [hang], state=agent.state)
    await (ask(restored) if then == "new input" else restored.continue_run())
    assert statuses(restored.history) == ["unknown"]
    assert not restored.events.of(ToolStarted)


async def test_e2_a_crash_after_any_entry_repeats_no_effect():
    def script(request):
        done = len(results(request.messages))
        return Reply(calls=[call("act", n=done), call("act", n=done + 1)]) if done < 4 else "done"

    whole = make_agent(script, [counting([])])
    await ask(whole)
    entries = list(whole.disk.entries.values())
    for length in range(2, len(entries) + 1):
        log, prefix = [], entries[:length]
        started = sum(isinstance(entry.record, records.ToolDispatched) for entry in prefix)
        agent = make_agent(script, [counting(log)], state=fold(prefix))
        await agent.recover_interrupted()
        assert (await agent.continue_run()).text == "done"
        assert log == list(range(started, 4))


A, B = '{"text": "a"}', '{"text": "b"}'


@pytest.mark.parametrize(
    "fragments",
    [
        [fragment(A, "echo", index=0, id="1"), fragment(B, "echo", index=0, id="2")],
        [fragment(A, "echo", index=0, id="1"), fragment(B, "echo", index=0, id="1")],
        [fragment(A, "echo", index=0), fragment(B, "echo", index=0)],
        [fragment(A, "echo"), fragment(B, "echo")],
        [fragment(A, "echo", index=0, id="1"), fragment(B, index=0, id="2")],
        [fragment(A, "echo"), fragment("", "echo"), fragment(B)],
        [fragment({"text": "a"}, "echo"), fragment({"text": "b"}, "echo")],
        [
            fragment(A[:4], "echo", index=0),
            fragment(B[:4], "echo", index=1),
            fragment(A[4:], index=0),
            fragment(B[4:], index=1),
        ],
        [
            fragment(A[:4], "echo", id="1"),
            fragment(B[:4], "echo", id="2"),
            fragment(A[4:], id="1"),
            fragment(B[4:], id="2"),
        ],
        [
            fragment(A[:9], "echo", index=0),
            fragment(A[9:], "echo", index=0),
            fragment("", "echo", index=0),
            fragment(B, "echo", index=1),
        ],
        [
            fragment("", "echo", index=0),
            fragment("", "echo", index=0),
            fragment(A, "echo", index=0),
            fragment(B, "echo", index=1),
        ],
        [
            fragment(A[:4], "echo", index=0, id="1"),
            fragment(A[4:], index=0, id="x"),
            fragment(B, "echo", index=1, id="1"),
        ],
    ],
)
async def test_e3_each_call_runs_once_with_its_own_arguments(serve, fragments):
    agent = make_agent(serve([Raw(sse(*fragments, delta("tool_calls"))), "done"]).model())
    await ask(agent)
    assert [result.text for result in results(agent.history)] == ["a", "b"]


@pytest.mark.parametrize(
    "fragments",
    [
        [
            fragment(A[:4], "echo", index=0, id="1"),
            fragment(A[4:], index=0),
            fragment(A, "echo", index=0, id="1"),
        ],
        [fragment("{}", "echo", index=0, id="1"), fragment(A, "echo", index=0, id="1")],
        [fragment(A, "echo", index=0, id="1"), fragment("{}", "echo", index=0, id="1")],
        [fragment("", "echo", index=0, id="1"), fragment(A, index=1, id="1")],
        [fragment("", "ec", index=0, id="1"), fragment("", "ho", index=0), fragment(A, index=0)],
    ],
)
async def test_e3_one_call_never_becomes_two(serve, fragments):
    agent = make_agent(serve([Raw(sse(*fragments, delta("tool_calls"))), "done"]).model())
    await ask(agent)
    assert [result.text for result in results(agent.history)] == ["a"]


@pytest.mark.parametrize(
    "raw",
    ['{"n": 1', '{"n": 1}}', "{'n': 1}", "[1]", '{"n": NaN}', '{"n": 1e999}', '{"n": 1}{"n": 2}'],
)
async def test_e3_invalid_arguments_are_never_repaired_and_run(serve, raw):
    log = []
    provider = serve([ToolCall("act", None, raw_arguments=raw), "done"])
    agent = make_agent(provider.model(), [counting(log)])
    await ask(agent)
    [broken] = agent.disk.state.history[1].tool_calls
    assert (log, statuses(agent.history)) == ([], ["error"])
    assert (broken.arguments, broken.raw_arguments) == (None, raw)
    assert (
        provider.requests[1].json["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"
    )


@pytest.mark.parametrize("last", ["", " ", '{"n": '])
@pytest.mark.parametrize("resumes", [0, 3])
async def test_e3_after_a_length_stop_only_the_complete_calls_run(serve, last, resumes):
    log = []
    blank, cut = (ToolCall("act", None, raw_arguments=raw) for raw in ("", last))
    provider = serve([Reply(calls=[call("act", n=1), blank, cut], stop=Stop.MAX_TOKENS), "done"])
    agent = make_agent(provider.model(max_truncated_resumes=resumes), [counting(log)])
    assert (await ask(agent)).stop is (Stop.END_TURN if resumes else Stop.MAX_TOKENS)
    assert (log, statuses(agent.history)) == ([1, 0], ["ok", "ok", "error"])
    assert "cut off" in results(agent.history)[2].text


async def test_e3_a_stale_or_repeated_record_is_rejected():
    agent = make_agent([Reply(calls=[call("echo"), call("echo")]), "done"])
    await ask(agent)
    entries = list(agent.disk.entries.values())
    effects = (
        records.CallOpened,
        records.CallClosed,
        records.Replied,
        records.ToolDispatched,
        records.ToolSettled,
    )
    for entry in entries:
        if isinstance(entry.record, effects):
            for length in range(entry.seq, len(entries) + 1):
                with pytest.raises(StateError):
                    fold([*entries[:length], Entry(length + 1, "again", 0, entry.record)])
    assert fold(entries + entries) == agent.state


async def test_e4_calls_are_keyed_by_our_ids_whatever_the_provider_sends(serve):
    ids = [None, "", "same", "same", "no spaces/allowed", "x" * 100, "call_1", "\ud800"]
    batch = [fragment(json.dumps({"n": n}), "act", index=n, id=i) for n, i in enumerate(ids)]
    provider = serve([*[Raw(sse(*batch, delta("tool_calls")))] * 2, "done"])
    agent = make_agent(provider.model(), [counting([])])
    await ask(agent)
    calls = [c for m in agent.history if isinstance(m, AssistantMessage) for c in m.tool_calls]
    assert len({c.id for c in calls}) == 16
    assert [c.provider_id for c in calls] == [i or "" for i in ids] * 2

    messages = provider.requests[-1].json["messages"]
    asked = {
        c["id"]: json.loads(c["function"]["arguments"])["n"]
        for m in messages
        for c in m.get("tool_calls", ())
    }
    answered = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
    assert answered == {wire_id: f"did {n}" for wire_id, n in asked.items()}
    assert len(asked) == 16
    assert all(len(wire_id) <= 40 and wire_id.replace("_", "").isalnum() for wire_id in asked)


@pytest.mark.parametrize("seed", range(60))
async def test_e5_every_request_is_paired_whatever_happened_before(seed):
    """Random replies, cancellations, dropped tasks, failed saves and restarts."""
    rng, ran, requests = random.Random(seed), [], []

    def script(request):
        requests.append(request)
        calls = [
            rng.choice(
                [
                    call("act"),
                    call("safe"),
                    call("absent"),
                    ToolCall("act", None, raw_arguments="{"),
                ]
            )
            for _ in range(rng.randrange(4))
        ]
        stop = rng.choice([None, None, None, Stop.MAX_TOKENS, Stop.REFUSAL])
        return Reply(
            "a b",
            calls,
            stop=stop,
            fault=rng.choice([None, None, "cut"]),
            after=rng.randrange(-4, 0),
        )

    async def act(context: ToolContext) -> str:
        ran.append(context.idempotency_key)
        for _ in range(rng.randrange(40)):
            await asyncio.sleep(0)
        return "done"

    async def flaky(state, entries):
        await asyncio.sleep(0)
        disk(state, entries)
        await asyncio.sleep(0)

    async def go_on(cancel):
        await agent.recover_interrupted()
        if agent.state.idle or rng.random() < 0.3:
            return await ask(agent, cancel=cancel)
        return await agent.continue_run(cancel)

    def restart(state):
        tools = [act, tool(name="safe", idempotent=True)(hang if rng.random() < 0.1 else echo)]
        return make_agent(
            script, tools, state=state, checkpoint=flaky, cancel_grace=0, limits=Limits(3)
        )

    disk = Disk(rng.sample(range(1, 200), 20), lands=rng.random() < 0.5)
    agent = restart(AgentState())
    for _ in range(25):
        task = asyncio.create_task(go_on(cancel := CancelToken()))
        for _ in range(rng.randrange(80)):
            await asyncio.sleep(0)
        rng.choice([task.cancel, cancel.cancel])()
        [ending] = await asyncio.gather(task, return_exceptions=True)
        assert not isinstance(ending, Exception) or isinstance(ending, AgentInteractionError), (
            ending
        )
        if rng.random() < 0.4:
            agent = restart(disk.state)

    assert requests
    assert "malformed" not in str(disk.records(records.RunFailed))
    for request in requests:
        check_well_formed(request.messages)
    assert len(ran) == len(set(ran))
    sent = [request.id for request in requests]
    assert len(sent) == len(set(sent))
    assert set(sent) <= {opened.row.id for opened in disk.records(records.CallOpened)}


async def test_e6_a_second_writer_is_refused_until_the_first_lets_go(db, tmp_path):
    (alias := tmp_path / "alias.db").symlink_to(db)
    async with Session(ScriptedModel([]), store=db, id="s"):
        for path in (db, alias):
            with pytest.raises(SessionBusy, match="busy"):
                await Session(ScriptedModel(["no"]), store=path, id="s").ask("go")
        assert (await Session(ScriptedModel(["other"]), store=db).ask("go")).text == "other"
    assert (await Session(ScriptedModel(["now"]), store=db, id="s").ask("go")).text == "now"


HOLDER = """
import asyncio, os, sys
from tallyloop import Session
from tallyloop.testing import ScriptedModel, call

def pay() -> str:
    print("paid", flush=True)
    return "paid"

def fork_a_worker():
    # It outlives its parent. We wait until it runs, since only then has it dropped its locks.
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.write(writing, b"started")
        os.read(0, 1)
        os._exit(0)
    os.read(reading, 1)

async def main():
    async with Session(ScriptedModel([call("pay")]), tools=[pay], store=sys.argv[1], id="s") as s:
        await s.agent.append_input("go")
        s.agent.start_run()
        await s.agent.step()
        if sys.argv[2:]:
            fork_a_worker()
        print("holding", flush=True)
        input()
        try:
            await s.agent.step()
        except Exception as error:
            print(type(error.__cause__).__name__, flush=True)

asyncio.run(main())
"""


def holder(db, *arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", HOLDER, db, *arguments], **pipes
    )
    assert process.stdout.readline() == "holding\n"
    return process


@pytest.mark.parametrize("arguments", [[], ["fork"]])
async def test_e6_a_holder_that_died_frees_the_session_at_once(db, arguments):
    log = []
    session = Session(ScriptedModel(["done"]), tools=[counting(log, "pay")], store=db, id="s")
    with holder(db, *arguments) as process:
        with pytest.raises(SessionBusy, match=str(process.pid)):
            await session.resume()
        process.kill()
        process.wait()
        assert ((await session.resume()).text, log) == ("done", [0])
    assert list(db.with_name("store.db-holders").iterdir()) == []


async def test_e6_a_holder_that_lost_its_lease_writes_and_starts_nothing(db):
    with holder(db) as process:
        execute(db, "UPDATE sessions SET holder = '0-gone'")  # so that it looks dead
        async with Session(ScriptedModel([]), store=db, id="s") as session:
            before = await session.store.entries("s")
            assert process.communicate("\n")[0] == f"{LeaseLost.__name__}\n"
            assert await session.store.entries("s") == before


async def test_e7_a_resumed_run_keeps_its_id_rounds_limits_and_usage(db):
    log, events = [], Events()
    first = ScriptedModel([call("act"), call("act"), Reply("...", fault="stall")])
    session = Session(first, tools=[counting(log)], store=db, id="s", limits=Limits(3), sink=events)
    await drop(session.ask("go"), lambda: len(first.requests) == 3)

    session = Session(ScriptedModel(lambda _: call("act")), tools=[counting(log)], store=db, id="s")
    outcome = await session.resume()
    assert (outcome.stop, len(log), outcome.totals.calls) == (Stop.LIMIT, 3, 5)
    assert len({row.run for row in await session.calls()}) == 1


async def test_e7_a_resumed_run_keeps_its_truncation_count_and_its_text(db):
    cut = Reply("x", stop=Stop.MAX_TOKENS)
    with pytest.raises(ModelError):
        await Session(ScriptedModel([cut, cut]), store=db, id="s", retry_policy=NO_WAIT).ask("go")
    outcome = await Session(ScriptedModel(lambda _: cut), store=db, id="s").resume()
    assert (outcome.stop, outcome.text) == (Stop.MAX_TOKENS, "xxxx")


AWKWARD = [
    "\0",
    "a\ud800b",
    "\\\udfff",
    "\u2028\u2029",
    "\x1b[2J\r\n",
    "\ufeff\uffff",
    "😀",
    '"}]',
    " ",
]


@pytest.mark.parametrize("text", AWKWARD, ids=ascii)
async def test_e8_any_text_is_stored_reloaded_and_sent_on(serve, db, text, caplog):
    caplog.set_level("ERROR", "tallyloop.tools")  # xdist cannot report a log with a lone surrogate.

    def produce() -> str:
        return text

    def nested() -> dict:
        return {"key": [text, b"\xff\0"]}

    def fails() -> str:
        raise ValueError(text)

    calls = [
        call("produce"),
        call("nested"),
        call("fails"),
        call(text),
        ToolCall("produce", {text: text}),
    ]
    odd_usage = {"id": text, "choices": [], "usage": {"prompt_tokens": 1 << 70, "note": text}}
    provider = serve(
        [Reply(text, calls, thinking=text), Raw(sse(delta("stop"), odd_usage)), "", "fine"]
    )
    settings = {"tools": [produce, nested, fails], "store": db, "id": "s", "system": text}
    first = Session(provider.model(), **settings)
    await first.ask(f"say {text}")

    second = Session(provider.model(), **settings)
    assert (await second.ask("again")).text == "fine"
    assert second.history[:-2] == first.history
    assert second.history[1].text == second.history[2].text == text
    assert json.loads(second.history[3].text)["key"][0] == text
    assert statuses(second.history) == ["ok", "ok", "error", "error", "error"]
    assert len(await second.calls()) == 4
    sent = provider.requests[-1].json["messages"]
    assert sent[3]["content"] == text.replace("\ud800", "\ufffd").replace("\udfff", "\ufffd")
    assert all(message["content"] for message in sent)


async def test_e8_a_value_that_could_not_be_read_back_is_never_stored(db):
    class Prompt(str):
        pass

    class Sloppy:
        specs = ()

        async def execute(self, call, context):
            return ToolResult("no", call.id, "failed")

    async with Session(ScriptedModel([call("any"), "done"]), tools=Sloppy(), store=db) as session:
        for usage, stop in ((Usage(2.5), Stop.END_TURN), (None, "stop")):
            with pytest.raises(StateError, match="cannot be stored"):
                session.agent.replace_context([AssistantMessage("a", stop)], usage)
        await session.ask(Prompt("go"))
    assert (await session.store.state(session.id)).history == session.history
    assert statuses(session.history) == ["error"]


async def test_e8_a_character_split_between_frames_or_invalid_bytes_do_no_harm(serve):
    halves = sse(delta(content="\ud83d"), delta(content="\ude00"))
    invalid = b'data: {"choices": [{"delta": {"content": "\xff"}, "finish_reason": "stop"}]}\n\n'
    agent = make_agent(serve([Raw([*halves, invalid])]).model())
    assert (await ask(agent)).text == "😀\ufffd"
    assert agent.state.phase is Phase.FINISHED
