"""Decides which members of a union need a tag, and which member an answer means."""

import re
from collections import Counter
from itertools import combinations
from typing import Any

from tallyloop.core.json_schema import Schema, alternatives, constants_in, has_type, types_in

_CONTAINERS = ("object", "array")
# An untagged value is compared with the members down to this depth, which bounds the work.
_LEVELS_COMPARED = 3


class Members:
    """The members of one union, as their JSON schemas describe them.

    Args:
        root: The schema that has their definitions.
        schemas: The schema of each member.

    Attributes:
        names: A name for each member that could be mistaken for another, by its place in the union.
            It is empty if none could.
        needs_tags: Whether an answer is asked to name its member. It is not if each member has a
            constant field that does so.
    """

    def __init__(self, root: Schema, schemas: list[Schema]) -> None:
        self._root = root
        self._forms = [alternatives(root, schema) for schema in schemas]
        places = self._enums_with_common_values()
        if places or any(self._are_confusable(kind) for kind in _CONTAINERS):
            places |= {place for kind in _CONTAINERS for place in self._places_of(kind)}
        self.names: dict[int, str] = {}
        for place in sorted(places):
            name = stem = self._name_of(schemas[place])
            number = 1
            while name in self.names.values():
                number += 1
                name = f"{stem}_{number}"
            self.names[place] = name
        self.needs_tags = bool(places) and not self._name_themselves()

    def tagged(self, value: Any) -> int | None:
        """Return the place of the member that `value` names with a tag."""
        if self.needs_tags and isinstance(value, dict) and len(value) == 1:
            for place, name in self.names.items():
                if name in value:
                    return place
        return None

    def meant_by(self, value: Any) -> list[int]:
        """Return the places of the named members that an untagged value may be meant as.

        Only keys, types and constants count, and not whether the value is valid. Otherwise an
        answer that breaks a constraint of one member would become a laxer member.
        """
        if not isinstance(value, dict):
            return [place for place in self.names if self._fits(value, self._forms[place])]
        forms = [
            (place, form)
            for place in self.names
            for form in self._forms[place]
            if _allows(form, "object")
        ]
        # Like any model, a member ignores keys that nothing knows, unless they are all there is.
        known = {key for _, form in forms for key in value.keys() & form.get("properties", ())}
        keys = known or set(value)
        matches = [(place, form) for place, form in forms if _has_keys(form, keys)]
        if len(matches) > 1:
            typed = [(place, form) for place, form in matches if self._fits(value, [form])]
            if typed and all(_is_specific(form) for _, form in typed):
                matches = typed
        # A member that takes any keys would otherwise get the incomplete answers of the others.
        if known and not any("properties" in form for _, form in matches):
            return []
        return sorted({place for place, _ in matches})

    def _fits(self, value: Any, forms: list[Schema], levels: int = _LEVELS_COMPARED) -> bool:
        """Say whether a value has the keys, types and constants of one of these schemas."""
        if not isinstance(value, dict | list | str | int | float | None):
            return False  # A validator of the user's has made it.
        return levels == 0 or any(self._fits_form(value, form, levels - 1) for form in forms)

    def _fits_form(self, value: Any, form: Schema, levels: int) -> bool:
        if "type" in form and not has_type(value, types_in(form)):
            return False
        if constants := constants_in(form):
            return value in constants
        if isinstance(value, list):
            items = self._inside(form.get("items"))
            return all(self._fits(item, items, levels) for item in value)
        if isinstance(value, dict):
            fields = form.get("properties", {})
            others = form.get("additionalProperties")
            known_keys = set(value) & set(fields)
            if not _has_keys(form, known_keys or set(value)):
                return False
            return all(
                self._fits(item, self._inside(fields.get(key, others)), levels)
                for key, item in value.items()
            )
        return True

    def _inside(self, schema: Any) -> list[Schema]:
        return alternatives(self._root, schema if isinstance(schema, dict) else {})

    def _places_of(self, kind: str) -> list[int]:
        return [
            place
            for place, forms in enumerate(self._forms)
            if any(_allows(form, kind) for form in forms)
        ]

    def _are_confusable(self, kind: str) -> bool:
        """Say whether it matters which of the members of this JSON type reads a value.

        Plain data, as in `list[int] | list[str]`, is the same whichever member reads it.
        """
        places = self._places_of(kind)
        if len(places) < 2:
            return False
        pending = [form for place in places for form in self._forms[place] if _allows(form, kind)]
        seen = set()
        while pending:
            form = pending.pop()
            if "properties" in form or ("enum" in form and "title" in form):
                return True
            if id(form) not in seen:
                seen.add(id(form))
                inner = form.get("items"), form.get("additionalProperties")
                for schema in (*inner, *form.get("prefixItems", ())):
                    if isinstance(schema, dict):
                        pending += self._inside(schema)
        return False

    def _enums_with_common_values(self) -> set[int]:
        values = {
            place: [value for form in forms if "title" in form for value in constants_in(form)]
            for place, forms in enumerate(self._forms)
        }
        return {
            place
            for first, second in combinations(values, 2)
            if any(value in values[second] for value in values[first])
            for place in (first, second)
        }

    def _name_themselves(self) -> bool:
        """Say whether some field is a constant in each member, and a different one in each."""
        fields = [form.get("properties", {}) for place in self.names for form in self._forms[place]]
        for key in fields[0]:
            forms = [form for each in fields for form in self._inside(each.get(key))]
            uses = Counter(repr(value) for form in forms for value in constants_in(form))
            if all(map(constants_in, forms)) and set(uses.values()) == {1}:
                return True
        return False

    def _name_of(self, schema: Schema) -> str:
        """Return a telling name for a member, which every provider takes for a property."""
        words = []
        for form in self._inside(schema):
            if "items" in form:
                items = [
                    each.get("title", each.get("type")) for each in self._inside(form["items"])
                ]
                words.append("list_of_" + "_or_".join(str(item or "any") for item in items))
            else:
                words.append(str(form.get("title", form.get("type", "any"))))
        return "_".join(re.findall("[A-Za-z0-9]+", "_or_".join(words)))[:56] or "member"


def _allows(form: Schema, kind: str) -> bool:
    return kind in types_in(form) or not ("type" in form or constants_in(form))


def _has_keys(form: Schema, keys: set[str]) -> bool:
    """Say whether these keys include all that a schema requires, and none that it lacks."""
    if "properties" not in form:
        return True
    return set(form.get("required", ())) <= keys <= form["properties"].keys()


def _is_specific(form: Schema) -> bool:
    """Say whether an object's schema names its fields, and says something of each one's type."""
    described = {"type", "$ref", "anyOf", "oneOf", "enum", "const"}
    return "properties" in form and all(
        field.keys() & described for field in form["properties"].values()
    )
