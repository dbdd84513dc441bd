"""The address of an MCP server, which is either a command to start or a URL."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args
from urllib.parse import parse_qsl, urlsplit

from tallyloop.core.errors import ConfigError, TallyloopError
from tallyloop.core.names import HEADER_NAME
from tallyloop.tools.secrets import masker

Transport: TypeAlias = Literal["stdio", "http", "sse"]


class MCPServerError(TallyloopError):
    """An MCP server could not be started or reached."""


@dataclass(frozen=True, repr=False)
class Address:
    """How to start or reach one server.

    Any field but `name` may contain a secret, so no other is ever shown, even by `repr`.

    Attributes:
        name: What messages call the server.
        transport: How to talk to it.
        target: The command, or the URL.
        args: The command's arguments.
        env: The variables that the command gets besides the few that it inherits.
        cwd: The absolute path of the folder in which the command starts.
        headers: The headers to send to the URL.
    """

    name: str
    transport: Transport
    target: str
    args: tuple[str, ...]
    env: Mapping[str, str]
    cwd: str | None
    headers: Mapping[str, str]

    @cached_property
    def mask(self) -> Callable[[str], str]:
        """A function that hides this address's secrets in any text that the server sends back."""
        settings = [*self.env.items(), *self.headers.items()]
        previous = ""
        for argument in self.args:
            flag, equals, value = argument.partition("=")
            if equals and flag.startswith("-"):  # --token=VALUE
                settings.append((flag, value))
            elif previous.startswith("-"):  # --token VALUE
                settings.append((previous, argument))
            else:
                settings.append(("", argument))
            previous = argument
        if self.transport != "stdio":
            settings += [("", self.target), *parse_qsl(urlsplit(self.target).query)]
        return masker(settings)


def address_of(
    target: str | os.PathLike[str],
    args: Sequence[str | os.PathLike[str]],
    env: Mapping[str, str],
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str],
    transport: Transport | None,
    name: str | None,
) -> Address:
    """Check these arguments of `MCPServer`, and return the address that they describe.

    Raises:
        ConfigError: An argument is invalid, or does not suit the kind of target.
    """
    target = os.fspath(target).strip() if isinstance(target, str | os.PathLike) else ""
    if not target:
        raise ConfigError("An MCP server is a command or a URL, as in MCPServer('uvx', ['NAME']).")
    if isinstance(args, str) or not all(isinstance(arg, str | os.PathLike) for arg in args):
        raise ConfigError("An MCP server's args must be a list of strings.")
    if transport not in (None, *get_args(Transport)):
        raise ConfigError(f"transport must be stdio, http or sse, not {transport!r}.")
    for key, value in (*env.items(), *headers.items()):
        if not isinstance(value, str):
            raise ConfigError(f"The value of {key!r} must be text, not {type(value).__name__}.")
    headers = {key: value.strip() for key, value in headers.items()}
    for key, value in headers.items():
        if not HEADER_NAME.fullmatch(key):
            # The name is not quoted, since it may be a whole "Name: secret" line.
            raise ConfigError("A header's name must be one word, such as Authorization.")
        if not (value.isascii() and value.isprintable()):
            raise ConfigError(f"The header {key} must be one line of ASCII text.")

    if transport == "stdio" or (transport is None and not re.match(r"\w+://", target)):
        if headers:
            raise ConfigError("headers are for a server with a URL. Give a command its env.")
        target = os.path.expanduser(target)
        transport = "stdio"
        default_name = os.path.basename(target).partition(" ")[0]
    else:
        if args or env or cwd:
            raise ConfigError("args, env and cwd are for a command. Give a URL its headers.")
        default_name, path = _host_and_path(target)
        if transport is None:
            transport = "sse" if path.rstrip("/").endswith("/sse") else "http"
    folder = None if cwd is None else os.path.abspath(os.path.expanduser(cwd))
    words = tuple(_with_home(os.fspath(arg)) for arg in args)
    return Address(name or default_name, transport, target, words, dict(env), folder, headers)


def _with_home(argument: str) -> str:
    """Expand the `~` of a path, also after `--flag=`, since no shell is there to do it."""
    flag, equals, value = argument.partition("=")
    if equals and flag.startswith("-"):
        return f"{flag}={os.path.expanduser(value)}"
    return os.path.expanduser(argument)


def _host_and_path(url: str) -> tuple[str, str]:
    """Return a URL's host and port, without any user name or password, and its path."""
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.netloc.rpartition("@")[2], parts.path
    except ValueError:
        pass
    raise ConfigError("An MCP server's URL must be like https://HOST/mcp or http://HOST:PORT/mcp.")
