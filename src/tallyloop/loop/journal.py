"""An agent's state, the entries that are not yet saved, and the events that wait for their save.

Every change to an agent is a record. `record` applies it in memory, and `save` makes it durable.
An event that reports a record is told to nobody until that record is saved.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from msgspec.structs import replace

from tallyloop.core import codec, decide
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.detach import detached
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    Cancelled,
    CheckpointError,
    saving_failed,
)
from tallyloop.core.events import (
    CallRecorded,
    Compacted,
    ContextShrunk,
    Event,
    FallbackSkipped,
    HandedOff,
    Paused,
    ToolFinished,
    TraceContext,
    TurnFinished,
)
from tallyloop.core.fold import fold
from tallyloop.core.limits import Limits
from tallyloop.core.messages import Stop
from tallyloop.core.state import AgentState, RunOutcome
from tallyloop.core.usage import CallRow
from tallyloop.loop.cleanup import unless_slow_to_cancel
from tallyloop.loop.ids import new_id, now_ms

# The loop builds these itself, from values that it has checked. They are also the largest and most
# frequent records, so they are spared the trial of encoding and decoding them.
_CHECKED_WHEN_MADE = {r.Replied, r.ToolDispatched, r.ToolWaiting, r.ToolSettled}


class JournalOwner(Protocol):
    """What a journal asks of the `Runtime` that it belongs to."""

    async def save_entries(self, state: AgentState, entries: Sequence[r.Entry]) -> None: ...

    def emit(self, event: Event) -> None: ...

    def parse_answer(self, answer: str) -> object: ...

    def follow_handoffs(self) -> None: ...

    def name_of_agent(self) -> str | None: ...

    def report_to_parent(self, row: CallRow) -> None: ...

    def withdraw_from_parent(self, row: CallRow) -> None: ...


class Journal:
    """The journal of one agent, as far as this process has it.

    Attributes:
        state: The fold of every entry so far, whether it is saved or not.
        context: The ids that every event carries.
        save_failed: Whether the last save failed.
        error: What ended the run, until it has been raised to the caller.
    """

    def __init__(self, state: AgentState, context: TraceContext, owner: JournalOwner) -> None:
        self.state = state
        self.context = context
        self.save_failed = False
        self.error: AgentInteractionError | None = None
        self._owner = owner
        self._unsaved: list[r.Entry] = []
        self._outbox: deque[tuple[int, Event]] = deque()  # Each waits for the entry of that number.
        self._saving = asyncio.Lock()

    def restore(self, state: AgentState) -> None:
        """Carry on from `state`, and drop whatever was not saved."""
        self.state = state
        self.error = None
        self.save_failed = False
        self._unsaved.clear()
        self._outbox.clear()
        self._owner.follow_handoffs()

    @property
    def has_unsaved_closing(self) -> bool:
        """Whether a model call has ended whose ledger row is still open on disk."""
        return any(type(entry.record) is r.CallClosed for entry in self._unsaved)

    def outcome(self) -> RunOutcome | None:
        """Return the run's outcome, with the answer parsed into the requested type."""
        outcome, run = self.state.outcome, self.state.run
        if outcome is None:
            return None
        if outcome.pending:
            outcome = detached(outcome)  # Its calls are yet to run, with these very arguments.
        if run.output and outcome.stop in (Stop.END_TURN, Stop.LIMIT) and not run.halt:
            with suppress(ValueError):
                return replace(outcome, parsed=(self._owner.parse_answer(outcome.text),))
        return outcome

    def record(self, *records: r.Record) -> None:
        """Apply records in memory. If one does not fit, raise `StateError` and apply none."""
        state, at = self.state, now_ms()
        entries, events, rows = [], [], []
        for record in records:
            if type(record) not in _CHECKED_WHEN_MADE:
                codec.check_storable(record, r.RECORD, "What was given")
            entry = r.Entry(state.seq + 1, new_id(), at, record)
            before = state
            state = fold((entry,), before)
            entries.append(entry)
            if event := _event_for(record, before, self.context):
                events.append((state.seq, event))
            if len(state.handoffs) > len(before.handoffs):
                source = before.agent or self._owner.name_of_agent()
                events.append((state.seq, HandedOff(self.context, source, state.handoffs[-1][1])))
            if type(record) is r.CallOpened:
                rows.append(record.row)
            elif type(event) is CallRecorded:
                rows.append(event.row)
        is_handed_off = state.handoffs is not self.state.handoffs
        self.state = state
        if is_handed_off:
            self._owner.follow_handoffs()
        self._unsaved += entries
        self._outbox += events
        for row in rows:
            self._owner.report_to_parent(row)

    def apply_limits(self, limits: Limits | None) -> None:
        """Put `limits`, if there are any, in place of those of the run under way."""
        if limits and limits != self.state.run.limits and not self.state.idle:
            self.record(r.RunLimited(limits))

    def emit_once_saved(self, event: Event) -> None:
        """Emit `event` when all that has been recorded so far is saved."""
        self._outbox.append((self.state.seq, event))

    async def save(self, *, even_if_clean: bool = False) -> None:
        """Make everything recorded so far durable, and then emit the events that waited for it.

        Args:
            even_if_clean: Ask the host even if nothing is new, so that it can object.

        Raises:
            CheckpointError: The save failed. The entries are kept for the next one.
        """
        if not (self._unsaved or self._outbox or even_if_clean or self._saving.locked()):
            self.save_failed = False
            return
        async with self._saving:
            state, entries = self.state, tuple(self._unsaved)
            if entries or even_if_clean:
                try:
                    await self._owner.save_entries(state, entries)
                except Exception as error:
                    self.save_failed = True
                    raise saving_failed(error) from error
            self.save_failed = False
            del self._unsaved[: len(entries)]
            while self._outbox and self._outbox[0][0] <= state.seq:
                _, event = self._outbox.popleft()
                self._owner.emit(event)

    async def save_intent(self, intent: Sequence[r.Record], cancel: CancelToken) -> None:
        """Record and save that an effect is about to start. If this raises, it must not start."""
        self.record(*intent)
        try:
            await self.save()
            cancel.raise_if_cancelled()
        except BaseException:
            self.defer()
            raise

    def defer(self) -> None:
        """Record that the effect whose intent was recorded last did not start after all."""
        if self.state.in_flight:
            self.record(r.Deferred(self.state.effect.number))
            if self.state.open_call:
                self._owner.withdraw_from_parent(self.state.open_call)

    def end_or_announce(self, cancel: CancelToken | None = None) -> None:
        """End the run if it has been cancelled, or announce its outcome if it has one."""
        if cancel and cancel.cancelled:
            self.end(Cancelled())
        elif outcome := self.outcome():
            if outcome.pending:
                self.emit_once_saved(Paused(self.context, outcome.pending))
            self.emit_once_saved(TurnFinished(self.context, outcome))

    def halt(self, reason: str, cancel: CancelToken) -> None:
        """Stop the run at one of its limits. It then has an outcome, and can be resumed."""
        self.record(*decide.close_open_call(self.state), r.RunHalted(reason))
        self.end_or_announce(cancel)

    def end(self, error: AgentInteractionError) -> None:
        """End the run without an outcome. The step that is under way then raises `error`."""
        if isinstance(error, Cancelled):
            self.record(*decide.abandonment(self.state, "the run was cancelled"))
        else:
            if isinstance(error, Blocked) and self.state.run.blocked is None:
                self.record(r.RunBlocked(str(error)))
            self.record(*decide.close_open_call(self.state), r.RunFailed(str(error)))
        self.error = error
        self.emit_once_saved(TurnFinished(self.context, error=error))

    async def save_on_the_way_out(self) -> None:
        """Try to save while the task is being cancelled, which a failure here must not hide."""
        self.record(*decide.close_open_call(self.state))
        with suppress(CheckpointError):
            await unless_slow_to_cancel(self.save())


def _event_for(record: r.Record, before: AgentState, context: TraceContext) -> Event | None:
    """Return the event that reports `record`, if it has one."""
    if type(record) is r.CallClosed and before.open_call:
        return CallRecorded(context, before.open_call.closed(record.closing))
    if type(record) is r.ToolSettled:
        call = before.batch[record.result.call_id].call
        return ToolFinished(context, call, record.result)
    if type(record) is r.Cut:
        return ContextShrunk(
            context, record.index, record.tokens_before, record.tokens_after, record.reason
        )
    if type(record) is r.CompactionPoint:
        return Compacted(context, record.tokens_before, record.tokens_after, record.summarised)
    if type(record) is r.Skipped:
        return FallbackSkipped(context, record.model, record.reason, record.tokens, record.window)
    return None
