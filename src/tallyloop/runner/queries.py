"""What an inbox, a driver and a sweep read from the `submissions` table."""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.errors import (
    ConfigError,
    UnknownSubmission,
)
from tallyloop.core.messages import Value
from tallyloop.core.state import Phase
from tallyloop.core.text import require_name
from tallyloop.feed import cursor
from tallyloop.runner.submission import Route, Submission
from tallyloop.store import sessions
from tallyloop.store.inbox import submissions
from tallyloop.store.inbox.submissions import IS_OPEN, Setup, SubmissionStatus
from tallyloop.store.indexing import index
from tallyloop.store.sql import Database, Transaction
from tallyloop.store.store import Store, engine_of, read_internal

_ROUTE = msgspec.json.Decoder(Route)
_WITH_SESSIONS = "submissions m JOIN sessions s ON s.key = m.session"
# All that a driver can do for a paused session is to carry out a cancellation.
_NEEDS_DRIVER = f"{IS_OPEN} AND (phase != 'paused' OR cancel = 1)"


class NextWork(NamedTuple):
    """What a driver needs to know before it takes a session.

    Attributes:
        setup: What the session must have for the first open submission, or `None` if a driver has
            nothing to do.
        is_held: Whether a live process holds the session.
    """

    setup: Setup | None
    is_held: bool


class _Row(NamedTuple):
    """The columns of a submission, then of the one whose run answers it, then of its session."""

    id: str
    key: str
    labels: str
    settings: bytes | None
    run: str
    status: str
    cancel: int
    ending: Any
    phase: str
    holder: Any
    lease: Any


class InboxQueries:
    """The queries about one session's submissions. Each runs in a transaction of the caller's."""

    def __init__(self, store: Store, session: str) -> None:
        self._store = store
        self._session = session

    def session_key(self, db: Database) -> int:
        """Return the session's `key` in the `sessions` table, or raise `UnknownSession`."""
        return sessions.key_of(db, self._store.name, self._session)

    def get(self, db: Transaction, id: str) -> Submission:
        """Return one submission, or raise `UnknownSubmission`."""
        if found := self._select(db, "m.id = ?", id):
            return found[0]
        raise UnknownSubmission(
            f"The store {self._store.name} has no submission {id} of session {self._session}. "
            "It was submitted to another store, or the session has been forgotten."
        )

    def all(self, db: Transaction) -> list[Submission]:
        return self._select(db, "m.session = ?", self.session_key(db))

    def first_open_id(self, db: Database) -> str | None:
        return submissions.first_open(db, self.session_key(db))

    def last_route(self, db: Database) -> Route | None:
        query = f"SELECT route FROM {_WITH_SESSIONS} WHERE s.id = ? ORDER BY number DESC LIMIT 1"
        row = db.execute(query, (self._session,)).fetchone()
        return None if row is None else _decode_route(row[0])

    def needs_driver(self, db: Database) -> bool:
        return self._exists(db, _NEEDS_DRIVER)

    def is_cancelled(self, db: Database, id: str) -> bool:
        return self._exists(db, "m.id = ? AND cancel = 1", id)

    def has_key(self, db: Database, key: str) -> bool:
        return self._exists(db, "m.key = ?", key)

    def next_work(self, db: Transaction, submission: str) -> NextWork:
        """Return what a driver is to do. Raises `UnknownSubmission` if `submission` is not here."""
        self.get(db, submission)
        first = self.first_open_id(db)
        if first is None or not self.needs_driver(db):
            return NextWork(setup=None, is_held=False)
        return NextWork(submissions.setup_of(db, first), self._store.is_held(db, self._session))

    def _exists(self, db: Database, condition: str, *values: str) -> bool:
        query = f"SELECT 1 FROM {_WITH_SESSIONS} WHERE s.id = ? AND {condition} LIMIT 1"
        return db.execute(query, (self._session, *values)).fetchone() is not None

    def _select(self, db: Transaction, condition: str, value: object) -> list[Submission]:
        if db.format >= index.FIRST_FORMAT:
            # An input that has joined another's run takes its status from that one's row.
            labels, settings, run = "m.labels", "m.settings", "coalesce(m.joined, m.id)"
        else:
            labels, settings, run = "'{}'", "NULL", "m.id"
        rows = db.execute(
            f"SELECT m.id, m.key, {labels}, {settings}, "
            f"run.id, run.status, run.cancel, run.ending, phase, {db.live_holder}, lease "
            f"FROM {_WITH_SESSIONS} JOIN submissions run ON run.id = {run} "
            f"WHERE s.id = ? AND {condition} ORDER BY m.number",
            (self._session, value),
        ).fetchall()
        return [self._submission_from(_Row(*row)) for row in rows]

    def _submission_from(self, row: _Row) -> Submission:
        settings = submissions.decode_settings(row.settings)
        submission = Submission(
            row.id,
            self._session,
            row.key,
            _status_of(row),
            run=row.run,
            labels=submissions.decode_labels(row.labels),
            after=cursor.event_id(str(settings.after_seq), settings.after_endings),
        )
        if submission.stopped:
            ending = submissions.decode_ending(row.ending)
            return replace(
                submission,
                outcome=ending.outcome,
                error=ending.error,
                totals=ending.totals,
                blocked=ending.blocked,
            )
        is_queued = submission.status is SubmissionStatus.QUEUED
        if is_queued and row.phase == Phase.PAUSED:
            return replace(submission, waits_for="decision")
        if not engine_of(self._store).is_held(row.holder, row.lease):
            return replace(submission, waits_for="worker")
        if is_queued:
            return replace(submission, waits_for="turn")
        return submission


def _status_of(row: _Row) -> SubmissionStatus:
    status = SubmissionStatus(row.status)
    # Neither a decision nor a cancellation changes a paused row, but each lets its run go on.
    if status is SubmissionStatus.PAUSED and (row.cancel or row.phase != Phase.PAUSED):
        return SubmissionStatus.RUNNING
    return status


class UnattendedSession(Value, frozen=True):
    """A session that has work to do and no holder, as `find_unattended` returns it.

    Attributes:
        session: The session's id.
        submission: The id of one of its open submissions, to give to `Driver.drive`.
        seq: The number of its last journal entry. If this differs between two searches, the
            session has made progress in between.
    """

    session: str
    submission: str
    seq: int


async def find_unattended(store: Store, queue: str, namespace: str) -> list[UnattendedSession]:
    """Return the sessions that have work on a queue and that no live process holds.

    A scheduler calls this now and then, to find work whose submitter or driver has died.

    Args:
        store: The store to search.
        queue: The `queue` of the routes to look for.
        namespace: Their `namespace`.

    Raises:
        ConfigError: The queue's name is not short, printable text.
        StoreError: The store cannot be reached.
    """
    require_name("A queue's name", queue)
    engine = engine_of(store)

    def read(db: Database) -> list[UnattendedSession]:
        rows = db.execute(
            f"SELECT s.id, m.id, seq, route, {db.live_holder}, lease FROM {_WITH_SESSIONS} "
            f"WHERE queue = ? AND {_NEEDS_DRIVER} ORDER BY m.id",
            (queue,),
        )
        found = {}
        for session, id, seq, route, holder, lease in rows:
            if _decode_route(route).namespace == namespace and not engine.is_held(holder, lease):
                found[session] = UnattendedSession(session, id, seq)
        return list(found.values())

    return await read_internal(store, read)


def encode_route(route: Route) -> str:
    """Return a route as it is stored, or raise `ConfigError`.

    msgspec checks types only on reading, where a bad route would look like a damaged store.
    """
    is_route = isinstance(route, Route)
    if not (is_route and isinstance(route.namespace, str) and isinstance(route.address, str)):
        raise ConfigError('A route is Route(queue, namespace, address). Use "" for one you lack.')
    require_name("A queue's name", route.queue)
    return codec.dumps(route).decode()


def _decode_route(stored: str) -> Route:
    return codec.loads(stored.encode(), _ROUTE)
