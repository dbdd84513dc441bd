"""Writes the shell commands that pages print, so that each works exactly as it is copied."""

import os
import shlex
from itertools import groupby

from tallyloop import Store
from tallyloop.store import MEMORY


class Commands:
    """The commands for one store. A PostgreSQL store is named without its password."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def can_reach_store(self) -> bool:
        """Whether another process can open the store, which it cannot if that is in memory."""
        return self._store.name != MEMORY

    @property
    def may_need_password(self) -> bool:
        """Whether the store is on a server, which may ask for what no command shows."""
        return self.can_reach_store and self._store.path is None

    @property
    def db_flag(self) -> str:
        """The `--db` flag with its value."""
        return f"--db {quote(self._store.name)}"

    @property
    def python_store(self) -> str:
        """The store's name as a Python string."""
        return repr(self._store.name)

    def line(self, command: str, *arguments: str, no_resume: bool = False) -> str:
        """Return a `tallyloop` command with these positional arguments."""
        words = ["tallyloop", command, self.db_flag]
        if no_resume:
            words.append("--no-resume")
        if any(argument.startswith("-") and argument != "-" for argument in arguments):
            words.append("--")
        return " ".join([*words, *map(quote, arguments)])


def quote(word: str) -> str:
    """Quote a word for a POSIX shell.

    A path may have characters that would not survive being shown and copied, such as a control
    code or a byte that is not UTF-8. Those are left for `printf` to write.
    """
    quoted = ""
    for survives, characters in groupby(word, _survives_copying):
        run = "".join(characters)
        if survives:
            quoted += shlex.quote(run)
        else:
            octal = "".join(f"\\{byte:03o}" for byte in os.fsencode(run))
            quoted += f"\"$(printf '{octal}')\""
    return quoted


def _survives_copying(character: str) -> bool:
    return character.isprintable() or character == "\n"
