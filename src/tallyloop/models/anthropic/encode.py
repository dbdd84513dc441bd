"""Encodes a request for Anthropic's Messages protocol."""

from tallyloop.core.codec import dumps_for_wire
from tallyloop.core.documents import name_of
from tallyloop.core.hosted import CodeExecution
from tallyloop.core.limits import MIB
from tallyloop.core.messages import (
    AssistantMessage,
    Document,
    File,
    Image,
    Opaque,
    Part,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    ToolSpec,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.request import Request
from tallyloop.models import encoding, images
from tallyloop.models.anthropic import hosted
from tallyloop.models.encoding import EncodedRequest, wire_name
from tallyloop.models.json_fields import Json, text_at, without_empty
from tallyloop.models.target import Target
from tallyloop.models.transcript import AnsweredCalls, Transcript

_MAX_IMAGE_BYTES = 5 * MIB * 3 // 4  # The limit of 5 MiB applies to the base64 form.
_MAX_IMAGE_SIDE = 8000


def encode(request: Request, target: Target) -> EncodedRequest:
    """Return the body for `request`, and the fingerprint to store with its reply.

    Raises:
        ModelError: The model's `tool_choice` names a tool that the request does not have.
    """
    prefix: Json = {
        "system": request.system if request.system.strip() else "",
        "tools": [*map(_tool, request.tools), *map(hosted.declaration, request.hosted_tools)],
    }
    request = hosted.with_paired_blocks(request, target)
    # A signature is bound to the system prompt and the tools, as well as to every earlier message.
    messages = _Messages.for_request(request, target, dumps_for_wire(prefix))
    messages.ensure_input()  # Recent models refuse to continue their own words.
    fields = {
        "model": target.name,
        "stream": True,
        "max_tokens": target.output_cap(request)
        or output_cap(target, target.profile.context_window),
        **prefix,
        "container": messages.container if CodeExecution() in request.hosted_tools else None,
        "tool_choice": _tool_choice(request, target),
        "output_config": _output_config(request, target),
        "thinking": {"type": "disabled"} if target.effort_to_send == "none" else None,
        "temperature": target.temperature_to_send,
    }
    if version := target.provider.version_in_body:  # The URL names the model.
        del fields["model"]
        fields["anthropic_version"] = version
    if target.caching == "request":  # The server places the mark, so no message ever changes.
        fields["cache_control"] = encoding.cache_control(target)
    marks_messages = target.caching == "messages"
    if marks_messages and prefix["system"]:
        fields["system"] = encoding.with_cache_mark(request.system, target)
    body = messages.body("messages", fields, cache_mark=marks_messages)
    return EncodedRequest(body, {"after": messages.fingerprint})


def output_cap(target: Target, window: int | None) -> int:
    """Return the value for `max_tokens`, which this protocol requires in every request.

    It is the user's cap if there is one. Otherwise it is the usual one for the model's effort,
    lowered if need be to a share of `window`.
    """
    if chosen := target.output_cap():
        return chosen
    if window is None:
        return target.usual_output_cap
    share = 3 if target.effort_to_send in ("xhigh", "max") else 4
    return min(target.usual_output_cap, max(window // share, 1))


def _tool(tool: ToolSpec) -> Json:
    item: Json = {"name": wire_name(tool.name)}
    if tool.description:
        item["description"] = tool.description
    item["input_schema"] = tool.parameters
    return item


def _tool_choice(request: Request, target: Target) -> Json | None:
    mode, required_tool = encoding.tool_choice(request, target)
    if required_tool:
        return {"type": "tool", "name": required_tool}
    if mode == "required":
        return {"type": "any"}
    if mode == "none":
        return {"type": "none"}
    return None


def _output_config(request: Request, target: Target) -> Json:
    config: Json = {}
    if target.effort_to_send != "none":  # That level is sent as `thinking`.
        config["effort"] = target.effort_to_send
    if request.output:
        config["format"] = {"type": "json_schema", "schema": request.output.schema}
    return without_empty(config)


class _Messages(Transcript):
    replies_need_input = True
    # This is true after a reply that the server paused (`pause_turn`) while running its own tools.
    _after_paused_reply = False

    def __init__(self, target: Target, prefix: bytes) -> None:
        super().__init__(target, prefix)
        self.container: str | None = None  # This is where the model last ran code.
        self._urls_found: set[str] = set()  # These are in the search results that are sent back.

    def accepts_image(self, image: Image) -> bool:
        if not super().accepts_image(image):
            return False
        return images.is_within(image, max_bytes=_MAX_IMAGE_BYTES, max_side=_MAX_IMAGE_SIDE)

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        after_paused_reply = self._after_paused_reply
        self._after_paused_reply = False
        if isinstance(message, SystemMessage):
            message = encoding.as_user_message(message)
        if after_paused_reply and message.automatic:
            return  # The server continues a paused reply only if nothing is sent after it.
        blocks = self._content_blocks(message)
        if not blocks:
            blocks = [_content_block(encoding.NO_INPUT)]
        self.write({"role": "user", "content": blocks})

    def write_round(self, reply: AssistantMessage, calls: AnsweredCalls) -> None:
        own = self.is_own(reply)
        unedited = self.is_unedited(reply)
        blocks = []
        for part in reply.parts:
            if block := _reply_block(part, own=own, unedited=unedited):
                blocks.append(self._with_sources(block, part) if own and part.opaque else block)
        self._after_paused_reply = own and hosted.is_paused(reply)
        if own:
            self._note_container(reply)
        while blocks and blocks[-1].get("type") in ("thinking", "redacted_thinking"):
            blocks.pop()  # A message may not end in thinking.
        if not blocks:
            blocks = [_content_block(encoding.NO_REPLY)]
        self.write({"role": "assistant", "content": blocks})
        if calls:
            results = [self._result_block(call, result) for call, result in calls]
            self.write({"role": "user", "content": results})

    def _with_sources(self, block: Json, part: Part) -> Json:
        """Return `block` with its citations. One goes back only after the result that it cites."""
        if isinstance(part, Opaque):
            results = hosted.search_results_in(block) or []
            self._urls_found.update(text_at(result, "url") for result in results)
        elif isinstance(part, Text) and part.opaque:
            given = part.opaque.get("citations", ())
            if citations := [each for each in given if text_at(each, "url") in self._urls_found]:
                return {**block, "citations": citations}
        return block

    def _note_container(self, reply: AssistantMessage) -> None:
        self.container = text_at(reply.opaque, "container") or self.container
        for part in reply.parts:
            result = part.opaque.get("content") if isinstance(part, Opaque) else None
            if text_at(result, "error_code") == "container_expired":
                self.container = None

    def _result_block(self, call: ToolCall, result: ToolResult) -> Json:
        blocks = self._content_blocks(result)
        is_error = result.status is not ToolStatus.OK
        if is_error and not all("text" in block for block in blocks):
            blocks.insert(0, _content_block(encoding.CALL_FAILED))
            is_error = False
        item: Json = {"type": "tool_result", "tool_use_id": call.id}
        if len(blocks) == 1 and "text" in blocks[0]:
            item["content"] = blocks[0]["text"]
        elif blocks:
            item["content"] = blocks
        elif is_error:
            item["content"] = "Error"  # An error result may not be empty.
        if is_error:
            item["is_error"] = True
        return item

    def _content_blocks(self, message: UserMessage | ToolResult) -> list[Json]:
        """Return a message's content as blocks, without blank text, which the server rejects."""
        parts = self.parts_of(message)
        return [_content_block(part) for part in parts if not isinstance(part, str) or part.strip()]


def _content_block(part: str | File) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.media_type, "data": encoding.base64_of(part)}
    if isinstance(part, Document):
        title = name_of(part) if part.name else None
        return without_empty({"type": "document", "source": source, "title": title})
    return {"type": "image", "source": source}


def _reply_block(part: Part, *, own: bool, unedited: bool) -> Json | None:
    """Return the block that sends a part of an earlier reply back, or `None` to leave it out."""
    if isinstance(part, Text):
        return _content_block(part.text) if part.text.strip() else None
    if isinstance(part, ToolCall):
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments or {}}
    if isinstance(part, Thinking):
        # The server rejects thinking that has no signature, or a signature for another history.
        if not part.opaque or not unedited:
            return None
        if "data" in part.opaque:
            return {"type": "redacted_thinking", **part.opaque}
        return {"type": "thinking", "thinking": part.text, **part.opaque}
    return part.opaque if own else None
