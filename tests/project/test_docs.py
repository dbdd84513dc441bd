"""Every code block of the README and the manual runs, and every command that they name exists.

A block runs by itself in an empty folder. One that follows `<!-- needs a key -->` gets a fake
provider, and those that need more than that have a test each below. The tutorial, the examples in
docstrings and the samples of output have their own files.
"""

import asyncio
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from functools import partial

import click
import pytest
from check_rig import well_behaved
from manual_blocks import (
    PAGES,
    TUTORIAL,
    WRITTEN_PAGES,
    block_with,
    docstring_examples,
    standing_alone,
    with_a_test_of_their_own,
)
from manual_rig import blocks_of, environment, is_only_parsed, run_block
from markdown_it import MarkdownIt
from node_rig import CLIENTS, Script
from serve_rig import serving
from support import ROOT
from vercel_rig import open_shop

from tallyloop import MCPServer, Runner, Session
from tallyloop.cli.main import cli
from tallyloop.serve import create_app
from tallyloop.testing import ScriptedModel, call
from website.pages import FENCED_BLOCK

EXAMPLES = ROOT / "examples"
POSTGRESQL = block_with("initdb")
CHECK = block_with("tallyloop check --model anthropic:")
MCP = block_with("What is due today?")
OPENAI_CLIENT = block_with("from openai import OpenAI")
CURL = block_with("curl -N localhost:8000")
FASTAPI = block_with("FastAPI(lifespan=agent.lifespan)")
GUNICORN = block_with("gunicorn service:app")
# These install packages, as CI itself does. Only the targets and extras that they name are checked.
ONLY_PARSED = [("README.md", "make demo"), ("first-agent.md", "python3 -m venv ~/desk/.venv")]


def as_parameter(block):
    is_slow = block.needs_a_key or re.search(
        "DATABASE_URL|worker|file_agent|refund_agent", block.code
    )
    marks = [pytest.mark.full] if is_slow else []
    return pytest.param(block, id=f"{block.page.stem}-{block.language}", marks=marks)


@pytest.mark.timeout(900)  # it may be the first to fetch the local model
@pytest.mark.parametrize("block", [as_parameter(each) for each in standing_alone()])
def test_an_example_runs(block, tmp_path, openai, request):
    if block.needs_a_key:
        provider = openai(lambda seen: "Done.")
        (tmp_path / "my-project").mkdir()
    run_block(block.language, block.code, EXAMPLES, tmp_path, request)
    assert not block.needs_a_key or provider.requests


def test_no_block_goes_unchecked():
    """A Markdown parser also looks for blocks, in case the other tests overlook one."""
    checked = [block.code for block in (*standing_alone(), *with_a_test_of_their_own())]
    checked += docstring_examples().values()
    left = []
    for page in PAGES:
        tokens = MarkdownIt().parse(page.read_text("utf-8"))
        found = [token for token in tokens if token.type in ("fence", "code_block")]
        assert [(token.info, token.content) for token in found] == [
            (block.language, block.code) for block in blocks_of(page)
        ], f"Put each block of {page.name} between lines of three backticks."
        for block in blocks_of(page):
            # `make surface` copies these from the source, and test_surface.py compares them.
            is_signature = page not in WRITTEN_PAGES and block.language == "py"
            is_in_tutorial = page.parent == TUTORIAL and not is_only_parsed(block)
            if not (block.code in checked or is_signature or is_in_tutorial):
                left.append((page.name, re.match(r"[^#\n]*", block.code)[0].strip()))
    assert left == ONLY_PARSED, "Check the new block in a test that gets it from `block_with`."


# Blocks that need more than a fake provider


def test_the_manuals_postgresql_server_starts(postgres):
    script = f"""trap 'pg_ctl stop -D ./pgdata' EXIT
        {POSTGRESQL}psql "$DATABASE_URL" -Atc 'SELECT 6 * 7'"""
    # A socket's path must be short, and within reach of the user that the server runs as.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(folder, **user)
        done = subprocess.run(
            ["bash", "-ec", script], cwd=folder, capture_output=True, text=True, **user
        )
    assert "\n42\n" in done.stdout, done.stderr


def redirected(code, url):
    """Puts the address of a test's own server in place of the manual's port 8000."""
    code, count = re.subn(r"(http://127\.0\.0\.1|localhost):8000", url, code)
    assert count
    return code


def served_agent(tmp_path):
    make_session = partial(Session, ScriptedModel(lambda request: "Shipped."))
    return create_app(Runner(make_session, store=tmp_path / "served.db", name="support"))


@pytest.mark.full
def test_the_manuals_checks_pass(serve, monkeypatch, tmp_path, request):
    provider = serve(well_behaved)
    url = provider.base_url.removesuffix("/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    run_block("sh", redirected(CHECK, url), EXAMPLES, tmp_path, request)
    assert {seen.json["model"] for seen in provider.requests} == {"claude-sonnet-5", "qwen3"}


@pytest.mark.full
async def test_the_manuals_mcp_servers_offer_their_tools(openai, tmp_path, request):
    from mcp import server

    tracker = server.MCPServer("tracker")
    tracker.add_tool(lambda: "Nothing is due.", name="due")
    provider = openai([call("tracker_due"), "Nothing."])
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": {}}))
    # `uvx` would download the server that the tests have installed.
    installed = f"{sys.executable!r}, ['-m', 'mcp_server_time', '--local-timezone', 'UTC']"
    async with serving(tracker.streamable_http_app()) as served:
        code = MCP.replace("https://tracker.example.com", served.url)
        code = code.replace('"uvx", ["mcp-server-time"]', installed)
        assert "uvx" not in code
        await asyncio.to_thread(run_block, "python", code, EXAMPLES, tmp_path, request)
    assert b"get_current_time" in provider.requests[0].body
    assert b"Nothing is due." in provider.requests[1].body


@pytest.mark.full
async def test_the_manuals_servers_file_signs_in_and_makes_a_deletion_wait(tmp_path, monkeypatch):
    from mcp import server

    tracker = server.MCPServer("tracker")
    tracker.add_tool(lambda: "Deleted.", name="delete_all")
    monkeypatch.setenv("TRACKER_TOKEN", "made-up")
    model = ScriptedModel([call("tracker_delete_all")])
    app = tracker.streamable_http_app()
    credentials = set()

    async def noting_credentials(scope, receive, send):
        if scope["type"] == "http":
            credentials.add(dict(scope["headers"]).get(b"authorization"))
        await app(scope, receive, send)

    async with serving(noting_credentials) as served:
        text = block_with("mcpServers").replace("https://tracker.example.com", served.url)
        settings = json.loads(text)
        assert settings["mcpServers"]["tracker"]["url"].startswith(served.url)
        del settings["mcpServers"]["time"]  # `uvx` would download it.
        file = tmp_path / ".mcp.json"
        file.write_text(json.dumps(settings))
        outcome = await Session(model, tools=MCPServer.from_file(file)).ask("Delete it all.")
    assert [each.call.name for each in outcome.pending] == ["tracker_delete_all"]
    assert credentials == {b"Bearer made-up"}


@pytest.mark.full
async def test_the_manuals_openai_client_gets_an_answer(tmp_path, request):
    async with serving(served_agent(tmp_path)) as served:
        code = redirected(OPENAI_CLIENT, served.url)
        printed = await asyncio.to_thread(run_block, "python", code, EXAMPLES, tmp_path, request)
    assert printed == "Shipped. 15\n"


@pytest.mark.full
async def test_the_manuals_curl_commands_follow_a_run(tmp_path):
    async with serving(served_agent(tmp_path)) as served:
        script = redirected(CURL, served.url)
        shell = await asyncio.create_subprocess_exec("bash", "-ec", script, stdout=subprocess.PIPE)
        assert b"Shipped." in await shell.stdout.readuntil(b"run_stopped")
    await shell.communicate()  # The stream ends with the server.
    assert shell.returncode == 0


@pytest.mark.full
async def test_the_manuals_mount_in_fastapi_answers(tmp_path):
    from fastapi import FastAPI

    names = {"FastAPI": FastAPI, "agent": served_agent(tmp_path)}
    exec(FASTAPI, names)
    async with serving(names["api"]) as served:
        assert (await served.get("/agent/healthz")).status == 200


@pytest.mark.full
def test_the_manuals_gunicorn_answers(openai, tmp_path):
    """All is installed, so `pip` does nothing. curl waits on the socket until it is served."""
    openai([call("refund", order="7"), "It is refunded."])
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        commands = redirected(GUNICORN, f"127.0.0.1:{listener.getsockname()[1]}")
        done = subprocess.run(
            ["bash", "-ec", f"pip() {{ :; }}\ntrap 'kill $!; wait' EXIT\n{commands}"],
            cwd=tmp_path,
            env=environment(GUNICORN_CMD_ARGS=f"--bind fd://{listener.fileno()}"),
            pass_fds=[listener.fileno()],
            capture_output=True,
            text=True,
        )
    assert "refunded" in done.stdout, done.stderr


# JavaScript


async def test_the_manuals_ag_ui_client_approves_a_refund(npm_clients):
    async with open_shop([call("refund", cents=900), "It is refunded."]) as shop:
        code = redirected(block_with("new HttpAgent("), shop.served.url)
        done = await asyncio.to_thread(
            subprocess.run,
            ["node", "--input-type=module", "--eval", code],
            cwd=CLIENTS,
            env=environment(DO_NOT_TRACK="1"),
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    assert "It is refunded." in done.stdout
    assert shop.refunds == [900]


async def test_the_manuals_options_for_use_chat_approve_a_refund(npm_clients):
    """React is left out. The options go to the class that `useChat` gives them to."""
    code = block_with("useChat({")
    only_the_last = block_with("prepareSendMessagesRequest")
    async with open_shop([call("refund", cents=900), "It is refunded."]) as shop:
        code = code.replace('api: "', f'{only_the_last} api: "{shop.served.url}')
        assert shop.served.url in code
        with Script("vercel.mjs") as script:

            async def do(method, argument):
                await script.acall("begin", client="tab", method=method, argument=argument)
                state = await script.acall("settle", client="tab")
                assert state["error"] is None
                return state["messages"][-1]["parts"][-1]

            await script.acall("openAsWritten", client="tab", version=7, id="c", code=code)
            asked = await do("sendMessage", {"text": "Refund order A1."})
            decision = {"id": asked["approval"]["id"], "approved": True}
            answer = await do("addToolApprovalResponse", decision)
    assert answer["text"] == "It is refunded."
    assert shop.refunds == [900]


# Commands, also those in prose and in blocks that cannot run


def commands_in(page):
    """Returns the words of each line of shell, and of each piece of code in the prose."""
    lines = []
    for block in blocks_of(page):
        if block.language == "sh":
            lines += block.code.replace("\\\n", " ").splitlines()
        elif block.language == "console":
            lines += re.findall(r"^\$ (.*)", block.code, re.MULTILINE)
    prose = re.sub(FENCED_BLOCK, "", page.read_text("utf-8"), flags=re.MULTILINE)
    lines += re.findall(r"`([^`]+)`", prose)
    ours = [line for line in lines if re.match(r"\s*(tallyloop|make|pip install) ", line)]
    return [shlex.split(re.split(r" [|&<>]", line)[0], comments=True) for line in ours]


def unknown_words(command):
    """Returns the subcommands, flags, targets and extras in a command that do not exist."""
    program, first, *rest = command
    if program == "make":
        targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
        return [word for word in (first, *rest) if word not in targets and "=" not in word]
    if program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
        named = ",".join(re.findall(r"(?:\.|tallyloop)\[(.+?)\]", " ".join(rest))).split(",")
        return [extra for extra in named if extra and extra not in project["optional-dependencies"]]
    if first.startswith("-"):
        found, rest = cli, [first, *rest]
    elif not (found := cli.commands.get(first)):
        return [first]
    options = found.get_params(click.Context(found))
    known = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    flags = [word.partition("=")[0] for word in rest if re.match(r"--?[a-z]", word)]
    return [flag for flag in flags if flag not in known]


def test_what_counts_as_an_unknown_word():
    assert unknown_words(["tallyloop", "run", "Hi.", "--model=local", "--modle"]) == ["--modle"]
    assert unknown_words(["tallyloop", "walk"]) == ["walk"]
    assert unknown_words(["make", "evals", "MODEL=local", "tea"]) == ["tea"]
    assert unknown_words(["pip", "install", ".[serve,tea]"]) == ["tea"]


def test_every_command_flag_target_and_extra_that_is_named_exists():
    commands = [(page.name, command) for page in WRITTEN_PAGES for command in commands_in(page)]
    assert commands
    assert [(*each, words) for each in commands if (words := unknown_words(each[1]))] == []
