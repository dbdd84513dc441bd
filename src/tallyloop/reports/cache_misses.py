"""Finds the calls that should have hit the prompt cache and did not, and says why.

The provider's counts decide whether a call missed: it read clearly less from the cache than the
call before it had sent. The journal then says what changed between the two.
"""

from datetime import timedelta
from enum import StrEnum
from typing import Any, NamedTuple

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.messages import PromptPrefix, Value
from tallyloop.core.output import OutputFormat
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.usage import CallRow, UsageSource, usd_text
from tallyloop.models.caching import CacheRules, cache_rules, stated_lifetime
from tallyloop.reports.formatting import format_count
from tallyloop.reports.prefix_changes import system_change, tool_change
from tallyloop.reports.rates import cost_with_usage

# A cache that hits still reads a little less than was sent, since it works in whole blocks. A
# shortfall is a miss only if it is more than two blocks, this share and this many tokens.
_TOLERATED_SHARE = 0.05
_TOLERATED_TOKENS = 32

_SCHEMA_CHANGED = "The output schema changed."
_HISTORY_CHANGES: dict[type, str] = {
    r.HistoryTruncated: "The history was rewound.",
    r.HistoryReplaced: "The history was replaced.",
    r.HistoryFiltered: "A history filter left messages out.",
    r.OpaqueDropped: "Reasoning that the provider had rejected was left out.",
}


class MissCause(StrEnum):
    """Why a call missed the prompt cache. If there are several reasons, it is the first of these.

    Attributes:
        MODEL: The call went to another model than the one before.
        EXPIRED: More time had passed than the cache is sure to last.
        TOOLS: The tools changed.
        SYSTEM: The system text changed.
        EXAMPLES: The examples changed.
        COMPACTION: Older messages were replaced by a note.
        CUT: A message that had been sent was shortened or cleared.
        HISTORY: The history was rewound, replaced, filtered or changed in another way.
        OUTPUT: The output schema changed, or whether tools may be called.
        UNEXPLAINED: Nothing that the journal records had changed.
    """

    MODEL = "model"
    EXPIRED = "expired"
    TOOLS = "tools"
    SYSTEM = "system"
    EXAMPLES = "examples"
    COMPACTION = "compaction"
    CUT = "cut"
    HISTORY = "history"
    OUTPUT = "output"
    UNEXPLAINED = "unexplained"


class CacheMiss(Value, frozen=True):
    """A call that paid in full for input that it could have read from the prompt cache.

    Attributes:
        session: The id of the session that made the call.
        call: The id of the call's ledger row.
        cause: Why it missed.
        detail: What happened, in a sentence for each reason. It may quote the system text.
        tokens: The estimated input that a hit would have read, beyond what the call did read.
        cost: How much less the call would have cost with that hit, in 1e-10 USD, or None if the
            call's own cost is unknown. It is an estimate.
    """

    session: str
    call: str
    cause: MissCause
    detail: str
    tokens: int
    cost: int | None

    def as_dict(self) -> dict[str, Any]:
        """Return the JSON form that `tallyloop explain ID --json` prints."""
        return {
            "session": self.session,
            "call": self.call,
            "cause": self.cause.value,
            "detail": self.detail,
            "tokens": self.tokens,
            "cost_usd": usd_text(self.cost),
        }


class _Call(NamedTuple):
    """A call that its provider has counted, and what it was made from."""

    row: CallRow
    request: Request
    prefix: PromptPrefix
    history_length: int
    output: OutputFormat | None  # This is the run's schema, whether or not the request has it.


class MissFinder:
    """Is shown one session's records and calls in order, and then gives the misses."""

    def __init__(self) -> None:
        self._misses: list[tuple[str, CacheMiss]] = []  # Each is paired with its model's spec.
        self._previous: _Call | None = None
        self._changes: list[r.Record] = []  # These have changed the messages since that call.
        self._lifetimes: dict[str, timedelta] = {}
        self._models_with_a_cache: set[str] = set()
        self._models_that_missed_for_no_reason: set[str] = set()

    def note(self, record: r.Record) -> None:
        """Take note of a record that has just been folded."""
        if isinstance(record, r.CallClosed) and record.used_hosted_tools:
            self._previous = None  # That call's count includes what its provider found.
        elif isinstance(record, r.Cut):
            if self._previous and record.index < self._previous.history_length:
                self._changes.append(record)
        elif isinstance(record, r.CompactionPoint) or type(record) in _HISTORY_CHANGES:
            self._changes.append(record)

    def check(self, row: CallRow, state: AgentState, request: Request, new_tokens: int) -> None:
        """Compare the call of a generation with the one before it.

        Args:
            row: The call's row, as it was closed.
            state: The state when the call was opened.
            request: What it carried.
            new_tokens: The part of its input that no earlier call had carried.
        """
        if row.source is not UsageSource.PROVIDER:
            return  # An estimate does not say what the cache did.
        call = _Call(row, request, state.prefix, len(state.history), state.run.output)
        if row.usage.cache_read_tokens or row.usage.cache_write_tokens:
            self._models_with_a_cache.add(row.spec)
        if self._previous:
            self._compare(self._previous, call, new_tokens)
        if lifetime := stated_lifetime(row.raw_usage):
            self._lifetimes[row.spec] = lifetime
        self._previous = call
        self._changes = []

    def finish(self) -> dict[str, CacheMiss]:
        """Return the misses by call, except those of a model that has shown no sign of a cache."""
        uncached = self._models_that_missed_for_no_reason - self._models_with_a_cache
        return {miss.call: miss for model, miss in self._misses if model not in uncached}

    def _compare(self, previous: _Call, call: _Call, new_tokens: int) -> None:
        """Add a miss if the call read clearly less than it repeated of the previous one."""
        row, model = call.row, call.row.spec
        rules = cache_rules(f"{row.provider}:{row.served_model or row.model}")
        reusable = min(previous.row.usage.input_tokens, row.usage.input_tokens)
        if self._changes:
            reusable = min(reusable, row.usage.input_tokens - new_tokens)
        missed = reusable - row.usage.cache_read_tokens
        if reusable < rules.min_tokens or missed <= _tolerance(reusable, rules):
            return

        reasons = self._reasons(previous, call, self._lifetimes.get(model, rules.lifetime))
        if not reasons:
            self._models_that_missed_for_no_reason.add(model)
            reasons[MissCause.UNEXPLAINED] = (
                "The request began as the one before did. The provider may have dropped its "
                "cache, or a setting of the model may have changed."
            )
        cause, detail = next(iter(reasons)), " ".join(reasons.values())
        miss = CacheMiss(row.session, row.id, cause, detail, missed, _cost(row, missed))
        self._misses.append((model, miss))

    def _reasons(self, previous: _Call, call: _Call, lifetime: timedelta) -> dict[MissCause, str]:
        """Return each thing that could have caused a miss, in the order of `MissCause`."""
        row = call.row
        reasons = {
            MissCause.MODEL: _model_change(previous.row, row),
            MissCause.EXPIRED: _expiry(previous.row, row, lifetime),
            **_prefix_changes(previous.prefix, call.prefix),
        }
        if not _keeps_messages(previous, call):
            reasons |= _message_changes(self._changes)
        if call.request.output != previous.request.output:
            reasons[MissCause.OUTPUT] = _SCHEMA_CHANGED
        elif call.request.allow_tool_calls != previous.request.allow_tool_calls:
            reasons[MissCause.OUTPUT] = "Only one of the two requests allowed tool calls."
        found = {cause: words for cause, words in reasons.items() if words}
        if not found and call.output != previous.output:
            # Some models are sent the schema beside their tools. The journal does not say which.
            found[MissCause.OUTPUT] = _SCHEMA_CHANGED
        return found


def _tolerance(reusable: int, rules: CacheRules) -> float:
    return max(2 * rules.block_tokens, reusable * _TOLERATED_SHARE, _TOLERATED_TOKENS)


def _keeps_messages(previous: _Call, call: _Call) -> bool:
    """Return whether a request's history starts with all that the previous one's had."""
    before = previous.request.messages[len(previous.prefix.examples) :]
    after = call.request.messages[len(call.prefix.examples) :]
    return after[: len(before)] == before


def _model_change(before: CallRow, row: CallRow) -> str:
    if before.spec != row.spec:
        return f"The call went to {row.spec}, and the one before to {before.spec}."
    if before.served_model and row.served_model and before.served_model != row.served_model:
        return f"It was served by {row.served_model}, and the one before by {before.served_model}."
    return ""


def _expiry(before: CallRow, row: CallRow, lifetime: timedelta) -> str:
    gap = row.started_at - before.started_at
    if gap <= lifetime:
        return ""
    return f"{_duration(gap)} had passed, and the cache is kept for about {_duration(lifetime)}."


def _duration(time: timedelta) -> str:
    for unit, size in (("day", timedelta(days=1)), ("hour", timedelta(hours=1))):
        if time >= 2 * size:
            return format_count(round(time / size), unit)
    return format_count(round(time / timedelta(minutes=1)), "minute")


def _prefix_changes(before: PromptPrefix, after: PromptPrefix) -> dict[MissCause, str]:
    if before is after:
        return {}
    changes = {MissCause.TOOLS: tool_change(before, after)}
    if before.system != after.system:
        changes[MissCause.SYSTEM] = system_change(before.system, after.system)
    if before.examples != after.examples:
        changes[MissCause.EXAMPLES] = "The examples changed."
    return changes


def _message_changes(records: list[r.Record]) -> dict[MissCause, str]:
    changes = {}
    if any(isinstance(record, r.CompactionPoint) for record in records):
        changes[MissCause.COMPACTION] = "A compaction replaced the older messages."
    cuts = [record for record in records if isinstance(record, r.Cut)]
    if cuts and all(cut.reason == "cleared" for cut in cuts):
        changes[MissCause.CUT] = f"keep_results cleared {format_count(len(cuts), 'old result')}."
    elif cuts:
        changes[MissCause.CUT] = f"A cut shortened {format_count(len(cuts), 'earlier message')}."
    kinds = {type(record) for record in records}
    others = [words for kind, words in _HISTORY_CHANGES.items() if kind in kinds]
    if others:
        changes[MissCause.HISTORY] = " ".join(others)
    return changes or {MissCause.HISTORY: "A message that had been sent was changed or left out."}


def _cost(row: CallRow, missed: int) -> int | None:
    """Return how much less the call would have cost, had it read `missed` more tokens."""
    if row.cost is None:
        return None
    usage = row.usage
    with_hit = replace(
        usage,
        cache_read_tokens=usage.cache_read_tokens + missed,
        cache_write_tokens=max(usage.cache_write_tokens - missed, 0),
    )
    return max(row.cost - cost_with_usage(row, with_hit), 0)
