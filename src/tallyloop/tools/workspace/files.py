"""The tools that read, list and change the files of one folder.

The docstrings of `read_file`, `list_files`, `write_file` and `edit_file` are sent to the model as
those tools' descriptions, so changing them changes every request.
"""

import errno
import re
import stat
import threading
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tallyloop import _fork
from tallyloop._atomic import write_atomically
from tallyloop.core.limits import MAX_DOCUMENT_BYTES, MIB
from tallyloop.core.messages import Document, Image, is_image
from tallyloop.core.text import excerpt
from tallyloop.tools.workspace import globs
from tallyloop.tools.workspace.refusal import Refused
from tallyloop.tools.workspace.search import MAX_FILE_BYTES, Walk
from tallyloop.tools.workspace.text import (
    edited_text,
    fitted_to,
    read_text,
    require_a_change,
    require_one_encoding,
    require_text,
)

_MAX_ENTRIES = 1000
_MAX_IMAGE_BYTES = 5 * MIB
# Sessions and sub-agents run side by side, and two edits of one file must not lose each other.
_write_lock = threading.Lock()


class Files:
    """The file tools of the folder `root`, which must be an absolute path with no links in it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def resolve(self, path: str) -> Path:
        """Return where a path leads once its links are followed, refusing any outside the root."""
        try:
            resolved = _follow_links(self.root / path)
        except (RuntimeError, ValueError):  # a loop of links, or a character no name may have
            raise Refused(f"{excerpt(path, 200)!r} is not a usable path.") from None
        # After a loop of links, `resolve` may leave the rest of a path as it was written.
        if not resolved.is_relative_to(self.root) or resolved.resolve() != resolved:
            raise Refused(f"{excerpt(path, 200)!r} leads outside the workspace.")
        # A write would take these for parts of a name, and so make a file that was not meant.
        if self._is_foreign(path):
            raise Refused(
                f"{excerpt(path, 200)!r} is not a path in the workspace. Write it from there, "
                "with / between its folders."
            )
        return resolved

    def resolve_existing(self, path: str) -> Path:
        """Resolve a path, and refuse it unless something is there."""
        resolved = self.resolve(path)
        if not resolved.exists():
            raise Refused(f"{excerpt(path, 200)!r} does not exist.")
        return resolved

    def read_file(
        self,
        path: str,
        offset: Annotated[int, Field(ge=1)] = 1,
        limit: Annotated[int, Field(ge=1)] = 2000,
    ) -> str | Image | Document:
        """Read a text file, or look at an image or a PDF.

        Args:
            path: Relative to the workspace.
            offset: The first line to read, from 1.
            limit: The most lines to read.
        """
        file = self._regular_file(path)
        with file.open("rb") as binary:
            start = binary.read(8192)
            if is_image(start):
                data = start + binary.read(_MAX_IMAGE_BYTES)
                if len(data) > _MAX_IMAGE_BYTES:
                    raise Refused(f"the image is over the limit of {_MAX_IMAGE_BYTES // MIB} MiB.")
                return Image(data)
            if Document(start).is_pdf:
                data = start + binary.read(MAX_DOCUMENT_BYTES)
                if len(data) > MAX_DOCUMENT_BYTES:
                    raise Refused(f"the PDF is over the limit of {MAX_DOCUMENT_BYTES // MIB} MiB.")
                return Document(data, file.name)
        require_text(start, path)
        return read_text(file, offset, limit)

    def list_files(self, path: str = ".", glob: str = "") -> str:
        """List a folder. Its folders end in a slash.

        Args:
            path: Relative to the workspace.
            glob: List instead the files at any depth that match this, such as *.{py,md}.
        """
        start = self.resolve_existing(path)
        walk = Walk(start, self.root, globs.patterns_of(glob, self.root))
        found: Iterable[Path] = walk
        if start.is_dir() and not glob:
            found = sorted(start.iterdir())
        names = []
        for entry in islice(found, _MAX_ENTRIES + 1):
            name = walk.name_of(entry)
            is_folder = stat.S_ISDIR(entry.lstat().st_mode)  # a link to a folder is not one
            names.append(f"{name}/" if is_folder else name)
        if len(names) > _MAX_ENTRIES:
            names[-1] = f"[There are more than {_MAX_ENTRIES}. Narrow the path or the glob.]"
        notes = walk.notes(found_any=bool(names))
        if glob and not names:
            globs.require_known_syntax(glob)
            notes.append(f"[{globs.SYNTAX}]")
        return "\n".join([*(names or ["No files."]), *notes])

    def write_file(self, path: str, content: str) -> str:
        """Create a text file and its folders, or replace all of one.

        Args:
            path: Relative to the workspace.
        """
        if path.endswith(("/", "/.", "/..")):
            raise Refused("the path names a folder. Write a file in it, which also creates it.")
        with _fork.Uninterrupted(), _write_lock:
            file = self._writable_file(path, content)
            report = f"Created {path}."
            if file.exists():
                content, remarks = fitted_to(self._regular_file(path), content)
                report = " ".join([f"Replaced {path}.", *remarks])
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, content.encode())
        return report

    def edit_file(self, path: str, old: str, new: str, replace_all: bool = False) -> str:
        """Replace an exact piece of a text file.

        Args:
            path: Relative to the workspace.
            old: The text to replace. Include enough around it that it occurs only once.
            new: The text to put in its place.
            replace_all: Replace every occurrence.
        """
        with _fork.Uninterrupted(), _write_lock:
            self._writable_file(path, new)
            require_a_change(old, new)
            file = self._regular_file(path)
            with file.open("rb") as binary:
                data = binary.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise Refused(
                    f"the file is over the limit of {MAX_FILE_BYTES // MIB} MiB for edits."
                )
            require_text(data[:8192], path)
            # Bytes that are not UTF-8 go back as they came.
            text = data.decode(errors="surrogateescape")
            require_one_encoding(text, old + new)
            text, count = edited_text(text, old, new, replace_all)
            write_atomically(file, text.encode(errors="surrogateescape"))
        noun = "occurrences" if count > 1 else "occurrence"
        return f"Replaced {count} {noun} in {path}."

    def _is_foreign(self, path: str) -> bool:
        """Say whether a path has a backslash or a leading ~ that is in no real name."""
        reached = self.root
        for part in (self.root / path).parts[len(self.root.parts) :]:
            reached /= part
            if ("\\" in part or reached == self.root / "~") and not reached.exists():
                return True
        return False

    def _regular_file(self, path: str) -> Path:
        """Resolve a path, and refuse it unless it is a regular file."""
        file = self.resolve_existing(path)
        if not file.is_file():  # opening a pipe would wait for ever
            kind = "a folder" if file.is_dir() else "not a regular file"
            raise Refused(f"{excerpt(path, 200)!r} is {kind}.")
        return file

    def _writable_file(self, path: str, text: str) -> Path:
        """Resolve a path, and refuse it unless `text` may be written there."""
        file = self.resolve(path)
        # Git runs its hooks and settings as commands, which would get round the shell's approval.
        if ".git" in (part.lower() for part in file.relative_to(self.root).parts):
            raise Refused("files in .git cannot be changed.")
        if file.exists() and not file.stat().st_mode & 0o222:
            raise Refused(f"{excerpt(path, 200)!r} is read-only.")
        if re.search("[\ud800-\udfff]", text):
            raise Refused("the text holds half of a surrogate pair, which UTF-8 cannot carry.")
        return file


def _follow_links(path: Path) -> Path:
    """Resolve a path, and raise `RuntimeError` if it ends in a loop of links.

    `Path.resolve` does so itself only before Python 3.13.
    """
    resolved = path.resolve()
    try:
        resolved.stat()
    except OSError as error:  # any other error is for the tool that uses the path to report
        if error.errno == errno.ELOOP:
            raise RuntimeError(f"{path} is a loop of links") from error
    return resolved
