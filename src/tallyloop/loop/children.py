"""Agents that run inside a tool call: what they take from their parent, and `run_subagent`."""

import asyncio
from typing import Any

from msgspec.structs import replace

from tallyloop.config.agent_config import AgentConfig, configured
from tallyloop.config.checks import Model
from tallyloop.config.preflight import PreflightError
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    CheckpointError,
    ConfigError,
    StoreError,
    Suspended,
    saving_failed,
)
from tallyloop.core.events import TraceContext
from tallyloop.core.messages import Stop, UserMessage
from tallyloop.core.state import Phase, RunOutcome
from tallyloop.core.waiting import Pending
from tallyloop.loop.cleanup import is_being_cancelled
from tallyloop.loop.host import ChildAgent
from tallyloop.loop.ids import new_id
from tallyloop.loop.run_context import join_call
from tallyloop.loop.runtime import ParentCall, Runtime

MAX_DEPTH = 16
# A child's tools get less time than its parent gives the child, so that it has saved by then.
_SHARE_OF_GRACE = 0.75


class ToolUnfinished(Exception):
    """A tool call has no result yet, and will be run again later with the same key.

    `run_subagent` raises this when the sub-agent has paused, was suspended, could not save, or
    lacks something that it needs to resume. Let it pass out of your tool. The call stays
    unfinished even if you catch it.

    Attributes:
        call_id: The id of the tool call.
        pending: The sub-agent's calls that wait for a decision.
        error: If there are none, what stopped it. The parent's run raises this, and can be resumed.
    """

    def __init__(
        self, call_id: str, pending: tuple[Pending, ...] = (), error: Exception | None = None
    ) -> None:
        super().__init__(f"Tool call {call_id} is unfinished, and will be run again.")
        self.call_id = call_id
        self.pending = pending
        self.error = error


async def run_subagent(
    config: AgentConfig | Model, task: UserMessage | str, context: ToolContext
) -> RunOutcome:
    """Give a task to another agent, from inside an async tool, and return its outcome.

    The sub-agent runs in a session whose id is the tool call's. If that session exists already, as
    after a crash or an approval, it is resumed, unless its run has failed. So mark the tool
    `idempotent=True`, and do nothing before this call that may not be done twice. One tool call can
    run one sub-agent.

    Args:
        config: What the sub-agent is, or just its model. It shares its parent's store, sink,
            labels, cancellation and budget, and by default its model, `deps` and retry policy.
        task: Its prompt. It sees nothing else of the conversation.
        context: The tool's own context.

    Returns:
        The outcome of the sub-agent's run. Its `stop` is never "paused".

    Raises:
        ToolUnfinished: The sub-agent cannot finish now. Let this pass out of the tool.
        AgentInteractionError: The sub-agent's run failed.
        ConfigError: The parent has no store, sub-agents are nested too deep, or this call has run
            one already.

    Example:
        @tool(idempotent=True, subagent=researcher)
        async def research(topic: str, context: ToolContext) -> str:
            outcome = await run_subagent(researcher, f"Write a page on {topic}.", context)
            return outcome.text
    """
    config = configured(config, {})
    call = _call_for_subagent(context)
    call.has_subagent = True
    try:
        outcome = await _run_interruptibly(call, config, task, context)
    except (CheckpointError, Suspended) as error:
        raise _leave_unfinished(call, error=error) from error
    except Blocked as error:
        raise Blocked(str(error)) from error  # Its `end_run` was for the sub-agent's run alone.
    except StoreError as error:
        failure = saving_failed(error)
        raise _leave_unfinished(call, error=failure) from failure
    if outcome.stop is not Stop.PAUSED:
        return outcome
    if not call.idempotent:
        raise AgentInteractionError(
            f"The sub-agent stopped, as {outcome.pending[0]}. Its tool cannot wait for that, "
            "because it is not marked idempotent=True."
        )
    # A call that waits further down already names the session that made it.
    pending = tuple(replace(each, session=each.session or call.id) for each in outcome.pending)
    raise _leave_unfinished(call, pending)


def _call_for_subagent(context: ToolContext) -> ParentCall:
    """Return the tool call of `context`, if it may run a sub-agent."""
    call = join_call(context.run)
    if call is None:
        raise ConfigError("A sub-agent needs a store. Run its tool in a Session.")
    if context.trace.depth >= MAX_DEPTH:
        raise ConfigError(f"Sub-agents may be nested {MAX_DEPTH} deep. Do this task yourself.")
    if call.has_subagent:
        raise ConfigError(
            "A tool call can run one sub-agent. Give each its own tool, or run the others with "
            "Session(..., parent=context)."
        )
    return call


async def _run_interruptibly(
    call: ParentCall, config: AgentConfig, task: UserMessage | str, context: ToolContext
) -> RunOutcome:
    """Run the sub-agent in a task and under a token of its own.

    When the parent is cancelled from outside, its tools' tokens are set. That must not reach the
    sub-agent, whose run would end and close its calls, approved ones too. Its task is cancelled
    instead, which leaves it to be resumed.
    """
    if call.interrupted:
        raise _leave_unfinished(call)
    cancel = CancelToken()
    running = asyncio.create_task(_start_or_resume(call, config, task, context, cancel))
    call.on_interrupt.enter_context(context.cancel.passing_to(cancel))
    call.on_interrupt.callback(running.cancel)
    try:
        return await running
    except asyncio.CancelledError:
        if call.interrupted and not is_being_cancelled():
            raise _leave_unfinished(call) from None
        raise
    finally:
        call.on_interrupt.close()


async def _start_or_resume(
    call: ParentCall,
    config: AgentConfig,
    task: UserMessage | str,
    context: ToolContext,
    cancel: CancelToken,
) -> RunOutcome:
    parent = call.runtime
    async with parent.host.open_child(config, context) as child:
        # A parent that has lost its lease must not run the child. This save would fail, and it
        # comes after the child is held, so that no new holder of the parent can slip in between.
        await parent.journal.save(even_if_clean=True)
        call.spending.correct(child.state.spent)
        try:
            if not child.state.history:
                return await child.ask(task, cancel)
            return await _resume(call, child, cancel)
        finally:
            call.spending.correct(child.state.spent)


async def _resume(call: ParentCall, child: ChildAgent, cancel: CancelToken) -> RunOutcome:
    if child.state.phase is Phase.FAILED:
        # A crash kept the parent from hearing this. To resume would send the request again, even
        # one that has met a safety stop.
        raise AgentInteractionError(child.state.run.failure)
    # Decisions are recorded on the parent. The child may have taken some before a crash.
    waiting = {(pending.id, pending.wait) for pending in child.state.pending}
    decisions = call.runtime.journal.state.batch[call.id].decisions
    await child.decide(*(each for each in decisions if (each.call, each.wait) in waiting))
    try:
        return await child.resume(cancel)
    except PreflightError as error:
        # As an error result, this would end the call and lose any approval that it has had.
        raise _leave_unfinished(call, error=error) from error


def _leave_unfinished(
    call: ParentCall, pending: tuple[Pending, ...] = (), error: Exception | None = None
) -> ToolUnfinished:
    """Return the exception that leaves a call unfinished.

    It is kept on the call too, so that a tool that catches every exception loses no approval.
    """
    unfinished = call.unfinished = ToolUnfinished(call.id, pending, error)
    return unfinished


def run_inside(runtime: Runtime, run: RunContext) -> None:
    """Tie an agent to the tool call that was given `run`, unless the loop made no such call."""
    call = join_call(run)
    if call is None:
        return
    if call.is_subagent(runtime.journal.context.session_id):
        runtime.followers = call.runtime.followers
    else:
        call.spending.only_subagent = False
    runtime.parent = call
    runtime.configure(child_config(runtime.given, call.runtime.config))


def child_config(config: AgentConfig, parent: AgentConfig) -> AgentConfig:
    """Return `config` with what an agent takes from the one whose tool call it runs inside.

    Labels, limits and the sink are not copied, since the runtime consults the parent's own.
    """
    changes: dict[str, Any] = {
        "cancel_grace": min(config.cancel_grace, parent.cancel_grace * _SHARE_OF_GRACE)
    }
    if config.model is None:
        changes["model"] = parent.model
        if config.context_window_tokens is None:
            changes["context_window_tokens"] = parent.context_window_tokens
    if config.retry_policy is None:
        changes["retry_policy"] = parent.retry_policy
    if config.deps is None:
        changes["deps"] = parent.deps
    if parent.on_unknown == "pause":
        changes["on_unknown"] = "pause"
    return config.replace(**changes)


def child_trace(session: str, parent: TraceContext) -> TraceContext:
    """Return the ids for the agent of `session`, which runs inside a tool call of `parent`."""
    return TraceContext(
        agent_id=new_id(),
        depth=parent.depth + 1,
        session_id=session,
        thread_id=parent.thread_id,
        parent_session_id=parent.session_id,
        root_session_id=parent.root_session_id or parent.session_id,
    )
