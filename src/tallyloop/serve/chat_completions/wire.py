"""The JSON of Chat Completions: a whole completion, its chunks, and errors."""

import time
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from tallyloop import Stop, feed
from tallyloop.runner import Submission
from tallyloop.serve.chat_completions.answer import session_path
from tallyloop.serve.problems import JsonResponse, Problem
from tallyloop.serve.streams import DONE_FRAME, frame

_FINISH_REASONS: dict[Stop | None, str] = {
    Stop.MAX_TOKENS: "length",
    Stop.LIMIT: "length",
    Stop.REFUSAL: "content_filter",
}


class Completion:
    """Writes the answer to one submission, whole or in chunks."""

    def __init__(self, submission: Submission, model: str) -> None:
        self._submission = submission
        self._head = {
            "id": f"chatcmpl-{submission.id}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(
        self, text: str, citations: Sequence[feed.Citation], stopped: feed.RunStopped
    ) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": text, "refusal": None}
        if citations:
            message["annotations"] = _annotations(citations)
        choice = {
            "index": 0,
            "message": message,
            "logprobs": None,
            "finish_reason": _FINISH_REASONS.get(stopped.stop, "stop"),
        }
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            "usage": _usage(stopped.spent),
            "tallyloop": self._details(stopped),
        }

    def first_frame(self) -> bytes:
        return self._delta({"role": "assistant", "content": ""})

    def text_frame(self, text: str) -> bytes:
        return self._delta({"content": text}) if text else b""

    def citations_frame(self, citations: Sequence[feed.Citation]) -> bytes:
        return self._delta({"annotations": _annotations(citations)}) if citations else b""

    def last_frames(self, stopped: feed.RunStopped, *, with_usage: bool) -> bytes:
        reason = _FINISH_REASONS.get(stopped.stop, "stop")
        frames = self._delta({}, reason, tallyloop=self._details(stopped))
        if with_usage:
            frames += self._chunk(choices=[], usage=_usage(stopped.spent))
        return frames + DONE_FRAME

    def _delta(self, delta: dict[str, Any], reason: str | None = None, **more: object) -> bytes:
        return self._chunk(choices=[{"index": 0, "delta": delta, "finish_reason": reason}], **more)

    def _chunk(self, **fields: object) -> bytes:
        return frame({**self._head, "object": "chat.completion.chunk", **fields})

    def _details(self, stopped: feed.RunStopped) -> dict[str, Any]:
        """Return what the protocol has no field for."""
        session = self._submission.session
        details: dict[str, Any] = {
            "session": session,
            "status": stopped.status,
            "stop": stopped.stop,
            "cost_usd": stopped.spent.cost_usd,
        }
        if stopped.limit:
            details["limit"] = stopped.limit
        if stopped.pending:
            details["pending"] = stopped.pending
            details["decisions"] = f"{session_path(session)}/decisions"
        return details


def error_response(problem: Problem) -> Response:
    status = 400 if problem.status == 422 else problem.status  # As OpenAI answers a bad value.
    return JsonResponse(_error(problem), status, problem.headers)


def error_frame(problem: Problem) -> bytes:
    """Return the last frame of a stream that has failed, at which the SDKs raise an error."""
    return frame(_error(problem))


def _error(problem: Problem) -> dict[str, Any]:
    error = {
        "message": problem.message,
        "type": "server_error" if problem.status >= 500 else "invalid_request_error",
        "param": problem.field,
        "code": problem.code,
    }
    return {"error": error}


def _annotations(citations: Sequence[feed.Citation]) -> list[dict[str, Any]]:
    return [
        {
            "type": "url_citation",
            "url_citation": {
                "url": each.url,
                "title": each.title,
                "start_index": each.start,
                "end_index": each.end,
            },
        }
        for each in citations
    ]


def _usage(spent: feed.Spent) -> dict[str, Any]:
    return {
        "prompt_tokens": spent.input_tokens,
        "completion_tokens": spent.output_tokens,
        "total_tokens": spent.input_tokens + spent.output_tokens,
        "prompt_tokens_details": {"cached_tokens": spent.cache_read_tokens},
        "completion_tokens_details": {"reasoning_tokens": spent.reasoning_tokens},
    }
