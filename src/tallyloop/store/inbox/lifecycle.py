"""Every change to a submission once it is stored: claimed, run, ended, cancelled or queued again.

`submissions.py` describes the columns. The caller of each function that writes must have locked the
session's row.
"""

from collections.abc import Sequence

import msgspec

from tallyloop.core import codec
from tallyloop.core.errors import Cancelled
from tallyloop.core.messages import Message, Stop, UserMessage, Value
from tallyloop.core.records import Entry, InputAppended, RunReopened, RunStarted
from tallyloop.core.state import AgentState, Phase
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.inbox.input_digests import digest_of, is_digest_of
from tallyloop.store.inbox.submissions import (
    IS_OPEN,
    LAST_END_ORDER,
    Ending,
    Setup,
    SubmissionStatus,
    decode_ending,
    decode_labels,
    decode_settings,
    digests_of_files,
    first_open,
    select_open,
)
from tallyloop.store.sql import Database, Transaction

CANCELLED_WHILE_QUEUED = Ending(error="It was cancelled before its turn.")

_MESSAGE = msgspec.json.Decoder(UserMessage)
_MESSAGES = msgspec.json.Decoder(tuple[Message, ...])
_WAITS_TO_STEER = "steers = 1 AND message IS NOT NULL"
# Every change raises the revision, by which `copy` knows the newer of two rows.
_UPDATE = "UPDATE submissions SET revision = revision + 1,"
# The column `message` has this once it is certain that its run will never start.
_ERASED = b""
_HAS_NO_BLOBS = (
    "NOT EXISTS (SELECT 1 FROM blob_references r "
    "WHERE r.session = submissions.session AND r.submission = submissions.id)"
)
_STOPPED_PHASES = (Phase.PAUSED, Phase.FINISHED, Phase.FAILED, Phase.CANCELLED)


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


def reroute(db: Database, id: str, queue: str, route: str) -> None:
    """Send an open submission elsewhere, since its first try may have named an unserved queue."""
    update = f"{_UPDATE} queue = ?, route = ? WHERE id = ? AND route != ? AND {IS_OPEN}"
    db.execute(update, (queue, route, id, route))


def claim(db: Transaction, session_key: int, *, paused: bool) -> Claim | None:
    """Give the oldest open submission to the session's holder, who alone can now end it.

    Returns `None` if there is none, or if it is queued behind a run that is `paused`.
    """
    query = f"{select_open('id, status, message, cancel, labels, settings, earlier')} LIMIT 1"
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
    """Give the session's holder the inputs that wait to join its run, as (id, input) pairs.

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
            end(db, id, SubmissionStatus.CANCELLED, CANCELLED_WHILE_QUEUED)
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
    if ending.blocked or status is SubmissionStatus.CANCELLED:
        erase = f"UPDATE submissions SET message = ?, earlier = NULL WHERE id = ? AND {IS_OPEN}"
        _erase_input(db, f"{erase} AND message IS NOT NULL", (_ERASED,), id)
    if ending.blocked:
        db.execute(f"UPDATE submissions SET digest = '' WHERE id = ? AND {IS_OPEN}", (id,))
    db.execute(
        f"{_UPDATE} status = ?, ending = ?, cancel = 0, (end_order, end_seq) = "
        f"(SELECT {LAST_END_ORDER} + 1, seq FROM sessions s WHERE s.key = submissions.session) "
        f"WHERE id = ? AND {IS_OPEN}",
        (str(status), codec.dumps(ending), id),
    )


def cancel(db: Transaction, session_key: int, key: str | None) -> list[str]:
    """Cancel the session's open submissions, or only the one with `key`, and return their ids.

    A queued one ends at once. One that has been claimed is marked, for the holder to end.
    """
    cancelled = []
    key = _key_of_run(db, session_key, key)
    rows = db.execute(select_open("id, key, status"), (session_key,)).fetchall()
    for id, own_key, status in rows:
        if key is not None and own_key != key:
            continue
        if status == SubmissionStatus.QUEUED:
            end(db, id, SubmissionStatus.CANCELLED, CANCELLED_WHILE_QUEUED)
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
