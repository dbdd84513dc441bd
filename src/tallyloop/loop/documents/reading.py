"""Reads each document as it enters a session, and refuses one that no model could use."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import force_setattr, replace

from tallyloop.core.documents import documents_in, name_of
from tallyloop.core.errors import DocumentError
from tallyloop.core.limits import MAX_DOCUMENT_BYTES, MIB
from tallyloop.core.messages import (
    Document,
    File,
    Message,
    Text,
    ToolResult,
    ToolStatus,
    is_image,
)
from tallyloop.core.text import HAS_CONTROLS, decode_text_file, undecodable_line

_NEITHER = "is neither a PDF nor a text file"
_KINDS_BY_SIGNATURE = {
    b"PK\x03\x04": "a zip archive, or a Word, Excel or PowerPoint file",
    b"\xd0\xcf\x11\xe0": "a Word, Excel, PowerPoint or Outlook file",
    b"\x1f\x8b": "a gzip archive",
}


async def read_documents(*messages: Message) -> None:
    """Check the documents of these messages as a session would, and read their PDFs.

    Each PDF has its `pages` and `text` afterwards, and is not read again. The work is done off the
    event loop.

    Raises:
        DocumentError: A document is empty, too large, encrypted or damaged, or is neither a PDF nor
            a text file.
    """
    for document in documents_in(messages):
        await read_document(document)


async def read_history(messages: Iterable[Message]) -> None:
    """Do `read_documents` for messages that are added to a history.

    An imported log is taken whole. A PDF in it that cannot be read is kept for export, and the
    user is warned when a model is sent a note in its place.
    """
    for message in messages:
        for document in documents_in([message]):
            if message.imported and document.is_pdf:
                await _read(document)
            else:
                await read_document(document)


async def read_document(document: Document) -> None:
    """Do `read_documents` for one document."""
    if problem := await _read(document):
        raise DocumentError(f'The document "{name_of(document)}" {problem}')


def unread_pdfs(documents: Iterable[Document]) -> list[Document]:
    """Return those of the documents that are PDFs, and have yet to be read."""
    return [each for each in documents if each.is_pdf and each.extracted is None]


async def with_documents_read(result: ToolResult) -> ToolResult:
    """Return a tool's result, which is an error that says why if a document in it is unusable."""
    parts: list[Text | File] = []
    for part in result.parts:
        try:
            if isinstance(part, Document):
                await read_document(part)
            parts.append(part)
        except DocumentError as error:
            parts.append(Text(f"Error: the tool ran, but a document was left out. {error}"))
            if result.status is ToolStatus.OK:
                result = replace(result, status=ToolStatus.ERROR)
    return replace(result, content=parts)


async def _read(document: Document) -> str:
    """Return what is wrong with a document, or "" if nothing is."""
    if not document.data:
        return "is empty. Check that the whole file was read."
    if len(document.data) > MAX_DOCUMENT_BYTES:
        advice = "Split it, or shrink its pictures." if document.is_pdf else "Split it."
        return f"is too large: it is over the limit of {MAX_DOCUMENT_BYTES // MIB} MiB. {advice}"
    if not document.is_pdf:
        return await asyncio.to_thread(problem_with_text, document)
    if document.extracted is not None:
        return ""
    from tallyloop.loop.documents.pdf_reading import read_pdf

    content = await read_pdf(document)
    if not content.problem:
        # These follow from the bytes, so the document is still the same value. Filling them in
        # spares every other message and session that has this object from reading it again.
        force_setattr(document, "pages", content.pages)
        force_setattr(document, "extracted", content.text)
    return content.problem


def problem_with_text(document: Document) -> str:
    """Say why a document that is no PDF is no text file either, or return "" if it is one."""
    data = document.data
    for signature, kind in _KINDS_BY_SIGNATURE.items():
        if data.startswith(signature):
            return f"{_NEITHER}: it looks like {kind}. Unpack it, or export it as a PDF or as text."
    if is_image(data):
        return f"{_NEITHER}, but an image. Give it as Image(data)."
    if document.name.lower().endswith(".pdf"):
        return "is damaged, or is not a PDF despite its name. Download or export it again."
    try:
        decode_text_file(data)
    except UnicodeDecodeError as error:
        if error.reason == HAS_CONTROLS:
            return f"{_NEITHER}: {HAS_CONTROLS}. If it is text, save it as UTF-8."
        # An older encoding cannot be told from the bytes, and a wrong guess would change the text.
        line = undecodable_line(error)
        return (
            f"{_NEITHER} in UTF-8, or in UTF-16 with a byte order mark: line {line:,} has other "
            "bytes. If it is text, save it as UTF-8."
        )
    return ""
