"""Records what a decision form says, if its call still waits exactly as its page showed it.

The session is opened without a model or tools, so nothing can run here. A runner or a Temporal
worker needs no signal either, since each sweeps the store for runs that can go on.
"""

from collections.abc import Mapping
from typing import Literal

import msgspec

from tallyloop import InputError, Pending, Session, Store
from tallyloop.frontend import require_name, without_surrogates
from tallyloop.runner import retry_while_busy
from tallyloop.web.arguments import edit_of
from tallyloop.web.continuation import find_owner
from tallyloop.web.waiting import waiting_calls

# This is recorded as the decider if the form gives no name.
_UNNAMED = "dashboard"


class StaleForm(Exception):
    """The call does not wait as it did when the form was drawn."""


class DecisionForm(msgspec.Struct, frozen=True):
    """The fields of the form in templates/waiting_calls.html.

    Attributes:
        verdict: The button that was pressed.
        version: The `WaitingCall.version` that the page showed.
        by: The decider's name.
        arguments: For an approval, the arguments as JSON, edited or not.
        reason: For a denial, what the model is told.
        result: The result that is supplied.
        error: Is not empty if that result describes a failure.
    """

    verdict: Literal["approve", "deny", "supply"]
    version: str
    by: str = ""
    arguments: str | None = None
    reason: str = ""
    result: str = ""
    error: str = ""

    @classmethod
    def parse(cls, posted: Mapping[str, object]) -> "DecisionForm":
        """Read a request's fields, or raise `ValueError` if they are not this form's."""
        fields = dict(posted)
        for name, value in fields.items():
            if isinstance(value, str):  # A browser sends each line break as CR LF.
                fields[name] = without_surrogates(value.replace("\r\n", "\n"))
        return msgspec.convert(fields, cls)


async def record(store: Store, session: str, call: str, form: DecisionForm) -> None:
    """Record a form's decision on a call of a session or of its sub-agents.

    Raises:
        StaleForm: The call has been decided, or has changed, since the form was drawn.
        InputError: The arguments or the result cannot be used.
        ConfigError: The name cannot be used.
        StateError: The decision is not of the kind that the call waits for.
        SessionBusy: Another process held the session for 20 seconds.
    """
    owner = (await find_owner(store, session)).session
    paused = Session(None, id=owner, store=store)

    async def find_as_shown() -> Pending:
        decisions = await store.decisions(owner)
        for waiting in waiting_calls(await store.pending(owner), decisions):
            if waiting.pending.id == call and waiting.version == form.version:
                return waiting.pending
        raise StaleForm

    async def attempt() -> None:
        # Whoever holds the session may be running this very call, which is no reason to wait.
        if all(pending.id != call for pending in await store.pending(owner)):
            raise StaleForm
        async with paused:  # Nobody else can decide between the check and the decision.
            await _decide(paused, await find_as_shown(), form)

    await find_as_shown()  # A stale form does not even take the lease.
    await retry_while_busy(attempt)


async def _decide(session: Session, pending: Pending, form: DecisionForm) -> None:
    by = form.by.strip() or _UNNAMED
    require_name("Your name", by)
    if form.verdict == "approve":
        edit = None
        if form.arguments is not None:
            edit = edit_of(pending.call.arguments or {}, form.arguments)
        await session.approve(pending, arguments=edit, by=by)
    elif form.verdict == "deny":
        await session.deny(pending, reason=form.reason, by=by)
    elif form.result.strip():
        await session.supply(pending, form.result, error=bool(form.error), by=by)
    else:
        raise InputError("The result is empty. Write what the model should be told.")
