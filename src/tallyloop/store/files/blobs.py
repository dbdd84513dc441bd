"""The `blobs` table, which has the bytes of each image and document once, under their digest.

`blob_references` says who needs a blob: a session's journal, until it is forgotten, or one of its
submissions, until that input is erased. A blob is written in the transaction of its first
reference, and deleted in that of its last.

Whoever adds or removes a reference locks the blob's row first. So on PostgreSQL a deletion waits
for a writer that is adding a reference, and then sees it, while a writer that comes second finds
the blob gone, and inserts it again. Rows are locked in the order of their digests.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import TypeVar

import msgspec

from tallyloop.core.messages import File
from tallyloop.store.errors import MissingBlob
from tallyloop.store.files import file_codec
from tallyloop.store.sql import Database, Transaction, select_in

T = TypeVar("T")

# The first version of the stored format that has blobs.
FIRST_FORMAT = 2
# The column `submission` has this for a reference of the journal, which its snapshot shares.
JOURNAL = ""

_INSERT = "INSERT INTO blobs (digest, data) VALUES (?, ?) ON CONFLICT (digest)"


class LoadedBlobs:
    """The blobs that one reading has loaded, so that all references to each share its bytes.

    Attributes:
        size: The number of bytes loaded.
    """

    def __init__(self) -> None:
        self.size = 0
        self._by_digest: dict[str, bytes] = {}

    def copy(self) -> "LoadedBlobs":
        """Return one that has these blobs, and keeps any more that it loads to itself."""
        other = LoadedBlobs()
        other.size = self.size
        other._by_digest = self._by_digest.copy()
        return other

    def load(self, db: Database | None, digest: str) -> bytes:
        """Return a blob's bytes, or raise `MissingBlob`. Without `db` it must be loaded already."""
        if digest not in self._by_digest:
            data = None if db is None else read(db, digest)
            if data is None:
                raise MissingBlob(digest)
            self._by_digest[digest] = data
            self.size += len(data)
        return self._by_digest[digest]

    def decode(self, db: Database | None, stored: bytes, decoder: msgspec.json.Decoder[T]) -> T:
        """Return a stored value with its files whole, which are found as by `load`."""
        return file_codec.decode(stored, decoder, partial(self.load, db))


def read(db: Database, digest: str) -> bytes | None:
    """Return a blob's bytes, or `None` if the store does not have them."""
    row = db.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
    # Editing a SQLite store by hand can leave a value of any type.
    return row[0] if row and isinstance(row[0], bytes) else None


def present(db: Transaction, digests: Collection[str]) -> set[str]:
    """Return those of the digests that the store has a blob for."""
    if db.format < FIRST_FORMAT:
        return set()
    rows = select_in(db, "SELECT digest FROM blobs WHERE digest IN ({})", list(digests))
    return {digest for (digest,) in rows}


def by_digest(files: Iterable[File]) -> dict[str, bytes]:
    return {file.digest: file.data for file in files}


def refer(db: Transaction, key: int, submission: str, blobs: Mapping[str, bytes | None]) -> None:
    """Add a session's references to blobs, and store those that are new.

    Args:
        db: A write transaction that has locked the session.
        key: The session's key.
        submission: The id of the submission that needs them, or `JOURNAL`.
        blobs: The bytes for each digest, or `None` if the store is thought to have them.

    Raises:
        MissingBlob: The store lacks a blob whose bytes were not given.
    """
    for digest in sorted(blobs):
        # On PostgreSQL, others can insert the blob and delete it again between two statements.
        while not _lock(db, digest):
            if blobs[digest] is None:
                raise MissingBlob(digest)
            db.execute(f"{_INSERT} DO NOTHING", (digest, blobs[digest]))
        db.execute(
            "INSERT INTO blob_references (session, submission, digest) VALUES (?, ?, ?) "
            "ON CONFLICT DO NOTHING",
            (key, submission, digest),
        )


def overwrite(db: Transaction, digest: str, data: bytes) -> None:
    """Write a blob's bytes whether or not the store has them, at much the same cost either way."""
    # It is emptied first, because SQLite skips the pages that an update leaves as they are.
    db.execute(f"{_INSERT} DO UPDATE SET data = excluded.data", (digest, b""))
    db.execute("UPDATE blobs SET data = ? WHERE digest = ?", (data, digest))


def release_submission(db: Transaction, key: int, id: str, *, keep: Collection[str] = ()) -> None:
    """Remove a submission's references, except to the digests in `keep`."""
    query = "SELECT digest FROM blob_references WHERE session = ? AND submission = ?"
    digests = [digest for (digest,) in db.execute(query, (key, id)).fetchall()]
    _release(db, [(digest, key, id) for digest in digests if digest not in keep])


def release_sessions(db: Transaction, keys: Collection[int]) -> None:
    """Remove all the references of these sessions."""
    query = "SELECT digest, session, submission FROM blob_references WHERE session IN ({})"
    _release(db, list(select_in(db, query, list(keys))))


def _release(db: Transaction, references: list[tuple[str, int, str]]) -> None:
    """Delete these rows of `blob_references`, and each blob that is left without one."""
    for digest, key, submission in sorted(references):
        _lock(db, digest)
        db.execute(
            "DELETE FROM blob_references WHERE session = ? AND submission = ? AND digest = ?",
            (key, submission, digest),
        )
        db.execute(
            "DELETE FROM blobs WHERE digest = ? "
            "AND NOT EXISTS (SELECT 1 FROM blob_references WHERE digest = ?)",
            (digest, digest),
        )


def _lock(db: Transaction, digest: str) -> bool:
    """Lock a blob's row until the transaction ends. Return whether there is one."""
    query = f"SELECT 1 FROM blobs WHERE digest = ?{db.for_update}"
    return db.execute(query, (digest,)).fetchone() is not None
