"""A session's messages with ids and times, which are those of the entries that added them."""

from collections.abc import Iterable
from datetime import datetime

from tallyloop.core.fold import fold
from tallyloop.core.messages import Message, ToolResult, Value
from tallyloop.core.records import Entry, Forked, HistoryReplaced, ToolSettled
from tallyloop.core.state import AgentState
from tallyloop.store.sql import from_ms


class StoredMessage(Value, frozen=True):
    """One message of a session's history, as `Store.messages` gives it.

    Attributes:
        id: Names this message for good. One that takes its place after a rewind has another id.
        created_at: When it was recorded, in UTC. For a tool result that is when its tool returned,
            and for the messages that a fork began with, it is the time of the fork.
        message: The message.
    """

    id: str
    created_at: datetime
    message: Message


def message_id(entry_id: str, number: int) -> str:
    """Return the id of one of the messages that an entry adds, which are numbered from 0."""
    return f"{entry_id}.{number}" if number else entry_id


def stored_messages(entries: Iterable[Entry]) -> list[StoredMessage]:
    """Fold a whole journal, and return its history with each message's id and time."""
    state = AgentState()
    stamps: list[tuple[str, int]] = []  # The id and the time of each message in the history.
    settled: dict[str, Entry] = {}  # Results wait here until the last of their batch is in.
    for entry in entries:
        state = fold((entry,), state)
        if isinstance(entry.record, ToolSettled):
            settled[entry.record.result.call_id] = entry
        elif isinstance(entry.record, Forked | HistoryReplaced):
            stamps.clear()
        del stamps[len(state.history) :]
        for number, message in enumerate(state.history.tail(len(stamps))):
            if isinstance(message, ToolResult) and message.call_id in settled:
                own = settled.pop(message.call_id)
                stamps.append((own.id, own.at))
            else:
                stamps.append((message_id(entry.id, number), entry.at))
    return [
        StoredMessage(id, from_ms(at), message)
        for (id, at), message in zip(stamps, state.history, strict=True)
    ]
