"""Makes up what a model says: an answer, or calls of the tools that its request offers."""

import json
from typing import NamedTuple

from simulation.application.content import ALLOWED_LIVE, FORBIDDEN, SLOPPY
from simulation.application.tools import TOPICS
from simulation.witness import Asked, Exchange
from simulation.world import World
from tallyloop import Request, Stop

_ANSWER_TOOL = "give_final_answer"


class Reply(NamedTuple):
    """A reply, with the name and the JSON arguments of each of its calls."""

    text: str
    calls: list[tuple[str, str]]
    stop: Stop


def random_reply(world: World, request: Request, exchange: Exchange) -> Reply:
    """Return a reply to a request, and tell the witness of the tool calls in it."""
    name = world.witness.new_name("r")
    names = [each for each in exchange.offered if each != _ANSWER_TOOL]
    is_subagent = request.system == "You are delegate."
    if names and request.allow_tool_calls and world.chance(0.45 if is_subagent else 0.6):
        count = world.random.choice([1, 1, 2, 3])
        calls = [_call(world, request, exchange, world.random.choice(names)) for _ in range(count)]
        return Reply(f"Working on {name}.", calls, Stop.TOOL_USE)
    if world.chance(0.06):
        return Reply(f"The start of {name}, ", [], Stop.MAX_TOKENS)
    if world.chance(0.03):
        return Reply("", [], Stop.END_TURN)
    quality = world.random.choices(["fine", SLOPPY, FORBIDDEN], [20, 2, 1])[0]
    text = f"The {quality} answer {name}."
    if world.plan.output_mode and not is_subagent and world.chance(0.75):
        text = json.dumps({"text": text})
        if _ANSWER_TOOL in exchange.offered and request.allow_tool_calls:
            return Reply("", [(_ANSWER_TOOL, text)], Stop.TOOL_USE)
    return Reply(text, [], Stop.END_TURN)


def _call(world: World, request: Request, exchange: Exchange, name: str) -> tuple[str, str]:
    restriction = world.witness.opened[request.id].state.restriction
    recorded = restriction.recorded if restriction else ()
    repeatable = [each for each in recorded if each.name not in ALLOWED_LIVE and not each.depth]
    if repeatable and world.chance(0.6):
        repeated = world.random.choice(repeatable)
        return repeated.name, json.dumps(repeated.arguments)
    if world.plan.tool_search and world.chance(0.3):
        # The second of these may not have been found yet.
        name = world.random.choice(["search_tools", "search_tools", "count_hats"])
    if name == "search_tools":
        return name, json.dumps({"query": world.random.choice([*TOPICS, *world.plan.tools])})
    if name == "read_result":
        return name, json.dumps({"id": "1"})
    if name == "delegate":
        return name, json.dumps({"task": f"Do task {world.witness.new_name('k')}."})
    if name.startswith("transfer_to_"):
        return name, "{}"
    tag = world.witness.new_name("t")
    arguments = json.dumps({"tag": tag})
    if world.chance(0.03):
        return name, arguments.removesuffix("}")  # The witness expects no run of this one.
    world.witness.asked[tag] = Asked(name, exchange)
    return name, arguments
