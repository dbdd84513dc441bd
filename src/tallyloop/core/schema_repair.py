"""Turns whatever a tool gives as its schema into valid JSON Schema 2020-12.

Tools' schemas come in older drafts, in OpenAPI's dialect, and with plain mistakes. One of those
makes a provider reject the whole request, and a validator fail. So each is translated where its
meaning is clear, and otherwise moved into the description. A reference is never fetched.
"""

import re
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from tallyloop.core.json_schema import (
    DEFINITIONS,
    LISTED_SCHEMAS,
    NAMED_SCHEMAS,
    NEED_EXACT_PARTS,
    ONE_SCHEMA,
    Schema,
    at_pointer,
    has_type,
    types_in,
    with_note,
    without,
)

# A schema inside this many others is replaced by one that allows anything.
MAX_SCHEMA_DEPTH = 32

_TYPES = {
    **{name: name for name in ("null", "boolean", "integer", "number", "string", "array")},
    "object": "object",
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "bool": "boolean",
    "int": "integer",
    "float": "number",
    "double": "number",
    "none": "null",
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ANCHORS = ("$anchor", "$dynamicAnchor")
# These say where things are, and are of no use once every reference points into the root's `$defs`.
_LOCATORS = {"$schema", "$id", "$vocabulary", "$defs", "definitions", "$recursiveAnchor", *_ANCHORS}
_DEFINITION_NAME = re.compile(r"[A-Za-z0-9_.-]+")


def repaired(schema: object) -> Schema:
    """Return a valid schema that allows whatever `schema` was meant to allow.

    Every `$ref` in it is "#" or names one of the root's `$defs`. If `schema` is such a schema
    already, it is returned itself.

    Args:
        schema: Any decoded JSON.
    """
    if not isinstance(schema, dict):
        return {}
    repair = _Repair(schema, loosen=False)
    result = repair.run()
    if repair.lost_a_constraint:
        return _Repair(schema, loosen=True).run()
    # These may stay at the root if they are addresses, which may not have a fragment.
    labels = [
        keyword
        for keyword in ("$schema", "$id")
        if isinstance(schema.get(keyword), str) and "#" not in schema[keyword].removesuffix("#")
    ]
    return schema if result == without(schema, *labels) else result


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_shallow(value: object) -> bool:
    """Return whether a value, such as a default, is nested no more deeply than a schema may be."""
    level = [value]
    for _ in range(MAX_SCHEMA_DEPTH):
        level = [inner for outer in level for inner in _values_in(outer)]
        if not level:
            return True
    return False


def _values_in(value: object) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []


_CHECKS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(
        ("title", "description", "$comment", "format", "pattern"),
        lambda value: isinstance(value, str),
    ),
    **dict.fromkeys(("contentEncoding", "contentMediaType"), lambda value: isinstance(value, str)),
    **dict.fromkeys(
        ("uniqueItems", "deprecated", "readOnly", "writeOnly"),
        lambda value: isinstance(value, bool),
    ),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _is_count),
    **dict.fromkeys(("minContains", "maxContains", "minProperties", "maxProperties"), _is_count),
    **dict.fromkeys(LISTED_SCHEMAS, lambda value: isinstance(value, list) and bool(value)),
    **dict.fromkeys(NAMED_SCHEMAS, lambda value: isinstance(value, dict)),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "enum": lambda value: isinstance(value, list) and bool(value),
    "examples": lambda value: isinstance(value, list),
    "required": _is_names,
    "dependentRequired": lambda value: (
        isinstance(value, dict)
        and all(_is_names(names) and len(set(names)) == len(names) for names in value.values())
    ),
    "dependencies": lambda value: False,  # A valid one has been translated by now.
}


class _Repair:
    """One pass over a schema.

    Args:
        root: The schema.
        loosen: Whether to take out the keywords that are safe only if no constraint is lost.

    Attributes:
        lost_a_constraint: Whether the result may allow values that the schema did not.
    """

    def __init__(self, root: Schema, *, loosen: bool) -> None:
        self.lost_a_constraint = False
        self._root = root
        self._loosen = loosen
        self._names: dict[int, str] = {}  # the name in `$defs` of each referent, by its `id`
        self._taken: set[str] = set()
        self._pending: deque[tuple[str, object]] = deque()

    def run(self) -> Schema:
        """Return the repaired schema."""
        given = self._root.get("$defs")
        if isinstance(given, dict):
            for name, definition in given.items():
                if _DEFINITION_NAME.fullmatch(name):
                    self._define(name, definition)
        result = self._object(self._root, 0)
        definitions = {}
        while self._pending:
            name, definition = self._pending.popleft()
            node = self._schema(definition, 1)
            definitions[name] = node if isinstance(node, dict) else {"allOf": [node]}
        if definitions:
            result["$defs"] = definitions
        return result

    def _schema(self, given: object, depth: int) -> Schema | bool:
        if isinstance(given, bool):
            return given
        if isinstance(given, str) and given.lower() in _TYPES:  # as in {"city": "string"}
            return {"type": _TYPES[given.lower()]}
        if isinstance(given, dict) and depth <= MAX_SCHEMA_DEPTH:
            return self._object(given, depth)
        self.lost_a_constraint = True
        return {"description": given} if isinstance(given, str) else {}

    def _object(self, given: Schema, depth: int) -> Schema:
        result: Schema = {}
        unusable: Schema = {}
        for keyword, value in _in_current_draft(given).items():
            if keyword in _LOCATORS:
                continue
            usable = self._keyword(keyword, value, depth)
            if usable is None or not usable.keys().isdisjoint(result):
                unusable[keyword] = value
            else:
                result |= usable
        if "enum" in result and "type" in result and not _allows_a_choice(result):
            unusable["enum"] = result.pop("enum")  # often the choices for an array's items
        if "patternProperties" in unusable:
            result.pop("additionalProperties", None)
        if unusable:
            self.lost_a_constraint = True
        readable = {
            keyword: value
            for keyword, value in unusable.items()
            if value not in (None, [], {}) and _is_shallow(value)
        }
        return with_note(result, readable)

    def _keyword(self, keyword: str, value: Any, depth: int) -> Schema | None:
        """Return what takes the place of a keyword, or `None` if it cannot be used."""
        if keyword in _CHECKS and not _CHECKS[keyword](value):
            return None
        if self._loosen and keyword in NEED_EXACT_PARTS:
            return None
        if keyword in _REFERENCES:
            reference = self._reference(value)
            return None if reference is None else {"$ref": reference}
        if keyword == "type":
            return _type_keyword(value)
        if keyword == "required":
            return {keyword: list(dict.fromkeys(value))}
        if keyword in ONE_SCHEMA:
            return {keyword: self._schema(value, depth + 1)}
        if keyword in NAMED_SCHEMAS:
            return {keyword: {name: self._schema(each, depth + 1) for name, each in value.items()}}
        if keyword in LISTED_SCHEMAS:
            if self._loosen and keyword == "oneOf":
                keyword = "anyOf"
            return {keyword: [self._schema(each, depth + 1) for each in value]}
        return {keyword: value} if _is_shallow(value) else None

    def _reference(self, reference: object) -> str | None:
        """Return a reference in its plain form, or `None` if it leads out of the schema."""
        if not isinstance(reference, str):
            return None
        target = self._find(reference)
        if target is self._root:
            return "#"
        if not isinstance(target, dict | bool):
            return None
        if id(target) not in self._names:
            last_step = re.split("[/#]", reference)[-1]
            name = "_".join(_DEFINITION_NAME.findall(unquote(last_step))) or "definition"
            while name in self._taken:
                name += f"_{len(self._taken)}"
            self._define(name, target)
        return DEFINITIONS + self._names[id(target)]

    def _define(self, name: str, definition: object) -> None:
        self._names[id(definition)] = name
        self._taken.add(name)
        self._pending.append((name, definition))

    def _find(self, reference: str) -> object:
        """Return what a reference points at in this schema, or `None`."""
        document, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._labelled.get(f"#{fragment}")
        return at_pointer(self._labelled.get(document) if document else self._root, fragment)

    @cached_property
    def _labelled(self) -> dict[str, Schema]:
        """The parts of the schema that have an `$id` or an anchor, by what refers to them."""
        found: dict[str, Schema] = {}
        pending: list[object] = [self._root]
        while pending:
            value = pending.pop()
            pending += _values_in(value)
            if isinstance(value, dict):
                if isinstance(value.get("$id"), str):
                    found.setdefault(value["$id"].removesuffix("#"), value)
                for keyword in _ANCHORS:
                    if isinstance(value.get(keyword), str):
                        found.setdefault(f"#{value[keyword]}", value)
        return found


def _type_keyword(value: object) -> Schema | None:
    given = value if isinstance(value, list) else [value]
    names: list[Any] = ["null" if name is None else name for name in given]
    if value is None or not names or not _is_names(names):
        return None
    if any(name.lower() not in _TYPES for name in names):
        return None
    types = list(dict.fromkeys(_TYPES[name.lower()] for name in names))
    return {"type": types if isinstance(value, list) else types[0]}


def _allows_a_choice(schema: Schema) -> bool:
    """Return whether any value in a schema's `enum` is of the schema's type."""
    types = types_in(schema)
    return any(has_type(choice, types) for choice in schema["enum"])


def _in_current_draft(given: Schema) -> Schema:
    """Translate one schema's keywords from older drafts and from OpenAPI 3.0."""
    schema = dict(given)
    if isinstance(schema.get("items"), list):
        positions = schema.pop("items")
        if positions:
            schema.setdefault("prefixItems", positions)
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), dict):
        dependencies = schema.pop("dependencies")
        names = {name: each for name, each in dependencies.items() if isinstance(each, list)}
        if names:
            schema["dependentRequired"] = names
        if len(names) < len(dependencies):
            schema["dependentSchemas"] = {
                name: each for name, each in dependencies.items() if name not in names
            }
    if schema.pop("nullable", None) is True:
        return _or_null(schema)
    return schema


def _or_null(schema: Schema) -> Schema:
    """Return a schema that allows null too."""
    if schema.keys() & {"const", "allOf", "anyOf", "oneOf", *_REFERENCES}:
        outside: Schema = {key: schema[key] for key in ("description", "default") if key in schema}
        return {"anyOf": [without(schema, *outside), {"type": "null"}], **outside}
    if isinstance(schema.get("type"), str | list):
        schema["type"] = [*types_in(schema), "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema
