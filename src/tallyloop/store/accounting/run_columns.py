"""The three ledger columns that let a report count runs and tool calls without the journal.

- `prior_input` is the input that the provider reported for the session's previous generation.
- `tool_calls` is how many tool calls the reply asked for.
- `run_status` is set only on a run's first row, and never on a sub-agent's. It is `open`, and then
  `failed`, `cancelled` or the reason why the run stopped.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tallyloop.core.records import Entry, Record, Replied, RunCancelled, RunFailed, RunReopened
from tallyloop.core.state import AgentState, Phase
from tallyloop.core.usage import GENERATION, CallRow
from tallyloop.store.sql import Database

_END_RUN = "UPDATE ledger SET run_status = ? WHERE session = ? AND run_status = 'open'"
_REOPEN_RUN = (
    "UPDATE ledger SET run_status = 'open' WHERE session = ? AND run = ? AND run_status IS NOT NULL"
)


class Commit(NamedTuple):
    """Entries that are saved together, and the state after them.

    No request is sent before its row is saved, so the entries close at most one call, and any
    reply among them is that call's.
    """

    session: str
    state: AgentState
    entries: Sequence[Entry]

    def prior_input(self, row: CallRow) -> int:
        """Return `prior_input` for a row that this commit opens."""
        last_usage = self.state.last_usage
        if last_usage and row.purpose == GENERATION:
            return last_usage.input_tokens
        return 0

    def run_status(self, row: CallRow) -> str | None:
        """Return `run_status` for a row that this commit opens."""
        state = self.state
        if state.idle or state.run.totals.calls or row.parent_session:
            return None
        return "open"

    def tool_calls(self) -> int:
        """Return `tool_calls` for the row that this commit closes."""
        count = 0
        for entry in self.entries:
            if type(entry.record) is Replied:
                count += len(entry.record.message.tool_calls)
        return count

    def update_run_status(self, db: Database, record: Record) -> None:
        """Change `run_status` if this record ends or reopens the session's run."""
        run = self.state.run
        if type(record) is RunFailed:
            end_run(db, self.session, Phase.FAILED)
        elif type(record) is RunCancelled:
            end_run(db, self.session, Phase.CANCELLED)
        elif type(record) is RunReopened:
            db.execute(_REOPEN_RUN, (self.session, run.id))
        # No record says that a run has finished, so that is read from the state after the last.
        if self.state.phase is Phase.FINISHED and record is self.entries[-1].record:
            end_run(db, self.session, run.ends)


def end_run(db: Database, session: str, status: object) -> None:
    """Give the session's open run its final `run_status`."""
    db.execute(_END_RUN, (str(status), session))
