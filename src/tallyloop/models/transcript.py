"""`Transcript`, the base class that encodes a conversation for every wire protocol.

Each request repeats the messages of the one before. So each message is encoded only once, and a
request's body is made by joining those bytes to the few fields that surround them.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from msgspec.structs import replace

from tallyloop.core.codec import dumps_for_wire
from tallyloop.core.documents import as_text, documents_in, name_of
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Image,
    Message,
    Part,
    SystemMessage,
    Text,
    ToolCall,
    ToolResult,
    UserMessage,
)
from tallyloop.core.request import Request
from tallyloop.models.encoding import NO_INPUT, wire_name, with_cache_mark
from tallyloop.models.http.bodies import PIECE_BYTES, Body, PiecedBody
from tallyloop.models.json_fields import Json, with_extra_body, without_empty
from tallyloop.models.target import Target

AnsweredCalls = Sequence[tuple[ToolCall, ToolResult]]


class Transcript(ABC):
    """A conversation in one protocol's form, which is built up one message at a time.

    It writes whole rounds, where a round is a reply and the results of its tool calls. A call that
    lacks its result is left out, and so is a result that lacks its call. What it writes depends on
    the messages alone, so a restart sends the same bytes.

    A subclass supplies `write_input` and `write_round`, which call `write` for each JSON item.

    Args:
        target: The model that the conversation is encoded for.
        prefix: Whatever else in the request the `fingerprint` must cover.

    Attributes:
        call_id_pattern: The ids of tool calls that the server accepts. Others are replaced.
        replies_need_input: Whether the server rejects a reply that comes first, or straight after
            another reply. If so, a placeholder input is put before it.
        encoded: The items that have been written, each with a comma before it.
        awaits_reply: Whether the last thing written was an input or a tool result.
    """

    call_id_pattern = "[A-Za-z0-9_-]{1,64}"
    replies_need_input = False

    def __init__(self, target: Target, prefix: bytes) -> None:
        self.target = target
        self.encoded = bytearray()
        self.awaits_reply = False
        self._hash = hashlib.sha256(prefix)
        self._hashed_bytes = 0
        self._first_item_end = 0
        self._has_pdf = False
        self._pieces: list[bytes] = []  # These are copies of the start of `encoded`.
        self._cache_key = ""
        self._cache_key_basis: tuple[str, int] | None = None
        self._last_item: Json = {}
        self._last_item_start = 0
        self._valid_id = re.compile(self.call_id_pattern)
        self._used_ids: set[str] = set()
        # These describe the open round, which is not written until all of its results are in.
        self._reply: AssistantMessage | None = None
        self._results: dict[str, ToolResult | None] = {}
        self._missing_results = 0

    @classmethod
    def for_request(cls, request: Request, target: Target, prefix: bytes = b"") -> Self:
        """Return the transcript of `request`, encoding only what its memo has not seen yet."""
        transcript = request.memo.digest(
            (cls, target.origin), request.messages, lambda: cls(target, prefix), (target, prefix)
        )
        if transcript._reply is None:
            return transcript
        # The last round lacks a result. That may yet come, so the round must stay open in the
        # memo's transcript, and is closed in a separate one.
        transcript = cls(target, prefix)
        for message in request.messages:
            transcript.add(message)
        transcript._close_round()
        return transcript

    @abstractmethod
    def write_input(self, message: UserMessage | SystemMessage) -> None:
        """Write a message from the user, or system text that comes in mid-conversation."""

    @abstractmethod
    def write_round(self, reply: AssistantMessage, calls: AnsweredCalls) -> None:
        """Write a reply and its results. Each call's `id` and `name` are already valid to send."""

    def accepts_image(self, image: Image) -> bool:
        """Say whether the model can be sent `image`. If it cannot, a note takes its place."""
        return self.target.profile.images

    def accepts_document(self, document: Document) -> bool:
        """Say whether the model can be sent `document` as a PDF. If not, it is sent the text."""
        return self.target.pdf_support.takes(document)

    def add(self, message: Message) -> None:
        """Add the next message of the conversation."""
        if type(message.content) is not str and not self._has_pdf:
            self._has_pdf = any(map(self.accepts_document, documents_in([message])))
        if isinstance(message, ToolResult):
            if message.call_id in self._results and self._results[message.call_id] is None:
                self._results[message.call_id] = message
                self._missing_results -= 1
        elif isinstance(message, AssistantMessage):
            self._close_round()
            self._reply = message
            self._results = {call.id: None for call in message.tool_calls}
            self._missing_results = len(self._results)
        else:
            self._close_round()
            if not message.text.strip() and not message.files:
                # An imported history may have an empty input, which servers reject.
                message = replace(message, content=NO_INPUT)
            self.write_input(message)
            self.awaits_reply = True
        if self._missing_results == 0:
            self._close_round()

    def write(self, item: Json) -> None:
        """Append one item to the list of messages."""
        self._last_item = item
        self._last_item_start = len(self.encoded)
        self.encoded += b","
        self.encoded += dumps_for_wire(item)
        if not self._first_item_end:
            self._first_item_end = len(self.encoded)

    def ensure_input(self) -> None:
        """Write a placeholder input, if the server would reject a reply at this point.

        An encoder also calls this last of all. The next reply then finds it done, and so the bytes
        before that reply are exactly those that it answered.
        """
        if self.replies_need_input and not self.awaits_reply:
            self.write_input(UserMessage(NO_INPUT))
            self.awaits_reply = True

    @property
    def fingerprint(self) -> str:
        """A hash of all that is written so far. A reply stores that of its request as `after`."""
        with memoryview(self.encoded) as view:
            self._hash.update(view[self._hashed_bytes :])
        self._hashed_bytes = len(self.encoded)
        return self._hash.hexdigest()[:24]

    def cache_key(self, system: str) -> str:
        """Return a key that is the same for all the requests that begin as this one does."""
        basis = (system, self._first_item_end)
        if basis != self._cache_key_basis:  # The first item may have a large file in it.
            start = dumps_for_wire(system) + self.encoded[: self._first_item_end]
            self._cache_key_basis, self._cache_key = basis, hashlib.sha256(start).hexdigest()[:32]
        return self._cache_key

    def is_own(self, reply: AssistantMessage) -> bool:
        """Say whether this model wrote `reply`, and so may be sent its opaque data."""
        return reply.origin == self.target.origin

    def is_unedited(self, reply: AssistantMessage) -> bool:
        """Say whether this model wrote `reply` in answer to exactly what now comes before it."""
        if not self.is_own(reply) or not reply.opaque:
            return False
        return reply.opaque.get("after") == self.fingerprint

    def parts_of(self, message: UserMessage | SystemMessage | ToolResult) -> list[str | File]:
        """Return the message's content as one string, unless it has files that can be sent."""
        if isinstance(message.content, str):
            return [message.content]
        parts: list[str | File] = []
        for part in message.parts:
            if isinstance(part, Text):
                parts.append(part.text)
            elif isinstance(part, Document):
                parts.append(part if self.accepts_document(part) else as_text(part))
            elif self.accepts_image(part):
                parts.append(part)
            else:
                parts.append(
                    f"(an image was left out, because this model cannot take it: {part!r})"
                )
        if not all(isinstance(part, str) for part in parts):
            return [part for part in parts if not isinstance(part, str) or part.strip()]
        return ["\n\n".join(map(str, parts))]

    def split_files(
        self, calls: AnsweredCalls, *, documents: bool = True
    ) -> tuple[list[str], UserMessage | None]:
        """Take the images and PDFs out of tool results, where a result can only be text.

        Args:
            calls: The calls and their results.
            documents: False leaves PDFs out of the message, for the caller to place.

        Returns:
            The text of each result, and a message to send after them if there were any files.
        """
        texts = []
        content: list[Text | File] = []
        for call, result in calls:
            paragraphs = []
            files: list[File] = []
            for part in self.parts_of(result):
                if isinstance(part, str):
                    paragraphs.append(part)
                elif isinstance(part, Image):
                    paragraphs.append("(image follows)")
                    files.append(part)
                else:
                    paragraphs.append(f"({name_of(part)} is attached)")
                    if documents:
                        files.append(part)
            texts.append("\n\n".join(paragraphs))
            if files:
                content += [Text(f"From the tool {call.name}:"), *files]
        if not content:
            return texts, None
        return texts, UserMessage(content)

    def body(
        self,
        key: str,
        fields: Json,
        *,
        first: Json | None = None,
        start: int = 0,
        cache_mark: bool = False,
        closing: bytes = b"",
    ) -> Body:
        """Return the body of a request, which is a JSON object.

        Args:
            key: The name of the field that lists the messages.
            fields: The other fields. Empty ones are left out, and the user's `extra_body` is added.
            first: An item to put before the messages.
            start: The offset in `encoded` of the first item to send.
            cache_mark: Whether to mark the last item's content as the end of the cached prompt.
            closing: What completes the last item, if that has been left open.
        """
        end, marked = len(self.encoded), b""
        if cache_mark and (content := self._last_item.get("content")):
            # The mark moves on with each request, so it is never put in `encoded`.
            end = self._last_item_start + 1
            item = {**self._last_item, "content": with_cache_mark(content, self.target)}
            marked = dumps_for_wire(item)
        head = b'{"%s":[' % key.encode()
        if first is None:
            start += 1  # The list must not begin with the first item's comma.
        else:
            head += dumps_for_wire(first)
        fields = with_extra_body(without_empty(fields), self.target.extra_body)
        tail = b"]}"
        if fields:
            tail = b"]," + dumps_for_wire(fields).removeprefix(b"{")
        with memoryview(self.encoded) as view:  # A view saves one copy of the whole conversation.
            if not self._has_pdf or start > 1 or end < PIECE_BYTES:
                return b"".join((head, view[start:end], marked, closing, tail))
            # A large PDF would be copied in every round. So each whole piece of `encoded` is copied
            # once, and later bodies share it. Only the first and the last piece are made anew.
            count = end // PIECE_BYTES
            for number in range(len(self._pieces), count):
                self._pieces.append(bytes(view[number * PIECE_BYTES : (number + 1) * PIECE_BYTES]))
            opening = head + view[start:PIECE_BYTES]
            ending = b"".join((view[count * PIECE_BYTES : end], marked, closing, tail))
            return PiecedBody((opening, *self._pieces[1:count], ending))

    def _close_round(self) -> None:
        """Write the open round, if there is one, without the calls that lack a result."""
        reply = self._reply
        if reply is None:
            return
        results = self._results
        self._reply = None
        self._results = {}
        self._missing_results = 0

        self.ensure_input()
        parts: list[Part] = []
        calls = []
        for part in reply.parts:
            if not isinstance(part, ToolCall):
                parts.append(part)
                continue
            result = results[part.id]
            if result is None:
                # Without this call, the reply is no longer what the provider signed or stored.
                reply = replace(reply, origin="")
                continue
            call = replace(part, id=self._wire_id(part), name=wire_name(part.name))
            parts.append(call)
            calls.append((call, result))
        self.write_round(replace(reply, content=parts), calls)
        self.awaits_reply = bool(calls)

    def _wire_id(self, call: ToolCall) -> str:
        """Return the provider's id for the call, or a new one if that is invalid or repeated."""
        wire_id = call.provider_id or call.id
        number = len(self._used_ids)
        while wire_id in self._used_ids or not self._valid_id.fullmatch(wire_id):
            wire_id = f"c{number:08}"  # Every provider accepts nine letters and digits.
            number += 1
        self._used_ids.add(wire_id)
        return wire_id
