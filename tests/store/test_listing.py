"""Finding sessions by label, status and text, a page at a time."""

import time
from random import Random

import pytest
from listing_rig import (
    crash,
    date_back,
    delegate,
    fail,
    ids,
    say,
    session_of,
    start_hanging,
    stop,
    unindex,
)
from store_rig import ODD, execute, restored

from tallyloop import (
    AssistantMessage,
    ConfigError,
    ModelError,
    StateError,
    UnknownSession,
    UserMessage,
    audit,
    copy,
    forget,
    open_store,
)
from tallyloop.store import journal, sessions
from tallyloop.testing import call

REFUSAL = ModelError("no", retryable=False)


@pytest.fixture
async def mixed(any_db, monkeypatch):
    """A store with a session named after each status. All but `ready` are user u1's."""
    u1 = {"user": "u1"}
    async with open_store(any_db) as store:
        await say(any_db, "finished", "a zebra", user="u1", team="red")
        await session_of(any_db, "paused", call("pay"), labels=u1).ask("pay a Zebra")
        await crash(session_of(any_db, "interrupted", "never", labels=u1), monkeypatch)
        running = await start_hanging(any_db, "running", user="u1")
        await fail(session_of(any_db, "failed", REFUSAL, labels=u1))
        cancelled = session_of(any_db, "cancelled", call("pay"), labels=u1)
        await cancelled.ask("go")
        await cancelled.abandon()
        await (await store.acquire("ready")).release()
        yield store
        await stop(running)


async def paged(store, size, **filters):
    found = []
    while page := await store.sessions(**filters, limit=size, after=found[-1] if found else None):
        assert len(page) <= size and not set(page) & set(found)
        found += page
    return found


async def test_each_status_selects_its_sessions(mixed):
    assert {info.id: info.status for info in await mixed.sessions()} == {
        status: status for status in sessions.STATUSES
    }
    for status in sessions.STATUSES:
        assert await ids(mixed, status=status, limit=1) == [status]
        with_label = await ids(mixed, status=status, labels={"user": "u1"})
        assert with_label == ([] if status == "ready" else [status])


async def test_a_session_must_have_every_label(any_db):
    await say(any_db, "a", user="u1", team="red")
    await say(any_db, "b", user="u1", team="blue")
    await say(any_db, "c", user="U1", team="red")
    assert await ids(any_db, labels={"user": "u1"}) == ["b", "a"]
    assert await ids(any_db, labels={"team": "red", "user": "u1"}) == ["a"]
    assert await ids(any_db, labels={"user": "u%"}) == await ids(any_db, labels={"a'": "u1"}) == []
    await say(any_db, "b", user="u2")
    [info] = await open_store(any_db).sessions(labels={"user": "u2"})
    assert (info.id, info.labels, info.title) == ("b", {"user": "u2"}, "hello")
    assert await ids(any_db, labels={"user": "u1"}) == ["a"]


async def test_a_page_has_each_familys_totals_and_can_leave_sub_agents_out(any_db):
    child = await delegate(any_db, "top", user="u1")
    store = open_store(any_db)
    assert set(await ids(store, labels={"user": "u1"})) == {"top", child}
    [top] = await store.sessions(subagents=False, limit=5)
    assert top.totals == await store.totals("top") and top.totals.calls == 3


@pytest.mark.parametrize("indexed", [True, False])
async def test_a_search_is_for_plain_text_in_any_case(any_db, indexed):
    texts = {
        "percent": "100% sure",
        "underscore": "snake_case",
        "backslash": r"C:\temp",
        "nul": "before\0after",
        "quotes": 'it\'s "so"? $1',
        "surrogate": "half \ud800",
        "accents": "STRASSE  ÉTÉ\nΣ",
        "long": "x" * 200 + " needle",
    }
    for name, text in texts.items():
        await say(any_db, name, text)
    await say(any_db, "Ticket-7", reply="A Zebra")
    session = session_of(any_db, "tool", call("pay", memo="zebra"))
    await session.ask("go")
    if not indexed:
        unindex(any_db)
    for search, found in {
        "%": ["percent"],
        "_": ["underscore"],
        "\\": ["backslash"],
        "\0": ["nul"],
        "e\0A": ["nul"],
        "AFTER": ["nul"],
        '\'s "so"? $1': ["quotes"],
        "\ud800": ["surrogate"],
        "straße été σ": ["accents"],
        "e\u0301te\u0301": ["accents"],
        "needle": ["long"],
        "zEBRA": ["Ticket-7"],
        "ticket-": ["Ticket-7"],
        "...": [],
        "1%sure": [],
        "' OR '' = '": [],
    }.items():
        assert await ids(any_db, search=search) == found, search


async def test_a_pile_of_accents_is_indexed_quickly(tmp_path):
    db, text = (
        tmp_path / "store.db",
        "a" + "\u0301" * 45_000 + "\u0316" * 45_000 + " e\u0301te\u0301",
    )
    started = time.process_time()
    await say(db, "pile", text)
    assert time.process_time() - started < 3
    assert await ids(db, search="été") == ["pile"]


async def test_l2_pages_have_no_gap_or_repeat_even_where_times_are_equal(mixed, any_db):
    for number in range(4):
        await say(any_db, f"more{number}", "zebra", user="u1")
    names = sorted(await ids(mixed))
    date_back(any_db, {name: place % 3 for place, name in enumerate(names)})
    unindex(any_db, "id IN ('more1', 'failed')")
    in_order = execute(any_db, "SELECT id FROM sessions ORDER BY updated_at DESC, key DESC")
    assert await ids(mixed) == [name for (name,) in in_order]
    for filters in ({}, {"labels": {"user": "u1"}}, {"status": "finished"}, {"search": "zebra"}):
        whole = await mixed.sessions(**filters)
        assert len(whole) >= 5
        for size in (1, 3):
            assert await paged(mixed, size, **filters) == whole
    assert await ids(mixed, after=in_order[3][0]) == [name for (name,) in in_order[4:]]


async def test_l2_a_session_that_changes_between_pages_does_not_move_the_others(any_db):
    for name in "abcdef":
        await say(any_db, name)
    date_back(any_db, {name: place for place, name in enumerate("abcdef")})
    first = await open_store(any_db).sessions(limit=2)
    for name in ("e", "b", "new"):
        await say(any_db, name)
    await forget(any_db, "c", rewrite=False)
    assert await ids(any_db, after=first[-1]) == ["d", "c", "a"]


async def test_paging_goes_on_after_a_session_that_was_discarded(any_db):
    await say(any_db, "old")
    store = open_store(any_db)
    lease = await store.acquire("empty")
    [last] = await store.sessions(limit=1)
    execute(any_db, "INSERT INTO snapshots SELECT key, 0, '' FROM sessions WHERE id = 'empty'")
    await lease.discard_if_empty()
    await lease.release()
    assert (last.id, await ids(store, after=last)) == ("empty", ["old"])
    assert (await audit(any_db)).ok


async def answers(store):
    filters = [{}, {"labels": {"user": "u1"}}, {"labels": {"team": "a"}}, {"subagents": False}]
    filters += [{"search": text} for text in ("zebra", "ED", "\0", "pa")]
    filters += [{"status": status} for status in sessions.STATUSES]
    pending = [await store.pending(name) for name in await ids(store)]
    return [await paged(store, 4, **each) for each in filters], pending


async def test_sessions_that_are_not_indexed_give_the_same_answers(mixed, any_db):
    indexed = await answers(mixed)
    before = execute(any_db, "SELECT active_at FROM sessions WHERE id = 'running'")
    unindex(any_db, "id <> 'running'")
    assert before == [(-1,)] and await answers(mixed) == indexed


async def test_a_format_1_store_gives_the_same_answers_as_its_indexed_copy(db, tmp_path):
    with restored(1, db):
        pass
    await copy(db, indexed := tmp_path / "indexed.db")
    assert execute(indexed, "SELECT count(*) FROM sessions WHERE active_at IS NULL") == [(0,)]
    pages, pending = await answers(open_store(db))
    assert (pages, pending) == await answers(open_store(indexed))
    assert len(pages[0]) > len(pages[2]) > 0 and execute(db, "PRAGMA user_version") == [(1,)]


async def test_a_damaged_journal_does_not_hide_the_other_sessions(any_db):
    await say(any_db, "sound")
    await say(any_db, "damaged")
    unindex(any_db)
    execute(any_db, "DELETE FROM journal WHERE session = 2 AND seq = 2")
    assert await ids(any_db) == ["damaged", "sound"]
    assert await ids(any_db, search="hello") == ["sound"]


async def test_listing_and_pending_read_no_journal(mixed, any_db, monkeypatch):
    before = await answers(mixed)
    monkeypatch.setattr(journal, "decode", lambda record: pytest.fail("a record was read"))
    assert await answers(mixed) == before
    assert [each.call.name for each in await session_of(any_db, "paused").pending()] == ["pay"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"status": "tools"}, "status must be one of running, interrupted"),
        ({"status": ["paused"]}, "status must be one of"),
        ({"labels": "user=u1"}, "labels must be a dict"),
        ({"labels": {"user": 7}}, "Label 'user' must be text"),
        ({"labels": {"user": None}}, "Label 'user' must be text"),
        ({"labels": {"\0": "a"}}, "A label's name"),
        ({"labels": {str(n): "a" for n in range(65)}}, "at most 64"),
        ({"search": b"a"}, "search must be text"),
        ({"search": "a" * 1001}, "at most 1,000"),
        *(({"limit": limit}, "limit must be") for limit in (0, -1, 1.5, "2", True, 2**63)),
        ({"after": 3}, "after must be the last SessionInfo"),
        ({"after": ""}, "after must be text"),
    ],
)
async def test_a_bad_filter_is_refused_by_name(db, arguments, message):
    with pytest.raises(ConfigError, match=message):
        await open_store(db).sessions(**arguments)


async def test_a_store_that_does_not_exist_has_no_sessions(any_db):
    assert await ids(any_db, labels={"a": "b"}, status="paused", search="x", limit=1) == []
    with pytest.raises(UnknownSession):
        await ids(any_db, after="typo")
    assert not await open_store(any_db).exists()


@pytest.mark.parametrize(
    ("damage", "part"),
    [
        ("UPDATE sessions SET active_at = 5", "time of last activity"),
        ("UPDATE sessions SET resting_phase = 'ready'", "status"),
        ("UPDATE session_labels SET value = 'u2'", "labels"),
        ("UPDATE session_labels SET active_at = 5", "labels"),
        ("UPDATE sessions SET pending = NULL", "pending calls"),
        ("UPDATE sessions SET pending = 'nonsense'", "pending calls"),
        ("UPDATE sessions SET title = 'other'", "title"),
        ("UPDATE sessions SET search_id = 'other'", "searchable id"),
        ("DELETE FROM session_texts", "searchable text"),
        ("INSERT INTO session_texts VALUES (1, 9, 'stale')", "searchable text"),
    ],
)
async def test_audit_finds_a_wrong_index_and_opening_rebuilds_a_cleared_one(any_db, damage, part):
    await session_of(any_db, "s", call("pay"), labels={"user": "u1"}).ask("go")
    listed = await open_store(any_db).sessions(labels={"user": "u1"})
    execute(any_db, damage)
    [finding] = (await audit(any_db)).findings
    assert (finding.kind, finding.session) == ("index", "s") and part in finding.problem
    execute(any_db, "UPDATE sessions SET active_at = NULL WHERE id = 's'")
    assert await open_store(any_db).sessions(labels={"user": "u1"}) == listed
    await (await open_store(any_db).acquire("s")).release()
    assert (await audit(any_db)).ok
    assert execute(any_db, "SELECT count(active_at) FROM sessions") == [(1,)]


async def test_audit_finds_text_that_belongs_to_no_session(any_db):
    await say(any_db, "s")
    execute(any_db, "INSERT INTO session_texts VALUES (7, 0, 'stale')")
    assert [finding.kind for finding in (await audit(any_db)).findings] == ["orphan"]


async def act_at_random(location, names, random, word, monkeypatch):
    name = random.choice(names)
    labels = random.choice([None, {}, {"user": "u1"}, {"user": "u2", "team": "red"}])
    prompt, reply = f"Ask {word} {random.choice(['', ODD])}", f"Reply {word}"

    def session(*script):
        return session_of(location, name, *script, reply, reply, labels=labels)

    match random.choice(["ask", "pause", "rewind", "fork", "replace", "crash", "resume", "other"]):
        case "ask":
            await session().ask(prompt)
        case "pause":
            await session(call("pay")).ask(prompt)
        case "rewind":
            await session().rewind(random.randint(1, 2))
        case "fork":
            names.append(
                (await session().fork(f"fork{len(names)}", rewind=random.randint(0, 1))).id
            )
        case "replace":
            async with session() as opened:
                history = [UserMessage(prompt), AssistantMessage(reply)]
                opened.agent.replace_context(history[: random.randint(0, 2)])
                await opened.agent.append_input(prompt)
        case "crash":
            script = call("clerk", task=prompt)
            await crash(session(script), monkeypatch, prompt, saves=random.randint(1, 6))
        case "resume":
            if await session().pending():
                await session().approve()
            await session().resume()
        case _:
            if random.random() < 0.3:
                await forget(location, name, rewrite=False)
            else:
                await fail(session(REFUSAL), prompt)


@pytest.mark.parametrize("seed", range(3))
async def test_l1_the_index_has_what_the_fold_gives_after_any_operations(any_db, seed, monkeypatch):
    random, names, done = Random(seed), ["a", "b"], 0
    words = [f"w{step}x" for step in range(40)]
    async with open_store(any_db) as store:
        for name in names:
            await say(store, name)
        for word in words:
            try:
                await act_at_random(store, names, random, word, monkeypatch)
                done += 1
            except StateError:
                pass  # The session's state does not allow it.
            states = {}
            for info in await store.sessions():
                state = states[info.id] = await store.state(info.id)
                assert (info.phase, info.labels) == (state.phase, state.labels)
                assert await store.pending(info.id) == state.pending
            sought = random.choice([word, *words[: words.index(word)]])
            assert set(await ids(store, search=sought)) == {
                name
                for name, state in states.items()
                for message in state.history
                if isinstance(message, UserMessage | AssistantMessage) and sought in message.text
            }
        assert done > 20 and (await audit(store)).findings == ()
        indexed = await answers(store)
        unindex(any_db)
        assert await answers(store) == indexed
