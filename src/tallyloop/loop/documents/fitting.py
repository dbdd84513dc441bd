"""Holds the documents of a request to what its model takes, before anything is sent."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from tallyloop.core import records as r
from tallyloop.core.cancel import CancelToken
from tallyloop.core.documents import PdfSupport, as_text, documents_in, is_scan, name_of
from tallyloop.core.errors import DocumentError, ErrorKind, ModelError
from tallyloop.core.measured import MeasuredRequest
from tallyloop.core.messages import AssistantMessage, Document, File, Text, UserMessage
from tallyloop.core.protocols import GenerativeModel, RequestGate, spec_of
from tallyloop.core.state import AgentState
from tallyloop.core.view import is_input
from tallyloop.loop.documents.reading import read_document, unread_pdfs
from tallyloop.loop.runtime import Runtime


class UnusableInput(ModelError):
    """The newest input has a PDF that this model cannot be sent."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem, ErrorKind.BAD_REQUEST, turned_away=True)


async def require_a_model_for(message: UserMessage, models: Sequence[GenerativeModel]) -> None:
    """Raise `DocumentError` if neither the model nor a fallback can take an input's PDFs."""
    problems = []
    for number, model in enumerate(models):
        if _problem_with(message.documents, model, is_fallback=number > 0):
            with suppress(ModelError):
                await model.find_window()  # Its server may say more than its name does.
        problem = _problem_with(message.documents, model, is_fallback=number > 0)
        if not problem:
            return
        problems.append(problem)
    if problems:
        raise DocumentError(problems[0])


def is_blamed_on_input(error: ModelError, state: AgentState) -> bool:
    """Say whether the newest input has a document that would fail later requests in this way too.

    Any other PDF that a provider rejects is sent as text instead, but a scan has none.
    """
    if error.kind is not ErrorKind.BAD_REQUEST:
        return False
    if isinstance(error, UnusableInput):
        return True
    last = state.history[-1]
    return is_input(last) and any(map(is_scan, documents_in([last])))


async def fit_documents(gate: RequestGate, runtime: Runtime, cancel: CancelToken) -> None:
    """Keep the request within the model's limits on PDFs, and tell of each that goes as text.

    Raises:
        UnusableInput: The newest input has a scan that the model cannot read, or is over a limit.
    """
    with cancel.interrupting():
        await _read_unread_pdfs(gate, runtime)
    request, support = gate.measure(), gate.model.pdf_support
    if request.newest_input is not None and (gate.is_fallback or not _is_answered(request)):
        newest = list(documents_in([request.messages[request.newest_input]]))
        if problem := _problem_with(newest, gate.model, is_fallback=gate.is_fallback):
            raise UnusableInput(problem)
    in_examples = list(documents_in(request.state.prefix.examples))
    documents = [*in_examples, *documents_in(request.messages)]
    for document in documents:
        if document.is_pdf and not support.takes(document):
            _warn(gate, document, _why_not_taken(support, gate.model))
    if support.limit_passed(list(filter(support.takes, documents))):
        _cut_to_limits(gate, list(filter(support.takes, in_examples)))


async def _read_unread_pdfs(gate: RequestGate, runtime: Runtime) -> None:
    """Read the PDFs that came in unread, which a replaced history or a cancelled call can have."""
    request = gate.measure()
    if not unread_pdfs(documents_in(request.messages)):
        return
    for place, message in enumerate(request.messages):
        notes: dict[Document, Text | File] = {}
        for pdf in unread_pdfs(documents_in([message])):
            try:
                await read_document(pdf)
            except DocumentError as error:
                gate.warn_once(str(error), f"A document is left out. {error}")
                notes[pdf] = Text(f"(A document was left out. {error})")
        _record_cut(gate, request, place, notes)
    runtime.cache.forget_counts()


def _problem_with(documents: list[Document], model: GenerativeModel, *, is_fallback: bool) -> str:
    """Say why `model` cannot be sent the documents of an input, or return "" if it can."""
    support = model.pdf_support
    for document in documents:
        if is_scan(document) and not support.takes(document):
            return (
                f'The document "{name_of(document)}" is a scan, or has no text for another reason, '
                f"and {_why_not_taken(support, model)}. Run OCR on it, or use a model that takes "
                "PDFs."
            )
    pdfs = list(filter(support.takes, documents))
    if is_fallback:  # To answer from the text is better than not to answer.
        pdfs = list(filter(is_scan, pdfs))
    if limit := support.limit_passed(pdfs):
        names = ", ".join(f'"{name_of(pdf)}"' for pdf in pdfs[:3])
        return (
            f"The input is too large with {names}: {spec_of(model)} takes at most {limit}. Split "
            "it, or send only the text by setting pdfs to false in the model's profile."
        )
    return ""


def _why_not_taken(support: PdfSupport, model: GenerativeModel) -> str:
    if support.native:
        return f"{spec_of(model)} has rejected this PDF"
    return f"{spec_of(model)} is not known to take PDFs"


def _is_answered(request: MeasuredRequest) -> bool:
    later = request.messages[request.newest_input :]
    return any(isinstance(message, AssistantMessage) for message in later)


def _cut_to_limits(gate: RequestGate, kept: list[Document]) -> None:
    """Put text in place of the PDFs that do not fit. The input's come first, then the latest."""
    request, support = gate.measure(), gate.model.pdf_support
    places = range(len(request.messages))
    for place in sorted(places, key=lambda place: (place != request.newest_input, -place)):
        stand_ins: dict[Document, Text | File] = {}
        pdfs = filter(support.takes, documents_in([request.messages[place]]))
        for pdf in sorted(pdfs, key=is_scan, reverse=True):  # No text can stand in for a scan.
            if limit := support.limit_passed([*kept, pdf]):
                _warn(gate, pdf, f"{spec_of(gate.model)} takes at most {limit}")
                stand_ins[pdf] = Text(as_text(pdf))
            else:
                kept.append(pdf)
        _record_cut(gate, request, place, stand_ins)


def _record_cut(
    gate: RequestGate, request: MeasuredRequest, place: int, stand_ins: dict[Document, Text | File]
) -> None:
    """Have this model see the stand-ins in place of those documents of one message."""
    message, index = request.messages[place], request.indexes[place]
    if not stand_ins or index is None or isinstance(message, AssistantMessage):
        return
    parts = [
        stand_ins.get(part, part) if type(part) is Document else part for part in message.parts
    ]
    plain = replace(message, content=parts, imported=None)
    before, after = request.sizes[place], request.counter.size_of(plain)
    gate.record(r.Cut(index, plain, before, after, "document", spec_of(gate.model)))


def _warn(gate: RequestGate, pdf: Document, reason: str) -> None:
    name = name_of(pdf)
    if is_scan(pdf):
        message = f'The PDF "{name}" is left out, because it is a scan with no text, and {reason}.'
    else:
        message = (
            f'Only the text extracted from the PDF "{name}" is sent, because {reason}. '
            "The model does not see its pictures, its layout or any scanned pages."
        )
    gate.warn_once(f"{pdf.digest} {message}", message)
