"""Reads the usage object of a reply in the Responses protocol."""

from tallyloop.core.draft import Draft
from tallyloop.models.billing.reported_counts import ReportedCounts
from tallyloop.models.billing.stated_cost import report_stated_cost
from tallyloop.models.billing.stated_searches import report_stated_searches
from tallyloop.models.json_fields import Json, count_at


def report_usage(draft: Draft, usage: Json) -> None:
    """Write the final token counts of `usage` to the draft, and its cost if it states one."""
    reported = ReportedCounts(
        input_tokens=count_at(usage, "input_tokens"),
        output_tokens=count_at(usage, "output_tokens"),
        cache_read_tokens=count_at(
            usage,
            "input_tokens_details.cached_tokens",
            "input_tokens_details.cache_read_input_tokens",
        ),
        cache_write_tokens=count_at(
            usage,
            "input_tokens_details.cache_write_tokens",
            "input_tokens_details.cache_creation_input_tokens",
        ),
        reasoning_tokens=count_at(usage, "output_tokens_details.reasoning_tokens"),
    )
    counts = reported.completed(count_at(usage, "total_tokens"))
    draft.report_usage(usage, final=True, **counts._asdict())
    report_stated_cost(draft, usage)
    report_stated_searches(draft, usage)
