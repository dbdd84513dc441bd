"""Decodes the lists and objects that a model has written as JSON inside a string.

Many models send `{"ids": "[4, 9]"}` for `{"ids": [4, 9]}`. Such a string is decoded only where the
tool's schema allows the list or object and rules out a string. The schema may be any executor's, so
a part of it that cannot be understood is taken to allow everything.
"""

from contextlib import suppress
from typing import Any, TypeAlias

from tallyloop.core import codec
from tallyloop.core.json_schema import UNIONS, Schema, at_pointer

# One way for a value to be valid: it must fit all of these schemas' own keywords.
_Alternative: TypeAlias = tuple[Schema, ...]

_ANYTHING: list[_Alternative] = [()]
_MOST_ALTERNATIVES = 256
_PYTHON_TYPES = {"string": str, "array": list, "object": dict}


def decode_json_strings(arguments: dict[str, Any], schema: Schema) -> dict[str, Any] | None:
    """Return a call's arguments with such strings decoded, or `None` if there are none.

    The given arguments are never changed. A string stays as it is if it is not valid JSON, or if it
    would make the arguments nest more deeply than `MAX_JSON_DEPTH`.
    """
    if not _has_json_string(arguments):
        return None
    reader = _SchemaReader(schema)
    try:
        decoded = _decoded(arguments, reader.alternatives(schema), reader, depth=0)
    except RecursionError:  # The schema has a chain of hundreds of references.
        return None
    return None if decoded == arguments else decoded


def _has_json_string(value: object) -> bool:
    """Return whether a value is, or contains, a string that begins like a list or an object."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            if item.lstrip().startswith(("[", "{")):
                return True
        elif isinstance(item, dict):
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
    return False


def _decoded(value: Any, allowed: list[_Alternative], reader: "_SchemaReader", depth: int) -> Any:
    """Return a copy of a value, which is `depth` levels down, with its JSON strings decoded."""
    if isinstance(value, str):
        value = _decoded_string(value, allowed, depth)
    if not isinstance(value, dict | list):
        return value
    if len(allowed) > 1:
        allowed = [each for each in allowed if _may_fit(value, each)] or allowed
    if not allowed or () in allowed:
        return value
    copy: Any = value.copy()
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str | dict | list):
            copy[key] = _decoded(item, reader.inside(allowed, key), reader, depth + 1)
    return copy


def _decoded_string(text: str, allowed: list[_Alternative], depth: int) -> Any:
    if not _has_json_string(text) or any(_allows(each, "string") for each in allowed):
        return text
    kind = "array" if text.lstrip().startswith("[") else "object"
    if any(_allows(each, kind) for each in allowed):
        data = text.encode(errors="backslashreplace")  # A lone surrogate becomes its escape.
        with suppress(ValueError):
            codec.check_depth(b"[" * depth + data)
            return codec.loads(data, codec.ANY)
    return text


def _allows(alternative: _Alternative, kind: str) -> bool:
    """Return whether a value of this JSON type can fit an alternative."""
    for schema in alternative:
        named = schema.get("type")
        if named and kind not in (named if isinstance(named, list) else [named]):
            return False
        choices = _choices(schema)
        if choices and not any(isinstance(each, _PYTHON_TYPES[kind]) for each in choices):
            return False
    return True


def _may_fit(value: dict[str, Any] | list[Any], alternative: _Alternative) -> bool:
    """Tell the members of a union apart by their type, required properties and tags."""
    if isinstance(value, list):
        return _allows(alternative, "array")
    for schema in alternative:
        required = _keyword(schema, "required", list)
        if any(isinstance(name, str) and name not in value for name in required):
            return False
        for name, inner in _keyword(schema, "properties", dict).items():
            tags = _choices(inner) if isinstance(inner, dict) else []
            is_tag = len(tags) == 1 and isinstance(tags[0], str)
            if is_tag and name in value and value[name] != tags[0]:
                return False
    return _allows(alternative, "object")


def _choices(schema: Schema) -> Any:
    return [schema["const"]] if "const" in schema else _keyword(schema, "enum", list)


def _keyword(schema: Schema, name: str, kind: type) -> Any:
    """Return a keyword's list or object, or an empty one if the schema has none of that type."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


class _SchemaReader:
    """Expands the references, unions and intersections of one schema into alternatives."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._expanded: dict[int, list[_Alternative]] = {}

    def alternatives(self, schema: object) -> list[_Alternative]:
        """Return the ways in which a value can fit a schema. `false` has none."""
        if schema is False:
            return []
        if not isinstance(schema, dict) or not schema:
            return _ANYTHING
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = _ANYTHING  # This ends a cycle of references.
            found: list[_Alternative] = [(schema,)]
            for part in [self._referent(schema.get("$ref")), *_keyword(schema, "allOf", list)]:
                found = _both(found, self.alternatives(part))
            for union in UNIONS:
                if members := _keyword(schema, union, list):
                    found = _both(found, [way for m in members for way in self.alternatives(m)])
            self._expanded[id(schema)] = found
        return self._expanded[id(schema)]

    def inside(self, allowed: list[_Alternative], key: str | int) -> list[_Alternative]:
        """Return the alternatives for one property or item of a value that has these."""
        found = []
        for alternative in allowed:
            ways = _ANYTHING
            for schema in alternative:
                ways = _both(ways, self.alternatives(_schema_at(schema, key)))
            found.extend(ways)
        return _both(_ANYTHING, found)

    def _referent(self, reference: object) -> object:
        """Return what a JSON pointer into the root stands for, or `None` for other references."""
        if not isinstance(reference, str) or reference.split("/")[0] != "#":
            return None
        return at_pointer(self._root, reference.removeprefix("#"))


def _both(first: list[_Alternative], second: list[_Alternative]) -> list[_Alternative]:
    """Return the distinct ways to fit one alternative of each list. Too many allow anything."""
    if len(first) * len(second) > _MOST_ALTERNATIVES:
        return _ANYTHING
    combined = {}
    for left in first:
        for right in second:
            schemas = {id(schema): schema for schema in left + right}
            combined[frozenset(schemas)] = tuple(schemas.values())
    return list(combined.values())


def _schema_at(schema: Schema, key: str | int) -> object:
    """Return what a schema's own keywords ask of one property or item, or `None` if nothing."""
    if isinstance(key, int):
        # Before draft 2020-12, `prefixItems` was a list under `items`.
        leading = _keyword(schema, "prefixItems", list) or _keyword(schema, "items", list)
        return leading[key] if key < len(leading) else schema.get("items")
    properties = _keyword(schema, "properties", dict)
    if key in properties:
        return properties[key]
    # Patterns can take very long to match, so what they may cover is left alone.
    return None if "patternProperties" in schema else schema.get("additionalProperties")
