"""Reads what a client sends: a JSON body, the parameters of a query, and ids."""

import re
from typing import TypeVar
from urllib.parse import unquote

import msgspec
from starlette.requests import Request

from tallyloop import ConfigError
from tallyloop.frontend import decode_json, excerpt, require_name
from tallyloop.serve.problems import Problem, invalid

T = TypeVar("T")

_FIELD_PATH = re.compile(r" - at `\$\.?(.*)`$")
_FIELD_NAME = re.compile(r"(?:missing required|contains unknown) field `(.*?)`")
_MAX_QUOTE_CHARS = 300


def path_id(request: Request) -> str:
    """Return the `{id}` of a route's path. Its slashes were kept escaped while it was routed."""
    return unquote(request.path_params["id"])


def check_name(field: str, value: str | None) -> None:
    """Raise `Problem` if an id or a key is given, and cannot be stored."""
    if value is None:
        return
    try:
        require_name(f"`{field}`", value)
    except ConfigError as error:
        raise invalid(field, str(error)) from None


async def read_json(request: Request, type: type[T]) -> T:
    """Return a request's body as a value of a type that msgspec supports.

    The application has checked the content type, and stops any read at the limit on size.

    Raises:
        Problem: The body is too large, is not JSON, or has a field that is not of its type.
    """
    body = await request.body()
    try:
        return decode_json(body, type)
    except msgspec.ValidationError as error:
        raise invalid_value(error) from None
    except ValueError as error:
        message = f"The body is not usable JSON ({excerpt(str(error), _MAX_QUOTE_CHARS)})."
        raise Problem(400, "bad_json", message) from None


def read_query(request: Request, type: type[T]) -> T:
    """Return a request's parameters as a struct, or raise `Problem`. An empty one is unset."""
    given = {name: value for name, value in request.query_params.items() if value}
    try:
        return msgspec.convert(given, type, strict=False)
    except msgspec.ValidationError as error:
        raise invalid_value(error) from None


def invalid_value(error: msgspec.ValidationError) -> Problem:
    """Return the problem that names the field which msgspec has refused."""
    message = str(error)
    if len(message) > 2 * _MAX_QUOTE_CHARS:
        # It quotes the client, and the search would be quadratic. The field's path is at its end.
        message = f"{message[:_MAX_QUOTE_CHARS]}...{message[-_MAX_QUOTE_CHARS:]}"
    found = (_FIELD_PATH.search(message), _FIELD_NAME.search(message))
    field = excerpt(".".join(match[1] for match in found if match), _MAX_QUOTE_CHARS)
    return invalid(field or None, f"{excerpt(message, _MAX_QUOTE_CHARS)}.")
