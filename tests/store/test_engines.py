"""What holds for every store, on SQLite and on a real PostgreSQL alike."""

import asyncio
import subprocess
import sys

import pytest
from store_rig import ODD, Holder, execute
from support import Events, ask, counting, echo, make_agent, statuses

from tallyloop import (
    LeaseLost,
    Session,
    SessionBusy,
    StoreError,
    UnknownSession,
    open_store,
)
from tallyloop.store.auditing.audit import audit
from tallyloop.testing import ScriptedModel, call


async def test_the_journal_folds_to_the_state_and_the_ledger_matches_it(any_db):
    events, model = Events(), ScriptedModel([call("echo"), "done"])
    session = Session(model, tools=[echo], store=any_db, sink=events, labels={"é?": "%s"})
    await session.ask("go")
    assert await session.store.state(session.id) == session.agent.state
    assert await session.store.calls() == events.rows
    entries = await session.store.entries(session.id)
    assert [entry.seq for entry in entries] == list(range(1, len(entries) + 1))
    assert len({entry.id for entry in entries}) == len(entries)
    [info] = await session.store.sessions()
    assert (info.title, info.held, info.totals) == ("go", False, session.agent.state.run.totals)
    assert type(info.totals.usage.input_tokens) is int
    assert (await audit(any_db)).ok


async def test_e8_nul_lone_surrogates_and_large_results_come_back_as_they_were(any_db):
    def dump(text: str) -> str:
        return text * 100_000

    name, model = "s '\"?%s 😀", ScriptedModel([call("dump", text=ODD), ODD])
    async with Session(model, tools=[dump], store=any_db, id=name) as session:
        await session.remember({ODD: ODD})
        await session.ask(ODD)
    history = (await session.store.state(name)).history
    assert history == session.history
    assert [message.text for message in history] == [ODD, "", ODD * 100_000, ODD]
    assert await session.store.options(name) == {ODD: ODD}
    assert (await audit(any_db)).ok


async def test_saving_twice_is_harmless_and_a_gap_is_refused(any_db):
    agent = make_agent([*[call("echo")] * 12, "done"])
    await ask(agent)
    entries, store = list(agent.disk.entries.values()), open_store(any_db)
    lease = await store.acquire("s")
    with pytest.raises(StoreError, match="never saved"):
        await lease.save(agent.state, entries[1:])
    for part in (entries[:5], entries, entries[:5], entries):
        await lease.save(agent.state, part)
    await lease.release()
    assert await store.entries("s") == entries
    assert [row.status for row in await store.calls()] == ["ok"] * 13
    assert [info.title for info in await store.sessions(search="done")] == ["go"]


async def test_every_write_of_a_writer_that_lost_its_lease_is_refused(any_db):
    agent = make_agent([])
    await agent.append_input("go")
    store = open_store(any_db)
    lease = await store.acquire("s")
    execute(any_db, "UPDATE sessions SET lease = '2.taken'")
    for write in (
        lease.save(agent.state, list(agent.disk.entries.values())),
        lease.save(agent.state, []),
        lease.remember({"a": 1}),
        lease.reserve("c", 1, []),
    ):
        with pytest.raises(LeaseLost):
            await write
    await lease.release()
    assert execute(any_db, "SELECT seq, options, lease FROM sessions") == [(0, "{}", "2.taken")]


async def test_releasing_a_lease_twice_frees_no_other(any_db):
    store = open_store(any_db)
    first, second = await store.acquire("a"), await store.acquire("b")
    await first.release()
    await first.release()
    assert {info.id: info.held for info in await store.sessions()} == {"a": False, "b": True}
    assert await store.read(lambda db: [store.is_held(db, s) for s in "abc"]) == [0, 1, 0]
    with pytest.raises(SessionBusy):
        await store.acquire("b")
    await second.release()


async def test_a_cancelled_acquire_holds_nothing(any_db):
    store = open_store(any_db)
    taking = asyncio.create_task(store.acquire("s"))
    await asyncio.sleep(0)
    taking.cancel()
    await asyncio.wait([taking])
    assert execute(any_db, "SELECT id, holder FROM sessions") == [("s", None)]


async def test_reading_a_missing_store_creates_nothing(any_db):
    store = open_store(any_db)
    assert (await store.calls(), await store.sessions()) == ([], [])
    with pytest.raises(UnknownSession, match="no session s"):
        await store.state("s")
    with pytest.raises(StoreError, match="no store at"):
        await audit(store)
    assert not await store.exists()


async def test_a_read_cannot_write(any_db):
    await Session(ScriptedModel(["done"]), store=any_db).ask("go")
    with pytest.raises(StoreError, match="read-?only"):
        await open_store(any_db).read(lambda db: db.execute("DELETE FROM ledger"))
    assert len(await open_store(any_db).calls()) == 1


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        ("DELETE FROM journal WHERE seq = 3", "journal"),
        ("UPDATE journal SET record = '{' WHERE seq = 3", "unreadable"),
        ("UPDATE ledger SET cost = 1", "ledger"),
        ("DELETE FROM sessions", "orphan"),
    ],
)
async def test_audit_finds_damage(any_db, damage, kind):
    await Session(ScriptedModel(["done"]), store=any_db).ask("go")
    execute(any_db, damage)
    assert {finding.kind for finding in (await audit(any_db)).findings} == {kind}


CROWD = """
import asyncio, sys
from tallyloop import Session, SessionBusy
from tallyloop.testing import ScriptedModel

async def insist(session):
    while True:
        try:
            return await session.ask("go")
        except SessionBusy:
            await asyncio.sleep(0.001)

async def main():
    ids = [None] * 15 + ["shared"] * 5
    sessions = [Session(ScriptedModel(["done"]), store=sys.argv[1], id=id) for id in ids]
    print(flush=True)
    input()
    await asyncio.gather(*map(insist, sessions))

asyncio.run(main())
"""


async def test_many_processes_create_one_store_at_once_and_take_turns_at_a_session(any_db):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    writers = [subprocess.Popen([sys.executable, "-c", CROWD, any_db], **pipes) for _ in range(4)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
    for writer in writers:
        with writer:
            assert writer.wait() == 0
    report = await audit(any_db)
    assert (report.findings, report.sessions, report.calls) == ((), 61, 80)


async def test_e6_a_holder_keeps_its_session_until_it_dies_and_no_longer(any_db):
    log = []
    session = Session(ScriptedModel(["done"]), tools=[counting(log, "pay")], store=any_db, id="s")
    with Holder(any_db) as holder, pytest.raises(SessionBusy, match=f"process {holder.pid} "):
        await session.resume()
    assert ((await session.resume()).text, log) == ("done", [])
    assert statuses(session.history) == ["unknown"]
