"""MCP servers, as real processes on each transport."""

import asyncio
import base64
import json
import logging
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import mcp_odd_server
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as HttpServer
from fork_rig import ignores_threads, in_child, needs_fork
from support import PNG, ROOT, echo, results, tallyloop, tallyloop_json, until, wait_for
from tool_rig import run_example, use

from tallyloop import (
    CancelToken,
    ConfigError,
    MCPServer,
    MCPServerError,
    RunContext,
    Session,
    ToolCall,
    ToolContext,
    TraceContext,
)
from tallyloop.testing import Reply, ScriptedModel, call

SDK_SERVER = str(ROOT / "tests" / "mcp_sdk_server.py")
ODD_SERVER = ["-S", str(ROOT / "tests" / "mcp_odd_server.py")]
TOKEN = "sesame-open"


def odd(**options):
    return MCPServer(sys.executable, ODD_SERVER, **options)


def names(server):
    return [spec.name for spec in server.specs]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Shop:
    """The SDK's server on one transport."""

    def __init__(self, transport, folder, stack):
        self.transport, self.stack, self.port = transport, stack, free_port()
        self.log = folder / "effects"
        self.log.touch()
        self.env = {"EFFECTS": str(self.log), "SHOP_TOKEN": TOKEN}
        self.start()

    def start(self):
        if self.transport != "stdio":
            command = [sys.executable, SDK_SERVER, self.transport, str(self.port)]
            process = self.stack.enter_context(subprocess.Popen(command, env=self.env))
            self.stack.callback(process.kill)
            wait_for(self.listening)

    def listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def server(self, **options):
        if self.transport == "stdio":
            return MCPServer(sys.executable, [SDK_SERVER, "stdio"], env=self.env, **options)
        url = f"http://127.0.0.1:{self.port}/{'sse' if self.transport == 'sse' else 'mcp'}"
        return MCPServer(url, headers={"Authorization": f"Bearer {TOKEN}"}, **options)

    @property
    def effects(self):
        return self.log.read_text().split()


@pytest.fixture
def shop(request, tmp_path):
    with ExitStack() as stack:
        yield Shop(request.param, tmp_path, stack)


@pytest.mark.parametrize("shop", ["stdio", "streamable-http", "sse"], indirect=True)
async def test_mcp_a_real_server_from_its_first_call_to_its_death_and_return(shop):
    """One test, because each start of such a server takes seconds."""
    async with shop.server(idempotent=True) as server:
        spec = server.specs[0]
        assert (spec.name, spec.description) == ("add", "Add two numbers.")
        assert spec.parameters["required"] == ["a", "b"]
        total, picture, refusal, invalid, whoami = await use(
            server, call("add", a=2, b=3), *map(call, ("picture", "refuse", "add", "whoami"))
        )
        assert (total.text, total.status) == ("5", "ok")
        assert picture.text == "A chart." and len(picture.images[0].data) == (2 << 20) + 8
        assert refusal.status == invalid.status == "error" and "out of stock" in refusal.text
        assert whoami.text == "[hidden]"

        heard = []

        class Watched(RunContext):
            def _report_progress(self, *progress):
                heard.append(progress)

        context = ToolContext("key", CancelToken(), TraceContext(), run=Watched())
        counted = await server.execute(ToolCall("count", {}, "id"), context)
        assert counted.text == "apples\n\nquinces"
        await until(lambda: heard == [("Using [hidden]", 1, 2), ("", 2, None)])

        waiting = asyncio.create_task(use(server, call("wait"), cancel=(cancel := CancelToken())))
        await until(lambda: shop.effects == ["waiting"])
        cancel.cancel()
        (stopped,) = await waiting
        assert stopped.status == "unknown" and "stopped" in stopped.text
        await until(lambda: shop.effects == ["waiting", "cancelled"])

        if shop.transport != "sse":
            await use(server, call("grow"))
            await until(lambda: "sprout" in names(server))

        (lost,) = await use(server, call("die"))
        assert lost.status == "unknown" and "outcome unknown" in lost.text
        if shop.transport != "stdio":
            wait_for(lambda: not shop.listening())
            assert (await use(server, call("die")))[0].status == "not_run"
        shop.start()
        assert (await use(server, call("add", a=1, b=1)))[0].text == "2"
        assert shop.effects.count("paid") == 1


async def test_mcp_a_call_that_times_out_is_cancelled_at_the_server():
    async with odd(timeout=0.5, include=["hang", "say"]) as server:
        (late,) = await use(server, call("hang"))
        assert late.status == "unknown" and "timed out" in late.text
        heard = await use(server, call("say"))
        assert "notifications/cancelled" in heard[0].text


def test_mcp_a_published_server_runs_in_the_example():
    assert re.search(r'"datetime": ?".*\+09:00"', run_example("mcp_agent.py"))


async def test_f34_every_page_is_read_once_and_a_repeated_cursor_ends_the_list():
    async with odd() as server:
        listed = {name for page, _ in mcp_odd_server.PAGES.values() for name in page}
        assert len(names(server)) == len(listed) == 15
        assert {"pid", "put", "files_read"} <= set(names(server))
        assert all("properties" in spec.parameters for spec in server.specs)


async def test_f35_names_are_safe_unique_and_stable_and_lead_back_to_their_tools():
    async with odd(include=mcp_odd_server.AWKWARD) as server, odd(include="files.read") as alone:
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name) for name in names(server))
        ran = [result.text for result in await use(server, *map(call, names(server)))]
        assert ran == [f"ran {name}" for name in sorted(mcp_odd_server.AWKWARD)]
        assert names(alone) == [names(server)[ran.index("ran files.read")]]


async def test_f36_servers_close_in_any_order_and_from_any_task():
    first, second = odd(), odd()
    await asyncio.create_task(first.__aenter__())
    await second.__aenter__()
    pids = [int((await use(server, call("pid")))[0].text) for server in (first, second)]
    await first.__aexit__(None, None, None)
    assert list(map(psutil.pid_exists, pids)) == [False, True]
    assert (await use(second, call("look")))[0].text == "ran look"
    await asyncio.create_task(second.__aexit__(None, None, None))
    assert not psutil.pid_exists(pids[1])


def test_mcp_sessions_on_many_threads_share_one_process_while_it_is_held():
    def pid(_=None):
        session = Session(
            ScriptedModel([call("pid"), "ok"]), tools=[echo, server], store=":memory:"
        )
        session.ask_sync("go")
        return int(results(session.history)[0].text)

    with (server := odd()), ThreadPoolExecutor(8) as pool:
        (shared,) = set(pool.map(pid, range(16)))
    lone = [pid(), pid()]
    assert len({shared, *lone}) == 3 and not any(map(psutil.pid_exists, [shared, *lone]))


async def test_mcp_a_server_that_died_between_calls_is_started_again(tmp_path):
    (script := tmp_path / "server.py").write_text((ROOT / ODD_SERVER[1]).read_text())
    async with MCPServer(sys.executable, ["-S", script]) as server:

        async def kill():
            psutil.Process(pid := int((await use(server, call("pid")))[0].text)).kill()
            await until(lambda: not psutil.pid_exists(pid))
            await asyncio.sleep(0.2)

        await kill()
        assert len({result.text for result in await use(server, *[call("pid")] * 5)}) == 1
        await kill()
        script.write_text("raise SystemExit('the disk is full')")
        (result,) = await use(server, call("put"))
        assert result.status == "not_run" and "the disk is full" in result.text


@pytest.fixture
async def gateway():
    """The odd server over HTTP. It answers calls with the statuses in `faults` first."""

    async def handle(request):
        message = await request.json()
        if message["method"] == "tools/call":
            server.calls += 1
            if server.faults:
                return web.Response(status=server.faults.pop(0), text="<html>")
        if "id" not in message:
            return web.Response(status=202)
        body, session = mcp_odd_server.answer(message), {"Mcp-Session-Id": "s"}
        return web.Response(text=body, content_type="application/json", headers=session)

    app = web.Application()
    app.router.add_post("/mcp", handle)
    async with HttpServer(app, host="127.0.0.1") as server:
        server.calls = 0
        yield server


@pytest.mark.parametrize(
    ("faults", "status", "calls"),
    [
        ([404], "ok", 2),
        ([400], "ok", 2),
        ([404, 404], "not_run", 2),
        ([401], "error", 1),
        ([504], "unknown", 1),
        ([200], "unknown", 1),
        ([202], "unknown", 1),
    ],
)
async def test_m1_mcp_only_a_call_that_cannot_have_run_is_sent_again(
    gateway, faults, status, calls
):
    gateway.faults = list(faults)
    (result,) = await use(MCPServer(str(gateway.make_url("/mcp"))), call("put"))
    assert (result.status, gateway.calls) == (status, calls)


async def test_mcp_every_kind_of_content_reaches_the_model():
    def say(*content, **more):
        return call("say", result={"content": list(content), **more})

    png = base64.b64encode(PNG).decode()
    mixed, structured, silent, failed = await use(
        odd(),
        say(
            {"type": "resource", "resource": {"uri": "file:///a", "text": "alpha"}},
            {"type": "resource", "resource": {"uri": "file:///b", "blob": png}},
            {"type": "resource_link", "uri": "file:///c", "name": "c"},
            {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
            {"type": "image", "data": "not base64", "mimeType": "image/png"},
        ),
        say(structuredContent={"total": 3}),
        say(),
        say({"type": "image", "data": png, "mimeType": "image/png"}, isError=True),
    )
    assert [image.data for image in mixed.images] == [PNG]
    assert mixed.text.startswith("file:///a:\nalpha\n\n[c](file:///c)\n\n(audio/wav content was")
    assert (structured.text, silent.text) == ('{"total":3}', "")
    assert (failed.status, failed.text, len(failed.images)) == (
        "error",
        "Error: the tool failed.",
        1,
    )


async def test_mcp_arguments_that_utf8_cannot_carry_leave_the_connection_up():
    async with odd() as server:
        before, unsendable = await use(server, call("pid"), call("put", text="\ud83d"))
        assert unsendable.status == "error"
        assert (await use(server, call("pid")))[0].text == before.text


async def test_mcp_new_tools_are_offered_to_the_next_generation():
    model = ScriptedModel([call("grow"), "ok"])
    await Session(model, tools=[odd()], store=":memory:").ask("go")
    assert [any(t.name == "sprout" for t in r.tools) for r in model.requests] == [False, True]


async def test_mcp_prefix_and_filters():
    async with odd(prefix="my shop", include=["p*", "look"], exclude=["pid"]) as server:
        assert names(server) == ["my_shop_look", "my_shop_put"]
        assert (await use(server, call("my_shop_put")))[0].text == "ran put"
        hidden = await use(server, call("my_shop_pid"), call("pid"))
        assert all("unknown tool" in result.text for result in hidden)


@pytest.mark.parametrize(
    ("options", "idempotent"),
    [({}, []), ({"trust_hints": True}, ["look", "put"]), ({"idempotent": ["pid"]}, ["pid"])],
)
def test_mcp_hints_count_only_if_the_user_says_so(options, idempotent):
    with odd(**options) as server:
        assert [spec.name for spec in server.specs if spec.idempotent] == idempotent


async def asks_for_put(name, arguments):
    return name == "put" and arguments.pop("n") > 0


@pytest.mark.parametrize(
    ("approval", "waiting"),
    [(True, 3), (["put"], 2), (["x_put"], 2), ("p*", 2), (asks_for_put, 1)],
)
async def test_mcp_approval_for_some_or_all_tools(approval, waiting, db):
    def session(script):
        tools = [odd(prefix="x", approval=approval)]
        return Session(ScriptedModel(script), tools=tools, id="s", store=db)

    calls = [call("x_look"), call("x_put", n=0), call("x_put", n=1)]
    outcome = await session([Reply(calls=calls)]).ask("go")
    assert (outcome.stop, len(outcome.pending)) == ("paused", waiting)
    await (later := session(["ok"])).approve()
    assert (await later.resume()).text == "ok"
    assert [r.text for r in results(later.history)] == ["ran look", "ran put", "ran put"]
    assert later.history[1].tool_calls[2].arguments == {"n": 1}


async def test_m1_mcp_a_death_can_wait_for_a_person():
    model = ScriptedModel([call("die")])
    outcome = await Session(model, tools=[odd(on_unknown="pause")], store=":memory:").ask("go")
    assert (outcome.stop, len(outcome.pending)) == ("paused", 1)


@pytest.mark.parametrize("option", ["approval", "include"])
async def test_mcp_a_misspelt_tool_is_an_error(option):
    with pytest.raises(ConfigError, match="has no tool 'putt'. It has: pid, say"):
        await use(odd(**{option: ["putt"]}))


def test_mcp_the_command_remembers_the_file_and_stores_no_secret(serve, tmp_path, db, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-provider")
    monkeypatch.setenv("FOR_SHOP", TOKEN)
    env = {"SHOP_TOKEN": "${FOR_SHOP}", "DB": "postgres://me:hunter22@db/x", "MODE": "production"}
    entry = {"command": sys.executable, "args": ODD_SERVER, "env": env}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"odd": entry}}), "utf-16")
    provider = serve([call("odd_env"), "one", call("odd_broken"), "two"])
    flags = ("--model", "chat:m", "--base-url", provider.base_url, "--mcp", "mcp.json")
    first = tallyloop("run", "go", "--session", "s", "--db", db, *flags, cwd=tmp_path)
    second = tallyloop("run", "go", "--session", "s", "--db", db)
    shown = json.dumps(tallyloop_json("show", "s", "--db", db))
    assert "Error: bad key [hidden]" in shown and "production" in shown
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("store.db*") if file.is_file())
    everything = f"{first.stderr} {second.stderr} {shown} {stored} {provider.requests}"
    assert not re.search(f"{TOKEN}|hunter22|sk-provider", everything)


async def test_mcp_a_server_that_cannot_start_says_why_without_its_secrets(caplog, gateway):
    caplog.set_level(logging.INFO, "tallyloop.mcp")
    dies = ["-c", "import sys; sys.exit(f'bad key {sys.argv[2]}')", "--api-key", TOKEN]
    mute = ["-c", "import sys; sys.stdin.read()"]
    nobody = f"http://me:{TOKEN}@127.0.0.1:{free_port()}/mcp?key={TOKEN}"
    for server, cause in [
        (MCPServer(sys.executable, dies), "last words:\n  bad key [hidden]"),
        (MCPServer(sys.executable, mute, connect_timeout=0.2), "did not answer within 0.2 s"),
        (MCPServer("no-such-command-here"), "its command was not found"),
        (odd(cwd="/no/such/folder"), "its cwd is not a folder"),
        (MCPServer(nobody), "could not be reached: ConnectError"),
        (MCPServer(str(gateway.make_url(f"/wrong?key={TOKEN}"))), "HTTP 404"),
        (MCPServer(str(gateway.make_url("/private-path/sse"))), "HTTP 404"),
    ]:
        with pytest.raises(MCPServerError, match=re.escape(cause)) as raised:
            await use(server)
        assert not re.search(f"{TOKEN}|private-path", f"{raised.value} {server!r} {caplog.text}")


def test_mcp_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ConfigError, match=re.escape("pip install '.[mcp]'")):
        odd()


@needs_fork
@ignores_threads
async def test_a_forked_child_starts_a_server_of_its_own():
    async def process_of(server):
        [result] = await use(server, call("pid"))
        return int(result.content)

    async with odd() as server:
        parents = await process_of(server)
        assert in_child(lambda: asyncio.run(process_of(server))) != parents
        assert await process_of(server) == parents
