"""The running total of reservations, with which a cap admits a call without reading them."""

import asyncio
import random
import subprocess
import sys
from contextlib import contextmanager
from decimal import Decimal

import pytest
from store_rig import CAP, Writer, execute

from tallyloop import SpendingCap, open_store
from tallyloop.core.spending import Allowance, Shortfall
from tallyloop.store.accounting import reserved_totals, spending
from tallyloop.store.schema import NEVER

TOTALS = f"spending WHERE until = {NEVER}"
MANY = 4


@pytest.fixture
async def writer(any_db):
    made = []

    async def make(session, **options):
        made.append(await Writer.of(open_store(any_db), session, **options))
        return made[-1]

    yield make
    for each in made:
        await each.release()


@pytest.fixture
def scans(monkeypatch):
    """Grows each time that all of a value's reservations are read. A review of `MANY` lasts."""
    seen = []

    def counted(function):
        def count(*arguments, **options):
            seen.append(function.__name__)
            return function(*arguments, **options)

        return count

    monkeypatch.setattr(spending, "_reservations", counted(spending._reservations))
    monkeypatch.setattr(reserved_totals, "recount", counted(reserved_totals.recount))
    monkeypatch.setattr(spending, "_FEWEST_FOR_REUSE", MANY)
    monkeypatch.setattr(spending, "_REUSE_SECONDS_PER_RESERVATION", 3600)
    monkeypatch.setattr(spending, "_LONGEST_REUSE_SECONDS", 3600)
    return seen


def totals(location):
    """Return what is reserved under each value, having checked that the stored total agrees."""
    query = "SELECT value, sum(cost) FROM {} GROUP BY value HAVING sum(cost) != 0"
    reserved = dict(execute(location, query.format("reservations")))
    assert dict(execute(location, query.format(TOTALS))) == reserved
    return reserved


async def crowd(writer, cost):
    writers = [await writer(f"crowd-{number}") for number in range(MANY)]
    for each in writers:
        assert await each.reserve(each.session, cost, [CAP]) is None
    return writers


async def test_a_call_that_fits_reads_no_other_reservation(writer, any_db, scans):
    await crowd(writer, 10)
    scans.clear()
    caller = await writer("caller")
    for number in range(20):
        assert await caller.reserve(f"c{number}", 40, [CAP]) is None
        await caller.open(f"c{number}")
        await caller.close(f"c{number}", 1)
    assert scans == []
    assert totals(any_db) == {"a": 40}
    assert len(execute(any_db, f"SELECT 1 FROM {TOTALS}")) <= 10


async def test_the_total_follows_a_dead_writers_reservations(writer, any_db, monkeypatch):
    monkeypatch.setattr(spending, "_KEPT_FOR_MS", -1)
    unsent, sent, other = await writer("unsent"), await writer("sent"), await writer("other")
    caps = [CAP, Allowance("user", "u", 1000, 2000, 100)]
    assert await unsent.reserve("u", 30, caps) is await sent.reserve("c", 60, caps) is None
    await sent.open("c")
    await unsent.release()
    await sent.release()
    assert await other.reserve("d", 99, [CAP]) is None
    assert totals(any_db) == {"a": 100, "u": 1}


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM spending",
        f"DELETE FROM {TOTALS} AND since = 0",
        f"DELETE FROM {TOTALS} AND since > 0",
        f"UPDATE spending SET cost = 1000 WHERE until = {NEVER}",
        f"UPDATE spending SET cost = -1000 WHERE until = {NEVER}",
    ],
    ids=["all deleted", "main row deleted", "refunds deleted", "too high", "negative"],
)
async def test_a_damaged_total_neither_passes_the_cap_nor_locks_out(writer, any_db, damage):
    first, second = await writer("first"), await writer("second")
    assert await first.reserve("replaced", 30, [CAP]) is await first.reserve("c", 60, [CAP]) is None
    execute(any_db, damage)
    assert await second.reserve("d", 41, [CAP]) == Shortfall(CAP, 0, passing=True)
    execute(any_db, damage)
    assert await second.reserve("d", 40, [CAP]) is None
    assert totals(any_db) == {"a": 100}


async def test_calls_that_wait_share_one_review_and_see_room_at_once(writer, scans):
    running = await crowd(writer, 25)
    waiting = [await writer(f"waiting-{number}") for number in range(3)]
    scans.clear()
    for each in waiting * 2:
        assert await each.reserve("w", 20, [CAP]) == Shortfall(CAP, 0, passing=True)
    assert scans.count("_reservations") == 1
    await running[0].lease.release_unused()
    assert await waiting[0].reserve("w", 20, [CAP]) is None
    # A session's own earlier reservation is not in its way.
    assert await waiting[0].reserve("again", 25, [CAP]) is None


async def test_a_review_is_not_reused_for_ever(writer, scans, monkeypatch):
    monkeypatch.setattr(spending, "_LONGEST_REUSE_SECONDS", 0)
    running, waiting = await crowd(writer, 25), await writer("waiting")
    assert await waiting.reserve("w", 20, [CAP]) == Shortfall(CAP, 0, passing=True)
    await running[0].release()
    assert await waiting.reserve("w", 20, [CAP]) is None


async def test_a_reused_review_gives_the_same_answers_about_calls_left_open(writer, scans):
    this_period, last_period, *_ = await crowd(writer, 20)
    for each, at in ((this_period, 1500), (last_period, 999)):
        await each.open(each.session, at=at)
        await each.release()
    waiting = await writer("waiting")
    for _ in range(2):
        assert await waiting.reserve("w", 81, [CAP]) == Shortfall(CAP, 20, passing=False)
    assert await waiting.reserve("w", 40, [CAP]) is None


async def test_a_reused_review_does_not_refuse_a_call_for_money_that_has_come_back(writer, scans):
    await crowd(writer, 10)
    crashed, waiting = await writer("crashed"), await writer("waiting")
    assert await crashed.reserve("c", 60, [CAP]) is None
    await crashed.open("c")
    await crashed.release()
    assert await waiting.reserve("w", 70, [CAP]) == Shortfall(CAP, 60, passing=False)
    await (await writer("crashed", seq=1)).close("c", 1)
    assert await waiting.reserve("w", 70, [CAP]) == Shortfall(CAP, 1, passing=True)


@pytest.mark.parametrize("any_db", ["postgres", "pooled"], indirect=True)
async def test_a_call_that_ends_makes_no_other_wait_for_the_total(writer, any_db):
    """Writers that waited for the totals of two labels, in different orders, would deadlock."""
    first, second = await writer("first"), await writer("second")
    assert await first.reserve("c", 60, [CAP]) is await second.reserve("d", 30, [CAP]) is None

    def end_both_calls(db, key):
        db.execute("DELETE FROM reservations WHERE session = ?", (key,))
        execute(
            any_db,
            "SET lock_timeout = '5s'",
            "DELETE FROM reservations WHERE call = 'd'",
            "INSERT INTO reservations VALUES (0, 'team', 'a', '', 'e', 7)",
            "RESET lock_timeout",
        )

    await first.lease.transact(end_both_calls)
    assert totals(any_db) == {"a": 7}


async def test_the_totals_stay_right_while_writers_race_under_two_caps(writer, any_db):
    caps = [Allowance("team", "a", 1000, 2000, 150), Allowance("user", "u", 1000, 2000, 150)]

    async def work(each):
        for number in range(10):
            call = f"{each.session}-{number}"
            if await each.reserve(call, 25, random.sample(caps, 2)) is None and number < 9:
                await each.open(call, labels={"team": "a", "user": "u"})
                await each.close(call, 1)

    await asyncio.gather(*[work(await writer(f"s{number}")) for number in range(8)])
    reserved = totals(any_db)
    assert reserved["a"] == reserved["u"] <= 150


RELEASED_WRITER = """
import asyncio, sys
from tallyloop import Limits, Price, Session, SpendingCap, open_store
from tallyloop.core.spending import Allowance
from tallyloop.testing import ScriptedModel

async def main():
    assert sys.modules["tallyloop"].__file__.startswith(sys.argv[2])
    model = ScriptedModel(lambda _: "ok", price=Price(input=1, output=1))
    limits = Limits(caps=[SpendingCap("team", usd=1)])
    options = {"store": sys.argv[1], "labels": {"team": "a"}, "limits": limits}
    lease = await open_store(sys.argv[1]).acquire("reserving")
    async with Session(model, **options) as session:
        while line := sys.stdin.readline().strip():
            if line == "ask":
                assert (await session.ask("hi")).text == "ok"
            else:
                cap = Allowance("team", "a", 1000, 2000, 100)
                assert await lease.reserve("c", int(line), [cap]) is None
            print("done", flush=True)

asyncio.run(main())
"""


@contextmanager
def released_writer(location, source):
    """Give a function that has a process of the format 1 release reserve a cost, or "ask"."""
    program = f"import sys; sys.path.insert(0, {str(source)!r})\n{RELEASED_WRITER}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program, location, source], **pipes) as process:

        def tell(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        yield tell


@pytest.mark.parametrize("any_db", ["sqlite", "postgres"], indirect=True)
async def test_the_total_counts_what_a_released_process_reserves(writer, any_db, release_source):
    with released_writer(any_db, release_source) as tell:
        tell(60)
        balance = await open_store(any_db).balance(SpendingCap("team", usd=1), "a")
        assert balance.reserved_usd == Decimal("60e-10")
        assert await open_store(any_db).read(lambda db: db.format) == 1

        ours = await writer("ours")
        assert totals(any_db) == {"a": 60}
        tell(70)
        tell("ask")  # This also clears away the totals of periods that are over.
        assert totals(any_db) == {"a": 70}
        assert await ours.reserve("d", 31, [CAP]) == Shortfall(CAP, 0, passing=True)
        assert await ours.reserve("d", 30, [CAP]) is None
