"""Everything that has happened in a session, in the order of its journal. It does no I/O.

A history forgets: it has no failed calls, and a rewind takes messages out of it. A timeline only
grows, so each item can have a name that lasts. `m7` is the first message that had index 7 in the
history, and `m7r1` the one that took its place after a rewind. `n7` is a compaction that kept the
messages from index 7 on. `e7-0` is the first handoff, final answer or blocked run that came after
seven messages. `system` is the first system prompt. Other items have `j` and their entry's number.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from tallyloop.core import records as r
from tallyloop.core.messages import (
    AssistantMessage,
    Message,
    PromptPrefix,
    ToolCall,
    ToolResult,
)
from tallyloop.core.state import AgentState, Phase
from tallyloop.core.usage import GENERATION
from tallyloop.reports.shares import Cause
from tallyloop.reports.timeline_items import CallItem, EventItem, MessageItem, TimelineItem

# These tell a reader nothing more. A run starts with its input, a pause shows in the calls that
# wait, and a sub-agent's spending is in its own calls.
SILENT = (r.RunStarted, r.BatchPaused, r.Delegated)


class Timeline:
    """One session's messages, model calls and events, as `SessionAnalysis.timeline` gives them.

    Attributes:
        items: All of them, oldest first. Messages that were rewound or replaced are among them.
        opening: The entry that gave the session its first system prompt and tools, as an event that
            is not among `items`. It is None until there is one.
        history: The item of each message in the present history, and then of each open tool call.
        calls: The item of each model call, by the id of its row.
    """

    def __init__(self) -> None:
        self.items: list[TimelineItem] = []
        self.opening: EventItem | None = None
        self.history: list[MessageItem] = []
        self.calls: dict[str, CallItem] = {}


class TimelineBuilder:
    """Builds a timeline for a caller that folds the journal anyway.

    Attributes:
        timeline: The timeline of the entries so far.
        anchors: The anchor of each thing that requests carry, by its key in `RequestParts`.
    """

    def __init__(self) -> None:
        self.timeline = Timeline()
        self.anchors: dict[Hashable, str] = {}
        self._uses: Counter[str] = Counter()  # how often each name has been the stem of an anchor
        self._amended: list[Message] = []  # kept so that their id()s are not used again
        self._unsent: list[MessageItem] = []
        # The open tool calls by id. A call that waits in a sub-agent leads to the one that runs it.
        self._tools: dict[str, MessageItem] = {}
        self._last_attempt: CallItem | None = None
        # Whoever resumes a paused run records a recovery first, though nothing has gone wrong.
        self._is_resting = False  # whether the run has paused, and nothing has started since
        # The events that a rewind can undo, each with the number of messages before it.
        self._milestones: list[tuple[int, EventItem]] = []

    def note(self, entry: r.Entry, before: AgentState, after: AgentState) -> None:
        """Take the next entry, with the states before and after it."""
        match record := entry.record:
            case r.CallOpened():
                self._open_call(entry, record)
            case r.CallClosed():
                call = self.timeline.calls[record.call]
                call.row = call.row.closed(record.closing)
                call.error_message = record.error_message
            case r.Replied():
                self._add_reply(entry, record)
            case r.ToolDispatched(call=call_id) | r.ToolChecked(call=call_id):
                self._tools[call_id].updates.append(entry)
            case r.ToolWaiting(call=call_id):
                self._tools[call_id].updates.append(entry)
                self._tools |= {each.id: self._tools[call_id] for each in record.pending}
            case r.Decided(decision=decision):
                self._tools[decision.call].updates.append(entry)
            case r.ToolSettled(result=result):
                tool = self._tools[result.call_id]
                tool.updates.append(entry)
                tool.message = result
                self.anchors[id(result)] = tool.anchor
            case r.InputAppended() | r.SystemAppended() | r.AnswerRejected() | r.OutputRequested():
                self._add_messages(entry, [record.message])
            case r.MessagesAdded():
                self._add_messages(entry, record.messages)
            case r.NoticeAdded():
                self._add_notice(entry, before, after)
            case r.HistoryTruncated():
                self._remove_from(record.length, entry, before, after)
            case r.HistoryReplaced():
                self._replace(entry, record.history, before, after)
            case r.Forked():
                self._inherit(entry, record)
            case r.PrefixChanged():
                self._change_prefix(entry, record.prefix, before.prefix)
            case _ if not isinstance(record, SILENT):
                self._note_event(entry, before)

        if after.phase is Phase.FINISHED and before.phase is not Phase.FINISHED:
            outcome = after.outcome
            if outcome and outcome.limit:
                self._add_event(entry, f"j{entry.seq}-limit").limit = outcome.limit
        if after.idle:
            self._last_attempt = None
        if after.phase is Phase.PAUSED:
            self._is_resting = True
        elif after.idle or after.in_flight:
            self._is_resting = False

    def _note_event(self, entry: r.Entry, before: AgentState) -> None:
        """Take an entry that changes no message. A kind that is not named here is just added."""
        history = self.timeline.history
        match entry.record:
            case r.Cut(index=index):
                history[index].cut = self._add_event(entry, about=[history[index]])
            case r.CompactionPoint(compaction=compaction):
                anchor = self._unique_anchor(f"n{compaction.start}")
                self._add_event(entry, anchor, history[compaction.start : compaction.start + 1])
                self.anchors[id(compaction.note)] = anchor
            case r.InputRefused(index=index):
                self._add_event(entry, about=[history[index]])
            case r.HistoryFiltered(indexes=indexes):
                if indexes:
                    self._add_event(entry, about=[history[index] for index in indexes])
            case r.HandoffMade(agent=agent):
                self._add_handoff(entry, agent)
            case r.Answered():
                self._milestones.append((len(history), self._add_milestone(entry)))
            case r.RunBlocked():
                if before.run.blocked is None:
                    self._add_milestone(entry)
            case r.RunFailed():
                if before.run.blocked is None:  # Otherwise the hook's reason is there already.
                    self._add_event(entry)
            case r.RunHalted():
                pass  # `note` adds the end of every run that a limit stops.
            case r.Interrupted() | r.Recovered() if self._is_resting:
                pass
            case r.Interrupted():
                self._add_event(entry, about=self._under_way(before))
            case r.Deferred():
                self._note_deferral(entry, self._under_way(before))
            case _:
                self._add_event(entry)

    def _under_way(self, state: AgentState) -> list[TimelineItem]:
        """Return the model call or the tool calls that have started and not ended."""
        if state.open_call:
            return [self.timeline.calls[state.open_call.id]]
        return [self._tools[call] for call, slot in state.batch.items() if slot.running]

    def _note_deferral(self, entry: r.Entry, items: list[TimelineItem]) -> None:
        """Note that these calls, though recorded as starting, did not start."""
        if items:
            self._add_event(entry, about=items)
        for item in items:
            if isinstance(item, MessageItem):
                item.updates.append(entry)

    def _unique_anchor(self, name: str) -> str:
        """Return an anchor that is `name` itself only the first time."""
        earlier = self._uses[name]
        self._uses[name] += 1
        return f"{name}r{earlier}" if earlier else name

    def _add_event(
        self, entry: r.Entry, anchor: str = "", about: Iterable[TimelineItem] = ()
    ) -> EventItem:
        event = EventItem(anchor=anchor or f"j{entry.seq}", entry=entry, about=list(about))
        self.timeline.items.append(event)
        return event

    def _add_milestone(self, entry: r.Entry) -> EventItem:
        stem = f"e{len(self.timeline.history)}"
        self._uses[stem] += 1
        return self._add_event(entry, f"{stem}-{self._uses[stem] - 1}")

    def _add_handoff(self, entry: r.Entry, agent: str) -> None:
        handoff = self._add_milestone(entry)
        handoff.agent = agent
        self._milestones.append((len(self.timeline.history), handoff))

    def _open_call(self, entry: r.Entry, record: r.CallOpened) -> None:
        row = record.row
        if row.id in self.timeline.calls:  # It was deferred, and is now sent after all.
            self.timeline.calls[row.id].row = row
            return
        call = CallItem(anchor=f"j{entry.seq}", entry=entry, row=row)
        self.timeline.calls[row.id] = call
        self.timeline.items.append(call)
        if row.purpose == GENERATION:
            call.previous, self._last_attempt = self._last_attempt, call
            for item in self._unsent:
                item.first_call = call
            self._unsent = []

    def _add_reply(self, entry: r.Entry, record: r.Replied) -> None:
        reply = self._add_message(entry, record.message)
        if self._last_attempt:
            self._last_attempt.reply = reply
        self._last_attempt = None
        if record.follow_up:
            self._add_message(entry, record.follow_up)
        # Results enter the history in the order of their calls, so each one's index is known now.
        self._tools = {
            call.id: self._add_message(entry, None, call) for call in record.message.tool_calls
        }

    def _add_message(
        self, entry: r.Entry, message: Message | None, tool_call: ToolCall | None = None
    ) -> MessageItem:
        index = len(self.timeline.history)
        anchor = self._unique_anchor(f"m{index}")
        item = MessageItem(
            anchor=anchor, entry=entry, index=index, message=message, tool_call=tool_call
        )
        self.timeline.items.append(item)
        self.timeline.history.append(item)
        self._unsent.append(item)
        if message is not None:
            self.anchors[id(message)] = anchor
        return item

    def _add_messages(self, entry: r.Entry, messages: Sequence[Message], start: int = 0) -> None:
        """Add the messages from `start` on, of a list in which every tool call has its result."""
        calls: dict[str, ToolCall] = {}
        for place, message in enumerate(messages):
            if isinstance(message, AssistantMessage):
                calls = {call.id: call for call in message.tool_calls}
            if place >= start:
                call = calls[message.call_id] if isinstance(message, ToolResult) else None
                self._add_message(entry, message, call)

    def _add_notice(self, entry: r.Entry, before: AgentState, after: AgentState) -> None:
        """Add a notice, which the fold has appended to a message or made a message of."""
        if len(after.history) > len(before.history):
            self._amended.append(after.history[-1])
            self._add_message(entry, after.history[-1])
            return
        index = len(after.history) - 1
        while after.history[index] is before.history[index]:
            index -= 1
        item = self.timeline.history[index]
        self._amended.append(after.history[index])
        self.anchors[id(after.history[index])] = item.anchor
        self._add_event(entry, about=[item])

    def _remove_from(
        self, index: int, entry: r.Entry, before: AgentState, after: AgentState
    ) -> None:
        """Add an event that removes the messages from `index` on, and what followed from them."""
        removed = self.timeline.history[index:]
        del self.timeline.history[index:]
        event = self._add_event(entry, about=removed)
        event.drops_compaction = bool(before.view.compaction and not after.view.compaction)
        for item in removed:
            item.removed_by = event
        self._unsent = [item for item in self._unsent if item.removed_by is None]
        if isinstance(entry.record, r.HistoryTruncated):  # A replacement keeps the last handoff.
            while self._milestones and self._milestones[-1][0] > index:
                self._milestones.pop()[1].removed_by = event

    def _replace(
        self, entry: r.Entry, history: Sequence[Message], before: AgentState, after: AgentState
    ) -> None:
        """Replace the history. The messages that both begin with keep their items."""
        same = 0
        for item, old, new in zip(self.timeline.history, before.history, history, strict=False):
            if old != new:
                break
            self.anchors[id(new)] = item.anchor
            same += 1
        self._remove_from(same, entry, before, after)
        self._milestones = []
        self._add_messages(entry, history, start=same)

    def _inherit(self, entry: r.Entry, record: r.Forked) -> None:
        """Add what a fork was given, with each handoff in its place, and then the fork itself."""
        self._change_prefix(entry, record.prefix, PromptPrefix())
        start = 0
        for position, agent in record.handoffs:
            self._add_messages(entry, record.history[start:position])
            self._add_handoff(entry, agent)
            start = position
        self._add_messages(entry, record.history[start:])
        fork = self._add_event(entry, about=self.timeline.history)
        for index in record.view.cuts:
            self.timeline.history[index].cut = fork
        if record.view.compaction:
            self.anchors[id(record.view.compaction.note)] = fork.anchor

    def _change_prefix(self, entry: r.Entry, prefix: PromptPrefix, earlier: PromptPrefix) -> None:
        if self.timeline.opening is None and not self.timeline.calls:
            event = self.timeline.opening = EventItem(anchor="system", entry=entry)
        else:
            event = self._add_event(entry)
            event.earlier_prefix = earlier
        keys: list[Hashable] = [("tool", tool.name) for tool in prefix.tools]
        keys.append(("system", prefix.system))
        if prefix.examples:
            keys.append(Cause.EXAMPLES)
        for key in keys:
            self.anchors.setdefault(key, event.anchor)
