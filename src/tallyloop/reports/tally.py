"""The sums that every report is made of."""

from typing import Any

from msgspec.structs import asdict

from tallyloop.core.usage import Totals, add_known, usd_text


class Tally(Totals, frozen=True):
    """The sum of some calls: their `Totals`, and what the calls were for.

    Attributes:
        calls: How many calls there are.
        usage: Their token counts, estimated ones included.
        estimated_calls: How many of them have counts that were estimated and not reported.
        estimated_usage: The part of `usage` that those calls make up.
        unpriced_calls: How many of them have no known price.
        cost: The cost of the others in 1e-10 USD, or None if there are no others.
        billed_calls: How many of the calls have the cost that their reply stated.
        billed_cost: The part of `cost` that those calls make up.
        searches: The web searches that providers made for the calls.
        resent_tokens: The input that had been sent before, which includes cached input.
        tool_calls: The tool calls that the replies asked for, whether or not they ran.
        messages: The runs that a user started. Each is counted at its first call.
        runs_ended: How many of those runs are over.
        runs_succeeded: How many of those runs stopped with `end_turn`.
        failed_calls: The calls that failed, were cancelled or were lost in a crash.
        failed_tokens: Their input and output tokens.
        failed_cost: Their cost in 1e-10 USD, or None if none of them has a known price.
    """

    resent_tokens: int = 0
    tool_calls: int = 0
    messages: int = 0
    runs_ended: int = 0
    runs_succeeded: int = 0
    failed_calls: int = 0
    failed_tokens: int = 0
    failed_cost: int | None = None

    @property
    def tokens(self) -> int:
        """The input and output tokens together."""
        return self.usage.input_tokens + self.usage.output_tokens

    def merged(self, other: "Tally") -> "Tally":
        """Return the sum of two tallies. Unlike `+`, it keeps the fields that `Totals` lacks."""
        theirs = asdict(other)
        return Tally(**{name: add_known(ours, theirs[name]) for name, ours in asdict(self).items()})

    def as_dict(self) -> dict[str, Any]:
        """Return the fields as `tallyloop usage --json` prints them, costs as decimal text."""
        fields = super().as_dict()
        fields["failed_cost_usd"] = usd_text(fields.pop("failed_cost"))
        return fields
