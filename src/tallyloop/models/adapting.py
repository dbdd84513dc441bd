"""Fits the schemas of a request to what its model takes."""

from functools import lru_cache

import msgspec
from msgspec.structs import replace

from tallyloop.core import codec
from tallyloop.core.json_schema import any_object
from tallyloop.core.messages import ToolSpec
from tallyloop.core.output import OutputFormat
from tallyloop.core.request import Request
from tallyloop.models.profiles.lessons import digest_of
from tallyloop.models.profiles.profile import ModelProfile
from tallyloop.models.schemas import AdaptedTools, SchemaRules, adapt_output, adapt_tools

_OUTPUT_PARSER = msgspec.json.Decoder(OutputFormat)


def tools_for(request: Request, profile: ModelProfile, refused: frozenset[str]) -> AdaptedTools:
    """Return the request's tools as the model takes them. A conversation adapts them only once.

    Args:
        request: The request, whose memo keeps the result.
        profile: What the model accepts.
        refused: The digests of the schemas that the model has refused.
    """
    rules, tools = profile.tool_schema_rules, request.tools
    return request.memo.value(
        (AdaptedTools, rules), (tools, refused), lambda: tools_under_rules(tools, rules, refused)
    )


def tools_under_rules(
    tools: tuple[ToolSpec, ...], rules: SchemaRules, refused: frozenset[str], *, quiet: bool = False
) -> AdaptedTools:
    """Return `tools` in the form that these rules allow, without any `refused` schema."""
    if refused:
        tools = tuple(_unless_refused(tool, refused) for tool in tools)
    return adapt_tools(tools, rules, quiet=quiet)


def _unless_refused(tool: ToolSpec, refused: frozenset[str]) -> ToolSpec:
    """Return the tool with its schema moved into its description, if the provider refused that."""
    if digest_of(tool.parameters) not in refused:
        return tool
    schema = codec.dumps(tool.parameters).decode()
    description = f"{tool.description}\n\nIts arguments must fit this JSON schema: {schema}"
    return replace(tool, description=description.lstrip(), parameters=any_object())


def output_for(
    output: OutputFormat, profile: ModelProfile, refused: frozenset[str]
) -> OutputFormat | None:
    """Return the form of an answer as the model takes it, or `None` if it must be put in words."""
    if profile.output_schema == "never":
        return None
    if refused and digest_of(output.schema) in refused:
        return None
    return _adapted_output(codec.dumps(output), profile.output_schema_rules)


@lru_cache(maxsize=128)
def _adapted_output(encoded: bytes, rules: SchemaRules) -> OutputFormat | None:
    """Adapt a format that is given as JSON, because a schema cannot be the key of a cache."""
    return adapt_output(codec.loads(encoded, _OUTPUT_PARSER), rules)
