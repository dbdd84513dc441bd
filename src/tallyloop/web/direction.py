"""Tells whether a text is written from right to left.

A browser's `dir="auto"` goes by the first letter alone, so it gets an Arabic sentence wrong if that
starts with a product's name. This goes by all the words.
"""

from collections import Counter
from unicodedata import bidirectional

_SAMPLE_CHARS = 2000
_DIRECTIONS = {"L": "ltr", "R": "rtl", "AL": "rtl"}  # by Unicode's bidirectional class
# Right-to-left text often has Latin words in it and the reverse is rare, so this is under a half.
_RTL_FRACTION = 0.4


def direction_of(text: str) -> str:
    """Return "rtl" or "ltr", from the words at the start of a text."""
    sample = text[:_SAMPLE_CHARS]
    if sample.isascii():
        return "ltr"
    words = Counter(map(_direction_of_word, sample.split()))
    return "rtl" if words["rtl"] > _RTL_FRACTION * (words["rtl"] + words["ltr"]) else "ltr"


def _direction_of_word(word: str) -> str:
    """Return the direction of a word's first letter, or "" if it has no letter."""
    for character in word:
        if direction := _DIRECTIONS.get(bidirectional(character)):
            return direction
    return ""
