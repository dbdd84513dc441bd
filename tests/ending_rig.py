"""A store with a session for every way in which a run can end, or fail to."""

import sqlite3
from contextlib import closing, suppress

from listing_rig import crash, pay, session_of, start_hanging, stop
from report_rig import PRICE, clock

from tallyloop import Blocked, Hooks, Limits, Session, SpendingCap, Stop, TallyloopError, subagent
from tallyloop.store.schema import MIGRATIONS, PostgresOnly
from tallyloop.testing import Reply, ScriptedModel, call

NO_MONEY = Limits(caps=[SpendingCap("customer", usd=0)])

# By the session's id: its status, the kind of its ending, and some words of the reason.
ENDINGS = {
    "answered": ("finished", "finished", ""),
    "overflowed": ("failed", "failed", "window"),
    "capped": ("finished", "limit", "the spending cap for customer 'acme'"),
    "over-budget": ("finished", "limit", "max_tokens"),
    "out-of-rounds": ("finished", "limit", "max_rounds"),
    "refused": ("finished", "refusal", "declined"),
    "cut-off": ("finished", "max_tokens", "output cap"),
    "stopped": ("finished", "other", "provider"),
    "blocked": ("failed", "blocked", "not allowed"),
    "paused": ("paused", "paused", "pay"),
    "paused-below": ("paused", "paused", "pay"),
    "approved": ("interrupted", "decided", "not been resumed"),
    "denied": ("interrupted", "decided", "not been resumed"),
    "approved-below": ("interrupted", "decided", "not been resumed"),
    "half-approved": ("interrupted", "partly_decided", "a decision on pay"),
    "died-after-approval": ("interrupted", "interrupted", "no process"),
    "cancelled": ("cancelled", "cancelled", "cancelled"),
    "rewound": ("ready", "ready", ""),
    "forked": ("ready", "ready", ""),
    "died-before-a-call": ("interrupted", "interrupted", "no process"),
    "died-in-a-call": ("interrupted", "interrupted", "no process"),
    "died-in-a-tool": ("interrupted", "interrupted", "no process"),
}


class Blocking(Hooks):
    def __init__(self, reason):
        self.reason = reason

    def on_answer(self, answer, context):
        raise Blocked(self.reason)


async def run(db, id, *script, prompt="Hello", window=100_000, customer="acme", **settings):
    """Runs a session until it ends in whichever way, and returns it."""
    model = ScriptedModel(list(script) or ["Hi"], price=PRICE, context_window=window)
    settings = {"tools": [clock, pay], "labels": {"customer": customer}} | settings
    session = Session(model, store=db, id=id, **settings)
    with suppress(TallyloopError):
        await session.ask(prompt)
    return session


async def overflow(db, id="overflowed", **settings):
    return await run(db, id, prompt="Far too many words. " * 2000, window=2000, **settings)


async def every_ending(db, monkeypatch):
    answered = await run(db, "answered")
    await answered.fork(id="forked")
    await overflow(db)
    await run(db, "capped", limits=NO_MONEY)
    await run(db, "over-budget", limits=Limits(max_tokens=5))
    await run(db, "out-of-rounds", call("clock"), "So far", limits=Limits(max_rounds=1))
    await run(db, "refused", Reply("No.", stop=Stop.REFUSAL))
    await run(db, "cut-off", *[Reply("And so", stop=Stop.MAX_TOKENS)] * 9)
    await run(db, "stopped", Reply("And so", stop=Stop.OTHER))
    await run(db, "blocked", hooks=[Blocking("That is not allowed.")])
    await run(db, "paused", call("pay"))
    clerk = subagent(ScriptedModel([call("pay")]), name="clerk", description="Pays.", tools=[pay])
    await run(db, "paused-below", call("clerk", task="Pay it."), tools=[clerk])
    await decided_endings(db, monkeypatch)
    await (await run(db, "cancelled", call("pay"))).abandon()
    await (await run(db, "rewound", Reply("No.", stop=Stop.REFUSAL))).rewind(1)
    await crash(session_of(db, "died-before-a-call"), monkeypatch, saves=1)
    await crash(session_of(db, "died-in-a-call"), monkeypatch, saves=2)
    await stop(await start_hanging(db, "died-in-a-tool"))


async def decided_endings(db, monkeypatch):
    clerk = subagent(ScriptedModel([call("pay")]), name="clerk", description="Pays.", tools=[pay])
    for id, reply in {
        "approved": call("pay"),
        "denied": call("pay"),
        "approved-below": call("clerk", task="Pay it."),
        "half-approved": Reply(calls=[call("pay"), call("pay")]),
        "died-after-approval": call("pay"),
    }.items():
        session = await run(db, id, reply, "Paid.", tools=[pay, clerk])
        decide = session.deny if id == "denied" else session.approve
        first, *_ = await session.pending()
        await decide(first.id)
        async with session:
            pass  # Opening it records a recovery, which is no sign that anything has run.
    await crash(session, monkeypatch, saves=2, resume=True)


def as_format_1(path):
    """Returns a copy of a SQLite store that has only the tables and columns of format 1."""
    older = path.with_name("format-1.db")
    with closing(sqlite3.connect(older)) as db, db:
        for statement in MIGRATIONS[0]:
            if not isinstance(statement, PostgresOnly):
                db.execute(statement)
        db.execute("PRAGMA user_version = 1")
        db.execute("ATTACH ? AS newer", (str(path),))
        for table in ("sessions", "journal", "ledger", "spending", "submissions"):
            names = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"INSERT INTO main.{table} SELECT {names} FROM newer.{table}")
    return older
