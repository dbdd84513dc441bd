"""Spans, as the OpenTelemetry SDK exports them."""

import asyncio
import json
import subprocess
import sys

import pytest
from billing_rig import streamed
from msgspec.structs import astuple
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import NO_WAIT, Disk, drop, echo, hang, make_agent
from tool_rig import run_example

from tallyloop import (
    AgentConfig,
    Blocked,
    CheckpointError,
    ErrorKind,
    Hooks,
    ModelError,
    Price,
    Retry,
    Session,
    ToolContext,
    Usage,
    handoff,
    subagent,
    tool,
)
from tallyloop.otel import OtelSink
from tallyloop.testing import HttpError, Reply, ScriptedModel, call

COUNTS = (
    "input_tokens",
    "output_tokens",
    "cache_read.input_tokens",
    "cache_write.input_tokens",
    "reasoning.output_tokens",
)


class Traces(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        self.started = 0
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)
        self.sink = OtelSink(self.provider)
        self.within = self.provider.get_tracer("app").start_as_current_span

    def on_start(self, *_, **__):
        self.started += 1

    def session(self, model, **options):
        model = model if hasattr(model, "generate") else ScriptedModel(model)
        defaults = {"store": ":memory:", "sink": self.sink, "retry_policy": NO_WAIT}
        return Session(model, **{**defaults, **options})

    @property
    def spans(self):
        return sorted(self.span_exporter.get_finished_spans(), key=lambda span: span.start_time)

    @property
    def counts(self):
        """By row, from every span that has any."""
        return sorted(
            (
                span.attributes["tallyloop.call.id"],
                *(span.attributes[f"gen_ai.usage.{count}"] for count in COUNTS),
            )
            for span in self.spans
            if any(name.startswith("gen_ai.usage") for name in span.attributes)
        )

    def tree(self, parent=None):
        """Each span's name, any error after a !, and its children in brackets."""
        return ", ".join(
            "!".join(filter(None, (span.name, span.attributes.get("error.type"))))
            + (f" [{below}]" if (below := self.tree(span.context.span_id)) else "")
            for span in self.spans
            if (span.parent and span.parent.span_id) == parent
        )

    @property
    def settled(self):
        kept = self.sink._runs or self.sink._tools or any(self.sink._by_task.values())
        return self.started == len(self.spans) and not kept


@pytest.fixture
def traces(caplog):
    yield Traces()
    assert not [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]
    assert not [r for r in caplog.get_records("call") if r.levelname == "ERROR"]


def ledger(rows):
    return sorted((row.id, *astuple(row.usage)) for row in rows)


def test_otel_example():
    assert '"name": "invoke_agent forecaster"' in run_example("tracing.py")


async def test_otel_spans_follow_the_conventions_under_the_callers_span(traces):
    def look(context: ToolContext) -> str:
        with trace.use_span(traces.sink.span_of(context)), traces.within("query"):
            return "found"

    model = ScriptedModel([Reply(calls=[call("look"), call("gone")]), "ok"], price=Price(1, 2))
    with traces.within("request") as request:
        await traces.session(model, tools=[look], id="s", labels={"team": "a"}).ask("go")
        assert trace.get_current_span() is request
    assert traces.tree() == (
        "request [invoke_agent [chat model, execute_tool look [query], execute_tool gone!error, "
        "chat model]]"
    )
    spans = {span.name: span for span in traces.spans}
    assert spans["chat model"].kind is trace.SpanKind.CLIENT
    assert spans["chat model"].attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "scripted"),
        ("gen_ai.request.model", "model"),
        ("gen_ai.conversation.id", "s"),
        ("tallyloop.cost_usd", "0.00002"),
        ("tallyloop.label.team", "a"),
    }
    assert spans["invoke_agent"].attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert spans["execute_tool gone"].status.status_code is trace.StatusCode.ERROR
    assert traces.settled


async def test_a10_otel_counts_equal_the_ledgers_through_retries_fallbacks_and_summaries(
    traces, serve
):
    rich = Reply("word " * 300, usage=Usage(900, 300, 500, 100, 40))
    failing = serve([HttpError(429), Reply("half", fault="reset"), HttpError(401)])
    steady = ScriptedModel(lambda _: rich, name="spare")
    async with failing.model(context_window=10**5) as primary:
        session = traces.session(primary, fallback=[steady])
        async with session:
            await session.ask("first " * 2000)
            assert traces.tree() == (
                f"invoke_agent [chat {primary.name}!rate_limit, chat {primary.name}!transient, "
                f"chat {primary.name}!auth, chat spare]"
            )
            session.agent.set_model(steady)
            for _ in range(3):
                await session.ask("more " * 2000)
            assert await session.compact()
            await session.ask("last")
    rows = await session.calls()
    assert {row.purpose for row in rows} == {"turn", "summary"}
    assert {row.source for row in rows} == {"provider", "estimate", "none"}
    assert traces.counts == ledger(rows) and traces.settled
    events = {event.name for span in traces.spans for event in span.events}
    assert events >= {"tallyloop.retry", "tallyloop.fallback", "tallyloop.compacted"}


async def test_otel_a_delayed_request_is_an_event_on_its_run(traces):
    model = ScriptedModel(lambda _: Reply("a b c", delay=0.05))
    model.max_in_flight = 1
    await asyncio.gather(*(traces.session(model).ask("go") for _ in range(3)))
    delayed = [(span.name, event) for span in traces.spans for event in span.events]
    assert {(name, event.name, event.attributes["reason"]) for name, event in delayed} == {
        ("invoke_agent", "tallyloop.request_delayed", "max_in_flight")
    }
    assert traces.settled


async def test_otel_a_summary_in_mid_run_is_part_of_that_run(traces):
    def script(request):
        if not request.tools or len(model.requests) > 14:
            return Reply("short", usage=None)
        return Reply("think " * 500, calls=[call("echo", text="word " * 100)], usage=None)

    model = ScriptedModel(script, context_window=6000)
    await (session := traces.session(model, tools=[echo])).ask("go")
    assert "summary" in [row.purpose for row in await session.calls()]
    assert traces.counts == ledger(await session.calls())
    assert traces.tree().count("invoke_agent") == 1


@pytest.mark.parametrize("content", [False, True])
async def test_otel_content_only_on_request(traces, content):
    script = [
        Reply(
            thinking="private thought", calls=[call("echo", text="private \ud83d" + "x" * 10**5)]
        ),
        "private answer",
        ModelError("private complaint", ErrorKind.BAD_REQUEST),
    ]
    session = traces.session(script, tools=[echo], sink=OtelSink(traces.provider, content=content))
    await session.ask("private prompt")
    with pytest.raises(ModelError):
        await session.ask("private prompt")
    exported = json.dumps([json.loads(s.to_json()) for s in traces.spans], ensure_ascii=False)
    assert len(exported.encode()) < 150_000
    assert traces.tree().endswith("invoke_agent!bad_request [chat model!bad_request]")
    for words in ("private", "private thought", "private answer", "complaint", "private \ufffd"):
        assert (words in exported) is content


async def test_otel_one_sink_keeps_concurrent_sessions_apart(traces):
    async def serve(name):
        with traces.within(name):
            script = [Reply(calls=[call("echo")], delay=0.001), "ok"]
            async for _ in traces.session(script, tools=[echo], id=name).stream("go"):
                pass

    threads = (asyncio.to_thread(asyncio.run, serve(f"t{n}")) for n in range(5))
    await asyncio.gather(*(serve(f"s{n}") for n in range(25)), *threads)
    one = "[invoke_agent [chat model, execute_tool echo, chat model]]"
    assert traces.tree().count(one) == 30 and traces.settled
    roots = {span.context.trace_id: span.name for span in traces.spans if not span.parent}
    for span in (span for span in traces.spans if span.parent):
        assert span.attributes["gen_ai.conversation.id"] == roots[span.context.trace_id]


@pytest.mark.parametrize(
    ("step", "inside"),
    [
        (call("hang"), "chat model, execute_tool hang!abandoned"),
        (Reply("never", fault="stall"), "chat model!cancelled"),
    ],
)
async def test_otel_a_dropped_run_leaks_nothing(traces, step, inside):
    session = traces.session([step], tools=[hang])
    await drop(session.ask("go"), lambda: traces.started == inside.count(",") + 2)
    await asyncio.sleep(0)
    assert traces.tree() == f"invoke_agent!abandoned [{inside}]"
    assert traces.settled and not traces.sink._by_task
    assert traces.counts == ledger(await session.calls())


async def test_otel_a_worker_that_outlives_its_failed_runs_keeps_none_of_them(traces):
    for _ in range(10):
        agent = make_agent(["lost"], sink=traces.sink, disk=Disk(fail={3}))
        with pytest.raises(CheckpointError):
            await agent.ask("go")
        assert len(traces.sink._runs) == 1
    await traces.session(["ok"]).ask("go")
    assert traces.tree().count("invoke_agent!abandoned [chat model!abandoned]") == 10
    assert traces.settled


async def test_otel_a_call_lost_in_a_crash_is_exported_on_recovery(traces, db):
    crash = f"""
import os, tallyloop.testing as t, tallyloop
tallyloop.Session(t.ScriptedModel(lambda _: os._exit(0)), id="s", store={str(db)!r}).ask_sync("go")
"""
    subprocess.run([sys.executable, "-c", crash], check=True)
    await (session := traces.session(["ok"], id="s", store=db)).resume()
    assert traces.tree() == "invoke_agent [chat model!interrupted, chat model]"
    assert traces.counts == ledger(await session.calls())


async def test_otel_a_sub_agent_nests_under_its_tool_call_across_a_pause(traces):
    inner = ScriptedModel([call("echo"), "found"], name="small")
    helper = subagent(inner, name="helper", description="Helps.", tools=[tool(approval=True)(echo)])
    session = traces.session([call("helper", task="look"), "ok"], tools=[helper])
    assert (await session.ask("go")).stop == "paused"
    assert traces.settled
    await session.approve()
    await session.resume()
    assert traces.tree() == (
        "invoke_agent [chat model, execute_tool helper [invoke_agent helper [chat small]]], "
        "invoke_agent [execute_tool helper [invoke_agent helper [execute_tool echo, chat small]], "
        "chat model]"
    )
    assert traces.counts == ledger(await session.store.calls()) and traces.settled


def test_otel_and_mcp_load_only_when_used_and_a_missing_extra_gives_its_command():
    code = """
import sys, tallyloop
tallyloop.Session, tallyloop.MCPServer, tallyloop.Workspace
assert not {"opentelemetry", "mcp", "psutil"} & set(sys.modules)
sys.modules["opentelemetry"] = None
import tallyloop.otel
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install '.[otel]'" in done.stderr
    assert "pip install 'tallyloop[otel] @ git+URL'" in done.stderr


async def test_a_calls_span_says_what_served_it_and_whether_it_was_billed(traces, serve):
    usage = {"input_tokens": 9, "output_tokens": 2, "cost": 0.25}
    step = streamed("responses", usage, model="large", service_tier="flex")
    await traces.session(serve([step]).model("openai:auto")).ask("go")
    [span] = [span for span in traces.spans if span.name == "chat auto"]
    names = ("gen_ai.response.model", "tallyloop.service_tier", "tallyloop.billed")
    assert [span.attributes[name] for name in names] == ["large", "flex", True]
    assert span.attributes["tallyloop.cost_usd"] == "0.25"


async def test_spans_name_the_active_agent_and_a_handoff_is_an_event(traces):
    def count(context: ToolContext) -> str:
        context.progress("half", 1, 2)
        return "two"

    tools = [handoff(AgentConfig(name="billing", tools=[count]))]
    script = [call("transfer_to_billing"), call("count"), "ok"]
    session = traces.session(script, name="support", tools=tools)
    await session.ask("go")
    await session.hand_to("support")
    run, *children = sorted(traces.spans, key=lambda span: span.parent is not None)
    assert (run.name, traces.settled) == ("invoke_agent support", True)
    assert [(event.name, dict(event.attributes)) for event in run.events] == [
        ("tallyloop.handoff", {"source": "support", "target": "billing"})
    ]
    names = [span.attributes["gen_ai.agent.name"] for span in children]
    assert names == ["support"] * 2 + ["billing"] * 3


async def test_text_that_hooks_remove_is_in_no_span(traces):
    class Scrub(Hooks):
        def on_input(self, message, context):
            return "[input]"

        def before_tool(self, call, context):
            return {"text": "[argument]"}

        def after_tool(self, call, result, context):
            return None if call.name == "fail" else "[result]"

        def on_tool_error(self, call, error, context):
            return "[error]"

        def on_answer(self, answer, context):
            if "again" in answer:
                raise Retry("Once more.")
            if "stop" in answer:
                raise Blocked("Stopped.")
            return "[answer]"

    def read(text: str, context: ToolContext) -> str:
        context.progress("SECRET")
        return "SECRET"

    def fail(text: str) -> str:
        raise ValueError("SECRET")

    calls = Reply(calls=[call("read", text="SECRET"), call("fail", text="SECRET")])
    script = [calls, "SECRET again", Reply("SECRET", thinking="SECRET"), "SECRET stop"]
    sink = OtelSink(traces.provider, content=True)
    session = traces.session(script, tools=[read, fail], hooks=Scrub(), sink=sink)
    await session.ask("SECRET")
    with pytest.raises(Blocked):
        await session.ask("SECRET")
    exported = "".join(span.to_json() for span in traces.spans)
    assert "SECRET" not in exported
    for kept in ("[argument]", "[result]", "[error]", "[answer]", "Stopped."):
        assert kept in exported
