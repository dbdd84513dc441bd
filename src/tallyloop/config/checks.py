"""The rule for each setting.

Each function takes a value as the user gave it, and returns the form that `AgentConfig` keeps. It
raises `ConfigError` if the value cannot be used.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from inspect import getattr_static, iscoroutinefunction, isfunction, isroutine, signature
from typing import Any, TypeAlias, get_args

from tallyloop.config.retry import RetryPolicy
from tallyloop.core import codec
from tallyloop.core import records as r
from tallyloop.core.contexts import Deps, RunContext
from tallyloop.core.defaults import has_member, require_members
from tallyloop.core.errors import ConfigError
from tallyloop.core.events import Event, TraceContext
from tallyloop.core.history import check_well_formed
from tallyloop.core.hooks import HookMethods, Hooks
from tallyloop.core.limits import Limits, require_count, require_on_unknown, require_seconds
from tallyloop.core.messages import Message, PromptPrefix
from tallyloop.core.output import OutputMode, OutputParser
from tallyloop.core.protocols import EventSink, GenerativeModel, MinimalExecutor
from tallyloop.core.text import quoted, require_name
from tallyloop.tools.predicates import require_function_of_context, takes
from tallyloop.tools.toolbox import as_executor

Model: TypeAlias = str | GenerativeModel
Notice: TypeAlias = Callable[[TraceContext, Sequence[Message]], Awaitable[str | None]]
System: TypeAlias = str | Callable[[RunContext[Deps]], str | Awaitable[str | None] | None]
HistoryFilter: TypeAlias = Callable[
    [list[Message], RunContext[Deps]], Sequence[Message] | Awaitable[Sequence[Message]]
]
Sink: TypeAlias = EventSink | Callable[[Event], object]


def model(value: Any) -> Any:
    if value is not None and not isinstance(value, str):
        require_model(value, "Give a spec such as 'local', or make one with open_model.")
    return value


def require_model(value: Any, advice: str = "Make one with open_model.") -> None:
    """Raise `ConfigError` unless `value` is a model object. A spec is not one."""
    if isinstance(value, type) or not has_member(value, "generate"):
        raise ConfigError(f"A {type(value).__name__} is not a model. {advice}")
    require_members(value, GenerativeModel, "provider", "name")


def fallback(value: Any) -> tuple[Any, ...]:
    if not value:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        value = [value]
    models = tuple(value)
    for each in models:
        if isinstance(each, str):
            from tallyloop.models.spec import resolve_spec  # It imports aiohttp, which is slow.

            resolve_spec(each)
        else:
            require_model(each)
    return models


def name(value: Any) -> Any:
    if value is not None:
        require_name("An agent's name", value)
    return value


def tools(value: Any) -> MinimalExecutor:
    return as_executor(value)


def require_executor(value: Any) -> None:
    """Raise `ConfigError` unless `value` is one executor or `None`, which is all `Agent` takes."""
    if value is not None and not has_member(value, "execute"):
        raise ConfigError("tools must be a ToolExecutor. Wrap functions in Toolbox([...]).")


def advertised_tools(value: Any) -> Any:
    return None if value is None else as_executor(value)


def system(value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, str):
        return str(value)  # A subclass of str could not be stored.
    if not callable(value):
        raise ConfigError(f"system must be text or a function, not a {type(value).__name__}.")
    require_function_of_context("system", value)
    return value


def hooks(value: Any) -> tuple[Hooks, ...]:
    if value is None:
        return ()
    given = tuple(value) if isinstance(value, list | tuple) else (value,)
    for each in given:
        _require_hooks(each)
    return given


def _require_hooks(value: Any) -> None:
    """Raise `ConfigError` unless `value` is a `Hooks` whose methods are all well formed.

    A hook that is misspelt would never be called, and what it guards would go unchecked.
    """
    if not isinstance(value, Hooks):
        raise ConfigError(
            "hooks must be instances of subclasses of Hooks, as in hooks=[MyHooks()], "
            f"not {quoted(value)}."
        )
    kind: type = type(value)
    _require_hook_methods(kind)


@lru_cache(maxsize=128)  # A service may make its hooks anew for each request.
def _require_hook_methods(kind: type[Hooks]) -> None:
    for name in dir(kind):
        if not isfunction(getattr_static(kind, name, None)):
            continue
        if name not in HookMethods._fields and name.startswith(("on_", "before_", "after_")):
            raise ConfigError(
                f"{kind.__name__}.{name} would never be called. The hooks are "
                f"{', '.join(HookMethods._fields)}. Give any other method another kind of name."
            )
        if name in HookMethods._fields:
            method, default = getattr(kind, name), getattr(Hooks, name)
            expected = list(signature(default).parameters)
            if not takes(method, len(expected)):
                raise ConfigError(f"{kind.__name__}.{name} must take ({', '.join(expected)}).")


def output_mode(value: Any) -> Any:
    if value not in get_args(OutputMode):
        raise ConfigError(f"output_mode must be 'auto', 'prompt' or 'tool', not {value!r}.")
    return value


def history_filter(value: Any) -> Any:
    if value is not None and not takes(value, 2):
        raise ConfigError("history_filter must be a function of the messages and the RunContext.")
    return value


def answer_retries(value: Any) -> Any:
    require_count("answer_retries", value, least=0)
    return value


def examples(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise ConfigError(f"examples must be a list of messages, not a {type(value).__name__}.")
    messages = tuple(value)
    if messages:
        what = "The list of examples"
        check_well_formed(messages, what)
        codec.check_storable(r.PrefixChanged(PromptPrefix(examples=messages)), r.RECORD, what)
    return messages


def output(value: Any) -> Any:
    if isinstance(value, str | Sequence | Mapping) or isroutine(value):
        raise ConfigError(f"output must be a type, not {quoted(value)}.")
    parser_of(value)
    return value


def parser_of(output: Any) -> OutputParser | None:
    """Return the parser for an answer of the type `output`, or `None` if the answer is text."""
    if output is None or output is str:
        return None
    if not isinstance(output, type) and hasattr(output, "format") and hasattr(output, "parse"):
        parser: OutputParser = output
        return parser
    from tallyloop.tools.answers.output_type import (
        output_type,  # It imports pydantic, which is slow.
    )

    return output_type(output)


def context_policy(value: Any) -> Any:
    if value is None or value is False:
        return value
    if isinstance(value, type) or not has_member(value, "admit"):
        raise ConfigError("context_policy must be a ContextPolicy, or False for none.")
    return value


def limits(value: Any) -> Any:
    if not isinstance(value, Limits | None):
        raise ConfigError(f"limits must be like Limits(max_rounds=10), not {value!r}.")
    return value


def labels(value: Any) -> Mapping[str, str] | None:
    if value is None:
        return None
    try:
        pairs = dict(value)
    except (TypeError, ValueError):
        raise ConfigError("labels must be a dict of strings, such as {'team': 'red'}.") from None
    for label, text in pairs.items():
        require_name("A label's name", label)
        require_name(f"Label {label!r}", text)
    return _FrozenLabels(pairs)


class _FrozenLabels(Mapping[str, str]):
    """Unlike a `MappingProxyType`, this can be pickled and deep-copied."""

    def __init__(self, pairs: dict[str, str]) -> None:
        self._pairs = pairs

    def __getitem__(self, name: str) -> str:
        return self._pairs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._pairs)

    def __len__(self) -> int:
        return len(self._pairs)

    def __repr__(self) -> str:
        return repr(self._pairs)


def retry_policy(value: Any) -> Any:
    if not isinstance(value, RetryPolicy | None):
        raise ConfigError(f"retry_policy must be a RetryPolicy, not {value!r}.")
    return value


def on_unknown(value: Any) -> Any:
    require_on_unknown(value)
    return value


def sink(value: Any) -> Any:
    if value is not None:
        emit_function(value)
    return value


def emit_function(sink: Any) -> Callable[[Event], object]:
    """Return the function that takes a sink's events. A sink may be that function itself."""
    emit: Callable[[Event], object] = sink.emit if has_member(sink, "emit") else sink
    if isinstance(sink, type) or not callable(emit) or iscoroutinefunction(emit):
        raise ConfigError(
            "A sink is a plain function of one event, or an object with such an emit method. "
            "To await events, iterate over Session.stream."
        )
    return emit


def cancel_grace(value: Any) -> Any:
    require_seconds("cancel_grace", value)
    return value


def context_window_tokens(value: Any) -> Any:
    if value is None:
        return None
    if not isinstance(value, int | float):
        raise ConfigError(f"context_window_tokens must be a number of tokens, not {value!r}.")
    return max(value, 1)


def max_truncated_resumes(value: Any) -> Any:
    if value is not None:
        require_count("max_truncated_resumes", value, least=0)
    return value


def before_generation_notice(value: Any) -> Any:
    if value is not None and not callable(value):
        raise ConfigError("before_generation_notice must be an async function.")
    return value
