"""`Rates`, which applies one of genai-prices' prices to the token counts of a call.

That package is slow to ask, so its answers are turned into rates that can be applied without it.
"""

from bisect import bisect_left
from collections.abc import Mapping
from decimal import Decimal, localcontext
from typing import Any, NamedTuple

from tallyloop.core.usage import EXACT, Usage
from tallyloop.models.billing.separate_counts import (
    keys_that_count,
    separate_counts,
    written_for_12_hours,
    written_for_an_hour,
)

# The library has these names for the counts. Each cache count is a part of one that comes earlier.
_COUNT_NAMES = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
)
# A model may have a separate rate for each of these counts, under this key of its price.
_RATE_KEYS = {
    "input_audio_tokens": "input_audio_mtok",
    "input_image_tokens": "input_image_mtok",
    "input_video_tokens": "input_video_mtok",
    "cache_audio_read_tokens": "cache_audio_read_mtok",
    "cache_image_read_tokens": "cache_image_read_mtok",
    "cache_video_read_tokens": "cache_video_read_mtok",
    "output_audio_tokens": "output_audio_mtok",
    "output_image_tokens": "output_image_mtok",
    "output_video_tokens": "output_video_mtok",
    "output_reasoning_tokens": "output_reasoning_mtok",
    "output_citation_tokens": "output_citation_mtok",
    "input_audio_seconds": "input_audio_hours",
}
# A count this large is garbage, and its cost could overflow a column of the ledger.
_MAX_SEPARATE_COUNT = 1 << 24


class _BandRates(NamedTuple):
    per_request: Decimal
    per_token: tuple[Decimal, ...]  # These are in the order of `_COUNT_NAMES`.


class Rates:
    """A model's rates, for each of the bands into which its price divides the size of the input.

    Within a band, each count has a fixed rate. So the library is asked once what one more token of
    each kind would cost, and the cost of every later call in that band is a sum of products. Only
    a call with something that has a rate of its own, such as audio, goes to the library again.

    Args:
        model_price: The library's `ModelPrice`.
        library: The `genai_prices` module, which is slow to import and so is imported elsewhere.

    Attributes:
        per_thousand_searches: The fee in US dollars for 1,000 web searches, if one is listed.
    """

    def __init__(self, model_price: Any, library: Any) -> None:
        self._library = library
        self._model_price = model_price
        self.per_thousand_searches: Decimal | None = vars(model_price).get("web_searches_kcount")
        if self.per_thousand_searches is None and vars(model_price).get("requests_kcount"):
            self.per_thousand_searches = Decimal(0)  # Perplexity's fee for a request covers them.
        starts: set[int] = set()
        for rate in vars(model_price).values():
            if isinstance(rate, self._library.types.TieredPrices):
                starts.update(tier.start for tier in rate.tiers)
        self._band_starts = sorted(starts)
        self._by_band: dict[int, _BandRates] = {}
        self._priced_apart = {
            name for name, key in _RATE_KEYS.items() if vars(model_price).get(key) is not None
        }
        self._keys_to_read = keys_that_count(self._priced_apart)

    def cost(self, usage: Usage, raw_usage: Mapping[str, Any]) -> Decimal:
        """Return the cost of one call."""
        input_tokens = usage.input_tokens
        if not input_tokens and not usage.output_tokens:
            return Decimal(0)  # A request that was turned away does not pay a fee either.
        # Some servers report more cached tokens than input.
        read = min(usage.cache_read_tokens, input_tokens)
        written = min(usage.cache_write_tokens, input_tokens - read)
        for_an_hour = min(written_for_an_hour(raw_usage), written) if written else 0
        counts = (input_tokens, usage.output_tokens, read, written, for_an_hour)

        rates = self._rates_for(input_tokens)
        cost = self._cost_with_separate_rates(counts, usage, raw_usage)
        if cost is None:
            cost = rates.per_request
            for rate, count in zip(rates.per_token, counts, strict=True):
                if count:
                    cost = EXACT.fma(rate, count, cost)
        if usage.cache_write_tokens:
            cost = EXACT.add(cost, _unlisted_write_cost(rates, usage, raw_usage))
        return cost

    def _rates_for(self, input_tokens: int) -> _BandRates:
        band = bisect_left(self._band_starts, input_tokens)  # A band applies above its start.
        if band not in self._by_band:
            with localcontext(EXACT):
                self._by_band[band] = self._measure(band)
        return self._by_band[band]

    def _cost_with_separate_rates(
        self, counts: tuple[int, ...], usage: Usage, raw_usage: Mapping[str, Any]
    ) -> Decimal | None:
        """Return the library's own answer if the call used a separate rate, and else `None`."""
        prices_reasoning = "output_reasoning_tokens" in self._priced_apart
        if not prices_reasoning and self._keys_to_read.isdisjoint(raw_usage):
            return None
        reported = separate_counts(raw_usage)
        reported["output_reasoning_tokens"] = min(usage.reasoning_tokens, usage.output_tokens)
        if not any(reported.get(name) for name in self._priced_apart):
            return None
        separate = {name: reported.get(name, 0) for name in self._priced_apart}
        if any(count >= _MAX_SEPARATE_COUNT for count in separate.values()):
            return None
        if "cache_audio_read_tokens" in separate:
            # Not every protocol says how much audio was cached, but what cannot be uncached was.
            uncached = usage.input_tokens - min(usage.cache_read_tokens, usage.input_tokens)
            at_least = separate.get("input_audio_tokens", 0) - uncached
            separate["cache_audio_read_tokens"] = max(separate["cache_audio_read_tokens"], at_least)
        if "input_audio_seconds" in separate:
            separate["audio_seconds"] = separate["input_audio_seconds"]
        try:
            return self._ask_library(dict(zip(_COUNT_NAMES, counts, strict=True)) | separate)
        except ValueError:  # The counts contradict each other, so only the plain ones are priced.
            return None

    def _measure(self, band: int) -> _BandRates:
        """Raise the counts by one, cumulatively, because a part cannot exceed its whole."""
        smallest_input = 1 if band == 0 else self._band_starts[band - 1] + 1
        counts = {"input_tokens": smallest_input}
        base_cost = self._ask_library(counts)
        previous_cost = base_cost
        per_token = []
        for name in _COUNT_NAMES:
            counts[name] = counts.get(name, 0) + 1
            cost = self._ask_library(counts)
            per_token.append(cost - previous_cost)
            previous_cost = cost
        return _BandRates(base_cost - per_token[0] * smallest_input, tuple(per_token))

    def _ask_library(self, counts: dict[str, int]) -> Decimal:
        return Decimal(self._model_price.calc_price(self._library.Usage(**counts))["total_price"])


def _unlisted_write_cost(rates: _BandRates, usage: Usage, raw_usage: Mapping[str, Any]) -> Decimal:
    """Return what two kinds of cache write cost beyond what the library can express."""
    for_12_hours = written_for_12_hours(raw_usage)
    if (
        not for_12_hours
        and usage.cache_read_tokens + usage.cache_write_tokens <= usage.input_tokens
    ):
        return Decimal(0)
    input_rate, _, _, write_premium, _ = rates.per_token
    read = min(usage.cache_read_tokens, usage.input_tokens)
    written = min(usage.cache_write_tokens, usage.input_tokens)
    with localcontext(EXACT):
        # OpenAI's writes for 12 hours cost twice the input rate, in place of the usual premium.
        cost = min(for_12_hours, written) * (input_rate - write_premium)
        uncached = usage.input_tokens - read
        if written > uncached:
            # A gateway wrote a cache for Gemini and read it in the same call, and both are billed.
            # The tokens that fitted beside those read were taken for writes, but are plain input.
            plain = usage.input_tokens - max(read, written)
            cost += (written - uncached) * (input_rate + write_premium) + plain * input_rate
    return cost
