"""The part of the index that a search reads: the table `session_texts`, and the titles."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tallyloop.core.messages import AssistantMessage, Message, UserMessage
from tallyloop.core.records import (
    Answered,
    Entry,
    Forked,
    HistoryReplaced,
    HistoryTruncated,
    InputAppended,
    MessagesAdded,
    Replied,
)
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt
from tallyloop.store.indexing.search import searchable
from tallyloop.store.sql import Database, Transaction, insert_many

TITLE_CHARS = 80

_RECORDS_WITH_TEXT = frozenset(
    {InputAppended, MessagesAdded, Replied, Answered, HistoryTruncated, HistoryReplaced, Forked}
)


@dataclass
class Texts:
    """What the index keeps of some of a history's messages, which are added oldest first.

    Attributes:
        by_position: The searchable text of each input and reply, by its position in the history.
            A final tool's answer, which is no message, has the position of the one before it.
        title: The start of the first input, if there is one.
        title_position: That input's position.
    """

    by_position: dict[int, str] = field(default_factory=dict)
    title: str | None = None
    title_position: int | None = None

    def add(self, position: int, message: Message) -> None:
        """Add a message, if it is an input or a reply."""
        if not _is_input_or_reply(message):
            return
        text = message.text
        if self.title is None and isinstance(message, UserMessage):
            self.title = excerpt(text, TITLE_CHARS)
            self.title_position = position
        if text:
            self.by_position[position] = searchable(text)

    def add_answer(self, history_length: int, text: str) -> None:
        """Add a final tool's answer. The message before it is never an input or a reply."""
        if text:
            self.by_position[history_length - 1] = searchable(text)

    def truncate(self, length: int) -> None:
        """Keep only what comes from the first `length` messages."""
        while self.by_position and next(reversed(self.by_position)) >= length:
            self.by_position.popitem()
        if self.title_position is not None and self.title_position >= length:
            self.title = self.title_position = None


def texts_of(history: Sequence[Message]) -> Texts:
    texts = Texts()
    for position, message in enumerate(history):
        texts.add(position, message)
    return texts


def follow(db: Transaction, key: int, state: AgentState, entries: Sequence[Entry]) -> bool:
    """Write what these new entries change, or return false if that takes the whole journal."""
    if not _may_change_texts(entries):
        return True
    return _write_changes(db, key, state, entries)


def replace_all(db: Transaction, key: int, texts: Texts) -> None:
    """Put the texts of a whole history in place of those that a session has."""
    _delete_texts(db, key, 0)
    _insert_texts(db, key, texts)


def _is_input_or_reply(message: Message) -> bool:
    if isinstance(message, UserMessage):
        return not message.automatic
    return isinstance(message, AssistantMessage)


def _may_change_texts(entries: Sequence[Entry]) -> bool:
    # This runs at every commit, and `isinstance` is slow on msgspec's classes.
    for entry in entries:
        record = entry.record
        if type(record) is Replied:
            if record.message.text:
                return True
        elif type(record) in _RECORDS_WITH_TEXT:
            return True
    return False


def _write_changes(db: Transaction, key: int, state: AgentState, entries: Sequence[Entry]) -> bool:
    """Do as `follow` does, for entries that may add or remove texts.

    A long history's older messages may not be in memory, so only the new ones are looked at.
    """
    texts = Texts()
    appended: list[Message] = []
    for entry in entries:
        match entry.record:
            case InputAppended(message=message) | Replied(message=message):
                if _is_input_or_reply(message):
                    appended.append(message)
            case MessagesAdded(messages=messages):
                appended += filter(_is_input_or_reply, messages)
            case Answered(text=text):
                if entry is not entries[-1]:
                    return False  # Nothing here says how long the history was then.
                texts.add_answer(len(state.history), text)
            case HistoryTruncated(length=length):
                if appended:
                    return False  # Nothing here says which of them were before the cut.
                texts.truncate(length)
                _delete_texts(db, key, length)
            case HistoryReplaced(history=history) | Forked(history=history):
                texts, appended = texts_of(history), []
                _delete_texts(db, key, 0)
    positions = _last_positions(state.history, len(appended))
    if len(positions) < len(appended):
        return False
    for position, new_message in zip(positions, appended, strict=True):
        texts.add(position, new_message)
    _insert_texts(db, key, texts)
    return True


def _last_positions(history: Sequence[Message], count: int) -> list[int]:
    """Return the positions of the last `count` inputs and replies, oldest first."""
    positions: list[int] = []
    position = len(history)
    while len(positions) < count and position > 0:
        position -= 1
        if _is_input_or_reply(history[position]):
            positions.append(position)
    return positions[::-1]


def _delete_texts(db: Database, key: int, start: int) -> None:
    db.execute("DELETE FROM session_texts WHERE session = ? AND position >= ?", (key, start))
    db.execute(
        "UPDATE sessions SET title = NULL, title_position = NULL "
        "WHERE key = ? AND title_position >= ?",
        (key, start),
    )


def _insert_texts(db: Transaction, key: int, texts: Texts) -> None:
    rows = [(key, position, text) for position, text in texts.by_position.items()]
    insert_many(db, "INSERT INTO session_texts (session, position, text) VALUES (?, ?, ?)", rows)
    if texts.title is not None:
        db.execute(
            "UPDATE sessions SET title = ?, title_position = ? WHERE key = ? AND title IS NULL",
            (texts.title, texts.title_position, key),
        )
