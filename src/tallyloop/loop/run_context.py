"""The `RunContext` that the loop gives out, and the way back from a tool's to its running call."""

import asyncio
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any

from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext
from tallyloop.core.detach import DetachedHistory
from tallyloop.core.errors import AgentInteractionError, TallyloopError, describe_error
from tallyloop.core.events import ToolProgress, TraceContext
from tallyloop.core.messages import Message
from tallyloop.core.usage import Totals
from tallyloop.loop.host import Host
from tallyloop.loop.runtime import ParentCall, Runtime


class ParentCalls:
    """The calls of one batch that have agents inside them. Most have none, and cost nothing."""

    def __init__(self, runtime: Runtime) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self._runtime = runtime
        self._batch = runtime.journal.state.batch
        self._made: dict[str, ParentCall] = {}
        self._interrupted = False
        self._lock = threading.Lock()  # A plain function asks from its own thread.

    def get(self, id: str) -> ParentCall | None:
        """Return the call with this id, if an agent has been made inside it."""
        return self._made.get(id)

    def get_or_make(self, id: str) -> ParentCall:
        """Return the call with this id, and count from now on what is spent inside it."""
        with self._lock:
            if id not in self._made:
                idempotent = self._batch[id].idempotent
                self._made[id] = ParentCall(
                    self._runtime, id, idempotent=idempotent, loop=self.loop
                )
                self._made[id].interrupted = self._interrupted
            return self._made[id]

    def interrupt(self) -> None:
        """Stop the sub-agents that are running, and let no other start."""
        with self._lock:
            self._interrupted = True
            calls = list(self._made.values())
        for call in calls:
            call.interrupt()


class LiveRunContext(RunContext):
    """The context that the loop gives out. Each field is worked out only when it is asked for."""

    # The fields are read-only properties here, so the base class need not forbid assignment.
    __setattr__ = object.__setattr__

    def __init__(self, runtime: Runtime, cancel: CancelToken) -> None:
        self._runtime = runtime
        self._state = runtime.journal.state
        self._config = runtime.config
        self._cancel = cancel
        self._lacked_deps = False

    @property
    def deps(self) -> Any:
        if self._config.deps is None:
            self._lacked_deps = True
            self._runtime.note_lack_of_deps()
        return self._config.deps

    @property
    def run_id(self) -> str:
        return self._state.run.id

    @property
    def agent_name(self) -> str | None:
        return self._config.name

    @property
    def trace(self) -> TraceContext:
        return self._runtime.journal.context

    @property
    def labels(self) -> Mapping[str, str]:
        return MappingProxyType(self._runtime.labels())

    @property
    def history(self) -> Sequence[Message]:
        self._runtime.note_read_of_history()
        return DetachedHistory(self._state.history)

    @property
    def totals(self) -> Totals:
        return self._state.spent

    @property
    def cancelled(self) -> bool:
        return self._cancel.cancelled


class InputContext(LiveRunContext):
    """The context for an input, whose run has not begun. The state still has the one before."""

    @property
    def run_id(self) -> str:
        return ""

    @property
    def totals(self) -> Totals:
        return Totals()


class CallContext(LiveRunContext):
    """The context for one tool call that has just been started."""

    def __init__(
        self, runtime: Runtime, cancel: CancelToken, calls: ParentCalls, call_id: str
    ) -> None:
        super().__init__(runtime, cancel)
        self._calls = calls
        self._call_id = call_id

    def _report_progress(self, message: str, done: float | None, total: float | None) -> None:
        call = self._state.batch[self._call_id].call
        event = ToolProgress(self.trace, call, message, done, total)
        if threading.get_ident() == self._calls.thread:
            self._emit_while_running(event)
            return
        with suppress(RuntimeError):  # The loop has closed.
            self._calls.loop.call_soon_threadsafe(self._emit_while_running, event)

    def _emit_while_running(self, event: ToolProgress) -> None:
        slot = self._runtime.journal.state.batch.get(self._call_id)
        if slot and slot.running:
            self._runtime.emit(event)


@contextmanager
def explaining_lack_of_deps(setting: str, context: LiveRunContext) -> Iterator[None]:
    """Name the likely cause if a setting's function finds no `deps` and then raises."""
    try:
        yield
    except Exception as error:
        if isinstance(error, TallyloopError) or not context._lacked_deps:
            raise
        raise AgentInteractionError(
            f"The {setting} function read `deps`, and none were given. Pass deps=. They are never "
            f"stored, so a resumed run needs them too. It raised {describe_error(error)}"
        ) from error


def join_call(run: RunContext) -> ParentCall | None:
    """Return the tool call that was given `run`, for an agent that is to run inside it.

    The result is `None` if the loop did not make that context, as in a tool's own test.
    """
    if not isinstance(run, CallContext):
        return None
    return run._calls.get_or_make(run._call_id)


def host_of(run: RunContext) -> Host | None:
    """Return the host of the agent whose tool was given `run`, if the loop made that context."""
    return run._runtime.host if isinstance(run, CallContext) else None
