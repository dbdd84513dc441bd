"""An agent's tools as tool search sees them, and the tool with which a model searches them."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import count

from msgspec.structs import replace

from tallyloop.context.tool_index import ranked
from tallyloop.core import codec, tool_results
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec
from tallyloop.core.protocols import ToolExecutor
from tallyloop.core.text import excerpt

# It says nothing of the catalogue, so that a change in that leaves the prompt cache alone.
SPEC = ToolSpec(
    "search_tools",
    "Find tools for a task. You have many more tools than are listed, and can call one once you "
    "have found it. Search before you say that you cannot do something.",
    {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What the tool should do, in keywords."}
        },
        "required": ["query"],
    },
    idempotent=True,
)
# The key in a search result's metadata under which the journal has the names that it found.
FOUND = "found_tools"
RESULTS_PER_SEARCH = 5

Offer = Callable[[ToolSpec, RunContext], Awaitable[ToolSpec | None]]


def is_search_tool(spec: ToolSpec) -> bool:
    """Say whether this is the search tool, under whichever name it was given."""
    return spec.name.startswith(SPEC.name) and replace(spec, name=SPEC.name) == SPEC


class Catalogue:
    """One list of tools, sorted into those that are always on offer and those that must be found.

    Args:
        specs: All the tools that the model may be told of.
        always_offered: The names of those that need no search, besides handoffs and final tools.

    Attributes:
        search_tool: The search tool, under a name that no other tool has.
        standing: The tools that every request has, the search tool first.
        searchable: The other tools, by name.
        sizes: The bytes of each tool's definition, by name.
        total_size: Their sum.
    """

    def __init__(self, specs: Sequence[ToolSpec], always_offered: Collection[str]) -> None:
        self._by_name: dict[str, ToolSpec] = {}
        for spec in specs:
            self._by_name.setdefault(spec.name, spec)
        self._specs = tuple(self._by_name.values())
        self._definitions = tuple(map(_definition, self._specs))
        self.sizes = dict(zip(self._by_name, map(len, self._definitions), strict=True))
        self.total_size = sum(self.sizes.values())
        self.search_tool = replace(SPEC, name=_free_name(self._by_name))
        # A model that cannot see how to hand over or to finish would not think of searching for it.
        self.searchable = {
            spec.name: spec
            for spec in self._specs
            if not (spec.handoff or spec.final or spec.name in always_offered)
        }
        others = (spec for spec in self._specs if spec.name not in self.searchable)
        self.standing = (self.search_tool, *others)

    def matches(self, query: str) -> list[ToolSpec]:
        """Return the tools that match, best first. A query that is a tool's name puts it first."""
        matches = [self._specs[position] for position in ranked(self._definitions, query)]
        if named := self._by_name.get(query.strip()):
            return [named, *(spec for spec in matches if spec is not named)]
        return matches

    def executor(self, offer: Offer) -> ToolExecutor:
        """Return what runs the search tool. It finds no tool for which `offer` gives `None`."""
        return _SearchTool(self, offer)

    def refusal(self, call: ToolCall) -> ToolResult:
        """Return the result for a call of a tool that was not on offer.

        The model wrote its arguments without seeing the tool's description or schema. It must not
        learn from the answer whether a tool that may be disabled exists.
        """
        spec = self.searchable.get(call.name)
        if spec is not None and not spec.conditional:
            reason = "its tool had not been loaded. Now it is, so read it and call it again"
        else:
            name = excerpt(call.name, 80)
            reason = f"no tool {name!r} is on offer. Find one with {self.search_tool.name}"
        return tool_results.not_run(call, reason)


class _SearchTool(ToolExecutor):
    def __init__(self, catalogue: Catalogue, offer: Offer) -> None:
        self._catalogue = catalogue
        self._offer = offer

    @property
    def specs(self) -> Sequence[ToolSpec]:
        return (self._catalogue.search_tool,)

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        query = (call.arguments or {}).get("query")
        if not isinstance(query, str) or not query.strip():
            return tool_results.failed(
                call, "query must be text that says what the tool should do."
            )
        found: list[str] = []
        for spec in await asyncio.to_thread(self._catalogue.matches, query):
            if await self._offer(spec, context.run):
                found.append(spec.name)
                if len(found) == RESULTS_PER_SEARCH:
                    break
        if not found:
            return ToolResult("No tool matches. Try other keywords, or English ones.", call.id)
        # Without the first sentence, a small model takes the search for the task itself.
        text = "Nothing is done yet. Now call the tool that fits the request. Best match first: "
        text += ", ".join(found)
        return ToolResult(text, call.id, metadata={FOUND: found})


def _definition(spec: ToolSpec) -> bytes:
    """Return a tool as JSON. A schema that is not JSON is left out, so that search still works."""
    try:
        return codec.dumps((spec.name, spec.description or "", spec.parameters))
    except (TypeError, ValueError, RecursionError):
        return codec.dumps((spec.name, spec.description or "", {}))


def _free_name(taken: Collection[str]) -> str:
    if SPEC.name not in taken:
        return SPEC.name
    numbered = (f"{SPEC.name}_{number}" for number in count(2))
    return next(name for name in numbered if name not in taken)
