"""What has been spent under each spending cap in its current period.

A cap belongs to a configuration, which a store does not have. But each run records its limits, and
the session index keeps the caps of each session's latest run, so the caps in use can be listed.
"""

from datetime import datetime
from functools import cache, partial

from tallyloop.core.limits import SpendingCap
from tallyloop.core.messages import Value
from tallyloop.core.spending import Allowance
from tallyloop.core.usage import to_cost
from tallyloop.loop.ids import now_ms
from tallyloop.reports.selection import Selection
from tallyloop.store import Store
from tallyloop.store.accounting import spending
from tallyloop.store.indexing import index
from tallyloop.store.sql import Transaction
from tallyloop.store.store import engine_of, read_internal

_LONGEST_PERIOD_MS = 32 * 86_400_000
# Each set of caps with each label that it was used with, and when that last was, oldest first.
_CAPS_IN_USE = (
    "SELECT s.caps, l.name, l.value, max(s.updated_at) "
    "FROM sessions s CROSS JOIN session_labels l "
    "WHERE s.caps IS NOT NULL AND s.updated_at >= ? AND l.session = s.key "
    "GROUP BY 1, 2, 3 ORDER BY 4"
)


class CapUsage(Value, frozen=True):
    """Where one value of a label, such as one customer, stands under one spending cap.

    Attributes:
        cap: The cap, as the session that was last active under it had it.
        value: The value of the cap's label.
        allowed: The cap's amount in 1e-10 USD.
        spent: What the period's calls have cost, as in `Store.balance`.
        reserved: What is set aside for calls in flight.
        until: When the period ends, in UTC.
    """

    cap: SpendingCap
    value: str
    allowed: int
    spent: int
    reserved: int
    until: datetime

    @property
    def left(self) -> int:
        """What is neither spent nor set aside. It is never below zero."""
        return max(self.allowed - self.spent - self.reserved, 0)


async def cap_usage(
    store: Store, selection: Selection | None = None, *, limit: int, offset: int = 0
) -> tuple[int, list[CapUsage]]:
    """List the caps that sessions have run under in each cap's current period.

    Only sessions that are indexed are looked at, so a store of format 1 has none.

    Args:
        store: The store to read.
        selection: Only its labels are used. They leave out the other values of those labels.
        limit: How many to return at most.
        offset: How many to pass over first.

    Returns:
        How many there are, and one page of them, the most nearly used up first.

    Raises:
        StoreError: The store cannot be read.
    """
    labels = selection.labels if selection else {}

    def query(db: Transaction) -> tuple[int, list[CapUsage]]:
        if db.format < index.FIRST_FORMAT:
            return 0, []
        totals_of = cache(partial(spending.period_totals, db))

        def closed_cost(allowance: Allowance) -> int:
            totals = totals_of(allowance.label, allowance.since, allowance.until)
            return totals.get(allowance.value, 0)

        def fullest_first(each: Allowance) -> tuple[float, str, str]:
            fraction = closed_cost(each) / each.cost if each.cost else 1.0
            return -fraction, each.label, each.value

        caps = _caps_in_use(db, labels)
        usages = []
        for allowance in sorted(caps, key=fullest_first)[offset : offset + limit]:
            balance = spending.balance_after(
                db, engine_of(store), allowance, closed_cost(allowance)
            )
            usages.append(
                CapUsage(
                    cap=caps[allowance],
                    value=allowance.value,
                    allowed=allowance.cost,
                    spent=to_cost(balance.spent_usd),
                    reserved=to_cost(balance.reserved_usd),
                    until=balance.until,
                )
            )
        return len(caps), usages

    return await read_internal(store, query)


def _caps_in_use(db: Transaction, labels: dict[str, str]) -> dict[Allowance, SpendingCap]:
    """Return the caps in use. If a value has had several amounts in a period, keep the latest."""
    now = now_ms()
    latest: dict[tuple[str, str, int, int], tuple[Allowance, SpendingCap]] = {}
    for stored, name, value, used_at in db.execute(_CAPS_IN_USE, (now - _LONGEST_PERIOD_MS,)):
        if labels.get(name, value) != value:
            continue
        # If one run has two caps for the same period, it is the lower that binds, so that is last.
        for cap in sorted(index.stored_caps(stored), key=lambda cap: cap.usd, reverse=True):
            allowance = Allowance.of(cap, value, now)
            if cap.label == name and used_at >= allowance.since:
                latest[name, value, allowance.since, allowance.until] = allowance, cap
    return dict(latest.values())
