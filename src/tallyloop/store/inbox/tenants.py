"""Whose a session is. A tenant is known by the labels that it submits with."""

from collections.abc import Mapping

from tallyloop.store.files import blobs
from tallyloop.store.inbox.submissions import decode_labels, encode_labels
from tallyloop.store.indexing import index
from tallyloop.store.sql import Transaction


def latest_labels(db: Transaction, session_key: int) -> dict[str, str]:
    """Return all the labels that have been submitted to a session."""
    if db.format < index.FIRST_FORMAT:
        return {}
    query = "SELECT labels FROM submissions WHERE session = ? ORDER BY number DESC LIMIT 1"
    row = db.execute(query, (session_key,)).fetchone()
    return {} if row is None else decode_labels(row[0])


def session_labels(db: Transaction, store_name: str, session: str, key: int) -> dict[str, str]:
    """Return a session's labels, with those of submissions that have yet to run."""
    return latest_labels(db, key) | index.labels_of(db, store_name, session, key)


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
