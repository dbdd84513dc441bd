"""Gives a request its submission: an earlier one if it is a retry, and else a new one.

A client names neither its conversation nor its request, so both are found from the digests of what
it posts. A session's id has the digest of the request that began it, and a submission's key has
that of its own request. Any process can work those out, so finding them needs no memory or search.
"""

import asyncio
import re
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile
from typing import NamedTuple
from weakref import WeakValueDictionary

from tallyloop import feed
from tallyloop.runner import Submission
from tallyloop.serve.caller import Caller, is_open
from tallyloop.serve.chat_completions.answer import Answer, session_path
from tallyloop.serve.chat_completions.posted import Conversation, Turn, digest_of
from tallyloop.serve.problems import Problem

# Sessions that began with identical requests are duplicates. Only this many can be continued.
MAX_DUPLICATES = 16
# A session is looked for if it began at one of a conversation's first or latest turns.
_FIRST_TURNS = 4
_LATEST_TURNS = 60
# A blocked request is looked for if at most this many messages have since been added to it.
_MOST_ADDED_MESSAGES = 8

_KEY = re.compile(r"chat-(?P<history>\w+)-(?P<request>\w+)-(?:(?P<hour>\d+)\.\d+|(?P<token>\w+))")

_locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class Hints(NamedTuple):
    """What a request says of itself, besides its messages.

    Attributes:
        session: The session that it names, if any.
        is_open_webui: Whether Open WebUI named it, which always posts the whole conversation.
        is_streamed: Whether its answer is to be streamed.
        is_retry: Whether an SDK says that it has tried this request before.
        idempotency_key: The header of that name.
    """

    session: str | None
    is_open_webui: bool
    is_streamed: bool
    is_retry: bool
    idempotency_key: str | None


class Placement:
    """Finds or makes the submission of one request."""

    def __init__(self, caller: Caller, conversation: Conversation, hints: Hints) -> None:
        self._caller = caller
        self._conversation = conversation
        self._hints = hints
        self._turn = conversation.turns[-1]
        # The digest of the client's idempotency key, which is the part "token" of a `_KEY`.
        self._token = digest_of(hints.idempotency_key) if hints.idempotency_key else None
        self._hour = int(time.time()) // 3600

    async def submit(self) -> Submission:
        """Return the submission that answers the request.

        Raises:
            Problem: The conversation waits for a decision, or `Caller.submit` has refused it.
        """
        if session := self._hints.session:
            async with _lock(self._caller.tenant, session):
                submissions = await self._caller.submissions_if_any(session)
                if not self._is_side_request(submissions):
                    return await self._submit_named(session, submissions)
        async with _lock(self._conversation.turns[0].request):
            return await self._submit_unnamed()

    # A named conversation

    def _is_side_request(self, submissions: Sequence[Submission]) -> bool:
        """Return whether a front end asks for a title, tags or the like, under the chat's id."""
        if self._hints.is_streamed or len(self._conversation.turns) > 1:
            return False
        text = self._turn.prompt.text
        if text.startswith("### Task:") and "<chat_history>" in text:
            return True
        if not self._hints.is_open_webui or not submissions:
            return False
        return not any(_key_part(each, "request") == self._turn.request for each in submissions)

    async def _submit_named(self, session: str, submissions: list[Submission]) -> Submission:
        if repeated := self._repeated(submissions):
            return repeated
        _refuse_if_paused(submissions)
        await self._drop_blocked(submissions)
        return await self._caller.submit(
            session,
            self._turn.prompt,
            key=self._new_key(submissions),
            replaces=await self._superseded(session, submissions),
            earlier=self._conversation.earlier(),
        )

    async def _superseded(self, session: str, submissions: list[Submission]) -> str | None:
        """Return the id of the stored prompt that the client has edited or wants answered again."""
        if len(self._conversation.turns) == 1 and not self._hints.is_open_webui:
            return None  # The client may be one that posts only its new message.
        same_history = {s.id for s in submissions if _key_part(s, "history") == self._turn.history}
        if not same_history:
            return None
        inputs = await self._caller.inputs(session)
        return next((each.message_id for each in inputs if each.submission in same_history), None)

    # A conversation with no name

    async def _submit_unnamed(self) -> Submission:
        turns = self._conversation.turns
        latest = max(len(turns) - _LATEST_TURNS, _FIRST_TURNS)
        searched = turns[:_FIRST_TURNS] + turns[latest:]
        duplicates = {turn.request: await self._duplicates(turn.request) for turn in searched}
        sessions = [submissions for each in duplicates.values() for submissions in each]
        known = [submission for submissions in sessions for submission in submissions]
        if repeated := self._repeated(known + await self._recent_overflow()):
            return repeated
        await self._drop_blocked(known)
        # Past `MAX_DUPLICATES`, the conversation's own session may be one that was not read.
        may_continue = len(turns) > 1 and len(duplicates[turns[-2].request]) < MAX_DUPLICATES
        if may_continue and (continued := await self._continue(turns[-2], sessions)):
            return continued
        return await self._caller.submit(
            await self._new_session(len(duplicates[self._turn.request])),
            self._turn.prompt,
            key=self._new_key([]),
            earlier=self._conversation.earlier(),
        )

    async def _duplicates(self, request: str) -> list[list[Submission]]:
        """Return the submissions of each session that began with this request."""
        found = []
        for number in range(1, MAX_DUPLICATES + 1):
            session = f"chat-{request}-{number}"
            if not await self._caller.exists(session):
                break
            found.append(await self._caller.submissions(session))
        return found

    async def _continue(
        self, previous: Turn, sessions: Iterable[list[Submission]]
    ) -> Submission | None:
        """Submit to the session that gave the previous answer, if that is safe."""
        matches = []
        for submissions in sessions:
            for answered in submissions:
                if _key_part(answered, "request") == previous.request:
                    events = (await self._caller.transcript(answered.session)).events
                    if previous.answer in _answers_given(answered, events):
                        matches.append((answered, submissions, events))
        if len(matches) != 1:
            return None  # Duplicates may differ in tool results, so none stands for another.
        [(answered, submissions, events)] = matches

        inputs = [event for event in events if isinstance(event, feed.Input)]
        later = list(dropwhile(lambda each: each.submission != answered.id, inputs))[1:]
        unanswered = {each.id for each in submissions if each.status in ("failed", "cancelled")}
        if any(each.submission not in unanswered for each in later):
            return None
        if any(is_open(each) and each.id != answered.id for each in submissions):
            return None
        _refuse_if_paused(submissions)
        try:
            return await self._caller.submit(
                answered.session,
                self._turn.prompt,
                key=self._new_key(submissions),
                if_busy="queue" if is_open(answered) else "reject",
                replaces=later[0].message_id if later else None,
            )
        except Problem as problem:
            if problem.code != "busy":
                raise
            return None  # Another process has just continued it.

    async def _new_session(self, duplicates: int) -> str:
        """Return an unused id. Past `MAX_DUPLICATES`, it is one that only a retry looks for."""
        if duplicates < MAX_DUPLICATES:
            return f"chat-{self._turn.request}-{duplicates + 1}"
        if self._token:
            return f"chat-{self._turn.request}-{self._token}"
        name = self._overflow_name(self._hour)
        return name(await self._count(name) + 1)

    async def _recent_overflow(self) -> list[Submission]:
        """Return the submissions past `MAX_DUPLICATES` that this request could be repeating."""
        sessions = []
        if self._token:
            sessions.append(await self._new_session(MAX_DUPLICATES))
        elif self._hints.is_retry:
            for hour in (self._hour - 1, self._hour):
                name = self._overflow_name(hour)
                sessions.append(name(await self._count(name)))
        found = []
        for session in sessions:
            found += await self._caller.submissions_if_any(session)
        return found

    def _overflow_name(self, hour: int) -> Callable[[int], str]:
        return lambda number: f"chat-{self._turn.request}-{hour}.{number}"

    async def _count(self, name: Callable[[int], str]) -> int:
        """Return how many sessions there are of a series that is numbered from 1, by bisection."""
        present, absent = 0, 1
        while await self._caller.exists(name(absent)):
            present, absent = absent, absent * 2
        while absent - present > 1:
            middle = (present + absent) // 2
            if await self._caller.exists(name(middle)):
                present = middle
            else:
                absent = middle
        return present

    # Either kind

    async def _drop_blocked(self, known: Sequence[Submission]) -> None:
        """Leave out of the prompt the messages of a blocked request that the client has kept."""
        counts = range(len(self._turn.messages) - 1, 0, -1)
        for count in counts[:_MOST_ADDED_MESSAGES]:
            request = self._turn.request_of_first(count)
            attempts = list(known)
            if not self._hints.session:  # That request may have begun a session of its own.
                for submissions in await self._duplicates(request):
                    attempts += submissions
            if any(each.blocked and _key_part(each, "request") == request for each in attempts):
                self._turn = self._turn.without_first(count)
                return

    def _new_key(self, submissions: Sequence[Submission]) -> str:
        """Return the key to submit the request with.

        Two processes that take a request and its retry at once both make the same key.
        """
        occasion = self._token or f"{self._hour}.{len(submissions) + 1}"
        return f"chat-{self._turn.history}-{self._turn.request}-{occasion}"

    def _repeated(self, submissions: Iterable[Submission]) -> Submission | None:
        """Return the submission that an earlier attempt at this request has made, if one has."""
        identical = [s for s in submissions if _key_part(s, "request") == self._turn.request]
        if self._token:
            return next((s for s in identical if _key_part(s, "token") == self._token), None)
        if not self._hints.is_retry:
            return None
        # An older one that has stopped is another request, and this one's first attempt was lost.
        hours = (str(self._hour - 1), str(self._hour), str(self._hour + 1))
        recent = [s for s in identical if _key_part(s, "hour") in hours or not s.stopped]
        return max(recent, key=lambda each: each.id, default=None)


def _lock(*name: str) -> asyncio.Lock:
    """Return the lock under which identical requests take turns, so that each sees the last."""
    return _locks.setdefault((asyncio.get_running_loop(), name), asyncio.Lock())


def _key_part(submission: Submission, name: str) -> str | None:
    """Return a part of a submission's key, or `None` if it came by another protocol."""
    match = _KEY.fullmatch(submission.key)
    return match[name] if match else None


def _answers_given(submission: Submission, events: Iterable[feed.Event]) -> set[str]:
    """Return each text that a client may hold as a submission's answer: one for each stop."""
    answer = Answer(submission.session)
    texts = set()
    for event in events:
        if event.run == submission.id:
            answer.take(event)
            if isinstance(event, feed.RunStopped):
                texts.add(answer.text().strip())
    return texts


def _refuse_if_paused(submissions: Iterable[Submission]) -> None:
    for submission in submissions:
        if submission.status == "paused":
            path = session_path(submission.session)
            message = (
                "The conversation waits for a decision on a tool call, so this message was not "
                f"taken. Post to {path}/decisions or {path}/cancel, and then send it again."
            )
            headers = {"X-Should-Retry": "false", "X-Session-Id": submission.session}
            raise Problem(409, "paused", message, headers=headers)
