"""Tells whether a history already has the messages that are about to be added to it."""

from collections.abc import Iterable
from itertools import groupby

from tallyloop.core.documents import as_text
from tallyloop.core.messages import AssistantMessage, Document, File, Message, Text, ToolCall
from tallyloop.core.sequences import common_length


def shared_length(first: Iterable[Message], second: Iterable[Message]) -> int:
    """Return how many messages at the start of two histories say the same.

    Each reading of a log gives its tool calls new ids, so ids are not compared. Nor is the way in
    which a message was written, or which model wrote it.
    """
    return common_length(
        list(first), list(second), lambda ours, theirs: _what_it_says(ours) != _what_it_says(theirs)
    )


def _what_it_says(message: Message) -> object:
    if isinstance(message, AssistantMessage):
        calls = [
            ToolCall(call.name, call.arguments, raw_arguments=call.raw_arguments)
            for call in message.tool_calls
        ]
        return message.text, calls
    # OpenAI's format has a text file as text, and all the texts of a result as one.
    said: list[object] = []
    for is_text, group in groupby(map(_as_written, message.parts), lambda p: isinstance(p, str)):
        parts = list(group)
        said.append("\n\n".join(map(str, parts)) if is_text else parts)
    return type(message), [each for each in said if each]


def _as_written(part: Text | File) -> str | File:
    if isinstance(part, Text):
        return part.text
    if isinstance(part, Document) and not part.is_pdf:
        return as_text(part)
    return part
