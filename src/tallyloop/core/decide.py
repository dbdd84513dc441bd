"""The loop's decisions, as pure functions from a state to the records that should follow it.

The loop performs effects and saves records. What those records are is decided here, where it can be
tested without a model, a tool or a store.
"""

from collections.abc import Callable
from functools import reduce

from msgspec.structs import replace

from tallyloop.core import codec, output, tool_results
from tallyloop.core import records as r
from tallyloop.core.errors import OutputError, StateError
from tallyloop.core.fold import apply
from tallyloop.core.limits import require_count
from tallyloop.core.messages import (
    AssistantMessage,
    OnUnknown,
    Stop,
    SystemMessage,
    Text,
    ToolCall,
    ToolResult,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.provider_pauses import AFTER_PAUSE, was_paused
from tallyloop.core.rounds import Round
from tallyloop.core.state import AgentState, Slot, answer_so_far
from tallyloop.core.text import excerpt
from tallyloop.core.usage import CallStatus, Closing, Usage, UsageSource
from tallyloop.core.view import is_input, unanswered_input
from tallyloop.core.waiting import Decision, Pending, Wait

# This is a user message because recent models refuse a history that ends with their own words.
_CONTINUE = UserMessage(
    "Your reply was cut off by the output limit. Continue exactly where it stopped.", automatic=True
)

_EDITED = "Note: the person who approved this call changed its arguments:"

# An idempotent tool call that has been cut off this often is not run again.
_MOST_INTERRUPTIONS = 4
_MOST_INTERRUPTIONS_WITH_SUBAGENT = 6


def out_of_rounds(state: AgentState) -> bool:
    """Return whether the run has used all its rounds, so that the model may call no more tools."""
    limits = state.run.limits
    if limits is None or limits.max_rounds is None:
        return False
    return state.run.rounds >= limits.max_rounds


def after_reply(
    state: AgentState, message: AssistantMessage, *, wrap_up: bool, max_truncated_resumes: int
) -> list[r.Record]:
    """Return the records for a finished reply, and for those of its calls that must not run.

    Args:
        state: The state in which the reply arrived.
        message: The reply.
        wrap_up: Whether this was the last generation of a run that is out of rounds.
        max_truncated_resumes: How many times in a row the run goes on from a reply that the
            output cap cut off.
    """
    calls = message.tool_calls
    truncated = message.stop is Stop.MAX_TOKENS
    ends = None
    why_no_tools = None
    if wrap_up:
        ends = Stop.LIMIT
        why_no_tools = "the run reached its limit of rounds"
    elif message.stop in (Stop.REFUSAL, Stop.OTHER):
        ends = message.stop
        why_no_tools = "the reply did not finish normally"
    elif calls and state.run.passes_max_tool_calls(state.run.count_of(calls)):
        ends = Stop.LIMIT
        why_no_tools = "the run reached its limit of tool calls"
    elif truncated and state.run.truncations >= max_truncated_resumes:
        ends = Stop.MAX_TOKENS
    elif not truncated and not calls:
        ends = Stop.END_TURN

    follow_up = None
    if ends is None and not calls:
        follow_up = AFTER_PAUSE if was_paused(message) else _CONTINUE
    records: list[r.Record] = [r.Replied(state.effect.number, message, ends, follow_up)]
    batch_number = state.effect.number + 1
    for call in calls:
        if why_no_tools:
            records.append(r.ToolSettled(batch_number, tool_results.not_run(call, why_no_tools)))
        elif call.arguments is None:
            result = tool_results.bad_arguments(call, cut_off=truncated and call is calls[-1])
            records.append(r.ToolSettled(batch_number, result))
    return records


def after_rejected_reply(state: AgentState, reason: str) -> list[r.Record]:
    """Return the records that tell the model why the provider rejected its reply.

    The history can grow only while no effect is under way, so the generation is deferred first.
    """
    note = SystemMessage(
        f"The server rejected your last reply, and no tool was run ({reason}). "
        "Try again. Call only the tools on offer, with arguments that fit their schemas."
    )
    if state.history[-1] == note:
        return []
    return [r.Deferred(state.effect.number), r.SystemAppended(note)]


def schema_up_front(
    state: AgentState, schema_mode: Callable[[output.OutputFormat], output.SchemaMode]
) -> list[r.Record]:
    """Return the record, if one is due, that gives a run's schema in a message before any reply.

    Unless the run's mode says so, that is only for a model which cannot be bound to the schema and
    has no tool to use first. Its first reply would otherwise be wasted.
    """
    run = state.run
    if run.output is None or run.answering or state.in_flight or state.open_call:
        return []
    is_due = run.output_mode == "prompt"
    if run.output_mode == "auto" and not state.prefix.tools:
        is_due = schema_mode(run.output) is output.SchemaMode.NEVER
    return [r.OutputRequested(output.request_for(run.output, None))] if is_due else []


def after_answer(
    state: AgentState,
    reply: r.Replied,
    parse: Callable[[str], object],
    *,
    schema_was_sent: bool,
    most_repairs: int,
) -> tuple[list[r.Record], OutputError | None]:
    """Check a reply that would end a run which needs a structured answer.

    A valid answer ends the run. Otherwise the model is asked for one. That counts as a repair only
    if the model had been shown the schema.

    Args:
        state: The state in which the reply arrived.
        reply: The record that `after_reply` made for it.
        parse: Raises `ValueError` for the text of an invalid answer.
        schema_was_sent: Whether the request carried the schema.
        most_repairs: How many times an invalid answer may be sent back.

    Returns:
        The records to use in place of `reply`, and the error that ends the run if it has no
        repairs left.
    """
    run = state.run
    answer = answer_so_far(run, reply.message.text)
    assert run.output
    repair = schema_was_sent or run.answering
    problem = _problem_with(answer, parse)
    # Prose stands for the `str` of a union only if the model knew that it had other choices.
    is_uninformed = not repair and output.is_prose(answer, run.output)
    if problem is None and not is_uninformed:
        return [reply], None
    not_final = r.Replied(reply.effect, reply.message)
    if repair and run.repairs >= most_repairs:
        return [not_final], OutputError(
            f"The answer is not a valid {run.output.name} after {run.repairs} repairs ({problem}). "
            "Resume to try once more, or simplify the type."
        )
    request = output.request_for(run.output, problem if repair else None)
    return [not_final, r.OutputRequested(request, repair)], None


def reopening(state: AgentState, parse: Callable[[str], object]) -> list[r.Record]:
    """Return the records that let a stopped run go on.

    A run that ran out of repairs has a history that ends with the model's invalid answer, so the
    model is also asked once more.
    """
    reopened = r.RunReopened()
    after = apply(state, reopened)
    run = state.run
    if after.idle or not run.output or not isinstance(after.history[-1], AssistantMessage):
        return [reopened]
    request = output.request_for(run.output, _problem_with(run.text, parse))
    return [reopened, r.OutputRequested(request, repair=True)]


def _problem_with(answer: str, parse: Callable[[str], object]) -> str | None:
    """Return what is wrong with a structured answer, or `None` if it is valid."""
    try:
        parse(answer)
    except ValueError as error:
        return excerpt(str(error), 1000)
    return None


def recovery(
    state: AgentState, open_call_cost: int | None, on_unknown: OnUnknown = "report"
) -> list[r.Record]:
    """Return the records that settle whatever was in flight when a process or task died.

    Args:
        state: The state as the journal left it.
        open_call_cost: The estimated cost of the open call, in case its row has none.
        on_unknown: With "pause", every call whose outcome is unknown waits for a person.
    """
    closing = close_open_call(state, open_call_cost)
    if not state.at_work:
        return closing  # only a summary can have been in flight
    records = [r.Interrupted(), *closing]
    for slot in state.unsettled:
        if slot.running and not slot.idempotent:
            result = tool_results.unknown(slot.call, "the run was interrupted while it was running")
            pause = slot.pause_if_unknown or on_unknown == "pause"
            records.append(settlement(state, result, pause_if_unknown=pause))
    after = reduce(apply, records, state)
    if after.at_work:  # those results may have ended or paused the run
        records.append(r.Recovered(after.effect.number))
    return records


def settlement(state: AgentState, result: ToolResult, *, pause_if_unknown: bool) -> r.Record:
    """Return the record for a call's result, or for its waiting if the outcome must be supplied."""
    if pause_if_unknown and result.status is ToolStatus.UNKNOWN and state.run.blocked is None:
        return wait_for(state, state.batch[result.call_id].call, Wait.OUTCOME)
    return settled(state, result)


def settled(state: AgentState, result: ToolResult, by: str | None = None) -> r.ToolSettled:
    """Return the record for a call's result, which tells the model of any edit by an approver."""
    slot = state.batch[result.call_id]
    if slot.is_edited:
        result = replace(result, content=(*result.parts, _note_of_edit(slot)))
    return r.ToolSettled(state.effect.number, result, by)


def _note_of_edit(slot: Slot) -> Text:
    """Name only what the approver changed, since a hook may have added what the model never saw."""
    before, after = slot.unedited or {}, slot.call.arguments or {}
    changes = [
        f"{name} was set to {codec.dumps(value).decode()}"
        for name, value in after.items()
        if name not in before or before[name] != value
    ]
    changes += [f"{name} was left out" for name in before if name not in after]
    return Text(f"{_EDITED} {'; '.join(changes)}.")


def final_result(state: AgentState, latest: Round) -> tuple[ToolCall, ToolResult] | None:
    """Return the first call of the `latest` round whose result is the run's answer, if any is."""
    final = [spec.name for spec in state.prefix.tools if spec.final]
    for call, result in latest:
        if (result.final or call.name in final) and result.status is ToolStatus.OK:
            *parts, last = result.parts
            if parts and isinstance(last, Text) and last.text.startswith(_EDITED):
                return call, replace(result, content=parts)  # That note is for the model alone.
            return call, result
    return None


def blocking(state: AgentState, reason: str) -> list[r.Record]:
    """Return the records that stop the run for good, and close the calls that are not running."""
    slots = [slot for slot in state.unsettled if not slot.running]
    closing = (settled(state, tool_results.given_up(slot, "the run was stopped")) for slot in slots)
    return [r.RunBlocked(reason), *closing]


def wait_for(state: AgentState, call: ToolCall, wait: Wait) -> r.ToolWaiting:
    """Return the record that makes one of the run's own tool calls wait."""
    return r.ToolWaiting(state.effect.number, call.id, (Pending(call, wait),))


def after_decision(state: AgentState, decision: Decision) -> list[r.Record]:
    """Return the records for a decision. A result for one of the run's own calls settles it."""
    if decision.result is None or decision.call not in state.batch:
        return [r.Decided(decision)]
    settling = settled(state, decision.result, decision.by)
    name = state.batch[decision.call].call.name
    agent = next((spec.handoff for spec in state.prefix.tools if spec.name == name), None)
    if agent and decision.result.status is ToolStatus.OK:
        return [r.HandoffMade(agent, state.run.output), settling]
    return [settling]


def fork(
    source: str, state: AgentState, length: int | None = None, labels: dict[str, str] | None = None
) -> r.Forked:
    """Return the first record of a session that copies the first `length` messages of `source`.

    Tool calls that have no result yet remain the source's to run, so the copy closes them.
    """
    if state.batch:
        state = reduce(apply, abandonment(state, "the conversation was forked"), state)
    history = state.history[:length]
    view = state.view
    if len(history) < len(state.history):
        view = view.truncated(history, len(state.history))
    handoffs = tuple(each for each in state.handoffs if each[0] <= len(history))
    return r.Forked(
        source, tuple(history), view, state.prefix, labels or {}, handoffs, state.restriction
    )


def length_before(state: AgentState, turns: int) -> int:
    """Return the length of the history without its last `turns` turns.

    Raises:
        ConfigError: `turns` is not a whole number, zero or more.
        StateError: The history has fewer turns than that.
    """
    require_count("turns", turns, least=0)
    length, found = len(state.history), 0
    while found < turns:
        if length == 0:
            raise StateError(f"It cannot go back {turns}, as its number of turns is {found}.")
        length -= 1
        if is_input(state.history[length]):
            found += 1
    return length


def abandonment(state: AgentState, reason: str) -> list[r.Record]:
    """Return the records that cancel the run, closing its open row and all its tool calls."""
    results = (settled(state, tool_results.given_up(slot, reason)) for slot in state.unsettled)
    return [*close_open_call(state), *results, r.RunCancelled()]


def making_way(state: AgentState) -> list[r.Record]:
    """Return the records that give up what remains of an interrupted run, before new input."""
    if state.effect.recovered and not state.pending:
        return abandonment(state, "new input arrived first")
    return []


def refusal_of_input(state: AgentState) -> list[r.Record]:
    """Return the record, if one is needed, that refuses the latest input after an overflow.

    An input that was too large to get any reply must not block the next one.
    """
    index = unanswered_input(state.history, state.view.start)
    if index is None or index in state.view.hidden:
        return []
    return [r.InputRefused(index)]


def close_open_call(state: AgentState, cost: int | None = None) -> list[r.Record]:
    """Return the record, if one is needed, that closes a row whose request is no longer running.

    `cost` is used if the row was opened without one, before the prices were loaded.
    """
    row = state.open_call
    if row is None:
        return []
    if row.cost is not None:
        cost = row.cost
    if state.call_deferred:
        # The request was never sent, so it was free. An unknown price still stays unknown.
        no_cost = None if cost is None else 0
        closing = Closing(CallStatus.CANCELLED, UsageSource.NONE, Usage(), no_cost)
    else:
        closing = Closing(CallStatus.INTERRUPTED, UsageSource.ESTIMATE, row.usage, cost)
    return [r.CallClosed(row.id, closing)]


def interrupted_too_often(slot: Slot) -> bool:
    """Say whether to stop running a call again, since it may be what kills its process.

    A call with a sub-agent gets more tries, so that the sub-agent first gives up its own call.
    """
    most = _MOST_INTERRUPTIONS_WITH_SUBAGENT if slot.spent else _MOST_INTERRUPTIONS
    return slot.interruptions >= most
