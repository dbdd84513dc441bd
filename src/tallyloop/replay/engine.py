"""`replay` and `replay_recording`, which run a recorded session against a configuration."""

from collections.abc import Sequence
from typing import Any

from tallyloop.config.agent_config import AgentConfig, configured
from tallyloop.core.errors import ConfigError, StateError
from tallyloop.core.events import TraceContext
from tallyloop.core.limits import require_count
from tallyloop.core.records import CallOpened, Entry
from tallyloop.loop.ids import new_id
from tallyloop.replay.cursor import begins_turn
from tallyloop.replay.output_check import GivenTypes
from tallyloop.replay.recording import Recording, read_recording
from tallyloop.replay.report import ReplayReport
from tallyloop.replay.walk import Replay, Walk
from tallyloop.store.store import Location


async def replay(
    store: Location,
    session: str,
    config: AgentConfig,
    *,
    deps: Any = None,
    output: Any = None,
    from_turn: int = 1,
) -> ReplayReport:
    """Run a stored session against today's configuration, and report the first difference.

    Replies and tool results come from the journal. No model is called, no tool runs, no server is
    started and nothing is written. Hooks, validators and the `system`, `enabled` and `approval`
    functions do run, since they are what is being checked.

    Args:
        store: A store, or its path or URL.
        session: The session's id. It may be running, paused or failed.
        config: The agent as it is today, with any settings that the session was given as keywords.
            It needs no model, and a model needs no key.
        deps: What its functions find in their context, in place of the configuration's. Without
            any, what depends on them is listed as unchecked.
        output: The type of answer that was passed to `ask`, or such types by turn: `{2: Invoice}`.
        from_turn: The first turn to check, for a session whose configuration changed midway.

    Raises:
        UnknownSession: The store has no such session.
        StateError: The session is empty or has been forgotten.
        ConfigError: An argument cannot be used.

    Example:
        report = await replay("agents.db", "ticket-7", config)
        assert report.same, str(report)
    """
    recording = await read_recording(store, session)
    return await replay_recording(recording, config, deps=deps, output=output, from_turn=from_turn)


async def replay_recording(
    recording: Recording,
    config: AgentConfig,
    *,
    deps: Any = None,
    output: Any = None,
    from_turn: int = 1,
) -> ReplayReport:
    """Do `replay` for a recording that has been read already. The other arguments are the same.

    Raises:
        StateError: The session's journal is empty or damaged.
        ConfigError: An argument cannot be used.
    """
    if not isinstance(config, AgentConfig):
        raise ConfigError(
            f"config must be an AgentConfig, not a {type(config).__name__}. "
            "A session has its own as `session.config`, and `load_agent` reads one from a file."
        )
    session = recording.session
    entries = recording.journals.get(session)
    if not entries:
        raise StateError(f"Session {session} has nothing to replay. It is empty or was forgotten.")
    require_count("from_turn", from_turn, least=1)
    turns = sum(begins_turn(entry.record) for entry in entries)
    if from_turn > max(turns, 1):
        raise ConfigError(f"from_turn is {from_turn}, and session {session} ends at turn {turns}.")

    config = configured(config, {} if deps is None else {"deps": deps})
    shared = Replay(recording)
    format = recording.format
    notes = shared.notes
    notes.session = session
    if format == 1:
        notes.skip(
            "What format 1 did not record",
            "That is the room that each request had, which tools were an MCP server's, whether a "
            "type was the configuration's, and whether a compaction was asked for.",
        )
    if not any(type(entry.record) is CallOpened for entry in entries):
        why = "The session has made no request. A fork's or an import's history is not replayed."
        notes.skip("The whole configuration", why, avoidable=True)
    with notes.quieting_the_log():
        trace, given = _trace_of(session, entries), GivenTypes(output, entries)
        is_subagent = trace.parent_session_id is not None  # Its parent may have had a budget.
        walk = Walk(shared, trace, config, given, parent_has_budget=is_subagent)
        difference = await walk.run(from_turn)
    return ReplayReport(
        session, difference, recording.totals, shared.steps, notes.unchecked, format
    )


def _trace_of(session: str, entries: Sequence[Entry]) -> TraceContext:
    """Return the ids of a session, which may itself be a sub-agent's."""
    rows = (entry.record.row for entry in entries if type(entry.record) is CallOpened)
    row = next(rows, None)
    if row is None or row.parent_session is None:
        return TraceContext(agent_id=new_id(), session_id=session)
    return TraceContext(
        agent_id=new_id(),
        depth=1,
        session_id=session,
        parent_session_id=row.parent_session,
        root_session_id=row.root_session,
    )
