"""Printing a run's outcome, whether the run was in this process or on a worker."""

from collections.abc import Iterable
from typing import TextIO

from msgspec.structs import asdict

from tallyloop import (
    Citation,
    RunOutcome,
    Stop,
    Totals,
)
from tallyloop.cli.exit_codes import (
    EXIT_DONE,
    EXIT_STOPPED,
)
from tallyloop.cli.pending import pending_json
from tallyloop.cli.terminal import write_note, write_text
from tallyloop.frontend import excerpt

# Why an answer stopped short, unless one of the run's own limits stopped it.
STOP_REASONS = {
    Stop.MAX_TOKENS: "The answer was cut off by the output limit.",
    Stop.REFUSAL: "The model refused, or the provider blocked its reply.",
    Stop.OTHER: "The provider ended the reply for a reason of its own.",
}
_TITLE_WIDTH = 100
BLOCKED_ADVICE = "It cannot be resumed. The session takes new prompts."


def write_answer(outcome: RunOutcome, stdout: TextIO) -> None:
    """Write the answer, with a newline at its end if it has none."""
    write_text(outcome.text.removesuffix("\n") + "\n", stdout)


def write_sources(outcome: RunOutcome) -> None:
    """List each source once on standard error, which leaves only the answer for a pipe."""
    lines = source_lines(outcome.citations)
    if lines:
        write_note("Sources:")
    for line in lines:
        write_note(f"  {line}")


def source_lines(citations: Iterable[Citation]) -> list[str]:
    """Return a numbered line for each source that is cited."""
    sources = {each.url or each.title: each for each in citations}
    lines = []
    for number, source in enumerate(sources.values(), start=1):
        # An address is shown whole, so that it can be followed.
        words = [excerpt(source.title, _TITLE_WIDTH), *source.url.split()]
        lines.append(f"[{number}] {' '.join(words).strip() or 'A document'}")
    return lines


def exit_code(outcome: RunOutcome) -> int:
    """Return the exit code for a run that ended without an error."""
    return EXIT_STOPPED if outcome.stop in (Stop.LIMIT, Stop.PAUSED) else EXIT_DONE


def outcome_json(session_id: str, outcome: RunOutcome, spent: Totals) -> dict[str, object]:
    """Return what `--json` prints for a run that ended without an error."""
    fields: dict[str, object] = {"session": session_id, "text": outcome.text, "stop": outcome.stop}
    if outcome.pending:
        fields["pending"] = pending_json(outcome.pending)
    if outcome.limit:
        fields["limit"] = outcome.limit
    if outcome.agent:
        fields["agent"] = outcome.agent
    if outcome.citations:
        fields["citations"] = [asdict(citation) for citation in outcome.citations]
    return fields | _spending_json(spent)


def error_json(session_id: str, error: str, spent: Totals, *, blocked: bool) -> dict[str, object]:
    """Return what `--json` prints for a run that failed or was cancelled."""
    fields: dict[str, object] = {"session": session_id, "text": "", "stop": None, "error": error}
    if blocked:
        fields["blocked"] = True
    return fields | _spending_json(spent)


def _spending_json(spent: Totals) -> dict[str, object]:
    fields = {"usage": asdict(spent.usage), "estimated_calls": spent.estimated_calls}
    return {**fields, "searches": spent.searches} if spent.searches else fields
