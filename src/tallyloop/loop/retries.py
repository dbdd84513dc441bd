"""What follows an attempt that got no reply: a retry, the next fallback, or the end of the run."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core import decide
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    Cancelled,
    ErrorKind,
    ModelError,
)
from tallyloop.core.events import (
    FallbackTaken,
    RetryScheduled,
)
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import (
    AssistantMessage,
    Image,
    Text,
    UserMessage,
)
from tallyloop.core.protocols import spec_of
from tallyloop.loop.documents.fitting import is_blamed_on_input
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.waits import WaitTooLong, interruptible, plan_wait, share_back_off

# After an overflow the request is made smaller and sent again, at most this often for one model.
_MOST_OVERFLOWS = 4
# A model that has learned from a rejection is called again, at most this often for one reply.
_MOST_ADAPTATIONS = 8


class _Overflow(NamedTuple):
    counted: int  # Our own count of the request that the provider refused.
    error: ModelError


class Retries:
    """Chooses the model and the delay for each attempt of one generation.

    Attributes:
        model_index: The model in use: 0 for the primary one, 1 for the first fallback, and so on.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.model_index = 0
        self._runtime = runtime
        self._journal = runtime.journal
        self._announced_index = 0  # This is the last model that the sink knows to be in use.
        self._given_up: list[ModelError] = []  # These say why each earlier model was given up.
        self._out_of_time = ""  # This says which wait, if any, would have passed `max_seconds`.
        self._delay = 0.0
        # These three are about the model in use, and start afresh with each fallback.
        self._failures = 0
        self._adaptations = 0
        self._overflows: list[_Overflow] = []

    @property
    def has_fallback(self) -> bool:
        """Whether there is another model to try after the one in use."""
        return self.model_index + 1 < len(self._runtime.components.models)

    async def back_off(self, cancel: CancelToken) -> None:
        """Wait out the delay that the last failure has set, if it has set one."""
        if self._delay:
            with suppress(Cancelled), interruptible(self._runtime, cancel):
                await asyncio.sleep(self._delay)
            self._delay = 0.0

    def next_gate(self, cancel: CancelToken) -> LoopGate:
        """Return the gate for the next attempt, which has the model that is to be called."""
        # The configuration may have been replaced by one with fewer fallbacks.
        self.model_index = min(self.model_index, len(self._runtime.components.models) - 1)
        return LoopGate(self._runtime, cancel, model_index=self.model_index)

    def before_sending(self, gate: LoopGate) -> None:
        """Announce a fallback that is about to get its first request.

        Raises:
            ModelError: The request is no smaller than the one that has just overflowed.
        """
        if self._overflows and gate.measure().counted >= self._overflows[-1].counted:
            raise self._overflows[-1].error
        if self._announced_index < self.model_index:
            self._announced_index = self.model_index
            taken = FallbackTaken(self._journal.context, spec_of(gate.model), self._given_up[-1])
            self._journal.emit_once_saved(taken)

    def retry_or_give_up(
        self, gate: LoopGate, error: ModelError, cancel: CancelToken, *, was_sent: bool
    ) -> None:
        """Have this model called again after `error`, or else give it up."""
        journal = self._journal
        try:
            if was_sent and self._prepare_retry(gate, error):
                journal.emit_once_saved(RetryScheduled(journal.context, error, self._delay))
            else:
                self.give_up_on_model(gate, error, cancel)
        except WaitTooLong as wait:
            self.give_up_waiting(gate, wait, cancel)

    def _prepare_retry(self, gate: LoopGate, error: ModelError) -> bool:
        """Remove the cause of `error` or set a delay, and say whether to call this model again.

        Raises:
            WaitTooLong: It would be called again, but for the delay.
        """
        journal, state, components = self._journal, self._journal.state, self._runtime.components
        if error.adapted and self._adaptations < _MOST_ADAPTATIONS:
            self._adaptations += 1
            return True
        if error.stale and state.view.opaque_dropped_before < len(state.history):
            journal.record(r.OpaqueDropped())
            return True
        may_shrink = len(self._overflows) < _MOST_OVERFLOWS
        if error.kind is ErrorKind.OVERFLOW and components.policy and may_shrink:
            self._overflows.append(_Overflow(gate.measure().counted, error))
            components.policy.learn(gate, error)
            return True
        if error.bad_image and (cuts := _cuts_of_images(gate.measure(), spec_of(gate.model))):
            # Unless the images are cut, this model would reject every later request too.
            journal.record(*cuts)
            if error.kind is ErrorKind.SAFETY:
                return False
            # If the user has only just given one, they should hear that it was rejected.
            newest = cuts[-1]
            is_last = newest.index == len(state.history) - 1
            return not (is_last and isinstance(newest.message, UserMessage))
        if error.kind is ErrorKind.SAFETY:
            return False  # This holds even under a user's own retry policy.

        self._failures += 1
        delay = components.retry_policy.delay(error, self._failures)
        if delay is None:
            return False
        if error.retry_after is None:  # The call has shared any delay that the provider named.
            share_back_off(gate.model, error, delay)
        self._delay = plan_wait(
            self._runtime, gate.model, error, delay, has_fallback=self.has_fallback
        )
        if error.bad_reply:
            # Unless it is told, the model tends to write the same reply again.
            journal.record(*decide.after_rejected_reply(state, error.bad_reply))
        return True

    def give_up_waiting(self, gate: LoopGate, wait: WaitTooLong, cancel: CancelToken) -> None:
        """Give up the model in use, because the wait for it would be too long."""
        # A failed save may have left a row open for this model, which no other may go out under.
        self._journal.record(*decide.close_open_call(self._journal.state))
        if wait.passes_max_seconds and not self._out_of_time:
            self._out_of_time = str(wait)
        self.give_up_on_model(gate, wait.error, cancel)

    def give_up_on_model(self, gate: LoopGate, error: ModelError, cancel: CancelToken) -> None:
        """Move on to the next fallback, or else fail the run with the primary model's error.

        If more time would have let a model be tried again, the run stops at its limit instead. A
        safety stop fails the run at once, since to ask another model would be to evade it.
        """
        journal = self._journal
        if self._announced_index < self.model_index:  # This fallback was never sent anything.
            window = gate.window.tokens if gate.window else None
            estimate = gate.measure().estimate
            journal.record(r.Skipped(spec_of(gate.model), str(error), estimate, window))
        if error.kind is ErrorKind.SAFETY:
            journal.end(error)
            return
        self._given_up.append(error)
        if self.has_fallback:
            self.model_index += 1
            self._failures = 0
            self._adaptations = 0
            self._overflows = []
            return
        if self._out_of_time:
            journal.halt(self._out_of_time, cancel)
            return
        first_error = self._given_up[0]
        is_too_large = first_error.kind is ErrorKind.OVERFLOW and self._runtime.components.policy
        if is_too_large or is_blamed_on_input(first_error, journal.state):
            journal.record(*decide.refusal_of_input(journal.state))
        journal.end(first_error)


def _cuts_of_images(measured: MeasuredRequest, model: str) -> list[r.Cut]:
    """Return the cuts that put a note in place of each image, for this model alone."""
    note = Text("(an image was left out, because the model rejected it)")
    cuts = []
    for place, message in enumerate(measured.messages):
        index = measured.indexes[place]
        if index is None or isinstance(message, AssistantMessage) or not message.images:
            continue
        parts = [note if isinstance(part, Image) else part for part in message.parts]
        plain = replace(message, content=parts)
        before, after = measured.sizes[place], measured.counter.size_of(plain)
        cuts.append(r.Cut(index, plain, before, after, "rejected", model))
    return cuts
