"""Reservations against spending caps, as the store keeps them."""

import asyncio
import subprocess
import sys

import pytest
from store_rig import CAP, Writer

from tallyloop import LeaseLost, open_store
from tallyloop.core.spending import Allowance, Shortfall


@pytest.fixture
async def writer(any_db):
    made = []

    async def make(session, **options):
        made.append(await Writer.of(open_store(any_db), session, **options))
        return made[-1]

    yield make
    for each in made:
        await each.release()


async def test_only_closed_calls_with_the_label_and_in_the_period_count(writer):
    w = await writer("s")
    for total in (11, 22):  # before the cap's first use, then after it
        await w.spend(1, at=1000)
        await w.spend(10, at=1999, labels={"user": "u", "team": "a"})
        for other in ({"at": 999}, {"at": 2000}, {"labels": {}}, {"labels": {"team": "b"}}):
            await w.spend(500, **other)
        await w.spend(None)
        assert await w.reserve("c", 101 - total, [CAP]) == Shortfall(CAP, total, passing=False)
        assert await w.reserve("c", 100 - total, [CAP]) is None
    other = Allowance("team", "b", 1000, 2000, 1000)
    assert await w.reserve("c", 1, [CAP, other]) == Shortfall(other, 1000, passing=False)


async def test_a_reservation_holds_room_until_its_row_closes(writer):
    first, second = await writer("first"), await writer("second")
    assert await first.reserve("replaced", 90, [CAP]) is None
    assert await first.reserve("c", 60, [CAP]) is None
    assert await second.reserve("d", 41, [CAP]) == Shortfall(CAP, 0, passing=True)
    await first.open("c")
    assert await second.reserve("d", 41, [CAP]) == Shortfall(CAP, 0, passing=True)
    await first.close("c", 5)
    assert await second.reserve("d", 96, [CAP]) == Shortfall(CAP, 5, passing=False)
    assert await second.reserve("d", 95, [CAP]) is None


async def test_a_refusal_sets_nothing_aside(writer):
    first, second = await writer("first"), await writer("second")
    assert await first.reserve("c", 60, [CAP, Allowance("user", "u", 0, 5000, 1)])
    assert await second.reserve("d", 100, [CAP]) is None


async def test_a_lost_holders_reservation_counts_only_while_its_row_is_open(writer):
    unsent, sent, other = await writer("unsent"), await writer("sent"), await writer("other")
    assert await unsent.reserve("u", 30, [CAP]) is await sent.reserve("c", 60, [CAP]) is None
    await sent.open("c")
    await unsent.release()
    await sent.release()
    assert await other.reserve("d", 41, [CAP]) == Shortfall(CAP, 60, passing=False)
    assert await other.reserve("d", 100, [Allowance("team", "a", 2000, 3000, 100)]) is None
    await (await writer("sent", seq=1)).close("c", 7)
    assert await other.reserve("d", 94, [CAP]) == Shortfall(CAP, 7, passing=False)
    with pytest.raises(LeaseLost):
        await sent.reserve("e", 1, [CAP])


def test_b2_processes_that_race_never_get_the_same_room(any_db):
    program = """
import asyncio, os, sys
from tallyloop import open_store
from tallyloop.core.spending import Allowance

async def main():
    leases = [await open_store(sys.argv[1]).acquire(f"{os.getpid()}-{n}") for n in range(10)]
    print(flush=True)
    input()
    cap = Allowance("team", "a", 0, 1, 17)
    answers = await asyncio.gather(*(lease.reserve("c", 1, [cap]) for lease in leases))
    print(answers.count(None), flush=True)
    input()

asyncio.run(main())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    racers = [subprocess.Popen([sys.executable, "-c", program, any_db], **pipes) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
    granted = sum(int(racer.stdout.readline()) for racer in racers)
    for racer in racers:
        racer.communicate(b"\n")
    assert granted == 17


async def test_a_sessions_calls_and_totals_include_its_descendants(writer, any_db):
    family = {"top": None, "child": "top", "grandchild": "child", "stranger": None}
    for place, (session, parent) in enumerate(family.items()):
        await (await writer(session, parent=parent)).spend(10**place, at=place)
    store = open_store(any_db)
    assert [row.session for row in await store.calls("top")] == ["top", "child", "grandchild"]
    assert [row.session for row in await store.calls("child", own=True)] == ["child"]
    assert [(await store.totals("child", own=own)).cost for own in (False, True)] == [110, 10]
    assert {info.id: (info.parent, info.totals.cost) for info in await store.sessions()} == {
        "top": (None, 111),
        "child": ("top", 110),
        "grandchild": ("child", 100),
        "stranger": (None, 1000),
    }
    roots = await store.read(
        lambda c: c.execute("SELECT root FROM sessions ORDER BY key").fetchall()
    )
    assert roots == [("top",), ("top",), ("top",), ("stranger",)]


async def test_a_long_read_sees_one_snapshot_and_holds_up_no_writer(writer, any_db):
    w, loop, name = await writer("s"), asyncio.get_running_loop(), 'a "b".c[0]?%'
    await w.spend(1, labels={name: "é"})
    await w.spend(1, labels={})

    def query(c):
        sql = f"SELECT {c.label()}, sum(cost) FROM ledger GROUP BY 1 ORDER BY 1 NULLS LAST"
        before = list(c.execute(sql, (name,)))
        asyncio.run_coroutine_threadsafe(w.spend(5), loop).result(20)
        return before, list(c.execute(sql, (name,)))

    assert await open_store(any_db).read(query) == ([("é", 1), (None, 1)],) * 2
