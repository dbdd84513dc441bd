"""`go_live`, which continues a recording on a fork with a real model.

The fork is an ordinary session, but for the `ToolRestriction` in its first record. The loop keeps
to that, so nothing here has to be present when the fork is resumed.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tallyloop.config.agent_config import AgentConfig, configured
from tallyloop.config.checks import Model
from tallyloop.core import decide
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import AgentInteractionError, ConfigError, StateError
from tallyloop.core.fold import fold
from tallyloop.core.messages import Stop, ToolCall
from tallyloop.core.restriction import ToolRestriction
from tallyloop.core.state import RunOutcome
from tallyloop.core.text import require_name
from tallyloop.loop.ids import new_id, now_ms
from tallyloop.replay.allowing import refuse_misspelt_names, restriction_for
from tallyloop.replay.cursor import begins_turn
from tallyloop.replay.engine import replay_recording
from tallyloop.replay.live_report import LiveReport
from tallyloop.replay.points import Point, find_point, inputs_from, run_at
from tallyloop.replay.recording import Recording, read_recording
from tallyloop.replay.report import Difference
from tallyloop.session.session import Session
from tallyloop.store.store import Location


async def go_live(
    recording: Recording,
    config: AgentConfig,
    *,
    store: Location,
    step: int | None = None,
    turn: int | None = None,
    model: Model | None = None,
    allow: Iterable[str] = (),
    later_inputs: bool = False,
    id: str | None = None,
    deps: Any = None,
    output: Any = None,
    cancel: CancelToken | None = None,
    on_fork: Callable[[Session], Awaitable[object]] | None = None,
) -> LiveReport:
    """Continue a recording on a new session, with a real model. This spends money.

    A tool call that matches a later one of the recording gets its result, and nothing runs. Any
    other runs only if `allow` names its tool. That rule is stored with the fork, so it also holds
    when the fork is resumed, approved or asked more. The recorded session is not written.

    Args:
        recording: One from `read_recording` or `load_recording`.
        config: The agent to try. If it has no limits or labels, those of the recording apply.
        store: Where the fork and its ledger rows go.
        step: The first reply to ask the model for, counted from 1. With neither this nor `turn`,
            it is that of the step with the first difference.
        turn: The first of the user's inputs to send again, counted from 1.
        model: A model to use in place of the configuration's.
        allow: The names of the tools that may really run. Their approvals still apply.
        later_inputs: Whether to send the recording's later inputs too, each once the last has its
            answer. By default the fork stops at the end of the turn.
        id: The fork's id. The default is a new one.
        deps: As for `Session`.
        output: The type of answer that was passed to `ask`, or such types by turn, as for `replay`.
        cancel: Stops the run when it is cancelled.
        on_fork: Is awaited with the open fork before any model is called, as to note its id.

    Returns:
        The report. If a run ends with an error, that is in the report and is not raised.

    Raises:
        ConfigError: There is no such point, or no difference to start from, or the configuration
            cannot run. Or `allow` misspells a tool, or lacks that of the sub-agent which has the
            difference. No fork was made.
        StateError: A session of that `id` exists.

    Example:
        recording = await read_recording("agents.db", "ticket-7")
        report = await go_live(recording, config, store="agents.db", turn=1, model="openai:gpt-5")
        print(report.fork, report.totals.cost_usd, report.refused)
    """
    allowed = (allow,) if isinstance(allow, str) else tuple(allow)
    for name in allowed:
        require_name("The name of a tool to allow", name)
    if step is not None and turn is not None:
        raise ConfigError("Give a step or a turn to go live from, not both.")
    difference = None
    if step is None and turn is None:
        difference = await _first_difference(recording, config, deps, output)
    point = find_point(recording, step=step, turn=turn, difference=difference)

    entries = recording.journals[recording.session]
    inputs = inputs_from(entries, point)
    # Each run starts with an input, or else goes on from the entry at the point.
    starts = inputs if point.has_input else [entries[point.seq - 1], *inputs]
    wanted = starts if later_inputs else starts[:1]
    outputs = [_output_for(entries, start, output) for start in wanted]

    config = _with_recorded_settings(configured(config, {}), entries, starts[0])
    if model is not None:
        config = config.replace(model=model)
    refuse_misspelt_names(allowed, config, recording)
    restriction = restriction_for(recording, point, allowed, difference)
    session = Session(config, id=new_id() if id is None else id, store=store, deps=deps)
    async with session.store:
        await _store_fork(session, recording, point, restriction)
        async with session:
            if on_fork is not None:
                await on_fork(session)
            outcomes, error = await _run(session, point, wanted, outputs, cancel)
        fork = await read_recording(session.store, session.id)
    served, ran, refused = _calls_in(fork)
    return LiveReport(
        source=recording.session,
        fork=session.id,
        turn=point.turn,
        step=point.step,
        served=served,
        ran=ran,
        refused=refused,
        totals=fork.totals,
        outcomes=outcomes,
        error=error,
        inputs_left=len(starts) - len(outcomes) - (1 if error else 0),
    )


async def _first_difference(
    recording: Recording, config: AgentConfig, deps: Any, output: Any
) -> Difference:
    report = await replay_recording(recording, config, deps=deps, output=output)
    if report.difference is None:
        raise ConfigError(
            f"Session {recording.session} replays unchanged, so there is no difference to go live "
            "from. Give a step or a turn."
        )
    return report.difference


def _output_for(entries: Sequence[r.Entry], start: r.Entry, output: Any) -> Any:
    """Return the type to give a run in place of the configuration's, if it had its own."""
    run = run_at(entries, start.seq)
    if run is None or run.output is None:
        return None
    if isinstance(output, Mapping):
        output = output.get(sum(begins_turn(entry.record) for entry in entries[: start.seq]))
    if run.output_given and output is None:
        raise ConfigError(
            f"A run was asked for an answer of the type {run.output.name}, which is not its "
            "agent's. Go live from Python, and give that type as `output`."
        )
    # Format 1 did not record whose type it was.
    return output if run.output_given or run.format == 1 else None


def _with_recorded_settings(
    config: AgentConfig, entries: Sequence[r.Entry], start: r.Entry
) -> AgentConfig:
    """Fill in the recorded run's limits and labels, which are often given to each session."""
    run = run_at(entries, start.seq)
    if config.limits is None and run is not None:
        config = config.replace(limits=run.limits)
    if config.labels is None:
        labels = run.labels if run is not None else None
        config = config.replace(labels=fold(entries).labels if labels is None else labels)
    return config


async def _store_fork(
    session: Session, recording: Recording, point: Point, restriction: ToolRestriction
) -> None:
    """Save the fork's first record, once it is known that the fork could run."""
    state = fold(recording.journals[recording.session][: point.seq])
    forked = decide.fork(recording.session, state, labels=dict(session.config.labels or {}))
    entries = [r.Entry(1, new_id(), now_ms(), replace(forked, restriction=restriction))]
    first_state = fold(entries)
    await session.agent.preflight(first_state, resuming=False)
    exists = StateError(f"Session {session.id} exists already. Give the fork another id.")
    if session.id in recording.journals:  # Even to take its lease would be to write to it.
        raise exists
    lease = await session.store.acquire(session.id)
    try:
        if lease.head:
            raise exists
        await lease.save(first_state, entries)
    finally:
        await lease.release()


async def _run(
    session: Session,
    point: Point,
    starts: list[r.Entry],
    outputs: list[Any],
    cancel: CancelToken | None,
) -> tuple[tuple[RunOutcome, ...], AgentInteractionError | None]:
    """Make a run for each start, until one pauses, meets a limit or fails."""
    outcomes: list[RunOutcome] = []
    for start, output in zip(starts, outputs, strict=True):
        record = start.record
        try:
            if start.seq == point.seq or type(record) is not r.InputAppended:
                outcome = await session.resume(cancel, output=output)
            elif record.changed_by:  # A hook has rewritten it, and must not do so twice.
                await session.add(record.message)
                outcome = await session.resume(cancel, output=output)
            else:
                outcome = await session.ask(record.message, cancel, output=output)
        except AgentInteractionError as error:
            return tuple(outcomes), error
        outcomes.append(outcome)
        if outcome.stop in (Stop.PAUSED, Stop.LIMIT):
            break
    return tuple(outcomes), None


def _calls_in(fork: Recording) -> tuple[tuple[ToolCall, ...], ...]:
    """Return the tool calls that were served, those that ran, and those that were refused."""
    calls: dict[str, ToolCall] = {}
    served, refused = [], []
    ran: dict[str, ToolCall] = {}  # A sub-agent's call is started again after each pause.
    for entries in fork.journals.values():
        for entry in entries:
            match entry.record:
                case r.Replied(message=message):
                    calls |= {call.id: call for call in message.tool_calls}
                case r.ToolChecked(call=id, arguments=dict(arguments)):
                    calls[id] = replace(calls[id], arguments=arguments)
                case r.ToolDispatched(call=id):
                    ran[id] = calls[id]
                case r.ToolSettled(result=result, served=int()):
                    served.append(calls[result.call_id])
                case r.ToolSettled(result=result, restricted=True):
                    refused.append(calls[result.call_id])
    return tuple(served), tuple(ran.values()), tuple(refused)
