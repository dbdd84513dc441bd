"""`Engine`: all that differs between SQLite and PostgreSQL, apart from the dialect in `sql`."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias, TypeVar

from tallyloop import _fork
from tallyloop.store.observers import Observers
from tallyloop.store.sql import Transaction

T = TypeVar("T")

# The body of one transaction.
Work: TypeAlias = Callable[[Transaction], T]

# The name of a store that is never saved.
MEMORY = ":memory:"

# How long a statement waits for a lock that another program has.
LOCK_WAIT_SECONDS = 30.0
# Other writes queue behind a rewrite that is waiting for its lock, so a rewrite gives up sooner.
REWRITE_WAIT_SECONDS = 5.0


class Engine(ABC):
    """Runs transactions off the event loop, and knows which holders of leases are alive.

    The transactions of one session run in the order that they were asked for, and go ahead even if
    the task that asked is cancelled. Whatever the database raises comes out as a `StoreError`.

    A lease is identified by a random token. Its holder is the name of the process that took it.

    Attributes:
        name: The store's name, for messages.
        path: The store's file, if it has one.
        leases: The tokens of the leases that this process holds or is taking.
        unreleased: The session and the token of each lease whose release could not be written.
        observers: Those in this process that want to hear of changes at once.
    """

    def __init__(self, name: str, path: Path | None = None) -> None:
        self.name = name
        self.path = path
        self.leases: set[str] = set()
        self.unreleased: list[tuple[str, str]] = []
        self.observers = Observers()
        _fork.in_child(self, Engine._forget_parents_work)

    def _forget_parents_work(self) -> None:
        self.leases.clear()
        self.unreleased.clear()
        self.observers = Observers()

    @abstractmethod
    def add_user(self) -> None:
        """Keep threads and connections ready until the matching `remove_user`."""

    @abstractmethod
    async def remove_user(self) -> None:
        """Undo one `add_user`. After the last, the engine's threads end."""

    @abstractmethod
    def read(self, session: str, query: Work[T]) -> Awaitable[T]:
        """Run a short query, after the writes that were already asked for on this session.

        An engine may raise `StoreNotCreated` if nothing has been written to the store yet.
        """

    @abstractmethod
    async def read_concurrently(self, query: Work[T]) -> T:
        """Run a query that may be long, on a connection for which no write waits.

        An engine may raise `StoreNotCreated` if nothing has been written to the store yet.
        """

    @abstractmethod
    def write(self, session: str, work: Work[T], *, flush: bool = True) -> Awaitable[T]:
        """Run `work` in a transaction and commit it, creating the store if need be.

        Args:
            session: The session whose transactions this one is ordered with.
            work: It may run again, after a rollback or after a commit that went unacknowledged.
            flush: If false, an engine that cannot lose a commit while this process lives may
                leave it for the next commit to flush to disk.
        """

    @abstractmethod
    async def exists(self) -> bool:
        """Return whether anything has created the store yet."""

    @abstractmethod
    async def rewrite(self, max_bytes: float) -> str | None:
        """Rewrite the store's files without deleted content, if they are within `max_bytes`.

        Returns:
            `None` if no byte of deleted content remains, and otherwise the reason why some may.
        """

    @abstractmethod
    def announce(self, db: Transaction, lease: str) -> str:
        """Start showing other processes that the holder of a new lease is alive.

        Returns:
            This process's name as a holder, which starts with its process id and a hyphen.
        """

    @abstractmethod
    def _withdraw(self, db: Transaction, lease: str) -> None:
        """Undo `announce`."""

    @abstractmethod
    def _is_this_process(self, holder: str) -> bool: ...

    @abstractmethod
    def _is_alive(self, holder: str) -> bool: ...

    def is_held(self, holder: str | None, lease: str | None) -> bool:
        """Return whether a live process holds a session, given its `live_holder` and `lease`."""
        if holder is None:
            return False
        if self._is_this_process(holder):
            # Our own leases are known exactly, even one whose release could not be written.
            return lease in self.leases
        return self._is_alive(holder)

    def is_known_dead(self, holder: str | None) -> bool:
        """Return whether a holder's process is sure to have ended, and is not just silent."""
        if holder is None or self._is_this_process(holder):
            return False
        return not self._is_alive(holder)

    def held_by_older_release(self, db: Transaction) -> list[str]:
        """Return the sessions that a live process of the release with format 1 holds."""
        # We index a session as we take its lease, and that release never does.
        query = (
            f"SELECT id, {db.live_holder}, lease FROM sessions s "
            "WHERE active_at IS NULL AND lease IS NOT NULL"
        )
        rows = db.execute(query).fetchall()
        return [session for session, holder, lease in rows if self.is_held(holder, lease)]

    def shut_out_older_release(self, db: Transaction) -> list[str]:
        """Make that release refuse the store, unless that would cut one of its runs short.

        On SQLite the migration has done so already, since a run there keeps its connection.

        Returns:
            The sessions that it still holds.
        """
        return self.held_by_older_release(db)

    def revoke(self, db: Transaction, session: str, lease: str) -> None:
        """End a lease, if it is still the session's."""
        clear = "UPDATE sessions SET holder = NULL, lease = NULL WHERE id = ? AND lease = ?"
        db.execute(clear, (session, lease))
        self._withdraw(db, lease)


def too_large_to_rewrite(size: int) -> str:
    return f"it takes {size / 1e9:.1f} GB, and every writer would wait while it was rewritten"
