"""Hosted tools: how they are offered, kept valid in a history, and paid for."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from oracles import validate
from support import SPECS, ask, echo, gemini, make_agent, sse, typed

from tallyloop import (
    AgentInteractionError,
    AgentState,
    AssistantMessage,
    CodeExecution,
    ConfigError,
    ContextWarning,
    Limits,
    Location,
    Opaque,
    Price,
    Request,
    RetryPolicy,
    Session,
    Stop,
    Text,
    Toolbox,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
    WebSearch,
    build_request,
    open_model,
    open_store,
    tool,
)
from tallyloop.context.cutting import cut_message, plain_marker
from tallyloop.convert import to_anthropic, to_openai
from tallyloop.core.request import Memo
from tallyloop.models.billing.prices import PublishedPrice
from tallyloop.models.wires import WIRES
from tallyloop.reports import total
from tallyloop.testing import HttpError, Raw, Reply, ScriptedModel

SEARCH = WebSearch(allowed_domains=["python.org"], max_uses=3, location=Location(country="FR"))
CLAUDE = "anthropic:claude-haiku-4-5"
URL = "https://a.example"
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


@dataclass
class Count:
    value: int


def stream(*events):
    return Raw(sse(*events))


def server_call(id):
    return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "q"}}


def server_result(id):
    found = {
        "type": "web_search_result",
        "url": URL + id,
        "title": "A",
        "encrypted_content": "eA==",
    }
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": [found]}


def cited(id):
    fields = {"url": URL + id, "title": "A", "cited_text": "a", "encrypted_index": "eA=="}
    return {"type": "web_search_result_location", **fields}


def claude_says(*blocks, stop="end_turn", usage=TOKENS, **delta):
    return stream(
        *(typed("content_block_start", index=n, content_block=b) for n, b in enumerate(blocks)),
        typed("message_delta", delta={"stop_reason": stop, **delta}, usage=usage),
        typed("message_stop"),
    )


def searched(protocol, count, **usage):
    if protocol == "anthropic":
        usage |= TOKENS | {"server_tool_use": {"web_search_requests": count}}
        return claude_says({"type": "text", "text": "Hi."}, usage=usage)
    if protocol == "gemini":
        chunk = gemini({"text": "Hi."}, finish="STOP")
        chunk["usageMetadata"] = {"promptTokenCount": 1000, "candidatesTokenCount": 100}
        chunk["candidates"][0]["groundingMetadata"] = {"webSearchQueries": list("abc"[:count])}
        return stream(chunk)
    output = [{"type": "web_search_call", "action": {"type": "search"}}] * count
    output.append({"type": "message", "content": [{"text": "Hi."}]})
    return stream(typed("response.completed", response={"output": output, "usage": TOKENS | usage}))


async def body_for(serve, spec, tools, **options):
    provider = serve(["Hi."])
    model = provider.model(spec, **options)
    await ask(make_agent(model, tools))
    validate(model.target.provider.protocol, provider.requests[0].body)
    return provider.requests[0].json


async def test_one_configuration_asks_each_provider_in_its_own_words(serve):
    location = {"type": "approximate", "country": "FR"}
    body = await body_for(serve, "openai:gpt-5", [echo, SEARCH, CodeExecution()])
    assert (body["max_tool_calls"], body["include"]) == (3, ["code_interpreter_call.outputs"])
    assert body["tools"][1:] == [
        {
            "type": "web_search",
            "filters": {"allowed_domains": ["python.org"]},
            "user_location": location,
        },
        {"type": "code_interpreter", "container": {"type": "auto"}},
    ]
    body = await body_for(serve, CLAUDE, [echo, SEARCH, CodeExecution()])
    options = {"allowed_domains": ["python.org"], "max_uses": 3, "user_location": location}
    assert body["tools"][1:] == [
        {"type": "web_search_20250305", "name": "web_search", **options},
        {"type": "code_execution_20250825", "name": "code_execution"},
    ]
    body = await body_for(serve, "gemini:gemini-3.5-flash", [echo, WebSearch(), CodeExecution()])
    assert body["tools"][:2] == [{"googleSearch": {}}, {"codeExecution": {}}]
    assert body["toolConfig"] == {"includeServerSideToolInvocations": True}


async def test_a_request_that_allows_no_tool_allows_no_hosted_one(serve):
    bodies = [
        await body_for(serve, spec, [WebSearch()], tool_choice="none")
        for spec in ("openai:gpt-5", CLAUDE, "gemini:gemini-2.5-pro")
    ]
    assert (bodies[0]["tool_choice"], bodies[1]["tool_choice"]) == ("none", {"type": "none"})
    assert list(bodies[2]) == ["contents"]


@pytest.mark.parametrize("spec", [CLAUDE, "gemini:gemini-3.5-flash"])
async def test_a_search_comes_before_a_schema_that_would_rule_it_out(serve, spec):
    provider = serve(["It is seven.", '{"value": 7}'])
    session = Session(
        provider.model(spec),
        tools=[WebSearch()],
        output=Count,
        store=":memory:",
        context_policy=False,
    )
    await session.ask("How many?")
    first = provider.requests[0].json
    assert len(provider.requests) == 2
    assert (len(first["tools"]), first.keys() & {"output_config", "generationConfig"}) == (1, set())


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: WebSearch(allowed_domains="a.org"), "must be a list"),
        (lambda: WebSearch(allowed_domains=[]), "is empty"),
        (lambda: WebSearch(blocked_domains=["https://a.org"]), "no scheme"),
        (lambda: WebSearch(allowed_domains=["a.org"], blocked_domains=["b.org"]), "not both"),
        (lambda: WebSearch(max_uses=0), "max_uses"),
        (lambda: WebSearch(location="Lyon"), "must be a Location"),
        (lambda: Location(country="France"), "two-letter"),
        (lambda: Toolbox([WebSearch]), r"write WebSearch\(\)"),
        (lambda: Toolbox([SEARCH, Toolbox([WebSearch()])]), "given twice"),
        (lambda: Toolbox([SEARCH, tool(name="web_search")(lambda: "")]), "Two tools are named"),
        (lambda: Price(1, 1, searches="free"), "per thousand searches"),
    ],
)
def test_a_setting_that_cannot_be_used_names_its_problem(make, problem):
    with pytest.raises(ConfigError, match=problem):
        make()


@pytest.mark.parametrize(
    ("spec", "tools", "problem"),
    [
        ("chat:m", [CodeExecution()], "has no hosted CodeExecution"),
        ("gemini:m", [WebSearch(blocked_domains=["a.org"])], "with blocked_domains"),
        ("gemini:m", [WebSearch(max_uses=1)], "Leave max_uses out"),
        ("gemini:gemini-2.5-pro", [echo, WebSearch()], "beside the agent's own tools"),
        ("gemini:gemini-2.5-pro", [tool(enabled=lambda _: True)(echo), WebSearch()], "beside"),
    ],
)
async def test_t1_what_the_primary_model_cannot_honour_is_refused_unsent(
    serve, spec, tools, problem
):
    provider, spare = serve([]), ScriptedModel(["Hi."])
    session = Session(
        provider.model(spec), tools=tools, fallback=spare, store=":memory:", context_policy=False
    )
    # Whether a tool with `enabled` is on offer is known only once the run has started.
    with pytest.raises(
        AgentInteractionError if problem == "beside" else ConfigError, match=problem
    ):
        await session.ask("Hello.")
    assert (provider.requests, spare.requests) == ([], [])


@pytest.mark.parametrize(
    ("search", "sent", "warning"),
    [
        (WebSearch(max_uses=2), [{"googleSearch": {}}], "without max_uses"),
        (SEARCH, None, "allowed_domains, so it is called without WebSearch"),
    ],
)
async def test_t1_a_fallback_loses_an_option_but_never_a_restriction_of_domains(
    serve, search, sent, warning
):
    provider = serve(["Hi."])
    agent = make_agent([], [search], fallback=provider.model("gemini:m"))
    await ask(agent)
    [event] = agent.events.of(ContextWarning)
    assert provider.requests[0].json.get("tools") == sent
    assert warning in event.message


async def test_t2_a_paused_turn_goes_on_with_the_same_bytes_from_any_save(serve):
    paused = claude_says(server_call("s"), stop="pause_turn", container={"id": "box"})
    answer = {"type": "text", "text": "Found.", "citations": [cited("s")]}
    provider = serve(
        lambda request: (
            claude_says(server_result("s"), answer) if len(request.json["messages"]) > 1 else paused
        )
    )
    tools = [SEARCH, CodeExecution()]
    agent = make_agent(provider.model(CLAUDE), tools)
    outcome = await ask(agent)
    second = provider.requests[1]
    assert second.json["messages"][-1] == {"role": "assistant", "content": [server_call("s")]}
    assert (second.json["container"], outcome.citations[0].url) == ("box", URL + "s")

    after_pause = [state for state in agent.disk.snapshots if len(state.history) == 3]
    assert len(after_pause) >= 2
    for saved in after_pause:
        state = AgentState.from_json(saved.to_json())
        assert build_request(state).hosted_tools == tuple(tools)
        resumed = make_agent(provider.model(CLAUDE), tools, state=state)
        if state.in_flight:
            await resumed.recover_interrupted()
        assert (await resumed.continue_run()).citations == outcome.citations
        assert provider.requests[-1].body == second.body


async def test_an_expired_container_is_given_up(serve):
    first = claude_says({"type": "text", "text": "Hi."}, container={"id": "box"})
    provider = serve([first, HttpError(400, "Container is expired."), "Again."])
    agent = make_agent(provider.model(CLAUDE), [CodeExecution()])
    await ask(agent)
    assert (await ask(agent)).text == "Again."
    assert [request.json.get("container") for request in provider.requests] == [None, "box", None]


def history_of(steps):
    """Build a conversation in which each search's result comes a reply after its call."""
    messages, waiting = [UserMessage("Go.")], None
    for number, step in enumerate(steps):
        id = f"s{number}"
        if step == "input":
            messages.append(UserMessage("More."))
            waiting = None
            continue
        parts = [Text("Words.")]
        if waiting and step != "foreign":
            parts = [Opaque(server_result(waiting)), Text("So.", {"citations": [cited(waiting)]})]
        if step in ("pause", "defer"):
            parts.append(Opaque(server_call(id), "web_search"))
        origin = "other:m" if step == "foreign" else CLAUDE
        if step == "defer":
            messages.append(
                AssistantMessage([*parts, ToolCall("echo", {}, id)], Stop.TOOL_USE, origin)
            )
            messages.append(ToolResult("ok", id))
        elif step == "pause":
            messages.append(AssistantMessage(parts, Stop.MAX_TOKENS, origin, {"resume": True}))
            messages.append(UserMessage("Continue.", automatic=True))
        else:
            messages += [AssistantMessage(parts, origin=origin), UserMessage("And?")]
        waiting = id if step in ("pause", "defer") else None
    return messages


def check_pairs(messages, *, is_offered):
    """These are the rules of Anthropic's server that its SDK's types do not have."""
    open_calls, found = set(), set()
    for message in messages:
        blocks = message["content"]
        if message["role"] == "user":
            assert not open_calls or all(block["type"] == "tool_result" for block in blocks)
            continue
        earlier = set(open_calls)
        for block in blocks:
            if block["type"] == "server_tool_use":
                open_calls.add(block["id"])
            elif block["type"] == "web_search_tool_result":
                open_calls.remove(block["tool_use_id"])
                found.add(block["content"][0]["url"])
            assert {each["url"] for each in block.get("citations", ())} <= found
        assert not earlier & open_calls
    assert is_offered or not open_calls
    assert messages[-1]["role"] == "user" or open_calls


@settings(max_examples=40)
@example(["pause", "answer"], "cut", 1, ())
@example(["pause", "answer"], "compact", 2, ())
@example(["defer", "answer"], "drop", 2, ())
@example(["defer", "foreign"], "none", 0, ())
@example(["pause", "input"], "none", 0, ())
@example(["pause"], "none", 0, ())
@given(
    st.lists(st.sampled_from(["pause", "defer", "answer", "foreign", "input"]), max_size=6),
    st.sampled_from(["none", "cut", "compact", "drop"]),
    st.integers(0, 12),
    st.sampled_from([(), (WebSearch(),)]),
)
def test_t2_a_history_with_hosted_tools_stays_valid_whatever_becomes_of_it(
    steps, change, index, hosted
):
    messages = history_of(steps)
    for exported in (to_anthropic(messages), to_openai(messages)):
        assert "web_search" not in json.dumps(exported)
    index %= len(messages)
    if change == "cut" and isinstance(messages[index], AssistantMessage):
        messages[index] = cut_message(messages[index], 99, len, lambda _: 1, plain_marker)
    elif change == "compact" and not isinstance(messages[index], ToolResult):
        messages[:index] = [UserMessage("A summary.", automatic=True)]
    elif change == "drop":
        messages[:index] = [
            replace(m, origin="") if hasattr(m, "origin") else m for m in messages[:index]
        ]
    for protocol, spec in (SPECS | {"anthropic": CLAUDE}).items():
        target, memo = open_model(spec, base_url="http://127.0.0.1:1").target, Memo()
        request = Request(
            id="", messages=tuple(messages), hosted_tools=hosted if protocol == "anthropic" else ()
        )
        encode = WIRES[protocol].encode
        body = encode(request, target).body
        validate(protocol, body)
        if protocol != "anthropic":
            assert b"web_search" not in body
            continue
        check_pairs(json.loads(body)["messages"], is_offered=bool(hosted))
        for end in range(1, len(messages)):  # A process that saw it grow sends the same bytes.
            if not isinstance(messages[end - 1], AssistantMessage):
                encode(replace(request, messages=tuple(messages[:end]), memo=memo), target)
        assert encode(replace(request, memo=memo), target).body == body


@pytest.mark.parametrize(
    ("spec", "protocol", "price", "fee"),
    [
        (CLAUDE, "anthropic", None, "0.03"),
        ("openai:gpt-5", "responses", None, "0.03"),
        ("gemini:gemini-3.5-flash", "gemini", None, "0.042"),
        ("gemini:gemini-2.5-pro", "gemini", None, "0.035"),
        (CLAUDE, "anthropic", Price(1, 1, searches="2.5"), "0.0075"),
    ],
)
async def test_t3_the_fee_for_searches_is_in_the_ledger_once(serve, db, spec, protocol, price, fee):
    model = serve([searched(protocol, 0), searched(protocol, 3)]).model(spec, price=price)
    session = Session(model, tools=[WebSearch()], store=db, context_policy=False)
    await session.ask("One.")
    outcome = await session.ask("Two.")
    plain, row = await session.calls()
    assert (plain.searches, row.searches, outcome.totals.searches) == (0, 3, 3)
    assert row.cost_usd - plain.cost_usd == Decimal(fee)
    assert (await total(open_store(db))).searches == 3


async def test_t3_an_unknown_fee_is_not_zero_and_a_billed_one_is_not_doubled(serve):
    steps = [searched("responses", 2), searched("responses", 2, cost=0.5)]
    agent = make_agent(serve(steps).model("openai:gpt-5", price=Price(1, 1)), [WebSearch()])
    await ask(agent)
    await ask(agent)
    assert [row.cost_usd for row in agent.events.rows] == [None, Decimal("0.5")]


async def test_a_call_that_is_cut_off_pays_for_the_searches_that_it_made(serve):
    cut = stream(typed("content_block_start", index=0, content_block=server_result("s")))
    model = serve([cut, "Hi."]).model(CLAUDE, price=Price(0, 0, searches=10))
    agent = make_agent(model, [WebSearch()], retry_policy=RetryPolicy(initial_delay=0))
    assert (await ask(agent)).totals.cost_usd == Decimal("0.01")


@pytest.mark.parametrize(("max_uses", "calls"), [(4, 1), (6, 0), (None, 0)])
async def test_a_budget_allows_for_searches_before_sending(max_uses, calls):
    model = ScriptedModel([Reply("Hi.", searches=["a"])], price=Price(0, 0, searches=10))
    await ask(make_agent(model, [WebSearch(max_uses=max_uses)], limits=Limits(max_cost_usd="0.05")))
    assert len(model.requests) == calls


async def test_a_limit_on_cost_needs_the_fee():
    model = ScriptedModel(["Hi."], price=Price(1, 1))
    session = Session(model, tools=[WebSearch()], limits=Limits(max_cost_usd=1), store=":memory:")
    with pytest.raises(ConfigError, match="for a web search is unknown"):
        await session.ask("Hello.")
    assert model.requests == []


def test_cost_includes_the_searches_that_a_usage_object_counts():
    usage, raw = Usage(1000, 100), TOKENS | {"server_tool_use": {"web_search_requests": 3}}
    for price, fee in [(None, "0.03"), (Price(1, 1, searches=2), "0.006"), (Price(1, 1), "0")]:
        model = open_model(CLAUDE, base_url="http://127.0.0.1:1", price=price)
        assert model.cost(usage, raw) - model.cost(usage) == Decimal(fee)


class MarkedUp:
    """A wrapper that knows nothing of searches."""

    def __init__(self, model):
        self.model, self.provider, self.name = model, model.provider, model.name

    async def generate(self, request, draft):
        await self.model.generate(request, draft)

    def cost(self, usage, raw_usage=None):
        return 2 * self.model.cost(usage, raw_usage)


class MarkedUpProxy(MarkedUp):
    def __getattr__(self, name):
        return getattr(self.model, name)


@pytest.mark.parametrize("wrapper", [MarkedUp, MarkedUpProxy])
async def test_a_wrappers_own_cost_covers_the_searches_in_the_usage_object(serve, wrapper):
    model = wrapper(serve([searched("anthropic", 3)]).model(CLAUDE))
    assert (await ask(make_agent(model))).totals.cost_usd == 2 * Decimal("0.0315")


def test_a_fee_for_each_request_covers_its_searches():
    assert PublishedPrice("sonar-pro", "perplexity", "").search_fee(2) == 0


@pytest.mark.parametrize(
    ("spec", "protocol"), [(CLAUDE, "anthropic"), ("openai:gpt-5", "responses")]
)
async def test_a_limit_on_cost_still_counts_a_call_whose_fee_is_unknown(
    serve, caplog, spec, protocol
):
    model = serve([searched(protocol, 1)]).model(spec, price=Price(1, 1))
    outcome = await ask(make_agent(model, limits=Limits(max_cost_usd=1)))
    assert outcome.totals.cost_usd == Decimal("0.0011")
    assert "leaves out" in caplog.text


async def test_a_paused_call_to_an_mcp_server_of_extra_body_is_sent_back(serve):
    call = {"type": "mcp_tool_use", "id": "m", "name": "f", "server_name": "s", "input": {}}
    provider = serve([claude_says(call, stop="pause_turn"), "Done."])
    servers = [{"type": "url", "name": "s", "url": URL}]
    await ask(make_agent(provider.model(CLAUDE, extra_body={"mcp_servers": servers})))
    assert provider.requests[1].json["messages"][-1] == {"role": "assistant", "content": [call]}


async def test_only_the_model_that_paused_goes_on_from_its_text(serve):
    paused = claude_says({"type": "text", "text": "Well: "}, server_call("s"), stop="pause_turn")
    found = claude_says(server_result("s"), {"type": "text", "text": "found."})
    first, spare = serve([paused, found, paused, HttpError(401)]), serve(["Whole."])
    fallback = spare.model("openai:gpt-5")
    session = Session(first.model(CLAUDE), tools=[WebSearch()], fallback=fallback, store=":memory:")
    assert (await session.ask("go")).text == "Well: found."
    assert (await session.ask("again")).text == "Whole."
    assert "results may be missing" in spare.requests[0].json["input"][-1]["content"]
    assert b"output limit" not in spare.requests[0].body
