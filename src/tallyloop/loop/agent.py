"""`Agent`: the model and tool loop, with no storage of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

from msgspec import UNSET, UnsetType

from tallyloop.config import checks
from tallyloop.config.agent_config import AgentConfig, configured
from tallyloop.config.checks import Notice, Sink
from tallyloop.config.keywords import KeywordOnlySettings, Settings
from tallyloop.config.retry import RetryPolicy
from tallyloop.core import answers, decide
from tallyloop.core import records as r
from tallyloop.core.answers import CallRef
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.errors import Blocked, Cancelled, ConfigError, StateError, Suspended
from tallyloop.core.events import TraceContext
from tallyloop.core.fold import wrong_phase
from tallyloop.core.history import History
from tallyloop.core.limits import Limits
from tallyloop.core.messages import (
    AssistantMessage,
    Content,
    Message,
    SystemMessage,
    Text,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.output import OutputParser, parser_for
from tallyloop.core.protocols import GenerativeModel, MinimalExecutor
from tallyloop.core.state import AgentState, Phase, RunOutcome
from tallyloop.core.text import require_name
from tallyloop.core.usage import Totals, Usage
from tallyloop.core.waiting import Decision
from tallyloop.loop import deciding
from tallyloop.loop.attached import AttachedHost, Reserve
from tallyloop.loop.batch import perform_batch
from tallyloop.loop.call import price_open_call
from tallyloop.loop.checks import (
    check_content,
    check_size,
    checked_arguments,
    checked_messages,
    require_decider,
    require_tool_context,
)
from tallyloop.loop.children import child_config, child_trace
from tallyloop.loop.documents import read_history
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.generation import Generation
from tallyloop.loop.hooks import HookTrail
from tallyloop.loop.host import Host, NullHost, require_host
from tallyloop.loop.ids import new_id
from tallyloop.loop.inputs import NO_SUBMISSION, NextSubmission, input_records
from tallyloop.loop.run_context import join_call
from tallyloop.loop.runtime import Checkpoint, Runtime


class Agent:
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
        self._generation: Generation | None = None
        self._stepping = False
        # These two apply to the next run that starts, and to no other.
        self._next_submission = NO_SUBMISSION
        self._next_parser: OutputParser | UnsetType | None = UNSET
        if parent:
            self._run_inside(parent.run)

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

    def _run_inside(self, run: RunContext) -> None:
        if call := join_call(run):
            if call.is_subagent(self.context.session_id):
                self._runtime.followers = call.runtime.followers
            else:
                call.spending.only_subagent = False
            self._runtime.parent = call
            self._runtime.configure(child_config(self.config, call.runtime.config))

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
        await self._take_input(message, self._next_submission, cancel)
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
        if state.can_reopen or state.phase in (Phase.GENERATING, Phase.TOOLS):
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
        limits = self.config.limits or self._runtime.host.default_limits
        output = parser.format if parser else None
        labels = self._runtime.labels()
        recorded = labels if labels or self.state.labels else None
        run = submission or new_id()
        name, mode = self.active.name, self.active.output_mode
        usual = self._runtime.components.parser
        started = r.RunStarted(
            run,
            limits,
            output,
            bool(submission),
            recorded,
            name,
            mode,
            restriction=self._runtime.inherited_restriction(),
            output_given=output != (usual.format if usual else None),
            format=r.FORMAT,
        )
        self._change(started)
        self._runtime.run_parser = parser

    def reopen_run(self) -> None:
        """Let a run go on, with its counters, that failed, was cancelled or met its budget."""
        self._change(*decide.reopening(self.state, self._runtime.parse_answer))
        self._journal.end_or_announce()

    async def step(self, cancel: CancelToken | None = None) -> RunOutcome | None:
        """Perform and save one generation or one tool batch.

        Returns:
            The outcome, or `None` if more steps follow.

        Raises:
            AgentInteractionError: The run ended without an outcome.
        """
        return await self._step(cancel or CancelToken(), whole_round=False)

    async def continue_run(self, cancel: CancelToken | None = None) -> RunOutcome:
        """Step to the end. This is also the way on after a failed save, and repeats no effect.

        Raises:
            AgentInteractionError: The run ended without an outcome.
        """
        cancel = cancel or CancelToken()
        outcome = None
        while outcome is None:
            outcome = await self._step(cancel, whole_round=True)
        return outcome

    async def _step(self, cancel: CancelToken, *, whole_round: bool) -> RunOutcome | None:
        """With `whole_round`, also run a reply's tools, so both records share one commit."""
        runtime, journal = self._runtime, self._journal
        self._require_no_step()
        state = journal.state
        nothing_to_report = state.idle and not state.outcome and not journal.error
        if nothing_to_report or state.in_flight:
            raise wrong_phase(state, "step")
        if runtime.suspended and state.phase in (Phase.GENERATING, Phase.TOOLS):
            await journal.save()
            raise Suspended("The run was suspended. Resume it to go on.")

        await self._between_saves(lambda: self._perform_effects(cancel, whole_round=whole_round))
        if error := journal.error:
            journal.error = None
            raise error
        return journal.outcome()

    async def _perform_effects(self, cancel: CancelToken, *, whole_round: bool) -> None:
        runtime, journal = self._runtime, self._journal
        runtime.require_active_agent()
        if journal.state.phase is Phase.GENERATING:
            runtime.components.require_model()
            await self._current_generation().perform(cancel)
            if not whole_round or runtime.suspended:
                return
        if journal.state.phase is Phase.TOOLS:
            await perform_batch(runtime, cancel)

    async def _between_saves(self, work: Callable[[], Awaitable[None]]) -> None:
        """Save, do `work` and save again, while keeping other changes out."""
        self._stepping = True
        try:
            await self._journal.save()
            await work()
            await self._journal.save()
        except asyncio.CancelledError:
            await self._journal.save_on_the_way_out()
            raise
        finally:
            self._stepping = False

    def _current_generation(self) -> Generation:
        number = self._journal.state.effect.number
        if self._generation is None or self._generation.effect_number != number:
            self._generation = Generation(self._runtime)
        return self._generation

    async def recover_interrupted(self) -> None:
        """Settle the work that a crash or a cancelled task dropped. This runs nothing."""
        cost = await price_open_call(self.state.open_call, self._runtime.components.models)
        records = decide.recovery(self.state, cost, self.active.on_unknown)
        if records and not self._stepping:
            self._journal.record(*records)
            self._journal.end_or_announce()
        await self._journal.save()

    async def cancel_at_boundary(self) -> None:
        """End the run as cancelled. Calls that wait are closed without running."""
        self._require_no_step()
        if not (self.state.at_boundary or self.state.pending or self.state.effect.recovered):
            raise wrong_phase(self.state, "cancel at a boundary")
        if self.state.idle:  # The end of the run has been announced already.
            self._change(r.RunCancelled())
        else:
            self._journal.end(Cancelled())
            self._journal.error = None
        await self._journal.save()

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

    # Answering a paused run, which `resume` or `continue_run` then goes on with

    async def approve(
        self, *calls: CallRef, arguments: Mapping[str, Any] | None = None, by: str | None = None
    ) -> None:
        """Let these calls run, or if none is named, all that wait. See `Session.approve`."""
        require_decider(by)
        edit = None if arguments is None else checked_arguments(arguments)
        decisions = answers.approvals(self.state, calls, edit, by)
        if decisions and edit is not None:
            await deciding.check_edit(self._runtime, decisions[0].call, edit)
        await self.decide(*decisions)

    async def deny(self, *calls: CallRef, reason: str = "", by: str | None = None) -> None:
        """Close these calls, or all that wait for approval. The model reads the reason."""
        require_decider(by)
        await self.decide(*answers.denials(self.state, calls, reason, by))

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
        result = ToolResult(content, answers.id_of(call), status)
        check_size(result)
        is_rewritten = self._runtime.components.hooks.see_results
        await self.decide(*answers.supplied(self.state, result, by, is_rewritten=is_rewritten))

    async def decide(self, *decisions: Decision) -> None:
        """Record and save decisions on waiting calls, all of them or none. Results pass hooks."""
        checked = []
        for decision in decisions:
            trail = HookTrail()
            checked.append((await deciding.checked(self._runtime, decision, trail), trail))
        records: list[r.Record] = []
        for decision, trail in checked:
            records += map(trail.noted_on, decide.answer(self.state, decision))
        self._change(*records)
        if decisions and self.state.idle:
            self._journal.end_or_announce()
        await self._journal.save()

    # Editing the history

    async def append_input(self, message: UserMessage | str) -> None:
        """Add a user message. After a recovery, this gives up what remained of the old run.

        Raises:
            InputError: The message is empty or too large, or has a document that cannot be used.
            Blocked: A hook has refused it.
        """
        await self._take_input(message, NO_SUBMISSION, None)
        await self._journal.save()

    async def add(self, *messages: Message) -> None:
        """Add messages from elsewhere. Nothing runs, and an interrupted run is given up.

        Raises:
            StateError: A tool call lacks its result, or the last run is paused.
            InputError: A message is too large, or has a document that cannot be used.
        """
        if messages:
            record = checked_messages(messages)
            await read_history(messages)
            self._change(*decide.making_way(self.state), record)
        await self._journal.save()

    async def _take_input(
        self, message: UserMessage | str, submission: NextSubmission, cancel: CancelToken | None
    ) -> None:
        records = await input_records(self._runtime, message, submission, cancel)
        self._change(*decide.making_way(self.state), *records)

    async def hand_to(self, agent: str) -> None:
        """Pass the conversation to the agent of this name, between two runs.

        Raises:
            PreflightError: It is neither this configuration nor one that its handoffs reach.
            StateError: The last run is paused or unfinished.
        """
        require_name("The name of the agent to hand to", agent)
        self._runtime.components_of(agent)
        if not self.state.idle:
            raise wrong_phase(self.state, "be handed over")
        if agent != (self.state.agent or self.config.name):
            self._change(r.HandoffMade(agent))
        await self._journal.save()

    async def append_system(self, parts: str | Sequence[str | Text]) -> None:
        """Add an observation from the runtime, keeping the phase and the run's counters.

        Raises:
            InputError: The observation is empty or too large.
        """
        message = SystemMessage(parts)  # type: ignore[arg-type]
        check_content(message)
        self._require_no_step()
        self._journal.record(r.SystemAppended(message))
        await self._journal.save()

    async def truncate_history(self, index: int) -> History:
        """Keep the messages before `index`, and return the rest. The ledger keeps every row."""
        before = self.history
        self._change(r.HistoryTruncated(index))
        await self._journal.save()
        return before[index:]

    def replace_context(self, history: Sequence[Message], usage: Usage | None = None) -> None:
        """Install a history and its usage estimate. They are written with the next save."""
        self._change(r.HistoryReplaced(tuple(history), usage))

    def replace_at_boundary(self, history: Sequence[Message], usage: Usage | None = None) -> None:
        """Do `replace_context` in mid-run. The counters stay, and a generation is scheduled."""
        replaced = r.HistoryReplaced(tuple(history), usage, mid_run=True)
        if not self.state.at_boundary:
            raise wrong_phase(self.state, "replace the history")
        self._change(*decide.close_open_call(self.state), replaced)

    async def compact(self, cancel: CancelToken | None = None) -> bool:
        """Have the context policy compact now, and return whether there was anything to gain."""
        self._require_no_step()
        policy = self._runtime.components.policy
        if policy is None:
            raise StateError(
                "Compacting needs a context policy. Pass context_policy=ContextPolicy()."
            )
        if self.state.in_flight or self.state.batch:
            raise wrong_phase(self.state, "compact")
        self._runtime.require_active_agent()
        self._runtime.components.require_model()
        before = self.state.view.compaction

        async def compact_through_a_gate() -> None:
            gate = LoopGate(self._runtime, cancel or CancelToken(), in_generation=False)
            await gate.open()
            await policy.compact(gate)

        await self._between_saves(compact_through_a_gate)
        return self.state.view.compaction is not before

    def restore(self, state: AgentState) -> None:
        """Carry on from another state, with the same settings. Unsaved changes are lost."""
        self._require_no_step()
        self._journal.restore(state)
        self._generation = None

    def note_delegated(self, call: str, spent: Totals) -> None:
        """Record all that the sub-agent of an open tool call has spent, for the next save.

        A host calls this after a crash, with the totals that it finds in the sub-agent's journal.
        """
        if spent != self.state.batch[call].spent:
            self._change(r.Delegated(call, spent))

    def _change(self, *records: r.Record) -> None:
        """Record a change between steps, and forget any error that ended the last run."""
        self._require_no_step()
        self._journal.record(*records)
        self._journal.error = None

    def _require_no_step(self) -> None:
        if self._stepping:
            raise StateError("The agent is in the middle of a step. Wait for it, or cancel it.")

    # Reading

    @property
    def config(self) -> AgentConfig:
        """The agent's present settings. `configure` and each setter replace this value."""
        return self._runtime.given

    @property
    def active(self) -> AgentConfig:
        """The settings of the agent that has the conversation: `config`, until a handoff."""
        return self._runtime.config

    @property
    def state(self) -> AgentState:
        """The agent's whole state, with any changes that are not yet saved."""
        return self._journal.state

    @property
    def history(self) -> History:
        """Every message of the conversation, whether or not the model still sees it."""
        return self.state.history

    @property
    def last_usage(self) -> Usage | None:
        """The latest count that a provider reported or that `replace_*` installed."""
        return self.state.last_usage

    @property
    def tools(self) -> MinimalExecutor:
        """The executor that runs the model's calls."""
        return self.config.executor

    @property
    def context(self) -> TraceContext:
        """The ids that every event and ledger row carries."""
        return self._journal.context

    @property
    def checkpoint_failed(self) -> bool:
        """Whether the last save failed, so that some changes are only in memory."""
        return self._journal.save_failed

    @property
    def context_window_tokens(self) -> int | None:
        """The window that was set, else the model's, else `None`. Only a policy enforces it."""
        models = self._runtime.components.models
        declared = models[0].context_window if models else None
        return self.active.context_window_tokens or declared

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

    # Changing settings. A change applies from the next model call or tool batch.

    def configure(self, **changes: Unpack[Settings]) -> None:
        """Change any fields of `config`, as `AgentConfig.replace` does. Models must be open.

        Raises:
            ConfigError: A value cannot be used. Nothing was changed.
        """
        self._runtime.configure(self.config.replace(**changes))

    def set_model(self, model: GenerativeModel) -> None:
        """Use `model` from the next call on. Raises `ConfigError` if it is not a model object."""
        checks.require_model(model)
        self.configure(model=model, context_window_tokens=self.config.context_window_tokens)

    def set_tools(self, tools: MinimalExecutor | None, advertise: bool = True) -> None:
        """Replace the executor. With `advertise=False` the model still sees the earlier tools."""
        checks.require_executor(tools)
        advertised = None
        if not advertise:
            advertised = self.config.advertised_tools
            if advertised is None:
                advertised = self.config.tools
        self.configure(tools=() if tools is None else tools, advertised_tools=advertised)

    def set_before_generation_notice(self, notice: Notice | None) -> None:
        """Install an async callback whose text, if any, joins the latest input or tool result."""
        self.configure(before_generation_notice=notice)

    def set_retry_policy(self, policy: RetryPolicy) -> None:
        """Say when a failed model call is tried again."""
        if policy is None:
            raise ConfigError("retry_policy must be a RetryPolicy, not None.")
        self.configure(retry_policy=policy)

    def set_limits(self, limits: Limits | None) -> None:
        """Bound this run and later ones. With `None`, a run under way keeps the limits it has."""
        self.configure(limits=limits)

    def set_output(self, parser: OutputParser | None) -> None:
        """Set the form of the answer, for runs that start from now on. `None` means text."""
        self.configure(output=parser)

    def set_context_window_tokens(self, tokens: int) -> None:
        """Take the primary model's window to be this large, whatever the model declares."""
        self.configure(context_window_tokens=tokens)

    def set_max_truncated_resumes(self, resumes: int) -> None:
        """Say how many times in a row a reply that hits the output cap is continued."""
        self.configure(max_truncated_resumes=resumes)

    def set_context(self, context: TraceContext) -> None:
        """Replace the ids that later events and ledger rows carry."""
        self._journal.context = context

    def set_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        """Install a plain or async callback that gets the state and the entries not yet saved.

        It is called before each effect and after each outcome, once the host, if any, has saved.
        """
        self._runtime.checkpoint = checkpoint

    # An older way to give what the constructor now takes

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
            self._run_inside(parent)


def runtime_of(agent: Agent) -> Runtime:
    """Return an agent's working parts, for tallyloop's own layers above the loop."""
    return agent._runtime
