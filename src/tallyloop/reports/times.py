"""Parses times and time zones as people type them.

Text that could mean two moments is refused, and the error offers both. A guess would give a report
that looks right and covers the wrong calls.
"""

import re
from calendar import monthrange
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from tallyloop.core.errors import ConfigError
from tallyloop.core.text import excerpt
from tallyloop.reports.periods import EPOCH, start_of_day

_LAST_YEAR = 2999
_MAX_CHARS = 64  # No date is longer, so the patterns are never run on more than this.

# Such as "90m", "2 hours" or "7 days ago". The group that matches last is the unit's first letter.
_TIME_AGO = re.compile(
    r"(\d{1,6}) ?(?:(m)(?:ins?|inutes?)?|(h)(?:ours?)?|(d)(?:ays?)?|(w)(?:eeks?)?)(?: ago)?"
)
_SECONDS_PER_UNIT = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}
# Such as "31 mar 2026, 9:30" or "2026-03-31t14:00:00+02:00".
_DAY_AND_TIME = re.compile(
    r"(?P<day>.+?)(?:,? |t)(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:\.\d+)?)?)"
    r" ?(?P<offset>z|utc|[+-][\d:]+)?"
)
_DAY_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MONTH_FORMATS = ("%Y %m", "%b %Y", "%B %Y")
_DAY_PAST_A_MONTH = re.compile(r"\b(?:29|30|31)\b")


def parse_zone(name: str) -> tzinfo:
    """Return the zone with this IANA name, whatever its case. An empty name means UTC."""
    key = name.strip().lower().replace(" ", "_")
    if key in ("", "utc", "z"):
        return UTC
    if key not in _zone_names():
        raise ConfigError(
            f"{excerpt(name, 40)!r} is not a time zone. Give its IANA name, such as Europe/Paris."
        )
    return ZoneInfo(_zone_names()[key])


@cache
def _zone_names() -> dict[str, str]:
    """Map the lower-case name of every zone to its proper name."""
    return {name.lower(): name for name in sorted(available_timezones())}


def parse_time(text: str, *, tz: str | None = None, what: str = "The time") -> datetime:
    """Return the moment that a person typed. A day with no time means the start of that day.

    Args:
        text: A day, a day and a time, "now", or a time ago, as `Selection.parse` takes them.
        tz: The IANA name of the zone in which the text is read. The default is UTC.
        what: What to call the text in an error.

    Raises:
        ConfigError: The text names no moment or more than one, or `tz` names no zone.
    """
    return parse_moment(what, text, parse_zone(tz or ""), datetime.now(UTC), end=False)


def parse_moment(what: str, text: str, zone: tzinfo, now: datetime, *, end: bool) -> datetime:
    """Return the moment that `text` names.

    Args:
        what: What to call the text in an error, such as "The start".
        text: A month, a day, a day and a time, "now", or a time ago.
        zone: The zone of a day, and of a time that has no offset.
        now: The moment that "today" and "24h" are counted from.
        end: Whether the text ends a range. A day with no time then means the start of the next
            day, so that the range includes it. Otherwise it means that day's own start. The same
            goes for a month.

    Raises:
        ConfigError: The text names no moment, or more than one.
    """
    typed = " ".join(text.lower().split())
    subject = f"{what} {excerpt(text, 40)!r}"
    if typed == "now":
        return now
    if ago := _TIME_AGO.fullmatch(typed):
        unit = ago[ago.lastindex or 0]
        span = timedelta(seconds=int(ago[1]) * _SECONDS_PER_UNIT[unit])
        return now - min(span, now - EPOCH)

    today = now.astimezone(zone).date()
    match = _DAY_AND_TIME.fullmatch(typed) if len(typed) <= _MAX_CHARS else None
    if match is None:
        day = _parse_month(typed, today)
        if day is None:
            day = _parse_day(subject, typed, today)
        elif end:
            day = day.replace(day=_days_in_month(day))
        if end:
            day += timedelta(days=1)
        return start_of_day(day, zone)

    day = _parse_day(subject, match["day"], today)
    offset = (match["offset"] or "").replace("utc", "z").upper()
    try:
        time_of_day = time.fromisoformat(f"{match['hour']:0>2}{match['rest']}{offset}")
    except ValueError as error:
        raise ConfigError(f"{subject} has no such time of day ({error}).") from None
    moment = datetime.combine(day, time_of_day)
    if not offset:
        moment = _in_zone(subject, moment, zone)
    return moment.astimezone(UTC)


def _read_dates(text: str, formats: tuple[str, ...]) -> set[date]:
    """Return the day that each of the formats gives, if it matches."""
    words = re.sub(r"[-/., ]+", " ", text[:_MAX_CHARS])
    readings = set()
    for date_format in formats:
        with suppress(ValueError):
            readings.add(datetime.strptime(words, date_format).date())
    return readings


def _days_in_month(day: date) -> int:
    return monthrange(day.year, day.month)[1]


def _parse_month(text: str, today: date) -> date | None:
    """Return the first day of the month that the text names, or None if it names none."""
    if text == "this month":
        return today.replace(day=1)
    if text == "last month":
        return (today.replace(day=1) - timedelta(days=1)).replace(day=1)
    for day in _read_dates(text, _MONTH_FORMATS):
        if EPOCH.year <= day.year <= _LAST_YEAR:
            return day
    return None


def _parse_day(subject: str, text: str, today: date) -> date:
    """Try every format, and require that all those that match give the same day."""
    if text == "today":
        return today
    if text == "yesterday":
        return today - timedelta(days=1)

    readings = _read_dates(text, _DAY_FORMATS)
    with suppress(ValueError):
        readings.add(date.fromisoformat(text))
    if len(readings) > 1:
        first, second = sorted(readings)
        raise ConfigError(
            f"{subject} is ambiguous: it could be {first.day} {first:%B} or {second.day} "
            f"{second:%B}. Write {first} or {second}."
        )
    if not readings:
        # Every month has a 28th, so the text may name a month that is too short for its day.
        for month in _read_dates(_DAY_PAST_A_MONTH.sub("28", text[:_MAX_CHARS]), _DAY_FORMATS):
            raise ConfigError(
                f"{subject} is not a date: {month:%B %Y} has {_days_in_month(month)} days."
            )
        raise ConfigError(
            f"{subject} is not a date. Write it as 2026-03-31 or 2026-03-31 14:00, "
            "or as a time ago, such as 24h or 7d."
        )
    day = readings.pop()
    if not EPOCH.year <= day.year <= _LAST_YEAR:
        raise ConfigError(f"{subject} is out of range. Give a year from 1970 to {_LAST_YEAR}.")
    return day


def _in_zone(subject: str, moment: datetime, zone: tzinfo) -> datetime:
    """Give a naive time its zone, unless a change of the clocks repeated it or skipped it."""
    first = moment.replace(tzinfo=zone, fold=0)
    second = moment.replace(tzinfo=zone, fold=1)
    if first.timestamp() < second.timestamp():
        raise ConfigError(
            f"{subject} is ambiguous: it came twice in {zone}, when the clocks went back. "
            f"Write {first.isoformat()} or {second.isoformat()}."
        )
    if first.timestamp() > second.timestamp():
        raise ConfigError(
            f"{subject} does not exist in {zone}: the clocks went forward over it. "
            "Choose a time before or after the change."
        )
    return first
