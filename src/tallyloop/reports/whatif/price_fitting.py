"""Finds the rates at which calls were booked, when they are not the published ones.

A ledger row has its cost but not the price behind it, which may have been the user's own or a
gateway's. Yet a cost is a sum of four counts times four rates, so a few rows give the rates away.
"""

from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

from tallyloop.core.usage import COST_DIGITS, EXACT, CallRow, Price, Usage, to_cost
from tallyloop.reports.whatif.least_squares import solve

# A price explains a row if it comes this close to the row's cost.
_TOLERANCE = 0.01
# This turns a stored cost for each token into US dollars for a million tokens.
_TO_RATE = Fraction(10**6, 10**COST_DIGITS)
_HIGHEST_RATE = 10_000


def priced_by_tokens(rows: Sequence[CallRow]) -> list[CallRow]:
    """Return the rows whose cost is known, and is only that of their tokens."""
    return [
        row for row in rows if row.cost is not None and row.usage.input_tokens and not row.searches
    ]


def explains(cost_of: Callable[[CallRow], Decimal | None], rows: Sequence[CallRow]) -> bool:
    """Say whether a price gives each of these rows about the cost that it was booked at."""
    for row in rows:
        usd, booked = cost_of(row), row.cost or 0
        if usd is None or abs(to_cost(usd) - booked) > booked * _TOLERANCE + 1:
            return False
    return True


def fitted_price(rows: Sequence[CallRow]) -> Price | None:
    """Return the price that fits these rows best, or `None` if they do not determine one.

    A cache rate that no row has used is taken to be the input rate, as `Price` does.
    """
    counts = [_counts(row.usage) for row in rows]
    used = [kind for kind in range(4) if any(each[kind] for each in counts)]
    if 0 not in used:  # No row has uncached input, whose rate a price must have.
        return None
    # These are the normal equations of least squares, with their right-hand sides last.
    columns = [[each[kind] for each in counts] for kind in used]
    costs = [row.cost or 0 for row in rows]
    solution = solve([[_dot(one, other) for other in (*columns, costs)] for one in columns])
    if solution is None or not all(0 <= rate * _TO_RATE < _HIGHEST_RATE for rate in solution):
        return None
    rates = {kind: _decimal(rate * _TO_RATE) for kind, rate in zip(used, solution, strict=True)}
    return Price(rates[0], rates.get(1, 0), rates.get(2), rates.get(3))


def _counts(usage: Usage) -> tuple[int, int, int, int]:
    """Return the counts that have a rate, in the order of the arguments of `Price`."""
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return max(usage.input_tokens - read - written, 0), usage.output_tokens, read, written


def _dot(one: Sequence[int], other: Sequence[int]) -> Fraction:
    return Fraction(sum(left * right for left, right in zip(one, other, strict=True)))


def _decimal(number: Fraction) -> Decimal:
    return EXACT.divide(number.numerator, number.denominator)
