"""The filter bar, the links that carry it, and the export, as the server sends them."""

from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

import pytest
from report_rig import MARKUP, generated, get, metered, planted, read_csv
from yarl import URL

from tallyloop import ContextOverflow, Session, open_store, reports
from tallyloop.web import serving

NEW_YORK = "America/New_York"


async def labelled(db, id, **labels):
    await Session(metered(["hello"]), store=db, id=id, labels=labels).ask("hi")


async def with_customers(db, count):
    """Gives each of `count` calls a customer of its own, and the last a team too."""
    rows = await generated(db, 1, [datetime.now(UTC) - timedelta(days=5)], count)
    labels = [(f'{{"customer":"c{n:04}"}}', row["id"]) for n, row in enumerate(rows)]
    labels[-1] = (labels[-1][0].replace("}", ',"team":"z"}'), labels[-1][1])

    def relabel(db):
        for parameters in labels:
            db.execute("UPDATE ledger SET labels = ? WHERE id = ?", parameters)

    await open_store(db)._engine.write("s0", relabel)


def options(page):
    return [tag["value"] for tag in page.tags if tag["tag"] == "option"]


def fields(page):
    return {tag["name"]: tag["value"] for tag in page.tags if tag["tag"] == "input"}


def query_of(link):
    return dict(URL(link).query)


async def test_a_menu_lists_every_value_or_says_how_many_more_and_leads_to_them(db):
    await with_customers(db, 1020)
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/breakdown?range=15d&by=day")
        assert {"customer=c0000", "customer=c0998", "team=z"} <= set(options(page))
        assert "21 more labels" in page.text
        [more] = page.links("/choices")
        assert "1,021 values" in (await get(origin, more)).text
        assert "customer=c1019" in (await get(origin, more + "&page=6")).text
        found = await get(origin, more + "&find=C1019")
        [choice] = [link for link in found.links("/breakdown") if "label=" in link]
        assert query_of(choice) == {"range": "15d", "by": "day", "label": "customer=c1019"}
        assert "customer=c1019" in options(await get(origin, choice))


async def test_the_breakdown_offers_every_label(db):
    await labelled(db, "s", **{f"name{number}": "x" for number in range(20)})
    async with serving(open_store(db)) as origin:
        assert len((await get(origin, "/breakdown")).links("/breakdown?by=label")) == 20


async def test_the_choices_say_when_older_calls_were_not_looked_at(shown_db):
    await with_customers(shown_db, 30)
    store = open_store(shown_db)
    for most_calls, customers, complete in ((29, 29, False), (30, 30, True), (None, 30, True)):
        choices = await reports.filter_choices(store, most_calls=most_calls)
        assert sum(name == "customer" for name, _ in choices.labels) == customers
        assert choices.complete is complete


async def test_the_bar_says_when_its_menus_lack_older_values(db, monkeypatch):
    await with_customers(db, 30)
    async with serving(open_store(db)) as origin:
        assert not (await get(origin)).links("/choices")
        monkeypatch.setitem(reports.filter_choices.__kwdefaults__, "most_calls", 10)
        [older] = (await get(origin)).links("/choices")
        assert "31 values" in (await get(origin, older)).text


async def test_a_session_that_made_no_call_has_its_labels_in_the_menu(shown_db):
    await labelled(shown_db, "served", customer="acme")
    unserved = Session(metered([], window=2000), store=shown_db, labels={"customer": "zeta"})
    with pytest.raises(ContextOverflow):
        await unserved.ask("word " * 20_000)
    choices = await reports.filter_choices(open_store(shown_db))
    assert choices.labels == (("customer", "acme"), ("customer", "zeta"))


async def test_a_label_whose_name_has_an_equals_sign_can_be_chosen(db):
    await labelled(db, "one", **{"a=b": "c"})
    await labelled(db, "two", a="b=c")
    async with serving(open_store(db)) as origin:
        for text, session in ((r"=a\=b=c", "one"), ("a=b=c", "two")):
            assert text in options(await get(origin))
            lines = read_csv((await get(origin, "/export.csv", {"label": text})).text)
            assert [line["session"] for line in lines] == [session]
        groups = await get(origin, "/breakdown", {"by": "label:a=b"})
        [row] = [link for link in groups.links("/?") if "label=" in link]
        assert (await get(origin, row)).figures["calls"] == "1"


@pytest.mark.parametrize("range", ["range=7d", "since=2026-11-10+12:00&until=2026-12-03"])
async def test_the_row_of_a_day_or_a_month_leads_to_just_its_own_calls(db, range):
    edges = [datetime(2026, 11, 10, tzinfo=UTC), datetime(2026, 12, 3, tzinfo=UTC)]
    await generated(db, 2, [*edges, datetime.now(UTC) - timedelta(days=7, minutes=30)], 90)
    async with serving(open_store(db)) as origin:
        for by in ("month", "day"):
            view = f"?{range}&tz={NEW_YORK}&by={by}"
            lines = read_csv((await get(origin, f"/export.csv{view}")).text)
            rows = (await get(origin, f"/breakdown{view}")).links("/?")[-len(lines) :]
            assert len(rows) == len(lines)
            for place in (0, -1):
                assert (await get(origin, rows[place])).figures["calls"] == lines[place]["calls"]


async def test_a_session_leads_back_to_the_list_as_it_was_left(db):
    await labelled(db, "s", customer="acme")
    filters = {"range": "all", "tz": "Asia/Tokyo", "label": "customer=acme"}
    async with serving(open_store(db)) as origin:
        listing = await get(origin, "/sessions", filters | {"order": "cost", "page": "1"})
        session = await get(origin, listing.links("/session?")[0])
        assert query_of(session.links("/sessions")[0]) == filters | {"order": "cost", "page": "1"}
        assert query_of(session.links("/tools")[0]) == filters
        assert query_of(session.links("/export.csv")[0])["tz"] == "Asia/Tokyo"
        for path in ("/session?id=s&", "/choices?"):
            assert not (await get(origin, f"{path}back=//shop.example/")).links("//")


async def test_last_month_and_this_month_are_those_of_the_zone(db):
    first = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    rows = await generated(db, 3, [first], 60)
    async with serving(open_store(db)) as origin:
        pages = [await get(origin, f"/?range={name}-month") for name in ("last", "this")]
    before = sum(row["started_at"] < first.timestamp() * 1000 for row in rows)
    assert [int(page.figures["calls"]) for page in pages] == [before, len(rows) - before]

    new_year = datetime(2027, 1, 1, 2, tzinfo=UTC)  # It is still December in New York.
    last = reports.Selection.parse(
        since="last month", until="last month", tz=NEW_YORK, now=new_year
    )
    assert last.since == datetime(2026, 11, 1, 4, tzinfo=UTC)
    assert last.until == datetime(2026, 12, 1, 5, tzinfo=UTC)
    assert last == reports.Selection.parse(since="2026-11", until="Nov 2026", tz=NEW_YORK)


async def test_a_bad_filter_gives_the_form_with_the_cause_and_what_was_typed(db):
    await labelled(db, "s")
    async with serving(open_store(db)) as origin:
        for typed, cause in [
            ({"since": "2026-11-01", "until": "2026-11-31"}, "November 2026 has 30 days"),
            ({"since": "29 Feb 2027 10:00"}, "February 2027 has 28 days"),
            ({"since": "today", "until": "2020-01-01"}, "The range is empty"),
            ({"tz": "Mars", "label": "a=b", "by": "day"}, "not a time zone"),
            ({"label": "acme"}, "has no value"),
            ({"lable": "a=b", "range": "7d"}, "no filter 'lable'"),
            ({"customer": "acme"}, "no filter 'customer'"),
            ({"since": MARKUP, MARKUP: MARKUP}, "no filter"),
        ]:
            page = await get(origin, "/breakdown", typed)
            assert (page.status, cause in page.text) == (400, True), typed
            assert {name: value for name, value in fields(page).items() if value} == typed
            assert not page.figures


async def test_what_other_services_add_to_a_link_is_ignored(db):
    await labelled(db, "s")
    added = "utm_source=x&UTM_Medium=y&fbclid=1&gclid=2&_ga=3"
    async with serving(open_store(db)) as origin:
        for path in ("/?", "/sessions?", "/session?id=s&", "/export.csv?"):
            page = await get(origin, path + added)
            assert (page.status, b"utm_" in page.body) == (200, False)


async def test_markup_in_a_choice_stays_text(db):
    await planted(db, MARKUP)
    async with serving(open_store(db)) as origin:
        for menu in ("model", "provider", "label"):
            page = await get(origin, "/choices", {"menu": menu, "find": MARKUP, "back": MARKUP})
            chosen = await get(origin, next(x for x in page.links("/s") if f"{menu}=" in x))
            for shown in (page, chosen):
                assert MARKUP in shown.text
                assert not [t for t in shown.tags if t.get("id") == "planted" or "onerror" in t]


async def test_an_export_has_local_times_and_a_name_that_says_what_it_is(db):
    await generated(db, 4, [datetime(2026, 12, 1, tzinfo=UTC)], 200)
    november = {"since": "2026-11-01", "until": "2026-11-30", "tz": NEW_YORK}
    async with serving(open_store(db)) as origin:

        async def disposition(**query):
            return (await get(origin, "/export.csv", query)).headers["Content-Disposition"]

        lines = read_csv((await get(origin, "/export.csv", november)).text)
        assert "From 01 Nov 2026, 00:00 to 01 Dec 2026" in (await get(origin, "/", november)).text
        assert await disposition(**november, label="team=a") == (
            "attachment; "
            'filename="tallyloop-calls_2026-11-01_to_2026-11-30_America-New_York_team-a.csv"'
        )
        assert "usage-by-day-team_all-time_UTC.csv" in await disposition(
            range="all", by=["day", "label:team"]
        )
        odd = await disposition(range="all", model='../"a"; b\\.exe', label="顧客=" + "漢" * 250)
    plain, _, encoded = odd.removeprefix("attachment; ").partition("; filename*=UTF-8''")
    assert plain == 'filename="tallyloop-calls_all-time_UTC_model-a-b-exe_---.csv"'
    assert "_顧客-漢漢" in unquote(encoded)
    assert len(unquote(encoded).encode()) < 255

    assert list(lines[0])[:2] == ["id", "started_at"]
    assert {line["started_at"][:7] for line in lines} == {"2026-11", "2026-12"}
    for line in lines:
        local = line["started_at_local"]
        assert (local[:7], local[-6:], line["time_zone"]) == ("2026-11", "-05:00", NEW_YORK)
        assert datetime.fromisoformat(local) == datetime.fromisoformat(line["started_at"])
