"""What programs may rely on. `make surface` writes it to surface.json and docs/api.md.

Writing refuses to drop anything, or to make a new argument required.
"""

import inspect
import json
import pkgutil
import re
import sys
from enum import Enum
from importlib import import_module
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin

import click

import tallyloop
from tallyloop import open_store
from tallyloop.cli.main import cli
from tallyloop.serve import create_app
from tallyloop.web.pages import Site
from tallyloop.web.server import routes as dashboard_routes

SNAPSHOT = Path(__file__).with_name("surface.json")
REFERENCE = SNAPSHOT.parent.parent / "docs" / "api.md"
# Any other package directly beneath `tallyloop` is public if it has an `__all__`.
PRIVATE_PACKAGES = {"cli", "config", "core", "loop", "session"}
REQUIRED = "required "

_INTRODUCTION = """# API reference

These are all the public names; anything else may change. `make surface` writes this page from the
source, and `help(NAME)` has the rest of each docstring. `name=` marks an optional argument.
"""
# By the start of the module that defines a name. The first match wins.
_TOPICS = {
    "Sessions and limits": (
        "session",
        "runner",
        "core.limits",
        "core.waiting",
        "core.cancel",
        "core.spending",
        "context",
    ),
    "Tools and hooks": ("tools", "core.hooks", "core.hosted"),
    "Models": (
        "models",
        "core.request",
        "core.draft",
        "core.output",
        "core.window",
        "config.retry",
    ),
    "Configuration": ("config",),
    "Messages": ("core.messages", "core.history", "core.documents"),
    "Stores and usage": ("store", "core.usage"),
    "The agent": (
        "loop",
        "core.state",
        "core.fold",
        "core.records",
        "core.protocols",
        "core.contexts",
        "core.measured",
    ),
    "Events": ("core.events",),
    "Errors": ("core.errors",),
}
# An alias of built-in types does not know where it was defined.
_ALIAS_TOPICS = {
    "CallRef": "Sessions and limits",
    "OnUnknown": "Configuration",
    "Tools": "Tools and hooks",
}


def public_modules():
    beneath = [each.name for each in pkgutil.iter_modules(tallyloop.__path__) if each.ispkg]
    names = [f"tallyloop.{name}" for name in beneath if name not in PRIVATE_PACKAGES]
    return ["tallyloop", *(name for name in names if hasattr(import_module(name), "__all__"))]


MODULES = public_modules()


def exports(module):
    return {name: getattr(import_module(module), name) for name in import_module(module).__all__}


def parameters(function):
    if getattr(function, "_is_protocol", False):
        return []
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a built-in exception's
        return []
    return [each for each in found if each.name not in ("self", "cls") and each.name[0] != "_"]


def members(kind):
    """Its own and those that it inherits from our classes."""
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("tallyloop")]
    names = [n for base in ours for n in (*base.__annotations__, *_assigned(base), *vars(base))]
    return {name: getattr(kind, name, None) for name in names if not name.startswith("_")}


def choices(value):
    if isinstance(value, type) and issubclass(value, Enum):
        return [each.value for each in value]
    if get_origin(value) in (Literal, Union, UnionType):
        return [getattr(each, "__name__", each) for each in get_args(value)]
    return []


def promises(function):
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        return
    if inspect.iscoroutinefunction(function):
        yield "async"
    for place, each in enumerate(parameters(function)):
        named = each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        yield f"{place}:{each.name}" if each.kind < each.VAR_POSITIONAL else _starred(each)
        if named and each.default is each.empty:
            yield REQUIRED + each.name


def current():
    found = {}
    for module in MODULES:
        for name, value in exports(module).items():
            found[path := f"{module}.{name}"] = choices(value) or [*promises(value)]
            if inspect.isclass(value) and not choices(value):
                found[path] += [
                    f"is {base.__name__}" for base in value.__mro__[1:] if _raises(base)
                ]
                found |= {f"{path}.{n}": [*promises(m)] for n, m in members(value).items()}
    for name, command in cli.commands.items():
        found[f"tallyloop {name}"] = [*_flags(command)]
    found |= {f"GET {route.path}": [] for route in dashboard_routes(Site(open_store(), "UTC"))}
    return found | {f"serve {route}": [] for route in served_routes()}


def served_routes():
    for route in create_app(tallyloop.Runner(None, store=":memory:")).routes:
        methods = getattr(route, "methods", None) or {"GET"}  # A mount of files names none.
        yield from (f"{method} {route.path}" for method in sorted(methods - {"HEAD"}))


def breaks(old, new):
    for name, promised in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for word in set(promised) ^ set(new[name]):
            if word.startswith(REQUIRED) != (word in promised):
                yield f"{name}: {word}"


def reference():
    sections = {topic: [] for topic in _TOPICS}
    for module in MODULES:
        for name, value in exports(module).items():
            topic = _topic(name, value) if module == "tallyloop" else f"`{module}`"
            entry = _entry(name, value)
            if module != "tallyloop" and exports("tallyloop").get(name) is value:
                entry = f"- **`{name}`**: The same as `tallyloop.{name}`.\n"
            sections.setdefault(topic, []).append(entry)
    return _INTRODUCTION + "".join(
        f"\n## {topic}\n\n{''.join(entries)}" for topic, entries in sections.items()
    )


def _assigned(kind):
    start = vars(kind).get("__init__")
    is_ours = inspect.isfunction(start) and start.__code__.co_filename == inspect.getfile(kind)
    return re.findall(r"self\.(\w+)(?:: .+?)? = ", inspect.getsource(start)) if is_ours else []


def _raises(kind):
    return issubclass(kind, Exception) and kind is not Exception


def _starred(each):
    return {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name


def _flags(command):
    for place, each in enumerate(command.params):
        is_option = isinstance(each, click.Option)
        yield from (*each.opts, *each.secondary_opts) if is_option else [f"{place}:{each.name}"]
        if each.required:
            yield REQUIRED + each.name


def _topic(name, value):
    if name in _ALIAS_TOPICS:
        return _ALIAS_TOPICS[name]
    home = (get_args(value) or [value])[0].__module__.removeprefix("tallyloop.")
    for topic, homes in _TOPICS.items():
        if home.startswith(homes):
            return topic
    raise LookupError(f"{name}, from {home}, has no topic. Give it one in surface.py.")


def _call(name, function):
    words = []
    for each in parameters(function):
        if each.kind is each.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        words.append(_starred(each) + "=" * (each.default is not each.empty))
    return f"`{'await ' * inspect.iscoroutinefunction(function)}{name}({', '.join(words)})`"


def _summary(value):
    if get_args(value):
        return ""
    return re.sub(r"\s+", " ", (value.__doc__ or "").split("\n\n")[0])


def _entry(name, value):
    if not (inspect.isclass(value) or inspect.isroutine(value) or get_args(value)):
        return f"- **`{name}`**: A constant of type `{type(value).__name__}`.\n"
    if get_args(value) and not choices(value):
        return f"- **`{name}`**: A type alias for a `{get_origin(value).__name__}`.\n"
    summary = _summary(value)
    if listed := ", ".join(f"`{each}`" for each in choices(value)):
        return f"- **`{name}`**: {summary}{' ' * bool(summary)}One of {listed}.\n"
    is_error = inspect.isclass(value) and _raises(value)
    is_made = not (is_error or getattr(value, "_is_protocol", False))
    heading = _call(name, value) if is_made else f"`{name}`"
    kind = f" A kind of `{value.__base__.__name__}`." if is_error else ""
    arguments = {each.name for each in parameters(value) if is_made}
    more = [
        _call(member, each) if inspect.isroutine(each) and callable(each) else f"`{member}`"
        for member, each in (members(value) if inspect.isclass(value) else {}).items()
        if member not in arguments
    ]
    return f"- **{heading}**: {summary}{kind}\n" + f"  Has {', '.join(more)}.\n" * bool(more)


if __name__ == "__main__":
    now = current()
    if broken := sorted(breaks(json.loads(SNAPSHOT.read_text("utf-8")), now)):
        sys.exit("\n".join(["This would break programs:", *broken]))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(now[name])}" for name in sorted(now))
    SNAPSHOT.write_text(f"{{\n{lines}\n}}\n", "utf-8")
    REFERENCE.write_text(reference(), "utf-8")
