"""The server's side of Gemini's generateContent, with Gemini 3's rule on thought signatures."""

from itertools import pairwise

from tallyloop import Stop, ToolCall, Usage
from tallyloop.testing.script import Reply, words
from tallyloop.testing.wires.base import (
    FILLER,
    Json,
    Wire,
    frame,
    require,
    require_tool_name,
    stated_cost,
)

_FINISH_REASONS = {Stop.MAX_TOKENS: "MAX_TOKENS", Stop.REFUSAL: "SAFETY", Stop.OTHER: "OTHER"}
# A client sends this in place of a signature, for a call that another model made.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"


class GeminiWire(Wire):
    """Serves one request to :streamGenerateContent."""

    def check(self) -> None:
        contents = self.body["contents"]
        require(contents[-1]["role"] == "user", "the last content must be the user's")
        # With an empty content at each end, the first and the last are checked like the others.
        empty: Json = {"role": None, "parts": []}
        for previous, content in pairwise([empty, *contents, empty]):
            asked = _ids_and_names(previous, "functionCall")
            answered = _ids_and_names(content, "functionResponse")
            require(asked == answered, "function responses must match the calls before them")
            if content is not empty:
                self._check_content(content, previous["role"])
            for _, name in answered:
                require_tool_name(name)

    def _check_content(self, content: Json, previous_role: str | None) -> None:
        require(content["parts"], "a content has no parts")
        for part in content["parts"]:
            if "thoughtSignature" in part:
                valid = part["thoughtSignature"] in (_PLACEHOLDER_SIGNATURE, self.sign())
                require(valid, "Corrupted thought signature.")
            else:
                require(part.get("text") != "", "a text part is empty")
        calls = [part for part in content["parts"] if "functionCall" in part]
        if calls:
            require(previous_role == "user", "a function call must follow a user's content")
            require("thoughtSignature" in calls[0], "A call is missing a thought_signature.")

    def frames(self, reply: Reply) -> list[bytes]:
        parts: list[Json] = [
            *({"text": word, "thought": True} for word in words(reply.thinking)),
            *({"text": word} for word in words(reply.text)),
        ]
        # The signature goes on the first call or, if there is none, on the last part.
        for index, call in enumerate(reply.calls):
            part: Json = {"functionCall": _function_call(call)}
            if index == 0:
                part["thoughtSignature"] = self.sign()
            parts.append(part)
        last_part = {"text": ""}
        if not reply.calls:
            last_part["thoughtSignature"] = self.sign()

        counts = _counts(reply.usage) | stated_cost(reply) if reply.usage else None
        reason = _FINISH_REASONS.get(reply.finish, "STOP")
        finish_signal = self._chunk(last_part, counts, finishReason=reason)
        return [*map(self._chunk, parts), finish_signal, FILLER, FILLER]

    def _chunk(self, part: Json, counts: Json | None = None, **fields: str) -> bytes:
        candidate = {"content": {"role": "model", "parts": [part]}, **fields}
        return frame(
            {"responseId": f"gen-{self.number}", "candidates": [candidate], "usageMetadata": counts}
        )


def _ids_and_names(content: Json, kind: str) -> list[tuple[str | None, str]]:
    """Return the id and the name of each of a content's function calls, or of its responses."""
    functions = [part[kind] for part in content["parts"] if kind in part]
    return [(function.get("id"), function["name"]) for function in functions]


def _function_call(call: ToolCall) -> Json:
    # Gemini sends arguments already parsed, so broken ones are sent as a value that is no object.
    arguments = [call.raw_arguments] if call.arguments is None else call.arguments
    function: Json = {"name": call.name, "args": arguments}
    if call.provider_id:
        function["id"] = call.provider_id
    return function


def _counts(usage: Usage) -> Json:
    """Return the usage object. Unlike ours, its count of the output leaves out the reasoning."""
    return {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cache_read_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
    }
