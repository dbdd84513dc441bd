"""Decisions on the calls that a paused run waits for: an approval, a denial or a result."""

import getpass
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeAlias

from tallyloop import ConfigError, Pending, Session, StoredDecision, Wait
from tallyloop.cli.argument_edits import with_changes
from tallyloop.cli.pending import describe_pending

# Records a decision in an open session. It runs nothing, so the session needs no model or tools.
Decision: TypeAlias = Callable[[Session], Awaitable[None]]


def decider(by: str | None) -> str | None:
    """Return who is recorded as deciding, given `--by`: by default the user who is logged in."""
    if by is not None:
        return by or None
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under a user id that has no name.
        return None


def approval(call_ids: Sequence[str], all_calls: bool, by: str | None = None) -> Decision:
    """Return the decision to approve the named calls, all that wait, or the only one that does."""

    async def approve(session: Session) -> None:
        await session.approve(
            *_choose(session, call_ids, all_calls, [Wait.APPROVAL]), by=decider(by)
        )

    return approve


def edited_approval(
    call_id: str | None,
    arguments: Mapping[str, Any] | None,
    changes: Mapping[str, str],
    by: str | None,
) -> Decision:
    """Return the decision to approve one call with other arguments.

    Args:
        call_id: The call, or None for the only one that waits.
        arguments: All the arguments that it is to run with, or None to apply `changes`.
        changes: The text of the new value of each argument that changes.
        by: The `--by` flag.
    """

    async def approve(session: Session) -> None:
        waiting = [pending for pending in await session.pending() if pending.wait is Wait.APPROVAL]
        if call_id is None and len(waiting) > 1:
            raise ConfigError(
                f"{len(waiting)} calls are waiting. Name the one whose arguments change.\n"
                + "\n".join(map(describe_pending, waiting))
            )
        named = [] if call_id is None else [call_id]
        edited = arguments
        if edited is None:
            edited = await _changed_arguments(session, call_id, waiting, changes)
        await session.approve(*named, arguments=edited, by=decider(by))

    return approve


async def _changed_arguments(
    session: Session, call_id: str | None, waiting: Sequence[Pending], changes: Mapping[str, str]
) -> dict[str, Any]:
    """A call that is decided already gets the same arguments again, so a repeat is harmless."""
    decided = reversed(await session.decisions())
    candidates: list[Pending | StoredDecision] = [*waiting, *decided]
    for candidate in candidates:
        call = candidate.call
        if call_id in (None, call.id):
            state = await session.store.state(candidate.session or session.id)
            schemas = {spec.name: spec.parameters for spec in state.prefix.tools}
            return with_changes(call.arguments or {}, changes, schemas.get(call.name, {}))
    return {}  # There is no such call, which `Session.approve` goes on to say.


def denial(
    call_ids: Sequence[str], all_calls: bool, reason: str, by: str | None = None
) -> Decision:
    """Return the decision to deny the named calls, all that wait, or the only one that does."""

    async def deny(session: Session) -> None:
        chosen = _choose(session, call_ids, all_calls, [Wait.APPROVAL, Wait.RESULT])
        await session.deny(*chosen, reason=reason, by=decider(by))

    return deny


def supplied_result(call_id: str, result: str, *, error: bool, by: str | None = None) -> Decision:
    """Return the decision to give a call this result."""

    async def supply(session: Session) -> None:
        await session.supply(call_id, result, error=error, by=decider(by))

    return supply


def unless_new_calls_wait(decision: Decision, seen: Sequence[Pending]) -> Decision:
    """Return `decision`, made to fail if a call that is not in `seen` now waits for one.

    A decision that names no call may have waited for a worker, whose run went on meanwhile.
    """
    seen_ids = {pending.id for pending in seen}

    async def decide(session: Session) -> None:
        waiting = session.agent.state.pending
        # An unknown outcome is only ever decided by name.
        ids = {pending.id for pending in waiting if pending.wait is not Wait.OUTCOME}
        if ids - seen_ids:
            raise ConfigError(
                "More calls have begun to wait since this command started, so nothing was decided. "
                "Name those that you mean.\n" + "\n".join(map(describe_pending, waiting))
            )
        await decision(session)

    return decide


def _choose(
    session: Session, call_ids: Sequence[str], all_calls: bool, kinds: Sequence[Wait]
) -> Sequence[str]:
    """Return the ids of the calls that are meant. It is an error to leave that in doubt."""
    if call_ids and all_calls:
        raise ConfigError("Name the calls or give --all, not both.")
    if call_ids:
        return call_ids
    waiting = [pending for pending in session.agent.state.pending if pending.wait in kinds]
    if len(waiting) > 1 and not all_calls:
        raise ConfigError(
            f"{len(waiting)} calls are waiting. Name those that you mean, or give --all.\n"
            + "\n".join(map(describe_pending, waiting))
        )
    return [pending.id for pending in waiting]
