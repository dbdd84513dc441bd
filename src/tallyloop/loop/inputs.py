"""Taking input from a user: before a run, or between two of its rounds. All of it passes hooks."""

from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext
from tallyloop.core.errors import AgentInteractionError, Blocked, DocumentError, HookError
from tallyloop.core.messages import Message, SystemMessage, ToolResult, UserMessage
from tallyloop.loop import hooks
from tallyloop.loop.checks import checked_input, checked_messages
from tallyloop.loop.documents.fitting import require_a_model_for
from tallyloop.loop.documents.reading import read_documents, with_documents_read
from tallyloop.loop.run_context import InputContext, LiveRunContext
from tallyloop.loop.runtime import Runtime


class NextSubmission(NamedTuple):
    """What `Agent.answer_submission` was given."""

    id: str
    rewind_to: int | None = None
    earlier: tuple[Message, ...] = ()


NO_SUBMISSION = NextSubmission("")


async def input_records(
    runtime: Runtime,
    message: UserMessage | str,
    submission: NextSubmission,
    cancel: CancelToken | None,
) -> list[r.Record]:
    """Return the records that add an input before a run, with whatever its submission asks for.

    Raises:
        InputError: The message is empty or too large, or has a document that cannot be used.
        Blocked: A hook has refused it.
    """
    message = checked_input(message)
    runtime.require_active_agent()
    cancel = cancel or CancelToken()
    context = InputContext(runtime, cancel)
    records: list[r.Record] = []
    if submission.rewind_to is not None:
        records.append(r.HistoryTruncated(submission.rewind_to))
    if earlier := await _screened_history(runtime, submission.earlier, context, cancel):
        records.append(checked_messages(earlier))
    accepted = await _accepted(runtime, message, context, cancel)
    return [*records, replace(accepted, submission=submission.id)]


async def take_steering(runtime: Runtime, cancel: CancelToken) -> None:
    """Record the inputs that wait to steer the run. It goes on even if a hook refuses one."""
    journal, state = runtime.journal, runtime.journal.state
    if state.in_flight or state.open_call or state.run.continuing:
        return  # The model is being asked again, or is in the middle of its answer.
    for submission, message in await runtime.host.steering_inputs():
        try:
            accepted = await _accepted(runtime, message, LiveRunContext(runtime, cancel), cancel)
        except (Blocked, HookError) as error:
            await runtime.host.refuse_steering(submission, error)
        except DocumentError as error:
            await runtime.host.refuse_steering(submission, AgentInteractionError(error.tagged))
        else:
            journal.record(replace(accepted, submission=submission, steers=True))


async def _screened_history(
    runtime: Runtime, messages: tuple[Message, ...], context: RunContext, cancel: CancelToken
) -> tuple[Message, ...]:
    """Return a history without the inputs that are refused, or their replies and results."""
    kept: list[Message] = []
    is_refused = False
    for message in messages:
        if isinstance(message, UserMessage):
            try:
                kept.append((await _screened(runtime, message, context, cancel)).message)
                is_refused = False
            except (Blocked, DocumentError):
                is_refused = True
        elif not is_refused or isinstance(message, SystemMessage):
            if isinstance(message, ToolResult) and message.documents:
                with cancel.interrupting():
                    message = await with_documents_read(message)
            kept.append(message)
    return tuple(kept)


async def _accepted(
    runtime: Runtime, message: UserMessage, context: RunContext, cancel: CancelToken
) -> r.InputAppended:
    """Return a new input as the hooks leave it, once it is known that a model can take it."""
    screened = await _screened(runtime, message, context, cancel)
    if screened.message.documents:
        with cancel.interrupting():
            await require_a_model_for(screened.message, runtime.components.models)
    return screened


async def _screened(
    runtime: Runtime, message: UserMessage, context: RunContext, cancel: CancelToken
) -> r.InputAppended:
    methods = runtime.components.hooks.on_input
    if not methods and not message.documents:
        return r.InputAppended(message)
    trail = hooks.HookTrail()
    with cancel.interrupting():
        await read_documents(message)
        message = await hooks.on_input(methods, message, context, trail)
    return r.InputAppended(message, changed_by=trail.changed_by)
