"""`tallyloop import` and `export`, on files as people save them and on real conversations."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from cli_rig import command
from history_rig import (
    ANTHROPIC_LOGS,
    CACHED,
    OPENAI_LOGS,
    assistant,
    calling,
    check_continues,
    check_sdk_accepts,
    result,
    text,
    user,
)
from support import every_protocol

from tallyloop import InputError, Session, StateError, open_store
from tallyloop.cli.commands import import_
from tallyloop.convert import from_openai, read_conversations
from tallyloop.testing import Reply, call

LOG = [user("Café\u2028\x85?"), calling("a"), result("a", "", name="echo"), assistant()]


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def load(content, *flags, code=0):
    data = content if isinstance(content, bytes) else content.encode()
    return command("import", "-", *flags, stdin=data, code=code)


def exported(*flags):
    return command("export", *flags).json


SAVED = {
    "list": json.dumps(LOG).encode(),
    "indented": json.dumps(LOG, indent=2).encode(),
    "object": json.dumps({"model": "m", "messages": LOG}, indent=2).encode(),
    "list of one object": json.dumps([{"messages": LOG}]).encode(),
    "lines": lines(LOG).encode(),
    "no last line end": lines(LOG).rstrip("\n").encode(),
    "byte order mark": lines(LOG).encode("utf-8-sig"),
    "joined files": lines(LOG[:1]).encode("utf-8-sig") + lines(LOG[1:]).encode("utf-8-sig"),
    "utf-16": lines(LOG).replace("\n", "\r\n").encode("utf-16"),
    "crlf": lines(LOG).replace("\n", "\r\n").encode(),
    "cr": lines(LOG).replace("\n", "\r").encode(),
    "empty rows": ("\n" + lines(LOG).replace("\n", " \n\t\n")).encode(),
    "indented messages": "\n".join(json.dumps(each, indent=2) for each in LOG).encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_imports_the_same_however_it_was_saved(data):
    assert load(data, "--session", "s").out == "s\n"
    assert exported("s") == LOG


def test_an_unknown_field_and_a_role_as_typed_are_understood_and_kept():
    log = [user("Cafe\u0301", note="x"), calling("a") | {"role": " Assistant "}, result("a")]
    load(lines(log), "--session", "s")
    assert exported("s") == log
    shown = command("show", "s", "--json").json["messages"]
    assert [each["role"] for each in shown] == ["user", "assistant", "tool"]


def test_the_format_is_detected():
    for format, logs in (("openai", OPENAI_LOGS), ("anthropic", ANTHROPIC_LOGS)):
        load(json.dumps(list(logs.values())), "--session", format)
        ids = [f"{format}-{number}" for number in range(1, len(logs) + 1)]
        printed = command("export", *ids, "--format", format).out.splitlines()
        assert [json.loads(line)["messages"] for line in printed] == list(logs.values())


def test_a_system_prompt_goes_in_and_out():
    request = {"system": [text("Be brief.", **CACHED)], "messages": [user()]}
    load(json.dumps(request), "--session", "s")
    assert exported("s", "--format", "Anthropic") == request
    assert exported("s", "--jsonl") == {
        "messages": [{"role": "system", "content": "Be brief."}, user()]
    }


BAD_FILES = {
    "empty": (" \n", "The file has no messages"),
    "empty list": ("[]", "The file has no messages"),
    "cut line": (lines(LOG)[:-9] + "\n" + lines(LOG), "starts on line 4 is not valid"),
    "comma": ('[\n{"role": "user" "content": ""}]', "at line 2, column 17"),
    "repeated key": ('{"role": "user", "content": "a", "content": "b"}', "key 'content' twice"),
    "code fence": (f"```json\n{lines(LOG)}```", "line 1, column 1, near '```json"),
    "comment": (f"// old chats\n{lines(LOG)}", "near '// old chats"),
    "trailing comma": (json.dumps([user()])[:-1] + ",]", '"Hi"},]'),
    "mistyped role": (lines([calling("a") | {"role": "assistant."}]), "not 'assistant.'"),
    "deep": ("[" * 100_000, "nested too deeply"),
    "latin-1": ('\n{"role": "user", "content": "é"}'.encode("latin-1"), "Line 2 is not UTF-8"),
    "latin-1 after a mark": (b"\xef\xbb\xbf[\n\xe9]", "Line 2 is not UTF-8"),
    "in lines": ("\r\n" + lines([user(), result("zz")]), "Message 2 (line 3): Its tool result"),
    "in a list": (json.dumps([user(), user(7)], indent=1), "Message 2 (line 6): Its content"),
    "in an object": (json.dumps({"a": [], "messages": [7]}, indent=1), "Message 1 (line 4)"),
    "in the last of many": (lines([LOG, [user(), {}]]), "Conversation 2, message 2 (line 2)"),
    "no messages": (lines([LOG, {"messages": []}]), "on line 2 has no messages"),
    "null messages": (lines([{"messages": None}]), '"messages" is missing or null'),
    "mixed": (lines([LOG, user()]), "on line 2 is neither a list nor an object"),
    "system": (lines([{"system": 7, "messages": LOG}]), "The system prompt before it"),
}


@pytest.mark.parametrize(("content", "problem"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_names_the_place_and_stores_nothing(content, problem):
    assert problem in load(content, "--session", "s", code=2).err
    assert not Path(os.environ["TALLYLOOP_DB"]).exists()


def test_a_file_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    assert "No such file" in command("import", tmp_path / "none.json", code=2).err
    (file := tmp_path / "cut.jsonl.GZ").write_bytes(gzip.compress(SAVED["lines"])[:-20])
    assert "cut.jsonl.GZ cannot be read" in command("import", file, code=2).err
    monkeypatch.setattr("tallyloop.convert.files.MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_conversations(SAVED["lines"])


def test_the_same_import_twice_adds_nothing(desk):
    for flags in ([], ["--session", "s"], ["--session", "s", "--append"]):
        session = load(lines(LOG), *flags).out.strip()
        again = load(lines(LOG), *flags, "--json").json
        assert again == {"sessions": [{"session": session, "messages": 4, "added": 0}]}
    command("run", "More", *desk("Fine.").flags)
    assert "Messages added: 0. Already there: 4." in load(lines(LOG), "--session", "s").err
    assert exported("s") == [*LOG, user("More"), assistant("Fine.")]


def test_a_file_that_has_grown_adds_only_what_is_new():
    load(lines(LOG[:3]), "--session", "s")
    assert "Messages added: 1." in load(lines(LOG), "--session", "s").err
    assert exported("s") == LOG


def test_another_history_is_added_only_with_append():
    load(lines(LOG), "--session", "s-2")
    other = [user("Other")]
    assert "--append" in load(lines([other, other]), "--session", "s", code=1).err
    assert "s-1" not in command("sessions").out
    for _ in range(2):
        load(lines(other), "--session", "s-2", "--append")
    assert exported("s-2") == LOG + other


def test_an_appended_file_is_recognised_after_more_has_been_added():
    first, second, yes = [user("1"), assistant()], [user("2"), assistant()], [user("Yes")]
    for log in (LOG, yes, first, second, first, yes):
        load(lines(log), "--session", "s", "--append")
    assert exported("s") == LOG + yes + first + second + yes
    warning = load(lines([*LOG, user("Other")]), "--session", "s", "--append").err
    assert "first messages (4), and now has them twice" in warning


def test_a_format_that_is_given_is_used():
    refused = load(lines(LOG), "--format", "anthropic", code=2)
    assert "Message 2 (line 2): It has the field 'tool_calls'" in refused.err


async def test_an_import_that_another_process_was_first_with_is_not_doubled(db):
    messages = from_openai(LOG)
    await Session(None, id="s", store=db).add(*messages)
    async with open_store(db) as store:
        with pytest.raises(StateError, match="has just been made"):
            await import_._create(store, "s", messages)
        assert len((await store.state("s")).history) == len(LOG)


def test_a_paused_session_exports_and_takes_no_import(desk):
    desk = desk(Reply(calls=[call("echo", text="here"), call("pay", n=5)]), more="system = 'Help.'")
    desk.pause()
    assert "tool calls open" in load(lines(LOG), "--session", "s", "--append", code=1).err
    done = command("export", "s")
    assert "still open (1)" in done.err
    check_sdk_accepts("openai", done.json)
    contents = [each["content"] for each in done.json]
    assert contents[:4] == ["Help.", "go", None, "here"] and "No result" in contents[4]
    request = exported("s", "--format", "anthropic")
    check_sdk_accepts("anthropic", request)
    assert request["system"] == "Help."
    assert exported("s", "--no-system-prompt")[0] == user("go")
    assert command("export", "s", "mistyped", code=1).out == ""
    assert desk.paid == []


def test_other_commands_do_not_import_the_converters():
    code = "import sys, tallyloop.cli.main; sys.exit('tallyloop.convert' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def airline(recorded):
    """Real conversations from τ-bench, which are kept beside the recorded traffic."""
    file = recorded.parent / "datasets" / "airline-trajectories.jsonl.gz"
    with gzip.open(file) as stream:
        logs = [json.loads(line)["messages"] for line in stream]
    done = command("import", file, "--session", "air")
    assert len(done.out.split()) == len(logs) == 160
    assert "not these fields: 'reward', 'task', 'trial'" in done.err
    return dict(zip(done.out.split(), logs, strict=True))


def test_real_conversations_export_to_the_same_messages(airline):
    done = command("export", *airline)
    assert [json.loads(line)["messages"] for line in done.out.splitlines()] == [*airline.values()]
    assert done.err == ""
    for line in command("export", *airline, "--format", "anthropic").out.splitlines():
        check_sdk_accepts("anthropic", json.loads(line))
    assert command("audit", "--json").json["ok"]


@every_protocol
async def test_real_conversations_continue(airline, serve, spec):
    provider = serve(lambda _: "Fine.")
    async with provider.model(spec) as model, open_store(None) as store:
        assert await store.calls() == []
        for session_id, log in airline.items():
            await check_continues(Session(model, id=session_id, store=store), provider)
            sent = provider.requests[-1].body.decode()
            assert json.dumps(log[1]["content"], ensure_ascii=False) in sent
        assert len(await store.calls()) == len(provider.requests) == 160
