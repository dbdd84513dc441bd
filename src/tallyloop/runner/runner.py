"""`Runner`: running submitted inputs in the background of this process."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, aclosing, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NamedTuple, Self

from tallyloop.core.errors import SessionBusy, StateError, StoreError, Suspended, describe_error
from tallyloop.core.limits import require_count, require_seconds
from tallyloop.feed.reading import Batches
from tallyloop.runner.driver import Driver
from tallyloop.runner.factory import SessionFactory
from tallyloop.runner.inbox import Inbox
from tallyloop.runner.queries import UnattendedSession, find_unattended
from tallyloop.runner.scheduler import Scheduler
from tallyloop.runner.submission import Route
from tallyloop.runner.termination import on_sigterm
from tallyloop.store import Location

LOG = logging.getLogger("tallyloop.worker")

# The `namespace` of a route to runners. Their routes have no address.
RUNNER_NAMESPACE = "tallyloop.runner"

SWEEP_SECONDS = 0.5
# A sweep reads the whole backlog, and what it finds waits behind that. So for each so many sessions
# that are due, sweeps are one interval further apart.
_BACKLOG_PER_INTERVAL = 1000
_LONGEST_RETRY_SECONDS = 10.0
# A reader outside `async with` looks this often for an input that no worker takes up.
_WATCH_SECONDS = 2.0


class _Failure(NamedTuple):
    """The last attempt to drive a session, which raised.

    Attributes:
        problem: The error, as it was logged.
        delay: How long sweeps leave the session alone. It doubles with each failure in a row.
        at: When it failed, by `time.monotonic`.
    """

    problem: str
    delay: float
    at: float


class Runner(Scheduler):
    """Runs submitted inputs in the background, and takes up unfinished ones after a restart.

    It runs them inside `async with`, which may be nested. Leaving the block drains it, and so does
    SIGTERM. Any number of processes may share a store, and each session is run by one at a time.
    Outside the block, its verbs still store inputs and decisions for other processes to act on.
    Runs see the context variables that were set when it was entered, and never a submitter's.

    Example:
        async with Runner(partial(Session, config), store="agents.db") as runner:
            sent = await runner.submit("Where is my order?", session="ticket-7")
            print((await runner.wait(sent)).outcome.text)

    Args:
        make_session: A plain or async function of `id=` and `store=` that returns a `Session` with
            those two. If it has a parameter `labels`, it is given the session's. With `None`, this
            runner only submits, watches and decides.
        store: As `open_store` takes it.
        name: Runners take only what was submitted under their name, so give each agent its own.
        concurrency: How many sessions it runs at once. Others wait their turn.
        drain_seconds: How long running tools and model calls get to finish when it stops.
        output: The type of every answer. `wait` gives its value as `outcome.output`.

    Raises:
        ConfigError: An argument is not as described here.
    """

    def __init__(
        self,
        make_session: SessionFactory | None,
        *,
        store: Location = None,
        name: str = "tallyloop",
        concurrency: int = 100,
        drain_seconds: float = 25.0,
        output: Any = None,
    ) -> None:
        super().__init__(name, store, make_session)
        require_count("concurrency", concurrency, least=1)
        if drain_seconds != 0:
            require_seconds("drain_seconds", drain_seconds)
        self._concurrency = concurrency
        self._drain_seconds = drain_seconds
        self._output = output
        self._entries = 0
        self._while_entered = AsyncExitStack()
        self._sweeping: asyncio.Task[None] | None = None
        self._draining: asyncio.Task[None] | None = None
        self._driving: dict[str, tuple[Driver, asyncio.Task[None]]] = {}
        # The sessions to drive next, oldest first, each with the id of one of its submissions.
        self._due: dict[str, str] = {}
        self._failures: dict[str, _Failure] = {}
        self._context = Context()
        self._has_warned = False

    @property
    def is_entered(self) -> bool:
        """Whether it is inside `async with`."""
        return self._entries > 0

    @property
    def is_draining(self) -> bool:
        """Whether it has been told to stop, and so starts nothing more."""
        return self._draining is not None

    async def __aenter__(self) -> Self:
        self._entries += 1
        if self._entries == 1:
            self._draining = None
            self._context = copy_context()
            await self._while_entered.enter_async_context(self.store)
            if self._make_session is not None:
                self._while_entered.enter_context(on_sigterm(self.drain))
                self._sweeping = asyncio.create_task(self._sweep_forever())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._entries -= 1
        if self._entries == 0:
            async with self._while_entered:
                await self.drain()

    async def drain(self) -> None:
        """Start no more requests or tools, and wait for those under way, up to `drain_seconds`.

        The runs are left for another process, or for this one's successor, to go on with.
        """
        if self._draining is None:
            if self._sweeping is not None:
                self._sweeping.cancel()
                self._sweeping = None
            self._due.clear()
            for driver, _ in self._driving.values():
                driver.suspension.cancel()
            self._draining = asyncio.create_task(self._wait_for_drivers())
        await asyncio.shield(self._draining)

    async def _wait_for_drivers(self) -> None:
        tasks = [task for _, task in self._driving.values()]
        if not tasks:
            return
        await asyncio.wait(tasks, timeout=self._drain_seconds)
        for task in tasks:
            task.cancel()  # One that is still running is left as a crash would leave it.
        await asyncio.wait(tasks)

    @property
    def _route(self) -> Route:
        return Route(self.name, RUNNER_NAMESPACE, "")

    async def _wake(self, session: str, submission: str, *, signal: bool) -> None:
        if self._sweeping is not None and (signal or session not in self._driving):
            self._due[session] = submission
            self._start_due()

    @property
    def _may_warn(self) -> bool:
        """Whether it could run sessions but has not been entered, and has yet to say so."""
        return self._make_session is not None and not self.is_entered and not self._has_warned

    async def _check_workers(self, session: str) -> None:
        if self._may_warn:
            self._has_warned = True
            LOG.warning(
                "Session %s is waiting for a worker, and this Runner runs nothing outside "
                "`async with`. Write `async with Runner(...) as runner:`, or if another process "
                "is to run it, start that one.",
                session,
            )

    def _watching_workers(self, session: str, batches: Batches) -> Batches:
        return self._read_and_watch(session, batches) if self._may_warn else batches

    async def _read_and_watch(self, session: str, batches: Batches) -> Batches:
        watching = asyncio.create_task(self._watch_for_a_worker(session))
        try:
            async with aclosing(batches):
                async for batch in batches:
                    yield batch
        finally:
            watching.cancel()

    async def _watch_for_a_worker(self, session: str) -> None:
        """Warn if the same input lacks a worker at two looks in a row."""
        last_waiting = None
        while self._may_warn:
            waiting = None
            with suppress(StateError, StoreError):  # Nothing is open, or the reader will be told.
                first = await Inbox(self.store, session).first_open()
                waiting = first.id if first.waits_for == "worker" else None
            if waiting is not None and waiting == last_waiting:
                await self._check_workers(session)
            last_waiting = waiting
            await asyncio.sleep(_WATCH_SECONDS)

    async def _sweep_forever(self) -> None:
        """Find the work that a crash, a drain or another process has left without a driver."""
        last_problem = None
        while True:
            try:
                found = await find_unattended(self.store, self.name, RUNNER_NAMESPACE)
            except StoreError as error:
                if str(error) != last_problem:
                    LOG.error("The runner cannot look for work, and keeps trying. %s", error)
                last_problem = str(error)
            else:
                last_problem = None
                self._take_up(found)
            await asyncio.sleep(SWEEP_SECONDS * (1 + len(self._due) // _BACKLOG_PER_INTERVAL))

    def _take_up(self, found: list[UnattendedSession]) -> None:
        now = time.monotonic()
        unfinished = {each.session for each in found}
        # The sweep may have missed one that was still held then, so a failure outlasts its delay.
        self._failures = {
            session: failure
            for session, failure in self._failures.items()
            if session in unfinished or now < failure.at + _LONGEST_RETRY_SECONDS
        }
        for each in found:
            failure = self._failures.get(each.session)
            is_delayed = failure is not None and now < failure.at + failure.delay
            if each.session not in self._driving and not is_delayed:
                self._due.setdefault(each.session, each.submission)
        self._start_due()

    def _start_due(self) -> None:
        assert self._make_session is not None
        while len(self._driving) < self._concurrency:
            # One that is being driven stays due, since its driver may just have missed the work.
            session = next((each for each in self._due if each not in self._driving), None)
            if session is None:
                return
            driver = Driver(self._make_session, self.store, session, self._output)
            driving = self._drive(driver, session, self._due.pop(session))
            task = asyncio.create_task(driving, context=self._context.copy())
            task.add_done_callback(partial(self._on_driven, session))
            self._driving[session] = (driver, task)

    def _on_driven(self, session: str, _: asyncio.Task[None]) -> None:
        del self._driving[session]
        self._start_due()

    async def _drive(self, driver: Driver, session: str, submission: str) -> None:
        """If this attempt fails, the work is still in the store, where a later sweep finds it."""
        last = self._failures.pop(session, None)
        try:
            with suppress(SessionBusy, Suspended):
                await driver.drive(submission)
        except Exception as error:
            problem = describe_error(error)
            if last is None or last.problem != problem:
                LOG.error("Session %s will be tried again. %s", session, problem)
            delay = SWEEP_SECONDS if last is None else min(last.delay * 2, _LONGEST_RETRY_SECONDS)
            self._failures[session] = _Failure(problem, delay, time.monotonic())
