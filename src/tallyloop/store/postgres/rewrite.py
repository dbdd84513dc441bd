"""Rewriting the tables that `forget` deletes from, so that no deleted byte stays in their files."""

import time

from psycopg import errors

from tallyloop.store import engine
from tallyloop.store.postgres.connection import Connection

_TABLES_WITH_CONTENT = (
    "journal",
    "sessions",
    "submissions",
    "session_texts",
    "snapshots",
    "blobs",
    "blob_references",
)
_STILL_VISIBLE = "an older transaction, a standby or a replication slot can still see them"
_NOT_THE_OWNER = "only the owner of its tables can rewrite them"
# This is the index that an operator has chosen for the table, or else its first unique one.
_INDEX_TO_CLUSTER_ON = (
    "SELECT quote_ident(relname), indisclustered FROM pg_index JOIN pg_class ON oid = indexrelid "
    "WHERE indrelid = ?::regclass AND indisvalid AND indpred IS NULL "
    "ORDER BY indisclustered DESC, indisunique DESC, indexrelid LIMIT 1"
)
_ANY_OLDER_TRANSACTION = (
    "SELECT 1 FROM (SELECT backend_xid FROM pg_stat_activity "
    "UNION ALL SELECT backend_xmin FROM pg_stat_activity "
    "WHERE datname IS NULL OR datname = current_database() "
    "UNION ALL SELECT xmin FROM pg_replication_slots) AS horizons (oldest) "
    "WHERE age(oldest) > age(?::xid)"
)


def rewrite_tables(max_bytes: float, db: Connection) -> str | None:
    """Give the tables new files, since a plain `VACUUM` leaves the bytes of a dead row in place.

    Returns:
        `None` if no deleted byte remains, and otherwise the reason why some may.
    """
    tables = [db.address.table(name) for name in _TABLES_WITH_CONTENT]
    sizes = " + ".join(f"pg_total_relation_size('{table}')" for table in tables)
    (size,) = db.execute(f"SELECT {sizes}").fetchone()
    if size > max_bytes:
        return engine.too_large_to_rewrite(size)
    if not _wait_for_older_transactions(db):
        return _STILL_VISIBLE
    files_before = _file_numbers(db, tables)
    try:
        if db.is_pooled:
            _cluster(db, tables)
        else:
            _vacuum_full(db, tables)
    except errors.LockNotAvailable:
        return _STILL_VISIBLE
    except errors.InsufficientPrivilege:
        return _NOT_THE_OWNER
    # `VACUUM` skips a table that the role does not own with only a warning. A table that was
    # rewritten has a new file.
    if files_before & _file_numbers(db, tables):
        return _NOT_THE_OWNER
    return None


def _vacuum_full(db: Connection, tables: list[str]) -> None:
    """Run `VACUUM FULL`. It cannot be in a transaction, so its timeout is the connection's."""
    (usual_timeout,) = db.execute("SHOW lock_timeout").fetchone()
    db.execute(f"SET lock_timeout = '{engine.REWRITE_WAIT_SECONDS}s'")
    try:
        db.execute(f"VACUUM FULL {', '.join(tables)}")
    finally:
        db.execute("SELECT set_config('lock_timeout', ?, false)", (usual_timeout,))


def _cluster(db: Connection, tables: list[str]) -> None:
    """`CLUSTER` rewrites as `VACUUM FULL` does. It also sorts, but it can run in a transaction.

    Each table has its own, since a writer may lock them in another order.
    """
    for table in tables:
        db.begin(writing=True)
        db.execute(f"SET LOCAL lock_timeout = '{engine.REWRITE_WAIT_SECONDS}s'")
        index, was_clustered = db.execute(_INDEX_TO_CLUSTER_ON, (table,)).fetchone()
        db.execute(f"CLUSTER {table} USING {index}")
        if not was_clustered:
            db.execute(f"ALTER TABLE {table} SET WITHOUT CLUSTER")
        db.execute("COMMIT")


def _file_numbers(db: Connection, tables: list[str]) -> set[int]:
    columns = ", ".join(f"pg_relation_filenode('{table}')" for table in tables)
    return set(db.execute(f"SELECT {columns}").fetchone())


def _wait_for_older_transactions(db: Connection) -> bool:
    """Return whether they ended in time. A rewrite keeps the deleted rows that anyone can see."""
    (now,) = db.execute("SELECT pg_current_xact_id()::xid::text").fetchone()
    deadline = time.monotonic() + engine.REWRITE_WAIT_SECONDS
    while db.execute(_ANY_OLDER_TRANSACTION, (now,)).fetchone():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
