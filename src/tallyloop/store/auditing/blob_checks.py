"""Checks, for `audit`, that the store has each file that it needs, unaltered, and no other."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256

from tallyloop.core.records import Entry
from tallyloop.store import journal
from tallyloop.store.auditing.checks import Damage, Finding
from tallyloop.store.errors import MissingBlob
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.sql import Transaction


class SessionBlobs:
    """Gathers what one session refers to while it is read, and then checks that.

    Args:
        sound: The digests of the blobs that this audit has found unaltered. It is added to.

    Attributes:
        loaded: The blobs that have been read for this session.
    """

    def __init__(self, sound: set[str]) -> None:
        self.loaded = LoadedBlobs()
        self._sound = sound
        # Pairs of who needs a blob, which is a submission's id or `JOURNAL`, and its digest.
        self._needed: set[tuple[str, str]] = set()

    def note(self, submission: str, stored: bytes | None) -> None:
        """Note what a record or an input refers to, or raise `ValueError` if that is unreadable."""
        self._needed.update((submission, digest) for digest in file_codec.digests_in(stored))

    def check(
        self, db: Transaction, session: str, key: int, whole_journal: Sequence[Entry] | None
    ) -> list[Finding]:
        """Return the faults, given the journal's entries if all of them could be decoded."""
        if db.format < blobs.FIRST_FORMAT:
            return []
        query = "SELECT id, message, earlier FROM submissions WHERE session = ?"
        for id, *inputs in db.execute(query, (key,)).fetchall():
            for stored in filter(None, inputs):
                # An input that cannot be read is then reported by its needless references.
                with suppress(ValueError, AttributeError):
                    self.note(id, journal.record_bytes(stored))
        query = "SELECT submission, digest FROM blob_references WHERE session = ?"
        references = set(db.execute(query, (key,)).fetchall())

        findings = [Finding(Damage.BLOB, problem, session) for problem in self._faults(db)]
        for _, digest in sorted(self._needed - references):
            problem = f"Its reference to the file {digest} is missing, so `forget` may delete that."
            findings.append(Finding(Damage.BLOB, problem, session))
        needless = references - self._needed
        if needless and whole_journal is not None:
            # A snapshot makes a blob of an image that a record of format 1 has in place.
            for entry in whole_journal:
                for file in file_codec.files_in(entry.record):
                    needless.discard((blobs.JOURNAL, file.digest))
            for digest in sorted(str(digest) for _, digest in needless):
                problem = f"It keeps the file {digest}, which none of its messages has."
                findings.append(Finding(Damage.ORPHAN, problem, session))
        return findings

    def _faults(self, db: Transaction) -> Iterator[str]:
        for digest in sorted({digest for _, digest in self._needed} - self._sound):
            try:
                data = self.loaded.load(db, digest)
            except MissingBlob:
                yield f"The file {digest} is missing."
                continue
            if sha256(data).hexdigest() == digest:
                self._sound.add(digest)
            else:
                yield f"The file {digest} has been altered."


def orphaned_blobs(db: Transaction) -> list[Finding]:
    """Find the blobs that have no reference, and so would never be deleted."""
    if db.format < blobs.FIRST_FORMAT:
        return []
    rows = db.execute(
        "SELECT digest FROM blobs b "
        "WHERE NOT EXISTS (SELECT 1 FROM blob_references r WHERE r.digest = b.digest) ORDER BY 1"
    )
    return [Finding(Damage.ORPHAN, f"Nothing refers to the file {digest}.") for (digest,) in rows]
