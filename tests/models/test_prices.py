"""Costs, checked by plain arithmetic on the rates that genai-prices publishes."""

import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random

import genai_prices
import pytest
from support import ask, make_agent, sse, tallyloop_json, typed

from tallyloop import Price, Session, Usage, open_model
from tallyloop.models.billing.prices import PublishedPrice
from tallyloop.models.providers import PROVIDERS
from tallyloop.testing import HttpError, Raw, Reply


def rates(model, provider):
    return genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider).model_price


async def cost_of(serve, spec, step, **options):
    agent = make_agent(serve([step, "done"]).model(spec, **options))
    await ask(agent)
    return agent.events.rows[0].cost_usd


async def test_f06_cached_tokens_are_priced_once_at_their_own_rate(serve):
    rate = rates("gemini-2.5-flash", "google")
    cost = await cost_of(
        serve, "gemini:gemini-2.5-flash", Reply("a", usage=Usage(70_838, 10, 69_905, 0, 4))
    )
    assert (
        cost
        == (933 * rate.input_mtok + 69_905 * rate.cache_read_mtok + 10 * rate.output_mtok) / 10**6
    )


@pytest.mark.parametrize("tokens", [200_000, 200_001])
async def test_a_long_context_takes_its_tier(serve, tokens):
    tiered = rates("claude-sonnet-4-5", "anthropic").input_mtok
    rate = tiered.tiers[0].price if tokens > 200_000 else tiered.base
    assert tiered.base < tiered.tiers[0].price
    assert (
        await cost_of(serve, "anthropic:claude-sonnet-4-5", Reply("a", usage=Usage(tokens, 0)))
        == tokens * rate / 10**6
    )


async def test_a_cache_write_is_priced_by_its_lifetime(serve):
    usage = {
        "input_tokens": 0,
        "output_tokens": 0,
        "cache_creation_input_tokens": 3000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
    }
    step = Raw(sse(typed("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)))
    rate = rates("claude-haiku-4-5", "anthropic")
    expected = (2000 * rate.cache_write_mtok + 1000 * rate.cache_write_1h_mtok) / 10**6
    assert await cost_of(serve, "anthropic:claude-haiku-4-5", step) == expected


def test_costs_equal_the_librarys_own_for_every_listed_model():
    random, priced = Random(0), 0
    for provider in genai_prices.data_snapshot.get_snapshot().providers:
        for model in random.sample(provider.models, min(len(provider.models), 25)):
            tiers = [None, *(v.when.get("service_tier") for v in model.price_variants or ())]
            ours = PublishedPrice(model.id, provider.id, "", random.choice(tiers))
            for tokens in (0, 1, 200_000, 200_001, random.randrange(2_000_000)):
                read, output = random.randint(0, tokens), random.randrange(9000)
                written = random.randint(0, tokens - read)
                hour = random.randint(0, written)
                counts = genai_prices.Usage(
                    input_tokens=tokens,
                    output_tokens=output,
                    cache_read_tokens=read,
                    cache_write_tokens=written,
                    cache_write_1h_tokens=hour,
                )
                try:
                    theirs = genai_prices.calc_price(
                        counts,
                        model.id,
                        provider_id=provider.id,
                        price_context=ours.service_tier and {"service_tier": ours.service_tier},
                    ).total_price
                except (LookupError, ValueError):
                    continue
                raw = {"cache_creation": {"ephemeral_1h_input_tokens": hour}}
                cost = ours.cost(Usage(tokens, output, read, written), raw)
                assert abs(cost - theirs) < Decimal("1e-15"), (provider.id, model.id, counts)
                priced += theirs > 0
    assert priced > 1000


def test_a_price_that_follows_the_time_of_day_changes_on_the_minute(monkeypatch):
    price = PublishedPrice("deepseek-chat", "deepseek", "", None)
    costs = set()
    for minute in range(0, 24 * 60, 30):
        for moment in (minute * 60, minute * 60 - 1):
            now = datetime(2025, 8, 1, tzinfo=UTC) + timedelta(seconds=moment)
            monkeypatch.setattr(time, "time", now.timestamp)
            costs.add(cost := price.cost(Usage(10**6), None))
            theirs = genai_prices.calc_price(
                genai_prices.Usage(input_tokens=10**6),
                "deepseek-chat",
                provider_id="deepseek",
                genai_request_timestamp=now,
            )
            assert cost == theirs.total_price
    assert len(costs) == 2


@pytest.mark.parametrize("spec", ["openai:not-yet-listed", "chat:gpt-4o", "ollama:gpt-oss-20b"])
async def test_an_unknown_price_is_null(serve, spec):
    assert await cost_of(serve, spec, "a") is None


async def test_odd_counts_and_refusals_are_still_priced(serve):
    assert await cost_of(serve, "openai:gpt-5", Reply("a", usage=Usage(235, 90, 373, 5, 99))) > 0
    assert await cost_of(serve, "openai:gpt-5", HttpError(503)) == 0


def test_every_preset_and_a_known_host_find_their_price_list():
    listed = {provider.id for provider in genai_prices.data_snapshot.get_snapshot().providers}
    assert {preset.priced_as for preset in PROVIDERS.values()} - {None} <= listed
    model = open_model("chat:gpt-4o", base_url="https://api.openai.com/v1")  # never called
    assert model.cost(Usage(10**6)) == rates("gpt-4o", "openai").input_mtok


async def test_an_override_wins_and_a_row_keeps_the_cost_that_applied(serve, db):
    provider = serve(lambda _: Reply("a", usage=Usage(10**6, 0)))
    for price in (None, Price("7", "0"), Price("9", "0")):
        session = Session(provider.model("openai:gpt-5", price=price), store=db, id="s")
        await session.ask("go")
    published = rates("gpt-5", "openai").input_mtok
    assert [row.cost_usd for row in await session.calls()] == [published, Decimal(7), Decimal(9)]


def test_the_first_request_leaves_before_prices_load_and_a_crash_there_is_priced_later(serve):
    program = """
import os, sys
from tallyloop import Session
from tallyloop.testing import FakeProvider

with FakeProvider(lambda _: os._exit(7 if "genai_prices" in sys.modules else 0)) as provider:
    Session(provider.model("openai:gpt-5"), id="s").ask_sync("go")
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
    Session(serve(["done"]).model("openai:gpt-5"), id="s").resume_sync()
    rows = tallyloop_json("usage", "--calls")
    assert [(row["status"], Decimal(row["cost_usd"]) > 0) for row in rows] == [
        ("interrupted", True),
        ("ok", True),
    ]


async def test_a_wrapper_with_its_own_cost_prices_the_calls_that_it_passes_on(serve):
    class MarkedUp:
        def __init__(self, model):
            self.model = model

        def __getattr__(self, name):
            return getattr(self.model, name)

        def cost(self, usage, raw_usage=None):
            return Decimal(7)

    model = MarkedUp(serve(["Hi."]).model("openai:gpt-5"))
    assert (await Session(model, store=":memory:").ask("go")).totals.cost_usd == 7
