"""Listing sessions, the most recently active first, a page at a time.

Sessions are ordered by `updated_at` and then by `key`, and a page starts after one such pair. Three
queries each give some of the sessions in that order, and their rows are merged:

- Sessions at rest, which are nearly all. An index has them in order, so a page costs what it holds.
- Sessions whose run is under way. The index does not follow their rounds, so they are sorted here.
- Sessions that are not indexed, which are all those of a format 1 store. Their journals are folded.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tallyloop.core.errors import ConfigError, StoreDamaged
from tallyloop.core.state import WORKING_PHASES, AgentState, Phase
from tallyloop.core.text import quoted, require_name
from tallyloop.store import sessions
from tallyloop.store.accounting import ledger
from tallyloop.store.endings import DECIDED_KINDS, STOPPED_KINDS, RunEnd, SessionEnding, ending_of
from tallyloop.store.engine import Engine
from tallyloop.store.inbox import unstarted
from tallyloop.store.indexing import index, search
from tallyloop.store.indexing.filters import Clause, SessionFilter, has_labels
from tallyloop.store.indexing.session_texts import Texts
from tallyloop.store.sessions import STATUSES, UNDER_WAY_STATUSES, SessionInfo
from tallyloop.store.sql import Database, Transaction, from_ms, select_in, to_ms

_MAX_INTEGER = 2**63 - 1
_NOTHING_FROM_INDEX = "NULL, NULL, NULL"
_UNDER_WAY_KINDS = (*UNDER_WAY_STATUSES, *DECIDED_KINDS)
# A session whose parent is missing from a damaged store counts as a root, so that it is not hidden.
_IS_ROOT = "(s.parent IS NULL OR (SELECT 1 FROM sessions p WHERE p.id = s.parent) IS NULL)"
_IS_ERASED = "(s.seq = 0 AND s.forgotten IS NOT NULL)"


class _Row(NamedTuple):
    """A session that may be listed. `title` and the two after it are null unless it is indexed."""

    rank: int
    updated_at: int
    key: int
    id: str
    parent: str | None
    phase: str
    holder: str | None
    lease: str | None
    created_at: int
    is_erased: bool
    title: str | None
    end_kind: str | None
    end_detail: bytes | None
    queue: str | None
    failure_to_start: bytes | None
    is_indexed: bool = True

    @property
    def place(self) -> tuple[int, int, int]:
        """What a list is sorted by, highest first."""
        return self.rank, self.updated_at, self.key


class Match(NamedTuple):
    """A session that is wanted. Its labels are `None` unless its journal has been folded."""

    row: _Row
    held: bool
    title: str
    ending: SessionEnding
    labels: dict[str, str] | None = None

    @property
    def status(self) -> str:
        return sessions.status_of(Phase(self.row.phase), self.held)


class _Query:
    """A query for `_Row`s, in which `s` is the row of `sessions`.

    Attributes:
        tables: What follows `FROM`.
        order: The two columns that it is sorted by, which equal `s.updated_at` and `s.key`.
        from_index: The columns that only the index has.
    """

    def __init__(self, wanted: SessionFilter) -> None:
        self.tables = "sessions s"
        self.order = ("s.updated_at", "s.key")
        self.from_index = "s.title, s.end_kind, s.end_detail"
        self._conditions = [] if wanted.subagents else [_IS_ROOT]
        self._parameters: list[Any] = []
        self._wanted = wanted

    def where(self, condition: str, *parameters: Any) -> None:
        self._conditions.append(condition)
        self._parameters += parameters

    def rows(self, db: Transaction, start: tuple[int, int] | None, limit: int | None) -> list[_Row]:
        time, key = self.order
        if start is not None:
            self.where(f"({time}, {key}) < (?, ?)", *start)
        for condition in self._wanted.conditions:
            self.where(f"({condition.sql})", *condition.parameters)
        rank = self._wanted.rank or Clause("0")
        order = f"{time} DESC, {key} DESC"
        if self._wanted.rank:
            order = f"1 DESC, {order}"
        query = (
            f"SELECT {rank.sql}, s.updated_at, s.key, s.id, s.parent, s.phase, {db.live_holder}, "
            f"s.lease, s.created_at, {_IS_ERASED}, {self.from_index}, {unstarted.QUEUE}, "
            f"{unstarted.last_failure(db)} FROM {self.tables} "
            f"WHERE {' AND '.join(self._conditions) or 'TRUE'} ORDER BY {order}"
        )
        if limit is not None:
            # PostgreSQL would plan a prepared statement without knowing how small a parameter is.
            query += f" LIMIT {limit:d}"
        return [
            _Row(*values) for values in db.execute(query, (*rank.parameters, *self._parameters))
        ]


def check_page(limit: object, after: object) -> None:
    """Raise `ConfigError` unless these can say which page to list."""
    if limit is not None and (type(limit) is not int or not 0 < limit <= _MAX_INTEGER):
        raise ConfigError(f"limit must be a whole number of at least 1, not {quoted(limit)}.")
    if isinstance(after, str):
        require_name("after", after)
    elif after is not None and not isinstance(after, SessionInfo):
        raise ConfigError(
            "after must be the last SessionInfo of the page before, or its id, "
            f"not {quoted(after)}."
        )


def page(
    engine: Engine,
    wanted: SessionFilter,
    limit: int | None,
    after: SessionInfo | str | None,
    db: Transaction,
) -> list[SessionInfo]:
    """Return up to `limit` of the wanted sessions that follow `after`."""
    start = _position(db, engine.name, after)
    return _summaries(db, list(matches(engine, wanted, limit, start, db)))


def matches(
    engine: Engine,
    wanted: SessionFilter,
    limit: int | None,
    start: tuple[int, int] | None,
    db: Transaction,
) -> Iterator[Match]:
    """Yield up to `limit` of the wanted sessions, after an `updated_at` and a `key` if given."""
    sources = [_unindexed(db, wanted, start, limit)]
    if db.format >= index.FIRST_FORMAT:
        if wanted.status not in _UNDER_WAY_KINDS:
            sources.append(_at_rest(db, wanted).rows(db, start, limit))
        if wanted.status is None:
            sources.append(_under_way(wanted).rows(db, start, limit))
        elif wanted.status in _UNDER_WAY_KINDS:
            # SQL cannot tell which of them are running, so all of them are read.
            sources.append(_under_way(wanted).rows(db, start, None))
    rows = heapq.merge(*sources, key=lambda row: row.place, reverse=True)
    return islice(_matching(db, engine, wanted, rows), limit)


def match_of(db: Transaction, engine: Engine, session: str) -> Match | None:
    """Return one session as a list would have it, or `None` if the store does not have it."""
    wanted = SessionFilter({}, None, "", subagents=True)
    query = _Query(wanted)
    query.where("s.id = ?", session)
    if db.format < index.FIRST_FORMAT:
        query.from_index = _NOTHING_FROM_INDEX
    rows = (row._replace(is_indexed=index.contains(db, row.key)) for row in query.rows(db, None, 1))
    return next(_matching(db, engine, wanted, rows), None)


def _position(
    db: Database, store_name: str, after: SessionInfo | str | None
) -> tuple[int, int] | None:
    """Return the `updated_at` and `key` that a page starts after."""
    if after is None:
        return None
    if isinstance(after, str):
        updated_at = sessions.column(db, store_name, after, "updated_at")
        return updated_at, sessions.key_of(db, store_name, after)
    row = db.execute("SELECT key FROM sessions WHERE id = ?", (after.id,)).fetchone()
    # If it was empty and has been discarded, repeating its millisecond is better than a gap.
    key = _MAX_INTEGER if row is None else row[0]
    return to_ms(after.updated_at), key


def _indexed(wanted: SessionFilter) -> _Query:
    """Return a query for the indexed sessions that have the wanted labels and text."""
    query = _Query(wanted)
    labels = list(wanted.labels.items())
    if labels:
        # To SQLite, a cross join says that the label's rows are to be read first.
        query.tables = "session_labels l CROSS JOIN sessions s"
        query.where("l.name = ? AND l.value = ?", *labels[0])
        query.where("s.key = l.session AND s.active_at IS NOT NULL")
    for label in labels[1:]:
        query.where(index.HAS_LABEL, *label)
    if wanted.search:
        pattern = search.like_pattern(wanted.search)
        query.where(search.MATCHES, pattern, pattern)
    return query


def _at_rest(db: Transaction, wanted: SessionFilter) -> _Query:
    query = _indexed(wanted)
    query.order = ("l.active_at", "l.session") if wanted.labels else ("s.active_at", "s.key")
    query.where(f"{query.order[0]} > {index.UNDER_WAY}")
    queue, failure = unstarted.QUEUE, unstarted.last_failure(db)
    if wanted.status == "queued":
        query.where(f"{queue} IS NOT NULL")
    elif wanted.status == "not_started":
        query.where(f"{failure} IS NOT NULL AND {queue} IS NULL")
    elif wanted.status in STOPPED_KINDS:
        query.where(f"s.end_kind = ? AND {failure} IS NULL AND {queue} IS NULL", wanted.status)
    elif wanted.status is not None:
        query.where("s.resting_phase = ?", wanted.status)
    return query


def _under_way(wanted: SessionFilter) -> _Query:
    query = _indexed(wanted)
    table = "l" if wanted.labels else "s"
    query.where(f"{table}.active_at = {index.UNDER_WAY}")
    if wanted.status in DECIDED_KINDS:
        query.where("s.end_kind = ?", wanted.status)
    return query


def _unindexed(
    db: Transaction, wanted: SessionFilter, start: tuple[int, int] | None, limit: int | None
) -> list[_Row]:
    """Return the sessions that `_matching` has to fold before it knows whether they are wanted."""
    query = _Query(wanted)
    query.from_index = _NOTHING_FROM_INDEX
    if db.format >= index.FIRST_FORMAT:
        query.where("s.active_at IS NULL")
    if wanted.status in STATUSES and wanted.status not in UNDER_WAY_STATUSES:
        query.where("s.phase = ?", wanted.status)
    elif wanted.status in _UNDER_WAY_KINDS:
        query.where("s.phase IN (?, ?)", *map(str, WORKING_PHASES))
    if wanted.labels or wanted.search or wanted.status:
        limit = None
    return [row._replace(is_indexed=False) for row in query.rows(db, start, limit)]


def _matching(
    db: Transaction, engine: Engine, wanted: SessionFilter, rows: Iterator[_Row]
) -> Iterator[Match]:
    """Yield the rows that also pass the parts of the filter that SQL cannot test."""
    for row in rows:
        held = engine.is_held(row.holder, row.lease)
        status = sessions.status_of(Phase(row.phase), held)
        if wanted.status in STATUSES and wanted.status != status:
            continue
        title, labels = row.title, None
        run_end = index.stored_run_end(row.end_kind, row.end_detail)
        if not row.is_indexed:
            state, texts, _, run_end = _folded(db, engine, row)
            searched = (search.searchable(row.id), *texts.by_position.values())
            has_text = any(wanted.search in text for text in searched)
            if not (has_text and has_labels(state.labels, wanted.labels)):
                continue
            title, labels = texts.title, state.labels
        run_end = unstarted.run_end_of(row.queue, row.failure_to_start) or run_end
        ending = ending_of(status, run_end, is_erased=row.is_erased)
        if wanted.status in (None, status, ending.kind):
            yield Match(row, held, title or "", ending, labels)


def _folded(db: Transaction, engine: Engine, row: _Row) -> index.Replayed:
    try:
        return index.replay_stored(db, engine.name, row.id)
    except StoreDamaged:
        # One damaged journal must not hide the other sessions. `audit` reports it.
        return index.Replayed(AgentState(), Texts(), {}, RunEnd())


def _summaries(db: Transaction, matches: Sequence[Match]) -> list[SessionInfo]:
    totals = ledger.family_totals(db, [match.row.id for match in matches])
    indexed_labels: dict[int, dict[str, str]] = defaultdict(dict)
    query = "SELECT session, name, value FROM session_labels WHERE session IN ({})"
    indexed_keys = [match.row.key for match in matches if match.row.is_indexed]
    for key, name, value in select_in(db, query, indexed_keys):
        indexed_labels[key][name] = value
    return [
        SessionInfo(
            id=row.id,
            phase=Phase(row.phase),
            held=held,
            created_at=from_ms(row.created_at),
            updated_at=from_ms(row.updated_at),
            title=title,
            totals=totals[row.id],
            parent=row.parent,
            labels=dict(sorted((labels or indexed_labels[row.key]).items())),
            ending=ending,
        )
        for row, held, title, ending, labels in matches
    ]
