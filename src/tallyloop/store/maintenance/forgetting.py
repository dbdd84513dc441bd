"""`forget`: erase what was said in a session, and keep what it cost."""

import math
from collections.abc import Mapping
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from tallyloop.core.errors import ConfigError, SessionBusy, StateError, StoreDamaged, UnknownSession
from tallyloop.core.messages import Value
from tallyloop.core.state import Phase
from tallyloop.store import sessions
from tallyloop.store.accounting import ledger, run_columns, spending
from tallyloop.store.engine import Engine, Work
from tallyloop.store.files import blobs
from tallyloop.store.indexing import index
from tallyloop.store.lease import lock_unheld
from tallyloop.store.maintenance.expiry import (
    Expiry,
    candidate_roots,
    checked_expiry,
    due_in_family,
)
from tallyloop.store.sql import Database, Transaction
from tallyloop.store.store import (
    Location,
    Store,
    engine_of,
    open_store,
    read_internal,
    recent_sessions_of,
)

# Rewriting this much blocks writers for seconds, well short of the time that they will wait.
MAX_REWRITE_BYTES = 10**9

_WAITING_PARENT = (
    "SELECT p.id FROM sessions s JOIN sessions p ON p.id = s.parent "
    "WHERE s.key = ? AND p.phase IN ('tools', 'paused')"
)


class ForgetReport(Value, frozen=True):
    """What `forget` did.

    Attributes:
        sessions: The ids of the sessions that were emptied, including those of sub-agents.
        records: The number of journal records that were deleted.
        calls: The number of ledger rows that those sessions keep.
        remains: Why deleted bytes may still be in the store's files, or `None` if none are.
        skipped: For each family that a filter chose but that was left whole, as when it is in use,
            the reason, by the id of its root.
    """

    sessions: tuple[str, ...]
    records: int
    calls: int
    remains: str | None
    skipped: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash((self.sessions, self.records))  # `skipped`, being a dict, has no hash.


async def forget(
    store: Location,
    *ids: str,
    before: datetime | None = None,
    labels: Mapping[str, str] | None = None,
    rewrite: bool | None = None,
) -> ForgetReport:
    """Erase the history, options and submissions of sessions and their sub-agents.

    Their images and documents go too, unless another session has the same. Their ledger rows stay,
    so totals and spending caps do not change. Each id can be used again, as an empty session.

    Sessions that are named by id are erased all together, or not at all. Those that `before` and
    `labels` choose are erased one family at a time, and a family that is in use is skipped. With
    neither ids nor a filter, nothing is erased.

    Example:
        await forget("agents.db", "ticket-9")
        report = await forget("agents.db", before=datetime.now(UTC) - timedelta(days=30))

    Args:
        store: A path, a `postgresql://` URL or a `Store`.
        *ids: The sessions to erase.
        before: Chooses the sessions in whose family nothing has happened at or since this moment.
            It must have a time zone.
        labels: Chooses the sessions that have all these labels. With `before`, both must hold.
        rewrite: Whether to then rewrite the store's files without the deleted bytes, which writers
            must wait for. By default that is done only if the files are under 1 GB.

    Returns:
        A report of `sessions` emptied, `records` deleted, `calls` kept and families `skipped`. Its
        `remains` says why deleted bytes may still be in the files, and is `None` if none are.

    Raises:
        ConfigError: There are both ids and a filter, `labels` is empty, or `before` is not a
            datetime with a time zone.
        UnknownSession: The store has no session with one of the ids.
        SessionBusy: A live process holds a session that is named, or a sub-agent of it.
        StateError: A session that is named is a sub-agent whose parent still waits for its tools.
        StoreError: The store cannot be read or written.
    """
    expiry = None
    if before is not None or labels is not None:
        if ids:
            raise ConfigError("Choose what to forget either by id or by a filter, not by both.")
        expiry = checked_expiry(before, labels)
    async with open_store(store) as opened:
        engine = engine_of(opened)
        # Read first, so that a mistyped path creates nothing.
        await read_internal(opened, partial(_with_descendants, opened.name, ids))
        if ids:
            report = await _commit_erasure(opened, ids[0], partial(_erase, engine, ids))
        elif expiry is not None and await opened.exists():
            report = await _erase_expired(opened, expiry)
        else:
            return ForgetReport((), 0, 0, None)
        remains: str | None = "it was not to be rewritten"
        if rewrite is not False:
            remains = await engine.rewrite(math.inf if rewrite else MAX_REWRITE_BYTES)
    return replace(report, remains=remains)


async def _erase_expired(store: Store, expiry: Expiry) -> ForgetReport:
    """Give each family a transaction of its own, so that no other writer waits long."""
    engine = engine_of(store)
    erased: list[str] = []
    skipped: dict[str, str] = {}
    records = calls = 0
    for root in await read_internal(store, partial(candidate_roots, store.name, expiry)):
        try:
            erase = partial(_erase_if_due, engine, expiry, root)
            report = await _commit_erasure(store, root, erase)
        except (SessionBusy, StateError, StoreDamaged, UnknownSession) as reason:
            skipped[root] = str(reason)
        else:
            erased += report.sessions
            records += report.records
            calls += report.calls
    return ForgetReport(tuple(erased), records, calls, None, skipped)


async def _commit_erasure(store: Store, session: str, erase: Work[ForgetReport]) -> ForgetReport:
    """Run `erase`, and have this process remember nothing of the sessions that it has erased."""

    # Both are done in the write, because that goes ahead even if this task is cancelled.
    def erase_and_drop(db: Transaction) -> ForgetReport:
        report = erase(db)
        for erased in report.sessions:
            recent_sessions_of(store).drop(store.name, erased)
        return report

    return await engine_of(store).write(session, erase_and_drop)


def _erase_if_due(engine: Engine, expiry: Expiry, root: str, db: Transaction) -> ForgetReport:
    family = _lock_families(db, engine, (root,))
    return _erase(engine, due_in_family(db, engine.name, expiry, family), db)


def _with_descendants(store_name: str, ids: tuple[str, ...], db: Database) -> list[str]:
    """Return the ids sorted, so that every writer locks them in the same order."""
    found: set[str] = set()
    for session in ids:
        sessions.key_of(db, store_name, session)  # This raises if there is no such session.
        found.update(member for (member,) in db.execute(ledger.FAMILY, (session,)))
    return sorted(found)


def _erase(engine: Engine, ids: tuple[str, ...], db: Transaction) -> ForgetReport:
    """Erase the sessions and their descendants. The report's `remains` is left for the caller."""
    keys = _lock_families(db, engine, ids)
    records = calls = 0
    for session, key in keys.items():
        # A parent that resumed would start its sub-agent afresh, and repeat that one's effects.
        waiting = db.execute(_WAITING_PARENT, (key,)).fetchone()
        if waiting is not None and waiting[0] not in keys:
            raise StateError(
                f"Session {session} works for {waiting[0]}, whose tools have not finished. "
                f"Forget {waiting[0]}, or finish its run first."
            )
        _close_open_calls(db, session, key)
        run_columns.end_run(db, session, Phase.CANCELLED)
        records += db.execute("DELETE FROM journal WHERE session = ?", (key,)).rowcount
        db.execute("DELETE FROM submissions WHERE session = ?", (key,))
        db.execute("DELETE FROM snapshots WHERE session = ?", (key,))
        rows_kept = ledger.totals(db, session).calls
        calls += rows_kept
        db.execute(
            "UPDATE sessions SET seq = 0, head = '', phase = ?, options = '{}', forgotten = ?, "
            "active_at = NULL WHERE key = ?",
            (str(Phase.READY), rows_kept, key),
        )
        index.index_session(db, engine, session)
    blobs.release_sessions(db, keys.values())
    return ForgetReport(tuple(keys), records, calls, None)


def _lock_families(db: Transaction, engine: Engine, ids: tuple[str, ...]) -> dict[str, int]:
    """Lock the sessions and their descendants, and return the key of each by its id."""
    keys: dict[str, int] = {}
    # Until a session is locked it can gain children, so look again until there are no new ones.
    while True:
        unlocked = [each for each in _with_descendants(engine.name, ids, db) if each not in keys]
        if not unlocked:
            return keys
        for session in unlocked:
            keys[session], _ = lock_unheld(db, engine, session)


def _close_open_calls(db: Transaction, session: str, key: int) -> None:
    """Close the calls that a crash left open, since with no journal no recovery will."""
    query = "SELECT id, cost FROM ledger WHERE session = ? AND status = 'open'"
    for call, cost in db.execute(query, (session,)).fetchall():
        db.execute("UPDATE ledger SET status = 'interrupted' WHERE id = ?", (call,))
        labels, started_at = ledger.labels_and_start(db, call)
        spending.settle(db, key, call, labels, started_at, cost or 0)
