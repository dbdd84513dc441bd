"""`open_model`, which turns a `provider:name` spec and its options into a model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from msgspec.structs import asdict

from tallyloop.core.errors import ConfigError
from tallyloop.core.text import require_name
from tallyloop.core.usage import Price
from tallyloop.models import endpoint
from tallyloop.models.access import Access, ApiKey, find_access
from tallyloop.models.http_model import HttpModel
from tallyloop.models.local.model import LocalModel
from tallyloop.models.profiles.profile import ModelProfile
from tallyloop.models.providers import LOCAL, PROVIDERS, Provider, provider_for
from tallyloop.models.target import Target
from tallyloop.models.wires import WIRES

_keys_are_optional = ContextVar("tallyloop_keys_optional", default=False)
# This stands in for an address that is missing. The domain is reserved, so no server has it.
_NOWHERE = "https://no-address.invalid/v1"


@contextmanager
def keys_optional() -> Iterator[None]:
    """Within the block, `open_model` needs no key, address, region or project."""
    earlier = _keys_are_optional.set(True)
    try:
        yield
    finally:
        _keys_are_optional.reset(earlier)


def open_model(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: ApiKey | None = None,
    region: str | None = None,
    project: str | None = None,
    location: str | None = None,
    base_model: str | None = None,
    profile: Mapping[str, Any] | ModelProfile | None = None,
    context_window: int | None = None,
    max_output_tokens: int | None = None,
    effort: str | None = None,
    temperature: float | None = None,
    tool_choice: str = "auto",
    images: bool | None = None,
    store: bool = False,
    prompt_cache: bool | Literal["1h"] = True,
    always_send_reasoning: bool | None = None,
    api_version: str = "2023-06-01",
    auth_header: str | None = None,
    price: Price | None = None,
    max_truncated_resumes: int = 3,
    max_in_flight: int | None = None,
    progress_timeout: float = 600.0,
    trailing_timeout: float = 5.0,
    ca_file: str | os.PathLike[str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    extra_headers: Mapping[str, str] | None = None,
) -> HttpModel:
    """Return the model that `spec` names. This sends nothing and needs no event loop.

    One model can serve any number of sessions, threads and event loops. When it meets a rate limit,
    they all wait.

    Args:
        spec: `provider:name`, such as `anthropic:claude-sonnet-5`. It may also be `local` for the
            bundled model, `local:smollm2` for the other, or `local:PATH.gguf` for your own.
        base_url: The server's address, with its version segment. The default is the provider's.
        api_key: A key, or a plain or async function that returns a token. That is called before
            each request, unless it returns the token and its expiry as a pair. The default is the
            provider's usual environment variable, and on a cloud then its usual credentials. With
            `base_url`, a key is optional, and `""` sends none.
        region: For Bedrock only. The default is an ARN's, `AWS_REGION` or the AWS profile's.
        project: For Vertex AI only. The default is `GOOGLE_CLOUD_PROJECT` or the credentials'.
        location: For Vertex AI only. The default is `GOOGLE_CLOUD_LOCATION` or `global`.
        base_model: The model that an Azure deployment or a gateway's alias stands for, such as
            `gpt-5`. Its profile and its price then apply.
        profile: Fields of the `ModelProfile` to override, such as `{"temperature": False}`, or a
            whole profile. Nothing that a server says changes them.
        context_window: The size of the window in tokens. By default the server is asked for it.
        max_output_tokens: The cap on each reply.
        effort: How much the model reasons: `none`, `minimal`, `low`, `medium`, `high`, `xhigh` or
            `max`. A model that lacks the level is sent its nearest.
        temperature: The sampling temperature. The default is the server's.
        tool_choice: `auto`, `none`, `required` or a tool's name. The last two apply only to the
            first call after an input, because otherwise the run could never end.
        images: False sends a short note in place of each image. The default is the profile's.
        store: For Responses only. True lets the server store the history, so that each request
            carries only what is new.
        prompt_cache: For models that cache a prompt only when they are asked to. True asks for the
            provider's usual time, and `"1h"` asks Claude for an hour.
        always_send_reasoning: For Chat Completions only. True sends every earlier reply back with a
            `reasoning_content` field.
        api_version: For Anthropic only. It is sent as the `anthropic-version` header.
        auth_header: The header that carries the key. `Authorization` sends it as a bearer token.
        price: The rates to book calls at, in place of the published ones.
        max_truncated_resumes: How many times in a row a reply that hits the output cap is
            continued.
        max_in_flight: The most requests that this model object has under way at once, over all the
            sessions that share it. Others queue in order. By default there is no bound.
        progress_timeout: The seconds that a call may go without new content before it fails.
        trailing_timeout: The seconds to wait for the token counts once the reply has finished.
        ca_file: The certificates to trust, in place of the system's.
        extra_body: Fields to add to each request. Objects merge, and `tools` are added to ours.
        extra_headers: Headers to add to each request.

    Raises:
        ConfigError: The spec names no known provider or no model, a key, base URL, region or
            project that is needed is missing, or an option is invalid.

    Example:
        model = open_model("ollama:qwen3", context_window=32_768)
        print(Session(model).ask_sync("Hello").text)
    """
    provider, name = resolve_spec(spec)
    if store and not WIRES[provider.protocol].can_store:
        raise ConfigError(f"store=True needs the Responses protocol, which {spec} lacks.")
    try:
        access = find_access(
            provider,
            name,
            base_url,
            api_key=api_key,
            auth_header=auth_header,
            extra_headers=extra_headers or (),
            region=region,
            project=project,
            location=location,
        )
    except ConfigError:
        if not _keys_are_optional.get():
            raise
        access = find_access(provider, name, _NOWHERE, api_key="")
    _require_key(provider, access, base_url, extra_headers)

    overrides = _overrides_in(profile)
    if images is not None:
        overrides["images"] = bool(images)
    if always_send_reasoning is not None:
        overrides["always_send_reasoning"] = bool(always_send_reasoning)
    # The window has one owner, whichever way it was given.
    window_in_profile = overrides.pop("context_window", None)
    if context_window is None:
        context_window = window_in_profile
    target = Target(
        provider=provider,
        name=name,
        base_model=_without_provider(base_model),
        overrides=overrides,
        context_window=context_window,
        max_output_tokens=max_output_tokens,
        effort=effort,
        temperature=temperature,
        tool_choice=tool_choice,
        store=store,
        prompt_cache=prompt_cache,
        price=price,
        max_truncated_resumes=max_truncated_resumes,
        max_in_flight=max_in_flight,
        progress_timeout=progress_timeout,
        trailing_timeout=trailing_timeout,
        ca_file=None if ca_file is None else os.fspath(ca_file),
        extra_body=dict(extra_body or {}),
        auth_header=auth_header or provider.auth_header,
        headers=_headers(provider, access, api_version, extra_headers or {}),
        credentials=access.credentials,
        project=access.project,
        location=access.location,
    )
    if access.url is not None:
        return HttpModel(target, access.url)
    if base_url:
        raise ConfigError("local starts its own server. For yours, use chat:NAME with base_url.")
    return LocalModel(target)


def _require_key(
    provider: Provider,
    access: Access,
    base_url: str | None,
    extra_headers: Mapping[str, str] | None,
) -> None:
    """Raise `ConfigError` if requests would go to the provider's own server with no key."""
    # Another server may need no key, and the user's own headers may carry one.
    key_is_optional = base_url or extra_headers or endpoint.base_url_in_environment(provider)
    needs_key = provider.needs_key and not _keys_are_optional.get()
    if needs_key and not (access.key_header or access.credentials or key_is_optional):
        source = provider.key_variables[0] if provider.key_variables else "api_key="
        raise ConfigError(f"No API key for {provider.name}. Set {source}.")


def _headers(
    provider: Provider, access: Access, api_version: str, extra_headers: Mapping[str, str]
) -> dict[str, str]:
    """Return the headers of every request, named in lower case. The user's override the others."""
    headers = access.key_header | endpoint.headers_in_environment(provider)
    version_header = WIRES[provider.protocol].version_header
    if version_header and not provider.version_in_body:
        headers[version_header] = api_version
    return {name.lower(): value for name, value in (*headers.items(), *extra_headers.items())}


def _without_provider(base_model: str | None) -> str | None:
    """Return the name of a base model, which may be written as a spec such as "openai:gpt-5"."""
    if base_model is None:
        return None
    require_name("base_model", base_model)
    provider, name = split_spec(base_model)
    return name if provider in PROVIDERS and name else base_model.strip()


def _overrides_in(profile: Mapping[str, Any] | ModelProfile | None) -> dict[str, Any]:
    if isinstance(profile, ModelProfile):
        return asdict(profile)
    if not isinstance(profile, Mapping | None):
        raise ConfigError("profile is a dictionary of fields, such as {'temperature': False}.")
    return dict(profile or {})


def split_spec(spec: str) -> tuple[str, str]:
    """Return the provider's name in lower case and the model's name, without checking either."""
    prefix, _, name = spec.partition(":")
    return prefix.strip().lower(), name.strip()


def resolve_spec(spec: str) -> tuple[Provider, str]:
    """Return the provider that `spec` names, and the model's name. No key is needed for this.

    Raises:
        ConfigError: The spec names no known provider, or no model.
    """
    require_name("A model spec", spec)
    prefix, name = split_spec(spec)
    if prefix == LOCAL.name:
        return LOCAL, name
    if prefix not in PROVIDERS:
        raise ConfigError(
            f"Unknown provider {prefix!r} in the model spec {spec!r}. Write provider:name, with "
            f"one of {', '.join(PROVIDERS)}; or local."
        )
    if not name:
        raise ConfigError(f"The model spec {spec!r} names no model. Write {prefix}:NAME.")
    if PROVIDERS[prefix].cloud == "gcp":
        from tallyloop.models.clouds import gcp

        name = gcp.model_id(name)
    provider = provider_for(prefix, name)
    return provider, name.removeprefix(provider.name_prefix)
