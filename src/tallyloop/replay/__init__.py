"""Replay: run a stored session against today's configuration, and find what has changed.

Replies and tool results come from the journal, so no model is called and no tool runs.

Example:
    recording = await read_recording("agents.db", "ticket-7")
    report = await replay_recording(recording, config)
    assert report.same, report
"""

from tallyloop.replay.engine import replay_recording
from tallyloop.replay.recording import Recording, read_recording
from tallyloop.replay.report import Difference, DifferenceKind, ReplayReport, Unchecked

__all__ = [
    "Difference",
    "DifferenceKind",
    "Recording",
    "ReplayReport",
    "Unchecked",
    "read_recording",
    "replay_recording",
]
