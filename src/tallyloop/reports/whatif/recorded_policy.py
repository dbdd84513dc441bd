"""Sorts a journal's cuts into those that stay and those that the policy decides again.

A journal has the decisions of its policy, and not the settings behind them. So a setting that the
user leaves alone keeps its recorded cuts, and the policy is run with that setting turned off. What
follows from the window depends on all the rest, and is always decided again.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from tallyloop.context import recall
from tallyloop.context.margins import cautious_count
from tallyloop.context.policy import ContextPolicy
from tallyloop.context.tokens import estimate_tokens
from tallyloop.core import records as r
from tallyloop.core.messages import Message, ToolResult
from tallyloop.reports.whatif.changes import Changes

# This is more than the tokens that a message takes besides its text.
_MESSAGE_OVERHEAD = 8


def policy_for(changes: Changes, records: Sequence[r.Record]) -> ContextPolicy:
    """Return the policy that makes the decisions which are not kept."""
    cap = changes.tool_result_max_tokens
    if cap is None:
        cap = _likely_cap(records)
    points = [record for record in records if type(record) is r.CompactionPoint]
    asked_for_summary = any(point.summarised or point.summary_failed for point in points)
    return ContextPolicy(
        tool_result_max_tokens=cap,
        keep_results=changes.keep_results,
        summarise=asked_for_summary or not points,
    )


def is_decided_again(cut: r.Cut, changes: Changes) -> bool:
    """Say whether a recorded cut is left out, for the policy to make again if it sees fit."""
    if cut.reason == "cap":
        return changes.tool_result_max_tokens is not None
    if cut.reason == "cleared":
        return changes.keep_results is not None
    return cut.reason in ("batch", "gate", "compaction")


def without_changed_cuts(fork: r.Forked, changes: Changes) -> r.Forked:
    """Return a fork without the cuts that it inherited from a setting which is now changed."""
    cuts = {}
    for index, message in fork.view.cuts.items():
        is_stub = message.text in (recall.stub(index), recall.PLAIN_STUB)
        setting = changes.keep_results if is_stub else changes.tool_result_max_tokens
        if setting is None or not isinstance(message, ToolResult):
            cuts[index] = message
    return replace(fork, view=replace(fork.view, cuts=cuts))


def _likely_cap(records: Sequence[r.Record]) -> int:
    """Return the cap that the session ran under, if its recorded cuts do not already keep it.

    A result that was cut to fit its batch has no cut for the cap, and a larger window would let all
    of it through. The cap was no lower than any result that the model was shown.
    """
    cuts = [record for record in records if type(record) is r.Cut]
    reasons = {cut.reason for cut in cuts}
    if "batch" not in reasons:
        return 0
    shown: dict[str, Message] = {
        record.result.call_id: record.result for record in records if type(record) is r.ToolSettled
    }
    for cut in cuts:
        if cut.reason in ("cap", "batch") and isinstance(cut.message, ToolResult):
            shown[cut.message.call_id] = cut.message
    texts = [message.text for message in shown.values()]
    largest = max(cautious_count(estimate_tokens(text) + _MESSAGE_OVERHEAD, text) for text in texts)
    if "cap" in reasons:
        return largest
    return max(largest, ContextPolicy().tool_result_max_tokens)
