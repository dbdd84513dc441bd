"""Where redaction changed a prompt or a schema, so that a replay can still compare the rest.

A configuration still has the secret that its recording has lost. The recording notes where that
was and how many words it had, but keeps nothing by which a guess at it could be confirmed.
"""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import accumulate, islice
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import astuple, replace

from tallyloop.core.sequences import common_length

_TOKEN = re.compile(r"\s+|\S+")
_SPACE = re.compile(r"\s+")
# Comparing texts of more tokens would take too long, so all between two changes is one gap.
_MOST_TOKENS = 20_000
_MARK = "\uffff"  # Unicode keeps this noncharacter for a program's own use.


class Gap(NamedTuple):
    """The characters of a redacted text that stand for something else, and that one's spaces."""

    start: int
    end: int
    spaces: int  # These are runs of white space.


# The gaps of each text that has any, by `key_of` that text.
Gaps: TypeAlias = Mapping[str, tuple[Gap, ...]]


def key_of(text: str) -> str:
    """Return the key of a redacted text in `Gaps`."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def find_gaps(original: str, redacted: str) -> tuple[Gap, ...]:
    """Return the places in which a redacted text departs from its original."""
    old, new = _TOKEN.findall(original), _TOKEN.findall(redacted)
    if len(old) > _MOST_TOKENS:
        return (_gap(original, redacted, 0),)
    offsets = [0, *accumulate(map(len, new))]
    return tuple(
        _gap("".join(old[a:b]), "".join(new[c:d]), offsets[c])
        for change, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes()
        if change != "equal"
    )


def _gap(old: str, new: str, offset: int) -> Gap:
    head = common_length(old, new)
    tail = common_length(old[head:][::-1], new[head:][::-1])
    spaces = len(_SPACE.findall(old[head : len(old) - tail]))
    return Gap(offset + head, offset + len(new) - tail, spaces)


def _fills(text: str, redacted: str, gaps: Sequence[Gap]) -> bool:
    """Say whether `text` is `redacted` with something of no more words in each of its gaps."""
    if not text.startswith(redacted[: gaps[0].start]):
        return False
    starts = {gaps[0].start}  # The next gap may start at any of these places in `text`.
    for gap, end in zip(gaps, [*(each.start for each in gaps[1:]), None], strict=True):
        kept = redacted[gap.end : end]
        starts = {
            place + len(kept)
            for start in starts
            for place in range(start, _reach(text, start, gap.spaces) + 1)
            if text.startswith(kept, place)
        }
    return len(text) in starts


def marked(text: str, gaps: Gaps) -> str:
    """Return a redacted text with marks in its gaps, so that they outlast changes to the rest.

    Each gap gets one mark, and one more for each of its spaces.
    """
    for gap in reversed(gaps.get(key_of(text), ())):
        text = text[: gap.start] + _MARK * (gap.spaces + 1) + text[gap.end :]
    return text


def fits_marked(recorded: str, text: str) -> bool:
    """Say whether `text` is `recorded`, but for the gaps that `marked` has put in that."""
    runs = re.finditer(f"{_MARK}+", recorded)
    gaps = [Gap(run.start(), run.end(), spaces=len(run[0]) - 1) for run in runs]
    return _fills(text, recorded, gaps) if gaps else text == recorded


def _reach(text: str, start: int, spaces: int) -> int:
    """Return the furthest end of a passage that has no more than so many runs of white space."""
    beyond = next(islice(_SPACE.finditer(text, start), spaces, None), None)
    return beyond.start() if beyond else len(text)


def filled_in(recorded: Any, now: Any, gaps: Gaps) -> Any:
    """Return a recorded value, with today's text wherever the two differ only in its gaps."""
    if isinstance(recorded, str) and isinstance(now, str | int | float):
        own = gaps.get(key_of(recorded))
        return now if own and _fills(str(now), recorded, own) else recorded
    if isinstance(recorded, msgspec.Struct) and type(recorded) is type(now):
        fields = filled_in(astuple(recorded), astuple(now), gaps)
        return replace(recorded, **dict(zip(recorded.__struct_fields__, fields, strict=True)))
    if isinstance(recorded, dict) and isinstance(now, dict):
        # Keys that were not redacted are paired by name, and the others in their order.
        others = (key for key in now if key not in recorded)
        pairs = [(key, key if key in now else next(others, None)) for key in recorded]
        return {
            _filled_key(key, other, gaps): filled_in(recorded[key], now.get(other), gaps)
            for key, other in pairs
        }
    if isinstance(recorded, list | tuple) and isinstance(now, list | tuple):
        paired = [filled_in(old, new, gaps) for old, new in zip(recorded, now, strict=False)]
        return type(recorded)([*paired, *recorded[len(paired) :]])
    return recorded


def _filled_key(recorded: Any, now: Any, gaps: Gaps) -> Any:
    """Do `filled_in` for a key, which has a number after it if redaction made it like another."""
    if isinstance(recorded, str):
        for key in (recorded, re.sub(r" [0-9]+$", "", recorded)):
            if key_of(key) in gaps and filled_in(key, now, gaps) == now:
                return now
    return recorded


def texts_in(value: Any) -> Iterator[str]:
    """Yield each string and number in a value, keys included, as text and in order."""
    if isinstance(value, msgspec.Struct):
        value = astuple(value)
    elif isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str | int | float):
        yield str(value)
