"""Calls the application's functions that decide the system prompt and the tools on offer."""

from inspect import isawaitable

from msgspec.structs import replace

from tallyloop.core.cancel import CancelToken
from tallyloop.core.contexts import RunContext
from tallyloop.core.errors import ConfigError
from tallyloop.core.messages import PromptPrefix, ToolSpec
from tallyloop.core.protocols import ToolExecutor
from tallyloop.loop.run_context import LiveRunContext, explaining_lack_of_deps
from tallyloop.loop.runtime import LOG, Runtime


async def current_prefix(runtime: Runtime, cancel: CancelToken) -> PromptPrefix:
    """Return all that the model is to read before the history, as things stand.

    Raises:
        Exception: Whatever the `system` function raised.
    """
    components, system = runtime.components, runtime.config.system
    state = runtime.journal.state
    if state.restriction is None and (inherited := runtime.restriction()):
        # A session that runs inside a restricted one's tool call has no restriction on record.
        state = replace(state, restriction=inherited)
    specs = components.tools_to_offer(state)
    if not callable(system) and not any(spec.conditional for spec in specs):
        return components.prefix(system or "", specs, state)

    context = LiveRunContext(runtime, cancel)
    with cancel.interrupting():
        with explaining_lack_of_deps("system", context):
            text = system(context) if callable(system) else system
            if isawaitable(text):
                text = await text
        offered = [await as_offered(components.advertiser, spec, context) for spec in specs]
    if not isinstance(text, str | None):
        raise ConfigError(f"The system function must return text, not a {type(text).__name__}.")
    return components.prefix(str.__str__(text or ""), tuple(filter(None, offered)), state)


async def as_offered(
    executor: ToolExecutor, spec: ToolSpec, context: RunContext
) -> ToolSpec | None:
    """Return a tool as the model is to see it just now, or `None` if it is not enabled."""
    if not spec.conditional:
        return spec
    try:
        shown = await executor.offer(spec, context)
        if shown is None:
            return None
        return replace(spec, description=shown.description, parameters=shown.parameters)
    except Exception:
        LOG.exception("The check of whether %s is enabled failed, so it is not.", spec.name)
        return None
