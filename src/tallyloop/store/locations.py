"""From the path or URL that a user gives to the engine for it.

Each engine is imported when a store first needs it, which keeps `import tallyloop` quick.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from tallyloop.core.errors import ConfigError
from tallyloop.core.extras import describe_missing_extra
from tallyloop.core.text import excerpt
from tallyloop.store.engine import Engine

_POSTGRES_SCHEME = re.compile(r"\s*postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_NOT_A_PATH = re.compile(
    r"""
      \A\Z | \0                           # empty, or with a NUL
    | ://                                 # another kind of URL
    | \Apostgres(ql)?:/                   # a URL that lost a slash by going through `Path`
    | (\A|\s)(host|dbname|password)=      # libpq's other way to name a server
    """,
    re.VERBOSE,
)


def canonical_place(location: str) -> Path | str:
    """Return the one spelling of a file's path, as a `Path`, or of a server's URL, as text."""
    if scheme := _POSTGRES_SCHEME.match(location):
        return f"postgresql://{location[scheme.end() :].rstrip()}"
    if _NOT_A_PATH.search(location):
        # The location is not quoted, since it may contain a password.
        raise ConfigError(
            'A store is the path of a SQLite file, a postgresql:// URL, or ":memory:".'
        )
    return Path(os.path.realpath(os.path.expanduser(location)))


def default_location() -> str | Path:
    """Return the variable `TALLYLOOP_DB`, or else a file in the user's data folder."""
    if from_environment := os.environ.get("TALLYLOOP_DB"):
        return from_environment
    from platformdirs import user_data_path

    return user_data_path("tallyloop", appauthor=False) / "tallyloop.db"


def sqlite_engine(path: Path | None) -> Engine:
    """Return the engine for a file, or with no path for a new store in memory."""
    from tallyloop.store.sqlite.engine import Sqlite

    return Sqlite(path)


def postgres_engine(url: str) -> Engine:
    """Return the engine for a URL from `canonical_place`, or raise `ConfigError`."""
    try:
        from tallyloop.store.postgres.engine import Postgres
    except ImportError as error:
        raise ConfigError(
            describe_missing_extra("A PostgreSQL store", "postgres", excerpt(str(error), 80))
        ) from None
    engine = Postgres(url)
    # Commands that we print name a store without its password, which the variable may have.
    default = os.environ.get("TALLYLOOP_DB", "")
    if url == engine.name and _POSTGRES_SCHEME.match(default):
        with suppress(ConfigError):  # The variable is not what was asked for, so it may be wrong.
            with_password = Postgres(str(canonical_place(default)))
            if with_password.name == url:
                return with_password
    return engine
