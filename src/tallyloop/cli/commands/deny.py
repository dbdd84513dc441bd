"""`tallyloop deny`: close waiting calls without running them."""

import sys
from typing import Any

import click

from tallyloop.cli.decisions import denial
from tallyloop.cli.flags import session_argument
from tallyloop.cli.resumption import all_option, calls_argument, decide_and_resume, decision_options
from tallyloop.cli.text_input import read_text


@click.command()
@session_argument
@calls_argument
@all_option
@click.option("--reason", default="", metavar="TEXT", help="For the model to read.")
@decision_options
def deny(
    session: str, calls: tuple[str, ...], all_calls: bool, reason: str, **options: Any
) -> None:
    """Refuse waiting calls, then resume. If only one waits, it need not be named."""
    decision = denial(calls, all_calls, read_text(reason, "reason"), options["by"])
    sys.exit(decide_and_resume(decision, session, names_calls=bool(calls), **options))
