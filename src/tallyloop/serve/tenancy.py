"""`TenantIds`: between the session ids that a tenant's clients use and those in the store.

Clients choose their ids, so two tenants may choose the same one, and neither may learn that. The
first has it stored as it is. The second's is stored as an alias, which is the id, a tilde and a
digest of its labels. That tenant never sees the alias, and cannot name it.
"""

import hashlib
import re
from collections.abc import Mapping

from tallyloop import ConfigError, UnknownSession, feed
from tallyloop.frontend import encode_json, require_name, searchable
from tallyloop.runner import Scheduler
from tallyloop.serve.problems import invalid, not_found

_DIGEST_CHARS = 24
_ALIAS = re.compile(rf".*~[0-9a-f]{{{_DIGEST_CHARS}}}")
# A stored id has at most 256 characters, and any new id may need an alias.
_MAX_NEW_ID_CHARS = 256 - 1 - _DIGEST_CHARS


class TenantIds:
    """Finds one tenant's sessions by their clients' ids. It remembers them for one request.

    Args:
        scheduler: The service's scheduler.
        labels: The tenant's labels. The operator has none, and finds any session by its stored id.

    Attributes:
        digest: A digest of the labels, which is empty for the operator.
    """

    def __init__(self, scheduler: Scheduler, labels: Mapping[str, str]) -> None:
        self.digest = ""
        self._suffix = ""
        if labels:
            encoded = encode_json(sorted(labels.items()))
            self.digest = hashlib.sha256(encoded).hexdigest()[:_DIGEST_CHARS]
            self._suffix = f"~{self.digest}"
        self._scheduler = scheduler
        self._labels = labels
        self._stored_ids: dict[str, str] = {}

    def alias_of(self, session: str) -> str:
        """Return the id under which to store a session whose own id somebody else has."""
        return session + self._suffix

    def client_id(self, stored: str) -> str:
        """Return the id by which the tenant knows a stored session."""
        return stored.removesuffix(self._suffix)

    def message_of(self, error: Exception) -> str:
        """Return an error's message, with the client's id in place of any alias."""
        return str(error).replace(self._suffix, "")

    def remember(self, session: str, stored: str) -> None:
        self._stored_ids[session] = stored

    async def find(self, session: str) -> str | None:
        """Return the stored id of the tenant's session, or `None` if it has none of this id."""
        if session in self._stored_ids:
            return self._stored_ids[session]
        for stored in self._candidates(session):
            if await self._is_tenants(stored):
                self.remember(session, stored)
                return stored
        return None

    async def resolve(self, session: str) -> str:
        """Return the stored id of the tenant's session, or raise a `Problem` with status 404."""
        stored = await self.find(session)
        if stored is None:
            raise not_found()
        return stored

    async def matches_only_as_alias(self, stored: str, search: str) -> bool:
        """Return whether a search has found a session by the part of its id that is hidden."""
        wanted = searchable(search)
        if wanted not in searchable(stored) or wanted in searchable(self.client_id(stored)):
            return False
        events = (await self._scheduler.transcript(stored)).events
        texts = (each.text for each in events if isinstance(each, feed.Input | feed.Reply))
        return not any(wanted in searchable(text) for text in texts)

    def _candidates(self, session: str) -> list[str]:
        """Return the stored ids that a client's id may stand for."""
        if not session:
            return []
        if not self._suffix:
            return [session]
        if session.endswith(self._suffix):
            # If its own alias answered, the caller would know that somebody has the plain id.
            return []
        return [self.alias_of(session), session]

    async def _is_tenants(self, stored: str) -> bool:
        try:
            require_name("An id", stored)
        except ConfigError:
            return False
        try:
            labels = await self._scheduler.labels(stored)
        except UnknownSession:
            return False
        return self._labels.items() <= labels.items()


def require_new_id(session: str) -> None:
    """Refuse an id that no client may start a session with, whether or not somebody has it."""
    if len(session) > _MAX_NEW_ID_CHARS:
        raise invalid("id", f"A new session's id may have at most {_MAX_NEW_ID_CHARS} characters.")
    if _ALIAS.fullmatch(session):
        message = f"Ids that end in ~ and {_DIGEST_CHARS} hex digits are reserved. Choose another."
        raise invalid("id", message)
    if session in (".", ".."):
        raise invalid("id", "A URL cannot name the id '.' or '..'. Choose another.")
