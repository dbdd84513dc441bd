"""Turns a Python type into the JSON schema of a structured answer, and parses such answers."""

from contextlib import suppress
from copy import copy
from functools import cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError, create_model
from pydantic_core import (
    PydanticSerializationError,
    SchemaSerializer,
    SchemaValidator,
    to_jsonable_python,
)

from tallyloop.core import codec
from tallyloop.core.errors import ConfigError, describe_error
from tallyloop.core.json_schema import has_type
from tallyloop.core.output import WRAPPER, OutputFormat, answer_json, answer_types
from tallyloop.core.text import excerpt
from tallyloop.tools.annotations import explain_undefined
from tallyloop.tools.answers.core_schemas import Node, rewritten
from tallyloop.tools.answers.portable_schema import (
    is_recursive,
    is_strict,
    portable,
    same_but_for_descriptions,
)
from tallyloop.tools.answers.unions import TaggedUnions
from tallyloop.tools.descriptions import SchemaWithoutTitles
from tallyloop.tools.signature import problems_in

# What a union is called depends on how it is written, and on the version of Python.
_NAMES_OF_UNIONS = {"output", "Union", "Optional"}
_FIELDS = ("model-field", "dataclass-field", "typed-dict-field")


class OutputType:
    """The `OutputParser` for any type that pydantic can read from JSON.

    Args:
        kind: The type.
        tag_unions: False for the format of a run that began before unions had tags.

    Attributes:
        format: The form that an answer must take.

    Raises:
        ConfigError: The type has no JSON schema.
    """

    def __init__(self, kind: Any, *, tag_unions: bool = True) -> None:
        self._kind = kind
        name = getattr(kind, "__name__", "output")
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(kind)
            adapter.rebuild()  # raises NameError if the type uses an undefined name
            wrapped = "properties" not in adapter.json_schema(schema_generator=SchemaWithoutTitles)
            if wrapped:
                fields: dict[str, Any] = {WRAPPER: (kind, ...)}
                self._wrapper = create_model("Output", **fields)
                adapter = TypeAdapter(self._wrapper)
            self._unions = TaggedUnions(dict(adapter.core_schema), enabled=tag_unions)
            described: Any = self._unions.for_json_schema()
            schema = portable(SchemaWithoutTitles().generate(described))
            self._validator = _validator_of(self._unions.for_validator())
        except NameError as error:
            raise ConfigError(
                f"The output type {name} has no JSON schema, because it {explain_undefined(error)}"
            ) from error
        except Exception as error:
            problem = excerpt(describe_error(error), 200)
            raise ConfigError(
                f"The output type {name} has no JSON schema ({problem}). "
                "Use a pydantic model, a dataclass or a built-in type."
            ) from error
        self.format = OutputFormat(
            name, schema, is_strict(schema), is_recursive(schema), wrapped, self._unions.tags
        )

    def parse(self, text: str) -> Any:
        """Return the answer's value, or raise a `ValueError` that is for the model to read."""
        return self._validated(answer_json(text, self.format), self._validator)

    def for_format(self, output: OutputFormat) -> "OutputType | None":
        """Return the parser of this type for a run's stored format, if that is of this type."""
        names = {output.name, self.format.name}
        if len(names) > 1 and not names <= _NAMES_OF_UNIONS:
            return None
        parser = self._without_tags if self.format.tags and not output.tags else self
        if not same_but_for_descriptions(parser.format.schema, output.schema):
            return None
        parser = copy(parser)
        parser.format = output
        return parser

    def text_of_value(self, value: Any) -> str:
        """Return the answer that stands for a value, or raise `ValueError`."""
        whole = self._wrapper.model_construct(**{WRAPPER: value}) if self.format.wrapped else value
        try:
            text = self._serializer.to_json(
                whole, by_alias=True, round_trip=True, warnings="error"
            ).decode()
        except PydanticSerializationError:
            # It is not of the type, but it may be data that makes one, as a dict makes a model.
            return self._text_of_data(to_jsonable_python(value))
        read_back = self.parse(text)
        # Values of a class that has no `__eq__` always differ, so that says nothing about them.
        if read_back != value and read_back == self.parse(text):
            raise ValueError(
                f"the {self.format.name} changes when it is written as JSON and read again. "
                "Check its validators and serializers, and any secret or private fields"
            )
        return text

    def text_of_result(self, text: str) -> str:
        """Return the answer that stands for a tool's result, or raise `ValueError`."""
        try:
            data = codec.loads_untrusted(text.encode(errors="replace"), codec.ANY)
        except ValueError:
            return self._text_of_data(text)
        types = answer_types(self.format)
        # The tool may have returned a string that happens to be JSON. That is assumed only if no
        # other member has this JSON type, or the string would swallow that member's invalid values.
        if "string" in types and not has_type(data, types):
            data = text
        return self._text_of_data(data)

    def _text_of_data(self, data: Any) -> str:
        """Return the answer for plain data, whose keys may be fields' names or aliases."""
        json = codec.dumps_for_wire({WRAPPER: data} if self.format.wrapped else data)
        value = self._validated(json, self._validator_of_any_name)
        with suppress(ValueError):
            if self.parse(json.decode()) == value:
                return json.decode()
        return self.text_of_value(value)

    def _validated(self, json: bytes, validator: SchemaValidator) -> Any:
        codec.check_depth(json)
        try:
            value = validator.validate_json(json)
        except ValidationError as error:
            raise ValueError(problems_in(error, "answer")) from None
        return getattr(value, WRAPPER) if self.format.wrapped else value

    @cached_property
    def _without_tags(self) -> "OutputType":
        return OutputType(self._kind, tag_unions=False)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        schema: Any = rewritten(self._unions.for_serializer(), _written_as_it_is_read)
        return SchemaSerializer(schema, _use_prebuilt=False)

    @cached_property
    def _validator_of_any_name(self) -> SchemaValidator:
        return _validator_of(rewritten(self._unions.for_validator(), _read_as_it_is_written))


_cached_output_type = lru_cache(maxsize=128, typed=True)(OutputType)


def output_type(kind: Any) -> OutputType:
    """Return the parser for a type. Those of classes are cached, since they are slow to build."""
    return _cached_output_type(kind) if isinstance(kind, type) else OutputType(kind)


def _validator_of(schema: Any) -> SchemaValidator:
    # By default each model class would bring its own validator, whatever the schema says of it.
    return SchemaValidator(schema, _use_prebuilt=False)


def _alias_paths(field: Node) -> list[list[str | int]]:
    """Return the paths from which a field is read, which are none if it has no alias."""
    alias = field.get("validation_alias")
    if not alias:
        return []
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _written_as_it_is_read(_original: Node, node: Node) -> Node:
    """Have a field always be written, and under the key from which it is read."""
    if node.get("type") in _FIELDS:
        for key in ("serialization_alias", "serialization_exclude", "serialization_exclude_if"):
            node.pop(key, None)
        if keys := [path[0] for path in _alias_paths(node) if len(path) == 1]:
            node["serialization_alias"] = keys[0]
    return node


def _read_as_it_is_written(_original: Node, node: Node) -> Node:
    """Have an object's fields also be read from their names and serialization aliases."""
    if node.get("type") == "dataclass":
        return node  # Its `fields` are only names. The fields themselves are in a node beneath it.
    fields = node.get("fields", {})
    named = fields.items() if isinstance(fields, dict) else [(f.get("name"), f) for f in fields]
    for name, field in named:
        if field.get("type") in _FIELDS:
            written_as = field.get("serialization_alias", name)
            field["validation_alias"] = [*_alias_paths(field), [written_as], [name]]
    return node
