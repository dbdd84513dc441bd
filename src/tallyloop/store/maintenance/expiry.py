"""Which sessions `forget` erases when it is given an age or labels in place of ids.

A family is a root session and all the sub-agents beneath it. `candidate_roots` finds the families
that may have something to erase. They can change before their turn comes, so `due_in_family`
decides for each one while it is locked.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from tallyloop.core.errors import ConfigError, StateError, StoreDamaged
from tallyloop.core.text import quoted
from tallyloop.store import sessions
from tallyloop.store.inbox.submissions import IS_OPEN
from tallyloop.store.indexing import index
from tallyloop.store.indexing.filters import checked_labels, has_labels
from tallyloop.store.sql import Transaction, to_ms

# This is false of a session `s` that was never used, or not since it was last forgotten.
_HAS_CONTENT = (
    "(s.seq > 0 OR s.options <> '{}' "
    "OR EXISTS (SELECT 1 FROM submissions m WHERE m.session = s.key))"
)
_HAS_QUEUED_INPUT = (
    f"SELECT 1 FROM submissions WHERE session = ? AND {IS_OPEN} AND status = 'queued'"
)


class Expiry(NamedTuple):
    """The filter of `forget`. At least one of its two parts is set.

    Attributes:
        before: The Unix millisecond that a family's last activity must precede, or `None`.
        labels: Labels that a session must all have.
    """

    before: int | None
    labels: dict[str, str]


def checked_expiry(before: object, labels: object) -> Expiry:
    """Return the filter that `forget` was given, or raise `ConfigError`."""
    wanted = checked_labels(labels)
    if labels is not None and not wanted:
        raise ConfigError(
            "labels is empty, which every session would match. Name a label, or leave labels out."
        )
    if before is None:
        return Expiry(None, wanted)
    example = "datetime.now(UTC) - timedelta(days=30)"
    if not isinstance(before, datetime):
        raise ConfigError(f"before must be a datetime, such as {example}, not {quoted(before)}.")
    if before.utcoffset() is None:
        raise ConfigError(
            f"before has no time zone, so {before} could mean many moments. "
            f"Give it one, as in {example}."
        )
    return Expiry(to_ms(before), wanted)


def candidate_roots(store_name: str, expiry: Expiry, db: Transaction) -> list[str]:
    """Return the ids of the roots of the families in which a session matches by itself."""
    conditions = [_HAS_CONTENT]
    parameters: list[Any] = []
    if expiry.before is not None:
        conditions.append("s.updated_at < ?")
        conditions.append("(SELECT r.updated_at FROM sessions r WHERE r.id = s.root) < ?")
        parameters += [expiry.before, expiry.before]
    where = " AND ".join(conditions)
    if not expiry.labels:
        rows = db.execute(f"SELECT DISTINCT s.root FROM sessions s WHERE {where}", parameters)
        return sorted(root for (root,) in rows)

    roots: set[str] = set()
    if db.format >= index.FIRST_FORMAT:
        query = (
            f"SELECT s.root FROM session_labels l CROSS JOIN sessions s WHERE {where} "
            "AND s.key = l.session AND l.name = ? AND l.value = ?"
        )
        query += f" AND {index.HAS_LABEL}" * (len(expiry.labels) - 1)
        label_parameters = [text for label in expiry.labels.items() for text in label]
        roots.update(root for (root,) in db.execute(query, parameters + label_parameters))
        where += " AND s.active_at IS NULL"
    unindexed = db.execute(f"SELECT s.id, s.root FROM sessions s WHERE {where}", parameters)
    for session, root in unindexed.fetchall():
        try:
            if root not in roots and _has_labels(db, store_name, session, expiry):
                roots.add(root)
        except StoreDamaged:
            roots.add(root)  # It may have the labels, so it has to be reported as skipped.
    return sorted(roots)


def due_in_family(
    db: Transaction, store_name: str, expiry: Expiry, family: Iterable[str]
) -> tuple[str, ...]:
    """Return those of a family's sessions that match. Their sub-agents are erased with them.

    Raises:
        StateError: The family is old enough, but has an input in its queue, which may be new.
        StoreDamaged: A session's labels cannot be read.
    """
    due = []
    queued = None
    for session in family:
        query = f"SELECT s.key, s.updated_at, {_HAS_CONTENT} FROM sessions s WHERE s.id = ?"
        key, updated_at, has_content = db.execute(query, (session,)).fetchone()
        if expiry.before is not None:
            if updated_at >= expiry.before:
                return ()
            if db.execute(_HAS_QUEUED_INPUT, (key,)).fetchone():
                queued = session
        if has_content and _has_labels(db, store_name, session, expiry):
            due.append(session)
    if due and queued is not None:
        raise StateError(
            f"Session {queued} has an input that waits for a worker. Let it run, or cancel it."
        )
    return tuple(due)


def _has_labels(db: Transaction, store_name: str, session: str, expiry: Expiry) -> bool:
    if not expiry.labels:
        return True
    key = sessions.key_of(db, store_name, session)
    return has_labels(index.labels_of(db, store_name, session, key), expiry.labels)
