"""Says which calls a report covers."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, tzinfo
from typing import Self

from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import Value
from tallyloop.core.text import excerpt, require_name
from tallyloop.reports.times import parse_moment, parse_zone

_MAX_LABELS = 64
# A label whose name has "=". No name is empty, so the leading "=" cannot be read in another way.
_ESCAPED_LABEL = re.compile(r"=(?P<name>(?:[^\\=]|\\.)+)=(?P<value>.*)")


class Selection(Value, frozen=True, kw_only=True):
    """The calls that a report covers: those that match every field that is set.

    Attributes:
        since: Calls that started at or after this moment. It must have a time zone.
        until: Calls that started before this moment. It must have a time zone.
        zone: The time zone in which days and months begin. It selects nothing by itself.
        model: The model's name, without its provider.
        provider: The provider's name.
        purpose: Why the call was made, as in `CallRow.purpose`.
        session: A session's id. Its sub-agents' calls are included.
        labels: Labels that a call must all have, with these values.

    Raises:
        ConfigError: A time has no zone, the range is empty, a name is not valid, or there are more
            than 64 labels.

    Example:
        last_week = Selection.parse(since="7d", tz="Europe/Paris", labels=["customer=acme"])
        one_model = Selection(provider="openai", model="gpt-5")
    """

    since: datetime | None = None
    until: datetime | None = None
    zone: tzinfo = UTC
    model: str | None = None
    provider: str | None = None
    purpose: str | None = None
    session: str | None = None
    labels: dict[str, str] = {}

    def __post_init__(self) -> None:
        for name, moment in (("since", self.since), ("until", self.until)):
            if moment is not None and not (isinstance(moment, datetime) and moment.tzinfo):
                raise ConfigError(
                    f"{name} must be a datetime with a time zone. Selection.parse takes text."
                )
        if not isinstance(self.zone, tzinfo):
            raise ConfigError("zone must be a tzinfo, such as ZoneInfo('Europe/Paris').")
        if self.since and self.until and self.since.timestamp() >= self.until.timestamp():
            since = self.since.astimezone(self.zone)
            until = self.until.astimezone(self.zone)
            raise ConfigError(
                f"The range is empty: it starts at {since:%Y-%m-%d %H:%M} and ends at "
                f"{until:%Y-%m-%d %H:%M}. Put the earlier time first."
            )
        for what, value in (
            ("A model", self.model),
            ("A provider", self.provider),
            ("A purpose", self.purpose),
            ("A session", self.session),
        ):
            if value is not None:
                require_name(what, value)
        if len(self.labels) > _MAX_LABELS:
            raise ConfigError(f"Filter by at most {_MAX_LABELS} labels.")
        for name, value in self.labels.items():
            require_name("A label's name", name)
            require_name("A label's value", value)

    @classmethod
    def parse(
        cls,
        *,
        since: str | None = None,
        until: str | None = None,
        tz: str | None = None,
        labels: Iterable[str] = (),
        now: datetime | None = None,
        **exact: str | None,
    ) -> Self:
        """Make a selection from text, as it is typed in a command or a URL.

        A time is a day ("2026-03-31", "31 Mar 2026", "today", "yesterday"), a day and a time
        ("2026-03-31 14:00", with or without an offset), "now", a time ago ("90m", "7d"), or a
        month ("2026-03", "this month", "last month").

        Args:
            since: The start of the range.
            until: The end of the range. A day or a month is included, and a time is not.
            tz: The IANA name of the zone in which times are read. The default is UTC.
            labels: Each as "NAME=VALUE". A name that has "=" is written as `format_label` does.
            now: The moment that "today" and "7d" are counted from. The default is the present.
            **exact: Any of `model`, `provider`, `purpose` and `session`.

        Raises:
            ConfigError: Some text cannot be read, or could mean two moments.
        """
        zone = parse_zone(tz or "")
        now = now or datetime.now(UTC)
        parsed_labels = _parse_labels(labels)
        return cls(
            since=parse_moment("The start", since, zone, now, end=False) if since else None,
            until=parse_moment("The end", until, zone, now, end=True) if until else None,
            zone=zone,
            labels=parsed_labels,
            **exact,
        )


def format_label(name: str, value: str) -> str:
    """Write a label as the "NAME=VALUE" that `Selection.parse` reads.

    If the name has an "=", the text starts with one too, and each "=" and backslash in the name
    gets a backslash before it.
    """
    if "=" not in name:
        return f"{name}={value}"
    escaped = name.replace("\\", "\\\\").replace("=", "\\=")
    return f"={escaped}={value}"


def _split_label(text: str) -> tuple[str, str]:
    """Return the name and the value that `format_label` was given."""
    if escaped := _ESCAPED_LABEL.fullmatch(text):
        return re.sub(r"\\(.)", r"\1", escaped["name"]), escaped["value"]
    name, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"The label {excerpt(text, 40)!r} has no value. Write it as NAME=VALUE.")
    return name, value


def _parse_labels(texts: Iterable[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        name, value = _split_label(text)
        if name in labels and labels[name] != value:
            raise ConfigError(
                f"The label {excerpt(name, 40)!r} is given twice, and it has one value at a time. "
                "Give one, or group by the label."
            )
        labels[name] = value
    return labels
