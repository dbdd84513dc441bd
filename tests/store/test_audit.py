"""`audit` passes what the product writes, and names each kind of damage planted in it."""

import asyncio
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest
from msgspec.structs import replace
from support import NO_WAIT, ROOT, drop, echo, hang, tallyloop, tallyloop_json

from tallyloop import (
    CheckpointError,
    ContextPolicy,
    ModelError,
    Session,
    StoreError,
    UnknownSession,
    open_store,
    tool,
)
from tallyloop.core import codec
from tallyloop.core import records as r
from tallyloop.store.auditing.audit import audit
from tallyloop.store.store import Lease
from tallyloop.testing import ScriptedModel, call

LONG = "Many words of no weight. " * 60


def session(db, script, name="s", tools=(echo,), **options):
    model = ScriptedModel(script)
    return Session(model, tools=tools, id=name, store=db, retry_policy=NO_WAIT, **options)


async def converse(db, name):
    script = [ModelError("busy"), call("echo", text=LONG), LONG, "two", "A summary.", "three"]
    async with session(db, script, name, labels={"team": "a"}) as s:
        await s.ask("one")
        await s.ask("two")
        assert await s.compact()
        await s.ask("three")


class Planter:
    """Edits the session `s` of a store that also holds a sound one."""

    def __init__(self, db, entries):
        self.db, self.entries = db, entries

    def sql(self, statement, *values):
        with closing(sqlite3.connect(self.db)) as db, db:
            db.execute(statement.replace("$S", "(SELECT key FROM sessions WHERE id = 's')"), values)

    def first(self, kind):
        return next(entry for entry in self.entries if isinstance(entry.record, kind))

    def write(self, seq, record):
        data = record if isinstance(record, bytes | int) else codec.dumps(record)
        self.sql("UPDATE journal SET record = ? WHERE session = $S AND seq = ?", data, seq)
        return seq

    def change(self, kind, **fields):
        entry = self.first(kind)
        return self.write(entry.seq, replace(entry.record, **fields))

    def repeat(self, kind):
        """In place of the record that follows it."""
        entry = self.first(kind)
        return self.write(entry.seq + 1, entry.record)

    def blank(self, kind):
        seq = self.write(self.first(kind).seq, r.OpaqueDropped())
        return next(e.seq for e in self.entries[seq:] if isinstance(e.record, self.noticed[kind]))

    noticed = {r.CallClosed: r.CallOpened, r.ToolSettled: r.Replied, r.CallOpened: r.CallClosed}

    def delete(self, seq):
        self.sql("DELETE FROM journal WHERE session = $S AND seq = ?", seq)
        return seq

    def row(self, statement):
        entry = self.first(r.CallClosed)
        self.sql(f"{statement} WHERE id = ?", entry.record.call)
        return entry.seq

    def own_row(self, assignment):
        self.sql(f"UPDATE sessions SET {assignment} WHERE id = 's'")
        return len(self.entries)

    def second_row(self):
        self.sql("CREATE TABLE loose AS SELECT * FROM ledger")  # without its constraints
        self.sql("DROP TABLE ledger")
        self.sql("ALTER TABLE loose RENAME TO ledger")
        return self.row("INSERT INTO ledger SELECT * FROM ledger")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    async def build(db):
        await converse(db, "s")
        await converse(db, "other")
        return db, await open_store(db).entries("s")

    return asyncio.run(build(tmp_path_factory.mktemp("audit") / "sound.db"))


@pytest.fixture
def plant(sound, db):
    shutil.copy(sound[0], db)
    return Planter(db, sound[1])


def places(report):
    return [(finding.kind, finding.session, finding.record) for finding in report.findings]


# Each plants one fault, and returns the record that must be named.
DAMAGE = {
    "garbled record": ("unreadable", lambda p: p.write(3, b'{"\xff')),
    "record of no known kind": ("unreadable", lambda p: p.write(3, b"{}")),
    "number for a record": ("unreadable", lambda p: p.write(3, 7)),
    "bottomless record": ("unreadable", lambda p: p.write(3, b"[" * 100_000)),
    "missing first record": ("journal", lambda p: p.delete(1)),
    "missing record": ("journal", lambda p: p.delete(5)),
    "missing last record": ("journal", lambda p: p.delete(len(p.entries))),
    "record past the end": ("journal", lambda p: p.own_row("seq = seq - 1")),
    "wrong head": ("journal", lambda p: p.own_row("head = 'x'")),
    "wrong phase": ("journal", lambda p: p.own_row("phase = 'tools'")),
    "stale reply": ("journal", lambda p: p.change(r.Replied, effect=99)),
    "call opened twice": ("call", lambda p: p.repeat(r.CallOpened)),
    "call closed twice": ("call", lambda p: p.repeat(r.CallClosed)),
    "call never closed": ("call", lambda p: p.blank(r.CallClosed)),
    "call never opened": ("call", lambda p: p.blank(r.CallOpened)),
    "tool started twice": ("tool", lambda p: p.repeat(r.ToolDispatched)),
    "tool that nobody called": ("tool", lambda p: p.change(r.ToolDispatched, call="x")),
    "two results": ("tool", lambda p: p.repeat(r.ToolSettled)),
    "no result": ("tool", lambda p: p.blank(r.ToolSettled)),
    "compaction grew": ("compaction", lambda p: p.change(r.CompactionPoint, tokens_after=10**6)),
    "no row": ("ledger", lambda p: p.row("DELETE FROM ledger")),
    "two rows": ("ledger", Planter.second_row),
}
ALONE = [name for name, (kind, _) in DAMAGE.items() if kind not in ("call", "tool")]


@pytest.mark.parametrize("name", DAMAGE)
async def test_audit_names_the_session_and_record_at_fault(plant, name):
    kind, damage = DAMAGE[name]
    record = damage(plant)
    report = await audit(plant.db)
    assert (kind, "s", record) in places(report)
    assert name not in ALONE or len(report.findings) == 1
    assert {finding.session for finding in report.findings} == {"s"}
    assert report.sessions == 2
    assert (await audit(plant.db, "other")).ok


@pytest.mark.parametrize(
    "assignment",
    [
        "status = 'open'",
        "source = 'provider'",
        "input_tokens = input_tokens + 1",
        "reasoning_tokens = 1",
        "cost = 12345",
        "model = 'another'",
        "run = 'another'",
        "root_session = 'other'",
        "started_at = started_at + 1",
        "labels = '{}'",
    ],
)
async def test_audit_compares_each_field_of_a_row(plant, assignment):
    record = plant.row(f"UPDATE ledger SET {assignment}")
    report = await audit(plant.db)
    assert places(report) == [("ledger", "s", record)]
    assert assignment.split()[0] in report.findings[0].problem


async def test_audit_finds_a_row_that_moved_to_another_session(plant):
    record = plant.row("UPDATE ledger SET session = 'other'")
    report = await audit(plant.db)
    assert places(report) == [("ledger", "s", record), ("ledger", "other", None)]
    assert {finding.call for finding in report.findings} == {plant.first(r.CallClosed).record.call}


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE ledger SET status = 'odd' WHERE session = 's'",
        "UPDATE ledger SET started_at = 1e30 WHERE session = 's'",
        "UPDATE sessions SET seq = 'many' WHERE id = 's'",
    ],
)
async def test_audit_reports_a_row_that_cannot_be_decoded(plant, statement):
    plant.sql(statement)
    assert places(await audit(plant.db)) == [("unreadable", "s", None)]


async def test_audit_goes_on_past_damage(plant):
    plant.write(2, b"?")
    plant.write(9, b"?")
    plant.sql("UPDATE sessions SET head = 'x' WHERE id = 'other'")
    assert places(await audit(plant.db)) == [
        ("unreadable", "s", 2),
        ("unreadable", "s", 9),
        ("journal", "other", len(plant.entries)),
    ]


async def test_audit_finds_orphans(plant):
    calls = len(await open_store(plant.db).calls("s"))
    plant.sql("DELETE FROM sessions WHERE id = 's'")
    plant.sql("UPDATE sessions SET parent = 's'")
    report = await audit(plant.db)
    assert [finding.session for finding in report.findings] == [
        None,
        *["s"] * calls,
        "other",
        None,
        None,
    ]
    assert {finding.kind for finding in report.findings} == {"orphan"}


async def test_audit_reports_damage_to_each_page_of_the_file(plant):
    with closing(sqlite3.connect(plant.db)) as db:
        db.execute("VACUUM")  # so that no page is free
        (size,) = db.execute("PRAGMA page_size").fetchone()
    whole = plant.db.read_bytes()
    for start in range(0, len(whole), size):
        plant.db.write_bytes(whole[:start] + b"\xff" * size + whole[start + size :])
        assert not (await audit(plant.db)).ok, start
    plant.db.write_bytes(whole[: len(whole) // 2])
    assert "file" in [finding.kind for finding in (await audit(plant.db)).findings]


async def test_audit_passes_retries_compactions_and_rewinds(db):
    await converse(db, "s")
    async with session(db, ["again"], context_policy=ContextPolicy(summarise=False)) as s:
        await s.agent.truncate_history(0)
        await s.ask("anew")
    report, store = await audit(db), open_store(db)
    assert report.ok
    assert (report.records, report.calls) == (len(await store.entries("s")), 7)


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("failing", range(1, 8))
async def test_audit_passes_deferred_saves(db, monkeypatch, failing, lands):
    saves, save = [], Lease.save

    async def flaky(lease, state, entries):
        saves.append(entries)
        if lands or len(saves) != failing:
            await save(lease, state, entries)
        if len(saves) == failing:
            raise OSError("no space left")

    monkeypatch.setattr(Lease, "save", flaky)
    async with session(db, [call("echo"), "done"]) as s:
        with suppress(CheckpointError):
            await s.ask("go")
        assert (await audit(db)).ok
        assert (await s.resume()).text == "done"
    assert (await audit(db)).ok


@pytest.mark.parametrize("idempotent", [False, True])
async def test_audit_passes_a_run_that_was_dropped_and_resumed(db, idempotent):
    started = []

    @tool(idempotent=idempotent)
    async def act() -> str:
        started.append(True)
        return "done" if len(started) > 1 else await hang()

    await drop(session(db, [call("act")], tools=[act]).ask("go"), lambda: started)
    assert (await audit(db)).ok
    await session(db, ["done"], tools=[act]).resume()
    assert len(started) == 1 + idempotent
    assert (await audit(db)).ok


async def test_audit_passes_a_store_that_is_being_written(db):
    async with session(db, [call("echo")] * 60 + ["done"]) as s:
        run, sizes = asyncio.ensure_future(s.ask("go")), set()
        while not run.done():
            report = await audit(db)
            assert report.ok
            sizes.add(report.records)
        await run
    assert len(sizes) > 1


async def test_audit_reads_a_store_in_memory():
    await converse(store := open_store(":memory:"), "s")
    report = await audit(store)
    assert report.ok and report.calls == 6


@pytest.mark.parametrize(
    "dump", sorted((ROOT / "tests" / "formats").glob("*.sql")), ids=lambda p: p.stem
)
async def test_audit_passes_each_format_and_leaves_it_as_it_is(tmp_path, dump):
    with closing(sqlite3.connect(path := tmp_path / "old.db")) as db:
        db.executescript(dump.read_text("utf-8"))
        db.execute("PRAGMA journal_mode = WAL")
    before = path.read_bytes()
    report = await audit(path)
    assert report.ok and report.calls
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


async def test_audit_does_not_pass_what_is_not_there(plant, tmp_path):
    with pytest.raises(StoreError, match="no store at"):
        await audit(tmp_path / "typo.db")
    assert not (tmp_path / "typo.db").exists()
    with pytest.raises(UnknownSession):
        await audit(plant.db, "typo")


def test_audit_command(plant):
    assert tallyloop("audit", "--db", plant.db).stdout.startswith("No faults in 2 sessions")
    record = plant.row("UPDATE ledger SET model = 'red' || char(27) || '[31m'")
    printed = tallyloop("audit", "--db", plant.db, code=1).stdout
    assert printed.startswith(f"session s, record {record}, call ")
    assert "\x1b" not in printed and "1 fault in" in printed
    report = tallyloop_json("audit", "--db", plant.db, "--session", "s", code=1)
    assert (report["ok"], report["sessions"]) == (False, 1)
    assert [(f["kind"], f["session"], f["record"]) for f in report["findings"]] == [
        ("ledger", "s", record)
    ]
