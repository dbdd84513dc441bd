"""`Answer`: the one text that a client gets for a run, which may have many replies."""

from collections.abc import Sequence
from urllib.parse import quote

from msgspec.structs import replace

from tallyloop import Stop, Wait, feed
from tallyloop.frontend import encode_json, excerpt, join_fragments
from tallyloop.serve.drafts import Rest, SentText

_BREAK = "\n\n"
_MAX_CALL_CHARS = 1000
_NEEDS = {Wait.APPROVAL: "approval", Wait.RESULT: "a result", Wait.OUTCOME: "its outcome"}


def session_path(session: str) -> str:
    """Return the path of a session's native route, from the root of the service."""
    return f"/sessions/{quote(session, safe='')}"


class Answer:
    """Takes a run's events, and gives its text both piece by piece and whole.

    The text has a paragraph for each reply that called tools, and then the run's answer or a note
    on what it waits for.

    Attributes:
        ending: The latest event that stopped the run.
    """

    def __init__(self, session: str) -> None:
        self.ending: feed.RunStopped | feed.SubmissionEnded | None = None
        self._session = session
        self._paragraphs: list[str] = []
        # The replies since the last that called tools. One that was cut off is continued by more.
        self._fragments: list[str] = []
        # The citations of those two, with offsets in the whole text, and where in that each ends.
        self._paragraph_citations: list[feed.Citation] = []
        self._fragment_citations: list[feed.Citation] = []
        self._paragraphs_end = 0
        self._fragments_end = 0
        self._draft = SentText()
        self._sent = SentText()
        self._needs_break = False
        self._sent_unstored_text = False

    def take(self, event: feed.Event) -> str:
        """Note an event, and return the text to stream for it, which may be empty."""
        if event.subagent:
            return ""
        if isinstance(event, feed.TextDelta):
            return self._send(self._draft.add(event.text))
        if isinstance(event, feed.Reply):
            return self._take_reply(event)
        if isinstance(event, feed.DraftDiscarded | feed.RunStopped):
            self._sent_unstored_text |= self._draft.discard()
        if isinstance(event, feed.RunStopped | feed.SubmissionEnded):
            self.ending = event
        return ""

    def text(self) -> str:
        """Return the whole text as of `ending`, from saved events alone."""
        note = ""
        if isinstance(self.ending, feed.RunStopped) and self.ending.status == "paused":
            note = _pause_note(self._session, self.ending.pending)
        return _BREAK.join(part for part in (*self._paragraphs, self._last(), note) if part)

    def citations(self) -> list[feed.Citation]:
        """Return the web pages that `text` cites, with offsets in it."""
        written, last = join_fragments(self._fragments), self._last()
        citations = list(self._paragraph_citations)
        if written.endswith(last):  # What is missing at the start was replaced by a later reply.
            moved = _moved(self._fragment_citations, len(last) - len(written))
            citations += [each for each in moved if each.start >= self._paragraphs_end]
        return citations

    def _last(self) -> str:
        """Return the text that follows the last reply that called tools."""
        last, ending = join_fragments(self._fragments), self.ending
        if not isinstance(ending, feed.RunStopped) or ending.status == "paused":
            return last
        if ending.text and (last or ending.stop is Stop.END_TURN):
            return ending.text  # This lacks any reply that failed validation.
        return last

    def rest(self) -> Rest:
        """Return what brings a client from the pieces that `take` has given to `text`."""
        return self._sent.finish(self.text())

    def _take_reply(self, reply: feed.Reply) -> str:
        retract, rest = self._draft.finish(reply.text)
        self._sent_unstored_text |= retract
        piece = self._send(rest)
        self._fragments.append(reply.text)
        links = [each for each in reply.citations if each.is_link]
        self._fragment_citations += _moved(links, self._fragments_end)
        self._fragments_end += len(reply.text)
        if reply.tool_calls:
            self._paragraphs.append(join_fragments(self._fragments))
            self._paragraph_citations += self._fragment_citations
            self._fragment_citations = []
            if self._paragraphs[-1]:
                self._paragraphs_end += len(self._paragraphs[-1]) + len(_BREAK)
            self._fragments_end = self._paragraphs_end
            self._fragments = []
            self._needs_break = bool(self._sent)
        return piece

    def _send(self, piece: str) -> str:
        # After text that was not stored, nothing more is sent until `rest` has compared the two.
        if not piece or self._sent_unstored_text:
            return ""
        if self._needs_break:
            self._needs_break = False
            piece = _BREAK + piece
        return self._sent.add(piece)


def _moved(citations: Sequence[feed.Citation], offset: int) -> list[feed.Citation]:
    return [replace(each, start=each.start + offset, end=each.end + offset) for each in citations]


def _pause_note(session: str, pending: Sequence[feed.WaitingCall]) -> str:
    lines = ["The agent has paused, and waits for a decision on:", ""]
    for call in pending:
        # JSON has no line breaks, so the indent keeps all of it from being read as Markdown.
        shown = encode_json({"name": call.name, "arguments": call.arguments}).decode()
        lines.append(f"    {call.id} needs {_NEEDS[call.wait]}: {excerpt(shown, _MAX_CALL_CHARS)}")
    lines += [
        "",
        f"A chat message cannot decide. Post to `{session_path(session)}/decisions`, with `call` "
        "and either `approve` or `result`.",
    ]
    return "\n".join(lines)
