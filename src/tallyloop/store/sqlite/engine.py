"""The SQLite engine: one thread and one connection, on which waiting writes share a commit."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from tallyloop import _fork
from tallyloop.core.errors import StoreError
from tallyloop.loop.cleanup import unless_slow_to_cancel
from tallyloop.store import engine
from tallyloop.store.engine import MEMORY, Engine, T, Work, too_large_to_rewrite
from tallyloop.store.maintenance import backfill
from tallyloop.store.sql import Transaction
from tallyloop.store.sqlite import failures
from tallyloop.store.sqlite.connection import Connection, connect, read_file
from tallyloop.store.sqlite.failures import as_store_error, is_busy
from tallyloop.store.sqlite.identity import MISSING, FileChanged, OpenFiles, inode_at, inodes_at
from tallyloop.store.sqlite.liveness import Liveness
from tallyloop.store.sqlite.wal_locks import WalLocks
from tallyloop.store.thread import DatabaseThread, Job

# An "unflushed" job is a write whose commit need not be flushed to disk.
Mode: TypeAlias = Literal["read", "write", "unflushed", "no transaction"]

_WRITES = ("write", "unflushed")
# A lock is waited for in steps of this length, so that a fork can take place between two of them.
_LOCK_STEP_MS = 250
# The files that commits go to are checked after each one. Those that only have locks are checked
# before a write no more often than this, which spares a busy store half of the cost.
LOCK_FILE_CHECK_SECONDS = 0.1


class _Locked(Exception):
    """Another program has a lock that a transaction needs. Nothing was changed."""


class Sqlite(Engine):
    """A store in a file, or in memory if `path` is `None`. `Engine` documents the methods.

    A connection to a file must not be open across a fork, so the engine closes its own just before
    one, and connects again for the next job. Its leases last throughout.
    """

    def __init__(self, path: Path | None) -> None:
        super().__init__(str(path or MEMORY), path)
        self._wal_locks = WalLocks(path)
        self._liveness = Liveness(path, self._wal_locks)
        self._resource = path or object()  # What a fork knows this store by.
        with _fork.Uninterrupted(self._resource):
            self._memory_db = connect(None, create=True) if path is None else None
        self._thread = DatabaseThread[Mode](self._run_batch, self._close)
        # The rest is changed only by that thread, or by a fork while that thread is kept waiting.
        self._db: Connection | None = None
        self._db_is_writable = False
        self._db_flushes = True
        self._files: OpenFiles | None = None  # Those of a writable connection to a file.
        self._next_lock_file_check = 0.0
        # These two last until the store has no users, through any number of connections.
        self._main_inode = MISSING
        self._changed_file: str | None = None
        _fork.before_fork(self, Sqlite._disconnect_for_fork)
        _fork.in_child(self, Sqlite._reset_in_child)

    def add_user(self) -> None:
        self._thread.add_user()

    async def remove_user(self) -> None:
        await self._thread.remove_user()

    def read(self, session: str, query: Work[T]) -> Awaitable[T]:
        return self._thread.submit(Job(query, "read"))

    async def read_concurrently(self, query: Work[T]) -> T:
        if self.path is None:  # A store in memory cannot have a second connection.
            return await self.read("", query)
        if changed_file := self._changed_file:
            raise failures.file_changed(changed_file, self.name)
        # If the engine closed its files meanwhile, that would drop the query's locks on them.
        self.add_user()
        try:
            return await asyncio.to_thread(read_file, self.path, query, self.name)
        finally:
            await unless_slow_to_cancel(self.remove_user())

    def write(self, session: str, work: Work[T], *, flush: bool = True) -> Awaitable[T]:
        return self._thread.submit(Job(work, "write" if flush else "unflushed"))

    async def exists(self) -> bool:
        return self.path is None or self.path.exists()

    async def rewrite(self, max_bytes: float) -> str | None:
        job: Job[Mode] = Job(partial(_vacuum, max_bytes), "no transaction")
        obstacle: str | None = await self._thread.submit(job)
        return obstacle

    def announce(self, db: Transaction, lease: str) -> str:
        try:
            return self._liveness.announce(self._files.inodes if self._files else None)
        except OSError as error:
            raise as_store_error(error, self.name) from None

    def _withdraw(self, db: Transaction, lease: str) -> None:
        pass  # One lock stands for all of a process's leases, until the store has no users.

    def _is_this_process(self, holder: str) -> bool:
        return self._liveness.is_this_process(holder)

    def _is_alive(self, holder: str) -> bool:
        try:
            return self._liveness.is_alive(holder)
        except (sqlite3.Error, OSError) as error:
            raise as_store_error(error, self.name) from None

    def _run_batch(self, jobs: list[Job[Mode]]) -> None:
        """Run all the writes in one transaction, and then each other job alone."""
        writes = [job for job in jobs if job.mode in _WRITES]
        if writes:
            self._transact(writes)
        for job in jobs:
            if job.mode not in _WRITES:
                self._transact([job])

    def _transact(self, jobs: list[Job[Mode]]) -> None:
        deadline = time.monotonic() + engine.LOCK_WAIT_SECONDS
        while True:
            try:
                with _fork.Uninterrupted(self._resource):
                    all_have_results = self._attempt(jobs, may_wait=time.monotonic() < deadline)
                break
            except _Locked:
                time.sleep(0.001)  # SQLite does not wait for every kind of lock.
        if not all_have_results:
            # One session's failure must not be another's, so each job is tried again alone.
            for job in jobs:
                self._transact([job])

    def _attempt(self, jobs: list[Job[Mode]], *, may_wait: bool) -> bool:
        """Run the jobs in one transaction. Return false if one of several failed, undoing all."""
        is_in_job = False
        try:
            db = self._begin(jobs)
            with db:
                self._check_before(jobs[0].mode)
                is_in_job = True
                for job in jobs:
                    job.value = job.work(db)
                if db.in_transaction:
                    db.execute("COMMIT")  # Unlike the block's own commit, this is parsed only once.
            is_in_job = False
            if self._files and jobs[0].mode != "read":
                self._files.require_data()
        except FileChanged as changed:
            self._stop_using_files(str(changed))
            for job in jobs:
                job.error = failures.file_changed(str(changed), self.name)
        except Exception as error:
            if is_busy(error) and may_wait:
                raise _Locked from None
            if failures.is_read_only(error):
                # SQLite opens a file read-only if it cannot open it for writing, even when that
                # is only because descriptors ran out for a moment.
                self._disconnect()
            if is_in_job and len(jobs) > 1:
                return False
            if isinstance(error, sqlite3.Error) or (isinstance(error, OSError) and not is_in_job):
                error = as_store_error(error, self.name)
            for job in jobs:
                job.error = error
        return True

    def _begin(self, jobs: list[Job[Mode]]) -> Connection:
        mode = jobs[0].mode
        db = self._connection(writing=mode != "read")
        if mode == "read":
            db.execute("BEGIN")
            return db
        flush = any(job.mode != "unflushed" for job in jobs)
        if flush != self._db_flushes:
            db.execute("PRAGMA synchronous = FULL" if flush else "PRAGMA synchronous = NORMAL")
            self._db_flushes = flush
        if mode != "no transaction":
            db.execute("BEGIN IMMEDIATE")
        return db

    def _check_before(self, mode: Mode) -> None:
        if self._files is None:
            return
        if mode not in _WRITES:
            # A query that raises, as for an unknown session, never gets to the check after it.
            self._files.require_data()
            self._files.require_index()
            return
        now = time.monotonic()
        if now >= self._next_lock_file_check:
            self._files.require_index()
            self._next_lock_file_check = now + LOCK_FILE_CHECK_SECONDS
            # The lease guards this write, and a result is not to be lost for want of a descriptor.
            with suppress(sqlite3.Error, OSError):
                self._liveness.repair(self._files.inodes)

    def _connection(self, *, writing: bool) -> Connection:
        if self._changed_file is not None:
            raise FileChanged(self._changed_file)
        if self._db is None and _fork.was_interrupted(self._resource):
            raise failures.forked_while_in_use(self.name)
        # A reader's connection may stand in for a file that does not exist yet, so it is not kept.
        if self._db is None or not self._db_is_writable:
            self._disconnect()
            self._db = self._memory_db or self._connect(writing)
            self._db_is_writable = writing
        return self._db

    def _connect(self, writing: bool) -> Connection:
        assert self.path is not None
        main_inode = inode_at(self.path)
        if self._main_inode not in (MISSING, main_inode):
            raise FileChanged(str(self.path))
        db = connect(self.path, create=writing)
        if not writing:
            return db
        try:
            db.execute("PRAGMA user_version")  # The first read in WAL mode makes the -shm file.
            db.execute(f"PRAGMA busy_timeout = {_LOCK_STEP_MS}")
            inodes = inodes_at(self.path)
            if inodes.main == MISSING or main_inode not in (MISSING, inodes.main):
                raise FileChanged(str(self.path))
            self._wal_locks.lock()
        except BaseException:
            self._wal_locks.unlock()
            db.close()
            raise
        self._main_inode = inodes.main
        self._files = OpenFiles(self.path, inodes)
        self._next_lock_file_check = 0.0
        if db.has_migrated:
            self._index_small_store(db)
        return db

    def _index_small_store(self, db: Connection) -> None:
        """Index a store that was just migrated. It works without that, so a failure only warns."""
        try:
            db.execute("BEGIN IMMEDIATE")
            with db:
                backfill.index_small_store(self, db)
        except (sqlite3.Error, StoreError):
            backfill.warn_of_unindexed(self)

    def _stop_using_files(self, changed_file: str) -> None:
        self._changed_file = changed_file
        self._disconnect()
        # No release can be written now, so this is the only way to free the sessions.
        if not self.leases:
            self._liveness.withdraw()

    def _disconnect(self) -> None:
        db, files = self._db, self._files
        self._db = None
        self._files = None
        self._db_flushes = True
        if db is None or db is self._memory_db:
            return
        has_rival = False
        with suppress(sqlite3.Error, OSError):
            if files and not files.are_in_place():
                self._changed_file = self._changed_file or self.name
                has_rival = files.have_a_rival_log()
                if not has_rival:
                    _rescue_log(db, files)
        self._liveness.remove_marker()
        # While our locks are in place, closing neither merges our log nor deletes the rival's.
        if not has_rival:
            self._wal_locks.unlock()
        with suppress(sqlite3.Error):
            db.close()
        if has_rival:
            self._wal_locks.unlock()

    def _close(self) -> None:
        with _fork.Uninterrupted(self._resource):
            self._disconnect()
            # A forked child that leaves its parent's `async with store` counts one user too few.
            if not self.leases:
                self._liveness.withdraw()
                self._wal_locks.close()
                self._main_inode = MISSING
                self._changed_file = None

    def _disconnect_for_fork(self) -> None:
        if not _fork.is_in_use(self._resource):
            self._disconnect()

    def _reset_in_child(self) -> None:
        if self._db is not None:  # The fork did not wait for the end of a transaction.
            _fork.mark_interrupted(self._resource)
            _fork.never_collect(self._db)
        was_interrupted = _fork.was_interrupted(self._resource)
        self._liveness.disown(may_close=not was_interrupted)
        self._wal_locks.close()
        self._db = None
        self._files = None
        self._main_inode = MISSING
        self._changed_file = None


def _rescue_log(db: Connection, files: OpenFiles) -> None:
    """Move the commits in the log to the main file that they belong to, wherever that is now."""
    db.execute(f"PRAGMA busy_timeout = {round(engine.REWRITE_WAIT_SECONDS * 1000)}")
    try:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        files.delete_orphaned_side_files()


def _vacuum(max_bytes: float, db: Connection) -> str | None:
    """Rewrite the file, since even with `secure_delete`, moving rows leaves copies behind."""
    query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
    [(size,)] = db.execute(query)
    if size > max_bytes:
        return too_large_to_rewrite(size)
    [(usual_timeout,)] = db.execute("PRAGMA busy_timeout")
    db.execute(f"PRAGMA busy_timeout = {round(engine.REWRITE_WAIT_SECONDS * 1000)}")
    try:
        # With some builds of SQLite, `ANALYZE` keeps samples of indexed values in this table.
        if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_stat4'").fetchall():
            db.execute("DELETE FROM sqlite_stat4")
        db.execute("VACUUM")
        [(was_blocked, *_)] = db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    except sqlite3.OperationalError as error:
        if not is_busy(error):
            return f"rewriting it failed ({error})"
        was_blocked = True
    finally:
        db.execute(f"PRAGMA busy_timeout = {usual_timeout}")
    return "another program has a transaction open on it" if was_blocked else None
