"""Gives the loop a recorded reply, and compares what it makes of that with the journal."""

from collections.abc import Sequence

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import AgentInteractionError
from tallyloop.core.messages import AssistantMessage, Stop
from tallyloop.core.state import AgentState
from tallyloop.loop.replies import record_reply
from tallyloop.replay import hook_check
from tallyloop.replay.cursor import Cursor
from tallyloop.replay.findings import Finding
from tallyloop.replay.models import StandInModel
from tallyloop.replay.output_check import note_unknown_type
from tallyloop.replay.report import DifferenceKind
from tallyloop.replay.runtime import ReplayRuntime
from tallyloop.replay.wording import message_text


async def check_reply(runtime: ReplayRuntime, cursor: Cursor) -> Finding | None:
    """Check the reply at the cursor, and pass it with all that the loop recorded because of it."""
    start, before = runtime.journal.state, cursor.state
    recorded = _with_consequences(cursor)
    replied = recorded[0]
    assert type(replied) is r.Replied
    cursor.advance(len(recorded))
    then_failed = type(cursor.peek()) is r.RunFailed

    message = replied.message
    may_be_answer = not message.tool_calls or replied.ends is not None
    if not runtime.knows_type and may_be_answer:
        note_unknown_type(runtime, before.run.output)
        return None
    if replied.rewritten:
        finding = _check_parses(runtime, before, message.text)
        return finding or await hook_check.check_rewritten_answer(runtime, replied)

    model = runtime.components.models[-1]
    if isinstance(model, StandInModel) and not model.is_configured:
        # The model's own limit on continuations is not known, so it is whatever it had to be.
        model.max_truncated_resumes = before.run.truncations
        if replied.ends is not Stop.MAX_TOKENS:
            model.max_truncated_resumes += 1
    # Whether a request carries the schema is up to the model, and shows in what followed.
    asked = recorded[-1]
    schema_was_sent = type(asked) is not r.OutputRequested or asked.repair

    async def check() -> Finding | None:
        runtime.journal.restore(start)
        await _take_reply(runtime, message, schema_was_sent=schema_was_sent)
        now = runtime.journal.written
        if then_failed and now[:-1] == recorded and type(now[-1]) is r.RunFailed:
            return None  # It was out of retries, and still is.
        return _compare_consequences(runtime, before, recorded, now)

    if runtime.components.hooks.on_answer and may_be_answer:
        return await runtime.notes.confirmed("What on_answer decides", check)
    return await check()


async def _take_reply(
    runtime: ReplayRuntime, reply: AssistantMessage, *, schema_was_sent: bool
) -> None:
    """Record what follows from a reply as if the model had just given it, and try no other."""
    model = runtime.components.models[-1]
    try:
        problem = await record_reply(
            runtime, reply, model, CancelToken(), schema_was_sent=schema_was_sent
        )
        if problem:
            runtime.journal.end(problem)
    except AgentInteractionError as error:
        runtime.journal.end(error)


def _with_consequences(cursor: Cursor) -> list[r.Record]:
    """Return the reply, the results of calls that it was not allowed, and any request for more."""
    replied = cursor.peek()
    assert type(replied) is r.Replied
    calls = replied.message.tool_calls
    closed = {call.id for call in calls if replied.ends or call.arguments is None}
    is_sent_back = type(cursor.peek(len(calls) + 1)) is r.AnswerRejected
    if replied.message.stop is not Stop.TOOL_USE and is_sent_back:
        closed = {call.id for call in calls}
    records: list[r.Record] = [replied]
    while type(record := cursor.peek(len(records))) is r.ToolSettled:
        if record.result.call_id not in closed:
            return records
        records.append(record)
    if isinstance(record, r.OutputRequested | r.AnswerRejected) and len(closed) == len(calls):
        records.append(record)
    return records


def _compare_consequences(
    runtime: ReplayRuntime, before: AgentState, recorded: list[r.Record], now: list[r.Record]
) -> Finding | None:
    if now == recorded:
        return None
    was, text = _records_text(recorded), _records_text(now)
    if now[:-1] == recorded and type(now[-1]) is r.RunFailed:
        return Finding(DifferenceKind.LIMIT, "answer_retries now ends the run here.", was, text)
    replied, new = recorded[0], now[0]
    assert type(replied) is r.Replied
    ends = {replied.ends, new.ends if type(new) is r.Replied else None}
    hooked = (r.AnswerRejected, r.RunBlocked)
    is_rewritten = type(new) is r.Replied and new.rewritten
    failed_hook = type(new) is r.RunFailed and runtime.components.hooks.on_answer
    if is_rewritten or failed_hook or any(isinstance(each, hooked) for each in recorded + now):
        summary = "on_answer now decides differently on this answer."
        return Finding(DifferenceKind.HOOK, summary, was, text)
    if len(ends) > 1 and not ends.isdisjoint((Stop.LIMIT, Stop.MAX_TOKENS)):
        summary = "A limit now stops the run at this reply."
        if replied.ends in (Stop.LIMIT, Stop.MAX_TOKENS):
            summary = "The run stopped at this reply, at a limit that has been raised or lifted."
        return Finding(DifferenceKind.LIMIT, summary, was, text)
    if before.run.output is not None and not replied.message.tool_calls:
        summary = "This answer was invalid, and is now treated differently."
        if replied.ends is Stop.END_TURN:
            # The request for a repair would quote the run's schema, and not today's.
            is_whole = not before.run.truncations
            if is_whole and (finding := _check_parses(runtime, before, replied.message.text)):
                return finding
            summary = f"This answer no longer parses as {runtime.answer_form()[0].name}."
        return Finding(DifferenceKind.ANSWER, summary, was, text)
    return Finding(DifferenceKind.MESSAGES, "Something else follows this reply.", was, text)


def _check_parses(runtime: ReplayRuntime, before: AgentState, text: str) -> Finding | None:
    if before.run.output is None:
        return None
    try:
        runtime.parse_answer(text)
    except ValueError as error:
        summary = f"This answer no longer parses as {runtime.answer_form()[0].name}."
        return Finding(DifferenceKind.ANSWER, summary, text, f"{text}\n{error}")
    return None


def _records_text(records: Sequence[r.Record]) -> str:
    lines = []
    for record in records:
        match record:
            case r.Replied(message=message, ends=ends, follow_up=follow_up):
                lines.append(message_text(message))
                if follow_up:
                    lines.append(message_text(follow_up))
                lines.append(f"The run ends: {ends}." if ends else "The run goes on.")
            case r.ToolSettled(result=result):
                lines.append(message_text(result))
            case r.OutputRequested(message=request) | r.AnswerRejected(message=request):
                lines.append(message_text(request))
            case r.RunFailed(reason):
                lines.append(f"The run fails: {reason}")
    return "\n".join(lines)
