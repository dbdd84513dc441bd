"""Validates a call's arguments against a JSON schema, where there is no Python signature.

That is so for an MCP server's tool, and for an approver's edit in a process that lacks the tool. A
call that is refused here never reaches its tool, so whatever is in doubt is let through.
"""

import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any, TypeAlias

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

from tallyloop.core import codec
from tallyloop.core.json_schema import Schema, referent, walk, without
from tallyloop.core.text import excerpt

LOG = logging.getLogger("tallyloop.mcp")

# References that use one another, or a pattern that backtracks, could take years to check.
_MAX_SECONDS = 1.0
_PROBLEMS_SHOWN = 10
_MAX_PROBLEM_CHARS = 400
# The regex package takes memory in proportion to the least count of a repeat.
_HUGE_REPEAT = re.compile(r"\{[0-9]{5}")

_Errors: TypeAlias = Iterator[ValidationError]
_Keyword: TypeAlias = Callable[..., _Errors]

_STANDARD: dict[str, _Keyword] = Draft202012Validator.VALIDATORS


@dataclass
class _Check:
    """The check of one call.

    Attributes:
        root: The tool's schema.
        deadline: The time at which to give up.
        skipped: How many constraints have been let pass without being checked.
    """

    root: Schema
    deadline: float
    skipped: int = 0


_check: ContextVar[_Check] = ContextVar("check")


def problems_with(arguments: dict[str, Any], schema: Schema, mask: Callable[[str], str]) -> str:
    """Return what is wrong with a call's arguments, for the model to read, or "" if nothing is.

    If the schema cannot be checked, or not within a second, the server is left to judge them.

    Args:
        arguments: The arguments, under the tool's own names.
        schema: The tool's schema, repaired, and so with no reference to anything outside it.
        mask: Hides the secrets that the schema may show.
    """
    token = _check.set(_Check(schema, time.monotonic() + _MAX_SECONDS))
    try:
        # Without an empty registry, jsonschema would be willing to fetch a reference.
        validator = _Validator(without(schema, "$schema", "$id"), registry=Registry())
        errors = islice(validator.iter_errors(arguments), _PROBLEMS_SHOWN)
        return "; ".join(_describe(error, mask) for error in errors)
    except (TimeoutError, RecursionError, ArithmeticError) as error:
        LOG.info("Arguments go unchecked to the server, because of a %s.", type(error).__name__)
        return ""
    finally:
        _check.reset(token)


def _describe(error: ValidationError, mask: Callable[[str], str]) -> str:
    """Describe one problem, without repeating a long value that the model wrote."""
    place = ".".join(str(step) for step in error.absolute_path) or "arguments"
    if error.context:
        reasons = dict.fromkeys(_describe(each, mask) for each in error.context[:_PROBLEMS_SHOWN])
        problem = f"fits none of the alternatives ({', or '.join(reasons)})"
    elif len(error.message) <= _MAX_PROBLEM_CHARS and error.validator != "oneOf":
        problem = error.message
    else:
        constraint = {str(error.validator): error.validator_value}
        problem = f"does not fit {codec.dumps(constraint).decode()}"
    return excerpt(mask(f"{place}: {problem}"), _MAX_PROBLEM_CHARS)


def _seconds_left() -> float:
    left = _check.get().deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool | None:
    """Return whether a pattern is found in a text, or `None` if the pattern cannot be used.

    Schemas' patterns are JavaScript's. `re` lacks its Unicode properties, and a timeout.
    """
    if not _HUGE_REPEAT.search(pattern):
        with suppress(regex.error, ValueError):
            return regex.search(pattern, text, timeout=_seconds_left()) is not None
    _check.get().skipped += 1
    return None


# Each function below checks one keyword. jsonschema gives it the validator, the keyword's value,
# the value to check, and the schema that has the keyword.


def _reference(validator: Any, reference: str, value: Any, _: Schema) -> _Errors:
    target = referent(_check.get().root, reference)
    yield from validator.descend(value, without(target, "$schema", "$id"))


def _format(_validator: Any, _name: str, _value: Any, _: Schema) -> _Errors:
    """Skip `format`, because servers differ too much on what one allows."""
    _check.get().skipped += 1
    yield from ()


def _pattern(_validator: Any, pattern: str, value: Any, _: Schema) -> _Errors:
    if isinstance(value, str) and _matches(pattern, value) is False:
        yield ValidationError(f"does not match the pattern {pattern}")


def _multiple_of(_validator: Any, step: float, value: Any, _: Schema) -> _Errors:
    """Check `multipleOf` in decimal, because in binary 19.99 is not a multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _unique_items(_validator: Any, unique: bool, value: Any, _: Schema) -> _Errors:
    """Check `uniqueItems` in linear time. jsonschema would compare every pair of objects."""
    if not unique or not isinstance(value, list):
        return
    if len({json.dumps(item, sort_keys=True) for item in value}) < len(value):
        yield ValidationError("has the same item twice")


def _properties(validator: Any, properties: Schema, value: Any, _: Schema) -> _Errors:
    """Check `properties`, and allow null for one whose default is null.

    Many servers give an optional property a default of null, and leave null out of its type.
    """
    if not isinstance(value, dict):
        return
    for name, item in value.items():
        schema = properties.get(name, True)
        if item is None and _defaults_to_null(schema):
            _check.get().skipped += 1
        else:
            yield from validator.descend(item, schema, path=name)


def _defaults_to_null(schema: Schema | bool) -> bool:
    return isinstance(schema, dict) and "default" in schema and schema["default"] is None


def _pattern_properties(validator: Any, patterns: Schema, value: Any, _: Schema) -> _Errors:
    if not isinstance(value, dict):
        return
    for pattern, schema in patterns.items():
        for name, item in value.items():
            if _matches(pattern, name):
                yield from validator.descend(item, schema, path=name)


def _additional_properties(validator: Any, allowed: Any, value: Any, schema: Schema) -> _Errors:
    if isinstance(value, dict) and "patternProperties" in schema:
        value = {
            name: item
            for name, item in value.items()
            if all(_matches(pattern, name) is False for pattern in schema["patternProperties"])
        }
        schema = without(schema, "patternProperties")
    yield from _STANDARD["additionalProperties"](validator, allowed, value, schema)


def _unevaluated_properties(validator: Any, allowed: Any, value: Any, schema: Schema) -> _Errors:
    """Check `unevaluatedProperties`, unless the schema has `patternProperties` anywhere.

    jsonschema would match the names against those patterns without a timeout.
    """
    check = _check.get()
    if any("patternProperties" in node for node in walk(check.root)):
        check.skipped += 1
    else:
        yield from _STANDARD["unevaluatedProperties"](validator, allowed, value, schema)


def _one_of(validator: Any, branches: list[Any], value: Any, schema: Schema) -> _Errors:
    """Check `oneOf`, and in most cases allow a value that fits several alternatives.

    Authors often write `oneOf` for alternatives that overlap, such as an integer or a number. No
    call could then avoid fitting two. So that is refused only where it comes from giving the
    properties of both, as under "either `id` or `name`".
    """
    check = _check.get()
    skipped_before = check.skipped
    fitting = [each for each in branches if validator.evolve(schema=each).is_valid(value)]
    if not fitting:
        yield from _STANDARD["anyOf"](validator, branches, value, schema)
    elif len(fitting) > 1:
        required = [_required_by(each) for each in fitting]
        has_rivals = set.union(*required) not in required
        if has_rivals and isinstance(value, dict) and check.skipped == skipped_before:
            yield ValidationError("fits more than one of the alternatives")
        else:
            check.skipped += 1


def _required_by(schema: Schema | bool) -> set[str]:
    if isinstance(schema, bool):
        return set()
    target = referent(_check.get().root, schema["$ref"]) if "$ref" in schema else {}
    return {*schema.get("required", ()), *target.get("required", ())}


def _unless_skipped(keyword: _Keyword) -> _Keyword:
    """Wrap a keyword's check, so that it passes if any constraint inside it was skipped.

    Under `not`, for example, a skipped constraint would make a good value fail.
    """

    def check_exactly(*arguments: Any) -> _Errors:
        check = _check.get()
        skipped_before = check.skipped
        errors = list(keyword(*arguments))
        if check.skipped == skipped_before:
            yield from errors

    return check_exactly


def _within_deadline(keyword: _Keyword) -> _Keyword:
    def check_in_time(*arguments: Any) -> _Errors:
        _seconds_left()
        return keyword(*arguments)

    return check_in_time


_KEYWORDS: dict[str, _Keyword] = {
    **_STANDARD,
    "$ref": _reference,
    "format": _format,
    "pattern": _pattern,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
    "properties": _properties,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "oneOf": _one_of,
    **{name: _unless_skipped(_STANDARD[name]) for name in ("not", "if", "contains")},
}
_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator, {name: _within_deadline(each) for name, each in _KEYWORDS.items()}
)
