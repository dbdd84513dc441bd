"""Helpers for text that comes from models and tools.

Such text may contain anything, including lone surrogates, which UTF-8 cannot encode, and control
codes, which a terminal would act on.
"""

import io
import json
import re
from collections.abc import Sequence

from tallyloop.core.errors import ConfigError
from tallyloop.core.sequences import common_length

_MAX_NAME_CHARS = 256
_PIECE_CHARS = 1 << 20
# These are the C0 and C1 controls except tab and newline, the direction overrides, and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_PRINTABLE_ASCII = re.compile("[^ -~]")
# Python calls these printable, but they leave no mark: joiners, fillers and variation selectors.
_PRINTS_NOTHING = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    r"\U000e0100-\U000e01ef]"
)
# Binary data and misread UTF-16 have these: the controls that not even a terminal's log has, and
# U+0A00, which is no character but a line feed with its bytes swapped.
_NOT_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f\u0a00]")

HAS_CONTROLS = "it has control characters, as binary data or UTF-16 with no byte order mark does"


def byte_size(text: str) -> int:
    """Return the size of a text in UTF-8, counting three bytes for each surrogate."""
    if text.isascii():
        return len(text)
    # The text may be huge, so it is encoded in pieces and never copied whole.
    pieces = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
    return sum(len(piece.encode(errors="surrogatepass")) for piece in pieces)


def decode_text_file(data: bytes, errors: str = "strict") -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with a line feed ending each line.

    Raises:
        UnicodeDecodeError: `errors` is "strict", and the file is in none of those or has control
            characters that no text has.
    """
    text = decode_unicode(data, errors)
    if errors == "strict" and _NOT_IN_TEXT.search(text):
        raise UnicodeDecodeError(json.detect_encoding(data), data, 0, len(data), HAS_CONTROLS)
    return text


def decode_unicode(data: bytes, errors: str = "strict") -> str:
    """Do as `decode_text_file` does, but leave control characters for a parser to judge."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def undecodable_line(error: UnicodeDecodeError) -> int:
    """Return the number of the line, counted from 1, at which `decode_unicode` failed."""
    return decode_unicode(error.object[: error.start], "replace").count("\n") + 1


def join_fragments(fragments: list[str]) -> str:
    """Join fragments of streamed text, such as those of `TextDelta` events.

    A stream can split one character into the two halves of a surrogate pair. Unlike `str.join`,
    this makes them one character again. A surrogate that has no partner is kept.
    """
    text = "".join(fragments)
    return text if text.isascii() else _through_utf16(text, "surrogatepass")


def without_surrogates(text: str) -> str:
    """Return text that UTF-8 can encode, with U+FFFD in place of each lone surrogate.

    The two halves of a surrogate pair become the character that they stand for.
    """
    return _through_utf16(text, "replace")


def _through_utf16(text: str, errors: str) -> str:
    """Encode as UTF-16 and decode again, which joins pairs. `errors` handles lone surrogates."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", errors)


def escape_controls(text: str) -> str:
    """Return text that is safe to print, with escapes for whatever a terminal would act on.

    Control codes, direction overrides and surrogates are written as in a Python string literal.
    Tabs and newlines are kept.
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_invisible(text: str) -> str:
    """Return one line in which every character can be seen, for text that a person must check.

    This goes further than `escape_controls`. Characters of no width, tag characters, direction
    marks, line breaks and all spaces but the plain one are written as in a Python string literal.
    """
    if text.isprintable() and not _PRINTS_NOTHING.search(text):
        return text
    return _NOT_PRINTABLE_ASCII.sub(_spell_out_if_invisible, text)


def _spell_out_if_invisible(match: re.Match[str]) -> str:
    character = match[0]
    if character.isprintable() and not _PRINTS_NOTHING.match(character):
        return character
    return character.encode("unicode_escape").decode()


def excerpt(text: str, width: int) -> str:
    """Return the start of a text as one printable line.

    Each run of white space becomes one space, and control codes are escaped.

    Args:
        text: Any text, of any length.
        width: The most characters to return, which should be at least 3. If anything is left out,
            the result ends in "...".
    """
    # The text may be huge, so only its start is read, with some slack for runs of white space.
    chars_read = width * 4
    line = escape_controls(" ".join(text[:chars_read].split()))
    if len(line) <= width and len(text) <= chars_read:
        return line
    return line[: width - 3] + "..."


def quoted(value: object) -> str:
    """Return the start of a value's `repr`, as an error message quotes a wrong value."""
    return excerpt(repr(value), 60)


def list_names(names: Sequence[str], most: int) -> str:
    """Return the first `most` names on one line, as in "read, write and 3 more".

    A name of more than 80 characters is shortened.
    """
    shown = ", ".join(excerpt(name, 80) for name in names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most:,} more"
    return shown


def require_name(what: str, value: object) -> None:
    """Check that a value can serve as an id, a label or a model's name.

    These are stored in columns and shown in tables, so they must be short and printable.

    Args:
        what: What the error message calls the value, such as "A session's id".
        value: The value to check.

    Raises:
        ConfigError: It is not a string of 1 to 256 printable characters.
    """
    if not (isinstance(value, str) and 0 < len(value) <= _MAX_NAME_CHARS and value.isprintable()):
        raise ConfigError(
            f"{what} must be text of 1 to {_MAX_NAME_CHARS} printable characters, "
            f"not {quoted(value)}."
        )


def first_difference(one: str, other: str) -> tuple[int, int]:
    """Return the line and the column, both counted from 1, at which two texts first differ."""
    same = common_length(one, other)
    return one.count("\n", 0, same) + 1, same - one.rfind("\n", 0, same)
