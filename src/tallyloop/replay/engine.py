"""`replay_recording`, which runs a recording against a configuration."""

from typing import Any

from tallyloop.config.agent_config import AgentConfig
from tallyloop.replay.recording import Recording
from tallyloop.replay.report import ReplayReport


async def replay_recording(
    recording: Recording,
    config: AgentConfig,
    *,
    deps: Any = None,
    output: Any = None,
    from_turn: int = 1,
) -> ReplayReport:
    """Run a recording against a configuration, and report the first difference."""
    raise NotImplementedError
