"""E11: snapshots may be deleted at any moment, even while the next is being made."""

import sqlite3
from contextlib import closing

from tallyloop import Session, audit, forget
from tallyloop.store.caches import restoring, snapshots
from tallyloop.testing import ScriptedModel


async def test_e11_no_pages_are_added_to_a_snapshot_that_has_just_been_deleted(db, monkeypatch):
    encode, starts = snapshots.encode, []

    def encode_as_they_are_deleted(session, state, start):
        starts.append(start)
        with closing(sqlite3.connect(db)) as other, other:
            other.execute("DELETE FROM snapshots")
        return encode(session, state, start)

    monkeypatch.setattr(restoring, "SNAPSHOT_EVERY", 1)
    monkeypatch.setattr(snapshots, "_PAGE_MESSAGES", 2)
    session = Session(ScriptedModel(lambda request: "Hello."), store=db)
    for _ in range(3):
        await session.ask("Hi.")
    monkeypatch.setattr(snapshots, "encode", encode_as_they_are_deleted)
    await session.ask("Hi.")
    assert starts[0] > 0 and (await audit(db)).findings == ()


async def test_e11_a_writer_that_wakes_to_a_forgotten_session_leaves_no_snapshot(db):
    session = Session(ScriptedModel(["Hello."]), store=db)
    await session.ask("Hi.")
    await forget(db, session.id)
    await restoring.write_snapshot(session.store, session.id, restoring.Restored())
    assert (await audit(db)).findings == ()
