"""Pools HTTP connections across all the models on one event loop.

A model that is made for a single web request therefore still finds an open connection. A model that
is never closed leaks nothing, because the connections are closed when their loop is. A forked child
neither uses its parent's connections nor keeps them open.
"""

import asyncio
import math
import os
import socket
from asyncio.selector_events import BaseSelectorEventLoop
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import Context
from functools import partial
from weakref import WeakSet, WeakValueDictionary

import aiohttp

from tallyloop import _fork

CONNECT_TIMEOUT = 30.0


class _LoopClients:
    """The HTTP clients of one event loop, and the objects that are using them."""

    def __init__(self) -> None:
        self.users: WeakSet[object] = WeakSet()
        self.is_open = True
        self._loop = asyncio.get_running_loop()
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._is_inherited = False
        self.pooled = _new_client(self._sockets, reuse=True)
        self.unpooled = _new_client(self._sockets, reuse=False)
        self.lifetime = self._until_loop_ends()
        _fork.in_child(self, _LoopClients._disown)

    async def _until_loop_ends(self) -> AsyncGenerator[None, None]:
        """Stay suspended until the loop ends, and then close the clients.

        `asyncio.run` closes a loop's suspended generators while the loop can still do work.
        """
        try:
            yield
        finally:
            self.is_open = False
            if not self._is_inherited:
                await self.pooled.close()
                await self.unpooled.close()

    def close_without_loop(self) -> None:
        """Close everything at once, if the loop has been closed and so can do no more work."""
        if not (self.is_open and self._loop.is_closed()):
            return
        if isinstance(self._loop, BaseSelectorEventLoop):  # Others close their own transports.
            for connection in list(self._sockets):
                _close_transport(self._loop, connection)
        # Once its loop is closed, aiohttp only marks a client as closed, and awaits nothing.
        for closing in (self.pooled.close(), self.unpooled.close(), self.lifetime.aclose()):
            with suppress(StopIteration, RuntimeError):
                closing.send(None)

    def _disown(self) -> None:
        """In a forked child, point the descriptors of the parent's sockets at the null device.

        Closing them would let their numbers be reused while the parent's objects still have them.
        """
        self._is_inherited = True
        self.is_open = False
        _fork.never_collect(self, self.pooled.connector, self.unpooled.connector)
        self.pooled.detach()
        self.unpooled.detach()
        with suppress(OSError), open(os.devnull, "rb") as nothing:
            for connection in self._sockets:
                if connection.fileno() >= 0:
                    os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)


class _LoopWatcher:
    """Notices `loop.close()`, for which asyncio has no hook.

    Only a timer that never fires refers to this object, and closing a loop drops its timers.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.clients: _LoopClients | None = None
        loop.call_later(math.inf, id, self, context=Context())

    def __del__(self) -> None:
        if self.clients is not None:
            self.clients.close_without_loop()


# The keys are the loops' ids, so that a loop which is dropped without being closed is collected.
_watchers: WeakValueDictionary[int, _LoopWatcher] = WeakValueDictionary()


def _new_client(sockets: WeakSet[socket.socket], *, reuse: bool) -> aiohttp.ClientSession:
    new_socket = partial(_new_socket, sockets)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not reuse, socket_factory=new_socket),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _new_socket(sockets: WeakSet[socket.socket], address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, _, _ = address
    connection = socket.socket(family, kind, protocol)
    sockets.add(connection)
    return connection


def _close_transport(loop: BaseSelectorEventLoop, connection: socket.socket) -> None:
    """Close a socket of a closed loop, without waking any task that was waiting for it.

    A transport's public methods all need its loop, and one that is collected unclosed gives a
    `ResourceWarning`. Should asyncio's private names change, that warning is the only harm.
    """
    with suppress(AttributeError, KeyError):
        transport = loop._transports[connection.fileno()]  # type: ignore[attr-defined]
        transport._sock = None
        protocol = transport.get_protocol()
        if isinstance(protocol, SSLProtocol):
            protocol._app_transport._closed = True
    connection.close()


def _open_clients() -> _LoopClients | None:
    watcher = _watchers.get(id(asyncio.get_running_loop()))
    if watcher is None or watcher.clients is None or not watcher.clients.is_open:
        return None
    return watcher.clients


def _new_clients() -> _LoopClients:
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(id(loop))
    if watcher is None:
        watcher = _watchers[id(loop)] = _LoopWatcher(loop)
    watcher.clients = _LoopClients()
    return watcher.clients


async def client_for(user: object, *, reuse: bool) -> aiohttp.ClientSession:
    """Return the running loop's HTTP client, which the caller must not close.

    Args:
        user: The object that needs the client. It may pass itself to `release` when it is done.
        reuse: False returns a client that opens a new connection for each request.
    """
    clients = _open_clients()
    if clients is None:
        clients = _new_clients()
        await anext(clients.lifetime)
    clients.users.add(user)
    return clients.pooled if reuse else clients.unpooled


async def release(user: object) -> None:
    """Note that `user` is done, and close this loop's connections if it was the last user."""
    clients = _open_clients()
    if clients is None:
        return
    clients.users.discard(user)
    if not clients.users:
        await clients.lifetime.aclose()
