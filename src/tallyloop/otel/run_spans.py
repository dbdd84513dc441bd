"""Turns the events of one run into its spans. All times are Unix nanoseconds."""

import time
from collections import defaultdict
from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from tallyloop import (
    CallRecorded,
    CallRow,
    Compacted,
    ContextShrunk,
    DraftDiscarded,
    Event,
    FallbackSkipped,
    FallbackTaken,
    GenerationStarted,
    HandedOff,
    RequestDelayed,
    RetryScheduled,
    TextDelta,
    ThinkingDelta,
    ToolCall,
    ToolFinished,
    ToolResult,
    ToolStarted,
    ToolStatus,
    TraceContext,
    TurnFinished,
)
from tallyloop.otel import attributes
from tallyloop.otel.attributes import Attributes, exportable
from tallyloop.reports import format_arguments

_ABANDONED = "abandoned"  # the `error.type` of a span whose last event never came
_NS_PER_MS = 1_000_000


class OpenTool(NamedTuple):
    """A tool call that has started and not finished: the tool's name, and the call's span."""

    name: str
    span: Span


class _OpenCall(NamedTuple):
    row_id: str
    span: Span
    started_at: int


class RunSpans:
    """The span of one run, and beneath it a span for each model call and each tool call.

    Only the spans of model calls have `gen_ai.usage` attributes, so that a sum over any set of
    spans counts each call once.

    Args:
        tracer: Makes the spans.
        context: The context that the run's events carry.
        parent: The OpenTelemetry context to start the run's span in.
        agent_name: The name for the run's span. If it is empty, the run's first agent gives it.
        record_content: Whether to record replies, and tools' arguments and results.

    Attributes:
        run_id: The run's id, or None until its first model call.
        open_tools: The tool calls that are running, by call id.
    """

    def __init__(
        self,
        tracer: Tracer,
        context: TraceContext,
        parent: Context,
        agent_name: str,
        record_content: bool,
    ) -> None:
        self.run_id: str | None = None
        self.open_tools: dict[str, OpenTool] = {}
        self._tracer = tracer
        self._context = context
        self._parent = parent
        self._agent_name = agent_name
        self._active_agent: str | None = None
        self._record_content = record_content
        self._span: Span | None = None
        self._open_call: _OpenCall | None = None
        # What the open call has streamed so far, under the keys "reasoning" and "text".
        self._deltas: defaultdict[str, list[str]] = defaultdict(list)
        self._last_call_failed = False
        self._last_event_at = 0

    def record(self, event: Event) -> None:
        """Start, end or annotate a span for the run's next event."""
        self._last_event_at = time.time_ns()
        match event:
            case TextDelta():
                self._deltas["text"].append(event.text)
            case ThinkingDelta():
                self._deltas["reasoning"].append(event.text)
            case DraftDiscarded():
                self._deltas.clear()  # A hook may have blocked or replaced this text.
            case HandedOff():
                self._note_agent(event.source)
                self._note_agent(event.target)
                self._add_event("handoff", source=event.source or "", target=event.target)
            case GenerationStarted():
                self._start_call(event.row, self._last_event_at)
            case CallRecorded():
                self._end_call(event.row)
            case ToolStarted():
                self._start_tool(event.call)
            case ToolFinished():
                self._end_tool(event.call, event.result)
            case RetryScheduled():
                self._add_event("retry", delay=event.delay, error=event.error.kind.value)
            case RequestDelayed():
                self._add_event("request_delayed", model=event.model, reason=event.reason)
            case FallbackTaken():
                self._add_event("fallback", model=event.model, error=event.error.kind.value)
            case FallbackSkipped():
                self._add_event("fallback_skipped", model=event.model)
            case Compacted() | ContextShrunk():
                self._add_event(
                    "compacted" if isinstance(event, Compacted) else "context_shrunk",
                    tokens_before=event.tokens_before,
                    tokens_after=event.tokens_after,
                )
            case TurnFinished():
                self._end_run(event)

    def abandon(self, *, stopped_just_now: bool) -> None:
        """End every open span of a run that will send no more events.

        Args:
            stopped_just_now: Whether the run is known to have lasted until now. If not, the spans
                end at the time of its last event.
        """
        ended_at = time.time_ns() if stopped_just_now else self._last_event_at
        had_work_in_flight = bool(self.open_tools or self._open_call)
        self._end_children(_ABANDONED, ended_at)
        error_type = _ABANDONED if had_work_in_flight or self._last_call_failed else None
        _end_span(self._run_span(), error_type, ended_at)

    def _run_span(self, started_at: int | None = None) -> Span:
        """Return the run's span, which is started when it is first needed."""
        if self._span is None:
            run_attributes = attributes.of_operation("invoke_agent", self._context)
            run_attributes |= attributes.of_agent(self._agent_name)
            self._span = self._tracer.start_span(
                f"invoke_agent {self._agent_name}".strip(),
                self._parent,
                attributes=run_attributes,
                start_time=started_at or self._last_event_at,
            )
        return self._span

    def _note_agent(self, name: str | None) -> None:
        """Note which agent has the conversation. The first that is known may name the run."""
        if name and not self._agent_name and self._active_agent is None:
            self._agent_name = name
            if self._span is not None:  # A resumed run may begin with a tool call.
                self._span.update_name(f"invoke_agent {name}")
                self._span.set_attributes(attributes.of_agent(name))
        self._active_agent = name or ""

    def _start_child(
        self, name: str, kind: SpanKind, span_attributes: Attributes, started_at: int
    ) -> Span:
        parent = set_span_in_context(self._run_span(started_at), self._parent)
        return self._tracer.start_span(name, parent, kind, span_attributes, start_time=started_at)

    def _add_event(self, name: str, **event_attributes: str | float) -> None:
        self._run_span().add_event(f"tallyloop.{name}", event_attributes)

    def _start_call(self, row: CallRow, started_at: int) -> _OpenCall:
        if self._open_call:
            _end_span(self._open_call.span, _ABANDONED)
        self._note_agent(row.agent)
        call_attributes = attributes.of_request(row, self._context)
        name = f"{call_attributes['gen_ai.operation.name']} {row.model}"
        span = self._start_child(name, SpanKind.CLIENT, call_attributes, started_at)
        self._open_call = _OpenCall(row.id, span, started_at)
        self._deltas.clear()
        if self.run_id is None:
            self.run_id = row.run
            self._run_span().set_attributes(attributes.of_run(row))
        return self._open_call

    def _end_call(self, row: CallRow) -> None:
        duration = (row.duration_ms or 0) * _NS_PER_MS
        call = self._open_call
        if call is None or call.row_id != row.id:
            # No event announces the start of a summary, or of a call that a crash left open.
            call = self._start_call(row, self._last_event_at - duration)
        self._open_call = None

        call.span.set_attributes(attributes.of_response(row))
        error_type = attributes.call_error_type(row)
        self._last_call_failed = error_type is not None
        if self._record_content and self._deltas and not self._last_call_failed:
            texts = {kind: "".join(deltas) for kind, deltas in self._deltas.items()}
            call.span.set_attribute("gen_ai.output.messages", attributes.output_messages(texts))

        # The event waited for the row to be saved, so the row knows better when the call ended.
        ended_at = self._last_event_at
        if duration:
            ended_at = min(call.started_at + duration, ended_at)
        _end_span(call.span, error_type, ended_at)

    def _start_tool(self, call: ToolCall) -> None:
        if call.id in self.open_tools:  # The call is being run again.
            _end_span(self.open_tools[call.id].span, _ABANDONED)
        tool_attributes = attributes.of_tool(call, self._context)
        tool_attributes |= attributes.of_agent(self._active_agent)
        if self._record_content:
            tool_attributes["gen_ai.tool.call.arguments"] = exportable(format_arguments(call))
        name = str(tool_attributes["gen_ai.tool.name"])
        span = self._start_child(
            f"execute_tool {name}", SpanKind.INTERNAL, tool_attributes, self._last_event_at
        )
        self.open_tools[call.id] = OpenTool(name, span)

    def _end_tool(self, call: ToolCall, result: ToolResult) -> None:
        if call.id not in self.open_tools:  # A call can get a result without being started here.
            self._start_tool(call)
        span = self.open_tools.pop(call.id).span
        if self._record_content:
            span.set_attribute("gen_ai.tool.call.result", exportable(result.text))
        _end_span(span, None if result.status is ToolStatus.OK else result.status.value)

    def _end_run(self, event: TurnFinished) -> None:
        span = self._run_span()
        outcome = event.outcome
        # A sub-agent that waits for an approval leaves its tool call open, which is not a failure.
        self._end_children(None if outcome else _ABANDONED, self._last_event_at)
        if outcome:
            self._note_agent(outcome.agent)
            reason = attributes.finish_reason(outcome.stop)
            span.set_attribute("gen_ai.response.finish_reasons", (reason,))
            if self._record_content:
                answer = attributes.output_messages({"text": outcome.text}, reason)
                span.set_attribute("gen_ai.output.messages", answer)

        if event.error is None:
            _end_span(span, None)
            return
        # A provider's error may quote the request, so its message counts as content.
        description = exportable(str(event.error)) if self._record_content else None
        _end_span(span, attributes.run_error_type(event.error), description=description)

    def _end_children(self, error_type: str | None, ended_at: int) -> None:
        for tool in self.open_tools.values():
            _end_span(tool.span, error_type, ended_at)
        if self._open_call:
            _end_span(self._open_call.span, error_type, ended_at)


def _end_span(
    span: Span, error_type: str | None, ended_at: int | None = None, description: str | None = None
) -> None:
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR, description)
    span.end(ended_at)
