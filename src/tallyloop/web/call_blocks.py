"""Words for the model calls of a timeline: why each was made, and how it ended."""

from collections.abc import Mapping

from tallyloop import CallRow, CallStatus, ErrorKind
from tallyloop.reports import CallItem, Step
from tallyloop.web.blocks import Block, Reference
from tallyloop.web.passages import Passage

_ERRORS: Mapping[str | None, str] = {
    ErrorKind.TRANSIENT: "the network or the server failed",
    ErrorKind.RATE_LIMIT: "the provider asked for fewer requests",
    ErrorKind.QUOTA: "the account is out of credit or quota",
    ErrorKind.AUTH: "the key is missing, wrong or without permission",
    ErrorKind.NOT_FOUND: "the model or the endpoint does not exist",
    ErrorKind.OVERFLOW: "the request did not fit the context window",
    ErrorKind.BAD_REQUEST: "the provider rejected the request",
    ErrorKind.TOO_LARGE: "the reply was too large",
    ErrorKind.SAFETY: "the provider's safety system stopped it",
}


def status_of(row: CallRow, *, is_interrupted: bool) -> CallStatus:
    """Return a call's status. The row of a call whose process died stays open until a recovery."""
    if is_interrupted and row.status is CallStatus.OPEN:
        return CallStatus.INTERRUPTED
    return row.status


def call_block(item: CallItem, number: int | None, step: Step | None, status: CallStatus) -> Block:
    """Return the block of one call. A call that is newer than the explanation has no number."""
    row, previous = item.row, item.previous
    label, sentences = "", []
    if row.purpose != "turn":
        label = "Summary"
        sentences.append("It was to summarise older messages for a compaction.")
    elif previous and previous.row.fallback == row.fallback:
        label = "Retry"
        sentences.append(f"The attempt before {_outcome(previous.row)}.")
    elif previous:
        label = "Fallback" if row.fallback else "Retry"
        sentences.append(f"{previous.row.model} {_outcome(previous.row)}.")
    elif row.fallback:
        label = "Fallback"
        sentences.append("The request could not be sent to the models before it.")
    if status is CallStatus.FAILED:
        sentences.append(f"This call {_outcome(row)}.")

    went_wrong = status not in (CallStatus.OK, CallStatus.OPEN)
    return Block(
        kind="call",
        anchor=item.anchor,
        label=label,
        topic="failed calls" if went_wrong else "",
        tone="bad" if went_wrong else "warn" if previous or row.fallback else "",
        status="" if status is CallStatus.OK else status,
        text=" ".join(sentences),
        at=row.started_at,
        references=(Reference("Go to the attempt before", previous.anchor),) if previous else (),
        body=Passage(item.anchor, "Error", item.error_message) if item.error_message else None,
        row=row,
        number=number,
        step=step,
    )


def _outcome(row: CallRow) -> str:
    """Say why a call that has ended gave no reply to keep."""
    if row.status is CallStatus.OK:
        return "gave a reply that could not be used"
    if row.status is not CallStatus.FAILED:
        return f"was {row.status}"
    if row.error in _ERRORS:
        return f"failed: {_ERRORS[row.error]} ({row.error})"
    return f"failed: {row.error or 'an unexpected error'}"
