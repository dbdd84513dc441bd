"""Reads PDFs in child processes, a few at a time. This module is imported for the first PDF."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tallyloop import _fork
from tallyloop.core.limits import MIB
from tallyloop.core.messages import Document, Value
from tallyloop.core.text import excerpt, without_surrogates

MAX_PAGES = 2000
MAX_CHARACTERS = 16_000_000
MAX_CPU_SECONDS = 60
MAX_MEMORY_BYTES = 1024 * MIB

# On a busy machine the process may take this many times its CPU time.
_WAIT_FACTOR = 3
_MOST_PROCESSES = 4
_SCRIPT = Path(__file__).with_name("pdf_script.py")
_SPLIT = "Split it, and send the part that is needed."
_PROBLEMS = {
    "encrypted": "is encrypted, and needs a password. Save a copy without one, and send that.",
    "damaged": "is damaged, and cannot be read as a PDF. Download or export it again.",
    "pages": f"is over the limit of {MAX_PAGES:,} pages. {_SPLIT}",
    "text": f"has more text than the limit of {MAX_CHARACTERS:,} characters. {_SPLIT}",
    "complex": (
        f"is too large or complex to read in {MAX_CPU_SECONDS} seconds and "
        f"{MAX_MEMORY_BYTES // MIB:,} MiB of memory. Split it, or print it to a new PDF."
    ),
}


class PdfContent(Value, frozen=True):
    """What came of reading a PDF.

    Attributes:
        pages: How many pages it has.
        text: Their text.
        problem: If it could not be read, why, as the rest of a sentence that begins with its name.
    """

    pages: int = 0
    text: str = ""
    problem: str = ""


class _Readers:
    """The threads that each wait for one process. All event loops share them."""

    def __init__(self) -> None:
        self._start_empty()
        _fork.in_child(self, _Readers._start_empty)

    def _start_empty(self) -> None:
        workers = min(os.cpu_count() or 1, _MOST_PROCESSES)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="tallyloop-pdf")
        self._under_way: dict[str, Future[PdfContent]] = {}
        self._lock = threading.Lock()

    def submit(self, digest: str, data: bytes) -> Future[PdfContent]:
        """Start reading a PDF, unless the same bytes are being read already."""
        with self._lock:
            if digest not in self._under_way:
                self._under_way[digest] = self._threads.submit(self._read, digest, data)
            return self._under_way[digest]

    def _read(self, digest: str, data: bytes) -> PdfContent:
        try:
            return _run_script(data)
        finally:
            with self._lock:
                del self._under_way[digest]


_readers = _Readers()


async def read_pdf(pdf: Document) -> PdfContent:
    """Return the pages and the text of a PDF, or the reason why it cannot be read."""
    digest = await asyncio.to_thread(lambda: pdf.digest)
    # Other sessions may be waiting for the same file, so one that is cancelled only stops waiting.
    return await asyncio.shield(asyncio.wrap_future(_readers.submit(digest, pdf.data)))


def _run_script(data: bytes) -> PdfContent:
    limits = (MAX_CPU_SECONDS, MAX_MEMORY_BYTES, MAX_PAGES, MAX_CHARACTERS)
    # The script finds pypdf wherever this process would, and imports nothing from its own folder.
    path = os.pathsep.join(str(folder) for folder in sys.path if folder)
    try:
        done = subprocess.run(
            [sys.executable, "-P", str(_SCRIPT), *map(str, limits)],
            input=data,
            capture_output=True,
            env={**os.environ, "PYTHONPATH": path},
            timeout=MAX_CPU_SECONDS * _WAIT_FACTOR,
        )
    except subprocess.TimeoutExpired:
        return PdfContent(problem=_PROBLEMS["complex"])
    except OSError as error:
        return _not_started(error.strerror or "")
    if done.returncode < 0:  # The system has ended it for passing a limit.
        return PdfContent(problem=_PROBLEMS["complex"])
    if done.returncode:
        return _not_started(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    answer = json.loads(done.stdout)
    if "problem" in answer:
        return PdfContent(problem=_PROBLEMS[answer["problem"]])
    return PdfContent(answer["pages"], without_surrogates(answer["text"]))


def _not_started(reason: str) -> PdfContent:
    return PdfContent(
        problem=f"was not read, because the process that reads PDFs failed "
        f"({excerpt(reason, 100)}). Check that pypdf is installed, and try again."
    )
