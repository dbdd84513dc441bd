"""`@tool`: a function's options."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast, overload

from msgspec import Struct
from msgspec.structs import replace

from tallyloop.core.contexts import RunContext
from tallyloop.core.defaults import has_member
from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import require_count, require_on_unknown, require_seconds
from tallyloop.core.messages import OnUnknown, ToolSpec
from tallyloop.tools.predicates import require_function_of_context, takes

F = TypeVar("F", bound=Callable[..., Any])
Approval: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]
Enabled: TypeAlias = bool | Callable[[RunContext[Any]], object]
Prepare: TypeAlias = Callable[
    [ToolSpec, RunContext[Any]], ToolSpec | Awaitable[ToolSpec | None] | None
]

_MARK = "_tallyloop_tool"  # The attribute in which `tool` leaves a `_Mark`.


class Options(Struct, frozen=True):
    """What `tool` was told about one function."""

    name: str
    description: str | None = None
    idempotent: bool = False
    timeout: float | None = None
    approval: Approval = False
    client: bool = False
    on_unknown: OnUnknown = "report"
    enabled: Enabled = True
    final: bool = False
    sequential: bool = False
    retries: int | None = None
    prepare: Prepare | None = None
    subagent: Any = None


class _Mark(NamedTuple):
    wrapper: Callable[..., Any]
    original: Callable[..., Any]
    options: Options


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool | None = None,
    timeout: float | None = None,
    approval: Approval = False,
    client: bool = False,
    on_unknown: OnUnknown = "report",
    enabled: Enabled | None = None,
    final: bool | None = None,
    sequential: bool | None = None,
    retries: int | None = None,
    prepare: Prepare | None = None,
    subagent: Any = None,
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    idempotent: bool | None = None,
    timeout: float | None = None,
    approval: Approval = False,
    client: bool = False,
    on_unknown: OnUnknown = "report",
    enabled: Enabled | None = None,
    final: bool | None = None,
    sequential: bool | None = None,
    retries: int | None = None,
    prepare: Prepare | None = None,
    subagent: Any = None,
) -> F | Callable[[F], F]:
    """Set a tool's options. The result is still an ordinary function.

    Marking a tool again changes only the options that are given. It never lifts `approval`,
    `client` or `on_unknown="pause"`. Marking a function that wraps a tool keeps only those three,
    `enabled`, `prepare`, `sequential` and `subagent`.

    Args:
        function: The tool, when this is used as a bare `@tool`.
        name: Defaults to the function's name.
        description: Defaults to its docstring.
        idempotent: Running it twice with one idempotency key is safe, so it is run again
            after a crash. By default it is not.
        timeout: Seconds after which a call is closed as "outcome unknown".
        approval: True pauses the run until each call is approved or denied. A function chooses
            the calls: it takes some of the tool's parameters by name, or one dict of them all.
            A parameter called `context` gets the `RunContext`.
        client: The function only describes the tool. The run pauses until the caller supplies
            each result.
        on_unknown: With "pause", a call whose outcome is unknown waits for a person to supply it.
        enabled: A plain or async function of the `RunContext`. While it returns false, the tool is
            neither offered to the model nor run.
        final: A successful result is the run's answer, and the model is not called again.
        sequential: A call runs alone, after the earlier calls of its reply and before the later.
        retries: How many times in a row the model may call it again after a failure, with any
            arguments. One more failure stops the run with `Stop.LIMIT`.
        prepare: A plain or async function of a copy of the tool's `ToolSpec` and the `RunContext`.
            It returns the spec whose description and parameters the model is to see, or `None` to
            withhold the tool. Calls are still validated against the function's own signature.
        subagent: The `AgentConfig` that the function gives to `run_subagent`. A replay runs no
            tool, and so needs this to follow the sub-agent. It may also be a function that takes
            no arguments and returns that configuration.

    Raises:
        ConfigError: An option cannot be used.

    Example:
        @tool(approval=lambda cents: cents > 5000, timeout=30)
        def refund(order: str, cents: int) -> str: ...
    """
    if timeout is not None:
        require_seconds("timeout", timeout)
    if not (isinstance(approval, bool) or callable(approval)):
        raise ConfigError(f"approval must be True or a function of the arguments: {approval!r}.")
    require_on_unknown(on_unknown)
    if not isinstance(enabled, bool | None):
        require_function_of_context("enabled", enabled)
    if retries is not None:
        require_count("retries", retries, least=0)
    if prepare is not None and not takes(prepare, 2):
        raise ConfigError("prepare must be a function of a ToolSpec and the RunContext.")
    if not (subagent is None or has_member(subagent, "with_open_models") or takes(subagent, 0)):
        raise ConfigError(
            f"subagent must be an AgentConfig, not a {type(subagent).__name__}. "
            "A function must take no arguments, and return one."
        )

    def decorate(function: F) -> F:
        earlier = _options_to_keep(function)
        options = Options(
            name=name or earlier.name,
            description=description or earlier.description,
            idempotent=earlier.idempotent if idempotent is None else bool(idempotent),
            timeout=earlier.timeout if timeout is None else timeout,
            # Marking a tool again, say to rename it, never lifts one of these safeguards.
            approval=approval or earlier.approval,
            client=bool(client) or earlier.client,
            on_unknown="pause" if on_unknown == "pause" else earlier.on_unknown,
            enabled=earlier.enabled if enabled is None else enabled,
            final=earlier.final if final is None else bool(final),
            sequential=earlier.sequential if sequential is None else bool(sequential),
            retries=earlier.retries if retries is None else retries,
            prepare=prepare or earlier.prepare,
            subagent=subagent or earlier.subagent,
        )
        # Marking the function itself would change its other uses too.
        wrapper = _wrapper_of(function)
        vars(wrapper)[_MARK] = _Mark(wrapper, function, options)
        return cast(F, wrapper)

    if function is None:
        return decorate
    return decorate(function)


def _wrapper_of(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def plain(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    @wraps(function)
    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    return asynchronous if inspect.iscoroutinefunction(function) else plain


def options_of(function: Callable[..., Any]) -> tuple[Callable[..., Any], Options]:
    """Return the function to call for a tool, and the options that `tool` gave it."""
    mark, name = _mark_of(function), _name_of(function)
    if mark is None:
        return function, Options(name)
    options = mark.options
    if options.name == "__call__":
        options = replace(options, name=name)
    if function is mark.wrapper:
        return mark.original, options
    return function, options


def _options_to_keep(function: Callable[..., Any]) -> Options:
    """Return the options that a function has already, as far as marking it again keeps them."""
    mark, options = _mark_of(function), options_of(function)[1]
    if mark is None or _code_of(function) is mark.wrapper:
        return options
    # `functools.wraps` has copied the mark to a function that may do more than the one it wraps,
    # and so may not be idempotent. Only the safeguards are sure to apply to it.
    return Options(
        _name_of(function),
        approval=options.approval,
        client=options.client,
        on_unknown=options.on_unknown,
        enabled=options.enabled,
        sequential=options.sequential,
        prepare=options.prepare,
        subagent=options.subagent,
    )


def _mark_of(function: Callable[..., Any]) -> _Mark | None:
    inner, _ = unwrap_partials(function)
    mark: _Mark | None = getattr(inner, _MARK, None)
    return mark or getattr(_code_of(function), _MARK, None)


def _code_of(function: Callable[..., Any]) -> object:
    """Return the plain function behind a partial, a bound method or a callable object."""
    inner, _ = unwrap_partials(function)
    if inspect.ismethod(inner):
        return inner.__func__
    if callable(inner) and not inspect.isroutine(inner):
        return type(inner).__call__
    return inner


def unwrap_partials(function: Callable[..., Any]) -> tuple[Callable[..., Any], set[str]]:
    """Return the callable inside any `partial` objects, and the keywords that they bind."""
    bound: set[str] = set()
    while isinstance(function, partial):
        bound.update(function.keywords)
        function = function.func
    return function, bound


def _name_of(function: Callable[..., Any]) -> str:
    inner, _ = unwrap_partials(function)
    return getattr(inner, "__name__", type(inner).__name__)
