"""Estimates what a stored call would have cost with other counts. A row has a cost but no rates."""

from tallyloop.core.usage import CallRow, Price, Usage
from tallyloop.models.billing.prices import PublishedPrice
from tallyloop.models.providers import PROVIDERS

# These are the usual ratios to the price of fresh input.
TYPICAL_RATIOS = Price(input=1, output=5, cache_read="0.1", cache_write="1.25")


def cost_with_usage(row: CallRow, usage: Usage) -> int:
    """Return the row's cost, scaled by how `usage` compares with its own.

    The comparison is at the model's published rates, or at typical ones if it has none. This blocks
    until the published prices are loaded.
    """
    if not row.cost:
        return 0
    priced_as = PROVIDERS[row.provider].priced_as if row.provider in PROVIDERS else None
    published = PublishedPrice(row.served_model or row.model, priced_as, "", or_maker=True)
    actual, other = published.cost(row.usage, None), published.cost(usage, None)
    if not actual or other is None:
        actual, other = TYPICAL_RATIOS.cost(row.usage), TYPICAL_RATIOS.cost(usage)
    return round(row.cost * float(other) / float(actual))
