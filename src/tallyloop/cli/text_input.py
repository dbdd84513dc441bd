"""Reading a prompt, result or reason from an argument or from standard input."""

import os
import select
import stat
import struct
import sys
from typing import TextIO

import click

from tallyloop import InputError
from tallyloop.cli.terminal import write_note, write_warning
from tallyloop.frontend import MAX_TEXT_BYTES, checked_input

_STDIN = 0
# CI, ssh and parent processes often leave a pipe open and never write to it, so the wait for a
# pipe's first byte must end.
_FIRST_BYTE_SECONDS = 3.0

stdin_option = click.option(
    "--stdin/--no-stdin",
    default=None,
    help="Add standard input to PROMPT however late it comes, or leave it unread. By default it is "
    f"added if it begins within {_FIRST_BYTE_SECONDS:g} seconds.",
)


def open_stdin() -> TextIO:
    """Open standard input as UTF-8, whatever the locale, and skip any byte order mark."""
    return open(_STDIN, encoding="utf-8-sig", closefd=False)


def read_text(argument: str, what: str) -> str:
    """Return the argument itself, or standard input if the argument is `-`.

    If input is waiting beside any other argument, a warning says that it was not read.

    Args:
        argument: The argument as it was given.
        what: What an error message calls the text, such as "prompt".

    Raises:
        InputError: The text is not UTF-8.
    """
    if argument == "-":
        return _read_stdin(what)
    if _is_redirected() and _has_unread_bytes():
        write_warning(f"Standard input was not read. To read it, give - as the {what}.")
    return _checked_argument(argument, what)


def read_prompt(argument: str, stdin: bool | None = None) -> str:
    """Return a prompt: the argument and then any piped text, or only that text for `-`.

    Args:
        argument: The argument as it was given.
        stdin: Whether to read standard input beside the argument, or `None` to read it if it seems
            to be meant for this command.

    Raises:
        InputError: The prompt is empty, too long or not UTF-8.
    """
    if argument == "-":
        if stdin is False:
            raise InputError("A prompt of - is read from standard input. Leave out --no-stdin.")
        return checked_input(_read_stdin("prompt")).text
    parts = [_checked_argument(argument, "prompt")]
    if stdin is None:
        stdin = _is_input_offered()
    if stdin:
        parts.append(_read_stdin("piped input"))
    return checked_input("\n\n".join(part for part in parts if part.strip())).text


def _checked_argument(argument: str, what: str) -> str:
    try:
        argument.encode()  # Bytes of an argument that are not UTF-8 arrive as lone surrogates.
    except UnicodeError:
        raise not_utf8(what) from None
    return argument


def _read_stdin(what: str) -> str:
    if sys.stdin is None:
        raise InputError(f"Standard input is closed, so the {what} cannot be read from it.")
    try:
        with open_stdin() as stdin:
            # One character past the limit is enough for the session to refuse the text.
            return stdin.read(MAX_TEXT_BYTES + 1)
    except UnicodeError:
        raise not_utf8(what) from None


def not_utf8(what: str) -> InputError:
    """Return the error for a text, such as the "prompt", that cannot be decoded."""
    return InputError(f"The {what} is not UTF-8 text. Save or convert it as UTF-8.")


def _is_input_offered() -> bool:
    """Decide whether to add standard input to a prompt, and tell the user if there may be any."""
    if not _is_redirected():
        return False
    if _is_file():
        if _has_unread_bytes() and os.lseek(_STDIN, 0, os.SEEK_CUR) > 0:
            # A shell's `while read` loop is the usual reader, and the other lines are its own.
            _warn_of_unread_input("another program has begun to read it")
            return False
    elif sys.platform == "win32":  # There, `select` works only on sockets.
        _warn_of_unread_input("it is a pipe that may never end")
        return False
    elif not select.select([_STDIN], [], [], _FIRST_BYTE_SECONDS)[0]:
        _warn_of_unread_input(f"nothing came within {_FIRST_BYTE_SECONDS:g} seconds")
        return False
    if not _has_unread_bytes():
        return False
    write_note("Reading standard input to its end, to add to the prompt. --no-stdin leaves it.")
    return True


def _warn_of_unread_input(reason: str) -> None:
    write_warning(
        f"Standard input was not read, as {reason}. "
        "Pass --stdin to add it to the prompt, or --no-stdin to leave it."
    )


def _is_redirected() -> bool:
    """Say whether standard input is a file, pipe or socket, and so no terminal or null device."""
    if sys.stdin is None:
        return False
    mode = os.fstat(_STDIN).st_mode
    return stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _is_file() -> bool:
    return stat.S_ISREG(os.fstat(_STDIN).st_mode)


def _has_unread_bytes() -> bool:
    """Say whether redirected input has bytes ready, without taking any of them."""
    if _is_file():
        return os.lseek(_STDIN, 0, os.SEEK_CUR) < os.fstat(_STDIN).st_size
    if sys.platform == "win32":
        return False
    import fcntl
    import termios

    (count,) = struct.unpack("i", fcntl.ioctl(_STDIN, termios.FIONREAD, struct.pack("i", 0)))
    return bool(count)
