"""A small application that runs on the release with format 1, and on today's source too.

As a script it performs the commands on its input, which `release_rig.Release` sends. A prompt is
the model's plan, such as "pay a; help refund b". Each effect is a line in a file.
"""

import asyncio
import json
import logging
import sys
from pathlib import Path

import msgspec

import tallyloop as t
from tallyloop.testing import ScriptedModel, call

IS_RELEASE = not hasattr(t, "upgrade")
if IS_RELEASE:
    from tallyloop.store.inbox import Inbox, Route
else:
    from tallyloop.runner import Inbox, Route

CAP = t.SpendingCap("team", usd=100)
LISTED = ("id", "phase", "held", "created_at", "updated_at", "totals", "parent")


def next_step(request):
    start = max(n for n, m in enumerate(request.messages) if isinstance(m, t.UserMessage))
    plan = request.messages[start].text.split("; ")
    results = [m for m in request.messages[start:] if isinstance(m, t.ToolResult)]
    if len(results) >= len(plan):
        return " ".join(["done", *(str(result.status) for result in results)])
    verb, _, rest = plan[len(results)].partition(" ")
    if verb == "help":
        return call("help", task=rest)
    return call(verb, tag=rest) if verb in ("pay", "refund") else "Noted."


class Model(ScriptedModel):
    def __init__(self, reach):
        super().__init__(next_step, price=t.Price("2.50", "10"))
        self._reach = reach

    async def generate(self, request, draft):
        await self._reach(f"call {request.messages[-1].text}")
        await super().generate(request, draft)


class Application:
    """Each public method is a command."""

    def __init__(self, store, effects):
        self._store, self._effects = t.open_store(store), Path(effects)
        self._gates, self._runs = {}, {}

    def _session(self, id, store=None):
        """A `Driver` passes `store`, which is always ours."""

        async def pay(tag: str) -> str:
            with self._effects.open("a") as file:
                file.write(f"{tag}\n")
            await self._reach(f"tool {tag}")
            return "paid"

        tools = [pay, t.tool(name="refund", approval=True)(pay)]
        helper = t.subagent(name="help", description="Helps.", tools=tools)
        options = {"labels": {"team": "a"}, "limits": t.Limits(caps=[CAP])}
        return t.Session(
            Model(self._reach), tools=[*tools, helper], store=self._store, id=id, **options
        )

    def config(self):
        """Only today's source has this, and it is no command."""
        return self._session("unused").config

    async def _reach(self, place):
        if place in self._gates:
            reached, opened = self._gates[place]
            reached.set()
            await opened.wait()

    async def _run_until(self, place, run):
        reached, _ = self._gates[place] = asyncio.Event(), asyncio.Event()
        task = self._runs[place] = asyncio.create_task(run)
        waiting = asyncio.create_task(reached.wait())
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
        assert reached.is_set(), task.result()

    async def ask(self, id, prompt):
        return (await self._session(id).ask(prompt)).text

    async def start(self, id, prompt, place):
        """Ask, and return when the run waits at `place`: "tool TAG" or "call LAST MESSAGE"."""
        await self._run_until(place, self.ask(id, prompt))

    async def finish(self, *places):
        for place in places:
            self._gates.pop(place)[1].set()
        return [await self._runs.pop(place) for place in places]

    async def churn(self, name, sessions):
        """Run new sessions side by side without end, until `stop_churning`."""

        async def run(lane):
            answers = {}
            while name in self._runs:
                id = f"{name}-{lane}-{len(answers)}"
                answers[id] = await self.ask(id, f"pay {id}; help pay {id}-child")
            return answers

        self._runs[name] = asyncio.gather(*map(run, range(sessions)))

    async def stop_churning(self, name):
        return {id: text for lane in await self._runs.pop(name) for id, text in lane.items()}

    async def approve(self, id):
        await self._session(id).approve()

    async def resume(self, id):
        session = self._session(id)
        if await session.pending():
            await session.approve()
        return (await session.resume()).text

    async def remember(self, id, options):
        async with self._session(id) as session:
            await session.remember(options)

    async def compact(self, id):
        return await self._session(id).compact()

    async def fork(self, id, new_id):
        await self._session(id).fork(new_id)

    async def submit(self, id, prompt):
        route = Route("queue", "default", "127.0.0.1:1")  # This is stored, and never dialled.
        submission, _ = await Inbox(self._store, id).add(prompt, prompt, route)
        return submission.id

    async def drive(self, id, place=None):
        """Run a session's submissions as a worker does, or only until one waits at `place`."""
        if IS_RELEASE:
            from tallyloop.temporal.driver import Driver
        else:
            from tallyloop.runner import Driver
        inbox = Inbox(self._store, id)
        run = Driver(self._session, self._store, id, None).drive((await inbox.first_open()).id)
        await (run if place is None else self._run_until(place, run))
        return [each.outcome and each.outcome.text for each in await inbox.all()]

    async def forget(self, id):
        return (await t.forget(self._store, id, rewrite=False)).sessions

    async def erase(self, id):
        """Do the release's `forget` as if the migration came between its read and its write."""
        from tallyloop.store.forgetting import _erase

        engine = self._store._engine
        await engine.write(id, lambda db: _erase(engine, (id,), db))

    async def copy_from(self, source):
        return (await t.copy(source, self._store)).ok

    async def audit(self):
        return [str(finding) for finding in (await t.audit(self._store)).findings]

    async def describe(self):
        """Return all that the store says of each session, as JSON values."""
        store, described = self._store, {}
        async with store:
            for info in await store.sessions():
                state = await store.state(info.id)
                described[info.id] = {
                    "listed": [getattr(info, name) for name in LISTED],
                    # The release gave a fork no title, and a forgotten session has none.
                    "title": info.title if info.id != "forked" else None,
                    "entries": await store.entries(info.id),
                    "history": list(state.history),
                    "pending": await self._session(info.id).pending(),
                    "calls": await store.calls(info.id, own=True),
                    "options": await store.options(info.id),
                    "submissions": await Inbox(store, info.id).all(),
                }
        return json.loads(msgspec.json.encode(described), object_hook=_without_newer_limits)


def _without_newer_limits(fields):
    """A run of the release is read with the default of each limit that it did not have."""
    newer = [("max_repeated_failures", 10), ("max_tool_calls", None)]
    if "key" in fields and "after" in fields:  # Nor did its submissions have these two fields.
        del fields["run"], fields["after"]
    return dict(item for item in fields.items() if item not in newer)


async def serve():
    application = None
    while line := await asyncio.to_thread(sys.stdin.readline):
        command, *arguments = json.loads(line)
        try:
            if command == "use":
                application, value = Application(*arguments), t.__file__
            else:
                value = await getattr(application, command)(*arguments)
            print(json.dumps({"value": value}), flush=True)
        except t.TallyloopError as error:
            print(json.dumps({"error": f"{type(error).__name__}: {error}"}), flush=True)


if __name__ == "__main__":
    logging.disable()
    asyncio.run(serve())
