"""Reads the usage object of a reply in the Converse protocol."""

from tallyloop.core.draft import Draft
from tallyloop.models.billing.stated_cost import report_stated_cost
from tallyloop.models.json_fields import Json, count_at


def report_usage(draft: Draft, usage: Json | None) -> None:
    """Write the counts in `usage` to the draft. The protocol does not count reasoning apart."""
    if not usage:
        return
    so_far = draft.merge_raw_usage(usage)
    uncached = count_at(so_far, "inputTokens")
    read = count_at(so_far, "cacheReadInputTokens", "cacheReadInputTokenCount") or 0
    written = count_at(so_far, "cacheWriteInputTokens", "cacheWriteInputTokenCount") or 0
    draft.report_usage(
        input_tokens=None if uncached is None else uncached + read + written,
        output_tokens=count_at(usage, "outputTokens"),
        cache_read_tokens=read,
        cache_write_tokens=written,
    )
    report_stated_cost(draft, so_far)
