"""Where a chat's lines come from: a line editor, or a pipe."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from typing import TextIO

from tallyloop import InputError
from tallyloop.cli.terminal import write_note
from tallyloop.cli.text_input import not_utf8, open_stdin
from tallyloop.frontend import MAX_TEXT_BYTES


async def lines_from_editor(
    earlier_prompts: Iterable[str], commands: Iterable[str]
) -> AsyncIterator[str]:
    """Yield each line that is typed and is not blank, until Ctrl-D.

    Args:
        earlier_prompts: What the Up key recalls.
        commands: What the Tab key completes.
    """
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

    keys = KeyBindings()

    @keys.add("escape", "enter")  # A terminal sends Alt-Enter as these two keys.
    def start_a_new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    editor = PromptSession[str](
        "> ",
        history=InMemoryHistory(list(earlier_prompts)),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        key_bindings=keys,
    )
    while True:
        try:
            line = await editor.prompt_async(set_exception_handler=False)
        except KeyboardInterrupt:
            write_note("Ctrl-D or /quit ends the chat.")
            continue
        except EOFError:
            return
        if line.strip():
            yield line


async def lines_from_pipe() -> AsyncIterator[str]:
    """Yield each line of standard input that is not blank.

    Raises:
        InputError: The input is not UTF-8, or a line is too long.
    """
    stdin = open_stdin()
    while True:
        # The thread is a daemon, since an executor's would keep Ctrl-C waiting for the next line.
        future: Future[str] = Future()
        threading.Thread(target=_read_into, args=(future, stdin), daemon=True).start()
        line = await asyncio.wrap_future(future)
        if not line:
            return
        if line.strip():
            yield line.removesuffix("\n")


def _read_into(future: Future[str], stdin: TextIO) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(_read_line(stdin))
    except Exception as error:
        stdin.close()
        future.set_exception(error)


def _read_line(stdin: TextIO) -> str:
    try:
        line = stdin.readline(MAX_TEXT_BYTES + 1)
    except UnicodeError:
        raise not_utf8("input") from None
    if len(line) > MAX_TEXT_BYTES:
        raise InputError(f"A line is over the limit of {MAX_TEXT_BYTES // 2**20} MiB. Send less.")
    return line
