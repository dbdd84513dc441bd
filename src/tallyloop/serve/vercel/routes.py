"""The routes that `useChat` calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast, get_args

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tallyloop.runner import Submission
from tallyloop.serve.bodies import path_id, read_json
from tallyloop.serve.caller import Caller, caller_of, first_open
from tallyloop.serve.problems import JsonResponse, Problem, conflict, invalid
from tallyloop.serve.streams import DONE_FRAME, EventStream, frame, frames
from tallyloop.serve.vercel.chunks import Drafts, Translator, error_chunk
from tallyloop.serve.vercel.messages import read_messages
from tallyloop.serve.vercel.posted import ChatRequest, client_state_of, decisions_in
from tallyloop.serve.vercel.turns import cancel_pauses_ahead_of, submit_turn

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}


async def post_chat(request: Request) -> Response:
    """Take a user's message, or decisions on waiting calls, and stream the answer."""
    caller = await caller_of(request)
    drafts = _drafts_of(request)
    posted = await read_json(request, ChatRequest)
    role = posted.subject.role if posted.messages else None
    if role == "user":
        submission = await submit_turn(request, caller, posted)
        translator = Translator(submission.id, drafts=drafts)
        return _stream(caller, submission, translator, cancels_pauses_ahead=not submission.stopped)
    if role == "assistant" and not posted.regenerates:
        client = client_state_of(posted.subject)
        submission = await _decide(caller, posted)
        return _stream(caller, submission, Translator(submission.id, drafts=drafts, client=client))
    raise invalid("messages", "The last message must be the user's, or an answer to go on with.")


async def get_stream(request: Request) -> Response:
    """Stream the running answer from its start, or answer 204 if nothing runs."""
    caller = await caller_of(request)
    drafts = _drafts_of(request)
    chat = path_id(request)
    current = first_open(await caller.submissions_if_any(chat))
    if current is None or current.stopped:
        return Response(status_code=204)
    return _stream(caller, current, Translator(current.id, drafts=drafts))


async def get_messages(request: Request) -> Response:
    """Return the stored conversation as UI messages."""
    caller = await caller_of(request)
    return JsonResponse(await read_messages(caller, path_id(request)))


def _drafts_of(request: Request) -> Drafts:
    """The requests of versions 6 and 7 look the same, so the default is what both accept."""
    value = request.query_params.get("drafts", "mark")
    if value not in get_args(Drafts):
        raise invalid("drafts", "`drafts` must be mark, reset or hide.")
    return cast(Drafts, value)


async def _decide(caller: Caller, posted: ChatRequest) -> Submission:
    """Make the decisions in an assistant's message, and return the submission that it answers."""
    message = posted.subject
    submissions = await caller.submissions(posted.id)
    submission = next((each for each in submissions if each.id == message.id), None)
    if submission is None:
        raise conflict("This chat has no such answer. Load its messages again.")
    if submission.status == "paused":
        decisions = decisions_in(message, await caller.pending(posted.id))
        if decisions:
            return await caller.decide(posted.id, *decisions)
    return submission


def _stream(
    caller: Caller,
    submission: Submission,
    translator: Translator,
    *,
    cancels_pauses_ahead: bool = False,
) -> Response:
    async def chunks() -> AsyncGenerator[bytes, None]:
        yield frames(translator.start())
        if cancels_pauses_ahead:
            await cancel_pauses_ahead_of(caller, submission)
        async with aclosing(caller.follow(submission)) as batches:
            async for batch in batches:
                yield frames(translator.add(batch))
        yield frames(translator.end()) + DONE_FRAME

    return EventStream(caller, chunks(), on_problem=_cut_short, headers=_HEADERS)


def _cut_short(problem: Problem) -> bytes:
    """The client takes a stream that merely ends for a whole answer."""
    return frame(error_chunk(problem.message)) + DONE_FRAME


ROUTES: list[BaseRoute] = [
    Route("/vercel/chat", post_chat, methods=["POST"]),
    Route("/vercel/chat/{id}", get_messages),
    Route("/vercel/chat/{id}/stream", get_stream),
]
