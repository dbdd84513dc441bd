"""The four drivers against real providers' traffic."""

import json
import random
import re
from contextlib import suppress
from itertools import pairwise

import pytest
from msgspec.structs import astuple
from oracles import validate
from support import SPECS, SSE_PROTOCOLS, make_agent

from tallyloop import (
    AgentState,
    AssistantMessage,
    Draft,
    ModelError,
    Request,
    RetryPolicy,
    open_model,
)
from tallyloop.models.failures import http_failure
from tallyloop.models.http.sse import SseReader
from tallyloop.models.wires import WIRES
from tallyloop.testing import Raw

COUNTS = ("input", "output", "cache_read", "cache_write", "reasoning")


def cases(folder):
    found = [(path, json.loads(path.read_bytes())) for path in sorted(folder.glob("*.json"))]
    assert found
    return found


def split(body, rng):
    cuts = sorted(rng.sample(range(1, len(body)), min(len(body) - 1, rng.choice([1, 20, 400]))))
    return [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


def summary(message, usage, source):
    if message is None:
        return {"error": True}
    calls = message.tool_calls
    return {
        "text": message.text,
        "tool_calls": [
            {"name": c.name, "arguments": c.arguments} for c in calls if c.arguments is not None
        ],
        "broken": [
            {"name": c.name, "raw_arguments": c.raw_arguments} for c in calls if c.arguments is None
        ],
        "stop": message.stop,
        "usage": dict(zip(COUNTS, astuple(usage), strict=True)) if source == "provider" else None,
    }


def expected(case):
    expect = case["expect"]
    return expect if "error" in expect else expect | {"broken": case.get("broken_tool_calls", [])}


def decode(protocol, chunks):
    draft, reader = Draft(), SseReader()
    target = open_model(SPECS[protocol], base_url="http://127.0.0.1:1").target
    decoder = WIRES[protocol].decoder(draft, target)
    try:
        for frame in [*(f for chunk in chunks for f in reader.feed(chunk)), *reader.finish()]:
            decoder.read_frame(frame)
    except ModelError:
        assert draft.stop is None
    return summary(draft.message("", lambda: "id"), *draft.usage(0, drained=True))


async def over_http(model):
    agent = make_agent(model, retry_policy=RetryPolicy(1))
    await agent.append_input("go")
    agent.start_run()
    try:
        await agent.step()
    except ModelError:
        return {"error": True}
    [row], reply = agent.events.rows, agent.history[1]
    assert isinstance(reply, AssistantMessage)
    return summary(reply, row.usage, row.source)


@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
def test_every_stream_decodes_whole_and_split_anywhere(recorded, protocol):
    rng = random.Random(1)
    for path, case in cases(recorded / "streams" / protocol):
        body = path.with_suffix(".sse").read_bytes()
        bytewise = (body[at : at + 1] for at in range(len(body)))
        for chunks in ([body], *(split(body, rng) for _ in range(10)), bytewise):
            assert decode(protocol, chunks) == expected(case), path.name


@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
async def test_every_stream_gives_the_same_through_http_and_the_agent(recorded, serve, protocol):
    rng, steps = random.Random(2), []
    model = serve(lambda _: steps.pop()).model(SPECS[protocol])
    for path, case in cases(recorded / "streams" / protocol):
        body = path.with_suffix(".sse").read_bytes()
        for chunks in ([body], split(body, rng)):
            steps.append(Raw(chunks))
            assert await over_http(model) == expected(case), path.name


@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
def test_ambiguous_streams_end_in_a_reply_or_an_error(recorded, protocol):
    for path, case in cases(recorded / "ambiguous" / protocol):
        assert decode(protocol, [path.with_suffix(".sse").read_bytes()]) == expected(case), (
            path.name
        )


@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
def test_every_error_reply_gets_its_kind(recorded, protocol):
    kinds = {"server": "transient", "context_overflow": "overflow"}
    for path, case in cases(recorded / "errors" / protocol):
        error = http_failure(case["status"], {}, case["body"].encode())
        assert error.kind == kinds.get(case["kind"], case["kind"]), path.name


@pytest.mark.parametrize("protocol", SSE_PROTOCOLS)
async def test_every_reply_goes_back_in_a_form_that_the_sdk_accepts(recorded, serve, protocol):
    steps = []
    model = serve(lambda _: steps.pop()).model(SPECS[protocol])
    for path, _ in cases(recorded / "streams" / protocol):
        steps.append(Raw([path.with_suffix(".sse").read_bytes()]))
        agent = make_agent(model, retry_policy=RetryPolicy(1))
        await agent.append_input("go")
        agent.start_run()
        with suppress(ModelError):
            await agent.step()
        await agent.recover_interrupted()
        await agent.append_input("more")
        stored = AgentState.from_json(agent.state.to_json())
        request = Request(id="", messages=tuple(stored.history), tools=stored.brief.tools)
        body = WIRES[protocol].encode(request, model.target).body
        validate(protocol, body, path.name)
        if protocol != "chat":  # every signature that came is returned
            sent = re.findall(
                r'"(?:signature|thoughtSignature)": ?"([^"]+)"',
                path.with_suffix(".sse").read_text(),
            )
            ends_in_thinking = not stored.history[1].text and not stored.history[1].tool_calls
            assert ends_in_thinking or all(s.encode() in body for s in sent), path.name
