"""The vocabulary of JSON Schema 2020-12, for code that reads or rewrites schemas.

The functions here take valid schemas, as `schema_repair.repaired` returns them.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from tallyloop.core import codec

Schema: TypeAlias = dict[str, Any]

DEFINITIONS = "#/$defs/"
UNIONS = ("anyOf", "oneOf")
# The values of `format` that every provider takes in the schema of an answer.
COMMON_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
)

# The keywords whose value is one schema, a list of schemas, or schemas by name.
ONE_SCHEMA = frozenset(
    {"items", "contains", "unevaluatedItems", "contentSchema"}
    | {"additionalProperties", "propertyNames", "unevaluatedProperties"}
    | {"not", "if", "then", "else"}
)
LISTED_SCHEMAS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs"})

# Loosening one part of a schema usually lets more values through. Under these keywords, as under
# `oneOf`, it may let fewer through, so they cannot stay in a schema that has been loosened.
NEED_EXACT_PARTS = frozenset(
    {"not", "if", "then", "else", "maxContains", "unevaluatedItems", "unevaluatedProperties"}
)

_LONGEST_NOTE = 2000
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def types_in(schema: Schema) -> list[str]:
    """Return the types that a schema names, which are none if it has no `type`."""
    named = schema.get("type", [])
    return [named] if isinstance(named, str) else list(named)


def constants_in(schema: Schema) -> list[Any]:
    """Return the values in a schema's `const` or `enum`, which are none if it has neither."""
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def any_object() -> Schema:
    """Return a schema that allows any object, even for a provider that closes them by default."""
    return {"type": "object", "properties": {}, "additionalProperties": True}


def type_of(value: object) -> str:
    """Return the narrowest JSON Schema type of a decoded JSON value."""
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _TYPE_NAMES[type(value)]


def has_type(value: object, types: "list[str] | tuple[str, ...]") -> bool:
    """Return whether a decoded JSON value is of one of these types."""
    name = type_of(value)
    return name in types or (name == "integer" and "number" in types)


def children(schema: Schema) -> Iterator[Schema]:
    """Yield the schemas directly inside this one, except `true` and `false`."""
    for keyword, value in schema.items():
        if keyword in ONE_SCHEMA:
            inside = [value]
        elif keyword in LISTED_SCHEMAS:
            inside = value
        elif keyword in NAMED_SCHEMAS:
            inside = value.values()
        else:
            continue
        yield from (child for child in inside if isinstance(child, dict))


def walk(schema: Schema) -> Iterator[Schema]:
    """Yield a schema and every schema inside it, without following references."""
    pending = [schema]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(children(node))


def referent(root: Schema, reference: str) -> Schema:
    """Return the schema that a `$ref` stands for, without the root's definitions."""
    if reference == "#":
        return without(root, "$defs")
    definition: Schema = root["$defs"][reference.removeprefix(DEFINITIONS)]
    return definition


def at_pointer(document: object, fragment: str) -> object:
    """Return what the JSON pointer in a URL's fragment stands for, or `None` if nothing.

    Unlike the other functions here, this takes any decoded JSON.
    """
    target = document
    for step in unquote(fragment).split("/")[1:]:
        if isinstance(target, dict):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step):
            target = target[int(step)] if int(step) < len(target) else None
        else:
            return None
    return target


def alternatives(root: Schema, schema: Schema) -> list[Schema]:
    """Return what a schema allows, as schemas that are neither unions nor references to `$defs`."""
    found = []
    followed = set()
    pending = [schema]
    while pending:
        node = pending.pop()
        reference = node.get("$ref", "")
        members = [member for keyword in UNIONS for member in node.get(keyword, ())]
        if reference.removeprefix(DEFINITIONS) in root.get("$defs", ()):
            if reference not in followed:
                followed.add(reference)
                pending.append(referent(root, reference))
        elif node.keys() & UNIONS:
            pending += (member for member in reversed(members) if isinstance(member, dict))
        else:
            found.append(node)
    return found


def without(schema: Schema, *keywords: str) -> Schema:
    """Return a copy of a schema that lacks these keywords."""
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def with_note(schema: Schema, note: str | Schema) -> Schema:
    """Return a schema whose description ends in a sentence, or in some keywords as JSON.

    This is how a model can still read a constraint that has been taken out of a schema.
    """
    if not note:
        return schema
    text = note if isinstance(note, str) else codec.dumps(note).decode()
    if len(text) > _LONGEST_NOTE:
        text = text[:_LONGEST_NOTE] + "..."
    return {**schema, "description": f"{schema.get('description', '')} {text}".lstrip()}
