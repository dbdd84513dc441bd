"""Running sessions on many workers, with Temporal.

The store says what there is to do, and Temporal decides which worker does it. Temporal is told
only the ids of a session and a submission, never a prompt or a result. Start with `Queue`.
"""

from tallyloop import ConfigError
from tallyloop.frontend import describe_missing_extra

try:
    import temporalio  # noqa: F401
except ImportError:
    raise ConfigError(describe_missing_extra("A Temporal queue or worker", "temporal")) from None

from tallyloop.runner import QueueError, Submission, SubmissionStatus, UnknownSubmission
from tallyloop.temporal.connection import connect
from tallyloop.temporal.queue import Queue

__all__ = ["Queue", "QueueError", "Submission", "SubmissionStatus", "UnknownSubmission", "connect"]
