"""A thread that keeps a server's connection open, and makes a new one when it is lost.

The SDK's connection belongs to one asyncio task, but the sessions that share a server may run on
different event loops and leave in any order. So the connection lives on an event loop of its own.
That also keeps the SDK's slow import off the sessions' loops.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from tallyloop import _fork
from tallyloop.core import tool_results
from tallyloop.core.messages import ToolCall, ToolResult
from tallyloop.tools.mcp.address import Address, MCPServerError

if TYPE_CHECKING:
    from mcp_types import Tool

    from tallyloop.tools.mcp.connection import Connection, Progress

T = TypeVar("T")


class ConnectionThread:
    """Runs one server's connections. Its public methods may be called from any thread.

    Args:
        address: The server.
        timeout: The most seconds for connecting and listing the tools.
        on_tools: Called on this thread with the server's tools, each time that they are listed.
    """

    def __init__(
        self, address: Address, timeout: float, on_tools: Callable[[list["Tool"]], None]
    ) -> None:
        self._address = address
        self._timeout = timeout
        self._on_tools = on_tools
        self._connections: list[Connection] = []  # the last is current, and others are closing
        self._opened = False
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._closed: Future[None] = Future()
        self._closed.set_running_or_notify_cancel()  # a waiter that leaves must not cancel it
        threading.Thread(target=self._serve, name="tallyloop-mcp", daemon=True).start()

    def connect(self) -> "Future[Connection]":
        """Make sure of a usable connection. The future fails with `MCPServerError` otherwise."""
        return self._submit(self._connect())

    def open(self) -> Future[None]:
        """Connect, unless that has succeeded before.

        Only the first connection must succeed. A later outage fails calls, and does not keep
        sessions from opening.
        """
        return self._submit(self._open())

    def call(self, name: str, call: ToolCall, progress: "Progress") -> Future[ToolResult]:
        """Run a call of the tool that the server knows as `name`."""
        return self._submit(self._call(name, call, progress))

    def close(self) -> Future[None]:
        """Close the connections. The future is done when they and the event loop have ended."""
        self._loop.call_soon_threadsafe(self._closing.set)
        return self._closed

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _serve(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._until_closed())
        finally:
            self._closed.set_result(None)

    async def _until_closed(self) -> None:
        await self._closing.wait()
        for connection in self._connections:
            connection.close()
        await asyncio.gather(*(connection.task for connection in self._connections))

    async def _open(self) -> None:
        if not self._opened:
            await self._connect()
            self._opened = True

    async def _connect(self) -> "Connection":
        # A child that was forked in the middle of the import would wait for ever for its end.
        with _fork.Uninterrupted():
            import_module("tallyloop.tools.schema_check")  # A call needs it, on a session's loop.
            from tallyloop.tools.mcp.connection import Connection

        if self._closing.is_set():
            raise MCPServerError(f"The MCP server {self._address.name!r} has been closed.")
        if not (self._connections and self._connections[-1].usable):
            self._connections = [old for old in self._connections if not old.task.done()]
            # It gets an empty context, since it outlives the trace of whoever needed it first.
            new = Context().run(Connection, self._address, self._timeout, self._on_tools)
            self._connections.append(new)
        connection = self._connections[-1]
        await connection.opened()
        return connection

    async def _call(self, name: str, call: ToolCall, progress: "Progress") -> ToolResult:
        """Run a call, and try once more on a new connection if it is known not to have run."""
        from tallyloop.tools.mcp.connection import StaleConnection

        for _ in range(2):
            try:
                connection = await self._connect()
                return await connection.call(name, call, progress)
            except StaleConnection as stale:
                reason = str(stale) or "gone"
                problem = f"the MCP server {self._address.name!r} did not take it ({reason})"
            except MCPServerError as error:
                return tool_results.not_run(call, str(error).removesuffix("."))
        return tool_results.not_run(call, problem)
