"""The values that describe one model call in an explanation."""

from enum import StrEnum

from tallyloop.core.messages import Value
from tallyloop.core.usage import CallRow
from tallyloop.reports.cache_misses import CacheMiss


class Mark(StrEnum):
    """Something that happened just before a call, and that helps to explain its size.

    Attributes:
        CUT: A message was shortened.
        COMPACTION: Earlier messages were replaced by a note.
        RETRY: The same model was called again after a failure.
        FALLBACK: The call went to a fallback model.
    """

    CUT = "cut"
    COMPACTION = "compaction"
    RETRY = "retry"
    FALLBACK = "fallback"


class Step(Value, frozen=True):
    """One call, with its input tokens divided into three parts that add up to the row's input.

    Attributes:
        row: The call's row in the ledger.
        new: The input that no earlier call of the session had carried.
        resent: The input that had been sent before, and that was not read from a cache.
        cached: The input that the provider read from its cache.
        marks: What happened just before the call.
        cache_miss: Why the call missed the prompt cache and what that cost, if it should have hit.
    """

    row: CallRow
    new: int
    resent: int
    cached: int
    marks: tuple[Mark, ...] = ()
    cache_miss: CacheMiss | None = None
