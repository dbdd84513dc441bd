"""`tallyloop replay`, and `tallyloop export --format recording`."""

import os
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from cli_rig import command
from support import COMMAND, PNG, wait_for

from tallyloop import Image, Session, UserMessage
from tallyloop.testing import Reply, ScriptedModel, call


def change(desk, line):
    desk.file.write_text(f"{desk.file.read_text()}\n{line}\n")


def test_replay_exits_with_0_if_same_and_5_with_a_safe_diff_if_not(desk, tmp_path):
    desk = desk(call("echo", text="a"), "Done.", more="system = 'Be kind.'")
    command("run", "go", *desk.flags)
    stored = (tmp_path / "default.db").read_bytes()
    assert "unchanged" in command("replay", "s").out

    change(desk, r"system = 'Be \x1b[2Jrude.'; print('loaded')")
    shown = command("replay", "s", "--agent", desk.file, code=5).out
    assert "-Be kind.\n+Be \\x1b[2Jrude." in shown
    report = command("replay", "s", "--json", code=5).json
    assert (report["same"], report["difference"]["kind"]) == (False, "system")
    assert len(desk.provider.requests) == 2
    assert (tmp_path / "default.db").read_bytes() == stored


def test_an_exported_file_replays_with_no_store_and_no_key(tmp_path, db, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("agent.py").write_text(
        "from tallyloop import AgentConfig, open_model\n"
        "model = 'openai:gpt-5'\nfallback = open_model('anthropic:claude-sonnet-5')\n"
    )
    prompt = UserMessage(["My card is 4111222233334444.", Image(PNG)])
    Session(ScriptedModel(["Thanks, café."]), id="s", store=db).ask_sync(prompt)
    export = ["export", "s", "--format", "recording", "--db", db, "--redact"]

    printed = command(*export, "[0-9]{16}")
    assert "My card is [redacted]." in printed.out
    assert "--no-files" in printed.err
    assert "Pattern 2 matched nothing" in command(*export, "card", "--redact", "zebra").err
    assert command(*export, "[0-9]{16}", "--no-files", "-o", "s.jsonl") == ("", "")
    assert "base64" not in Path("s.jsonl").read_text("utf-8")
    assert command("replay", "s.jsonl", "--agent", "agent.py", "--json").json["same"]
    assert not Path("default.db").exists()


@pytest.mark.parametrize("spec", ["azure:mine", "vertex:gemini-2.5-pro", "bedrock:nova", "chat:x"])
def test_a_replay_needs_no_address_region_or_project(tmp_path, spec):
    Session(ScriptedModel(["Hi."]), id="s").ask_sync("Hi.")
    (tmp_path / "agent.py").write_text(f"model = {spec!r}")
    assert "unchanged" in command("replay", "s", "--agent", tmp_path / "agent.py").out


def test_a_replay_can_start_at_the_turn_that_its_report_names(tmp_path):
    for system in ("Old.", "New."):
        Session(ScriptedModel(["Hi."]), id="s", system=system).ask_sync("Hi.")
    (tmp_path / "agent.py").write_text("system = 'New.'")
    replay = ["replay", "s", "--agent", tmp_path / "agent.py"]
    assert "--from-turn 2" in command(*replay, code=5).out
    assert "unchanged" in command(*replay, "--from-turn", 2).out


def test_strict_fails_a_replay_that_lacked_deps_and_a_session_that_never_ran_fails(tmp_path):
    session = Session(ScriptedModel(["Hi."]), id="s", system=lambda c: c.deps, deps="Be kind.")
    session.ask_sync("Hi.")
    session.fork_sync("f")
    agent = tmp_path / "agent.py"
    agent.write_text("def system(context): return context.deps")
    assert "agent file" in command("replay", "s", "--agent", agent).out
    assert "--strict" in command("replay", "s", "--agent", agent, "--strict", code=5).err
    agent.write_text("def system(context): return context.deps\ndeps = 'Be kind.'")
    command("replay", "s", "--agent", agent, "--strict")
    assert "nothing to replay" in command("replay", "f", "--agent", agent, code=1).out


def test_a_store_of_format_1_is_replayed_and_exported_without_being_migrated(tmp_path):
    with closing(sqlite3.connect(db := tmp_path / "old.db")) as old:
        old.executescript((Path(__file__).parents[1] / "formats" / "1.sql").read_text("utf-8"))
    before = db.read_bytes()
    session = command("sessions", "--db", db, "--json").json[0]["id"]
    (tmp_path / "agent.py").write_text("system = 'Another prompt.'")
    command("replay", session, "--db", db, "--agent", tmp_path / "agent.py", code=5)
    command("export", session, "--db", db, "--format", "recording")
    assert db.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["replay", "other"], 1, "other"),
        (["replay", "s"], 2, "Pass --agent"),
        (["replay", "missing.jsonl"], 2, "cannot be read"),
        (["replay", __file__], 2, "does not begin as a recording"),
        (["replay", "s", "--allow", "pay"], 2, "need --live"),
        (["export", "s", "--redact", "a"], 2, "need --format recording"),
        (["export", "s", "--format", "recording", "--redact", "("], 2, "Pattern 1"),
        (["export", "s", "s", "--format", "recording"], 2, "one session"),
    ],
)
def test_wrong_usage_is_named(arguments, code, words):
    Session(ScriptedModel(["Hi."]), id="s").ask_sync("Hi.")
    done = command(*arguments, code=code)
    assert (words in done.err, done.out) == (True, "")


def test_going_live_reports_the_fork_which_other_commands_go_on_with(desk):
    first, other = call("echo", text="a"), call("echo", text="b")
    desk = desk(first, "Done.", Reply(calls=[first, other]), call("pay", n=1), "Paid.")
    command("run", "go", *desk.flags)
    assert "no difference" in command("replay", "s", "--live", code=2).err

    live = ["--live", "--from-turn", 1, "--allow", "pay", "--fork", "f", "--model", "chat:new"]
    done = command("replay", "s", *live, "--price", "1000,1000", "--json", code=3)
    report = done.json
    assert [len(report[key]) for key in ("served", "ran", "refused", "pending")] == [1, 0, 1, 1]
    assert (report["fork"], report["totals"]["cost_usd"]) == ("f", "0.03")
    assert "tallyloop approve f" in done.err
    assert command("approve", "f").out == "Paid.\n"
    assert (desk.paid, desk.provider.requests[-1].json["model"]) == ([1], "new")


def test_a_file_goes_live_in_the_store_that_is_named(desk, tmp_path, db):
    desk = desk(call("echo", text="a"), "Done.", call("echo", text="a"), "New \x1b[2J.")
    command("run", "go", *desk.flags)
    command("export", "s", "--format", "recording", "-o", file := tmp_path / "s.jsonl")
    shown = command("replay", file, "--live", "--from-step", 1, *desk.flags[2:], "--db", db).out
    assert 'Served from the recording: 1\n  echo {"text":"a"}' in shown
    assert "New " in shown
    assert "\x1b" not in shown
    [fork] = command("sessions", "--db", db, "--json").json
    assert fork["id"] in shown


@pytest.mark.full
def test_a_killed_fork_is_resumed_without_running_what_was_not_allowed(desk):
    free_pay = "\ndef spend(n: int) -> str:\n    return pay(n)\ntools.append(spend)"
    spend = [call("spend", n=1), call("spend", n=2)]
    stall = Reply("...", fault="stall")
    desk = desk(spend[0], "Done.", stall, Reply(calls=spend), "Done.", more=free_pay)
    command("run", "go", *desk.flags)
    live = [*COMMAND, "replay", "s", "--live", "--from-step", "1", "--fork", "f"]
    with subprocess.Popen(live, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: len(desk.provider.requests) == 3)
        finally:
            os.kill(process.pid, signal.SIGKILL)
    assert command("resume", "f").out == "Done.\n"
    assert desk.sent("tool")[0] == "paid 1"
    assert "not allowed" in desk.sent("tool")[1]
    assert desk.paid == [1]
