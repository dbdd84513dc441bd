"""Chooses sessions to stand for a selection that has too many for all their journals to be read.

Every selected call has a weight, which is its share of the input plus its share of the cost. The
calls are laid end to end in order of time, their total weight is cut into equal stretches, and a
point falls at random in each. The session under each point is chosen. So a few small sessions that
cost much are found as surely as many large ones that cost little. This is stratified sampling with
probability proportional to size.

The points must be random, because any regular spacing can keep step with traffic that has a rhythm
and miss half of it. As it is, one draw misses sessions with a share `s` of either the cost or the
input with a chance of at most `(1 - s / 2) ** POINTS`. While there is time, more draws are made.

One pass over the ledger adds the calls up a slice of time at a time. Only the slices that have a
point in them are then read call by call.
"""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from operator import itemgetter
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core.usage import add_known
from tallyloop.reports.periods import to_ms
from tallyloop.reports.selection import Selection
from tallyloop.reports.sql import SUM_NAMES, input_and_cost_columns, sum_columns, tally_of, where
from tallyloop.reports.tally import Tally
from tallyloop.store.schema import NEVER
from tallyloop.store.sql import Transaction

# The points of one draw. Reading a typical session's journal takes as long as adding up 10,000 rows
# of the ledger, so a large selection, whose adding up is slow already, gets only one draw.
POINTS = 60
_MOST_DRAWS = 5
_MOST_CALLS_FOR_MORE_DRAWS = 250_000
# No draw is added once the chosen sessions have this many calls.
_ENOUGH_CALLS = 10_000
_SLICES = 500
_input_and_cost = itemgetter(SUM_NAMES.index("input_tokens"), SUM_NAMES.index("cost"))


class Sample(NamedTuple):
    """The sum of all the selected calls, and how many points fell on each chosen session."""

    total: Tally
    points: Counter[str]


class _Point(NamedTuple):
    """A place along the calls' total weight, and the number of the draw that it belongs to."""

    position: float
    draw: int


def weight_of(input_tokens: int, cost: int | None, total: Tally) -> float:
    """Return the weight of some of the calls that add up to `total`."""
    return input_tokens / (total.usage.input_tokens or 1) + (cost or 0) / (total.cost or 1)


def sample_sessions(db: Transaction, selection: Selection, *, full_total: bool) -> Sample:
    """Add up the selected calls, and choose sessions. The same ledger gives the same choice."""
    condition, parameters = where(db, replace(selection, since=None, until=None))
    in_slice = f"FROM ledger WHERE started_at >= ? AND started_at < ? AND {condition}"
    summing = f"SELECT {sum_columns(db) if full_total else input_and_cost_columns()} {in_slice}"
    sums = [None] * len(SUM_NAMES)
    slices = []
    for bounds in _slices(db, selection):
        row = db.execute(summing, (*bounds, *parameters)).fetchone()
        sums = list(map(add_known, sums, row))
        slices.append((bounds, _input_and_cost(row)))
    total = tally_of(sums)

    draws: list[Counter[str]] = [Counter()]
    if total.calls <= _MOST_CALLS_FOR_MORE_DRAWS:
        draws = [Counter() for _ in range(_MOST_DRAWS)]
    points = _points(weight_of(total.usage.input_tokens, total.cost, total), len(draws))
    listing = f"SELECT session, input_tokens, cost {in_slice} ORDER BY started_at, rowid"
    slice_end = 0.0
    for bounds, (slice_tokens, slice_cost) in slices:
        position = slice_end
        slice_end += weight_of(slice_tokens or 0, slice_cost, total)
        if not points or points[0].position >= slice_end:
            continue
        for session, tokens, cost in db.execute(listing, (*bounds, *parameters)):
            position += weight_of(tokens, cost, total)
            while points and points[0].position < position:
                draws[points.popleft().draw][session] += 1
            if not points or points[0].position >= slice_end:
                break
    return Sample(total, _as_many_as_can_be_read(db, draws))


def _points(all_weight: float, draws: int) -> deque[_Point]:
    """Return the points of all the draws, in order of position."""
    chance = Random(0)  # With a fixed seed, a page's figures stay still while the ledger does.
    stretch = all_weight / POINTS
    points = [
        _Point((number + chance.random()) * stretch, draw)
        for draw in range(draws)
        for number in range(POINTS)
    ]
    return deque(sorted(points))


def _as_many_as_can_be_read(db: Transaction, draws: Sequence[Counter[str]]) -> Counter[str]:
    """Add up the first draw and as many more as there is time for. Long sessions leave little."""
    counting = "SELECT count(*) FROM ledger WHERE session = ?"
    chosen = draws[0]
    calls: dict[str, int] = {}
    for draw in draws[1:]:
        for session in chosen.keys() - calls.keys():
            (calls[session],) = db.execute(counting, (session,)).fetchone()
        if sum(calls.values()) >= _ENOUGH_CALLS:
            break
        chosen = chosen + draw
    return chosen


def _slices(db: Transaction, selection: Selection) -> Iterator[tuple[int, int]]:
    """Split the range into parts with equally many calls, using only the index on time."""
    start = to_ms(selection.since) if selection.since else 0
    end = to_ms(selection.until) if selection.until else NEVER
    counting = "SELECT count(*) FROM ledger WHERE started_at >= ? AND started_at < ?"
    (calls,) = db.execute(counting, (start, end)).fetchone()
    query = "SELECT started_at FROM ledger WHERE started_at > ? ORDER BY 1 LIMIT 1 OFFSET ?"
    while start < end:
        row = db.execute(query, (start, calls // _SLICES)).fetchone()
        next_start = min(row[0], end) if row else end
        yield start, next_start
        start = next_start
