"""A model that streams random replies in virtual time, and fails as providers do."""

from decimal import Decimal
from typing import TYPE_CHECKING

from simulation.application.replies import Reply, random_reply
from simulation.verdicts import requests
from simulation.witness import Exchange
from tallyloop import (
    Draft,
    ErrorKind,
    GenerativeModel,
    HostedSupport,
    ModelError,
    Price,
    Request,
    Stop,
    ToolResult,
    Usage,
)

if TYPE_CHECKING:
    from simulation.machine.process import Process

PRICE = Price(input="1", output="4", searches="0.1")
_FRAME_SECONDS = 0.05
# Each way to fail has a weight.
_FAILURES = {
    "unavailable": 6,
    "rate limit": 6,
    "bad request": 4,
    "overflow": 1,
    "safety": 1,
    "cut": 6,
    "cut after the finish signal": 4,
}


class SimulatedModel(GenerativeModel):
    """One process's model object.

    Attributes:
        in_flight: How many requests it has under way.
        rate_limits: When each of its rate limits began and ends, and whose request met it.
    """

    provider = "simulated"
    max_output_tokens = 100

    def __init__(self, process: "Process", name: str, window: int) -> None:
        self.name = name
        self.context_window = window
        self.max_in_flight = process.world.plan.max_in_flight
        self.process = process
        self.in_flight = 0
        self.rate_limits: list[tuple[float, float, str]] = []
        self._world = process.world

    def cost(self, usage: Usage, raw_usage: object = None) -> Decimal | None:
        return PRICE.cost(usage)

    def search_fee(self, searches: int, served: object = None) -> Decimal | None:
        return PRICE.search_fee(searches)

    @property
    def hosted_support(self) -> HostedSupport:
        """The backup cannot keep to a list of domains, so it must not be offered a search."""
        options = ("allowed_domains", "max_uses") if self.name == "primary" else ("max_uses",)
        return HostedSupport(("web_search",), options, with_schema=True)

    def image_tokens(self, image: object) -> int:
        return 200

    async def generate(self, request: Request, draft: Draft) -> None:
        world, witness = self._world, self._world.witness
        witness.judge(requests.of_request(world, self, request))
        if witness.violations:
            return
        exchange = Exchange(request.id, self.process, [spec.name for spec in request.tools])
        witness.exchanges[request.id] = exchange
        witness.shown |= {each.call_id for each in request.messages if type(each) is ToolResult}
        witness.note(witness.opened[request.id].root, f"{self.process.name} sends {request.id}")
        self.in_flight += 1
        try:
            await self._answer(request, draft, exchange)
        finally:
            self.in_flight -= 1
            exchange.is_over = True

    async def _answer(self, request: Request, draft: Draft, exchange: Exchange) -> None:
        world = self._world
        failure = None
        if world.chance(world.plan.model_failures):
            failure = world.random.choices(list(_FAILURES), list(_FAILURES.values()))[0]
        await world.pause(_FRAME_SECONDS)
        self._turn_away(request, failure)
        if world.witness.opened[request.id].record.row.purpose == "summary":
            reply = Reply("Some tools ran.", [], Stop.END_TURN)
        else:
            reply = random_reply(world, request, exchange)
        exchange.text = reply.text
        if request.hosted_tools and request.allow_tool_calls and world.chance(0.3):
            draft.open("opaque").tool = "web_search"
            draft.searches = exchange.searches = 1
        await self._stream(reply, draft)
        if failure == "cut":
            raise ModelError("Simulated: the stream was cut.")
        draft.finish(reply.stop)
        exchange.is_finished = True
        await world.pause(_FRAME_SECONDS)
        if failure:
            raise ModelError("Simulated: the stream was cut before its usage.")
        # The counts are close to what a budget sets aside, so that a lost reservation shows.
        input_tokens = request.estimated_input_tokens + world.random.randrange(3)
        output_tokens = self.max_output_tokens - world.random.randrange(20)
        exchange.usage = Usage(input_tokens, output_tokens)
        draft.report_usage(input_tokens=input_tokens, output_tokens=output_tokens)
        if world.chance(0.2):
            exchange.billed = PRICE.cost(exchange.usage) / 2
            draft.report_cost(exchange.billed)

    def _turn_away(self, request: Request, failure: str | None) -> None:
        if failure == "unavailable":
            raise ModelError("Simulated: 503.", turned_away=True)
        if failure == "bad request":
            raise ModelError("Simulated: 400.", ErrorKind.BAD_REQUEST, turned_away=True)
        if failure == "overflow":
            raise ModelError("Simulated: too long.", ErrorKind.OVERFLOW, turned_away=True)
        if failure == "safety":
            raise ModelError("Simulated: unsafe.", ErrorKind.SAFETY, turned_away=True)
        if failure == "rate limit":
            now, delay = self._world.scheduler.now, self._world.random.choice([0.25, 1, 3])
            self.rate_limits.append(
                (now, now + delay, self._world.witness.opened[request.id].session)
            )
            raise ModelError(
                "Simulated: 429.", ErrorKind.RATE_LIMIT, retry_after=delay, turned_away=True
            )

    async def _stream(self, reply: Reply, draft: Draft) -> None:
        middle = len(reply.text) // 2
        draft.add_text(reply.text[:middle])
        await self._world.pause(_FRAME_SECONDS)
        draft.add_text(reply.text[middle:])
        for name, arguments in reply.calls:
            # Every call has the same id, as it does from some servers.
            draft.write(draft.open("call", name, "call_0"), arguments)
        await self._world.pause(_FRAME_SECONDS)
