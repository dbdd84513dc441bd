"""What a rejected request teaches about the PDFs that it carried.

A rejected PDF stays in the history, so every later request would be rejected too. Servers word this
in too many ways to list. So whatever else an error says, the request is tried once more with text
in place of its PDFs, and the lesson is kept only if that is accepted.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from tallyloop.core.documents import documents_in, is_scan
from tallyloop.core.errors import ErrorKind, ModelError
from tallyloop.core.messages import AssistantMessage, Document, Message
from tallyloop.core.request import Request
from tallyloop.core.view import is_input
from tallyloop.models.profiles.lessons import Lessons
from tallyloop.models.target import Target

_MAX_REFUSED_PDFS = 1024
_KIND = r"(?:input_file|file|document|pdf)s?\b"
# These say that the model takes no PDF at all, unless one of the words below is there too.
_NO_PDFS = re.compile(
    rf"\b(?:variant|type|value|tag)\W{{1,4}}{_KIND}|\bsupports? (?:\w+ )?\W?{_KIND}"
    rf"|\b{_KIND}\W?(?: \w+){{0,2}} (?:is|are) not supported|unsupported content\[\]\.type"
)
_THIS_PDF = re.compile(r"password|encrypt|corrupt|damaged|\bpages\b|\bsize\b|larger|too large")
_ANY_PDF = re.compile(r"\bpdfs?\b|\bdocuments?\b|\b(?:input_)?file(?:_data)?\b")


def pdf_lessons(
    known: Lessons, error: ModelError, request: Request, target: Target
) -> Iterator[Lessons]:
    """Yield `known` with each change that sends PDFs of a rejected request as text.

    Args:
        known: What had been learned when the request was sent.
        error: The provider's error.
        request: The request.
        target: The settings and the profile that it was sent with.
    """
    pdfs = list(filter(target.pdf_support.takes, documents_in(request.messages)))
    if not pdfs or error.stale or error.bad_reply:
        return
    text = str(error).lower()
    takes_none = _NO_PDFS.search(text) and not _THIS_PDF.search(text)
    # Servers that run a model themselves answer 500 to a kind of content that they do not know.
    if takes_none and error.kind in (ErrorKind.BAD_REQUEST, ErrorKind.TRANSIENT):
        yield replace(known, facts=known.facts | {"pdfs": False})
    elif error.kind is not ErrorKind.BAD_REQUEST:
        return
    if not _ANY_PDF.search(text):
        # Nothing can stand in for a scan, so it is given up on a mere guess only once the user has
        # gone on to another input, which it would block.
        in_this_turn = list(documents_in(_latest_turn(request)))
        pdfs = [pdf for pdf in pdfs if not (is_scan(pdf) and pdf in in_this_turn)]
    accepted = _accepted_before(request, target)
    suspects = [pdf for pdf in pdfs if pdf.digest not in accepted]
    if not suspects and _ANY_PDF.search(text):
        suspects = pdfs
    earlier = known.refused_pdfs if len(known.refused_pdfs) < _MAX_REFUSED_PDFS else frozenset()
    if suspects:
        yield replace(known, refused_pdfs=earlier | {pdf.digest for pdf in suspects})


def _latest_turn(request: Request) -> Iterator[Message]:
    """Yield the messages from the last back to the newest input."""
    for message in reversed(request.messages):
        yield message
        if is_input(message):
            return


def _accepted_before(request: Request, target: Target) -> set[str]:
    """Return the digests of the documents that come before one of this model's replies."""
    answered: list[Document] = []
    for position in reversed(range(len(request.messages))):
        message = request.messages[position]
        if isinstance(message, AssistantMessage) and message.origin == target.origin:
            answered = list(documents_in(request.messages[:position]))
            break
    return {document.digest for document in answered}
