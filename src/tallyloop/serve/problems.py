"""`Problem`: why a request was refused or failed, in words that quote no provider or store."""

import http.client
import logging
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tallyloop import StoreError, UnknownSession
from tallyloop.frontend import encode_json
from tallyloop.runner import UnknownSubmission, is_transient

_log = logging.getLogger("tallyloop.serve")


class JsonResponse(Response):
    """A response with any value that msgspec can encode, whose text may have lone surrogates."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode_json(content)


class ErrorDetail(Struct, frozen=True, omit_defaults=True):
    """Why a request was refused: a fixed `code`, a `message` to show, and any `field` at fault."""

    code: str
    message: str
    field: str | None = None


class ErrorBody(Struct, frozen=True):
    """The body of every response with a status of 400 or more."""

    error: ErrorDetail


class Problem(Exception):
    """Raise this in a route to refuse the request. All of it is shown to the client.

    Attributes:
        status: The HTTP status.
        code: A fixed word for programs, such as "not_found".
        message: The cause and the next step, for people.
        field: The field or parameter at fault, if there is one.
        headers: Headers for the response, such as Retry-After.
    """

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.field = field
        self.headers = dict(headers or {})

    def body(self) -> ErrorBody:
        return ErrorBody(ErrorDetail(self.code, self.message, self.field))

    def response(self) -> Response:
        return JsonResponse(self.body(), self.status, self.headers)


def invalid(field: str | None, message: str) -> Problem:
    """Return the problem of a request that is well formed, but has a value that cannot be used."""
    return Problem(422, "invalid", message, field=field)


def conflict(message: str) -> Problem:
    """Return the problem of a request that does not fit the session's state."""
    return Problem(409, "conflict", message)


def not_found() -> Problem:
    """Return the problem of a session that does not exist, or is somebody else's."""
    return Problem(404, "not_found", "There is no such session. Post a message to start it.")


def too_large(message: str, field: str | None = None) -> Problem:
    return Problem(413, "too_large", message, field=field)


def too_many(message: str) -> Problem:
    return Problem(429, "too_many", message, headers={"Retry-After": "5"})


def unavailable(message: str) -> Problem:
    return Problem(503, "unavailable", message, headers={"Retry-After": "1"})


def problem_of(error: Exception) -> Problem:
    """Return what to tell a client of any exception. If that hides the cause, it is logged."""
    if isinstance(error, Problem):
        return error
    if isinstance(error, HTTPException):
        return _from_http(error)
    if isinstance(error, ClientDisconnect):
        return Problem(400, "disconnected", "The connection closed before the answer was ready.")
    if isinstance(error, UnknownSession | UnknownSubmission):
        return not_found()
    if isinstance(error, StoreError) and is_transient(error):
        _log.warning("A request could not use the store: %s", error)
        return unavailable("The service cannot reach its store. Try again shortly.")
    _log.error("A request failed.", exc_info=error)
    return Problem(500, "internal", "The service failed. Its operator can see why in the log.")


def _from_http(error: HTTPException) -> Problem:
    code = http.client.responses.get(error.status_code, "refused").lower().replace(" ", "_")
    # FastAPI's subclass takes any JSON value as its detail.
    detail: object = error.detail
    message = detail if isinstance(detail, str) else encode_json(detail).decode()
    return Problem(error.status_code, code, message, headers=error.headers)
