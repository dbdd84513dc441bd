"""Finds the number of web searches that a usage object states, in any host's form."""

from collections.abc import Mapping
from typing import Any

from tallyloop.core.draft import Draft
from tallyloop.models.json_fields import Json, count_at

# These are Anthropic's, OpenRouter's and Perplexity's.
_PATHS = (
    "server_tool_use.web_search_requests",
    "server_tool_use_details.web_search_requests",
    "num_search_queries",
)
_KEYS = frozenset(path.partition(".")[0] for path in _PATHS)
# A count this large is garbage, and its fee would use up every budget.
_MAX_SEARCHES = 100_000


def stated_searches(usage: Mapping[str, Any] | None) -> int | None:
    """Return the count that `usage` states, or `None` if it states none that can be believed."""
    if not usage or _KEYS.isdisjoint(usage):
        return None
    searches = count_at(usage, *_PATHS)
    return searches if searches is not None and searches < _MAX_SEARCHES else None


def report_stated_searches(draft: Draft, usage: Json) -> None:
    """Give the draft the count that `usage` states, if any, in place of the decoder's own."""
    searches = stated_searches(usage)
    if searches is not None:
        draft.searches = searches
    draft.searches_in_raw_usage = stated_searches(draft.raw_usage) or 0
