"""A waiting call's arguments, as a person reads them before deciding and as they edit them.

Whoever approves a call answers for all of it. So nothing is left out or left invisible, and an edit
is never made on their behalf.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup, escape

from tallyloop import InputError
from tallyloop.frontend import decode_json, escape_invisible, excerpt

_NOT_PLAIN = re.compile(r"[^ -~\n\t]")
# A path is repeated in the row of each part. What is under a longer one is shown as JSON.
_MAX_PATH_CHARS = 80


@dataclass(frozen=True)
class Argument:
    """One row of a call's arguments.

    Attributes:
        name: The argument's name, or for a part of one, a path such as `queries[0].sql`.
        shown: Its value. Invisible characters are spelled out and marked.
        is_text: Whether the value is a string, which is shown as it is and not as JSON.
    """

    name: Markup
    shown: Markup
    is_text: bool


def rows_of(arguments: Mapping[str, Any]) -> list[Argument]:
    """Return a row for each argument, or for each part of one that has lines of text inside."""
    return [row for name, value in arguments.items() for row in _rows(_name_of(name), value)]


def _rows(name: str, value: Any) -> Iterator[Argument]:
    if isinstance(value, str):
        yield Argument(marked(name), marked(value), is_text=True)
    elif len(name) > _MAX_PATH_CHARS or not _has_line_break(value):
        text = json.dumps(value, ensure_ascii=False)
        yield Argument(marked(name), marked(text), is_text=False)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _rows(f"{name}.{_name_of(key)}", item)
    else:
        for index, item in enumerate(value):
            yield from _rows(f"{name}[{index}]", item)


def _name_of(key: str) -> str:
    return key if key.isidentifier() else json.dumps(key, ensure_ascii=False)


def _has_line_break(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_line_break, value.values()))
    if isinstance(value, list):
        return any(map(_has_line_break, value))
    return isinstance(value, str) and "\n" in value


def marked(text: str) -> Markup:
    """Escape text, and spell out and mark each invisible character but line feeds and tabs."""

    def mark(match: re.Match[str]) -> str:
        spelled = escape_invisible(match[0])
        return spelled if spelled == match[0] else f"<mark>{spelled}</mark>"

    return Markup(_NOT_PLAIN.sub(mark, str(escape(text))))


def editable_text(arguments: Mapping[str, Any]) -> str:
    """Return the arguments as JSON that a browser cannot change the meaning of.

    Line ends and invisible characters inside strings are escapes, and each argument has a line.
    """

    def escape_if_invisible(match: re.Match[str]) -> str:
        character = match[0]
        if escape_invisible(character) == character:
            return character
        return json.dumps(character)[1:-1]

    members = ",\n".join(
        f"  {json.dumps(name, ensure_ascii=False)}: {json.dumps(value, ensure_ascii=False)}"
        for name, value in arguments.items()
    )
    return _NOT_PLAIN.sub(escape_if_invisible, f"{{\n{members}\n}}") if members else "{}"


def edit_of(arguments: Mapping[str, Any], typed: str) -> dict[str, Any] | None:
    """Return the arguments that were typed, or None if they say what `arguments` do.

    Raises:
        InputError: The text is not a JSON object, or repeats a name.
    """
    try:
        edited = decode_json(typed.encode(), dict[str, Any])
        json.loads(typed, object_pairs_hook=_refuse_repeated_names)
    except ValueError as error:
        raise InputError(
            f'The arguments must be a JSON object, such as {{"cents": 4000}} ({error}). '
            "The call still waits."
        ) from None
    # The texts are compared, since in Python 1, 1.0 and True are all equal.
    if json.dumps(edited, sort_keys=True) == json.dumps(arguments, sort_keys=True):
        return None
    return edited


def _refuse_repeated_names(members: list[tuple[str, Any]]) -> None:
    """Raise `ValueError` for a repeated name, of which a parser would keep only the last value."""
    for name, count in Counter(name for name, _ in members).items():
        if count > 1:
            raise ValueError(f'"{excerpt(name, 80)}" is given twice')
