"""Reading a submission's typed answer. The store has its text and its schema, but not its type."""

from typing import Any

from msgspec.structs import replace

from tallyloop.core.messages import Stop
from tallyloop.core.output import OutputFormat, OutputParser
from tallyloop.core.partial import partial_answer
from tallyloop.core.records import HandoffMade, RunStarted
from tallyloop.core.state import REACHED_MAX_ROUNDS, REACHED_MAX_TOOL_CALLS, RunOutcome
from tallyloop.runner.submission import Submission
from tallyloop.store import journal, sessions
from tallyloop.store.files.blobs import LoadedBlobs
from tallyloop.store.inbox import submissions
from tallyloop.store.sql import Transaction
from tallyloop.store.store import Store, read_internal

# A run that reaches one of these may still answer. One that its budget has stopped has not.
_LIMITS_WITH_AN_ANSWER = (REACHED_MAX_ROUNDS, REACHED_MAX_TOOL_CALLS)


async def answer_format(store: Store, submission: Submission) -> OutputFormat | None:
    """Return the form of a submission's typed answer, or `None` if it cannot have one."""
    if submission.outcome is None or not _may_have_typed_answer(submission.outcome):
        return None

    def query(db: Transaction) -> OutputFormat | None:
        key, last = sessions.key_and_last_entry(db, store.name, submission.session)
        after, loaded = submissions.last_entry_before(db, submission.run), LoadedBlobs()
        form, has_started = None, False
        for row in journal.entry_rows(db, submission.session, key, after, last, loaded):
            record = journal.entry_of(row, loaded).record
            if isinstance(record, RunStarted):
                if has_started:
                    break
                form, has_started = record.output, record.run == submission.run
            elif isinstance(record, HandoffMade) and record.output is not None:
                form = record.output
        return form if has_started else None

    return await read_internal(store, query, submission.session)


def with_output(submission: Submission, parser: OutputParser) -> Submission:
    """Return a submission whose outcome has its answer's value, if the answer is valid."""
    assert submission.outcome is not None
    try:
        value = parser.parse(submission.outcome.text)
    except ValueError:
        return submission
    return replace(submission, outcome=replace(submission.outcome, parsed=(value,)))


async def plain_output(store: Store, submission: Submission) -> tuple[Any, str | None]:
    """Return a submission's typed answer as plain JSON data. This does not need the type.

    Args:
        store: The submission's store.
        submission: What a scheduler or an inbox has returned.

    Returns:
        The data and the union's member, as an `OutputDelta` has them. Both are `None` unless the
        run was asked for a type and stopped with `end_turn`.

    Raises:
        UnknownSession: The session has been forgotten.
    """
    outcome = submission.outcome
    if outcome is None or outcome.stop is not Stop.END_TURN:
        return None, None
    form = await answer_format(store, submission)
    if form is None:
        return None, None
    return partial_answer(outcome.text, form, is_whole=True) or (None, None)


def _may_have_typed_answer(outcome: RunOutcome) -> bool:
    if outcome.parsed is None:
        return False
    return outcome.stop is Stop.END_TURN or outcome.limit in _LIMITS_WITH_AN_ANSWER
