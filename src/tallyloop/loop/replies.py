"""Records a model's finished reply, with whatever follows from it for the run."""

from tallyloop.core import decide, non_answers
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    ModelError,
)
from tallyloop.core.events import (
    Cited,
    DraftDiscarded,
    HostedToolUsed,
)
from tallyloop.core.messages import (
    AssistantMessage,
    Stop,
)
from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.provider_pauses import has_resume_data
from tallyloop.loop.answering import record_last_reply
from tallyloop.loop.journal import Journal
from tallyloop.loop.runtime import LOG, Runtime

# A provider may pause a reply and ask to be called again. It may do so this often in a row.
_MOST_PROVIDER_PAUSES = 50


async def record_reply(
    runtime: Runtime,
    reply: AssistantMessage,
    model: GenerativeModel,
    cancel: CancelToken,
    *,
    schema_was_sent: bool,
    is_task_cancelled: bool = False,
) -> ModelError | None:
    """Record a reply, which moves the run on to its tool calls, to another reply or to its end.

    Args:
        runtime: The agent's working parts.
        reply: The reply.
        model: The model that gave it.
        cancel: Breaks off an `on_answer` hook.
        schema_was_sent: Whether the request carried the schema of a typed answer.
        is_task_cancelled: Whether the task is being cancelled, so that no hook can be awaited.

    Returns:
        The reason to give the model up, if it keeps giving replies that are no answer. Nothing has
        been recorded then.

    Raises:
        AgentInteractionError: An `on_answer` hook ends the run with this error.
    """
    journal, state = runtime.journal, runtime.journal.state
    resumes = runtime.components.most_continuations(model)
    if has_resume_data(reply):
        resumes = max(resumes, _MOST_PROVIDER_PAUSES)
    records = decide.after_reply(
        state, reply, wrap_up=decide.out_of_rounds(state), max_truncated_resumes=resumes
    )
    replied = records[0]
    assert type(replied) is r.Replied

    if reply.stop is not Stop.TOOL_USE:
        verdict = non_answers.review(state, replied, runtime.parse_answer)
        if verdict.error:
            runtime.emit(DraftDiscarded(journal.context))
            return verdict.error
        if verdict.warning:
            LOG.warning("The model %s %s", reply.origin, verdict.warning)
        records[0] = replied = verdict.replied

    out_of_repairs = None
    if state.run.output and replied.ends is Stop.END_TURN:
        # The reply would end the run, so it has to be a valid answer of the requested type.
        records, out_of_repairs = decide.after_answer(
            state,
            replied,
            runtime.parse_answer,
            schema_was_sent=schema_was_sent,
            most_repairs=runtime.config.answer_retries,
        )
        replied = records[0]
        assert type(replied) is r.Replied

    if not (replied.ends and runtime.components.hooks.on_answer):
        journal.record(*records)
    elif is_task_cancelled:  # The answer can be neither checked nor kept.
        runtime.emit(DraftDiscarded(journal.context))
        return None
    else:
        await record_last_reply(runtime, replied, records[1:], cancel)

    _announce_sources(journal, reply)
    if out_of_repairs:
        journal.end(out_of_repairs)
    else:
        journal.end_or_announce(cancel)
    return None


def _announce_sources(journal: Journal, reply: AssistantMessage) -> None:
    for use in reply.hosted_uses:
        journal.emit_once_saved(HostedToolUsed(journal.context, use.tool, use.summary))
    # The run has no citations if a hook has rewritten the reply, or has sent it back.
    if journal.state.run.citations and reply.citations:
        journal.emit_once_saved(Cited(journal.context, reply.citations))
