"""Whether a session's holder is alive, as the operating system sees it.

Each open store locks a file of its own, and the system drops that lock the instant the process
dies. Unlike a process id this works between containers, and unlike a timeout it needs no
heartbeat. The lock is SQLite's: it is portable, and a tool's forked child does not inherit it.

Beside that file, a holder keeps an empty *marker*, whose name has the inodes of the store's files
that it has open. If one of those is then deleted or replaced, the marker keeps other processes from
opening a mixture of old and new files, which would corrupt the store.

Call `announce` and `repair` only inside a write transaction, which keeps one process from deleting
a file that another has made but not yet locked.
"""

import os
import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from tallyloop import _fork
from tallyloop.loop.ids import new_id
from tallyloop.store.sqlite import failures
from tallyloop.store.sqlite.identity import MISSING, Inodes, inode_at, inodes_at
from tallyloop.store.sqlite.wal_locks import WalLocks

# The holder, the three inodes, and an id that keeps any name from being used twice.
_MARKER = re.compile(r"([^.]+)\.(-?\d+)\.(-?\d+)\.(-?\d+)\.[^.]+")


class Liveness:
    """The lock files of one store, which are in the folder `STORE-holders`.

    A store in memory has no path and needs no files, since no other process can see it.
    """

    def __init__(self, store_path: Path | None, wal_locks: WalLocks) -> None:
        self._folder = None if store_path is None else _folder_of(store_path)
        self._wal_locks = wal_locks
        self._name: str | None = None
        self._lock: sqlite3.Connection | None = None
        self._locked_file = ""
        self._locked_inode = MISSING
        self._marker: Path | None = None

    def announce(self, inodes: Inodes | None) -> str:
        """Lock this process's file if it is not locked yet, and return its name as a holder."""
        if self._name is None:
            name = f"{os.getpid()}-{new_id()}"
            if self._folder is not None:
                self._folder.mkdir(exist_ok=True)
                self._delete_files_of_dead_holders(self._folder)
                self._lock_file(self._folder / name)
                self._wal_locks.set_holder(name, alive=True)
            self._name = name
            if inodes is not None:
                self.repair(inodes)
        return self._name

    def repair(self, inodes: Inodes) -> None:
        """If this process is a holder, make whichever of its files it lacks.

        Something that cleans up old files may have deleted them. That does not end a lease: if a
        rival took a session meanwhile, the next write to that session finds out.
        """
        if self._name is None or self._folder is None:
            return
        if inode_at(self._locked_file) != self._locked_inode:
            self._folder.mkdir(exist_ok=True)
            self._lock_file(self._folder / self._name)
            self.remove_marker()
        if self._marker is None or inode_at(self._marker) == MISSING:
            marker = self._folder / ".".join([self._name, *map(str, inodes), new_id()])
            marker.touch()
            self._marker = marker

    def remove_marker(self) -> None:
        """Call this before closing the connection, which may delete the store's side files."""
        marker = self._marker
        self._marker = None
        if marker is not None:
            with suppress(OSError):
                marker.unlink()

    def is_this_process(self, holder: str) -> bool:
        return holder == self._name

    def is_alive(self, holder: str) -> bool:
        """Return whether the holder still has its lock.

        Raises:
            OSError, sqlite3.Error: It cannot be told, as when this process is out of descriptors.
        """
        if self._folder is None:
            return False
        file = self._folder / holder
        return _is_locked(file) or self._wal_locks.has_holder(holder)

    def withdraw(self) -> None:
        """Unlock and delete this process's file, which ends every lease that it still has."""
        self.remove_marker()
        lock, name = self._lock, self._name
        self._lock = None
        self._name = None
        if lock and name:
            self._wal_locks.set_holder(name, alive=False)
            lock.close()
            with suppress(OSError):
                os.unlink(self._locked_file)

    def disown(self, *, may_close: bool) -> None:
        """In a forked child, stop being the parent's holder, and leave its files in place.

        Args:
            may_close: Whether no other thread was using the lock's connection at the fork.
        """
        lock = self._lock
        self._lock = None
        self._name = None
        self._marker = None
        if lock and may_close:
            # Until it is closed, SQLite answers from memory that the file is locked, even after
            # the parent has died. Closing it writes nothing, and the real lock is the parent's.
            lock.close()
        elif lock:
            _fork.never_collect(lock)

    def _lock_file(self, file: Path) -> None:
        lock = sqlite3.connect(file, check_same_thread=False)
        try:
            inode = os.stat(file).st_ino
            lock.execute("PRAGMA journal_mode = MEMORY")
            lock.execute("BEGIN EXCLUSIVE")
        except BaseException:
            lock.close()
            raise
        if self._lock is not None:
            self._lock.close()
        self._lock = lock
        self._locked_file = str(file)
        self._locked_inode = inode

    def _delete_files_of_dead_holders(self, folder: Path) -> None:
        for file in folder.iterdir():
            with suppress(OSError, sqlite3.Error):  # If in doubt, the file stays.
                marker = _MARKER.fullmatch(file.name)
                if not self.is_alive(marker[1] if marker else file.name):
                    file.unlink()


def holder_of_other_files(store_path: Path) -> str | None:
    """Return a live holder that has files open to which the store's paths no longer lead."""
    folder = _folder_of(store_path)
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    inodes = inodes_at(store_path)
    for name in names:
        marker = _MARKER.fullmatch(name)
        if marker is None or tuple(map(int, marker.groups()[1:])) == inodes:
            continue
        # A holder that was merely closing the store has removed its marker by now.
        if _is_locked(folder / marker[1]) and inode_at(folder / name) != MISSING:
            return marker[1]
    return None


def _folder_of(store_path: Path) -> Path:
    return Path(f"{store_path}-holders")


def _is_locked(file: Path) -> bool:
    """Say whether a file is locked. It is, unless it is missing or we can take its lock."""
    if inode_at(file) == MISSING:
        return False
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.Error as error:
        if failures.is_busy(error):
            return True
        # SQLite reads a file, and so can find fault with it, only once it has the lock.
        if failures.primary_code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return False
        is_readable = os.access(file, os.R_OK)
        if inode_at(file) == MISSING:
            return False
        if not is_readable:
            return True  # It is another user's, so assume that its holder is alive.
        raise
    return False
