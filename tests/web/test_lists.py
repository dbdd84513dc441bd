"""The pages that cover many sessions find every one, and say what is true of it."""

import asyncio
import json
import re

import pytest
from click.testing import CliRunner
from ending_rig import ENDINGS, NO_MONEY, Blocking, as_format_1, every_ending, overflow, run
from listing_rig import date_back
from report_rig import FORMULAS, MARKUP, get, read_csv
from store_rig import FORMATS, execute, restored
from support import PNG

from tallyloop import (
    Blocked,
    ErrorKind,
    Hooks,
    Image,
    Limits,
    ModelError,
    Session,
    SpendingCap,
    Stop,
    Usage,
    UserMessage,
    audit,
    forget,
    open_store,
    subagent,
)
from tallyloop.cli.commands.sessions import sessions
from tallyloop.reports import finding
from tallyloop.runner import Inbox, Route, Runner
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.web import serving


def listed(page):
    return [tag["data-session"] for tag in page.tags if "data-session" in tag]


def endings(page):
    return [(tag["data-ending"], tag.get("title", "")) for tag in page.tags if "data-ending" in tag]


def row_of(page, session):
    """The part of a list that is one session's row."""
    start = next(n for n, tag in enumerate(page.tags) if tag.get("data-session") == session)
    return next(tag for tag in page.tags[start:] if "data-ending" in tag)


def first_cells(page, table):
    body = page.body.decode().split(f'id="{table}"')[1].split("<tbody>")[1].split("</tbody>")[0]
    return re.findall(r'<td class="name">\s*<[^>]*>([^<]*)', body)


def success(page):
    return re.search(r"Run success\s+(\S+)\s+(\d+ of \d+)", page.text).groups()


async def found(origin, **query):
    return listed(await get(origin, "/sessions", query))


def backdate(db, *ids):
    date_back(db, dict.fromkeys(ids, 1))
    names = ", ".join(f"'{id}'" for id in ids)
    execute(db, f"UPDATE ledger SET started_at = 1577923200000 WHERE session IN ({names})")


async def printed_by_the_command(db):
    done = await asyncio.to_thread(CliRunner().invoke, sessions, ["--db", str(db), "--json"])
    return {each["id"]: each for each in json.loads(done.stdout)}


@pytest.mark.parametrize("version", FORMATS)
async def test_list_page_and_command_agree_on_the_sample_store_of_each_format(version, db):
    with restored(version, db):
        pass
    printed = await printed_by_the_command(db)
    assert printed["crashed"]["ending"] == "interrupted"
    async with serving(open_store(db)) as origin:
        rows = await get(origin, "/sessions?range=all")
        for id, each in printed.items():
            badge = row_of(rows, id)
            said = each["ending"], each["reason"]
            assert (badge["data-ending"], badge.get("title", "")) == said
            assert endings(await get(origin, "/session", {"id": id}))[0] == said


async def test_the_list_the_page_and_the_command_agree_on_every_ending(shown_db, monkeypatch):
    await every_ending(shown_db, monkeypatch)
    for db in [shown_db] if isinstance(shown_db, str) else [shown_db, as_format_1(shown_db)]:
        printed = await printed_by_the_command(db)
        async with serving(open_store(db)) as origin:
            rows = await get(origin, "/sessions")
            assert sorted(listed(rows)) == sorted(ENDINGS)
            for id, (status, kind, words) in ENDINGS.items():
                said = printed[id]["ending"], printed[id]["reason"]
                assert (printed[id]["status"], said[0], words in said[1]) == (status, kind, True)
                badge = row_of(rows, id)
                assert (badge["data-ending"], badge.get("title", "")) == said
                assert said[1] in rows.text
                assert (badge["data-status"] == "finished") == (id == "answered")
                page = await get(origin, "/session", {"id": id})
                assert endings(page)[0] == said
                assert ("not yet resumed" in page.text) == kind.endswith("decided")
            assert sorted(await found(origin, status="failed")) == ["blocked", "overflowed"]
            waiting = ["half-approved", "paused", "paused-below"]
            assert sorted(await found(origin, status="Paused")) == waiting
            assert "3 sessions are waiting" in (await get(origin)).text
            assert "8 sessions have an unfinished run" in (await get(origin)).text
            assert "3 ended before any call" in (await get(origin)).text


async def test_a_run_that_was_refused_before_any_call_is_shown_and_counted(shown_db):
    async with serving(open_store(shown_db)) as origin:
        capped = await run(shown_db, "capped", limits=NO_MONEY)
        overview = await get(origin)
        assert (listed(overview), success(overview)) == (["capped"], ("0%", "0 of 1"))
        assert "No calls match" in (await get(origin, "/tools")).text

        session = await overflow(shown_db, customer="zed")
        await session.ask("Hello")
        assert success(await get(origin)) == ("33%", "1 of 3")
        assert success(await get(origin, "/", {"label": "customer=zed"})) == ("50%", "1 of 2")
        assert await found(origin, label="customer=acme") == ["capped"]
        assert await found(origin, purpose="turn") == ["overflowed"]
        assert await found(origin, order="cost") == ["overflowed", "capped"]

        # A run that goes on after all is counted once, by its first call.
        await Session(ScriptedModel(["Hi"]), store=shown_db, id=capped.id, limits=Limits()).resume()
        assert success(await get(origin)) == ("67%", "2 of 3")
    assert (await audit(shown_db)).ok


class Picky(Hooks):
    def on_input(self, message, context):
        if "rude" in message.text:
            raise Blocked("Mind your manners.")


def make_session(id, store):
    if id == "no-tenant":
        raise RuntimeError(f"No such tenant: {MARKUP}")
    model = ScriptedModel(lambda _: Reply("No.", stop=Stop.REFUSAL) if id == "second" else "Hi")
    return Session(model, id=id, store=store, hooks=[Picky()])


async def test_a_submitted_prompt_that_never_ran_is_shown_and_counted(shown_db):
    prompts = [
        ("no-tenant", "Hello"),
        ("second", "Hello"),
        ("second", "Something rude"),
        ("mended", "Something rude"),
        ("mended", "Sorry"),
    ]
    async with serving(open_store(shown_db)) as origin:
        async with Runner(make_session, store=shown_db, name="desk") as runner:
            for id, prompt in prompts:
                await runner.wait(await runner.submit(prompt, session=id, labels={"team": "a"}))
                assert id in listed(await get(origin))
        await Inbox(open_store(shown_db), "unserved").add("Hello", None, Route("nobody", "", ""))
        printed = await printed_by_the_command(shown_db)
        rows = await get(origin, "/sessions")
        for id, (status, kind, words) in {
            "no-tenant": ("ready", "not_started", "No such tenant"),
            "second": ("finished", "not_started", "Mind your manners"),
            "mended": ("finished", "finished", ""),
            "unserved": ("ready", "queued", "in the queue nobody"),
        }.items():
            said = printed[id]["ending"], printed[id]["reason"]
            assert (printed[id]["status"], said[0], words in said[1]) == (status, kind, True)
            assert row_of(rows, id)["data-ending"] == kind
            page = await get(origin, "/session", {"id": id})
            assert (endings(page)[0], words in page.text) == (said, True)
            assert not [tag for tag in page.tags + rows.tags if "onerror" in tag]
        assert sorted(await found(origin, status="failed")) == ["no-tenant", "second"]
        assert await found(origin, status="queued") == ["unserved"]
        assert await found(origin, status="refusal") == []
        assert success(await get(origin, "/", {"label": "team=a"})) == ("20%", "1 of 5")
        for query in ({"label": "team=b"}, {"until": "2020-01-01"}):
            assert "No calls match" in (await get(origin, "/", query)).text
    if not isinstance(shown_db, str):
        older = await printed_by_the_command(as_format_1(shown_db))
        assert [older[id]["ending"] for id in ("no-tenant", "unserved")] == [
            "not_started",
            "queued",
        ]


async def test_a_title_takes_the_direction_of_most_of_its_words(db):
    await run(db, "s", call("pay"), prompt="iPhone لا يعمل بعد التحديث")
    async with serving(open_store(db)) as origin:
        page = await get(origin)
    links = [tag for tag in page.tags if tag.get("href", "").startswith("/session?")]
    assert [link["dir"] for link in links] == ["rtl", "rtl"]


async def test_a_search_covers_ids_prompts_replies_and_sub_agents(shown_db):
    await run(shown_db, "ticket-7", "It is in Zürich.", prompt="Where is my 100% wool hat?")
    clerk = subagent(ScriptedModel(["A zebra."]), name="clerk", description="Looks.")
    await run(shown_db, "other", call("clerk", task="Look."), "Done", tools=[clerk], customer="zed")
    async with serving(open_store(shown_db)) as origin:
        for words in ("KET-7", "0% wool", "in  ZÜRICH", "%"):
            assert await found(origin, q=words) == ["ticket-7"]
        assert await found(origin, q="wool", label="customer=zed") == []
        [child] = await found(origin, q="zebra", order="tokens")
        assert await found(origin) == ["other", "ticket-7"]
        assert await found(origin, session="other") == ["other", child]
        assert "No sessions match" in (await get(origin, "/sessions?q=absent")).text
        for query, cause in (("status=done", "Choose from paused"), ("q=" + "x" * 1001, "Shorten")):
            page = await get(origin, f"/sessions?{query}")
            assert (page.status, cause in page.text) == (400, True)


async def test_the_export_of_a_list_has_its_rows_and_no_others(shown_db, monkeypatch):
    monkeypatch.setattr(finding, "_SESSIONS_PER_READ", 2)
    await run(shown_db, "hat", prompt="A wool hat")
    await run(shown_db, "sock", call("pay"), prompt="A wool sock")
    await run(shown_db, "theirs", call("pay"), prompt="Wool", customer="zed")
    await run(shown_db, "shoe", call("pay"))
    await overflow(shown_db)
    async with serving(open_store(shown_db)) as origin:
        for query, expected in [
            ({}, ["hat", "sock", "theirs", "shoe", "overflowed"]),
            ({"q": "wool", "order": "cost"}, ["hat", "sock", "theirs"]),
            ({"q": "wool", "status": "Paused", "label": "customer=acme"}, ["sock"]),
            ({"q": "absent"}, []),
            ({"status": "failed", "tz": "Asia/Tokyo"}, ["overflowed"]),
        ]:
            page = await get(origin, "/sessions", query)
            [link] = [tag["href"] for tag in page.tags if "download" in tag]
            export = await get(origin, link)
            lines = read_csv(export.text)
            assert [line["session"] for line in lines] == expected
            assert sorted(listed(page)) == sorted(expected)
        assert "tallyloop-sessions-failed_" in export.headers["Content-Disposition"]
        [line] = lines
        assert (line["calls"], line["ending"], "window" in line["reason"]) == ("0", "failed", True)
        assert line["updated_at_local"].endswith("+09:00")

        by_session = read_csv((await get(origin, "/export.csv?by=session")).text)
        lines = {
            line["session"]: line for line in read_csv((await get(origin, "/sessions.csv")).text)
        }
        assert len(by_session) == 4
        assert all(sums.items() <= lines[sums["session"]].items() for sums in by_session)
        assert (await get(origin, "/sessions.csv?status=done")).status == 400


async def test_x5_a_formula_in_a_title_an_id_or_a_reason_reaches_a_spreadsheet_as_text(db):
    for formula in FORMULAS:
        failure = ModelError(formula, ErrorKind.AUTH, turned_away=True)
        await run(db, formula, failure, prompt=formula)
    async with serving(open_store(db)) as origin:
        lines = read_csv((await get(origin, "/sessions.csv")).text)
    assert [line["title"] for line in lines] == [f"'{formula.strip()}" for formula in FORMULAS]
    assert not [cell for line in lines for cell in line.values() if cell.startswith(FORMULAS)]


async def test_a_title_follows_a_rewind(db):
    session = await run(db, "s", "One", "Two", prompt="The removed prompt")
    await session.rewind(1)
    await session.ask("The new prompt")
    for store in (db, as_format_1(db)):
        async with serving(open_store(store)) as origin:
            for path in ("/", "/sessions"):
                assert first_cells(await get(origin, path), "sessions") == ["The new prompt"]
            assert await found(origin, q="removed") == []


async def test_every_waiting_session_can_be_reached_within_the_filter(shown_db):
    ours = [f"acme-{n}" for n in range(7)]
    for id in [*ours, "old"]:
        await run(shown_db, id, call("pay"))
    await run(shown_db, "theirs", call("pay"), customer="zed")
    backdate(shown_db, "old")
    async with serving(open_store(shown_db)) as origin:
        page = await get(origin, "/", {"label": "customer=acme"})
        assert "7 sessions are waiting" in page.text
        assert "1 session outside this range waits too" in page.text
        assert not [link for link in page.links("/session?") if "theirs" in link]
        in_range, all_time = (link for link in page.links("/sessions?") if "paused" in link)
        assert sorted(listed(await get(origin, in_range))) == ours
        assert sorted(listed(await get(origin, all_time))) == [*ours, "old"]
        empty = await get(origin, "/", {"until": "2019-01-01", "label": "customer=zed"})
        assert "1 session outside this range is waiting" in empty.text


@pytest.mark.parametrize("filters", [{}, {"label": "customer=acme"}, {"purpose": "turn"}])
async def test_a_search_says_what_the_range_hides_and_leads_to_it(db, filters):
    for id in ("old", "new"):
        await run(db, id, prompt="zebra")
    backdate(db, "old")
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/sessions", {"q": "zebra", **filters})
        assert (listed(page), "1 session outside this range" in page.text) == (["new"], True)
        start = next(n for n, tag in enumerate(page.tags) if tag.get("id") == "outside")
        wider = await get(origin, next(tag["href"] for tag in page.tags[start:] if "href" in tag))
        assert (listed(wider), "outside this range" in wider.text) == (["new", "old"], False)


async def test_rankings_cover_every_page_and_a_page_past_the_last_says_so():
    store = open_store(":memory:")
    for n in range(58):
        await run(store, f"s{n}", Reply("Hi", usage=Usage(100_000 + n, 1)), customer=f"c{n}")
    await run(store, "dear", Reply("Hi", usage=Usage(9, 1), billed_usd="80"), customer="dear")
    async with serving(store) as origin:
        page = await get(origin, "/breakdown?by=label:customer")
        assert first_cells(page, "groups")[:2] == ["dear", "c57"]
        assert re.search(r"Share of cost.*Billed\s*Computed.*dear\s+82%", page.text, re.DOTALL)
        assert "$80.00. The other $17.41 is computed" in page.text
        assert "$80.00 billed · $17.41 computed" in (await get(origin)).text
        page = await get(origin, "/breakdown?by=label:customer&order=tokens&page=2")
        assert first_cells(page, "groups")[-1] == "dear"
        assert (await found(origin, order="cost"))[:2] == ["dear", "s57"]
        by_tokens = await found(origin, order="tokens") + await found(
            origin, order="tokens", page=2
        )
        assert by_tokens == [*(f"s{n}" for n in reversed(range(58))), "dear"]
        for path in ("/sessions?page=3", "/breakdown?page=99999999", "/caps?page=3"):
            text = (await get(origin, path)).text
            assert ("There is no page" in text, "match" in text) == (True, False)


async def test_cost_is_shown_by_agent(db):
    await run(db, "a", Reply("Hi", usage=Usage(10, 1)), name="triage")
    await run(db, "b", Reply("Hi", usage=Usage(1000, 1)), name="billing")
    await run(db, "c", Reply("Hi", usage=Usage(1, 1)))
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/breakdown?by=agent")
        assert "/breakdown?by=agent" in (await get(origin)).links("/breakdown")
    assert first_cells(page, "groups") == ["billing", "triage", "No name"]


async def test_spend_is_shown_against_each_cap_in_use(shown_db):
    monthly, daily = SpendingCap("customer", 10), SpendingCap("customer", 4, "day", "Asia/Tokyo")
    for id, customer, usd, caps in [
        ("a", "acme", "1", [SpendingCap("customer", 99)]),
        ("b", "acme", "2", [monthly]),  # The cap has been lowered.
        ("c", "zed", "2", [monthly, daily]),
        ("d", "uncapped", "5", []),
    ]:
        reply = Reply("Hi", billed_usd=usd)
        await run(shown_db, id, reply, customer=customer, limits=Limits(caps=caps))
    async with serving(open_store(shown_db)) as origin:
        for path in ("/", "/caps"):
            page = await get(origin, path)
            assert first_cells(page, "caps") == ["zed", "acme", "zed"]
            assert re.search(
                r"today in Asia/Tokyo\s+50%\s+\$2.00\s+\S+\s+\$2.00\s+\$4.00", page.text
            )
            assert re.search(
                r"this month in UTC\s+30%\s+\$3.00\s+\S+\s+\$7.00\s+\$10.00", page.text
            )
        assert first_cells(await get(origin, "/caps?label=customer=acme"), "caps") == ["acme"]
    assert (await audit(shown_db)).ok


async def test_markup_in_a_reason_a_cap_an_agent_or_a_search_stays_text(db):
    limits = Limits(caps=[SpendingCap(MARKUP, 5)])
    settings = {"labels": {MARKUP: MARKUP}, "limits": limits, "hooks": [Blocking(MARKUP)]}
    await run(db, "s", **settings)
    execute(db, "UPDATE ledger SET agent = '" + MARKUP.replace("'", "''") + "'")
    async with serving(open_store(db)) as origin:
        pages = [await get(origin, path) for path in ("/", "/sessions", "/caps")]
        pages.append(await get(origin, "/breakdown?by=agent"))
        searched = await get(origin, "/sessions", {"q": MARKUP})
    assert MARKUP in [tag.get("value") for tag in searched.tags]
    for page in (*pages, searched):
        assert not [tag for tag in page.tags if tag.get("id") == "planted" or "onerror" in tag]
    assert all(MARKUP in page.text for page in pages)


async def test_the_list_marks_a_fork_and_a_session_that_was_erased(shown_db):
    source = await run(shown_db, "source")
    await source.fork(id="copy")
    illustrated = await run(shown_db, "illustrated", prompt=UserMessage(["Look", Image(PNG)]))
    await illustrated.fork(id="copy-with-a-file")
    for id in ("gone", "used-again"):
        await run(shown_db, id)
        await forget(shown_db, id)
    await (await run(shown_db, "used-again")).rewind(1)
    async with serving(open_store(shown_db)) as origin:
        page = await get(origin, "/sessions")
    rows = dict(re.findall(r'<tr data-session="(.*?)">(.*?)</tr>', page.body.decode(), re.DOTALL))
    assert len(rows) == 6
    assert {id for id, row in rows.items() if "a fork" in row} == {"copy", "copy-with-a-file"}
    assert [id for id, row in rows.items() if "has been erased" in row] == ["gone"]
    assert "has been erased" in (await printed_by_the_command(shown_db))["gone"]["reason"]


async def test_an_error_page_shows_a_command_as_code(db):
    await run(db, "s")
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/", {"session": "a`<b>`c"})
    assert "<code>tallyloop sessions</code>" in page.body.decode()
    assert page.text.count("`") == 2 and "a`<b>`c" in page.text


async def test_the_cause_of_a_stop_at_a_cap_is_a_sentence_in_dollars(db):
    await run(db, "capped", limits=NO_MONEY)
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/session", {"id": "capped"})
    transcript = page.text.partition("Transcript")[2]
    assert re.search(r"It stopped because the next call .* 'acme' is \$0\.", transcript)
