"""`Submission` and `Route`: a submitted input as callers see it, and where it was sent."""

from typing import Any, Literal

import msgspec

from tallyloop.core.messages import Value
from tallyloop.core.state import RunOutcome
from tallyloop.core.usage import Totals
from tallyloop.feed.events import Spent, WaitingCall
from tallyloop.store.inbox.submissions import SubmissionStatus


class Route(Value, frozen=True):
    """Where a submission was sent, so that whoever resumes it can wake the same workers.

    Attributes:
        queue: The name of the queue whose workers are to run it.
        namespace: The queue's namespace, for a scheduler that has them.
        address: The scheduler's address, with no password, since it is stored.
    """

    queue: str
    namespace: str
    address: str


class Submission(Value, frozen=True):
    """A submitted input, as it stood when it was read.

    Attributes:
        id: Its id, which is also the `run` of its ledger rows.
        session: The id of its session.
        key: The key that it was submitted with, or else its id.
        status: Where it stands.
        waits_for: What delays one that is queued or running, if anything does. "worker" means that
            nobody holds the session, "turn" that an earlier input is still being answered, and
            "decision" that an earlier run is paused.
        outcome: Its run's outcome, once it has finished or paused.
        error: Why it failed or was cancelled.
        totals: Its run's calls, tokens and cost, once it has stopped.
        blocked: Whether a hook refused its input or ended its run. `error` is then the hook's
            reason, and it cannot be queued again.
        run: The id of the run that answers it. That is its own `id`, unless it has steered
            another's run, and it then stands as that one does.
        labels: The labels that it was submitted with, over those of earlier submissions.
        after: The id of an event that precedes all of its own, for `events` to start after.
    """

    id: str
    session: str
    key: str
    status: SubmissionStatus
    waits_for: Literal["worker", "turn", "decision"] | None = None
    outcome: RunOutcome | None = None
    error: str = ""
    totals: Totals = Totals()
    blocked: bool = False
    run: str = ""
    labels: dict[str, str] = {}
    after: str = "0"

    def __hash__(self) -> int:
        return hash((self.id, self.status))  # The labels, being a dict, have no hash.

    @property
    def stopped(self) -> bool:
        """Whether it has ended or paused, so that waiting for a worker brings nothing more."""
        return self.status not in (SubmissionStatus.QUEUED, SubmissionStatus.RUNNING)

    def as_dict(self) -> dict[str, Any]:
        """Return it as plain JSON data, with the fields of its outcome beside its own."""
        outcome = self.outcome
        pending = outcome.pending if outcome else ()
        return {
            "id": self.id,
            "session": self.session,
            "key": self.key,
            "run": self.run,
            "status": str(self.status),
            "waits_for": self.waits_for,
            "after": self.after,
            "labels": dict(self.labels),
            "stop": str(outcome.stop) if outcome else None,
            "text": outcome.text if outcome else "",
            "limit": outcome.limit if outcome else "",
            "pending": [msgspec.to_builtins(WaitingCall.of(each)) for each in pending],
            "error": self.error,
            "blocked": self.blocked,
            "spent": msgspec.to_builtins(Spent.of(self.totals)),
        }
