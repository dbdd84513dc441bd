"""Turns the ledger row of a call into the row that the call would have had."""

from collections.abc import Sequence

from msgspec.structs import replace

from tallyloop.config.request import RequestCache
from tallyloop.core.estimate import common_messages
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.state import AgentState
from tallyloop.core.usage import SUMMARY, CallRow, Usage, UsageSource
from tallyloop.reports.whatif.cache import CachedPrefix, PromptCache
from tallyloop.reports.whatif.changes import Changes
from tallyloop.reports.whatif.sizes import RequestSeries, TextCounts, predicted_input
from tallyloop.reports.whatif.stand_ins import StandIns, cost_at, rescaled_cost
from tallyloop.reports.whatif.tokenizer import LearnedTokenizer


class RunRequests:
    """The requests of one of the two runs, and the prompt caches that they fill, for each model.

    Attributes:
        counts: Our own token counts.
    """

    def __init__(self, texts: TextCounts, tokenizer: LearnedTokenizer) -> None:
        self.counts = RequestCache(texts)
        self._tokenizer = tokenizer
        self._by_model: dict[str, tuple[RequestSeries, PromptCache]] = {}

    def to(self, model: GenerativeModel) -> tuple[RequestSeries, PromptCache]:
        """Return the requests to this model, and its cache."""
        spec = spec_of(model)
        if spec not in self._by_model:
            series = RequestSeries(model, self.counts, self._tokenizer)
            self._by_model[spec] = (series, PromptCache(model))
        return self._by_model[spec]


class Predictor:
    """Predicts the calls of one session, which it must be given in their order.

    Args:
        rows: All the session's own rows.
        changes: What the user has changed.
        stand_ins: The models.

    Attributes:
        tokenizer: How the provider counts. It must be fitted before any call for a reply.
        recorded: The requests that were sent.
        changed: The requests that would have been.
    """

    def __init__(self, rows: Sequence[CallRow], changes: Changes, stand_ins: StandIns) -> None:
        texts = TextCounts()
        self.tokenizer = LearnedTokenizer()
        self.recorded = RunRequests(texts, self.tokenizer)
        self.changed = RunRequests(texts, self.tokenizer)
        self._changes = changes
        self._stand_ins = stand_ins
        self._models = stand_ins.recorded(rows)
        self._total_usage = dict.fromkeys(self._models, Usage())
        for row in rows:
            self._total_usage[row.spec] += row.usage
        self._last_erased_input = 0

    def recorded_model(self, row: CallRow) -> GenerativeModel:
        """Return the model that made this call."""
        return self._models[row.spec]

    def model_for(self, row: CallRow) -> GenerativeModel:
        """Return the model that would make this call."""
        if self._stand_ins.other is not None and self._stand_ins.replaces(row):
            return self._stand_ins.other
        return self.recorded_model(row)

    def observe(self, row: CallRow, recorded: AgentState) -> None:
        """Show the tokenizer the count of a call for a reply, given the state before it."""
        measured = self.recorded.counts.measure(recorded, self.recorded_model(row))
        self.tokenizer.observe(row.spec, measured, row.usage.input_tokens)

    def generation(self, row: CallRow, recorded: AgentState, changed: AgentState) -> CallRow:
        """Predict a call for a reply, given the state before it in each of the two runs."""
        usage = row.usage
        if not usage.input_tokens:  # It was turned away, so no cache has seen it.
            return self.resized(row, 1)
        sent, sent_cache = self.recorded.to(self.recorded_model(row))
        sent.advance(recorded)
        request, cache = self.changed.to(self.model_for(row))
        request.advance(changed)

        ratio, is_first = self._token_ratio(row), cache.is_empty
        tokens = round(predicted_input(usage.input_tokens, sent, request) * ratio)
        sent_match = sent_cache.send(sent, usage.input_tokens, row.started_at)
        match = cache.send(request, tokens, row.started_at)
        if is_first and len(request.messages) > 1:  # A fork can read what its source has cached.
            shared_parts = common_messages(request.messages, sent.messages) + 1
            match = match._replace(from_other_sessions=request.tokens_in(shared_parts, tokens))

        if self._stand_ins.replaces(row):
            cached = cache.by_rules(match, tokens, round(usage.cache_read_tokens * ratio))
        elif tokens == usage.input_tokens and match.tokens == sent_match.tokens:
            cached = (usage.cache_read_tokens, usage.cache_write_tokens)
        else:
            cached = cache.like_recorded(
                sent_match, match, usage, tokens, self._total_usage[row.spec]
            )
        return self._with_input(row, tokens, *cached)

    def erased(self, row: CallRow) -> CallRow:
        """Predict a call whose content is forgotten. It is taken to repeat a smaller last one."""
        usage = row.usage
        if row.purpose == SUMMARY or not usage.input_tokens or not self._stand_ins.replaces(row):
            return self.resized(row, 1)
        ratio = self._token_ratio(row)
        tokens, last = round(usage.input_tokens * ratio), self._last_erased_input
        self._last_erased_input = tokens
        _, cache = self.changed.to(self.model_for(row))
        match = cache.send_erased(last if last <= tokens else 0, row.started_at)
        return self._with_input(row, tokens, *cache.by_rules(match, tokens, 0))

    def resized(self, row: CallRow, factor: float) -> CallRow:
        """Predict a call that shares nothing with any other, and whose input grows by `factor`."""
        usage = row.usage
        tokens = round(usage.input_tokens * factor * self._token_ratio(row))
        if self._stand_ins.replaces(row):
            _, cache = self.changed.to(self.model_for(row))
            return self._with_input(row, tokens, *cache.by_rules(CachedPrefix(0, False), tokens, 0))
        read, written = usage.cache_read_tokens * factor, usage.cache_write_tokens * factor
        return self._with_input(row, tokens, round(read), round(written))

    def new_summary(self, like: CallRow, counted_input: int, counted_output: int) -> CallRow:
        """Predict a summary's call that was never made, by the model that made the call `like`."""
        model, scale = self.model_for(like), self.tokenizer.scale * self._token_ratio(like)
        tokens = round(counted_input * scale)
        _, cache = self.changed.to(model)
        _, written = cache.by_rules(CachedPrefix(0, False), tokens, 0)
        usage = Usage(tokens, round(counted_output * scale), cache_write_tokens=written)
        has_price = like.cost is not None or self._is_repriced(like)
        cost = cost_at(model, usage, 0, cache.raw_usage(written)) if has_price else None
        return replace(_estimated(like, model, usage, cost), purpose=SUMMARY, searches=0)

    def _token_ratio(self, row: CallRow) -> float:
        return (self._changes.token_ratio or 1) if self._stand_ins.replaces(row) else 1

    def _is_repriced(self, row: CallRow) -> bool:
        return self._changes.price is not None or self._stand_ins.replaces(row)

    def _with_input(self, row: CallRow, tokens: int, read: int, written: int) -> CallRow:
        """Return the row with this input and the cost that follows from it."""
        model, ratio = self.model_for(row), self._token_ratio(row)
        output, reasoning = row.usage.output_tokens * ratio, row.usage.reasoning_tokens * ratio
        usage = Usage(tokens, round(output), read, written, round(reasoning))
        if not self._is_repriced(row):
            if usage == row.usage:
                return row
            return _estimated(row, model, usage, rescaled_cost(model, row, usage))
        _, cache = self.changed.to(model)
        cost = cost_at(model, usage, row.searches, cache.raw_usage(written))
        if usage == row.usage and not self._stand_ins.replaces(row):
            return replace(row, cost=cost, billed=False)
        return _estimated(row, model, usage, cost)


def _estimated(row: CallRow, model: GenerativeModel, usage: Usage, cost: int | None) -> CallRow:
    source = UsageSource.ESTIMATE if usage.input_tokens else row.source
    row = replace(row, provider=model.provider, model=model.name, billed=False)
    return replace(row, usage=usage, cost=cost, source=source)
