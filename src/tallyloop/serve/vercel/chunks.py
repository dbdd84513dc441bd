"""`Translator`: from the events of one run to the chunks of one assistant message, with no I/O.

Three behaviours of the client shape it. It runs any call that is not marked `providerExecuted`. Its
helpers for `sendAutomaticallyWhen` post again once every call in the last step is answered. And it
finds a call for new input only in the last step, but for an output in any.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from tallyloop import Stop, ToolStatus, Wait, feed
from tallyloop.serve.drafts import SentText
from tallyloop.serve.vercel import values

Chunk: TypeAlias = dict[str, Any]
Drafts: TypeAlias = Literal["mark", "reset", "hide"]

_DISCARDED = {"tallyloop": {"discarded": True}}
_FINISH_REASONS: dict[Stop | None, str] = {
    Stop.END_TURN: "stop",
    Stop.MAX_TOKENS: "length",
    Stop.REFUSAL: "content-filter",
    Stop.PAUSED: "tool-calls",
}
_NEVER_FINISHED = "The run ended before this call did."


@dataclass
class ClientState:
    """What a client already has of the message, which it would double if it were sent again.

    Attributes:
        steps: How many steps it has.
        calls: The ids of the calls that it has.
        asked_to_approve: Those that it has been asked to approve.
        asked_to_run: Those that it has been asked to run.
        settled: Those whose stored result it has.
    """

    steps: int = 0
    calls: set[str] = field(default_factory=set)
    asked_to_approve: set[str] = field(default_factory=set)
    asked_to_run: set[str] = field(default_factory=set)
    settled: set[str] = field(default_factory=set)


class _TextPart:
    """The part that streams the text, or the reasoning, of one reply after another."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.delta_type = f"{kind}-delta"
        self.sent = SentText()
        # The id of the part that is open, if one is.
        self.id = ""


class Translator:
    """Turns a run's events, from its input on, into chunks. Call `start`, `add` and then `end`.

    Args:
        message_id: The message's id, which is its submission's.
        drafts: What becomes of text that was sent as it was written, and then comes to nothing.
            "reset" takes it back, which the SDK can do only from version 7. "mark" ends its part
            with metadata that says so. With "hide", only whole replies are sent.
        client: What the client has, if it is going on with this message. It is kept up to date.
    """

    def __init__(
        self, message_id: str, *, drafts: Drafts = "hide", client: ClientState | None = None
    ) -> None:
        self._message_id = message_id
        self._drafts = drafts
        self._sends_deltas = drafts != "hide"
        self._client = client or ClientState()
        self._chunks: list[Chunk] = []
        self._text = _TextPart("text")
        self._reasoning = _TextPart("reasoning")
        self._step = 0
        self._step_is_draft = False
        # For each call that has been shown and has no result, the step that it is in.
        self._open_calls: dict[str, int] = {}
        self._ending: values.Ending | None = None

    @property
    def has_stopped(self) -> bool:
        """Whether the events so far leave the run ended or paused."""
        return self._ending is not None

    def start(self) -> list[Chunk]:
        """Return the first chunks."""
        metadata = {"status": "running", "pending": []}
        return [{"type": "start", "messageId": self._message_id, "messageMetadata": metadata}]

    def add(self, events: Iterable[feed.Event]) -> list[Chunk]:
        """Return the chunks for the next events."""
        for event in events:
            if type(event) is feed.TextDelta:
                if self._sends_deltas and not event.subagent:
                    self._write(self._text, self._text.sent.add(event.text))
            elif event.subagent:
                self._add_from_subagent(event)
            else:
                self._add(event)
        return self._take()

    def end(self) -> list[Chunk]:
        """Return the last chunks, which ask for any decisions and say how the run stands."""
        ending = self._ending
        if ending is None:
            raise RuntimeError(f"The events of run {self._message_id} ended before it had stopped.")
        if isinstance(ending, feed.RunStopped) and ending.status == "paused":
            for call in ending.pending:
                self._ask(call)
        else:
            for call_id in self._open_calls:
                self._send_result(call_id, "tool-output-error", errorText=_NEVER_FINISHED)
            if ending.status != "finished":
                # Only some readers saw a draft, whose step remains. Give them all the same parts.
                self._open_draft_step()
        self._close_step()
        self._chunks += _last_chunks(ending)
        return self._take()

    def _take(self) -> list[Chunk]:
        chunks, self._chunks = self._chunks, []
        return chunks

    def _add(self, event: feed.Event) -> None:
        match event:
            case feed.ThinkingDelta() if self._sends_deltas:
                self._write(self._reasoning, self._reasoning.sent.add(event.text))
            case feed.DraftStarted() | feed.DraftDiscarded():
                self._discard_draft()
            case feed.Reply():
                self._add_reply(event)
            case feed.ToolStarted():
                self._show(event.call)
            case feed.Decided():
                self._add_decision(event)
            case feed.ToolFinished():
                self._show(event.call)
                self._add_result(event)
            case feed.Input(steers=True) if self._step >= self._client.steps:
                data = {"parts": values.parts_of(event)}
                self._chunks.append({"type": "data-steering", "id": event.message_id, "data": data})
            case feed.RunStarted():
                self._ending = None
            case feed.RunStopped():
                self._discard_draft()
                self._show_waiting(event.pending)
                self._ending = event
            case feed.SubmissionEnded() if event.run == self._message_id:
                self._discard_draft()
                self._ending = event

    def _add_from_subagent(self, event: feed.Event) -> None:
        """Of a sub-agent's work, the client sees only the calls that it was asked about."""
        if isinstance(event, feed.ToolFinished) and event.call.id in self._open_calls:
            self._add_result(event)

    # Steps

    def _open_step(self) -> None:
        self._close_step()
        self._step += 1
        if self._step > self._client.steps:
            self._chunks.append({"type": "start-step"})

    def _open_draft_step(self) -> None:
        if not self._step_is_draft:
            self._open_step()
            self._step_is_draft = True

    def _close_step(self) -> None:
        if self._step > self._client.steps:
            self._chunks.append({"type": "finish-step"})

    # Text and reasoning

    def _write(self, part: _TextPart, text: str) -> None:
        if not text:
            return
        if not part.id:
            self._open_draft_step()
            if self._step <= self._client.steps:
                return
            part.id = f"{part.kind}-{self._step}"
            self._chunks.append({"type": f"{part.kind}-start", "id": part.id})
        self._chunks.append({"type": part.delta_type, "id": part.id, "delta": text})

    def _discard_draft(self) -> None:
        self._text.sent.discard()
        self._reasoning.sent.discard()
        self._retract()

    def _retract(self) -> None:
        begun = [part for part in (self._reasoning, self._text) if part.id]
        if begun and self._drafts == "reset":
            self._chunks.append({"type": "reset-step"})
        for part in begun:
            if self._drafts == "mark":
                end = {"type": f"{part.kind}-end", "id": part.id, "providerMetadata": _DISCARDED}
                self._chunks.append(end)
            part.id = ""

    def _add_reply(self, reply: feed.Reply) -> None:
        reasoning = self._reasoning.sent.finish(reply.thinking)
        text = self._text.sent.finish(reply.text)
        if reasoning.retract or text.retract:
            self._retract()
            rests = (reply.thinking, reply.text)
        else:
            rests = (reasoning.text, text.text)
        for part, rest in zip((self._reasoning, self._text), rests, strict=True):
            self._write(part, rest)
            if part.id:
                self._chunks.append({"type": f"{part.kind}-end", "id": part.id})
                part.id = ""
        if reply.text and self._step > self._client.steps:
            self._chunks += values.sources_of(reply)
        if reply.tool_calls:
            self._open_draft_step()
        if reply.thinking or reply.text or reply.tool_calls:
            self._step_is_draft = False

    # Tool calls

    def _show(self, call: feed.Call) -> None:
        """Give a call its part, once it starts, waits or ends.

        If it had one sooner, the client would wait for its result before it posted any decision.
        """
        self._open_calls.setdefault(call.id, self._step)
        if call.id not in self._client.calls:
            self._client.calls.add(call.id)
            self._send_input(call)

    def _show_waiting(self, pending: tuple[feed.WaitingCall, ...]) -> None:
        waiting = {call.id for call in pending}
        is_blocked = any(
            step == self._step and call_id not in waiting
            for call_id, step in self._open_calls.items()
        )
        # The call that runs a sub-agent has no result yet, so what waits needs a step of its own.
        if is_blocked and not waiting <= self._open_calls.keys():
            self._open_step()
        for call in pending:
            self._show(call)

    def _ask(self, call: feed.WaitingCall) -> None:
        if call.wait is Wait.APPROVAL:
            self._ask_to_approve(call.id)
        elif call.wait is Wait.RESULT and call.id not in self._client.asked_to_run:
            self._send_input(call, runs_on_server=False)

    def _ask_to_approve(self, call_id: str) -> None:
        if call_id not in self._client.asked_to_approve:
            self._client.asked_to_approve.add(call_id)
            self._send_about(call_id, "tool-approval-request", approvalId=call_id)

    def _add_decision(self, decided: feed.Decided) -> None:
        call = decided.call
        if decided.verdict == "approved" and call.id in self._open_calls:
            self._ask_to_approve(call.id)
            if self._open_calls[call.id] == self._step:
                self._send_input(call)

    def _add_result(self, result: feed.ToolFinished) -> None:
        call_id = result.call.id
        del self._open_calls[call_id]
        if result.status is ToolStatus.DENIED:
            # A denied part must have an approval.
            self._ask_to_approve(call_id)
            self._send_about(call_id, "tool-output-denied")
        elif result.status is ToolStatus.OK:
            output = values.output_of(result.text)
            self._send_result(call_id, "tool-output-available", output=output)
        else:
            self._send_result(call_id, "tool-output-error", errorText=result.text)
        if call_id not in self._client.settled:
            self._chunks += map(values.file_of, result.attachments)

    def _send_input(self, call: feed.Call, *, runs_on_server: bool = True) -> None:
        if self._step >= self._client.steps:
            self._send_about(
                call.id,
                "tool-input-available",
                toolName=call.name,
                input=values.input_of(call),
                providerExecuted=runs_on_server,
            )

    def _send_result(self, call_id: str, kind: str, **fields: object) -> None:
        # Marking even the client's own result as the server's stops it being posted again.
        self._send_about(call_id, kind, providerExecuted=True, **fields)

    def _send_about(self, call_id: str, kind: str, **fields: object) -> None:
        if call_id not in self._client.settled:
            self._chunks.append({"type": kind, "toolCallId": call_id, **fields})


def _last_chunks(ending: values.Ending) -> list[Chunk]:
    metadata = values.metadata_of(ending)
    if ending.status in ("finished", "paused"):
        reason = _FINISH_REASONS.get(metadata["stop"], "other")
        return [{"type": "finish", "finishReason": reason, "messageMetadata": metadata}]
    # The client reads nothing after an error, so the metadata goes first.
    last = {"type": "abort"} if ending.status == "cancelled" else error_chunk(ending.error)
    return [{"type": "message-metadata", "messageMetadata": metadata}, last]


def error_chunk(message: str) -> Chunk:
    """Return the chunk that puts the client in its error state."""
    return {"type": "error", "errorText": message}
