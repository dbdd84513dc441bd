"""The table `callless_runs`: the runs that ended before they called a model.

A report counts runs at their first rows of the ledger. A run that a cap refused, or whose prompt
did not fit the window, has no such row, and would go uncounted. This table is part of the session
index, and a run that makes a call never writes to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tallyloop.core import codec
from tallyloop.core.records import (
    Entry,
    HistoryReplaced,
    RunCancelled,
    RunFailed,
    RunHalted,
    RunReopened,
    RunStarted,
)
from tallyloop.core.state import AgentState
from tallyloop.store.sql import Database

_ENDINGS = frozenset({RunFailed, RunHalted, RunCancelled})


class CalllessRun(NamedTuple):
    """When such a run ended, in Unix milliseconds, and its labels."""

    ended_at: int
    labels: dict[str, str]


def note(runs: dict[str, CalllessRun], entry: Entry, state: AgentState) -> None:
    """Bring a session's runs, by their ids, up to date with an entry and the state after it."""
    if _reopens(entry):
        runs.pop(state.run.id, None)
    elif _ends_without_a_call(entry, state):
        runs[state.run.id] = CalllessRun(entry.at, state.labels)


def follow(db: Database, key: int, state: AgentState, entries: Sequence[Entry]) -> bool:
    """Write what these new entries change, or return false if that takes the whole journal."""
    for place, entry in enumerate(entries):
        if type(entry.record) not in _ENDINGS and not _reopens(entry):
            continue
        if any(type(later.record) is RunStarted for later in entries[place:]):
            return False  # The state is that of another run.
        if _reopens(entry):
            delete = "DELETE FROM callless_runs WHERE session = ? AND run = ?"
            db.execute(delete, (key, state.run.id))
        elif _ends_without_a_call(entry, state):
            _write(db, key, state.run.id, CalllessRun(entry.at, state.labels))
    return True


def replace_all(db: Database, key: int, runs: dict[str, CalllessRun]) -> None:
    db.execute("DELETE FROM callless_runs WHERE session = ?", (key,))
    for run_id, run in runs.items():
        _write(db, key, run_id, run)


def _reopens(entry: Entry) -> bool:
    record = entry.record
    return type(record) is RunReopened or (type(record) is HistoryReplaced and record.mid_run)


def _ends_without_a_call(entry: Entry, state: AgentState) -> bool:
    return type(entry.record) in _ENDINGS and not state.run.totals.calls


def _write(db: Database, key: int, run_id: str, run: CalllessRun) -> None:
    db.execute(
        "INSERT INTO callless_runs (session, run, ended_at, labels) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (session, run) DO UPDATE SET ended_at = excluded.ended_at",
        (key, run_id, run.ended_at, codec.dumps(run.labels).decode()),
    )
