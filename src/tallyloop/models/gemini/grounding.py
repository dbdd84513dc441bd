"""Reads Gemini's grounding metadata, which says what was searched and what supports the text."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from typing import Any, NamedTuple

from tallyloop.core import codec
from tallyloop.core.draft import Draft, PartDraft
from tallyloop.core.messages import Citation
from tallyloop.core.text import join_fragments
from tallyloop.models.gemini.hosted import queries_in
from tallyloop.models.json_fields import Json, count_at, list_at, text_at

# At most this many passages of a reply are looked for in its text, so that the time stays linear.
_MAX_LOOKUPS = 200
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class _Support(NamedTuple):
    """A passage, with its offsets in bytes, and the numbers of the sources that support it."""

    text: str
    start: int
    end: int
    sources: tuple[int, ...]


class Grounding:
    """Collects the grounding of one reply, which may be spread over its chunks."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._queries: Counter[str] = Counter()
        self._called: Counter[str] = Counter()
        self._sources: list[Any] = []
        self._seen: set[_Support] = set()
        self._unplaced: list[_Support] = []
        self._lookups = 0

    def add_call(self, call: Json) -> None:
        """Count the queries of a search that came as a part. The metadata may repeat them."""
        queries = queries_in(call.get("args"), "queries")
        self._called.update(queries)
        self._count({query: self._called[query] for query in queries})

    def add_metadata(self, metadata: Json) -> None:
        """Take one chunk's metadata. Its sources are numbered on from those of earlier chunks."""
        draft = self._draft
        draft.reserve(len(codec.dumps(metadata)))
        for query in self._count(Counter(queries_in(metadata, "webSearchQueries"))):
            # No part stands for this search. This one has no data, so it is never sent back.
            part = draft.open("opaque")
            part.tool, part.summary = "web_search", query
        if suggestions := text_at(metadata.get("searchEntryPoint"), "renderedContent"):
            draft.opaque["search_suggestions"] = suggestions
        sources = list_at(metadata, "groundingChunks")
        repeats_earlier = sources[: len(self._sources)] == self._sources
        self._sources += sources[len(self._sources) :] if repeats_earlier else sources
        supports = [_support_of(raw) for raw in list_at(metadata, "groundingSupports")]
        self._unplaced += [support for support in supports if support not in self._seen]
        self._seen.update(supports)

    def cite(self) -> None:
        """Turn the supports so far into citations. The text that they refer to must be whole."""
        if not self._unplaced:
            return
        parts = [part for part in self._draft.parts if part.kind == "text" and part.fragments]
        texts = [join_fragments(part.fragments) for part in parts]
        data = _utf8("".join(texts))
        self._draft.reserve(len(data))
        spans = [self._span_of(support, data) for support in self._unplaced]
        characters = _characters_before(data, {offset for span in spans for offset in span})
        ends = list(accumulate(map(len, texts)))
        for support, (start, end) in zip(self._unplaced, spans, strict=True):
            if parts:  # A passage that crosses parts is cited in the last of them.
                at = bisect_left(ends, characters[end])
                base = ends[at] - len(texts[at])
                self._cite(parts[at], support, characters[start] - base, characters[end] - base)
        self._unplaced.clear()

    def _count(self, queries: dict[str, int]) -> list[str]:
        """Raise each query's count to that given, and return the queries that are new."""
        new = [query for query in queries if query not in self._queries]
        for query, count in queries.items():
            if count > self._queries[query]:
                self._draft.searches += count - self._queries[query]
                self._queries[query] = count
        return new

    def _span_of(self, support: _Support, data: bytes) -> tuple[int, int]:
        """Return where a passage is in the reply's text, in bytes.

        In a stream, offsets count from the start of the whole text. Otherwise they count from the
        start of a part, so a passage that is not at its offsets is searched for.
        """
        passage = _utf8(support.text)
        end = min(support.end, len(data))
        start = min(support.start, end)
        is_in_place = end - start == len(passage) and data.startswith(passage, start)
        if passage and not is_in_place and self._lookups < _MAX_LOOKUPS:
            self._lookups += 1
            found = data.find(passage, start)
            if found < 0:
                found = data.find(passage)
            if found >= 0:
                return found, found + len(passage)
        return start, end

    def _cite(self, part: PartDraft, support: _Support, start: int, end: int) -> None:
        for number in support.sources:
            chunk = self._sources[number] if 0 <= number < len(self._sources) else None
            if not isinstance(chunk, dict):
                continue
            source = chunk.get("web") or chunk.get("retrievedContext") or chunk.get("maps")
            url, title = text_at(source, "uri"), text_at(source, "title")
            self._draft.cite(part, Citation(url, title, start=max(start, 0), end=end))


def _support_of(raw: object) -> _Support:
    segment = raw.get("segment") if isinstance(raw, dict) else None
    if not isinstance(segment, dict):
        segment = {}
    return _Support(
        text_at(segment, "text"),
        count_at(segment, "startIndex") or 0,
        count_at(segment, "endIndex") or 0,
        tuple(each for each in list_at(raw, "groundingChunkIndices") if type(each) is int),
    )


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _characters_before(data: bytes, offsets: set[int]) -> dict[int, int]:
    """Return, for each offset in UTF-8 `data`, how many characters begin before it."""
    counts = {}
    count = previous = 0
    for offset in sorted(offsets):
        count += len(data[previous:offset].translate(None, _CONTINUATION_BYTES))
        counts[offset], previous = count, offset
    return counts
