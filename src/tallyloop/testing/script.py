"""A script and its steps. Each step answers one model call."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Generic, Literal, TypeAlias, TypeVar, get_args

from tallyloop import Citation, Stop, ToolCall, Usage

RequestT = TypeVar("RequestT")
StepT = TypeVar("StepT")

# The ways in which a `Reply` can go wrong. Its docstring describes each.
Fault: TypeAlias = Literal["cut", "reset", "stall", "keepalive", "garbage", "error"]

# Every scripted stream ends with this many frames, of which the first is the finish signal.
CLOSING_FRAMES = 3


def call(name: str, /, **arguments: Any) -> ToolCall:
    """Return a tool call, for use as a step of a script or in a `Reply`.

    For a call whose arguments are not valid JSON, write `ToolCall(name, None, raw_arguments=...)`.

    Args:
        name: The tool's name.
        **arguments: Its arguments, which must be JSON values.

    Example:
        ScriptedModel([call("pay", cents=500), "Paid."])
    """
    return ToolCall(name, arguments)


@dataclass(frozen=True)
class Reply:
    """A step of a script in which the model replies, perhaps with a fault in its stream.

    The reply is streamed as frames: the thinking and the text word by word, then the tool calls,
    and then three closing frames. The first of those is the finish signal. On Chat Completions the
    other two are the usage and the end mark.

    Attributes:
        text: What the model says.
        calls: The tool calls that it makes.
        thinking: Its reasoning.
        stop: Why it stops. The default is `TOOL_USE` if it makes calls, and otherwise `END_TURN`.
        usage: The token counts that the provider reports. With None it reports no counts.
        fault: What goes wrong, if anything. "cut" ends the body early, and "reset" drops the
            connection. "stall" goes silent, and "keepalive" sends empty frames, both for ever.
            "garbage" inserts a malformed frame, and "error" inserts an error object.
        after: How many frames are sent before the fault. A negative number counts from the end, so
            the default puts the fault just before the finish signal.
        delay: The seconds to wait before each frame.
        billed_usd: The cost that the provider states beside its counts, such as "0.0125". It is
            sent as `cost` in the usage object, as gateways send it.
        citations: The sources of `text`. Only `ScriptedModel` plays these.
        searches: The queries of its hosted web searches. Only `ScriptedModel` plays these.

    Raises:
        ValueError: `fault` is not one of the six.

    Example:
        Reply("Half an answ", fault="reset")
        Reply(calls=[call("pay", cents=500)], usage=Usage(input_tokens=900, output_tokens=20))
    """

    text: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: str = ""
    stop: Stop | None = None
    usage: Usage | None = Usage(input_tokens=10, output_tokens=5)  # noqa: RUF009
    fault: Fault | None = None
    after: int = -CLOSING_FRAMES
    delay: float = 0.0
    billed_usd: Decimal | str | float | None = None
    citations: Sequence[Citation] = ()
    searches: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.fault not in (None, *get_args(Fault)):
            raise ValueError(f"fault must be one of {get_args(Fault)}, not {self.fault!r}")

    @property
    def finish(self) -> Stop:
        """The stop reason that is sent, which is `stop` or else its default."""
        if self.stop:
            return self.stop
        return Stop.TOOL_USE if self.calls else Stop.END_TURN


@dataclass(frozen=True)
class HttpError:
    """A step in which a `FakeProvider` answers with an HTTP error and a JSON body.

    Attributes:
        status: The HTTP status, such as 429 or 503.
        message: The body's `error.message`, or on Converse its `message`.
        code: The body's `error.code`, such as "context_length_exceeded". On Converse it is the
            header `x-amzn-ErrorType`, which by default is the usual one for the status.
        headers: The response's headers, such as `Retry-After`.
    """

    status: int
    message: str = "scripted failure"
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Raw:
    """A step in which a `FakeProvider` answers with exact bytes, such as a recorded stream.

    Attributes:
        chunks: The body. Each chunk is written separately.
        status: The HTTP status. With None, the server drops the connection without answering.
        headers: The response's headers. The default says that the body is an event stream.
    """

    chunks: Iterable[bytes] = ()
    status: int | None = 200
    headers: Mapping[str, str] = field(
        default_factory=lambda: {"Content-Type": "text/event-stream"}
    )


def words(text: str) -> list[str]:
    """Split a text into the deltas that it is streamed in, which join to give it back exactly."""
    return re.findall(r"\s*\S+|\s+", text)


def argument_text(tool_call: ToolCall) -> str:
    """Return a scripted call's arguments as the text that a model would write."""
    if tool_call.arguments is None:
        return tool_call.raw_arguments
    return json.dumps(tool_call.arguments)


class Script(Generic[RequestT, StepT]):
    """Gives the step that answers each request.

    Args:
        steps: The steps in order, or a function from a request to its step. One string is taken as
            one step, and not as a sequence of characters.
    """

    def __init__(
        self,
        steps: Iterable[StepT | str | ToolCall] | Callable[[RequestT], StepT | str | ToolCall],
    ) -> None:
        self._steps: Iterator[StepT | str | ToolCall] | Callable[[RequestT], StepT | str | ToolCall]
        if callable(steps):
            self._steps = steps
        elif isinstance(steps, str):
            self._steps = iter([steps])
        else:
            self._steps = iter(steps)

    def next(self, request: RequestT) -> StepT | Reply | None:
        """Return the next step, or None if there is none. A text or a call becomes a `Reply`."""
        step = self._steps(request) if callable(self._steps) else next(self._steps, None)
        if isinstance(step, str):
            return Reply(step)
        if isinstance(step, ToolCall):
            return Reply(calls=[step])
        return step
