"""A recording as one text file, which can be committed beside a test.

The file is JSON Lines in UTF-8, so that a diff shows one line for each entry:

    {"tallyloop":"recording","version":1,"format":2,"session":"ticket-7"}
    {"journal":"ticket-7"}
    {"seq":1,"id":"...","at":1767225600000,"record":{"type":"input",...}}
    {"file":"9f86d0...","base64":"iVBORw..."}
    {"end":true}

`version` is that of this layout, and `format` that of the records, which are written as a store
keeps them. Each image or document is there once. The last line shows that the file is whole.
A redacted file also says which entries were changed, and where its prompts have gaps.
Every later release must open every version that has been released.
"""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from tallyloop._atomic import write_atomically
from tallyloop.core import codec
from tallyloop.core import records as r
from tallyloop.core.errors import InputError, StateError
from tallyloop.core.fold import fold
from tallyloop.core.limits import MIB
from tallyloop.core.messages import Value
from tallyloop.core.text import decode_text_file, excerpt
from tallyloop.replay.gaps import Gap, Gaps
from tallyloop.replay.recording import Recording
from tallyloop.store.files import file_codec

FilePath: TypeAlias = str | os.PathLike[str]

VERSION = 1
MAX_BYTES = 512 * MIB

_MARK = "recording"
# The header is within this many bytes of the start, so no more is read of any other kind of file.
_HEADER_BYTES = 16_384
# A terminal acts on these, or an editor takes them for the end of a line, so they are escaped.
_INVISIBLE = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff]")
_EXPORT_AGAIN = "Restore the file, or export the session again."


class _Version(Value, frozen=True):
    """The part of the first line that no version may change."""

    tallyloop: str
    version: int
    format: int = 1


class _Line(Value, frozen=True):
    """Any line. An entry has none of these fields, or only `files`."""

    session: str | None = None
    journal: str | None = None
    redacted: tuple[int, ...] = ()
    gaps: dict[str, tuple[Gap, ...]] | None = None
    file: str | None = None
    base64: bytes | None = None
    files: Any = None
    end: bool = False


_VERSION = msgspec.json.Decoder(_Version)
_LINE = msgspec.json.Decoder(_Line)
_ENTRY = msgspec.json.Decoder(r.Entry)


def dump_recording(recording: Recording) -> str:
    """Return the text of a recording's file. The same recording always gives the same text.

    Raises:
        InputError: The file would be over the limit of 512 MiB.
    """
    data = b"".join(line + b"\n" for line in _lines_of(recording))
    text = _INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode())
    if len(text.encode()) > MAX_BYTES:
        raise InputError(
            f"The recording of session {recording.session} is over the limit of "
            f"{MAX_BYTES // MIB} MiB for a file. Leave out its files, or replay it from the store."
        )
    return text


def _lines_of(recording: Recording) -> Iterator[bytes]:
    header = {"tallyloop": _MARK, "version": VERSION, "format": r.FORMAT}
    yield codec.dumps(header | {"session": recording.session})
    files: dict[str, bytes] = {}
    for session, entries in recording.journals.items():
        redacted = tuple(sorted(recording.redacted.get(session, ())))
        yield codec.dumps(_Line(journal=session, redacted=redacted))
        for entry in entries:
            line, used = file_codec.encode(entry)
            files.update({file.digest: file.data for file in used})
            yield line
    if recording.gaps:
        yield codec.dumps(_Line(gaps=dict(recording.gaps)))
    for digest, data in files.items():
        yield codec.dumps(_Line(file=digest, base64=data))
    yield codec.dumps(_Line(end=True))


def save_recording(recording: Recording, path: FilePath) -> None:
    """Write a recording to a file, wholly or not at all.

    Args:
        recording: One from `read_recording` or `redact_recording`.
        path: The file, by convention named `*.jsonl`. If it exists, it must be a recording too.

    Raises:
        InputError: The file cannot be written, is of another kind, or would be over 512 MiB.

    Example:
        save_recording(await read_recording("agents.db", "ticket-7"), "ticket-7.jsonl")
    """
    data = dump_recording(recording).encode()
    target = Path(os.path.realpath(os.path.expanduser(path)))
    try:
        if target.exists() and not _may_be_replaced(target):
            raise InputError(f"{path} exists, and is not a recording. Give another path.")
        write_atomically(target, data)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Check the path.") from None


def _may_be_replaced(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    return not start or _version_in(start) is not None


def load_recording(path: FilePath) -> Recording:
    """Read a file that `save_recording` or `tallyloop export` wrote, in this or an earlier release.

    A byte-order mark, other line endings and blank lines make no difference.

    Raises:
        InputError: The file is missing, is no recording, is damaged or cut short, is from a newer
            release, or is over 512 MiB. The message says which.
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_HEADER_BYTES)
            _require_known_version(data, path)
            is_too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            if not is_too_large:
                data += file.read(MAX_BYTES)  # A pipe has no size to ask for.
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if is_too_large or len(data) > MAX_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_BYTES // MIB} MiB. Export it without its files."
        )
    try:
        lines = decode_text_file(data).encode().splitlines()
    except UnicodeError:
        raise InputError(f"{path} is cut short, or is not in UTF-8. {_EXPORT_AGAIN}") from None
    return _parse([(at, line.strip()) for at, line in enumerate(lines, 1) if line.strip()], path)


def _version_in(start: bytes) -> _Version | None:
    first_line = decode_text_file(start, errors="replace").lstrip().partition("\n")[0]
    try:
        version = codec.loads_untrusted(first_line.encode(), _VERSION)
    except ValueError:
        return None
    return version if version.tallyloop == _MARK else None


def _require_known_version(start: bytes, path: FilePath) -> None:
    version = _version_in(start)
    if version is None:
        raise InputError(
            f"{path} does not begin as a recording does: it is another kind of file, or its first "
            "line has been edited. Make one with `tallyloop export ID --format recording`."
        )
    if version.version > VERSION or version.format > r.FORMAT:
        raise InputError(f"{path} was exported by a newer tallyloop. Upgrade to open it.")


def _parse(lines: list[tuple[int, bytes]], path: FilePath) -> Recording:
    """Return the recording in these lines, each of which comes with its number."""
    if not any(_is_end(line) for _, line in reversed(lines)):
        raise InputError(f"{path} is cut short, as its last line is missing. {_EXPORT_AGAIN}")
    reader = _Reader()
    try:
        for number, line in lines:
            reader.take(number, line)
        return reader.recording()
    except (ValueError, RecursionError, StateError) as error:
        problem = excerpt(str(error), 200).rstrip(".")
        raise InputError(
            f"{path} is damaged at line {reader.line_number}: {problem}. {_EXPORT_AGAIN}"
        ) from None


def _is_end(line: bytes) -> bool:
    return re.fullmatch(rb'\{\s*"end"\s*:\s*true\s*\}', line) is not None


class _Reader:
    """Takes a file's lines in order. Entries are decoded last, as their files come after them.

    Attributes:
        line_number: The line that is being looked at, for an error to name.
    """

    def __init__(self) -> None:
        self.line_number = 0
        self._session: str | None = None
        self._journals: dict[str, list[tuple[int, bytes]]] = {}
        self._redacted: dict[str, frozenset[int]] = {}
        self._gaps: Gaps = {}
        self._files: dict[str, bytes] = {}
        self._has_ended = False

    def take(self, number: int, text: bytes) -> None:
        self.line_number = number
        if self._has_ended:
            raise ValueError("there is more after the end, and a file has one recording")
        line = codec.loads(text, _LINE)
        if line.end:
            self._has_ended = True
        elif line.session is not None and self._session is None:
            self._session = line.session
        elif line.journal is not None:
            if line.journal in self._journals:
                raise ValueError("this journal is there twice")
            self._journals[line.journal] = []
            if line.redacted:
                self._redacted[line.journal] = frozenset(line.redacted)
        elif line.gaps is not None:
            if any(min(gap) < 0 for gaps in line.gaps.values() for gap in gaps):
                raise ValueError("a number in it is negative")
            self._gaps = line.gaps
        elif line.file is not None and line.base64 is not None:
            if sha256(line.base64).hexdigest() != line.file:
                raise ValueError("this image or document has been changed")
            self._files[line.file] = line.base64
        elif self._journals:
            if line.files is not None:  # A store has this key first, and a JSON tool may move it.
                text = codec.dumps({"files": line.files} | codec.loads(text, codec.ANY))
            next(reversed(self._journals.values())).append((number, text))
        else:
            raise ValueError("this line belongs to no journal")

    def recording(self) -> Recording:
        if self._session is None or self._session not in self._journals:
            raise ValueError("the session's own journal is missing")
        journals = {each: tuple(self._entries(lines)) for each, lines in self._journals.items()}
        return Recording(self._session, journals, self._redacted, self._gaps)

    def _entries(self, lines: list[tuple[int, bytes]]) -> Iterator[r.Entry]:
        state = fold(())
        for number, text in lines:
            self.line_number = number
            entry = file_codec.decode(text, _ENTRY, self._data_of)
            if entry.seq <= state.seq:
                raise ValueError(f"entry {entry.seq} is out of order")
            state = fold((entry,), state)
            yield entry

    def _data_of(self, digest: str) -> bytes:
        if digest not in self._files:
            raise ValueError("an image or document of this entry is missing")
        return self._files[digest]
