"""Where a window comes from, what is learned when it was wrong, and long runs inside one."""

import asyncio
import random
import re
import struct

import pytest
from support import SPECS, Events, ask, make_agent

from tallyloop import (
    Compacted,
    ContextOverflow,
    ContextPolicy,
    ContextWarning,
    Image,
    Limits,
    ModelError,
    Session,
    Usage,
    Window,
)
from tallyloop.models.failures import http_failure
from tallyloop.testing import HttpError, Reply, call

VOCABULARY = [
    "alpha",
    "of",
    "measurement",
    "7731",
    "0x9fe2",
    "{'k':",
    "ошибка",
    "日本語",
    "2026-01-02",
    "\n",
]


def their_count(request):
    """Nothing like our estimator: every few letters, and each other character, of the body."""
    return len(re.findall(r"[A-Za-z]{1,4}|\S", request.body.decode()))


def fetch(n: int) -> str:
    rng = random.Random(n)
    return " ".join(
        rng.choices(VOCABULARY, k=rng.choice([5, 60, 60, 250, 250, 30_000 if n % 9 == 0 else 9]))
    )


@pytest.mark.parametrize(
    ("spec", "path", "page"),
    [
        ("chat:m", "/props", {"default_generation_settings": {"n_ctx": 7000}}),
        ("openai:gpt-5", "/props", {"default_generation_settings": {"n_ctx": 7000}}),
        (
            "vllm:m",
            "/v1/models",
            {"data": [{"id": "other", "max_model_len": 5}, {"id": "m", "max_model_len": 7000}]},
        ),
        ("groq:m", "/v1/models", {"data": [{"id": "m", "context_window": 7000}]}),
        ("together:m", "/v1/models", [{"id": "m", "context_length": 7000}]),
        ("ollama:m", "/api/ps", {"models": [{"name": "m:latest", "context_length": 7000}]}),
        ("anthropic:m", "/v1/models/m", {"max_input_tokens": 7000, "max_tokens": 99}),
        ("gemini:m", "/v1/models/m", {"inputTokenLimit": 7000}),
    ],
)
async def test_the_server_is_asked_for_its_window_once(serve, db, spec, path, page):
    provider = serve(lambda _: "done", pages={path: page})
    model = provider.model(spec)
    sessions = [Session(model, store=db) for _ in range(5)]
    for _ in range(2):
        await asyncio.gather(*(session.ask("go") for session in sessions))
    assert provider.gets.count(path) == 1
    assert len(provider.gets) <= 2
    assert {row.context_window for row in await sessions[0].store.calls()} == {7000}


@pytest.mark.parametrize(
    ("spec", "options", "window"),
    [
        ("chat:m", {"context_window": 8000}, Window(8000, 6000)),
        ("chat:m", {"context_window": 100_000}, Window(100_000, 95_904)),
        ("chat:m", {"context_window": 8000, "max_output_tokens": 100}, Window(8000, 7900)),
        ("gemini:m", {"context_window": 8000, "max_output_tokens": 100}, Window(8000, 8000)),
        ("anthropic:claude-haiku-4-5", {}, Window(200_000, 200_000 - 16_384)),
        ("anthropic:claude-3-haiku-20240307", {}, Window(200_000, 200_000 - 4096)),
        ("anthropic:claude-opus-4-6", {"max_output_tokens": 1000}, Window(1_000_000, 999_000)),
        ("openai:gpt-5-mini", {}, Window(272_000, 272_000)),
        ("openrouter:openai/gpt-4o", {}, Window(128_000, 123_904)),
        ("chat:unheard-of", {}, None),
    ],
)
async def test_a_setting_wins_and_the_table_comes_last(serve, spec, options, window):
    provider = serve([], pages={"/props": {"default_generation_settings": {"n_ctx": "lots"}}})
    assert await provider.model(spec, **options).find_window() == window
    assert bool(provider.gets) == ("context_window" not in options)


async def test_an_unknown_window_is_said_once_and_results_are_still_capped(serve, caplog):
    def dump() -> str:
        return "word " * 100_000

    provider, events = serve([call("dump"), "a", "b"]), Events()
    session = Session(provider.model(), tools=[dump], sink=events)
    await session.ask("go")
    await session.ask("go")
    assert sum("is unknown" in event.message for event in events.of(ContextWarning)) == 1
    assert caplog.text.count("is unknown") == 1
    assert len(provider.requests[1].body) < 82_000


@pytest.mark.parametrize(
    ("words", "limit", "counted"),
    [
        ("prompt is too long: 3333404 tokens > 200000 maximum", 200_000, 3_333_404),
        (
            "input token count (1250074) exceeds the maximum number of tokens allowed (1048576).",
            1_048_576,
            1_250_074,
        ),
        (
            "maximum context length is 4096 tokens. Your prompt has at least 4097 input tokens",
            4096,
            None,
        ),
        ("request (2009 tokens) exceeds the available context size (512 tokens)", 512, None),
        ("Your input exceeds the context window of this model.", None, None),
    ],
)
def test_an_overflow_error_gives_up_its_figures(words, limit, counted):
    error = http_failure(400, {}, words.encode())
    assert (error.kind, error.limit, error.counted) == ("overflow", limit, counted)


def strict(window, rounds, rejections, *, summary=lambda: "A summary.", says=True, step=None):
    """A script that rejects any overflow, output cap included, and reports its own counts."""
    served = 0

    def script(request):
        nonlocal served
        usage = Usage(their_count(request), 10)
        cap = re.search(rb'"max_tokens":(\d+)', request.body[-3000:])
        if usage.input_tokens + (int(cap[1]) if cap else 500) > window:
            rejections.append(request.number)
            limit = f"is {window} tokens" if says else "was exceeded"
            return step or HttpError(400, f"This model's maximum context length {limit}.")
        if b"<conversation>" in request.body[:200]:
            reply = summary()
            return Reply(reply, usage=usage) if isinstance(reply, str) else reply
        served += 1
        return (
            Reply("done", usage=usage)
            if served > rounds
            else Reply(calls=[call("fetch", n=served)], usage=usage)
        )

    return script


@pytest.mark.parametrize("declared", [None, 1_000_000])
@pytest.mark.parametrize("says", [True, False])
async def test_an_overflow_teaches_the_limit_and_the_lesson_survives_a_restart(
    serve, db, declared, says
):
    rejections = []
    provider = serve(strict(6000, 60, rejections, says=says))
    settings = {"tools": [fetch], "store": db, "id": "s", "limits": Limits(30)}
    await Session(provider.model(context_window=declared), **settings).ask("go")
    first = len(rejections)
    await (session := Session(provider.model(context_window=declared), **settings)).ask("go on")
    assert 1 <= first == len(rejections) <= 5
    assert sum(row.error == "overflow" for row in await session.calls()) == first


async def test_f23_ollamas_500_is_an_overflow_that_shrinks_the_next_try(serve):
    rejections = []
    provider = serve(
        strict(6000, 30, rejections, step=HttpError(500, "no user query found in messages"))
    )
    assert (await Session(provider.model("ollama:m"), tools=[fetch]).ask("go")).text == "done"
    assert 1 <= len(rejections) <= 5


async def test_f23_a_count_far_below_the_estimate_is_flagged_and_not_anchored_on(serve):
    provider, events = serve(lambda _: Reply("ok", usage=Usage(2050, 1))), Events()
    session = Session(provider.model(context_window=100_000), sink=events)
    for _ in range(3):
        await session.ask("plain words here " * 3000)
    assert ["dropping input" in event.message for event in events.of(ContextWarning)] == [True]
    started = [
        event.row.usage.input_tokens
        for event in events
        if hasattr(event, "row") and event.row.status == "open"
    ]
    assert started[2] > 2.9 * started[0]


async def test_f20_overflows_that_nothing_cures_are_bounded_and_block_nothing_later(serve):
    broken = True
    provider = serve(lambda _: HttpError(400, code="context_length_exceeded") if broken else "fine")
    session = Session(provider.model())
    with pytest.raises(ModelError, match="HTTP 400"):
        await session.ask("go")
    assert len(provider.requests) == 1  # nothing could shrink, so nothing was sent again
    broken = False
    assert (await session.ask("word " * 2000)).text == "fine"


async def test_an_input_that_the_provider_finds_too_large_is_not_sent_twice_or_again(serve):
    provider = serve(strict(3000, 0, rejections := []))
    session = Session(provider.model())
    with pytest.raises(ContextOverflow, match="window of 3,000"):
        await session.ask("word " * 9000)
    assert ((await session.ask("short")).text, rejections) == ("done", [1])


async def test_the_estimate_is_anchored_on_the_providers_count():
    agent = make_agent(
        [Reply(calls=[call("echo", text="word " * 100)], usage=Usage(300, 5)), "done"],
        context_policy=ContextPolicy(recall=False),
    )
    await ask(agent)
    first, second = (request.estimated_input_tokens for request in agent.model.requests)
    assert first < 150
    assert 300 + 180 < second < 300 + 280


async def test_each_text_is_counted_a_fixed_number_of_times_however_long_the_run():
    counted = []
    policy = ContextPolicy(tokenizer=lambda text: (counted.append(text), len(text))[1])
    await ask(
        make_agent(
            [call("echo", text="first"), *[call("echo")] * 50, "done"], context_policy=policy
        )
    )
    assert counted.count("first") == 1


@pytest.mark.parametrize(
    ("spec", "tokens"), [("openai:m", 14_100), ("anthropic:m", 4784), ("gemini:m", 1120)]
)
def test_an_image_is_counted_by_its_providers_rule(serve, spec, tokens):
    photo = Image(
        b"\x89PNG\r\n\x1a\n"
        + struct.pack(">I4sII5B", 13, b"IHDR", 4000, 3000, 8, 2, 0, 0, 0)
        + bytes(40)
    )
    assert serve([]).model(spec).image_tokens(photo) == tokens


SUMMARIES = {
    "good": lambda: "Fetched many pages; go on.",
    "bloated": lambda: "blah " * 20_000,
    "failing": lambda: HttpError(500),
}


# Each case takes seconds, so the quick suite runs one protocol.
@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(spec, id=protocol, marks=[] if protocol == "chat" else [pytest.mark.long])
        for protocol, spec in SPECS.items()
    ],
)
@pytest.mark.parametrize("summaries", SUMMARIES)
async def test_a_thousand_rounds_fit_a_small_window_with_no_rejection(serve, spec, summaries):
    provider = serve(strict(16_000, 1000, rejections := [], summary=SUMMARIES[summaries]))
    model, events = provider.model(spec, context_window=16_000), Events()
    session = Session(model, tools=[fetch], store=":memory:", limits=Limits(None), sink=events)
    assert (await session.ask("go")).text == "done"
    assert (rejections, session.agent.state.run.rounds) == ([], 1000)
    assert {event.summarised for event in events.of(Compacted)} == {summaries == "good"}
    assert [row.id for row in events.rows] == [request.id for request in provider.requests]
    assert len(events.of(Compacted)) < 200
