"""Says in words where two prompt prefixes differ."""

from collections.abc import Iterable

from tallyloop.core.messages import PromptPrefix, ToolSpec
from tallyloop.core.text import first_difference, list_names

_CHARS_BEFORE = 20
_CHARS_SHOWN = 60
_NAMES_SHOWN = 5


def system_change(before: str, after: str) -> str:
    """Return where the system text first differs, with a little of both texts from there."""
    line, column = first_difference(before, after)
    old, new = _quoted(before, line, column), _quoted(after, line, column)
    if old == new:  # One text ends with this line, and the other goes on.
        old, new = _quoted(before, line, column, lines=2), _quoted(after, line, column, lines=2)
    return f"The system text changed at line {line}, column {column}: {old} became {new}."


def _quoted(text: str, line: int, column: int, lines: int = 1) -> str:
    """Return the text around a place, from that line alone or from so many lines."""
    passage = "\\n".join(text.split("\n")[line - 1 : line - 1 + lines])
    start = max(column - 1 - _CHARS_BEFORE, 0)
    end = start + _CHARS_SHOWN
    opening = "..." if start else ""
    ending = "..." if end < len(passage) else ""
    return f'"{opening}{passage[start:end]}{ending}"'


def tool_change(before: PromptPrefix, after: PromptPrefix) -> str:
    """Return how the tools differ in what a model is sent of them, or "" if they do not."""
    old, new = _as_sent(before.tools), _as_sent(after.tools)
    names_by_change = {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed": [name for name in new if name in old and new[name] != old[name]],
    }
    changes = [
        f"{verb} {list_names(names, _NAMES_SHOWN)}"
        for verb, names in names_by_change.items()
        if names
    ]
    if before.hosted_tools != after.hosted_tools:
        changes.append("other hosted tools")
    if changes:
        return f"The tools changed: {'; '.join(changes)}."
    if list(old) != list(new):
        return "The tools were sent in another order."
    return ""


def _as_sent(tools: Iterable[ToolSpec]) -> dict[str, str]:
    # Equal dicts may have their keys in another order, which is other bytes to a cache.
    return {tool.name: repr((tool.description, tool.parameters)) for tool in tools}
