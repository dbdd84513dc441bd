"""Divides time into the minutes, hours, days, months and years of one zone's calendar.

The periods are worked out here and not in SQL, so that both engines give the same ones, even on the
days when the clocks change.
"""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal, TypeAlias

Unit: TypeAlias = Literal["minute", "hour", "day", "month", "year"]

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def start_of_day(day: date, zone: tzinfo) -> datetime:
    """Return a day's midnight in UTC. If the clocks skip it, that is the moment when they do."""
    return datetime.combine(day, time(), zone).astimezone(UTC)


def period_of(moment: datetime, unit: Unit, zone: tzinfo) -> tuple[datetime, datetime]:
    """Return the start and the end, in UTC, of the period that contains `moment`."""
    local = moment.astimezone(zone)
    if unit == "minute":
        start = local.replace(second=0, microsecond=0).astimezone(UTC)
        return start, start + timedelta(minutes=1)
    if unit == "hour":
        start = local.replace(minute=0, second=0, microsecond=0).astimezone(UTC)
        return start, start + timedelta(hours=1)

    if unit == "day":
        first_day = local.date()
        day_after = first_day + timedelta(days=1)
    elif unit == "month":
        first_day = local.date().replace(day=1)
        day_after = (first_day + timedelta(days=31)).replace(day=1)
    else:
        first_day = date(local.year, 1, 1)
        day_after = date(local.year + 1, 1, 1)
    start = start_of_day(first_day, zone)
    end = start_of_day(day_after, zone)
    if moment < end:
        return start, end
    # Some clocks have gone back across midnight, so that a day's last minutes come again after
    # its end. They count as part of the next period.
    _, next_end = period_of(end, unit, zone)
    return end, next_end


def periods(
    since: datetime, until: datetime, unit: Unit, zone: tzinfo
) -> Iterator[tuple[datetime, datetime]]:
    """Yield consecutive periods that cover the range exactly. The outer two may be partial."""
    start = since
    while start < until:
        _, end = period_of(start, unit, zone)
        end = min(end, until)
        yield start, end
        start = end


def unit_for(span: timedelta) -> Unit:
    """Return the finest unit that divides `span` into few enough bars for a readable chart."""
    if span <= timedelta(hours=3):
        return "minute"
    if span <= timedelta(days=4):
        return "hour"
    if span <= timedelta(days=190):
        return "day"
    if span <= timedelta(days=10 * 366):
        return "month"
    return "year"


def to_ms(moment: datetime) -> int:
    """Return Unix milliseconds, rounded up so that stored times compare as with `moment`."""
    return -((EPOCH - moment) // timedelta(milliseconds=1))
