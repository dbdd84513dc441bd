"""`Recording`: the journals of a session and its sub-agents, apart from any store."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tallyloop.core import records as r
from tallyloop.core.messages import File
from tallyloop.core.usage import CallRow, Totals
from tallyloop.replay.gaps import Gaps
from tallyloop.store import journal, sessions
from tallyloop.store.files.file_codec import files_in
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Location, open_store, read_internal

_FAMILY = (
    "WITH RECURSIVE family (id) AS (SELECT id FROM sessions WHERE id = ? "
    "UNION SELECT s.id FROM sessions s JOIN family f ON s.parent = f.id) "
    "SELECT s.id FROM sessions s JOIN family f ON s.id = f.id ORDER BY s.key"
)


@dataclass(frozen=True)
class Recording:
    """All that a replay reads: what happened in one session, and in the sessions beneath it.

    Attributes:
        session: The id of the session.
        journals: Its journal and those of its sub-agents, by their sessions' ids. A sub-agent's id
            is that of the tool call that ran it. A forgotten session's journal is empty.
        redacted: For each session, the numbers of the entries that `redact_recording` has changed.
        gaps: Where it has changed prompts and schemas, so that a replay can compare the rest.
    """

    session: str
    journals: Mapping[str, tuple[r.Entry, ...]] = field(repr=False)
    redacted: Mapping[str, frozenset[int]] = field(default_factory=dict, repr=False)
    gaps: Gaps = field(default_factory=dict, repr=False)

    @property
    def files(self) -> list[File]:
        """The images and documents in all the journals, each of them once."""
        records = (entry.record for entries in self.journals.values() for entry in entries)
        return list(dict.fromkeys(file for record in records for file in files_in(record)))

    @property
    def format(self) -> int:
        """The oldest stored format that wrote any of its runs, even if the store is newer now."""
        records = (entry.record for entries in self.journals.values() for entry in entries)
        formats = (record.format for record in records if type(record) is r.RunStarted)
        return min(formats, default=r.FORMAT)

    @property
    def totals(self) -> Totals:
        """The sum of the model calls in all the journals."""
        rows: dict[str, CallRow] = {}
        for entries in self.journals.values():
            for entry in entries:
                record = entry.record
                if type(record) is r.CallOpened:
                    rows[record.row.id] = record.row
                elif type(record) is r.CallClosed and record.call in rows:
                    rows[record.call] = rows[record.call].closed(record.closing)
        return Totals.of(rows.values())


async def read_recording(store: Location, session: str) -> Recording:
    """Read a session and its sub-agents from one snapshot of a store. Nothing is written.

    Args:
        store: A store, or its path or URL.
        session: The session's id. It may be running or paused.

    Raises:
        UnknownSession: The store has no such session.
    """
    opened = open_store(store)

    def query(db: Transaction) -> Recording:
        sessions.key_of(db, opened.name, session)
        family = [member for (member,) in db.execute(_FAMILY, (session,)).fetchall()]
        journals = {each: tuple(journal.entries(db, opened.name, each)) for each in family}
        return Recording(session, journals)

    async with opened:
        return await read_internal(opened, query)
