"""What all the sessions of a process know together about one model object.

That is how long its rate limit lasts, and whose requests are in flight. The sessions may be on any
threads and event loops. This is kept beside the model and not in it, so that a user's own driver
has it too without any code.
"""

import asyncio
import os
import threading
import time
import weakref
from collections import OrderedDict

from tallyloop.core.defaults import unwrapped
from tallyloop.core.protocols import GenerativeModel

# A queued request looks this often for slots whose event loop was closed while they were in use.
RECLAIM_SECONDS = 2.0


class Ticket:
    """One request's claim on a slot. It is made on the event loop that will send the request.

    Attributes:
        granted: Set once a ticket that had to queue has its slot.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.granted = asyncio.Event()


class Throttle:
    """One model's back-off, and its slots, which go to requests in the order that they came."""

    def __init__(self) -> None:
        self._back_off_ends = 0.0
        self._slots = 0
        self._reclaimed_at = 0.0
        self.forget_requests()

    def forget_requests(self) -> None:
        """Start with no request in flight or queued, as a forked child must."""
        # The garbage collector may end an abandoned task, and so call `leave`, inside the lock.
        self._lock = threading.RLock()
        self._in_flight: set[Ticket] = set()
        self._queue: OrderedDict[Ticket, None] = OrderedDict()

    def back_off(self, seconds: float) -> None:
        """Have no request sent for `seconds`. A back-off that lasts longer is not shortened."""
        with self._lock:
            self._back_off_ends = max(self._back_off_ends, time.monotonic() + seconds)

    def back_off_left(self) -> float:
        """Return the seconds until a request may be sent, which is 0 if one may be sent now."""
        return max(self._back_off_ends - time.monotonic(), 0.0)

    def enter(self, ticket: Ticket, slots: int) -> bool:
        """Give `ticket` one of `slots` and return True, or else queue it. `leave` must follow."""
        with self._lock:
            self._slots = slots
            self._grant_free_slots()  # There are some if the bound has been raised.
            if len(self._in_flight) < slots:
                self._in_flight.add(ticket)
                return True
            self._queue[ticket] = None
            return False

    def leave(self, ticket: Ticket) -> None:
        """Take `ticket` out of the queue, or pass its slot on."""
        with self._lock:
            self._queue.pop(ticket, None)
            self._in_flight.discard(ticket)
            self._grant_free_slots()

    def reclaim(self) -> None:
        """Pass on the slots of closed event loops, whose tasks will never run again to do so."""
        with self._lock:
            now = time.monotonic()
            if now - self._reclaimed_at < RECLAIM_SECONDS / 2:
                return  # Another queued request has just looked.
            self._reclaimed_at = now
            for ticket in self._in_flight.copy():
                if ticket.loop.is_closed():
                    self.leave(ticket)

    def _grant_free_slots(self) -> None:
        while self._queue and len(self._in_flight) < self._slots:
            ticket, _ = self._queue.popitem(last=False)
            self._in_flight.add(ticket)
            try:
                ticket.loop.call_soon_threadsafe(ticket.granted.set)
            except RuntimeError:  # Its event loop has closed.
                self._in_flight.discard(ticket)


# The key is the model's `id`, because a model may be unhashable, or equal to another.
_throttles: dict[int, Throttle] = {}
# A model that takes no weak reference is kept alive, so that no other can come to have its `id`.
_kept_alive: list[object] = []


def existing_throttle(model: GenerativeModel) -> Throttle | None:
    """Return the model's throttle, or `None` if it has never needed one."""
    return _throttles.get(id(unwrapped(model)))


def is_rate_limited(model: GenerativeModel) -> bool:
    """Say whether the delay of one of the model's rate limits lasts just now."""
    throttle = existing_throttle(model)
    return throttle is not None and throttle.back_off_left() > 0


def throttle_of(model: GenerativeModel) -> Throttle:
    """Return the model's throttle, which is made on first use and lasts as long as the model."""
    if throttle := existing_throttle(model):
        return throttle
    owner = unwrapped(model)
    try:
        weakref.finalize(owner, _throttles.pop, id(owner), None)
    except TypeError:
        _kept_alive.append(owner)
    return _throttles.setdefault(id(owner), Throttle())  # Another thread may have been first.


def _forget_parents_requests() -> None:
    for throttle in _throttles.copy().values():
        throttle.forget_requests()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_requests)
