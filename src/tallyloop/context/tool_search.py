"""Chooses which of many tools a request carries, from what the journal says was found and used.

A search's result lists the tools that it found, and stays in the history whatever is cut from it.
So the tools on offer follow from the history, and go with it through a restart, a fork or a rewind.
The messages that a compaction has replaced are not read again, since they may not be in memory.
What they found lives on in the recorded prefix, until newer finds take its place.
"""

from collections.abc import Sequence

from tallyloop.context.tool_catalogue import FOUND, RESULTS_PER_SEARCH, Catalogue, is_search_tool
from tallyloop.core.messages import AssistantMessage, Message, ToolResult, ToolSpec
from tallyloop.core.request import Memo
from tallyloop.core.state import AgentState

# This many found tools are kept whatever their size. A catalogue with no more is offered whole.
_ALWAYS_ROOM_FOR = 2 * RESULTS_PER_SEARCH
_MOST_FOUND = 20
# Sizes are in bytes. This leaves a margin for a tenth in tokens, with the built-in tools.
_SHARE_OF_CATALOGUE = 0.08


class ToolSearch:
    """Tool search for one agent. It keeps what one round can reuse from the round before."""

    def __init__(self) -> None:
        self._memo = Memo()

    def catalogue(self, specs: Sequence[ToolSpec], always_offered: set[str]) -> Catalogue | None:
        """Return the catalogue of these tools, or `None` if they are too few for search to pay."""
        catalogue = self._memo.value(
            Catalogue, (tuple(specs), always_offered), lambda: Catalogue(specs, always_offered)
        )
        return catalogue if len(catalogue.searchable) > _ALWAYS_ROOM_FOR else None

    def found(
        self, catalogue: Catalogue, state: AgentState, *, handles_many: bool
    ) -> list[ToolSpec]:
        """Return the found tools that the next request carries, if they are enabled.

        Those that the last request had keep their order, and new ones follow. The answer is the
        same once it has been recorded as the prefix, and after a compaction.

        Args:
            catalogue: The tools that there are now.
            state: The agent's state.
            handles_many: False for a model so small that it gets only one search's worth.
        """
        messages = tuple(state.history.tail(state.view.start))
        recent = self._memo.digest(_Recent, messages, lambda: _Recent(catalogue), catalogue).names
        offered = [spec.name for spec in state.prefix.tools if spec.name in catalogue.searchable]
        # What the compacted messages found is known only from the last request's tools.
        if state.view.compaction and any(map(is_search_tool, state.prefix.tools)):
            recent = list(dict.fromkeys([*recent, *reversed(offered)]))
        most = _MOST_FOUND if handles_many else RESULTS_PER_SEARCH
        kept = _as_many_as_fit(recent[:most], catalogue)
        in_order = dict.fromkeys([*(name for name in offered if name in kept), *kept])
        return [catalogue.searchable[name] for name in in_order]


class _Recent:
    """The tools that a conversation has most recently found or called."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._replies = 0
        self._searches: set[str] = set()  # The ids of the latest reply's searches.
        self._priorities: dict[str, tuple[int, int]] = {}  # The lowest comes first.

    @property
    def names(self) -> list[str]:
        """The newest first. Within a round come its calls, each search's best match, and so on."""
        return sorted(self._priorities, key=lambda name: (self._priorities[name], name))

    def add(self, message: Message) -> None:
        if type(message) is AssistantMessage:
            calls = message.tool_calls
            search = self._catalogue.search_tool.name
            self._priorities = {name: self._priorities[name] for name in self.names[:_MOST_FOUND]}
            self._replies += 1
            self._searches = {call.id for call in calls if call.name == search}
            for call in calls:
                self._note(call.name, rank=0)
        elif type(message) is ToolResult and message.call_id in self._searches:
            found = (message.metadata or {}).get(FOUND)
            if isinstance(found, list):
                for rank, name in enumerate(found, 1):
                    self._note(str(name), rank)

    def _note(self, name: str, rank: int) -> None:
        if name in self._catalogue.searchable:
            priority = (-self._replies, rank)
            self._priorities[name] = min(priority, self._priorities.get(name, priority))


def _as_many_as_fit(names: list[str], catalogue: Catalogue) -> list[str]:
    """Return the start of `names` that keeps a request within its share of the catalogue."""
    room = catalogue.total_size * _SHARE_OF_CATALOGUE
    room -= sum(catalogue.sizes.get(spec.name, 0) for spec in catalogue.standing)
    for position, name in enumerate(names):
        room -= catalogue.sizes[name]
        if room < 0 and position >= _ALWAYS_ROOM_FOR:
            return names[:position]
    return names
