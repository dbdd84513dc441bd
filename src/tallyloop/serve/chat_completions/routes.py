"""`POST /v1/chat/completions` and `GET /v1/models`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from tallyloop import feed
from tallyloop.frontend import join_fragments
from tallyloop.runner import Submission
from tallyloop.serve.bodies import read_json
from tallyloop.serve.caller import Caller, caller_of
from tallyloop.serve.chat_completions.answer import Answer, session_path
from tallyloop.serve.chat_completions.placement import Hints, Placement
from tallyloop.serve.chat_completions.posted import Body, check_settings, read_conversation
from tallyloop.serve.chat_completions.wire import Completion, error_frame, error_response
from tallyloop.serve.problems import JsonResponse, Problem, invalid, problem_of
from tallyloop.serve.redaction import is_unusable_document
from tallyloop.serve.streams import EventStream, while_connected


async def list_models(request: Request) -> Response:
    """List the agent as the only model."""
    try:
        caller = await caller_of(request)
    except Exception as error:
        return error_response(problem_of(error))
    model = {"id": caller.name, "object": "model", "created": 0, "owned_by": "tallyloop"}
    return JsonResponse({"object": "list", "data": [model]})


async def complete(request: Request) -> Response:
    """Answer the last message of a conversation, as a Chat Completions model does."""
    headers: dict[str, str] = {}
    try:
        caller = await caller_of(request)
        body = await read_json(request, Body)
        check_settings(body)
        placement = Placement(caller, read_conversation(body, caller), _hints(request, body))
        submission = await placement.submit()
        headers["X-Session-Id"] = submission.session
        completion = Completion(submission, body.model or caller.name)
        if body.stream:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            chunks = _chunks(caller, submission, completion, with_usage=with_usage)
            return EventStream(caller, chunks, on_problem=error_frame, headers=headers)
        answer = await while_connected(request, _whole_answer(caller, submission))
        stopped = _require_success(answer)
        whole = completion.whole(answer.text(), answer.citations(), stopped)
        return JsonResponse(whole, headers=headers)
    except Exception as error:
        response = error_response(problem_of(error))
        response.headers.update(headers)
        return response


def _hints(request: Request, body: Body) -> Hints:
    own_id = _session_header(request, "X-Session-Id")
    chat_id = _session_header(request, "X-OpenWebUI-Chat-Id")
    return Hints(
        session=own_id or chat_id,
        is_open_webui=chat_id is not None,
        is_streamed=bool(body.stream),
        is_retry=request.headers.get("x-stainless-retry-count", "") not in ("", "0"),
        idempotency_key=request.headers.get("idempotency-key"),
    )


def _session_header(request: Request, name: str) -> str | None:
    value = request.headers.get(name, "")
    if not value.isascii():
        raise invalid(name, f"A header has no agreed encoding, so use only ASCII in {name}.")
    return value or None


async def _whole_answer(caller: Caller, submission: Submission) -> Answer:
    answer = Answer(submission.session)
    async with aclosing(caller.follow(submission)) as batches:
        async for batch in batches:
            for event in batch:
                answer.take(event)
    return answer


async def _chunks(
    caller: Caller, submission: Submission, completion: Completion, *, with_usage: bool
) -> AsyncGenerator[bytes, None]:
    answer = Answer(submission.session)
    yield completion.first_frame()
    async with aclosing(caller.follow(submission)) as batches:
        async for batch in batches:
            yield completion.text_frame(join_fragments([answer.take(event) for event in batch]))
    stopped = _require_success(answer)
    retract, rest = answer.rest()
    if retract:
        message = (
            "The model began its reply again, so the text above is not the answer. The run has "
            f"stopped, and its answer is stored. Read it at {session_path(submission.session)}."
        )
        raise Problem(409, "text_retracted", message)
    frames = completion.text_frame(rest) + completion.citations_frame(answer.citations())
    yield frames + completion.last_frames(stopped, with_usage=with_usage)


def _require_success(answer: Answer) -> feed.RunStopped:
    """Return the event that finished or paused a run, or raise why there is no answer."""
    ending = answer.ending
    assert ending is not None
    # A retry would only be given this same run again.
    no_retry = {"X-Should-Retry": "false"}
    if isinstance(ending, feed.RunStopped) and ending.status in ("finished", "paused"):
        if ending.limit and not answer.text().strip():
            message = f"The run stopped with no answer, as {ending.limit}."
            raise Problem(400, "limit", message, headers=no_retry)
        return ending
    if ending.blocked:
        status, code = 400, "blocked"
    elif is_unusable_document(ending):
        status, code = 400, "unusable_document"
    elif ending.status == "cancelled":
        status, code = 409, "cancelled"
    else:
        status, code = 500, "run_failed"
    raise Problem(status, code, ending.error, headers=no_retry)


ROUTES: list[BaseRoute] = [
    Route("/v1/chat/completions", complete, methods=["POST"]),
    Route("/v1/models", list_models, methods=["GET"]),
]
