"""S2: an agent that is suspended in the middle of a step starts nothing more in that step."""

import pytest

from tallyloop import CancelToken, ErrorKind, Hooks, ModelError, Session, Suspended
from tallyloop.testing import ScriptedModel, call


async def suspended_ask(db, token, model, **settings):
    async with Session(model, id="s", store=db, **settings) as session:
        session.agent.suspend_on(token)
        with pytest.raises(Suspended):
            await session.ask("Pay.")
        assert not session.agent.state.in_flight


async def test_s2_no_request_leaves_that_was_only_being_prepared(db):
    token, model = CancelToken(), ScriptedModel(["Done."])

    def system(context):
        token.cancel()
        return "Be brief."

    await suspended_ask(db, token, model, system=system)
    assert model.requests == []

    session = Session(model, id="s", store=db)
    assert (await session.resume()).text == "Done."
    assert [row.status for row in await session.calls()] == ["ok"]


async def test_s2_no_fallback_is_tried_for_a_call_that_fails_meanwhile(db):
    token, backup = CancelToken(), ScriptedModel(["Done."], name="backup")

    def fail(request):
        token.cancel()
        return ModelError("No.", ErrorKind.BAD_REQUEST)

    await suspended_ask(db, token, ScriptedModel(fail), fallback=backup)
    assert backup.requests == []


async def test_s2_no_tool_starts_whose_hook_was_still_at_work(db):
    token, paid = CancelToken(), []
    model = ScriptedModel([call("pay"), "Done."])

    async def pay():
        """Pay the bill."""
        paid.append("once")

    class Suspending(Hooks):
        def before_tool(self, call, context):
            token.cancel()

    await suspended_ask(db, token, model, tools=[pay], hooks=[Suspending()])
    assert paid == []

    assert (await Session(model, tools=[pay], id="s", store=db).resume()).text == "Done."
    assert paid == ["once"]
