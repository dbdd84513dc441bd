"""Who has sent a request, as the token and the application's `authenticate` tell it."""

import hmac
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from starlette.requests import Request

from tallyloop import ConfigError
from tallyloop.frontend import MIN_TOKEN_CHARS, excerpt, require_name
from tallyloop.serve.callbacks import result_of
from tallyloop.serve.problems import Problem

_MAX_NAME_CHARS = 256


@dataclass(frozen=True)
class Identity:
    """What `authenticate` returns to name a person as well as their tenant.

    Example:
        Identity({"customer": "acme"}, name="ann@acme.example")

    Attributes:
        labels: The caller may use the sessions that have all of these, and its own get them.
        name: Who is recorded as having made its decisions. The default is the labels, as text.

    Raises:
        ConfigError: There are no labels, or one of them or the name is not short, printable text.
    """

    labels: Mapping[str, str]
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.labels, Mapping) or not self.labels:
            raise ConfigError(
                "authenticate must return at least one label, such as {'user': 'u1'}, or None to "
                "refuse. A caller with no labels would see every session."
            )
        for label, value in self.labels.items():
            require_name("A label's name", label)
            require_name(f"Label {label!r}", value)
        if self.name is not None:
            require_name("An identity's name", self.name)


def decider_of(identity: Identity) -> str:
    """Return the name that a caller's decisions are recorded under."""
    if identity.name is not None:
        return identity.name
    pairs = (f"{label}={value}" for label, value in sorted(identity.labels.items()))
    return excerpt(", ".join(pairs), _MAX_NAME_CHARS)


_Answer: TypeAlias = Identity | Mapping[str, str] | Literal[False] | None
Authenticate: TypeAlias = Callable[[Request], _Answer | Awaitable[_Answer]]


class Authenticator:
    """Checks a request's token if there is one, and then asks `authenticate` if there is that."""

    def __init__(self, authenticate: Authenticate | None, token: str | None) -> None:
        if authenticate is not None and not callable(authenticate):
            raise ConfigError("authenticate must be a function that takes the request.")
        if token is not None and not _is_usable_token(token):
            raise ConfigError(
                f"The token must be {MIN_TOKEN_CHARS} or more ASCII characters, with no spaces."
            )
        self._authenticate = authenticate
        self._token = token

    async def identify(self, request: Request) -> Identity | None:
        """Return who has sent a request, or `None` for the operator, who may use every session.

        Raises:
            Problem: The request is refused.
        """
        if self._token is not None and not _has_token(request, self._token):
            raise _unauthorized("Send the service's token, as 'Authorization: Bearer TOKEN'.")
        if self._authenticate is None:
            return None
        answer: _Answer = await result_of(self._authenticate, request)
        if answer is None or answer is False:
            raise _unauthorized("The request's credentials are missing or wrong. Sign in again.")
        return answer if isinstance(answer, Identity) else Identity(answer)


def _is_usable_token(token: object) -> bool:
    """Return whether it is long enough, and can be sent in a header as it is."""
    if not isinstance(token, str) or len(token) < MIN_TOKEN_CHARS:
        return False
    return token.isascii() and token.isprintable() and " " not in token


def _has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode(), token.encode())
    return is_right and scheme.lower() == "bearer"


def _unauthorized(message: str) -> Problem:
    return Problem(401, "unauthorized", message, headers={"WWW-Authenticate": "Bearer"})
