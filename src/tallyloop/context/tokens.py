"""Estimates token counts without a tokenizer's vocabulary.

Each byte becomes one of a few classes, and a count is a weighted sum of how often each class and
each short run of classes occurs. `bench/estimator.py` fits the weights to o200k and scores them.
"""

import math
from operator import mul
from string import ascii_lowercase, ascii_uppercase, digits

# Each class is named by one byte. A byte that is in none of them is in the class ".".
_CLASSES = {
    b"a": ascii_lowercase.encode(),
    b"A": ascii_uppercase.encode(),
    b"0": digits.encode(),
    b" ": b" \t",
    b"n": b"\r\n",
    # A character outside ASCII is classed by its first byte.
    b"L": range(0xC0, 0xD0),  # accented Latin, Greek
    b"R": range(0xD0, 0xE0),  # Cyrillic, Hebrew, Arabic
    b"I": b"\xe0\xe1",  # the scripts of South and South-East Asia
    b"S": b"\xe2\xee\xef",  # symbols
    b"K": b"\xe3\xea\xeb\xec\xed",  # kana, Hangul
    b"C": range(0xE4, 0xEA),  # Chinese characters
    b"E": range(0xF0, 0x100),  # emoji
}


def _class_of(byte: int) -> bytes:
    for name, members in _CLASSES.items():
        if byte in members:
            return name
    return b"."


_CLASS_TABLE = b"".join(_class_of(byte) for byte in range(256))
_UTF8_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))

# These are the tokens for each occurrence of a run of classes. For example, b" a" is a space and
# then a small letter, which is the start of a word.
_ASCII_WEIGHTS = {
    b"a": 0.08,
    b"A": 0.71,
    b"0": 0.84,
    b" ": 0.27,
    b"n": 0.86,
    b".": 0.61,
    b" a": 0.35,
    b" A": 0.25,
    b" 0": 0.82,
    b"a0": 0.5,
    b"0a": 0.61,
    b"0A": 0.61,
    b"aA": 1.06,
    b"A0": 0.94,
    b"AA": -1.0,
    b"..": -0.88,
    b"  ": -0.42,
    b"00": -1.0,
    b"aaaaaaaaaaaaaaaa": 2.7,
    b".a": 0.76,
    b".0": 0.41,
    b" .": 0.66,
}
_NON_ASCII_WEIGHTS = {
    b"L": 1.46,
    b"R": 0.17,
    b"I": 0.34,
    b"S": 1.16,
    b"K": 0.65,
    b"C": 1.17,
    b"E": 1.93,
    b" R": 0.42,
    b"CC": -1.0,
}

# From this many characters on, `_long_sum` is the quicker. It numbers the classes from 1, and has
# one byte for each weighted pair of two different classes.
_LONG = 400
_CLASS_NUMBERS = bytes.maketrans(b"." + b"".join(_CLASSES), bytes(range(1, len(_CLASSES) + 2)))
_PAIRS = {
    run: _CLASS_NUMBERS[run[0]] * 16 + _CLASS_NUMBERS[run[1]]
    for run in _ASCII_WEIGHTS
    if len(run) == 2 and run[0] != run[1]
}
_OTHER_PAIRS = bytes(set(range(256)) - set(_PAIRS.values()))

_MAX_CHARS_PER_TOKEN = 64
# A text longer than this is estimated from evenly spaced slices of it.
_MAX_UNSAMPLED_CHARS = 1 << 20
_SLICES = 256
_SLICE_CHARS = 2048


def classes_of(text: str) -> bytes:
    """Return one byte for each character of `text`, which names that character's class."""
    return text.encode(errors="surrogatepass").translate(_CLASS_TABLE, _UTF8_CONTINUATION_BYTES)


def estimate_tokens(text: str) -> int:
    """Return about as many tokens as OpenAI's o200k tokenizer would find in `text`."""
    if not text:
        return 0
    if len(text) > _MAX_UNSAMPLED_CHARS:
        starts = range(0, len(text), len(text) // _SLICES)
        sample = "".join(text[start : start + _SLICE_CHARS] for start in starts)
        return estimate_tokens(sample) * len(text) // len(sample)
    classes = classes_of(text)
    total = _weighted_sum(classes, _ASCII_WEIGHTS) if len(classes) < _LONG else _long_sum(classes)
    if not text.isascii():
        total += _weighted_sum(classes, _NON_ASCII_WEIGHTS)
    return math.ceil(max(total, len(text) / _MAX_CHARS_PER_TOKEN))


def _weighted_sum(classes: bytes, weights: dict[bytes, float]) -> float:
    """Return the sum of each weight times the occurrences of its run of classes."""
    # This runs for every message, and `map` is much quicker here than a loop in Python.
    occurrences = map(classes.count, weights.keys())
    return float(sum(map(mul, weights.values(), occurrences)))


def _long_sum(classes: bytes) -> float:
    """Return `_weighted_sum` for the ASCII weights, with fewer passes over the whole text.

    Searching for two bytes is slow. So each pair of neighbours becomes one byte, the pairs that
    have no weight are dropped, and the others are counted in the little that remains.
    """
    # With a class's number in each byte, multiplying by 0x110 puts it in the high half of its own
    # byte and in the low half of the byte before.
    numbers = int.from_bytes(classes.translate(_CLASS_NUMBERS))
    pairs = (numbers * 0x110).to_bytes(len(classes) + 1).translate(None, _OTHER_PAIRS)
    occurrences = [
        pairs.count(_PAIRS[run]) if run in _PAIRS else classes.count(run) for run in _ASCII_WEIGHTS
    ]
    return float(sum(map(mul, _ASCII_WEIGHTS.values(), occurrences)))
