"""Converts a tool's result to the plain data that JSON can hold.

A value either keeps its data or is refused. `str()` is no last resort, because for most objects it
is an address, a label or a shortened table. Other libraries' types are recognised by name, so that
none of those libraries is imported.
"""

import dataclasses
import datetime
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec
from pydantic_core import to_jsonable_python

from tallyloop.core import codec
from tallyloop.core.errors import describe_error
from tallyloop.core.limits import MAX_JSON_DEPTH
from tallyloop.core.messages import Document, File, Image, Text

# An iterator may never end, and an ORM's objects may be reached by very many paths.
MAX_LAZY_ITEMS = 1_000_000

_Converter: TypeAlias = Callable[[Any], Any]

_SCALARS = frozenset({str, int, bool, type(None)})
_TIMES = frozenset({datetime.datetime, datetime.date, datetime.timedelta})
# By convention, a method with one of these names returns all of an object's data.
_EXPORTERS = ("to_pylist", "to_dicts", "to_dict", "as_dict", "_asdict", "tolist", "to_list")


class NoJsonForm(TypeError):
    """A value cannot be written as JSON without losing its data."""


@dataclasses.dataclass
class _Pairs:
    """The keys and values of something like a mapping, in which a key may occur twice."""

    pairs: Iterable[tuple[Any, Any]]


class PlainData:
    """Converts one result.

    Attributes:
        files: The images and documents that were inside it. Each has left a numbered note.
    """

    def __init__(self) -> None:
        self.files: list[File] = []
        self._file_counts = {"image": 0, "document": 0}
        self._lazy_items = 0
        self._open_entities: set[int] = set()

    def of(self, value: Any, depth: int = 0) -> Any:
        """Return a value as dicts, lists, strings, numbers, booleans and `None`.

        Raises:
            NoJsonForm: Some part of it has no such form.
            TooDeep: It nests too deeply, or contains itself.
        """
        kind: Any = type(value)
        if kind in _SCALARS:
            return value
        if kind is float:
            return value if math.isfinite(value) else _not_finite(value)
        if depth > MAX_JSON_DEPTH:
            raise codec.TooDeep
        if kind is list or kind is tuple:
            return [item if type(item) in _SCALARS else self.of(item, depth + 1) for item in value]
        if kind is dict:
            return self._object(value.items(), depth)
        if kind is _Pairs:
            return self._object(value.pairs, depth)
        if kind in _TIMES:
            return to_jsonable_python(value)
        if issubclass(kind, Image | Document):
            word = "image" if issubclass(kind, Image) else "document"
            self.files.append(value)
            self._file_counts[word] += 1
            return f"({word} {self._file_counts[word]})"
        if convert := _converter_of(kind):
            return self.of(convert(value), depth)
        if hasattr(kind, "__pydantic_serializer__"):
            return self._model(value, depth)
        if hasattr(kind, "_sa_class_manager"):
            return self._entity(value, depth)
        if isinstance(value, Iterator | Sequence | Set | ValuesView):
            return [self.of(item, depth + 1) for item in self._items(value)]
        # pydantic knows times, durations, URLs, IP addresses, patterns and the like.
        with suppress(NoJsonForm, ValueError):
            return to_jsonable_python(value, fallback=_refuse)
        return self.of(_exported(value), depth + 1)

    def _object(self, pairs: Iterable[tuple[Any, Any]], depth: int) -> Any:
        """Return an object, or a list of pairs if two keys would be the same in JSON."""
        entries = []
        for key, item in pairs:
            plain = item if type(item) in _SCALARS else self.of(item, depth + 1)
            entries.append((key if type(key) is str else self._key(key, depth), plain))
        result = dict(entries)
        return result if len(result) == len(entries) else entries

    def _key(self, key: Any, depth: int) -> str:
        if key is None:
            return "None"
        if isinstance(key, tuple):
            return ",".join(self._key(part, depth + 1) for part in key)
        plain = self.of(key, depth + 1)
        return plain if isinstance(plain, str) else codec.dumps(plain).decode()

    def _items(self, items: Iterable[Any]) -> Iterator[Any]:
        is_lazy = isinstance(items, Iterator | range)
        for item in items:
            if is_lazy:
                self._count_lazy_item()
            yield item

    def _count_lazy_item(self) -> None:
        self._lazy_items += 1
        if self._lazy_items > MAX_LAZY_ITEMS:
            raise NoJsonForm(f"it yields more than {MAX_LAZY_ITEMS:,} items")

    def _model(self, value: Any, depth: int) -> Any:
        """Convert a pydantic model as its own serializers say."""
        if hasattr(type(value), "_sa_class_manager"):  # It is also an ORM object, as in SQLModel.
            _columns_of(value)
        plain = to_jsonable_python(
            value, bytes_mode="base64", fallback=lambda inner: self.of(inner, depth + 1)
        )
        return self.of(plain, depth)

    def _entity(self, value: Any, depth: int) -> Any:
        """Convert an SQLAlchemy object, with the loaded relationships that do not lead back."""
        self._count_lazy_item()
        fields = _columns_of(value)
        if id(value) in self._open_entities:  # It is inside itself, by way of a collection.
            return self._object(fields.items(), depth)
        self._open_entities.add(id(value))
        state = value._sa_instance_state
        for relationship in state.mapper.relationships:
            name = relationship.key
            if name in state.dict and id(state.dict[name]) not in self._open_entities:
                fields[name] = state.dict[name]
        plain = self._object(fields.items(), depth)
        self._open_entities.discard(id(value))
        return plain


def _not_finite(number: float) -> str | None:
    """Return what stands for a number that JSON lacks. In a table, NaN marks a missing value."""
    if math.isnan(number):
        return None
    return "Infinity" if number > 0 else "-Infinity"


def _refuse(value: object) -> None:
    raise NoJsonForm(f"{type(value).__name__} is not plain data")


def _exported(value: Any) -> Any:
    """Return what an object offers as its data, or its text if that is the whole of it."""
    for name in _EXPORTERS:
        if callable(getattr(type(value), name, None)):
            return getattr(value, name)()
    if not _is_its_text(value):
        _refuse(value)
    return str(value)


def _is_its_text(value: Any) -> bool:
    """Return whether a value equals its text, or what its class makes of it, as ids and URLs do."""
    kind: Any = type(value)
    if kind.__str__ is object.__str__ or kind.__eq__ is object.__eq__:
        return False
    text = str(value)
    with suppress(Exception):
        return (value == text) is True or (kind(text) == value) is True
    return False


def _columns_of(entity: Any) -> dict[str, Any]:
    """Return an SQLAlchemy object's columns. Those that a commit has expired are loaded again."""
    state = entity._sa_instance_state
    return {
        column.key: getattr(entity, column.key)
        for column in state.mapper.column_attrs
        if column.key in state.dict
        or (column.key in state.expired_attributes and not column.deferred)
    }


def _attributes(value: Any, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


def _struct(value: Any) -> dict[str, Any]:
    config = value.__struct_config__
    fields = {} if config.tag is None else {config.tag_field: config.tag}
    for name, item in zip(
        value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True
    ):
        if item is not msgspec.UNSET:
            fields[name] = item
    return fields


def _base64(data: Any) -> Any:
    return to_jsonable_python(bytes(data), bytes_mode="base64")


def _numpy(value: Any) -> Any:
    """Convert an array or a scalar. `tolist` would drop fields' names and the units of times."""
    if value.dtype.names:
        return list(value) if value.ndim else {name: value[name] for name in value.dtype.names}
    if value.dtype.kind in "mM" or value.dtype.char in "gG":  # Python has no long double either.
        return list(value) if value.ndim else str(value)
    return value.tolist()


def _has_labels(index: Any) -> bool:
    """Return whether a pandas index says more than the position of each row."""
    return any(name is not None for name in index.names) or list(index) != list(range(len(index)))


def _pandas_frame(frame: Any) -> Any:
    if _has_labels(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    names = list(frame.columns)
    return [
        _Pairs(zip(names, row, strict=True)) for row in frame.itertuples(index=False, name=None)
    ]


def _pandas_series(series: Any) -> Any:
    return _Pairs(series.items()) if _has_labels(series.index) else series.tolist()


def _row(row: Any) -> _Pairs:
    return _Pairs(zip(row.keys(), row, strict=True))


# Each converter takes one step towards plain data. The keys are a package and a class in it.
_CONVERTERS: dict[tuple[str, str], _Converter] = {
    ("builtins", "str"): str.__str__,
    ("builtins", "int"): int.__int__,
    ("builtins", "float"): float.__float__,
    ("builtins", "bytes"): _base64,
    ("builtins", "bytearray"): _base64,
    ("builtins", "memoryview"): _base64,
    ("builtins", "BaseException"): describe_error,
    ("collections", "UserString"): str,
    ("datetime", "date"): to_jsonable_python,
    ("decimal", "Decimal"): str,
    ("uuid", "UUID"): str,
    ("datetime", "tzinfo"): str,
    ("types", "SimpleNamespace"): vars,
    ("sqlite3", "Row"): _row,
    ("asyncpg", "Record"): _row,
    ("psycopg2", "DictRow"): _row,
    ("psycopg", "Range"): str,
    ("sqlalchemy", "Row"): lambda row: _Pairs(zip(row._fields, row, strict=True)),
    ("sqlalchemy", "Query"): iter,
    ("django", "QuerySet"): iter,
    ("django", "Model"): lambda row: _attributes(
        row, (f.attname for f in row._meta.concrete_fields)
    ),
    ("msgspec", "Struct"): _struct,
    ("numpy", "ndarray"): _numpy,
    ("numpy", "generic"): _numpy,
    ("pandas", "DataFrame"): _pandas_frame,
    ("pandas", "Series"): _pandas_series,
    ("pandas", "Interval"): str,
    ("pandas", "Period"): str,
    ("pandas", "NAType"): lambda _: None,
    ("pandas", "NaTType"): lambda _: None,
    ("pyarrow", "Scalar"): lambda scalar: scalar.as_py(),
}


@lru_cache(maxsize=512)
def _converter_of(kind: Any) -> _Converter | None:
    """Return the function that takes values of this type a step towards plain data, if any."""
    if issubclass(kind, Enum):
        return lambda member: member.value
    if issubclass(kind, Text):
        return lambda part: part.text
    for base in kind.__mro__:
        if convert := _CONVERTERS.get((base.__module__.partition(".")[0], base.__name__)):
            return convert
    if hasattr(kind, "__pydantic_serializer__") or hasattr(kind, "_sa_class_manager"):
        return None
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda value: _attributes(value, names)
    if hasattr(kind, "__attrs_attrs__"):
        return lambda value: _attributes(value, (field.name for field in kind.__attrs_attrs__))
    if issubclass(kind, Mapping):
        return lambda mapping: _Pairs(mapping.items())
    if issubclass(kind, os.PathLike):
        return os.fsdecode
    return None
