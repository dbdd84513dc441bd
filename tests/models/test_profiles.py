"""What a model is sent follows its profile, and where that profile comes from."""

import json
import re
from pathlib import Path

import pytest
from genai_prices.data import providers as published
from pydantic import BaseModel, Field, create_model
from support import SPECS, Events, ask, counting, delta, echo, make_agent, sse

import tallyloop
from tallyloop import (
    ConfigError,
    ContextOverflow,
    Limits,
    ModelProfile,
    Provider,
    Session,
    add_provider,
    open_model,
)
from tallyloop.models import providers
from tallyloop.models.billing import prices
from tallyloop.testing import Raw, Reply, call

ABSENT = object()


def value_at(body, path):
    for key in path.split("."):
        if key not in body:
            return ABSENT
        body = body[key]
    return body


async def first_request(serve, spec, pages=None, **options):
    provider = serve(["done"], pages=pages or {})
    await ask(make_agent(provider.model(spec, **options), system="Be brief."))
    return provider.requests[0].json


CLAUDE = "output_config.effort"
LEVEL = "generationConfig.thinkingConfig.thinkingLevel"
BUDGET = "generationConfig.thinkingConfig.thinkingBudget"


@pytest.mark.parametrize(
    ("spec", "effort", "expected"),
    [
        ("anthropic:claude-opus-5-5", "none", {CLAUDE: "low", "thinking": ABSENT}),
        ("anthropic:claude-sonnet-5-5", "none", {CLAUDE: "low", "thinking": ABSENT}),
        ("anthropic:claude-opus-5", "none", {CLAUDE: ABSENT, "thinking.type": "disabled"}),
        ("anthropic:claude-haiku-4-5-20251001", "high", {CLAUDE: ABSENT, "max_tokens": 16_384}),
        ("anthropic:claude-opus-4-5", "max", {CLAUDE: "high", "max_tokens": 32_000}),
        ("anthropic:claude-sonnet-4-6", "xhigh", {CLAUDE: "high"}),
        ("anthropic:claude-sonnet-5", "minimal", {CLAUDE: "low", "max_tokens": 16_384}),
        ("anthropic:claude-sonnet-5", "xhigh", {CLAUDE: "xhigh", "max_tokens": 64_000}),
        ("anthropic:claude-opus-9", "max", {CLAUDE: "max", "max_tokens": 64_000}),
        ("gemini:gemini-3.1-pro-preview", "none", {LEVEL: "LOW", BUDGET: ABSENT}),
        ("gemini:gemini-3-pro-preview", "medium", {LEVEL: "LOW"}),
        ("gemini:gemini-3.5-flash", "max", {LEVEL: "HIGH"}),
        ("gemini:gemini-2.5-pro", "none", {BUDGET: 1024}),
        ("gemini:gemini-2.5-flash", "none", {BUDGET: 0}),
        ("gemini:gemini-2.0-flash", "high", {"generationConfig": ABSENT}),
        ("openai:gpt-5", "none", {"reasoning.effort": "minimal"}),
        ("openai:gpt-5.2", "minimal", {"reasoning.effort": "low"}),
        ("openai:gpt-6-astra", "none", {"reasoning.effort": "low"}),
        ("openai:gpt-4.1-mini", "high", {"reasoning": ABSENT, "include": ABSENT}),
        ("groq:openai/gpt-oss-120b", "max", {"reasoning_effort": "high"}),
        ("groq:llama-3.3-70b-versatile", "low", {"reasoning_effort": ABSENT}),
        ("groq:qwen/qwen3-32b", "default", {"reasoning_effort": "default"}),
        ("openrouter:anthropic/claude-opus-5.5:nitro", "none", {"reasoning_effort": "low"}),
        ("chat:us.anthropic.claude-opus-5-5-v1:0", "none", {"reasoning_effort": "low"}),
        ("chat:claude-sonnet-4-5", "high", {"reasoning_effort": "high"}),
        ("openrouter:anthropic/claude-haiku-4.5", "low", {"reasoning_effort": "low"}),
        ("xai:grok-4.6", "xhigh", {"reasoning_effort": "xhigh"}),
        ("chat:unheard-of", "xhigh", {"reasoning_effort": "xhigh"}),
    ],
)
async def test_a_model_is_sent_the_nearest_effort_that_it_takes(serve, spec, effort, expected):
    body = await first_request(serve, spec, effort=effort)
    assert {path: value_at(body, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("spec", "effort", "is_sent"),
    [
        ("openai:gpt-4o", None, True),
        ("openai:o3", None, False),
        ("openai:gpt-5", None, False),
        ("openai:gpt-5.2", None, True),
        ("openai:gpt-5.2", "low", False),
        ("openai:gpt-5.5", None, False),
        ("openai:gpt-5.5", "none", True),
        ("anthropic:claude-sonnet-4-6", None, True),
        ("anthropic:claude-opus-4-7", None, False),
        ("chat:unheard-of", "high", True),
    ],
)
async def test_a_temperature_goes_only_where_it_is_taken(serve, spec, effort, is_sent):
    body = await first_request(serve, spec, effort=effort, temperature=0)
    assert body.get("temperature") == (0 if is_sent else None)


@pytest.mark.parametrize(
    ("spec", "effort", "is_forced"),
    [
        ("anthropic:claude-sonnet-5", None, True),
        ("anthropic:claude-fable-5", None, False),
        ("anthropic:claude-opus-5-5", None, False),
        ("deepseek:deepseek-v4-pro", None, False),
        ("deepseek:deepseek-v4-pro", "none", True),
    ],
)
@pytest.mark.parametrize("choice", ["required", "echo"])
async def test_a_tool_is_forced_only_where_it_can_be(serve, spec, effort, is_forced, choice):
    body = await first_request(serve, spec, effort=effort, tool_choice=choice)
    assert ("tool_choice" in body) == is_forced


async def test_a_setting_that_is_not_sent_as_given_is_said_once(serve, caplog):
    provider = serve(lambda _: "done")
    for _ in range(2):
        model = provider.model("openai:gpt-4o-said-once", effort="low", max_output_tokens=99_000)
        await ask(make_agent(model))
    assert provider.requests[1].json["max_output_tokens"] == 16_384
    assert caplog.text.count("does not take effort='low'") == 1
    assert caplog.text.count("writes at most 16,384 tokens") == 1


@pytest.mark.parametrize(
    ("spec", "options", "cap"),
    [
        ("groq:meta-llama/llama-4-scout-17b-16e-instruct", {}, 8192),
        ("openai:gpt-5.2", {"effort": "xhigh"}, 64_000),
        ("chat:m", {"profile": {"max_output_tokens": 3000}}, 3000),
    ],
)
async def test_a_budget_caps_the_output_within_the_profile(serve, spec, options, cap):
    provider = serve(["done"])
    limits = Limits(max_tokens=1_000_000)
    await Session(provider.model(spec, **options), store=":memory:", limits=limits).ask("go")
    assert re.search(rb'"max_\w+_tokens":(\d+)', provider.requests[0].body)[1] == b"%d" % cap


@pytest.mark.parametrize(
    ("spec", "same_as"),
    [
        ("azure:gpt-4-1", "azure:gpt-4.1"),
        ("azure:gpt-5-2-chat", "azure:gpt-5.2-chat"),
        ("azure:gpt-5-2025-08-07", "azure:gpt-5"),
        ("azure:gpt-4-0613", "azure:gpt-4"),
        ("chat:gemini-2-5-pro", "chat:gemini-2.5-pro"),
        ("chat:bedrock/us.anthropic.claude-opus-5-v1:0", "chat:claude-opus-5"),
        ("openai:ft:gpt-4o-mini-2024-07-18:acme::abc", "openai:gpt-4o-mini"),
        ("llamacpp:gpt-3.5-turbo", "llamacpp:m"),
        ("vllm:someone/Claude-3.7-Sonnet-Distilled-12B", "vllm:m"),
        ("ollama:hf.co/someone/gpt-5-distill", "ollama:m"),
    ],
)
def test_a_family_is_known_by_each_of_its_names_and_by_no_other(spec, same_as):
    options = {"base_url": "http://127.0.0.1:9/v1"}
    assert open_model(spec, **options).profile == open_model(same_as, **options).profile


@pytest.mark.parametrize(
    ("spec", "field", "value"),
    [
        ("azure:gpt-4-prod", "max_output_tokens", None),
        ("ollama:gpt-oss:20b", "efforts", ("low", "medium", "high")),
        ("deepseek:deepseek-flash", "images", True),
        ("deepseek:deepseek-v4-pro", "images", False),
    ],
)
def test_a_name_takes_away_only_what_the_model_lacks(spec, field, value):
    assert getattr(open_model(spec, base_url="http://127.0.0.1:9/v1").profile, field) == value


async def test_a_deployment_has_the_profile_of_the_model_that_it_names(serve):
    body = await first_request(serve, "azure:prod", base_model="gpt-5", effort="none")
    assert (body["model"], body["reasoning"]["effort"]) == ("prod", "minimal")
    model = serve([]).model("azure:prod", base_model="openai:gpt-5")
    assert (await model.find_window()).room == 272_000


@pytest.mark.parametrize(
    ("spec", "options", "tokens"),
    [
        ("openai:gpt-5.3", {}, 128_000),
        ("mistral:mistral-large-4", {}, 1_048_576),
        ("xai:grok-4.5", {}, 500_000),
        ("chat:alias", {"base_model": "grok-4.5"}, 500_000),
        ("openai:gpt-5", {"profile": {"context_window": 900_000}}, 900_000),
        ("ollama:deepseek-v4-flash", {}, None),
    ],
)
async def test_a_window_is_found_in_genai_prices_too(serve, spec, options, tokens):
    window = await serve([]).model(spec, **options).find_window()
    assert (window and window.tokens) == tokens


async def test_genai_prices_overrides_a_familys_window_once_it_is_loaded(serve):
    await prices.load()
    assert (await serve([]).model("gemini:gemini-4-live").find_window()).tokens == 131_072


def test_the_families_agree_with_genai_prices():
    prefixes = {"openai": "openai", "anthropic": "anthropic", "google": "gemini", "x-ai": "xai"}
    compared = 0
    for provider in published:
        for model in provider.models if provider.id in prefixes else ():
            ours = open_model(f"{prefixes[provider.id]}:{model.id}", api_key="k").profile
            is_for_speech = re.search("tts|live|realtime|transcribe", model.id)
            if ours.context_window and model.context_window and not is_for_speech:
                assert ours.context_window == pytest.approx(model.context_window, rel=0.06), (
                    model.id
                )
                compared += 1
    assert compared > 80


YES, NO = {"supported": True}, {"supported": False}


@pytest.mark.parametrize(
    ("spec", "path", "page", "facts"),
    [
        (
            "anthropic:claude-next",
            "/v1/models/claude-next",
            {
                "max_input_tokens": 500_000,
                "max_tokens": 20_000,
                "capabilities": {
                    "effort": {
                        "supported": True,
                        "low": YES,
                        "high": YES,
                        "max": NO,
                        "xhigh": None,
                    },
                    "thinking": {"types": {"disabled": YES}},
                    "image_input": NO,
                    "structured_outputs": NO,
                },
            },
            {
                "context_window": 500_000,
                "max_output_tokens": 20_000,
                "efforts": ["none", "low", "high"],
                "images": False,
                "output_schema": "never",
            },
        ),
        (
            "openrouter:acme/big",
            "/v1/models",
            {
                "data": [
                    {"id": "acme/small", "context_length": 1},
                    {
                        "id": "acme/big",
                        "context_length": 9000,
                        "top_provider": {"max_completion_tokens": 2000},
                        "architecture": {"input_modalities": ["text"]},
                        "supported_parameters": ["tools", "structured_outputs"],
                        "reasoning": {"mandatory": True, "supported_efforts": ["high", None]},
                    },
                ]
            },
            {
                "context_window": 9000,
                "max_output_tokens": 2000,
                "efforts": ["high"],
                "images": False,
                "temperature": False,
                "output_schema": "after_tools",
            },
        ),
        (
            "mistral:big-latest",
            "/v1/models",
            {"data": [{"aliases": ["big-latest"], "capabilities": {"vision": False}}]},
            {"images": False},
        ),
        (
            "groq:m",
            "/v1/models",
            {"data": [{"id": "m", "context_window": 9000, "max_completion_tokens": 8192}]},
            {"max_output_tokens": 8192},
        ),
        ("gemini:m", "/v1/models/m", {"outputTokenLimit": 8192}, {"max_output_tokens": 8192}),
        (
            "llamacpp:m",
            "/props",
            {"default_generation_settings": {"n_ctx": 900}, "modalities": {"vision": False}},
            {"context_window": 900, "images": False},
        ),
        (
            "chat:m",
            "/v1/models",
            {"data": [{"id": "m", "capabilities": [], "reasoning": 7, "max_tokens": "lots"}]},
            {"efforts": None, "images": True, "max_output_tokens": None},
        ),
    ],
)
async def test_a_servers_listing_fills_the_profile_in(serve, spec, path, page, facts):
    model = serve([], pages={path: page}).model(spec)
    await model.find_window()
    profile = model.profile.as_dict()
    assert {name: profile[name] for name in facts} == facts


async def test_the_listing_is_asked_for_an_effort_even_if_the_window_is_set(serve):
    pages = {"/v1/models/m": {"max_input_tokens": 5, "capabilities": {"effort": NO}}}
    body = await first_request(serve, "anthropic:m", pages, effort="low", context_window=40_000)
    assert ("output_config" in body, body["max_tokens"]) == (False, 10_000)


async def test_the_users_overrides_win_over_the_tables_and_the_listing(serve):
    pages = {"/v1/models/claude-haiku-4-5": {"capabilities": {"effort": NO}}}
    options = {"effort": "low", "profile": {"efforts": ["low"]}}
    body = await first_request(serve, "anthropic:claude-haiku-4-5", pages, **options)
    assert body["output_config"] == {"effort": "low"}


@pytest.mark.parametrize("spec", [*SPECS.values(), "openrouter:anthropic/claude-sonnet-5"])
def test_a_printed_profile_can_be_given_back(spec):
    options = {"base_url": "http://127.0.0.1:9/v1"}
    profile = open_model(spec, **options).profile
    for given in (json.loads(json.dumps(profile.as_dict())), profile):
        assert open_model("chat:other", profile=given, **options).profile == profile


def test_one_schema_rule_can_be_changed():
    options = {"api_key": "k", "profile": {"output_schema_rules": {"max_unions": 99}}}
    rules = open_model("anthropic:m", **options).profile.output_schema_rules
    assert (rules.max_unions, rules.strict) == (99, True)


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"temprature": False}, "Did you mean 'temperature'"),
        ({"zzz": 1}, "It has context_window, "),
        ({"output_schema": "NEVER"}, "Use one of with_tools, after_tools, alone, never"),
        ({"images": "no"}, "images is invalid"),
        ({"max_output_tokens": 0}, "max_output_tokens is invalid"),
        ({"context_window": "big"}, "context_window"),
        ({"efforts": "low"}, "efforts is invalid"),
        ({"tool_schema_rules": "acme"}, "no preset 'acme'"),
        ({"tool_schema_rules": {"acme": 1}}, "acme"),
        ({"call_id_pattern": "("}, "regular expression"),
        ({"call_id_pattern": "call_.*"}, "nine letters and digits"),
        ("gpt-5", "dictionary of fields"),
    ],
)
def test_a_bad_override_is_refused_when_the_model_is_opened(profile, words):
    with pytest.raises(ConfigError, match=words):
        open_model("ollama:m", profile=profile)


async def test_ollama_is_asked_for_its_window_again_once_it_has_replied(serve):
    loaded = []

    def script(request):
        loaded[:] = [{"name": "qwen3:latest", "context_length": 4096}]
        return "done"

    provider = serve(script, pages={"/api/ps": {"models": loaded}})
    session = Session(provider.model("ollama:Qwen3"), store=":memory:")
    for _ in range(3):
        await session.ask("go")
        loaded.clear()  # An idle model is unloaded.
    assert [row.context_window for row in await session.calls()] == [None, 4096, 4096]
    assert provider.gets == ["/api/ps"] * 2


async def test_ollama_is_not_asked_for_ever_about_a_model_that_it_never_lists(serve):
    provider = serve(lambda _: "done", pages={"/api/ps": {"models": []}})
    session = Session(provider.model("ollama:big:cloud"), store=":memory:", sink=Events())
    for _ in range(8):
        await session.ask("go")
    assert len(provider.gets) == 4


MARK = {"type": "ephemeral"}


def marked_messages(body):
    return [n for n, message in enumerate(body["messages"]) if "cache_control" in str(message)]


@pytest.mark.parametrize(
    ("spec", "options", "at_top", "marked"),
    [
        ("openrouter:anthropic/claude-sonnet-5", {}, MARK, []),
        ("openrouter:anthropic/claude-sonnet-5", {"prompt_cache": "1h"}, MARK | {"ttl": "1h"}, []),
        ("openrouter:anthropic/claude-sonnet-5", {"prompt_cache": False}, None, []),
        ("openrouter:qwen/qwen3-max", {}, None, [0, 3]),
        ("openrouter:openai/gpt-5", {}, None, []),
        ("chat:claude-sonnet-5", {}, None, [0, 3]),
        ("chat:smart", {"base_model": "claude-sonnet-5"}, None, [0, 3]),
        ("chat:claude-sonnet-5", {"prompt_cache": False}, None, []),
        ("anthropic:m", {"profile": {"caching": "messages"}}, None, [2]),
    ],
)
async def test_caching_is_asked_for_wherever_it_must_be(serve, spec, options, at_top, marked):
    provider = serve([call("echo", text="hello"), "done"])
    await ask(make_agent(provider.model(spec, **options), system="Be brief."))
    body = provider.requests[1].json
    assert (body.get("cache_control"), marked_messages(body)) == (at_top, marked)


async def test_blank_text_gets_no_cache_mark(serve):
    provider = serve([call("echo", text=" "), "done"])
    await ask(make_agent(provider.model("chat:claude-sonnet-5"), system="Be brief."))
    assert marked_messages(provider.requests[1].json) == [0]


async def test_claude_behind_a_responses_gateway_is_cached(serve):
    assert (await first_request(serve, "openai:anthropic/claude-opus-5"))["cache_control"] == MARK


async def test_mistral_gets_one_cache_key_for_a_conversation(serve):
    provider = serve(lambda request: call("echo") if request.number == 1 else "done")
    for prompt in ("one", "another"):
        await ask(make_agent(provider.model("mistral:m")), prompt)
    keys = [request.json["prompt_cache_key"] for request in provider.requests]
    assert keys[0] == keys[1] != keys[2]


def thinks_then_calls(*deltas):
    function = {"name": "echo", "arguments": "{}"}
    calls = [{"index": 0, "id": "abcdefghi", "function": function}]
    return Raw(sse(*deltas, delta("tool_calls", tool_calls=calls), "[DONE]"))


BLOCK = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
DETAIL = {"type": "reasoning.text", "text": "hm", "signature": "s"}


@pytest.mark.parametrize(
    ("came", "field", "sent_back"),
    [
        ({"reasoning": "hm"}, "as_received", {"reasoning": "hm"}),
        ({"reasoning_content": "hm"}, "as_received", {"reasoning_content": "hm"}),
        ({"content": "<think>hm</think>"}, "as_received", {"content": "<think>hm</think>"}),
        ({"content": [BLOCK]}, "as_received", {"content": [BLOCK]}),
        (
            {"reasoning": "hm", "reasoning_details": [DETAIL]},
            "as_received",
            {"reasoning_details": [DETAIL]},
        ),
        ({"reasoning": "hm"}, "reasoning_content", {"reasoning_content": "hm"}),
        ({"reasoning_content": "hm"}, "never", {}),
    ],
)
async def test_reasoning_goes_back_as_it_came_or_as_the_profile_says(serve, came, field, sent_back):
    provider = serve([thinks_then_calls(delta(**came)), "done"])
    await ask(make_agent(provider.model("vllm:m", profile={"reasoning_field": field})))
    reply = provider.requests[1].json["messages"][1]
    del reply["role"], reply["tool_calls"]
    assert reply == {"content": None, **sent_back}


@pytest.fixture
def providers_restored():
    before = dict(providers.PROVIDERS)
    yield
    providers.PROVIDERS.clear()
    providers.PROVIDERS.update(before)


async def test_a_provider_is_one_entry_of_data(serve, monkeypatch, providers_restored):
    server = serve([Reply(calls=[call("echo")]), "done"])
    acme = Provider(
        name="acme",
        base_url=server.base_url,
        key_variables=("ACME_API_KEY",),
        profile={"asks_for_usage": False},
        models={"tiny": {"max_output_tokens": 100}},
    )
    add_provider(acme)
    with pytest.raises(ConfigError, match="Set ACME_API_KEY"):
        open_model("acme:tiny-2")
    monkeypatch.setenv("ACME_API_KEY", "secret")
    limits = Limits(max_tokens=100_000)
    session = Session("acme:tiny-2", tools=[echo], store=":memory:", limits=limits)
    assert (await session.ask("go")).text == "done"
    request = server.requests[1]
    assert (request.headers["Authorization"], request.json["max_tokens"]) == ("Bearer secret", 100)
    assert "stream_options" not in request.json


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"name": "openai"}, "built in"),
        ({"name": "local"}, "built in"),
        ({"name": "Acme:1"}, "lower-case"),
        ({"name": "acme", "protocol": "grpc"}, "chat, responses"),
        ({"name": "acme", "key_variables": "KEY"}, "is a tuple"),
        ({"name": "acme", "profile": {"image": False}}, "Did you mean 'images'"),
        ({"name": "acme", "models": {"(": {}}}, "no regular expression"),
    ],
)
def test_a_bad_provider_is_refused(fields, words, providers_restored):
    with pytest.raises(ConfigError, match=words):
        add_provider(Provider(**fields))


def test_the_manual_lists_every_field_of_a_profile():
    manual = (Path(__file__).parents[2] / "docs/reference/profiles.md").read_text()
    assert [name for name in ModelProfile.__struct_fields__ if f"`{name}`" not in manual] == []


def test_no_code_branches_on_a_protocols_name():
    comparison = re.compile(r"protocol\w* *(==|!=|(not )?in) *[\"'({\[]|match \S*protocol")
    sources = Path(tallyloop.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if comparison.search(path.read_text())] == []


@pytest.mark.parametrize(
    ("spec", "most"), [("chat:gpt-5", 128), ("groq:m", 128), ("xai:m", 200), ("vllm:m", None)]
)
def test_tools_are_left_out_only_past_a_documented_count(serve, spec, most):
    assert serve([]).model(spec).profile.tool_schema_rules.max_tools == most


class Street(BaseModel):
    name: str = Field(description="The name of the street, as the post office writes it. " * 20)


Route = create_model("Route", **{f"stop_{number}": (Street, ...) for number in range(30)})


async def test_a_schema_is_measured_with_its_references_written_out(serve):
    def plan(route: Route) -> str:
        return "planned"

    provider = serve(lambda _: "done")
    options = {"tools": [plan], "store": ":memory:"}
    await Session(provider.model("openai:m", context_window=4000), **options).ask("go")
    with pytest.raises(ContextOverflow, match="tool schemas"):
        await Session(provider.model("vllm:m", context_window=4000), **options).ask("go")
    assert len(provider.requests) == 1


async def test_tools_that_are_left_out_take_no_room(serve):
    profile = {"tool_schema_rules": {"max_tools": 5}}
    model = serve(["done"]).model(context_window=2000, profile=profile)
    tools = [counting([], f"act_{number}") for number in range(200)]
    assert (await Session(model, tools=tools, store=":memory:").ask("go")).text == "done"


async def test_a_session_is_told_once_of_the_tools_that_are_left_out(serve, caplog):
    model = serve([call("echo"), "done"]).model(profile={"tool_schema_rules": {"max_tools": 2}})
    tools = [echo, counting([], "second"), counting([], "third")]
    await Session(model, tools=tools, store=":memory:").ask("go")
    assert caplog.text.count("these are left out") == 1


@pytest.mark.parametrize("name", ["bedrock", "vertex"])
async def test_a_users_provider_replaces_a_cloud_of_its_name(serve, name, providers_restored):
    server = serve(["done"])
    add_provider(Provider(name=name, base_url=server.base_url, needs_key=False))
    assert (await Session(f"{name}:claude/x", store=":memory:").ask("go")).text == "done"
    assert server.requests[0].json["model"] == "claude/x"
