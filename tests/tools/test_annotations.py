"""Tools and output types whose annotations are evaluated late, or cannot be evaluated at all.

Each case is source text, so that it can be compiled with string annotations on every version of
Python, and with lazy ones (PEP 649) from 3.14.
"""

import json
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from tallyloop import CancelToken, ConfigError, Toolbox, ToolCall, ToolContext, TraceContext
from tallyloop.tools.answers.output_type import output_type

IMPORTS = """
import decimal
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, Field
from typing_extensions import TypedDict

from tallyloop import ToolContext, tool

if TYPE_CHECKING:
    from elsewhere import Missing
"""
NEEDS_LAZY = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from 3.14")
ONLY_LAZY = pytest.mark.parametrize("load", [pytest.param("lazy", marks=NEEDS_LAZY)], indirect=True)
NAMES_IT = "uses the name 'Missing', which is not defined at run time.*TYPE_CHECKING"


@pytest.fixture(params=["strings", pytest.param("lazy", marks=NEEDS_LAZY)])
def load(request, monkeypatch):
    """Runs source text as a module, with one of the two kinds of late annotation."""

    def load(source):
        future = "from __future__ import annotations" if request.param == "strings" else ""
        module = ModuleType("annotated_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(future + IMPORTS + dedent(source), vars(module))
        return module

    return load


async def run(function, /, **arguments):
    toolbox = Toolbox([function])
    context = ToolContext("key", CancelToken(), TraceContext())
    return await toolbox.execute(ToolCall(toolbox.specs[0].name, arguments, "id"), context)


@pytest.mark.parametrize(
    "returns", ["Missing", "list[Missing] | None", "Missing.Row[int]", "decimal.OnlyInStubs"]
)
@pytest.mark.parametrize(
    "form", ["pay", "tool(timeout=5)(pay)", "Till().pay", "tool(Till().pay)", "Till()"]
)
async def test_a_return_type_need_not_exist_at_run_time(load, form, returns):
    module = load(f"""
        def pay(cents: Annotated[int, Field(gt=0)], context: ToolContext, note="") -> {returns}:
            return [cents, context.idempotency_key]

        class Till:
            def pay(self, cents: Annotated[int, Field(gt=0)], context: ToolContext) -> {returns}:
                return pay(cents, context)

            __call__ = pay

        function = {form}
    """)
    assert json.loads((await run(module.function, cents="5")).text) == [5, "key"]
    assert "greater than 0" in (await run(module.function, cents=0)).text


@pytest.mark.parametrize("form", ["partial(find, 1, cache=2)", "partial(tool(find), 1, cache=2)"])
async def test_the_type_of_a_parameter_that_a_partial_binds_need_not_exist(load, form):
    module = load(f"""
        def find(db: Missing, city: str, cache: Missing):
            return [db, city, cache]

        function = {form}
    """)
    assert list(Toolbox([module.function]).specs[0].parameters["properties"]) == ["city"]
    assert json.loads((await run(module.function, city="Oslo")).text) == [1, "Oslo", 2]


@pytest.mark.parametrize(
    "annotation",
    [
        "Missing",
        "'Missing'",
        "list[Missing] | None",
        "Missing.Row",
        "Literal[Missing.RED]",
        "Annotated[int, Missing(gt=0)]",
        "Annotated[int, Field(le=Missing)]",
        "Annotated[int, AfterValidator(Missing)]",
        "Annotated[int, Missing(lambda value: value)]",
        "Order",
    ],
)
def test_a_parameter_whose_type_uses_an_undefined_name_is_refused_with_that_name(load, annotation):
    module = load(f"""
        @dataclass
        class Order:
            total: Missing

        @tool
        def pay(amount: {annotation}) -> Missing: ...
    """)
    with pytest.raises(ConfigError, match=f"'pay' has no JSON schema.*{NAMES_IT}"):
        Toolbox([module.pay])


async def test_a_type_may_be_defined_after_the_tool_that_uses_it(load):
    module = load("""
        @tool
        def ship(to: Address):
            return to.city

        class Address(BaseModel):
            city: str
    """)
    assert (await run(module.ship, to={"city": "Oslo"})).text == "Oslo"


LOCAL_CLASS = """
    def make():
        @tool
        def ship(to: Address) -> {returns}:
            return to.city

        class Address(BaseModel):
            city: str

        return ship
"""


@ONLY_LAZY
@pytest.mark.parametrize("returns", ["str", "Missing"])
async def test_a_lazy_annotation_may_name_a_local_class(load, returns):
    ship = load(LOCAL_CLASS.format(returns=returns)).make()
    assert (await run(ship, to={"city": "Oslo"})).text == "Oslo"


@pytest.mark.parametrize("load", ["strings"], indirect=True)
def test_a_string_annotation_that_names_a_local_class_is_refused_with_that_name(load):
    ship = load(LOCAL_CLASS.format(returns="str")).make()
    with pytest.raises(ConfigError, match="'Address'.*top level of its module"):
        Toolbox([ship])


@ONLY_LAZY
def test_a_name_that_is_imported_locally_for_a_type_checker_is_refused(load):
    module = load("""
        def make():
            if TYPE_CHECKING:
                from elsewhere import Missing

            def pay(cents: Annotated[int, Missing(gt=0)]): ...

            return pay
    """)
    with pytest.raises(ConfigError, match=NAMES_IT):
        Toolbox([module.make()])


@ONLY_LAZY
async def test_lazy_annotations_keep_their_meaning_beside_one_that_cannot_be_evaluated(load):
    module = load("""
        MOST = 9

        class Till:
            Coin = Literal[1, 2]

            def pay(
                self,
                coin: Coin,
                count: Annotated[int, Field(le=MOST, description="Up to 9.")],
                note: Annotated[str, AfterValidator(str.upper)],
            ) -> Missing:
                return [coin, count, note]
    """)
    pay = module.Till().pay
    properties = Toolbox([pay]).specs[0].parameters["properties"]
    assert properties["coin"]["enum"] == [1, 2]
    assert properties["count"] == {"type": "integer", "maximum": 9, "description": "Up to 9."}
    assert json.loads((await run(pay, coin=1, count=2, note="hi")).text) == [1, 2, "HI"]


@ONLY_LAZY
@pytest.mark.parametrize(
    "detail", ['Field(description=f"Up to {decimal.MAX_PREC}.")', "AfterValidator(lambda n: n)"]
)
async def test_an_f_string_or_a_lambda_works_only_if_every_name_is_defined(load, detail):
    module = load(f"""
        def pay(count: Annotated[int, {detail}]) -> int:
            return count

        def refund(count: Annotated[int, {detail}]) -> Missing: ...
    """)
    assert (await run(module.pay, count=2)).text == "2"
    with pytest.raises(ConfigError, match=NAMES_IT):
        Toolbox([module.refund])


KINDS = pytest.mark.parametrize(
    "heading",
    [
        "class Bill(BaseModel)",
        "@dataclass\nclass Bill",
        "class Bill(TypedDict)",
        "class Bill(NamedTuple)",
    ],
)


@KINDS
def test_an_output_type_that_uses_an_undefined_name_is_refused_with_that_name(load, heading):
    bill = load(f"{heading}:\n    total: Missing").Bill
    for kind in (bill, list[bill]):
        with pytest.raises(ConfigError, match=f"has no JSON schema.*{NAMES_IT}"):
            output_type(kind)


@KINDS
def test_an_output_type_may_use_a_type_that_is_defined_after_it(load, heading):
    module = load(f"{heading}:\n    line: Line\nclass Line(BaseModel):\n    cents: int")
    parsed = output_type(list[module.Bill]).parse('{"value": [{"line": {"cents": "5"}}]}')
    assert parsed == [module.Bill(line=module.Line(cents=5))]


@ONLY_LAZY
def test_an_output_type_with_lazy_annotations_may_be_local_and_recursive(load):
    module = load("""
        def make():
            class Tree(BaseModel):
                leaf: Leaf
                branches: list[Tree]

            @dataclass
            class Leaf:
                size: int

            return Tree, Leaf
    """)
    tree, leaf = module.make()
    parser = output_type(tree)
    assert parser.format.recursive
    answer = {"leaf": {"size": 1}, "branches": [{"leaf": {"size": 2}, "branches": []}]}
    assert parser.parse(json.dumps({"value": answer})).branches[0].leaf == leaf(2)


async def test_an_approval_predicate_may_name_a_type_that_is_not_imported(load):
    module = load("""
        def is_large(cents: Missing) -> Missing:
            return cents > 100

        @tool(approval=is_large)
        def pay(cents: int) -> str: ...
    """)
    tools = Toolbox([module.pay])
    assert await tools.needs_approval(ToolCall("pay", {"cents": 101}))
    assert not await tools.needs_approval(ToolCall("pay", {"cents": 100}))
