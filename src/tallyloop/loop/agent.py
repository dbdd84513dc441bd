"""`Agent`: the public face of the model and tool loop, with no storage of its own.

The methods here start and resume runs, which `stepper` then performs. Those that edit the history
are in `agent_history`, and the setters are in `agent_settings`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

from msgspec import UNSET, UnsetType

from tallyloop.config import checks
from tallyloop.config.agent_config import AgentConfig, configured
from tallyloop.config.checks import Sink
from tallyloop.config.keywords import KeywordOnlySettings
from tallyloop.core import approvals, decide
from tallyloop.core import records as r
from tallyloop.core.approvals import CallRef
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.errors import Blocked, Cancelled, ConfigError, StateError
from tallyloop.core.events import TraceContext
from tallyloop.core.fold import wrong_phase
from tallyloop.core.messages import (
    AssistantMessage,
    Content,
    Message,
    Text,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.output import OutputParser, format_of, parser_for
from tallyloop.core.protocols import GenerativeModel, MinimalExecutor
from tallyloop.core.state import WORKING_PHASES, AgentState, Phase, RunOutcome
from tallyloop.core.usage import Totals
from tallyloop.core.waiting import Decision
from tallyloop.loop.agent_history import AgentHistory
from tallyloop.loop.agent_settings import AgentSettings
from tallyloop.loop.approvals import check_edit, records_of_decisions
from tallyloop.loop.attached import AttachedHost, Reserve
from tallyloop.loop.call_cost import price_open_call
from tallyloop.loop.checks import (
    check_size,
    checked_arguments,
    require_decider,
    require_tool_context,
)
from tallyloop.loop.children import child_trace, run_inside
from tallyloop.loop.host import Host, NullHost, require_host
from tallyloop.loop.ids import new_id
from tallyloop.loop.inputs import NO_SUBMISSION, NextSubmission, input_records
from tallyloop.loop.runtime import Checkpoint, Runtime
from tallyloop.loop.stepper import Stepper


class Agent(AgentHistory, AgentSettings):
    """Runs a model and its tools over a history. It reads no environment and opens no file.

    Most programs want a `Session`, which is an agent on a store. Use this class to keep the state
    yourself, or to act between steps. A method that is called in the wrong phase raises
    `StateError` and changes nothing. Any that saves raises `CheckpointError` if the save fails.

    Example:
        agent = Agent(open_model("local"), Toolbox([weather]), checkpoint=save)
        outcome = await agent.ask("Do I need a coat in Paris?")

    Args:
        model: A model object, or an `AgentConfig` whose models are open. The keywords that are not
            described here are the fields of `AgentConfig`, and override those of a given one.
        tools: One executor, such as a `Toolbox`. `None` leaves a configuration's as they are.
        sink: Gets every event. `None` leaves a configuration's as it is.
        context: The ids that every event and ledger row carries.
        state: A state to carry on from.
        checkpoint: As for `set_checkpoint`.
        host: Saves the journal, keeps spending caps and opens sub-agents. By default there is none.
        parent: The context of the tool call that this agent runs inside. The agent's spending then
            counts toward that run, under its labels and its budget.

    Raises:
        ConfigError: A setting cannot be used.
    """

    @AgentConfig.lists_keywords
    def __init__(
        self,
        model: AgentConfig | GenerativeModel | None = None,
        /,
        tools: MinimalExecutor | None = None,
        sink: Sink | None = None,
        *,
        context: TraceContext | None = None,
        state: AgentState | None = None,
        checkpoint: Checkpoint | None = None,
        host: Host | None = None,
        parent: ToolContext | None = None,
        **settings: Unpack[KeywordOnlySettings],
    ) -> None:
        checks.require_executor(tools)
        require_host(host)
        require_tool_context(parent)
        config = configured(model, settings)
        if tools is not None:
            config = config.replace(tools=tools)
        if sink is not None:
            config = config.replace(sink=sink)
        if not isinstance(model, AgentConfig):
            checks.require_model(config.model)
        if context is None and parent:
            context = child_trace(parent.idempotency_key, parent.trace)
        context = context or TraceContext(agent_id=new_id())
        self._runtime = Runtime(config, state or AgentState(), context, host or NullHost())
        self._runtime.checkpoint = checkpoint
        self._journal = self._runtime.journal
        self._stepper = Stepper(self._runtime)
        # These two apply to the next run that starts, and to no other.
        self._next_submission = NO_SUBMISSION
        self._next_parser: OutputParser | UnsetType | None = UNSET
        if parent:
            run_inside(self._runtime, parent.run)

    # Running a whole turn

    async def ask(
        self,
        message: UserMessage | str,
        cancel: CancelToken | None = None,
        *,
        output: Any = None,
    ) -> RunOutcome:
        """Add input and run to the end. The input and the start of its run share one save.

        Args:
            message: The input. What remained of an interrupted run is given up.
            cancel: Stops the run when it is cancelled.
            output: The type of this run's answer, in place of the configuration's.

        Raises:
            InputError: The message is empty or too large, or has a document that cannot be used.
            ConfigError: `preflight` has found something lacking. Nothing was stored.
            Blocked: A hook has refused the input, or has ended the run.
            AgentInteractionError: The run ended without an outcome.
        """
        parser = self._parser_for(output)
        await self.preflight(resuming=False)
        records = await input_records(self._runtime, message, self._next_submission, cancel)
        self._record_input(*records)
        self._next_parser = parser
        return await self.run_with_outcome(cancel)

    async def resume(self, cancel: CancelToken | None = None, *, output: Any = None) -> RunOutcome:
        """Go on with the last run, however it stopped. If it is over, return its outcome.

        After a crash, call `recover_interrupted` first. Input that no run has answered starts one.

        Args:
            cancel: Stops the run when it is cancelled.
            output: The type that the run began with, so that its answer is parsed into it.

        Raises:
            StateError: There is no run and no unanswered input.
            ConfigError: `preflight` has found something lacking, or `output` is another type.
            AgentInteractionError: The run ended without an outcome.
        """
        state, parser = self.state, self._parser_for(output)
        if state.phase is Phase.READY:
            if not state.history or isinstance(state.history[-1], AssistantMessage):
                session = self.context.session_id
                who = f"Session {session}" if session else "The agent"
                raise StateError(f"{who} has no run to resume. Give it a prompt.")
            await self.preflight(resuming=False)
            self._next_parser = parser
            return await self.run_with_outcome(cancel)

        if state.is_blocked:
            raise Blocked(str(state.run.blocked))
        if output is not None and parser is not None:
            parser = parser_for(state.run.output, parser)
            if parser is None:
                raise ConfigError(
                    "The run began with another output type. Resume it with that one, or with none."
                )
            self._runtime.run_parser = parser
        if state.can_reopen or state.phase in WORKING_PHASES:
            await self.preflight(resuming=True)
        if state.can_reopen:
            self.reopen_run()
        return await self.continue_run(cancel)

    async def preflight(
        self,
        state: AgentState | None = None,
        *,
        resuming: bool | None = None,
        deciding: bool = False,
    ) -> None:
        """Do `AgentConfig.preflight`, with what the agent's host and parent add to its settings.

        The arguments are the same, and `state` defaults to the agent's own.

        Raises:
            ConfigError: A run could not go ahead.
        """
        await self._runtime.preflight(state or self.state, resuming=resuming, deciding=deciding)

    async def run_with_outcome(self, cancel: CancelToken | None = None) -> RunOutcome:
        """Start a run on the history as it stands, and step to its end."""
        self.start_run()
        return await self.continue_run(cancel)

    async def run(self, cancel: CancelToken | None = None) -> tuple[Text, ...]:
        """Do `run_with_outcome`, and return only the content of the last reply."""
        return (await self.run_with_outcome(cancel)).answer

    def _parser_for(self, output: Any) -> OutputParser | None:
        if output is None:
            return self._runtime.components.parser
        return checks.parser_of(output)

    # Running step by step

    def start_run(self) -> None:
        """Reset the run's counters and schedule a generation. The agent must be idle."""
        submission, parser = self._next_submission.id, self._next_parser
        self._next_submission, self._next_parser = NO_SUBMISSION, UNSET
        if parser is UNSET:
            parser = self._runtime.components.parser
        self._stepper.record(self._run_started(submission, parser))
        self._runtime.run_parser = parser

    def _run_started(self, submission: str, parser: OutputParser | None) -> r.RunStarted:
        """Return the first record of a run, which takes the id of any submission it answers."""
        runtime = self._runtime
        labels = runtime.labels()
        output = format_of(parser)
        return r.RunStarted(
            run=submission or new_id(),
            limits=self.config.limits or runtime.host.default_limits,
            output=output,
            submitted=bool(submission),
            labels=labels if labels or self.state.labels else None,
            agent=self.active.name,
            output_mode=self.active.output_mode,
            restriction=runtime.inherited_restriction(),
            output_given=output != format_of(runtime.components.parser),
            format=r.FORMAT,
        )

    def reopen_run(self) -> None:
        """Let a run go on, with its counters, that failed, was cancelled or met its budget."""
        self._stepper.record(*decide.reopening(self.state, self._runtime.parse_answer))
        self._journal.end_or_announce()

    async def step(self, cancel: CancelToken | None = None) -> RunOutcome | None:
        """Perform and save one generation or one tool batch.

        Returns:
            The outcome, or `None` if more steps follow.

        Raises:
            AgentInteractionError: The run ended without an outcome.
        """
        return await self._stepper.step(cancel or CancelToken(), whole_round=False)

    async def continue_run(self, cancel: CancelToken | None = None) -> RunOutcome:
        """Step to the end. This is also the way on after a failed save, and repeats no effect.

        Raises:
            AgentInteractionError: The run ended without an outcome.
        """
        return await self._stepper.run_to_end(cancel or CancelToken())

    async def recover_interrupted(self) -> None:
        """Settle the work that a crash or a cancelled task dropped. This runs nothing."""
        cost = await price_open_call(self.state.open_call, self._runtime.components.models)
        records = decide.recovery(self.state, cost, self.active.on_unknown)
        if records and not self._stepper.is_stepping:
            self._journal.record(*records)
            self._journal.end_or_announce()
        await self._journal.save()

    async def cancel_at_boundary(self) -> None:
        """End the run as cancelled. Calls that wait are closed without running."""
        self._stepper.require_no_step()
        if not (self.state.at_boundary or self.state.pending or self.state.effect.recovered):
            raise wrong_phase(self.state, "cancel at a boundary")
        if self.state.idle:  # The end of the run has been announced already.
            self._stepper.record(r.RunCancelled())
        else:
            self._journal.end(Cancelled())
            self._journal.error = None
        await self._journal.save()

    # Answering a paused run, which `resume` or `continue_run` then goes on with

    async def approve(
        self, *calls: CallRef, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> None:
        """Let these calls run, or if none is named, all that wait. See `Session.approve`."""
        require_decider(by)
        edit = None if arguments is None else checked_arguments(arguments)
        decisions = approvals.approved(self.state, calls, edit, by)
        if decisions and edit is not None:
            await check_edit(self._runtime, decisions[0].call, edit)
        await self.decide(*decisions)

    async def deny(self, *calls: CallRef, reason: str = "", by: str | None = None) -> None:
        """Close these calls, or all that wait for approval. The model reads the reason."""
        require_decider(by)
        await self.decide(*approvals.denied(self.state, calls, reason, by))

    async def supply(
        self, call: CallRef, content: Content, *, error: bool = False, by: str | None = None
    ) -> None:
        """Give a client-side call its result, or say what became of one with an unknown outcome.

        Args:
            call: The call that waits, or its id.
            content: The result, as text, images or documents.
            error: Whether the model is to be told that the call failed.
            by: Who supplies it, for the record.
        """
        require_decider(by)
        status = ToolStatus.ERROR if error else ToolStatus.OK
        result = ToolResult(content, approvals.id_of(call), status)
        check_size(result)
        is_rewritten = self._runtime.components.hooks.see_results
        await self.decide(*approvals.supplied(self.state, result, by, is_rewritten=is_rewritten))

    async def decide(self, *decisions: Decision) -> None:
        """Record and save decisions on waiting calls, all of them or none. Results pass hooks."""
        records = await records_of_decisions(self._runtime, decisions)
        self._stepper.record(*records)
        if decisions and self.state.idle:
            self._journal.end_or_announce()
        await self._journal.save()

    # For hosts, workers and front ends

    def suspend_on(self, token: CancelToken) -> None:
        """Once `token` is cancelled, let effects under way finish, and start no other.

        The run, with its sub-agents, then raises `Suspended` and can be resumed anywhere. A worker
        uses this to shut down without losing a call.
        """
        self._runtime.suspension = token

    def answer_submission(
        self, id: str, *, rewind_to: int | None = None, earlier: Sequence[Message] = ()
    ) -> None:
        """Have the next run take the id of the queued input that it answers.

        A worker calls this before `ask`. The store then keeps that submission's status in step
        with the run, in the same commits.

        Args:
            id: The submission's id.
            rewind_to: The length that the history is cut to, in the commit that adds the input.
            earlier: Messages to add before the input, in that commit too. The user's pass hooks.
        """
        self._next_submission = NextSubmission(id, rewind_to, tuple(earlier))

    async def checkpoint(self) -> None:
        """Save now, or retry a save that failed. Nothing advances and nothing is replayed."""
        await self._journal.save(even_if_clean=True)

    def restore(self, state: AgentState) -> None:
        """Carry on from another state, with the same settings. Unsaved changes are lost."""
        self._stepper.restore(state)

    def note_delegated(self, call: str, spent: Totals) -> None:
        """Record all that the sub-agent of an open tool call has spent, for the next save.

        A host calls this after a crash, with the totals that it finds in the sub-agent's journal.
        """
        if spent != self.state.batch[call].spent:
            self._stepper.record(r.Delegated(call, spent))

    @property
    def checkpoint_failed(self) -> bool:
        """Whether the last save failed, so that some changes are only in memory."""
        return self._journal.save_failed

    @contextmanager
    def listening(self, sink: Sink) -> Iterator[None]:
        """Give `sink` this agent's events too, during the block. It gets none of a sub-agent's."""
        runtime, listener = self._runtime, checks.emit_function(sink)
        runtime.listeners += (listener,)
        try:
            yield
        finally:
            place = runtime.listeners.index(listener)
            runtime.listeners = runtime.listeners[:place] + runtime.listeners[place + 1 :]

    # Older ways to give what the constructor now takes

    @classmethod
    def with_context(
        cls,
        model: GenerativeModel,
        tools: MinimalExecutor | None,
        sink: Sink | None,
        context: TraceContext,
        **settings: Any,
    ) -> Self:
        """Return `Agent(model, tools, sink, context=context, **settings)`."""
        return cls(model, tools, sink, context=context, **settings)

    def attach(self, store: object, reserve: Reserve, parent: RunContext | None) -> None:
        """Give the agent a store for sub-agents, a way to keep caps, and a parent.

        Prefer `Agent(..., host=, parent=)`.

        Args:
            store: The `Store` in which sub-agents keep their sessions.
            reserve: Does what `Host.reserve` does.
            parent: The `ToolContext.link` of the tool call that this agent runs inside.
        """
        self._runtime.host = AttachedHost(self._runtime.host, store, reserve)
        if parent:
            run_inside(self._runtime, parent)


def runtime_of(agent: Agent) -> Runtime:
    """Return an agent's working parts, for tallyloop's own layers above the loop."""
    return agent._runtime
