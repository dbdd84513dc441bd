"""Describing the calls that a paused run waits for, to a person or to a script."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from tallyloop import Pending, Wait
from tallyloop.frontend import escape_invisible

_WAITS_FOR = {
    Wait.APPROVAL: "waits for approval",
    Wait.RESULT: "waits for its result",
    Wait.OUTCOME: "started, and its outcome is unknown",
}


def pending_json(calls: Sequence[Pending]) -> list[dict[str, Any]]:
    """Return the `pending` field of the command's JSON output."""
    return [_call_json(pending) for pending in calls]


def _call_json(pending: Pending) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "id": pending.id,
        "name": pending.call.name,
        "arguments": pending.call.arguments,
        "wait": pending.wait,
        "session": pending.session or None,
    }
    if pending.metadata is not None:
        fields["metadata"] = pending.metadata
    return fields


def describe_pending(pending: Pending) -> str:
    """Describe a call with its whole arguments, because a person approves what is shown here."""
    where = f", in sub-agent {pending.session}" if pending.session else ""
    waits = _WAITS_FOR[pending.wait] if pending.metadata is None else "has deferred its result"
    lines = [f"{pending.call.name} {waits} (call {pending.id}{where})"]
    for name, value in (pending.call.arguments or {}).items():
        shown_name = name if name.isidentifier() else json.dumps(name)
        lines.append(f"  {shown_name}: {json.dumps(value, ensure_ascii=False)}")
    if pending.metadata:  # The brackets tell it from an argument of that name.
        lines.append(f"  [metadata] {json.dumps(pending.metadata, ensure_ascii=False)}")
    return "\n".join(map(escape_invisible, lines))


def describe_with_commands(calls: Sequence[Pending], command: Callable[..., str]) -> str:
    """Describe each call, followed by the commands that decide it.

    Args:
        calls: The calls that wait.
        command: Given a command's name and its arguments after the session, returns what to type.
    """
    lines = []
    for pending in calls:
        lines.append(describe_pending(pending))
        if pending.wait is Wait.APPROVAL:
            lines.append("    " + command("approve", pending.id))
        else:
            lines.append("    " + command("supply", pending.id, "RESULT"))
        if pending.wait is not Wait.OUTCOME:  # A call that has started is too late to deny.
            lines.append("    " + command("deny", pending.id))
    lines.append(f"To give the run up: {command('abandon')}")
    return "\n".join(lines)
