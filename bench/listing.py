"""The scenario for listing: what a page of one tenant's sessions costs as the store grows.

A million real turns would take an hour. So one session is run, and SQL copies its rows in the
tables that a listing reads. Journals are not copied, and a listing that read one would fail.
"""

import asyncio
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing

from on_postgres import serving
from report import Table, Target, middle, spread

from tallyloop import Session, open_store
from tallyloop.store.accounting.ledger import ALL_COLUMNS
from tallyloop.testing import ScriptedModel

PAGE = 20
SESSIONS_OF_A_SMALL_TENANT = 100
# Half of the sessions are the large tenant's. Each small tenant's are spread over the whole store.
PAGES = {
    "A small tenant's first page": ("small-0", False),
    "A large tenant's first page": ("large", False),
    "A large tenant's page halfway back": ("large", True),
}


def listing(rig):
    """The verdict goes by the worst of the three pages. Times are by the clock on the wall."""
    few, many = rig.sized(10_000, least=400), rig.sized(1_000_000, least=800)
    rows = []
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, serving() as server:
        engines = {
            "SQLite": {count: f"{folder}/{count}.db" for count in (few, many)},
            "PostgreSQL": {count: server.new_store() for count in (few, many)},
        }
        with ThreadPoolExecutor() as pool:
            stores = [each for by_count in engines.values() for each in by_count.items()]
            for filling in [pool.submit(fill, store, count) for count, store in stores]:
                filling.result()
        for engine, by_count in engines.items():
            ratios = []
            for name, (tenant, halfway) in PAGES.items():
                results = asyncio.run(measure(by_count, tenant, halfway, rig.repeats or 7))
                rows.append([engine, name, *(spread(r, "wall", 1000) for r in results.values())])
                ratios.append(middle(results[many], "wall") / middle(results[few], "wall"))
            line = f"A page of sessions by label, among {many:,} ÷ among {few:,}, on {engine}"
            yield Target(line, max(ratios), "at most", 2)
    columns = ["Store", "Page", f"Among {few:,}", f"Among {many:,}"]
    yield Table(f"A page of {PAGE} sessions by label: wall, ms", columns, rows)


async def measure(stores, tenant, halfway, repeats, pages=20):
    """The stores take turns, so that a change in the machine's speed affects both."""
    results = {count: [] for count in stores}
    async with AsyncExitStack() as stack:
        opened = {n: await stack.enter_async_context(open_store(s)) for n, s in stores.items()}
        for _ in range(repeats):
            for count, store in opened.items():
                after = f"s{count // 2}" if halfway else None
                began = time.perf_counter()
                for _ in range(pages):
                    page = await store.sessions(labels={"tenant": tenant}, limit=PAGE, after=after)
                results[count].append({"wall": (time.perf_counter() - began) / pages})
                assert [(i.labels["tenant"], i.totals.calls) for i in page] == [(tenant, 1)] * PAGE
    return results


def fill(store, count):
    Session(ScriptedModel(["ok"]), store=store, id="s1", labels={"tenant": "large"}).ask_sync("hi")
    small_tenants = count // 2 // SESSIONS_OF_A_SMALL_TENANT
    own_columns = {"id": "'call-' || s.key", "session": "s.id", "root_session": "s.id"}
    ledger_values = ", ".join(own_columns.get(name, f"l.{name}") for name in ALL_COLUMNS)
    statements = [
        "INSERT INTO sessions (id, root, search_id, created_at, updated_at, active_at, phase, "
        "resting_phase, seq, head, title, title_position) "
        "WITH RECURSIVE numbers (n) AS "
        f"(SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count}) "
        "SELECT 's' || n, 's' || n, 's' || n, created_at + n, updated_at + n, active_at + n, "
        "phase, resting_phase, seq, head, title, title_position FROM numbers CROSS JOIN sessions",
        "INSERT INTO session_labels SELECT key, 'tenant', CASE WHEN key % 2 = 1 THEN 'large' "
        f"ELSE 'small-' || (key / 2 % {small_tenants}) END, active_at FROM sessions WHERE key > 1",
        f"INSERT INTO ledger ({', '.join(ALL_COLUMNS)}) "
        f"SELECT {ledger_values} FROM ledger l CROSS JOIN sessions s WHERE s.key > 1",
    ]
    if store.startswith("postgresql:"):
        from postgres import sql

        # Autovacuum would have analysed tables that grew over time.
        sql(store, *statements, "ANALYZE sessions, session_labels, ledger")
        return
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("PRAGMA cache_size = -200000")
        for statement in statements:
            with db:
                db.execute(statement)
