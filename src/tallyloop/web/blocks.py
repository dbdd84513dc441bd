"""The values that templates/blocks.html draws a session's timeline from."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from tallyloop import CallRow, Document, Entry, Image
from tallyloop.reports import Step
from tallyloop.web.passages import Passage
from tallyloop.web.sources import Source


class Reference(NamedTuple):
    """A link to another block of the same session, on whichever page that is."""

    label: str
    anchor: str


class Remark(NamedTuple):
    """One line about what became of a tool call, and the arguments that it then had, if new."""

    text: str
    at: datetime
    arguments: Passage | None = None


@dataclass(frozen=True, kw_only=True)
class Block:
    """One item of a transcript. A tool's block joins the call to its result.

    Attributes:
        kind: "system", "user", "note", "reply" or "tool" for something that was said, "call" for a
            call to a model, or "event".
        anchor: Its id in the page.
        label: Its heading.
        topic: What several blocks like it in a row are called. Many in a row are folded away.
        tone: For an event or a call, "bad" or "warn" if it should stand out.
        status: The word for its badge. For a tool that is the result's status, or what the call
            waits for.
        tags: Further badges, such as "Inherited".
        text: A sentence on its cause or its effect.
        at: When it happened.
        references: The blocks that it concerns.
        removal: The rewind or replacement that took it out of the conversation.
        session: The id of another session that it concerns.
        body: Its main text.
        aside: A tool's arguments, or a reply's thinking.
        seen: What the model saw in place of `body`, if the message was cut.
        cut: The cut that made `seen`, under words that say why it was made.
        is_cleared: Whether that cut left nothing worth comparing with `body`.
        folded: Texts that are shown on request.
        remarks: What became of a tool call, in order.
        images: The images in the message.
        documents: The documents in the message.
        hosted: What a reply asked of each of its provider's own tools.
        sources: What a reply cites.
        call_id: A tool call's id, which is also the id of its sub-agent's session, if it has one.
        row: A model call's ledger row.
        number: That call's number in its session, counted from 1.
        step: That call's step in the explanation.
        stands_for: The anchor of that call's reply, if the reply is blank and so is not drawn.
    """

    kind: str
    anchor: str = ""
    label: str = ""
    topic: str = ""
    tone: str = ""
    status: str = ""
    tags: tuple[str, ...] = ()
    text: str = ""
    at: datetime | None = None
    references: tuple[Reference, ...] = ()
    removal: Reference | None = None
    session: str = ""
    body: Passage | None = None
    aside: Passage | None = None
    seen: Passage | None = None
    cut: Reference | None = None
    is_cleared: bool = False
    folded: tuple[Passage, ...] = ()
    remarks: tuple[Remark, ...] = ()
    images: tuple[Image, ...] = ()
    documents: tuple[Document, ...] = ()
    hosted: tuple[Passage, ...] = ()
    sources: tuple[Source, ...] = ()
    call_id: str = ""
    row: CallRow | None = None
    number: int | None = None
    step: Step | None = None
    stands_for: str = ""

    @property
    def is_blank(self) -> bool:
        """Whether it is a reply with nothing to show but its tool calls, which have own blocks."""
        has_content = self.body or self.aside or self.hosted or self.sources
        return self.kind == "reply" and not (has_content or self.status or self.folded)

    def passages(self) -> Iterator[Passage]:
        """Yield each of its texts that can have a page of its own."""
        yield from filter(None, (self.body, self.aside, self.seen))
        yield from self.folded
        yield from self.hosted
        yield from (remark.arguments for remark in self.remarks if remark.arguments)
        yield from (source.whole for source in self.sources if source.whole)


def time_of(entry: Entry) -> datetime:
    """Return the time of a journal entry, in UTC."""
    return datetime.fromtimestamp(entry.at / 1000, UTC)
