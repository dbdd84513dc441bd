"""At the end, holds the ledger against the provider's notes, and against budgets and caps."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

from simulation.application.provider import PRICE
from simulation.witness import Problems, Violation, Witness
from simulation.world import World
from tallyloop import (
    AgentState,
    Balance,
    CallRow,
    CallStatus,
    Phase,
    SpendingCap,
    Totals,
    UsageSource,
    records,
)

_UNITS_PER_DOLLAR = Decimal(10**10)


def of_ledger(world: World, rows: list[CallRow]) -> Iterator[Violation]:
    witness = world.witness
    if sorted(row.id for row in rows) != sorted(witness.opened):
        yield Violation("A8", None, "The ledger's rows are not those that were ever opened.")
        return
    for row in rows:
        for guarantee, problem in _of_row(witness, row):
            yield Violation(guarantee, row.root_session, f"Row {row.id} {problem}.")
    yield from _of_runs(world, rows)


def of_cap(cap: SpendingCap, balance: Balance, rows: list[CallRow]) -> Iterator[Violation]:
    """Judge a cap that all of a case's sessions have shared."""
    spent = _dollars(rows)
    if spent > cap.usd:
        yield Violation("B2", None, f"${spent} was spent under a cap of ${cap.usd}.")
    if (balance.spent_usd, balance.reserved_usd) != (spent, 0):
        yield Violation("B2", None, f"${spent} was spent, but the store says {balance}.")


def _of_row(witness: Witness, row: CallRow) -> Problems:
    exchange = witness.exchanges.get(row.id)
    is_finished = exchange is not None and exchange.is_finished
    usage = exchange.usage if exchange else None
    if row.status is CallStatus.OPEN:
        yield "A1", "is still open"
    if row.status is CallStatus.OK and not is_finished:
        yield "A6", "is ok, though its reply did not finish"
    if row.status in (CallStatus.FAILED, CallStatus.CANCELLED) and is_finished:
        yield "A5", f"is {row.status}, though its reply finished"
    if row.source is UsageSource.PROVIDER and row.usage != usage:
        yield "A3", f"has {row.usage}, and the provider reported {usage}"
    if row.status is CallStatus.OK and usage and row.source is not UsageSource.PROVIDER:
        yield "A4", "lacks the counts that the provider reported"
    if row.source is UsageSource.NONE and exchange and exchange.text:
        yield "A4", "is booked as free, though the model wrote"
    cost = PRICE.cost(row.usage)
    if exchange and row.status is not CallStatus.INTERRUPTED:
        cost = exchange.billed or cost + PRICE.search_fee(exchange.searches)
    if _dollars([row]) != cost:
        yield "A7", f"costs ${_dollars([row])}, and not ${cost}"
    if row.labels != {"customer": "acme"}:
        yield "E7", f"has the labels {row.labels}"


def _of_runs(world: World, rows: list[CallRow]) -> Iterator[Violation]:
    """However often it was resumed, a run has kept its limits and has counted all its calls."""
    witness = world.witness
    rows_by_run = defaultdict(list)
    for row in rows:
        if row.purpose != "summary" or not witness.opened[row.id].state.idle:
            rows_by_run[_topmost_run(witness, row)].append(row)
    last_states, batches_by_run = {}, defaultdict(set)
    for saved in witness.saved:
        if saved.session == saved.root and saved.state.phase is not Phase.READY:
            last_states[saved.state.run.id] = saved
            if type(saved.record) is records.ToolDispatched:
                batches_by_run[saved.state.run.id].add(saved.record.effect)
    for run, saved in last_states.items():
        own_rows, batches = rows_by_run[run], len(batches_by_run[run])
        for guarantee, problem in _of_run(world, saved.state, own_rows, batches):
            yield Violation(guarantee, saved.root, f"Run {run} {problem}.")


def _of_run(world: World, state: AgentState, rows: list[CallRow], batches: int) -> Problems:
    limits, usage = world.plan.limits, Totals.of(rows).usage
    tokens = usage.input_tokens + usage.output_tokens
    sent = sum(row.id in world.witness.exchanges for row in rows)
    if limits.max_tokens and tokens > limits.max_tokens:
        yield "B1", f"used {tokens} tokens of {limits.max_tokens}"
    if limits.max_cost_usd and _dollars(rows) > limits.max_cost_usd:
        yield "B1", f"cost more than ${limits.max_cost_usd}"
    if batches > limits.max_rounds:
        yield "E7", f"ran {batches} batches of tools, and max_rounds is {limits.max_rounds}"
    if state.phase is Phase.FINISHED and state.spent.calls < sent:
        yield "E7", f"counts {state.spent.calls} of the {sent} calls that it sent"


def _topmost_run(witness: Witness, row: CallRow) -> str:
    """Return the id of the run in the topmost session that a call was made for."""
    saved = witness.opened[row.id]
    while saved.session != saved.root:
        # A sub-agent's session has the id of the tool call that started it.
        saved = witness.replies[saved.session]
    return saved.state.run.id


def _dollars(rows: list[CallRow]) -> Decimal:
    return sum(row.cost or 0 for row in rows) / _UNITS_PER_DOLLAR
