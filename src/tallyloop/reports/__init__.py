"""Reports on where the tokens and the money went.

The dashboard and the `usage` and `explain` commands are built on these functions, so their figures
agree. Each function takes a `Store` and only reads it. Most also take a `Selection` of calls.

- `total`, `breakdown`, `series`, `calls` and `csv_text` add up or list the ledger's rows.
- `explain` and `by_tool` read journals too, to say what caused the tokens.
- `find_sessions` and `count_sessions` search the sessions, including those that made no call.
- `cap_usage` and `runs_without_calls` say what spending caps have allowed and refused.
- `what_if` predicts the tokens and the cost under another model or context policy.
- `ranked_sessions`, `latest_sessions`, `paused_sessions` and `session_headings` list sessions.
- `filter_choices`, `change_marker`, `has_calls` and the `format_` functions help to display them.
- `parse_time` reads a time as a person types it.

Every `cost` is a whole number of 1e-10 USD, so that sums are exact, or None if no price is known.
"""

from tallyloop.reports.analysis import SessionAnalysis
from tallyloop.reports.annotations import Annotations, Milestone, annotations_of
from tallyloop.reports.attribution import Explanation, Ranking, Remainder, explain
from tallyloop.reports.cache_misses import CacheMiss, MissCause
from tallyloop.reports.callless_runs import runs_without_calls
from tallyloop.reports.caps import CapUsage, cap_usage
from tallyloop.reports.choices import FilterChoices, filter_choices
from tallyloop.reports.export import csv_text, sessions_csv_text
from tallyloop.reports.finding import (
    FoundSessions,
    count_sessions,
    find_sessions,
)
from tallyloop.reports.formatting import (
    format_arguments,
    format_cost,
    format_count,
    format_decision,
    format_percent,
    format_short,
)
from tallyloop.reports.polling import change_marker, has_calls, has_sessions
from tallyloop.reports.queries import (
    DIMENSIONS,
    Breakdown,
    Group,
    Period,
    Series,
    breakdown,
    calls,
    series,
    total,
)
from tallyloop.reports.selection import Selection, format_label
from tallyloop.reports.sessions import (
    SessionHeading,
    SessionUsage,
    latest_sessions,
    paused_sessions,
    ranked_sessions,
    session_headings,
)
from tallyloop.reports.shares import Cause, Share
from tallyloop.reports.steps import Mark, Step
from tallyloop.reports.tally import Tally
from tallyloop.reports.timeline import Timeline
from tallyloop.reports.timeline_items import CallItem, EventItem, MessageItem, TimelineItem
from tallyloop.reports.times import parse_time
from tallyloop.reports.tool_report import ToolReport, ToolShare, by_tool
from tallyloop.reports.whatif.outcome import Overflow, WhatIf
from tallyloop.reports.whatif.report import what_if

__all__ = [
    "DIMENSIONS",
    "Annotations",
    "Breakdown",
    "CacheMiss",
    "CallItem",
    "CapUsage",
    "Cause",
    "EventItem",
    "Explanation",
    "FilterChoices",
    "FoundSessions",
    "Group",
    "Mark",
    "MessageItem",
    "Milestone",
    "MissCause",
    "Overflow",
    "Period",
    "Ranking",
    "Remainder",
    "Selection",
    "Series",
    "SessionAnalysis",
    "SessionHeading",
    "SessionUsage",
    "Share",
    "Step",
    "Tally",
    "Timeline",
    "TimelineItem",
    "ToolReport",
    "ToolShare",
    "WhatIf",
    "annotations_of",
    "breakdown",
    "by_tool",
    "calls",
    "cap_usage",
    "change_marker",
    "count_sessions",
    "csv_text",
    "explain",
    "filter_choices",
    "find_sessions",
    "format_arguments",
    "format_cost",
    "format_count",
    "format_decision",
    "format_label",
    "format_percent",
    "format_short",
    "has_calls",
    "has_sessions",
    "latest_sessions",
    "parse_time",
    "paused_sessions",
    "ranked_sessions",
    "runs_without_calls",
    "series",
    "session_headings",
    "sessions_csv_text",
    "total",
    "what_if",
]
