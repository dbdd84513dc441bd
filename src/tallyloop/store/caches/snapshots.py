"""The `snapshots` table: a long session's state as of one entry, so that it need not be folded.

A snapshot is a head, which has the state without its history, and pages of messages. Opening a
session takes only the pages that the model still sees, and a new snapshot rewrites only the pages
that have changed. Each row is JSON under zlib, whose checksum shows when it is damaged. Images and
documents are references to blobs, as in the journal.

Nothing depends on a snapshot. One that is missing, damaged or of another version is built again.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.history import History
from tallyloop.core.messages import File, Message, Value
from tallyloop.core.state import AgentState
from tallyloop.store import journal
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sql import Database, Transaction

T = TypeVar("T")

# The first version of the stored format that has snapshots.
FIRST_FORMAT = 2
# Raise this whenever the same journal would fold to another state, as when a field is added.
VERSION = 8

# In a page's row, the column `page` is the position of its first message. In the head's it is this.
_HEAD = -1
# A page ends with the message that takes it to either size.
_PAGE_MESSAGES = 128
_PAGE_BYTES = 64_000
_ZLIB_LEVEL = zlib.Z_BEST_SPEED


class Unusable(Exception):
    """A snapshot is damaged, or is not of the journal that it is stored with."""


class Outdated(Exception):
    """A page has been replaced by that of a later snapshot, whose history may differ."""


class Head(Value, frozen=True):
    """All of a snapshot but its messages.

    Attributes:
        state: The session's state, with an empty history.
        length: The number of messages that its history has.
        size: The bytes of its JSON.
    """

    state: AgentState
    length: int
    size: int


class Page(Value, frozen=True):
    """Consecutive messages of a snapshot.

    Attributes:
        start: The position of the first of them in the history.
        messages: The messages.
        size: The bytes of their JSON.
    """

    start: int
    messages: tuple[Message, ...]
    size: int


class Encoded(NamedTuple):
    """What is to be written for a snapshot.

    Attributes:
        rows: The `page` and `data` of each row.
        files: The files that those refer to.
    """

    rows: list[tuple[int, bytes]]
    files: list[File]


class _StoredHead(Value, frozen=True):
    version: int
    length: int
    state: str


class _StoredPage(Value, frozen=True):
    """A page as it is stored. It repeats its session and start, so a misplaced row is noticed.

    Attributes:
        written_at: The number of the last entry of the snapshot that wrote this page.
    """

    session: str
    start: int
    written_at: int
    messages: tuple[Message, ...]


_STORED_HEAD = msgspec.json.Decoder(_StoredHead)
_STORED_PAGE = msgspec.json.Decoder(_StoredPage)
_STATE_WITHOUT_HISTORY = msgspec.json.Decoder(AgentState, dec_hook=lambda *_: History())


def exists(db: Transaction, key: int) -> bool:
    """Say whether a session has a snapshot, which may yet turn out to be unusable."""
    if db.format < FIRST_FORMAT:
        return False
    query = "SELECT 1 FROM snapshots WHERE session = ? AND page = ?"
    return db.execute(query, (key, _HEAD)).fetchone() is not None


def read_head(db: Transaction, key: int, loaded: LoadedBlobs) -> Head | None:
    """Return the head of a session's snapshot, or `None` if it has none of this version.

    Raises:
        Unusable: The head is damaged, or the journal lacks the entry that it ends with.
    """
    if db.format < FIRST_FORMAT:
        return None
    query = "SELECT data FROM snapshots WHERE session = ? AND page = ?"
    row = db.execute(query, (key, _HEAD)).fetchone()
    if row is None:
        return None
    stored, size = _unpack(db, row[0], _STORED_HEAD, loaded)
    if stored.version != VERSION:
        return None
    try:
        state = loaded.decode(db, stored.state.encode(), _STATE_WITHOUT_HISTORY)
    except (ValueError, RecursionError):
        raise Unusable("its state cannot be decoded") from None
    if not journal.has_entry(db, key, state.seq, state.head):
        raise Unusable(f"the journal lacks its last entry, number {state.seq}")
    return Head(state, stored.length, size)


def read_pages(
    db: Database, session: str, key: int, head: Head, start: int, stop: int, loaded: LoadedBlobs
) -> list[Page]:
    """Return the pages of the snapshot with `head` that have the messages from `start` to `stop`.

    Raises:
        Unusable: A page is damaged or missing.
        Outdated: A page is newer than `head`.
    """
    if start >= stop:
        return []
    position = page_start(db, key, start)
    query = "SELECT data FROM snapshots WHERE session = ? AND page >= ? AND page < ? ORDER BY page"
    pages = []
    for (data,) in db.execute(query, (key, position, stop)).fetchall():
        stored, size = _unpack(db, data, _STORED_PAGE, loaded)
        if stored.written_at > head.state.seq:
            raise Outdated
        if (stored.session, stored.start) != (session, position):
            break
        pages.append(Page(position, stored.messages, size))
        position += len(stored.messages)
    if position < stop:
        raise Unusable(f"it lacks message {position}")
    return pages


def page_start(db: Database, key: int, position: int) -> int:
    """Return where the page with the message at `position` starts, or 0 if there is none."""
    query = "SELECT max(page) FROM snapshots WHERE session = ? AND page >= 0 AND page <= ?"
    (start,) = db.execute(query, (key, position)).fetchone()
    return start or 0


def encode(session: str, state: AgentState, start: int) -> Encoded:
    """Return the rows of a snapshot of `state`: its head, and its pages from message `start` on."""
    without_history, files = file_codec.encode(replace(state, history=()))
    head = _StoredHead(VERSION, len(state.history), without_history.decode())
    rows = [(_HEAD, zlib.compress(codec.dumps(head), _ZLIB_LEVEL))]
    for messages in _paginate(state.history.tail(start)):
        page, own_files = file_codec.encode(_StoredPage(session, start, state.seq, messages))
        rows.append((start, zlib.compress(page, _ZLIB_LEVEL)))
        files += own_files
        start += len(messages)
    return Encoded(rows, files)


def write(db: Transaction, key: int, start: int, encoded: Encoded) -> None:
    """Put the rows from `encode` in place of the head and of the pages from `start` on."""
    delete = "DELETE FROM snapshots WHERE session = ? AND (page < 0 OR page >= ?)"
    db.execute(delete, (key, start))
    insert = "INSERT INTO snapshots (session, page, data) VALUES (?, ?, ?)"
    db.executemany(insert, [(key, page, data) for page, data in encoded.rows])
    # The journal refers to these already, unless it has them in place, as format 1 did.
    blobs.refer(db, key, blobs.JOURNAL, blobs.by_digest(encoded.files))


def read_whole(
    db: Transaction, session: str, key: int, loaded: LoadedBlobs | None = None
) -> AgentState | None:
    """Return the state in a session's snapshot with all its messages, if it has a snapshot.

    Raises:
        Unusable: Any part of it is damaged.
    """
    loaded = loaded or LoadedBlobs()
    head = read_head(db, key, loaded)
    if head is None:
        return None
    try:
        pages = read_pages(db, session, key, head, 0, head.length, loaded)
    except Outdated:
        raise Unusable("it has a page that is newer than its head") from None
    messages = [message for page in pages for message in page.messages]
    return replace(head.state, history=History(messages))


def _paginate(messages: Sequence[Message]) -> Iterator[tuple[Message, ...]]:
    page: list[Message] = []
    size = 0
    for message in messages:
        page.append(message)
        stored, _ = file_codec.encode(message)
        size += len(stored)
        if len(page) == _PAGE_MESSAGES or size >= _PAGE_BYTES:
            yield tuple(page)
            page, size = [], 0
    if page:
        yield tuple(page)


def _unpack(
    db: Database, data: bytes, decoder: msgspec.json.Decoder[T], loaded: LoadedBlobs
) -> tuple[T, int]:
    """Return a row's value, and the size of its JSON."""
    try:
        plain = zlib.decompress(data)
        return loaded.decode(db, plain, decoder), len(plain)
    except (zlib.error, TypeError, ValueError):
        raise Unusable("one of its rows cannot be decoded") from None
