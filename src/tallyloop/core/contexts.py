"""What tools, hooks and other functions of an application are told about their run."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, cast

import msgspec
from msgspec.structs import force_setattr

from tallyloop.core.cancel import CancelToken
from tallyloop.core.events import TraceContext
from tallyloop.core.messages import Message
from tallyloop.core.usage import Totals

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", default=Any)
    Deps_co = TypeVar("Deps_co", covariant=True, default=Any)
else:  # Before Python 3.13 the standard `TypeVar` takes no default.
    from typing import TypeVar

    Deps = TypeVar("Deps")
    Deps_co = TypeVar("Deps_co", covariant=True)


@dataclass(frozen=True, kw_only=True)
class RunContext(Generic[Deps_co]):
    """What one run has, as it stood when this was given out.

    Hooks, predicates and a `system` function are given one, and a tool finds one at
    `ToolContext.run`. It has copies, so nothing in it can change the run. To test a function by
    itself, make one with the fields that the function reads.

    Attributes:
        deps: The very object that was given as `deps=`. `RunContext[Deps]` declares its type.
        run_id: The run's id, as its ledger rows have it. It is empty before the run has begun.
        agent_name: The `name` of the agent's configuration, if it has one.
        trace: The ids of the session and of the sessions above it.
        labels: The labels that the run's spending is booked under.
        history: The messages so far. For a tool, the last is the reply that called it.
        totals: What the run and its sub-agents have used.
    """

    deps: Deps_co = field(default=cast(Any, None), repr=False)
    run_id: str = ""
    agent_name: str | None = None
    trace: TraceContext = field(default_factory=TraceContext)
    labels: Mapping[str, str] = field(default_factory=dict)
    history: Sequence[Message] = field(default=(), repr=False)
    totals: Totals = field(default_factory=Totals)

    @property
    def cancelled(self) -> bool:
        """Whether the run has been asked to stop. Unlike the fields, this is always current."""
        return False

    def _report_progress(self, message: str, done: float | None, total: float | None) -> None:
        """Do nothing. The loop's own subclass emits an event here."""


# The run whose call `ToolExecutor.needs_approval` is being asked about. It is not an argument of
# that method, so that it also reaches a predicate through executors that pass on only the call.
APPROVAL_CONTEXT: ContextVar[RunContext] = ContextVar("tallyloop_approval_context")


class ToolContext(msgspec.Struct, Generic[Deps_co], frozen=True):
    """Given to a tool that has a parameter of this type. The model never sees that parameter.

    Write `ToolContext[Deps]` to declare the type of `deps`.

    Attributes:
        idempotency_key: Unique to the call, and the same if the call is run again after a crash.
            Give it to a payment service or the like, so that a second attempt does nothing.
        cancel: Set when the run is cancelled or this call times out.
        trace: The ids of the session and of the sessions above it.
        link: An older name for `run`.
        run: The run that made the call.
        attempt: 1 at first, and one more each time that an idempotent call is run again.
    """

    idempotency_key: str
    cancel: CancelToken
    trace: TraceContext
    link: RunContext[Deps_co] | None = None
    run: RunContext[Deps_co] = msgspec.field(default_factory=RunContext)
    attempt: int = 1

    def __post_init__(self) -> None:
        if isinstance(self.link, RunContext) and self.link is not self.run:
            force_setattr(self, "run", self.link)  # A caller has passed on only the older name.

    @property
    def deps(self) -> Deps_co:
        """The very object that was given as `deps=`."""
        return self.run.deps

    def progress(
        self, message: str = "", done: float | None = None, total: float | None = None
    ) -> None:
        """Tell the run's watchers how far this call is, as a `ToolProgress` event.

        This is safe in any thread, and does nothing once the call has its result.

        Args:
            message: What the tool is doing.
            done: How much of its work is done.
            total: How much there is in all.
        """
        self.run._report_progress(str(message), done, total)
