"""The waits that come before a request, and the bounds on them.

A request waits after a failure of its own, while its model's rate limit lasts, and for one of the
model's `max_in_flight` slots. It has no ledger row and no money set aside while it does, so a
worker that is shutting down breaks the wait off and leaves the request to another.
"""

import asyncio
import math
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import Cancelled, ErrorKind, ModelError, Suspended
from tallyloop.core.events import RequestDelayed
from tallyloop.core.limits import require_count
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.loop.budget import OverBudget
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.throttle import (
    RECLAIM_SECONDS,
    Throttle,
    Ticket,
    existing_throttle,
    throttle_of,
)

# If a request would have to wait longer than this, a fallback is tried instead.
_LONGEST_WAIT_WITH_FALLBACK = 120.0
# Daily limits ask for up to a day. More is likely a mistake, such as a timestamp in place of a
# delay, and must not put a model out of use for the life of the process.
_LONGEST_WAIT = 86_400.0
_JITTER_SHARE = 0.25
_MOST_JITTER_SECONDS = 60.0


class WaitTooLong(Exception):
    """A model is given up, because the wait for it would pass a bound. The message names both.

    Attributes:
        error: The model's error, with the same explanation added.
        passes_max_seconds: Whether the bound is part of a run's budget.
    """

    def __init__(self, reason: str, cause: ModelError, *, passes_max_seconds: bool = False) -> None:
        super().__init__(reason)
        self.passes_max_seconds = passes_max_seconds
        self.error = ModelError(
            f"{cause} The request was given up, as {reason}. The run can be resumed later.",
            cause.kind,
            status=cause.status,
            retry_after=cause.retry_after,
            turned_away=cause.turned_away,
            retryable=cause.retryable,
        )
        self.error.__cause__ = cause


def plan_wait(
    runtime: Runtime, model: GenerativeModel, error: ModelError, delay: float, *, has_fallback: bool
) -> float:
    """Return how long to wait after `error`, which is at least `delay` and what the provider asked.

    Raises:
        WaitTooLong: Even without jitter, the wait would pass a bound.
    """
    policy, asked = runtime.components.retry_policy, error.retry_after
    delay = max(delay, asked or 0.0)
    seconds_left, max_seconds = _time_left(runtime)
    must_wait = f"the next call to {spec_of(model)} must wait {round(delay, 2):.12g} s"

    passes_max_seconds = delay > 0 and delay >= seconds_left
    passes_max_delay = asked is not None and asked > policy.longest_provider_delay
    # If both bounds are passed, the lower is the one to report.
    if passes_max_delay and policy.max_delay < seconds_left:
        raise WaitTooLong(f"{must_wait}, and max_delay is {policy.max_delay:g}", error)
    if passes_max_seconds:
        reason = f"{must_wait}, {seconds_left:.1f} s are left, and max_seconds is {max_seconds:g}"
        raise WaitTooLong(reason, error, passes_max_seconds=True)
    if asked is not None and asked > _LONGEST_WAIT:
        raise WaitTooLong(f"{must_wait}, which is more than a day", error)
    if has_fallback and delay > _LONGEST_WAIT_WITH_FALLBACK:
        raise WaitTooLong(f"{must_wait}, and there is a fallback", error)

    if asked is None:
        return delay  # The policy's own delays have jitter already.
    jitter = min(delay * _JITTER_SHARE, _MOST_JITTER_SECONDS)
    if delay == 0 and error.status is not None:
        jitter = policy.initial_delay  # A crowd that is told "now" must not come back as one.
    # Jitter alone never passes a bound, and it leaves some of the run's time for the request.
    room = min(policy.longest_provider_delay - delay, (seconds_left - delay) / 2)
    return delay + random.uniform(0, max(min(jitter, room), 0))


def share_back_off(model: GenerativeModel, error: ModelError, delay: float | None) -> None:
    """If `error` is a rate limit, have no session send to `model` for `delay` seconds."""
    if error.kind is ErrorKind.RATE_LIMIT and delay and delay <= _LONGEST_WAIT:
        throttle_of(model).back_off(delay)


@contextmanager
def interruptible(runtime: Runtime, cancel: CancelToken) -> Iterator[None]:
    """Return a context manager that breaks off the wait in its block if the run must stop.

    Raises:
        Cancelled: `cancel` was cancelled.
        Suspended: This agent, or one above it, was asked to start nothing more.
    """
    stop = CancelToken()
    with ExitStack() as links:
        links.enter_context(cancel.passing_to(stop))
        agent: Runtime | None = runtime
        while agent is not None:
            links.enter_context(agent.suspension.passing_to(stop))
            agent = agent.parent.runtime if agent.parent else None
        try:
            with stop.interrupting():
                yield
        except Cancelled:
            if cancel.cancelled:
                raise
            raise Suspended("The run was suspended in a wait. Resume it to go on.") from None


def _time_left(runtime: Runtime) -> tuple[float, float]:
    """Return the least time that this run or one above it has left, and that run's limit."""
    least = (math.inf, math.inf)
    for budget, limits in runtime.bounds():
        if limits.max_seconds is not None:
            left = max(limits.max_seconds - budget.seconds_at_work(), 0.0)
            least = min(least, (left, limits.max_seconds))
    return least


class Permit:
    """One call's permission to send: the model's rate limit is over, and a slot is the call's.

    A call has this only until its stream ends, and never while tools run. A parent therefore cannot
    keep a slot from its own sub-agents.

    Args:
        runtime: The agent's working parts.
        model: The model that is to be called.
        cancel: Breaks off any wait, as the agent's suspension also does.
        has_fallback: Whether the caller can do without this model, and so should not wait long.
    """

    def __init__(
        self, runtime: Runtime, model: GenerativeModel, cancel: CancelToken, *, has_fallback: bool
    ) -> None:
        self._runtime = runtime
        self._model = model
        self._cancel = cancel
        self._has_fallback = has_fallback
        self._claim: tuple[Throttle, Ticket] | None = None
        self._announced_queueing = False

    async def acquire(self) -> None:
        """Wait until the request may be sent. However this ends, `release` must follow.

        Raises:
            WaitTooLong: The model's rate limit lasts longer than the call may wait.
            OverBudget: A run's time ran out in the queue for a slot.
            Suspended: The agent was suspended during a wait.
        """
        slots = self._model.max_in_flight
        throttle = existing_throttle(self._model) if slots is None else throttle_of(self._model)
        if throttle is None:
            return
        while True:
            while seconds := throttle.back_off_left():
                await self._wait_out_rate_limit(seconds)
            if slots is None:
                return
            await self._take_slot(throttle, slots)
            if not throttle.back_off_left():
                return
            # A rate limit began meanwhile. The slot is passed on, so the whole queue learns of it.
            self.release()

    def release(self) -> None:
        """Give up the slot, or the place in the queue, if the call has either."""
        if self._claim:
            throttle, ticket = self._claim
            self._claim = None
            throttle.leave(ticket)

    async def release_for(self, seconds: float) -> None:
        """Let others use the slot while this call waits for something else, and acquire again."""
        self.release()
        with interruptible(self._runtime, self._cancel):
            await asyncio.sleep(seconds)
        await self.acquire()

    async def _wait_out_rate_limit(self, seconds: float) -> None:
        self._cancel.raise_if_cancelled()
        runtime, model = self._runtime, self._model
        error = ModelError(
            f"The model {spec_of(model)} is rate limited, so nothing was sent to it.",
            ErrorKind.RATE_LIMIT,
            retry_after=seconds,
            turned_away=True,
        )
        delay = plan_wait(runtime, model, error, seconds, has_fallback=self._has_fallback)
        await self._announce(
            RequestDelayed(runtime.journal.context, spec_of(model), "rate_limit", delay)
        )
        with interruptible(runtime, self._cancel):
            await asyncio.sleep(delay)

    async def _take_slot(self, throttle: Throttle, slots: int) -> None:
        require_count("max_in_flight", slots, least=1)
        ticket = Ticket()
        self._claim = (throttle, ticket)
        if throttle.enter(ticket, slots):
            return
        spec = spec_of(self._model)
        if not self._announced_queueing:
            self._announced_queueing = True
            await self._announce(
                RequestDelayed(self._runtime.journal.context, spec, "max_in_flight")
            )
        while not ticket.granted.is_set():
            seconds_left, max_seconds = _time_left(self._runtime)
            if seconds_left == 0:
                raise OverBudget(
                    f"its time ran out while {spec} had max_in_flight={slots} requests in flight, "
                    f"and max_seconds is {max_seconds:g}"
                )
            with interruptible(self._runtime, self._cancel), suppress(TimeoutError):
                async with asyncio.timeout(min(seconds_left, RECLAIM_SECONDS)):
                    await ticket.granted.wait()
            throttle.reclaim()

    async def _announce(self, event: RequestDelayed) -> None:
        """Save and announce the wait, so that a crash during it loses no summary that was made."""
        self._runtime.journal.emit_once_saved(event)
        await self._runtime.journal.save()
