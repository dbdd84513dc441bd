"""What the loop needs from a model, a tool executor, a context policy and a sink.

Each protocol declares every member that the loop uses. An abstract member must be supplied. The
others have safe defaults, which a subclass inherits and any other class is given.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, Protocol, Self

from tallyloop.core import tool_results
from tallyloop.core.contexts import RunContext, ToolContext
from tallyloop.core.documents import PdfSupport
from tallyloop.core.draft import Draft
from tallyloop.core.errors import ModelError
from tallyloop.core.estimate import rough_count
from tallyloop.core.events import Event
from tallyloop.core.hosted import HostedSupport, HostedTool
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage, Image, ToolCall, ToolResult, ToolSpec
from tallyloop.core.output import OutputFormat, SchemaMode
from tallyloop.core.records import Record
from tallyloop.core.request import Request
from tallyloop.core.state import AgentState
from tallyloop.core.usage import Served, Usage
from tallyloop.core.window import Window

__all__ = [
    "ContextGuard",
    "EventSink",
    "GenerativeModel",
    "MinimalExecutor",
    "NullSink",
    "RequestGate",
    "ToolContext",
    "ToolExecutor",
    "spec_of",
]


class GenerativeModel(Protocol):
    """A language model. To write your own, supply `provider`, `name` and `generate`.

    Any number of sessions may share one model, so it must keep nothing about any one call. Used
    with `async with`, it is prepared on entry and closed on exit.

    Attributes:
        provider: The first half of the `provider:name` that its ledger rows are booked under.
        name: The second half.
        context_window: The size of its window in tokens, if that is known without asking.
        max_truncated_resumes: How many times in a row a reply that hits the output cap is
            continued, unless the agent's configuration says otherwise.
        handles_many_tools: False for a model so small that an extra built-in tool confuses it.
        max_output_tokens: The cap on each reply, if the user has set one. No budget lowers it.
        max_in_flight: The most calls of `generate` that the loop has under way at once on this
            object, over all sessions, threads and event loops. `None` sets no bound.
    """

    provider: str
    name: str
    context_window: int | None = None
    max_truncated_resumes: int = 3
    handles_many_tools: bool = True
    max_output_tokens: int | None = None
    max_in_flight: int | None = None

    @abstractmethod
    async def generate(self, request: Request, draft: Draft) -> None:
        """Make exactly one attempt at `request`, and write all that arrives to `draft`.

        Never retry here. The loop does that, because each attempt needs a ledger row of its own.

        Raises:
            ModelError: The attempt failed. After one of the kind `rate_limit`, no session calls
                this object until its `retry_after` has passed.
        """

    async def prepare(self) -> None:
        """Get ready for a call. The loop awaits this before every call, before its row opens."""
        return

    def window_of(self, tokens: int) -> Window:
        """Return a window of `tokens`, less the room that this model's output needs in it."""
        return Window.shared(tokens)

    async def find_window(self) -> Window | None:
        """Return the model's window, asking its server if need be, or `None` if it is unknown."""
        if not self.context_window:
            return None
        return self.window_of(self.context_window)

    def image_tokens(self, image: Image) -> int:
        """Estimate how many input tokens `image` takes."""
        return 1500

    @property
    def pdf_support(self) -> PdfSupport:
        """What the model takes of PDFs. If it takes none, `generate` sends `Document.text`."""
        return PdfSupport()

    def tools_as_sent(self, tools: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        """Return `tools` as the model is sent them, which is how a request's size counts them."""
        return tools

    @property
    def hosted_support(self) -> HostedSupport:
        """Which hosted tools and options the model honours. A request has no others."""
        return HostedSupport()

    @property
    def prices_loaded(self) -> bool:
        """Whether `cost` is quick. Until it is, the loop does not ask for it before a request."""
        return True

    def cost(self, usage: Usage, raw_usage: Mapping[str, Any] | None = None) -> Decimal | None:
        """Return what a call cost in US dollars at today's price, or `None` if that is unknown.

        Args:
            usage: The call's token counts.
            raw_usage: The provider's own usage object, which may show charges that `usage` lacks.
        """
        return None

    def cost_as_served(
        self, usage: Usage, raw_usage: Mapping[str, Any] | None, served: Served
    ) -> Decimal | None:
        """Return `cost` at the price of the model, tier and speed that served the call.

        The loop asks this when a call ends, unless its cost was given to `Draft.report_cost`.

        Args:
            usage: The call's token counts.
            raw_usage: The provider's own usage object.
            served: What was given to `Draft.report_served`.
        """
        return self.cost(usage, raw_usage)

    def search_fee(self, searches: int, served: Served | None = None) -> Decimal | None:
        """Return the fee in US dollars for one call's web searches, or `None` if it is unknown.

        The loop adds this to `cost_as_served` for a call that searched. If it is unknown, so is the
        cost of the call.

        Args:
            searches: How many searches the call made, or may make. Those that `cost` has priced
                (`Draft.searches_in_raw_usage`) are left out, so this can be 0.
            served: What was given to `Draft.report_served`, if the call has been made.
        """
        return None if searches else Decimal(0)

    def highest_cost(self, input_tokens: int, output_tokens: int) -> Decimal | None:
        """Return the most that a call of this size can cost, however it is cached."""
        return self.cost(Usage(input_tokens, output_tokens))

    @property
    def longest_reply(self) -> int:
        """The highest output cap, in tokens, that a budget may give a request."""
        return 16_384

    def schema_mode(self, output: OutputFormat) -> SchemaMode:
        """Say in which requests the model can be bound to the JSON schema of `output`."""
        return SchemaMode.WITHOUT_TOOLS

    async def aclose(self) -> None:
        """Release connections and processes. The next call acquires them again."""
        return

    async def __aenter__(self) -> Self:
        await self.prepare()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def spec_of(model: GenerativeModel) -> str:
    """Return the `provider:name` of `model`, as ledger rows and events spell it."""
    return f"{model.provider}:{model.name}"


class MinimalExecutor(Protocol):
    """The two members that every tool executor must supply."""

    @property
    @abstractmethod
    def specs(self) -> Sequence[ToolSpec]:
        """The tools on offer. The loop reads this before every generation and every batch."""

    @abstractmethod
    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        """Run one call and return its result. An exception becomes an error result.

        Args:
            call: A copy of the model's call, whose `arguments` are never `None`.
            context: The call's idempotency key, its cancel token and its run.
        """


class ToolExecutor(MinimalExecutor, Protocol):
    """Offers tools to a model and runs its calls. To write your own, supply `specs` and `execute`.

    Whether a tool needs approval is said by its `ToolSpec`, and the loop enforces it. An executor
    that leaves out `needs_approval` therefore has every call of such a tool wait.

    An executor that is also an async context manager is entered while its session is open.
    """

    @property
    def hosted_tools(self) -> Sequence[HostedTool]:
        """The tools on offer that the provider runs. No call of one ever reaches `execute`."""
        return ()

    def refusal(self, call: ToolCall) -> ToolResult | None:
        """Return the error result for a call that could never run, or `None` if it could.

        The loop asks this only about a call that might have to wait, so that nobody is asked to
        approve one whose arguments are invalid.
        """
        return None

    async def needs_approval(self, call: ToolCall) -> bool:
        """Say whether this call, of a tool whose spec has `approval`, must wait for it.

        If this raises, the error is logged and the call waits.
        """
        return True

    async def offer(self, spec: ToolSpec, context: RunContext) -> ToolSpec | None:
        """Return a `conditional` tool as the model is to see it just now, or `None` to withhold it.

        The loop asks before each generation, and again before a call starts. It takes only the
        description and the parameters from the result. If this raises, the tool is withheld.
        """
        return None


class RequestGate(Protocol):
    """What the loop lets a context policy see and do before one call to a model.

    Attributes:
        model: The model that is about to be called.
        window: Its window, or `None` if that is unknown.
        is_fallback: Whether it stands in for a model that has failed.
    """

    model: GenerativeModel
    window: Window | None
    is_fallback: bool

    @property
    def state(self) -> AgentState:
        """The agent's state, with all that has been recorded so far."""

    def measure(self, *, own_cuts: bool = True) -> MeasuredRequest:
        """Return the request as it stands, with its size.

        Args:
            own_cuts: False leaves out the cuts that were made for this fallback alone.
        """

    def record(self, *records: Record) -> None:
        """Add records, such as cuts, to the journal. They are saved before the request leaves.

        Raises:
            StateError: A record does not fit the state. None of them was added.
        """

    def warn_once(self, topic: str, message: str) -> None:
        """Log `message` and emit it as a `ContextWarning`, once for each topic and model."""

    async def window_of(self, model: GenerativeModel) -> Window | None:
        """Get another model ready, and return its window if that is known."""

    async def summarise(self, request: Request, model: GenerativeModel) -> AssistantMessage | None:
        """Make one call that the ledger books as a summary. Returns `None` if it failed.

        Raises:
            ModelError: The provider made a safety stop.
        """


class ContextGuard(Protocol):
    """A context policy, such as `ContextPolicy`. To write your own, supply `admit`.

    A policy changes a request only by recording cuts, so a restart sends the same request again.

    Attributes:
        tool_search: Whether a model that has many tools must search for those that it needs.
        always_offered: The names of the tools that it then gets without a search.
    """

    tool_search: bool = False
    always_offered: Sequence[str] = ()

    @abstractmethod
    async def admit(self, gate: RequestGate) -> None:
        """Make the next request fit its window. No ledger row is open yet.

        Raises:
            ModelError: The request cannot fit, so it must not be sent.
        """

    def count_tokens(self, text: str) -> int:
        """Estimate how many tokens `text` takes."""
        return rough_count(text)

    def tools_for(self, model: GenerativeModel) -> Sequence[ToolSpec]:
        """Return the policy's own tools, which `model` is offered if the agent has any others."""
        return ()

    def run_tool(self, call: ToolCall, state: AgentState) -> ToolResult:
        """Run a call of one of those tools. The loop calls this in a thread."""
        return tool_results.failed(call, f"the context policy cannot run {call.name!r}.")

    def learn(self, gate: RequestGate, error: ModelError) -> None:
        """Take note that the provider reported an overflow for a request that was admitted."""
        return

    async def compact(self, gate: RequestGate) -> None:
        """Shrink what the model sees, because the user has asked for that."""
        return


class EventSink(Protocol):
    """Receives an agent's events, in order. A plain function of one event will do as well."""

    def emit(self, event: Event, /) -> None:
        """Take a copy of an event. This runs on the run's event loop, so return quickly.

        An exception is logged, and the run goes on.
        """


class NullSink:
    """A sink that ignores every event."""

    def emit(self, event: Event, /) -> None:
        """Do nothing with `event`."""
