"""Writes the dump and the stored names of the current format.

Run `PYTHONPATH=tests python tests/formats/write.py` when a format is new. Once that format is
released, neither file ever changes.
"""

import asyncio
import logging
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from pydantic import BaseModel
from stored_names import stored_names

import tallyloop as t
from tallyloop.runner import Driver, Inbox, Route
from tallyloop.store import schema
from tallyloop.store.caches import restoring
from tallyloop.testing import Reply, ScriptedModel, call

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(40))
WORDS = "Many words of no weight. " * 30


class Answer(BaseModel):
    number: int


def read(size: int = 1) -> str:
    return WORDS * size


@t.tool(approval=True)
def pay() -> str:
    return "paid"


def model(*script, **options):
    priced = [Reply(s, usage=t.Usage(20, 6, 4, 2, 1)) if isinstance(s, str) else s for s in script]
    return ScriptedModel(priced, price=t.Price("2.50", "10"), **options)


def session(store, name, /, *script, **options):
    options = {"tools": [read, pay], "retry_policy": t.RetryPolicy(1), "store": store} | options
    return t.Session(model(*script), id=name, labels={"team": "a"}, **options)


async def edited(store):
    script = [t.ModelError("no", t.ErrorKind.AUTH, turned_away=True), "one"]
    script.append(Reply("two", billed_usd="0.0125"))
    async with session(store, "edited", *script, system="Be brief.") as s:
        await s.remember({"model": "local"})
        s.agent.set_before_generation_notice(lambda *_: asyncio.sleep(0, "notice"))
        with suppress(t.ModelError):
            await s.ask(t.UserMessage((t.Text("look"), t.Image(PNG))))
        await s.resume()
        await s.agent.append_system("observed")
        await s.ask("again")
        await s.rewind()
        s.agent.replace_context([t.UserMessage("summary \ud800\0")])
    await s.fork("fork")


async def guarded(store):
    stale = t.ModelError("signature", t.ErrorKind.BAD_REQUEST, stale=True)
    overflow = t.ModelError("too long", t.ErrorKind.OVERFLOW, limit=6000, turned_away=True)
    script = [call("read", size=3), Reply(WORDS), "two", "A summary.", stale, "three"]
    script += [t.ModelError("down"), overflow, "A summary.", "four"]
    policy, small = t.ContextPolicy(tool_result_max_tokens=200), model(context_window=50)
    async with session(store, "guarded", *script, context_policy=policy, fallback=small) as s:
        await s.ask("one")
        await s.ask("two")
        await s.compact()
        for prompt in ("three", "skip", "overflow"):
            with suppress(t.ModelError):
                await s.ask(prompt)
    with suppress(t.ContextOverflow):
        await t.Session(small, store=store, id="refused").ask(WORDS)


async def decided(store):
    helper = t.subagent(model(call("pay"), "paid"), name="help", description="Pays.", tools=[pay])
    script = [call("help", task="pay"), "a number", '{"number": 7}']
    await session(store, "decided", limits=t.Limits(max_tokens=1)).ask("go", output=Answer)
    s = session(store, "decided", *script, tools=[helper], limits=t.Limits(max_tokens=10**6))
    await s.resume(output=Answer)
    await s.approve()
    await s.resume(output=Answer)

    await session(store, "unaffordable", limits=t.Limits(max_tokens=1)).ask("go")
    await session(store, "erased", "said").ask("say")
    await t.forget(store, "erased")


async def steered(store):
    class Checks(t.Hooks):
        def before_tool(self, call, context):
            return {"size": 0} if call.name == "read" else None

        def on_answer(self, answer, context):
            if answer == "vague":
                raise t.Retry("Be exact.")
            if answer == "rude":
                raise t.Blocked("Not polite.")
            return "polished" if answer == "rough" else None

    @t.tool(approval=True, sequential=True)
    def refund(cents: int) -> str:
        return "refunded"

    @t.tool(final=True)
    def close() -> str:
        return "closed"

    billing = t.AgentConfig(name="billing", tools=[read, refund, close], hooks=Checks())
    script = [call("transfer_to_billing"), Reply(calls=[call("refund", cents=9), call("read")])]
    script += [call("refund", cents=8), "vague", "rough", call("close"), "rude"]
    s = session(store, "steered", *script, name="support", tools=[t.handoff(billing)])
    await s.add(t.UserMessage("from elsewhere"))
    await s.ask("refund")
    await s.approve(arguments={"cents": 4}, by="ann")
    await s.resume()
    await s.deny(by="bo")
    await s.resume()
    await s.ask("close it")
    await s.fork("steered fork")
    forgetful = session(store, "steered fork", "fine", name="billing")
    forgetful.agent.configure(history_filter=lambda messages, context: messages[-1:])
    await forgetful.ask("start afresh")
    with suppress(t.Blocked):
        await s.ask("again")


async def crashed(store):
    """`die` stops saving a run at some point, as if its process had died there."""

    async def die(s, when):
        async with s:
            save = s.lease.save

            async def until_then(state, entries):
                if not dead:
                    await save(state, entries)
                    dead.extend([True] * bool(when(state)))

            dead, s.lease.save = [], until_then
            await s.ask("last")

    cancel = t.CancelToken()
    async with session(store, "crashed") as s:
        save = s.lease.save

        async def cancelling(state, entries):
            await save(state, entries)
            if state.open_call:
                cancel.cancel()

        s.lease.save = cancelling
        with suppress(t.Cancelled):
            await s.ask("never sent", cancel)
    await die(session(store, "crashed", "lost"), lambda state: state.open_call)
    batch = Reply(calls=[call("read"), call("read")])
    await die(
        session(store, "crashed", batch, "lost"),
        lambda state: any(slot.running for slot in state.batch.values()),
    )
    capped = t.Limits(caps=[t.SpendingCap("team", usd=100)])
    await die(session(store, "capped", "lost", limits=capped), lambda state: state.open_call)


async def submitted(path):
    store = t.open_store(path)
    inbox, route = Inbox(store, "submitted"), Route("queue", "default", "127.0.0.1:7233")
    first, _ = await inbox.add("say", "done", route)
    await Driver(lambda **_: session(store, "submitted", "said"), store, "submitted", None).drive(
        first.id
    )
    await inbox.add("later", "waiting", route)

    inbox, labels = Inbox(store, "joined"), {"team": "red"}
    tools = [t.ToolSpec("locate", "Finds the user.", {"type": "object"})]
    earlier = [t.UserMessage("before"), t.AssistantMessage("noted")]
    first, _ = await inbox.add(
        "say", "done", route, labels=labels, earlier=earlier, client_tools=tools
    )
    await inbox.add("and this", "steering", route, if_busy="steer")
    await inbox.add("never", "dropped", route)
    await inbox.cancel("dropped")
    await Driver(lambda **_: session(store, "joined", "said"), store, "joined").drive(first.id)


async def long(store):
    s = session(store, "long", "short")
    async with s:
        s.agent.replace_context([t.UserMessage("many")] * restoring.SNAPSHOT_EVERY)
    await s.ask("one more")


async def attached(store):
    notes = t.UserMessage(["read", t.Document(b"Some notes.", name="notes.txt"), t.Image(PNG)])
    s = session(store, "attached", "noted")
    await s.ask(notes)
    await s.fork("attached fork")
    waiting = t.UserMessage(["and", t.Document(b"More notes.", name="more.txt")])
    await Inbox(t.open_store(store), "attached").add(waiting, "waiting", Route("queue", "", ""))


async def main(path):
    for scenario in (edited, guarded, decided, steered, crashed, submitted, long, attached):
        await scenario(path)


if __name__ == "__main__":
    logging.disable()
    version = len(schema.MIGRATIONS)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(path := Path(folder, "store.db")))
        with closing(sqlite3.connect(path)) as db:
            lines = [
                f"PRAGMA application_id = {schema.APPLICATION_ID};",
                f"PRAGMA user_version = {version};",
                *db.iterdump(),
            ]
    Path(__file__).with_name(f"{version}.sql").write_text("\n".join(lines) + "\n", "utf-8")
    names = "\n".join(stored_names()) + "\n"
    Path(__file__).with_name(f"{version}.names.txt").write_text(names, "utf-8")
