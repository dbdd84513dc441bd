"""Every command and snippet that a page prints is run exactly as printed, through a shell."""

import asyncio
import os
import shlex
import subprocess
import uuid

import pytest
from cli_rig import AGENT
from decision_rig import Shell, Shop, printed, run_in_process, session_page
from postgres import PASSWORD
from report_rig import get
from support import ROOT

from tallyloop import Runner, Session, open_store, tool
from tallyloop.testing import Reply, ScriptedModel, call
from tallyloop.web import serving
from tallyloop.web.commands import quote

ID = """-it's  "a" $HOME `id` \\ é!"""
CALLS = [call("pay", cents=1), call("pay", cents=2), call("locate")]
slow = pytest.mark.full


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)


@pytest.fixture
def odd_db(tmp_path):
    return tmp_path / """-my  "store's" 😀 $x\u202e\t\\.db"""


async def run_each_kind(origin, run, db, *codes):
    """Approves the first call, denies the second and supplies the third."""
    page = await session_page(origin, ID)
    assert PASSWORD not in page.body.decode()
    commands = printed(page)
    verbs = [text.split()[1] for text in commands]
    assert verbs == ["approve", "deny", "approve", "deny", "supply", "deny"]
    outputs = [
        await run(commands[place], stdin="Oslo", code=code)
        for place, code in zip((0, 3, 4), codes or (0, 0, 0), strict=True)
    ]
    decisions = await open_store(db).decisions(ID)
    assert [each.verdict for each in decisions] == ["approved", "denied", "ok"]
    assert decisions[2].result.text == "Oslo"
    return outputs[-1]


def test_every_template_that_prints_a_command_is_covered_here():
    templates = (ROOT / "src" / "tallyloop" / "web" / "templates").iterdir()
    counts = {path.name: path.read_text("utf-8").count('class="command"') for path in templates}
    assert {name: count for name, count in counts.items() if count} == {
        "waiting_calls.html": 4,
        "welcome.html": 2,
    }


@pytest.mark.parametrize("word", ["a b", "'\"$`\\", "a\r\nb\n", "\x1b%s\u200d\xa0", "caf\udce9"])
def test_a_shell_reads_a_quoted_word_back(word):
    assert quote(word).replace("\n", "").isprintable()
    done = subprocess.run(["sh", "-c", f"printf %s {quote(word)}"], capture_output=True)
    assert done.stdout == os.fsencode(word)


@slow
async def test_the_commands_for_a_session_of_the_library(odd_db, shell):
    shop = Shop(*CALLS, delegates=True)
    session = await shop.pause(odd_db, ID)
    async with serving(open_store(odd_db)) as origin:
        child_page = await session_page(origin, (await session.pending())[0].session)
        assert printed(child_page) == printed(await session_page(origin, ID))
        await run_each_kind(origin, shell.run, odd_db)
        page = await session_page(origin, ID)
    assert ("was interrupted" in page.text, "calls resume() on it" in page.text) == (False, True)
    assert printed(page) == []
    await session.resume()
    assert shop.ran == [(1, "")]


async def pause_with_the_command(tmp_path, db, base_url):
    (tmp_path / "agent.py").write_text(AGENT, "utf-8")
    flags = ["--agent", tmp_path / "agent.py", "--model", "chat:m", "--base-url", base_url]
    flags += [f"--session={ID}", "--db", db, "--no-stdin"]
    await run_in_process(f"tallyloop run go {shlex.join(map(str, flags))}", code=3)


@slow
async def test_the_commands_for_a_session_of_the_command(odd_db, serve, tmp_path):
    calls = [call("pay", n=1), call("pay", n=2), call("locate")]
    provider = serve([Reply(calls=calls), call("pay", n=3), "All done."])
    await pause_with_the_command(tmp_path, odd_db, provider.base_url)
    async with serving(open_store(odd_db)) as origin:
        # Each goes on, to the next pause.
        await run_each_kind(origin, run_in_process, odd_db, 3, 3, 3)
        await Shop().make(id=ID, store=odd_db).approve()
        page = await session_page(origin, ID)
    assert "Decided, and not yet resumed" in page.text
    (resume,) = printed(page)
    assert "All done." in await run_in_process(resume)
    assert (tmp_path / "paid").read_text().split() == ["1", "3"]


@slow
async def test_a_session_whose_address_was_withheld_gets_commands_that_do_without(
    db, serve, tmp_path
):
    base_url = serve([call("pay")]).base_url + "?key=hush"
    await pause_with_the_command(tmp_path, db, base_url)
    async with serving(open_store(db)) as origin:
        await run_in_process(printed(await session_page(origin, ID))[0])
        page = await session_page(origin, ID)
    assert (printed(page), "its --base-url again" in page.text) == ([], True)


async def decide_for(scheduler, shop, db, run):
    sent = await scheduler.wait(await scheduler.submit("Go.", session=ID))
    async with serving(open_store(db)) as origin:
        assert "goes on by itself" in await run_each_kind(origin, run, db)
    assert (await scheduler.wait(sent)).status == "finished"
    assert shop.ran == [(1, "")]


async def test_the_commands_for_a_runner_on_postgresql_show_no_password(pg_url, shell, monkeypatch):
    monkeypatch.setattr("tallyloop.runner.runner.SWEEP_SECONDS", 0.1)
    shell.environment = {"PGPASSWORD": PASSWORD}
    shop = Shop(*CALLS)
    async with Runner(shop.make, store=pg_url) as runner:
        await decide_for(runner, shop, pg_url, shell.run)


async def test_a_url_without_its_password_takes_that_of_the_variable(pg_url, monkeypatch):
    await Shop(*CALLS).pause(pg_url)
    monkeypatch.setenv("TALLYLOOP_DB", pg_url)
    name = open_store(pg_url).name
    assert len(await open_store(name).pending("s")) == 3
    other = open_store(name.replace("tallyloop@", "other@"))
    assert "password" not in other._engine._address.libpq


async def test_the_commands_for_a_temporal_worker(temporal, odd_db, monkeypatch):
    from tallyloop.temporal import Queue, connect

    monkeypatch.setattr("tallyloop.temporal.plugin.SWEEP_SECONDS", 0.1)
    shop = Shop(*CALLS)
    queue = Queue(await connect(temporal.address), uuid.uuid4().hex, store=odd_db)
    async with queue.worker(shop.make):
        await decide_for(queue, shop, odd_db, run_in_process)


async def test_an_unknown_outcome_gets_a_supply_command(db):
    @tool(timeout=0.01)
    async def send() -> str:
        await asyncio.Event().wait()

    model = ScriptedModel([call("send")])
    session = Session(model, tools=[send], on_unknown="pause", store=db, id="s")
    assert (await session.ask("Go.")).pending[0].wait == "outcome"
    async with serving(open_store(db)) as origin:
        (supply,) = printed(await session_page(origin))
    await run_in_process(supply, stdin="It was sent.")
    assert (await session.decisions())[0].result.text == "It was sent."


async def test_no_command_is_printed_for_a_store_in_memory():
    store = open_store(":memory:")
    async with serving(store) as origin:
        assert printed(await get(origin)) == []
        await Shop(*CALLS).pause(store)
        page = await session_page(origin)
    assert (printed(page), "3 calls wait" in page.text) == ([], True)


async def empty_page(db):
    async with serving(open_store(db)) as origin:
        return await get(origin)


@slow
async def test_the_empty_page_says_what_each_command_needs_and_so_does_the_command(odd_db, shell):
    page = await empty_page(odd_db)
    (shell.folder / "sitecustomize.py").write_text("import sys; sys.modules['xllamacpp'] = None")
    paths = [str(shell.folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    shell.environment = {"PYTHONPATH": os.pathsep.join(paths)}
    for text, need in zip(printed(page), ("pip install '.[local]'", "OPENAI_API_KEY"), strict=True):
        assert page.text.index(need) < page.text.index(text)
        assert need in await shell.run(text, code=1)


@slow
async def test_the_empty_pages_snippet_makes_a_first_run_in_its_store(odd_db, shell, openai):
    openai(["Hello!"])
    _, snippet = printed(await empty_page(odd_db))
    assert "Hello!" in await shell.run(snippet)
    assert len(await open_store(odd_db).calls()) == 1


async def test_the_empty_pages_command_makes_a_first_run_in_its_store(odd_db, shell, weights):
    run, _ = printed(await empty_page(odd_db))
    await shell.run(run)
    assert len(await open_store(odd_db).calls()) == 1
