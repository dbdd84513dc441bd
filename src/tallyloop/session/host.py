"""A session's `Host`: it keeps an agent in step with the store, under the session's lease."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import TypeAlias

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.request import RequestCache
from tallyloop.context.policy import ContextPolicy
from tallyloop.core.contexts import ToolContext
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    CheckpointError,
    StateError,
    StoreError,
    UnknownSession,
    saving_failed,
)
from tallyloop.core.events import TraceContext
from tallyloop.core.limits import Limits
from tallyloop.core.messages import ToolSpec, UserMessage
from tallyloop.core.records import Entry
from tallyloop.core.spending import Allowance, Shortfall
from tallyloop.core.state import AgentState
from tallyloop.core.usage import Totals
from tallyloop.loop.agent import Agent
from tallyloop.loop.children import child_trace
from tallyloop.loop.cleanup import is_being_cancelled, unless_slow_to_cancel
from tallyloop.loop.host import Host
from tallyloop.loop.ids import new_id
from tallyloop.loop.run_context import host_of
from tallyloop.session.given_up import close_rows_under_given_up_calls
from tallyloop.session.reopening import Reopening, stored_state
from tallyloop.store.blocking import wait_for
from tallyloop.store.busy import retry_while_busy
from tallyloop.store.engine import T
from tallyloop.store.inbox import lifecycle
from tallyloop.store.inbox.submissions import Ending, SubmissionStatus
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Lease, Store, engine_of

_NO_ENTRY = ""  # The head of a journal is the id of its last entry. This is an empty one's.

# Holds the session of a tool call's sub-agent, with its tools open, and gives its agent.
OpenSubagent: TypeAlias = Callable[
    [Store, AgentConfig, ToolContext], AbstractAsyncContextManager[Agent]
]


class NothingStored(UnknownSession, StateError):
    """An operation needs a session that has begun, and the store has none of that id."""


class SessionHost(Host):
    """Keeps one agent in step with its session in a store.

    Its `SessionWriter` decides when it takes the lease and when it releases it.

    Attributes:
        agent: The agent, whose host this is.
        is_unread: Whether the store may have a state that the agent has not been given yet.
    """

    default_limits = Limits()
    enforces_caps = True

    def __init__(
        self,
        store: Store,
        id: str,
        config: AgentConfig,
        open_subagent: OpenSubagent,
        parent: ToolContext | None = None,
        *,
        is_new: bool = False,
    ) -> None:
        self.store = store
        self.id = id
        self.is_unread = not is_new
        self.default_context_policy = ContextPolicy()
        if parent:
            trace = child_trace(id, parent.trace)
        else:
            trace = TraceContext(agent_id=new_id(), session_id=id)
        self.agent = _StoredAgent(self, config, trace, parent)
        self._open_subagent = open_subagent
        self._reopening = Reopening(store, id)
        self._lease: Lease | None = None
        # If nobody else has written to the session, its stored head is one of these.
        self._own_heads = {_NO_ENTRY}

    @property
    def lease(self) -> Lease:
        if self._lease is None:
            raise StateError(f"Session {self.id} is not open. Use it inside `async with`.")
        return self._lease

    @property
    def has_lease(self) -> bool:
        return self._lease is not None

    # What the loop asks of its host

    async def save(self, state: AgentState, entries: Sequence[Entry]) -> None:
        lease = self.lease
        await close_rows_under_given_up_calls(self.store, self.id, entries, self._recover_subagent)
        self._own_heads.add(state.head)  # A save that fails may still have landed.
        await lease.save(state, entries)
        self._own_heads = {state.head}

    async def reserve(
        self, call: str, cost: int, allowances: Sequence[Allowance]
    ) -> Shortfall | None:
        return await self.lease.reserve(call, cost, allowances)

    async def release_unused(self) -> None:
        if self._lease:  # Without one, the reservation no longer counts anyway.
            await self._lease.release_unused()

    def open_child(
        self, config: AgentConfig, context: ToolContext
    ) -> AbstractAsyncContextManager[Agent]:
        return self._open_subagent(self.store, config, context)

    async def tools_of_child(self, session: str) -> tuple[ToolSpec, ...]:
        return (await stored_state(self.store, session)).prefix.tools

    async def steering_inputs(self) -> Sequence[tuple[str, UserMessage]]:
        if not self.lease.may_be_steered:
            return ()
        if not self._is_all_saved():
            await self.agent.checkpoint()  # An input that was taken must not be given again.
        return await self._change_submissions(lifecycle.claim_steering)

    async def refuse_steering(self, submission: str, error: AgentInteractionError) -> None:
        ending = Ending(error=str(error), blocked=isinstance(error, Blocked))
        await self._change_submissions(
            lambda db, _: lifecycle.end(db, submission, SubmissionStatus.FAILED, ending)
        )
        engine_of(self.store).observers.tell_inbox_changed(self.id)

    async def _change_submissions(self, work: Callable[[Transaction, int], T]) -> T:
        try:
            return await self.lease.transact(work)
        except StoreError as error:  # Any other error would fail the run, which can be resumed.
            raise saving_failed(error) from error

    # Taking and releasing the lease

    async def acquire(self, *, create: bool) -> None:
        """Take the lease, catch up with the store, and recover.

        The lease may be held even if this fails, so the caller must `release` it in either case.

        Raises:
            NothingStored: There is no such session, and `create` is false.
            SessionBusy: Another writer has the lease.
        """
        self.is_unread = False
        async with self.store:
            if not self.agent.state.seq:
                # This comes before the lease is written, so a damaged store is left as it is.
                await self._load(may_be_new=create)
            parent = self.agent.context.parent_session_id
            self._lease = await self.store.acquire(self.id, parent=parent)
            if self._lease.head not in self._own_heads:
                await self._load()
        await self.recover()

    async def release(self, *, save: bool = True, discard_if_empty: bool = False) -> None:
        """Release the lease, if it is held.

        Args:
            save: Whether to first save what is unsaved, and leave the session cheap to open again.
            discard_if_empty: Whether a session with no entry is removed from the store.
        """
        lease = self._lease
        if lease is None:
            return
        try:
            if save and not self._is_all_saved():
                with suppress(CheckpointError):  # The change stays in memory for the next opening.
                    await unless_slow_to_cancel(self.agent.checkpoint())
            if discard_if_empty and self._own_heads == {_NO_ENTRY}:
                with suppress(StoreError):  # The operation's own error matters more.
                    await unless_slow_to_cancel(lease.discard_if_empty())
            if save:
                await self.write_snapshot_if_due()
                self._remember(lease)
        finally:
            self._lease = None
            await lease.release()

    # Leaving the session cheap to open again

    def _is_all_saved(self) -> bool:
        return self._own_heads == {self.agent.state.head}

    async def write_snapshot_if_due(self) -> None:
        if self._is_all_saved() and not is_being_cancelled():
            await self._reopening.write_snapshot_if_due(self.agent.state)

    def _remember(self, lease: Lease) -> None:
        if self._is_all_saved():
            self._reopening.let_go(self.agent.state, lease.bytes_saved, self.agent.request_cache)

    # Catching up with the store

    def adopt(self, state: AgentState) -> None:
        """Give the agent `state`, which is what the store has."""
        self.is_unread = False
        self.agent.restore(state)
        self._own_heads = {state.head}

    def adopt_fork(self, state: AgentState, lease: Lease) -> None:
        """Give the agent the first state of a fork, which has just been saved under `lease`."""
        self.adopt(state)
        self._reopening.let_go(state, lease.bytes_saved, self.agent.request_cache)

    async def _load(self, *, may_be_new: bool = False) -> None:
        try:
            self.adopt(await self._reopening.read(self.agent.request_cache))
        except UnknownSession as error:
            if not may_be_new:
                raise NothingStored(str(error)) from None

    def load_blocking(self) -> None:
        """Give the agent the stored state, if there is one, without taking the lease."""
        with suppress(UnknownSession):
            self.adopt(wait_for(lambda: self._reopening.read(self.agent.request_cache)))

    async def recover(self) -> None:
        """Settle what a crash left open, here and in sub-agents.

        A sub-agent may never run again, and yet what it has spent counts toward this run.
        """
        await self.agent.recover_interrupted()
        for slot in self.agent.state.unsettled:
            # A call that is to be run again may have a sub-agent, whose session has the call's id.
            if slot.starts and not slot.waiting and not slot.running:
                with suppress(UnknownSession):
                    spent = await retry_while_busy(partial(self._recover_subagent, slot.call.id))
                    # A recorded total of more calls has other sessions' too, and is up to date.
                    if slot.spent is None or spent.calls >= slot.spent.calls:
                        self.agent.note_delegated(slot.call.id, spent)

    async def _recover_subagent(self, id: str) -> Totals:
        """Open a sub-agent's session, which recovers it, and return what it has spent."""
        child = SessionHost(self.store, id, AgentConfig(), self._open_subagent)
        try:
            await child.acquire(create=False)
        except BaseException:
            # If the session was deleted meanwhile, taking its lease has made an empty one.
            await child.release(save=False, discard_if_empty=True)
            raise
        await child.release()
        return child.agent.state.spent


class _StoredAgent(Agent):
    """An agent that shows the stored state even before its session has been opened."""

    def __init__(
        self,
        host: SessionHost,
        config: AgentConfig,
        trace: TraceContext,
        parent: ToolContext | None,
    ) -> None:
        self._session_host = host
        super().__init__(config, context=trace, host=host, parent=parent)

    @property
    def state(self) -> AgentState:
        """The agent's whole state. If it is not known yet, this blocks to read the store."""
        if self._session_host.is_unread and not super().state.seq:
            self._session_host.load_blocking()
        return super().state

    @property
    def request_cache(self) -> RequestCache:
        """The work that the conversation's requests share."""
        return self._runtime.cache


def store_of(context: ToolContext) -> Store | None:
    """Return the store of the session that made a tool call, if a session made it."""
    host = host_of(context.run)
    return host.store if isinstance(host, SessionHost) else None
