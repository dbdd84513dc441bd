"""Reads the JSON of an MCP servers file, in which editors allow comments and trailing commas.

Those are replaced with spaces and not removed, so that an error can name its line and column in the
file as the user sees it. Every problem is raised as a `ConfigError`.
"""

import json
import re
from pathlib import Path
from typing import Any

from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import MIB
from tallyloop.core.text import decode_unicode, excerpt, undecodable_line

_MAX_FILE_BYTES = 16 * MIB
# The two patterns below match strings too, so as not to mistake what is inside one. Their groups
# capture what must be kept: a string, or a comment that is never closed, which is left to fail.
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(rf"{_STRING}|//.*|/\*(?s:.*?)\*/|(/\*(?s:.*))")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[]}}])")


def read_text(file: Path) -> str:
    """Return the file's text as plain JSON, with spaces for its comments and trailing commas."""
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"The MCP file {file} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"The MCP file {file} is over the limit of {_MAX_FILE_BYTES // MIB} MiB.")
    try:
        text = decode_unicode(data)
    except UnicodeDecodeError as error:
        line = undecodable_line(error)
        raise ConfigError(
            f"The MCP file {file} is not UTF-8 text at line {line}. Save it as UTF-8."
        ) from None
    text = _COMMENT.sub(_blank_unless_kept, text)
    return _TRAILING_COMMA.sub(_blank_unless_kept, text)


def _blank_unless_kept(found: re.Match[str]) -> str:
    """Replace all but the line ends of a match with spaces, unless a group captured it."""
    if any(found.groups()):
        return found[0]
    return re.sub(".", " ", found[0])


def parse(text: str, file: Path) -> Any:
    """Parse what `read_text` returned, refusing an object that gives one key two values."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) != value:
                raise ConfigError(
                    f"The MCP file {file} gives {excerpt(key, 60)!r} twice in one object, at or "
                    f"after line {line_of(key, text)}. Remove or rename one."
                )
        return fields

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        # The line itself is not quoted, since it may contain a secret.
        hint = r" Write each \ of a Windows path as \\." if "escape" in error.msg else ""
        raise ConfigError(
            f"The MCP file {file} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}.{hint}"
        ) from None
    except ConfigError:  # it is a ValueError too, and must not be reworded below
        raise
    except (RecursionError, ValueError):
        raise ConfigError(f"The MCP file {file} has a value too deep or long to read.") from None


def line_of(key: str, text: str) -> int:
    """Return the number of the first line on which `key` is an object's key, or else 1."""
    spellings = (re.escape(json.dumps(key, ensure_ascii=escaped)) for escaped in (False, True))
    found = re.search(rf"(?:{'|'.join(spellings)})\s*:", text)
    if found is None:
        return 1
    return text.count("\n", 0, found.start()) + 1
