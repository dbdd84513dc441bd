"""Converts the result of an MCP tool to the text and files that a model can read."""

import json
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import mcp_types as types

from tallyloop.core import codec, tool_results
from tallyloop.core.messages import Document, File, Image, Text, ToolCall, ToolResult, ToolStatus
from tallyloop.core.text import decode_text_file
from tallyloop.tools.secrets import masked


def to_result(
    call: ToolCall, result: types.CallToolResult, mask: Callable[[str], str]
) -> ToolResult:
    """Return the `ToolResult` for what a server sent, with `mask` applied to all its text."""
    parts = [_part(block, mask) for block in result.content]
    data = result.structured_content
    if data is not None or result.is_error:
        parts = [part for part in parts if not isinstance(part, str) or part.strip()]
    # A server should repeat its structured content as text, but many send only a caption.
    if data is not None and not _is_repeated(data, result.content):
        data = _without_media(data, {_base64_of(block) for block in result.content} - {""})
        parts.append(codec.dumps(masked(data, mask)).decode())
    if result.is_error:
        # The text is made to start like that of any other tool's error.
        if parts and isinstance(parts[0], str):
            parts[0] = tool_results.failed(call, parts[0]).text
        else:
            parts.insert(0, tool_results.failed(call, "the tool failed.").text)
    content = [Text(mask(part)) if isinstance(part, str) else part for part in parts]
    return ToolResult(content, call.id, ToolStatus.ERROR if result.is_error else ToolStatus.OK)


def _is_repeated(data: Any, content: list[types.ContentBlock]) -> bool:
    """Return whether a result's text already has all of its structured data."""
    texts = [block.text for block in content if isinstance(block, types.TextContent)]
    texts = [text for text in texts if text.strip()]
    if texts and data == {}:
        return True
    if any(_says(text, data) for text in texts):
        return True
    if not isinstance(data, dict) or len(data) != 1:
        return False
    # Servers wrap a string in an object. The Python SDK wraps any other value as "result" too,
    # and writes each item of a list as a text of its own.
    [(key, value)] = data.items()
    if key != "result":
        return value in texts
    is_itemised = isinstance(value, list) and len(value) == len(texts) > 0
    if is_itemised and all(map(_says, texts, value)):
        return True
    return any(_says(text, value) for text in texts)


def _says(text: str, value: Any) -> bool:
    """Return whether a text is a value, or has it as JSON, perhaps after a caption."""
    if text == value:
        return True
    with suppress(ValueError, RecursionError):
        if not isinstance(value, dict | list):
            return bool(json.loads(text) == value)
        start = text.index("{" if isinstance(value, dict) else "[")
        return bool(json.JSONDecoder().raw_decode(text, start)[0] == value)
    return False


def _base64_of(block: types.ContentBlock) -> str:
    if isinstance(block, types.ImageContent | types.AudioContent):
        return block.data
    return getattr(block.resource, "blob", "") if isinstance(block, types.EmbeddedResource) else ""


def _without_media(value: Any, media: set[str]) -> Any:
    """Replace each copy of an image or a file that the result also has as content."""
    return masked(value, lambda text: "(see above)" if text in media else text)


def _part(block: types.ContentBlock, mask: Callable[[str], str]) -> str | File:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _image_or_note(block.data, block.mime_type)
        case types.ResourceLink():
            link = f"[{block.name}]({block.uri})"
            return f"{link} {block.description}" if block.description else link
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"{resource.uri}:\n{resource.text}"
    return _blob(resource, mask)


def _blob(resource: types.BlobResourceContents, mask: Callable[[str], str]) -> str | File:
    """Return a binary resource as text if it is text, or else as a PDF, an image or a note."""
    media_type = (resource.mime_type or "").partition(";")[0].strip().lower()
    if media_type.startswith("text/") or media_type.endswith(("json", "xml", "yaml")):
        with suppress(ValueError):
            return f"{resource.uri}:\n{decode_text_file(b64decode(resource.blob))}"
    with suppress(ValueError):
        name = unquote(mask(str(resource.uri)).partition("?")[0].rpartition("/")[2])
        document = Document(b64decode(resource.blob), name)
        if document.is_pdf:
            return document
    part = _image_or_note(resource.blob, resource.mime_type)
    return f"{resource.uri}:\n{part}" if isinstance(part, str) else part


def _image_or_note(encoded: str, media_type: str | None) -> str | Image:
    """Decode base64 content if it is an image that providers accept, or else return a note."""
    try:
        return Image(b64decode(encoded))
    except ValueError:
        return f"({media_type or 'binary'} content was left out: it is not PNG, JPEG, GIF or WebP)"
