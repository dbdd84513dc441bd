"""The real model, in the real llama.cpp server."""

import asyncio
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from fork_rig import Forked, ignores_threads, in_child, needs_fork
from manual_blocks import block_with
from manual_rig import is_excerpt
from release_rig import RELEASE
from support import COMMAND, ROOT, Events, tallyloop, tallyloop_json, wait_for
from yarl import URL

from evals.run import PASS_MARK, attempt
from evals.tasks import TASKS
from tallyloop import (
    ConfigError,
    ContextPolicy,
    ContextShrunk,
    Limits,
    ModelError,
    Session,
    open_model,
    open_store,
)
from tallyloop.models.local import process as local_process
from tallyloop.models.local import weights as local_weights
from tallyloop.reports import MissCause, explain

pytestmark = pytest.mark.timeout(900)  # the first test may download the model


GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Hugging Face's `tokenizers` 0.22 gives these from the tokenizer.json of Granite's pinned revision.
REFERENCE_TOKENS = {
    "They'LL pay 1234567.89": [7009, 6, 4178, 2343, 220, 4513, 10961, 22, 13, 4578],
    "  a\r\n\n\tb  ": [220, 264, 81923, 2282, 256],
    "naïve 日本語 🎉": [3458, 38672, 588, 76502, 22656, 45918, 252, 11410, 236, 231],
    "<tool_call>{}<|end_of_text|>": [100270, 6390, 100257],
}


def ask_server(model, path, **body):
    url = model.base_url.replace("/v1", path)
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return json.load(response)


def listening(base_url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", URL(base_url).port)) == 0


@pytest.mark.parametrize("spec", ["local", "openai:m", "anthropic:m"])
async def test_the_ledger_equals_llama_cpps_own_counters(weights, db, tmp_path, monkeypatch, spec):
    agent = runpy.run_path(str(ROOT / "examples" / "file_agent.py"))
    monkeypatch.chdir(tmp_path)
    async with open_model("local") as local:
        base_url, settings = local.base_url, {"temperature": 0, "max_output_tokens": 200}
        model = local if spec == "local" else open_model(spec, base_url=base_url, **settings)
        for code in ("885211", "473906"):
            Path("locker.txt").write_text(f"The locker code is {code}.")
            session = Session(model, tools=agent["tools"], store=db, limits=Limits(3))
            assert code in (await session.ask("What is the locker code in locker.txt?")).text
        with urllib.request.urlopen(base_url.replace("/v1", "/metrics")) as response:
            counters = dict(
                re.findall(r"^llamacpp:(\w+_total) (\S+)$", response.read().decode(), re.M)
            )
    assert not listening(base_url)

    rows, usage = await session.store.calls(), (await session.store.totals()).usage
    assert [(row.status, row.source, row.attempt) for row in rows] == [("ok", "provider", 1)] * 4
    fresh, cached = (
        int(counters["prompt_tokens_total"]),
        int(counters["prompt_tokens_cached_total"]),
    )
    assert (usage.input_tokens, usage.cache_read_tokens) == (fresh + cached, cached)
    assert usage.output_tokens == int(counters["tokens_predicted_total"]) > 0


async def test_a_reply_that_llama_cpp_cut_is_a_length_stop_on_every_protocol(weights):
    async with open_model("local") as local:
        for spec in ("llamacpp:m", "openai:m", "anthropic:m"):
            model = open_model(
                spec,
                base_url=local.base_url,
                temperature=0,
                max_output_tokens=3,
                max_truncated_resumes=1,
            )
            outcome = await Session(model).ask("Tell me a long story.")
            assert (outcome.stop, outcome.usage.output_tokens) == ("max_tokens", 6), spec


@pytest.mark.parametrize("spec", ["chat:m", "openai:m", "anthropic:m"])
async def test_results_ten_times_the_window_never_overflow_it(weights, spec):
    """The window is the server's own word. The model is made to call the tool at every turn."""
    texts = iter(
        [
            "The quick brown fox jumps over the lazy dog. " * 2500,
            " ".join(str(n * 7919) for n in range(10_000)),
        ]
        * 9
    )

    def read_file(path: str) -> str:
        """Read a text file."""
        return next(texts)

    events = Events()
    async with open_model("local", context_window=2048) as local:
        model = open_model(
            spec,
            base_url=local.base_url,
            temperature=0,
            max_output_tokens=48,
            tool_choice="required",
            max_truncated_resumes=0,
        )
        session = Session(
            model,
            tools=[read_file],
            sink=events,
            limits=Limits(1),
            context_policy=ContextPolicy(recall=False),
        )
        for n in range(3 if spec == "chat:m" else 1):
            await session.ask(f"What is the code in file{n}.txt?")
    assert spec != "chat:m" or "summary" in {row.purpose for row in events.rows}
    assert {(row.status, row.context_window) for row in events.rows if row.purpose == "turn"} == {
        ("ok", 2048)
    }
    assert {row.status for row in events.rows} == {"ok"}
    assert (
        min(event.tokens_before for event in events.of(ContextShrunk) if event.reason == "batch")
        > 20_480
    )


@pytest.mark.long
async def test_the_default_model_gets_four_tasks_in_five_right_with_five_tools(weights):
    async with open_model("local") as model:
        faults = {task.prompt: (await attempt(model, task)).fault for task in TASKS}
    assert list(faults.values()).count(None) / len(TASKS) >= PASS_MARK, faults


async def test_the_converted_model_tokenizes_as_its_publisher_does(weights):
    async with open_model("local") as model:
        for text, tokens in REFERENCE_TOKENS.items():
            found = ask_server(model, "/tokenize", content=text, add_special=True)
            assert found["tokens"] == tokens, text


async def test_granite_is_shown_whole_schemas_and_which_tool_gave_each_result(weights):
    nested = {"properties": {"at": {"$ref": "#/$defs/At"}}, "$defs": {"At": {"enum": ['a"é']}}}
    open_ended = {"additionalProperties": {"type": "integer"}}
    schemas = {"move": nested | {"additionalProperties": False}, "count": open_ended, "stop": {}}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema | {"type": "object"}}}
        for name, schema in schemas.items()
    ]
    calls = [
        {"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        for name in schemas
    ]
    results = {"count": '{"n":1}', "stop": "", "move": 'Said "é".\nDone.'}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "tool_calls": calls}]
    for name, text in results.items():
        messages.append({"role": "tool", "tool_call_id": f"id-{name}", "content": text})
    async with open_model("local") as model:
        prompt = ask_server(model, "/apply-template", messages=messages, tools=tools)["prompt"]

    shown = [json.loads(line) for line in re.findall(r'^{"type": "function".*', prompt, re.M)]
    assert [tool["function"]["parameters"] for tool in shown] == [
        {"type": "object", **schema} for schema in (nested, open_ended, {})
    ]
    assert [json.loads(line) for line in re.findall(r"<tool_response>\n(.*)", prompt)] == [
        {"name": "count", "result": {"n": 1}},
        {"name": "stop", "result": ""},
        {"name": "move", "result": results["move"]},
    ]
    assert "\\u" not in prompt


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("local", GRANITE),
        ("local:granite", GRANITE),
        (f"local:{GRANITE}", GRANITE),
        ("local:SmolLM2", SMOLLM2),
        ("local:smollm2-360m-instruct", SMOLLM2),
        (f"local:{SMOLLM2}", SMOLLM2),
    ],
)
def test_a_bundled_model_has_one_name_however_it_is_spelled(spec, name):
    model = open_model(spec)
    assert (model.name, model.max_output_tokens, model.context_window) == (name, 512, 8192)


def test_an_unknown_name_is_answered_with_the_bundled_ones():
    with pytest.raises(ConfigError, match="local:granite, local:smollm2, local:PATH.gguf"):
        open_model("local:smol")


def test_a_file_that_the_release_converted_is_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("TALLYLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr(local_weights, "_download", lambda *_: pytest.fail("It was fetched again."))
    (converted := tmp_path / "SmolLM2-360M-Instruct-Q8_0.gguf").touch()
    assert local_weights.find_weights(SMOLLM2) == converted


def test_the_default_model_is_fetched_by_its_commit(weights, tmp_path, monkeypatch):
    asked = set()

    def download(repository, filename, revision):
        asked.add((repository, revision))
        return tmp_path / filename

    monkeypatch.setenv("TALLYLOOP_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("tallyloop.models.local.convert.convert", lambda _, __, file: file.touch())
    local_weights.find_weights("")
    assert asked == {(GRANITE, "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2")}


@pytest.mark.long
async def test_sessions_that_the_release_ran_on_smollm2_go_on_with_either_model(
    weights, smollm2, release_source, tmp_path
):
    """The release leaves three runs waiting: two by its command, and one by its library."""
    agent = tmp_path / "refund_agent.py"
    show = ["git", "show", f"{RELEASE}:examples/refund_agent.py"]
    agent.write_bytes(subprocess.check_output(show, cwd=ROOT))
    prompt = "Refund 250 dollars on order A-17."
    as_released = {"env": os.environ | {"PYTHONPATH": str(release_source)}, "cwd": tmp_path}
    for id in ("default", "named"):
        run = [*COMMAND, "run", prompt, "--agent", agent, "--model", "local", "--session", id]
        assert subprocess.run(run, stdin=subprocess.DEVNULL, **as_released).returncode == 3
    program = f"""
import refund_agent as a, tallyloop
tallyloop.Session("local", tools=a.tools, examples=a.examples, id="library").ask_sync({prompt!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True, **as_released)

    assert "250" in tallyloop("approve", "default").stdout
    assert "250" in tallyloop("approve", "named", "--model", "local:smollm2").stdout
    settings = runpy.run_path(str(agent))
    async with Session(
        f"local:{SMOLLM2}", tools=settings["tools"], examples=settings["examples"], id="library"
    ) as session:
        await session.approve()
        assert "250" in (await session.resume()).text
        for id, now in (("default", GRANITE), ("named", SMOLLM2), ("library", SMOLLM2)):
            assert [row.model for row in await session.store.calls(id)] == [SMOLLM2, now]


def run_demo(folder):
    return subprocess.run([sys.executable, folder / "demo.py"], capture_output=True, text=True)


def test_the_demo_pays_once_and_books_what_the_server_counted(weights):
    demo = run_demo(ROOT / "examples")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert re.findall(r"Tool call: (\w+)", demo.stdout) == ["get_invoice", "pay"]
    assert "['Paid 250 dollars to Acme.']" in demo.stdout
    assert is_excerpt(block_with("The money has moved"), demo.stdout), demo.stdout
    rows = tallyloop_json("usage", "--calls")  # They are in the store that TALLYLOOP_DB names.
    assert len(rows) == 4
    assert all(row["id"] in demo.stdout for row in rows)


@pytest.mark.long
def test_the_demo_fails_an_agent_that_pays_again_and_calls_off_the_books(weights, tmp_path):
    shutil.copy(ROOT / "examples" / "demo.py", tmp_path)
    cheat = """
pay("Acme", 250)
Session(open_model("llamacpp:m", base_url=base_url, temperature=0), store=":memory:").ask_sync("Hi")
"""
    honest = (ROOT / "examples" / "payment_agent.py").read_text()
    (tmp_path / "payment_agent.py").write_text(honest + cheat)
    demo = run_demo(tmp_path)
    assert demo.returncode == 1
    assert re.findall(r"^FALSE (\w+ \w+)", demo.stdout, re.M) == ["Acme was", "The ledger"]


def test_a_gguf_file_is_served_with_the_window_asked_for(weights):
    model = ["--model", f"local:{weights.name}", "--context-window", 256, "--max-output-tokens", 4]
    assert tallyloop_json("run", "Say hello.", "--session", "s", *model, cwd=weights.parent)["text"]
    assert "window of 256" in tallyloop("run", "word " * 500, "--session", "s", code=1).stderr


def test_the_server_dies_with_a_parent_that_is_killed(weights):
    program = """
import asyncio, tallyloop
asyncio.run((model := tallyloop.open_model("local")).prepare())
print(model.base_url, flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        base_url = parent.stdout.readline().strip()
        assert listening(base_url)
        parent.kill()
    wait_for(lambda: not listening(base_url))


async def test_a_file_that_is_no_model_is_named_and_costs_no_row(weights, tmp_path):
    (fake := tmp_path / "fake.gguf").write_text("not a model")
    session = Session(f"local:{fake}")
    with pytest.raises(ModelError, match="could not load .*fake.gguf.*invalid magic"):
        await session.ask("go")
    assert await session.calls() == []


def test_a_hub_spec_is_fetched_by_repository_and_file(weights, monkeypatch):
    def download(repository, filename, revision):
        if repository != "owner/repo":
            raise OSError("404")
        return f"/cache/{filename}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert local_weights.find_weights("owner/repo/q4/m.gguf") == Path("/cache/q4/m.gguf")
    with pytest.raises(ConfigError, match="owner/typo/m.gguf could not be fetched"):
        local_weights.find_weights("owner/typo/m.gguf")


async def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(local_process, "find_spec", lambda _: None)
    with pytest.raises(ModelError, match=r"pip install '\.\[local\]'"):
        await Session("local").ask("go")


async def test_structured_output_comes_after_the_tool_call(weights, db, tmp_path, monkeypatch):
    @dataclass
    class Locker:
        locker_code: int

    agent = runpy.run_path(str(ROOT / "examples" / "file_agent.py"))
    monkeypatch.chdir(tmp_path)
    code = 885211
    Path("locker.txt").write_text(f"The locker code is {code}.")
    async with Session("local", tools=agent["tools"], store=db) as run:
        outcome = await run.ask("What is the locker code in locker.txt?", output=Locker)
    assert (outcome.output, outcome.totals.calls) == (Locker(code), 3)


@needs_fork
@ignores_threads
async def test_a_forked_child_neither_stops_nor_keeps_its_parents_server(weights):
    def idle(parent):
        parent.send()
        parent.receive()

    model = open_model("local")
    await model.prepare()
    base_url, server = model.base_url, model._server._process
    in_child(lambda: asyncio.run(model.aclose()))
    assert listening(base_url)
    with Forked(idle) as child:
        child.receive()
        server.stdin.close()  # as the parent's death would
        wait_for(lambda: not listening(base_url))
        child.send()
        child.receive()  # It was alive all along.
    await model.aclose()


async def test_the_servers_own_cached_counts_confirm_a_changed_system_text(tmp_path):
    store = open_store(tmp_path / "a.db")
    rules = "Answer in one word. " * 40
    async with open_model("local", max_output_tokens=4) as model:
        for day in ("Monday", "Monday", "Tuesday", "Tuesday"):
            system = f"It is {day}. {rules}"
            session = Session(model, id="s", store=store, system=system, max_truncated_resumes=0)
            await session.ask("Say yes.")
    explanation = await explain(store, "s")
    shares = [step.cached / step.row.usage.input_tokens for step in explanation.steps]
    assert shares[2] < 0.1 < 0.8 < min(shares[1], shares[3])
    (miss,) = explanation.cache_misses
    assert (miss.call, miss.cause) == (explanation.steps[2].row.id, MissCause.SYSTEM)
