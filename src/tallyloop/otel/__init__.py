"""OpenTelemetry spans for runs, model calls and tool calls. It needs the `otel` extra.

`sink` finds the run that each event belongs to, `run_spans` turns that run's events into spans, and
`attributes` names what is recorded on them.
"""

from importlib.util import find_spec

from tallyloop.frontend import describe_missing_extra

if find_spec("opentelemetry") is None or find_spec("opentelemetry.trace") is None:
    raise ModuleNotFoundError(describe_missing_extra("Tracing", "otel"))

from tallyloop.otel.sink import OtelSink

__all__ = ["OtelSink"]
