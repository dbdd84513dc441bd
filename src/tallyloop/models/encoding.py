"""The small conversions that the encoders of all wire protocols share."""

import hashlib
import re
from base64 import b64encode
from functools import lru_cache
from typing import NamedTuple

from tallyloop.core.codec import dumps_for_wire
from tallyloop.core.documents import name_of
from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.messages import Document, File, SystemMessage, ToolCall, UserMessage
from tallyloop.core.names import PORTABLE_TOOL_NAME
from tallyloop.core.output import OutputFormat
from tallyloop.core.request import Request
from tallyloop.core.view import is_input
from tallyloop.models.http.bodies import Body
from tallyloop.models.json_fields import Json
from tallyloop.models.target import Target

# These stand in for empty content. A server rejects that, and would then reject every later request
# of the session too, because the empty message stays in the history.
NO_REPLY = "(no reply)"
NO_INPUT = "(continue)"
# Claude rejects a result that is marked as an error and has a file, so this stands for the mark.
CALL_FAILED = "(The call failed.)"


class EncodedRequest(NamedTuple):
    """What an encoder returns.

    Attributes:
        body: The body of the HTTP request.
        opaque: Data to store with the reply, which the encoder reads when that reply is sent back.
    """

    body: Body
    opaque: Json


@lru_cache(maxsize=1024)
def wire_name(name: str) -> str:
    """Return a form of a tool's name that every provider accepts. Distinct names stay distinct."""
    if PORTABLE_TOOL_NAME.fullmatch(name):
        return name
    stem = name[:54]
    if not re.match("[A-Za-z_]", stem):
        stem = "_" + stem
    stem = re.sub("[^A-Za-z0-9_-]", "_", stem)
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{stem}_{digest}"


def tool_choice(request: Request, target: Target) -> tuple[str | None, str | None]:
    """Work out whether the model must, may or may not call a tool in this request.

    Returns:
        The mode, which is `"none"`, `"required"`, or `None` to leave it to the model. Then the wire
        name of the one tool that is required, or `None` if no particular tool is.

    Raises:
        ModelError: The model's `tool_choice` names a tool that the request does not have.
    """
    choice = target.tool_choice
    if not request.tools and not request.hosted_tools:
        return None, None
    if not request.allow_tool_calls or choice == "none":
        return "none", None
    if not request.tools:
        return None, None
    # A call is required only straight after an input. Otherwise the run could never end.
    if choice == "auto" or not is_input(request.messages[-1]):
        return None, None
    if choice != "required" and all(tool.name != choice for tool in request.tools):
        problem = f"tool_choice is {choice!r}. Use auto, none, required or the name of a tool."
        raise ModelError(problem, ErrorKind.BAD_REQUEST, turned_away=True)
    if not target.can_force_tools:
        return None, None
    if choice == "required":
        return "required", None
    return "required", wire_name(choice)


def cache_control(target: Target) -> Json:
    """Return Anthropic's mark for a prompt that is to be cached, which gateways take too."""
    if target.prompt_cache == "1h":
        return {"type": "ephemeral", "ttl": "1h"}
    return {"type": "ephemeral"}


def with_cache_mark(content: str | list[Json], target: Target) -> str | list[Json]:
    """Return a message's content as blocks, the last of which ends the prompt that is cached.

    Blank text stays as it is, because a server rejects a mark on it.
    """
    if isinstance(content, str) and not content.strip():
        return content
    blocks: list[Json] = (
        [{"type": "text", "text": content}] if isinstance(content, str) else content
    )
    return [*blocks[:-1], {**blocks[-1], "cache_control": cache_control(target)}]


def as_user_message(message: SystemMessage) -> UserMessage:
    """Wrap system text as a user's message, for servers that take it only at the start."""
    return UserMessage(f"<system>\n{message.text}\n</system>")


def openai_schema(output: OutputFormat) -> Json:
    """Return an output schema in the form that both of OpenAI's protocols take."""
    return {"name": wire_name(output.name), "schema": output.schema, "strict": output.strict}


def base64_of(file: File) -> str:
    """Return the file's bytes in base64.

    A document keeps that, because each cut or new model has its conversation encoded afresh.
    """
    if not isinstance(file, Document):
        return b64encode(file.data).decode()
    kept = vars(file)
    if "base64" not in kept:
        kept["base64"] = b64encode(file.data).decode()
    return str(kept["base64"])


def pdf_name(document: Document) -> str:
    """Return a name to send with a PDF. Some servers tell a file's type by its extension."""
    name = name_of(document)
    return name if name.lower().endswith(".pdf") else f"{name}.pdf"


def data_url(file: File) -> str:
    """Return the file as a `data:` URL."""
    return f"data:{file.media_type};base64,{base64_of(file)}"


def argument_text(call: ToolCall) -> str:
    """Return the call's arguments as JSON text, which is `{}` if the model's were invalid."""
    return dumps_for_wire(call.arguments or {}).decode()
