"""Works out what a call would read from the provider's prompt cache, and what it would write.

For another model this follows the provider's published rules. For the recorded model there is
better evidence: a call that missed, or that hit after a long wait, would have done so again.
"""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from tallyloop.core.messages import AssistantMessage
from tallyloop.core.protocols import GenerativeModel, spec_of
from tallyloop.core.usage import Usage
from tallyloop.models.caching import cache_rules
from tallyloop.models.http_model import HttpModel
from tallyloop.reports.whatif.sizes import RequestSeries

# A cache with marks looks for an earlier mark within this many content blocks of a request's end.
_LOOKBACK_BLOCKS = 20
# A model's rates are compared for a call of this size.
_SAMPLE_TOKENS = 10_000


class CachedPrefix(NamedTuple):
    """How much of a request the cache has been given before.

    Attributes:
        tokens: The tokens at its start that an earlier call of the session left there.
        is_fresh: Whether they were last used within the cache's lifetime.
        from_other_sessions: The tokens at its start that other sessions could have left there.
    """

    tokens: int
    is_fresh: bool
    from_other_sessions: int = 0


class PromptCache:
    """What one model's prompt cache has been given by one series of requests."""

    def __init__(self, model: GenerativeModel) -> None:
        self._model = model
        self._rules = cache_rules(spec_of(model))
        # A mark is a cache breakpoint: a place in a request up to which it asks to be cached.
        self._sends_marks = self._marks_system = self._is_self_hosted = False
        lasts_an_hour = False
        if isinstance(model, HttpModel):
            target = model.target
            self._rules = cache_rules(f"{model.provider}:{target.known_as}")
            self._sends_marks = target.caching in ("request", "messages")
            self._marks_system = target.caching == "messages"
            self._is_self_hosted = target.provider.self_hosted
            lasts_an_hour = self._sends_marks and target.prompt_cache == "1h"
        self._lifetime = timedelta(hours=1) if lasts_an_hour else self._rules.lifetime
        self._is_explicit = self._rules.is_explicit or self._sends_marks
        self._has_missed = False  # This is set once a recorded call has missed a fresh prefix.
        self._last_used: datetime | None = None
        # Where earlier requests ended, as a number of parts, and when each was last used.
        self._marks: list[tuple[int, datetime]] = []

    @property
    def is_empty(self) -> bool:
        """Whether the session has yet to send this model a request."""
        return self._last_used is None

    def send(self, request: RequestSeries, input_tokens: int, now: datetime) -> CachedPrefix:
        """Look the series' latest request up, and then add it."""
        parts, used = request.shared_parts, self._last_used
        if self._is_explicit:
            parts, used = self._follow_marks(request, now)
        self._last_used = now
        # Another session's request helps only if the cache keeps the prompt prefix by itself.
        shares_prefix = self._marks_system or not self._is_explicit
        return CachedPrefix(
            tokens=request.tokens_in(parts, input_tokens),
            is_fresh=self._is_fresh(used, now),
            from_other_sessions=request.tokens_in(1, input_tokens) if shares_prefix else 0,
        )

    def send_erased(self, shared_tokens: int, now: datetime) -> CachedPrefix:
        """Do as `send` does for a request whose content is gone, given what it likely repeated."""
        used, self._last_used = self._last_used, now
        return CachedPrefix(shared_tokens, self._is_fresh(used, now))

    def by_rules(self, match: CachedPrefix, input_tokens: int, warm_tokens: int) -> tuple[int, int]:
        """Return the tokens read and written by a model that has no record in this session.

        Args:
            match: What the cache has of the request.
            input_tokens: The size of the request.
            warm_tokens: What the recorded call read, which shows whether other sessions had just
                sent the same prefix.
        """
        caches, reports_writes = self._caching()
        if not caches or input_tokens < self._rules.min_tokens:
            return 0, 0
        own = match.tokens if match.is_fresh else 0
        read = self._readable(max(own, min(match.from_other_sessions, warm_tokens)))
        return read, input_tokens - read if reports_writes else 0

    def like_recorded(
        self,
        recorded: CachedPrefix,
        changed: CachedPrefix,
        usage: Usage,
        input_tokens: int,
        total: Usage,
    ) -> tuple[int, int]:
        """Return the tokens read and written if the cache behaves as it did for the recorded call.

        Args:
            recorded: What the cache had of the recorded request.
            changed: What it would have of the changed one.
            usage: The counts of the recorded call.
            input_tokens: The size of the changed request.
            total: The sum of the session's calls to this model, which shows if it caches at all.
        """
        read = self._read_like_recorded(recorded, changed, usage, total)
        read = min(read, input_tokens)
        smallest = self._rules.min_tokens
        if input_tokens < smallest <= usage.input_tokens:
            return 0, 0  # The change has made the request too short to be cached.
        if read < smallest <= usage.cache_read_tokens:
            read = 0  # It has made the part that repeats too short.

        unread = usage.input_tokens - usage.cache_read_tokens
        has_become_cacheable = usage.input_tokens < smallest <= input_tokens
        if unread > 0 and not has_become_cacheable:
            share_written = min(usage.cache_write_tokens / unread, 1)
        else:  # The recorded call had nothing to write, so the session's other calls decide.
            share_written = 1 if total.cache_write_tokens else 0
        return read, round((input_tokens - read) * share_written)

    def _read_like_recorded(
        self, recorded: CachedPrefix, changed: CachedPrefix, usage: Usage, total: Usage
    ) -> int:
        """Return the same share of the cached prefix as the recorded call read of its own."""
        was_read = usage.cache_read_tokens
        could_have_hit = recorded.tokens >= self._rules.min_tokens
        if could_have_hit or (recorded.tokens and was_read):
            if recorded.is_fresh and not was_read:
                self._has_missed = True
            read = round(changed.tokens * min(was_read / recorded.tokens, 1))
            if changed.tokens:  # What it read beyond the expected prefix is read again too.
                read += max(was_read - recorded.tokens, 0)
        elif changed.is_fresh and self._is_in_use(total):
            read = self._readable(changed.tokens)  # The recorded call had nothing to read.
        else:
            read = 0
        return max(read, min(changed.from_other_sessions, was_read))

    def raw_usage(self, written: int) -> dict[str, Any] | None:
        """Return the usage object that prices these writes, if they last longer than usual."""
        if self._lifetime == self._rules.lifetime:
            return None
        return {"cache_creation": {"ephemeral_1h_input_tokens": written}}

    def _is_in_use(self, total: Usage) -> bool:
        """Say whether the recorded model caches. If no call has shown that, its rules decide."""
        if total.cache_read_tokens or total.cache_write_tokens:
            return True
        caches, reports_writes = self._caching()
        return caches and not reports_writes and not self._has_missed

    def _caching(self) -> tuple[bool, bool]:
        """Say whether the model reads from a cache, and whether it reports what it writes."""
        if self._is_explicit:
            return self._sends_marks, True
        # An automatic cache shows in the price, as a discount on reads and a premium on writes.
        plain = self._model.cost(Usage(_SAMPLE_TOKENS))
        read = self._model.cost(Usage(_SAMPLE_TOKENS, cache_read_tokens=_SAMPLE_TOKENS))
        written = self._model.cost(Usage(_SAMPLE_TOKENS, cache_write_tokens=_SAMPLE_TOKENS))
        if plain is None or read is None or written is None:
            return self._is_self_hosted, False
        return read < plain or self._is_self_hosted, written > plain

    def _readable(self, tokens: int) -> int:
        """Return how much of a cached prefix of this size a call reads."""
        if tokens < self._rules.min_tokens:
            return 0
        return tokens - tokens % self._rules.block_tokens

    def _is_fresh(self, used: datetime | None, now: datetime) -> bool:
        return used is not None and now - used <= self._lifetime

    def _follow_marks(self, request: RequestSeries, now: datetime) -> tuple[int, datetime | None]:
        """Return the parts up to the last mark that can be found, and when it was last used."""
        marks = self._marks
        while marks and marks[-1][0] > request.shared_parts:
            marks.pop()
        found = (min(request.shared_parts, 1) if self._marks_system else 0, self._last_used)
        if marks and _is_within_lookback(request, marks[-1][0]):
            found = marks[-1]
            if self._is_fresh(found[1], now):
                marks[-1] = (found[0], now)
        marks.append((len(request.messages) + 1, now))
        return found


def _is_within_lookback(request: RequestSeries, parts: int) -> bool:
    """Say whether a mark after so many parts is near enough to the request's end to be found."""
    later = request.messages[parts - 1 : parts + _LOOKBACK_BLOCKS]
    blocks = sum(len(each.parts) if isinstance(each, AssistantMessage) else 1 for each in later)
    return blocks < _LOOKBACK_BLOCKS
