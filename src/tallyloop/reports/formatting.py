"""Formats figures for people to read, so that a terminal and a web page show them alike."""

from decimal import ROUND_HALF_UP, Decimal

from tallyloop.core import codec
from tallyloop.core.messages import ToolCall
from tallyloop.core.text import excerpt
from tallyloop.core.usage import EXACT, to_usd
from tallyloop.store.decisions import StoredDecision

_SUFFIXES = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k"))
_VERDICTS = {"ok": "result supplied", "error": "error supplied"}
_TOOL_NAME_CHARS = 64


def format_cost(cost: int | None) -> str:
    """Write a cost in rounded US dollars, such as "$1,204.50" or "$0.0042".

    A dollar or more is shown to the cent. A smaller cost gets three to six decimal places, so that
    two small costs can be told apart, and a cost above zero is never shown as zero. A half is
    rounded up, as on an invoice.

    Args:
        cost: A whole number of 1e-10 USD, as every `cost` field is. None, which means that no
            price is known, is shown as "-".
    """
    if cost is None:
        return "-"
    usd = to_usd(cost)
    if usd == 0 or usd >= 1:
        places = 2
    else:
        places_for_two_digits = 1 - usd.adjusted()
        places = min(max(places_for_two_digits, 3), 6)
    rounded = usd.quantize(Decimal(f"1e-{places}"), ROUND_HALF_UP, EXACT)
    if usd and not rounded:
        return "<$0.000001"
    return f"${rounded:,f}"


def format_percent(part: int | None, whole: int | None) -> str:
    """Write `part` as a whole percentage of `whole`, such as "42%".

    Rounding never turns something into nothing or into everything: those cases are shown as "<1%"
    and ">99%". The result is "-" if either number is None, or if `whole` is zero.
    """
    if not whole or part is None:
        return "-"
    rounded = (200 * part + whole) // (2 * whole)  # A half is rounded up.
    if part and not rounded:
        return "<1%"
    if rounded == 100 and part < whole:
        return ">99%"
    return f"{rounded}%"


def format_short(count: int) -> str:
    """Write a count in full below 100,000, and from there up to three digits, such as "1.25M"."""
    if count < 100_000:
        return f"{count:,}"
    step = 10 ** (len(str(count)) - 3)
    rounded = (count + step // 2) // step * step
    size, suffix = next((size, suffix) for size, suffix in _SUFFIXES if rounded >= size)
    return f"{rounded / size:g}{suffix}"


def format_count(count: int, noun: str) -> str:
    """Write a count and what it counts, such as "1 call" or "1,200 calls".

    Args:
        count: How many there are.
        noun: The singular of a noun whose plural adds an "s".
    """
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def format_decision(decision: StoredDecision) -> str:
    """Write a decision on one line and without its time, such as "approved by ann"."""
    text = _VERDICTS.get(decision.verdict, decision.verdict)
    if decision.arguments not in (None, decision.call.arguments):
        text += " with other arguments"
    if decision.session:
        text = f"a sub-agent's {excerpt(decision.call.name, _TOOL_NAME_CHARS)}: {text}"
    return f"{text} by {decision.by}" if decision.by else text


def format_arguments(call: ToolCall) -> str:
    """Write a tool call's arguments as compact JSON, or as the model sent them if unparsable."""
    if call.arguments is None:
        return call.raw_arguments
    return codec.dumps(call.arguments).decode()
