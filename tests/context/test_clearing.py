"""`ContextPolicy(keep_results=N)`, and guarantee C9."""

import re
from itertools import pairwise

import pytest
from cache_rig import CLAUDE, GPT, caching_model, long_run, lookup
from support import PNG

from tallyloop import (
    ConfigError,
    ContextPolicy,
    Image,
    ModelError,
    Price,
    RetryPolicy,
    Session,
    ToolResult,
    open_store,
    records,
)
from tallyloop.testing import Reply, ScriptedModel, call


def whole_results(request):
    return [m for m in request.messages if isinstance(m, ToolResult) and "cleared" not in m.text]


def breaks(model):
    """How many requests did not start with the whole of the one before."""
    pairs = pairwise(request.messages for request in model.requests)
    return sum(later[: len(earlier)] != earlier for earlier, later in pairs)


@pytest.mark.parametrize("price", [CLAUDE, GPT])
async def test_c9_a_long_run_takes_half_the_tokens_and_costs_less(price):
    default = await long_run(ContextPolicy(), price)
    clearing = await long_run(ContextPolicy(keep_results=10), price)
    assert clearing.totals.usage.input_tokens <= default.totals.usage.input_tokens / 2
    assert clearing.totals.cost <= default.totals.cost
    assert 5 <= breaks(clearing.model) <= 20
    assert all(len(whole_results(request)) >= 10 for request in clearing.model.requests[10:])


async def test_c9_the_cheaper_a_read_the_rarer_the_steps():
    prices = [Price(3, 15), Price(3, 15, "0.3"), CLAUDE, Price(3, 15, 0)]
    runs = [await long_run(ContextPolicy(keep_results=5), price, rounds=40) for price in prices]
    no_discount, usual, paid_writes, free_reads = (breaks(run.model) for run in runs)
    assert 12 > no_discount > usual >= paid_writes > free_reads == 0


async def test_c9_a_few_old_results_are_not_worth_the_cache():
    run = await long_run(ContextPolicy(keep_results=10), CLAUDE, rounds=15)
    assert breaks(run.model) == 0


async def test_c9_no_result_is_cleared_before_the_model_has_seen_it():
    batch = Reply(calls=[call("lookup", page=page) for page in range(6)])
    model = caching_model([batch, batch, batch, "Done."], Price(3, 15))
    policy = ContextPolicy(keep_results=0)
    await Session(model, tools=[lookup], store=":memory:", context_policy=policy).ask("Go.")
    assert [len(whole_results(request)) for request in model.requests] == [0, 6, 6, 6]


async def test_clearing_comes_before_a_compaction():
    run = await long_run(ContextPolicy(keep_results=3), Price(3, 15, 0), rounds=40, window=40_000)
    assert breaks(run.model) > 0
    assert (await run.session.store.state(run.session.id)).view.compaction is None


async def test_small_results_stay():
    model = caching_model([*[call("tiny")] * 9, "Done."], Price(3, 15))

    def tiny() -> str:
        return "Seat 14C."

    policy = ContextPolicy(keep_results=1)
    await Session(model, tools=[tiny], store=":memory:", context_policy=policy).ask("Go.")
    assert breaks(model) == 0


async def test_a_stub_is_one_line_that_opens_the_whole_result_with_its_image():
    def photo(page: int):
        return ToolResult([lookup(page), Image(PNG)])

    def reply(request):
        last = request.messages[-1]
        stubs = [m.text for m in request.messages if "cleared" in m.text]
        if "Characters 0 to" in last.text:
            return "Done."
        if stubs:
            assert "\n" not in stubs[0]
            return call("read_result", id=re.search(r'id="(\d+)"', stubs[0])[1])
        return call("photo", page=len(request.messages))

    model = caching_model(reply, Price(3, 15))
    policy = ContextPolicy(keep_results=1)
    await Session(model, tools=[photo], store=":memory:", context_policy=policy).ask("Go.")
    opened = model.requests[-1].messages[-1]
    assert opened.text.startswith(lookup(1))
    assert len(opened.images) == 1


async def test_a_stub_does_not_name_a_tool_that_is_not_offered():
    run = await long_run(ContextPolicy(keep_results=1, recall=False), GPT, rounds=12)
    texts = [message.text for message in run.model.requests[-1].messages]
    assert "[This old result was cleared to save space.]" in texts


async def test_c8_a_restart_sends_the_same_stubs_and_the_history_stays_whole(tmp_path):
    store = open_store(tmp_path / "a.db")
    run = await long_run(ContextPolicy(keep_results=2), GPT, rounds=20, store=store)
    model = ScriptedModel(["Again."])
    again = Session(model, id=run.session.id, store=tmp_path / "a.db", tools=[lookup])
    await again.ask("More?")
    before = run.model.requests[-1].messages
    assert model.requests[0].messages[: len(before)] == before
    assert not any("cleared" in message.text for message in (await store.state(again.id)).history)
    kinds = [entry.record for entry in await store.entries(again.id)]
    assert {each.reason for each in kinds if isinstance(each, records.Cut)} == {"cleared"}


async def test_a_fallbacks_prices_clear_nothing():
    def down(request):
        return ModelError("Down.", retry_after=0)

    primary = ScriptedModel(down, price=Price(3, 15, 0))
    fallback = caching_model([*(call("lookup", page=n) for n in range(6)), "Done."], Price(3, 15))
    policy = ContextPolicy(keep_results=1)
    session = Session(
        primary,
        fallback=[fallback],
        retry_policy=RetryPolicy(max_attempts=1),
        tools=[lookup],
        store=":memory:",
        context_policy=policy,
    )
    await session.ask("Go.")
    assert breaks(fallback) == 0


@pytest.mark.parametrize("bad", [-1, 2.5, "10", True])
def test_keep_results_must_be_a_count(bad):
    with pytest.raises(ConfigError, match="keep_results"):
        ContextPolicy(keep_results=bad)
