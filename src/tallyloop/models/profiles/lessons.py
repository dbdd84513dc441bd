"""What a model's rejections teach, and the process's memory of it.

A server makes a new model object for each request that it serves. Lessons therefore outlive the
object that learned them, or every request would pay for the same rejection. An error can be
misread, so a lesson is passed on only once the request that it changed has been accepted.
"""

import hashlib
import time
from collections.abc import Hashable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.errors import Rejection
from tallyloop.core.request import Request
from tallyloop.models.encoding import wire_name
from tallyloop.models.profiles.profile import Facts
from tallyloop.models.target import Target

# A server may be upgraded, or given another model under the same name.
_REMEMBERED_SECONDS = 3600
_MAX_MODELS_REMEMBERED = 1024
_MAX_REFUSED_SCHEMAS = 1024
# A rejected output cap is lowered to the next of these, if the provider does not name its limit.
_USUAL_OUTPUT_LIMITS = (32_000, 16_384, 8192, 4096, 2048)
_USUAL_EFFORTS = ("low", "medium", "high")
# Each of these rejections is met by the first of its changes that alters the request.
_CHANGES: dict[str, tuple[Facts, ...]] = {
    "temperature": ({"temperature": False},),
    "forced_tools": ({"forced_tools": False},),
    "effort": ({"efforts": ()},),
    "reasoning_summaries": ({"reasoning_summaries": False},),
    "output_schema": ({"output_schema": "never"},),
    "output_schema_with_tools": ({"output_schema": "alone"}, {"output_schema": "never"}),
    "output_config": ({"output_schema": "never"}, {"efforts": ()}),  # Converse's field has both.
    "streams": ({"streams": False},),
    "asks_for_usage": ({"asks_for_usage": False},),
    "reasoning_field": ({"reasoning_field": "never"}, {"always_send_reasoning": False}),
    "always_send_reasoning": ({"always_send_reasoning": True},),
    "strict_order": ({"strict_order": True},),
    "system_only_first": ({"system_only_first": True},),
}


class Lessons(Struct, frozen=True):
    """All that one model's rejections have taught.

    Attributes:
        facts: Fields of its profile.
        refused_schemas: The `digest_of` each schema that it has refused. A refusal says nothing
            about other schemas, which may be another tenant's.
        refused_pdfs: The digest of each PDF that it has refused, which says nothing about others.
    """

    facts: dict[str, Any] = {}
    refused_schemas: frozenset[str] = frozenset()
    refused_pdfs: frozenset[str] = frozenset()

    @property
    def are_about_pdfs(self) -> bool:
        """Whether they have any PDF sent as text."""
        return bool(self.refused_pdfs) or "pdfs" in self.facts


def digest_of(schema: dict[str, Any]) -> str:
    """Return a short text that tells `schema` from any other."""
    return hashlib.sha256(codec.dumps(schema)).hexdigest()[:24]


def possible_lessons(
    known: Lessons, rejection: Rejection, request: Request, target: Target
) -> Iterator[Lessons]:
    """Yield `known` with each change that might get past a rejection, the mildest first.

    Args:
        known: What had been learned when the request was sent.
        rejection: What the provider rejected.
        request: The request, before any schema of it was adapted.
        target: The settings and the profile that it was sent with.
    """
    if rules := _changed_tool_rules(rejection, target):
        rules = known.facts.get("tool_schema_rules", {}) | rules
        yield replace(known, facts=known.facts | {"tool_schema_rules": rules})
    for facts in _changes_for(rejection, request, target):
        yield replace(known, facts=known.facts | dict(facts))
    schema = _refused_schema(rejection, request)
    if schema is not None:
        earlier = known.refused_schemas
        if len(earlier) >= _MAX_REFUSED_SCHEMAS:
            earlier = frozenset()
        yield replace(known, refused_schemas=earlier | {digest_of(schema)})


def _changed_tool_rules(rejection: Rejection, target: Target) -> dict[str, Any]:
    if rejection.setting == "max_tools" and rejection.limit:
        return {"max_tools": rejection.limit}
    if rejection.setting == "schema_keyword":
        earlier = target.profile.tool_schema_rules.unsupported_keywords
        return {"unsupported_keywords": [*earlier, rejection.subject]}
    return {}


def _changes_for(rejection: Rejection, request: Request, target: Target) -> tuple[Facts, ...]:
    setting, profile = rejection.setting, target.profile
    if setting == "max_output_tokens":
        cap = target.output_cap(request) or target.usual_output_cap
        limits = (rejection.limit or cap, *_USUAL_OUTPUT_LIMITS)
        return tuple({"max_output_tokens": limit} for limit in limits if 0 < limit < cap)
    if setting == "effort_level":
        return ({"efforts": rejection.allowed or _USUAL_EFFORTS}, {"efforts": ()})
    if setting == "output_cap_field":
        is_old_name = profile.output_cap_field == "max_tokens"
        return ({"output_cap_field": "max_completion_tokens" if is_old_name else "max_tokens"},)
    if setting == "caching" and profile.caching == "request":
        return ({"caching": "messages"}, {"caching": "automatic"})
    if setting == "caching":
        return ({"caching": "automatic"},)
    return _CHANGES.get(setting, ())


def _refused_schema(rejection: Rejection, request: Request) -> dict[str, Any] | None:
    if rejection.setting == "answer_schema" and request.output is not None:
        return request.output.schema
    if rejection.setting == "tool_schema":
        for position, tool in enumerate(request.tools):
            if rejection.subject in (str(position), wire_name(tool.name).lower()):
                return tool.parameters
    return None


_remembered: dict[Hashable, tuple[float, Lessons]] = {}


def remember(key: Hashable, lessons: Lessons) -> None:
    """Keep `lessons` for the model objects that are opened later with the same `key`."""
    if len(_remembered) >= _MAX_MODELS_REMEMBERED:
        _remembered.clear()
    _remembered[key] = (time.monotonic() + _REMEMBERED_SECONDS, lessons)


def recall(key: Hashable) -> Lessons:
    """Return what has lately been learned under `key`, which may be nothing."""
    until, lessons = _remembered.get(key, (0.0, Lessons()))
    return lessons if time.monotonic() < until else Lessons()
