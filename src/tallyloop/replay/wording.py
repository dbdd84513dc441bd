"""Writes messages, tools and arguments as lines of text, which a report can diff."""

import json
from collections.abc import Iterable

from tallyloop.core import codec
from tallyloop.core.messages import (
    AssistantMessage,
    Message,
    ToolResult,
    ToolSpec,
    role_of,
)


def json_text(value: object) -> str:
    """Return a value as it would be stored, with a line for each field and the keys in order."""
    plain = codec.loads(codec.dumps(value), codec.ANY)
    return json.dumps(plain, indent=2, sort_keys=True, ensure_ascii=False)


def tool_text(spec: ToolSpec) -> str:
    """Return all that a model is told of a tool."""
    return f"tool {spec.name}\n{spec.description}\n{json_text(spec.parameters)}"


def message_text(message: Message) -> str:
    """Return a message with its role, its tool calls and the names of its files."""
    heading = role_of(message)
    if isinstance(message, ToolResult):
        heading = f"tool result, {message.status}{', final' if message.final else ''}"
    lines = [f"[{heading}]"]
    if message.text:
        lines.append(message.text)
    if isinstance(message, AssistantMessage):
        lines += [f"calls {call.name} {json_text(call.arguments)}" for call in message.tool_calls]
    else:
        lines += [f"{file!r} {file.digest[:12]}" for file in message.files]
    return "\n".join(lines)


def messages_text(messages: Iterable[Message]) -> str:
    """Return `message_text` of each message."""
    return "\n".join(map(message_text, messages))
