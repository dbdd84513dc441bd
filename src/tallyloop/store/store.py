"""`Store`, which reads any session and gives out leases, and `open_store`, which finds one."""

import asyncio
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias
from weakref import WeakValueDictionary

from tallyloop import _fork
from tallyloop.core import codec
from tallyloop.core.errors import ConfigError
from tallyloop.core.fold import fold
from tallyloop.core.limits import SpendingCap
from tallyloop.core.records import Entry
from tallyloop.core.spending import Allowance, Balance
from tallyloop.core.state import AgentState
from tallyloop.core.text import require_name
from tallyloop.core.usage import CallRow, Totals
from tallyloop.core.waiting import Pending
from tallyloop.loop.cleanup import unless_slow_to_cancel
from tallyloop.loop.ids import now_ms
from tallyloop.store import journal, locations, sessions
from tallyloop.store.accounting import ledger, spending
from tallyloop.store.caches import recent
from tallyloop.store.caches.recent import RecentSessions
from tallyloop.store.decisions import StoredDecision, stored_decisions
from tallyloop.store.engine import MEMORY, Engine, T, Work
from tallyloop.store.errors import StoreNotCreated, reporting_damage
from tallyloop.store.indexing import index, listing
from tallyloop.store.indexing.filters import checked_filter
from tallyloop.store.lease import Lease, acquire_lease
from tallyloop.store.messages import StoredMessage, stored_messages
from tallyloop.store.sessions import SessionInfo
from tallyloop.store.sql import Database, Transaction
from tallyloop.store.user_queries import require_plain_function, run_user_query

__all__ = ["MEMORY", "Lease", "Location", "SessionInfo", "Store", "open_store"]


class Store:
    """A SQLite file or a PostgreSQL schema, which any number of processes may share.

    Get one from `open_store`. Reading takes no lease and never creates the store: one that does
    not exist yet reads as empty. Nothing has to be closed, but `async with store:` keeps its
    thread and connection ready between uses. A forked child may go on using its parent's `Store`,
    and gets threads, connections and leases of its own.

    Every method raises `StoreError` if the store cannot be reached or read, and `ConfigError` for
    a session id that is not short, printable text.

    Args:
        path: The path of a SQLite file, or `None` for a store in memory.

    Attributes:
        name: Its path, `":memory:"`, or its URL without any password.
        path: Its file, if it has one.
    """

    def __init__(self, path: Path | Engine | None) -> None:
        self._engine = path if isinstance(path, Engine) else locations.sqlite_engine(path)
        self.name = self._engine.name
        self.path = self._engine.path
        self._recent = RecentSessions() if self.name == MEMORY else recent.OF_THIS_PROCESS

    async def __aenter__(self) -> Self:
        self._engine.add_user()
        return self

    async def __aexit__(self, *_: object) -> None:
        await unless_slow_to_cancel(self._engine.remove_user())

    async def exists(self) -> bool:
        """Return whether anything has created the store yet. Until then it reads as empty."""
        return await self._engine.exists()

    async def state(self, session: str) -> AgentState:
        """Return a session's state as its journal has it, without recovering it from a crash.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await self._read_journal(session, fold)

    async def entries(self, session: str) -> list[Entry]:
        """Return a session's whole journal, oldest entry first.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await self._read_journal(session, list)

    async def messages(self, session: str) -> list[StoredMessage]:
        """Return a session's whole history, oldest first, with each message's id and time.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.

        Example:
            for stored in await store.messages("ticket-7"):
                print(stored.id, f"{stored.created_at:%H:%M}", stored.message.text)
        """
        return await self._read_journal(session, stored_messages)

    async def decisions(self, session: str) -> list[StoredDecision]:
        """Return a session's approvals, denials and supplied results, with who gave each and when.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await self._read_journal(session, stored_decisions)

    async def calls(self, session: str | None = None, *, own: bool = False) -> list[CallRow]:
        """Return the ledger's row for each model call, oldest first.

        Args:
            session: Selects the calls of this session and of its sub-agents. The default is every
                call in the store.
            own: Leaves out the calls of the session's sub-agents.

        Raises:
            UnknownSession: The store has no such session.
        """

        def query(db: Transaction) -> list[CallRow]:
            self._require_session(db, session)
            return ledger.rows(db, session, own=own)

        return await read_internal(self, query, session)

    async def totals(self, session: str | None = None, *, own: bool = False) -> Totals:
        """Return the number of model calls, with their tokens and cost added up.

        Args:
            session: Selects the calls of this session and of its sub-agents. The default is every
                call in the store.
            own: Leaves out the calls of the session's sub-agents.

        Raises:
            UnknownSession: The store has no such session.
        """

        def query(db: Transaction) -> Totals:
            self._require_session(db, session)
            return ledger.totals(db, session, own=own)

        return await read_internal(self, query, session)

    async def balance(self, cap: SpendingCap, value: str) -> Balance:
        """Return what one customer has spent, and has left, in a spending cap's current period.

        Args:
            cap: The cap, as a session's limits have it.
            value: The customer's value of the cap's label.

        Raises:
            ConfigError: `cap` is not a `SpendingCap`, or `value` could not be a label's.

        Example:
            balance = await store.balance(SpendingCap("customer", usd=20), "acme")
            print(f"${balance.left_usd:.2f} is left until {balance.until:%B %d}.")
        """
        if not isinstance(cap, SpendingCap):
            raise ConfigError(f"cap must be like SpendingCap('customer', usd=20), not {cap!r}.")
        require_name(f"Label {cap.label!r}", value)
        allowance = Allowance.of(cap, value, now_ms())
        return await read_internal(self, lambda db: spending.balance(db, self._engine, allowance))

    async def sessions(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        status: str | None = None,
        search: str | None = None,
        subagents: bool = True,
        limit: int | None = None,
        after: SessionInfo | str | None = None,
    ) -> list[SessionInfo]:
        """Return a summary of each session that passes the filters, the most recently active first.

        Paging neither skips nor repeats a session that does not change meanwhile. One that becomes
        active moves to the front, so it is on no later page.

        Example:
            page = await store.sessions(labels={"user": "u1"}, limit=20)
            more = await store.sessions(labels={"user": "u1"}, limit=20, after=page[-1])

        Args:
            labels: Labels that a session must all have. Put the rarest first, for speed.
            status: One of "running", "interrupted", "ready", "paused", "finished", "failed" and
                "cancelled", or the `kind` of a `SessionEnding`, such as "limit".
            search: Text that its id, or an input or reply in its history, must contain. Letter
                case and spacing are ignored, and no character is a wildcard.
            subagents: Whether to list the sessions of sub-agents too.
            limit: The most sessions to return. The default is all.
            after: The last session of the page before. Given only its id, the page starts where
                that session is now, which is the front if it has been active since.

        Raises:
            ConfigError: An argument is not as described here.
            UnknownSession: `after` is an id that the store does not have.
        """
        wanted = checked_filter(labels, status, search, subagents)
        listing.check_page(limit, after)
        return await read_internal(self, partial(listing.page, self._engine, wanted, limit, after))

    async def pending(self, session: str) -> tuple[Pending, ...]:
        """Return the tool calls that a session waits for, without reading its journal.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await read_internal(self, lambda db: index.pending(db, self.name, session), session)

    async def options(self, session: str) -> dict[str, Any]:
        """Return the settings that a front end kept with `Session.remember`, or an empty dict.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.
        """

        def query(db: Database) -> dict[str, Any]:
            text = sessions.column(db, self.name, session, "options")
            return dict(codec.loads(text.encode(), codec.ANY))

        return await read_internal(self, query, session)

    async def parent_of(self, session: str) -> str | None:
        """Return the id of the session that started this one as a sub-agent, if any did.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await read_internal(
            self, lambda db: sessions.parent_of(db, self.name, session), session
        )

    async def root_of(self, session: str) -> str:
        """Return the id of a sub-agent's topmost ancestor. Any other session is its own root.

        Args:
            session: The session's id.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await read_internal(
            self, lambda db: sessions.root_of(db, self.name, session), session
        )

    async def read(self, query: Callable[[Database], T]) -> T:
        """Run your own SQL on one snapshot of the store, which it cannot change.

        Example:
            sql = "SELECT model, sum(cost) FROM ledger WHERE provider = ? GROUP BY model"
            rows = await store.read(lambda db: db.execute(sql, ["openai"]).fetchall())

        Args:
            query: A plain function of a `Database`. It runs in a thread and may be long, since no
                writer waits for it unless the store is in memory. It runs again if its connection
                to a server is lost.

        Returns:
            What `query` returned. An exception from its own Python code is raised unchanged.

        Raises:
            QueryError: A statement or its parameters are wrong, or it tried to write or to end
                the transaction.
            ConfigError: `query` is not a plain function.
        """
        require_plain_function("Store.read", query)

        def guarded(db: Transaction) -> T:
            with db.read_only():
                return run_user_query(self.name, query, db)

        return await self._read(guarded, None)

    def is_held(self, db: Database, session: str) -> bool:
        """Inside a `read`, return whether a live process holds a session's lease.

        Args:
            db: The database that `read` passed to your function.
            session: The session's id. A session that does not exist is not held.
        """
        query = f"SELECT {db.live_holder}, lease FROM sessions s WHERE id = ?"
        row = db.execute(query, (session,)).fetchone()
        return row is not None and self._engine.is_held(*row)

    async def acquire(self, session: str, *, parent: str | None = None) -> Lease:
        """Become a session's one writer, creating the session and the store if they are new.

        `Session` does this for you. If you call it yourself, always release the lease.

        Args:
            session: The session's id.
            parent: For a new sub-agent's session, the id of the session that starts it.

        Raises:
            SessionBusy: A live process holds the session.
            UnknownSession: The store has no session `parent`.
        """
        require_name("A session id", session)
        return await acquire_lease(self._engine, session, parent, owner=self)

    async def _read_journal(self, session: str, consume: Callable[[Iterator[Entry]], T]) -> T:
        """Pass a whole journal to `consume`. If it is long, no other session's write waits."""

        def query(db: Database) -> T:
            return consume(journal.entries(db, self.name, session))

        def query_if_short(db: Database) -> T | None:
            _, last = sessions.key_and_last_entry(db, self.name, session)
            return query(db) if last < journal.SHORT_READ_ENTRIES else None

        # The first read also waits for the writes that were already asked for on the session.
        result = await read_internal(self, query_if_short, session)
        if result is None:
            result = await read_internal(self, query)
        return result

    async def _read(self, query: Work[T], session: str | None) -> T:
        try:
            if session is None:
                return await self._engine.read_concurrently(query)
            return await self._engine.read(session, query)
        except StoreNotCreated:
            pass
        return await asyncio.to_thread(_read_empty_store, query, self.name)

    def _require_session(self, db: Database, session: str | None) -> None:
        if session is not None:
            sessions.key_of(db, self.name, session)


def engine_of(store: Store) -> Engine:
    """Return a store's engine, for tallyloop's own code that writes without a lease."""
    return store._engine


def recent_sessions_of(store: Store) -> RecentSessions:
    """Return what this process remembers of a store's sessions."""
    return store._recent


async def read_internal(store: Store, query: Work[T], session: str | None = None) -> T:
    """Run one of tallyloop's own queries. If it cannot use what it finds, the store is damaged.

    Args:
        store: The store to read.
        query: A function of the database that only reads.
        session: Makes this a short read, which sees the writes already asked for on that session.
            Without it, the query gets a connection of its own and may be long.
    """
    with reporting_damage(store.name):
        return await store._read(query, session)


Location: TypeAlias = str | os.PathLike[str] | Store | None

# A process has one `Store` for each place, so that its sessions share threads and connections.
# A forked child keeps them, since each engine resets itself there.
_open_stores: WeakValueDictionary[Path | str, Store] = WeakValueDictionary()
_open_stores_lock = threading.Lock()


def open_store(target: Location = None) -> Store:
    """Return the store at a path or URL. This connects to nothing and creates nothing.

    Within a process, the same place always gives the same `Store`.

    Example:
        store = open_store("agents.db")
        print(await store.totals())

    Args:
        target: The path of a SQLite file, a `postgresql://` URL, `":memory:"` for a new store that
            is never saved, or a `Store`, which is returned as it is. The default is the variable
            `TALLYLOOP_DB`, or else a file in the user's data folder.

    Raises:
        ConfigError: The target is none of those, or it needs the `postgres` extra.
    """
    if isinstance(target, Store):
        return target
    if target is None:
        target = locations.default_location()
    location = os.fspath(target)
    if location == MEMORY:
        return Store(None)
    place = locations.canonical_place(location)
    with _fork.Uninterrupted(), _open_stores_lock:
        store = _open_stores.get(place)
        if store is None:
            store = Store(place if isinstance(place, Path) else locations.postgres_engine(place))
            _open_stores[place] = store
        return store


def _read_empty_store(query: Work[T], store_name: str) -> T:
    """Stand in for a store that has no tables yet, with empty ones in memory."""
    from tallyloop.store.sqlite.connection import read_file  # This keeps `import tallyloop` quick.

    return read_file(None, query, store_name)
