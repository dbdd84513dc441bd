"""`SchemaRules`, which says what a provider takes in a JSON schema, and each provider's rules.

docs/reference/schemas.md names the source of each preset.
"""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tallyloop.core.errors import ConfigError
from tallyloop.core.json_schema import COMMON_FORMATS
from tallyloop.core.limits import require_count

_CHOICES = {"references": ("any", "bare", "none"), "patterns": ("any", "simple")}
_LISTS = ("keywords", "unsupported_keywords", "formats", "enum_types")


class SchemaRules(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a provider takes in the JSON schema of a tool or of an answer.

    The defaults take any valid schema of an object, and `None` means no limit.

    Attributes:
        root_unions: Whether `anyOf`, `oneOf`, `allOf`, `$ref`, `not`, `if`, `enum` and `const` may
            stand at the root.
        bare_unions: Whether a union may have only annotations, such as a description, beside it.
        type_lists: Whether `type` may be a list.
        boolean_schemas: Whether `true` and `false` may stand for a property's or an item's schema.
        needs_items: Whether every array must have `items`.
        needs_properties: Whether the root must have `properties`, even if there are none.
        needs_types: Whether a schema with `properties`, `items` or `enum` must name its type.
        declares_required: Whether every name in `required` must be in `properties`.
        tuples: Whether an array may have `prefixItems`.
        references: Which references may be used: "any", only "bare" ones with no keyword beside
            them, or "none". The others are replaced by what they refer to.
        recursion: Whether a schema may refer to itself.
        property_names: A regular expression that the whole of each property's name must match.
        keywords: The only keywords that may be used.
        unsupported_keywords: Keywords that may not be used.
        formats: The only values that `format` may have.
        patterns: Whether a pattern may be "any" regular expression, or only a "simple" one, which
            has no lookaround, back-reference, word boundary or Unicode property.
        enum_types: The only types that the values of an `enum` may have.
        strict: Whether an answer's schema must close every object and give every value a type.
        max_depth: The most levels of objects and arrays.
        max_properties: The most properties in one schema.
        max_optional: The most properties in one schema that are not required.
        max_unions: The most unions and lists of types in one schema.
        max_enum_values: The most values in all the enums of one schema.
        max_long_enum_characters: The most characters in an enum of more than 250 values.
        max_characters: The most characters in all of one schema's names and enum values.
        max_tools: The most tools in one request.

    Raises:
        ConfigError: A field has a value that it cannot have.
    """

    root_unions: bool = True
    bare_unions: bool = False
    type_lists: bool = True
    boolean_schemas: bool = True
    needs_items: bool = False
    needs_properties: bool = False
    needs_types: bool = False
    declares_required: bool = False
    tuples: bool = True
    references: Literal["any", "bare", "none"] = "any"
    recursion: bool = True
    property_names: str | None = None
    keywords: tuple[str, ...] | None = None
    unsupported_keywords: tuple[str, ...] = ()
    formats: tuple[str, ...] | None = None
    patterns: Literal["any", "simple"] = "any"
    enum_types: tuple[str, ...] | None = None
    strict: bool = False
    max_depth: int | None = None
    max_properties: int | None = None
    max_optional: int | None = None
    max_unions: int | None = None
    max_enum_values: int | None = None
    max_long_enum_characters: int | None = None
    max_characters: int | None = None
    max_tools: int | None = None

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            value = getattr(self, name)
            if name.startswith("max_") and value is not None:
                require_count(name, value, least=0)
            elif name in _CHOICES and value not in _CHOICES[name]:
                raise ConfigError(f"{name} must be one of {_CHOICES[name]}, not {value!r}.")
            elif name in _LISTS and value is not None:
                if not isinstance(value, list | tuple) or not all(type(x) is str for x in value):
                    raise ConfigError(f"{name} must be a list of strings, not {value!r}.")
                force_setattr(self, name, tuple(value))  # A list could not be hashed.
        try:
            re.compile(self.property_names or "")
        except (re.error, TypeError) as error:
            raise ConfigError(
                f"property_names must be a regular expression, such as '[a-z_]+' ({error})."
            ) from None

    def takes(self, keyword: str) -> bool:
        """Return whether a schema may use this keyword."""
        if self.keywords is not None and keyword not in self.keywords:
            return False
        return keyword not in self.unsupported_keywords


_IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]{0,63}"
_STRUCTURE = (
    *("type", "title", "description", "enum", "anyOf"),
    *("properties", "required", "additionalProperties", "items"),
)
_REFERENCES = ("$ref", "$defs")
_BOUNDS = ("minimum", "maximum")

# A count of tools is set only where it is documented. A server that has another will name it.
# Tools are not sent in OpenAI's strict mode, so its limits on keywords and sizes do not apply.
_OPENAI_TOOLS = SchemaRules(
    root_unions=False,
    boolean_schemas=False,
    needs_items=True,
    needs_properties=True,
    tuples=False,
    patterns="simple",
)
_GEMINI = SchemaRules(
    root_unions=False,
    boolean_schemas=False,
    needs_items=True,
    needs_types=True,
    declares_required=True,
    references="bare",
    recursion=False,  # It takes a cycle only through a property that is not required.
    keywords=(
        *_STRUCTURE,
        *_REFERENCES,
        *_BOUNDS,
        *("oneOf", "format", "prefixItems", "minItems", "maxItems", "propertyOrdering"),
    ),
    enum_types=("string", "number"),
)

TOOL_RULES = {
    "openai": _OPENAI_TOOLS,
    "anthropic": SchemaRules(root_unions=False, property_names="[a-zA-Z0-9_.-]{1,64}"),
    "gemini": replace(_GEMINI, property_names=_IDENTIFIER, max_tools=512),
    "xai": replace(
        _OPENAI_TOOLS,
        tuples=True,
        recursion=False,
        unsupported_keywords=("minContains", "maxContains"),
        max_tools=200,
    ),
    "moonshot": replace(
        _OPENAI_TOOLS,
        bare_unions=True,
        needs_types=True,
        declares_required=True,
        references="bare",
        recursion=False,
    ),
    # llama.cpp compiles each schema to a grammar, and fails on many patterns and on large bounds
    # for lengths. Ollama ignores references, and a gateway may convert to Gemini's OpenAPI subset.
    "portable": replace(
        _OPENAI_TOOLS,
        bare_unions=True,
        type_lists=False,
        needs_types=True,
        declares_required=True,
        references="none",
        recursion=False,
        property_names=_IDENTIFIER,
        keywords=(*_STRUCTURE, *_BOUNDS, "default", "format"),
        formats=("date-time",),
        enum_types=("string",),
    ),
}

_OPENAI_OUTPUT = SchemaRules(
    root_unions=False,
    needs_items=True,
    tuples=False,
    references="bare",
    keywords=(
        *_STRUCTURE,
        *_REFERENCES,
        *_BOUNDS,
        *("const", "format", "pattern", "minItems", "maxItems"),
        *("multipleOf", "exclusiveMinimum", "exclusiveMaximum"),
    ),
    formats=COMMON_FORMATS,
    patterns="simple",
    max_depth=10,
    max_properties=5000,
    max_enum_values=1000,
    max_long_enum_characters=15_000,
    max_characters=120_000,
)

OUTPUT_RULES = {
    "openai": _OPENAI_OUTPUT,
    "anthropic": SchemaRules(
        root_unions=False,
        bare_unions=True,
        tuples=False,
        recursion=False,
        keywords=(*_STRUCTURE, *_REFERENCES, "const", "default", "format", "pattern"),
        formats=(*COMMON_FORMATS, "uri"),
        patterns="simple",
        enum_types=("string", "number", "boolean", "null"),
        strict=True,
        max_optional=24,
        max_unions=16,
    ),
    "gemini": _GEMINI,
    "xai": replace(_OPENAI_OUTPUT, recursion=False),
    # A rejected answer schema costs one call, and is then asked for in words. So unlike a tool's,
    # it need not keep to the narrowest limits, which would deny it to servers that take it.
    "portable": _OPENAI_OUTPUT,
}
