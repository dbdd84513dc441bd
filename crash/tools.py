"""Tools whose effect is a line in a file. Each waits on both sides of it, for a kill to land."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from crash.documents import SCAN, scanned
from crash.hooks import SECRET, Fickle, flickering, in_odd_turns, system_of
from crash.scenarios import SPARE_QUERY, SUBAGENT, TRANSFER, Scenario
from crash.witness import Witnesses
from tallyloop import AgentConfig, Text, ToolContext, ToolResult, handoff, subagent, tool

IDEMPOTENT = {"look", "fetch", "transfer_to_front", "transfer_to_billing"}
FAILING = {"fail"}
GUARDED = {"refund", "sign"}
SEQUENTIAL = {"write", "sign"}
FINAL = {"close"}
ODD_TURNS_ONLY = "waive"
FLICKERING = "flicker"  # Every named agent has it, and none calls it.
CLIENT_SIDE = {"pick"}
SPARES = [f"spare_{number}" for number in range(10, 22)]
_PLAIN = {"pay", "look", "fail", "refund", "write"}
_HANGING, _TIMEOUT = "hang", 0.01


def make_agent(scenario: Scenario, witnesses: Witnesses) -> AgentConfig:
    """Return the session's own agent, with its tools and hooks and the agents that it reaches."""
    hooks = [Fickle(scenario, witnesses.rulings)] if scenario.hooked else []
    if scenario.agents:
        config = _named_agent(scenario, scenario.agents[0], witnesses)
    else:
        names = sorted({use.tool for use in scenario.uses.values() if not use.script})
        offered = tools = [_make_tool(name, scenario, witnesses) for name in names]
        for _ in range(max(path.count("/") for path in scenario.scripts)):
            helper = subagent(name=SUBAGENT, description="Help.", tools=offered, hooks=hooks)
            offered = [*tools, helper]
        if scenario.searches:
            spares = (tool(name=name, description=SPARE_QUERY)(_unused) for name in SPARES)
            offered = [*offered, *spares]
        config = AgentConfig(tools=offered)
    return config.replace(hooks=hooks, deps=SECRET)


def _unused() -> str:
    raise AssertionError("No scenario calls a spare tool.")


def _named_agent(scenario: Scenario, agent: str, witnesses: Witnesses) -> AgentConfig:
    tools = []
    for name in sorted({FLICKERING, *scenario.tools_of(agent)}):
        made, target = _make_tool(name, scenario, witnesses), name.removeprefix(TRANSFER)
        if target == scenario.agents[0]:
            made = handoff(target, on_handoff=made)
        elif target in scenario.agents:
            made = handoff(_named_agent(scenario, target, witnesses), on_handoff=made)
        tools.append(made)
    return AgentConfig(name=agent, system=system_of(agent, witnesses.functions), tools=tools)


def _make_tool(name: str, scenario: Scenario, witnesses: Witnesses) -> Callable[..., Any]:
    secret = f" {SECRET}" if scenario.hooked else ""

    def act(tag: str, words: int, stamp: str, context: ToolContext) -> str:
        witnesses.effects.note(tool=name, tag=tag, key=context.idempotency_key, stamp=stamp)
        if name in FAILING:
            raise RuntimeError(f"{tag}{secret} failed after its effect")
        return f"{tag}{secret} {'done ' * words}"

    def plain(tag: str, ms: int, words: int, context: ToolContext, stamp: str = "") -> str:
        time.sleep(ms / 2000)
        result = act(tag, words, stamp, context)
        time.sleep(ms / 2000)
        return result

    async def asynchronous(
        tag: str, ms: int, words: int, context: ToolContext, stamp: str = ""
    ) -> str | ToolResult:
        await asyncio.sleep(ms / 2000)
        result = act(tag, words, stamp, context)
        await asyncio.sleep(3600 if name == _HANGING else ms / 2000)
        return ToolResult([Text(result), scanned(tag)]) if name == SCAN else result

    conditions = {ODD_TURNS_ONLY: in_odd_turns, FLICKERING: flickering(witnesses.functions)}
    return tool(
        name=name,
        description="Act.",
        idempotent=name in IDEMPOTENT,
        approval=name in GUARDED,
        client=name in CLIENT_SIDE,
        timeout=_TIMEOUT if name == _HANGING else None,
        sequential=name in SEQUENTIAL,
        final=name in FINAL,
        enabled=conditions.get(name),
    )(plain if name in _PLAIN else asynchronous)
