"""Decisions that the command is given while a runner holds the session."""

import asyncio
from functools import partial

import pytest
from decision_rig import run_in_process

from tallyloop import Runner, Session, SessionBusy, subagent, tool
from tallyloop.store import Store
from tallyloop.testing import Reply, ScriptedModel, call


class Till:
    """An agent whose `count` runs until `counted` is set.

    Attributes:
        counting: Is set once `count` has begun.
        paid: The amounts that `pay` has paid.
    """

    def __init__(self, *replies, count_needs_approval=False):
        self.counting, self.counted = asyncio.Event(), asyncio.Event()
        self.paid = []

        @tool(approval=count_needs_approval)
        async def count() -> str:
            self.counting.set()
            await self.counted.wait()
            return "counted"

        @tool(approval=True)
        async def pay(cents: int) -> str:
            self.paid.append(cents)
            return "paid"

        @tool(client=True)
        async def locate() -> str: ...

        self.tools = [count, pay, locate]
        self.make = partial(Session, ScriptedModel(list(replies)), tools=self.tools)

    def finish_counting_once_a_rival_is_refused(self, monkeypatch):
        loop, acquire = asyncio.get_running_loop(), Store.acquire

        async def acquire_and_tell(*arguments, **keywords):
            try:
                return await acquire(*arguments, **keywords)
            except SessionBusy:
                loop.call_soon_threadsafe(self.counted.set)
                raise

        monkeypatch.setattr(Store, "acquire", acquire_and_tell)


@pytest.fixture(autouse=True)
def quick_sweeps(monkeypatch):
    monkeypatch.setattr("tallyloop.runner.runner.SWEEP_SECONDS", 0.1)


@pytest.mark.parametrize("flag", ["", "--no-resume"])
async def test_a_decision_waits_for_a_call_that_was_approved_earlier(db, monkeypatch, flag):
    till = Till(Reply(calls=[call("count"), call("locate")]), "Done.", count_needs_approval=True)
    async with Runner(till.make, store=db) as runner:
        sent = await runner.wait(await runner.submit("Go.", session="s"))
        await runner.approve("s")
        await till.counting.wait()
        (locate,) = await runner.store.pending("s")
        till.finish_counting_once_a_rival_is_refused(monkeypatch)
        await run_in_process(f"tallyloop supply s {locate.id} Oslo --db {db} {flag}")
        assert (await runner.wait(sent)).outcome.text == "Done."


async def test_a_decision_that_only_records_does_not_wait_for_calls_to_come(db, monkeypatch):
    till = Till(call("count"), call("pay", cents=1), "Done.")
    async with Runner(till.make, store=db) as runner:
        sent = await runner.submit("Go.", session="s")
        await till.counting.wait()
        till.finish_counting_once_a_rival_is_refused(monkeypatch)
        said = await run_in_process(f"tallyloop approve s --all --db {db} --no-resume", code=1)
        assert "is busy" in said
        assert (await runner.wait(sent)).status == "paused"
    assert till.paid == []


@pytest.mark.parametrize("words", ["approve", "approve --all", "approve --set cents=2", "deny"])
async def test_a_decision_that_has_waited_leaves_a_later_call_alone(db, monkeypatch, words):
    till = Till(call("count"), call("pay", cents=1), "Done.")
    async with Runner(till.make, store=db) as runner:
        await runner.submit("Go.", session="s")
        await till.counting.wait()
        till.finish_counting_once_a_rival_is_refused(monkeypatch)
        assert "Name those" in await run_in_process(f"tallyloop {words} s --db {db}", code=2)
        assert len(await runner.store.pending("s")) == 1
    assert till.paid == []


async def test_a_denial_that_has_waited_leaves_a_later_client_call_alone(db, monkeypatch):
    till = Till(call("count"), call("locate"), "Done.")
    async with Runner(till.make, store=db) as runner:
        await runner.submit("Go.", session="s")
        await till.counting.wait()
        till.finish_counting_once_a_rival_is_refused(monkeypatch)
        assert "Name those" in await run_in_process(f"tallyloop deny s --db {db}", code=2)
        assert not await runner.store.decisions("s")


@pytest.mark.parametrize("flag", ["", "--no-resume"])
async def test_a_decision_that_has_waited_leaves_a_sub_agents_call_alone(db, monkeypatch, flag):
    till = Till(count_needs_approval=True)
    replies = [call("count"), call("pay", cents=99_999), "Paid."]
    clerk = subagent(ScriptedModel(replies), name="clerk", description="Pays.", tools=till.tools)
    model = ScriptedModel([Reply(calls=[call("clerk", task="Go."), call("pay", cents=1)]), "Done."])
    async with Runner(partial(Session, model, tools=[clerk, *till.tools]), store=db) as runner:
        await runner.wait(await runner.submit("Go.", session="s"))
        (count,) = [each for each in await runner.store.pending("s") if each.call.name == "count"]
        await runner.approve("s", count.id)
        await till.counting.wait()
        till.finish_counting_once_a_rival_is_refused(monkeypatch)
        said = await run_in_process(f"tallyloop approve s --all --db {db} {flag}", code=2)
        assert "99999" in said
        assert len(await runner.store.pending("s")) == 2
    assert till.paid == []
