"""`Pricing`, which decides what price applies to the calls of one model."""

import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias

from msgspec.structs import astuple
from yarl import URL

from tallyloop.core.usage import EXACT, Served, Usage, served_name
from tallyloop.models.anthropic.usage import iterations_billed_apart, usage_of
from tallyloop.models.billing import prices
from tallyloop.models.billing.stated_searches import stated_searches
from tallyloop.models.gemini.usage import served_tier
from tallyloop.models.http.secrets import without_credentials
from tallyloop.models.target import Target

_Candidates: TypeAlias = tuple[prices.PublishedPrice, ...]

# Vertex AI is asked for a tier in this header. Every other provider is asked in the body.
_TIER_HEADER = "x-vertex-ai-llm-shared-request-type"
_LOCATION_IN_PATH = re.compile("/locations/([^/]+)")
# What can follow a model's name to choose one form of it: a date, or a variant such as ":free".
_QUALIFIER = re.compile(r":.+|-\d{4}-?\d\d-?\d\d")
# Two prices are compared by what they charge for this call.
_SAMPLE = Usage(input_tokens=1000, output_tokens=1000)


class Pricing:
    """Prices the calls of one model, by the user's price or else by the published one.

    A cost that a reply states needs no price, and the loop books it without asking.

    Args:
        target: The model's provider, name and settings.
        base_url: The server's address.
    """

    def __init__(self, target: Target, base_url: URL) -> None:
        self._target = target
        self._asked = _price_asked_for(target, base_url)
        self._last_served: _Candidates = ()
        self._highest_served = self._asked

    @property
    def is_loaded(self) -> bool:
        """Whether `cost` is quick."""
        return self._asked is None or prices.is_loaded()

    async def load(self) -> None:
        """Load the published prices in a thread, if this model needs them."""
        if self._asked is not None:
            await prices.load()

    def cost(
        self, usage: Usage, raw_usage: Mapping[str, Any] | None, served: Served | None = None
    ) -> Decimal | None:
        """Return a call's cost in US dollars, or `None` if the model has no price.

        It includes the fee for the web searches that `raw_usage` counts, if that fee is known.

        Args:
            usage: The call's token counts.
            raw_usage: The provider's own usage object.
            served: How the call was served. Where it is silent, the request is taken to be met.
                The default is as much of that as `raw_usage` says.
        """
        cost = self._token_cost(usage, raw_usage, served)
        searches = stated_searches(raw_usage)
        if cost is None or not searches:
            return cost
        return EXACT.add(cost, self.search_fee(searches, served) or 0)

    def _token_cost(
        self, usage: Usage, raw_usage: Mapping[str, Any] | None, served: Served | None
    ) -> Decimal | None:
        if self._target.price:
            return self._target.price.cost(usage)
        asked = self._asked
        if asked is None:
            return None
        if served is None:
            if not raw_usage:
                return asked.cost(usage, None)
            served = _served_in(raw_usage)
        raw_usage = raw_usage or {}
        # A bare zero is no bill from an unknown host, but OpenRouter sends one only for no charge.
        if asked.provider_id == "openrouter" and _states_no_charge(raw_usage):
            return Decimal(0)
        geo = served_name(raw_usage.get("inference_geo"))
        candidates = _prices_as_served(asked, self._target.name, served, geo)
        if candidates is not self._last_served:
            self._note_served(candidates)
        iterations = iterations_billed_apart(raw_usage)
        if iterations:
            return _cost_of_iterations(candidates, usage, raw_usage, iterations)
        return _first_cost(candidates, usage, raw_usage)

    def search_fee(self, searches: int, served: Served | None) -> Decimal | None:
        """Return the fee in US dollars for so many web searches, or `None` if it is unknown."""
        if self._target.price:
            return self._target.price.search_fee(searches)
        if self._asked is None:
            return None
        candidates = _prices_as_served(self._asked, self._target.name, served or Served(), None)
        fees = (price.search_fee(searches) for price in candidates)
        return next((fee for fee in fees if fee is not None), None)

    def highest_cost(self, input_tokens: int, output_tokens: int) -> Decimal | None:
        """Return the most that a call of this size can cost, or `None` if its price is unknown.

        Writing the input to the prompt cache can cost more than not caching it, and a request for
        a cheap tier can be served in the standard one. An alias, or an account's default tier, may
        cost more than what was asked for, which only an earlier reply shows. So each is priced.
        """
        uncached = Usage(input_tokens, output_tokens)
        all_written = Usage(input_tokens, output_tokens, cache_write_tokens=input_tokens)
        if self._target.price:
            return max(map(self._target.price.cost, (uncached, all_written)))
        if self._asked is None:
            return None
        possible = [self._asked]
        if self._asked.service_tier:
            possible.append(self._asked._replace(service_tier=None))
        if self._highest_served is not None and self._highest_served is not self._asked:
            possible.append(self._highest_served)
        lifetimes = self._longest_cache_lifetime(input_tokens)
        costs = []
        for price in possible:
            plain, written = price.cost(uncached, None), price.cost(all_written, lifetimes)
            costs += [plain, written]
            if plain and written and written > plain and self._caches_for_an_hour():
                # That costs twice the input rate, which a gateway's price list may leave out.
                costs.append(EXACT.add(plain, price.cost(Usage(input_tokens), None) or 0))
        return max((cost for cost in costs if cost is not None), default=None)

    def _note_served(self, candidates: _Candidates) -> None:
        """Remember the highest price at which a call has been served, for `highest_cost`."""
        self._last_served = candidates
        highest = self._highest_served
        to_beat = (highest.cost(_SAMPLE, None) if highest else None) or 0
        for price in candidates:
            cost = price.cost(_SAMPLE, None)
            if cost is not None:
                if cost > to_beat:
                    self._highest_served = price
                return

    def _caches_for_an_hour(self) -> bool:
        control = self._target.extra_body.get("cache_control")
        if isinstance(control, dict) and control.get("ttl") == "1h":
            return True
        return self._target.prompt_cache == "1h"

    def _longest_cache_lifetime(self, written: int) -> dict[str, Any]:
        """Return a usage object in which `written` tokens are cached for as long as is asked."""
        options = self._target.extra_body.get("prompt_cache_options")
        if isinstance(options, dict) and options.get("ttl") == "12h":
            return {
                "input_tokens_details": {"cache_write_tokens_details": {"ttl_12h_tokens": written}}
            }
        if self._caches_for_an_hour():
            return {"cache_creation": {"ephemeral_1h_input_tokens": written}}
        return {}


def _price_asked_for(target: Target, base_url: URL) -> prices.PublishedPrice | None:
    """Return the published price of a call that is served just as it was asked to be."""
    if target.price:
        return None
    # Any server may be a host with published prices, but never on plain HTTP.
    url = without_credentials(base_url) if base_url.scheme == "https" else ""
    # A gateway's alias has the price of the model that it stands for, but a local server has none.
    may_be_gateway = bool(target.provider.priced_as) or target.provider.name == "chat"
    or_maker = may_be_gateway and target.base_model is not None
    if not target.provider.priced_as and not url and not or_maker:
        return None
    body = target.extra_body
    tier = body.get("service_tier") or body.get("serviceTier") or target.headers.get(_TIER_HEADER)
    if isinstance(tier, Mapping):  # This is Converse's form.
        tier = tier.get("type")
    return prices.PublishedPrice(
        target.known_as,
        target.provider.priced_as,
        url,
        _tier(served_name(tier)),
        served_name(body.get("speed")),
        served_name(body.get("inference_geo")),
        or_maker,
        _vertex_location(target, base_url),
    )


def _vertex_location(target: Target, base_url: URL) -> str | None:
    """Return the location that requests name. A gateway that chooses its own counts as global."""
    if target.provider.cloud != "gcp":
        return None
    if in_url := _LOCATION_IN_PATH.search(base_url.path):
        return in_url[1]
    return target.location or "global"


def _tier(name: str | None) -> str | None:
    """Return a tier's name in lower case, or `None` for "auto", which says nothing of the price."""
    if name is None or name == "auto":
        return None
    return name.lower()


def _served_in(raw_usage: Mapping[str, Any]) -> Served:
    tier = raw_usage.get("service_tier") or served_tier(raw_usage)
    return Served(service_tier=served_name(tier), speed=served_name(raw_usage.get("speed")))


def _states_no_charge(raw_usage: Mapping[str, Any]) -> bool:
    cost = raw_usage.get("cost")
    return cost == 0 and not isinstance(cost, bool) and not raw_usage.get("is_byok")


@lru_cache(maxsize=256)
def _prices_as_served(
    asked: prices.PublishedPrice, name_asked: str, served: Served, inference_geo: str | None
) -> _Candidates:
    """Return the price of the model that served, and then that of the one that was asked for."""
    price = asked._replace(
        service_tier=_tier(served.service_tier) or asked.service_tier,
        speed=served.speed or asked.speed,
        inference_geo=inference_geo or asked.inference_geo,
    )
    if served.model is None or _only_repeats(served.model, name_asked):
        return (price,)
    return price._replace(model=served.model), price


def _only_repeats(served_model: str, name_asked: str) -> bool:
    """Say whether a reply names the model that was asked for, even without its date or variant."""
    if not name_asked.startswith(served_model):
        return False
    rest = name_asked.removeprefix(served_model)
    return not rest or _QUALIFIER.fullmatch(rest) is not None


def _first_cost(
    candidates: _Candidates, usage: Usage, raw_usage: Mapping[str, Any]
) -> Decimal | None:
    """Return the cost at the first of these prices that is listed."""
    for price in candidates:
        cost = price.cost(usage, raw_usage)
        if cost is not None:
            return cost
    return None


def _cost_of_iterations(
    candidates: _Candidates,
    usage: Usage,
    raw_usage: Mapping[str, Any],
    iterations: list[dict[str, Any]],
) -> Decimal | None:
    """Price each iteration on the model that ran it, and the rest of `usage` on the served one."""
    total = Decimal(0)
    rest = astuple(usage)
    for iteration in iterations:
        # Counts that were too large to believe are not in `usage`, and must not be priced.
        counts = tuple(map(min, astuple(usage_of(iteration)), rest))
        rest = tuple(left - count for left, count in zip(rest, counts, strict=True))
        its_prices = candidates
        if model := served_name(iteration.get("model")):
            its_prices = (candidates[0]._replace(model=model), *candidates)
        total = EXACT.add(total, _first_cost(its_prices, Usage(*counts), iteration) or 0)
    cost = _first_cost(candidates, Usage(*rest), raw_usage)
    return None if cost is None else EXACT.add(total, cost)
