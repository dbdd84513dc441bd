"""Searches today's tools for a recorded query, and compares what is found.

A search is tallyloop's own work and has no effects, so a replay can do it again.
"""

from tallyloop.context.tool_catalogue import FOUND, Catalogue
from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import ToolContext
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec
from tallyloop.loop.prefix import as_offered
from tallyloop.loop.run_context import LiveRunContext
from tallyloop.replay.findings import Finding
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime

_WHAT = "What a search for tools finds"


async def check_search(
    runtime: ReplayRuntime, catalogue: Catalogue, call: ToolCall, result: ToolResult
) -> Finding | None:
    """Return the difference if a search that succeeded now finds other tools, or another order."""
    if FOUND not in (result.metadata or {}):
        return None  # No search ran. Its outcome was unknown, and a person supplied this.
    recorded, tools = _names_in(result), runtime.advertiser
    is_all_listed = all(name in catalogue.sizes for name in recorded)
    if tools.has_unlisted or tools.borrowed or not is_all_listed:
        # If a tool that it found has been removed, the next request shows that.
        runtime.notes.skip(_WHAT, "It depends on tools that cannot be listed now.")
        return None
    run = LiveRunContext(runtime, CancelToken())

    async def offer(spec: ToolSpec, _: object) -> ToolSpec | None:
        return await as_offered(tools.executor, spec, run)

    async def check() -> Finding | None:
        context = ToolContext(call.id, CancelToken(), runtime.journal.context)
        now = _names_in(await catalogue.executor(offer).execute(call, context))
        if now == recorded:
            return None
        summary = "This search for tools now finds others, or ranks them differently."
        was, text = "\n".join(recorded), "\n".join(now)
        return Finding(DifferenceKind.TOOLS, summary, was, text, unchecked_as=_WHAT)

    return await runtime.redactions.confirmed(_WHAT, check)


def _names_in(result: ToolResult) -> list[str]:
    found = (result.metadata or {}).get(FOUND)
    return [str(name) for name in found] if isinstance(found, list) else []
