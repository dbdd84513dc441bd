"""Finds the cost that a host states in a usage object.

A gateway adds the same fields in whichever protocol it is spoken to, so they all share this.
"""

from decimal import Decimal

from tallyloop.core.draft import Draft
from tallyloop.core.usage import EXACT, stated_usd
from tallyloop.models.json_fields import Json

# xAI counts in ticks, of which 10**10 make a US dollar.
_TICKS_FIELD = "cost_in_usd_ticks"
_TICK_DIGITS = 10
# These have US dollars: the first on most gateways, the second on Otari and the third on DeepInfra.
_DOLLAR_FIELDS = ("cost", "cost_usd", "estimated_cost")
_COST_FIELDS = frozenset({_TICKS_FIELD, *_DOLLAR_FIELDS})
# OpenRouter's fee for a call with the customer's own key is 5% of the upstream charge at most.
_MAX_FEE_SHARE = Decimal("0.1")


def report_stated_cost(draft: Draft, usage: Json) -> None:
    """Give the draft the cost that `usage` states, if it states one."""
    if _COST_FIELDS.isdisjoint(usage):
        return
    if "cost" in usage and ("is_byok" in usage or "cost_details" in usage):
        cost = _itemised_cost(usage)
    else:
        cost = _plain_cost(usage)
    draft.report_cost(cost)


def _itemised_cost(usage: Json) -> Decimal | None:
    """Read OpenRouter's form, in which a zero is a real price, that of a free model.

    With the customer's own key ("BYOK"), `cost` is only the gateway's fee, and the provider behind
    it bills the upstream cost separately. Otherwise `cost` already includes the upstream cost.
    """
    cost = stated_usd(usage["cost"])
    if cost is None:
        return None
    details = usage.get("cost_details")
    upstream = None
    if isinstance(details, dict):
        upstream = stated_usd(details.get("upstream_inference_cost"))
    is_own_key = usage.get("is_byok")
    if is_own_key is None:  # Not every reply says, but a fee is far below the upstream cost.
        is_own_key = upstream is not None and cost < EXACT.multiply(upstream, _MAX_FEE_SHARE)
    if is_own_key is not True:
        return cost
    if not upstream:
        return None  # The fee alone would pass for the whole bill.
    return EXACT.add(cost, upstream)


def _plain_cost(usage: Json) -> Decimal | None:
    """Read any other form, in which a zero means that the host has not worked the cost out.

    Azure sends zero ticks for xAI's models, and Perplexity a zero total until its last chunk.
    """
    ticks = usage.get(_TICKS_FIELD)
    if isinstance(ticks, int | float) and not isinstance(ticks, bool) and ticks > 0:
        return EXACT.scaleb(EXACT.create_decimal(ticks), -_TICK_DIGITS)
    for field in _DOLLAR_FIELDS:
        stated = usage.get(field)
        cost = _total_of(stated) if isinstance(stated, dict) else stated_usd(stated)
        if cost:
            return cost
    return None


def _total_of(costs: Json) -> Decimal | None:
    """Read a cost that is an object: Perplexity's has a total, and Venice's has two balances."""
    if costs.get("currency", "USD") not in ("USD", "usd"):
        return None
    if "total_cost" in costs:
        return stated_usd(costs["total_cost"])
    # Venice's DIEM is credit, of which one unit pays for a US dollar of use.
    return EXACT.add(stated_usd(costs.get("usd")) or 0, stated_usd(costs.get("diem")) or 0)
