"""All that a generation does before a request can be sent.

The round before may end the run, with no further call. Otherwise any steering input, the history
filter and the notice change the history, and the context policy makes the request fit.
"""

from tallyloop.core import decide, repeats
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.errors import (
    Blocked,
)
from tallyloop.core.messages import (
    ToolSpec,
    ToolStatus,
)
from tallyloop.core.rounds import latest_rounds
from tallyloop.core.text import excerpt
from tallyloop.loop.answering import record_final_result
from tallyloop.loop.documents.fitting import fit_documents
from tallyloop.loop.filtering import filter_history
from tallyloop.loop.gate import LoopGate
from tallyloop.loop.inputs import take_steering
from tallyloop.loop.runtime import Runtime


class RequestPreparer:
    """Prepares each attempt of one generation. It calls the application's functions only once."""

    def __init__(self, runtime: Runtime) -> None:
        effect = runtime.journal.state.effect
        self._runtime = runtime
        self._journal = runtime.journal
        self._effect_number = effect.number
        # A notice with no text leaves no record, but it was asked for before the first attempt.
        self._noticed = effect.noticed or effect.attempts > 0
        self._is_first_attempt = not self._noticed

    async def prepare(self, gate: LoopGate, cancel: CancelToken) -> None:
        """Record all that comes before a request, or else the end of the run. Nothing is sent."""
        await self.check_last_round(cancel)
        if self._journal.state.idle:
            return
        if self._journal.state.run.submitted:
            await self.take_steering(cancel)
        if self._is_first_attempt:
            await filter_history(self._runtime, cancel)
            self._is_first_attempt = False
        await self._add_notice(cancel)
        await self.make_request_fit(gate, cancel)

    async def check_last_round(self, cancel: CancelToken) -> None:
        """End the run if the last round had a final tool's result, or a call that keeps failing.

        Raises:
            Blocked: A hook has ended the run during that round.
        """
        if not self._is_first_attempt:
            return
        journal, state = self._journal, self._journal.state
        if state.run.blocked is not None:
            raise Blocked(state.run.blocked)
        rounds = latest_rounds(state, 1)
        if not rounds:
            return
        latest = rounds[0]
        if final := decide.final_result(state, latest):
            await record_final_result(self._runtime, *final, cancel)
            journal.end_or_announce(cancel)
        elif all(result.status is ToolStatus.OK for _, result in latest):
            return
        elif name := repeats.tool_out_of_retries(state, latest, self._configured_specs()):
            journal.halt(f"the tool {name} failed more often than its retries allow", cancel)
        elif repeat := repeats.repeated_failure(state, latest):
            self._halt_or_warn_model(repeat, cancel)

    async def take_steering(self, cancel: CancelToken) -> None:
        """Add the inputs that wait to join the run. A replay adds the recorded ones instead."""
        await take_steering(self._runtime, cancel)

    async def make_request_fit(self, gate: LoopGate, cancel: CancelToken) -> None:
        """Have the context policy shrink the request. Raises `ModelError` if it cannot fit."""
        await gate.open()
        if gate.state.run.output:
            self._journal.record(*decide.schema_up_front(gate.state, gate.model.schema_mode))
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

    def _configured_specs(self) -> tuple[ToolSpec, ...]:
        """Return today's tools and not the journal's, as a resumed run may allow more retries."""
        components = self._runtime.components
        return (*components.executor.specs, *components.answer_tools(self._journal.state.run))

    def _halt_or_warn_model(self, repeat: repeats.Repeat, cancel: CancelToken) -> None:
        journal = self._journal
        journal.apply_limits(self._runtime.config.limits)
        limit = repeats.most_failures(journal.state)
        if limit is not None and repeat.failures >= limit:
            name = excerpt(repeat.call.name, 80)
            journal.halt(
                f"a call of {name} failed as often as max_repeated_failures allows", cancel
            )
        else:
            journal.record(r.NoticeAdded(self._effect_number, repeat.notice))

    async def _add_notice(self, cancel: CancelToken) -> None:
        journal, notice = self._journal, self._runtime.config.before_generation_notice
        if notice and not self._noticed:
            with cancel.interrupting():
                text = await notice(journal.context, journal.state.history)
            if text:
                journal.record(r.NoticeAdded(self._effect_number, str(text)))
        self._noticed = True
