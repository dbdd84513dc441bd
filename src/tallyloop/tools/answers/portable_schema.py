"""Rewrites the JSON schema of an answer's type into the form that every provider takes."""

from graphlib import CycleError, TopologicalSorter

from tallyloop.core import codec
from tallyloop.core.json_schema import COMMON_FORMATS, Schema, walk

# Every provider's schema mode accepts these keywords.
_PORTABLE_KEYWORDS = {
    "$ref",
    "type",
    "enum",
    "description",
    "items",
    "anyOf",
    "properties",
    "additionalProperties",
}
_IGNORED_KEYWORDS = {"title", "default", "required", "discriminator"}


def portable(schema: Schema) -> Schema:
    """Rewrite a schema with only the keywords that every provider accepts.

    Every property becomes required, and objects are closed unless they say otherwise. Constraints
    that have no portable form move into the description, where the model can still read them, and
    validation enforces them.
    """
    result: Schema = {}
    constraints = {}
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            result[key] = {name: portable(child) for name, child in value.items()}
        elif key in ("anyOf", "oneOf"):
            result["anyOf"] = [portable(choice) for choice in value]
        elif key == "const":
            result["enum"] = [value]
        elif key in _PORTABLE_KEYWORDS or (key == "format" and value in COMMON_FORMATS):
            result[key] = portable(value) if isinstance(value, dict) else value
        elif key not in _IGNORED_KEYWORDS:
            constraints[key] = value
    for name, field in result.get("properties", {}).items():
        # Fields get no title by themselves, so this one was written for the model.
        if title := schema["properties"][name].get("title"):
            field["description"] = f"{title}. {field.get('description', '')}".rstrip()
    if "properties" in result:
        result["required"] = list(result["properties"])
        result.setdefault("additionalProperties", False)
    if constraints:
        limits = codec.dumps(constraints).decode()
        result["description"] = f"{result.get('description', '')} {limits}".lstrip()
    _move_descriptions_of_references(result)
    return result


def _move_descriptions_of_references(parent: Schema) -> None:
    """Move each description beside a child's `$ref`, where providers refuse it, to the parent."""
    children = [*parent.get("properties", {}).items(), *parent.get("$defs", {}).items()]
    children.append(("Each item", parent.get("items")))
    children.append(("Each value", parent.get("additionalProperties")))
    for member in parent.get("anyOf", ()):
        children.append((member.get("$ref", "").rpartition("/")[2], member))
    for name, child in children:
        if isinstance(child, dict) and "$ref" in child:
            if description := child.get("description"):
                lines = f"{parent.get('description', '')}\n{name}: {description}"
                parent["description"] = lines.lstrip()
            for keyword in child.keys() - {"$ref"}:
                del child[keyword]


def same_but_for_descriptions(first: Schema, second: Schema) -> bool:
    """Return whether two portable schemas differ in nothing but their descriptions."""
    copies = [codec.loads(codec.dumps(schema), codec.ANY) for schema in (first, second)]
    for copy in copies:
        for node in walk(copy):
            node.pop("description", None)
    return bool(copies[0] == copies[1])


def is_strict(schema: Schema) -> bool:
    """Return whether a portable schema is one that providers' strict modes take."""
    return all(_is_strict(node) for node in walk(schema))


def _is_strict(node: Schema) -> bool:
    """Return whether this one node says exactly what it allows, as providers' strict modes need."""
    if node.get("type") == "object":
        return node.get("additionalProperties") is False
    if node.get("type") == "array":
        return "items" in node
    return bool(node.keys() & {"type", "anyOf", "$ref"})


def is_recursive(schema: Schema) -> bool:
    """Return whether the schema's definitions refer to each other in a cycle."""
    uses = {
        f"#/$defs/{name}": {node["$ref"] for node in walk(definition) if "$ref" in node}
        for name, definition in schema.get("$defs", {}).items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False
