"""Fills the templates.

Pages show text that users, models and tools wrote, and none of it can be trusted. So every value is
escaped, and a model's Markdown is rendered without raw HTML or images: it can neither run nor load
anything.
"""

import json
import re
from functools import partial
from typing import Any

from aiohttp import web
from jinja2 import Environment, PackageLoader, StrictUndefined
from markdown_it import MarkdownIt
from markupsafe import Markup, escape
from yarl import URL

from tallyloop.frontend import describe_missing_extra, escape_controls, escape_invisible
from tallyloop.reports import (
    format_arguments,
    format_cost,
    format_count,
    format_decision,
    format_percent,
    format_short,
)
from tallyloop.web.commands import Commands
from tallyloop.web.costs import billed_cost, computed_cost
from tallyloop.web.direction import direction_of

_markdown = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
# A backtick inside a word, as in an id that an error quotes, does not start or end a span.
_CODE_SPAN = re.compile(r"(?<!\S)`([^`\n]+)`(?!\w)")


def _printable(value: Any) -> Any:
    """Spell out control characters, lone surrogates and direction overrides in plain text."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return escape_controls(value.replace("\r\n", "\n"))
    return value


def _render_markdown(text: str) -> Markup:
    return Markup(_markdown.render(_printable(text)))


def _render_code_spans(message: str) -> Markup:
    """Escape one of tallyloop's own messages, and show as code what it has in backticks."""
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", str(escape(_printable(message)))))


def link(path: str, *pairs: tuple[str, str], **query: object) -> str:
    """Return a URL whose query is `pairs` and then `query`.

    In `query`, a tuple or a list gives its parameter several values. None or "" leaves it out.
    """
    parameters = list(pairs)
    for name, given in query.items():
        values = given if isinstance(given, tuple | list) else (given,)
        parameters += [(name, str(value)) for value in values if value not in (None, "")]
    return str(URL(path).with_query(parameters))


_templates = Environment(
    loader=PackageLoader("tallyloop.web"),
    autoescape=True,
    finalize=_printable,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "arguments": format_arguments,
    "billed": billed_cost,
    "code_spans": _render_code_spans,
    "computed": computed_cost,
    "counted": format_count,
    "decision": format_decision,
    "invisible": escape_invisible,
    "json": partial(json.dumps, ensure_ascii=False),
    "markdown": _render_markdown,
    "money": format_cost,
    "number": "{:,}".format,
    "percent": format_percent,
    "short": format_short,
}
_templates.globals["describe_missing_extra"] = describe_missing_extra
_templates.globals["direction_of"] = direction_of
_templates.globals["link"] = link
_templates.globals["commands_for"] = Commands


def render_page(template: str, status: int = 200, **values: Any) -> web.Response:
    """Return the response that a template, named without ".html", gives for these values."""
    html = _templates.get_template(f"{template}.html").render(values)
    return web.Response(status=status, text=html, content_type="text/html")


def error_page(status: int, title: str, text: str, **values: Any) -> web.Response:
    """Return a page that says what went wrong. With `sign_in=True` it asks for the token."""
    return render_page("problem", status, title=title, text=text, **values)
