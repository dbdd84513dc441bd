"""Model specs, for a front end that stores one and uses it again later."""

from contextlib import AbstractContextManager


def provider_of(spec: str) -> str:
    """Return the provider that a spec names, such as "openai" for "OpenAI:gpt-5".

    The spec is not checked, so this also works for a provider that is unknown. Use it to tell
    whether a stored base URL or key still belongs to the model that a user has chosen.
    """
    from tallyloop.models.spec import split_spec  # It imports aiohttp, which is slow.

    return split_spec(spec)[0]


def keys_optional() -> AbstractContextManager[None]:
    """Within the block, a model can be opened without its API key, address, region or project.

    This is for loading a configuration whose models will not be called, as for a replay.

    Example:
        with keys_optional():
            config = load_agent("agent.py")
    """
    from tallyloop.models import spec  # It imports aiohttp, which is slow.

    return spec.keys_optional()


def absolute_spec(spec: str) -> str:
    """Return a spec that means the same model in any working folder.

    Only the spec of a GGUF file, such as "local:models/small.gguf", changes.

    Raises:
        ConfigError: The spec names a GGUF file on this machine, and there is none.
    """
    from tallyloop.models.local.weights import local_file
    from tallyloop.models.spec import split_spec  # It imports aiohttp, which is slow.

    provider, name = split_spec(spec)
    if provider != "local" or not name.lower().endswith(".gguf"):
        return spec
    file = local_file(name)
    return spec if file is None else f"local:{file}"
