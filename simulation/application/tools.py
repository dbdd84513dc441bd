"""One tool of each kind. Each tells the witness when it runs, and then behaves at random."""

import asyncio
from typing import TYPE_CHECKING

from simulation.application.content import AWKWARD, FILES, SECRET
from simulation.verdicts import effects
from simulation.witness import Effect
from tallyloop import Defer, Text, ToolContext, ToolResult, tool

if TYPE_CHECKING:
    from simulation.machine.process import Process

# A tool returns well within any grace after a cancellation, or else outlasts that and its timeout.
_USUAL_SECONDS = 0.3
_TIMEOUT_SECONDS = 2.0
_HUNG_SECONDS = 6.0


async def _act(name: str, tag: str, note: str, context: ToolContext) -> ToolResult:
    process: Process = context.deps
    world, witness = process.world, process.world.witness
    key, session = context.idempotency_key, context.trace.session_id
    effect = Effect(name, tag, note, key, session, process, world.scheduler.now)
    witness.note(context.trace.root_session_id or session, f"{process.name} runs {name} {key}")
    witness.judge(effects.of_start(world, effect))
    witness.effects[tag].append(effect)
    seconds = _USUAL_SECONDS * world.random.random()
    if name in ("ship", "look_up") and world.chance(0.15):
        seconds = _HUNG_SECONDS
    if name != "start_job":
        effect.returns_at = effect.started_at + seconds
    context.progress("Working.")
    await asyncio.sleep(seconds)
    if name == "start_job":
        context.progress("Started.")
        raise Defer({"job": tag})
    text = f"Done {tag}. {AWKWARD} {SECRET if world.plan.hooks else ''}"
    if world.chance(0.1):
        raise OSError(f"Simulated: {text}")
    parts = [Text(text + "More detail. " * world.random.choice([0, 0, 60, 200]))]
    if world.plan.files and world.chance(0.15):
        parts.append(world.random.choice(FILES))
    return ToolResult(parts)


def _tool(name: str, **options):
    @tool(name=name, description=f"Use this to {name.replace('_', ' ')}.", **options)
    async def act(tag: str, context: ToolContext, note: str = "") -> ToolResult:
        return await _act(name, tag, note, context)

    return act


BY_NAME = {
    "pay": _tool("pay"),
    "look_up": _tool("look_up", idempotent=True),
    "refund": _tool("refund", approval=True),
    "migrate": _tool("migrate", sequential=True),
    "conclude": _tool("conclude", final=True),
    "ask_user": _tool("ask_user", client=True),
    "ship": _tool("ship", timeout=_TIMEOUT_SECONDS, on_unknown="pause"),
    "start_job": _tool("start_job"),
}
# These make an agent's tools too many to offer without a search.
TOPICS = ("apples", "bonds", "cars", "drums", "eggs", "forks", "gold", "hats", "ink", "jam", "keys")
CATALOGUE = [_tool(f"count_{topic}") for topic in TOPICS]
