"""Sizes a request that was never sent, by comparing it with the one that was.

The provider's count of the recorded request is exact, so only the difference is estimated.
"""

from collections.abc import Sequence
from functools import cache

from tallyloop.config.request import RequestCache, build_request
from tallyloop.context.policy import ContextPolicy
from tallyloop.context.tokens import estimate_tokens
from tallyloop.core.estimate import common_messages
from tallyloop.core.messages import Message, PromptPrefix
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.state import AgentState
from tallyloop.reports.whatif.tokenizer import LearnedTokenizer


class TextCounts(ContextPolicy):
    """Counts as the default policy does, but each text only once, however many folds meet it."""

    def __init__(self) -> None:
        super().__init__()
        self._count = cache(estimate_tokens)

    def count_tokens(self, text: str) -> int:
        return self._count(text)


class RequestSeries:
    """The successive requests to one model. Only what has changed in each is weighed again.

    A request's *parts* are its prompt prefix, and then each of its messages. Their *weight* is the
    estimate of the provider's count.

    Attributes:
        messages: The messages of the latest request.
        shared_parts: How many parts at its start are those of the request before.
        weight: The weight of the whole request.
    """

    def __init__(
        self, model: GenerativeModel, counts: RequestCache, tokenizer: LearnedTokenizer
    ) -> None:
        self.messages: Sequence[Message] = ()
        self.shared_parts = 0
        self.weight = 0.0
        self._model = model
        self._counts = counts
        self._tokenizer = tokenizer
        self._prefix: PromptPrefix | None = None
        self._weights = [0.0]  # These are the weights of the first 0, 1, 2 ... messages.

    def advance(self, state: AgentState) -> None:
        """Move on to the request of this state."""
        request = build_request(state, model=self._model, cache=self._counts)
        messages = request.messages[len(state.prefix.examples) :]
        unchanged = common_messages(messages, self.messages)
        self.shared_parts = unchanged + 1 if state.prefix == self._prefix else 0
        self.messages, self._prefix = messages, state.prefix

        measured, weights = self._counts.measure(state, self._model), self._weights
        del weights[unchanged + 1 :]
        for message, size in zip(messages[unchanged:], measured.sizes[unchanged:], strict=True):
            weights.append(weights[-1] + self._tokenizer.tokens_in(message, size))
        prefix = sum(measured.counter.prefix_sizes.values())
        self.weight = prefix * self._tokenizer.scale + weights[-1]

    def tokens_in(self, parts: int, input_tokens: int) -> int:
        """Return the tokens in the first `parts`, if the whole request has `input_tokens`.

        What the provider adds to a request, such as a preamble for tools, counts as its prefix.
        """
        if not parts:
            return 0
        rest = self._weights[-1] - self._weights[parts - 1]
        if rest >= input_tokens:  # The count is too low to be that of the whole request.
            return round(input_tokens * (1 - rest / self.weight))
        return round(input_tokens - rest)


def predicted_input(reported: int, recorded: RequestSeries, changed: RequestSeries) -> int:
    """Return the provider's count of the changed request, given its count of the recorded one."""
    moved = reported + changed.weight - recorded.weight
    in_proportion = reported * changed.weight / recorded.weight
    # A count that is too low to be that of the whole request would be left with next to nothing.
    return max(round(moved if moved > in_proportion / 2 else in_proportion), 1)
