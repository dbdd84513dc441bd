"""Encodes a request for the Chat Completions protocol."""

from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    SystemMessage,
    Thinking,
    ToolCall,
    ToolSpec,
    UserMessage,
)
from tallyloop.core.request import Request
from tallyloop.models import encoding
from tallyloop.models.encoding import EncodedRequest, wire_name
from tallyloop.models.json_fields import Json, without_empty
from tallyloop.models.profiles.profile import ModelProfile
from tallyloop.models.target import Target
from tallyloop.models.transcript import AnsweredCalls, Transcript


def encode(request: Request, target: Target) -> EncodedRequest:
    """Return the body for `request`.

    Raises:
        ModelError: The model's `tool_choice` names a tool that the request does not have.
    """
    profile = target.profile
    fields = {
        "model": target.name,
        "stream": True,
        "stream_options": {"include_usage": True} if profile.asks_for_usage else None,
        "tools": [_tool(tool) for tool in request.tools],
        "tool_choice": _tool_choice(request, target),
        profile.output_cap_field: target.output_cap(request),
        "response_format": _response_format(request),
        "reasoning_effort": target.effort_to_send,
        "temperature": target.temperature_to_send,
    }
    messages = _Messages.for_request(request, target)
    messages.ensure_input()
    if target.caching == "request":
        fields["cache_control"] = encoding.cache_control(target)
    elif target.caching == "key":
        fields["prompt_cache_key"] = messages.cache_key(request.system)
    system = _system_message(request, target)
    body = messages.body("messages", fields, first=system, cache_mark=target.caching == "messages")
    return EncodedRequest(body, {})


def _system_message(request: Request, target: Target) -> Json | None:
    if not request.system:
        return None
    if target.caching == "messages":
        return {"role": "system", "content": encoding.with_cache_mark(request.system, target)}
    return {"role": "system", "content": request.system}


def _tool(tool: ToolSpec) -> Json:
    function = {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parameters": tool.parameters,
    }
    return {"type": "function", "function": function}


def _tool_choice(request: Request, target: Target) -> Json | str | None:
    mode, required_tool = encoding.tool_choice(request, target)
    if required_tool:
        return {"type": "function", "function": {"name": required_tool}}
    return mode


def _response_format(request: Request) -> Json | None:
    if request.output is None:
        return None
    return {"type": "json_schema", "json_schema": encoding.openai_schema(request.output)}


class _Messages(Transcript):
    def __init__(self, target: Target, prefix: bytes) -> None:
        self.call_id_pattern = target.profile.call_id_pattern
        self.replies_need_input = target.profile.strict_order
        self._after_tool_result = False
        super().__init__(target, prefix)

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        profile = self.target.profile
        if profile.strict_order and self._after_tool_result:
            self.write_round(AssistantMessage(""), ())  # Only a reply may follow a tool result.
        if profile.system_only_first and isinstance(message, SystemMessage):
            message = encoding.as_user_message(message)
        role = "system" if isinstance(message, SystemMessage) else "user"
        self.write({"role": role, "content": _content(self.parts_of(message))})

    def write_round(self, reply: AssistantMessage, calls: AnsweredCalls) -> None:
        own = self.is_own(reply)
        item: Json = {"role": "assistant"}
        if calls:
            item["content"] = reply.text or None
            item["tool_calls"] = [_tool_call(call, own=own) for call, _ in calls]
        else:
            item["content"] = reply.text or encoding.NO_REPLY
        profile = self.target.profile
        if profile.always_send_reasoning:
            item["reasoning_content"] = ""
        if own and profile.reasoning_field != "never":
            for part in reply.parts:
                if isinstance(part, Thinking):
                    _add_reasoning(item, part, profile)
        self.write(item)

        texts, file_message = self.split_files(calls)
        for (call, _), text in zip(calls, texts, strict=True):
            self.write({"role": "tool", "tool_call_id": call.id, "content": text})
        self._after_tool_result = bool(calls)
        if file_message is not None:
            self.write_input(file_message)


def _content(parts: list[str | File]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]  # Every server takes a plain string, but not every server takes a list.
    return [content_part(part) for part in parts]


def content_part(part: str | File) -> Json:
    """Return a text, a PDF or an image as one part of a message's content."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Document):
        file = {"filename": encoding.pdf_name(part), "file_data": encoding.data_url(part)}
        return {"type": "file", "file": file}
    return {"type": "image_url", "image_url": {"url": encoding.data_url(part)}}


def _add_reasoning(item: Json, thinking: Thinking, profile: ModelProfile) -> None:
    """Send reasoning back as the profile says, which by default is as the decoder noted it came."""
    opaque = thinking.opaque or {}
    item |= without_empty({"reasoning_details": opaque.get("details")})
    field = _field_for_reasoning(opaque, profile)
    if field is None or not thinking.text:
        return
    if field == "tags":
        item["content"] = f"<think>{thinking.text}</think>{item['content'] or ''}"
    elif field == "content":  # Mistral has it in a block before the text.
        block = {"type": "thinking", "thinking": [{"type": "text", "text": thinking.text}]}
        text = [{"type": "text", "text": item["content"]}] if item["content"] else []
        item["content"] = [block, *text]
    else:
        item[field] = thinking.text


def _field_for_reasoning(opaque: Json, profile: ModelProfile) -> str | None:
    if profile.reasoning_field != "as_received":
        return profile.reasoning_field
    if opaque.get("replay") or profile.always_send_reasoning:
        return "reasoning_content"
    if opaque.get("details"):
        return None  # They have the same text, and its signature.
    return opaque.get("field")


def _tool_call(call: ToolCall, *, own: bool) -> Json:
    function = {"name": call.name, "arguments": encoding.argument_text(call)}
    item: Json = {"id": call.id, "type": "function", "function": function}
    if own and call.opaque:
        item |= call.opaque
    return item
