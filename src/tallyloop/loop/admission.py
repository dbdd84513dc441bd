"""Before a request leaves, the most that it could use is set aside, or it is refused.

If only other calls' reservations are in its way, it waits, because calls mostly cost far less than
what is set aside for them.
"""

import math
import os
import random
import threading
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TypeAlias

from msgspec.structs import replace

from tallyloop.config import preflight
from tallyloop.core.errors import CheckpointError, StoreError, saving_failed
from tallyloop.core.events import RequestDelayed
from tallyloop.core.hosted import most_searches
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.request import Request
from tallyloop.core.spending import Allowance, Shortfall
from tallyloop.core.usage import to_cost, usd_text
from tallyloop.loop.budget import Amount, Bound, OverBudget, could_cost, require_caps_kept
from tallyloop.loop.cleanup import unless_slow_to_cancel
from tallyloop.loop.ids import now_ms
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.throttle import is_rate_limited

Sleep: TypeAlias = Callable[[float], Awaitable[None]]

INPUT_MARGIN = 1.2  # The input that is set aside is this many times the estimate.
_SHORTEST_REPLY = 16  # This is the lowest output cap that OpenAI's Responses takes.

# One call may set aside a fifth of what is free under a spending cap, so that the customer's other
# calls can run beside it. `_lowest_shared_cap` says how far that may lower its output cap.
_SHARES = 5
_SHORTEST_SHARED_REPLY = 512

_FIRST_DELAY_SECONDS = 0.01
_LONGEST_DELAY_SECONDS = 0.5
_LONGEST_WAIT_FOR_A_CAP = 60.0
_LONGEST_WAIT_FOR_A_RUN = 900.0  # The calls in the way are the run's own, and will end.

# Sessions inside plain functions share their parent's budget from other threads. The garbage
# collector may end an abandoned call, and so release its reservation, inside the lock.
_reserving = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not start with this taken.
    os.register_at_fork(
        before=_reserving.acquire,
        after_in_parent=_reserving.release,
        after_in_child=_reserving.release,
    )


class Admission:
    """Sets room aside for one request, in its own run's budget and in those of the runs above.

    Args:
        runtime: The working parts of the agent that sends it.
        bounds: Those of the agent's own run and of each run above it.
        model: The model that is to be called.
        window: Its context window in tokens, if that is known.
        can_continue: Whether a reply that hits its output cap would be continued.
    """

    def __init__(
        self,
        runtime: Runtime,
        bounds: Sequence[Bound],
        model: GenerativeModel,
        window: int | None,
        *,
        can_continue: bool,
    ) -> None:
        self._runtime = runtime
        self._bounds = bounds
        self._model = model
        self._window = window
        self._can_continue = can_continue
        self._priced = any(bound.limits.bounds_cost for bound in bounds)
        self._shortfalls: dict[Allowance, Shortfall] = {}  # What we have learned about each cap.
        self._search_fee = 0  # The most that the request's web searches are expected to cost.
        self._host_may_have_reserved = False
        self._crowded_cap: Allowance | None = None  # The one that the last try had to wait for.
        self._waiting_since: float | None = None

    @asynccontextmanager
    async def admitted(self, request: Request, sleep: Sleep) -> AsyncIterator[Request]:
        """Give the request, with an output cap if it needs one, and keep its room for the block.

        Args:
            request: What is to be sent.
            sleep: Waits for some seconds, while other calls' reservations are in the way, and then
                for any rate limit to end.

        Raises:
            OverBudget: Not even the shortest reply would fit, or the wait for room has ended.
        """
        if self._priced:
            await preflight.require_price(self._model)
            if request.allow_tool_calls and (searches := most_searches(request.hosted_tools)):
                preflight.require_search_fee(self._model, request.hosted_tools)
                self._search_fee = to_cost(self._model.search_fee(searches) or 0)
        try:
            output_cap = await self._wait_for_room(request, sleep)
            counts_output = self._priced or any(
                bound.limits.max_tokens is not None for bound in self._bounds
            )
            if counts_output and not self._model.max_output_tokens:
                request = replace(request, max_output_tokens=output_cap)
            yield request
        except CheckpointError:
            raise  # Another write would only fail too. The session's next call replaces it.
        except BaseException:
            if self._host_may_have_reserved:
                with suppress(StoreError):
                    await unless_slow_to_cancel(self._runtime.host.release_unused())
            raise
        finally:
            self._release_in_runs(request.id)

    def objection_to_reply(self, estimated_input_tokens: int, output_tokens: int) -> str | None:
        """Say which limit leaves no room for a reply of this length, if any does."""
        input_tokens = _with_margin(estimated_input_tokens)
        lowest_cap = self._possible_output_caps(input_tokens)[0]
        return self._objection(input_tokens, max(output_tokens, lowest_cap))

    async def _wait_for_room(self, request: Request, sleep: Sleep) -> int:
        """Set room aside for the request, and return the output cap that this allows."""
        input_tokens = _with_margin(request.estimated_input_tokens)
        delays = _delays()
        while True:
            output_cap = await self._try_to_reserve(request.id, input_tokens)
            if output_cap is None:
                await self._announce_or_end_wait()
                await sleep(next(delays))
            elif is_rate_limited(self._model):  # That began while the room was being set aside.
                await self._give_back(request.id)
                await sleep(0)
            else:
                return output_cap

    async def _give_back(self, call: str) -> None:
        self._release_in_runs(call)
        if self._host_may_have_reserved:
            try:
                await self._runtime.host.release_unused()
            except StoreError as error:
                raise CheckpointError(f"Saving failed. {error}") from error

    async def _try_to_reserve(self, call: str, input_tokens: int) -> int | None:
        """Try ever lower output caps, for as long as a lower one may help.

        Returns:
            The output cap that room was set aside for, or `None` if other calls are in the way.
        """
        self._crowded_cap = None
        output_cap = self._highest_output_cap(input_tokens)
        lowest_shared = self._lowest_shared_cap(input_tokens, output_cap)
        while True:
            amount = self._most_for(input_tokens, output_cap)
            if not self._reserve_in_runs(call, amount):
                return None
            shares = output_cap > lowest_shared
            left_free = amount.cost * (_SHARES - 1) if shares else 0
            shortfall = await self._reserve_under_caps(call, amount.cost, left_free)
            if shortfall is None:
                return output_cap
            self._release_in_runs(call)
            self._shortfalls[shortfall.allowance] = shortfall
            affordable = self._highest_output_cap(input_tokens)
            if shares:
                output_cap = min(affordable, max(output_cap // 2, lowest_shared))
            elif affordable < output_cap:
                output_cap = affordable
            else:
                self._crowded_cap = shortfall.allowance
                return None

    def _lowest_shared_cap(self, input_tokens: int, highest: int) -> int:
        """Return how far the output cap may be lowered from `highest` to leave others room."""
        was_cut_off = self._runtime.journal.state.run.truncations > 0
        if self._model.max_output_tokens or was_cut_off or not self._can_continue:
            return highest
        if not any(bound.limits.caps for bound in self._bounds):
            return highest
        # Going on with a reply pays for its input again, so there is no gain in making the output
        # cheaper than the input.
        input_cost = self._most_for(input_tokens, 0).cost
        output_cost = self._most_for(input_tokens, highest).cost - input_cost
        if output_cost <= input_cost:
            return highest
        return max(highest * input_cost // output_cost, _SHORTEST_SHARED_REPLY)

    async def _announce_or_end_wait(self) -> None:
        journal, cap = self._runtime.journal, self._crowded_cap
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            journal.emit_once_saved(RequestDelayed(journal.context, spec_of(self._model), "budget"))
            await journal.save()
        longest = _LONGEST_WAIT_FOR_A_CAP if cap else _LONGEST_WAIT_FOR_A_RUN
        if time.monotonic() - self._waiting_since >= longest:
            what = _name_of(cap) if cap else "its budget"
            raise OverBudget(f"other calls have had the rest of {what} set aside for {longest:g} s")

    def _reserve_in_runs(self, call: str, amount: Amount) -> bool:
        """Set `amount` aside in every run's budget, or in none if one of them has no room now."""
        with _reserving:
            if not all(budget.has_room_now(limits, amount) for budget, limits in self._bounds):
                return False
            for bound in self._bounds:
                bound.budget.reserved.add(call, amount)
            return True

    def _release_in_runs(self, call: str) -> None:
        with _reserving:
            for bound in self._bounds:
                bound.budget.reserved.remove(call)

    def _highest_output_cap(self, input_tokens: int) -> int:
        """Return the highest output cap that what has been spent leaves room for."""

        def is_too_high(output_cap: int) -> bool:
            return self._objection(input_tokens, output_cap) is not None

        caps = self._possible_output_caps(input_tokens)
        if not is_too_high(caps[-1]):
            return caps[-1]
        if reason := self._objection(input_tokens, caps[0]):
            raise OverBudget(reason)
        first_too_high = bisect_left(caps, True, key=is_too_high)
        return caps[max(first_too_high - 1, 0)]

    def _possible_output_caps(self, input_tokens: int) -> range:
        """Return the output caps to choose from. One that the user has set is the only choice."""
        model, window = self._model, self._window
        if model.max_output_tokens:
            return range(model.max_output_tokens, model.max_output_tokens + 1)
        longest = model.longest_reply
        if window:
            kept_free = window - model.window_of(window).room
            longest = min(longest, max(window - input_tokens, kept_free, _SHORTEST_REPLY))
        return range(min(_SHORTEST_REPLY, longest), longest + 1)

    def _most_for(self, input_tokens: int, output_tokens: int) -> Amount:
        """Return the most tokens and cost that a call of this size can come to."""
        usd = self._model.highest_cost(input_tokens, output_tokens) if self._priced else None
        return Amount(input_tokens + output_tokens, (to_cost(usd) if usd else 0) + self._search_fee)

    def _objection(self, input_tokens: int, output_tokens: int) -> str | None:
        """Say which limit a call of this size could pass, given what has been spent, if any."""
        amount = self._most_for(input_tokens, output_tokens)
        for budget, limits in self._bounds:
            if reason := budget.objection(limits, amount):
                return reason
        for cap, shortfall in self._shortfalls.items():
            if shortfall.spent + amount.cost > cap.cost:
                problem = could_cost(amount, shortfall.spent)
                return f"{problem} {_name_of(cap)} is ${usd_text(cap.cost)}"
        return None

    async def _reserve_under_caps(self, call: str, cost: int, left_free: int) -> Shortfall | None:
        """Have the host set `cost` aside, if `left_free` more would also fit under every cap."""
        allowances = self._allowances()
        if not allowances:
            return None
        reduced = [replace(each, cost=each.cost - left_free) for each in allowances]
        journal = self._runtime.journal
        if journal.has_unsaved_closing:
            # This reservation replaces the last call's, such as a summary's, and the cap counts
            # that call's cost only once its row has been saved as closed.
            await journal.save()
        self._host_may_have_reserved = True  # Its write goes ahead even if we are cancelled.
        try:
            shortfall = await self._runtime.host.reserve(call, cost, reduced)
        except StoreError as error:
            raise saving_failed(error) from error
        if shortfall is None:
            return None
        self._host_may_have_reserved = False
        refused = shortfall.allowance
        return replace(shortfall, allowance=replace(refused, cost=refused.cost + left_free))

    def _allowances(self) -> list[Allowance]:
        labels = self._runtime.labels()
        allowances = []
        for bound in self._bounds:
            require_caps_kept(bound.limits, self._runtime.host)
            preflight.require_labels(bound.limits, labels)
            for cap in bound.limits.caps:
                allowances.append(Allowance.of(cap, labels[cap.label], now_ms()))
        return allowances


def _with_margin(estimated_input_tokens: int) -> int:
    return math.ceil(estimated_input_tokens * INPUT_MARGIN)


def _name_of(cap: Allowance) -> str:
    return f"the spending cap for {cap.label} {cap.value!r}"


def _delays() -> Iterator[float]:
    """Yield ever longer waits, with jitter so that sessions do not all ask at once."""
    delay = _FIRST_DELAY_SECONDS
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(delay * 2, _LONGEST_DELAY_SECONDS)
