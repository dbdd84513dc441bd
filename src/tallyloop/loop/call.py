"""One call to a model: open its ledger row, send the request, read the reply, close the row.

Every request takes this path, whether it is for a reply or for a summary.
"""

import time
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.draft import Draft
from tallyloop.core.errors import Cancelled, ModelError, Suspended, describe_error
from tallyloop.core.events import DraftDiscarded, GenerationStarted, TextDelta, ThinkingDelta
from tallyloop.core.messages import AssistantMessage
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.request import Request
from tallyloop.core.text import excerpt
from tallyloop.core.usage import (
    GENERATION,
    CallRow,
    CallStatus,
    Closing,
    Usage,
    UsageSource,
    to_cost,
)
from tallyloop.loop.admission import Admission
from tallyloop.loop.call_cost import closing_cost, cost_of
from tallyloop.loop.deltas import Deltas
from tallyloop.loop.ids import new_id, now_ms
from tallyloop.loop.runtime import Runtime
from tallyloop.loop.waits import Permit, share_back_off


class Call:
    """One attempt at one model. However it ends, it leaves no row open for a request that left.

    Attributes:
        sent: Whether the request was handed to the model.
        error: What the model raised, or whatever else broke the call off.
    """

    def __init__(self, runtime: Runtime, model: GenerativeModel) -> None:
        self.sent = False
        self.error: BaseException | None = None
        self._runtime = runtime
        self._journal = runtime.journal
        self._model = model
        self._sent_at = 0.0
        self._first_token_ms: int | None = None

    async def send(
        self,
        request: Request,
        cancel: CancelToken,
        *,
        counted: int = 0,
        room: int | None = None,
        has_fallback: bool = False,
        **row_fields: Any,
    ) -> AssistantMessage | None:
        """Return the reply if its finish signal came. Anything else that happened is in `error`.

        The caller must record what follows from the reply before its next `await`, so that this
        shares the commit that closes the row.

        Args:
            request: What to send.
            cancel: Breaks the call off.
            counted: Our own count of the request, to compare with the provider's.
            room: How much of the window the input may take, if that is known.
            has_fallback: Whether the caller can do without this model, and should not wait long.
            **row_fields: Further fields of the ledger row, such as its `purpose`.

        Raises:
            OverBudget: The request could pass a limit, so it was not sent.
            WaitTooLong: The model's rate limit lasts too long, so the request was not sent.
            Suspended: The agent is to start nothing more, so the request was not sent.
            CheckpointError: The row could not be saved, so the request was not sent.
        """
        runtime, state = self._runtime, self._journal.state
        # A call that was deferred by a failed save goes out under the row that it already has.
        request = replace(request, id=state.open_call.id if state.open_call else new_id())
        permit = Permit(runtime, self._model, cancel, has_fallback=has_fallback)
        try:
            await permit.acquire()
            bounds = runtime.bounds()
            if not bounds:
                return await self._send(request, cancel, counted, room, row_fields)
            window = row_fields.get("context_window") or self._model.context_window
            is_generation = row_fields.get("purpose", GENERATION) == GENERATION
            can_continue = is_generation and runtime.components.most_continuations(self._model) > 0
            admission = Admission(runtime, bounds, self._model, window, can_continue=can_continue)
            async with admission.admitted(request, permit.release_for) as request:
                return await self._send(request, cancel, counted, room, row_fields)
        finally:
            permit.release()

    async def _send(
        self,
        request: Request,
        cancel: CancelToken,
        counted: int,
        room: int | None,
        row_fields: dict[str, Any],
    ) -> AssistantMessage | None:
        """Open the row, have the model generate, and close the row. The waits are over by now."""
        runtime, journal = self._runtime, self._journal
        if runtime.suspended:  # That may have happened at any `await` since the step began.
            raise Suspended("The run was suspended. Resume it to go on.")
        row = self._new_row(request, row_fields)
        emits_events = row.purpose == GENERATION
        opened = r.CallOpened(journal.state.effect.number, row, counted, room)
        await journal.save_intent([opened], cancel)
        if emits_events:
            runtime.emit(GenerationStarted(journal.context, row))
        deltas = None
        if emits_events and runtime.is_heard:
            deltas = Deltas(runtime, self._emit_text, self._emit_thinking, self._note_first_token)
        draft = deltas.draft if deltas else self._new_draft(emits_events=emits_events)
        try:
            with cancel.interrupting():
                self.sent = True
                self._sent_at = time.monotonic()
                await self._model.generate(request, draft)
        except BaseException as error:
            self.error = error
            if isinstance(error, ModelError):
                share_back_off(self._model, error, error.retry_after)

        # The finish signal alone decides: with it the reply stands, and without it there is none.
        reply = draft.message(spec_of(self._model), new_id)
        if reply is None and self.error is None:
            self.error = ModelError("The model's stream ended before its reply had finished.")
        closing, error_message = self._closing(row, draft), ""
        if self.error is not None and closing.status is CallStatus.FAILED:
            error_message = describe_error(self.error)
        journal.record(r.CallClosed(row.id, closing, draft.used_hosted_tools, error_message))
        if reply is None and emits_events:
            runtime.emit(DraftDiscarded(journal.context))
        if deltas:
            deltas.finish(reply)
        return reply

    def _new_row(self, request: Request, row_fields: dict[str, Any]) -> CallRow:
        state, context = self._journal.state, self._journal.context
        usage = Usage(request.estimated_input_tokens)
        return CallRow(
            id=request.id,
            session=context.session_id,
            parent_session=context.parent_session_id,
            root_session=context.root_session_id or context.session_id,
            run=state.run.id,
            provider=self._model.provider,
            model=self._model.name,
            labels=self._runtime.labels(),
            agent=self._runtime.config.name,
            started_at=datetime.fromtimestamp(now_ms() / 1000, UTC),
            usage=usage,
            cost=cost_of(self._model, usage) if self._model.prices_loaded else None,
            **row_fields,
        )

    def _new_draft(self, *, emits_events: bool) -> Draft:
        if not emits_events:
            return Draft(on_first_token=self._note_first_token)
        return Draft(self._emit_text, self._emit_thinking, self._note_first_token)

    def _emit_text(self, text: str) -> None:
        self._runtime.emit(TextDelta(self._journal.context, text))

    def _emit_thinking(self, text: str) -> None:
        self._runtime.emit(ThinkingDelta(self._journal.context, text))

    def _note_first_token(self) -> None:
        self._first_token_ms = self._elapsed_ms()

    def _closing(self, row: CallRow, draft: Draft) -> Closing:
        """Return what the end of the call adds to its row."""
        error = self.error
        usage, source = draft.usage(row.usage.input_tokens, drained=error is None)
        error_kind, turned_away = None, False
        if draft.stop is not None:
            status = CallStatus.OK
        elif is_cancellation(error):
            status = CallStatus.CANCELLED
        else:
            status = CallStatus.FAILED
            if isinstance(error, ModelError):
                error_kind, turned_away = error.kind.value, error.turned_away
        if turned_away or not self.sent or draft.never_sent:
            usage, source = Usage(), UsageSource.NONE
        usd, billed = closing_cost(self._runtime, self._model, usage, source, draft)
        return Closing(
            status,
            source,
            usage,
            None if usd is None else to_cost(usd),
            duration_ms=self._elapsed_ms() if self.sent else None,
            first_token_ms=self._first_token_ms,
            response_id=excerpt(draft.response_id, 256) if draft.response_id else None,
            raw_usage=draft.raw_usage,
            error=error_kind,
            billed=billed,
            served_model=draft.served_model,
            service_tier=draft.service_tier,
            speed=draft.speed,
            searches=draft.searches,
        )

    def _elapsed_ms(self) -> int:
        return round((time.monotonic() - self._sent_at) * 1000)


def is_cancellation(error: BaseException | None) -> bool:
    """Say whether a call was broken off on purpose, by its token, its task or the process."""
    if error is None:
        return False
    return isinstance(error, Cancelled) or not isinstance(error, Exception)
