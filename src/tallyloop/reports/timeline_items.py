"""The things that a `Timeline` is made of."""

from dataclasses import dataclass, field

from tallyloop.core.messages import Message, PromptPrefix, ToolCall
from tallyloop.core.records import Entry
from tallyloop.core.usage import CallRow


@dataclass(eq=False, kw_only=True)
class TimelineItem:
    """One thing that happened in a session. Every item is of one of the three subclasses.

    Attributes:
        anchor: A name that is unique in its session, and that no later entry changes.
        entry: The journal entry that brought it about.
        removed_by: The rewind or replacement that took it out of the conversation, if one did.
    """

    anchor: str
    entry: Entry
    removed_by: "EventItem | None" = None


@dataclass(eq=False, kw_only=True)
class CallItem(TimelineItem):
    """One call to a model.

    Attributes:
        row: Its ledger row, as the journal has it.
        error_message: What its error said, if it failed. Format 1 did not record that.
        previous: The call before it that tried to get the same reply, if there was one.
        reply: Its reply, if that entered the history.
    """

    row: CallRow
    error_message: str = ""
    previous: "CallItem | None" = None
    reply: "MessageItem | None" = None


@dataclass(eq=False, kw_only=True)
class MessageItem(TimelineItem):
    """One message, or one tool call together with its result.

    Attributes:
        index: Its place in the history, which another message may take after a rewind.
        message: The message as it was first recorded. It is None until a tool call has a result.
        tool_call: The tool call as the model wrote it, if the message is its result.
        updates: The entries that tell what became of the tool call, oldest first.
        cut: The last cut that was made to it.
        first_call: The first call for a reply that was made after it.
    """

    index: int
    message: Message | None
    tool_call: ToolCall | None = None
    updates: list[Entry] = field(default_factory=list)
    cut: "EventItem | None" = None
    first_call: CallItem | None = None


@dataclass(eq=False, kw_only=True)
class EventItem(TimelineItem):
    """Something other than a message or a call, such as a rewind. Its entry's record says what.

    Attributes:
        about: The earlier items that it concerns, such as the messages that a rewind removed, or
            the calls that an interruption cut off.
        limit: Which limit ended the run, if that is the event. The record is then the run's last.
        agent: The agent that took over, if the event is a handoff, even one that a fork inherited.
        earlier_prefix: What a change of the system prompt or the tools took the place of.
        drops_compaction: Whether a rewind or a replacement has also undone the last compaction.
    """

    about: list[TimelineItem] = field(default_factory=list)
    limit: str = ""
    agent: str = ""
    earlier_prefix: PromptPrefix | None = None
    drops_compaction: bool = False
