"""What a session opens in order to run, and must close again: its tools and its models."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from contextvars import ContextVar

from tallyloop.config.agent_config import AgentConfig
from tallyloop.core.defaults import with_defaults
from tallyloop.core.protocols import GenerativeModel

# A marker for each closing of tools that this task is doing, or that started this task.
_CLOSINGS: ContextVar[tuple[object, ...]] = ContextVar("closings", default=())


class OpenTools:
    """The executors that a session has entered. Their `__aexit__` is called their *clean-up*."""

    def __init__(self) -> None:
        self._entered = AsyncExitStack()
        self._closings_under_way: set[object] = set()

    async def open(self, executor: object) -> None:
        """Enter `executor`, if it is an async context manager."""
        if isinstance(executor, AbstractAsyncContextManager):
            await self._entered.enter_async_context(executor)

    async def close(self) -> None:
        """Exit the executors. One that is entered meanwhile is left for the next `close`."""
        closing = object()
        outer_closings = _CLOSINGS.get()
        _CLOSINGS.set((*outer_closings, closing))
        self._closings_under_way.add(closing)
        try:
            await self._entered.pop_all().aclose()
        finally:
            self._closings_under_way.remove(closing)
            _CLOSINGS.set(outer_closings)

    def is_called_by_clean_up(self) -> bool:
        """Return whether the caller is a clean-up that is under way, or a task that one started."""
        return not self._closings_under_way.isdisjoint(_CLOSINGS.get())


class OwnModels:
    """The models that a session opened from specs. Its forks share them.

    A *user* is a run or an `async with` block. The models are never closed while they have one.
    """

    def __init__(self, given: AgentConfig, opened: AgentConfig) -> None:
        specs = (given.model, *given.fallbacks)
        models = (opened.model, *opened.fallbacks)
        self._models = [
            with_defaults(model, GenerativeModel)
            for spec, model in zip(specs, models, strict=True)
            if isinstance(spec, str)
        ]
        self._users: set[object] = set()
        self._is_closing_due = False

    def add_user(self, user: object) -> None:
        self._users.add(user)

    def remove_user(self, user: object) -> None:
        self._users.discard(user)

    async def close_when_unused(self) -> None:
        """Close the models now, or else leave that to the `close_if_due` of their last user."""
        self._is_closing_due = True
        await self.close_if_due()

    async def close_if_due(self) -> None:
        """Close the models if `close_when_unused` has put that off, and they have no user left."""
        if self._is_closing_due and not self._users:
            self._is_closing_due = False
            for model in self._models:
                await model.aclose()
