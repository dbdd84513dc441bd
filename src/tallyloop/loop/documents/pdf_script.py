"""A script that reads a PDF from standard input, and writes its pages and text as JSON.

A small PDF can take any amount of time and memory to parse, and a thread can be neither limited nor
stopped. So this runs as a process of its own. It imports nothing of tallyloop, to start quickly.

Its arguments are the most seconds of CPU time, bytes of memory, pages and characters of text.
"""

import json
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

from pypdf import PageObject, PdfReader
from pypdf.errors import LimitReachedError

_TOO_COMPLEX = (MemoryError, RecursionError, LimitReachedError)


def read(data: bytes, most_pages: int, most_characters: int) -> dict[str, object]:
    """Return the number of `pages` and the `text`, or else the name of a `problem`."""
    reader = PdfReader(BytesIO(data))
    # Many PDFs are encrypted only to restrict printing or editing, and open with no password.
    if reader.is_encrypted and not reader.decrypt(""):
        return {"problem": "encrypted"}
    if len(reader.pages) > most_pages:
        return {"problem": "pages"}
    texts = []
    for page in reader.pages:
        text = _text_of(page)
        texts.append(text)
        most_characters -= len(text or "")
        if most_characters < 0:
            return {"problem": "text"}
    if all(text is None for text in texts):
        return {"problem": "damaged"}
    fields = []
    for field in _form_fields(reader):
        fields.append(field)
        most_characters -= len(field)
        if most_characters < 0:
            return {"problem": "text"}
    sections = [_with_page_numbers(texts), "\n".join(["[Form fields]", *fields]) if fields else ""]
    return {"pages": len(texts), "text": "\n\n".join(filter(None, sections))}


def _text_of(page: PageObject) -> str | None:
    """Return `None` for a page that cannot be read, which need not spoil the others."""
    try:
        return page.extract_text().replace("\0", "").strip()
    except _TOO_COMPLEX:
        raise
    except Exception:
        return None


def _with_page_numbers(texts: list[str | None]) -> str:
    if len(texts) == 1 or not any(texts):
        return texts[0] or ""
    pages = []
    for number, text in enumerate(texts, start=1):
        if text:
            pages.append(f"[Page {number}]\n{text}")
        else:
            pages.append(f"[Page {number} has no text that can be read]")
    return "\n\n".join(pages)


def _form_fields(reader: PdfReader) -> Iterator[str]:
    """Yield what has been filled in on a form, which is no part of any page's text."""
    with suppress(Exception):  # The pages are of use even if the form is damaged.
        for name, field in (reader.get_fields() or {}).items():
            if field.value and field.field_type != "/Sig":
                yield f"{name}: {field.value}"


def _limit_this_process(seconds: int, memory: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: memory}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # The limit is lower already, or the system has none.
            resource.setrlimit(kind, (limit, limit))


def main() -> None:
    """Write the answer for the PDF on standard input."""
    seconds, memory, most_pages, most_characters = map(int, sys.argv[1:])
    _limit_this_process(seconds, memory)
    # A small PDF can cause any amount of warnings, which the parent would gather in its memory.
    logging.disable()
    warnings.simplefilter("ignore")
    answer: dict[str, object]
    try:
        answer = read(sys.stdin.buffer.read(), most_pages, most_characters)
    except _TOO_COMPLEX:
        answer = {"problem": "complex"}
    except NotImplementedError:  # pypdf opens none that is locked by a certificate or a plug-in.
        answer = {"problem": "encrypted"}
    except Exception:
        answer = {"problem": "damaged"}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
