"""Errors are known by what they mean, wherever they come. The labels here are model-labelled."""

import json
import ssl
from email.utils import formatdate

import pytest
import truststore
from support import (
    PNG,
    ask,
    counting,
    delta,
    drop,
    echo,
    every_protocol,
    framed_for,
    gemini,
    hang,
    make_agent,
    sse,
    typed,
    usage_chunk,
)
from yarl import URL

from tallyloop import (
    Image,
    ModelError,
    RetryPolicy,
    Session,
    Stop,
    SystemMessage,
    ToolContext,
    Usage,
    UserMessage,
    run_subagent,
    tool,
)
from tallyloop.models.failures import http_failure, stream_failure
from tallyloop.models.http import network
from tallyloop.testing import HttpError, Raw, ScriptedModel, call

ONCE = RetryPolicy(max_attempts=1)
TPM = "Request too large for model `m` on tokens per minute (TPM): Limit 8000, "
# Each is a status, and either a message or a whole error.
KINDS = {
    "overflow": [
        (400, "At 13500, this exceeds the maximum allowed input length of 8000 tokens."),
        (400, "Your request exceeded model token limit: 8000 (requested: 9000)"),
        (400, "Input is too long for requested model."),
        (400, "Please reduce the length of the messages or completion."),
        (400, "prompt token count of 9000 exceeds the limit of 8000"),
        (400, "The input (9000 tokens) is longer than the model's context length (8000 tokens)."),
        (400, "invalid params, context window exceeds limit"),
        (400, "Range of input length should be [1, 8000]"),
        (400, "Current length is 9000 while limit is 8000"),
        (400, "Too many input tokens. Max input tokens: 8000"),
        (400, "The conversation does not fit in the context window."),
        (400, "input length and `max_tokens` exceed context limit: 7000 + 4000 > 8000"),
        (400, "The maximum context length is 8000 (7000 in the messages, 2000 in the functions)."),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8000"),
        (400, "The number of tokens in the prompt is above what this model takes."),
        (400, "Request payload size exceeds the limit: 20971520 bytes."),
        (400, "Prompt 超长"),
        (400, "输入内容超过了模型的最大长度"),
        (400, {"code": "context_length_exceeded", "message": "Zu lang."}),
        (500, "Context size has been exceeded."),
        (503, "The prompt is too long."),
        (500, "Service unavailable: the maximum context length is 8000 tokens."),
        (413, "Request Entity Too Large"),
    ],
    "rate_limit": [
        (413, {"code": "rate_limit_exceeded", "type": "tokens", "message": TPM + "Requested 9000"}),
        (400, "Too many tokens, please wait before trying again."),
        (429, "Too many tokens."),
        (429, "The input tokens exceed your limit. Reduce the prompt length."),
        (429, "Rate limit reached on tokens per day (TPD). Please try again in 7m12s."),
        (429, "Rate limit reached. Add a payment method at https://example.com/credit-balance"),
        (429, {"status": "RESOURCE_EXHAUSTED", "message": "You exceeded your current quota."}),
        (429, "Rate limit reached. Retry in 5s, or raise your spend limit."),
        (403, "Rate limit exceeded."),
        (500, {"type": "rate_limit_error", "message": "Langsamer."}),
    ],
    "quota": [
        (429, {"code": "1113", "message": "余额不足或无可用资源包,请充值。"}),
        (429, "Insufficient balance or no resource package. Please recharge."),
        (429, {"type": "exceeded_current_quota_error", "message": "Suspended."}),
        (429, "You exceeded your current quota, please check your plan and billing details."),
        (429, "Rate limit exceeded: free-models-per-day."),
        (429, "Your team has reached its monthly spending limit."),
        (500, {"type": "api_error", "message": "insufficient balance (1008)"}),
        (400, "Your credit balance is too low to access the API."),
        (400, {"code": "Arrearage", "message": "Access denied."}),
        (429, {"code": "organization_spend_limit_exceeded", "message": "No."}),
        (429, "You have no credits remaining."),
        (403, "Key limit exceeded."),
        (402, "Prompt tokens limit exceeded: 9000 > 8000."),
    ],
    "safety": [
        (400, {"message": "Violated guardrail policy"}),
        (403, {"code": "misalignment_policy_violation", "message": "Blocked."}),
        (400, {"code": "bio_policy", "message": "No."}),
        (400, {"code": "cyber_policy", "message": "No."}),
        (400, {"code": "content_filter", "param": "prompt", "message": "Gefiltert."}),
        (400, {"code": None, "innererror": {"code": "ResponsibleAIPolicyViolation"}}),
        (400, {"code": "invalid_prompt", "message": "Flagged as violating our usage policy."}),
        (403, {"message": "No.", "metadata": {"reasons": ["x"], "flagged_input": "no credits"}}),
        (400, "Output blocked by content filtering policy"),
        (400, {"code": "1301", "message": "系统检测到输入或生成内容可能包含不安全或敏感内容"}),
    ],
    "bad_request": [
        (400, {"code": "data_residency_mismatch", "message": "Wrong region."}),
        (400, {"code": "image_too_large", "message": "Too large."}),
        (413, "The image exceeds 5 MB."),
        (400, "Invalid schema for function 'f': context length exceeds the limit."),
        (400, {"param": "tools[0].name", "message": "context length is too long"}),
        (400, "No temperature, please. This model has a context window of 128000."),
        (400, "invalid model output format"),
        (400, "Unknown field 'context_length_exceeded'."),
        (400, "The field context length must be a number."),
        (400, "Invalid 'input[1].call_id': string too long."),
        (400, "The function 'rate_limit' is given twice."),
        (400, "max_tokens: 64000 > 8192, which is the maximum allowed number of output tokens"),
        (
            400,
            "`max_tokens` must be less than or equal to `8192`, as the maximum context length is",
        ),
        (400, "'max_tokens' is too large: 9000. The maximum context length is 8000 tokens."),
        (400, {"code": "tool_use_failed", "failed_generation": "The prompt is too long."}),
        (500, "tools param requires --jinja flag"),
        (400, "Input should be greater than or equal to 1024 tokens."),
        (400, "The request asks for too many output tokens: at most 8192."),
    ],
    "transient": [
        (500, "The server had an error."),
        (503, "The request was blocked, because the moderation service is down."),
        (500, "The content policy service is unavailable."),
        (502, "The request was rejected by the moderation service: timeout."),
        (503, "There are too many tokens in the queue."),
        (504, "The request took too long, after 500 tokens."),
        (529, {"type": "overloaded_error", "message": "Overloaded"}),
    ],
}
CASES = [
    pytest.param(kind, status, error if isinstance(error, dict) else {"message": error}, id=name)
    for kind, errors in KINDS.items()
    for number, (status, error) in enumerate(errors)
    for name in [f"{kind}-{number}"]
]


def failure(status, error, headers=None):
    error = error if isinstance(error, dict) else {"message": error}
    return http_failure(status, headers or {}, json.dumps({"error": error}).encode())


async def raised(model, **settings):
    with pytest.raises(ModelError) as caught:
        await ask(make_agent(model, **settings))
    return caught.value


@pytest.mark.parametrize(("kind", "status", "error"), CASES)
def test_an_error_has_the_same_kind_wherever_it_comes(kind, status, error):
    raw = json.dumps({"error": error})
    wrapped = {"code": status, "message": "Provider returned error", "metadata": {"raw": raw}}
    forms = [
        failure(status, error),
        failure(status, wrapped),
        failure(status, f"UpstreamError - {raw} (attempt 1)"),
        stream_failure({**error, "status_code": status}),
        stream_failure(wrapped),
    ]
    assert [form.kind for form in forms] == [kind] * len(forms)


@pytest.mark.parametrize(
    ("words", "limit", "counted"),
    [
        ("At 13500, this exceeds the maximum allowed input length of 8000 tokens.", 8000, None),
        ("The call exceeded model token limit: 8000.", 8000, None),
        ("prompt is too long: 9000 tokens > 8000 maximum", 8000, 9000),
        ("prompt token count of 9000 exceeds the limit of 8000", 8000, 9000),
        ("The input (9000 tokens) is longer than the context length (8000 tokens).", 8000, 9000),
        ("Input length (9000) exceeds the maximum context length (8000).", 8000, None),
        ("Input length 9000 exceeds the maximum context length of 8,192 tokens.", 8192, None),
        ("The input length is 9000, which exceeds the context window.", None, None),
        ("prompt too long; exceeded max context length by 1119 tokens", None, None),
    ],
)
def test_an_overflow_gives_the_numbers_that_it_names(words, limit, counted):
    error = failure(400, words)
    assert (error.kind, error.limit, error.counted) == ("overflow", limit, counted)


@pytest.mark.parametrize(
    ("error", "is_bad_image"),
    [
        ({"code": "image_parse_error", "message": "Unreadable."}, True),
        ({"param": "messages[0].content[1].image_url.url", "message": "Invalid."}, True),
        ("messages.2.content.0.tool_result.content.1.image.source.base64: exceeds 5 MB", True),
        ("unknown variant `image_url`, expected `text`", True),
        ("The model m is not a multimodal model", True),
        ("Invalid schema for function 'crop_image'.", False),
        ("Unknown parameter: 'image'.", False),
        ("tools.0.custom.input_schema.properties.image: is invalid", False),
        ("temperature is not supported for this vision model", False),
        ("The tool image is given twice.", False),
        ("gpt-image-1 takes no temperature. See https://example.com/image", False),
    ],
)
def test_only_an_error_about_an_image_is_taken_for_one(error, is_bad_image):
    assert failure(400, error).bad_image is is_bad_image


@pytest.mark.parametrize(
    "error",
    [
        failure(413, TPM + "Requested 9000", {"retry-after": "1"}),
        failure(429, "Insufficient balance.", {"x-should-retry": "true"}),
        failure(500, "image input is not supported"),
        *(
            stream_failure({"code": code, "message": "No."})
            for code in ("bio_policy", "data_residency_mismatch", "image_too_large")
        ),
    ],
)
def test_what_cannot_succeed_is_not_retried(error):
    assert not error.retryable


def test_a_limit_that_a_wait_would_end_is_retried():
    busy = {"message": "Add credits.", "metadata": {"reason": "in_flight_budget_exhausted"}}
    for error in (
        failure(413, TPM + "Used 7000, Requested 2000"),
        failure(402, busy, {"retry-after": "5"}),
    ):
        assert (error.kind, error.retryable) == ("rate_limit", True)
    assert failure(402, busy).kind == "quota"


@pytest.mark.parametrize("status", [400, 500])
def test_a_rejected_output_cap_is_named(status):
    words = "max_tokens must be less than or equal to 8192, which is below the context window"
    error = failure(status, words)
    assert (error.kind, error.rejected.limit) == ("bad_request", 8192)


def limits(prefix="x-ratelimit-", **named):
    return {prefix + name.replace("_", "-"): value for name, value in named.items()}


@pytest.mark.parametrize(
    ("headers", "error", "delay"),
    [
        (limits(reset_tokens="6m0s", remaining_tokens="0"), {}, 360),
        (limits(reset_requests="1s", reset_tokens="7.5s"), {}, 7.5),
        (
            limits(
                reset_requests="9h", remaining_requests="9", reset_tokens="8s", remaining_tokens="5"
            ),
            {},
            8,
        ),
        (limits(reset_requests="9h", remaining_requests="9"), {}, None),
        (limits(reset_tokens_minute="11.5", remaining_tokens_minute="0"), {}, 11.5),
        (limits("anthropic-ratelimit-", input_tokens_reset="2033-05-18T03:34:00Z"), {}, 40),
        (limits(reset="2000000020"), {}, 20),
        (limits(reset="soon", reset_tokens="-1"), {}, None),
        (limits(reset="60") | {"retry-after": "2"}, {}, 2),
        ({"x-ms-retry-after-ms": "1500"}, {}, 1.5),
        ({}, {"metadata": {"headers": {"X-RateLimit-Reset": "2000000030000"}}}, 30),
        ({}, {"retry_after": 12.5}, 12.5),
        ({}, {"retry_after_ms": 250}, 0.25),
        ({}, {"metadata": {"retry_after_seconds": 9}}, 9),
        ({}, {"metadata": {"raw": '{"error": {"details": [{"retryDelay": "7s"}]}}'}}, 7),
        ({}, "The limit resets in 45 seconds.", 45),
        ({}, "请在20秒后重试", 20),
    ],
)
def test_a_delay_is_found_wherever_it_is_given(headers, error, delay):
    headers = {"date": formatdate(2_000_000_000, usegmt=True), **headers}
    assert failure(429, error, headers).retry_after == delay


def test_the_reset_of_a_limit_does_not_delay_another_failure():
    assert failure(500, "Broken.", limits(reset_tokens="6m0s")).retry_after is None


@every_protocol
@pytest.mark.parametrize(
    "headers", [{"Retry-After": "30"}, {"X-RateLimit-Reset-Tokens": "30s"}], ids=["after", "reset"]
)
async def test_a_rate_limit_inside_a_200_takes_its_delay_from_the_headers(serve, spec, headers):
    error = typed("error", error={"code": "rate_limit_exceeded", "message": "Too many."})
    for chunks in (sse(error), [json.dumps(error).encode()]):
        model = serve([Raw(framed_for(spec, chunks), headers=headers)]).model(spec)
        caught = await raised(model, retry_policy=ONCE)
        assert (caught.kind, caught.retry_after) == ("rate_limit", 30)


@every_protocol
async def test_an_error_in_a_200_under_another_name_is_read(serve, spec):
    body = {"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}
    assert (await raised(serve([Raw([json.dumps(body).encode()])]).model(spec))).kind == "quota"


@pytest.mark.parametrize(
    ("spec", "vague"),
    [
        ("openai:m", typed("response.failed", response={"error": None})),
        ("openai:m", typed("response.failed", response={"error": {"code": "server_error"}})),
        ("chat:m", delta("error")),
    ],
)
async def test_a_vague_failure_waits_for_its_reason(serve, spec, vague):
    reason = typed("error", error={"code": "insufficient_quota"})
    provider = serve([Raw(sse(vague, reason)), Raw(sse(vague, "[DONE]"))])
    kinds = [(await raised(provider.model(spec), retry_policy=ONCE)).kind for _ in range(2)]
    assert kinds == ["quota", "transient"]


async def test_a_failed_reply_keeps_the_counts_that_follow_it(serve):
    chunks = sse(delta(content="a"), delta("error"), usage_chunk(7, 2), "[DONE]")
    await ask(agent := make_agent(serve([Raw(chunks), "done"]).model()))
    row = agent.events.rows[0]
    assert (row.status, row.source, row.usage) == ("failed", "provider", Usage(7, 2))


@pytest.mark.parametrize("failing_before", [0, 1])
async def test_a_safety_stop_is_not_retried_and_goes_to_no_fallback(serve, db, failing_before):
    stop = HttpError(403, "Blocked.", "misalignment_policy_violation", {"x-should-retry": "true"})
    providers = [*[serve([HttpError(401)])] * failing_before, serve([stop]), serve(["evaded"])]
    first, *others = (provider.model(f"openai:m{n}") for n, provider in enumerate(providers))
    session = Session(first, fallback=others, store=db)
    with pytest.raises(ModelError, match="safety stop"):
        await session.ask("go")
    assert [len(provider.requests) for provider in providers[-2:]] == [1, 0]
    assert (await session.calls())[-1].error == "safety"


async def test_a_safety_stop_of_a_summary_ends_the_run(serve, db):
    def read() -> str:
        return "word " * 300

    def script(request):
        return call("read") if request.json.get("tools") else HttpError(400, "No.", "bio_policy")

    provider, spare = serve(script), serve(["evaded"])
    model = provider.model(context_window=4000)
    session = Session(model, tools=[read], fallback=spare.model("chat:spare"), store=db)
    with pytest.raises(ModelError, match="safety stop"):
        await session.ask("go")
    last = (await session.calls())[-1]
    assert (last.purpose, last.error, spare.requests) == ("summary", "safety", [])


async def test_a_sub_agents_safety_stop_is_not_sent_again_after_a_crash(serve, db):
    provider = serve([HttpError(400, "No.", "bio_policy"), "evaded"])
    stopped = []

    @tool(idempotent=True)
    async def helper(task: str, context: ToolContext) -> str:
        try:
            return (await run_subagent(provider.model(), task, context)).text
        except ModelError:
            stopped.append(task)
            return await hang()

    first = Session(
        ScriptedModel([call("helper", task="Do it.")]), tools=[helper], store=db, id="s"
    )
    await drop(first.ask("go"), lambda: stopped)
    later = Session(ScriptedModel(["I cannot."]), tools=[helper], store=db, id="s")
    await later.resume()
    assert len(provider.requests) == 1
    assert "safety stop" in later.history[2].text


async def test_a_safety_stop_after_the_finish_signal_keeps_tools_from_running(serve):
    calling = delta("tool_calls", tool_calls=[{"id": "a", "function": {"name": "act"}}])
    chunks = sse(calling, {"error": {"code": "misalignment_policy_violation"}})
    outcome = await ask(make_agent(serve([Raw(chunks)]).model(), [counting(log := [])]))
    assert (outcome.stop, log) == (Stop.REFUSAL, [])


async def test_an_image_that_causes_a_safety_stop_does_not_block_the_next_input(serve):
    provider = serve([HttpError(400, "No.", "image_content_policy_violation"), "fine"])
    agent = make_agent(provider.model())
    with pytest.raises(ModelError, match="safety stop"):
        await ask(agent, UserMessage(["see", Image(PNG)]))
    assert (await ask(agent)).text == "fine"
    assert b"iVBOR" not in provider.requests[1].body


@pytest.mark.parametrize(
    ("spec", "step", "reason"),
    [
        ("groq:m", HttpError(400, "missing 'image'", "tool_use_failed"), "missing 'image'"),
        ("groq:m", Raw(sse({"error": {"code": "tool_use_failed", "message": "bad"}})), "(bad)"),
        ("chat:m", HttpError(500, "error parsing tool call: the prompt is too long"), "parsing"),
        ("gemini:m", Raw(sse(gemini(finish="MALFORMED_FUNCTION_CALL"))), "MALFORMED"),
        (
            "anthropic:m",
            Raw(sse(typed("message_delta", delta={"stop_reason": "schema_enforcement_failed"}))),
            "schema_enforcement_failed",
        ),
    ],
)
async def test_a_rejected_tool_call_is_explained_once_and_the_run_goes_on(
    serve, db, spec, step, reason
):
    provider = serve([step, step, call("echo"), "done"])
    session = Session(provider.model(spec), tools=[echo], store=db, retry_policy=RetryPolicy(3, 0))
    assert (await session.ask("go")).text == "done"
    assert provider.requests[1].body.count(b"rejected your last reply") == 1
    [note] = [message for message in session.history if isinstance(message, SystemMessage)]
    assert reason in note.text
    assert len(await session.calls()) == 4


async def test_rejected_tool_calls_are_bounded_and_show_no_key(serve):
    key = "sk-live-0123456789abcdef"
    provider = serve(lambda _: HttpError(400, f"bad call by {key}", "tool_use_failed"))
    await raised(provider.model(api_key=key))
    assert len(provider.requests) == 3
    assert key.encode() not in provider.requests[-1].body


@pytest.mark.parametrize("system", ["darwin", "win32", "linux without roots"])
async def test_https_trusts_the_systems_store_where_openssl_does_not_have_it(monkeypatch, system):
    for variable in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(network, "_system_context", network._system_context.__wrapped__)
    monkeypatch.setattr(network.sys, "platform", system)
    if system.startswith("linux"):
        monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *_: None)
    context = await network.tls_for(URL("https://127.0.0.1"), None)
    assert type(context) is truststore.SSLContext
    assert (context.verify_mode, context.check_hostname) == (ssl.CERT_REQUIRED, True)
