"""Counts the runs that ended before they called a model, which the ledger knows nothing of."""

from msgspec.structs import replace

from tallyloop.loop.ids import time_of
from tallyloop.reports.selection import Selection
from tallyloop.reports.sql import checked_selection, first_and_last_ms, needs_a_call, where
from tallyloop.store import Store
from tallyloop.store.inbox import unstarted
from tallyloop.store.indexing import index
from tallyloop.store.sql import Transaction
from tallyloop.store.store import read_internal

# These two name their columns as the ledger does, so that a selection applies to them.
_INDEXED_RUNS = (
    "SELECT s.id AS session, r.ended_at AS started_at, r.labels "
    "FROM callless_runs r CROSS JOIN sessions s WHERE s.key = r.session AND s.parent IS NULL"
)
# In a journal of format 1, only calls have labels.
_UNINDEXED_RUNS = (
    "SELECT s.id AS session, s.updated_at AS started_at, '{}' AS labels FROM sessions s "
    "WHERE s.parent IS NULL AND s.seq > 0 AND s.phase IN ('finished', 'failed', 'cancelled') "
    "AND NOT EXISTS (SELECT 1 FROM ledger WHERE session = s.id)"
)


async def runs_without_calls(store: Store, selection: Selection | None = None) -> int:
    """Count the runs that ended before they called a model, as when a spending cap refused them.

    None of them succeeded, and no `Tally` includes them. A submitted input that failed before its
    run began counts too, at the time that it was submitted. Sub-agents' runs are left out. In a
    session that has not been indexed, a run counts only if the session made no call at all.

    Args:
        store: The store to read.
        selection: The labels and the session that the runs must have, and the range in which they
            must have ended. A selection by model, provider or purpose has no such runs.

    Raises:
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    selected = await checked_selection(store, selection)
    if needs_a_call(selected):
        return 0

    def query(db: Transaction) -> int:
        condition, parameters = where(db, selected)
        runs = _UNINDEXED_RUNS
        if db.format >= index.FIRST_FORMAT:
            runs = f"{_INDEXED_RUNS} UNION ALL {runs} AND active_at IS NULL"
        counting = f"SELECT count(*) FROM ({runs}) AS runs WHERE {condition}"
        return int(db.execute(counting, parameters).fetchone()[0]) + _count_unstarted(db, selected)

    return await read_internal(store, query)


def _count_unstarted(db: Transaction, selection: Selection) -> int:
    """Count the submissions that failed to start. Only their ids say when they were made."""
    labels = "m.labels" if db.format >= index.FIRST_FORMAT else "'{}'"
    failed = (
        f"SELECT m.id, s.id AS session, {labels} AS labels FROM submissions m "
        f"CROSS JOIN sessions s WHERE s.key = m.session AND {unstarted.failed_to_start(db)}"
    )
    condition, parameters = where(db, replace(selection, since=None, until=None))
    rows = db.execute(f"SELECT id FROM ({failed}) AS failed WHERE {condition}", parameters)
    first, last = first_and_last_ms(selection)
    return sum(first <= time_of(id) <= last for (id,) in rows)
