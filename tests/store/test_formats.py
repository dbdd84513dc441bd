"""A store of every format opens for ever. formats/write.py made each dump with its own release."""

import hashlib
import json
from contextlib import closing

import pytest
from store_rig import FORMATS, restored
from stored_names import stored_names
from support import ROOT, counting, statuses

from tallyloop import Document, Session, audit, copy, open_store
from tallyloop.core import codec, records
from tallyloop.runner import Inbox
from tallyloop.store import schema
from tallyloop.store.files import file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sqlite.connection import connect
from tallyloop.store.sqlite.migration import migrate
from tallyloop.testing import ScriptedModel

FOLDER = ROOT / "tests" / "formats"
# The digests of each released format's migration step and dump. Add to these, and change none.
RELEASED = {
    1: ("07ee1504d21d6ef7", "395a101fa295c653"),
    2: ("7b53d36a486dc6f2", "c107458c3a6548d0"),
}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("version", RELEASED)
def test_u1_a_released_step_and_its_dump_are_as_they_were(version):
    step = "\n".join(f"{type(sql).__name__} {sql}" for sql in schema.MIGRATIONS[version - 1])
    dump = (FOLDER / f"{version}.sql").read_text("utf-8")
    assert (digest(step), digest(dump)) == RELEASED[version]


def test_u1_every_released_tag_field_default_and_value_is_still_there():
    files = FOLDER.glob("*.names.txt")
    released = {line for file in files for line in file.read_text("utf-8").splitlines()}
    assert "CallClosed has type call_closed" in released
    assert released - set(stored_names()) == set()


def decode(db, data):
    return LoadedBlobs().decode(db, data, records.RECORD)


def test_the_newest_dump_has_every_kind_of_record_and_a_row_in_every_table():
    with restored(FORMATS[-1]) as db:
        kinds = {type(decode(db, data)) for (data,) in db.execute("SELECT record FROM journal")}
        tables = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        empty = [name for (name,) in tables if not db.execute(f"SELECT * FROM {name}").fetchall()]
    assert (set(records.Record.__args__) - kinds, empty) == (set(), [])


@pytest.mark.parametrize("version", FORMATS)
def test_a_dump_migrates_to_the_tables_of_a_new_store_and_no_field_of_it_is_lost(version):
    layout = "SELECT name, sql FROM sqlite_master ORDER BY name"
    with restored(version) as old, closing(connect(None, create=True)) as new:
        migrate(old, "dump")
        assert old.execute(layout).fetchall() == new.execute(layout).fetchall()
        for (data,) in old.execute("SELECT record FROM journal"):
            record = decode(old, data)
            encoded = codec.dumps(record) if version == 1 else file_codec.encode(record)[0]
            stored, again = json.loads(data), json.loads(encoded)
            if version == 1 and stored.get("limits"):  # It had no such limits.
                stored["limits"] |= {"max_repeated_failures": 10, "max_tool_calls": None}
            assert again == stored


@pytest.mark.parametrize("version", FORMATS)
async def test_a_dump_opens_whole_and_resumes(version, any_db, tmp_path):
    with restored(version, dump := tmp_path / "dump.db") as db:
        [stored] = db.execute("SELECT count(*), sum(input_tokens), sum(cost) FROM ledger")
    assert (await copy(dump, any_db)).ok
    store, log = open_store(any_db), []
    totals = await store.totals()
    assert (totals.calls, totals.usage.input_tokens, totals.cost) == stored
    assert [message.text for message in (await store.state("fork")).history] == ["summary \ud800\0"]
    assert (await store.state("decided")).outcome.text == '{"number": 7}'
    done, waiting = await Inbox(store, "submitted").all()
    assert (done.outcome.text, waiting.key, waiting.status) == ("said", "waiting", "queued")
    [image] = next(e.record for e in await store.entries("edited")).message.images
    assert image.data.endswith(bytes(range(40)))
    if version > 1:
        asked, _ = (await store.state("attached fork")).history
        assert asked.files == [Document(b"Some notes.", name="notes.txt"), image]

    tools = [counting(log, "read")]
    session = Session(ScriptedModel(["done"]), tools=tools, store=store, id="crashed")
    assert (await session.resume()).text == "done"
    assert (log, statuses(session.history)) == ([], ["unknown", "unknown"])
    assert (await audit(store)).ok
