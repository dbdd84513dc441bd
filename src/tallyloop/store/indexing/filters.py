"""`SessionFilter`: which sessions a caller asks for, once the arguments have been checked."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from tallyloop.core.errors import ConfigError
from tallyloop.core.text import quoted, require_name
from tallyloop.store.endings import DECIDED_KINDS, STOPPED_KINDS, UNSTARTED_KINDS
from tallyloop.store.indexing.search import MAX_SEARCH_CHARS, searchable
from tallyloop.store.sessions import STATUSES

MAX_LABELS = 64


class Clause(NamedTuple):
    """An SQL expression about the row `s` of `sessions`, and the values of its placeholders."""

    sql: str
    parameters: tuple[object, ...] = ()

    def negated(self) -> "Clause":
        return Clause(f"NOT ({self.sql})", self.parameters)


class SessionFilter(NamedTuple):
    """What a session must have to be listed.

    Attributes:
        labels: Labels that it must all have, with these values.
        status: Its status or the kind of its ending, or `None` for any.
        search: Text in its searchable form that the session must contain, or `""`.
        subagents: Whether it may be a sub-agent's.
        conditions: What else must be true of it. They are tested in order, after the search.
        rank: A number by which sessions are listed, highest first, before their last activity.
    """

    labels: dict[str, str]
    status: str | None
    search: str
    subagents: bool
    conditions: tuple[Clause, ...] = ()
    rank: Clause | None = None

    def where(self, *conditions: Clause) -> Self:
        """Return the filter with further conditions."""
        return self._replace(conditions=(*self.conditions, *conditions))


def checked_filter(
    labels: object, status: object, search: object, subagents: bool
) -> SessionFilter:
    """Return the filter that `Store.sessions` was given, or raise `ConfigError`."""
    allowed = (*STATUSES, *STOPPED_KINDS, *DECIDED_KINDS, *UNSTARTED_KINDS)
    if status is not None and status not in allowed:
        raise ConfigError(f"status must be one of {', '.join(allowed)}, not {quoted(status)}.")
    if search is None:
        search = ""
    if not isinstance(search, str):
        raise ConfigError(f"search must be text, not {quoted(search)}.")
    if len(search) > MAX_SEARCH_CHARS:
        raise ConfigError(
            f"search has {len(search):,} characters. Shorten it to at most {MAX_SEARCH_CHARS:,}."
        )
    return SessionFilter(
        labels=checked_labels(labels),
        status=None if status is None else str(status),
        search=searchable(search),
        subagents=subagents,
    )


def checked_labels(labels: object) -> dict[str, str]:
    """Return a copy of the labels to select by, or raise `ConfigError`."""
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise ConfigError(
            f"labels must be a dict of strings, such as {{'user': 'u1'}}, not {quoted(labels)}."
        )
    if len(labels) > MAX_LABELS:
        raise ConfigError(f"Filter by at most {MAX_LABELS} labels.")
    for name, value in labels.items():
        require_name("A label's name", name)
        require_name(f"Label {name!r}", value)
    return dict(labels)


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    """Return whether `labels` has every one of the `wanted` labels, with the same value."""
    return all(labels.get(name) == value for name, value in wanted.items())
