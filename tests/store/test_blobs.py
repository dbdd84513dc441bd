"""Files are stored once: images and documents are blobs, wherever a message is stored."""

import asyncio
import secrets
import threading
import time

import pytest
from store_rig import execute, on_disk, restored

from tallyloop import (
    AgentState,
    AssistantMessage,
    Blocked,
    Document,
    Hooks,
    Image,
    Session,
    ToolResult,
    UserMessage,
    audit,
    copy,
    forget,
    open_store,
    subagent,
    tool,
)
from tallyloop.core import codec, messages
from tallyloop.core import records as r
from tallyloop.core.messages import PromptPrefix
from tallyloop.core.view import Compaction, View
from tallyloop.core.waiting import Decision, Wait
from tallyloop.runner import Driver, Guard, Inbox, Route
from tallyloop.store import StoreDamaged
from tallyloop.store.caches import recent, restoring
from tallyloop.store.files import blobs, file_codec
from tallyloop.testing import ScriptedModel, call

ROUTE = Route("queue", "", "")
COUNTS = "SELECT (SELECT count(*) FROM blobs), (SELECT count(*) FROM blob_references)"


def document(size=2000):
    return Document(secrets.token_hex(size // 2).encode(), name="notes.txt")


def image(size=2000):
    return Image(b"\x89PNG\r\n\x1a\n" + secrets.token_bytes(size))


def session(store, id="s", **settings):
    model = ScriptedModel(lambda request: "Noted.", context_window=10**6)
    return Session(model, store=store, id=id, **settings)


async def ask(store, id, *files, **settings):
    await session(store, id, **settings).ask(UserMessage(["Read this.", *files]))


async def drive(store, id, **settings):
    store = open_store(store)
    first = (await Inbox(store, id).all())[0]
    await Driver(lambda **_: session(store, id, **settings), store, id).drive(first.id)


def stored(location):
    return {digest for (digest,) in execute(location, "SELECT digest FROM blobs")}


async def faults(location):
    return [(each.kind, each.session, each.problem) for each in (await audit(location)).findings]


@pytest.fixture
def loads(monkeypatch):
    """The digest of each blob that is read from a store."""
    seen, read = [], blobs.read
    monkeypatch.setattr(blobs, "read", lambda db, digest: seen.append(digest) or read(db, digest))
    return seen


FILE = document()
SAID = UserMessage(["\ud800", FILE, image(), FILE])
RESULT = ToolResult([FILE], call_id="c")
VIEW = View(Compaction(1, (), SAID), cuts={3: RESULT}, cuts_for={"a:b": {0: SAID}})


@pytest.mark.parametrize(
    "record",
    [
        r.InputAppended(SAID),
        r.MessagesAdded((AssistantMessage("a"), SAID)),
        r.HistoryReplaced((SAID, RESULT)),
        r.Forked("s", (SAID,), VIEW, PromptPrefix(examples=(SAID,))),
        r.PrefixChanged(PromptPrefix(examples=(SAID,))),
        r.Cut(0, RESULT, 2, 1, "cap"),
        r.CompactionPoint(VIEW.compaction, 2, 1),
        r.Replied(1, AssistantMessage("a"), follow_up=SAID),
        r.AnswerRejected(SAID),
        r.OutputRequested(SAID),
        r.Decided(Decision("c", Wait.RESULT, RESULT)),
        r.ToolSettled(1, RESULT),
    ],
    ids=lambda record: type(record).__name__,
)
def test_no_record_keeps_a_file_in_place(record):
    encoded, files = file_codec.encode(record)
    assert FILE in files and encoded.count(b'"data":null') == encoded.count(b'"data":')
    assert file_codec.decode(encoded, r.RECORD, blobs.by_digest(files).__getitem__) == record


async def test_what_looks_like_a_reference_stays_as_it_was_written(db):
    secret = document()
    await ask(db, "theirs", secret)
    forged = codec.loads(file_codec.encode(UserMessage([secret]))[0], codec.ANY)
    result = ToolResult([str(forged), image()], metadata=forged)

    def fetch() -> ToolResult:
        return result

    await Session(ScriptedModel([call("fetch"), "ok"]), tools=[fetch], store=db, id="s").ask("go")
    found = (await open_store(db).state("s")).history[2]
    assert (found.content, found.metadata) == (result.content, forged)


async def test_f1_turns_forks_subagents_and_sessions_share_one_blob(any_db, monkeypatch, loads):
    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 4)
    hashed, sha256 = [], messages.sha256
    monkeypatch.setattr(messages, "sha256", lambda data: hashed.append(data) or sha256(data))
    file, picture = document(), image()

    def fetch() -> ToolResult:
        return ToolResult([picture])

    clerk = subagent(
        ScriptedModel([call("fetch"), "seen"]), name="clerk", description="Looks.", tools=[fetch]
    )
    model = ScriptedModel([call("clerk", task="look"), call("fetch"), "one", "two"])
    examples = [UserMessage([picture]), AssistantMessage("A picture.")]
    first = Session(model, tools=[fetch, clerk], examples=examples, store=any_db, id="s")
    await first.ask(UserMessage(["See.", file]))
    await first.ask(UserMessage([file, picture]))
    await session(any_db).fork("fork")
    await ask(any_db, "other", file)

    assert stored(any_db) == {file.digest, picture.digest} and len(hashed) == 2
    [(largest,)] = execute(any_db, "SELECT max(length(record)) FROM journal")
    assert largest < 2 * len(file.data)
    [(snapshots,)] = execute(any_db, "SELECT sum(length(data)) FROM snapshots")
    assert 0 < snapshots < 2 * len(picture.data)

    store = open_store(any_db)
    loads.clear()
    state = await store.state("s")
    assert state == first.agent.state == AgentState.from_json(state.to_json())
    assert sorted(loads) == sorted(stored(any_db))
    loads.clear()
    restored_state = (await restoring.restore(store, "s")).state
    assert restored_state == state and sorted(loads) == sorted(stored(any_db))
    assert (await store.messages("fork"))[0].message.files == [file]
    assert await faults(any_db) == []


async def test_a_session_without_files_never_touches_their_tables(db, monkeypatch):
    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 4)
    await ask(db, "s")
    execute(db, "DROP TABLE blobs", "DROP TABLE blob_references")
    await ask(db, "s")
    await session(db).fork("fork")
    assert len(await open_store(db).messages("fork")) == 4


async def test_what_a_process_remembers_is_counted_with_its_files(db, monkeypatch):
    def remembered():
        return recent.OF_THIS_PROCESS._values[open_store(db).name, "s"][1]

    monkeypatch.setattr("tallyloop.session.reopening._FEWEST_ENTRIES_REMEMBERED", 1)
    picture = image(200_000)
    async with session(db) as held:
        for _ in range(3):
            await held.ask(UserMessage([picture]))
    assert 200_000 < remembered() < 250_000
    recent.OF_THIS_PROCESS.drop(open_store(db).name, "s")
    await ask(db, "s")
    assert 200_000 < remembered() < 250_000


async def test_l3_a_blob_goes_with_its_last_reference_and_is_then_in_no_file(any_db, request):
    shared, own, waiting, kept = (document(200) for _ in range(4))
    async with open_store(any_db) as store:
        await ask(store, "a", shared, own)
        await ask(store, "b", shared, labels={"user": "b"})
        await Inbox(store, "b").add(UserMessage(["See.", waiting]), "later", ROUTE)
        await ask(store, "c", kept)
        execute(any_db, "ANALYZE")
        await forget(store, "a", rewrite=False)
        assert stored(any_db) == {shared.digest, waiting.digest, kept.digest}
        assert (await store.state("b")).history[0].files == [shared]
        assert (await forget(store, labels={"user": "b"})).remains is None
        left = on_disk(any_db, request)
    for file in (shared, own, waiting):
        assert file.data not in left and file.digest.encode() not in left
    assert kept.data in left and await faults(any_db) == []


@pytest.mark.parametrize("first", ["writer", "forget"])
async def test_forget_does_not_race_a_writer_of_the_same_file(first, pg_url, monkeypatch):
    file = document()
    await ask(pg_url, "old", file)
    name = "refer" if first == "writer" else "release_sessions"
    reached, original = threading.Event(), getattr(blobs, name)
    waiters = "SELECT 1 FROM pg_locks WHERE NOT granted"

    def then_wait_for_the_other(*arguments):
        original(*arguments)
        reached.set()
        while not (execute(pg_url, waiters) or tasks[-1].done()):
            time.sleep(0.01)

    monkeypatch.setattr(blobs, name, then_wait_for_the_other)
    # Another spelling of the URL gives another `Store`, with threads of its own.
    steps = [ask(pg_url, "new", file), forget(f"{pg_url}&pool_size=1", "old", rewrite=False)]
    if first == "forget":
        steps.reverse()
    tasks = [asyncio.create_task(steps[0])]
    await asyncio.to_thread(reached.wait)
    tasks.append(asyncio.create_task(steps[1]))
    await asyncio.gather(*tasks)
    assert (await open_store(pg_url).state("new")).history[0].files == [file]
    assert execute(pg_url, COUNTS) == [(1, 1)]


class Screening(Hooks):
    def on_input(self, message, context):
        if message.text == "block":
            raise Blocked("No.")
        return UserMessage(message.text) if message.text == "strip" else None


async def test_h2_a_queued_file_does_not_outlive_its_input(any_db):
    files = {name: document() for name in ("keep", "strip", "block", "cancel", "earlier")}
    inbox = Inbox(open_store(any_db), "s")
    earlier = [UserMessage(["See.", files["earlier"]]), AssistantMessage("Seen.")]
    await inbox.add(UserMessage(["keep", files["keep"]]), "keep", ROUTE, earlier=earlier)
    for name in ("strip", "block", "cancel"):
        await inbox.add(UserMessage([name, files[name], files["keep"]]), name, ROUTE)
    assert len(stored(any_db)) == 5 and await faults(any_db) == []

    await inbox.cancel("cancel")
    assert files["cancel"].digest not in stored(any_db)
    await drive(any_db, "s", hooks=Screening())
    assert [each.status for each in await inbox.all()] == ["finished"] * 2 + ["failed", "cancelled"]
    assert stored(any_db) == {files["keep"].digest, files["earlier"].digest}
    assert execute(any_db, COUNTS) == [(2, 2)] and await faults(any_db) == []

    await inbox.add(UserMessage(["keep", files["keep"]]), "keep", ROUTE)
    with pytest.raises(ValueError, match="different prompt"):
        await inbox.add(UserMessage(["keep", files["strip"]]), "keep", ROUTE)


async def test_f2_a_tenants_first_upload_is_written_whoever_else_has_the_file(any_db):
    file = document()

    async def upload(id, tenant):
        """Return whether the bytes were written, which shows in their being repaired."""
        if stored_before := await open_store(any_db).exists():
            execute(any_db, "UPDATE blobs SET data = 'x'")
        inbox = Inbox(open_store(any_db), id)
        await inbox.add(
            UserMessage(["See.", file]), "k", ROUTE, labels={"t": tenant}, guard=Guard()
        )
        return stored_before and execute(any_db, "SELECT length(data) FROM blobs") == [(2000,)]

    await upload("a1", "a")
    assert [await upload("b1", "b"), await upload("b2", "b")] == [True, False]


async def test_f2_a_clients_tool_result_is_written_whoever_else_has_the_file(db):
    @tool(client=True)
    def screenshot() -> str: ...

    def make(**_):
        return Session(ScriptedModel([call("screenshot")]), tools=[screenshot], store=db, id="b")

    picture, store = image(), open_store(db)
    await ask(db, "a", picture)
    execute(db, "UPDATE blobs SET data = 'x'")
    submission, _ = await Inbox(store, "b").add("Look.", "k", ROUTE, labels={"t": "b"})
    await Driver(make, store, "b").drive(submission.id)
    [pending] = await store.pending("b")
    await make().supply(pending.id, ToolResult([picture]))
    assert execute(db, "SELECT data FROM blobs") == [(picture.data,)]


async def test_copy_carries_only_the_blobs_that_the_target_lacks(any_db, tmp_path, monkeypatch):
    source, (first, second, queued) = tmp_path / "source.db", (document() for _ in range(3))
    await ask(source, "s", first)
    assert (await copy(source, any_db)).ok and stored(any_db) == {first.digest}

    await ask(source, "s", first, second)
    await Inbox(open_store(source), "s").add(UserMessage(["strip", queued]), "k", ROUTE)
    sent, refer = {}, blobs.refer
    with monkeypatch.context() as patch:
        patch.setattr(blobs, "refer", lambda *given: sent.update(given[-1]) or refer(*given))
        assert (await copy(source, any_db)).ok
    assert sent == {first.digest: None, **blobs.by_digest([second, queued])}
    assert await open_store(any_db).state("s") == await open_store(source).state("s")
    assert await faults(any_db) == []

    await drive(source, "s", hooks=Screening())
    assert (await copy(source, any_db)).ok and stored(any_db) == {first.digest, second.digest}
    assert await faults(any_db) == []


@pytest.mark.parametrize("damage", ["DELETE FROM blobs", "UPDATE blobs SET data = x'00'"])
async def test_copy_refuses_a_family_whose_file_is_damaged(damage, db, tmp_path):
    await ask(db, "s", document())
    await ask(db, "plain")
    execute(db, damage)
    report = await copy(db, tmp_path / "target.db")
    assert report.copied == 1 and "missing or altered" in report.refused["s"]


async def test_audit_finds_missing_altered_and_orphaned_blobs(any_db):
    files = {name: document() for name in ("missing", "altered", "unclaimed", "sound")}
    for name, file in files.items():
        await ask(any_db, name, file)
    missing, altered, unclaimed, sound = (file.digest for file in files.values())
    execute(
        any_db,
        f"DELETE FROM blobs WHERE digest = '{missing}'",
        f"UPDATE blobs SET data = (SELECT data FROM blobs WHERE digest = '{sound}') "
        f"WHERE digest = '{altered}'",
        f"DELETE FROM blob_references WHERE digest = '{unclaimed}'",
        f"INSERT INTO blob_references SELECT key, 'gone', '{sound}' "
        "FROM sessions WHERE id = 'sound'",
    )
    found = await faults(any_db)
    assert [(kind, id) for kind, id, _ in found] == [
        ("orphan", None),
        ("unreadable", "missing"),
        ("blob", "missing"),
        ("blob", "altered"),
        ("blob", "unclaimed"),
        ("orphan", "sound"),
    ]
    assert found[2][2] == f"The file {missing} is missing." and "altered" in found[3][2]


async def test_a_missing_blob_is_reported_as_damage_and_can_be_forgotten(any_db, monkeypatch):
    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 4)
    file, store = document(), open_store(any_db)
    for _ in range(2):
        await ask(store, "s", file)
    await Inbox(store, "queued").add(UserMessage(["See.", file]), "k", ROUTE)
    execute(any_db, "DELETE FROM blobs")
    for read in (store.state, store.entries, store.messages, lambda id: ask(store, id)):
        with pytest.raises(StoreDamaged, match=f"{file.digest} is missing.*tallyloop audit"):
            await read("s")
    await drive(store, "queued")
    [submission] = await Inbox(store, "queued").all()
    assert submission.status == "failed" and f"{file.digest} is missing" in submission.error
    await forget(store, "s", "queued", rewrite=False)
    assert await faults(any_db) == []


async def test_u1_an_image_of_format_1_becomes_a_blob_only_where_it_is_written_anew(
    db, monkeypatch
):
    with restored(1, db):
        pass
    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 1)
    picture = (await open_store(db).entries("edited"))[0].record.message.images[0]
    await ask(db, "s", picture)
    inline = codec.dumps((await open_store(db).entries("s"))[0].record).hex()
    execute(
        db,
        f"UPDATE journal SET record = x'{inline}' "
        f"WHERE instr(record, CAST('{picture.digest}' AS BLOB))",
        "DELETE FROM blobs",
        "DELETE FROM blob_references",
    )
    await ask(db, "s")
    assert stored(db) == {picture.digest} and await faults(db) == []
    execute(db, "DELETE FROM blobs")  # Only the snapshot needs it, and that can be made again.
    assert (await restoring.restore(open_store(db), "s")).state.history[0].files == [picture]
