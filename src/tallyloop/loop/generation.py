"""One generation: calls to the model, and then to its fallbacks, until one of them replies.

In each attempt, `preparing` makes the request ready and `call` sends it. If a reply comes,
`replies` records it. If none does, `retries` decides what is tried next.
"""

from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    AgentInteractionError,
    CheckpointError,
    ModelError,
    Suspended,
    describe_error,
)
from tallyloop.loop.budget import OverBudget
from tallyloop.loop.call import Call
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.preparing import RequestPreparer
from tallyloop.loop.replies import record_reply
from tallyloop.loop.retries import Retries
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.waits import WaitTooLong


class Generation:
    """Gets one reply, through as many retries and fallbacks as that takes.

    The stepper keeps this object across a failed save. Going on from there then repeats no call,
    and does not call `before_generation_notice` a second time.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.effect_number = runtime.journal.state.effect.number
        self._runtime = runtime
        self._journal = runtime.journal
        self._preparer = RequestPreparer(runtime)
        self._retries = Retries(runtime)

    async def perform(self, cancel: CancelToken) -> None:
        """Try until a reply is recorded or the run has ended.

        The caller saves that, so that it can share a commit with the start of the reply's tools.
        """
        journal = self._journal
        while True:
            try:
                await self._retries.back_off(cancel)
                await self._attempt(cancel)
                if journal.state.idle or journal.state.effect.number != self.effect_number:
                    return  # The run has ended, or a reply has moved it on to its next effect.
                await journal.save()
            except CheckpointError:
                journal.defer()  # Between attempts, no request is on its way.
                raise
            except Suspended:
                journal.defer()  # Whoever resumes the run must not take this for a crash.
                await journal.save()
                raise

    async def _attempt(self, cancel: CancelToken) -> None:
        """Make at most one call, and record the reply, the end of the run, or neither."""
        journal, retries = self._journal, self._retries
        gate = retries.next_gate(cancel)
        call = Call(self._runtime, gate.model)
        try:
            await self._preparer.prepare(gate, cancel)
            if not journal.state.idle:
                retries.before_sending(gate)
                await self._send(gate, call, cancel)
        except (CheckpointError, Suspended):
            raise
        except OverBudget as reason:
            journal.halt(str(reason), cancel)
        except WaitTooLong as wait:
            retries.give_up_waiting(gate, wait, cancel)
        except ModelError as error:
            retries.retry_or_give_up(gate, error, cancel, was_sent=call.sent)
        except AgentInteractionError as error:
            journal.end(error)
        except Exception as error:
            failure = AgentInteractionError(describe_error(error))
            failure.__cause__ = error
            journal.end(failure)

    async def _send(self, gate: LoopGate, call: Call, cancel: CancelToken) -> None:
        """Send the request and record its reply. Raises whatever kept a reply from coming."""
        request, model = gate.request(), gate.model
        reply = await call.send(
            request,
            cancel,
            counted=gate.measure().counted,
            room=gate.window.room if gate.window else None,
            has_fallback=self._retries.has_fallback,
            attempt=self._journal.state.effect.attempts + 1,
            fallback=self._retries.model_index,
            context_window=gate.window.tokens if gate.window else model.context_window,
        )
        if reply:
            # After a reply, no failure matters any more. The task's own cancellation still does,
            # and that is not an `Exception`.
            is_task_cancelled = not isinstance(call.error, Exception | None)
            problem = await record_reply(
                self._runtime,
                reply,
                model,
                cancel,
                schema_was_sent=request.output is not None,
                is_task_cancelled=is_task_cancelled,
            )
            if problem:
                self._retries.give_up_on_model(gate, problem, cancel)
            if not is_task_cancelled:
                return
        if call.error:
            raise call.error
