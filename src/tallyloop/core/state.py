"""What an agent knows. `fold` derives it from the journal."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic

import msgspec
from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.errors import OutputError, StateError
from tallyloop.core.estimate import TokenCalibration
from tallyloop.core.history import History
from tallyloop.core.limits import Limits
from tallyloop.core.messages import (
    Citation,
    Message,
    PromptPrefix,
    Stop,
    Text,
    ToolCall,
    ToolResult,
    Value,
)
from tallyloop.core.output import ANSWER_TOOL, OutputFormat, OutputMode
from tallyloop.core.restriction import ToolRestriction
from tallyloop.core.system_changes import SystemChanges
from tallyloop.core.usage import CallRow, Totals, Usage
from tallyloop.core.view import View
from tallyloop.core.waiting import Decision, Pending
from tallyloop.core.window import LearnedWindow

if TYPE_CHECKING:  # Only a type checker needs the default, which `typing` lacks before 3.13.
    from typing_extensions import TypeVar

    T = TypeVar("T", covariant=True, default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T", covariant=True)

STATE_VERSION = 1  # The version of the JSON that `AgentState.to_json` writes.

# An outcome's `limit` is one of these if its run was asked for a last answer, with no more tools.
REACHED_MAX_ROUNDS = "it reached max_rounds"
REACHED_MAX_TOOL_CALLS = "it reached max_tool_calls"


class Phase(StrEnum):
    """Where an agent's run stands.

    Attributes:
        READY: No run has started on the history as it stands.
        GENERATING: A reply is due, or is being written.
        TOOLS: The last reply's tool calls are due, or are running.
        PAUSED: Every call that is left waits for a decision.
        FINISHED: The run has an outcome.
        FAILED: The run ended with an error. It can be reopened, unless a hook blocked it.
        CANCELLED: The run was cancelled or abandoned. It can be reopened.
    """

    READY = "ready"
    GENERATING = "generating"
    TOOLS = "tools"
    PAUSED = "paused"
    FINISHED = "finished"
    FAILED = "failed"
    CANCELLED = "cancelled"


WORKING_PHASES = (Phase.GENERATING, Phase.TOOLS)
UNFINISHED_PHASES = (*WORKING_PHASES, Phase.PAUSED)


class RunOutcome(Value, Generic[T], frozen=True):
    """How a run ended, or paused.

    Attributes:
        answer: The content of the last reply.
        text: The answer's text, joined over all the replies that it was continued through.
        stop: Why the run stopped. Only `end_turn` means that the answer is whole.
        totals: The sum of every call of the run and its sub-agents, and how much is estimated.
        pending: The calls that a paused run waits for.
        limit: Which limit stopped the run, if one did.
        parsed: What `output` is read from. It is `None` for a run that answers in text, and empty
            for one that has no valid answer of its type.
        agent: The name of the agent that had the conversation last, if it has one.
        citations: The sources of all the run's replies, in order, with their offsets in `text`.
            One from a reply that is no part of `text` starts and ends at 0.
    """

    answer: tuple[Text, ...]
    text: str
    stop: Stop
    totals: Totals
    pending: tuple[Pending, ...] = ()
    limit: str = ""
    parsed: tuple[T, ...] | None = None
    agent: str | None = None
    citations: tuple[Citation, ...] = ()

    @property
    def usage(self) -> Usage:
        """The tokens of every call of the run and its sub-agents."""
        return self.totals.usage

    @property
    def output(self) -> T:
        """The answer as the type that was asked for, or its text if none was.

        Raises:
            OutputError: A type was asked for, and the run stopped without a valid answer,
                or its answer has not been read as that type.
        """
        if self.parsed is None:
            return self.text  # type: ignore[return-value]
        if not self.parsed and self.stop is Stop.END_TURN:
            raise OutputError(
                "The run has answered, but its answer has not been read as its type, which is not "
                "stored. Take the outcome from a runner's or queue's `wait(submission, "
                "output=TYPE)`, or from `session.resume(output=TYPE)`."
            )
        if not self.parsed:
            raise OutputError(
                f"The run stopped with '{self.stop}' and has no valid output. Check `stop` first."
            )
        return self.parsed[0]


class Run(Value, frozen=True):
    """The counters of one run. They survive a crash, so a resumed run is the same run.

    Attributes:
        id: The id that its ledger rows carry.
        limits: The bounds that it runs under.
        rounds: How many batches of tool calls it has finished.
        truncations: How many replies in a row have hit the output cap.
        failed_summaries: How many summaries in a row have failed.
        totals: What its calls, and those of its finished sub-agents, have used.
        answer: The content of the last reply.
        text: The text of the answer so far.
        continuing: Whether the next reply extends `text`.
        ends: How the run ends once any open calls are settled, if that is decided.
        failure: The error that ended it.
        halt: Why its budget stopped it.
        verdicts: The decision on each call that has waited, by the call's id.
        checksums: A checksum of each supplied result or edit, to tell a repeat from a conflict.
        output: The schema that its answer must follow.
        answering: Whether it is done with its tools, so that only the typed answer remains.
        repairs: How many times an invalid answer has been sent back.
        submitted: Whether it answers a queued input, which then has the same id.
        labelled: Whether its labels were recorded when it started.
        agent: The name of the agent that has it.
        next_agent: The agent that takes it over once the open calls have their results.
        rejections: How many times a hook has sent an answer back.
        blocked: Why a hook has stopped it for good, if one has.
        tool_calls: How many tool calls its replies have made.
        output_mode: How its typed answer is asked for.
        citations: The sources of `text`, with their offsets in it.
        earlier_citations: Those of its earlier replies, whose offsets are 0.
    """

    id: str = ""
    limits: Limits | None = None
    rounds: int = 0
    truncations: int = 0
    failed_summaries: int = 0
    totals: Totals = Totals()
    answer: tuple[Text, ...] = ()
    text: str = ""
    continuing: bool = False
    ends: Stop | None = None
    failure: str = ""
    halt: str = ""
    verdicts: dict[str, str] = {}
    checksums: dict[str, int] = {}
    output: OutputFormat | None = None
    answering: bool = False
    repairs: int = 0
    submitted: bool = False
    labelled: bool = False
    agent: str | None = None
    next_agent: str | None = None
    rejections: int = 0
    blocked: str | None = None
    tool_calls: int = 0
    output_mode: OutputMode = "auto"
    citations: tuple[Citation, ...] = ()
    earlier_citations: tuple[Citation, ...] = ()

    def count_of(self, calls: Sequence[ToolCall]) -> int:
        """Return how many of these count as tool calls. One that only gives the answer does not."""
        if self.output_mode != "tool":
            return len(calls)
        return sum(call.name != ANSWER_TOOL for call in calls)

    def passes_max_tool_calls(self, more: int = 0) -> bool:
        """Say whether its tool calls, with so many `more`, are over its limit."""
        if self.limits is None or self.limits.max_tool_calls is None:
            return False
        return self.tool_calls + more > self.limits.max_tool_calls


def answer_so_far(run: Run, reply_text: str) -> str:
    """Return the text of a run's answer with its next reply, which extends or replaces it."""
    return run.text + reply_text if run.continuing else reply_text


class Effect(Value, frozen=True):
    """The latest generation or tool batch: due until it begins, and then executing.

    Attributes:
        number: Counts the session's effects. A record names the one that it belongs to.
        executing: Whether it has begun and not ended.
        recovered: Whether it was interrupted, and nothing has run since the recovery.
        attempts: How many model calls this generation has made.
        noticed: Whether this generation's notice has been added.
    """

    number: int = 0
    executing: bool = False
    recovered: bool = False
    attempts: int = 0
    noticed: bool = False


class Slot(Value, frozen=True):
    """One call of the open batch.

    Attributes:
        call: The call, with the arguments that it runs with.
        starts: How many times it has been started.
        running: Whether it has been started and has not come back.
        idempotent: Whether its tool was idempotent when it was last started.
        result: Its result, once it is settled.
        pause_if_unknown: Whether an unknown outcome makes it wait for a person.
        pending: What it waits for. For a sub-agent, these are the calls that wait inside it.
        approved: Whether it has been approved.
        decisions: Those that have been made on its sub-agent's calls, and are to be handed down.
        spent: What the agents inside it have used.
        interruptions: How often a crash or a cancelled task has cut it off. A sub-agent that makes
            progress between those is counted afresh.
        checked: Whether its arguments have passed `before_tool`, which is then not asked again.
        unedited: The arguments that an approver replaced with others.
    """

    call: ToolCall
    starts: int = 0
    running: bool = False
    idempotent: bool = False
    result: ToolResult | None = None
    pause_if_unknown: bool = False
    pending: tuple[Pending, ...] = ()
    approved: bool = False
    decisions: tuple[Decision, ...] = ()
    spent: Totals | None = None
    interruptions: int = 0
    checked: bool = False
    unedited: dict[str, Any] | None = None

    @property
    def is_edited(self) -> bool:
        """Whether an approver has changed its arguments."""
        return self.unedited is not None and self.unedited != self.call.arguments

    @property
    def waiting(self) -> bool:
        """Whether nothing can come of the call until somebody decides."""
        return bool(self.pending) and not self.decisions


class AgentState(Value, frozen=True):
    """An agent's whole state. Pass it as `Agent(..., state=)` to carry on from it.

    Five fields keep the names that `to_json` stores them under. Read those through the properties
    named below.

    Attributes:
        history: Every message, whether or not the model still sees it.
        phase: Where the run stands.
        run: The counters of the latest run.
        effect: The latest generation or tool batch.
        batch: The tool calls of the latest reply by id, until all of them have results.
        open_call: The ledger row of the model call that is under way.
        open_call_counted: Our own token count of that call's request.
        held: See `call_deferred`.
        brief: See `prefix`.
        last_usage: The latest token count that a provider reported.
        view: The cuts and the compaction that turn the history into what a model sees.
        anchor: See `calibration`.
        doubted: See `suspect_count`.
        lessons: See `learned_windows`.
        seq: The number of the last journal entry in this state.
        head: That entry's id.
        at: That entry's time, in Unix milliseconds.
        active_ms: How long the run had been at work by then.
        labels: The labels that were last recorded, by a fork, the start of a run or a call.
        handoffs: For each handoff, the length of the history then, and the agent that took over.
        restriction: Which tools may run, if the session went live from a recording.
        system_changes: How often in a row the system prompt has changed.
    """

    history: History = History()
    phase: Phase = Phase.READY
    run: Run = Run()
    effect: Effect = Effect()
    batch: dict[str, Slot] = {}
    open_call: CallRow | None = None
    open_call_counted: int = 0
    held: bool = False
    brief: PromptPrefix = PromptPrefix()
    last_usage: Usage | None = None
    view: View = View()
    anchor: TokenCalibration = TokenCalibration()
    doubted: TokenCalibration | None = None
    lessons: dict[str, LearnedWindow] = {}
    seq: int = 0
    head: str = ""
    at: int = 0
    active_ms: int = 0
    labels: dict[str, str] = {}
    handoffs: tuple[tuple[int, str], ...] = ()
    restriction: ToolRestriction | None = None
    system_changes: SystemChanges = SystemChanges()

    @property
    def agent(self) -> str | None:
        """The name of the agent that the conversation was last handed to, if it ever was."""
        return self.handoffs[-1][1] if self.handoffs else None

    @property
    def call_deferred(self) -> bool:
        """Whether the open call's request is known not to have left."""
        return self.held

    @property
    def prefix(self) -> PromptPrefix:
        """The system prompt, examples and tools that were last recorded."""
        return self.brief

    @property
    def calibration(self) -> TokenCalibration:
        """How the last count that a provider reported compared with our own."""
        return self.anchor

    @property
    def suspect_count(self) -> TokenCalibration | None:
        """A reported count that was too low to calibrate on, unless the next one agrees."""
        return self.doubted

    @property
    def learned_windows(self) -> dict[str, LearnedWindow]:
        """What overflows have shown about each model's window, by its `provider:name`."""
        return self.lessons

    @property
    def idle(self) -> bool:
        """Whether no run is under way or paused."""
        return self.phase not in UNFINISHED_PHASES

    @property
    def at_work(self) -> bool:
        """Whether the run's clock, which `max_seconds` reads, is going."""
        return self.phase in WORKING_PHASES and not self.effect.recovered

    @property
    def in_flight(self) -> bool:
        """Whether an effect or a summary has begun and not ended."""
        return self.effect.executing or (self.open_call is not None and not self.call_deferred)

    @property
    def at_boundary(self) -> bool:
        """Whether the run has failed, has finished, or has a generation that has not begun."""
        if self.phase is Phase.GENERATING:
            return not self.in_flight
        return self.phase in (Phase.FAILED, Phase.FINISHED)

    @property
    def is_blocked(self) -> bool:
        """Whether a hook has ended the run for good."""
        return self.run.blocked is not None and self.phase in (Phase.FAILED, Phase.CANCELLED)

    @property
    def can_reopen(self) -> bool:
        """Whether the run failed, was cancelled or was stopped by its budget."""
        if self.is_blocked:
            return False
        halted = self.phase is Phase.FINISHED and bool(self.run.halt)
        return halted or self.phase in (Phase.FAILED, Phase.CANCELLED)

    @property
    def can_resume(self) -> bool:
        """Whether the last run has more to do, now or once it is reopened."""
        return not self.idle or self.can_reopen

    @property
    def unsettled(self) -> list[Slot]:
        """The calls of the open batch that have no result yet."""
        return [slot for slot in self.batch.values() if slot.result is None]

    @property
    def pending(self) -> tuple[Pending, ...]:
        """The calls that wait for a decision, here or in a sub-agent."""
        pending: list[Pending] = []
        for slot in self.batch.values():
            pending += slot.pending
        return tuple(pending)

    @property
    def spent(self) -> Totals:
        """The run's totals, with those of the sub-agents that are not done yet."""
        return sum((slot.spent for slot in self.unsettled if slot.spent), self.run.totals)

    @property
    def outcome(self) -> RunOutcome | None:
        """The outcome of a finished or paused run. A typed answer is not parsed here."""
        run = self.run
        stop = Stop.PAUSED if self.phase is Phase.PAUSED else run.ends
        if stop is None or self.phase not in (Phase.FINISHED, Phase.PAUSED):
            return None
        limit = ""
        if stop is Stop.LIMIT:
            reached = REACHED_MAX_TOOL_CALLS if run.passes_max_tool_calls() else REACHED_MAX_ROUNDS
            limit = run.halt or reached
        parsed = () if run.output else None
        citations = run.earlier_citations + run.citations
        return RunOutcome(
            run.answer,
            run.text,
            stop,
            self.spent,
            self.pending,
            limit,
            parsed,
            run.agent,
            citations,
        )

    @property
    def run_has_labels(self) -> bool:
        """Whether `labels` are known to be the latest run's own, and not an earlier one's."""
        return self.run.labelled or self.run.totals.calls > 0 or self.open_call is not None

    def labels_for(self, given: Mapping[str, str] | None, *, new_run: bool) -> dict[str, str]:
        """Return the labels of the next ledger row, so that no spending loses its tenant.

        Args:
            given: The configuration's labels. With `None`, those that were last recorded go on.
            new_run: Whether the row starts a run. One that goes on keeps any label of its own
                that `given` lacks.
        """
        if given is None:
            return dict(self.labels)
        if self.run_has_labels and not new_run:
            return {**self.labels, **given}
        return dict(given)

    def to_json(self) -> bytes:
        """Return the whole state as UTF-8 JSON, which `from_json` reads in any later release."""
        plain = replace(self, history=tuple(self.history))
        return codec.dumps({"version": STATE_VERSION, "state": plain})

    @staticmethod
    def from_json(data: bytes | str) -> "AgentState":
        """Return the state that `to_json` wrote.

        Raises:
            StateError: The data is something else, or is from a newer release.
        """
        try:
            saved = codec.loads(data.encode() if isinstance(data, str) else data, _SAVED)
            if saved.version > STATE_VERSION:
                raise StateError("This state was saved by a newer tallyloop. Upgrade to open it.")
            return msgspec.convert(saved.state, AgentState, str_keys=True, dec_hook=_decode_history)
        except (ValueError, RecursionError) as error:
            raise StateError(f"This is not a state that `to_json` wrote: {error}") from None


class _Saved(Value, frozen=True):
    version: int
    state: Any


_SAVED = msgspec.json.Decoder(_Saved)


def _decode_history(_: type, messages: Any) -> History:
    return History(msgspec.convert(messages, list[Message]))
