"""What the steps of one agent share, and how an agent is tied to the tool call that runs it."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from inspect import isawaitable
from typing import TypeAlias

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.components import Components
from tallyloop.config.preflight import PreflightError, labels_for_caps, no_agent
from tallyloop.config.request import RequestCache
from tallyloop.core import output
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.detach import detached_event
from tallyloop.core.errors import CheckpointError
from tallyloop.core.events import Event, TextDelta, ThinkingDelta, ToolArgumentsDelta, TraceContext
from tallyloop.core.limits import Limits
from tallyloop.core.restriction import ToolRestriction
from tallyloop.core.state import AgentState
from tallyloop.core.usage import CallRow
from tallyloop.loop.budget import Bound, Budget, require_caps_kept
from tallyloop.loop.child_spending import ChildSpending
from tallyloop.loop.host import Host
from tallyloop.loop.journal import Journal

Checkpoint: TypeAlias = Callable[[AgentState, Sequence[r.Entry]], object]
Emit: TypeAlias = Callable[[Event], object]

LOG = logging.getLogger("tallyloop")

_DELTAS = (TextDelta, ThinkingDelta, ToolArgumentsDelta)


class Runtime:
    """The working parts of one `Agent`. It has no setting: those are all in `config`.

    Attributes:
        given: The configuration that the agent was given.
        config: The configuration of the agent that has the conversation. Until a handoff, it is
            `given`.
        components: `config` in the form that the loop calls. A step reads it afresh for each call,
            so a change applies from the next one.
        journal: The state, and what is not yet saved.
        budget: What the run has spent and has set aside.
        cache: The work that the conversation's requests share.
        host: Saves the journal, keeps spending caps and opens sub-agents.
        checkpoint: The user's own callback for each save.
        parent: The tool call that this agent runs inside, if any.
        run_parser: The parser for a type of answer that was given to one run alone.
        listeners: Functions that get this agent's events besides its sink, such as a stream's.
        followers: Functions that show its events, and its sub-agents', to end users. They get
            the events uncopied, and no deltas of a reply that `on_answer` may yet change or refuse.
        suspension: Once it is cancelled, no further effect starts.
        after_handoff: Changes the configuration of each agent that the conversation is handed to.
        warned: The topic and model of each context warning that has been given.
    """

    def __init__(
        self, config: AgentConfig, state: AgentState, trace: TraceContext, host: Host
    ) -> None:
        self.host = host
        self.given = self.config = self._with_default_policy(config)
        self.components = self._own_components = Components(self.config)
        self.journal = Journal(state, trace, self)
        self.budget = Budget(self.journal)
        self.cache = RequestCache(self.components.policy)
        self.checkpoint: Checkpoint | None = None
        self.parent: ParentCall | None = None
        self.run_parser: output.OutputParser | None = None
        self.listeners: tuple[Emit, ...] = ()
        self.followers: tuple[Emit, ...] = ()
        self.suspension = CancelToken()
        self.after_handoff: Callable[[AgentConfig], AgentConfig] | None = None
        self.warned: set[tuple[str, str]] = set()
        self.follow_handoffs()

    def configure(self, config: AgentConfig) -> None:
        """Replace the configuration."""
        config = self._with_default_policy(config)
        self._own_components = Components(config)  # If this raises, nothing has changed.
        self.given = config
        self.follow_handoffs()

    def follow_handoffs(self) -> None:
        """Take up the configuration of the agent that the journal says has the conversation.

        If that is lacking, the given one stands in. A session can then still be read and decided
        on, and `require_active_agent` keeps it from running.
        """
        components = self._own_components
        if self.journal.state.agent not in (None, self.given.name):
            with suppress(PreflightError):
                components = self.components_of(str(self.journal.state.agent))
        if components.config.context_policy is not self.config.context_policy:
            self.cache = RequestCache(components.policy)  # The new one may count tokens otherwise.
        self.components, self.config = components, components.config

    def components_of(self, agent: str) -> Components:
        """Return the components of an agent that handoffs reach, or raise `PreflightError`."""
        config = self.given.agents().get(agent)
        if config is None:
            raise no_agent(agent, is_active=False)
        if self.after_handoff:
            config = self.after_handoff(config)
        return Components(config)

    def output_after_handoff(self, agent: str) -> output.OutputFormat | None:
        """Return the new agent's type of answer, unless the caller gave this run its own."""
        current = self.journal.state.run.output
        if current != output.format_of(self.components.parser):
            return current
        try:
            parser = self.components_of(agent).parser
        except PreflightError:
            return current  # The next step says what is lacking, once this result is saved.
        return output.format_of(parser)

    def name_of_agent(self) -> str | None:
        """Return the name of the agent that has the conversation, if it has one."""
        return self.config.name

    def require_active_agent(self) -> None:
        """Raise `PreflightError` if the conversation was handed to an agent that is lacking."""
        agent = self.journal.state.agent
        if agent is not None and agent != self.config.name:
            raise no_agent(agent, is_active=True)

    def _with_default_policy(self, config: AgentConfig) -> AgentConfig:
        if config.context_policy is None and self.host.default_context_policy is not None:
            return config.replace(context_policy=self.host.default_context_policy)
        return config

    async def preflight(self, state: AgentState, *, resuming: bool | None, deciding: bool) -> None:
        """Check the configuration, with the host's default limits and the parent's labels."""
        config = self.given
        if resuming is None:
            resuming = state.can_resume
        limits = config.limits or (state.run.limits if resuming else self.host.default_limits)
        require_caps_kept(limits, self.host)
        if limits and limits.is_budget:
            labels = labels_for_caps(config.labels, state, resuming)
            if self.parent:
                labels |= self.parent.runtime.labels()
            config = config.replace(limits=limits, labels=labels)
        await config.preflight(state, resuming=resuming, deciding=deciding)

    @property
    def suspended(self) -> bool:
        """Whether this agent, or one above it, has been asked to start nothing more."""
        if self.suspension.cancelled:
            return True
        return self.parent is not None and self.parent.runtime.suspended

    def labels(self) -> dict[str, str]:
        """Return the labels for the next ledger row. Those of the runs above take precedence."""
        state = self.journal.state
        labels = state.labels_for(self.config.labels, new_run=state.idle)
        if self.parent:
            labels |= self.parent.runtime.labels()
        return labels

    def restriction(self) -> ToolRestriction | None:
        """Return which tools may run, if this session or one above it is restricted."""
        own = self.journal.state.restriction
        if own is not None or self.parent is None:
            return own
        above = self.parent.runtime.restriction()
        return None if above is None else ToolRestriction(above.allowed)

    def inherited_restriction(self) -> ToolRestriction | None:
        """Return the restriction that a sub-agent is to record, so that it outlasts the process."""
        if self.parent is None or not self.parent.is_subagent(self.journal.context.session_id):
            return None
        above = self.parent.runtime.restriction()
        return None if above is None else above.for_subagent()

    def note_lack_of_deps(self) -> None:
        """Called when a function reads `deps` and there are none. A replay overrides this."""

    def note_read_of_history(self) -> None:
        """Called when a function reads the history. A replay overrides this."""

    def bounds(self) -> list[Bound]:
        """Return the budgets that the next request must fit: this run's, and those above it."""
        state = self.journal.state
        limits = state.run.limits
        if state.idle:
            # A summary that is made between runs belongs to none, so only the caps bind it.
            limits = self.config.limits or limits
            limits = Limits(caps=limits.caps) if limits else None
        bounds = [Bound(self.budget, limits)] if limits and limits.is_budget else []
        if self.parent:
            bounds += self.parent.runtime.bounds()
        return bounds

    def report_to_parent(self, row: CallRow) -> None:
        """Have the runs above count a model call that has just opened or closed."""
        if self.parent:
            self.parent.spending.note(row)

    def withdraw_from_parent(self, row: CallRow) -> None:
        """Have the runs above stop counting a model call whose request did not leave."""
        if self.parent:
            self.parent.spending.withdraw(row)

    async def save_entries(self, state: AgentState, entries: Sequence[r.Entry]) -> None:
        """Hand entries to the host, and then to the user's checkpoint."""
        await self.host.save(state, entries)
        if self.checkpoint:
            saving = self.checkpoint(state, entries)
            if isawaitable(saving):
                await saving
        if self.parent and not self.parent.can_recover(self.journal.context.session_id):
            await self.parent.save_spending()

    def parse_answer(self, answer: str) -> object:
        """Parse the answer of a run that has an output type. Raises `ValueError`."""
        return output.parse(answer, *self.answer_form())

    def answer_form(self) -> tuple[output.OutputFormat, output.OutputParser | None]:
        """Return the form of a typed run's answer, and the parser most likely to suit it."""
        expected = self.journal.state.run.output
        assert expected is not None
        if self.run_parser is None or self.run_parser.format != expected:
            return expected, self.components.parser
        return expected, self.run_parser

    def emit(self, event: Event) -> None:
        """Give each listener and sink its own copy of `event`. Their failures are only logged."""
        for receive in self.listeners + self._sinks():
            try:
                receive(detached_event(event))
            except (Exception, asyncio.CancelledError):
                LOG.exception("The event sink failed on %s.", type(event).__name__)
        if self.followers and not (self.components.hooks.on_answer and type(event) in _DELTAS):
            for follower in self.followers:
                follower(event)

    @property
    def is_heard(self) -> bool:
        """Whether any listener or sink gets this agent's events."""
        return bool(self.listeners or self.followers or self._sinks())

    def _sinks(self) -> tuple[Emit, ...]:
        """Return this agent's sink and, for a sub-agent, those above it, each of them once."""
        own = self.components.sinks
        if self.parent is None or not self.parent.is_subagent(self.journal.context.session_id):
            return own
        above = self.parent.runtime._sinks()
        return (*(sink for sink in own if sink not in above), *above)


class ParentCall:
    """A running tool call, as the agents inside it see it.

    Attributes:
        runtime: The working parts of the agent that made the call.
        id: The call's id.
        idempotent: Whether the call is run again after a crash or a pause.
        spending: What the agents inside it have spent.
        has_subagent: Whether `run_subagent` has been called for it.
        interrupted: Whether the task that runs the parent has been cancelled from outside.
        on_interrupt: What is to be done then. `run_subagent` adds to this.
        unfinished: Why the call must be run again later, whatever its tool goes on to return.
    """

    def __init__(
        self, runtime: Runtime, id: str, *, idempotent: bool, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.runtime = runtime
        self.id = id
        self.idempotent = idempotent
        self.has_subagent = False
        self.interrupted = False
        self.on_interrupt = ExitStack()
        self.unfinished: Exception | None = None
        self._loop = loop
        self._saves: set[asyncio.Task[None]] = set()  # The loop keeps only weak references.
        slot = runtime.journal.state.batch.get(id)
        above = runtime.parent.spending if runtime.parent else None
        self.spending: ChildSpending = ChildSpending(slot.spent if slot else None, above)
        if slot and slot.running:
            runtime.budget.children[id] = self.spending

    def interrupt(self) -> None:
        """Stop the call's sub-agent as a crash would, so that it can be resumed."""
        self.interrupted = True
        self.on_interrupt.close()

    def is_subagent(self, session: str) -> bool:
        """Say whether `session` is the one that `run_subagent` runs for this call."""
        return self.has_subagent and session == self.id

    def can_recover(self, session: str) -> bool:
        """Say whether, after a crash, the call's total could be read from the journal of `session`.

        That takes a sub-agent that will be opened again, and no other spending inside the call.
        """
        return self.idempotent and self.is_subagent(session) and self.spending.only_subagent

    async def save_spending(self) -> None:
        """Put the spending so far in the parent's journal, so that a crash does not lose it."""
        if asyncio.get_running_loop() is self._loop:
            await self._save_spending()
            return
        # The parent's journal belongs to its event loop. This thread must not wait for that loop,
        # which may have stopped, or may be blocked until this thread is done.
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._start_saving)

    def _start_saving(self) -> None:
        async def save() -> None:
            with suppress(CheckpointError):  # The parent's next save tries again.
                await self._save_spending()

        task = asyncio.create_task(save())
        self._saves.add(task)
        task.add_done_callback(self._saves.discard)

    async def _save_spending(self) -> None:
        if self.runtime.budget.children.get(self.id) is not self.spending:
            return  # The call is over, and its total was recorded then.
        journal = self.runtime.journal
        spent = self.spending.with_open_calls()
        if spent.calls and spent != journal.state.batch[self.id].spent:
            journal.record(r.Delegated(self.id, spent))
            await journal.save()
