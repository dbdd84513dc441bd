"""`Translator`: turns the events of a session's feed into those of one AG-UI stream."""

from collections.abc import Iterable
from dataclasses import dataclass

from tallyloop import Wait, feed
from tallyloop.serve.ag_ui import snapshots
from tallyloop.serve.ag_ui.conversation import Conversation
from tallyloop.serve.ag_ui.endings import ending
from tallyloop.serve.ag_ui.messages import Json, Message, attributed
from tallyloop.serve.ag_ui.run_input import RunInput
from tallyloop.serve.ag_ui.streamed_reply import StreamedReply
from tallyloop.serve.ag_ui.subagents import Subagents

PROTOCOL_VERSION = "1.0"


@dataclass(frozen=True)
class Accepted:
    """What has been stored of a request.

    Attributes:
        message: The user's message, if that was not in the conversation yet.
        answers: The id of each call that was answered, and what it waited for.
    """

    message: Message | None = None
    answers: frozenset[tuple[str, Wait]] = frozenset()

    def precedes(self, stop: feed.RunStopped | feed.SubmissionEnded) -> bool:
        """Return whether the answers were all stored by the time of a stop.

        A run can pause again after each answer, while the request's next is being stored.
        """
        waiting = stop.pending if isinstance(stop, feed.RunStopped) else ()
        return self.answers.isdisjoint((call.id, call.wait) for call in waiting)


class Translator:
    """Keeps one client's messages equal to the stored ones. It does no I/O.

    Its methods return the events to send. It streams whatever a client can append, and sends a
    snapshot for any other change.

    Args:
        body: The request, whose messages are those that the client holds.
        accepted: What has been stored of it.
        conversation: The stored conversation, which the events to be translated follow.
        run: The id of the submission whose stop ends the stream, if there is one.

    Attributes:
        conversation: The conversation, with all the events that have been translated.
        is_over: Whether the stream's last event has been returned.
    """

    def __init__(
        self, body: RunInput, accepted: Accepted, conversation: Conversation, run: str | None
    ) -> None:
        self.conversation = conversation
        self.is_over = False
        self._body = body
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._run = run
        self._submitted = accepted.message
        self._accepted = accepted
        self._drafts: dict[str, StreamedReply] = {}
        self._subagents = Subagents()
        # The id and role of each message that the client has, apart from the open drafts.
        self._client_messages = {message.id: message.role for message in body.messages}

    def start(self) -> list[Json]:
        """Open the stream, with a snapshot if nothing was new or the client's history differs."""
        events = [{"type": "RUN_STARTED", **self._ids, "protocolVersion": PROTOCOL_VERSION}]
        posted, stored = self._body.messages, self._wanted()
        is_same = len(posted) == len(stored) and all(
            theirs.equals(ours.as_json()) for theirs, ours in zip(posted, stored, strict=True)
        )
        if not is_same or not (self._submitted or self._accepted.answers):
            events += self._snapshot()
        return events

    def replace(self, conversation: Conversation) -> list[Json]:
        """Go on from a conversation that has been read again."""
        events = [event for owner in list(self._drafts) for event in self._drop_draft(owner)]
        self.conversation = conversation
        return events + self._snapshot()

    def translate(self, batch: Iterable[feed.Event]) -> list[Json]:
        """Translate some events, up to the one that ends the stream."""
        events: list[Json] = []
        for event in batch:
            if event.subagent:
                events += self._subagents.start(event.subagent, self.conversation)
            events += self._translate(event)
            if self.is_over:
                break
        return events

    def finish(self) -> list[Json]:
        """End the stream as the run has stopped, with the client holding the stored messages."""
        self.is_over = True
        self._submitted = None
        events = [event for owner in list(self._drafts) for event in self._drop_draft(owner)]
        events += self._subagents.close_all(self.conversation.waiting.values())
        if list(self._client_messages) != list(self.conversation.messages):
            events += self._snapshot()
        return [*events, ending(self.conversation, self._run, self._ids)]

    def _translate(self, event: feed.Event) -> list[Json]:
        match event:
            case feed.TextDelta():
                return self._draft(event).add_text(event.text)
            case feed.ThinkingDelta():
                return self._draft(event).add_reasoning(event.text)
            case feed.DraftStarted() | feed.DraftDiscarded():
                return self._retract(event.subagent)
            case feed.Reply():
                return self._reply(event)
            case feed.ToolFinished():
                return self._result(event)
            case feed.Input():
                return self._input(event)
            case feed.RunStopped() | feed.SubmissionEnded():
                return self._stop(event)
            case feed.ToolProgress():
                value = {"message": event.message, "done": event.done, "total": event.total}
                return [_custom(event, "tool_progress", {"toolCallId": event.call, **value})]
            case feed.HandedOff():
                return [_custom(event, "handed_off", {"agent": event.agent})]
            case _:
                self.conversation.add(event)
                return []

    def _draft(self, event: feed.Event) -> StreamedReply:
        owner = event.subagent
        if owner not in self._drafts:
            self._drafts[owner] = StreamedReply(self.conversation.next_reply_id(event.run), owner)
        return self._drafts[owner]

    def _reply(self, reply: feed.Reply) -> list[Json]:
        events: list[Json] = []
        # If what was streamed is not the reply's beginning, a new draft sends the reply whole.
        while (rest := self._draft(reply).finish(reply)) is None:
            events += self._retract(reply.subagent)
        del self._drafts[reply.subagent]
        self._note_sent(self.conversation.add(reply))
        return events + rest

    def _result(self, result: feed.ToolFinished) -> list[Json]:
        events = self._retract(result.call.id) + self._subagents.finish(result)
        for message in self._note_sent(self.conversation.add(result)):
            plain = message.as_json(with_files=message.file_bytes <= snapshots.MAX_FILE_BYTES)
            events.append({"type": "TOOL_CALL_RESULT", "messageId": plain.pop("id"), **plain})
        return events

    def _input(self, event: feed.Input) -> list[Json]:
        for message in self.conversation.add(event):
            if event.submission == self._run:
                self._run = event.run or self._run  # It differs if the input steers another run.
            is_unchanged = message == self._submitted
            if not is_unchanged or next(reversed(self._client_messages), None) != message.id:
                return self._snapshot()
        return []

    def _stop(self, stop: feed.RunStopped | feed.SubmissionEnded) -> list[Json]:
        self.conversation.add(stop)
        if stop.run == self._run and not stop.subagent and self._accepted.precedes(stop):
            return self.finish()
        if isinstance(stop, feed.RunStopped):
            return self._retract(stop.subagent)
        return []

    def _retract(self, owner: str) -> list[Json]:
        """Take back what the client has of the open draft of a sub-agent, or with "" the agent."""
        events = self._drop_draft(owner)
        return events + self._snapshot() if events else []

    def _drop_draft(self, owner: str) -> list[Json]:
        """End a draft. Its messages stay with the client until the next snapshot."""
        draft = self._drafts.pop(owner, None)
        if draft is None:
            return []
        self._note_sent(draft.messages)
        return draft.close()

    def _note_sent(self, messages: list[Message]) -> list[Message]:
        self._client_messages.update((message.id, message.role) for message in messages)
        return messages

    def _wanted(self) -> list[Message]:
        """Return all that the client should have, apart from the open drafts."""
        messages = list(self.conversation.messages.values())
        if self._submitted and self._submitted.id not in self.conversation.messages:
            messages.append(self._submitted)
        return messages

    def _snapshot(self) -> list[Json]:
        wanted = self._wanted()
        drafted = [message for draft in self._drafts.values() for message in draft.messages]
        self._note_sent(drafted)
        events = snapshots.replacing(self._client_messages, wanted + drafted)
        self._client_messages = {message.id: message.role for message in wanted}
        return events


def _custom(event: feed.Event, name: str, value: Json) -> Json:
    custom = {"type": "CUSTOM", "name": f"tallyloop.{name}", "value": value}
    return attributed(custom, event.subagent)
