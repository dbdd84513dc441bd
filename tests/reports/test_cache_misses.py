"""Why a call missed the prompt cache, and the warning about a system function that defeats it."""

import time
from dataclasses import dataclass
from decimal import Decimal
from itertools import count

import pytest
from cache_rig import CLAUDE, GPT, caching_model, long_run, lookup
from msgspec.structs import replace
from support import Events, tallyloop, tallyloop_json

from tallyloop import (
    AgentConfig,
    AssistantMessage,
    ContextPolicy,
    ContextWarning,
    ModelError,
    Price,
    RetryPolicy,
    Session,
    Text,
    Usage,
    UserMessage,
    handoff,
    open_store,
    tool,
)
from tallyloop.core.fold import apply
from tallyloop.core.history import with_older
from tallyloop.core.output import SchemaMode
from tallyloop.core.usage import to_usd
from tallyloop.models.caching import cache_rules
from tallyloop.records import PrefixChanged
from tallyloop.reports import MissCause, explain
from tallyloop.testing import Reply, ScriptedModel, call

RULES = "Be brief.\n" + "Follow the rules. " * 700


class Chat:
    """A conversation whose every turn is taken by a new `Session`, as in a server."""

    def __init__(self, store, price=CLAUDE):
        self.store = open_store(store)
        self.model = caching_model(self.reply, price)
        self.events = Events()
        self.settings = {"system": RULES, "tools": [lookup]}

    def reply(self, request):
        if request.messages[-1].text == "Look." and request.allow_tool_calls:
            return call("lookup", page=len(request.messages))
        return "Seen."

    def session(self, **changes):
        self.settings |= changes
        return Session(self.model, id="s", store=self.store, sink=self.events, **self.settings)

    async def turns(self, number=1, **changes):
        for _ in range(number):
            await self.session(**changes).ask("Look.")

    async def misses(self):
        return (await explain(self.store, "s")).cache_misses

    async def only_miss(self):
        (miss,) = await self.misses()
        return miss

    @property
    def warnings(self):
        return [event.message for event in self.events.of(ContextWarning)]


@pytest.fixture
async def chat(tmp_path):
    started = Chat(tmp_path / "a.db")
    await started.turns(3)
    return started


def let_time_pass(monkeypatch, minutes):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + minutes * 60 * 10**9)


async def test_an_unchanged_session_has_no_miss_and_no_warning(chat):
    await chat.turns(4, system=lambda context: RULES)
    assert await chat.misses() == ()
    assert chat.warnings == []


async def test_a_changed_system_text_is_located_and_priced(chat):
    cached = (await chat.store.calls("s"))[-1].usage.input_tokens
    await chat.turns(system=RULES.replace("Follow", "Fallow", 1))
    miss = await chat.only_miss()
    assert miss.cause is MissCause.SYSTEM
    assert 'line 2, column 2: "Follow the rules.' in miss.detail
    assert 'became "Fallow the rules.' in miss.detail
    assert miss.call == (await chat.store.calls("s"))[-2].id
    assert miss.tokens == cached
    written_not_read = cached * (CLAUDE.cache_write - CLAUDE.cache_read) / 10**6
    assert to_usd(miss.cost) == pytest.approx(written_not_read, rel=Decimal("0.001"))


async def test_a_line_that_is_added_to_the_system_text_is_shown(chat):
    await chat.turns(system=RULES + "\nIt is Monday.")
    assert (await chat.only_miss()).detail.endswith('the rules. \\nIt is Monday.".')


async def test_changed_examples_are_a_cause(chat):
    await chat.turns(examples=[UserMessage("Hello."), AssistantMessage([Text("Good day.")])])
    miss = await chat.only_miss()
    assert (miss.cause, miss.detail) == (MissCause.EXAMPLES, "The examples changed.")


@pytest.mark.parametrize("tools", [[], [lookup]], ids=["alone", "beside tools"])
async def test_another_output_schema_is_a_cause(tmp_path, tools):
    @dataclass
    class Count:
        number: int

    @dataclass
    class Size:
        number: float

    chat = Chat(tmp_path / "a.db")
    chat.model = caching_model(lambda request: '{"number": 1}', CLAUDE)
    chat.model.schema_mode = lambda output: SchemaMode.ALWAYS
    await chat.session(tools=tools).ask("How many?", output=Count)
    chat.model.cached = []
    await chat.session().ask("How large?", output=Size)
    miss = await chat.only_miss()
    assert (miss.cause, miss.detail) == (MissCause.OUTPUT, "The output schema changed.")


async def test_a_miss_is_priced_at_the_models_published_rates():
    price = Price("2.50", 10, "1.25")
    model = caching_model(["One.", "Two."], price, name="gpt-4o")
    model.provider = "openai"
    store = open_store(":memory:")
    async with store:
        for system in (RULES, "New. " + RULES):
            await Session(model, id="s", store=store, system=system).ask("Hello.")
        (miss,) = (await explain(store, "s")).cache_misses
    assert to_usd(miss.cost) == miss.tokens * Decimal("1.25") / 10**6


def other() -> str:
    return "other"


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([lookup, other], "added other"),
        ([tool(lookup, description="New words.")], "changed lookup"),
    ],
)
async def test_changed_tools_are_named(chat, tools, words):
    await chat.turns(tools=tools)
    miss = await chat.only_miss()
    assert miss.cause is MissCause.TOOLS
    assert words in miss.detail


async def test_tools_in_another_order_are_a_cause(chat):
    await chat.turns(tools=[lookup, other])
    await chat.turns(tools=[other, lookup])
    assert "another order" in (await chat.misses())[-1].detail


async def test_an_option_that_is_not_sent_is_no_cause(chat):
    chat.model.cached = []
    await chat.turns(tools=[tool(lookup, idempotent=True)])
    assert (await chat.only_miss()).cause is MissCause.UNEXPLAINED


async def test_a_cut_of_what_was_sent_is_a_cause(chat):
    await chat.turns(context_policy=ContextPolicy(tool_result_max_tokens=500))
    miss = await chat.only_miss()
    assert (miss.cause, miss.detail) == (MissCause.CUT, "A cut shortened 3 earlier messages.")


async def test_a_cut_of_a_new_result_is_no_miss(tmp_path):
    chat = Chat(tmp_path / "a.db")
    await chat.turns(3, context_policy=ContextPolicy(tool_result_max_tokens=500))
    assert await chat.misses() == ()


async def test_each_step_of_clearing_is_named(tmp_path):
    store = open_store(tmp_path / "a.db")
    run = await long_run(ContextPolicy(keep_results=3), GPT, rounds=25, store=store)
    misses = (await explain(store, run.session.id)).cache_misses
    assert len(misses) >= 2
    assert all(miss.detail.startswith("keep_results cleared") for miss in misses)


async def test_a_compaction_is_a_cause(chat):
    await chat.session().compact()
    await chat.turns()
    assert (await chat.only_miss()).cause is MissCause.COMPACTION


async def test_a_rewind_is_a_cause(chat):
    await chat.session().rewind(2)
    await chat.turns()
    miss = await chat.only_miss()
    assert (miss.cause, miss.detail) == (MissCause.HISTORY, "The history was rewound.")


async def test_another_model_is_a_cause_also_as_a_fallback(chat):
    backup = caching_model(lambda request: "Seen.", CLAUDE, name="backup")
    chat.model = ScriptedModel([ModelError("Down.")])
    await chat.turns(fallback=[backup], retry_policy=RetryPolicy(max_attempts=1))
    miss = await chat.only_miss()
    assert miss.cause is MissCause.MODEL
    assert "scripted:backup" in miss.detail


async def test_time_is_a_cause_only_if_the_cache_was_missed(chat, monkeypatch):
    let_time_pass(monkeypatch, 20)
    await chat.turns()
    assert await chat.misses() == ()
    let_time_pass(monkeypatch, 20)
    chat.model.cached = []
    await chat.turns(system="New. " + RULES)
    miss = await chat.only_miss()
    assert miss.cause is MissCause.EXPIRED
    assert miss.detail.startswith("20 minutes had passed")
    assert "The system text changed" in miss.detail


@pytest.mark.parametrize(("name", "served"), [("gpt-5.6", None), ("production", "gpt-5.6")])
async def test_time_is_not_blamed_within_the_models_own_lifetime(db, monkeypatch, name, served):
    chat = Chat(db)
    chat.model = caching_model(lambda request: "Seen.", GPT, name=name)
    play = chat.model.generate

    async def generate(request, draft):
        draft.report_served(model=served)
        await play(request, draft)

    chat.model.generate = generate
    await chat.turns(2)
    let_time_pass(monkeypatch, 20)
    await chat.turns(system="New. " + RULES)
    assert (await chat.only_miss()).cause is MissCause.SYSTEM


async def test_a_model_with_no_sign_of_a_cache_has_no_misses(tmp_path):
    chat = Chat(tmp_path / "a.db")
    chat.model = ScriptedModel(lambda request: Reply("Seen.", usage=Usage(3000, 5)))
    await chat.turns(2)
    await chat.turns(system="New. " + RULES)
    assert await chat.misses() == ()


async def test_a_request_too_short_to_be_cached_is_no_miss(tmp_path):
    chat = Chat(tmp_path / "a.db")
    for system in ("One.", "Two."):
        await chat.session(system=system).ask("Hello.")
    assert await chat.misses() == ()


@pytest.mark.parametrize(
    ("spec", "tokens"),
    [
        ("anthropic:claude-haiku-4-5-20251001", 4096),
        ("bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0", 1024),
        ("openrouter:anthropic/claude-opus-4.6", 4096),
        ("anthropic:claude-opus-4-7", 2048),
        ("anthropic:claude-mythos-preview", 2048),
        ("anthropic:claude-sonnet-5", 1024),
        ("anthropic:claude-sonnet-5-5", 512),
        ("gemini:gemini-2.5-flash", 2048),
        ("openai:gpt-5", 1024),
    ],
)
def test_the_shortest_cached_request_depends_on_the_model(spec, tokens):
    assert cache_rules(spec).min_tokens == tokens


@pytest.mark.parametrize("changes_with", ["call", "turn"])
async def test_a_system_function_that_defeats_the_cache_is_warned_of_once(tmp_path, changes_with):
    chat, calls = Chat(tmp_path / "a.db"), count()

    def system(context):
        turns = sum(message.text == "Look." for message in context.history)
        return f"{RULES}\nThe secret is {next(calls) if changes_with == 'call' else turns}."

    await chat.turns(8, system=system)
    (warning,) = chat.warnings
    assert "line 3, column 15" in warning
    assert "secret" not in warning


async def test_a_system_function_that_changes_now_and_then_is_not_warned_of(tmp_path):
    chat = Chat(tmp_path / "a.db")
    for stage in range(5):
        await chat.turns(2, system=lambda context, stage=stage: f"Stage {stage}.")
    assert chat.warnings == []


async def test_a_new_system_text_does_not_load_what_a_compaction_has_replaced(chat):
    class InTheStore(list):
        def __getitem__(self, index):
            raise AssertionError("The older messages were read.")

    await chat.session().compact()
    state = await chat.store.state("s")
    start = state.view.start
    state = replace(state, history=with_older(InTheStore(), start, state.history.tail(start)))
    changed = apply(state, PrefixChanged(replace(state.prefix, system="New.")))
    assert changed.system_changes.history_length == len(state.history)


async def test_handoffs_are_not_taken_for_a_changing_system_function():
    names = [f"agent{number}" for number in range(5)]
    config = AgentConfig(name="last", system=lambda context: "Last.")
    for name in names:
        config = AgentConfig(name=name, system=lambda c, name=name: name, tools=[handoff(config)])
    model = ScriptedModel(lambda request: call(request.tools[0].name) if request.tools else "Hi.")
    events = Events()
    await Session(config.replace(model=model), store=":memory:", sink=events).ask("Hello.")
    assert len(model.requests) == 6
    assert events.of(ContextWarning) == []


async def test_explain_prints_each_miss_as_text(chat, tmp_path):
    await chat.turns(system="\x1b[2J" + RULES)
    shown = tallyloop("explain", "s", "--db", tmp_path / "a.db").stdout
    assert "1 call missed the prompt cache (~" in shown
    assert "Call 7 (~" in shown
    assert 'became "\\x1b[2JBe brief."' in shown
    (miss,) = tallyloop_json("explain", "s", "--db", tmp_path / "a.db")["cache_misses"]
    assert miss["cause"] == "system"
    assert Decimal(miss["cost_usd"]) > 0
