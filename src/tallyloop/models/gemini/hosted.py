"""Gemini's built-in tools: how they are asked for, and how their parts are read."""

from tallyloop.core.hosted import HOSTED_NAMES, HostedSupport, HostedTool, WebSearch
from tallyloop.models.json_fields import Json, list_at, text_at, without_empty

# Only Vertex AI can block domains, so a model's profile must also allow that.
SUPPORT = HostedSupport(HOSTED_NAMES, ("blocked_domains",))


def declaration(tool: HostedTool) -> Json:
    """Return an entry of `tools`."""
    if isinstance(tool, WebSearch):
        return {"googleSearch": without_empty({"excludeDomains": tool.blocked_domains})}
    return {"codeExecution": {}}


def use_in(part: Json) -> tuple[str, str]:
    """Return the hosted tool that a part calls and what it asks, which are empty for any other."""
    if "executableCode" in part:
        return "code_execution", text_at(part["executableCode"], "code")
    if text_at(part.get("toolCall"), "toolType").startswith("GOOGLE_SEARCH"):
        return "web_search", "\n".join(queries_in(part["toolCall"].get("args"), "queries"))
    return "", ""


def queries_in(fields: object, key: str) -> list[str]:
    """Return the search queries that are listed under `key`. An empty one is not billed."""
    return [query for query in list_at(fields, key) if query and isinstance(query, str)]
