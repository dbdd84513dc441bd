"""Score `what_if` against real reruns of logged conversations. Exit with 1 on a miss.

Each conversation is played through a session by a model that gives the logged replies and by tools
that give the logged results: once with the default policy, and once with each change. The
prediction is made from the first store alone, and is compared with the ledger of the rerun.
"""

import argparse
import asyncio
import gzip
import json
import re
import sys
import urllib.request
from collections.abc import Callable, Sequence
from itertools import compress, count
from operator import ne
from pathlib import Path
from typing import Any, NamedTuple

from tallyloop import (
    ContextPolicy,
    Price,
    Request,
    Session,
    Store,
    ToolCall,
    ToolContext,
    ToolResult,
    ToolSpec,
    Totals,
    Usage,
    open_model,
    open_store,
)
from tallyloop.convert import to_openai
from tallyloop.reports import Selection, what_if
from tallyloop.testing import Reply, ScriptedModel

Log = list[dict[str, Any]]
Tokenizer = Callable[[dict[str, Any]], Sequence[object]]

PRICE = Price("2.50", "10", cache_read="1.25")  # These are the rates of GPT-4o.
CHANGES: tuple[dict[str, int], ...] = (
    {"tool_result_max_tokens": 100},
    {"tool_result_max_tokens": 500},
    {"keep_results": 0},
    {"keep_results": 3},
    {"keep_results": 10},
)
SCRIPTED_TARGET, LOCAL_TARGET = 0.05, 0.10
LOCAL_CONVERSATIONS = 5
# The scripted provider caches as OpenAI does.
CACHE_MIN_TOKENS, CACHE_BLOCK_TOKENS = 1024, 128


class Trial(NamedTuple):
    """One conversation's totals: as first played, as predicted from that, and as played again."""

    first: Totals
    predicted: Totals
    rerun: Totals

    @property
    def error(self) -> float:
        return self.predicted.usage.input_tokens / self.rerun.usage.input_tokens - 1


def read_logs(file: Path) -> list[Log]:
    with gzip.open(file, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["messages"] for line in lines]


def short_pieces(body: dict[str, Any]) -> list[str]:
    """Split a request by a rule that has nothing in common with tallyloop's estimate."""
    return re.findall(r" ?[A-Za-z]{1,7}|\d{1,3}|[^\w\s]{1,3}|\S", json.dumps(body))


def server_tokenizer(base_url: str) -> Tokenizer:
    """Return what has a llama.cpp server apply its chat template to a request, and tokenize it."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path: str, body: dict[str, Any]) -> Any:
        url, headers = base_url.removesuffix("/v1") + path, {"Content-Type": "application/json"}
        with direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)

    def tokenize(body: dict[str, Any]) -> list[int]:
        prompt = post("/apply-template", body)["prompt"]
        return list(post("/tokenize", {"content": prompt, "add_special": True})["tokens"])

    return tokenize


def body_of(request: Request) -> dict[str, Any]:
    """Return a request in the form of Chat Completions."""
    tools = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in request.tools
    ]
    return {
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "messages": [{"role": "system", "content": request.system}, *to_openai(request.messages)],
    }


class LoggedModel:
    """The script that gives a log's replies, with counts that follow what it is really sent."""

    def __init__(self, log: Log, tokenize: Tokenizer) -> None:
        self._replies = (message for message in log if message["role"] == "assistant")
        self._tokenize = tokenize
        self._previous: Sequence[object] = ()

    def __call__(self, request: Request) -> Reply:
        tokens = self._tokenize(body_of(request))
        differing = compress(count(), map(ne, tokens, self._previous))
        shared = next(differing, min(len(tokens), len(self._previous)))
        cached = shared - shared % CACHE_BLOCK_TOKENS if shared >= CACHE_MIN_TOKENS else 0
        self._previous = tokens
        logged = next(self._replies, {"content": "Goodbye."})  # Some logs end on a tool result.
        calls = [
            ToolCall(call["function"]["name"], json.loads(call["function"]["arguments"]))
            for call in logged.get("tool_calls") or ()
        ]
        usage = Usage(len(tokens), len(short_pieces(logged)), cached)
        return Reply(logged["content"] or "", calls, usage=usage)


class LoggedTools:
    """An executor that gives a log's results in their order."""

    def __init__(self, log: Log) -> None:
        names = {
            call["function"]["name"] for message in log for call in message.get("tool_calls") or ()
        }
        self.specs = [ToolSpec(name, name, {"type": "object"}) for name in sorted(names)]
        self._results = (message["content"] for message in log if message["role"] == "tool")

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        return ToolResult(next(self._results), call.id)


async def play(log: Log, store: Store, tokenize: Tokenizer, price: Price, **policy: Any) -> str:
    """Play a log through a new session, and return its id."""
    session = Session(
        ScriptedModel(LoggedModel(log, tokenize), context_window=128_000, price=price),
        system=log[0]["content"],
        tools=LoggedTools(log),
        context_policy=ContextPolicy(**policy),
        store=store,
    )
    async with session:
        for message in log[1:-1]:  # A last message from the user got no reply.
            if message["role"] == "user":
                await session.ask(message["content"])
    return session.id


async def trials(
    log: Log, store: Store, tokenize: Tokenizer, price: Price, changes: Sequence[dict[str, int]]
) -> list[Trial]:
    """Return a trial of one conversation for each change."""
    first = Selection(session=await play(log, store, tokenize, price))
    results = []
    for change in changes:
        settings: dict[str, Any] = change
        report = await what_if(store, first, **settings)
        rerun = await store.totals(await play(log, store, tokenize, price, **change))
        results.append(Trial(report.actual, report.predicted, rerun))
    return results


async def score(title: str, logs: Sequence[Log], tokenize: Tokenizer, price: Price) -> float:
    """Print a table with a row for each change, and return the worst error of any conversation."""
    store = open_store(":memory:")
    by_log = [await trials(log, store, tokenize, price, CHANGES) for log in logs]
    print(f"\n### {title}\n")
    print("| Change | Input saved | Cost saved | Input error | At worst | Cost error |")
    print("| --- " * 6 + "|")
    for change, results in zip(CHANGES, zip(*by_log, strict=True), strict=True):
        first, predicted, rerun = (sum(each, Totals()) for each in zip(*results, strict=True))
        figures = (
            f"{1 - rerun.usage.input_tokens / first.usage.input_tokens:.1%}",
            f"{1 - (rerun.cost or 0) / (first.cost or 1):.1%}",
            f"{Trial(first, predicted, rerun).error:+.2%}",
            f"{max((trial.error for trial in results), key=abs):+.2%}",
            f"{(predicted.cost or 0) / (rerun.cost or 1) - 1:+.2%}",
        )
        ((name, value),) = change.items()
        print(f"| `{name}={value}` | {' | '.join(figures)} |", flush=True)
    return max(abs(trial.error) for results in by_log for trial in results)


def most_results(logs: Sequence[Log], how_many: int) -> list[Log]:
    """Return the conversations with the most text in results, which a change affects the most."""

    def result_chars(log: Log) -> int:
        return sum(len(message["content"]) for message in log if message["role"] == "tool")

    return sorted(logs, key=result_chars, reverse=True)[:how_many]


async def main(file: Path, counters: Sequence[str]) -> int:
    logs, is_met = read_logs(file), True
    if "local" in counters:
        async with open_model("local") as model:
            title = f"{LOCAL_CONVERSATIONS} conversations, counted by {model.name}"
            tokenize = server_tokenizer(vars(model)["base_url"])
            chosen = most_results(logs, LOCAL_CONVERSATIONS)
            is_met &= await score(title, chosen, tokenize, PRICE) <= LOCAL_TARGET
    if "scripted" in counters:
        title = f"{len(logs)} conversations, counted by a scripted model"
        is_met &= await score(title, logs, short_pieces, PRICE) <= SCRIPTED_TARGET
    return 0 if is_met else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m evals.whatif", description=__doc__)
    parser.add_argument("file", type=Path, help="gzipped JSON lines, each with its `messages`")
    parser.add_argument("--only", choices=["scripted", "local"], help="who counts the requests")
    options = parser.parse_args()
    counters = [options.only] if options.only else ["scripted", "local"]
    sys.exit(asyncio.run(main(options.file, counters)))
