"""Reads, from a provider's error, which setting of the request the model does not take.

No provider has codes for this, but each names the field in its message or in `param`. A match is
only a suspicion: `profiles/lessons.py` acts on it if the request really had that setting.
"""

import re

from tallyloop.core.errors import Rejection
from tallyloop.models.failures.catalogue import OUTPUT_CAP_FIELD

_CAP = rf"{OUTPUT_CAP_FIELD}|maximum tokens you requested"
_UNSUPPORTED = re.compile(
    r"unsupported|not (?:\w+ ){0,2}(?:support|allow|permit|enabled|available|compatible|accept)"
    r"|n.?t support|unrecogni[sz]ed|unknown (?:name|field|parameter|argument|variant)|unexpected"
    r"|extra.forbidden|deprecated|cannot be (?:used|combined|set)|may not be|incompatible"
    r"|only (?:supported|allowed|available)|may only be|no endpoints found"
)
# An error about an output cap that is too high gives the highest in one of these ways.
_CAP_LIMIT = re.compile(
    r"(?:\d > |<= ?|\[1, ?|less than or equal to|at most|(?:no|not be) (?:more|greater) than"
    r"|between 1 and|from 1 \(inclusive\) to|(?:maximum|limit)(?: value| allowed)?(?: is| of|:)"
    r"|(?:cannot|not) exceed)\W{0,3}(?P<limit>\d[\d,]{1,9})\b(?P<exclusive> \(exclusive\))?"
)
# Some servers name only the window, which the output cap alone has passed.
_CAP_PAST_WINDOW = re.compile(
    r"max_model_len=(\d{3,9})"
    r"|context length (?:is|of) (\d{3,9}) tokens"
    r".{0,200}(?:(?:in|for) the (?:completion|output)|(?:in|out)put tokens)"
)
_TOO_HIGH = re.compile(r"too (?:large|high|big)|exceed|out of range")
_EFFORT = re.compile(
    r"reasoning.?effort|\beffort\b|thinking.?(?:level|budget|config|\.type)|thinking mode"
    r"|budget 0|support thinking"
    r"|think value|reasoning is mandatory|(?:thinking|reasoning) cannot be disabled"
    r"|'param': 'reasoning'|encrypted content is not supported"
    r"|reasoning.?config|key \[(?:thinking|reasoning)\]"
)
_EFFORT_WORD = re.compile(r"\b(?:none|minimal|low|medium|high|xhigh|max)\b")
_EFFORT_CHOICES = re.compile(
    r"(?:supported (?:values|levels|efforts)(?: are)?|valid (?:values|levels)|one of|should be"
    r"|must be|expected)\W((?:[^.]|\.\w){0,120})"
)
_EFFORT_LEVEL = re.compile(
    r"disabled|mandatory|budget 0|only works in thinking|\bvalue\b|level |invalid reasoning.effort"
)
_TEMPERATURE = re.compile(r"(?<![_-])temperature\b")  # It may also be part of a tool's name.
_TOOL_CHOICE = re.compile(r"tool.?choice|forced function call")
_OTHER_CHOICE_WANTED = re.compile(r"invalid tool.?choice|tool.?choice\W{1,3}must")
_OUTPUT_SCHEMA = re.compile(
    r"response.?format|json.?schema|text\.format|output_(?:config\.)?format|structured.output"
    r"|response.?(?:schema|mime.?type)|json mode|grammar|schemas? (?:contains?|is) too"
    r"|outputconfig\.textformat"
)
# A provider that has read a schema, and found fault with it, may well take another.
_THIS_SCHEMA = re.compile(
    r"invalid (?:json.)?schema|in context|format\.schema|too (?:complex|large|many|deep)"
    r"|keyword|propert|recursi|grammar|schema feature"
)
# Only these say that no schema at all is taken.
_ANY_SCHEMA = re.compile(
    r"model|endpoint|provider|unavailable|extra.(?:inputs|forbidden)|unrecogni[sz]ed"
    r"|(?:unknown|unsupported) (?:parameter|field|name|variant)"
    r"|(?:response.?format|json.?schema|structured.outputs?)\W{1,3}(?:is |are )?(?:not |un)support"
    r"|support\w*\W{1,3}(?:response.?format|json.?schema|structured.output)"
)
# A tool is named by its place in the request, or by its name.
_TOOL = re.compile(
    r"(?:function.?declarations|tools(?!\[0\]\.function.?declarations))[.\[](\d{1,4})\]?"
    r"\.(?:function\.|custom\.)?(?:input_schema|parameters)"
    r"|toolconfig\.tools\.(\d{1,4})\.toolspec\.inputschema"
    r"|(?:schema|parameters) for (?:function|tool)\W{1,4}([\w-]{1,64})"
)
# A gateway to Gemini may lack a keyword altogether. The keywords that carry a schema's structure
# are not listed, because no tool can do without them.
_OPTIONAL_KEYWORDS = (
    *("additionalProperties", "default", "format", "title", "pattern", "examples", "const"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
)
_UNKNOWN_NAME = re.compile(r"unknown name\W{1,6}(\w+)")
_TOOL_LIMIT = re.compile(
    # An error about one of the tools may give the limit on the length of its name.
    r"tools(?![.\[]\d)\W.{0,60}(?:maximum (?:length|number of items is|is)|at most) (\d{1,4})\b"
    r"|(?:maximum(?: of)?|at most|more than) (\d{1,4}) (?:tools|function)"
)
_REASONING_FIELD = re.compile(
    r"reasoning_content|messages.{0,80}reasoning(?:_details)?\b|reasoning\b.{0,80}messages"
)
_WANTED = re.compile(r"missing|must be (?:passed|sent)|required")
# These settings are rejected by a phrase that needs no other sign.
_BY_PHRASE = {
    "reasoning_summaries": r"reasoning.summar",
    "system_only_first": r"system (?:message|prompt|role)s? (?:must|can only|should).{0,30}"
    r"(?:beginning|first|start)|unexpected role\W+system",
    "strict_order": r"unexpected role\W+user\W+after role\W+tool|expected last role"
    r"|conversation blocks and tool result blocks",
    "caching": r"cache_control|prompt_cache_key|cachepoint|not allow prompt caching",
    "asks_for_usage": r"stream_options|include_usage",
    "streams": r"tool use in streaming mode|model is unsupported for streaming",
    "output_config": r"support the outputconfig field",
}


def rejection_in(text: str) -> Rejection | None:
    """Return the setting that the lower-case `text` of an error rejects, if it names one."""
    is_unsupported = bool(_UNSUPPORTED.search(text))
    # Schemas come first, because a property may be named like any of the other settings.
    if tool := _TOOL.search(text):
        unknown = _UNKNOWN_NAME.findall(text)
        for keyword in _OPTIONAL_KEYWORDS:
            if keyword.lower() in unknown:
                return Rejection("schema_keyword", subject=keyword)
        return Rejection("tool_schema", subject=tool[1] or tool[2] or tool[3])
    is_about_output_schema = bool(_OUTPUT_SCHEMA.search(text))
    if is_about_output_schema and _THIS_SCHEMA.search(text):
        return Rejection("answer_schema")
    if most := _TOOL_LIMIT.search(text):
        return Rejection("max_tools", limit=int(most[1] or most[2]))
    for setting, phrase in _BY_PHRASE.items():
        if re.search(phrase, text):
            return Rejection(setting)
    if _TOOL_CHOICE.search(text) and (is_unsupported or _OTHER_CHOICE_WANTED.search(text)):
        return Rejection("forced_tools")
    if is_about_output_schema:
        return _of_output_schema(text, is_unsupported=is_unsupported)
    if _TEMPERATURE.search(text) and (is_unsupported or re.search(r"only (the default|1\b)", text)):
        return Rejection("temperature")
    if window := _CAP_PAST_WINDOW.search(text):
        return Rejection("max_output_tokens", limit=int(window[1] or window[2]) // 4)
    if re.search(_CAP, text) and "budget_tokens" not in text:
        return _of_output_cap(text, is_unsupported=is_unsupported)
    if _EFFORT.search(text) and not _REASONING_FIELD.search(text):
        return _of_effort(text)
    if _REASONING_FIELD.search(text) and (is_unsupported or "please remove" in text):
        return Rejection("reasoning_field")
    if "reasoning_content" in text and _WANTED.search(text):
        return Rejection("always_send_reasoning")
    # Gemini may say no more than this of an answer's schema that is too much for it.
    if re.search(r"\bschema\b|request contains an invalid argument", text):
        return Rejection("answer_schema")
    return None


def _of_output_schema(text: str, *, is_unsupported: bool) -> Rejection:
    if is_unsupported and re.search(r"\btools?\b|function.call", text):
        return Rejection("output_schema_with_tools")
    if (is_unsupported or "unavailable" in text) and _ANY_SCHEMA.search(text):
        return Rejection("output_schema")
    return Rejection("answer_schema")


def _of_output_cap(text: str, *, is_unsupported: bool) -> Rejection | None:
    if named := _CAP_LIMIT.search(text):
        limit = int(named["limit"].replace(",", ""))
        return Rejection("max_output_tokens", limit=limit - 1 if named["exclusive"] else limit)
    if _TOO_HIGH.search(text):
        return Rejection("max_output_tokens")
    if is_unsupported:
        return Rejection("output_cap_field")
    return None


def _of_effort(text: str) -> Rejection:
    for choices in _EFFORT_CHOICES.findall(text):
        if allowed := _EFFORT_WORD.findall(choices):
            return Rejection("effort_level", allowed=tuple(dict.fromkeys(allowed)))
    if _EFFORT_LEVEL.search(text) and "level is not supported" not in text:
        return Rejection("effort_level")
    return Rejection("effort")
