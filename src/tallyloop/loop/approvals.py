"""Checks an approver's edit or a supplied result, and makes the records of decisions."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tallyloop.core import decide
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import Blocked, InputError, Retry, StateError
from tallyloop.core.messages import ToolStatus
from tallyloop.core.records import Record
from tallyloop.core.waiting import Decision, Pending
from tallyloop.loop import hooks
from tallyloop.loop.checks import check_size
from tallyloop.loop.documents.reading import read_documents
from tallyloop.loop.run_context import LiveRunContext
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.tool_run import checked_result


async def check_edit(runtime: Runtime, call_id: str, arguments: dict[str, Any]) -> None:
    """Raise `InputError` unless a call that waits for approval could run with these arguments."""
    pending = _pending(runtime, call_id)
    offered = runtime.journal.state.prefix.tools
    if pending.session:
        offered = await runtime.host.tools_of_child(pending.session)
    call = replace(pending.call, arguments=arguments)
    if problem := runtime.components.problem_with_edit(call, offered, is_own=not pending.session):
        raise InputError(
            f"Those arguments do not suit {call.name} ({problem}). The call still waits. "
            "Give all of its arguments, and not only those that change."
        )


async def records_of_decisions(runtime: Runtime, decisions: Sequence[Decision]) -> list[Record]:
    """Return the records for these decisions, once hooks have seen any results that they supply."""
    checked = []
    for decision in decisions:
        trail = hooks.HookTrail()
        checked.append((await _checked(runtime, decision, trail), trail))
    records: list[Record] = []
    for decision, trail in checked:
        records += map(trail.noted_on, decide.after_decision(runtime.journal.state, decision))
    return records


async def _checked(runtime: Runtime, decision: Decision, trail: hooks.HookTrail) -> Decision:
    """Return a decision with any result that it supplies as the agent's hooks leave that.

    Raises:
        InputError: The result has a document that cannot be used.
        Blocked: A hook has refused the result.
        HookError: A hook has failed.
    """
    result, methods = decision.result, runtime.components.hooks
    if result is None or result.status is ToolStatus.DENIED:
        return decision
    await read_documents(result)
    if not methods.see_results:
        return decision
    call, context = _pending(runtime, decision.call).call, LiveRunContext(runtime, CancelToken())
    try:
        result = await hooks.on_result(methods, call, result, context, trail)
    except Retry as retry:  # Here it is the caller, and not the model, who must try again.
        raise Blocked(str(retry)) from retry
    check_size(result)
    return replace(decision, result=checked_result(call, result))


def _pending(runtime: Runtime, call_id: str) -> Pending:
    for pending in runtime.journal.state.pending:
        if pending.id == call_id:
            return pending
    raise StateError(f"Tool call {call_id} is not waiting for a decision.")
