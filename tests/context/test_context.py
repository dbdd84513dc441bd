"""Guarantees C1 to C8. C7 is with the Responses driver."""

import asyncio
import json
import random
import re
from contextlib import suppress
from itertools import pairwise

import pytest
from support import (
    PNG,
    Disk,
    Events,
    ask,
    echo,
    every_protocol,
    make_agent,
    results,
    statuses,
    until,
)

from tallyloop import (
    AgentState,
    AssistantMessage,
    Cancelled,
    CancelToken,
    CheckpointError,
    Compacted,
    ConfigError,
    ContextOverflow,
    ContextPolicy,
    ContextShrunk,
    ContextWarning,
    ErrorKind,
    FallbackSkipped,
    FallbackTaken,
    Image,
    ModelError,
    Session,
    StateError,
    Stop,
    TextDelta,
    ToolCall,
    ToolResult,
    UserMessage,
    open_store,
)
from tallyloop.context.cutting import cut_message, cut_middle, plain_marker
from tallyloop.context.tokens import estimate_tokens
from tallyloop.convert import from_openai
from tallyloop.core import records
from tallyloop.core.history import check_well_formed
from tallyloop.testing import HttpError, Reply, ScriptedModel, call


def count_words(text):
    """The exact tokenizer of the tests' models, so that sizes can be reasoned about."""
    return len(text.split())


def words(n, tag="w"):
    return " ".join(f"{tag}{i}" for i in range(n))


def emit(n: int) -> str:
    return words(n)


def size(request):
    arguments = (str(c.arguments) for m in request.messages for c in getattr(m, "tool_calls", ()))
    return sum(map(count_words, (request.system, *arguments, *(m.text for m in request.messages))))


def is_summary(request):
    return not request.tools and "<conversation>" in request.messages[0].text


def model_of(steps, window=None, summary="A summary.", name="model"):
    """It reports no counts, and answers requests for a summary outside its script."""
    steps = iter(steps)

    def script(request):
        step = summary if is_summary(request) else next(steps)
        if isinstance(step, str | ToolCall):
            return (
                Reply(step, usage=None)
                if isinstance(step, str)
                else Reply(calls=[step], usage=None)
            )
        return step

    return ScriptedModel(script, context_window=window, name=name)


def exact(**settings):
    return ContextPolicy(**{"tokenizer": count_words, "recall": False, **settings})


def guarded(model, policy=None, **settings):
    return make_agent(model, [emit, echo], context_policy=policy or exact(), **settings)


def turns(model):
    return [request for request in model.requests if not is_summary(request)]


async def test_c1_a_5_mb_result_is_capped_kept_whole_and_can_be_searched(serve, db):
    text = f"START {'lorem ipsum ' * 220_000}needle-4711 {'dolor sit ' * 240_000} END"

    def fetch() -> str:
        return text

    def search(request):
        handle = re.search(r'read_result with id="(\d+)"', request.json["messages"][-1]["content"])[
            1
        ]
        return call("read_result", id=handle, search="NEEDLE-")

    steps = iter([lambda _: call("fetch"), lambda _: HttpError(400), search, lambda _: "done"])
    provider = serve(lambda request: next(steps)(request))
    with pytest.raises(ModelError):
        await Session(provider.model(), tools=[fetch], store=db, id="s").ask("go")
    await (session := Session(provider.model(), tools=[fetch], store=db, id="s")).resume()

    before, after = provider.requests[1:3]
    seen = before.json["messages"][-1]["content"]
    assert before.body == after.body
    assert 13_000 < estimate_tokens(seen) <= 20_000
    assert len(seen) <= 4 * 20_000
    head, missing, offset, tail = re.fullmatch(
        r"(.*)\n\[\.\.\. ([\d,]+) char.*offset=(\d+).*\]\n(.*)", seen
    ).groups()
    assert (text.startswith(head), text.endswith(tail), int(offset)) == (True, True, len(head))
    assert len(head) + int(missing.replace(",", "")) + len(tail) == len(text) > 5_000_000
    assert results((await session.store.state("s")).history)[0].text == text
    assert "needle-4711" in provider.requests[3].json["messages"][-1]["content"]


@pytest.mark.parametrize(
    ("variable", "setting", "cap"),
    [("300", None, 300), (" 1,000 ", None, 1000), ("300", 500, 500), ("0", None, None)],
)
async def test_c1_the_cap_comes_from_the_setting_or_the_environment(
    monkeypatch, variable, setting, cap
):
    monkeypatch.setenv("TOOL_RESULT_MAX_TOKENS", variable)
    agent = guarded(
        model_of([call("emit", n=30_000), "done"]), exact(tool_result_max_tokens=setting)
    )
    await ask(agent)
    seen = count_words(agent.model.requests[1].messages[-1].text)
    assert 0.9 * cap < seen <= cap if cap else seen == 30_000


async def test_c1_a_result_that_a_client_supplies_is_capped_too():
    agent = guarded(model_of(["done"]), exact(tool_result_max_tokens=100))
    supplied = [
        AssistantMessage([ToolCall("emit", {}, "a")]),
        ToolResult(words(500), "a"),
        AssistantMessage("ok"),
    ]
    agent.replace_context([UserMessage("go"), *supplied])
    await ask(agent)
    assert count_words(agent.model.requests[0].messages[2].text) <= 100


async def test_c1_f22_a_batch_shares_a_budget_and_small_results_stay_whole():
    batch = Reply(calls=[call("emit", n=n) for n in (50, *[1500] * 10)], usage=None)
    agent = guarded(model_of([batch, "done"], window=16_000))
    await ask(agent)
    small, *large = (count_words(r.text) for r in results(agent.model.requests[1].messages))
    assert small == 50
    assert 3000 < sum(large) <= 4000
    assert {event.reason for event in agent.events.of(ContextShrunk)} == {"batch"}


@pytest.mark.parametrize(
    "variable", ["TOOL_RESULT_MAX_TOKENS", "COMPRESSION_RECENT_FIELD_MAX_TOKENS"]
)
@pytest.mark.parametrize("value", ["lots", "-1", "1.5", "20k", "1,5"])
def test_a_setting_that_is_no_number_names_its_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=variable):
        Session(ScriptedModel([]))


def documented(n: int) -> str:
    pass


documented.__doc__ = words(900)
CALLING = [
    UserMessage("q"),
    AssistantMessage([ToolCall("f", {"a": words(900)}, "a")]),
    ToolResult("", "a"),
]


@pytest.mark.parametrize(
    ("part", "settings", "prompt"),
    [
        ("system prompt", {"system": words(900)}, "go"),
        ("tool schemas", {"tools": [documented]}, "go"),
        ("examples", {"examples": CALLING}, "go"),
        ("newest input", {}, words(900)),  # it fits the window, but leaves no room for output
        ("newest input", {}, UserMessage([Image(PNG)])),
    ],
)
async def test_c2_f20_what_can_never_fit_is_refused_with_no_request_and_no_row(
    part, settings, prompt
):
    session = Session(model := model_of([], window=1000), context_policy=exact(), **settings)
    with pytest.raises(ContextOverflow) as caught:
        await session.ask(prompt)
    error = caught.value
    assert (model.requests, await session.calls()) == ([], [])
    assert (error.window, next(iter(error.parts)), error.estimate > 900) == (1000, part, True)
    assert all(words in str(error) for words in (f"{error.estimate:,}", "1,000", part))


async def test_c2_a_refused_input_does_not_block_the_next_and_is_not_lost(db):
    session = Session(
        model := model_of(["one", "two"], window=1000), context_policy=exact(), store=db
    )
    await session.ask("first")
    for _ in range(2):
        with pytest.raises(ContextOverflow):
            await session.ask(words(5000))
    assert (await session.ask("next")).text == "two"
    assert [m.text for m in model.requests[1].messages] == ["first", "one", "next"]
    assert (await session.store.state(session.id)).history[2].text == words(5000)


async def test_c2_a_refused_input_can_be_resumed_on_a_larger_model(db):
    with pytest.raises(ContextOverflow):
        await Session(model_of([], window=1000), store=db, id="s").ask(words(5000))
    session = Session(model := model_of(["fits", "next"], window=100_000), store=db, id="s")
    await session.resume()
    await session.ask("more")
    assert model.requests[1].messages[0].text == words(5000)


async def rewound(session):
    await session.rewind()
    return session.id


async def forked(session):
    return (await session.fork(rewind=1)).id


@pytest.mark.parametrize("go_back", [rewound, forked])
@pytest.mark.parametrize("prompt", [None, "next"])
async def test_c5_going_back_to_a_refused_input_leaves_it_as_the_refusal_did(db, go_back, prompt):
    session = Session(model_of(["one"], window=1000), store=db)
    with pytest.raises(ContextOverflow):
        await session.ask(words(5000))
    await session.ask("small")
    model = model_of(["two"], window=100_000)
    larger = Session(model, store=db, id=await go_back(session))
    await (larger.ask(prompt) if prompt else larger.resume())
    assert [m.text for m in model.requests[0].messages] == [prompt or words(5000)]


async def test_c2_a_refused_input_that_outlasts_a_truncation_does_not_block_the_next():
    agent = guarded(model := model_of(["one"], window=1000))
    with pytest.raises(ContextOverflow):
        await ask(agent, words(5000))
    await agent.truncate_history(1)
    await ask(agent, "next")
    assert [m.text for m in model.requests[0].messages] == ["next"]


async def test_c2_the_gate_shrinks_results_until_the_request_fits():
    agent = guarded(model_of([call("emit", n=950), "done"], window=4000))
    await ask(agent, words(2300))
    request = agent.model.requests[1]
    assert size(request) <= 3000
    assert request.messages[0].text == words(2300)
    assert [event.reason for event in agent.events.of(ContextShrunk)] == ["gate"]


async def test_c2_a_large_system_prompt_leaves_the_session_usable():
    model = model_of([words(100)] * 12, window=2048)
    agent = guarded(model, system=words(1250))
    for _ in range(12):
        await ask(agent, words(100))
    assert max(map(size, model.requests)) <= 1536


async def test_c2_an_input_that_fits_by_itself_is_never_refused_for_the_notes_sake():
    agent = guarded(model := model_of([words(300)] * 4, window=4000, summary=words(300)))
    for length in (300, 300, 300, 2850):
        await ask(agent, words(length))
    assert model.requests[-1].messages[-1].text == words(2850)
    assert size(model.requests[-1]) <= 3000


async def test_c4_a_compaction_may_drop_only_an_input_that_the_last_one_kept():
    agent = guarded(model_of(["a", call("emit", n=600), *rounds(1, 20), "b"], window=4000))
    await ask(agent, "first")
    await ask(agent, words(1500))
    for prompt in (words(200), None):
        assert await agent.compact()
        prompt and await ask(agent, prompt)
    first, second = (point.compaction for point in agent.disk.records(records.CompactionPoint))
    assert (first.kept, second.kept, first.start) == ((0, 2), (0,), second.start)


async def test_c5_an_input_that_a_rewind_makes_the_newest_is_whole_again():
    agent = guarded(model := model_of("abc", window=2000))
    for _ in range(2):
        await ask(agent, words(900))
    await agent.truncate_history(1)
    await agent.run()
    assert model.requests[-1].messages == (UserMessage(words(900)),)


async def test_c2_huge_arguments_are_cut_to_valid_json(serve):
    provider = serve(
        [Reply(calls=[call("echo", text="", pad=[words(9000)], n=1)], usage=None), "done"]
    )
    await ask(guarded(provider.model(context_window=4000)))
    arguments = json.loads(
        provider.requests[1].json["messages"][1]["tool_calls"][0]["function"]["arguments"]
    )
    assert (arguments["n"], "characters cut" in arguments["pad"]) == (1, True)


async def test_a_bare_agent_guards_nothing_and_its_window_setting_binds_only_a_policy():
    bare = make_agent(model_of([call("emit", n=30_000), "done"], window=1000), [emit])
    await ask(bare)
    assert size(bare.model.requests[1]) > 30_000
    with pytest.raises(StateError, match="context policy"):
        await bare.compact()
    with pytest.raises(ContextOverflow):
        await ask(guarded(model_of([], window=10**6), context_window_tokens=100), words(500))


DOWN = ModelError("down", ErrorKind.AUTH)


async def test_c3_a_fallback_that_is_far_too_small_is_skipped_and_a_close_one_gets_its_own_cuts():
    small, close = model_of([], 4000, name="small"), model_of([call("echo")], 4800, name="close")
    primary = model_of([call("emit", n=5000), DOWN, "done"], 100_000)
    agent = guarded(primary, fallback=[small, close])
    await ask(agent)
    [skipped], [taken] = agent.events.of(FallbackSkipped), agent.events.of(FallbackTaken)
    assert (skipped.model, skipped.window, skipped.tokens > 5000, taken.model) == (
        "scripted:small",
        4000,
        True,
        "scripted:close",
    )
    assert agent.disk.records(records.Skipped)[0].reason == skipped.reason
    assert (small.requests, [row.model for row in agent.events.rows]) == (
        [],
        ["model", "model", "close", "model"],
    )
    assert size(close.requests[0]) <= 3600
    assert results(primary.requests[-1].messages)[0].text == words(5000)


@pytest.mark.parametrize(("length", "sent"), [(1040, True), (1120, False)])
async def test_c3_a_fallback_is_admitted_up_to_110_percent_and_else_the_primarys_error_stands(
    length, sent
):
    spare = model_of(["spare"], 1000, name="spare")
    [ending] = await asyncio.gather(
        ask(guarded(model_of([DOWN]), fallback=[spare]), words(length)), return_exceptions=True
    )
    assert ending.text == "spare" if sent else (ending, spare.requests) == (DOWN, [])


async def test_c3_input_too_large_for_the_primary_goes_to_a_larger_fallback():
    agent = guarded(model_of([], 1000), fallback=[model_of(["large"], 100_000, name="large")])
    assert (await ask(agent, words(5000))).text == "large"


def rounds(count, n=300):
    return [*[call("emit", n=n)] * count, "done"]


async def test_c4_f21_compaction_works_inside_a_turn_and_its_summary_is_a_metered_call():
    model = model_of(rounds(140, 600), window=100_000)
    agent = guarded(model)
    outcome = await ask(agent, "the task")
    [summary], [event] = [r for r in model.requests if is_summary(r)], agent.events.of(Compacted)
    assert (summary.allow_tool_calls, summary.tools, "the task" in summary.messages[0].text) == (
        False,
        (),
        True,
    )
    assert 80_000 < event.tokens_before < 81_000
    assert event.summarised
    assert event.tokens_after < 30_000
    assert [row.id for row in agent.events.rows] == [request.id for request in model.requests]
    assert [row.id for row in agent.events.rows if row.purpose == "summary"] == [summary.id]
    assert (outcome.totals.calls, outcome.text, len(agent.history)) == (142, "done", 282)
    assert [event.text for event in agent.events.of(TextDelta)] == ["done"]

    task, note, *recent = model.requests[-1].messages
    assert (task.text, "A summary." in note.text) == ("the task", True)
    assert recent == agent.history[-1 - len(recent) : -1]


@pytest.mark.parametrize(
    "summary",
    [
        words(20_000),
        "",
        " \n",
        ModelError("busy"),
        ValueError("bug"),
        Reply("no", stop=Stop.REFUSAL),
        call("echo"),
        Reply("half", fault="cut"),
        Reply("half", stop=Stop.MAX_TOKENS),
        Reply("half", stop=Stop.OTHER),
    ],
    ids=[
        "bloated",
        "empty",
        "blank",
        "failed",
        "raised",
        "refused",
        "calling",
        "cut",
        "capped",
        "odd",
    ],
)
async def test_c4_f21_a_useless_summary_gives_way_to_pruning_and_attempts_are_bounded(summary):
    model = model_of(rounds(80), window=4000, summary=summary)
    agent = guarded(model, checkpoint=None)
    assert (await ask(agent, "the task")).text == "done"
    events = agent.events.of(Compacted)
    assert len(events) > 8
    assert all(not e.summarised and e.tokens_after < e.tokens_before for e in events)
    assert sum(map(is_summary, model.requests)) == 3
    assert max(map(size, model.requests)) <= 3000
    task, note, *recent = model.requests[-1].messages
    assert (task.text, recent[-1].text) == ("the task", words(300))
    assert f"emit ({80 - len(results(recent))})" in note.text
    assert 'emit({"n":300}) -> ok' in note.text


@pytest.mark.parametrize(
    ("reply", "warnings"),
    [
        (Reply("Never boo", stop=Stop.MAX_TOKENS), 1),
        (Reply("", thinking="Never boo", stop=Stop.MAX_TOKENS), 1),
        (Reply("", thinking="Never boo"), 0),
        (Reply("<think>Never boo</think>"), 0),
        (Reply("<think>\nNever boo"), 0),
    ],
    ids=["capped", "capped reasoning", "reasoning", "reasoning in tags", "unclosed reasoning"],
)
async def test_c4_a_summary_that_is_not_whole_never_reaches_the_model(serve, reply, warnings):
    writer = serve(lambda _: reply).model(context_window=100_000)
    agent = guarded(model := model_of(rounds(30), window=4000), exact(summary_model=writer))
    await ask(agent)
    assert {event.summarised for event in agent.events.of(Compacted)} == {False}
    assert not any("Never boo" in each.text for sent in model.requests for each in sent.messages)
    warned = ["max_output_tokens" in event.message for event in agent.events.of(ContextWarning)]
    assert warned == [True] * warnings


async def test_c4_a_summary_is_asked_to_fit_its_writers_output_cap(serve):
    provider = serve(lambda _: Reply("A summary.", usage=None))
    writer = provider.model(context_window=100_000, max_output_tokens=120)
    await ask(guarded(model_of(rounds(14), window=4000), exact(summary_model=writer)))
    assert b"at most 60 words" in provider.requests[0].body


async def test_c4_a_summary_that_is_too_long_for_its_note_shows_its_gap():
    agent = guarded(model := model_of(rounds(14), window=4000, summary=words(900)))
    await ask(agent)
    assert re.search(
        r"Summary:\nw0 .*characters cut.* w899", model.requests[-1].messages[1].text, re.S
    )


async def test_c4_a_point_that_gains_nothing_is_neither_paid_for_nor_saved():
    agent = guarded(model := model_of(["a", "b", "c"], window=10_000), system=words(7400))
    for _ in range(3):
        await ask(agent)
    assert not await agent.compact()
    assert (len(model.requests), agent.events.of(Compacted)) == (3, [])


async def test_c4_a_cheaper_model_writes_the_summary_within_its_own_window():
    cheap = model_of([], window=1000, name="cheap")
    agent = guarded(model_of(rounds(30), window=10_000), exact(summary_model=cheap))
    await ask(agent)
    assert 500 < size(cheap.requests[0]) <= 750
    assert {row.model for row in agent.events.rows if row.purpose == "summary"} == {"cheap"}


async def test_c4_pruning_can_be_asked_for_and_keeps_an_earlier_summary():
    agent = guarded(model_of(rounds(14), window=4000, summary="KEPT"))
    await ask(agent)
    later = guarded(
        model := model_of(rounds(14), window=4000), exact(summarise=False), state=agent.state
    )
    await ask(later)
    assert not any(map(is_summary, model.requests))
    assert later.events.of(Compacted)
    assert any("KEPT" in message.text for message in model.requests[-1].messages)


async def test_c4_failing_each_save_around_a_compaction_repeats_no_request():
    async def run(*failing):
        agent = guarded(model := model_of(rounds(10), window=4000), disk=Disk(failing))
        await agent.append_input("go")
        agent.start_run()
        while not agent.state.outcome or agent.checkpoint_failed:
            with suppress(CheckpointError):
                await agent.continue_run()
        assert [row.id for row in agent.events.rows] == [request.id for request in model.requests]
        assert (len(model.requests), len(agent.events.of(Compacted))) == (12, 1)
        assert agent.disk.state == agent.state
        return agent.disk.saves

    for save in range(2, await run() + 1):
        await run(save)


@pytest.mark.parametrize("how", ["cancel", "drop", "crash"])
async def test_c4_a_summary_that_is_interrupted_has_its_row_closed_and_the_run_goes_on(how):
    agent = guarded(model := model_of(rounds(10), window=4000, summary=Reply("a", fault="stall")))
    task = asyncio.create_task(ask(agent, cancel=(cancel := CancelToken())))
    await until(lambda: any(map(is_summary, model.requests)))
    at_crash = agent.disk.state
    cancel.cancel() if how == "cancel" else task.cancel()
    with pytest.raises(Cancelled if how == "cancel" else asyncio.CancelledError):
        await task
    restored = guarded(
        model_of(["done"], window=4000), state=at_crash if how == "crash" else agent.disk.state
    )
    await restored.recover_interrupted()
    if how == "cancel":
        restored.reopen_run()
    assert (await restored.continue_run()).text == "done"
    rows = [
        row.status
        for row in (restored if how == "crash" else agent).events.rows
        if row.purpose == "summary"
    ]
    assert rows[0] == ("interrupted" if how == "crash" else "cancelled")


@pytest.mark.parametrize("cap", [200, 0])
async def test_c5_what_a_compaction_keeps_is_bounded_once_but_never_the_newest_input(cap):
    script = [
        *[call("emit", n=3000)] * 10,
        Reply(words(900, "r"), [call("emit", n=900)], usage=None),
        DOWN,
        call("emit", n=900),
        "done",
    ]
    model = model_of(["first", *script], window=100_000)
    agent = guarded(model, exact(compression_recent_field_max_tokens=cap))
    await ask(agent, words(900, "t"))
    with pytest.raises(ModelError):
        await ask(agent, words(900, "u"))
    assert await agent.compact()
    agent.reopen_run()
    await agent.continue_run()

    task, newest, _, *kept, _, later = (count_words(m.text) for m in model.requests[-1].messages)
    assert (newest, later) == (900, 900)
    assert max(task, *kept) <= cap if cap else (task, *kept[-2:]) == (900, 900, 900)


ALPHABETS = ["a ", "abc \n.", "0123456789", "日本語", "😀👩‍👩‍👧", "e\u0301", "\ud800x", " "]


@pytest.mark.parametrize("count", [estimate_tokens, len, count_words])
def test_c6_middle_truncation_never_exceeds_its_cap_or_its_input(count):
    rng = random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices(rng.choice(ALPHABETS), k=rng.choice([0, 1, 5, 40, 300, 3000])))
        cap = rng.choice(
            [-5, 0, 1, 2, rng.randrange(40), rng.randrange(4000), count(text), count(text) - 1]
        )
        cut = cut_middle(text, cap, count)
        assert count(cut) <= max(cap, 0)
        assert len(cut) <= len(text)
        assert (cut == text) == (count(text) <= cap > 0 or not text)
        if cut != text and (
            parts := re.fullmatch(r"(.*)\n\[\.\.\. .* cut \.\.\.\]\n(.*)", cut, re.DOTALL)
        ):
            assert (text.startswith(parts[1]), text.endswith(parts[2])) == (True, True)


@pytest.mark.parametrize("cluster", ["e\u0301", "👩\u200d👩\u200d👧", "👍🏽", "❤\ufe0f"])
def test_c6_a_cut_never_splits_a_character(cluster):
    for cap in range(50, 110):
        assert re.fullmatch(f"({cluster})*\n.*\n({cluster})*", cut_middle(cluster * 200, cap, len))


def messages_of(request):
    """The bytes of a body's list of messages, without its closing bracket."""
    text = request.body.decode()
    start = text.index("[")
    return text[start : json.JSONDecoder().raw_decode(text, start)[1] - 1]


@every_protocol
async def test_c8_between_recorded_changes_each_request_extends_the_last_even_across_restarts(
    serve, db, spec
):
    rng, events, changes = random.Random(0), Events(), {}

    def script(request):
        if b"<conversation>" in request.body:
            return Reply("A summary.", usage=None)
        changes[request.number] = len(events.of(ContextShrunk | Compacted))
        step = [call("emit", n=rng.choice([5, 200, 9000]))] * rng.choice([0, 1, 1, 1, 2])
        return Reply("ok", step, thinking="hm", usage=None)

    provider = serve(script)
    for _ in range(25):
        model = provider.model(spec, context_window=16_000)
        await Session(model, tools=[emit], system="Be brief.", store=db, id="s", sink=events).ask(
            "go"
        )

    assert (len(events.of(Compacted)) > 2, len(events.of(ContextShrunk)) > 5) == (True, True)
    assert {row.status for row in events.rows} == {"ok"}
    compactions = [row for row in events.rows if row.purpose == "summary"]
    breaks = 0
    for earlier, later in pairwise(changes):
        before, after = (messages_of(provider.requests[n - 1]) for n in (earlier, later))
        assert after.startswith(before) or changes[later] > changes[earlier]
        breaks += not after.startswith(before)
    assert breaks == len(compactions)  # a result is cut before it is first sent
    state = await open_store(db).state("s")
    assert {len(r.text) for r in results(state.history)} == {len(words(n)) for n in (5, 200, 9000)}
    assert AgentState.from_json(state.to_json()) == state


async def test_c8_a_cut_repeats_whatever_the_settings_become():
    agent = guarded(model_of([call("emit", n=500), "a"]), exact(tool_result_max_tokens=100))
    await ask(agent)
    later = guarded(model_of(["b"]), exact(tool_result_max_tokens=0), state=agent.disk.state)
    await ask(later)
    assert later.model.requests[0].messages[:3] == agent.model.requests[1].messages


@pytest.mark.parametrize("keep", [1, 7, 21])
async def test_c8_a8_rewinding_past_cuts_and_compactions_leaves_a_sound_view_and_every_row(
    db, keep
):
    model = model_of([*rounds(10, 2000), "again"], window=4000)
    async with Session(model, tools=[emit], context_policy=exact(), store=db) as session:
        await session.ask("go")
        rows = await session.calls()
        await session.agent.truncate_history(keep)
        assert (await session.ask("more")).text == "again"
        assert (await session.calls())[: len(rows)] == rows
    check_well_formed(model.requests[-1].messages)
    assert size(model.requests[-1]) <= 3000


async def test_a_notice_on_a_result_that_was_cut_still_reaches_the_model():
    notices = iter([None, "first", "second"])

    async def notice(trace, history):
        return next(notices)

    model = model_of([call("emit", n=500), DOWN, "done"])
    agent = guarded(model, exact(tool_result_max_tokens=100), before_generation_notice=notice)
    with pytest.raises(ModelError):
        await ask(agent)
    agent.reopen_run()
    await agent.continue_run()
    assert model.requests[-1].messages[-1].text.endswith("first\n\nsecond")


async def test_read_result_pages_through_everything_that_was_cut():
    pages = []

    def script(request):
        text = request.messages[-1].text
        if len(request.messages) == 1:
            return call("emit", n=3000)
        if page := re.fullmatch(r"(.*)\n\[Characters .*\]", text, re.DOTALL):
            pages.append(page[1])
        offset = re.search(r"Next: offset=(\d+)", text)
        return (
            "done"
            if "That is the end" in text
            else call("read_result", id="2", offset=int(offset[1]) if offset else 0)
        )

    await ask(guarded(ScriptedModel(script), ContextPolicy(tool_result_max_tokens=600)))
    assert "".join(pages) == words(3000)


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ({"id": "call_a", "search": "W7 "}, "ok", "w7 w8"),
        ({"id": 2, "search": "w1"}, "ok", "Search again with offset="),
        ({"id": "2", "search": "(absent"}, "ok", "No match."),
        ({"id": "1"}, "error", "no result has the id"),
        ({}, "error", "no result has the id"),
        ({"id": "2", "offset": -1}, "error", "offset must be"),
    ],
)
async def test_read_result_answers_whatever_a_model_asks(arguments, status, expected):
    script = [
        ToolCall("emit", {"n": 3000}, provider_id="call_a"),
        call("read_result", **arguments),
        "done",
    ]
    agent = guarded(ScriptedModel(script), ContextPolicy(tool_result_max_tokens=600))
    await ask(agent)
    assert (statuses(agent.history)[1], expected in results(agent.history)[1].text) == (
        status,
        True,
    )


@pytest.mark.parametrize(
    ("tools", "policy", "offered"),
    [
        ([emit], None, ["emit", "read_result"]),
        ([], None, []),
        ([emit], ContextPolicy(recall=False), ["emit"]),
        ([emit], False, ["emit"]),
    ],
)
async def test_read_result_is_offered_where_there_are_tools_unless_turned_off(
    tools, policy, offered
):
    await Session(
        model := ScriptedModel([call("emit", n=30_000), "done"]), tools=tools, context_policy=policy
    ).ask("go")
    assert [tool.name for tool in model.requests[0].tools] == offered
    assert ("read_result" in model.requests[1].messages[-1].text) == ("read_result" in offered)


def test_a_cut_of_an_imported_message_keeps_no_copy_of_what_was_cut():
    function = {"name": "emit", "arguments": f'{{"text": "{words(1000)}"}}'}
    log = [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": {"rows": words(1000)}},
    ]
    for message in from_openai(log):
        assert "w500" in repr(message.imported)
        cut = cut_message(
            message, 100, count_words, lambda each: count_words(each.text), plain_marker
        )
        assert "w500" not in repr(cut)
