"""The probes of tools: one call, two at once, and a schema with many features."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from tallyloop.cli.checking import diagnosis
from tallyloop.cli.checking.findings import Status
from tallyloop.cli.checking.result import Result
from tallyloop.cli.checking.settings import Change
from tallyloop.cli.checking.subject import Exchange, Subject
from tallyloop.frontend import excerpt

SYSTEM = "You are a helpful assistant. Use the tools when you need them."
ONE_CODE = "What is the code of the red locker?"
_TWO_CODES = "What are the codes of the red locker and the blue locker? Look up both at once."
RED_CODE = "4821"
_BLUE_CODE = "7395"
# The probes' tools can be called without these, and the likeliest to be rejected come first.
_OPTIONAL_KEYWORDS = (
    *("additionalProperties", "default", "title", "$ref"),
    *("prefixItems", "minItems", "maxItems", "anyOf"),
)

_ENABLE_TOOLS = (
    "Start llama.cpp with --jinja, or vLLM with --enable-auto-tool-choice and the model's "
    "--tool-call-parser. On any other server, choose a model that supports tools."
)


def locker_code(colour: str) -> str:
    """Get the code of the locker of this colour."""
    return f"The code is {_BLUE_CODE if 'blue' in colour.lower() else RED_CODE}."


@dataclass
class Visitor:
    """Somebody who books a locker."""

    name: str
    age: int | None = None


def book_locker(
    visitors: list[Visitor],
    size: Literal["small", "large"] = "small",
    hours: tuple[int, int] | None = None,
    notes: dict[str, str] | None = None,
) -> str:
    """Book a locker for some visitors."""
    return "Booked."


async def tool_round(subject: Subject) -> Result:
    """Ask for something that only a tool knows."""
    return await _with_second_try(subject, ONE_CODE, _judge_tool_round)


async def _with_second_try(
    subject: Subject, prompt: str, judge: Callable[[Subject, Exchange], Result]
) -> Result:
    """A model samples its replies, so one poor reply does not show that it lacks a feature."""
    for _ in range(2):
        exchange = await subject.ask(prompt, system=SYSTEM, tools=[locker_code])
        result = judge(subject, exchange)
        if not result.failed or exchange.error:
            break
    return result


def _judge_tool_round(subject: Subject, exchange: Exchange) -> Result:
    calls = [call for each in exchange.replies for call in each.tool_calls]
    if exchange.error and calls:
        advice = (
            "The server does not take back the model's tool call and its result. Check its chat "
            "template, and that any gateway passes the model's reasoning and signatures through."
        )
        result = diagnosis.failure(subject, exchange, advice, _history_suspects(subject))
        return replace(result, progress=1)
    if exchange.error:
        return diagnosis.failure(
            subject, exchange, _ENABLE_TOOLS, _tool_suspects(subject, exchange)
        )
    usable = [call for call in calls if call.name == "locker_code" and call.arguments]
    if calls and not usable:
        return Result(
            Status.FAIL,
            "The model's tool call had the wrong name, or arguments that could not be used.",
            "Check that the server's parser of tool calls is the one for this model.",
        )
    if unfinished := diagnosis.unfinished(exchange):
        return unfinished
    said = f'It said "{excerpt(exchange.text, 120)}"'
    if not calls:
        return Result(
            Status.FAIL,
            f"The model called no tool. {said}",
            f"The server may be dropping the tools. {_ENABLE_TOOLS}",
        )
    if RED_CODE not in re.sub(r"\D", "", exchange.text):
        return Result(
            Status.FAIL,
            f"The model's answer ignored the tool's result. {said}",
            "Check that the server's chat template shows tool results to the model.",
        )
    return Result(Status.PASS, "The model called the tool, and answered from its result.")


def _tool_suspects(subject: Subject, exchange: Exchange) -> list[Change]:
    suspects = subject.changes_to(tool_schema_rules="portable")
    suspects += _keyword_suspects(subject, exchange)
    if subject.settings.effort:  # Some models take an effort or tools, but not both.
        suspects.append(Change("effort", None))
    return suspects


def _keyword_suspects(subject: Subject, exchange: Exchange) -> list[Change]:
    """Return changes that leave out each optional keyword that was sent, and then all of them."""
    if not exchange.calls:
        return []
    tools = subject.model.tools_as_sent(exchange.calls[-1].request.tools)
    schemas = json.dumps([tool.parameters for tool in tools])
    sent = [keyword for keyword in _OPTIONAL_KEYWORDS if f'"{keyword}":' in schemas]
    choices = [[keyword] for keyword in sent]
    if len(sent) > 1:
        choices.append(sent)
    return [_without_keywords(subject, keywords) for keywords in choices]


def _without_keywords(subject: Subject, keywords: list[str]) -> Change:
    """A new value of `tool_schema_rules` replaces the earlier one, so it repeats what that says."""
    rules = subject.model.profile.tool_schema_rules
    overrides = subject.settings.changed(subject.learned_changes).profile
    earlier = overrides.get("tool_schema_rules", {})
    if isinstance(earlier, str):  # A preset's name cannot be combined with a field.
        earlier = msgspec.json.decode(msgspec.json.encode(rules))
    unsupported = [*rules.unsupported_keywords, *keywords]
    return Change.of_profile("tool_schema_rules", {**earlier, "unsupported_keywords": unsupported})


def _history_suspects(subject: Subject) -> list[Change]:
    """Return the changes to how a reply with a tool call is sent back."""
    return [
        *subject.changes_to(reasoning_field="reasoning_content"),
        *subject.changes_to(reasoning_field="reasoning"),
        *subject.changes_to(reasoning_field="never"),
        Change.of_profile("always_send_reasoning", not subject.profile["always_send_reasoning"]),
        *subject.changes_to(call_id_pattern="[A-Za-z0-9]{9}"),
    ]


async def parallel_calls(subject: Subject) -> Result:
    """Ask for two things at once, each of which takes a tool call."""
    return await _with_second_try(subject, _TWO_CODES, _judge_parallel_calls)


def _judge_parallel_calls(subject: Subject, exchange: Exchange) -> Result:
    if exchange.error:
        advice = (
            "The server fails on a reply with several tool calls. Keep the model to one at a time, "
            'with extra_body={"parallel_tool_calls": False} in open_model.'
        )
        return diagnosis.failure(subject, exchange, advice)
    most = max((len(each.tool_calls) for each in exchange.replies), default=0)
    if most > 1:
        return Result(Status.PASS, f"One reply made {most:,} tool calls.")
    return Result(
        Status.FAIL,
        "The model did not make two tool calls in one reply.",
        "Runs work, and take a round for each call. Some servers allow several only with "
        'extra_body={"parallel_tool_calls": True} in open_model.',
    )


async def tool_schema(subject: Subject) -> Result:
    """Offer a tool whose schema has the features that real tools have. It need not be called."""
    exchange = await subject.ask("Say hello.", tools=[book_locker])
    advice = (
        "Say what the server takes in the profile's tool_schema_rules, or give this model only "
        "tools with plain arguments."
    )
    suspects = [
        *subject.changes_to(tool_schema_rules="portable"),
        *subject.changes_to(tool_schema_rules="gemini"),
    ]
    if exchange.error:
        suspects += _keyword_suspects(subject, exchange)
        return diagnosis.failure(subject, exchange, advice, suspects)
    # A model remembers the rejection of one schema outside its profile, so no change shows it.
    rejections = [call.error.rejected for call in exchange.calls if call.error]
    was_learned = any(each.name == "tool_schema_rules" for each in subject.learned_changes)
    if not was_learned and any(
        rejection and rejection.setting == "tool_schema" for rejection in rejections
    ):
        detail = "The server rejected the schema, and took a simpler one."
        return Result(Status.PASS, detail, advice, suggestion=next(iter(suspects), None))
    return Result(Status.PASS, "Nested, optional and enumerated arguments were accepted.")
