"""The probes of a plain request: its reply, its output cap, streaming and usage."""

import re
from dataclasses import replace

from tallyloop import UsageSource
from tallyloop.cli.checking import diagnosis
from tallyloop.cli.checking.findings import Status
from tallyloop.cli.checking.result import Result
from tallyloop.cli.checking.settings import Change
from tallyloop.cli.checking.subject import Exchange, Subject

# This leaves a model that reasons enough room to think about a simple question.
_PROBE_OUTPUT_CAP = 2048
_COMMON_OUTPUT_CAPS = (8192, 4096, 2048, 1024)
# A reply of fewer words may come in one piece even from a server that streams.
_WORDS_TO_SHOW_STREAMING = 3
_COUNT = "Count from 1 to 20, with commas between the numbers."


async def reply(subject: Subject) -> Result:
    """Ask for a line of text. If the request works with an output cap, that is tried too."""
    exchange = await subject.ask(_COUNT, under_budget=True)
    if diagnosis.is_rejection(exchange.model_error) and not diagnosis.may_be_wrong_address(
        exchange
    ):
        return await _plain_reply(subject)
    return await _judge_reply(subject, exchange)


async def _plain_reply(subject: Subject) -> Result:
    """Send what a run without a budget sends."""
    result = await _judge_reply(subject, await subject.ask(_COUNT))
    return replace(result, retest=_plain_reply)


async def _judge_reply(subject: Subject, exchange: Exchange) -> Result:
    if diagnosis.may_be_wrong_address(exchange):
        return await diagnosis.wrong_address(subject, exchange)
    if exchange.error:
        advice = "Check that the server has the right chat template for this model."
        if exchange.model_error:
            advice = (
                "No setting made the server answer a plain request. Check that it allows "
                "streaming, that it speaks this provider's protocol, and that the model is "
                "one for chat."
            )
        result = diagnosis.failure(subject, exchange, advice, _request_suspects(subject))
        if result.ends_check and not result.about_key:
            return result
        if result.suspects:
            result = await diagnosis.with_advice_on_name(subject, result)
        return replace(result, progress=1)  # The address is right.
    if unfinished := diagnosis.unfinished(exchange):
        return replace(unfinished, progress=2)
    subject.plain_exchange = exchange
    seconds = (exchange.rows[-1].duration_ms or 0) / 1000
    served_model = exchange.rows[-1].served_model or "The model"
    return Result(Status.PASS, f"{served_model} answered in {seconds:.1f} s.")


def _request_suspects(subject: Subject) -> list[Change]:
    """Return a change for each optional field of a plain request."""
    settings, profile = subject.settings, subject.profile
    suspects = []
    if profile["asks_for_usage"]:
        suspects.append(Change.of_profile("asks_for_usage", False))
    if settings.temperature is not None:
        suspects.append(Change.of_profile("temperature", False))
    if settings.effort or profile["reasons_by_default"]:
        suspects.append(Change.of_profile("reasoning_summaries", False))
    if settings.effort:
        suspects.append(Change("effort", None))
    if profile["caching"] != "automatic":
        suspects.append(Change.of_profile("caching", "automatic"))
    # Even with no cap of the user's, a protocol may require one.
    suspects += _lower_caps(subject)
    if settings.max_output_tokens:
        suspects.append(_other_cap_field(subject))
    return suspects


def _lower_caps(subject: Subject) -> list[Change]:
    own_cap = subject.settings.max_output_tokens
    highest = own_cap or subject.model.longest_reply
    caps = [cap for cap in _COMMON_OUTPUT_CAPS if cap < highest]
    return [Change("max_output_tokens", cap, in_profile=not own_cap) for cap in caps]


def _other_cap_field(subject: Subject) -> Change:
    uses_older = subject.profile["output_cap_field"] == "max_tokens"
    other = "max_completion_tokens" if uses_older else "max_tokens"
    return Change.of_profile("output_cap_field", other)


async def output_cap(subject: Subject) -> Result:
    """Send the highest output cap that a run would. Once that works, later probes get a low one."""
    exchange = subject.plain_exchange
    own_cap = subject.settings.max_output_tokens
    if exchange is None or not (own_cap or exchange.calls[-1].request.max_output_tokens):
        exchange = await subject.ask(_COUNT, under_budget=True)
    if exchange.error:
        advice = "Run this model without a budget, because a budget caps each reply."
        suspects = [_other_cap_field(subject), *_lower_caps(subject)]
        return diagnosis.failure(subject, exchange, advice, suspects)
    subject.plain_exchange = exchange
    cap = own_cap or exchange.calls[-1].request.max_output_tokens or _PROBE_OUTPUT_CAP
    cap = min(cap, subject.profile["max_output_tokens"] or cap)
    if not own_cap:
        room = (subject.profile["context_window"] or 4 * _PROBE_OUTPUT_CAP) // 4
        subject.output_cap = max(min(_PROBE_OUTPUT_CAP, cap, room), 1)
    return Result(Status.PASS, f"A cap of {cap:,} tokens was accepted.")


async def streaming(subject: Subject) -> Result:
    """See whether the first reply came in pieces."""
    assert subject.plain_exchange is not None
    pieces = subject.plain_exchange.calls[-1].pieces
    if pieces > 1:
        return Result(Status.PASS, f"The reply came in {pieces:,} pieces.")
    if len(re.findall(r"\w+", subject.plain_exchange.text)) < _WORDS_TO_SHOW_STREAMING:
        return Result(Status.SKIPPED, "The reply was too short to tell.")
    return Result(
        Status.FAIL,
        "The whole reply came in one piece.",
        "Turn on streaming in the server, or in the gateway in front of it. Runs work without it, "
        "but show no text until a reply ends, and that must be within progress_timeout.",
    )


async def usage(subject: Subject) -> Result:
    """See whether the server counted the first reply's tokens."""
    exchange = subject.plain_exchange or await subject.ask(_COUNT)
    advice = (
        "Have the server, or the gateway in front of it, report usage when it streams. Until then "
        "the ledger's counts and costs are estimates."
    )
    if exchange.error:
        return diagnosis.failure(subject, exchange, advice)
    row = exchange.rows[-1]
    if row.source is UsageSource.PROVIDER:
        counts = f"{row.usage.input_tokens:,} input and {row.usage.output_tokens:,} output tokens"
        return Result(Status.PASS, f"The server counted {counts}.")
    suspects = []
    was_rejected = Change.of_profile("asks_for_usage", False) in subject.learned_changes
    if not subject.profile["asks_for_usage"] and not was_rejected:
        suspects.append(Change.of_profile("asks_for_usage", True))
    return Result(Status.FAIL, "The server reported no token counts.", advice, suspects)
