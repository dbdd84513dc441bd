"""The messages of a snapshot, which are read from the store only when somebody asks for them."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import overload

from tallyloop.core.errors import StateError, UnknownSession
from tallyloop.core.fold import fold
from tallyloop.core.messages import Message
from tallyloop.store import journal, sessions
from tallyloop.store.blocking import wait_for
from tallyloop.store.caches import snapshots
from tallyloop.store.caches.snapshots import Head, Outdated, Page, Unusable
from tallyloop.store.files import file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Store, read_internal, recent_sessions_of


class OlderMessages(Sequence[Message]):
    """The history of one snapshot. Asking for a message that has not been read yet blocks.

    The answer is the same whatever the session has done since, because the journal is folded
    instead if a page has been replaced or damaged. Only the loss of that journal, as by `forget`,
    makes it raise `StateError`.

    Attributes:
        size: The bytes of JSON that have been read so far.
        found_damage: Whether a page could not be used, so that the snapshot should be built anew.
    """

    def __init__(self, store: Store, session: str, head: Head, loaded: LoadedBlobs) -> None:
        self.size = 0
        self.found_damage = False
        self._store = store
        self._session = session
        self._head = head
        self._loaded = loaded
        self._by_position: dict[int, Message] = {}

    def add(self, pages: Iterable[Page]) -> None:
        """Keep pages that have been read. A message that is here already stays the same object."""
        for page in pages:
            if page.start not in self._by_position:
                self.size += page.size
            for position, message in enumerate(page.messages, page.start):
                self._by_position.setdefault(position, message)

    def __len__(self) -> int:
        return self._head.length

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        positions = range(len(self))  # resolves negative indexes and slices, or raises IndexError
        if isinstance(index, slice):
            return self._messages_at(positions[index])
        return self._messages_at([positions[index]])[0]

    def _messages_at(self, positions: Sequence[int]) -> list[Message]:
        missing = [position for position in positions if position not in self._by_position]
        if missing:
            self._load(min(missing), max(missing) + 1)
        return [self._by_position[position] for position in positions]

    def _load(self, start: int, stop: int) -> None:
        store, session = self._store, self._session
        size_before = self.size + self._loaded.size
        pages = wait_for(lambda: read_internal(store, partial(self._read, start, stop)))
        if pages is None:
            raise StateError(
                f"The older messages of session {session} are no longer in the store "
                f"{store.name}, as happens when it is forgotten. Open the session anew."
            )
        self.add(pages)
        # The state that this process remembers of the session may share these messages.
        added = self.size + self._loaded.size - size_before
        recent_sessions_of(store).grow(store.name, session, added)

    def _read(self, start: int, stop: int, db: Transaction) -> list[Page] | None:
        """Return pages with these messages, or `None` if the journal that had them is gone."""
        name, session, state = self._store.name, self._session, self._head.state
        try:
            key = sessions.key_of(db, name, session)
        except UnknownSession:  # The store has been deleted or replaced.
            return None
        if not journal.has_entry(db, key, state.seq, state.head):
            return None
        try:
            return snapshots.read_pages(db, session, key, self._head, start, stop, self._loaded)
        except Unusable:
            self.found_damage = True
        except Outdated:
            pass
        _, last = sessions.key_and_last_entry(db, name, session)
        rows = journal.entry_rows(db, session, key, 0, last, self._loaded)[: state.seq]
        messages = tuple(fold(journal.entry_of(row, self._loaded) for row in rows).history)
        stored, _ = file_codec.encode(messages)
        return [Page(0, messages, len(stored))]
