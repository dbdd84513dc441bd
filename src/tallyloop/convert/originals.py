"""Keeps with a message the JSON that it was read from, and gives that JSON back.

Texts and files are taken out of the JSON and put back from the message, so they are stored once.
"""

import hashlib
from typing import Any, TypeAlias, TypeVar

from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.detach import detached
from tallyloop.core.documents import documents_in
from tallyloop.core.messages import Document, Image, Imported, Message, Text, Thinking
from tallyloop.models.encoding import base64_of, data_url
from tallyloop.models.json_fields import Json

M = TypeVar("M", bound=Message)
Path: TypeAlias = tuple[str | int, ...]

# This is the format of a message that is only text parts, which both formats write alike.
EITHER_FORMAT = "either"


def with_original(
    message: M, format: str, item: Json, *, continues: bool = False, stand_in: bool = False
) -> M:
    """Return the message with a note that `item` was its form in `format`."""
    numbers = {text: number for number, text in enumerate(_strings_of(message)) if text}
    slots: list[tuple[int, Path]] = []

    def emptied(value: Any, path: Path) -> Any:
        if isinstance(value, dict):
            return {key: emptied(inner, (*path, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [emptied(inner, (*path, index)) for index, inner in enumerate(value)]
        if isinstance(value, str) and value in numbers:
            slots.append((numbers[value], path))
            return None
        return value

    template = emptied(item, ())
    imported = Imported(format, template, tuple(slots), _digest(message), continues, stand_in)
    return replace(message, imported=imported)


def original_of(message: Message, format: str) -> Json | None:
    """Return the JSON that a message was read from, if that was in `format` and is still true."""
    imported = message.imported
    if imported is None or imported.format not in (format, EITHER_FORMAT):
        return None
    if imported.digest != _digest(message):
        return None
    strings = _strings_of(message)
    item = detached(imported.item)
    for number, path in imported.slots:
        holder: Any = item
        for step in path[:-1]:
            holder = holder[step]
        holder[path[-1]] = strings[number]
    return item


def _strings_of(message: Message) -> list[str]:
    """Return the texts and encoded files of a message.

    Stored slots refer to these by position, so their order must never change.
    """
    strings = []
    for part in message.parts:
        if isinstance(part, Text | Thinking):
            strings.append(part.text)
        elif isinstance(part, Image | Document):
            strings += [base64_of(part), data_url(part)]
    return strings + [each.text for each in documents_in([message]) if not each.is_pdf]


def _digest(message: Message) -> str:
    if any(documents_in([message])):  # What reading a PDF has filled in is no change.
        parts = [Document(p.data, p.name) if type(p) is Document else p for p in message.parts]
        message = replace(message, content=parts)
    return hashlib.sha256(codec.dumps(replace(message, imported=None))).hexdigest()[:16]
