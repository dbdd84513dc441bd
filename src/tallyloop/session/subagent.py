"""`subagent`: an agent as a tool. It uses only public names, so you could write your own."""

from collections.abc import Awaitable, Callable
from typing import Any, Unpack

from tallyloop import (
    AgentConfig,
    AgentInteractionError,
    ConfigError,
    GenerativeModel,
    Settings,
    Stop,
    ToolContext,
    ToolError,
    run_subagent,
    tool,
)


class _StoppedEarly(AgentInteractionError, ToolError):
    """A sub-agent has no answer, as at a limit. As a `ToolError`, this is not logged."""


@AgentConfig.lists_keywords
def subagent(
    model: AgentConfig | GenerativeModel | str | None = None,
    /,
    *,
    description: str,
    approval: bool | Callable[..., bool | Awaitable[bool]] = False,
    timeout: float | None = None,
    **settings: Unpack[Settings],
) -> Callable[[str, ToolContext], Awaitable[Any]]:
    """Return a tool that hands a task to another agent and gives back its answer.

    Each call runs in a session of its own, whose id is the call's, so after a crash it resumes. It
    shares the caller's store, sink, labels, cancellation and budget, and by default its model.

    Args:
        model: The sub-agent's `AgentConfig`, or just its model. The keywords that are not described
            here are the fields of `AgentConfig`, and override those of a given one. Its `name` is
            also the tool's.
        description: What the calling model is told that the tool is for.
        approval: As for `tool`: whether a call waits for approval before the sub-agent starts.
        timeout: As for `tool`: the seconds after which a call's outcome is unknown.

    Raises:
        ConfigError: A setting cannot be used, or there is no name.

    Example:
        researcher = subagent(name="researcher", description="Looks up one fact.", tools=[search])
        session = Session("local", tools=[researcher])
    """
    given = model if isinstance(model, AgentConfig) else AgentConfig(model)
    # The models are opened once, so that all of the tool's calls share their connections.
    config = given.replace(**settings).with_open_models()
    if config.name is None:
        raise ConfigError("A sub-agent needs a name for its tool, such as name='researcher'.")

    def current_config() -> AgentConfig:
        """Return the copy, with any `override` that is in force on the given configuration."""
        return config.replace(**given.overrides)

    @tool(
        name=config.name,
        description=description,
        idempotent=True,
        approval=approval,
        timeout=timeout,
        subagent=current_config,
    )
    async def delegate(task: str, context: ToolContext) -> Any:
        """Run the sub-agent.

        Args:
            task: The whole task. This agent sees nothing else of the conversation.
        """
        outcome = await run_subagent(current_config(), task, context)
        if outcome.stop is Stop.END_TURN:
            return outcome.output
        why = outcome.limit or f"its reply ended with {outcome.stop}"
        raise _StoppedEarly(f"The sub-agent stopped early, as {why}. {outcome.text}".strip())

    return delegate
