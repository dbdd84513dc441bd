"""Looks up published prices in the genai-prices package.

That package works offline, but it is slow to import, so it is imported in a thread.
"""

import asyncio
import re
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tallyloop import _fork
from tallyloop.core.usage import EXACT, Usage
from tallyloop.models.billing import tiers
from tallyloop.models.billing.rates import Rates

_loaded = threading.Event()


@cache
def _library() -> Any:
    # A child that was forked in the middle of the import would wait for ever for its end.
    with _fork.Uninterrupted():
        import genai_prices

        # The first use loads the data.
        genai_prices.calc_price(genai_prices.Usage(), "gpt-4o", provider_id="openai")
        _loaded.set()
    return genai_prices


def is_loaded() -> bool:
    """Say whether the prices have been loaded, after which looking one up is quick."""
    return _loaded.is_set()


async def load() -> None:
    """Load the prices in a thread, unless that has been done already."""
    if not is_loaded():
        await asyncio.to_thread(_library)


def published_window(model: str, provider_id: str | None, url: str | None) -> int | None:
    """Return the size in tokens of a model's context window, if genai-prices knows it.

    This blocks until the prices are loaded, so await `load` first.

    Args:
        model: The model's name.
        provider_id: The provider's id in genai-prices, or `None` to find the provider by `url`.
        url: The server's address. With neither, the model's maker is found from its name.
    """
    found = _find(model, provider_id, url or "", or_maker=not provider_id and not url)
    if found is None:
        return None
    window: int | None = found[1].context_window
    return window


class PublishedPrice(NamedTuple):
    """Says which published price applies to a call.

    Attributes:
        model: The model's name.
        provider_id: The id in genai-prices of the provider that the model's spec names, if any.
        url: The server's address. If it is a known host's, that host's prices are tried first.
        service_tier: The tier, such as `"flex"`.
        speed: The speed, such as `"fast"`.
        inference_geo: Where the model runs, in Anthropic's terms.
        or_maker: Whether to use the price of the model's maker if neither of those lists it.
        vertex_location: The location, if the call is made on Vertex AI.
    """

    model: str
    provider_id: str | None
    url: str
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    or_maker: bool = False
    vertex_location: str | None = None

    def cost(self, usage: Usage, raw_usage: Mapping[str, Any] | None) -> Decimal | None:
        """Return a call's cost in US dollars at the present price, or `None` if it has none.

        Args:
            usage: The call's token counts.
            raw_usage: The provider's own usage object, for the counts that `usage` lacks.
        """
        try:
            rates = _rates_at(self, int(time.time() // 60))
            return None if rates is None else rates.cost(usage, raw_usage or {})
        except ValueError:  # The price depends on counts that we do not have.
            return None

    def search_fee(self, searches: int) -> Decimal | None:
        """Return the fee in US dollars for so many web searches, or `None` if none is listed."""
        rates = _rates_at(self, int(time.time() // 60))
        if rates is None or rates.per_thousand_searches is None:
            return None
        return EXACT.scaleb(EXACT.multiply(rates.per_thousand_searches, searches), -3)


@lru_cache(maxsize=256)
def _rates_at(price: PublishedPrice, minute: int) -> Rates | None:
    """Return the rates of one minute, counted from the epoch. They may vary by date or by hour."""
    found = _find(price.model, price.provider_id, price.url, or_maker=price.or_maker)
    if found is None:
        return None
    provider, model = found
    moment = datetime.fromtimestamp(minute * 60, UTC)
    model_price = tiers.price_of(
        provider.id,
        model,
        moment,
        price.service_tier,
        price.speed,
        price.inference_geo,
        price.vertex_location,
    )
    return Rates(model_price, _library())


def _find(
    model: str, provider_id: str | None, url: str, *, or_maker: bool
) -> tuple[Any, Any] | None:
    """Return the library's entries for a provider and its model.

    The host comes before the provider, since a host may be spoken to in another's protocol.
    """
    providers = _library().data_snapshot.get_snapshot().providers
    hosts = [provider for provider in providers if url and re.match(provider.api_pattern, url)]
    named = [provider for provider in providers if provider.id == provider_id]
    name = model.removeprefix("models/")  # Gemini's names may come with this prefix.
    candidates = [(provider, name) for provider in (*hosts[:1], *named)]
    if or_maker:
        bare_name = name.rpartition("/")[2].lower()
        for provider in providers:
            if provider.model_match is not None and provider.model_match.is_match(bare_name):
                candidates.append((provider, bare_name))
    for provider, listed_as in candidates:
        found = provider.find_model(listed_as, all_providers=providers)
        if found is not None:
            return provider, found
    return None
