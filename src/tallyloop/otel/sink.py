"""Finds the run that each event belongs to, and notices runs that stop without a last event.

A run whose task is cancelled, or whose save fails, never sends `TurnFinished`. Its spans would stay
open for ever, and never be exported. So the sink notes which asyncio task drives each run. The run
is over once that task ends or starts another run, and so at most one dead run is kept for each
live task.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace

from tallyloop import (
    CallRecorded,
    Event,
    GenerationStarted,
    HandedOff,
    OutputDelta,
    RequestDelayed,
    TextDelta,
    ThinkingDelta,
    ToolArgumentsDelta,
    ToolContext,
    ToolFinished,
    ToolProgress,
    ToolStarted,
    TraceContext,
    TurnFinished,
)
from tallyloop.otel.run_spans import OpenTool, RunSpans


@dataclass(frozen=True)
class _OpenRun:
    """A run's spans, with the task and the span that were current at its first event."""

    spans: RunSpans
    task: "asyncio.Task[Any] | None"
    caller_span: trace.Span


class OtelSink:
    """An event sink that makes an OpenTelemetry span for each run, model call and tool call.

    One sink serves any number of sessions at once. A run's span is a child of the span that is
    current where the run is awaited, and a sub-agent's is a child of its tool call's.

    Args:
        tracer_provider: Where the spans go. The default is the global provider.
        name: The agent's name, for the run's span. The default is the `name` of the configuration
            that the run begins with. A sub-agent is named after its tool.
        content: Whether to record replies, tools' arguments and results, and error messages too.
            Prompts are never recorded.

    Example:
        session = Session("openai:gpt-5", sink=OtelSink(name="support"))
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        *,
        name: str = "",
        content: bool = False,
    ) -> None:
        self._tracer = trace.get_tracer("tallyloop", tracer_provider=tracer_provider)
        self._agent_name = name
        self._record_content = content
        self._runs: dict[TraceContext, _OpenRun] = {}
        # The running tool calls of every open run, by call id.
        self._tools: dict[str, OpenTool] = {}
        # The open runs of each task, by their depth as sub-agents.
        self._by_task: dict[asyncio.Task[Any], dict[int, TraceContext]] = {}

    def span_of(self, context: ToolContext) -> trace.Span:
        """Return the span of a running tool call, so that the tool can nest its own beneath it.

        Args:
            context: The context that the tool was given.

        Returns:
            The span, or `trace.INVALID_SPAN` if this sink does not know of the call.

        Example:
            def look_up(order: str, context: ToolContext) -> str:
                with trace.use_span(sink.span_of(context)):
                    return database.query(order)
        """
        tool = self._tools.get(context.idempotency_key)
        return tool.span if tool else trace.INVALID_SPAN

    def emit(self, event: Event, /) -> None:
        """Start, end or annotate a span. An agent calls this with each of its events."""
        if not self._record_content and isinstance(event, TextDelta | ThinkingDelta):
            return
        if isinstance(event, ToolArgumentsDelta | OutputDelta | ToolProgress):
            return  # No hook has seen what these carry.
        run = self._runs.get(event.context)
        if run is None and isinstance(event, HandedOff):
            return  # `hand_to` was called between two runs.
        if run is None or _is_from_a_later_run(event, run):
            run = self._open_run(event.context)
        run.spans.record(event)
        if isinstance(event, ToolStarted):
            self._tools[event.call.id] = run.spans.open_tools[event.call.id]
        elif isinstance(event, ToolFinished):
            self._tools.pop(event.call.id, None)
        elif isinstance(event, TurnFinished):
            self._forget(event.context)

    def _open_run(self, context: TraceContext) -> _OpenRun:
        task = asyncio.current_task()
        # If this session or this task still has a run open, that run has died.
        self._abandon(context, stopped_just_now=False)
        if task in self._by_task and context.depth in self._by_task[task]:
            self._abandon(self._by_task[task][context.depth], stopped_just_now=False)

        agent_name = self._agent_name
        parent = otel_context.get_current()
        # A sub-agent's session has the id of the tool call that started it.
        if context.parent_session_id and context.session_id in self._tools:
            tool = self._tools[context.session_id]
            agent_name = tool.name
            parent = trace.set_span_in_context(tool.span, parent)

        spans = RunSpans(self._tracer, context, parent, agent_name, self._record_content)
        self._runs[context] = _OpenRun(spans, task, trace.get_current_span())
        if task:
            if task not in self._by_task:
                self._by_task[task] = {}
                task.add_done_callback(self._on_task_done)
            self._by_task[task][context.depth] = context
        return self._runs[context]

    def _on_task_done(self, task: "asyncio.Task[Any]") -> None:
        for context in self._by_task.pop(task).values():
            self._abandon(context, stopped_just_now=task.cancelled())

    def _abandon(self, context: TraceContext, *, stopped_just_now: bool) -> None:
        """End the spans of the open run with this context, if there is one."""
        run = self._runs.get(context)
        if run:
            self._forget(context)
            run.spans.abandon(stopped_just_now=stopped_just_now)

    def _forget(self, context: TraceContext) -> None:
        run = self._runs.pop(context)
        for call_id in run.spans.open_tools:
            self._tools.pop(call_id, None)
        if run.task in self._by_task:
            self._by_task[run.task].pop(context.depth, None)


def _is_from_a_later_run(event: Event, run: _OpenRun) -> bool:
    """Return whether the open run has died, and the event is from a new or a resumed one."""
    row = event.row if isinstance(event, GenerationStarted | CallRecorded) else None
    if row and run.spans.run_id not in (None, row.run):
        return True
    if isinstance(event, GenerationStarted | RequestDelayed | ToolStarted):
        # A resumed run keeps its id, but it is awaited from somewhere else.
        same_task = run.task is asyncio.current_task()
        same_caller = run.caller_span is trace.get_current_span()
        return not (same_task and same_caller)
    return False
