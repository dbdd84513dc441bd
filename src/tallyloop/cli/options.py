"""What a session remembers of the flags that configure its agent, and how new flags change that."""

import os
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import asdict, replace

from tallyloop import OnUnknown, Store
from tallyloop.cli.flags import AgentFlags
from tallyloop.frontend import WITHHELD_URL, absolute_spec, provider_of


class RunOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The flags of `agent_options`, as JSON values. None means that a flag was never given.

    Sessions store these under the fields' names, so a field must not be renamed. Each field is the
    flag of the same name, and only those that need more are described.

    Attributes:
        profile: The value of each overridden field. An empty text removes the override.
        max_rounds: A number, or `NO_LIMIT`. The other limits are alike.
        labels: The value of each label. An empty one removes the label.
        caps: Dollars, or `NO_LIMIT`, under keys of the form "LABEL/PERIOD".
        model_in_file: The spec that the agent file named. It is kept to notice when that changes.
        folder: The working folder in which the last run began.
    """

    model: str | None = None
    base_url: str | None = None
    base_model: str | None = None
    profile: dict[str, Any] | None = None
    agent: str | None = None
    context_window: int | None = None
    max_output_tokens: int | None = None
    effort: str | None = None
    price: str | None = None
    max_rounds: int | str | None = None
    max_tokens: int | str | None = None
    max_cost_usd: str | None = None
    max_seconds: float | str | None = None
    max_repeated_failures: int | str | None = None
    max_tool_calls: int | str | None = None
    labels: dict[str, str] | None = None
    caps: dict[str, str] | None = None
    on_unknown: OnUnknown | None = None
    fallback: str | None = None
    fallback_base_url: str | None = None
    fallback_context_window: int | None = None
    fallback_price: str | None = None
    mcp: str | None = None
    workspace: str | None = None
    trust_shell: bool | None = None
    model_in_file: str | None = None
    folder: str | None = None

    @classmethod
    def merge(cls, flags: AgentFlags, remembered: Mapping[str, Any]) -> Self:
        """Return the remembered options, with each that `flags` give replaced.

        An option that was meant for another model, provider or workspace is forgotten.
        """
        given = {name: value for name, value in flags.items() if value is not None}
        for name in ("labels", "caps"):
            if name in given:  # Giving one label or cap keeps the others.
                given[name] = (remembered.get(name) or {}) | given[name]
        before = msgspec.convert(remembered, cls)
        after = msgspec.convert({**remembered, **given}, cls)
        stale = _stale_options(before, after)
        if "profile" in given and "profile" not in stale:  # Giving one field keeps the others.
            after = replace(after, profile=(before.profile or {}) | given["profile"])
        forgotten = {name: None for name in stale if name not in given}
        return replace(after, **forgotten)

    def updated(self, flags: AgentFlags) -> Self:
        """Return these options, changed by `flags` as in `merge`."""
        return self.merge(flags, asdict(self))

    @property
    def model_spec(self) -> str:
        """The spec of the primary model. It is empty if the agent file opens its own."""
        return self.model or self.model_in_file or ""

    @property
    def fallback_spec(self) -> str:
        """The spec that `--fallback` gave, or an empty string."""
        return self.fallback or ""

    @property
    def profile_overrides(self) -> dict[str, Any]:
        """The fields that `--profile` overrides, without those that it has removed."""
        return {field: value for field, value in (self.profile or {}).items() if value != ""}

    def to_remember(self) -> dict[str, Any]:
        """Return what the session should store, which has no key in it."""
        safe = replace(
            self,
            base_url=_without_secrets(self.base_url),
            fallback_base_url=_without_secrets(self.fallback_base_url),
        )
        return {name: value for name, value in asdict(safe).items() if value is not None}


async def remembered_options(store: Store, session_id: str) -> dict[str, Any]:
    """Return the options that a session remembers.

    A session that a program made remembers none. It is given the labels of its last call, so that
    what the command spends in it is booked to the same customer.

    Raises:
        UnknownSession: There is no such session.
    """
    remembered = await store.options(session_id)
    if remembered:
        return remembered
    rows = await store.calls(session_id, own=True)
    if rows and rows[-1].labels:
        return {"labels": dict(rows[-1].labels)}
    return {}


def with_absolute_paths(flags: AgentFlags) -> dict[str, Any]:
    """Return the flags with each path made absolute, so that it works from another folder."""
    absolute = dict(flags)
    for name in ("agent", "mcp", "workspace"):
        if flags.get(name):
            absolute[name] = os.path.abspath(os.path.expanduser(flags[name]))
    for name in ("model", "fallback"):
        if flags.get(name):
            absolute[name] = absolute_spec(flags[name])
    return absolute


def _stale_options(before: RunOptions, after: RunOptions) -> list[str]:
    """Name the options that described something which has now been replaced."""
    stale = []
    if before.model_spec != after.model_spec:
        stale += ["context_window", "price", "effort", "base_model", "profile"]
    if before.fallback_spec != after.fallback_spec:
        stale += ["fallback_context_window", "fallback_price"]
    # One provider's key must never go to the server that was remembered for another.
    if provider_of(before.model_spec) != provider_of(after.model_spec):
        stale.append("base_url")
    if provider_of(before.fallback_spec) != provider_of(after.fallback_spec):
        stale.append("fallback_base_url")
    if before.workspace != after.workspace:
        stale.append("trust_shell")
    return stale


def _without_secrets(base_url: str | None) -> str | None:
    from yarl import URL

    if not base_url:
        return None
    url = URL(base_url.strip())
    if url.user or url.password or url.query:
        return WITHHELD_URL
    return base_url
