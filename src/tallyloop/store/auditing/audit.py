"""`audit`: read a store, one session at a time, and report what is wrong with it.

This module does the reading, and checks the store as a whole. `checks` has the rules for a session.
"""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from tallyloop.core.messages import Value
from tallyloop.core.records import CallOpened, Entry
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt, require_name
from tallyloop.store import journal
from tallyloop.store.accounting import ledger
from tallyloop.store.auditing.blob_checks import SessionBlobs, orphaned_blobs
from tallyloop.store.auditing.checks import Damage, Finding, StoredSession, check
from tallyloop.store.auditing.index_checks import (
    StoredIndex,
    check_index,
    orphaned_rows,
    read_index,
)
from tallyloop.store.auditing.snapshot_checks import check_snapshot, read_snapshot
from tallyloop.store.caches.snapshots import Unusable
from tallyloop.store.errors import no_store, unknown_session
from tallyloop.store.files import blobs
from tallyloop.store.sql import Database, Transaction
from tallyloop.store.sqlite.connection import Connection, read_file_as_it_is
from tallyloop.store.sqlite.failures import DAMAGE_CODES, as_store_error, primary_code
from tallyloop.store.sqlite.migration import version_of
from tallyloop.store.store import Store, open_store, read_internal

T = TypeVar("T")

_DECODING_ERRORS = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)


class AuditReport(Value, frozen=True):
    """What `audit` read, and the faults that it found.

    Attributes:
        sessions: The number of sessions that were checked.
        records: The number of journal records that were read.
        calls: The number of ledger rows that were read.
        findings: The faults of the store as a whole, and then those of each session.
    """

    sessions: int = 0
    records: int = 0
    calls: int = 0
    findings: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no fault was found."""
        return not self.findings


class _SessionContents(Value, frozen=True):
    """All that can be read of one session. `forgotten` is that column of its row."""

    stored: StoredSession
    forgotten: object = None
    index: StoredIndex | None = None
    snapshot: AgentState | Unusable | None = None
    blob_faults: Sequence[Finding] = ()


async def audit(
    store: str | os.PathLike[str] | Store | None = None, session: str | None = None
) -> AuditReport:
    """Check that a store's journals and files are whole, and that its ledger and index agree.

    The store may be in use, and is never changed.

    Example:
        report = await audit("agents.db")
        for finding in report.findings:
            print(finding.session, finding.problem)

    Args:
        store: A path, a `postgresql://` URL or a `Store`. The default is that of `open_store`.
        session: Checks only the session with this id. The default is the whole store.

    Returns:
        The report. Damage is reported there, and is not raised.

    Raises:
        UnknownSession: The store has no such session.
        StoreError: There is no store here that this release can read, or it cannot be reached.
    """
    store = open_store(store)
    if session is not None:
        require_name("A session id", session)
    if not await store.exists():
        raise no_store(store.name)
    try:
        parts = [part async for part in _partial_reports(store, session)]
    except (sqlite3.Error, OSError) as error:
        raise as_store_error(error, store.name) from None
    findings = [finding for part in parts for finding in part.findings]
    return AuditReport(
        sessions=sum(part.sessions for part in parts),
        records=sum(part.records for part in parts),
        calls=sum(part.calls for part in parts),
        findings=tuple(dict.fromkeys(findings)),  # Two reads may meet the same damage.
    )


async def _partial_reports(store: Store, only: str | None) -> AsyncIterator[AuditReport]:
    """Yield a report for each read, so that damage which stops one does not stop the rest."""
    try:
        has_tables = await _has_tables(store)
        ids = await _read(store, partial(_session_ids, only)) if has_tables else []
    except sqlite3.DatabaseError as error:
        yield _report_of_failed_read(error)
        return
    if only is not None and not ids:
        raise unknown_session(store.name, only)
    if only is None and has_tables:
        for find_faults in (_file_faults, _orphans, orphaned_rows, orphaned_blobs):
            try:
                yield AuditReport(findings=tuple(await _read(store, find_faults)))
            except sqlite3.DatabaseError as error:
                yield _report_of_failed_read(error)
    sound_blobs: set[str] = set()
    for session in ids:
        try:
            contents = await _read(store, partial(_read_session, session, sound_blobs))
        except sqlite3.DatabaseError as error:
            yield _report_of_failed_read(error, session)
        else:
            yield await asyncio.to_thread(_report_of_session, contents)


async def _has_tables(store: Store) -> bool:
    """Say whether the store has tables. A crash at the very start can leave a file with none."""
    if store.path is None:
        return True
    version = await _read(store, lambda db: version_of(db, store.name))
    return version > 0


async def _read(store: Store, query: Callable[[Any], T]) -> T:
    """Run a query in a transaction of its own."""
    if store.path is None:
        return await read_internal(store, query)
    # The store's own connection would migrate an old file, and would raise on damage.
    return await asyncio.to_thread(read_file_as_it_is, store.path, query)


def _report_of_session(contents: _SessionContents) -> AuditReport:
    stored = contents.stored
    findings = check(_without_forgotten_rows(stored, contents.forgotten))
    # What is derived from a damaged journal would only seem wrong because of that damage.
    if all(finding.kind is Damage.LEDGER for finding in findings):
        if contents.index is not None:
            findings += check_index(stored.id, stored.entries, contents.index)
        if contents.snapshot is not None:
            findings += check_snapshot(stored.id, stored.entries, contents.snapshot)
    findings += contents.blob_faults
    return AuditReport(1, len(stored.entries), len(stored.rows or ()), tuple(findings))


def _report_of_failed_read(error: sqlite3.DatabaseError, session: str | None = None) -> AuditReport:
    # Code 0 is Python's own failure, such as on text that is not UTF-8.
    if primary_code(error) not in (0, *DAMAGE_CODES):
        raise error  # A locked file or a failing disk says nothing about the store's content.
    finding = Finding(Damage.FILE, f"Reading failed: {excerpt(str(error), 200)}.", session)
    return AuditReport(sessions=0 if session is None else 1, findings=(finding,))


def _read_session(session: str, sound_blobs: set[str], db: Transaction) -> _SessionContents:
    query = "SELECT key, seq, head, phase, forgotten FROM sessions WHERE id = ?"
    row = db.execute(query, (session,)).fetchone()
    if row is None or type(row[1]) is not int:
        finding = Finding(Damage.UNREADABLE, "The session's own row cannot be read.")
        return _SessionContents(StoredSession(session, 0, "", "ready", (), None, [finding]))
    key, last_seq, head, phase, forgotten = row
    files = SessionBlobs(sound_blobs)
    entries, unreadable = _read_journal(db, key, files)
    blob_faults = files.check(db, session, key, entries if len(entries) == last_seq else None)
    try:
        rows = ledger.rows(db, session)
    except _DECODING_ERRORS as error:
        rows = None
        problem = f"A ledger row cannot be decoded: {excerpt(str(error), 200)}."
        unreadable.append(Finding(Damage.UNREADABLE, problem))
    stored = StoredSession(session, last_seq, head, phase, entries, rows, unreadable)
    snapshot = read_snapshot(db, session, key, files.loaded)
    return _SessionContents(stored, forgotten, read_index(db, key), snapshot, blob_faults)


def _read_journal(
    db: Database, session_key: int, files: SessionBlobs
) -> tuple[list[Entry], list[Finding]]:
    """Return the entries that can be decoded, and a finding for each of the others."""
    entries, unreadable = [], []
    query = "SELECT seq, id, at, record FROM journal WHERE session = ? ORDER BY seq"
    for seq, entry_id, at, record in db.execute(query, (session_key,)):
        try:
            if type(seq) is not int or type(at) is not int:
                raise TypeError("its number or time is no integer")
            files.note(blobs.JOURNAL, journal.record_bytes(record))
            entries.append(journal.entry_of((seq, entry_id, at, record), files.loaded, db))
        except _DECODING_ERRORS as error:
            problem = f"The record cannot be decoded: {excerpt(str(error), 200)}."
            number = seq if type(seq) is int else None
            unreadable.append(Finding(Damage.UNREADABLE, problem, record=number))
    return entries, unreadable


def _without_forgotten_rows(stored: StoredSession, forgotten: object) -> StoredSession:
    """Leave out the ledger rows whose records `forget` erased, and check how many there are."""
    if forgotten is None or stored.rows is None:
        return stored
    journalled_calls = {
        entry.record.row.id for entry in stored.entries if isinstance(entry.record, CallOpened)
    }
    rows = [row for row in stored.rows if row.id in journalled_calls]
    findings = list(stored.unreadable)
    left_out = len(stored.rows) - len(rows)
    if left_out != forgotten:
        problem = (
            f"It has {left_out} rows with no call in the journal, but forgetting left {forgotten}."
        )
        findings.append(Finding(Damage.LEDGER, problem))
    return replace(stored, rows=rows, unreadable=findings)


def _orphans(db: Database) -> list[Finding]:
    """Find the records, ledger rows and sub-agents that refer to a session that does not exist."""
    findings = []
    for key, count in db.execute(
        "SELECT session, count(*) FROM journal "
        "WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE key = session) "
        "GROUP BY session ORDER BY session"
    ):
        problem = f"{count:,} records have the key {key}, which no session has."
        findings.append(Finding(Damage.ORPHAN, problem))
    for session, call in db.execute(
        "SELECT session, id FROM ledger "
        "WHERE NOT EXISTS (SELECT 1 FROM sessions s WHERE s.id = session) ORDER BY session, id"
    ):
        problem = "The row's session does not exist."
        findings.append(Finding(Damage.ORPHAN, problem, str(session), call=str(call)))
    for column in ("parent", "root"):
        for session, missing in db.execute(
            f"SELECT id, {column} FROM sessions s WHERE {column} IS NOT NULL "
            f"AND NOT EXISTS (SELECT 1 FROM sessions WHERE id = s.{column})"
        ):
            problem = f"Its {column} session {missing} does not exist."
            findings.append(Finding(Damage.ORPHAN, problem, str(session)))
    return findings


def _file_faults(db: Database) -> list[Finding]:
    if not isinstance(db, Connection):
        return []  # PostgreSQL's files are for pg_amcheck to check.
    findings = []
    for (text,) in db.execute("PRAGMA integrity_check"):
        for line in text.splitlines():
            is_heading = line.startswith("***")
            if line != "ok" and not is_heading:
                findings.append(Finding(Damage.FILE, f"SQLite reports: {line}."))
    return findings


def _session_ids(only: str | None, db: Database) -> list[str]:
    if only is None:
        return [str(session) for (session,) in db.execute("SELECT id FROM sessions ORDER BY key")]
    return [session for (session,) in db.execute("SELECT id FROM sessions WHERE id = ?", (only,))]
