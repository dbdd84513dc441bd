"""Where sessions are kept: their journals, the ledger of model calls, and leases.

A `Store` is a SQLite file or a PostgreSQL schema. Anyone can read it at any time. To write a
session, a process takes that session's `Lease`, which `Session` does for you.

Start reading at `store.py` and `lease.py`. `accounting/` has the ledger and the spending caps,
`indexing/` finds sessions, `inbox/` has submitted inputs, and `files/` has images and documents.
`caches/` makes long sessions quick to open. `auditing/` and `maintenance/` work on whole stores.
All of that is written once, over the engines in `sqlite/` and `postgres/`.

Example:
    store = open_store("agents.db")
    for info in await store.sessions():
        print(info.id, info.title, info.totals.cost_usd)
"""

from tallyloop.core.errors import StoreDamaged
from tallyloop.store.endings import SessionEnding
from tallyloop.store.errors import QueryError
from tallyloop.store.lease import Lease
from tallyloop.store.messages import StoredMessage
from tallyloop.store.sessions import SessionInfo
from tallyloop.store.sql import Database, Rows
from tallyloop.store.store import MEMORY, Location, Store, open_store

__all__ = [
    "MEMORY",
    "Database",
    "Lease",
    "Location",
    "QueryError",
    "Rows",
    "SessionEnding",
    "SessionInfo",
    "Store",
    "StoreDamaged",
    "StoredMessage",
    "open_store",
]
