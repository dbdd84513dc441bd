"""Submitted inputs whose runs have not begun, because they are queued or failed before that.

No journal has such an input, so neither has the session index. Without this, a session whose runner
is down, or cannot make its `Session`, would be listed as if nothing had been asked of it.
"""

from contextlib import suppress

from tallyloop.store import journal
from tallyloop.store.endings import RunEnd, shortened
from tallyloop.store.inbox.submissions import IS_OPEN, decode_ending
from tallyloop.store.indexing import index
from tallyloop.store.sql import Transaction

# This is true of the row `m` of `submissions` if it failed before its input reached the journal.
_FAILED_TO_START = "m.status = 'failed' AND m.message IS NOT NULL"
# A run that is under way or paused matters more than any input behind it.
_IS_IDLE = "s.phase IN ('ready', 'finished', 'failed', 'cancelled')"

# The name of the queue in which an input waits for the row `s` of `sessions`, or else null.
QUEUE = (
    f"(SELECT m.queue FROM submissions m WHERE m.session = s.key AND {IS_OPEN} "
    f"AND {_IS_IDLE} ORDER BY m.number LIMIT 1)"
)


def failed_to_start(db: Transaction) -> str:
    """Return a condition for the rows `m` of `submissions` that failed before their runs began."""
    if db.format < index.FIRST_FORMAT:
        return _FAILED_TO_START
    return f"{_FAILED_TO_START} AND m.end_order IS NOT NULL"  # That lets an index be used.


def last_failure(db: Transaction) -> str:
    """Return SQL for the `ending` of such a row, if its session `s` has had no entry since."""
    # Format 1 does not keep the journal's length at the failure, so it is known only if it is 0.
    is_latest = "m.end_seq = s.seq" if db.format >= index.FIRST_FORMAT else "s.seq = 0"
    return (
        f"(SELECT m.ending FROM submissions m WHERE m.session = s.key AND {failed_to_start(db)} "
        f"AND {is_latest} AND {_IS_IDLE} ORDER BY m.number DESC LIMIT 1)"
    )


def run_end_of(queue: str | None, failure: bytes | None) -> RunEnd | None:
    """Return what the values of `QUEUE` and `last_failure` say, if anything."""
    if queue is not None:
        return RunEnd("queued", queue)
    if failure is None:
        return None
    error = ""
    with suppress(ValueError):  # One damaged row must not hide the other sessions.
        error = decode_ending(journal.record_bytes(failure)).error
    return RunEnd("not_started", shortened(error))
