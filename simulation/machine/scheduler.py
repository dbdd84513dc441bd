"""Any number of asyncio event loops on one thread, under one virtual clock.

Each simulated process has a loop of its own. To freeze or crash the process is to stop giving that
loop turns, so none of its code runs again, not even a `finally`.
"""

import asyncio
import contextvars
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from random import Random
from typing import Any

# The clock moves in whole ticks, so that events often coincide. A power of two keeps floats exact.
TICK = 1 / 1024
# This share of a loop's turns take a tick, which lets a timer or a result come between two turns.
_SLOW_TURNS = 0.1


class Callback:
    """A call that a loop is to make, unless it is cancelled first."""

    __slots__ = ("arguments", "context", "function", "is_cancelled")

    def __init__(self, function: Callable, arguments: tuple, context: Any) -> None:
        self.function = function
        self.arguments = arguments
        self.context = contextvars.copy_context() if context is None else context
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True


class Scheduler:
    """Gives turns to loops in a seeded order, and moves the clock on when all of them wait.

    Attributes:
        now: The seconds since the case began.
        loops: The loops that get turns.
    """

    def __init__(self, random: Random) -> None:
        self.now = 0.0
        self.random = random
        self.loops: list[Loop] = []
        self._timers: list[tuple[float, int, Loop, Callback]] = []
        self._timer_numbers = itertools.count()

    def add_timer(self, when: float, loop: "Loop", callback: Callback) -> None:
        due = math.ceil(when / TICK) * TICK
        heapq.heappush(self._timers, (due, next(self._timer_numbers), loop, callback))

    def run(self, is_over: Callable[[], bool]) -> None:
        """Give turns until `is_over` says so, or until nothing more can happen."""
        while not is_over():
            while self._timers and self._timers[0][0] <= self.now:
                _, _, loop, callback = heapq.heappop(self._timers)
                loop.ready.append(callback)
            if ready := [loop for loop in self.loops if loop.ready]:
                self.random.choice(ready).take_turn()
                if self.random.random() < _SLOW_TURNS:
                    self.now += TICK
            elif self._timers:
                self.now = self._timers[0][0]
            else:
                return


class Loop(asyncio.AbstractEventLoop):
    """An event loop without I/O or threads, which runs only when its scheduler gives it a turn.

    Attributes:
        ready: The calls that are due.
        tasks: Every task that it has had. Keeping them stops the garbage collector from running
            the `finally` blocks of a crashed process.
        errors: The exceptions that its callbacks have raised.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.ready: deque[Callback] = deque()
        self.tasks: list[asyncio.Task] = []
        self.errors: list[BaseException] = []
        self._scheduler = scheduler
        self._is_paused = True
        self.resume()

    def pause(self) -> None:
        """Make no further call, even in the present turn, until `resume`."""
        if not self._is_paused:
            self._is_paused = True
            self._scheduler.loops.remove(self)

    def resume(self) -> None:
        self._is_paused = False
        self._scheduler.loops.append(self)

    def take_turn(self) -> None:
        """Make the calls that are due now, as one iteration of asyncio's own loop does."""
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(self.ready)):
                if self._is_paused:
                    break
                callback = self.ready.popleft()
                if not callback.is_cancelled:
                    callback.context.run(callback.function, *callback.arguments)
        except Exception as error:
            self.errors.append(error)
        finally:
            asyncio._set_running_loop(None)

    # The rest is what asyncio asks of an event loop.

    def time(self) -> float:
        return self._scheduler.now

    def call_soon(self, callback, *args, context=None):
        scheduled = Callback(callback, args, context)
        self.ready.append(scheduled)
        return scheduled

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        scheduled = Callback(callback, args, context)
        self._scheduler.add_timer(when, self, scheduled)
        return scheduled

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self.tasks.append(task)
        return task

    def run_in_executor(self, executor, func, *args):
        """Call `func` on this thread a little later, in place of calling it on another."""
        future = self.create_future()
        self.call_later(self._scheduler.random.randrange(3) * TICK, settle, future, func, *args)
        return future

    def call_exception_handler(self, context):
        """Ignore asyncio's reports, since they come whenever the garbage collector does."""

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False


def settle(future: asyncio.Future, function: Callable, *arguments: Any) -> None:
    """Call a function, and give what it returns or raises to a future that is still wanted."""
    try:
        value = function(*arguments)
    except Exception as error:
        if not future.done():
            future.set_exception(error)
    else:
        if not future.done():
            future.set_result(value)
