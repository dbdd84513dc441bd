"""Writes the API reference from the docstrings: an index of names, and a page for each topic.

The pages are plain Markdown, so that a git host shows them as the site does. Signatures are taken
from the source's text, because `inspect` prints annotations differently in each version of Python.
"""

import ast
import inspect
import os
import re
import sys
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from textwrap import dedent

from surface import MODULES, choices, exports, members, parameters

ROOT = Path(__file__).resolve().parent.parent
INDEX = ROOT / "docs/reference/api.md"
FOLDER = INDEX.with_suffix("")

_NOTICE = "<!-- `make surface` writes this page from the docstrings. Edit those instead. -->"
_INTRODUCTION = """These are all the public names, and anything else may change. Each links to its
signature and its whole docstring. The first topics are imported from `tallyloop` itself."""
# By the start of the module that defines a name. The first match wins.
_TOPICS = {
    "Sessions and limits": (
        "session",
        "runner",
        "core.limits",
        "core.waiting",
        "core.approvals",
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
_LIST_SECTIONS = {"Args": "Arguments", "Attributes": "Attributes", "Raises": "Raises"}
_SECTION = re.compile(
    r"^(Args|Attributes|Raises|Returns|Yields|Example):\n((?:(?:    .*)?(?:\n|\Z))+)", re.MULTILINE
)
_LINE_LENGTH = 88


def pages():
    """Returns the text of each page, by its path."""
    found = {}
    index = ["# API reference", _NOTICE, _INTRODUCTION]
    for topic, (module, names) in _topics().items():
        page = _page_of(topic)
        parts = [f"# {topic}", _NOTICE, f"Import these names from `{module}`."]
        if module != "tallyloop":
            parts.insert(2, _markdown(inspect.getdoc(import_module(module))))
        rows = ["| Name | Summary |", "| --- | --- |"]
        for name, anchor in _anchors(names).items():
            parts += _entry(name, names[name], module)
            summary = _summary(name, names[name], module).replace("|", "\\|")
            rows.append(f"| [`{name}`]({FOLDER.name}/{page.name}#{anchor}) | {summary} |")
        found[page] = "\n\n".join(filter(None, parts)) + "\n"
        index += [f"## [{topic}]({FOLDER.name}/{page.name})", "\n".join(rows)]
    return found | {INDEX: "\n\n".join(index) + "\n"}


def write():
    FOLDER.mkdir(exist_ok=True)
    for page in FOLDER.glob("*.md"):
        page.unlink()
    for page, text in pages().items():
        page.write_text(text, "utf-8")


def _topics():
    """Returns, by topic, the module to import from and the values of its names."""
    topics = {topic: ("tallyloop", {}) for topic in _TOPICS}
    for name, value in exports("tallyloop").items():
        topics[_topic(name, value)][1][name] = value
    return topics | {module: (module, exports(module)) for module in MODULES[1:]}


def _topic(name, value):
    home = _home(name, value, "tallyloop").removeprefix("tallyloop.")
    for topic, homes in _TOPICS.items():
        if home.startswith(homes):
            return topic
    raise LookupError(f"{name}, from {home}, has no topic. Give it one in api_reference.py.")


def _page_of(topic):
    return FOLDER / f"{topic.lower().replace(' ', '-').replace('.', '-')}.md"


def _anchors(names):
    return {name: _heading(name, names).lower().replace(" ", "-") for name in names}


def _heading(name, names):
    """Anchors ignore case, so `tool` beside `Tool` needs another word."""
    has_twin = any(other != name and other.lower() == name for other in names)
    return f"{name} function" if has_twin else name


# Finding definitions in the source


@cache
def _source(module):
    text = Path(sys.modules[module].__file__).read_text("utf-8")
    return text.splitlines(), ast.parse(text).body


def _is_definition(value):
    return isinstance(value, type) or inspect.isfunction(value)


def _assignment(name, module):
    """Returns the module and statement that define a constant or alias, following imports."""
    for node in _source(module)[1]:
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            return _assignment(name, node.module)
        if name in _assigned_names(node):
            return module, node
    raise LookupError(f"{module} neither assigns nor imports {name}.")


def _assigned_names(node):
    if isinstance(node, ast.AnnAssign):
        return [ast.unparse(node.target)]
    return [ast.unparse(each) for each in node.targets] if isinstance(node, ast.Assign) else []


def _home(name, value, module):
    return value.__module__ if _is_definition(value) else _assignment(name, module)[0]


def _definitions(value):
    """Returns the statements that define a class or function of this name, overloads first."""
    named = []
    body = _source(value.__module__)[1]
    for name in value.__qualname__.split("."):
        named = [each for each in body if getattr(each, "name", None) == name]
        body = named[-1].body if named else []
    return named


def _node(value):
    return _definitions(value)[-1] if _definitions(value) else None


def _our_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("tallyloop")]


# Signatures


def _signature(start, arguments, end=""):
    line = f"{start}({', '.join(arguments)}){end}"
    if len(line) > _LINE_LENGTH:
        line = f"{start}(\n" + "".join(f"    {each},\n" for each in arguments) + f"){end}"
    return line


def _argument(name, annotation, default):
    text = f"{name}: {ast.unparse(annotation)}" if annotation else name
    return f"{text} = {ast.unparse(default)}" if default else text


def _arguments(node):
    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    pairs = zip(positional, defaults, strict=True)
    words = [_argument(each.arg, each.annotation, default) for each, default in pairs]
    if given.posonlyargs:
        words.insert(len(given.posonlyargs), "/")
    if given.vararg:
        words.append(_argument(f"*{given.vararg.arg}", given.vararg.annotation, None))
    elif given.kwonlyargs:
        words.append("*")
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    words += [_argument(each.arg, each.annotation, default) for each, default in pairs]
    if given.kwarg:
        words.append(_argument(f"**{given.kwarg.arg}", given.kwarg.annotation, None))
    words = [word for word in words if word not in ("self", "cls") and word[0] != "_"]
    return words[1:] if words[:1] == ["/"] else words


def _function_signature(name, function):
    node = _node(function)
    if node is None:  # It was made by a function, as `ask_sync` is, and its docstring says how.
        return ""
    start = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    end = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return _signature(f"{start} {name}", _arguments(node), end)


def _class_signature(name, kind):
    if choices(kind):
        return f"class {name}  # {', '.join(map(repr, choices(kind)))}"
    fields = {}
    for base in _our_bases(kind):
        for node in _node(base).body:
            if getattr(node, "name", None) == "__init__" and not fields:
                return _signature(f"class {name}", _arguments(node))
        annotated = [node for node in _node(base).body if isinstance(node, ast.AnnAssign)]
        fields = {node.target.id: node for node in annotated} | fields
    words = []
    for each in parameters(kind) if fields else []:
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        field = fields[each.name]
        words.append(_argument(each.name, field.annotation, _default(field.value)))
    return _signature(f"class {name}", words) if words else f"class {name}"


def _default(value):
    """Returns a field's default, without any call of `field` or `_setting` around it."""
    if not isinstance(value, ast.Call) or not ast.unparse(value.func).endswith(
        ("field", "_setting")
    ):
        return value
    keywords = {each.arg: each.value for each in value.keywords}
    if "default_factory" in keywords:
        return ast.Constant(...)
    return value.args[0] if value.args else keywords.get("default")


# Docstrings


def _prose(text, folder=FOLDER):
    """Links the manual's pages, and escapes what Markdown would take for HTML or emphasis."""
    pieces = re.split(r"(\n(?:\n    .*)+|`[^`]+`)", text)  # The odd pieces are code.
    for place in range(0, len(pieces), 2):
        escaped = re.sub(r"[*\\]|\b_|_\b", r"\\\g<0>", pieces[place]).replace("<", "&lt;")
        pieces[place] = re.sub(r"\bdocs/[\w/-]+\.md", partial(_link, folder), escaped)
    return "".join(pieces)


def _link(folder, path):
    return f"[{path[0]}]({Path(os.path.relpath(ROOT / path[0], folder)).as_posix()})"


def _code(text):
    return f"```py\n{text.strip()}\n```" if text else ""


def _section(title, body):
    if title == "Example":
        return f"**Example**\n\n```python\n{body}\n```"
    if title not in _LIST_SECTIONS:
        return f"**{title}**: {_prose(' '.join(body.split()))}"
    lines = []
    for item in re.split(r"\n+(?=\S)", body):
        name, _, description = " ".join(item.split()).partition(": ")
        lines.append(f"- `{name}`: {_prose(description)}" if description else f"- {_prose(name)}")
    return f"**{_LIST_SECTIONS[title]}**\n\n" + "\n".join(lines)


def _markdown(docstring):
    """Converts a docstring in Google's style."""
    text, *sections = _SECTION.split(docstring)
    parts = [_prose(text.strip())]
    while sections:
        title, body, text, *sections = sections
        parts += [_section(title, dedent(body).strip()), _prose(text.strip())]
    return "\n\n".join(filter(None, parts))


def _docstring(name, value, module):
    """For a constant or an alias, that is the comment above it."""
    if _is_definition(value):
        return inspect.cleandoc(value.__doc__)
    home, node = _assignment(name, module)
    comment = []
    for line in reversed(_source(home)[0][: node.lineno - 1]):
        if not line.startswith("#"):
            break
        comment.insert(0, line.lstrip("# "))
    return "\n".join(comment)


def _summary(name, value, module):
    first = " ".join(_docstring(name, value, module).split("\n\n")[0].split())
    if first:
        return _prose(first, INDEX.parent)
    return "A constant." if name.isupper() else "A type alias."


# Entries


def _entry(name, value, module):
    """Returns the paragraphs that describe one public name."""
    heading = f"## {_heading(name, exports(module)).replace(name, f'`{name}`', 1)}"
    if module != "tallyloop" and exports("tallyloop").get(name) is value:
        topic = _topic(name, value)
        target = f"{_page_of(topic).name}#{_anchors(exports('tallyloop'))[name]}"
        return [heading, f"This is the same as [`tallyloop.{name}`]({target})."]
    description = _markdown(_docstring(name, value, module))
    if inspect.isfunction(value):
        return [heading, _code(_function_signature(name, value)), description]
    if not isinstance(value, type):
        home, node = _assignment(name, module)
        source = "\n".join(_source(home)[0][node.lineno - 1 : node.end_lineno])
        return [heading, _code(source), description]
    parts = [heading, _code(_class_signature(name, value)), description]
    if issubclass(value, Exception):
        parts.append(f"It is a kind of `{value.__base__.__name__}`.")
    own_first = sorted(members(value).items(), key=lambda item: item[0] not in vars(value))
    for member_name, member in own_first:
        parts += _member(value, name, member_name, member)
    return parts


def _member(kind, kind_name, name, member):
    """Returns the paragraphs for a method or property. The class's docstring has the rest."""
    if isinstance(member, property | cached_property):
        getter = member.fget if isinstance(member, property) else member.func
        getters = _definitions(getter)  # Any setter comes second.
        signature = _argument(name, getters[0].returns, None) if getters else ""
    elif inspect.isfunction(member) or inspect.ismethod(member):
        signature = _function_signature(name, member)
    else:
        return []
    # An overriding method may leave its docstring to the one that it overrides.
    docstrings = [getattr(base, name).__doc__ for base in kind.__mro__ if name in vars(base)]
    docstring = inspect.cleandoc(next(filter(None, docstrings), ""))
    return [f"### `{kind_name}.{name}`", _code(signature), _markdown(docstring)]


if __name__ == "__main__":
    write()
