"""`Decision`: a client's answer to a waiting tool call, and telling a repeat from a conflict."""

from collections.abc import Sequence
from typing import Any

from msgspec import UNSET, Struct

from tallyloop import Pending, Session, Store, StoredDecision
from tallyloop.frontend import decode_json, excerpt
from tallyloop.serve.problems import conflict, invalid


class Decision(Struct, frozen=True, forbid_unknown_fields=True):
    """The answer to the waiting call whose id is `call`. Give either `approve` or `result`.

    An approval may have all the `arguments` to run with instead, and a denial a `reason` for the
    model. A `result` is any JSON value, and `error` says that it describes a failure.
    """

    call: str
    approve: bool | None = None
    arguments: dict[str, Any] | None = None
    reason: str | None = None
    result: Any = UNSET
    error: bool | None = None

    @property
    def verdict(self) -> str:
        """The decision in one word, as `StoredDecision.verdict` has it."""
        if self.approve is None:
            return "error" if self.error else "ok"
        return "approved" if self.approve else "denied"

    def check(self) -> None:
        """Raise `Problem` if its fields contradict one another."""
        # A null is a result only where there is no `approve`.
        has_result = self.result is not UNSET and (self.result is not None or self.approve is None)
        if (self.approve is None) != has_result:
            raise invalid("approve", "Give either `approve`, as true or false, or `result`.")
        if self.arguments is not None and not self.approve:
            raise invalid("arguments", "`arguments` goes only with `approve: true`.")
        if self.error and not has_result:
            raise invalid("error", "`error` goes only with `result`.")

    async def make(self, session: Session, by: str | None) -> None:
        """Record it in a session."""
        if self.approve is None:
            await session.supply(self.call, self.result, error=bool(self.error), by=by)
        elif self.approve:
            await session.approve(self.call, arguments=self.arguments, by=by)
        else:
            await session.deny(self.call, reason=self.reason or "", by=by)

    def repeats(self, stored: StoredDecision) -> bool:
        """Return whether it says the same as a decision that was made on its call."""
        if self.verdict != stored.verdict or self.arguments != stored.arguments:
            return False
        if self.approve is not None or stored.result is None:
            return True
        if isinstance(self.result, str):
            return self.result == stored.result.text
        try:
            return bool(self.result == decode_json(stored.result.text.encode(), object))
        except ValueError:
            return False


async def still_to_make(
    store: Store, session: str, decisions: Sequence[Decision]
) -> list[tuple[Pending, Decision]]:
    """Return each waiting call with its decision, without taking the session from a run.

    Raises:
        Problem: One of the others is not a repeat of a decision that was made.
    """
    waiting = {pending.id: pending for pending in await store.pending(session)}
    others = [decision for decision in decisions if decision.call not in waiting]
    if others:
        made = {stored.call.id: stored for stored in await store.decisions(session)}
        for decision in others:
            stored = made.get(decision.call)
            if stored is None:
                raise conflict(
                    f"No call {excerpt(decision.call, 60)!r} is waiting. "
                    "Read the session again to see what is."
                )
            if not decision.repeats(stored):
                raise conflict(
                    f"Call {decision.call} has been decided already ({stored.verdict}), "
                    "and that stands."
                )
    return [(waiting[each.call], each) for each in decisions if each.call in waiting]
