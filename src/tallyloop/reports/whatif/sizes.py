"""Sizes a request that was never sent, by comparing it with the one that was.

Our own counts are rough, so they are used only for the difference between the two requests. Even
there they are corrected. When a recorded request grew by one round, the provider's count grew by
the true size of that round, and that says how many of its tokens each of ours was worth there.
"""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne

from tallyloop.config.request import RequestCache, build_request
from tallyloop.core.estimate import TokenCalibration
from tallyloop.core.messages import Message, PromptPrefix
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.state import AgentState

# A small round says little, so its scale is drawn toward the whole request's with this weight.
_PRIOR_TOKENS = 50
# A round that differs from the whole request by more than this factor hides some other change.
_MAX_DEVIATION = 2.5
# This stands for the prompt prefix where an index in the history is expected.
_PREFIX = -1


class Scales:
    """The provider's tokens for each of ours, for each message of a session.

    Attributes:
        usual: The scale of the latest request as a whole.
    """

    def __init__(self) -> None:
        self.usual = 1.0
        self._of_new = 1.0
        self._by_index: dict[int | None, float] = {}

    def learn(self, latest: TokenCalibration, previous: TokenCalibration | None) -> None:
        """Take in a recorded count, and the one before it if the request has only grown since."""
        self.usual = latest.slope
        if latest.reported < latest.counted:
            self.usual = latest.reported / latest.counted
        self._of_new = self.usual
        if previous is not None and latest.counted > previous.counted:
            reported = latest.reported - previous.reported + _PRIOR_TOKENS * self.usual
            scale = reported / (latest.counted - previous.counted + _PRIOR_TOKENS)
            if self.usual / _MAX_DEVIATION <= scale <= self.usual * _MAX_DEVIATION:
                self._of_new = scale

    def of(self, index: int | None) -> float:
        """Return a message's scale, which is fixed when it is first asked for."""
        return self._by_index.setdefault(index, self._of_new)

    def forget_from(self, length: int) -> None:
        """Forget the messages that are gone, once the history has been shortened to `length`."""
        kept = self._by_index.items()
        self._by_index = {index: scale for index, scale in kept if (index or 0) < length}


class RequestSeries:
    """The successive requests to one model. Each costs only as much work as has changed in it.

    A request's *parts* are its prompt prefix, and then each of its messages.

    Attributes:
        messages: The messages of the latest request.
        shared_parts: How many parts at its start are those of the request before.
        only_grew: Whether that is all of the request before.
        counted: Our own count of it.
    """

    def __init__(self, model: GenerativeModel, cache: RequestCache, scales: Scales) -> None:
        self.messages: Sequence[Message] = ()
        self.shared_parts = 0
        self.only_grew = False
        self.counted = 0
        self._model = model
        self._cache = cache
        self._scales = scales
        self._prefix: PromptPrefix | None = None
        self._prefix_weight = 0.0
        # The weight of the first 0, 1, 2 ... messages. A weight is our count times its scale.
        self._weights = [0.0]

    @property
    def weight(self) -> float:
        """The weight of the whole request."""
        return self._prefix_weight + self._weights[-1]

    def advance(self, state: AgentState) -> None:
        """Move on to the request of this state. `weigh` must follow, once the scales are known."""
        request = build_request(state, model=self._model, cache=self._cache)
        messages = request.messages[len(state.prefix.examples) :]
        unchanged = common_length(messages, self.messages)
        del self._weights[unchanged + 1 :]
        self.shared_parts = unchanged + 1 if state.prefix == self._prefix else 0
        self.only_grew = self.shared_parts > len(self.messages)
        self.messages, self._prefix = messages, state.prefix
        self.counted = self._cache.measure(state, self._model).counted

    def weigh(self, state: AgentState) -> None:
        """Weigh the messages that are new or have changed."""
        measured = self._cache.measure(state, self._model)
        self._prefix_weight = sum(measured.counter.prefix_sizes.values()) * self._scales.of(_PREFIX)
        for position in range(len(self._weights) - 1, len(self.messages)):
            scale = self._scales.of(measured.indexes[position])
            self._weights.append(self._weights[-1] + measured.sizes[position] * scale)

    def tokens_in(self, parts: int, input_tokens: int) -> int:
        """Return the tokens in the first `parts`, if the whole request has `input_tokens`.

        What the provider adds to a request, such as a preamble for tools, counts as its prefix.
        """
        if not parts:
            return 0
        rest = self._weights[-1] - self._weights[parts - 1]
        return round(input_tokens - rest * min(input_tokens / self.weight, 1))


def predicted_input(reported: int, recorded: RequestSeries, changed: RequestSeries) -> int:
    """Return the provider's count of the changed request, given its count of the recorded one."""
    if recorded.weight > reported:  # To subtract the difference could leave less than nothing.
        return max(round(reported * changed.weight / recorded.weight), 1)
    return round(reported + changed.weight - recorded.weight)


def common_length(one: Sequence[Message], other: Sequence[Message]) -> int:
    """Return how many messages at the start of both sequences are equal."""
    if one[: len(other)] == other:  # The usual case, in which only pointers are compared.
        return len(other)
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))
