"""Forgetting sessions by age and by label."""

import secrets
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from listing_rig import date_back, day, delegate, ids, pay, say, session_of, unindex
from store_rig import execute, on_disk, restored

from tallyloop import ConfigError, Session, UserMessage, audit, forget, open_store, subagent
from tallyloop.store.inbox import admission
from tallyloop.store.maintenance import forgetting
from tallyloop.store.store import engine_of
from tallyloop.testing import ScriptedModel, call

U1 = {"user": "u1"}


async def with_content(location):
    store = open_store(location)
    return {name for name in await ids(store) if await store.entries(name)}


@pytest.mark.parametrize("indexed", [True, False])
async def test_a8_age_and_labels_must_both_hold_and_the_ledger_stays(any_db, indexed):
    await say(any_db, "old1", user="u1", team="red")
    await say(any_db, "old2", user="u2", team="red")
    await say(any_db, "edge", user="u1", team="red")
    await say(any_db, "new1", user="u1", team="blue")
    date_back(any_db, {"old1": 1, "old2": 1, "edge": 5})
    if not indexed:
        unindex(any_db)
    rows = await open_store(any_db).calls()

    async def erased(**filters):
        return (await forget(any_db, **filters, rewrite=False)).sessions

    in_tokyo = day(5).astimezone(timezone(timedelta(hours=9)))
    assert await erased(before=in_tokyo, labels=U1) == ("old1",)
    assert await erased(before=day(5)) == ("old2",)
    assert await erased(before=day(5)) == ()
    assert await erased(labels={"user": "u1", "team": "red"}) == ("edge",)
    assert await with_content(any_db) == {"new1"}
    assert await open_store(any_db).calls() == rows and (await audit(any_db)).ok


async def test_a_family_expires_together_once_all_of_it_is_old(any_db):
    children = {name: await delegate(any_db, name) for name in ("old", "busy_top", "busy_child")}
    old = ["old", children["old"], children["busy_top"], "busy_child"]
    date_back(any_db, dict.fromkeys(old, 1))
    report = await forget(any_db, before=day(2), rewrite=False)
    assert (set(report.sessions), report.calls) == ({"old", children["old"]}, 3)
    assert len(await with_content(any_db)) == 4 and report.skipped == {}


async def test_a_label_finds_the_sub_agent_of_a_session_that_has_lost_it(any_db):
    child = await delegate(any_db, "top", user="u1")
    await say(any_db, "top", user="u2")
    assert (await forget(any_db, labels=U1, rewrite=False)).sessions == (child,)
    assert await ids(any_db, labels=U1) == [] and await with_content(any_db) == {"top"}


async def test_l3_a_family_in_use_is_skipped_whole_and_reported(any_db):
    children = {name: await delegate(any_db, name, user="u1") for name in "abc"}
    store = open_store(any_db)
    leases = [await store.acquire("a"), await store.acquire(children["b"])]
    report = await forget(any_db, labels=U1, rewrite=False)
    for lease in leases:
        await lease.release()
    assert set(report.sessions) == {"c", children["c"]} and list(report.skipped) == ["a", "b"]
    assert all("is busy" in reason for reason in report.skipped.values())
    assert len(await with_content(any_db)) == 4
    assert len((await forget(any_db, labels=U1)).sessions) == 4


async def test_a_session_that_becomes_active_after_it_was_chosen_is_kept(any_db, monkeypatch):
    await say(any_db, "s", user="u1")
    await say(any_db, "relabelled", user="u2")
    date_back(any_db, {"relabelled": 1})
    monkeypatch.setattr(forgetting, "candidate_roots", lambda *_: ["relabelled", "s"])
    assert (await forget(any_db, before=day(2), labels=U1, rewrite=False)).sessions == ()


async def test_an_old_session_with_a_queued_input_does_not_expire(any_db):
    await say(any_db, "s", user="u1")
    date_back(any_db, {"s": 1})
    async with open_store(any_db) as store:
        await engine_of(store).write(
            "s",
            lambda db: admission.add(
                db,
                engine_of(store),
                "s",
                admission.NewInput("id", "key", UserMessage("new"), "q", "{}"),
            ),
        )
    report = await forget(any_db, before=day(2), rewrite=False)
    assert report.sessions == () and "waits for a worker" in report.skipped["s"]
    assert (await forget(any_db, labels=U1, rewrite=False)).sessions == ("s",)


async def test_a_journal_whose_labels_cannot_be_read_is_reported(any_db):
    await say(any_db, "damaged", user="u1")
    await say(any_db, "sound", user="u1")
    unindex(any_db)
    execute(any_db, "DELETE FROM journal WHERE session = 1 AND seq = 2")
    report = await forget(any_db, labels=U1, rewrite=False)
    assert (report.sessions, list(report.skipped)) == (("sound",), ["damaged"])


async def test_l3_erased_text_is_in_no_index_cache_or_file(any_db, request):
    secret, kept = secrets.token_hex(8), secrets.token_hex(8)
    clerk = subagent(
        ScriptedModel([call("pay", memo=secret)]), name="c", description="C.", tools=[pay]
    )
    model = ScriptedModel([secret, call("c", task=secret)])
    async with open_store(any_db) as store:
        session = Session(model, tools=[clerk], store=store, id="s", labels=U1)
        await session.ask(secret.upper())
        assert secret in str((await session.ask("go")).pending)
        await session_of(store, "other", kept).ask(kept)
        execute(any_db, f"INSERT INTO snapshots VALUES (1, 99, '{secret}')", "ANALYZE")
        assert len(await ids(store, search=secret)) == 2
        report = await forget(store, labels=U1)
        left = on_disk(any_db, request).lower()
    assert secret.encode() not in left and kept.encode() in left
    assert (len(report.sessions), report.remains) == (2, None)
    assert await ids(store, search=secret) == await ids(store, labels=U1) == []
    assert [info.title for info in await store.sessions(status="ready")] == ["", ""]
    assert await session.pending() == () and (await audit(any_db)).ok


async def test_a_format_1_store_is_forgotten_by_label(db):
    with restored(1, db):
        pass
    labelled, rows = await ids(db, labels={"team": "a"}), await open_store(db).calls()
    report = await forget(db, labels={"team": "a"})
    assert labelled and set(report.sessions) == set(labelled) and (await audit(db)).ok
    assert await with_content(db) and len(await open_store(db).calls()) == len(rows)


@pytest.mark.parametrize(
    ("names", "filters", "message"),
    [
        ((), {"labels": {}}, "labels is empty"),
        ((), {"labels": {}, "before": datetime.max.replace(tzinfo=UTC)}, "labels is empty"),
        ((), {"labels": {"user": None}}, "must be text"),
        ((), {"labels": ""}, "must be a dict"),
        ((), {"before": datetime(2999, 1, 1)}, "no time zone"),
        ((), {"before": date(2999, 1, 1)}, "must be a datetime"),
        ((), {"before": timedelta(0)}, "must be a datetime"),
        (("s",), {"labels": U1}, "not by both"),
    ],
)
async def test_l3_a_filter_that_is_empty_or_unclear_erases_nothing(db, names, filters, message):
    await say(db, "s", user="u1")
    with pytest.raises(ConfigError, match=message):
        await forget(db, *names, **filters)
    assert (await forget(db, before=None, labels=None)).sessions == ()
    assert await with_content(db) == {"s"}


async def test_a_filter_creates_no_store(any_db):
    assert (await forget(any_db, labels=U1)).sessions == ()
    assert not await open_store(any_db).exists()
