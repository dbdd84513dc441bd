"""Gives properties names that a provider takes, and maps arguments between the two sets."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from tallyloop.core.json_schema import Schema, referent, walk

_MAX_NAME_CHARS = 64


class PropertyNames:
    """The properties of one tool that go by another name on the wire.

    A key is renamed only where the schema declares it, so the keys of a free-form object, which are
    data, stay as they are.

    Args:
        schema: The tool's schema, repaired.
        pattern: What the provider's names must match, or `None` if it takes any.

    Attributes:
        on_wire: The new name of each property that needs one.
    """

    def __init__(self, schema: Schema, pattern: str | None) -> None:
        self._schema = schema
        self.on_wire: dict[str, str] = {}
        if pattern is not None:
            taken = {name for node in walk(schema) for name in _declared(node)}
            for name in sorted(taken):
                if not re.fullmatch(pattern, name):
                    self.on_wire[name] = _new_name(name, pattern, taken)
                    taken.add(self.on_wire[name])
        self._original = {new: name for name, new in self.on_wire.items()}

    def for_model(self, arguments: dict[str, Any]) -> Any:
        """Return a tool's arguments under the names that the model knows."""
        return self._renamed(arguments, [self._schema], self.on_wire)

    def for_tool(self, arguments: dict[str, Any]) -> Any:
        """Return the arguments that a model wrote under the tool's own names."""
        return self._renamed(arguments, [self._schema], self._original)

    def _renamed(self, value: Any, schemas: list[Any], names: dict[str, str]) -> Any:
        if not schemas or not isinstance(value, dict | list):
            return value
        nodes = self._applicable(schemas)
        if isinstance(value, list):
            items = [
                each
                for node in nodes
                for each in (*node.get("prefixItems", ()), node.get("items"), node.get("contains"))
                if isinstance(each, dict)
            ]
            return [self._renamed(item, items, names) for item in value]
        declared = {name for node in nodes for name in _declared(node)}
        result = {}
        for key, item in value.items():
            own_name = self._original.get(key, key)
            if own_name not in declared:
                own_name = key
            new_key = names.get(key, key) if own_name in declared else key
            if new_key in value:  # With both names given, neither value may replace the other.
                new_key = key
            result[new_key] = self._renamed(item, _schemas_for(own_name, nodes), names)
        return result

    def _applicable(self, schemas: list[Any]) -> list[Schema]:
        """Return these schemas, and all the others that they may apply to the same value."""
        found: dict[int, Schema] = {}
        followed = set()
        pending = list(schemas)
        while pending:
            node = pending.pop()
            if not isinstance(node, dict) or id(node) in found:
                continue
            found[id(node)] = node
            if "$ref" in node and node["$ref"] not in followed:
                followed.add(node["$ref"])
                pending.append(referent(self._schema, node["$ref"]))
            for keyword in ("allOf", "anyOf", "oneOf"):
                pending += node.get(keyword, ())
            pending += (node.get("then"), node.get("else"))
            pending += node.get("dependentSchemas", {}).values()
        return list(found.values())


def _declared(node: Schema) -> Iterable[str]:
    return (*node.get("properties", ()), *node.get("required", ()))


def _schemas_for(name: str, nodes: list[Schema]) -> list[Any]:
    """Return the schemas that an object's schemas may have for one of its properties."""
    schemas = []
    for node in nodes:
        if name in node.get("properties", ()):
            schemas.append(node["properties"][name])
        else:
            schemas.append(node.get("additionalProperties"))
            schemas += node.get("patternProperties", {}).values()
    return [schema for schema in schemas if isinstance(schema, dict)]


def _new_name(name: str, pattern: str, taken: set[str]) -> str:
    """Return the most readable form of a name that matches `pattern` and is not taken."""
    unaccented = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    stem = "_".join(re.findall("[A-Za-z0-9_]+", unaccented))
    if not re.match("[A-Za-z_]", stem):
        stem = f"p{stem}"
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    # The last has only small letters, for the narrowest pattern that a user may set.
    letters = digest[:12].translate(str.maketrans("0123456789", "ghijklmnop"))
    for candidate in (stem, f"{stem[: _MAX_NAME_CHARS - 9]}_{digest[:8]}", letters):
        if candidate not in taken and re.fullmatch(pattern, candidate):
            return candidate
    return f"p{digest[: _MAX_NAME_CHARS - 1]}"
