"""`Lease`: the right to write one session, and every write that needs it."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from tallyloop.core import codec
from tallyloop.core.errors import LeaseLost, SessionBusy, StoreError
from tallyloop.core.messages import File
from tallyloop.core.records import CallClosed, CallOpened, Entry
from tallyloop.core.spending import Allowance, Shortfall
from tallyloop.core.state import AgentState, Phase
from tallyloop.core.usage import CallRow
from tallyloop.loop.cleanup import is_being_cancelled, unless_slow_to_cancel
from tallyloop.loop.ids import new_id
from tallyloop.store import sessions
from tallyloop.store.accounting import ledger, spending
from tallyloop.store.accounting.run_columns import Commit
from tallyloop.store.engine import Engine, T, Work
from tallyloop.store.errors import MissingBlob, lost_file, unknown_session
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.inbox import lifecycle, tenants
from tallyloop.store.indexing import index
from tallyloop.store.schema import LEASE_PREFIX
from tallyloop.store.sql import Transaction, to_ms
from tallyloop.store.user_queries import require_plain_function, run_user_query

_DELETE_IF_EMPTY = (
    "DELETE FROM sessions WHERE key = ? AND seq = 0 AND options = '{}' "
    "AND NOT EXISTS (SELECT 1 FROM submissions m WHERE m.session = sessions.key) "
    "AND NOT EXISTS (SELECT 1 FROM reservations r WHERE r.session = sessions.key) "
    "AND NOT EXISTS (SELECT 1 FROM sessions child WHERE child.parent = sessions.id)"
)


class Lease:
    """The right to write one session. Get it from `Store.acquire` or `Session.lease`.

    Every write checks, in its own transaction, that the lease is still the session's. So a writer
    that was taken for dead and replaced can do no harm when it comes back.

    Attributes:
        head: The id of the session's last entry when the lease was taken, or `""` if it had none.
        bytes_saved: The size of the records that `save` has written, and of their files.
        may_be_steered: False if the last save ended a round and found no input waiting to steer.
    """

    def __init__(self, engine: Engine, session: str, owner: object) -> None:
        self.head = ""
        self.bytes_saved = 0
        self.may_be_steered = True
        self._engine = engine
        self._root = session
        self._session = session
        # `open_store` shares a store only while something refers to it.
        self._owner = owner
        self._token = LEASE_PREFIX + new_id()
        self._process = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._session_key = 0
        self._created_session = False
        # These two spare a query when a call closes.
        self._last_opened: CallRow | None = None
        self._last_reserved: str | None = None
        # What the session index is known to have, which spares most commits from writing it.
        self._indexed: index.IndexedState | None = None
        # The digest and the `id()` of the bytes of each file that `bytes_saved` includes.
        self._counted_files: set[tuple[str, int]] = set()

    def __del__(self) -> None:
        """Release the lease of a run whose event loop was closed under it, and so never will."""
        is_held = self._token in self._engine.leases
        if is_held and self._loop.is_closed() and not sys.is_finalizing():
            # The collector may have interrupted any code, so this thread must not take a lock.
            threading.Thread(target=asyncio.run, args=[self.release()], daemon=True).start()

    async def save(self, state: AgentState, entries: Sequence[Entry]) -> None:
        """Append entries to the journal, all or none, and update the ledger and index to match.

        Entries that are already stored are skipped, so a save that failed can be repeated.

        Args:
            state: The session's state after the last of the entries. A later state is accepted,
                but then the whole journal is folded to index the session.
            entries: Consecutive entries, which follow or overlap those that are stored.

        Raises:
            LeaseLost: Another writer has taken over the session.
            StoreError: The write failed, or the entries would leave a gap in the journal.
        """
        # After a save that fails or is cancelled, it is not known what the index has.
        indexed, self._indexed = self._indexed, None
        self.may_be_steered = True
        self._indexed = await self._write(partial(self._append, state, entries, indexed))
        for observer in self._engine.observers.of(self._root):
            observer.saved(self._session, state, entries)

    async def remember(self, options: Mapping[str, Any]) -> None:
        """Keep a front end's settings with the session, for `Store.options` to read.

        Args:
            options: Values that have a JSON form. They replace all that were kept before.

        Raises:
            LeaseLost: Another writer has taken over the session.
            StoreError: The write failed.
        """

        def write(db: Transaction) -> None:
            self._require_lease(db)
            text = codec.dumps(options).decode()
            db.execute("UPDATE sessions SET options = ? WHERE key = ?", (text, self._session_key))

        await self._write(write)

    async def reserve(
        self, call: str, cost: int, allowances: Sequence[Allowance]
    ) -> Shortfall | None:
        """Set money aside for a model call until its ledger row closes.

        This replaces the session's earlier reservation. Two processes never get the same money.

        Args:
            call: The id that the call's ledger row will have.
            cost: The most that the call may cost, in units of 1e-10 USD.
            allowances: What each spending cap on the call allows in its current period.

        Returns:
            `None` if the money was set aside, and otherwise the first allowance that has no room.

        Raises:
            LeaseLost: Another writer has taken over the session.
            StoreError: The write failed.
        """

        def write(db: Transaction) -> Shortfall | None:
            self._require_lease(db)
            return spending.reserve(
                db, self._engine, self._session_key, self._token, call, cost, allowances
            )

        self._last_reserved = call
        # The commit that opens the call's row flushes this one too.
        return await self._write(write, flush=False)

    async def release_unused(self) -> None:
        """Give back what `reserve` has set aside, unless that call's ledger row is open.

        Raises:
            StoreError: The write failed.
        """
        write = partial(spending.drop_unused, session_key=self._session_key, lease=self._token)
        await self._write(write, flush=False)

    async def transact(self, work: Callable[[Transaction, int], T]) -> T:
        """Run SQL in a write transaction that commits only if the lease is still the session's.

        Args:
            work: A plain function of the database and of the session's `key` in the `sessions`
                table. It runs in a thread, and may run again if a commit fails or is not
                acknowledged. It must not end the transaction itself.

        Returns:
            What `work` returned. If it raises, its changes are rolled back.

        Raises:
            QueryError: A statement or its parameters are wrong.
            ConfigError: `work` is not a plain function.
            LeaseLost: Another writer has taken over the session.
            StoreError: The write failed.
        """
        require_plain_function("Lease.transact", work)

        def write(db: Transaction) -> T:
            self._require_lease(db)
            try:
                return run_user_query(self._engine.name, lambda db: work(db, self._session_key), db)
            except MissingBlob as error:
                raise lost_file(self._engine.name, error) from None

        return await self._write(write)

    async def discard_if_empty(self) -> None:
        """Delete the session if this lease created it and nothing has been stored under it.

        Entries, remembered options, submissions, reservations and sub-agents each keep it. So does
        the loss of the lease, since the session is then another writer's. Call `release`
        afterwards, as always.

        Raises:
            StoreError: The write failed.
        """

        def write(db: Transaction) -> None:
            # Locking first lets the deletion see a submission that is being added just now.
            if self._lock_if_held(db) is None:
                return
            if db.execute(_DELETE_IF_EMPTY, (self._session_key,)).rowcount:
                # SQLite gives the key to the next new session.
                db.execute("DELETE FROM snapshots WHERE session = ?", (self._session_key,))

        if self._created_session:
            await self._write(write)

    async def release(self) -> None:
        """Free the session for other writers. Releasing a lease again does nothing.

        This raises no `StoreError`. A release that cannot be written is tried again with this
        process's next one, and the lease lapses at the latest when the process ends.
        """
        await self._end(may_be_stored=True)

    def _write(self, work: Work[T], *, flush: bool = True) -> Awaitable[T]:
        # The token would pass the check in the transaction, since the parent still has the lease.
        if self._process != os.getpid():
            raise LeaseLost(
                f"The lease on session {self._session} belongs to process {self._process}, from "
                "which this one was forked. Open the session anew here."
            )
        return self._engine.write(self._session, work, flush=flush)

    async def _acquire(self, parent: str | None) -> None:
        self._engine.leases.add(self._token)
        self._engine.add_user()
        try:
            await self._engine.write(self._session, partial(self._take, parent))
        except BaseException as error:
            # The write goes ahead even if this task is cancelled, and must then be undone.
            await self._end(may_be_stored=not isinstance(error, StoreError))
            raise

    async def _end(self, *, may_be_stored: bool) -> None:
        engine, session, token = self._engine, self._session, self._token
        if token not in engine.leases:
            return
        asyncio.get_running_loop()  # Without one this raises, and leaves the work to `__del__`.
        engine.leases.remove(token)
        try:
            if may_be_stored:
                await _revoke(engine, session, token)
        finally:
            await unless_slow_to_cancel(engine.remove_user())

    def _take(self, parent: str | None, db: Transaction) -> None:
        engine, session = self._engine, self._session
        root = session if parent is None else sessions.column(db, engine.name, parent, "root")
        self._root = root
        # If this runs again after a commit that went unacknowledged, it finds its own row.
        is_new = sessions.lock_or_create(db, session, parent, root)
        if is_new:
            self._created_session = True
        self._session_key, self.head = lock_unheld(db, engine, session, self._token)
        if not is_new and not sessions.is_indexed(db, self._session_key):
            index.index_session(db, engine, session)
        holder = engine.announce(db, self._token)
        take = "UPDATE sessions SET holder = ?, lease = ? WHERE key = ?"
        db.execute(take, (holder, self._token, self._session_key))

    def _lock_if_held(self, db: Transaction) -> int | None:
        """Return the number of the last stored entry, or `None` if the lease is lost."""
        query = f"SELECT seq FROM sessions WHERE key = ? AND lease = ?{db.for_update}"
        row = db.execute(query, (self._session_key, self._token)).fetchone()
        return None if row is None else int(row[0])

    def _require_lease(self, db: Transaction) -> int:
        """Lock the session's row, and return the number of its last stored entry."""
        last_stored = self._lock_if_held(db)
        if last_stored is None:
            raise LeaseLost(
                f"Another writer has taken over session {self._session}. "
                "Open it again to see its current state."
            )
        return last_stored

    def _require_same_journal(
        self, db: Transaction, entries: Sequence[Entry], last_stored: int
    ) -> None:
        """Refuse entries that follow from another state than the stored journal does."""
        for entry in entries:
            if entry.seq != last_stored:
                continue
            if entry.id != sessions.column(db, self._engine.name, self._session, "head"):
                raise StoreError(
                    f"Session {self._session} already has another entry {last_stored}, so nothing "
                    "was saved. Open the session again."
                )

    def _append(
        self,
        state: AgentState,
        entries: Sequence[Entry],
        indexed: index.IndexedState | None,
        db: Transaction,
    ) -> index.IndexedState | None:
        """Store the entries, and return what the index has now, if that is known."""
        if not (entries and self._advance_head(db, state, entries)):
            # The lease is lost, or an earlier save was stored though it was reported as failed.
            last_stored = self._require_lease(db)
            self._require_same_journal(db, entries, last_stored)
            entries = [entry for entry in entries if entry.seq > last_stored]
            if entries and not self._advance_head(db, state, entries):
                raise StoreError(
                    f"Entry {last_stored + 1} of session {self._session} was never saved."
                )
        commit = Commit(self._session, state, entries)
        rows = []
        files: list[File] = []
        for entry in entries:
            record, own_files = file_codec.encode(ledger.apply(db, entry.record, commit))
            files += own_files
            self.bytes_saved += len(record)
            rows.append((self._session_key, entry.seq, entry.id, entry.at, record))
            if type(entry.record) is CallOpened:
                self._last_opened = entry.record.row
            elif type(entry.record) is CallClosed:
                self._settle(db, entry.record.call, entry.record.closing.cost or 0)
        db.append(rows)
        if files:
            self._save_files(db, state, files)
        if not entries:
            return None  # This may be a second run, after a commit that went unacknowledged.
        if state.run.submitted:
            lifecycle.follow_run(db, state, entries)
            if state.phase is Phase.GENERATING and not state.in_flight:
                # Looking here spares each round a transaction of its own.
                self.may_be_steered = lifecycle.has_steering(db, self._session_key)
        key = self._session_key
        return index.follow(db, self._engine, self._session, key, state, entries, indexed)

    def _save_files(self, db: Transaction, state: AgentState, files: list[File]) -> None:
        by_digest = blobs.by_digest(files)
        if state.run.submitted:
            # A client can also send a file as the result of a tool.
            tenants.hide_sharing(db, self._session_key, by_digest)
        blobs.refer(db, self._session_key, blobs.JOURNAL, by_digest)
        for file in files:
            # The size stands for memory, where two equal files may or may not share their bytes.
            identity = (file.digest, id(file.data))
            if identity not in self._counted_files:
                self._counted_files.add(identity)
                self.bytes_saved += len(file.data)

    def _settle(self, db: Transaction, call: str, cost: int) -> None:
        row = self._last_opened
        if row is None or row.id != call:
            labels, started_at = ledger.labels_and_start(db, call)
        elif row.labels or call == self._last_reserved:
            labels, started_at = row.labels, to_ms(row.started_at)
        else:
            return  # The call counts towards no cap, and nothing was set aside for it.
        spending.settle(db, self._session_key, call, labels, started_at, cost)

    def _advance_head(self, db: Transaction, state: AgentState, entries: Sequence[Entry]) -> bool:
        """Move the session's head past the entries, if they come next and the lease is not lost."""
        first, last = entries[0], entries[-1]
        key, phase = self._session_key, str(state.phase)
        moved = db.execute(
            "UPDATE sessions SET seq = ?, head = ?, updated_at = ?, phase = ? "
            "WHERE key = ? AND lease = ? AND seq = ?",
            (last.seq, last.id, last.at, phase, key, self._token, first.seq - 1),
        )
        return moved.rowcount == 1


async def acquire_lease(engine: Engine, session: str, parent: str | None, owner: object) -> Lease:
    """Take a session's lease, as `Store.acquire` describes. The lease keeps `owner` alive."""
    lease = Lease(engine, session, owner)
    await lease._acquire(parent)
    return lease


async def _revoke(engine: Engine, session: str, token: str) -> None:
    """Write the release of a lease, and then of any whose release could not be written before.

    Until that is done, other processes on SQLite take this one for the holder while it lives.
    """
    while True:
        try:
            revoking = engine.write(session, partial(engine.revoke, session=session, lease=token))
            await unless_slow_to_cancel(revoking)
        except StoreError:
            engine.unreleased.append((session, token))
            return
        if is_being_cancelled():
            return
        try:
            session, token = engine.unreleased.pop()
        except IndexError:
            return


def lock_unheld(
    db: Transaction, engine: Engine, session: str, own_lease: str = ""
) -> tuple[int, str]:
    """Lock a session until the transaction ends, and revoke its lease if the holder is dead.

    Args:
        db: A write transaction.
        engine: The store's engine.
        session: The session's id.
        own_lease: The caller's own token, which an unacknowledged commit may have stored already.

    Returns:
        The session's key, and the id of its last entry.

    Raises:
        SessionBusy: A live process holds the session.
        UnknownSession: The store has no such session.
    """
    query = f"SELECT key, head, lease FROM sessions WHERE id = ?{db.for_update}"
    row = db.execute(query, (session,)).fetchone()
    if row is None:
        raise unknown_session(engine.name, session)
    key, head, lease = row
    if lease is not None:
        query = f"SELECT {db.live_holder} FROM sessions s WHERE key = ?"
        (holder,) = db.execute(query, (key,)).fetchone()
        if lease != own_lease and engine.is_held(holder, lease):
            raise SessionBusy(
                f"Session {session} is busy: {_describe_holder(holder)} has it open. "
                "Wait for that to finish, or stop it."
            )
        engine.revoke(db, session, lease)
    return key, head


def _describe_holder(holder: str) -> str:
    """Name a holder's process. Its name starts with `PID-`, and on PostgreSQL ends in `@HOST`."""
    process = holder.partition("-")[0]
    host = holder.partition("@")[2]
    return f"process {process} on {host}" if host else f"process {process}"
