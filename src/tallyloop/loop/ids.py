"""The loop's clock, and globally unique ids."""

import os
import time
from functools import lru_cache

_DIGITS = "0123456789abcdefghijklmnopqrstuv"  # Base 32, in an order that sorts.
_TWO_DIGITS = [high + low for high in _DIGITS for low in _DIGITS]
_BYTE_TO_DIGIT = _DIGITS.encode() * 8
_RANDOM_DIGITS = 12
_SUFFIXES_AT_ONCE = 256

# Random suffixes are drawn in bulk, because each system call also hands the interpreter to another
# thread. A forked child must not use those that its parent will use too.
_unused_suffixes: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unused_suffixes.clear)


def now_ms() -> int:
    """Return the time in Unix milliseconds."""
    return time.time_ns() // 1_000_000


def new_id() -> str:
    """Return a globally unique id of 21 letters and digits.

    It starts with the time, so that database indexes grow at their end, and ends with 60 random
    bits.
    """
    # Only the last two digits of the time change within a second, so the others are cached.
    coarse, fine = divmod(now_ms(), len(_TWO_DIGITS))
    return _seven_digits(coarse) + _TWO_DIGITS[fine] + _random_suffix()


def time_of(id: str) -> int:
    """Return when `new_id` made an id, in Unix milliseconds."""
    return int(id[:-_RANDOM_DIGITS], len(_DIGITS))


def _random_suffix() -> str:
    try:
        return _unused_suffixes.pop()
    except IndexError:
        digits = os.urandom(_SUFFIXES_AT_ONCE * _RANDOM_DIGITS).translate(_BYTE_TO_DIGIT).decode()
        starts = range(_RANDOM_DIGITS, len(digits), _RANDOM_DIGITS)
        _unused_suffixes.extend([digits[start : start + _RANDOM_DIGITS] for start in starts])
        return digits[:_RANDOM_DIGITS]


@lru_cache(maxsize=1)
def _seven_digits(number: int) -> str:
    return "".join(_DIGITS[number // 32**place % 32] for place in reversed(range(7)))
