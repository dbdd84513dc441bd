"""Recognises the secrets among the settings of a server or a shell, and keeps them out of text.

What a tool returns is stored in the journal and sent to the model's provider, so a key that a
server or a command repeats would otherwise end up in both.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote

_SECRET_NAME = re.compile(
    r"secret|bearer|(key|token|pass(word|wd|phrase)?|credentials?|auth(orization)?|cookie|headers"
    r"|(\b|_)(pat|dsn|sig))$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_LONG_WORD = re.compile(r"[A-Za-z0-9_+-]{20,}")
_IDENTIFIER_NAME = re.compile(r"(?<!session)[_-](id|ref|name)$", re.IGNORECASE)
# Masking a value such as "true" or "postgres" would garble results, and protect nothing.
_PLACEHOLDER = re.compile(r".{0,5}|postgres|password|secret|disabled|changeme", re.IGNORECASE)


def contains_secret(name: str, value: str) -> bool:
    """Return whether a variable is named like a secret, or has a URL with a password in it."""
    return bool(_SECRET_NAME.search(name) or _URL_PASSWORD.search(value))


def masker(settings: Iterable[tuple[str, str]]) -> Callable[[str], str]:
    """Return a function that replaces the secrets of these settings with "[hidden]" in a text.

    Each setting is a name, which may be empty, and a value.
    """
    secrets = set()
    for name, value in settings:
        for secret in _secrets_in(name, value):
            if not _PLACEHOLDER.fullmatch(secret):
                secrets.add(secret)
    if not secrets:
        return lambda text: text
    # One secret may start with another, and the longer must then be hidden whole.
    longest_first = sorted(secrets, key=len, reverse=True)
    pattern = re.compile("|".join(re.escape(secret) for secret in longest_first))
    return partial(pattern.sub, "[hidden]")


def masked(value: Any, mask: Callable[[str], str]) -> Any:
    """Apply `mask` to every string of a JSON value, before encoding can change how they look."""
    if isinstance(value, dict):
        return {key: masked(item, mask) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item, mask) for item in value]
    return mask(value) if isinstance(value, str) else value


def _secrets_in(name: str, value: str) -> Iterator[str]:
    """Yield each form in which a secret of this setting might be repeated."""
    if _SECRET_NAME.search(name):
        yield value
        yield value.rpartition(" ")[2]  # the token alone, without a scheme such as "Bearer"
    for password in _URL_PASSWORD.findall(value):
        yield password
        yield unquote(password)
    # A long run of letters and digits is probably a key. But in a path or an id it is left alone,
    # because the model may need it to refer to something.
    if not (os.path.isabs(value) or _IDENTIFIER_NAME.search(name)):
        yield from (word for word in _LONG_WORD.findall(value) if re.search(r"\d", word))
