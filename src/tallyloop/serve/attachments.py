"""Makes a user's message of the text and the files that a client has posted."""

import base64
import re
from collections.abc import Sequence

from msgspec import Struct

from tallyloop import Document, Image, Text, UserMessage
from tallyloop.frontend import decode_text_file, excerpt
from tallyloop.serve.limits import RequestLimits
from tallyloop.serve.problems import Problem, invalid, too_large

# A file that claims one of these types and is not of it is damaged. No other stated type counts,
# since browsers guess from the extension: a CSV file may come as Excel's, and TypeScript as video.
_BINARY_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class File(Struct, frozen=True, forbid_unknown_fields=True):
    """A PNG, JPEG, GIF or WebP image, a PDF or a text file. `data` is base 64 or a data URL."""

    data: str
    media_type: str | None = None
    name: str | None = None


def user_message(
    text: str, files: Sequence[File], limits: RequestLimits, *, field: str = "files"
) -> UserMessage:
    """Return a message with its files after its text. No file is ever fetched from a URL.

    Args:
        text: The message's text, which may be empty if it has files.
        files: Its files.
        limits: The caller's limits.
        field: What an error calls the list of files.

    Raises:
        Problem: There are too many files, or one is too large, malformed or of another type.
    """
    if not files:
        return UserMessage(text)
    if len(files) > limits.max_files:
        raise too_large(f"A message may have at most {limits.max_files} files. Send fewer.", field)
    parts: list[Text | Image | Document] = [Text(text)] if text else []
    parts += [_part(file, limits, f"{field}[{index}]") for index, file in enumerate(files)]
    return UserMessage(parts)


def _part(file: File, limits: RequestLimits, field: str) -> Text | Image | Document:
    media_type, data = _decode(file, field)
    if len(data) > limits.max_file_bytes:
        message = f"A file may have at most {limits.max_file_bytes:,} bytes. Send a smaller one."
        raise too_large(message, field)
    try:
        return Image(data)
    except ValueError:
        pass
    # A client's name for a file is stored and shown, so it is kept short and printable.
    document = Document(data, excerpt(file.name or "", 200))
    if document.is_pdf:
        return document
    if media_type in _BINARY_TYPES:
        message = (
            f"This file is damaged, or is not {media_type} as it claims. "
            "Download or export it again."
        )
        raise Problem(415, "unsupported_media_type", message, field=field)
    text = _text_of(data)
    if text is None:
        message = (
            f"This file ({excerpt(media_type, 60) or 'of no stated type'}) cannot be used. "
            "Attach a PNG, JPEG, GIF or WebP image, a PDF, or a text file with no control "
            "characters, in UTF-8 or in UTF-16 with a byte order mark."
        )
        raise Problem(415, "unsupported_media_type", message, field=field)
    heading = f"Attached file {document.name}".rstrip()
    return Text(f"\n\n{heading}:\n{text}")


def _text_of(data: bytes) -> str | None:
    """Return a file's text, or `None` if it is not a text file."""
    try:
        text = decode_text_file(data)
    except UnicodeDecodeError:
        return None
    return None if data and not text else text


def _decode(file: File, field: str) -> tuple[str, bytes]:
    """Return a file's media type, without parameters, and its bytes."""
    media_type, payload, is_base64 = file.media_type or "", file.data, True
    if payload[:5].lower() == "data:" and "," in payload:
        header, _, payload = payload[5:].partition(",")
        media_type = media_type or header
        is_base64 = header.lower().endswith(";base64")
    try:
        if is_base64:
            data = base64.b64decode(payload.replace("\n", "").replace("\r", ""), validate=True)
        else:
            data = _percent_decoded(payload)
    except ValueError:
        message = "A file's data must be base 64 or a data URL. No other URL is fetched."
        raise invalid(field, message) from None
    return media_type.partition(";")[0].strip().lower()[:200], data


def _percent_decoded(text: str) -> bytes:
    """Do `urllib.parse.unquote_to_bytes`, whose loop would hold up the server for many seconds.

    Each "%41" is rewritten as Python's own escape for that byte, which a codec decodes in C.
    """
    escaped = re.sub(rb"%(?=[0-9A-Fa-f]{2})", rb"\\x", text.encode().replace(b"\\", b"\\\\"))
    return escaped.decode("unicode_escape").encode("latin-1")
