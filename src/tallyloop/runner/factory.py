"""Making the `Session` that runs a submission, with the application's own function."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from inspect import isawaitable, signature
from typing import Any, TypeAlias

from tallyloop.config.agent_config import AgentConfig
from tallyloop.core.contexts import ToolContext
from tallyloop.core.errors import ConfigError, StateError
from tallyloop.core.messages import ToolCall, ToolResult, ToolSpec
from tallyloop.core.protocols import MinimalExecutor
from tallyloop.loop.agent import runtime_of
from tallyloop.runner.inbox import Inbox
from tallyloop.session import Session
from tallyloop.store import Store
from tallyloop.store.inbox.submissions import Setup
from tallyloop.tools.discovered import DiscoveredTools
from tallyloop.tools.toolbox import as_executor

# A plain or async function of `id=` and `store=`, which returns a `Session` with those two. If it
# has a parameter `labels`, it is given the session's.
SessionFactory: TypeAlias = Callable[..., Any]


def require_factory(make: object) -> None:
    if not callable(make):
        raise ConfigError(
            "Sessions are made by a function of id= and store=, such as partial(Session, config)."
        )


async def make_session(make: SessionFactory, store: Store, id: str, setup: Setup) -> Session:
    """Return the application's session, with the labels and the tools that a submission adds."""
    arguments: dict[str, Any] = {"id": id, "store": store}
    stored: Mapping[str, str] = {}
    wants_labels = _wants_labels(make)
    if wants_labels or setup.labels:
        stored = await Inbox(store, id).labels()
    if wants_labels:
        arguments["labels"] = dict(stored)
    session = make(**arguments)
    if isawaitable(session):
        session = await session
    if not isinstance(session, Session) or session.id != id or session.store is not store:
        raise ConfigError("A worker's function must return Session(..., id=id, store=store).")

    if setup.labels:
        # No label is dropped, since one may be what lets another caller see the session.
        session.agent.configure(labels={**stored, **(session.config.labels or {}), **setup.labels})
    if setup.client_tools:
        runtime = runtime_of(session.agent)
        runtime.after_handoff = partial(_with_client_tools, setup.client_tools)
        runtime.configure(runtime.after_handoff(session.config))
    return session


def _with_client_tools(specs: Sequence[ToolSpec], config: AgentConfig) -> AgentConfig:
    added = _ClientTools(specs, config.executor)
    advertised = config.advertised_tools
    if advertised is not None:
        advertised = [as_executor(advertised), added]
    return config.replace(tools=[config.executor, added], advertised_tools=advertised)


def _wants_labels(make: SessionFactory) -> bool:
    """Return whether to pass the session's labels to a factory.

    `Session` itself and a `partial` that sets labels would lose their own, so they are given none.
    """
    if isinstance(make, partial):
        return "labels" not in make.keywords and _wants_labels(make.func)
    if isinstance(make, type) and make.__init__ is Session.__init__:  # type: ignore[misc]
        return False
    return "labels" in signature(make).parameters


class _ClientTools(DiscoveredTools):
    """The tools that a submitter runs. None can take the name of one of the agent's own."""

    def __init__(self, specs: Sequence[ToolSpec], own: MinimalExecutor) -> None:
        self._specs = [
            ToolSpec(spec.name, spec.description, spec.parameters, client=True, discovered=True)
            for spec in specs
        ]
        self._own = own

    @property
    def specs(self) -> Sequence[ToolSpec]:
        taken = {spec.name for spec in self._own.specs}
        return [spec for spec in self._specs if spec.name not in taken]

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        raise StateError(f"The tool {call.name} is run by the client.")
