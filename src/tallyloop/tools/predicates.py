"""Works out how to call the small functions that an application gives as settings."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from tallyloop.core.contexts import RunContext
from tallyloop.core.errors import ConfigError
from tallyloop.core.text import quoted
from tallyloop.tools.annotations import parameters_of

Predicate: TypeAlias = Callable[[dict[str, Any], RunContext], object]


def takes(function: object, count: int) -> bool:
    """Say whether `function` can be called with so many positional arguments."""
    if not callable(function):
        return False
    try:
        inspect.Signature(parameters_of(function)).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:
        pass  # Some built-in functions have no signature to read.
    return True


def require_function_of_context(setting: str, value: object) -> None:
    """Raise `ConfigError` unless `value` is a function that takes just a `RunContext`."""
    if not takes(value, 1):
        raise ConfigError(
            f"{setting} must be a function of one RunContext, such as `lambda context: ...`, "
            f"not {quoted(value)}."
        )


def approval_predicate(
    function: Callable[..., object], tool: str, names: set[str], context_names: set[str]
) -> Predicate:
    """Return a tool's `approval` as a function of all the call's arguments and of the run.

    Args:
        function: What the developer gave.
        tool: The tool's name.
        names: The tool's parameters that the model supplies.
        context_names: Those of its parameters that get a context.

    Raises:
        ConfigError: The function takes something that the tool does not.
    """
    parameters = parameters_of(function)
    taken = {each.name for each in parameters}
    for_context = (taken & {"context", *context_names}) - names
    required = [
        each.name
        for each in parameters
        if each.default is each.empty
        and each.kind is not each.VAR_KEYWORD
        and each.name not in for_context
    ]
    unknown = [name for name in required if name not in names]
    if unknown and len(required) > 1:
        raise ConfigError(
            f"The approval of {tool!r} takes {unknown[0]!r}, which the tool does not. "
            "Give it some of the tool's parameters, or one for a dict of them all."
        )
    wanted = names
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        wanted = names & taken

    def predicate(arguments: dict[str, Any], context: RunContext) -> object:
        contexts = dict.fromkeys(for_context, context)
        return function(**{name: arguments[name] for name in wanted}, **contexts)

    async def predicate_of_dict(arguments: dict[str, Any], context: RunContext) -> object:
        """Its one other parameter is none of the tool's, so that takes the dict."""
        contexts = dict.fromkeys(for_context, context)
        try:
            if parameters[0].name in for_context:
                answer = function(**{unknown[0]: arguments}, **contexts)
            else:
                answer = function(arguments, **contexts)
            return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            error.add_note(
                f"{unknown[0]!r} is not a parameter of the tool {tool!r}, so the approval function "
                "was given a dict of all the arguments. To get one of them, use its name. "
                f"The tool's parameters are: {', '.join(sorted(names)) or '(none)'}."
            )
            raise

    return predicate_of_dict if unknown else predicate
