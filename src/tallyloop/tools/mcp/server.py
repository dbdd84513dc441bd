"""`MCPServer`, the executor that offers the tools of one MCP server."""

import asyncio
import hashlib
import inspect
import logging
import os
import re
import threading
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import msgspec

from tallyloop import _fork
from tallyloop.core import codec, tool_results
from tallyloop.core.errors import Cancelled, ConfigError, StateError
from tallyloop.core.extras import describe_missing_extra
from tallyloop.core.json_schema import Schema
from tallyloop.core.limits import require_on_unknown, require_seconds
from tallyloop.core.messages import OnUnknown, ToolCall, ToolResult, ToolSpec
from tallyloop.core.protocols import ToolContext
from tallyloop.core.schema_repair import repaired
from tallyloop.core.text import excerpt
from tallyloop.tools.discovered import DiscoveredTools
from tallyloop.tools.mcp.address import MCPServerError, Transport, address_of
from tallyloop.tools.mcp.config import read_entries
from tallyloop.tools.mcp.shortening import MAX_DESCRIPTION_CHARS, shortened
from tallyloop.tools.mcp.thread import ConnectionThread
from tallyloop.tools.results import invalid_arguments
from tallyloop.tools.secrets import masked

if TYPE_CHECKING:
    from mcp_types import Tool

LOG = logging.getLogger("tallyloop.mcp")

Predicate: TypeAlias = Callable[[str, dict[str, Any]], bool | Awaitable[bool]]

# This matches a character that some provider refuses in a tool's name. It also matches the empty
# start of a name that is empty, or that begins with a digit or a hyphen.
_UNPORTABLE = re.compile(r"[^A-Za-z0-9_-]|^(?=[0-9-]|$)")
_MAX_NAME_CHARS = 64


class MCPServer(DiscoveredTools):
    """The tools of one MCP server. Put it in a session's `tools`.

    It connects when the first session that uses it opens, and disconnects when the last one closes.
    To keep the connection open between sessions, use the server in `async with` or `with`. Entering
    raises `MCPServerError` if the server cannot be started or reached, and `ConfigError` if
    `approval` names a tool that the server does not have.

    The options that choose tools take the server's own names for them, in which `*` is a wildcard.

    Args:
        target: A command to start, or the URL of a server.
        args: The command's arguments. A `~` at the start of a path is expanded.
        env: Variables to add to the few, such as PATH and HOME, that the command inherits.
        cwd: The folder in which the command starts.
        headers: The HTTP headers to send to a URL.
        transport: "stdio", "http" or "sse". By default it is "stdio" for a command, "sse" for a URL
            whose path ends in /sse, and "http" for any other.
        name: What messages call the server. By default it is the command's name or the URL's host.
        prefix: Text to put before each tool's name, joined with an underscore.
        include: The only tools to offer. By default all are offered.
        exclude: Tools not to offer.
        approval: Which calls wait for approval: True for all, a list of tools, or a plain or async
            function of a tool's name and arguments.
        idempotent: The tools that may be run again after a crash, or True for all.
        trust_hints: Whether the tools that the server marks as idempotent or read-only may also be
            run again.
        on_unknown: With "pause", a call whose outcome is unknown waits for a person to supply it.
        timeout: The seconds after which a call is cancelled and closed as "outcome unknown", or
            `None` for no limit.
        connect_timeout: The most seconds for connecting and listing the tools.

    Attributes:
        name: What messages call the server.
        specs: The tools on offer. There are none until the server has first connected.

    Raises:
        ConfigError: An argument is invalid, or the "mcp" extra is not installed.

    Example:
        git = MCPServer("uvx", ["mcp-server-git"], approval=["git_commit"])
        session = Session("openai:gpt-5", tools=[git])
    """

    specs: tuple[ToolSpec, ...] = ()

    def __init__(
        self,
        target: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        transport: Transport | None = None,
        name: str | None = None,
        prefix: str | None = None,
        include: Collection[str] | None = None,
        exclude: Collection[str] = (),
        approval: bool | Collection[str] | Predicate = False,
        idempotent: bool | Collection[str] = False,
        trust_hints: bool = False,
        on_unknown: OnUnknown = "report",
        timeout: float | None = 300.0,
        connect_timeout: float = 60.0,
    ) -> None:
        _require_extra()
        require_on_unknown(on_unknown)
        require_seconds("connect_timeout", connect_timeout)
        if timeout is not None:
            require_seconds("timeout", timeout)
        self._address = address_of(target, args, env or {}, cwd, headers or {}, transport, name)
        self.name = self._address.name
        self._prefix = ""
        if prefix:
            self._prefix = _UNPORTABLE.sub("_", prefix).removesuffix("_") + "_"
        self._include = _patterns("include", True if include is None else include)
        self._exclude = _patterns("exclude", exclude)
        self._predicate = approval if callable(approval) else None
        self._approval = () if callable(approval) else _patterns("approval", approval)
        self._idempotent = _patterns("idempotent", idempotent)
        self._trust_hints = trust_hints
        self._on_unknown = on_unknown
        self._timeout = timeout
        self._connect_timeout = connect_timeout

        self._listed: list[str] = []  # all the server's tools, including those not offered
        self._server_names: dict[str, str] = {}  # the server's name for each name the model knows
        self._schemas: dict[str, Schema] = {}  # each whole schema, by the name the model knows
        self._lock = threading.Lock()
        self._users = 0
        self._thread: ConnectionThread | None = None
        _fork.in_child(self, MCPServer._reset_in_child)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> list[Self]:
        """Return the enabled servers of an `mcpServers` JSON file, each prefixed with its name.

        Args:
            path: The file, in the form that Claude, Cursor, VS Code and other clients use.
            **options: Arguments of `MCPServer` for every server. They override the file's, except
                that the `approval` and `exclude` of both apply.

        Raises:
            ConfigError: The file cannot be read or is invalid, or the "mcp" extra is not installed.
        """

        def make(entry: dict[str, Any]) -> Any:
            approval = entry.pop("approval", ())
            exclude = entry.pop("exclude", ())
            server = cls(**{"prefix": entry["name"], **entry, **options})
            server._approval += _patterns("approval", approval)
            server._exclude += _patterns("exclude", exclude)
            return server

        _require_extra()
        return read_entries(path, make)

    def __repr__(self) -> str:
        return f"MCPServer({self.name!r})"

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run one call on the server, connecting again first if the connection was lost.

        The server's progress notifications are passed to `context.progress`.

        Returns:
            The tool's result. A failure is a result too, whose status says whether the tool can
            have run.

        Raises:
            StateError: The server is not open, in a session or in a `with` block.
            Cancelled: `context.cancel` was cancelled after the call may have been sent.
        """
        thread = self._thread
        if thread is None:
            raise StateError(f"{self!r} is not connected. Use it inside `async with`.")
        name = self._server_names.get(call.name)
        if name is None:
            return tool_results.failed(call, f"unknown tool {excerpt(call.name, 80)!r}.")
        if refusal := self.refusal(call):
            return refusal
        # Connecting is a step of its own, so that a call cancelled here is known not to have run.
        try:
            with context.cancel.interrupting():
                await asyncio.wrap_future(thread.connect())
        except (Cancelled, MCPServerError) as error:
            return tool_results.not_run(call, str(error).removesuffix("."))
        with context.cancel.interrupting():
            return await asyncio.wrap_future(thread.call(name, call, context.progress))

    def refusal(self, call: ToolCall) -> ToolResult | None:
        """Return an error result if the call's arguments are invalid, and otherwise `None`."""
        try:
            msgspec.json.encode(call.arguments)
        except UnicodeEncodeError:  # the SDK would fail on it, and drop the connection
            problem = "the arguments hold half of a surrogate pair, so the tool did not run."
            return tool_results.failed(call, problem)
        schema = self._schemas.get(call.name)
        if schema is None:
            return None
        # jsonschema is slow to import. The connection's thread has done that by now.
        from tallyloop.tools.schema_check import problems_with

        if problems := problems_with(call.arguments or {}, schema, self._address.mask):
            return invalid_arguments(call, problems)
        return None

    async def needs_approval(self, call: ToolCall) -> bool:
        """Return whether this call, of a tool whose spec has `approval`, must wait for it."""
        server_name = self._server_names.get(call.name, call.name)
        if self._predicate is None or self._always_needs_approval(server_name, call.name):
            return True
        # The function gets a copy, so that it cannot change the history.
        arguments = codec.loads(codec.dumps(call.arguments), codec.ANY)
        needed = self._predicate(server_name, arguments)
        if inspect.isawaitable(needed):
            needed = await needed
        return bool(needed)

    async def __aenter__(self) -> Self:
        thread = self._acquire()
        try:
            await asyncio.wrap_future(thread.open())
            self._check_names()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if closed := self._release():
            await asyncio.wrap_future(closed)

    def __enter__(self) -> Self:
        thread = self._acquire()
        try:
            thread.open().result()
            self._check_names()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if closed := self._release():
            closed.result()

    def _acquire(self) -> ConnectionThread:
        """Count one more user, and start the connection's thread for the first."""
        with self._lock:
            if self._thread is None:
                self._thread = ConnectionThread(
                    self._address, self._connect_timeout, self._set_tools
                )
            self._users += 1
            return self._thread

    def _release(self) -> Future[None] | None:
        """Count one user fewer. For the last, begin to disconnect and return a future of that."""
        with self._lock:
            # A forked child may leave a `with` block that only its parent entered.
            self._users = max(self._users - 1, 0)
            if self._users or self._thread is None:
                return None
            thread = self._thread
            self._thread = None
        return thread.close()

    def _reset_in_child(self) -> None:
        """In a forked child, forget the connection, whose thread does not exist there."""
        _fork.never_collect(self._thread)
        self._lock = threading.Lock()
        self._users = 0
        self._thread = None

    def _set_tools(self, tools: list["Tool"]) -> None:
        """Take the server's latest list of tools. This runs on the connection's thread."""
        chosen: dict[str, Tool] = {}
        # They are sorted, since a server that shuffles its list would break the prompt cache.
        for tool in sorted(filter(self._offers, tools), key=lambda tool: tool.name):
            first = chosen.setdefault(portable_name(self._prefix + tool.name), tool)
            if first is not tool:
                self._warn(tool, f"is left out, as it would have the same name as {first.name!r}")
        self._listed = [tool.name for tool in tools]
        self._schemas = {name: tool.input_schema for name, tool in chosen.items()}
        self._server_names = {name: tool.name for name, tool in chosen.items()}
        self.specs = tuple(self._spec(name, tool) for name, tool in chosen.items())

    def _offers(self, tool: "Tool") -> bool:
        if not _matches_any(tool.name, self._include) or _matches_any(tool.name, self._exclude):
            return False
        return _is_for_models(tool)

    def _warn(self, tool: "Tool", what: str) -> None:
        message = f"The tool {excerpt(tool.name, 80)!r} of the MCP server {self.name!r} {what}."
        LOG.warning("%s", excerpt(self._address.mask(message), 500))

    def _spec(self, name: str, tool: "Tool") -> ToolSpec:
        mask = self._address.mask
        description = mask(tool.description or tool.title or "")
        # Masking breaks a reference that has a secret in it, so the schema is repaired again.
        whole = repaired(masked(tool.input_schema, mask))
        schema = shortened(whole)
        if schema is not whole or len(description) > MAX_DESCRIPTION_CHARS:
            self._warn(tool, "is very large, so the model is told only part of it")
        hints = tool.annotations
        hinted = bool(
            self._trust_hints and hints and (hints.idempotent_hint or hints.read_only_hint)
        )
        return ToolSpec(
            name,
            description[:MAX_DESCRIPTION_CHARS],
            {"type": "object", "properties": {}, **schema},
            idempotent=hinted or _matches_any(tool.name, self._idempotent),
            timeout=self._timeout,
            approval=self._predicate is not None or self._always_needs_approval(tool.name, name),
            on_unknown=self._on_unknown,
            discovered=True,
        )

    def _always_needs_approval(self, *names: str) -> bool:
        return any(_matches_any(name, self._approval) for name in names)

    def _check_names(self) -> None:
        """Raise `ConfigError` for an option that names a tool which the server does not have.

        A misspelling in `approval` would let a tool run without it. One in `include` is reported
        only if it leaves no tools at all.
        """
        known = {*self._listed, *self._server_names}
        wrong = [name for name in self._approval if "*" not in name and name not in known]
        if not self.specs:
            wrong += [name for name in self._include if name != "*" and name not in known]
        if wrong:
            raise ConfigError(
                f"The MCP server {self.name!r} has no tool {wrong[0]!r}. "
                f"It has: {excerpt(', '.join(self._listed), 1000) or 'none'}."
            )


def portable_name(name: str) -> str:
    """Return a form of a tool's name that every provider accepts.

    A name that has to change gets a hash of the original. The result depends on no other tool, so
    it cannot come to mean a different one when the server's list changes.
    """
    safe = _UNPORTABLE.sub("_", name)
    if safe == name and len(name) <= _MAX_NAME_CHARS:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{safe[: _MAX_NAME_CHARS - 9]}_{digest}"


def _is_for_models(tool: "Tool") -> bool:
    """Say whether a model may see a tool. With MCP Apps, a server can keep one for its own UI."""
    interface = (tool.meta or {}).get("ui")
    audience = interface.get("visibility") if isinstance(interface, dict) else None
    if isinstance(audience, str):
        audience = [audience]
    return not isinstance(audience, list) or "model" in audience


def _patterns(option: str, chosen: bool | Collection[str]) -> tuple[str, ...]:
    """Return the patterns for an option that is a boolean, one name or a list of names."""
    if isinstance(chosen, bool):
        return ("*",) if chosen else ()
    names = [chosen] if isinstance(chosen, str) else chosen
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{option} must be a list of tools' names, such as ['read_*'].")
    return tuple(names)


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _require_extra() -> None:
    if any(find_spec(package) is None for package in ("mcp", "dotenv", "regex")):
        raise ConfigError(describe_missing_extra("An MCP server", "mcp"))
