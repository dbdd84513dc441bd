"""`copy`: bring one store up to date with another's sessions, byte for byte.

The unit of copying is a family, which is a root session and all the sub-agents beneath it. Each
family is first compared in the two stores, which gives a plan, and then written in one transaction.
So an interrupted copy leaves whole families. Journals only grow, so copying again sends only what
is new. Of the images and documents in that, it sends only those that the target lacks.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from tallyloop.core import codec
from tallyloop.core.errors import ConfigError, SessionBusy, StoreDamaged, StoreError
from tallyloop.core.messages import Value
from tallyloop.store import journal, sessions
from tallyloop.store.accounting import ledger, spending
from tallyloop.store.engine import Engine
from tallyloop.store.errors import MissingBlob
from tallyloop.store.files import blobs, file_codec
from tallyloop.store.inbox import submissions, tenants
from tallyloop.store.inbox.submissions import StoredRow
from tallyloop.store.indexing import index
from tallyloop.store.lease import lock_unheld
from tallyloop.store.sql import Database, Transaction, placeholders
from tallyloop.store.store import Location, Store, engine_of, open_store, read_internal


class CopyReport(Value, frozen=True):
    """What `copy` did.

    Attributes:
        copied: The number of sessions that were created or brought up to date.
        unchanged: The number of sessions of which the target lacked nothing.
        records: The number of journal records that were written.
        calls: The number of ledger rows that were written.
        refused: The reason for each family that was left as it was, by the id of its root.
        running: The sessions that were held in the source, which may have gone on since.
    """

    copied: int
    unchanged: int
    records: int
    calls: int
    refused: dict[str, str]
    running: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether no family was refused."""
        return not self.refused


class _SessionRow(NamedTuple):
    """The columns of `sessions` that are copied. A session's key and lease belong to one store."""

    id: str
    parent: str | None
    root: str
    created_at: int
    updated_at: int
    phase: str
    seq: int
    head: str
    options: str
    forgotten: int | None


_COLUMNS = ", ".join(_SessionRow._fields)
_PLACEHOLDERS = placeholders(_SessionRow._fields)


class _Change(NamedTuple):
    """A session's row in the source, its row in the target, and the entries between the two."""

    row: _SessionRow
    target_row: _SessionRow | None
    entries: list[Any]


class _Plan(NamedTuple):
    """What to write to the target for one family.

    Attributes:
        root: The id of the family's root.
        size: The number of sessions in the family.
        running: Those that are held in the source.
        changes: Those that the target lacks, or has only a part of.
        ledger_rows: All of the family's rows, if there are any changes.
        submissions: All of the root's submissions, if the target lacks any.
        carried: The blobs that those need and that the target lacks, by their digests.
    """

    root: str
    size: int
    running: list[str]
    changes: list[_Change]
    ledger_rows: list[dict[str, Any]]
    submissions: list[StoredRow]
    carried: dict[str, bytes]


class _Refused(Exception):
    """A family cannot be copied, for the reason in the message."""


async def copy(source: Location, target: Location, *ids: str) -> CopyReport:
    """Copy sessions, with their sub-agents and ledger rows, from one store to another.

    The source is only read, and may be in use. Nothing in the target is overwritten or removed: a
    family that has a different history there is refused, and the rest are still copied.

    Example:
        report = await copy("agents.db", "postgresql://app@db.internal/agents")
        assert report.ok, report.refused

    Args:
        source: A path, a `postgresql://` URL or a `Store`.
        target: The same. It is created if it does not exist.
        *ids: Copies only the families of these sessions. The default is every session.

    Returns:
        A report that counts the sessions `copied` and `unchanged`, and the `records` and `calls`
        written. `refused` has a reason for each root that was left out, `ok` says that there was
        none, and `running` names the sessions that had a writer in the source.

    Raises:
        ConfigError: The source and the target are the same store.
        UnknownSession: The source has no session with one of the ids.
        StoreError: The source does not exist, or a store cannot be read or written.
    """
    source, target = open_store(source), open_store(target)
    if source is target:
        raise ConfigError(f"The source and the target are both {source.name}. Name two stores.")
    if not await source.exists():
        raise StoreError(f"There is no store at {source.name} to copy. Check the source.")
    copied = unchanged = records = calls = 0
    refused: dict[str, str] = {}
    running: list[str] = []
    engine = engine_of(target)
    async with source, target:
        for root in await read_internal(source, partial(_roots, source.name, ids)):
            try:
                plan = await _plan(source, target, root)
                if plan.changes or plan.submissions:
                    plan = plan._replace(carried=await _blobs_to_carry(source, target, plan))
                    calls += await engine.write(root, partial(_write, engine, plan))
            except MissingBlob:
                refused[root] = f"A file of session {root} left the target meanwhile. Copy again."
                continue
            except (_Refused, SessionBusy) as reason:
                refused[root] = str(reason)
                continue
            changed = {change.row.id for change in plan.changes}
            if plan.submissions:
                changed.add(root)
            copied += len(changed)
            unchanged += plan.size - len(changed)
            records += sum(len(change.entries) for change in plan.changes)
            running += plan.running
    return CopyReport(copied, unchanged, records, calls, refused, tuple(running))


def _roots(store_name: str, ids: Sequence[str], db: Database) -> list[str]:
    if not ids:
        query = "SELECT id FROM sessions WHERE parent IS NULL ORDER BY key"
        return [root for (root,) in db.execute(query)]
    roots = [sessions.column(db, store_name, session, "root") for session in ids]
    return list(dict.fromkeys(roots))


async def _plan(source: Store, target: Store, root: str) -> _Plan:
    """Compare a family in the two stores, or raise `_Refused` if their histories differ."""
    target_submissions = await read_internal(
        target, lambda db: submissions.export_rows(db, root), root
    )
    target_family = await read_internal(target, partial(_family, root), root)
    compare = partial(_compare, source, root, target_family, target_submissions)
    plan, longer_in_target = await read_internal(source, compare, root)
    for row in longer_in_target:
        if not await read_internal(target, partial(_has_head_of, row), root):
            raise _diverged(row.id)
    return plan


def _compare(
    source: Store,
    root: str,
    target_family: dict[str, _SessionRow],
    target_submissions: list[StoredRow],
    db: Transaction,
) -> tuple[_Plan, list[_SessionRow]]:
    """Read a family in the source, and compare it with what was read in the target.

    Returns:
        The plan, and the sessions that are longer in the target. Only a read of the target can
        tell whether those have the same history.
    """
    family = _family(root, db)
    changes, running, longer_in_target = [], [], []
    for row in family.values():
        target_row = target_family.get(row.id)
        if target_row is None:
            changes.append(_Change(row, None, _entries_after(db, row, 0)))
        elif target_row.parent != row.parent:
            raise _diverged(row.id)
        elif target_row.forgotten != row.forgotten:
            raise _forgotten_in_one(row, target_row)
        elif target_row.seq > row.seq:
            longer_in_target.append(row)
        elif not _has_head_of(target_row, db):
            raise _diverged(row.id)
        elif target_row.seq < row.seq:
            changes.append(_Change(row, target_row, _entries_after(db, row, target_row.seq)))
        if source.is_held(db, row.id):
            running.append(row.id)
    ledger_rows = ledger.export_rows(db, root, own=False) if changes else []
    source_submissions = submissions.export_rows(db, root)
    if not _newer_submissions(root, source_submissions, target_submissions):
        source_submissions = []
    plan = _Plan(root, len(family), running, changes, ledger_rows, source_submissions, {})
    return plan, longer_in_target


def _family(root: str, db: Database) -> dict[str, _SessionRow]:
    query = f"SELECT {_COLUMNS} FROM sessions WHERE id IN ({ledger.FAMILY}) ORDER BY key"
    rows = [_SessionRow(*values) for values in db.execute(query, (root,))]
    return {row.id: row for row in rows}


def _has_head_of(shorter: _SessionRow, db: Database) -> bool:
    """Return whether this store's journal starts with all of the other store's shorter one.

    Entry ids are unique, so two journals that share one entry share all the entries before it.
    """
    if shorter.seq == 0:
        return True
    query = (
        "SELECT j.id FROM journal j JOIN sessions s ON key = session WHERE s.id = ? AND j.seq = ?"
    )
    found = db.execute(query, (shorter.id, shorter.seq)).fetchone()
    return found is not None and found[0] == shorter.head


def _entries_after(db: Database, row: _SessionRow, seq: int) -> list[Any]:
    entries = db.execute(
        "SELECT j.seq, j.id, at, record FROM journal j JOIN sessions s ON key = session "
        "WHERE s.id = ? AND j.seq > ? ORDER BY j.seq",
        (row.id, seq),
    ).fetchall()
    if len(entries) != row.seq - seq:
        raise _Refused(f"Session {row.id} is damaged in the source. Run `tallyloop audit` there.")
    return entries


def _newer_submissions(
    root: str, source: list[StoredRow], target: list[StoredRow]
) -> list[StoredRow]:
    """Return the source's rows that the target lacks, or has in an earlier revision."""
    newer = []
    for source_row, target_row in zip(source, target, strict=False):
        if source_row.id != target_row.id:
            raise _diverged(root)
        if source_row.revision > target_row.revision:
            newer.append(source_row)
    return newer + source[len(target) :]


async def _blobs_to_carry(source: Store, target: Store, plan: _Plan) -> dict[str, bytes]:
    """Return the blobs that a plan needs and that the target lacks, or raise `_Refused`."""
    needed = _digests_in(entry[-1] for change in plan.changes for entry in change.entries)
    for row in plan.submissions:
        needed |= _digests_in((row.message, row.earlier))
    if not needed:
        return {}
    present = await read_internal(target, lambda db: blobs.present(db, needed))

    def read_source(db: Transaction) -> dict[str, bytes]:
        carried = {}
        for digest in needed - present:
            data = blobs.read(db, digest)
            # In the target, an altered blob would be shared with every session that has the file.
            if data is None or sha256(data).hexdigest() != digest:
                raise _Refused(
                    f"A file of session {plan.root} is missing or altered in the source. "
                    "Unless it was erased just now, run `tallyloop audit` there."
                )
            carried[digest] = data
        return carried

    return await read_internal(source, read_source)


def _digests_in(stored_values: Iterable[bytes | None]) -> set[str]:
    digests: set[str] = set()
    for stored in filter(None, stored_values):
        with suppress(ValueError):  # What cannot be decoded is copied as it is.
            digests.update(file_codec.digests_in(journal.record_bytes(stored)))
    return digests


def _write(engine: Engine, plan: _Plan, db: Transaction) -> int:
    """Carry out a plan in the target, and return the number of ledger rows written."""
    written_keys: dict[str, int] = {}
    for change in plan.changes:
        key = _write_session(db, engine, change)
        if key is not None:
            written_keys[change.row.id] = key
            needed = _digests_in(entry[-1] for entry in change.entries)
            blobs.refer(db, key, blobs.JOURNAL, {each: plan.carried.get(each) for each in needed})
            _index(db, engine, change.row.id)
    if plan.submissions:
        _write_submissions(db, engine, plan)
    return _write_ledger(db, plan, written_keys)


def _write_session(db: Transaction, engine: Engine, change: _Change) -> int | None:
    """Return the session's key in the target, or `None` if it turns out to be up to date."""
    row = change.row
    insert = f"INSERT INTO sessions ({_COLUMNS}) VALUES ({_PLACEHOLDERS})"
    is_new = db.execute(f"{insert} ON CONFLICT (id) DO NOTHING", row).rowcount == 1
    key, _ = lock_unheld(db, engine, row.id)
    if not is_new:
        current = db.execute(f"SELECT {_COLUMNS} FROM sessions WHERE key = ?", (key,)).fetchone()
        if current == row:
            return None  # Another copy got here first, or our own commit went unacknowledged.
        if current != change.target_row:
            raise _diverged(row.id)
        changes = f"({_COLUMNS}) = ({_PLACEHOLDERS}), active_at = NULL"
        db.execute(f"UPDATE sessions SET {changes} WHERE key = ?", (*row, key))
    db.append(
        [(key, seq, id, at, journal.record_bytes(data)) for seq, id, at, data in change.entries]
    )
    return key


def _index(db: Transaction, engine: Engine, session: str) -> None:
    # A journal that does not fold is still copied as it is, so that it can be examined.
    with suppress(StoreDamaged):
        index.index_session(db, engine, session)


def _write_submissions(db: Transaction, engine: Engine, plan: _Plan) -> None:
    key = sessions.lock(db, plan.root)
    if key is not None:
        # They are compared again, since the target may have changed before it was locked.
        current = submissions.export_rows(db, plan.root)
        newer = _newer_submissions(plan.root, plan.submissions, current)
        has_blobs = any(_digests_in((row.message, row.earlier)) for row in newer)
        if has_blobs and not sessions.is_indexed(db, key):
            # This keeps the release with format 1, which knows of no blobs, from the session.
            lock_unheld(db, engine, plan.root)
            _index(db, engine, plan.root)
        submissions.import_rows(db, key, newer, plan.carried)
        index.label_unstarted(db, key, tenants.latest_labels(db, key))


def _write_ledger(db: Transaction, plan: _Plan, written_keys: dict[str, int]) -> int:
    """Write the new and changed rows of the sessions that were written, and count their cost."""
    before: dict[str, dict[str, Any]] = {}
    for change in plan.changes:
        if change.target_row is not None and change.row.id in written_keys:
            for call in ledger.export_rows(db, change.row.id, own=True):
                before[call["id"]] = call
    changed = [
        call
        for call in plan.ledger_rows
        if call["session"] in written_keys and call != before.get(call["id"])
    ]
    ledger.import_rows(db, changed)
    for call in changed:
        was_closed = call["id"] in before and before[call["id"]]["status"] != "open"
        if was_closed or call["status"] == "open" or call["labels"] == "{}":
            continue
        labels = codec.loads(call["labels"].encode(), codec.ANY)
        key = written_keys[call["session"]]
        spending.settle(db, key, call["id"], labels, call["started_at"], call["cost"] or 0)
    return len(changed)


def _diverged(session: str) -> _Refused:
    return _Refused(
        f"The target has a session {session} with a different history. Copy to another store."
    )


def _forgotten_in_one(row: _SessionRow, target_row: _SessionRow) -> _Refused:
    if row.forgotten is None or (target_row.forgotten or 0) > row.forgotten:
        where, other = "target", "source"
    else:
        where, other = "source", "target"
    return _Refused(f"Session {row.id} was forgotten in the {where}. Forget it in the {other} too.")
