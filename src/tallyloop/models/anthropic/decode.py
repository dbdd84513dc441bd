"""Decodes a reply in Anthropic's Messages protocol."""

from typing import Any

import msgspec
from msgspec import Struct

from tallyloop.core import codec
from tallyloop.core.draft import Draft, PartDraft
from tallyloop.models.anthropic import hosted
from tallyloop.models.anthropic.usage import report_usage
from tallyloop.models.decoding import Decoder
from tallyloop.models.finish_reasons import failure_for, stop_for
from tallyloop.models.json_fields import Json, text_at
from tallyloop.models.target import Target


class _Block(Struct, gc=False):
    """A content block or a delta. This has the fields of all the kinds that we read."""

    id: str | None = None
    name: str | None = None
    input: Any = None
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    data: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    citation: Any = None
    citations: Any = None
    container: Any = None


class _Message(Struct, gc=False):
    id: str | None = None
    model: Any = None
    service_tier: Any = None
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: Json | None = None
    container: Any = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    message: _Message | str | None = None
    content_block: Json | None = None
    delta: _Block | str | None = None
    usage: Json | None = None
    error: Any = None


_MESSAGE_PARSER = msgspec.json.Decoder(_Message)


class AnthropicDecoder(Decoder[_Event]):
    """Reads a stream of numbered content blocks, each of which becomes one part of the reply.

    A block of a type that we do not read, such as a call to one of the server's own tools, is kept
    whole as an opaque part, so that it can be sent back.
    """

    event_parser = msgspec.json.Decoder(_Event)

    def __init__(self, draft: Draft, target: Target) -> None:
        super().__init__(draft, target)
        self._part_by_index: dict[int | None, PartDraft] = {}
        self._calls_opened_with_input: set[PartDraft] = set()

    def is_known_event(self, name: bytes) -> bool:
        """Say whether an event of this name is about the message or one of its blocks."""
        return name == b"" or name.startswith((b"message", b"content_block"))

    def handle_unstreamed(self, body: bytes) -> None:
        """Write a whole message to the draft. Raises `ValueError` if `body` is not one."""
        message = codec.loads_untrusted(body, _MESSAGE_PARSER)
        if message.error:
            self.report_error(message.error)
        self._begin_message(message)
        self._finish(message.stop_reason)
        report_usage(self.draft, message.usage)

    def handle_event(self, event: _Event) -> None:
        """Write one event of the stream to the draft."""
        delta = event.delta if isinstance(event.delta, _Block) else _Block()
        if event.type == "content_block_delta":
            self._add_delta(event.index, delta)
        elif event.type == "content_block_start" and event.content_block:
            self._part_by_index[event.index] = self._open_block(event.content_block)
        elif event.type == "content_block_stop" and event.index in self._part_by_index:
            part = self._part_by_index[event.index]
            if part.kind == "opaque" and part.fragments:  # This calls one of the server's tools.
                part.opaque["input"] = part.arguments() or {}
                part.tool, part.summary = hosted.use_in(part.opaque)
        elif event.type == "message_start" and isinstance(event.message, _Message):
            self.check_reply_not_begun()
            self._begin_message(event.message)
            report_usage(self.draft, event.message.usage)
        elif event.type == "message_delta":
            self._keep_container(delta.container)
            self._finish(delta.stop_reason)
            report_usage(self.draft, event.usage)
        elif event.type == "message_stop":
            self.handle_done()
        elif event.type == "error" or event.error:
            self.report_error(event.error or event.message)

    def _begin_message(self, message: _Message) -> None:
        self.draft.response_id = message.id
        self.draft.report_served(message.model, message.service_tier)
        for block in message.content or ():
            self._open_block(block)
        self._keep_container(message.container)

    def _keep_container(self, container: object) -> None:
        if container_id := text_at(container, "id"):
            self.draft.opaque["container"] = container_id

    def _open_block(self, raw: Json) -> PartDraft:
        draft = self.draft
        block_type = raw.get("type")
        if block_type not in ("text", "thinking", "redacted_thinking", "tool_use"):
            part = draft.open("opaque")
            draft.attach(part, raw)
            part.tool, part.summary = hosted.use_in(raw)
            if hosted.search_results_in(raw) is not None:
                draft.searches += 1  # The usage has the count too, but a stream may be cut first.
            return part
        block = msgspec.convert(raw, _Block)
        if block_type == "tool_use":
            part = draft.open("call", block.name or "", block.id or "")
            if block.input:
                draft.write(part, codec.dumps(block.input).decode())
                self._calls_opened_with_input.add(part)
            return part
        part = draft.open("text" if block_type == "text" else "thinking")
        if block.data:
            draft.attach(part, {"data": block.data})
        if isinstance(block.citations, list):
            for citation in block.citations:
                self._cite(part, citation)
        self._extend(part, block)
        return part

    def _add_delta(self, index: int | None, delta: _Block) -> None:
        part = self._part_by_index.get(index)
        if part is None:  # The server has left out the start of this block.
            if not delta.text and not delta.thinking:
                return
            part = self.draft.open("text" if delta.text else "thinking")
            self._part_by_index[index] = part
        self._extend(part, delta)

    def _extend(self, part: PartDraft, piece: _Block) -> None:
        if piece.partial_json and part in self._calls_opened_with_input:
            # The arguments that are streamed replace those that the block began with.
            self._calls_opened_with_input.remove(part)
            part.fragments.clear()
        self.draft.write(part, piece.text or piece.thinking or piece.partial_json)
        if piece.signature:
            self.draft.attach(part, {"signature": piece.signature})
        if piece.citation:
            self._cite(part, piece.citation)

    def _cite(self, part: PartDraft, raw: object) -> None:
        if part.kind != "text" or not isinstance(raw, dict):
            return
        self.draft.cite(part, hosted.citation_of(raw))
        # Other citations name a document by its place in the request, which may change.
        if raw.get("type") == "web_search_result_location":
            self.draft.reserve(len(codec.dumps(raw)))
            part.opaque.setdefault("citations", []).append(raw)

    def _finish(self, reason: str | None) -> None:
        if not reason:
            return
        if failure := failure_for(reason):
            self.fail_unless_explained(failure)
        self.finish(stop_for(reason))
        if reason == "pause_turn":
            self.draft.opaque["resume"] = True
