"""The dashboard's pages as the server sends them, and who may have them."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import pytest
from report_rig import MARKUP, PIXEL, clock, eventful, generated, get, metered, planted
from support import COMMAND, tallyloop
from timeline_rig import append

from tallyloop import ConfigError, Limits, Session, forget, open_store, records
from tallyloop.testing import call
from tallyloop.web import serving
from tallyloop.web.passages import Passage

TOKEN = "correct horse battery staple"
REPORTS = ("/", "/sessions", "/breakdown", "/tools")


async def crawl(origin, *starts):
    """Every page that can be reached from these, but for other ranges."""
    pages, waiting = {}, list(starts)
    while waiting:
        path = re.sub(r"&back=[^&]*", "", waiting.pop().partition("#")[0])
        if path not in pages:
            pages[path] = page = await get(origin, path)
            assert page.status == 200, (path, page.text)
            if "?" not in path or path.startswith(("/session?", "/breakdown?by")):
                waiting += (x for x in page.links("/") if not ("range=" in x or "plotly" in x))
    return pages


async def test_every_link_works_and_a_session_shows_what_happened(any_db):
    await eventful(any_db)
    async with serving(open_store(any_db)) as origin:
        pages = await crawl(origin, "/")
    assert "1 session is waiting for a decision" in pages["/"].text
    assert "Includes estimates for 1 of" in pages["/"].text
    assert "Leaves out 1 call with no known price" in pages["/"].text
    page = pages["/session?id=eventful"]
    for words in ("Needs approval", "tallyloop approve", "may or may not have taken effect"):
        assert page.text.index(words) < page.text.index("Where the tokens went")
    for words in ("What the model saw", "In full", "Compacted from", "The database is well."):
        assert words in page.text
    chart = page.chart("calls-chart")
    assert [name for name, _ in chart["marks"]] == [
        "Cut",
        "Compaction",
        "Retry",
        "Fallback",
        "Failed",
    ]
    assert chart["window"][0] == 16_000
    assert pages[page.links("/image")[0]].body == PIXEL
    assert sum("A sub-agent of eventful" in page.text for page in pages.values()) == 1


async def test_x4_markup_in_every_field_stays_text_on_every_page(any_db):
    session = await planted(any_db, MARKUP)
    async with serving(open_store(any_db)) as origin:
        pages = await crawl(origin, "/")
        await session.resume()  # from a failed run to a paused one
        pages |= {f"paused {path}": page for path, page in (await crawl(origin, "/")).items()}
        for name in ("model", "label", "since", "tz", "range", "session", MARKUP):
            pages[name] = await get(origin, "/", {name: MARKUP})
    html = [page for page in pages.values() if page.tags]
    assert len(html) > 40
    for page in html:
        assert not [t for t in page.tags if t.get("id") == "planted" or "onerror" in t]
        assert all(t["src"].startswith("/static/") for t in page.tags if "src" in t)
        assert not page.links(("//", "javascript:"))
        assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    shown = next(page for path, page in pages.items() if path.startswith("paused /session?"))
    assert shown.text.count(MARKUP[:100]) >= 16
    assert "<" not in shown.chart("calls-chart")["notes"][0]


async def test_text_that_utf8_cannot_carry_is_spelled_out(db):
    text = "a\ud800b\0c\u202ed"
    await Session(metered([text]), system=text, store=db, id="s").ask(text)
    async with serving(open_store(db)) as origin:
        pages = await crawl(origin, "/")
    assert pages["/session?id=s"].text.count(r"a\ud800b\x00c\u202ed") >= 3


async def test_a_5_mb_result_is_paged_and_loses_nothing(db):
    result = "".join(f"{n:07} <é>\n" for n in range(420_000))

    def dump() -> str:
        return result

    await Session(metered([call("dump"), "done"]), tools=[dump], store=db, id="s").ask("go")
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/session?id=s")
        assert len(page.body) < 40_000
        assert "/text?id=s&key=m2" in page.links("/text")
        for number in (1, 2, 51):
            part = await get(origin, f"/text?id=s&key=m2&page={number}")
            assert result[(number - 1) * 100_000 : number * 100_000] in part.text
            assert len(part.body) < 200_000
        assert "Page 51 of 51" in part.text
        assert (await get(origin, "/text?id=s&key=m2&page=52")).status == 404


@pytest.mark.parametrize("kept", [0, 50, 200, 5000])
def test_a_preview_accounts_for_every_character_and_marks_the_cut(kept):
    original = "".join(f"{n} " for n in range(9000))
    seen = f"{original[:kept]}[cut]{original[len(original) - kept :]}"
    for passage in (Passage("", "", seen, original), Passage("", "", seen)):
        at = 0
        for skipped, text, _ in passage.fragments:
            assert seen[at + skipped :].startswith(text)
            at += skipped + len(text)
        assert at == len(seen)
        marked = [fragment.text for fragment in passage.fragments if fragment.marked]
        assert marked == ["[cut]"] * bool(passage.original)


async def test_a_long_transcript_is_paged():
    store, steps = open_store(":memory:"), [*[call("clock")] * 60, "the end"]
    await Session(metered(steps), tools=[clock], store=store, id="s", limits=Limits()).ask("go")
    async with serving(store) as origin:
        first, second, third = [await get(origin, f"/session?id=s&page={n}") for n in (1, 2, 3)]
    assert ("the end" in first.text, "the end" in second.text, third.status) == (False, True, 404)


async def test_an_erased_session_keeps_its_figures(any_db):
    await eventful(any_db)
    async with serving(open_store(any_db)) as origin:
        before = await get(origin, "/session?id=eventful")
        await forget(any_db, "eventful", rewrite=False)
        pages = await crawl(origin, "/")
    after = pages["/session?id=eventful"]
    assert "has been erased" in after.text
    assert after.figures == before.figures | {"avoided": "0"}
    assert not any("shop" in page.text for page in pages.values())


async def test_a_run_that_nobody_holds_is_shown_as_interrupted(any_db):
    store, seen = open_store(any_db), []

    async def look() -> str:
        seen.append((await get(origin, "/session?id=s")).text)
        return ""

    async with serving(store) as origin:
        await Session(metered([call("look"), "done"]), tools=[look], store=store, id="s").ask("go")
        await append(store, "s", records.RunStarted("unfinished"))
        assert "tallyloop resume" in (await get(origin, "/session?id=s")).text
    assert "Running" in seen[0]
    assert "Started" in seen[0]


async def test_an_empty_store_shows_how_to_make_a_first_run_and_is_not_created(any_db):
    store = open_store(any_db)
    async with serving(store) as origin:
        for path in REPORTS:
            text = (await get(origin, path)).text
            assert 'tallyloop run "Say hello" --model local --db' in text
            assert "hunter2" not in text
    assert not await store.exists()


async def test_a_bad_request_names_the_cause(db):
    await generated(db, 1, count=20)
    async with serving(open_store(db)) as origin:
        for path, status, cause in [
            ("/?since=03/04/2026", 400, "is ambiguous"),
            ("/?range=2y", 400, "Choose from 1h, 24h, 7d, 15d, 30d, all"),
            ("/?range=7d&since=24h", 400, "either a range"),
            ("/?modle=a", 400, "no filter 'modle'"),
            ("/?model=a&model=b", 400, "given twice"),
            ("/?tz=Mars", 400, "not a time zone"),
            ("/?model=%00%ff", 400, "printable"),
            ("/sessions?page=-1", 400, "A page is a number"),
            ("/export.csv?range=all&by=teem", 400, "no label 'teem'"),
            ("/export.csv?session=absent", 404, "no session absent"),
            ("/session", 400, "A session id"),
            ("/session?id=absent", 404, "no session absent"),
            ("/image?id=s0&key=m0.0", 404, "no such page"),
            ("/static/../server.py", 404, "no such page"),
            ("/?range=all&model=absent", 200, "No calls match"),
            ("/?since=1970-01-01&until=2999-12-31&tz=Pacific/Apia", 200, "Tokens by year"),
            ("/?until=1970-01-01&tz=Asia/Tokyo", 200, "No calls match"),
            ("/?since=2999-01-01", 200, "No calls match"),
        ]:
            page = await get(origin, path)
            assert (page.status, cause in page.text) == (status, True), path
        assert (await get(origin, "/", method="POST")).status == 405


async def test_it_listens_on_loopback_and_answers_to_no_other_name(db):
    async with serving(open_store(db)) as origin:
        assert origin.startswith("http://127.0.0.1:")
        for host in ("localhost:9000", "LOCALHOST", "[::1]:80"):
            assert (await get(origin, headers={"Host": host})).status == 200
        for host in ("shop.example", "127.0.0.1.shop.example", "localhost:1@shop.example", ""):
            for path in ("/", "/export.csv", "/pulse"):
                assert (await get(origin, path, headers={"Host": host})).status == 421


async def test_another_address_requires_a_token(db):
    # Both are refused before anything listens.
    for token, cause in ((None, "needs a token"), ("short", "too short")):
        with pytest.raises(ConfigError, match=cause):
            await serving(open_store(db), host="0.0.0.0", token=token).__aenter__()

    async with serving(open_store(db), token=TOKEN) as origin:
        for path in (*REPORTS, "/export.csv", "/pulse", "/session?id=s"):
            for headers in ({}, {"Authorization": "Bearer é"}):
                assert (await get(origin, path, headers=headers)).status == 401
        named = {"Host": "ops.example", "Authorization": f"Bearer {TOKEN}"}
        assert (await get(origin, headers=named)).status == 200
        form = {"method": "POST", "allow_redirects": False}
        assert "not the token" in (await get(origin, data={"token": "no"}, **form)).text
        let_in = await get(origin, "/tools?range=7d", data={"token": TOKEN}, **form)
        assert let_in.headers["Location"] == "/tools?range=7d"
        cookie, _, flags = let_in.headers["Set-Cookie"].partition(";")
        assert "HttpOnly" in flags
        assert (await get(origin, headers={"Cookie": cookie})).status == 200


def test_the_command_serves_until_interrupted(db):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "ui", "--port", "0", "--db", db], **pipes) as process:
        try:
            with urlopen(process.stdout.readline().strip()) as response:
                assert b"No calls yet" in response.read()
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130


def test_the_command_says_why_it_cannot_start(db):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in tallyloop("ui", "--port", taken.getsockname()[1], code=2).stderr
    Path(db).write_text("not a database, though long enough to be taken for one" * 9)
    assert "not a tallyloop store" in tallyloop("ui", "--port", 0, "--db", db, code=1).stderr
    without = "import sys; sys.modules['jinja2'] = None; import tallyloop.__main__"
    done = subprocess.run([sys.executable, "-c", without, "ui"], capture_output=True, text=True)
    assert (done.returncode, "pip install '.[ui]'" in done.stderr) == (2, True)
