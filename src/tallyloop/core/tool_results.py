"""The results that tallyloop itself gives to a tool call, in the words that the model reads.

A call that may have taken effect is never reported as not run.
"""

from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.messages import (
    Text,
    ToolCall,
    ToolResult,
    ToolStatus,
)
from tallyloop.core.state import Slot

_WHAT_BECAME = {
    ToolStatus.ERROR: "ran and ended in an error",
    ToolStatus.UNKNOWN: "started, with its outcome unknown",
    ToolStatus.NOT_RUN: "was not run",
    ToolStatus.DENIED: "was denied",
}


def given_up(slot: Slot, reason: str) -> ToolResult:
    """Return the result for a call that will not be run, or not be run again.

    A call that has ever started may have had an effect, and the model must not be told otherwise.
    """
    return unknown(slot.call, reason) if slot.starts else not_run(slot.call, reason)


def after_interruption(call: ToolCall, result: ToolResult) -> ToolResult:
    """Return what to report when a call that was interrupted has been run again.

    The executor knows only of its latest attempt. Unless that succeeded, the model must hear that
    an earlier one may have taken effect, or it would make the call again under a new key.
    """
    if result.status in (ToolStatus.NOT_RUN, ToolStatus.DENIED):
        return cannot_repeat(call)
    if result.status is not ToolStatus.ERROR:
        return result
    note = "An earlier attempt at this call was interrupted, and may have taken effect."
    return replace(result, content=(*result.parts, Text(note)))


def cannot_repeat(call: ToolCall) -> ToolResult:
    """Return the result for a call that was started earlier, and that its tool now refuses."""
    return unknown(call, "it was interrupted, and its tool has changed or cannot be reached")


def not_run(call: ToolCall, reason: str) -> ToolResult:
    """Return the result for a call that is known never to have started."""
    return ToolResult(f"This call was not run: {reason}.", call.id, ToolStatus.NOT_RUN)


def behind_unfinished(call: ToolCall) -> ToolResult:
    """Return the result for a call that had to follow one which may still be running."""
    return not_run(call, "an earlier call of its reply did not finish")


def unknown(call: ToolCall, reason: str) -> ToolResult:
    """Return the result for a call that started, and whose end was not seen."""
    text = (
        f"This call started, outcome unknown: {reason}. "
        "It may or may not have taken effect, so check before repeating it."
    )
    return ToolResult(text, call.id, ToolStatus.UNKNOWN)


def failed(call: ToolCall, problem: str) -> ToolResult:
    """Return the result for a call that ended in an error."""
    return ToolResult(f"Error: {problem}", call.id, ToolStatus.ERROR)


def blocked(call: ToolCall, reason: str) -> ToolResult:
    """Return the result for a call that a hook has kept from running."""
    text = f"This call was blocked, so it did not run. {reason}"
    return ToolResult(text, call.id, ToolStatus.DENIED)


def withheld(result: ToolResult, reason: str) -> ToolResult:
    """Return what stands for a result that may not be kept. It still says whether the tool ran."""
    if result.status is ToolStatus.OK:
        text = f"The tool ran and succeeded, but its result was withheld. {reason}"
        return ToolResult(text, result.call_id, ToolStatus.ERROR)
    text = f"This call {_WHAT_BECAME[result.status]}, and the details were withheld. {reason}"
    return ToolResult(text, result.call_id, result.status)


def bad_arguments(call: ToolCall, *, cut_off: bool) -> ToolResult:
    """Return the error result for a call whose arguments are not a whole JSON object."""
    if cut_off:
        problem = "were cut off by the output limit"
    else:
        try:
            codec.loads_untrusted(call.raw_arguments.encode(errors="replace"), codec.ANY)
            problem = "are not a JSON object"
        except ValueError as error:
            problem = f"are invalid JSON ({error})"
    return failed(call, f"the arguments {problem}, so the tool did not run. Send the call again.")
