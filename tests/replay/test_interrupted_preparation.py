"""P4: a request that was prepared in two goes, with a suspension between, replays as unchanged."""

from dataclasses import dataclass
from functools import partial

import pytest

from tallyloop import AgentConfig, ContextPolicy, Hooks, Runner, Session, Suspended, open_store
from tallyloop.replay import replay
from tallyloop.runner import Driver
from tallyloop.testing import ScriptedModel


@dataclass
class Answer:
    text: str


async def steer(runner):
    await runner.submit("And be brief.", session="s", if_busy="steer")


async def do_nothing(runner):
    pass


async def notice(trace, history):
    return "Mind the time." if len(history) == 2 else None


@pytest.mark.parametrize("meanwhile", [steer, do_nothing])
async def test_p4_what_came_after_the_schema_was_asked_for_replays_there(db, meanwhile):
    drivers = []

    class SuspendsFirst(Hooks):
        def on_input(self, message, context):
            drivers[0].suspension.cancel()

    class SuspendsSecond(ContextPolicy):
        async def admit(self, gate):
            drivers[1].suspension.cancel()

    async def drive():
        drivers.append(Driver(partial(Session, config), store, "s"))
        await drivers[-1].drive(sent.id)

    config = AgentConfig(
        ScriptedModel(['{"text": "Done."}']),
        output=Answer,
        output_mode="prompt",
        hooks=[SuspendsFirst()],
        context_policy=SuspendsSecond(),
        before_generation_notice=notice if meanwhile is do_nothing else None,
    )
    store = open_store(db)
    runner = Runner(None, store=store)
    sent = await runner.submit("Go.", session="s")
    # The second driver has recovered the run already, so no record marks where it was suspended.
    for _ in range(2):
        with pytest.raises(Suspended):
            await drive()
    await meanwhile(runner)
    await drive()

    report = await replay(store, "s", config)
    assert report.same and report.steps == 1, report
