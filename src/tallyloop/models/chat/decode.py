"""Decodes a Chat Completions reply, as OpenAI or any of the servers that imitate it sends one."""

from typing import Any

import msgspec
from msgspec import Struct

from tallyloop.core import codec
from tallyloop.core.draft import Draft
from tallyloop.core.messages import Stop
from tallyloop.models.billing.stated_cost import report_stated_cost
from tallyloop.models.chat.calls import CallAssembler, CallDelta, FunctionDelta
from tallyloop.models.chat.usage import report_usage
from tallyloop.models.decoding import Decoder
from tallyloop.models.finish_reasons import failure_for, stop_for
from tallyloop.models.json_fields import Json
from tallyloop.models.responses.hosted import citation_of
from tallyloop.models.target import Target


class _ContentPart(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_ContentPart] | None" = None


class _Delta(Struct, gc=False):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_text: Any = None
    thinking: Any = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[CallDelta] | None = None
    function_call: FunctionDelta | None = None
    annotations: Any = None


class _Choice(Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    native_finish_reason: Any = None
    usage: Any = None  # Moonshot puts it here.
    error: Any = None


class _Chunk(Struct, gc=False):
    id: str | int | None = None
    model: Any = None
    service_tier: Any = None
    choices: list[_Choice] | None = None
    usage: Json | None = None
    x_groq: Json | None = None
    cost: Any = None  # Venice states it here, and others in `usage`.
    # These are for errors. An error may be nested in `error`, or may be the chunk itself.
    object: Any = None
    type: Any = None
    message: Any = None
    code: Any = None
    param: Any = None
    error: Any = None
    base_resp: Json | None = None  # MiniMax gives a status here, which is 0 unless it is an error.


# These types of reasoning detail are streamed in pieces. Each has its text in the field named here.
_DETAIL_TEXT_FIELDS = {"reasoning.text": "text", "reasoning.summary": "summary"}


class ChatDecoder(Decoder[_Chunk]):
    """Reads a stream of chunks that ends in `[DONE]`. Only a chunk's first choice is read."""

    event_parser = msgspec.json.Decoder(_Chunk)
    notes_reasoning_field = True

    def __init__(self, draft: Draft, target: Target) -> None:
        super().__init__(draft, target)
        self._saw_choice = False
        self._saw_refusal = False
        self._calls = CallAssembler(draft)

    def handle_done(self) -> None:
        """End the stream. This is also the finish signal, since some servers give no other."""
        self.ended = True
        if self._saw_choice:
            self._finish(Stop.END_TURN)

    def handle_unstreamed(self, body: bytes) -> None:
        """Treat a whole completion as one chunk. Raises `ValueError` if `body` is not one."""
        chunk = codec.loads_untrusted(body, self.event_parser)
        for choice in chunk.choices or ():
            if choice.message:
                choice.delta = choice.message
                choice.finish_reason = choice.finish_reason or "stop"
                for position, call in enumerate(choice.message.tool_calls or ()):
                    call.index = position
        self.handle_event(chunk)

    def handle_event(self, chunk: _Chunk) -> None:
        """Write one chunk to the draft. If it reports an error, its usage is still taken first."""
        draft = self.draft
        if chunk.id and not draft.response_id:
            draft.response_id = str(chunk.id)
        if chunk.model != draft.served_model or chunk.service_tier != draft.service_tier:
            draft.report_served(chunk.model, chunk.service_tier)
        usage: object = chunk.usage
        error = chunk.error
        if not error and "error" in (chunk.object, chunk.type):
            error = {"message": chunk.message, "type": chunk.type, "code": chunk.code}
            error["param"] = chunk.param
        elif chunk.base_resp and chunk.base_resp.get("status_code"):
            error = error or chunk.base_resp
        for choice in chunk.choices or ():
            if choice.index:
                continue
            self._saw_choice = True
            usage = usage or choice.usage
            if choice.delta is not None:
                self._add_delta(choice.delta)
            elif choice.message is not None and not draft.parts:
                # Some servers repeat the reply so far in `message`, and a few send only that.
                self._add_delta(choice.message)
            if error:
                continue
            if choice.error:
                error = choice.error
            elif choice.finish_reason:
                self._read_finish_reason(choice.finish_reason, choice.native_finish_reason)
        if not usage and chunk.x_groq:
            usage = chunk.x_groq.get("usage")
        if usage and isinstance(usage, dict):
            report_usage(draft, usage)
        if chunk.cost:
            report_stated_cost(draft, {"cost": chunk.cost})
        if error:
            self.report_error(error)

    def _read_finish_reason(self, reason: str, native_reason: object) -> None:
        """Finish the reply, or fail it, as its finish reason says.

        A gateway may say that all went well where the model behind it gave another reason.
        """
        stop, failure = stop_for(reason), failure_for(reason)
        if isinstance(native_reason, str):
            failure = failure_for(native_reason) or failure
            native_stop = stop_for(native_reason)
            if native_stop is Stop.REFUSAL or (native_stop is Stop.MAX_TOKENS and not failure):
                stop, failure = native_stop, None
        if failure is not None:
            self.fail_unless_explained(failure)
        else:
            self._finish(stop)

    def _finish(self, stop: Stop | None) -> None:
        if self._saw_refusal and stop is Stop.END_TURN:
            stop = Stop.REFUSAL
        self.finish(stop)

    def _add_delta(self, delta: _Delta) -> None:
        draft = self.draft
        # Some servers send the same reasoning under two names, so only the first is read.
        if delta.reasoning_content:
            self._add_reasoning(delta.reasoning_content, "reasoning_content")
        elif delta.reasoning:
            self._add_reasoning(delta.reasoning, "reasoning")
        elif delta.reasoning_text:
            self._add_reasoning(delta.reasoning_text, "reasoning_text")
        elif delta.thinking:
            self._add_reasoning(delta.thinking, "thinking")
        for detail in delta.reasoning_details or ():
            self._add_reasoning_detail(detail)
        if isinstance(delta.content, list):
            self._add_content_parts(delta.content)
        elif delta.content:
            draft.add_text(delta.content)
        if delta.refusal:
            self._saw_refusal = True
            draft.add_text(delta.refusal)
        if isinstance(delta.annotations, list):
            self._add_annotations(delta.annotations)
        for call in delta.tool_calls or ():
            self._calls.add(call)
        if delta.function_call:  # This is the protocol's older form of a tool call.
            self._calls.add(CallDelta(function=delta.function_call))

    def _add_annotations(self, annotations: list[object]) -> None:
        """Add citations. Each has the form of one in Responses, nested under `url_citation`."""
        for annotation in annotations:
            fields = annotation.get("url_citation") if isinstance(annotation, dict) else None
            if not isinstance(fields, dict):
                continue
            if citation := citation_of({**fields, "type": "url_citation"}, 0):
                self.draft.cite(self.draft.latest("text"), citation)

    def _add_reasoning(self, text: object, field: str) -> None:
        """Add reasoning and note its field, since a server wants it back under the same name."""
        if not isinstance(text, str):
            return
        part = self.draft.latest("thinking")
        self.draft.write(part, text)
        part.opaque["field"] = field
        if field == "reasoning_content":
            part.opaque["replay"] = True

    def _add_reasoning_detail(self, detail: Json) -> None:
        """Add to a signed block, which OpenRouter streams in pieces and needs back whole."""
        part = self.draft.latest("thinking")
        self.draft.reserve(len(codec.dumps(detail)))
        details = part.opaque.setdefault("details", [])
        text_field = _DETAIL_TEXT_FIELDS.get(str(detail.get("type")))
        if text_field and "field" not in part.opaque:  # No other field has the readable text.
            self.draft.write(part, str(detail.get(text_field) or ""))
        last = details[-1] if details else {}
        continues_last = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if text_field is None or not continues_last:
            details.append(detail)
            return
        # The text is taken out while it grows, which lets Python extend it without a copy.
        text = str(last.pop(text_field, None) or "")
        text += str(detail.get(text_field) or "")
        last.update({key: value for key, value in detail.items() if value})
        last[text_field] = text

    def _add_content_parts(self, parts: list[_ContentPart]) -> None:
        for part in parts:
            thinking = part.thinking
            if isinstance(thinking, list):
                thinking = "".join(inner.text or "" for inner in thinking)
            if thinking:
                self._add_reasoning(thinking, "content")
            if part.text:
                self.draft.add_text(part.text)
