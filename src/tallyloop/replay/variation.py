"""Tells whether two texts from one function differ only as its results do from run to run."""

import re
from datetime import UTC, datetime, timedelta

from tallyloop.core.sequences import common_length
from tallyloop.loop.ids import now_ms
from tallyloop.replay.gaps import fits_marked

_MASK = "\0"
_DAY_SECONDS = 86_400
_RANDOM_ID = re.compile(r"\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b[0-9a-f]{8,}\b", re.I)
_NUMBER = re.compile(r"[0-9][0-9.,]*(?<![.,])")
_UNIX_TIME = re.compile(r"\b([0-9]{10})([0-9]{3}|[0-9]{6}|[0-9]{9}|\.[0-9]+)?\b")
_TIME_OF_DAY = r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?( ?[AaPp][Mm])?"
_TIME_AFTER_DATE = re.compile(rf"{_MASK}(T|,? |,? at ){_TIME_OF_DAY}")
_DATE_FORMS = (
    "{0:%Y-%m-%d}",
    "{0:%Y/%m/%d}",
    "{0:%d/%m/%Y}",
    "{0:%m/%d/%Y}",
    "{0:%d.%m.%Y}",
    "{0:%B %d, %Y}",
    "{0:%B} {0.day}, {0.year}",
    "{0:%b %d, %Y}",
    "{0:%b} {0.day}, {0.year}",
    "{0:%d %B %Y}",
    "{0.day} {0:%B %Y}",
    "{0:%d %b %Y}",
    "{0.day} {0:%b %Y}",
    "{0:%A}",
)


def explains(recorded: str, recorded_at: int, now: str, again: str) -> bool:
    """Say whether the clock or chance accounts for all that sets two texts apart.

    Args:
        recorded: What the function gave in the run, with any redacted places marked.
        recorded_at: When that was, in Unix milliseconds.
        now: What it has just given.
        again: What it gave when it was asked once more.
    """
    # Both moments are masked in all three texts, since a fixed part of them, such as the opening
    # hours, may happen to name either.
    texts = [recorded, now, again]
    for moment in (recorded_at, now_ms()):
        texts = [_without_moment(text, moment) for text in texts]
    recorded, now, again = texts
    if now == again:
        return fits_marked(recorded, now)
    old, first, second = (text.split("\n") for text in texts)
    if len(old) == len(first) == len(second):
        return all(map(_explains_line, old, first, second))
    # The lines cannot be paired, so only those before and after all that vary are compared.
    has_same_start = _keeps_common_start(old, first, second)
    return has_same_start and _keeps_common_start(old[::-1], first[::-1], second[::-1])


def _explains_line(old: str, first: str, second: str) -> bool:
    """Compare a line without its ids or numbers if those vary, and not at all if its words do."""
    for varying in (_RANDOM_ID, _NUMBER):
        if first != second:
            old, first, second = (varying.sub(_MASK, line) for line in (old, first, second))
    return first != second or fits_marked(old, first)


def _keeps_common_start(old: list[str], first: list[str], second: list[str]) -> bool:
    """Say whether `old` begins with all the lines that `first` and `second` both begin with."""
    shared = first[: common_length(first, second)]
    return len(old) >= len(shared) and all(map(fits_marked, old, shared))


def _without_moment(text: str, unix_ms: int) -> str:
    """Mask each mention of the moment at which a text was made. Other dates are part of it."""
    moment = datetime.fromtimestamp(unix_ms / 1000, UTC)

    def mask_if_near(match: re.Match[str]) -> str:
        return _MASK if abs(int(match[1]) - moment.timestamp()) < _DAY_SECONDS else match[0]

    text = _UNIX_TIME.sub(mask_if_near, text)
    # The function may have used any time zone.
    days = [moment + timedelta(hours=hours) for hours in (0, -12, 14)]
    for date in dict.fromkeys(form.format(day) for form in _DATE_FORMS for day in days):
        text = text.replace(date, _MASK)
    text = _TIME_AFTER_DATE.sub(_MASK, text)

    minutes = [moment - timedelta(minutes=before) for before in (0, 1)]
    clocks = [f"{each:%H:%M}" for minute in minutes for each in (minute, minute.astimezone())]
    return re.sub(rf"(?<![0-9:])({'|'.join(clocks)})(:[0-9]{{2}}(\.[0-9]+)?)?", _MASK, text)
