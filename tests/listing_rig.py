"""Stores with sessions of every status, at chosen times, for the tests of listing and expiry."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from store_rig import execute
from support import hang, until

from tallyloop import ModelError, Session, open_store, subagent, tool
from tallyloop.store import Lease
from tallyloop.testing import ScriptedModel, call

START = datetime(2020, 1, 1, tzinfo=UTC)


@tool(approval=True)
def pay(memo: str = "") -> str:
    """Pay."""
    return "paid"


def session_of(location, name, *script, labels=None):
    clerk = subagent(ScriptedModel(["filed"]), name="clerk", description="Files.")
    model = ScriptedModel(list(script) or ["unused"])
    tools = [pay, hang, clerk]
    return Session(model, tools=tools, store=location, id=name, labels=labels, cancel_grace=0.01)


async def say(location, name, prompt="hello", reply="hi", **labels):
    await session_of(location, name, reply, labels=labels).ask(prompt)


async def delegate(location, name, task="file it", **labels):
    """Run a session that starts a sub-agent, and return that one's id."""
    await session_of(location, name, call("clerk", task=task), "done", labels=labels).ask("go")
    return next(info.id for info in await open_store(location).sessions() if info.parent == name)


async def fail(session, prompt="go"):
    with suppress(ModelError):
        await session.ask(prompt)


async def crash(session, monkeypatch, prompt="go", saves=1, resume=False):
    """Leave a run as a process does that dies after this many saves."""
    save, count = Lease.save, 0

    async def dying(self, state, entries):
        nonlocal count
        count += 1
        if count > saves:
            raise OSError("died")
        await save(self, state, entries)

    with monkeypatch.context() as patch, suppress(Exception):
        patch.setattr(Lease, "save", dying)
        await (session.resume() if resume else session.ask(prompt))


async def start_hanging(location, name, **labels):
    """Return the task of a run that is under way, and stays so."""
    session = session_of(location, name, call("hang"), labels=labels)
    task = asyncio.create_task(session.ask("wait"))
    await until(lambda: len(session.history) > 1)
    while (await open_store(location).state(name)).phase != "tools":
        await asyncio.sleep(0.002)
    return task


async def stop(task):
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def day(number):
    return START + timedelta(days=number)


def date_back(location, days):
    """Set the last activity of each named session to its day."""
    statements = []
    for name, number in days.items():
        at, key = (
            int(day(number).timestamp() * 1000),
            f"SELECT key FROM sessions WHERE id = '{name}'",
        )
        statements += [
            f"UPDATE sessions SET updated_at = {at} WHERE id = '{name}'",
            f"UPDATE sessions SET active_at = {at} WHERE id = '{name}' AND active_at > 0",
            f"UPDATE session_labels SET active_at = {at} WHERE session = ({key}) AND active_at > 0",
        ]
    execute(location, *statements)


def unindex(location, condition="TRUE"):
    """Leave sessions as a migration does that has not reached them."""
    keys = f"SELECT key FROM sessions WHERE {condition}"
    execute(
        location,
        f"DELETE FROM session_labels WHERE session IN ({keys})",
        f"DELETE FROM session_texts WHERE session IN ({keys})",
        f"DELETE FROM callless_runs WHERE session IN ({keys})",
        "UPDATE sessions SET active_at = NULL, resting_phase = NULL, search_id = NULL, "
        "title = NULL, title_position = NULL, pending = NULL, end_kind = NULL, "
        f"end_detail = NULL, caps = NULL WHERE {condition}",
    )


async def ids(location, **filters):
    return [info.id for info in await open_store(location).sessions(**filters)]
