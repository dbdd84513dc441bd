"""One connection to an MCP server, from its start to its end.

The SDK's client must be opened and closed by the same task, so each connection has a task that does
both. When a call fails, this module also works out whether the tool can have run, because a call
that may have had an effect must never be sent again.
"""

import asyncio
import logging
import math
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeAlias

import anyio
import httpx2
import mcp_types as types
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from tallyloop.core import tool_results
from tallyloop.core.errors import describe_error
from tallyloop.core.limits import MAX_FRAME_BYTES
from tallyloop.core.messages import ToolCall, ToolResult
from tallyloop.core.text import excerpt
from tallyloop.tools.mcp.address import Address, MCPServerError
from tallyloop.tools.mcp.listing import with_usable_tools
from tallyloop.tools.mcp.parsing import HttpClient
from tallyloop.tools.mcp.results import to_result

LOG = logging.getLogger("tallyloop.mcp")

# It is given a message, how much is done, and how much there is in all.
Progress: TypeAlias = Callable[[str, float, float | None], None]

_MAX_PAGES = 1000
_RELIST_SECONDS = 10.0
_SUBSCRIBE_SECONDS = 2.0
_NOT_SENT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The SDK hides HTTP statuses, which tell whether a call can have run. It does send each request in
# its caller's context, so a response hook can note them here.
_statuses: ContextVar[list[int]] = ContextVar("statuses")


class StaleConnection(Exception):
    """The connection can no longer be used, and the call is known not to have run."""


class Connection:
    """A connection, which starts to open as soon as it is made.

    Args:
        address: The server.
        timeout: The most seconds for connecting and listing the tools.
        on_tools: Called with the server's tools, each time that they are listed.

    Attributes:
        usable: Whether new calls may use it. Once false, it stays false.
        task: The task that owns the SDK's client. It ends when the connection has closed.
    """

    def __init__(
        self, address: Address, timeout: float, on_tools: Callable[[list[types.Tool]], None]
    ) -> None:
        self.usable = True
        self._address = address
        self._timeout = timeout
        self._on_tools = on_tools
        self._client: Client | None = None
        self._failure = f"it did not answer within {timeout:g} s"
        self._startup_over = asyncio.Event()
        self._calls_in_flight = 0
        self._relisting: asyncio.Task[None] | None = None
        self._stderr: deque[str] = deque(maxlen=5)
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self.task = asyncio.create_task(self._run())

    async def opened(self) -> None:
        """Wait until the connection is open, or raise `MCPServerError` if opening it failed."""
        await self._startup_over.wait()
        if self._client is None:
            verb = "started" if self._address.transport == "stdio" else "reached"
            message = f"The MCP server {self._address.name!r} could not be {verb}: {self._failure}."
            stderr = "".join(f"\n  {line}" for line in self._stderr.copy())
            if stderr:
                message += f" Its last words:{stderr}"
            raise MCPServerError(message)

    def close(self) -> None:
        """Begin to close the connection. Await `task` to see it finished."""
        self.usable = False
        self._scope.cancel()

    async def call(self, name: str, call: ToolCall, on_progress: Progress) -> ToolResult:
        """Run a call of the tool that the server knows as `name`. A failure becomes its result.

        Raises:
            StaleConnection: The call did not run, and may be tried on a new connection.
        """
        if not self.usable or self._client is None:
            raise StaleConnection

        async def report(progress: float, total: float | None, message: str | None) -> None:
            on_progress(self._address.mask(message or ""), progress, total)

        statuses = _collect_statuses()
        self._calls_in_flight += 1
        try:
            result = await self._client.call_tool(name, call.arguments, progress_callback=report)
            if self._relisting:  # the next generation must see the tools that this call added
                await asyncio.wait([self._relisting])
        except Exception as error:
            return self._after_failure(call, error, statuses)
        finally:
            self._calls_in_flight -= 1
            if not self.usable and not self._calls_in_flight:
                self.close()
        return to_result(call, result, self._address.mask)

    def _after_failure(self, call: ToolCall, error: Exception, statuses: list[int]) -> ToolResult:
        """Return the result of a failed call: not run, an error, or outcome unknown."""
        status = statuses[-1] if statuses else None
        server = f"the MCP server {self._address.name!r}"
        problem = self._explain(error, status)
        accepted = any(200 <= earlier < 300 for earlier in statuses)
        if not accepted and isinstance(error.__cause__, _NOT_SENT_ERRORS):
            return tool_results.not_run(call, f"{server} could not be reached ({problem})")
        if not accepted and status in (400, 404) and not self._is_sessionless:
            # A server that has restarted answers with either status for a session that it forgot.
            self.usable = False
            raise StaleConnection(problem)
        if isinstance(error, ConnectionClosedError):
            return tool_results.unknown(call, f"the connection to {server} was lost")
        if isinstance(error, MCPError) and not _reply_was_lost(error, status):
            return tool_results.failed(call, problem)
        return tool_results.unknown(call, f"{server} gave no usable answer ({problem})")

    @property
    def _is_sessionless(self) -> bool:
        """Whether the server speaks a version of the protocol from 2026 or later.

        Those have no sessions, and announce changes only to clients that subscribe to them.
        """
        return bool(self._client and self._client.protocol_version in MODERN_PROTOCOL_VERSIONS)

    async def _run(self) -> None:
        """Connect, list the tools, and keep the connection open until it is closed or lost."""
        statuses = _collect_statuses()
        try:
            with self._scope:
                async with Client(
                    self._transport(),
                    mode="legacy" if self._address.transport == "sse" else "auto",
                    message_handler=self._on_message,
                    cache=None,
                    # A result that breaks its schema still comes from a tool that has acted, so the
                    # model is better off with that result than with an error.
                    validate_tool_results=False,
                ) as client:
                    self._on_tools(await _all_tools(client))
                    self._client = client
                    self._scope.deadline = math.inf  # the timeout was only for connecting
                    await self._follow_changes(client)
        except Exception as error:
            self._failure = self._explain(error, statuses[-1] if statuses else None)
        finally:
            self.usable = False
            self._startup_over.set()
            if self._relisting:
                self._relisting.cancel()

    async def _follow_changes(self, client: Client) -> None:
        """Subscribe to changes of the tools if that is needed, end the startup, and stay open."""
        tools = client.server_capabilities.tools
        if self._is_sessionless and tools and tools.list_changed:
            # The server may never confirm the subscription, and that must not block the start.
            asyncio.get_running_loop().call_later(_SUBSCRIBE_SECONDS, self._startup_over.set)
            with suppress(Exception):  # the tools that it has listed still work
                async with client.listen(tools_list_changed=True) as changes:
                    self._startup_over.set()
                    async for _ in changes:
                        self._relist()
        self._startup_over.set()
        await anyio.sleep_forever()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification) and not self._is_sessionless:
            self._relist()

    def _relist(self) -> None:
        """List the tools again in the background, in place of any listing that is under way."""

        async def relist(client: Client) -> None:
            with suppress(Exception), anyio.fail_after(_RELIST_SECONDS):
                self._on_tools(await _all_tools(client))

        if self._relisting:
            self._relisting.cancel()
        if self._client:
            self._relisting = asyncio.create_task(relist(self._client))

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        """Open the SDK's streams, behind a relay that sees each message from the server.

        The relay cleans lists of tools, and notices when an idle server has gone.
        """
        async with AsyncExitStack() as stack:
            incoming, outgoing = await stack.enter_async_context(await self._streams(stack))
            sender, receiver = anyio.create_memory_object_stream[Any]()

            async def relay() -> None:
                with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for message in incoming:
                        await sender.send(with_usable_tools(message, self._address))
                self.usable = False
                if self._client and not self._calls_in_flight:
                    self.close()

            stack.enter_context(sender)
            stack.enter_context(receiver)
            tasks = await stack.enter_async_context(anyio.create_task_group())
            tasks.start_soon(relay)
            stack.callback(tasks.cancel_scope.cancel)
            yield receiver, outgoing

    async def _streams(self, stack: AsyncExitStack) -> Any:
        """Return the SDK's context manager for this transport. What it needs goes on `stack`."""
        address = self._address
        if address.transport == "stdio":
            read_end, write_end = os.pipe()
            reader = threading.Thread(target=self._read_stderr, args=(read_end,), daemon=True)
            reader.start()
            stack.callback(reader.join, 0.5)
            command = StdioServerParameters(
                command=address.target,
                args=list(address.args),
                env=dict(address.env),
                cwd=address.cwd,
            )
            return stdio_client(command, stack.enter_context(os.fdopen(write_end, "w")))
        # There is no read timeout, since each call has its own and a stream may rightly be quiet.
        http = HttpClient(
            headers=address.headers,
            timeout=httpx2.Timeout(self._timeout, read=None),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"response": [_note_status]},
        )
        if address.transport == "sse":
            return sse_client(
                address.target,
                httpx_client_factory=lambda *_, **__: http,
                max_sse_event_size=MAX_FRAME_BYTES,
            )
        return streamable_http_client(
            address.target,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_FRAME_BYTES,
            keep_open_on_network_error=True,
        )

    def _read_stderr(self, descriptor: int) -> None:
        """Log the server's standard error, and keep its last lines for an error message."""
        with open(descriptor, encoding="utf-8", errors="replace") as stream:
            while line := stream.readline(1 << 16):
                line = excerpt(self._address.mask(line), 300)
                if line:
                    LOG.info("%s: %s", self._address.name, line)
                    self._stderr.append(line)

    def _explain(self, error: BaseException, status: int | None) -> str:
        """Describe a failure in one line that has none of the address's secrets."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, FileNotFoundError):
            if self._address.cwd and not os.path.isdir(self._address.cwd):
                return "its cwd is not a folder"
            return "its command was not found"
        if isinstance(error, ConnectionClosedError) and error.__cause__:
            error = error.__cause__
        text = str(error) if isinstance(error, MCPError) else describe_error(error)
        if isinstance(error, httpx2.HTTPStatusError):  # its text quotes the whole URL
            text = error.response.reason_phrase
        if status and status >= 400:
            text = f"HTTP {status}, {text}"
        if status in (401, 403):
            text += ". Check its headers"
        return excerpt(self._address.mask(text), 2000)


def _collect_statuses() -> list[int]:
    """Return a list that will receive the HTTP status of each request that this task causes."""
    statuses: list[int] = []
    _statuses.set(statuses)
    return statuses


async def _note_status(response: httpx2.Response) -> None:
    if response.request.method != "DELETE":  # that only ends the session, perhaps after a failure
        _statuses.get([]).append(response.status_code)


def _reply_was_lost(error: MCPError, status: int | None) -> bool:
    """Return whether an error means that the server's real answer never reached us.

    The SDK reports a gateway's failure, or an unreadable reply, as if the server had refused the
    call. For some of these its message is the only thing that tells them apart.
    """
    unreadable = ("SSE stream failed", "Unexpected content type", "server answered a request with")
    return (
        (status or 0) >= 500
        or error.code == types.PARSE_ERROR
        or error.message.startswith(unreadable)
    )


async def _all_tools(client: Client) -> list[types.Tool]:
    """Return the tools from every page of the server's list.

    Some servers repeat a cursor for ever, or list a tool on several pages.
    """
    tools: dict[str, types.Tool] = {}
    cursor = None
    seen: set[str | None] = set()  # this gets None first, so the last page ends the loop too
    while cursor not in seen:
        if len(seen) == _MAX_PAGES:
            raise MCPServerError(f"its list of tools has over {_MAX_PAGES} pages")
        seen.add(cursor)
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
                break  # the server has only prompts or resources
            raise
        for tool in page.tools:
            tools.setdefault(tool.name, tool)
        cursor = page.next_cursor or None
    return list(tools.values())
