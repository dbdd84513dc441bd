"""Turns what a tool returns into the result that the model reads."""

from collections.abc import Sequence

from msgspec.structs import replace

from tallyloop.core import codec, tool_results
from tallyloop.core.errors import describe_error
from tallyloop.core.messages import Document, File, Image, Text, ToolCall, ToolResult, ToolStatus
from tallyloop.core.text import excerpt

INVALID_ARGUMENTS = "invalid arguments, so the tool did not run:"


def invalid_arguments(call: ToolCall, problems: str) -> ToolResult:
    """Return the error result of a call whose arguments do not fit its tool's schema."""
    return tool_results.failed(call, f"{INVALID_ARGUMENTS} {problems}")


def result_of(call: ToolCall, value: object) -> ToolResult:
    """Return what a tool returned as the result of `call`, or an error if it has no JSON form."""
    if isinstance(value, str):
        return ToolResult(value, call.id)
    if isinstance(value, ToolResult):
        # A tool that returns one of these has run all the same, so the status would be false.
        claims_not_run = value.status in (ToolStatus.NOT_RUN, ToolStatus.DENIED)
        status = ToolStatus.ERROR if claims_not_run else value.status
        return replace(value, call_id=call.id, status=status)
    # A list with a file in it is a list of parts. Any other list is one JSON value.
    items: Sequence[object] = [value]
    if isinstance(value, list | tuple) and any(isinstance(x, Image | Document) for x in value):
        items = value
    try:
        parts = tuple(part for item in items for part in _parts_of(item))
    except Exception as error:
        problem = excerpt(describe_error(error), 200)
        return tool_results.failed(
            call, f"the tool ran, but its result has no JSON form ({problem})."
        )
    return ToolResult(parts, call.id)


def _parts_of(value: object) -> list[Text | File]:
    """Return a string or a file as it is, and anything else as JSON and the files inside it."""
    if isinstance(value, Text | Image | Document):
        return [value]
    if isinstance(value, str):
        return [Text(str.__str__(value))]
    # pydantic is slow to import, and a tool that returns a string never needs this.
    from tallyloop.tools.plain_data import PlainData

    plain = PlainData()
    encoded = codec.dumps(plain.of(value))
    codec.check_depth(encoded)
    return [Text(encoded.decode()), *plain.files]
