"""Lists the names in stored JSON: tags, fields with their defaults, and enum values."""

import msgspec
from msgspec import inspect

from tallyloop.core.records import Record
from tallyloop.store.inbox.submissions import Ending, Settings


def stored_names():
    """Returns a line for each name in a record, or in a submission's settings or ending."""
    lines, seen = set(), set()
    unvisited = list(inspect.multi_type_info([Record, Ending, Settings]))
    while unvisited:
        info = unvisited.pop()
        if isinstance(info, inspect.EnumType):
            lines.update(f"{info.cls.__name__} may be {member.value}" for member in info.cls)
        elif not isinstance(info, inspect.StructType):
            unvisited += parts_of(info)
        elif info.cls not in seen:
            seen.add(info.cls)
            name = info.cls.__name__
            if info.tag:
                lines.add(f"{name} has {info.tag_field} {info.tag}")
            lines.update(f"{name}.{field.encode_name}{default_of(field)}" for field in info.fields)
            unvisited += [field.type for field in info.fields]
    return sorted(lines)


def parts_of(info):
    single = [getattr(info, name, None) for name in ("item_type", "key_type", "value_type", "type")]
    several = [*getattr(info, "types", ()), *getattr(info, "item_types", ())]
    return [part for part in single + several if part is not None]


def default_of(field):
    """A value that equals its default is not stored, so the default is part of the format."""
    if field.required:
        return ""
    value = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return f" = {msgspec.json.encode(value).decode()}"
