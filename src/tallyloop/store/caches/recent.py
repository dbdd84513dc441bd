"""What a process remembers of the sessions that it has let go of, to open them again cheaply."""

import threading
from collections import OrderedDict
from typing import Any

from tallyloop import _fork

# Even a short session takes some 40 KB here, and one that has dropped out loses little: it is
# opened from its snapshot. So the limit is low enough for a server's memory to level off early.
MAX_SESSIONS = 200
MAX_BYTES = 32_000_000
# A session that is left out for its size is next opened from its snapshot, and is smaller then.
_MAX_BYTES_EACH = MAX_BYTES // 2


class RecentSessions:
    """One value for each session, of which those that were kept longest ago are dropped first.

    Another process may change or erase a session at any time, so whoever takes a value from here
    must check it against the store.
    """

    def __init__(self) -> None:
        self._values: OrderedDict[tuple[str, str], tuple[Any, int]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, store_name: str, session: str) -> Any:
        """Return the value that was last kept for a session, or `None`."""
        value, _ = self._values.get((store_name, session), (None, 0))
        return value

    def keep(self, store_name: str, session: str, value: object, size: int) -> None:
        """Remember `value`, which stands for `size` bytes, in place of any earlier one."""
        with _fork.Uninterrupted(), self._lock:
            self._put((store_name, session), value, size)

    def grow(self, store_name: str, session: str, added: int) -> None:
        """Count `added` more bytes for a session's value, if it has one."""
        with _fork.Uninterrupted(), self._lock:
            if kept := self._values.get((store_name, session)):
                value, size = kept
                self._put((store_name, session), value, size + added)

    def drop(self, store_name: str, session: str) -> None:
        """Remember nothing of a session."""
        with _fork.Uninterrupted(), self._lock:
            self._remove((store_name, session))

    def _put(self, key: tuple[str, str], value: object, size: int) -> None:
        self._remove(key)
        if size > _MAX_BYTES_EACH:
            return
        self._values[key] = (value, size)
        self._bytes += size
        while len(self._values) > MAX_SESSIONS or self._bytes > MAX_BYTES:
            self._remove(next(iter(self._values)))

    def _remove(self, key: tuple[str, str]) -> None:
        _, size = self._values.pop(key, (None, 0))
        self._bytes -= size


# This outlives any `Store`, of which a program that names its store by path keeps none.
OF_THIS_PROCESS = RecentSessions()
