"""An answer's schema is sent only in a form that the provider takes, and that loses nothing."""

import json
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

import pytest
from jsonschema import Draft202012Validator
from msgspec.structs import replace
from pydantic import create_model
from schema_rig import example_of
from schema_rules import OUTPUT_CHECKS, output_faults

from tallyloop.models.schemas import OUTPUT_RULES, adapt_output
from tallyloop.tools.answers.output_type import output_type

EVERYONE = set(OUTPUT_RULES)


@dataclass
class Line:
    kind: Literal["book", "pen"]
    count: int | None


@dataclass
class Order:
    lines: list[Line]
    gift: Line | None


@dataclass
class Tree:
    children: list["Tree"]


def nullable_fields(count):
    return create_model("Wide", **{f"f{n}": (str | None, None) for n in range(count)})


def choices(count, width=1):
    return Enum("Choice", {f"c{n}": f"{n:0{width}}" for n in range(count)})


def lists(depth):
    return list[lists(depth - 1)] if depth else int


NINE = nullable_fields(9)
TAKEN_BY = {
    "nested": (Order, EVERYONE),
    "a list": (list[int], EVERYONE),
    "a union": (Line | str, EVERYONE),
    "16 unions": (nullable_fields(16), EVERYONE),
    "17 unions": (nullable_fields(17), EVERYONE - {"anthropic"}),
    "9 unions twice": (create_model("Two", a=NINE, b=NINE), EVERYONE - {"anthropic"}),
    "a dict": (dict[str, int], EVERYONE - {"anthropic"}),
    "anything": (list[Any], EVERYONE - {"anthropic"}),
    "recursive": (Tree, {"openai", "portable"}),
    "a tuple": (tuple[str, str], EVERYONE - {"anthropic"}),
    "only true": (Literal[True], EVERYONE - {"gemini"}),
    "1000 choices": (choices(1000), EVERYONE),
    "1001 choices": (choices(1001), {"anthropic", "gemini"}),
    "long choices": (choices(251, width=60), {"anthropic", "gemini"}),
    "deep": (lists(10), {"anthropic", "gemini"}),
}


def test_every_preset_has_a_checker():
    assert OUTPUT_RULES.keys() == OUTPUT_CHECKS.keys()


@pytest.mark.parametrize("name", TAKEN_BY)
def test_an_output_type_goes_to_just_the_providers_that_take_it(name):
    kind, expected = TAKEN_BY[name]
    parser = output_type(kind)
    forms = {provider: adapt_output(parser.format, OUTPUT_RULES[provider]) for provider in EVERYONE}
    assert {provider for provider, form in forms.items() if form} == expected
    for provider in expected:
        form = forms[provider]
        assert output_faults(provider, form) == []
        if kind is Tree:
            answer = {"value": {"children": []}}
        elif name == "a tuple":
            answer = {"value": ["a", "b"]}
        else:
            answer = example_of(form.schema)
        Draft202012Validator(form.schema).validate(answer)
        parser.parse(json.dumps(answer))


@pytest.mark.parametrize("provider", OUTPUT_RULES)
def test_a_format_that_needs_no_change_is_the_same_object(provider):
    form = output_type(Order).format
    assert adapt_output(form, OUTPUT_RULES[provider]) is form


def test_definitions_are_written_out_for_a_server_without_references():
    parser = output_type(Order)
    form = adapt_output(parser.format, replace(OUTPUT_RULES["portable"], references="none"))
    assert "$ref" not in json.dumps(form.schema) and form.strict
    assert parser.parse(json.dumps(example_of(form.schema))).gift == Line("book", 1)


@pytest.mark.parametrize(
    "rule", [{"property_names": "[a-z]{5}"}, {"unsupported_keywords": ("enum",)}]
)
def test_no_schema_is_sent_whose_answers_might_not_parse(rule):
    rules = replace(OUTPUT_RULES["portable"], **rule)
    assert adapt_output(output_type(Order).format, rules) is None
