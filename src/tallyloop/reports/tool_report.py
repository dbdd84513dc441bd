"""Adds up what each tool's schema and results caused, across many sessions."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import asdict, replace

from tallyloop.core.messages import Value
from tallyloop.core.usage import CallRow, Totals, add_known, usd_text
from tallyloop.reports import queries, sampling
from tallyloop.reports.allocation import apportion
from tallyloop.reports.analysis import SessionAnalysis
from tallyloop.reports.selection import Selection
from tallyloop.reports.sessions import ranked_sessions
from tallyloop.reports.shares import Cause, Share
from tallyloop.reports.sql import checked_selection, read_calls, sessions_with_calls, where
from tallyloop.reports.tally import Tally
from tallyloop.store import Store, journal
from tallyloop.store.sql import Transaction
from tallyloop.store.store import read_internal

# A selection within both bounds has every journal read, which takes a few seconds at most.
MOST_SESSIONS_READ = 1000
MOST_CALLS_READ = 10_000
# Reading every session must not keep one snapshot of the store open for minutes.
_SESSIONS_PER_READ = 100


class ToolShare(Value, frozen=True):
    """The estimated input and cost that one tool's schema and results caused.

    Attributes:
        tool: The tool's name.
        results: How many of its results were sent to a model.
        result_tokens: Their input, over all the calls that carried them.
        schema_tokens: The input of its schema, over all the calls that offered the tool.
        cost: The cost of both in 1e-10 USD, or None if none of those calls has a known price.
        largest: The result that caused the most input, or None if no result was sent.
    """

    tool: str
    results: int = 0
    result_tokens: int = 0
    schema_tokens: int = 0
    cost: int | None = None
    largest: Share | None = None

    @property
    def input_tokens(self) -> int:
        """The input of the results and the schema together."""
        return self.result_tokens + self.schema_tokens

    def plus(self, share: Share) -> "ToolShare":
        """Return a copy that includes one more share, of this tool's schema or of a result."""
        cost = add_known(self.cost, share.cost)
        if share.cause is Cause.TOOL_SCHEMA:
            return replace(self, cost=cost, schema_tokens=self.schema_tokens + share.input_tokens)
        largest = self.largest
        if largest is None or share.input_tokens > largest.input_tokens:
            largest = share
        return replace(
            self,
            cost=cost,
            results=self.results + 1,
            result_tokens=self.result_tokens + share.input_tokens,
            largest=largest,
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the fields and `input_tokens`, ready for JSON, with the cost as `cost_usd`."""
        fields = asdict(self)
        fields["input_tokens"] = self.input_tokens
        fields["cost_usd"] = usd_text(fields.pop("cost"))
        fields["largest"] = self.largest.as_dict() if self.largest else None
        return fields


class ToolReport(Value, frozen=True):
    """The input of the selected calls, divided by tool.

    The input of `tools`, `other_tokens` and `unread_tokens` add up to the input of `total`.

    Attributes:
        total: The sum of all the selected calls.
        tools: One for each tool, the one with the most input first.
        sessions: How many sessions were read.
        other_tokens: The input that was not a tool's, such as prompts and replies.
        unread_tokens: The input of the sessions that `most_sessions` left out.
        sampled: Whether the sessions that were read are a sample, whose figures have been scaled
            up to `total`. A tool that is behind little of the input and the cost may be missing.
    """

    total: Tally
    tools: tuple[ToolShare, ...]
    sessions: int
    other_tokens: int
    unread_tokens: int
    sampled: bool = False

    def as_dict(self) -> dict[str, Any]:
        """Return the report as `tallyloop explain --json` prints it, with `total` as `usage`."""
        fields = asdict(self)
        fields["usage"] = fields.pop("total").as_dict()
        fields["tools"] = [tool.as_dict() for tool in self.tools]
        return fields


async def by_tool(
    store: Store,
    selection: Selection | None = None,
    *,
    most_sessions: int | None = None,
    sample: bool = True,
    full_total: bool = True,
) -> ToolReport:
    """Rank tools by the input that their schemas and results caused in the selected calls.

    The ledger cannot answer this, so journals are read, one session at a time. If the selection has
    over 1,000 sessions or 10,000 calls, up to 300 sessions stand for all of them. Each one's chance
    of being among those is in proportion to its share of the input and of the cost.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them.
        most_sessions: If given, only this many sessions are read, each with its sub-agents. They
            are those with the most tokens, and the rest count as `unread_tokens`.
        sample: With false, every session is read, however long that takes.
        full_total: With false, a sampled report is quicker, and its `total` has only the calls,
            their input and their cost, with how many are estimated or unpriced. The rest is zero.

    Raises:
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.
    """
    selection = await checked_selection(store, selection)
    if most_sessions is not None and not selection.session:
        largest = await ranked_sessions(store, selection, order="tokens", limit=most_sessions)
        parts = [replace(selection, session=usage.heading.id) for usage in largest]
        return await _read_in_full(store, selection, parts)
    if sample and await read_internal(store, partial(_is_too_large, selection)):
        return await read_internal(store, partial(_read_sample, store.name, selection, full_total))
    return await _read_in_full(store, selection, [selection])


def _is_too_large(selection: Selection, db: Transaction) -> bool:
    condition, parameters = where(db, selection)

    def count(columns: str, most: int) -> int:
        rows = f"SELECT {columns} FROM ledger WHERE {condition} LIMIT {most + 1}"
        return int(
            db.execute(f"SELECT count(*) FROM ({rows}) AS some_rows", parameters).fetchone()[0]
        )

    # A sample of a few long sessions would read nearly all of them.
    has_many_calls = count("1", MOST_CALLS_READ) > MOST_CALLS_READ
    most_sessions = sampling.POINTS if has_many_calls else MOST_SESSIONS_READ
    return count("DISTINCT session", most_sessions) > most_sessions


async def _read_in_full(
    store: Store, selection: Selection, parts: Iterable[Selection]
) -> ToolReport:
    """Read every session of these parts of the selection."""
    # Calls that are made from here on must not look as if they had been left unread.
    total = await queries.total(store, selection)
    tools: dict[str, ToolShare] = {}
    roots = other_tokens = 0
    for part in parts:
        after: str | None = ""
        while after is not None:
            batch = await read_internal(store, partial(_read_batch, store.name, part, after))
            other_tokens += _add_shares(tools, batch.shares)
            roots += batch.roots
            after = batch.last
    read_tokens = other_tokens + sum(tool.input_tokens for tool in tools.values())
    unread_tokens = max(total.usage.input_tokens - read_tokens, 0)
    return ToolReport(total, _ranked(tools.values()), roots, other_tokens, unread_tokens)


class _Batch(NamedTuple):
    """The shares of some sessions, how many are not sub-agents, and the last if more may follow."""

    shares: list[Share]
    roots: int
    last: str | None


def _read_batch(store_name: str, selection: Selection, after: str, db: Transaction) -> _Batch:
    ids = sessions_with_calls(selection, after, _SESSIONS_PER_READ, db)
    shares, roots = [], 0
    for session in ids:
        rows = read_calls(db, selection, "rowid", made_by=session)
        shares += _shares_of(db, store_name, session, rows)
        if not rows[0].parent_session or session == selection.session:
            roots += 1
    return _Batch(shares, roots, ids[-1] if len(ids) == _SESSIONS_PER_READ else None)


def _read_sample(
    store_name: str, selection: Selection, full_total: bool, db: Transaction
) -> ToolReport:
    """Read a sample, in which each point stands for an equal part of the selection's weight."""
    total, points = sampling.sample_sessions(db, selection, full_total=full_total)
    all_weight = sampling.weight_of(total.usage.input_tokens, total.cost, total)
    estimate = _Estimate()
    for session, count in points.items():
        rows = read_calls(db, selection, "rowid", made_by=session)
        own = Totals.of(rows)
        weight = sampling.weight_of(own.usage.input_tokens, own.cost, total)
        stands_for = count / points.total() * all_weight / weight
        estimate.add(_shares_of(db, store_name, session, rows), stands_for)
    tools = estimate.scaled_to(total)
    other_tokens = total.usage.input_tokens - sum(tool.input_tokens for tool in tools)
    return ToolReport(total, _ranked(tools), len(points), other_tokens, 0, sampled=True)


class _Estimate:
    """Adds up the shares of sessions that each stand for several."""

    def __init__(self) -> None:
        self._seen: dict[str, ToolShare] = {}
        self._results: defaultdict[str, float] = defaultdict(float)
        self._tokens: defaultdict[tuple[str, Cause], float] = defaultdict(float)
        self._costs: defaultdict[str, float] = defaultdict(float)

    def add(self, shares: list[Share], stands_for: float) -> None:
        _add_shares(self._seen, shares)
        for share in shares:
            self._tokens[share.tool, share.cause] += share.input_tokens * stands_for
            self._costs[share.tool] += (share.cost or 0) * stands_for
            if share.cause is Cause.TOOL_RESULT:
                self._results[share.tool] += stands_for

    def scaled_to(self, total: Tally) -> list[ToolShare]:
        """Return the tools' shares, such that they and all the other shares make up `total`."""
        parts = apportion(total.usage.input_tokens, list(self._tokens.values()))
        tokens = dict(zip(self._tokens, parts, strict=True))
        parts = apportion(total.cost or 0, list(self._costs.values()))
        costs = dict(zip(self._costs, parts, strict=True))
        return [
            replace(
                seen,
                results=max(round(self._results[name]), min(seen.results, 1)),
                result_tokens=tokens.get((name, Cause.TOOL_RESULT), 0),
                schema_tokens=tokens.get((name, Cause.TOOL_SCHEMA), 0),
                cost=None if seen.cost is None else costs[name],
            )
            for name, seen in self._seen.items()
        ]


def _add_shares(tools: dict[str, ToolShare], shares: Iterable[Share]) -> int:
    """Add to `tools` the shares that are a tool's, and return the input of the others."""
    other_tokens = 0
    for share in shares:
        if share.cause in (Cause.TOOL_RESULT, Cause.TOOL_SCHEMA):
            so_far = tools.get(share.tool) or ToolShare(share.tool)
            tools[share.tool] = so_far.plus(share)
        else:
            other_tokens += share.input_tokens
    return other_tokens


def _ranked(tools: Iterable[ToolShare]) -> tuple[ToolShare, ...]:
    return tuple(sorted(tools, key=lambda tool: (-tool.input_tokens, tool.tool)))


def _shares_of(db: Transaction, store_name: str, session: str, rows: list[CallRow]) -> list[Share]:
    return SessionAnalysis(session, list(journal.entries(db, store_name, session)), rows).shares
