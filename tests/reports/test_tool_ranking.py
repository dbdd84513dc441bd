"""The ranking of tools covers the whole selection, however many sessions that has."""

import asyncio

import pytest
from click.testing import CliRunner
from ending_rig import run
from report_rig import get
from store_rig import execute

from tallyloop import Usage, open_store, reports
from tallyloop.cli.commands.explain import explain
from tallyloop.reports import sampling, tool_report
from tallyloop.store.store import read_internal
from tallyloop.testing import Reply, call
from tallyloop.web import serving


def browse() -> str:
    return "A long and cheap page. " * 50


def consult() -> str:
    return "A short and dear opinion. " * 50


async def fill(store, cheap, dear):
    """Many large sessions that cost little, and a few small ones that cost much."""
    for number in range(cheap + dear):
        tool, tokens, usd = (consult, 300, "2") if number < dear else (browse, 90_000, "0.02")
        first = Reply(calls=[call(tool.__name__)], usage=Usage(50, 1), billed_usd="0.001")
        second = Reply("Done", usage=Usage(tokens, 1), billed_usd=usd)
        await run(store, f"s{number}", first, second, tools=[tool], window=10**6)


async def test_the_tool_behind_most_of_the_money_comes_first():
    store = open_store(":memory:")
    await fill(store, cheap=205, dear=20)
    async with serving(store) as origin:
        text = (await get(origin, "/tools")).text
    assert text.index("consult") < text.index("browse")
    assert "sample" not in text


async def test_a_sample_stands_for_both_the_cost_and_the_tokens(shown_db, monkeypatch):
    store = open_store(shown_db)
    await fill(store, cheap=20, dear=2)
    monkeypatch.setattr(tool_report, "MOST_SESSIONS_READ", 5)
    monkeypatch.setattr(tool_report, "_SESSIONS_PER_READ", 11)
    monkeypatch.setattr(sampling, "POINTS", 12)
    monkeypatch.setattr(sampling, "_SLICES", 4)
    monkeypatch.setattr(sampling, "_ENOUGH_CALLS", 10)  # The first draw's sessions have more.
    exact, sampled = await reports.by_tool(store, sample=False), await reports.by_tool(store)
    assert (exact.sampled, exact.sessions, exact.unread_tokens) == (False, 22, 0)
    assert sampled.sampled and sampled.sessions <= 12
    assert sampled.total == exact.total
    quick = await reports.by_tool(store, full_total=False)
    assert (quick.tools, quick.total.cost) == (sampled.tools, exact.total.cost)
    by_tools = sum(tool.input_tokens for tool in sampled.tools)
    assert by_tools + sampled.other_tokens == exact.total.usage.input_tokens
    guess, truth = ({each.tool: each for each in report.tools} for report in (sampled, exact))
    assert guess["browse"].input_tokens == pytest.approx(truth["browse"].input_tokens, rel=0.05)
    assert guess["consult"].cost == pytest.approx(truth["consult"].cost, rel=0.05)
    assert guess["browse"].results == pytest.approx(20, rel=0.2)

    for flags, is_sampled in (([], True), (["--read-all"], False)):
        done = await asyncio.to_thread(CliRunner().invoke, explain, ["--db", str(shown_db), *flags])
        assert (done.exit_code, "--read-all reads every" in done.stdout) == (0, is_sampled)

    async with serving(store) as origin:
        page = await get(origin, "/tools")
        assert "Estimated from a sample" in page.text
        [link] = [link for link in page.links("/tools") if "read=all" in link]
        assert "sample" not in (await get(origin, link)).text
        by_tokens = (await get(origin, "/tools?order=tokens")).text
    assert by_tokens.index("browse") < by_tokens.index("consult")


@pytest.mark.parametrize("rounds", [60, 60 * 89])
async def test_traffic_with_a_rhythm_cannot_hide_its_dear_half(db, rounds):
    """A cheap call and a dear one take turns. Evenly spread points could keep step with them."""
    await run(db, "s")
    execute(db, "DELETE FROM ledger")
    execute(
        db,
        f"""WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {2 * rounds})
        INSERT INTO ledger (
            id, session, root_session, run, provider, model, purpose, attempt, fallback, started_at,
            labels, status, source, input_tokens, output_tokens, cache_read_tokens,
            cache_write_tokens, reasoning_tokens, cost, prior_input, tool_calls
        ) SELECT
            i, iif(i % 2, 'cheap', 'dear') || i, i, i, 'p', 'm', 'turn', 1, 0, i, '{{}}', 'ok',
            'provider', iif(i % 2, 999, 1), 0, 0, 0, 0, iif(i % 2, 110, 890), 0, 0
        FROM n""",
    )
    sample = await read_internal(
        open_store(db),
        lambda db: sampling.sample_sessions(db, reports.Selection(), full_total=False),
    )
    # It has 89% of the cost and none of the input, which is 44.5% of the weight.
    assert sample.points.total() == 300
    dear = sum(count for session, count in sample.points.items() if session.startswith("dear"))
    assert dear / 300 == pytest.approx(0.445, abs=0.09)
