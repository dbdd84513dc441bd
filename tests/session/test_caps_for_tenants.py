"""A spending cap stops a customer only when the money is really gone."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from decimal import Decimal

import pytest
from support import Events, until

from tallyloop import (
    Cancelled,
    CancelToken,
    CheckpointError,
    ConfigError,
    Lease,
    Limits,
    Price,
    RequestDelayed,
    Session,
    SpendingCap,
    Stop,
    StoreError,
    Usage,
    audit,
    open_store,
)
from tallyloop.loop import admission
from tallyloop.testing import Reply, ScriptedModel

CAP = SpendingCap("customer", usd=1)


class Gated(ScriptedModel):
    """Each call stays in flight until `gate` is set."""

    def __init__(self, script=lambda _: "ok", max_output_tokens=None):
        super().__init__(script, price=Price(input=15, output=75))
        self.max_output_tokens = max_output_tokens
        self.gate, self.in_flight = asyncio.Event(), 0

    async def generate(self, request, draft):
        self.in_flight += 1
        await self.gate.wait()
        await super().generate(request, draft)


def at_once(*script, **options):
    model = Gated(script or (lambda _: "ok"), **options)
    model.gate.set()
    return model


def capped(store, model, **options):
    labels = {"customer": "acme"}
    return Session(model, store=store, labels=labels, limits=Limits(caps=[CAP]), **options)


@asynccontextmanager
async def nearly_all_set_aside(store):
    """A call in flight that has set aside $0.975."""
    model = Gated(max_output_tokens=13_000)
    task = asyncio.create_task(capped(store, model, id="large").ask("hi"))
    await until(lambda: model.in_flight)
    try:
        yield model, task
    finally:
        model.gate.set()
        await asyncio.wait([task])


async def test_small_calls_under_a_small_cap_run_side_by_side(any_db):
    model = Gated()
    runs = asyncio.gather(*(capped(any_db, model).ask("hi") for _ in range(10)))
    await until(lambda: model.in_flight == 10)
    assert (await open_store(any_db).balance(CAP, "acme")).reserved_usd <= 1
    model.gate.set()
    assert {outcome.stop for outcome in await runs} == {"end_turn"}
    assert min(request.max_output_tokens for request in model.requests) >= 512


async def test_a_reply_that_is_cut_off_goes_on_with_all_the_room_that_there_is(db):
    model = at_once(Reply("long", stop=Stop.MAX_TOKENS, usage=Usage(0, 0)), "er")
    assert (await capped(db, model).ask("hi")).text == "longer"
    first, second = (request.max_output_tokens for request in model.requests)
    assert 1000 < first <= 13_333 / 5 and 13_000 < second <= 13_333


@pytest.mark.parametrize("why", ["long input", "no continuation", "summary"])
async def test_a_reply_is_not_shortened_for_others_if_that_could_not_be_made_good(db, why):
    model = at_once()
    session = capped(db, model, max_truncated_resumes=0 if why == "no continuation" else None)
    await session.ask("word " * (30_000 if why == "long input" else 500))
    if why == "summary":
        for _ in range(5):
            await session.ask("word " * 500)
        await session.compact()
        assert (await session.calls())[-1].purpose == "summary"
    assert model.requests[-1].max_output_tokens > 3000


async def test_a_call_whose_end_was_not_saved_gives_its_room_back_in_time(db, monkeypatch):
    save = Lease.save

    async def fail_once_sent(self, state, entries):
        if model.requests:
            raise StoreError("The disk is full.")
        await save(self, state, entries)

    model, store = at_once(max_output_tokens=13_000), open_store(db)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError):
        patch.setattr(Lease, "save", fail_once_sent)
        await capped(db, model).ask("hi")
    assert (await store.balance(CAP, "acme")).left_usd < Decimal("0.03")
    monkeypatch.setattr("tallyloop.store.accounting.spending._KEPT_FOR_MS", -1)
    assert (await store.balance(CAP, "acme")).left_usd > Decimal("0.99")
    assert (await capped(db, at_once(max_output_tokens=13_000)).ask("hi")).stop == "end_turn"


CRASH = """
import os, sys
from tallyloop import Limits, Price, Session, SpendingCap
from tallyloop.testing import ScriptedModel

model = ScriptedModel(lambda _: os._exit(9), price=Price(input=15, output=75))
model.max_output_tokens = 13_000
limits = Limits(caps=[SpendingCap("customer", usd=1)])
Session(model, store=sys.argv[1], labels={"customer": "acme"}, limits=limits).ask_sync("hi")
"""


async def test_a_dead_writers_calls_cost_only_their_estimates(any_db):
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", CRASH, any_db]).returncode == 9
    store = open_store(any_db)
    estimates = sum(row.cost_usd for row in await store.calls())
    before = await store.balance(CAP, "acme")
    assert 0 < before.spent_usd == estimates < Decimal("0.01") and before.reserved_usd == 0

    outcome = await capped(any_db, at_once(max_output_tokens=13_000)).ask("hi")
    after = await store.balance(CAP, "acme")
    assert outcome.stop == "end_turn" and after.spent_usd == estimates + outcome.totals.cost_usd
    for info in await store.sessions():
        async with Session(None, id=info.id, store=store):
            pass
    assert await store.balance(CAP, "acme") == after
    assert not (await audit(store)).findings


async def test_a_writer_that_was_taken_for_dead_cannot_spend_what_was_given_away(db, monkeypatch):
    async with nearly_all_set_aside(db) as (_, frozen):
        with monkeypatch.context() as patch:
            patch.setattr("tallyloop.store.engine.Engine.is_held", lambda *_: False)
            patch.setattr("tallyloop.store.accounting.spending._KEPT_FOR_MS", -1)
            assert (await capped(db, at_once()).ask("hi")).stop == "end_turn"
    with pytest.raises(CheckpointError, match="taken over"):
        await frozen


@pytest.mark.parametrize("by", ["task", "token"])
async def test_a_cancellation_leaves_no_reservation_behind(any_db, monkeypatch, by):
    reserve, token = Lease.reserve, CancelToken()

    async def reserve_and_cancel(self, *arguments):
        shortfall = await reserve(self, *arguments)
        if shortfall is None:
            (task if by == "task" else token).cancel()
            await asyncio.sleep(0)
        return shortfall

    monkeypatch.setattr(Lease, "reserve", reserve_and_cancel)
    async with capped(any_db, at_once()) as session:
        task = asyncio.create_task(session.ask("hi", token))
        with pytest.raises((asyncio.CancelledError, Cancelled)):
            await task
        await session.calls()  # A session's reads come after its writes.
        assert (await session.store.balance(CAP, "acme")).left_usd == 1


async def test_a_wait_for_room_has_an_event_and_an_end(db, monkeypatch):
    monkeypatch.setattr(admission, "_LONGEST_WAIT_FOR_A_CAP", 0.1)
    heard, model = Events(), at_once()
    session = capped(db, model, sink=heard)
    async with nearly_all_set_aside(db):
        outcome = await session.ask("hi")
    assert outcome.limit == (
        "other calls have had the rest of the spending cap for customer 'acme' set aside for 0.1 s"
    )
    assert [event.reason for event in heard.of(RequestDelayed)] == ["budget"]
    assert not model.requests and (await session.resume()).text == "ok"


async def test_a_waiting_call_goes_ahead_when_the_room_is_given_back(db):
    heard = Events()
    async with nearly_all_set_aside(db):
        waiting = asyncio.create_task(capped(db, at_once(), sink=heard).ask("hi"))
        await until(lambda: heard.of(RequestDelayed))
    assert (await waiting).text == "ok"


async def test_a_balance_has_what_is_spent_set_aside_and_left(any_db):
    store = open_store(any_db)
    assert (await store.balance(CAP, "acme")).left_usd == 1 and not await store.exists()
    uncapped = at_once(Reply("a", usage=Usage(1000, 0)))
    await Session(uncapped, store=store, labels={"customer": "acme"}).ask("hi")
    assert (await store.balance(CAP, "acme")).spent_usd == Decimal("0.015")
    async with nearly_all_set_aside(store):
        balance = await store.balance(CAP, "acme")
        assert (await store.balance(CAP, "other")).left_usd == 1
    assert balance.spent_usd == Decimal("0.015") and balance.reserved_usd > Decimal("0.975")
    assert balance.spent_usd + balance.reserved_usd + balance.left_usd == 1
    assert balance.since.day == balance.until.day == 1
    assert (await store.balance(SpendingCap("customer", usd=0), "acme")).left_usd == 0
    with pytest.raises(ConfigError, match="SpendingCap"):
        await store.balance("customer", "acme")
