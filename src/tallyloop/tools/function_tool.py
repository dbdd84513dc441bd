"""`FunctionTool`, the executor of one Python function."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from tallyloop.core import tool_results
from tallyloop.core.contexts import APPROVAL_CONTEXT, RunContext, ToolContext
from tallyloop.core.detach import detached
from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec
from tallyloop.core.names import PORTABLE_TOOL_NAME
from tallyloop.core.protocols import ToolExecutor
from tallyloop.core.text import quoted
from tallyloop.tools.options import options_of
from tallyloop.tools.predicates import approval_predicate
from tallyloop.tools.results import invalid_arguments, result_of
from tallyloop.tools.threads import in_thread


class FunctionTool(ToolExecutor):
    """Offers a plain or async function as a tool, with the options that `tool` gave it.

    Attributes:
        needs_deps: Whether its context declares a type of `deps` that `None` does not fit.
        prepare: The function that changes its spec for each request, if it has one.
        subagent: The configuration of the sub-agent that it runs, or a function that returns
            that, if it has declared one.

    Raises:
        ConfigError: The function cannot be a tool.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        # pydantic is slow to import, and an agent without tools never needs it.
        from tallyloop.tools.signature import signature_of

        if not callable(function):
            raise ConfigError(f"A tool is a function, not {quoted(function)}.")
        function, options = options_of(function)
        name = options.name
        if not PORTABLE_TOOL_NAME.fullmatch(name):
            raise ConfigError(
                f"Providers do not accept {name!r} as a tool's name. "
                "Set one of up to 64 ASCII letters, digits, _ and - with tool(name=...)."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"The tool {name!r} is a generator. Make it return its result.")
        self._function = function
        self._signature = signature_of(name, function)
        self._is_async = inspect.iscoroutinefunction(function)
        self._predicate = None
        if callable(options.approval):
            self._predicate = approval_predicate(
                options.approval, name, self._signature.names, self._signature.context_names
            )
        self._enabled = options.enabled
        self.prepare = options.prepare
        self.needs_deps = self._signature.needs_deps
        self.subagent = options.subagent
        self._spec = ToolSpec(
            name,
            options.description or self._signature.description,
            self._signature.schema,
            idempotent=options.idempotent,
            timeout=options.timeout,
            approval=bool(options.approval),
            client=options.client,
            on_unknown=options.on_unknown,
            conditional=options.enabled is not True or options.prepare is not None,
            final=options.final,
            sequential=options.sequential,
            retries=options.retries,
        )

    @property
    def specs(self) -> Sequence[ToolSpec]:
        return (self._spec,)

    def refusal(self, call: ToolCall) -> ToolResult | None:
        try:
            self._signature.read(call.arguments or {})
        except self._signature.InvalidArguments as error:
            return invalid_arguments(call, str(error))
        return None

    async def needs_approval(self, call: ToolCall) -> bool:
        if self._predicate is None:
            return True
        arguments = self._signature.read(call.arguments or {})
        return await self._predicate(arguments, APPROVAL_CONTEXT.get(RunContext()))

    async def offer(self, spec: ToolSpec, context: RunContext) -> ToolSpec | None:
        enabled = self._enabled(context) if callable(self._enabled) else self._enabled
        if not await _is_true(enabled):
            return None
        if self.prepare is None:
            return spec
        prepared = self.prepare(detached(spec), context)
        return await prepared if inspect.isawaitable(prepared) else prepared

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        try:
            positional, keywords = self._signature.bind(call.arguments or {}, context)
        except self._signature.InvalidArguments as error:
            if context.attempt > 1:  # The first attempt took them, and may have had its effect.
                return tool_results.cannot_repeat(call)
            return invalid_arguments(call, str(error))
        invoke = partial(self._function, *positional, **keywords)
        if self._is_async:
            return self._result_of(call, await invoke())
        outcome = await in_thread(partial(self._result_unless_awaitable, call, invoke))
        if type(outcome) is ToolResult:
            return outcome
        return self._result_of(call, await outcome)

    def _result_unless_awaitable(self, call: ToolCall, invoke: Callable[[], object]) -> Any:
        """Call a plain function and convert its value, both in the function's own thread.

        Reading a cursor or a generator may block, and a database may refuse it in another thread.
        """
        value = invoke()
        if not isinstance(value, str) and inspect.isawaitable(value):
            return value
        return self._result_of(call, value)

    def _result_of(self, call: ToolCall, value: object) -> ToolResult:
        result = result_of(call, value)
        return replace(result, type_name=type(value).__name__) if self._spec.final else result


async def _is_true(answer: object) -> bool:
    return bool(await answer if inspect.isawaitable(answer) else answer)
