"""`Target`, which says what model a request is for, and with what settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from tallyloop.core.codec import dumps_for_wire
from tallyloop.core.documents import PdfSupport
from tallyloop.core.errors import ConfigError
from tallyloop.core.limits import require_count, require_seconds
from tallyloop.core.names import HEADER_NAME
from tallyloop.core.request import Request
from tallyloop.core.usage import Price
from tallyloop.models.profiles.profile import Facts, ModelProfile, nearest_effort
from tallyloop.models.providers import Provider

if TYPE_CHECKING:
    from tallyloop.models.credentials import CredentialSource

# The encoders write these fields, and the user's `extra_body` may not replace them.
_RESERVED_FIELDS = ("messages", "input", "contents", "stream")
# Where a request needs an output cap and the user has set none, it has to cover the reasoning too.
_USUAL_OUTPUT_CAP = 16_384
_OUTPUT_CAP_BY_EFFORT = {"high": 32_000, "xhigh": 64_000, "max": 64_000}
# These ARNs end in a model's id. Any other ends in the id of a resource of the user's.
_ARN_OF_MODEL = re.compile(r"arn:.*:(foundation-model|inference-profile)/")


@dataclass(frozen=True, kw_only=True)
class Target:
    """A model and its settings. Apart from the request, this is all that an encoder is given.

    The attributes that are not listed here are the arguments of `open_model`, with the provider's
    defaults filled in.

    Attributes:
        provider: The provider that the spec names.
        name: The model's name, as its server knows it.
        headers: The headers of every request, named in lower case. They include the key.
        credentials: The source of a token or of signing keys, which are not among `headers`.
        location: On Vertex AI, the location, if requests must name it and the project.
        overrides: The fields of the profile that the user has set.
        profile: What the model accepts, as far as that is known so far. `HttpModel` fills it in.
        refused_pdfs: The digests of the PDFs that the provider has rejected.

    Raises:
        ConfigError: A setting is invalid.
    """

    provider: Provider
    name: str
    base_model: str | None
    context_window: int | None
    max_output_tokens: int | None
    effort: str | None
    temperature: float | None
    tool_choice: str
    store: bool
    prompt_cache: bool | Literal["1h"]
    price: Price | None
    max_truncated_resumes: int
    max_in_flight: int | None
    progress_timeout: float
    trailing_timeout: float
    ca_file: str | None
    extra_body: Mapping[str, Any]
    auth_header: str
    headers: Mapping[str, str] = field(repr=False)
    overrides: Facts
    profile: ModelProfile = field(default_factory=ModelProfile)
    credentials: "CredentialSource | None" = field(default=None, repr=False)
    project: str | None = None
    location: str | None = None
    refused_pdfs: frozenset[str] = frozenset()

    @property
    def origin(self) -> str:
        """The model's `provider:name`, which each of its replies is marked with."""
        return f"{self.provider.name}:{self.name}"

    @property
    def known_as(self) -> str:
        """The name by which the model's profile and price are looked up."""
        name = self.base_model or self.name
        if self.provider.cloud == "gcp":
            return name.partition("@")[0]  # The rest is a version.
        return name.rpartition("/")[2] if name.startswith("arn:") else name

    @property
    def needs_base_model(self) -> bool:
        """Whether its name is an ARN that does not say which model it stands for."""
        is_arn = self.name.startswith("arn:")
        return is_arn and not self.base_model and not _ARN_OF_MODEL.match(self.name)

    @cached_property
    def effort_to_send(self) -> str | None:
        """The user's effort, or the nearest that the model takes."""
        return nearest_effort(self.effort, self.profile) if self.effort else None

    @cached_property
    def temperature_to_send(self) -> float | None:
        """The user's temperature, if the model takes one."""
        return self.temperature if self._allows(self.profile.temperature) else None

    @cached_property
    def can_force_tools(self) -> bool:
        """Whether the model can be made to call a tool."""
        return self._allows(self.profile.forced_tools)

    @cached_property
    def caching(self) -> str:
        """How to ask for the prompt to be cached. With "automatic" nothing is sent."""
        return self.profile.caching if self.prompt_cache else "automatic"

    @cached_property
    def pdf_support(self) -> PdfSupport:
        """What the model takes of PDFs, by its profile and by what it has rejected."""
        profile = self.profile
        return PdfSupport(
            native=profile.pdfs,
            page_tokens=profile.pdf_page_tokens,
            counts_text=profile.pdf_text_counts,
            max_pages=profile.max_pdf_pages,
            max_bytes=profile.max_pdf_bytes,
            max_file_bytes=profile.max_pdf_file_bytes,
            max_files=profile.max_pdfs,
            refused=self.refused_pdfs,
        )

    @cached_property
    def usual_output_cap(self) -> int:
        """The output cap for a request that needs one, when the user has set none."""
        cap = _OUTPUT_CAP_BY_EFFORT.get(self.effort_to_send or "", _USUAL_OUTPUT_CAP)
        return min(cap, self.profile.max_output_tokens or cap)

    def output_cap(self, request: Request | None = None) -> int | None:
        """Return the budget's or the user's output cap, if any, within what the model takes."""
        cap = (request and request.max_output_tokens) or self.max_output_tokens
        if cap is None:
            return None
        return min(cap, self.profile.max_output_tokens or cap)

    @cached_property
    def settings_not_kept(self) -> list[str]:
        """A phrase for each setting of the user's that the model is not sent as it was given."""
        notes = []
        if self.effort and self.effort_to_send != self.effort:
            instead = repr(self.effort_to_send) if self.effort_to_send else "no effort"
            notes.append(f"does not take effort={self.effort!r}, so it is sent {instead}")
        if self.temperature != self.temperature_to_send:
            notes.append("takes no temperature with these settings, so it is sent none")
        if self.tool_choice not in ("auto", "none") and not self.can_force_tools:
            notes.append("cannot be made to call a tool, so it chooses for itself")
        if self.output_cap() != self.max_output_tokens:
            notes.append(f"writes at most {self.output_cap():,} tokens, so that is its output cap")
        return notes

    def _allows(self, rule: bool | Literal["unless_reasoning"]) -> bool:
        if rule != "unless_reasoning":
            return rule
        if self.effort_to_send is None:
            return not self.profile.reasons_by_default
        return self.effort_to_send == "none"

    def __post_init__(self) -> None:
        if self.context_window is not None:
            require_count("context_window", self.context_window, least=1)
        if self.max_output_tokens is not None:
            require_count("max_output_tokens", self.max_output_tokens, least=1)
        require_count("max_truncated_resumes", self.max_truncated_resumes, least=0)
        if self.max_in_flight is not None:
            require_count("max_in_flight", self.max_in_flight, least=1)
        require_seconds("progress_timeout", self.progress_timeout)
        require_seconds("trailing_timeout", self.trailing_timeout)
        if not isinstance(self.effort, str | None) or not isinstance(self.tool_choice, str):
            raise ConfigError("effort and tool_choice are words, such as 'low' and 'required'.")
        if self.prompt_cache not in (True, False, "1h"):
            raise ConfigError("prompt_cache must be True, False or '1h'.")
        if not isinstance(self.price, Price | None):
            raise ConfigError("price must be a Price, such as Price(input='2.50', output='10').")
        for name, value in self.headers.items():
            _check_header(name, value)
        if self.credentials is not None:
            _check_header(self.auth_header, "")
        _check_extra_body(self.extra_body)


def _check_header(name: str, value: object) -> None:
    if not HEADER_NAME.fullmatch(name):
        raise ConfigError(f"{name!r} cannot be a header's name.")
    # The value may be a key, so the message never shows it.
    if not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise ConfigError(
            f"The key or value for the header {name!r} holds characters that a header "
            "cannot carry. Copy it again."
        )


def _check_extra_body(extra_body: Mapping[str, Any]) -> None:
    for name in _RESERVED_FIELDS:
        if name in extra_body:
            raise ConfigError(f"extra_body cannot set {name!r}, which tallyloop writes itself.")
    try:
        dumps_for_wire(dict(extra_body))
    except TypeError as error:
        raise ConfigError(f"extra_body must hold only JSON values: {error}.") from None
