"""The workspace's file tools and shell."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COMMAND, PNG, results, tallyloop, until, wait_for
from tool_rig import run_example, use

from tallyloop import CancelToken, ConfigError, Session, Workspace
from tallyloop.cli.options import RunOptions
from tallyloop.models.providers import PROVIDERS
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.tools.workspace.text import edited_text

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
# A child, one that ignores signals, and a daemon that has left its group and its parent.
TREE = (
    "sleep 60 & echo $! >> pids; (trap '' TERM HUP; exec sleep 60) & echo $! >> pids; "
    "(setsid sleep 60 & echo $! >> pids); echo started; "
)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "work").mkdir()
    return folder


@pytest.fixture
def do(folder):
    async def do(name, cancel=None, **arguments):
        workspace = Workspace(folder, trust_shell=True)
        return (await use(workspace, call(name, **arguments), cancel=cancel))[0]

    return do


def pids(folder):
    file = folder / "pids"
    return list(map(int, file.read_text().split())) if file.exists() else []


def all_ended(folder):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return len(pids(folder)) == 3 and not any(map(running, pids(folder)))


def test_workspace_example():
    assert "42\n[exit code 0]" in run_example("coding_agent.py")


def test_workspace_options(folder):
    def offered(**options):
        specs = Workspace(folder, **options).specs
        return " ".join(s.name + "?" * s.approval + "*" * s.idempotent for s in specs)

    reading = "read_file* list_files* search_files*"
    assert offered(read_only=True) == reading
    assert offered(shell=False) == f"{reading} write_file edit_file"
    assert offered() == f"{reading} write_file edit_file shell?"
    assert offered(trust_shell=True).endswith(" shell")
    with pytest.raises(ConfigError, match="is not a folder"):
        Workspace(folder / "gone")


@posix
async def test_m2_workspace_no_path_or_link_leaves_the_folder(folder, tmp_path, do):
    (outside := tmp_path / "work-too").mkdir()
    (private := outside / "private").write_text("hidden")
    links = {"file": private, "door": outside, "dangling": outside / "new", "loop": "loop"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    paths = ["../work-too/private", str(private), "door/private", "door/new", "a/../..", "a\0"]
    for path in [*paths, *links, "loop/../file", "loop/../door/new"]:
        answers = await use(
            Workspace(folder),
            call("read_file", path=path),
            call("list_files", path=path),
            call("search_files", path=path, pattern="hid"),
            call("write_file", path=path, content="x"),
            call("edit_file", path=path, old="hid", new="x"),
        )
        assert {answer.status for answer in answers} == {"error"}, path
    assert (await do("search_files", pattern="hid", glob="door/*")).status == "error"
    assert "hidden" not in (await do("search_files", pattern="hid")).text
    assert "private" not in (await do("list_files", glob="*")).text
    assert os.listdir(outside) == ["private"] and private.read_text() == "hidden"


@posix
async def test_workspace_a_link_inside_is_followed_and_kept(folder, do):
    (folder / "real").write_text("old")
    (folder / "real").chmod(0o751)
    (folder / "link").symlink_to("real")
    await do("edit_file", path=str(folder / "link"), old="old", new="new")
    assert (folder / "link").is_symlink() and (folder / "real").read_text() == "new"
    assert (folder / "real").stat().st_mode & 0o777 == 0o751


async def test_workspace_reads_are_paged_and_bounded(folder, do):
    (folder / "a").write_bytes("\ufeffone\r\ntwo\r\nthree".encode())
    (folder / "wide").write_text("x" * 3_000_000 + "\nend\n")
    (folder / "long").write_text(("y" * 999 + "\n") * 200)
    (folder / "chart").write_bytes(PNG)
    (folder / "empty").touch()

    async def read(path, **arguments):
        return (await do("read_file", path=path, **arguments)).text

    assert await read("a") == "one\ntwo\nthree"
    assert await read("a", offset=2, limit=1) == "two\n[There is more. Read on with offset=3.]"
    assert await read("a", offset=9) == "Error: the file has only 3 lines."
    assert (await read("wide")).startswith("x" * 50_000 + " [2,950,000 more characters")
    assert await read("wide", offset=2) == "end\n"
    assert (await read("long")).endswith("offset=51.]")
    assert await read("empty") == "[The file is empty.]"
    assert (await do("read_file", path="chart")).images[0].data == PNG


@posix
async def test_workspace_refusals_change_nothing(folder, do):
    os.mkfifo(folder / "pipe")
    (folder / "wide").write_text("aaa", "utf-16")
    (folder / "a").write_text("aaa")
    (folder / "locked").write_text("aaa")
    (folder / "locked").chmod(0o444)
    for answer, reason in [
        (do("read_file", path="pipe"), "not a regular file"),
        (do("write_file", path="pipe", content=""), "not a regular file"),
        (do("write_file", path=".", content=""), "is a folder"),
        (do("read_file", path="gone"), "does not exist"),
        (do("read_file", path="wide"), "binary or UTF-16"),
        (do("edit_file", path="wide", old="a", new="b", replace_all=True), "binary or UTF-16"),
        (do("edit_file", path="a", old="aa", new="b"), "more than once"),
        (do("edit_file", path="a", old="z", new="b"), "not in the file"),
        (do("edit_file", path="a", old="", new="b"), "`old` is empty"),
        (do("edit_file", path="a", old="aaa", new="aaa"), "are the same"),
        (do("edit_file", path="a", old="a\r\n", new="a\n"), "are the same"),
        (do("write_file", path="new/", content=""), "names a folder"),
        (do("write_file", path="new/.", content=""), "names a folder"),
        (do("write_file", path="new/old/..", content=""), "names a folder"),
        (do("list_files", glob=" a"), "the glob ' a' matches no file"),
        (do("write_file", path="src\\new.py", content=""), "with / between"),
        (do("write_file", path="C:\\src/new.py", content=""), "with / between"),
        (do("write_file", path="~/new.py", content=""), "with / between"),
        (do("search_files", pattern="a", path="wide"), "as UTF-16: wide"),
        (do("search_files", pattern="[[:alpha:]]"), "POSIX class"),
        (do("edit_file", path="a", old="aaa", new="\udc80"), "surrogate"),
        (do("write_file", path="locked", content=""), "read-only"),
        (do("write_file", path=".git/hooks/pre-commit", content=""), ".git"),
        (do("search_files", pattern="("), "pattern is invalid: missing )"),
    ]:
        result = await answer
        assert result.status == "error" and reason in result.text
    assert sorted(os.listdir(folder)) == ["a", "locked", "pipe", "wide"]
    assert (folder / "a").read_text() == "aaa"
    found = await do("search_files", pattern="a")
    assert found.text == "a:1: aaa\nlocked:1: aaa\n[Left out, as UTF-16: wide]\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb\nc\n", b"a\nx\ny\nz\n"),
        (b"\xef\xbb\xbfa\r\nb\r\nc", b"\xef\xbb\xbfa\r\nx\r\ny\r\nz"),
        (b"a\rb\rc\r", b"a\rx\ry\rz\r"),
        (b"caf\xe9\nb\r\nc\r\nd\n", b"caf\xe9\nx\r\ny\r\nz\r\nd\n"),
    ],
)
async def test_workspace_an_edit_keeps_line_ends(folder, do, before, after):
    (folder / "f").write_bytes(before)
    await do("edit_file", path="f", old="b\nc", new="x\ny\nz")
    assert (folder / "f").read_bytes() == after


@given(*[st.text("ab\n", max_size=size) for size in (12, 3, 12, 3)])
def test_workspace_an_edit_of_a_crlf_file_is_that_of_its_lf_twin(start, old, end, new):
    text, old = f"{start}{old}b{end}\n", f"{old}b"
    edited, _ = edited_text(text.replace("\n", "\r\n"), old, new, replace_all=True)
    assert edited == text.replace(old, new).replace("\n", "\r\n")


async def test_workspace_writes_are_atomic_and_keep_the_files_style(folder, do, monkeypatch):
    assert (await do("write_file", path="a/b/c", content="é\n")).text == "Created a/b/c."
    assert (folder / "a/b/c").read_bytes() == "é\n".encode()
    (folder / "f").write_bytes(b"\xef\xbb\xbfold\r\n")
    await do("write_file", path="f", content="a\nb\n")

    def full(_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "fsync", full)
    assert "no space left" in (await do("write_file", path="f", content="lost")).text
    assert (folder / "f").read_bytes() == b"\xef\xbb\xbfa\r\nb\r\n"
    assert sorted(os.listdir(folder)) == ["a", "f"]


async def test_workspace_edits_in_one_batch_all_land(folder):
    (folder / "f").write_text("".join(f"<{n}>" for n in range(20)))
    edits = (call("edit_file", path="f", old=f"<{n}>", new=".") for n in range(20))
    await use(Workspace(folder), *edits)
    assert (folder / "f").read_text() == "." * 20


@posix
async def test_workspace_calls_of_one_reply_keep_their_order(folder):
    answers = await use(
        Workspace(folder, trust_shell=True),
        call("write_file", path="f", content="one"),
        call("read_file", path="f"),
        call("search_files", pattern="."),
        call("edit_file", path="f", old="one", new="two"),
        call("read_file", path="f"),
        call("shell", command="cat f; printf three > f"),
        call("search_files", pattern="."),
        call("write_file", path="f", content="four"),
    )
    assert [answer.text for answer in answers[1:7]] == [
        "one",
        "f:1: one\n",
        "Replaced 1 occurrence in f.",
        "two",
        "two\n[exit code 0]",
        "f:1: three\n",
    ]
    assert (folder / "f").read_text() == "four"
    assert [spec.sequential for spec in Workspace(folder).specs] == [False] * 3 + [True] * 3


@posix
async def test_workspace_calls_after_a_command_wait_for_its_approval(folder):
    calls = [call("shell", command="printf made > f"), call("read_file", path="f")]
    model = ScriptedModel([Reply(calls=calls), "ok"])
    session = Session(model, tools=[Workspace(folder)], store=":memory:")
    assert (await session.ask("go")).stop == "paused"
    await session.approve()
    await session.resume()
    assert results(session.history)[1].text == "made"


async def test_workspace_lists_and_searches(folder, do):
    for name in ("a.py", "src/b.py", "src/deep/c.txt", "node_modules/d.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes("first\r\nCafé\r\n".encode())
    assert (await do("list_files")).text == "a.py\nnode_modules/\nsrc/"
    assert (await do("list_files", glob="**/*.py")).text == "a.py\nsrc/b.py"
    assert (await do("list_files", glob="src/**/*.py")).text == "src/b.py"
    found = await do("search_files", pattern="(?i)^café$", glob="*.py")
    assert found.text == "a.py:2: Café\nsrc/b.py:2: Café\n"
    for number in range(1100):
        (folder / f"many{number}").write_text("z" * 999 + "needle")
    assert len((await do("list_files")).text.splitlines()) == 1001
    *lines, last = (await do("search_files", pattern="needle")).text.splitlines()
    assert len(lines) == 200 and lines[0].endswith("zneedle") and "more than 200" in last


async def test_workspace_a_runaway_pattern_is_stopped(folder):
    (folder / "f").write_text("a" * 100 + "!")
    before = set(psutil.Process().children())
    (result,) = await use(
        Workspace(folder, search_timeout=0.3), call("search_files", pattern="(a+)+$")
    )
    assert result.status == "error" and "stopped after 0.3 s" in result.text
    assert set(psutil.Process().children()) <= before


@posix
async def test_workspace_shell_output_is_bounded_and_has_the_exit_code(folder, do):
    result = await do("shell", command="pwd; cat; printf '\\377' >&2; exit 3")
    assert result.text == f"{folder.resolve()}\n\ufffd\n[exit code 3]"
    assert result.status == "error" and (await do("shell", command="true")).status == "ok"
    flood = (await do("shell", command="echo first; yes | head -c 20000000; echo last")).text
    assert flood.startswith("first\n") and flood.endswith("last\n[exit code 0]")
    assert len(flood) < 51_000 and "[19,950,011 bytes left out]" in flood


async def test_workspace_shell_waits_for_approval(folder):
    script = [
        call("shell", command="echo > denied"),
        call("shell", command="echo > approved"),
        "ok",
    ]
    session = Session(ScriptedModel(script), tools=[Workspace(folder)], store=":memory:")
    assert (await session.ask("go")).stop == "paused"
    await session.deny()
    assert (await session.resume()).stop == "paused" and not os.listdir(folder)
    await session.approve()
    assert (await session.resume()).text == "ok" and os.listdir(folder) == ["approved"]


def test_workspace_the_waiver_is_for_one_folder():
    remembered = {"workspace": "/a", "trust_shell": True}
    flags = ({}, {"workspace": "/b"}, {"trust_shell": False})
    assert [RunOptions.merge(f, remembered).trust_shell for f in flags] == [True, None, False]


@posix
async def test_x2_workspace_shell_gets_no_providers_key(folder, monkeypatch):
    keys = {name for provider in PROVIDERS.values() for name in provider.key_variables}
    for name in (*keys, "TALLYLOOP_FALLBACK_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "leaked")
    monkeypatch.setenv("TALLYLOOP_DB", "postgresql://me:leaked@127.0.0.1/db")
    monkeypatch.setenv("GIT_AUTHOR_NAME", "kept")
    workspace = Workspace(folder, trust_shell=True, env={"NPM_TOKEN": "kept", "PYTHONPATH": "."})
    (folder / "psutil.py").write_text("raise SystemExit('the project shadows a module')")
    (result,) = await use(workspace, call("shell", command="env | grep -E 'leaked|=kept' | sort"))
    assert result.text == "GIT_AUTHOR_NAME=kept\nNPM_TOKEN=kept\n[exit code 0]"


@linux
@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel", "dropped"])
async def test_workspace_shell_leaves_no_process(folder, do, ending):
    cancel, timeout = CancelToken(), 2 if ending == "timeout" else 60
    command = TREE + ("" if ending == "exit" else "wait")
    task = asyncio.create_task(do("shell", cancel, command=command, timeout=timeout))
    await until(lambda: len(pids(folder)) == 3)
    if ending == "dropped":
        task.cancel()
        await until(lambda: task.done() and all_ended(folder))
        return
    if ending == "cancel":
        cancel.cancel()
    result = await task
    assert result.status == ("ok" if ending == "exit" else "unknown")
    assert "started" in result.text and all_ended(folder)


@linux
def test_workspace_a_killed_command_takes_its_shell_along_and_resumes(folder, serve, db):
    provider = serve([call("shell", command=TREE + "wait"), call("shell", command="> again"), "ok"])
    flags = ["--model", "chat:m", "--base-url", provider.base_url, "--db", db, "--trust-shell"]
    assert "needs --workspace" in tallyloop("run", "go", *flags, code=2).stderr
    command = [*COMMAND, "run", "go", "--session", "s", "--workspace", "work", *flags]
    with subprocess.Popen(command, cwd=folder.parent, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: len(pids(folder)) == 3)
        finally:
            process.kill()
    wait_for(lambda: all_ended(folder))
    assert tallyloop("resume", "s", "--db", db).stdout == "ok\n"
    assert (folder / "again").exists() and len(pids(folder)) == 3
