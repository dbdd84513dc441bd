"""Helpers for the JSON objects that are sent to providers and received from them."""

from collections.abc import Mapping
from typing import Any

from tallyloop.core import codec

Json = dict[str, Any]

_EMPTY: tuple[object, ...] = (None, "", [], {})


def without_empty(fields: Mapping[str, Any]) -> Json:
    """Return `fields` without those that are null or empty. False and 0 are kept."""
    return {key: value for key, value in fields.items() if value not in _EMPTY}


def with_extra_body(ours: Json, extra: Mapping[str, Any]) -> Json:
    """Return our fields with the user's laid over them. Objects merge, and `tools` are joined."""
    fields = dict(ours)
    for key, value in extra.items():
        if isinstance(value, dict) and isinstance(ours.get(key), dict):
            fields[key] = with_extra_body(ours[key], value)
        elif key == "tools" and isinstance(value, list):
            fields[key] = [*ours.get(key, ()), *value]
        else:
            fields[key] = value
    return fields


def json_or_text(body: bytes) -> Any:
    """Return `body` parsed as JSON, or as text if it is not JSON."""
    try:
        return codec.loads_untrusted(body, codec.ANY)
    except ValueError:
        return body.decode(errors="replace")


def text_at(fields: object, key: str) -> str:
    """Return the text under `key` of a JSON object, or "" if either is of another type."""
    text = fields.get(key) if isinstance(fields, dict) else None
    return text if isinstance(text, str) else ""


def list_at(fields: object, key: str) -> list[Any]:
    """Return the list under `key` of a JSON object, or an empty one if either is another type."""
    items = fields.get(key) if isinstance(fields, dict) else None
    return items if isinstance(items, list) else []


def count_at(usage: Mapping[str, Any], *paths: str) -> int | None:
    """Return the first valid token count at any of `paths`, or `None` if there is none.

    Args:
        usage: A provider's usage object, whose values may be of any type.
        paths: Each is a key of `usage`, or `group.key` for a key of an object inside it.
    """
    for path in paths:
        if "." in path:
            group, _, key = path.partition(".")
            fields = usage.get(group)
            count = fields.get(key) if isinstance(fields, dict) else None
        else:
            count = usage.get(path)
        if (type(count) is int or type(count) is float) and count >= 0:  # A boolean is no count.
            return int(count)
    return None
