"""The server's side of OpenAI's Responses, with store mode.

The provider requires a reasoning item and the items that it led to to be sent back together. To
check that without keeping any state, each item's id contains a tag for its reply: the request's
number, followed by "r" if the reply had reasoning. So `fc_7r_0` needs `rs_7r` before it.
"""

import json
from itertools import pairwise
from typing import NamedTuple

from tallyloop import Stop, Usage
from tallyloop.testing.script import Reply, argument_text, words
from tallyloop.testing.wires.base import (
    FILLER,
    Json,
    Pairing,
    Wire,
    event,
    halves,
    require,
    stated_cost,
)

_INCOMPLETE_REASONS = {
    Stop.MAX_TOKENS: "max_output_tokens",
    Stop.REFUSAL: "content_filter",
    Stop.OTHER: "other",
}


class _StreamedItem(NamedTuple):
    """An output item, with the name of its delta events and the text that each of them carries."""

    item: Json
    delta_kind: str
    deltas: list[str]


class ResponsesWire(Wire):
    """Serves one request to /responses."""

    error_event = "error"

    def check(self) -> None:
        pairing = Pairing(".{1,64}")
        tags_with_reasoning = set()
        for item, following in pairwise([*self._conversation(), {}]):
            tag = item["id"].split("_")[1] if "id" in item else ""
            if item["type"] == "function_call_output":
                pairing.add_result(item["call_id"])
            elif item["type"] == "function_call":
                pairing.add_call(item["call_id"], item["name"], json.loads(item["arguments"]))
            elif item["type"] == "reasoning":
                valid = item.get("encrypted_content") == self.sign(item["id"])
                require(valid, "It could not be verified.", "invalid_encrypted_content")
                require(tag in following.get("id", "").split("_"), "reasoning lacks its next item")
                tags_with_reasoning.add(tag)
            elif item["type"] == "message" and item["role"] != "assistant":
                pairing.require_all_answered()
            if tag.endswith("r"):
                require(tag in tags_with_reasoning, "an item lacks its reasoning")
        pairing.require_all_answered()

    def _conversation(self) -> list[Json]:
        """Return the items of the stored response that the request continues, and then its own."""
        previous = self.body.get("previous_response_id")
        if previous is None:
            return self._input_items()
        message = f"Previous response {previous!r} not found."
        require(previous in self.stored, message, "previous_response_not_found")
        return [*self.stored[previous], *self._input_items()]

    def _input_items(self) -> list[Json]:
        """Return the request's items. A message may lack its type, or be just a user's string."""
        if isinstance(self.body["input"], str):
            return [{"type": "message", "role": "user", "content": self.body["input"]}]
        return [{"type": "message", **item} for item in self.body["input"]]

    def frames(self, reply: Reply) -> list[bytes]:
        response_id = f"resp_{self.number}"
        streamed = self._items(reply)
        frames = [event("response.created", response={"id": response_id, "status": "in_progress"})]
        for index, (item, delta_kind, deltas) in enumerate(streamed):
            place = {"output_index": index, "item_id": item["id"]}
            heading = {key: item[key] for key in ("type", "id", "name", "call_id") if key in item}
            frames.append(event("response.output_item.added", **place, item=heading))
            for delta in deltas:
                frames.append(event(f"response.{delta_kind}.delta", **place, delta=delta))
            frames.append(event("response.output_item.done", **place, item=item))

        output = [each.item for each in streamed]
        if self.body.get("store", True):
            self._store(response_id, reply, output)
        reason = _INCOMPLETE_REASONS.get(reply.finish)
        status = "incomplete" if reason else "completed"
        response = {
            "id": response_id,
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": output,
            "usage": _counts(reply.usage) | stated_cost(reply) if reply.usage else None,
        }
        return [*frames, event(f"response.{status}", response=response), FILLER, FILLER]

    def _items(self, reply: Reply) -> list[_StreamedItem]:
        tag = f"{self.number}r" if reply.thinking else str(self.number)
        items = []
        item: Json
        if reply.thinking:
            item = {
                "type": "reasoning",
                "id": f"rs_{tag}",
                "summary": [{"type": "summary_text", "text": reply.thinking}],
                "encrypted_content": self.sign(f"rs_{tag}"),
            }
            items.append(_StreamedItem(item, "reasoning_summary_text", words(reply.thinking)))
        if reply.text:
            content = [{"type": "output_text", "text": reply.text}]
            item = {"type": "message", "id": f"msg_{tag}", "role": "assistant", "content": content}
            items.append(_StreamedItem(item, "output_text", words(reply.text)))
        for index, call in enumerate(reply.calls):
            arguments = argument_text(call)
            item = {
                "type": "function_call",
                "id": f"fc_{tag}_{index}",
                "name": call.name,
                "call_id": call.provider_id or f"call_{self.number}_{index}",
                "arguments": arguments,
            }
            items.append(_StreamedItem(item, "function_call_arguments", list(halves(arguments))))
        return items

    def _store(self, response_id: str, reply: Reply, output: list[Json]) -> None:
        """Keep the conversation so far, for a later request to continue.

        A server never rejects what it wrote itself. So nothing is stored that `check` could reject:
        a call gets a valid name and valid arguments, and reasoning that led to nothing is left out.
        """
        conversation = self._conversation()
        if reply.text or reply.calls:
            for item in output:
                if item["type"] == "function_call":
                    conversation.append(item | {"arguments": "{}", "name": "f"})
                else:
                    conversation.append(item)
        self.stored[response_id] = conversation


def _counts(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
