"""One recorded conversation, and each kind of change to its configuration found at its step."""

from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, field_validator

from tallyloop import (
    AgentConfig,
    AssistantMessage,
    Blocked,
    ContextPolicy,
    Hooks,
    Limits,
    Retry,
    Session,
    ToolError,
    UserMessage,
    handoff,
    open_store,
    subagent,
    tool,
)
from tallyloop.replay import read_recording, replay_recording
from tallyloop.testing import Reply, ScriptedModel, call

PAGE = "The old red boat left the harbour at dawn. " * 150


class Invoice(BaseModel):
    cents: int


def small(cents: int) -> int:
    if cents > 100:
        raise ValueError("too much")
    return cents


def hook(**methods):
    return type("Planted", (Hooks,), {name: staticmethod(each) for name, each in methods.items()})()


def raising(error):
    def method(*_):
        raise error

    return method


def application(*, effects, model=None, helper=None, billing=None, options=None, **settings):
    """Return the agent. `options` are those of its tools, and the rest change its settings."""
    options = options or {}

    def marked(function, **usual):
        return tool(**usual | options.get(function.__name__, {}))(function)

    def look(order: str) -> str:
        """Look an order up."""
        effects.append("look")
        return PAGE

    def fail() -> str:
        effects.append("fail")
        raise ToolError("The archive is down.")

    def refund(cents: int) -> str:
        effects.append("refund")
        return "refunded"

    def note(cents: int) -> str:
        effects.append("note")
        return "noted"

    if annotation := options.get("cents"):
        note.__annotations__["cents"] = annotation
    inner = {"system": "You research.", "tools": [marked(note, name="jot")]} | (helper or {})
    later = {"name": "billing", "system": "You bill.", "output": Invoice} | (billing or {})
    tools = [
        marked(look),
        marked(fail),
        marked(refund, approval=True),
        marked(note),
        subagent(name="research", description="Researches.", **inner),
        handoff(AgentConfig(**later), name="to_billing", description="Hands over."),
    ]
    tools = settings.pop("tools", list)(tools)
    settings = {"name": "desk", "system": "Be kind.\nBe brief.", "tools": tools} | settings
    return AgentConfig(model or ScriptedModel([]), **settings)


SCRIPT = [
    call("look", order="A-17"),  # 1
    call("fail"),  # 2
    call("refund", cents=500),  # 3
    Reply(calls=[call("note", cents=7), call("note", cents=700)]),  # 4
    "Refunded.",  # 5, which ends turn 1
    call("research", task="Why?"),  # 6
    call("jot", cents=1),  # the sub-agent's 1
    "Because.",  # the sub-agent's 2
    call("to_billing"),  # 7
    '{"cents": 500}',  # 8
]
_recorded = []


@pytest.fixture
async def recording():
    if not _recorded:
        store = open_store(":memory:")
        config = application(effects=[], model=ScriptedModel(SCRIPT))
        session = Session(config, id="ticket", store=store)
        await session.ask("Where is A-17?")
        await session.approve()
        await session.resume()
        assert (await session.ask("Why, and what do I owe?")).output == Invoice(cents=500)
        _recorded.append(await read_recording(store, "ticket"))
    return _recorded[0]


async def test_p1_an_unchanged_session_replays_with_no_effect_request_or_event(recording):
    effects, events, model = [], [], ScriptedModel([])
    config = application(effects=effects, model=model, sink=events.append)
    report = await replay_recording(recording, config)
    assert report.same and report.difference is None, report
    assert (report.steps, report.totals.calls, report.unchecked) == (10, 10, ())
    assert effects == events == model.requests == []


def refined_invoice():
    class Invoice(BaseModel):
        cents: int

        _small = field_validator("cents")(small)

    return Invoice


def invoice_with(**fields):
    from pydantic import create_model

    return create_model("Invoice", cents=(int, ...), **fields)


def reshaped(tools):
    def look(order: int) -> str:
        """Look an order up."""

    return [look, *tools[1:]]


def extra() -> str:
    return "extra"


def big_notes(call, context):
    return {"cents": 100} if call.arguments.get("cents") == 700 else None


async def notice(trace, history):
    return "Hurry." if len(history) > 4 else None


def second_input(message, context):
    return message.text.upper() if "owe" in message.text else None


EXAMPLES = [UserMessage("Hi."), AssistantMessage("Hello.")]
# For each: the change, its kind, its turn and step, and words that the report must have.
PLANTED = {
    "system": ({"system": "Be kind.\nBe long."}, "system", 1, 1, "-Be brief.\n+Be long."),
    "examples": ({"examples": EXAMPLES}, "examples", 1, 1, "+Hello."),
    "tool added": ({"tools": lambda t: [*t, extra]}, "tools", 1, 1, "Tools added: extra"),
    "tool removed": ({"tools": lambda t: t[1:]}, "tools", 1, 1, "Tools removed: look"),
    "tool order": ({"tools": lambda t: t[::-1]}, "tools", 1, 1, "another order"),
    "schema": ({"tools": reshaped}, "tools", 1, 1, '+      "type": "integer"'),
    "description": ({"options": {"look": {"description": "Peek."}}}, "tools", 1, 1, "+Peek."),
    "enabled": (
        {"options": {"fail": {"enabled": lambda context: len(context.history) < 5}}},
        *("tools", 1, 3, "Tools removed: fail"),
    ),
    "sequential": ({"options": {"note": {"sequential": True}}}, "tools", 1, 4, "earlier calls"),
    "validator": (
        {"options": {"cents": Annotated[int, AfterValidator(small)]}},
        *("arguments", 1, 4, "too much"),
    ),
    "on_input": ({"hooks": hook(on_input=second_input)}, "hook", 2, 6, "+WHY, AND"),
    "on_input blocks": (
        {"hooks": hook(on_input=raising(Blocked("No.")))},
        *("hook", 1, 1, "+Blocked: No."),
    ),
    "before_tool": ({"hooks": hook(before_tool=big_notes)}, "hook", 1, 4, '+  "cents": 100'),
    "before_tool ends": (
        {"hooks": hook(before_tool=raising(Blocked("No.", end_run=True)))},
        *("hook", 1, 1, "the run ends"),
    ),
    "after_tool": (
        {"hooks": hook(after_tool=lambda call, result, _: result.text.replace("refunded", "ok"))},
        *("hook", 1, 3, "-refunded\n+ok"),
    ),
    "on_tool_error": ({"hooks": hook(on_tool_error=lambda *_: "Oh.")}, "hook", 1, 2, "+Oh."),
    "on_answer": ({"hooks": hook(on_answer=lambda *_: "Done.")}, "hook", 1, 5, "+Done."),
    "on_answer retries": (
        {"hooks": hook(on_answer=raising(Retry("Say more.")))},
        *("hook", 1, 5, "Say more."),
    ),
    "hook fails": ({"hooks": hook(after_tool=raising(KeyError()))}, "hook", 1, 1, "KeyError"),
    "system fails": ({"system": raising(KeyError("name"))}, "error", 1, 1, "KeyError: 'name'"),
    "approval needed": (
        {"options": {"note": {"approval": lambda cents: cents > 100}}},
        *("approval", 1, 4, "note now needs approval"),
    ),
    "approval lifted": (
        {"options": {"refund": {"approval": lambda cents: cents > 1000}}},
        *("approval", 1, 3, "no longer needs approval"),
    ),
    "cap": (
        {"context_policy": ContextPolicy(tool_result_max_tokens=200)},
        *("cut", 1, 2, "(cap)"),
    ),
    "keep_results": ({"context_policy": ContextPolicy(keep_results=1)}, "cut", 1, 3, "(cleared)"),
    "window": ({"context_window_tokens": 300}, "compaction", 1, 1, "no longer fits"),
    "notice": ({"before_generation_notice": notice}, "messages", 1, 3, "+Hurry."),
    "filter": ({"history_filter": lambda m, _: m[-1:]}, "messages", 2, 6, "-Where is A-17?"),
    "max_rounds": ({"limits": Limits(max_rounds=2)}, "limit", 1, 3, "max_rounds"),
    "max_tool_calls": ({"limits": Limits(max_tool_calls=4)}, "limit", 1, 4, "ends: limit"),
    "max_tokens": ({"limits": Limits(max_tokens=1000)}, "limit", 1, 2, "max_tokens is 1,000"),
    "retries": ({"options": {"fail": {"retries": 0}}}, "limit", 1, 3, "the tool fail failed"),
    "final": ({"options": {"refund": {"final": True}}}, "final", 1, 3, "+refunded"),
    "typed now": ({"output": Invoice}, "output", 1, 1, "-text\n+Invoice"),
    "handoff target": ({"billing": {"name": "sales"}}, "handoff", 2, 7, "-billing\n+sales"),
    "after a handoff": ({"billing": {"system": "You sell."}}, "system", 2, 8, "agent billing"),
    "answer": ({"billing": {"output": refined_invoice()}}, "answer", 2, 8, "too much"),
    "answer's schema": (
        {"billing": {"output": invoice_with(payee=(str, ...))}},
        *("answer", 2, 8, "payee"),
    ),
    "schema alone": (
        {"billing": {"output": invoice_with(payee=(str, ""))}},
        *("output", 2, 8, "payee"),
    ),
    "text now": ({"billing": {"output": None}}, "output", 2, 8, "+text"),
}


@pytest.mark.parametrize("name", PLANTED)
async def test_p2_a_planted_change_is_found_at_its_step(recording, name):
    change, kind, turn, step, words = PLANTED[name]
    effects = []
    report = await replay_recording(recording, application(effects=effects, **change))
    found = report.difference
    assert not report.same and effects == []
    assert (found.kind, found.session, found.turn, found.step) == (kind, "ticket", turn, step), (
        report
    )
    assert words in str(report)


@pytest.mark.parametrize(
    ("helper", "kind", "step"),
    [
        ({"system": "You guess."}, "system", 1),
        ({"hooks": hook(after_tool=lambda *_: "gone")}, "hook", 1),
        ({"limits": Limits(max_rounds=1)}, "limit", 2),
        ({"hooks": hook(on_answer=lambda *_: "No idea.")}, "hook", 2),
    ],
)
async def test_p2_a_change_inside_a_subagent_is_found_in_its_session(recording, helper, kind, step):
    report = await replay_recording(recording, application(effects=[], helper=helper))
    [child] = set(recording.journals) - {"ticket"}
    found = report.difference
    assert (found.kind, found.session, found.step, found.agent) == (kind, child, step, "research")
    assert f"in its sub-agent {child}" in str(report)


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("system", "PrefixChanged"),
        ("on_input", "InputAppended"),
        ("before_tool", "ToolDispatched"),
        ("approval lifted", "ToolWaiting"),
        ("after_tool", "ToolSettled"),
        ("cap", "CallOpened"),
        ("answer", "Replied"),
        ("handoff target", "HandoffMade"),
    ],
)
async def test_a_difference_names_the_first_entry_that_would_not_be_written(
    recording, name, record
):
    report = await replay_recording(recording, application(effects=[], **PLANTED[name][0]))
    entry = recording.journals["ticket"][report.difference.seq - 1]
    assert type(entry.record).__name__ == record


@pytest.mark.parametrize(
    "change",
    [
        {"limits": Limits(max_rounds=20, max_tokens=10**6)},
        {"options": {"look": {"idempotent": True, "timeout": 5}}},
        {"options": {"note": {"approval": lambda cents: cents > 1000}}},
        {"hooks": hook(after_tool=lambda call, result, _: result.text.replace("secret", ""))},
        {"context_policy": ContextPolicy(tool_result_max_tokens=5000)},
    ],
)
async def test_a_change_that_this_conversation_never_meets_is_no_difference(recording, change):
    report = await replay_recording(recording, application(effects=[], **change))
    assert report.same, str(report)
