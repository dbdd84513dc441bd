"""`Scheduler`: the methods that `Runner` and `temporal.Queue` share.

A method changes the store first, and then wakes whoever runs the session. The two classes differ
only in how they do that.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

from tallyloop import feed
from tallyloop.config.checks import parser_of
from tallyloop.core.approvals import CallRef
from tallyloop.core.errors import ConfigError, StoreError
from tallyloop.core.messages import Message, ToolSpec, UserMessage
from tallyloop.core.output import OutputFormat, OutputParser, parser_for
from tallyloop.core.text import require_name
from tallyloop.feed import reading, transcript
from tallyloop.feed.waiters import StopWaiter
from tallyloop.loop.ids import new_id
from tallyloop.runner.answers import (
    answer_format,
    parser_among_agents,
    required_parser,
    with_output,
)
from tallyloop.runner.driver import LOG, is_outage
from tallyloop.runner.factory import SessionFactory, make_session, require_factory
from tallyloop.runner.following import follow
from tallyloop.runner.inbox import Inbox
from tallyloop.runner.submission import Route, Submission
from tallyloop.session import Session
from tallyloop.store import Location, open_store
from tallyloop.store.busy import retry_while_busy
from tallyloop.store.inbox.admission import Guard, IfBusy
from tallyloop.store.inbox.submissions import Setup, setup_of
from tallyloop.store.store import engine_of, read_internal

_FIRST_POLL_SECONDS = 0.02
_MAX_POLL_SECONDS = 0.5
_POLL_GROWTH = 1.3
# `wait` does not report an obstacle that lasts less than this.
_NOTICE_SECONDS = 2.0


class Scheduler(ABC):
    """What an application needs of a `Runner` or a `temporal.Queue`, so that it runs on either.

    Every method raises `StoreError` if the store cannot be reached. A queue's also raise
    `QueueError` if Temporal cannot be, and their change is then stored all the same.

    Attributes:
        name: The name of its queue. Only runners or workers of that name run what it is given.
        store: The `Store`.
    """

    def __init__(self, name: str, store: Location, make_session: SessionFactory | None) -> None:
        require_name("A queue's name", name)
        if make_session is not None:
            require_factory(make_session)
        self.name = name
        self.store = open_store(store)
        self._make_session = make_session
        # `wait` finds an answer's type by these two. A queue sets them when it makes a worker.
        self._make_running_session = make_session
        self._output: Any = None

    async def __aenter__(self) -> Self:
        await self.store.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.store.__aexit__()

    @property
    @abstractmethod
    def _route(self) -> Route:
        """Where its submissions are sent."""

    @abstractmethod
    async def _wake(self, session: str, submission: str, *, signal: bool) -> None:
        """Have a session driven. With `signal`, a driver that is under way must look again."""

    async def _check_workers(self, session: str) -> None:
        """Raise or warn if it is known that no worker may ever take up the session."""
        return

    def _watching_workers(self, session: str, batches: reading.Batches) -> reading.Batches:
        """Return a reader's events, with any watch for a missing worker while they are read."""
        return batches

    # Submitting

    async def submit(
        self,
        prompt: str | UserMessage,
        *,
        session: str | None = None,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
        if_busy: IfBusy = "queue",
        replaces: str | None = None,
        earlier: Sequence[Message] = (),
        client_tools: Sequence[ToolSpec] = (),
        guard: Guard | None = None,
    ) -> Submission:
        """Store an input, and have it run in the background.

        Args:
            prompt: The input.
            session: The session's id. The default is `key`, or with no key, a new id.
            key: Makes the call safe to repeat. If the session has seen this key, nothing is
                stored or interrupted, and the earlier submission is returned.
            labels: Whose session this is. They are on the ledger rows of this run and of later
                ones, and spending caps read them.
            if_busy: What to do if an earlier input is still open. "queue" runs this one after it.
                "steer" shows it to the running run at its next step, or else queues it.
                "interrupt" cancels all that are open. "reject" raises `SessionBusy`.
            replaces: The `message_id` of an input in the history. That turn and all later ones are
                rewound as this one starts, which is how to edit a message or answer it again.
            earlier: Messages that precede this one, if the session's history is empty when its
                turn comes. Those of the user pass `on_input`, and one that it refuses is left
                out with its replies.
            client_tools: Tools that the caller runs, on offer in this run. A call of one waits for
                `supply`. One that has the name of a tool of the agent's is left out.
            guard: Checks for a caller that is not trusted.

        Returns:
            The submission as it now stands. Pass it to `wait` or `follow` for the answer.

        Raises:
            InputError: The prompt is empty or too large, the key was used for a different prompt,
                the session is a sub-agent's, or it has another value for one of the labels.
            ConfigError: An argument is not as described here.
            SessionBusy: `if_busy` is "reject", and an earlier input is open.
            ForeignSession: `guard` has found that the session is somebody else's.
            InboxFull: `guard` has found too many inputs waiting.
        """
        if session is None:
            session = new_id() if key is None else key
        submission, is_first = await Inbox(self.store, session).add(
            prompt,
            key,
            self._route,
            labels=labels,
            if_busy=if_busy,
            replaces=replaces,
            earlier=earlier,
            client_tools=client_tools,
            guard=guard,
        )
        if not submission.stopped:
            # If another input is ahead, whoever ends that one will see this one. A signal for each
            # of thousands would only fill a workflow's history.
            await self._wake(session, submission.id, signal=is_first or if_busy == "interrupt")
        return submission

    async def wait(
        self,
        submission: Submission,
        on_wait: Callable[[str], object] | None = None,
        *,
        output: Any = None,
    ) -> Submission:
        """Wait until a submission has ended or paused. Giving up on the wait does not cancel it.

        Args:
            submission: What `submit` or another method returned.
            on_wait: Is called with each obstacle that lasts: a value of `Submission.waits_for`,
                or "store" while the store is down, which does not end the wait.
            output: The type that the run was asked for, so that `outcome.output` has its value.
                The default is the `output` of this scheduler or of the sessions that it makes.

        Returns:
            The submission as it then stands. A failed run is told by its `status` and `error`,
            and raises nothing.

        Raises:
            UnknownSubmission: The store lacks the submission, as after `forget`.
            QueueError: A queue's workers cannot use the session, probably as their store differs.
            ConfigError: It was given something else, such as an id, or the run was not asked for
                the type `output`.
            OutputError: A validator of `output` now rejects the stored answer.
        """
        _require_submission("wait", submission)
        stops = StopWaiter()
        async with self.store:
            with engine_of(self.store).observers.observing(submission.session, stops):
                return await self._poll_until_stopped(submission, stops, on_wait, output)

    async def _with_typed_answer(self, submission: Submission, output: Any) -> Submission:
        """Return a submission with its answer's value, if the type is given or known here."""
        form = await answer_format(self.store, submission)
        if output is not None:
            return with_output(submission, required_parser(submission, form, output))
        if form is None:
            return submission
        try:
            return with_output(submission, await self._own_parser(submission, form))
        except Exception as error:
            if isinstance(error, StoreError) and is_outage(error):
                raise  # The wait goes on until the store is back.
            # `make_session` or a validator has failed, and the caller is still owed the outcome.
            LOG.exception("The answer in session %s could not be read.", submission.session)
            return submission

    async def _own_parser(self, submission: Submission, form: OutputFormat) -> OutputParser | None:
        """Return the parser for `form`, if this scheduler or one of its agents has that type."""
        parser = parser_for(form, parser_of(self._output))
        if parser is not None or self._make_running_session is None:
            return parser
        session = await make_session(
            self._make_running_session, self.store, submission.session, Setup()
        )
        assert submission.outcome is not None
        return parser_among_agents(session.config, form, submission.outcome.agent)

    async def _poll_until_stopped(
        self,
        submission: Submission,
        stops: StopWaiter,
        on_wait: Callable[[str], object] | None,
        output: Any,
    ) -> Submission:
        inbox = Inbox(self.store, submission.session)
        delay = _FIRST_POLL_SECONDS
        obstacle: str | None
        last_obstacle = last_reported = None
        since = time.monotonic()
        while True:
            try:
                submission = await inbox.get(submission.id)
                if submission.stopped:
                    return await self._with_typed_answer(submission, output)
                obstacle = submission.waits_for
            except StoreError as error:
                if not is_outage(error):
                    raise
                obstacle = "store"
            if obstacle != last_obstacle:
                last_obstacle = obstacle
                since = time.monotonic()
            elif obstacle and time.monotonic() - since > _NOTICE_SECONDS:
                since = time.monotonic()
                if obstacle == "worker":
                    await self._check_workers(submission.session)
                if on_wait and obstacle != last_reported:
                    last_reported = obstacle
                    on_wait(obstacle)
            delay = min(delay * _POLL_GROWTH, _MAX_POLL_SECONDS)
            await stops.wait(delay)

    async def submissions(self, session: str) -> list[Submission]:
        """Return all of a session's submissions, oldest first.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await Inbox(self.store, session).all()

    async def labels(self, session: str) -> dict[str, str]:
        """Return a session's labels, with those of inputs that have yet to run.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await Inbox(self.store, session).labels()

    async def cancel(self, session: str, *, key: str | None = None) -> list[Submission]:
        """Cancel a session's running, paused and queued inputs.

        Args:
            session: The session's id.
            key: Cancels only the input that was submitted with this key.

        Returns:
            The submissions that had not ended. Use `wait` to learn when a running one has stopped.

        Raises:
            UnknownSession: The store has no such session.
            StateError: The session has no submission with the key.
        """
        cancelled = await Inbox(self.store, session).cancel(key)
        if cancelled and not cancelled[0].stopped:
            await self._wake(session, cancelled[0].id, signal=True)
        return cancelled

    async def resume(self, session: str, *, key: str | None = None) -> Submission:
        """Go on after a decision, a failure, a cancellation or a budget stop.

        What a hook has blocked is over for good, and is not run again.

        Args:
            session: The session's id.
            key: Retries only the input that was submitted with this key, even if later ones have
                run since it failed to start.

        Returns:
            The submission that runs next, or if there is nothing to do, the last that ran.

        Raises:
            UnknownSession: The store has no such session.
            StateError: Nothing was ever submitted to it, or nothing with the key.
        """
        submission = await Inbox(self.store, session).requeue(key)
        if not submission.stopped:
            await self._wake(session, submission.id, signal=True)
        return submission

    # Watching

    def events(self, session: str, *, after: str | None = None) -> AsyncGenerator[feed.Event, None]:
        """Yield a session's events and its sub-agents', for as long as you read them.

        A session that does not exist yet is waited for, and so is a store that is down. Close the
        iterator when you have done, as `contextlib.aclosing` does.

        Example:
            async for event in runner.events("ticket-7", after=last_id):
                print(event.as_dict())
                last_id = event.id

        Args:
            session: The session's id.
            after: The `id` of the last event that you have had, from any process. The default is
                to start at the session's first.

        Raises:
            InputError: `after` is not the id of one of this session's events.
            UnknownSession: The session was forgotten while you were reading.
        """
        return reading.one_by_one(self.batches(session, after=after))

    def batches(
        self, session: str, *, after: str | None = None
    ) -> AsyncGenerator[list[feed.Event], None]:
        """Do `events`, but yield together those that are ready together, to save on writes."""
        return self._watching_workers(session, reading.batches(self.store, session, after))

    async def check_event_id(self, session: str, id: str) -> None:
        """Raise `InputError` if `events` would refuse this `after`. This waits for no event."""
        await reading.check_id(self.store, session, id)

    async def follow(self, submission: Submission) -> AsyncGenerator[list[feed.Event], None]:
        """Yield the events of one submission, from its input until it has ended or paused.

        It may have stopped long ago. Earlier stops that it has gone on from are passed through.

        Yields:
            Lists of the events that are ready together, with those of sub-agents. The very last
            event is the `RunStopped` or `SubmissionEnded` that says how the submission now stands.

        Raises:
            UnknownSubmission: The store lacks the submission, as after `forget`.
            UnknownSession: The session was forgotten while you were reading.
            ConfigError: It was given something else, such as an id.
        """
        _require_submission("follow", submission)
        followed = self._watching_workers(submission.session, follow(self.store, submission))
        async with aclosing(followed) as batches:
            async for batch in batches:
                yield batch

    async def transcript(self, session: str) -> feed.Transcript:
        """Return a session's conversation as events, with the id to follow it from.

        Raises:
            UnknownSession: The store has no such session.
        """
        return await transcript.read(self.store, session)

    # Answering a paused run

    async def approve(
        self,
        session: str,
        *calls: CallRef,
        arguments: Mapping[str, Any] | None = None,
        by: str | None = None,
    ) -> Submission:
        """Let waiting tool calls run, and go on. This returns and raises as `decide` does.

        Args:
            session: The id of the paused session.
            *calls: The calls or their ids. The default is all that are waiting for approval.
            arguments: For one call, all the arguments that it is to run with instead.
            by: Who approves, for the record.

        Raises:
            InputError: The tool would not take those arguments. The call still waits.
        """
        return await self.decide(
            session, lambda paused: paused.approve(*calls, arguments=arguments, by=by)
        )

    async def deny(
        self, session: str, *calls: CallRef, reason: str = "", by: str | None = None
    ) -> Submission:
        """Deny waiting tool calls, and go on. This returns and raises as `decide` does.

        Args:
            session: The id of the paused session.
            *calls: The calls or their ids. The default is all that are waiting for approval.
            reason: What the model is told.
            by: Who denies, for the record.
        """
        return await self.decide(session, lambda paused: paused.deny(*calls, reason=reason, by=by))

    async def supply(
        self,
        session: str,
        call: CallRef,
        result: object,
        *,
        error: bool = False,
        by: str | None = None,
    ) -> Submission:
        """Give a waiting call its result, and go on. This returns and raises as `decide` does.

        The agent's hooks see the result only if this object was given `make_session`.

        Args:
            session: The id of the paused session.
            call: A client-side call or one whose outcome is unknown, or its id.
            result: Anything that a tool may return.
            error: Whether the result describes a failure.
            by: Who supplies it, for the record.

        Raises:
            Blocked: A hook has refused the result. The call still waits.
        """
        return await self.decide(
            session, lambda paused: paused.supply(call, result, error=error, by=by)
        )

    async def decide(
        self, session: str, verdict: Callable[[Session], Awaitable[None]]
    ) -> Submission:
        """Make any decisions on a paused run, and have it go on if it then can.

        Args:
            session: The id of the paused session.
            verdict: Is given the session, and calls its `approve`, `deny` or `supply`. Inside
                `async with`, no run comes between two of those. It is called again for as long as
                it raises `SessionBusy`.

        Returns:
            The paused run's submission as it now stands. Pass it to `wait` for the answer.

        Raises:
            UnknownSession: The store has no such session.
            StateError: It has no open submission, or a call is not waiting for that decision.
            SessionBusy: Another writer still held the session after 20 seconds.
        """
        inbox = Inbox(self.store, session)
        async with self.store:
            first = await inbox.first_open()
            if self._make_session is None:
                paused = Session(None, id=session, store=self.store)
            else:
                setup = await read_internal(self.store, partial(setup_of, id=first.id), session)
                paused = await make_session(self._make_session, self.store, session, setup)
            await retry_while_busy(lambda: verdict(paused))
            decided = await inbox.get(first.id)
            if await inbox.has_work():
                await self._wake(session, first.id, signal=True)
            return decided


def _require_submission(method: str, given: object) -> None:
    if not isinstance(given, Submission):
        raise ConfigError(
            f"{method} takes the Submission that submit returned, not a {type(given).__name__}. "
            "If you have only its id, find it among submissions(session)."
        )
