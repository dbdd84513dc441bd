"""A typed answer is read back from the store, where its type is not kept."""

from dataclasses import dataclass
from functools import partial

import pytest

from tallyloop import AgentConfig, ConfigError, Limits, OutputError, Runner, Session, handoff
from tallyloop.testing import ScriptedModel, call


@dataclass
class Approve:
    reason: str


@dataclass
class Reject:
    reason: str


def agent(*script, **settings):
    return partial(Session, AgentConfig(ScriptedModel(script), **settings))


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Approve, 'Sure:\n```json\n{"reason": "a"}\n```', Approve("a")),
        (list[int], '{"value": [1]}', [1]),
        (Approve | Reject, '{"value": {"Reject": {"reason": "a"}}}', Reject("a")),
        (int | None, '{"value": null}', None),
    ],
)
async def test_wait_gives_the_value_of_the_runners_or_the_sessions_type(db, kind, text, value):
    for runner in (
        Runner(agent(text), store=db, output=kind),
        Runner(agent(text, output=kind), store=db),
    ):
        async with runner:
            outcome = (await runner.wait(await runner.submit("Decide."))).outcome
        assert (outcome.output, outcome.text) == (value, text)


async def test_a_process_without_the_type_is_told_how_to_give_it(db):
    def broken(id, store):
        raise KeyError(id)

    async with Runner(agent('{"reason": "a"}'), store=db, output=Approve) as runner:
        sent = await runner.wait(await runner.submit("Decide.", session="s"))
    for make_session in (None, agent(), agent(output=Reject), broken):
        other = Runner(make_session, store=db)
        outcome = (await other.wait(sent)).outcome
        with pytest.raises(OutputError, match=r"wait\(submission, output="):
            _ = outcome.output
    assert (await other.wait(sent, output=Approve)).outcome.output == Approve("a")
    with pytest.raises(ConfigError, match="of the type Approve"):
        await other.wait(sent, output=Reject)


async def test_each_answer_keeps_the_type_that_its_own_run_ended_with(db):
    judge = AgentConfig(ScriptedModel(['{"reason": "b"}']), name="judge", output=Reject)
    tools = [handoff(judge, name="pass_on")]
    make_session = agent('{"reason": "a"}', call("pass_on"), output=Approve, tools=tools)
    async with Runner(make_session, store=db) as runner:
        first, second = [await runner.submit(text, session="s") for text in "ab"]
        assert (await runner.wait(second)).outcome.output == Reject("b")
        assert (await runner.wait(first)).outcome.output == Approve("a")


async def test_the_answer_of_a_run_that_is_out_of_rounds_is_read_too(db):
    def look() -> str:
        """Look."""
        return "Seen."

    make_session = agent(call("look"), '{"reason": "a"}', tools=[look], limits=Limits(max_rounds=1))
    async with Runner(make_session, store=db, output=Approve) as runner:
        outcome = (await runner.wait(await runner.submit("Decide."))).outcome
    assert (outcome.stop, outcome.output) == ("limit", Approve("a"))


async def test_a_type_is_refused_for_a_run_that_answered_in_text(db):
    async with Runner(agent('{"reason": "a"}'), store=db) as runner:
        sent = await runner.submit("Decide.")
        with pytest.raises(ConfigError, match="was not asked for a type"):
            await runner.wait(sent, output=Approve)
        assert (await runner.wait(sent, output=str)).outcome.output == '{"reason": "a"}'


@pytest.mark.parametrize(
    ("failure", "raised"), [(ValueError, OutputError), (LookupError, LookupError)]
)
async def test_a_validator_that_now_fails_is_named_as_the_cause(db, caplog, failure, raised):
    free = {9}

    @dataclass
    class Slot:
        hour: int

        def __post_init__(self):
            if self.hour not in free:
                raise failure("That hour is taken.")

    async with Runner(agent('{"hour": 9}'), store=db, output=Slot) as runner:
        sent = await runner.wait(await runner.submit("Book."))
        free.clear()
        assert (await runner.wait(sent)).status == "finished"
        assert "That hour is taken." in caplog.text
        with pytest.raises(raised, match="That hour is taken"):
            await runner.wait(sent, output=Slot)
