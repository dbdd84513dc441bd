"""Divides each call's input and cost among the parts of its request, in proportion to their size.

Visiting every part at every call would take time in proportion to calls times parts, which is
quadratic in a long session. But a request is a stack of parts, most of which stay from one call to
the next. So a call only adds to a running total of what one estimated token has been charged. A
part notes that total when it is pushed, and is charged once, when it is popped, for its size times
the total's growth. The work then grows with calls plus parts.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core.usage import CallRow, Usage
from tallyloop.reports.rates import TYPICAL_RATIOS
from tallyloop.reports.shares import Cause, Share

_WEIGHT_SCALE = 2**20


@dataclass(eq=False)
class Part:
    """One thing that requests carry, and what it has been charged so far, before rounding.

    Attributes:
        share: What it is. The figures are filled in at the end.
    """

    share: Share
    calls: int = 0
    priced_calls: int = 0
    tokens: float = 0.0
    cost: float = 0.0


class _PerToken(NamedTuple):
    """What one estimated token would have been charged, had it been in every call so far."""

    calls: int = 0
    priced_calls: int = 0
    tokens: float = 0.0
    cost: float = 0.0


class Allocator:
    """Keeps the stack of the current request's parts, and charges one session's calls to them.

    Attributes:
        size: The estimated tokens of all the parts on the stack.
    """

    def __init__(self, session: str) -> None:
        self.size = 0
        self._session = session
        self._parts: dict[Hashable, Part] = {}
        # Each item is a part, its size, and the running total at the time that it was pushed.
        self._stack: list[tuple[Part, int, _PerToken]] = []
        self._per_token = _PerToken()
        self._input_tokens = 0
        self._cost = 0

    @property
    def length(self) -> int:
        """How many parts are on the stack."""
        return len(self._stack)

    def part(self, key: Hashable, cause: Cause, *, tool: str = "", excerpt: str = "") -> Part:
        """Return the part that has this key, which is created on first use."""
        if key not in self._parts:
            share = Share(cause=cause, session=self._session, tool=tool, excerpt=excerpt)
            self._parts[key] = Part(share)
        return self._parts[key]

    def push(self, part: Part, size: int) -> None:
        """Add a part to the end of the request, with its size in estimated tokens."""
        self._stack.append((part, size, self._per_token))
        self.size += size

    def truncate(self, length: int) -> None:
        """Pop all but the first `length` parts, and charge each for the calls that carried it."""
        now = self._per_token
        while len(self._stack) > length:
            part, size, when_pushed = self._stack.pop()
            self.size -= size
            part.calls += now.calls - when_pushed.calls
            part.priced_calls += now.priced_calls - when_pushed.priced_calls
            part.tokens += size * (now.tokens - when_pushed.tokens)
            part.cost += size * (now.cost - when_pushed.cost)

    def charge(self, row: CallRow, cause: Cause | None = None) -> None:
        """Divide a call's input among the parts on the stack, or give it all to `cause`."""
        tokens = row.usage.input_tokens
        if not (tokens or row.usage.output_tokens or row.cost):
            return  # The provider turned the call away, so it does not count as carrying anything.
        cost = row.cost or 0
        priced_calls = 0 if row.cost is None else 1
        self._input_tokens += tokens
        self._cost += cost
        output_cost = cost * _output_fraction(row)
        input_cost = cost - output_cost
        if row.usage.output_tokens:
            self._charge_directly(Cause.OUTPUT, priced_calls, 0, output_cost)
        if cause:
            self._charge_directly(cause, priced_calls, tokens, input_cost)
            return
        before = self._per_token
        self._per_token = _PerToken(
            calls=before.calls + 1,
            priced_calls=before.priced_calls + priced_calls,
            tokens=before.tokens + tokens / self.size,
            cost=before.cost + input_cost / self.size,
        )

    def _charge_directly(self, cause: Cause, priced_calls: int, tokens: int, cost: float) -> None:
        part = self.part(cause, cause)
        part.calls += 1
        part.priced_calls += priced_calls
        part.tokens += tokens
        part.cost += cost

    def finish(
        self, indexes: Mapping[Hashable, int], anchors: Mapping[Hashable, str]
    ) -> list[Share]:
        """Return the shares, in whole numbers that add up exactly to the calls' input and cost.

        Args:
            indexes: The place in the history of each part that has one, by the part's key.
            anchors: Likewise, the anchor of each part that has an item in the timeline.
        """
        self.truncate(0)
        used = {key: part for key, part in self._parts.items() if part.calls}
        tokens = apportion(self._input_tokens, [part.tokens for part in used.values()])
        costs = apportion(self._cost, [part.cost for part in used.values()])
        return [
            replace(
                part.share,
                index=indexes.get(key),
                anchor=anchors.get(key, ""),
                calls=part.calls,
                input_tokens=input_tokens,
                cost=cost if part.priced_calls else None,
            )
            for (key, part), input_tokens, cost in zip(used.items(), tokens, costs, strict=True)
        ]


def _output_fraction(row: CallRow) -> float:
    """Estimate the fraction of a call's cost that paid for its output. A row has no rates."""
    usage = row.usage
    if not usage.output_tokens:
        return 0.0
    output = TYPICAL_RATIOS.cost(Usage(output_tokens=usage.output_tokens))
    return float(output) / float(TYPICAL_RATIOS.cost(usage))


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Divide `total` into whole numbers, in proportion to `weights`.

    Rounding each part alone would not keep the sum. Rounding each running sum does, and it leaves
    every part within one of its exact value. The arithmetic is done in integers, because a total
    can be larger than a float represents exactly.
    """
    scaled_weights = [round(weight * _WEIGHT_SCALE) for weight in weights]
    all_weight = sum(scaled_weights) or 1
    weight_so_far = 0
    given_so_far = 0
    parts = []
    for weight in scaled_weights:
        weight_so_far += weight
        # This is total * weight_so_far / all_weight, rounded to the nearest whole number.
        due_so_far = (2 * total * weight_so_far + all_weight) // (2 * all_weight)
        parts.append(due_so_far - given_so_far)
        given_so_far = due_so_far
    return parts
