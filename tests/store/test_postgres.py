"""What only a server does: leases that run out, outages, lost acknowledgements, and URLs."""

import asyncio
import gc
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

import psycopg
import pytest
from crash_rig import campaign
from postgres import PASSWORD, connect, sql
from store_rig import CAP, Holder, Writer, check_fifty_sessions_share_one_cap
from support import counting, statuses, tallyloop

from tallyloop import (
    CheckpointError,
    ConfigError,
    LeaseLost,
    Session,
    SessionBusy,
    StoreError,
    ToolContext,
    open_store,
    subagent,
)
from tallyloop.core.spending import Shortfall
from tallyloop.store import schema
from tallyloop.store.auditing.audit import audit
from tallyloop.store.postgres.engine import Postgres
from tallyloop.store.store import Store
from tallyloop.testing import ScriptedModel, call

EXPIRE = "UPDATE leases SET expires = now()"


def elsewhere(url):
    """The store as another process would have it."""
    return Store(Postgres(url))


async def until_free(store, session):
    while await store.read(lambda db: store.is_held(db, session)):
        await asyncio.sleep(0.02)


async def test_e6_a_frozen_holder_loses_its_lease_and_on_waking_starts_nothing(server_url):
    url, log = f"{server_url}&lease_seconds=1.5", []
    session = Session(ScriptedModel(["done"]), tools=[counting(log, "pay")], store=url, id="s")
    with Holder(url) as holder:
        [(first,)] = sql(url, "SELECT expires FROM leases")
        while sql(url, "SELECT now()")[0][0] < first:
            await asyncio.sleep(0.05)
        with pytest.raises(SessionBusy, match=socket.gethostname()):  # since it was renewed
            await session.resume()
        holder.send_signal(signal.SIGSTOP)
        await until_free(session.store, "s")
        assert (await session.resume()).text == "done"
        entries = await session.store.entries("s")
        holder.send_signal(signal.SIGCONT)
        assert holder.communicate("paid\n")[0] == "LeaseLost\n"
    assert (await session.store.entries("s"), log) == (entries, [])
    assert sql(url, "SELECT * FROM leases") == []


async def test_a_lease_lasts_15_s_of_the_servers_time_and_another_machines_is_waited_for(
    server_url,
):
    with Holder(server_url):
        [(left,)] = sql(server_url, "SELECT extract(epoch FROM expires - now()) FROM leases")
        assert 5 < left <= 15
    sql(server_url, "UPDATE sessions SET holder = replace(holder, '@', 'x@')")
    with pytest.raises(SessionBusy):
        await open_store(server_url).acquire("s")
    sql(server_url, EXPIRE)
    await (await open_store(server_url).acquire("s")).release()


async def test_a_holder_that_froze_inside_a_transaction_does_not_keep_its_locks(server_url):
    url, inside, thaw = f"{server_url}&lease_seconds=0.3", threading.Event(), threading.Event()
    frozen = elsewhere(url)
    await (await frozen.acquire("s")).release()

    def freeze(db):
        db.execute("SELECT * FROM sessions FOR UPDATE")
        inside.set()
        thaw.wait()

    stuck = frozen._engine.write("s", freeze)
    inside.wait()
    try:
        await (await asyncio.wait_for(open_store(url).acquire("s"), 20)).release()
    finally:
        thaw.set()
    await stuck


async def test_a_holder_that_seemed_dead_cannot_spend_room_that_was_given_away(server_url):
    asleep, sent = [await Writer.of(elsewhere(server_url), name) for name in ("asleep", "sent")]
    assert await asleep.reserve("a", 60, [CAP]) is await sent.reserve("c", 30, [CAP]) is None
    await sent.open("c")
    sql(server_url, EXPIRE)
    other = await Writer.of(open_store(server_url), "other")
    assert await other.reserve("d", 71, [CAP]) == Shortfall(CAP, 30, passing=False)
    with pytest.raises(LeaseLost):
        await asleep.open("a")
    await sent.close("c", 1)  # nobody took its place
    for writer in (asleep, sent, other):
        await writer.release()


@pytest.mark.parametrize("lands", [False, True])
async def test_a_commit_whose_answer_is_lost_is_neither_doubled_nor_dropped(
    server_url, monkeypatch, lands
):
    commit, commits, log = psycopg.Connection.commit, [], []

    def every_other_breaks(connection):
        commits.append(breaks := len(commits) % 2 == 0)
        if lands or not breaks:
            commit(connection)
        if breaks:
            connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    monkeypatch.setattr(psycopg.Connection, "commit", every_other_breaks)
    spender = await Writer.of(open_store(server_url), "spender")
    assert await spender.reserve("c", 100, [CAP]) is None
    await spender.spend(7)
    assert await spender.reserve("d", 100, [CAP]) == Shortfall(CAP, 7, passing=False)
    await spender.release()
    model = ScriptedModel([call("act"), call("act"), "done"])
    session = Session(model, tools=[counting(log)], store=server_url, id="s")
    assert (await session.ask("go")).text == "done"
    assert (len(log), len(model.requests), len(await session.calls())) == (2, 3, 3)
    assert await session.store.state("s") == session.agent.state
    assert (await audit(server_url, "s")).ok and sum(commits) > 10


@pytest.mark.parametrize("crash", [False, True])
async def test_no_effect_starts_during_an_outage_and_the_run_then_goes_on(
    postgres, pg_url, caplog, crash
):
    log = []

    def unplug() -> str:
        postgres.stop(crash=crash)
        return "unplugged"

    model = ScriptedModel([call("unplug"), call("act"), "done"])
    session = Session(model, tools=[unplug, counting(log)], store=f"{pg_url}&lease_seconds=0.2")
    run = asyncio.create_task(session.ask("go"))
    while not (caplog.records or run.done()):
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.3)  # past the lease
    assert (len(model.requests), log, run.done()) == (1, [], False)
    await asyncio.to_thread(postgres.start)
    assert (await run).text == "done"
    assert statuses(session.history) == ["ok", "ok"] and (await audit(pg_url)).ok
    assert len(caplog.records) == 1 and "is down" in caplog.text and PASSWORD not in caplog.text


async def test_a_subagent_that_starts_during_an_outage_waits_too(postgres, pg_url, caplog):
    helper = subagent(ScriptedModel(["found"]), name="helper", description="Finds.")

    async def unplug(context: ToolContext) -> str:
        postgres.stop()
        return await helper("find", context)

    session = Session(ScriptedModel([call("unplug"), "done"]), tools=[unplug], store=pg_url)
    run = asyncio.create_task(session.ask("go"))
    while not (caplog.records or run.done()):
        await asyncio.sleep(0.01)
    await asyncio.to_thread(postgres.start)
    assert ((await run).text, session.history[2].text) == ("done", "found")


async def test_an_outage_that_lasts_stops_the_run_and_it_can_be_resumed(postgres, pg_url):
    def unplug() -> str:
        postgres.stop()
        return "unplugged"

    model = ScriptedModel([call("unplug"), "done"])
    session = Session(model, tools=[unplug], store=f"{pg_url}&outage_seconds=0.1")
    with pytest.raises(CheckpointError, match="cannot be reached"):
        await session.ask("go")
    postgres.start()
    assert (await session.resume()).text == "done"
    assert statuses(session.history) == ["ok"] and (await audit(pg_url)).ok


async def test_connections_are_few_reused_and_closed_with_the_store(pg_url):
    name = f"t{time.time_ns()}"
    count = f"SELECT pid FROM pg_stat_activity WHERE application_name = '{name}'"
    store = open_store(f"{pg_url}&pool_size=2&application_name={name}")
    await asyncio.gather(*(Session(ScriptedModel(["a"]), store=store).ask("go") for _ in range(20)))
    assert 1 <= len(first := set(sql(pg_url, count))) <= 3
    await Session(ScriptedModel(["a"]), store=store).ask("go")
    assert set(sql(pg_url, count)) == first
    del store
    while sql(pg_url, count):
        gc.collect()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ((":{port}", ":{closed}"), "cannot be reached.*refused"),
        ((PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (("/postgres?", "/absent?"), '"absent" does not exist'),
        ((PASSWORD, f"x@{PASSWORD}"), "%40"),
        ((PASSWORD, f"{PASSWORD}/x"), "%2F"),
        ((PASSWORD, f"{PASSWORD}%zz"), "%25"),
        ((f":{PASSWORD}@127.0.0.1:{{port}}", f":{PASSWORD}"), "USER:PASSWORD@HOST"),
        (("?", f"?password=x&{PASSWORD}&"), "%26"),
        (("?", f"?password={PASSWORD}x&"), "password authentication failed"),
        (("?", "?lease_seconds=soon&"), "lease_seconds"),
        (("schema=", "schema=x%22;"), "schema"),
    ],
)
async def test_a_bad_url_gets_one_message_with_no_password(postgres, pg_url, change, words):
    with socket.socket() as ours:  # bound and not listening
        ours.bind(("127.0.0.1", 0))
        ports = {"port": postgres.port, "closed": ours.getsockname()[1]}
        url = pg_url.replace(*(text.format(**ports) for text in change))
        with pytest.raises((StoreError, ConfigError), match=words) as caught:
            await Session(ScriptedModel([]), store=url).ask("go")
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert "\n" not in str(caught.value)


def test_a_command_says_in_one_line_that_the_server_is_away():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"postgresql://me:{PASSWORD}@127.0.0.1:{ours.getsockname()[1]}/db"
        said = tallyloop("sessions", "--db", url, code=1).stderr
    assert "cannot be reached" in said and PASSWORD not in said and "Traceback" not in said


async def test_each_spelling_of_a_url_is_one_store(pg_url):
    store = open_store(pg_url)
    for scheme in ("postgres:", " PostgreSQL:", "postgresql+psycopg:"):
        assert open_store(pg_url.replace("postgresql:", scheme) + "\n") is store
    assert store.name == pg_url.replace(f":{PASSWORD}", "")


def test_without_the_extra_the_message_is_its_install_command():
    program = (
        "import sys, tallyloop; sys.modules['psycopg'] = None; tallyloop.open_store(sys.argv[1])"
    )
    command = [sys.executable, "-c", program, "postgresql://127.0.0.1/db"]
    said = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "ConfigError" in said and "pip install '.[postgres]'" in said


async def test_a_newer_store_or_another_programs_schema_is_refused(server_url):
    await Session(ScriptedModel(["done"]), store=server_url).ask("go")
    for change, words in (
        ("INSERT INTO tallyloop_format VALUES (999)", "newer version.*Upgrade"),
        ("DROP TABLE tallyloop_format", "another program"),
    ):
        sql(server_url, change)
        with pytest.raises(StoreError, match=words):
            await elsewhere(server_url).acquire("s")


async def test_a_migration_runs_once_and_whole_or_not_at_all(server_url, monkeypatch):
    await Session(ScriptedModel(["done"]), store=server_url, id="s").ask("go")
    released, step = schema.MIGRATIONS, "ALTER TABLE sessions ADD COLUMN colour TEXT"
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, (step, "nonsense")))
    with pytest.raises(StoreError, match="nonsense"):
        await elsewhere(server_url).acquire("s")
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, (step,)))
    for lease in await asyncio.gather(*(elsewhere(server_url).acquire(name) for name in "abcd")):
        await lease.release()
    query = "SELECT colour, max(version) FROM sessions, tallyloop_format GROUP BY 1"
    assert sql(server_url, query) == [(None, len(released) + 1)]


async def test_a_role_needs_only_its_own_schema_and_careless_defaults_are_overridden(pg_url):
    name = pg_url.rpartition("=")[2]
    sql(
        pg_url,
        f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'",
        f"ALTER ROLE {name} SET synchronous_commit = off",
    )
    store = open_store(pg_url.replace("//tallyloop:", f"//{name}:"))
    with pytest.raises(StoreError, match="permission denied.*as a role"):
        await store.acquire("s")
    with connect(pg_url) as admin:
        admin.execute(f"CREATE SCHEMA {name} AUTHORIZATION {name}")
    assert (await Session(ScriptedModel(["done"]), store=store).ask("go")).text == "done"
    assert await store.read(lambda db: db.execute("SHOW synchronous_commit").fetchone()) == ("on",)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("kind", "needs"), [("postgres", "postgres"), ("pooled", "pooler")])
@pytest.mark.full
def test_the_crash_campaign_runs_on_postgres(request, tmp_path, kind, needs):
    request.getfixturevalue(needs)
    name = "compaction/chat/kill:after:4+fail:after:1:once+rival:after:1+usurp:after:2+race:3"
    case = campaign(tmp_path, f"--store={kind}", "--case", name)["Faults"][name]
    assert (case["Struck"], case["Kills"], case["Failed"]) == (1, 1, 0)
    assert asyncio.run(audit(next(tmp_path.glob("tallyloop-crash-*/store.db")))).calls


def test_b2_fifty_sessions_in_three_processes_stay_within_one_cap(server_url, serve):
    check_fifty_sessions_share_one_cap(server_url, serve)
