"""What a run tells its sink. An event that reports a result follows the save of that result."""

from typing import Any, Literal, TypeAlias

from tallyloop.core.errors import AgentInteractionError, ModelError
from tallyloop.core.messages import Citation, ToolCall, ToolResult, Value
from tallyloop.core.state import RunOutcome
from tallyloop.core.usage import CallRow
from tallyloop.core.waiting import Pending


class TraceContext(Value, frozen=True):
    """Which agent something belongs to. Every event and tool call carries one.

    Attributes:
        agent_id: The id of the `Agent` object, which is new in each process.
        depth: 0 for the topmost agent, 1 for its sub-agents, and so on.
        session_id: The id of its session. A bare agent's is empty.
        thread_id: An id of the caller's own, which sub-agents inherit.
        parent_session_id: For a sub-agent, the session whose tool call runs it.
        root_session_id: For a sub-agent, the topmost session above it.
    """

    agent_id: str = ""
    depth: int = 0
    session_id: str = ""
    thread_id: str = ""
    parent_session_id: str | None = None
    root_session_id: str | None = None


class _Event(Value, frozen=True):
    context: TraceContext


class GenerationStarted(_Event, frozen=True):
    """A request is leaving. Each retry and fallback starts anew, with its own open `row`."""

    row: CallRow


class TextDelta(_Event, frozen=True):
    """A piece of the reply that is being written."""

    text: str


class ThinkingDelta(_Event, frozen=True):
    """A piece of the model's reasoning."""

    text: str


class ToolArgumentsDelta(_Event, frozen=True):
    """A piece of the arguments of a tool call that is being written. The call may never run.

    A call without arguments has none. Past a call's first 4 KiB, an event joins several pieces.

    Attributes:
        index: The call's place among the tool calls of its reply, from 0.
        name: The tool's name.
        text: The JSON text that the model has written since this call's last event.
        arguments: The arguments so far, not validated. The last value in them may be unfinished.
    """

    index: int
    name: str
    text: str
    arguments: dict[str, Any]


class OutputDelta(_Event, frozen=True):
    """More of a typed answer has been written. Each event replaces the one before it.

    Attributes:
        value: The answer so far, as plain JSON data that is not validated. The last string or
            number in it may be unfinished.
        member: The name of the union member that the answer says it is, such as "Reject", if the
            type is a union whose members must be named.
    """

    value: Any
    member: str | None = None


class DraftDiscarded(_Event, frozen=True):
    """The deltas since the last `GenerationStarted` belong to no reply. Drop them."""


class CallRecorded(_Event, frozen=True):
    """A model call's ledger row has been closed and saved."""

    row: CallRow


class RetryScheduled(_Event, frozen=True):
    """A call has failed with `error`, and is tried again after `delay` seconds."""

    error: ModelError
    delay: float


class RequestDelayed(_Event, frozen=True):
    """A request waits before it is sent, because of other requests.

    Attributes:
        model: The model's `provider:name`.
        reason: "rate_limit" while the delay of an earlier rate limit lasts, "max_in_flight"
            while the model has as many requests in flight as it may, or "budget" while other calls
            have the rest of a budget or a spending cap set aside.
        delay: The seconds that it waits, or `None` if that cannot be known.
    """

    model: str
    reason: Literal["rate_limit", "max_in_flight", "budget"]
    delay: float | None = None


class FallbackTaken(_Event, frozen=True):
    """A model has failed with `error`, and the fallback `model` is tried next."""

    model: str
    error: ModelError


class FallbackSkipped(_Event, frozen=True):
    """No request went to this fallback, because it could not start or the request cannot fit.

    Attributes:
        model: The fallback's `provider:name`.
        reason: Why it was passed over.
        tokens: The estimated size of the request.
        window: The fallback's window, if that is known.
    """

    model: str
    reason: str
    tokens: int
    window: int | None


class ContextShrunk(_Event, frozen=True):
    """The history's message at `index` was cut, for the `reason` in its `Cut` record."""

    index: int
    tokens_before: int
    tokens_after: int
    reason: str


class Compacted(_Event, frozen=True):
    """Older rounds gave way to a summary, or were pruned. The tokens are the whole request's."""

    tokens_before: int
    tokens_after: int
    summarised: bool


class ContextWarning(_Event, frozen=True):
    """Something about the requests needs attention. Each `message` comes once, and is logged."""

    message: str


class ToolStarted(_Event, frozen=True):
    """A tool call's start has been saved, and it is about to run."""

    call: ToolCall


class ToolProgress(_Event, frozen=True):
    """A running tool has reported how far it is. This is neither stored nor sent to the model.

    Attributes:
        call: The tool call.
        message: What the tool is doing.
        done: How much of its work is done, if it said.
        total: How much there is in all, if it said.
    """

    call: ToolCall
    message: str = ""
    done: float | None = None
    total: float | None = None


class ToolFinished(_Event, frozen=True):
    """A call has its result. One that was never run has no `ToolStarted` before this."""

    call: ToolCall
    result: ToolResult


class HostedToolUsed(_Event, frozen=True):
    """The provider used one of its own tools for the reply that has just been saved.

    Attributes:
        tool: "web_search" or "code_execution".
        summary: What it was asked, such as a query or code.
    """

    tool: str
    summary: str


class Cited(_Event, frozen=True):
    """The reply that has just been saved has these sources, with offsets in its own text."""

    citations: tuple[Citation, ...]


class HandedOff(_Event, frozen=True):
    """The conversation has passed to another agent.

    Attributes:
        source: The name of the agent that had it, if that has a name.
        target: The name of the agent that has it now.
    """

    source: str | None
    target: str


class Paused(_Event, frozen=True):
    """Every call that is left waits for a decision. `TurnFinished` follows."""

    pending: tuple[Pending, ...]


class TurnFinished(_Event, frozen=True):
    """The last event of a run. It has either an outcome or an error."""

    outcome: RunOutcome | None = None
    error: AgentInteractionError | None = None


Event: TypeAlias = (
    GenerationStarted
    | TextDelta
    | ThinkingDelta
    | DraftDiscarded
    | CallRecorded
    | RetryScheduled
    | FallbackTaken
    | FallbackSkipped
    | ContextShrunk
    | Compacted
    | ContextWarning
    | ToolStarted
    | ToolFinished
    | Paused
    | TurnFinished
    | RequestDelayed
    | ToolArgumentsDelta
    | OutputDelta
    | ToolProgress
    | HandedOff
    | HostedToolUsed
    | Cited
)
