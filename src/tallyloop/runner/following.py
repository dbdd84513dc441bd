"""The events of one submission, picked from its session's feed, up to where it now stands."""

import time
from contextlib import aclosing

from tallyloop.core.errors import StoreError
from tallyloop.feed import events as e
from tallyloop.feed.reading import Batches, opened
from tallyloop.runner.driver import is_outage
from tallyloop.runner.inbox import Inbox
from tallyloop.runner.submission import Submission
from tallyloop.store.store import Store

# While a submission's run is not under way, its row can change with no event, so it is polled.
_ROW_POLL_SECONDS = 1.0


class _Selection:
    """Picks a submission's events, and keeps back a stop until it is known to be the last.

    Attributes:
        stop: The latest event that has stopped it, unless it has gone on since.
        is_overtaken: Whether another run has started, after which this one never goes on.
    """

    def __init__(self, submission: Submission) -> None:
        self.stop: e.RunStopped | e.SubmissionEnded | None = None
        self.is_overtaken = False
        self._id = submission.id
        self._run: str | None = None

    @property
    def is_under_way(self) -> bool:
        """Whether its run has begun, and has not stopped."""
        return self._run is not None and self.stop is None

    def pick(self, events: list[e.Event]) -> list[e.Event]:
        picked: list[e.Event] = []
        for event in events:
            if not self.is_overtaken and self._is_its_own(event):
                if self.stop:
                    picked.append(self.stop)
                    self.stop = None
                is_stop = type(event) is e.RunStopped or type(event) is e.SubmissionEnded
                if is_stop and not event.subagent:
                    self.stop = event  # type: ignore[assignment]
                else:
                    picked.append(event)
        return picked

    def _is_its_own(self, event: e.Event) -> bool:
        if self._run is None:
            if type(event) is e.Input and event.submission == self._id:
                self._run = event.run
            elif type(event) is e.RunStarted and event.run == self._id:
                self._run = event.run  # In a journal of format 1, an input names no submission.
            return event.run in (self._id, self._run)
        if type(event) is e.RunStarted and not event.subagent and event.run != self._run:
            self.is_overtaken = self.stop is not None
        return event.run == self._run or (bool(event.subagent) and self.stop is None)


async def follow(store: Store, submission: Submission) -> Batches:
    """Yield a submission's events until it has ended or paused, for `Scheduler.follow`.

    Only the submission's row says whether a stop is the last. The feed is read once more after the
    row, since the run may have gone on and stopped again in between.
    """
    inbox = Inbox(store, submission.session)
    selection = _Selection(submission)
    checked_stop = None  # This is the stop that had been seen when the row was last read.
    next_check = 0.0
    async with opened(store, submission.session, submission.after, urgent=True) as reader:
        while True:
            stopped = None
            is_due = selection.stop is not checked_stop or time.monotonic() >= next_check
            if is_due and not selection.is_under_way:
                checked_stop, next_check = selection.stop, time.monotonic() + _ROW_POLL_SECONDS
                if stopped := await _get_if_stopped(inbox, submission.id):
                    reader.inbox_changed()
            async with aclosing(reader.available()) as available:
                async for events in available:
                    if picked := selection.pick(events):
                        yield picked
                    if selection.is_overtaken and selection.stop:
                        yield [selection.stop]
                        return
            if selection.is_under_way:
                await reader.wait()
            elif selection.stop is not checked_stop:
                continue  # The row has not been read since this stop.
            elif stopped and selection.stop and selection.stop.status == stopped.status:
                yield [selection.stop]
                return
            elif stopped and stopped.status in ("failed", "cancelled"):
                # The release with format 1 noted no place for an ending without a run.
                yield [_ended(stopped)]
                return
            else:
                await reader.wait(_ROW_POLL_SECONDS)


async def _get_if_stopped(inbox: Inbox, id: str) -> Submission | None:
    """Return the submission, unless it is queued or running, or the store is down."""
    try:
        submission = await inbox.get(id)
    except StoreError as error:
        if not is_outage(error):
            raise
        return None
    return submission if submission.stopped else None


def _ended(submission: Submission) -> e.SubmissionEnded:
    status: e.RunStatus = "cancelled" if submission.status == "cancelled" else "failed"
    return e.SubmissionEnded(
        id=submission.after,
        run=submission.id,
        subagent="",
        key=submission.key,
        status=status,
        error=submission.error,
        blocked=submission.blocked,
    )
