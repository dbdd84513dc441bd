"""Runs a session's async methods for a caller that has no event loop."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import ExitStack, aclosing
from functools import wraps
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import StateError
from tallyloop.core.events import Event, Paused, TurnFinished

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


def run_sync(run: Callable[[], Coroutine[Any, Any, T]], method: str) -> T:
    """Run the async `method` of a session, and return its result."""
    require_no_loop(f"await session.{method}(...)")
    return asyncio.run(run())


def blocking(
    method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[S, P], T]:
    """Return the `_sync` twin of an async method."""
    name = method.__name__

    @wraps(method)
    def twin(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        # The method is looked up by name, since a subclass may have overridden it.
        bound: Callable[P, Coroutine[Any, Any, T]] = getattr(self, name)
        return run_sync(lambda: bound(*args, **kwargs), name)

    twin.__name__ += "_sync"
    twin.__qualname__ += "_sync"
    twin.__doc__ = f"Do `{name}` and wait for it, in code that has no event loop."
    return twin


def stream_sync(
    stream: Callable[[CancelToken], AsyncGenerator[Event, None]], cancel: CancelToken | None
) -> Generator[Event, None, None]:
    """Return the events of `stream`, which starts when they are first read and stops with them."""
    require_no_loop("async for event in session.stream(...)")
    return _read_from_thread(stream, cancel)


def _read_from_thread(
    stream: Callable[[CancelToken], AsyncGenerator[Event, None]], cancel: CancelToken | None
) -> Generator[Event, None, None]:
    """Yield the events of a run in another thread, which a slow reader therefore cannot stall."""
    unread: SimpleQueue[Event | BaseException | None] = SimpleQueue()
    stop = CancelToken()

    def run() -> None:
        last: list[Event] = []
        ending = None
        try:
            asyncio.run(_forward(stream(stop), unread.put, last))
        except BaseException as error:
            ending = error
        for item in (*last, ending):
            unread.put(item)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(run,), name="tallyloop-run", daemon=True)
    with ExitStack() as reading:
        if cancel:
            reading.enter_context(cancel.passing_to(stop))
        thread.start()
        reading.callback(_stop_and_wait, stop, thread)
        while (item := unread.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item


async def _forward(
    events: AsyncGenerator[Event, None], put: Callable[[Event], None], last: list[Event]
) -> None:
    """Keep the events that end a run in `last`, so that their reader finds the session free."""
    async with aclosing(events):
        async for event in events:
            if last or isinstance(event, Paused | TurnFinished):
                last.append(event)
            else:
                put(event)


def _stop_and_wait(stop: CancelToken, thread: threading.Thread) -> None:
    stop.cancel()
    # The garbage collector may close a dropped generator in any thread, or as Python exits.
    if thread is not threading.current_thread() and not sys.is_finalizing():
        thread.join()


def require_no_loop(instead: str) -> None:
    """Raise `StateError`, with what to write `instead`, if an event loop is running."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise StateError(f"An event loop is running here. Use `{instead}` instead.")
