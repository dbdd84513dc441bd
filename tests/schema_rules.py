"""What providers document, or say in their errors, about schemas. It shares no code with src/.

`tool_faults` and `output_faults` list the rules that a schema breaks. docs/reference/schemas.md has
the sources.
"""

import re
import warnings

from jsonschema import Draft202012Validator

META = Draft202012Validator(Draft202012Validator.META_SCHEMA)
MOST_TOOLS = {"gemini": 512, "xai": 200}
GEMINI_KEYWORDS = {
    *("$anchor", "$defs", "$id", "$ref", "additionalProperties", "anyOf", "description", "enum"),
    *("format", "items", "maxItems", "maximum", "minItems", "minimum", "oneOf", "prefixItems"),
    *("properties", "propertyOrdering", "required", "title", "type"),
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "discriminator"}


def parts(schema):
    """Every schema inside this one, and itself. `true` and `false` are not among them."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas"):
        for inner in schema.get(keyword, {}).values():
            yield from parts(inner)
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        for inner in schema.get(keyword, []):
            yield from parts(inner)
    for keyword in ("items", "additionalProperties", "not", "if", "then", "else", "contains"):
        yield from parts(schema.get(keyword))


def follow(root, reference):
    if reference == "#":
        return root
    found = re.fullmatch(r"#/\$defs/([^/]+)", reference)
    return found and root.get("$defs", {}).get(found[1])


def is_recursive(root):
    def uses(schema):
        own = {key: value for key, value in schema.items() if key != "$defs"}
        return {part["$ref"] for part in parts(own) if "$ref" in part}

    # Whatever can still be reached after more steps than there are definitions is in a cycle.
    reached = uses(root)
    for _ in range(len(root.get("$defs", ())) + 1):
        reached = {used for each in reached for used in uses(follow(root, each) or {})}
    return bool(reached)


def is_type(part, name):
    return name == part.get("type") or name in part.get("type", ())


def plain_regex(pattern):
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except re.error:
        return False
    return not re.search(r"\(\?<?[=!]", pattern)


def everyone(root):
    yield from (f"not draft 2020-12: {error.message}" for error in META.iter_errors(root))
    if root.get("type") != "object":
        yield "the root is not an object"
    for keyword in root.keys() & {"oneOf", "anyOf", "allOf"}:
        yield f"{keyword} at the root"
    for part in parts(root):
        if "$ref" in part and follow(root, part["$ref"]) is None:
            yield f"unresolved reference {part['$ref']}"


def names_match(root, pattern):
    for part in parts(root):
        for name in part.get("properties", ()):
            if not re.fullmatch(pattern, name):
                yield f"property name {name!r}"


def arrays_have_items(root):
    for part in parts(root):
        if is_type(part, "array") and not isinstance(part.get("items"), dict):
            yield "array schema missing items"


def required_are_declared(root):
    for part in parts(root):
        if set(part.get("required", ())) - set(part.get("properties", ())):
            yield "a required property is not defined"


def no_boolean_properties(root):
    for part in parts(root):
        if any(isinstance(inner, bool) for inner in part.get("properties", {}).values()):
            yield "a property's schema is a boolean"


def bare_references(root):
    for part in parts(root):
        if "$ref" in part and any(not key.startswith("$") for key in part):
            yield "a keyword beside $ref"


def openai(root):
    if root.keys() & {"enum", "not"}:
        yield "enum or not at the root"
    if "properties" not in root:
        yield "object schema missing properties"
    yield from arrays_have_items(root)
    for part in parts(root):
        for pattern in (part.get("pattern", ""), *part.get("patternProperties", ())):
            if not plain_regex(pattern):
                yield f"pattern {pattern}"


def anthropic(root):
    yield from names_match(root, r"[a-zA-Z0-9_.-]{1,64}")


def gemini_subset(root):
    if is_recursive(root):
        yield "recursive"
    yield from bare_references(root)
    yield from arrays_have_items(root)
    yield from required_are_declared(root)
    for part in parts(root):
        if any(type(choice) not in (str, int, float) for choice in part.get("enum", ())):
            yield "an enum of something but strings and numbers"


def gemini(root):
    yield from gemini_subset(root)
    yield from names_match(root, r"[A-Za-z_][A-Za-z0-9_]{0,63}")
    for part in parts(root):
        yield from (f"keyword {keyword}" for keyword in part.keys() - GEMINI_KEYWORDS)


def xai(root):
    if is_recursive(root):
        yield "recursive"
    yield from no_boolean_properties(root)
    for part in parts(root):
        if part.keys() & {"minContains", "maxContains"} or part.get("enum") == []:
            yield "a rejected keyword"


def moonshot(root):
    yield from bare_references(root)
    yield from required_are_declared(root)
    for part in parts(root):
        if "anyOf" in part and "type" in part:
            yield "type beside anyOf"
        if isinstance(part.get("items"), list | bool):
            yield "items must be an object"


def portable(root):
    """Those of all the others, of llama.cpp and Ollama, and of Gemini's OpenAPI subset."""
    for check in (openai, anthropic, gemini_subset, xai, moonshot):
        yield from check(root)
    for part in parts(root):
        if "$ref" in part or isinstance(part.get("type"), list):
            yield "a reference or a list of types"
        if not re.fullmatch(r"\^.*\$", part.get("pattern", "^$")):
            yield "an unanchored pattern"
        if any(part.get(key, 0) >= 2000 for key in ("maxLength", "minLength", "maxItems")):
            yield "too many repetitions for a grammar"
        if any(not isinstance(choice, str) for choice in part.get("enum", ())):
            yield "an enum of something but strings"


TOOL_CHECKS = {
    check.__name__: check for check in (openai, anthropic, gemini, xai, moonshot, portable)
}


def tool_faults(provider, schema):
    return list(everyone(schema)) or list(TOOL_CHECKS[provider](schema))


def nesting(schema):
    inside = [*schema.get("properties", {}).values(), *schema.get("anyOf", ())]
    inside += [schema["items"]] if "items" in schema else []
    return ("properties" in schema) + max(map(nesting, inside), default=0)


def openai_output(root, strict):
    yield from arrays_have_items(root)
    if not strict:
        return
    yield from bare_references(root)
    objects = [part for part in parts(root) if is_type(part, "object")]
    enums = [part["enum"] for part in parts(root) if "enum" in part]
    for part in objects:
        if part.get("additionalProperties") is not False:
            yield "an open object"
        if set(part.get("required", ())) != set(part.get("properties", ())):
            yield "an optional property"
    if sum(len(part.get("properties", ())) for part in objects) > 5000 or nesting(root) > 10:
        yield "too large"
    if sum(map(len, enums)) > 1000:
        yield "too many enum values"
    if any(len(enum) > 250 and sum(len(str(x)) for x in enum) > 15_000 for enum in enums):
        yield "too long an enum"


def anthropic_output(root, strict):
    if is_recursive(root):
        yield "recursive"
    for part in parts(root):
        if is_type(part, "object") and part.get("additionalProperties") is not False:
            yield "an open object"
        if part.keys() & {"oneOf", "not", "minimum", "maximum", "maxLength", "maxItems"}:
            yield "an unsupported keyword"
        if "anyOf" in part and part.keys() - ANNOTATIONS - {"anyOf"}:
            yield "a keyword beside anyOf"
    if sum("anyOf" in part or isinstance(part.get("type"), list) for part in parts(root)) > 16:
        yield "too many unions"


def gemini_output(root, strict):
    yield from gemini_subset(root)
    for part in parts(root):
        yield from (f"keyword {keyword}" for keyword in part.keys() - GEMINI_KEYWORDS)


def xai_output(root, strict):
    yield from xai(root)


OUTPUT_CHECKS = {
    "openai": openai_output,
    "anthropic": anthropic_output,
    "gemini": gemini_output,
    "xai": xai_output,
    "portable": openai_output,
}


def output_faults(provider, output):
    schema = output.schema
    return list(everyone(schema)) or list(OUTPUT_CHECKS[provider](schema, output.strict))
