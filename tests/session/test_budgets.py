from datetime import UTC, datetime
from decimal import Decimal

import oracles
import pytest
from store_rig import check_fifty_sessions_share_one_cap
from support import SPECS, Events, counting, drop, echo, hang, make_agent

from tallyloop import (
    ConfigError,
    Limits,
    Price,
    Session,
    SpendingCap,
    Totals,
    TurnFinished,
    Usage,
    audit,
    open_model,
    subagent,
    tool,
)
from tallyloop.loop import budget, journal
from tallyloop.testing import Reply, ScriptedModel, call

PRICE = Price(input=10, output=50)


def greedy(request):
    """Counts input at the edge of the margin, and writes all that it may."""
    output = min(request.max_output_tokens, 400)
    return Reply(calls=[call("echo")], usage=Usage(request.estimated_input_tokens * 6 // 5, output))


def tokens(usage):
    return usage.input_tokens + usage.output_tokens


@pytest.mark.parametrize("most", [0, 300, 1000, 4321, 20_000])
async def test_e7_b1_a_run_stops_before_it_overspends_and_goes_on_with_more(db, most):
    def run(**settings):
        return Session(ScriptedModel(greedy), tools=[echo], store=db, id="s", **settings)

    events = Events()
    outcome = await run(limits=Limits(max_tokens=most), sink=events).ask("go")
    assert (outcome.stop, events.of(TurnFinished)[0].outcome) == ("limit", outcome)
    assert f"max_tokens is {most:,}" in outcome.limit
    assert most - 1500 < tokens(outcome.usage) <= most
    assert await run().resume() == outcome

    more = await (later := run(limits=Limits(max_tokens=most + 3000))).resume()
    assert most < tokens(more.usage) <= most + 3000
    assert len({row.run for row in await later.calls()}) == 1
    assert not (await audit(db)).findings


@pytest.mark.parametrize("most", ["0.01", 0.05, Decimal("0.3")])
async def test_b1_a_cost_limit_holds_exactly(most):
    agent = make_agent(ScriptedModel(greedy, price=PRICE), limits=Limits(max_cost_usd=most))
    outcome = await agent.ask("go")
    assert 0 < outcome.totals.cost_usd <= Decimal(str(most)) and "max_cost_usd" in outcome.limit


async def test_summaries_are_within_the_budget(db):
    def script(request):
        usage = Usage(request.estimated_input_tokens, 10)
        if not request.tools:
            return Reply("A summary.", usage=usage)
        return Reply(calls=[call("echo", text="word " * 300)], usage=usage)

    for most in range(14_000, 24_000, 2000):
        model = ScriptedModel(script, context_window=4000)
        run = Session(model, tools=[echo], store=db, limits=Limits(max_tokens=most))
        assert tokens((await run.ask("go")).usage) <= most
    assert "summary" in {row.purpose for row in await run.calls()}


async def test_a_summary_counts_towards_a_cap_before_the_next_call_is_admitted(db):
    def script(request):
        usage = Usage(request.estimated_input_tokens, 10)
        if not request.tools:
            return Reply("A summary.", usage=usage)
        return Reply(calls=[call("echo", text="word " * 300)], usage=usage)

    async def rows_under(usd):
        model = ScriptedModel(script, context_window=4000, price=PRICE)
        model.max_output_tokens = 10
        limits = Limits(max_rounds=8, caps=[SpendingCap("customer", usd=usd)])
        run = Session(model, tools=[echo], store=db, limits=limits, labels={"customer": str(usd)})
        await run.ask("go")
        return await run.calls()

    rows = await rows_under(100)
    after_summary = [row.purpose for row in rows].index("summary") + 1
    # This leaves room for the summary or for the call after it, but not quite for both.
    usd = Totals.of(rows[: after_summary + 1]).cost_usd - Decimal("0.0001")
    rows = await rows_under(usd)
    assert rows[-1].purpose == "summary" and Totals.of(rows).cost_usd <= usd


@pytest.mark.parametrize("protocol", SPECS)
async def test_the_output_cap_is_sent_but_the_users_own_is_never_lowered(db, serve, protocol):
    fake, limits = serve(lambda seen: "hi"), Limits(max_tokens=500)
    async with fake.model(SPECS[protocol], context_window=100_000) as model:
        await Session(model, store=db, limits=limits).ask("go")
    body = fake.requests[0].json
    settings = body | body.get("generationConfig", {}) | body.get("inferenceConfig", {})
    (cap,) = [value for name, value in settings.items() if "max" in name]
    assert 480 < cap < 500
    oracles.validate(protocol, fake.requests[0].body)

    async with fake.model(SPECS[protocol], context_window=100_000, max_output_tokens=500) as model:
        run = Session(model, store=db, limits=limits)
        assert (await run.ask("go")).stop == "limit"
    assert len(fake.requests) == 1 and await run.calls() == []


def test_the_highest_cost_allows_for_writing_the_cache():
    def highest(**options):
        url = "http://127.0.0.1:1/v1"
        model = open_model("anthropic:claude-sonnet-4-5", base_url=url, **options)
        return model.highest_cost(1000, 0) / model.cost(Usage(1000))

    assert (highest(), highest(prompt_cache="1h")) == (Decimal("1.25"), 2)


async def test_a_cost_limit_needs_every_price_before_anything_is_stored(db):
    priced, unpriced = ScriptedModel(["hi"], price=PRICE), ScriptedModel([], name="mystery")
    run = Session(priced, fallback=unpriced, store=db, limits=Limits(max_cost_usd=1))
    with pytest.raises(ConfigError, match="price of scripted:mystery is unknown"):
        await run.ask("go")
    assert not run.history and not priced.requests

    child = subagent(unpriced, name="helper", description="Helps.")
    parent = ScriptedModel([call("helper", task="x"), "done"], price=PRICE)
    await (run := Session(parent, tools=[child], store=db, limits=Limits(max_cost_usd=1))).ask("go")
    assert "price of scripted:mystery" in run.history[2].text and not unpriced.requests


async def test_e7_time_paused_or_crashed_is_not_the_runs(db, monkeypatch):
    clock, started = [1_800_000_000_000], []
    for module in (budget, journal):
        monkeypatch.setattr(module, "now_ms", lambda: clock[0])

    async def work():
        clock[0] += 4000

    async def stick():
        started.append(1)
        await hang()

    script = [call("work"), call("pay"), call("stick"), *[call("work")] * 5]
    tools = [work, stick, tool(approval=True)(counting([], "pay"))]
    run = Session(ScriptedModel(script), tools=tools, store=db, limits=Limits(max_seconds=10))
    await run.ask("go")
    clock[0] += 86_400_000
    await run.approve()
    clock[0] += 86_400_000
    await drop(run.resume(), lambda: started)
    clock[0] += 86_400_000
    outcome = await run.resume()
    assert outcome.limit == "it has run for 12.0 s, and max_seconds is 10"


def capped(db, customer, usd="0.1", script=greedy, tools=(echo,)):
    limits = Limits(caps=[SpendingCap("customer", usd, per="month")])
    model = ScriptedModel(script, price=PRICE)
    return Session(model, tools=tools, store=db, limits=limits, labels={"customer": customer})


async def test_a_cap_covers_a_customers_sessions_and_subagents_and_no_other_customer(db):
    child = subagent(ScriptedModel(greedy, price=PRICE), name="h", description="H.", tools=[echo])
    first = await capped(db, "a", script=[call("h", task="x")], tools=[child]).ask("go")
    second = await capped(db, "a").ask("go")
    other = await capped(db, "b").ask("go")
    assert "the spending cap for customer 'a' is $0.1" in second.limit and not second.totals.calls
    for outcome in (first, other):
        assert Decimal("0.09") < outcome.totals.cost_usd <= Decimal("0.1")


def test_b2_fifty_sessions_in_three_processes_stay_within_one_cap(db, serve):
    check_fifty_sessions_share_one_cap(db, serve)


@pytest.mark.parametrize(
    ("per", "tz", "moment", "since", "until"),
    [
        ("day", "Europe/Paris", "2026-03-29T21:59", "2026-03-28T23:00", "2026-03-29T22:00"),
        ("day", "America/Santiago", "2026-09-06T12:00", "2026-09-06T04:00", "2026-09-07T03:00"),
        ("month", "Asia/Kolkata", "2026-12-31T18:30", "2026-12-31T18:30", "2027-01-31T18:30"),
        ("month", "UTC", "2028-02-29T23:59", "2028-02-01T00:00", "2028-03-01T00:00"),
    ],
)
def test_a_caps_period_is_the_calendars(per, tz, moment, since, until):
    def ms(text):
        return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)

    assert SpendingCap("customer", 1, per, tz).period(ms(moment)) == (ms(since), ms(until))


async def test_limits_that_cannot_be_kept_are_refused(db):
    for wrong in ({"max_tokens": -1}, {"max_cost_usd": "$5"}, {"max_cost_usd": float("nan")}):
        with pytest.raises(ConfigError, match=next(iter(wrong))):
            Limits(**wrong)
    with pytest.raises(ConfigError, match="no time zone"):
        SpendingCap("customer", 1, tz="../x")
    limits, model = Limits(caps=[SpendingCap("customer", 1)]), ScriptedModel([], price=PRICE)
    with pytest.raises(ConfigError, match="labels={'customer'"):
        await Session(model, store=db, limits=limits).ask("go")
    with pytest.raises(ConfigError, match="needs a store"):
        await make_agent(model, limits=limits, labels={"customer": "7"}).ask("go")
