"""Builds the attributes of spans, named by OpenTelemetry's GenAI semantic conventions 0.1.0."""

from collections.abc import Mapping
from typing import TypeAlias

import msgspec

from tallyloop import CallRow, CallStatus, Cancelled, ModelError, Stop, ToolCall, TraceContext
from tallyloop.frontend import usd_text, without_surrogates

Attributes: TypeAlias = dict[str, str | int | float | bool | tuple[str, ...]]

# Content is limited because a collector drops a whole batch of spans if it is too large.
_MAX_CONTENT_CHARS = 64_000
_MAX_TOOL_NAME_CHARS = 128
# These tables have the conventions' names wherever they differ from ours.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {Stop.END_TURN: "stop", Stop.MAX_TOKENS: "length", Stop.REFUSAL: "content_filter"}


def of_operation(operation: str, context: TraceContext) -> Attributes:
    """Return the attributes that every span has."""
    attributes: Attributes = {"gen_ai.operation.name": operation}
    if context.session_id:
        attributes["gen_ai.conversation.id"] = context.session_id
    return attributes


def of_run(row: CallRow) -> Attributes:
    """Return the id and the labels of the run that made a call."""
    labels = {f"tallyloop.label.{name}": value for name, value in row.labels.items()}
    return {"tallyloop.run.id": row.run, **labels}


def of_agent(name: str | None) -> Attributes:
    """Return the attribute that names an agent, if it has a name."""
    return {"gen_ai.agent.name": name} if name else {}


def of_request(row: CallRow, context: TraceContext) -> Attributes:
    """Return what is known about a model call when it starts."""
    return {
        **of_operation("generate_content" if row.provider == "gemini" else "chat", context),
        **of_run(row),
        **of_agent(row.agent),
        "gen_ai.provider.name": _PROVIDERS.get(row.provider, row.provider),
        "gen_ai.request.model": row.model,
        "gen_ai.request.stream": True,
        "tallyloop.call.id": row.id,
        "tallyloop.call.purpose": row.purpose,
        "tallyloop.call.attempt": row.attempt,
        "tallyloop.call.fallback": row.fallback,
    }


def of_response(row: CallRow) -> Attributes:
    """Return what is known about a model call once it has ended."""
    seconds_to_first_chunk = None
    if row.first_token_ms is not None:
        seconds_to_first_chunk = row.first_token_ms / 1000
    attributes: dict[str, str | int | float | None] = {
        "gen_ai.usage.input_tokens": row.usage.input_tokens,
        "gen_ai.usage.output_tokens": row.usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": row.usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": row.usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": row.usage.reasoning_tokens,
        "gen_ai.response.id": row.response_id,
        "gen_ai.response.model": row.served_model,
        "gen_ai.response.time_to_first_chunk": seconds_to_first_chunk,
        "tallyloop.usage.source": row.source.value,
        "tallyloop.cost_usd": usd_text(row.cost),
        "tallyloop.billed": row.billed,
        "tallyloop.service_tier": row.service_tier,
        "tallyloop.speed": row.speed,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def of_tool(call: ToolCall, context: TraceContext) -> Attributes:
    """Return the attributes of a tool call, without its arguments."""
    return {
        **of_operation("execute_tool", context),
        "gen_ai.tool.name": exportable(call.name, _MAX_TOOL_NAME_CHARS),
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
    }


def call_error_type(row: CallRow) -> str | None:
    """Return the `error.type` of a model call, or None if it succeeded."""
    if row.status is CallStatus.OK:
        return None
    return row.error or row.status.value


def run_error_type(error: Exception) -> str:
    """Return the `error.type` of a run that ended with this error."""
    if isinstance(error, ModelError):
        return error.kind.value
    if isinstance(error, Cancelled):
        return "cancelled"
    return type(error).__name__


def finish_reason(stop: Stop) -> str:
    """Return the conventions' name for a stop reason, or ours if they have none."""
    return _FINISH_REASONS.get(stop, stop.value)


def exportable(text: str, max_chars: int = _MAX_CONTENT_CHARS) -> str:
    """Shorten a text, and replace its lone surrogates, which an exporter cannot encode."""
    if len(text) > max_chars:
        text = text[:max_chars] + "..."
    return without_surrogates(text)


def output_messages(texts: Mapping[str, str], reason: str | None = None) -> str:
    """Return the JSON for `gen_ai.output.messages`.

    Args:
        texts: What the model wrote, under the keys "reasoning" and "text".
        reason: The finish reason, if it is known.
    """
    parts = [{"type": kind, "content": exportable(text)} for kind, text in texts.items() if text]
    message: dict[str, object] = {"role": "assistant", "parts": parts}
    if reason:
        message["finish_reason"] = reason
    return msgspec.json.encode([message]).decode()
