"""Decodes a reply in the Converse protocol."""

from base64 import b64decode, b64encode
from typing import Any

import msgspec
from msgspec import Struct

from tallyloop.core import codec
from tallyloop.core.draft import Draft, Kind, PartDraft
from tallyloop.core.messages import Citation
from tallyloop.models.converse.event_stream import EventStreamReader
from tallyloop.models.converse.usage import report_usage
from tallyloop.models.decoding import Decoder
from tallyloop.models.finish_reasons import failure_for, stop_for
from tallyloop.models.json_fields import Json, text_at
from tallyloop.models.target import Target

_EVENTS = {
    *(b"messageStart", b"messageStop", b"metadata"),
    *(b"contentBlockStart", b"contentBlockDelta", b"contentBlockStop"),
}

# These are Nova's own tools, each with the field of its input that says what it is asked.
_HOSTED_TOOLS = {
    "nova_grounding": ("web_search", "query"),
    "nova_code_interpreter": ("code_execution", "snippet"),
}


class _Shape(Struct, gc=False, rename="camel"):
    """The base of the protocol's objects, whose fields are named in camel case."""


class _Reasoning(_Shape):
    text: str | None = None
    signature: str | None = None
    redacted_content: str | None = None
    reasoning_text: "_Reasoning | None" = None  # Without streaming, the first two are inside this.


class _ToolUse(_Shape):
    tool_use_id: str = ""
    name: str = ""
    type: str | None = None
    input: Any = None


class _Passage(_Shape):
    text: str = ""


class _Citation(_Shape):
    title: str | None = None
    source: str | None = None
    source_content: list[_Passage] | None = None
    location: Json | None = None


class _CitedText(_Shape):
    content: list[_Passage] = []
    citations: list[_Citation] = []


class _Block(_Shape):
    """A whole content block, the start of one, or a delta. Only one of its fields is set."""

    text: str | None = None
    tool_use: _ToolUse | None = None
    tool_result: Json | list[Json] | None = None
    reasoning_content: _Reasoning | None = None
    citation: _Citation | None = None
    citations_content: _CitedText | None = None  # This is the form without streaming.


class _Message(_Shape):
    content: list[_Block] = []


class _Output(_Shape):
    message: _Message | None = None


class _Router(_Shape):
    invoked_model_id: Any = None


class _Trace(_Shape):
    prompt_router: _Router | None = None


class _Event(_Shape):
    """Any event, or an unstreamed reply. No two types of event have the same fields."""

    role: str | None = None
    content_block_index: int | None = None
    start: _Block | None = None
    delta: _Block | None = None
    output: _Output | None = None
    stop_reason: str | None = None
    usage: Json | None = None
    service_tier: Json | None = None
    trace: _Trace | None = None


class ConverseDecoder(Decoder[_Event]):
    """Reads a stream of numbered content blocks, each of which becomes one part of the reply.

    Only a tool's block has an event for its start. The uses and results of the server's own tools
    are kept as opaque parts, so that they can be sent back.
    """

    event_parser = msgspec.json.Decoder(_Event)

    def __init__(self, draft: Draft, target: Target) -> None:
        super().__init__(draft, target)
        self._part_by_index: dict[int | None, PartDraft] = {}
        self._citations_by_index: dict[int | None, list[Citation]] = {}

    def frame_reader(self) -> EventStreamReader:
        """Return a reader of AWS's binary event stream."""
        return EventStreamReader()

    def is_known_event(self, name: bytes) -> bool:
        """Say whether an event of this name is one of the protocol's."""
        return name in _EVENTS

    def handle_unstreamed(self, body: bytes) -> None:
        """Write a whole response to the draft. Raises `ValueError` if `body` is not one."""
        response = codec.loads_untrusted(body, self.event_parser)
        if response.output and response.output.message:
            for index, block in enumerate(response.output.message.content):
                self._start_block(index, block)
                self._stop_block(index)
        self._end_message(response)

    def handle_event(self, event: _Event) -> None:
        """Write one event of the stream to the draft."""
        index = event.content_block_index
        if event.delta is not None:
            self._add_delta(index, event.delta)
        elif event.start is not None:
            self._start_block(index, event.start)
        elif index is not None:
            self._stop_block(index)
        elif event.role is not None:  # Only the start of the message has a role.
            self.check_reply_not_begun()
        else:
            self._end_message(event)

    def _start_block(self, index: int | None, block: _Block) -> None:
        draft, use = self.draft, block.tool_use
        if use is not None and use.type == "server_tool_use":
            part = self._part_by_index[index] = draft.open("opaque")
            sent = {"toolUseId": use.tool_use_id, "name": use.name, "type": use.type}
            draft.attach(part, {"toolUse": sent | {"input": use.input or {}}})
        elif use is not None:
            part = self._part_by_index[index] = draft.open("call", use.name, use.tool_use_id)
            if use.input:
                draft.write(part, codec.dumps(use.input).decode())
        elif isinstance(block.tool_result, dict):
            part = self._part_by_index[index] = draft.open("opaque")
            content = msgspec.convert(block.tool_result.get("content", []), list[Json])
            draft.attach(part, {"toolResult": block.tool_result | {"content": content}})
        elif block.citations_content is not None:
            for passage in block.citations_content.content:
                self._add_delta(index, _Block(text=passage.text))
            for citation in block.citations_content.citations:
                self._add_citation(index, citation)
        else:
            self._add_delta(index, block)

    def _add_delta(self, index: int | None, delta: _Block) -> None:
        if delta.text:
            self.draft.write(self._part(index, "text"), delta.text)
        elif delta.reasoning_content is not None:
            reasoning = delta.reasoning_content.reasoning_text or delta.reasoning_content
            self._add_reasoning(self._part(index, "thinking"), reasoning)
        elif delta.tool_use is not None:
            part = self._part_by_index.get(index)
            if part is None or (part.kind != "call" and "toolUse" not in part.opaque):
                raise ValueError("it has arguments for a tool call that never began")
            self.draft.write(part, msgspec.convert(delta.tool_use.input, str | None))
        elif delta.citation is not None:
            self._add_citation(index, delta.citation)
        elif isinstance(delta.tool_result, list):
            part = self._part_by_index.get(index)
            if part is not None and "toolResult" in part.opaque:
                self.draft.reserve(len(codec.dumps(delta.tool_result)))
                part.opaque["toolResult"]["content"] += delta.tool_result

    def _part(self, index: int | None, kind: Kind) -> PartDraft:
        """Return the part for a block of text or reasoning, which its first delta opens."""
        part = self._part_by_index.get(index)
        if part is None or part.kind != kind:
            part = self._part_by_index[index] = self.draft.open(kind)
        return part

    def _add_reasoning(self, part: PartDraft, piece: _Reasoning) -> None:
        self.draft.write(part, piece.text)
        if piece.signature:
            # Under Anthropic's name for it, an export would take it for one of Anthropic's own.
            signature = part.opaque.get("reasoningSignature", "") + piece.signature
            self.draft.attach(part, {"reasoningSignature": signature})
        if piece.redacted_content:
            # Each piece is in base64 by itself, so two cannot be joined as text.
            data = b64decode(part.opaque.get("redactedContent", ""))
            data += b64decode(piece.redacted_content)
            self.draft.attach(part, {"redactedContent": b64encode(data).decode()})

    def _add_citation(self, index: int | None, raw: _Citation) -> None:
        """Keep a citation until its block stops, when it is known which text it supports."""
        url = text_at((raw.location or {}).get("web"), "url")
        if not url and raw.source and raw.source.startswith(("https://", "http://")):
            url = raw.source  # A search result's source may be an address, or any other name.
        quote = "".join(passage.text for passage in raw.source_content or ())
        citation = Citation(url, raw.title or "", quote)
        self.draft.reserve(len(codec.dumps(citation)))
        self._citations_by_index.setdefault(index, []).append(citation)

    def _stop_block(self, index: int | None) -> None:
        part = self._part_by_index.get(index)
        for citation in self._citations_by_index.pop(index, ()):
            # Claude cites within a block of text. Nova does so in a block of its own, after it.
            cited = part if part is not None and part.kind == "text" else self.draft.latest("text")
            self.draft.cite(cited, citation)
        if part is not None and "toolUse" in part.opaque and not part.tool:
            use = part.opaque["toolUse"]
            if part.fragments:
                use["input"] = part.arguments() or {}
                part.fragments.clear()
            part.tool, asked_in = _HOSTED_TOOLS.get(use["name"], ("", ""))
            part.summary = text_at(use["input"], asked_in)
            if part.tool == "web_search":
                self.draft.searches += 1

    def _end_message(self, event: _Event) -> None:
        """Take the stop reason and the metadata, which a stream sends one after the other."""
        if event.stop_reason:
            for index in list(self._citations_by_index):  # Their blocks were never stopped.
                self._stop_block(index)
            if failure := failure_for(event.stop_reason):
                self.fail_unless_explained(failure)
            self.finish(stop_for(event.stop_reason))
            self.draft.response_id = self.headers.get("x-amzn-requestid")
        if event.service_tier:
            self.draft.report_served(service_tier=event.service_tier.get("type"))
        if event.trace and event.trace.prompt_router:
            self.draft.report_served(event.trace.prompt_router.invoked_model_id)
        if event.usage is not None:
            report_usage(self.draft, event.usage)
            self.handle_done()
