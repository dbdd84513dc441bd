"""The points of a recording from which it can go live, and what comes after each."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tallyloop.core import records as r
from tallyloop.core.errors import ConfigError
from tallyloop.core.fold import fold
from tallyloop.core.limits import require_count
from tallyloop.core.messages import AssistantMessage, ToolStatus
from tallyloop.core.restriction import RecordedCall
from tallyloop.core.state import AgentState, Phase
from tallyloop.replay.cursor import begins_turn
from tallyloop.replay.recording import Recording
from tallyloop.replay.report import Difference


class Point(NamedTuple):
    """A moment at which the model was about to be asked for a reply.

    Attributes:
        turn: The number of the latest input, counted from 1.
        step: The number of that reply, counted from 1.
        seq: The last entry that stands. If the step begins with an input, this is the one before.
        has_input: Whether the step begins with an input.
    """

    turn: int
    step: int
    seq: int
    has_input: bool


def _with_states(entries: Sequence[r.Entry]) -> Iterator[tuple[r.Entry, AgentState, AgentState]]:
    """Yield each entry with the states before and after it."""
    before = AgentState()
    for entry in entries:
        after = fold((entry,), before)
        yield entry, before, after
        before = after


def _points_in(entries: Sequence[r.Entry]) -> list[Point]:
    """Return the points of a journal in order, with at most one for each step of each turn."""
    points: dict[tuple[int, int], Point] = {}
    turn, step = 0, 1
    for entry, before, after in _with_states(entries):
        kind = type(entry.record)
        if kind is r.Replied:
            step += 1
        if begins_turn(entry.record):
            turn += 1
            points[turn, step] = Point(turn, step, before.seq, has_input=True)
        elif kind is r.Answered:  # A final tool's result took the place of the reply.
            points.pop((turn, step), None)
        elif after.phase is Phase.GENERATING:
            is_due = after.effect.number != before.effect.number and (turn, step) not in points
            # A new run would not tell the model again why its last answer will not do.
            is_sent_back = kind in (r.AnswerRejected, r.OutputRequested) and isinstance(
                before.history[-1], AssistantMessage
            )
            if is_due or is_sent_back or kind is r.InputAppended:  # That input steers the run.
                points[turn, step] = Point(turn, step, entry.seq, has_input=False)
    return list(points.values())


def find_point(
    recording: Recording, *, step: int | None, turn: int | None, difference: Difference | None
) -> Point:
    """Return the start of a step, of a turn, or of the step that has a difference.

    Raises:
        ConfigError: The recording has no such point.
    """
    points = _points_in(recording.journals[recording.session])
    if not points:
        raise ConfigError(f"Session {recording.session} never ran, so it cannot go live.")
    if difference is not None:
        return _point_of(difference, points)
    if turn is not None:
        require_count("turn", turn, least=1)
        found = [point for point in points if point.turn == turn][:1]
        asked, last = f"turn {turn}", points[-1].turn
    else:
        require_count("step", step, least=1)
        # If a turn got no reply, the step of that number is in the next one.
        found = [point for point in points if point.step == step][-1:]
        asked, last = f"step {step}", points[-1].step
    if not found:
        problem = f"Session {recording.session} has no {asked}. Its last is {last}."
        if len(recording.journals) > 1:
            problem += " Those of its sub-agents do not count."
        raise ConfigError(problem)
    return found[0]


def _point_of(difference: Difference, points: list[Point]) -> Point:
    """Return the start of a difference's step, or of the step that called its sub-agent."""
    place = difference.via[0] if difference.via else difference
    earlier = [point for point in points if (point.turn, point.step) <= (place.turn, place.step)]
    return earlier[-1] if earlier else points[0]


def inputs_from(entries: Sequence[r.Entry], point: Point) -> list[r.Entry]:
    """Return the input that a point begins with, if any, and the later ones not rewound."""
    inputs: list[tuple[int, r.Entry]] = []
    for entry, before, _ in _with_states(entries):
        record = entry.record
        if entry.seq <= point.seq:
            continue
        if type(record) is r.InputAppended:
            inputs.append((len(before.history), entry))
        elif type(record) is r.HistoryTruncated:
            own = 1 if point.has_input else 0
            inputs[own:] = [(index, each) for index, each in inputs[own:] if index < record.length]
    return [each for _, each in inputs]


def run_at(entries: Sequence[r.Entry], seq: int) -> r.RunStarted | None:
    """Return the start of the run that entry `seq` is part of, or that answers its input."""
    if begins_turn(entries[seq - 1].record):
        positions = range(seq, len(entries))
    else:
        positions = range(seq - 1, -1, -1)
    records = (entries[position].record for position in positions)
    return next((each for each in records if type(each) is r.RunStarted), None)


def calls_from(recording: Recording, point: Point) -> list[RecordedCall]:
    """Return the tool calls after a point that have a result to serve, with their sub-agents'."""
    calls: list[RecordedCall] = []
    sessions = [(recording.session, point.seq, 0)]
    seen = {recording.session}
    for session, after, depth in sessions:  # The list grows as it is read.
        # The calls of one reply finish in any order, and are served in the order of the reply.
        results: dict[str, RecordedCall | None] = {}
        for entry, before, _ in _with_states(recording.journals[session]):
            record = entry.record
            if type(record) is r.Replied:
                results |= dict.fromkeys(call.id for call in record.message.tool_calls)
            if entry.seq <= after or type(record) is not r.ToolSettled:
                continue
            slot = before.batch[record.result.call_id]
            if slot.call.id in recording.journals and slot.call.id not in seen:
                seen.add(slot.call.id)
                sessions.append((slot.call.id, 0, depth + 1))
            # Any other result is the work of a hook or a limit, which today's settings decide anew.
            was_answered = slot.starts or slot.pending or record.served is not None
            if was_answered and record.result.status is not ToolStatus.NOT_RUN:
                arguments = slot.call.arguments if slot.unedited is None else slot.unedited
                call = RecordedCall(slot.call.name, arguments or {}, record.result, depth)
                results[slot.call.id] = call
        calls += [call for call in results.values() if call is not None]
    return calls
