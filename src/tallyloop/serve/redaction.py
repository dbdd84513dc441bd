"""Events and submissions as a client may see them, with fixed texts in place of their errors."""

from typing import TypeVar

from msgspec.structs import replace

from tallyloop import DocumentError, ErrorKind, ToolStatus, feed
from tallyloop.runner import Submission

_Ending = TypeVar("_Ending", feed.RunStopped, feed.SubmissionEnded, Submission)

# The results' own texts may quote an exception, a sub-agent's provider or an MCP server's address.
_TOOL_FAILURES = {
    ToolStatus.ERROR: "The tool failed.",
    ToolStatus.NOT_RUN: "This call was not run.",
    ToolStatus.UNKNOWN: "This call started, and may or may not have taken effect.",
}
# A document that no model could use is refused when it is posted. This one suits only other models.
_UNUSABLE_DOCUMENT = (
    "The model cannot take an attached PDF, which is a scan with no text or is too large for it. "
    "Attach a smaller one, or one whose text can be selected."
)
_FAILED = "The run failed. The service's operator can see why."
_CANCELLED = "The run was cancelled."
_FAILURES: dict[str | None, str] = {
    ErrorKind.TRANSIENT: "The model could not be reached. Try again.",
    ErrorKind.RATE_LIMIT: "The model is getting too many requests. Try again shortly.",
    ErrorKind.QUOTA: "The service has used up its quota for the model. Tell its operator.",
    ErrorKind.AUTH: "The service is not allowed to use its model. Tell its operator.",
    ErrorKind.NOT_FOUND: "The service's model was not found. Tell its operator.",
    ErrorKind.OVERFLOW: "The conversation is too long for the model. Start a new one.",
    ErrorKind.BAD_REQUEST: "The model's provider rejected the request.",
    ErrorKind.TOO_LARGE: "The model's reply was too large. Ask for less.",
    ErrorKind.SAFETY: "The provider's safety system stopped the request.",
}


def safe_event(event: feed.Event, *, show_tool_errors: bool) -> feed.Event:
    """Return an event as a client may see it."""
    if isinstance(event, feed.RunStopped):
        return _with_safe_error(event, event.error_kind)
    if isinstance(event, feed.SubmissionEnded):
        return _with_safe_error(event, None)
    if show_tool_errors or not isinstance(event, feed.ToolFinished):
        return event
    if event.status in _TOOL_FAILURES:
        return replace(event, text=_TOOL_FAILURES[event.status], attachments=())
    return event


def is_unusable_document(ending: feed.RunStopped | feed.SubmissionEnded) -> bool:
    """Say whether an ending from `safe_event` is that of an input whose PDF no model can take."""
    return ending.error == _UNUSABLE_DOCUMENT


def safe_submission(submission: Submission) -> Submission:
    """Return a submission whose `error` a client may see."""
    return _with_safe_error(submission, None)


def _with_safe_error(ending: _Ending, kind: str | None) -> _Ending:
    if ending.blocked:  # The application wrote the reason for its users.
        return ending
    if ending.status == "failed" and ending.error.startswith(DocumentError.TAG):
        return replace(ending, error=_UNUSABLE_DOCUMENT)
    if ending.status == "failed":
        return replace(ending, error=_FAILURES.get(kind, _FAILED))
    return replace(ending, error=_CANCELLED if ending.status == "cancelled" else "")
