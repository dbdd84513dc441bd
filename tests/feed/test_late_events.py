"""What a reader is told after the event that says that a tool call or a run has stopped."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial

from tallyloop import Defer, Runner, Session, ToolContext, feed, subagent
from tallyloop.testing import Reply, ScriptedModel, call


async def test_progress_that_comes_just_before_a_pause_does_not_keep_follow_open(db):
    is_following = asyncio.Event()

    async def start_job(context: ToolContext):
        """Start a job."""
        await is_following.wait()
        context.progress("Starting.")
        raise Defer

    make = partial(Session, ScriptedModel([call("start_job")]), tools=[start_job])
    async with Runner(make, store=db) as runner, asyncio.timeout(10):
        sent = await runner.submit("Go.", session="s")
        async for events in runner.follow(sent):
            if not is_following.is_set() and feed.ToolStarted in map(type, events):
                is_following.set()
                await runner.wait(sent)  # The reader then finds the progress and the pause at once.
    assert (type(events[-1]), events[-1].status) == (feed.RunStopped, "paused")


async def test_a_subagent_that_times_out_has_stopped_before_its_call_has_a_result(db):
    async def slow_to_stop(context: ToolContext):
        """Work until told to stop, and then clean up."""
        with suppress(asyncio.CancelledError):
            await context.cancel.wait()
        await asyncio.sleep(0.1)
        return "Stopped."

    model = ScriptedModel([call("slow_to_stop")])
    helper = subagent(model, name="helper", description="Helps.", tools=[slow_to_stop], timeout=1)
    parent = ScriptedModel([call("helper", task="Work."), "Done."])
    session = Session(parent, tools=[helper], store=db)
    await session.ask("Go.")
    assert session.history[2].status == "unknown"
    assert await session.store.sessions(status="running") == []


async def test_a_run_that_is_cancelled_after_its_whole_answer_stops_as_finished_first(db):
    model = ScriptedModel([Reply("whole", fault="stall", after=-2)])
    async with Runner(partial(Session, model), store=db) as runner, asyncio.timeout(10):
        sent = await runner.submit("Go.", session="s")
        stops = []
        async with aclosing(runner.events("s")) as events:
            async for event in events:
                if type(event) is feed.TextDelta:
                    await runner.cancel("s")
                elif type(event) is feed.RunStopped:
                    stops.append((event.status, event.text))
                    if event.status == "cancelled":
                        break
        assert stops == [("finished", "whole"), ("cancelled", "")]
        assert (await runner.wait(sent)).status == "cancelled"
