"""Adapts a request's tools to a provider's rules, and maps their arguments both ways."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.draft import Arguments, Draft
from tallyloop.core.errors import describe_error
from tallyloop.core.json_schema import Schema
from tallyloop.core.messages import AssistantMessage, Message, Part, ToolCall, ToolSpec
from tallyloop.core.request import Request
from tallyloop.core.schema_repair import repaired
from tallyloop.core.text import excerpt
from tallyloop.models.schemas.names import PropertyNames
from tallyloop.models.schemas.rewriting import rewrite
from tallyloop.models.schemas.rules import SchemaRules

LOG = logging.getLogger("tallyloop")

_MAX_CACHED_BYTES = 64 << 10
# The context policy lists this tool last, but the results that it cuts tell the model to call it.
_ALWAYS_KEPT = "read_result"


class AdaptedTools:
    """A request's tools as one provider takes them. `adapt_tools` makes it.

    The history has every call under the tool's own names, so that any model can continue it. Only
    what goes to this provider, and what comes back, has the names that it takes.

    Attributes:
        specs: The tools to send.
    """

    def __init__(
        self, specs: tuple[ToolSpec, ...], renamed: dict[str, PropertyNames], rules: SchemaRules
    ) -> None:
        self.specs = specs
        self._renamed = renamed  # by the name of each tool that has a renamed property
        self._rules = rules

    def restore(self, draft: Draft) -> None:
        """Give the arguments of the draft's calls their original names.

        Each call must already have the tool's own name, and not its name on the wire. Arguments
        that are cut off or invalid are left as they are.
        """
        for call in draft.calls:
            names = self._renamed.get(call.name)
            if names is not None and (arguments := call.arguments()):
                call.fragments = [codec.dumps(names.for_tool(arguments)).decode()]

    def for_tool(self, name: str, arguments: Arguments) -> Arguments:
        """Return arguments that the model wrote for the tool `name` under their original names."""
        return self._renamed[name].for_tool(arguments) if name in self._renamed else arguments

    def messages(self, request: Request) -> tuple[Message, ...]:
        """Return the request's messages, with earlier calls' arguments as the model wrote them."""
        if not self._renamed:
            return request.messages
        history = request.memo.digest(
            (_RenamedHistory, self._rules),
            request.messages,
            lambda: _RenamedHistory(self._renamed),
            self._renamed,
        )
        return tuple(history.messages)


class _RenamedHistory:
    """A conversation whose calls have the names that the model knows."""

    def __init__(self, renamed: dict[str, PropertyNames]) -> None:
        self.messages: list[Message] = []
        self._renamed = renamed

    def add(self, message: Message) -> None:
        if isinstance(message, AssistantMessage) and message.tool_calls:
            message = replace(message, content=[self._part(part) for part in message.parts])
        self.messages.append(message)

    def _part(self, part: Part) -> Part:
        if isinstance(part, ToolCall) and part.arguments and part.name in self._renamed:
            return replace(part, arguments=self._renamed[part.name].for_model(part.arguments))
        return part


def adapt_tools(
    tools: tuple[ToolSpec, ...], rules: SchemaRules, *, quiet: bool = False
) -> AdaptedTools:
    """Return `tools` in the form that a provider with these rules takes.

    The result depends on the arguments alone, so a restart sends the same bytes. A tool that needs
    no change stays the same object. One that cannot be sent is left out, with a warning
    unless `quiet` is set.
    """
    warn = LOG.debug if quiet else LOG.warning
    specs: dict[str, ToolSpec] = {}
    renamed = {}
    for tool in tools:
        if tool.name in specs:
            warn("A second tool named %r is left out. Rename one of them.", excerpt(tool.name, 80))
            continue
        try:
            schema, names = _adapt(tool.parameters, rules)
        except (TypeError, ValueError, RecursionError) as error:
            warn(
                "The tool %r is left out, because its schema is not usable JSON (%s). Correct it.",
                excerpt(tool.name, 80),
                excerpt(describe_error(error), 200),
            )
            continue
        specs[tool.name] = tool if schema is None else replace(tool, parameters=schema)
        if names is not None:
            renamed[tool.name] = names
    return AdaptedTools(_within_limit(tuple(specs.values()), rules.max_tools, warn), renamed, rules)


def _within_limit(
    tools: tuple[ToolSpec, ...], limit: int | None, warn: Callable[..., None]
) -> tuple[ToolSpec, ...]:
    """Return as many tools as a provider takes, and warn of the rest."""
    if limit is None or len(tools) <= limit:
        return tools
    ranked = sorted(tools, key=lambda tool: tool.name != _ALWAYS_KEPT)
    left_out = [tool.name for tool in ranked[limit:]]
    warn(
        "The model takes at most %d tools, so these are left out: %s. Offer fewer, as with an "
        "MCPServer's include= or ContextPolicy(tool_search=True), or raise max_tools in the "
        "model's profile.",
        limit,
        ", ".join(excerpt(name, 80) for name in left_out),
    )
    kept = {tool.name for tool in ranked[:limit]}
    return tuple(tool for tool in tools if tool.name in kept)


class _Adaptation(NamedTuple):
    """What changes in one tool. Each field is `None` if nothing does."""

    schema: Schema | None
    names: PropertyNames | None


def _adapt(schema: Schema, rules: SchemaRules) -> _Adaptation:
    """Adapt one schema, through a cache unless it is large.

    A service may make a new session with the same tools for each request.
    """
    encoded = codec.dumps(schema)
    if len(encoded) > _MAX_CACHED_BYTES:
        return _adaptation(encoded, rules)
    return _cached_adaptation(encoded, rules)


def _adaptation(encoded: bytes, rules: SchemaRules) -> _Adaptation:
    given = codec.loads(encoded, codec.ANY)
    valid = repaired(given)
    names = PropertyNames(valid, rules.property_names)
    schema = rewrite(valid, rules, names.on_wire).schema
    return _Adaptation(None if schema == given else schema, names if names.on_wire else None)


_cached_adaptation = lru_cache(maxsize=2048)(_adaptation)
