"""Runs the code blocks of a manual and the files of an examples folder: today's or a release's."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple
from urllib.request import ProxyHandler, build_opener

from aiohttp.test_utils import TestClient, TestServer

from tallyloop import Session, Usage
from tallyloop.testing import Reply, ScriptedModel, call

# The blocks of a release's manual that run as they are.
BLOCK = re.compile(r"(?<!key -->\n)```(python|sh)\n(.*?)```", re.DOTALL)
URL = re.compile(r"http://127.0.0.1:\d+")
INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-ec"]}
FENCE = re.compile(r"(<!-- needs a key -->\n)?^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
FIGURE_OR_RULE = re.compile(r"\d+([.,]\d+)*|─+")


class Block(NamedTuple):
    page: Path
    language: str
    code: str
    needs_a_key: bool


def blocks_of(page):
    found = FENCE.findall(page.read_text("utf-8"))
    return [Block(page, language, dedent(code), bool(mark)) for mark, language, code in found]


def is_only_parsed(block):
    """Whether it runs `make` or makes an environment, which would fetch or run too much."""
    return block.language == "sh" and block.code.startswith(("make ", "python3 -m venv "))


def matches(shown, printed):
    """Spaces count only as gaps between words, since the widths of a table's columns vary."""
    pieces = [re.escape(" ".join(piece.split())) for piece in shown.split("...")]
    return re.fullmatch(".*".join(pieces), " ".join(printed.split())) is not None


def is_excerpt(shown, printed):
    """Whether the output has these lines, with any figures in place of theirs."""
    shown, printed = (FIGURE_OR_RULE.sub("#", text) for text in (shown, printed))
    return matches(f"... {shown} ...", printed)


def environment(**more):
    """The variables of a reader who has activated the virtual environment."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | more


def is_runnable(code):
    """`make` would run this suite again, and the block that starts PostgreSQL has its own test."""
    return not code.startswith("make ") and "initdb" not in code


def run_block(language, code, examples, tmp_path, request):
    env = environment()
    if "DATABASE_URL" in code:
        env["DATABASE_URL"] = request.getfixturevalue("pg_url")
    if "worker" in code:
        env["TEMPORAL_ADDRESS"] = request.getfixturevalue("temporal").address
    if "file_agent" in code:
        request.getfixturevalue("weights")
        shutil.copytree(examples, tmp_path / "examples")
    if code.startswith("tallyloop serve "):
        check_serves(code, examples.parent, env | {"TALLYLOOP_DB": str(tmp_path / "agents.db")})
        return None
    if language == "sh":
        env["TALLYLOOP_DB"] = store = str(tmp_path / "agents.db")
        Session(ScriptedModel(["Monday."]), id="ticket-7", store=store).ask_sync("When?")
        code = f"trap 'jobs -p | xargs -r kill' EXIT\n{code}"
    command = [*INTERPRETERS[language], code]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_serves(command, folder, env):
    arguments = ["bash", "-c", f"exec {command.strip()} --port 0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, cwd=folder, env=env, **output) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := URL.search(line)))
            with build_opener(ProxyHandler({})).open(f"{url}/healthz") as response:
                assert response.status == 200
        finally:
            server.terminate()
            server.communicate()
    assert server.returncode == 0


def costly(seen):
    return Reply(calls=[call("next_page", page=1)], usage=Usage(len(seen.body) // 5, 16))


RUNS = {
    "structured_output": (
        [call("weather", city="Paris"), '{"coat": true, "degrees": 17}'],
        "Coat: True, at 17 degrees",
    ),
    "subagents": (
        [call("researcher", task="Lyon?"), call("population", city="Lyon"), "520,000", "Yes."],
        "gpt-5-mini $0.00001 sub-agent",
    ),
    "budget": (costly, "max_cost_usd is 0.02.\nSpent $0.01"),
    "fork": (["Crumbs", "Bread Pitt", "The Loaf"], "The Loaf\nTook back: Make it funnier."),
}


def check_example(file, openai):
    script, expected = RUNS[file.stem]
    openai(script)
    done = subprocess.run([sys.executable, file], capture_output=True, text=True)
    assert expected in done.stdout and not done.stderr, done.stderr


async def check_web_service(file, openai):
    openai([call("locate"), "In Lyon."])
    service = runpy.run_path(str(file))

    async def events(path, text):
        body = await (await client.post(path, data=text)).text()
        frames = (frame.splitlines() for frame in body.strip().split("\n\n"))
        return [(name[7:], json.loads(data[6:])) for name, data in frames]

    async with service["model"], TestClient(TestServer(service["app"])) as client:
        (_, calls), stop = await events("/sessions/s", "Where am I?")
        assert ([*calls.values()], stop) == (["locate"], ("stop", "paused"))
        refused = await client.post("/sessions/s", data="Hello?")
        assert refused.status == 409 and "waits for its result" in await refused.text()
        answer = await events(f"/sessions/s/calls/{next(iter(calls))}", "Lyon")
    assert answer == [("text", "In"), ("text", " Lyon."), ("stop", "end_turn")]
