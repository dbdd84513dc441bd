"""Replaying an exported file in one call, as a test does."""

import asyncio
from typing import Any

from tallyloop.config.agent_config import AgentConfig
from tallyloop.replay.engine import replay_recording
from tallyloop.replay.file import FilePath, load_recording
from tallyloop.replay.report import ReplayReport
from tallyloop.session.blocking import require_no_loop


async def replay_file(path: FilePath, config: AgentConfig, **options: Any) -> ReplayReport:
    """Run an exported session against a configuration. No model is called, and no tool runs.

    Args:
        path: A file from `save_recording` or `tallyloop export ID --format recording`.
        config: The agent as it is today.
        **options: Those of `replay_recording`, such as `deps`.

    Raises:
        InputError: The file is not a whole recording that this release can open.

    Example:
        report = await replay_file("tests/incidents/ticket-7.jsonl", config)
        assert report.same, str(report)
    """
    recording = await asyncio.to_thread(load_recording, path)
    return await replay_recording(recording, config, **options)


def replay_file_sync(path: FilePath, config: AgentConfig, **options: Any) -> ReplayReport:
    """Do `replay_file` and wait for it, in code that has no event loop, such as a plain test.

    Example:
        def test_ticket_7():
            report = replay_file_sync("tests/incidents/ticket-7.jsonl", config)
            assert report.same, str(report)
    """
    require_no_loop("await replay_file(...)")
    return asyncio.run(replay_file(path, config, **options))
