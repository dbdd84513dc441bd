"""Values and tool results become the text of an answer that parses back to them."""

from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Generic, NamedTuple, TypeVar

import pytest
from pydantic import BaseModel, Field, RootModel
from typing_extensions import TypedDict

from tallyloop import Hooks, Session, tool
from tallyloop.core.output import answer_from_result, answer_text, parse
from tallyloop.testing import ScriptedModel, call
from tallyloop.tools.answers.output_type import output_type


class Seat(BaseModel):
    row: int = Field(le=30, alias="rowNumber")


class OwnParser:
    def __init__(self, kind):
        self.format = output_type(kind).format
        self.parse = output_type(kind).parse


@pytest.mark.parametrize("make", [output_type, OwnParser])
@pytest.mark.parametrize(
    ("kind", "value", "result"),
    [
        (Seat, Seat(rowNumber=3), '{"rowNumber": 3}'),
        (list[int], [1, 2], "[1, 2]"),
        (int | None, None, "null"),
        (int | str, "not json", "not json"),
    ],
)
def test_values_and_results_come_back_from_their_answers(make, kind, value, result):
    parser = make(kind)
    form = parser.format
    assert parse(answer_text(value, form, parser), form, parser) == value
    assert parse(answer_from_result(result, form, parser), form, parser) == value


@pytest.mark.parametrize("make", [output_type, OwnParser])
def test_what_does_not_fit_the_type_has_no_answer(make):
    parser = make(Seat)
    with pytest.raises(ValueError, match="30"):
        answer_from_result('{"rowNumber": 99}', parser.format, parser)
    with pytest.raises(ValueError):
        answer_text(object(), parser.format, parser)


def test_without_a_parser_an_answer_is_only_wrapped():
    form = output_type(list[int]).format
    assert answer_text([1], form, None) == answer_from_result("[1]", form, None) == '{"value":[1]}'


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"rowNumber": 3}',
        '<think>{"rowNumber": 1}</think><think>{"rowNumber": 2}</think>{"rowNumber": 3}',
        '{"rowNumber": 1} would be too near.</think>\r\n\r\n{"rowNumber": 3}',
        '{"rowNumber": 3}\nI chose from the set {1, 3}',
        'Rows are in [1, 30), and one is 5" wide. {"rowNumber": 3} it is.',
        'The tool said {"free": [3]}, so {"rowNumber": 3} it is.',
        'The form is {"rowNumber": <int>}, as in {"rowNumber": 1}.\r\n{"rowNumber": 3}\r\nEnjoy!',
        'Perhaps {"rowNumber": 1}? No. My answer: {"rowNumber": 3}',
        'I got\n```json\n{"free": [3]}\n```\nand so\n```JSON\n{"rowNumber": 3}\n```',
        '```json\n{"rowNumber": 3}\n```\nThat is not {"rowNumber": 1}.',
        '<reasoning>Hm.</reasoning><answer>{"rowNumber": 3}</answer>',
    ],
)
def test_what_surrounds_an_object_costs_no_repair(text):
    assert output_type(Seat).parse(text) == Seat(rowNumber=3)


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2]",
        "As [3] says, they are: [1, 2].",
        "They are\n```json\n[1, 2]\n```\nas you see.",
        '<think>[3]</think>Not [4], but {"value": [1, 2]}!',
    ],
)
def test_what_surrounds_an_array_costs_no_repair(text):
    assert output_type(list[int]).parse(text) == [1, 2]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (Seat, 'Like {"rowNumber": 1}. My answer: {"rowNumber": 99}'),
        (Seat, 'Like {"rowNumber": 1}. My answer: {"rowNumber": 3,}'),
        (Seat, 'Like {"rowNumber": 1}. My answer: {"rowNumber": 3'),
        (Seat, '{"rowNumber": 1}\n{"rowNumber": 3}'),
        (Seat, 'These: [{"rowNumber": 1}]'),
        (list[int], "I cannot say, as [1] explains."),
    ],
)
def test_an_example_is_never_taken_for_the_answer(kind, text):
    with pytest.raises(ValueError):
        output_type(kind).parse(text)


@pytest.mark.parametrize(
    "kind", [Path, Path | None, bytes, Annotated[str, Field(description="An ISO code.")]]
)
def test_prose_is_no_path_or_other_particular_string(kind):
    parser = output_type(kind)
    with pytest.raises(ValueError):
        parser.parse("I could not find it.")
    assert parser.parse('{"value": "DE"}') in ("DE", b"DE", Path("DE"))


T = TypeVar("T")


class Place(NamedTuple):
    row: int
    side: str = "left"


class Counts(TypedDict):
    free: int


@dataclass
class Tree(Generic[T]):
    leaf: T
    branches: "list[Tree[T]]"


class Side(Enum):
    LEFT = "left"
    RIGHT = "right"


@dataclass(eq=False)
class Ticket:
    number: int


@dataclass
class Approve:
    reason: str


@dataclass
class Reject:
    reason: str


def answer_of_final_tool(kind, result, replacement=None):
    @tool(final=True)
    def finish():
        return result

    class Replace(Hooks):
        def on_answer(self, answer, context):
            return replacement

    model = ScriptedModel([call("finish")])
    session = Session(model, tools=[finish], hooks=[Replace()], store=":memory:")
    return session.ask_sync("Go.", output=kind).output


@pytest.mark.parametrize(
    ("kind", "result", "replacement"),
    [
        (Place, Place(1), Place(2, "right")),
        (list[Place], [], [Place(2)]),
        (Counts, {"free": 1}, {"free": 2}),
        (Tree[int], Tree(1, []), Tree(1, [Tree(2, [])])),
        (RootModel[list[int]], RootModel[list[int]]([1]), RootModel[list[int]]([2])),
        (Side, Side.LEFT, Side.RIGHT),
        (Ticket, Ticket(1), Ticket(2)),
    ],
)
def test_ordinary_types_come_from_a_final_tool_and_from_a_hook(kind, result, replacement):
    assert repr(answer_of_final_tool(kind, result)) == repr(result)
    assert repr(answer_of_final_tool(kind, result, replacement)) == repr(replacement)


def test_a_final_tool_can_name_the_member_that_it_returns():
    assert answer_of_final_tool(Approve | Reject, {"Reject": Reject("fraud")}) == Reject("fraud")
