"""Passes a run's answer through `on_answer`, whether a reply or a final tool has brought it."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from tallyloop.core import answer_tool, decide, output, tool_results
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import OutputError, Retry
from tallyloop.core.events import DraftDiscarded, TextDelta
from tallyloop.core.hooks import Method
from tallyloop.core.messages import AssistantMessage, Stop, Text, ToolCall, ToolResult, UserMessage
from tallyloop.core.output import ANSWER_TOOL
from tallyloop.core.state import answer_so_far
from tallyloop.loop import hooks
from tallyloop.loop.run_context import LiveRunContext
from tallyloop.loop.runtime import LOG, Runtime


async def record_last_reply(
    runtime: Runtime, replied: r.Replied, results: list[r.Record], cancel: CancelToken
) -> None:
    """Record a reply that would end the run, as the hooks leave it. If they raise, it is dropped.

    Args:
        runtime: The agent's working parts.
        replied: The record for the reply as the model wrote it.
        results: The records that close any tool calls that it made.
        cancel: Breaks a hook off.

    Raises:
        AgentInteractionError: The run is to end with this error.
    """
    journal, run, message = runtime.journal, runtime.journal.state.run, replied.message
    text = answer_so_far(run, message.text)
    if not _is_an_answer(runtime, text, replied.ends):
        journal.record(replied, *results)
        return
    methods, trail = runtime.components.hooks.on_answer, hooks.HookTrail()
    try:
        checked = await checked_answer(runtime, methods, text, cancel, trail)
    except BaseException as error:
        runtime.emit(DraftDiscarded(journal.context))
        if not isinstance(error, Retry):
            raise
        journal.record(replace(replied, ends=None), *results)
        for slot in journal.state.unsettled:  # A reply that was cut off may have whole calls.
            result = tool_results.not_run(slot.call, "the reply was not accepted")
            journal.record(decide.settled(journal.state, result))
        _send_back(runtime, error)
        return
    if checked == text:
        journal.record(replied, *results)
        return
    # The reasoning, and the provider's own record of the reply, may have what the hook removed.
    calls = [replace(call, opaque=None) for call in message.tool_calls]
    message = AssistantMessage((Text(checked), *calls), message.stop)
    replied = replace(replied, message=message, rewritten=True, changed_by=trail.changed_by)
    journal.record(replied, *results)
    runtime.emit(DraftDiscarded(journal.context))
    journal.emit_once_saved(TextDelta(journal.context, checked))


async def record_final_result(
    runtime: Runtime, call: ToolCall, result: ToolResult, cancel: CancelToken
) -> None:
    """End the run with a final tool's result, unless that is not accepted as its answer.

    Raises:
        AgentInteractionError: The run is to end with this error.
    """
    journal = runtime.journal
    try:
        text = _answer_from(runtime, call, result)
    except ValueError:
        LOG.warning("A final tool's result is not of the run's type, so the model is asked.")
        return
    methods = runtime.components.hooks.on_answer
    try:
        text = await checked_answer(runtime, methods, text, cancel, hooks.HookTrail())
    except Retry as retry:
        _send_back(runtime, retry)
        return
    state = journal.state
    journal.record(*decide.close_open_call(state), r.Answered(state.effect.number, text))
    journal.emit_once_saved(TextDelta(journal.context, text))


def _answer_from(runtime: Runtime, call: ToolCall, result: ToolResult) -> str:
    """Return the text of the answer. Raises `ValueError` if it is not of the run's type."""
    run = runtime.journal.state.run
    if run.output is None:
        return result.text
    if run.output_mode == "tool" and call.name == ANSWER_TOOL:
        text = answer_tool.answer_in(call, run.output)
        runtime.parse_answer(text)  # A handoff in the same reply may have changed the type.
        return text
    if result.type_name in run.output.tags:
        with suppress(ValueError):
            named = f'{{"{result.type_name}": {result.text}}}'
            return output.answer_from_result(named, *runtime.answer_form())
    return output.answer_from_result(result.text, *runtime.answer_form())


def _is_an_answer(runtime: Runtime, text: str, ends: Stop | None) -> bool:
    """Say whether the caller would find this text, or its value, in the outcome's `output`."""
    if runtime.journal.state.run.output is None:
        return bool(text) or ends is Stop.END_TURN
    try:
        runtime.parse_answer(text)
    except ValueError:
        return False
    return True


async def checked_answer(
    runtime: Runtime,
    methods: Sequence[Method],
    text: str,
    cancel: CancelToken,
    trail: hooks.HookTrail,
) -> str:
    """Return the text of the run's answer as these `on_answer` hooks leave it."""
    if not methods:
        return text
    context = LiveRunContext(runtime, cancel)
    with cancel.interrupting():
        if runtime.journal.state.run.output is None:
            return await hooks.on_answer(methods, text, context, str, _plain_text, trail)
        form = runtime.answer_form()
        return await hooks.on_answer(
            methods,
            text,
            context,
            runtime.parse_answer,
            lambda new: output.answer_text(new, *form),
            trail,
        )


def _plain_text(answer: object) -> str:
    if not isinstance(answer, str):
        raise ValueError("The answer is not text.")
    return str.__str__(answer)


def _send_back(runtime: Runtime, retry: Retry) -> None:
    """Ask the model to answer again, and raise `OutputError` if it is out of retries.

    The request is recorded even then, so that a resumed run finds it.
    """
    journal, retries = runtime.journal, runtime.journal.state.run.rejections
    request = f"That answer was not accepted. {retry}\n\nGive your answer again."
    journal.record(r.AnswerRejected(UserMessage(request, automatic=True)))
    if retries >= runtime.config.answer_retries:
        raise OutputError(
            f"The answer was still rejected after {retries} retries ({retry}). "
            "Resume to try once more, or raise answer_retries."
        )
