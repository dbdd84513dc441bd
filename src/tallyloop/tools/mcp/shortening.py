"""Shortens a tool that is so large that it would leave a model's window no room for any other."""

from itertools import islice
from typing import Any

from tallyloop.core import codec
from tallyloop.core.json_schema import UNIONS, Schema, any_object, referent

# These are about 16,000 and 4,000 tokens.
MAX_SCHEMA_BYTES = 64 << 10
MAX_DESCRIPTION_CHARS = 16_000

_SHORT_TEXT = 200
_SHORT_ENUM_BYTES = 2000
# Each is tried in turn: the levels to keep, and the most properties to keep of each object.
_EXTENTS = ((8, 1000), (4, 1000), (2, 1000), (1, 1000), (1, 100), (1, 20))


def shortened(schema: Schema) -> Schema:
    """Return a repaired schema itself if it is within the limit, and otherwise an outline of it.

    The outline has names, types, short enums and the starts of descriptions, to the greatest depth
    that fits. It allows whatever the schema does.
    """
    if len(codec.dumps(schema)) <= MAX_SCHEMA_BYTES:
        return schema
    for depth, width in _EXTENTS:
        try:
            outline = _Outliner(schema, width).outline(schema, depth)
        except _TooLarge:
            continue
        if len(codec.dumps(outline)) <= MAX_SCHEMA_BYTES:
            return outline
    return any_object()


class _TooLarge(Exception):
    """The outline has more parts than could fit in the limit."""


class _Outliner:
    """Makes one outline, with at most `width` properties in each object."""

    def __init__(self, root: Schema, width: int) -> None:
        self._root = root
        self._width = width
        self._parts_left = MAX_SCHEMA_BYTES // 8

    def outline(self, node: Any, depth: int) -> Schema:
        """Return the outline of `node`, with `depth` levels of what is inside it."""
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _TooLarge
        if not isinstance(node, dict):
            return {}
        if "$ref" in node:
            node = {**referent(self._root, node["$ref"]), **node}
        result = {"type": node["type"]} if "type" in node else {}
        if "description" in node:
            result["description"] = node["description"][:_SHORT_TEXT]
        for keyword in ("enum", "const"):
            if keyword in node and _is_short(node[keyword]):
                result[keyword] = node[keyword]
        if depth > 0:
            result |= self._inside(node, depth - 1)
        return result

    def _inside(self, node: Schema, depth: int) -> Schema:
        result: Schema = {}
        if "properties" in node:
            properties = node["properties"]
            required = [name for name in node.get("required", ()) if name in properties]
            names = list(islice(dict.fromkeys([*required, *properties]), self._width))
            result["properties"] = {name: self.outline(properties[name], depth) for name in names}
            result["required"] = required[: self._width]
            if len(names) < len(properties):
                result["additionalProperties"] = True
        if "items" in node and "prefixItems" not in node:
            result["items"] = self.outline(node["items"], depth)
        for keyword in UNIONS:
            if keyword in node:
                result["anyOf"] = [self.outline(each, depth) for each in node[keyword]]
        if "allOf" in node:
            result["allOf"] = [self.outline(each, depth) for each in node["allOf"]]
        return result


def _is_short(value: Any) -> bool:
    if isinstance(value, list) and len(value) > _SHORT_ENUM_BYTES:
        return False  # This saves encoding a huge enum once for each reference to it.
    return len(codec.dumps(value)) <= _SHORT_ENUM_BYTES
