"""Finds how long a provider has asked us to wait, in its headers or in its own words."""

import math
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import mktime_tz, parsedate_tz

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86_400.0),
    "秒": 1.0,
    "分钟": 60.0,
}
_DELAY_HEADERS = {"retry-after-ms": 0.001, "x-ms-retry-after-ms": 0.001, "retry-after": 1.0}
# One part of a duration. "1m2.5s" and "1 minute and 30 seconds" each have two.
_PART = rf"(\d{{1,12}}(?:\.\d+)?) ?({'|'.join(_SECONDS_PER_UNIT)})(?![a-z])"
_DURATION = rf"(?:{_PART},? ?(?:and )?)+"
_DELAY = (
    r"(?:'(?:retry_?delay|quotaresetdelay|retry[_-]?after)': '|\bwait (?:for )?|请在? ?|等待 ?"
    r"|\b(?:try again|retry|retrying|resets?|available again)[ -](?:in|after):? )"
    rf"(?:about |approximately |at least |~)?(?P<duration>{_DURATION})"
)
# A bare number is in seconds, unless the name of its field says otherwise.
_DELAY_FIELD = (
    r"(?:\bretry[_-]?after|\bretry_?delay|\bresets_in)[_-]?(?P<unit>ms|seconds|s)?'?: "
    r"(?:\{'seconds': )?'?(?P<number>\d{1,12}(?:\.\d+)?)(?![\w:-]|\.\d| ?[a-z])"
)
# Each limit has a header for when it is reset, and one with "remaining" in place of that word.
_RESET_HEADER = r"(?:x-|anthropic-)?rate-?limit-(?:[a-z-]+-)?reset(?:-[a-z-]+)?"
# OpenRouter repeats such headers in the body of its error.
_QUOTED_HEADER = r"'(x-ratelimit-[a-z-]+)': '?([\w.:+-]+)"
# A number that is larger than these is a Unix time, in seconds or in milliseconds.
_LEAST_UNIX_SECONDS = 1e9
_LEAST_UNIX_MS = 1e12


def delay_in_text(text: str) -> float | None:
    """Return the longest delay in seconds that the lower-case `text` of an error asks for, if any.

    Gemini gives its delay in the body. Inside a stream, every provider has to.
    """
    delays = [_seconds_in(match["duration"]) for match in re.finditer(_DELAY, text)]
    for match in re.finditer(_DELAY_FIELD, text):
        delays.append(float(match["number"]) * _SECONDS_PER_UNIT[match["unit"] or "s"])
    return max(delays, default=None)


def delay_in_headers(headers: Mapping[str, str]) -> float | None:
    """Return the delay in seconds that the headers ask for, or `None` if none is usable."""
    for name, seconds_per_unit in _DELAY_HEADERS.items():
        try:
            seconds = float(headers.get(name, "")) * seconds_per_unit
        except ValueError:
            continue
        if 0 <= seconds < math.inf:
            return seconds
    # Retry-After may also be a date. That is by the server's clock, which may differ from ours.
    until = _unix_time(headers.get("retry-after"))
    if until is None:
        return None
    return max(until - _server_time(headers), 0)


def delay_until_reset(headers: Mapping[str, str], text: str) -> float | None:
    """Return the seconds until the rate limit that was met is reset, if the response says.

    Every response lists all of the account's limits, and most of them are not the one that was met.
    A daily limit with room left must not make the call wait for hours.

    Args:
        headers: The headers of a response that reported a rate limit.
        text: The lower-case text of its error.
    """
    named = dict(re.findall(_QUOTED_HEADER, text))
    named |= {name.lower(): value for name, value in headers.items()}
    now = _server_time(headers)
    spent, of_tokens = [], []
    for name, value in named.items():
        if not re.fullmatch(_RESET_HEADER, name):
            continue
        seconds = _seconds_until(value, now)
        if not 0 < seconds < math.inf:
            continue
        if named.get(name.replace("reset", "remaining"), "0") == "0":
            spent.append(seconds)
        elif "tokens" in name and "day" not in name:
            of_tokens.append(seconds)
    if spent:
        return max(spent)
    # Some tokens may be left, and yet too few for this request.
    return min(of_tokens, default=None)


def _seconds_until(reset: str, now: float) -> float:
    """Read a duration, a Unix time or an RFC 3339 time. Anything else counts as no wait."""
    if re.fullmatch(_DURATION, reset):
        return _seconds_in(reset)
    if re.fullmatch(r"\d+(\.\d+)?", reset):
        number = float(reset)
        if number > _LEAST_UNIX_MS:
            return number / 1000 - now
        return number - now if number > _LEAST_UNIX_SECONDS else number
    try:
        moment = datetime.fromisoformat(reset.upper())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - now
    except (ValueError, OverflowError):
        return 0.0


def _seconds_in(duration: str) -> float:
    parts = re.findall(_PART, duration)
    return sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)


def _server_time(headers: Mapping[str, str]) -> float:
    return _unix_time(headers.get("date")) or time.time()


def _unix_time(http_date: str | None) -> float | None:
    try:
        date = parsedate_tz(http_date)
        return None if date is None else mktime_tz(date)
    except (ValueError, OverflowError):
        return None
