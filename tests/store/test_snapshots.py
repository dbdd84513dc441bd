"""A long session opens from a snapshot or from memory, and is then just what its journal says."""

import asyncio
import copy
import hashlib
import logging
import pickle
import random
import threading
import zlib

import msgspec
import pytest
from store_rig import ODD, execute

from tallyloop import (
    AgentState,
    ContextPolicy,
    Image,
    Session,
    StateError,
    StoreError,
    Text,
    TurnFinished,
    UserMessage,
    audit,
    forget,
    open_store,
    tool,
)
from tallyloop.store import StoreDamaged, journal, sessions
from tallyloop.store.caches import older_messages, recent, restoring, snapshots
from tallyloop.store.caches.older_messages import OlderMessages
from tallyloop.store.maintenance import forgetting
from tallyloop.testing import Reply, ScriptedModel, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(40))
TURNS = 30


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """With these sizes, a few dozen turns do all that thousands would."""
    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 12)
    monkeypatch.setattr(journal, "SHORT_READ_ENTRIES", 12)
    monkeypatch.setattr(snapshots, "_PAGE_MESSAGES", 4)


@pytest.fixture
def reads(monkeypatch):
    """Counts the journal records and the messages of snapshots that are decoded."""
    counts = {"records": 0, "messages": 0}
    decode, read_pages = journal.decode, snapshots.read_pages

    def counted_decode(record):
        counts["records"] += 1
        return decode(record)

    def counted_pages(*arguments):
        pages = read_pages(*arguments)
        counts["messages"] += sum(len(page.messages) for page in pages)
        return pages

    monkeypatch.setattr(journal, "decode", counted_decode)
    monkeypatch.setattr(snapshots, "read_pages", counted_pages)
    return counts


def look() -> str:
    return "seen " * 20


@tool(approval=True)
def pay(cents: int) -> str:
    return f"paid {cents}"


def answer(request):
    last = request.messages[-1].text
    if not request.tools:
        return "A summary."
    if last.startswith("look"):
        return Reply(calls=[call("look"), call("look")])
    if last.startswith("pay"):
        return call("pay", cents=5)
    return "An answer of some length. " * 20


def session(location, id="s", **settings):
    model = ScriptedModel(answer, context_window=4000)
    return Session(model, id=id, store=location, tools=[look, pay], **settings)


async def talk(location, turns=TURNS, word="question"):
    async with session(location) as held:
        for number in range(turns):
            await held.ask(f"{word} {number}")


def as_a_new_process(location, id="s"):
    recent.OF_THIS_PROCESS.drop(open_store(location).name, id)


async def opened_anew(location):
    as_a_new_process(location)
    async with session(location) as opened:
        return opened.agent.state


async def stored_snapshot(location):
    store = open_store(location)
    return await store.read(
        lambda db: snapshots.read_whole(db, "s", sessions.key_of(db, store.name, "s"))
    )


def blob(location, data):
    is_postgres = str(location).startswith("postgresql:")
    return f"decode('{data.hex()}', 'hex')" if is_postgres else f"x'{data.hex()}'"


async def test_opening_reads_no_more_of_a_longer_session(any_db, reads):
    for _ in range(2):
        await talk(any_db)
        reads.update(records=0, messages=0)
        state = await opened_anew(any_db)
        seen = len(state.history) - state.view.start
        assert state.view.start > 20, "it was never compacted"
        assert reads["records"] < restoring.SNAPSHOT_EVERY
        assert 0 < reads["messages"] <= seen + 16
        assert state == await open_store(any_db).state("s")


async def test_a_young_fork_of_a_long_session_opens_from_its_snapshot(any_db, reads, monkeypatch):
    await talk(any_db)
    await session(any_db).fork("fork")
    await session(any_db, "fork").ask("question")
    whole = await open_store(any_db).state("fork")
    assert whole.seq < journal.SHORT_READ_ENTRIES
    writes = []
    monkeypatch.setattr(snapshots, "write", lambda *arguments: writes.append(arguments))
    reads.update(records=0, messages=0)
    as_a_new_process(any_db, "fork")
    async with session(any_db, "fork") as opened:
        pass
    assert (reads["records"], len(writes)) == (0, 0)
    assert opened.agent.state == whole


async def test_a_turn_from_a_snapshot_sends_what_one_from_the_journal_would(db, tmp_path):
    await talk(db)
    twin = tmp_path / "twin.db"
    execute(db, f"VACUUM INTO '{twin}'")
    execute(twin, "DELETE FROM snapshots")
    as_a_new_process(db)
    requests = []
    for location in (db, twin):
        opened = session(location)
        await opened.ask("one more")
        requests.append(
            [(r.messages, r.estimated_input_tokens) for r in opened.config.model.requests]
        )
    assert requests[0] == requests[1]


async def test_the_process_that_ran_the_last_turn_reads_and_counts_only_what_is_new(any_db, reads):
    counted = []

    def tokenizer(text):
        counted.append(text)
        return len(text) // 4

    async def turn(prompt, tokenizer=tokenizer):
        await session(any_db, context_policy=ContextPolicy(tokenizer=tokenizer)).ask(prompt)

    for number in range(8):
        await turn(f"question {number}")
    reads.update(records=0, messages=0)
    counted.clear()
    async with session(any_db) as opened:
        assert reads == {"records": 0, "messages": 0}
        assert len(opened.history) == 16
    for prompt in ("first", "second"):
        counted.clear()
        await turn(prompt)
    assert "second" in counted and "question 3" not in counted

    await turn("third", lambda text: tokenizer(text) + 1)
    assert "question 3" in counted, "another tokenizer must count for itself"


async def test_what_another_process_added_is_not_missed(any_db):
    await talk(any_db, 8)
    name = open_store(any_db).name
    before = recent.OF_THIS_PROCESS.get(name, "s")
    for turns in (1, 6):
        await talk(any_db, turns, "elsewhere")
        recent.OF_THIS_PROCESS.keep(name, "s", before, 1)
        assert session(any_db).agent.state == await open_store(any_db).state("s")


async def test_what_another_process_erased_is_not_served_from_memory(any_db):
    await talk(any_db, 8, "secret")
    name = open_store(any_db).name
    before = recent.OF_THIS_PROCESS.get(name, "s")
    await forget(any_db, "s", rewrite=False)
    assert recent.OF_THIS_PROCESS.get(name, "s") is None
    assert execute(any_db, "SELECT count(*) FROM snapshots") == [(0,)]

    recent.OF_THIS_PROCESS.keep(name, "s", before, 1)
    assert session(any_db).history == []
    assert recent.OF_THIS_PROCESS.get(name, "s") is None

    await talk(any_db, 9, "public")  # Its journal is now longer than the one that is remembered.
    recent.OF_THIS_PROCESS.keep(name, "s", before, 1)
    assert "secret" not in repr(session(any_db).history)


async def test_opening_drops_what_another_process_erased_though_the_id_is_in_use_again(db):
    await talk(db, 8, "secret")
    name = open_store(db).name
    before = recent.OF_THIS_PROCESS.get(name, "s")
    await forget(db, "s", rewrite=False)
    await talk(db, 9, "public")
    recent.OF_THIS_PROCESS.keep(name, "s", before, 1)
    async with session(db):
        pass
    assert "secret" not in repr(recent.OF_THIS_PROCESS.get(name, "s"))


async def test_a_forget_that_is_cancelled_but_goes_ahead_leaves_nothing_in_memory(db, monkeypatch):
    await talk(db, 8, "secret")
    loop, erase = asyncio.get_running_loop(), forgetting._erase

    def cancel_and_erase(*arguments):
        loop.call_soon_threadsafe(task.cancel)
        return erase(*arguments)

    monkeypatch.setattr(forgetting, "_erase", cancel_and_erase)
    task = asyncio.create_task(forget(db, "s"))
    await asyncio.wait([task])
    assert task.cancelled() and await open_store(db).entries("s") == []
    assert recent.OF_THIS_PROCESS.get(open_store(db).name, "s") is None


async def test_an_edit_to_one_sessions_open_call_does_not_reach_another(db):
    await talk(db, 8)
    first = session(db)
    await first.ask("pay")
    first.history[-1].tool_calls[0].arguments["cents"] = 500
    second = session(db)
    await second.approve()
    await second.resume()
    assert second.history[-2].text == "paid 5"


DAMAGE = {
    "head garbled": "UPDATE snapshots SET data = {garbage} WHERE page = -1",
    "head missing": "DELETE FROM snapshots WHERE page = -1",
    "first page garbled": "UPDATE snapshots SET data = {garbage} WHERE page = 0",
    "old page garbled": "UPDATE snapshots SET data = {garbage} WHERE page = 8",
    "old page missing": "DELETE FROM snapshots WHERE page = 8",
    "old page of another type": "UPDATE snapshots SET data = {other} WHERE page = 8",
    "old page misplaced": "UPDATE snapshots SET data = (SELECT data FROM snapshots WHERE page = 4) "
    "WHERE page = 8",
    "last page missing": "DELETE FROM snapshots WHERE page = (SELECT max(page) FROM snapshots)",
    "all garbled": "UPDATE snapshots SET data = {garbage}",
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_snapshot_is_passed_over_and_rebuilt(any_db, damage):
    await talk(any_db)
    values = {"garbage": blob(any_db, b"x\x01junk"), "other": blob(any_db, zlib.compress(b"[]"))}
    execute(any_db, DAMAGE[damage].format(**values))
    if damage != "head missing":
        assert {finding.kind for finding in (await audit(any_db)).findings} == {"snapshot"}

    whole = await open_store(any_db).state("s")
    as_a_new_process(any_db)
    async with session(any_db) as opened:
        assert opened.agent.state == whole
    assert await stored_snapshot(any_db) == whole
    assert (await audit(any_db)).ok


async def test_audit_finds_a_snapshot_that_decodes_but_is_wrong(any_db):
    await talk(any_db)
    [(data,)] = execute(any_db, "SELECT data FROM snapshots WHERE page = 8")
    edited = zlib.compress(zlib.decompress(data).replace(b"question", b"forgery"))
    execute(any_db, f"UPDATE snapshots SET data = {blob(any_db, edited)} WHERE page = 8")
    [finding] = (await audit(any_db)).findings
    assert (finding.kind, finding.session) == ("snapshot", "s")
    assert "DELETE FROM snapshots" in finding.problem


async def test_the_snapshot_of_another_journal_is_not_used(db):
    await talk(db, word="first")
    execute(db, "CREATE TABLE aside AS SELECT * FROM snapshots")
    await forget(db, "s")
    await talk(db, word="second")
    execute(db, "DELETE FROM snapshots", "INSERT INTO snapshots SELECT * FROM aside")
    assert await opened_anew(db) == await open_store(db).state("s")


async def test_a_snapshot_of_another_version_is_replaced(db, monkeypatch):
    await talk(db)
    monkeypatch.setattr(snapshots, "VERSION", snapshots.VERSION + 1)
    assert await stored_snapshot(db) is None
    assert (await audit(db)).ok
    assert await opened_anew(db) == await stored_snapshot(db)


def test_a_change_to_the_state_raises_the_version_of_snapshots():
    def fields(kind, seen):
        if isinstance(kind, msgspec.inspect.StructType) and kind.cls not in seen:
            seen.add(kind.cls)
            for field in kind.fields:
                yield f"{kind.cls.__name__}.{field.encode_name}"
                yield from fields(field.type, seen)
        for name in ("item_type", "value_type"):
            if hasattr(kind, name):
                yield from fields(getattr(kind, name), seen)
        for member in getattr(kind, "types", ()):
            yield from fields(member, seen)

    names = sorted(fields(msgspec.inspect.type_info(AgentState), set()))
    fingerprint = hashlib.sha256(" ".join(names).encode()).hexdigest()[:12]
    # An old snapshot would give a new field its default, and not what the fold gives it.
    assert (snapshots.VERSION, fingerprint) == (8, "e292457a1508")


async def test_damage_to_the_journal_after_a_snapshot_is_still_refused(db):
    await talk(db)
    async with session(db) as opened:
        await opened.agent.append_system("after the snapshot")
    execute(db, "UPDATE journal SET record = '{}' WHERE seq = (SELECT max(seq) FROM journal)")
    with pytest.raises(StoreDamaged):
        await opened_anew(db)


async def test_an_unread_history_stays_as_it_was_whatever_the_session_does_next(any_db):
    await talk(any_db)
    expected = list((await open_store(any_db).state("s")).history)
    history = (await opened_anew(any_db)).history
    as_a_new_process(any_db)  # Otherwise the rewind would share this history, and so read it.
    await session(any_db).rewind(TURNS - 2)
    await talk(any_db, word="instead")
    assert history[10] == expected[10]
    assert history == expected


async def test_an_unread_history_says_so_when_its_session_has_been_forgotten(db):
    await talk(db)
    history = (await opened_anew(db)).history
    await forget(db, "s")
    await talk(db, word="afterwards")
    assert history[-2].text == f"question {TURNS - 1}"
    with pytest.raises(StateError, match="no longer in the store"):
        history[10]


async def test_an_unread_history_says_so_when_its_store_has_been_deleted(db):
    await talk(db)
    history = (await opened_anew(db)).history
    db.unlink()
    with pytest.raises(StateError, match="no longer in the store"):
        history[10]


async def test_a_query_of_a_store_in_memory_can_read_a_long_history(monkeypatch):
    store = open_store(":memory:")
    await talk(store)
    store._recent.drop(store.name, "s")
    async with session(store) as opened:
        # The query runs on the one thread that could read for it, so a read would never end.
        monkeypatch.setattr(older_messages, "wait_for", None)
        assert await store.read(lambda db: opened.history[10].text) == "question 5"


async def test_an_unread_history_copies_pickles_and_slices_whole(db):
    await talk(db)
    whole = await open_store(db).state("s")
    expected = list(whole.history)
    for use in (
        copy.deepcopy,
        lambda history: pickle.loads(pickle.dumps(history)),
        lambda history: [*history[:7], *history[7:]],
        lambda history: list(reversed(history))[::-1],
        lambda history: history[::-1][::-1],
        lambda history: history.amended(9, expected[9]),
        lambda history: history.tail(0),
    ):
        assert use((await opened_anew(db)).history) == expected
    assert AgentState.from_json((await opened_anew(db)).to_json()) == whole


async def test_deciding_and_rewinding_leave_the_older_messages_unread(db, monkeypatch):
    await talk(db)
    monkeypatch.setattr(OlderMessages, "_read", None)
    for step in (
        lambda s: s.ask("question"),
        lambda s: s.rewind(),
        lambda s: s.ask("pay"),
        lambda s: s.preflight(),
        lambda s: s.approve(),
        lambda s: s.resume(),
    ):
        as_a_new_process(db)
        await step(session(db))
    assert (await open_store(db).state("s")).history[-2].text == "paid 5"


async def test_a_long_journal_is_never_folded_on_the_thread_that_writes(any_db, monkeypatch):
    await talk(any_db)
    execute(any_db, "DELETE FROM snapshots")
    threads, decode = set(), journal.decode

    def noted(record):
        threads.add(threading.current_thread().name)
        return decode(record)

    monkeypatch.setattr(journal, "decode", noted)
    store = open_store(any_db)
    await opened_anew(any_db)
    await asyncio.gather(store.state("s"), store.entries("s"), store.messages("s"))
    assert threads and not threads & {"tallyloop-store", "MainThread"}


async def test_a_session_that_has_run_once_costs_no_snapshot_and_no_memory(db):
    model = ScriptedModel([*[call("look")] * 10, "done", "again"])
    await Session(model, id="s", store=db, tools=[look]).ask("go")
    assert await stored_snapshot(db) is None
    assert recent.OF_THIS_PROCESS.get(open_store(db).name, "s") is None
    await Session(model, id="s", store=db, tools=[look]).ask("go on")
    assert await stored_snapshot(db) == await open_store(db).state("s")


async def test_a_snapshot_that_cannot_be_written_costs_no_answer(db, monkeypatch, caplog):
    def full(*_):
        raise StoreError("The disk is full.")

    await talk(db, 2)
    monkeypatch.setattr(snapshots, "write", full)
    with caplog.at_level(logging.WARNING):
        assert (await session(db).ask("question")).text.startswith("An answer")
    assert "The disk is full" in caplog.text


async def test_a_held_session_is_free_at_its_last_event_even_when_a_snapshot_is_due(db):
    async with session(db) as held:
        for _ in range(6):
            async for event in held.stream("pay"):
                if isinstance(event, TurnFinished):
                    await held.abandon()
    assert await stored_snapshot(db)


def test_memory_is_bounded_by_sessions_and_by_bytes():
    memory = recent.RecentSessions()
    for number in range(recent.MAX_SESSIONS + 1):
        memory.keep("store", str(number), number, 1)
    assert (memory.get("store", "0"), memory.get("store", "1")) == (None, 1)
    for name in "abc":
        memory.keep("store", name, name, recent.MAX_BYTES // 2)
    assert [memory.get("store", name) for name in "abc"] == [None, "b", "c"]
    memory.keep("store", "c", "grown", recent.MAX_BYTES)
    assert [memory.get("store", name) for name in "bc"] == ["b", None]


async def test_older_messages_that_are_read_later_count_towards_the_bound(db):
    await talk(db, 2 * TURNS)
    as_a_new_process(db)
    counted = recent.OF_THIS_PROCESS._bytes
    history = (await opened_anew(db)).history
    characters = sum(len(message.text) for message in history)
    assert recent.OF_THIS_PROCESS._bytes >= counted + characters


async def test_a_snapshots_system_prompt_counts_towards_the_bound(db):
    system = "Be brief. " * 10_000
    for _ in range(8):
        await Session(ScriptedModel(["Yes."]), id="s", store=db, system=system).ask("question")
    as_a_new_process(db)
    counted = recent.OF_THIS_PROCESS._bytes
    await opened_anew(db)
    assert recent.OF_THIS_PROCESS._bytes >= counted + len(system)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("in_memory", [False, True])
async def test_any_use_of_a_session_opens_as_its_journal_folds(db, seed, in_memory):
    rng = random.Random(seed)
    store = open_store(":memory:" if in_memory else db)
    id = "s"

    async def notice(*_):
        return "A notice."

    async with store:
        await session(store).ask("question")
        for step in range(70):
            if rng.random() < 0.5:
                store._recent.drop(store.name, id)
            async with session(store, id) as s:
                assert s.agent.state.seq == (await store.state(id)).seq
                action = rng.choices(range(8), [8, 4, 2, 2, 1, 1, 1, 0.3])[0]
                if s.agent.state.pending:
                    await s.approve()
                    await s.resume()
                elif action < 3:
                    await s.ask(["question", "look", "pay"][action])
                elif action == 3:
                    turns = sum(type(m) is UserMessage for m in (await store.state(id)).history)
                    await s.rewind(rng.randint(0, min(turns, rng.choice([2, 12]))))
                elif action == 4:
                    s.agent.set_before_generation_notice(notice)
                    await s.ask(UserMessage([Text(ODD), Image(PNG)]))
                elif action == 5:
                    await s.compact()
                elif action == 6:
                    id = (await s.fork(f"fork {step}")).id
                else:
                    s.agent.replace_context([UserMessage("in its place")] * 13)
            if rng.random() < 0.3:
                assert session(store, id).agent.state == await store.state(id)
        assert await store.read(lambda db: db.execute("SELECT 1 FROM snapshots").fetchone())
        assert (await audit(store)).findings == ()
