"""Reading a store of format 1 as it is, migrating it, and `upgrade`."""

import asyncio
import json
import os
import shutil
import sqlite3
import tempfile
import time
import uuid
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from release_rig import Release
from report_rig import get
from store_rig import execute, restored
from support import tallyloop

from tallyloop import (
    Session,
    SpendingCap,
    Store,
    StoreError,
    audit,
    copy,
    forget,
    open_store,
    upgrade,
)
from tallyloop.cli.main import cli
from tallyloop.runner import Inbox
from tallyloop.store import journal
from tallyloop.store.maintenance import backfill, upgrading
from tallyloop.testing import ScriptedModel
from tallyloop.web import serving

SESSIONS = 10  # in the dump
UNINDEXED = "SELECT id FROM sessions WHERE active_at IS NULL"
PAGES = ("/", "/sessions", "/breakdown", "/tools", "/session?id=guarded", "/session?id=crashed")
READING_COMMANDS = [
    ["sessions", "--all"],
    ["sessions", "--status", "interrupted", "--label", "team=a", "--search", "LAST"],
    ["show", "guarded"],
    ["show", "guarded", "--view"],
    ["usage"],
    ["usage", "--calls"],
    ["explain"],
    ["explain", "guarded"],
    ["audit"],
]


def write_old_file(path):
    with restored(1, path) as db:
        db.execute("PRAGMA journal_mode = WAL")
    return path


@pytest.fixture
def old_db(any_db, tmp_path, request):
    """The dump of format 1, in a store of each kind."""
    if isinstance(any_db, Path):
        return write_old_file(any_db)
    return write_old_schema(any_db, tmp_path, request)


@pytest.fixture
def old_url(server_url, tmp_path, request):
    return write_old_schema(server_url, tmp_path, request)


def write_old_schema(url, folder, request):
    server = request.getfixturevalue("postgres")
    direct_url = f"{server.url}?{url.partition('?')[2]}"
    with Release(request.getfixturevalue("release_source")) as release:
        assert release.use(direct_url, "")("copy_from", str(write_old_file(folder / "dump.db")))
    return url


@pytest.fixture
def large(monkeypatch):
    """Makes the dump count as a large store, which takes several transactions to index."""
    monkeypatch.setattr(backfill, "SMALL_STORE_ENTRIES", 10)
    monkeypatch.setattr(upgrading, "BATCH_ENTRIES", 30)


async def format_of(location):
    return await open_store(location).read(lambda db: db.format)


async def read_through_the_library(location):
    store = open_store(location)
    answers = [await store.calls(), await store.totals(), await audit(store)]
    answers.append(await store.balance(SpendingCap("team", usd=100), "a"))
    answers.append(await store.sessions(labels={"team": "a"}, search="one", limit=2))
    for info in await store.sessions():
        session = Session(None, id=info.id, store=store)
        answers += [info, await session.pending(), await session.calls()]
        answers += [list((await store.state(info.id)).history), await Inbox(store, info.id).all()]
        for read in (store.entries, store.options, store.parent_of, store.root_of, store.totals):
            answers.append(await read(info.id))
        answers.append(await store.messages(info.id))
    assert (await copy(store, ":memory:")).copied == SESSIONS
    async with serving(store) as origin:
        assert [(await get(origin, page)).status for page in PAGES] == [200] * len(PAGES)
    return answers


def read_everything(location):
    """The commands run in this process, since another user's may not be able to start Python."""
    answers = asyncio.run(read_through_the_library(location))
    for command in READING_COMMANDS:
        done = CliRunner().invoke(cli, [*command, "--json", "--db", str(location)])
        assert done.exit_code == 0, (command, done.output, done.exception)
        answers.append(done.stdout)
    return answers


@contextmanager
def as_another_user():
    """Root may write anything, so it becomes nobody for a while."""
    is_root = os.geteuid() == 0
    if is_root:
        os.setresuid(65534, 65534, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)


def new_role(url, *privileges):
    """Return the name of a new role that has these privileges on the tables of a store."""
    from postgres import PASSWORD

    role, schema = f"r{uuid.uuid4().hex}", url.rpartition("=")[2]
    execute(
        url,
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'",
        f"GRANT USAGE ON SCHEMA {schema} TO {role}",
        f"GRANT {', '.join(privileges)} ON ALL TABLES IN SCHEMA {schema} TO {role}",
    )
    return role


@contextmanager
def connected_as(role, url, server):
    """Yield the store's URL for a role, through a pooler if `url` goes through one."""
    from postgres import Pooler

    query = url.partition("?")[2]
    if url.startswith(server.url):
        yield url.replace("//tallyloop:", f"//{role}:")
        return
    with Pooler(server, role=role) as pooler:
        yield f"{pooler.url}?{query}"


def test_u1_reading_leaves_an_old_file_byte_for_byte_and_answers_as_after_an_upgrade(db):
    before = write_old_file(db).read_bytes()
    answers = read_everything(db)
    assert (db.read_bytes(), os.listdir(db.parent)) == (before, [db.name])
    assert asyncio.run(upgrade(db)).ok
    assert read_everything(db) == answers


@pytest.mark.parametrize("log", ["no log", "log in use", "log of a dead writer"])
@pytest.mark.parametrize("locked", ["file", "folder"])
@pytest.mark.parametrize("version", [1, 2])
def test_u1_a_reader_that_may_not_write_reads_a_file_of_each_format(version, locked, log, db):
    write_old_file(db)
    if version == 2:
        asyncio.run(upgrade(db))
    change = """UPDATE sessions SET options = '{"in": "the log"}' WHERE id = 'fork'"""
    with tempfile.TemporaryDirectory() as name, closing(sqlite3.connect(db)) as own:
        with own:
            own.execute(change)
        folder, path = Path(name), Path(name, db.name)
        if log == "no log":
            own.close()
        for file in db.parent.glob(f"{db.name}*"):
            # A link shares the locks of the connection that is still open, and a copy has none.
            (os.link if log == "log in use" else shutil.copy)(file, folder / file.name)
        answers = read_everything(shutil.copytree(folder, db.parent / "twin") / db.name)
        assert {"in": "the log"} in answers
        for file in folder.iterdir():
            file.chmod(0o444 if locked == "file" else 0o666)
        folder.chmod(0o777 if locked == "file" else 0o555)
        sizes = {file: file.stat().st_size for file in folder.iterdir()}
        try:
            with as_another_user():
                assert read_everything(path) == answers
                with pytest.raises(StoreError, match="read-only"):
                    asyncio.run(upgrade(path))
        finally:
            folder.chmod(0o700)
        assert {file: file.stat().st_size for file in folder.iterdir()} == sizes
        assert asyncio.run(format_of(path)) == version


@pytest.mark.parametrize("limit", ["only SELECT", "read-only transactions"])
def test_u1_a_role_that_may_not_write_reads_before_and_after_the_upgrade(limit, old_url, postgres):
    answers = read_everything(old_url)
    role = new_role(old_url, "SELECT" if limit == "only SELECT" else "ALL")
    if limit == "read-only transactions":
        execute(old_url, f"ALTER ROLE {role} SET default_transaction_read_only = on")
    with connected_as(role, old_url, postgres) as url:
        assert read_everything(url) == answers
        with pytest.raises(StoreError):
            asyncio.run(upgrade(url))
        assert asyncio.run(format_of(old_url)) == 1
        assert asyncio.run(upgrade(old_url)).ok
        assert read_everything(url) == answers


async def test_a_role_that_does_not_own_the_tables_is_told_who_must_upgrade(old_url, postgres):
    owner, writer = new_role(old_url, "ALL"), new_role(old_url, "SELECT, INSERT, UPDATE, DELETE")
    tables = "FROM pg_tables WHERE schemaname = current_schema"
    execute(
        old_url,
        f"ALTER SCHEMA {old_url.rpartition('=')[2]} OWNER TO {owner}",
        *(
            f"ALTER TABLE {table} OWNER TO {owner}"
            for (table,) in execute(old_url, f"SELECT tablename {tables}")
        ),
    )
    with connected_as(writer, old_url, postgres) as url:
        session = Session(ScriptedModel(["done"]), store=url, id="fork", labels={"team": "a"})
        with pytest.raises(StoreError, match=f"run `tallyloop upgrade` as the role {owner}"):
            await session.ask("go")
        assert (await upgrade(old_url)).ok  # as a superuser
        assert (await session.ask("go")).text == "done"
        assert (await upgrade(url)).ok
    assert execute(old_url, f"SELECT DISTINCT tableowner {tables}") == [(owner,)]


async def test_a_role_that_could_not_read_the_journal_gets_no_new_table(old_url):
    role = new_role(old_url, "SELECT")
    execute(old_url, f"REVOKE ALL ON journal FROM {role}")
    await upgrade(old_url)
    assert execute(old_url, f"SELECT has_table_privilege('{role}', 'snapshots', 'SELECT')") == [
        (False,)
    ]


async def test_a_migration_that_waits_for_a_long_query_lets_others_go_on(old_url):
    from postgres import connect

    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'ledger'::regclass"
    with connect(old_url) as slow, slow.transaction():
        slow.execute("SELECT count(*) FROM ledger")
        upgrading_it = asyncio.create_task(upgrade(old_url))
        while not execute(old_url, waiting):
            await asyncio.sleep(0.01)
        query = "SELECT count(*) FROM sessions"
        assert execute(old_url, "SET lock_timeout = '20s'", query) == [(SESSIONS,)]
        assert not upgrading_it.done()
    assert (await upgrading_it).ok


async def test_a_forget_that_finds_nothing_does_not_take_an_old_store_for_damaged(old_db):
    report = await forget(old_db, labels={"team": "nobody"})
    assert (report.sessions, report.remains) == ((), None)


async def test_a_store_whose_tables_are_published_can_be_written_after_its_migration(old_url):
    """A published table without a primary key refuses deletions, unless it names another key."""
    schema = old_url.rpartition("=")[2]
    execute(
        old_url,
        *(f"ALTER TABLE {table} REPLICA IDENTITY FULL" for table in ("journal", "ledger")),
        "ALTER TABLE submissions REPLICA IDENTITY FULL",
        f"CREATE PUBLICATION {schema} FOR TABLES IN SCHEMA {schema}",
    )
    session = Session(ScriptedModel(["done"]), store=old_url, id="fork")
    assert (await session.ask("go")).text == "done"
    assert (await forget(old_url, "fork", rewrite=False)).sessions == ("fork",)


async def test_a_reader_notices_that_another_process_has_migrated(old_db):
    async with open_store(old_db) as store:
        listed = await store.sessions()
        assert await format_of(store) == 1
        await asyncio.to_thread(tallyloop, "upgrade", "--db", old_db)
        assert (await format_of(store), await store.sessions()) == (2, listed)


async def test_the_first_write_indexes_a_small_store(old_db, caplog):
    await (await open_store(old_db).acquire("new")).release()
    assert (execute(old_db, UNINDEXED), caplog.messages) == ([], [])
    assert (await audit(old_db)).ok


async def test_a_large_store_is_left_for_upgrade_which_can_be_repeated(old_db, large, caplog):
    listed = await open_store(old_db).sessions()
    await (await open_store(old_db).acquire("fork")).release()
    assert len(execute(old_db, UNINDEXED)) == SESSIONS - 1
    assert "Run `tallyloop upgrade`" in caplog.text

    first, second = await upgrade(old_db), await upgrade(old_db)
    assert (first.ok, first.indexed, second.ok, second.indexed) == (True, SESSIONS - 1, True, 0)
    assert (execute(old_db, UNINDEXED), await open_store(old_db).sessions()) == ([], listed)
    assert (await audit(old_db)).ok


async def test_upgrade_commits_in_bounded_steps_and_keeps_them_if_stopped(
    old_db, large, monkeypatch
):
    index_sessions, batches = backfill.index_sessions, []

    def until_the_third(engine, batch, held, db):
        if len(batches) == 2:
            raise StoreError("stopped")
        batches.append(batch)
        return index_sessions(engine, batch, held, db)

    with monkeypatch.context() as patch:
        patch.setattr(backfill, "index_sessions", until_the_third)
        with pytest.raises(StoreError, match="stopped"):
            await upgrade(old_db)
    for batch in batches:
        assert len(batch) == 1 or sum(each.entries for each in batch) <= upgrading.BATCH_ENTRIES
    assert (await upgrade(old_db)).indexed == SESSIONS - sum(map(len, batches)) > 0
    assert (await audit(old_db)).ok


async def test_upgrade_indexes_a_journal_whose_fold_outlasts_the_lease(old_url, monkeypatch):
    decode = journal.decode

    def slowly(record):
        time.sleep(0.02)  # The longest journal has 42 entries.
        return decode(record)

    monkeypatch.setattr(backfill, "SMALL_STORE_ENTRIES", 0)
    monkeypatch.setattr(journal, "PAGE_ENTRIES", 1)
    await (await open_store(old_url).acquire("new")).release()
    monkeypatch.setattr(journal, "decode", slowly)
    report = await upgrade(f"{old_url}&lease_seconds=0.5")
    assert report.ok and report.indexed == SESSIONS


async def test_upgrade_skips_a_damaged_session_and_names_it(old_db):
    owner = "(SELECT key FROM sessions WHERE id = 'guarded')"
    execute(old_db, f"DELETE FROM journal WHERE seq = 3 AND session = {owner}")
    done = tallyloop("upgrade", "--db", old_db, code=1)
    assert done.stdout == f"Migrated from format 1 to 2. Indexed {SESSIONS - 1} sessions.\n"
    assert "Session guarded is damaged" in done.stderr
    report = json.loads(tallyloop("upgrade", "--db", old_db, "--json", code=1).stdout)
    assert (report["ok"], report["indexed"], list(report["damaged"])) == (False, 0, ["guarded"])
    assert execute(old_db, UNINDEXED) == [("guarded",)]


async def test_a_damaged_page_fails_neither_the_migrating_write_nor_other_sessions(db):
    write_old_file(db)
    marker = b"\xff" * 20_000
    owner = "(SELECT key FROM sessions WHERE id = 'edited')"
    execute(
        db, f"UPDATE journal SET record = x'{marker.hex()}' WHERE seq = 1 AND session = {owner}"
    )
    [(page_size,)] = execute(db, "PRAGMA page_size")
    content = bytearray(db.read_bytes())
    # Each page of a long record starts with the number of the next.
    page = content.index(marker[: page_size - 4]) // page_size * page_size
    content[page : page + 4] = b"\x7f\xff\xff\xff"
    db.write_bytes(content)

    assert (await Session(ScriptedModel(["done"]), store=db, id="fork").ask("go")).text == "done"
    report = await upgrade(db)
    assert "malformed" in report.damaged["edited"]
    assert execute(db, UNINDEXED) == [("edited",)]


async def test_upgrade_creates_no_store(any_db):
    with pytest.raises(StoreError, match="There is no store at"):
        await upgrade(any_db)
    assert not await open_store(any_db).exists()
    assert (await upgrade(Store(None))).ok
