"""Turns a caller's approvals, denials and results into decisions on waiting tool calls.

A caller that crashed may not know whether its decision was saved, so it must be safe to give the
same one again. A repeat produces nothing. One that contradicts an earlier decision, or that does
not suit what the call waits for, raises `StateError`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tallyloop.core.errors import StateError
from tallyloop.core.messages import ToolCall, ToolResult, ToolStatus
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt
from tallyloop.core.waiting import APPROVED, Decision, Pending, Wait, checksum

# The ways in which a caller can name a tool call: its id, the call, or its `Pending`.
CallRef: TypeAlias = str | ToolCall | Pending

_REMEDIES = {
    Wait.APPROVAL: "Approve or deny it.",
    Wait.RESULT: "Supply the result, or deny the call.",
    Wait.OUTCOME: "Find out what happened, and supply that as its result.",
}


def id_of(call: CallRef) -> str:
    """Return the id of the tool call that a caller has named."""
    if not isinstance(call, CallRef):
        raise StateError(f"Name a call by its id or its Pending, not a {type(call).__name__}.")
    return call if isinstance(call, str) else call.id


def approved(
    state: AgentState, calls: Sequence[CallRef], arguments: dict[str, Any] | None, by: str | None
) -> list[Decision]:
    """Return the decisions that approve these calls, or one call with other `arguments`."""
    chosen = _calls_to_decide(state, calls, APPROVED, (Wait.APPROVAL,))
    named = {id_of(call) for call in calls}
    if arguments is not None and max(len(named), len(chosen)) > 1:
        raise StateError("New arguments are for one call. Name that call alone.")

    given = Decision("", Wait.APPROVAL, arguments=arguments).checksum
    for call in named - {pending.id for pending in chosen}:
        if state.run.checksums.get(call) != given:
            raise StateError(
                f"Call {call} has been approved with other arguments already, and that stands."
            )
    if not named and not chosen and given is not None and given not in state.run.checksums.values():
        raise StateError(f"No call waits for approval. {_what_waits(state)}")
    return [Decision(each.id, each.wait, arguments=arguments, by=by) for each in chosen]


def denied(
    state: AgentState, calls: Iterable[CallRef], reason: str, by: str | None
) -> list[Decision]:
    """Return the decisions that deny these calls, and give the model the reason."""
    text = f"This call was denied, so it did not run. {reason}".strip()
    chosen = _calls_to_decide(state, calls, ToolStatus.DENIED, (Wait.APPROVAL, Wait.RESULT))
    return [
        Decision(pending.id, pending.wait, ToolResult(text, pending.id, ToolStatus.DENIED), by=by)
        for pending in chosen
    ]


def supplied(
    state: AgentState, result: ToolResult, by: str | None, *, is_rewritten: bool = False
) -> list[Decision]:
    """Return the decision that gives a call this result, or none if it has that result already.

    Args:
        state: The agent's state.
        result: The result, which names its call.
        by: Who supplied it.
        is_rewritten: Whether hooks change results. What was first supplied is then not known, so
            any later result of the same status counts as a repeat, as does any at all
            if a hook made that an error.
    """
    call = result.call_id
    is_waiting = any(pending.id == call for pending in state.pending)
    if is_rewritten and not is_waiting and state.run.verdicts.get(call) == ToolStatus.ERROR:
        return []
    chosen = _calls_to_decide(state, [call], result.status, (Wait.RESULT, Wait.OUTCOME))
    if not chosen and not is_rewritten and state.run.checksums.get(call) != checksum(result):
        raise StateError(f"Call {call} has been given another result already, and that stands.")
    return [Decision(pending.id, pending.wait, result, by=by) for pending in chosen]


def _calls_to_decide(
    state: AgentState, calls: Iterable[CallRef], verdict: str, waits: tuple[Wait, ...]
) -> list[Pending]:
    """Return those of the named calls that still need this verdict.

    Args:
        state: The agent's state.
        calls: The calls to decide. If there are none, all that wait for approval are meant.
        verdict: The decision, as `Decision.verdict` would give it.
        waits: The kinds of wait that this decision can answer.
    """
    waiting = {pending.id: pending for pending in state.pending}
    verdicts = state.run.verdicts
    named = list(dict.fromkeys(id_of(call) for call in calls))  # in order, without repeats
    if not named:
        named = [pending.id for pending in waiting.values() if pending.wait is Wait.APPROVAL]
    if not named and verdict not in verdicts.values():
        raise StateError(f"No call waits for approval. {_what_waits(state)}")

    chosen = []
    for call in named:
        pending = waiting.get(call)
        earlier = verdicts.get(call)
        if pending and pending.wait in waits:
            chosen.append(pending)
        elif earlier == verdict:
            continue
        elif pending:
            raise StateError(_with_remedy(pending))
        elif earlier:
            raise StateError(f"Call {call} has been decided already ({earlier}), and that stands.")
        else:
            raise StateError(f"No call {excerpt(call, 60)!r} is waiting. {_what_waits(state)}")
    return chosen


def _what_waits(state: AgentState) -> str:
    """Describe the first waiting call, as advice at the end of an error message."""
    if not state.pending:
        return "The run is not paused."
    return _with_remedy(state.pending[0])


def _with_remedy(pending: Pending) -> str:
    return f"{pending}. {_REMEDIES[pending.wait]}"
