"""The errors that tallyloop raises on purpose. Each message names the cause and the next step."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple


class TallyloopError(Exception):
    """The base class of all of tallyloop's own errors."""


class ConfigError(TallyloopError, ValueError):
    """A model, a tool or a setting cannot be used as it was given."""


class InputError(TallyloopError, ValueError):
    """A message was refused, as when it is empty or too large. Nothing was stored or sent."""


class DocumentError(InputError):
    """A document cannot be read, or none of the agent's models can be sent it.

    Attributes:
        TAG: How the stored `error` of a submission begins if this is why it failed.
    """

    TAG = "DocumentError: "

    @property
    def tagged(self) -> str:
        """The message after `TAG`, which is how a failed submission has it."""
        return f"{self.TAG}{self}"


class ForeignSession(InputError):
    """A `Guard` has refused an input, because its session lacks the submitter's labels."""


class InboxFull(InputError):
    """A `Guard` has refused an input, because too many are waiting. Try again later."""


class StateError(TallyloopError):
    """The request does not fit the agent's state, or a history is malformed. Nothing changed."""


class StoreError(TallyloopError):
    """The store cannot be opened, read or written."""


class UnknownSession(StoreError):
    """The store has no session with this id."""


class UnknownSubmission(StoreError):
    """The store has no such submission."""


class StoreDamaged(StoreError):
    """What is stored cannot be read, so trying again will not help."""


class SessionBusy(StoreError):
    """Another writer holds the session. Try again when it has finished."""


class LeaseLost(StoreError):
    """Another writer has taken the session over, so this one may no longer write to it."""


class QueueError(TallyloopError):
    """Temporal cannot be reached, or its workers cannot take a session."""


class AgentInteractionError(TallyloopError):
    """The base class of the errors with which a run stops before it has an outcome."""


class CheckpointError(AgentInteractionError):
    """A save failed. The change is kept in memory, and `continue_run` goes on from it."""


class Suspended(AgentInteractionError):
    """A worker stopped driving a run between two effects. The run can be resumed."""


class OutputError(AgentInteractionError):
    """The run has no answer of the type that was asked for."""


class Blocked(AgentInteractionError):
    """A hook raises this to refuse an input, a tool call, a result or an answer.

    For an input or an answer, it is then raised to the caller. For a tool call or a result, the
    model reads the reason and the run goes on.

    Args:
        reason: Why. It may be stored and sent, so it should not quote what was refused.
        end_run: In a hook for tools, also end the run, so that the caller gets this error.
    """

    def __init__(self, reason: str = "It is not allowed.", *, end_run: bool = False) -> None:
        super().__init__(reason)
        self.end_run = end_run


class Retry(TallyloopError):
    """A hook or a tool raises this to have the model try again. The model reads the message."""

    def __init__(self, message: str = "Try again.") -> None:
        super().__init__(message)


class Defer(TallyloopError):
    """A tool raises this once it has started work that ends elsewhere, such as a background job.

    The call then waits, and the run pauses, until its result is given to `supply`.

    Args:
        metadata: Plain data, such as the job's id. It is stored, as `Pending.metadata`.
    """

    def __init__(self, metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__("The call's result is to be supplied later.")
        self.metadata = metadata


class HookError(AgentInteractionError):
    """A hook failed, so what it was to check was neither stored nor sent.

    The hook's own exception is the `__cause__`. Its message is not repeated here, since it may
    quote the text that the hook was meant to remove.
    """


class ToolError(TallyloopError):
    """What `on_tool_error` gets for a call whose result is an error, though nothing was raised.

    Such results come from MCP servers, the workspace, and arguments that are invalid.
    """


class Cancelled(AgentInteractionError):
    """The run was cancelled through its `CancelToken`."""

    def __init__(self, message: str = "The run was cancelled.") -> None:
        super().__init__(message)


class ErrorKind(StrEnum):
    """Why a model call failed, in the same terms for every provider.

    Attributes:
        TRANSIENT: A network or server failure that may not happen again.
        RATE_LIMIT: The provider wants requests to come more slowly.
        QUOTA: The account has run out of credit or quota.
        AUTH: The key is missing or wrong, or lacks permission.
        NOT_FOUND: The model or the endpoint does not exist.
        OVERFLOW: The request does not fit the model's context window.
        BAD_REQUEST: The provider rejected the request for some other reason.
        TOO_LARGE: The reply, or one frame of its stream, was over tallyloop's size limits.
        SAFETY: The provider's safety system stopped the request, so no fallback is tried.
    """

    TRANSIENT = "transient"
    RATE_LIMIT = "rate_limit"
    QUOTA = "quota"
    AUTH = "auth"
    NOT_FOUND = "not_found"
    OVERFLOW = "overflow"
    BAD_REQUEST = "bad_request"
    TOO_LARGE = "too_large"
    SAFETY = "safety"


class Rejection(NamedTuple):
    """The part of a request that a provider has said that a model does not take.

    Attributes:
        setting: What was rejected, such as "temperature" or "output_schema". The names are the
            same for every provider, and docs/reference/profiles.md lists them.
        limit: The highest number that the provider would take, if it named one.
        allowed: The values that the provider would take, if it listed them.
        subject: For a tool's schema, the tool's name or its position in the request. For a
            keyword of schemas, that keyword.
    """

    setting: str
    limit: int | None = None
    allowed: tuple[str, ...] = ()
    subject: str = ""


class ModelError(AgentInteractionError):
    """A call to a model failed.

    A model raises this from `generate`, and the loop reads its attributes to choose between
    retrying, shrinking the request, falling back and giving up. After the message, each argument
    sets the attribute of the same name.

    Attributes:
        kind: Why the call failed.
        status: The HTTP status, if there was one.
        retry_after: The delay in seconds that the provider asked for. One that is negative or not
            finite becomes `None`.
        turned_away: Whether the provider refused the request or was never reached, so that the call
            cost nothing.
        retryable: Whether the same request may be tried again. By default this is true of transient
            failures and rate limits.
        stale: Whether the provider rejected a signature or a response id of its own, so that the
            request may work without them.
        bad_image: Whether the provider seems to have rejected an image.
        bad_reply: If the provider rejected what the model wrote, such as a malformed tool call, its
            reason. The model is told that before it is called again.
        limit: For an overflow, the model's limit in tokens, if the provider named it.
        counted: For an overflow, the tokens that the provider counted, if it named them.
        rejected: The setting that the provider rejected, if it named one.
        adapted: Whether the model has learned from this error and will word the request in another
            way. The loop then calls it again at once, and that uses up no attempt.
    """

    def __init__(
        self,
        message: str,
        kind: ErrorKind = ErrorKind.TRANSIENT,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        turned_away: bool = False,
        retryable: bool | None = None,
        stale: bool = False,
        bad_image: bool = False,
        limit: int | None = None,
        counted: int | None = None,
        rejected: Rejection | None = None,
        adapted: bool = False,
        bad_reply: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.status = status
        if isinstance(retry_after, int | float) and not 0 <= retry_after < math.inf:
            retry_after = None
        self.retry_after = retry_after
        self.turned_away = turned_away
        if retryable is None:
            retryable = kind in (ErrorKind.TRANSIENT, ErrorKind.RATE_LIMIT)
        self.retryable = retryable
        self.stale = stale
        self.bad_image = bad_image
        self.limit = limit
        self.counted = counted
        self.rejected = rejected
        self.adapted = adapted
        self.bad_reply = bad_reply


class ContextOverflow(ModelError):
    """A request could not be made to fit the model's context window, so it was not sent.

    Attributes:
        estimate: The request's estimated size in tokens.
        window: The size of the window in tokens.
        parts: The request's largest parts, such as "system prompt", with their sizes in tokens.
    """

    def __init__(self, message: str, estimate: int, window: int, parts: dict[str, int]) -> None:
        super().__init__(message, ErrorKind.OVERFLOW, turned_away=True)
        self.estimate = estimate
        self.window = window
        self.parts = parts


def describe_error(error: BaseException) -> str:
    """Return a description of any exception for a person or a model to read.

    The message of a `TallyloopError` is returned as it is, since it explains itself. Any other
    exception's is preceded by the name of its type, as in "KeyError: 'city'". The result is neither
    shortened nor escaped, for which see `excerpt`.
    """
    if isinstance(error, TallyloopError):
        return str(error)
    try:
        detail = str(error)
    except Exception:  # a tool's exception may have a broken __str__
        detail = ""
    return f"{type(error).__name__}: {detail}" if detail else type(error).__name__


def saving_failed(cause: Exception) -> CheckpointError:
    """Return the error with which a run stops when a write to its store has raised `cause`."""
    error = CheckpointError(f"Saving failed. {describe_error(cause)}")
    error.__cause__ = cause
    return error
