"""What a replay cannot work out again is listed as unchecked, and is never a difference."""

import itertools
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from tallyloop import (
    AgentConfig,
    Blocked,
    ContextPolicy,
    Hooks,
    Session,
    ToolContext,
    open_store,
    run_subagent,
    subagent,
    tool,
)
from tallyloop.replay import variation
from tallyloop.testing import ScriptedModel, call, replay


def look(order: str = "") -> str:
    return "card 4111"


def broken() -> str:
    raise KeyError("card 4111")


async def recorded(config, *script, deps=None, **options):
    store = open_store(":memory:")
    session = Session(config, model=ScriptedModel(script), id="s", store=store, deps=deps)
    await session.ask("Card 4111?", **options)
    return store


def unchecked(report):
    assert report.same, str(report)
    return [each.what for each in report.unchecked if each.what not in MODEL]


MODEL = ("The model", "The context window")


class Prefixes(Hooks):
    def on_input(self, message, context):
        return f"User: {message.text}"

    def after_tool(self, call, result, context):
        return f"Tool: {result.text}"

    def on_tool_error(self, call, error, context):
        return f"Failed: {type(error).__name__}"

    def on_answer(self, answer, context):
        return f"Agent: {answer}"


class Watches(Hooks):
    def on_input(self, message, context):
        return None

    def after_tool(self, call, result, context):
        return None


class Shouts(Hooks):
    def after_tool(self, call, result, context):
        return result.text.upper()


async def test_p3_a_hook_that_is_not_idempotent_is_not_applied_twice():
    config = AgentConfig(tools=[look, broken], hooks=[Prefixes(), Watches()])
    store = await recorded(config, call("look"), call("broken"), "Done.")
    report = await replay(store, "s", config)
    kinds = ("on_input", "on_tool_error", "after_tool", "on_answer")
    assert unchecked(report) == [f"The hook Prefixes.{kind}" for kind in kinds]

    removed = await replay(store, "s", config.replace(hooks=[Watches()]))
    assert (removed.difference.kind, removed.difference.step) == ("hook", 1)
    assert "Prefixes.on_input changed this input, and has been removed" in str(removed)

    added = await replay(store, "s", config.replace(hooks=[Prefixes(), Shouts()]))
    assert "-Tool: card 4111\n+TOOL: CARD 4111" in added.difference.diff


@pytest.mark.parametrize("kind", ["on_input", "after_tool", "on_tool_error", "on_answer"])
async def test_p3_each_kind_of_hook_is_missed_once_it_is_removed(kind):
    only = type("Only", (Hooks,), {kind: getattr(Prefixes, kind)})()
    config = AgentConfig(tools=[broken], hooks=only)
    store = await recorded(config, call("broken"), "Done.")
    assert (await replay(store, "s", config)).same
    assert f"Prefixes.{kind} changed" in str(await replay(store, "s", config.replace(hooks=())))


async def test_later_hooks_are_not_shown_what_stands_for_a_withheld_result():
    class Withholds(Hooks):
        def after_tool(self, call, result, context):
            raise Blocked("Private.")

    config = AgentConfig(tools=[look], hooks=[Withholds(), Shouts()])
    store = await recorded(config, call("look"), "Done.")
    assert unchecked(await replay(store, "s", config)) == ["The hook Withholds.after_tool"]


async def test_a_hook_that_passed_an_exception_is_not_shown_a_stand_in_for_it():
    class OnlyUnexpected(Hooks):
        def on_tool_error(self, call, error, context):
            return None if isinstance(error, KeyError) else "Unexpected."

    config = AgentConfig(tools=[broken], hooks=OnlyUnexpected())
    store = await recorded(config, call("broken"), "Done.")
    report = await replay(store, "s", config)
    assert unchecked(report) == ["What on_tool_error makes of an exception"]


async def test_hooks_see_a_supplied_or_edited_calls_result_as_they_did_in_the_run():
    class Checks(Hooks):
        def after_tool(self, call, result, context):
            if "Note" in result.text:
                raise Blocked("No notes.")
            return f"Client: {result.text}" if call.name == "pick" else None

    tools = [tool(approval=True)(look), tool(name="pick", client=True)(look)]
    model, store = ScriptedModel([call("look"), call("pick"), "Done."]), open_store(":memory:")
    session = Session(model, id="s", store=store, tools=tools, hooks=Checks())
    await session.ask("Go.")
    await session.approve(arguments={"order": "B"})
    [pending] = (await session.resume()).pending
    await session.supply(pending, "blue")
    await session.resume()
    assert unchecked(await replay(store, "s", session.config)) == ["The hook Checks.after_tool"]


async def test_p3_what_needs_deps_is_unchecked_without_them_and_checked_with_them(caplog):
    class Scopes(Hooks):
        def before_tool(self, call, context):
            return {"order": context.deps.name}

    guarded = tool(
        enabled=lambda context: context.deps.is_known,
        approval=lambda context: context.deps.is_new,
    )(look)
    config = AgentConfig(
        tools=[guarded], system=lambda context: f"You help {context.deps.name}.", hooks=Scopes()
    )
    deps = {"name": "Ann", "is_known": True, "is_new": False}
    store = await recorded(config, call("look"), "Done.", deps=SimpleNamespace(**deps))

    without = await replay(store, "s", config)
    assert len(unchecked(without)) == 3 and str(without).count("Pass deps=") == 3
    assert caplog.records == []
    assert unchecked(await replay(store, "s", config, deps=SimpleNamespace(**deps))) == []
    for change, kind in [
        ({"name": "Bo"}, "system"),
        ({"is_known": False}, "tools"),
        ({"is_new": True}, "approval"),
    ]:
        report = await replay(store, "s", config, deps=SimpleNamespace(**deps | change))
        assert report.difference.kind == kind
    # What needs no deps is still checked beside what does.
    more = await replay(store, "s", config.replace(tools=[guarded, broken]))
    assert "Tools added: broken" in str(more)


async def test_p3_times_and_fresh_ids_are_no_difference_and_hide_none():
    class Keys(Hooks):
        def before_tool(self, call, context):
            return {"order": str(uuid.uuid4())}

    def system(tone):
        return lambda _: f"Be {tone}. It is {datetime.now(UTC).isoformat()}. Id {uuid.uuid4()}."

    config = AgentConfig(tools=[look], system=system("kind"), hooks=Keys())
    store = await recorded(config, call("look"), "Done.")
    assert len(unchecked(await replay(store, "s", config))) == 2
    changed = await replay(store, "s", config.replace(system=system("curt")))
    assert changed.difference.kind == "system"


@pytest.mark.parametrize(
    ("form", "is_explained"),
    [
        ("Today is {0:%Y-%m-%d}.", True),
        ("It is {0:%A, %B %d, %Y at %I:%M %p}.", True),
        ("The time is {0:%H:%M:%S} UTC.", True),
        ("Now: {1}", True),
        ("The policy of {0.year}1-01-01 applies.", False),
    ],
)
def test_only_the_moment_of_the_run_is_taken_for_the_clock(form, is_explained, monkeypatch):
    then = datetime(2024, 3, 5, 14, 7, 9, tzinfo=UTC)
    now = datetime(2025, 8, 21, 9, 41, 30, tzinfo=UTC)
    monkeypatch.setattr(variation, "now_ms", lambda: int(now.timestamp() * 1000))
    old, new = (form.format(each, int(each.timestamp())) for each in (then, now))
    assert variation.explains(old, int(then.timestamp() * 1000), new, new) is is_explained


class Order(BaseModel):
    number: int


@pytest.mark.parametrize(
    ("mode", "script"),
    [
        ("auto", [call("look"), "Seven.", '{"number": "x"}', '{"number": 7}']),
        ("prompt", ['{"number": "x"}', '{"number": 7}']),
        ("tool", [call("give_final_answer", number="x"), call("give_final_answer", number=7)]),
    ],
)
async def test_a_type_that_was_passed_to_ask_is_checked_once_it_is_given(mode, script):
    config = AgentConfig(tools=[look], output_mode=mode)
    store = await recorded(config, *script, output=Order)
    assert unchecked(await replay(store, "s", config)) == ["Whether the answer is a valid Order"]
    assert unchecked(await replay(store, "s", config, output=Order)) == []
    assert unchecked(await replay(store, "s", config, output={1: Order})) == []

    class Stricter(BaseModel):
        number: list[int]

    assert (await replay(store, "s", config, output=Stricter)).difference.kind == "answer"
    other_mode = config.replace(output_mode="prompt" if mode == "auto" else "auto")
    assert "output_mode" in str(await replay(store, "s", other_mode, output=Order))


async def test_a_subagent_of_ones_own_tool_is_followed_once_the_tool_declares_it():
    helper = AgentConfig(system="You help.")

    async def delegate(context: ToolContext) -> str:
        return (await run_subagent(helper, "Help.", context)).text

    store = await recorded(AgentConfig(tools=[delegate]), call("delegate"), "Helped.", "Done.")
    report = await replay(store, "s", AgentConfig(tools=[delegate]))
    assert unchecked(report) == ["The sub-agent of delegate"]
    changed = tool(subagent=helper.replace(system="You hinder."))(delegate)
    assert "+You hinder." in str(await replay(store, "s", AgentConfig(tools=[changed])))


@pytest.mark.parametrize("is_own_tool", [False, True])
async def test_p2_p4_a_subagent_is_replayed_with_the_override_that_is_in_force(is_own_tool):
    helper = AgentConfig(system="You help.")

    @tool(subagent=helper)
    async def delegate(task: str, context: ToolContext) -> str:
        return (await run_subagent(helper, task, context)).text

    built_in = subagent(helper, name="delegate", description="Helps.")
    config = AgentConfig(tools=[delegate if is_own_tool else built_in])
    script = [call("delegate", task="Help."), "Helped.", "Done."]
    plain = await recorded(config, *script)
    with helper.override(system="You hinder."):
        overridden = await recorded(config, *script)
        assert (await replay(overridden, "s", config)).same
        assert "+You hinder." in str(await replay(plain, "s", config))
    assert "-You hinder." in str(await replay(overridden, "s", config))


def test_a_fixed_day_or_hour_that_happens_to_be_that_of_the_run_is_no_difference(monkeypatch):
    monday = datetime(2024, 3, 4, 9, 0, tzinfo=UTC)
    friday = datetime(2025, 8, 22, 17, 0, tzinfo=UTC)
    monkeypatch.setattr(variation, "now_ms", lambda: int(friday.timestamp() * 1000))
    form = "Today is {:%A}. We open Monday to Friday, 09:00 to 17:00."
    old, new = form.format(monday), form.format(friday)
    assert variation.explains(old, int(monday.timestamp() * 1000), new, new)


@pytest.mark.parametrize(
    ("old", "new"), [("kind", "curt"), ("12345678", "87654321"), ("Visit", "Call")]
)
async def test_lines_that_vary_hide_no_change_between_or_in_them(old, new):
    counter = itertools.count()
    form = "Visit {count}.\nBe kind. Pay to 12345678.\nRequest {id}, {count}."

    def config(form):
        return AgentConfig(system=lambda _: form.format(count=next(counter), id=uuid.uuid4()))

    store = await recorded(config(form), "Done.")
    assert unchecked(await replay(store, "s", config(form))) == ["The system prompt"]
    changed = await replay(store, "s", config(form.replace(old, new)))
    assert changed.difference.kind == "system"


def filter_with_deps(messages, context):
    return messages[-context.deps.keep :]


async def notice_with_clock(trace, history):
    return f"It is {datetime.now(UTC).isoformat()}."


@pytest.mark.parametrize(
    "function",
    [{"history_filter": filter_with_deps}, {"before_generation_notice": notice_with_clock}],
)
async def test_an_unchecked_filter_or_notice_hides_no_other_change_to_the_request(function):
    def read() -> str:
        return "The old red boat left at dawn. " * 200

    config = AgentConfig(system="Be kind.", tools=[read], **function)
    store = await recorded(config, call("read"), "Done.", deps=SimpleNamespace(keep=9))
    assert unchecked(await replay(store, "s", config)) == ["A notice, filter or final answer"]
    for change, kind, step in [
        ({"system": "Be curt."}, "system", 1),
        ({"context_policy": ContextPolicy(tool_result_max_tokens=200)}, "cut", 2),
    ]:
        report = await replay(store, "s", config.replace(**change))
        assert (report.difference.kind, report.difference.step) == (kind, step)


async def test_an_unchecked_before_tool_hides_no_change_of_approval():
    class Scopes(Hooks):
        def before_tool(self, call, context):
            if call.name == "broken" and context.deps.name:
                raise Blocked("Not for you.")
            return {"order": context.deps.name}

    config = AgentConfig(tools=[look, broken], hooks=Scopes())
    script = [call("broken"), call("look"), "Done."]
    store = await recorded(config, *script, deps=SimpleNamespace(name="Ann"))
    assert len(unchecked(await replay(store, "s", config))) == 2
    careful = config.replace(tools=[tool(approval=True)(each) for each in (look, broken)])
    difference = (await replay(store, "s", careful)).difference
    assert (difference.kind, difference.step) == ("approval", 2)


async def test_an_unchecked_enabled_function_hides_no_change_to_its_tools_description():
    def config(description):
        guard = tool(description=description, enabled=lambda context: context.deps.is_known)
        return AgentConfig(tools=[guard(look)])

    store = await recorded(config("Old."), "Done.", deps=SimpleNamespace(is_known=True))
    assert (await replay(store, "s", config("Old."))).same
    assert "Descriptions changed: look" in str(await replay(store, "s", config("New.")))


async def test_an_answer_that_no_longer_parses_is_shown_with_the_reason_and_no_old_schema():
    class Stricter(BaseModel):
        number: list[int]

    store = await recorded(AgentConfig(output=Order), '{"number": 7}')
    difference = (await replay(store, "s", AgentConfig(output=Stricter))).difference
    assert difference.kind == "answer"
    assert "number" in difference.now.splitlines()[1] and "integer" not in difference.now


def hooks_with(name, function):
    return type("Checks", (Hooks,), {name: staticmethod(function)})()


def guarded(**options):
    return {"tools": [tool(**options)(look)]}


def reads_deps(*arguments):
    """A hook that changes nothing, with or without deps, so both replays match the recording."""
    context = arguments[-1]
    if context.deps and context.deps.is_strict:
        raise Blocked


def limit_of(context):
    return context.deps.limit if context.deps else 100


DECIDES_ON_LOOK = "What before_tool or an approval function decides on look"
OFFERS_LOOK = "Whether and how look is offered"


@pytest.mark.parametrize(
    ("settings", "what"),
    [
        (guarded(approval=lambda context: context.deps.limit < 500), DECIDES_ON_LOOK),
        (guarded(approval=lambda context: limit_of(context) > 500), DECIDES_ON_LOOK),
        (guarded(enabled=lambda context: context.deps.is_strict), OFFERS_LOOK),
        (guarded(enabled=lambda context: limit_of(context) > 0), OFFERS_LOOK),
        ({"system": lambda context: f"Up to {limit_of(context)}."}, "The system prompt"),
        (
            {"history_filter": lambda messages, context: messages[-limit_of(context) :]},
            "A notice, filter or final answer",
        ),
        ({"hooks": hooks_with("on_input", reads_deps)}, "What on_input decides"),
        ({"hooks": hooks_with("before_tool", reads_deps)}, DECIDES_ON_LOOK),
        ({"hooks": hooks_with("before_tool", lambda _, c: c.deps.limit / 0)}, DECIDES_ON_LOOK),
        ({"hooks": hooks_with("after_tool", reads_deps)}, "What after_tool decides"),
        ({"hooks": hooks_with("on_answer", reads_deps)}, "What on_answer decides"),
    ],
)
async def test_what_lacks_deps_is_unchecked_even_if_it_matches_the_recording(settings, what):
    config = AgentConfig(**{"tools": [look], **settings})
    deps = SimpleNamespace(limit=100, is_strict=False)
    store = await recorded(config, call("look"), "Done.", deps=deps)

    without = await replay(store, "s", config)
    assert unchecked(without) == [what]
    assert all(each.avoidable for each in without.unchecked if each.what == what)
    assert unchecked(await replay(store, "s", config, deps=deps)) == []
