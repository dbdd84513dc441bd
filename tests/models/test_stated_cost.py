"""A cost that a reply states is the cost of its row."""

import json
from contextlib import suppress
from decimal import Decimal

import pytest
from billing_rig import listed, row_of, streamed, unstreamed
from support import SPECS, ask, delta, make_agent, sse
from yarl import URL

from tallyloop import (
    GenerativeModel,
    Limits,
    ModelError,
    Price,
    Session,
    SpendingCap,
    Stop,
    Usage,
    open_store,
)
from tallyloop.core.usage import Served
from tallyloop.models.billing.pricing import Pricing
from tallyloop.testing import Raw, Reply, call

COUNTS = {"prompt_tokens": 1000, "completion_tokens": 100}
TOKENS = {"input_tokens": 1000, "output_tokens": 100}
HOSTS = {"openai": "https://api.openai.com/v1", "azure": "https://a.services.ai.azure.com"}
LIST_PRICE = listed("grok-4.3", "x-ai", **TOKENS)


def upstream(usd):
    return {"cost_details": {"upstream_inference_cost": usd}}


@pytest.mark.parametrize(
    ("stated", "usd"),
    [
        ({"cost": 0.0375}, "0.0375"),
        ({"cost": "0.0375"}, "0.0375"),
        ({"cost": 0.00049701333333}, "0.0004970133"),
        ({"cost": 0.02, "is_byok": False} | upstream(0.02), "0.02"),
        ({"cost": 0.02} | upstream(0.013), "0.02"),
        ({"cost": 0.001, "is_byok": True} | upstream(0.02), "0.021"),
        ({"cost": 0, "is_byok": True} | upstream(0.02), "0.02"),
        ({"cost": 0.001} | upstream(0.02), "0.021"),
        ({"cost": 0, "is_byok": False} | upstream(None), "0"),
        ({"cost_in_usd_ticks": 6_306_001}, "0.0006306001"),
        ({"cost": {"request_cost": 0.005, "total_cost": 0.00507}}, "0.00507"),
        ({"cost": {"usd": 0.002, "diem": 0.001}}, "0.003"),
        ({"estimated_cost": 0.0000268}, "0.0000268"),
        ({"cost_usd": 0.5}, "0.5"),
    ],
)
async def test_each_form_of_a_stated_cost_is_booked(serve, stated, usd):
    row = await row_of(serve, "xai:grok-4.3", streamed("chat", COUNTS | stated))
    assert (row.cost_usd, row.billed) == (Decimal(usd), True)


@pytest.mark.parametrize(
    "stated",
    [
        {"cost": 0},
        {"cost_in_usd_ticks": 0},
        {"cost": {"total_cost": 0}},
        {"cost": {"total_cost": 3, "currency": "CNY"}},
        {"cost": 0.001, "is_byok": True} | upstream(None),
        {"cost": 0.001, "is_byok": True} | upstream(-5),
        *({"cost": bad} for bad in (-1, 1e30, 10**40, True, None, "free", "NaN", "Infinity", [1])),
        *({"cost": bad, "is_byok": False} for bad in (-1, "1e999999999", {}, "\0")),
        *({"cost_in_usd_ticks": bad} for bad in (-1, 10**19, 1e300, "many", True)),
    ],
    ids=str,
)
async def test_a_placeholder_or_garbage_is_no_bill(serve, stated):
    row = await row_of(serve, "xai:grok-4.3", streamed("chat", COUNTS | stated))
    assert (row.cost_usd, row.billed, row.usage) == (LIST_PRICE, False, Usage(1000, 100))


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
async def test_a_cost_that_json_cannot_hold_leaves_a_sound_row(serve, db, number):
    usage = json.dumps({"usage": COUNTS | {"cost": "?"}}).replace('"?"', number)
    step = Raw(sse(delta("stop", content="Hi."), usage))
    session = Session(serve([step]).model("xai:grok-4.3"), store=db)
    await session.ask("go")
    [row] = await session.calls()
    assert not row.billed
    assert 0 < row.cost_usd < 1


async def test_a_bare_zero_from_openrouter_costs_nothing(serve):
    step = streamed("chat", COUNTS | {"cost": 0})
    assert (await row_of(serve, "openrouter:openai/gpt-5", step)).cost == 0


@pytest.mark.parametrize("spec", SPECS.values())
async def test_a_cost_is_read_in_every_protocol_and_wins_over_the_users_price(serve, spec):
    row = await row_of(serve, spec, Reply("Hi.", billed_usd="0.0375"), price=Price(1, 1))
    assert (row.cost_usd, row.billed) == (Decimal("0.0375"), True)


async def test_a_cost_may_come_without_counts_and_later_garbage_does_not_undo_it(serve):
    chunks = [delta("stop", content="Hi."), {"usage": {"cost": 0.25}}, {"usage": {"cost": -1}}]
    row = await row_of(serve, "chat:m", Raw(sse(*chunks)))
    assert (row.cost_usd, row.billed, row.source) == (Decimal("0.25"), True, "estimate")


async def test_a_failed_call_that_states_a_cost_is_charged_it(serve):
    failure = {"error": {"code": 502, "message": "upstream"}, "usage": COUNTS | {"cost": 0.25}}
    row = await row_of(serve, "chat:m", Raw(sse(delta(content="Ha"), failure)))
    assert (row.status, row.cost_usd, row.billed) == ("failed", Decimal("0.25"), True)


@pytest.mark.parametrize(("so_far", "billed"), [("0.00001", False), ("5", True)])
async def test_a_cost_stated_before_a_cut_is_only_the_least_that_the_call_cost(
    serve, so_far, billed
):
    first = delta(content="a") | {"usage": COUNTS | {"cost": so_far}}
    step = Raw(sse(first, delta(content="word " * 20_000)))
    row = await row_of(serve, "chat:m", step, price=(price := Price(1, 10)))
    assert (row.status, row.source, row.billed) == ("failed", "estimate", billed)
    assert row.cost_usd == (Decimal(so_far) if billed else price.cost(row.usage))


@pytest.mark.parametrize(
    "limits", [Limits(max_cost_usd=1), Limits(caps=[SpendingCap("team", usd=1)])]
)
async def test_a_billed_cost_counts_against_budgets_and_caps(serve, db, limits):
    def ping() -> str:
        return "pong"

    provider = serve(lambda _: Reply(calls=[call("ping")], billed_usd="0.5"))
    model = provider.model("openrouter:openrouter/auto", price=Price(1, 1))
    session = Session(model, tools=[ping], store=db, limits=limits, labels={"team": "a"})
    outcome = await session.ask("go")
    assert (outcome.stop, len(provider.requests)) == ("limit", 2)
    assert (outcome.totals.billed_calls, outcome.totals.billed_cost_usd) == (2, 1)
    assert (await open_store(db).balance(SpendingCap("team", usd=1), "a")).spent_usd == 1


class Priced:
    """A model that has only the required members and `cost`."""

    provider, name, bill = "own", "m", None

    async def generate(self, request, draft):
        draft.add_text("Hi.")
        draft.finish(Stop.END_TURN)
        draft.report_usage({"seats": 3}, input_tokens=1, output_tokens=1)
        draft.report_served("m-large", "flex")
        draft.report_cost(self.bill)

    def cost(self, usage, raw_usage=None):
        return Decimal((raw_usage or {}).get("seats", 0))


class PricedSubclass(Priced, GenerativeModel):
    pass


@pytest.mark.parametrize("kind", [Priced, PricedSubclass])
async def test_a_users_own_model_prices_its_calls_or_states_their_cost(db, kind):
    session = Session(model := kind(), store=db)
    await session.ask("one")
    model.bill = Decimal("0.125")
    await session.ask("two")
    assert [(row.cost_usd, row.billed, row.served_model) for row in await session.calls()] == [
        (3, False, "m-large"),
        (Decimal("0.125"), True, "m-large"),
    ]


def recorded_costs():
    """The cost of each line of billed.jsonl. One that the reply states is given as text."""

    def at(model, provider, tokens_in, tokens_out, tier=None, **more):
        context = tier and {"service_tier": tier}
        counts = {"input_tokens": tokens_in, "output_tokens": tokens_out, **more}
        return listed(model, provider, context, **counts)

    return [
        *("0.0003253", "0", "0.0001008", "0.01058775", "0.00256995", "0.0004970133"),
        *("0.0076509169", "0.025265", "0.000112"),
        at("gpt-5", "openai", 53, 469, "flex"),
        at("gpt-5.4", "openai", 13, 5, "priority"),
        at("gpt-4o", "openai", 48, 14),
        at("claude-haiku-4-5", "anthropic", 28, 12),
        at("claude-sonnet-4-6", "anthropic", 4727, 278),
        *("0.0006306", "0.01607085"),
        at("grok-4-1-fast-non-reasoning", "azure", 205, 18, cache_read_tokens=159),
        "0.00507",
        at("gemini-3-flash-preview", "google", 5, 52) / 2,
        at("gemini-3-flash-preview", "google", 13, 1127),
    ]


@pytest.mark.parametrize("form", [streamed, unstreamed])
async def test_every_recorded_bill_gives_its_cost_or_its_tiers_price(recorded, serve, form):
    lines = (recorded.with_name("recorded-more") / "billed.jsonl").read_text("utf-8").splitlines()
    for line, cost in zip(lines, recorded_costs(), strict=True):
        case = json.loads(line)
        protocol, fields = case["protocol"], case["reply"]
        usage = fields.pop("usage", None) or fields.pop("usageMetadata")
        spec = f"{SPECS[protocol].partition(':')[0]}:{case['model']}"
        model = serve([form(protocol, usage, **fields)]).model(spec, extra_body=case["requested"])
        await ask(agent := make_agent(model))
        [row] = agent.events.rows
        usd = row.cost_usd
        if usd is None:  # A `chat:` model has the prices of its host, and here that is a fake.
            pricing = Pricing(model.target, URL(HOSTS[case["provider"]]))
            usd = pricing.cost(row.usage, row.raw_usage, Served(row.served_model, row.service_tier))
        assert (usd, row.billed) == (Decimal(cost), isinstance(cost, str)), line
        assert row.served_model == (fields.get("model") or fields["modelVersion"])


async def test_every_recorded_stream_with_a_cost_in_its_usage_is_billed(recorded, serve):
    billed = 0
    for protocol, spec in SPECS.items():
        for path in sorted((recorded / "streams" / protocol).glob("*.sse")):
            if not path.name.startswith(("openrouter", "xai", "perplexity")):
                continue
            agent = make_agent(serve([Raw([path.read_bytes()]), "done"]).model(spec))
            await agent.append_input("go")
            agent.start_run()
            with suppress(ModelError):
                await agent.step()
            row = agent.events.rows[0]
            usage = row.raw_usage or {}
            stated = usage.get("cost", usage.get("cost_in_usd_ticks", 0) / 1e10 or None)
            if isinstance(stated, dict):
                stated = stated["total_cost"]
            assert row.billed == (stated is not None), path.name
            if row.billed:
                assert float(row.cost_usd) == pytest.approx(stated, abs=1e-10), path.name
                billed += 1
    assert billed >= 15


async def test_venices_cost_beside_the_usage_is_billed(serve):
    chunk = {"usage": COUNTS, "cost": {"diem": 0, "usd": 0.0005813}}
    row = await row_of(serve, "chat:m", Raw(sse(delta("stop", content="Hi."), chunk)))
    assert (row.cost_usd, row.billed) == (Decimal("0.0005813"), True)
