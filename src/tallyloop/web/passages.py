"""Chooses which parts of a long text the transcript shows. The whole is on a page of its own."""

from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import NamedTuple

from tallyloop.frontend import escape_invisible
from tallyloop.web.direction import direction_of

CHARACTERS_PER_PAGE = 100_000

_PREVIEW_CHARS = 1500
_CONTEXT_CHARS = 80  # shown on each side of a cut, and at each end of a text that has one
_MAX_MARKDOWN_CHARS = 20_000


class Fragment(NamedTuple):
    """A stretch of a passage that is shown.

    Attributes:
        skipped: How many characters are left out before it.
        text: The stretch itself.
        marked: Whether it is what a cut put in, and so is not in the original.
    """

    skipped: int
    text: str
    marked: bool = False


class _Span(NamedTuple):
    start: int
    end: int
    marked: bool = False


@dataclass(frozen=True)
class Passage:
    """One text of a transcript, such as a message or a tool's arguments.

    Attributes:
        key: What names it in the URL of its own page.
        title: That page's title.
        text: The whole text.
        original: What it was cut from, if it is the shortened form that a model saw.
        preview_chars: How much of its start is shown. A third as much of its end is shown too.
        exact: Whether every character matters, as in a tool's arguments. Invisible ones are then
            spelled out, and it is laid out from left to right.
    """

    key: str
    title: str
    text: str
    original: str = ""
    preview_chars: int = _PREVIEW_CHARS
    exact: bool = False

    @property
    def direction(self) -> str:
        """The direction to lay it out in, as HTML's `dir` takes it."""
        return "ltr" if self.exact else direction_of(self.text)

    def part(self, start: int, end: int) -> str:
        """Return a range of its characters as they are shown."""
        text = self.text[start:end]
        return escape_invisible(text) if self.exact else text

    @property
    def fits_markdown(self) -> bool:
        """Whether it is short enough to be rendered whole, as Markdown."""
        return len(self.text) <= _MAX_MARKDOWN_CHARS

    @property
    def fragments(self) -> list[Fragment]:
        """The stretches to show: its two ends and, if it was cut, the place of the cut."""
        fragments = []
        shown_up_to = 0
        for span in self._spans():
            start = span.start
            if start <= shown_up_to + _CONTEXT_CHARS:
                start = shown_up_to  # The spans overlap, or the gap is too short to save anything.
            end = min(span.end, len(self.text))
            if start < end:
                fragments.append(Fragment(start - shown_up_to, self.part(start, end), span.marked))
                shown_up_to = end
        return fragments

    def _spans(self) -> list[_Span]:
        """Return the ranges worth showing, in order. They may overlap or run past the text."""
        size = len(self.text)
        if not self.original or self.text == self.original:
            return [_Span(0, self.preview_chars), _Span(size - self.preview_chars // 3, size)]

        # A cut keeps the original's start and end, so what lies between those is its marker.
        start = _common_start(self.text, self.original)
        common_end = _common_start(self.text[start:][::-1], self.original[-size:][::-1])
        end = min(size - common_end, start + _PREVIEW_CHARS)
        return [
            _Span(0, min(_CONTEXT_CHARS, start)),
            _Span(start - _CONTEXT_CHARS, start),
            _Span(start, end, marked=True),
            _Span(end, end + _CONTEXT_CHARS),
            _Span(size - _CONTEXT_CHARS, size),
        ]


def _common_start(one: str, other: str) -> int:
    """Return how many characters at the start of two texts are the same."""
    places_that_differ = compress(count(), map(ne, one, other))
    return next(places_that_differ, min(len(one), len(other)))
