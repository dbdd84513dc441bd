"""Transactions on reused connections, which are retried when a connection or the server fails."""

import logging
import random
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psycopg
from psycopg import errors
from psycopg.pq import TransactionStatus

from tallyloop.core.errors import StoreError
from tallyloop.store import schema
from tallyloop.store.engine import T, Work
from tallyloop.store.errors import StoreNotCreated, bad_query
from tallyloop.store.postgres.address import Address
from tallyloop.store.postgres.connection import Connection, Identity
from tallyloop.store.postgres.failures import (
    as_store_error,
    cause_of,
    out_of_descriptors,
    replaced,
    unreachable,
)
from tallyloop.store.postgres.migration import version_of
from tallyloop.store.postgres.sockets import connect, is_out_of_descriptors

LOG = logging.getLogger("tallyloop")

_RETRIES_AFTER_DISCONNECT = 3
_RETRIES_AFTER_CONFLICT = 9
_MAX_BACKOFF_SECONDS = 1.0
_PROMPT_FAILURE_SECONDS = 5.0


class Mode(NamedTuple):
    """Whether a transaction writes, and whether it waits for a server that has gone away."""

    writing: bool
    wait_out_outage: bool


class _ConnectionFailed(Exception):
    """The server cannot be reached, or a connection broke. A commit may still have taken effect."""

    def __init__(self, error: StoreError, cause: str, *, was_connected: bool) -> None:
        self.error = error
        self.cause = cause
        self.was_connected = was_connected


class Pool:
    """The idle connections to one store.

    It opens a connection whenever none is idle, so its size is bounded by the number of threads
    that use it. It keeps to the store that it first finds, and refuses any other in that place.

    Args:
        address: The store.
        migrate: Creates the store or brings it up to date, given a connection that is idle.
    """

    def __init__(self, address: Address, migrate: Callable[[Connection], None]) -> None:
        self._address = address
        self._migrate = migrate
        self._idle: list[Connection] = []
        self._identity: Identity | None = None
        self._down_since: float | None = None
        weakref.finalize(self, _close_idle, self._idle)

    def reset_after_fork(self) -> None:
        """Give the child its own time to wait out an outage."""
        self._down_since = None

    def transact(self, work: Work[T], mode: Mode) -> T:
        """Run `work` in a transaction. A write creates or migrates the store, and a read never."""

        def attempt(db: Connection) -> T:
            self._begin(db, writing=mode.writing)
            value = work(db)
            # The server would answer the commit by rolling back, and report no error.
            if mode.writing and db.raw.pgconn.transaction_status == TransactionStatus.INERROR:
                cause = "a statement's error was caught, so the whole transaction was rolled back"
                raise bad_query(self._address.name, cause)
            db.raw.commit()
            return value

        return self.run(attempt, wait_out_outage=mode.wait_out_outage)

    def exists(self) -> bool:
        try:
            return self.transact(lambda db: True, Mode(writing=False, wait_out_outage=False))
        except StoreNotCreated:
            return False

    def _begin(self, db: Connection, *, writing: bool) -> None:
        # A store that we have seen is never created again, as that would hide its loss.
        if self._identity is None and version_of(db, self._address) == 0:
            if not writing:
                raise StoreNotCreated
            self._migrate(db)
        self._begin_on_same_store(db, writing=writing)
        if writing and db.format < len(schema.MIGRATIONS):
            db.raw.rollback()
            self._migrate(db)
            self._begin_on_same_store(db, writing=writing)

    def _begin_on_same_store(self, db: Connection, *, writing: bool) -> None:
        found = db.begin(writing=writing)
        if self._identity is None:
            self._identity = found
        if found is None or found != self._identity:
            raise replaced(self._address.name, is_missing=found is None)

    def run(self, work: Callable[[Connection], T], *, wait_out_outage: bool = False) -> T:
        """Run `work` on a connection, again after a broken connection or a deadlock."""
        failures = 0
        while True:
            try:
                with self._borrowed() as db:
                    value = work(db)
            except _ConnectionFailed as failed:
                if failed.was_connected:
                    _close_idle(self._idle)  # They have probably broken too.
                retry = failed.was_connected and failures < _RETRIES_AFTER_DISCONNECT
                if not retry and wait_out_outage:
                    retry = self._may_keep_waiting(failed.cause)
                if not retry:
                    raise failed.error from None
            except psycopg.Error as error:
                conflict = isinstance(error, errors.DeadlockDetected | errors.SerializationFailure)
                if not (conflict and failures < _RETRIES_AFTER_CONFLICT):
                    raise as_store_error(error, self._address.name) from None
            except StoreNotCreated:
                self._down_since = None
                raise
            else:
                self._down_since = None
                return value
            failures += 1
            time.sleep(_backoff_seconds(failures))

    def _may_keep_waiting(self, cause: str) -> bool:
        """Say whether to wait on for the server. All transactions share one deadline for that."""
        now = time.monotonic()
        limit = self._address.options.outage_seconds
        down_since = self._down_since
        if down_since is None:
            down_since = self._down_since = now
            message = "The store %s is down (%s). Waiting up to %g s for it."
            LOG.error(message, self._address.name, cause, limit)
        return now - down_since < limit

    @contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        db = _take_idle(self._idle)
        if db is None:
            db = self._connect()
        try:
            yield db
        except psycopg.Error as error:
            if db.raw.closed:
                failure = unreachable(error, self._address.name)
                raise _ConnectionFailed(failure, cause_of(error), was_connected=True) from None
            raise
        finally:
            self._give_back(db)

    def _connect(self) -> Connection:
        try:
            raw = connect(self._address.libpq)
        except (psycopg.OperationalError, OSError) as error:
            if is_out_of_descriptors(error):
                failure = out_of_descriptors(self._address.name)
                cause = "this process is out of file descriptors"
            else:
                failure = unreachable(error, self._address.name)
                cause = cause_of(error)
            raise _ConnectionFailed(failure, cause, was_connected=False) from None
        started = time.monotonic()
        try:
            return Connection(raw, self._address)
        except psycopg.OperationalError as error:
            # A pooler may have given the first query a server connection that had just died, and
            # the next may be sound. If it kept us waiting instead, it would only do so again.
            is_prompt = time.monotonic() - started < _PROMPT_FAILURE_SECONDS
            failure = unreachable(error, self._address.name)
            raise _ConnectionFailed(failure, cause_of(error), was_connected=is_prompt) from None

    def _give_back(self, db: Connection) -> None:
        if db.raw.is_inherited:
            return
        with suppress(psycopg.Error):
            if db.raw.pgconn.transaction_status != TransactionStatus.IDLE:
                db.raw.rollback()
        if db.raw.pgconn.transaction_status == TransactionStatus.IDLE:
            self._idle.append(db)
        else:
            db.raw.close()


def _backoff_seconds(failures: int) -> float:
    doubled = 0.005 * (1 << min(failures, 10))
    return min(doubled, _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


def _take_idle(idle: list[Connection]) -> Connection | None:
    """Remove and return one of this process's connections, dropping any that are its parent's."""
    # Another thread may take the last one at any moment, so the list is not tested first.
    with suppress(IndexError):
        while True:
            db = idle.pop()
            if not db.raw.is_inherited:
                return db
    return None


def _close_idle(idle: list[Connection]) -> None:
    while (db := _take_idle(idle)) is not None:
        db.raw.close()
