"""Makes the `ToolRestriction` of a fork that goes live, and checks the names that it allows."""

import difflib
from collections.abc import Sequence

from tallyloop.config.agent_config import AgentConfig
from tallyloop.core import records as r
from tallyloop.core.defaults import with_defaults
from tallyloop.core.errors import ConfigError
from tallyloop.core.protocols import ToolExecutor
from tallyloop.core.restriction import ToolRestriction
from tallyloop.replay.points import Point, calls_from
from tallyloop.replay.recording import Recording
from tallyloop.replay.report import Difference
from tallyloop.replay.tools import has_unlisted_tools
from tallyloop.tools.toolbox import subagents_in

# A name that is at least this much like a tool's is taken for a misspelling of it.
_LEAST_LIKENESS = 0.8


def restriction_for(
    recording: Recording, point: Point, allowed: Sequence[str], difference: Difference | None
) -> ToolRestriction:
    """Return what a fork from `point` may run, and the recorded results that it is served.

    If the fork is to try a difference inside a sub-agent, that sub-agent must run again. So its
    recorded answers are not served.

    Raises:
        ConfigError: The tool of that sub-agent is not allowed.
    """
    to_run = [call.tool for call in difference.via] if difference else []
    if missing := [name for name in dict.fromkeys(to_run) if name not in allowed]:
        raise ConfigError(
            f"The difference is in a sub-agent, which must run for it to be tried. Allow "
            f"{' and '.join(missing)}, or give a step to go live from."
        )
    calls = (call for call in calls_from(recording, point) if call.name not in to_run)
    return ToolRestriction(tuple(allowed), tuple(calls))


def refuse_misspelt_names(
    allowed: Sequence[str], config: AgentConfig, recording: Recording
) -> None:
    """Raise `ConfigError` for a name that no known tool has, but that is close to one.

    Any other name is accepted, since a tool may run an agent whose tools are not declared.
    """
    known = _tool_names(config)
    if known is None:
        return
    for entries in recording.journals.values():
        for entry in entries:
            if type(entry.record) is r.PrefixChanged:
                known.update(spec.name for spec in entry.record.prefix.tools)
    for name in allowed:
        close = difflib.get_close_matches(name, known, n=1, cutoff=_LEAST_LIKENESS)
        if close and name not in known:
            raise ConfigError(f"There is no tool {name} to allow. Did you mean {close[0]}?")


def _tool_names(config: AgentConfig) -> set[str] | None:
    """Return the tools of an agent and all beneath it, or `None` if some are not listed yet."""
    names: set[str] = set()
    unvisited = list(config.agents().values())
    while unvisited:
        executor = unvisited.pop().executor
        if has_unlisted_tools(executor):
            return None
        tools = with_defaults(executor, ToolExecutor)
        for name, subagent in subagents_in(executor).items():
            if name not in names:
                unvisited += subagent.agents().values()
        names.update(spec.name for spec in tools.specs)
        names.update(hosted.name for hosted in tools.hosted_tools)
    return names
