"""Chooses a model's price for a service tier, a speed and a place.

genai-prices lists many of these as variants of a model's price. Where it lists none, the rule that
the provider has published is applied to the standard price.
"""

import re
from copy import copy
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from tallyloop.core.usage import EXACT

# OpenAI takes either name for this tier, and its replies always have the first.
_OTHER_NAMES = {"priority": "fast", "fast": "priority"}
# These providers bill flex at their batch rates. The keys here and below are ids in genai-prices.
_FLEX_AS_BATCH = ("google", "openai")
# These are a tier's token rates as multiples of the standard ones.
_TIER_FACTORS = {
    ("aws", "flex"): Decimal("0.5"),
    ("aws", "priority"): Decimal("1.75"),
    ("google", "flex"): Decimal("0.5"),
    ("google", "priority"): Decimal("1.8"),
}
# Anthropic's token rates are this much higher for inference that is kept in the United States.
_US_ONLY_FACTOR = Decimal("1.1")
# On Vertex AI, Claude 4.5 and later cost this much more in every location but the global one.
_REGIONAL_FACTOR = Decimal("1.1")
_CLAUDE_FROM_4_5 = re.compile(r"claude-(?!v1|[23]|4-|\w+-4-[01]\b)")
# The Gemini API has since billed these models at their successors' rates, and genai-prices lists
# those. Vertex AI did not follow, so it has the rates of this day.
_LAST_DAY_OF_OWN_RATES = {
    "gemini-2.5-flash": datetime(2026, 11, 30, tzinfo=UTC),
    "gemini-2.5-pro": datetime(2026, 11, 30, tzinfo=UTC),
}


def price_of(
    provider_id: str,
    model: Any,
    moment: datetime,
    service_tier: str | None,
    speed: str | None,
    inference_geo: str | None,
    vertex_location: str | None,
) -> Any:
    """Return the `ModelPrice` that applies. A tier or speed with no known price is standard.

    Args:
        provider_id: The provider's id in genai-prices.
        model: The model's `ModelInfo` there.
        moment: When the call is made.
        service_tier: The tier, such as "flex".
        speed: The speed, such as "fast".
        inference_geo: Where the model runs, in Anthropic's terms.
        vertex_location: The location, if the call is made on Vertex AI.
    """
    if vertex_location:
        moment = min(moment, _LAST_DAY_OF_OWN_RATES.get(model.id, moment))
    context = {"speed": speed} if speed else {}
    variant = _listed_variant(provider_id, model, service_tier) if service_tier else None
    price = model.get_prices(moment, context | (variant or {}))
    if service_tier and variant is None and (provider_id, service_tier) in _TIER_FACTORS:
        price = _with_token_rates_times(price, _TIER_FACTORS[provider_id, service_tier])
    if inference_geo == "us":
        price = _with_token_rates_times(price, _US_ONLY_FACTOR)
    elif vertex_location not in (None, "global") and _CLAUDE_FROM_4_5.match(model.id):
        price = _with_token_rates_times(price, _REGIONAL_FACTOR)
    return price


def _listed_variant(provider_id: str, model: Any, tier: str) -> dict[str, str] | None:
    """Return the condition under which genai-prices lists this tier's price, if it does."""
    candidates = [{"service_tier": tier}]
    if tier in _OTHER_NAMES:
        candidates.append({"service_tier": _OTHER_NAMES[tier]})
    if tier == "batch" or (tier == "flex" and provider_id in _FLEX_AS_BATCH):
        candidates.append({"processing": "batch"})
    listed = [variant.when for variant in model.price_variants or ()]
    return next((candidate for candidate in candidates if candidate in listed), None)


def _with_token_rates_times(price: Any, factor: Decimal) -> Any:
    """Return a copy of `price` with its token rates multiplied. Fees stay as they are."""
    scaled = copy(price)
    for key, rate in vars(price).items():
        if rate is None or not key.endswith("_mtok"):
            continue
        if isinstance(rate, Decimal):
            setattr(scaled, key, EXACT.multiply(rate, factor))
        else:  # This rate rises with the size of the input.
            bands = [replace(band, price=EXACT.multiply(band.price, factor)) for band in rate.tiers]
            setattr(scaled, key, replace(rate, base=EXACT.multiply(rate.base, factor), tiers=bands))
    return scaled
