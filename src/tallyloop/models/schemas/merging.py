"""Combines several schemas into one, for providers that take no `allOf` or no union in a place."""

from tallyloop.core import codec
from tallyloop.core.json_schema import Schema, constants_in, has_type, types_in, with_note, without

ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "discriminator")

# The keywords of each group qualify one another, so they must all come from the same schema.
_GROUPS = (
    {"prefixItems", "items"},
    {"patternProperties", "additionalProperties"},
    {"if", "then", "else"},
    {"contains", "minContains", "maxContains"},
)
_KEYWORDS_OF_TYPE = {
    "string": {"minLength", "maxLength", "pattern"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
}


def all_of(parts: list[Schema]) -> Schema:
    """Return one schema that allows every value that fits all of `parts`.

    Where two of them disagree on a keyword, the first wins, and the other goes in the description.
    """
    result: Schema = {}
    properties: dict[str, list[Schema | bool]] = {}
    required: list[str] = []
    losers = []
    for part in parts:
        taken = set(result).union(*(group for group in _GROUPS if not group.isdisjoint(result)))
        for keyword, value in part.items():
            if keyword == "properties":
                for name, schema in value.items():
                    properties.setdefault(name, []).append(schema)
            elif keyword == "required":
                required += value
            elif keyword not in taken:
                result[keyword] = value
            elif keyword == "type":
                result["type"] = _common_type(result, part)
            elif keyword not in ANNOTATIONS and result.get(keyword) != value:
                losers.append({keyword: value})
    if any("properties" in part for part in parts):
        result["properties"] = {name: _joined("allOf", each) for name, each in properties.items()}
    if required:
        result["required"] = list(dict.fromkeys(required))
    return with_note(result, {"allOf": losers} if losers else {})


def any_of(schemas: list[Schema | bool]) -> Schema | bool:
    """Return a schema for the values that fit any of `schemas`. Tags become one enum."""
    if True in schemas or {} in schemas:
        return {}
    tags = [_tag(schema) for schema in schemas]
    if len(set(tags)) > 1 and None not in tags:
        return {"type": "string", "enum": list(dict.fromkeys(tags))}
    return _joined("anyOf", schemas)


def as_one_object(base: Schema, keyword: str, branches: list[Schema]) -> Schema:
    """Return one object's schema, with the properties of `base` and of every branch of a union.

    A property is required if every branch requires it. The description says which go together.

    Args:
        base: What stood beside the union.
        keyword: "anyOf" or "oneOf".
        branches: The union's branches, with no reference or `allOf` at their top.
    """
    branches = [each for each in branches if "object" in (types_in(each) or ["object"])]
    if not branches:
        return base
    variants: dict[str, list[Schema | bool]] = {}
    for branch in branches:
        for name, schema in branch.get("properties", {}).items():
            variants.setdefault(name, []).append(schema)
    own = base.get("properties", {})
    properties = {
        name: any_of(schemas)
        for name, schemas in variants.items()
        # What only some branches add to a property of the base does not hold for the others.
        if name not in own or len(schemas) == len(branches)
    }
    always = set.intersection(*(set(branch.get("required", ())) for branch in branches))
    merged: Schema = {
        "properties": properties,
        "required": [name for name in branches[0].get("required", ()) if name in always],
    }
    if all(_is_closed(branch) for branch in branches):
        merged["additionalProperties"] = False
    summaries = [_summary(branch, properties) for branch in branches]
    return with_note(all_of([base, merged]), {keyword: summaries} if any(summaries) else {})


def for_its_type(schema: Schema) -> Schema | None:
    """Return a schema of one type without what concerns other types, or `None` if nothing fits."""
    kind = schema.get("type")
    if not isinstance(kind, str):
        return schema
    family = "number" if kind == "integer" else kind
    foreign = [key for name, keys in _KEYWORDS_OF_TYPE.items() if name != family for key in keys]
    result = without(schema, *foreign)
    if "enum" in result:
        result["enum"] = [choice for choice in result["enum"] if has_type(choice, [kind])]
        if not result["enum"]:
            return None
    if kind == "null":
        return without(result, "enum", "format")
    return result


def _common_type(first: Schema, second: Schema) -> str | list[str]:
    ours, theirs = types_in(first), types_in(second)
    common = [name for name in ours if name in theirs]
    both_numeric = all({"integer", "number"} & set(types) for types in (ours, theirs))
    if both_numeric and not {"integer", "number"} & set(common):
        common.append("integer")
    common = common or ours
    return common[0] if len(common) == 1 else common


def _distinct(schemas: list[Schema | bool]) -> list[Schema | bool]:
    return list({codec.dumps(schema): schema for schema in schemas}.values())


def _joined(keyword: str, schemas: list[Schema | bool]) -> Schema | bool:
    if len(schemas) > 1:
        schemas = _distinct(schemas)
    return schemas[0] if len(schemas) == 1 else {keyword: schemas}


def _tag(schema: Schema | bool) -> str | None:
    """Return the one string that a schema allows, if there is just one."""
    if isinstance(schema, bool):
        return None
    choices = constants_in(schema)
    return choices[0] if len(choices) == 1 and isinstance(choices[0], str) else None


def _is_closed(schema: Schema) -> bool:
    return schema.get("additionalProperties") is False and "patternProperties" not in schema


def _summary(branch: Schema, merged: Schema) -> Schema:
    """Return what a branch says that the merged properties do not."""
    summary = without(branch, "type", "title", "properties", "additionalProperties")
    required = set(branch.get("required", ()))
    properties = {}
    for name, schema in branch.get("properties", {}).items():
        if schema != merged.get(name):
            properties[name] = without(schema, *ANNOTATIONS) if isinstance(schema, dict) else schema
        elif name not in required:
            properties[name] = {}
    if properties:
        summary["properties"] = properties
    return summary
