"""Sessions with every kind of thing in their journals, and a way to read their pages."""

import re
from contextlib import suppress
from html import unescape

from report_rig import PIXEL, clock, get, metered, read_log
from support import NO_WAIT

from tallyloop import (
    AgentConfig,
    AgentInteractionError,
    AssistantMessage,
    Blocked,
    ErrorKind,
    Hooks,
    Image,
    Limits,
    ModelError,
    Retry,
    Session,
    UserMessage,
    fold,
    handoff,
    open_store,
    tool,
)
from tallyloop.core.records import Entry
from tallyloop.frontend import new_id
from tallyloop.testing import call
from tallyloop.web import serving

ARABIC = "iPhone هو الهاتف الذي اشتريته أمس من المتجر."


def turned_away(kind, text="The provider's own words."):
    return ModelError(text, kind, turned_away=True)


def chat(db, steps, **settings):
    defaults = {"tools": [clock, read_log], "retry_policy": NO_WAIT, "id": "s"}
    return Session(metered(steps), store=db, **defaults | settings)


async def append(db, session, *records):
    """Adds records to a journal, as a process that then died would have."""
    store = open_store(db)
    lease = await store.acquire(session)
    state = fold(await store.entries(session))
    entries = [Entry(n, new_id(), state.at, each) for n, each in enumerate(records, state.seq + 1)]
    await lease.save(fold(entries, state), entries)
    await lease.release()


def blocks_of(page):
    """Returns the text of each of a transcript's blocks, by its id and in order."""
    html = page.body.decode().partition('<section id="transcript"')[2]
    _, *parts = re.split(r'<li id="([^"]+)"', html)
    texts = (unescape(re.sub("<[^>]*>", " ", "<" + part)) for part in parts[1::2])
    return {id: " ".join(text.split()) for id, text in zip(parts[::2], texts, strict=True)}


async def shown(db, session="s"):
    async with serving(open_store(db)) as origin:
        page = await get(origin, "/session", {"id": session})
    assert page.status == 200
    return page


def assert_in_order(page, *phrases):
    text, at = " | ".join(blocks_of(page).values()), 0
    for phrase in phrases:
        assert phrase in text[at:], (phrase, text[at:])
        at = text.index(phrase, at) + len(phrase)


async def album(db, turns=3):
    """A session whose every input has 12 images, and whose every result is too long to show."""
    steps = [call("read_log", name="web.log", lines=40), "Seen."] * turns
    session = chat(db, steps)
    async with session:
        for turn in range(turns):
            await session.ask(UserMessage([f"Album {turn}", *[Image(PIXEL)] * 12]))


async def stormy(db, text="plain", id="stormy"):
    """A session in which most things go wrong, with `text` in each name and reason."""

    @tool(approval=True)
    def refund(memo: str) -> str:
        return "refunded"

    def wipe() -> str:
        return "wiped"

    class Guard(Hooks):
        def on_input(self, message, context):
            return "Refund card [hidden]." if "4111" in message.text else None

        def before_tool(self, call, context):
            if call.name == "wipe":
                raise Blocked(f"No wiping. {text}", end_run=call.arguments == {"all": True})
            return {"memo": f"hook {text}"} if call.name == "refund" else None

        def after_tool(self, call, result, context):
            return "some time" if call.name == "clock" else None

        def on_answer(self, answer, context):
            if answer == "Rude.":
                raise Retry(f"Be polite. {text}")
            return "Polite." if answer == "Curt." else None

    Guard.__name__ = Guard.__qualname__ = f"Guard {text}"
    steps = [
        turned_away(ErrorKind.TRANSIENT),
        [call("refund", memo="model"), call("wipe")],
        "Rude.",
        "Curt.",
        turned_away(ErrorKind.QUOTA),
        "Noon.",
        turned_away(ErrorKind.AUTH, text),
        call("clock"),
        "Out of rounds.",
        call("wipe", all=True),
        call("transfer_to_billing"),
        "Billing here.",
    ]
    backup = metered([call("clock"), turned_away(ErrorKind.QUOTA)], name=f"backup {text}")
    session = chat(
        db,
        steps,
        id=id,
        name="support",
        system=f"Be kind. {text}",
        tools=[refund, wipe, clock, handoff(AgentConfig(name="billing", system=text))],
        fallback=[metered([], name=f"tiny {text}", window=10), backup],
        hooks=Guard(),
        limits=Limits(max_rounds=5),
    )
    await session.add(UserMessage("From before."), AssistantMessage("Noted."))
    await session.ask("Refund card 4111.")
    await session.approve(arguments={"memo": f"approver {text}"}, by=f"ann {text}")
    await session.resume()
    await session.ask("What time is it?")
    with suppress(AgentInteractionError):
        await session.ask("Again?")
    session.agent.set_limits(Limits(max_rounds=1))
    await session.resume()
    await session.rewind()
    session.agent.set_limits(Limits())
    with suppress(Blocked):
        await session.ask("Wipe it all.")
    await session.ask(ARABIC)
    return session
