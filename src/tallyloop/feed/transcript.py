"""A session's conversation as events: what a client draws before it follows the feed."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.fold import fold
from tallyloop.core.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from tallyloop.core.state import AgentState
from tallyloop.core.view import is_input
from tallyloop.feed import cursor, queries
from tallyloop.feed import events as e
from tallyloop.feed.cursor import Place
from tallyloop.feed.narrator import Narrator, input_event, reply_event, result_event
from tallyloop.feed.queries import EndedSubmission
from tallyloop.store import journal, sessions
from tallyloop.store.inbox import submissions
from tallyloop.store.messages import message_id
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Store, read_internal


async def read(store: Store, session: str) -> e.Transcript:
    """Return a session's transcript, or raise `UnknownSession`."""
    return await read_internal(store, partial(_read, store.name, session))


def _read(store_name: str, session: str, db: Transaction) -> e.Transcript:
    key = sessions.key_of(db, store_name, session)
    count = submissions.count_endings(db, key)
    endings = queries.endings(db, key, 0, count) if count else []
    builder = _TranscriptBuilder(endings)
    for entry in journal.entries(db, store_name, session):
        builder.add(entry)
    return builder.finish()


class _KeptEvent(NamedTuple):
    """An event, and the position in the history of its message, by which a rewind drops it."""

    position: int
    event: e.Event


class _TranscriptBuilder:
    """Takes a whole journal in order, and keeps the events of what is still in the history."""

    def __init__(self, endings: Iterable[EndedSubmission]) -> None:
        self._state = AgentState()
        self._narrator = Narrator()
        self._kept: list[_KeptEvent] = []
        self._endings = deque(endings)
        self._last_end_order = 0

    def add(self, entry: r.Entry) -> None:
        self._add_due_endings()
        record = entry.record
        first_new = len(self._state.history)
        self._state = fold((entry,), self._state)
        if isinstance(record, r.HistoryTruncated):
            while self._kept and self._kept[-1].position >= record.length:
                self._kept.pop()
        elif isinstance(record, r.HistoryReplaced | r.Forked):
            self._kept.clear()
            first_new = 0
        if isinstance(record, r.MessagesAdded | r.HistoryReplaced | r.Forked):
            for number, event in _of_messages(entry.id, self._state.history.tail(first_new)):
                self._keep(first_new + number, event, Place(self._state.seq))
        self._add_narrated(entry, first_new)

    def finish(self) -> e.Transcript:
        self._add_due_endings()
        open_draft = self._narrator.draft
        events = [
            event
            for _, event in self._kept
            if not isinstance(event, e.DraftStarted) or event.draft == open_draft
        ]
        return e.Transcript(tuple(events), self._event_id(Place(self._state.seq)))

    def _add_narrated(self, entry: r.Entry, first_new: int) -> None:
        """Keep an entry's own events. Any message that it added is at the position `first_new`."""
        seq = self._state.seq
        events = self._narrator.tell(entry)
        for number, event in enumerate(events, 1):
            if isinstance(entry.record, r.Answered):
                position = first_new - 1  # A final tool's answer is no message of its own.
            elif isinstance(event, e.Input | e.Reply):
                position = first_new
            else:
                position = len(self._state.history) - 1
            # Only its last event takes a reader past an entry.
            place = Place(seq) if number == len(events) else Place(seq - 1, events=number)
            self._keep(position, event, place)

    def _add_due_endings(self) -> None:
        while self._endings and self._endings[0].seq <= self._state.seq:
            ending = self._endings.popleft()
            self._last_end_order = ending.order
            if ending.event:
                self._keep(len(self._state.history) - 1, ending.event, Place(self._state.seq))

    def _keep(self, position: int, event: e.Event, place: Place) -> None:
        if not isinstance(event, e.DraftDiscarded | e.HistoryChanged):
            self._kept.append(_KeptEvent(position, replace(event, id=self._event_id(place))))

    def _event_id(self, place: Place) -> str:
        return cursor.event_id(cursor.place_text(*place), self._last_end_order)


def _of_messages(entry_id: str, messages: Iterable[Message]) -> Iterator[tuple[int, e.Event]]:
    """Yield an event for each message that one entry has added, after its number among them."""
    calls: dict[str, ToolCall] = {}
    for number, message in enumerate(messages):
        id = message_id(entry_id, number)
        if isinstance(message, UserMessage) and is_input(message):
            yield number, input_event(id, message)
        elif isinstance(message, AssistantMessage):
            calls = {call.id: call for call in message.tool_calls}
            yield number, reply_event(id, message)
        elif isinstance(message, ToolResult):
            yield number, result_event(id, calls[message.call_id], message)
