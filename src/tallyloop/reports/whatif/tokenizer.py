"""Learns from a session's recorded counts how its provider would count any one message.

A provider counts only whole requests. But from one call to the next, a few messages come or go,
and the count moves by their size. So a message's tokens are taken to be a sum of a few features,
each with a rate, and the rates are fitted to those steps. They start from our own estimate, which
is what a session with few calls is left with. Whatever a step then leaves unexplained is mostly the
error on its largest results, so each of those gets a correction of its own.
"""

from collections.abc import Iterable, Sequence
from operator import add, mul, sub
from typing import NamedTuple

from tallyloop.core.estimate import common_messages
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import Message, ToolResult
from tallyloop.reports.whatif.least_squares import solve


class _Features(NamedTuple):
    """What the tokens of some messages are a weighted sum of, or one figure for each of those.

    Attributes:
        counted: Our own count.
        counted_in_results: The part of that in tool results, which are another kind of text.
        extra_length: By how much a count of four characters a token exceeds ours, in results.
        results: The number of results, each of which is wrapped and has a call.
        messages: The number of messages.
        requests: The number of requests, to each of which a provider may add a preamble.
    """

    counted: float = 0
    counted_in_results: float = 0
    extra_length: float = 0
    results: float = 0
    messages: float = 0
    requests: float = 0


# These are the rates that are assumed, and how far from them the true ones are likely to be.
_ASSUMED = _Features(counted=1)
_SPREAD = _Features(0.5, 0.25, 0.5, results=40, messages=15, requests=400)
# Even with the right rates, a message is likely to be off by this share and this many tokens.
_NOISE_SHARE = 0.04
_NOISE_TOKENS = 2
# A step that is off by this many times its noise hides some other change, such as reasoning that
# the provider has dropped. It gets half the say in the next pass.
_OUTLIER = 3
_PASSES = 3
_MAX_CORRECTION = 0.5
# Whatever the counts say, a message takes at least this share of our own count.
_SMALLEST_SCALE = 0.1


class _Step(NamedTuple):
    features: Sequence[float]  # This is the later request's less the earlier one's.
    tokens: int  # So is this, by the provider's counts.
    variance: float
    new_results: list[tuple[str, int]]  # These are their calls' ids, and our counts of them.


class _Counted(NamedTuple):
    messages: list[Message]
    sizes: list[int]
    prefix: int
    reported: int


class LearnedTokenizer:
    """Estimates the provider's count of a message. Give it each recorded count, and then `fit`."""

    def __init__(self) -> None:
        self._rates: Sequence[float] = _ASSUMED
        self._corrections: dict[str, float] = {}
        self._steps: list[_Step] = []
        self._latest: dict[str, _Counted] = {}

    @property
    def scale(self) -> float:
        """The provider's tokens for each of ours, in ordinary text."""
        return max(self._rates[0], _SMALLEST_SCALE)

    def tokens_in(self, message: Message, counted: int) -> float:
        """Return the provider's count of a message that we count as `counted` tokens."""
        tokens = _dot(self._rates, _features_of(message, counted))
        if isinstance(message, ToolResult):
            tokens += counted * self._corrections.get(message.call_id, 0)
        return max(tokens, counted * _SMALLEST_SCALE)

    def observe(self, model: str, request: MeasuredRequest, reported: int) -> None:
        """Take in the count that `model` reported for a request."""
        prefix = sum(request.counter.prefix_sizes.values())
        earlier = self._latest.get(model) or _Counted([], [], 0, 0)
        self._latest[model] = _Counted(request.messages, request.sizes, prefix, reported)
        start = common_messages(request.messages, earlier.messages)
        added = list(zip(request.messages[start:], request.sizes[start:], strict=True))
        removed = list(zip(earlier.messages[start:], earlier.sizes[start:], strict=True))
        # A message that is in both requests, after one that has changed, is no part of the step.
        in_both = {id(message) for message, _ in added} & {id(message) for message, _ in removed}
        added = [each for each in added if id(each[0]) not in in_both]
        removed = [each for each in removed if id(each[0]) not in in_both]

        outside = _Features(prefix - earlier.prefix, requests=0 if earlier.reported else 1)
        features = list(map(add, outside, map(sub, _sum(added), _sum(removed))))
        sizes = [outside.counted, *(size for _, size in added + removed)]
        variance = sum((size * _NOISE_SHARE) ** 2 + _NOISE_TOKENS**2 for size in sizes)
        new_results = []
        for message, size in added:
            if isinstance(message, ToolResult) and message.call_id not in self._corrections:
                self._corrections[message.call_id] = 0
                new_results.append((message.call_id, size))
        self._steps.append(_Step(features, reported - earlier.reported, variance, new_results))

    def fit(self) -> None:
        """Find the rates and the corrections that best explain the counts."""
        weights = [1 / step.variance for step in self._steps]
        for _ in range(_PASSES):
            self._rates = self._best_rates(weights)
            errors = [step.tokens - _dot(self._rates, step.features) for step in self._steps]
            weights = [
                1 / (step.variance + (error / _OUTLIER) ** 2)
                for step, error in zip(self._steps, errors, strict=True)
            ]
        for step, error in zip(self._steps, errors, strict=True):
            for call_id, size in step.new_results:
                # Each result takes the share of the error that it has of the step's variance.
                correction = error * size * _NOISE_SHARE**2 / step.variance
                if abs(correction) < _MAX_CORRECTION * self.scale:
                    self._corrections[call_id] = correction

    def _best_rates(self, weights: list[float]) -> Sequence[float]:
        """Fit by weighted least squares, with each rate drawn toward the one that is assumed."""
        columns = list(zip(*((*step.features, step.tokens) for step in self._steps), strict=True))
        equations = []
        for place, column in enumerate(columns[:-1]):
            weighted = list(map(mul, weights, column))
            equation = [_dot(weighted, other) for other in columns]
            equation[place] += 1 / _SPREAD[place] ** 2
            equation[-1] += _ASSUMED[place] / _SPREAD[place] ** 2
            equations.append(equation)
        return solve(equations) or _ASSUMED


def _features_of(message: Message, counted: int) -> _Features:
    if not isinstance(message, ToolResult):
        return _Features(counted, messages=1)
    # An image or a document has tokens, but no length to compare them with.
    extra_length = 0 if message.files else len(message.text) / 4 - counted
    return _Features(counted, counted, extra_length, results=1, messages=1)


def _sum(messages: Iterable[tuple[Message, int]]) -> list[float]:
    rows = [_Features(), *(_features_of(message, size) for message, size in messages)]
    return list(map(sum, zip(*rows, strict=True)))


def _dot(one: Sequence[float], other: Sequence[float]) -> float:
    return float(sum(map(mul, one, other)))
