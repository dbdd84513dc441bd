"""Shows today's hooks an input, a result or an answer that the journal has as the hooks left it.

If no hook changed the thing, the journal has the original, and every hook can be asked again. If
one did, the original is gone. That hook must still be there, and only those after it can be asked,
since they alone were given what is stored.
"""

from collections.abc import Awaitable, Callable, Sequence

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import Blocked, HookError, Retry
from tallyloop.core.hooks import HookMethods, Method
from tallyloop.core.messages import ToolCall, ToolResult, ToolStatus
from tallyloop.loop import hooks
from tallyloop.loop.answering import checked_answer
from tallyloop.loop.run_context import InputContext, LiveRunContext
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime
from tallyloop.replay.wording import json_text, message_text


async def check_input(runtime: ReplayRuntime, record: r.InputAppended) -> Finding | None:
    """Ask the `on_input` hooks about a recorded input."""
    methods = runtime.components.hooks.on_input
    if gone := _check_hooks_remain(methods, record.changed_by, "input"):
        return gone
    later = _after_last_change(methods, record.changed_by, runtime.notes)
    if not later:
        return None
    context = (LiveRunContext if record.steers else InputContext)(runtime, CancelToken())

    async def ask() -> str:
        return message_text(await hooks.on_input(later, record.message, context, hooks.HookTrail()))

    return await _ask_and_compare(
        runtime.notes, "on_input", "input", message_text(record.message), ask
    )


async def check_result(
    runtime: ReplayRuntime, call: ToolCall, result: ToolResult, record: r.ToolSettled
) -> Finding | None:
    """Ask `on_tool_error` and `after_tool` about a result, given without the loop's own notes."""
    methods, notes = runtime.components.hooks, runtime.notes
    thing = f"result of {call.name}"
    in_order = (*methods.on_tool_error, *methods.after_tool)
    if gone := _check_hooks_remain(in_order, record.changed_by, thing):
        return gone
    later = _after_last_change(in_order, record.changed_by, notes)
    if record.withheld:
        return None  # The later hooks never saw it.

    on_error: list[Method] = []
    if result.status is ToolStatus.ERROR and methods.on_tool_error and not record.changed_by:
        why = "An exception is not stored, so a new hook gets a ToolError with its text."
        notes.skip("What on_tool_error makes of an exception", why)
        seen = record.error_seen_by
        on_error = [each for each in methods.on_tool_error if hooks.name_of(each) not in seen]
    after = tuple(each for each in later if each in methods.after_tool)
    if not on_error and not after:
        return None
    asked = HookMethods(on_tool_error=tuple(on_error), after_tool=after)
    context = LiveRunContext(runtime, CancelToken())

    async def ask() -> str:
        return _result_text(await hooks.on_result(asked, call, result, context, hooks.HookTrail()))

    kinds = "on_tool_error or after_tool" if on_error else "after_tool"
    return await _ask_and_compare(notes, kinds, thing, _result_text(result), ask)


async def check_rewritten_answer(runtime: ReplayRuntime, record: r.Replied) -> Finding | None:
    """Ask the `on_answer` hooks about an answer that one of them has put in place of a reply."""
    methods, text = runtime.components.hooks.on_answer, record.message.text
    if gone := _check_hooks_remain(methods, record.changed_by, "answer"):
        return gone
    later = _after_last_change(methods, record.changed_by, runtime.notes)
    if not later:
        return None

    async def ask() -> str:
        return await checked_answer(runtime, later, text, CancelToken(), hooks.HookTrail())

    return await _ask_and_compare(runtime.notes, "on_answer", "answer", text, ask)


def check_blocked_answer(runtime: ReplayRuntime, record: r.RunBlocked) -> Finding | None:
    """Judge a reply that a hook refused, and that the journal therefore lacks."""
    if runtime.components.hooks.on_answer:
        runtime.notes.skip("An answer that on_answer blocked", "It was never stored.")
        return None
    summary = "A hook blocked this answer, and the configuration has no on_answer hook now."
    return Finding(DifferenceKind.HOOK, summary, f"Blocked: {record.reason}", "(accepted)")


def _check_hooks_remain(
    methods: Sequence[Method], changed_by: Sequence[str], thing: str
) -> Finding | None:
    """Find a hook that changed the thing in the run, and that the configuration now lacks."""
    if not changed_by:
        return None
    names = [hooks.name_of(method) for method in methods]
    for name in changed_by:
        if name not in names:
            summary = f"The hook {name} changed this {thing}, and has been removed or renamed."
            was, now = "\n".join(changed_by), "\n".join(names)
            return Finding(DifferenceKind.HOOK, summary, was, now, is_about_settings=True)
    return None


def _after_last_change(
    methods: Sequence[Method], changed_by: Sequence[str], notes: Notes
) -> Sequence[Method]:
    """Return the hooks that come after all those that changed the thing."""
    if not changed_by:
        return methods
    names = [hooks.name_of(method) for method in methods]
    last = max(place for place, name in enumerate(names) if name in changed_by)
    for name in dict.fromkeys(names[: last + 1]):
        notes.skip(f"The hook {name}", "The journal does not keep what it was given.")
    return methods[last + 1 :]


async def _ask_and_compare(
    notes: Notes, kind: str, thing: str, recorded: str, ask: Callable[[], Awaitable[str]]
) -> Finding | None:
    """Compare the text that `ask` gets from the hooks of one `kind` with the recorded text."""

    async def check() -> Finding | None:
        try:
            now, verb = await ask(), "changes"
        except (Blocked, Retry) as refusal:
            now, verb = f"{type(refusal).__name__}: {refusal}", "refuses"
        except HookError as error:
            now, verb = str(error), "fails on"
        if now == recorded:
            return None
        return Finding(DifferenceKind.HOOK, f"{kind} now {verb} this {thing}.", recorded, now)

    return await notes.confirmed(f"What {kind} decides", check)


def _result_text(result: ToolResult) -> str:
    text = message_text(result)
    return text if result.metadata is None else f"{text}\nmetadata {json_text(result.metadata)}"
