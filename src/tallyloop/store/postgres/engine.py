"""The PostgreSQL engine: sessions are spread over a few threads, and leases expire unless renewed.

Expiry only lets another writer in. What stops the old one is the check of its lease in each of its
writes, so a holder that was merely cut off goes on if nobody has taken its place.
"""

import asyncio
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Awaitable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from weakref import proxy

import psycopg

from tallyloop import _fork
from tallyloop.core.errors import StoreError
from tallyloop.loop.ids import new_id
from tallyloop.store.engine import LOCK_WAIT_SECONDS, Engine, T, Work
from tallyloop.store.maintenance import backfill
from tallyloop.store.postgres import migration
from tallyloop.store.postgres.address import Address
from tallyloop.store.postgres.connection import Connection
from tallyloop.store.postgres.failures import out_of_descriptors
from tallyloop.store.postgres.pool import Mode, Pool
from tallyloop.store.postgres.rewrite import rewrite_tables
from tallyloop.store.postgres.sockets import is_out_of_descriptors
from tallyloop.store.sql import Transaction
from tallyloop.store.thread import DatabaseThread, Job

_EXPIRY = "clock_timestamp() + make_interval(secs => ?)"
# A migration that finds a table in use lets other transactions run for this long.
_MIGRATION_RETRY_SECONDS = 0.5


class Postgres(Engine):
    """A store in one schema of the database at `url`. `Engine` documents the methods."""

    def __init__(self, url: str) -> None:
        address = Address(url)
        super().__init__(address.name)
        self._address = address
        self._lease_seconds = address.options.lease_seconds
        # A cycle of references would keep the connections open after the store was dropped.
        self._pool = Pool(address, partial(_migrate, proxy(self)))
        self._start_afresh()
        _fork.in_child(self, Postgres._reset_in_child)

    def _start_afresh(self) -> None:
        """Make all that belongs to one process. No thread starts until there is work for it."""
        pool_size = self._address.options.pool_size
        self._id = new_id()
        self._users = 0
        run_batch = partial(_run_batch, self._pool)
        self._threads = [DatabaseThread[Mode](run_batch) for _ in range(pool_size)]
        self._reader_slots = threading.BoundedSemaphore(pool_size)
        self._renewal_lock = threading.Lock()
        # This is `None` unless a thread is renewing leases.
        self._stop_renewing: threading.Event | None = None

    def _reset_in_child(self) -> None:
        """Replace the threads and locks, since the parent's threads may have held those."""
        self._pool.reset_after_fork()
        self._start_afresh()

    def add_user(self) -> None:
        with self._renewal_lock:
            self._users += 1
        for thread in self._threads:
            thread.add_user()

    async def remove_user(self) -> None:
        with self._renewal_lock:
            if self._users == 0:
                return  # It was added before this process was forked.
            self._users -= 1
            if self._stop_renewing is not None and not self.leases:
                self._stop_renewing.set()
                self._stop_renewing = None
        await asyncio.shield(asyncio.gather(*(thread.remove_user() for thread in self._threads)))

    def read(self, session: str, query: Work[T]) -> Awaitable[T]:
        return self._submit(session, query, writing=False)

    async def read_concurrently(self, query: Work[T]) -> T:
        def read() -> T:
            with self._reader_slots:
                return self._pool.transact(query, Mode(writing=False, wait_out_outage=False))

        return await asyncio.to_thread(read)

    def write(self, session: str, work: Work[T], *, flush: bool = True) -> Awaitable[T]:
        # Every commit is flushed: this process would outlive a crash of the server, unaware of it.
        return self._submit(session, work, writing=True)

    def _submit(self, session: str, work: Work[T], *, writing: bool) -> Awaitable[T]:
        # While runs are under way, an outage is waited out. Otherwise it may be a mistyped URL.
        has_runs = bool(self.leases) and self._stop_renewing is not None
        # A session always uses the same thread, which keeps its transactions in order.
        thread = self._threads[hash(str(session)) % len(self._threads)]
        return thread.submit(Job(work, Mode(writing, has_runs)))

    async def exists(self) -> bool:
        return await asyncio.to_thread(self._pool.exists)

    async def rewrite(self, max_bytes: float) -> str | None:
        def rewrite() -> str | None:
            # Like any write, this first migrates an older store, which lacks some of the tables.
            self._pool.transact(lambda db: None, Mode(writing=True, wait_out_outage=False))
            return self._pool.run(partial(rewrite_tables, max_bytes))

        return await asyncio.to_thread(rewrite)

    def announce(self, db: Transaction, lease: str) -> str:
        db.execute(f"INSERT INTO leases VALUES (?, {_EXPIRY})", (lease, self._lease_seconds))
        with self._renewal_lock:
            if self._stop_renewing is None and self.leases:
                stop = threading.Event()
                threading.Thread(
                    target=self._renew_leases_until,
                    args=[stop],
                    name="tallyloop-leases",
                    daemon=True,
                ).start()
                # This comes last, so that the next lease tries again if no thread could start.
                self._stop_renewing = stop
        return self._holder_name()

    def shut_out_older_release(self, db: Transaction) -> list[str]:
        is_open = migration.is_open_to_older_release(db)
        held = self.held_by_older_release(db)
        if is_open and not held:
            migration.close_to_older_release(db)
        return held

    def _renew_leases_until(self, stop: threading.Event) -> None:
        leases = self._address.table("leases")

        def renew(db: Connection) -> None:
            # This is a single statement, so a process that freezes just now keeps no lock.
            update = f"UPDATE {leases} SET expires = {_EXPIRY} WHERE token = ANY(?)"
            db.execute(update, (self._lease_seconds, list(self.leases)))

        interval = self._lease_seconds / 3
        delay = interval
        while not stop.wait(delay):
            try:
                self._pool.run(renew)
                delay = interval
            except StoreError:
                # When the server returns, we want to renew before another writer takes over.
                delay = interval / 10

    def _withdraw(self, db: Transaction, lease: str) -> None:
        db.execute("DELETE FROM leases WHERE token = ?", (lease,))

    def _holder_name(self) -> str:
        return f"{os.getpid()}-{self._id}-{self._machine()}@{socket.gethostname()}"

    def _machine(self) -> str:
        try:
            return _machine_id()
        except OSError:
            raise out_of_descriptors(self.name) from None

    def _is_this_process(self, holder: str) -> bool:
        return holder == self._holder_name()

    def _is_alive(self, holder: str) -> bool:
        """Take a holder with an unexpired lease for alive, unless it ran here and has ended."""
        process, _, machine = holder.partition("@")[0].split("-")
        # On Windows, signal 0 is Ctrl-C.
        if machine == self._machine() and sys.platform != "win32":
            try:
                os.kill(int(process), 0)
            except OSError as error:
                return not isinstance(error, ProcessLookupError)
        return True


def _migrate(engine: Postgres, db: Connection) -> None:
    """Create the store or bring it up to date, and index it if it is small."""
    if not _change_format(engine, db):
        return
    try:
        db.begin(writing=True)
        backfill.index_small_store(engine, db)
        db.raw.commit()
    except (psycopg.Error, StoreError):
        # The store works without this, so a failure must not fail the write that migrated it.
        backfill.warn_of_unindexed(engine)
        db.raw.rollback()


def _change_format(engine: Postgres, db: Connection) -> bool:
    """Commit the migration. Return whether there was an older store, and it was we who did it."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            db.begin_migration()
            has_migrated = migration.migrate(db, db.address)
            if has_migrated:
                engine.shut_out_older_release(db)
            db.raw.commit()
        except psycopg.errors.LockNotAvailable:
            if time.monotonic() > deadline:
                raise
            db.raw.rollback()
            time.sleep(_MIGRATION_RETRY_SECONDS)
        else:
            return has_migrated


def _run_batch(pool: Pool, jobs: list[Job[Mode]]) -> None:
    """Give each job its own transaction, so that none locks two sessions.

    The server shares one flush between transactions that commit together.
    """
    for job in jobs:
        try:
            job.value = pool.transact(job.work, job.mode)
        except Exception as error:
            job.error = error


@cache
def _machine_id() -> str:
    """Return an id that two processes share only if a process id means the same to both."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = f"{boot_id} {os.readlink('/proc/self/ns/pid')}"
    except OSError as error:
        if is_out_of_descriptors(error):
            raise  # Containers can share the id below, and would take each other for dead.
        identity = str(uuid.getnode())
    return sha256(f"{socket.gethostname()} {identity}".encode()).hexdigest()[:16]


if hasattr(os, "register_at_fork"):  # A child may be in a new namespace of process ids.
    os.register_at_fork(after_in_child=_machine_id.cache_clear)
