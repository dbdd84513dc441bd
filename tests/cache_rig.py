"""A scripted model that reports its counts as a provider with a prompt cache would."""

import dataclasses
import json
from functools import cache
from types import SimpleNamespace

from tallyloop import Limits, Price, Session, ToolCall, Usage
from tallyloop.testing import Reply, ScriptedModel, call

CLAUDE = Price(3, 15, "0.30", "3.75")
GPT = Price("1.25", 10, "0.125")
_SMALLEST_CACHED = 1024


def lookup(page: int) -> str:
    """Return a page of 2,000 tokens."""
    return f"Page {page:04}." + " the old red boat" * 500


def _pieces(request):
    """The request's parts in the order in which they are cached."""
    tools = [json.dumps([tool.name, tool.description, tool.parameters]) for tool in request.tools]
    messages = [
        message.text
        + "".join(f" {c.name} {c.arguments}" for c in getattr(message, "tool_calls", ()))
        for message in request.messages
    ]
    return [*tools, request.system, *messages]


@cache
def _tokens(piece):
    return len(piece.split()) + 4


def caching_model(script, price, **options):
    """With a fee for writes, any change loses the whole cache. Clear `cached` to expire it."""
    steps = None if callable(script) else iter(script)
    charges_for_writes = price is not None and price.cache_write > price.input

    def reply(request):
        step = script(request) if steps is None else next(steps)
        if isinstance(step, Exception):
            return step
        if isinstance(step, ToolCall):
            step = Reply(calls=[step])
        elif isinstance(step, str):
            step = Reply(step)
        pieces, shared = _pieces(request), 0
        for piece, earlier in zip(pieces, model.cached, strict=False):
            if piece != earlier:
                break
            shared += 1
        if charges_for_writes and shared < len(model.cached):
            shared = 0
        total, read = sum(map(_tokens, pieces)), sum(map(_tokens, pieces[:shared]))
        if read < _SMALLEST_CACHED:
            read = 0
        model.cached = pieces
        written = total - read if charges_for_writes else 0
        return dataclasses.replace(step, usage=Usage(total, 30, read, written))

    model = ScriptedModel(reply, price=price, **options)
    model.cached = []
    return model


async def long_run(policy, price, *, rounds=200, window=200_000, store=":memory:"):
    """Run one turn of so many rounds, each of which has a result of 2,000 tokens."""
    pages = iter(range(rounds))

    def reply(request):
        if not request.allow_tool_calls:
            return "The pages so far were about boats."
        page = next(pages, None)
        return "Done." if page is None else call("lookup", page=page)

    model = caching_model(reply, price, context_window=window)
    session = Session(
        model,
        tools=[lookup],
        store=store,
        context_policy=policy,
        limits=Limits(max_rounds=rounds + 1),
    )
    outcome = await session.ask("Read every page.")
    assert outcome.text == "Done."

    return SimpleNamespace(model=model, session=session, totals=outcome.totals)
