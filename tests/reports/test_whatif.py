"""Predictions under other settings, checked against real reruns and against sums done by hand."""

import gc
import tracemalloc
from collections import Counter
from decimal import Decimal
from functools import partial
from itertools import count, takewhile

import pytest
from cli_rig import command
from msgspec.structs import asdict
from report_rig import eventful, read_log
from store_rig import restored

from evals import whatif as evaluation
from tallyloop import (
    AgentConfig,
    AssistantMessage,
    ConfigError,
    ContextPolicy,
    Limits,
    Price,
    Session,
    Totals,
    UnknownSession,
    Usage,
    forget,
    handoff,
    open_model,
    open_store,
    reports,
)
from tallyloop.context import cut_planner
from tallyloop.core.window import Window
from tallyloop.loop import call as call_module
from tallyloop.reports import Selection, what_if
from tallyloop.reports.whatif import report as report_module
from tallyloop.testing import Reply, ScriptedModel, call

PRICE = Price("3", "15", cache_read="0.3")
CLAUDE = "anthropic:claude-sonnet-4-5"
SUMMARY = "The logs were read, and all was well in them. " * 10


def text_of(message):
    calls = message.tool_calls if isinstance(message, AssistantMessage) else ()
    return message.text + "".join(f"{each.name}({each.arguments})" for each in calls)


def provider(steps, *, window=1_000_000, price=PRICE, name="model", billed=None, output=None):
    """A model that counts three characters a token, and caches what it shares with its last."""
    steps, previous = iter(steps), []

    def play(request):
        parts = [request.system, *map(text_of, request.messages)]
        tokens = 300 + sum(len(part) // 3 + 10 for part in parts)
        if not request.tools and not request.allow_tool_calls:
            return Reply(SUMMARY, usage=Usage(tokens, len(SUMMARY) // 3))
        same = takewhile(lambda pair: pair[0] == pair[1], zip(parts, previous, strict=False))
        cached = 300 + sum(len(part) // 3 + 10 for part, _ in same)
        previous[:] = parts
        usage, step = Usage(tokens, 40, cached if cached >= 1024 else 0), next(steps)
        text, calls = (step, []) if isinstance(step, str) else ("", [step])
        return Reply(text, calls, usage=usage, billed_usd=billed and billed(usage))

    model = ScriptedModel(play, name=name, price=price, context_window=window)
    model.window_of = partial(Window.shared, output_cap=output)
    return model


def rounds(number, lines=100):
    sizes = [lines + (0, 60, -70, 20)[n % 4] for n in range(number)]
    return [
        *(call("read_log", name=f"web{n}", lines=size) for n, size in enumerate(sizes)),
        "Done.",
    ]


async def run(store, id, steps=None, *, policy=None, **model):
    session = Session(
        provider(steps or rounds(8), **model),
        tools=[read_log],
        system="You look after a web shop.",
        context_policy=ContextPolicy(**policy or {}),
        store=store,
        id=id,
    )
    await session.ask("Why was the shop slow?")
    return session


def assert_close(predicted, rerun):
    assert predicted.calls == rerun.calls
    assert predicted.usage.input_tokens == pytest.approx(rerun.usage.input_tokens, rel=0.05)
    assert predicted.cost == pytest.approx(rerun.cost, rel=0.05)


@pytest.fixture
def store():
    return open_store(":memory:")


@pytest.fixture
def minutes_apart(monkeypatch):
    """Has each call start so many minutes after the last."""

    def set_clock(minutes):
        times = count(1_800_000_000_000, minutes * 60_000)
        monkeypatch.setattr(call_module, "now_ms", lambda: next(times))

    return set_clock


@pytest.mark.parametrize(
    "changes", [{}, {"tool_result_max_tokens": 20_000}, {"keep_results": 1000}], ids=str
)
async def test_a9_what_changes_nothing_predicts_the_ledger_exactly(store, changes):
    await eventful(store)
    report = await what_if(store, **changes)
    total = asdict(await reports.total(store))
    assert report.predicted == report.actual
    assert asdict(report.actual).items() <= total.items()
    assert (report.saved_usd, report.sessions, report.new_summaries) == (0, 2, 0)


@pytest.mark.parametrize(
    ("recorded", "changed"),
    [
        ({}, {"tool_result_max_tokens": 400}),
        ({"tool_result_max_tokens": 400}, {"tool_result_max_tokens": 0}),
        ({"tool_result_max_tokens": 400}, {"tool_result_max_tokens": 900}),
        ({}, {"keep_results": 1}),
        ({"tool_result_max_tokens": 900}, {"keep_results": 1}),
        ({"keep_results": 0, "tool_result_max_tokens": 900}, {"tool_result_max_tokens": 1000}),
    ],
    ids=str,
)
async def test_a_prediction_matches_a_rerun(store, recorded, changed):
    await run(store, "first", rounds(12), policy=recorded)
    await run(store, "again", rounds(12), policy=recorded | changed)
    report = await what_if(store, Selection(session="first"), **changed)
    assert_close(report.predicted, await store.totals("again"))
    assert report.predicted.estimated_calls > 0 and report.saved_usd != 0


async def test_a_run_that_always_broke_its_cache_would_hit_without_clearing(store):
    await run(store, "first", policy={"keep_results": 0})
    await run(store, "again")
    # No call read from the cache, so the ledger cannot give the rate for that away.
    report = await what_if(store, Selection(session="first"), keep_results="all", price=PRICE)
    assert report.actual.usage.cache_read_tokens == 0
    assert_close(report.predicted, await store.totals("again"))


async def test_a_smaller_window_compacts_with_an_estimated_summary(store):
    await run(store, "first", rounds(14))
    await run(store, "again", rounds(14), window=16_000)
    report = await what_if(store, Selection(session="first"), context_window=16_000)
    rerun = (await store.totals("again")).usage
    assert report.predicted.usage.input_tokens == pytest.approx(rerun.input_tokens, rel=0.1)
    assert report.new_summaries == report.predicted.calls - report.actual.calls > 0
    assert any("never written" in note for note in report.notes)
    summaries = Selection(session="first", purpose="summary")
    only = await what_if(store, summaries, context_window=16_000)
    assert (only.actual.calls, only.predicted.calls) == (0, report.new_summaries)
    assert only.predicted.estimated_calls == report.new_summaries


async def test_the_room_that_was_kept_for_output_is_kept(store):
    await run(store, "first", rounds(14), window=40_000, output=25_000)
    await run(store, "again", rounds(14), window=45_000, output=25_000)
    same = await what_if(store, Selection(session="first"), keep_results=1000)
    assert same.predicted == same.actual
    wider = await what_if(store, Selection(session="first"), context_window=45_000)
    assert_close(wider.predicted, await store.totals("again"))


async def test_a_long_input_does_not_have_every_call_scan_the_old_results(store, monkeypatch):
    session = Session(provider(rounds(40)), tools=[read_log], limits=Limits(None), store=store)
    await session.ask("Why was the shop slow? " * 100)
    scanned, cautious_count = [], cut_planner.cautious_count

    def counting(estimate, text):
        scanned.append(text)
        return cautious_count(estimate, text)

    monkeypatch.setattr(cut_planner, "cautious_count", counting)
    await what_if(store, tool_result_max_tokens=200)
    assert 0 < max(Counter(filter(None, scanned)).values()) < 10


async def test_a_summary_that_is_no_longer_needed_is_saved(store):
    await run(store, "first", rounds(14), window=16_000)
    await run(store, "again", rounds(14), window=16_000, policy={"tool_result_max_tokens": 300})
    report = await what_if(store, Selection(session="first"), tool_result_max_tokens=300)
    assert_close(report.predicted, await store.totals("again"))
    assert report.predicted.calls < report.actual.calls


async def test_a_larger_window_undoes_cuts_but_keeps_the_cap(store):
    await run(store, "first", rounds(2, lines=3000), window=16_000)
    await run(store, "again", rounds(2, lines=3000))
    report = await what_if(store, Selection(session="first"), context_window=1_000_000)
    assert_close(report.predicted, await store.totals("again"))


async def test_a_policy_that_only_prunes_gets_no_summary(store):
    await run(store, "s", rounds(14), window=16_000, policy={"summarise": False})
    report = await what_if(store, context_window=12_000)
    assert report.predicted.calls == report.actual.calls
    assert report.predicted.usage.input_tokens < report.actual.usage.input_tokens


async def test_a_call_that_cannot_fit_is_reported(store):
    await Session(provider(["Yes."]), store=store, id="s").ask("Is this long? " * 2000)
    report = await what_if(store, context_window=2000)
    ((overflow,), (row,)) = report.overflows, await store.calls("s")
    assert (overflow.session, overflow.call, overflow.window) == ("s", row.id, 2000)
    assert report.overflowing_calls == 1 and "cannot fit" in report.notes[-1]


async def test_rewinds_forks_handoffs_and_asked_for_compactions_are_followed(store):
    async def story(id, cap):
        steps = [*rounds(4), *rounds(2), *rounds(3), call("transfer_to_billing"), *rounds(2) * 2]
        model, policy = provider(steps), ContextPolicy(tool_result_max_tokens=cap)
        billing = AgentConfig(model, name="billing", tools=[read_log], context_policy=policy)
        tools = [read_log, handoff(billing)]
        session = Session(
            model, tools=tools, context_policy=policy, labels={"take": id}, store=store, id=id
        )
        await session.ask("One.")
        await session.ask("Two.")
        await session.rewind()
        await session.ask("Three.")
        fork = await session.fork()
        await fork.ask("Four.")
        assert await session.compact()
        await session.ask("Five.")

    await story("first", 500)
    await story("again", 1000)
    report = await what_if(store, Selection(labels={"take": "first"}), tool_result_max_tokens=1000)
    rerun = await reports.total(store, Selection(labels={"take": "again"}))
    assert report.predicted.calls == rerun.calls
    assert report.predicted.usage.input_tokens == pytest.approx(rerun.usage.input_tokens, rel=0.05)


async def test_the_parts_of_a_time_range_add_up(store, minutes_apart):
    minutes_apart(1)
    await run(store, "s")
    middle = (await store.calls("s"))[4].started_at
    early, late, whole = [
        await what_if(store, selection, tool_result_max_tokens=300)
        for selection in (Selection(until=middle), Selection(since=middle), None)
    ]
    assert late.actual.usage == (await reports.total(store, Selection(since=middle))).usage
    assert (early.actual.calls, early.predicted + late.predicted) == (4, whole.predicted)


def inputs_of(rows):
    return [row.usage.input_tokens for row in rows]


async def test_claude_reads_the_last_request_and_writes_the_rest(store):
    await run(store, "s")
    sizes = inputs_of(await store.calls("s"))
    report = await what_if(store, model=CLAUDE)
    usage = report.predicted.usage
    assert sizes[0] < 1024 < sizes[1] and usage.input_tokens == sum(sizes)
    assert usage.cache_read_tokens == pytest.approx(sum(sizes[1:-1]), rel=0.005)
    assert usage.cache_read_tokens + usage.cache_write_tokens == sum(sizes[1:])
    assert report.predicted.cost_usd == Price("3", "15", "0.3", "3.75").cost(usage)
    assert report.predicted.estimated_calls == len(sizes) and "tokenizer" in report.notes[2]


async def test_a_cache_runs_out_between_calls_that_are_far_apart(store, minutes_apart, serve):
    minutes_apart(10)
    await run(store, "s")
    assert (await what_if(store, model=CLAUDE)).predicted.usage.cache_read_tokens == 0
    server = serve([])
    model = open_model(CLAUDE, base_url=server.base_url, prompt_cache="1h")
    predicted = (await what_if(store, model=model)).predicted
    assert predicted.usage.cache_read_tokens > predicted.usage.input_tokens / 2
    assert predicted.cost_usd == Price("3", "15", "0.3", "6").cost(predicted.usage)
    # The recorded model is known to have hit all the same.
    capped = (await what_if(store, tool_result_max_tokens=900)).predicted.usage
    assert capped.cache_read_tokens > capped.input_tokens / 2

    model = open_model(CLAUDE, base_url=server.base_url, prompt_cache=False)
    usage = (await what_if(store, model=model)).predicted.usage
    assert (usage.cache_read_tokens, usage.cache_write_tokens) == (0, 0)
    assert not server.requests and not server.gets


async def test_an_automatic_cache_reads_whole_blocks_and_charges_no_writes(store):
    await run(store, "s")
    usage = (await what_if(store, model="openai:gpt-4o")).predicted.usage
    assert usage.cache_read_tokens % 128 == 0 == usage.cache_write_tokens
    assert usage.cache_read_tokens > usage.input_tokens / 2


async def test_a_cache_with_marks_does_not_look_far_back(store):
    many = Reply(calls=[call("read_log", name=str(n), lines=1) for n in range(12)])
    usages = [Usage(2000, 5), Usage(2600, 5)]
    steps = [Reply(calls=many.calls, usage=usages[0]), Reply("Done.", usage=usages[1])]
    await Session(ScriptedModel(steps), tools=[read_log], store=store).ask("Look. " * 1000)
    assert (await what_if(store, model=CLAUDE)).predicted.usage.cache_read_tokens == 0
    assert (await what_if(store, model="openai:gpt-4o")).predicted.usage.cache_read_tokens == 1920


async def test_a_long_request_pays_the_higher_rate(store):
    steps = [Reply("Yes.", usage=Usage(300_000, 0))]
    await Session(ScriptedModel(steps), store=store).ask("Is it?")
    model = "gemini:gemini-3.1-pro-preview"
    whole = await what_if(store, model=model)
    half = await what_if(store, model=model, token_ratio=0.5)
    assert half.predicted.usage.input_tokens == 150_000
    assert whole.predicted.cost == 4 * half.predicted.cost


async def test_an_unknown_price_is_null_until_it_is_given(store):
    await eventful(store)  # One of its calls was turned away, and so cost nothing.
    report = await what_if(store, model="chat:mine")
    assert (report.predicted.cost, report.saved_usd) == (None, None)
    assert "chat:mine" in report.notes[-1] and "is unknown" in report.notes[-2]
    some = await what_if(store, Selection(model="small"), model="chat:mine", price=Price(1, 2))
    assert some.actual.calls == some.predicted.calls == 2
    assert some.predicted.cost_usd == Price(1, 2).cost(some.actual.usage)
    # A call that had no price has one now, so the two costs cannot be compared.
    priced = await what_if(store, price=Price(1, 2))
    assert priced.predicted.cost_usd == Price(1, 2).cost(priced.actual.usage)
    assert priced.saved_usd is None


async def test_the_cost_of_some_calls_does_not_pass_for_that_of_all(store):
    await run(store, "many")
    lone = Session(provider(["Yes."], price=Price(1, 2), name="rare"), store=store, id="lone")
    await lone.add(*(await store.state("many")).history)
    await lone.ask("Is that all?")  # One row cannot give two rates away.
    report = await what_if(store, tool_result_max_tokens=300)
    assert (report.predicted.cost, report.predicted.unpriced_calls) == (None, 1)


async def test_a_billed_cost_carries_over(store):
    def billed(usage):
        return Decimal(usage.input_tokens + usage.output_tokens) / 1_000_000

    await run(store, "first", price=None, billed=billed)
    await run(store, "again", price=None, billed=billed, policy={"tool_result_max_tokens": 400})
    report = await what_if(store, Selection(session="first"), tool_result_max_tokens=400)
    assert_close(report.predicted, await store.totals("again"))
    assert (report.actual.billed_calls, report.predicted.billed_calls) == (9, 1)


async def test_a_published_price_keeps_the_discount_that_was_billed(store, serve):
    def script(seen):
        usage = Usage(len(str(seen.json)) // 4, 10)
        half = Price("1.25", "5").cost(usage)
        steps = [] if len(seen.json["messages"]) > 1 else [call("read_log", name="a", lines=300)]
        return Reply("Well.", steps, usage=usage, billed_usd=half)

    model = open_model("openrouter:openai/gpt-4o", base_url=serve(script).base_url)
    await Session(model, tools=[read_log], store=store).ask("Go.")
    predicted = (await what_if(store, tool_result_max_tokens=200)).predicted
    assert predicted.cost_usd == Price("1.25", "5").cost(predicted.usage)
    same = await what_if(store, model="openrouter:openai/gpt-4o")
    assert same.predicted == same.actual != predicted


async def test_forgotten_calls_are_repriced_but_not_resized(store):
    await run(store, "s")
    before = await what_if(store, model=CLAUDE)
    await forget(store, "s")
    capped = await what_if(store, tool_result_max_tokens=100)
    assert (capped.predicted, capped.erased_calls) == (capped.actual, 9)
    after = await what_if(store, model=CLAUDE)
    assert after.predicted.cost == pytest.approx(before.predicted.cost, rel=0.01)


async def test_a_store_of_format_1_is_read_and_left_as_it_is(db):
    with restored(1, db):
        pass
    before = db.read_bytes()
    report = await what_if(open_store(db), model=CLAUDE, keep_results=0)
    assert report.actual.usage == (await reports.total(open_store(db))).usage
    assert report.predicted.cost > 0 and db.read_bytes() == before


async def test_postgres_predicts_the_same(pg_url, store, monkeypatch):
    monkeypatch.setattr(report_module, "_SESSIONS_PER_READ", 1)
    predictions = []
    for each in (open_store(pg_url), store):
        for id in ("a", "B"):
            await run(each, id, rounds(2))
        predictions.append(await what_if(each, model=CLAUDE, tool_result_max_tokens=300))
    assert predictions[0] == predictions[1] and predictions[0].sessions == 2


async def test_memory_does_not_grow_with_the_sessions(store, monkeypatch):
    monkeypatch.setattr(report_module, "_SESSIONS_PER_READ", 2)
    for number in range(9):
        await run(store, f"s{number}", rounds(1, lines=1000))
    await what_if(store, keep_results=0)  # This loads whatever is loaded only once.
    kept, read_rows = [], report_module._read_rows

    def measuring(*arguments):
        kept.append(tracemalloc.get_traced_memory()[0])
        return read_rows(*arguments)

    monkeypatch.setattr(report_module, "_read_rows", measuring)
    gc.disable()  # Nothing may wait for the collector either.
    tracemalloc.start()
    try:
        assert (await what_if(store, keep_results=0)).sessions == 9
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept[-1] - kept[2] < 100_000  # Each session has a result of 50 kB.


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"model": "gpt-5"}, "provider:name"),
        ({"model": 5}, "GenerativeModel"),
        ({"keep_results": -1}, "keep_results"),
        ({"tool_result_max_tokens": "9"}, "tool_result_max_tokens"),
        ({"context_window": 0}, "context_window"),
        ({"price": "1,2"}, "must be a Price"),
        ({"model": ScriptedModel([]), "price": PRICE}, "its own price"),
        ({"token_ratio": 1.3}, "give that model"),
        ({"model": CLAUDE, "token_ratio": float("nan")}, "such as 1.3"),
    ],
)
async def test_a_bad_change_is_refused(store, changes, advice):
    with pytest.raises(ConfigError, match=advice):
        await what_if(store, **changes)


@pytest.mark.parametrize(
    "spec",
    [
        "azure:gpt-5",
        "bedrock:us.anthropic.claude-sonnet-4-5-20250929-v1:0",
        "vertex:gemini-2.5-pro",
    ],
)
async def test_a_cloud_model_needs_no_account(store, spec):
    await run(store, "s", rounds(3))
    predicted = (await what_if(store, model=spec)).predicted
    assert predicted.cost > 0 and predicted.usage.cache_read_tokens > 0


async def test_a_mistyped_session_is_an_error_and_an_empty_store_is_not(store):
    assert (await what_if(store, model="local")).predicted == Totals()
    with pytest.raises(UnknownSession):
        await what_if(store, Selection(session="nobody"))


async def test_a_selection_without_calls_says_so(store):
    await run(store, "s", rounds(1))
    (note,) = (await what_if(store, Selection(model="scripted:model"), keep_results=1)).notes
    assert "No call matches" in note and "without its provider" in note


async def test_a_price_that_loses_the_discount_on_cache_reads_says_so(store):
    await run(store, "s", rounds(3))
    assert "no lower rate for cache reads" in (await what_if(store, price=Price(3, 15))).notes[-1]
    assert len((await what_if(store, price=PRICE)).notes) == 1


@pytest.mark.parametrize("report", [what_if, reports.total, partial(reports.explain, session="s")])
async def test_a_path_in_place_of_a_store_is_told_to_open_it(db, report):
    with pytest.raises(ConfigError, match="open_store"):
        await report(str(db))


def test_the_command_agrees_with_usage_and_says_what_it_assumes(db):
    model = provider(rounds(3), name="\x1b[2Jlarge")
    Session(model, tools=[read_log], labels={"team": "a"}, store=db, id="s").ask_sync("Go.")
    Session(provider(["Hello."]), store=db).ask_sync("Hello.")
    chosen = ("--db", db, "--label", "team=a", "--since", "1d", "--provider", "scripted")
    report = command("whatif", *chosen, "--tool-result-max-tokens", 200, "--json").json
    assert report["actual"].items() <= command("usage", *chosen, "--json").json.items()
    costs = [Decimal(report[side]["cost_usd"]) for side in ("actual", "predicted")]
    assert Decimal(report["saved_usd"]) == costs[0] - costs[1] > 0

    text = command("whatif", "--db", db, "--session", "s", "--tool-result-max-tokens", 200).out
    assert f"~{report['predicted']['input_tokens']:,}" in text
    assert "held fixed" in text and "\x1b" not in text

    flags = ("--only-model", "model", "--model", "chat:m", "--keep-results", "all", "--json")
    assert command("whatif", "--db", db, *flags).json["predicted"]["cost_usd"] is None
    priced = command("whatif", "--db", db, *flags, "--price", "0,1,cache_read=0").json
    assert priced["predicted"]["cost_usd"] == "0.00004"
    assert "or all" in command("whatif", "--keep-results", "-1", code=2).err
    assert "cache_read=" in command("whatif", "--price", "1,2,3", code=2).err


async def test_real_conversations_are_predicted_within_5_percent(recorded, store):
    logs = evaluation.read_logs(recorded.parent / "datasets" / "airline-trajectories.jsonl.gz")
    changes = [{"tool_result_max_tokens": 200}, {"keep_results": 1}]
    saved = 0
    for log in logs[::40]:
        for trial in await evaluation.trials(log, store, evaluation.short_pieces, PRICE, changes):
            assert abs(trial.error) < evaluation.SCRIPTED_TARGET
            saved += trial.first.usage.input_tokens - trial.rerun.usage.input_tokens
    assert saved > 10_000
