"""Cooperative cancellation that works across threads, tasks and signal handlers."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

from tallyloop.core.errors import Cancelled


class CancelToken:
    """Asks a run or a tool to stop.

    A token starts out uncancelled, and once cancelled it stays so. Pass one to a run in order to
    stop it from elsewhere. A tool gets its own in `ToolContext.cancel`.

    Example:
        token = CancelToken()
        threading.Timer(30, token.cancel).start()
        await session.ask("Tidy the backlog.", cancel=token)  # may raise Cancelled
    """

    def __init__(self) -> None:
        self._cancelled = False
        self._children: dict[CancelToken, None] = {}  # Unlike a set, this keeps their order.
        # A signal handler could not safely take a lock, so there is none. `cancel` works on copies.
        self._watches: dict[_Watch, asyncio.AbstractEventLoop] = {}

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` has been called."""
        return self._cancelled

    def cancel(self) -> None:
        """Cancel the token. This is safe in any thread or signal handler, and safe to repeat."""
        self._cancelled = True
        for child in self._children.copy():
            child.cancel()
        for watch, loop in self._watches.copy().items():
            with suppress(RuntimeError):  # raised if that event loop has closed
                loop.call_soon_threadsafe(watch.notify)

    def raise_if_cancelled(self) -> None:
        """Raise `Cancelled` if the token has been cancelled."""
        if self._cancelled:
            raise Cancelled

    async def wait(self) -> None:
        """Wait until the token is cancelled."""
        event = asyncio.Event()
        with self.watch(event.set):
            await event.wait()

    def watch(self, callback: Callable[[], object]) -> "_Watch":
        """Return a context manager that calls `callback` if the token is cancelled in its block.

        The callback runs at most once, on the event loop that entered the block. It is also
        scheduled if the token was cancelled before the block began.
        """
        return _Watch(self, callback)

    @contextmanager
    def passing_to(self, child: "CancelToken") -> Iterator[None]:
        """Return a context manager in whose block cancelling this token cancels `child` too.

        The child is cancelled before `cancel` returns, or on entry if this token is cancelled
        already.
        """
        self._children[child] = None
        if self._cancelled:
            child.cancel()
        try:
            yield
        finally:
            self._children.pop(child, None)

    def interrupting(self) -> "_Interruption":
        """Return a context manager that interrupts whatever its block awaits on cancellation.

        It must be used inside an asyncio task.

        Raises:
            Cancelled: The token was cancelled before the block, or while the block was waiting.
        """
        return _Interruption(self)


class _Watch:
    """A callback that is registered with a token for the length of a `with` block."""

    def __init__(self, token: CancelToken, callback: Callable[[], object]) -> None:
        self._token = token
        self._callback = callback

    def __enter__(self) -> None:
        loop = asyncio.get_running_loop()
        self._token._watches[self] = loop
        if self._token.cancelled:
            loop.call_soon(self.notify)

    def __exit__(self, *_: object) -> None:
        self._token._watches.pop(self, None)

    def notify(self) -> None:
        """Run the callback, unless it has run already or the block has ended."""
        if self._token._watches.pop(self, None):
            self._callback()


class _Interruption(_Watch):
    """Cancels the current task when the token is cancelled, and raises `Cancelled` in its place.

    The task may be cancelled by somebody else at the same moment, and that must not be swallowed.
    So this counts the task's cancellation requests, as `asyncio.timeout` does.
    """

    def __init__(self, token: CancelToken) -> None:
        self._token = token
        self._fired = False

    def __enter__(self) -> None:
        self._token.raise_if_cancelled()
        self._task = cast("asyncio.Task[object]", asyncio.current_task())
        self._earlier_requests = self._task.cancelling()
        super().__enter__()

    def __exit__(self, kind: object = None, *_: object) -> None:
        super().__exit__()
        if not self._fired:
            return
        cancelled_by_others = self._task.uncancel() > self._earlier_requests
        if kind is asyncio.CancelledError and not cancelled_by_others:
            raise Cancelled from None

    def notify(self) -> None:
        if self._token._watches.pop(self, None):
            self._fired = True
            self._task.cancel()
