"""A session's feed: its saved events, its deltas, and going on from any of them."""

import asyncio
import json
import random
from contextlib import aclosing

import pytest
from runner_rig import (
    Gate,
    agent,
    answer,
    followed,
    is_own_stop,
    kinds,
    look,
    pay,
    read_until,
    saved_events,
)
from support import until

from tallyloop import (
    AssistantMessage,
    Blocked,
    Hooks,
    InputError,
    Retry,
    RetryPolicy,
    Runner,
    Session,
    Store,
    ToolContext,
    UnknownSession,
    UserMessage,
    feed,
    forget,
    subagent,
    tool,
)
from tallyloop.feed import hub, reading, waiters
from tallyloop.runner import UnknownSubmission, following
from tallyloop.store import journal
from tallyloop.testing import Reply, ScriptedModel

inner = subagent(name="inner", description="Helps.", tools=[look, pay])
helper = subagent(name="helper", description="Helps.", tools=[look, pay, inner])


class Picky(Hooks):
    def on_input(self, message, context):
        if message.text == "forbidden":
            raise Blocked("Not that.")


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(hub, "POLL_SECONDS", 0.01)


def elsewhere(db):
    """Returns a runner that hears of nothing but through the store, as in another process."""
    return Runner(None, store=Store(db))


async def eventful(runner, seed):
    """Takes a session through most of what can happen to it."""
    chance = random.Random(seed)
    prompts = [
        "hello",
        "!look !look",
        "!pay !look !pay",
        "fail",
        "forbidden",
        "!helper:!look",
        "!helper:!pay+!pay !look",
        "!helper:!inner:!pay",
        "!helper:one !helper:!look",
    ]
    for prompt in chance.sample(prompts, len(prompts)):
        sent = await answer(runner, prompt)
        while sent.status == "paused":
            verb = chance.choice(["approve", "approve", "deny", "cancel", "drop"])
            if verb == "cancel":
                await runner.cancel("s")
            elif verb == "drop":
                queued = await runner.submit("never", session="s")
                await runner.cancel("s", key=queued.key)
            else:
                await getattr(runner, verb)("s", sent.outcome.pending[0])
            sent = await runner.wait(sent)
    return await answer(runner, "last")


def is_the_end(event):
    return is_own_stop(event) and event.text == "re: last"


def without_ids(events):
    """Sub-agents that run side by side may be read in any order, so each has a list of its own."""
    by_session = {}
    for event in events:
        if event.is_saved:
            by_session.setdefault(event.subagent, []).append(event.as_dict() | {"id": ""})
    return by_session


async def test_a_run_with_an_approval_has_these_events(any_db):
    async with Runner(agent(pay), store=any_db) as runner:
        sent = await answer(runner, "!pay")
        await runner.wait(await runner.approve("s", by="ann"))
        events = await read_until(runner.events("s"), lambda e: is_own_stop(e) and not e.pending)
        assert " ".join(kinds(events)) == (
            "input run_started draft_started reply tool_waiting run_stopped run_started decided "
            "tool_started tool_finished draft_started reply run_stopped"
        )
        assert {event.run for event in events} == {sent.id}
        assert (events[7].by, events[-1].text, events[-1].spent.calls) == ("ann", "re: paid", 2)
        ids = [event.message_id for event in events if hasattr(event, "message_id")]
        assert ids == [stored.id for stored in await runner.store.messages("s")]
        assert json.loads(events[0].to_json()) == events[0].as_dict()
        assert events[0].as_dict()["type"] == "input"


@pytest.mark.parametrize("seed", range(2))
async def test_s3_reading_on_from_any_event_has_no_gap_and_no_repeat(db, seed, monkeypatch):
    async with Runner(agent(look, pay, helper, hooks=[Picky()]), store=db) as runner:
        await eventful(runner, seed)
        whole = await saved_events(runner)
        assert len({event.id for event in whole}) == len(whole) > 100
        assert len({event.subagent for event in whole}) >= 6
        monkeypatch.setattr(journal, "SHORT_READ_ENTRIES", [128, 7][seed])
        for number, event in enumerate(whole[:-1], 1):
            async with aclosing(runner.events("s", after=event.id)) as rest:
                for expected in whole[number : number + 25]:
                    assert await anext(rest) == expected
        assert await saved_events(runner, after=whole[-1].id) == []


@pytest.mark.parametrize("seed", range(3))
async def test_s3_live_readers_that_keep_reconnecting_get_what_a_replay_does(db, seed):
    async def read(scheduler, chance_to_leave):
        chance, events = random.Random(seed), []
        while not (events and is_the_end(events[-1])):
            after = events[-1].id if events else None
            events += await read_until(
                scheduler.events("s", after=after),
                lambda event: is_the_end(event) or chance.random() < chance_to_leave,
            )
        return events

    async with Runner(agent(look, pay, helper, hooks=[Picky()]), store=db) as runner:
        readers = [read(each, odds) for each in (runner, elsewhere(db)) for odds in (0, 0.3)]
        *all_read, _ = await asyncio.gather(*readers, eventful(runner, seed))
        whole = await saved_events(runner)
    for events in all_read:
        assert without_ids(events) == without_ids(whole)
        assert len({event.id for event in events}) == len(events)


async def test_a_sub_agents_events_come_between_its_calls_start_and_its_wait_or_result(db):
    async with Runner(agent(helper), store=db) as runner:
        await answer(runner, "!helper:!pay")
        await runner.wait(await runner.approve("s"))
        marked = [f"{'>' * bool(e.subagent)}{e.type}" for e in await saved_events(runner)]
    assert " ".join(marked[4:-3]) == (
        "tool_started >input >run_started >draft_started >reply >tool_waiting >run_stopped "
        "tool_waiting run_stopped run_started decided tool_started >run_started >decided "
        ">tool_started >tool_finished >draft_started >reply >run_stopped tool_finished"
    )


class Dictated(ScriptedModel):
    """Writes each piece of its reply when the test says so, and ends it at `None`."""

    def __init__(self):
        super().__init__([])
        self.pieces = asyncio.Queue()

    async def generate(self, request, draft):
        while (piece := await self.pieces.get()) is not None:
            draft.add_text(piece)
        draft.stop = Reply().finish

    async def say(self, *pieces):
        for piece in pieces:
            self.pieces.put_nowait(piece)
        await until(self.pieces.empty)


def is_delta(event):
    return isinstance(event, feed.TextDelta)


async def test_s4_a_reader_gets_a_draft_from_its_start_and_goes_on_in_the_middle(db):
    model = Dictated()
    async with Runner(lambda **ids: Session(model, **ids), store=db) as runner:
        sent = await runner.submit("Hello", session="s")
        await model.say("One ", "two ")
        entries = len(await runner.store.entries("s"))
        first = (await read_until(runner.events("s"), is_delta))[-1]
        await model.say("three")
        [second] = await read_until(runner.events("s", after=first.id), is_delta)
        assert (first.text, second.text) == ("One two ", "three")
        assert len(await runner.store.entries("s")) == entries

        transcript = await runner.transcript("s")
        assert kinds(transcript.events) == ["input", "run_started", "draft_started"]
        [whole] = await read_until(runner.events("s", after=transcript.last_id), is_delta)
        assert whole.text == "One two three"

        await model.say(".", None)
        await runner.wait(sent)
        reply, _ = await read_until(runner.events("s", after=second.id), is_own_stop)
        assert reply.text == "One two three."


async def test_a_sub_agents_draft_is_live_too(db):
    model = Dictated()
    async with Runner(
        agent(subagent(model, name="writer", description="Writes.")), store=db
    ) as runner:
        sent = await runner.submit("!writer:poem", session="s")
        await model.say("Roses ")
        first = (await read_until(runner.events("s"), is_delta))[-1]
        await model.say("are red")
        [second] = await read_until(runner.events("s", after=first.id), is_delta)
        assert (first.text, second.text, bool(second.subagent)) == ("Roses ", "are red", True)
        await model.say(None)
        assert (await runner.wait(sent)).outcome.text == "re: Roses are red"


async def test_s4_a_draft_that_is_cut_off_is_discarded(db):
    script = [Reply("Half an answer", fault="cut", delay=0.001), "Whole."]
    make = agent(script=script, retry_policy=RetryPolicy(initial_delay=0.001))
    async with Runner(make, store=db) as runner:
        events = await followed(runner, await runner.submit("Hello", session="s"))
    assert kinds(events)[2:-1] == ["draft_started", "draft_discarded", "draft_started", "reply"]


async def test_s4_text_that_on_answer_has_not_passed_is_never_shown(db):
    class Check(Hooks):
        def on_answer(self, answer, context):
            if "again" in answer:
                raise Retry()
            return answer.replace("secret", "public")

    script = [Reply(text, delay=0.005) for text in ("The secret again", "The secret is out")]
    async with Runner(agent(script=script, hooks=[Check()]), store=db) as runner:
        events = await followed(runner, await runner.submit("Hello", session="s"))
        events += (await runner.transcript("s")).events
    assert "secret" not in str(events) and events[-1].text == "The public is out"


async def test_s5_a_reader_that_stalls_holds_little_and_misses_nothing(db, monkeypatch):
    monkeypatch.setattr(hub, "POLL_SECONDS", 3600)  # A poll would make it drop what it holds too.
    async with Runner(agent(look), store=db) as runner:
        await answer(runner, "first")
        async with reading.opened(runner.store, "s", None) as reader:
            read = [event async for events in reader.available() for event in events]
            most_held = 0
            for _ in range(12):
                await answer(runner, "!look")
                most_held = max(most_held, len(reader._handed))
            assert 0 < most_held < 80
            read += [event async for events in reader.available() for event in events]
        assert read == await saved_events(runner)


async def test_events_in_a_row_share_a_wake_up_and_a_stop_never_waits(db, monkeypatch):
    monkeypatch.setattr(waiters, "PACE_SECONDS", 3600)
    monkeypatch.setattr(hub, "POLL_SECONDS", 3600)
    script = ScriptedModel([Reply("word " * 50, delay=0.001)])
    async with Runner(lambda id, store: Session(script, id=id, store=store), store=db) as runner:
        sent = await runner.submit("a", session="s")
        batches = [batch async for batch in runner.follow(sent)]
    assert sum(event.type == "text_delta" for batch in batches for event in batch) <= 2
    assert batches[-1][-1].text == "word " * 50


async def test_a_wake_up_that_is_put_off_still_comes():
    waiter = waiters.PacedWaiter()
    for _ in range(3):
        waiter.wake_soon()
        await waiter.wait()


async def test_a_tools_progress_is_live(db):
    go_on = asyncio.Event()

    async def work(context: ToolContext) -> str:
        context.progress("Half way", done=1, total=2)
        await go_on.wait()
        return "done"

    async with Runner(agent(work), store=db) as runner:
        reading_it = read_until(runner.events("s"), lambda event: event.type == "tool_progress")
        events, _ = await asyncio.gather(reading_it, runner.submit("!work", session="s"))
        assert (events[-1].message, events[-1].done) == ("Half way", 1)
        go_on.set()
        rest = await read_until(runner.events("s", after=events[-1].id), is_own_stop)
        assert kinds(rest)[0] == "tool_finished"


async def test_one_poll_wakes_the_right_one_of_many_readers(db):
    watcher = elsewhere(db)
    async with Runner(agent(), store=db) as runner:
        readers = [
            asyncio.create_task(read_until(watcher.events(f"s{n}"), is_own_stop)) for n in range(60)
        ]
        await answer(runner, "a", "s59")
        assert (await readers.pop())[-1].text == "re: a"
        assert not any(reader.done() for reader in readers)
        for reader in readers:
            reader.cancel()
        await asyncio.wait(readers)
    assert not hub._hubs


async def test_following_ends_where_the_submission_now_stands(any_db):
    async with Runner(agent(pay, hooks=[Picky()]), store=any_db) as runner:
        sent = await runner.submit("!pay !pay", session="s")
        later = await runner.submit("forbidden", session="s")
        first, second = (await followed(runner, sent))[-1].pending
        stop = (await followed(runner, await runner.deny("s", first.id)))[-1]
        assert stop.pending == (second,)
        events = await followed(runner, await runner.approve("s"))
        assert [e.status for e in events if is_own_stop(e)] == ["paused", "paused", "finished"]
        [ended] = await followed(runner, later)
        assert (ended.type, ended.blocked, ended.error) == ("submission_ended", True, "Not that.")
        await answer(runner, "more")
        assert kinds(await followed(runner, sent)) == kinds(events)


async def test_following_a_run_that_is_resumed_passes_through_its_failure(db):
    async with Runner(agent(script=[ValueError("Down."), "Up."]), store=db) as runner:
        assert (await answer(runner, "a")).status == "failed"
        events = await followed(runner, await runner.resume("s"))
    assert [event.status for event in events if is_own_stop(event)] == ["failed", "finished"]


async def test_a_cancelled_run_says_so_once(db):
    gate = Gate()
    async with Runner(agent(gate.tool, pay), store=db) as runner:
        for prompt in ("!gate", "!pay !pay"):
            sent = await runner.submit(prompt, session="s")
            await (gate.reached() if prompt == "!gate" else runner.wait(sent))
            await runner.cancel("s")
            events = await followed(runner, sent)
            assert kinds(events).count("run_started") == 1 and "decided" not in kinds(events)
            assert events[-1].status == "cancelled"


async def test_the_transcript_follows_the_history_through_imports_rewinds_and_forks(db):
    async def check(id):
        transcript = await runner.transcript(id)
        shown = [(e.message_id, e.text) for e in transcript.events if hasattr(e, "message_id")]
        assert shown == [(each.id, each.message.text) for each in await runner.store.messages(id)]
        assert await saved_events(runner, id, transcript.last_id) == []
        return transcript

    session = agent(look)(id="s", store=db)
    await session.add(UserMessage("old"), AssistantMessage("Noted."))
    async with Runner(agent(look, tool(name="end", final=True)(look)), store=db) as runner:
        for prompt in ("!look", "!end"):
            await answer(runner, prompt)
        assert (await runner.transcript("s")).events[-2].text == "seen"
        await runner.drain()
        await session.rewind()
        transcript = await check("s")
        assert kinds(transcript.events).count("run_stopped") == 1
        whole = await saved_events(runner)
        assert all(event in whole for event in transcript.events[2:])
        await check((await session.fork()).id)


@pytest.mark.parametrize("after", ["nonsense", "3_", "٣", 3, "999", "1." + "1" * 5000])
async def test_an_id_that_is_not_the_sessions_is_refused(db, after):
    async with Runner(agent(), store=db) as runner:
        await answer(runner, "a")
        with pytest.raises(InputError, match="is not the id of one of this session's events"):
            await anext(runner.events("s", after=after))


async def test_a_reader_never_passes_to_a_session_that_has_taken_a_forgotten_ones_id(db):
    runner, make = Runner(None, store=db), agent()
    await make(id="s", store=db).ask("a")
    async with aclosing(runner.batches("s")) as batches:
        await anext(batches)
        await forget(db, "s", rewrite=False)
        for prompt in "bc":
            await make(id="s", store=db).ask(prompt)
        with pytest.raises(UnknownSession, match="has been forgotten"):
            await anext(batches)


@pytest.mark.parametrize("has_run", [False, True])
async def test_following_ends_if_the_session_is_forgotten(any_db, has_run, monkeypatch):
    runner, has_read, wait = Runner(None, store=any_db), [], reading.Reader.wait
    monkeypatch.setattr(following, "_ROW_POLL_SECONDS", 0.01)
    monkeypatch.setattr(reading.Reader, "wait", lambda *given: has_read.append(1) or wait(*given))
    if has_run:
        await agent()(id="s", store=any_db).ask("a")
    sent = await runner.submit("b", session="s")
    async with asyncio.timeout(10):
        follower = asyncio.create_task(followed(runner, sent))
        await until(lambda: has_read)
        await forget(any_db, "s", rewrite=False)
        with pytest.raises((UnknownSession, UnknownSubmission)):
            await follower
        with pytest.raises(UnknownSubmission):
            await followed(runner, sent)


async def test_following_does_not_take_an_earlier_pause_for_the_present_one(db, monkeypatch):
    async with Runner(agent(pay), store=db) as runner:
        first, second = (sent := await answer(runner, "!pay !pay")).outcome.pending
        monkeypatch.setattr(hub, "POLL_SECONDS", 60)
        async with aclosing(elsewhere(db).follow(sent)) as batches:
            await anext(batches)
            await runner.deny("s", first)
            rest = [event async for events in batches for event in events]
    assert rest[-1].pending[0].id == second.id
