"""Splits a file of JSON or JSON Lines into its values, and finds the line of a value in it."""

import json
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from tallyloop.core.errors import InputError
from tallyloop.core.text import decode_unicode, quoted, undecodable_line

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[,:]?\s*")


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build an object, and refuse a repeated key, of which the decoder would keep only the last."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {quoted(key)} twice")
    return fields


_decode_at = json.JSONDecoder(object_pairs_hook=_object_without_repeats).raw_decode


class JsonText:
    """The text of a file that has one JSON value, or several with white space between them.

    Args:
        data: UTF-8, UTF-16 or UTF-32, with any kind of line ends.

    Raises:
        InputError: The bytes are in another encoding.
    """

    def __init__(self, data: bytes) -> None:
        try:
            text = decode_unicode(data)
        except UnicodeDecodeError as error:
            line = undecodable_line(error)
            raise InputError(f"Line {line} is not UTF-8 text. Save the file as UTF-8.") from None
        # Files that were joined end to end may each have brought a byte order mark.
        self._text = text.replace("\n\ufeff", "\n")

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yield the offset of each value, and the value. Raises `InputError` for invalid JSON."""
        offset = self._after(_SPACE, 0)
        while offset < len(self._text):
            try:
                value, end = _decode_at(self._text, offset)
            except json.JSONDecodeError as error:
                raise self._invalid(offset, self._describe(error)) from None
            except ValueError as error:
                raise self._invalid(offset, str(error)) from None
            except RecursionError:
                raise self._invalid(offset, "it is nested too deeply") from None
            yield offset, value
            offset = self._after(_SPACE, end)

    def line_at(self, offset: int) -> int:
        """Return the number of the line that has `offset`, counted from 1."""
        return bisect_left(self._line_ends, offset) + 1

    def offsets_inside(self, offset: int) -> list[int]:
        """Return where the items of the list at `offset` start, or an object's keys and values."""
        offsets = []
        offset = self._after(_SPACE, offset + 1)
        while self._text[offset] not in "]}":
            offsets.append(offset)
            offset = self._after(_SEPARATOR, _decode_at(self._text, offset)[1])
        return offsets

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self._text)]

    def _after(self, pattern: re.Pattern[str], offset: int) -> int:
        match = pattern.match(self._text, offset)
        return match.end() if match else offset

    def _describe(self, error: json.JSONDecodeError) -> str:
        """Quote the text round the fault, since the decoder says only what it expected there."""
        nearby = quoted(self._text[max(error.pos - 15, 0) : error.pos + 25])
        problem = error.msg.removesuffix(" at")
        return f"{problem} at line {error.lineno}, column {error.colno}, near {nearby}"

    def _invalid(self, offset: int, problem: str) -> InputError:
        return InputError(
            f"The JSON that starts on line {self.line_at(offset)} is not valid: {problem}. "
            "Correct it there. JSON has no comments, code fences or trailing commas."
        )
