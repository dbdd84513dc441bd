"""Encodes a request for OpenAI's Responses protocol.

A request normally carries the whole history. With `store=True` it names a response that the server
has stored, and carries only what came after that.
"""

from tallyloop.core.hosted import CodeExecution
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Opaque,
    Part,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolSpec,
    UserMessage,
)
from tallyloop.core.request import Request
from tallyloop.models import encoding
from tallyloop.models.encoding import EncodedRequest, wire_name
from tallyloop.models.json_fields import Json, without_empty
from tallyloop.models.responses import hosted
from tallyloop.models.target import Target
from tallyloop.models.transcript import AnsweredCalls, Transcript


def encode(request: Request, target: Target) -> EncodedRequest:
    """Return the body for `request` and, with `store=True`, the fingerprint to keep with its reply.

    Raises:
        ModelError: The model's `tool_choice` names a tool that the request does not have.
    """
    items = _Items.for_request(request, target)
    previous_id = None
    start = 0
    if items.awaits_reply:  # Otherwise nothing follows the stored response, and input is required.
        previous_id = items.stored_response_id
        start = items.stored_bytes
    # A model that cannot reason rejects the fields that ask for its reasoning.
    will_reason = target.effort_to_send not in (None, "none")
    reasoning = {"effort": target.effort_to_send}
    if will_reason and target.profile.reasoning_summaries:
        reasoning["summary"] = "auto"
    include = ["reasoning.encrypted_content"] if will_reason and not target.store else []
    if CodeExecution() in request.hosted_tools:
        include.append("code_interpreter_call.outputs")  # Otherwise they could not be sent back.
    fields = {
        "model": target.name,
        "stream": True,
        "store": target.store,  # This is always sent, because the server's default is to store.
        "previous_response_id": previous_id,
        "instructions": request.system,  # A stored response does not carry these forward.
        "tools": [*map(_tool, request.tools), *map(hosted.declaration, request.hosted_tools)],
        "max_tool_calls": hosted.max_tool_calls(request.hosted_tools),
        "tool_choice": _tool_choice(request, target),
        "max_output_tokens": target.output_cap(request),
        "text": _text_format(request),
        "reasoning": without_empty(reasoning),
        "include": include,
        "temperature": target.temperature_to_send,
    }
    if target.caching == "key":
        fields["prompt_cache_key"] = items.cache_key(request.system)
    elif target.caching != "automatic":  # This protocol's messages have no place for a mark.
        fields["cache_control"] = encoding.cache_control(target)
    opaque = {"after": items.fingerprint} if target.store else {}
    return EncodedRequest(items.body("input", fields, start=start), opaque)


def _tool(tool: ToolSpec) -> Json:
    return {
        "type": "function",
        "name": wire_name(tool.name),
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,  # Otherwise optional parameters may become required.
    }


def _tool_choice(request: Request, target: Target) -> Json | str | None:
    mode, required_tool = encoding.tool_choice(request, target)
    if required_tool:
        return {"type": "function", "name": required_tool}
    return mode


def _text_format(request: Request) -> Json | None:
    if request.output is None:
        return None
    return {"format": {"type": "json_schema", **encoding.openai_schema(request.output)}}


class _Items(Transcript):
    """The `input` list of a request.

    Attributes:
        stored_response_id: The latest response that the server has stored with this very history.
        stored_bytes: How much of `encoded` that response stands for.
    """

    stored_response_id: str | None = None
    stored_bytes = 0

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        role = "system" if isinstance(message, SystemMessage) else "user"
        self.write({"type": "message", "role": role, "content": _content(self.parts_of(message))})

    def write_round(self, reply: AssistantMessage, calls: AnsweredCalls) -> None:
        stored_id = self._stored_id_of(reply)
        self._write_reply(reply)
        # The server knows the calls only by its own ids, and must get an output for each.
        if stored_id and all(call.id == call.provider_id for call, _ in calls):
            self.stored_response_id = str(stored_id)
            self.stored_bytes = len(self.encoded)
        for call, result in calls:
            output = _content(self.parts_of(result))
            self.write({"type": "function_call_output", "call_id": call.id, "output": output})

    def _stored_id_of(self, reply: AssistantMessage) -> object:
        """Return the id under which the server has stored `reply` after this history, if it has."""
        if self.target.store and reply.opaque and self.is_unedited(reply):
            return reply.opaque.get("id")
        return None

    def _write_reply(self, reply: AssistantMessage) -> None:
        own = self.is_own(reply)
        # An item's id obliges us to send the reasoning that led to it, so both go or neither does.
        with_reasoning = own and _can_send_reasoning(reply)
        has_reasoned = any(isinstance(part, Thinking) for part in reply.parts)
        items = []
        for part in reply.parts:
            if isinstance(part, Opaque) and part.tool and not has_reasoned:
                if own and part.opaque.get("status") == "completed":
                    items.append(part.opaque)
            elif item := _reply_item(part, own=own, with_reasoning=with_reasoning):
                items.append(item)
        while items and items[-1].get("type") == "reasoning":
            items.pop()  # Reasoning must be followed by another item.
        for item in items:
            self.write(item)


def _can_send_reasoning(reply: AssistantMessage) -> bool:
    """Say whether a reply has reasoning, and the content of all of it is known.

    An id alone will not do, because the server can look one up only if it has stored it.
    """
    has_reasoning = False
    for part in reply.parts:
        if isinstance(part, Thinking):
            opaque = part.opaque or {}
            if "encrypted_content" not in opaque and "content" not in opaque:
                return False
            has_reasoning = True
    return has_reasoning


def _reply_item(part: Part, *, own: bool, with_reasoning: bool) -> Json | None:
    """Return the item that sends a part of an earlier reply back, or `None` to leave it out."""
    opaque = part.opaque if own and part.opaque else {}
    id_field = without_empty({"id": opaque.get("id")}) if with_reasoning else {}
    if isinstance(part, ToolCall):
        return {
            "type": "function_call",
            **id_field,
            "call_id": part.id,
            "name": part.name,
            "arguments": encoding.argument_text(part),
        }
    if isinstance(part, Text):
        return _message_item(part.text, id_field, opaque.get("phase")) if part.text else None
    if not with_reasoning:
        return None
    if isinstance(part, Thinking):
        return {"type": "reasoning", "summary": [], **opaque}
    return opaque


def _message_item(text: str, id_field: Json, phase: object) -> Json:
    message = without_empty({"type": "message", "role": "assistant", "phase": phase})
    if not id_field:
        return {**message, "content": text}
    # With an id, the message must have the full form in which the server sent it.
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {**message, **id_field, "status": "completed", "content": content}


def _content(parts: list[str | File]) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    blocks: list[Json] = []
    for part in parts:
        if isinstance(part, str):
            blocks.append({"type": "input_text", "text": part})
        elif isinstance(part, Document):
            name, url = encoding.pdf_name(part), encoding.data_url(part)
            blocks.append({"type": "input_file", "filename": name, "file_data": url})
        else:
            url = encoding.data_url(part)
            blocks.append({"type": "input_image", "image_url": url, "detail": "auto"})
    return blocks
