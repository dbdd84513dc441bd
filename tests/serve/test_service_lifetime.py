"""Starting, mounting and stopping the service, and how its streams treat their readers."""

import asyncio
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from serve_rig import Served, serving
from service_rig import Shop, say, settled, shop_served, texts
from starlette.applications import Starlette
from starlette.routing import Mount, Route

from tallyloop.serve import create_app, streams

PROGRAM = """
import socket, sys
from functools import partial
import uvicorn
import tallyloop as tl
from tallyloop.serve import create_app
from tallyloop.testing import ScriptedModel

app = create_app(tl.Runner(partial(tl.Session, ScriptedModel(["Hi."]))))
uvicorn.Server(uvicorn.Config(app)).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.mark.parametrize("way", ["lifespan", "forgotten", "entered"])
async def test_it_works_mounted_under_a_prefix(db, way, caplog):
    shop = Shop(db)
    app = create_app(shop.runner)

    @asynccontextmanager
    async def enter_runner(_):
        async with shop.runner:
            yield

    lifespans = {"lifespan": app.lifespan, "entered": enter_runner}
    outer = Starlette(routes=[Mount("/an agent", app)], lifespan=lifespans.get(way))
    before = asyncio.all_tasks()
    async with serving(outer) as served:
        served.url += "/an%20agent"
        assert texts(await say(served, "a/events", "hello")) == ["hello", "You said hello"]
        assert (await served.get("/openapi.json")).json["servers"] == [{"url": "."}]
    assert ("lifespan=" in caplog.text) == (way == "forgotten")
    assert shop.runner.is_entered == (way == "forgotten")
    left = asyncio.all_tasks() - before
    for task in left:  # As `asyncio.run` does.
        task.cancel()
    await asyncio.gather(*left, return_exceptions=True)
    assert not shop.runner.is_entered


@pytest.mark.skipif(sys.platform == "win32", reason="It sends POSIX signals.")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_signal_ends_idle_streams_so_that_uvicorn_exits(number):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-c", PROGRAM, str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stderr=subprocess.PIPE)
    with server:
        try:
            async with aiohttp.ClientSession() as client:
                served = Served(url, client, None)
                await say(served, "s", "hello")
                async with served.stream("/sessions/s/events") as stream:
                    await stream.until("run_stopped")
                    server.send_signal(number)
                    assert await stream.rest() == []
            assert b"Application shutdown complete" in server.communicate()[1]
        finally:
            server.kill()


@pytest.mark.parametrize("path", ["/healthz", "/sessions/s/events", "/nowhere"])
async def test_a_client_cannot_keep_its_connection_to_a_service_that_is_stopping(db, path):
    app = create_app(Shop(db).runner)
    async with serving(app) as served:
        assert "Connection" not in (await served.get("/healthz")).headers
        app.end_streams()
        assert (await served.get(path)).headers["Connection"] == "close"


async def test_health_fails_while_draining_and_messages_are_still_kept(db):
    async with shop_served(db) as (shop, served):
        assert (await served.get("/healthz")).json == {"status": "ok"}
        await shop.runner.drain()
        assert (await served.get("/healthz")).status == 503
        assert (await served.post("/sessions/s/messages", {"text": "late"})).status == 202
    async with shop_served(db) as (_, served):
        assert texts(await settled(served, "s")) == ["late", "You said late"]


async def test_a_stream_is_kept_alive_waits_for_a_slow_reader_and_is_closed(db, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.01)
    made = 0
    may_flood, is_closed = asyncio.Event(), asyncio.Event()

    async def chunks():
        nonlocal made
        try:
            await may_flood.wait()
            while made < 1000:
                made += 1
                yield streams.frame("x" * (1 << 20))
        finally:
            is_closed.set()

    async def flood(_):
        return streams.EventStream(SimpleNamespace(tenant=""), chunks())

    app = create_app(Shop(db).runner)
    app.router.routes.insert(0, Route("/flood", flood))
    async with serving(app) as served:
        async with served.stream("/flood") as stream:
            assert await stream.response.content.readline() == b": keep-alive\n"
            may_flood.set()
            seen = 0
            while not made or made != seen:
                seen = made
                await asyncio.sleep(0.05)
            assert made < 100
        await is_closed.wait()
