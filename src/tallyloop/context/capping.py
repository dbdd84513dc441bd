"""Limits how much the model sees of one tool result, and of one batch of results together."""

import math
from collections.abc import Sequence
from itertools import compress

from tallyloop.context.cut_planner import CutPlanner
from tallyloop.context.margins import MARGIN
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage, Message, ToolResult
from tallyloop.core.records import Cut

# The results of one batch may together take this share of the input's room.
_BATCH_SHARE = 1 / 3


def cap_results(planner: CutPlanner, cap: int, room: int | None) -> list[Cut]:
    """Return the cuts that keep each result within `cap`, and the latest batch within its share.

    Args:
        planner: The planner for the request.
        cap: The most tokens of one result that the model may see, or 0 for no cap.
        room: The tokens that the whole input may take, or `None` to give the batch no budget.
    """
    request = planner.request
    batch = _latest_batch(request.messages)
    cuts = []
    # Older results were capped when they were new, unless they entered the history some other way.
    if cap and _has_result_over(cap / (1 + MARGIN), request, batch.start):
        older = [
            position
            for position in range(batch.start)
            if isinstance(request.messages[position], ToolResult)
        ]
        cuts = planner.cuts(older, cap, "cap")

    budget = None
    limit = cap if cap else math.inf
    if room is not None:
        budget = int(room * _BATCH_SHARE / request.calibration.slope)
        limit = min(limit, budget)
    if not cuts and planner.upper_bound(batch) <= limit:
        return []  # This is the usual case, and it has scanned no text.

    if budget is not None and batch:
        shared_cap = planner.shared_cap(batch, budget)
        if not cap or shared_cap < cap:
            return cuts + planner.cuts(batch, shared_cap, "batch")
    if cap:
        cuts += planner.cuts(batch, cap, "cap")
    return cuts


def _has_result_over(tokens: float, request: MeasuredRequest, end: int) -> bool:
    """Say whether a result before the position `end` is larger than `tokens`."""
    sizes = request.sizes[:end]
    if max(sizes, default=0) <= tokens:
        return False
    large = compress(request.messages, (size > tokens for size in sizes))
    return any(isinstance(message, ToolResult) for message in large)


def _latest_batch(messages: Sequence[Message]) -> range:
    """Return the positions of the results that follow the last reply."""
    end = len(messages)
    while end > 0 and not isinstance(messages[end - 1], ToolResult | AssistantMessage):
        end -= 1
    start = end
    while start > 0 and isinstance(messages[start - 1], ToolResult):
        start -= 1
    return range(start, end)
