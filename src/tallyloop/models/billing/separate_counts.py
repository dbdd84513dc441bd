"""Finds the counts in a usage object that `Usage` lacks, but that may have a rate of their own.

Examples are audio and image tokens. They are named here as genai-prices names them.
"""

from collections.abc import Mapping, Set
from typing import Any

from tallyloop.models.gemini.usage import keys_by_modality, modality_counts
from tallyloop.models.json_fields import count_at

# For each key of a usage object, this has the counts inside it, each with its name.
_NESTED_COUNTS = {
    "prompt_tokens_details": {
        "audio_tokens": "input_audio_tokens",
        "image_tokens": "input_image_tokens",
        "video_tokens": "input_video_tokens",
    },
    "input_tokens_details": {
        "audio_tokens": "input_audio_tokens",
        "image_tokens": "input_image_tokens",
    },
    "completion_tokens_details": {
        "audio_tokens": "output_audio_tokens",
        "image_tokens": "output_image_tokens",
    },
}
_TOP_LEVEL_COUNTS = {
    "prompt_audio_seconds": "input_audio_seconds",
    "citation_tokens": "output_citation_tokens",
}


def keys_that_count(names: Set[str]) -> frozenset[str]:
    """Return the keys of a usage object without which it has none of the counts in `names`."""
    keys = {key for key, name in _TOP_LEVEL_COUNTS.items() if name in names}
    for key, nested in _NESTED_COUNTS.items():
        if not names.isdisjoint(nested.values()):
            keys.add(key)
    return frozenset(keys | keys_by_modality(names))


def separate_counts(raw_usage: Mapping[str, Any]) -> dict[str, int]:
    """Return those of the counts that are above zero."""
    counts = modality_counts(raw_usage)
    groups = [(raw_usage.get(key), names) for key, names in _NESTED_COUNTS.items()]
    for group, names in (*groups, (raw_usage, _TOP_LEVEL_COUNTS)):
        if not isinstance(group, dict):
            continue
        for key, name in names.items():
            if group.get(key) and (count := count_at(group, key)):
                counts[name] = count
    return counts


def written_for_an_hour(raw_usage: Mapping[str, Any]) -> int:
    """Return how many tokens were cached for Anthropic's longer lifetime."""
    details = raw_usage.get("cacheDetails")  # This is Converse's form.
    if isinstance(details, list):
        writes = [each for each in details if isinstance(each, dict) and each.get("ttl") == "1h"]
        return sum(count_at(write, "inputTokens") or 0 for write in writes)
    return count_at(raw_usage, "cache_creation.ephemeral_1h_input_tokens") or 0


def written_for_12_hours(raw_usage: Mapping[str, Any]) -> int:
    """Return how many tokens were cached for OpenAI's longer lifetime."""
    details = raw_usage.get("input_tokens_details") or raw_usage.get("prompt_tokens_details")
    if not isinstance(details, dict):
        return 0
    return count_at(details, "cache_write_tokens_details.ttl_12h_tokens") or 0
