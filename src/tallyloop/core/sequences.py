"""Finds where two sequences part. `os.path.commonprefix` is deprecated, and loops in Python."""

from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import ne
from typing import Any


def common_length(
    first: Sequence[object], second: Sequence[object], differ: Callable[[Any, Any], object] = ne
) -> int:
    """Return how many items at the start of both are the same, as `differ` tells them apart."""
    places_that_differ = compress(count(), map(differ, first, second))
    return next(places_that_differ, min(len(first), len(second)))
