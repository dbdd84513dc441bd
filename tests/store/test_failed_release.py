"""A release that could not be written must not keep a session from other processes for ever."""

from tallyloop import StoreError, open_store
from tallyloop.store.store import engine_of


async def test_a_release_that_failed_is_written_with_the_next(db, monkeypatch):
    def fail(*arguments, **keywords):
        raise StoreError("The disk is full.")

    def leased(db):
        return db.execute("SELECT id FROM sessions WHERE lease IS NOT NULL").fetchall()

    # A server keeps its store open, so other processes take it for the holder while it lives.
    async with open_store(db) as store:
        lease = await store.acquire("first")
        with monkeypatch.context() as patch:
            patch.setattr(engine_of(store), "revoke", fail)
            await lease.release()
        assert await store.read(leased) == [("first",)]

        await (await store.acquire("second")).release()
        assert await store.read(leased) == []
