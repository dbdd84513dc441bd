"""Describes each chart as plain data, which static/charts.js draws in the page's colours.

An axis is a list of labels that are written here, so the browser needs no calendar or time zone.
A chart has these keys:

- `names` and `ticks`: each bar's label, in full for hovering and in short for the axis.
- `bars`: the layers of the stacked bars, as pairs of a name and a value for each bar.
- `notes`: more text for hovering over each bar, as Plotly's HTML.
- `unit`: "$" or nothing.
- `window`, optional: the context window at each bar, drawn as a dotted line.
- `marks`, optional: pairs of a symbol's name and the places of the bars that get it.
- `links`, optional: the address that a click on each bar leads to.
"""

from collections.abc import Mapping, Sequence
from datetime import tzinfo
from html import escape
from typing import Any

from tallyloop import CallStatus, UsageSource
from tallyloop.frontend import to_usd
from tallyloop.reports import Mark, Series, Step, Tally

Chart = dict[str, Any]

_TICK_FORMATS = {
    "minute": "%H:%M",
    "hour": "%a %H:%M",
    "day": "%d %b",
    "month": "%b %Y",
    "year": "%Y",
}
_NAME_FORMATS = {
    "minute": "%d %b, %H:%M %Z",
    "hour": "%a %d %b, %H:%M %Z",
    "day": "%a %d %b %Y",
    "month": "%B %Y",
    "year": "%Y",
}
# A window of more than this many times the largest call is not drawn. It would flatten the bars.
_MAX_WINDOW_RATIO = 4


def period_names(series: Series, zone: tzinfo) -> list[str]:
    """Return the full name of each period, such as "Tue 31 Mar 2026"."""
    return _format_starts(series, zone, _NAME_FORMATS[series.unit])


def _format_starts(series: Series, zone: tzinfo, time_format: str) -> list[str]:
    return [period.start.astimezone(zone).strftime(time_format) for period in series.periods]


def over_time(series: Series, zone: tzinfo) -> dict[str, Chart]:
    """Return the overview's charts of tokens, cost and calls, with a bar for each period."""
    tallies = [period.tally for period in series.periods]
    axis = {
        "names": period_names(series, zone),
        "ticks": _format_starts(series, zone, _TICK_FORMATS[series.unit]),
    }

    def chart(bars: Mapping[str, Sequence[float]], notes: Sequence[str], unit: str = "") -> Chart:
        return axis | {"bars": list(bars.items()), "notes": notes, "unit": unit}

    tokens = {
        "Cached": [_cached_tokens(tally) for tally in tallies],
        "Re-sent": [tally.resent_tokens - _cached_tokens(tally) for tally in tallies],
        "New": [tally.usage.input_tokens - tally.resent_tokens for tally in tallies],
        "Output": [tally.usage.output_tokens for tally in tallies],
    }
    calls = {
        "Calls": [tally.calls - tally.failed_calls for tally in tallies],
        "Failed": [tally.failed_calls for tally in tallies],
    }
    costs = {"Cost": [float(to_usd(tally.cost or 0)) for tally in tallies]}
    return {
        "tokens": chart(tokens, [_caveats(tally, of_cost=False) for tally in tallies]),
        "cost": chart(costs, [_caveats(tally, of_cost=True) for tally in tallies], "$"),
        "calls": chart(calls, []),
    }


def _cached_tokens(tally: Tally) -> int:
    """Return the part of the re-sent input that was read from a cache."""
    return min(tally.usage.cache_read_tokens, tally.resent_tokens)


def _caveats(tally: Tally, *, of_cost: bool) -> str:
    """Say how many of a bar's calls are estimated and, for a cost, how many have no price."""
    lines = []
    if tally.estimated_calls:
        lines.append(f"{tally.estimated_calls:,} of {tally.calls:,} calls estimated")
    if of_cost and tally.unpriced_calls:
        lines.append(f"{tally.unpriced_calls:,} of {tally.calls:,} calls unpriced")
    return "<br>".join(lines)


def per_call(steps: Sequence[Step], links: Sequence[str]) -> Chart:
    """Return a session's chart of input tokens, with a bar and a link for each of its calls."""
    numbers = range(1, len(steps) + 1)
    windows = _windows(steps)
    return {
        "names": [f"Call {number}" for number in numbers],
        "ticks": [str(number) for number in numbers],
        "bars": [
            ("Cached", [step.cached for step in steps]),
            ("Re-sent", [step.resent for step in steps]),
            ("New", [step.new for step in steps]),
        ],
        "notes": [_describe_call(step) for step in steps],
        "unit": "",
        "window": windows if any(windows) else None,
        "marks": _marks(steps),
        "links": links,
    }


def _windows(steps: Sequence[Step]) -> list[int | None]:
    """Return the context window to draw at each call, or None where there is none to draw."""
    largest_drawn = _MAX_WINDOW_RATIO * max(step.row.usage.input_tokens for step in steps)
    windows = []
    window = 0
    for step in steps:
        # A summary's row names no window, so the one before it goes on.
        window = step.row.context_window or window
        windows.append(window if 0 < window <= largest_drawn else None)
    return windows


def _marks(steps: Sequence[Step]) -> list[tuple[str, list[int]]]:
    """Return the name of each kind of mark that occurs, with the places of the calls it is on."""
    places: dict[str, list[int]] = {name: [] for name in (*Mark, "failed")}
    for place, step in enumerate(steps):
        for mark in step.marks:
            places[mark].append(place)
        if step.row.status not in (CallStatus.OK, CallStatus.OPEN):
            places["failed"].append(place)
    return [(name.title(), marked) for name, marked in places.items() if marked]


def _describe_call(step: Step) -> str:
    """Return the text that is shown on hovering over a call's bar."""
    row = step.row
    facts: list[str] = []
    if row.status is not CallStatus.OK:
        facts.append(row.status)
    if row.source is UsageSource.ESTIMATE:
        facts.append("estimated")
    facts += step.marks
    lines = (f"{row.model} ({row.purpose})", ", ".join(facts))
    # Plotly reads a few tags in its labels, so names are escaped as they would be for HTML.
    return "<br>".join(escape(line, quote=False) for line in lines if line)
