"""Reads the usage object of a reply in Anthropic's Messages protocol."""

from collections.abc import Mapping
from typing import Any

from tallyloop.core.draft import Draft
from tallyloop.core.usage import Usage
from tallyloop.models.billing.stated_cost import report_stated_cost
from tallyloop.models.billing.stated_searches import report_stated_searches
from tallyloop.models.json_fields import Json, count_at


def report_usage(draft: Draft, usage: Json | None) -> None:
    """Write all that `usage` says to the draft: its token counts, tier, speed and cost."""
    if not usage:
        return
    so_far = draft.merge_raw_usage(usage)
    counts = usage_of(so_far)
    for iteration in iterations_billed_apart(so_far):
        counts += usage_of(iteration)
    has_input = count_at(so_far, "input_tokens") is not None
    has_output = count_at(usage, "output_tokens") is not None  # An earlier count is out of date.
    draft.report_usage(
        input_tokens=counts.input_tokens if has_input else None,
        output_tokens=counts.output_tokens if has_output else None,
        cache_read_tokens=counts.cache_read_tokens,
        cache_write_tokens=counts.cache_write_tokens,
        reasoning_tokens=counts.reasoning_tokens,
    )
    draft.report_served(_fallback_model(so_far), usage.get("service_tier"), usage.get("speed"))
    report_stated_cost(draft, so_far)
    report_stated_searches(draft, usage)


def usage_of(counts: Mapping[str, Any]) -> Usage:
    """Return the top-level counts of a usage object, or those of one of its iterations."""
    read = count_at(counts, "cache_read_input_tokens") or 0
    written = count_at(counts, "cache_creation_input_tokens") or 0
    return Usage(
        input_tokens=(count_at(counts, "input_tokens") or 0) + read + written,
        output_tokens=count_at(counts, "output_tokens") or 0,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count_at(counts, "output_tokens_details.thinking_tokens") or 0,
    )


def iterations_billed_apart(usage: Mapping[str, Any]) -> list[Json]:
    """Return the iterations that are billed, but are left out of the top-level counts.

    These are the server's compactions, its calls to an advisor, and the work of a model that
    declined part of the way through, after which the server turned to a fallback model.
    """
    if not usage.get("iterations"):
        return []
    fallback_model = _fallback_model(usage)
    apart = []
    for iteration in _iterations(usage):
        kind = iteration.get("type")
        was_declined = (
            kind == "message"
            and fallback_model is not None
            and iteration.get("model") not in (None, fallback_model)
        )
        was_declined_late = was_declined and count_at(iteration, "output_tokens")
        if kind in ("compaction", "advisor_message") or was_declined_late:
            apart.append(iteration)
    return apart


def _fallback_model(usage: Mapping[str, Any]) -> object:
    """Return the model that the server fell back to, which a stream's first event cannot name."""
    for iteration in _iterations(usage):
        if iteration.get("type") == "fallback_message":
            return iteration.get("model")
    return None


def _iterations(usage: Mapping[str, Any]) -> list[Json]:
    iterations = usage.get("iterations")
    if not isinstance(iterations, list):
        return []
    return [iteration for iteration in iterations if isinstance(iteration, dict)]
