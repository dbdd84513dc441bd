"""Reading a submission's typed answer. The store has its text and its schema, but not its type."""

from typing import Any

from msgspec.structs import replace

from tallyloop.config.agent_config import AgentConfig
from tallyloop.config.checks import parser_of
from tallyloop.core.errors import ConfigError, OutputError
from tallyloop.core.messages import Stop
from tallyloop.core.output import OutputFormat, OutputParser, parser_for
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


def required_parser(
    submission: Submission, form: OutputFormat | None, output: Any
) -> OutputParser | None:
    """Return the parser of the type that a caller has named, or `None` if there is nothing to read.

    Raises:
        ConfigError: The run was not asked for that type.
    """
    parser = parser_of(output)
    if form is None:
        if parser is not None and submission.outcome and submission.outcome.parsed is None:
            raise ConfigError(
                "The run was not asked for a type, and `wait` only reads its answer. Give `output` "
                "to the runner, the worker or the session before submitting."
            )
        return None
    parser = parser_for(form, parser)
    if parser is None:
        raise ConfigError(
            f"The answer is of the type {form.name}, whose schema differs from that of "
            "`output`. Pass the type that the run was asked for."
        )
    return parser


def parser_among_agents(
    config: AgentConfig, form: OutputFormat, last_agent: str | None
) -> OutputParser | None:
    """Return the parser for `form` of an agent or of one that its handoffs reach, if any has it."""
    agents = config.agents()
    # Two agents' types may share a name and a schema, so the one that answered comes first.
    for agent in (agents.get(last_agent, config), *agents.values()):
        if parser := parser_for(form, parser_of(agent.output)):
            return parser
    return None


def with_output(submission: Submission, parser: OutputParser | None) -> Submission:
    """Return a submission whose outcome has its answer's value, if there is a parser and a value.

    Raises:
        OutputError: The answer was valid when the run ended, and the type now rejects it.
    """
    outcome = submission.outcome
    if outcome is None or parser is None:
        return submission
    try:
        value = parser.parse(outcome.text)
    except ValueError as error:
        if outcome.stop is not Stop.END_TURN:
            return submission  # A run that reaches a limit need not have a valid answer.
        raise OutputError(
            f"The stored answer no longer passes the validators of {parser.format.name} ({error}). "
            "Read it as JSON data with `tallyloop.runner.plain_output`."
        ) from error
    return replace(submission, outcome=replace(outcome, parsed=(value,)))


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
