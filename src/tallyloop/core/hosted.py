"""The tools that a provider runs on its own servers, and which of them a model can be offered.

These types are stored, so a field may be added with a default but never renamed or removed.
"""

import re
from collections.abc import Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from msgspec import Struct
from msgspec.structs import astuple, force_setattr, replace

from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import require_count
from tallyloop.core.text import excerpt, quoted

HostedName: TypeAlias = Literal["web_search", "code_execution"]
SearchOption: TypeAlias = Literal["allowed_domains", "blocked_domains", "max_uses", "location"]

HOSTED_NAMES: tuple[HostedName, ...] = ("web_search", "code_execution")
SEARCH_OPTIONS: tuple[SearchOption, ...] = (
    "allowed_domains",
    "blocked_domains",
    "max_uses",
    "location",
)
# A budget allows for this many searches in a call that has no `max_uses`. Anthropic pauses there.
USUAL_MOST_SEARCHES = 10

_DOMAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9.-]*(/\S*)?")


class _Setting(Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """Like `Value`, which cannot be imported here because the prompt prefix needs this module."""


class Location(_Setting, frozen=True, kw_only=True):
    """Roughly where the user is, so that a web search can prefer local results.

    Attributes:
        city: Such as "Lyon".
        region: Such as "Rhône".
        country: A two-letter ISO code, such as "FR".
        timezone: An IANA name, such as "Europe/Paris".

    Raises:
        ConfigError: No field is given, one is not text, or `country` is not such a code.
    """

    city: str = ""
    region: str = ""
    country: str = ""
    timezone: str = ""

    def __post_init__(self) -> None:
        fields = astuple(self)
        if not any(fields) or any(type(field) is not str for field in fields):
            raise ConfigError("A Location needs a city, region, country or timezone, as text.")
        if self.country and not re.fullmatch("[A-Z]{2}", self.country):
            given = excerpt(self.country, 60)
            raise ConfigError(f"country is a two-letter code such as 'FR', not {given!r}.")


class WebSearch(_Setting, frozen=True, kw_only=True, tag="web_search"):
    """The provider's own web search. Give it in `tools`, beside any functions.

    Attributes:
        allowed_domains: Only these domains and their subdomains are searched.
        blocked_domains: These are never searched. Give at most one of the two lists.
        max_uses: The most searches in one call to the model.
        location: Roughly where the user is.
        name: "web_search", as in `Opaque.tool`.

    Raises:
        ConfigError: An option cannot be used.

    Example:
        AgentConfig("openai:gpt-5", tools=[WebSearch(allowed_domains=["python.org"], max_uses=3)])
    """

    name: ClassVar[HostedName] = "web_search"

    allowed_domains: Sequence[str] | None = None
    blocked_domains: Sequence[str] | None = None
    max_uses: int | None = None
    location: Location | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "allowed_domains", _domains("allowed_domains", self.allowed_domains))
        blocked = _domains("blocked_domains", self.blocked_domains)
        force_setattr(self, "blocked_domains", blocked or None)
        if self.allowed_domains == ():  # Providers would take this for no restriction at all.
            raise ConfigError("allowed_domains is empty. Name a domain, or leave WebSearch out.")
        if self.allowed_domains and self.blocked_domains:
            raise ConfigError("Give WebSearch allowed_domains or blocked_domains, not both.")
        if self.max_uses is not None:
            require_count("max_uses", self.max_uses, least=1)
        if not isinstance(self.location, Location | None):
            raise ConfigError("location must be a Location, such as Location(country='FR').")


class CodeExecution(_Setting, frozen=True, tag="code_execution"):
    """The provider's own sandbox, in which the model runs code. Give it in `tools`.

    Attributes:
        name: "code_execution", as in `Opaque.tool`.
    """

    name: ClassVar[HostedName] = "code_execution"


HostedTool: TypeAlias = WebSearch | CodeExecution


def _domains(option: str, given: object) -> tuple[str, ...] | None:
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ConfigError(f"{option} must be a list, such as ['python.org'].")
    domains = tuple(given)
    for domain in domains:
        if type(domain) is not str or not _DOMAIN.fullmatch(domain):
            raise ConfigError(
                f"{option} has {quoted(domain)}. Write a domain in ASCII, with no "
                "scheme or wildcard, such as 'python.org'."
            )
    return domains


class HostedSupport(NamedTuple):
    """What one model can do with hosted tools. By default it has none.

    Attributes:
        tools: The names of those that it has.
        search_options: The options of `WebSearch` that it honours.
        with_functions: Whether one request may have both these and the agent's own tools.
        with_schema: Whether it may use them while it is bound to the schema of an answer.
        tokens_per_tool: The input tokens that the provider adds to describe each.
    """

    tools: tuple[HostedName, ...] = ()
    search_options: tuple[SearchOption, ...] = ()
    with_functions: bool = True
    with_schema: bool = False
    tokens_per_tool: int = 0


class Unmet(NamedTuple):
    """Something that was asked of a model, and that it cannot do.

    Attributes:
        problem: What that is, as a phrase that follows the model's name.
        left_out: The tool or option that the model is therefore not sent.
    """

    problem: str
    left_out: str


def fit(
    offered: tuple[HostedTool, ...], support: HostedSupport, *, has_functions: bool
) -> tuple[tuple[HostedTool, ...], list[Unmet]]:
    """Return as much of `offered` as a model can be sent, and what had to be left out.

    A search whose domains cannot be restricted is left out whole, and never widened.
    """
    kept: list[HostedTool] = []
    unmet: list[Unmet] = []
    for tool in offered:
        if problem := _why_not(tool, support, has_functions):
            unmet.append(Unmet(problem, type(tool).__name__))
            continue
        for option in _unmet_options(tool, support):
            unmet.append(Unmet(f"cannot search with {option}", option))
            tool = replace(tool, **{option: None})
        kept.append(tool)
    return tuple(kept), unmet


def _why_not(tool: HostedTool, support: HostedSupport, has_functions: bool) -> str:
    """Return why the tool cannot be offered at all, or "" if it can."""
    if tool.name not in support.tools:
        return f"has no hosted {type(tool).__name__}"
    if has_functions and not support.with_functions:
        return f"cannot use {type(tool).__name__} beside the agent's own tools"
    for option in _unmet_options(tool, support):
        if option in ("allowed_domains", "blocked_domains"):
            return f"cannot search with {option}"
    return ""


def _unmet_options(tool: HostedTool, support: HostedSupport) -> list[SearchOption]:
    if not isinstance(tool, WebSearch):
        return []
    given = [option for option in SEARCH_OPTIONS if getattr(tool, option) is not None]
    return [option for option in given if option not in support.search_options]


def most_searches(offered: tuple[HostedTool, ...]) -> int:
    """Return how many searches a budget should allow for, in one call with these tools."""
    for tool in offered:
        if isinstance(tool, WebSearch):
            return tool.max_uses or USUAL_MOST_SEARCHES
    return 0
