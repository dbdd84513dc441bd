"""The examples of docs/guides/deploying.md, as they are, under real gunicorn and Celery on
loopback.

The servers import a module of ours first, which gives the example a tool that a test can hold up.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import aiohttp
import pytest
from celery import Celery
from support import ROOT, drop, results, until, wait_for

from tallyloop import Usage, open_store
from tallyloop.testing import HttpError, Reply, call

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="both servers fork")

EXAMPLES = ROOT / "examples" / "deploy"
WRAPPER = """
import os, pathlib, time
import agent

def pay() -> str:
    with open("payments", "a") as file:
        print(os.getpid(), file=file)
    while not pathlib.Path("go-on").exists():
        time.sleep(0.01)
    return "paid"

agent.config = agent.config.replace(tools=[agent.refund, pay])
from {module} import app
"""


def model(seen):
    """Does as the prompt says, and then repeats the tool's result."""
    last = seen.json["input"][-1]
    if last.get("type") == "function_call_output":
        return last["output"]
    steps = {
        "refund": call("refund", order="7"),
        "pay": call("pay"),
        "splurge": Reply("Done.", usage=Usage(10, 2_000_000)),
        "stall": Reply("Let me see", fault="stall"),
        "fail": HttpError(401, "The secret key is wrong."),
    }
    return next(step for word, step in steps.items() if word in json.dumps(last))


@contextmanager
def running(folder, module, arguments, env, settings="", **options):
    (folder / "wrapped.py").write_text(WRAPPER.format(module=module) + settings)
    path = os.pathsep.join([str(EXAMPLES), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": path} | env
    with subprocess.Popen(
        [sys.executable, "-m", *arguments], cwd=folder, env=env, **options
    ) as run:
        try:
            yield
        finally:
            (folder / "go-on").touch()
            run.terminate()
    assert run.returncode == 0


def payers(folder):
    file = folder / "payments"
    return [int(pid) for pid in file.read_text().split()] if file.exists() else []


@pytest.fixture
def store(request, db):
    """SQLite, unless the test is marked `on_both_engines`."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return str(db)
    return request.getfixturevalue("pooled_url")


on_both_engines = pytest.mark.parametrize("store", ["sqlite", "pooled"], indirect=True)


@pytest.fixture
async def service(tmp_path, store, openai):
    """Starts the service, and returns a client of the tenant acme."""
    openai(model)
    async with aiohttp.TCPConnector(force_close=True) as connector:
        with ExitStack() as stack:

            def start(**env):
                listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                command = ["gunicorn", "wrapped:app", f"--config={EXAMPLES}/gunicorn.conf.py"]
                command += [f"--bind=fd://{listener.fileno()}", "--no-control-socket"]
                env["TALLYLOOP_DB"] = store
                fds = [listener.fileno()]
                stack.enter_context(running(tmp_path, "service", command, env, pass_fds=fds))
                return aiohttp.ClientSession(
                    f"http://127.0.0.1:{listener.getsockname()[1]}",
                    headers={"X-Tenant": "acme"},
                    connector=connector,
                    connector_owner=False,
                )

            yield start


async def post(client, path, prompt=None, tenant="acme"):
    options = {"json": {"prompt": prompt}, "headers": {"X-Tenant": tenant}}
    async with client.post(f"/conversations/{path}", **options) as response:
        if response.content_type == "application/json":
            return response.status, await response.json()
        frames = (frame.splitlines() for frame in (await response.text()).strip().split("\n\n"))
        return response.status, [(name[7:], json.loads(data[6:])) for name, data in frames]


async def resume_when_free(client, name):
    async with asyncio.timeout(60):
        while (answer := await post(client, name))[0] == 409:
            await asyncio.sleep(0.05)
    return answer


async def test_the_service_keeps_tenants_apart_and_within_their_caps(service):
    async with service() as client:
        refunded = {"text": "Refunded order 7 of acme.", "stop": "end_turn"}
        assert await post(client, "c", "refund") == (200, refunded)
        assert await post(client, "c") == (200, refunded)
        assert (await post(client, "c", tenant="other"))[0] == 404
        assert (await post(client, "c", ""))[0] == 400
        assert (await post(client, "x" * 300, "refund"))[0] == 422
        status, body = await post(client, "c", "fail")
        assert status == 502 and "secret" not in body["error"]

        await post(client, "c", "splurge")
        assert (await post(client, "d", "refund"))[1]["stop"] == "limit"
        assert (await (await client.get("/balance")).json())["left_usd"] == "0"
        _, frames = await post(client, "c/stream", "refund", tenant="other")
        assert (frames[0], frames[-1]) == (("tool", "refund"), ("stop", "end_turn"))
        assert "".join(data for _, data in frames[1:-2]) == "Refunded order 7 of other."
        resumed = [("answer", "Refunded order 7 of other."), ("stop", "end_turn")]
        assert await post(client, "c/stream", tenant="other") == (200, resumed)


@on_both_engines
async def test_a_payment_outlives_its_client_and_is_not_repeated_after_a_kill(service, tmp_path):
    async with service() as client:
        response = await client.post("/conversations/left/stream", json={"prompt": "pay"})
        await until(lambda: payers(tmp_path))
        response.close()
        assert (await post(client, "left", "refund"))[0] == 409
        assert (await post(client, "left/stream", "refund"))[0] == 409
        (tmp_path / "go-on").touch()
        assert (await resume_when_free(client, "left"))[1]["text"] == "paid"

        (tmp_path / "go-on").unlink()
        async with client.post("/conversations/killed/stream", json={"prompt": "pay"}):
            await until(lambda: len(payers(tmp_path)) == 2)
            os.kill(payers(tmp_path)[1], signal.SIGKILL)
        assert "unknown" in (await resume_when_free(client, "killed"))[1]["text"].lower()
        assert len(payers(tmp_path)) == 2


async def test_a_plain_request_is_finished_for_a_client_that_left(service, tmp_path, store):
    async with service() as client:
        await drop(post(client, "c", "pay"), lambda: payers(tmp_path))
        (tmp_path / "go-on").touch()
        async with asyncio.timeout(60):
            while not (outcome := (await open_store(store).state("acme/c")).outcome):
                await asyncio.sleep(0.05)
        assert outcome.text == "paid"


async def test_a_turn_that_takes_too_long_ends_and_frees_its_conversation(service):
    async with service(TURN_SECONDS="2") as client:
        assert (await post(client, "c", "stall"))[0] == 504
        status, frames = await post(client, "c/stream")
        assert (status, frames[-1]) == (
            200,
            ("error", "The turn took too long. Resume it to go on."),
        )


@on_both_engines
def test_a_task_that_is_delivered_again_repeats_nothing(tmp_path, store, openai):
    openai(model)
    (tmp_path / "results").mkdir()
    folders = dict.fromkeys(["data_folder_in", "data_folder_out"], str(tmp_path / "queue"))
    settings = {
        "broker_url": "filesystem://",
        "broker_transport_options": folders | {"control_folder": str(tmp_path / "control")},
        "result_backend": f"file://{tmp_path}/results",
        "worker_enable_remote_control": False,
        "worker_lost_wait": 1,
    }
    (tmp_path / "queue").mkdir()
    command = ["celery", "--app=wrapped", "worker", "--pool=prefork", "--concurrency=2"]
    env, configure = {"TALLYLOOP_DB": store}, f"app.conf.update({settings!r})"
    with running(tmp_path, "tasks", command, env, configure), Celery(set_as_current=False) as queue:
        queue.conf.update(settings)
        task = queue.send_task("tasks.answer", ["acme", "pay"])
        wait_for(lambda: payers(tmp_path))
        queue.send_task("tasks.answer", ["acme", "pay"], task_id=task.id)
        wait_for(lambda: task.state == "RETRY")
        os.kill(payers(tmp_path)[0], signal.SIGKILL)
        answer = task.get(timeout=60, interval=0.05)
        assert "unknown" in answer["text"].lower()

        task.forget()
        again = queue.send_task("tasks.answer", ["acme", "pay"], task_id=task.id)
        assert again.get(timeout=60, interval=0.05) == answer

    history = asyncio.run(open_store(store).state(f"acme/{task.id}")).history
    assert [result.status for result in results(history)] == ["unknown"]
    assert len(payers(tmp_path)) == 1
