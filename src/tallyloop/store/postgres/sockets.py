"""Opening the driver's connections so that a forked child keeps none of them alive.

A child inherits its parent's sockets. If it closed one through the driver, the server would end
the parent's connection. If it left one alone, the server would not notice the parent's death, and
would keep the locks of its last transaction. So the child gives up its copy of each socket, without
a word to the server, and never touches the driver's object again.
"""

import errno
import os
import socket
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakKeyDictionary

import psycopg

_CONNECT_ATTEMPTS = 3
_OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


class DriverConnection(psycopg.Connection[Any]):
    """The driver's connection, which knows whether it belongs to this process's parent."""

    process: int | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether another process opened it. This holds even if a fork ran no Python hooks."""
        return self.process != os.getpid()

    def __del__(self, *_: Any) -> None:
        # The driver would warn of a connection that was left open, as an inherited one must be.
        if not self.is_inherited:
            super().__del__()


# Each connection's descriptor, and what that refers to, since a closed one's number is reused.
_sockets: WeakKeyDictionary[DriverConnection, tuple[int, os.stat_result]] = WeakKeyDictionary()
_forks = 0


def connect(keywords: dict[str, Any]) -> DriverConnection:
    """Open a connection in autocommit mode, which prepares no statements."""
    attempts = 0
    while True:
        forks_before = _forks
        raw = DriverConnection.connect(
            **keywords, autocommit=True, cursor_factory=psycopg.RawCursor, prepare_threshold=None
        )
        raw.process = os.getpid()
        if hasattr(os, "fork"):
            _sockets[raw] = (raw.fileno(), os.fstat(raw.fileno()))
        attempts += 1
        # A child that was forked meanwhile has this socket, and does not know of it.
        if _forks == forks_before or attempts == _CONNECT_ATTEMPTS:
            return raw
        raw.close()


def is_out_of_descriptors(error: Exception) -> bool:
    """Return whether a lack of file descriptors is why `connect` raised `error`."""
    if isinstance(error, OSError):
        return error.errno in _OUT_OF_DESCRIPTORS
    # libpq reports the cause only as text, so we try for what it needs: a socket, and a second
    # descriptor to wait on it or to read a certificate.
    try:
        with ExitStack() as opened:
            for _ in range(2):
                opened.enter_context(socket.socket())
    except OSError as refusal:
        return refusal.errno in _OUT_OF_DESCRIPTORS
    return False


def _count_fork() -> None:
    global _forks
    _forks += 1


def _disown_sockets() -> None:
    for raw, (descriptor, status) in list(_sockets.items()):
        raw.process = None
        with suppress(OSError):  # It was closed before the fork.
            if os.path.samestat(os.fstat(descriptor), status):
                os.close(descriptor)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_count_fork, after_in_child=_disown_sockets)
