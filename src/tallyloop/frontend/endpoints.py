"""Where a model's requests go, in a form that a front end can show without showing a secret."""

import base64
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING
from urllib.parse import quote

from tallyloop.core.errors import ModelError

if TYPE_CHECKING:
    from yarl import URL

# A server may quote any part of a secret, so this many of its characters in a row give it away.
_RECOGNISED_CHARS = 8
# A shorter value protects nothing, and hiding it would garble ordinary text.
_SHORTEST_SECRET = 4
_PUBLIC_QUERY_NAMES = ("api-version",)


class Endpoint:
    """The server that a model spec leads to, and the secrets that its requests carry.

    The key and the address are found as `open_model` finds them. Making one sends nothing.

    Args:
        spec: The model, as `provider:name`.
        base_url: The server's address. The default is the provider's.

    Attributes:
        url: The base URL with its login and query as they are, or `None` for `local`. Pass it
            through `without_secrets` before you show it.
        key_variables: The environment variables in which the provider's key is looked for.
        has_key: Whether one of them is set.
        credentials: Without a key, the library that a cloud's credentials come from, if any.
        cloud: "aws", "azure" or "gcp", if the provider is one of those clouds.
        has_listing: Whether the server may have a list of models.

    Raises:
        ConfigError: The spec or the address is not valid, or a region or project is missing.

    Example:
        endpoint = Endpoint("chat:qwen3", "http://me:password@127.0.0.1:8080/v1")
        print(endpoint.without_secrets(endpoint.url))
    """

    def __init__(self, spec: str, base_url: str | None = None) -> None:
        from tallyloop.models import endpoint  # These import aiohttp, which is slow.
        from tallyloop.models.access import find_access
        from tallyloop.models.spec import resolve_spec

        provider, name = resolve_spec(spec)
        access = find_access(provider, name, base_url)
        key_header = access.key_header
        secrets = [value.removeprefix("Bearer ") for value in key_header.values()]
        secrets += endpoint.headers_in_environment(provider).values()
        self._spec = spec
        self.url: str | None = None
        if access.url is not None:
            self.url = str(access.url)
            secrets += _secrets_in(access.url)
        self.key_variables: tuple[str, ...] = provider.key_variables
        self.has_key = bool(key_header)
        self.credentials: str | None = access.credentials.name if access.credentials else None
        self.cloud: str | None = provider.cloud
        self.has_listing: bool = provider.has_listing
        self._source = access.credentials
        self._secrets = set(secrets)
        self._host = (access.url and access.url.host) or ""
        self._pattern = _pattern_for(secrets, self._host)

    def mask(self, text: str) -> str:
        """Return a server's text with `[hidden]` in place of each secret that it repeats.

        The secrets are the key or a cloud's credentials, the values of headers that come from the
        environment, and the login and query values of the URL. Eight characters of one are enough
        to recognise it.
        """
        if self._source is not None and not self._secrets.issuperset(self._source.secrets):
            self._secrets.update(self._source.secrets)
            self._pattern = _pattern_for(self._secrets, self._host)
        if self._pattern is None:
            return text
        return self._pattern.sub("[hidden]", text)

    @staticmethod
    def without_secrets(url: str) -> str:
        """Return a URL with the word HIDDEN in place of its login and of each query value."""
        from yarl import URL

        parsed = URL(url).with_fragment(None)
        if parsed.user or parsed.password:
            parsed = parsed.with_user(None).with_user("HIDDEN")
        query = [
            (name, value if name in _PUBLIC_QUERY_NAMES else "HIDDEN") if value else ("HIDDEN", "")
            for name, value in parsed.query.items()
        ]
        return str(parsed.with_query(query))

    async def model_names(self) -> list[str]:
        """Return the names in the server's list of models, or none if it gives no such list.

        This is one GET, which is given five seconds. Of a list in pages, it reads the first.

        Raises:
            ConfigError: The provider needs a key, and none is set.
        """
        from yarl import URL

        from tallyloop.models.http.transport import Transport
        from tallyloop.models.spec import open_model

        if self.url is None or not self.has_listing:
            return []
        model = open_model(self._spec, base_url=self.url)
        base = URL(self.url)
        url = base.with_path(f"{base.path.rstrip('/')}/models", keep_query=True)
        transport = Transport(url, model.target)
        try:
            listing = await transport.get_json(url)
        except ModelError:
            return []
        finally:
            await transport.aclose()
        return _names_in(listing)


def _secrets_in(url: "URL") -> list[str]:
    # A query may be a bare key, which then stands where a name would.
    secrets = [
        value or name for name, value in url.query.items() if name not in _PUBLIC_QUERY_NAMES
    ]
    if url.user or url.password:
        login = (url.user or "", url.password or "")
        basic_auth = base64.b64encode(":".join(login).encode("latin-1", "replace")).decode()
        secrets += [*login, basic_auth]
    return secrets


def _pattern_for(secrets: Iterable[str], host: str) -> re.Pattern[str] | None:
    """Match each secret, also as a URL spells it, and any long part of one to its word's end."""
    spellings = {
        spelling
        for secret in secrets
        if len(secret) >= _SHORTEST_SECRET
        for spelling in (secret, quote(secret, safe="", errors="replace"))
    }
    whole, parts = [], set()
    for spelling in sorted(spellings, key=len, reverse=True):
        if len(spelling) < _RECOGNISED_CHARS:
            whole.append(rf"(?<![A-Za-z0-9]){re.escape(spelling)}(?![A-Za-z0-9])")
            continue
        whole.append(re.escape(spelling))
        for start in range(len(spelling) - _RECOGNISED_CHARS + 1):
            part = spelling[start : start + _RECOGNISED_CHARS]
            if part not in host:  # Bedrock's keys begin as its hosts do.
                parts.add(re.escape(part))
    if parts:
        whole.append(rf"(?:{'|'.join(sorted(parts))})[\w+/=%~*-]*")
    return re.compile("|".join(whole)) if whole else None


def _names_in(listing: object) -> list[str]:
    if isinstance(listing, dict):
        listing = listing.get("data") or listing.get("models")
    if not isinstance(listing, list):
        return []
    names = [entry.get("id") or entry.get("name") for entry in listing if isinstance(entry, dict)]
    # Google's list has "models/" before each name, and a spec does not.
    return [name.removeprefix("models/") for name in names if isinstance(name, str)]
