"""Derives a tool's JSON schema, and a validator of its arguments, from a Python function.

The types come from the function's annotations, and the descriptions from its docstring.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any
from weakref import WeakKeyDictionary

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from tallyloop.core import codec
from tallyloop.core.contexts import ToolContext
from tallyloop.core.errors import ConfigError, describe_error
from tallyloop.core.text import excerpt
from tallyloop.tools.annotations import explain_undefined, parameters_of, type_of
from tallyloop.tools.context_parameters import ContextParameter, context_parameter
from tallyloop.tools.descriptions import (
    SchemaWithoutTitles,
    about_function,
    described,
    joined,
    texts_in,
)
from tallyloop.tools.options import unwrap_partials

_PROBLEMS_SHOWN = 10


class Signature:
    """The parameters of a tool's function, as a JSON schema and as a validator of arguments.

    Attributes:
        names: The parameters that the model supplies, by their names in Python.
        context_names: The parameters that are given a `ToolContext` or a `RunContext`.
        needs_deps: Whether one of those declares a type of `deps` that `None` does not fit.
        description: The function's docstring, without its entries for parameters.
        schema: The JSON schema of the arguments.

    Raises:
        ConfigError: The function's parameters cannot be described in JSON.
    """

    # It is nested so that a caller can catch it without importing this module, and so pydantic.
    class InvalidArguments(Exception):
        """A call's arguments do not fit the schema. The message is for the model to read."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        try:
            self._inspect(name, function)
        except NameError as error:
            raise ConfigError(
                f"The tool {name!r} has no JSON schema, because an annotation "
                f"{explain_undefined(error)}"
            ) from error
        except Exception as error:
            raise ConfigError(
                f"The tool {name!r} has no JSON schema ({excerpt(describe_error(error), 200)}). "
                "Give it named parameters with types that pydantic can read from JSON."
            ) from error

    def _inspect(self, name: str, function: Callable[..., Any]) -> None:
        """Sort the parameters into contexts and arguments, and describe the arguments."""
        target, bound = unwrap_partials(function)
        if inspect.isclass(target):
            raise TypeError("it is a class, not a function")
        annotated = _annotated_function(target)

        # What a partial has bound is the developer's choice, so the model may not override it.
        parameters = parameters_of(function)
        self._parameters = [parameter for parameter in parameters if parameter.name not in bound]
        self._contexts: dict[str, ContextParameter] = {}
        hints = {}
        for parameter in self._parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"it takes {parameter}")
            if context := context_parameter(annotated, parameter.name):
                self._contexts[parameter.name] = context
            else:
                hints[parameter.name] = _with_default(type_of(annotated, parameter.name), parameter)
        self.names = set(hints)
        self.context_names = set(self._contexts)
        self.needs_deps = any(context.needs_deps for context in self._contexts.values())

        keys = _keys_of(hints)
        self._keys = {key for choices in keys.values() for key in choices}
        self._model = _arguments_model(name, hints, keys)

        schema = self._model.model_json_schema(schema_generator=SchemaWithoutTitles)
        schema.pop("title", None)

        documented = {each.name for each in parameters_of(target)} | self._keys | bound
        docstring = about_function(function, documented)
        self.description = joined(docstring.text, _about_result(annotated))
        properties = schema["properties"]
        for shown, *others in keys.values():
            if shown in properties:  # `SkipJsonSchema` hides a parameter.
                entries = [docstring.entries.get(key) for key in (shown, *others)]
                properties[shown] = described(properties[shown], *entries)
        self.schema = SchemaWithoutTitles().sort(schema)

    def read(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Validate a call's arguments, and return a value for each of `names`.

        The values are new objects, so a tool that changes them does not change the history.

        Raises:
            InvalidArguments: The arguments do not fit the schema.
        """
        for key in arguments:
            if key not in self._keys:
                raise self.InvalidArguments(f"there is no parameter {excerpt(key, 80)!r}")
        try:
            validated = self._validate(codec.dumps(arguments))
        except ValidationError as error:
            raise self.InvalidArguments(problems_in(error, "arguments")) from None
        values = {}
        for parameter in self._parameters:
            name = parameter.name
            if name not in self.names:
                continue
            given = f"field_{name}" in validated.model_fields_set
            if given or not _has_plain_default(parameter):
                values[name] = getattr(validated, f"field_{name}")
            else:
                # Python passes the default object itself, whereas pydantic would pass a copy.
                values[name] = parameter.default
        return values

    def bind(
        self, arguments: dict[str, Any], context: ToolContext
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and the keyword arguments with which to call the function.

        Raises:
            InvalidArguments: The arguments do not fit the schema.
        """
        keywords = self.read(arguments)
        for name, wanted in self._contexts.items():
            keywords[name] = context.run if wanted.is_run_context else context
        positional = []
        for parameter in self._parameters:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(keywords.pop(parameter.name))
        return positional, keywords

    def _validate(self, arguments: bytes) -> BaseModel:
        if b"\\ud" in arguments:  # this may be a lone surrogate, which pydantic's parser refuses
            return self._model.model_validate(codec.loads(arguments, codec.ANY))
        return self._model.model_validate_json(arguments)


def problems_in(error: ValidationError, whole: str) -> str:
    """Describe a validation error to the model, without repeating the input that it wrote.

    `whole` is what to call the entire value, for a problem that is in no particular field.
    """
    problems = []
    for problem in error.errors(include_url=False, include_input=False)[:_PROBLEMS_SHOWN]:
        location = ".".join(str(step) for step in problem["loc"])
        problems.append(f"{location or whole}: {problem['msg']}")
    return "; ".join(problems)


# Each function's signatures, by the tool's name and the function's docstring.
_cache: WeakKeyDictionary[Callable[..., Any], dict[tuple[str, str | None], Signature]] = (
    WeakKeyDictionary()
)


def signature_of(name: str, function: Callable[..., Any]) -> Signature:
    """Return a function's `Signature`, from a cache if it is a plain function.

    Building a schema is slow, and a service may make a session with the same tools for every
    request that it handles.
    """
    if not inspect.isfunction(function):
        return Signature(name, function)
    known = _cache.setdefault(function, {})
    key = (name, function.__doc__)
    if key not in known:
        known[key] = Signature(name, function)
    return known[key]


def _arguments_model(
    name: str, hints: dict[str, Any], keys: dict[str, list[str]]
) -> type[BaseModel]:
    """Return a pydantic model with a field for each parameter, which is read from its `keys`.

    Raises:
        NameError: A nested type uses an undefined name.
    """
    # pydantic reserves names such as "schema", "json" and "_id", so each field has a prefix,
    # and the names that a call may use are its aliases.
    fields: dict[str, Any] = {
        f"field_{each}": Annotated[hint, Field(validation_alias=AliasChoices(*keys[each]))]
        for each, hint in hints.items()
    }
    config = ConfigDict(extra="forbid")
    # As one of pydantic's own classes, it is not searched for source code, which it lacks.
    model: type[BaseModel] = create_model(name, __config__=config, __module__="pydantic", **fields)
    model.model_rebuild()
    return model


def _annotated_function(target: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that has a callable's annotations."""
    if inspect.isroutine(target):
        return target
    inner: Callable[..., Any] = inspect.unwrap(target)  # A decorator may be an object.
    return inner if inspect.isroutine(inner) else type(inner).__call__


def _has_plain_default(parameter: inspect.Parameter) -> bool:
    return parameter.default is not parameter.empty and not isinstance(parameter.default, FieldInfo)


def _with_default(hint: Any, parameter: inspect.Parameter) -> Any:
    """Return a parameter's type with its default, which may be a `Field`, as metadata."""
    if isinstance(parameter.default, FieldInfo):
        return Annotated[hint, parameter.default]
    if parameter.default is parameter.empty or parameter.default is ...:
        return hint
    return Annotated[hint, Field(default=parameter.default)]


def _keys_of(hints: dict[str, Any]) -> dict[str, list[str]]:
    """Return the keys under which a call may give each parameter. The schema shows the first."""
    keys = {name: _aliases_in(hint) or [name] for name, hint in hints.items()}
    taken = [key for choices in keys.values() for key in set(choices)]
    for key in taken:
        if taken.count(key) > 1:
            raise TypeError(f"two of its parameters have the name or alias {key!r}")
    # A parameter that has an alias may also be given by its name, unless that is another's alias.
    for name, own in keys.items():
        if name not in taken:
            own.append(name)
    return keys


def _aliases_in(hint: Any) -> list[str]:
    """Return the aliases of the last `Field` that has any. A path into an object is not one."""
    for item in reversed(getattr(hint, "__metadata__", ())):
        if isinstance(item, FieldInfo) and (alias := item.validation_alias):
            choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
            return [choice for choice in choices if isinstance(choice, str)]
    return []


def _about_result(function: Callable[..., Any]) -> str:
    """Return what a function's return annotation says in words, if it can be evaluated."""
    with suppress(Exception):
        hint = type_of(function, "return")
        fields = [each for each in getattr(hint, "__metadata__", ()) if isinstance(each, FieldInfo)]
        if text := joined(*(field.description for field in fields), *texts_in(hint)):
            return f"Returns: {text}"
    return ""
