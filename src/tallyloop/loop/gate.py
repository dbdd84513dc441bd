"""The loop's side of a context policy: what the policy may see and do before one call."""

from typing import cast

from msgspec.structs import replace

from tallyloop.config import preflight
from tallyloop.config.request import build_request
from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.defaults import unwrapped, with_defaults
from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.events import ContextWarning
from tallyloop.core.hosted import fit
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage, PromptPrefix
from tallyloop.core.protocols import GenerativeModel, RequestGate, spec_of
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.text import first_difference
from tallyloop.core.usage import SUMMARY
from tallyloop.core.window import Window
from tallyloop.loop.budget import OverBudget
from tallyloop.loop.call import Call, is_cancellation
from tallyloop.loop.documents.reading import read_documents
from tallyloop.loop.prefix import current_prefix
from tallyloop.loop.runtime import LOG, Runtime
from tallyloop.loop.waits import WaitTooLong


class LoopGate(RequestGate):
    """The `RequestGate` for one attempt. That protocol says what each of its members does.

    Args:
        runtime: The agent's working parts.
        cancel: Breaks off whatever the gate is waiting for.
        model_index: 0 for the primary model, 1 for the first fallback, and so on.
        in_generation: False if the user has asked for a compaction, and no reply is due.
    """

    def __init__(
        self,
        runtime: Runtime,
        cancel: CancelToken,
        *,
        model_index: int = 0,
        in_generation: bool = True,
    ) -> None:
        self.model = runtime.components.models[model_index]
        self.window: Window | None = None
        self.is_fallback = model_index > 0
        self.has_fallback = model_index + 1 < len(runtime.components.models)
        self._runtime = runtime
        self._cancel = cancel
        self._in_generation = in_generation

    async def open(self) -> None:
        """Get the model ready, and record any setting that has changed since the last call."""
        runtime = self._runtime
        self.window = await self.window_of(self.model)
        prefix = await current_prefix(runtime, self._cancel)
        if prefix.hosted_tools and self._in_generation:
            self._check_hosted_tools(prefix)
        if prefix != self.state.prefix:
            if prefix.examples:
                with self._cancel.interrupting():
                    await read_documents(*prefix.examples)
            self._change_prefix(prefix)
        runtime.journal.apply_limits(runtime.config.limits)

    def _change_prefix(self, prefix: PromptPrefix) -> None:
        """Record a new prefix, and warn once if the system prompt is new on every turn."""
        before = self.state
        self.record(r.PrefixChanged(prefix))
        if before.system_changes.is_constant or not self.state.system_changes.is_constant:
            return
        if callable(self._runtime.config.system):
            # The text may be private, so the log gets only the place.
            line, column = first_difference(before.prefix.system, prefix.system)
            self.warn_once(
                "system",
                f"The system function returns a new text on every turn (it first differs at line "
                f"{line}, column {column}), so the prompt cache misses each time. Put what changes "
                "in the user's message or a tool's result, or change it less often.",
            )

    def _check_hosted_tools(self, prefix: PromptPrefix) -> None:
        """Refuse a hosted tool that the model cannot honour, or for a fallback only warn of it."""
        model, offered, has_functions = self.model, prefix.hosted_tools, bool(prefix.tools)
        if not self.is_fallback:
            preflight.require_hosted_tools(model, offered, has_functions=has_functions)
            return
        _, unmet = fit(offered, model.hosted_support, has_functions=has_functions)
        for problem, left_out in unmet:
            message = (
                f"The fallback {spec_of(model)} {problem}, so it is called without {left_out}."
            )
            self.warn_once(problem, message)

    def request(self) -> Request:
        """Return the request as it stands. `open` has put the configuration's part in the state."""
        return build_request(self.state, model=self.model, cache=self._runtime.cache)

    @property
    def state(self) -> AgentState:
        return self._runtime.journal.state

    def record(self, *records: r.Record) -> None:
        if not self._in_generation:
            records = tuple(map(_as_requested, records))
        self._runtime.journal.record(*records)

    def measure(self, *, own_cuts: bool = True) -> MeasuredRequest:
        return self._runtime.cache.measure(self.state, self.model, own_cuts=own_cuts)

    def look(self, *, own_cuts: bool = True) -> MeasuredRequest:
        """An older name for `measure`, which a subclass of `ContextPolicy` may still use."""
        return self.measure(own_cuts=own_cuts)

    async def window_of(self, model: GenerativeModel) -> Window | None:
        components = self._runtime.components
        model = cast(GenerativeModel, with_defaults(model, GenerativeModel))
        configured = components.config.context_window_tokens
        with self._cancel.interrupting():
            await model.prepare()
            if configured and model is components.model:
                return model.window_of(configured)
            if components.policy is None:
                return None  # Nothing would enforce it, and finding it may take a request.
            return await model.find_window()

    async def summarise(self, request: Request, model: GenerativeModel) -> AssistantMessage | None:
        # A summary that fails is no reason to stop. A cancellation, a failed save or a budget is.
        call = Call(self._runtime, with_defaults(model, GenerativeModel))
        # Without a summary the policy prunes, which loses text. That spares no wait if the reply
        # must then wait for this same model.
        is_needed_next = self._in_generation and unwrapped(model) is unwrapped(self.model)
        may_prune = self.has_fallback or not is_needed_next
        try:
            reply = await call.send(request, self._cancel, has_fallback=may_prune, purpose=SUMMARY)
        except WaitTooLong:
            if may_prune:
                return None
            raise
        except OverBudget:
            if self._in_generation:
                raise
            return None
        if call.error and is_cancellation(call.error):
            raise call.error
        if isinstance(call.error, ModelError) and call.error.kind is ErrorKind.SAFETY:
            raise call.error  # Going on without a summary would evade the safety stop.
        return reply

    def warn_once(self, topic: str, message: str) -> None:
        runtime, key = self._runtime, (topic, spec_of(self.model))
        if key not in runtime.warned:
            runtime.warned.add(key)
            LOG.warning("%s", message)
            runtime.emit(ContextWarning(runtime.journal.context, message))


def _as_requested(record: r.Record) -> r.Record:
    """Mark a compaction as one that the user asked for, so that a replay does not expect a need."""
    return replace(record, requested=True) if type(record) is r.CompactionPoint else record
