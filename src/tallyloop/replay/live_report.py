"""What came of going live, as values, as text and as JSON."""

from dataclasses import dataclass
from typing import Any

from tallyloop.core import codec
from tallyloop.core.errors import AgentInteractionError
from tallyloop.core.messages import Stop, ToolCall
from tallyloop.core.state import RunOutcome
from tallyloop.core.text import escape_controls, excerpt
from tallyloop.core.usage import Totals, usd_text

_CALLS_SHOWN = 20
_CALL_WIDTH = 100


@dataclass(frozen=True, repr=False)
class LiveReport:
    """The result of `go_live`. `str` gives it for people to read.

    The tool calls and the totals include those of the fork's sub-agents.

    Attributes:
        source: The id of the recorded session.
        fork: The id of the new session.
        turn: The turn of the recording at which the fork went live.
        step: The step at which it did.
        served: The tool calls that got a recorded result, and so did not run.
        ran: Those that were started, because their tool was allowed or is one of tallyloop's own.
        refused: Those that were neither in the recording nor allowed, and so did not run.
        totals: The model calls of the fork, with their tokens and cost.
        outcomes: The outcome of each of its runs. The last may be a pause or a limit.
        error: What ended the last run, if it has no outcome. The fork can then be resumed.
        inputs_left: How many of the recording's later inputs were not sent.
    """

    source: str
    fork: str
    turn: int
    step: int
    served: tuple[ToolCall, ...]
    ran: tuple[ToolCall, ...]
    refused: tuple[ToolCall, ...]
    totals: Totals
    outcomes: tuple[RunOutcome, ...]
    error: AgentInteractionError | None
    inputs_left: int

    @property
    def outcome(self) -> RunOutcome | None:
        """The outcome of the last run, or `None` if an error ended it."""
        return self.outcomes[-1] if self.error is None else None

    def as_dict(self) -> dict[str, Any]:
        """Return the whole report as plain JSON data."""
        pending = self.outcome.pending if self.outcome else ()
        return {
            "source": self.source,
            "fork": self.fork,
            "turn": self.turn,
            "step": self.step,
            "served": [_call_json(call) for call in self.served],
            "ran": [_call_json(call) for call in self.ran],
            "refused": [_call_json(call) for call in self.refused],
            "pending": [_call_json(each.call) | {"wait": each.wait.value} for each in pending],
            "totals": self.totals.as_dict(),
            "answers": [{"text": each.text, "stop": each.stop.value} for each in self.outcomes],
            "error": None if self.error is None else str(self.error),
            "inputs_left": self.inputs_left,
        }

    def __str__(self) -> str:
        lines = [
            f"Session {self.source} went live at turn {self.turn}, step {self.step}, "
            f"as the fork {self.fork}.",
            *_call_lines("Served from the recording", self.served),
            *_call_lines("Run", self.ran),
            *_call_lines("Refused, as neither recorded nor allowed", self.refused),
            self._spending(),
        ]
        if self.inputs_left:
            lines.append(f"Later inputs that were not sent: {self.inputs_left:,}")
        for outcome in self.outcomes:
            if outcome.text:
                lines += ["", outcome.text]
            if outcome.stop is not Stop.END_TURN:
                why = "; ".join(map(str, outcome.pending)) or outcome.limit or outcome.stop
                lines += ["", f"The run stopped: {why}."]
        if self.error is not None:
            lines += ["", f"The run failed: {self.error}"]
        return escape_controls("\n".join(lines))

    def __repr__(self) -> str:
        return str(self)

    def _spending(self) -> str:
        totals = self.totals
        cost = f"${usd_text(totals.cost or 0)}"
        if totals.unpriced_calls:
            cost = f"{cost} and more" if totals.cost else "an unknown cost"
        return (
            f"Model calls: {totals.calls:,}, with {totals.usage.input_tokens:,} tokens in and "
            f"{totals.usage.output_tokens:,} out, at {cost}"
        )


def _call_json(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "name": call.name, "arguments": call.arguments}


def _call_lines(heading: str, calls: tuple[ToolCall, ...]) -> list[str]:
    lines = [f"{heading}: {len(calls):,}"]
    for call in calls[:_CALLS_SHOWN]:
        text = f"{call.name} {codec.dumps(call.arguments).decode()}"
        lines.append(f"  {excerpt(text, _CALL_WIDTH)}")
    if len(calls) > _CALLS_SHOWN:
        lines.append(f"  and {len(calls) - _CALLS_SHOWN:,} more")
    return lines
