"""Replay: run a stored session against today's configuration, and find what has changed.

Replies and tool results come from the journal, so no model is called and no tool runs.

To read the code, start at `walk.py`, which goes through a journal and hands each stretch of it to
one of the `*_check.py` modules. Those run the loop's own code on the stand-ins of `runtime.py`.
`file.py`, `redaction.py` and `live.py` are the entry points for exporting and for going live.

Example:
    recording = await read_recording("agents.db", "ticket-7")
    report = await replay_recording(recording, config)
    assert report.same, str(report)
"""

from tallyloop.replay.engine import replay, replay_recording
from tallyloop.replay.file import dump_recording, load_recording, save_recording
from tallyloop.replay.from_file import replay_file, replay_file_sync
from tallyloop.replay.live import go_live
from tallyloop.replay.live_report import LiveReport
from tallyloop.replay.recording import Recording, read_recording
from tallyloop.replay.redaction import redact_recording
from tallyloop.replay.redactor import redact_patterns
from tallyloop.replay.report import (
    Difference,
    DifferenceKind,
    ReplayReport,
    SubagentCall,
    Unchecked,
)

__all__ = [
    "Difference",
    "DifferenceKind",
    "LiveReport",
    "Recording",
    "ReplayReport",
    "SubagentCall",
    "Unchecked",
    "dump_recording",
    "go_live",
    "load_recording",
    "read_recording",
    "redact_patterns",
    "redact_recording",
    "replay",
    "replay_file",
    "replay_file_sync",
    "replay_recording",
    "save_recording",
]
