"""Stores that the release with format 1 wrote, and its processes that still run when we migrate."""

import asyncio
import os

import pytest
import release_rig
from release_program import CAP, Application
from release_rig import Refused, Release, effects_in
from store_rig import execute

from tallyloop import Image, UserMessage, open_store, upgrade
from tallyloop.runner import Inbox, Route
from tallyloop.store.caches import restoring
from tallyloop.store.maintenance import backfill

UPGRADE_IT = "newer version of tallyloop.*[Uu]pgrade tallyloop"
UNINDEXED = "SELECT id FROM sessions WHERE active_at IS NULL AND parent IS NULL ORDER BY id"


@pytest.fixture
def effects(tmp_path):
    return tmp_path / "effects.txt"


@pytest.fixture(params=["sqlite", "postgres"])
def direct_db(request, db):
    """The release cannot share a pooler with other stores, so it gets the server itself."""
    return db if request.param == "sqlite" else request.getfixturevalue("pg_url")


@pytest.fixture
def release(release_source, direct_db, effects):
    with Release(release_source) as process:
        yield process.use(direct_db, effects)


@pytest.fixture
def today(direct_db, effects):
    return Application(direct_db, effects)


async def assert_sound(store, effects):
    """Once the release has gone, all can be indexed, and nothing was repeated or miscounted."""
    assert (await upgrade(store)).ok
    assert await Application(store, effects).audit() == []
    assert set(effects_in(effects).values()) == {1}
    balance, totals = await open_store(store).balance(CAP, "a"), await open_store(store).totals()
    assert (balance.spent_usd, balance.reserved_usd) == (totals.cost_usd, 0)


@pytest.mark.parametrize("indexed", ["at once", "by upgrade", "when opened"])
async def test_u1_a_released_store_opens_whole_and_resumes(
    indexed, release_source, release, today, direct_db, effects, monkeypatch
):
    release_rig.fill(release_source, direct_db, effects)
    described = release("describe")
    assert await today.describe() == described

    if indexed != "at once":
        monkeypatch.setattr(backfill, "SMALL_STORE_SESSIONS", 0)
    await (await open_store(direct_db).acquire("idle")).release()
    if indexed == "by upgrade":
        assert (await upgrade(direct_db)).indexed == len(described) - 1
    assert bool(execute(direct_db, UNINDEXED)) == (indexed == "when opened")
    assert await today.describe() == described
    assert await today.audit() == []

    assert await release_rig.finish_all(today) == release_rig.ANSWERS
    assert effects_in(effects) == release_rig.EFFECTS
    await assert_sound(direct_db, effects)


async def test_u3_the_releases_runs_under_way_finish_and_lose_no_result(
    release, today, direct_db, effects
):
    release("start", "in-tool", "pay a; help pay b", "tool a")
    release("start", "in-call", "pay c", "call pay c")
    release("start", "below", "help pay d; pay e", "tool d")
    release("submit", "queued", "pay f")
    assert await today.ask("new", "pay g") == "done ok"
    report = await upgrade(direct_db)
    assert not report.ok and set(report.held) > {"in-tool", "in-call", "below"}
    if not os.path.exists(direct_db):
        # It must be able to connect again, as it also does whenever its pool grows.
        others = "backend_type = 'client backend' AND pid != pg_backend_pid()"
        execute(direct_db, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")

    release("submit", "new", "pay h")
    answers = release("finish", "tool a", "call pay c", "tool d")
    assert answers == ["done ok ok", "done ok", "done ok ok"]
    assert await today.drive("queued") == await today.drive("new") == ["done ok"]
    assert await today.ask("in-tool", "pay i") == "done ok"
    assert sorted(effects_in(effects)) == list("abcdefghi")
    await assert_sound(direct_db, effects)
    with pytest.raises(Refused, match=UPGRADE_IT):
        release("ask", "another", "Hello")


async def test_a_paused_subagent_is_not_indexed_under_its_released_parent(
    release, direct_db, effects, monkeypatch
):
    release("ask", "parent", "help pay a")
    release("start", "parent", "pay b", "tool b")
    [(child,)] = execute(direct_db, "SELECT id FROM sessions WHERE parent = 'parent'")
    for batch in (50, 1):
        monkeypatch.setattr("tallyloop.store.maintenance.upgrading.BATCH_SESSIONS", batch)
        report = await upgrade(direct_db)
        assert (set(report.held), report.indexed) == ({"parent", child}, 0)
    assert release("finish", "tool b") == ["done ok"]
    await assert_sound(direct_db, effects)


async def test_u3_the_release_goes_on_with_other_sessions_but_cannot_change_an_indexed_one(
    release, today, direct_db, effects, tmp_path
):
    for id in ("taken", "left", "family"):
        release("ask", id, f"help pay {id}")
    release("start", "running", "pay a", "tool a")
    await today.ask("taken", "pay b")
    [(child,)] = execute(direct_db, "SELECT id FROM sessions WHERE parent = 'family'")
    await today.remember(child, {})
    before = await today.describe()

    for command in ("ask", "taken", "pay c"), ("remember", "taken", {"a": 1}):
        with pytest.raises(Refused, match=UPGRADE_IT):
            release(*command)
    # A forget of the release is refused whole if any of the family is indexed.
    for id in ("taken", "family"):
        with pytest.raises(Refused, match=UPGRADE_IT):
            release("erase", id)
    assert await today.describe() == before

    assert release("ask", "left", "pay d") == release("ask", "fresh", "help pay e") == "done ok"
    release("erase", "left")
    assert release("finish", "tool a") == ["done ok"]
    assert await today.ask("fresh", "pay f") == "done ok"
    await assert_sound(direct_db, effects)
    texts = {text for (text,) in execute(direct_db, "SELECT text FROM session_texts")}
    assert "pay f" in texts and not texts & {"pay d", "pay left", "help pay left"}


async def test_u3_the_release_cannot_forget_a_session_that_has_a_snapshot(
    release, today, direct_db, effects, monkeypatch
):
    def tables_with_its_text():
        rows = "SELECT 1 FROM {} WHERE session = (SELECT key FROM sessions WHERE id = 's')"
        tables = ("journal", "session_texts", "snapshots")
        return [table for table in tables if execute(direct_db, rows.format(table))]

    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 1)
    release("ask", "s", "My password is zebra")
    release("start", "running", "pay a", "tool a")
    await today.ask("migrating", "Hello")
    await today.describe()  # Reading must leave no copy that the release would not erase.
    assert tables_with_its_text() == ["journal"]
    await today.ask("s", "Thanks")
    with pytest.raises(Refused, match=UPGRADE_IT):
        release("erase", "s")
    assert tables_with_its_text() == ["journal", "session_texts", "snapshots"]
    await today.forget("s")
    assert tables_with_its_text() == []


async def test_u3_a_released_worker_leaves_an_indexed_sessions_submission_waiting(
    release, today, direct_db, effects
):
    release("start", "running", "pay a", "tool a")
    await today.submit("s", "pay b")
    with pytest.raises(Refused, match=f"^StoreError: .*{UPGRADE_IT}"):
        release("drive", "s")
    assert execute(direct_db, "SELECT status FROM submissions") == [("queued",)]
    assert await today.drive("s") == ["done ok"]


async def test_u3_a_released_parent_does_not_go_on_without_its_indexed_subagent(
    release, today, direct_db, effects
):
    release("ask", "parent", "help refund a")
    release("approve", "parent")
    release("start", "running", "pay b", "tool b")
    [(child,)] = execute(direct_db, "SELECT id FROM sessions WHERE parent = 'parent'")
    await today.remember(child, {})
    with pytest.raises(Refused, match=UPGRADE_IT):
        release("resume", "parent")
    assert await today.resume("parent") == "done ok"
    assert release("finish", "tool b") == ["done ok"]
    assert effects_in(effects) == {"a": 1, "b": 1}
    await assert_sound(direct_db, effects)


async def test_u3_the_release_cannot_copy_onto_an_indexed_session(
    release_source, release, today, direct_db, effects, tmp_path
):
    with Release(release_source) as elsewhere:
        elsewhere.use(source := tmp_path / "source.db", effects)("ask", "s", "pay a")
        assert release("copy_from", str(source))
        elsewhere("ask", "s", "pay b")
    release("start", "running", "pay c", "tool c")
    await today.remember("s", {})
    before = await today.describe()
    with pytest.raises(Refused, match=UPGRADE_IT):
        release("copy_from", str(source))
    assert await today.describe() == before

    assert await today.copy_from(source)
    assert release("finish", "tool c") == ["done ok"]
    await assert_sound(direct_db, effects)


async def test_a_release_with_no_run_under_way_is_shut_out_at_once(release, today, direct_db):
    release("ask", "old", "Hello")
    await today.ask("new", "Hello")
    assert execute(direct_db, UNINDEXED) == []
    for id in ("old", "new", "another"):
        with pytest.raises(Refused, match=UPGRADE_IT):
            release("ask", id, "Hello")


async def test_a_released_holder_whose_lease_ran_out_cannot_write_to_what_was_indexed(
    release_source, pg_url, effects
):
    with Release(release_source) as release:
        release.use(f"{pg_url}&lease_seconds=600", effects)("start", "s", "pay a; pay b", "tool a")
        execute(pg_url, "UPDATE leases SET expires = now()")
        assert (await upgrade(pg_url)).ok
        with pytest.raises(Refused, match="CheckpointError"):
            release("finish", "tool a")
    assert await Application(pg_url, effects).resume("s") == "done unknown ok"
    await assert_sound(pg_url, effects)


async def migrate_but_let_the_release_in(release, url, effects):
    release.use(url, effects)("start", "s", "pay a", "tool a")
    assert (await upgrade(url)).held == ("s",)
    release("finish", "tool a")


async def until_done_or_waiting_for_a_lock(task, url):
    while not (task.done() or execute(url, "SELECT 1 FROM pg_locks WHERE NOT granted")):
        await asyncio.sleep(0.01)


async def test_an_upgrade_behind_a_slow_writer_keeps_no_lease_from_being_renewed(
    release_source, pg_url, effects
):
    from postgres import connect

    with Release(release_source) as release, connect(pg_url) as slow:
        await migrate_but_let_the_release_in(release, pg_url, effects)
        with slow.transaction():
            slow.execute("DELETE FROM leases WHERE token = 'of a dead writer'")
            upgrading = asyncio.create_task(upgrade(pg_url))
            await until_done_or_waiting_for_a_lock(upgrading, pg_url)
            execute(pg_url, "SET lock_timeout = '2s'", "UPDATE leases SET expires = now()")
        assert (await upgrading).ok


async def test_the_release_is_not_shut_out_while_it_is_taking_a_lease(
    release_source, pg_url, effects
):
    from postgres import connect

    with Release(release_source) as release, connect(pg_url) as taking:
        await migrate_but_let_the_release_in(release, pg_url, effects)
        with taking.transaction():
            taking.execute("INSERT INTO leases VALUES ('old', now() + interval '1 hour')")
            taking.execute("UPDATE sessions SET lease = 'old', holder = '1-a-b@elsewhere'")
            upgrading = asyncio.create_task(upgrade(pg_url))
            await until_done_or_waiting_for_a_lock(upgrading, pg_url)
        assert (await upgrading).held == ("s",)
    assert execute(pg_url, "SELECT min(version) FROM tallyloop_format") == [(-2,)]


async def test_a_migration_among_the_releases_writes_fails_none_of_them(
    release_source, direct_db, effects
):
    with Release(release_source) as one, Release(release_source) as other:
        for name, process in ("one", one), ("other", other):
            process.use(direct_db, effects)("start", name, f"pay {name}", f"tool {name}")
            process("churn", name, 3)
        while len(effects_in(effects)) < 12:
            await asyncio.sleep(0.01)
        today = Application(direct_db, effects)
        answers = await asyncio.gather(*(today.ask(id, f"pay {id}; help Hi") for id in "abc"))
        so_far = len(effects_in(effects))
        while len(effects_in(effects)) < so_far + 24:
            answers.append(await today.ask("a", "help Hi; help Hi"))
        for name, process in ("one", one), ("other", other):
            answers += process("stop_churning", name).values()
            assert process("finish", f"tool {name}") == ["done ok"]
    assert set(answers) == {"done ok ok"}
    await assert_sound(direct_db, effects)


async def test_u3_the_release_can_run_or_forget_a_session_to_which_we_submit_an_image(
    release, today, direct_db, effects
):
    for id in ("run", "erased"):
        release("ask", id, "Hello")
    release("start", "running", "pay a", "tool a")
    prompt = UserMessage(["pay b", Image(b"\x89PNG\r\n\x1a\n" + bytes(40))])
    for id in ("run", "erased"):
        await Inbox(open_store(direct_db), id).add(prompt, "key", Route("queue", "", ""))
    assert release("drive", "run") == ["done ok"]
    release("erase", "erased")
    assert execute(direct_db, "SELECT digest FROM blobs") == []
    # The same key and prompt are still taken for a repeat.
    await Inbox(open_store(direct_db), "run").add(prompt, "key", Route("queue", "", ""))
    assert (await open_store(direct_db).state("run")).history[2] == prompt
    assert release("finish", "tool a") == ["done ok"]
    await assert_sound(direct_db, effects)
