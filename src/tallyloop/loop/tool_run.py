"""Runs one tool call, and passes what came of it through the hooks."""

import logging
from typing import Any

from tallyloop.core import tool_results
from tallyloop.core.contexts import ToolContext
from tallyloop.core.detach import detached_call
from tallyloop.core.errors import (
    Blocked,
    Cancelled,
    Defer,
    HookError,
    InputError,
    Retry,
    ToolError,
    describe_error,
)
from tallyloop.core.hooks import HookMethods
from tallyloop.core.limits import MAX_TEXT_BYTES, MIB
from tallyloop.core.messages import ToolCall, ToolResult, ToolStatus
from tallyloop.core.protocols import ToolExecutor
from tallyloop.core.text import excerpt
from tallyloop.core.waiting import Pending, Wait
from tallyloop.loop import hooks
from tallyloop.loop.checks import checked_arguments
from tallyloop.loop.children import ToolUnfinished
from tallyloop.loop.documents.reading import with_documents_read

LOG = logging.getLogger("tallyloop.tools")


class ToolRun:
    """One attempt at one tool call.

    Attributes:
        call: The call.
        result: What may be stored if the attempt were stopped now. It is never a result that the
            hooks have yet to see, and never denies that the tool has run.
        blocked: The reason, if a hook or the tool has asked to end the whole run.
        deferred: What the call waits for, if its tool has raised `Defer`.
        trail: Which hooks have changed `result`. It is `None` if no hook sees results.
    """

    def __init__(self, call: ToolCall) -> None:
        self.call = call
        self.result: ToolResult | None = None
        self.blocked: str | None = None
        self.deferred: ToolUnfinished | None = None
        self.trail: hooks.HookTrail | None = None

    async def perform(
        self, executor: ToolExecutor, methods: HookMethods, context: ToolContext
    ) -> None:
        """Run the call and set `result`, unless it is stopped before its outcome is known."""
        call, raised = self.call, None
        try:
            result = checked_result(call, await executor.execute(detached_call(call), context))
        except (Cancelled, ToolUnfinished):
            return  # It stopped part-way, as it was asked to or to be resumed later.
        except Defer as deferral:
            pending = Pending(call, Wait.OUTCOME, metadata=_plain(call, deferral.metadata) or {})
            self.deferred = ToolUnfinished(call.id, (pending,))
            return
        except (Exception, SystemExit) as error:
            result = checked_result(call, tool_results.failed(call, describe_error(error)))
            raised = error if isinstance(error, Exception) else ToolError(result.text)
            self._note_raised(error)
        if not methods.see_results:
            self.result = result
            if result.documents:
                self.result = await with_documents_read(result)
            return

        self.result = tool_results.withheld(result, "Its check did not finish.")
        if result.documents:
            result = await with_documents_read(result)
        self.trail = trail = hooks.HookTrail()
        try:
            checked = await hooks.on_result(methods, call, result, context.run, trail, raised)
            self.result = checked_result(call, checked)
        except (Blocked, Retry) as refusal:
            self.result = tool_results.withheld(result, str(refusal))
            self._note_raised(refusal)
        except HookError:
            self.result = tool_results.withheld(result, "The application failed to check it.")

    def _note_raised(self, error: BaseException) -> None:
        if isinstance(error, Blocked) and error.end_run:
            self.blocked = str(error)
        if not isinstance(error, Blocked | Retry | ToolError):  # Those are raised on purpose.
            LOG.warning("The tool %s failed.", excerpt(self.call.name, 80), exc_info=error)


def checked_result(call: ToolCall, result: ToolResult) -> ToolResult:
    """Return an executor's result in a form that can be stored, and that answers `call`."""
    if not isinstance(result, ToolResult):
        raise TypeError(f"the executor returned a {type(result).__name__}, not a ToolResult")
    if result.size > MAX_TEXT_BYTES:
        limit = f"{MAX_TEXT_BYTES // MIB} MiB"
        return tool_results.failed(
            call, f"the tool ran, but its result is over the limit of {limit}."
        )
    return ToolResult(
        result.content,
        call.id,
        ToolStatus(result.status),
        metadata=_plain(call, result.metadata),
        final=bool(result.final),
        type_name=str(result.type_name),
    )


def _plain(call: ToolCall, metadata: object) -> dict[str, Any] | None:
    """Return metadata as it is stored. The call has run, so it is not failed for bad metadata."""
    if metadata is None:
        return None
    try:
        return checked_arguments(metadata)
    except InputError:
        LOG.error(
            "The metadata from %s is left out, as it is too large or is no dict of plain data.",
            call.name,
        )
        return None
