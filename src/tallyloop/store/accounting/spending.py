"""Spending caps: running totals of the ledger, and money set aside for calls in flight.

The `spending` table has a total for each value of each capped label in each period, so checking a
cap reads one row however long the ledger is. The totals are derived from the ledger when a period
is first asked about, and may be deleted at any time. A marker row, whose value is `_MARKER`, says
that a label's totals for a period exist and are being kept up to date.

The `reservations` table has what each session has set aside for its next or current call. A
call that fits beside their total (see `reserved_totals`) is admitted without reading them. Only one
that does not fit leads to a *review*, which reads them all to find those whose holders are gone.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from tallyloop.core import codec
from tallyloop.core.spending import Allowance, Balance, Shortfall
from tallyloop.core.usage import usd_text
from tallyloop.loop.ids import now_ms
from tallyloop.store.accounting import reserved_totals
from tallyloop.store.engine import Engine
from tallyloop.store.sql import Database, Transaction, from_ms

# No label can have this value, since labels are printable.
_MARKER = "\n"
# How long an open call keeps its whole reservation, if its writer is gone but may be alive.
_KEPT_FOR_MS = 10 * 60 * 1000
# A review of many reservations is reused for a time that grows with their number, so reviews take
# a small and fixed share of the store's time, however many calls are in flight or waiting.
_FEWEST_FOR_REUSE = 32
_REUSE_SECONDS_PER_RESERVATION = 0.001
_LONGEST_REUSE_SECONDS = 10.0

# Adds a cost to a value's total in each period that has a marker row and contains the call.
_ADD_TO_TOTALS = (
    "INSERT INTO spending (label, value, until, since, cost) "
    "SELECT label, ?, until, since, ? FROM spending "
    "WHERE label = ? AND value = ? AND until > ? AND since <= ? ORDER BY until, since "
    "ON CONFLICT (label, value, until, since) DO UPDATE SET cost = spending.cost + excluded.cost"
)
_OTHERS_RESERVATIONS = (
    "SELECT r.session, s.id, r.cost, {holder}, s.holder, "
    "r.lease, s.lease = r.lease, l.started_at, l.cost "
    "FROM reservations r JOIN sessions s ON s.key = r.session "
    "LEFT JOIN ledger l ON l.id = r.call AND l.status = 'open' "
    "WHERE r.label = ? AND r.value = ? AND r.session != ?"
)
_OWN_RESERVATION = "SELECT cost FROM reservations WHERE session = ? AND label = ? AND value = ?"
_DROP_UNUSED = (
    "DELETE FROM reservations WHERE session = ? AND lease = ? AND NOT EXISTS "
    "(SELECT 1 FROM ledger WHERE id = reservations.call AND status = 'open')"
)
_SHRINK = "UPDATE reservations SET cost = ? WHERE session = ? AND lease = ?"
# Those who add to the totals share this lock. One who derives them from the ledger has it alone.
_TOTALS_LOCK = "spending"


class _Reservation(NamedTuple):
    """A row of `_OTHERS_RESERVATIONS`. The last two are `None` unless its call's row is open."""

    session_key: int
    session_id: str
    cost: int
    holder: str | None  # This is `None` once its lease has expired.
    last_holder: str | None
    lease: str
    is_current_lease: bool
    opened_at: int | None
    estimate: int | None

    def is_running(self, engine: Engine) -> bool:
        return bool(self.is_current_lease) and engine.is_held(self.holder, self.lease)

    def was_sent_within(self, allowance: Allowance) -> bool:
        return self.opened_at is not None and allowance.since <= self.opened_at < allowance.until

    def cost_if_not_running(self, engine: Engine, allowance: Allowance) -> int:
        """Return what to count for an open row whose session is not running.

        Recovery will close a dead writer's row at its estimate. But a writer that was only cut off,
        or could not save, may come back with the real cost, so its room is kept for a while.
        """
        if self.estimate is None or self.opened_at is None:
            return self.cost
        is_dead = self.is_current_lease and engine.is_known_dead(self.last_holder)
        age_ms = min(now_ms(), allowance.until) - self.opened_at
        return self.estimate if is_dead or age_ms > _KEPT_FOR_MS else self.cost


class _Review(NamedTuple):
    """What was found by reading every other session's reservation under one allowance."""

    running: int  # This is set aside by sessions that are running.
    spent: int  # This is the cost of closed calls, and of those that a crash left open.
    uncounted: int  # This is set aside for calls that a crash left open in another period.
    reusable_until: float  # This is a reading of `time.monotonic`.


# A label, its value, and the start and end of a period.
_Scope: TypeAlias = tuple[str, str, int, int]
_recent_reviews: WeakKeyDictionary[Engine, dict[_Scope, _Review]] = WeakKeyDictionary()


def reserve(
    db: Transaction,
    engine: Engine,
    session_key: int,
    lease: str,
    call: str,
    cost: int,
    allowances: Sequence[Allowance],
) -> Shortfall | None:
    """Set `cost` aside under every allowance, or return the first that has no room for it."""
    # Several allowances, for different periods, may cap the same value of a label.
    capped = dict.fromkeys((allowance.label, allowance.value) for allowance in allowances)
    db.lock(*(f"{label}\n{value}" for label, value in capped))
    for allowance in allowances:
        if shortfall := _shortfall(db, engine, allowance, session_key, cost):
            # Two sessions that each kept an unused reservation could wait for each other for ever.
            drop_unused(db, session_key, lease)
            return shortfall
    db.execute("DELETE FROM reservations WHERE session = ?", (session_key,))
    for label, value in capped:
        db.execute(
            "INSERT INTO reservations (session, label, value, lease, call, cost) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            (session_key, label, value, lease, call, cost),
        )
    return None


def _shortfall(
    db: Transaction, engine: Engine, allowance: Allowance, session_key: int, cost: int
) -> Shortfall | None:
    """Return why `cost` does not fit beside what other sessions have set aside, if it does not."""
    label, value = allowance.label, allowance.value
    # In this order, a call that closes meanwhile is counted twice rather than not at all.
    reserved = reserved_totals.read(db, label, value)
    closed = _cost_of_closed_calls(db, allowance)
    excess = closed + reserved + cost - allowance.cost
    if excess <= 0:
        return None  # It fits even if every holder is alive, so there is no need to ask which are.

    # A recent review may keep a call waiting. Only a new one may let it in, or refuse it for the
    # sake of calls that a crash left open, which may since have been closed for less.
    if recent := _recent_review(engine, allowance):
        if closed + cost > allowance.cost:
            return Shortfall(allowance, closed, passing=False)
        spent = max(closed, recent.spent)
        own = db.execute(_OWN_RESERVATION, (session_key, label, value)).fetchone()
        # The running total includes these two, though neither is in this call's way.
        not_in_the_way = recent.uncounted + (own[0] if own else 0)
        if excess > not_in_the_way and spent + cost <= allowance.cost:
            return Shortfall(allowance, spent, passing=True)

    review = _review(db, engine, allowance, session_key)
    _remember(engine, allowance, review)
    reserved_totals.recount(db, label, value)
    if review.spent + review.running + cost > allowance.cost:
        return Shortfall(allowance, review.spent, passing=review.spent + cost <= allowance.cost)
    return None


def _scope_of(allowance: Allowance) -> _Scope:
    return allowance.label, allowance.value, allowance.since, allowance.until


def _recent_review(engine: Engine, allowance: Allowance) -> _Review | None:
    review = _recent_reviews.get(engine, {}).get(_scope_of(allowance))
    return review if review and time.monotonic() < review.reusable_until else None


def _remember(engine: Engine, allowance: Allowance, review: _Review) -> None:
    """Keep the reviews that may still be reused. If two threads race, one is merely lost."""
    reviews = {**_recent_reviews.get(engine, {}), _scope_of(allowance): review}
    now = time.monotonic()
    _recent_reviews[engine] = {
        scope: each for scope, each in reviews.items() if now < each.reusable_until
    }


def drop_unused(db: Transaction, session_key: int, lease: str) -> bool:
    """Delete a lease's reservation unless its call's row is open, and say whether there was one."""
    return db.execute(_DROP_UNUSED, (session_key, lease)).rowcount > 0


def balance(db: Database, engine: Engine, allowance: Allowance) -> Balance:
    """Return what is spent, set aside and left under an allowance. This writes nothing."""
    totals = _stored_totals(db, allowance)
    if _MARKER not in totals:
        totals = _ledger_totals(db, allowance.label, allowance.since, allowance.until)
    return balance_after(db, engine, allowance, int(totals.get(allowance.value, 0)))


def period_totals(db: Database, label: str, since: int, until: int) -> dict[str, int]:
    """Return the cost of a period's closed calls, by the value of a label. This writes nothing."""
    query = "SELECT value, cost FROM spending WHERE label = ? AND until = ? AND since = ?"
    totals = dict(db.execute(query, (label, until, since)).fetchall())
    return totals if _MARKER in totals else _ledger_totals(db, label, since, until)


def balance_after(db: Database, engine: Engine, allowance: Allowance, closed_cost: int) -> Balance:
    """Return the balance of an allowance whose closed calls are known to have cost this much."""
    spent, reserved = closed_cost, 0
    for each in _reservations(db, allowance, except_session=0):
        if each.is_running(engine):
            reserved += each.cost
        elif each.was_sent_within(allowance):
            spent += each.cost_if_not_running(engine, allowance)
    left = max(allowance.cost - spent - reserved, 0)
    since, until = from_ms(allowance.since), from_ms(allowance.until)
    return Balance(_usd(spent), _usd(reserved), _usd(left), since, until)


def _usd(cost: int) -> Decimal:
    """Return a cost in dollars with no trailing zeros, or Python would print zero as "0E-10"."""
    return Decimal(usd_text(cost) or 0)


def settle(
    db: Transaction,
    session_key: int,
    call: str,
    labels: Mapping[str, str],
    started_at: int,
    cost: int,
) -> None:
    """Replace a call's reservation with what it really cost, now that its row has closed."""
    db.execute("DELETE FROM reservations WHERE session = ? AND call = ?", (session_key, call))
    if cost and labels:
        db.lock(_TOTALS_LOCK, shared=True)
        # Every writer updates the totals in the same order, which rules out a deadlock.
        for label, value in sorted(labels.items()):
            db.execute(_ADD_TO_TOTALS, (value, cost, label, _MARKER, started_at, started_at))


def _review(db: Transaction, engine: Engine, allowance: Allowance, session_key: int) -> _Review:
    """Read other sessions' reservations, and give back what dead writers' calls do not need."""
    running = orphaned = uncounted = 0
    reservations = _reservations(db, allowance, except_session=session_key)
    for each in reservations:
        if each.is_running(engine):
            running += each.cost
            continue
        cost = each.cost_if_not_running(engine, allowance)
        if each.opened_at is None or cost != each.cost:
            # Its holder may only seem dead, and must not wake up and spend what we give away.
            engine.revoke(db, each.session_id, each.lease)
        if each.opened_at is None and not drop_unused(db, each.session_key, each.lease):
            # It opened its row just now. Counting it as running makes the caller ask again.
            running += each.cost
        if cost != each.cost:
            db.execute(_SHRINK, (cost, each.session_key, each.lease))
        if each.was_sent_within(allowance):
            orphaned += cost
        elif each.opened_at is not None:
            uncounted += cost
    spent = _cost_of_closed_calls(db, allowance) + orphaned
    seconds = 0.0
    if len(reservations) >= _FEWEST_FOR_REUSE:
        seconds = min(len(reservations) * _REUSE_SECONDS_PER_RESERVATION, _LONGEST_REUSE_SECONDS)
    return _Review(running, spent, uncounted, reusable_until=time.monotonic() + seconds)


def _reservations(db: Database, allowance: Allowance, except_session: int) -> list[_Reservation]:
    query = _OTHERS_RESERVATIONS.format(holder=db.live_holder)
    rows = db.execute(query, (allowance.label, allowance.value, except_session)).fetchall()
    return [_Reservation(*row) for row in rows]


def _cost_of_closed_calls(db: Transaction, allowance: Allowance) -> int:
    totals = _stored_totals(db, allowance)
    if _MARKER not in totals:
        db.lock(_TOTALS_LOCK)
        # Another process may have derived them while we waited for the lock.
        totals = _stored_totals(db, allowance)
        if _MARKER not in totals:
            totals = _derive_totals(db, allowance.label, allowance.since, allowance.until)
    return int(totals.get(allowance.value, 0))


def _stored_totals(db: Database, allowance: Allowance) -> dict[str, int]:
    """Return the period's marker and the total of the allowance's value, where they exist."""
    rows = db.execute(
        "SELECT value, cost FROM spending "
        "WHERE label = ? AND value IN (?, ?) AND until = ? AND since = ?",
        (allowance.label, _MARKER, allowance.value, allowance.until, allowance.since),
    )
    return dict(rows.fetchall())


def _ledger_totals(db: Database, label: str, since: int, until: int) -> dict[str, int]:
    """Return a period's total for every value of a label, from one pass over the ledger."""
    totals = Counter({_MARKER: 0})
    for labels, cost in db.execute(
        "SELECT labels, sum(cost) FROM ledger WHERE started_at >= ? AND started_at < ? "
        "AND status != 'open' AND cost > 0 GROUP BY labels",
        (since, until),
    ):
        value = codec.loads(labels.encode(), codec.ANY).get(label)
        if value is not None:
            totals[value] += cost
    return totals


def _derive_totals(db: Transaction, label: str, since: int, until: int) -> dict[str, int]:
    """Store a period's totals for a label, and return them."""
    totals = _ledger_totals(db, label, since, until)
    # This also clears away the periods that are long over.
    db.execute(
        "DELETE FROM spending WHERE label = ? AND (until < ? OR (until = ? AND since = ?))",
        (label, since, until, since),
    )
    db.executemany(
        "INSERT INTO spending (label, value, until, since, cost) VALUES (?, ?, ?, ?, ?)",
        [(label, value, until, since, cost) for value, cost in totals.items()],
    )
    return totals
