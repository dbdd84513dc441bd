"""Keeps keys out of error messages, and so out of logs and the store. Servers do echo keys."""

import re
from collections.abc import Iterable, Mapping

from yarl import URL

_SENSITIVE_NAME = re.compile("auth|key|token|secret|sig|code|cookie|password", re.IGNORECASE)
# A short word, such as "ollama" or "EMPTY", is a placeholder, and masking it would garble messages.
_PLACEHOLDER = re.compile("[A-Za-z]{0,7}|.{0,3}")
# A key is recognised by its first characters, because a quotation may end in the middle of it.
_RECOGNISED_CHARS = 8


def without_credentials(url: URL) -> str:
    """Return `url` without its login and its query, either of which may contain a key."""
    return str(url.with_user(None).with_query(None))


class KeyMasker:
    """Hides the keys that the requests to one endpoint carry.

    Args:
        url: The endpoint, whose password and query may contain keys.
        headers: The requests' headers, with their names in lower case.
        auth_header: The header that carries the API key, whatever its name is.
        secrets: The secrets of a credential that is not among `headers`.
    """

    def __init__(
        self, url: URL, headers: Mapping[str, str], auth_header: str, secrets: Iterable[str] = ()
    ) -> None:
        named_values = [*headers.items(), *url.query.items(), ("password", url.password or "")]
        named_values += [("secret", secret) for secret in secrets]
        starts = []
        for name, value in named_values:
            if _SENSITIVE_NAME.search(name) or name == auth_header.lower():
                key = value.rpartition(" ")[2]  # This drops a scheme such as "Bearer".
                if not _PLACEHOLDER.fullmatch(key):
                    start = key[:_RECOGNISED_CHARS]
                    if start in (url.host or ""):  # Bedrock's keys begin as its hosts do.
                        start = key[: 2 * _RECOGNISED_CHARS]
                    starts.append(re.escape(start))
        self._pattern = None
        if starts:
            any_start = "|".join(starts)
            self._pattern = re.compile(rf'(?:{any_start})[^\s"]*')

    def mask(self, text: str) -> str:
        """Return `text` with `[hidden]` in place of each key."""
        if self._pattern is None:
            return text
        return self._pattern.sub("[hidden]", text)
