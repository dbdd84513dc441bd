"""`Cursor`: a place in one recorded journal, with the state that the run had there."""

from collections.abc import Sequence

from tallyloop.core import records as r
from tallyloop.core.fold import fold
from tallyloop.core.state import AgentState


class Cursor:
    """Goes through a journal once, from its start.

    Attributes:
        entries: The whole journal.
        position: How many of its entries have been passed.
        state: The fold of those entries.
        turn: How many inputs are among them, without those that steered a run.
        replies: How many of the model's replies are among them.
        started: The record that began the latest run.
    """

    def __init__(self, entries: Sequence[r.Entry]) -> None:
        self.entries = entries
        self.position = 0
        self.state = AgentState()
        self.turn = 0
        self.replies = 0
        self.started = r.RunStarted("")

    def peek(self, ahead: int = 0) -> r.Record | None:
        """Return the next record, or one that is further on or back, if the journal has it."""
        position = self.position + ahead
        return self.entries[position].record if 0 <= position < len(self.entries) else None

    def advance(self, count: int = 1) -> Sequence[r.Entry]:
        """Pass the next entries, and return them. Raises `StateError` if they do not fold."""
        passed = self.entries[self.position : self.position + count]
        self.state = fold(passed, self.state)
        self.position += count
        for entry in passed:
            record = entry.record
            if type(record) is r.Replied:
                self.replies += 1
            elif type(record) is r.RunStarted:
                self.started = record
            elif begins_turn(record):
                self.turn += 1
        return passed


def begins_turn(record: r.Record | None) -> bool:
    """Say whether a record is an input, other than one that steers a run."""
    return type(record) is r.InputAppended and not record.steers
