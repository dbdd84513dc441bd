"""Who goes on with a run that is paused or unfinished. The dashboard itself never does."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tallyloop import AgentState, Store
from tallyloop.frontend import WITHHELD_URL
from tallyloop.records import ToolDispatched, ToolSettled
from tallyloop.runner import RUNNER_NAMESPACE, Inbox

_URL_FLAGS = {"base_url": "--base-url", "fallback_base_url": "--fallback-base-url"}


class RunOwner(NamedTuple):
    """The session through which another's calls are decided, and its run is resumed.

    Attributes:
        session: Its id. For any session but a sub-agent's, that is the session's own.
        has_given_up: Whether a tool call on the way up to it has ended without its sub-agent.
    """

    session: str
    has_given_up: bool


async def find_owner(store: Store, session: str) -> RunOwner:
    """Go up from a sub-agent, whose id is that of a tool call of its parent.

    A session that a tool opened with `Session(parent=...)` has another id, and owns its own run.
    """
    has_given_up = False
    while parent := await store.parent_of(session):
        records = [entry.record for entry in await store.entries(parent)]
        if not any(isinstance(each, ToolDispatched) and each.call == session for each in records):
            break
        if any(
            isinstance(each, ToolSettled) and each.result.call_id == session for each in records
        ):
            has_given_up = True
        session = parent
    return RunOwner(session, has_given_up)


@dataclass(frozen=True)
class Continuation:
    """How a run goes on.

    Attributes:
        by: "runner" or "worker" for a submitted run, which goes on by itself. "command" if the
            session remembers how `tallyloop resume` can run it. "tool" if a tool opened it with
            `Session(parent=...)`, so that no command takes it. Otherwise "program".
        queue: The name of the queue that the session's latest input was submitted to, if any was.
        inputs_behind: How many submitted inputs wait for the run to end.
        failure: Why a runner or a worker could not go on with it, if one has given up trying.
        missing_flags: The flags that `tallyloop resume` must be given again.
    """

    by: Literal["runner", "worker", "command", "tool", "program"]
    queue: str = ""
    inputs_behind: int = 0
    failure: str = ""
    missing_flags: tuple[str, ...] = ()

    @property
    def needs_only_command(self) -> bool:
        """Whether a command that is given only the session's id can run it."""
        return self.by == "command" and not self.missing_flags


async def read_continuation(store: Store, session: str, state: AgentState) -> Continuation:
    """Read how the run of a session that owns it goes on."""
    if await store.parent_of(session):
        return Continuation("tool")
    inbox = Inbox(store, session)
    route = await inbox.route()
    submissions = await inbox.all() if route else []
    behind = sum(not each.stopped and each.run != state.run.id for each in submissions)
    queue = route.queue if route else ""
    if route and state.run.submitted:
        failure = next((each.error for each in submissions if each.id == state.run.id), "")
        if route.namespace == RUNNER_NAMESPACE:
            return Continuation("runner", queue, behind, failure)
        return Continuation("worker", queue, behind, failure)
    options = await store.options(session)
    if not (options.get("model") or options.get("agent")):
        return Continuation("program", queue, behind)
    missing = [flag for name, flag in _URL_FLAGS.items() if options.get(name) == WITHHELD_URL]
    return Continuation("command", queue, behind, missing_flags=tuple(missing))
