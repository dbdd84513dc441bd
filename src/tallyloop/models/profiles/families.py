"""What is known of well-known families of models, whoever serves them.

A row says only what holds on every host. What one host does with a model is in `providers.py`.
"""

import re
from collections.abc import Iterator, Mapping

from tallyloop.models.profiles.profile import Facts

_LOW_TO_HIGH = ("low", "medium", "high")
_LOW_TO_XHIGH = (*_LOW_TO_HIGH, "xhigh")
_LOW_TO_MAX = (*_LOW_TO_XHIGH, "max")

# In each table, every pattern that matches the start of a name applies, and a later one wins.
#
# A window that is too large is corrected by the provider's first overflow error, and a setting that
# is wrongly allowed by its first rejection. The opposite mistakes are never corrected. So the first
# row of a family is generous, and is what its future models get.
_OPENAI: dict[str, Facts] = {
    r"gpt-(3\.5|35|4)": {"efforts": ()},
    r"gpt-(3\.5|35|4$|4-(32k|turbo|vision|\d{4}))": {
        "max_output_tokens": 4096,
        "output_schema": "never",
        "hosted_tools": (),
    },
    r"gpt-(3\.5|35)": {"context_window": 16_385, "images": False},
    r"gpt-4-turbo": {"context_window": 128_000},
    r"gpt-4o": {"context_window": 128_000, "max_output_tokens": 16_384},
    r"gpt-4o-2024-05": {"max_output_tokens": 4096, "output_schema": "never"},
    r"gpt-4\.1": {"context_window": 1_047_576, "max_output_tokens": 32_768},
    r"gpt-4\.1-nano": {"hosted_tools": ("code_execution",)},
    r"o[134](-|$)": {
        "context_window": 200_000,
        "max_output_tokens": 100_000,
        "efforts": _LOW_TO_HIGH,
        "reasons_by_default": True,
        "temperature": False,
    },
    r"o1-(mini|preview)": {"context_window": 128_000, "max_output_tokens": 32_768, "efforts": ()},
    r"o1-mini": {"max_output_tokens": 65_536},
    r"gpt-[5-9]": {
        "context_window": 1_050_000,
        "max_input_tokens": 922_000,
        "max_output_tokens": 128_000,
        "efforts": ("none", *_LOW_TO_MAX),
        "reasons_by_default": True,
        "temperature": "unless_reasoning",
    },
    r"gpt-5(\.[1-3])?(-|$)|gpt-5\.4-(mini|nano)": {
        "context_window": 400_000,
        "max_input_tokens": 272_000,
    },
    r"gpt-5(-|$)": {"efforts": ("minimal", *_LOW_TO_HIGH)},
    r"gpt-5\.[1-5](-|$)": {"efforts": ("none", *_LOW_TO_XHIGH)},
    r"gpt-5\.1(-|$)": {"efforts": ("none", *_LOW_TO_HIGH)},
    r"gpt-5\.[1-4](-|$)": {"reasons_by_default": False},
    r"gpt-5(\.1)?-codex": {"efforts": _LOW_TO_XHIGH, "reasons_by_default": True},
    r"gpt-5-pro": {"efforts": ("high",), "max_output_tokens": 272_000},
    r"gpt-5\.\d-pro": {"efforts": ("medium", "high", "xhigh"), "reasons_by_default": True},
    r"gpt-5(\.\d)?-chat|gpt-5\.3$": {
        "context_window": 128_000,
        "max_input_tokens": None,
        "max_output_tokens": 16_384,
    },
    r"gpt-5-chat": {"efforts": (), "reasons_by_default": False},
    r"gpt-5\.\d-chat": {"efforts": ("medium",), "reasons_by_default": True},
    r"gpt-6(\.\d)?-astra|gpt-6\.\d-sol": {"efforts": _LOW_TO_MAX},
}

# These models of Anthropic's take no effort, but gateways turn one into a budget for thinking.
OLDER_CLAUDE = r"claude-([23]|4-|4\.[15]|\w+-4([-.][0-5]\b|-20|@|$))"
# Gateways write "claude-opus-4.5" where Anthropic writes "claude-opus-4-5".
_ANTHROPIC: dict[str, Facts] = {
    r"claude-": {
        "context_window": 1_000_000,
        "max_output_tokens": 128_000,
        "efforts": _LOW_TO_MAX,
        "temperature": False,
        "output_schema_rules": "anthropic",
        "caching": "messages",
    },
    r"claude-([23]|4[-.]|\w+-4([-.][0-6]\b|-20|@|$))": {"temperature": True},
    OLDER_CLAUDE: {
        "context_window": 200_000,
        "max_output_tokens": 64_000,
        "max_pdf_pages": 100,
        "efforts": ("none", *_LOW_TO_HIGH),
    },
    r"claude-([23]|4-(opus|sonnet)|\w+-4([-.]0\b|-20|@|$))": {"output_schema": "never"},
    r"claude-3[-.]5": {"max_output_tokens": 8192},
    r"claude-3[-.]7": {"max_output_tokens": 128_000},  # That much needs a beta header.
    r"claude-(2|3-(haiku|sonnet|opus))": {"max_output_tokens": 4096, "hosted_tools": ()},
    r"claude-opus-4([-.][01]\b|-20|@|$)": {"max_output_tokens": 32_000},
    r"claude-\w+-4[-.]6\b": {"efforts": ("none", *_LOW_TO_HIGH, "max")},
    r"claude-(opus-4[-.][78]\b|(opus|sonnet)-5(-20|-v\d|@|$)|haiku-5[-.]5\b)": {
        "efforts": ("none", *_LOW_TO_MAX)
    },
    r"claude-(fable|mythos|(opus|sonnet)-5[-.][5-9]\b)": {"forced_tools": False},
}

_GOOGLE: dict[str, Facts] = {
    r"gemini-([2-9]|flash|pro-latest)": {"context_window": 1_048_576, "reasons_by_default": True},
    r"gemini-(1|2\.0)": {"max_output_tokens": 8192, "efforts": (), "reasons_by_default": False},
    r"gemini-[12]": {"hosted_with_functions": False, "search_fee_per": "call"},
    r"gemini-(2\.5|3)": {"max_output_tokens": 65_536},
    r"gemini-2\.5": {"efforts": ("none", "minimal", *_LOW_TO_HIGH), "effort_as_budget": True},
    r"gemini-2\.5-pro": {"efforts": ("minimal", *_LOW_TO_HIGH)},
    r"gemini-3": {"efforts": ("minimal", *_LOW_TO_HIGH)},
    r"gemini-(3\.\d-pro|3\.[78]-flash|pro-latest|flash-latest)": {"efforts": _LOW_TO_HIGH},
    r"gemini-3-pro": {"efforts": ("low", "high")},
    r"gemini-4": {"efforts": _LOW_TO_XHIGH},
    r"gemini-4-(argon|carbon)": {"efforts": _LOW_TO_HIGH},
}

_XAI: dict[str, Facts] = {
    r"grok-3": {"context_window": 131_072},
    r"grok-3-mini": {"efforts": ("none", "low", "high")},
    r"grok-4\.3": {"efforts": ("none", *_LOW_TO_HIGH)},
    r"grok-4\.5": {"efforts": _LOW_TO_HIGH},
    r"grok-4\.[67]": {"efforts": _LOW_TO_XHIGH},
}

OPEN_FAMILIES: dict[str, Facts] = {
    r"deepseek-v4": {"context_window": 1_000_000},
    r"gpt-oss": {"efforts": _LOW_TO_HIGH, "reasons_by_default": True, "images": False},
}

FAMILIES = {**_OPENAI, **_ANTHROPIC, **_GOOGLE, **_XAI, **OPEN_FAMILIES}

# Hosts put a vendor before a name, as in "openai/gpt-5" or "us.anthropic.claude-opus-5", and OpenAI
# puts "ft:" before that of a fine-tuned model.
_VENDOR_PREFIX = re.compile(r"^(.*/)?(ft:|([a-z-]+\.)+(?=[a-z]))?")
# A deployment of "gpt-4.1" is often named "gpt-4-1".
_DASHED_VERSION = re.compile(r"^((?:gpt|gemini|grok)-\d)-(?=\d(-|$))")


def facts_about(name: str, table: Mapping[str, Facts]) -> Iterator[Facts]:
    """Yield the rows of `table` that apply to a model, whose vendor and variant are ignored."""
    name = _VENDOR_PREFIX.sub("", name.lower()).partition(":")[0]
    name = _DASHED_VERSION.sub(r"\1.", name)
    for pattern, facts in table.items():
        if re.match(pattern, name):
            yield facts
