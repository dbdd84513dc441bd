"""A session's one writer: it opens and closes the session, and lets one operation use it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress

from tallyloop.config.agent_config import AgentConfig
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import ToolContext
from tallyloop.core.errors import SessionBusy, StateError
from tallyloop.loop.agent import Agent
from tallyloop.session.activity import Activity
from tallyloop.session.host import SessionHost
from tallyloop.session.operation import Operation
from tallyloop.session.reopening import stored_state
from tallyloop.session.resources import OpenTools, OwnModels
from tallyloop.store.store import Store

# How long a run waits for closing tools. Their clean-up may in turn be waiting for that run.
_SECONDS_TO_WAIT_FOR_TOOLS = 5.0


class SessionWriter:
    """Lets one operation at a time use a session, and opens and closes what that needs.

    Attributes:
        host: Keeps the agent in step with the store, and holds the lease.
        agent: The session's agent.
        own_models: The models that were opened from specs.
    """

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
        opened = config.with_open_models()
        self.own_models = OwnModels(config, opened)
        self.host = SessionHost(store, id, opened, open_subagent, parent, is_new=is_new)
        self.agent = self.host.agent
        self._entered = False
        self._is_entering = False  # Until that is over, the agent's state may be out of date.
        self._leaving = Activity()  # All of `leave`, which also closes the tools and models.
        self._releasing = Activity()  # The first part of `leave`, which ends with the lease.
        self._process = os.getpid()  # The last to have opened the session.
        self._operation: Operation | None = None
        # The last operation needed a session that has begun, and failed. If the session is empty,
        # its id was mistyped, and `async with` must not leave it behind.
        self._discard_if_empty = False
        self._tools = OpenTools()

    async def enter(self) -> None:
        """Hold the session, with its tools open, until `leave`."""
        self._claim_for_this_process()
        await self._wait_for_leave(needs_tools=True)
        if self._entered or self._operation:
            raise SessionBusy(f"Session {self.id} is open already. Use one `async with` for it.")
        self._entered = True
        self._is_entering = True
        self._discard_if_empty = False
        self.own_models.add_user(self)
        try:
            await self._open(create=self.agent.config.model is not None, with_tools=True)
        except BaseException:
            self._entered = False
            self.own_models.remove_user(self)
            raise
        finally:
            self._is_entering = False
            await self.own_models.close_if_due()  # If this has failed, it may be their last user.

    async def leave(self) -> None:
        """Stop any run, release the lease, and close the tools, and the models once unused."""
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
            self.own_models.remove_user(self)
            await self.host.release(discard_if_empty=self._discard_if_empty)

    async def _close_tools_and_models(self) -> None:
        try:
            await self._tools.close()
        finally:
            await self.own_models.close_when_unused()

    async def _wait_for_turn(self, *, needs_tools: bool) -> None:
        """Wait for any use of the session that is ending: a `leave`, or a cancelled operation."""
        await self._wait_for_leave(needs_tools=needs_tools)
        # Such an operation may be a stream whose reader has left. A tool's clean-up is a part of
        # it, and would wait for itself.
        while (earlier := self._operation) and earlier.cancel.cancelled:
            if self._tools.is_called_by_clean_up():
                return
            await earlier.finished.wait()
            await self._wait_for_leave(needs_tools=needs_tools)

    async def _wait_for_leave(self, *, needs_tools: bool) -> None:
        """Wait until no `leave` is about to take away what the caller needs.

        Every caller needs the lease, and one that runs the session also needs its tools and models.
        A tool's clean-up is a part of `leave`, so it must not wait for the end of that. The wait
        for tools and models has a time limit, which starts once the lease has been released.
        """
        if needs_tools and not self._tools.is_called_by_clean_up():
            await self._releasing.wait_for_end()
            if self._leaving.is_under_way:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SECONDS_TO_WAIT_FOR_TOOLS):
                        await self._leaving.wait_for_end()
        await self._releasing.wait_for_end()  # Another `leave` may have begun meanwhile.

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
        await self._wait_for_turn(needs_tools=running is not None)
        if self._is_entering:
            raise SessionBusy(
                f"Session {self.id} is being opened by `async with`. Use it inside that block."
            )
        if self._operation:
            raise SessionBusy(f"Session {self.id} is running already. Await that run first.")
        operation = self._operation = running or Operation()
        already_held = self._entered
        with ExitStack() as during:
            during.callback(self._end_operation, operation)
            if operation.listener:
                during.enter_context(self.agent.listening(operation.listener))
            if cancel:
                during.enter_context(cancel.passing_to(operation.cancel))
            self._discard_if_empty = not create
            if running:
                self.own_models.add_user(operation)
            try:
                if already_held:
                    await self.host.recover()
                    # After an operation this would keep the session busy past its last event.
                    await self.host.write_snapshot_if_due()
                else:
                    await self._open(create=create, with_tools=running is not None)
                yield self.agent
                self._discard_if_empty = False
            finally:
                self.own_models.remove_user(operation)
                try:
                    if not already_held:
                        await self._close()
                finally:
                    await self.own_models.close_if_due()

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
        """Take hold of the session, and open the tools if asked to."""
        try:
            await self.host.acquire(create=create)
            if with_tools:
                await self._tools.open(self.agent.tools)
        except BaseException:
            self.host.is_unread = True  # Its agent may be only partly up to date.
            await self._close(save=False)
            raise

    async def _close(self, *, save: bool = True) -> None:
        """Undo `_open`."""
        if not self.host.has_lease:  # Either `_open` got no lease, or `leave` is doing all this.
            return
        try:
            await self.host.release(save=save, discard_if_empty=self._discard_if_empty)
        finally:
            await self._tools.close()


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
