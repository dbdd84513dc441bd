"""Compares what a model reads before the history: the system prompt, examples and tools.

A tool's options, such as `approval`, are no part of that. They count at the step where they act.
"""

from collections.abc import Sequence

from tallyloop.core.messages import PromptPrefix, ToolSpec
from tallyloop.core.text import list_names
from tallyloop.replay.findings import Finding
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.wording import json_text, messages_text, tool_text

_NAMES_LISTED = 5


def compare_prefixes(recorded: PromptPrefix, now: PromptPrefix) -> Finding | None:
    """Return the first thing that a model would read differently, if there is any."""
    if recorded.system != now.system:
        summary = "The system prompt has changed."
        return Finding(DifferenceKind.SYSTEM, summary, recorded.system, now.system)
    if recorded.examples != now.examples:
        was, text = messages_text(recorded.examples), messages_text(now.examples)
        if was != text:
            return Finding(DifferenceKind.EXAMPLES, "The examples have changed.", was, text)
    if recorded.tools != now.tools and (finding := _compare_tools(recorded.tools, now.tools)):
        return finding
    if recorded.hosted_tools != now.hosted_tools:
        was, text = json_text(recorded.hosted_tools), json_text(now.hosted_tools)
        return Finding(DifferenceKind.TOOLS, "The hosted tools have changed.", was, text)
    return None


def _compare_tools(recorded: Sequence[ToolSpec], now: Sequence[ToolSpec]) -> Finding | None:
    old, new = {spec.name: spec for spec in recorded}, {spec.name: spec for spec in now}
    removed = [name for name in old if name not in new]
    added = [name for name in new if name not in old]
    kept = [name for name in old if name in new]
    described = [name for name in kept if old[name].description != new[name].description]
    reshaped = [name for name in kept if _schemas_differ(old[name], new[name])]
    changes = {
        "Tools removed": removed,
        "Tools added": added,
        "Descriptions changed": described,
        "Schemas changed": reshaped,
    }
    summary = " ".join(
        f"{what}: {list_names(names, _NAMES_LISTED)}." for what, names in changes.items() if names
    )
    if not summary:
        if list(old) == list(new):
            return None
        summary = "The tools are in another order."
        return Finding(DifferenceKind.TOOLS, summary, "\n".join(old), "\n".join(new))

    changed = {*removed, *added, *described, *reshaped}
    was = "\n".join(tool_text(spec) for spec in recorded if spec.name in changed)
    text = "\n".join(tool_text(spec) for spec in now if spec.name in changed)
    targets = [{spec.handoff for spec in specs} - {None} for specs in (recorded, now)]
    kind = DifferenceKind.TOOLS if targets[0] == targets[1] else DifferenceKind.HANDOFF
    return Finding(kind, summary, was, text)


def _schemas_differ(old: ToolSpec, new: ToolSpec) -> bool:
    """Compare two schemas as JSON, since one that was never stored may have tuples for lists."""
    if old.parameters == new.parameters:
        return False
    return json_text(old.parameters) != json_text(new.parameters)
