"""Getting a session's state at a cost that does not grow with its journal.

The fold starts from the latest state at hand: one that this process remembers, or else the
snapshot, or else that of a new session. Only the entries after it are read.
"""

import asyncio
from functools import partial

from msgspec import field
from msgspec.structs import replace

from tallyloop.core.errors import StoreDamaged
from tallyloop.core.fold import fold
from tallyloop.core.history import common_length, copy_of, with_older
from tallyloop.core.messages import Value
from tallyloop.core.state import AgentState
from tallyloop.store import journal, sessions
from tallyloop.store.caches import snapshots
from tallyloop.store.caches.older_messages import OlderMessages
from tallyloop.store.caches.snapshots import Outdated, Unusable
from tallyloop.store.engine import MEMORY
from tallyloop.store.errors import reporting_damage
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.journal import EntryRow
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Store, engine_of, read_internal

# A snapshot is due when this many entries, or messages, have come since the last.
SNAPSHOT_EVERY = 128


class Restored(Value, frozen=True):
    """A state that the store has, and what is known of the session's snapshot.

    Attributes:
        state: The state.
        size: The bytes of the entries that it was folded from, and of the snapshot's head.
        older: The messages of the snapshot that the fold started from, if it did.
        snapshot_seq: The number of the last entry in the latest snapshot known, or 0.
        snapshot_length: The number of messages in that snapshot.
        snapshot_is_damaged: Whether that snapshot could not be used.
        is_from_memory: Whether the fold started from a state that this process remembered.
        loaded: The blobs that have been read for it, which `older` adds to.
    """

    state: AgentState = AgentState()
    size: int = 0
    older: OlderMessages | None = None
    snapshot_seq: int = 0
    snapshot_length: int = 0
    snapshot_is_damaged: bool = False
    is_from_memory: bool = False
    loaded: LoadedBlobs = field(default_factory=LoadedBlobs)

    @property
    def total_size(self) -> int:
        """The bytes of JSON and of files that are in memory because of this state, at most."""
        return self.size + self.loaded.size + (0 if self.older is None else self.older.size)

    @property
    def needs_rebuild(self) -> bool:
        """Whether any part of the snapshot has been found damaged."""
        return self.snapshot_is_damaged or (self.older is not None and self.older.found_damage)

    def is_snapshot_due(self, state: AgentState) -> bool:
        """Say whether the snapshot should be written again, now that the store has `state`."""
        new_entries = state.seq - self.snapshot_seq
        new_messages = len(state.history) - self.snapshot_length
        return max(new_entries, new_messages) >= SNAPSHOT_EVERY or self.needs_rebuild


# A state to start the fold from, and the entries that follow it.
_Start = tuple[Restored, list[EntryRow]]


async def restore(store: Store, session: str, remembered: Restored | None = None) -> Restored:
    """Return a session's state as its journal has it, without recovering it from a crash.

    Args:
        store: The store.
        session: The session's id.
        remembered: An earlier state of the session. It is used only if the journal still has it.

    Raises:
        UnknownSession: The store has no such session.
    """
    quick = await read_internal(store, partial(_quick_start, store, session, remembered), session)
    if quick is not None:
        return _caught_up(store, *quick)
    _, restored = await _from_snapshot(store, session, LoadedBlobs(), with_window=True)
    return restored


async def write_snapshot(store: Store, session: str, known: Restored) -> Restored:
    """Bring a session's snapshot up to its last entry, and return `known` with that noted.

    The new snapshot is folded from the old one and the journal, and not taken from memory, so
    nothing that a program does to its own copy of the state can reach it. The caller must hold the
    session, so that no other snapshot is written meanwhile.
    """
    loaded = known.loaded.copy()
    if known.needs_rebuild:
        before, after = await _from_journal(store, session, loaded)
    else:
        before, after = await _from_snapshot(store, session, loaded, with_window=False)
    state = after.state
    if state.seq == 0:
        return known  # The lease was lost, and the session has been forgotten since.
    unchanged = await asyncio.to_thread(common_length, before.state.history, state.history)
    if before.needs_rebuild:
        unchanged = 0
    start = 0
    if unchanged:
        # The page with the last unchanged message is written again, since it may have room left.
        start = await read_internal(store, partial(_page_start, store, session, unchanged - 1))
    encoded = await asyncio.to_thread(snapshots.encode, session, state, start)

    def write(db: Transaction) -> None:
        key = sessions.lock(db, session)
        # If the lease was lost, the session may have been written to or forgotten since.
        if key is None or sessions.column(db, store.name, session, "head") != state.head:
            return
        # Anyone may have deleted the earlier pages, which these were to follow.
        if start == 0 or snapshots.exists(db, key):
            snapshots.write(db, key, start, encoded)

    await engine_of(store).write(session, write, flush=False)
    if known.older is not None:
        known.older.found_damage = False
    return replace(
        known, snapshot_seq=state.seq, snapshot_length=len(state.history), snapshot_is_damaged=False
    )


def _quick_start(
    store: Store, session: str, remembered: Restored | None, db: Transaction
) -> _Start | None:
    """Return the remembered state, or else an empty one, with the few entries that follow it.

    This runs on the thread that all sessions' writes wait for. So if there is much to read, it
    returns `None` instead.
    """
    key, last = sessions.key_and_last_entry(db, store.name, session)
    start = Restored()
    if remembered and journal.has_entry(db, key, remembered.state.seq, remembered.state.head):
        # A history grows in storage that it shares, so each holder needs one of its own.
        state = replace(remembered.state, history=copy_of(remembered.state.history))
        start = replace(remembered, state=state, is_from_memory=True)
    elif last > 0 and snapshots.exists(db, key):
        return None  # Even a short journal may be large: a fork's first entry has a whole history.
    if last - start.state.seq >= journal.SHORT_READ_ENTRIES:
        return None
    return start, journal.entry_rows(db, session, key, start.state.seq, last, start.loaded)


async def _from_snapshot(
    store: Store, session: str, loaded: LoadedBlobs, *, with_window: bool
) -> tuple[Restored, Restored]:
    """Return the snapshot's state, which is empty if it has none to give, and the latest state."""

    def query(db: Transaction) -> _Start:
        key, last = sessions.key_and_last_entry(db, store.name, session)
        try:
            start = _read_snapshot(db, store, session, key, loaded, with_window=with_window)
        except (Unusable, Outdated):
            start = Restored(snapshot_is_damaged=True, loaded=loaded)
        return start, journal.entry_rows(db, session, key, start.state.seq, last, loaded)

    start, rows = await read_internal(store, query)
    try:
        return start, await asyncio.to_thread(_caught_up, store, start, rows)
    except StoreDamaged:
        if start.older is None:
            raise
    # The entries do not follow from the snapshot. The whole journal shows which is at fault.
    return await _from_journal(store, session, loaded)


async def _from_journal(
    store: Store, session: str, loaded: LoadedBlobs
) -> tuple[Restored, Restored]:
    """Do as `_from_snapshot` does when the snapshot is damaged, by folding the whole journal."""
    start = Restored(snapshot_is_damaged=True, loaded=loaded)

    def query(db: Transaction) -> list[EntryRow]:
        key, last = sessions.key_and_last_entry(db, store.name, session)
        return journal.entry_rows(db, session, key, 0, last, loaded)

    rows = await read_internal(store, query)
    return start, await asyncio.to_thread(_caught_up, store, start, rows)


def _read_snapshot(
    db: Transaction, store: Store, session: str, key: int, loaded: LoadedBlobs, *, with_window: bool
) -> Restored:
    """Read the head and the last page, and with `with_window` all that the model still sees."""
    head = snapshots.read_head(db, key, loaded)
    if head is None:
        return Restored(loaded=loaded)
    older = OlderMessages(store, session, head, loaded)
    first = max(head.length - 1, 0)
    if with_window:
        view = head.state.view
        first = min(first, view.start)
        if store.name == MEMORY:
            # Its one thread also runs `Store.read`, whose query could not wait for a later read.
            first = 0
        for kept in view.compaction.kept if view.compaction else ():
            older.add(snapshots.read_pages(db, session, key, head, kept, kept + 1, loaded))
    older.add(snapshots.read_pages(db, session, key, head, first, head.length, loaded))
    state = replace(head.state, history=with_older(older, first, older[first:]))
    return Restored(
        state, head.size, older, snapshot_seq=state.seq, snapshot_length=head.length, loaded=loaded
    )


def _caught_up(store: Store, start: Restored, rows: list[EntryRow]) -> Restored:
    with reporting_damage(store.name):
        state = fold((journal.entry_of(row, start.loaded) for row in rows), start.state)
    return replace(start, state=state, size=start.size + sum(len(row[-1]) for row in rows))


def _page_start(store: Store, session: str, position: int, db: Transaction) -> int:
    return snapshots.page_start(db, sessions.key_of(db, store.name, session), position)
