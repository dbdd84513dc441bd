"""A stand-in for a configuration's tools. It describes them and checks calls, and runs none."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from tallyloop.context.recall import SPEC as RECALL_TOOL
from tallyloop.context.tool_catalogue import is_search_tool
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.defaults import with_defaults
from tallyloop.core.errors import StateError, describe_error
from tallyloop.core.hosted import HostedTool
from tallyloop.core.messages import PromptPrefix, ToolCall, ToolResult, ToolSpec
from tallyloop.core.output import ANSWER_TOOL
from tallyloop.core.protocols import MinimalExecutor, ToolExecutor
from tallyloop.replay.findings import Finding, Notes
from tallyloop.replay.redaction_check import Redactions
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.wording import tool_text
from tallyloop.tools.discovered import DiscoveredTools
from tallyloop.tools.toolbox import Toolbox, executors_in, tools_with_fixed_specs


class StandInTools(ToolExecutor):
    """The configuration's tools, with the journal's in place of those that cannot be listed now.

    An MCP server lists its tools only once it is started, and a client's came with its request.

    Attributes:
        executor: The configuration's own tools.
        borrowed: The names of the tools whose descriptions are the journal's.
        has_unlisted: Whether some executor has tools that it would list only if it were entered.
    """

    def __init__(self, executor: MinimalExecutor, notes: Notes, redactions: Redactions) -> None:
        self.executor: ToolExecutor = with_defaults(executor, ToolExecutor)
        self._notes = notes
        self._redactions = redactions
        self._fixed = tools_with_fixed_specs(executor)
        self._own = tuple(self.executor.specs)
        self._specs = self._own
        self._recorded = PromptPrefix()
        self._recorded_by_name: dict[str, ToolSpec] = {}
        self.borrowed: frozenset[str] = frozenset()
        unlisted = [each for each in executors_in(executor) if _is_unlisted(each)]
        self.has_unlisted = bool(unlisted)
        # Only an MCP server marks its tools. Any tool may have been another executor's.
        self._may_have_any = not all(isinstance(each, DiscoveredTools) for each in unlisted)

    def expect(self, recorded: PromptPrefix, *, has_marks: bool) -> None:
        """Take from the recorded prefix whatever cannot be listed now.

        Args:
            recorded: The prefix of the request that is being checked.
            has_marks: False if its format did not say which tools were a server's.
        """
        if recorded is self._recorded:
            return
        self._recorded = recorded
        self._recorded_by_name = {spec.name: spec for spec in recorded.tools}
        own = {spec.name for spec in self._own}
        takes_any = self._may_have_any or (self.has_unlisted and not has_marks)
        borrowed = [
            spec
            for spec in recorded.tools
            if spec.name not in own and self._is_borrowed(spec, takes_any=takes_any)
        ]
        self.borrowed = frozenset(spec.name for spec in borrowed)
        self._specs = _merged(self._own, borrowed, recorded.tools) if borrowed else self._own
        if self.has_unlisted or not all(spec.client for spec in borrowed):
            why = "No server is started, so they are described as the journal has them."
            self._notes.skip("The tools of an MCP server or other unopened executor", why)
        elif borrowed:
            why = "They came with the request, so they are described as the journal has them."
            self._notes.skip("A client's own tools", why)

    def _is_borrowed(self, spec: ToolSpec, *, takes_any: bool) -> bool:
        if spec.discovered:
            return spec.client or self.has_unlisted
        is_built_in = spec.name in (RECALL_TOOL.name, ANSWER_TOOL) or is_search_tool(spec)
        return takes_any and not is_built_in

    @property
    def specs(self) -> Sequence[ToolSpec]:
        return self._specs

    @property
    def hosted_tools(self) -> Sequence[HostedTool]:
        return self.executor.hosted_tools

    def refusal(self, call: ToolCall) -> ToolResult | None:
        return None if call.name in self.borrowed else self.executor.refusal(call)

    async def needs_approval(self, call: ToolCall) -> bool:
        return await self.executor.needs_approval(call)

    async def offer(self, spec: ToolSpec, context: RunContext) -> ToolSpec | None:
        """Return what the tool's functions say, or the recorded offer if they prove nothing."""
        recorded = self._recorded_by_name.get(spec.name)
        if spec.name in self.borrowed:
            return recorded
        if recorded is not None and spec.name in self._fixed:
            recorded = spec  # Only whether it is offered is in doubt, and not what it is like.
        offered = None

        async def check() -> Finding | None:
            nonlocal offered
            try:
                offered = await self.executor.offer(spec, context)
                if offered == recorded:
                    return None
                now = _offer_text(offered)
            except Exception as error:  # The loop withholds such a tool.
                offered = None
                now = describe_error(error) if self._notes.lacked_deps else _offer_text(None)
            was = _offer_text(recorded)
            return None if now == was else Finding(DifferenceKind.TOOLS, "", was, now)

        what = f"Whether and how {spec.name} is offered"
        return offered if await self._redactions.confirmed(what, check) else recorded

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        raise StateError("A replay runs no tool.")


def _offer_text(spec: ToolSpec | None) -> str:
    return "(not offered)" if spec is None else tool_text(spec)


def has_unlisted_tools(executor: MinimalExecutor) -> bool:
    """Say whether some of these tools would be listed only if their executor were entered."""
    return any(map(_is_unlisted, executors_in(executor)))


def _is_unlisted(executor: MinimalExecutor) -> bool:
    if isinstance(executor, Toolbox):
        return False  # Its members are looked at one by one.
    return isinstance(executor, AbstractAsyncContextManager) and not executor.specs


def _merged(
    own: Sequence[ToolSpec], borrowed: Sequence[ToolSpec], recorded: Sequence[ToolSpec]
) -> tuple[ToolSpec, ...]:
    """Put each borrowed tool after the one of `own` that it followed in the recording."""
    own_names, borrowed_names = {each.name for each in own}, {each.name for each in borrowed}
    after: dict[str | None, list[ToolSpec]] = {}
    previous = None
    for spec in recorded:
        if spec.name in own_names:
            previous = spec.name
        elif spec.name in borrowed_names:
            after.setdefault(previous, []).append(spec)
    merged = after.get(None, [])
    for spec in own:
        merged += [spec, *after.get(spec.name, ())]
    return tuple(merged)
