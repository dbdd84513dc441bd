"""Reading from an `AgentState` what a front end should say about its last run."""

from tallyloop.core.state import AgentState

# Among a session's options, the command remembers this in place of a base URL that may hold a key.
WITHHELD_URL = "(withheld)"


def blocked_reason(state: AgentState) -> str | None:
    """Return why a hook has ended the last run for good, or None if none has.

    Such a run cannot be resumed, so a front end should not advise that.

    Args:
        state: The session's state. Once its history has changed, the run no longer counts.
    """
    return state.run.blocked if state.is_blocked else None
