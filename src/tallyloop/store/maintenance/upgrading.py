"""`upgrade`: bring a store that an older release wrote wholly up to date."""

import asyncio
import time
from functools import partial

from tallyloop.core.errors import StoreDamaged
from tallyloop.core.messages import Value
from tallyloop.store import schema
from tallyloop.store.engine import Engine
from tallyloop.store.errors import no_store
from tallyloop.store.maintenance import backfill
from tallyloop.store.maintenance.backfill import Progress, Unindexed
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Location, Store, engine_of, open_store, read_internal

# One transaction takes this much, or else a single session, so that no other writer waits long.
BATCH_SESSIONS = 50
BATCH_ENTRIES = 2000
# SQLite does not queue writers, so they get their turn only while we rest between transactions.
_REST_PER_SECOND_OF_WORK = 0.25
# These transactions need no order with those of any session.
_NO_SESSION = ""


class UpgradeReport(Value, frozen=True):
    """What `upgrade` did, and what it had to leave.

    Attributes:
        previous_format: The version of the store's format before.
        format: Its version now.
        indexed: How many sessions were added to the index.
        held: The ids of the sessions that a process of an older release was using, with those of
            their sub-agents. Upgrade again when it has stopped.
        damaged: For each session whose journal cannot be read, its id and the error.
    """

    previous_format: int
    format: int
    indexed: int
    held: tuple[str, ...]
    damaged: dict[str, str]

    @property
    def ok(self) -> bool:
        """Whether nothing is left to do."""
        return not (self.held or self.damaged)


async def upgrade(store: Location = None) -> UpgradeReport:
    """Migrate a store to this release's format, and index every session that is not indexed yet.

    The store may be in use. The work is done in small transactions, so you can interrupt it at any
    moment, and run it again to finish. Older releases cannot open the store afterwards.

    Example:
        report = await upgrade("agents.db")

    Args:
        store: A path, a `postgresql://` URL or a `Store`. The default is that of `open_store`.

    Returns:
        A report, whose `ok` is false if any session was skipped as `held` or `damaged`.

    Raises:
        StoreError: There is no store here, it cannot be written, or on PostgreSQL it needs
            migrating and the role does not own its tables.
    """
    async with open_store(store) as opened:
        if not await opened.exists():
            raise no_store(opened.name)
        engine = engine_of(opened)
        previous_format, unindexed_before = await read_internal(opened, _format_and_unindexed)
        # Like any write, this first migrates the store, and may index all of a small one.
        held = await engine.write(_NO_SESSION, engine.shut_out_older_release)
        progress = await _index_all(opened)
        _, unindexed_after = await read_internal(opened, _format_and_unindexed)
    return UpgradeReport(
        previous_format=previous_format,
        format=len(schema.MIGRATIONS),
        # The difference counts what the migration indexed, unless an older release added sessions.
        indexed=max(progress.indexed, unindexed_before - unindexed_after),
        held=tuple(sorted(progress.held.union(held))),
        damaged=progress.damaged,
    )


def _format_and_unindexed(db: Transaction) -> tuple[int, int]:
    """Return the store's format, and the number of its sessions that are not indexed."""
    condition = "" if db.format == 1 else " WHERE active_at IS NULL"
    (count,) = db.execute(f"SELECT count(*) FROM sessions{condition}").fetchone()
    return db.format, count


async def _index_all(store: Store) -> Progress:
    total = Progress()
    last_key = 0
    while batch := await read_internal(store, partial(_next_batch, last_key), _NO_SESSION):
        started = time.monotonic()
        await _index_batch(engine_of(store), batch, total)
        last_key = batch[-1].key
        if store.path is not None:
            await asyncio.sleep((time.monotonic() - started) * _REST_PER_SECOND_OF_WORK)
    return total


def _next_batch(after_key: int, db: Transaction) -> list[Unindexed]:
    batch: list[Unindexed] = []
    entries = 0
    for session in backfill.unindexed(db, after_key, BATCH_SESSIONS):
        entries += session.entries
        if batch and entries > BATCH_ENTRIES:
            break
        batch.append(session)
    return batch


async def _index_batch(engine: Engine, batch: list[Unindexed], total: Progress) -> None:
    """Index the sessions in one transaction, and add what became of them to `total`."""
    work = partial(backfill.index_sessions, engine, batch, total.held)
    try:
        progress = await engine.write(_NO_SESSION, work)
    except StoreDamaged as error:
        # Damage to the database's own pages ends the transaction, and does not say whose they are.
        if len(batch) == 1:
            total.damaged[batch[0].id] = str(error)
            return
        for session in batch:
            await _index_batch(engine, [session], total)
    else:
        total.indexed += progress.indexed
        total.held |= progress.held
        total.damaged |= progress.damaged
