"""Has the loop plan a recorded reply's tool calls, and checks their results without running any."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core import tool_results
from tallyloop.core.answer_tool import AnswerTool
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import ToolContext
from tallyloop.core.detach import detached_call
from tallyloop.core.errors import describe_error
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec, ToolStatus
from tallyloop.core.output import ANSWER_TOOL
from tallyloop.core.state import AgentState, Slot
from tallyloop.core.text import excerpt
from tallyloop.core.waiting import Wait
from tallyloop.loop.batch_plan import BatchPlan
from tallyloop.replay import hook_check
from tallyloop.replay.cursor import Cursor
from tallyloop.replay.findings import Finding
from tallyloop.replay.output_check import note_unknown_type
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime
from tallyloop.replay.search_check import check_search
from tallyloop.replay.wording import json_text, message_text
from tallyloop.tools.results import INVALID_ARGUMENTS


class _Treatment(NamedTuple):
    """What one wave does with one call. With no `record`, the call is left for a later wave."""

    arguments: dict[str, Any] | None
    record: r.Record | None = None
    ends_run: bool = False

    @property
    def wait(self) -> Wait | None:
        return self.record.pending[0].wait if type(self.record) is r.ToolWaiting else None

    @property
    def result(self) -> ToolResult | None:
        return self.record.result if type(self.record) is r.ToolSettled else None

    def text(self, name: str) -> str:
        what = "It is left until earlier calls have finished."
        if type(self.record) is r.ToolDispatched:
            what = "It runs."
        elif self.wait:
            what = f"It waits for its {self.wait}."
        elif self.result and self.result.status is ToolStatus.NOT_RUN:
            what = "It is not run."  # The reason can depend on tools that are not listed now.
        elif self.result:
            what = f"It does not run{', and the run ends' if self.ends_run else ''}."
            what += f"\n{message_text(self.result)}"
        return f"{name} {json_text(self.arguments)}\n{what}"


class _Plan(BatchPlan):
    """A plan that knows which calls' functions lacked `deps`, and asks no server for approval.

    Args:
        runtime: The agent.
        recorded: What the run did with each call, by its id.
        asks_hooks: False takes from `recorded` what `before_tool` decided, and does not call it.

    Attributes:
        treatments: What `make` has decided to do with each call, by its id.
        lacked_deps: The ids of the calls for which a function read `deps` that were not given.
    """

    def __init__(
        self, runtime: ReplayRuntime, recorded: dict[str, _Treatment], *, asks_hooks: bool
    ) -> None:
        super().__init__(runtime, CancelToken())
        self._replay = runtime
        self._recorded = recorded
        self._asks_hooks = asks_hooks
        self.treatments: dict[str, _Treatment] = {}
        self.lacked_deps: set[str] = set()

    async def make(self) -> Self:
        """Decide on the calls, and return this plan."""
        self.treatments = _treatments_in(self._state, await self.intent())
        return self

    async def _intent_for(self, slot: Slot, spec: ToolSpec, *, is_queued: bool) -> list[r.Record]:
        notes = self._replay.notes
        notes.lacked_deps = False
        try:
            return await super()._intent_for(slot, spec, is_queued=is_queued)
        finally:
            if notes.lacked_deps:
                self.lacked_deps.add(slot.call.id)

    async def _checked(self, call: ToolCall, spec: ToolSpec) -> ToolCall | ToolResult:
        if self._asks_hooks:
            return await super()._checked(call, spec)
        recorded = self._recorded[call.id]
        return recorded.result or replace(call, arguments=recorded.arguments)

    async def _needs_approval(self, call: ToolCall) -> bool:
        if call.name in self._replay.tools.borrowed:
            return self._recorded[call.id].wait is Wait.APPROVAL
        return await super()._needs_approval(call)


def wave_length(cursor: Cursor) -> int:
    """Return how many of the next entries are the loop's plan for calls of which none is running.

    It is 0 if they come from outside the loop, as a person's denial or a cancellation does.
    """
    state = cursor.state
    if state.run.blocked is not None or any(slot.running for slot in state.batch.values()):
        return 0
    undecided = {slot.call.id for slot in state.unsettled if not slot.waiting}
    length, only_closes = 0, True
    while undecided:
        record = cursor.peek(length)
        named = cursor.peek(length + 1) if type(record) is r.HandoffMade else record
        call = _call_of(named)
        if type(record) is r.RunBlocked and length == 0:
            return 1 + len(state.unsettled)
        if call not in undecided:
            break
        if not isinstance(record, r.ToolChecked | r.HandoffMade):
            undecided.remove(call)
        only_closes = only_closes and type(record) is r.ToolSettled
        length += 1
    if length and only_closes and _is_given_up(cursor):
        return 0
    return length


def _call_of(record: r.Record | None) -> str:
    if isinstance(record, r.ToolChecked | r.ToolDispatched | r.ToolWaiting):
        return record.call
    return record.result.call_id if type(record) is r.ToolSettled else ""


def _is_given_up(cursor: Cursor) -> bool:
    """Say whether the next results close calls after a cancellation, or after a call timed out."""
    ahead = 0
    while type(cursor.peek(ahead)) is r.ToolSettled:
        ahead += 1
    if type(cursor.peek(ahead)) is r.RunCancelled:
        return True
    first = cursor.peek()
    assert type(first) is r.ToolSettled
    return first.result == tool_results.behind_unfinished(
        cursor.state.batch[first.result.call_id].call
    )


async def check_wave(
    runtime: ReplayRuntime, entries: Sequence[r.Entry], *, asks_hooks: bool = True
) -> Finding | None:
    """Compare the recorded plan for a wave with the one that the loop makes now.

    Args:
        runtime: The agent, in the state before the plan.
        entries: The recorded plan.
        asks_hooks: False takes the decisions of `before_tool` from the recorded plan.
    """
    state = runtime.journal.state
    recorded = _treatments_in(state, [entry.record for entry in entries])
    try:
        plan = await _Plan(runtime, recorded, asks_hooks=asks_hooks).make()
    except Exception as error:
        summary = "Planning these tool calls now fails."
        return Finding(DifferenceKind.ERROR, summary, "", describe_error(error))
    now = plan.treatments
    differing = [id for id in recorded if not _is_same(recorded[id], now[id])]
    for id in recorded:
        # A predicate that raises makes its call wait, which may be just what the run recorded.
        if id in plan.lacked_deps and id not in differing:
            runtime.notes.skip_for_lack_of_deps(_decision_on(state.batch[id].call))
    if not differing:
        return None

    again = await _Plan(runtime, recorded, asks_hooks=asks_hooks).make()
    # A call that ends the run decides what becomes of the others, so it comes first.
    differing.sort(key=lambda id: not (recorded[id].ends_run or now[id].ends_run))
    follows_unchecked_call = False
    for id in differing:
        old, new = recorded[id], now[id]
        is_only_queued_differently = old.arguments == new.arguments and None in (
            old.record,
            new.record,
        )
        if follows_unchecked_call and is_only_queued_differently:
            continue
        finding = await _confirmed(runtime, state.batch[id].call, old, [plan, again])
        if finding is not None:
            seqs = [entry.seq for entry in entries if _call_of(entry.record) == id]
            return finding._replace(seq=min(seqs, default=entries[0].seq))
        if old.ends_run or new.ends_run:
            break
        follows_unchecked_call = True
    was_blocked = any(each.ends_run for each in recorded.values())
    if asks_hooks and runtime.components.hooks.before_tool and not was_blocked:
        # What the hooks decide is unchecked, but an approval that comes after them need not be.
        return await check_wave(runtime, entries, asks_hooks=False)
    return None


async def _confirmed(
    runtime: ReplayRuntime, call: ToolCall, recorded: _Treatment, plans: list[_Plan]
) -> Finding | None:
    """Return the difference on one call if it is sure, given two plans that were made in turn."""

    async def check() -> Finding | None:
        plan = plans.pop(0)
        runtime.notes.lacked_deps = call.id in plan.lacked_deps
        finding = _compare_treatments(call, recorded, plan.treatments[call.id])
        if finding and finding.kind is DifferenceKind.APPROVAL:
            return finding._replace(is_about_settings=runtime.is_approval_changed(call.name))
        return finding

    return await runtime.notes.confirmed(_decision_on(call), check)


def _decision_on(call: ToolCall) -> str:
    """Return how the decision on a call is named in the list of what is unchecked."""
    return f"What before_tool or an approval function decides on {excerpt(call.name, 80)}"


def _treatments_in(state: AgentState, records: Sequence[r.Record]) -> dict[str, _Treatment]:
    treatments = {slot.call.id: _Treatment(slot.call.arguments) for slot in state.unsettled}
    is_blocked = any(type(record) is r.RunBlocked for record in records)
    for record in records:
        if type(record) is r.ToolChecked:
            if record.arguments is not None:
                treatments[record.call] = _Treatment(record.arguments)
        elif call := _call_of(record):
            is_denied = type(record) is r.ToolSettled and record.result.status is ToolStatus.DENIED
            treatments[call] = _Treatment(
                treatments[call].arguments, record, is_blocked and is_denied
            )
    return treatments


def _is_same(old: _Treatment, new: _Treatment) -> bool:
    """Say whether a call is treated the same, whatever options for a crash its start records."""
    both_start = type(old.record) is type(new.record) is r.ToolDispatched
    return old == new or (both_start and old.arguments == new.arguments)


def _compare_treatments(call: ToolCall, old: _Treatment, new: _Treatment) -> Finding | None:
    was, text = old.text(call.name), new.text(call.name)
    if was == text:
        return None
    name = excerpt(call.name, 80)
    results = [result for result in (old.result, new.result) if result]
    statuses = {result.status for result in results}
    if any(_is_invalid(call, result) for result in results):
        kind, summary = DifferenceKind.ARGUMENTS, _arguments_summary(name, new.result)
    elif old.arguments != new.arguments or statuses & {ToolStatus.DENIED, ToolStatus.ERROR}:
        kind, summary = DifferenceKind.HOOK, f"before_tool now decides differently on {name}."
    elif not results and Wait.APPROVAL in (old.wait, new.wait):
        needs = "now needs" if new.wait is Wait.APPROVAL else "no longer needs"
        kind, summary = DifferenceKind.APPROVAL, f"This call of {name} {needs} approval."
    else:
        kind, summary = DifferenceKind.TOOLS, f"This call of {name} is now treated differently."
        if new.result:
            text += f"\n{new.result.text}"
    return Finding(kind, summary, was, text)


def _is_invalid(call: ToolCall, result: ToolResult) -> bool:
    return result.text.startswith(tool_results.failed(call, INVALID_ARGUMENTS).text)


def _arguments_summary(name: str, refusal: ToolResult | None) -> str:
    if refusal is None:
        return f"The arguments of this call of {name} were refused, and are now valid."
    return f"The arguments of this call of {name} no longer validate."


async def check_result(
    runtime: ReplayRuntime, record: r.ToolSettled, handed_to: str | None
) -> Finding | None:
    """Check a result that a tool returned or a person supplied.

    Args:
        runtime: The agent, in the state before the result.
        record: The result.
        handed_to: The agent that the call passed the conversation to, if it did.
    """
    state = runtime.journal.state
    slot = state.batch[record.result.call_id]
    call, result = slot.call, _as_hooks_left_it(slot, record.result)
    if result.status not in (ToolStatus.OK, ToolStatus.ERROR) and not record.changed_by:
        return None  # It is a denial, or the loop's own word on a call that did not finish.
    if call.name == ANSWER_TOOL and state.run.output_mode == "tool":
        return await _check_answer(runtime, call, result)
    components = runtime.components
    spec = components.executor_specs().get(call.name)
    if spec is None and any(each.name == call.name for each in components.policy_tools(state)):
        catalogue = components.catalogue()
        if catalogue and call.name == catalogue.search_tool.name and result.status is ToolStatus.OK:
            return await check_search(runtime, catalogue, call, result)
        return None

    if slot.running and (finding := _check_arguments(runtime, call, result, record)):
        return finding
    if finding := await hook_check.check_result(runtime, call, result, record):
        return finding
    target = spec.handoff if spec else None
    if result.status is ToolStatus.OK and target != handed_to:
        summary = f"{excerpt(call.name, 80)} now passes the conversation to another agent, or none."
        return Finding(DifferenceKind.HANDOFF, summary, handed_to or "(none)", target or "(none)")
    return None


def _as_hooks_left_it(slot: Slot, result: ToolResult) -> ToolResult:
    """Take off the notes of an approver's edit and of an interruption, which no hook saw."""
    notes = 1 if slot.is_edited else 0
    if slot.running and slot.interruptions and result.status is ToolStatus.ERROR:
        notes += 1
    return replace(result, content=result.parts[:-notes]) if notes else result


def _check_arguments(
    runtime: ReplayRuntime, call: ToolCall, result: ToolResult, record: r.ToolSettled
) -> Finding | None:
    if record.changed_by and result.status is not ToolStatus.OK:
        return None  # A hook has hidden whether it was the arguments that failed.
    try:
        refusal = runtime.tools.refusal(detached_call(call))
    except Exception as error:
        if result.status is ToolStatus.ERROR:
            return None  # In the run, such an exception became the call's result.
        refusal = tool_results.failed(call, describe_error(error))
    was_refused = _is_invalid(call, result) and call.name not in runtime.tools.borrowed
    if (refusal is not None) == was_refused or (refusal and refusal.text == result.text):
        return None
    heading = f"{call.name} {json_text(call.arguments)}"
    was = f"{heading}\n{result.text if was_refused else 'It runs.'}"
    text = f"{heading}\n{refusal.text if refusal else 'It runs.'}"
    summary = _arguments_summary(excerpt(call.name, 80), refusal)
    return Finding(DifferenceKind.ARGUMENTS, summary, was, text)


async def _check_answer(
    runtime: ReplayRuntime, call: ToolCall, result: ToolResult
) -> Finding | None:
    if not runtime.knows_type:
        note_unknown_type(runtime, runtime.journal.state.run.output)
        return None
    context = ToolContext(call.id, CancelToken(), runtime.journal.context)
    now = await AnswerTool(runtime.parse_answer).execute(call, context)
    if now.status is result.status:
        return None
    summary = "This answer was invalid, and now parses."
    if result.status is ToolStatus.OK:
        summary = f"This answer no longer parses as {runtime.answer_form()[0].name}."
    answer = json_text(call.arguments)
    was, text = f"{answer}\n{result.text}", f"{answer}\n{now.text}"
    return Finding(DifferenceKind.ANSWER, summary, was, text)
