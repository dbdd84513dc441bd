"""Queues and workers in this process, on a real Temporal server."""

import asyncio
import sqlite3
import uuid
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial

import pytest
from msgspec.structs import replace
from pydantic import BaseModel
from runner_rig import Gate
from support import counting, statuses, until
from temporal_server import as_bytes, free_address, histories
from temporalio import activity
from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.worker import Worker

from tallyloop import (
    ConfigError,
    ErrorKind,
    InputError,
    Limits,
    ModelError,
    Session,
    StateError,
    ToolResult,
    UserMessage,
    audit,
    copy,
    forget,
    open_store,
    subagent,
    tool,
)
from tallyloop.runner import Driver, Inbox, Route
from tallyloop.temporal import Queue, QueueError, UnknownSubmission, connect, plugin
from tallyloop.temporal import queue as queue_module
from tallyloop.testing import Reply, ScriptedModel, call

ROUTE = Route("q", "default", "127.0.0.1:1")


def obey(request):
    """Calls the tool that a prompt starts with, and otherwise repeats what it was last told."""
    last = request.messages[-1]
    if isinstance(last, UserMessage) and last.text.startswith("!"):
        return call(last.text[1:].split()[0])
    if last.text.startswith("fail"):
        return ModelError(f"No: {last.text}", ErrorKind.BAD_REQUEST)
    return f"re: {last.text}"


def agent(*tools, **settings):
    return partial(Session, ScriptedModel(obey), tools=tools, **settings)


@pytest.fixture
async def queue_on(temporal, monkeypatch):
    monkeypatch.setattr("tallyloop.runner.scheduler._NOTICE_SECONDS", 0.1)
    monkeypatch.setattr(plugin, "SWEEP_SECONDS", 1000)  # so that it hides no lost wake-up
    client, name = await connect(temporal.address), uuid.uuid4().hex
    return lambda store, **options: Queue(client, name, store=store, **options)


@pytest.fixture
def queue(queue_on, db):
    return queue_on(db)


async def answer(queue, prompt, **options):
    return await queue.wait(await queue.submit(prompt, **{"session": "s"} | options))


async def history(queue, session="s"):
    return (await queue.store.state(session)).history


async def inputs(queue):
    return [m.text for m in await history(queue) if isinstance(m, UserMessage)]


def workflow(queue, session="s"):
    return queue.client.get_workflow_handle(queue.workflow_id(session))


async def test_inputs_run_in_order_once_a_key_and_each_has_its_own_outcome(queue_on, any_db):
    queue, gate = queue_on(any_db), Gate()
    async with queue.worker(agent(gate.tool)):
        first = await queue.submit("!gate", session="s")
        await gate.reached()  # so the rest are stored while the worker holds the session
        for text in ("a \0\ud800", "fail b", "c"):
            twins = [queue.submit(text, session="s", key=text[0]) for _ in range(3)]
            assert len({(s.id, s.waits_for) for s in await asyncio.gather(*twins)}) == 1
        gate.open.set()
        assert (await answer(queue, "c", key="c")).outcome.text == "re: c"
    assert await inputs(queue) == ["!gate", "a \0\ud800", "fail b", "c"]
    # With no worker, each key still has its answer.
    assert (await answer(queue, "a \0\ud800", key="a")).outcome.text == "re: a \0\ud800"
    failed = await answer(queue, "fail b", key="f")
    assert (failed.status, failed.error, failed.outcome) == ("failed", "No: fail b", None)
    with pytest.raises(InputError, match="different prompt"):
        await queue.submit("other", session="s", key="a")
    ids = [submission.id for submission in await queue.submissions("s")]
    assert [row.run for row in await queue.store.calls()] == [first.id, *ids]
    assert (await audit(any_db)).ok


async def test_an_attempt_that_is_repeated_or_dropped_anywhere_takes_each_input_once(tmp_path):
    for steps in range(1, 1000, 2):
        store, log = open_store(tmp_path / f"{steps}.db"), []
        inbox, make = Inbox(store, "s"), agent(counting(log))
        async with store:
            ids = [(await inbox.add(text, None, ROUTE))[0].id for text in ("!act", "fail", "c")]
            engine, left = store._engine, iter(range(steps))
            write = engine.write

            async def dying(*arguments, left=left, write=write, **options):
                if next(left, None) is None:
                    raise asyncio.CancelledError
                result = await write(*arguments, **options)
                next(left, None)
                return result

            engine.write = dying
            with suppress(asyncio.CancelledError):
                await Driver(make, store, "s", None).drive(ids[0])
            engine.write = write
            for _ in range(2):
                await Driver(make, store, "s", None).drive(ids[0])
            said = [m.text for m in (await store.state("s")).history if isinstance(m, UserMessage)]
            assert said == ["!act", "fail", "c"]
            assert [s.status for s in await inbox.all()] == ["finished", "failed", "finished"]
            assert log == [0]
        if next(left, None) is not None:
            break
    assert 15 < steps < 100


async def test_a_thousand_rounds_of_20_kb_leave_a_small_history_with_no_content(queue):
    def dump() -> str:
        return "classified " * 1862  # 20 KiB

    steps = iter([*[call("dump")] * 1000, "classified answer"])

    class Hasty(ScriptedModel):
        async def generate(self, request, draft):
            await super().generate(replace(request, messages=()), draft)

    model = Hasty(steps, context_window=10**7)
    async with queue.worker(partial(Session, model, tools=[dump], limits=Limits(None))):
        done = await answer(queue, "classified prompt", key="classified key")
        await workflow(queue).result()
    assert (done.outcome.text, done.totals.calls) == ("classified answer", 1001)
    results = [m for m in await history(queue) if isinstance(m, ToolResult)]
    assert [len(result.text) for result in results] == [20_482] * 1000
    kept = as_bytes(await histories(queue.client, queue.workflow_id("s")))
    assert len(kept) < 5000 and b"classified" not in kept


async def test_a_backlog_of_inputs_adds_nothing_to_the_history(queue):
    for number in range(25):
        last = await queue.submit(f"{number}", session="s")
    async with queue.worker(agent()):
        await queue.wait(last)
        await workflow(queue).result()
    assert await inputs(queue) == [f"{number}" for number in range(25)]
    assert sum(len(h.events) for h in await histories(queue.client, queue.workflow_id("s"))) < 15


async def test_an_input_that_arrives_as_the_activity_ends_is_not_missed(queue, monkeypatch):
    drive, late = Driver.drive, []

    async def drive_and_submit(self, submission):
        await drive(self, submission)
        if not late:
            late.append(await queue.submit("late", session="s"))

    monkeypatch.setattr(Driver, "drive", drive_and_submit)
    async with queue.worker(agent()), asyncio.timeout(15):
        await queue.submit("first", session="s")
        await until(lambda: late)
        assert (await queue.wait(late[0])).outcome.text == "re: late"


async def test_a_pause_occupies_no_worker_holds_later_inputs_and_a_decision_wakes_it(
    queue_on, any_db
):
    queue, log, heard = queue_on(any_db), [], []
    make = agent(tool(approval=True)(counting(log)), tool(client=True)(counting(log, "locate")))
    async with queue.worker(make, max_concurrent_activities=1):
        paused = await answer(queue, "!act")
        assert (paused.status, paused.outcome.pending[0].call.name) == ("paused", "act")
        behind = asyncio.create_task(
            queue.wait(await queue.submit("!act again", session="s"), heard.append)
        )
        assert (await answer(queue, "hi", session="other")).status == "finished"
        await workflow(queue).result()
        await until(lambda: heard)
        assert (heard, log) == (["decision"], [])

        approved = await queue.wait(await queue.approve("s"))
        assert (approved.id, approved.outcome.text, log) == (paused.id, "re: did 0", [0])
        assert (await behind).status == "paused"
        denied = await queue.wait(await queue.deny("s", reason="too dear"))
        assert "too dear" in denied.outcome.text and log == [0]
        [pending] = (await answer(queue, "!locate")).outcome.pending
        assert (
            await queue.wait(await queue.supply("s", pending, "Oslo"))
        ).outcome.text == "re: Oslo"
        with pytest.raises(StateError, match="no submission that waits"):
            await queue.approve("s")


async def test_an_input_or_a_decision_that_woke_nobody_is_found(queue, monkeypatch):
    monkeypatch.setattr(plugin, "SWEEP_SECONDS", 0.1)
    log = []
    async with queue.worker(agent(tool(approval=True)(counting(log)))), asyncio.timeout(15):
        stored, _ = await Inbox(queue.store, "s").add(
            "!act", None, Route(queue.name, "default", "")
        )
        assert (await queue.wait(stored)).status == "paused"
        await workflow(queue).result()
        await Session(None, id="s", store=queue.store).approve()
        assert (await queue.wait(stored)).outcome.text == "re: did 0"


@pytest.mark.parametrize("by", ["queue", "workflow"])
async def test_cancellation_reaches_the_running_tool_and_the_inputs_behind(queue, by):
    gate = Gate()
    async with queue.worker(agent(gate.tool), max_concurrent_activities=1), asyncio.timeout(15):
        running = await queue.submit("!gate", session="s")
        await queue.submit("behind", session="s")
        await gate.reached()
        await (queue.cancel("s") if by == "queue" else workflow(queue).cancel())
        assert (await queue.wait(running)).status == "cancelled" and gate.cancelled
        with suppress(WorkflowFailureError):
            await workflow(queue).result()
        cancelled = (await workflow(queue).describe()).status is WorkflowExecutionStatus.CANCELED
        assert cancelled == (by == "workflow")
        assert (await answer(queue, "after")).status == "finished"
    assert await inputs(queue) == ["!gate", "after"]


async def test_cancelling_one_key_leaves_the_rest_and_a_paused_call_never_runs(queue):
    log = []
    async with queue.worker(agent(tool(approval=True)(counting(log)))):
        await answer(queue, "!act", key="paused")
        for key in "bc":
            last = await queue.submit(key, session="s", key=key)
        assert [s.status for s in await queue.cancel("s", key="b")] == ["cancelled"]
        await queue.cancel("s", key="paused")
        await queue.wait(last)
    assert [s.status for s in await queue.submissions("s")] == [*["cancelled"] * 2, "finished"]
    assert (log, await inputs(queue), await queue.cancel("s")) == ([], ["!act", "c"], [])
    with pytest.raises(StateError, match="no submission with the key"):
        await queue.cancel("s", key="typo")


@pytest.mark.parametrize("nested", [False, True], ids=["tool", "sub-agent"])
async def test_a_shutdown_lets_the_running_tool_finish_and_starts_nothing(queue, nested):
    gate, inner = Gate(), ScriptedModel([call("gate"), "inner done"])
    helper = subagent(inner, name="helper", description="Help.", tools=[gate.tool])
    model = ScriptedModel([call("helper", task="go") if nested else call("gate"), "done"])
    make = partial(Session, model, tools=[gate.tool, helper])
    async with queue.worker(make) as worker:
        submission = await queue.submit("go", session="s")
        await gate.reached()
        stopping = asyncio.create_task(worker.shutdown())
        await asyncio.sleep(0.3)
        gate.open.set()
        await stopping
    assert (len(model.requests), len(inner.requests)) == (1, nested)
    assert (await queue.submissions("s"))[0].waits_for == "worker"
    async with queue.worker(make):
        assert (await queue.wait(submission)).outcome.text == "done"
    assert (gate.starts, gate.cancelled, statuses(await history(queue))) == (1, False, ["ok"])
    assert {row.status for row in await queue.store.calls()} == {"ok"}
    assert (await audit(queue.store)).ok


async def test_a_shutdown_during_a_reply_keeps_it_and_leaves_its_calls_to_the_next_worker(queue):
    log, model = [], ScriptedModel([Reply(calls=[call("act")], delay=0.2), "done"])
    make = partial(Session, model, tools=[counting(log)])
    async with queue.worker(make):
        submission = await queue.submit("go", session="s")
        await until(lambda: model.requests)
    assert (log, len(await history(queue))) == ([], 2)
    async with queue.worker(make):
        assert ((await queue.wait(submission)).outcome.text, log) == ("done", [0])


async def test_a_tool_that_outlasts_the_drain_is_unknown_and_its_run_is_not_cancelled(queue):
    make = agent((gate := Gate()).tool)
    async with queue.worker(make, graceful_shutdown_timeout=timedelta(seconds=0.1)):
        submission = await queue.submit("!gate", session="s")
        await gate.reached()
    async with queue.worker(make):
        assert "outcome unknown" in (await queue.wait(submission)).outcome.text
    assert gate.starts == 1


async def test_a_heartbeat_timeout_neither_cancels_the_run_nor_loses_its_tool(
    queue_on, db, monkeypatch
):
    queue, gate, drive, drivers = queue_on(db, heartbeat_seconds=1), Gate(), Driver.drive, []
    monkeypatch.setattr(Driver, "drive", lambda d, id: drivers.append(d) or drive(d, id))
    async with queue.worker(agent(gate.tool)):
        submission = await queue.submit("!gate", session="s")
        await gate.reached()
        with monkeypatch.context() as silent:
            silent.setattr(activity, "heartbeat", lambda: None)
            await until(lambda: len(drivers) > 1)
        await until(lambda: drivers[0].suspension.cancelled)
        gate.open.set()
        assert (await queue.wait(submission)).outcome.text == "re: through"
    assert (gate.starts, gate.cancelled) == (1, False)


async def test_heartbeats_keep_a_long_tool_in_its_first_attempt(queue_on, db):
    async def slow() -> int:
        await asyncio.sleep(3.5)
        return activity.is_cancelled() + activity.info().attempt

    queue = queue_on(db, heartbeat_seconds=2.5)
    async with queue.worker(agent(slow)):
        assert (await answer(queue, "!slow")).outcome.text == "re: 1"


async def test_permanent_failures_are_not_retried_until_resumed_and_stay_out_of_temporal(queue):
    made, model = [], ScriptedModel([ModelError("classified", ErrorKind.AUTH), "done"])

    async def make(id, store):
        made.append(id)
        if len(made) == 1:
            raise KeyError("classified")
        return Session(model, id=id, store=store)

    async with queue.worker(make):
        for error in ("KeyError: 'classified'", "classified"):
            again = queue.resume("s") if made else queue.submit("go", session="s")
            assert (await queue.wait(await again)).error == error
            await workflow(queue).result()
            kept = as_bytes(await histories(queue.client, queue.workflow_id("s")))
            assert b"classified" not in kept
        assert (len(made), len(model.requests)) == (2, 1)
        done = await queue.wait(await queue.resume("s"))
    assert (done.outcome.text, done.totals.calls, await inputs(queue)) == ("done", 2, ["go"])
    assert await queue.resume("s") == done


async def test_a_damaged_journal_fails_the_input_and_is_not_retried(queue, db):
    await agent()(id="s", store=db).ask("hi")
    with closing(sqlite3.connect(db)) as raw, raw:
        raw.execute("UPDATE journal SET record = 'x' WHERE seq = 2")
    async with queue.worker(agent()), asyncio.timeout(15):
        assert "corrupt" in (await answer(queue, "go")).error


async def test_a_worker_on_another_store_is_reported_with_no_content(queue, queue_on, tmp_path):
    async with queue_on(tmp_path / "classified.db").worker(agent()), asyncio.timeout(15):
        with pytest.raises(QueueError, match="Check that their store is"):
            await answer(queue, "go")
    assert b"classified" not in as_bytes(await histories(queue.client, queue.workflow_id("s")))
    assert not (tmp_path / "classified.db").exists()


async def test_a_worker_waits_for_another_writer_and_notices_a_replaced_run(queue):
    make = agent(tool(approval=True)(counting([])))
    async with queue.worker(make):
        await answer(queue, "!act")
        await workflow(queue).result()
        async with make(id="s", store=queue.store) as local:
            later = await queue.submit("later", session="s")
            await local.approve()
        await local.ask("local")
        await queue.resume("s")
        await queue.wait(later)
    first, second = await queue.submissions("s")
    assert (first.status, second.status) == ("cancelled", "finished") and "replaced" in first.error
    assert await inputs(queue) == ["!act", "local", "later"]


async def test_nothing_starts_while_the_store_is_down_and_the_run_then_goes_on(queue_on, postgres):
    queue, gate, log, heard = queue_on(postgres.new_store(outage_seconds=0.2)), Gate(), [], []
    model = ScriptedModel([call("gate"), call("act"), "done"])
    async with queue.worker(partial(Session, model, tools=[gate.tool, counting(log)])):
        submission = await queue.submit("go", session="s")
        await gate.reached()
        waiting = asyncio.create_task(queue.wait(submission, heard.append))
        try:
            postgres.stop(crash=True)
            gate.open.set()
            await asyncio.sleep(1.5)  # past the store's own patience, and into Temporal's retries
            assert (len(model.requests), log, heard) == (1, [], ["store"])
        finally:
            postgres.start()
        assert (await waiting).outcome.text == "done"
    assert (gate.starts, log) == (1, [0])


async def test_the_plugin_joins_an_existing_worker_and_can_type_its_answers(queue):
    class Count(BaseModel):
        n: int

    @activity.defn
    async def theirs():
        pass

    plugins = [queue.plugin(partial(Session, ScriptedModel(["no", '{"n": 3}'])), output=Count)]
    with pytest.raises(ConfigError, match="serves elsewhere"):
        Worker(queue.client, task_queue="elsewhere", plugins=plugins)
    assert not await queue.has_workers()
    async with Worker(queue.client, task_queue=queue.name, activities=[theirs], plugins=plugins):
        done = await queue.wait(await queue.submit("count", key="job-1"))
        assert await queue.has_workers()
    assert (done.session, done.outcome.output) == ("job-1", Count(n=3))


async def test_copy_carries_submissions_and_forget_erases_them(queue, queue_on, db, pg_url):
    async with queue.worker(agent()):
        await answer(queue, "classified", key="done")
    inbox = Inbox(queue.store, "s")
    for key in ("dropped", "waiting"):
        await inbox.add(f"classified {key}", key, ROUTE)
    assert (await copy(db, pg_url)).copied == 1
    await inbox.cancel("dropped")
    assert [(await copy(db, pg_url)).copied for _ in range(2)] == [1, 0]
    there = queue_on(pg_url)
    assert await there.submissions("s") == await inbox.all()
    async with there.worker(agent()):
        last = await there.wait(await there.resume("s"))
    assert await inputs(there) == ["classified", "classified waiting"]
    assert (await copy(db, pg_url)).copied == 0  # the target is ahead
    assert (await copy(pg_url, db)).ok and await there.submissions("s") == await inbox.all()

    for each in (queue, there):
        await Inbox(each.store, "s").add("classified again", None, ROUTE)
    assert "different history" in (await copy(db, pg_url)).refused["s"]
    for each in (queue, there):
        assert (await forget(each.store, "s")).remains is None
        assert await each.submissions("s") == []
        with pytest.raises(UnknownSubmission):
            await each.wait(last)
    assert b"classified" not in db.read_bytes()


async def test_bad_input_is_refused_before_anything_is_stored(queue, temporal, db):
    with pytest.raises(InputError, match="empty"):
        await queue.submit(" ")
    for wrong in ({"key": ""}, {"session": "a\nb"}, {"session": "s", "key": "k" * 300}):
        with pytest.raises(ConfigError, match="printable"):
            await queue.submit("go", **wrong)
    with pytest.raises(QueueError, match="typo"):
        await connect(temporal.address, namespace="typo")
    with pytest.raises(ConfigError, match="HOST:PORT") as refused:
        await connect(f"me:hunter2@{temporal.address}")
    assert "hunter2" not in str(refused.value) and not db.exists()


async def test_a_submission_that_cannot_reach_temporal_says_that_it_is_stored(db, monkeypatch):
    monkeypatch.setattr(queue_module, "RPC_TIMEOUT", timedelta(seconds=0.3))
    queue = Queue(await Client.connect(free_address(), lazy=True), store=db)
    with pytest.raises(QueueError, match="cannot be reached.*has it stored"):
        await queue.submit("go", session="s")
    assert [s.status for s in await queue.submissions("s")] == ["queued"]
