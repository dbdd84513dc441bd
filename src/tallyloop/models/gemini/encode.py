"""Encodes a request for Gemini's generateContent protocol."""

from msgspec.structs import replace

from tallyloop.core.messages import (
    AssistantMessage,
    File,
    Image,
    Part,
    SystemMessage,
    Text,
    Thinking,
    ToolCall,
    ToolSpec,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.request import Request
from tallyloop.models import encoding
from tallyloop.models.encoding import EncodedRequest, wire_name
from tallyloop.models.gemini import hosted
from tallyloop.models.json_fields import Json, without_empty
from tallyloop.models.target import Target
from tallyloop.models.transcript import AnsweredCalls, Transcript

# Gemini 3 wants a signature on the first call of each batch. It accepts this one for calls that
# another model made.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
# Gemini 2.5 takes a budget of tokens for thinking, where later models take a level.
_THINKING_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 8192}
_HIGHEST_THINKING_BUDGET = 24_576  # Every Gemini 2.5 model accepts this much.


def encode(request: Request, target: Target) -> EncodedRequest:
    """Return the body for `request`.

    Raises:
        ModelError: The model's `tool_choice` names a tool that the request does not have.
    """
    request, continuation_token = _rewind_to_continue(request, target)
    contents = _Contents.for_request(request, target)
    contents.ensure_input()
    fields: Json = {}
    if request.system:
        fields["systemInstruction"] = {"parts": [{"text": request.system}]}
    if not request.allow_tool_calls or target.tool_choice == "none":
        request = replace(request, hosted_tools=())  # The mode "NONE" stops only functions.
    fields["tools"] = [hosted.declaration(tool) for tool in request.hosted_tools]
    if request.tools:
        fields["tools"].append({"functionDeclarations": [_tool(tool) for tool in request.tools]})
    fields["toolConfig"] = _tool_config(request, target) or {}
    if (request.hosted_tools and request.tools) or contents.has_server_calls:
        # Built-in tools can be beside functions only if their calls are part of the history.
        fields["toolConfig"]["includeServerSideToolInvocations"] = True
    fields["generationConfig"] = _generation_config(request, target)
    fields["continuationToken"] = continuation_token
    return EncodedRequest(contents.body("contents", fields), {})


def _rewind_to_continue(request: Request, target: Target) -> tuple[Request, str | None]:
    """Return the request to send, and the continuation token to send with it, if there is one.

    The loop continues an unfinished reply by adding it and an automatic prompt to the history. If
    that reply came with a token, Gemini instead wants the original request again, with the token.
    """
    messages = request.messages
    token = None
    while len(messages) > 2:
        reply, prompt = messages[-2:]
        if not isinstance(prompt, UserMessage) or not prompt.automatic:
            break
        if not isinstance(reply, AssistantMessage) or reply.origin != target.origin:
            break
        if not reply.opaque or "resume" not in reply.opaque:
            break
        if not token:  # The latest reply's token is the one to use.
            token = reply.opaque["resume"]
        messages = messages[:-2]
    if not token:
        return request, None
    return replace(request, messages=messages), token


def _tool(tool: ToolSpec) -> Json:
    return {
        "name": wire_name(tool.name),
        "description": tool.description,
        "parametersJsonSchema": tool.parameters,
    }


def _tool_config(request: Request, target: Target) -> Json | None:
    mode, required_tool = encoding.tool_choice(request, target)
    if mode is None:
        return None
    config: Json = {"mode": "NONE" if mode == "none" else "ANY"}
    if required_tool:
        config["allowedFunctionNames"] = [required_tool]
    return {"functionCallingConfig": config}


def _generation_config(request: Request, target: Target) -> Json:
    config: Json = {"maxOutputTokens": target.output_cap(request)}
    if request.output:
        config["responseMimeType"] = "application/json"
        config["responseJsonSchema"] = request.output.schema
    config["temperature"] = target.temperature_to_send
    config["thinkingConfig"] = _thinking_config(target)
    return without_empty(config)


def _thinking_config(target: Target) -> Json | None:
    effort = target.effort_to_send
    if not effort:
        return None
    if effort == "none":
        return {"thinkingBudget": 0}
    if target.profile.effort_as_budget:
        budget = _THINKING_BUDGETS.get(effort, _HIGHEST_THINKING_BUDGET)
        return {"includeThoughts": True, "thinkingBudget": budget}
    return {"includeThoughts": True, "thinkingLevel": effort.upper()}


class _Contents(Transcript):
    replies_need_input = True
    has_server_calls = False

    def accepts_image(self, image: Image) -> bool:
        return super().accepts_image(image) and image.media_type != "image/gif"

    def write_input(self, message: UserMessage | SystemMessage) -> None:
        if isinstance(message, SystemMessage):
            message = encoding.as_user_message(message)
        parts = [_input_part(part) for part in self.parts_of(message)]
        self.write({"role": "user", "parts": parts})

    def write_round(self, reply: AssistantMessage, calls: AnsweredCalls) -> None:
        own = self.is_own(reply)
        parts = []
        for part in reply.parts:
            if encoded := _reply_part(part, own=own):
                parts.append(encoded)
                self.has_server_calls |= "toolCall" in encoded
        if calls and not own:
            first_call = next(part for part in parts if "functionCall" in part)
            first_call["thoughtSignature"] = _PLACEHOLDER_SIGNATURE
        if all(part.get("text") == "" or part.get("thought") for part in parts):
            parts.append({"text": encoding.NO_REPLY})
        self.write({"role": "model", "parts": parts})
        if calls:
            self._write_results(calls, own=own)

    def _write_results(self, calls: AnsweredCalls, *, own: bool) -> None:
        texts, file_message = self.split_files(calls, documents=False)
        parts, attached = [], []
        for (call, result), text in zip(calls, texts, strict=True):
            key = "output" if result.status is ToolStatus.OK else "error"
            response: Json = {**_id_and_name(call, own=own), "response": {key: text}}
            pdfs = [_input_part(pdf) for pdf in filter(self.accepts_document, result.documents)]
            if pdfs and self.target.profile.pdfs_in_results:
                response["parts"] = pdfs
            else:
                attached += pdfs
            parts.append({"functionResponse": response})
        self.write({"role": "user", "parts": parts + attached})
        if file_message is not None:
            self.write_input(file_message)


def _input_part(part: str | File) -> Json:
    if isinstance(part, str):
        return {"text": part or encoding.NO_INPUT}
    return {"inlineData": {"mimeType": part.media_type, "data": encoding.base64_of(part)}}


def _id_and_name(call: ToolCall, *, own: bool) -> Json:
    """Return the fields that identify a call, in the call itself and in its response.

    An id goes back only if Gemini gave one. Otherwise calls and responses pair by position.
    """
    if own and call.provider_id:
        return {"id": call.id, "name": call.name}
    return {"name": call.name}


def _reply_part(part: Part, *, own: bool) -> Json | None:
    """Return the JSON that sends a part of an earlier reply back, or `None` to leave it out."""
    opaque = part.opaque if own and part.opaque else {}
    if isinstance(part, ToolCall):
        call = {**_id_and_name(part, own=own), "args": part.arguments or {}}
        return {"functionCall": call, **opaque}
    if isinstance(part, Text) and (part.text or opaque):
        return {"text": part.text, **opaque}
    if not opaque:
        return None
    if isinstance(part, Thinking):
        return {"text": part.text, "thought": True, **opaque}
    return opaque
