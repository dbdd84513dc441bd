"""Measure tool search on a catalogue of tools, and questions that each have a right tool in it.

The questions on even lines, counted from 0, are for tuning. Those on odd lines are held out.
"""

import argparse
import asyncio
import gzip
import json
import re
import sqlite3
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from tallyloop import (
    AssistantMessage,
    ContextPolicy,
    GenerativeModel,
    Limits,
    Session,
    TallyloopError,
    ToolCall,
    ToolContext,
    ToolResult,
    ToolSpec,
    open_model,
)
from tallyloop.testing import ScriptedModel, call

SYSTEM = "Use search_tools to find a tool for the request, and then call the tool that you found."
_LOCAL_REPLY_TOKENS = 150  # A call fits in this, and an answer in words takes a CPU long.


class Question(NamedTuple):
    question: str
    tool: str


class Catalogue:
    """An executor of tools that do nothing. `ran` has the name of each that was run.

    With `final`, the first round that runs one ends the run.
    """

    def __init__(self, specs: Sequence[ToolSpec], *, final: bool = False) -> None:
        self._final = final
        self.specs = tuple(specs)
        self.ran: list[str] = []

    async def execute(self, call: ToolCall, context: ToolContext) -> ToolResult:
        self.ran.append(call.name)
        return ToolResult("Done.", final=self._final)


def read_tools(folder: Path) -> list[ToolSpec]:
    with gzip.open(folder / "tool-catalog.json.gz") as file:
        return [ToolSpec(**tool) for tool in json.load(file)]


def read_questions(folder: Path) -> tuple[list[Question], list[Question]]:
    """Return the questions for tuning, and those that are held out."""
    with gzip.open(folder / "tool-choice.jsonl.gz") as file:
        questions = [Question(**json.loads(line)) for line in file]
    return questions[0::2], questions[1::2]


class Search(NamedTuple):
    """Whether the request after a search had the right tool, and its share of the schema tokens."""

    is_right: bool
    share: float


async def search(tools: Sequence[ToolSpec], questions: Sequence[Question]) -> list[Search]:
    """Have a scripted model search for each question's own words, in a session of its own."""
    policy, catalogue = ContextPolicy(tool_search=True), Catalogue(tools)

    def tokens(specs: Sequence[ToolSpec]) -> int:
        return policy.count_tokens(
            json.dumps([[s.name, s.description, s.parameters] for s in specs])
        )

    searches, whole = [], tokens(tools)
    for question, right in questions:
        model = ScriptedModel([call("search_tools", query=question), "Found."])
        await Session(model, tools=catalogue, context_policy=policy, store=":memory:").ask(question)
        sent = model.requests[-1].tools
        searches.append(Search(any(spec.name == right for spec in sent), tokens(sent) / whole))
    return searches


def plain_fts5(tools: Sequence[ToolSpec], questions: Sequence[Question]) -> int:
    """Count the questions whose tool FTS5 alone puts in its top five, with its Porter stemmer."""
    right = 0
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE VIRTUAL TABLE t USING fts5(name, about, schema, tokenize=porter)")
        rows = [(tool.name, tool.description, json.dumps(tool.parameters)) for tool in tools]
        database.executemany("INSERT INTO t VALUES (?, ?, ?)", rows)
        for question, tool in questions:
            words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
            top = "SELECT name FROM t WHERE t MATCH ? ORDER BY rank LIMIT 5"
            right += (tool,) in database.execute(top, (words,)).fetchall()
    return right


class Attempt(NamedTuple):
    """What a model searched for, whether that found the right tool, and the tools that it ran."""

    queries: list[object]
    found: bool
    ran: list[str]


async def attempt(
    model: GenerativeModel, tools: Sequence[ToolSpec], question: Question, system: str | None = None
) -> Attempt:
    """Give a model one question, and the tools behind a search."""
    catalogue = Catalogue(tools, final=True)
    session = Session(
        model,
        system=system,
        tools=catalogue,
        context_policy=ContextPolicy(tool_search=True),
        limits=Limits(max_rounds=3),
        max_truncated_resumes=0,
        store=":memory:",
    )
    await session.ask(question.question)
    replies = [message for message in session.history if isinstance(message, AssistantMessage)]
    calls = [each for reply in replies for each in reply.tool_calls if each.name == "search_tools"]
    found = any(spec.name == question.tool for spec in session.agent.state.prefix.tools)
    return Attempt([(each.arguments or {}).get("query") for each in calls], found, catalogue.ran)


async def report_ranking(folder: Path) -> None:
    tools = read_tools(folder)
    for half, questions in zip(("Tuning", "Held out"), read_questions(folder), strict=True):
        searches, total = await search(tools, questions), len(questions)
        ours, plain = sum(each.is_right for each in searches), plain_fts5(tools, questions)
        print(
            f"{half}: in the top five for {ours} of {total} ({ours / total:.1%}); plain FTS5, "
            f"{plain} ({plain / total:.1%}). The largest request had "
            f"{max(each.share for each in searches):.1%} of the schema tokens."
        )


async def report_model(folder: Path, spec: str, system: str | None) -> None:
    """Try every sixteenth of the questions that are held out."""
    tools, questions = read_tools(folder), read_questions(folder)[1][::16]
    searched = found = called = 0
    cap = _LOCAL_REPLY_TOKENS if spec.startswith("local") else None
    async with open_model(spec, max_output_tokens=cap) as model:
        for question in questions:
            result = await attempt(model, tools, question, system)
            searched += bool(result.queries)
            found += result.found
            called += question.tool in result.ran
            verdict = "right" if question.tool in result.ran else "MISS "
            print(verdict, question.tool, result.queries, result.ran, flush=True)
    print(
        f"Of {len(questions)} questions, {model.name} searched for {searched}, found the right "
        f"tool for {found}, and called it for {called}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m evals.tool_search", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="has tool-catalog.json.gz and tool-choice.jsonl.gz")
    add("model", nargs="?", help="a model spec, to measure that model and not the ranking")
    add("--no-system", action="store_true", help="do not tell the model to search")
    options = parser.parse_args()
    try:
        if options.model:
            system = None if options.no_system else SYSTEM
            asyncio.run(report_model(options.folder, options.model, system))
        else:
            asyncio.run(report_ranking(options.folder))
    except (TallyloopError, FileNotFoundError) as error:
        sys.exit(f"Error: {error}")
