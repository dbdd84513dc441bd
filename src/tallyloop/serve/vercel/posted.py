"""What `useChat` posts, and the little that is taken from it."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from tallyloop import Pending, UserMessage, Wait
from tallyloop.serve.attachments import File, user_message
from tallyloop.serve.decisions import Decision
from tallyloop.serve.limits import RequestLimits
from tallyloop.serve.problems import conflict
from tallyloop.serve.vercel.chunks import ClientState

_FINAL_STATES = ("output-available", "output-error", "output-denied")


class Approval(Struct, frozen=True):
    """A request for approval, with its answer once the user has given one."""

    approved: bool | None = None
    reason: str | None = None


class Part(Struct, frozen=True, rename="camel"):
    """One part of a UI message. Its `type` says which of the other fields it has."""

    type: str
    state: str | None = None
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    provider_executed: bool | None = None
    approval: Approval | None = None
    output: Any = None
    error_text: str | None = None


class UIMessage(Struct, frozen=True):
    """A message as the client holds it."""

    id: str
    role: str
    parts: list[Part] = []


class ChatRequest(Struct, frozen=True, rename="camel"):
    """The chat `id` and its `messages`, of which only the last or that of `messageId` is read."""

    id: str
    messages: list[UIMessage]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    @property
    def regenerates(self) -> bool:
        return self.trigger == "regenerate-message"

    @property
    def subject(self) -> UIMessage:
        """The message to answer, or the assistant's message to go on with."""
        if not self.regenerates:
            for message in reversed(self.messages):
                if message.id == self.message_id and message.role == "assistant":
                    return message
        return self.messages[-1]


def prompt_of(message: UIMessage, limits: RequestLimits) -> UserMessage:
    """Return the text and files of a user's message. Its other parts are ignored."""
    text = "\n\n".join(part.text for part in message.parts if part.type == "text")
    files = [
        File(part.url, part.media_type, part.filename or "")
        for part in message.parts
        if part.type == "file"
    ]
    return user_message(text, files, limits)


def decisions_in(message: UIMessage, pending: Iterable[Pending]) -> list[Decision]:
    """Return a message's answers to the calls that wait, where each is of the kind waited for."""
    parts = {part.tool_call_id: part for part in message.parts}
    decisions = []
    for call in pending:
        part = parts.get(call.id)
        if part is None:
            continue
        if call.wait is Wait.APPROVAL:
            answer = part.approval
            if part.state == "approval-responded" and answer and answer.approved is not None:
                decisions.append(Decision(call.id, answer.approved, reason=answer.reason or ""))
        elif part.state == "output-available":
            decisions.append(Decision(call.id, result=part.output))
        elif part.state == "output-error":
            decisions.append(Decision(call.id, result=part.error_text or "", error=True))
    return decisions


def client_state_of(message: UIMessage) -> ClientState:
    """Return how much of an assistant's message the client has. It affects only what is sent.

    Raises:
        Problem: The message ends in unfinished text, which a POST's stream cannot put right.
    """
    if any(part.state == "streaming" for part in message.parts):
        raise conflict(
            "This message was cut short. Call resumeStream(), or load the chat's messages again."
        )
    types = [part.type for part in message.parts]
    # A step that has nothing in it yet is the next reply's.
    steps = types[:-1].count("step-start")
    calls = [part for part in message.parts if part.tool_call_id]
    return ClientState(
        steps=steps,
        calls={call.tool_call_id for call in calls},
        asked_to_approve={call.tool_call_id for call in calls if call.approval is not None},
        asked_to_run={call.tool_call_id for call in calls if call.provider_executed is False},
        settled={
            call.tool_call_id
            for call in calls
            if call.state in _FINAL_STATES and call.provider_executed
        },
    )
