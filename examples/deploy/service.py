"""A FastAPI service with a new `Session` for each request. See docs/guides/deploying.md.

A run here ends with its request. For one that outlives it, see ../chat_service.py.

    gunicorn service:app      # in this folder; needs OPENAI_API_KEY
    curl localhost:8000/conversations/c1 -H 'X-Tenant: acme' --json '{"prompt": "Refund 7."}'

It has no login. Yours must take the tenant from the caller's credentials.
"""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

from agent import CAP, conversation, model, store
from fastapi import Body, FastAPI, Header, Path, Request
from fastapi.responses import JSONResponse, StreamingResponse

import tallyloop as tl

TURN_SECONDS = float(os.environ.get("TURN_SECONDS", "60"))
# The first kind that fits an error gives its status.
ERRORS = [
    (tl.SessionBusy, 409, "The conversation is busy. Try again shortly."),
    (tl.UnknownSession, 404, "There is no such conversation."),
    (tl.StateError, 409, "The conversation cannot do that now."),
    (tl.InputError, 400, "The prompt is empty or too large."),
    (tl.Cancelled | TimeoutError, 504, "The turn took too long. Resume it to go on."),
    (tl.ModelError, 502, "The model failed. Resume the turn to go on."),
    (tl.StoreError | tl.CheckpointError, 503, "The service is unavailable."),
]

Tenant = Annotated[str, Header(alias="X-Tenant", min_length=1, max_length=32)]
Name = Annotated[str, Path(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Prompt = Annotated[str | None, Body(embed=True)]  # Without one, the last turn is resumed.


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with store, model:  # This runs in each worker, and closes its connections at the end.
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/conversations/{name}")
async def ask(tenant: Tenant, name: Name, prompt: Prompt = None):
    session = conversation(tenant, name)
    async with asyncio.timeout(TURN_SECONDS):
        outcome = await (session.resume() if prompt is None else session.ask(prompt))
    return {"text": outcome.text, "stop": outcome.stop}


@app.post("/conversations/{name}/stream")
async def stream(tenant: Tenant, name: Name, prompt: Prompt = None):
    # `asyncio.timeout` must not span a `yield`, so a token ends the turn instead.
    cancel = tl.CancelToken()
    asyncio.get_running_loop().call_later(TURN_SECONDS, cancel.cancel)
    events = conversation(tenant, name).stream(prompt, cancel)
    # Until the response begins, an error such as `SessionBusy` can still set its status.
    first = await anext(events)

    async def frames() -> AsyncIterator[str]:
        # If the client leaves, this is cancelled or dropped, and either cancels the run.
        async with aclosing(events):
            yield frame_for(first)
            try:
                async for event in events:
                    yield frame_for(event)
            except tl.TallyloopError as error:
                _, message = explain(error)
                yield frame("error", message)

    return StreamingResponse(frames(), media_type="text/event-stream")


@app.get("/balance")
async def balance(tenant: Tenant):
    found = await store.balance(CAP, tenant)
    return {"spent_usd": str(found.spent_usd), "left_usd": str(found.left_usd)}


def frame_for(event: tl.Event) -> str:
    match event:
        case tl.TextDelta(text=text):
            return frame("text", text)
        case tl.DraftDiscarded():
            return frame("discard", None)
        case tl.ToolStarted(call=call):
            return frame("tool", call.name)
        case tl.TurnFinished(outcome=tl.RunOutcome(text=text, stop=stop)):
            # A client that resumes may have missed some or all of the text.
            return frame("answer", text) + frame("stop", stop)
    return ""


def frame(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


def explain(error: Exception) -> tuple[int, str]:
    """The error's own text may name paths and providers, so only the log gets it."""
    logging.getLogger(__name__).warning("A turn failed: %r", error)
    for kind, status, message in ERRORS:
        if isinstance(error, kind):
            return status, message
    return 500, "The turn failed."


@app.exception_handler(tl.TallyloopError)
@app.exception_handler(TimeoutError)
async def on_error(_: Request, error: Exception) -> JSONResponse:
    status, message = explain(error)
    return JSONResponse({"error": message}, status)
