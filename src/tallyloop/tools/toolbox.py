"""`Toolbox`: typed functions and other executors as one set of tools."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, Self, TypeAlias, TypeGuard

from tallyloop.core import tool_results
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.defaults import has_member, with_defaults
from tallyloop.core.errors import ConfigError
from tallyloop.core.hosted import CodeExecution, HostedTool, WebSearch
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec
from tallyloop.core.protocols import MinimalExecutor, ToolExecutor
from tallyloop.core.text import excerpt
from tallyloop.tools.discovered import DiscoveredTools
from tallyloop.tools.function_tool import FunctionTool

LOG = logging.getLogger("tallyloop")

Tools: TypeAlias = Iterable[Callable[..., Any] | MinimalExecutor | HostedTool] | MinimalExecutor


# This stands for a member's position, as the holder of a hosted tool's name.
_PROVIDER = -1


class Toolbox(ToolExecutor):
    """The `ToolExecutor` for plain and async functions, and for any other executors beside them.

    Plain functions run side by side in threads. A string result reaches the model as it is, an
    `Image` or `Document` as such, alone or in a list, and anything else as JSON. Entering a
    toolbox with `async with` enters those of its executors that are async context managers.

    Args:
        functions: Functions, marked with `tool` or not, executors, and hosted tools.

    Raises:
        ConfigError: A function cannot be a tool, or two tools have the same name. An MCP server's
            tool, or one that comes later, is left out with a warning instead.
    """

    def __init__(
        self, functions: Iterable[Callable[..., Any] | MinimalExecutor | HostedTool] = ()
    ) -> None:
        if isinstance(functions, str) or not isinstance(functions, Iterable):
            raise ConfigError("tools must be a list of functions, such as tools=[weather].")
        given = list(functions)
        self._hosted_tools = _hosted_among(given)
        self._members = [_member(each) for each in given if not isinstance(each, HostedTool)]
        # Another executor may change its tools at any time, as an MCP server does.
        self._changing = {
            at: member
            for at, member in enumerate(self._members)
            if type(member) is not FunctionTool
        }
        self._only_functions = not self._changing
        self._last_listed: dict[int, tuple[ToolSpec, ...]] | None = None
        self._entered: list[AsyncExitStack] = []
        # For each name, the position of the member whose tool it is.
        self._holders = _fixed_names(self._members, self._hosted_tools)
        self._warned_of: set[str] = set()
        self._index_tools()

    def _index_tools(self) -> None:
        """Work out whose tool each name is, unless no executor's list has changed since."""
        now_listed = {at: tuple(member.specs) for at, member in self._changing.items()}
        if now_listed == self._last_listed:
            return
        executors = [with_defaults(member, ToolExecutor) for member in self._members]
        listed: list[tuple[int, ToolSpec]] = []
        for at, executor in enumerate(executors):
            own = now_listed[at] if at in self._changing else executor.specs
            listed += ((at, spec) for spec in own)
        # A name stays with the member that has it, so that no server can take over another's tool.
        holders = {spec.name: at for at, spec in listed if self._holders.get(spec.name) == at}
        holders |= {hosted.name: _PROVIDER for hosted in self._hosted_tools}
        owners: dict[str, ToolExecutor] = {}
        specs = []
        for at, spec in listed:
            if holders.setdefault(spec.name, at) == at and spec.name not in owners:
                owners[spec.name] = executors[at]
                specs.append(spec)
            elif spec.name not in self._warned_of:
                self._warned_of.add(spec.name)
                LOG.warning(
                    "Two tools are named %r, so that of %r is left out. Give a server a prefix=.",
                    spec.name,
                    self._members[at],
                )
        self._holders, self._owners, self._specs = holders, owners, tuple(specs)
        self._last_listed = now_listed

    @property
    def specs(self) -> Sequence[ToolSpec]:
        """The tools of all the members, in the order in which they were given."""
        if not self._only_functions:
            self._index_tools()
        return self._specs

    @property
    def hosted_tools(self) -> Sequence[HostedTool]:
        """The hosted tools that it was given, and those of its executors."""
        return self._hosted_tools

    def refusal(self, call: ToolCall) -> ToolResult | None:
        """Return the error result for a call with invalid arguments, or else `None`."""
        owner = self._owners.get(call.name)
        return None if owner is None else owner.refusal(call)

    async def needs_approval(self, call: ToolCall) -> bool:
        """Say whether this call of a tool that has `approval` must wait for it."""
        owner = self._owners.get(call.name)
        return owner is None or await owner.needs_approval(call)

    async def offer(self, spec: ToolSpec, context: RunContext) -> ToolSpec | None:
        """Return a tool as its `enabled` and `prepare` would have it just now, or else `None`."""
        owner = self._owners.get(spec.name)
        return None if owner is None else await owner.offer(spec, context)

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run one call. An unknown tool or invalid arguments give an error result."""
        owner = self._owners.get(call.name)
        if owner is None:
            # A tool that has `enabled` may be one that the model must not hear of.
            known = ", ".join(spec.name for spec in self._specs if not spec.conditional) or "none"
            return tool_results.failed(
                call, f"unknown tool {excerpt(call.name, 80)!r}. Tools: {known}."
            )
        return await owner.execute(call, context)

    async def __aenter__(self) -> Self:
        if not self._only_functions:
            async with AsyncExitStack() as stack:
                for member in self._members:
                    if isinstance(member, AbstractAsyncContextManager):
                        await stack.enter_async_context(member)
                self._index_tools()
                self._entered.append(stack.pop_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._only_functions:
            await self._entered.pop().aclose()


def _hosted_among(given: list[Any]) -> tuple[HostedTool, ...]:
    hosted: list[HostedTool] = []
    for each in given:
        if each is WebSearch or each is CodeExecution:
            raise ConfigError(f"Give an instance as a tool: write {each.__name__}().")
        if isinstance(each, HostedTool):
            hosted.append(each)
        elif _is_executor(each):
            hosted += with_defaults(each, ToolExecutor).hosted_tools
    if len({each.name for each in hosted}) < len(hosted):
        raise ConfigError("A hosted tool is given twice. Give one, with all of its options.")
    return tuple(hosted)


def _fixed_names(members: list[MinimalExecutor], hosted: Sequence[HostedTool]) -> dict[str, int]:
    """Return the position of the member that has each name, or raise if two have the same.

    An MCP server's names are not the developer's choice and may change. So they are left out here,
    even if it has connected already, and a clash with one of them is only a warning.
    """
    holders: dict[str, int] = {each.name: _PROVIDER for each in hosted}
    for at, member in enumerate(members):
        for spec in _fixed_specs(member):
            if spec.name in holders:
                raise ConfigError(
                    f"Two tools are named {spec.name!r}. Rename one, as with tool(name=...)."
                )
            holders[spec.name] = at
    return holders


def _fixed_specs(member: MinimalExecutor) -> Sequence[ToolSpec]:
    if isinstance(member, DiscoveredTools):
        return ()
    if type(member) is Toolbox:
        return [spec for inner in member._members for spec in _fixed_specs(inner)]
    return member.specs


def executors_in(executor: MinimalExecutor) -> Iterator[MinimalExecutor]:
    """Yield an executor and, if it is a toolbox, all those inside it."""
    yield executor
    if isinstance(executor, Toolbox):
        for member in executor._members:
            yield from executors_in(member)


def _functions_in(executor: MinimalExecutor) -> list[FunctionTool]:
    return [each for each in executors_in(executor) if type(each) is FunctionTool]


def first_that_needs_deps(executor: MinimalExecutor) -> str | None:
    """Return the name of a function whose context declares a type for `deps`, if there is one."""
    for each in _functions_in(executor):
        if each.needs_deps:
            return each.specs[0].name
    return None


def subagents_in(executor: MinimalExecutor) -> dict[str, Any]:
    """Return the configuration of each sub-agent that a function declares, by the tool's name.

    Each is as `run_subagent` would take it now, with any `override` that is in force.
    """
    configs = {}
    for each in _functions_in(executor):
        config = each.subagent() if callable(each.subagent) else each.subagent
        if config is not None:
            configs[each.specs[0].name] = config.replace(**config.overrides)
    return configs


def tools_with_fixed_specs(executor: MinimalExecutor) -> set[str]:
    """Return the names of the functions that have no `prepare`, and so are offered as they are."""
    functions = _functions_in(executor)
    return {each.specs[0].name for each in functions if each.prepare is None}


def _member(given: Any) -> MinimalExecutor:
    return given if _is_executor(given) else FunctionTool(given)


def _is_executor(tools: object) -> TypeGuard[MinimalExecutor]:
    return has_member(tools, "execute") and not isinstance(tools, type)


def as_executor(tools: Any) -> MinimalExecutor:
    """Return an executor as it is, or else a `Toolbox` of these functions and executors."""
    return tools if _is_executor(tools) else Toolbox(tools or ())
