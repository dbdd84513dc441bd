"""`tallyloop replay`: run a stored or exported session against today's configuration."""

import asyncio
import os
import sys
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

from tallyloop import Blocked, Cancelled, CancelToken, open_store
from tallyloop.cli.exit_codes import (
    EXIT_BLOCKED,
    EXIT_DIFFERS,
    EXIT_DONE,
    EXIT_FAILED,
    EXIT_INTERRUPTED,
)
from tallyloop.cli.flags import run_options
from tallyloop.cli.local_run import cancelled_by_ctrl_c
from tallyloop.cli.outcomes import exit_code
from tallyloop.cli.pending import describe_with_commands
from tallyloop.cli.progress import Progress
from tallyloop.cli.session_setup import SessionSetup
from tallyloop.cli.stores import is_in_memory
from tallyloop.cli.terminal import write_json, write_warning
from tallyloop.frontend import combine_sinks, keys_optional

if TYPE_CHECKING:
    from tallyloop.replay import LiveReport, Recording, ReplayReport

_NUMBER = click.IntRange(min=1)


@click.command()
@click.argument("source", metavar="ID|FILE")
@click.option("--strict", is_flag=True, help="Also fail if a check lacked something, such as deps.")
@click.option("--live", is_flag=True, help="Go on with a real model, on a fork. This spends money.")
@click.option("--from-step", type=_NUMBER, metavar="N", help="With --live, from the Nth reply.")
@click.option("--from-turn", type=_NUMBER, metavar="N", help="Start at the Nth input.")
@click.option(
    "--allow",
    multiple=True,
    metavar="TOOL",
    help="With --live, let this tool really run. May be repeated.",
)
@click.option("--later-inputs", is_flag=True, help="With --live, send the later inputs too.")
@click.option("--fork", metavar="ID", help="With --live, the fork's id. Default: a new one.")
@run_options
def replay(
    source: str,
    strict: bool,
    live: bool,
    from_step: int | None,
    from_turn: int | None,
    allow: tuple[str, ...],
    later_inputs: bool,
    fork: str | None,
    db: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Find the first point at which an agent now departs from a stored or exported session.

    No model is called, no tool runs and nothing is written. The exit code is 0 if nothing has
    changed, and 5 if something has. A stored session remembers the options that it ran with.

    With --live, a fork goes on with a real model, by default from the first difference. A tool call
    that is in the recording gets its result, and any other runs only if --allow names its tool.
    """
    from tallyloop.replay import load_recording, read_recording

    if not live and any((from_step, allow, later_inputs, fork)):
        raise click.UsageError("--from-step, --allow, --later-inputs and --fork need --live.")
    if live and strict:
        raise click.UsageError("--strict is for a replay without --live.")
    if _names_a_file(source):
        recording, stored_id = load_recording(source), None
    else:
        recording, stored_id = asyncio.run(read_recording(open_store(db), source)), source
    with nullcontext() if live else keys_optional():
        setup = SessionSetup(stored_id, db, as_json, flags, resuming=stored_id is not None)
    options = setup.options
    was_made_by_command = stored_id is not None and options.folder is not None
    if not (options.agent or options.mcp or options.workspace or was_made_by_command):
        raise click.UsageError("Pass --agent FILE.py, with the configuration to try.")
    if not live:
        sys.exit(asyncio.run(_compare(setup, recording, from_turn or 1, strict=strict)))

    choices = {
        "step": from_step,
        "turn": from_turn,
        "allow": allow,
        "later_inputs": later_inputs,
        "id": fork,
    }
    with cancelled_by_ctrl_c() as cancel, setup.advising_on_flags():
        sys.exit(asyncio.run(_go_live(setup, recording, choices, cancel)))


def _names_a_file(source: str) -> bool:
    """A bare word is a session's id, even if the working folder has a file of that name."""
    if source.lower().endswith(".jsonl"):
        return True
    return ("." in source or os.sep in source) and os.path.exists(source)


async def _compare(
    setup: SessionSetup, recording: "Recording", from_turn: int, *, strict: bool
) -> int:
    from tallyloop.replay import replay_recording

    async with setup.closing_models():
        report = await replay_recording(recording, setup.config, from_turn=from_turn)
    _write_report(report, setup)
    if not report.same:
        return EXIT_DIFFERS
    if not report.totals.calls:
        return EXIT_FAILED  # There was nothing to replay, which must not count as a pass.
    avoidable = [each.what for each in report.unchecked if each.avoidable]
    if strict and avoidable:
        write_warning(f"--strict fails, as these could have been checked: {'; '.join(avoidable)}.")
        return EXIT_DIFFERS
    return EXIT_DONE


async def _go_live(
    setup: SessionSetup, recording: "Recording", choices: dict[str, Any], cancel: CancelToken
) -> int:
    from tallyloop.replay import go_live

    # The report has the answers, so they are not streamed as well.
    config = setup.config.replace(sink=combine_sinks(Progress(None), setup.config.sink))
    async with setup.closing_models():
        report = await go_live(
            recording,
            config,
            store=setup.store,
            cancel=cancel,
            on_fork=setup.remember_and_announce,
            **choices,
        )
    _write_report(report, setup)
    if not is_in_memory(setup.store):
        _advise(report, setup)
    if report.outcome is not None:
        return exit_code(report.outcome)
    if isinstance(report.error, Blocked):
        return EXIT_BLOCKED
    return EXIT_INTERRUPTED if isinstance(report.error, Cancelled) else EXIT_FAILED


def _write_report(report: "ReplayReport | LiveReport", setup: SessionSetup) -> None:
    if setup.as_json:
        write_json(report.as_dict(), setup.stdout)
    else:
        print(report, file=setup.stdout, flush=True)  # A report escapes its own text.


def _advise(report: "LiveReport", setup: SessionSetup) -> None:
    command = setup.shell.for_session(report.fork)
    if report.outcome is not None and report.outcome.pending:
        write_warning(describe_with_commands(report.outcome.pending, command))
    elif report.error is not None and not isinstance(report.error, Blocked):
        write_warning(f"To go on, with the same tools allowed: {command('resume')}")
