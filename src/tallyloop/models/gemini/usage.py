"""Reads the usage object of a reply in Gemini's protocol."""

from collections.abc import Mapping, Set
from typing import Any

from tallyloop.core.draft import Draft
from tallyloop.models.billing.stated_cost import report_stated_cost
from tallyloop.models.json_fields import Json, count_at, text_at

# Vertex AI gives the tier as a traffic type. These have other names in the Gemini API.
_TIER_BY_TRAFFIC_TYPE = {
    "ON_DEMAND": "standard",
    "ON_DEMAND_FLEX": "flex",
    "ON_DEMAND_PRIORITY": "priority",
}
# Each list divides a count by modality. This has the name in genai-prices of one such part.
_NAME_BY_LIST = {
    "promptTokensDetails": "input_{}_tokens",
    "toolUsePromptTokensDetails": "input_{}_tokens",
    "cacheTokensDetails": "cache_{}_read_tokens",
    "candidatesTokensDetails": "output_{}_tokens",
}
_MODALITIES = {"AUDIO": "audio", "IMAGE": "image", "DOCUMENT": "image", "VIDEO": "video"}


def report_usage(draft: Draft, usage: Json, *, final: bool) -> None:
    """Write all that `usage` says to the draft: its token counts, tier and cost."""
    so_far = draft.merge_raw_usage(usage)
    draft.report_served(service_tier=served_tier(usage))
    report_stated_cost(draft, so_far)
    if not any(key.endswith("TokenCount") for key in usage):
        return
    # Gemini leaves out a count that is zero.
    prompt = count_at(so_far, "promptTokenCount") or 0
    thoughts = count_at(so_far, "thoughtsTokenCount") or 0
    output = (count_at(so_far, "candidatesTokenCount") or 0) + thoughts
    total = count_at(so_far, "totalTokenCount") or 0

    input_tokens = None
    if prompt:
        input_tokens = prompt + (count_at(so_far, "toolUsePromptTokenCount") or 0)
        unexplained = total - input_tokens - output
        if unexplained > 0 and "thoughtsTokenCount" not in so_far:  # Only the total shows them.
            thoughts = unexplained
            output += unexplained
    elif total > output:
        input_tokens = total - output
    output_is_invalid = any(
        so_far.get(key) is not None and count_at(so_far, key) is None
        for key in ("candidatesTokenCount", "thoughtsTokenCount")
    )
    draft.report_usage(
        final=final,
        input_tokens=input_tokens,
        output_tokens=None if output_is_invalid else output,
        cache_read_tokens=count_at(so_far, "cachedContentTokenCount") or 0,
        reasoning_tokens=thoughts,
    )


def modality_counts(usage: Mapping[str, Any]) -> dict[str, int]:
    """Return the counts of audio, image and video tokens, named as genai-prices names them."""
    counts: dict[str, int] = {}
    for key, name_pattern in _NAME_BY_LIST.items():
        parts = usage.get(key)
        if not isinstance(parts, list):
            continue
        for part in parts:
            modality = _MODALITIES.get(text_at(part, "modality"))
            if modality and (count := count_at(part, "tokenCount")):
                name = name_pattern.format(modality)
                counts[name] = counts.get(name, 0) + count
    return counts


def keys_by_modality(names: Set[str]) -> set[str]:
    """Return the keys under which `modality_counts` could find any of the counts in `names`."""
    return {
        key
        for key, name_pattern in _NAME_BY_LIST.items()
        if any(name_pattern.format(modality) in names for modality in _MODALITIES.values())
    }


def served_tier(usage: Mapping[str, Any]) -> str | None:
    """Return the tier that a usage object names, as the Gemini API would name it."""
    tier = usage.get("trafficType") or usage.get("serviceTier")
    if not isinstance(tier, str) or tier.lower().endswith("unspecified"):
        return None
    return _TIER_BY_TRAFFIC_TYPE.get(tier, tier.lower())
