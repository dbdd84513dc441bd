"""The members of a union are told apart, and none takes another's invalid answer."""

import json
from dataclasses import dataclass, field, make_dataclass
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from msgspec.structs import replace
from pydantic import BaseModel, ConfigDict, Field, SecretStr, computed_field, create_model
from schema_rules import output_faults
from support import echo

from tallyloop import Session
from tallyloop.core.output import (
    OutputFormat,
    answer_from_result,
    answer_text,
    parse,
    parser_for,
)
from tallyloop.models.schemas import adapt_output
from tallyloop.models.schemas.rules import OUTPUT_RULES
from tallyloop.testing import ScriptedModel
from tallyloop.tools.answers.output_type import output_type


class Approve(BaseModel):
    reason: str


class Reject(BaseModel):
    reason: str


class Seat(BaseModel):
    row: int = Field(le=30)


class Failed(BaseModel):
    pass


class Review(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    day: date
    verdicts: list[Approve | Reject]
    last: Approve | Reject | None = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(le=9)


class Stone(BaseModel):
    kind: Literal["stone"] = "stone"


class Sum(BaseModel):
    terms: list["Sum | Product | int"]


class Product(BaseModel):
    terms: list["Sum | Product | int"]


@dataclass
class Yes:
    pass


@dataclass
class No:
    pass


class Aliased(BaseModel):
    model_config = ConfigDict(extra="forbid")

    row: int = Field(0, validation_alias="in", serialization_alias="out")
    hidden: int = Field(0, exclude=True)

    @computed_field
    def double(self) -> int:
        return 2 * self.row


Colour = Enum("Colour", {"ORANGE": "orange", "RED": "red"})
Fruit = Enum("Fruit", {"ORANGE": "orange", "FIG": "fig"})
FirstItem = make_dataclass("Item", [("n", int)])
SecondItem = make_dataclass("Item", [("n", int)])
Pet = Annotated[Cat | Stone, Field(discriminator="kind")]
NO = Reject(reason="no")
NO_JSON = {"reason": "no"}

ANSWERS = [
    (Approve | Reject, {"Reject": NO_JSON}, NO),
    (Approve | Reject | None, None, None),
    (Approve | Reject | str, "Reject", "Reject"),
    (Seat | Failed, {"Failed": {}}, Failed()),
    (Yes | No, {"No": {}}, No()),
    (FirstItem | SecondItem, {"Item_2": {"n": 1}}, SecondItem(1)),
    (list[Approve | Reject], [{"Reject": NO_JSON}], [NO]),
    (list[Approve] | list[Reject], {"list_of_Reject": [NO_JSON]}, [NO]),
    (Colour | Fruit, {"Fruit": "orange"}, Fruit.ORANGE),
    (Seat | None, {"row": 3}, Seat(row=3)),
    (Pet, {"kind": "stone"}, Stone()),
    (Cat | Stone, {"kind": "stone"}, Stone()),
    (list[int] | list[str], [], []),
    (Sum | Product, {"Sum": {"terms": [1, {"Product": {"terms": []}}]}}, None),
    (
        list[Review],
        [{"day": "2020-01-02", "verdicts": [{"Reject": NO_JSON}], "last": {"Reject": NO_JSON}}],
        [Review(day=date(2020, 1, 2), verdicts=[NO], last=NO)],
    ),
    (list[Aliased], [{"in": 3, "hidden": 4}], [Aliased(**{"in": 3, "hidden": 4})]),
]


@pytest.mark.parametrize(("kind", "answer", "value"), ANSWERS)
def test_an_answer_becomes_the_member_that_it_names_and_is_written_back(kind, answer, value):
    if kind == Sum | Product:
        value = Sum(terms=[1, Product(terms=[])])
    parser = output_type(kind)
    Draft202012Validator(parser.format.schema).validate({"value": answer})
    assert parser.parse(json.dumps({"value": answer})) == value
    assert json.loads(answer_text(value, parser.format, parser)) == {"value": answer}


@pytest.mark.parametrize("kind", [kind for kind, _, _ in ANSWERS])
def test_a_schema_with_tags_keeps_to_every_providers_rules(kind):
    form = output_type(kind).format
    assert form.strict
    for provider, rules in OUTPUT_RULES.items():
        adapted = adapt_output(form, rules)
        if adapted is None:
            assert form.recursive
        else:
            assert output_faults(provider, adapted) == []


@pytest.mark.parametrize(
    ("kind", "answer", "problem"),
    [
        (Approve | Reject, NO_JSON, '{"Approve": ...} or {"Reject": ...}'),
        (Approve | Reject, {"Approve": NO_JSON, "Reject": NO_JSON}, "not clear"),
        (list[Approve] | list[Reject], [NO_JSON], "not clear"),
        (Colour | Fruit, "orange", "not clear"),
        (Yes | No, {}, "not clear"),
        (Seat | Failed, {"row": 99}, "30"),
        (Seat | Failed, {"Seat": {"row": 99}}, "30"),
        (Seat | Failed, {"row": "front"}, "integer"),
        (Seat | Failed, {"rwo": 3}, "not clear"),
        (Seat | dict[str, Any], {"row": 99}, "not clear"),
        (Seat | dict[str, Any], {"row": "front"}, "not clear"),
        (Seat | Any, {"row": 99}, "not clear"),
        (Seat | create_model("Bench", row=int), {"row": 99}, "not clear"),
        (Seat | str, {"row": 99}, "30"),
        (Cat | Stone, {"lives": 10}, "9"),
        (Pet | Failed, {"kind": "cat", "lives": 10}, "9"),
        (list[Review], [{"day": "2020-01-02", "verdicts": [NO_JSON]}], "verdicts.0"),
    ],
)
def test_a_doubtful_or_invalid_answer_goes_to_no_other_member(kind, answer, problem):
    parser = output_type(kind)
    for text in (json.dumps({"value": answer}), f"Here it is: {json.dumps({'value': answer})}"):
        with pytest.raises(ValueError) as raised:
            parser.parse(text)
        assert problem in str(raised.value)
    with pytest.raises(ValueError):
        answer_from_result(json.dumps(answer), parser.format, parser)


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Seat | Failed, {"row": 3}, Seat(row=3)),
        (Seat | Failed, {"row": "3", "note": "aisle"}, Seat(row=3)),
        (Seat | Failed, {}, Failed()),
        (Seat | Approve | Reject, {"row": 3}, Seat(row=3)),
        (create_model("Named", row=str) | Seat, {"row": 3}, Seat(row=3)),
        (list[Seat] | list[Reject], [NO_JSON], [NO]),
        (Seat | dict[str, int], {"a": 1}, {"a": 1}),
        (Colour | Fruit, "fig", Fruit.FIG),
    ],
)
def test_an_answer_that_can_mean_only_one_member_needs_no_tag(kind, answer, value):
    parser = output_type(kind)
    assert parser.parse(json.dumps({"value": answer})) == value
    assert parser.parse(answer_from_result(json.dumps(answer), parser.format, parser)) == value


def test_the_model_is_asked_to_name_the_member_and_then_is_understood():
    model = ScriptedModel(
        ['{"value": {"reason": "no"}}', '{"value": {"Reject": {"reason": "no"}}}']
    )
    assert Session(model, store=":memory:").ask_sync("?", output=Approve | Reject).output == NO
    assert '{"Reject": ...}' in model.requests[1].messages[-1].text


def test_a_deep_untagged_answer_is_refused_without_trying_every_path():
    answer = "wrong"
    for _ in range(40):
        answer = {"terms": [answer]}
    with pytest.raises(ValueError, match="not clear"):
        output_type(Sum | Product).parse(json.dumps({"value": answer}))


def test_a_model_with_its_own_init_is_not_asked_for_tags():
    class Own(BaseModel):
        choice: Seat | Reject

        def __init__(self, **fields):
            super().__init__(**fields)

    parser = output_type(Own)
    assert parser.format.tags == ()
    assert parser.parse('{"choice": {"reason": "no"}}').choice == NO


@pytest.mark.parametrize("key", ["in", "out", "row"])
def test_a_result_may_have_a_field_under_any_of_its_names(key):
    parser = output_type(Aliased)
    assert parser.parse(answer_from_result(f'{{"{key}": 3}}', parser.format, parser)).row == 3


def test_a_value_may_be_given_as_its_data_but_is_never_changed():
    parser = output_type(Seat | Failed)
    assert parser.parse(answer_text({"row": 3}, parser.format, parser)) == Seat(row=3)
    login = create_model("Login", password=SecretStr)
    parser = output_type(login)
    with pytest.raises(ValueError, match="secret"):
        answer_text(login(password="x"), parser.format, parser)


@pytest.mark.parametrize("text", ["No seat is left.", "42", "See [1], or {this}.", "null"])
def test_prose_is_the_string_of_a_union(text):
    parser = output_type(Seat | str)
    assert parser.parse(f"<think>Hm.</think>\n{text}") == parse(text, parser.format, None) == text
    assert parser.parse(answer_from_result(text, parser.format, parser)) == text


@pytest.mark.parametrize(
    "text", ["", 'Take {"row": 99}.', 'So {"row": 3,}', '{"value": {"row"', "{row: 3}"]
)
def test_an_attempt_at_json_is_not_prose(text):
    with pytest.raises(ValueError):
        output_type(Seat | str).parse(text)


def test_a_format_from_before_tags_is_still_that_of_its_type():
    closed = {"type": "object", "additionalProperties": False}
    member = {"properties": {"reason": {"type": "string"}}, "required": ["reason"], **closed}
    value = {"anyOf": [{"$ref": "#/$defs/Approve"}, {"$ref": "#/$defs/Reject"}]}
    schema = {"properties": {"value": value}, "required": ["value"], **closed}
    schema["$defs"] = {"Approve": member, "Reject": member}
    stored = OutputFormat("output", schema, strict=True, wrapped=True)
    parser = output_type(Approve | Reject)
    assert parser_for(stored, parser).format == stored
    assert parse('{"value": {"reason": "ok"}}', stored, parser) == Approve(reason="ok")
    assert parser_for(stored, output_type(Seat | Reject)) is None
    assert parser_for(replace(stored, name="Other"), parser) is None


def test_descriptions_of_references_are_kept_but_not_beside_them():
    @dataclass
    class Ticket:
        colour: Colour = field(metadata={"description": "red if urgent"})
        seat: Annotated[Seat, Field(description="where they sat", title="Their place")]
        fruit: list[Annotated[Fruit, Field(description="only ripe ones")]]
        other: Annotated[Seat, Field(description="a second choice")] | None
        again: Annotated[Seat, "in plain words"]
        """And in a docstring."""
        verdict: Annotated[Approve, Field(description="if it is cheap")] | Reject

    form = output_type(Ticket).format
    assert "colour: red if urgent" in form.schema["description"]
    for provider, rules in OUTPUT_RULES.items():
        adapted = adapt_output(form, rules)
        assert output_faults(provider, adapted) == []
        assert "in plain words" in json.dumps(adapted.schema)
        assert "in a docstring" in json.dumps(adapted.schema)
        for words in ("urgent", "they sat", "Their place", "ripe", "second choice", "is cheap"):
            assert words in json.dumps(adapted.schema)


async def test_prose_is_not_taken_from_a_model_that_has_yet_to_see_the_other_members(db):
    class Row(BaseModel):
        row: int

    model = ScriptedModel(["Row 9.", '{"value": {"row": 9}}'])
    outcome = await Session(model, tools=[echo], store=db).ask("Which row?", output=Row | str)
    assert (model.requests[0].output, outcome.output) == (None, Row(row=9))
