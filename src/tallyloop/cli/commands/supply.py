"""`tallyloop supply`: give a waiting call its result."""

import sys
from typing import Any

import click

from tallyloop import Session
from tallyloop.cli.decisions import Decision, supplied_result
from tallyloop.cli.flags import session_argument
from tallyloop.cli.resumption import decide_and_resume, decision_options
from tallyloop.cli.terminal import write_warning
from tallyloop.cli.text_input import read_text


@click.command()
@session_argument
@click.argument("call")
@click.argument("result")
@click.option("--error", is_flag=True, help="The call failed, and RESULT says how.")
@decision_options
def supply(session: str, call: str, result: str, error: bool, **options: Any) -> None:
    """Give a waiting call its result, then resume.

    This is for a client-side tool, or a call whose outcome is unknown. A RESULT of - is read from
    standard input. With --no-resume, or for a run on workers, no hook sees it.
    """
    decision = supplied_result(call, read_text(result, "result"), error=error, by=options["by"])
    if options["no_resume"]:
        decision = _warning_of_skipped_hooks(decision)
    sys.exit(decide_and_resume(decision, session, names_calls=True, **options))


def _warning_of_skipped_hooks(decision: Decision) -> Decision:
    """Return the decision, followed by a warning if the session remembers an agent file."""

    async def decide_and_warn(session: Session) -> None:
        await decision(session)
        remembered = await session.store.options(session.id)
        if agent_file := remembered.get("agent"):
            write_warning(f"No hook saw the result, as --no-resume does not load {agent_file}.")

    return decide_and_warn
