"""Explains what caused the tokens and the cost of one session and its sub-agents."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from tallyloop.core.messages import Value
from tallyloop.core.usage import CallRow, CallStatus, Totals
from tallyloop.reports.analysis import SessionAnalysis
from tallyloop.reports.cache_misses import CacheMiss
from tallyloop.reports.shares import Cause, Share
from tallyloop.reports.sql import require_store
from tallyloop.reports.steps import Step
from tallyloop.store import Store
from tallyloop.store.accounting.ledger import FAMILY


class Remainder(Value, frozen=True):
    """The sum of the shares that are not listed in a `Ranking`.

    Attributes:
        count: How many shares there are. It is zero if every share was listed.
        input_tokens: Their input.
        cost: Their cost in 1e-10 USD, or None if none of them has a known price.
    """

    count: int
    input_tokens: int
    cost: int | None


class Ranking(Value, frozen=True):
    """An explanation's shares, reduced to the rows of a short table that still adds up.

    Attributes:
        shares: The shares with the most input, largest first.
        rest: The sum of all the other shares of the input.
        output: The model's output in the session and its sub-agents, as one share. Output has a
            cost but no input, so this is None if its price is not known.
    """

    shares: tuple[Share, ...]
    rest: Remainder
    output: Share | None


class Explanation(Value, frozen=True):
    """What caused the tokens and the cost of a session and its sub-agents.

    Each share is an estimate, but together they add up exactly to the input and cost of `totals`.

    Attributes:
        session: The session's id.
        totals: The sum of all its calls, its sub-agents' included.
        shares: The things that the calls carried, the one with the most input first.
        steps: Every call, oldest first.
        lost: The sum of the calls that failed, were cancelled or were lost in a crash.
        avoided_tokens: The estimated input that cuts and compaction kept out of the calls.
        replays: The older name of `analyses`.
    """

    session: str
    totals: Totals
    shares: tuple[Share, ...]
    steps: tuple[Step, ...]
    lost: Totals
    avoided_tokens: int
    replays: dict[str, SessionAnalysis]

    @property
    def analyses(self) -> dict[str, SessionAnalysis]:
        """The analysis of the session, and then of each of its sub-agents, by id."""
        return self.replays

    @property
    def resent_tokens(self) -> int:
        """The input that had been sent before, which includes cached input."""
        return sum(step.resent + step.cached for step in self.steps)

    @property
    def cache_misses(self) -> tuple[CacheMiss, ...]:
        """The calls that should have hit the prompt cache and did not, oldest first."""
        return tuple(step.cache_miss for step in self.steps if step.cache_miss)

    @property
    def cache_miss_cost(self) -> int | None:
        """What those misses cost in 1e-10 USD, or None if none of them has a known cost."""
        return _total_cost(self.cache_misses)

    def ranking(self, top: int, skip: int = 0) -> Ranking:
        """Return the `top` shares with the most input, and the sums of all the others.

        Args:
            top: How many shares to list.
            skip: How many of the largest to pass over first. They count among the others.
        """
        inputs = [share for share in self.shares if share.cause is not Cause.OUTPUT]
        unlisted = inputs[:skip] + inputs[skip + top :]
        rest = Remainder(
            count=len(unlisted),
            input_tokens=sum(share.input_tokens for share in unlisted),
            cost=_total_cost(unlisted),
        )
        outputs = [share for share in self.shares if share.cause is Cause.OUTPUT]
        output_cost = _total_cost(outputs)
        output = None
        if output_cost is not None:
            calls = sum(share.calls for share in outputs)
            output = replace(outputs[0], calls=calls, cost=output_cost)
        return Ranking(tuple(inputs[skip : skip + top]), rest, output)

    def as_dict(self) -> dict[str, Any]:
        """Return the sums and every share, as `tallyloop explain ID --json` prints them."""
        return {
            "session": self.session,
            "usage": self.totals.as_dict(),
            "resent_tokens": self.resent_tokens,
            "avoided_tokens": self.avoided_tokens,
            "lost": self.lost.as_dict(),
            "cache_misses": [miss.as_dict() for miss in self.cache_misses],
            "shares": [share.as_dict() for share in self.shares],
        }


async def explain(store: Store, session: str) -> Explanation:
    """Work out what caused the tokens and the cost of a session and its sub-agents.

    It reads their whole journals. It is safe to call while the session is running.

    Args:
        store: The store to read.
        session: The session's id.

    Raises:
        UnknownSession: The store has no such session.
        StoreError: The store cannot be read.

    Example:
        explanation = await explain(store, "ticket-7")
        for share in explanation.ranking(5).shares:
            print(share.title, share.input_tokens, format_cost(share.cost))
    """
    require_store(store)
    # An agent may be writing. The rows are read first, so that the journal has every one of them.
    rows = await store.calls(session)
    query = f"SELECT id FROM sessions WHERE id IN ({FAMILY}) AND seq > 0 ORDER BY id"
    family = await store.read(lambda db: [id for (id,) in db.execute(query, [session]).fetchall()])
    analyses = await _analyse(store, [session, *family], rows)
    shares: list[Share] = []
    steps_by_call: dict[str, Step] = {}
    for analysis in analyses.values():
        shares += analysis.shares
        steps_by_call |= {step.row.id: step for step in analysis.steps}
    shares.sort(key=lambda share: (-share.input_tokens, -(share.cost or 0)))
    return Explanation(
        session=session,
        totals=Totals.of(rows),
        shares=tuple(shares),
        steps=tuple(steps_by_call[row.id] for row in rows),
        lost=Totals.of(row for row in rows if row.status not in (CallStatus.OK, CallStatus.OPEN)),
        avoided_tokens=sum(analysis.avoided for analysis in analyses.values()),
        replays=analyses,
    )


async def _analyse(
    store: Store, sessions: Iterable[str], rows: Sequence[CallRow]
) -> dict[str, SessionAnalysis]:
    """Analyse these sessions and any other that made one of these calls, each with its own."""
    rows_by_session: dict[str, list[CallRow]] = {session: [] for session in sessions}
    for row in rows:
        rows_by_session.setdefault(row.session, []).append(row)
    analyses = {}
    for session, own_rows in rows_by_session.items():
        entries = await store.entries(session)
        analyses[session] = await asyncio.to_thread(SessionAnalysis, session, entries, own_rows)
    return analyses


def _total_cost(items: Sequence[Share | CacheMiss]) -> int | None:
    costs = [item.cost for item in items if item.cost is not None]
    return sum(costs) if costs else None
