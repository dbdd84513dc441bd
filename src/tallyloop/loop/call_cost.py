"""What a model call has cost: the amount that its reply stated, or else one from its price."""

import asyncio
from collections.abc import Sequence
from decimal import Decimal

from tallyloop.core.defaults import unwrapped
from tallyloop.core.draft import Draft
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.usage import (
    EXACT,
    CallRow,
    Served,
    Usage,
    UsageSource,
    to_cost,
)
from tallyloop.loop.runtime import LOG, Runtime


def closing_cost(
    runtime: Runtime, model: GenerativeModel, usage: Usage, source: UsageSource, draft: Draft
) -> tuple[Decimal | None, bool]:
    """Return what the call cost in US dollars, and whether that is what its reply stated."""
    stated = draft.billed_usd
    if stated is None:
        return _computed_cost(runtime, model, usage, draft), False
    if draft.stop is None and source is UsageSource.ESTIMATE:
        # The call was broken off, so what it stated is only its cost up to some point.
        computed = _computed_cost(runtime, model, usage, draft)
        if computed is not None and computed > stated:
            return computed, False
    return stated, True


def _computed_cost(
    runtime: Runtime, model: GenerativeModel, usage: Usage, draft: Draft
) -> Decimal | None:
    """Return the cost of the call's tokens and searches, or `None` if it is unknown."""
    served = Served(draft.served_model, draft.service_tier, draft.speed)
    cost = _cost_of_usage(model, usage, draft, served)
    if cost is None or not draft.searches:
        return cost
    fee = model.search_fee(max(draft.searches - draft.searches_in_raw_usage, 0), served)
    if fee is not None:
        return EXACT.add(cost, fee)
    if not any(bound.limits.bounds_cost for bound in runtime.bounds()):
        return None
    # A row with no cost would count for nothing, and so the limit would never be reached.
    LOG.warning(
        "The cost of a call to %s leaves out its web searches, whose fee is unknown. Give it "
        "with open_model(..., price=Price(..., searches=...)).",
        spec_of(model),
    )
    return cost


def _cost_of_usage(
    model: GenerativeModel, usage: Usage, draft: Draft, served: Served
) -> Decimal | None:
    # A wrapper may have a `cost` of its own, and pass all else on to the model that it wraps.
    model_class = type(unwrapped(model))
    if hasattr(model_class, "cost") and not hasattr(model_class, "cost_as_served"):
        return model.cost(usage, draft.raw_usage)
    return model.cost_as_served(usage, draft.raw_usage, served)


def cost_of(model: GenerativeModel, usage: Usage) -> int | None:
    """Return the cost of `usage` in the ledger's units, or `None` if the price is unknown."""
    usd = model.cost(usage, None)
    return None if usd is None else to_cost(usd)


async def price_open_call(row: CallRow | None, models: Sequence[GenerativeModel]) -> int | None:
    """Return the cost of a row that a crash left open without one, if `models` has its model.

    The first row of a process opens before the prices are loaded, and so has no cost.
    """
    if row is None or row.cost is not None:
        return None
    for model in models:
        if (model.provider, model.name) == (row.provider, row.model):
            return await asyncio.to_thread(cost_of, model, row.usage)
    return None
