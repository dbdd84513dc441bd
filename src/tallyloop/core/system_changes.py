"""Notices a system prompt that changes on every turn, which no prompt cache can survive."""

from tallyloop.core.history import History
from tallyloop.core.messages import AssistantMessage, Value
from tallyloop.core.view import View, is_input

# Fewer changes in a row than this may be the stages of a conversation.
_CONSTANT_AFTER = 3


class SystemChanges(Value, frozen=True):
    """The latest streak of changes to the system prompt.

    It is part of the state, because a server may make a new `Session` for every turn.

    Attributes:
        count: How many calls or turns in a row have had a new text. It stops for good once the
            change is taken to be constant, so that this is reported only once.
        history_length: The length of the history at the last change.
    """

    count: int = 0
    history_length: int = 0

    @property
    def is_constant(self) -> bool:
        """Whether the text has been seen to change at every call or on every turn."""
        return self.count >= _CONSTANT_AFTER

    def with_change(self, history: History, view: View, last_handoff: int) -> "SystemChanges":
        """Return the streak after one more change.

        Args:
            history: The history at the time of the change.
            view: What models see of it.
            last_handoff: The history's length at the last handoff, or 0 if there has been none.
        """
        if self.is_constant:
            return self
        if last_handoff > self.history_length:  # Another agent has another text for good reason.
            return SystemChanges(0, len(history))
        # What a compaction has replaced may not be in memory, and is not worth loading for this.
        since = history.tail(max(self.history_length, view.start))
        replies = sum(isinstance(message, AssistantMessage) for message in since)
        turns = sum(map(is_input, since))
        if replies == 0:  # Only a retry, or a turn that got no reply, had the last text.
            return SystemChanges(self.count, len(history))
        if replies == 1 or turns == 1:
            return SystemChanges(self.count + 1, len(history))
        return SystemChanges(1, len(history))
