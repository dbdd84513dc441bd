"""Decides what becomes of each open call of a batch: it starts, waits, closes or is queued."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from tallyloop.config.preflight import PreflightError
from tallyloop.core import decide, tool_results
from tallyloop.core import records as r
from tallyloop.core.answer_tool import AnswerTool
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import APPROVAL_CONTEXT, ToolContext
from tallyloop.core.detach import detached_call
from tallyloop.core.errors import Blocked, HookError, Retry
from tallyloop.core.hooks import NO_HOOKS, HookMethods
from tallyloop.core.json_strings import decode_json_strings
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec, ToolStatus
from tallyloop.core.output import ANSWER_TOOL
from tallyloop.core.protocols import ContextGuard, ToolExecutor
from tallyloop.core.state import AgentState, Slot
from tallyloop.core.waiting import Wait
from tallyloop.loop import hooks
from tallyloop.loop.prefix import as_offered
from tallyloop.loop.run_context import LiveRunContext
from tallyloop.loop.runtime import LOG, Runtime
from tallyloop.loop.tool_run import checked_result

# A call of an unknown tool still goes to the executor, which words the error.
_UNKNOWN_TOOL = ToolSpec("", "", {})


class _EndsRun(Exception):
    """A hook has blocked a call, and with it the run."""

    def __init__(self, result: ToolResult, reason: str) -> None:
        self.result = result
        self.reason = reason


class _PolicyTools(ToolExecutor):
    """Runs the calls of a context policy's own tools."""

    def __init__(self, policy: ContextGuard, state: AgentState) -> None:
        self._policy = policy
        self._state = state

    @property
    def specs(self) -> Sequence[ToolSpec]:
        return ()

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        return await asyncio.to_thread(self._policy.run_tool, call, self._state)


class BatchPlan:
    """What is to be done next with each open call of the latest reply, while none is running.

    Attributes:
        built_in: The tools that are not the executor's, and that no hook sees, by name. They
            are the context policy's, and the one for a typed answer.
        catalogue: The tools that the model searches, if it is not offered them all.
    """

    def __init__(self, runtime: Runtime, cancel: CancelToken) -> None:
        components = runtime.components
        state = runtime.journal.state
        built_in = [*components.policy_tools(state), *components.answer_tools(state.run)]
        self.built_in = {spec.name: spec for spec in built_in}
        self.catalogue = components.catalogue()
        self._runtime = runtime
        self._cancel = cancel
        self._state = state
        self._effect_number = self._state.effect.number
        self._components = components
        self._executor = components.executor
        self._before_tool = components.hooks.before_tool
        self._specs = components.executor_specs()
        self._restriction = runtime.restriction()

    async def intent(self) -> list[r.Record]:
        """Return the records for all that can be decided now.

        Raises:
            Cancelled: The run was cancelled while a hook or a predicate was at work.
        """
        state = self._state
        if state.run.blocked is not None:
            return decide.blocking(state, state.run.blocked)
        try:
            return await self._intent_in_order()
        except _EndsRun as end:
            blocked = decide.settled(state, end.result)
            return [
                blocked if _settles(record, end.result.call_id) else record
                for record in decide.blocking(state, end.reason)
            ]

    async def _intent_in_order(self) -> list[r.Record]:
        """Decide on each call in the model's order, since one may have to follow those before."""
        intent: list[r.Record] = []
        # These are about the calls before the one in hand that will still lack a result.
        any_open = any_sequential = False
        any_handoff = self._state.run.next_agent is not None
        for slot in self._state.unsettled:
            spec = self.spec_of(slot.call)
            if not slot.waiting:
                if spec.handoff and (why := self._why_no_handoff(slot, spec.handoff, any_handoff)):
                    result = tool_results.not_run(slot.call, why)
                    records: list[r.Record] = [decide.settled(self._state, result)]
                else:
                    is_queued = any_sequential or (spec.sequential and any_open)
                    records = await self._intent_for(slot, spec, is_queued=is_queued)
                intent += records
                if records and type(records[-1]) is r.ToolSettled:
                    any_handoff = any_handoff or r.HandoffMade in map(type, records)
                    continue
            any_open = True
            any_sequential = any_sequential or spec.sequential
            any_handoff = any_handoff or spec.handoff is not None
        return intent

    def _why_no_handoff(self, slot: Slot, agent: str, follows_another: bool) -> str:
        """Return why a call of a handoff tool must not run, or "" if it may."""
        if slot.starts:
            return ""
        if follows_another:
            return "one reply can make only one handoff"
        if agent not in self._runtime.given.agents():
            LOG.error("The agent %r cannot be found. Put its handoff directly in `tools`.", agent)
            return "that agent cannot be reached"
        return ""

    async def _intent_for(self, slot: Slot, spec: ToolSpec, *, is_queued: bool) -> list[r.Record]:
        """Return the records for one call, which may not start yet if it `is_queued`."""
        state, call = self._state, slot.call
        pause = "pause" in (spec.on_unknown, self._runtime.config.on_unknown)
        start = r.ToolDispatched(self._effect_number, call.id, spec.idempotent, pause)
        if slot.starts:
            if result := self._result_in_place_of_repeat(slot, spec):
                pause = pause or slot.pause_if_unknown
                return [decide.settlement(state, result, pause_if_unknown=pause)]
            return [] if is_queued else [start]

        if self.catalogue and not (slot.checked or self._was_offered(call.name)):
            return [decide.settled(state, self.catalogue.refusal(call))]

        # Approvals are asked for at once, so that a person sees all the calls of a reply together.
        may_need_approval = spec.approval and not slot.approved
        if is_queued and not may_need_approval:
            return []
        if spec.conditional and not await self._is_available(slot, spec):
            return [
                decide.settled(state, tool_results.not_run(call, "its tool is not available now"))
            ]

        records: list[r.Record] = []
        if not slot.checked:
            checked = await self._checked(call, spec)
            if isinstance(checked, ToolResult):
                return [decide.settled(state, checked)]
            if checked is not call:
                records.append(r.ToolChecked(self._effect_number, call.id, checked.arguments))
            elif is_queued:
                records.append(r.ToolChecked(self._effect_number, call.id))
            call = checked

        if in_place_of_running := self._under_restriction(slot, call, spec):
            records += in_place_of_running
        elif (spec.approval or spec.client) and (refusal := self._refusal(call)):
            records.append(decide.settled(state, refusal))
        elif may_need_approval and await self._needs_approval(call):
            records.append(decide.wait_for(state, call, Wait.APPROVAL))
        elif not is_queued:
            records.append(decide.wait_for(state, call, Wait.RESULT) if spec.client else start)
        return records

    def _under_restriction(self, slot: Slot, call: ToolCall, spec: ToolSpec) -> list[r.Record]:
        """Return the records that serve or refuse a call, or none if it takes its usual course."""
        restriction, state = self._restriction, self._state
        if restriction is None or call.name in self.built_in:
            return []
        # A call that a person has approved is to run, even if their edit has made it match.
        position = None if slot.approved else restriction.position_of(call)
        if position is None or not self._was_offered(call.name):
            if call.name in restriction.allowed:
                return []
            result = tool_results.not_run(call, "its tool is not allowed to run in this session")
            return [replace(decide.settled(state, result), restricted=True)]

        result = replace(restriction.recorded[position].result, call_id=call.id)
        if result.status is ToolStatus.OK and (refusal := self._refusal(call)):
            return [decide.settled(state, refusal)]  # The tool no longer takes these arguments.
        self._restriction = restriction.after_serving(position)
        served = r.ToolSettled(self._effect_number, result, served=position)
        if spec.handoff and result.status is ToolStatus.OK:
            output = self._runtime.output_after_handoff(spec.handoff)
            return [r.HandoffMade(spec.handoff, output), served]
        return [served]

    async def _checked(self, call: ToolCall, spec: ToolSpec) -> ToolCall | ToolResult:
        """Return the call with the arguments that it is to run with, or else its result."""
        if decoded := decode_json_strings(call.arguments or {}, spec.parameters):
            call = replace(call, arguments=decoded)
        if not self._before_tool or call.name in self.built_in:
            return call
        try:
            with self._cancel.interrupting():
                return await hooks.before_tool(self._before_tool, call, self._context())
        except Blocked as blocked:
            result = tool_results.blocked(call, str(blocked))
            if blocked.end_run:
                raise _EndsRun(result, str(blocked)) from None
            return result
        except Retry as retry:
            return tool_results.failed(call, f"the tool did not run. {retry}")
        except HookError:
            return tool_results.not_run(call, "the application failed to check it")

    def _result_in_place_of_repeat(self, slot: Slot, spec: ToolSpec) -> ToolResult | None:
        """Return the result for a call that has been started before, unless it is to run again.

        Its tool was idempotent then, but a deploy may have changed anything since.
        """
        if not spec.idempotent or spec.client:
            return tool_results.unknown(slot.call, "the run was interrupted while it was running")
        if self._refusal(slot.call):
            return tool_results.cannot_repeat(slot.call)
        if decide.interrupted_too_often(slot):
            reason = f"the run was interrupted {slot.interruptions} times while it was running"
            return tool_results.unknown(slot.call, reason)
        return None

    def spec_of(self, call: ToolCall) -> ToolSpec:
        """Return the spec by which a call is treated."""
        if spec := self.built_in.get(call.name) or self._specs.get(call.name):
            return spec
        # An executor may run a tool that it does not list. That tool still needs its approval.
        for advertised in self._state.prefix.tools:
            if advertised.name == call.name and (advertised.approval or advertised.client):
                return replace(advertised, idempotent=False)
        return _UNKNOWN_TOOL

    def executor_and_hooks(self, call: ToolCall) -> tuple[ToolExecutor, HookMethods]:
        """Return what runs a call, and the hooks that see its result."""
        components, catalogue = self._components, self.catalogue
        if call.name not in self.built_in:
            return components.executor, components.hooks
        if catalogue and call.name == catalogue.search_tool.name:
            return catalogue.executor(partial(as_offered, components.advertiser)), NO_HOOKS
        if components.policy and call.name != ANSWER_TOOL:
            return _PolicyTools(components.policy, self._runtime.journal.state), NO_HOOKS
        return AnswerTool(self._runtime.parse_answer), NO_HOOKS

    def _context(self) -> LiveRunContext:
        return LiveRunContext(self._runtime, self._cancel)

    def _executor_lists(self, call: ToolCall) -> bool:
        return call.name in self._specs and call.name not in self.built_in

    def _was_offered(self, name: str) -> bool:
        return any(offered.name == name for offered in self._state.prefix.tools)

    async def _is_available(self, slot: Slot, spec: ToolSpec) -> bool:
        """Say whether a conditional tool was on offer in the request, and is still enabled."""
        if not self._was_offered(spec.name):
            return False
        with self._cancel.interrupting():
            try:
                return await self._executor.offer(spec, self._context()) is not None
            except Exception as error:
                if not slot.approved:
                    LOG.exception("The check of whether %s is enabled failed.", spec.name)
                    return False
                # The likely cause is a resume without `deps`, which should not cost the approval.
                raise PreflightError(
                    f"The check of whether {spec.name} is enabled raised {type(error).__name__}.",
                    "The call is still approved. Resume with the deps that the run began with.",
                    setting="deps",
                    subject=spec.name,
                ) from error

    def _refusal(self, call: ToolCall) -> ToolResult | None:
        """Return the error result for a call that its executor could never run, if this is one."""
        if not self._executor_lists(call):
            return None
        try:
            refusal = self._executor.refusal(detached_call(call))
            return checked_result(call, refusal) if refusal else None
        except Exception:
            LOG.exception("The check of %s's arguments failed, so it was passed over.", call.name)
            return None

    async def _needs_approval(self, call: ToolCall) -> bool:
        if not self._executor_lists(call):
            return True
        with self._cancel.interrupting():
            earlier = APPROVAL_CONTEXT.set(self._context())
            try:
                return await self._executor.needs_approval(detached_call(call))
            except Exception:
                LOG.exception("The approval check of %s failed, so the call waits.", call.name)
                return True
            finally:
                APPROVAL_CONTEXT.reset(earlier)


def _settles(record: r.Record, call: str) -> bool:
    return isinstance(record, r.ToolSettled) and record.result.call_id == call
