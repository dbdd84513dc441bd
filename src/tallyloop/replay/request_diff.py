"""Says how a request that was prepared again, or an end in its place, differs from the run's."""

from collections.abc import Sequence

from tallyloop.config.request import build_request
from tallyloop.core import decide
from tallyloop.core import records as r
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.sequences import common_length
from tallyloop.core.state import AgentState
from tallyloop.replay import limit_check
from tallyloop.replay.findings import Finding
from tallyloop.replay.limit_check import GOES_ON
from tallyloop.replay.preparation import SHAPING, NeedsSummary, Preparation
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime
from tallyloop.replay.wording import message_text, messages_text

# Of two requests, this many messages are shown from the first that differs.
_MESSAGES_SHOWN = 6


def _shaping(records: Sequence[r.Record]) -> list[r.Record]:
    return [record for record in records if isinstance(record, SHAPING)]


def first_departure(recorded: Preparation, written: Sequence[r.Record]) -> int:
    """Return the number of the first recorded entry that the loop has not made again."""
    now = iter(_shaping(written))
    for entry in recorded.entries:
        if isinstance(entry.record, SHAPING) and entry.record != next(now, None):
            return entry.seq
    return recorded.state.seq + 1


def compare_requests(
    recorded: Preparation,
    written: Sequence[r.Record],
    state: AgentState,
    model: GenerativeModel,
    failure: Exception | None,
) -> Finding | None:
    """Compare the messages of a recorded request with those of the one that was just prepared.

    Args:
        recorded: The run's preparation.
        written: What the loop has recorded this time.
        state: The state after that.
        model: The model that the request is for.
        failure: The `NeedsSummary` or `ContextOverflow` that broke the preparation off, if any.
    """
    if isinstance(failure, NeedsSummary):
        summary = "The context is now compacted here, with a summary that the run did not have."
        return Finding(DifferenceKind.COMPACTION, summary, GOES_ON, "A summary is asked for first.")
    if failure is not None:
        summary = "This request no longer fits the model's window."
        return Finding(DifferenceKind.COMPACTION, summary, GOES_ON, str(failure))
    if decide.out_of_rounds(recorded.state) != decide.out_of_rounds(state):
        may_call, may_not = "The model may call tools.", "The model may call no more tools."
        if decide.out_of_rounds(recorded.state):
            summary = "The run reached max_rounds here, and that has been raised or lifted."
            return Finding(DifferenceKind.LIMIT, summary, may_not, may_call)
        summary = "max_rounds now makes this the run's last request."
        return Finding(DifferenceKind.LIMIT, summary, may_call, may_not)

    # The same records make the same request from the same state, so most need not be built.
    old_records, new_records = _shaping(recorded.records), _shaping(written)
    if old_records == new_records:
        return None
    old = build_request(recorded.state, model=spec_of(model)).messages
    new = build_request(state, model=spec_of(model)).messages
    if old == new:
        return None
    first = common_length(old, new)
    was, text = (messages_text(each[first : first + _MESSAGES_SHOWN]) for each in (old, new))

    changed = [each for each in old_records if each not in new_records]
    changed += [each for each in new_records if each not in old_records]
    kinds = {type(record) for record in changed}
    if r.AnswerRejected in kinds:
        summary = "on_answer now decides differently on a final tool's result."
        return Finding(DifferenceKind.HOOK, summary, was, text)
    if not kinds <= {r.Cut, r.CompactionPoint}:
        return Finding(DifferenceKind.MESSAGES, "This request has other messages.", was, text)
    if r.CompactionPoint in kinds:
        summary = "The context is compacted differently before this request."
        return Finding(DifferenceKind.COMPACTION, summary, was, text)
    reasons = ", ".join(sorted({cut.reason for cut in changed if type(cut) is r.Cut}))
    summary = f"Message {first + 1} of this request is cut differently ({reasons})."
    return Finding(DifferenceKind.CUT, summary, was, text)


def ending_in(records: Sequence[r.Record]) -> r.Record | None:
    """Return the first record that ends the run or sends its answer back, if there is one."""
    endings = (r.Answered, r.AnswerRejected, r.RunHalted, r.RunBlocked, r.RunFailed)
    return next((record for record in records if isinstance(record, endings)), None)


def compare_endings(
    runtime: ReplayRuntime, recorded: r.Record | None, now: r.Record | None
) -> Finding | None:
    """Compare what followed a round. `None` stands for a call of the model."""
    if recorded == now:
        return None
    was, text = _ending_text(recorded), _ending_text(now)
    if type(now) is r.RunHalted:
        return limit_check.stops_now(now.reason)._replace(recorded=was)
    if now is None and type(recorded) is r.Answered:
        if runtime.journal.state.run.output is not None:
            try:
                runtime.parse_answer(recorded.text)
            except ValueError as error:
                summary = f"This answer no longer parses as {runtime.answer_form()[0].name}."
                return Finding(DifferenceKind.ANSWER, summary, was, f"{error}\n{text}")
        return Finding(DifferenceKind.FINAL, "A tool's result no longer ends the run.", was, text)
    if type(now) is r.Answered and not isinstance(recorded, r.Answered | r.RunBlocked):
        return Finding(DifferenceKind.FINAL, "A tool's result now ends the run.", was, text)
    summary = "on_answer now decides differently on a final tool's result."
    if recorded is None:
        summary = "A hook or another of the configuration's functions now stops the run here."
    return Finding(DifferenceKind.HOOK, summary, was, text)


def _ending_text(record: r.Record | None) -> str:
    match record:
        case r.Answered(text=text):
            return f"The run ends with this answer:\n{text}"
        case r.AnswerRejected(message):
            return message_text(message)
        case r.RunHalted(reason) | r.RunBlocked(reason) | r.RunFailed(reason):
            return f"The run stops: {reason}"
    return GOES_ON
