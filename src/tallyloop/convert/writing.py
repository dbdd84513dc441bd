"""`Writer`, which has all that writing OpenAI's and Anthropic's messages have in common."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import ClassVar

from tallyloop.convert.originals import original_of
from tallyloop.convert.reading import LOG, NO_RESULT
from tallyloop.core.errors import InputError
from tallyloop.core.messages import (
    AssistantMessage,
    Message,
    SystemMessage,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.models.json_fields import Json

_PORTABLE_ID = re.compile("[A-Za-z0-9_-]{1,40}")


class Writer(ABC):
    """Writes one conversation. A message that was read from this format is written as it came.

    Attributes:
        format: The name of the format.
        items: The messages that have been written.
        left_out: How often each thing that the format has no place for was met.
    """

    format: ClassVar[str]

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.left_out: Counter[str] = Counter()
        self._used_ids: set[str] = set()

    @abstractmethod
    def write_input(self, message: UserMessage | SystemMessage) -> None:
        """Write a message from the user or the system."""

    @abstractmethod
    def write_reply(self, reply: AssistantMessage, ids: dict[str, str]) -> None:
        """Write a reply. `ids` has the id to write for each call, under tallyloop's own."""

    @abstractmethod
    def write_result(self, result: ToolResult, call_id: str) -> None:
        """Write a tool result, as the answer to `call_id`."""

    def write_original(self, message: Message, item: Json) -> None:
        """Write the JSON that a message was read from."""
        self.items.append(item)

    def end_round(self) -> None:  # noqa: B027
        """Write whatever must follow the last result of a reply."""

    def write(self, messages: Iterable[Message]) -> list[Json]:
        """Return the messages in this format, and log what it has no place for."""
        rounds = list(_rounds(messages))
        for number, (message, results) in enumerate(rounds, 1):
            if isinstance(message, AssistantMessage):
                self._write_round(message, results, is_last=number == len(rounds))
            elif (item := self._original(message)) is not None:
                self.write_original(message, item)
            else:
                self.write_input(message)
        if self.left_out:
            counts = ", ".join(f"{what} ({count})" for what, count in self.left_out.items())
            LOG.warning("The %s messages are written without: %s.", self.format, counts)
        return self.items

    def _original(self, message: Message) -> Json | None:
        if message.imported and message.imported.stand_in:
            return None
        item = original_of(message, self.format)
        if item is None and message.imported:
            self.left_out["the original form of imported messages"] += 1
        return item

    def _write_round(
        self, reply: AssistantMessage, results: list[ToolResult], *, is_last: bool
    ) -> None:
        original = self._original(reply)
        if original is not None and is_last:
            # The log ended on these calls, and nothing has been added since.
            results = [each for each in results if not (each.imported and each.imported.stand_in)]
        else:
            results = results + self._results_for_open_calls(reply, results)
        items = [self._original(result) for result in results]
        if None in items and not all(call.provider_id for call in reply.tool_calls):
            original = None  # A result that is written anew needs an id to refer to.

        if original is None:
            ids = {call.id: self._unused_id(call) for call in reply.tool_calls}
            self.write_reply(reply, ids)
        else:
            ids = {call.id: call.provider_id for call in reply.tool_calls}
            self._used_ids.update(ids.values())
            self.write_original(reply, original)
        for result, item in zip(results, items, strict=True):
            if original is None or item is None:
                self.write_result(result, ids[result.call_id])
            else:
                self.write_original(result, item)
        self.end_round()

    def _results_for_open_calls(
        self, reply: AssistantMessage, results: list[ToolResult]
    ) -> list[ToolResult]:
        """Return a stand-in result for each call that has none.

        Providers reject a call without a result, and another loop might run it unapproved.
        """
        answered = {result.call_id for result in results}
        open_calls = [call for call in reply.tool_calls if call.id not in answered]
        if open_calls:
            LOG.warning(
                "Tool calls that are still open (%d) are written with a result that says so.",
                len(open_calls),
            )
        return [ToolResult(NO_RESULT, call.id, ToolStatus.UNKNOWN) for call in open_calls]

    def _unused_id(self, call: ToolCall) -> str:
        """Return the provider's id for the call, or a new one if that is invalid or repeated."""
        call_id = call.provider_id or call.id
        number = len(self._used_ids)
        while call_id in self._used_ids or not _PORTABLE_ID.fullmatch(call_id):
            number += 1
            call_id = f"call_{number}"
        self._used_ids.add(call_id)
        return call_id


def _rounds(
    messages: Iterable[Message],
) -> Iterator[tuple[UserMessage | SystemMessage | AssistantMessage, list[ToolResult]]]:
    """Yield each message that is not a tool result, with the results that follow it."""
    current = None
    results: list[ToolResult] = []
    unanswered: set[str] = set()
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Message):
            raise InputError(
                f"Message {number} is a {type(message).__name__}, not one of tallyloop's messages. "
                "Pass a history, such as session.history."
            )
        if isinstance(message, ToolResult):
            if message.call_id not in unanswered:
                raise InputError(
                    f"Message {number} is a tool result that answers no call before it. "
                    "Include the reply that made the call."
                )
            unanswered.remove(message.call_id)
            results.append(message)
            continue
        if current is not None:
            yield current, results
        current, results, unanswered = message, [], set()
        if isinstance(message, AssistantMessage):
            unanswered = {call.id for call in message.tool_calls}
    if current is not None:
        yield current, results
