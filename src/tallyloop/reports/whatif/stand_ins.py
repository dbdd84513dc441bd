"""Models that are never called, and so need no key. They give windows, sizes and prices."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, cast

from tallyloop.core.defaults import require_members, with_defaults
from tallyloop.core.draft import Draft
from tallyloop.core.errors import ConfigError
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.request import Request
from tallyloop.core.usage import EXACT, CallRow, Price, Served, Usage, to_cost
from tallyloop.core.window import Window
from tallyloop.models.http_model import HttpModel
from tallyloop.models.spec import keys_optional, open_model
from tallyloop.reports.selection import Selection
from tallyloop.reports.whatif import price_fitting
from tallyloop.reports.whatif.changes import Changes


class _UnlistedModel(GenerativeModel):
    """Stands for a model that no spec can open, such as a scripted one or a user's own class."""

    def __init__(self, row: CallRow, price: Price | None) -> None:
        self.provider = row.provider
        self.name = row.model
        self._price = price

    async def generate(self, request: Request, draft: Draft) -> None:
        raise NotImplementedError("A prediction calls no model.")

    def cost(self, usage: Usage, raw_usage: Mapping[str, Any] | None = None) -> Decimal | None:
        return self._price.cost(usage) if self._price else None

    def search_fee(self, searches: int, served: Served | None = None) -> Decimal | None:
        return self._price.search_fee(searches) if self._price else None


class StandIns:
    """The models of one prediction: the recorded ones, and the one that may take their place.

    Attributes:
        other: The model that the user has asked about, if any.
        other_window: Its window, if that is known. `open` finds it.
        inferred: The `provider:name` of each model whose price was worked out from the ledger.

    Raises:
        ConfigError: The other model's spec is invalid.
    """

    def __init__(self, changes: Changes, selection: Selection) -> None:
        self.other: GenerativeModel | None = None
        self.other_window: Window | None = None
        self.inferred: set[str] = set()
        self._changes = changes
        self._selection = selection
        self._published: dict[str, GenerativeModel] = {}
        self._repriced: dict[str, GenerativeModel] = {}  # These have a given or a fitted price.
        if isinstance(changes.model, str):
            self.other = _open(changes.model, changes.price)
        elif changes.model is not None:
            require_members(changes.model, GenerativeModel)
            self.other = cast(GenerativeModel, with_defaults(changes.model, GenerativeModel))

    async def open(self) -> None:
        """Find the other model's window, without asking its server."""
        if self.other is None:
            return
        if tokens := self._changes.context_window:
            self.other_window = self.other.window_of(tokens)
        elif isinstance(self.other, HttpModel):
            self.other_window = await self.other.known_window()
        elif self.other.context_window:
            self.other_window = self.other.window_of(self.other.context_window)

    def is_chosen(self, row: CallRow) -> bool:
        """Say whether the selection covers the model that made this call."""
        model, provider = self._selection.model, self._selection.provider
        return model in (None, row.model) and provider in (None, row.provider)

    def replaces(self, row: CallRow) -> bool:
        """Say whether this call goes to the other model. Its own spec, given again, is no other."""
        if self.other is None or not self.is_chosen(row):
            return False
        is_own_spec = isinstance(self._changes.model, str) and spec_of(self.other) == row.spec
        return not is_own_spec

    def recorded(self, rows: Sequence[CallRow]) -> dict[str, GenerativeModel]:
        """Return the model of each of a session's calls, by its `provider:name`."""
        by_spec: dict[str, list[CallRow]] = {}
        for row in rows:
            by_spec.setdefault(row.spec, []).append(row)
        return {spec: self._priced_like(spec, own) for spec, own in by_spec.items()}

    def _priced_like(self, spec: str, rows: list[CallRow]) -> GenerativeModel:
        """Return the model at the user's price, or else at the one that its rows were booked at."""
        first, given = rows[0], self._changes.price
        if given is not None and self.is_chosen(first) and not self.replaces(first):
            if spec not in self._repriced:
                self._repriced[spec] = _reopen(first, given)
            return self._repriced[spec]

        if spec not in self._published:
            self._published[spec] = _reopen(first, None)
        evidence = price_fitting.priced_by_tokens(rows)
        published = self._published[spec]
        if self.replaces(first) or _explains(published, evidence):
            return published
        if spec in self._repriced and _explains(self._repriced[spec], evidence):
            return self._repriced[spec]
        if price := price_fitting.fitted_price(evidence):
            fitted = _reopen(first, price)
            # A rough fit is better than no price, but not better than a published one.
            if _explains(fitted, evidence) or published.cost(first.usage) is None:
                self.inferred.add(spec)
                self._repriced[spec] = fitted
                return fitted
        return published


def cost_at(
    model: GenerativeModel, usage: Usage, searches: int, raw_usage: Mapping[str, Any] | None = None
) -> int | None:
    """Return the cost of a call with its web searches, or `None` if either has no known price."""
    usd = model.cost(usage, raw_usage)
    fee = model.search_fee(searches) if searches else Decimal(0)
    if usd is None or fee is None:
        return None
    return to_cost(EXACT.add(usd, fee))


def rescaled_cost(model: GenerativeModel, row: CallRow, usage: Usage) -> int | None:
    """Return the cost of a call with other counts, in proportion to what was booked for it.

    So a billed cost, a tier's discount and a price that has since changed all carry over.
    """
    if not row.cost:
        return row.cost
    before = cost_at(model, row.usage, row.searches)
    after = cost_at(model, usage, row.searches)
    if before and after is not None:
        return round(row.cost * after / before)
    before, after = cost_at(model, row.usage, 0), cost_at(model, usage, 0)
    if before and after is not None:  # The fee for its searches is whatever else was booked.
        return max(row.cost + after - before, 0)
    return None


def _explains(model: GenerativeModel, rows: Sequence[CallRow]) -> bool:
    def cost_of(row: CallRow) -> Decimal | None:
        served = Served(row.served_model, row.service_tier, row.speed)
        return model.cost_as_served(row.usage, row.raw_usage, served)

    return price_fitting.explains(cost_of, rows)


def _open(spec: str, price: Price | None) -> HttpModel:
    with keys_optional():
        return open_model(spec, api_key="", price=price)


def _reopen(row: CallRow, price: Price | None) -> GenerativeModel:
    """Return a stand-in for the model that made a call, at this price or its published one."""
    try:
        model = _open(row.spec, price)
    except ConfigError:
        return _UnlistedModel(row, price)
    # A user's own class may have a provider's name, and a model's name that a spec would rewrite.
    return model if spec_of(model) == row.spec else _UnlistedModel(row, price)
