"""Compares today's budget with a recorded run's.

What a budget allows depends on the clock and on other sessions. So while it is unchanged, each stop
is followed as it was recorded.
"""

from typing import Any

from tallyloop.core import records as r
from tallyloop.core.limits import Limits
from tallyloop.core.protocols import spec_of
from tallyloop.core.usage import CallStatus
from tallyloop.loop.admission import Admission
from tallyloop.loop.budget import Amount, Bound
from tallyloop.replay.findings import Finding
from tallyloop.replay.models import StandInModel
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime

GOES_ON = "The model is called."
_BUDGET = ("max_tokens", "max_cost_usd", "max_seconds")


def check_budget(
    runtime: ReplayRuntime,
    recorded: Limits | None,
    model: StandInModel,
    opened: r.CallOpened,
    following: r.Record | None,
) -> Finding | None:
    """Find a call that a lower budget would have refused, or whose reply it would have cut off.

    Args:
        runtime: The agent, in the state before the call.
        recorded: The limits that the run had.
        model: The model that took the call.
        opened: The start of the call.
        following: The next record, which is the end of the call unless the run was killed.
    """
    recorded, today, notes = recorded or Limits(), runtime.limits, runtime.notes
    if recorded == today:
        return None
    if today.caps and today.caps != recorded.caps:
        notes.skip("The changed spending caps", "They depend on other sessions' spending.")
    old, new = _budget_of(recorded), _budget_of(today)
    lowered = {name: most for name, most in new.items() if name not in old or most < old[name]}
    if not lowered:
        return None

    row = opened.row
    if reason := runtime.budget.objection(Limits(**lowered), Amount(0, row.cost or 0)):
        return stops_now(reason)
    if "max_cost_usd" in lowered and not model.is_configured:
        del lowered["max_cost_usd"]
        why = f"It depends on the price of {spec_of(model.as_model())}, which is not configured."
        notes.skip("The room that the lower max_cost_usd leaves for each reply", why)
    if runtime.subagents:
        why = "What they spent was held against it at the parent's next request."
        notes.skip("The room that the lower budget leaves for sub-agents", why)

    bounds = [Bound(runtime.budget, Limits(**lowered))]
    admission = Admission(runtime, bounds, model.as_model(), row.context_window, can_continue=False)
    if reason := admission.objection_to_reply(row.usage.input_tokens, 0):
        return stops_now(reason)
    if type(following) is r.CallClosed and following.closing.status is CallStatus.OK:
        length = following.closing.usage.output_tokens
        if reason := admission.objection_to_reply(row.usage.input_tokens, length):
            summary = f"A limit now leaves no room for this reply of {length:,} tokens."
            now = f"The reply is cut off, as {reason}."
            return Finding(DifferenceKind.LIMIT, summary, "The reply is whole.", now)
    return None


def check_recorded_halt(
    runtime: ReplayRuntime, recorded: Limits | None, halt: r.RunHalted, *, parent_has_budget: bool
) -> Finding | None:
    """Judge a recorded stop for which the loop, apart from its budget, now sees no reason.

    Args:
        runtime: The agent.
        recorded: The limits that the run had.
        halt: The stop.
        parent_has_budget: Whether the run of a parent had a budget.
    """
    recorded, today = recorded or Limits(), runtime.limits
    old, new = _budget_of(recorded), _budget_of(today)
    still_binds = any(name in new and new[name] <= most for name, most in old.items())
    if parent_has_budget or still_binds or (recorded.caps and today.caps):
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
