"""`deps`, and the functions that read them: `system`, `enabled` and approval predicates."""

from dataclasses import dataclass

import pytest
from support import counting, results, statuses

from tallyloop import (
    AgentConfig,
    AgentInteractionError,
    ConfigError,
    Hooks,
    PreflightError,
    Session,
    Toolbox,
    ToolContext,
    ToolSpec,
    build_request,
    subagent,
    tool,
)
from tallyloop.records import PrefixChanged
from tallyloop.testing import ScriptedModel, call


@dataclass
class Deps:
    user: str = "ann"
    limit: int = 50
    verified: bool = False
    token: str = "token-that-is-never-stored"


def session(db, script, tools=(), **settings):
    return Session(ScriptedModel(script), tools=tools, store=db, id="s", **settings)


async def test_deps_reach_every_function_of_the_application_and_are_never_stored(db):
    deps, seen = Deps(), {}

    def note(who, context, answer=None):
        seen[who] = context.deps
        return answer

    class Watch(Hooks):
        def on_input(self, message, context):
            note("hook", context)

    def inner(context: ToolContext[Deps]) -> str:
        return note("sub-agent", context, "ok")

    @tool(
        approval=lambda context: note("approval", context, False),
        enabled=lambda context: note("enabled", context, True),
    )
    def outer(context: ToolContext[Deps]) -> str:
        return note("tool", context, "ok")

    helper = subagent(name="helper", description="Helps.", tools=[inner])
    script = [call("outer"), call("helper", task="go"), call("inner"), "a", "b"]
    chat = session(
        db, script, [outer, helper], deps=deps, hooks=Watch(), system=lambda c: note("system", c)
    )
    await chat.ask("go")
    assert set(seen) == {"hook", "system", "enabled", "approval", "tool", "sub-agent"}
    assert all(each is deps for each in seen.values())
    assert deps.token not in repr([await chat.store.entries("s"), chat.config])
    assert (await chat.fork()).config.deps is deps


@pytest.mark.parametrize(
    "approval",
    [
        lambda cents, context: cents > context.deps.limit,
        lambda context, cents: cents > context.deps.limit,
        lambda cents, ctx: cents > ctx.deps.limit,
        lambda arguments, context: arguments["cents"] > context.deps.limit,
        lambda context, arguments: arguments["cents"] > context.deps.limit,
    ],
)
@pytest.mark.parametrize(("cents", "stop"), [(50, "end_turn"), (51, "paused")])
async def test_a_predicate_gets_the_context_even_through_an_executor_that_wraps_it(
    db, approval, cents, stop
):
    @tool(approval=approval)
    def refund(cents: int, ctx: ToolContext) -> str:
        return "ok"

    class Wrapper:
        inner = Toolbox([refund])
        specs, execute = inner.specs, inner.execute

        async def needs_approval(self, call):
            return await self.inner.needs_approval(call)

    chat = session(db, [call("refund", cents=cents), "ok"], Wrapper(), deps=Deps())
    assert (await chat.ask("go")).stop == stop


async def test_a_tools_own_parameter_called_context_is_still_given_to_its_predicate(db):
    @tool(approval=lambda context: context == "legal")
    def note(context: str) -> str:
        return "ok"

    assert (await session(db, [call("note", context="legal")], [note]).ask("go")).stop == "paused"


async def test_a_run_is_not_resumed_without_the_deps_that_its_tool_declares(db):
    @tool(approval=True)
    def whoami(context: ToolContext[Deps]) -> str:
        return context.deps.user

    await session(db, [call("whoami")], [whoami], deps=Deps()).ask("go")
    forgetful = session(db, ["ok"], [whoami])
    await forgetful.approve()
    with pytest.raises(PreflightError, match="whoami needs deps"):
        await forgetful.resume()
    later = session(db, ["ok"], [whoami], deps=Deps("bo"))
    await later.resume()
    assert results(later.history)[0].text == "bo"


async def test_a_system_text_is_recorded_only_when_it_changes(db):
    async def system(context):
        return f"You help {context.deps.user}."

    config = AgentConfig(model := ScriptedModel(lambda _: "ok"), system=system)
    for user in ("ann", "ann", "bo"):
        chat = Session(config, id="s", store=db, deps=Deps(user))
        await chat.ask("go")
    records = [entry.record for entry in await chat.store.entries("s")]
    recorded = [each.prefix.system for each in records if isinstance(each, PrefixChanged)]
    assert recorded == ["You help ann.", "You help bo."]
    assert [request.system[9:] for request in model.requests] == ["ann.", "ann.", "bo."]
    assert build_request(chat.agent.state, config).system == "You help bo."


@pytest.mark.parametrize("system", [lambda context: 1 / 0, lambda context: ["text"]])
async def test_a_system_function_that_fails_sends_nothing_and_the_run_can_be_resumed(db, system):
    chat = session(db, ["ok"], system=system)
    with pytest.raises(AgentInteractionError):
        await chat.ask("go")
    assert await chat.calls() == []
    assert (await session(db, ["ok"]).resume()).text == "ok"


def test_a_function_that_cannot_take_the_context_is_refused():
    with pytest.raises(ConfigError, match="system must be a function of one RunContext"):
        AgentConfig(system=lambda: "text")
    with pytest.raises(ConfigError, match="enabled must be a function of one RunContext"):
        tool(enabled="yes")


async def test_a_tool_is_offered_and_run_only_while_it_is_enabled(db):
    ran = []

    def verify(context: ToolContext[Deps]) -> str:
        context.deps.verified = True
        return "ok"

    refund = tool(enabled=lambda context: context.deps.verified)(counting(ran, "refund"))
    script = [call("refund", n=1), call("made_up"), call("verify"), call("refund", n=2), "ok"]
    chat = session(db, script, [verify, refund], deps=Deps(), context_policy=False)
    await chat.ask("go")
    offered = [len(request.tools) for request in chat.config.model.requests]
    assert (ran, offered) == ([2], [1, 1, 1, 2, 2])
    assert statuses(chat.history) == ["not_run", "error", "ok", "ok"]
    assert "refund" not in results(chat.history)[1].text


async def test_a_call_does_not_run_if_its_tool_was_disabled_while_it_waited(db):
    ran = []
    pay = tool(approval=True, enabled=lambda context: context.deps.verified)(counting(ran))
    await session(db, [call("act")], [pay], deps=Deps(verified=True)).ask("go")
    later = session(db, ["ok"], [pay], deps=Deps())
    await later.approve()
    await later.resume()
    assert (ran, statuses(later.history)) == ([], ["not_run"])


@pytest.mark.parametrize("enabled", [False, lambda context: 1 / 0])
async def test_a_tool_whose_check_fails_is_not_enabled(db, enabled):
    ran = []
    chat = session(db, [call("act"), "ok"], [tool(enabled=enabled)(counting(ran))])
    await chat.ask("go")
    assert (ran, chat.config.model.requests[0].tools) == ([], ())


async def test_an_approval_outlasts_a_resume_whose_enabled_lacks_its_deps(db):
    pay = tool(approval=True, enabled=lambda context: context.deps.verified)(counting(ran := []))
    chat = session(db, [call("act"), "ok"], [pay], deps=Deps(verified=True))
    await chat.ask("go")
    await chat.approve()
    with pytest.raises(PreflightError, match="still approved"):
        await session(db, [], [pay]).resume()
    assert ((await chat.resume()).text, ran) == ("ok", [0])


async def test_prepare_changes_what_the_model_sees_of_a_tool_and_none_of_its_safeguards(db):
    def prepare(spec, context):
        spec.parameters["properties"]["n"]["maximum"] = context.deps.limit
        return ToolSpec("renamed", f"For {context.deps.user}.", spec.parameters)

    pay = tool(approval=True, prepare=prepare)(counting([]))
    config = AgentConfig(model := ScriptedModel(lambda _: call("act")), tools=[pay])
    for deps in (Deps("ann", 5), Deps("bo", 9)):
        assert (await Session(config, store=db, deps=deps).ask("go")).stop == "paused"
    shown = [request.tools[0] for request in model.requests]
    assert [(each.name, each.description) for each in shown] == [
        ("act", "For ann."),
        ("act", "For bo."),
    ]
    assert [each.parameters["properties"]["n"]["maximum"] for each in shown] == [5, 9]


def test_an_override_wins_over_the_applications_keywords_while_it_lasts(db):
    config, real, fake = AgentConfig(ScriptedModel([])), Deps(), Deps("test")
    with config.override(deps=fake):
        with config.override(system="Inner."):
            assert Session(config, store=db, deps=real).config.deps is fake
        assert Session(config, store=db, deps=real).config.system is None
    assert Session(config, store=db, deps=real).config.deps is real


@pytest.mark.parametrize("setting", ["system", "history_filter"])
async def test_a_function_that_fails_for_lack_of_deps_is_named(db, setting):
    run = session(db, ["ok"], **{setting: lambda *arguments: arguments[-1].deps.user})
    with pytest.raises(AgentInteractionError, match=rf"The {setting} function .* Pass deps="):
        await run.ask("go")


async def test_a_function_that_fails_without_reading_deps_is_not_said_to_lack_them(db):
    with pytest.raises(AgentInteractionError, match=r"^KeyError: 'user'$"):
        await session(db, ["ok"], system=lambda context: {}["user"]).ask("go")


async def test_an_override_reaches_a_subagent_that_was_made_earlier(db):
    config = AgentConfig(ScriptedModel(["real"]), name="helper")
    delegate = call("helper", task="Find it.")
    helper = subagent(config, description="Helps.", system="Be brief.")
    run = session(db, [delegate, "one", delegate, "two"], [helper])
    with config.override(model=(fake := ScriptedModel(["fake"]))):
        await run.ask("go")
    await run.ask("again")
    assert [run.history[index].text for index in (2, 6)] == ["fake", "real"]
    assert fake.requests[0].system == "Be brief."


async def is_large(amount):
    return amount > 100


@pytest.mark.parametrize("predicate", [lambda amount: amount > 100, is_large])
async def test_the_log_says_why_a_misspelt_predicate_got_a_dict(db, caplog, predicate):
    @tool(approval=predicate)
    def pay(usd: int) -> str:
        return "paid"

    assert (await session(db, [call("pay", usd=0)], [pay]).ask("go")).stop == "paused"
    assert "'amount' is not a parameter of the tool 'pay'" in caplog.text
    assert "The tool's parameters are: usd." in caplog.text


@pytest.mark.parametrize(
    ("predicate", "warning"),
    [
        (lambda dryrun: not dryrun, "takes 'dryrun'. Did you mean 'dry_run'?"),
        (lambda cent=0: cent > 100, "takes 'cent'. Did you mean 'cents'?"),
        (lambda args: type(args) is not dict or args == "all", None),
        (lambda cents, cent=100: cents > 9 * cent, None),
        (lambda cents: None, None),
    ],
)
async def test_a_predicate_that_may_be_right_is_obeyed_and_a_doubt_is_logged_once(
    db, caplog, predicate, warning
):
    @tool(approval=predicate)
    def pay(cents: int, dry_run: bool = False) -> str:
        return "paid"

    run = session(db, [call("pay", cents=500), call("pay", cents=501), "done"], [pay])
    assert (await run.ask("go")).text == "done"
    assert [warning in each for each in caplog.messages] == ([True] if warning else [])
