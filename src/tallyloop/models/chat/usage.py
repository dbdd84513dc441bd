"""Reads the usage object of a Chat Completions reply."""

from tallyloop.core.draft import Draft
from tallyloop.models.billing.reported_counts import ReportedCounts
from tallyloop.models.billing.stated_cost import report_stated_cost
from tallyloop.models.billing.stated_searches import report_stated_searches
from tallyloop.models.json_fields import Json, count_at

_ANTHROPIC_CACHE_KEYS = frozenset({"cache_read_input_tokens", "cache_creation_input_tokens"})


def report_usage(draft: Draft, usage: Json) -> None:
    """Write the token counts of `usage` to the draft, and its cost if it states one."""
    draft.report_usage(usage, final=False, **_counts(usage)._asdict())
    report_stated_cost(draft, usage)
    report_stated_searches(draft, usage)


def _counts(usage: Json) -> ReportedCounts:
    counts = ReportedCounts(
        input_tokens=count_at(usage, "prompt_tokens", "input_tokens"),
        output_tokens=count_at(usage, "completion_tokens", "output_tokens"),
        cache_read_tokens=count_at(
            usage,
            "prompt_tokens_details.cached_tokens",
            "prompt_cache_hit_tokens",
            "cache_read_input_tokens",
            "cached_tokens",
            "num_cached_tokens",
        ),
        cache_write_tokens=count_at(
            usage,
            "prompt_tokens_details.cache_write_tokens",
            "cache_creation_input_tokens",
            "prompt_tokens_details.cache_creation_input_tokens",
        ),
        reasoning_tokens=count_at(
            usage, "completion_tokens_details.reasoning_tokens", "reasoning_tokens"
        ),
    )
    if usage.get("prompt_audio_seconds") is not None:
        return counts  # Mistral's total includes audio, which it bills by the second instead.
    if "citation_tokens" in usage and counts.output_tokens is not None:
        # Perplexity bills citations and reasoning as output, and has neither in any other count.
        apart = (count_at(usage, "citation_tokens") or 0) + (counts.reasoning_tokens or 0)
        return counts._replace(output_tokens=counts.output_tokens + apart)
    completed = counts.completed(count_at(usage, "total_tokens"))
    has_anthropic_names = not _ANTHROPIC_CACHE_KEYS.isdisjoint(usage)
    if has_anthropic_names and completed.input_tokens == counts.input_tokens:
        return _with_anthropic_cache(completed, usage)
    return completed


def _with_anthropic_cache(counts: ReportedCounts, usage: Json) -> ReportedCounts:
    """Add Anthropic's cache counts to the input, if they were left out of it.

    A gateway may pass on Anthropic's cache counts, and leave them out of its total as well. Those
    two counts never overlap, so they were left out if they do not both fit in the input.
    """
    read = count_at(usage, "cache_read_input_tokens") or 0
    written = count_at(usage, "cache_creation_input_tokens") or 0
    if counts.input_tokens is None or read + written <= counts.input_tokens:
        return counts
    # A gateway that also gives the reads under OpenAI's name has counted them in OpenAI's way.
    if read <= counts.input_tokens and count_at(usage, "prompt_tokens_details.cached_tokens"):
        return counts._replace(input_tokens=counts.input_tokens + written)
    return counts._replace(input_tokens=counts.input_tokens + read + written)
