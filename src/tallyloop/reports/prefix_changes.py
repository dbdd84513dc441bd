"""Says in words where two prompt prefixes differ."""

from collections.abc import Iterable, Sequence

from tallyloop.core.messages import PromptPrefix, ToolSpec
from tallyloop.core.text import excerpt, first_difference

_CHARS_BEFORE = 20
_CHARS_SHOWN = 60
_NAMES_SHOWN = 5
_NAME_CHARS = 64


def system_change(before: str, after: str) -> str:
    """Returns where the system text first differs, with a little of both texts from there."""
    line, column = first_difference(before, after)
    old, new = (_quoted(text, line, column) for text in (before, after))
    return f"The system text changed at line {line}, column {column}: {old} became {new}."


def _quoted(text: str, line: int, column: int) -> str:
    whole_line = text.split("\n", line)[line - 1]
    start = max(column - 1 - _CHARS_BEFORE, 0)
    end = start + _CHARS_SHOWN
    opening = "..." if start else ""
    ending = "..." if end < len(whole_line) else ""
    return f'"{opening}{whole_line[start:end]}{ending}"'


def tool_change(before: PromptPrefix, after: PromptPrefix) -> str:
    """Returns how the tools differ in what a model is sent of them, or "" if they do not."""
    old, new = _as_sent(before.tools), _as_sent(after.tools)
    names_by_change = {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed": [name for name in new if name in old and new[name] != old[name]],
    }
    changes = [f"{verb} {_listed(names)}" for verb, names in names_by_change.items() if names]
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


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(excerpt(name, _NAME_CHARS) for name in names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN:,} more"
    return shown
