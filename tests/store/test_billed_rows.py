"""What a reply said about its cost and how it was served is kept, added up and exported."""

import sqlite3
from contextlib import closing
from decimal import Decimal

from billing_rig import streamed
from report_rig import get, read_csv
from store_rig import restored
from support import tallyloop, tallyloop_json

from tallyloop import Price, Session, Totals, audit, copy, forget, open_store, reports, subagent
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.web import serving

SERVED = (True, "=<b>big", "priority", "fast")


def served(row):
    return row.billed, row.served_model, row.service_tier, row.speed


async def billed_and_priced(serve, store):
    usage = {"input_tokens": 10, "output_tokens": 5, "service_tier": "priority", "speed": "fast"}
    step = streamed("anthropic", usage | {"cost": 0.25}, model="=<b>big")
    model = serve([step, "Hi."]).model("anthropic:auto", price=Price(1000, 0))
    session = Session(model, store=store, id="s")
    await session.ask("one")
    await session.ask("two")


async def test_rows_and_totals_say_what_was_billed_after_a_copy_and_a_forget(
    serve, any_db, tmp_path
):
    await billed_and_priced(serve, any_db)
    other = tmp_path / "other.db"
    assert (await copy(any_db, other)).ok
    await forget(other, "s")
    for store in map(open_store, (any_db, other)):
        rows = await store.calls()
        assert list(map(served, rows)) == [SERVED, (False, None, None, None)]
        assert [row async for row in reports.calls(store)] == rows
        [info] = await store.sessions()
        by_day = await reports.breakdown(store, "day")
        for totals in (Totals.of(rows), await store.totals(), info.totals, by_day.total):
            assert (totals.billed_calls, totals.billed_cost_usd) == (1, Decimal("0.25"))
            assert totals.cost_usd == Decimal("0.26")
        assert (await audit(store)).ok


async def test_a_runs_totals_have_what_its_subagents_were_billed(db):
    helper = subagent(ScriptedModel([Reply("ok", billed_usd=2)]), name="help", description="Helps.")
    model = ScriptedModel([call("help", task="go"), Reply("done", billed_usd=1)])
    totals = (await Session(model, tools=[helper], store=db).ask("go")).totals
    assert (totals.calls, totals.billed_calls, totals.billed_cost_usd) == (3, 2, 3)


async def test_an_audit_notices_a_row_that_has_lost_its_mark(serve, db):
    await billed_and_priced(serve, db)
    with closing(sqlite3.connect(db)) as raw, raw:
        raw.execute("UPDATE ledger SET billed = 0")
    [finding] = (await audit(db)).findings
    assert "billed is False, but True in the journal" in finding.problem


async def test_the_rows_of_format_1_are_read_as_not_billed(db):
    with restored(1, db):
        pass
    store = open_store(db)
    assert set(map(served, await store.calls())) == {(False, None, None, None)}
    for totals in (await store.totals(), await reports.total(store)):
        assert (totals.billed_calls, totals.billed_cost) == (0, 0)
    assert await store.read(lambda raw: raw.format) == 1


async def test_the_command_the_exports_and_the_dashboard_show_it(serve, db):
    await billed_and_priced(serve, db)
    usage = ["usage", "--db", db]
    first, _ = tallyloop_json(*usage, "--calls")
    assert (first["billed"], first["served_model"], first["service_tier"], first["speed"]) == SERVED
    assert tallyloop_json(*usage)["billed_cost_usd"] == "0.25"

    first, _ = read_csv(tallyloop(*usage, "--calls", "--csv").stdout)
    assert list(first.values())[-9:-2] == ["{}", "true", "'=<b>big", "priority", "fast", "", "0"]
    [total] = read_csv(tallyloop(*usage, "--csv").stdout)
    assert list(total.items())[-3:-1] == [("billed_calls", "1"), ("billed_cost_usd", "0.25")]

    table = tallyloop(*usage, "--calls").stdout
    assert "billed, =<b>big, priority, fast" in table
    assert "The provider stated the cost of 1 of 2 calls: $0.25." in table
    async with serving(open_store(db)) as origin:
        page = (await get(origin, "/session?id=s")).text
    assert "served by =<b>big" in page
    assert "The provider stated the cost of 1 of 2 calls" in page
