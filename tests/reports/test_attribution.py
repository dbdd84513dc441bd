"""What caused a session's tokens."""

import asyncio
import json
import random
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from report_rig import clock, eventful, metered, read_log
from support import NO_WAIT, tallyloop

from tallyloop import ContextPolicy, ModelError, Session, Usage, forget, open_store, reports
from tallyloop.context.tokens import estimate_tokens
from tallyloop.core.estimate import TokenCounter
from tallyloop.reports import Cause, Mark, Selection
from tallyloop.reports.allocation import apportion
from tallyloop.testing import Reply, call


async def explained(db, session):
    """Whatever the session, the shares add up to a plain SQL sum."""
    store = open_store(db)
    found = await reports.explain(store, session)
    query = "SELECT sum(input_tokens), sum(cost) FROM ledger WHERE root_session = ?"
    tokens, cost = await store.read(lambda db: db.execute(query, (session,)).fetchone())
    assert sum(share.input_tokens for share in found.shares) == (tokens or 0)
    assert sum(share.cost or 0 for share in found.shares) == (cost or 0)
    for step in found.steps:
        assert step.new + step.resent + step.cached == step.row.usage.input_tokens
        assert min(step.new, step.resent, step.cached) >= 0
    return found


async def test_an_early_result_outranks_a_larger_late_one(db):
    steps = [
        call("read_log", name="early", lines=100),
        *[call("clock")] * 5,
        call("read_log", name="late", lines=300),
        "done",
    ]
    model = metered(steps)
    await Session(model, tools=[read_log, clock], system="Be brief.", store=db, id="s").ask("go")
    found = await explained(db, "s")
    first, second = found.shares[:2]
    assert (first.title, first.index, first.calls) == ("Result of read_log", 2, 7)
    assert ("late" in second.excerpt, second.calls) == (True, 1)
    assert first.cost > second.cost > 0
    assert (found.avoided_tokens, found.lost.calls) == (0, 0)

    # The slow way, from the requests that the model was really sent.
    meter, due = TokenCounter("", estimate_tokens, lambda _: 0), Counter()
    for request, step in zip(model.requests, found.steps, strict=True):
        whole = meter.measure(found.replays["s"].state.brief, list(request.messages))
        for index, size in enumerate(meter.sizes):
            due[index] += step.row.usage.input_tokens * size / whole
    for share in found.shares:
        if share.index is not None:
            assert share.input_tokens == pytest.approx(due.pop(share.index), abs=1)
    assert not due

    inputs = [step.row.usage.input_tokens for step in found.steps]
    assert [step.resent for step in found.steps] == [0, *inputs[:-1]]
    assert (await reports.total(open_store(db))).resent_tokens == found.resent_tokens


async def test_everything_that_can_happen_adds_up_and_is_marked(any_db):
    await eventful(any_db)
    found = await explained(any_db, "eventful")
    own = found.replays["eventful"].steps
    assert [step.marks for step in own[:4]] == [(), (), (Mark.CUT,), (Mark.RETRY,)]
    assert [step.marks for step in own if step.row.fallback] == [(Mark.FALLBACK,)]
    compacted = next(place for place, step in enumerate(own) if Mark.COMPACTION in step.marks)
    assert own[compacted - 1].row.purpose == "summary"
    assert own[compacted].new > 1000, "the newest result is new, though the request has shrunk"
    absent = {Cause.EXAMPLES, Cause.ERASED, Cause.OUTPUT_SCHEMA}
    assert {share.cause for share in found.shares} == set(Cause) - absent
    assert len({share.session for share in found.shares}) == 2
    assert (found.lost.calls, found.lost.cost) == (2, own[2].row.cost)
    huge = estimate_tokens(read_log("huge.log", 5000))
    assert 10 * huge < found.avoided_tokens < 25 * huge, "it was kept out of some 15 calls"

    store = open_store(any_db)
    report = await reports.by_tool(store)
    assert (report.tools[0].tool, report.tools[0].results) == ("read_log", 11)
    assert "huge.log" in report.tools[0].largest.excerpt
    assert report.unread_tokens == 0
    by_tools = sum(tool.input_tokens for tool in report.tools)
    assert by_tools + report.other_tokens == found.totals.usage.input_tokens
    small = await reports.by_tool(store, Selection(model="small"))
    assert [(tool.tool, tool.results) for tool in small.tools if tool.results] == [("read_log", 1)]
    assert small.unread_tokens == 0


@pytest.mark.parametrize("seed", range(6))
async def test_random_sessions_add_up(seed):
    chance, store = random.Random(seed), open_store(":memory:")

    def steps():
        while True:
            sizes = chance.choices([1, 30, 900], k=chance.randint(1, 3))
            reads = [call("read_log", name="a", lines=lines) for lines in sizes]
            odd = [
                Reply("x", fault="cut"),
                Reply("uncounted", usage=None),
                Reply(usage=Usage(1, 1)),
            ]
            yield chance.choice([reads] * 5 + ["done", *odd])

    for turn in range(8):
        session = Session(
            metered(steps(), cache=chance.random(), name=chance.choice("ab"), window=6000),
            tools=chance.choice([[read_log], [read_log, clock]]),
            system=chance.choice([None, "Be brief.", "Be kind."]),
            context_policy=ContextPolicy(summarise=chance.random() < 0.5),
            retry_policy=NO_WAIT,
            store=store,
            id="s",
        )
        with suppress(ModelError):
            await session.ask(chance.choice(["go"] * 4 + ["too long " * 9000]))
        if turn and chance.random() < 0.3:
            await chance.choice([session.rewind, session.compact])()
    found = await explained(store, "s")
    history = found.replays["s"].state.history
    for share in found.shares:
        if share.index is not None and share.cause is Cause.TOOL_RESULT:
            assert history[share.index].call_id


async def test_forks_rewinds_and_erased_sessions_add_up(any_db):
    steps = [call("read_log", name="a"), "one", "two", "three", "four"]
    session = Session(metered(steps), tools=[read_log], store=any_db, id="s")
    await session.ask("first")
    await (await session.fork("fork")).ask("in the fork")
    forked = await explained(any_db, "fork")
    assert (forked.totals.calls, forked.shares[0].title) == (1, "Result of read_log")

    await session.rewind()
    await session.ask("again")
    places = {share.excerpt: share.index for share in (await explained(any_db, "s")).shares}
    assert (places["first"], places["again"]) == (None, 0)

    await forget(any_db, "s", rewrite=False)
    erased = await explained(any_db, "s")
    assert [share.cause for share in erased.shares] == [Cause.ERASED, Cause.OUTPUT]
    await session.ask("a new life")
    assert Cause.USER_MESSAGE in [share.cause for share in (await explained(any_db, "s")).shares]
    report = await reports.by_tool(open_store(any_db), most_sessions=1)
    assert report.unread_tokens == forked.totals.usage.input_tokens


async def test_an_unknown_price_is_no_cost_and_not_zero(db):
    await Session(metered(["hi"], price=None), store=db, id="s").ask("go")
    assert {share.cost for share in (await explained(db, "s")).shares} == {None}


@given(st.integers(0, 10**18), st.lists(st.floats(0.001, 1e12), min_size=1))
def test_whole_parts_add_up_exactly(total, weights):
    parts = apportion(total, weights)
    assert sum(parts) == total
    assert parts == pytest.approx([total * w / sum(weights) for w in weights], rel=2e-3, abs=1)


def test_the_command_explains_a_session_and_ranks_tools(db):
    asyncio.run(eventful(db))
    lines = tallyloop("explain", "eventful", "--db", db, "--top", 3).stdout.splitlines()
    assert "had been sent before" in lines[1]
    assert lines[5].startswith("Result of read_log")
    assert "huge.log" in lines[5]
    for words in ("Shares are estimates", "Lost to 2 failed calls: ~", "Avoided by cuts"):
        assert any(line.startswith(words) for line in lines)
    found = json.loads(tallyloop("explain", "eventful", "--db", db, "--json").stdout)
    assert sum(s["input_tokens"] for s in found["shares"]) == found["usage"]["input_tokens"]
    assert tallyloop("explain", "--db", db).stdout.splitlines()[2].startswith("read_log")
    assert "no session absent" in tallyloop("explain", "absent", "--db", db, code=1).stderr
