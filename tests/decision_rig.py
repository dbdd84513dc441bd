"""Paused sessions, and the forms and commands of their pages."""

import asyncio
import html
import os
import re
import shlex
import subprocess
import sys
from asyncio.subprocess import PIPE
from functools import partial
from unittest import mock

from cli_rig import command
from report_rig import get

from tallyloop import Defer, Session, UserMessage, open_store, subagent, tool
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.web import serving


def deciding(db, **options):
    return serving(open_store(db), allow_decisions=True, **options)


class Shop:
    """An agent that makes these calls at once, or has its sub-agent make them, and then ends.

    Attributes:
        ran: The arguments of each call of `pay` or `query` that has run.
        make: Makes its sessions.
    """

    def __init__(self, *calls, delegates=False):
        self.ran = []

        @tool(approval=True)
        async def pay(cents: int, memo: str = "") -> str:
            self.ran.append((cents, memo))
            return f"paid {cents}"

        @tool(approval=True)
        async def query(sql: str, options: dict | None = None) -> str:
            self.ran.append((sql, options))
            return "done"

        @tool(approval=True)
        async def order() -> str:
            raise Defer({"ticket": 7})

        @tool(client=True)
        async def locate() -> str: ...

        tools = [pay, query, order, locate]
        model = ScriptedModel(partial(_play, calls))
        if delegates:
            tools = [subagent(model, name="clerk", description="Helps.", tools=tools)]
            model = ScriptedModel(partial(_play, [call("clerk", task="Do it.")]))
        self.make = partial(Session, model, tools=tools)

    async def pause(self, db, id="s"):
        session = self.make(id=id, store=db)
        assert (await session.ask("Go.")).pending
        return session


def _play(calls, request):
    last = request.messages[-1]
    return Reply(calls=list(calls)) if isinstance(last, UserMessage) else f"re: {last.text}"


async def session_page(origin, id="s", **options):
    page = await get(origin, "/session", {"id": id}, **options)
    assert page.status == 200, page.text
    return page


class Form:
    """A form as a browser would fill it in."""

    def __init__(self, markup):
        self.action = html.unescape(re.search('action="(.*?)"', markup)[1])
        inputs = re.findall(r'<input [^>]*name="(\w+)" value="(.*?)"', markup)
        boxes = re.findall(r'<textarea [^>]*name="(\w+)".*?>\n?(.*?)</textarea>', markup, re.S)
        self.fields = {name: html.unescape(value) for name, value in inputs + boxes}
        self.verdicts = re.findall(r'name="verdict" value="(\w+)"', markup)

    async def post(self, origin, verdict, headers=None, **typed):
        fields = self.fields | typed | {"verdict": verdict}
        data = {name: value.replace("\n", "\r\n") for name, value in fields.items()}
        options = {"method": "POST", "allow_redirects": False, "headers": headers}
        return await get(origin, self.action, data=data, **options)


def forms_of(page):
    found = re.findall(r'<form [^>]*method="post".*?</form>', page.body.decode(), re.S)
    return [Form(markup) for markup in found]


def printed(page):
    """Every command and snippet, as a reader copies it."""
    found = re.findall(r'<pre class="command"[^>]*>(.*?)</pre>', page.body.decode(), re.S)
    return [html.unescape(text) for text in found]


class Shell:
    """`sh` in an empty folder, with `tallyloop` and `python` on its path."""

    def __init__(self, folder):
        self.folder = folder / "shell"
        self.folder.mkdir()
        self.environment = {}
        for name, flags in (("tallyloop", "-m tallyloop"), ("python", "")):
            program = self.folder / name
            program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {flags} "$@"\n')
            program.chmod(0o755)

    async def run(self, text, stdin="", code=0):
        """Runs a command, or gives a snippet to Python. Returns all that it has printed."""
        if not text.startswith("tallyloop "):
            text, stdin = "python -", text
        path = {"PATH": f"{self.folder}{os.pathsep}{os.environ['PATH']}"}
        process = await asyncio.create_subprocess_shell(
            text,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=self.folder,
            env=os.environ | path | self.environment,
        )
        output = b"".join(await process.communicate(stdin.encode())).decode()
        assert "Traceback" not in output, output
        assert process.returncode == code, (text, output)
        return output


async def run_in_process(text, stdin="", code=0):
    """Does as `Shell.run`, but only the splitting into words is the shell's. No Python starts."""
    script = f"tallyloop() {{ printf '%s\\0' \"$@\"; }}\n{text}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, check=True).stdout
    arguments = os.fsdecode(words).split("\0")[:-1]
    with mock.patch("signal.signal"):  # Only the main thread may handle Ctrl-C.
        done = await asyncio.to_thread(command, *arguments, stdin=stdin.encode(), code=code)
    return done.out + done.err
