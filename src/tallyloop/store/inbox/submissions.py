"""The `submissions` table: inputs that anyone may add while another process holds the session.

A submission's id is also the id of its run. Its row is updated in the transactions that write the
run's journal, as the ledger is, so no crash can leave an input both taken and still waiting. Code
that writes these rows must lock the session's row first.

A submission is open while it is queued, running or paused. `admission.py` adds one, and
`lifecycle.py` takes it from there.

The column `message` has the input as it was given, before any hook has seen it, so it is kept only
while its run may yet start. It is null once the run has started, and empty if it never will.
`earlier` has the messages that are to precede it, and is erased with it. The files of both are
blobs, which the submission refers to only until then.

An input that `steers` may be taken by the run that is under way. Its row then has the status
"joined", and `joined` has the id of that run, whose row says how both stand.

No journal records the end of a submission that never ran. So that a feed can tell of it once and in
its place, `end_order` counts such endings within the session, and `end_seq` is the number of the
last entry at the time. It is null again if the submission is queued again.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec

from tallyloop.core import codec
from tallyloop.core.messages import ToolSpec, Value
from tallyloop.core.state import RunOutcome
from tallyloop.core.usage import Totals
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.indexing import index
from tallyloop.store.sql import Database, Transaction, placeholders


class SubmissionStatus(StrEnum):
    """Where a submitted input stands.

    Attributes:
        QUEUED: It is stored, and its run has not begun.
        RUNNING: Its run has begun. It keeps this status between one worker and the next.
        PAUSED: Its run is waiting for a decision, such as an approval.
        FINISHED: Its run has an outcome.
        FAILED: Its run, or the opening of its session, ended in an error.
        CANCELLED: It was cancelled before or during its run.
    """

    QUEUED = "queued"
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Ending(Value, frozen=True):
    """How a submission's run last stopped, as the `ending` column stores it."""

    outcome: RunOutcome | None = None
    error: str = ""
    totals: Totals = Totals()
    blocked: bool = False


class Settings(Value, frozen=True):
    """What a submission was given besides its input, as the `settings` column stores it.

    Attributes:
        after_seq: The number of the session's last entry when it was submitted.
        after_endings: The session's highest `end_order` then.
        replaces: The id of the message that the history is to be rewound to.
        client_tools: The tools that its submitter runs.
    """

    after_seq: int = 0
    after_endings: int = 0
    replaces: str | None = None
    client_tools: tuple[ToolSpec, ...] = ()


class Setup(Value, frozen=True):
    """What the `Session` that runs a submission must have.

    Attributes:
        labels: The labels that it was submitted with, over those of earlier submissions.
        client_tools: The tools that its submitter runs.
    """

    labels: dict[str, str] = {}
    client_tools: tuple[ToolSpec, ...] = ()


class StoredRow(NamedTuple):
    """Every column of a submission but its session's key, which differs between stores."""

    id: str
    number: int
    key: str
    digest: str
    queue: str
    route: str
    status: str
    cancel: int
    revision: int
    message: bytes | None
    ending: bytes | None
    labels: str = "{}"
    steers: int = 0
    settings: bytes | None = None
    earlier: bytes | None = None
    joined: str | None = None
    end_order: int | None = None
    end_seq: int | None = None


# The partial index of open rows is used only by a condition that is spelt exactly like its own.
IS_OPEN = "status IN ('queued', 'running', 'paused')"
# The highest `end_order` of the row `s` of `sessions`.
LAST_END_ORDER = (
    "(SELECT coalesce(max(end_order), 0) FROM submissions o "
    "WHERE o.session = s.key AND end_order IS NOT NULL)"
)

_ENDING = msgspec.json.Decoder(Ending)
_SETTINGS = msgspec.json.Decoder(Settings)
_LABELS = msgspec.json.Decoder(dict[str, str])
_FORMAT_1_COLUMNS = ", ".join(
    name for name in StoredRow._fields if name not in StoredRow._field_defaults
)
_COLUMNS = ", ".join(StoredRow._fields)
_PLACEHOLDERS = placeholders(StoredRow._fields)
_INSERT = f"INSERT INTO submissions (session, {_COLUMNS}) VALUES (?, {_PLACEHOLDERS})"


def decode_ending(stored: bytes) -> Ending:
    return codec.loads(stored, _ENDING)


def decode_settings(stored: bytes | None) -> Settings:
    return Settings() if stored is None else codec.loads(stored, _SETTINGS)


def encode_labels(labels: dict[str, str]) -> str:
    """Return one text for equal labels, so that SQL can compare them."""
    return codec.dumps(dict(sorted(labels.items()))).decode()


def decode_labels(stored: str) -> dict[str, str]:
    return codec.loads(stored.encode(), _LABELS)


def digests_of_files(message: bytes | None, earlier: bytes | None) -> set[str]:
    """Return the digests of the blobs that these two columns of a row refer to."""
    return {*file_codec.digests_in(message), *file_codec.digests_in(earlier)}


def insert(db: Database, session_key: int, row: StoredRow) -> None:
    db.execute(_INSERT, (session_key, *row))


def count_endings(db: Transaction, session_key: int) -> int:
    """Return the session's highest `end_order`."""
    if db.format < index.FIRST_FORMAT:
        return 0
    query = f"SELECT {LAST_END_ORDER} FROM sessions s WHERE s.key = ?"
    return int(db.execute(query, (session_key,)).fetchone()[0])


def setup_of(db: Transaction, id: str) -> Setup:
    """Return what the session that runs a submission must have."""
    if db.format < index.FIRST_FORMAT:
        return Setup()
    row = db.execute("SELECT labels, settings FROM submissions WHERE id = ?", (id,)).fetchone()
    if row is None:
        return Setup()
    return Setup(decode_labels(row[0]), decode_settings(row[1]).client_tools)


def last_entry_before(db: Transaction, id: str) -> int:
    """Return the number of an entry that precedes all of a submission's own, or 0."""
    if db.format < index.FIRST_FORMAT:
        return 0
    row = db.execute("SELECT settings FROM submissions WHERE id = ?", (id,)).fetchone()
    return 0 if row is None else decode_settings(row[0]).after_seq


def select_open(columns: str) -> str:
    """Return a query for a session's open rows, oldest first. It takes the session's key."""
    return f"SELECT {columns} FROM submissions WHERE session = ? AND {IS_OPEN} ORDER BY number"


def first_open(db: Database, session_key: int) -> str | None:
    """Return the id of the session's oldest open submission, if it has one."""
    row = db.execute(f"{select_open('id')} LIMIT 1", (session_key,)).fetchone()
    return None if row is None else str(row[0])


def export_rows(db: Transaction, session: str) -> list[StoredRow]:
    """Return a session's rows, oldest first, for `import_rows` to write to another store."""
    session_key = "(SELECT key FROM sessions WHERE id = ?)"
    columns = _COLUMNS if db.format >= index.FIRST_FORMAT else _FORMAT_1_COLUMNS
    query = f"SELECT {columns} FROM submissions WHERE session = {session_key} ORDER BY number"
    return [StoredRow(*row) for row in db.execute(query, (session,))]


def import_rows(
    db: Transaction, session_key: int, rows: Sequence[StoredRow], carried: Mapping[str, bytes]
) -> None:
    """Insert rows into a session, replacing any that have the same ids.

    Raises:
        MissingBlob: A row has a file that is neither in the store nor among those `carried`.
    """
    for row in rows:
        db.execute("DELETE FROM submissions WHERE id = ?", (row.id,))
        insert(db, session_key, row)
        needed = {
            digest: carried.get(digest) for digest in digests_of_files(row.message, row.earlier)
        }
        blobs.refer(db, session_key, row.id, needed)
    # This comes last, since one row may need a blob that another has let go of.
    for row in rows:
        keep = digests_of_files(row.message, row.earlier)
        blobs.release_submission(db, session_key, row.id, keep=keep)
