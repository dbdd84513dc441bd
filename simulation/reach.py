"""Counts how often a case really reached each feature and fault, from the witness's notes."""

from collections import Counter
from collections.abc import Iterator

from simulation.witness import Saved, Witness
from simulation.world import WriteFault
from tallyloop import ToolStatus
from tallyloop import records as r

FAULTS = (
    *map(str, WriteFault),
    "Crashes between commits",
    "Crashes in a power cut",
    "Crashes of a process that held a session",
    "Power cuts that lost a write",
    "Reads that failed",
    "Slow writes",
    "Snapshots lost",
    "Freezes between commits",
    "Writers that woke without their lease",
    "Clock jumps forward",
    "Clock jumps back",
    "Runs cancelled by a token",
    "Tasks cancelled by a timeout",
    "Streams left early",
    "Drains between commits",
)

# One of these records is enough to show that a feature was reached.
_RECORDS = {
    r.Interrupted: "Recoveries",
    r.Deferred: "Effects deferred",
    r.RunReopened: "Runs reopened",
    r.RunBlocked: "Runs ended by a hook",
    r.AnswerRejected: "Answers sent back by a hook",
    r.Answered: "Answers from a final tool",
    r.OutputRequested: "Typed answers asked for or repaired",
    r.NoticeAdded: "Notices",
    r.HistoryFiltered: "Histories filtered",
    r.Skipped: "Fallbacks skipped",
    r.WindowLearned: "Overflows learned from",
    r.HandoffMade: "Handoffs",
    r.CompactionPoint: "Compactions",
    r.MessagesAdded: "Histories imported",
    r.Forked: "Forks",
    r.HistoryTruncated: "Rewinds",
}
_TOOLS = {"migrate": "Sequential calls", "start_job": "Calls that deferred their result"}
_LIMITS = ("max_tokens", "max_cost_usd", "max_seconds", "spending cap")

FEATURES = (
    "Model requests",
    "Retries",
    "Calls to a fallback",
    "Rate limits",
    "Replies continued",
    "Summaries",
    "Hosted searches",
    "Costs booked as billed",
    "Tool runs",
    "Parallel calls",
    "Idempotent calls run again",
    *_TOOLS.values(),
    "Waits for approval",
    "Waits for result",
    "Waits for outcome",
    "Waits inside a sub-agent",
    "Approvals with an edit",
    "Calls denied by a person",
    "Calls blocked by a hook",
    "Outcomes reported as unknown",
    "Inputs changed by a hook",
    "Arguments changed by a hook",
    "Results changed by a hook",
    "Results withheld by a hook",
    "Sub-agents",
    "Stops at max_rounds or max_tool_calls",
    *(f"Stops at {limit}" for limit in _LIMITS),
    "Messages cut",
    "Results cleared",
    "Tool searches",
    "Images",
    "Documents",
    *_RECORDS.values(),
    "Sessions with a snapshot",
    "Sessions forgotten",
    "Recorded results served",
    "Calls refused in a live fork",
    "Writers turned away as busy",
    "Submitted runs",
    "Keys sent again",
    "Inputs queued behind a run",
    "Inputs that steered",
    "Inputs sent to interrupt a run",
    "Submissions cancelled",
    "Readings resumed from an id",
    "Replayed steps",
)


def reached_in(witness: Witness) -> Counter[str]:
    reached = witness.reached.copy()
    reached["Model requests"] = len(witness.exchanges)
    for saved in witness.saved:
        reached.update(_shown_by(saved))
    for effects in witness.effects.values():
        reached["Tool runs"] += len(effects)
        reached["Idempotent calls run again"] += len(effects[1:])
        reached.update(_TOOLS[effect.name] for effect in effects if effect.name in _TOOLS)
    return reached


def _shown_by(saved: Saved) -> Iterator[str]:
    """Yield the features that one entry on the disk shows to have been reached."""
    if name := _RECORDS.get(type(saved.record)):
        yield name
    if saved.session != saved.root and saved.entry.seq == 1:
        yield "Sub-agents"
    for name, is_shown in _signs_in(saved).items():
        if is_shown:
            yield name


def _signs_in(saved: Saved) -> dict[str, object]:
    """Return the rows that an entry's kind can count for, each with a value that is true if so."""
    match saved.record:
        case r.InputAppended(message=message, steers=steers, changed_by=changed_by):
            return {
                "Images": message.images,
                "Documents": message.documents,
                "Inputs that steered": steers,
                "Inputs changed by a hook": changed_by,
            }
        case r.RunStarted(submitted=submitted):
            return {"Submitted runs": submitted}
        case r.CallOpened(row=row):
            return {
                "Retries": row.attempt > 1 and not row.fallback,
                "Calls to a fallback": row.fallback,
                "Summaries": row.purpose == "summary",
            }
        case r.CallClosed(closing=closing):
            return {
                "Rate limits": closing.error == "rate_limit",
                "Hosted searches": closing.searches,
                "Costs booked as billed": closing.billed,
            }
        case r.Replied(message=message, ends=ends, follow_up=follow_up):
            return {
                "Replies continued": follow_up and message.stop == "max_tokens",
                "Stops at max_rounds or max_tool_calls": ends == "limit",
            }
        case r.ToolChecked(arguments=arguments):
            return {"Arguments changed by a hook": arguments}
        case r.ToolDispatched():
            return {"Parallel calls": sum(slot.running for slot in saved.state.unsettled) > 1}
        case r.ToolWaiting(pending=[first, *_]):
            name = "Waits inside a sub-agent" if first.session else f"Waits for {first.wait}"
            return {name: True}
        case r.Decided(decision=decision):
            # A decision on a sub-agent's call is saved again in each session on its way down.
            return {"Approvals with an edit": decision.arguments and saved.session == saved.root}
        case r.ToolSettled(result=result, changed_by=changed_by, withheld=withheld):
            is_denied = result.status is ToolStatus.DENIED
            is_by_person = saved.record.by is not None
            is_by_hook = not is_by_person and not saved.record.restricted
            return {
                "Calls denied by a person": is_denied and is_by_person,
                "Calls blocked by a hook": is_denied and is_by_hook,
                "Outcomes reported as unknown": result.status is ToolStatus.UNKNOWN,
                "Results changed by a hook": changed_by and not withheld,
                "Results withheld by a hook": withheld,
                "Recorded results served": saved.record.served is not None,
                "Calls refused in a live fork": saved.record.restricted,
                "Tool searches": "found_tools" in (result.metadata or {}),
            }
        case r.Cut(reason=reason):
            return {"Results cleared" if reason == "cleared" else "Messages cut": True}
        case r.RunHalted(reason=reason):
            return {f"Stops at {limit}": limit in reason for limit in _LIMITS}
    return {}
