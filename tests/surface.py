"""What programs may rely on. `make surface` writes it to surface.json.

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
# Any other package directly beneath `tallyloop` is public if it has an `__all__`.
PRIVATE_PACKAGES = {"cli", "config", "core", "loop", "session"}
REQUIRED = "required "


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


if __name__ == "__main__":
    now = current()
    if broken := sorted(breaks(json.loads(SNAPSHOT.read_text("utf-8")), now)):
        sys.exit("\n".join(["This would break programs:", *broken]))
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(now[name])}" for name in sorted(now))
    SNAPSHOT.write_text(f"{{\n{lines}\n}}\n", "utf-8")
