"""Rewrites a valid schema so that it keeps to a provider's rules.

What a provider does not take is said in another way if there is one, and otherwise moves into the
description. So the result may allow more than the original did, and the original must still be
used to validate.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tallyloop.core import codec
from tallyloop.core.json_schema import (
    DEFINITIONS,
    LISTED_SCHEMAS,
    NAMED_SCHEMAS,
    NEED_EXACT_PARTS,
    ONE_SCHEMA,
    UNIONS,
    Schema,
    any_object,
    children,
    has_type,
    referent,
    type_of,
    types_in,
    with_note,
    without,
)
from tallyloop.core.schema_repair import MAX_SCHEMA_DEPTH
from tallyloop.models.schemas.counts import is_within_counts, recursive_references
from tallyloop.models.schemas.merging import (
    ANNOTATIONS,
    all_of,
    any_of,
    as_one_object,
    for_its_type,
)
from tallyloop.models.schemas.rules import SchemaRules

# References that use one another can expand to any size. A schema may grow by this many bytes, plus
# a few times its own size, and past that it is described less deeply.
_GROWTH_BYTES = 64 << 10
_GROWTH_FACTOR = 4
_FALLBACK_DEPTHS = (8, 5, 3, 2, 1)
# This bounds the recursion, since references can nest schemas more deeply than their text does.
_MAX_STEPS = 2 * MAX_SCHEMA_DEPTH

_NOT_AT_ROOT = {"not", "if", "then", "else", "enum", "const"}
# A model would learn nothing from these, so they do not move into the description.
_FOR_PROGRAMS = {"$schema", "$id", "$comment", "title", "discriminator", "propertyOrdering"}
# These mention properties by their names, which may have changed.
_ABOUT_NAMES = {
    "dependentRequired",
    "dependentSchemas",
    "propertyNames",
    "patternProperties",
    "propertyOrdering",
}
_DESCRIBE_PARTS = {
    "properties",
    "additionalProperties",
    "patternProperties",
    "items",
    "prefixItems",
}
# This finds lookaround, back-references, named groups, word boundaries and Unicode properties. It
# also finds what some engines read as operations on sets of characters, and Python warns about.
_NOT_SIMPLE = re.compile(r"\(\?[^:]|\\[1-9kpPbB]|\[\^?\[|--|&&|~~|\|\|")


class Rewritten(NamedTuple):
    """A schema that keeps to a provider's rules.

    Attributes:
        schema: The schema.
        exact: Whether it still has every constraint of the original, outside its descriptions.
    """

    schema: Schema
    exact: bool


def rewrite(schema: Schema, rules: SchemaRules, names: Mapping[str, str]) -> Rewritten:
    """Return the schema of an object in a form that keeps to `rules`.

    Args:
        schema: A repaired schema.
        rules: What the provider takes.
        names: The new name of each property that needs one.
    """
    deepest = MAX_SCHEMA_DEPTH if rules.max_depth is None else rules.max_depth
    shallower = [depth for depth in _FALLBACK_DEPTHS if depth < deepest]
    for depth in (deepest, *shallower):
        try:
            rewriter = _Rewriter(schema, rules, names, depth, loosen=bool(names))
            result = rewriter.run()
            if not rewriter.exact and not names:
                # A constraint was lost, so keywords such as `not` might now refuse valid values.
                result = _Rewriter(schema, rules, names, depth, loosen=True).run()
        except _TooLarge:
            continue
        if is_within_counts(result, rules):
            return Rewritten(result, rewriter.exact)
    usable = {keyword: value for keyword, value in any_object().items() if rules.takes(keyword)}
    return Rewritten(with_note(usable, schema), exact=False)


class _TooLarge(Exception):
    """The schema has grown by more than it may."""


class _Place(NamedTuple):
    """Where the rewriting stands.

    Attributes:
        depth: The number of objects and arrays around the value that is being described.
        steps: The number of schemas and references that lead here.
        expanding: The recursive references that are being replaced by what they refer to.
    """

    depth: int = 0
    steps: int = 0
    expanding: frozenset[str] = frozenset()

    def further(self, levels: int = 0) -> "_Place":
        return _Place(self.depth + levels, self.steps + 1, self.expanding)


class _Rewriter:
    """One pass over a schema, from the root down.

    Args:
        root: The schema.
        rules: What the provider takes.
        names: The new name of each property that needs one.
        max_depth: The depth at which a schema keeps only its type and description.
        loosen: Whether to take out the keywords that are safe only if all else stays as it is.

    Attributes:
        exact: Whether no constraint has been taken out so far.
    """

    def __init__(
        self,
        root: Schema,
        rules: SchemaRules,
        names: Mapping[str, str],
        max_depth: int,
        *,
        loosen: bool,
    ) -> None:
        self.exact = True
        self._root = root
        self._rules = rules
        self._names = names
        self._max_depth = max_depth
        self._loosen = loosen
        self._recursive = recursive_references(root)
        self._bytes_left = _GROWTH_BYTES + _GROWTH_FACTOR * len(codec.dumps(root))
        self._kept_references: list[str] = []

    def run(self) -> Schema:
        """Return the rewritten schema, or raise `_TooLarge`."""
        node = without(self._root, "$defs")
        place = _Place(expanding=frozenset({"#"}))
        if not self._rules.root_unions:
            node, place = self._flattened(node, place)
            node = self._moved_to_description(node, _NOT_AT_ROOT)
        node = {**node, "type": "object"}
        if self._rules.needs_properties:
            node.setdefault("properties", {})
        result = self._schema(node, place)
        definitions: Schema = {}
        while self._kept_references:
            reference = self._kept_references.pop()
            name = reference.removeprefix(DEFINITIONS)
            if reference != "#" and name not in definitions:
                definitions[name] = self._schema(referent(self._root, reference), _Place())
        if definitions:
            result["$defs"] = {
                name: definitions[name] for name in self._root["$defs"] if name in definitions
            }
        return result

    def _child(self, node: Schema | bool, place: _Place) -> Schema | bool:
        if isinstance(node, bool) and self._rules.boolean_schemas:
            return node
        return self._schema(self._as_dict(node), place)

    def _as_dict(self, node: Schema | bool) -> Schema:
        if isinstance(node, dict):
            return node
        if node:
            return {}
        self.exact = False
        return {"description": "No value is allowed here."}

    def _schema(self, node: Schema, place: _Place) -> Schema:
        if place.depth >= self._max_depth or place.steps >= _MAX_STEPS:
            node = self._outline(node)
        elif self._must_merge(node):
            node, place = self._merged(node, place)
        node, place = self._with_plain_unions(node, place)
        node = self._with_plain_choices(node)
        node = self._with_plain_arrays(node)
        node = self._with_supported_keywords(node)
        if "$ref" in node:
            self._kept_references.append(node["$ref"])
        return self._with_children_rewritten(node, place)

    # References and allOf

    def _must_merge(self, node: Schema) -> bool:
        rules = self._rules
        if "allOf" in node and (self._loosen or not rules.takes("allOf")):
            return True
        if "$ref" not in node:
            return False
        if rules.references == "none" or not (rules.takes("$ref") and rules.takes("$defs")):
            return True
        if rules.references == "bare" and len(node) > 1:
            return True
        return node["$ref"] in self._recursive and not rules.recursion

    def _merged(self, node: Schema, place: _Place) -> tuple[Schema, _Place]:
        """Merge a schema with its `allOf` and with what its `$ref` refers to."""
        if "$ref" not in node and "allOf" not in node:
            return node, place
        if place.steps >= _MAX_STEPS:
            return self._moved_to_description(node, {"$ref", "allOf"}), place
        parts = [without(node, "$ref", "allOf")]
        others = [(self._as_dict(each), place) for each in node.get("allOf", ())]
        if "$ref" in node:
            others.insert(0, self._expanded(node["$ref"], place))
        expanding = place.expanding
        for other, other_place in others:
            part, part_place = self._merged(other, other_place.further())
            parts.append(part)
            expanding |= part_place.expanding
        if sum(1 for part in parts if part.keys() - ANNOTATIONS) > 1:
            self.exact = False
        return all_of(parts), place._replace(expanding=expanding)

    def _expanded(self, reference: str, place: _Place) -> tuple[Schema, _Place]:
        """Return what a reference refers to, or only its type if that would never end."""
        target = referent(self._root, reference)
        if reference in place.expanding:
            self.exact = False
            name = "the arguments" if reference == "#" else reference.removeprefix(DEFINITIONS)
            note = f"Nests: it has the same form as {name}."
            return with_note(_any_value_like(target), note), place
        self._spend(target)
        if reference in self._recursive:
            place = place._replace(expanding=place.expanding | {reference})
        return without(target, "$schema", "$id"), place

    def _spend(self, copied: Schema) -> None:
        self._bytes_left -= len(codec.dumps(copied))
        if self._bytes_left < 0:
            raise _TooLarge

    def _outline(self, node: Schema) -> Schema:
        """Return a schema with nothing inside it, whose description has what was there."""
        if "$ref" not in node and "enum" not in node and not list(children(node)):
            return node
        self.exact = False
        outline = _any_value_like(referent(self._root, node["$ref"]) if "$ref" in node else node)
        if "description" in node:
            outline["description"] = node["description"]
        return with_note(outline, without(node, "type", "title", "description"))

    # Unions

    def _flattened(self, node: Schema, place: _Place) -> tuple[Schema, _Place]:
        """Turn the schema of an object into one with no union, `allOf` or `$ref` at its top."""
        node, place = self._merged(node, place)
        expanding = place.expanding
        for keyword in UNIONS:
            if keyword not in node:
                continue
            self.exact = False
            if place.steps >= _MAX_STEPS:
                node = self._moved_to_description(node, {keyword})
                continue
            branches = []
            for each in node[keyword]:
                if each is not False:
                    branch, branch_place = self._flattened(self._as_dict(each), place.further())
                    branches.append(branch)
                    expanding |= branch_place.expanding
            node = as_one_object(without(node, keyword), keyword, branches)
        return node, place._replace(expanding=expanding)

    def _with_plain_unions(self, node: Schema, place: _Place) -> tuple[Schema, _Place]:
        rules = self._rules
        if "oneOf" in node and (self._loosen or not rules.takes("oneOf")):
            self.exact = False
            if "anyOf" in node:
                node = self._moved_to_description(node, {"oneOf"})
            else:
                node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
        keyword = next((keyword for keyword in UNIONS if keyword in node), None)
        if keyword is None:
            if isinstance(node.get("type"), list) and not rules.type_lists:
                node = self._one_branch_for_each_type(node)
        elif rules.bare_unions or (isinstance(node.get("type"), list) and not rules.type_lists):
            if node.get("type") == "object" and ("properties" in node or place.steps == 0):
                return self._flattened(node, place)
            node = self._distributed(node, keyword, node[keyword])
        return node, place

    def _one_branch_for_each_type(self, node: Schema) -> Schema:
        types = node["type"]
        if len(types) == 1:
            return {**node, "type": types[0]}
        return self._distributed(without(node, "type"), "anyOf", [{"type": t} for t in types])

    def _distributed(self, node: Schema, keyword: str, branches: list[Schema | bool]) -> Schema:
        """Return a union with only annotations beside it. All else goes into each branch."""
        outside = {key: value for key, value in node.items() if _is_annotation(key)}
        shared = without(node, keyword, *outside)
        if not shared:
            return {**node, keyword: branches}
        merged = []
        for branch in branches:
            self._spend(shared)
            own = self._as_dict(branch)
            if (own.keys() & shared.keys()) - {"type"}:
                self.exact = False
            if narrowed := for_its_type(all_of([shared, own])):
                merged.append(narrowed)
        return {keyword: merged, **outside} if merged else outside

    # Single keywords

    def _with_plain_arrays(self, node: Schema) -> Schema:
        rules = self._rules
        if "prefixItems" in node and not (rules.tuples and rules.takes("prefixItems")):
            positions = node["prefixItems"]
            rest = node.get("items", True)
            node = self._moved_to_description(node, {"prefixItems"})
            if rest is False:
                node["maxItems"] = min(node.get("maxItems", len(positions)), len(positions))
            elif node.get("maxItems", len(positions) + 1) > len(positions):
                positions = [*positions, rest]
            node["items"] = any_of(positions)
        if rules.needs_types and not node.keys() & {"type", "$ref", *UNIONS}:
            if "properties" in node:
                node = {"type": "object", **node}
            elif "items" in node or "prefixItems" in node:
                node = {"type": "array", **node}
        if rules.needs_items and "array" in types_in(node) and "items" not in node:
            node = {**node, "items": {}}
        return node

    def _with_plain_choices(self, node: Schema) -> Schema:
        rules = self._rules
        if "const" in node and not rules.takes("const"):
            node = {**without(node, "const"), "enum": [node["const"]]}
        if rules.needs_types and "enum" in node and not node.keys() & {"type", "$ref", *UNIONS}:
            types = {type_of(choice) for choice in node["enum"]}
            if len(types) == 1:
                node = {"type": types.pop(), **node}
        return node

    def _with_supported_keywords(self, node: Schema) -> Schema:
        unsupported = {key for key, value in node.items() if not self._takes(key, value)}
        # Without these, the other keyword would apply to properties that it was not meant for.
        if unsupported & {"patternProperties", "properties"}:
            unsupported.add("additionalProperties")
        return self._moved_to_description(node, unsupported)

    def _takes(self, keyword: str, value: Any) -> bool:
        rules = self._rules
        if not rules.takes(keyword) or (self._loosen and keyword in NEED_EXACT_PARTS):
            return False
        if self._names and keyword in _ABOUT_NAMES:
            return False
        if keyword == "format":
            return rules.formats is None or value in rules.formats
        if keyword == "pattern":
            return rules.patterns == "any" or _is_simple(value)
        if keyword == "patternProperties":
            return rules.patterns == "any" or all(map(_is_simple, value))
        if keyword in ("enum", "const"):
            choices = value if keyword == "enum" else [value]
            if self._names and any(isinstance(choice, dict | list) for choice in choices):
                return False  # Their keys would have the old names.
            types = rules.enum_types
            return types is None or all(has_type(choice, types) for choice in choices)
        return True

    def _moved_to_description(self, node: Schema, keywords: set[str]) -> Schema:
        """Return a schema with these keywords moved into its description."""
        moved = {key: value for key, value in node.items() if key in keywords}
        if not moved:
            return node
        if not all(map(_is_annotation, moved)):
            self.exact = False
        node = without(node, *moved)
        if not self._rules.takes("description"):
            return node
        readable = {key: value for key, value in moved.items() if not _is_for_programs(key)}
        return with_note(node, readable)

    # What is inside

    def _with_children_rewritten(self, node: Schema, place: _Place) -> Schema:
        if self._rules.declares_required and node.get("required"):
            declared = node.get("properties", {})
            missing: Schema = {name: {} for name in node["required"] if name not in declared}
            if missing and self._rules.takes("properties"):
                node = {**node, "properties": {**declared, **missing}}
                if self._rules.needs_types:
                    node.setdefault("type", "object")
        result: Schema = {}
        for keyword, value in node.items():
            inner = place.further(levels=1 if keyword in _DESCRIBE_PARTS else 0)
            if keyword == "properties":
                result[keyword] = self._properties(value, inner)
            elif keyword == "required":
                result[keyword] = [self._names.get(name, name) for name in value]
            elif keyword == "additionalProperties" and isinstance(value, bool):
                result[keyword] = value
            elif keyword in ONE_SCHEMA:
                result[keyword] = self._child(value, inner)
            elif keyword in LISTED_SCHEMAS:
                result[keyword] = [self._child(each, inner) for each in value]
            elif keyword in NAMED_SCHEMAS:
                result[keyword] = {name: self._child(each, inner) for name, each in value.items()}
            else:
                result[keyword] = value
        return result

    def _properties(self, properties: Schema, place: _Place) -> Schema:
        result = {}
        for name, schema in properties.items():
            if name in self._names:
                # Descriptions may still speak of the property by its own name.
                schema = with_note(self._as_dict(schema), f'Stands for "{name}".')
            result[self._names.get(name, name)] = self._child(schema, place)
        return result


def _any_value_like(node: Schema) -> Schema:
    """Return a schema that allows any value of the type of `node`."""
    kind = node.get("type")
    if not isinstance(kind, str):
        return {}
    if kind == "object":  # Some providers close an object unless they are told not to.
        return {"type": kind, "additionalProperties": True}
    return {"type": kind}


def _is_for_programs(keyword: str) -> bool:
    return keyword in _FOR_PROGRAMS or keyword.startswith("x-")


def _is_annotation(keyword: str) -> bool:
    return keyword in ANNOTATIONS or _is_for_programs(keyword)


def _is_simple(pattern: str) -> bool:
    """Return whether a pattern keeps to what the common regular expression engines all take."""
    if _NOT_SIMPLE.search(pattern.replace("\\\\", "")):  # An escaped backslash starts no escape.
        return False
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True
