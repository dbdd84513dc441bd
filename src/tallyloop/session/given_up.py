"""Closes the ledger rows that are open under a tool call that is being given up.

A sub-agent closes its own row as it stops, unless a crash or a failed write prevents that. Once its
call has an unknown outcome, no run opens its session again, so the row would stay open for good.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from tallyloop.core.errors import SessionBusy, StoreDamaged, UnknownSession
from tallyloop.core.messages import ToolStatus
from tallyloop.core.records import Entry, ToolSettled, ToolWaiting
from tallyloop.core.waiting import Wait
from tallyloop.loop.cleanup import is_being_cancelled
from tallyloop.store.accounting import ledger
from tallyloop.store.store import Store, read_internal


async def close_rows_under_given_up_calls(
    store: Store,
    session: str,
    entries: Sequence[Entry],
    recover: Callable[[str], Awaitable[object]],
) -> None:
    """Recover the sub-agents that have an open row. Await this before `entries` are saved.

    Args:
        store: The store of the session and its sub-agents.
        session: The id of the session that made the calls.
        entries: Its entries that are about to be saved.
        recover: Opens the session with a given id, which closes its row.
    """
    for call in _calls_given_up(entries):
        if is_being_cancelled():
            return  # There may be time for only one write, and real results must not miss it.
        # A sub-agent's session has the id of its call.
        query = partial(ledger.sessions_with_open_rows, session=call)
        for subagent in await read_internal(store, query, session):
            # One that is busy has a writer to close its row. None may block its parent for good.
            with suppress(SessionBusy, StoreDamaged, UnknownSession):
                await recover(subagent)


def _calls_given_up(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield the ids of the calls that are closed as unknown, or that wait for their outcome."""
    for entry in entries:
        record = entry.record
        if type(record) is ToolSettled and record.result.status is ToolStatus.UNKNOWN:
            yield record.result.call_id
        elif type(record) is ToolWaiting:
            waits = {pending.id: pending.wait for pending in record.pending}
            if waits.get(record.call) is Wait.OUTCOME:
                yield record.call
