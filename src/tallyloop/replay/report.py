"""What a replay found, as values, as text and as JSON."""

import difflib
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from tallyloop.core.sequences import common_length
from tallyloop.core.text import escape_controls, escape_invisible
from tallyloop.core.usage import Totals

# A diff is worked out for this many lines from the first that differs, since that takes more than
# linear time. No more than `_LINES_SHOWN` of its lines are kept.
_LINES_COMPARED = 400
_LINES_SHOWN = 80
_CONTEXT_LINES = 3
# Of a longer line, a diff shows only this many characters around the change.
_LINE_WIDTH = 200


class DifferenceKind(StrEnum):
    """What part of an agent's behaviour has changed.

    Attributes:
        SYSTEM: The system prompt.
        EXAMPLES: The examples that precede the history.
        TOOLS: A tool was added or removed, or has another description, schema or way of running.
        ARGUMENTS: A recorded call's arguments no longer validate, or now do.
        HOOK: A hook decides differently.
        APPROVAL: A call now waits for a person, or no longer does.
        CUT: A message is shortened differently.
        COMPACTION: Older messages are compacted differently, or the request no longer fits.
        MESSAGES: The request has other messages, as from a history filter or a notice.
        LIMIT: A limit now stops the run, or no longer does.
        FINAL: A tool's result now ends the run, or no longer does.
        ANSWER: A typed answer no longer parses, or now does.
        OUTPUT: The answer has another type or schema, or is asked for in another way.
        HANDOFF: The conversation passes to another agent, or to none.
        ERROR: One of the configuration's functions raised an exception.
    """

    SYSTEM = "system"
    EXAMPLES = "examples"
    TOOLS = "tools"
    ARGUMENTS = "arguments"
    HOOK = "hook"
    APPROVAL = "approval"
    CUT = "cut"
    COMPACTION = "compaction"
    MESSAGES = "messages"
    LIMIT = "limit"
    FINAL = "final"
    ANSWER = "answer"
    OUTPUT = "output"
    HANDOFF = "handoff"
    ERROR = "error"


@dataclass(frozen=True)
class SubagentCall:
    """A tool call that ran a sub-agent.

    Attributes:
        tool: The tool's name.
        turn: The turn in which it was called, in the session that called it.
        step: The step at which it was.
    """

    tool: str
    turn: int
    step: int


@dataclass(frozen=True)
class Difference:
    """The first point at which today's configuration departs from a recording.

    Attributes:
        kind: What has changed.
        summary: The same in a sentence.
        session: The id of the session in which it shows, which may be a sub-agent's.
        turn: The number of the user's input in that session, counted from 1.
        step: The number of the model's reply in that session, counted from 1. A step is the request
            with any input and retries before it, the reply, and the reply's tool calls.
        seq: The first entry of that session's journal that would not be written as it was. All
            earlier ones stand.
        recorded: What the journal has there, as text.
        now: What the configuration gives in its place.
        agent: The name of the agent that had the conversation, if it has one.
        via: If it is in a sub-agent, the calls that lead there from the replayed session.
    """

    kind: DifferenceKind
    summary: str
    session: str
    turn: int
    step: int
    seq: int
    recorded: str
    now: str
    agent: str | None = None
    via: tuple[SubagentCall, ...] = ()

    @property
    def diff(self) -> str:
        """A unified diff from `recorded` to `now`. A long one is cut short."""
        return _unified_diff(self.recorded, self.now)

    def as_dict(self) -> dict[str, Any]:
        """Return the fields and `diff` as plain JSON data."""
        via = [asdict(call) for call in self.via]
        return vars(self) | {"kind": self.kind.value, "via": via, "diff": self.diff}

    def __str__(self) -> str:
        agent = f", agent {self.agent}" if self.agent else ""
        place = f"turn {self.turn}, step {self.step} (entry {self.seq}{agent})"
        return escape_controls(f"At {place}, {self.kind}: {self.summary}\n\n{self.diff}".rstrip())


@dataclass(frozen=True)
class Unchecked:
    """Something that a replay took from the journal, because it could not be worked out again.

    Attributes:
        what: The part that was not checked.
        why: The reason, and what would let it be checked.
        session: The id of the session in which that first happened.
        step: The step at which it first happened.
        times: How often it happened.
        avoidable: Whether it only lacked something that the caller can give, such as `deps`.
    """

    what: str
    why: str
    session: str
    step: int
    times: int = 1
    avoidable: bool = False

    def __str__(self) -> str:
        where = f"step {self.step}"
        if self.times > 1:
            where = f"{self.times} times from {where}"
        return escape_controls(f"{self.what} ({where}): {self.why}")


@dataclass(frozen=True, repr=False)
class ReplayReport:
    """The result of a replay. It is true if nothing changed.

    `str` gives it for people to read. In a test, write `assert report.same, str(report)`, since
    pytest shortens any message that is not a string.

    Attributes:
        session: The id of the session that was replayed.
        difference: The first difference, or `None` if there is none.
        totals: The calls, tokens and cost of the whole recording. A replay itself spends nothing.
        steps: How many of the model's replies were replayed, with those of sub-agents.
        unchecked: What was taken from the journal without being checked, and why.
        stored_format: The oldest stored format that wrote any of the recording.
    """

    session: str
    difference: Difference | None
    totals: Totals
    steps: int
    unchecked: tuple[Unchecked, ...]
    stored_format: int

    @property
    def same(self) -> bool:
        """Whether no difference was found."""
        return self.difference is None

    def as_dict(self) -> dict[str, Any]:
        """Return the whole report as plain JSON data."""
        return {
            "session": self.session,
            "same": self.same,
            "difference": self.difference.as_dict() if self.difference else None,
            "steps": self.steps,
            "totals": self.totals.as_dict(),
            "unchecked": [asdict(each) for each in self.unchecked],
            "stored_format": self.stored_format,
        }

    def __bool__(self) -> bool:
        return self.same

    def __str__(self) -> str:
        lines = [self._verdict()]
        if self.difference is not None:
            lines.append(str(self.difference))
        if self.unchecked:
            lines += ["", "Not checked:", *(f"- {each}" for each in self.unchecked)]
        return escape_controls("\n".join(lines))

    def _verdict(self) -> str:
        difference = self.difference
        if difference is not None and difference.via:
            first = difference.via[0]
            return (
                f"Session {self.session} differs in its sub-agent {difference.session}, "
                f"which {first.tool} ran at turn {first.turn}, step {first.step}."
            )
        if difference is not None:
            return f"Session {self.session} differs."
        if not self.totals.calls:
            return f"Session {self.session} has nothing to replay."
        count = "1 step" if self.steps == 1 else f"{self.steps:,} steps"
        return f"Session {self.session} replays unchanged: nothing changed in {count}."

    def __repr__(self) -> str:
        found = "unchanged"
        if difference := self.difference:
            found = f"{difference.kind} at step {difference.step}. {difference.summary}"
        return escape_controls(f"<replay of {self.session!r}: {found}>")


def _unified_diff(recorded: str, now: str) -> str:
    old, new = recorded.split("\n"), now.split("\n")
    first = common_length(old, new)
    start = max(first - _CONTEXT_LINES, 0)
    column = 0
    if first < min(len(old), len(new)):
        column = common_length(old[first], new[first])

    end = start + _LINES_COMPARED
    lines = list(difflib.unified_diff(old[start:end], new[start:end], n=_CONTEXT_LINES))[2:]
    shown = []
    for line in lines:
        if line.startswith("@"):
            shown.append(_shifted(line, start))
        elif line.startswith(" "):
            shown.append(_clipped(line, column))
        else:
            shown.append(_spelled_out(_clipped(line, column)))
    if len(shown) > _LINES_SHOWN or old[end:] != new[end:]:
        shown[_LINES_SHOWN:] = ["(more differences follow)"]
    return "\n".join(["--- recorded", "+++ now", *shown]) if lines else ""


def _shifted(header: str, lines: int) -> str:
    """Return a hunk's header, such as "@@ -1,2 +1,3 @@", for lines that are further down."""
    ranges = []
    for each in header.split()[1:3]:
        first, comma, length = each[1:].partition(",")
        ranges.append(f"{each[0]}{int(first) + lines}{comma}{length}")
    return f"@@ {' '.join(ranges)} @@"


def _spelled_out(line: str) -> str:
    """Return a changed line with escapes for what cannot be seen, such as a space at its end."""
    line = escape_invisible(line)
    return line[:-1] + r"\x20" if line.endswith(" ") else line


def _clipped(line: str, column: int) -> str:
    """Return a line of a diff, with only the part around `column` if it is long."""
    sign, text = line[0], line[1:]
    if len(text) <= _LINE_WIDTH:
        return line
    start = max(min(column - _LINE_WIDTH // 4, len(text) - _LINE_WIDTH), 0)
    end = start + _LINE_WIDTH
    return f"{sign}{'…' if start else ''}{text[start:end]}{'…' if end < len(text) else ''}"
