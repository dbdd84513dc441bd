"""When a provider's prompt cache should hit, as data for the reports that explain and predict cost.

The figures are from the providers' documentation. Nothing that is sent depends on them.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any

from tallyloop.core.messages import Value
from tallyloop.models.billing.separate_counts import written_for_12_hours, written_for_an_hour


class CacheRules(Value, frozen=True):
    """How one model's prompt cache behaves. The defaults are OpenAI's, which many hosts follow.

    Attributes:
        min_tokens: The shortest start of a request that is cached.
        lifetime: For how long after its last use an entry can be relied on. Some last longer.
        block_tokens: A read is rounded down to a multiple of this.
        is_explicit: Whether it caches only up to the marks in a request, and reports writes.
            Otherwise any start that two requests share can be read.
    """

    min_tokens: int = 1024
    lifetime: timedelta = timedelta(minutes=5)
    block_tokens: int = 128
    is_explicit: bool = False


def _explicit(min_tokens: int) -> CacheRules:
    return CacheRules(min_tokens, block_tokens=1, is_explicit=True)


# The first pattern that is found in a model's `provider:name` applies.
_RULES = {
    # llama.cpp keeps the last request, however short or old.
    r"^local:": CacheRules(1, timedelta.max, block_tokens=1),
    r"claude-(haiku-4[-.]5|opus-4[-.][56])\b": _explicit(4096),
    r"claude-(3([-.]5)?-haiku|opus-4[-.]7|mythos-preview)\b": _explicit(2048),
    r"claude-((opus|fable|mythos)-5|sonnet-5[-.]5)\b": _explicit(512),
    r"claude-|nova-": _explicit(1024),
    r"gpt-(5\.[6-9]|[6-9])\b": CacheRules(lifetime=timedelta(minutes=30)),
    r"gemini-2\.5": CacheRules(2048),
    r"gemini-": CacheRules(4096),
    r"^deepseek:": CacheRules(64, timedelta(hours=1), block_tokens=64),
}


@lru_cache(maxsize=256)
def cache_rules(spec: str) -> CacheRules:
    """Return the rules for a model's `provider:name`, with its usual lifetime."""
    for pattern, rules in _RULES.items():
        if re.search(pattern, spec.lower()):
            return rules
    return CacheRules()


def stated_lifetime(raw_usage: Mapping[str, Any] | None) -> timedelta | None:
    """Return the longer lifetime that a call's usage object says it was cached for, if any."""
    if raw_usage and written_for_12_hours(raw_usage):
        return timedelta(hours=12)
    if raw_usage and written_for_an_hour(raw_usage):
        return timedelta(hours=1)
    return None
