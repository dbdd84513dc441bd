"""Reads single values from an imported message: its strings, its images and its documents.

A bad value raises an `InputError` that names the field. `Reader` adds which message it is in.
"""

import json
from base64 import b64decode
from typing import Any

from tallyloop.core import codec
from tallyloop.core.errors import InputError
from tallyloop.core.messages import (
    Document,
    Image,
    Text,
)
from tallyloop.core.text import quoted
from tallyloop.loop.documents.reading import problem_with_text
from tallyloop.models.json_fields import Json

_JSON_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a number",
    float: "a number",
    bool: "true or false",
    type(None): "missing or null",
}


def kind_of(value: object) -> str:
    """Name a value's type as JSON does."""
    return _JSON_KINDS.get(type(value), f"a {type(value).__name__}")


def require(value: Any, kind: type, what: str) -> Any:
    """Return `value`, or raise `InputError`, naming `what`, if it is not of that JSON type."""
    if not isinstance(value, kind):
        raise InputError(f"{what} is {kind_of(value)}, but must be {_JSON_KINDS[kind]}.")
    return value


def require_content(item: Json) -> None:
    """Raise `InputError` unless the message has the field `content`."""
    if "content" not in item:
        raise InputError(f"It has no content. Its fields are {quoted(list(item))}.")


def plain_json(value: object) -> Any:
    """Return a copy of `value` that is plain JSON data, or raise `InputError`."""
    try:
        text = json.dumps(value, allow_nan=False, default=_fields_of_sdk_object)
        codec.check_depth(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"It is not JSON data ({error}). Correct that value.") from None
    return json.loads(text)


def _fields_of_sdk_object(value: object) -> object:
    """Return an SDK's object as JSON data. Programs often append one to their list of dicts."""
    from pydantic import BaseModel

    if not isinstance(value, BaseModel):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True)


def optional_string(item: Json, key: str) -> str:
    """Return a field such as an id, which is empty if it is missing or null."""
    value = item.get(key)
    if value is None:
        return ""
    if type(value) is int:
        return str(value)
    return str(require(value, str, f"Its {key}"))


def text_of(part: Json, key: str = "text") -> Text:
    """Return the text that a part has under `key`."""
    return Text(require(part.get(key), str, f"The {key} of a part"))


def tool_name(call: Json) -> str:
    """Return the name of the tool that a call is for."""
    name: str = require(call.get("name"), str, "The name of a tool call")
    if not name:
        raise InputError("The name of a tool call is empty. Give it its tool's name.")
    return name


def image_in(encoded: str) -> Image | None:
    """Return the image in base64 text, or `None` if it is of a kind that models do not take."""
    data = _decoded(encoded, "image")
    try:
        return Image(data)
    except ValueError:
        return None


def document_in(encoded: str, name: str) -> Document | None:
    """Return the PDF or text file in base64 text or a `data:` URL, or `None` for anything else."""
    header, comma, rest = encoded.partition(",")
    if comma and header.lower().startswith("data:") and header.lower().endswith(";base64"):
        encoded = rest
    elif ":" in header:  # It is some other URL, which is never fetched.
        return None
    document = Document(_decoded(encoded, "document"), name)
    if document.is_pdf or (document.data and not problem_with_text(document)):
        return document
    return None


def text_document(text: Text, name: str) -> Document | Text:
    """Return a named text as a document, unless a session would not take it for a text file."""
    document = Document(text.text.encode(errors="surrogatepass"), name)
    if not (name and document.data) or document.is_pdf or problem_with_text(document):
        return text
    return document


def _decoded(encoded: str, what: str) -> bytes:
    try:
        return b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise InputError(f"Its {what} is not valid base64. It may have been cut short.") from None
