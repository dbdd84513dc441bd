"""The SSE reader and the decoders, given any bytes in any pieces."""

import json
import re
from functools import cache
from itertools import count
from random import Random

import damage
import msgspec
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from support import SPECS, sse

from tallyloop import (
    AgentState,
    Draft,
    ErrorKind,
    History,
    ModelError,
    Request,
    ToolResult,
    Usage,
    UsageSource,
    UserMessage,
    open_model,
)
from tallyloop.core import codec
from tallyloop.models.converse.event_stream import EventStreamReader
from tallyloop.models.http.sse import SseReader
from tallyloop.models.wires import WIRES
from tallyloop.testing import Reply, call
from tallyloop.testing.wires.anthropic import AnthropicWire
from tallyloop.testing.wires.chat import ChatWire
from tallyloop.testing.wires.converse import ConverseWire
from tallyloop.testing.wires.gemini import GeminiWire
from tallyloop.testing.wires.responses import ResponsesWire

SERVERS = {
    "chat": ChatWire,
    "responses": ResponsesWire,
    "anthropic": AnthropicWire,
    "gemini": GeminiWire,
    "converse": ConverseWire,
}
QUESTION = UserMessage("go")
COUNTED = Reply("a b", [call("read", a=1)], "hm", usage=Usage(30, 20, 10, 0, 5))
DAMAGED_COPIES = 8  # of each stream, since drawing a reply costs more than decoding it
every_protocol = pytest.mark.parametrize("protocol", SERVERS)
cheap = settings(max_examples=settings().max_examples * 10)
seeds = st.integers(0, 2**64)


def frames_in(pieces):
    reader = SseReader()
    for piece in pieces:
        yield from reader.feed(piece)
    yield from reader.finish()


def whatwg_events(stream):
    """The HTML standard's "Interpreting an event stream", on bytes."""
    events, name, data = [], b"", b""
    *lines, _unfinished = re.split(rb"\r\n|\n|\r", stream.removeprefix(b"\xef\xbb\xbf"))
    for line in lines:
        field, value = re.fullmatch(rb"([^:]*):? ?(.*)", line).groups()
        if not line:
            if data:
                events.append((name, data[:-1]))
            name, data = b"", b""
        elif field == b"event":
            name = value
        elif field == b"data":
            data += value + b"\n"
    return events


STANDARD = [
    *(b"data", b"data:", b"data: ", b"event:", b"event: ", b"event", b"id: 1", b"retry: 1", b":"),
    *(b"\n", b"\n", b"\n\n", b"\r", b"\r\n", b"\r\n\r\n", b" ", b"x", b"{", b"\x00", b"\xff"),
    *(b"\x0b", b"\x0c", b"\x1c", b"\xc2\x85", b"\xe2\x80\xa8", b"\xef\xbb\xbf", b"\ndata: x\n"),
]


def streams(tokens):
    return st.lists(st.sampled_from(tokens), min_size=8, max_size=60).map(b"".join)


@cheap
@given(streams(STANDARD), seeds)
def test_fuzz_the_sse_reader_follows_the_standard(stream, seed):
    # It departs from the standard in keeping a last frame that lacks its blank line.
    expected = whatwg_events(stream + b"\n\n\n")
    halves = ([stream[:at], stream[at:]] for at in range(len(stream)))
    for pieces in (*halves, damage.split(stream, Random(seed))):
        assert [*frames_in(pieces)] == expected


@cheap
@given(streams([*STANDARD, b"\nerror: ", b'\n{"error"', b'"error"']), seeds)
def test_fuzz_errors_outside_the_standard_are_read_alike_in_any_split(stream, seed):
    assert [*frames_in(damage.split(stream, Random(seed)))] == [*frames_in([stream])]


@cache
def target(protocol, suffix=""):
    return open_model(SPECS[protocol] + suffix, base_url="http://127.0.0.1:9/v1").target


def encoded(protocol, messages, suffix=""):
    return WIRES[protocol].encode(Request(id="r", messages=messages), target(protocol, suffix))


def server(protocol, body):
    return SERVERS[protocol](json.loads(body.decode()), "models/m:", 1, {})


def stream_of(protocol, reply):
    """Converse's events are framed as SSE here, so that damage gets past the checksums.

    test_event_stream.py damages its own framing.
    """
    frames = server(protocol, encoded(protocol, (QUESTION,)).body).frames(reply)
    if protocol == "converse":
        events = EventStreamReader().feed(b"".join(frames))
        return [b"event: %s\ndata: %s\n\n" % event for event in events]
    return frames


def as_counted(protocol, usage):
    """Converse does not count reasoning apart."""
    return msgspec.structs.replace(usage, reasoning_tokens=0) if protocol == "converse" else usage


def decode(protocol, pieces):
    """A call's reply or the kind of its error, then its usage, that usage's source and raw form."""
    draft, ids, failure = Draft(), map(str, count()), ErrorKind.TRANSIENT
    draft.opaque |= encoded(protocol, (QUESTION,)).opaque
    decoder = WIRES[protocol].decoder(draft, target(protocol))
    try:
        for frame in frames_in(pieces):
            decoder.read_frame(frame)
        if not any(frames_in(pieces)):
            decoder.read_body(b"".join(pieces))
    except ModelError as error:
        assert str(error).isprintable()
        failure = ErrorKind(error.kind)
    reply = draft.message(target(protocol).origin, ids.__next__)
    return reply or failure, *draft.usage(7, drained=True), draft.raw_usage


def check_usable(reply):
    """It can be stored, reloaded and sent on to any model."""
    history = (QUESTION, reply, *(ToolResult("done", call.id) for call in reply.tool_calls))
    history += (QUESTION,)
    assert AgentState.from_json(AgentState(History(history)).to_json()).history == history
    for protocol in SERVERS:
        # Its own model gets damaged signatures back, which only that model can judge.
        assert msgspec.json.decode(encoded(protocol, history).body)
        server(protocol, encoded(protocol, history, "-other").body).check()


def check_sane(usage, raw):
    assert all(type(n) is int and 0 <= n < 2**34 for n in msgspec.structs.astuple(usage))
    assert codec.loads(codec.dumps(raw), codec.ANY) == raw


def check_outcome(protocol, stream, rng):
    try:
        outcome, usage, _, raw = whole = decode(protocol, [stream])
        assert decode(protocol, damage.split(stream, rng)) == whole
        check_sane(usage, raw)
        if not isinstance(outcome, ErrorKind):
            check_usable(outcome)
    except Exception:
        note(f"stream: {stream!r}")
        raise


@every_protocol
@given(damage.replies, st.sampled_from([b"\n", b"\r", b"\r\n"]), seeds)
def test_fuzz_a_valid_stream_gives_its_script(protocol, script, newline, seed):
    stream = b"".join(stream_of(protocol, script)).replace(b"\n", newline)
    reply, usage, source, _ = decode(protocol, damage.split(stream, Random(seed)))
    assert (reply.text, reply.thinking, reply.stop) == (script.text, script.thinking, script.finish)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        (call.name, call.arguments) for call in script.calls
    ]
    assert (usage, source) == (as_counted(protocol, script.usage), UsageSource.PROVIDER)


@every_protocol
@given(damage.replies, seeds)
def test_fuzz_a_damaged_stream_gives_a_usable_reply_or_a_model_error(protocol, script, seed):
    frames, rng = stream_of(protocol, script), Random(seed)
    for _ in range(DAMAGED_COPIES):
        check_outcome(protocol, damage.damaged(frames, protocol, rng), rng)


@every_protocol
@given(damage.replies)
def test_fuzz_a_stream_cut_anywhere_gives_the_whole_reply_or_none(protocol, script):
    frames = stream_of(protocol, script)
    outcomes = [decode(protocol, frames[:end])[0] for end in range(len(frames) + 1)]
    assert outcomes == [ErrorKind.TRANSIENT] * (len(frames) - 2) + [outcomes[-1]] * 3


@every_protocol
def test_fuzz_no_count_changes_the_reply(protocol):
    frames = stream_of(protocol, COUNTED)
    expected = decode(protocol, frames)[0]
    streams = [
        *damage.with_each(frames, re.compile("_tokens|TokenCount|Tokens").search, damage.ODD)
    ]
    assert streams
    for stream in streams:
        reply, usage, _, raw = decode(protocol, [stream])
        assert reply == expected
        check_sane(usage, raw)


@every_protocol
def test_fuzz_a_total_that_is_no_count_leaves_an_estimate(protocol):
    totals = "(prompt|completion|input|output)_tokens|(prompt|candidates)TokenCount"
    totals += "|(input|output)Tokens"
    frames = stream_of(protocol, COUNTED)
    garbage = ["x", [], {"a": 1}, True, -1, 1 << 40]
    streams = damage.with_each(frames, re.compile(totals).fullmatch, garbage)
    outcomes = [decode(protocol, [stream])[1:3] for stream in streams]
    reported = {usage for usage, source in outcomes if source != "estimate"}
    assert reported <= {as_counted(protocol, COUNTED.usage)}
    assert len(outcomes) >= 6


@pytest.mark.parametrize("odd", [[], {"a": 1}])
def test_fuzz_a_server_tool_with_an_id_that_is_not_text_can_be_sent_back(odd):
    blocks = [damage.SEARCH | {"id": odd}, damage.FOUND | {"tool_use_id": odd}]
    rare = sse(*({"type": "content_block_start", "content_block": block} for block in blocks))
    first, *rest = stream_of("anthropic", Reply("a"))
    reply = decode("anthropic", [first, *rare, *rest])[0]
    sent = json.loads(encoded("anthropic", (QUESTION, reply, QUESTION)).body)
    assert sent["messages"][1]["content"] == [*blocks, {"type": "text", "text": "a"}]
