"""Structured output: the form that an answer must take, and what a model is told about it."""

from enum import StrEnum
from typing import Any, Literal, Protocol, TypeAlias, runtime_checkable

from tallyloop.core import codec
from tallyloop.core.embedded_json import has_object, json_in, without_reasoning
from tallyloop.core.json_schema import Schema, alternatives, has_type, types_in
from tallyloop.core.messages import UserMessage, Value

# The model is asked this many times to correct an invalid answer before the run fails.
MOST_REPAIRS = 2
# Providers take only an object at the root of a schema, so any other type goes under this key.
WRAPPER = "value"


ANSWER_TOOL = "give_final_answer"  # The name of the tool that takes an answer in the mode "tool".
# How a typed answer is asked for: in the best way that the model has, in a message, or as a call.
OutputMode: TypeAlias = Literal["auto", "prompt", "tool"]


class OutputFormat(Value, frozen=True):
    """The form that a structured answer must take.

    Attributes:
        name: The name of the type that was asked for.
        schema: The answer's JSON schema, whose root is always an object.
        strict: Whether every object in the schema is closed and lists all its properties, as
            providers' strict modes require.
        recursive: Whether the schema refers to itself.
        wrapped: Whether the type is not an object, so that the answer is under the key "value".
        tags: The names of the union members that an answer must name, as in `{"Reject": {...}}`.
    """

    name: str
    schema: dict[str, Any]
    strict: bool = False
    recursive: bool = False
    wrapped: bool = False
    tags: tuple[str, ...] = ()


class SchemaMode(StrEnum):
    """When a provider can make a model's reply follow a JSON schema.

    Attributes:
        ALWAYS: In any request, even one that lets the model call tools.
        WITHOUT_TOOLS: Only in a request that allows no tool calls, since a schema would keep the
            model from making them.
        NEVER: In no request, so the schema can only be described in a message.
    """

    ALWAYS = "always"
    WITHOUT_TOOLS = "without_tools"
    NEVER = "never"


class OutputParser(Protocol):
    """Turns the text of an answer into a value of the type that was asked for."""

    @property
    def format(self) -> OutputFormat:
        """The form that an answer must take."""

    def parse(self, text: str) -> Any:
        """Return the answer's value, or raise a `ValueError` that is for the model to read."""


@runtime_checkable
class TypedParser(Protocol):
    """What the built-in `OutputParser` can do besides, because it knows its Python type."""

    def for_format(self, output: OutputFormat) -> OutputParser | None:
        """Return the parser of this type for a run's stored format, if that is of this type."""

    def text_of_value(self, value: Any) -> str:
        """Return the answer that stands for a value, or raise `ValueError`."""

    def text_of_result(self, text: str) -> str:
        """Return the answer that stands for a tool's result, or raise `ValueError`."""


def format_of(parser: OutputParser | None) -> OutputFormat | None:
    """Return the form of a parser's answers. Without a parser, an answer is text and has none."""
    return parser.format if parser else None


def parser_for(output: OutputFormat | None, parser: OutputParser | None) -> OutputParser | None:
    """Return the parser to use for a run's stored format, or `None` if `parser` is another type's.

    An earlier version may have stored a different schema for the same type, so comparing the two
    formats is not enough.
    """
    if output is None or parser is None:
        return None
    if parser.format == output:
        return parser
    return parser.for_format(output) if isinstance(parser, TypedParser) else None


def parse(text: str, output: OutputFormat, parser: OutputParser | None) -> Any:
    """Return the value of a structured answer, or raise `ValueError`.

    The journal has a run's schema but not its Python type. If the run is resumed without that type
    there is no matching parser, and the answer can only be checked for being JSON.
    """
    if parser := parser_for(output, parser):
        return parser.parse(text)
    value = codec.loads_untrusted(answer_json(text, output), codec.ANY)
    if output.wrapped and isinstance(value, dict):
        return value.get(WRAPPER)
    return value


def answer_text(value: Any, output: OutputFormat, parser: OutputParser | None) -> str:
    """Return the answer that `parse` turns back into `value`, or raise `ValueError`."""
    parser = parser_for(output, parser)
    if isinstance(parser, TypedParser):
        return parser.text_of_value(value)
    from pydantic_core import to_jsonable_python  # It is slow to import.

    return _checked_answer(to_jsonable_python(value, by_alias=True), output, parser)


def answer_from_result(text: str, output: OutputFormat, parser: OutputParser | None) -> str:
    """Return the answer that stands for the result of a final tool.

    Args:
        text: The JSON of what the tool returned, or the string that it returned.
        output: The run's format.
        parser: The parser of the run's type, if there is one.

    Raises:
        ValueError: The result does not fit the type, or fits several members of a union.
    """
    parser = parser_for(output, parser)
    if isinstance(parser, TypedParser):
        return parser.text_of_result(text)
    try:
        data = codec.loads_untrusted(text.encode(errors="replace"), codec.ANY)
        return _checked_answer(data, output, parser)
    except ValueError:
        if not output.wrapped:
            raise
        return _checked_answer(text, output, parser)


def _checked_answer(data: Any, output: OutputFormat, parser: OutputParser | None) -> str:
    """Return JSON data as the text of an answer, or raise `ValueError` if that is not valid."""
    if output.wrapped:
        data = {WRAPPER: data}
    elif not isinstance(data, dict):
        raise ValueError(f"an answer of type {output.name} must be a JSON object")
    text = codec.dumps(data).decode()
    parse(text, output, parser)
    return text


def answer_json(text: str, output: OutputFormat) -> bytes:
    """Return the JSON that a reply stands for, in the form that the schema's root has.

    That is the JSON within the reply, under `WRAPPER` if the model has left that out. If the type
    allows any string, prose stands for itself.
    """
    if is_prose(text, output):
        return codec.dumps_for_wire({WRAPPER: without_reasoning(text).rstrip()})
    data = json_in(text, answer_keys(output), arrays="array" in answer_types(output))
    if not output.wrapped:
        return data
    try:
        value = codec.loads_untrusted(data, codec.ANY)
    except ValueError:
        return data
    if isinstance(value, dict) and WRAPPER in value:
        return data
    return b'{"%b":%b}' % (WRAPPER.encode(), data)


def is_prose(text: str, output: OutputFormat) -> bool:
    """Say whether a reply is taken as it is, for the `str` in a type such as `Order | str`.

    A reply with any attempt at JSON is not, since it may be an invalid answer of another member.
    Nor does prose stand for a string of which the schema says more, such as a path or a code.
    """
    if {"type": "string"} not in answer_forms(output):
        return False
    text = without_reasoning(text)
    if not text or text.startswith(("{", "```json")) or has_object(text):
        return False
    types = answer_types(output)
    if "array" in types and text.startswith("["):
        return False
    try:
        value = codec.loads_untrusted(json_in(text, arrays="array" in types), codec.ANY)
    except ValueError:
        return True
    return not has_type(value, types)


def answer_forms(output: OutputFormat) -> list[Schema]:
    """Return the schema of the unwrapped answer, or that of each member if it is a union."""
    schema = output.schema
    if output.wrapped:
        schema = schema.get("properties", {}).get(WRAPPER, {})
    return alternatives(output.schema, schema)


def answer_types(output: OutputFormat) -> list[str]:
    """Return the JSON types that the unwrapped answer may have."""
    return [name for form in answer_forms(output) for name in types_in(form)]


def answer_keys(output: OutputFormat) -> set[str]:
    """Return the keys that an answer may have at its top, with or without its wrapper."""
    keys = {key for form in answer_forms(output) for key in form.get("properties", ())}
    return keys | {WRAPPER} if output.wrapped else keys


def request_for(output: OutputFormat, problem: str | None) -> UserMessage:
    """Return a message that asks for the structured answer, naming the last one's `problem`."""
    opening = f"That answer is not valid ({problem}). " if problem else ""
    schema = codec.dumps(output.schema).decode()
    text = f"{opening}Give your final answer as JSON that fits this schema:\n{schema}"
    return UserMessage(text, automatic=True)
