"""The agent whose session is in replay/samples/. Running this file records that session anew."""

import asyncio
import sys

from support import PNG

from tallyloop import AgentConfig, Document, Image, Session, UserMessage, open_store, subagent, tool
from tallyloop.replay import read_recording, save_recording
from tallyloop.testing import ScriptedModel, call


def look_up(order: str) -> str:
    """Find an order."""
    return f"Order {order} came to 40 €."


@tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return "Refunded."


clerk = subagent(name="clerk", description="Finds orders.", tools=[look_up])
config = AgentConfig(system="You run a support desk.", tools=[clerk, refund])


async def record(store):
    script = [call("clerk", task="Find A-17."), call("look_up", order="A-17"), "It was 40 €."]
    script += [call("refund", order="A-17"), "C'est remboursé.", "You are welcome."]
    session = Session(config, model=ScriptedModel(script), id="ticket-7", store=store)
    await session.ask(UserMessage(["It broke.", Image(PNG), Document(b"A-17", name="slip.txt")]))
    await session.approve(by="ann")
    await session.resume()
    await session.ask(UserMessage(["Thanks.", Image(PNG)]))
    return await read_recording(store, session.id)


if __name__ == "__main__":
    save_recording(asyncio.run(record(open_store(":memory:"))), sys.argv[1])
