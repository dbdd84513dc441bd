"""`read_result`, the built-in tool with which a model pages or searches what was cut."""

import re
import sys

from tallyloop.core import tool_results
from tallyloop.core.documents import documents_in, text_with_documents
from tallyloop.core.messages import AssistantMessage, Message, Text, ToolCall, ToolResult, ToolSpec
from tallyloop.core.state import AgentState
from tallyloop.core.text import excerpt

TOOL_NAME = "read_result"
SPEC = ToolSpec(
    TOOL_NAME,
    "Read more of a tool result that was cut. Give offset to page, or search to find text.",
    {
        "type": "object",
        "properties": {
            "id": {"type": "string", "description": "The id in the result's marker."},
            "offset": {"type": "integer", "description": "The character to start from."},
            "search": {"type": "string", "description": "Text to find, in any letter case."},
        },
        "required": ["id"],
    },
    idempotent=True,
)

_STUB_START = "[This old result was cleared"
PLAIN_STUB = f"{_STUB_START} to save space.]"

_DEFAULT_PAGE_CHARS = 2000
_MAX_PAGE_CHARS = 16_000
_CHARS_AROUND_MATCH = 150


def is_offered(state: AgentState) -> bool:
    """Say whether `read_result` is among the tools that the model is told of."""
    return any(tool.name == TOOL_NAME for tool in state.prefix.tools)


def recall_marker(index: int, start: int, missing: int) -> str:
    """Return the marker for a gap in a result, which tells the model how to read what is missing.

    Args:
        index: The result's index in the history, which the model passes back as its id.
        start: The offset of the gap in the result's text.
        missing: The length of the gap in characters.
    """
    return (
        f"\n[... {missing:,} characters cut. To see them, call {TOOL_NAME} with "
        f'id="{index}" and offset={start}, or with search ...]\n'
    )


def stub(index: int) -> str:
    """Return the line that stands for the whole result at `index`, and says how to read it."""
    return f'{_STUB_START}. To see it, call {TOOL_NAME} with id="{index}".]'


def read_result(call: ToolCall, state: AgentState, cap: int = 0) -> ToolResult:
    """Run one call of the tool, and return a page of the whole result or the matches in it.

    An unknown id or an invalid offset gives an error result that tells the model what to pass.

    Args:
        call: The model's call.
        state: The state whose history has the result.
        cap: The most tokens of one result that the model sees, or 0 for no cap.
    """
    arguments = call.arguments or {}
    result_id = str(arguments.get("id"))
    index = _find_result(result_id, state)
    if index is None or index in state.view.hidden:
        return tool_results.failed(
            call, f"no result has the id {excerpt(result_id, 40)!r}. Use the one in its marker."
        )
    text = text_with_documents(state.history[index])
    given_offset = str(arguments.get("offset") or 0)
    if not re.fullmatch(r"[0-9]{1,12}", given_offset) or int(given_offset) > len(text):
        return tool_results.failed(call, f"offset must be a whole number from 0 to {len(text)}.")
    offset = int(given_offset)

    shown = state.view.cuts.get(index)
    page_chars = _page_chars(shown, cap)
    search = arguments.get("search")
    if search:
        return ToolResult(_matches(text, str(search), offset, page_chars), call.id)
    page = _page(text, offset, page_chars)
    original = state.history[index]
    if _is_stub(shown) and offset == 0 and isinstance(original, ToolResult) and original.images:
        return ToolResult([Text(page), *original.images], call.id)
    return ToolResult(page, call.id)


def _find_result(result_id: str, state: AgentState) -> int | None:
    """Return the index in the history of the result, or input with documents, that is meant."""
    history = state.history
    if re.fullmatch(r"[0-9]{1,9}", result_id) and int(result_id) < len(history):
        index = int(result_id)
        message = history[index]
        return index if isinstance(message, ToolResult) or any(documents_in([message])) else None

    # Models also pass the id of the call. A provider may repeat its ids, so the latest one wins.
    call_ids = set()
    for message in history:
        if isinstance(message, AssistantMessage):
            for call in message.tool_calls:
                if result_id in (call.id, call.provider_id):
                    call_ids.add(call.id)
    latest = None
    for index, message in enumerate(history):
        if isinstance(message, ToolResult) and message.call_id in call_ids:
            latest = index
    return latest


def _is_stub(shown: Message | None) -> bool:
    return shown is not None and shown.text.startswith(_STUB_START)


def _page_chars(shown: Message | None, cap: int) -> int:
    """Return a page's length. It is below the cap or what was shown, so it is not cut in turn."""
    if shown is None:
        return _DEFAULT_PAGE_CHARS
    room = len(shown.text)
    if _is_stub(shown):
        room = cap or sys.maxsize  # A token has at least about one character.
    chars = min(room * 2 // 3, _MAX_PAGE_CHARS)
    return max(chars, 2 * _CHARS_AROUND_MATCH)


def _page(text: str, start: int, page_chars: int) -> str:
    end = min(start + page_chars, len(text))
    what_next = f"Next: offset={end}." if end < len(text) else "That is the end."
    return f"{text[start:end]}\n[Characters {start} to {end} of {len(text)}. {what_next}]"


def _matches(text: str, search: str, offset: int, page_chars: int) -> str:
    pattern = re.compile(re.escape(search), re.IGNORECASE)
    lines: list[str] = []
    used = 0
    while match := pattern.search(text, offset):
        if lines and used >= page_chars - 2 * _CHARS_AROUND_MATCH:
            lines.append(f"[There is more. Search again with offset={offset}.]")
            break
        start = max(match.start() - _CHARS_AROUND_MATCH, 0)
        offset = match.end() + _CHARS_AROUND_MATCH
        line = f"[offset {start}] {text[start:offset]}"
        lines.append(line)
        used += len(line)
    if not lines:
        return "No match."
    return "\n".join(lines)
