"""The built-in tools of OpenAI's Responses protocol: how they are asked for, and read."""

from msgspec.structs import asdict

from tallyloop.core.hosted import HOSTED_NAMES, SEARCH_OPTIONS, HostedSupport, HostedTool, WebSearch
from tallyloop.core.messages import Citation
from tallyloop.models.json_fields import Json, count_at, list_at, text_at, without_empty

SUPPORT = HostedSupport(HOSTED_NAMES, SEARCH_OPTIONS, with_schema=True)

_CITATION_TYPES = ("url_citation", "file_citation", "container_file_citation")


def declaration(tool: HostedTool) -> Json:
    """Return an entry of `tools`. An "auto" container is that of an earlier call, or a new one."""
    if not isinstance(tool, WebSearch):
        return {"type": "code_interpreter", "container": {"type": "auto"}}
    filters = {"allowed_domains": tool.allowed_domains, "blocked_domains": tool.blocked_domains}
    location = tool.location and {"type": "approximate", **without_empty(asdict(tool.location))}
    options = {"filters": without_empty(filters), "user_location": location}
    return {"type": "web_search", **without_empty(options)}


def max_tool_calls(tools: tuple[HostedTool, ...]) -> int | None:
    """Return the bound on searches, which this protocol applies to all built-in tools together."""
    return next((tool.max_uses for tool in tools if isinstance(tool, WebSearch)), None)


def use_in(item: Json) -> tuple[str, str]:
    """Return the hosted tool that an item used and what it asked, which are empty for any other."""
    if item.get("type") == "code_interpreter_call":
        return "code_execution", text_at(item, "code")
    if item.get("type") != "web_search_call":
        return "", ""
    action = item.get("action")
    if queries := list_at(action, "queries"):
        return "web_search", "\n".join(map(str, queries))
    return "web_search", text_at(action, "query") or text_at(action, "url")


def is_search(item: Json) -> bool:
    """Say whether an item is a search, which has a fee. To open a page or look in it has none."""
    if item.get("type") != "web_search_call" or item.get("status") == "failed":
        return False
    return text_at(item.get("action"), "type") in ("search", "")


def citation_of(annotation: object, offset: int) -> Citation | None:
    """Read an annotation of some text that begins at `offset` in its part, if it is a citation."""
    if not isinstance(annotation, dict) or annotation.get("type") not in _CITATION_TYPES:
        return None
    start = count_at(annotation, "start_index", "index") or 0
    end = count_at(annotation, "end_index", "index")
    return Citation(
        text_at(annotation, "url"),
        text_at(annotation, "title") or text_at(annotation, "filename"),
        start=offset + start,
        end=None if end is None else offset + end,
    )
