"""`Session`: an agent whose every step is in a store."""

import os
from collections.abc import AsyncGenerator, Generator, Mapping
from functools import partial
from typing import Any, Self, TypeVar, Unpack, overload

from tallyloop.config.agent_config import AgentConfig, configured
from tallyloop.config.checks import Model
from tallyloop.config.keywords import SessionSettings
from tallyloop.config.preflight import no_model
from tallyloop.core import decide
from tallyloop.core.approvals import CallRef, id_of
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import Deps, ToolContext
from tallyloop.core.errors import ConfigError, InputError, StateError, UnknownSession
from tallyloop.core.events import Event
from tallyloop.core.fold import fold
from tallyloop.core.history import History
from tallyloop.core.messages import Message, ToolCall, ToolStatus, UserMessage
from tallyloop.core.records import Entry
from tallyloop.core.state import AgentState, RunOutcome
from tallyloop.core.text import require_name
from tallyloop.core.usage import CallRow
from tallyloop.core.waiting import Pending
from tallyloop.loop.agent import Agent
from tallyloop.loop.checks import checked_messages, require_tool_context
from tallyloop.loop.documents.reading import read_history
from tallyloop.loop.ids import new_id, now_ms
from tallyloop.session.blocking import blocking, run_sync, stream_sync
from tallyloop.session.host import NothingStored, store_of
from tallyloop.session.operation import Operation, streamed
from tallyloop.session.reopening import stored_state
from tallyloop.session.writer import SessionWriter
from tallyloop.store.decisions import StoredDecision
from tallyloop.store.store import Lease, Store, open_store
from tallyloop.tools.results import result_of

T = TypeVar("T")
Prompt = str | UserMessage
Cancel = CancelToken | None


class Session:
    """A durable conversation. The same `id` continues it, in any process.

    Inside `async with` it holds the session throughout. Otherwise each method takes hold of it and
    lets go again. Opening it after a crash recovers it and runs nothing. Any method that writes
    raises `SessionBusy` while another writer holds the session.

    Example:
        async with Session("local", tools=[weather], id="trip") as session:
            outcome = await session.ask("Do I need a coat in Paris?")
            print(outcome.text)

    Args:
        model: An `AgentConfig`, or else a spec such as "local" or a model from `open_model`. The
            keywords that are not described here are the fields of `AgentConfig`, `model` among
            them, and override those of a given one. Without a model, an existing session can be
            read, decided on, forked and rewound, but not run.
        id: Up to 256 printable characters. The default is a new id.
        store: A path, a `postgresql://` URL, ":memory:" or an open store. The default is the
            parent's store, else `TALLYLOOP_DB`, else a file in the user's data folder.
        parent: The context of the tool call that this session runs inside. Its spending then
            counts toward that run, under its labels and its budget.
        deps: Any object, which tools, hooks, predicates and sub-agents find in their context. It is
            never stored. With an `AgentConfig[Deps]`, a type checker requires a `Deps`.

    Attributes:
        id: The session's id.
        store: The store that it is kept in.

    Raises:
        ConfigError: A setting cannot be used. The message names it.
    """

    @AgentConfig.lists_keywords
    def __init__(
        self,
        model: AgentConfig[Deps] | Model | None = None,
        /,
        *,
        id: str | None = None,
        store: str | os.PathLike[str] | Store | None = None,
        parent: ToolContext | None = None,
        deps: Deps | None = None,
        **settings: Unpack[SessionSettings],
    ) -> None:
        config = configured(model, settings if deps is None else {**settings, "deps": deps})
        require_tool_context(parent)
        self.id = new_id() if id is None else id
        require_name("A session id", self.id)
        if store is None and parent is not None:
            store = store_of(parent)
        self.store = open_store(store)
        self._parent = parent
        self._writer = SessionWriter(self.store, self.id, config, parent, is_new=id is None)
        if id is None and self.config.model is None:
            raise ConfigError("A new session needs a model, such as 'local'.")

    @property
    def config(self) -> AgentConfig:
        """The session's present settings, with its models open. `agent.configure` changes them."""
        return self.agent.config

    @property
    def agent(self) -> Agent:
        """The agent beneath. It can save only inside `async with`."""
        return self._writer.agent

    @property
    def history(self) -> History:
        """The messages, as of the last time that this object used the session.

        If it has not done so yet, this blocks to read them from the store. Async code avoids that
        by reading this inside `async with`, or with `await store.state(id)`.

        In a long session, the messages that a compaction has replaced are read only when you ask
        for them, which blocks too. `await store.messages(id)` gives them all without blocking.
        """
        return self.agent.history

    @property
    def last_turn(self) -> History:
        """The end of `history`, from the latest input on. These are the last run's own messages."""
        try:
            return self.history[decide.length_before(self.agent.state, 1) :]
        except StateError:  # There has been no input.
            return History()

    @property
    def lease(self) -> Lease:
        """The session's right to write. Outside `async with` this raises `StateError`."""
        return self._writer.host.lease

    async def calls(self) -> list[CallRow]:
        """Return the ledger rows of this session and its sub-agents, oldest first."""
        try:
            return await self.store.calls(self.id)
        except UnknownSession:
            return []

    async def remember(self, options: Mapping[str, Any]) -> None:
        """Keep a front end's JSON settings with the open session. `Store.options` reads them."""
        await self.lease.remember(options)

    async def __aenter__(self) -> Self:
        await self._writer.enter()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._writer.leave()

    # Running

    @overload
    async def ask(self, prompt: Prompt, cancel: Cancel = None) -> RunOutcome[str]: ...
    @overload
    async def ask(
        self, prompt: Prompt, cancel: Cancel = None, *, output: type[T]
    ) -> RunOutcome[T]: ...
    @overload
    async def ask(self, prompt: Prompt, cancel: Cancel = None, *, output: Any) -> RunOutcome: ...
    async def ask(self, prompt: Prompt, cancel: Cancel = None, *, output: Any = None) -> RunOutcome:
        """Add input and run to the end. What remained of an interrupted run is given up.

        Args:
            prompt: Text, or a `UserMessage`, which may have images and documents.
            cancel: Stops the run when it is cancelled.
            output: The type of this run's answer, in place of the configuration's. The outcome's
                `output` is then a validated value of it.

        Raises:
            InputError: The prompt is empty or too large, or has a document that cannot be used.
            StateError: The last run is paused. Decide on its calls or abandon it.
            ConfigError: `preflight` has found something lacking. The prompt was not stored.
            Blocked: A hook has refused the prompt, or has ended the run for good.
            AgentInteractionError: The run ended without an outcome. `resume` goes on with it.
        """
        return await self._ask(prompt, cancel, output, Operation())

    @overload
    async def resume(self, cancel: Cancel = None, *, output: type[T]) -> RunOutcome[T]: ...
    @overload
    async def resume(self, cancel: Cancel = None, *, output: Any = None) -> RunOutcome: ...
    async def resume(self, cancel: Cancel = None, *, output: Any = None) -> RunOutcome:
        """Go on with the last run: after a decision, crash, failure, cancellation or budget stop.

        If there is nothing to do, this returns its outcome and calls nothing.

        Args:
            cancel: Stops the run when it is cancelled.
            output: The type that the run began with, so that its answer is parsed into it.

        Raises:
            UnknownSession: The store has no session of this id.
            StateError: The session has no run to resume.
            ConfigError: `preflight` has found something lacking, or `output` is another type.
            AgentInteractionError: The run ended without an outcome.
        """
        return await self._resume(cancel, output, Operation())

    def stream(
        self, prompt: Prompt | None, cancel: Cancel = None, *, output: Any = None
    ) -> AsyncGenerator[Event, None]:
        """Do `ask`, or with no prompt `resume`, and yield the run's events.

        The last is `TurnFinished`, after which a failed run raises. Closing or dropping the
        iterator early cancels the run. Sub-agents' events go only to the sink.
        """
        if prompt is None:
            return streamed(partial(self._resume, cancel, output), self.agent)
        return streamed(partial(self._ask, prompt, cancel, output), self.agent)

    async def preflight(self, *, resuming: bool | None = None, deciding: bool = False) -> None:
        """Do `AgentConfig.preflight` on the session as the store has it, without holding it.

        `ask` and `resume` do this themselves. A front end calls it to fail before it does anything
        else, such as recording an approval for a tool that it then could not run.

        Raises:
            PreflightError: A run could not go ahead.
        """
        await self.agent.preflight(await self._stored_state(), resuming=resuming, deciding=deciding)

    async def compact(self, cancel: Cancel = None) -> bool:
        """Compact the context now, and return whether there was anything to gain.

        Raises:
            StateError: The session has no context policy, or has tool calls open.
        """
        self._require_model()
        operation = Operation()
        try:
            async with self._writer.exclusive(operation, cancel) as agent:
                return await agent.compact(operation.cancel)
        except NothingStored:
            return False

    async def _ask(
        self,
        prompt: Prompt,
        cancel: Cancel,
        output: Any,
        operation: Operation,
    ) -> RunOutcome:
        self._require_model()
        async with self._writer.exclusive(operation, cancel, create=True) as agent:
            return await agent.ask(prompt, operation.cancel, output=output)

    async def _resume(self, cancel: Cancel, output: Any, operation: Operation) -> RunOutcome:
        self._require_model()
        async with self._writer.exclusive(operation, cancel) as agent:
            return await agent.resume(operation.cancel, output=output)

    def _require_model(self) -> None:
        if self.config.model is None:
            raise no_model(f"Session {self.id}")

    async def _stored_state(self) -> AgentState:
        """Return the state that the store has. A session with a model may be new, and so empty."""
        try:
            return await stored_state(self.store, self.id)
        except UnknownSession:
            if self.config.model is None:
                raise
            return AgentState()

    # Answering a paused run, which `resume` then goes on with

    async def pending(self) -> tuple[Pending, ...]:
        """Return the calls that the run waits for, as the store has them."""
        try:
            return await self.store.pending(self.id)
        except UnknownSession:
            if self.config.model is None:
                raise
            return ()

    async def decisions(self) -> list[StoredDecision]:
        """Return every approval, denial and supplied result, with who gave it and when."""
        try:
            return await self.store.decisions(self.id)
        except UnknownSession:
            if self.config.model is None:
                raise
            return []

    async def approve(
        self, *calls: CallRef, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> None:
        """Let these calls run, or if none is named, all that wait for approval.

        Args:
            calls: The calls, or their ids.
            arguments: For one call, all the arguments that it is to run with instead. The model is
                told what was changed.
            by: Who approves, for the record.

        Raises:
            StateError: A call does not wait for approval, or has been decided otherwise.
            InputError: The tool would not take those arguments. The call still waits.
        """
        async with self._writer.deciding() as agent:
            await agent.approve(*calls, arguments=arguments, by=by)

    async def deny(self, *calls: CallRef, reason: str = "", by: str | None = None) -> None:
        """Close these calls, or all that wait for approval. The model reads the reason.

        Raises:
            StateError: A call does not wait for approval, or has been approved.
        """
        async with self._writer.deciding() as agent:
            await agent.deny(*calls, reason=reason, by=by)

    async def supply(
        self, call: CallRef, result: object, *, error: bool = False, by: str | None = None
    ) -> None:
        """Give a client-side call its result, or say what became of one with an unknown outcome.

        Args:
            call: The call that waits, or its id.
            result: Anything that a tool may return.
            error: Whether the model is to be told that the call failed.
            by: Who supplies it, for the record.

        Raises:
            InputError: The result has no JSON form, or is too large.
            StateError: The call does not wait for a result.
            Blocked: One of this session's hooks has refused the result. The call still waits.
        """
        converted = result_of(ToolCall("", None, id_of(call)), result)
        if converted.status is not ToolStatus.OK:
            raise InputError("That result has no JSON form. Supply text, files or plain data.")
        async with self._writer.deciding() as agent:
            await agent.supply(call, converted.content, error=error, by=by)

    async def abandon(self) -> None:
        """Give up a paused or interrupted run, if any. Its open calls close without running."""
        try:
            async with self._writer.exclusive() as agent:
                if not agent.state.idle:
                    await agent.cancel_at_boundary()
        except NothingStored:
            if self.config.model is None:
                raise

    # Between two runs

    async def add(self, *messages: Message) -> None:
        """Add messages from elsewhere to the history, creating the session if it is new.

        Nothing runs: no model, tool or hook. The ledger gets no row. `tallyloop.convert` makes
        messages from OpenAI's and Anthropic's formats.

        Raises:
            StateError: A tool call lacks its result, or the last run is paused. Nothing was stored.
            InputError: A message is too large, or has a document that cannot be used.
        """
        checked_messages(messages)  # This comes first, so that a bad list creates no session.
        await read_history(messages)
        if messages:
            async with self._writer.exclusive(create=True) as agent:
                await agent.add(*messages)

    async def hand_to(self, agent: str) -> None:
        """Pass the conversation to the agent of this name, as a handoff does.

        Raises:
            PreflightError: It is neither this configuration nor one that its handoffs reach.
            StateError: The last run is paused or unfinished.
        """
        self._require_model()
        async with self._writer.exclusive(create=True) as active:
            await active.hand_to(agent)

    # Going back

    async def rewind(self, turns: int = 1) -> History:
        """Remove the last `turns` inputs and all that followed them, and return those messages.

        No effect is undone, and the ledger keeps its rows. An unfinished run is given up.

        Raises:
            StateError: The session has fewer turns than that.
        """
        try:
            async with self._writer.exclusive() as agent:
                length = decide.length_before(agent.state, turns)
                if turns == 0:
                    return History()
                if not agent.state.idle:
                    await agent.cancel_at_boundary()
                return await agent.truncate_history(length)
        except NothingStored:
            if turns == 0 and self.config.model is not None:
                return History()
            raise

    async def fork(self, id: str | None = None, *, rewind: int = 0) -> "Session":
        """Return a new session with this one's present settings and its stored history.

        The fork has no ledger rows yet, and never runs a call that is open here. If this
        session was given a `parent`, so is the fork.

        Args:
            id: The fork's id. The default is a new one.
            rewind: How many of the last turns to leave out.

        Raises:
            StateError: A session of that id exists, or this one has too few turns.
            UnknownSession: Nothing is stored under this session's id.
        """
        async with self.store as store:
            state, options = await stored_state(store, self.id), await store.options(self.id)
            length = None if rewind == 0 else decide.length_before(state, rewind)
            config = self.config
            if config.labels is None and state.labels:
                config = config.replace(labels=state.labels)
            labels = dict(config.labels or {})
            if self._parent is not None:
                labels |= self._parent.run.labels
            entries = [Entry(1, new_id(), now_ms(), decide.fork(self.id, state, length, labels))]
            fork_id = new_id() if id is None else id
            fork = Session(config, id=fork_id, store=store, parent=self._parent)
            fork._writer.own_models = self._writer.own_models
            first_state = fold(entries)
            lease = await store.acquire(fork.id, parent=fork.agent.context.parent_session_id)
            try:
                if lease.head:
                    raise StateError(f"Session {fork.id} exists already. Give the fork another id.")
                await lease.remember(options)
                await lease.save(first_state, entries)
            finally:
                await lease.release()
            fork._writer.host.adopt_fork(first_state, lease)
        return fork

    # For code without an event loop. Inside one, each of these raises `StateError`.

    @overload
    def ask_sync(self, prompt: Prompt, cancel: Cancel = None) -> RunOutcome[str]: ...
    @overload
    def ask_sync(
        self, prompt: Prompt, cancel: Cancel = None, *, output: type[T]
    ) -> RunOutcome[T]: ...
    @overload
    def ask_sync(self, prompt: Prompt, cancel: Cancel = None, *, output: Any) -> RunOutcome: ...
    def ask_sync(self, prompt: Prompt, cancel: Cancel = None, *, output: Any = None) -> RunOutcome:
        """Do `ask` and wait for it, in code that has no event loop."""
        return run_sync(lambda: self.ask(prompt, cancel, output=output), "ask")

    @overload
    def resume_sync(self, cancel: Cancel = None, *, output: type[T]) -> RunOutcome[T]: ...
    @overload
    def resume_sync(self, cancel: Cancel = None, *, output: Any = None) -> RunOutcome: ...
    def resume_sync(self, cancel: Cancel = None, *, output: Any = None) -> RunOutcome:
        """Do `resume` and wait for it, in code that has no event loop."""
        return run_sync(lambda: self.resume(cancel, output=output), "resume")

    def stream_sync(
        self, prompt: Prompt | None, cancel: Cancel = None, *, output: Any = None
    ) -> Generator[Event, None, None]:
        """Do `stream`, in code that has no event loop. The run goes on in a thread of its own.

        Closing or dropping the iterator early cancels the run, and waits for it to end.
        """
        return stream_sync(partial(self.stream, prompt, output=output), cancel)

    abandon_sync = blocking(abandon)
    add_sync = blocking(add)
    approve_sync = blocking(approve)
    calls_sync = blocking(calls)
    compact_sync = blocking(compact)
    decisions_sync = blocking(decisions)
    deny_sync = blocking(deny)
    fork_sync = blocking(fork)
    hand_to_sync = blocking(hand_to)
    pending_sync = blocking(pending)
    preflight_sync = blocking(preflight)
    rewind_sync = blocking(rewind)
    supply_sync = blocking(supply)
