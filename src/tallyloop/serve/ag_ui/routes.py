"""`POST /ag-ui`: stores what is new in a request, and streams the run that follows from it."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tallyloop import UserMessage, feed
from tallyloop.runner import Submission
from tallyloop.serve.ag_ui.conversation import Conversation
from tallyloop.serve.ag_ui.endings import run_error
from tallyloop.serve.ag_ui.interrupts import cancels_all, decisions_in
from tallyloop.serve.ag_ui.messages import Message
from tallyloop.serve.ag_ui.run_input import RunInput, client_tools, prompt_at
from tallyloop.serve.ag_ui.translator import Accepted, Translator
from tallyloop.serve.bodies import read_json
from tallyloop.serve.caller import Caller, caller_of, first_open
from tallyloop.serve.problems import Problem
from tallyloop.serve.streams import EventStream, frame, frames


@dataclass(frozen=True)
class _Thread:
    """A session as it was read. Its submissions are at least as new as its conversation."""

    conversation: Conversation
    last_event: str | None
    submissions: Sequence[Submission]


async def run_agent(request: Request) -> Response:
    """Run the agent for an AG-UI client, or attach the client to the run under way."""
    caller = await caller_of(request)
    body = await read_json(request, RunInput)
    session = body.thread_id
    # The stream follows on from this reading, so it has every event that the request causes.
    thread = await _read(caller, session)

    # The whole request is checked before any of it is stored.
    tools = client_tools(body.tools or ())
    waiting = thread.conversation.waiting.values()
    decisions = decisions_in(body, waiting, caller.limits)
    key, prompt = "", None
    index = body.last_user_index()
    if index is not None and body.messages[index].id not in thread.conversation.messages:
        key = body.messages[index].id
        prompt = prompt_at(body, index, caller.limits)

    followed = first_open(thread.submissions)
    if cancels_all(body, waiting):
        followed = await caller.cancel_paused(session) or followed
    elif decisions:
        followed = await caller.decide(session, *decisions)
    submitted = None
    if prompt is not None:
        followed = await caller.submit(session, prompt, key=key, client_tools=tools)
        thread.conversation.keys[followed.id] = key
        submitted = _as_message(key, prompt)
        if followed.waits_for == "decision":
            await caller.cancel_paused(session, ahead_of=followed)

    calls = {decision.call for decision in decisions}
    answers = frozenset((call.id, call.wait) for call in waiting if call.id in calls)
    chunks = _stream(caller, body, Accepted(submitted, answers), thread, followed)
    return EventStream(caller, chunks, on_problem=_cut_short)


async def _stream(
    caller: Caller, body: RunInput, accepted: Accepted, thread: _Thread, followed: Submission | None
) -> AsyncGenerator[bytes, None]:
    """Yield the frames of each write, until the followed submission has stopped."""
    session = body.thread_id
    thread, has_more = await _place_to_follow(caller, session, thread, followed, accepted)
    translator = Translator(body, accepted, thread.conversation, followed.run if followed else None)
    events = translator.start()
    while followed and has_more:
        yield frames(events)
        async with aclosing(caller.batches(session, after=thread.last_event)) as batches:
            async for batch in batches:
                saved = [event for event in batch if event.is_saved and not event.subagent]
                if any(isinstance(event, feed.HistoryChanged) for event in saved):
                    break
                await _learn_keys(caller, session, thread.conversation, saved)
                yield frames(translator.translate(batch))
                if translator.is_over:
                    return
                if any(_is_pause(event) for event in saved):
                    await caller.cancel_paused(session, ahead_of=followed)
        thread = await _read(caller, session)
        followed = next(each for each in thread.submissions if each.id == followed.id)
        thread, has_more = await _place_to_follow(caller, session, thread, followed, Accepted())
        events = translator.replace(thread.conversation)
    yield frames(events + translator.finish())


async def _place_to_follow(
    caller: Caller, session: str, thread: _Thread, followed: Submission | None, accepted: Accepted
) -> tuple[_Thread, bool]:
    """Return the reading that a stream starts from, and whether the run's stop comes after it."""
    if followed is not None and not followed.stopped:
        return thread, True
    # The submission was read after the conversation, which may therefore lack its stop.
    later = await _read(caller, session)
    if followed is None:
        return later, False
    stop = later.conversation.stop_of(followed.run)
    if accepted.answers and stop is not None and accepted.precedes(stop):
        return thread, True  # The run was quick, and the client is still owed its events.
    return later, later.conversation.goes_on(followed.run)


async def _read(caller: Caller, session: str) -> _Thread:
    if not await caller.exists(session):
        return _Thread(Conversation((), {}), None, ())
    transcript = await caller.transcript(session)
    submissions = await caller.submissions(session)
    conversation = Conversation(transcript.events, _keys(submissions))
    return _Thread(conversation, transcript.last_id, submissions)


async def _learn_keys(
    caller: Caller, session: str, conversation: Conversation, events: Iterable[feed.Event]
) -> None:
    """Look up the keys of inputs that were submitted since the conversation was read."""
    submissions = {event.submission for event in events if isinstance(event, feed.Input)}
    if any(id and id not in conversation.keys for id in submissions):
        conversation.keys.update(_keys(await caller.submissions(session)))


def _keys(submissions: Iterable[Submission]) -> dict[str, str]:
    return {submission.id: submission.key for submission in submissions}


def _is_pause(event: feed.Event) -> bool:
    return isinstance(event, feed.RunStopped) and event.status == "paused"


def _as_message(key: str, prompt: UserMessage) -> Message:
    files = tuple(map(feed.Attachment.of, prompt.files))
    return Message(key, "user", [prompt.text], files)


def _cut_short(problem: Problem) -> bytes:
    """End with an error, since a client takes a stream that simply ends for a success."""
    return frame(run_error(problem.code, problem.message))


ROUTES: list[BaseRoute] = [Route("/ag-ui", run_agent, methods=["POST"])]
