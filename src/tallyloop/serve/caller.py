"""`Caller`: one request's view of the scheduler, which has only its own tenant's sessions."""

import logging
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request

from tallyloop import (
    Blocked,
    DocumentError,
    InputError,
    Message,
    Pending,
    Session,
    SessionBusy,
    StateError,
    ToolSpec,
    UserMessage,
    Wait,
    feed,
)
from tallyloop.frontend import new_id
from tallyloop.runner import (
    ForeignSession,
    Guard,
    IfBusy,
    InboxFull,
    QueueError,
    Submission,
    plain_output,
)
from tallyloop.serve.bodies import check_name
from tallyloop.serve.decisions import Decision, still_to_make
from tallyloop.serve.identity import Identity, decider_of
from tallyloop.serve.listing import summaries
from tallyloop.serve.problems import Problem, conflict, invalid, too_many
from tallyloop.serve.redaction import safe_event, safe_submission
from tallyloop.serve.service import Service, service_of
from tallyloop.serve.shapes import Listing, ListQuery, Summary
from tallyloop.serve.tenancy import TenantIds, require_new_id

_log = logging.getLogger("tallyloop.serve")


async def caller_of(request: Request) -> "Caller":
    """Authenticate a request. Every route that is not public does this first.

    Raises:
        Problem: The request is refused.
    """
    service = service_of(request)
    return Caller(service, request, await service.authenticator.identify(request))


class Caller:
    """The methods of a `Scheduler`, for one authenticated request.

    Its methods take and return the ids that the client uses, and all that they return may be shown
    to it. They raise `Problem` if the client is at fault, with the status 404 for a session that
    is missing or somebody else's. `problem_of` says what to tell it of any other exception.

    Attributes:
        labels: The labels that its sessions have. The operator has none, and may use any session.
        tenant: A digest of the labels, which is empty for the operator.
        limits: The limits on its requests.
        name: The scheduler's name.
    """

    def __init__(self, service: Service, request: Request, identity: Identity | None) -> None:
        self.labels = {} if identity is None else dict(identity.labels)
        self._ids = TenantIds(service.scheduler, self.labels)
        self.tenant = self._ids.digest
        self.limits = service.limits
        self.name = service.scheduler.name
        self._by = None if identity is None else decider_of(identity)
        self._authorize = partial(service.authorizer.check, request)
        self._scheduler = service.scheduler
        self._store = service.scheduler.store
        self._show_tool_errors = service.show_tool_errors

    # Writing

    async def submit(
        self,
        session: str,
        prompt: str | UserMessage,
        *,
        key: str | None = None,
        if_busy: IfBusy = "queue",
        replaces: str | None = None,
        earlier: Sequence[Message] = (),
        client_tools: Sequence[ToolSpec] = (),
        files_field: str = "messages",
    ) -> Submission:
        """Submit a message, starting the session if the caller has none of this id.

        `files_field` is the field that is at fault if a document cannot be read.
        """
        # With a key, the submission can be found again if only waking a worker fails.
        key = new_id() if key is None else key
        for field, value in (("id", session), ("key", key), ("replaces", replaces)):
            check_name(field, value)
        guard = Guard(
            max_waiting=self.limits.max_waiting,
            max_waiting_per_tenant=self.limits.max_waiting_per_tenant,
        )

        async def submit_to(stored: str) -> Submission:
            with _tolerating_failed_wake():
                return await self._scheduler.submit(
                    prompt,
                    session=stored,
                    key=key,
                    labels=self.labels or None,
                    if_busy=if_busy,
                    replaces=replaces,
                    earlier=earlier,
                    client_tools=client_tools,
                    guard=guard,
                )
            # The input is stored, but waking a worker has failed.
            return next(s for s in await self._scheduler.submissions(stored) if s.key == key)

        with self._client_errors_as_problems(files_field=files_field):
            stored = await self._ids.find(session)
            if stored is None:
                require_new_id(session)
            try:
                submission = await submit_to(stored or session)
            except ForeignSession:
                submission = await submit_to(self._ids.alias_of(session))
        self._ids.remember(session, submission.session)
        return self._shown(submission)

    async def decide(self, session: str, *decisions: Decision) -> Submission:
        """Answer one or more waiting calls, with no run between, and return their submission.

        A decision that has been made already succeeds at once, and changes nothing. If the
        application's `may_decide` refuses any of the others, none of them is made.
        """
        for decision in decisions:
            decision.check()
        stored = await self._ids.resolve(session)
        to_make = partial(still_to_make, self._store, stored, decisions)
        # The routes give at most one decision for a call, so each that is made has been allowed.
        by_call = {decision.call: decision for decision in decisions}
        allowed: set[tuple[str, Wait]] = set()

        async def authorize(waiting: Iterable[Pending]) -> None:
            for pending in waiting:
                if pending.id in by_call and (pending.id, pending.wait) not in allowed:
                    await self._authorize(pending, by_call[pending.id])
                    allowed.add((pending.id, pending.wait))

        async def verdict(paused: Session) -> None:
            # This runs again while the session is busy, as when a copy of this request has won.
            if fresh := await to_make():
                # Asking first keeps a slow or refusing `may_decide` from holding the session.
                await authorize(pending for pending, _ in fresh)
                async with paused:
                    # Meanwhile a call may have been approved, and now wait for something else.
                    await authorize(await paused.pending())
                    for _, decision in fresh:
                        await decision.make(paused, self._by)

        with self._client_errors_as_problems(field="arguments"):
            if await to_make():
                try:
                    with _tolerating_failed_wake():
                        return self._shown(await self._scheduler.decide(stored, verdict))
                except StateError:
                    if await to_make():
                        raise
            return self._shown(await self._submission_of(stored, decisions))

    async def cancel(self, session: str, *, key: str | None = None) -> list[Submission]:
        """Cancel a session's open submissions, or the one with `key`, and return them."""
        stored = await self._ids.resolve(session)
        with self._client_errors_as_problems(field="key"):
            check_name("key", key)
            with _tolerating_failed_wake():
                return [self._shown(s) for s in await self._scheduler.cancel(stored, key=key)]
        # The cancellation is stored, but waking a worker has failed.
        return [s for s in await self.submissions(session) if is_open(s) and key in (None, s.key)]

    async def cancel_paused(
        self, session: str, *, ahead_of: Submission | None = None
    ) -> Submission | None:
        """Cancel a session's paused run, and return its submission. Queued ones keep their turns.

        With `ahead_of`, it is cancelled only if it holds up that submission, whose sender has moved
        on and would otherwise wait for ever.
        """
        for submission in await self.submissions(session):
            if ahead_of is not None and submission.id == ahead_of.id:
                break
            if submission.status == "paused":
                return next(iter(await self.cancel(session, key=submission.key)), None)
        return None

    async def resume(self, session: str, *, key: str | None = None) -> Submission:
        """Go on with a run that stopped short, and return the submission that runs next."""
        stored = await self._ids.resolve(session)
        with self._client_errors_as_problems(field="key"):
            check_name("key", key)
            with _tolerating_failed_wake():
                return self._shown(await self._scheduler.resume(stored, key=key))
        # The change is stored, but waking a worker has failed.
        return _current(await self.submissions(session))

    # Reading

    async def exists(self, session: str) -> bool:
        """Return whether the caller has a session of this id."""
        return await self._ids.find(session) is not None

    async def transcript(self, session: str) -> feed.Transcript:
        """Return a session's conversation as events."""
        transcript = await self._scheduler.transcript(await self._ids.resolve(session))
        return replace(transcript, events=tuple(self._safe(transcript.events)))

    async def inputs(self, session: str) -> list[feed.Input]:
        """Return the user's messages that are in a session's history."""
        events = (await self.transcript(session)).events
        return [event for event in events if isinstance(event, feed.Input)]

    async def submissions(self, session: str) -> list[Submission]:
        """Return all of a session's submissions, oldest first."""
        stored = await self._ids.resolve(session)
        return [self._shown(each) for each in await self._scheduler.submissions(stored)]

    async def submissions_if_any(self, session: str) -> list[Submission]:
        """Return a session's submissions, or none if the caller has no session of this id."""
        return await self.submissions(session) if await self.exists(session) else []

    async def pending(self, session: str) -> tuple[Pending, ...]:
        """Return the calls that wait, without their `metadata`, which is the application's own."""
        waiting = await self._store.pending(await self._ids.resolve(session))
        return tuple(replace(each, metadata=None) for each in waiting)

    async def output(self, submission: Submission) -> tuple[Any, str | None]:
        """Return a submission's typed answer as plain JSON data, and its member of a union."""
        if submission.outcome is None or submission.outcome.parsed is None:
            return None, None
        return await plain_output(self._store, await self._as_stored(submission))

    async def wait(self, submission: Submission) -> Submission:
        """Wait until a submission has ended or paused. Use it in `streams.while_connected`."""
        return self._shown(await self._scheduler.wait(await self._as_stored(submission)))

    async def follow(self, submission: Submission) -> AsyncGenerator[list[feed.Event], None]:
        """Yield the events of a submission that this object has returned, until it stops."""
        async with aclosing(self._scheduler.follow(await self._as_stored(submission))) as batches:
            async for batch in batches:
                yield self._safe(batch)

    async def batches(
        self, session: str, *, after: str | None = None
    ) -> AsyncGenerator[list[feed.Event], None]:
        """Yield a session's events in lists. A session that is missing is not waited for."""
        stored = await self._ids.resolve(session)
        async with aclosing(self._scheduler.batches(stored, after=after)) as batches:
            async for batch in batches:
                yield self._safe(batch)

    async def check_event_id(self, session: str, id: str) -> None:
        """Raise `Problem` unless `batches` can start after this id, or with "" at the start."""
        stored = await self._ids.resolve(session)
        with self._client_errors_as_problems(field="after"):
            await self._scheduler.check_event_id(stored, id)

    async def sessions(self, query: ListQuery) -> Listing:
        """Return a page of the caller's sessions, without those of sub-agents."""
        after = await self._ids.resolve(query.after) if query.after else None
        page: list[Summary] = []
        async with aclosing(summaries(self._store, self.labels, query, after)) as found:
            async for summary in found:
                if await self._ids.matches_only_as_alias(summary.id, query.q):
                    continue
                if len(page) == query.limit:
                    return Listing(page, next=page[-1].id)
                page.append(replace(summary, id=self._ids.client_id(summary.id)))
        return Listing(page, next=None)

    # Between what the scheduler gives and what the client is shown

    async def _as_stored(self, submission: Submission) -> Submission:
        return replace(submission, session=await self._ids.resolve(submission.session))

    def _shown(self, submission: Submission) -> Submission:
        session = self._ids.client_id(submission.session)
        return replace(safe_submission(submission), session=session)

    def _safe(self, events: Iterable[feed.Event]) -> list[feed.Event]:
        return [safe_event(each, show_tool_errors=self._show_tool_errors) for each in events]

    async def _submission_of(self, stored: str, decisions: Sequence[Decision]) -> Submission:
        """Return the submission whose run was given these decisions."""
        calls = {decision.call for decision in decisions}
        events = (await self._scheduler.transcript(stored)).events
        runs = {e.run for e in events if isinstance(e, feed.Decided) and e.call.id in calls}
        submissions = await self._scheduler.submissions(stored)
        return _current([each for each in submissions if each.id in runs] or submissions)

    @contextmanager
    def _client_errors_as_problems(
        self, field: str | None = None, files_field: str | None = None
    ) -> Iterator[None]:
        """Turn the errors that are the client's doing into problems."""
        try:
            yield
        except InboxFull:
            message = "Too many of your messages are waiting. Send this one again later."
            raise too_many(message) from None
        except SessionBusy:
            message = "The session is busy with an earlier message. Try again when that has ended."
            raise Problem(409, "busy", message, headers={"Retry-After": "1"}) from None
        except Blocked as error:
            raise Problem(422, "blocked", self._ids.message_of(error)) from None
        except DocumentError as error:
            raise invalid(files_field, self._ids.message_of(error)) from None
        except InputError as error:
            raise invalid(field, self._ids.message_of(error)) from None
        except StateError as error:
            raise conflict(self._ids.message_of(error)) from None


def is_open(submission: Submission) -> bool:
    """Return whether a submission is queued, running or paused."""
    return not submission.stopped or submission.status == "paused"


def first_open(submissions: Iterable[Submission]) -> Submission | None:
    """Return the submission that runs now or next, if any is open."""
    return next(filter(is_open, submissions), None)


def _current(submissions: Sequence[Submission]) -> Submission:
    """Return the first that is open, or else the last."""
    if not submissions:
        raise conflict("No message has been sent to this session through the service.")
    return first_open(submissions) or submissions[-1]


@contextmanager
def _tolerating_failed_wake() -> Iterator[None]:
    """Go on after the block if its change was stored, and only waking a worker failed."""
    try:
        yield
    except QueueError as error:
        _log.warning("A change is stored, and waits for a worker to find it: %s", error)
