"""The links between a session's transcript, its table of calls and its table of causes.

Each of the three has pages of its own, which the parameters `page`, `calls` and `causes` choose.
"""

import math
from collections.abc import Mapping
from functools import cache

from tallyloop.reports import Cause, Explanation, MessageItem, Ranking, Share, Step
from tallyloop.web.filters import Filters
from tallyloop.web.transcript import Transcript

CALLS_PER_PAGE = 500
CAUSES_PER_PAGE = 100
_TOP_CAUSES = 10  # shown unless the address asks for a page of them


class SessionLinks:
    """Knows which rows and blocks a session's page shows, and so how to link to any other.

    Args:
        filters: The page's parameters.
        explanation: The explanation of its session.
        transcripts: The transcripts of that session and of its sub-agents, by id.

    Attributes:
        calls_page: The page of calls that is shown. By default it goes with the transcript's.
        calls_pages: How many such pages there are.
        causes_page: The page of causes that is shown, or 0 if only the largest are.
        causes_pages: How many such pages there are.
    """

    def __init__(
        self, filters: Filters, explanation: Explanation, transcripts: Mapping[str, Transcript]
    ) -> None:
        self._filters = filters
        self._explanation = explanation
        self._transcripts = transcripts
        self._own = own = transcripts[explanation.session]
        self._page = filters.page
        self._address = cache(filters.link_to_session)  # Thousands of links go to a few pages.

        inputs = [share for share in explanation.shares if share.cause is not Cause.OUTPUT]
        self._ranks = {id(share): rank for rank, share in enumerate(inputs, 1)}
        self.calls_pages = _page_with(len(own.steps), CALLS_PER_PAGE)
        self.causes_pages = _page_with(len(inputs), CAUSES_PER_PAGE)
        usual_calls_page = _usual_calls_page(own, self._page)
        self.calls_page = min(filters.number("calls", usual_calls_page), self.calls_pages)
        self.causes_page = min(filters.number("causes", 0), self.causes_pages)

    def calls(self) -> list[tuple[int, Step]]:
        """Return the calls that the table shows, each with its number."""
        start = (self.calls_page - 1) * CALLS_PER_PAGE
        return list(enumerate(self._own.steps[start : start + CALLS_PER_PAGE], start + 1))

    def ranking(self) -> Ranking:
        """Return the causes that the table shows."""
        if not self.causes_page:
            return self._explanation.ranking(_TOP_CAUSES)
        return self._explanation.ranking(CAUSES_PER_PAGE, (self.causes_page - 1) * CAUSES_PER_PAGE)

    def rank_of(self, share: Share) -> int:
        """Return a share's place among all the causes, counted from 1."""
        return self._ranks[id(share)]

    def to_block(self, session: str, anchor: str) -> str:
        """Link to a block of the session or of a sub-agent."""
        page = self._transcripts[session].page_of(anchor)
        if session == self._own.session and page == self._page:
            return f"#{anchor}"
        return f"{self._address(session, page=_unless_first(page))}#{anchor}"

    def to_step(self, step: Step) -> str:
        """Link to a call's place in its transcript, or return "" if that has been erased."""
        session = step.row.session
        call = self._transcripts[session].timeline.calls.get(step.row.id)
        return self.to_block(session, call.anchor) if call else ""

    def to_call_row(self, session: str, number: int) -> str:
        """Link to a call's row in its session's table, which also marks its bar in the chart."""
        page = _page_with(number, CALLS_PER_PAGE)
        if session != self._own.session:
            is_usual = page == _usual_calls_page(self._transcripts[session], 1)
            return f"{self._address(session, calls=None if is_usual else page)}#call-{number}"
        if page == self.calls_page:
            return f"#call-{number}"
        return f"{self.to_tables(calls=page)}#call-{number}"

    def to_first_call_with(self, share: Share) -> str:
        """Link to the row of the first call that carried a message, or return "" if it is none."""
        transcript = self._transcripts[share.session]
        item = transcript.item(share.anchor)
        if isinstance(item, MessageItem) and item.first_call:
            number = transcript.number_of(item.first_call)
            return self.to_call_row(share.session, number) if number else ""
        return ""

    def to_cause_row(self, shares: list[Share]) -> str:
        """Link to the row of the largest of these shares."""
        rank = min(map(self.rank_of, shares))
        page = _page_with(rank, CAUSES_PER_PAGE)
        if page == self.causes_page or (not self.causes_page and rank <= _TOP_CAUSES):
            return f"#cause-{rank}"
        return f"{self.to_tables(causes=page)}#cause-{rank}"

    def to_tables(self, **pages: int | None) -> str:
        """Link to this page of the transcript, with another page of `calls` or of `causes`."""
        return self._address(self._own.session, page=_unless_first(self._page), **pages)


def _usual_calls_page(transcript: Transcript, page: int) -> int:
    """Return the page of calls that goes with a page of a transcript."""
    return _page_with(transcript.first_call_on(page), CALLS_PER_PAGE)


def _page_with(number: int, per_page: int) -> int:
    """Return the page that has a row, where both are counted from 1. There is always one page."""
    return max(math.ceil(number / per_page), 1)


def _unless_first(page: int) -> int | None:
    return page if page > 1 else None
