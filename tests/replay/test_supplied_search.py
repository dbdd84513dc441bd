"""P4: a search whose outcome a person supplied has found nothing that a replay could compare."""

from tallyloop import AgentConfig, ContextPolicy, Session, tool
from tallyloop.loop.tool_run import ToolRun
from tallyloop.replay import replay
from tallyloop.testing import ScriptedModel, call


def counter(number):
    return tool(name=f"count_{number}", description="Count the stock.")(lambda: number)


async def test_p4_a_search_with_a_supplied_result_replays_as_unchanged(db, monkeypatch):
    async def is_cut_off(self, *arguments):
        pass

    config = AgentConfig(
        ScriptedModel([call("search_tools", query="stock"), "Done."]),
        tools=[counter(number) for number in range(12)],
        context_policy=ContextPolicy(tool_search=True),
        on_unknown="pause",
    )
    session = Session(config, id="s", store=db)
    with monkeypatch.context() as patch:
        patch.setattr(ToolRun, "perform", is_cut_off)
        [pending] = (await session.ask("Count.")).pending
    await session.supply(pending, "It found nothing.")
    await session.resume()

    report = await replay(db, "s", config)
    assert report.same, report
