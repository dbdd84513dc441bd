"""The server's side of Anthropic's Messages.

A thinking block's signature covers all that came before it in the conversation, so a client that
changes anything earlier and sends the block back is rejected.
"""

from tallyloop import Stop, Usage
from tallyloop.testing.script import Reply, argument_text, words
from tallyloop.testing.wires.base import (
    Json,
    Pairing,
    Wire,
    event,
    halves,
    require,
    require_tool_name,
    stated_cost,
)

_STOP_REASONS = {Stop.OTHER: "unheard_of"}


class AnthropicWire(Wire):
    """Serves one request to /messages."""

    error_event = "error"

    def check(self) -> None:
        messages = self.body["messages"]
        require(self.body.get("max_tokens"), "max_tokens is required")
        require(messages[0]["role"] == "user", "the first message must be the user's")
        # A reply that paused in a server-side tool is continued by sending it back as it is.
        calls = ("server_tool_use", "mcp_tool_use")
        paused = any(block["type"] in calls for block in _content_blocks(messages[-1]))
        require(messages[-1]["role"] == "user" or paused, "assistant prefill is not supported")
        for tool in self.body.get("tools", ()):
            require_tool_name(tool["name"])
        pairing = Pairing("[A-Za-z0-9_-]+")
        for position, message in enumerate(messages):
            self._check_message(message, position, pairing)
        pairing.require_all_answered()

    def _check_message(self, message: Json, position: int, pairing: Pairing) -> None:
        require(message["role"] in ("user", "assistant") and message["content"], "bad message")
        blocks = _content_blocks(message)
        while blocks and blocks[0]["type"] == "tool_result":
            pairing.add_result(blocks.pop(0)["tool_use_id"])
        pairing.require_all_answered()
        for block in blocks:
            require(block["type"] != "tool_result", "tool results must come first")
            if block["type"] == "text":
                require(block["text"].strip(), "a text block is blank")
            elif block["type"] == "tool_use":
                pairing.add_call(block["id"], block["name"], block["input"])
            elif block["type"] == "thinking":
                valid = block["signature"] == self._signature(block["thinking"], position)
                require(valid, "The thinking block is bound to a different conversation.")

    def _signature(self, thinking: str, position: int) -> str:
        """Return the signature of thinking in the message at this place in the conversation."""
        earlier = self.body["messages"][:position]
        return self.sign(thinking, self.body.get("system"), self.body.get("tools"), earlier)

    def frames(self, reply: Reply) -> list[bytes]:
        opening_counts = _opening_counts(reply.usage) if reply.usage else None
        closing_counts = _closing_counts(reply.usage) | stated_cost(reply) if reply.usage else None
        message = {"id": f"msg_{self.number}", "usage": opening_counts}
        frames = [event("message_start", message=message)]
        for index, (block, deltas) in enumerate(self._blocks(reply)):
            frames.append(event("content_block_start", index=index, content_block=block))
            frames += (event("content_block_delta", index=index, delta=delta) for delta in deltas)
            frames.append(event("content_block_stop", index=index))
        stop = {"stop_reason": _STOP_REASONS.get(reply.finish, reply.finish)}
        return [
            *frames,
            event("message_delta", delta=stop, usage=closing_counts),
            event("ping"),
            event("message_stop"),
        ]

    def _blocks(self, reply: Reply) -> list[tuple[Json, list[Json]]]:
        """Return each content block as it is at its start, with the deltas that then fill it."""
        blocks: list[tuple[Json, list[Json]]] = []
        if reply.thinking:
            deltas = [
                {"type": "thinking_delta", "thinking": word} for word in words(reply.thinking)
            ]
            signature = self._signature(reply.thinking, len(self.body["messages"]))
            deltas.append({"type": "signature_delta", "signature": signature})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if reply.text:
            deltas = [{"type": "text_delta", "text": word} for word in words(reply.text)]
            blocks.append(({"type": "text", "text": ""}, deltas))
        for index, call in enumerate(reply.calls):
            call_id = call.provider_id or f"toolu_{self.number}_{index}"
            block = {"type": "tool_use", "id": call_id, "name": call.name, "input": {}}
            pieces = halves(argument_text(call))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
            blocks.append((block, deltas))
        return blocks


def _opening_counts(usage: Usage) -> Json:
    """Return the first event's usage. Unlike ours, its `input_tokens` leaves out cached input."""
    return {
        "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": min(usage.output_tokens, 1),
    }


def _closing_counts(usage: Usage) -> Json:
    return {
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class VertexClaudeWire(AnthropicWire):
    """Serves one request to Claude on Vertex AI, whose URL names the model."""

    def check(self) -> None:
        require("model" not in self.body, "model: Extra inputs are not permitted")
        require(self.body.get("anthropic_version"), "anthropic_version: Field required")
        super().check()


def _content_blocks(message: Json) -> list[Json]:
    """Return a message's blocks. A string is short for one block of text."""
    if isinstance(message["content"], str):
        return [{"type": "text", "text": message["content"]}]
    return list(message["content"])
