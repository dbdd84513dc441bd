"""Replies that used hosted tools: recorded ones, and cases that the recordings lack."""

import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import astuple
from oracles import validate
from support import SPECS, ask, gemini, make_agent, sse, typed

from tallyloop import (
    Citation,
    CodeExecution,
    Draft,
    GenerationStarted,
    Stop,
    Usage,
    WebSearch,
    open_model,
)
from tallyloop.models.http.sse import SseReader
from tallyloop.models.wires import WIRES
from tallyloop.testing import Raw, Reply, ScriptedModel

COUNTS = ("input", "output", "cache_read", "cache_write", "reasoning")


@pytest.fixture(scope="module")
def streams(recorded):
    paths = sorted((recorded.parent / "recorded-more" / "hosted").glob("*.sse"))
    assert len(paths) >= 12
    return {
        path.stem: (json.loads(path.with_suffix(".json").read_bytes()), path.read_bytes())
        for path in paths
    }


def decode(protocol, chunks):
    draft, reader = Draft(), SseReader()
    target = open_model(SPECS[protocol], base_url="http://127.0.0.1:1").target
    decoder = WIRES[protocol].decoder(draft, target)
    for frame in [*(frame for chunk in chunks for frame in reader.feed(chunk)), *reader.finish()]:
        decoder.read_frame(frame)
    return draft.message("", lambda: "id"), draft


def spans(reply):
    return [reply.text[each.start : each.end] for each in reply.citations]


def test_every_hosted_stream_decodes_whole_and_split_anywhere(streams):
    rng = random.Random(1)
    for name, (case, body) in streams.items():
        for cuts in (0, 1, 20, 400, 1500):
            offsets = [0, *sorted(rng.sample(range(1, len(body)), cuts)), len(body)]
            reply, draft = decode(case["protocol"], [body[a:b] for a, b in pairwise(offsets)])
            usage, source = draft.usage(0, drained=True)
            is_paused = reply.stop is Stop.MAX_TOKENS and "resume" in reply.opaque
            assert source == "provider"
            assert {
                "text": reply.text,
                "tool_calls": list(reply.tool_calls),
                "stop": "pause_turn" if is_paused else reply.stop,
                "usage": dict(zip(COUNTS, astuple(usage), strict=True)),
                "citations": [each.url for each in reply.citations if each.url],
                "citations_without_url": sum(not each.url for each in reply.citations),
                "searches": draft.searches,
            } == case["expect"] | {"searches": case["expect"]["searches"] or 0}, name


def test_recorded_citations_point_at_the_text_that_they_support(streams):
    _, body = streams["gemini-web_search_many_citations"]
    last = json.loads(body.strip().rpartition(b"data:")[2])
    supports = last["candidates"][0]["groundingMetadata"]["groundingSupports"]
    reply, _ = decode("gemini", [body])
    assert not reply.text.isascii()
    assert spans(reply) == [
        s["segment"]["text"] for s in supports for _ in s["groundingChunkIndices"]
    ]

    reply, _ = decode("responses", [streams["responses-web_search_2"][1]])
    assert [
        span.endswith(f"{each.url}))")
        for span, each in zip(spans(reply), reply.citations, strict=True)
    ] == [True] * 3

    reply, _ = decode("anthropic", [streams["anthropic-web_search"][1]])
    assert spans(reply) == [part.text for part in reply.parts if getattr(part, "citations", ())]
    assert reply.citations[0].quote == "The current stable version is 4.0.6. "


@pytest.mark.parametrize(
    ("name", "tool", "asked"),
    [
        ("anthropic-web_search", "web_search", "Ruby"),
        ("anthropic-code_execution", "code_execution", "create /tmp/hello.txt"),
        ("responses-web_search", "web_search", "population of Tokyo"),
        ("gemini-web_search", "web_search", "ggplot2"),
        ("gemini-code_execution", "code_execution", "print(result)"),
    ],
)
async def test_t1_a_recorded_use_is_stored_and_sent_back_and_never_runs(
    serve, streams, name, tool, asked
):
    case, body = streams[name]
    protocol = case["protocol"]
    provider = serve([Raw([body]), "Fine."])
    agent = make_agent(provider.model(SPECS[protocol]), [WebSearch(), CodeExecution()])
    await ask(agent)
    await ask(agent)
    reply, sent = agent.history[1], provider.requests[1]
    assert reply.hosted_uses[0].tool == tool
    assert asked in reply.hosted_uses[0].summary
    assert "ToolStarted" not in agent.events.names
    validate(protocol, sent.body)
    blocks = [part.opaque for part in reply.parts if hasattr(part, "tool") and part.opaque]
    if protocol == "anthropic":
        items = sent.json["messages"][1]["content"]
        assert sum(len(item.get("citations", ())) for item in items) == len(reply.citations)
        assert sent.json.get("container") == reply.opaque.get("container")
    else:
        items = sent.json["input"] if protocol == "responses" else sent.json["contents"][1]["parts"]
    assert [item for item in items if item in blocks] == blocks
    assert {} not in items


def grounded(*parts, finish=None, **metadata):
    chunk = gemini(*parts, finish=finish)
    chunk["candidates"][0]["groundingMetadata"] = metadata
    return chunk


def support(start, end, *sources, **more):
    segment = {"startIndex": start, "endIndex": end, **more}
    return {"segment": segment, "groundingChunkIndices": sources}


def web(name):
    return {"web": {"uri": f"https://{name}.example", "title": name}}


def test_geminis_offsets_are_bytes_and_its_sources_are_numbered_across_chunks():
    step = sse(
        grounded(
            {"text": "東京 😀 "}, groundingChunks=[web("a")], groundingSupports=[support(0, 6, 0)]
        ),
        gemini({"executableCode": {"code": "1"}}),
        grounded(
            {"text": "é big. Far."},
            finish="STOP",
            groundingChunks=[web("b")],
            groundingSupports=[
                support(0, 6, 0),  # This repeats the first.
                support(12, 18, 1, 7, -1),
                support(8, 12, 0, text="Far."),  # These offsets are within the second part.
                support(900, 901, 1),
                "garbage",
            ],
        ),
    )
    reply, _ = decode("gemini", step)
    assert spans(reply) == ["東京", "é big", "Far.", ""]
    assert [each.title for each in reply.citations] == ["a", "b", "a", "b"]


def test_a_gemini_search_that_is_reported_twice_is_counted_once():
    call = {"toolType": "GOOGLE_SEARCH_WEB", "id": "s", "args": {"queries": ["a", "b"]}}
    step = sse(
        gemini({"toolCall": call, "thoughtSignature": "c2ln"}),
        grounded({"text": "Hi."}, finish="STOP", webSearchQueries=["a", "b", "", "c"]),
    )
    reply, draft = decode("gemini", step)
    assert (draft.searches, [use.summary for use in reply.hosted_uses]) == (3, ["a\nb", "c"])


def test_responses_counts_only_searches_and_places_annotations_in_the_whole_message():
    note = {"type": "url_citation", "url": "https://a.example", "start_index": 1, "end_index": 99}
    content = [{"text": "One. "}, {"text": " Two.", "annotations": [note, None]}]
    output = [
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "web_search_call", "status": "failed", "action": {"type": "search"}},
        {"type": "web_search_call", "status": "completed", "action": {"type": "open_page"}},
        {"type": "code_interpreter_call", "status": "completed", "code": "1 + 1"},
        {"type": "message", "content": content},
    ]
    step = sse(typed("response.completed", response={"output": output}))
    reply, draft = decode("responses", step)
    assert (draft.searches, spans(reply)) == (1, ["Two."])
    assert astuple(reply.hosted_uses[-1])[1:] == ("code_execution", "1 + 1")


def test_the_annotations_of_chat_completions_are_citations():
    cited = {"url": "https://a.example", "title": "A", "start_index": 0, "end_index": 2}
    delta = {"content": "Hi.", "annotations": [{"type": "url_citation", "url_citation": cited}]}
    reply, _ = decode("chat", sse({"choices": [{"delta": delta, "finish_reason": "stop"}]}))
    assert reply.citations == (Citation("https://a.example", "A", start=0, end=2),)


async def test_search_results_count_toward_the_window_but_a_summed_input_does_not(serve, streams):
    _, body = streams["anthropic-web_search_pause_turn"]
    provider = serve([Raw([body]), "Done."])
    agent = make_agent(provider.model("anthropic:m"), [WebSearch()])
    await ask(agent)
    first, second, *_ = [
        event.row for event in agent.events if isinstance(event, GenerationStarted)
    ]
    # The provider's 404,500 tokens are the sum of ten growing steps, so the last had about 80,000.
    assert first.usage.input_tokens < 3000
    assert 60_000 < second.usage.input_tokens < 100_000


async def test_the_input_count_of_a_reply_that_searched_does_not_move_the_estimate():
    async def next_estimate(input_tokens, searches):
        first = Reply("Found.", usage=Usage(input_tokens, 5), searches=searches)
        agent = make_agent(ScriptedModel([first, "Done."]), [WebSearch()])
        await ask(agent, "word " * 1000)
        await ask(agent)
        starts = [event for event in agent.events if isinstance(event, GenerationStarted)]
        return starts[-1].row.usage.input_tokens

    assert await next_estimate(2000, searches=()) > await next_estimate(1500, searches=())
    assert await next_estimate(2000, searches=["q"]) == await next_estimate(1500, searches=["q"])
