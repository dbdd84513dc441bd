"""A chat: one open session, which takes each line as a prompt or as a slash command."""

import asyncio
import re
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tallyloop import Blocked, Document, Image, InputError, Session, TallyloopError, UserMessage
from tallyloop.cli.attachments import read_attachment, with_attachments
from tallyloop.cli.chat_input import lines_from_editor, lines_from_pipe
from tallyloop.cli.chat_status import status_line
from tallyloop.cli.commands.rewind import write_removed_turns
from tallyloop.cli.decisions import Decision, approval, denial, supplied_result
from tallyloop.cli.exit_codes import (
    EXIT_BLOCKED,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_STOPPED,
)
from tallyloop.cli.flags import AgentFlags
from tallyloop.cli.ledger_table import write_session_calls
from tallyloop.cli.local_run import (
    cancelled_by_ctrl_c,
    compact_and_report,
    refuse_if_paused,
    run_and_report,
)
from tallyloop.cli.run_report import RunReport
from tallyloop.cli.session_setup import SessionSetup
from tallyloop.cli.tables import Column, write_table
from tallyloop.cli.terminal import is_interactive, write_error, write_note, write_warning
from tallyloop.frontend import blocked_reason, is_input, read_documents

# A line that starts with a path, such as /etc/hosts, does not match, and so is a prompt.
_SLASH_COMMAND = re.compile(r"(?P<name>/[a-z]+)(?:\s+(?P<rest>.*))?", re.IGNORECASE | re.DOTALL)
_TURN_COUNT = re.compile("[1-9][0-9]{0,8}")
_HELP_ON_KEYS = (
    "Ctrl-C cancels a turn. Alt-Enter starts a new line. A leading space makes /text a prompt."
)


def run_chat(session_id: str | None, db: str | None, as_json: bool, flags: AgentFlags) -> int:
    """Chat until the input ends, and return the exit code."""
    setup = SessionSetup(session_id, db, as_json, flags, resuming=None)

    async def open_and_chat() -> int:
        async with setup.open_session() as session:
            await setup.prepare_new_run(session)
            await setup.remember_and_announce(session)
            chat = _Chat(setup, session)
            if is_interactive():
                return await chat.read_from_terminal()
            return await chat.read_from_pipe()

    return asyncio.run(open_and_chat())


class _ChatReport(RunReport):
    """Suggests slash commands in place of shell commands."""

    def _can_be_resumed(self) -> bool:
        return True  # Even a store in memory lasts as long as the chat.

    def _command(self, name: str, *arguments: str) -> str:
        return " ".join([f"/{name}", *arguments])

    def _advice_to_prompt_again(self) -> str:
        return "To go on, say so."

    async def _write_spending(self) -> None:
        """Write nothing, since the status line shows what has been spent."""


class _SlashCommand(NamedTuple):
    # It takes the rest of the line. One that bears on the run returns an exit code.
    perform: Callable[[str], Awaitable[int | None]]
    arguments: str
    summary: str


class _Chat:
    def __init__(self, setup: SessionSetup, session: Session) -> None:
        self._setup = setup
        self._session = session
        self._report = _ChatReport(setup, session)
        self._has_quit = False
        self._attached: list[Image | Document] = []  # These go with the next prompt.
        commands = [
            (
                "/attach",
                self._attach,
                "FILE",
                "Send a PDF, text file or image with the next prompt",
            ),
            ("/model", self._model, "SPEC [BASE_URL]", "Change the model"),
            ("/effort", self._effort, "LEVEL", "Change the effort: low, high, default..."),
            ("/compact", self._compact, "", "Shrink what the model sees"),
            ("/rewind", self._rewind, "[N]", "Remove the last turn, or N of them"),
            ("/usage", self._usage, "", "List the session's calls, with tokens and cost"),
            ("/resume", self._resume, "", "Go on with a turn that did not finish"),
            ("/approve", self._approve, "[CALL... | --all]", "Let waiting calls run"),
            ("/deny", self._deny, "[CALL | --all] [REASON]", "Refuse waiting calls"),
            ("/supply", self._supply, "CALL RESULT", "Give a waiting call its result"),
            ("/abandon", self._abandon, "", "Give up a paused turn"),
            ("/help", self._help, "", "Show this list"),
            ("/quit", self._quit, "", "End the chat, as Ctrl-D does"),
        ]
        self._commands = {
            name: _SlashCommand(perform, arguments, summary)
            for name, perform, arguments, summary in commands
        }

    async def read_from_terminal(self) -> int:
        """Take lines from a person. They have seen any failure, so the exit code is 0."""
        from tallyloop.cli.approval_prompt import prompts_on_stderr

        with prompts_on_stderr(), _ignoring_late_ctrl_c():
            write_note("/help lists the commands.")
            self._mention_unfinished_run()
            await self._write_status()
            earlier = [message.text for message in self._session.history if is_input(message)]
            async for line in lines_from_editor(earlier, self._commands):
                await self._handle(line)
                if self._has_quit:
                    break
                await self._write_status()
        return EXIT_DONE

    async def read_from_pipe(self) -> int:
        """Take lines from a pipe. The exit code is that of any failure, or else the last turn's."""
        last_code = EXIT_DONE
        codes: set[int] = set()
        async for line in lines_from_pipe():
            code = await self._handle(line)
            if code == EXIT_INTERRUPTED:  # Nobody is there to choose what comes next.
                return EXIT_INTERRUPTED
            if code is not None:
                codes.add(code)
                last_code = code
            if self._has_quit:
                break
        if EXIT_FAILED in codes:
            return EXIT_FAILED
        if EXIT_BLOCKED in codes:
            return EXIT_BLOCKED
        if self._session.agent.state.pending:
            return EXIT_STOPPED
        return last_code

    async def _handle(self, line: str) -> int | None:
        """Act on one line. An error is printed, and does not end the chat."""
        match = _SLASH_COMMAND.fullmatch(line.rstrip())
        try:
            with self._setup.advising_on_flags():
                if match is None:
                    return await self._answer(line)
                return await self._find_command(match["name"]).perform(match["rest"] or "")
        except Blocked as error:
            write_error(f"A hook blocked it: {error}")
            return EXIT_BLOCKED
        except TallyloopError as error:
            write_error(str(error))
            return EXIT_FAILED

    def _find_command(self, typed: str) -> _SlashCommand:
        name = typed.lower()
        if name == "/exit":
            name = "/quit"
        if name not in self._commands:
            raise InputError(f"There is no command {name}. /help lists them.")
        return self._commands[name]

    async def _answer(self, prompt: str) -> int:
        refuse_if_paused(self._session, self._report, "the prompt was not added")
        await self._setup.prepare_new_run(self._session)
        # They are let go first, so that a file which is refused does not block the next prompt.
        files, self._attached = self._attached, []
        return await self._run(with_attachments(prompt, files))

    async def _decide_and_resume(self, decision: Decision) -> int:
        await self._setup.prepare_resume(self._session, deciding=True)
        await decision(self._session)
        return await self._run(None)

    async def _run(self, prompt: UserMessage | None) -> int:
        self._setup.progress.has_streamed = False
        with cancelled_by_ctrl_c() as cancel:
            return await run_and_report(
                self._session, prompt, cancel, self._report, may_ask=is_interactive()
            )

    def _mention_unfinished_run(self) -> None:
        state = self._session.agent.state
        if state.pending:
            write_warning(f"The run is paused.\n{self._report.describe_waiting_calls()}")
        elif not state.idle and blocked_reason(state) is None:
            write_warning(
                "The last run was interrupted. /resume finishes it, and a prompt gives it up."
            )

    async def _write_status(self) -> None:
        write_note(await status_line(self._session, self._setup.options.effort))

    # The slash commands

    async def _attach(self, rest: str) -> None:
        if not rest:
            raise InputError("Write /attach FILE, and then the prompt on the next line.")
        file = read_attachment(rest.strip("'\""))  # A terminal quotes a path that is dropped on it.
        await read_documents(UserMessage([file]))
        self._attached.append(file)
        write_note(f"{file!r} goes with the next prompt.")

    async def _model(self, rest: str) -> None:
        words = rest.split()
        if len(words) not in (1, 2):
            raise InputError("Write /model SPEC, and then its base URL if it needs one.")
        base_url = words[1] if len(words) == 2 else None
        await self._setup.change_model(self._session, model=words[0], base_url=base_url)

    async def _effort(self, rest: str) -> None:
        level = rest.lower()
        if not level.isalpha():
            raise InputError("Write /effort LEVEL, such as low, high or default.")
        await self._setup.change_model(self._session, effort="" if level == "default" else level)

    async def _compact(self, _: str) -> int:
        with cancelled_by_ctrl_c() as cancel:
            return await compact_and_report(self._setup, self._session, cancel, self._report)

    async def _rewind(self, rest: str) -> None:
        turns = rest or "1"
        if not _TURN_COUNT.fullmatch(turns):
            raise InputError("Write /rewind, or /rewind N for N turns.")
        write_removed_turns(await self._session.rewind(int(turns)))

    async def _usage(self, _: str) -> None:
        write_session_calls(await self._session.calls(), self._session.id, sys.stderr)

    async def _resume(self, _: str) -> int:
        await self._setup.prepare_resume(self._session)
        return await self._run(None)

    async def _approve(self, rest: str) -> int:
        words = rest.split()
        call_ids = [word for word in words if word != "--all"]
        return await self._decide_and_resume(approval(call_ids, all_calls="--all" in words))

    async def _deny(self, rest: str) -> int:
        first_word, _, reason = rest.partition(" ")
        state = self._session.agent.state
        # The id of a call that is decided already must not pass for a reason to deny another.
        known_ids = {*state.run.verdicts, *(pending.id for pending in state.pending)}
        if first_word == "--all":
            decision = denial([], all_calls=True, reason=reason)
        elif first_word in known_ids:
            decision = denial([first_word], all_calls=False, reason=reason)
        else:
            decision = denial([], all_calls=False, reason=rest)
        return await self._decide_and_resume(decision)

    async def _supply(self, rest: str) -> int:
        call_id, _, result = rest.partition(" ")
        if not result:
            raise InputError("Write /supply CALL RESULT.")
        return await self._decide_and_resume(supplied_result(call_id, result, error=False))

    async def _abandon(self, _: str) -> int:
        await self._session.abandon()
        return EXIT_DONE

    async def _help(self, _: str) -> None:
        rows = [
            (f"{name} {command.arguments}", command.summary)
            for name, command in self._commands.items()
        ]
        write_table([Column("command"), Column("does")], rows, sys.stderr)
        write_note(_HELP_ON_KEYS)

    async def _quit(self, _: str) -> None:
        self._has_quit = True


@contextmanager
def _ignoring_late_ctrl_c() -> Iterator[None]:
    """Keep a Ctrl-C that comes just too late for its turn from ending the chat."""
    # Unlike `SIG_IGN`, a handler is not inherited by the programs that tools start.
    previous_handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)
