"""S3: a reader that starts late is told all that the sub-agents of an abandoned run did."""

import asyncio
from contextlib import aclosing, suppress

from tallyloop import Runner, Session, feed, subagent, tool
from tallyloop.testing import ScriptedModel, call


async def test_s3_what_followed_an_approval_two_levels_down_is_told(db):
    has_started = asyncio.Event()

    @tool(approval=True)
    async def pay():
        """Pay the bill."""
        has_started.set()
        await asyncio.Event().wait()

    def agent(name, own_tool, its_call):
        return subagent(
            ScriptedModel([its_call]), name=name, description="Helps.", tools=[own_tool]
        )

    middle = agent("middle", agent("inner", pay, call("pay")), call("inner", task="Pay."))
    model = ScriptedModel([call("middle", task="Pay.")])
    session = Session(model, tools=[middle], id="s", store=db, cancel_grace=0.01)
    await session.ask("Pay.")
    await session.approve()
    resuming = asyncio.create_task(session.resume())
    await has_started.wait()
    resuming.cancel()
    with suppress(asyncio.CancelledError):
        await resuming
    await session.abandon()

    started = []
    async with aclosing(Runner(None, store=db).events("s")) as events:
        async for event in events:
            if type(event) is feed.ToolStarted:
                started.append(event.call.name)
            if (
                type(event) is feed.RunStopped
                and event.status == "cancelled"
                and not event.subagent
            ):
                break
    assert "pay" in started
