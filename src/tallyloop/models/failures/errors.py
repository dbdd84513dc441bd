"""Builds the `ModelError` for a provider's error, with all that the loop needs to act on it."""

from collections.abc import Mapping
from typing import Any

from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.text import excerpt
from tallyloop.models.failures import catalogue, classify
from tallyloop.models.failures.rejections import rejection_in
from tallyloop.models.failures.report import Report, own_words, read_report, unwrapped
from tallyloop.models.failures.retry_after import delay_in_headers, delay_in_text, delay_until_reset
from tallyloop.models.json_fields import json_or_text

MAX_QUOTED_CHARS = 500

ADVICE_FOR_KEY = "Check the API key."
_ADVICE = {
    ErrorKind.TRANSIENT: "Try again shortly.",
    ErrorKind.RATE_LIMIT: "Wait, then try again.",
    ErrorKind.QUOTA: "Check the account's credit and spending limits.",
    ErrorKind.AUTH: ADVICE_FOR_KEY,
    ErrorKind.NOT_FOUND: "Check the model's name, and that the base URL has its version (/v1).",
    ErrorKind.OVERFLOW: "Shorten the input, or use a model with a larger context window.",
    ErrorKind.BAD_REQUEST: "Check that this model supports the tools and settings in use.",
    ErrorKind.SAFETY: (
        "This is a safety stop, so the request was not retried or sent to a fallback. "
        "Review the conversation before going on."
    ),
}
_ADVICE_FOR_IMAGE = "Check the image's format and size, and that this model takes images."
_ADVICE_FOR_REPLY = "Try again, simplify the tools, or use a model that is better at calling them."
_ADVICE_PAST_RATE_LIMIT = (
    "This one request is larger than the rate limit, so waiting will not help. "
    "Set context_window and max_output_tokens to fit the limit, or have it raised."
)
_SHOULD_RETRY = {"true": True, "false": False}


def http_failure(status: int, headers: Mapping[str, str], body: bytes) -> ModelError:
    """Return the error for a response whose status is not a success. Such a call costs nothing."""
    if 300 <= status < 400:
        location = excerpt(headers.get("Location", "").partition("?")[0], 200)
        message = f"The server redirects to {location} (HTTP {status}). Set the base URL to match."
        return ModelError(message, ErrorKind.BAD_REQUEST, status=status, turned_away=True)
    error = json_or_text(body)
    # AWS gives the code in a header, with a namespace on either side of it.
    if error_type := headers.get("x-amzn-errortype"):
        error = {"code": error_type.partition(":")[0].rpartition("#")[2], "error": error}
    return _failure(f"The server answered HTTP {status}", error, status, headers)


def stream_failure(error: Any, headers: Mapping[str, str] | None = None) -> ModelError:
    """Return the error for a report that came inside a successful response.

    Args:
        error: The provider's error, as parsed JSON of any shape or as text.
        headers: The response's headers, which may say how long to wait.
    """
    return _failure("The server reported an error", error, None, headers or {})


def _failure(opening: str, raw: Any, status: int | None, headers: Mapping[str, str]) -> ModelError:
    raw = unwrapped(raw)
    report = read_report(raw, status)
    delay = delay_in_headers(headers)
    if delay is None:
        delay = delay_in_text(report.text)
    kind = classify.kind_of(report, has_delay=delay is not None)
    quoted = excerpt(own_words(raw), MAX_QUOTED_CHARS)

    hints = _recovery_hints(kind, report)
    advice = _ADVICE[kind]
    retryable = _SHOULD_RETRY.get(headers.get("x-should-retry", ""))
    if classify.rejects_reply(report, kind):
        # The request was sound, so nothing about it is to be learned or removed.
        hints = {"bad_reply": quoted or "no details"}
        advice, retryable = _ADVICE_FOR_REPLY, True
    elif kind in (ErrorKind.SAFETY, ErrorKind.QUOTA, ErrorKind.OVERFLOW):
        retryable = False  # A gateway may ask for a retry of any 429 or 500.
    elif hints["bad_image"]:
        advice, retryable = _ADVICE_FOR_IMAGE, False
    elif kind is ErrorKind.RATE_LIMIT and classify.exceeds_whole_rate_limit(report):
        advice, retryable, delay = _ADVICE_PAST_RATE_LIMIT, False, None
    elif kind is ErrorKind.RATE_LIMIT and delay is None:
        delay = delay_until_reset(headers, report.text)

    details = f'"{quoted}".' if quoted else "no details."
    return ModelError(
        f"{opening}: {details} {advice}",
        kind,
        status=status,
        retry_after=delay,
        retryable=retryable,
        turned_away=status is not None,
        **hints,
    )


def _recovery_hints(kind: ErrorKind, report: Report) -> dict[str, Any]:
    """Return the arguments of `ModelError` that say how a changed request could yet succeed."""
    hints: dict[str, Any] = {"bad_image": classify.rejects_image(report, kind)}
    if kind is ErrorKind.OVERFLOW:
        hints["limit"] = classify.count_in(report, catalogue.WINDOW_TOKENS)
        hints["counted"] = classify.count_in(report, catalogue.COUNTED_TOKENS)
    elif kind in (ErrorKind.BAD_REQUEST, ErrorKind.NOT_FOUND):
        hints["stale"] = report.contains(catalogue.STALE)
        hints["rejected"] = rejection_in(report.text)
    elif kind is ErrorKind.TRANSIENT and hints["bad_image"]:
        hints["rejected"] = rejection_in(report.text)
    return hints
