"""The events of a session's feed, and their JSON form.

Saved events are derived from the store, so any process can read them, at any time. Live events are
never stored, and reach only the readers in the process that runs the session.
"""

from typing import Any, ClassVar, Literal, Self, TypeAlias

import msgspec
from msgspec import Struct

from tallyloop.core import codec
from tallyloop.core.detach import detached
from tallyloop.core.messages import Document, Image, Stop, ToolStatus
from tallyloop.core.usage import Totals, usd_text
from tallyloop.core.waiting import Pending, Wait

RunStatus: TypeAlias = Literal["finished", "paused", "failed", "cancelled"]


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A file in an input or a result.

    Attributes:
        media_type: Its type, such as "image/png".
        data: Its bytes, which the JSON form has in base 64.
        name: A document's file name. The JSON form leaves it out if there is none.
    """

    media_type: str
    data: bytes
    name: str = ""

    @classmethod
    def of(cls, file: Image | Document) -> Self:
        """Return an image or a document of a message as an attachment."""
        return cls(file.media_type, file.data, file.name if isinstance(file, Document) else "")


class Call(Struct, frozen=True):
    """A tool call.

    Attributes:
        id: The id that results and decisions refer to.
        name: The tool's name.
        arguments: The arguments, or `None` if they were cut off or are not a JSON object.
    """

    id: str
    name: str
    arguments: dict[str, Any] | None


class WaitingCall(Call, frozen=True):
    """A tool call that waits for a decision.

    Attributes:
        wait: What it needs: "approval", "result" or "outcome".
        subagent: The session of the sub-agent that made the call, if one did.
    """

    wait: Wait
    subagent: str = ""

    @classmethod
    def of(cls, pending: Pending) -> Self:
        """Return a pending call as a client is told of it, with a copy of its arguments."""
        arguments = detached(pending.call.arguments)
        return cls(pending.id, pending.call.name, arguments, pending.wait, pending.session)


class Citation(Struct, frozen=True):
    """A source that a provider gives for some of a reply's text.

    Attributes:
        url: The source's address, as the provider gave it. It is empty for a file or a document.
        title: Its title or file name, which may be empty.
        quote: The passage of it that is relied on, which may be empty.
        start: Where the supported text starts in the reply's text, in Unicode code points.
        end: Where it ends.
    """

    url: str
    title: str
    quote: str
    start: int
    end: int

    @property
    def is_link(self) -> bool:
        """Whether `url` is an http or https address, which is safe to link to."""
        return self.url[:8].lower().startswith(("http://", "https://"))


class HostedUse(Struct, frozen=True):
    """A use of a tool that the provider runs.

    Attributes:
        tool: "web_search" or "code_execution".
        summary: What it was asked, such as a query or code.
    """

    tool: str
    summary: str


class Spent(Struct, frozen=True):
    """What some model calls have used.

    Attributes:
        calls: How many there were.
        input_tokens: All their input, including what was read from the cache.
        output_tokens: All their output, including reasoning.
        cache_read_tokens: The part of the input that was read from the cache.
        reasoning_tokens: The part of the output that was reasoning.
        cost_usd: The exact cost of those that have a price, or `None` if none has.
        estimated_calls: How many have counts that are estimates.
        unpriced_calls: How many have no known price.
        searches: The web searches that providers made for them.
    """

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: str | None = None
    estimated_calls: int = 0
    unpriced_calls: int = 0
    searches: int = 0

    @classmethod
    def of(cls, totals: Totals) -> "Spent":
        """Return the same figures as `totals`."""
        usage = totals.usage
        return cls(
            totals.calls,
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.reasoning_tokens,
            usd_text(totals.cost),
            totals.estimated_calls,
            totals.unpriced_calls,
            totals.searches,
        )


class FeedEvent(Struct, frozen=True, tag_field="type"):
    """What every event of a feed has.

    Attributes:
        id: Pass this as `after` to read on from just after this event. Treat it as opaque.
        run: The id of the run that it belongs to, which for a submitted run is its submission's.
            It is empty outside a run. A sub-agent's events have the sub-agent's own run.
        subagent: For a sub-agent's event, the id of the tool call that runs it, which is also the
            id of its session. It is empty for the session's own events.
        is_saved: Whether events of this class come from the store, or are only live.
    """

    is_saved: ClassVar[bool] = True

    id: str
    run: str
    subagent: str

    @property
    def type(self) -> str:
        """The name of its kind, as in its JSON form."""
        return str(self.__struct_config__.tag)

    def as_dict(self) -> dict[str, Any]:
        """Return it as plain JSON data, with its kind under "type"."""
        plain: dict[str, Any] = codec.loads(self.to_json(), codec.ANY)
        return plain

    def to_json(self) -> bytes:
        """Return `as_dict` as one line of UTF-8 JSON."""
        return codec.dumps(self)


class Input(FeedEvent, frozen=True, tag="input"):
    """A user's message has entered the history, as the hooks left it.

    Attributes:
        message_id: Its id in `Store.messages`.
        text: Its text.
        attachments: Its files.
        submission: The id of the submission that brought it, if one did.
        steers: Whether it joined a run that was under way. Otherwise `RunStarted` follows.
    """

    message_id: str
    text: str
    attachments: tuple[Attachment, ...] = ()
    submission: str = ""
    steers: bool = False


class RunStarted(FeedEvent, frozen=True, tag="run_started"):
    """A run has begun, or goes on after it had paused, failed or been cancelled.

    Attributes:
        resumed: Whether it had stopped before.
        agent: The name of the agent that has it, if that has one.
    """

    resumed: bool = False
    agent: str | None = None


class DraftStarted(FeedEvent, frozen=True, tag="draft_started"):
    """A model is being asked for a reply. Deltas may follow, and then `Reply` or `DraftDiscarded`.

    Attributes:
        draft: The id of the call's ledger row.
    """

    draft: str


class DraftDiscarded(FeedEvent, frozen=True, tag="draft_discarded"):
    """The draft has come to nothing. Drop the deltas since `DraftStarted`."""


class Reply(FeedEvent, frozen=True, tag="reply"):
    """A whole reply, which replaces the draft. A final tool's answer is one too, with no draft.

    Its text need not be the sum of the deltas: a reader may have had only some of them, or none.

    Attributes:
        message_id: Its id in `Store.messages`, which lacks a final tool's answer.
        text: Its text.
        thinking: The model's readable reasoning.
        tool_calls: The calls that it makes.
        citations: The sources of its text, in order.
        hosted_uses: What the provider's own tools did for it.
    """

    message_id: str
    text: str
    thinking: str = ""
    tool_calls: tuple[Call, ...] = ()
    citations: tuple[Citation, ...] = ()
    hosted_uses: tuple[HostedUse, ...] = ()


class ToolStarted(FeedEvent, frozen=True, tag="tool_started"):
    """A tool call is about to run. An idempotent one starts again after a crash or a pause.

    Attributes:
        call: The call, with the arguments that it runs with.
    """

    call: Call


class ToolWaiting(FeedEvent, frozen=True, tag="tool_waiting"):
    """Tool calls wait for a decision. The run pauses once nothing else is left to do.

    Attributes:
        pending: One call of the run's own, or those that wait in one sub-agent.
    """

    pending: tuple[WaitingCall, ...]


class Decided(FeedEvent, frozen=True, tag="decided"):
    """Somebody has answered a waiting call. Its `ToolFinished` follows, now or later.

    Attributes:
        call: The call, with any arguments that the approver gave.
        verdict: "approved", "denied", or for a supplied result "ok" or "error".
        by: Who decided, if that was given.
    """

    call: Call
    verdict: str
    by: str | None = None


class ToolFinished(FeedEvent, frozen=True, tag="tool_finished"):
    """A tool call has its result. One that was never run has no `ToolStarted` before this.

    Attributes:
        message_id: The result's id in `Store.messages`.
        call: The call.
        status: What became of it: "ok", "error", "not_run", "unknown" or "denied".
        text: The result's text, as the model reads it.
        attachments: The result's files.
    """

    message_id: str
    call: Call
    status: ToolStatus
    text: str
    attachments: tuple[Attachment, ...] = ()


class HandedOff(FeedEvent, frozen=True, tag="handed_off"):
    """The conversation passes to another agent.

    Attributes:
        agent: That agent's name.
    """

    agent: str


class RunStopped(FeedEvent, frozen=True, tag="run_stopped"):
    """A run has ended or paused.

    Attributes:
        status: "finished", "paused", "failed" or "cancelled".
        spent: What the whole run has used, with its sub-agents.
        stop: For a run that has an outcome, why it stopped. Only "end_turn" is a whole answer.
        text: The text of that outcome.
        pending: The calls that a paused run waits for.
        limit: Which limit stopped it, if one did.
        error: Why it failed. This may quote a provider, so it is not for end users.
        error_kind: The `ErrorKind` of its last model call, if that is what failed.
        blocked: Whether a hook has ended it. `error` is then the hook's reason.
    """

    status: RunStatus
    spent: Spent = msgspec.field(default_factory=Spent)
    stop: Stop | None = None
    text: str = ""
    pending: tuple[WaitingCall, ...] = ()
    limit: str = ""
    error: str = ""
    error_kind: str | None = None
    blocked: bool = False


class SubmissionEnded(FeedEvent, frozen=True, tag="submission_ended"):
    """A submission has ended where no `RunStopped` says so. `run` is its id.

    It was cancelled before its turn, a hook refused it, or its session could not be opened.

    Attributes:
        key: The key that it was submitted with, or else its id.
        status: "failed" or "cancelled".
        error: Why. Unless it was blocked, this is not for end users.
        blocked: Whether a hook refused it. `error` is then the hook's reason.
    """

    key: str
    status: RunStatus
    error: str = ""
    blocked: bool = False


class HistoryChanged(FeedEvent, frozen=True, tag="history_changed"):
    """The history was rewound, replaced, copied or added to. Read the transcript again."""


class LiveEvent(FeedEvent, frozen=True):
    """An event that is not stored."""

    is_saved: ClassVar[bool] = False


class TextDelta(LiveEvent, frozen=True, tag="text_delta"):
    """More of the draft's text. A reader that joins late, or reads slowly, gets larger pieces.

    Attributes:
        text: What follows the text of the draft's earlier deltas.
    """

    text: str


class ThinkingDelta(LiveEvent, frozen=True, tag="thinking_delta"):
    """More of the draft's reasoning.

    Attributes:
        text: What follows the reasoning of the draft's earlier deltas.
    """

    text: str


class ToolArgumentsDelta(LiveEvent, frozen=True, tag="tool_arguments_delta"):
    """More of the arguments of a tool call in the draft. The call has no id until its `Reply`.

    Attributes:
        index: The call's place among the draft's tool calls, from 0.
        name: The tool's name.
        text: More of its JSON text.
    """

    index: int
    name: str
    text: str


class ToolProgress(LiveEvent, frozen=True, tag="tool_progress"):
    """A running tool has reported how far it is. A slow reader gets only the latest report.

    Attributes:
        call: The id of the tool call.
        message: What the tool is doing.
        done: How much of its work is done, if it said.
        total: How much there is in all, if it said.
    """

    call: str
    message: str = ""
    done: float | None = None
    total: float | None = None


Event: TypeAlias = (
    Input
    | RunStarted
    | DraftStarted
    | DraftDiscarded
    | Reply
    | ToolStarted
    | ToolWaiting
    | Decided
    | ToolFinished
    | HandedOff
    | RunStopped
    | SubmissionEnded
    | HistoryChanged
    | TextDelta
    | ThinkingDelta
    | ToolArgumentsDelta
    | ToolProgress
)


class Transcript(Struct, frozen=True):
    """A session's conversation as it stands, and where to follow it from.

    Attributes:
        events: The session's own saved events, without those of turns that were rewound. Messages
            that were copied or added are there as `Input`, `Reply` and `ToolFinished`, with no run.
            There is no `HistoryChanged`, and a `DraftStarted` only for a draft that is still open.
        last_id: Pass this as `after` to get all that follows, with any open draft from its start.
    """

    events: tuple[Event, ...]
    last_id: str
