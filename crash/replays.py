"""Replays the sessions that a case has left, against the application that ran them."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from crash.documents import fork_of
from crash.evidence import Evidence
from crash.witness import Witnesses
from crash.writer import Writer
from tallyloop import AgentConfig, Store, Totals
from tallyloop.records import CallOpened, Replied
from tallyloop.replay import read_recording, replay
from tallyloop.testing import FakeProvider


async def changed_replays(store: Store, writer: Writer, seen: Evidence) -> list[str]:
    """Return what is wrong with a case's replays: a difference, or a sign that one did anything."""
    sessions = [writer.id, fork_of(writer.id)] if seen.forked else [writer.id]
    problems = []
    with tempfile.TemporaryDirectory() as folder, FakeProvider([]) as provider:
        witnesses = Witnesses(Path(folder))
        # The hooks say something new each time, so for a replay they repeat what they said last.
        last = {(note["hook"], note["subject"]): note for note in seen.rulings}
        for note in last.values():
            witnesses.rulings.note(**note, repeated=True)
        config = replace(writer, witnesses=witnesses, base_url=provider.base_url).session().config
        for session in sessions:
            problems += await problems_of(store, session, config, seen.case.scenario.output)
        effects, events = witnesses.effects.read(), witnesses.events.read()
    if effects or events or provider.requests:
        counts = f"{len(effects)} effects, {len(events)} events and {len(provider.requests)}"
        problems.append(f"the replay had {counts} requests")
    return problems


async def problems_of(
    store: Store, session: str, config: AgentConfig, output: Any = None
) -> list[str]:
    """Replay one session, which must come out unchanged and whole, and must not be written."""
    recording = await read_recording(store, session)
    report = await replay(store, session, config, output=output)
    records = [entry.record for journal in recording.journals.values() for entry in journal]
    replies = sum(isinstance(record, Replied) for record in records)
    problems = []
    if not report.same:
        problems.append(str(report))
    elif report.steps != replies:
        problems.append(f"the replay of {session} took {report.steps} steps of {replies}")
    if await read_recording(store, session) != recording:
        problems.append(f"the replay of {session} wrote to it")
    # The ledger keeps the rows of a session that was forgotten, and its journal does not.
    opened = {record.row.id for record in records if isinstance(record, CallOpened)}
    if report.totals != Totals.of(row for row in await store.calls(session) if row.id in opened):
        problems.append(f"the replay of {session} has the totals {report.totals}")
    return problems
