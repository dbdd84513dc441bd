"""Safety margins on token estimates, because the provider's tokenizer is not ours.

The figures come from the measured errors under "The estimate" in docs/concepts/context.md. No
margin is needed when the user has supplied an exact tokenizer.
"""

import math

from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage

# This is above the typical error of the estimate for most providers.
MARGIN = 0.2
# The latest round may be any kind of text, so this covers the 90th percentile of recorded error.
_LATEST_ROUND_MARGIN = 0.65
# A text of this many characters is far over any cap, so scanning it for digits would be wasted.
_MAX_SCANNED_CHARS = 1 << 22


def cautious_count(estimate: int, text: str) -> int:
    """Return a count of `text` that a provider is unlikely to exceed, given our `estimate`."""
    digits = 0
    if len(text) < _MAX_SCANNED_CHARS:
        digits = sum(map(text.count, "0123456789"))
    with_margin = math.ceil(estimate * (1 + MARGIN))
    # The estimate follows o200k, which takes digits in threes. Many tokenizers take them singly.
    with_single_digits = estimate + digits * 2 // 3
    return max(with_margin, with_single_digits, len(text) // 4)


def cautious_estimate(request: MeasuredRequest) -> int:
    """Return the request's estimate, plus a margin on the part that no provider has counted yet."""
    latest_round = 0
    for message, size in zip(reversed(request.messages), reversed(request.sizes), strict=True):
        latest_round += size
        if isinstance(message, AssistantMessage):
            break
    changed = min(abs(request.counted - request.calibration.counted), request.counted)
    changed_earlier = max(changed - latest_round, 0)
    margin = latest_round * _LATEST_ROUND_MARGIN + changed_earlier * MARGIN
    return request.estimate + round(margin * request.calibration.slope)
