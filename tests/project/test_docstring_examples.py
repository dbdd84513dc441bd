"""Every example that the API reference takes from a docstring runs.

An example is a fragment. It finds tallyloop's public names, the application's names that `desk`
gives it, and a store with the session "ticket-7". Every model that it names is a fake provider.
"""

import ast
import asyncio
import inspect
import re
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from manual_blocks import docstring_examples
from opentelemetry import trace
from support import until
from surface import MODULES, exports

from tallyloop import AgentConfig, Runner, Session, UserMessage, feed, open_model, open_store
from tallyloop.models.providers import PROVIDERS
from tallyloop.otel import OtelSink
from tallyloop.replay import read_recording, save_recording
from tallyloop.runner import Inbox, Route
from tallyloop.serve import create_app

pytestmark = pytest.mark.full

EXAMPLES = docstring_examples()
POSTGRESQL = "postgresql://app@db.internal/agents"
# Uses what an example only defines.
SEQUELS = {
    "Draft": """
model = ScriptedModel([])
model.generate = partial(generate, model)
assert (await Session(model).ask("Hi.")).text == "Hello."
""",
    "Hooks": """
await session.ask("My card is 4111111111111111.")
assert session.history[0].text == "My card is [card]."
""",
    "OtelSink.span_of": """
model = ScriptedModel([call("look_up", order="A-1"), "Done."])
await Session(model, tools=[look_up], sink=sink).ask("Where is it?")
assert model.requests[1].messages[-1].text == "A-1 has shipped."
""",
    "replay_file_sync": "test_ticket_7()",
    "run_subagent": """
model = ScriptedModel([call("research", topic="tea"), "Done."])
await Session(model, tools=[research]).ask("Research tea.")
assert model.requests[1].messages[-1].text == "Hello."
""",
    "tool": """
model = ScriptedModel([call("refund", order="A-1", cents=9000)])
assert (await Session(model, tools=[refund]).ask("Refund it.")).pending
""",
}
WITH_A_TEST_OF_THEIR_OWN = {"Database.label", "to_anthropic_request"}
# These go on until they are cancelled.
ENDLESS = re.compile(r"runner\.events\(|Event\(\)\.wait")


def a_tool(name):
    def function(order: str = "", cents: int = 0) -> str:
        return "Done."

    function.__name__ = name
    return function


@pytest.fixture
async def provider(serve, monkeypatch):
    """Answers for every model that is opened by its name, and for the bundled one too."""
    provider = serve(lambda seen: "Hello.")
    opened = []

    def open_fake(spec, **options):
        options |= {"base_url": provider.base_url, "api_key": "made-up"}
        opened.append(open_model("chat:local" if spec == "local" else spec, **options))
        return opened[-1]

    monkeypatch.setattr("tallyloop.models.spec.open_model", open_fake)
    monkeypatch.setattr("tallyloop.open_model", open_fake)
    yield provider
    PROVIDERS.pop("acme", None)
    for model in opened:
        await model.aclose()


@pytest.fixture
async def desk(provider, tmp_path, monkeypatch):
    """The names and files of a small application."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TALLYLOOP_DB", str(tmp_path / "agents.db"))
    tools = {name: a_tool(name) for name in ("look_up", "pay", "refund", "search", "weather")}
    config = AgentConfig("openai:gpt-5", tools=[tools["refund"]])
    store = open_store("agents.db")
    for id in ("ticket-7", "ticket-9"):
        session = Session(config, id=id, labels={"customer": "acme", "user": "u1"})
        await session.ask("Hi.")
    recording = await read_recording(store, "ticket-7")
    Path("tests/incidents").mkdir(parents=True)
    save_recording(recording, "tests/incidents/ticket-7.jsonl")
    Path("my-project").mkdir()
    Path("agent.py").write_text('model = "openai:gpt-5"\n')
    Path("invoice.txt").write_text("The total is 12 dollars.")
    runner = Runner(partial(Session, config), store=store)
    return tools | {
        "agent": create_app(runner),
        "config": config,
        "database": SimpleNamespace(query=lambda order: f"{order} has shipped."),
        "fake_deps": object(),
        "handle_message": lambda text: Session(config).ask_sync(text).text,
        "history": [*session.history, UserMessage("Thank you.")],
        "last_id": None,
        "model": provider.model("openai:gpt-5"),
        "name": "claude-sonnet-5",
        "path": Path("invoice.txt"),
        "recording": recording,
        "researcher": AgentConfig("openai:gpt-5", name="researcher"),
        "runner": runner,
        "save": lambda state, entries: None,
        "session": session,
        "show_progress": lambda event: None,
        "sink": OtelSink(),
        "store": store,
        "user_of": lambda request: {"user": "u1"},
    }


def imported_names():
    """Returns what a reader would import. The feed's names clash with others, so it is one name."""
    names = {name: import_module(name) for name in ("asyncio", "re", "threading")}
    names |= {"UTC": UTC, "datetime": datetime, "timedelta": timedelta, "partial": partial}
    for module in reversed(MODULES):
        if module != "tallyloop.feed":
            names |= exports(module)
    return names | {"feed": feed, "trace": trace}


async def run(code, names):
    compiled = compile(code, "example", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if compiled.co_flags & inspect.CO_COROUTINE:
        await eval(compiled, names)
    else:
        await asyncio.to_thread(exec, compiled, names)  # `ask_sync` must not block the loop.


async def run_until_it_prints(code, names):
    printed = []
    task = asyncio.create_task(run(code, names | {"print": printed.append}))
    await until(lambda: printed or task.done())
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    assert printed


def with_our_servers(code, request):
    """Puts the addresses of the tests' own servers in place of those in an example."""
    if POSTGRESQL in code:
        code = code.replace(POSTGRESQL, request.getfixturevalue("pg_url"))
    if "connect(" in code:
        request.getfixturevalue("short_collections")
        address = request.getfixturevalue("temporal").address
        code = re.sub(r"connect\(.*?\)", f"connect({address!r})", code)
    return code.replace("port=8000", "port=0")


@pytest.mark.parametrize(
    "name", [name for name in EXAMPLES if name not in WITH_A_TEST_OF_THEIR_OWN]
)
async def test_an_example_in_a_docstring_runs(name, desk, request):
    code = with_our_servers(EXAMPLES[name], request)
    names = imported_names() | desk
    if "FastAPI" in code:
        names["FastAPI"] = import_module("fastapi").FastAPI
    if name == "Driver":
        inbox = Inbox(desk["store"], "ticket-7")
        names["submission"], _ = await inbox.add("Hello", None, Route("mine", "", ""))
    if ENDLESS.search(code):
        await run_until_it_prints(code, names)
        return
    earlier_threads = set(threading.enumerate())
    try:
        await run(code + SEQUELS.get(name, ""), names)
    finally:
        for thread in set(threading.enumerate()) - earlier_threads:
            if isinstance(thread, threading.Timer):
                thread.cancel()
    # A session checks its settings when it first runs. `uvx` would download its server.
    if names["session"] is not desk["session"] and "uvx" not in code:
        assert (await names["session"].ask("Hi.")).text == "Hello."


def test_each_sequel_has_its_example():
    assert SEQUELS.keys() <= EXAMPLES.keys()


async def test_the_example_of_a_label_in_sql_sums_that_labels_calls(desk):
    await Session(desk["config"], id="sales", labels={"team": "sales"}).ask("Hi.")
    store = desk["store"]
    rows = await store.read(lambda db: eval(EXAMPLES["Database.label"], {"db": db}).fetchall())
    [row] = await store.calls("sales")
    assert rows == [(row.cost,)]


async def test_the_example_of_an_export_is_sent_by_anthropics_client(desk):
    from anthropic import Anthropic

    roles = []

    async def note_roles(request):
        roles.extend(message["role"] for message in (await request.json())["messages"])
        return web.json_response({})

    app = web.Application()
    app.router.add_post("/v1/messages", note_roles)
    async with TestServer(app) as server:
        with Anthropic(base_url=str(server.make_url("")), api_key="made-up") as client:
            names = imported_names() | desk | {"client": client}
            await run(EXAMPLES["to_anthropic_request"], names)
    assert roles == ["user", "assistant", "user"]
