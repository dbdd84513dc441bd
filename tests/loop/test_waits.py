"""Retries in a crowd: jitter, bounds on a wait, the shared back-off, and requests in flight."""

import asyncio
import copy
import gc
import json
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from contextlib import asynccontextmanager
from decimal import Decimal

import msgspec
import pytest
from support import Events, ask, drop, make_agent, results, until

from tallyloop import (
    Cancelled,
    CancelToken,
    CheckpointError,
    Compacted,
    ConfigError,
    ContextPolicy,
    ErrorKind,
    FallbackTaken,
    GenerativeModel,
    Lease,
    Limits,
    ModelError,
    Price,
    RequestDelayed,
    RetryPolicy,
    RetryScheduled,
    Session,
    SpendingCap,
    Stop,
    open_model,
    subagent,
)
from tallyloop.loop import throttle
from tallyloop.testing import HttpError, Reply, ScriptedModel, call

ONCE = RetryPolicy(max_attempts=1)
HOUR = 3600


def rate_limit(seconds):
    return ModelError("Slow down.", ErrorKind.RATE_LIMIT, retry_after=seconds, turned_away=True)


def http_429(seconds):
    return HttpError(429, "Slow down.", headers={"Retry-After": str(seconds)})


async def soon(work):
    """A wait that should not have begun fails the test, and does not hang it."""
    async with asyncio.timeout(20):
        return await work


async def meet_rate_limit(model):
    with pytest.raises(ModelError, match="Slow down"):
        await ask(make_agent(model, retry_policy=ONCE))


@asynccontextmanager
async def asking(*agents):
    """Runs the agents during the block, and then cancels those that have not finished."""
    tasks = [asyncio.create_task(ask(agent)) for agent in agents]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def delays_of(agents, kind):
    async with asking(*agents):
        await soon(until(lambda: all(agent.events.of(kind) for agent in agents)))
    return [agent.events.of(kind)[0].delay for agent in agents]


class Blocking(GenerativeModel):
    """Each call lasts until `go` is set, and then raises the next of `errors` or replies."""

    provider, name = "test", "blocking"

    def __init__(self, max_in_flight=None, errors=()):
        self.max_in_flight = max_in_flight
        self.errors = list(errors)
        self.go = threading.Event()
        self.prompts, self.running, self.peaks = [], set(), []

    async def generate(self, request, draft):
        self.prompts.append(request.messages[-1].text)
        self.running.add(request.id)
        self.peaks.append(len(self.running))
        try:
            await until(self.go.is_set)
            await asyncio.sleep(0.001)
        finally:
            self.running.remove(request.id)
        if self.errors:
            raise self.errors.pop(0)
        draft.add_text("done")
        draft.stop = Stop.END_TURN


# Jitter


@pytest.mark.parametrize(("asked", "most"), [(40, 50), (HOUR, HOUR + 60), (0, 0.5)])
async def test_r1_a_crowd_retries_at_different_times_and_none_too_soon(serve, asked, most):
    provider = serve(lambda _: http_429(asked))
    agents = [make_agent(provider.model(), retry_policy=RetryPolicy()) for _ in range(10)]
    delays = await delays_of(agents, RetryScheduled)
    assert len(set(delays)) == 10
    assert all(asked <= delay <= most for delay in delays)


async def test_r1_no_policy_retries_sooner_than_the_provider_asked():
    class Eager(RetryPolicy, frozen=True):
        def delay(self, error, failures):
            return 0

    agent = make_agent([ModelError("busy", retry_after=50), "done"], retry_policy=Eager())
    assert await delays_of([agent], RetryScheduled) >= [50]


@pytest.mark.parametrize(
    "bound", [{"retry_policy": RetryPolicy(max_delay=1020)}, {"limits": Limits(max_seconds=1040)}]
)
async def test_jitter_passes_no_bound(bound):
    agents = [make_agent([rate_limit(1000)], **bound) for _ in range(20)]
    assert all(1000 <= delay <= 1020 for delay in await delays_of(agents, RetryScheduled))


# Bounds on a wait


async def test_r1_a_wait_past_max_seconds_stops_the_run_and_it_can_be_resumed(serve, any_db):
    provider = serve([http_429(HOUR), "done"])
    model, limits = provider.model(context_window=9999), Limits(max_seconds=600)
    outcome = await soon(Session(model, id="s", store=any_db, limits=limits).ask("go"))
    assert outcome.stop is Stop.LIMIT
    assert "must wait 3600 s" in outcome.limit
    assert "max_seconds is 600" in outcome.limit

    too_early = await soon(Session(model, id="s", store=any_db).resume())
    assert (too_early.stop, len(provider.requests)) == (Stop.LIMIT, 1)
    other = provider.model(context_window=9999)
    assert (await Session(other, id="s", store=any_db).resume()).text == "done"


async def test_r1_a_wait_past_max_seconds_is_not_begun_when_the_delay_is_our_own():
    policy = RetryPolicy(initial_delay=HOUR, max_delay=HOUR)
    agent = make_agent([ModelError("busy")], retry_policy=policy, limits=Limits(max_seconds=600))
    assert "must wait" in (await soon(ask(agent))).limit
    assert not agent.events.of(RetryScheduled)


async def test_r1_a_wait_past_max_delay_fails_the_run_and_it_can_be_resumed(serve, any_db):
    provider = serve([http_429(HOUR), "done"])
    settings = {"id": "s", "store": any_db, "retry_policy": RetryPolicy(max_delay=30)}
    session = Session(provider.model(), limits=Limits(max_seconds=600), **settings)
    with pytest.raises(ModelError, match=r"Slow down.*3600 s, and max_delay is 30") as caught:
        await soon(session.ask("go"))
    error = caught.value
    assert (error.kind, error.status, error.retry_after) == ("rate_limit", 429, HOUR)
    assert (await Session(provider.model(), **settings).resume()).text == "done"


@pytest.mark.parametrize(
    "copied",
    [
        lambda policy: policy,
        copy.copy,
        copy.deepcopy,
        msgspec.structs.replace,
        lambda policy: pickle.loads(pickle.dumps(policy)),
        lambda policy: msgspec.json.decode(msgspec.json.encode(policy), type=RetryPolicy),
        lambda policy: RetryPolicy(**json.loads(json.dumps(msgspec.structs.asdict(policy)))),
    ],
)
def test_only_a_max_delay_that_was_set_bounds_the_provider(copied):
    default, chosen = copied(RetryPolicy(5)), copied(RetryPolicy(5, max_delay=30.0))
    assert (default.longest_provider_delay, chosen.longest_provider_delay) == (float("inf"), 30)
    assert (default.max_delay, type(default.max_delay), default) == (30, float, RetryPolicy(5))
    assert msgspec.structs.replace(default, max_delay=7).longest_provider_delay == 7


def test_a_subclass_of_the_retry_policy_keeps_its_positions_and_the_default():
    class Own(RetryPolicy, frozen=True):
        factor: int = 2

        def __post_init__(self):
            pass

    assert (Own(3, 0.5, 9, 4).factor, Own(3, 0.5, 9, 4).longest_provider_delay) == (4, 9)
    assert (Own().max_delay, Own().longest_provider_delay) == (30, float("inf"))


async def test_a_sub_agent_does_not_wait_past_the_max_seconds_of_a_run_above(db):
    inner = subagent(ScriptedModel([rate_limit(HOUR)]), name="inner", description="Helps.")
    middle = ScriptedModel([call("inner", task="x"), "gave up"])
    outer = subagent(middle, name="outer", description="Helps.", tools=[inner])
    top = ScriptedModel([call("outer", task="x"), "done"])
    await soon(Session(top, tools=[outer], store=db, limits=Limits(max_seconds=600)).ask("go"))
    [result] = results(middle.requests[-1].messages)
    assert "must wait 3600 s" in result.text


@pytest.mark.parametrize(
    ("asked", "bound"),
    [
        (100, {"retry_policy": RetryPolicy(max_delay=1)}),
        (100, {"limits": Limits(max_seconds=60)}),
        (HOUR, {}),
    ],
)
async def test_a_fallback_is_tried_before_giving_up_or_waiting_long(asked, bound):
    model = ScriptedModel([rate_limit(asked)])
    for _ in range(2):  # The first agent meets the rate limit, and the second is told of it.
        agent = make_agent(model, fallback=[ScriptedModel(["spare"])], **bound)
        assert (await soon(ask(agent))).text == "spare"
        assert "must wait" in str(agent.events.of(FallbackTaken)[0].error)
    assert (len(model.requests), len(agent.events.rows)) == (1, 1)


@pytest.mark.parametrize("order", [1, -1])
async def test_the_delay_is_named_when_the_other_model_fails_too(order):
    first, second = [[rate_limit(HOUR)], [ModelError("no", ErrorKind.AUTH)]][::order]
    agent = make_agent(first, fallback=[ScriptedModel(second)], limits=Limits(max_seconds=600))
    assert "must wait 3600 s" in (await soon(ask(agent))).limit


@pytest.mark.parametrize("asked", ["1798351200", "1e+300"])
async def test_an_absurd_delay_is_neither_waited_for_nor_shared(serve, asked):
    model = serve([http_429(asked), "done"]).model()
    with pytest.raises(ModelError, match="more than a day") as caught:
        await soon(ask(make_agent(model)))
    assert f"must wait {asked} s" in str(caught.value)
    assert (await soon(ask(make_agent(model)))).text == "done"


# The shared back-off


async def test_r2_a_rate_limit_delays_every_session_on_any_thread(serve, db):
    times = []

    def script(_):
        times.append(time.monotonic())
        return "done" if times[1:] else http_429(1)

    model = serve(script).model(context_window=9999)
    await meet_rate_limit(model)
    sessions = [Session(model, store=db, retry_policy=ONCE) for _ in range(4)]
    outcomes = await asyncio.gather(*(asyncio.to_thread(s.ask_sync, "go") for s in sessions))
    assert [outcome.text for outcome in outcomes] == ["done"] * 4
    assert min(times[1:]) - times[0] >= 1


async def test_a_shared_wait_is_announced_and_has_jitter():
    model = ScriptedModel([rate_limit(HOUR)])
    await meet_rate_limit(model)
    agents = [make_agent(model) for _ in range(20)]
    delays = await delays_of(agents, RequestDelayed)
    assert HOUR < max(delays) <= HOUR + 60
    [event] = agents[0].events
    assert (event.model, event.reason) == ("scripted:model", "rate_limit")


async def test_r2_a_shared_wait_has_no_row_and_no_reservation_and_can_be_cancelled(any_db):
    price = Price(input="0", output="1000")  # One call sets aside the whole of the cap.
    model = ScriptedModel([rate_limit(HOUR)], price=price)
    await meet_rate_limit(model)
    limits = Limits(caps=[SpendingCap("team", usd=1)])
    settings = {"store": any_db, "limits": limits, "labels": {"team": "a"}}
    events, cancel = Events(), CancelToken()
    task = asyncio.create_task(Session(model, sink=events, **settings).ask("go", cancel=cancel))
    await until(lambda: events.of(RequestDelayed))
    other = Session(ScriptedModel(["done"], price=price), **settings)
    assert (await soon(other.ask("go"))).text == "done"
    cancel.cancel()
    with pytest.raises(Cancelled):
        await soon(task)
    assert events.names == ["RequestDelayed", "TurnFinished"]


async def test_r2_a_rate_limit_that_begins_while_room_is_set_aside_holds_the_request(
    db, monkeypatch
):
    model, cap = ScriptedModel(["too soon"], price=Price(input=1, output=1)), SpendingCap("team", 1)
    reserve = Lease.reserve

    async def reserve_as_another_call_is_limited(*arguments):
        throttle.throttle_of(model).back_off(HOUR)
        return await reserve(*arguments)

    monkeypatch.setattr(Lease, "reserve", reserve_as_another_call_is_limited)
    events, cancel = Events(), CancelToken()
    session = Session(model, store=db, limits=Limits(caps=[cap]), labels={"team": "a"}, sink=events)
    task = asyncio.create_task(session.ask("go", cancel=cancel))
    await until(lambda: events.of(RequestDelayed) or model.requests)
    assert model.requests == []
    assert (await session.store.balance(cap, "a")).reserved_usd == 0
    cancel.cancel()
    with pytest.raises(Cancelled):
        await soon(task)


async def test_a_rate_limit_that_names_no_delay_shares_the_policys():
    model = ScriptedModel([rate_limit(None), "too soon"])
    first = make_agent(model, retry_policy=RetryPolicy(initial_delay=HOUR, max_delay=HOUR))
    await delays_of([first], RetryScheduled)
    assert "must wait" in (await ask(make_agent(model, limits=Limits(max_seconds=600)))).limit


async def test_a_shorter_delay_does_not_cut_a_back_off_short():
    model = Blocking(errors=[rate_limit(HOUR), rate_limit(0.001)])
    async with asking(*(make_agent(model, retry_policy=ONCE) for _ in range(2))) as tasks:
        await until(lambda: len(model.running) == 2)
        model.go.set()
        await asyncio.wait(tasks)
    assert (await ask(make_agent(model, limits=Limits(max_seconds=600)))).stop is Stop.LIMIT


async def test_a_plain_class_shares_its_back_off_too():
    class Plain:
        __slots__ = ()  # It cannot even be weakly referenced.
        provider, name = "test", "plain"

        async def generate(self, request, draft):
            raise rate_limit(HOUR)

    model = Plain()
    await meet_rate_limit(model)
    with pytest.raises(ModelError, match="nothing was sent"):
        await ask(make_agent(model, retry_policy=RetryPolicy(max_delay=1)))


async def test_a_back_off_ends_with_its_model(serve):
    model = serve([http_429(HOUR)]).model()
    await meet_rate_limit(model)
    kept = weakref.ref(throttle.existing_throttle(model))
    del model
    await until(lambda: gc.collect() >= 0 and kept() is None)


async def test_a_row_left_by_a_failed_save_is_not_passed_to_the_fallback():
    model, spare = ScriptedModel([rate_limit(HOUR)]), ScriptedModel(["spare"], name="spare")
    agent = make_agent(model, fallback=[spare])

    def fail_to_save_the_row(state, entries):
        if state.open_call:
            raise OSError("no space left")

    agent.set_checkpoint(fail_to_save_the_row)
    with pytest.raises(CheckpointError):
        await ask(agent)
    agent.set_checkpoint(None)
    await meet_rate_limit(model)
    assert (await soon(agent.continue_run())).text == "spare"
    rows = [(row.model, row.status) for row in agent.events.rows]
    assert rows == [("model", "cancelled"), ("spare", "ok")]


@pytest.mark.parametrize("is_own_model", [True, False])
async def test_a_summary_is_not_sent_during_a_rate_limit(is_own_model):
    limited = ScriptedModel([rate_limit(HOUR)], context_window=4000)
    await meet_rate_limit(limited)
    healthy = ScriptedModel(lambda _: "fine")
    agent = make_agent(healthy, limits=Limits(max_seconds=600))
    for _ in range(12):
        await ask(agent, "word " * 300)
    agent.configure(
        model=limited if is_own_model else healthy,
        context_window_tokens=4000,
        context_policy=ContextPolicy(summary_model=None if is_own_model else limited),
    )
    outcome = await soon(ask(agent))
    compactions = [event.summarised for event in agent.events.of(Compacted)]
    expected = (Stop.LIMIT, []) if is_own_model else (Stop.END_TURN, [False])
    assert (outcome.stop, compactions) == expected
    assert len(limited.requests) == 1


# Requests in flight


@pytest.mark.parametrize("bound", [0, -1, 1.5, True, "8"])
def test_max_in_flight_must_be_a_count(bound):
    with pytest.raises(ConfigError, match="max_in_flight"):
        open_model("chat:m", base_url="http://127.0.0.1:1/v1", max_in_flight=bound)


async def test_r2_max_in_flight_holds_across_threads(db):
    model, events = Blocking(max_in_flight=2), Events()

    async def three_sessions():
        await asyncio.gather(*(Session(model, store=db, sink=events).ask("go") for _ in range(3)))

    threads = asyncio.gather(*(asyncio.to_thread(asyncio.run, three_sessions()) for _ in range(3)))
    await until(lambda: len(model.running) + len(events.of(RequestDelayed)) == 9)
    model.go.set()
    await soon(threads)
    assert (len(model.peaks), max(model.peaks)) == (9, 2)
    assert {(e.reason, e.delay) for e in events.of(RequestDelayed)} == {("max_in_flight", None)}


async def test_slots_go_in_order_of_arrival():
    model = Blocking(max_in_flight=1)
    async with asyncio.TaskGroup() as group:
        for number in "01234":
            agent = make_agent(model)
            group.create_task(ask(agent, number))
            await until(agent.events.__len__)
        model.go.set()
    assert model.prompts == list("01234")


async def test_no_slot_is_lost_however_a_request_ends(serve):
    provider = serve([Reply("a b", fault="stall"), HttpError(401), "done"])
    model = provider.model(max_in_flight=1)
    holder, dropped, cancelled, cancel = *(make_agent(model) for _ in range(3)), CancelToken()
    async with asking(holder):
        await until(lambda: provider.requests)
        await drop(ask(dropped), lambda: dropped.events.of(RequestDelayed))
        task = asyncio.create_task(ask(cancelled, cancel=cancel))
        await until(lambda: cancelled.events.of(RequestDelayed))
        cancel.cancel()
        with pytest.raises(Cancelled):
            await soon(task)
    with pytest.raises(ModelError):
        await soon(ask(make_agent(model)))
    assert (await soon(ask(make_agent(model, limits=Limits(max_tokens=1))))).stop is Stop.LIMIT
    assert (await soon(ask(make_agent(model)))).text == "done"
    assert dropped.events.rows == cancelled.events.rows == []


async def test_the_queue_ends_at_max_seconds():
    model = Blocking(max_in_flight=1)
    async with asking(make_agent(model)):
        await until(lambda: model.running)
        outcome = await soon(ask(make_agent(model, limits=Limits(max_seconds=0.05))))
    assert "max_in_flight=1" in outcome.limit


async def test_the_queue_learns_of_a_rate_limit():
    model = Blocking(max_in_flight=1, errors=[rate_limit(HOUR)])
    agents = [make_agent(model, limits=Limits(max_seconds=600)) for _ in range(5)]
    async with asking(*agents) as tasks:
        await until(lambda: all(agent.events for agent in agents))
        model.go.set()
        outcomes = await soon(asyncio.gather(*tasks))
    assert all("must wait" in outcome.limit for outcome in outcomes)
    assert len(model.prompts) == 1


async def test_r2_a_queued_request_reserves_nothing_once_a_rate_limit_has_begun(db, monkeypatch):
    model = Blocking(max_in_flight=1, errors=[rate_limit(HOUR)])
    model.cost = lambda *usage: Decimal(1)
    reserve, reserved = Lease.reserve, []

    async def counted(lease, call, *amounts):
        reserved.append(call)
        return await reserve(lease, call, *amounts)

    monkeypatch.setattr(Lease, "reserve", counted)
    limits, heard = Limits(max_seconds=600, caps=[SpendingCap("team", usd=100)]), Events()
    capped = {"store": db, "limits": limits, "labels": {"team": "a"}, "sink": heard}
    both = asyncio.gather(*(Session(model, **capped).ask("go") for _ in range(2)))
    await until(lambda: model.prompts and heard.of(RequestDelayed))
    model.go.set()
    assert all("must wait" in outcome.limit for outcome in await soon(both))
    assert len(reserved) == 1


async def test_a_parent_and_its_sub_agents_can_share_one_slot(db):
    def script(request):
        if request.messages[-1].text == "go":
            return Reply(calls=[call("helper", task="a"), call("helper", task="b")])
        return "done"

    model = ScriptedModel(script)
    model.max_in_flight = 1
    helper = subagent(name="helper", description="Helps.")
    assert (await soon(Session(model, tools=[helper], store=db).ask("go"))).text == "done"
    assert len(model.requests) == 4


async def test_a_request_that_waits_for_money_keeps_no_slot(db):
    price = Price(input="0", output="1000")  # One call sets aside the whole of the cap.
    stalled = ScriptedModel([Reply("a b", fault="stall")], price=price)
    model = ScriptedModel(lambda _: "done", price=price)
    model.max_in_flight = 1
    limits = Limits(caps=[SpendingCap("team", usd=1)])
    capped = {"store": db, "limits": limits, "labels": {"team": "a"}}
    cancel = CancelToken()
    spender = asyncio.create_task(Session(stalled, **capped).ask("go", cancel=cancel))
    await until(lambda: stalled.requests)
    waiter = asyncio.create_task(Session(model, **capped).ask("go"))
    await until(lambda: throttle.existing_throttle(model))
    assert (await soon(ask(make_agent(model)))).text == "done"
    assert not waiter.done()
    cancel.cancel()
    await asyncio.gather(spender, waiter, return_exceptions=True)


PRELUDE = """
import asyncio, os
from tallyloop import Agent
from tallyloop.testing import Reply, ScriptedModel

model = ScriptedModel([Reply("a b", fault="stall"), "done"])
model.max_in_flight = 1

async def fill_the_slot_and_the_queue():
    global tasks
    tasks = [asyncio.create_task(Agent(model).ask("go")) for _ in range(2)]
    while not model.requests:
        await asyncio.sleep(0.01)

def ask():
    print(asyncio.run(asyncio.wait_for(Agent(model).ask("go"), 20)).text, flush=True)

loop = asyncio.new_event_loop()
loop.run_until_complete(fill_the_slot_and_the_queue())
"""


def output_of(program):
    command = [sys.executable, "-c", PRELUDE + program]
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def test_a_closed_event_loop_gives_up_its_slots():
    assert output_of("loop.close()\nask()") == "done\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_has_all_its_slots():
    assert output_of("if os.fork():\n    os.wait()\nelse:\n    ask()") == "done\n"
