"""What `resume`, `approve`, `deny` and `supply` share: going on with a run, here or on workers."""

import asyncio
import sys
from typing import Any

import click

from tallyloop import AgentState, ConfigError, Session, Store, open_store
from tallyloop.cli.decisions import Decision, unless_new_calls_wait
from tallyloop.cli.exit_codes import EXIT_DONE
from tallyloop.cli.flags import (
    AgentFlags,
    Command,
    QueueFlags,
    any_given,
    queue_options,
    run_options,
)
from tallyloop.cli.local_run import resume_locally
from tallyloop.cli.pending import describe_pending, pending_json
from tallyloop.cli.stores import refuse_subagent
from tallyloop.cli.terminal import write_json, write_note
from tallyloop.frontend import require_name

calls_argument = click.argument("calls", nargs=-1, metavar="[CALL]...")
all_option = click.option("--all", "all_calls", is_flag=True, help="Every call that waits.")


def decision_options(command: Command) -> Command:
    """Add the flags that a command passes on to `decide_and_resume`."""
    no_resume = click.option(
        "--no-resume", is_flag=True, help="Only record it, for another program to resume the run."
    )
    by = click.option(
        "--by",
        type=_parse_by,
        metavar="NAME",
        help="Who decides, for the record. Default: your login name.",
    )
    return by(no_resume(run_options(queue_options(command))))


def _parse_by(text: str) -> str:
    if text:
        require_name("The name", text)
    return text


def resume_run(
    session_id: str,
    queue: QueueFlags,
    db: str | None,
    as_json: bool,
    flags: AgentFlags,
    decision: Decision | None = None,
    by: str | None = None,
) -> int:
    """Record any decision, go on with the session's run, and return the exit code.

    A run that was submitted goes on in its worker or server, unless `flags` say how to run it here.
    """
    if not any_given(flags) and asyncio.run(_belongs_to_workers(open_store(db), session_id)):
        from tallyloop.cli.queue_client import QueueClient

        return asyncio.run(QueueClient(queue, db, as_json).resume(session_id, decision))
    return resume_locally(session_id, db, as_json, flags, decision, by)


def decide_and_resume(
    decision: Decision,
    session_id: str,
    *,
    names_calls: bool,
    by: str | None,
    no_resume: bool,
    queue: QueueFlags,
    db: str | None,
    as_json: bool,
    **flags: Any,
) -> int:
    """Record a decision, go on with the run unless `no_resume`, and return the exit code.

    `names_calls` says whether the user gave the calls' ids. If not, the decision is only for calls
    that wait already.
    """
    if not names_calls and not any_given(flags):  # With a run's options, a decision never waits.
        seen = asyncio.run(open_store(db).pending(session_id))
        decision = unless_new_calls_wait(decision, seen)
    if no_resume:
        if any_given(flags):
            raise click.UsageError("With --no-resume nothing runs, so leave out the run's options.")
        asyncio.run(_decide_only(open_store(db), session_id, decision, as_json))
        return EXIT_DONE

    reached_decision = False

    async def decide(session: Session) -> None:
        nonlocal reached_decision
        reached_decision = True
        await decision(session)

    try:
        return resume_run(session_id, queue, db, as_json, flags, decide, by)
    except ConfigError as error:
        if reached_decision:
            raise
        raise ConfigError(
            f"{error}\nNothing was decided. To decide without running, give --no-resume."
        ) from None


async def _decide_only(store: Store, session_id: str, decision: Decision, as_json: bool) -> None:
    from tallyloop.runner import retry_while_busy

    async def record() -> AgentState:
        async with Session(None, id=session_id, store=store) as session:
            await decision(session)
            return session.agent.state

    await refuse_subagent(store, session_id)
    if await store.pending(session_id):
        # A worker holds the session while it runs a call that was approved earlier.
        state = await retry_while_busy(record)
    else:
        # There is nothing to decide on, and so no reason to wait.
        state = await record()
    still_waiting = state.pending
    if as_json:
        write_json({"session": session_id, "pending": pending_json(still_waiting)}, sys.stdout)
    else:
        if state.run.submitted:
            write_note("Recorded. The run goes on by itself, in a runner or worker of its queue.")
        else:
            write_note("Recorded. The run has not been resumed.")
        for pending in still_waiting:
            write_note(describe_pending(pending))


async def _belongs_to_workers(store: Store, session_id: str) -> bool:
    """Return whether what there is to resume was submitted to a queue."""
    from tallyloop.runner import Inbox

    async with store:
        inbox = Inbox(store, session_id)
        if await inbox.route() is None:
            return False
        state = await store.state(session_id)
        if state.run.submitted:
            return True
        if state.can_reopen or not state.idle:  # A run that was started directly comes first.
            return False
        # If no run has ever started, there may be a prompt that failed to, which can be retried.
        return not state.run.id or await inbox.has_work()
