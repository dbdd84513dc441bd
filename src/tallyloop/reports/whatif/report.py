"""`what_if`, which reads the selected sessions one at a time and adds up their predictions."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Literal

from msgspec.structs import replace

from tallyloop.core.protocols import GenerativeModel
from tallyloop.core.usage import CallRow, Price
from tallyloop.models.billing import prices
from tallyloop.reports.selection import Selection
from tallyloop.reports.sql import checked_selection, sessions_with_calls, where
from tallyloop.reports.whatif.changes import ALL_RESULTS, Changes
from tallyloop.reports.whatif.outcome import Comparison, WhatIf
from tallyloop.reports.whatif.predictor import Predictor
from tallyloop.reports.whatif.rerun import Prediction, Rerun
from tallyloop.reports.whatif.stand_ins import StandIns
from tallyloop.store import Store
from tallyloop.store.accounting import ledger
from tallyloop.store.sql import Transaction
from tallyloop.store.store import read_internal

_SESSIONS_PER_READ = 1000


async def what_if(
    store: Store,
    selection: Selection | None = None,
    *,
    model: str | GenerativeModel | None = None,
    tool_result_max_tokens: int | None = None,
    keep_results: int | Literal["all"] | None = None,
    context_window: int | None = None,
    price: Price | None = None,
    token_ratio: float | None = None,
) -> WhatIf:
    """Predict the tokens and the cost that the selected calls would have had with other settings.

    The conversation is held fixed: every reply, tool result and wait stays as it was recorded, and
    so does each setting that is not given. No model is called, and nothing is written.

    Args:
        store: The store to read.
        selection: The calls to cover. The default is all of them. The changes apply from the start
            of each session, even if only some of its calls are selected.
        model: The model that would make those calls, as a spec, which needs no key, or an object.
        tool_result_max_tokens: The cap on one tool result, as in `ContextPolicy`. 0 is no cap.
        keep_results: How many of the newest tool results always stay, as in `ContextPolicy`.
            "all" undoes any clearing that was recorded.
        context_window: The size of the window in tokens. The default is the recorded one, or for
            another model the published one.
        price: The rates to predict the cost at, in place of the recorded or the published ones.
        token_ratio: The other model's tokens for each of the recorded one's. The default is 1.

    Raises:
        ConfigError: An argument is invalid.
        UnknownSession: The selection names a session that the store does not have.
        StoreError: The store cannot be read.

    Example:
        report = await what_if(store, Selection.parse(since="7d"), keep_results=10)
        print(report.actual.cost_usd, report.predicted.cost_usd, *report.notes)
    """
    changes = Changes(
        model=model,
        tool_result_max_tokens=tool_result_max_tokens,
        keep_results=ALL_RESULTS if keep_results == "all" else keep_results,
        context_window=context_window,
        price=price,
        token_ratio=token_ratio,
    )
    selection = await checked_selection(store, selection)
    stand_ins = StandIns(changes, selection)
    await prices.load()
    await stand_ins.open()
    comparison = Comparison(changes, stand_ins)

    # A change can add a summary to a session that has none, so the purpose is tested afterwards.
    any_purpose = replace(selection, purpose=None)
    async for session in _sessions(store, any_purpose):
        rows, selected = await read_internal(store, partial(_read_rows, session, any_purpose))
        if not rows:
            continue  # It has been deleted since it was listed.
        actual = [
            row for row in rows if row.id in selected and selection.purpose in (None, row.purpose)
        ]
        comparison.add_session(actual)
        async for prediction in _predictions(store, rows, changes, stand_ins):
            basis = prediction.basis
            is_selected = basis.id in selected and stand_ins.is_chosen(basis)
            if is_selected and selection.purpose in (None, basis.purpose):
                comparison.add(prediction)
    return comparison.finish()


async def _predictions(
    store: Store, rows: Sequence[CallRow], changes: Changes, stand_ins: StandIns
) -> AsyncIterator[Prediction]:
    """Yield the calls that one session would have made."""
    if changes.alters_requests or any(map(stand_ins.replaces, rows)):
        # An agent may be writing. The rows were read first, so the journal has every one of them.
        entries = await store.entries(rows[0].session)
        async for prediction in Rerun(entries, rows, changes, stand_ins).predictions():
            yield prediction
    else:
        predictor = Predictor(rows, changes, stand_ins)
        for row in rows:
            yield Prediction(row, predictor.resized(row, 1))


async def _sessions(store: Store, selection: Selection) -> AsyncIterator[str]:
    """Yield the id of each session, sub-agents too, that has made a selected call."""
    after = ""
    while batch := await read_internal(
        store, partial(sessions_with_calls, selection, after, _SESSIONS_PER_READ)
    ):
        for session in batch:
            yield session
        after = batch[-1]


def _read_rows(
    session: str, selection: Selection, db: Transaction
) -> tuple[list[CallRow], set[str]]:
    """Return all of a session's own rows, and the ids of those that are selected."""
    condition, parameters = where(db, replace(selection, session=None))
    query = f"SELECT id FROM ledger WHERE session = ? AND {condition}"
    selected = {call for (call,) in db.execute(query, (session, *parameters))}
    return ledger.rows(db, session, own=True), selected
