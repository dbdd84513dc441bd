"""What a journal says about a conversation, besides the messages of its history."""

from collections.abc import Iterable
from typing import Any, Literal

from tallyloop.core import records as r
from tallyloop.core.fold import fold
from tallyloop.core.messages import Value
from tallyloop.core.state import AgentState
from tallyloop.store.decisions import StoredDecision, stored_decisions


class Milestone(Value, frozen=True):
    """Something that happened between two messages.

    Attributes:
        position: How many messages come before it.
        kind: "handoff", "answer" for the answer that a final tool gave, or "blocked" for the end of
            a run that a hook stopped.
        text: The name of the agent that took over, the answer, or the hook's reason.
    """

    position: int
    kind: Literal["handoff", "answer", "blocked"]
    text: str


class Annotations(Value, frozen=True):
    """What a transcript needs besides the history, as `annotations_of` gives it.

    Attributes:
        milestones: The milestones that no rewind has removed, oldest first.
        arguments: By a call's id, the arguments that took the place of those which the model wrote.
            A hook or an approver changed them, or a value in them was decoded from a JSON string.
        decisions: By a call's id, the decisions on it, or on the calls of its sub-agent.
    """

    milestones: tuple[Milestone, ...] = ()
    arguments: dict[str, dict[str, Any]] = {}
    decisions: dict[str, list[StoredDecision]] = {}


def annotations_of(entries: Iterable[r.Entry]) -> Annotations:
    """Fold a whole journal, and return its handoffs, decisions and changed arguments.

    Args:
        entries: The journal, from `Store.entries`.
    """
    state, collector = AgentState(), AnnotationCollector()
    for entry in entries:
        before, state = state, fold((entry,), state)
        collector.note(entry, before, state)
    return collector.finish()


class AnnotationCollector:
    """Gathers annotations for a caller that folds the journal anyway."""

    def __init__(self) -> None:
        self._milestones: list[Milestone] = []
        self._arguments: dict[str, dict[str, Any]] = {}
        self._decision_entries: list[r.Entry] = []
        # For each call that has waited, the id of the session's own call that it is or is inside.
        self._own_call: dict[str, str] = {}

    def note(self, entry: r.Entry, before: AgentState, after: AgentState) -> None:
        """Take the next entry, with the states before and after it."""
        milestones = self._milestones
        new_handoffs = after.handoffs[len(before.handoffs) :]
        match entry.record:
            case r.ToolSettled():
                self._decision_entries.append(entry)
            case r.ToolWaiting(call=call, pending=pending):
                self._decision_entries.append(entry)
                self._own_call |= {each.id: call for each in pending}
            case r.Decided(decision=decision):
                self._decision_entries.append(entry)
                if decision.arguments is not None and decision.call in after.batch:
                    self._arguments[decision.call] = decision.arguments
            case r.ToolChecked(call=call, arguments=arguments) if arguments is not None:
                self._arguments[call] = arguments
            case r.Answered(text=text):
                milestones.append(Milestone(len(after.history), "answer", text))
            case r.RunBlocked(reason=reason) if before.run.blocked is None:
                # The results of any open calls join the history before the run ends.
                position = len(after.history) + len(after.batch)
                milestones.append(Milestone(position, "blocked", reason))
            case r.HistoryTruncated(length=length):
                while milestones and milestones[-1].position > length:
                    milestones.pop()
            case r.HistoryReplaced():
                milestones.clear()
                new_handoffs = after.handoffs
        milestones += [Milestone(position, "handoff", agent) for position, agent in new_handoffs]

    def finish(self) -> Annotations:
        """Return the annotations of the entries so far."""
        decisions: dict[str, list[StoredDecision]] = {}
        for decision in stored_decisions(self._decision_entries):
            decisions.setdefault(self._own_call[decision.call.id], []).append(decision)
        return Annotations(tuple(self._milestones), self._arguments, decisions)
