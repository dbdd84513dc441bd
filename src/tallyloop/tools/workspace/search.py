"""Walks the files of a folder and, when run as a script, searches them.

A regular expression can run for ever, and a thread cannot be stopped, so each search has a process
of its own. That process starts without site-packages, which is why this file imports only the
standard library.
"""

import codecs
import faulthandler
import fnmatch
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

MAX_MATCHES = 200
MAX_FILE_BYTES = 16 << 20
# These are the script's exit codes, besides 0.
BAD_PATTERN = 2
NO_FILES = 3
NO_TEXT_FILES = 4

SKIPPED_FOLDERS = frozenset(
    (".git", ".hg", ".svn", ".venv", "node_modules", "__pycache__", ".mypy_cache", ".ruff_cache")
)
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_CHARACTERS_SHOWN = 200  # of each match
_NAMES_SHOWN = 5  # for each reason to leave something out
# In a regular expression, these are an escaped backslash and a negated class such as [^\n].
_NEVER_A_LINE_END = re.compile(r"\\\\|(?<!\\)\[\^[^\]]*\]")
_SPANS_LINES = re.compile(r"\n|\\n|\(\?[a-z]*s[a-z]*[:)]|\[\\s\\S\]|\[\\S\\s\]")
_POSIX_CLASS = re.compile(r"\[[^\]]*\[:[a-z]+:\]")
_GREP_OPERATOR = re.compile(r"\\[|<>+?{]")


class Walk:
    """The files under `start` that match a glob, in order of name, and notes on what was left out.

    If `start` is a file, it alone is found. Links are not followed, so the walk cannot leave the
    folder or loop.

    Args:
        start: Where to begin.
        root: The workspace's folder.
        patterns: Patterns for `fnmatch`. One must match a file's name, its path from `start` or its
            path from `root`.
    """

    def __init__(self, start: Path, root: Path, patterns: Sequence[str]) -> None:
        self._start = start
        self._root = root
        translated = (fnmatch.translate(os.path.normcase(pattern)) for pattern in patterns)
        self._glob = re.compile("|".join(translated))
        named = {part for pattern in patterns for part in pattern.split("/")}
        self._skipped_folders = SKIPPED_FOLDERS - named
        self._left_out: dict[str, list[str]] = {}
        self._routine_reasons: set[str] = set()

    def __iter__(self) -> Iterator[Path]:
        if not self._start.is_dir():
            yield self._start
            return
        for folder, folders, names in os.walk(self._start, onerror=self._on_error):
            folders[:] = [name for name in sorted(folders) if self._enters(Path(folder, name))]
            for name in sorted(names):
                if self._is_wanted(file := Path(folder, name)):
                    yield file

    def name_of(self, path: Path) -> str:
        """Return the path by which the model knows a file."""
        return path.relative_to(self._root).as_posix()

    def leave_out(self, path: Path, reason: str, *, routine: bool = False) -> None:
        """Note that something was passed over. A `routine` reason is one that most walks have."""
        self._left_out.setdefault(reason, []).append(self.name_of(path))
        if routine:
            self._routine_reasons.add(reason)

    def notes(self, *, found_any: bool) -> list[str]:
        """Return a line for each reason to leave something out.

        Routine reasons are given only if nothing was found, which is when they could mislead.
        """
        lines = []
        for reason, names in self._left_out.items():
            if found_any and reason in self._routine_reasons:
                continue
            listed = ", ".join(names[:_NAMES_SHOWN])
            if len(names) > _NAMES_SHOWN:
                listed += f" and {len(names) - _NAMES_SHOWN:,} more"
            lines.append(f"[Left out, {reason}: {listed}]")
        return lines

    def _is_wanted(self, file: Path) -> bool:
        spellings = (file.name, file.relative_to(self._start).as_posix(), self.name_of(file))
        return any(self._glob.match(os.path.normcase(spelling)) for spelling in spellings)

    def _enters(self, folder: Path) -> bool:
        if folder.name in self._skipped_folders:
            self.leave_out(folder, "unless given as `path`", routine=True)
            return False
        if os.path.islink(folder):
            self.leave_out(folder, "as links are not followed")
            return False
        return True

    def _on_error(self, error: OSError) -> None:
        if Path(error.filename) == self._start:
            raise error
        self.leave_out(Path(error.filename), f"as unreadable ({error.strerror})")


class _Search:
    """One search of the files of a walk. Raises `re.error` if the expression is invalid."""

    def __init__(self, expression: str, walk: Walk) -> None:
        if posix_class := _POSIX_CLASS.search(expression):  # `re` would match its letters instead.
            raise re.error(f"{posix_class[0]} is a POSIX class. Use \\w, \\d, \\s or [a-z].")
        self._expression = expression
        self._pattern = re.compile(expression, re.MULTILINE)
        self._walk = walk
        positive = _NEVER_A_LINE_END.sub("", expression)
        self._spans_lines = bool(_SPANS_LINES.search(positive))
        self._keeps_line_ends = "\r" in positive or "\\r" in positive
        self._has_it_literally = ""
        self.files_found = 0
        self.files_searched = 0

    def matches(self) -> Iterator[str]:
        """Yield each match with its file and the number of its line."""
        for file in self._walk:
            self.files_found += 1
            text = self._read(file)
            if text is None:
                continue
            self.files_searched += 1
            if not text:
                continue
            name = self._walk.name_of(file)
            if not self._has_it_literally and self._expression in text:
                self._has_it_literally = name
            found = self._across_lines(text) if self._spans_lines else self._line_by_line(text)
            for number, shown in found:
                yield f"{name}:{number}: {shown}"

    def hints(self) -> Iterator[str]:
        """Yield the ways in which a pattern that found nothing may have been meant otherwise."""
        if self._has_it_literally:
            yield (
                f"[The pattern is in {self._has_it_literally} as plain text. "
                "Escape its special characters to find that.]"
            )
        if operator := _GREP_OPERATOR.search(self._expression):
            yield (
                f"[{operator[0]} was taken as a plain {operator[0][1]}. Unlike in grep, the "
                "operators are |, +, ? and {n}, and the edge of a word is \\b.]"
            )

    def _read(self, file: Path) -> str | None:
        """Return a file's text, or note why it cannot be searched and return `None`."""
        try:
            data = self._read_bytes(file)
        except OSError as error:
            self._walk.leave_out(file, f"as unreadable ({error.strerror})")
            return None
        if data is None:
            return None
        text = data.decode("utf-8-sig", errors="replace")
        if text.count("\ufffd") > data.count("\ufffd".encode()):
            reason = "where their bytes are not UTF-8"
            self._walk.leave_out(file, reason, routine=self._expression.isascii())
        if self._keeps_line_ends:
            return text
        return text.replace("\r\n", "\n").replace("\r", "\n")

    def _read_bytes(self, file: Path) -> bytes | None:
        if file.is_symlink():
            self._walk.leave_out(file, "as links are not followed")
            return None
        if not file.is_file():
            self._walk.leave_out(file, "as not regular files", routine=True)
            return None
        with file.open("rb") as stream:
            start = stream.read(8192)
            if start.startswith(UTF16_MARKS):
                self._walk.leave_out(file, "as UTF-16")
            elif b"\0" in start:
                self._walk.leave_out(file, "as binary or UTF-16", routine=True)
            elif file.stat().st_size > MAX_FILE_BYTES:
                self._walk.leave_out(file, f"as over {MAX_FILE_BYTES >> 20} MiB")
            else:
                return start + stream.read(MAX_FILE_BYTES)
        return None

    def _line_by_line(self, text: str) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
            if found := self._pattern.search(line):
                yield number, _around(line, found.start())

    def _across_lines(self, text: str) -> Iterator[tuple[int, str]]:
        """Yield the lines of each match as one, with the number of the first."""
        number = 1
        position = 0  # This is always the start of line `number`.
        while position < len(text) and (found := self._pattern.search(text, position)):
            start = text.rfind("\n", 0, found.start()) + 1
            end = text.find("\n", max(found.end() - 1, found.start()))
            if end < 0:
                end = len(text)
            shown = _around(text[start:end], found.start() - start)
            yield number + text.count("\n", position, start), shown.replace("\n", "\\n")
            number += text.count("\n", position, end) + 1
            position = end + 1


def _around(text: str, position: int) -> str:
    """Return a short text whole, or else the part around `position`, with its cuts marked."""
    text = text.replace("\r", "\\r")
    if len(text) <= _CHARACTERS_SHOWN:
        return text
    start = max(position - _CHARACTERS_SHOWN // 2, 0)
    end = start + _CHARACTERS_SHOWN
    before = "[...]" if start > 0 else ""
    after = "[...]" if end < len(text) else ""
    return before + text[start:end] + after


def _write(*lines: str) -> None:
    for line in lines:
        print(line.encode(errors="replace").decode(), flush=True)


def _main(expression: str, start: str, root: str, seconds: str, *patterns: str) -> int:
    # tallyloop kills a slow search, but may itself die first, so the script also has a timer that
    # ends it. It uses faulthandler's, because a Python thread cannot run while `re` is busy.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    faulthandler.dump_traceback_later(float(seconds) + 5, exit=True, file=nowhere)
    walk = Walk(Path(start), Path(root), patterns)
    try:
        search = _Search(expression, walk)
    except (re.error, RecursionError, OverflowError) as error:
        _write(str(error))
        return BAD_PATTERN

    count = 0
    try:
        for count, line in enumerate(search.matches(), 1):
            if count > MAX_MATCHES:
                _write(f"[There are more than {MAX_MATCHES} matches. Narrow the search.]")
                break
            _write(line)
    except OSError as error:  # The folder itself cannot be read.
        _write(str(error))
        return 1
    notes = walk.notes(found_any=count > 0)
    if not search.files_searched:
        _write(*notes)
        return NO_TEXT_FILES if search.files_found else NO_FILES
    if not count:
        sys.stdout.write("No matches.")
        notes = [*search.hints(), *notes]
        if notes:
            _write("")
    _write(*notes)
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
