"""Measures an image, and estimates how many tokens it takes by each provider's published rule."""

import math
from io import BytesIO

from tallyloop.core.messages import Image

_TYPICAL_SIZE = (1024, 1024)
_GEMINI_TOKENS = 1120
_ANTHROPIC_MAX_TOKENS = 4784
_OPENAI_MAX_TILES = 8  # A larger image is scaled down.


def dimensions(image: Image) -> tuple[int, int]:
    """Return the image's width and height in pixels, or a typical size if its header lacks them."""
    import imagesize

    width, height = imagesize.get(BytesIO(image.data))
    if width <= 0 or height <= 0:
        return _TYPICAL_SIZE
    return width, height


def is_within(image: Image, *, max_bytes: int, max_side: int) -> bool:
    """Say whether the image keeps to a provider's limits on its bytes and on its longer side."""
    return len(image.data) <= max_bytes and max(dimensions(image)) <= max_side


def openai_tokens(image: Image) -> int:
    """Return the larger of OpenAI's counts: older models count tiles, and newer ones patches."""
    width, height = dimensions(image)
    tiles = min(_squares_to_cover(width, height, side=512), _OPENAI_MAX_TILES)
    patches = _squares_to_cover(width, height, side=32)
    return max(85 + 170 * tiles, math.ceil(patches * 1.2))


def anthropic_tokens(image: Image) -> int:
    """Return Claude's count of small patches. It scales down an image that has too many."""
    return min(_squares_to_cover(*dimensions(image), side=28), _ANTHROPIC_MAX_TOKENS)


def gemini_tokens(image: Image) -> int:
    """Return Gemini's count, which is the same for every image."""
    return _GEMINI_TOKENS


def _squares_to_cover(width: int, height: int, *, side: int) -> int:
    return math.ceil(width / side) * math.ceil(height / side)
