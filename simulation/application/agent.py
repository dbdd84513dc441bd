"""Builds the agent that a plan describes."""

from functools import lru_cache, partial
from typing import TYPE_CHECKING

from simulation.application import tools
from simulation.application.content import DOMAINS, RESULT_CAP_TOKENS, Answer, count_tokens
from simulation.application.hooks import Safeguards
from simulation.application.provider import SimulatedModel
from simulation.plan import Plan
from simulation.verdicts import saves
from tallyloop import AgentConfig, ContextPolicy, Event, WebSearch, handoff, subagent

if TYPE_CHECKING:
    from simulation.machine.process import Process


def config_for(process: "Process") -> AgentConfig:
    """Return the agent as one process has it, with models of its own and itself as the `deps`."""
    plan = process.world.plan
    fallbacks = []
    if plan.fallback_window:
        fallbacks = [SimulatedModel(process, "backup", plan.fallback_window)]
    return _agent_of(plan).replace(
        model=SimulatedModel(process, "primary", plan.window),
        fallback=fallbacks,
        sink=partial(_announce, process),
        deps=process,
    )


def _announce(process: "Process", event: Event) -> None:
    process.world.witness.judge(saves.of_event(process.world, event))


@lru_cache(maxsize=1)
def _agent_of(plan: Plan) -> AgentConfig:
    own_tools = [tools.BY_NAME[name] for name in plan.tools]
    if plan.tool_search:
        own_tools += tools.CATALOGUE
    if plan.web_search:
        own_tools.append(WebSearch(allowed_domains=DOMAINS, max_uses=1))
    policy = ContextPolicy(
        tokenizer=count_tokens,
        tool_result_max_tokens=RESULT_CAP_TOKENS,
        compression_recent_field_max_tokens=400,
        keep_results=plan.keep_results,
        tool_search=plan.tool_search,
        always_offered=["pay", "refund", "delegate"],
    )
    base = AgentConfig(context_policy=policy, hooks=[Safeguards()] if plan.hooks else [])

    def named(name: str, *more_tools) -> AgentConfig:
        return base.replace(name=name, system=f"You are {name}.", tools=[*own_tools, *more_tools])

    delegates = []
    for _ in range(plan.subagent_depth):
        delegates = [
            subagent(
                named("delegate", *delegates),
                description="Does a task.",
                timeout=plan.subagent_timeout,
            )
        ]
    handoffs = []
    if plan.handoffs:
        billing = named("billing", *delegates, handoff("support"))
        handoffs = [handoff(billing.replace(history_filter=_latest_messages))]
    return named("support", *delegates, *handoffs).replace(
        limits=plan.limits,
        before_generation_notice=_notice if plan.notices else None,
        labels={"customer": "acme"},
        on_unknown=plan.on_unknown,
        output=Answer if plan.output_mode else None,
        output_mode=plan.output_mode or "auto",
    )


def _latest_messages(messages, context):
    return messages[-8:]


async def _notice(trace, history) -> str | None:
    return "Mind the time." if len(history) % 3 == 0 else None
