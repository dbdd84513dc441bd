"""Structured output."""

import enum
import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Literal

import oracles
import pytest
from pydantic import BaseModel, Field
from support import SPECS, Events, counting, echo

from tallyloop import (
    ConfigError,
    ErrorKind,
    Limits,
    ModelError,
    OutputError,
    SchemaMode,
    Session,
    Stop,
    open_model,
    tool,
)
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.tools.answers.output_type import output_type


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Line:
    kind: Literal["line"]
    title: str = ""


@dataclass
class Note:
    kind: Literal["note"]


class Order(BaseModel):
    count: int = Field(ge=1, description="How many.")
    due: date | None = None
    colour: Colour = Field(Colour.RED, description="Of the box.")
    lines: list[Annotated[Line | Note, Field(discriminator="kind")]] = []


class Tree(BaseModel):
    children: list["Tree"]


GOOD, BAD = '{"count": 2, "due": "2027-01-02"}', '{"count": 0}'
ORDER = Order(count=2, due=date(2027, 1, 2))


def session(db, script, **settings):
    return Session(ScriptedModel(script), store=db, id="s", **settings)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Order, GOOD, ORDER),
        (Order, f"```json\n{GOOD}\n```\n", ORDER),
        (int, '{"value": 3}', 3),
        (list[Line], '{"value": [{"kind": "line"}]}', [Line("line")]),
        (Line | None, '{"value": null}', None),
        (dict[str, date], '{"value": {"a": "2027-01-02"}}', {"a": date(2027, 1, 2)}),
        (Tree, '{"value": {"children": []}}', Tree(children=[])),
        (str, "plain", "plain"),
    ],
)
def test_the_answer_is_a_value_of_its_type(db, kind, text, value):
    events = Events()
    assert session(db, [text], sink=events).ask_sync("go", output=kind).output == value
    assert events[-1].outcome.output == value


async def test_a1_repairs_are_bounded_metered_and_say_what_was_wrong(db):
    run = session(db, [BAD, "[" * 10_000, "no", GOOD, "text"])
    with pytest.raises(OutputError, match="not a valid Order after 2 repairs"):
        await run.ask("go", output=Order)
    assert len(await run.calls()) == 3
    assert "count: Input should be greater than or equal to 1" in run.history[2].text
    outcome = await run.resume()
    assert (outcome.output, outcome.totals.calls) == (ORDER, 4)
    assert run.history[-2].text.startswith("That answer is not valid"), "it must be asked again"
    assert (await run.ask("and now?")).output == "text"


async def test_e7_the_type_and_the_count_of_repairs_carry_over(db):
    down = ModelError("down", ErrorKind.QUOTA)
    with pytest.raises(ModelError):
        await session(db, [BAD, BAD, down]).ask("go", output=Order)
    with pytest.raises(ConfigError, match="another output type"):
        await session(db, []).resume(output=Line)
    with pytest.raises(OutputError):
        await session(db, [BAD, GOOD]).resume(output=Order)
    assert (await session(db, [GOOD]).resume()).output == json.loads(GOOD)
    assert (await session(db, []).resume(output=Order)).output == ORDER


async def test_an_answer_may_be_continued_or_come_in_the_wrap_up_or_not_at_all(db):
    run = session(db, [Reply(GOOD[:9], stop=Stop.MAX_TOKENS), GOOD[9:]])
    assert (await run.ask("go", output=Order)).output == ORDER
    run = session(db, [call("echo"), GOOD], tools=[echo], limits=Limits(1))
    outcome = await run.ask("go", output=Order)
    assert (outcome.stop, outcome.output) == ("limit", ORDER)
    run = session(db, [Reply(GOOD, [call("act")])], tools=[tool(approval=True)(counting([]))])
    outcome = await run.ask("go", output=Order)
    with pytest.raises(OutputError, match="stopped with 'paused'"):
        _ = outcome.output


@pytest.mark.parametrize("protocol", SPECS)
async def test_tools_come_first_and_then_a_native_schema_that_the_sdk_accepts(db, serve, protocol):
    fake = serve([call("echo", text="two"), "There are two.", GOOD])
    async with fake.model(SPECS[protocol], context_window=100_000, effort="low") as model:
        outcome = await Session(model, tools=[echo], store=db).ask("go", output=Order)
    assert outcome.output == ORDER

    def schema_in(body):
        return {
            "chat": lambda: body.get("response_format", {}).get("json_schema", {}).get("schema"),
            "responses": lambda: body.get("text", {}).get("format", {}).get("schema"),
            "anthropic": lambda: body["output_config"].get("format", {}).get("schema"),
            "gemini": lambda: body["generationConfig"].get("responseJsonSchema"),
            "converse": lambda: converse_schema(body["outputConfig"].get("textFormat")),
        }[protocol]()

    def converse_schema(text_format):
        return text_format and json.loads(text_format["structure"]["jsonSchema"]["schema"])

    bodies = [request.json for request in fake.requests]
    assert [*map(schema_in, bodies)] == [None, None, output_type(Order).format.schema]
    if protocol == "gemini":
        assert "tools" not in bodies[2]
    elif protocol == "converse":
        assert "Do not call any tool" in bodies[2]["system"][-1]["text"]
    else:
        assert "none" in str(bodies[2]["tool_choice"])
    for request in fake.requests:
        oracles.validate(protocol, request.body)


async def test_a_model_that_takes_both_needs_no_extra_call(db):
    model = ScriptedModel([call("echo"), GOOD])
    model.schema_mode = lambda output: SchemaMode.ALWAYS
    assert (await Session(model, tools=[echo], store=db).ask("go", output=Order)).output == ORDER
    assert [(r.output.name, r.allow_tool_calls) for r in model.requests] == [("Order", True)] * 2


def test_each_provider_is_held_to_a_schema_as_far_as_it_can_be():
    def mode(spec, kind=Order, **options):  # opening a model sends nothing
        return open_model(spec, api_key="k", **options).schema_mode(output_type(kind).format)

    assert mode("openai:m") == mode("anthropic:m") == mode("openai:m", Tree) == "always"
    assert mode("openai:m", base_url="http://127.0.0.1:1/v1") == mode("groq:m") == "without_tools"
    assert mode("deepseek:m") == mode("anthropic:m", Tree) == mode("anthropic:m", dict) == "never"


def test_the_schema_is_one_that_the_sdks_would_leave_as_it_is():
    from anthropic import transform_schema
    from openai.lib._pydantic import _ensure_strict_json_schema

    output = output_type(Order).format
    copy = json.loads(json.dumps(output.schema))
    assert output.strict and _ensure_strict_json_schema(copy, path=(), root=copy) == output.schema
    assert output.schema["properties"]["count"]["description"] == 'How many. {"minimum":1}'
    assert [*output.schema["$defs"]["Line"]["properties"]] == ["kind", "title"]
    theirs = transform_schema(copy)
    assert theirs["properties"] == output.schema["properties"]
    assert not output_type(dict[str, int]).format.strict


async def test_a_type_without_a_schema_is_refused_before_anything_is_stored(db):
    with pytest.raises(ConfigError, match="Events has no JSON schema"):
        await (run := session(db, [])).ask("go", output=Events)
    assert not run.history


@pytest.mark.full
@pytest.mark.timeout(300)
def test_a_type_checker_knows_the_type_of_the_output(tmp_path):
    program = """
from typing import assert_type
from tallyloop import Session
async def main(session: Session) -> None:
    assert_type((await session.ask("x", output=list[int])).output, list[int])
    assert_type(session.resume_sync(output=float).output, float)
    assert_type(session.ask_sync("x").output, str)
"""
    (file := tmp_path / "program.py").write_text(program)
    done = subprocess.run([sys.executable, "-m", "mypy", file], capture_output=True)
    assert done.returncode == 0, done.stdout
