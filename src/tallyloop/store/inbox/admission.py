"""Adding a submission: whose session it is, whether there is room, and what it interrupts.

All of that is decided in one transaction, which has locked the session's row.
"""

from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

from tallyloop.core import codec
from tallyloop.core.errors import ConfigError, ForeignSession, InboxFull, InputError, SessionBusy
from tallyloop.core.limits import require_count
from tallyloop.core.messages import File, Message, PromptPrefix, ToolSpec, UserMessage, Value
from tallyloop.core.records import RECORD, InputAppended, PrefixChanged
from tallyloop.core.text import quoted, require_name
from tallyloop.loop.checks import checked_messages
from tallyloop.store import sessions
from tallyloop.store.engine import Engine
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.inbox import lifecycle, submissions, tenants
from tallyloop.store.inbox.input_digests import digest_of_input, is_digest_of
from tallyloop.store.inbox.submissions import IS_OPEN, Settings, StoredRow
from tallyloop.store.indexing import index
from tallyloop.store.indexing.filters import has_labels
from tallyloop.store.sql import Transaction

IfBusy: TypeAlias = Literal["queue", "steer", "interrupt", "reject"]

_COUNT_QUEUED = f"SELECT count(*) FROM submissions WHERE {IS_OPEN} AND status = 'queued'"


class Guard(Value, frozen=True):
    """The checks that `submit` makes for a caller that is not trusted, such as a web client.

    The session must be new, or have all of the submission's labels already.

    Attributes:
        max_waiting: How many inputs may be queued in one session.
        max_waiting_per_tenant: How many may be queued in all sessions with the same labels.

    Raises:
        ConfigError: A limit is not a whole number of at least 1.
    """

    max_waiting: int = 20
    max_waiting_per_tenant: int = 1000

    def __post_init__(self) -> None:
        require_count("max_waiting", self.max_waiting, least=1)
        require_count("max_waiting_per_tenant", self.max_waiting_per_tenant, least=1)


class NewInput(Value, frozen=True):
    """What `add` is to store. `Scheduler.submit` describes the fields that it shares."""

    id: str
    key: str
    message: UserMessage
    queue: str
    route: str
    labels: dict[str, str] = {}
    if_busy: IfBusy = "queue"
    replaces: str | None = None
    earlier: tuple[Message, ...] = ()
    client_tools: tuple[ToolSpec, ...] = ()
    guard: Guard | None = None


def check(new: NewInput) -> None:
    """Raise `ConfigError`, `InputError` or `StateError` unless the input can be stored and run."""
    codec.check_storable(InputAppended(new.message), RECORD, "The prompt")
    require_name("A key", new.key)
    if new.if_busy not in get_args(IfBusy):
        choices = ", ".join(get_args(IfBusy))
        raise ConfigError(f"if_busy must be one of {choices}, not {quoted(new.if_busy)}.")
    if new.replaces is not None:
        require_name("replaces", new.replaces)
    if new.if_busy == "steer" and (new.replaces or new.earlier or new.client_tools):
        raise ConfigError(
            "An input that steers can have no replaces, earlier or client_tools. Queue it instead."
        )
    if new.earlier:
        checked_messages(new.earlier)
    if not isinstance(new.guard, Guard | None):
        raise ConfigError(f"guard must be a Guard, not {quoted(new.guard)}.")
    if new.client_tools:
        _check_client_tools(new.client_tools)


def _check_client_tools(specs: tuple[ToolSpec, ...]) -> None:
    names = set()
    for spec in specs:
        if not isinstance(spec, ToolSpec):
            raise ConfigError(f"Each of client_tools must be a ToolSpec, not {quoted(spec)}.")
        require_name("A client tool's name", spec.name)
        if spec.name in names:
            raise InputError(f"Two client tools are named {spec.name!r}. Rename one.")
        names.add(spec.name)
    codec.check_storable(PrefixChanged(PromptPrefix(tools=specs)), RECORD, "A client tool")


def is_new_input(db: Transaction, engine: Engine, session: str, new: NewInput) -> bool:
    """Say whether `add` would now store an input, or raise what it would. This only reads."""
    query = "SELECT key, parent FROM sessions WHERE id = ?"
    found = db.execute(query, (session,)).fetchone()
    if found is None:
        if new.guard:
            _check_tenants_room(db, new.labels, new.guard)
        return True
    session_key, parent = found
    labels = _checked_labels(db, engine, session, session_key, new)
    _refuse_subagent(session, parent)
    if _repeated(db, session, session_key, new):
        return False
    _refuse_if_busy(db, session, session_key, new)
    if new.guard and new.if_busy == "interrupt":  # That cancels the session's own inputs.
        _check_tenants_room(db, labels, new.guard, freed=_count_queued(db, session_key))
    elif new.guard:
        _check_room(db, session_key, labels, new.guard)
    return True


def add(db: Transaction, engine: Engine, session: str, new: NewInput) -> str:
    """Queue an input, creating its session if need be, unless the session has seen its key before.

    Returns:
        The input's id, or that of the earlier submission with its key.

    Raises:
        ForeignSession: The guard has found that the session is somebody else's.
        InputError: The session is a sub-agent's or has other labels, or the key was used for a
            different input.
        SessionBusy: The input is to be rejected if an earlier one is open, and one is.
        InboxFull: The guard has found too many inputs waiting.
    """
    is_new = sessions.lock_or_create(db, session, parent=None, root=session)
    query = "SELECT key, parent, seq FROM sessions WHERE id = ?"
    session_key, parent, seq = db.execute(query, (session,)).fetchone()
    labels = new.labels if is_new else _checked_labels(db, engine, session, session_key, new)
    _refuse_subagent(session, parent)

    if earlier_id := _repeated(db, session, session_key, new):
        lifecycle.reroute(db, earlier_id, new.queue, new.route)
        return earlier_id
    _refuse_if_busy(db, session, session_key, new)
    if new.if_busy == "interrupt":
        lifecycle.cancel(db, session_key, None)

    if new.guard:
        _check_room(db, session_key, labels, new.guard)
    if labels and seq == 0:
        index.label_unstarted(db, session_key, labels)
    query = "SELECT coalesce(max(number), 0) + 1 FROM submissions WHERE session = ?"
    (number,) = db.execute(query, (session_key,)).fetchone()
    endings = submissions.count_endings(db, session_key)
    message, earlier, files = _encode_input(db, session_key, new)
    row = StoredRow(
        id=new.id,
        number=number,
        key=new.key,
        digest=digest_of_input(new.message, message),
        queue=new.queue,
        route=new.route,
        status="queued",
        cancel=0,
        revision=0,
        message=message,
        ending=None,
        labels=submissions.encode_labels(labels),
        steers=int(new.if_busy == "steer"),
        settings=codec.dumps(Settings(seq, endings, new.replaces, new.client_tools)),
        earlier=earlier if new.earlier else None,
    )
    submissions.insert(db, session_key, row)
    if files:
        by_digest = blobs.by_digest(files)
        if new.guard:
            tenants.hide_sharing(db, session_key, by_digest)
        blobs.refer(db, session_key, new.id, by_digest)
    return new.id


def _refuse_subagent(session: str, parent: str | None) -> None:
    if parent is not None:
        raise InputError(f"Session {session} is a sub-agent's. Submit to its parent, {parent}.")


def _refuse_if_busy(db: Transaction, session: str, session_key: int, new: NewInput) -> None:
    if new.if_busy == "reject" and submissions.first_open(db, session_key):
        raise SessionBusy(
            f"Session {session} has not finished with an earlier input. Wait for it, or cancel it."
        )


def _encode_input(db: Transaction, key: int, new: NewInput) -> tuple[bytes, bytes, list[File]]:
    """Return the stored forms of an input and its earlier messages, and the files of both."""
    message, files = file_codec.encode(new.message)
    earlier, earlier_files = file_codec.encode(new.earlier)
    files += earlier_files
    if files and not sessions.is_indexed(db, key):
        # The release with format 1 may yet run or forget this session, and knows of no blobs.
        return codec.dumps(new.message), codec.dumps(new.earlier), []
    return message, earlier, files


def _checked_labels(
    db: Transaction, engine: Engine, session: str, key: int, new: NewInput
) -> dict[str, str]:
    """Return the input's labels, with the session's values of those that were submitted before."""
    submitted = tenants.latest_labels(db, key)
    if not (submitted or new.labels):
        return {}
    labels = tenants.session_labels(db, engine.name, session, key)
    is_own = has_labels(labels, new.labels)
    if new.guard and not is_own and not _is_free_for(db, session, key, new.labels):
        raise ForeignSession(f"Session {session} is somebody else's. Choose another id.")
    for name, value in new.labels.items():
        if labels.get(name, value) != value:
            raise InputError(
                f"Session {session} has another value for the label {name}. "
                "Submit with that value, or to another session."
            )
    return {name: labels[name] for name in submitted} | new.labels


def _is_free_for(db: Transaction, session: str, key: int, labels: Mapping[str, str]) -> bool:
    """Say whether a session is empty, and has no ledger row of anybody else's from earlier."""
    is_empty = db.execute(
        "SELECT 1 FROM sessions WHERE key = ? AND seq = 0 AND lease IS NULL AND parent IS NULL "
        "AND NOT EXISTS (SELECT 1 FROM submissions m WHERE m.session = sessions.key)",
        (key,),
    ).fetchone()
    if not is_empty:
        return False
    rows = db.execute("SELECT DISTINCT labels FROM ledger WHERE session = ?", (session,))
    return all(has_labels(submissions.decode_labels(text), labels) for (text,) in rows.fetchall())


def _repeated(db: Transaction, session: str, session_key: int, new: NewInput) -> str | None:
    """Return the id of the submission that has the same key, if there is one."""
    query = "SELECT id, digest FROM submissions WHERE session = ? AND key = ?"
    earlier = db.execute(query, (session_key, new.key)).fetchone()
    if earlier is None:
        return None
    earlier_id, earlier_digest = earlier
    # An input that a hook has blocked or changed keeps no digest, by which it could be guessed.
    if earlier_digest and not is_digest_of(new.message, earlier_digest):
        raise InputError(
            f"Session {session} already has a different prompt with the key {new.key}. "
            "Give this one a new key."
        )
    return str(earlier_id)


def _check_room(db: Transaction, session_key: int, labels: dict[str, str], guard: Guard) -> None:
    in_session = _count_queued(db, session_key)
    if in_session >= guard.max_waiting:
        raise InboxFull(
            f"The session has {in_session} inputs waiting, which is the limit. Try again later."
        )
    _check_tenants_room(db, labels, guard)


def _count_queued(db: Transaction, session_key: int) -> int:
    return int(db.execute(f"{_COUNT_QUEUED} AND session = ?", (session_key,)).fetchone()[0])


def _check_tenants_room(
    db: Transaction, labels: dict[str, str], guard: Guard, freed: int = 0
) -> None:
    # On PostgreSQL, inputs that arrive at the same moment for other sessions are not yet counted.
    encoded = submissions.encode_labels(labels)
    (in_all,) = db.execute(f"{_COUNT_QUEUED} AND labels = ?", (encoded,)).fetchone()
    if in_all - freed >= guard.max_waiting_per_tenant:
        raise InboxFull(f"You have {in_all} inputs waiting, which is the limit. Try again later.")
