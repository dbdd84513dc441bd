"""Reads and writes the messages of Anthropic's Messages API.

There, the results of a reply's calls are blocks of one message from the user. Here each is a
message of its own, and keeps that user message with only its own block in it.
"""

from collections.abc import Iterable
from itertools import takewhile

from tallyloop.convert.fields import (
    document_in,
    image_in,
    optional_string,
    require,
    require_content,
    text_document,
    text_of,
    tool_name,
)
from tallyloop.convert.originals import original_of
from tallyloop.convert.reading import TEXT_PARTS, Reader
from tallyloop.convert.writing import Writer
from tallyloop.core.detach import detached
from tallyloop.core.documents import name_of
from tallyloop.core.errors import InputError
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Image,
    Message,
    Part,
    Stop,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.text import quoted
from tallyloop.loop.ids import new_id
from tallyloop.models.encoding import NO_INPUT, NO_REPLY, as_user_message, base64_of, wire_name
from tallyloop.models.json_fields import Json

_RESULT_BLOCKS = ("text", "image", "document", "search_result", "tool_reference", "browser_state")


def from_anthropic(messages: Iterable[object], system: object = None) -> list[Message]:
    """Return messages of Anthropic's API as a history, for `Session.add`.

    Args:
        messages: Dicts, which may have the SDK's own blocks in them. They are not changed.
        system: The request's system prompt, as a string or text blocks. It becomes the first
            message.

    Raises:
        InputError: A message cannot be read. The error gives its number, counted from 1.
    """
    return AnthropicReader().read(messages, system)


def to_anthropic(messages: Iterable[Message]) -> list[Json]:
    """Return a history, such as `session.history`, as messages of Anthropic's API.

    A system message becomes a user's, between `<system>` tags. `to_anthropic_request` gives those
    at the start as the system prompt instead. A tool call that is still open gets a result which
    says that it has none.

    Raises:
        InputError: An item is not a message, or a tool result lacks its call.
    """
    return _AnthropicWriter().write(messages)


def to_anthropic_request(messages: Iterable[Message]) -> Json:
    """Do `to_anthropic`, and return `messages` and any `system`, as a request has them.

    Example:
        client.messages.create(model=name, max_tokens=1024, **to_anthropic_request(history))
    """
    history = list(messages)
    leading = list(takewhile(_belongs_in_system_prompt, history))
    request: Json = {}
    if len(leading) == 1:
        request["system"] = _system_prompt(leading[0]) or leading[0].text
    elif leading:
        request["system"] = []
        for message in leading:
            request["system"] += _system_prompt(message) or _blocks(SystemMessage(message.text))
    request["messages"] = to_anthropic(history[len(leading) :])
    return request


def _belongs_in_system_prompt(message: Message) -> bool:
    """Say whether it is a system message, other than one imported from among the messages."""
    return isinstance(message, SystemMessage) and original_of(message, "anthropic") is None


def _system_prompt(message: Message) -> list[Json] | None:
    """Return the blocks of the system prompt that a message was read from, if it was."""
    original = original_of(message, "anthropic-system")
    return None if original is None else original["system"]


class AnthropicReader(Reader):
    """Reads one conversation of Anthropic's messages."""

    format = "anthropic"
    fields = ("role", "content")
    foreign_parts = ("image_url",)
    plain_roles = ("user", "assistant")

    def read_message(self, role: str, item: Json) -> None:
        for field in ("tool_calls", "function_call", "tool_call_id"):
            if item.get(field):
                raise self.other_format(f"the field {field!r}")
        if role not in ("user", "assistant", "system"):
            raise InputError(f"Its role is {quoted(item['role'])}. Use user, assistant or system.")
        require_content(item)
        blocks = self.parts_in(item["content"])
        types = {block["type"] for block in blocks}
        if "tool_use" in types and role != "assistant":
            raise InputError("It has a tool_use block, so its role must be 'assistant'.")
        if "tool_result" in types and role != "user":
            raise InputError("It has a tool_result block, so its role must be 'user'.")
        if role == "assistant":
            self.add(self._reply(blocks, item), item)
        elif "tool_result" in types:
            self._read_results(blocks, item)
        else:
            self.add(self.read_input(role, item), item)

    def read_part(self, part: Json) -> Text | File | None:
        if part["type"] not in ("image", "document"):
            return None
        source = require(part.get("source"), dict, f"The source of its {part['type']}")
        match part["type"], source.get("type"):
            case "image", "base64":
                return image_in(require(source.get("data"), str, "The data of an image"))
            case "image", "url":
                return self.image_at(require(source.get("url"), str, "The URL of an image"))
            case "document", "base64":
                data = require(source.get("data"), str, "The data of a document")
                document = document_in(data, optional_string(part, "title"))
                return document if document and document.is_pdf else None
            case "document", "text":
                return text_document(text_of(source, "data"), optional_string(part, "title"))
        return None

    def _read_results(self, blocks: list[Json], item: Json) -> None:
        """Read a user's message that has tool results, and perhaps the user's own words too."""
        results = [block for block in blocks if block["type"] == "tool_result"]
        others = [block for block in blocks if block["type"] != "tool_result"]
        if blocks[: len(results)] != results:
            self.warn("Its tool results were moved to its start, where the API needs them.")
        piece = item  # Only the first piece keeps any further fields of the message.
        for block in results:
            self.add_result(
                self.read_result(block.get("content"), _RESULT_BLOCKS),
                {**piece, "content": [block]},
                call_id=optional_string(block, "tool_use_id"),
                is_error=require(block.get("is_error") or False, bool, "Its is_error"),
                continues=piece is not item,
            )
            piece = {"role": "user"}
        if others:
            message = UserMessage(self.read_content(others))
            self.add(message, {**piece, "content": others}, continues=True)

    def _reply(self, blocks: list[Json], item: Json) -> AssistantMessage:
        parts: list[Part] = []
        stop = Stop.REFUSAL if item.get("stop_reason") == "refusal" else Stop.END_TURN
        for block in blocks:
            if block["type"] in TEXT_PARTS:
                parts.append(text_of(block))
            elif block["type"] == "thinking":
                parts.append(Thinking(text_of(block, "thinking").text))
            elif block["type"] == "redacted_thinking":
                parts.append(Thinking(""))
            elif block["type"] == "tool_use":
                arguments = require(block.get("input"), dict, "The input of a tool_use block")
                call_id = optional_string(block, "id")
                parts.append(ToolCall(tool_name(block), arguments, new_id(), call_id))
                stop = Stop.TOOL_USE
            else:
                self.warn_of_unsent(block)
        return AssistantMessage(parts, stop)


class _AnthropicWriter(Writer):
    format = "anthropic"

    def __init__(self) -> None:
        super().__init__()
        self._results_item: Json | None = None  # The message that has the latest tool result.

    def write_original(self, message: Message, item: Json) -> None:
        if message.imported and message.imported.continues and self._ends_with_results():
            self.items[-1]["content"] += item["content"]
            return
        self.items.append(item)
        if isinstance(message, ToolResult):
            self._results_item = item

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        if isinstance(message, SystemMessage):
            message = as_user_message(message)
        content: str | list[Json] = _blocks(message) or NO_INPUT
        if isinstance(message.content, str) and message.content.strip():
            content = message.content
        self.items.append({"role": "user", "content": content})

    def write_reply(self, reply: AssistantMessage, ids: dict[str, str]) -> None:
        if isinstance(reply.content, str) and reply.content.strip():
            self.items.append({"role": "assistant", "content": reply.content})
            return
        blocks = []
        for part in reply.parts:
            if block := self._reply_block(part, ids):
                blocks.append(block)
        if not blocks or blocks[-1]["type"] in ("thinking", "redacted_thinking"):
            blocks.append({"type": "text", "text": NO_REPLY})  # It may not end in thinking.
        self.items.append({"role": "assistant", "content": blocks})

    def _reply_block(self, part: Part, ids: dict[str, str]) -> Json | None:
        if isinstance(part, Text):
            return {"type": "text", "text": part.text} if part.text.strip() else None
        if isinstance(part, ToolCall):
            if part.arguments is None:
                self.left_out["arguments that are not a JSON object"] += 1
            name, arguments = wire_name(part.name), detached(part.arguments or {})
            return {"type": "tool_use", "id": ids[part.id], "name": name, "input": arguments}
        if not isinstance(part, Thinking):
            self.left_out["a provider's own parts"] += 1
            return None
        opaque = part.opaque or {}
        if "signature" in opaque:
            return {"type": "thinking", "thinking": part.text, "signature": opaque["signature"]}
        if "data" in opaque:
            return {"type": "redacted_thinking", "data": opaque["data"]}
        self.left_out["reasoning that has no signature"] += 1
        return None

    def write_result(self, result: ToolResult, call_id: str) -> None:
        block: Json = {"type": "tool_result", "tool_use_id": call_id}
        is_error = result.status is not ToolStatus.OK
        if blocks := _blocks(result):
            block["content"] = result.content if isinstance(result.content, str) else blocks
        elif is_error:
            block["content"] = "Error"  # An error result may not be empty.
        if is_error:
            block["is_error"] = True
        if not self._ends_with_results():
            self._results_item = {"role": "user", "content": []}
            self.items.append(self._results_item)
        self.items[-1]["content"].append(block)

    def _ends_with_results(self) -> bool:
        return bool(self.items) and self.items[-1] is self._results_item


def _blocks(message: UserMessage | SystemMessage | ToolResult) -> list[Json]:
    """Return a message's content as blocks, without blank text, which the server rejects."""
    blocks: list[Json] = []
    for part in message.parts:
        if isinstance(part, Document):
            blocks.append(_document_block(part))
        elif isinstance(part, Image):
            source = {"type": "base64", "media_type": part.media_type, "data": base64_of(part)}
            blocks.append({"type": "image", "source": source})
        elif part.text.strip():
            blocks.append({"type": "text", "text": part.text})
    return blocks


def _document_block(document: Document) -> Json:
    name = document.name
    if document.is_pdf:
        source = {"type": "base64", "media_type": "application/pdf", "data": base64_of(document)}
    else:
        source = {"type": "text", "media_type": "text/plain", "data": document.text}
        name = name or name_of(document)  # With no title, it would be imported as plain text.
    title = {"title": name} if name else {}
    return {"type": "document", "source": source, **title}
