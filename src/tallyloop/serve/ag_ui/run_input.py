"""The body of a request, which AG-UI calls `RunAgentInput`, and what is taken from it."""

import re
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct

from tallyloop import InputError, ToolSpec, UserMessage
from tallyloop.frontend import checked_input, encode_json, excerpt
from tallyloop.serve.ag_ui.messages import Json
from tallyloop.serve.attachments import File, user_message
from tallyloop.serve.bodies import check_name, invalid_value
from tallyloop.serve.limits import RequestLimits
from tallyloop.serve.problems import invalid, too_large

T = TypeVar("T")

MAX_TOOLS = 64
MAX_DESCRIPTION_CHARS = 8_192
MAX_SCHEMA_BYTES = 16_384
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


class PostedMessage(Struct, frozen=True, rename="camel"):
    """A message of the client's history. Its content is checked only if it is used."""

    id: str
    role: str
    content: Any = None
    tool_calls: Any = None
    tool_call_id: str | None = None
    error: str | None = None

    def equals(self, message: Json) -> bool:
        """Return whether it is this message of a snapshot."""
        fields = (self.id, self.role, self.content, self.tool_calls)
        return fields == tuple(message.get(name) for name in ("id", "role", "content", "toolCalls"))


class Tool(Struct, frozen=True):
    """A tool that the client runs."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class ResumeEntry(Struct, frozen=True, rename="camel"):
    """The answer to one interrupt."""

    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class RunInput(Struct, frozen=True, rename="camel"):
    """A request to run the agent. Its `state`, `context` and `forwardedProps` are ignored."""

    thread_id: str
    run_id: str
    messages: list[PostedMessage]
    tools: list[Tool] | None = None
    resume: list[ResumeEntry] | None = None

    def last_user_index(self) -> int | None:
        """Return the place of the last user message, if there is one."""
        places = reversed(range(len(self.messages)))
        return next((at for at in places if self.messages[at].role == "user"), None)


class _Source(Struct, frozen=True, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(Struct, frozen=True):
    type: Literal["text", "image", "audio", "video", "document"]
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


def converted(value: object, type: type[T], field: str) -> T:
    """Return a part of the body as a value of a type.

    Raises:
        Problem: It is not of that type. The problem names the place under `field`.
    """
    try:
        return msgspec.convert(value, type)
    except msgspec.ValidationError as error:
        problem = invalid_value(error)
        inner = problem.field or ""
        path = f"{field}.{inner}".replace(".[", "[").removesuffix(".")
        raise invalid(path, f"`{field}` cannot be used. {problem.message}") from None


def prompt_at(body: RunInput, index: int, limits: RequestLimits) -> UserMessage:
    """Return the user message that has this place in the body, as an input to submit.

    Raises:
        Problem: It cannot be stored, or not under its id and the thread's.
    """
    message = body.messages[index]
    check_name("threadId", body.thread_id)
    check_name(f"messages[{index}].id", message.id)
    try:
        return checked_input(content_of(message, index, limits))
    except InputError as error:
        raise invalid(f"messages[{index}].content", str(error)) from None


def content_of(message: PostedMessage, index: int, limits: RequestLimits) -> UserMessage:
    """Return the text and files of the user's or tool's message that has this place in the body.

    Raises:
        Problem: The content is malformed, or has a file that cannot be used.
    """
    if isinstance(message.content, str):
        return UserMessage(message.content)
    field = f"messages[{index}].content"
    parts = converted(message.content, list[_Part], field)
    text = "\n\n".join(part.text for part in parts if part.type == "text")
    files = [_file(part, f"{field}[{at}]") for at, part in enumerate(parts) if part.type != "text"]
    # An error counts the files alone, so it does not call them the content.
    return user_message(text, files, limits, field=f"messages[{index}].files")


def _file(part: _Part, field: str) -> File:
    source = part.source
    if source is None or not (source.type == "data" or source.value.startswith("data:")):
        message = 'Send a file\'s bytes in a `source` of the type "data". No URL is fetched.'
        raise invalid(f"{field}.source", message)
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return File(source.value, source.mime_type or "", name if isinstance(name, str) else "")


def client_tools(tools: Sequence[Tool]) -> list[ToolSpec]:
    """Return the client's tools, as the model is to be offered them.

    Raises:
        Problem: There are too many, two have one name, or one is malformed or too large.
    """
    if len(tools) > MAX_TOOLS:
        raise too_large(f"A client may offer at most {MAX_TOOLS} tools. Send fewer.", "tools")
    specs: dict[str, ToolSpec] = {}
    for index, tool in enumerate(tools):
        if tool.name in specs:
            message = f"Two tools are called {tool.name}. Rename one."
            raise invalid(f"tools[{index}].name", message)
        specs[tool.name] = _spec(tool, f"tools[{index}]")
    return list(specs.values())


def _spec(tool: Tool, field: str) -> ToolSpec:
    if not _TOOL_NAME.fullmatch(tool.name):
        message = (
            "A tool's name must be 1 to 64 letters, digits, underscores or hyphens, "
            f"not {excerpt(tool.name, 80)!r}."
        )
        raise invalid(f"{field}.name", message)
    if len(tool.description) > MAX_DESCRIPTION_CHARS:
        message = (
            f"A description may have at most {MAX_DESCRIPTION_CHARS:,} characters. Shorten it."
        )
        raise too_large(message, f"{field}.description")
    schema = {"type": "object", "properties": {}, **(tool.parameters or {})}
    if schema["type"] != "object":
        raise invalid(f"{field}.parameters", 'A tool\'s schema must have the type "object".')
    if len(encode_json(schema)) > MAX_SCHEMA_BYTES:
        message = f"A tool's schema may have at most {MAX_SCHEMA_BYTES:,} bytes. Simplify it."
        raise too_large(message, f"{field}.parameters")
    return ToolSpec(tool.name, tool.description, schema, client=True)
