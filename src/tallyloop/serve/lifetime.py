"""Keeps the scheduler entered while the application serves, and ends its streams at shutdown."""

import asyncio
import contextvars
import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import FrameType

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from tallyloop import Runner
from tallyloop.serve.service import Service

_log = logging.getLogger("tallyloop.serve")


class Lifetime:
    """Starts a service, from a lifespan or else at its first request."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._spans = 0
        self._stand_in: asyncio.Task[None] | None = None
        self._has_started: asyncio.Future[None] | None = None

    @asynccontextmanager
    async def span(self) -> AsyncIterator[None]:
        """Serve for as long as the block lasts."""
        async with self._service.scheduler:
            with self._serving():
                yield

    @contextmanager
    def _serving(self) -> Iterator[None]:
        service = self._service
        service.is_stopping = False
        with _also_on(signal.SIGTERM, service.stop), _also_on(signal.SIGINT, service.stop):
            self._spans += 1
            try:
                yield
            finally:
                self._spans -= 1
                if not self._spans:
                    service.stop()

    async def require_started(self) -> None:
        """If no lifespan has run, as in a mounted application, start until the loop ends."""
        if self._spans:
            return
        if self._has_started is None:
            self._has_started = asyncio.get_running_loop().create_future()
            # The runs must not inherit the context of the request that happened to come first.
            self._stand_in = asyncio.create_task(
                self._stand_in_for_lifespan(self._has_started), context=contextvars.Context()
            )
        await asyncio.shield(self._has_started)

    async def _stand_in_for_lifespan(self, has_started: asyncio.Future[None]) -> None:
        scheduler = self._service.scheduler
        try:
            async with AsyncExitStack() as stack:
                # A runner that its owner has entered must drain when that owner leaves it.
                if not (isinstance(scheduler, Runner) and scheduler.is_entered):
                    _log.warning(
                        "The application's lifespan was not run, so it starts only now, and cannot "
                        "drain at shutdown. Mount it in FastAPI(lifespan=app.lifespan)."
                    )
                    await stack.enter_async_context(scheduler)
                stack.enter_context(self._serving())
                has_started.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if has_started.done():
                raise
            has_started.set_exception(error)
        finally:
            self._has_started = None


def closing_connection(send: Send) -> Send:
    """Return a `send` that has the server close the connection after the response.

    uvicorn does not close a connection that it accepts just as it shuts down. A client that kept
    retrying on that one would never reach the next process, and this one would never exit.
    """

    async def with_header(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["Connection"] = "close"
        await send(message)

    return with_header


@contextmanager
def _also_on(number: signal.Signals, callback: Callable[[], None]) -> Iterator[None]:
    """Have the loop call `callback` on a signal, besides the server's own handler.

    ASGI has no message for this: uvicorn ends the lifespan only once every response has ended.
    """
    handler = signal.getsignal(number)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    loop = asyncio.get_running_loop()
    is_wanted = True

    def chained(received: int, frame: FrameType | None) -> None:
        if is_wanted:
            loop.call_soon_threadsafe(callback)
        handler(received, frame)

    signal.signal(number, chained)
    try:
        yield
    finally:
        is_wanted = False
        # Whoever has set a handler since may be calling this one, which then only passes it on.
        if signal.getsignal(number) is chained:
            signal.signal(number, handler)
