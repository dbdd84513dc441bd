"""`ModelProfile`, which says what one model accepts from a request."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
from msgspec import Meta, Struct, structs

from tallyloop.core.errors import ConfigError
from tallyloop.core.hosted import HOSTED_NAMES, SEARCH_OPTIONS, HostedName, SearchOption
from tallyloop.models.schemas import OUTPUT_RULES, TOOL_RULES, SchemaRules

# Some of a profile's fields, by name.
Facts = Mapping[str, Any]

# The levels of effort, from the least to the most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_Tokens = Annotated[int, Meta(ge=1)]
_Limit = Annotated[int, Meta(ge=1)]
_RULE_PRESETS = {"tool_schema_rules": TOOL_RULES, "output_schema_rules": OUTPUT_RULES}


class ModelProfile(Struct, frozen=True, kw_only=True):
    """What one model accepts. The defaults are those of a model of which nothing is known.

    `open_model` works out a profile for each model, and its `profile=` overrides any field.

    Attributes:
        context_window: The size of the window in tokens, if it is known.
        max_input_tokens: The longest input, if that is less than the window however short the
            reply is.
        max_output_tokens: The highest output cap that the model takes, if it is known.
        efforts: The levels of effort that it takes. Any other is replaced by the nearest of these,
            and if there are none then no effort is sent. `None` sends the user's as it is.
        effort_as_budget: Whether an effort is sent as a number of tokens, as Gemini 2.5 wants it.
        reasons_by_default: Whether the model reasons when it is given no effort.
        reasoning_summaries: Whether it may be asked for summaries of its reasoning.
        temperature: Whether it takes a temperature. Some models do so only "unless_reasoning".
        forced_tools: Whether it can be made to call a tool. This too may be "unless_reasoning".
        output_schema: When it can be bound to the JSON schema of an answer. "with_tools" is in any
            request. "after_tools" is once it has used its tools, and "alone" is the same but with
            the tools left out of that request. With "never" the schema is given in words.
        tool_schema_rules: What it takes in a tool's schema.
        output_schema_rules: What it takes in the schema of an answer.
        images: Whether it takes images. If not, a short note stands in for each.
        hosted_tools: The hosted tools that it has, if its protocol has any.
        search_options: The options of `WebSearch` that it honours, if its protocol has them.
        hosted_with_functions: Whether one request may have both hosted tools and functions.
        search_fee_per: Whether its fee is for each "search", or for each "call" that searched.
        pdfs: Whether it takes PDFs. If not, it is sent their text.
        pdfs_in_results: Whether Gemini takes a PDF inside a tool's result, and not only after it.
        pdf_page_tokens: The input tokens that the picture of one page takes.
        pdf_text_counts: Whether the text of a PDF's pages is counted as well as their pictures.
        max_pdf_pages: The most pages of all the PDFs in a request, if there is a limit.
        max_pdf_bytes: The most bytes of all the PDFs in a request, before base64.
        max_pdf_file_bytes: The most bytes of one PDF.
        max_pdfs: The most PDFs in a request.
        caching: How its prompt cache is turned on. "automatic" needs nothing. "request" puts
            `cache_control` in the request, "messages" puts it on the system prompt and the last
            message, and "key" sends a `prompt_cache_key`.
        reasoning_field: The field in which its reasoning is sent back. By default that is the one
            in which it came. This and the attributes below apply only to Chat Completions, unless
            they name Converse.
        always_send_reasoning: Whether every reply must go back with `reasoning_content`.
        output_cap_field: The name of the field for the output cap.
        asks_for_usage: Whether to send `stream_options`, which asks for the token counts.
        call_id_pattern: A regular expression for the ids of tool calls that it accepts. Converse
            follows it too.
        strict_order: Whether only a reply may follow a tool result, and a reply may not come last.
            Converse follows it too.
        system_only_first: Whether system text is allowed only at the start, as many models' chat
            templates demand.
        streams: On Converse, whether the reply is asked for as a stream. Some models take tools
            only if it is not.
    """

    context_window: _Tokens | None = None
    max_input_tokens: _Tokens | None = None
    max_output_tokens: _Tokens | None = None
    efforts: tuple[str, ...] | None = None
    effort_as_budget: bool = False
    reasons_by_default: bool = False
    reasoning_summaries: bool = True
    temperature: bool | Literal["unless_reasoning"] = True
    forced_tools: bool | Literal["unless_reasoning"] = True
    output_schema: Literal["with_tools", "after_tools", "alone", "never"] = "after_tools"
    tool_schema_rules: SchemaRules = TOOL_RULES["portable"]
    output_schema_rules: SchemaRules = OUTPUT_RULES["portable"]
    images: bool = True
    hosted_tools: tuple[HostedName, ...] = HOSTED_NAMES
    search_options: tuple[SearchOption, ...] = SEARCH_OPTIONS
    hosted_with_functions: bool = True
    search_fee_per: Literal["search", "call"] = "search"
    pdfs: bool = False
    pdfs_in_results: bool = False
    pdf_page_tokens: Annotated[int, Meta(ge=0)] = 1500
    pdf_text_counts: bool = True
    max_pdf_pages: _Limit | None = None
    max_pdf_bytes: _Limit | None = None
    max_pdf_file_bytes: _Limit | None = None
    max_pdfs: _Limit | None = None
    caching: Literal["automatic", "request", "messages", "key"] = "automatic"

    reasoning_field: Literal["as_received", "reasoning", "reasoning_content", "never"] = (
        "as_received"
    )
    always_send_reasoning: bool = False
    output_cap_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    asks_for_usage: bool = True
    call_id_pattern: str = "[A-Za-z0-9_-]{1,40}"
    strict_order: bool = False
    system_only_first: bool = False
    streams: bool = True

    def as_dict(self) -> dict[str, Any]:
        """Return a JSON-ready form, which `profile=` takes too. Preset rules are given by name."""
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        for field, presets in _RULE_PRESETS.items():
            for name, rules in presets.items():
                if rules is getattr(self, field):
                    fields[field] = name
        return fields


_FIELD_TYPES = {field.name: field.type for field in structs.fields(ModelProfile)}


def with_facts(profile: ModelProfile, facts: Facts) -> ModelProfile:
    """Return `profile` with `facts` laid over it.

    Schema rules may be given as a preset's name, or as the fields that are to change.

    Raises:
        ConfigError: A fact names no field, or its value is not one that the field can have.
    """
    changes = {name: _field_value(profile, name, value) for name, value in facts.items()}
    return structs.replace(profile, **changes)


def _field_value(profile: ModelProfile, name: str, value: Any) -> Any:
    if name not in _FIELD_TYPES:
        similar = get_close_matches(str(name), _FIELD_TYPES, n=1)
        advice = f"Did you mean {similar[0]!r}?" if similar else f"It has {_listed(_FIELD_TYPES)}."
        raise ConfigError(f"A model's profile has no field {name!r}. {advice}")
    if name in _RULE_PRESETS and isinstance(value, str):
        presets = _RULE_PRESETS[name]
        if value not in presets:
            raise ConfigError(f"{name} has no preset {value!r}. Use one of {_listed(presets)}.")
        return presets[value]
    if name in _RULE_PRESETS and isinstance(value, Mapping):
        value = {**structs.asdict(getattr(profile, name)), **value}
    try:
        converted = msgspec.convert(value, _FIELD_TYPES[name])
    except msgspec.ValidationError as error:
        advice = "See help(tallyloop.ModelProfile)."
        if get_origin(_FIELD_TYPES[name]) is Literal:
            advice = f"Use one of {', '.join(get_args(_FIELD_TYPES[name]))}."
        raise ConfigError(f"The profile's {name} is invalid ({error}). {advice}") from None
    if name == "call_id_pattern":
        _check_call_id_pattern(converted)
    return converted


def _check_call_id_pattern(pattern: str) -> None:
    """Raise `ConfigError` unless the pattern allows our replacement ids, such as "c00000001"."""
    try:
        is_usable = all(re.fullmatch(pattern, "c" + digit * 8) for digit in "0123456789")
    except re.error:
        is_usable = False
    if not is_usable:
        raise ConfigError(
            "The profile's call_id_pattern must be a regular expression that allows any nine "
            "letters and digits."
        )


def _listed(names: Mapping[str, Any]) -> str:
    return ", ".join(names)


def nearest_effort(wanted: str, profile: ModelProfile) -> str | None:
    """Return the effort to send in place of `wanted`, or `None` to send none.

    That is the highest level that costs no more, or else the lowest that there is. Reasoning is
    never turned off for a user who has asked for some.
    """
    taken = profile.efforts
    if taken is None or wanted in taken:
        return wanted
    if wanted not in EFFORTS:
        return wanted if taken else None  # It may be a word of the provider's own.
    levels = [level for level in EFFORTS if level != "none" and level in taken]
    cheaper = [level for level in levels if EFFORTS.index(level) < EFFORTS.index(wanted)]
    if cheaper:
        return cheaper[-1]
    return levels[0] if levels else None
