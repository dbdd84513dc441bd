"""Folds one session's journal, and charges each model call to what it carried. It does no I/O."""

from collections.abc import Hashable, Iterator, Sequence

from msgspec.structs import replace

from tallyloop.core.fold import fold
from tallyloop.core.messages import ToolCall
from tallyloop.core.records import CallOpened, CompactionPoint, Cut, Entry, Record
from tallyloop.core.state import AgentState
from tallyloop.core.usage import SUMMARY, CallRow
from tallyloop.reports.allocation import Allocator
from tallyloop.reports.annotations import AnnotationCollector, Annotations
from tallyloop.reports.cache_misses import MissFinder
from tallyloop.reports.request_parts import RequestParts, find_tool_call
from tallyloop.reports.shares import Cause, Share
from tallyloop.reports.steps import Mark, Step
from tallyloop.reports.timeline import Timeline, TimelineBuilder


class SessionAnalysis:
    """One session, without its sub-agents: its state, its cuts, and what its calls carried.

    `explain` makes one for each session that it covers. Making one takes time in proportion to the
    journal's length, so async code should do it in a thread.

    Args:
        session: The session's id.
        entries: Its whole journal, from `Store.entries`.
        rows: The calls to charge, from the session's own rows in the ledger. Give none if only the
            state, the cuts and the compactions are wanted. A call that the journal lacks is taken
            to have been erased from it.

    Attributes:
        session: The session's id.
        state: Its state at the end of the journal.
        steps: One for each of `rows`: the erased calls, and then the others in journal order.
        shares: What caused the input and the cost of `rows`. They are not sorted.
        avoided: The input tokens that the uncut, uncompacted history would have added to `rows`.
        cuts: The last cut that was made to each message, by the message's index in the history.
        compactions: Each compaction, by the index of the first message that it left in place.
        annotations: Its handoffs, decisions and changed arguments.
        timeline: Everything that happened in it, in order, even what has since been rewound.
    """

    def __init__(self, session: str, entries: Sequence[Entry], rows: Sequence[CallRow]) -> None:
        self.session = session
        self.state = AgentState()
        self.compactions: dict[int, CompactionPoint] = {}
        self._allocator = Allocator(session)
        self._request = RequestParts(self._allocator)
        self._misses = MissFinder()
        self._marks: list[Mark] = []  # what has happened since the last call
        self._last_fallback = 0
        self._avoided = 0.0

        # A deferred call opens again under the same id, and it is the last opening that was sent.
        opened_at = {
            entry.record.row.id: entry.seq
            for entry in entries
            if isinstance(entry.record, CallOpened)
        }
        rows_by_seq = {opened_at[row.id]: row for row in rows if row.id in opened_at}
        erased = [row for row in rows if row.id not in opened_at]

        self.steps: list[Step] = list(self._charge_erased(erased))
        collector, builder = AnnotationCollector(), TimelineBuilder()
        for entry in entries:
            before, self.state = self.state, fold((entry,), self.state)
            collector.note(entry, before, self.state)
            builder.note(entry, before, self.state)
            self._note_context_change(entry.record)
            self._misses.note(entry.record)
            if entry.seq in rows_by_seq:
                self.steps.append(self._charge(rows_by_seq[entry.seq]))

        if misses := self._misses.finish():
            self.steps = [replace(step, cache_miss=misses.get(step.row.id)) for step in self.steps]

        indexes: dict[Hashable, int] = {
            id(message): index for index, message in enumerate(self.state.history)
        }
        self.shares: list[Share] = self._allocator.finish(indexes, builder.anchors)
        self.cuts: dict[int, Cut] = {
            indexes[key]: cut for key, cut in self._request.cuts.items() if key in indexes
        }
        self.annotations: Annotations = collector.finish()
        self.timeline: Timeline = builder.timeline
        self.avoided: int = round(self._avoided)

    def tool_call_for(self, index: int) -> ToolCall:
        """Return the tool call that the result at `index` in `state.history` answers.

        Raises:
            IndexError: The history has no such index.
            ValueError: The message there is not a tool result.
        """
        return find_tool_call(self.state.history, index)

    def _note_context_change(self, record: Record) -> None:
        if isinstance(record, Cut):
            self._marks.append(Mark.CUT)
            self._request.add_cut(record, self.state.history)
        elif isinstance(record, CompactionPoint):
            self._marks.append(Mark.COMPACTION)
            self.compactions[record.compaction.start] = record
        elif self.compactions and self.state.view.compaction is None:
            self.compactions.clear()  # The history has been rewound or replaced.

    def _charge_erased(self, rows: Sequence[CallRow]) -> Iterator[Step]:
        """Charge calls whose content is gone. Only their counts can say what was re-sent."""
        previous_input = 0
        for row in rows:
            self._allocator.charge(row, Cause.ERASED)
            if row.purpose == SUMMARY:
                yield self._step(row, sent_before=0)
            else:
                yield self._step(row, sent_before=previous_input)
                previous_input = row.usage.input_tokens or previous_input

    def _charge(self, row: CallRow) -> Step:
        """Charge the call that the entry just folded has opened."""
        if row.purpose == SUMMARY:
            self._allocator.charge(row, Cause.SUMMARY_CALLS)
            return self._step(row, sent_before=0)

        model = row.spec
        request = self._request.update(self.state, model)
        self._allocator.charge(row)

        # Sizes are our estimates, and this converts them to the provider's tokens.
        scale = row.usage.input_tokens / self._allocator.size
        self._avoided += self._request.avoided_size(self.state, model) * scale
        if self.state.last_usage and self._request.only_grew:
            sent_before = self.state.last_usage.input_tokens
        else:
            # The previous call's count is missing, or it includes things that are no longer sent.
            sent_before = round(self._request.resent_size() * scale)
        if row.usage.input_tokens:
            self._request.mark_sent()

        distinct_marks = tuple(dict.fromkeys(self._marks))
        self._marks = []
        step = self._step(row, sent_before, distinct_marks)
        self._misses.check(row, self.state, request, step.new)
        return step

    def _step(self, row: CallRow, sent_before: int, marks: tuple[Mark, ...] = ()) -> Step:
        """Divide a call's input into new, re-sent and cached, and mark a retry or a fallback."""
        if row.attempt > 1 and row.fallback == self._last_fallback:
            marks += (Mark.RETRY,)
        if row.fallback:
            marks += (Mark.FALLBACK,)
        self._last_fallback = row.fallback

        tokens = row.usage.input_tokens
        cached = min(row.usage.cache_read_tokens, tokens)
        old = min(max(sent_before, cached), tokens)
        return Step(row, new=tokens - old, resent=old - cached, cached=cached, marks=marks)
