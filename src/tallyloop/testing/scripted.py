"""A model that plays a script, with no HTTP."""

import asyncio
from collections.abc import Callable, Iterable
from decimal import Decimal
from functools import partial
from typing import TypeAlias

from msgspec.structs import asdict

from tallyloop import (
    Draft,
    ErrorKind,
    GenerativeModel,
    HostedSupport,
    ModelError,
    Price,
    Request,
    Served,
    ToolCall,
    Usage,
)
from tallyloop.frontend import check_well_formed
from tallyloop.testing.script import CLOSING_FRAMES, Reply, Script, argument_text, words

Step: TypeAlias = Reply | Exception | str | ToolCall


class ScriptedModel(GenerativeModel):
    """A model that answers each call with the next step of a script, without any HTTP.

    Like a real provider, it rejects a request in which a tool call lacks its result.

    Args:
        script: The steps in order, or a function from each `Request` to its step. A step is a
            `Reply`, a string or a `call` for a reply of only that, or an exception to raise.
        name: The model's name in the ledger. Its provider is "scripted".
        context_window: Its window in tokens, or None if that is to be unknown.
        price: What its tokens cost. Without one, its calls are unpriced.

    Attributes:
        requests: Every request that it has been given, oldest first.

    Example:
        model = ScriptedModel([call("pay", cents=500), "Paid."])
        Session(model, tools=[pay], store=":memory:").ask_sync("Pay the bill.")
        assert len(model.requests) == 2
    """

    provider = "scripted"

    def __init__(
        self,
        script: Iterable[Step] | Callable[[Request], Step],
        *,
        name: str = "model",
        context_window: int | None = 1_000_000,
        price: Price | None = None,
    ) -> None:
        self.name = name
        self.context_window = context_window
        self.requests: list[Request] = []
        self._script: Script[Request, Reply | Exception] = Script(script)
        self._price = price

    def cost(self, usage: Usage, raw_usage: object = None) -> Decimal | None:
        """Return what `usage` costs in USD at the model's `price`, or None if it has none."""
        return self._price.cost(usage) if self._price else None

    def search_fee(self, searches: int, served: Served | None = None) -> Decimal | None:
        """Return the fee in USD for so many searches, or None if the model's `price` has none."""
        return self._price.search_fee(searches) if self._price else None

    @property
    def hosted_support(self) -> HostedSupport:
        """It accepts every hosted tool and option, and uses them only as its script says."""
        return HostedSupport(
            ("web_search", "code_execution"),
            ("allowed_domains", "blocked_domains", "max_uses", "location"),
            with_schema=True,
        )

    async def generate(self, request: Request, draft: Draft) -> None:
        """Note the request, and write the script's next reply to `draft`.

        Raises:
            StateError: A tool call in the request does not have exactly one result.
            ModelError: The script has no more steps, or the reply has a fault.
            TypeError: The step is one that only `FakeProvider` can play.
            Exception: The step is itself an exception.
        """
        self.requests.append(request)
        check_well_formed(request.messages, "The request")
        step = self._script.next(request)
        if step is None:
            raise ModelError(
                "The script has no more steps.", ErrorKind.BAD_REQUEST, turned_away=True
            )
        if isinstance(step, Exception):
            raise step
        if not isinstance(step, Reply):
            raise TypeError(f"ScriptedModel cannot play {step!r}. Use FakeProvider for HTTP.")
        await _play(step, draft)


async def _play(reply: Reply, draft: Draft) -> None:
    frames = _frames(reply, draft)
    is_past_finish_signal = len(frames[reply.after :]) < CLOSING_FRAMES
    # As on a real stream, a bad frame after the finish signal does not stop the frames behind it.
    is_harmless = reply.fault in ("garbage", "error") and is_past_finish_signal
    if reply.fault and not is_harmless:
        frames = frames[: reply.after]
    for write_frame in frames:
        await asyncio.sleep(reply.delay)
        write_frame()
    if reply.fault in ("stall", "keepalive"):
        await asyncio.Event().wait()
    elif reply.fault:
        raise ModelError(f"Scripted fault: {reply.fault}.")


def _frames(reply: Reply, draft: Draft) -> list[Callable[[], object]]:
    """Return a function for each frame of the reply, which writes that frame to the draft."""

    def add_call(call: ToolCall) -> None:
        part = draft.open("call", call.name, call.provider_id)
        for word in words(argument_text(call)):
            draft.write(part, word)

    def add_search(query: str) -> None:
        part = draft.open("opaque")
        part.tool, part.summary = "web_search", query
        draft.searches += 1

    def finish_signal() -> None:
        for citation in reply.citations:
            draft.cite(draft.latest("text"), citation)
        draft.stop = reply.finish

    def usage() -> None:
        draft.report_usage(None, **asdict(reply.usage or Usage()))
        if reply.usage:
            draft.report_cost(reply.billed_usd)

    def end_mark() -> None:
        """Write nothing. It makes `Reply.after` count the same frames as it does over HTTP."""

    return [
        *(partial(draft.add_thinking, word) for word in words(reply.thinking)),
        *(partial(add_search, query) for query in reply.searches),
        *(partial(draft.add_text, word) for word in words(reply.text)),
        *(partial(add_call, call) for call in reply.calls),
        finish_signal,
        usage,
        end_mark,
    ]
