"""What the modules of the three clouds have in common."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from yarl import URL

from tallyloop import _fork
from tallyloop.core.errors import ConfigError
from tallyloop.core.extras import describe_missing_extra
from tallyloop.core.loopback import is_loopback
from tallyloop.models.credentials import CredentialSource, Unavailable

# A cloud's library decides whose credentials to use by variables that begin like this.
_SETTINGS = ("AWS_", "AZURE_", "CLOUDSDK_", "GCLOUD_", "GOOGLE_", "HOME")
_PLACE = re.compile("[a-z][a-z0-9]*(-[a-z0-9]+)*")


def shared_source(kind: Callable[..., CredentialSource], *arguments: str) -> CredentialSource:
    """Return the process's one source of this kind, for the environment as it is now.

    A session that is given a spec opens a model of its own, which should not have to sign in again.
    """
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    fingerprint = hashlib.sha256(ascii(settings).encode()).digest()
    with _fork.Uninterrupted(), _lock:
        return _source(kind, arguments, fingerprint)


_lock = threading.Lock()


@lru_cache(maxsize=32)
def _source(
    kind: Callable[..., CredentialSource], arguments: tuple[str, ...], fingerprint: bytes
) -> CredentialSource:
    """Make a source. `fingerprint` is only a part of the cache's key."""
    return kind(*arguments)


@contextmanager
def importing(package: str, extra: str) -> Iterator[None]:
    """Wrap the import of a cloud's library, so that a missing one names the step to take."""
    try:
        # A child that was forked in the middle of the import would wait for ever for its end.
        with _fork.Uninterrupted():
            yield
    except ImportError:
        raise Unavailable(
            describe_missing_extra(
                "No key is set, and signing in", extra, f"{package} is not installed"
            )
        ) from None


def may_sign_in(url: URL | None, variables: tuple[str, ...]) -> bool:
    """Say whether to use a cloud's credentials for the user's `url`, or for the usual one.

    A server on this machine or on plain HTTP is probably a gateway or a test's, which should not be
    sent whatever login can be found. It gets one only if one of `variables` says where that is.
    """
    if url is None or (url.scheme == "https" and not is_loopback(url.host or "")):
        return True
    return first_set(*variables) is not None


def is_in_the_clear(url: URL | None) -> bool:
    """Say whether others on the network could read a bearer token that is sent to `url`."""
    return url is not None and url.scheme != "https" and not is_loopback(url.host or "")


def first_set(*variables: str) -> str | None:
    """Return the value of the first of these environment variables that is not blank."""
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            return value
    return None


def checked_place(what: str, place: object, example: str) -> str:
    """Return a region or a location, which becomes part of the host that gets the credential.

    Raises:
        ConfigError: It is not such a name.
    """
    if not isinstance(place, str) or not _PLACE.fullmatch(place):
        raise ConfigError(f"{place!r} is no {what}. Give one such as {example}.")
    return place
