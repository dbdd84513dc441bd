"""Who decided what on a session's waiting calls, and when, as its journal has it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from tallyloop.core.messages import ToolCall, ToolResult, ToolStatus, Value
from tallyloop.core.records import (
    Decided,
    Delegated,
    Entry,
    Interrupted,
    Record,
    Recovered,
    ToolSettled,
    ToolWaiting,
)
from tallyloop.core.waiting import Decision, Pending
from tallyloop.store.sql import from_ms

# A run that is given up closes its waiting calls with one of these, and nobody has decided that.
GIVEN_UP = (ToolStatus.NOT_RUN, ToolStatus.UNKNOWN)
# Merely opening a session can write these, so they are no sign that its run has gone on.
_RECOVERY_RECORDS = frozenset({Interrupted, Recovered, Delegated})


class StoredDecision(Value, frozen=True):
    """One approval, denial or supplied result, as `Store.decisions` gives it.

    Attributes:
        call: The call as it waited.
        verdict: "approved", "denied", or for a supplied result "ok" or "error".
        by: Who decided, if that was given.
        at: When it was recorded, in UTC.
        arguments: What the approver had the call run with instead, if anything.
        result: The denial with its reason, or the supplied result.
        session: The id of the sub-agent's session, if a sub-agent made the call.
    """

    call: ToolCall
    verdict: str
    by: str | None
    at: datetime
    arguments: dict[str, Any] | None = None
    result: ToolResult | None = None
    session: str = ""


def stored_decisions(entries: Iterable[Entry]) -> list[StoredDecision]:
    """Return the decisions in a whole journal, oldest first. A rewind removes none."""
    waiting: dict[str, Pending] = {}
    decisions = []
    for entry in entries:
        match entry.record:
            case ToolWaiting(pending=pending):
                waiting |= {each.id: each for each in pending}
                continue
            case Decided(decision=decision):
                pass
            case ToolSettled(result=result, by=by) if result.status not in GIVEN_UP:
                if result.call_id not in waiting:
                    continue
                decision = Decision(result.call_id, waiting[result.call_id].wait, result, by=by)
            case _:
                continue
        if waited := waiting.pop(decision.call, None):
            decisions.append(
                StoredDecision(
                    waited.call,
                    decision.verdict,
                    decision.by,
                    from_ms(entry.at),
                    decision.arguments,
                    decision.result,
                    waited.session,
                )
            )
    return decisions


class DecisionWatch:
    """Follows a journal's records, to tell whether the last thing that happened is a decision.

    A state cannot tell: a denial leaves it just as a tool's own result would.

    Args:
        pending: The calls that waited before the first record that will be added.
        is_last: Whether a decision was the last thing to happen by then.
    """

    def __init__(self, pending: Iterable[Pending] = (), is_last: bool = False) -> None:
        self.is_last = is_last
        self._waiting = {each.id for each in pending}

    @staticmethod
    def rules_out(record: Record) -> bool:
        """Return whether `is_last` is false after this record, whatever came before it."""
        return type(record) not in (Decided, ToolSettled) and type(record) not in _RECOVERY_RECORDS

    def add(self, record: Record) -> None:
        # This runs at most commits, and `isinstance` is slow on msgspec's classes.
        if type(record) is Decided:
            self.is_last = True
            self._waiting.discard(record.decision.call)
        elif type(record) is ToolSettled:
            result = record.result
            self.is_last = result.call_id in self._waiting and result.status not in GIVEN_UP
            self._waiting.discard(result.call_id)
        elif type(record) is ToolWaiting:
            self.is_last = False
            self._waiting.update(each.id for each in record.pending)
        elif type(record) not in _RECOVERY_RECORDS:
            self.is_last = False
