"""A store's URL: libpq's, with a few parameters of our own. No message quotes its password."""

import re
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
import psycopg
from msgspec import Meta
from psycopg.conninfo import conninfo_to_dict

from tallyloop.core.errors import ConfigError

# This splits a URL as libpq does. It refuses a stray @ or ?, which would mean that part of a
# password had been taken for a name.
_URL = re.compile(
    r"postgresql://(?:(?P<user>[^:@/?]*)(?::[^@/]*)?@)?(?P<place>[^@?\0]*)(?:\?(?P<query>[^\0]*))?"
)
_SECRET_KEY = re.compile("password|secret|_key")
# A server that vanishes without closing its connections is noticed within half a minute.
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
    "fallback_application_name": "tallyloop",
}


class Options(msgspec.Struct, frozen=True):
    """The URL's parameters that are tallyloop's own. docs/guides/postgres.md explains each."""

    schema: Annotated[str, Meta(pattern=r"\A[a-z_][a-z0-9_]{0,62}\Z")] = "tallyloop"
    pool_size: Annotated[int, Meta(ge=1, le=100)] = 4
    lease_seconds: Annotated[float, Meta(ge=0.1, le=86_400)] = 15.0
    outage_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 120.0


class Address:
    """A parsed `postgresql://` URL. One that is malformed raises `ConfigError`.

    Attributes:
        name: The URL without its secrets, for messages.
        libpq: The keywords to connect with.
        options: The parameters that are tallyloop's own.
    """

    def __init__(self, url: str) -> None:
        parts = _URL.fullmatch(url)
        if parts is None:
            raise _malformed()
        own_values: dict[str, str] = {}
        libpq_pairs: list[str] = []
        public_pairs: list[str] = []
        for pair in (parts["query"] or "").split("&"):
            if not pair:
                continue
            quoted_key, _, quoted_value = pair.partition("=")
            key = unquote(quoted_key)
            if key in Options.__struct_fields__:
                own_values[key] = unquote(quoted_value)
            else:
                libpq_pairs.append(pair)
            if not _SECRET_KEY.search(key):
                public_pairs.append(pair)

        self.libpq = _libpq_keywords(url[: parts.end("place")] + _query(libpq_pairs))
        try:
            self.options = msgspec.convert(own_values, Options, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(f"Correct a parameter of the store's URL: {error}.") from None
        user = f"{parts['user']}@" if parts["user"] else ""
        self.name = f"postgresql://{user}{parts['place']}{_query(public_pairs)}"

    def table(self, name: str) -> str:
        """Return the full name of one of the store's tables, which needs no search path."""
        return f'"{self.options.schema}".{name}'


def _libpq_keywords(url: str) -> dict[str, Any]:
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise _malformed() from None
    # A port that is not a number may be a misplaced password, which libpq's error would quote.
    if not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise _malformed()
    return _DEFAULTS | given | {"client_encoding": "UTF8"}


def _query(pairs: list[str]) -> str:
    return f"?{'&'.join(pairs)}" if pairs else ""


def _malformed() -> ConfigError:
    return ConfigError(
        "The store's URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE, or has "
        f"a parameter that is neither libpq's nor one of {', '.join(Options.__struct_fields__)}. "
        "In a password, write @ as %40, / as %2F, & as %26 and % as %25."
    )
