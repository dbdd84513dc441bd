"""A listed session says how its last run really ended."""

import pytest
from ending_rig import ENDINGS, as_format_1, every_ending, overflow, run
from store_rig import execute

from tallyloop import Limits, audit, fold, forget, open_store, reports
from tallyloop.testing import Reply, call


async def assert_endings(store):
    listed = {info.id: info for info in await store.sessions(subagents=False)}
    assert {id: (info.status, info.ending.kind) for id, info in listed.items()} == {
        id: expected[:2] for id, expected in ENDINGS.items()
    }
    for id, (_, _, words) in ENDINGS.items():
        reason = listed[id].ending.reason
        assert words in reason and bool(reason) == bool(words), id
    for wanted in {word for expected in ENDINGS.values() for word in expected[:2]}:
        found = {info.id for info in await store.sessions(status=wanted, subagents=False)}
        assert found == {id for id, expected in ENDINGS.items() if wanted in expected[:2]}


async def test_every_ending_is_listed_and_can_be_asked_for(shown_db, monkeypatch):
    await every_ending(shown_db, monkeypatch)
    await assert_endings(open_store(shown_db))
    assert (await audit(shown_db)).ok
    if not isinstance(shown_db, str):
        await assert_endings(open_store(as_format_1(shown_db)))


async def test_a_run_without_calls_is_indexed_when_the_next_starts_in_the_same_save(db):
    source = open_store(":memory:")
    await run(source, "s", limits=Limits(max_tokens=1))
    await run(source, "s")
    entries = await source.entries("s")
    lease = await open_store(db).acquire("s")
    await lease.save(fold(entries), entries)
    await lease.release()
    assert await reports.runs_without_calls(open_store(db)) == 1
    execute(db, "DELETE FROM callless_runs")
    assert any("made no call" in each.problem for each in (await audit(db)).findings)


@pytest.mark.parametrize("entries_per_save", [1, 2, 100])
async def test_a_decision_is_indexed_however_the_saves_divide_the_journal(db, entries_per_save):
    source = await run(":memory:", "s", Reply(calls=[call("pay"), call("pay")]), "Paid.")
    first, second = await source.pending()
    await source.approve(first)
    await source.deny(second)
    decided = len(await source.store.entries("s"))
    await source.resume()
    entries = await source.store.entries("s")
    store = open_store(db)
    for start, end, kind in ((0, decided, "decided"), (decided, len(entries), "finished")):
        for saved in range(start, end, entries_per_save):
            stop = min(saved + entries_per_save, end)
            lease = await store.acquire("s")
            await lease.save(fold(entries[:stop]), entries[saved:stop])
            await lease.release()
            assert [each for each in (await audit(db)).findings if each.kind == "index"] == []
        assert (await store.sessions())[0].ending.kind == kind


async def test_a_reason_is_audited_and_is_erased_with_its_session(db):
    await overflow(db, "s")
    execute(db, "UPDATE sessions SET end_kind = 'refusal'")
    assert "ending" in (await audit(db)).findings[0].problem
    await forget(db, "s")
    assert execute(db, "SELECT end_kind, end_detail FROM sessions") == [(None, None)]
