"""What the commands need to know about the store that `--db` names."""

import asyncio
import shlex
from collections.abc import Callable

from tallyloop import ConfigError, Store, open_store
from tallyloop.cli.terminal import write_note
from tallyloop.store import MEMORY


def open_to_read(db: str | None) -> Store:
    """Open a store for a report. A missing one reads as empty, so say that it is missing."""
    store = open_store(db)
    if not asyncio.run(store.exists()):
        write_note(
            f"There is no store at {store.name} yet. Check --db, or make one with `tallyloop run`."
        )
    return store


def is_in_memory(store: Store) -> bool:
    """Return whether the store ends with this process."""
    return store.name == MEMORY


async def refuse_subagent(store: Store, session_id: str) -> None:
    """Raise `ConfigError` if the session is a sub-agent's.

    Only the root session has the tools and the budget, and it passes decisions down.
    """
    root = await store.root_of(session_id)
    if root != session_id:
        raise ConfigError(
            f"Session {session_id} is a sub-agent of session {root}, and runs only as part of it. "
            f"Give this command {root} instead."
        )


class ShellCommands:
    """Writes the commands that we suggest, so that each works on the store that is in use.

    Args:
        db: The `--db` flag, or None if it was not given.
        store: The store. Its name is used in place of the flag, which may have a password.
    """

    def __init__(self, db: str | None, store: Store) -> None:
        self._db_flag = [] if db is None else ["--db", store.name]

    def line(self, *words: str) -> str:
        """Return `tallyloop` with these arguments, quoted for a shell."""
        return shlex.join(["tallyloop", *words, *self._db_flag])

    def for_session(self, session_id: str) -> Callable[..., str]:
        """Return a function that writes a command on this session, from its name and arguments."""
        return lambda name, *arguments: self.line(name, session_id, *arguments)
