"""What a front end relies on: rounding, labels as text, local times and the change marker."""

import json
from datetime import timedelta, timezone

from dashboard_runs import running_elsewhere
from hypothesis import given
from hypothesis import strategies as st
from report_rig import FORMULAS, generated, metered, read_csv
from support import tallyloop

from tallyloop import Session, open_store, reports


def test_a_half_is_rounded_up():
    costs = {"2.025": "$2.03", "2.035": "$2.04", "2.0249": "$2.02", "0.0125": "$0.013"}
    for usd, shown in costs.items():
        assert reports.format_cost(round(float(usd) * 10**10)) == shown
    assert [reports.format_percent(n, 200) for n in (1, 5, 7)] == ["1%", "3%", "4%"]
    assert [*map(reports.format_short, (1_245_000, 999_500))] == ["1.25M", "1M"]


@given(st.text("a=\\", min_size=1), st.text("a=\\", min_size=1))
def test_any_label_is_read_as_it_is_written(name, value):
    assert reports.Selection.parse(labels=[reports.format_label(name, value)]).labels == {
        name: value
    }


@given(st.text("a\\", min_size=1), st.text("a=\\", min_size=1))
def test_a_backslash_is_an_ordinary_character_unless_the_name_has_an_equals_sign(name, value):
    assert reports.Selection.parse(labels=[f"{name}={value}"]).labels == {name: value}
    assert reports.format_label(name, value) == f"{name}={value}"


async def test_the_commands_take_a_label_with_an_equals_sign_and_give_local_times(db):
    for id, labels in (("one", {"a=b": "c"}), ("two", {"a": "b=c"})):
        await Session(metered(["hello"]), store=db, id=id, labels=labels).ask("hi")
    chosen = ("--label", r"=a\=b=c", "--db", db)
    assert [row["id"] for row in json.loads(tallyloop("sessions", "--json", *chosen).stdout)] == [
        "one"
    ]
    [line] = read_csv(tallyloop("usage", "--calls", "--csv", "--tz=asia/tokyo", *chosen).stdout)
    assert (line["session"], line["time_zone"]) == ("one", "Asia/Tokyo")
    assert line["started_at_local"].endswith("+09:00")


async def test_a_formula_as_the_name_of_a_zone_reaches_a_spreadsheet_as_text(db):
    await generated(db, 1, count=3)
    for formula in FORMULAS:
        selection = reports.Selection(zone=timezone(timedelta(hours=-5), formula))
        for options in ({"calls": True}, {"by": ["month"]}):
            pieces = reports.csv_text(open_store(db), selection, **options)
            line = read_csv("".join([piece async for piece in pieces]))[0]
            assert line["time_zone"] == f"'{formula}"
            assert not [cell for cell in line.values() if cell.startswith(FORMULAS)]


async def test_the_marker_changes_when_a_holder_is_killed_and_not_while_it_waits(shown_db):
    store = open_store(shown_db)
    await Session(metered(["hello"]), store=store, id="other").ask("hi")

    async def markers():
        return [await reports.change_marker(store, id) for id in (None, "doomed", "other")]

    async with running_elsewhere(shown_db, "doomed"):
        before = await markers()
        assert await markers() == before
    after = await markers()
    assert [a != b for a, b in zip(before, after, strict=True)] == [True, True, False]
    assert await markers() == after
