"""Reads and edits the text of a file, and keeps its encoding and its line ends as they are."""

import codecs
import re
from pathlib import Path
from typing import TextIO

from tallyloop.core.limits import MIB
from tallyloop.core.text import excerpt
from tallyloop.tools.workspace.refusal import Refused
from tallyloop.tools.workspace.search import MAX_FILE_BYTES, UTF16_MARKS

_MAX_CHARACTERS = 50_000
_LINE_END = re.compile(r"\r\n|\r|\n")
_BYTE_ORDER_MARK = "\ufeff"
# The error handler "surrogateescape" decodes each byte that is not UTF-8 to one of these.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_REPLACEMENT = "\ufffd"


def require_text(start: bytes, path: str) -> None:
    """Refuse the file at `path` if its first bytes show that it is binary or UTF-16."""
    if b"\0" in start or start.startswith(UTF16_MARKS):
        raise Refused(
            f"{excerpt(path, 200)!r} is binary or UTF-16, and only UTF-8 text is handled."
        )


def require_a_change(old: str, new: str) -> None:
    """Refuse an edit that has nothing to find, or that would leave the file as it is."""
    if not old:
        raise Refused("`old` is empty. Give the text to replace, or use write_file.")
    if _LINE_END.split(old) == _LINE_END.split(new):
        raise Refused("`old` and `new` are the same, line ends aside, so nothing would change.")


def require_one_encoding(text: str, edit: str) -> None:
    """Refuse an edit that would look for UTF-8 in a file of another encoding, or add it to one."""
    if edit.isascii() or not _STRAY_BYTE.search(text):
        return
    if any(not character.isascii() for character in set(edit) - set(text)):
        raise Refused(
            "the file is not UTF-8, so `old` and `new` can have only ASCII. Edit around the other "
            "characters, or convert the file to UTF-8 first."
        )


def read_text(file: Path, offset: int, limit: int) -> str:
    """Return some lines of a file, as `_read_lines` does, with a note if they are not UTF-8."""
    with file.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
        text, stray_bytes = _STRAY_BYTE.subn(_REPLACEMENT, _read_lines(stream, offset, limit))
    if stray_bytes:
        text = text.removesuffix("\n")
        text += f"\n[The file is not UTF-8. Each {_REPLACEMENT} is a byte that cannot be shown.]"
    return text


def _read_lines(stream: TextIO, offset: int, limit: int) -> str:
    """Return up to `limit` lines from line number `offset` on, with notes on what was left out.

    No more than `_MAX_CHARACTERS` of the file are returned, and no line is ever read whole.
    """
    lines: list[str] = []
    room = _MAX_CHARACTERS
    number = 0
    while line := stream.readline(_MAX_CHARACTERS):
        number += 1
        if number >= offset and (len(lines) == limit or len(line) > room):
            return "".join(lines) + f"[There is more. Read on with offset={number}.]"
        skipped = 0 if line.endswith("\n") else _skip_rest_of_line(stream)
        if number < offset:
            continue
        room -= len(line)
        if skipped:
            line += f" [{skipped:,} more characters in this line]\n"
        lines.append(line)
    if offset > max(number, 1):
        raise Refused(f"the file has only {number} lines.")
    return "".join(lines) or "[The file is empty.]"


def _skip_rest_of_line(stream: TextIO) -> int:
    """Read to the end of the current line, and return how many characters that took."""
    skipped = 0
    while piece := stream.readline(MIB):
        skipped += len(piece.removesuffix("\n"))
        if piece.endswith("\n"):
            break
    return skipped


def fitted_to(file: Path, content: str) -> tuple[str, list[str]]:
    """Give new content the line ends and the byte-order mark of the file that it replaces.

    The model never sees either, so it cannot keep them itself.

    Returns:
        The content, and sentences on whatever the model would not expect of the new file.

    Raises:
        Refused: The content has placeholders where the file has bytes that are not UTF-8.
    """
    remarks = []
    if not _is_utf8(file):
        if _REPLACEMENT in content:
            raise Refused(
                f"the file is not UTF-8, and each {_REPLACEMENT} would replace a real character. "
                "Use edit_file, which keeps them."
            )
        remarks.append("It was not UTF-8, and now is.")
    with file.open(encoding="utf-8", errors="replace", newline="") as stream:
        first_line = stream.readline(_MAX_CHARACTERS)
    if first_line.endswith("\r\n") and (crlf := _LINE_END.sub("\r\n", content)) != content:
        content = crlf
        remarks.append("Its lines still end in CRLF.")
    if first_line.startswith(_BYTE_ORDER_MARK):
        content = _BYTE_ORDER_MARK + content.removeprefix(_BYTE_ORDER_MARK)
    return content, remarks


def _is_utf8(file: Path) -> bool:
    """Say whether a file is UTF-8, as far as the first `MAX_FILE_BYTES` bytes show."""
    with file.open("rb") as stream:
        data = stream.read(MAX_FILE_BYTES)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(data, final=len(data) < MAX_FILE_BYTES)
    except UnicodeDecodeError:
        return False
    return True


def edited_text(text: str, old: str, new: str, replace_all: bool) -> tuple[str, int]:
    """Return the text with `new` in place of `old`, and the number of replacements.

    The model cannot see which line ends a file has, so any line end matches any other. Each line
    that is kept also keeps its own end, and new lines take that of the line where they begin.
    """
    plain = _LINE_END.sub("\n", text)
    old = _LINE_END.sub("\n", old)
    new = _LINE_END.sub("\n", new)
    if old not in plain:
        raise Refused("`old` is not in the file. Read the file again, and copy the text exactly.")
    # `str.count` would miss a second occurrence that overlaps the first.
    if not replace_all and plain.find(old, plain.find(old) + 1) >= 0:
        raise Refused("`old` occurs more than once. Include more around it, or set replace_all.")
    kept_pieces = plain.split(old)
    count = len(kept_pieces) - 1
    if len(text) + (len(new) - len(old)) * count > 2 * MAX_FILE_BYTES:
        raise Refused(f"the file would grow past {2 * MAX_FILE_BYTES // MIB} MiB.")

    line_ends = _LINE_END.findall(text) or ["\n"]
    line_index = 0  # of the original line that has been reached
    edited: list[str] = []
    for position, piece in enumerate(kept_pieces):
        if position > 0:  # an occurrence of `old` came before this piece
            nearest_end = line_ends[min(line_index, len(line_ends) - 1)]
            edited.append(new.replace("\n", nearest_end))
            line_index += old.count("\n")
        *whole_lines, rest = piece.split("\n")
        for line in whole_lines:
            edited.append(line + line_ends[line_index])
            line_index += 1
        edited.append(rest)
    return "".join(edited), count
