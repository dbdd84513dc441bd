"""The ranking of tools covers the whole selection, however many sessions that has."""

import pytest
from ending_rig import run
from report_rig import get

from tallyloop import Usage, open_store, reports
from tallyloop.reports import sampling, tool_report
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

    async with serving(store) as origin:
        page = await get(origin, "/tools")
        assert "Estimated from a sample" in page.text
        [link] = [link for link in page.links("/tools") if "read=all" in link]
        assert "sample" not in (await get(origin, link)).text
        by_tokens = (await get(origin, "/tools?order=tokens")).text
    assert by_tokens.index("browse") < by_tokens.index("consult")
