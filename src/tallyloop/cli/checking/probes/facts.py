"""The probes that make no call, and see whether the window and the price are known."""

from decimal import ROUND_HALF_UP, localcontext

from tallyloop import Usage
from tallyloop.cli.checking.findings import Status
from tallyloop.cli.checking.result import Result
from tallyloop.cli.checking.subject import Subject
from tallyloop.frontend import usd_text

_MILLION = 1_000_000


async def window(subject: Subject) -> Result:
    """See whether the size of the context window is known."""
    if await subject.model.find_window() is not None:
        return Result(Status.PASS, f"The window has {subject.profile['context_window']:,} tokens.")
    if subject.plain_exchange is None:
        return Result(Status.SKIPPED, "The profile has none, and the server gave no reply.")
    return Result(
        Status.UNKNOWN,
        "Neither the server nor the profile gives the window's size.",
        f"Give --context-window N, or context_window in open_model. {_on_base_model(subject)} "
        "Until then, a long history is shortened only after the server has rejected it.",
    )


async def price(subject: Subject) -> Result:
    """See whether the ledger has a cost for the model's calls."""
    if subject.plain_exchange is not None:
        row = subject.plain_exchange.rows[-1]
        if row.billed:
            return Result(Status.PASS, "The server states what each call costs.")
        if row.cost is not None:
            return Result(Status.PASS, f"The first reply cost ${usd_text(row.cost)}.")
    elif (cost := subject.model.cost(Usage(output_tokens=_MILLION))) is not None:
        with localcontext(rounding=ROUND_HALF_UP):
            return Result(Status.PASS, f"A million output tokens cost ${cost:,.2f}.")
    if subject.endpoint.url is None:
        return Result(Status.SKIPPED, "The model runs on this machine.")
    if subject.plain_exchange is None:
        return Result(Status.SKIPPED, "None is known, and no reply showed if the server states it.")
    return Result(
        Status.UNKNOWN,
        "No price is known, so the ledger has tokens but no cost.",
        "Give --price IN,OUT in US dollars per million tokens, or price=Price(IN, OUT) in "
        f"open_model. {_on_base_model(subject)} A limit on cost needs a price.",
    )


def _on_base_model(subject: Subject) -> str:
    """Return the advice on how a missing fact could come from the model's usual name."""
    name = subject.settings.base_model
    if name is None:
        return "If the name is an alias or a deployment's, give --base-model NAME instead."
    return f"It is unknown for the base model {name!r}, so check how that name is spelt."
