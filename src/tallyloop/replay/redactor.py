"""Applies a user's function of text to the texts of a recording, also where it cannot see a secret.

The function looks for whole secrets in plain text. But JSON escapes a secret, and a cut, an excerpt
or a page of `read_result` may leave a part of one, which no pattern matches. So the words that the
function removes anywhere are noted, and are removed beside every gap too.
"""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeAlias

from tallyloop.core.errors import ConfigError

Redact: TypeAlias = Callable[[str], str]

PLACEHOLDER = "[redacted]"

_WORD = re.compile(r"\\[nrt]|(\w+)")  # In JSON, the letter of an escape is no part of a word.
_ESCAPED_SPACE = re.compile(r"(\\[nrt])")
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_LEAF = re.compile(rf"{_JSON_STRING}|-?[0-9][0-9.eE+-]*")
# An opening quote that is never closed matches too, so that no text is scanned twice.
_QUOTED = re.compile(f"{_JSON_STRING}?")
# What tallyloop writes around a page or a match of `read_result`, and in place of what it omits.
_PAGE_FRAME = re.compile(r"\[(?:offset [0-9]|Characters [0-9]|There is more\.)[^\[\]]*\]")
_GAP = re.compile(rf"(\[\.\.\. [^\[\]]*\]|\.\.\.|…|{_PAGE_FRAME.pattern})")
# A shorter piece of a word is taken for part of a secret only if the next word is one too.
_LEAST_CHARS = 3
_LONG_WORD = 100


def redact_patterns(*patterns: str | re.Pattern[str]) -> Redact:
    """Return a function that puts "[redacted]" in place of all that these patterns match.

    Args:
        *patterns: Regular expressions. Matches that overlap are removed together.

    Raises:
        ConfigError: One is not a regular expression.

    Example:
        redact = redact_patterns(r"sk-[A-Za-z0-9]+", r"[0-9]{16}")
    """
    compiled = []
    for number, pattern in enumerate(patterns, start=1):
        if isinstance(pattern, list | tuple | set):
            raise ConfigError(
                "Give the patterns as separate arguments: redact_patterns(*patterns)."
            )
        try:
            compiled.append(re.compile(pattern))
        except (re.error, TypeError, OverflowError, RecursionError) as error:
            # The pattern is not quoted, since it may be the secret itself.
            raise ConfigError(
                f"Pattern {number} is not a regular expression ({error}). Correct it."
            ) from None

    def redact(text: str) -> str:
        spans = sorted(match.span() for each in compiled for match in each.finditer(text))
        pieces: list[str] = []
        kept_from = 0
        for start, end in spans:
            if start == end:
                continue
            if start >= kept_from:
                pieces += [text[kept_from:start], PLACEHOLDER]
            kept_from = max(kept_from, end)
        return "".join([*pieces, text[kept_from:]])

    return redact


class Redactor:
    """Redacts texts. Give every text to `learn` before giving any to `redact`."""

    def __init__(self, function: Redact) -> None:
        self._function = function
        self._results: dict[str, str] = {}  # Equal texts stay equal, whatever the function does.
        self._secret_words: set[str] = set()

    def learn(self, text: str) -> str:
        """Note the words that the function removes from a text, and return what it leaves."""
        if text not in self._results:
            result = self._results[text] = self._apply(text)
            if result != text:
                self._secret_words.update(Counter(_words(text)) - Counter(_words(result)))
        return self._results[text]

    def redact(self, text: str, *, is_piece: bool = False) -> str:
        """Return a text without its secrets, or parts of them.

        Args:
            text: The text.
            is_piece: Whether a secret may go on before its start or after its end.
        """
        if not self._secret_words or not (is_piece or _GAP.search(text)):
            return self.learn(text)
        is_piece = is_piece or _PAGE_FRAME.search(text) is not None
        parts = _GAP.split(text)  # The gaps are at the odd positions.
        for at in range(0, len(parts), 2):
            if is_piece or at > 0:
                parts[at] = self._without_secret_start(parts[at])
            if is_piece or at < len(parts) - 1:
                parts[at] = self._without_secret_end(parts[at])
        return self.learn("".join(parts))

    def _apply(self, text: str) -> str:
        if not text:
            return text
        result = self._call(text)
        if result != text and _is_json(text) and not _is_json(result):
            # A typed answer should still parse, so the values are tried one at a time.
            by_value = _JSON_LEAF.sub(self._redact_json_leaf, text)
            if self._call(by_value) == by_value:
                return by_value
        if "\\" in result:
            result = _QUOTED.sub(self._redact_if_escaped, result)
            result = self._redact_between_escapes(result)
        return result

    def _call(self, text: str) -> str:
        result = self._function(text)
        if not isinstance(result, str):
            raise ConfigError(
                f"The function that redacts must return text, not a {type(result).__name__}."
            )
        return str.__str__(result)

    def _redact_between_escapes(self, text: str) -> str:
        """Redact each line of a `repr`, where the letter of an escape runs into the next word."""
        parts = _ESCAPED_SPACE.split(text)  # The escapes are at the odd positions.
        for at in range(2, len(parts), 2):
            if parts[at]:
                parts[at] = self._call(parts[at])
        return "".join(parts)

    def _redact_if_escaped(self, match: re.Match[str]) -> str:
        return self._redact_json_leaf(match) if "\\" in match[0] else match[0]

    def _redact_json_leaf(self, match: re.Match[str]) -> str:
        try:
            text = json.loads(match[0]) if match[0].startswith('"') else match[0]
        except ValueError:
            return match[0]
        result = self.learn(text)
        return match[0] if result == text else json.dumps(result, ensure_ascii=False)

    def _without_secret_start(self, piece: str) -> str:
        words = [match for match in _WORD.finditer(piece) if match[1]]
        count = self._count_secret([word[0] for word in words], is_start=True)
        return PLACEHOLDER + piece[words[count - 1].end() :] if count else piece

    def _without_secret_end(self, piece: str) -> str:
        words = [match for match in _WORD.finditer(piece) if match[1]]
        count = self._count_secret([word[0] for word in reversed(words)], is_start=False)
        return piece[: words[-count].start()] + PLACEHOLDER if count else piece

    def _count_secret(self, words: Sequence[str], *, is_start: bool) -> int:
        """Return how many words, from a gap onward, are of a secret. The first may be a part."""
        if not words:
            return 0
        count = 1
        while count < len(words) and words[count] in self._secret_words:
            count += 1
        if count > 1 or words[0] in self._secret_words:
            return count
        part = words[0]
        if len(part) < _LEAST_CHARS:
            return 0
        if len(words) == 1 and len(part) > _LONG_WORD:  # It may be a page from a word's middle.
            return int(any(part in word for word in self._long_words))
        if is_start:
            return int(_begins_any(part[::-1], self._sorted_backwards))
        return int(_begins_any(part, self._sorted))

    @cached_property
    def _sorted(self) -> list[str]:
        return sorted(self._secret_words)

    @cached_property
    def _sorted_backwards(self) -> list[str]:
        return sorted(word[::-1] for word in self._secret_words)

    @cached_property
    def _long_words(self) -> list[str]:
        return [word for word in self._secret_words if len(word) > _LONG_WORD]


def _begins_any(start: str, sorted_words: list[str]) -> bool:
    at = bisect_left(sorted_words, start)
    return at < len(sorted_words) and sorted_words[at].startswith(start)


def _words(text: str) -> Iterable[str]:
    return filter(None, _WORD.findall(text))


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict | list)
    except (ValueError, RecursionError):
        return False
