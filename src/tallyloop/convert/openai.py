"""Reads and writes the messages of OpenAI's Chat Completions API."""

from collections.abc import Iterable

from tallyloop.convert.fields import (
    document_in,
    optional_string,
    require,
    require_content,
    text_of,
    tool_name,
)
from tallyloop.convert.reading import TEXT_PARTS, Reader
from tallyloop.convert.writing import Writer
from tallyloop.core import codec
from tallyloop.core.documents import as_text
from tallyloop.core.errors import InputError
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Image,
    Message,
    Opaque,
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
from tallyloop.models.chat.encode import content_part
from tallyloop.models.encoding import wire_name
from tallyloop.models.json_fields import Json


def from_openai(messages: Iterable[object]) -> list[Message]:
    """Return Chat Completions messages as a history, for `Session.add`.

    Args:
        messages: Dicts, or the SDK's own objects. They are not changed.

    Raises:
        InputError: A message cannot be read. The error gives its number, counted from 1.

    Example:
        await session.add(*from_openai([{"role": "user", "content": "Hello"}]))
    """
    return OpenAIReader().read(messages)


def to_openai(messages: Iterable[Message]) -> list[Json]:
    """Return a history, such as `session.history`, as Chat Completions messages.

    A tool call that is still open gets a result which says that it has none.

    Raises:
        InputError: An item is not a message, or a tool result lacks its call.
    """
    return _OpenAIWriter().write(messages)


class OpenAIReader(Reader):
    """Reads one conversation of Chat Completions messages."""

    format = "openai"
    fields = ("role", "content", "tool_calls", "tool_call_id", "function_call", "refusal")
    foreign_parts = ("tool_use", "tool_result")
    plain_roles = ("user", "assistant", "system")

    def read_message(self, role: str, item: Json) -> None:
        if role != "assistant" and (item.get("tool_calls") or item.get("function_call")):
            raise InputError(
                f"It has tool calls, so its role must be 'assistant', not {quoted(item['role'])}."
            )
        if role in ("user", "system", "developer"):
            self.add(self.read_input(role, item), item)
        elif role == "assistant":
            self.add(self._reply(item), item)
        elif role in ("tool", "function"):
            require_content(item)
            content = self.read_result(item["content"], (*TEXT_PARTS, "image_url", "file"))
            call_id = optional_string(item, "tool_call_id")
            self.add_result(content, item, call_id=call_id, name=optional_string(item, "name"))
        else:
            raise InputError(
                f"Its role is {quoted(item['role'])}. "
                "Use system, developer, user, assistant, tool or function."
            )

    def read_part(self, part: Json) -> Text | File | None:
        if part["type"] == "file":
            file = require(part.get("file"), dict, "The field `file` of a part")
            data = optional_string(file, "file_data")  # A file may instead be named by its id.
            return document_in(data, optional_string(file, "filename")) if data else None
        if part["type"] != "image_url":
            return None
        url = part.get("image_url")
        if isinstance(url, dict):
            url = url.get("url")
        return self.image_at(require(url, str, "The URL of an image"))

    def _reply(self, item: Json) -> AssistantMessage:
        calls = self._calls(item)
        if not calls and not item.get("refusal") and not item.get("audio"):
            require_content(item)
        parts: list[Part] = []
        stop = Stop.TOOL_USE if calls else Stop.END_TURN
        # Servers other than OpenAI's give a model's reasoning in one of these fields.
        reasoning = item.get("reasoning_content") or item.get("reasoning")
        if reasoning and isinstance(reasoning, str):
            parts.append(Thinking(reasoning))
        content = self.parts_in(item.get("content"))
        if item.get("refusal"):
            content.append({"type": "refusal", "refusal": item["refusal"]})
        if item.get("audio"):
            content.append({"type": "audio"})
        for part in content:
            if part["type"] in TEXT_PARTS:
                parts.append(text_of(part))
            elif part["type"] == "refusal":
                parts.append(text_of(part, "refusal"))
                stop = Stop.REFUSAL
            else:
                self.warn_of_unsent(part)
        return AssistantMessage([*(part for part in parts if part != Text("")), *calls], stop)

    def _calls(self, item: Json) -> list[ToolCall]:
        calls = []
        for call in require(item.get("tool_calls") or [], list, "Its tool_calls"):
            call_id = optional_string(require(call, dict, "A tool call"), "id")
            if call.get("type") == "custom":  # Such a tool takes one text in place of arguments.
                custom = require(call.get("custom"), dict, "The field `custom` of a tool call")
                arguments = {"input": custom.get("input")}
                calls.append(ToolCall(tool_name(custom), arguments, new_id(), call_id))
            else:
                calls.append(self._function_call(call.get("function"), call_id))
        if item.get("function_call"):
            calls.append(self._function_call(item["function_call"], ""))
        return calls

    def _function_call(self, given: object, call_id: str) -> ToolCall:
        function = require(given, dict, "The function of a tool call")
        name = tool_name(function)
        written = function.get("arguments")
        if written is None or isinstance(written, dict):
            return ToolCall(name, written or {}, new_id(), call_id)
        arguments = _parse_arguments(require(written, str, "The field `arguments` of a tool call"))
        if arguments is None:
            self.warn(
                f"The arguments of {quoted(name)} are not a JSON object. "
                "They are kept for export, and models are sent {}."
            )
            return ToolCall(name, None, new_id(), call_id, raw_arguments=written)
        return ToolCall(name, arguments, new_id(), call_id)


def _parse_arguments(text: str) -> Json | None:
    if not text.strip():
        return {}
    try:
        arguments = codec.loads_untrusted(text.encode(errors="backslashreplace"), codec.ANY)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


class _OpenAIWriter(Writer):
    format = "openai"

    def __init__(self) -> None:
        super().__init__()
        # A tool message takes only text, so its files follow in a message from the user.
        self._result_files: list[Text | File] = []

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        role = "system" if isinstance(message, SystemMessage) else "user"
        if isinstance(message.content, str):
            self.items.append({"role": role, "content": message.content})
        else:
            self.items.append({"role": role, "content": [_part(part) for part in message.parts]})

    def write_reply(self, reply: AssistantMessage, ids: dict[str, str]) -> None:
        item: Json = {"role": "assistant", "content": reply.text}
        if reply.tool_calls:
            item["content"] = reply.text or None
            item["tool_calls"] = [_tool_call(call, ids[call.id]) for call in reply.tool_calls]
        for part in reply.parts:
            if isinstance(part, Thinking):
                self.left_out["reasoning"] += 1
            elif isinstance(part, Opaque):
                self.left_out["a provider's own parts"] += 1
        self.items.append(item)

    def write_result(self, result: ToolResult, call_id: str) -> None:
        paragraphs = []
        files: list[File] = []
        for part in result.parts:
            if isinstance(part, Image) or (isinstance(part, Document) and part.is_pdf):
                paragraphs.append("(image follows)" if isinstance(part, Image) else "(PDF follows)")
                files.append(part)
            else:
                paragraphs.append(_part(part)["text"])
        content = "\n\n".join(paragraphs)
        self.items.append({"role": "tool", "tool_call_id": call_id, "content": content})
        if files:
            self._result_files += [Text(f"From the tool call {call_id}:"), *files]
        if result.status is ToolStatus.ERROR:
            self.left_out["the mark of a result as an error"] += 1

    def end_round(self) -> None:
        if self._result_files:
            self.write_input(UserMessage(self._result_files))
            self._result_files = []


def _part(part: Text | File) -> Json:
    if isinstance(part, Text):
        return content_part(part.text)
    if isinstance(part, Document) and not part.is_pdf:  # The API takes no other kind of file.
        return content_part(as_text(part))
    return content_part(part)


def _tool_call(call: ToolCall, call_id: str) -> Json:
    arguments = call.raw_arguments
    if call.arguments is not None:
        arguments = codec.dumps(call.arguments).decode()
    function = {"name": wire_name(call.name), "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}
