"""Replaces old tool results with one-line stubs, when that is worth breaking the prompt cache.

Clearing a result makes every later request smaller. But it also changes the request in the middle,
so the provider must process the rest again at the uncached price. Whether that pays depends on how
many calls are still to come, which nobody knows. So the rule is the one for renting or buying:
clear once sending the old results has cost as much as clearing them would. A short conversation is
then left alone, and a long one is cleared in steps, with the cache hitting in between.

The decision uses only the request and the model's prices, so it is the same after a restart.
"""

import asyncio
from collections.abc import Sequence
from itertools import compress, count, repeat
from operator import le
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.context import recall
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage, Message, ToolResult
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.records import Cut
from tallyloop.core.usage import Usage

_STUB_TOKENS = 30
# A smaller result is not worth losing.
_SMALLEST_CLEARED = 100
# A cache saves time as well as money, so a read is taken to cost at most this share of a write.
_MAX_READ_SHARE = 0.5


class OldResult(NamedTuple):
    """A result that may be cleared.

    Attributes:
        position: Where it is in the request.
        calls: How many calls have carried it since it became old, counting the next.
    """

    position: int
    calls: int


class CacheRates(NamedTuple):
    """What a token of input costs, where one that is not cached costs 1.

    The defaults are the usual rates, for a model whose price is unknown or zero.
    """

    read: float = 0.1
    write: float = 1.0


def old_results(request: MeasuredRequest, keep: int) -> list[OldResult]:
    """Return the results before the newest `keep` that are large enough to clear, oldest first.

    A result that the model has not yet seen is never among them, and neither is a stub.
    """
    messages, sizes = request.messages, request.sizes
    # This runs over the whole request before every call, so the loop is left to itertools.
    is_large = map(le, repeat(_SMALLEST_CLEARED), sizes)  # _SMALLEST_CLEARED <= size, for each
    large = compress(count(), is_large)  # These are the positions of the large messages.
    first = next((position for position in large if type(messages[position]) is ToolResult), None)
    if first is None:
        return []

    old = []
    replies_after = 0
    replies_after_result: list[int] = []  # This has a count for each result, the newest first.
    for position in reversed(range(first, len(messages))):
        message = messages[position]
        if isinstance(message, AssistantMessage):
            replies_after += 1
        elif isinstance(message, ToolResult):
            replies_after_result.append(replies_after)
            is_old = len(replies_after_result) > keep and replies_after > 0
            if is_old and sizes[position] >= _SMALLEST_CLEARED:
                # It became old when the result that is `keep` places after it arrived.
                calls = min(replies_after_result[-1 - keep] + 1, replies_after)
                old.append(OldResult(position, calls))
    return old[::-1]


async def cache_rates(model: GenerativeModel, tokens: int) -> CacheRates:
    """Return the model's rates for a request of this size, which can affect them."""
    if not model.prices_loaded:
        await asyncio.to_thread(model.cost, Usage(tokens))
    plain = model.cost(Usage(tokens))
    read = model.cost(Usage(tokens, cache_read_tokens=tokens))
    write = model.cost(Usage(tokens, cache_write_tokens=tokens))
    if not plain or read is None or not write:
        return CacheRates()
    return CacheRates(float(read / plain), float(write / plain))


def pays_to_clear(request: MeasuredRequest, old: Sequence[OldResult], rates: CacheRates) -> bool:
    """Say whether sending these results has by now cost as much as clearing them would."""
    sizes = request.sizes
    read = min(rates.read, rates.write * _MAX_READ_SHARE)
    spent = read * sum(sizes[result.position] * result.calls for result in old)

    cached_until = _last_reply(request.messages)
    uncached = sum(sizes[old[0].position : cached_until])
    if rates.write > 1:
        # A cache that charges for writes keeps only whole requests, and looks for those only near
        # the end of a new one. So what comes before the change is lost as well.
        uncached = request.counted - sum(sizes[cached_until:])
    sent_again = uncached - sum(sizes[result.position] - _STUB_TOKENS for result in old)
    return spent >= sent_again * (rates.write - read)


def clear(request: MeasuredRequest, old: Sequence[OldResult]) -> list[Cut]:
    """Return the cuts that put a stub in the place of each of these results."""
    can_recall = recall.is_offered(request.state)
    cuts = []
    for position, _ in old:
        index = request.indexes[position]
        assert index is not None  # Only a compaction's note is not in the history.
        original = request.state.history[index]
        assert isinstance(original, ToolResult)
        text = recall.stub(index) if can_recall else recall.PLAIN_STUB
        stub = replace(original, content=text, imported=None)
        before, after = request.sizes[position], request.counter.size_of(stub)
        if after < before:
            cuts.append(Cut(index, stub, before, after, "cleared"))
    return cuts


def _last_reply(messages: Sequence[Message]) -> int:
    """Return the position of the last reply. The previous request ended just before it."""
    positions = reversed(range(len(messages)))
    return next(each for each in positions if isinstance(messages[each], AssistantMessage))
