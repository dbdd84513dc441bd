"""A recording as one file: it keeps everything, survives editors, and names any damage."""

import codecs
import json
from pathlib import Path

import pytest
from incident_rig import config, record
from support import PNG

from tallyloop import InputError, Session, StateError
from tallyloop.replay import (
    dump_recording,
    file,
    load_recording,
    read_recording,
    replay_file,
    replay_file_sync,
    save_recording,
)
from tallyloop.testing import ScriptedModel

# No release may stop opening this, so it is never written again. A new version gets its own.
SAMPLE = Path(__file__).with_name("samples") / "version-1.jsonl"
DATA = SAMPLE.read_bytes()
LINES = DATA.splitlines(keepends=True)


def test_a_file_of_the_first_version_replays_in_a_plain_test():
    report = replay_file_sync(SAMPLE, config)
    assert report.same, str(report)
    assert report.steps == 6
    changed = replay_file_sync(SAMPLE, config.replace(system="You run a shop."))
    assert "+You run a shop." in str(changed)


async def test_and_in_async_code():
    assert (await replay_file(SAMPLE, config)).same
    with pytest.raises(StateError, match="await replay_file"):
        replay_file_sync(SAMPLE, config)


async def test_a_file_has_the_whole_session_and_each_image_once(any_db, tmp_path):
    recording = await record(any_db)
    save_recording(recording, tmp_path / "a.jsonl")
    loaded = load_recording(tmp_path / "a.jsonl")
    assert loaded == recording
    assert len(loaded.journals) == 2
    assert {each.data for each in loaded.files} == {PNG, b"A-17"}
    assert dump_recording(loaded).count('"base64"') == 2


async def test_any_text_is_kept_exactly_and_stays_on_its_line(db, tmp_path):
    text = 'a\0\ud800\r\n\x1b[2J\x9b\x85\u2028\u202e\\\x7f\ufeff é\n{"end":true}'
    await Session(ScriptedModel([text]), id="s", store=db).ask(text)
    recording = await read_recording(db, "s")
    assert dump_recording(recording).replace("\n", "").isprintable()
    save_recording(recording, tmp_path / "a.jsonl")
    assert load_recording(tmp_path / "a.jsonl") == recording


EDITED = {
    "byte-order mark": codecs.BOM_UTF8 + DATA,
    "CRLF": DATA.replace(b"\n", b"\r\n"),
    "blank lines": b"\n \n" + DATA.replace(b"\n", b"\n\n"),
    "white space": b"  " + DATA.replace(b"\n", b" \t\n  "),
    "other order of keys": "\n".join(
        json.dumps(dict(reversed(json.loads(line).items()))) for line in LINES
    ).encode(),
    "no last line feed": DATA.rstrip(),
    "redirected in PowerShell": DATA.decode().replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("edit", EDITED)
def test_what_git_and_editors_do_makes_no_difference(edit, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(EDITED[edit])
    assert load_recording(tmp_path / "a.jsonl") == load_recording(SAMPLE)


def with_line(at, line):
    return b"".join([*LINES[:at], line, *LINES[at:]])


DAMAGED = {
    "empty": (b"", "does not begin as a recording"),
    "messages": (b'[{"role": "user", "content": "Hi"}]', "does not begin as a recording"),
    "binary": (PNG, "does not begin as a recording"),
    "newer layout": (DATA.replace(b'"version":1', b'"version":2'), "newer tallyloop"),
    "newer records": (DATA.replace(b'"format":2', b'"format":99', 1), "newer tallyloop"),
    "cut at a line": (b"".join(LINES[:-1]), "cut short"),
    "cut in a line": (DATA[: len(DATA) // 2], "cut short"),
    "cut in a letter": (DATA[: DATA.index("€".encode()) + 1], "cut short"),
    "lost entry": (b"".join(LINES[:3] + LINES[4:]), "line 4: Journal entry 2 is missing"),
    "repeated entry": (with_line(3, LINES[2]), "line 4: entry 1 is out of order"),
    "merge conflict": (with_line(5, b"<<<<<<< HEAD\n"), "damaged at line 6"),
    "deep": (with_line(5, b'{"a":' + b"[" * 200_000 + b"\n"), "damaged at line 6"),
    "unknown record": (DATA.replace(b'"type":"decided"', b'"type":"x"'), "damaged at line"),
    "lost image": (b"".join(LINES[:-2] + LINES[-1:]), "line 3: an image or document .* missing"),
    "changed image": (
        DATA.replace(b'"base64":"iVBORw0KGgoAAQ', b'"base64":"iVBORw0KGgoBAQ'),
        "changed",
    ),
    "other session": (DATA.replace(b"ticket-7", b"x", 1), "own journal is missing"),
    "two in one": (DATA + DATA, "more after the end"),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_file_that_cannot_be_used_gets_an_error_that_says_why(damage, tmp_path):
    data, words = DAMAGED[damage]
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=f"a.jsonl .*{words}"):
        load_recording(tmp_path / "a.jsonl")


def test_a_file_over_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    recording = load_recording(SAMPLE)
    with (tmp_path / "a.jsonl").open("wb") as large:
        large.write(DATA)
        large.truncate(file.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 512 MiB"):
        load_recording(tmp_path / "a.jsonl")
    monkeypatch.setattr(file, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        save_recording(recording, tmp_path / "b.jsonl")
    assert not (tmp_path / "b.jsonl").exists()


def test_a_private_recording_stays_private_when_it_is_replaced(tmp_path):
    path = tmp_path / "private.jsonl"
    path.touch(0o600)
    save_recording(load_recording(SAMPLE), path)
    assert path.stat().st_mode & 0o777 == 0o600


async def test_saving_replaces_only_another_recording(db, tmp_path):
    recording = await record(db)
    (tmp_path / "old.jsonl").write_bytes(DATA)
    save_recording(recording, tmp_path / "old.jsonl")
    assert load_recording(tmp_path / "old.jsonl") == recording
    with pytest.raises(InputError, match="is not a recording"):
        save_recording(recording, db)
    assert await read_recording(db, "ticket-7") == recording
    with pytest.raises(InputError, match="cannot be written"):
        save_recording(recording, tmp_path / "missing" / "a.jsonl")
