"""`tallyloop approve`: let the calls that wait for approval run."""

import sys
from typing import Any

import click

from tallyloop.cli.argument_edits import parse_arguments, parse_change
from tallyloop.cli.decisions import approval, edited_approval
from tallyloop.cli.flags import session_argument
from tallyloop.cli.resumption import all_option, calls_argument, decide_and_resume, decision_options
from tallyloop.cli.text_input import read_text


@click.command()
@session_argument
@calls_argument
@all_option
@click.option(
    "--arguments",
    metavar="JSON",
    help="Run one call with these in place of all its arguments. - reads standard input.",
)
@click.option(
    "--set",
    "changes",
    type=parse_change,
    multiple=True,
    metavar="NAME=VALUE",
    help="Run one call with this argument changed. May be repeated.",
)
@decision_options
def approve(
    session: str,
    calls: tuple[str, ...],
    all_calls: bool,
    arguments: str | None,
    changes: tuple[tuple[str, str], ...],
    **options: Any,
) -> None:
    """Let waiting calls run, then resume. If only one waits, it need not be named."""
    if arguments is None and not changes:
        decision = approval(calls, all_calls, options["by"])
        sys.exit(decide_and_resume(decision, session, names_calls=bool(calls), **options))
    if arguments is not None and changes:
        raise click.UsageError("--arguments replaces them all and --set changes some. Give one.")
    if all_calls or len(calls) > 1:
        raise click.UsageError("--arguments and --set are for one call. Name that call alone.")
    whole = None if arguments is None else parse_arguments(read_text(arguments, "JSON"))
    decision = edited_approval(calls[0] if calls else None, whole, dict(changes), options["by"])
    sys.exit(decide_and_resume(decision, session, names_calls=bool(calls), **options))
