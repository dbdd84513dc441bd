"""Compares today's budget with a recorded run's.

What a budget allows depends on the clock and on other sessions. So while it is unchanged, each stop
is followed as it was recorded.
"""

from typing import Any

from tallyloop.core import records as r
from tallyloop.core.limits import Limits
from tallyloop.loop.budget import Amount
from tallyloop.replay.findings import Finding
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime

GOES_ON = "The model is called."
_BUDGET = ("max_tokens", "max_cost_usd", "max_seconds")


def check_budget(
    runtime: ReplayRuntime, recorded: Limits | None, opened: r.CallOpened
) -> Finding | None:
    """Find a call that was made, and that a lower budget would have refused."""
    recorded, today = recorded or Limits(), runtime.limits
    if recorded == today:
        return None
    if today.caps and today.caps != recorded.caps:
        runtime.notes.skip("The changed spending caps", "They depend on other sessions' spending.")
    old, new = _budget_of(recorded), _budget_of(today)
    lowered = {name: most for name, most in new.items() if name not in old or most < old[name]}
    if not lowered:
        return None
    row = opened.row
    amount = Amount(row.usage.input_tokens, row.cost or 0)
    if reason := runtime.budget.objection(Limits(**lowered), amount):
        return stops_now(reason)
    runtime.notes.skip(
        "The room that the lower budget leaves for each reply",
        "Only what was spent, and each request's own size, were held against it.",
    )
    return None


def check_recorded_halt(
    runtime: ReplayRuntime, recorded: Limits | None, halt: r.RunHalted, *, is_bound_above: bool
) -> Finding | None:
    """Judge a recorded stop for which the loop, apart from its budget, now sees no reason.

    Args:
        runtime: The agent.
        recorded: The limits that the run had.
        halt: The stop.
        is_bound_above: Whether the run of a parent had a budget.
    """
    recorded, today = recorded or Limits(), runtime.limits
    old, new = _budget_of(recorded), _budget_of(today)
    still_binds = any(name in new and new[name] <= most for name, most in old.items())
    if is_bound_above or still_binds or (recorded.caps and today.caps):
        return None
    summary = "The run stopped here at a limit that has been raised or lifted."
    return Finding(DifferenceKind.LIMIT, summary, _stop_text(halt.reason), GOES_ON)


def stops_now(reason: str) -> Finding:
    """Return the finding for a limit that stops the run where the recorded one went on."""
    summary = "A limit now stops the run before this request."
    return Finding(DifferenceKind.LIMIT, summary, GOES_ON, _stop_text(reason))


def _stop_text(reason: str) -> str:
    return f"The run stops, as {reason}."


def _budget_of(limits: Limits) -> dict[str, Any]:
    amounts = (limits.max_tokens, limits.max_cost_usd, limits.max_seconds)
    return {name: most for name, most in zip(_BUDGET, amounts, strict=True) if most is not None}
