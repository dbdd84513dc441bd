"""Indexing the sessions that an older release wrote, which a migration leaves as they are.

That release does not keep the index up to date, so it is refused any session that is indexed. For
its runs to finish, a session is left alone while it holds that session or one above it.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tallyloop.core.errors import SessionBusy, StoreDamaged
from tallyloop.store import sessions
from tallyloop.store.engine import Engine
from tallyloop.store.indexing import index
from tallyloop.store.lease import lock_unheld
from tallyloop.store.sql import Database, Transaction

LOG = logging.getLogger("tallyloop")

# A store within both bounds is indexed by the process that migrates it, in about a second.
SMALL_STORE_SESSIONS = 500
SMALL_STORE_ENTRIES = 20_000


class Unindexed(NamedTuple):
    """A session that is not in the index, and the length of its journal."""

    key: int
    id: str
    parent: str | None
    entries: int


@dataclass
class Progress:
    """What became of some sessions that were not in the index.

    Attributes:
        indexed: How many are in it now.
        held: Those that a process of an older release is using.
        damaged: The error of each whose journal cannot be read, by its id.
    """

    indexed: int = 0
    held: set[str] = field(default_factory=set)
    damaged: dict[str, str] = field(default_factory=dict)


def unindexed(db: Database, after_key: int, limit: int) -> list[Unindexed]:
    """Return the next sessions to index, oldest first, which puts a parent before its children."""
    query = (
        "SELECT key, id, parent, CAST(seq AS BIGINT) FROM sessions "
        "WHERE active_at IS NULL AND key > ? ORDER BY key LIMIT ?"
    )
    return [Unindexed(*row) for row in db.execute(query, (after_key, limit))]


def index_sessions(
    engine: Engine, batch: Sequence[Unindexed], held_before: Collection[str], db: Transaction
) -> Progress:
    """Index each of the sessions that can be, given those that earlier batches found held."""
    progress = Progress()
    for session in batch:
        # Since the batch was chosen, another process may have discarded or indexed the session.
        key = sessions.lock(db, session.id)
        if key is None or sessions.is_indexed(db, key):
            continue
        if session.parent in held_before or session.parent in progress.held:
            progress.held.add(session.id)
            continue
        try:
            # This revokes the lease of a holder that only seems dead, so it can write no more.
            lock_unheld(db, engine, session.id)
            index.index_session(db, engine, session.id)
        except SessionBusy:
            progress.held.add(session.id)
        except StoreDamaged as error:
            progress.damaged[session.id] = str(error)
        else:
            progress.indexed += 1
    return progress


def index_small_store(engine: Engine, db: Transaction) -> None:
    """Index all of a store that was just migrated, unless it is large or an older release runs."""
    batch = unindexed(db, 0, SMALL_STORE_SESSIONS + 1)
    entries = sum(session.entries for session in batch)
    is_small = len(batch) <= SMALL_STORE_SESSIONS and entries <= SMALL_STORE_ENTRIES
    if is_small and not engine.held_by_older_release(db):
        index_sessions(engine, batch, (), db)
    else:
        warn_of_unindexed(engine)


def warn_of_unindexed(engine: Engine) -> None:
    LOG.warning(
        "The store %s was migrated, but its sessions were not indexed, so listing them is slower. "
        "Run `tallyloop upgrade` once no older version of tallyloop is using it.",
        engine.name,
    )
