"""What makes a session cheap to open again: its snapshot, and this process's memory of it."""

import logging
from itertools import islice

from msgspec.structs import replace

from tallyloop.config.request import RequestCache, SharedWork, inherit_work, work_of
from tallyloop.core.errors import describe_error
from tallyloop.core.messages import Value
from tallyloop.core.state import AgentState
from tallyloop.core.view import is_input
from tallyloop.store.caches.restoring import Restored, restore, write_snapshot
from tallyloop.store.store import Store, recent_sessions_of

LOG = logging.getLogger("tallyloop")

# A shorter journal is folded so quickly that it is not worth any memory.
_FEWEST_ENTRIES_REMEMBERED = 32


class _Remembered(Value, frozen=True):
    restored: Restored
    work: SharedWork


class Reopening:
    """Reads one session's state for its writer, and leaves things so that the next read is cheap.

    Most sessions that have run only once, such as jobs and sub-agents, never run again. So nothing
    is spent on a session until it has been opened a second time, or has had a second turn.
    """

    def __init__(self, store: Store, session: str) -> None:
        self._store = store
        self._session = session
        self._restored = Restored()

    async def read(self, cache: RequestCache) -> AgentState:
        """Return the state that the store has, and give `cache` the work of earlier requests.

        Raises:
            UnknownSession: The store has no such session.
        """
        self._restored, work = await _restore(self._store, self._session)
        if work is not None:
            inherit_work(cache, work)
        return self._restored.state

    async def write_snapshot_if_due(self, state: AgentState) -> None:
        """Write one for a held session whose stored state is `state`. A failure is only logged."""
        if not (self._restored.is_snapshot_due(state) and self._is_in_repeated_use(state)):
            return
        try:
            self._restored = await write_snapshot(self._store, self._session, self._restored)
        except Exception as error:  # The run is over and saved, and its caller must hear so.
            LOG.warning(
                "The snapshot of session %s was not written, so it may be slower to open. %s",
                self._session,
                describe_error(error),
            )

    def let_go(self, state: AgentState, bytes_saved: int, cache: RequestCache) -> None:
        """Remember the stored state in which a writer leaves the session, if that is worth it.

        Args:
            state: That state.
            bytes_saved: The size of the records that the writer has added under its lease.
            cache: The work that its requests have shared.
        """
        is_worth_it = state.seq >= _FEWEST_ENTRIES_REMEMBERED and self._is_in_repeated_use(state)
        size = self._restored.size + bytes_saved
        restored = self._restored = replace(self._restored, state=state, size=size)
        # Open tool calls are not shared, or a program that edited their arguments in its own copy
        # would change what another `Session` runs.
        if is_worth_it and not state.batch:
            remembered = _Remembered(restored, work_of(cache))
            recent = recent_sessions_of(self._store)
            recent.keep(self._store.name, self._session, remembered, restored.total_size)

    def _is_in_repeated_use(self, state: AgentState) -> bool:
        if self._restored.state.seq > 0:
            return True
        first_inputs = list(islice(filter(is_input, state.history), 2))
        return len(first_inputs) == 2


async def stored_state(store: Store, session: str) -> AgentState:
    """Do `Store.state` cheaply. The older messages of its history may be left unread."""
    restored, _ = await _restore(store, session)
    return restored.state


async def _restore(store: Store, session: str) -> tuple[Restored, SharedWork | None]:
    recent = recent_sessions_of(store)
    remembered: _Remembered | None = recent.get(store.name, session)
    if remembered is None:
        return await restore(store, session), None
    restored = await restore(store, session, remembered.restored)
    if not restored.is_from_memory:
        # Another process has forgotten the session, or has left this one's memory far behind.
        recent.drop(store.name, session)
        return restored, None
    return restored, remembered.work
