"""Encodes a conversation as the messages of the Converse protocol."""

import re
import unicodedata
from collections.abc import Sequence

from tallyloop.core.codec import dumps_for_wire
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Image,
    Part,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.models import encoding, images
from tallyloop.models.converse.families import dialect_of
from tallyloop.models.json_fields import Json
from tallyloop.models.target import Target
from tallyloop.models.transcript import AnsweredCalls, Transcript

_MAX_IMAGE_BYTES = 3_750_000
_MAX_IMAGE_SIDE = 8000
_MAX_IMAGES_PER_MESSAGE = 20
_MAX_NAME_CHARS = 180  # The limit is 200, and a number may be added.


class Messages(Transcript):
    """The messages of a request, whose roles must alternate.

    Results and inputs that follow each other share one message. So the last message in `encoded` is
    left open for more blocks, and `closing` gives the bytes that end it.
    """

    replies_need_input = True
    may_cite = True

    def __init__(self, target: Target, prefix: bytes) -> None:
        self.call_id_pattern = target.profile.call_id_pattern
        super().__init__(target, prefix)
        self._dialect = dialect_of(target.known_as)
        self._document_names: set[str] = set()
        self._cites_documents: bool | None = None  # The first document decides this.
        self._turn_began_with_reasoning = False
        # These describe the open message.
        self._role = ""
        self._has_results = False
        self._ends_with_document = False
        self._images = 0

    @property
    def continues_without_reasoning(self) -> bool:
        """Whether the model is to go on with a turn whose first reply has no reasoning."""
        return self._has_results and not self._turn_began_with_reasoning

    def closing(self, cache_point: Json | None) -> bytes:
        """Return the end of the last message, with the cache point if the model takes one there."""
        is_awkward_place = self._has_results or self._ends_with_document
        if cache_point is None or (is_awkward_place and not self._dialect.caches_after_any_block):
            return b"]}"
        return b",%s]}" % dumps_for_wire(cache_point)

    def accepts_image(self, image: Image) -> bool:
        """Say whether the model takes images, and this one is within the protocol's limits."""
        if not super().accepts_image(image):
            return False
        return images.is_within(image, max_bytes=_MAX_IMAGE_BYTES, max_side=_MAX_IMAGE_SIDE)

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        """Add an input to the user's message."""
        if isinstance(message, SystemMessage):
            message = encoding.as_user_message(message)
        self._write_parts(self.parts_of(message))

    def write_round(self, reply: AssistantMessage, calls: AnsweredCalls) -> None:
        """Write a reply, and begin the user's next message with its results."""
        blocks = self._reply_blocks(reply)
        if not self._has_results:
            self._turn_began_with_reasoning = "reasoningContent" in blocks[0]
        self._append("assistant", blocks)
        if not calls:
            return
        following: list[str | File] = []
        results = [self._result_block(call, result, following) for call, result in calls]
        self._append("user", results)
        self._has_results = True
        if following:
            self._write_parts(following)

    def _write_parts(self, parts: Sequence[str | File]) -> None:
        if self._has_results and not self._fits_beside_results(parts):
            self._append("assistant", [{"text": encoding.NO_REPLY}])
        blocks = [self._block(part) for part in parts]
        kinds = {kind for block in blocks for kind in block}
        if "document" in kinds and "text" not in kinds:  # The server demands some text with one.
            blocks.insert(0, {"text": "(attached)"})
        self._append("user", blocks)

    def _fits_beside_results(self, parts: Sequence[str | File]) -> bool:
        if self.target.profile.strict_order:
            return False
        return all(isinstance(part, (str, *self._dialect.files_beside_results)) for part in parts)

    def _result_block(
        self, call: ToolCall, result: ToolResult, following: list[str | File]
    ) -> Json:
        """Return a result's block, and add the files that cannot be inside it to `following`."""
        content = []
        for part in self.parts_of(result):
            if isinstance(part, str):
                content.append({"text": part if part.strip() else "(no output)"})
            elif isinstance(part, self._dialect.files_in_results):
                content.append(self._block(part, in_result=True))
            else:
                content.append({"text": "(a file follows)"})
                following += [f"From the tool {call.name}:", part]
        block: Json = {"toolUseId": call.id, "content": content}
        if result.status is not ToolStatus.OK and self._dialect.result_status:
            if all("text" in each for each in content):
                block["status"] = "error"
            else:
                content.insert(0, {"text": encoding.CALL_FAILED})
        return {"toolResult": block}

    def _block(self, part: str | File, *, in_result: bool = False) -> Json:
        if isinstance(part, str):
            return {"text": part}
        if isinstance(part, Document):
            return self._document_block(part, in_result=in_result)
        if self._images == _MAX_IMAGES_PER_MESSAGE:
            return {"text": f"(an image was left out, because this message has too many: {part!r})"}
        self._images += 1
        source = {"bytes": encoding.base64_of(part)}
        return {"image": {"format": part.media_type.removeprefix("image/"), "source": source}}

    def _document_block(self, document: Document, *, in_result: bool) -> Json:
        """Return the block for a PDF, which asks for citations where it can.

        Claude looks at a PDF's pages, and not just its text, only if it is asked to cite it.
        """
        block: Json = {"format": "pdf", "name": self._new_name(document)}
        block["source"] = {"bytes": encoding.base64_of(document)}
        if self._cites_documents is None:
            # It must be all of the documents or none, and a tool's is known to be taken without.
            can_cite = self.may_cite and self._dialect.cites_documents
            self._cites_documents = can_cite and not in_result
        if self._cites_documents:
            block["citations"] = {"enabled": True}
        return {"document": block}

    def _new_name(self, document: Document) -> str:
        """Return a name for a document that is valid, and that no other in the request has."""
        stem = re.sub(r"(?i)\.pdf$", "", document.name)[:_MAX_NAME_CHARS]
        unaccented = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
        words = re.findall(r"[A-Za-z0-9()\[\]-]+", unaccented[:_MAX_NAME_CHARS])
        name = stem = " ".join(words) or "document"
        number = len(self._document_names)
        while name in self._document_names:
            number += 1
            name = f"{stem} ({number})"
        self._document_names.add(name)
        return name

    def _reply_blocks(self, reply: AssistantMessage) -> list[Json]:
        own, unedited = self.is_own(reply), self.is_unedited(reply)
        blocks = []
        for part in reply.parts:
            if block := _reply_block(part, own=own, unedited=unedited):
                blocks.append(block)
        blocks = _without_unpaired_server_blocks(blocks)
        while blocks and "reasoningContent" in blocks[-1]:
            blocks.pop()  # A message may not end in reasoning.
        return blocks or [{"text": encoding.NO_REPLY}]

    def _append(self, role: str, blocks: list[Json]) -> None:
        """Add blocks to the open message, or begin a new one if that has the other role."""
        if role == self._role:
            self.encoded += b","
        else:
            if self._role:
                self.encoded += b"]}"
            self.encoded += b',{"role":"%s","content":[' % role.encode()
            self._role = role
        if role == "assistant":
            self._has_results, self._images = False, 0
        self.encoded += b",".join(map(dumps_for_wire, blocks))
        self._ends_with_document = "document" in blocks[-1]


class UncitedMessages(Messages):
    """The messages of a request that must not ask for citations."""

    may_cite = False


def _reply_block(part: Part, *, own: bool, unedited: bool) -> Json | None:
    """Return the block that sends a part of an earlier reply back, or `None` to leave it out."""
    if isinstance(part, Text):
        return {"text": part.text} if part.text.strip() else None
    if isinstance(part, ToolCall):
        return {"toolUse": {"toolUseId": part.id, "name": part.name, "input": part.arguments or {}}}
    if isinstance(part, Thinking):
        # The server rejects reasoning that has no signature, or a signature for another history.
        if not part.opaque or not unedited:
            return None
        if "redactedContent" in part.opaque:
            return {"reasoningContent": {"redactedContent": part.opaque["redactedContent"]}}
        signed = {"text": part.text, "signature": part.opaque.get("reasoningSignature")}
        return {"reasoningContent": {"reasoningText": signed}}
    return part.opaque if own else None


def _without_unpaired_server_blocks(blocks: list[Json]) -> list[Json]:
    """Drop each use of a server's tool that lacks its result, and each result that lacks its use.

    A reply that was cut off may have called one of the server's own tools and got no result.
    """
    called = {_server_tool_id(block) for block in blocks if "toolUse" in block}
    answered = {_server_tool_id(block) for block in blocks if "toolResult" in block}
    kept = {"", *(called & answered)}
    return [block for block in blocks if _server_tool_id(block) in kept]


def _server_tool_id(block: Json) -> str:
    """Return the id in a use or a result of one of the server's tools, or else an empty string."""
    if "toolResult" in block:
        return repr(block["toolResult"].get("toolUseId"))  # It may be any JSON.
    if "type" in block.get("toolUse", ()):
        return repr(block["toolUse"].get("toolUseId"))
    return ""
