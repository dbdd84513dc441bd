"""The Chat driver's requests and its transport."""

import json
import random
import time
from email.utils import formatdate
from itertools import pairwise

import pytest
from support import ask, delta, echo, make_agent, sse, usage_chunk

from tallyloop import (
    ConfigError,
    ErrorKind,
    Limits,
    ModelError,
    Price,
    RetryPolicy,
    RetryScheduled,
    Session,
    Stop,
    Usage,
    open_model,
)
from tallyloop.models.failures import http_failure
from tallyloop.models.http.sse import SseReader
from tallyloop.models.transcript import Transcript
from tallyloop.testing import HttpError, Raw, Reply, call

KEY = "sk-live-0123456789abcdef"
ONCE = RetryPolicy(max_attempts=1)
JSON = {"Content-Type": "application/json"}


async def test_a_request_has_the_documented_shape(serve):
    provider = serve([Reply("Let me see.", [call("echo", text="é")]), "done"])
    model = provider.model(
        "chat:org/model:tag",
        api_key=f" {KEY}\n",
        max_output_tokens=50,
        effort="low",
        temperature=0,
        extra_body={"seed": 1},
        extra_headers={"X-Team": "a"},
    )
    agent = make_agent(model, system="Be brief.", limits=Limits(1))
    await agent.append_system("It is noon.")
    await ask(agent, "hi")
    request = provider.requests[1]
    assert request.path == "/v1/chat/completions"
    assert (request.headers["Authorization"], request.headers["X-Team"]) == (f"Bearer {KEY}", "a")
    function = {"name": "echo", "arguments": '{"text":"é"}'}
    schema = {
        "type": "object",
        "properties": {"text": {"type": "string", "default": ""}},
        "additionalProperties": False,
    }
    assert request.json == {
        "model": "org/model:tag",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "system", "content": "It is noon."},
            {"role": "user", "content": "hi"},
            {
                "role": "assistant",
                "content": "Let me see.",
                "tool_calls": [{"id": "call_1_0", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "call_1_0", "content": "é"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "echo", "description": "Say it back.", "parameters": schema},
            }
        ],
        "tool_choice": "none",
        "max_completion_tokens": 50,
        "reasoning_effort": "low",
        "temperature": 0,
        "seed": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def test_each_message_is_encoded_once_and_a_restart_sends_the_same_bytes(
    serve, db, monkeypatch
):
    added, add = [], Transcript.add
    monkeypatch.setattr(Transcript, "add", lambda self, m: (added.append(m), add(self, m)))
    provider = serve([*[call("echo", text="x")] * 20, HttpError(400), "done"])
    with pytest.raises(ModelError):
        await Session(provider.model(), tools=[echo], store=db, id="s").ask("go")
    assert len(added) == 41
    await Session(provider.model(), tools=[echo], store=db, id="s").resume()
    assert provider.requests[-1].body == provider.requests[-2].body
    assert len({request.client_port for request in provider.requests}) == 1


async def test_reasoning_goes_back_only_to_the_model_that_wrote_it(serve):
    provider = serve([Reply("a", thinking="secret plan"), "b", "c"])
    agent = make_agent(provider.model("chat:one"))
    await ask(agent)
    await ask(agent)
    agent.set_model(provider.model("chat:two"))
    await ask(agent)
    replies = [request.json["messages"][1] for request in provider.requests[1:]]
    assert [reply.get("reasoning_content") for reply in replies] == ["secret plan", None]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_frames_are_the_same_however_the_bytes_are_split(newline):
    lines = [
        b"\xef\xbb\xbfdata: one",
        b"",
        b": comment",
        b"",
        b"event: error",
        b"id: 7",
        b"data:two",
        b"data:  lines",
        b"",
        "data: a\u2028b\x0c\x85".encode(),
        b"",
        b"data: unterminated",
    ]
    body, rng = newline.join(lines), random.Random(0)
    expected = [
        (b"", b"one"),
        (b"error", b"two\n lines"),
        (b"", "a\u2028b\x0c\x85".encode()),
        (b"", b"unterminated"),
    ]
    for pieces in range(len(body)):
        cuts, reader = (
            [0, *sorted(rng.sample(range(1, len(body)), pieces)), len(body)],
            SseReader(),
        )
        frames = [frame for start, end in pairwise(cuts) for frame in reader.feed(body[start:end])]
        assert frames + reader.finish() == expected


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("stop", "end_turn"),
        ("tool_calls", "end_turn"),
        ("length", "max_tokens"),
        ("content_filter", "refusal"),
        ("novel", "other"),
    ],
)
async def test_finish_reasons(serve, reason, stop):
    unknown = [b"event: ping\ndata: not json\n\n", b"data:\n\n", *sse({"novel": {"field": 1}})]
    provider = serve([Raw([*unknown, *sse(delta(reason, content="a"), "[DONE]")])])
    assert (await ask(make_agent(provider.model(max_truncated_resumes=0)))).stop is Stop(stop)


async def test_a_plain_json_reply_to_a_streaming_request_is_taken(serve):
    calls = [
        {"id": n, "function": {"name": "echo", "arguments": json.dumps({"text": n})}} for n in "ab"
    ]
    body = usage_chunk(7, 2) | {
        "choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}]
    }
    agent = make_agent(
        serve([Raw([json.dumps(body, indent=1).encode()], headers=JSON), "done"]).model()
    )
    await ask(agent)
    assert ([m.text for m in agent.history[2:4]], agent.events.rows[0].usage) == (
        ["a", "b"],
        Usage(7, 2),
    )


@pytest.mark.parametrize(
    ("step", "kind", "words"),
    [
        (Raw([b"<html>Sign in\x1b</html>"]), "transient", 'no event stream: "<html>Sign in\\x1b'),
        (Raw([]), "transient", "ended before"),
        (Raw([b"<h1>Bad gateway</h1>"], 502), "transient", 'HTTP 502: "<h1>Bad gateway'),
        (Raw([b'{"error": "no such route"}'], headers=JSON), "transient", "no such route"),
        (Raw(sse("[1, 2]")), "transient", "malformed"),
        (Raw(sse(delta("error", content="a"), "[DONE]")), "transient", "finish_reason: error"),
        (Raw([b"event: error\ndata: it broke\n\n"]), "transient", "it broke"),
        (Raw(sse({"error": {"type": "insufficient_quota"}})), "quota", "credit"),
        (Raw(sse({"error": {"code": "context_length_exceeded"}})), "overflow", "Shorten"),
        (HttpError(429, code="insufficient_quota"), "quota", "credit"),
        (HttpError(400, "tool call id is too long"), "bad_request", "id is too long"),
        (
            Raw(sse(delta(content="a"), {"object": "error", "message": "died"}, "[DONE]")),
            "transient",
            "died",
        ),
        (
            Raw([*sse(delta(content="a")), b'error: {"message": "died"}\n\n', *sse("[DONE]")]),
            "transient",
            "died",
        ),
        (
            Raw([*sse(delta(content="a")), b'{\n "error": {\n  "code": 429}}\n', *sse("[DONE]")]),
            "rate_limit",
            "429",
        ),
        (
            Raw([b'{"object": "error", "message": "bad", "code": 400}'], headers=JSON),
            "bad_request",
            "bad",
        ),
        (HttpError(400, "schema for property context_length is invalid"), "bad_request", "schema"),
        (HttpError(401), "auth", "TALLYLOOP_API_KEY"),
        (Reply("a", fault="keepalive"), "transient", "nothing new for 0.5 s"),
    ],
)
async def test_a_failure_is_classified_and_quotes_the_server(serve, step, kind, words):
    with pytest.raises(ModelError) as caught:
        await ask(make_agent(serve([step]).model(progress_timeout=0.5), retry_policy=ONCE))
    assert caught.value.kind is ErrorKind(kind)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": formatdate(0, usegmt=True)}, 0),
        *(({"retry-after": junk}, None) for junk in ("soon", "nan", "inf", "-1", "")),
    ],
)
def test_the_providers_retry_delay(headers, delay):
    assert http_failure(429, headers, b"").retry_after == delay


@pytest.mark.parametrize(
    ("status", "advice", "retryable"), [(429, "false", False), (400, "true", True)]
)
def test_the_providers_advice_on_retrying_wins_but_does_not_change_the_kind(
    status, advice, retryable
):
    error = http_failure(status, {"x-should-retry": advice}, b"")
    assert (error.retryable, error.kind) == (retryable, http_failure(status, {}, b"").kind)


async def test_a_very_long_wait_goes_to_the_fallback_instead(serve):
    provider = serve([HttpError(429, headers={"Retry-After": "86400"}), "spare"])
    assert (
        await ask(make_agent(provider.model(), fallback=[provider.model("chat:b")]))
    ).text == "spare"


async def test_a_retry_waits_as_long_as_the_provider_asks(serve):
    later = {"retry-after": formatdate(time.time() + 1000, usegmt=True)}
    assert 900 < http_failure(429, later, b"").retry_after <= 1000
    agent = make_agent(serve([HttpError(429, headers={"Retry-After": "0.2"}), "done"]).model())
    await ask(agent)
    first, second = agent.events.rows
    assert (second.started_at - first.started_at).total_seconds() >= 0.19


async def test_a_connection_that_the_server_had_closed_costs_no_backoff(serve):
    provider = serve([call("echo"), Raw(status=None), call("echo"), "done"])
    agent = make_agent(provider.model(), retry_policy=RetryPolicy())
    await ask(agent)
    assert [event.delay for event in agent.events.of(RetryScheduled)] == [0]
    assert len({request.client_port for request in provider.requests[1:]}) == 3


async def test_a_connection_to_llama_cpp_is_never_reused(serve):
    provider = serve([call("echo"), call("echo"), "done"], headers={"Server": "llama.cpp"})
    await ask(make_agent(provider.model()))
    assert len({request.client_port for request in provider.requests}) == 3


async def test_a_proxy_from_the_environment_is_used(serve, monkeypatch):
    proxy, target = serve(["through the proxy"]), serve(["direct"])
    monkeypatch.setenv("http_proxy", proxy.base_url.removesuffix("/v1"))
    assert (await ask(make_agent(target.model()))).text == "direct"
    monkeypatch.setenv("no_proxy", "")
    assert (await ask(make_agent(target.model()))).text == "through the proxy"


@pytest.mark.parametrize("padding", [0, 485])
@pytest.mark.parametrize("where", ["status", "stream", "page"])
@pytest.mark.parametrize("given", ["api_key", "header", "auth_header", "query", "login"])
async def test_a_key_never_reaches_a_message_or_the_store(serve, db, caplog, given, where, padding):
    words = f"{'x' * padding} {KEY} is wrong"
    steps = {
        "status": HttpError(401, words),
        "stream": Raw(sse({"error": words})),
        "page": Raw([words.encode()]),
    }
    url = serve([steps[where]]).base_url
    model = {
        "api_key": lambda: open_model("chat:m", base_url=url, api_key=KEY),
        "header": lambda: open_model("chat:m", base_url=url, extra_headers={"api-key": KEY}),
        "auth_header": lambda: open_model(
            "chat:m", base_url=url, api_key=KEY, auth_header="X-Pass"
        ),
        "query": lambda: open_model("chat:m", base_url=f"{url}?key={KEY}"),
        "login": lambda: open_model("chat:m", base_url=url.replace("//", f"//me:{KEY}@")),
    }[given]()
    with pytest.raises(ModelError) as caught:
        await Session(model, store=db, retry_policy=ONCE).ask("go")
    seen = (
        f"{caught.value!r} {caught.value.__cause__} {model!r} {caplog.text}".encode()
        + db.read_bytes()
    )
    assert KEY[:9].encode() not in seen


async def test_each_provider_reads_only_its_own_key(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not for you")
    monkeypatch.setenv("GROQ_API_KEY", KEY)
    provider = serve(["a", "b", "c"])
    for spec in ("chat:m", "Groq:m", "deepseek:m"):
        await ask(make_agent(provider.model(spec)))
    assert [r.headers.get("Authorization") for r in provider.requests] == [
        None,
        f"Bearer {KEY}",
        None,
    ]


URL = {"base_url": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ("gpt-5", {}, "provider:name"),
        ("nowhere:m", {}, "Unknown provider 'nowhere'"),
        ("", {}, "model spec"),
        ("chat:", URL, "names no model"),
        ("chat:m", {}, "needs a base URL"),
        ("chat:m", {"base_url": "127.0.0.1:8080"}, "http or https"),
        ("chat:m", {"base_url": f"http://me:{KEY}@[bad"}, "http or https"),
        ("groq:m", {}, "Set GROQ_API_KEY"),
        ("chat:m", {**URL, "api_key": f"{KEY}\nX: y"}, "Copy it again"),
        ("chat:m", {**URL, "max_output_tokens": 0}, "max_output_tokens"),
        ("chat:m", {**URL, "extra_body": {"x": object()}}, "JSON"),
        ("local:model.bin", {}, "not a GGUF"),
        ("local", URL, "its own server"),
    ],
)
def test_a_bad_model_setting_names_the_cause(spec, options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        open_model(spec, **options)
    assert KEY not in str(caught.value)


@pytest.mark.parametrize("rate", ["free", -1, "NaN", "Infinity"])
def test_a_bad_price_is_refused(rate):
    with pytest.raises(ConfigError, match="per million"):
        Price(rate, 1)
