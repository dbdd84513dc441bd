"""`Narrator`: the pure step from a journal's entries to a feed's saved events.

No record says that a run has finished or paused; the fold does. So a narrator applies the fold's
own transitions, but only to the latest run and without keeping the history. It can therefore start
at any `RunStarted`, and its memory does not grow with the conversation.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.detach import detached
from tallyloop.core.fold import apply
from tallyloop.core.history import History
from tallyloop.core.messages import (
    AssistantMessage,
    Citation,
    ToolCall,
    ToolResult,
    UserMessage,
)
from tallyloop.core.state import AgentState, Phase
from tallyloop.core.usage import GENERATION, CallStatus
from tallyloop.core.waiting import Pending
from tallyloop.feed import events as e
from tallyloop.store.decisions import GIVEN_UP

_HISTORY_CHANGES = frozenset({r.MessagesAdded, r.HistoryTruncated, r.HistoryReplaced, r.Forked})
# These name the effect that they belong to.
_OF_AN_EFFECT = frozenset(
    {
        r.CallOpened,
        r.Replied,
        r.Answered,
        r.ToolChecked,
        r.ToolDispatched,
        r.ToolWaiting,
        r.ToolSettled,
        r.BatchPaused,
        r.Deferred,
        r.Recovered,
    }
)
_OF_A_RUN = _OF_AN_EFFECT | {
    r.RunStarted,
    r.RunLimited,
    r.RunReopened,
    r.RunHalted,
    r.RunBlocked,
    r.RunFailed,
    r.RunCancelled,
    r.CallClosed,
    r.AnswerRejected,
    r.HandoffMade,
    r.Decided,
    r.Delegated,
    r.Interrupted,
}
_STATUSES: dict[Phase, e.RunStatus] = {
    Phase.FINISHED: "finished",
    Phase.PAUSED: "paused",
    Phase.FAILED: "failed",
    Phase.CANCELLED: "cancelled",
}
# The fold refuses to start a run on an empty history.
_SOME_HISTORY = (UserMessage("Hello."),)


class Narrator:
    """Turns the entries of one journal into events, whose ids are left for the reader to set.

    Args:
        subagent: The session's id if it is a sub-agent's, and otherwise "".

    Attributes:
        state: The state of the latest run. Its history and view mean nothing.
        draft: The id of the model call whose reply is being written, if one is.
    """

    def __init__(self, subagent: str = "") -> None:
        self.state = AgentState()
        self.draft: str | None = None
        self._subagent = subagent
        self._is_stopped = True
        self._error_kind: str | None = None

    def tell(self, entry: r.Entry) -> list[e.Event]:
        """Return the events of the next entry. Raises `StateError` if it does not fit."""
        record, before = entry.record, self.state
        # `type` is used because this runs for every entry, and `isinstance` is slow on structs.
        if type(record) is r.InputAppended:
            run = before.run.id if record.steers else record.submission
            event = input_event(entry.id, record.message, run, self._subagent)
            return [replace(event, submission=record.submission, steers=record.steers)]
        if type(record) in _HISTORY_CHANGES:
            if type(record) is r.HistoryReplaced and record.mid_run:
                self.state = apply(before, record)
            return [e.HistoryChanged("", "", self._subagent)]
        if type(record) not in _OF_A_RUN:
            return []
        if type(record) is r.CallClosed and before.open_call is None:
            return []  # It is a summary that was opened before this run.
        self.state = _applied(before, record)
        told = self._events_of(entry, before)
        if self._is_stopped or self.state.phase in _STATUSES:
            told = self._with_start_or_stop(told, record, before)
        return told

    def _events_of(self, entry: r.Entry, before: AgentState) -> list[e.Event]:
        record = entry.record
        run, subagent = self.state.run.id, self._subagent
        if type(record) is r.CallOpened and record.row.purpose == GENERATION:
            discarded = self._discard()
            self.draft = record.row.id
            return [*discarded, e.DraftStarted("", run, subagent, record.row.id)]
        if type(record) is r.CallClosed:
            self._error_kind = record.closing.error
            return [] if record.closing.status is CallStatus.OK else self._discard()
        if type(record) is r.Replied:
            if not (record.ends or record.follow_up or record.message.tool_calls):
                return self._discard()  # It was sent back, by a hook or for its type.
            self.draft = None
            return [reply_event(entry.id, record.message, run, subagent)]
        if type(record) is r.ToolDispatched:
            return [e.ToolStarted("", run, subagent, _call(before.batch[record.call].call))]
        if type(record) is r.ToolSettled:
            slot = before.batch[record.result.call_id]
            finished = result_event(entry.id, slot.call, record.result, run, subagent)
            if slot.pending and record.result.status not in GIVEN_UP:
                return [
                    e.Decided("", run, subagent, finished.call, record.result.status, record.by),
                    finished,
                ]
            return [finished]
        if type(record) is r.ToolWaiting:
            return [e.ToolWaiting("", run, subagent, _waiting_calls(record.pending))]
        if type(record) is r.Decided:
            decision = record.decision
            call = next(each.call for each in before.pending if each.id == decision.call)
            if decision.arguments is not None:
                call = replace(call, arguments=decision.arguments)
            return [e.Decided("", run, subagent, _call(call), decision.verdict, decision.by)]
        if type(record) is r.Answered:
            return [*self._discard(), e.Reply("", run, subagent, entry.id, record.text)]
        if type(record) is r.HandoffMade:
            return [e.HandedOff("", "" if before.idle else before.run.id, subagent, record.agent)]
        return []

    def _discard(self) -> list[e.Event]:
        if self.draft is None:
            return []
        self.draft = None
        return [e.DraftDiscarded("", self.state.run.id, self._subagent)]

    def _with_start_or_stop(
        self, told: list[e.Event], record: r.Record, before: AgentState
    ) -> list[e.Event]:
        """Add the event that says that the run has started or stopped, if it has."""
        state = self.state
        is_given_up = type(record) is r.ToolSettled and record.result.status in GIVEN_UP
        if state.phase in _STATUSES:
            # A paused run that has had one of its answers stops again, with fewer calls waiting.
            is_answer = type(record) is r.ToolSettled and not is_given_up
            if state.phase is before.phase and not is_answer and type(record) is not r.RunReopened:
                return told
            self._is_stopped = True
            return [*told, *self._discard(), self._stopped()]
        if state.phase is Phase.READY or is_given_up:
            return told
        self._is_stopped = False
        self._error_kind = None
        resumed = type(record) is not r.RunStarted
        return [e.RunStarted("", state.run.id, self._subagent, resumed, state.run.agent), *told]

    def _stopped(self) -> e.RunStopped:
        state, run = self.state, self.state.run
        event = e.RunStopped(
            "", run.id, self._subagent, _STATUSES[state.phase], e.Spent.of(state.spent)
        )
        if outcome := state.outcome:
            pending = _waiting_calls(outcome.pending)
            return replace(
                event, stop=outcome.stop, text=outcome.text, pending=pending, limit=outcome.limit
            )
        if run.blocked is not None:
            return replace(event, error=run.blocked, blocked=True)
        if state.phase is Phase.FAILED:
            return replace(event, error=run.failure, error_kind=self._error_kind)
        return event


def _applied(state: AgentState, record: r.Record) -> AgentState:
    """Apply a record as the fold does, to a state that has only the latest run and reply."""
    if type(record) is r.RunStarted:
        return apply(AgentState(history=History(_SOME_HISTORY)), record)
    if type(record) is r.Replied:
        state = replace(state, history=History())
    if type(record) in _OF_AN_EFFECT:
        # Effects are counted from the session's start, which the narrator may not have seen.
        number: int = record.effect  # type: ignore[union-attr]
        if number != state.effect.number:
            state = replace(state, effect=replace(state.effect, number=number))
    return apply(state, record)


def input_event(id: str, message: UserMessage, run: str = "", subagent: str = "") -> e.Input:
    return e.Input("", run, subagent, id, message.text, _attachments(message))


def reply_event(id: str, message: AssistantMessage, run: str = "", subagent: str = "") -> e.Reply:
    calls = tuple([_call(call) for call in message.tool_calls])
    citations = tuple([_citation(each) for each in message.citations])
    uses = tuple([e.HostedUse(use.tool, use.summary) for use in message.hosted_uses])
    return e.Reply("", run, subagent, id, message.text, message.thinking, calls, citations, uses)


def result_event(
    id: str, call: ToolCall, result: ToolResult, run: str = "", subagent: str = ""
) -> e.ToolFinished:
    attachments = _attachments(result)
    return e.ToolFinished(
        "", run, subagent, id, _call(call), result.status, result.text, attachments
    )


def _citation(cited: Citation) -> e.Citation:
    return e.Citation(cited.url, cited.title, cited.quote, cited.start, cited.end or 0)


def _call(call: ToolCall) -> e.Call:
    # A reader may be given the very entries of a running agent, whose tool has yet to run.
    return e.Call(call.id, call.name, detached(call.arguments))


def _waiting_calls(pending: Iterable[Pending]) -> tuple[e.WaitingCall, ...]:
    return tuple(map(e.WaitingCall.of, pending))


def _attachments(message: UserMessage | ToolResult) -> tuple[e.Attachment, ...]:
    return tuple(map(e.Attachment.of, message.files))
