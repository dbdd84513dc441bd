"""Cheap questions that a live display can ask often, to learn whether a report is worth running."""

from tallyloop.store import Database, Store
from tallyloop.store.accounting.ledger import FAMILY
from tallyloop.store.inbox import unstarted
from tallyloop.store.inbox.submissions import IS_OPEN
from tallyloop.store.sql import Transaction
from tallyloop.store.store import read_internal


async def change_marker(store: Store, session: str | None = None) -> str:
    """Return a short text that changes whenever the store's sessions do.

    It also changes when a process dies while it holds a session. Compare it with an earlier one to
    learn whether a report is out of date. Read it before the report, so that no change between the
    two is missed. Its form means nothing.

    Args:
        store: The store to read.
        session: If given, only this session and its sub-agents are watched.

    Raises:
        StoreError: The store cannot be read.
    """
    condition = f"id IN ({FAMILY})" if session else "1 = 1"
    parameters = [session] if session else []

    def count_held(db: Database) -> int:
        """Count the held sessions. A killed process writes nothing, so each holder is checked."""
        holders = db.execute(
            f"SELECT {db.live_holder}, min(id), count(*) FROM sessions s "
            f"WHERE s.holder IS NOT NULL AND {condition} GROUP BY 1",
            parameters,
        ).fetchall()
        return sum(count for _, one_session, count in holders if store.is_held(db, one_session))

    def count_submissions(db: Database, which: str) -> int:
        """Count these submissions, which can come and go without changing a session's row."""
        counting = f"SELECT count(*) FROM submissions m WHERE {which}"
        if session:
            counting += f" AND m.session IN (SELECT key FROM sessions WHERE {condition})"
        return int(db.execute(counting, parameters).fetchone()[0])

    def query(db: Transaction) -> str:
        figures = db.execute(
            "SELECT count(*), sum(seq), max(updated_at), count(holder) FROM sessions "
            f"WHERE {condition}",
            parameters,
        ).fetchone()
        if figures[-1]:
            figures = (*figures, count_held(db))
        for which in (IS_OPEN, unstarted.failed_to_start(db)):
            figures = (*figures, count_submissions(db, which))
        return "-".join(str(figure or 0) for figure in figures)

    return await read_internal(store, query)


async def has_calls(store: Store) -> bool:
    """Return whether the ledger has any call at all, without counting them.

    Raises:
        StoreError: The store cannot be read.
    """
    row = await read_internal(
        store, lambda db: db.execute("SELECT 1 FROM ledger LIMIT 1").fetchone()
    )
    return row is not None


async def has_sessions(store: Store) -> bool:
    """Return whether any session has a record, a call or a submitted input.

    Raises:
        StoreError: The store cannot be read.
    """
    query = "SELECT 1 FROM sessions WHERE seq > 0 UNION ALL SELECT 1 FROM submissions LIMIT 1"
    return await has_calls(store) or bool(
        await read_internal(store, lambda db: db.execute(query).fetchone())
    )
