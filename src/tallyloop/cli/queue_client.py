"""Handing a session's work to its workers or its server, and reporting what they make of it."""

import asyncio
import sys
import time
from functools import partial

from tallyloop import Runner, Session, StateError, UserMessage, open_store
from tallyloop.cli.decisions import Decision
from tallyloop.cli.exit_codes import EXIT_BLOCKED, EXIT_DONE, EXIT_FAILED, EXIT_INTERRUPTED
from tallyloop.cli.flags import QueueFlags
from tallyloop.cli.outcomes import (
    BLOCKED_ADVICE,
    STOP_REASONS,
    error_json,
    exit_code,
    outcome_json,
    write_answer,
    write_sources,
)
from tallyloop.cli.pending import describe_with_commands
from tallyloop.cli.stores import ShellCommands
from tallyloop.cli.terminal import write_error, write_json, write_note, write_text, write_warning
from tallyloop.runner import (
    RUNNER_NAMESPACE,
    IfBusy,
    Inbox,
    Scheduler,
    Submission,
    SubmissionStatus,
)

# A runner looks for work more often than this.
_PICK_UP_SECONDS = 2.0


class QueueClient:
    """Submits, resumes and cancels work on a queue, and prints the result."""

    def __init__(self, flags: QueueFlags, db: str | None, as_json: bool) -> None:
        self._flags = flags
        self._store = open_store(db)
        self._shell = ShellCommands(db, self._store)
        self._as_json = as_json

    async def submit(
        self,
        prompt: UserMessage,
        session_id: str | None,
        key: str | None,
        *,
        labels: dict[str, str] | None,
        if_busy: IfBusy,
        wait: bool,
    ) -> int:
        """Submit a prompt, print its answer if `wait` or else its session, and return the code."""
        async with self._store:
            # Without a session, the key names one.
            queue = await self._open_queue(session_id or key)
            submission = await queue.submit(
                prompt, session=session_id, key=key, labels=labels, if_busy=if_busy
            )
            if wait:
                return await self._wait_and_report(queue, submission)
            if submission.waits_for == "decision":
                self._explain_wait(queue, submission, "decision")
            elif not submission.stopped and await _is_unserved(queue, submission):
                self._explain_wait(queue, submission, "worker")
        if self._as_json:
            write_json(_submission_json(submission), sys.stdout)
        else:
            write_text(f"{submission.session}\n", sys.stdout)
        return EXIT_DONE

    async def resume(self, session_id: str, decision: Decision | None) -> int:
        """Record any decision, wait while a worker goes on, and return the exit code."""
        async with self._store:
            queue = await self._open_queue(session_id)
            if decision is None:
                submission = await queue.resume(session_id)
            else:
                submission = await queue.decide(session_id, partial(_hold_and_decide, decision))
            return await self._wait_and_report(queue, submission)

    async def cancel(self, session_id: str, key: str | None) -> None:
        """Cancel the session's submissions, or only the one with this key."""
        async with self._store:
            await self._store.options(session_id)  # This raises if there is no such session.
            if await Inbox(self._store, session_id).route() is None:
                raise StateError(
                    f"Nothing was submitted to session {session_id}. Ctrl-C cancels a run in "
                    "its own process, and `tallyloop abandon` gives up a paused one."
                )
            queue = await self._open_queue(session_id)
            cancelled = await queue.cancel(session_id, key=key)
            if isinstance(queue, Runner) and cancelled and await _is_unserved(queue, cancelled[0]):
                self._explain_wait(queue, cancelled[0], "worker", what="cancellation")
        if self._as_json:
            write_json([_submission_json(submission) for submission in cancelled], sys.stdout)
        else:
            write_note(f"Cancelled {len(cancelled)} of the session's prompts.")

    async def _open_queue(self, session_id: str | None) -> Scheduler:
        """Return the runner or the Temporal queue that the session was last submitted to."""
        route = None if session_id is None else await Inbox(self._store, session_id).route()
        names_temporal = self._flags.address or self._flags.namespace
        if route is not None and route.namespace == RUNNER_NAMESPACE and not names_temporal:
            return Runner(None, store=self._store, name=self._flags.name or route.queue)
        from tallyloop.cli.temporal_queue import open_queue

        return await open_queue(self._flags, self._store, route)

    async def _wait_and_report(self, queue: Scheduler, submission: Submission) -> int:
        write_note(f"session {submission.session}")
        try:
            stopped = await queue.wait(submission, partial(self._explain_wait, queue, submission))
        except asyncio.CancelledError:
            cancel = self._shell.line("cancel", submission.session)
            write_warning(f"The prompt stays with the workers. To stop it: {cancel}")
            raise
        return self._report(stopped)

    def _explain_wait(
        self, queue: Scheduler, submission: Submission, waits_for: str, what: str = "prompt"
    ) -> None:
        command, role = ("serve", "server") if isinstance(queue, Runner) else ("worker", "worker")
        start = self._shell.line(command, "--agent", "FILE.py", "--queue", queue.name)
        resume = self._shell.line("resume", submission.session)
        explanations = {
            "worker": f"a {role} on the queue {queue.name}. To start one: {start}",
            "turn": "the session's earlier prompts.",
            "decision": f"a decision on a paused run: {resume}",
            "store": f"the store {self._store.name}, which cannot be reached.",
        }
        write_warning(f"The {what} is stored, and is waiting for {explanations[waits_for]}")

    def _report(self, submission: Submission) -> int:
        session_id, outcome = submission.session, submission.outcome
        command = self._shell.for_session(session_id)
        if outcome is None:
            if self._as_json:
                result = error_json(
                    session_id, submission.error, submission.totals, blocked=submission.blocked
                )
                write_json(result | _submission_json(submission), sys.stdout)
            if submission.blocked:
                write_error(f"A hook blocked it: {submission.error}\n{BLOCKED_ADVICE}")
                return EXIT_BLOCKED
            write_error(f"{submission.error}\nTo go on: {command('resume')}")
            if submission.status is SubmissionStatus.CANCELLED:
                return EXIT_INTERRUPTED
            return EXIT_FAILED

        if self._as_json:
            result = outcome_json(session_id, outcome, submission.totals)
            write_json(result | _submission_json(submission), sys.stdout)
        if outcome.pending:
            write_warning(f"The run is paused.\n{describe_with_commands(outcome.pending, command)}")
        elif outcome.text and not self._as_json:
            write_answer(outcome, sys.stdout)
            write_sources(outcome)
        if outcome.limit:
            write_warning(f"The run stopped, as {outcome.limit}.")
        elif reason := STOP_REASONS.get(outcome.stop):
            write_warning(reason)
        return exit_code(outcome)


async def _hold_and_decide(decision: Decision, session: Session) -> None:
    """Hold the session, so that the decision chooses among the calls that wait at that moment."""
    async with session:
        await decision(session)


async def _is_unserved(queue: Scheduler, submission: Submission) -> bool:
    """Return whether nothing serves the queue. Runners show it only by leaving the work alone."""
    if not isinstance(queue, Runner):
        from tallyloop.temporal import Queue

        return isinstance(queue, Queue) and not await queue.has_workers()
    inbox = Inbox(queue.store, submission.session)
    deadline = time.monotonic() + _PICK_UP_SECONDS
    while (await inbox.get(submission.id)).waits_for == "worker":
        if time.monotonic() >= deadline:
            return True
        await asyncio.sleep(0.05)
    return False


def _submission_json(submission: Submission) -> dict[str, object]:
    return {
        "session": submission.session,
        "run": submission.id,
        "key": submission.key,
        "status": submission.status,
    }
