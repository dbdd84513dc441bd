"""One generation: calls to the model, and then to its fallbacks, until one of them replies."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core import decide, non_answers, repeats
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    AgentInteractionError,
    Blocked,
    Cancelled,
    CheckpointError,
    ErrorKind,
    ModelError,
    Suspended,
    describe_error,
)
from tallyloop.core.events import (
    Cited,
    DraftDiscarded,
    FallbackTaken,
    HostedToolUsed,
    RetryScheduled,
)
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import (
    AssistantMessage,
    Image,
    Stop,
    Text,
    ToolSpec,
    ToolStatus,
    UserMessage,
)
from tallyloop.core.protocols import spec_of
from tallyloop.core.request import Request
from tallyloop.core.rounds import latest_rounds
from tallyloop.core.text import excerpt
from tallyloop.loop.answering import record_final_result, record_last_reply
from tallyloop.loop.budget import OverBudget
from tallyloop.loop.call import Call
from tallyloop.loop.document_fit import fit_documents, is_blamed_on_input
from tallyloop.loop.filtering import filter_history
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.inputs import take_steering
from tallyloop.loop.runtime import LOG, Runtime
from tallyloop.loop.waits import WaitTooLong, interruptible, plan_wait, share_back_off

# A provider may pause a reply and ask to be called again. It may do so this often in a row.
_MOST_PROVIDER_PAUSES = 50
# After an overflow the request is made smaller and sent again, at most this often for one model.
_MOST_OVERFLOWS = 4
# A model that has learned from a rejection is called again, at most this often for one reply.
_MOST_ADAPTATIONS = 8


class _Overflow(NamedTuple):
    counted: int  # Our own count of the request that the provider refused.
    error: ModelError


class Generation:
    """Gets one reply, through as many retries and fallbacks as that takes.

    The agent keeps this object across a failed save. Going on from there then repeats no call, and
    does not ask for the notice a second time.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.effect_number = runtime.journal.state.effect.number
        self._runtime = runtime
        self._journal = runtime.journal
        self._noticed = runtime.journal.state.effect.noticed
        self._has_looked_back = self._noticed or runtime.journal.state.effect.attempts > 0
        self._model_index = 0  # 0 is the primary model, and the fallbacks follow.
        self._announced_index = 0  # This is the last model that the sink knows to be in use.
        self._given_up: list[ModelError] = []  # These say why each earlier model was given up.
        self._out_of_time = ""  # This says which wait, if any, would have passed `max_seconds`.
        self._failures = 0
        self._adaptations = 0
        self._overflows: list[_Overflow] = []
        self._delay = 0.0

    async def perform(self, cancel: CancelToken) -> None:
        """Try until a reply is recorded or the run has ended.

        The caller saves that, so that it can share a commit with the start of the reply's tools.
        """
        journal = self._journal
        while True:
            try:
                await self._back_off(cancel)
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

    async def _back_off(self, cancel: CancelToken) -> None:
        if self._delay:
            with suppress(Cancelled), interruptible(self._runtime, cancel):
                await asyncio.sleep(self._delay)
            self._delay = 0.0

    async def _attempt(self, cancel: CancelToken) -> None:
        """Make at most one call, and record the reply, the end of the run, or neither."""
        journal = self._journal
        # The configuration may have been replaced by one with fewer fallbacks.
        self._model_index = min(self._model_index, len(self._runtime.components.models) - 1)
        gate = LoopGate(self._runtime, cancel, model_index=self._model_index)
        call = Call(self._runtime, gate.model)
        try:
            await self.prepare(gate, cancel)
            if not journal.state.idle:
                await self._send(gate, call, cancel)
        except (CheckpointError, Suspended):
            raise
        except OverBudget as reason:
            self._halt(str(reason), cancel)
        except WaitTooLong as wait:
            self._give_up_waiting(gate, wait, cancel)
        except ModelError as error:
            self._retry_or_give_up(gate, call, error, cancel)
        except AgentInteractionError as error:
            journal.end(error)
        except Exception as error:
            failure = AgentInteractionError(describe_error(error))
            failure.__cause__ = error
            journal.end(failure)

    async def prepare(self, gate: LoopGate, cancel: CancelToken) -> None:
        """Record all that comes before a request, or else the end of the run. Nothing is sent."""
        journal = self._journal
        if not self._has_looked_back:
            await self._look_back(cancel)
            if journal.state.idle:
                return
        if journal.state.run.submitted:
            await self._take_steering(cancel)
        if not self._has_looked_back:
            await filter_history(self._runtime, cancel)
            self._has_looked_back = True
        await self._add_notice(cancel)
        await self._make_request_fit(gate, cancel)

    async def _take_steering(self, cancel: CancelToken) -> None:
        await take_steering(self._runtime, cancel)

    async def _look_back(self, cancel: CancelToken) -> None:
        """End the run without a call to the model, if the round before calls for that."""
        journal, state = self._journal, self._journal.state
        if state.run.blocked is not None:
            raise Blocked(state.run.blocked)
        for latest in latest_rounds(state, 1):
            if final := decide.final_result(state, latest):
                await record_final_result(self._runtime, *final, cancel)
                journal.end_or_announce(cancel)
            elif all(result.status is ToolStatus.OK for _, result in latest):
                return
            elif name := repeats.tool_out_of_retries(state, latest, self._present_specs()):
                self._halt(f"the tool {name} failed more often than its retries allow", cancel)
            elif repeat := repeats.repeated_failure(state, latest):
                self._point_out(repeat, cancel)

    def _present_specs(self) -> tuple[ToolSpec, ...]:
        """The journal's may be older, and a run is resumed by allowing more retries."""
        components = self._runtime.components
        return (*components.executor.specs, *components.answer_tools(self._journal.state.run))

    def _point_out(self, repeat: repeats.Repeat, cancel: CancelToken) -> None:
        journal = self._journal
        journal.apply_limits(self._runtime.config.limits)
        limit = repeats.most_failures(journal.state)
        if limit is not None and repeat.failures >= limit:
            name = excerpt(repeat.call.name, 80)
            self._halt(f"a call of {name} failed as often as max_repeated_failures allows", cancel)
        else:
            journal.record(r.NoticeAdded(self.effect_number, repeat.notice))

    async def _add_notice(self, cancel: CancelToken) -> None:
        journal, notice = self._journal, self._runtime.config.before_generation_notice
        if notice and not self._noticed:
            with cancel.interrupting():
                text = await notice(journal.context, journal.state.history)
            if text:
                journal.record(r.NoticeAdded(self.effect_number, str(text)))
        self._noticed = True

    async def _make_request_fit(self, gate: LoopGate, cancel: CancelToken) -> None:
        """Have the context policy shrink the request. Raises `ModelError` if it cannot fit."""
        await gate.open()
        if self._journal.state.run.output:
            self._journal.record(
                *decide.schema_up_front(self._journal.state, gate.model.schema_mode)
            )
        has_documents = gate.measure().counter.pdfs is not None
        if has_documents:
            await fit_documents(gate, self._runtime, cancel)
        if policy := self._runtime.components.policy:
            view = gate.state.view
            await policy.admit(gate)
            if has_documents and gate.state.view is not view:
                # The model may now need the policy's tools, and a new cut may have undone ours.
                await gate.open()
                await fit_documents(gate, self._runtime, cancel)
        if self._overflows and gate.measure().counted >= self._overflows[-1].counted:
            raise self._overflows[-1].error  # It is no smaller than what was just refused.
        if self._announced_index < self._model_index:
            self._announced_index = self._model_index
            taken = FallbackTaken(self._journal.context, spec_of(gate.model), self._given_up[-1])
            self._journal.emit_once_saved(taken)

    async def _send(self, gate: LoopGate, call: Call, cancel: CancelToken) -> None:
        """Send the request and record its reply. Raises whatever kept a reply from coming."""
        request, model = gate.request(), gate.model
        reply = await call.send(
            request,
            cancel,
            counted=gate.measure().counted,
            room=gate.window.room if gate.window else None,
            has_fallback=self._has_fallback(),
            attempt=self._journal.state.effect.attempts + 1,
            fallback=self._model_index,
            context_window=gate.window.tokens if gate.window else model.context_window,
        )
        if reply:
            await self._record_reply(reply, gate, request, call, cancel)
            # After a reply, no failure matters any more. The task's own cancellation still does,
            # and that is not an `Exception`.
            if isinstance(call.error, Exception):
                return
        if call.error:
            raise call.error

    async def _record_reply(
        self,
        reply: AssistantMessage,
        gate: LoopGate,
        request: Request,
        call: Call,
        cancel: CancelToken,
    ) -> None:
        journal, state = self._journal, self._journal.state
        resumes = self._runtime.components.most_continuations(gate.model)
        paused_by_provider = reply.opaque is not None and "resume" in reply.opaque
        if paused_by_provider:
            resumes = max(resumes, _MOST_PROVIDER_PAUSES)
        records = decide.after_reply(
            state, reply, wrap_up=decide.out_of_rounds(state), max_truncated_resumes=resumes
        )
        replied, error = records[0], None
        if isinstance(replied, r.Replied) and reply.stop is not Stop.TOOL_USE:
            verdict = non_answers.review(state, replied, self._runtime.parse_answer)
            if verdict.error:
                self._runtime.emit(DraftDiscarded(journal.context))
                self._give_up_on_model(gate, verdict.error, cancel)
                return
            if verdict.warning:
                LOG.warning("The model %s %s", reply.origin, verdict.warning)
            records[0] = replied = verdict.replied
        if state.run.output and isinstance(replied, r.Replied) and replied.ends is Stop.END_TURN:
            # The reply would end the run, so it has to be a valid answer of the requested type.
            records, error = decide.after_answer(
                state,
                replied,
                self._runtime.parse_answer,
                schema_was_sent=request.output is not None,
                most_repairs=self._runtime.config.answer_retries,
            )
        first = records[0]
        if not (
            self._runtime.components.hooks.on_answer and type(first) is r.Replied and first.ends
        ):
            journal.record(*records)
        elif isinstance(call.error, Exception | None):
            await record_last_reply(self._runtime, first, records[1:], cancel)
        else:  # The task is being cancelled, so the answer can be neither checked nor kept.
            self._runtime.emit(DraftDiscarded(journal.context))
            return
        self._announce_sources(reply)
        if error:
            journal.end(error)
        else:
            journal.end_or_announce(cancel)

    def _announce_sources(self, reply: AssistantMessage) -> None:
        journal = self._journal
        for use in reply.hosted_uses:
            journal.emit_once_saved(HostedToolUsed(journal.context, use.tool, use.summary))
        # The run has no citations if a hook has rewritten the reply, or has sent it back.
        if journal.state.run.citations and reply.citations:
            journal.emit_once_saved(Cited(journal.context, reply.citations))

    def _retry_or_give_up(
        self, gate: LoopGate, call: Call, error: ModelError, cancel: CancelToken
    ) -> None:
        journal = self._journal
        try:
            if call.sent and self._prepare_retry(gate, error):
                journal.emit_once_saved(RetryScheduled(journal.context, error, self._delay))
            else:
                self._give_up_on_model(gate, error, cancel)
        except WaitTooLong as wait:
            self._give_up_waiting(gate, wait, cancel)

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
            self._runtime, gate.model, error, delay, has_fallback=self._has_fallback()
        )
        if error.bad_reply:
            # Unless it is told, the model tends to write the same reply again.
            journal.record(*decide.after_rejected_reply(state, error.bad_reply))
        return True

    def _has_fallback(self) -> bool:
        return self._model_index + 1 < len(self._runtime.components.models)

    def _give_up_waiting(self, gate: LoopGate, wait: WaitTooLong, cancel: CancelToken) -> None:
        # A failed save may have left a row open for this model, which no other may go out under.
        self._journal.record(*decide.close_open_call(self._journal.state))
        if wait.passes_max_seconds and not self._out_of_time:
            self._out_of_time = str(wait)
        self._give_up_on_model(gate, wait.error, cancel)

    def _give_up_on_model(self, gate: LoopGate, error: ModelError, cancel: CancelToken) -> None:
        """Move on to the next fallback, or else fail the run with the primary model's error.

        If more time would have let a model be tried again, the run stops at its limit instead. A
        safety stop fails the run at once, since to ask another model would be to evade it.
        """
        journal = self._journal
        if self._announced_index < self._model_index:  # This fallback was never sent anything.
            window = gate.window.tokens if gate.window else None
            estimate = gate.measure().estimate
            journal.record(r.Skipped(spec_of(gate.model), str(error), estimate, window))
        if error.kind is ErrorKind.SAFETY:
            journal.end(error)
            return
        self._given_up.append(error)
        if self._has_fallback():
            self._model_index += 1
            self._failures = 0
            self._adaptations = 0
            self._overflows = []
            return
        if self._out_of_time:
            self._halt(self._out_of_time, cancel)
            return
        first_error = self._given_up[0]
        is_too_large = first_error.kind is ErrorKind.OVERFLOW and self._runtime.components.policy
        if is_too_large or is_blamed_on_input(first_error, journal.state):
            journal.record(*decide.refusal_of_input(journal.state))
        journal.end(first_error)

    def _halt(self, reason: str, cancel: CancelToken) -> None:
        journal = self._journal
        journal.record(*decide.close_open_call(journal.state), r.RunHalted(reason))
        journal.end_or_announce(cancel)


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
