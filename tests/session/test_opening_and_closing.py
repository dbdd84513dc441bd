"""A task that uses a `Session` while another is opening or closing it does no harm."""

import asyncio
import threading

import pytest

from tallyloop import (
    Cancelled,
    CancelToken,
    Session,
    SessionBusy,
    Toolbox,
    UserMessage,
    audit,
    open_store,
    tool,
)
from tallyloop.session.reopening import Reopening
from tallyloop.store.store import Lease, Store
from tallyloop.testing import ScriptedModel, call

WAIT_FOR_TOOLS = "tallyloop.session.writer._SECONDS_TO_WAIT_FOR_TOOLS"


class Gate:
    """Holds up the next call of a method, until `opened` is set."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened = asyncio.Event(), asyncio.Event()
        real = getattr(owner, name)

        async def held_up(*arguments, **options):
            if not self.reached.is_set():
                self.reached.set()
                await self.opened.wait()
            return await real(*arguments, **options)

        monkeypatch.setattr(owner, name, held_up)


def watch_closing(monkeypatch, model):
    """Returns a list to which each model of this one's class is added, in place of being closed."""
    closed = []

    async def note_closing(self):
        closed.append(self)

    monkeypatch.setattr(type(model), "aclose", note_closing)
    return closed


async def hold(session):
    async with session:
        pass


async def ask(session):
    await session.ask("too soon")


@pytest.mark.parametrize("use", [ask, hold])
@pytest.mark.parametrize("step", [(Store, "acquire"), (Reopening, "read")])
async def test_e6_a_session_is_busy_while_it_opens(db, monkeypatch, step, use):
    model = ScriptedModel(["one", "two", "three"])
    session = Session(model, store=db, id="s")
    await session.ask("first")
    await Session(model, store=db, id="s").ask("second")  # This leaves `session` out of date.

    gate = Gate(monkeypatch, *step)
    holding = asyncio.create_task(hold(session))
    await gate.reached.wait()
    try:
        with pytest.raises(SessionBusy, match="`async with`"):
            await use(session)
    finally:
        gate.opened.set()
        await holding

    await session.ask("third")
    texts = [message.text for message in session.history]
    assert texts == ["first", "one", "second", "two", "third", "three"]
    assert (await audit(open_store(db))).ok


@pytest.mark.parametrize("use", [ask, hold])
async def test_e6_a_use_of_a_closing_session_waits_until_it_has_closed(db, monkeypatch, use):
    session = Session(ScriptedModel(["one", "two"]), store=db, id="s")
    await session.ask("first")

    gate = Gate(monkeypatch, Lease, "release")
    holding = asyncio.create_task(hold(session))
    await gate.reached.wait()
    using = asyncio.create_task(use(session))
    finished, _ = await asyncio.wait([using], timeout=0.1)
    gate.opened.set()
    await asyncio.gather(holding, using)

    assert not finished
    assert len(session.history) == (4 if use is ask else 2)
    assert (await audit(open_store(db))).ok


@pytest.mark.parametrize("run", [lambda work: work, asyncio.create_task], ids=["itself", "task"])
async def test_tools_may_use_their_session_as_it_closes_them(db, run):
    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            await run(session.add(UserMessage("The sandbox is gone.")))

    session = Session(ScriptedModel(["one"]), tools=Sandbox([]), store=db, id="s")
    async with session:
        await session.ask("first")

    assert [message.text for message in session.history] == ["first", "one", "The sandbox is gone."]
    assert (await audit(open_store(db))).ok


async def test_tools_may_use_their_session_after_closing_another(db):
    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            async with Session(ScriptedModel(["noted"]), store=db, id="log") as log:
                await log.ask("A sandbox is closing.")
            await session.add(UserMessage("The sandbox is gone."))

    session = Session(ScriptedModel(["one"]), tools=Sandbox([]), store=db, id="s")
    async with asyncio.timeout(20), session:
        await session.ask("first")

    assert session.history[-1].text == "The sandbox is gone."


async def test_tools_may_wait_for_an_earlier_task_that_uses_their_session(db):
    closing = asyncio.Event()

    async def watch():
        await closing.wait()
        await session.add(UserMessage("The sandbox is gone."))

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            closing.set()
            await watcher

    watcher = asyncio.create_task(watch())
    session = Session(ScriptedModel(["one"]), tools=Sandbox([]), store=db, id="s")
    async with asyncio.timeout(20), session:
        await session.ask("first")

    assert session.history[-1].text == "The sandbox is gone."


@pytest.mark.parametrize("use", [ask, hold])
async def test_tools_are_not_opened_again_while_they_are_closing(db, use):
    steps = []
    closing, may_close = asyncio.Event(), asyncio.Event()

    class Sandbox(Toolbox):
        async def __aenter__(self):
            steps.append("opened")
            return self

        async def __aexit__(self, *exception):
            closing.set()
            await may_close.wait()
            steps.append("closed")

    session = Session(ScriptedModel(["one"]), tools=Sandbox([]), store=db, id="s")
    holding = asyncio.create_task(hold(session))
    await closing.wait()
    using = asyncio.create_task(use(session))
    await asyncio.wait([using], timeout=0.3)
    may_close.set()
    await asyncio.gather(holding, using)

    assert steps == ["opened", "closed", "opened", "closed"]


async def test_a_session_closes_its_model_though_another_task_is_adding_to_it(
    db, openai, monkeypatch
):
    openai([])

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            self.gate = Gate(monkeypatch, Store, "acquire")
            self.adding = asyncio.create_task(session.add(UserMessage("The sandbox is gone.")))
            await self.gate.reached.wait()

    sandbox = Sandbox([])
    session = Session("openai:gpt-5", tools=sandbox, store=db, id="s")
    closed = watch_closing(monkeypatch, session.agent.config.model)
    await hold(session)
    sandbox.gate.opened.set()
    await sandbox.adding

    assert closed == [session.agent.config.model]


@pytest.mark.parametrize("run", [lambda work: work, asyncio.create_task], ids=["itself", "task"])
@pytest.mark.parametrize("use", [ask, hold])
async def test_tools_may_run_their_session_as_it_closes_them(db, run, use, monkeypatch):
    monkeypatch.setattr(WAIT_FOR_TOOLS, 600)  # They must not wait.

    class Sandbox(Toolbox):
        exits = 0

        async def __aexit__(self, *exception):
            self.exits += 1
            if self.exits == 1:
                await run(use(session))

    sandbox = Sandbox([])
    session = Session(ScriptedModel(["one"]), tools=sandbox, store=db, id="s")
    async with asyncio.timeout(20):
        await hold(session)

    assert sandbox.exits == 2


async def test_tools_that_a_cancelled_run_closes_find_it_busy_and_do_not_hang(db):
    token = CancelToken()

    @tool
    async def give_up() -> str:
        token.cancel()
        return "given up"

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            await asyncio.wait_for(session.add(UserMessage("The sandbox is gone.")), 10)

    model = ScriptedModel([call("give_up"), "Done."])
    session = Session(model, tools=Sandbox([give_up]), store=db, id="s")
    with pytest.raises(SessionBusy, match="running already"):
        await session.ask("Go.", token)


@pytest.mark.parametrize("use", [ask, hold])
async def test_tools_may_wait_for_an_earlier_task_that_runs_their_session(db, use, monkeypatch):
    monkeypatch.setattr(WAIT_FOR_TOOLS, 0.05)
    closing = asyncio.Event()

    async def use_when_closing():
        await closing.wait()
        await use(session)

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            if not closing.is_set():
                closing.set()
                await asyncio.wait_for(using, 10)

    session = Session(ScriptedModel(["one"]), tools=Sandbox([]), store=db, id="s")
    using = asyncio.create_task(use_when_closing())
    await hold(session)

    assert using.exception() is None


async def test_another_thread_may_run_a_session_whose_tools_are_closing(db, monkeypatch):
    monkeypatch.setattr(WAIT_FOR_TOOLS, 0.05)
    answers = []
    asking = threading.Thread(target=lambda: answers.append(session.ask_sync("Go.")), daemon=True)

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            if asking.ident is None:
                asking.start()
                await asyncio.to_thread(asking.join, 10)

    session = Session(ScriptedModel(["one"]), tools=Sandbox([]), store=db, id="s")
    await hold(session)

    assert [answer.text for answer in answers] == ["one"]


async def test_a_task_that_tools_start_as_they_close_is_like_any_other_afterwards(db):
    closed, closing_again = asyncio.Event(), asyncio.Event()

    async def leave_a_stream_and_ask():
        await closed.wait()
        async for _ in session.stream("first"):
            break
        await closing_again.wait()
        return await session.ask("second")

    class Sandbox(Toolbox):
        task = None

        async def __aexit__(self, *exception):
            if self.task is None:
                self.task = asyncio.create_task(leave_a_stream_and_ask())
            else:
                closing_again.set()
                await asyncio.sleep(0.05)

    sandbox = Sandbox([])
    session = Session(ScriptedModel(lambda _: "Done."), tools=sandbox, store=db, id="s")
    await hold(session)
    closed.set()

    assert (await sandbox.task).text == "Done."


async def test_a_session_closes_its_model_after_a_run_and_not_under_it(db, openai, monkeypatch):
    openai([])

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            self.gate = Gate(monkeypatch, Store, "acquire")
            self.asking = asyncio.create_task(session.ask("Goodbye."))
            await self.gate.reached.wait()

    sandbox = Sandbox([])
    session = Session("openai:gpt-5", tools=sandbox, store=db, id="s")
    closed = watch_closing(monkeypatch, session.agent.config.model)
    await hold(session)
    assert closed == []

    sandbox.asking.cancel()
    await asyncio.wait([sandbox.asking])
    assert closed == [session.agent.config.model]


async def test_a_fork_leaves_the_model_open_for_its_parent(db, openai, monkeypatch):
    openai(["one"])

    async with Session("openai:gpt-5", store=db, id="s") as session:
        await session.ask("Go.")
        model = session.agent.config.model
        closed = watch_closing(monkeypatch, model)
        await hold(await session.fork())
        assert closed == []

    assert closed == [model]
    monkeypatch.undo()
    await model.aclose()


async def test_a_fork_that_fails_to_open_closes_the_model_that_was_left_to_it(
    db, openai, monkeypatch
):
    openai([])

    async with Session("openai:gpt-5", store=db, id="s") as session:
        await session.add(UserMessage("Hello."))
        closed = watch_closing(monkeypatch, session.config.model)
        fork = await session.fork()
        gate = Gate(monkeypatch, Store, "acquire")
        holding = asyncio.create_task(hold(fork))
        await gate.reached.wait()
    holding.cancel()
    await asyncio.wait([holding])

    assert closed == [session.config.model]


async def test_a_run_that_was_cancelled_while_tools_closed_does_not_fail_the_next(db):
    closing, may_close = asyncio.Event(), asyncio.Event()

    class Sandbox(Toolbox):
        async def __aexit__(self, *exception):
            closing.set()
            await may_close.wait()

    session = Session(ScriptedModel(lambda _: "Done."), tools=Sandbox([]), store=db, id="s")
    holding = asyncio.create_task(hold(session))
    await closing.wait()
    token = CancelToken()
    stopped = asyncio.create_task(session.ask("Never mind.", token))
    await asyncio.sleep(0)
    token.cancel()
    following = asyncio.create_task(session.ask("Go."))
    await asyncio.sleep(0)
    may_close.set()
    await holding

    with pytest.raises(Cancelled):
        await stopped
    assert (await following).text == "Done."


async def test_another_thread_goes_on_once_the_session_has_closed(db, monkeypatch):
    monkeypatch.setattr(WAIT_FOR_TOOLS, 600)  # The end of the closing must be what wakes it.
    answers = []
    asking = threading.Thread(target=lambda: answers.append(session.ask_sync("Go.")), daemon=True)
    session = Session(ScriptedModel(["one"]), store=db, id="s")
    gate = Gate(monkeypatch, Lease, "release")
    holding = asyncio.create_task(hold(session))
    await gate.reached.wait()
    asking.start()
    await asyncio.to_thread(asking.join, 0.3)
    gate.opened.set()
    await holding
    await asyncio.to_thread(asking.join, 20)

    assert [answer.text for answer in answers] == ["one"]
