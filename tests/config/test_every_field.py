"""Every field of `AgentConfig` reaches a fork, a sub-agent, a resumed run and a worker.

The fields are read from the class, so one that is added later is covered too.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial

import pytest
from support import ROOT, echo

from tallyloop import (
    AgentConfig,
    AssistantMessage,
    ContextPolicy,
    Hooks,
    Limits,
    RetryPolicy,
    Session,
    TallyloopError,
    UserMessage,
    load_agent,
    open_store,
    subagent,
    tool,
)
from tallyloop.loop.generation import Generation
from tallyloop.runner import Driver, Inbox, Route
from tallyloop.testing import ScriptedModel, call

every_field = pytest.mark.parametrize("name", [each.name for each in fields(AgentConfig)])
MANUAL = (ROOT / "docs" / "reference" / "configuration.md").read_text("utf-8")


def model():
    """It delegates when told to, and otherwise gives an answer that suits any candidate type."""

    def reply(request):
        if request.messages[-1].text == "delegate":
            return call("helper", task="help")
        return '{"answer": 1}'

    return ScriptedModel(reply)


@dataclass
class Answer:
    answer: int


async def silent(*_):
    return None


class Marker(tuple):
    """It is empty and false, as most defaults are, but equal only to itself."""

    def __eq__(self, other):
        return self is other

    __hash__ = object.__hash__


def candidates():
    yield from (model(), ContextPolicy(), Limits(max_rounds=7), RetryPolicy(max_attempts=7))
    yield from ({"tenant": "acme"}, [UserMessage("a"), AssistantMessage("b")], [echo])
    yield from (silent, Answer, "pause", "prompt", 0.5, 50_000, Hooks())


def config_with(name):
    """Return a configuration in which this field alone has an unusual value."""
    base = AgentConfig(model())
    preferred = {"sink": [lambda _: None], "output": [Answer], "context_window_tokens": [50_000]}
    preferred["history_filter"] = [lambda messages, _: messages]
    for value in preferred.get(name) or candidates():
        with suppress(TallyloopError, TypeError):
            return base.replace(**{name: value})
    object.__setattr__(base, name, Marker())  # Its check takes none of the candidates.
    return base


@pytest.fixture
def seen(monkeypatch):
    """The configuration that the loop had at each generation, by its depth among sub-agents."""
    found = {}
    perform = Generation.perform

    def spy(self, cancel):
        found[self._journal.context.depth] = self._runtime.config
        return perform(self, cancel)

    monkeypatch.setattr(Generation, "perform", spy)
    return found


def assert_has(got, config, name):
    assert getattr(config, name) != getattr(AgentConfig(), name)
    assert getattr(got, name) == getattr(config, name)


@every_field
async def test_a_fork_gets_it(db, seen, name):
    config = config_with(name)
    source = Session(config, store=db)
    await source.ask("hi")
    seen.clear()
    await (await source.fork()).ask("again")
    assert_has(seen[0], config, name)


@every_field
async def test_a_fork_gets_it_when_it_was_changed_after_the_session_was_made(db, seen, name):
    config = config_with(name)
    source = Session(model(), store=db)
    await source.ask("hi")
    if isinstance(getattr(config, name), Marker):
        object.__setattr__(source.config, name, getattr(config, name))
    else:
        source.agent.configure(**{name: getattr(config, name)})
    await (await source.fork()).ask("again")
    assert_has(seen[0], config, name)


@every_field
async def test_a_subagent_gets_it(db, seen, name):
    config = config_with(name)
    helper = tool(name="helper")(subagent(config, name=config.name or "x", description="Helps."))
    await Session(model(), tools=[helper], store=db).ask("delegate")
    assert_has(seen[1], config, name)


@every_field
async def test_a_resumed_run_gets_it(db, seen, name):
    helper = tool(name="helper", client=True)(lambda task: None)
    first = Session(model(), tools=[helper], id="s", store=db)
    [waiting] = (await first.ask("delegate")).pending
    await first.supply(waiting, "done")
    seen.clear()
    config = config_with(name)
    await Session(config, id="s", store=db).resume()
    assert_has(seen[0], config, name)


@every_field
async def test_a_worker_gets_it(db, seen, name):
    config, store = config_with(name), open_store(db)
    submission, _ = await Inbox(store, "s").add("hi", None, Route("mine", "", ""))
    await Driver(partial(Session, config), store, "s").drive(submission.id)
    assert_has(seen[0], config, name)


@every_field
def test_an_agent_file_gives_it(tmp_path, monkeypatch, name):
    config = config_with(name)
    monkeypatch.setattr("support.GIVEN", config, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "agent.py").write_text("from support import GIVEN as config")
    assert_has(load_agent(tmp_path / "agent.py"), config, name)


@every_field
async def test_a_subagent_inherits_it_or_the_manual_says_why_not(db, seen, name):
    row = re.search(rf"^\| `{name}` \|.*\| (.+) \|$", MANUAL, re.MULTILINE)
    assert row, f"docs/reference/configuration.md has no row for {name}"
    assert f"        {name}: " in AgentConfig.__doc__.replace("\n    ", "\n        ")
    parent = config_with(name)
    helper = subagent(name="helper", description="Helps.")
    await Session(parent.replace(tools=[helper]), store=db).ask("delegate")
    inherited = getattr(seen[1], name) == getattr(parent, name)
    assert inherited == row[1].startswith("Inherited")
    assert inherited or re.match(r"No: \w+|Both |At most ", row[1])


async def test_a_field_of_a_subclass_travels_too(db, seen):
    @dataclass(frozen=True)
    class Mine(AgentConfig):
        region: str = "us"

    helper = subagent(Mine(region="ap"), name="helper", description="Helps.")
    source = Session(Mine(model(), tools=[helper]), region="eu", store=db)
    await source.ask("hi")
    await (await source.fork()).ask("delegate")
    assert (seen[0].region, seen[1].region) == ("eu", "ap")
