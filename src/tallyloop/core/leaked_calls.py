"""Recognises a tool call that a model has written as text.

Each family of models has its own markup for a call, which the server is meant to parse. When that
fails, the markup arrives as text and looks like a finished answer. Such a call is only recognised,
and never run: text can repeat whatever a tool has read, and a guess at its arguments is a repair.

The patterns are compiled on first use.
"""

import re
from collections.abc import Sequence

from tallyloop.core.markdown import split_code, without_code_spans
from tallyloop.core.messages import ToolSpec

# Each of these needs the start of a call after its marker, since an answer may name the marker.
_MARKUP = "|".join(
    (
        # Hermes, Qwen, Granite, GLM, MiniMax, Seed, Nemotron and Claude wrap a call in a tag.
        r"<(?:\w{1,12}:)?(?:tool_?calls?|TOOLCALL|function_calls?|tool_use)>"
        r"(?:\s*(?:[\[{]\s*[\"'{]|<(?:function[= >]|invoke|name>|tool_name>)"
        r"|\[?[\w.-]{1,128}(?:[({]|\s*<arg)))",
        r"(?m:^</?(?:\w{1,12}:)?tool_call>[ \t\r]*$)",  # No sentence has the tag alone on a line.
        r"[}\]]\s*</tool_call>|</function>\s*</tool_call>|</arg_key>\s*<arg_value>",
        r"<function=[\w.-]{1,128}(?:>\s*[<{]|[ =(,]{0,2}[{\[])",  # Qwen Coder and Llama
        r"<(?:\w{1,12}:)?invoke name=\"[^\"\n]{1,128}\">\s*</?(?:\w{1,12}:)?(?:parameter|invoke)",
        r"<\|python_(?:tag|start)\|>\s*(?:[\[{]|[\w.]{1,128}\()",  # Llama
        r"\[TOOL_(?:CALLS|REQUEST)\]\s*(?:[\[{]|[\w.-]{1,128}(?:\[ARGS\]|\[CALL_ID\]|\s*\{))",
        r"<[｜|]tool[▁_]calls?[▁_](?:section_)?begin[｜|]>\s*(?:<|[\w.:-]{1,128}\s*<)",  # noqa: RUF001
        r"<[｜|]{1,2} ?DSML ?[｜|]{1,2} ?\w",  # noqa: RUF001
        r"\bto=functions\.[\w.-]{1,128}\s*(?:<\||json|code|\{)",  # This is gpt-oss's harmony.
        r"<\|(?:tool_call(?:_start)?\|?|START_ACTION\|)>\s*(?:[\[{]|call:)",
        r"<start_function_call>\s*call:|\bprint\(default_api\.\w",  # Gemma and Gemini
    )
)
_NAME = r"(?:functions\.|default_api[.:])?([\w.-]{1,128}+)"
_JSON_NAME = (
    r"""["'](?:name|tool|function|action|(?:tool|function|recipient)_name)["']\s*+:\s*+"""
    rf"""["']{_NAME}["']"""
)
_JSON_ARGUMENTS = (
    r"""["'](?:arguments|parameters|params|args|input|tool_input|action_input)["']\s*+:"""
)
_JSON_LABELS = r"""(?:["'](?:id|type)["']\s*+:\s*+["'][\w-]{0,128}+["']\s*+,\s*+){0,2}"""
# The forms below could be ordinary text, so each counts only with the name of a tool on offer.
_NAME_THEN_ARGUMENTS = rf"{_JSON_NAME}\s*+,\s*+{_JSON_LABELS}{_JSON_ARGUMENTS}"
_NAME_AFTER_ARGUMENTS = rf"""[}}"']\s*+,\s*+{_JSON_LABELS}{_JSON_NAME}\s*+\}}"""
_NAMED_CALLS = (
    rf"\A{_NAME}(?::\d+)?\s?\{{\s*+\"",
    rf"\bcall:{_NAME}\{{",
    r"\bdefault_api[.:](\w{1,128}+)[({]",
    rf"(?<![\w.-]){_NAME}\[ARGS\]",
    rf"\bcommentary to={_NAME}\s*+(?:<\||json|code|\{{)",
    rf"<(?:\w{{1,12}}:)?(?:invoke|function) name=\"{_NAME}\">\s*+<",
    rf"(?m)^<(?:function|tool_name)>{_NAME}</",
    rf"<tool_call>{_NAME}\s*+</",
    rf"(?m)^<function={_NAME}>",
    rf"(?m)^<{_NAME}>\s*+\{{\s*+\"",
    rf"(?m)^(?:Action|✿FUNCTION✿): *+{_NAME}\s++(?:Action Input|✿ARGS✿):",
    rf"(?im)^\[(?:calling tool|called tool|tool[ _]call):? {_NAME}[\](]",
    rf"(?m)^\[{_NAME}\((?:\w{{1,128}}+\s*+=|\)\])",
    rf"\btool_code>?\s++print\({_NAME}\(",
)
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_PYTHON_ARGUMENTS = rf"""\((?:[^()"']|{_STRING}|\((?:[^()"']|{_STRING})*+\))*+\)"""
_PYTHON_CALLS = rf"(?s){_NAME}{_PYTHON_ARGUMENTS}(?:[,;\s]++[\w.-]++{_PYTHON_ARGUMENTS})*+"
_NESTED_TAGS = r"(?m)^<([\w.-]{1,128})>\s*<([\w.-]{1,128})>"
# Gemma and Gemini write their calls in fenced blocks of these languages.
_CALL_LANGUAGES = ("tool_code", "tool_call")
_SIGNS = ("<", "{", "[TOOL_", "default_api", "tool_c", "Action Input:")


def has_leaked_call(text: str, tools: Sequence[ToolSpec]) -> bool:
    """Say whether the text of a reply has a tool call in it, other than one quoted as code.

    Args:
        text: The reply's text.
        tools: The tools that were on offer. Without any, no text is taken for a call.
    """
    if not _may_have_call(text, tools):
        return False
    prose, blocks = split_code(text)
    prose = without_code_spans(prose).strip()
    for block in blocks:
        if block.language in _CALL_LANGUAGES:
            called = re.findall(r"\b([\w-]{1,128})[(\"]", block.code)
            if _names_a_tool(called, tools):
                return True
        # Models that write a call as bare JSON often put a fence around it, and say nothing else.
        if not prose and _is_only_json_call(block.code, tools):
            return True
    return _has_call(prose, tools)


def ends_in_quoted_call(text: str, tools: Sequence[ToolSpec]) -> bool:
    """Say whether a reply ends in a code block with a call, which may or may not be meant.

    After prose, only JSON counts. That is how a model without a parser for its calls writes one,
    whereas other markup in a block is most likely an example.
    """
    if not tools or "```" not in text:
        return False
    prose, blocks = split_code(text)
    if not prose.strip():
        return any(_has_call(block.code.strip(), tools) for block in blocks)
    if not blocks:
        return False
    if not blocks[-1].is_closed:  # The model may have forgotten the fence, and gone on to a call.
        return _has_call(blocks[-1].code.strip(), tools)
    return text.rstrip().endswith("```") and _is_only_json_call(blocks[-1].code, tools)


def _may_have_call(text: str, tools: Sequence[ToolSpec]) -> bool:
    """Look for the signs that every form has, so that an ordinary answer skips the patterns."""
    if not tools:
        return False
    return any(sign in text for sign in _SIGNS) or text.rstrip().endswith((")", "]"))


def _has_call(text: str, tools: Sequence[ToolSpec]) -> bool:
    if re.search(_MARKUP, text) or _is_json_call(text, tools) or _is_python_call(text, tools):
        return True
    if any(_names_a_tool(re.findall(pattern, text), tools) for pattern in _NAMED_CALLS):
        return True
    tags = set(re.findall(_NESTED_TAGS, text))
    return bool(tags) and any(
        (tool.name, parameter) in tags
        for tool in tools
        for parameter in tool.parameters.get("properties") or ()
    )


def _is_json_call(text: str, tools: Sequence[ToolSpec]) -> bool:
    """Look for a call as JSON that starts a line or comes last. Any other is only a mention."""
    if "{" not in text:
        return False
    if not (text.endswith(("}", "]", ">")) or re.search(r"(?m)^\[?\{", text)):
        return False
    if not re.search(_JSON_ARGUMENTS, text):
        return False
    names = re.findall(_NAME_THEN_ARGUMENTS, text) + re.findall(_NAME_AFTER_ARGUMENTS, text)
    return _names_a_tool(names, tools)


def _is_python_call(text: str, tools: Sequence[ToolSpec]) -> bool:
    """Look for a call in Python: the whole text, or a last line that names its arguments."""
    called = re.fullmatch(_PYTHON_CALLS, text)
    last_line = text.rpartition("\n")[2]
    if called is None and re.match(r"[\w.-]++\((?:\w++\s*+=|\{)", last_line):
        called = re.fullmatch(_PYTHON_CALLS, last_line)
    return called is not None and _names_a_tool([called[1]], tools)


def _is_only_json_call(code: str, tools: Sequence[ToolSpec]) -> bool:
    code = code.strip()
    return code.startswith(("{", "[")) and _is_json_call(code, tools)


def _names_a_tool(names: list[str], tools: Sequence[ToolSpec]) -> bool:
    if not names:
        return False
    offered = {_plain(tool.name) for tool in tools}
    return any(_plain(name) in offered for name in set(names))


def _plain(name: str) -> str:
    """Return a name with underscores for its other signs, as a model may have been sent it."""
    return re.sub(r"[^A-Za-z0-9]", "_", name)
