"""Who may decide a waiting tool call, as the application's `may_decide` tells it."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from starlette.requests import Request

from tallyloop import ConfigError, Pending
from tallyloop.frontend import excerpt
from tallyloop.serve.callbacks import result_of
from tallyloop.serve.decisions import Decision
from tallyloop.serve.problems import Problem, problem_of

MayDecide: TypeAlias = Callable[[Request, Pending, Decision], bool | Awaitable[bool]]


class Authorizer:
    """Asks `may_decide` about each decision. Without that function, it allows them all."""

    def __init__(self, may_decide: MayDecide | None) -> None:
        if may_decide is not None and not _takes_three_arguments(may_decide):
            raise ConfigError("may_decide must be a function of (request, pending, decision).")
        self._may_decide = may_decide

    async def check(self, request: Request, pending: Pending, decision: Decision) -> None:
        """Raise `Problem` unless the request's sender may make this decision on this call."""
        if self._may_decide is None:
            return
        try:
            answer = await result_of(self._may_decide, request, pending, decision)
        except Exception as error:
            # Otherwise one of tallyloop's own errors would be taken for the decision's outcome.
            raise problem_of(error) from error
        # Only True allows it, so that a reason or a role that is returned by mistake does not.
        if answer is not True:
            message = (
                f"You may not make this decision on the call of {excerpt(pending.call.name, 60)}. "
                "It is still waiting, so ask someone who may."
            )
            raise Problem(403, "forbidden", message)


def _takes_three_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None, None, None)
    except TypeError:
        return False
    return True
