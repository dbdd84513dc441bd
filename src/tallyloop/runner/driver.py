"""`Driver`: running a session's submitted inputs, from wherever the store says that it stands."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    Cancelled,
    CheckpointError,
    DocumentError,
    InputError,
    SessionBusy,
    StoreDamaged,
    StoreError,
    Suspended,
    UnknownSubmission,
    describe_error,
)
from tallyloop.core.messages import UserMessage
from tallyloop.core.state import Phase
from tallyloop.core.text import require_name
from tallyloop.core.view import is_input
from tallyloop.feed.hub import hub_of
from tallyloop.feed.waiters import InboxWaiter
from tallyloop.loop.agent import runtime_of
from tallyloop.runner.factory import SessionFactory, make_session
from tallyloop.runner.inbox import Inbox
from tallyloop.runner.queries import InboxQueries, NextWork
from tallyloop.session import Session
from tallyloop.store import Lease, QueryError, Store
from tallyloop.store.inbox import lifecycle, submissions
from tallyloop.store.inbox.lifecycle import Claim
from tallyloop.store.inbox.submissions import Ending, Setup, SubmissionStatus
from tallyloop.store.store import engine_of, read_internal

LOG = logging.getLogger("tallyloop.worker")

_CANCEL_POLL_SECONDS = 0.5
_REPLACED = Ending(error="Its run was replaced, by a rewind or by input that was not submitted.")


def is_transient(error: BaseException) -> bool:
    """Return whether the work that raised `error` may succeed if it is tried again later.

    That is so for a store that is down, a session that is busy and a run that was suspended. It is
    not so for a damaged store or a wrong query, nor for a model's error, which has had its retries.

    Args:
        error: What `Driver.drive`, a `Session` or a `Store` raised.
    """
    cause = error.__cause__ if isinstance(error, CheckpointError) else error
    if isinstance(cause, StoreDamaged | QueryError):
        return False
    return isinstance(error, StoreError | CheckpointError | Suspended)


def is_outage(error: StoreError) -> bool:
    """Return whether reading a submission failed only because the store is down for now."""
    return is_transient(error) and not isinstance(error, UnknownSubmission)


class Driver:
    """One attempt to run a session's submitted inputs, in order.

    If an attempt raises or its process dies, make a new driver, in any process. It goes on from
    what is in the store, and each input still enters the session exactly once.

    Example:
        await Driver(partial(Session, config), store, "ticket-7").drive(submission.id)

    Args:
        make: A plain or async function of `id=` and `store=` that returns a `Session` with those
            two. Runs have all the settings of that session. If it has a parameter `labels`, it is
            given the session's.
        store: The session's store, from `open_store`.
        session: The session's id.
        output: The type of every answer, in place of the one in the session's configuration.

    Attributes:
        suspension: Cancel this to shut down. Running tools and model calls finish, nothing new
            starts, and `drive` raises `Suspended`.

    Raises:
        ConfigError: The id is not short, printable text.
    """

    def __init__(
        self, make: SessionFactory, store: Store, session: str, output: Any = None
    ) -> None:
        self.suspension = CancelToken()
        self._make_session = make
        self._store = store
        self._session_id = session
        self._output = output
        self._inbox = Inbox(store, session)

    async def drive(self, submission: str) -> None:
        """Run inputs until the session is paused or has none left.

        A failure that a retry would not cure, such as a model's error or a session that fails its
        preflight, is not raised. It is stored as the `error` of its submission.

        Args:
            submission: The id of any of the session's submissions. It does not choose what runs,
                and only shows that this is the store which the submitter used.

        Raises:
            UnknownSubmission: The store has no such submission, so do not retry.
            SessionBusy: Another writer holds the session. Retry soon.
            Suspended: `suspension` was cancelled. Another driver can go on at once.
            StoreError: The store cannot be used. Retry if `is_transient` says so.
            CheckpointError: A save failed. Retry later.
        """
        while True:
            # This takes no lease. It spares us the reading of a long journal, and spares someone
            # who wants to decide on a paused run the wait for our lease.
            setup, is_held = await self._next_work(submission)
            if setup is None:
                return
            if is_held:
                raise SessionBusy(f"Session {self._session_id} is busy.")
            try:
                if await self._run_inputs(setup):
                    return
            except Exception as error:
                if is_transient(error):
                    raise
                await self._fail_first_open(error)

    async def _next_work(self, submission: str) -> NextWork:
        require_name("A submission's id", submission)
        queries = InboxQueries(self._store, self._session_id)
        return await read_internal(
            self._store, lambda db: queries.next_work(db, submission), self._session_id
        )

    async def _run_inputs(self, setup: Setup) -> bool:
        """Return true if none is left to run, and false if the next needs another `Session`."""
        session = await make_session(self._make_session, self._store, self._session_id, setup)
        async with session:
            agent = session.agent
            agent.suspend_on(self.suspension)
            with _shown_to_readers(session):
                while True:
                    if self.suspension.cancelled:
                        raise Suspended("The worker let go between two inputs.")
                    paused = agent.state.phase is Phase.PAUSED
                    claim = await session.lease.transact(partial(lifecycle.claim, paused=paused))
                    if claim is None or (paused and not claim.cancel):
                        return True
                    if claim.setup != setup:
                        return False
                    await self._carry_out(session, claim)
                    phase = agent.state.phase
                    LOG.info("Session %s, submission %s: %s", session.id, claim.id, phase)

    async def _carry_out(self, session: Session, claim: Claim) -> None:
        """Run, resume or cancel one submission, so that it ends or pauses."""
        before = session.agent.state
        end = partial(self._end_without_run, session.lease, claim.id)
        is_current_run = before.run.id == claim.id and before.phase is not Phase.READY
        if not is_current_run and claim.message is None:
            await end(SubmissionStatus.CANCELLED, _REPLACED)
            return
        if not is_current_run and claim.cancel:
            await end(SubmissionStatus.CANCELLED, lifecycle.CANCELLED_WHILE_QUEUED)
            return

        if claim.cancel:
            await session.abandon()
        else:
            try:
                await self._run(session, claim)
            except Blocked as blocked:
                await end(SubmissionStatus.FAILED, Ending(error=str(blocked), blocked=True))
                return
            except DocumentError as error:
                await end(SubmissionStatus.FAILED, Ending(error=error.tagged))
                return
            except Cancelled:  # It was cancelled while a hook was checking its input.
                await end(SubmissionStatus.CANCELLED, lifecycle.CANCELLED_WHILE_QUEUED)
                return
        if session.agent.state.seq == before.seq:
            # The run had nothing left to do, so no save has updated its submission.
            await session.lease.transact(lambda db, _: lifecycle.follow_run(db, before))

    async def _run(self, session: Session, claim: Claim) -> None:
        """Run or resume a submission. Only an error that its run has not recorded is raised."""
        cancel = CancelToken()
        try:
            with self._watching_for_cancellation(claim.id, cancel):
                if claim.message is None:
                    await session.resume(cancel, output=self._output)
                else:
                    await self._ask(session, claim, claim.message, cancel)
        except AgentInteractionError as error:
            # If the run has ended, the save that ended it has told its submission how.
            state = session.agent.state
            has_ended = state.idle and state.run.id == claim.id
            if is_transient(error) or not has_ended:
                raise

    async def _ask(
        self, session: Session, claim: Claim, message: UserMessage, cancel: CancelToken
    ) -> None:
        length = len(session.history)
        rewind_to = None
        if claim.replaces is not None:
            rewind_to = length = await self._position_of_input(claim.replaces)
        earlier = claim.earlier if length == 0 else ()
        session.agent.answer_submission(claim.id, rewind_to=rewind_to, earlier=earlier)
        await session.ask(message, cancel, output=self._output)

    async def _position_of_input(self, id: str) -> int:
        for position, stored in enumerate(await self._store.messages(self._session_id)):
            if stored.id == id and is_input(stored.message):
                return position
        raise InputError(
            f"The history has no input {id} to replace. Read the conversation again, and resend."
        )

    @contextmanager
    def _watching_for_cancellation(self, submission: str, cancel: CancelToken) -> Iterator[None]:
        changes = InboxWaiter()

        async def watch() -> None:
            while not cancel.cancelled:
                await changes.wait(_CANCEL_POLL_SECONDS)
                with suppress(StoreError):  # It is for the run to report an outage.
                    if await self._inbox.is_cancelled(submission):
                        cancel.cancel()

        watching = asyncio.create_task(watch())
        try:
            with engine_of(self._store).observers.observing(self._session_id, changes):
                yield
        finally:
            watching.cancel()

    async def _fail_first_open(self, error: Exception) -> None:
        """Mark the next submission as failed. Its input stays stored, for `Inbox.requeue`."""
        ending = Ending(error=describe_error(error))
        LOG.error("Session %s cannot run. %s", self._session_id, ending.error)
        lease = await self._store.acquire(self._session_id)
        try:
            if id := await lease.transact(submissions.first_open):
                await self._end_without_run(lease, id, SubmissionStatus.FAILED, ending)
        finally:
            await lease.release()

    async def _end_without_run(
        self, lease: Lease, id: str, status: SubmissionStatus, ending: Ending
    ) -> None:
        """End a submission that no save of a run will end, and tell those who wait for it."""
        await lease.transact(lambda db, _: lifecycle.end(db, id, status, ending))
        engine_of(self._store).observers.tell_inbox_changed(self._session_id)


@contextmanager
def _shown_to_readers(session: Session) -> Iterator[None]:
    """Give the readers of this process the live events of a session that it holds."""
    runtime = runtime_of(session.agent)
    with hub_of(session.store) as hub, hub.driving(session.id) as live:
        runtime.followers = (live.follow,)
        try:
            yield
        finally:
            runtime.followers = ()
