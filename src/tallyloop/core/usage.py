"""Token counts, money, and the ledger row that records both for one call."""

from collections.abc import Iterable
from datetime import datetime
from decimal import ROUND_HALF_EVEN, Context, Decimal, InvalidOperation, localcontext
from enum import StrEnum
from operator import add
from typing import Any, Self

from msgspec.structs import asdict, astuple, replace

from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import Value

# The values of `CallRow.purpose`. They are stored, which is why a generation's is still "turn".
GENERATION = "turn"
SUMMARY = "summary"
# A stored cost is a whole number of 1e-10 US dollars, so that sums are exact.
COST_DIGITS = 10
# Decimal arithmetic rounds to the current context, which the application may have changed.
EXACT = Context(prec=80, rounding=ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[InvalidOperation])
# No call costs this many US dollars. A reply that says so is wrong, and would use up every budget.
_MAX_STATED_USD = 10_000
_MAX_NAME_CHARS = 256


class Usage(Value, frozen=True):
    """The token counts of one call or of several. Two of these can be added with `+`.

    Attributes:
        input_tokens: All the input, including what was read from or written to the prompt cache.
        output_tokens: All the output, including reasoning.
        cache_read_tokens: The part of the input that was read from the cache.
        cache_write_tokens: The part of the input that was written to the cache.
        reasoning_tokens: The part of the output that was reasoning.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(add, astuple(self), astuple(other)))


class Price:
    """A model's price, in US dollars per million tokens.

    Each argument sets the attribute of the same name, as a `Decimal`.

    Attributes:
        input: The rate for input that is not cached.
        output: The rate for output, including reasoning.
        cache_read: The rate for input that is read from the cache. It defaults to `input`.
        cache_write: The rate for input that is written to the cache. It defaults to `input`.
        searches: The fee in US dollars for a thousand web searches. Without it, the cost of a call
            that searched is unknown.

    Raises:
        ConfigError: A rate is not a number from 0 to below 100,000.

    Example:
        Price("2.50", "10", cache_read="0.25")
    """

    def __init__(
        self,
        input: Decimal | str | float,
        output: Decimal | str | float,
        cache_read: Decimal | str | float | None = None,
        cache_write: Decimal | str | float | None = None,
        *,
        searches: Decimal | str | float | None = None,
    ) -> None:
        self.input = _rate(input)
        self.output = _rate(output)
        self.cache_read = self.input if cache_read is None else _rate(cache_read)
        self.cache_write = self.input if cache_write is None else _rate(cache_write)
        self.searches = None if searches is None else _rate(searches, "thousand searches")

    def search_fee(self, searches: int) -> Decimal | None:
        """Return the fee for so many web searches in US dollars, or `None` if it was not given."""
        if self.searches is None:
            return None
        return EXACT.scaleb(EXACT.multiply(self.searches, searches), -3)

    def cost(self, usage: Usage) -> Decimal:
        """Return what this usage costs in US dollars, rounded to ten decimal places."""
        uncached = max(usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens, 0)
        amounts = (
            (uncached, self.input),
            (usage.cache_read_tokens, self.cache_read),
            (usage.cache_write_tokens, self.cache_write),
            (usage.output_tokens, self.output),
        )
        with localcontext(EXACT):
            usd = sum(count * rate for count, rate in amounts) / Decimal(10**6)
            return to_usd(to_cost(usd))


def _rate(value: Decimal | str | float, unit: str = "million tokens") -> Decimal:
    try:
        rate = Decimal(str(value))
        if 0 <= rate < 10**5:
            return rate
    except InvalidOperation:
        pass
    raise ConfigError(f"A price is US dollars per {unit}, such as '2.50', not {value!r}.")


def stated_usd(value: object) -> Decimal | None:
    """Return an amount of US dollars that a provider sent, or `None` if no call could cost it."""
    if isinstance(value, bool) or not isinstance(value, Decimal | int | float | str):
        return None
    try:
        # A float goes through its shortest text, which has the digits that the provider wrote.
        usd = EXACT.create_decimal(repr(value) if isinstance(value, float) else value)
    except InvalidOperation:
        return None
    if usd.is_finite() and 0 <= usd < _MAX_STATED_USD:
        return usd
    return None


def served_name(value: object) -> str | None:
    """Return the name of a model or tier that a provider sent, or `None` if it cannot be one."""
    if isinstance(value, str) and 0 < len(value) <= _MAX_NAME_CHARS and value.isprintable():
        return value
    return None


def to_cost(usd: Decimal | str | float) -> int:
    """Convert US dollars to a stored cost, which is a whole number of 1e-10 dollars."""
    return round(EXACT.scaleb(Decimal(usd), COST_DIGITS))


def to_usd(cost: int) -> Decimal:
    """Convert a stored cost, such as `CallRow.cost`, to US dollars exactly.

    Args:
        cost: A whole number of 1e-10 dollars.
    """
    return Decimal(f"{cost}e-{COST_DIGITS}")


def usd_text(cost: int | None) -> str | None:
    """Write a stored cost as exact US dollars, such as "0.0125", for JSON or CSV.

    Args:
        cost: A whole number of 1e-10 dollars, or `None` if the price is unknown.

    Returns:
        The amount with no currency sign, exponent or trailing zeros, or `None` if `cost` is.
    """
    if cost is None:
        return None
    return f"{to_usd(cost):f}".rstrip("0").rstrip(".")


class Served(Value, frozen=True):
    """What a reply says about how its call was served. A field is `None` if the reply is silent.

    Attributes:
        model: The model that answered.
        service_tier: The tier, such as "flex" or "priority".
        speed: The speed, such as "fast".
    """

    model: str | None = None
    service_tier: str | None = None
    speed: str | None = None


class CallStatus(StrEnum):
    """How a call to a model ended, if it has.

    Attributes:
        OPEN: It has not ended, or its process died and the session has not been recovered yet.
        OK: The reply's finish signal arrived.
        FAILED: It ended in an error before any finish signal.
        CANCELLED: It was cancelled before any finish signal, perhaps before it was sent.
        INTERRUPTED: Its process or task died, and the row was closed afterwards.
    """

    OPEN = "open"
    OK = "ok"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"


class UsageSource(StrEnum):
    """Where the token counts of a ledger row come from.

    Attributes:
        PROVIDER: They are the provider's final report.
        ESTIMATE: No final report arrived. Any counts that did are kept, and the rest are estimated.
        NONE: The request was turned away or never sent, so the counts are zero.
    """

    PROVIDER = "provider"
    ESTIMATE = "estimate"
    NONE = "none"


class Closing(Value, frozen=True):
    """What the end of a call adds to its row. Each field replaces that field of the `CallRow`."""

    status: CallStatus
    source: UsageSource
    usage: Usage
    cost: int | None = None
    duration_ms: int | None = None
    first_token_ms: int | None = None
    response_id: str | None = None
    raw_usage: dict[str, Any] | None = None
    error: str | None = None
    billed: bool = False
    served_model: str | None = None
    service_tier: str | None = None
    speed: str | None = None
    searches: int = 0


class CallRow(Value, frozen=True):
    """The ledger's row for one call, which is one HTTP attempt at a model.

    A row contains nothing of the conversation, so it can be kept when its session's content is
    forgotten.

    Attributes:
        id: The call's id, which is also sent in the `X-Client-Request-Id` header.
        session: The id of the session that made the call.
        run: The id of that session's latest run when the call was made.
        provider: The provider's name, such as "openai".
        model: The model's name, without the provider.
        started_at: When the row was opened, in UTC.
        usage: The token counts. While the row is open they are an estimate of the input.
        parent_session: For a sub-agent's call, the id of the session that started the sub-agent.
        root_session: The id of the session at the top of that chain of sub-agents, which is
            `session` itself if it has no parent.
        purpose: "turn" for a generation, or "summary" for a compaction's summary.
        attempt: The call's position among the calls of its generation, counted from 1.
        fallback: 0 for the primary model, 1 for the first fallback, and so on.
        context_window: The size of the model's context window in tokens, if it was known.
        labels: The labels under which the call was made.
        status: How the call ended, if it has.
        source: Where the token counts come from.
        cost: The cost as a whole number of 1e-10 US dollars, or `None` if the price is unknown.
        duration_ms: The time from sending the request to the end of the call, if it was seen.
        first_token_ms: The time from sending the request to the first content, if any arrived.
        response_id: The provider's id for the response.
        raw_usage: The provider's own usage object.
        error: For a failed call, the value of its `ErrorKind`. It is never the provider's message,
            which could quote the conversation.
        billed: Whether `cost` is what the reply said that the call cost. Otherwise it was worked
            out from the token counts and a price.
        served_model: The model that the reply said it came from, if it said. Behind a router, an
            alias or a deployment, it differs from `model`.
        service_tier: The tier that the reply said it was served in, such as "flex", if it said.
        speed: The speed that the reply said it was served at, such as "fast", if it said.
        agent: The `name` of the configuration that made the call, if it has one.
        searches: How many web searches the provider made for the call. `cost` includes their fee.
    """

    id: str
    session: str
    run: str
    provider: str
    model: str
    started_at: datetime
    usage: Usage
    parent_session: str | None = None
    root_session: str | None = None
    purpose: str = GENERATION
    attempt: int = 1
    fallback: int = 0
    context_window: int | None = None
    labels: dict[str, str] = {}
    status: CallStatus = CallStatus.OPEN
    source: UsageSource = UsageSource.ESTIMATE
    cost: int | None = None
    duration_ms: int | None = None
    first_token_ms: int | None = None
    response_id: str | None = None
    raw_usage: dict[str, Any] | None = None
    error: str | None = None
    billed: bool = False
    served_model: str | None = None
    service_tier: str | None = None
    speed: str | None = None
    agent: str | None = None
    searches: int = 0

    @property
    def cost_usd(self) -> Decimal | None:
        """The cost in US dollars, or `None` if the model's price is unknown."""
        return None if self.cost is None else to_usd(self.cost)

    @property
    def spec(self) -> str:
        """The `provider:name` of the model that was called."""
        return f"{self.provider}:{self.model}"

    def closed(self, closing: Closing) -> Self:
        """Return a copy of this row with the final status, usage, cost and timings of `closing`."""
        return replace(self, **asdict(closing))

    def as_dict(self) -> dict[str, Any]:
        """Return the flat, JSON-ready form that `tallyloop usage --calls --json` prints."""
        fields = asdict(self)
        fields |= asdict(fields.pop("usage"))
        fields["cost_usd"] = usd_text(fields.pop("cost"))
        fields["started_at"] = utc_text(self.started_at)
        return fields


def utc_text(moment: datetime) -> str:
    """Write a time in ISO 8601 to the millisecond, as in "2026-01-31T09:30:00.000Z".

    Args:
        moment: A time in UTC. One in another zone is not converted, and keeps its offset.
    """
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _BilledTotals(Value, frozen=True, kw_only=True):
    """Fields of `Totals` that are given by keyword, so that they shift none of a subclass's."""

    billed_calls: int = 0
    billed_cost: int = 0
    searches: int = 0


class Totals(_BilledTotals, frozen=True):
    """A sum of ledger rows that says how much of it is billed, estimated or unpriced.

    Two of these can be added with `+`.

    Attributes:
        calls: The number of rows.
        usage: The token counts of all the rows, including the estimated ones.
        estimated_calls: The number of rows whose counts are estimates.
        estimated_usage: The part of `usage` that comes from those rows.
        unpriced_calls: The number of rows whose cost is unknown.
        cost: The cost of the other rows as a whole number of 1e-10 US dollars, or `None` if no row
            has a cost.
        billed_calls: The number of rows whose cost is the one that their reply stated.
        billed_cost: The part of `cost` that comes from those rows.
        searches: The web searches that providers made for all the rows.
    """

    calls: int = 0
    usage: Usage = Usage()
    estimated_calls: int = 0
    estimated_usage: Usage = Usage()
    unpriced_calls: int = 0
    cost: int | None = None

    @classmethod
    def of(cls, rows: Iterable[CallRow]) -> "Totals":
        """Return the sum of these rows."""
        totals = cls()
        for row in rows:
            totals = totals.plus(row)
        return totals

    @property
    def cost_usd(self) -> Decimal | None:
        """The cost of the priced calls in US dollars, or `None` if there are none."""
        return None if self.cost is None else to_usd(self.cost)

    @property
    def billed_cost_usd(self) -> Decimal:
        """The part of the cost that replies stated, in US dollars."""
        return to_usd(self.billed_cost)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.calls + other.calls,
            self.usage + other.usage,
            self.estimated_calls + other.estimated_calls,
            self.estimated_usage + other.estimated_usage,
            self.unpriced_calls + other.unpriced_calls,
            add_known(self.cost, other.cost),
            billed_calls=self.billed_calls + other.billed_calls,
            billed_cost=self.billed_cost + other.billed_cost,
            searches=self.searches + other.searches,
        )

    def plus(self, row: CallRow) -> "Totals":
        """Return these totals with one more row added."""
        estimated = row.source is UsageSource.ESTIMATE
        return Totals(
            self.calls + 1,
            self.usage + row.usage,
            self.estimated_calls + 1 if estimated else self.estimated_calls,
            self.estimated_usage + row.usage if estimated else self.estimated_usage,
            self.unpriced_calls + 1 if row.cost is None else self.unpriced_calls,
            add_known(self.cost, row.cost),
            billed_calls=self.billed_calls + 1 if row.billed else self.billed_calls,
            billed_cost=self.billed_cost + (row.cost or 0) if row.billed else self.billed_cost,
            searches=self.searches + row.searches,
        )

    def as_dict(self) -> dict[str, Any]:
        """Return a JSON-ready form, with `usage` flattened and the cost as `cost_usd` text."""
        fields = asdict(self)
        fields |= asdict(fields.pop("usage"))
        fields["estimated_usage"] = asdict(self.estimated_usage)
        fields["cost_usd"] = usd_text(fields.pop("cost"))
        fields["billed_cost_usd"] = usd_text(fields.pop("billed_cost"))
        return fields


def add_known(first: Any, second: Any) -> Any:
    """Add two figures, where `None` means unknown. The sum is unknown only if both are."""
    if first is None:
        return second
    if second is None:
        return first
    return first + second
