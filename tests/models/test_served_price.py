"""A call with no stated cost is priced by what served it, and every billed token is counted."""

import inspect
import json
import re
from decimal import Decimal
from random import Random

import pytest
from billing_rig import events, listed, row_of, streamed
from support import sse, typed
from yarl import URL

from tallyloop import Draft, Price, Session, Usage, open_model
from tallyloop.core.usage import Served, to_cost
from tallyloop.models.anthropic import usage as anthropic_usage
from tallyloop.models.billing import separate_counts, stated_cost
from tallyloop.models.billing.prices import published_window
from tallyloop.models.billing.pricing import Pricing
from tallyloop.models.chat import usage as chat_usage
from tallyloop.models.gemini import usage as gemini_usage
from tallyloop.models.wires import WIRES
from tallyloop.testing import Raw

READERS = (anthropic_usage, chat_usage, gemini_usage, separate_counts, stated_cost)
TOKENS = {"input_tokens": 10_000, "output_tokens": 1000}
GEMINI_TOKENS = {"promptTokenCount": 10_000, "candidatesTokenCount": 1000}


def unsent(spec, **options):
    """A model that is only asked for its prices."""
    return open_model(spec, base_url="http://127.0.0.1:1", **options)


@pytest.mark.parametrize("provider", ["openai", "azure"])
@pytest.mark.parametrize(
    ("asked", "served", "factor"),
    [
        ("priority", "default", "1"),
        (None, "priority", "2"),
        ("fast", "priority", "2"),
        ("flex", "flex", "0.5"),
        ("flex", "default", "1"),
        ("flex", None, "0.5"),
        ("priority", "auto", "2"),
        (None, "unheard_of", "1"),
    ],
)
async def test_the_tier_that_served_sets_the_price(serve, provider, asked, served, factor):
    step = streamed("responses", TOKENS, service_tier=served)
    row = await row_of(serve, f"{provider}:gpt-5", step, extra_body={"service_tier": asked})
    assert row.cost_usd == listed("gpt-5", "openai", **TOKENS) * Decimal(factor)
    assert (row.service_tier, row.billed) == (served, False)


async def test_the_last_word_on_the_tier_stands(serve):
    created = typed("response.created", response={"service_tier": "auto", "model": "gpt-5"})
    step = Raw(sse(created, *events("responses", TOKENS, service_tier="flex")))
    row = await row_of(serve, "openai:gpt-5", step)
    assert (row.served_model, row.service_tier) == ("gpt-5", "flex")


async def test_a_tier_that_is_listed_only_as_fast_is_found_as_priority(serve):
    model, step = "gpt-6-astra-healthcare", streamed("responses", TOKENS, service_tier="priority")
    row = await row_of(serve, f"openai:{model}", step)
    assert row.cost_usd == listed(model, "openai", **TOKENS) * 2


@pytest.mark.parametrize(
    ("asked", "served", "factor"),
    [
        ({}, {"speed": "fast"}, "2"),
        ({"speed": "fast"}, {"speed": "standard"}, "1"),
        ({"speed": "fast"}, {}, "2"),
        ({}, {"inference_geo": "us"}, "1.1"),
        ({"inference_geo": "us"}, {"inference_geo": "global"}, "1"),
        ({}, {"speed": "fast", "inference_geo": "us"}, "2.2"),
        ({}, {"service_tier": "batch"}, "0.5"),
    ],
)
async def test_anthropics_speed_and_place_set_the_price(serve, asked, served, factor):
    step = streamed("anthropic", TOKENS | served)
    row = await row_of(serve, "anthropic:claude-opus-5", step, extra_body=asked)
    assert row.cost_usd == listed("claude-opus-5", "anthropic", **TOKENS) * Decimal(factor)
    assert row.speed == served.get("speed")
    model = unsent("anthropic:claude-opus-5", extra_body=asked)
    assert model.cost(row.usage, row.raw_usage) == row.cost_usd


@pytest.mark.parametrize("model", ["gemini-4-argon", "gemini-2.5-pro", "gemini-3.5-flash"])
@pytest.mark.parametrize(
    ("served", "tier", "factor"),
    [
        ({"serviceTier": "flex"}, "flex", "0.5"),
        ({"serviceTier": "priority"}, "priority", "1.8"),
        ({"serviceTier": "standard"}, "standard", "1"),
        ({"trafficType": "ON_DEMAND_FLEX"}, "flex", "0.5"),
        ({"trafficType": "ON_DEMAND_PRIORITY"}, "priority", "1.8"),
        ({"trafficType": "ON_DEMAND"}, "standard", "1"),
        ({"trafficType": "TRAFFIC_TYPE_UNSPECIFIED"}, None, "1.8"),
    ],
)
async def test_geminis_tier_sets_the_price(serve, model, served, tier, factor):
    step = streamed("gemini", GEMINI_TOKENS | served)
    row = await row_of(serve, f"gemini:{model}", step, extra_body={"serviceTier": "priority"})
    assert row.cost_usd == listed(model, "google", **TOKENS) * Decimal(factor)
    assert row.service_tier == tier


@pytest.mark.parametrize(
    ("spec", "served", "priced"),
    [
        ("azure:production", "gpt-5-mini-2025-08-07", "gpt-5-mini"),
        ("azure:gpt-5", "gpt-4o-mini", "gpt-4o-mini"),
        ("azure:gpt-5-mini", "gpt-5", "gpt-5"),
        ("openai:gpt-5", "an-internal-name", "gpt-5"),
        ("openai:gpt-4o-2024-05-13", "gpt-4o", "gpt-4o-2024-05-13"),
    ],
)
async def test_the_model_that_served_sets_the_price(serve, spec, served, priced):
    row = await row_of(serve, spec, streamed("responses", TOKENS, model=served))
    assert (row.cost_usd, row.served_model) == (listed(priced, "openai", **TOKENS), served)
    assert row.model == spec.partition(":")[2]


@pytest.mark.parametrize(
    ("spec", "protocol", "served", "priced"),
    [
        ("azure:gpt-4o", "responses", None, "gpt-5"),
        ("azure:gpt-4o", "responses", "gpt-4o", "gpt-5"),
        ("azure:router", "responses", "gpt-5-mini", "gpt-5-mini"),
        ("chat:alias", "chat", "alias", "gpt-5"),
        ("vllm:alias", "chat", "alias", None),
    ],
)
async def test_an_alias_has_the_price_of_its_base_model(serve, spec, protocol, served, priced):
    row = await row_of(serve, spec, streamed(protocol, TOKENS, model=served), base_model="gpt-5")
    assert row.cost_usd == (priced and listed(priced, "openai", **TOKENS))


def test_a_window_is_found_by_provider_host_or_maker():
    assert published_window("gpt-4o", "openai", "") == 128_000
    assert published_window("gpt-4o", None, "https://api.openai.com/v1") == 128_000
    assert published_window("openai/gpt-4o", None, None) == 128_000
    assert published_window("gpt-4o", None, "http://127.0.0.1:1") is None


@pytest.mark.parametrize("name", [7, ["gpt-4o"], "", "x" * 300, "a\0b", "\ud800"], ids=ascii)
async def test_a_served_name_that_cannot_be_one_is_left_out(serve, name):
    step = streamed("responses", TOKENS, model=name, service_tier=name)
    row = await row_of(serve, "openai:gpt-5", step)
    assert (row.served_model, row.service_tier) == (None, None)
    assert row.cost_usd == listed("gpt-5", "openai", **TOKENS)


async def test_the_users_price_holds_whatever_served(serve):
    step = streamed("responses", TOKENS, model="gpt-4o", service_tier="priority")
    row = await row_of(serve, "openai:gpt-5", step, price=Price(1, 10))
    assert row.cost_usd == Decimal("0.02")


@pytest.mark.parametrize(
    ("spec", "url", "host"),
    [
        ("anthropic:anthropic/claude-haiku-4.5", "https://openrouter.ai/api/v1", "openrouter"),
        ("openai:grok-4.3", "https://api.x.ai/v1", "x-ai"),
        ("openai:gpt-5", "https://gateway.invalid/v1", "openai"),
    ],
)
def test_a_host_has_its_own_prices_in_any_protocol(spec, url, host):
    cost = Pricing(unsent(spec).target, URL(url)).cost(Usage(**TOKENS), None)
    assert cost == listed(spec.partition(":")[2], host, **TOKENS)


@pytest.mark.parametrize(
    ("spec", "asked", "factor"),
    [
        ("openai:gpt-5", {"extra_body": {"service_tier": "priority"}}, "2"),
        ("openai:gpt-5", {"extra_body": {"service_tier": "flex"}}, "1"),
        (
            "anthropic:claude-opus-5",
            {"extra_body": {"speed": "fast", "inference_geo": "us"}},
            "2.2",
        ),
        ("gemini:gemini-2.5-pro", {"extra_body": {"serviceTier": "PRIORITY"}}, "1.8"),
        (
            "gemini:gemini-2.5-pro",
            {"extra_headers": {"X-Vertex-AI-LLM-Shared-Request-Type": "priority"}},
            "1.8",
        ),
    ],
)
def test_a_reservation_covers_the_dearest_way_that_a_request_can_be_served(spec, asked, factor):
    usual = unsent(spec).highest_cost(10_000, 1000)
    assert unsent(spec, **asked).highest_cost(10_000, 1000) == usual * Decimal(factor)


@pytest.mark.parametrize(
    ("spec", "asked"),
    [
        ("anthropic:claude-sonnet-4-5", {"prompt_cache": "1h"}),
        ("anthropic:claude-sonnet-4-5", {"extra_body": {"cache_control": {"ttl": "1h"}}}),
        ("openrouter:anthropic/claude-sonnet-4.5", {"prompt_cache": "1h"}),
    ],
)
def test_a_reservation_covers_a_write_for_an_hour_at_twice_the_input_rate(spec, asked):
    model = unsent(spec, **asked)
    assert model.highest_cost(100_000, 0) == 2 * model.cost(Usage(100_000))


@pytest.mark.parametrize(
    ("name", "dearer"),
    [("gpt-5", {"service_tier": "priority"}), ("gpt-5-mini", {"model": "gpt-5"})],
)
async def test_a_reservation_covers_the_dearest_price_that_has_served(serve, name, dearer):
    steps = [streamed("responses", TOKENS, **dearer), streamed("responses", TOKENS)]
    session = Session(model := serve(steps).model(f"openai:{name}"), store=":memory:")
    await session.ask("one")
    await session.ask("two")
    dear, usual = await session.calls()
    assert model.highest_cost(10_000, 1000) == dear.cost_usd > usual.cost_usd


async def test_a_write_for_12_hours_costs_twice_the_input_rate_and_is_reserved_for(serve):
    details = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 1000}}
    usage = {"input_tokens": 1000, "output_tokens": 0, "input_tokens_details": details}
    row = await row_of(serve, "openai:gpt-6.2-sol", streamed("responses", usage))
    model = unsent("openai:gpt-6.2-sol", extra_body={"prompt_cache_options": {"ttl": "12h"}})
    twice = listed("gpt-6.2-sol", "openai", input_tokens=2000)
    assert (row.cost_usd, model.highest_cost(1000, 0)) == (twice, twice)


def chat(prompt, completion, total=None, *, reasoning=None, **more):
    details = {"reasoning_tokens": reasoning}
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}
    return counts | {"completion_tokens_details": details} | more


READS = {"prompt_tokens_details": {"cached_tokens": 900}}
ANTHROPIC_CACHE = {"cache_read_input_tokens": 900, "cache_creation_input_tokens": 50}


@pytest.mark.parametrize(
    ("reported", "counted"),
    [
        (chat(15, 18, 175), Usage(15, 160, 0, 0, 142)),
        (chat(15, 18, 175, reasoning=0), Usage(15, 160, 0, 0, 142)),
        (chat(15, 18, 175, reasoning=142), Usage(15, 160, 0, 0, 142)),
        (chat(15, 18, reasoning=142), Usage(15, 160, 0, 0, 142)),
        (chat(15, 160, 175, reasoning=142), Usage(15, 160, 0, 0, 142)),
        (chat(15, 18, 35, reasoning=0), Usage(15, 18)),
        (chat(15, None, 33), Usage(15, 18)),
        (chat(None, 18, 33), Usage(15, 18)),
        (chat(15, 18, 20), Usage(15, 18)),
        (chat(15, 18, 933, **READS), Usage(915, 18, 900)),
        (chat(15, 18, **READS), Usage(915, 18, 900)),
        (chat(15, 18, 1075, reasoning=142, **READS), Usage(915, 160, 900, 0, 142)),
        (chat(1000, 18, 1968, **ANTHROPIC_CACHE), Usage(1950, 18, 900, 50)),
        (chat(15, 18, 33, **ANTHROPIC_CACHE), Usage(965, 18, 900, 50)),
        (chat(915, 18, 933, **ANTHROPIC_CACHE, **READS), Usage(965, 18, 900, 50)),
        (chat(965, 18, 983, **ANTHROPIC_CACHE, **READS), Usage(965, 18, 900, 50)),
        (chat(15, 18, 33, reasoning=142, citation_tokens=40), Usage(15, 200, 0, 0, 142)),
    ],
)
async def test_tokens_that_a_chat_host_reports_indirectly_are_counted(serve, reported, counted):
    row = await row_of(serve, "chat:m", streamed("chat", reported))
    assert (row.usage, row.source) == (counted, "provider")


async def test_reasoning_that_only_the_total_shows_is_counted_in_other_protocols(serve):
    responses = streamed("responses", TOKENS | {"total_tokens": 11_500})
    gemini = streamed("gemini", GEMINI_TOKENS | {"totalTokenCount": 11_500})
    for spec, step in (("openai:m", responses), ("gemini:m", gemini)):
        assert (await row_of(serve, spec, step)).usage == Usage(10_000, 1500, 0, 0, 500)


async def test_usage_inside_a_choice_is_read(serve):
    choice = {"delta": {"content": "Hi."}, "finish_reason": "stop", "usage": chat(15, 18)}
    assert (await row_of(serve, "chat:m", Raw(sse({"choices": [choice]})))).usage == Usage(15, 18)


async def test_tokens_both_written_and_read_cost_what_openrouter_billed_for_them(serve):
    details = {"cached_tokens": 2161, "cache_write_tokens": 2161}
    step = streamed("chat", chat(2168, 100, 2268, prompt_tokens_details=details))
    row = await row_of(serve, "openrouter:google/gemini-2.5-flash", step)
    assert (row.cost_usd, row.usage.input_tokens) == (Decimal("0.0004970133"), 2168)


def modalities(**counts):
    return [{"modality": name, "tokenCount": count} for name, count in counts.items()]


@pytest.mark.parametrize(
    ("spec", "protocol", "reported", "separate"),
    [
        (
            "gemini:gemini-3-flash-preview",
            "gemini",
            GEMINI_TOKENS
            | {"promptTokensDetails": modalities(TEXT=4000, AUDIO=6000)}
            | {"cachedContentTokenCount": 3000, "cacheTokensDetails": modalities(AUDIO=3000)},
            {
                "input_audio_tokens": 6000,
                "cache_read_tokens": 3000,
                "cache_audio_read_tokens": 3000,
            },
        ),
        (
            "gemini:gemini-3-pro-image-preview",
            "gemini",
            GEMINI_TOKENS | {"candidatesTokensDetails": modalities(IMAGE=900)},
            {"output_image_tokens": 900},
        ),
        (
            "openai:gpt-audio",
            "responses",
            TOKENS | {"input_tokens_details": {"audio_tokens": 6000}},
            {"input_audio_tokens": 6000},
        ),
        (
            "mistral:voxtral-small-latest",
            "chat",
            chat(10_000, 1000, 11_375, prompt_audio_seconds=30),
            {"audio_seconds": 30, "input_audio_seconds": 30},
        ),
        (
            "anthropic:claude-opus-5",
            "anthropic",
            TOKENS | {"server_tool_use": {"web_search_requests": 3}},
            {"web_searches": 3},
        ),
    ],
)
async def test_what_has_a_rate_of_its_own_is_priced_at_it(
    serve, spec, protocol, reported, separate
):
    provider, _, model = spec.partition(":")
    provider = provider.replace("gemini", "google")
    row = await row_of(serve, spec, streamed(protocol, reported))
    assert row.cost_usd == listed(model, provider, **TOKENS, **separate)
    assert row.cost_usd > listed(model, provider, **TOKENS)


@pytest.mark.parametrize("count", [10_001, 10**30, -1, "many"])
async def test_a_separate_count_that_cannot_be_true_is_passed_over(serve, count):
    step = streamed("responses", TOKENS | {"input_tokens_details": {"audio_tokens": count}})
    row = await row_of(serve, "openai:gpt-audio", step)
    assert row.cost_usd == listed("gpt-audio", "openai", **TOKENS)


def iteration(kind, model=None, output_tokens=200):
    return {"type": kind, "model": model, "input_tokens": 5000, "output_tokens": output_tokens}


HAIKU, OPUS = "claude-haiku-4-5", "claude-opus-5"


@pytest.mark.parametrize(
    ("iterations", "apart_on", "rest_on"),
    [
        ([iteration("message", HAIKU), iteration("message")], None, HAIKU),
        ([iteration("compaction"), iteration("message")], HAIKU, HAIKU),
        ([iteration("message"), iteration("advisor_message", OPUS)], OPUS, HAIKU),
        ([iteration("message", HAIKU), iteration("fallback_message", OPUS)], HAIKU, OPUS),
        ([iteration("message", HAIKU, 0), iteration("fallback_message", OPUS)], None, OPUS),
    ],
)
async def test_each_iteration_is_priced_on_its_own_model(serve, iterations, apart_on, rest_on):
    step = streamed("anthropic", TOKENS | {"iterations": iterations}, model=HAIKU)
    row = await row_of(serve, f"anthropic:{HAIKU}", step)
    usage, cost = Usage(**TOKENS), listed(rest_on, "anthropic", **TOKENS)
    if apart_on:
        usage += Usage(5000, 200)
        cost += listed(apart_on, "anthropic", input_tokens=5000, output_tokens=200)
    assert (row.usage, row.cost_usd, row.served_model) == (usage, cost, rest_on)


def test_a_request_that_was_turned_away_pays_no_fee():
    pricing = Pricing(unsent("chat:sonar").target, URL("https://api.perplexity.ai"))
    assert pricing.cost(Usage(), None) == 0 < pricing.cost(Usage(1), None)


def test_no_usage_object_makes_pricing_fail_or_gives_a_cost_that_cannot_be_stored():
    chance = Random(0)
    words = re.findall(r'"(\w+)"', "".join(map(inspect.getsource, READERS)))
    scalars = [None, True, 0, 3, 700, -1, 2.5, 4 * 10**9, 10**30, 1e300, *words[::7]]

    def anything(depth):
        kind = chance.randrange(4 if depth else 2)
        if kind < 2:
            return chance.choice(scalars[: chance.choice([5, 10, None])])
        if kind == 2:
            return [anything(depth - 1) for _ in range(2)]
        return {word: anything(depth - 1) for word in chance.sample(words, 12)}

    specs = ["openai:gpt-audio", f"anthropic:{OPUS}", "gemini:gemini-2.5-flash", "xai:grok-4.3"]
    for model, protocol in zip(
        map(unsent, specs), ("responses", "anthropic", "gemini", "chat"), strict=True
    ):
        for _ in range(60):
            draft = Draft()
            decoder = WIRES[protocol].decoder(draft, model.target)
            raw = {word: anything(2) for word in chance.sample(words, 60)}
            for event in events(protocol, raw):
                decoder.read_frame((b"", json.dumps(event).encode()))
            usage, _ = draft.usage(10, drained=True)
            served = Served(draft.served_model, draft.service_tier, draft.speed)
            for usd in (
                model.cost_as_served(usage, draft.raw_usage, served),
                draft.billed_usd or 0,
            ):
                assert 0 <= to_cost(usd) < 2**63, raw
