"""Divides a cost for the pages: into what was billed and what was computed, and by agent."""

from collections.abc import Iterable
from typing import NamedTuple

from tallyloop import Totals
from tallyloop.reports import Step


class AgentCost(NamedTuple):
    """The calls that one agent made, either in the session itself or in its sub-agents.

    Attributes:
        name: The agent's name, if it has one.
        is_sub_agent: Whether these calls were made in sub-agents' sessions.
        first: The first of them.
        totals: Their sum.
    """

    name: str | None
    is_sub_agent: bool
    first: Step
    totals: Totals


def billed_cost(totals: Totals) -> int | None:
    """Return the part of the cost that providers stated, if any did."""
    return totals.billed_cost if totals.billed_calls else None


def computed_cost(totals: Totals) -> int | None:
    """Return the part of the cost that was worked out from token counts and prices, if any was."""
    if totals.calls == totals.billed_calls + totals.unpriced_calls:
        return None
    return (totals.cost or 0) - totals.billed_cost


def costs_by_agent(session: str, steps: Iterable[Step]) -> list[AgentCost]:
    """Sum the calls of a session and its sub-agents by agent, the costliest first."""
    groups: dict[tuple[str | None, bool], list[Step]] = {}
    for step in steps:
        groups.setdefault((step.row.agent, step.row.session != session), []).append(step)
    costs = [
        AgentCost(name, is_sub_agent, group[0], Totals.of(step.row for step in group))
        for (name, is_sub_agent), group in groups.items()
    ]
    return sorted(costs, key=lambda agent: -(agent.totals.cost or 0))
