"""Works out how to call the small functions that an application gives as settings."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from typing import Any, TypeAlias

from tallyloop.core.contexts import RunContext
from tallyloop.core.errors import ConfigError
from tallyloop.core.text import quoted
from tallyloop.tools.annotations import parameters_of

Predicate: TypeAlias = Callable[[dict[str, Any], RunContext], Awaitable[bool]]

LOG = logging.getLogger("tallyloop.tools")
# "dryrun" is at least this like "dry_run", and "args" is less like "tags".
_LEAST_LIKENESS = 0.8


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

    its_parameters = f"The tool's parameters are: {', '.join(sorted(names)) or '(none)'}."
    doubts = _misspellings(taken - names - for_context, names - taken)

    def call_with_dict(arguments: dict[str, Any], contexts: dict[str, RunContext]) -> object:
        """Its one other parameter is none of the tool's, so that takes the dict."""
        if parameters[0].name in for_context:
            return function(**{unknown[0]: arguments}, **contexts)
        return function(arguments, **contexts)

    async def predicate(arguments: dict[str, Any], context: RunContext) -> bool:
        contexts = dict.fromkeys(for_context, context)
        try:
            if unknown:
                answer = call_with_dict(arguments, contexts)
            else:
                answer = function(**{name: arguments[name] for name in wanted}, **contexts)
            must_wait = bool(await answer if inspect.isawaitable(answer) else answer)
        except Exception as error:
            if unknown:
                error.add_note(
                    f"{unknown[0]!r} is not a parameter of the tool {tool!r}, so the approval "
                    "function was given a dict of all the arguments. To get one of them, use its "
                    f"name. {its_parameters}"
                )
            raise
        if not must_wait:
            # These only warn, once, because they may be meant: several tools can share a predicate.
            for doubt in doubts:
                LOG.warning("The approval function of %r let a call through. %s", tool, doubt)
            doubts.clear()
        return must_wait

    return predicate


def _misspellings(own: set[str], unused: set[str]) -> list[str]:
    """Describe each of a predicate's own parameters that is much like an unused one of the tool."""
    return [
        f"It takes {name!r}. Did you mean {similar!r}?"
        for name in sorted(own)
        for similar in get_close_matches(name, unused, n=1, cutoff=_LEAST_LIKENESS)
    ]
