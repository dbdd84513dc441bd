"""Counts the parts of a schema on which providers set limits, and finds its cycles."""

from collections import Counter
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from tallyloop.core.json_schema import DEFINITIONS, UNIONS, Schema, constants_in, referent, walk
from tallyloop.models.schemas.rules import SchemaRules

_LONG_ENUM = 250


def is_within_counts(schema: Schema, rules: SchemaRules) -> bool:
    """Return whether a schema keeps to every limit of `rules` on the number of its parts.

    Unions and optional properties are limited because of the grammar that a schema is compiled to.
    So those in a definition count once for each use of it, and anything else counts only once.
    """
    properties = enum_values = long_enum = 0
    characters = sum(map(len, schema.get("$defs", ())))
    for node in walk(schema):
        names = node.get("properties", ())
        choices = constants_in(node)
        in_choices = sum(len(str(choice)) for choice in choices)
        properties += len(names)
        enum_values += len(choices)
        characters += sum(map(len, names)) + in_choices
        if len(choices) > _LONG_ENUM:
            long_enum = max(long_enum, in_choices)
    counted = [
        (properties, rules.max_properties),
        (enum_values, rules.max_enum_values),
        (long_enum, rules.max_long_enum_characters),
        (characters, rules.max_characters),
    ]
    if rules.max_unions is not None or rules.max_optional is not None:
        unions, optional = _unions_and_optional(schema)
        counted += [(unions, rules.max_unions), (optional, rules.max_optional)]
    return all(limit is None or count <= limit for count, limit in counted)


def recursive_references(schema: Schema) -> set[str]:
    """Return the references that are part of a cycle, or lead to one."""
    uses = _uses(schema)
    return uses.keys() - set(_innermost_first(uses))


def _uses(schema: Schema) -> dict[str, Counter[str]]:
    """Return how often the root and each definition use each reference."""
    references = ["#", *(DEFINITIONS + name for name in schema.get("$defs", ()))]
    return {
        user: Counter(node["$ref"] for node in walk(referent(schema, user)) if "$ref" in node)
        for user in references
    }


def _innermost_first(uses: dict[str, Counter[str]]) -> list[str]:
    """Return the references that lead to no cycle, each after all that it uses."""
    sorter = TopologicalSorter(uses)
    with suppress(CycleError):  # The sorter still gives all that the cycles do not block.
        sorter.prepare()
    order: list[str] = []
    while ready := sorter.get_ready():
        order += ready
        sorter.done(*ready)
    return order


def _unions_and_optional(schema: Schema) -> tuple[int, int]:
    uses = _uses(schema)
    finite = _innermost_first(uses)
    recursive = uses.keys() - set(finite)
    times = Counter({"#", *recursive})
    for user in (*recursive, *reversed(finite)):
        for reference, count in uses[user].items():
            if reference not in recursive:
                times[reference] += times[user] * count
    unions = optional = 0
    for reference, count in times.items():
        for node in walk(referent(schema, reference)):
            if isinstance(node.get("type"), list) or any(keyword in node for keyword in UNIONS):
                unions += count
            optional += count * len(node.get("properties", {}).keys() - node.get("required", ()))
    return unions, optional
