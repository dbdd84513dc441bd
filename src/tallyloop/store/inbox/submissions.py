"""The `submissions` table: inputs that anyone may add while another process holds the session.

A submission's id is also the id of its run. Its row is updated in the transactions that write the
run's journal, as the ledger is, so no crash can leave an input both taken and still waiting. Code
that writes these rows must lock the session's row first.

A submission is open while it is queued, running or paused.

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
from hashlib import sha256
from typing import NamedTuple

import msgspec

from tallyloop.core import codec
from tallyloop.core.errors import Cancelled
from tallyloop.core.messages import Document, Message, Stop, ToolSpec, UserMessage, Value
from tallyloop.core.records import Entry, InputAppended, RunReopened, RunStarted
from tallyloop.core.state import AgentState, Phase, RunOutcome
from tallyloop.core.usage import Totals
from tallyloop.store import sessions
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.indexing import index
from tallyloop.store.sql import Database, Transaction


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


class Claim(Value, frozen=True):
    """The submission that the session's holder is to work on.

    Attributes:
        id: The submission's id.
        message: Its input, or `None` once that is in the journal.
        cancel: Whether someone has asked to cancel it.
        setup: What its session must have.
        replaces: The id of the message that the history is to be rewound to.
        earlier: The messages that precede its input, if the history is empty.
    """

    id: str
    message: UserMessage | None
    cancel: bool
    setup: Setup
    replaces: str | None
    earlier: tuple[Message, ...]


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


CANCELLED_WHILE_QUEUED = "It was cancelled before its turn."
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
_MESSAGE = msgspec.json.Decoder(UserMessage)
_MESSAGES = msgspec.json.Decoder(tuple[Message, ...])
_FORMAT_1_COLUMNS = ", ".join(
    name for name in StoredRow._fields if name not in StoredRow._field_defaults
)
_WAITS_TO_STEER = "steers = 1 AND message IS NOT NULL"
# Every change raises the revision, by which `copy` knows the newer of two rows.
_UPDATE = "UPDATE submissions SET revision = revision + 1,"
_ERASED = b""
_HAS_NO_BLOBS = (
    "NOT EXISTS (SELECT 1 FROM blob_references r "
    "WHERE r.session = submissions.session AND r.submission = submissions.id)"
)
_STOPPED_PHASES = (Phase.PAUSED, Phase.FINISHED, Phase.FAILED, Phase.CANCELLED)
_COLUMNS = ", ".join(StoredRow._fields)
_PLACEHOLDERS = ", ".join("?" for _ in StoredRow._fields)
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


def digest_of(encoded_message: bytes) -> str:
    return sha256(encoded_message).hexdigest()


def digest_of_input(message: UserMessage, stored: bytes) -> str:
    """Return an input's digest. It leaves out what reading a PDF adds, so a retry is not parsed."""
    if not any(document.is_pdf for document in message.documents):
        return digest_of(stored)
    parts = [Document(p.data, p.name) if type(p) is Document else p for p in message.parts]
    return digest_of(file_codec.encode(UserMessage(parts))[0])


def is_digest_of(message: UserMessage, digest: str) -> bool:
    """Say whether a row's digest is of this input, stored with blobs or with its files in place."""
    stored, files = file_codec.encode(message)
    if digest in (digest_of_input(message, stored), digest_of(stored)):
        return True
    return bool(files) and digest == digest_of(codec.dumps(message))


def digests_of_files(message: bytes | None, earlier: bytes | None) -> set[str]:
    """Return the digests of the blobs that these two columns of a row refer to."""
    return {*file_codec.digests_in(message), *file_codec.digests_in(earlier)}


def insert(db: Database, session_key: int, row: StoredRow) -> None:
    db.execute(_INSERT, (session_key, *row))


def reroute(db: Database, id: str, queue: str, route: str) -> None:
    """Send an open submission elsewhere, since its first try may have named an unserved queue."""
    update = f"{_UPDATE} queue = ?, route = ? WHERE id = ? AND route != ? AND {IS_OPEN}"
    db.execute(update, (queue, route, id, route))


def latest_labels(db: Transaction, session_key: int) -> dict[str, str]:
    """Return all the labels that have been submitted to a session."""
    if db.format < index.FIRST_FORMAT:
        return {}
    query = "SELECT labels FROM submissions WHERE session = ? ORDER BY number DESC LIMIT 1"
    row = db.execute(query, (session_key,)).fetchone()
    return {} if row is None else decode_labels(row[0])


def session_labels(db: Transaction, store_name: str, session: str, key: int) -> dict[str, str]:
    """Return a session's labels, with those of submissions that have yet to run."""
    if db.format >= index.FIRST_FORMAT and sessions.is_indexed(db, key):
        recorded = index.stored_labels(db, key)
    else:
        state = index.replay_stored(db, store_name, session).state
        recorded = state.labels
    return latest_labels(db, key) | recorded


def hide_sharing(db: Transaction, session_key: int, files: Mapping[str, bytes]) -> None:
    """Write each file that is new to the tenant of a session's submissions, even if it is stored.

    Otherwise a quick answer would tell a client that somebody else has the same file.
    """
    labels = encode_labels(latest_labels(db, session_key))
    query = (
        "SELECT 1 FROM blob_references r JOIN submissions m ON m.session = r.session "
        "WHERE r.digest = ? AND m.labels = ? LIMIT 1"
    )
    for digest in sorted(files):
        if not db.execute(query, (digest, labels)).fetchone():
            blobs.overwrite(db, digest, files[digest])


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


def _select_open(columns: str) -> str:
    return f"SELECT {columns} FROM submissions WHERE session = ? AND {IS_OPEN} ORDER BY number"


def first_open(db: Database, session_key: int) -> str | None:
    """Return the id of the session's oldest open submission, if it has one."""
    row = db.execute(f"{_select_open('id')} LIMIT 1", (session_key,)).fetchone()
    return None if row is None else str(row[0])


def claim(db: Transaction, session_key: int, *, paused: bool) -> Claim | None:
    """Give the oldest open submission to the session's holder, who alone can now end it.

    Returns `None` if there is none, or if it is queued behind a run that is `paused`.
    """
    query = f"{_select_open('id, status, message, cancel, labels, settings, earlier')} LIMIT 1"
    row = db.execute(query, (session_key,)).fetchone()
    if row is None:
        return None
    id, status, encoded, cancel, labels, stored_settings, encoded_earlier = row
    if status == SubmissionStatus.QUEUED:
        if paused:
            return None
        db.execute(f"{_UPDATE} status = 'running' WHERE id = ?", (id,))
    loaded = LoadedBlobs()
    message = loaded.decode(db, encoded, _MESSAGE) if encoded else None
    earlier = loaded.decode(db, encoded_earlier, _MESSAGES) if encoded_earlier else ()
    settings = decode_settings(stored_settings)
    setup = Setup(decode_labels(labels), settings.client_tools)
    return Claim(id, message, bool(cancel), setup, settings.replaces, earlier)


def has_steering(db: Database, session_key: int) -> bool:
    """Say whether any input waits to join the session's run."""
    query = f"SELECT 1 FROM submissions WHERE session = ? AND {IS_OPEN} AND {_WAITS_TO_STEER}"
    return db.execute(f"{query} LIMIT 1", (session_key,)).fetchone() is not None


def claim_steering(db: Transaction, session_key: int) -> list[tuple[str, UserMessage]]:
    """Give the session's holder the inputs that wait to join its run, each after its id.

    One that the run does not take, as when it crashes first, is given again or runs on its own.
    If it has been cancelled since, it ends here. A run that is to be cancelled is given none.
    """
    open_rows = f"FROM submissions WHERE session = ? AND {IS_OPEN}"
    query = f"SELECT 1 {open_rows} AND cancel = 1 AND message IS NULL"
    if db.execute(query, (session_key,)).fetchone():
        return []
    query = f"SELECT id, message, cancel {open_rows} AND {_WAITS_TO_STEER} ORDER BY number"
    claimed, loaded = [], LoadedBlobs()
    for id, encoded, is_cancelled in db.execute(query, (session_key,)).fetchall():
        if is_cancelled:
            end(db, id, SubmissionStatus.CANCELLED, Ending(error=CANCELLED_WHILE_QUEUED))
        else:
            db.execute(f"{_UPDATE} status = 'running' WHERE id = ?", (id,))
            claimed.append((id, loaded.decode(db, encoded, _MESSAGE)))
    return claimed


def follow_run(db: Transaction, state: AgentState, entries: Sequence[Entry] = ()) -> None:
    """Update a submitted run's row if `entries` started the run, or if the run has stopped."""
    for entry in entries:
        if type(entry.record) is InputAppended and entry.record.submission:
            _note_taken(db, entry.record, state.run.id)
    if state.phase in _STOPPED_PHASES:
        status = str(state.phase)
        blocked = state.run.blocked is not None
        ending = codec.dumps(Ending(state.outcome, _error_of(state), state.spent, blocked))
    elif any(isinstance(entry.record, RunStarted | RunReopened) for entry in entries):
        status, ending = "running", None
    else:
        return
    changes = "status = ?, ending = ?, message = NULL"
    if state.idle:
        # The run has ended, so a request to cancel it must not apply to a later resumption.
        changes += ", cancel = 0"
    _erase_input(db, f"{_UPDATE} {changes} WHERE id = ?", (status, ending), state.run.id)


def _note_taken(db: Transaction, record: InputAppended, run: str) -> None:
    """Erase an input that is now in the journal, and its digest too if a hook has changed it."""
    changes = "message = NULL, earlier = NULL, digest = CASE digest WHEN ? THEN digest ELSE '' END"
    stored, files = file_codec.encode(record.message)
    digest = digest_of(stored)
    if files:
        query = "SELECT digest FROM submissions WHERE id = ?"
        row = db.execute(query, (record.submission,)).fetchone()
        if row and is_digest_of(record.message, row[0]):
            digest = row[0]
    if record.steers:
        update = f"{_UPDATE} {changes}, status = 'joined', joined = ? WHERE id = ?"
        _erase_input(db, update, (digest, run), record.submission)
        # It now stands as the run does, so a cancellation that came since its claim is the run's.
        was_cancelled = "EXISTS (SELECT 1 FROM submissions m WHERE m.id = ? AND m.cancel = 1)"
        update = f"{_UPDATE} cancel = 1 WHERE id = ? AND {was_cancelled}"
        db.execute(update, (run, record.submission))
    else:
        _erase_input(db, f"{_UPDATE} {changes} WHERE id = ?", (digest,), record.submission)


def _erase_input(db: Transaction, update: str, values: Sequence[object], id: str) -> None:
    """Run an update that may erase a row's input, and release the blobs that it needs no more.

    The update ends with its `WHERE` clause, whose one parameter is `id` and follows `values`.
    """
    # This way an input without files takes only the one statement.
    if db.execute(f"{update} AND {_HAS_NO_BLOBS}", (*values, id)).rowcount:
        return
    if db.execute(update, (*values, id)).rowcount:
        query = "SELECT session, message, earlier FROM submissions WHERE id = ?"
        key, message, earlier = db.execute(query, (id,)).fetchone()
        blobs.release_submission(db, key, id, keep=digests_of_files(message, earlier))


def _error_of(state: AgentState) -> str:
    if state.run.blocked is not None:
        return state.run.blocked
    if state.phase is Phase.FAILED:
        return state.run.failure
    if state.phase is Phase.CANCELLED:
        return str(Cancelled())
    return ""


def end(db: Transaction, id: str, status: SubmissionStatus, ending: Ending) -> None:
    """End an open submission for a reason that the journal does not record."""
    update = (
        f"{_UPDATE} status = ?, ending = ?, cancel = 0, (end_order, end_seq) = "
        f"(SELECT {LAST_END_ORDER} + 1, seq FROM sessions s WHERE s.key = submissions.session) "
        f"WHERE id = ? AND {IS_OPEN}"
    )
    if ending.blocked or status is SubmissionStatus.CANCELLED:
        erase = f"UPDATE submissions SET message = ?, earlier = NULL WHERE id = ? AND {IS_OPEN}"
        _erase_input(db, f"{erase} AND message IS NOT NULL", (_ERASED,), id)
    if ending.blocked:
        db.execute(f"UPDATE submissions SET digest = '' WHERE id = ? AND {IS_OPEN}", (id,))
    db.execute(update, (str(status), codec.dumps(ending), id))


def cancel(db: Transaction, session_key: int, key: str | None) -> list[str]:
    """Cancel the session's open submissions, or only the one with `key`, and return their ids.

    A queued one ends at once. One that has been claimed is marked, for the holder to end.
    """
    cancelled = []
    key = _key_of_run(db, session_key, key)
    rows = db.execute(_select_open("id, key, status"), (session_key,)).fetchall()
    for id, own_key, status in rows:
        if key is not None and own_key != key:
            continue
        if status == SubmissionStatus.QUEUED:
            end(db, id, SubmissionStatus.CANCELLED, Ending(error=CANCELLED_WHILE_QUEUED))
        else:
            db.execute(f"{_UPDATE} cancel = 1 WHERE id = ?", (id,))
        cancelled.append(id)
    return cancelled


def _key_of_run(db: Database, session_key: int, key: str | None) -> str | None:
    """Return `key`, or if its submission has joined a run, the key of that run's own."""
    if key is None:
        return None
    row = db.execute(
        "SELECT run.key FROM submissions m JOIN submissions run ON run.id = m.joined "
        "WHERE m.session = ? AND m.key = ?",
        (session_key, key),
    ).fetchone()
    return key if row is None else str(row[0])


def requeue(db: Transaction, session_key: int, key: str | None = None) -> str | None:
    """Queue the last run again if it can go on, and the later submissions that failed to start.

    With `key`, only that submission is considered, even if later ones have run. Nothing changes if
    a submission is open already, and one that was blocked is never queued again.

    Returns:
        The id of the first open submission, or else that of the last run. It is `None` if nothing
        was ever submitted.
    """
    if already_open := first_open(db, session_key):
        return already_open
    key = _key_of_run(db, session_key, key)
    select = (
        "SELECT id, status, ending, message IS NULL FROM submissions "
        "WHERE session = ? AND joined IS NULL"
    )
    if key is None:
        rows = db.execute(
            f"{select} AND number >= (SELECT coalesce(max(number), 0) FROM submissions "
            "WHERE session = ? AND message IS NULL AND joined IS NULL) ORDER BY number",
            (session_key, session_key),
        ).fetchall()
    else:
        rows = db.execute(f"{select} AND key = ?", (session_key, key)).fetchall()
    if not rows:
        return None
    for id, status, stored_ending, has_started in rows:
        ending = decode_ending(stored_ending)
        if ending.blocked:
            continue
        outcome = ending.outcome
        stopped_short = outcome is None or outcome.stop is Stop.LIMIT
        if status == SubmissionStatus.FAILED or (has_started and stopped_short):
            changes = "status = 'queued', ending = NULL, end_seq = NULL"
            db.execute(f"{_UPDATE} {changes} WHERE id = ?", (id,))
    return first_open(db, session_key) or str(rows[0][0])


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
