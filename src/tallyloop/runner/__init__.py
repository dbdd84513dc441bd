"""Submitting inputs to a session, and running them in order.

Only one writer can hold a session, but anyone can add an input to its `Inbox` at any time. A
`Driver` then opens the session and runs what is waiting. All progress is in the store, so a driver
that dies can be replaced by another, and each input still enters the session exactly once.

`Runner` starts drivers in this process, and `tallyloop.temporal` does so across machines. Both are
a `Scheduler`, so one application runs on either. A scheduler of your own can use the same parts.

Example:
    submission, _ = await Inbox(store, "ticket-7").add("Hello", None, Route("mine", "", ""))
    await Driver(partial(Session, model), store, "ticket-7").drive(submission.id)
"""

from tallyloop.core.errors import (
    ForeignSession,
    InboxFull,
    QueueError,
    Suspended,
    UnknownSubmission,
)
from tallyloop.runner.answers import plain_output
from tallyloop.runner.driver import Driver, is_transient
from tallyloop.runner.factory import SessionFactory
from tallyloop.runner.inbox import Inbox
from tallyloop.runner.queries import UnattendedSession, find_unattended
from tallyloop.runner.runner import RUNNER_NAMESPACE, Runner
from tallyloop.runner.scheduler import Scheduler
from tallyloop.runner.submission import Route, Submission
from tallyloop.store.busy import retry_while_busy
from tallyloop.store.inbox.admission import Guard, IfBusy
from tallyloop.store.inbox.submissions import SubmissionStatus

__all__ = [
    "RUNNER_NAMESPACE",
    "Driver",
    "ForeignSession",
    "Guard",
    "IfBusy",
    "Inbox",
    "InboxFull",
    "QueueError",
    "Route",
    "Runner",
    "Scheduler",
    "SessionFactory",
    "Submission",
    "SubmissionStatus",
    "Suspended",
    "UnattendedSession",
    "UnknownSubmission",
    "find_unattended",
    "is_transient",
    "plain_output",
    "retry_while_busy",
]
