"""Applying the command's options to the `AgentConfig` of its agent file.

Only the settings that have a flag are named here. Every other field stays as the file has it.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from tallyloop import (
    AgentConfig,
    ConfigError,
    GenerativeModel,
    Limits,
    MinimalExecutor,
    PreflightError,
    Price,
    SpendingCap,
    Toolbox,
)
from tallyloop.cli.flags import NO_LIMIT
from tallyloop.cli.options import RunOptions
from tallyloop.cli.price_flag import price_from
from tallyloop.frontend import WITHHELD_URL, models_of, provider_of, spec_of


def build_config(from_file: AgentConfig, options: RunOptions) -> AgentConfig:
    """Return the configuration for a new run, with its models open.

    Raises:
        ConfigError: An option cannot be used.
    """
    return from_file.replace(
        **model_settings(from_file, options),
        fallback=_fallbacks(from_file, options),
        **_tool_settings(from_file, options),
        limits=apply_limit_flags(from_file.limits, options),
        labels=apply_label_flags(from_file.labels, options),
        on_unknown=options.on_unknown or from_file.on_unknown,
    )


def model_settings(from_file: AgentConfig, options: RunOptions) -> dict[str, Any]:
    """Return the fields of `AgentConfig` that describe the primary model."""
    window = from_file.context_window_tokens
    replaces_model = from_file.model and options.model and options.model != from_file.model
    if options.context_window or replaces_model:
        window = None  # The file's figure would take precedence over the model's own.
    return {"model": _primary_model(from_file, options), "context_window_tokens": window}


def apply_limit_flags(limits: Limits | None, options: RunOptions) -> Limits | None:
    """Return `limits`, with each that an option names replaced."""
    flags = {
        "max_rounds": options.max_rounds,
        "max_tokens": options.max_tokens,
        "max_cost_usd": options.max_cost_usd,
        "max_seconds": options.max_seconds,
        "max_repeated_failures": options.max_repeated_failures,
        "max_tool_calls": options.max_tool_calls,
    }
    changes: dict[str, Any] = {}
    for name, value in flags.items():
        if value is not None:
            changes[name] = None if value == NO_LIMIT else value
    if options.caps:
        changes["caps"] = _apply_cap_flags(limits.caps if limits else (), options.caps)
    if not changes:
        return limits
    return replace(limits or Limits(), **changes)


def apply_label_flags(
    labels: Mapping[str, str] | None, options: RunOptions
) -> Mapping[str, str] | None:
    """Return `labels`, with those that the options give added, replaced or removed.

    The result is None if neither says anything, and the session then keeps the labels that it has.
    """
    if not options.labels:
        return labels
    merged = {**(labels or {}), **options.labels}
    return {name: value for name, value in merged.items() if value}


def with_advice_on_flags(
    error: PreflightError, options: RunOptions, config: AgentConfig
) -> ConfigError:
    """Return the error with advice on which flag to pass, in place of advice for a programmer."""
    if error.setting == "deps":
        return ConfigError(f"{error.problem} Set `deps` in the agent file.")
    if error.setting == "agent":
        return ConfigError(
            f"{error.problem} Pass an --agent file that has a handoff to the whole configuration "
            f"of {error.subject}, or whose own `name` that is."
        )
    if error.setting == "tools":
        return ConfigError(
            f"The run is waiting on {error.subject}, which is not among its tools now. "
            "Pass the --agent, --mcp or --workspace that it ran with."
        )
    if error.setting == "labels":
        return ConfigError(f"{error.problem} Pass --label {error.subject}=VALUE.")
    if error.setting == "model" and not error.subject:
        return ConfigError(
            "No model was given. Pass --model, or set `model` in the agent file. "
            "--model local needs no key and no server."
        )
    if error.subject not in map(spec_of, models_of(config)):
        return error  # The model is that of an agent behind a handoff, which no flag reaches.
    if error.setting == "model" and options.model_spec:
        price_flag = "--price"
    elif error.setting == "fallback" and options.fallback:
        price_flag = "--fallback-price"
    else:
        return error  # No flag applies to this model, so it is the agent file that must change.
    return ConfigError(
        f"{error.problem} Pass {price_flag} IN,OUT in US dollars per million tokens, "
        "or limit tokens instead."
    )


def _primary_model(from_file: AgentConfig, options: RunOptions) -> GenerativeModel | None:
    model = options.model or from_file.model
    if isinstance(model, str):
        _require_url(options.base_url, "--base-url")
        return _open_model(
            model,
            options,
            base_url=options.base_url,
            base_model=options.base_model or None,
            profile=options.profile_overrides,
            context_window=options.context_window,
            effort=options.effort or None,
            price=_price(options.price),
        )
    model_options = (
        options.base_url,
        options.base_model,
        options.profile_overrides,
        options.context_window,
        options.max_output_tokens,
        options.effort,
        options.price,
    )
    if model is not None and any(model_options):
        raise ConfigError(
            "The agent file opens its own model, so --base-url, --base-model, --profile, "
            "--context-window, --max-output-tokens, --effort and --price cannot apply. Set them "
            "there, or pass --model too."
        )
    return model


def _fallbacks(from_file: AgentConfig, options: RunOptions) -> list[GenerativeModel]:
    """Return the model of `--fallback`, or without that flag the agent file's fallbacks."""
    if options.fallback:
        _require_url(options.fallback_base_url, "--fallback-base-url")
        model = _open_model(
            options.fallback,
            options,
            base_url=options.fallback_base_url,
            api_key=_fallback_key(options),
            context_window=options.fallback_context_window,
            price=_price(options.fallback_price),
        )
        return [model]
    if options.fallback_base_url or options.fallback_context_window or options.fallback_price:
        raise ConfigError("The --fallback-... options need --fallback SPEC.")
    return [
        _open_model(model, options) if isinstance(model, str) else model
        for model in from_file.fallbacks
    ]


def _fallback_key(options: RunOptions) -> str | None:
    """Return the fallback's key. None means its provider's usual one, and "" means no key."""
    if "TALLYLOOP_FALLBACK_API_KEY" in os.environ:
        return os.environ["TALLYLOOP_FALLBACK_API_KEY"]
    both_are_chat = provider_of(options.model_spec) == provider_of(options.fallback_spec) == "chat"
    if both_are_chat and options.fallback_base_url != options.base_url:
        return ""  # The usual key is the primary server's, and must not go to another.
    return None


def _open_model(spec: str, options: RunOptions, **settings: Any) -> GenerativeModel:
    from tallyloop import open_model

    return open_model(spec, max_output_tokens=options.max_output_tokens, **settings)


def _require_url(base_url: str | None, flag: str) -> None:
    if base_url == WITHHELD_URL:
        raise ConfigError(f"Pass {flag} again. It may have contained a key, so it was not stored.")


def _price(rates: str | None) -> Price | None:
    return price_from(rates) if rates else None


def _tool_settings(from_file: AgentConfig, options: RunOptions) -> dict[str, Any]:
    """Return the fields that change when `--workspace` and `--mcp` add to the file's tools."""
    added: list[MinimalExecutor] = []
    if options.workspace:
        from tallyloop import Workspace

        added.append(Workspace(options.workspace, trust_shell=bool(options.trust_shell)))
    elif options.trust_shell:
        raise ConfigError("--trust-shell needs --workspace DIR.")
    if options.mcp:
        from tallyloop import MCPServer

        added += MCPServer.from_file(options.mcp)
    if not added:
        return {}
    settings = {"tools": Toolbox([from_file.executor, *added])}
    if from_file.advertised_tools is not None:
        advertised = AgentConfig(tools=from_file.advertised_tools).executor
        settings["advertised_tools"] = Toolbox([advertised, *added])
    return settings


def _apply_cap_flags(caps: Sequence[SpendingCap], flags: Mapping[str, str]) -> list[SpendingCap]:
    """Replace the cap that each flag names by its label and period, keeping its time zone."""
    result = list(caps)
    for key, usd in flags.items():
        label, _, period = key.rpartition("/")
        replaced = [cap for cap in result if (cap.label, cap.per) == (label, period)]
        result = [cap for cap in result if cap not in replaced]
        if usd != NO_LIMIT:
            zone = replaced[0].tz if replaced else "UTC"
            result.append(SpendingCap(label, usd, "day" if period == "day" else "month", zone))
    return result
