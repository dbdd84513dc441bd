"""What a running session has shown that is not stored: its open drafts, and its tools' progress.

It is kept once, however many read it, and only until the reply or the result is saved. A reader
keeps no more than its place in it, so one that is slow costs the run nothing.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from tallyloop.core import events as core
from tallyloop.core.text import join_fragments
from tallyloop.feed import events as e

Piece: TypeAlias = core.TextDelta | core.ThinkingDelta | core.ToolArgumentsDelta


class LiveDraft(NamedTuple):
    """The id of a model call that is under way, and its deltas so far."""

    id: str
    pieces: list[Piece]


class LiveRun:
    """Follows the events of a session and its sub-agents, for as long as it is driven here.

    Args:
        wake_readers: Called after each change.

    Attributes:
        drafts: The open draft of each session that has one.
        progress: By the id of a running tool call, its latest report with that report's number.
        reports: How many reports of progress there have been.
    """

    def __init__(self, wake_readers: Callable[[], None]) -> None:
        self.drafts: dict[str, LiveDraft] = {}
        self.progress: dict[str, tuple[int, core.ToolProgress]] = {}
        self.reports = 0
        self._wake_readers = wake_readers

    def follow(self, event: core.Event) -> None:
        """Take the next event of the session, or of a sub-agent's."""
        # `type` is used because this runs for every delta, and `isinstance` is slow on structs.
        if (
            type(event) is core.TextDelta
            or type(event) is core.ThinkingDelta
            or type(event) is core.ToolArgumentsDelta
        ):
            if draft := self.drafts.get(event.context.session_id):
                draft.pieces.append(event)
                self._wake_readers()
        elif type(event) is core.GenerationStarted:
            self.drafts[event.context.session_id] = LiveDraft(event.row.id, [])
        elif type(event) is core.CallRecorded or type(event) is core.DraftDiscarded:
            self.drafts.pop(event.context.session_id, None)
        elif type(event) is core.ToolFinished:
            self.progress.pop(event.call.id, None)
        elif type(event) is core.ToolProgress:
            self.reports += 1
            self.progress[event.call.id] = (self.reports, event)
            self._wake_readers()


def end_of_joinable(pieces: list[Piece], start: int) -> int:
    """Return the end of the pieces from `start` on that can be joined into one delta."""
    first = pieces[start]
    end = start + 1
    while end < len(pieces) and _continues(pieces[end], first):
        end += 1
    return end


def _continues(piece: Piece, first: Piece) -> bool:
    if type(piece) is core.ToolArgumentsDelta and type(first) is core.ToolArgumentsDelta:
        return piece.index == first.index
    return type(piece) is type(first)


def delta_of(pieces: list[Piece], id: str, run: str, subagent: str) -> e.Event:
    """Return one event for pieces that `end_of_joinable` has found."""
    last = pieces[-1]
    text = last.text if len(pieces) == 1 else join_fragments([piece.text for piece in pieces])
    if type(last) is core.TextDelta:
        return e.TextDelta(id, run, subagent, text)
    if type(last) is core.ToolArgumentsDelta:
        return e.ToolArgumentsDelta(id, run, subagent, last.index, last.name, text)
    return e.ThinkingDelta(id, run, subagent, text)
