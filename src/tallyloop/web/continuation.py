"""Who goes on with a run that is paused or unfinished. The dashboard itself never does."""

from dataclasses import dataclass
from typing import Literal

from tallyloop import AgentState, Store, StoredDecision
from tallyloop.frontend import WITHHELD_URL
from tallyloop.records import Decided, Interrupted, Recovered, ToolSettled
from tallyloop.runner import RUNNER_NAMESPACE, Inbox

_URL_FLAGS = {"base_url": "--base-url", "fallback_base_url": "--fallback-base-url"}


@dataclass(frozen=True)
class Continuation:
    """How a run goes on.

    Attributes:
        by: "runner" or "worker" for a submitted run, which goes on by itself. "command" if the
            session remembers how `tallyloop resume` can run it, and otherwise "program".
        queue: The name of the queue, if the run or an input behind it was submitted to one.
        missing_flags: The flags that `tallyloop resume` must be given again.
    """

    by: Literal["runner", "worker", "command", "program"]
    queue: str = ""
    missing_flags: tuple[str, ...] = ()

    @property
    def needs_only_command(self) -> bool:
        """Whether a command that is given only the session's id can run it."""
        return self.by == "command" and not self.missing_flags


async def read_continuation(store: Store, session: str, state: AgentState) -> Continuation:
    """Reads how the run of a session that is no sub-agent's goes on."""
    inbox = Inbox(store, session)
    route = await inbox.route()
    queue = ""
    if route is not None:
        if state.run.submitted:
            by_runner = route.namespace == RUNNER_NAMESPACE
            return Continuation("runner" if by_runner else "worker", route.queue)
        if any(not submission.stopped for submission in await inbox.all()):
            queue = route.queue
    options = await store.options(session)
    if not (options.get("model") or options.get("agent")):
        return Continuation("program", queue)
    missing = [flag for name, flag in _URL_FLAGS.items() if options.get(name) == WITHHELD_URL]
    return Continuation("command", queue, tuple(missing))


async def is_last_event(store: Store, session: str, decision: StoredDecision) -> bool:
    """Returns whether nothing has run since a decision, so that its run was never interrupted."""
    for entry in reversed(await store.entries(session)):
        match entry.record:
            case Interrupted() | Recovered():
                continue  # Merely opening the session writes these.
            case Decided():
                return True
            case ToolSettled(result=result):
                return result == decision.result
            case _:
                break
    return False
