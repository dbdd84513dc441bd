"""What a model sees of the history.

The history itself is never shortened to fit a context window. Cuts and compactions are recorded
beside it, and a request's messages are a pure function of the two. A restarted process therefore
sends the same bytes, and providers' prompt caches keep hitting.
"""

from msgspec import field
from msgspec.structs import replace

from tallyloop.core.documents import documents_in
from tallyloop.core.history import History
from tallyloop.core.messages import AssistantMessage, Message, UserMessage, Value


def is_input(message: Message) -> bool:
    """Return whether a message is input from the user, and so begins a turn.

    A `UserMessage` that tallyloop wrote itself, such as a request to continue, is not.
    """
    return isinstance(message, UserMessage) and not message.automatic


class Compaction(Value, frozen=True):
    """A replacement for the older part of the history: a few of its messages, and then a note.

    Attributes:
        start: The index of the first message that is not replaced.
        kept: The indexes of the messages before `start` that models still see.
        note: The message that stands for all the others.
        summary: The summary that the note was written from, for the next compaction to build on.
        tools_run: How often each tool was called in the replaced messages, for the same purpose.
        documents: The index of each replaced message that has documents, and their names.
    """

    start: int
    kept: tuple[int, ...]
    note: UserMessage
    summary: str = ""
    tools_run: dict[str, int] = {}
    documents: tuple[tuple[int, str], ...] = ()


class View(Value, frozen=True):
    """The differences between the history and what models see. Numbers are history indexes.

    Attributes:
        compaction: The latest compaction, if there has been one.
        cuts: The shortened form of each message that has been cut.
        cuts_for: The cuts that were made for one fallback alone, by its "provider:name".
        hidden: The messages that models no longer see, in ascending order.
        refused: An input that could not be made to fit. It is still seen, in case the run is
            resumed on a larger model, and becomes hidden when the next input arrives.
        opaque_dropped_before: Messages before this index are sent without their opaque data.
        filtered: Those of `hidden` that a history filter left out. The rest are refused inputs.
        filtered_at: The length of the history when a filter was last asked.
    """

    compaction: Compaction | None = None
    cuts: dict[int, Message] = {}
    cuts_for: dict[str, dict[int, Message]] = {}
    hidden: tuple[int, ...] = ()
    refused: int | None = None
    opaque_dropped_before: int = field(default=0, name="disowned")
    filtered: tuple[int, ...] = ()
    filtered_at: int = 0

    @property
    def start(self) -> int:
        """The index of the first message that no compaction has replaced."""
        return self.compaction.start if self.compaction else 0

    @property
    def kept(self) -> list[int]:
        """The indexes before `start` that models still see."""
        kept = self.compaction.kept if self.compaction else ()
        return [index for index in kept if index not in self.hidden]

    def messages(self, history: History, model: str = "") -> list[Message]:
        """Return the messages as a model sees them, with the cuts made for `model` if given."""
        start = self.start
        cuts = self.cuts | self.cuts_for[model] if model in self.cuts_for else self.cuts
        recent = history.tail(start)
        for index, message in cuts.items():
            if index >= start:
                recent[index - start] = message
        for index in reversed(self.hidden):
            if index >= start:
                del recent[index - start]
        if self.compaction is None:
            return recent
        kept = (cuts.get(index) or history[index] for index in self.kept)
        return [*kept, self.compaction.note, *recent]

    def indexes(self, history: History) -> list[int | None]:
        """Return the history index of each of `messages`, with `None` for a compaction's note."""
        start = self.start
        recent: list[int | None] = list(range(start, len(history)))
        for index in reversed(self.hidden):
            if index >= start:
                del recent[index - start]
        if self.compaction is None:
            return recent
        return [*self.kept, None, *recent]

    def sets_aside_documents(self, history: History) -> bool:
        """Say whether a compaction has replaced, or a cut has shortened, a message with any."""
        if self.compaction and self.compaction.documents:
            return True
        return any(documents_in(history[index] for index in self.cuts))

    def with_cut(self, index: int, message: Message, model: str) -> "View":
        """Return a view with one more cut, for `model` alone or, if that is empty, for all.

        A cut for all models replaces any that single models had of the same message.
        """
        if model:
            own = self.cuts_for.get(model, {}) | {index: message}
            return replace(self, cuts_for=self.cuts_for | {model: own})
        view = self.without_cuts(range(index, index + 1)) if self.cuts_for else self
        return replace(view, cuts=self.cuts | {index: message})

    def hiding(self, *indexes: int) -> "View":
        """Return a view in which models do not see these messages either."""
        return replace(self, hidden=tuple(sorted({*self.hidden, *indexes})))

    def compacted(self, compaction: Compaction) -> "View":
        """Return a view with this compaction, and without the cuts of the messages it replaces."""
        view = self.without_cuts(range(compaction.start), spared=compaction.kept)
        return replace(view, compaction=compaction)

    def truncated(self, history: History, former_length: int) -> "View":
        """Return the view of a history that has been shortened from `former_length` messages.

        A model must always see the newest input whole. An older input has now become the newest,
        so its cut is dropped. The compaction is dropped too, if it reaches past the end of the
        history or has replaced an input that now awaits its reply. What a history filter left out
        is seen again, because it chose among messages that are now gone. A refused input that is
        now the newest is also seen again, until the next input hides it.
        """
        length = len(history)
        hidden = sorted(set(self.hidden) - set(self.filtered))
        refused = unanswered_input(history)
        if refused is not None and refused in hidden:
            hidden.remove(refused)
        elif refused != self.refused:
            refused = None
        newest_input = length  # past the end, if there is no input
        for index in reversed(range(length)):
            if index not in hidden and is_input(history[index]):
                newest_input = index
                break
        awaits_reply = newest_input in (length - 1, refused)
        compaction = self.compaction
        if self.start > length or (awaits_reply and newest_input < self.start):
            compaction = None
        view = self.without_cuts(range(length, former_length))
        return replace(
            view.without_cuts(range(newest_input, newest_input + 1)),
            compaction=compaction,
            hidden=tuple(index for index in hidden if index < length),
            filtered=(),
            filtered_at=0,
            refused=refused,
            opaque_dropped_before=min(self.opaque_dropped_before, length),
        )

    def without_cuts(self, indexes: range, spared: tuple[int, ...] = ()) -> "View":
        """Return a view in which no model has a cut at `indexes`, except at those `spared`."""

        def remaining(cuts: dict[int, Message]) -> dict[int, Message]:
            return {i: cut for i, cut in cuts.items() if i not in indexes or i in spared}

        cuts_for = {model: remaining(cuts) for model, cuts in self.cuts_for.items()}
        return replace(self, cuts=remaining(self.cuts), cuts_for=cuts_for)


def unanswered_input(history: History, start: int = 0) -> int | None:
    """Return the index of the newest input from `start` on, unless a reply follows it."""
    for index in reversed(range(start, len(history))):
        if isinstance(history[index], AssistantMessage):
            break
        if is_input(history[index]):
            return index
    return None
