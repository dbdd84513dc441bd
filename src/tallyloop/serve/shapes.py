"""The JSON of the native routes. The OpenAPI description is made from these types."""

from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from tallyloop import Stop, ToolStatus, feed
from tallyloop.runner import IfBusy, SubmissionStatus
from tallyloop.serve.attachments import File

Status: TypeAlias = Literal[
    "ready", "queued", "running", "interrupted", "paused", "finished", "failed", "cancelled"
]


class NewMessage(Struct, frozen=True, forbid_unknown_fields=True):
    """A user's message. It needs `text` or `files`.

    A repeated `key` adds nothing. `replaces` is the id of an earlier message of the user's, which
    is rewound with all that followed it. `if_busy` is "queue" unless it is given.
    """

    text: str | None = None
    key: str | None = None
    if_busy: IfBusy | None = None
    files: list[File] | None = None
    replaces: str | None = None


class Selection(Struct, frozen=True, forbid_unknown_fields=True):
    """With a `key`, only the message that was sent with it is meant."""

    key: str | None = None


class ListQuery(Struct, frozen=True):
    """The parameters of a listing."""

    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    after: Annotated[str, Meta(description="The `next` of the page before.")] | None = None
    q: Annotated[str, Meta(max_length=1000, description="Text in the id or a message.")] = ""
    status: Status | None = None


class SessionQuery(Struct, frozen=True):
    """The parameters of reading a session."""

    events: Annotated[bool, Meta(description="Also give the transcript as events.")] = False


class EventsQuery(Struct, frozen=True):
    """The parameters of a stream of events."""

    after: Annotated[str, Meta(description="An event's id. Last-Event-ID overrides it.")] = ""


class Submitted(Struct, frozen=True):
    """A message that was accepted, and where it stands.

    Its events follow the event id `after`, and have its `run`. The fields from `stop` on are
    filled in once it has ended or paused. A typed answer is in `output` as plain JSON, and
    `output_member` names its member of a union, if the model had to name one.
    """

    id: str
    session: str
    key: str
    status: SubmissionStatus
    run: str
    after: str
    waits_for: Literal["worker", "turn", "decision"] | None
    stop: Stop | None
    text: str
    output: Any
    output_member: str | None
    limit: str
    pending: list[feed.WaitingCall]
    error: str
    blocked: bool
    spent: feed.Spent


class Cancellation(Struct, frozen=True):
    """The messages that had not ended. One that is running stops shortly."""

    submissions: list[Submitted]


class UserEntry(Struct, frozen=True, tag_field="role", tag="user"):
    """A user's message."""

    id: str
    text: str
    attachments: tuple[feed.Attachment, ...]


class AssistantEntry(Struct, frozen=True, tag_field="role", tag="assistant"):
    """A reply."""

    id: str
    text: str
    thinking: str
    tool_calls: tuple[feed.Call, ...]
    citations: tuple[feed.Citation, ...]
    hosted_uses: tuple[feed.HostedUse, ...]


class ToolEntry(Struct, frozen=True, tag_field="role", tag="tool"):
    """The result of a tool call."""

    id: str
    text: str
    call: feed.Call
    status: ToolStatus
    attachments: tuple[feed.Attachment, ...]


Entry: TypeAlias = UserEntry | AssistantEntry | ToolEntry


class Conversation(Struct, frozen=True, omit_defaults=True):
    """A session as it stands, with its open `submissions`. Follow it from `last_event_id`.

    `last_ended` is the latest submission that has ended, which says why if it got no answer.
    """

    id: str
    status: Status
    pending: list[feed.WaitingCall]
    messages: list[Entry]
    submissions: list[Submitted]
    last_ended: Submitted | None
    last_event_id: str
    events: tuple[feed.Event, ...] | None = None


class Summary(Struct, frozen=True):
    """A session in a listing. Its `title` is the start of its first message."""

    id: str
    status: Status
    title: str
    created_at: datetime
    updated_at: datetime
    spent: feed.Spent


class Listing(Struct, frozen=True):
    """Sessions, the most recently active first. If there are more, pass `next` as `after`."""

    sessions: list[Summary]
    next: str | None


class Health(Struct, frozen=True):
    """The service can take requests."""

    status: Literal["ok"]
