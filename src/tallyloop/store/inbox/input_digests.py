"""The digest of an input, which tells a repeated submission from another one under the same key."""

from hashlib import sha256

from tallyloop.core import codec
from tallyloop.core.messages import Document, UserMessage
from tallyloop.store.files import file_codec


def digest_of(stored: bytes) -> str:
    """Return the digest of an input's stored form."""
    return sha256(stored).hexdigest()


def digest_of_input(message: UserMessage, stored: bytes) -> str:
    """Return an input's digest. It leaves out what reading a PDF adds, so a retry is not parsed."""
    if not any(document.is_pdf for document in message.documents):
        return digest_of(stored)
    parts = [Document(p.data, p.name) if type(p) is Document else p for p in message.parts]
    return digest_of(file_codec.encode(UserMessage(parts))[0])


def is_digest_of(message: UserMessage, digest: str) -> bool:
    """Say whether a row's digest is of this input, stored with blobs or with its files in place."""
    stored, files = file_codec.encode(message)
    if digest in (digest_of_input(message, stored), digest_of(stored)):
        return True
    return bool(files) and digest == digest_of(codec.dumps(message))
