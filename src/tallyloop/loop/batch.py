"""One tool batch: its calls run side by side, and each result is saved as it arrives."""

import asyncio
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core import decide, tool_results
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.errors import Cancelled, CheckpointError
from tallyloop.core.events import ToolStarted
from tallyloop.core.messages import ToolCall, ToolResult, ToolStatus
from tallyloop.core.state import Phase, Slot
from tallyloop.loop.batch_plan import BatchPlan
from tallyloop.loop.children import ToolUnfinished
from tallyloop.loop.cleanup import WRITE_WAIT_SECONDS, wait_despite_cancellation
from tallyloop.loop.mailbox import Mailbox
from tallyloop.loop.run_context import CallContext, ParentCalls
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.tool_run import ToolRun

# After its tools, a cancelled sub-agent has a few writes to wait for, such as its lease's release.
_SECONDS_FOR_A_SUBAGENT_TO_SAVE = 8 * WRITE_WAIT_SECONDS


async def perform_batch(runtime: Runtime, cancel: CancelToken) -> None:
    """Run the open calls of the latest reply, in as many waves as its sequential calls make.

    The caller saves whatever is recorded last.
    """
    journal = runtime.journal
    await _Wave(runtime, cancel).perform(cancel)
    while journal.state.phase is Phase.TOOLS:
        if runtime.suspended:
            journal.defer()  # Whoever resumes the run must not take this for a crash.
            return
        await _Wave(runtime, cancel).perform(cancel)


class _Running(NamedTuple):
    run: ToolRun
    task: asyncio.Task[None]
    cancel: CancelToken


class _Wave:
    """Runs side by side those open calls that can start now.

    Each call's task and its timers race to post a result on one queue, and the first one wins.
    """

    def __init__(self, runtime: Runtime, cancel: CancelToken) -> None:
        self._runtime = runtime
        self._journal = runtime.journal
        self._effect_number = runtime.journal.state.effect.number
        self._plan = BatchPlan(runtime, cancel)
        self._running: dict[str, _Running] = {}
        # The result of each call that was given up, until its sub-agent has stopped.
        self._stopping: dict[str, ToolResult] = {}
        self._parent_calls: ParentCalls | None = None
        self._timers: list[asyncio.TimerHandle] = []
        self._results: Mailbox[ToolResult | ToolUnfinished] = Mailbox()
        self._failure: Exception | None = None  # It is raised once the other calls have finished.
        self._task_cancelled = False

    async def perform(self, cancel: CancelToken) -> None:
        """Run every call that can start, and return when none is running."""
        try:
            cancel.raise_if_cancelled()
            calls = await self._begin(cancel)
        except Cancelled as cancelled:
            self._journal.end(cancelled)
            return
        try:
            self._parent_calls = ParentCalls(self._runtime)
            for call in calls:
                self._start(call, CallContext(self._runtime, cancel, self._parent_calls, call.id))
            with cancel.watch(self._begin_grace_period):
                await self._collect(cancel)
        except asyncio.CancelledError:
            await self._let_running_calls_return(cancel)
            raise
        finally:
            for timer in self._timers:
                timer.cancel()
            # Work is left here only if our own task was stopped. Keep the results that came.
            self._settle_posted(cancel)
            for id, running in self._running.items():
                self._record_child_spending(id)
                running.cancel.cancel()
                running.task.cancel()

    async def _begin(self, cancel: CancelToken) -> list[ToolCall]:
        """Record what becomes of each open call, and return those whose start has been saved."""
        journal = self._journal
        journal.apply_limits(self._runtime.config.limits)  # They bind the batch's sub-agents.
        intent = await self._plan.intent()
        starting = [record.call for record in intent if type(record) is r.ToolDispatched]
        if starting and self._runtime.suspended:
            return []  # That happened while a hook was at work. Whoever resumes asks it again.
        if starting:
            await journal.save_intent(intent, cancel)
            return [journal.state.batch[call].call for call in starting]
        journal.record(*intent)
        if journal.state.phase is Phase.TOOLS:
            journal.record(r.BatchPaused(self._effect_number))
        journal.end_or_announce(cancel)
        return []

    # Running

    def _start(self, call: ToolCall, run: RunContext) -> None:
        journal = self._journal
        if run.cancelled and self._running:
            # A sink has cancelled the run on hearing that an earlier call started.
            slot = journal.state.batch[call.id]
            result = tool_results.given_up(
                replace(slot, starts=slot.starts - 1), "the run was cancelled"
            )
            journal.record(decide.settled(journal.state, result))
            return
        self._runtime.emit(ToolStarted(journal.context, call))
        token = CancelToken()
        attempt = journal.state.batch[call.id].starts
        context = ToolContext(call.id, token, journal.context, link=run, run=run, attempt=attempt)
        tool_run = ToolRun(call)
        task = asyncio.create_task(self._run(tool_run, context))
        self._running[call.id] = _Running(tool_run, task, token)
        spec = self._plan.spec_of(call)
        if spec.timeout is not None:
            self._give_up_after(spec.timeout, tool_run, f"it timed out after {spec.timeout:g} s")

    async def _run(self, run: ToolRun, context: ToolContext) -> None:
        """Run one call, and post what came of it however it ends."""
        try:
            executor, hooks = self._plan.executor_and_hooks(run.call)
            await run.perform(executor, hooks, context)
        finally:
            unfinished = run.deferred or self._unfinished(run.call)
            self._post(run, "it was stopped while it was running", unfinished)

    def _post(self, run: ToolRun, reason: str, unfinished: ToolUnfinished | None = None) -> None:
        """Post what is known of a call by now. If that is nothing, `reason` says why."""
        self._results.put(unfinished or run.result or tool_results.unknown(run.call, reason))

    def _unfinished(self, call: ToolCall) -> ToolUnfinished | None:
        """Return why the call's sub-agent has to be run again, if it has."""
        parent_call = self._parent_calls.get(call.id) if self._parent_calls else None
        if parent_call and isinstance(parent_call.unfinished, ToolUnfinished):
            return parent_call.unfinished
        return None

    def _begin_grace_period(self) -> None:
        """Ask each running tool to stop, and give it `cancel_grace` seconds to return."""
        grace = self._runtime.config.cancel_grace
        for running in self._running.values():
            running.cancel.cancel()
            self._give_up_after(grace, running.run, "the run was cancelled while it was running")

    async def _let_running_calls_return(self, cancel: CancelToken) -> None:
        """When our own task is cancelled, give the tools time to return, and save their results.

        The run is left as a crash would leave it, so calls that do not return are recovered later.
        """
        self._task_cancelled = True
        grace = self._runtime.config.cancel_grace
        if self._parent_calls and not cancel.cancelled:
            self._parent_calls.interrupt()
        if self._runtime.suspended:
            return  # A worker's drain has run out, and that was the tools' time to return.
        self._begin_grace_period()

        async def save_each_result() -> None:
            while self._running:
                self._settle(await self._results.get(), cancel)
                self._settle_posted(cancel)
                await self._journal.save_on_the_way_out()

        await wait_despite_cancellation(save_each_result, grace + WRITE_WAIT_SECONDS)

    def _give_up_after(self, seconds: float, run: ToolRun, reason: str) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(seconds, self._post, run, reason))

    # Taking results

    async def _collect(self, cancel: CancelToken) -> None:
        """Save each result as it arrives, until no call is running."""
        journal = self._journal
        while self._running:
            self._settle(await self._results.get(), cancel)
            self._settle_posted(cancel)
            try:
                await journal.save()
            except CheckpointError as error:
                # The other calls still finish, and their results are kept for the next save.
                self._failure = self._failure or error
        if self._failure:
            if journal.state.phase is Phase.TOOLS and journal.state.in_flight:
                # A sub-agent, or a call that was queued, is left to be resumed.
                journal.record(r.Recovered(self._effect_number))
            journal.save_failed = isinstance(self._failure, CheckpointError)
            raise self._failure

    def _settle_posted(self, cancel: CancelToken) -> None:
        while self._results:
            self._settle(self._results.popleft(), cancel)

    def _settle(self, result: ToolResult | ToolUnfinished, cancel: CancelToken) -> None:
        """Take what was posted for a call, which then no longer counts as running."""
        running = self._running.get(result.call_id)
        if running is None:
            return  # Another result for this call came first.
        is_overdue = not running.task.done()  # A timer has won the race.
        if is_overdue:
            running.task.cancel()
            running.cancel.cancel()
        if result.call_id in self._stopping:
            result, is_overdue = self._stopping.pop(result.call_id), True
        elif is_overdue and isinstance(result, ToolResult) and self._has_subagent(result.call_id):
            self._let_subagent_stop(result)
            return
        del self._running[result.call_id]
        self._record_child_spending(result.call_id)
        journal = self._journal
        if isinstance(result, ToolUnfinished) and journal.state.run.blocked is not None:
            result = tool_results.given_up(
                journal.state.batch[result.call_id], "the run was stopped"
            )
        if isinstance(result, ToolResult):
            slot = journal.state.batch[result.call_id]
            left_as_if_crashed = self._task_cancelled and not cancel.cancelled
            if left_as_if_crashed and _may_have_been_cut_short(slot, result):
                return  # Recovery decides whether it is run again.
            pause = slot.pause_if_unknown and not cancel.cancelled
            self._record_result(running.run, slot, result, pause_if_unknown=pause)
            if is_overdue and running.run.result is None and not pause:
                self._close_queued_calls()
        elif result.pending:
            journal.record(r.ToolWaiting(self._effect_number, result.call_id, result.pending))
        else:
            self._failure = self._failure or result.error
        if not self._running:
            journal.end_or_announce(cancel)

    def _has_subagent(self, call: str) -> bool:
        parent_call = self._parent_calls.get(call) if self._parent_calls else None
        return parent_call is not None and parent_call.has_subagent

    def _let_subagent_stop(self, result: ToolResult) -> None:
        """Keep back the result of a call that was given up, until its sub-agent has saved its end.

        Once the result is saved, no recovery opens that session and no reader follows it.
        """
        self._stopping[result.call_id] = result
        longest = self._runtime.config.cancel_grace + _SECONDS_FOR_A_SUBAGENT_TO_SAVE
        loop = asyncio.get_running_loop()
        self._timers.append(loop.call_later(longest, self._results.put, result))

    def _record_result(
        self, run: ToolRun, slot: Slot, result: ToolResult, *, pause_if_unknown: bool
    ) -> None:
        """Record a call's result, after any handoff or end of the run that comes with it."""
        journal = self._journal
        if slot.interruptions:
            result = tool_results.after_interruption(slot.call, result)
        next_agent = self._plan.spec_of(slot.call).handoff
        if run.blocked is not None:
            journal.record(*decide.blocking(journal.state, run.blocked))
        elif next_agent and result.status is ToolStatus.OK:
            output = self._runtime.output_after_handoff(next_agent)
            journal.record(r.HandoffMade(next_agent, output))
        settling = decide.settlement(journal.state, result, pause_if_unknown=pause_if_unknown)
        journal.record(run.trail.noted_on(settling) if run.trail else settling)

    def _close_queued_calls(self) -> None:
        """Close the calls that had to follow one which was given up, and may still be running."""
        journal = self._journal
        for slot in journal.state.unsettled:
            if not slot.starts and not slot.pending:
                result = tool_results.behind_unfinished(slot.call)
                journal.record(decide.settled(journal.state, result))

    def _record_child_spending(self, call: str) -> None:
        spent = self._runtime.budget.end_child(call)
        if spent and spent.calls:
            self._journal.record(r.Delegated(call, spent))


def _may_have_been_cut_short(slot: Slot, result: ToolResult) -> bool:
    """Say whether a result may only show that the tool was asked to stop.

    An idempotent tool can safely be run again, so any failure of one is taken that way.
    """
    if slot.idempotent:
        return result.status is not ToolStatus.OK
    return result.status is ToolStatus.UNKNOWN
