"""Goes through one session's journal as a run with other settings would have. It does no I/O."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.context.tokens import estimate_tokens
from tallyloop.core import records as r
from tallyloop.core.errors import ContextOverflow
from tallyloop.core.fold import apply
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.usage import SUMMARY, CallRow, UsageSource
from tallyloop.core.window import Window
from tallyloop.reports.whatif import recorded_policy
from tallyloop.reports.whatif.changes import Changes
from tallyloop.reports.whatif.gate import OfflineGate
from tallyloop.reports.whatif.predictor import Predictor
from tallyloop.reports.whatif.stand_ins import StandIns

# If a session has no summary to go by, a new one is taken to have about this many tokens, and no
# more than this share of what it summarises.
_SUMMARY_TOKENS = 500
_SUMMARY_SHARE = 0.1
_SUMMARY_SENTENCE = "The agent looked up the records that were asked for, and noted what it found. "


class Prediction(NamedTuple):
    """One call of the changed run.

    Attributes:
        basis: The recorded row that it stands for, or for a new summary the row that it precedes.
        row: The row that it would have had.
        overflow: Why its request would not have been sent, if that cannot fit the window.
        is_new: Whether the recorded run made no such call.
        is_erased: Whether its content has been erased from the journal.
    """

    basis: CallRow
    row: CallRow
    overflow: ContextOverflow | None = None
    is_new: bool = False
    is_erased: bool = False


class Rerun:
    """Folds a journal as it was recorded and, beside that, with the changes.

    Args:
        entries: The session's whole journal.
        rows: All its own rows in the ledger.
        changes: What the user has changed.
        stand_ins: The models.
    """

    def __init__(
        self,
        entries: Sequence[r.Entry],
        rows: Sequence[CallRow],
        changes: Changes,
        stand_ins: StandIns,
    ) -> None:
        self._records = [entry.record for entry in entries]
        self._rows = {row.id: row for row in rows}
        self._changes = changes
        self._stand_ins = stand_ins
        self._predictor = Predictor(rows, changes, stand_ins)
        self._policy = recorded_policy.policy_for(changes, self._records)
        self._recorded = self._changed = AgentState()
        self._latest: CallRow | None = None  # This is the prediction for the latest reply's call.

        # A deferred call opens again under the same id, and it is the last opening that was sent.
        self._opened_at: dict[str, int] = {}
        self._rooms: dict[str, int | None] = {}  # These are the input's share of each window.
        self._typical_summary = ""
        for place, record in enumerate(self._records):
            if type(record) is r.CallOpened:
                self._opened_at[record.row.id] = place
                self._rooms[record.row.id] = record.room
            elif type(record) is r.CompactionPoint and record.summarised:
                self._typical_summary = record.compaction.summary
        self._summary_rows = [row for row in rows if row.purpose == SUMMARY]

        # These are the recorded calls for a summary since the last call for a reply, each with our
        # count of the conversation before it, and the summary that came of them.
        self._summaries_due: list[tuple[CallRow, int]] = []
        self._summary_due: str | None = None
        self._to_yield: deque[Prediction] = deque()

    async def predictions(self) -> AsyncIterator[Prediction]:
        """Yield each call of the changed run."""
        await self._learn_counts()
        for row in self._rows.values():
            if row.id not in self._opened_at:
                yield Prediction(row, self._predictor.erased(row), is_erased=True)
        for place, record in enumerate(self._records):
            if type(record) is r.CallOpened and self._opened_at[record.row.id] == place:
                if record.row.id not in self._rows:
                    break  # The session is running, and made this call after its rows were read.
                await self._call(self._rows[record.row.id])
                await asyncio.sleep(0)  # A long session must not keep other tasks waiting.
            elif type(record) is r.CompactionPoint:
                await self._compaction(record)
            elif type(record) is r.InputAppended and self._summary_due is None:
                self._make_summaries_due()  # Nothing came of them, but they were paid for.
            self._apply_to_both(record)
            while self._to_yield:
                yield self._to_yield.popleft()
        self._make_summaries_due()
        while self._to_yield:
            yield self._to_yield.popleft()

    async def _learn_counts(self) -> None:
        """Fold the journal beforehand, so that every prediction has all the counts to go by."""
        state = AgentState()
        for record in self._records:
            # What hosted tools find is counted as input, but is no part of the request.
            if type(record) is r.CallClosed and not record.used_hosted_tools:
                row = self._rows.get(record.call)
                if row is not None and row.purpose != SUMMARY and row.usage.input_tokens:
                    self._predictor.observe(row, state)
                    await asyncio.sleep(0)
            state = apply(state, record)
        self._predictor.tokenizer.fit()

    async def _call(self, row: CallRow) -> None:
        """Make the calls that the changed run has at the point where this one was made."""
        if row.purpose == SUMMARY:
            self._summaries_due.append((row, self._size_now(row, changed=False)))
            return
        gate, overflow = self._gate_before(row), None
        try:
            await self._policy.admit(gate)
        except ContextOverflow as error:
            overflow = error
        self._take_state_from(gate)
        self._latest = self._predictor.generation(row, self._recorded, self._changed)
        self._to_yield.append(Prediction(row, self._latest, overflow))

    async def _compaction(self, point: r.CompactionPoint) -> None:
        """Note a recorded compaction. Repeat one between runs, since the user asked for that."""
        if point.summarised:
            self._summary_due = point.compaction.summary
        if self._recorded.idle:
            row = self._rows[self._latest.id] if self._latest else next(iter(self._rows.values()))
            gate = self._gate_before(replace(row, fallback=0))
            await self._policy.compact(gate)
            self._take_state_from(gate)

    def _gate_before(self, row: CallRow) -> OfflineGate:
        is_replaced = self._stand_ins.replaces(row)
        return OfflineGate(
            self._changed,
            self._predictor.model_for(row),
            self._stand_ins.other_window if is_replaced else self._own_window(row),
            self._predictor.changed.counts,
            is_fallback=row.fallback > 0 and not is_replaced,
            summarise=partial(self._summarise, row),
        )

    def _take_state_from(self, gate: OfflineGate) -> None:
        """Go on from what the policy has done. A recorded summary that it did without is saved."""
        self._changed = gate.state
        self._summaries_due, self._summary_due = [], None

    def _own_window(self, row: CallRow) -> Window | None:
        """Return the window that the recorded model would have for this call, if it is known."""
        model, recorded = self._predictor.recorded_model(row), row.context_window
        tokens = recorded
        if self._changes.context_window and self._stand_ins.is_chosen(row) and not row.fallback:
            tokens = self._changes.context_window
        if not tokens:
            return None
        room = self._rooms.get(row.id)
        if recorded and room is not None and room != model.window_of(recorded).room:
            # The model had an output cap of its own, which its stand-in knows nothing of.
            kept_for_output = recorded - room
            return Window(tokens, max(tokens - kept_for_output, 0))
        return model.window_of(tokens)

    def _summarise(self, row: CallRow, request: Request) -> str | None:
        """Return the summary that the policy asks for before the call of `row`."""
        if self._summaries_due:  # The recorded run asked for one at this point too.
            self._make_summaries_due()
            return self._summary_due
        counted = request.estimated_input_tokens
        text = self._typical_summary
        if not text or estimate_tokens(text) > counted / 2:
            tokens = min(_SUMMARY_TOKENS, counted * _SUMMARY_SHARE)
            text = _SUMMARY_SENTENCE * max(round(tokens / estimate_tokens(_SUMMARY_SENTENCE)), 1)
        like = self._summary_rows[-1] if self._summary_rows else row
        made = self._predictor.new_summary(like, counted, estimate_tokens(text))
        basis = replace(row, provider=like.provider, model=like.model, purpose=SUMMARY)
        self._to_yield.append(Prediction(basis, made, is_new=True))
        return text

    def _make_summaries_due(self) -> None:
        """Make the recorded calls for a summary, each in proportion to what it summarises."""
        for row, recorded_size in self._summaries_due:
            factor = self._size_now(row, changed=True) / recorded_size
            self._to_yield.append(Prediction(row, self._predictor.resized(row, factor)))
        self._summaries_due = []

    def _size_now(self, row: CallRow, *, changed: bool) -> int:
        predictor = self._predictor
        if changed:
            measured = predictor.changed.counts.measure(self._changed, predictor.model_for(row))
        else:
            model = predictor.recorded_model(row)
            measured = predictor.recorded.counts.measure(self._recorded, model)
        return max(sum(measured.sizes), 1)

    def _apply_to_both(self, record: r.Record) -> None:
        """Apply a record to the recorded state, and what becomes of it to the changed one."""
        as_changed = self._as_changed(record)
        self._recorded = apply(self._recorded, record)
        if as_changed is not None:
            self._changed = apply(self._changed, as_changed)

    def _as_changed(self, record: r.Record) -> r.Record | None:
        """Return a record as the changed run has it, or `None` if that run does without it."""
        latest = self._latest
        match record:
            # The policy calibrates its estimates by the counts of the call before.
            case r.CallOpened(row=row) if latest and latest.id == row.id:
                model = self._predictor.model_for(self._rows[row.id])
                counted = self._predictor.changed.counts.measure(self._changed, model).counted
                opened = replace(row, provider=model.provider, model=model.name)
                return replace(record, row=opened, counted=counted)
            case r.CallClosed(call=call, closing=closing) if latest and latest.id == call:
                if closing.source is UsageSource.PROVIDER:
                    return replace(record, closing=replace(closing, usage=latest.usage))
            case r.Replied(message=message) if latest:
                # Reasoning is sent back only to the model that wrote it, which is now this one.
                if message.origin == self._rows[latest.id].spec != latest.spec:
                    return replace(record, message=replace(message, origin=latest.spec))
            case r.Cut():
                return record if self._keeps(record) else None
            case r.CompactionPoint():
                return None
            case r.Forked():
                return recorded_policy.without_changed_cuts(record, self._changes)
        return record

    def _keeps(self, cut: r.Cut) -> bool:
        if recorded_policy.is_decided_again(cut, self._changes):
            return False
        # A recorded cut must not bring back what the changed run has already cut.
        own = self._changed.view.cuts.get(cut.index)
        return bool(cut.model) or own is None or len(cut.message.text) < len(own.text)
