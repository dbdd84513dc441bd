"""The server's side of Amazon Bedrock's Converse, with its binary event stream.

A reasoning block's signature covers all that came before it in the conversation but the cache
points, so a client that changes anything earlier and sends the block back is rejected.
"""

import json
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

from tallyloop import Stop, ToolCall, Usage
from tallyloop.testing.script import HttpError, Reply, argument_text, words
from tallyloop.testing.wires.base import (
    Json,
    Pairing,
    Wire,
    halves,
    require,
    require_tool_name,
    stated_cost,
)

_STOP_REASONS = {Stop.REFUSAL: "guardrail_intervened", Stop.OTHER: "unheard_of"}
_ERROR_TYPES = {
    400: "ValidationException",
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}
_DOCUMENT_NAME = r"(?!.*  )[A-Za-z0-9 ()\[\]-]{1,200}"
_MAX_DOCUMENTS = 5
_MAX_IMAGES = 20
_MAX_CACHE_POINTS = 4


def binary_frame(headers: Mapping[str, str], payload: bytes) -> bytes:
    """Return one frame of AWS's event stream, with both of its checksums."""
    head = b""
    for name, value in headers.items():
        head += bytes([len(name)]) + name.encode()
        head += struct.pack(">BH", 7, len(value.encode())) + value.encode()  # 7 is a string.
    prelude = _with_checksum(struct.pack(">II", 16 + len(head) + len(payload), len(head)))
    return _with_checksum(prelude + head + payload)


def binary_event(kind: str, /, **fields: object) -> bytes:
    """Return the frame of an event, such as "messageStop"."""
    headers = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    return binary_frame(headers, json.dumps(fields).encode())


def binary_exception(kind: str, /, **fields: object) -> bytes:
    """Return the frame of an error in mid-stream, such as "throttlingException"."""
    headers = {":exception-type": kind, ":message-type": "exception"}
    return binary_frame(headers, json.dumps(fields).encode())


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", crc32(data))


class ConverseWire(Wire):
    """Serves one request to /model/ID/converse-stream."""

    content_type = "application/vnd.amazon.eventstream"
    id_header = "x-amzn-RequestId"
    # The protocol has no comments. Clients skip an event of a type that they do not know.
    keepalive = binary_event("keepAlive")
    garbage = binary_event("contentBlockDelta", delta={"text": "lost"}).replace(b"lost", b"junk")

    def __init__(self, body: Json, path: str, number: int, stored: dict[str, Any]) -> None:
        super().__init__(body, path, number, stored)
        self.model = path.partition("/model/")[2].rpartition("/")[0]

    @classmethod
    def error_response(cls, error: HttpError) -> tuple[Json, dict[str, str]]:
        error_type = error.code or _ERROR_TYPES.get(error.status)
        return {"message": error.message}, {"x-amzn-ErrorType": error_type} if error_type else {}

    def error_frame(self) -> bytes:
        return binary_exception("internalServerException", message="scripted failure")

    def check(self) -> None:
        messages = self.body["messages"]
        roles = [message["role"] for message in messages]
        alternating = ["user", "assistant"] * (len(roles) // 2) + ["user"]
        require(roles == alternating, "roles must alternate, and begin and end with the user")
        for block in self.body.get("system", ()):
            require("cachePoint" in block or block["text"].strip(), "the system text is blank")
        self._check_tools()
        pairing = Pairing("[A-Za-z0-9_.:-]{1,64}")
        for position, message in enumerate(messages):
            self._check_message(message, position, pairing)
        pairing.require_all_answered()
        blocks = [block for message in messages for block in _all_blocks(message["content"])]
        _check_documents([block["document"] for block in blocks if "document" in block])
        blocks += [*self.body.get("system", ()), *self._tools]
        cache_points = sum("cachePoint" in block for block in blocks)
        require(cache_points <= _MAX_CACHE_POINTS, "there are too many cache points")

    @property
    def _tools(self) -> list[Json]:
        return list(self.body.get("toolConfig", {}).get("tools", ()))

    def _check_tools(self) -> None:
        if "toolConfig" not in self.body:
            return
        require(self._tools, "toolConfig has no tools")
        specs = [tool["toolSpec"] for tool in self._tools if "toolSpec" in tool]
        for spec in specs:
            require_tool_name(spec["name"])
            require(spec.get("description") != "", "a tool's description is empty")
        choice = self.body["toolConfig"].get("toolChoice", {})
        require(choice.keys() <= {"auto", "any", "tool"}, "toolChoice is auto, any or tool")
        if "tool" in choice:
            names = [spec["name"] for spec in specs]
            require(choice["tool"]["name"] in names, "toolChoice names no tool")

    def _check_message(self, message: Json, position: int, pairing: Pairing) -> None:
        blocks = list(message["content"])
        require(blocks, "a message is empty")
        _check_content(message)
        if any("toolUse" in block or "toolResult" in block for block in blocks):
            require(self._tools, "toolConfig must be defined when using toolUse and toolResult")
        while blocks and "toolResult" in blocks[0]:
            result = blocks.pop(0)["toolResult"]
            require(result["content"], "a tool result is empty")
            pairing.add_result(result["toolUseId"])
        pairing.require_all_answered()
        for block in blocks:
            if "toolUse" in block:
                use = block["toolUse"]
                pairing.add_call(use["toolUseId"], use["name"], use["input"])
            elif "toolResult" in block:  # A reply has the results of the server's own tools.
                require(message["role"] == "assistant", "tool results must come first")
                pairing.add_result(block["toolResult"]["toolUseId"])
            elif reasoning := block.get("reasoningContent", {}).get("reasoningText"):
                valid = reasoning.get("signature") == self._signature(reasoning["text"], position)
                require(valid, "The thinking block is bound to a different conversation.")

    def _signature(self, thinking: str, position: int) -> str:
        """Return the signature of reasoning in the message at this place in the conversation."""
        earlier = [message["content"] for message in self.body["messages"][:position]]
        covered = [
            [block for block in blocks if "cachePoint" not in block]
            for blocks in (self.body.get("system", ()), self._tools, *earlier)
        ]
        return self.sign(thinking, covered)

    def frames(self, reply: Reply) -> list[bytes]:
        frames = [binary_event("messageStart", role="assistant")]
        for index, (start, deltas) in enumerate(self._blocks(reply)):
            place = {"contentBlockIndex": index}
            if start:
                frames.append(binary_event("contentBlockStart", start=start, **place))
            frames += (binary_event("contentBlockDelta", delta=delta, **place) for delta in deltas)
            frames.append(binary_event("contentBlockStop", **place))
        counts = self._counts(reply.usage) | stated_cost(reply) if reply.usage else {}
        return [
            *frames,
            binary_event("messageStop", stopReason=_STOP_REASONS.get(reply.finish, reply.finish)),
            binary_event("metadata", usage=counts, metrics={"latencyMs": 1}),
            self.keepalive,
        ]

    def _blocks(self, reply: Reply) -> Iterator[tuple[Json | None, list[Json]]]:
        """Yield the start of each content block, which only a tool call has, and its deltas."""
        if reply.thinking:
            pieces = [{"text": word} for word in words(reply.thinking)]
            signature = self._signature(reply.thinking, len(self.body["messages"]))
            pieces.append({"signature": signature})
            yield None, [{"reasoningContent": piece} for piece in pieces]
        if reply.text:
            yield None, [{"text": word} for word in words(reply.text)]
        for index, call in enumerate(reply.calls):
            deltas = [{"toolUse": {"input": piece}} for piece in halves(argument_text(call))]
            yield {"toolUse": self._tool_use(call, index)}, deltas

    def _tool_use(self, call: ToolCall, index: int) -> Json:
        call_id = call.provider_id or f"tooluse_{self.number}_{index}"
        return {"toolUseId": call_id, "name": call.name}

    def _counts(self, usage: Usage) -> Json:
        """Return the usage object. Unlike ours, its `inputTokens` leaves out cached input."""
        counts: Json = {
            "inputTokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "outputTokens": usage.output_tokens,
            "totalTokens": usage.input_tokens + usage.output_tokens,
            "cacheReadInputTokens": usage.cache_read_tokens,
            "cacheWriteInputTokens": usage.cache_write_tokens,
        }
        if usage.cache_write_tokens:
            last_block = self.body["messages"][-1]["content"][-1]
            lifetime = last_block.get("cachePoint", {}).get("ttl", "5m")
            counts["cacheDetails"] = [{"ttl": lifetime, "inputTokens": usage.cache_write_tokens}]
        return counts


class UnstreamedConverseWire(ConverseWire):
    """Serves one request to /model/ID/converse, whose reply is one JSON object."""

    content_type = "application/json"
    keepalive = b" "
    garbage = b"junk"

    def error_frame(self) -> bytes:
        return self.garbage  # A body that has begun has no way to report an error.

    def frames(self, reply: Reply) -> list[bytes]:
        content: list[Json] = []
        if reply.thinking:
            signature = self._signature(reply.thinking, len(self.body["messages"]))
            signed = {"text": reply.thinking, "signature": signature}
            content.append({"reasoningContent": {"reasoningText": signed}})
        if reply.text:
            content.append({"text": reply.text})
        for index, call in enumerate(reply.calls):
            arguments = call.raw_arguments if call.arguments is None else call.arguments
            content.append({"toolUse": self._tool_use(call, index) | {"input": arguments}})
        response = {
            "output": {"message": {"role": "assistant", "content": content}},
            "stopReason": _STOP_REASONS.get(reply.finish, reply.finish),
            "usage": self._counts(reply.usage) | stated_cost(reply) if reply.usage else {},
        }
        return [json.dumps(response).encode(), self.keepalive, self.keepalive]


def _all_blocks(content: list[Json]) -> Iterator[Json]:
    """Yield a message's blocks, and those inside its tool results."""
    for block in content:
        yield block
        yield from block.get("toolResult", {}).get("content", ())


def _check_content(message: Json) -> None:
    blocks = list(_all_blocks(message["content"]))
    require(all(len(block) == 1 for block in blocks), "a block must have exactly one field")
    require(all(block.get("text", "-").strip() for block in blocks), "a text block is blank")
    require(sum("image" in block for block in blocks) <= _MAX_IMAGES, "there are too many images")
    kinds = [next(iter(block)) for block in message["content"]]
    if message["role"] == "assistant":
        require("image" not in kinds and "document" not in kinds, "only the user may send files")
    require("document" not in kinds or "text" in kinds, "a document needs a text block with it")


def _check_documents(documents: list[Json]) -> None:
    names = [document["name"] for document in documents]
    require(len(names) <= _MAX_DOCUMENTS, "there are too many documents")
    require(len(set(names)) == len(names), "two documents have the same name")
    for name in names:
        require(re.fullmatch(_DOCUMENT_NAME, name), f"invalid document name {name!r}")
