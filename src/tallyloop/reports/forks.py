"""Finds which session another is a fork of, which only the first record of its journal says."""

import msgspec

from tallyloop.core.records import Forked
from tallyloop.store.sql import Database


class _FirstRecord(msgspec.Struct):
    """The few fields that are needed, so that a fork's messages are not decoded.

    A record that has files is stored inside a wrapper, as store/files/file_codec.py describes.
    """

    type: str = ""
    source: str | None = None
    wrapped: "_FirstRecord | None" = msgspec.field(default=None, name="in")


def fork_source(db: Database, key: int) -> str | None:
    """Return the id of the session that the one with this key was forked from, if it is a fork."""
    row = db.execute("SELECT record FROM journal WHERE session = ? AND seq = 1", (key,)).fetchone()
    if row is None:
        return None
    try:
        stored = msgspec.json.decode(row[0], type=_FirstRecord)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        return None  # One damaged journal must not hide the other sessions. `audit` reports it.
    record = stored.wrapped or stored
    return record.source if record.type == Forked.__struct_config__.tag else None
