"""Makes the members of a type's unions distinguishable, wherever in the type they are.

Pydantic gives a value to whichever member accepts it. So of two members with the same fields it
always takes the first, and a member with no fields takes every invalid answer. Here such members go
under their names, as in `{"Reject": {"reason": "fraud"}}`, and only the member that an answer means
gets to validate it.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

from pydantic_core import core_schema

from tallyloop.tools.answers.core_schemas import (
    Node,
    nodes_in,
    reachable,
    rewritten,
    unlabelled,
    with_definitions,
)
from tallyloop.tools.answers.union_members import Members
from tallyloop.tools.descriptions import SchemaWithoutTitles

# This choice validates whatever is not for a named member, such as a string or a default value.
_OTHER = "other value"


class TaggedUnions:
    """The forms of one core schema in which its unions have tags.

    Args:
        schema: The core schema.
        enabled: False to leave every union as it is.

    Attributes:
        tags: The names that answers are asked to give.
    """

    def __init__(self, schema: Node, *, enabled: bool) -> None:
        self._schema = schema
        self._members = _confusable_members(schema) if enabled else {}
        tagged = [members for members in self._members.values() if members.needs_tags]
        self.tags = tuple(sorted({name for members in tagged for name in members.names.values()}))

    def for_json_schema(self) -> Node:
        """Return the schema that describes answers with their tags."""
        return self._with_tagged_members(_under_tag)

    def for_serializer(self) -> Node:
        """Return the schema that writes values with their tags."""
        return self._with_tagged_members(_writing_tag)

    def for_validator(self) -> Node:
        """Return the schema that reads answers with tags, and without if there is no doubt."""
        definitions = []

        def shared(member: Node) -> Node:
            """Return a reference to a member, since nested copies of it would multiply."""
            if "ref" not in member:
                return member
            definitions.append(member)
            return {"type": "definition-ref", "schema_ref": member["ref"]}

        def change(original: Node, copy: Node) -> Node:
            members = self._members.get(id(original))
            if members is None:
                return copy
            return _choosing({**copy, "choices": [*map(shared, copy["choices"])]}, members)

        schema = rewritten(self._schema, change)
        return with_definitions(schema, definitions)

    def _with_tagged_members(self, tagged: Callable[[str, Node], Node]) -> Node:
        def change(original: Node, copy: Node) -> Node:
            members = self._members.get(id(original))
            if members and members.needs_tags:
                for place, name in members.names.items():
                    copy["choices"][place] = tagged(name, copy["choices"][place])
            return copy

        return rewritten(self._schema, change)


def _confusable_members(schema: Node) -> dict[int, Members]:
    """Return the members of each union in which some could be confused, by the union's `id`."""
    nodes = nodes_in(schema)
    definitions = schema.get("definitions", [])
    # A model with an `__init__` of its own validates its fields itself, and knows nothing of tags.
    own_init = [node for node in nodes if node.get("custom_init")]
    out_of_reach = {id(node) for node in reachable(own_init, definitions)}
    unions = [
        node for node in nodes if node.get("type") == "union" and id(node) not in out_of_reach
    ]
    if not unions:
        return {}
    # One JSON schema describes them all. Each member is put in a union of its own, since a union
    # leaves out a member that has no JSON schema, where anything else would fail.
    alone = [
        core_schema.union_schema([unlabelled(choice)])
        for union in unions
        for choice in union["choices"]
    ]
    listing: Any = with_definitions(dict(core_schema.tuple_schema([*alone])), definitions)
    root = SchemaWithoutTitles().generate(listing)
    schemas = iter(root["prefixItems"])
    found = {
        id(union): Members(root, [next(schemas) for _ in union["choices"]]) for union in unions
    }
    return {key: members for key, members in found.items() if members.names}


def _under_tag(name: str, member: Any) -> Node:
    return dict(core_schema.typed_dict_schema({name: core_schema.typed_dict_field(member)}))


def _writing_tag(name: str, member: Any) -> Node:
    serializer = core_schema.wrap_serializer_function_ser_schema(
        lambda value, serialize: {name: serialize(value)}, schema=member
    )
    return dict(core_schema.any_schema(serialization=serializer))


def _choosing(union: Node, members: Members) -> Node:
    """Return a union that validates a value only as the member that it means."""
    choices = {_OTHER: {key: value for key, value in union.items() if key != "ref"}}
    for place, name in members.names.items():
        member = union["choices"][place]
        tagged: Any = _under_tag(name, member)
        choices[name] = member
        choices[f"tagged {name}"] = dict(
            core_schema.no_info_after_validator_function(itemgetter(name), tagged)
        )
    if members.needs_tags:
        forms = " or ".join(f'{{"{name}": ...}}' for name in members.names.values())
        problem = f"It is not clear which kind of answer this is. Write it as {forms}"
    else:
        problem = f"It does not have the fields of just one of {', '.join(members.names.values())}"
    chooser = core_schema.tagged_union_schema(
        choices,  # type: ignore[arg-type]
        lambda value: _choice_for(members, value),
        custom_error_type="unclear_member",
        custom_error_message=problem,
        ref=union.get("ref"),
    )
    return dict(chooser)


def _choice_for(members: Members, value: Any) -> str | None:
    """Return the key of the choice that is to validate `value`, or `None` if that is in doubt."""
    if (place := members.tagged(value)) is not None:
        return f"tagged {members.names[place]}"
    places = members.meant_by(value)
    if isinstance(value, dict | list):
        return members.names[places[0]] if len(places) == 1 else None
    return _OTHER if len(places) <= 1 else None
