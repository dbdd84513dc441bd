"""Finds the conversations in a file of JSON or JSON Lines, and the format of each."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from tallyloop.convert.anthropic import AnthropicReader
from tallyloop.convert.fields import require
from tallyloop.convert.json_values import JsonText
from tallyloop.convert.openai import OpenAIReader
from tallyloop.convert.reading import LOG, Reader
from tallyloop.core.errors import InputError
from tallyloop.core.limits import MIB
from tallyloop.core.messages import Message
from tallyloop.core.text import quoted

MAX_FILE_BYTES = 256 * MIB

_READERS: dict[str, type[Reader]] = {"openai": OpenAIReader, "anthropic": AnthropicReader}
_OPENAI_SIGNS = {"tool_calls", "function_call", "tool", "function", "developer", "image_url"}
_ANTHROPIC_SIGNS = {"tool_use", "tool_result", "thinking", "redacted_thinking", "image", "document"}
# Gateways take these in OpenAI's format too, so they count only if there is no system message.
_WEAK_ANTHROPIC_SIGNS = {"cache_control", "citations", "stop_reason"}


class _Value(NamedTuple):
    """A JSON value, and its offset in the file."""

    offset: int
    value: Any


def read_conversations(
    data: bytes, format: Literal["openai", "anthropic"] | None = None
) -> list[list[Message]]:
    """Return the history of each conversation in a file, as `tallyloop import` reads it.

    A conversation is a list of messages, or an object with `messages` and perhaps `system`. The
    file has one, a list of them, or one on each line. Or else it has one message on each line.

    Args:
        data: The bytes of the file, up to `MAX_FILE_BYTES`.
        format: The format of the messages. By default it is detected for each conversation.

    Raises:
        InputError: The file has no messages, or one that cannot be read. The error names its line.
    """
    if format is not None and format not in _READERS:
        raise InputError(f"The format is {format!r}. Use 'openai' or 'anthropic'.")
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"The file is over the limit of {MAX_FILE_BYTES // MIB} MiB. Split it up.")
    text = JsonText(data)
    values = [_Value(*found) for found in text.values()]
    if len(values) == 1 and isinstance(values[0].value, list):
        values = _items_of(text, values[0])
    if not values:
        raise InputError("The file has no messages. Give it a JSON list of them, or one per line.")
    if not _is_conversation(values[0].value):
        return [_read(text, values, None, format, "Message")]

    histories = []
    for number, conversation in enumerate(values, 1):
        messages, system = _contents_of(text, conversation)
        label = "Message" if len(values) == 1 else f"Conversation {number}, message"
        histories.append(_read(text, messages, system, format, label))
    _warn_of_other_fields(value for _, value in values)
    return histories


def _is_conversation(value: object) -> bool:
    if isinstance(value, dict):
        return "messages" in value and "role" not in value
    return isinstance(value, list)


def _items_of(text: JsonText, found: _Value) -> list[_Value]:
    offsets = text.offsets_inside(found.offset)
    return [_Value(*item) for item in zip(offsets, found.value, strict=True)]


def _contents_of(text: JsonText, conversation: _Value) -> tuple[list[_Value], object]:
    """Return a conversation's messages and its system prompt."""
    where = f"The conversation on line {text.line_at(conversation.offset)}"
    if not _is_conversation(conversation.value):
        raise InputError(
            f'{where} is neither a list nor an object with "messages", as the first is. '
            "Correct or remove it."
        )
    messages = conversation
    system = None
    if isinstance(conversation.value, dict):
        value_offsets = text.offsets_inside(conversation.offset)[1::2]
        offset = dict(zip(conversation.value, value_offsets, strict=True))["messages"]
        items = require(conversation.value["messages"], list, f'{where}: "messages"')
        messages = _Value(offset, items)
        system = conversation.value.get("system")
    if not messages.value:
        raise InputError(f"{where} has no messages. Remove it.")
    return _items_of(text, messages), system


def _read(
    text: JsonText, messages: list[_Value], system: object, format: str | None, label: str
) -> list[Message]:
    def place(index: int) -> str:
        return f"{label} {index + 1} (line {text.line_at(messages[index].offset)})"

    items = [value for _, value in messages]
    return _READERS[format or _format_of(items, system)](place).read(items, system)


def _format_of(items: list[Any], system: object) -> str:
    """Tell the format from what only one of them has. Plain text reads the same in both."""
    signs: set[str] = set()
    for item in items:
        if not isinstance(item, dict):
            continue  # The reader names what is wrong with it.
        signs.add(str(item.get("role")).strip().lower())
        signs.update(key for key in ("tool_calls", "function_call", "stop_reason") if item.get(key))
        if isinstance(item.get("content"), list):
            for part in item["content"]:
                if isinstance(part, dict):
                    signs.add(str(part.get("type")))
                    signs.update(_WEAK_ANTHROPIC_SIGNS.intersection(part))
    if signs & _OPENAI_SIGNS:
        return "openai"
    if system or signs & _ANTHROPIC_SIGNS:
        return "anthropic"
    if signs & _WEAK_ANTHROPIC_SIGNS and "system" not in signs:
        return "anthropic"
    return "openai"


def _warn_of_other_fields(conversations: Iterable[object]) -> None:
    fields = {key for each in conversations if isinstance(each, dict) for key in each}
    if others := sorted(fields - {"messages", "system"}):
        names = ", ".join(map(quoted, others[:10])) + (", ..." if len(others) > 10 else "")
        LOG.warning("Only messages and system are imported, and not these fields: %s.", names)
