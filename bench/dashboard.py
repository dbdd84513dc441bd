"""The dashboard with a million calls: its pages' time and memory, and a writer beside them."""

import asyncio
import re
import sqlite3
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import psutil
from contenders import OURS
from report import Table, Target, figure, spread

from tallyloop import Session, open_store
from tallyloop.testing import Reply, ScriptedModel, call

PLAIN_SCAN = (
    "SELECT count(*), sum(input_tokens), sum(output_tokens), sum(cache_read_tokens), "
    "sum(cache_write_tokens), sum(reasoning_tokens), sum(cost) FROM ledger"
)
SPAN_MS = 29 * 86_400_000  # so that every call is in the default range
NUMBERS = "WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < :count)"
# Twenty calls a session and five a run, four models and fifty customers. One call in 97 failed.
CALLS = f"""{NUMBERS} INSERT INTO ledger (
    id, session, root_session, run, provider, model, purpose, attempt, fallback, context_window,
    started_at, labels, status, source, input_tokens, output_tokens, cache_read_tokens,
    cache_write_tokens, reasoning_tokens, cost, duration_ms, first_token_ms, response_id, raw_usage,
    prior_input, tool_calls, run_status
) SELECT
    printf('%019d%02d', i / 20, i % 20),
    printf('%021d', i / 20), printf('%021d', i / 20), printf('%021d', i / 5),
    'openai', 'model-' || (i / 20 % 4), 'turn', 1, 0, 200000, :since + i * {SPAN_MS} / :count,
    json_object('customer', 'c' || (i / 20 % 50)), iif(i % 97, 'ok', 'failed'),
    iif(i % 97, 'provider', 'estimate'), 1000 + i % 20 * 900, 200, i % 20 * 800, 0, 10,
    12345678 + i % 1000, 1200, 300, printf('resp_%024d', i),
    json_object('input_tokens', 1000 + i % 20 * 900, 'output_tokens', 200),
    i % 20 * 900, i % 5 < 4, iif(i % 5, NULL, 'end_turn')
FROM n"""
SESSIONS = """INSERT INTO sessions (
    id, root, search_id, created_at, updated_at, active_at, phase, resting_phase, title,
    title_position, seq
) SELECT
    session, session, session, min(started_at), max(started_at), max(started_at), 'finished',
    'finished', 'Where is order ' || (0 + session) || '?', 0, :entries
FROM ledger GROUP BY 1"""
LABELS = (
    "INSERT INTO session_labels SELECT key, 'customer', 'c' || (id % 50), active_at FROM sessions"
)
TEXTS = """INSERT INTO session_texts SELECT key, position, text || ' order ' || (0 + id) || '.'
    FROM sessions CROSS JOIN pattern.session_texts"""
# The ids of the pattern's calls start with "@", which stands for the number of the session.
JOURNALS = """INSERT INTO journal SELECT s.key, j.seq, j.id, s.updated_at,
    CAST(replace(CAST(j.record AS TEXT), '@', substr(s.id, 3)) AS BLOB)
    FROM sessions s CROSS JOIN pattern.journal j"""
WORDS = "The parcel left the depot on Monday, and the courier has not scanned it since. "


def session_in(path):
    return Session(ScriptedModel(lambda _: Reply("done", usage=None)), store=path)


def track(parcel: int) -> str:
    """Say where a parcel is."""
    return WORDS * 5


def stock(item: int) -> str:
    """Say how many of an item are left."""
    return "12"


async def write_pattern(path):
    """Writes the conversation that every session has, and returns its number of entries."""
    turn = [*[call("track", parcel=1), call("stock", item=2)] * 2, WORDS * 3]
    session = Session(ScriptedModel(turn * 4), tools=[track, stock], store=path)
    for _ in range(4):
        await session.ask(WORDS)
    calls = await open_store(path).calls()
    with closing(sqlite3.connect(path)) as db, db:
        for number, row in enumerate(calls):
            rename = "UPDATE journal SET record = replace(CAST(record AS TEXT), ?, ?)"
            db.execute(rename, (row.id, f"@{number:02}"))
        return db.execute("SELECT count(*) FROM journal").fetchone()[0]


def fill(path, count):
    """Fills the ledger, the index and the journals, which are copies of one real session's."""

    async def create():
        async with session_in(path):
            pass

    asyncio.run(create())
    entries = asyncio.run(write_pattern(pattern := f"{path}.pattern"))
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("ATTACH ? AS pattern", (pattern,))
        values = {"count": count, "since": round(time.time() * 1000) - SPAN_MS, "entries": entries}
        for statement in (CALLS, SESSIONS, LABELS, TEXTS, JOURNALS):
            with db:
                db.execute(statement, values)


def scan(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(PLAIN_SCAN).fetchone()


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def peak_bytes(pid):
    if sys.platform == "linux":
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024
    return psutil.Process(pid).memory_info().rss  # what it has kept, which is the nearest there is


def clocked(work, *arguments):
    began = time.perf_counter()
    return work(*arguments), time.perf_counter() - began


@contextmanager
def ui(path):
    command = [sys.executable, "-m", "tallyloop", "ui", "--port", "0", "--db", path]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        try:
            yield server.stdout.readline().strip(), server.pid
        finally:
            server.kill()


async def writes_during(path, work):
    """The seconds of each whole run that a writer makes while `work` runs, and those of `work`."""
    runs = []
    async with session_in(path) as session:
        await session.ask("warm up")
        task = asyncio.create_task(asyncio.to_thread(clocked, *work))
        while not task.done():
            began = time.perf_counter()
            await session.ask("go")
            runs.append(time.perf_counter() - began)
    return runs, task.result()[1]


# Each page, and something that it must show. Only the oldest session has the first search's words.
PAGES = {
    "A search that finds one session": ("sessions?q=order+0.", "Where is order 0?"),
    "A search that finds all, by cost": ("sessions?q=parcel&order=cost", "Where is order"),
    "Tools": ("tools", "track"),
}


def other_pages(path, repeats):
    """Each page's times beside a plain scan's, and the peak memory of a server of its own."""
    results = {}
    for name, (address, expected) in PAGES.items():
        with ui(path) as (url, pid):
            runs = []
            for _ in range(repeats):
                (_, plain), (page, whole) = clocked(scan, path), clocked(fetch, url + address)
                assert expected in page, name
                runs.append({"scan": plain, "page": whole})
            results[name] = runs, peak_bytes(pid)
    return results


def other_figures(by_count):
    rows = [
        [name, f"{count:,}", *(spread(runs, key, 1000) for key in runs[0]), figure(peak / 1e6)]
        for count, results in by_count.items()
        for name, (runs, peak) in results.items()
    ]
    columns = ["Page", "Calls", "Plain scan, ms", "Page, ms", "Peak memory, MB"]
    yield Table("The dashboard's search and tools", columns, rows)
    (_, smaller), (count, larger) = by_count.items()
    for name, (runs, peak) in larger.items():
        ratio = median(run["page"] / run["scan"] for run in runs)
        yield Target(f"{name}, with {count:,} calls ÷ a plain scan", ratio, "at most", 3)
        growth = peak / smaller[name][1]
        yield Target("Its peak memory ÷ that for a tenth of the calls", growth, "at most", 1.1)


def overview(rig):
    rows, peaks, others = [], [], {}
    for count in (rig.sized(100_000), rig.sized(1_000_000)):
        with rig.trial(OURS) as trial:
            fill(path := Path(trial.folder) / "store.db", count)
            others[count] = other_pages(path, rig.repeats or 7)
            with ui(path) as (url, pid):
                runs = []
                for _ in range(rig.repeats or 7):  # the dashboard keeps no figure between requests
                    (sums, plain), (page, whole) = clocked(scan, path), clocked(fetch, url)
                    shown = int(re.search(r'value="(\d+)" data-figure="input"', page)[1])
                    assert (sums[0], sums[1]) == (count, shown), "the page covers every call"
                    runs.append({"scan": plain, "page": whole})
                peaks.append(peak_bytes(pid))
                alone, _ = asyncio.run(writes_during(path, (time.sleep, whole)))
                beside, rendering = asyncio.run(writes_during(path, (fetch, url)))
        times = (spread(runs, key, 1000) for key in ("scan", "page"))
        writer = (f"{figure(median(w) * 1000)} ({figure(max(w) * 1000)})" for w in (alone, beside))
        rows.append([f"{count:,}", *times, figure(peaks[-1] / 1e6), *writer])
    columns = ["Calls", "Plain scan, ms", "Overview, ms", "Peak memory, MB"]
    writers = ["A writer's run alone, ms (slowest)", "Beside the overview"]
    yield Table("The dashboard's overview", [*columns, *writers], rows)
    ratio = median(run["page"] / run["scan"] for run in runs)
    yield Target(f"Overview of {count:,} calls ÷ a plain scan", ratio, "at most", 3)
    yield Target(
        "Its peak memory ÷ that for a tenth of the calls", peaks[1] / peaks[0], "at most", 1.1
    )
    # A writer that had to wait for the page would come to 1.
    yield Target(
        "A writer's slowest run beside it ÷ its time", max(beside) / rendering, "under", 0.25
    )
    yield from other_figures(others)
