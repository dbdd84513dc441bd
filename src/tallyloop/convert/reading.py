"""`Reader`, which has all that reading OpenAI's and Anthropic's messages have in common."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar

from tallyloop.convert.fields import (
    image_in,
    kind_of,
    plain_json,
    require,
    require_content,
    text_of,
)
from tallyloop.convert.originals import EITHER_FORMAT, with_original
from tallyloop.core.errors import InputError
from tallyloop.core.limits import MAX_CALLS_PER_BATCH
from tallyloop.core.messages import (
    AssistantMessage,
    File,
    Message,
    SystemMessage,
    Text,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.text import quoted
from tallyloop.loop.checks import check_size
from tallyloop.models.json_fields import Json

LOG = logging.getLogger("tallyloop.convert")
NO_RESULT = "No result was recorded for this call, so its outcome is unknown."

# The last two are what OpenAI's Responses API calls a text part.
TEXT_PARTS = ("text", "input_text", "output_text")


def message_number(index: int) -> str:
    """Name a message of a list for a person, who counts from 1."""
    return f"Message {index + 1}"


class _Round:
    """A message, and if it is a reply, the results of its calls in the order in which they came."""

    def __init__(self, message: Message, index: int) -> None:
        self.message = message
        self.index = index
        self.results: list[ToolResult] = []
        self.unanswered = list(message.tool_calls) if isinstance(message, AssistantMessage) else []


class Reader(ABC):
    """Reads one conversation, and pairs each tool result with its call.

    A subclass supplies `read_message`, which calls `add` and `add_result`. It raises `InputError`
    for a bad message, and `read` adds where that message is.

    Args:
        place: Names the message at an index, for errors and warnings.

    Attributes:
        format: The name of the format.
        fields: The fields of a message that are read.
        foreign_parts: The types of content that show a message to be in the other format.
        plain_roles: The roles whose text messages are written back as they came, with no need to
            keep the original.
    """

    format: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]
    foreign_parts: ClassVar[tuple[str, ...]]
    plain_roles: ClassVar[tuple[str, ...]]

    def __init__(self, place: Callable[[int], str] = message_number) -> None:
        self._place = place
        self._index = 0
        self._rounds: list[_Round] = []
        # The rounds that have an unanswered call under each key, oldest first.
        self._waiting: dict[tuple[str, str], list[_Round]] = {}

    @abstractmethod
    def read_message(self, role: str, item: Json) -> None:
        """Read one message, whose role is given in lower case."""

    @abstractmethod
    def read_part(self, part: Json) -> Text | File | None:
        """Return a part of the content that is not plain text, or `None` if it cannot be sent."""

    def read(self, items: Iterable[object], system: object = None) -> list[Message]:
        """Return the conversation, in which every tool call is followed by one result."""
        if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
            raise InputError(f"The messages must be a list, not {kind_of(items)}.")
        if system:
            self._read_system(system)
        for index, given in enumerate(items):
            self._index = index
            try:
                item = require(plain_json(given), dict, "It")
                self._check_spelling(item)
                self.read_message(require(item.get("role"), str, "Its role").strip().lower(), item)
            except InputError as error:
                raise InputError(f"{self._place(self._index)}: {error}") from None
        messages: list[Message] = []
        for round in self._rounds:
            self._index = round.index
            messages += [round.message, *round.results, *map(self._stand_in, round.unanswered)]
        return messages

    def _read_system(self, given: object) -> None:
        """Read a system prompt that came beside the messages, as Anthropic's does."""
        try:
            system = plain_json(given)
            message = SystemMessage(self.read_text(system))
            check_size(message)
        except InputError as error:
            raise InputError(f"{self._place(0)}: The system prompt before it: {error}") from None
        if not isinstance(system, str):
            message = with_original(message, "anthropic-system", {"system": system})
        self._rounds.append(_Round(message, 0))

    def _check_spelling(self, item: Json) -> None:
        """Refuse a misspelt field such as `toolCalls`, which would be kept but never read."""
        for key in item:
            for field in self.fields:
                if key != field and re.sub("[^a-z]", "", key.lower()) == field.replace("_", ""):
                    raise InputError(f"It has the field {quoted(key)}. Rename that to {field!r}.")

    def warn(self, text: str) -> None:
        """Log a warning about the message that is being read."""
        LOG.warning("%s: %s", self._place(self._index), text)

    # Adding messages

    def add(self, message: Message, item: Json, *, continues: bool = False) -> None:
        """Add a message that is not a tool result. `item` is what it was read from."""
        if not isinstance(message, AssistantMessage):
            check_size(message)
        if continues or not self._is_only_text(item):
            message = with_original(message, self.format, item, continues=continues)
        elif not isinstance(item["content"], str):
            message = with_original(message, EITHER_FORMAT, item)
        round = _Round(message, self._index)
        if len(round.unanswered) > MAX_CALLS_PER_BATCH:
            raise InputError(f"It is over the limit of {MAX_CALLS_PER_BATCH:,} tool calls.")
        self._rounds.append(round)
        for call in round.unanswered:
            self._waiting.setdefault(_key(call.provider_id, call.name), []).append(round)

    def _is_only_text(self, item: Json) -> bool:
        """Say whether a message has nothing but text, and so needs nothing of its own format."""
        if item.keys() != {"role", "content"} or item["role"] not in self.plain_roles:
            return False
        content = item["content"]
        if isinstance(content, str):
            return bool(content.strip())
        if not content or item["role"] == "system":
            return False
        return all(_is_plain_text_part(part) for part in content)

    def add_result(
        self,
        content: list[Text | File],
        item: Json,
        *,
        call_id: str,
        name: str = "",
        is_error: bool = False,
        continues: bool = False,
    ) -> None:
        """Add a result to the latest reply that waits for one with this id, or else this name."""
        round, call = self._take_call(call_id, name)
        if round is not self._rounds[-1]:
            self.warn(f"The result of {quoted(call.name)} came late, and was moved up to its call.")
            continues = False
        result = ToolResult(content, call.id, ToolStatus.ERROR if is_error else ToolStatus.OK)
        check_size(result)
        round.results.append(with_original(result, self.format, item, continues=continues))

    def _take_call(self, call_id: str, name: str) -> tuple[_Round, ToolCall]:
        key = _key(call_id, name)
        if not call_id and not name and self._rounds and self._rounds[-1].unanswered:
            # Some servers give calls no ids, and pair them with their results by position.
            key = _key("", self._rounds[-1].unanswered[0].name)
        if not self._waiting.get(key):
            named = (
                f"the call {quoted(call_id or name)}" if call_id or name else "no call by its id"
            )
            raise InputError(
                f"Its tool result names {named}, and no earlier call waits for such a result. "
                "Remove the result, or put its call before it."
            )
        round = self._waiting[key].pop()
        call = next(call for call in round.unanswered if _key(call.provider_id, call.name) == key)
        round.unanswered.remove(call)
        return round, call

    def _stand_in(self, call: ToolCall) -> ToolResult:
        self.warn(
            f"The call of {quoted(call.name)} has no result. "
            "It will not run, and models are told that its outcome is unknown."
        )
        result = ToolResult(NO_RESULT, call.id, ToolStatus.UNKNOWN)
        return with_original(result, self.format, {}, stand_in=True)

    # Reading content

    def read_input(self, role: str, item: Json) -> UserMessage | SystemMessage:
        """Return a user's or a system message, whose content may be null but not missing."""
        require_content(item)
        if role == "user":
            return UserMessage(self.read_content(item["content"]))
        return SystemMessage(self.read_text(item["content"]))

    def read_content(self, content: object) -> list[Text | File]:
        """Return the parts of a message's content. A note stands for any that cannot be sent."""
        parts: list[Text | File] = []
        for part in self.parts_in(content):
            if part["type"] in TEXT_PARTS:
                parts.append(text_of(part))
            elif (read := self.read_part(part)) is not None:
                parts.append(read)
            else:
                self.warn_of_unsent(part)
                parts.append(Text(f"(content of type {quoted(part['type'])} was left out)"))
        return parts

    def read_text(self, content: object) -> list[Text]:
        """Return the parts of a system message, which can only be text."""
        parts = self.parts_in(content)
        for part in parts:
            if part["type"] not in TEXT_PARTS:
                raise InputError(f"A system message takes only text, not {quoted(part['type'])}.")
        return [text_of(part) for part in parts]

    def read_result(self, content: object, part_types: tuple[str, ...]) -> list[Text | File]:
        """Return the parts of a tool result. Logs often have a tool's own data in their place."""
        is_data = not isinstance(content, str | None)
        if isinstance(content, list):
            types = [part.get("type") for part in content if isinstance(part, dict)]
            is_data = bool(content) and not any(each in part_types for each in types)
        if is_data:
            return [Text(json.dumps(content, ensure_ascii=False))]
        return self.read_content(content)

    def parts_in(self, content: object) -> list[Json]:
        """Return content as a list of objects, each of which has a type."""
        if content is None:
            return []
        if not isinstance(content, str | list):
            raise InputError(f"Its content is {kind_of(content)}, but must be a string or a list.")
        parts = []
        for part in [content] if isinstance(content, str) else content:
            if isinstance(part, str):
                parts.append({"type": "text", "text": part})
                continue
            require(part, dict, "A part of its content")
            if require(part.get("type"), str, "The type of a part") in self.foreign_parts:
                raise self.other_format(f"content of type {part['type']!r}")
            parts.append(part)
        return parts

    def warn_of_unsent(self, part: Json) -> None:
        """Log that a part of the content is only kept for export."""
        self.warn(
            f"Its content of type {quoted(part['type'])} is kept for export, "
            "but is not sent to models."
        )

    def other_format(self, what: str) -> InputError:
        """Return the error for a message that has `what`, which belongs to the other format."""
        return InputError(
            f"It has {what}, which the {self.format} format does not. "
            "Read the whole conversation in the format that it was written in."
        )

    def image_at(self, url: str) -> Text | File | None:
        """Return the image in a `data:` URL. Any other URL is named in a note and never fetched."""
        header, _, data = url.partition(",")
        if not header.lower().startswith("data:"):
            self.warn("Its image is at a URL, which is never fetched. Models read only the URL.")
            return Text(f"(an image was left out: {url})")
        if not header.lower().endswith(";base64"):
            return None
        return image_in(data)


def _is_plain_text_part(part: object) -> bool:
    if not isinstance(part, dict) or part.keys() != {"type", "text"}:
        return False
    return part["type"] == "text" and bool(part["text"].strip())


def _key(call_id: str, name: str) -> tuple[str, str]:
    """Return what pairs a result with its call: the id, or the tool's name if there is no id."""
    return ("id", call_id) if call_id else ("name", name)
