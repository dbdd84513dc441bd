"""The `sessions` table, which has one row for each session.

A session has an id, which its user chose, and a key, which is the integer that the `journal`,
`submissions` and `reservations` tables refer to it by.
"""

from datetime import datetime
from typing import Any

from tallyloop.core.messages import Value
from tallyloop.core.state import WORKING_PHASES, Phase
from tallyloop.core.text import require_name
from tallyloop.core.usage import Totals
from tallyloop.loop.ids import now_ms
from tallyloop.store.endings import SessionEnding
from tallyloop.store.errors import unknown_session
from tallyloop.store.indexing.search import searchable
from tallyloop.store.sql import Database, Transaction

UNDER_WAY_STATUSES = ("running", "interrupted")
STATUSES = (*UNDER_WAY_STATUSES, *(str(phase) for phase in Phase if phase not in WORKING_PHASES))


class SessionInfo(Value, frozen=True):
    """A summary of one session, as `Store.sessions` lists it.

    Attributes:
        id: The session's id.
        phase: Where its last run stands.
        held: Whether a live process holds its lease.
        created_at: When it was first opened or submitted to, in UTC.
        updated_at: When its last entry was made, in UTC.
        title: The start of the first input in its history, or `""` if there is none.
        totals: Its calls, tokens and cost, including those of its sub-agents.
        parent: For a sub-agent's session, the id of the session that started it.
        labels: The labels of its latest run or call, or those that it was forked with.
        ending: How its last run really ended, and why.
    """

    id: str
    phase: Phase
    held: bool
    created_at: datetime
    updated_at: datetime
    title: str
    totals: Totals
    parent: str | None = None
    labels: dict[str, str] = {}
    ending: SessionEnding = SessionEnding()

    def __hash__(self) -> int:
        return hash((self.id, self.updated_at))  # The labels, being a dict, have no hash.

    @property
    def status(self) -> str:
        """Its phase: "ready", "paused", "finished", "failed" or "cancelled".

        While a run is under way it is "running" if the session is held, and else "interrupted".
        """
        return status_of(self.phase, self.held)


def status_of(phase: Phase, held: bool) -> str:
    if phase in WORKING_PHASES:
        return "running" if held else "interrupted"
    return str(phase)


def column(db: Database, store_name: str, session: str, name: str) -> Any:
    """Return one column of a session's row, or raise `UnknownSession`."""
    require_name("A session id", session)
    row = db.execute(f"SELECT {name} FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        raise unknown_session(store_name, session)
    return row[0]


def key_of(db: Database, store_name: str, session: str) -> int:
    return int(column(db, store_name, session, "key"))


def parent_of(db: Database, store_name: str, session: str) -> str | None:
    parent: str | None = column(db, store_name, session, "parent")
    return parent


def root_of(db: Database, store_name: str, session: str) -> str:
    """Follow the parents to the top, stopping short of a cycle in a store that was edited."""
    lineage = [session]
    while True:
        parent = parent_of(db, store_name, lineage[-1])
        if not parent or parent in lineage:
            return lineage[-1]
        lineage.append(parent)


def is_indexed(db: Database, key: int) -> bool:
    query = "SELECT 1 FROM sessions WHERE key = ? AND active_at IS NOT NULL"
    return db.execute(query, (key,)).fetchone() is not None


def lock(db: Transaction, session: str) -> int | None:
    """Lock a session's row until the transaction ends. Return its key, or `None` if it has none."""
    row = db.execute(f"SELECT key FROM sessions WHERE id = ?{db.for_update}", (session,)).fetchone()
    return None if row is None else int(row[0])


def lock_or_create(db: Transaction, session: str, parent: str | None, root: str) -> bool:
    """Lock a session's row, inserting it if there is none. Return whether it was inserted."""
    # On PostgreSQL, others can create the session and discard it again between two statements.
    while lock(db, session) is None:
        now = now_ms()
        # The last three columns are all that the session index has for an empty session.
        inserted = db.execute(
            "INSERT INTO sessions "
            "(id, parent, root, created_at, updated_at, active_at, resting_phase, search_id) "
            "VALUES (?, ?, ?, ?, ?, ?, 'ready', ?) ON CONFLICT (id) DO NOTHING",
            (session, parent, root, now, now, now, searchable(session)),
        )
        if inserted.rowcount == 1:
            return True
    return False


def key_and_last_entry(db: Database, store_name: str, session: str) -> tuple[int, int]:
    """Return a session's key and the number of its last entry, or raise `UnknownSession`."""
    require_name("A session id", session)
    row = db.execute("SELECT key, seq FROM sessions WHERE id = ?", (session,)).fetchone()
    if row is None:
        raise unknown_session(store_name, session)
    return row[0], row[1]
