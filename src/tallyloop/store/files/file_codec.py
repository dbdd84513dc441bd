"""The stored form of a value that has images or documents in it, whose bytes are kept apart.

A value without files is plain JSON. One with files is wrapped, and each file's `data` is null:

    {"files": [["9f86d0...", ["message", "content", 1]]], "in": {"type": "input", ...}}

Each reference is a digest and the path to its file. The text of a PDF is kept apart too if it is
long, and its path then ends in "extracted". References stand outside the value, so nothing that a
user, a model or a tool writes can pass for one.

The release with format 1 cannot decode the wrapper, so it never takes a message for whole that
lacks its files. What it wrote itself has the bytes in place, as base64, and is read like any other
plain JSON.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeAlias, TypeVar, get_args

import msgspec

from tallyloop.core import codec
from tallyloop.core.messages import Document, File, Image, Value

T = TypeVar("T")

# The keys and indexes that lead to a file in a value's JSON.
Path: TypeAlias = tuple[str | int, ...]

_WRAPPER_START = b'{"files":'
_EXTRACTED = "extracted"
_MOST_CHARS_IN_PLACE = 2000


class _Wrapper(Value, frozen=True):
    files: list[tuple[str, Path]]
    value: Any = msgspec.field(name="in")


_WRAPPER = msgspec.json.Decoder(_Wrapper)


def encode(value: object) -> tuple[bytes, list[File]]:
    """Return a value's stored form, and the files that it refers to."""
    if not _may_have_files(value):
        return codec.dumps(value), []
    found = list(_find(value, ()))
    if not found:
        return codec.dumps(value), []
    plain = msgspec.to_builtins(value, builtin_types=[bytes], str_keys=True)
    long_texts: list[tuple[Path, File]] = []
    for path, file in found:
        _follow(plain, path)["data"] = None
        text = file.extracted if isinstance(file, Document) else None
        if text and len(text) > _MOST_CHARS_IN_PLACE:
            _follow(plain, path)[_EXTRACTED] = None
            text_file = Document(text.encode(errors="surrogatepass"))
            long_texts.append(((*path, _EXTRACTED), text_file))
    found += long_texts
    references = [(file.digest, path) for path, file in found]
    return codec.dumps(_Wrapper(references, plain)), [file for _, file in found]


def decode(stored: bytes, decoder: msgspec.json.Decoder[T], data_of: Callable[[str], bytes]) -> T:
    """Return the value that `encode` was given. `data_of` returns the bytes that have a digest.

    Raises:
        ValueError: The stored form is not that of a value of the decoder's type.
    """
    if not has_references(stored):
        return codec.loads(stored, decoder)
    wrapper = codec.loads(stored, _WRAPPER)
    digests = {}
    for digest, path in wrapper.files:
        data = data_of(digest)
        try:
            if path[-1:] == (_EXTRACTED,):
                _follow(wrapper.value, path[:-1])[_EXTRACTED] = data.decode(errors="surrogatepass")
            else:
                _follow(wrapper.value, path)["data"] = data
        except (LookupError, TypeError):
            raise ValueError("a reference to a file leads nowhere") from None
        digests[path] = digest
    value = codec.convert(wrapper.value, decoder)
    for path, file in _find(value, ()):
        if path in digests:
            # This fills the property's cache, so that a fork or a snapshot hashes nothing again.
            vars(file)["digest"] = digests[path]
    return value


def has_references(stored: bytes) -> bool:
    return stored.startswith(_WRAPPER_START)


def digests_in(stored: bytes | None) -> list[str]:
    """Return the digests that a stored form refers to.

    Raises:
        ValueError: Its references cannot be read.
    """
    if stored is None or not has_references(stored):
        return []
    return [digest for digest, _ in codec.loads(stored, _WRAPPER).files]


def files_in(value: object) -> list[File]:
    """Return the images and documents in a record, a message or a tuple of those."""
    return [file for _, file in _find(value, ())]


def _may_have_files(value: object) -> bool:
    """Rule out most records with one look at their class."""
    kind: type = type(value)
    return kind is tuple or bool(_fields_for_files(kind))


def _find(value: Any, path: Path) -> Iterator[tuple[Path, File]]:
    kind: type = type(value)
    if kind is tuple or kind is list:
        for index, item in enumerate(value):
            yield from _find(item, (*path, index))
    elif kind is dict:
        for key, item in value.items():
            yield from _find(item, (*path, str(key)))
    elif fields := _fields_for_files(kind):
        for name, stored_name in fields:
            field = getattr(value, name)
            if field and type(field) is not str:
                yield from _find(field, (*path, stored_name))
    elif isinstance(value, Image | Document):
        yield path, value


@cache
def _fields_for_files(kind: type) -> tuple[tuple[str, str], ...]:
    """Return the name and the stored name of each field of a class whose type allows a file.

    Going by the types finds every place for a file, and skips free-form data such as arguments.
    """
    if not issubclass(kind, msgspec.Struct):
        return ()
    fields = msgspec.structs.fields(kind)
    return tuple((field.name, field.encode_name) for field in fields if _allows_file(field.type))


def _allows_file(annotation: Any) -> bool:
    if arguments := get_args(annotation):
        return any(map(_allows_file, arguments))
    if not isinstance(annotation, type):
        return False
    kind: type = annotation
    return bool(_fields_for_files(kind)) or issubclass(kind, Image | Document)


def _follow(plain: Any, path: Path) -> Any:
    for step in path:
        plain = plain[step]
    return plain
