"""Running an application on uvicorn. Import this only to do so, as it needs the `serve` extra."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from tallyloop import ConfigError

# How long responses may take to end, once the runs have drained.
_LAST_RESPONSES_SECONDS = 3


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on the address, or raise `ConfigError`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # A name that IDNA cannot encode is a TypeError.
        reason = str(getattr(error, "strerror", error)).partition(" (while attempting")[0]
        raise ConfigError(
            f"Cannot listen on {host}, port {port} ({reason}). Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it, each small write would wait for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    """A server that says when it has started, and leaves signals to the command."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.has_started = asyncio.Event()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self.has_started.set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


@asynccontextmanager
async def running_server(app: ASGIApp, listener: socket.socket) -> AsyncIterator[None]:
    """Answer the requests that reach a socket, for as long as the block lasts."""
    config = uvicorn.Config(
        app,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=_LAST_RESPONSES_SECONDS,
    )
    server = _Server(config)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(server.serve([listener]))
        await server.has_started.wait()
        try:
            yield
        finally:
            server.should_exit = True
