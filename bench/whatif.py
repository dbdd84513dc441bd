"""The scenario for `what_if`: how its CPU time grows with the length of a session."""

import asyncio
import time
from itertools import count

from report import Table, Target, middle, spread
from workload import ANSWER, RESULT_BYTES, lookup

from tallyloop import Limits, Price, Session, Usage, open_store
from tallyloop.reports import what_if
from tallyloop.testing import Reply, ScriptedModel, call

# The short session must fill this window too, so that both lengths include compactions.
WINDOW = 32_000
CHANGES = {
    "a result cap": {"tool_result_max_tokens": 200},
    "`keep_results=10`": {"keep_results": 10},
    "another model": {"model": "anthropic:claude-sonnet-4-5", "context_window": WINDOW},
}
# Growth to ten times the length counts as linear up to this factor.
LINEAR = 15


async def recorded(rounds):
    """Returns a store with one session of so many rounds."""
    numbers = count()

    def play(request):
        tokens = sum(len(message.text) // 4 + 10 for message in request.messages)
        if not request.allow_tool_calls:
            return Reply("The orders so far are all on their way.", usage=Usage(tokens, 20))
        number = next(numbers)
        usage = Usage(tokens, 20, max(tokens - RESULT_BYTES // 3, 0))
        if number == rounds:
            return Reply(ANSWER, usage=usage)
        return Reply(calls=[call("lookup", key=number)], usage=usage)

    model = ScriptedModel(play, context_window=WINDOW, price=Price(3, 15, "0.3"))
    store = open_store(":memory:")
    await Session(model, tools=[lookup], limits=Limits(None), store=store).ask("Look them all up.")
    return store


async def measure(lengths, repeats):
    stores = {rounds: await recorded(rounds) for rounds in lengths}
    runs = {(name, rounds): [] for name in CHANGES for rounds in lengths}
    for changes in CHANGES.values():
        await what_if(stores[lengths[0]], **changes)  # This loads the prices.
    for _ in range(repeats):
        for (name, rounds), results in runs.items():
            before = time.process_time()
            report = await what_if(stores[rounds], **CHANGES[name])
            results.append({"cpu": time.process_time() - before})
            assert report.actual.calls > rounds and report.predicted.estimated_calls
    return runs


def whatif(rig):
    short = rig.sized(200, least=20)
    lengths = (short, 10 * short)
    runs = asyncio.run(measure(lengths, rig.repeats or 5))
    rows = [
        [name, *(spread(runs[name, rounds], "cpu", 1000) for rounds in lengths)] for name in CHANGES
    ]
    columns = [f"CPU at {rounds:,} rounds, ms" for rounds in lengths]
    yield Table("`what_if` on one session", ["With", *columns], rows)
    for name in CHANGES:
        ratio = middle(runs[name, lengths[1]], "cpu") / middle(runs[name, short], "cpu")
        line = f"`what_if` with {name}, at {lengths[1]:,} rounds ÷ at {short:,}"
        yield Target(line, ratio, "at most", LINEAR)
