"""Replies and errors in the Converse protocol: recorded ones, and those that no recording has."""

import json
import random
from decimal import Decimal

import damage
import pytest
from converse_rig import (
    LLAMA,
    NEW_SONNET,
    NOVA,
    SONNET,
    START,
    call_start,
    delta,
    metadata,
    one_step,
    stop,
)
from msgspec.structs import astuple
from oracles import validate
from support import ask, counting, make_agent

from tallyloop import (
    AgentState,
    Citation,
    Draft,
    DraftDiscarded,
    ModelError,
    Request,
    RetryPolicy,
    ToolResult,
    Usage,
    UserMessage,
)
from tallyloop.models.converse.encode import encode
from tallyloop.models.failures import http_failure
from tallyloop.models.wires import WIRES
from tallyloop.testing import HttpError, Raw, Reply, call
from tallyloop.testing.wires.converse import ConverseWire, binary_event, binary_exception

COUNTS = ("input", "output", "cache_read", "cache_write", "reasoning")


@pytest.fixture
def recordings(recorded):
    return recorded.with_name("recorded-more")


@pytest.fixture
def streams(recordings):
    paths = sorted((recordings / "converse").glob("*.bin"))
    assert len(paths) >= 17
    return [
        (path.read_bytes(), json.loads(path.with_suffix(".json").read_bytes())) for path in paths
    ]


def decode(target, chunks):
    draft = Draft()
    decoder = WIRES["converse"].decoder(draft, target)
    reader = decoder.frame_reader()
    for chunk in chunks:
        for frame in reader.feed(chunk):
            decoder.read_frame(frame)
    reader.finish()
    return draft.message(target.origin, lambda: "id"), *draft.usage(0, drained=True)


def check_summary(expect, reply, usage, source):
    urls = [citation.url for citation in reply.citations]
    assert {"citations": [], "citations_without_url": 0} | expect == {
        "text": reply.text,
        "tool_calls": [{"name": c.name, "arguments": c.arguments} for c in reply.tool_calls],
        "stop": reply.stop,
        "usage": dict(zip(COUNTS, astuple(usage), strict=True)),
        "citations": [url for url in urls if url],
        "citations_without_url": urls.count(""),
    }
    assert source == "provider"


def test_every_recorded_converse_stream_decodes_whole_and_split_anywhere(streams, serve):
    rng, target = random.Random(1), serve([]).model("bedrock:m").target
    for body, case in streams:
        for chunks in ([body], *(damage.split(body, rng) for _ in range(3))):
            check_summary(case["expect"], *decode(target, chunks))


async def test_every_recorded_converse_reply_comes_over_http_and_goes_back_whole(streams, serve):
    steps = []
    provider = serve(lambda _: steps.pop())
    for body, case in streams:
        steps.append(Raw([body[:1000], body[1000:]]))
        agent = await one_step(model := provider.model(f"bedrock:{case['model']}"))
        reply, [row] = AgentState.from_json(agent.state.to_json()).history[1], agent.events.rows
        check_summary(case["expect"], reply, row.usage, row.source)

        results = [ToolResult("done", call.id) for call in reply.tool_calls]
        history = (agent.history[0], reply, *results, UserMessage("more"))
        request = Request(id="", messages=history, tools=agent.state.prefix.tools)
        sent = encode(request, model.target).body
        validate("converse", sent)
        for kind in (b'"signature"', b'"redactedContent"', b'"server_tool_use"'):
            assert sent.count(kind) == body.count(kind), case["source"]


async def test_a_citation_supports_its_own_block_or_else_the_text_before_it(recordings, serve):
    def recording(name):
        return Raw([(recordings / "converse" / f"bedrock-{name}citations_text.bin").read_bytes()])

    provider = serve([recording("claude_haiku_4_5-"), recording("nova_2_lite-server_tool_")])
    claude = (await one_step(provider.model(SONNET))).history[1]
    quote = "The Ruby programming language was created by Yukihiro Matsumoto in 1993. "
    assert claude.citations == (Citation("", "facts", quote, 0, len(claude.text)),)
    nova = (await one_step(provider.model(NOVA))).history[1]
    first = nova.citations[0]
    assert nova.text[first.start : first.end] == "The latest stable Ruby version is 4.0.6"
    uses = [(use.tool, use.summary) for use in nova.hosted_uses]
    assert uses == [("web_search", "latest stable Ruby version")]


async def test_cached_input_is_added_to_the_input_and_priced_by_its_lifetime(serve):
    usage = Usage(3_000, 0, 0, 2_000)
    costs = []
    for prompt_cache in (True, "1h"):
        model = serve([Reply("a", usage=usage)]).model(SONNET, prompt_cache=prompt_cache)
        [row] = (await one_step(model)).events.rows
        assert (row.usage, row.raw_usage["inputTokens"]) == (usage, 1_000)
        costs.append(row.cost_usd / model.cost(Usage(1_000)))
    assert costs == [1 + 2 * Decimal("1.25"), 1 + 2 * 2]


async def test_input_counts_what_was_read_from_the_cache_and_written_to_it(serve):
    target = serve([]).model("bedrock:m").target
    counts = {"inputTokens": 10, "cacheReadInputTokens": 200, "cacheWriteInputTokens": 3_000}
    _, usage, _ = decode(target, [stop(), metadata(counts)])
    assert usage == Usage(3_210, 5, cache_read_tokens=200, cache_write_tokens=3_000)


async def test_every_recorded_usage_object_gives_its_input(recordings, serve):
    target = serve([]).model("bedrock:m").target
    for line in (recordings / "converse-requests.jsonl").read_text("utf-8").splitlines():
        case = json.loads(line)
        _, usage, _ = decode(target, [stop(), metadata(case["reported_usage"])])
        assert usage.input_tokens == case["input_tokens"]


async def test_parallel_calls_keep_their_own_arguments_however_they_interleave(serve):
    log = []
    frames = [
        *(START, call_start(0, "act", "a"), call_start(1, "act", "b"), call_start(2, "act", "c")),
        *(delta(1, toolUse={"input": '{"n":'}), delta(0, toolUse={"input": '{"n": 1}'})),
        *(delta(2, toolUse={"input": ""}), delta(1, toolUse={"input": "2}"})),
        *(stop("tool_use"), metadata()),
    ]
    provider = serve([Raw(frames), "done"])
    await ask(make_agent(provider.model(NOVA), [counting(log)]))
    assert sorted(log) == [0, 1, 2]
    results = provider.requests[1].json["messages"][2]["content"]
    assert [(r["toolResult"]["toolUseId"], r["toolResult"]["content"]) for r in results] == [
        (call_id, [{"text": f"did {n}"}]) for call_id, n in zip("abc", (1, 2, 0), strict=True)
    ]


async def test_a_call_that_the_output_cap_cut_does_not_run(serve):
    log = []
    frames = [START, call_start(0, "act", "a"), delta(toolUse={"input": '{"n": 1'})]
    provider = serve([Raw([*frames, stop("max_tokens"), metadata()]), "done"])
    agent = make_agent(provider.model(NOVA), [counting(log)])
    assert ((await ask(agent)).text, log, agent.history[1].stop) == ("done", [], "max_tokens")


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("stop_sequence", "end_turn"),
        ("max_tokens", "max_tokens"),
        ("model_context_window_exceeded", "max_tokens"),
        ("guardrail_intervened", "refusal"),
        ("content_filtered", "refusal"),
        ("malformed_model_output", None),
        ("malformed_tool_use", None),
    ],
)
async def test_each_stop_reason_has_its_meaning_and_keeps_the_usage(serve, reason, expected):
    frames = [START, delta(text="a"), stop(reason), metadata()]
    model = serve([Raw(frames), "again"]).model(NOVA, max_truncated_resumes=0)
    outcome = await ask(agent := make_agent(model))
    assert (outcome.text, outcome.stop) == (("a", expected) if expected else ("again", "end_turn"))
    assert (agent.events.rows[0].usage, agent.events.rows[0].source) == (Usage(10, 5), "provider")


async def test_unknown_events_and_blocks_are_skipped_and_what_served_the_call_is_noted(serve):
    novel = [binary_event("novel", delta=7), delta(5, image={"source": {}}), delta(6, novel=[])]
    router = {"promptRouter": {"invokedModelId": "us.amazon.nova-pro-v1:0"}}
    last = metadata(serviceTier={"type": "flex"}, trace=router, novel=1)
    agent = await one_step(serve([Raw([START, *novel, delta(text="a"), stop(), last])]).model(NOVA))
    [row] = agent.events.rows
    assert agent.history[1].content == "a"
    assert (row.served_model, row.service_tier) == ("us.amazon.nova-pro-v1:0", "flex")


async def test_reasoning_that_comes_in_pieces_goes_back_whole_and_only_to_its_model(serve):
    pieces = [(0, "redactedContent", "YQ=="), (0, "redactedContent", "Yg=="), (1, "text", "Hm.")]
    pieces += [(1, "signature", "ab"), (1, "signature", "cd"), (2, "text", "Unsigned.")]
    frames = [delta(index, reasoningContent={key: value}) for index, key, value in pieces]
    provider = serve([Raw([START, *frames, delta(3, text="a"), stop(), metadata()])])
    agent = await one_step(provider.model(SONNET))

    def sent_back(spec, first=agent.history[0]):
        history = (first, agent.history[1], UserMessage("more"))
        request = Request(id="", messages=history, tools=agent.state.prefix.tools)
        body = encode(request, provider.model(spec).target).body
        return json.loads(body)["messages"][1]["content"]

    assert sent_back(SONNET) == [
        {"reasoningContent": {"redactedContent": "YWI="}},
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "abcd"}}},
        {"text": "a"},
    ]
    assert sent_back(NEW_SONNET) == sent_back(SONNET, UserMessage("edited")) == [{"text": "a"}]


async def test_a_server_tool_that_got_no_result_is_not_sent_back(serve):
    search = call_start(1, "nova_grounding", "s", type="server_tool_use")
    frames = [START, delta(text="a"), search, stop("max_tokens"), metadata()]
    provider = serve([Raw(frames), "b"])
    await ask(make_agent(provider.model(NOVA)))
    assert provider.requests[1].json["messages"][1]["content"] == [{"text": "a"}]


async def test_an_unstreamed_reply_has_every_kind_of_block(serve):
    source = {"title": "T", "source": "https://a.example", "sourceContent": [{"text": "q"}]}
    use = {"toolUseId": "s", "name": "nova_code_interpreter", "type": "server_tool_use"}
    content = [
        {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "ab"}}},
        {"toolUse": use | {"input": {"snippet": "1"}}},
        {"toolResult": {"toolUseId": "s", "content": [{"json": {}}]}},
        {"text": "See "},
        {"citationsContent": {"content": [{"text": "this."}], "citations": [source]}},
        {"toolUse": {"toolUseId": "a", "name": "echo", "input": {"text": "x"}}},
    ]
    usage = {"inputTokens": 7, "outputTokens": 2, "cacheReadInputTokens": 3}
    body = {"output": {"message": {"content": content}}, "stopReason": "tool_use", "usage": usage}
    agent = await one_step(serve([Raw([json.dumps(body).encode()])]).model(NOVA))
    reply = agent.history[1]
    assert (reply.thinking, reply.text) == ("Hm.", "See this.")
    assert reply.citations == (Citation("https://a.example", "T", "q", 4, 9),)
    assert [(use.tool, use.summary) for use in reply.hosted_uses] == [("code_execution", "1")]
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("echo", {"text": "x"})]
    assert agent.events.rows[0].usage == Usage(10, 2, 3)


CALL = [START, delta(text="draft"), call_start(1, "act", "a"), delta(1, toolUse={"input": "{}"})]
ENDING = stop("tool_use") + metadata()


@pytest.mark.parametrize(
    "rest",
    [
        pytest.param(stop("tool_use")[:-1], id="truncated"),
        pytest.param(stop("tool_use")[:5], id="truncated prelude"),
        pytest.param(ConverseWire.garbage + ENDING, id="corrupt"),
        pytest.param(b"\0" + ENDING, id="out of step"),
        pytest.param(delta(7, toolUse={"input": "{}"}) + ENDING, id="call with no start"),
        pytest.param(START + ENDING, id="second start"),
        pytest.param(binary_exception("modelStreamErrorException") + ENDING, id="exception"),
    ],
)
async def test_a6_a_truncated_or_corrupt_frame_is_a_failed_call(serve, rest):
    log = []
    provider = serve([Raw([b"".join(CALL) + rest]), "the answer"])
    agent = make_agent(provider.model(NOVA), [counting(log)])
    assert ((await ask(agent)).text, log) == ("the answer", [])
    assert len(agent.events.of(DraftDiscarded)) == 1
    assert (agent.events.rows[0].error, agent.events.rows[0].source) == ("transient", "estimate")


@pytest.mark.parametrize("rest", [metadata()[:-1], metadata().replace(b"10", b"99")])
async def test_a5_a_bad_frame_after_the_stop_costs_only_the_counts(serve, rest):
    frames = b"".join([START, delta(text="a"), stop(), rest])
    agent = await one_step(serve([Raw([frames])]).model(NOVA))
    assert (agent.history[1].text, agent.events.rows[0].source) == ("a", "estimate")


def test_every_recorded_converse_error_gets_its_kind(recordings):
    paths = sorted((recordings / "converse-errors").glob("*.json"))
    assert len(paths) >= 7
    for path in paths:
        case = json.loads(path.read_bytes())
        for headers in (case, {}):
            error = http_failure(case["status"], headers, case["body"].encode())
            assert error.kind == case["kind"].replace("server", "transient"), path.name
            assert json.loads(case["body"])["message"] in str(error)
            assert error.rejected is None


MODEL_SAYS = "The model returned the following errors: "
ERRORS = [
    (429, "Throttling", "Too many requests, please wait before trying again.", "rate_limit"),
    (429, "Throttling", "Too many tokens, please wait before trying again.", "rate_limit"),
    (429, "Throttling", "Too many tokens per day, please wait before trying again.", "quota"),
    (400, "ServiceQuotaExceeded", "Your request exceeds the service quota.", "quota"),
    (429, "ModelNotReady", "Model is not ready for inference.", "transient"),
    (408, "ModelTimeout", "Model has timed out in processing the request.", "transient"),
    (424, "ModelStreamError", "The system encountered an unexpected error.", "transient"),
    (500, "InternalServer", "The server encountered an internal error.", "transient"),
    (503, "ServiceUnavailable", "Too many connections, please wait.", "transient"),
    (403, "AccessDenied", "You don't have access to the model with the specified ID.", "auth"),
    (400, "ExpiredToken", "The security token included in the request is expired", "auth"),
    (404, "ResourceNotFound", "This model version has reached the end of its life.", "not_found"),
    (400, "Validation", "Invocation with on-demand throughput isn't supported.", "bad_request"),
    (400, "Validation", "Input is too long for requested model.", "overflow"),
    (400, "Validation", f"{MODEL_SAYS}Output blocked by content filtering policy", "safety"),
]


async def raised(model):
    with pytest.raises(ModelError) as caught:
        await one_step(model)
    return caught.value


async def test_an_error_has_the_same_kind_in_a_header_and_in_the_stream(serve):
    steps = []
    model = serve(lambda _: steps.pop()).model(NOVA)
    for status, name, message, kind in ERRORS:
        error_type = f"{name}Exception:http://internal.amazon.com/coral/com.amazon.bedrock/"
        headers = {"x-amzn-ErrorType": error_type}
        event = binary_exception(f"{name[0].lower()}{name[1:]}Exception", message=message)
        body = json.dumps({"Message": message}).encode()
        for step in (Raw([body], status, headers), Raw([START, delta(text="a"), event])):
            steps[:] = [step] * 3
            error = await raised(model)
            assert (error.kind, f'"{message}"' in str(error)) == (kind, True), message


@pytest.mark.parametrize(
    ("message", "limit", "counted"),
    [
        (f"{MODEL_SAYS}prompt is too long: 210266 tokens > 200000 maximum", 200_000, 210_266),
        ("Too many input tokens. Max input tokens: 8192, request input token count: 9001",
         8192, 9001),
        ("This model's maximum context length is 131072 tokens. Please reduce it.", 131_072, None),
        (f"{MODEL_SAYS}too many total text bytes: 9437184 > 9000000", None, None),
    ],
)  # fmt: skip
def test_a_converse_overflow_gives_its_numbers(message, limit, counted):
    headers = {"x-amzn-errortype": "ValidationException"}
    error = http_failure(400, headers, json.dumps({"message": message}).encode())
    assert (error.kind, error.limit, error.counted) == ("overflow", limit, counted)


def extraneous(key):
    return f"{MODEL_SAYS}Malformed input request: #: extraneous key [{key}] is not permitted."


def unsupported(field):
    return f"This model doesn't support the {field} field. Remove {field} and try again."


@pytest.mark.parametrize(
    ("options", "sign", "error", "learned"),
    [
        ({}, "cachePoint", HttpError(400, extraneous("cachePoint")), {"caching": "automatic"}),
        ({}, "cachePoint", HttpError(403, "You invoked an unsupported model or your request did "
         "not allow prompt caching."), {"caching": "automatic"}),
        ({"effort": "low"}, "reasoningConfig", HttpError(400, extraneous("reasoningConfig")),
         {"efforts": ()}),
        ({"effort": "low", "base_model": "m"}, "effort",
         HttpError(400, unsupported("outputConfig.effort")), {"efforts": ()}),
        ({"effort": "low", "base_model": "m"}, "effort",
         HttpError(400, unsupported("outputConfig")), {"efforts": ()}),
        ({"temperature": 0}, "temperature", HttpError(400, unsupported("temperature")),
         {"temperature": False}),
        ({"tool_choice": "required"}, "toolChoice",
         HttpError(400, unsupported("toolConfig.toolChoice.any")), {"forced_tools": False}),
        ({"max_output_tokens": 16_384}, "16384", HttpError(400, "The maximum tokens you requested "
         "exceeds the model limit of 10000. Try again with a maximum tokens value that is lower "
         "than 10000."), {"max_output_tokens": 10_000}),
    ],
)  # fmt: skip
async def test_a_setting_that_bedrock_rejects_is_learned(serve, options, sign, error, learned):
    provider = serve(lambda seen: error if sign.encode() in seen.body else "done")
    model = provider.model(NOVA, **options)
    assert (await ask(make_agent(model, retry_policy=RetryPolicy(1)))).text == "done"
    assert (model.lessons, len(provider.requests)) == (learned, 2)


async def test_a_model_that_cannot_stream_its_calls_is_asked_for_whole_replies(serve):
    refusal = HttpError(400, "This model doesn't support tool use in streaming mode.")
    log, replies = [], [Reply("done"), Reply("a", [call("act", n=1)], "Hm.")]
    provider = serve(lambda seen: refusal if seen.path.endswith("-stream") else replies.pop())
    agent = make_agent(model := provider.model(LLAMA), [counting(log)], retry_policy=RetryPolicy(1))
    outcome = await ask(agent)
    assert (outcome.text, log, model.lessons) == ("done", [1], {"streams": False})
    paths = [seen.path.rpartition("/")[2] for seen in provider.requests]
    assert (paths, outcome.usage) == (["converse-stream", "converse", "converse"], Usage(20, 10))

    chat = serve(lambda _: refusal)  # Its protocol has no other address, so nothing is learned.
    assert (await raised(chat.model("chat:m"))).kind == "bad_request"
    assert len(chat.requests) == 1
