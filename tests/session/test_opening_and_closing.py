"""A `Session` that one task is opening or closing cannot be used by another meanwhile."""

import asyncio

import pytest

from tallyloop import Session, SessionBusy, audit, open_store
from tallyloop.session.reopening import Reopening
from tallyloop.store.store import Lease, Store
from tallyloop.testing import ScriptedModel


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


async def hold(session):
    async with session:
        pass


async def ask(session):
    await session.ask("too soon")


@pytest.mark.parametrize("use", [ask, hold])
@pytest.mark.parametrize("step", [(Store, "acquire"), (Reopening, "read"), (Lease, "release")])
async def test_e6_a_session_is_busy_while_it_opens_and_closes(db, monkeypatch, step, use):
    model = ScriptedModel(["one", "two", "three"])
    session = Session(model, store=db, id="s")
    await session.ask("first")
    await Session(model, store=db, id="s").ask("second")  # This leaves `session` out of date.

    gate = Gate(monkeypatch, *step)
    holding = asyncio.create_task(hold(session))
    await gate.reached.wait()
    try:
        with pytest.raises(SessionBusy, match="is being opened or closed"):
            await use(session)
    finally:
        gate.opened.set()
        await holding

    await session.ask("third")
    texts = [message.text for message in session.history]
    assert texts == ["first", "one", "second", "two", "third", "three"]
    assert (await audit(open_store(db))).ok
