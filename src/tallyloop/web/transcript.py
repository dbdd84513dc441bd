"""Turns a session's timeline into pages of the blocks that templates/blocks.html shows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from tallyloop import CallRow, CallStatus, ToolResult, ToolStatus, Wait
from tallyloop import records as r
from tallyloop.frontend import blocked_reason
from tallyloop.reports import (
    CallItem,
    EventItem,
    MessageItem,
    SessionAnalysis,
    Share,
    TimelineItem,
)
from tallyloop.web.blocks import Block, Reference
from tallyloop.web.call_blocks import call_block, status_of
from tallyloop.web.event_blocks import event_block, opening_block
from tallyloop.web.message_blocks import message_block

MESSAGES_PER_PAGE = 100
_ITEMS_PER_PAGE = 1000  # Only a page with a great many events or failed calls has so many.


@dataclass(frozen=True)
class ResultLocation:
    """Where a tool's result is: its session, its index in that history, and the tool's name."""

    session: str
    index: int
    tool: str


class Transcript:
    """One session's timeline as blocks, without its sub-agents'.

    A timeline only grows, so a block stays on the page that it first appeared on.

    Args:
        analysis: The session's analysis.
        is_interrupted: Whether its run is unfinished, and no live process holds it.

    Attributes:
        session: The session's id.
        state: The session's state.
        timeline: Its timeline.
        steps: Its own model calls. A call's number is its place among these, counted from 1.
        blocked: Why a hook has ended the last run, if one has.
        pages: How many pages the transcript has, which is at least one.
    """

    def __init__(self, analysis: SessionAnalysis, *, is_interrupted: bool = False) -> None:
        self.session = analysis.session
        self.state = analysis.state
        self.timeline = analysis.timeline
        self.steps = analysis.steps
        self.blocked = blocked_reason(self.state)
        self._is_interrupted = is_interrupted and not self.state.idle
        self._decisions = analysis.annotations.decisions
        self._pages = _paginate(self.timeline.items)
        self.pages = len(self._pages)
        self._places = {
            item.anchor: (item, number)
            for number, page in enumerate(self._pages, 1)
            for item in page
        }
        self._call_numbers = {step.row.id: number for number, step in enumerate(self.steps, 1)}
        self._shares: dict[str, list[Share]] = {}
        for share in analysis.shares:
            self._shares.setdefault(share.anchor, []).append(share)
        view = self.state.view
        self._filtered = set(view.filtered)
        self._refused = {*view.hidden, view.refused} - self._filtered

    @property
    def ending(self) -> str:
        """The anchor of the latest event that has ended a run with a reason, or else nothing."""
        for item in reversed(self.timeline.items):
            is_failure = isinstance(item.entry.record, r.RunFailed | r.RunBlocked)
            if isinstance(item, EventItem) and (is_failure or item.limit):
                return item.anchor
        return ""

    @property
    def erased_calls(self) -> int:
        """How many of its calls were made for content that has since been erased."""
        return sum(step.row.id not in self.timeline.calls for step in self.steps)

    def page(self, number: int) -> list[Block]:
        """Return the blocks of one page. Pages are counted from 1."""
        items = self._pages[number - 1]
        return list(self._blocks(items, is_first=number == 1, is_last=number == self.pages))

    def start(self, messages: int) -> tuple[list[Block], int]:
        """Return the blocks of so many messages at its start, and how many items that leaves."""
        items = _paginate(self._pages[0], messages)[0]
        left = len(self.timeline.items) - len(items)
        return list(self._blocks(items, is_first=True, is_last=left == 0)), left

    def blocks(self) -> Iterator[Block]:
        """Yield the blocks of every page."""
        return self._blocks(self.timeline.items, is_first=True, is_last=True)

    def block(self, anchor: str) -> Block | None:
        """Return the block of the timeline's item that has this anchor, if one has."""
        item = self.item(anchor)
        return self._block(item) if item else None

    def page_of(self, anchor: str) -> int:
        """Return the number of the page that has a block."""
        return self._places[anchor][1] if anchor in self._places else 1

    def item(self, anchor: str) -> TimelineItem | None:
        """Return the item of the timeline that has this anchor, if one has."""
        return self._places[anchor][0] if anchor in self._places else None

    def number_of(self, call: CallItem) -> int | None:
        """Return a call's number, unless the call was made after the ledger was read."""
        return self._call_numbers.get(call.row.id)

    def first_call_on(self, page: int) -> int:
        """Return the number of the first call on a page, or else of the session's last call."""
        calls = (item for item in self._pages[page - 1] if isinstance(item, CallItem))
        return next(filter(None, map(self.number_of, calls)), len(self.steps))

    def shares_of(self, anchor: str) -> list[Share]:
        """Return the shares of the input that a block caused."""
        return self._shares.get(anchor, [])

    def status_of(self, row: CallRow) -> CallStatus:
        """Return the status to show for one of its calls."""
        return status_of(row, is_interrupted=self._is_interrupted)

    def find_tool_call(self, call_id: str) -> MessageItem | None:
        """Return the latest tool call that has this id, if there is one."""
        for item in reversed(self.timeline.items):
            if isinstance(item, MessageItem) and item.tool_call and item.tool_call.id == call_id:
                return item
        return None

    def unknown_outcomes(self) -> Iterator[ResultLocation]:
        """Yield the results of the tool calls that may or may not have taken effect."""
        for item in self.timeline.history:
            result, call = item.message, item.tool_call
            if call and isinstance(result, ToolResult) and result.status is ToolStatus.UNKNOWN:
                yield ResultLocation(self.session, item.index, call.name)

    def _blocks(
        self, items: Iterable[TimelineItem], *, is_first: bool, is_last: bool
    ) -> Iterator[Block]:
        if is_first and self.timeline.opening:
            opening = opening_block(self.timeline.opening)
            if opening.body or opening.folded:
                yield opening
        for item in items:
            yield _marked_if_removed(self._block(item), item)
        if is_last and self._is_interrupted:
            label, text = "The run stops here", "No live process has it, and it is unfinished."
            yield Block(kind="event", anchor="stopped", label=label, text=text, tone="warn")

    def _block(self, item: TimelineItem) -> Block:
        if isinstance(item, CallItem):
            number = self.number_of(item)
            step = self.steps[number - 1] if number else None
            block = call_block(item, number, step, self.status_of(item.row))
            if item.reply and self._block(item.reply).is_blank:
                return replace(block, stands_for=item.reply.anchor)
            return block
        if isinstance(item, EventItem):
            return event_block(item)
        assert isinstance(item, MessageItem)
        return self._message_block(item)

    def _message_block(self, item: MessageItem) -> Block:
        is_present = item.removed_by is None  # Otherwise its index may be another message's.
        if item.tool_call is None:
            is_refused = is_present and item.index in self._refused
            block = message_block(item, (), "refused" if is_refused else "")
        else:
            status = "" if item.message else self._status_of_open_call(item.tool_call.id)
            block = message_block(item, self._decisions.get(item.tool_call.id, ()), status)
        if is_present and item.index in self._filtered:
            return replace(block, tags=(*block.tags, "Filtered"))
        return block

    def _status_of_open_call(self, call_id: str) -> str:
        slot = self.state.batch[call_id]
        if slot.pending:
            pending = slot.pending[0]
            if pending.id != call_id:
                return "sub-agent"
            return pending.wait if pending.metadata is None else Wait.RESULT
        if slot.running and not self._is_interrupted:
            return "started"
        if slot.running or (slot.interruptions and not slot.decisions):
            return "interrupted"
        return "not_started" if self._is_interrupted and not slot.starts else "queued"


def group_by_topic(blocks: Iterable[Block]) -> list[list[Block]]:
    """Group neighbouring blocks that have the same topic. A block without one stands alone."""
    groups = groupby(blocks, lambda block: block.topic or block.anchor)
    return [list(group) for _, group in groups]


def _paginate(
    items: Iterable[TimelineItem], most_messages: int = MESSAGES_PER_PAGE
) -> list[list[TimelineItem]]:
    """Divide items into pages. Events that follow a page's last message stay on that page."""
    pages: list[list[TimelineItem]] = [[]]
    messages = 0
    for item in items:
        is_full = messages >= most_messages and not isinstance(item, EventItem)
        if is_full or len(pages[-1]) >= _ITEMS_PER_PAGE:
            pages.append([])
            messages = 0
        pages[-1].append(item)
        if isinstance(item, MessageItem):
            messages += 1
    return pages


def _marked_if_removed(block: Block, item: TimelineItem) -> Block:
    if item.removed_by is None:
        return block
    is_rewind = isinstance(item.removed_by.entry.record, r.HistoryTruncated)
    label = "Rewound" if is_rewind else "Replaced"
    return replace(block, removal=Reference(label, item.removed_by.anchor))
