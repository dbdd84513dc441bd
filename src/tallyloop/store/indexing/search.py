"""The form in which text is kept for searching, and the condition that searches it.

A search is for a plain substring, whatever its letter case and spacing. The engines disagree on the
case of letters outside ASCII, so both the text and the search are folded here, in Python.
"""

import re
import unicodedata

# Only this much of the start of each message can be found.
MAX_MESSAGE_CHARS = 100_000
MAX_SEARCH_CHARS = 1000

# This is true of the row `s` of `sessions` if it matches. Each placeholder takes `like_pattern`.
# For an `EXISTS` after `OR`, PostgreSQL may search every session's text before it returns a row.
MATCHES = (
    r"(s.search_id LIKE ? ESCAPE '\' OR (SELECT 1 FROM session_texts t "
    r"WHERE t.session = s.key AND t.text LIKE ? ESCAPE '\' LIMIT 1) IS NOT NULL)"
)

# `normalize` takes quadratic time over a run of combining marks, so long runs are cut into pieces.
# No such mark is ASCII or matches `\w`.
_LONG_RUN = re.compile(r"([^\w\0-\x7f]{64})")
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_PRIVATE_USE_PLANE = 0x100000
_SPECIAL_IN_LIKE = re.compile(r"[\\%_]")


def searchable(text: str) -> str:
    """Return text with its case folded, and with one space for each run of white space.

    A text column cannot hold NUL or a lone surrogate, so each of those becomes a private-use
    character of its own.
    """
    folded = " ".join(_composed(text[:MAX_MESSAGE_CHARS]).split()).casefold()
    if folded.isascii() and "\0" not in folded:
        return folded
    return _UNSTORABLE.sub(lambda match: chr(_PRIVATE_USE_PLANE + ord(match[0])), folded)


def _composed(text: str) -> str:
    """Return text with each accented letter as one character, though it may be typed as two."""
    if text.isascii():
        return text
    return "".join([unicodedata.normalize("NFC", piece) for piece in _LONG_RUN.split(text)])


def like_pattern(search: str) -> str:
    """Return the pattern for texts that contain a `searchable` text, which has no wildcards."""
    escaped = _SPECIAL_IN_LIKE.sub(r"\\\g<0>", search)
    return f"%{escaped}%"
