"""Copying sessions between stores, and erasing what was said in them."""

import os
import secrets
import sqlite3
from contextlib import closing

import pytest
from postgres import connect
from store_rig import CAP, FORMATS, ODD, Writer, execute, on_disk, restored
from support import NO_WAIT, counting, echo, tallyloop, tallyloop_json

from tallyloop import (
    ConfigError,
    ModelError,
    Session,
    SessionBusy,
    StateError,
    StoreError,
    UnknownSession,
    audit,
    copy,
    forget,
    open_store,
    subagent,
    tool,
)
from tallyloop.core.spending import Shortfall
from tallyloop.store.maintenance import copying
from tallyloop.testing import ScriptedModel, call


async def converse(location, name, words="go", parent=None):
    if parent:
        await (await open_store(location).acquire(name, parent=parent)).release()
    model = ScriptedModel([ModelError("busy"), call("echo", text=words), words])
    options = {"tools": [echo], "labels": {"team": "a"}, "retry_policy": NO_WAIT}
    async with Session(model, store=location, id=name, system=words, **options) as session:
        await session.remember({"note": words})
        await session.ask(words)
    return session


async def contents(location):
    """Every column of every table that a copy carries, and what the public readers make of them."""
    store = open_store(location)

    with restored(FORMATS[-1]) as dump:  # PostgreSQL has `rowid` among them as well.
        columns = ", ".join(column[1] for column in dump.execute("PRAGMA table_info(ledger)"))

    def tables(db):
        return (
            [row[1:] for row in db.execute("SELECT * FROM sessions ORDER BY id")],
            [row[1:] for row in db.execute("SELECT * FROM journal ORDER BY id")],
            db.execute(f"SELECT {columns} FROM ledger ORDER BY id").fetchall(),
        )

    histories = {info.id: (await store.state(info.id)).history for info in await store.sessions()}
    return await store.read(tables), await store.calls(), histories


async def test_a_store_copied_to_postgres_and_back_is_identical(db, pg_url, tmp_path):
    with restored(FORMATS[-1], db):
        pass
    await converse(db, "odd", ODD)
    await converse(db, "child", "x" * 2_000_000, parent="odd")
    await (await open_store(db).acquire("empty")).release()
    there, back = await copy(db, pg_url), await copy(pg_url, returned := tmp_path / "back.db")
    assert await contents(db) == await contents(pg_url) == await contents(returned)
    report = await audit(db)
    assert report.ok and report == await audit(pg_url) == await audit(returned)
    assert there == back and there.ok
    assert (there.copied, there.records, there.calls) == (
        report.sessions,
        report.records,
        report.calls,
    )


async def test_an_interrupted_copy_leaves_whole_sessions_and_can_be_run_again(
    any_db, tmp_path, monkeypatch
):
    for name in "abc":
        await converse(source := tmp_path / "source.db", name)
    write = copying._write

    def failing(engine, plan, db):
        written = write(engine, plan, db)
        if plan.root == "b":
            raise StoreError("interrupted")
        return written

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="interrupted"):
        patch.setattr(copying, "_write", failing)
        await copy(source, any_db)
    assert ((report := await audit(any_db)).ok, report.sessions) == (True, 1)
    again = await copy(source, any_db)
    assert (again.copied, again.unchanged, again.calls) == (2, 1, 6)
    assert await contents(source) == await contents(any_db)


async def test_a_second_copy_sends_only_what_is_new_in_either_direction(any_db, tmp_path):
    async with Session(
        ScriptedModel([ModelError("no", retryable=False)]), store=any_db, id="s"
    ) as s:
        with pytest.raises(ModelError):
            await s.ask("go")
        report = await copy(any_db, other := tmp_path / "other.db")
    assert report.running == ("s",)
    before = len(await open_store(other).entries("s"))
    await Session(ScriptedModel(["done"]), store=other, id="s").resume()
    behind, ahead = await copy(any_db, other), await copy(other, any_db)
    assert (behind.ok, behind.unchanged, behind.records) == (True, 1, 0)
    assert ahead.records == len(await open_store(other).entries("s")) - before
    assert await contents(other) == await contents(any_db)


async def test_a_copy_overwrites_nothing_and_brings_nothing_forgotten_back(any_db, tmp_path):
    source = tmp_path / "source.db"
    for name in ("longer", "shorter", "erased there", "erased here", "busy"):
        await converse(source, name)
    await copy(source, any_db)
    for location, name in [(source, "longer"), (any_db, "shorter")] * 2 + [(source, "busy")]:
        await converse(location, name)
    for location, name in [(any_db, "longer"), (source, "shorter"), (source, "new")]:
        await converse(location, name)
    await forget(any_db, "erased there")
    await forget(source, "erased here")
    async with Session(ScriptedModel([]), store=any_db, id="busy"):
        before = (await contents(any_db))[2]
        report = await copy(source, any_db)
    reasons = {
        "longer": "different history",
        "shorter": "different history",
        "erased there": "forgotten in the target",
        "erased here": "forgotten in the source",
        "busy": "is busy",
    }
    assert report.refused.keys() == reasons.keys()
    assert all(words in report.refused[name] for name, words in reasons.items())
    after = (await contents(any_db))[2]
    assert after.pop("new") and after == before and (await audit(any_db)).ok


async def test_a_named_session_is_copied_with_its_family_and_counts_against_caps(any_db, tmp_path):
    source, here = open_store(tmp_path / "source.db"), await Writer.of(open_store(any_db), "here")
    assert await here.reserve("c", 100, [CAP]) is None
    for name, parent in (("top", None), ("child", "top"), ("stranger", None)):
        await (writer := await Writer.of(source, name, parent=parent)).spend(3)
        await writer.release()
    for _ in range(2):
        await copy(source, any_db, "child")
        assert await here.reserve("c", 100, [CAP]) == Shortfall(CAP, 6, passing=False)
    await here.release()


async def test_a_copy_from_nowhere_or_onto_itself_is_refused(any_db, tmp_path):
    with pytest.raises(StoreError, match="no store at"):
        await copy(any_db, target := tmp_path / "target.db")
    await converse(any_db, "s")
    with pytest.raises(ConfigError, match="two stores"):
        await copy(any_db, any_db)
    with pytest.raises(UnknownSession):
        await copy(any_db, target, "typo")
    execute(any_db, "DELETE FROM journal WHERE seq = 2")
    assert "damaged" in (await copy(any_db, target)).refused["s"]
    assert not target.exists()


async def test_a8_forgetting_erases_a_familys_bytes_and_keeps_its_rows(any_db, request):
    secret, kept = secrets.token_hex(8), secrets.token_hex(8)
    async with open_store(any_db) as store:  # so that a write-ahead log stays
        for _ in range(3):
            await converse(any_db, "top", secret)
            await converse(any_db, "other", kept)
            await converse(any_db, "child", f"{secret} {secrets.token_hex(5000)}", parent="top")
        execute(any_db, "ANALYZE journal", "ANALYZE sessions")
        rows, other = await store.calls(), await store.entries("other")
        assert secret.encode() in on_disk(any_db, request)
        report = await forget(any_db, "top")
        left = on_disk(any_db, request)
    assert secret.encode() not in left and kept.encode() in left
    assert (report.sessions, report.calls, report.remains) == (("child", "top"), 18, None)
    assert (await store.calls(), await store.entries("other")) == (rows, other)
    assert (await store.entries("child"), await store.options("child")) == ([], {})
    assert (await audit(any_db)).ok
    execute(any_db, f"DELETE FROM ledger WHERE id = '{rows[0].id}'")
    assert [(f.kind, f.session) for f in (await audit(any_db)).findings] == [("ledger", "top")]


async def test_a_forgotten_session_starts_afresh_even_in_a_process_that_knew_it(any_db):
    session = Session(model := ScriptedModel(["one", "two"]), store=any_db, id="s")
    await session.ask("secret")
    await forget(any_db, "s", rewrite=False)
    await session.ask("anew")
    assert [message.text for message in model.requests[1].messages] == ["anew"]
    assert (await audit(any_db)).ok and len(await session.calls()) == 2
    assert (await forget(any_db, "s")).calls == 2 and (await audit(any_db)).ok


async def test_forgetting_closes_a_call_that_a_crash_left_open(any_db):
    crashed, other = [await Writer.of(open_store(any_db), name) for name in ("crashed", "other")]
    assert await crashed.reserve("c", 60, [CAP]) is None
    await crashed.open("c")
    await crashed.release()
    await forget(any_db, "crashed")
    assert [row.status for row in await open_store(any_db).calls()] == ["interrupted"]
    assert await other.reserve("d", 100, [CAP]) == Shortfall(CAP, 1, passing=False)
    await other.release()


async def test_nothing_is_forgotten_if_a_session_is_unknown_or_in_use(any_db):
    with pytest.raises(UnknownSession):
        await forget(any_db, "top")
    assert not await open_store(any_db).exists()
    await converse(any_db, "a")
    before = await open_store(any_db).entries("a")
    child = await open_store(any_db).acquire("z", parent="a")
    with pytest.raises(SessionBusy):
        await forget(any_db, "a")
    await child.release()
    with pytest.raises(UnknownSession):
        await forget(any_db, "a", "typo")
    assert await open_store(any_db).entries("a") == before


async def test_a_subagent_that_its_parent_would_run_again_is_not_forgotten_alone(any_db):
    pay = tool(approval=True)(counting([], "pay"))
    helper = subagent(ScriptedModel([call("pay"), "paid"]), name="h", description="H.", tools=[pay])
    session = Session(ScriptedModel([call("h", task="pay"), "done"]), tools=[helper], store=any_db)
    [pending] = (await session.ask("go")).pending
    with pytest.raises(StateError, match=f"Forget {session.id}"):
        await forget(any_db, pending.session)
    await session.approve()
    await session.resume()
    assert (await forget(any_db, pending.session)).sessions == (pending.session,)
    assert (await audit(any_db)).ok and len(await session.calls()) == 4


async def test_forgetting_says_when_bytes_remain(any_db, monkeypatch):
    await converse(any_db, "s")
    monkeypatch.setattr("tallyloop.store.maintenance.forgetting.MAX_REWRITE_BYTES", 1)
    monkeypatch.setattr("tallyloop.store.engine.REWRITE_WAIT_SECONDS", 0.1)
    is_file = isinstance(any_db, os.PathLike)
    with closing(sqlite3.connect(any_db) if is_file else connect(any_db)) as reader:
        reader.execute("BEGIN" if is_file else "BEGIN ISOLATION LEVEL REPEATABLE READ")
        reader.execute("SELECT count(*) FROM ledger").fetchall()
        assert "every writer would wait" in (await forget(any_db, "s")).remains
        assert "transaction" in (await forget(any_db, "s", rewrite=True)).remains
    assert (await forget(any_db, "s", rewrite=True)).remains is None


async def test_the_commands(db, pg_url):
    await converse(db, "s", "secret")
    assert tallyloop("copy", db, pg_url).stdout.startswith("Copied 1 session")
    assert tallyloop_json("copy", pg_url, "--db", db)["unchanged"] == 1
    assert "one source" in tallyloop("copy", db, pg_url, "--db", db, code=2).stderr
    erased = tallyloop_json("forget", "s", "--db", pg_url, "--yes")
    assert (erased["sessions"], erased["calls"], erased["remains"]) == (["s"], 3, None)
    assert "forgotten in the target" in tallyloop("copy", db, pg_url, code=1).stderr
