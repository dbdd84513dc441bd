"""Walks and rewrites pydantic's core schemas, from which it builds validators and serializers."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Node: TypeAlias = dict[str, Any]

# Each of these keys has one node, or a list of nodes, or nodes by name.
_ONE_OR_LISTED = frozenset(
    {"schema", "items_schema", "values_schema", "extras_schema", "arguments_schema"}
    | {"lax_schema", "strict_schema", "json_schema", "python_schema"}
    | {"steps", "definitions", "serialization"}
)
_LISTED_OR_NAMED = frozenset({"fields", "choices"})


def rewritten(node: Node, change: Callable[[Node, Node], Node]) -> Node:
    """Return a copy of a schema, in which `change(original, copy)` has replaced each node.

    The nodes inside a copy have been replaced already. A union's choices lose their labels.
    """
    copy = dict(node)
    for key in node.keys() & (_ONE_OR_LISTED | _LISTED_OR_NAMED):
        value = node[key]
        if node.get("type") == "dataclass" and key == "fields":
            continue  # These are only names.
        if isinstance(value, list):
            copy[key] = [rewritten(unlabelled(child), change) for child in value]
        elif key in _LISTED_OR_NAMED:
            copy[key] = {name: rewritten(child, change) for name, child in value.items()}
        else:
            copy[key] = rewritten(value, change)
    return change(node, copy)


def unlabelled(choice: Node | tuple[Node, str]) -> Node:
    """Return the schema of a union's choice, which may have come with a label."""
    return choice[0] if isinstance(choice, tuple) else choice


def nodes_in(schema: Node) -> list[Node]:
    """Return a schema and every node inside it, without following references."""
    nodes = []

    def note(original: Node, copy: Node) -> Node:
        nodes.append(original)
        return copy

    rewritten(schema, note)
    return nodes


def reachable(starts: list[Node], definitions: list[Node]) -> Iterator[Node]:
    """Yield these schemas and every node that they contain or refer to."""
    unvisited = {definition["ref"]: definition for definition in definitions}
    pending = list(starts)
    while pending:
        for node in nodes_in(pending.pop()):
            yield node
            if node.get("schema_ref") in unvisited:
                pending.append(unvisited.pop(node["schema_ref"]))


def with_definitions(schema: Node, definitions: list[Node]) -> Node:
    """Return a schema that has these definitions, besides any of its own."""
    if schema["type"] != "definitions":
        schema = {"type": "definitions", "schema": schema, "definitions": []}
    by_ref = {each["ref"]: each for each in (*schema["definitions"], *definitions)}
    return {**schema, "definitions": list(by_ref.values())}
