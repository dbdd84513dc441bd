"""Which tools may run in a fork that went live from a recording, and what the others return.

Such a fork repeats a real conversation, so its tools would repeat real effects. The restriction is
in its journal and not in a configuration. It therefore binds whoever goes on with the fork, in any
process and with any tools.
"""

from typing import Any

from msgspec.structs import replace

from tallyloop.core.messages import ToolCall, ToolResult, Value


class RecordedCall(Value, frozen=True):
    """A tool call of a recording, with the result that it got.

    Attributes:
        name: The tool's name.
        arguments: The arguments, as `before_tool` left them.
        result: The result, as `after_tool` left it.
        depth: 0 if the recorded session made the call itself, 1 if its sub-agent did, and so on.
    """

    name: str
    arguments: dict[str, Any]
    result: ToolResult
    depth: int = 0


class ToolRestriction(Value, frozen=True):
    """Keeps a session from running any tool but those that are named.

    Attributes:
        allowed: The names of the tools that may run, hosted tools among them.
        recorded: The calls whose results are given to calls that match them, oldest first.
        served: The positions in `recorded` of those whose results have been given.
    """

    allowed: tuple[str, ...] = ()
    recorded: tuple[RecordedCall, ...] = ()
    served: tuple[int, ...] = ()

    def position_of(self, call: ToolCall) -> int | None:
        """Return the position of the first recorded call that matches and has not been served."""
        served = set(self.served)
        for position, each in enumerate(self.recorded):
            is_candidate = each.name == call.name and each.depth == 0 and position not in served
            if is_candidate and _is_same_json(each.arguments, call.arguments):
                return position
        return None

    def after_serving(self, position: int) -> "ToolRestriction":
        """Return the restriction once the result at `position` has been given."""
        return replace(self, served=(*self.served, position))

    def for_subagent(self) -> "ToolRestriction":
        """Return the restriction for a sub-agent, which has the calls of the recorded ones."""
        below = [replace(each, depth=each.depth - 1) for each in self.recorded if each.depth]
        return ToolRestriction(self.allowed, tuple(below))


def _is_same_json(one: object, other: object) -> bool:
    """Compare as JSON does: 1 is 1.0 and the order of keys is nothing, but true is not 1."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_is_same_json(one[k], other[k]) for k in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same_json, one, other))
    return one == other and isinstance(one, bool) == isinstance(other, bool)
