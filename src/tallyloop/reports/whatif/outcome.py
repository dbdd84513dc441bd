"""`WhatIf`, the result of a prediction, and the sums and notes that go into it."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from msgspec.structs import asdict, replace

from tallyloop.core.messages import Value
from tallyloop.core.protocols import spec_of
from tallyloop.core.usage import CallRow, Totals, to_cost, to_usd, usd_text
from tallyloop.reports.whatif.changes import Changes
from tallyloop.reports.whatif.rerun import Prediction
from tallyloop.reports.whatif.stand_ins import StandIns

_OVERFLOWS_LISTED = 20
_HELD_FIXED = (
    "The conversation is held fixed: every reply, tool result and wait is as recorded. A model "
    "that is sent something else may reply differently, or read back what was cut."
)
_NO_CALLS = (
    "No call matches the selection. `tallyloop usage` lists what there is. To choose by model, "
    "give its name without its provider."
)


class Overflow(Value, frozen=True):
    """A call whose request could not be made to fit the window, so a real run would stop there.

    Attributes:
        session: The id of the session that made the call.
        call: The id of the call's ledger row.
        tokens: The estimated size of the request, after all the cuts that could be made.
        window: The size of the window in tokens.
    """

    session: str
    call: str
    tokens: int
    window: int


class WhatIf(Value, frozen=True):
    """The selected calls as they were, beside what they would have been with other settings.

    Attributes:
        actual: The sum of the recorded calls, as `total` gives it.
        predicted: The sum of the predicted calls. A call whose counts the changes affect is among
            its `estimated_calls`. Its cost is None if any call that had a price would have none.
        saved_usd: The actual cost less the predicted one, in US dollars. It is None unless the two
            cover the same calls.
        sessions: How many sessions made the calls, sub-agents included.
        new_summaries: How many of the predicted calls are for summaries that were never written.
        erased_calls: How many calls' content has been forgotten, so that their size is as recorded.
        overflowing_calls: How many calls would not fit the window. They are still in `predicted`.
        overflows: The first 20 of those.
        notes: What the prediction assumes and estimates, in sentences.
    """

    actual: Totals
    predicted: Totals
    saved_usd: Decimal | None
    sessions: int
    new_summaries: int
    erased_calls: int
    overflowing_calls: int
    overflows: tuple[Overflow, ...]
    notes: tuple[str, ...]

    def as_dict(self) -> dict[str, Any]:
        """Return the report as `tallyloop whatif --json` prints it, with costs as decimal text."""
        return asdict(self) | {
            "actual": self.actual.as_dict(),
            "predicted": self.predicted.as_dict(),
            "saved_usd": None if self.saved_usd is None else usd_text(to_cost(self.saved_usd)),
            "overflows": [asdict(overflow) for overflow in self.overflows],
            "notes": list(self.notes),
        }


class Comparison:
    """Adds up recorded and predicted calls, in memory that does not grow with their number."""

    def __init__(self, changes: Changes, stand_ins: StandIns) -> None:
        self._changes = changes
        self._stand_ins = stand_ins
        self._actual = self._predicted = Totals()
        self._sessions = 0
        self._new_summaries = 0
        self._erased_calls = 0
        self._overflowing_calls = 0
        self._overflows: list[Overflow] = []
        self._unpriced_models: set[str] = set()
        self._has_other_model = False
        self._has_lost_price = self._has_gained_price = False

    def add_session(self, rows: Sequence[CallRow]) -> None:
        """Add the selected rows of one session."""
        self._actual += Totals.of(rows)
        if rows:
            self._sessions += 1

    def add(self, prediction: Prediction) -> None:
        """Add one predicted call."""
        basis, row = prediction.basis, prediction.row
        self._predicted = self._predicted.plus(row)
        self._has_other_model |= self._stand_ins.replaces(basis)
        self._new_summaries += prediction.is_new
        self._erased_calls += prediction.is_erased
        if row.cost is None:
            self._unpriced_models.add(row.spec)
            self._has_lost_price |= basis.cost is not None
        elif basis.cost is None:
            self._has_gained_price = True
        if error := prediction.overflow:
            self._overflowing_calls += 1
            if len(self._overflows) < _OVERFLOWS_LISTED:
                self._overflows.append(Overflow(row.session, row.id, error.estimate, error.window))

    def finish(self) -> WhatIf:
        """Return the report."""
        actual, predicted, saved = self._actual, self._predicted, None
        if self._has_lost_price:  # The cost of the rest would pass for a saving.
            predicted = replace(predicted, cost=None)
        if actual.cost is not None and predicted.cost is not None and not self._has_gained_price:
            saved = to_usd(actual.cost - predicted.cost)
        notes = [_HELD_FIXED, *self._notes_on_tokens(), *self._notes_on_prices()]
        if not actual.calls and not predicted.calls:
            notes = [_NO_CALLS]
        return WhatIf(
            actual=actual,
            predicted=predicted,
            saved_usd=saved,
            sessions=self._sessions,
            new_summaries=self._new_summaries,
            erased_calls=self._erased_calls,
            overflowing_calls=self._overflowing_calls,
            overflows=tuple(self._overflows),
            notes=tuple(notes),
        )

    def _notes_on_tokens(self) -> Iterator[str]:
        other, predicted = self._stand_ins.other, self._predicted
        if predicted.estimated_calls:
            yield (
                f"The counts of {predicted.estimated_calls:,} of the {predicted.calls:,} predicted "
                "calls are estimated, with their cache reads and writes."
            )
        if other is not None and self._has_other_model:
            yield (
                f"The tokenizer of {spec_of(other)} is estimated to count "
                f"{self._changes.token_ratio or 1:g} for each recorded token. If it counts more or "
                "fewer, give the token ratio."
            )
            if self._stand_ins.other_window is None:
                yield (
                    f"The window of {spec_of(other)} is unknown, so nothing is compacted. "
                    "Give its context window."
                )
        if self._new_summaries:
            yield (
                f"Summaries that were never written: {self._new_summaries:,}. Their calls and "
                "their length are estimated."
            )
        if self._erased_calls:
            yield (
                f"Calls whose content has been forgotten: {self._erased_calls:,}. No cap, clearing "
                "or window is applied to them."
            )
        if self._overflows:
            first = self._overflows[0]
            yield (
                f"Calls that cannot fit the window: {self._overflowing_calls:,}. The first is in "
                f"session {first.session}, with about {first.tokens:,} tokens for a window of "
                f"{first.window:,}. A real run would stop there, but they are counted as if sent."
            )

    def _notes_on_prices(self) -> Iterator[str]:
        if self._stand_ins.inferred and self._predicted.estimated_calls:
            names = ", ".join(sorted(self._stand_ins.inferred))
            yield f"The rates of {names} are worked out from the recorded costs."
        price = self._changes.price
        if price and 0 < price.input <= price.cache_read and self._actual.usage.cache_read_tokens:
            yield (
                "The given price has no lower rate for cache reads, so all input is charged in "
                "full. If there is one, give it as cache_read."
            )
        if self._unpriced_models:
            yield (
                f"No price is known for {self._predicted.unpriced_calls:,} of the predicted calls, "
                f"to {', '.join(sorted(self._unpriced_models))}. Give a price."
            )
