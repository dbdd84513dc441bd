"""The native routes, under /sessions. Their docstrings are in the OpenAPI description."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tallyloop import feed
from tallyloop.runner import Submission
from tallyloop.serve import shapes
from tallyloop.serve.attachments import user_message
from tallyloop.serve.bodies import path_id, read_json, read_query
from tallyloop.serve.caller import Caller, caller_of, is_open
from tallyloop.serve.decisions import Decision
from tallyloop.serve.problems import JsonResponse, invalid
from tallyloop.serve.streams import EventStream

_MOST_READS = 5


async def send_message(request: Request) -> Response:
    """Stores a message, and runs it in the background. A new id starts a session."""
    caller = await caller_of(request)
    body = await read_json(request, shapes.NewMessage)
    key = request.headers.get("idempotency-key", body.key)
    if body.key not in (None, key):
        raise invalid("key", "`key` and the Idempotency-Key header differ. Give one of them.")
    session, text = path_id(request), body.text or ""
    if not body.files and not text.strip():
        raise invalid("text", "The message is empty. Give it `text` or `files`.")
    if body.if_busy == "steer" and body.replaces is not None:
        raise invalid("replaces", "A message that steers replaces none. Choose another `if_busy`.")
    message = user_message(text, body.files or (), caller.limits)
    if body.replaces is not None and not await _may_replace(caller, session, body.replaces, key):
        advice = "Read the session again, and give the id of one."
        raise invalid("replaces", f"`replaces` names no message of the user's. {advice}")
    submission = await caller.submit(
        session,
        message,
        key=key,
        if_busy=body.if_busy or "queue",
        files_field="files",
        replaces=body.replaces,
    )
    return JsonResponse(await _submitted(caller, submission), 202)


async def _may_replace(caller: Caller, session: str, message_id: str, key: str | None) -> bool:
    """Return whether the history has this input, or the request repeats one that was accepted."""
    if not await caller.exists(session):
        return False
    if any(each.message_id == message_id for each in await caller.inputs(session)):
        return True
    # This is read second, since the first attempt may rewind the input at any moment.
    return any(each.key == key for each in await caller.submissions(session))


async def stream_events(request: Request) -> Response:
    """Streams a session's events, from its start or from an id, until the client leaves."""
    caller = await caller_of(request)
    # A browser reconnects to the same URL, so the header is the newer of the two.
    after = request.headers.get("last-event-id") or read_query(request, shapes.EventsQuery).after
    session = path_id(request)
    await caller.check_event_id(session, after)
    return EventStream(caller, _frames(caller.batches(session, after=after or None)))


async def _frames(batches: AsyncGenerator[list[feed.Event], None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(batches):
        async for batch in batches:
            yield b"".join([b"id: %b\ndata: %b\n\n" % (e.id.encode(), e.to_json()) for e in batch])


async def read_session(request: Request) -> Response:
    """Gives a session's status, its waiting tool calls and its messages."""
    caller = await caller_of(request)
    query = read_query(request, shapes.SessionQuery)
    return JsonResponse(await _conversation(caller, path_id(request), with_events=query.events))


async def _conversation(caller: Caller, session: str, *, with_events: bool) -> shapes.Conversation:
    # If a run stopped between two of these reads, the status would not fit the messages.
    submissions = await caller.submissions(session)
    for _ in range(_MOST_READS):
        transcript = await caller.transcript(session)
        pending = await caller.pending(session)
        before, submissions = submissions, await caller.submissions(session)
        if [each.status for each in before] == [each.status for each in submissions]:
            break
    still_open = [each for each in before if is_open(each)]
    ended = [each for each in before if not is_open(each)]
    return shapes.Conversation(
        id=session,
        status=_status(still_open, transcript),
        pending=[feed.WaitingCall.of(each) for each in pending],
        messages=[entry for event in transcript.events if (entry := _entry(event))],
        submissions=[await _submitted(caller, each) for each in still_open],
        last_ended=await _submitted(caller, ended[-1]) if ended else None,
        last_event_id=transcript.last_id,
        events=transcript.events if with_events else None,
    )


def _status(still_open: Sequence[Submission], transcript: feed.Transcript) -> shapes.Status:
    if still_open:
        first = still_open[0]
        if first.status == "paused" or first.waits_for == "decision":
            return "paused"
        return "queued" if first.status == "queued" or first.waits_for else "running"
    for event in reversed(transcript.events):
        if isinstance(event, feed.RunStopped):
            return event.status
        if isinstance(event, feed.RunStarted):
            return "running"
    return "ready"


def _entry(event: feed.Event) -> shapes.Entry | None:
    if isinstance(event, feed.Input):
        return shapes.UserEntry(event.message_id, event.text, event.attachments)
    if isinstance(event, feed.Reply):
        return shapes.AssistantEntry(
            event.message_id,
            event.text,
            event.thinking,
            event.tool_calls,
            event.citations,
            event.hosted_uses,
        )
    if isinstance(event, feed.ToolFinished):
        return shapes.ToolEntry(
            event.message_id, event.text, event.call, event.status, event.attachments
        )
    return None


async def list_sessions(request: Request) -> Response:
    """Lists the caller's sessions, without those of sub-agents."""
    caller = await caller_of(request)
    return JsonResponse(await caller.sessions(read_query(request, shapes.ListQuery)))


async def decide(request: Request) -> Response:
    """Approves or denies a waiting tool call, or gives it a result. A repeat changes nothing."""
    caller = await caller_of(request)
    decision = await read_json(request, Decision)
    submission = await caller.decide(path_id(request), decision)
    return JsonResponse(await _submitted(caller, submission))


async def cancel(request: Request) -> Response:
    """Cancels a session's running, paused and queued messages."""
    caller = await caller_of(request)
    cancelled = await caller.cancel(path_id(request), key=await _selected_key(request))
    return JsonResponse(shapes.Cancellation([await _submitted(caller, each) for each in cancelled]))


async def resume(request: Request) -> Response:
    """Goes on with a run that failed, was cancelled or reached a limit."""
    caller = await caller_of(request)
    submission = await caller.resume(path_id(request), key=await _selected_key(request))
    return JsonResponse(await _submitted(caller, submission))


async def _selected_key(request: Request) -> str | None:
    if not await request.body():
        return None
    return (await read_json(request, shapes.Selection)).key


async def _submitted(caller: Caller, submission: Submission) -> shapes.Submitted:
    output, member = await caller.output(submission)
    fields = {**submission.as_dict(), "output": output, "output_member": member}
    return msgspec.convert(fields, shapes.Submitted)


ROUTES = [
    Route("/sessions", list_sessions),
    Route("/sessions/{id}", read_session),
    Route("/sessions/{id}/events", stream_events),
    Route("/sessions/{id}/messages", send_message, methods=["POST"]),
    Route("/sessions/{id}/decisions", decide, methods=["POST"]),
    Route("/sessions/{id}/cancel", cancel, methods=["POST"]),
    Route("/sessions/{id}/resume", resume, methods=["POST"]),
]
