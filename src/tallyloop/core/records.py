"""The records of a journal, which between them describe everything that can happen to an agent.

Records are stored for ever. A new record, or a new field with a default, may be added, but no tag
or stored field name may be changed, removed or given a new meaning. A record carries the decision
that was taken and not the settings behind it, so a journal folds to the same state under any
configuration.

Several records have an `effect` field. An effect is one generation or one tool batch, and a session
numbers them from 1. The number lets `fold` refuse a result that arrives late or twice.
"""

from typing import Any, TypeAlias

import msgspec

from tallyloop.core.limits import Limits
from tallyloop.core.messages import (
    AssistantMessage,
    Message,
    PromptPrefix,
    Stop,
    SystemMessage,
    ToolResult,
    UserMessage,
    Value,
)
from tallyloop.core.output import OutputFormat, OutputMode
from tallyloop.core.restriction import ToolRestriction
from tallyloop.core.usage import CallRow, Closing, Totals, Usage
from tallyloop.core.view import Compaction, View
from tallyloop.core.waiting import Decision, Pending
from tallyloop.core.window import LearnedWindow

# The stored format that this release writes. `store/schema.py` has a step for each.
FORMAT = 2


class InputAppended(Value, frozen=True, tag="input"):
    """The user's input was added to the history.

    Attributes:
        message: The input.
        submission: The id of the submission that brought it, if one did.
        steers: Whether it joins the run that is under way, between two of its rounds.
        changed_by: The names of the `on_input` hooks that changed it. The original is not kept.
    """

    message: UserMessage
    submission: str = ""
    steers: bool = False
    changed_by: tuple[str, ...] = ()


class SystemAppended(Value, frozen=True, tag="system"):
    """An observation from the runtime was added to the history.

    Attributes:
        message: The observation.
    """

    message: SystemMessage


class MessagesAdded(Value, frozen=True, tag="messages_added"):
    """Messages from elsewhere were added to the history. None of their tool calls is ever run.

    Attributes:
        messages: The messages, in which every tool call has its result.
    """

    messages: tuple[Message, ...]


class NoticeAdded(Value, frozen=True, tag="notice"):
    """A notice for the model was added just before a generation.

    The text is appended to the latest user message or tool result. If the history has neither, it
    becomes an automatic user message.

    Attributes:
        effect: The number of the generation.
        text: The notice.
    """

    effect: int
    text: str


class HistoryTruncated(Value, frozen=True, tag="truncated"):
    """The end of the history was dropped, as when a session is rewound.

    Attributes:
        length: The number of messages that remain.
    """

    length: int


class HistoryReplaced(Value, frozen=True, tag="replaced"):
    """The whole history was replaced, and its cuts and compaction were dropped with it.

    Attributes:
        history: The new history.
        usage: The new value of `AgentState.last_usage`.
        mid_run: Whether the current run goes on from the new history. Otherwise the agent is left
            ready to start another.
    """

    history: tuple[Message, ...]
    usage: Usage | None = None
    mid_run: bool = False


class Forked(Value, frozen=True, tag="forked"):
    """The session began as a copy of another. This can only be a journal's first record.

    Attributes:
        source: The id of the session that was copied.
        history: The messages that were copied.
        view: The cuts and the compaction that apply to those messages.
        prefix: The source's system prompt, examples and tools.
        labels: The labels that the fork began with.
        handoffs: The source's handoffs, as in `AgentState.handoffs`.
        restriction: Which tools may run, if the fork went live from a recording.
    """

    source: str
    history: tuple[Message, ...]
    view: View
    prefix: PromptPrefix = msgspec.field(name="brief")
    labels: dict[str, str] = {}
    handoffs: tuple[tuple[int, str], ...] = ()
    restriction: ToolRestriction | None = None


class HandoffMade(Value, frozen=True, tag="handoff"):
    """The conversation passes to another agent, as soon as any open tool calls have results.

    Attributes:
        agent: The name of that agent's configuration.
        output: The form that the answer of the run under way must take from now on.
    """

    agent: str
    output: OutputFormat | None = None


class PrefixChanged(Value, frozen=True, tag="brief"):
    """The system prompt, the examples or the tools changed.

    Attributes:
        prefix: What later requests carry before the history.
    """

    prefix: PromptPrefix = msgspec.field(name="brief")


class OpaqueDropped(Value, frozen=True, tag="replay_dropped"):
    """A provider rejected opaque data of its own, such as a signature.

    The messages that are in the history at this point are sent without their opaque data from now
    on.
    """


class Cut(Value, frozen=True, tag="cut"):
    """A message was shortened for the model. The history keeps the original.

    Attributes:
        index: The message's position in the history.
        message: What models see in its place from now on.
        tokens_before: Our count of the message before the cut.
        tokens_after: Our count of it after the cut.
        reason: "cap" if it was over the cap on one tool result, "batch" if its batch of results was
            over budget, "gate" if the request would not otherwise have fitted, "compaction" if a
            compaction kept it, "cleared" if it was an old result that gave way to a stub,
            "rejected" if the model rejected an image in it, or "document" if a PDF in it was
            unreadable or over the model's limits.
        model: The "provider:name" of the only model that the cut applies to. It is empty if the cut
            applies to all.
    """

    index: int
    message: Message
    tokens_before: int
    tokens_after: int
    reason: str
    model: str = ""


class CompactionPoint(Value, frozen=True, tag="compacted"):
    """Models now see a note in place of the older messages. The history keeps the originals.

    Attributes:
        compaction: Where the recent messages start, which older ones are kept, and the note.
        tokens_before: Our count of the request before the compaction.
        tokens_after: Our count of it afterwards, which is always smaller.
        summarised: Whether the note has a new summary. Otherwise the older messages were pruned.
        summary_failed: Whether a summary was attempted and could not be used.
        requested: Whether the caller asked for it. Otherwise the next request needed the room.
    """

    compaction: Compaction
    tokens_before: int
    tokens_after: int
    summarised: bool = False
    summary_failed: bool = False
    requested: bool = False


class InputRefused(Value, frozen=True, tag="input_refused"):
    """An input got no reply because the request could not be made to fit.

    Models still see it if the run is resumed, perhaps on a larger model. The next input hides it.

    Attributes:
        index: The input's position in the history.
    """

    index: int


class HistoryFiltered(Value, frozen=True, tag="filtered"):
    """A history filter was asked, and models no longer see what it left out.

    Attributes:
        indexes: The positions of those messages, if any. A call is never parted from its result.
    """

    indexes: tuple[int, ...]


class WindowLearned(Value, frozen=True, tag="window_learned"):
    """A provider's overflow error showed that a model takes less than was assumed.

    Attributes:
        model: The model's "provider:name".
        window: The limit that later requests to that model are fitted to.
    """

    model: str
    window: LearnedWindow = msgspec.field(name="lesson")


class Skipped(Value, frozen=True, tag="fallback_skipped"):
    """A fallback model was passed over without being sent a request.

    Attributes:
        model: The model's "provider:name".
        reason: The message of the error that ruled it out.
        tokens: The estimated size of the request.
        window: The size of the model's context window in tokens, if it is known.
    """

    model: str
    reason: str
    tokens: int
    window: int | None


class RunStarted(Value, frozen=True, tag="run_started"):
    """A run began, with its counters at zero.

    Attributes:
        run: The run's id.
        limits: The run's limits, if it has any.
        output: The form that its answer must take, if structured output was asked for.
        submitted: Whether the run answers a submission, in which case `run` is the submission's id.
        labels: The run's labels. This is `None` if neither it nor the session had any, and in
            journals of format 1, where only a call has labels.
        agent: The name of the agent that the run began with, if it has one.
        output_mode: How a typed answer is asked for.
        restriction: For a sub-agent's run, which tools may run, if its parent is restricted.
        output_given: Whether `output` is that of a type given to this run, and not the agent's.
        format: The stored format of the release that began the run.
    """

    run: str
    limits: Limits | None = None
    output: OutputFormat | None = None
    submitted: bool = False
    labels: dict[str, str] | None = None
    agent: str | None = None
    output_mode: OutputMode = "auto"
    restriction: ToolRestriction | None = None
    output_given: bool = False
    format: int = 1


class RunLimited(Value, frozen=True, tag="run_limited"):
    """The run's limits were changed after it had started.

    Attributes:
        limits: The limits that apply from now on.
    """

    limits: Limits


class RunReopened(Value, frozen=True, tag="run_reopened"):
    """A run that had failed, been cancelled or been halted went on, keeping its counters."""


class RunHalted(Value, frozen=True, tag="run_halted"):
    """The run stopped with `Stop.LIMIT`, because its next request could have gone over budget.

    Attributes:
        reason: Which limit stopped it, in the words of `RunOutcome.limit`.
    """

    reason: str


class RunBlocked(Value, frozen=True, tag="run_blocked"):
    """A hook has stopped the run for good. It fails as soon as any running tools have returned.

    Attributes:
        reason: The hook's reason.
    """

    reason: str


class RunFailed(Value, frozen=True, tag="run_failed"):
    """The run stopped with an error. It can be reopened, unless it was blocked.

    Attributes:
        reason: A description of the error.
    """

    reason: str


class RunCancelled(Value, frozen=True, tag="run_cancelled"):
    """The run was cancelled or abandoned. No call is open, and every tool call has a result."""


class CallOpened(Value, frozen=True, tag="call_opened"):
    """A request is about to be sent. If it is `Deferred`, the same row is opened again later.

    Attributes:
        effect: The number of the generation that the call belongs to. It is ignored for a summary.
        row: The call's ledger row, whose usage is still an estimate.
        counted: Our own count of the request's tokens, before any calibration by the provider's
            counts.
        room: How much of the row's `context_window` the input was allowed to take, if it was known.
    """

    effect: int
    row: CallRow
    counted: int = 0
    room: int | None = None


class CallClosed(Value, frozen=True, tag="call_closed"):
    """A call to a model ended, whether or not it succeeded.

    Attributes:
        call: The id of the call's ledger row.
        closing: The row's final status, usage, cost and timings.
        used_hosted_tools: Whether the provider searched or ran code. The call's input then includes
            what those returned, once for each of the provider's steps, and is not the request's.
        error_message: For a failed call, what its error said. That may quote the conversation, so
            it is not in the ledger, and is forgotten with the journal.
    """

    call: str
    closing: Closing
    used_hosted_tools: bool = False
    error_message: str = ""


class Replied(Value, frozen=True, tag="reply"):
    """A generation finished, and its reply was added to the history.

    Attributes:
        effect: The number of the generation.
        message: The reply.
        ends: Why the run stops once the reply's tool calls have results, or `None` if it goes on.
        follow_up: A message that asks the model to continue, if its output cap cut the reply off.
        rewritten: Whether an `on_answer` hook put this text in place of the model's whole answer.
        changed_by: The names of the hooks that did so.
    """

    effect: int
    message: AssistantMessage
    ends: Stop | None = None
    follow_up: UserMessage | None = None
    rewritten: bool = False
    changed_by: tuple[str, ...] = ()


class Answered(Value, frozen=True, tag="answered"):
    """The result of a final tool became the run's answer, so the run ended with no further reply.

    Attributes:
        effect: The number of the generation that this takes the place of.
        text: The answer.
    """

    effect: int
    text: str


class AnswerRejected(Value, frozen=True, tag="answer_rejected"):
    """An `on_answer` hook raised `Retry`, so the model is asked for another answer.

    Attributes:
        message: What the model is told, which is added to the history.
    """

    message: UserMessage


class OutputRequested(Value, frozen=True, tag="output_requested"):
    """The reply was not the structured answer that the run needs, so the model is asked for it.

    Attributes:
        message: The request, which is added to the history.
        repair: Whether the reply was meant to be that answer and was invalid. Only such requests
            count against the limit on repairs.
    """

    message: UserMessage
    repair: bool = False


class ToolChecked(Value, frozen=True, tag="tool_checked"):
    """A tool call's arguments were decoded and passed by `before_tool`, which is not asked again.

    This is left out if nothing changed and the next record starts the call or makes it wait.

    Attributes:
        effect: The number of the tool batch.
        call: The id of the tool call.
        arguments: What it runs with, if that is not what the model wrote.
    """

    effect: int
    call: str
    arguments: dict[str, Any] | None = None


class ToolDispatched(Value, frozen=True, tag="tool_started"):
    """A tool call is about to start. This is saved first, so that a crash cannot hide the start.

    Attributes:
        effect: The number of the tool batch.
        call: The id of the tool call.
        idempotent: Whether the call may be run again after a crash.
        pause_if_unknown: Whether the run pauses for a person if the call's outcome is never
            learned.
    """

    effect: int
    call: str
    idempotent: bool = False
    pause_if_unknown: bool = False


class ToolWaiting(Value, frozen=True, tag="tool_held"):
    """A tool call waits for a decision. The run pauses when all its unfinished calls wait.

    Attributes:
        effect: The number of the tool batch.
        call: The id of the tool call.
        pending: What is waited for: the call itself or, if it runs a sub-agent, those calls of the
            sub-agent that wait.
    """

    effect: int
    call: str
    pending: tuple[Pending, ...]


class BatchPaused(Value, frozen=True, tag="batch_paused"):
    """The run paused, because each call that does not wait must run after one that does.

    Attributes:
        effect: The number of the tool batch.
    """

    effect: int


class Decided(Value, frozen=True, tag="decided"):
    """A waiting call was approved, or a sub-agent's waiting call was answered in any way.

    A denial or a supplied result for one of the run's own calls is recorded as `ToolSettled`
    instead.

    Attributes:
        decision: The call and the answer.
    """

    decision: Decision


class Delegated(Value, frozen=True, tag="delegated"):
    """A tool call's sub-agent has spent something, which counts toward this run's totals.

    The ledger rows themselves belong to the sub-agent's session.

    Attributes:
        call: The id of the tool call.
        spent: Everything that the sub-agent has spent so far. It replaces any earlier figure.
    """

    call: str
    spent: Totals


class ToolSettled(Value, frozen=True, tag="tool_result"):
    """A tool call got its result. The results enter the history when the whole batch has them.

    Attributes:
        effect: The number of the tool batch.
        result: The result, which names its call.
        by: Who denied the call or supplied its result, if that was given.
        served: If the result is a recorded one, its position in `ToolRestriction.recorded`.
        restricted: Whether the call did not run because the session's restriction forbids it.
        changed_by: The names of the hooks that changed or withheld the result. The original is not
            kept.
        error_seen_by: The names of the `on_tool_error` hooks that were shown an exception from the
            tool. That is not kept either.
        withheld: Whether the last of `changed_by` raised or did not return, so that no later hook
            saw the result.
    """

    effect: int
    result: ToolResult
    by: str | None = None
    served: int | None = None
    restricted: bool = False
    changed_by: tuple[str, ...] = ()
    error_seen_by: tuple[str, ...] = ()
    withheld: bool = False


class Deferred(Value, frozen=True, tag="deferred"):
    """The request or the tools that were last recorded as starting did not start after all.

    A save that failed may still have reached the disk, so its records cannot be withdrawn. This
    record follows them instead, and makes the effect pending again.

    Attributes:
        effect: The number of the generation or tool batch.
    """

    effect: int


class Interrupted(Value, frozen=True, tag="interrupted"):
    """A recovery began. The time since the previous record does not count as the run's."""


class Recovered(Value, frozen=True, tag="recovered"):
    """The work that an interruption left unfinished has been settled.

    The effect is pending again. The run can go on with it, or new input may replace it.

    Attributes:
        effect: The number of the generation or tool batch.
    """

    effect: int


Record: TypeAlias = (
    InputAppended
    | SystemAppended
    | MessagesAdded
    | NoticeAdded
    | HistoryTruncated
    | HistoryReplaced
    | Forked
    | HandoffMade
    | PrefixChanged
    | OpaqueDropped
    | Cut
    | CompactionPoint
    | InputRefused
    | HistoryFiltered
    | WindowLearned
    | Skipped
    | RunStarted
    | RunLimited
    | RunReopened
    | RunHalted
    | RunBlocked
    | RunFailed
    | RunCancelled
    | CallOpened
    | CallClosed
    | Replied
    | Answered
    | AnswerRejected
    | OutputRequested
    | ToolChecked
    | ToolDispatched
    | ToolWaiting
    | BatchPaused
    | Decided
    | Delegated
    | ToolSettled
    | Deferred
    | Interrupted
    | Recovered
)

# Reads any stored record, choosing its class by its tag.
RECORD: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


class Entry(Value, frozen=True):
    """A record together with its place in a journal.

    Attributes:
        seq: The entry's position in its journal, counted from 1.
        id: An id that is unique across all journals.
        at: When it was recorded, in Unix milliseconds.
        record: What happened. The kinds of record are in `tallyloop.records`.
    """

    seq: int
    id: str
    at: int
    record: Record
