"""Sums, filters and times, through the Python API, the command, the CSV and the dashboard."""

import asyncio
import json
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from click.testing import CliRunner
from report_rig import CHANGES, FORMULAS, eventful, generated, get, planted, read_csv
from support import tallyloop

from tallyloop import ConfigError, UnknownSession, open_store, reports
from tallyloop.cli.main import cli
from tallyloop.reports import Selection, queries
from tallyloop.web import serving

COUNTS = [
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
]
NOW = datetime(2026, 3, 10, 2, 30, tzinfo=UTC)


async def usage(db, *flags):
    """In this process, since a new one costs half a second."""
    arguments = ["usage", "--db", str(db), *flags]
    done = await asyncio.to_thread(CliRunner().invoke, cli, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def sums(record):
    """Calls, the five counts and the exact cost, from JSON or from CSV."""
    cost = record["cost_usd"]
    cost = int(Decimal(cost).scaleb(10)) if cost else None
    return (*(int(record[name]) for name in ("calls", *COUNTS)), cost)


def sums_of(rows):
    costs = [row["cost"] for row in rows if row["cost"] is not None]
    counts = (sum(row[name] for row in rows) for name in COUNTS)
    return (len(rows), *counts, sum(costs) if costs else None)


async def plain_sum(store, condition="1 = 1"):
    query = (
        f"SELECT count(*), sum({'), sum('.join(COUNTS)}), sum(cost) FROM ledger WHERE {condition}"
    )
    return tuple(await store.read(lambda db: db.execute(query).fetchone()))


def day_of(row, zone):
    return str(datetime.fromtimestamp(row["started_at"] // 1000, ZoneInfo(zone)).date())


def ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


# Each range's ends are written out with their offsets, so they owe nothing to the code under test.
@pytest.mark.parametrize(
    ("seed", "zone", "first", "last"),
    [
        (1, "America/New_York", "2026-03-07T00:00-05:00", "2026-03-09T00:00-04:00"),
        (2, "America/New_York", "2026-10-30T00:00-04:00", "2026-11-03T00:00-05:00"),
        (3, "America/Havana", "2026-03-08T01:00-04:00", "2026-11-02T00:00-05:00"),  # at midnight
        (4, "Asia/Kathmandu", "2026-03-06T00:00+05:45", "2026-03-12T00:00+05:45"),
    ],
)
async def test_the_dashboard_the_command_the_csv_and_sql_agree(any_db, seed, zone, first, last):
    rows, store = await generated(any_db, seed), open_store(any_db)
    until = str(datetime.fromisoformat(last).date() - timedelta(days=1))
    query = {"since": first[:10], "until": until, "tz": zone}
    flags = [f"--{name}={value}" for name, value in query.items()]
    expected = await plain_sum(store, f"started_at >= {ms(first)} AND started_at < {ms(last)}")
    days = defaultdict(list)
    for row in rows:
        if first[:10] <= day_of(row, zone) <= until:
            days[day_of(row, zone)].append(row)
    by_day = [(day, sums_of(days[day])) for day in sorted(days)]
    assert 50 < expected[0] == sum(map(len, days.values())) < len(rows)

    assert sums(json.loads(await usage(any_db, *flags, "--json"))) == expected
    assert [*map(sums, read_csv(await usage(any_db, *flags, "--csv")))] == [expected]
    in_json = json.loads(await usage(any_db, *flags, "--by=day", "--json"))
    in_csv = read_csv(await usage(any_db, *flags, "--by=day", "--csv"))
    for found in (in_json, in_csv):
        assert [(record["day"], sums(record)) for record in found] == by_day
    footer = next(x for x in (await usage(any_db, *flags, "--by=day")).splitlines() if "total" in x)
    assert footer.replace("~", "").split()[1:7] == [f"{count:,}" for count in expected[:6]]

    async with serving(store) as origin:
        page = await get(origin, "/", query)
        grouped = await get(origin, "/export.csv", query | {"by": "day"})
        each = read_csv((await get(origin, "/export.csv", query)).text)
        table = await get(origin, "/breakdown", query | {"by": "day"})
    shown = [int(page.figures[name]) for name in ("calls", "input", "output", "tokens")]
    assert shown == [*expected[:3], expected[1] + expected[2]]
    assert Decimal(page.figures["cost"]).scaleb(10) == expected[-1]
    assert sum(sum(values) for _, values in page.chart("tokens-chart")["bars"]) == shown[-1]
    names = page.chart("tokens-chart")["names"]
    assert len(set(names)) == len(names), "an hour that comes twice has two names"
    assert read_csv(grouped.text) == in_csv
    lines = [sums(line | {"calls": 1}) for line in each]
    assert tuple(sum(n or 0 for n in column) for column in zip(*lines, strict=True)) == expected
    cells = [tag["value"] for tag in table.tags if tag["tag"] == "data"]
    assert cells[::5] == [str(total[0]) for total in (*dict(by_day).values(), expected)]
    assert cells[1::5] == [str(total[1]) for total in (*dict(by_day).values(), expected)]


async def test_every_filter_and_grouping_agrees_with_the_rows(any_db, monkeypatch):
    monkeypatch.setattr(queries, "_BATCH_ROWS", 7)
    rows, store = await generated(any_db, 5), open_store(any_db)
    for row in rows:
        labels = {f"label:{name}": value for name, value in json.loads(row["labels"]).items()}
        row |= labels | {"month": day_of(row, "UTC")[:7], "session": row["root_session"]}
    odd = 'label:a "b".c'
    for by in (["model"], ["provider", "purpose"], ["session"], [odd], ["month", "label:team"]):
        groups = defaultdict(list)
        for row in rows:
            groups[tuple(map(row.get, by))].append(row)
        found = await reports.breakdown(store, by)
        assert {g.key: sums(g.tally.as_dict()) for g in found.groups} == {
            key: sums_of(its) for key, its in groups.items()
        }
        assert found.total == await reports.total(store)

    for selection, wanted in [
        (Selection(model="big", provider="chat"), {"model": "big", "provider": "chat"}),
        (Selection(purpose="summary", session="s1"), {"purpose": "summary", "session": "s1"}),
        (Selection(labels={"team": "a", odd[6:]: "é%_"}), {"label:team": "a", odd: "é%_"}),
    ]:
        its = [row for row in rows if row.items() >= wanted.items()]
        tally = await reports.total(store, selection)
        assert its
        assert sums(tally.as_dict()) == sums_of(its)
        assert (await reports.series(store, selection)).total == tally
        listed = [row.id async for row in reports.calls(store, selection)]
        assert sorted(listed) == sorted(row["id"] for row in its)
    assert [row async for row in reports.calls(store)] == await store.calls()
    assert (await reports.total(store, Selection(model="' OR 1=1 --"))).calls == 0

    tally, ends = await reports.total(store), Counter(row["run_status"] for row in rows)
    assert tally.as_dict().items() >= (await store.totals()).as_dict().items()
    assert tally.tool_calls == sum(row["tool_calls"] for row in rows)
    assert (tally.messages, tally.runs_succeeded) == (len(rows) - ends[None], ends["end_turn"])
    assert tally.runs_ended == tally.messages - ends["open"]
    assert tally.resent_tokens == sum(
        min(max(r["prior_input"], r["cache_read_tokens"]), r["input_tokens"]) for r in rows
    )
    calls, tokens_in, tokens_out, *_, cost = await plain_sum(store, "status NOT IN ('ok', 'open')")
    lost = (tally.failed_calls, tally.failed_tokens, tally.failed_cost)
    assert lost == (calls, tokens_in + tokens_out, cost)


async def test_real_runs_are_counted_without_their_sub_agents_prompts(any_db):
    await eventful(any_db)
    tally = await reports.total(open_store(any_db))
    assert (tally.messages, tally.runs_ended, tally.runs_succeeded) == (2, 1, 1)
    assert (tally.tool_calls, tally.failed_calls, tally.estimated_calls) == (15, 2, 1)
    assert tally.unpriced_calls == 1


async def test_a_day_has_23_or_25_hours_when_the_clocks_change(db):
    for day, hours in (("2026-03-08", 23), ("2026-11-01", 25)):
        selection = Selection.parse(since=day, until=day, tz="america/new york")
        assert len((await reports.series(open_store(db), selection)).periods) == hours


async def test_a_bare_label_name_groups_and_a_mistyped_one_says_so(db):
    await generated(db, 6, count=30)
    store = open_store(db)
    assert await reports.breakdown(store, "team") == await reports.breakdown(store, "label:team")
    with pytest.raises(ConfigError, match="no label 'modle'. Group by day, month, model"):
        await reports.breakdown(store, "modle")
    with pytest.raises(UnknownSession):
        await reports.total(store, Selection(session="absent"))
    table = await usage(db, "--by", "team", "--by", "Model")
    assert "(none)" in table
    assert "are estimates" in table
    assert "with no known price" in table


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        *(
            (text, "2026-03-07T05:00Z")
            for text in ("2026-03-07", " 2026/3/7 ", "20260307", "7 MAR 2026", "March 7, 2026")
        ),
        ("07-Mar-2026", "2026-03-07T05:00Z"),
        ("25/12/2025", "2025-12-25T05:00Z"),
        ("12/25/2025", "2025-12-25T05:00Z"),
        ("3.3.2026", "2026-03-03T05:00Z"),
        ("2026-03-09 9:30", "2026-03-09T13:30Z"),
        ("2026-03-09t09:30:15.250Z", "2026-03-09T09:30:15.250Z"),
        ("2026-03-09 09:30 UTC", "2026-03-09T09:30Z"),
        ("2026-11-01T01:30-05:00", "2026-11-01T06:30Z"),
        ("Today", "2026-03-09T04:00Z"),
        ("yesterday", "2026-03-08T05:00Z"),
        ("90m", "2026-03-10T01:00Z"),
        ("7 days ago", "2026-03-03T02:30Z"),
        ("999999w", "1970-01-01T00:00Z"),
    ],
)
def test_times_are_read_as_people_type_them(text, moment):
    found = Selection.parse(since=text, tz="America/New_York", now=NOW)
    assert found.since == datetime.fromisoformat(moment)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"since": "03/04/2026"}, "could be 4 March or 3 April. Write 2026-03-04 or 2026-04-03"),
        ({"until": "2026-11-01 01:30"}, "came twice .* 2026-11-01T01:30:00-04:00 or .*-05:00"),
        ({"since": "2026-03-08 02:30"}, "does not exist in America/New_York"),
        ({"since": "2026-02-30"}, "is not a date"),
        ({"since": "03/04/26"}, "is not a date"),
        ({"since": "1 month"}, "is not a date"),
        ({"since": "9" * 100_000}, "is not a date"),
        ({"since": "2026-03-01 25:00"}, "no such time of day"),
        ({"until": "9999-12-31"}, "out of range"),
        ({"since": "2026-03-02", "until": "2026-03-01"}, "range is empty"),
        ({"tz": "../etc/passwd"}, "not a time zone"),
        ({"labels": ["team"]}, "NAME=VALUE"),
        ({"labels": ["team=a", "team=b"]}, "given twice"),
        ({"model": "a\0b"}, "printable"),
    ],
)
def test_a_bad_filter_names_the_cause(given, cause):
    with pytest.raises(ConfigError, match=cause):
        Selection.parse(**{"tz": "America/New_York"} | given)


async def test_a_selection_takes_aware_times_in_any_zone(db):
    with pytest.raises(ConfigError, match="with a time zone"):
        Selection(since=datetime(2026, 1, 1))
    rows, zone = await generated(db, 7), ZoneInfo("America/New_York")
    # By the wall clock, this range ends before it starts.
    since, until = (CHANGES[1] + timedelta(minutes=minutes) for minutes in (-10, 10))
    selection = Selection(since=since.astimezone(zone), until=until.astimezone(zone))
    wanted = [r for r in rows if ms(str(since)) <= r["started_at"] < ms(str(until))]
    assert (
        (await reports.breakdown(open_store(db), "day", selection)).total.calls == len(wanted) > 0
    )


@pytest.mark.parametrize("formula", FORMULAS)
async def test_x5_a_formula_in_any_field_reaches_a_spreadsheet_as_text(db, formula):
    await planted(db, formula)
    store = open_store(db)
    change = "UPDATE ledger SET response_id = ?, purpose = ?, run = ?, parent_session = ?"
    await store._engine.write(formula, lambda db: db.execute(change, [formula] * 4).rowcount)
    label = "label:" + formula.replace("=", ":")
    by = [f"--by={name}" for name in ("model", "provider", "purpose", "session", label)]
    for flags, fields in ((["--calls"], 8), (by, 5)):
        line = read_csv(await usage(db, "--csv", *flags))[0]
        assert [*line.values()].count(f"'{formula}") == fields
        assert not [cell for cell in (*line, *line.values()) if cell.startswith(FORMULAS)]
    assert json.loads(await usage(db, "--json", "--by=model"))[0]["model"] == formula


async def test_a_label_name_is_no_markup_to_a_table(db):
    await generated(db, 8, count=5)
    assert "(none)" in await usage(db, "--by", "label:[/bold]")


def test_the_command_refuses_bad_flags(db):
    assert "ambiguous" in tallyloop("usage", "--since", "01/02/2026", code=2).stderr
    for flags in (["--calls", "--by", "day"], ["--json", "--csv"]):
        assert "Give" in CliRunner().invoke(cli, ["usage", *flags]).stderr


def test_figures_are_never_rounded_into_a_falsehood():
    assert [reports.format_percent(n, 1000) for n in (0, 1, 999, 1000)] == [
        "0%",
        "<1%",
        ">99%",
        "100%",
    ]
    assert [*map(reports.format_short, (99_999, 999_999, 2_140_000))] == ["99,999", "1M", "2.14M"]
    costs = (None, 0, 1, 1_230_000, 4_567_000_000, 12_345 * 10**9)
    assert [*map(reports.format_cost, costs)] == [
        "-",
        "$0.00",
        "<$0.000001",
        "$0.00012",
        "$0.457",
        "$1,234.50",
    ]
