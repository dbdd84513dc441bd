"""A session's one writer: it takes the lease, recovers the session, and is its agent's `Host`."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    suppress,
)
from contextvars import ContextVar
from functools import partial

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.request import RequestCache
from tallyloop.context.policy import ContextPolicy
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import ToolContext
from tallyloop.core.defaults import with_defaults
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    CheckpointError,
    SessionBusy,
    StateError,
    StoreError,
    UnknownSession,
    saving_failed,
)
from tallyloop.core.events import TraceContext
from tallyloop.core.limits import Limits
from tallyloop.core.messages import ToolSpec, UserMessage
from tallyloop.core.protocols import GenerativeModel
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
from tallyloop.session.activity import Activity
from tallyloop.session.given_up import close_rows_under_given_up_calls
from tallyloop.session.operation import Operation
from tallyloop.session.reopening import Reopening, stored_state
from tallyloop.store.blocking import wait_for
from tallyloop.store.busy import retry_while_busy
from tallyloop.store.engine import T
from tallyloop.store.inbox import lifecycle
from tallyloop.store.inbox.submissions import Ending, SubmissionStatus
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Lease, Store, engine_of

_NO_ENTRY = ""  # The head of a journal is the id of its last entry. This is an empty one's.

# How long a run waits for closing tools. Their clean-up may in turn be waiting for that run.
_SECONDS_TO_CLOSE = 5.0

# The writers whose tools are being closed by this task, or by the task that started it.
_CLOSING_TOOLS_OF: ContextVar[tuple["SessionWriter", ...]] = ContextVar("closing_tools", default=())


class NothingStored(UnknownSession, StateError):
    """An operation needs a session that has begun, and the store has none of that id."""


class SessionWriter(Host):
    """Keeps one agent in step with its session in a store.

    Attributes:
        agent: The agent, whose host this is.
        own_models: The models that were opened from specs, which `leave` closes.
        is_unread: Whether the store may have a state that the agent has not been given yet.
    """

    default_limits = Limits()
    enforces_caps = True

    def __init__(
        self,
        store: Store,
        id: str,
        config: AgentConfig,
        parent: ToolContext | None = None,
        *,
        is_new: bool = False,
    ) -> None:
        self.store = store
        self.id = id
        self.is_unread = not is_new
        self.default_context_policy = ContextPolicy()
        opened = config.with_open_models()
        self.own_models = _models_of_specs(config, opened)
        if parent:
            trace = child_trace(id, parent.trace)
        else:
            trace = TraceContext(agent_id=new_id(), session_id=id)
        self.agent = _StoredAgent(self, opened, trace, parent)
        self._reopening = Reopening(store, id)
        self._lease: Lease | None = None
        self._entered = False
        self._is_entering = False  # Until that is over, the agent's state may be out of date.
        self._leaving = Activity()  # All of `leave`, which also closes the tools and models.
        self._releasing = Activity()  # The first part of `leave`, which ends with the lease.
        self._closing_tools = Activity()
        self._process = os.getpid()  # The last to have opened the session.
        self._operation: Operation | None = None
        self._is_running = False  # Whether that operation may call a model or a tool.
        # The last operation needed a session that has begun, and failed. If the session is empty,
        # its id was mistyped, and `async with` must not leave it behind.
        self._discard_if_empty = False
        self._open_tools = AsyncExitStack()
        # If nobody else has written to the session, its stored head is one of these.
        self._own_heads = {_NO_ENTRY}

    @property
    def lease(self) -> Lease:
        if self._lease is None:
            raise StateError(f"Session {self.id} is not open. Use it inside `async with`.")
        return self._lease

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
        return open_subagent(self.store, config, context)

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

    # Holding the session

    async def enter(self) -> None:
        """Hold the session, with its tools open, until `leave`."""
        self._claim_for_this_process()
        await self._wait_for_leave(needs_tools=True)
        if self._entered or self._operation:
            raise SessionBusy(f"Session {self.id} is open already. Use one `async with` for it.")
        self._entered = True
        self._is_entering = True
        self._discard_if_empty = False
        try:
            await self._open(create=self.agent.config.model is not None, with_tools=True)
        except BaseException:
            self._entered = False
            raise
        finally:
            self._is_entering = False

    async def leave(self) -> None:
        """Stop any run, let go of the session, and close the models that it opened."""
        if self._is_open_in_parent():
            return
        with self._leaving.happening():
            try:
                with self._releasing.happening():
                    await self._stop_and_release()
            finally:
                await self._close_tools_and_models()

    async def _stop_and_release(self) -> None:
        try:
            if self._operation:  # It needs the lease to save what its tools have done.
                await self._operation.stop(self.agent.config.cancel_grace)
        finally:
            self._entered = False
            await self._release()

    async def _close_tools_and_models(self) -> None:
        try:
            await self._close_tools()
        finally:
            is_in_use_again = self._entered or self._is_running
            if not is_in_use_again:
                for model in self.own_models:
                    await model.aclose()

    async def _wait_for_leave(self, *, needs_tools: bool) -> None:
        """Wait until no `leave` is about to take away what the caller needs.

        Every caller needs the lease, and one that runs the session also needs its tools and models.
        A tool's clean-up is a part of `leave`, so it must not wait for the end of that. The wait
        for tools and models has a time limit, which starts once the lease has been released.
        """
        if needs_tools and not self._is_called_by_clean_up():
            await self._releasing.wait_for_end()
            if self._leaving.is_under_way:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SECONDS_TO_CLOSE):
                        await self._leaving.wait_for_end()
        await self._releasing.wait_for_end()  # Another `leave` may have begun meanwhile.

    def _is_called_by_clean_up(self) -> bool:
        # A task that the clean-up started keeps the variable after the tools have closed.
        return self._closing_tools.is_under_way and self in _CLOSING_TOOLS_OF.get()

    @asynccontextmanager
    async def exclusive(
        self,
        running: Operation | None = None,
        cancel: CancelToken | None = None,
        *,
        create: bool = False,
    ) -> AsyncIterator[Agent]:
        """Give the agent, up to date and recovered, while nothing else can write to the session.

        Args:
            running: The operation, if it may call a model or a tool. Only then are tools opened.
            cancel: The caller's token, which cancels that operation too.
            create: Whether a session that the store lacks is made.

        Raises:
            SessionBusy: Another operation, here or in another process, has the session.
            UnknownSession: There is no such session, and it is not to be made.
        """
        self._claim_for_this_process()
        earlier = self._operation
        # A tool's clean-up is a part of the earlier operation, so it would wait for itself.
        if earlier and earlier.cancel.cancelled and not self._is_called_by_clean_up():
            await earlier.finished.wait()  # It may be a stream whose reader has left.
        await self._wait_for_leave(needs_tools=running is not None)
        if self._is_entering:
            raise SessionBusy(
                f"Session {self.id} is being opened by `async with`. Use it inside that block."
            )
        if self._operation:
            raise SessionBusy(f"Session {self.id} is running already. Await that run first.")
        operation = self._operation = running or Operation()
        self._is_running = running is not None
        already_held = self._entered
        with ExitStack() as during:
            during.callback(self._end_operation, operation)
            if operation.listener:
                during.enter_context(self.agent.listening(operation.listener))
            if cancel:
                during.enter_context(cancel.passing_to(operation.cancel))
            self._discard_if_empty = not create
            try:
                if already_held:
                    await self._recover()
                    # After an operation this would keep the session busy past its last event.
                    await self._write_snapshot_if_due()
                else:
                    await self._open(create=create, with_tools=running is not None)
                yield self.agent
                self._discard_if_empty = False
            finally:
                if not already_held:
                    await self._close()

    def _is_open_in_parent(self) -> bool:
        is_open = self._entered or self._operation is not None or self._leaving.is_under_way
        return is_open and self._process != os.getpid()

    def _claim_for_this_process(self) -> None:
        if self._is_open_in_parent():
            raise StateError(
                f"Session {self.id} was open in process {self._process} when this one was forked "
                "from it, so this object cannot be used here. Make a new Session with its id."
            )
        self._process = os.getpid()

    def _end_operation(self, operation: Operation) -> None:
        self._operation = None
        self._is_running = False
        operation.finished.set()

    @asynccontextmanager
    async def deciding(self) -> AsyncIterator[Agent]:
        """Do `exclusive` for a decision, which a sub-agent takes only through its parent.

        Otherwise the two sessions could accept opposite decisions on one call.
        """
        async with self.exclusive() as agent:
            if parent := await self.store.parent_of(self.id):
                open_calls = (await stored_state(self.store, parent)).unsettled
                if any(slot.call.id == self.id for slot in open_calls):
                    raise StateError(
                        f"Session {self.id} is a sub-agent of session {parent}. "
                        "Decide there instead."
                    )
            yield agent

    async def _open(self, *, create: bool, with_tools: bool) -> None:
        """Take the lease, catch up with the store, recover, and open the tools if asked to."""
        self.is_unread = False
        try:
            async with self.store:
                if not self.agent.state.seq:
                    # This comes before the lease is written, so a damaged store is left as it is.
                    await self._load(may_be_new=create)
                parent = self.agent.context.parent_session_id
                self._lease = await self.store.acquire(self.id, parent=parent)
                if self._lease.head not in self._own_heads:
                    await self._load()
            await self._recover()
            tools = self.agent.tools
            if with_tools and isinstance(tools, AbstractAsyncContextManager):
                await self._open_tools.enter_async_context(tools)
        except BaseException:
            self.is_unread = True
            await self._close(save=False)
            raise

    async def _close(self, *, save: bool = True) -> None:
        if self._lease is None:
            return
        try:
            await self._release(save=save)
        finally:
            await self._close_tools()

    async def _close_tools(self) -> None:
        already_closing = _CLOSING_TOOLS_OF.get()
        _CLOSING_TOOLS_OF.set((*already_closing, self))
        try:
            with self._closing_tools.happening():
                # A use of the session that begins meanwhile gets an empty stack for its own tools.
                await self._open_tools.pop_all().aclose()
        finally:
            _CLOSING_TOOLS_OF.set(already_closing)

    async def _release(self, *, save: bool = True) -> None:
        """Save what is unsaved, leave the session cheap to open again, and release the lease."""
        lease = self._lease
        if lease is None:
            return
        try:
            if save and not self._is_all_saved():
                with suppress(CheckpointError):  # The change stays in memory for the next opening.
                    await unless_slow_to_cancel(self.agent.checkpoint())
            if self._discard_if_empty and self._own_heads == {_NO_ENTRY}:
                with suppress(StoreError):  # The operation's own error matters more.
                    await unless_slow_to_cancel(lease.discard_if_empty())
            if save:
                await self._write_snapshot_if_due()
                self._remember(lease)
        finally:
            self._lease = None
            await lease.release()

    # Leaving the session cheap to open again

    def _is_all_saved(self) -> bool:
        return self._own_heads == {self.agent.state.head}

    async def _write_snapshot_if_due(self) -> None:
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

    async def _recover(self) -> None:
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
        async with SessionWriter(self.store, id, AgentConfig()).exclusive() as agent:
            return agent.state.spent


class _StoredAgent(Agent):
    """An agent that shows the stored state even before its session has been opened."""

    def __init__(
        self,
        writer: SessionWriter,
        config: AgentConfig,
        trace: TraceContext,
        parent: ToolContext | None,
    ) -> None:
        self._writer = writer
        super().__init__(config, context=trace, host=writer, parent=parent)

    @property
    def state(self) -> AgentState:
        """The agent's whole state. If it is not known yet, this blocks to read the store."""
        if self._writer.is_unread and not super().state.seq:
            self._writer.load_blocking()
        return super().state

    @property
    def request_cache(self) -> RequestCache:
        """The work that the conversation's requests share."""
        return self._runtime.cache


@asynccontextmanager
async def open_subagent(
    store: Store, config: AgentConfig, context: ToolContext
) -> AsyncIterator[Agent]:
    """Hold the session of a tool call's sub-agent, whose id is the call's, and give its agent."""
    writer = SessionWriter(store, context.idempotency_key, config, context)
    await writer.enter()
    try:
        yield writer.agent
    finally:
        await writer.leave()


def store_of(context: ToolContext) -> Store | None:
    """Return the store of the session that made a tool call, if a session made it."""
    host = host_of(context.run)
    return host.store if isinstance(host, SessionWriter) else None


def _models_of_specs(given: AgentConfig, opened: AgentConfig) -> list[GenerativeModel]:
    specs = (given.model, *given.fallbacks)
    models = (opened.model, *opened.fallbacks)
    return [
        with_defaults(model, GenerativeModel)
        for spec, model in zip(specs, models, strict=True)
        if isinstance(spec, str)
    ]
