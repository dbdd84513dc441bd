"""A save that skips the entries which are already stored must be of the same journal."""

import pytest

from tallyloop import AgentState, StoreError, UserMessage, open_store
from tallyloop.core.fold import fold
from tallyloop.core.records import Entry, InputAppended


def inputs(*texts):
    return [Entry(n, text, 0, InputAppended(UserMessage(text))) for n, text in enumerate(texts, 1)]


async def test_e11_entries_of_a_stale_state_are_not_joined_to_the_stored_ones(any_db):
    store = open_store(any_db)
    lease = await store.acquire("s")
    try:
        for entries in (inputs("one"), inputs("one", "two")):
            await lease.save(fold(entries, AgentState()), entries)
        stale = inputs("one", "other", "three")
        with pytest.raises(StoreError, match="already has another entry 2"):
            await lease.save(fold(stale, AgentState()), stale)
    finally:
        await lease.release()
    assert [entry.id for entry in await store.entries("s")] == ["one", "two"]
