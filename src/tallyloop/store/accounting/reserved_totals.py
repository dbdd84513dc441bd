"""The running total of what is reserved under each value of a label.

It lets a spending cap admit a call without reading the reservations of the calls in flight.
Triggers on the `reservations` table keep it, so it stays right whichever release writes there. It
is stored in rows of the `spending` table whose period never ends, which no release clears away.

The *main row* has `since = 0`. On PostgreSQL, only a transaction that has the value's lock writes
it. Calls end without that lock, and could deadlock if they waited for each other's main rows. So a
transaction that gives money back writes a *refund row* of its own, with its id as `since`.

Any of these rows may be deleted. Without its main row a total is counted anew, and without a refund
row it is too high, which is put right before any call is refused for good.

Every function here needs the value's lock.
"""

from tallyloop.store.schema import NEVER
from tallyloop.store.sql import Transaction

_MAIN_ROW = 0
_MOST_REFUND_ROWS = 8

_ITS_ROWS = f"spending WHERE label = ? AND value = ? AND until = {NEVER}"
_ADD_TO_MAIN_ROW = (
    f"INSERT INTO spending (label, value, until, since, cost) VALUES (?, ?, {NEVER}, 0, ?) "
    "ON CONFLICT (label, value, until, since) DO UPDATE SET cost = spending.cost + excluded.cost"
)
# One statement sees one moment, so a call that ends meanwhile is in both sums or in neither.
_TRUE_AND_STORED = (
    "SELECT (SELECT coalesce(sum(cost), 0) FROM reservations WHERE label = ? AND value = ?), "
    f"(SELECT coalesce(sum(cost), 0) FROM {_ITS_ROWS})"
)


def read(db: Transaction, label: str, value: str) -> int:
    """Return the total of the value's reservations, whether or not their holders are alive."""
    rows = dict(db.execute(f"SELECT since, cost FROM {_ITS_ROWS}", (label, value)).fetchall())
    total = int(sum(rows.values()))
    if _MAIN_ROW not in rows or total < 0:
        return recount(db, label, value)
    if len(rows) - 1 > _MOST_REFUND_ROWS:
        _merge_refunds(db, label, value)
    return total


def recount(db: Transaction, label: str, value: str) -> int:
    """Add up the value's reservations, correct the stored total to that, and return it."""
    [(true, stored)] = db.execute(_TRUE_AND_STORED, (label, value, label, value)).fetchall()
    db.execute(_ADD_TO_MAIN_ROW, (label, value, true - stored))
    return int(true)


def _merge_refunds(db: Transaction, label: str, value: str) -> None:
    delete = f"DELETE FROM {_ITS_ROWS} AND since > {_MAIN_ROW} RETURNING cost"
    refunded = sum(cost for (cost,) in db.execute(delete, (label, value)).fetchall())
    # If the main row has just been deleted, it must stay so, for the total to be counted anew.
    db.execute(
        "UPDATE spending SET cost = cost + ? "
        f"WHERE label = ? AND value = ? AND until = {NEVER} AND since = {_MAIN_ROW}",
        (refunded, label, value),
    )
